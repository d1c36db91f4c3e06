//! Which of the three sandboxes runs a command.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use forge_cache::{Key, Store};

use crate::fuse::FuseSandbox;
use crate::protocol::{Method, Setup};
use crate::rewrite::RewriteSandbox;
use crate::trace::TraceSandbox;
use crate::{Command, Error, Run, Sandbox, View};

/// The sandbox that the user asks for with `--sandbox`.
#[derive(Clone, Copy, Default)]
pub enum Choice {
    /// The first of the others that the machine allows.
    #[default]
    Auto,
    Fuse,
    Trace,
    Rewrite,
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
            Self::Rewrite => Box::new(RewriteSandbox::default()),
        }
    }
}

/// Uses the `fuse` sandbox until the machine turns out not to allow it, and from then on one of the others.
#[derive(Default)]
struct AutoSandbox {
    fuse: FuseSandbox,
    trace: TraceSandbox,
    rewrite: RewriteSandbox,
    fallback: OnceLock<Fallback>,
    has_told_the_user: AtomicBool,
}

struct Fallback {
    has_namespaces: bool,
    /// What forge cannot do here. It completes a sentence about forge.
    cause: String,
}

impl AutoSandbox {
    fn find_fallback(&self, why_not_fuse: String, command: &Command, store: &Store) -> Fallback {
        let setup = Setup::of(command, Method::Trace);
        match self.trace.idle.take_or_start(&setup, store) {
            Err(Error::Unavailable { cause, .. }) => return Fallback { has_namespaces: false, cause },
            Ok(worker) => self.trace.idle.put(Key::of(&setup), worker),
            // The command will meet that error again.
            Err(_) => {}
        }
        Fallback { has_namespaces: true, cause: why_not_fuse }
    }
}

impl Sandbox for AutoSandbox {
    fn get_ready(&self, store: &Store) {
        self.fuse.get_ready(store);
    }

    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        let fallback = match self.fallback.get() {
            Some(fallback) => fallback,
            None => match self.fuse.worker_for(&Setup::of(command, Method::Fuse), store) {
                Err(Error::Unavailable { cause, .. }) => {
                    self.fallback.get_or_init(|| self.find_fallback(cause, command, store))
                }
                worker => return self.fuse.run_on(worker?, command, view, store, stop),
            },
        };
        let (name, sandbox): (_, &dyn Sandbox) =
            if fallback.has_namespaces { ("trace", &self.trace) } else { ("rewrite", &self.rewrite) };
        let mut run = sandbox.run(command, view, store, stop)?;
        if !self.has_told_the_user.swap(true, Ordering::Relaxed) {
            run.notes.push(format!("ran in the `{name}` sandbox, since forge {}", fallback.cause));
        }
        Ok(run)
    }
}
