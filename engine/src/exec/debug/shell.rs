//! Opens a shell in the place of an action, in that action's sandbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bstr::BString;
use forge_sandbox::{Console, Error, Exit, ViewPath};
use parking_lot::Mutex;

use crate::exec::steady_view::view_of;
use crate::exec::{Destination, Executor, Failed, Job, Lookup, RunContext, RunOutcome, Runner};
use crate::model::{Action, Blame, Info, Problem};
use crate::state::Usage;
use crate::view::World;

/// A wish for a shell, and what has become of it.
pub struct Shell {
    is_wanted_for: Box<dyn Fn(&Info) -> bool + Send + Sync>,
    /// It gets the action's own command as further arguments.
    command: Vec<BString>,
    has_opened: AtomicBool,
    /// It is locked while the shell runs, so that another action that matches waits and opens none.
    exit: Mutex<Option<Result<Exit, Problem>>>,
}

impl Shell {
    /// The first action to run that `is_wanted_for` picks gets `command` in the place of its own.
    pub fn new(command: Vec<BString>, is_wanted_for: impl Fn(&Info) -> bool + Send + Sync + 'static) -> Self {
        Self { is_wanted_for: Box::new(is_wanted_for), command, has_opened: false.into(), exit: Mutex::default() }
    }

    /// From then on the shell has the terminal, and nothing else should write there.
    pub fn has_opened(&self) -> bool {
        self.has_opened.load(Ordering::Relaxed)
    }

    /// `None` if no action was picked, or the build did not get that far.
    pub fn exit(&self) -> Option<Result<Exit, Problem>> {
        self.exit.lock().clone()
    }
}

pub(crate) struct ShellRunner<'a> {
    pub inner: &'a dyn Runner,
    pub executor: &'a dyn Executor,
    pub world: &'a Arc<World>,
    pub shell: &'a Shell,
}

impl ShellRunner<'_> {
    fn is_picked(&self, action: &Action) -> bool {
        (self.shell.is_wanted_for)(&action.info)
    }
}

impl Runner for ShellRunner<'_> {
    fn look_up(&self, job: &Job) -> Result<Lookup, Problem> {
        if self.is_picked(&job.action) {
            return Ok(Lookup::Miss { recipe_key: job.action.identity() });
        }
        self.inner.look_up(job)
    }

    fn run(&self, job: &Job, context: &RunContext<'_>) -> Result<RunOutcome, Problem> {
        if !self.is_picked(&job.action) {
            return self.inner.run(job, context);
        }
        let mut exit = self.shell.exit.lock();
        if exit.is_none() {
            self.shell.has_opened.store(true, Ordering::Relaxed);
            let action = Action {
                arguments: [self.shell.command.as_slice(), &job.action.arguments].concat(),
                test_runner: None,
                timeout: None,
                // A person may start a debugger, which cannot run under the tracer that watches for faults.
                may_hide_faults: false,
                console: Console::Attached,
                ..(*job.action).clone()
            };
            // An action runs again if a file changes under it, but what a person has typed must run only once.
            *exit = match self.executor.execute(&action, &view_of(self.world, job), context) {
                Ok(execution) => execution.last_exit.map(Ok),
                Err(Error::Cache(forge_cache::Error::Changed(path))) => {
                    let message =
                        format!("{} changed while the shell was open, and could not be read there", path.display());
                    Some(Err(Problem::new(Blame::Action, message).hint("open the shell again")))
                }
                Err(error) => Some(Err(error.into())),
            };
        }
        Ok(RunOutcome::EndBuild)
    }

    fn destination(&self, action: &Action) -> Destination {
        if self.is_picked(action) { Destination::ThisMachine(None) } else { self.inner.destination(action) }
    }

    fn usage(&self, action: &Action) -> Option<Usage> {
        self.inner.usage(action)
    }

    fn remember_needs(&self, failed: &Failed, needs: Vec<ViewPath>) -> Result<(), Problem> {
        self.inner.remember_needs(failed, needs)
    }
}
