//! Which of the two sandboxes runs a command.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forge_cache::Store;
use serde::{Deserialize, Serialize};

use crate::fuse::FuseSandbox;
use crate::helper::Setup;
use crate::trace::TraceSandbox;
use crate::{Command, Error, Run, Sandbox, View};

#[derive(Clone, Copy, Default)]
pub enum Choice {
    /// `fuse` where the machine allows it, and else `trace`.
    #[default]
    Auto,
    Fuse,
    Trace,
}

/// What gave a run its footprint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Observer {
    Fuse,
    Trace,
    /// Nothing did, and its whole view counts as read.
    Unobserved,
}

impl Choice {
    /// Its helpers end when it is dropped. They are the running program started again, so `main` must hand
    /// [`crate::HELPER_NAME`] to [`crate::helper_main`].
    pub fn sandbox(self) -> Box<dyn Sandbox> {
        match self {
            Self::Auto => Box::new(EitherSandbox::default()),
            Self::Fuse => Box::new(FuseSandbox::default()),
            Self::Trace => Box::new(TraceSandbox::default()),
        }
    }
}

#[derive(Default)]
struct EitherSandbox {
    fuse: FuseSandbox,
    trace: TraceSandbox,
    lacks_fuse: AtomicBool,
}

impl Sandbox for EitherSandbox {
    fn get_ready(&self, store: &Store) {
        self.fuse.get_ready(store);
    }

    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        if self.lacks_fuse.load(Ordering::Relaxed) {
            return self.trace.run(command, view, store, stop);
        }
        match self.fuse.mount_for(&Setup::of(command, true), store) {
            Err(Error::Unavailable { cause, .. }) => {
                let mut run = self.trace.run(command, view, store, stop)?;
                let is_first = !self.lacks_fuse.swap(true, Ordering::Relaxed);
                run.notes.extend(is_first.then(|| format!("ran in the `trace` sandbox, since forge {cause}")));
                Ok(run)
            }
            mount => self.fuse.run_on(mount?, command, view, store, stop),
        }
    }
}
