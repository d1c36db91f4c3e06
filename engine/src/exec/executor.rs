//! Executors, which run the commands of an action somewhere. They know nothing of keys or of the cache.

use std::sync::Arc;
use std::time::Instant;

use forge_sandbox::{Error, Sandbox, Unconfined, ViewPath};

use super::checking_ahead::checking_inputs_ahead;
use super::{Destination, Execution, RunContext, command_for, count_memory_kills, run_commands};
use crate::model::{Action, grant_in_pinned_toolchain};
use crate::view::ActionView;

pub trait Executor: Sync {
    /// Runs the action's commands on `view`. A success is cached under the action's real key, so an executor that only
    /// pretends to run them must set [`Execution::is_uncacheable`].
    fn execute(&self, action: &Action, view: &Arc<ActionView>, context: &RunContext<'_>) -> Result<Execution, Error>;

    /// Why this executor cannot take an action, as the end of a sentence about its target.
    fn refusal(&self, _: &Action) -> Option<&'static str> {
        None
    }

    /// Tells it of the files that an action with [`Action::project_paths`] has read, wherever and whenever that ran. The
    /// actions after it are likely to read them too, so an executor that has to send files can send those.
    fn note_reads(&self, _: &Action, _: &ActionView, _: &[ViewPath]) {}
}

/// Runs commands in a sandbox on this machine.
pub struct LocalExecutor<'a> {
    pub sandbox: &'a dyn Sandbox,
    /// Whether to sample the memory of each command over time.
    pub watches_memory: bool,
}

impl Executor for LocalExecutor<'_> {
    fn execute(&self, action: &Action, view: &Arc<ActionView>, context: &RunContext<'_>) -> Result<Execution, Error> {
        let started = Instant::now();
        let mut command = command_for(action, view, context.grant.cores);
        command.watches_memory = self.watches_memory;
        view.toolchain.provide_to(&mut command, action.changes_root, &view.world.store)?;
        let lease = context.grant.lease.as_ref();
        let mut asked_for_the_device = Vec::new();
        match lease {
            Some(lease) if view.toolchain.root.is_some() => {
                asked_for_the_device = grant_in_pinned_toolchain(&**lease, &mut command, &**view)?;
            }
            Some(lease) => lease.grant_access(&mut command, &[]),
            None => {}
        }
        let kills_before = count_memory_kills();
        let sandbox = if action.is_unconfined { &Unconfined } else { self.sandbox };
        let mut execution =
            checking_inputs_ahead(action, view, || run_commands(action, command, view, sandbox, context))?;
        execution.add_questions(&asked_for_the_device);
        execution.memory_ran_out = count_memory_kills() != kills_before;
        execution.device = lease.map(|lease| lease.identity());
        execution.seconds = started.elapsed().as_secs_f64();
        Ok(execution)
    }
}

/// Sends each action where the scheduler has made room for it.
pub(crate) struct LocalOrRemote<'a> {
    pub local: &'a dyn Executor,
    pub remote: Option<&'a dyn Executor>,
}

impl LocalOrRemote<'_> {
    pub fn destination(&self, action: &Action) -> Destination {
        let Some(remote) = self.remote else { return Destination::ThisMachine(None) };
        match remote.refusal(action) {
            None => Destination::Farm,
            reason => Destination::ThisMachine(reason),
        }
    }
}

impl Executor for LocalOrRemote<'_> {
    fn execute(&self, action: &Action, view: &Arc<ActionView>, context: &RunContext<'_>) -> Result<Execution, Error> {
        match self.remote {
            Some(remote) if context.grant.is_remote => remote.execute(action, view, context),
            _ => self.local.execute(action, view, context),
        }
    }

    fn note_reads(&self, action: &Action, view: &ActionView, files: &[ViewPath]) {
        if let Some(remote) = self.remote {
            remote.note_reads(action, view, files);
        }
    }
}
