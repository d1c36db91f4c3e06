//! Runners for looking into actions. Each wraps another runner, and leaves to it the actions that the user has not picked.

mod determinism;
mod shell;

pub use self::determinism::DeterminismCheck;
pub(crate) use self::determinism::DeterminismRunner;
pub use self::shell::Shell;
pub(crate) use self::shell::ShellRunner;
