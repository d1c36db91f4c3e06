//! Which of the two sandboxes runs a command.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forge_cache::Store;

use crate::fuse::FuseSandbox;
use crate::protocol::Setup;
use crate::trace::TraceSandbox;
use crate::{Command, Error, Run, Sandbox, View};

/// The sandbox that the user asks for with `--sandbox`.
#[derive(Clone, Copy, Default)]
pub enum Choice {
    /// `fuse` where the machine allows it, and else `trace`.
    #[default]
    Auto,
    Fuse,
    Trace,
}

impl Choice {
    /// Makes the sandbox. Its helper processes end when it is dropped.
    ///
    /// A helper is the running program started again, so `main` must call [`crate::helper_main`] when its `argv[0]` is
    /// [`crate::HELPER_NAME`].
    pub fn sandbox(self) -> Box<dyn Sandbox> {
        match self {
            Self::Auto => Box::new(AutoSandbox::default()),
            Self::Fuse => Box::new(FuseSandbox::default()),
            Self::Trace => Box::new(TraceSandbox::default()),
        }
    }
}

/// Uses the `fuse` sandbox until the machine turns out not to allow it, and from then on `trace`.
#[derive(Default)]
struct AutoSandbox {
    fuse: FuseSandbox,
    trace: TraceSandbox,
    lacks_fuse: AtomicBool,
}

impl Sandbox for AutoSandbox {
    fn get_ready(&self, store: &Store) {
        self.fuse.get_ready(store);
    }

    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        if self.lacks_fuse.load(Ordering::Relaxed) {
            return self.trace.run(command, view, store, stop);
        }
        match self.fuse.worker_for(&Setup::of(command, true), store) {
            Err(Error::Unavailable { cause, .. }) => {
                let mut run = self.trace.run(command, view, store, stop)?;
                let is_first = !self.lacks_fuse.swap(true, Ordering::Relaxed);
                if is_first {
                    run.notes.push(format!("ran in the `trace` sandbox, since forge {cause}"));
                }
                Ok(run)
            }
            worker => self.fuse.run_on(worker?, command, view, store, stop),
        }
    }
}
