//! What becomes of a run that has ended: whether it is believed, what is stored of it, and what the scheduler is told.

use std::sync::Arc;

use bstr::BString;
use forge_cache::{Batch, Entry, EntryId, Key, Mode, Tree};
use forge_sandbox::{Ask, Console, Error, Interference, View, ViewPath};

use super::{Execution, Failed, Keepable, Policy, RunContext, RunOutcome, Success, hidden_faults, hints, secrets};
use crate::action_cache::{ActionCache, ActionResult, Failures, ResultAddress};
use crate::explain::{Recorder, clues_in, note_changed_functions};
use crate::model::{Action, ActionMetadata, Blame, Event, Info, Origin, Problem, Show, Verdict};
use crate::state::Usage;
use crate::view::ActionView;

const MEMORY_HINT: &str = "it was killed again when it ran alone: it may need more memory than this machine has";
const AUDIT_HINT: &str =
    "its pass would have been reused, and is now revoked. The case may be flaky, or depend on the layout of memory";
const FAULT_HINT: &str = "it may have taken that for a missing feature: check the memory and the disks of the machine";

/// A run that has ended, with all that is needed to deal with its [`Execution`].
pub(super) struct FinishedRun<'a> {
    pub action: &'a Action,
    pub view: &'a ActionView,
    pub context: &'a RunContext<'a>,
    pub cache: &'a ActionCache,
    pub policy: &'a Policy,
    pub recorder: &'a Recorder,
    pub origin: &'a (dyn Fn() -> Origin + Sync),
    /// The action's recipe key, without its device.
    pub recipe_key: Key,
    pub address: ResultAddress,
}

impl FinishedRun<'_> {
    /// `regenerated` becomes [`Success::regenerated`].
    pub fn conclude(mut self, mut execution: Execution, regenerated: Vec<ViewPath>) -> Result<RunOutcome, Error> {
        if let Some(outcome) = self.distrust(&mut execution)? {
            return Ok(outcome);
        }
        let may_store = self.may_store(&mut execution);
        self.note_verdicts(&mut execution)?;
        let mut batch = self.view.world.store.index.batch();
        self.save_usage(&execution, &mut batch);
        let metadata = self.record(&execution, &mut batch)?;
        match execution.failure_reason.take() {
            Some(reason) => {
                self.cache.store_footprint_only(&self.address, batch)?;
                self.fail(execution, &reason, metadata)
            }
            None => {
                let result = self.result_of(&mut execution, &metadata)?;
                let entry = self.store(&result, may_store, batch)?;
                let keepable =
                    entry.and_then(|entry| Keepable::of(self.action, self.view, &self.address.footprint, entry));
                let is_flaky = result.cases.iter().any(|case| case.verdict == Verdict::Flaky);
                let test_outputs = if is_flaky { self.test_outputs(&mut execution)? } else { None };
                let is_shown = self.action.show != Show::Never && !self.was_output_shown();
                Ok(RunOutcome::Succeeded(Success {
                    result,
                    seconds: Some(execution.seconds),
                    output: if is_shown { execution.output.into() } else { BString::default() },
                    regenerated,
                    footprint: self.address.footprint,
                    test_outputs,
                    memory: execution.memory,
                    metadata: Box::new(metadata),
                    keepable,
                }))
            }
        }
    }

    /// What to do in place of believing a success that may hide a fault of the machine.
    fn distrust(&self, execution: &mut Execution) -> Result<Option<RunOutcome>, Error> {
        if execution.failure_reason.is_some() || !hidden_faults::needs_watching(self.action) {
            return Ok(None);
        }
        let Some(fault) = hidden_faults::find(execution, self.action.conventions, &self.view.world.store)? else {
            return Ok(None);
        };
        if !self.context.grant.is_alone {
            return Ok(Some(RunOutcome::RunAgainAlone(format!("succeeded although {}", fault.what))));
        }
        if fault.is_certain {
            let Info { kind, name, .. } = &self.action.info;
            let why = format!("has no result to trust: {kind} {name} ran twice, and again {}", fault.what);
            return Ok(Some(RunOutcome::CannotRun(Problem::new(Blame::Machine, why).hint(FAULT_HINT))));
        }
        self.warn(format!("{} is not cached, since again {}", self.action.info, fault.what));
        execution.is_uncacheable = true;
        Ok(None)
    }

    /// Whether a success may serve other builds. It takes the files with a secret out of the layer, where it can.
    fn may_store(&self, execution: &mut Execution) -> bool {
        // If a tracer has watched the run, the kernel's victim was none of its processes.
        let may_have_lost_a_process = execution.memory_ran_out && execution.interference != Interference::None;
        let mut may_store = self.action.cacheable && !execution.is_uncacheable && !may_have_lost_a_process;
        for shortfall in &execution.lowered_limits {
            self.warn(format!("{shortfall}, which may change a result, so what runs under it is not cached"));
            may_store = false;
        }
        for path in secrets::paths_with_secrets(&execution.layer, &self.action.secrets, &self.view.world.store) {
            if execution.has_no_readers {
                execution.layer.written.remove(&path);
                // These hold paths too, and no action will ask for them.
                execution.layer.times.clear();
                execution.layer.hard_links.clear();
            } else if may_store {
                may_store = false;
                let note = format!("{} is not cached: it wrote a secret to a file", self.action.info);
                (self.context.events)(Event::Note(note));
            }
        }
        may_store
    }

    /// Records a test's failed cases, or forgets those that have now passed.
    fn note_verdicts(&self, execution: &mut Execution) -> Result<(), Error> {
        // Under a debugger, a failure says nothing about the test.
        if self.action.console == Console::Attached {
            return Ok(());
        }
        let Some(failures) = Failures::of(self.action, self.view, self.cache) else { return Ok(()) };
        match execution.failure_reason {
            Some(_) => failures.note_failure(self.recipe_key, &self.address, &execution.cases),
            None => failures.note_pass(self.recipe_key, &mut execution.cases),
        }
    }

    fn save_usage(&self, execution: &Execution, batch: &mut Batch) {
        // A compile that stops at its first error says nothing of how long it takes.
        if execution.failure_reason.is_some() && !self.action.has_test_runner() {
            return;
        }
        let mut usage = Usage {
            seconds: execution.seconds,
            memory: execution.memory.peak,
            written: execution.layer.written.blobs().map(|blob| blob.size).sum(),
            ..Usage::default()
        };
        for case in execution.cases.iter().filter(|case| case.verdict == Verdict::Failed) {
            usage.failed.push((case.suite.clone(), case.name.clone()));
        }
        if self.action.is_compile_or_link {
            let read = execution.footprint.iter().filter(|(_, ask)| **ask == Ask::Content).map(|(path, _)| path);
            usage.large_tools = read.filter(|path| self.view.is_large_tool(path)).cloned().collect();
        }
        usage.save(self.action, batch);
    }

    /// Adds what `forge explain` needs to `batch`.
    fn record(&mut self, execution: &Execution, batch: &mut Batch) -> Result<ActionMetadata, Error> {
        let device = execution.device.as_deref();
        let record = self.recorder.record(self.action, self.view, device, &mut self.address, self.cache, batch)?;
        note_changed_functions(&record, &self.address, self.view, self.cache)?;
        Ok(ActionMetadata {
            record: Some(record),
            wrote: clues_in(&execution.layer, self.action.conventions),
            device: execution.device.clone(),
            observer: execution.observer,
            placement: execution.placement.clone(),
            ..self.action.metadata()
        })
    }

    fn result_of(&self, execution: &mut Execution, metadata: &ActionMetadata) -> Result<Arc<ActionResult>, Error> {
        let mut origin = Origin { device: execution.device.clone(), ..(self.origin)() };
        if let Some(placement) = &execution.placement {
            origin.host.clone_from(&placement.worker);
        }
        let output =
            if execution.output.is_empty() { None } else { Some(self.view.world.store.add_bytes(&execution.output)?) };
        Ok(Arc::new(ActionResult {
            layer: std::mem::take(&mut execution.layer),
            output,
            cases: std::mem::take(&mut execution.cases),
            seconds: execution.longest_command.as_secs_f64(),
            needs: Vec::new(),
            origin,
            record: metadata.record,
        }))
    }

    fn store(&self, result: &Arc<ActionResult>, may_store: bool, batch: Batch) -> Result<Option<EntryId>, Error> {
        tracing::debug!(action = %self.action.info, stored = may_store, "succeeded");
        if !may_store {
            self.view.world.forbid_replay();
            self.cache.store_footprint_only(&self.address, batch)?;
            return Ok(None);
        }
        if self.policy.replaces_result_of(self.action) {
            self.cache.withdraw_others(&self.address, self.view)?;
        }
        self.cache.store(&self.address, result, batch).map(Some)
    }

    fn fail(self, mut execution: Execution, reason: &str, metadata: ActionMetadata) -> Result<RunOutcome, Error> {
        let action = self.action;
        let grant = &self.context.grant;
        let was_killed = execution.was_killed || execution.memory_ran_out;
        if was_killed && !grant.is_alone && action.console != Console::Attached {
            return Ok(RunOutcome::RunAgainAlone("was killed, maybe for memory".into()));
        }
        if was_killed && grant.is_remote {
            // Nobody can tell what else ran on the farm's workers, so the action is not blamed.
            let problem = Problem::new(Blame::Machine, "was killed twice on the farm, maybe for memory");
            return Ok(RunOutcome::CannotRun(
                problem.hint("`resources = {\"memory\": ...}` tells a farm what it needs"),
            ));
        }

        let is_absent = |path: &&ViewPath| path.under_forge().is_some() && matches!(self.view.look_up(path), Ok(None));
        let absent = Vec::from_iter(execution.footprint.keys().filter(is_absent).cloned());
        let blame = if action.has_test_runner() { Blame::Test } else { Blame::Action };
        let mut problem = Problem::new(blame, format!("{} {reason}", action.info));
        for hint in hints::for_failure(action, &self.view.world, &absent, &execution.output, execution.last_exit) {
            problem.hints.push(action.secrets.mask_name(&hint));
        }
        if was_killed && grant.is_alone {
            problem.hints.push(MEMORY_HINT.into());
        }

        // A failure under a lowered limit says nothing about the action on another machine.
        let failure_holds_elsewhere = action.cacheable && execution.lowered_limits.is_empty();
        if failure_holds_elsewhere && self.policy.forces(action) {
            let had_a_pass = self.cache.withdraw_all(&self.address, self.view)?;
            if had_a_pass && self.policy.audits(action) {
                problem.message = format!("selection has missed a failure: {}", problem.message);
                problem.hints.push(AUDIT_HINT.into());
            }
        }
        Ok(RunOutcome::Failed(Box::new(Failed {
            problem,
            seconds: execution.seconds,
            test_outputs: self.test_outputs(&mut execution)?,
            output: if self.was_output_shown() { BString::default() } else { execution.output.into() },
            cases: execution.cases,
            layer: execution.layer,
            absent,
            footprint: self.address.footprint.clone(),
            address: failure_holds_elsewhere.then_some(self.address),
            filter: execution.filter,
            memory: execution.memory,
            metadata,
        })))
    }

    /// The files that a test wrote, with its log. `None` for another action.
    fn test_outputs(&self, execution: &mut Execution) -> Result<Option<Tree>, Error> {
        if !self.action.has_test_runner() {
            return Ok(None);
        }
        let mut files = std::mem::take(&mut execution.test_outputs);
        let log = self.view.world.store.add_bytes(&execution.output)?;
        files.insert(b"test.log", Entry::File { digest: log, mode: Mode::FILE });
        Ok(Some(files))
    }

    /// Whether the user has seen the output as it came.
    fn was_output_shown(&self) -> bool {
        self.action.console != Console::Silent && !self.context.grant.is_remote
    }

    fn warn(&self, text: String) {
        (self.context.events)(Event::Warning(text));
    }
}
