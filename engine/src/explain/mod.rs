//! A record of each run, and the differences between two of them. `forge explain` and `forge affected` read these.

mod changes;
mod record;

pub use self::changes::{Change, Subject};
pub use self::record::{ExecutionRecord, Knowledge};
pub(crate) use self::record::{Recorder, clues_in};
