//! What one build leaves for the next. It only saves time: a build without it gives the same results.

mod file;
mod kept;
mod preload;
mod snapshot;
mod usage;

pub use self::file::{read_state, write_state};
pub(crate) use self::kept::{Fingerprint, KeptResult, NewResult, PathHash};
pub use self::kept::{KeptGroup, KeptName, KeptResults};
pub use self::preload::{StateValue, load_state, preload_state};
pub use self::snapshot::{Program, Push, Replay, Script, SideEffect, Snapshot, fuzz as fuzz_snapshot};
pub(crate) use self::usage::Usage;
