//! What one build leaves for the next. It only saves time: a build without it gives the same results.

mod snapshot;
mod usage;

pub use self::snapshot::{Program, Push, Replay, Script, SideEffect, Snapshot, fuzz as fuzz_snapshot};
pub(crate) use self::usage::Usage;
