//! A record of each run, and the differences between two of them. `forge explain` and `forge affected` read these.

mod changes;
mod functions;
mod record;

pub use self::changes::{Change, Subject};
pub use self::functions::changed_functions;
pub(crate) use self::functions::note_changed_functions;
pub use self::record::{ExecutionRecord, Knowledge};
pub(crate) use self::record::{Recorder, clues_in};
