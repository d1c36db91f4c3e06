//! The runner that looks an action up, and on a miss has it executed. `conclusion.rs` then stores the result.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use forge_cache::{Key, Tier};
use forge_sandbox::{Ask, Error, ViewPath};

use super::conclusion::FinishedRun;
use super::second_run::execute_adjusted;
use super::steady_view::in_steady_view;
use super::{
    Destination, Executor, Failed, Job, Keepable, LocalOrRemote, Lookup, RunContext, RunOutcome, Runner, Success,
    secrets,
};
use crate::action_cache::{ActionCache, ActionResult, Chunk, Recipe, ResultAddress, Search};
use crate::explain::Recorder;
use crate::model::{Action, ActionMetadata, Blame, Case, MemoryUse, Origin, Problem, Show, Verdict};
use crate::state::Usage;
use crate::view::{ActionView, World};

/// Which actions may run, and which must.
#[derive(Clone)]
pub struct Policy {
    pub builds: BuildPolicy,
    pub tests: TestPolicy,
    /// The actions that [match](crate::Info::matches) this run again, and their results are replaced.
    pub rerun: Option<String>,
}

/// What becomes of an action that is no test, and is not in the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BuildPolicy {
    Run,
    Fail,
    Skip,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TestPolicy {
    RunOnMiss,
    /// As `RunOnMiss`, but a shard with a [`crate::Selection`] always runs.
    Audit,
    RunAlways,
    RunNever,
}

impl Policy {
    pub fn without_tests(builds: BuildPolicy) -> Self {
        Self { builds, tests: TestPolicy::RunNever, rerun: None }
    }

    pub(super) fn replaces_result_of(&self, action: &Action) -> bool {
        self.rerun.as_ref().is_some_and(|part| action.info.matches(part))
    }

    /// Whether the action runs even if the cache has its result.
    pub(super) fn forces(&self, action: &Action) -> bool {
        (self.tests == TestPolicy::RunAlways && action.gives_verdicts())
            || self.audits(action)
            || self.replaces_result_of(action)
    }

    pub(super) fn audits(&self, action: &Action) -> bool {
        self.tests == TestPolicy::Audit && action.selection.is_some()
    }
}

pub(crate) struct CachedRunner<'a> {
    world: &'a Arc<World>,
    executor: &'a LocalOrRemote<'a>,
    cache: &'a ActionCache,
    policy: &'a Policy,
    origin: &'a (dyn Fn() -> Origin + Sync),
    recorder: Recorder,
}

impl Runner for CachedRunner<'_> {
    fn look_up(&self, job: &Job) -> Result<Lookup, Problem> {
        let action = &job.action;
        let tiers = if action.shareable { self.world.store.tiers().collect() } else { vec![Tier::Local] };
        let lookup = in_steady_view(self.world, job, |view| self.look_up_in(&tiers, action, view))?;
        match &lookup {
            Lookup::Hit(_) => tracing::debug!(action = %action.info, "lookup: hit"),
            Lookup::Needs { .. } => tracing::debug!(action = %action.info, "lookup: it lacks a dependency"),
            Lookup::Miss { recipe_key } => {
                tracing::debug!(action = %action.info, %recipe_key, "lookup: miss");
                if self.policy.builds == BuildPolicy::Skip
                    || (action.has_test_runner() && self.policy.tests == TestPolicy::RunNever)
                {
                    return Ok(Lookup::Skipped);
                }
            }
            Lookup::Skipped => {}
        }
        Ok(lookup)
    }

    fn run(&self, job: &Job, context: &RunContext<'_>) -> Result<RunOutcome, Problem> {
        let action = &job.action;
        let may_run = self.policy.builds == BuildPolicy::Run || action.has_test_runner();
        let mut failed_in_void_runs = Vec::new();
        let outcome = in_steady_view(self.world, job, |view| {
            // A twin in another variant, or another process, may have stored the result while this action waited.
            match self.look_up_in(&[Tier::Local], action, view)? {
                Lookup::Hit(success) => Ok(Some(RunOutcome::Succeeded(success))),
                Lookup::Needs { recipe_key, .. } | Lookup::Miss { recipe_key } if may_run => {
                    self.execute(action, view, recipe_key, context, &mut failed_in_void_runs).map(Some)
                }
                _ => Ok(None),
            }
        })?;
        outcome.ok_or_else(|| {
            Problem::new(Blame::Action, "it is not in the cache, and `--no-build` forbids running it")
                .hint("build the same commit with `--remote-upload` first, in this namespace or the trusted one")
        })
    }

    fn destination(&self, action: &Action) -> Destination {
        self.executor.destination(action)
    }

    fn usage(&self, action: &Action) -> Option<Usage> {
        Usage::load(&self.world.store, action)
    }

    fn remember_needs(&self, failed: &Failed, needs: Vec<ViewPath>) -> Result<(), Problem> {
        let Some(address) = &failed.address else { return Ok(()) };
        let result = Arc::new(ActionResult { needs, ..ActionResult::default() });
        self.cache.store(address, &result, self.world.store.index.batch())?;
        Ok(())
    }
}

impl<'a> CachedRunner<'a> {
    pub fn new(
        world: &'a Arc<World>,
        cache: &'a ActionCache,
        executor: &'a LocalOrRemote<'a>,
        policy: &'a Policy,
        origin: &'a (dyn Fn() -> Origin + Sync),
    ) -> Self {
        Self { world, executor, cache, policy, origin, recorder: Recorder::default() }
    }

    fn look_up_in(&self, tiers: &[Tier<'_>], action: &Action, view: &ActionView) -> Result<Lookup, Error> {
        let recipe_key = Recipe::of(action, view)?.key();
        let goes_to_a_farm = self.destination(action) == Destination::Farm;
        view.goes_to_a_farm.store(goes_to_a_farm, Ordering::Relaxed);
        if view.toolchain.root.is_none() && action.cacheable && action.shareable {
            self.world.note_host_toolchain();
        }
        if !action.cacheable || self.policy.forces(action) {
            self.world.forbid_replay();
            return Ok(Lookup::Miss { recipe_key });
        }
        let runs_remotely = action.resources.device.is_some() && goes_to_a_farm;
        let search = Search { cache: self.cache, action, view, tiers, runs_remotely };
        let mut hit = search.find(recipe_key)?;
        let is_for_this_machine = hit.is_some();
        // A machine that may not build takes what the build node has made, whatever processor that has.
        if hit.is_none() && self.policy.builds == BuildPolicy::Fail && !action.has_test_runner() {
            self.world.forbid_replay();
            hit = search.find_for_another_processor()?;
        }
        let Some(hit) = hit else { return Ok(Lookup::Miss { recipe_key }) };

        let footprint = self.cache.footprint_of(&hit)?;
        self.note_reads(action, view, &footprint);
        let regenerated = regenerated_reads(action, &footprint);
        let keepable = if is_for_this_machine { Keepable::of(action, view, &footprint, hit.entry) } else { None };
        let result = hit.result;
        if !result.needs.is_empty() {
            return Ok(Lookup::Needs { recipe_key, paths: result.needs.clone() });
        }
        let output = match result.output {
            Some(output) if action.show == Show::Always => self.world.store.read_blob(&output)?,
            _ => Vec::new(),
        };
        let metadata = ActionMetadata { record: result.record, seconds_saved: result.seconds, ..action.metadata() };
        Ok(Lookup::Hit(Success {
            result,
            seconds: None,
            output: output.into(),
            regenerated,
            footprint,
            test_outputs: None,
            memory: MemoryUse::default(),
            metadata: Box::new(metadata),
            keepable,
        }))
    }

    /// A run is void if a file changes under it, and the caller then calls this again. `failed_in_void_runs` carries the
    /// failed cases from one call to the next, so that a pass does not hide them.
    fn execute(
        &self,
        action: &Action,
        view: &Arc<ActionView>,
        recipe_key: Key,
        context: &RunContext<'_>,
        failed_in_void_runs: &mut Vec<Case>,
    ) -> Result<RunOutcome, Error> {
        let mut execution = match execute_adjusted(self.executor, action, view, context) {
            Err(Error::RunLocallyInstead(why)) => return Ok(RunOutcome::RunLocally(why)),
            Err(error @ Error::FarmFailed { .. }) => return Ok(RunOutcome::CannotRun(error.into())),
            executed => executed?,
        };
        secrets::mask_execution(&mut execution, action, view)?;
        if execution.failure_reason.is_some() {
            failed_in_void_runs.extend(execution.cases.iter().filter(|case| case.verdict == Verdict::Failed).cloned());
        } else {
            for failed in failed_in_void_runs.iter() {
                // The edit may have mended the test, which only a run that nothing disturbs can show.
                execution.is_uncacheable = true;
                failed.clone().mark_flaky_in(&mut execution.cases);
            }
        }
        let address = ResultAddress::of(action, view, recipe_key, execution.device.as_deref(), &execution.footprint)?;
        view.check_opened_files()?;
        self.note_reads(action, view, &address.footprint);
        let regenerated = regenerated_reads(action, &address.footprint);

        let Self { cache, policy, origin, recorder, .. } = self;
        let finished = FinishedRun { action, view, context, cache, policy, recorder, origin, recipe_key, address };
        finished.conclude(execution, regenerated)
    }

    /// See [`Executor::note_reads`].
    fn note_reads(&self, action: &Action, view: &ActionView, footprint: &[Arc<Chunk>]) {
        if !action.project_paths.is_empty() && self.executor.remote.is_some() {
            self.executor.note_reads(action, view, &Vec::from_iter(files_read(footprint).cloned()));
        }
    }
}

fn files_read(footprint: &[Arc<Chunk>]) -> impl Iterator<Item = &ViewPath> {
    let questions = footprint.iter().flat_map(|chunk| &chunk.questions);
    questions.filter(|question| question.ask == Ask::Content).map(|question| &question.path)
}

/// Those of [`Action::regenerated`] that the action has read.
fn regenerated_reads(action: &Action, footprint: &[Arc<Chunk>]) -> Vec<ViewPath> {
    if action.regenerated.is_empty() {
        return Vec::new();
    }
    files_read(footprint).filter(|path| action.regenerated.contains(*path)).cloned().collect()
}
