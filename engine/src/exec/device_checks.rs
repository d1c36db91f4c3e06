//! The runner that keeps a broken device from being taken for a broken action.

use forge_sandbox::ViewPath;

use super::{Destination, Failed, Job, Lookup, RunContext, RunOutcome, Runner};
use crate::model::{Action, Problem};
use crate::state::Usage;

pub(crate) struct DeviceCheckingRunner<'a> {
    pub inner: &'a dyn Runner,
}

impl Runner for DeviceCheckingRunner<'_> {
    fn look_up(&self, job: &Job) -> Result<Lookup, Problem> {
        self.inner.look_up(job)
    }

    fn run(&self, job: &Job, context: &RunContext<'_>) -> Result<RunOutcome, Problem> {
        let Some(lease) = &context.grant.lease else { return self.inner.run(job, context) };
        if let Err(fault) = lease.check_health(false) {
            return Ok(RunOutcome::DeviceBroke(fault));
        }
        let outcome = self.inner.run(job, context)?;
        // A dying device gives wrong numbers as often as it gives a crash or a hang, so any failure calls for a probe.
        if let RunOutcome::Failed(failed) = &outcome
            && let Err(fault) = lease.check_health(true)
        {
            return Ok(RunOutcome::DeviceBroke(format!("{}, and {fault}", failed.problem)));
        }
        Ok(outcome)
    }

    fn destination(&self, action: &Action) -> Destination {
        self.inner.destination(action)
    }

    fn usage(&self, action: &Action) -> Option<Usage> {
        self.inner.usage(action)
    }

    fn remember_needs(&self, failed: &Failed, needs: Vec<ViewPath>) -> Result<(), Problem> {
        self.inner.remember_needs(failed, needs)
    }
}
