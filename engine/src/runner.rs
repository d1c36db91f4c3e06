//! Gets one action's result: from the cache if it is there, else from the sandbox or the farm.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bstr::BString;
use fixedbitset::FixedBitSet;
use forge_cache::{Key, Reach, Table, Tree};
use forge_sandbox::{Choice, Error, Sandbox, ViewPath};
use serde::{Deserialize, Serialize};

use crate::results::{Details, Evidence, Outcome};
use crate::{
    Action, ActionView, Blame, Case, Chosen, Dispatcher, Event, Lease, Memory, Origin, Problem, Results, Trace, World,
};

/// How often an action is tried while its sources keep changing under it.
const MOST_ATTEMPTS: usize = 4;

pub struct Job {
    pub(crate) action: Arc<Action>,
    pub(crate) visible: Arc<FixedBitSet>,
}

pub enum Lookup {
    Hit(Success),
    /// An earlier run in the same view failed for want of these outputs.
    Needs {
        recipe: Key,
        paths: Vec<ViewPath>,
    },
    Miss {
        recipe: Key,
    },
    /// A miss that is neither run nor reported.
    Skipped,
}

pub struct Success {
    pub(crate) outcome: Arc<Outcome>,
    /// `None` for a hit.
    pub(crate) seconds: Option<f64>,
    pub(crate) shown: BString,
    /// Those of [`Action::regenerated`] that it read.
    pub(crate) regenerated: Vec<ViewPath>,
    /// See [`crate::Finished::exhibits`].
    pub(crate) exhibits: Option<Tree>,
    pub(crate) memory: Memory,
    pub(crate) trace: Box<Trace>,
}

pub struct Failed {
    pub(crate) problem: Problem,
    pub(crate) seconds: f64,
    pub(crate) output: BString,
    pub(crate) cases: Vec<Case>,
    /// The paths under `/forge` that it looked for in vain.
    pub(crate) absent: Vec<ViewPath>,
    pub(crate) evidence: Option<Evidence>,
    pub(crate) exhibits: Option<Tree>,
    pub(crate) filter: Option<String>,
    pub(crate) trace: Trace,
    pub(crate) memory: Memory,
}

pub enum Attempt {
    Succeeded(Success),
    Failed(Box<Failed>),
    /// Its device is sick, in this way, so the run says nothing about the action.
    Void(String),
    /// It met a shortage that others may have caused, and is to run again alone. The text is the end of a sentence about it.
    Crowded(String),
    /// Neither the farm nor this machine can give its result. The problem is the end of a sentence about its target.
    Unserved(Problem),
    /// It must run on this machine after all. The reason is the end of a sentence about its target.
    Returned(String),
}

pub enum Place {
    Farm,
    /// If there is a farm, with the reason.
    Here(Option<&'static str>),
}

/// What an action holds while it runs.
pub struct Grant {
    pub(crate) cores: usize,
    /// Whether nothing else runs, because it was killed before.
    pub(crate) is_alone: bool,
    /// Whether it goes to the farm, and so holds nothing of this machine.
    pub(crate) is_remote: bool,
    pub(crate) lease: Option<Box<dyn Lease>>,
}

/// The scheduler's side of a run.
pub struct Caller<'a> {
    /// What the action's events call it.
    pub(crate) id: usize,
    pub(crate) stop: &'a AtomicBool,
    pub(crate) events: &'a (dyn Fn(Event) + Sync),
}

/// What an action took when it last ran.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Usage {
    pub(crate) seconds: f64,
    pub(crate) memory: u64,
    /// The bytes of its layer.
    pub(crate) written: u64,
    /// The suite and the name of each case that failed.
    pub(crate) failed: Vec<(String, String)>,
    /// See [`forge_sandbox::Command::large_tools`].
    pub(crate) large_tools: Vec<ViewPath>,
}

/// All that the scheduler asks of the outside.
pub trait Runner: Sync {
    fn look_up(&self, job: &Job) -> Result<Lookup, Problem>;

    fn run(&self, job: &Job, grant: Grant, caller: &Caller<'_>) -> Result<Attempt, Problem>;

    fn usage(&self, action: &Action) -> Option<Usage>;

    fn place(&self, _: &Action) -> Place {
        Place::Here(None)
    }

    /// Makes the next lookup in the failed run's view answer [`Lookup::Needs`].
    fn remember_needs(&self, failed: &Failed, paths: Vec<ViewPath>) -> Result<(), Problem>;
}

/// What may run, and how.
#[derive(Clone)]
pub struct Policy {
    pub builds: Builds,
    pub tests: Tests,
    /// The actions that [match](crate::Info::matches) this run again, and their results are replaced.
    pub rerun: Option<String>,
    pub watches_memory: bool,
    pub sandbox: Choice,
    /// Whether actions go to the store's farm, if it has one.
    pub uses_farm: bool,
}

impl Policy {
    pub fn without_tests(builds: Builds, sandbox: Choice) -> Self {
        Self { builds, tests: Tests::RunNever, rerun: None, watches_memory: false, sandbox, uses_farm: false }
    }
}

/// What becomes of an action that is no test, and is not in the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Builds {
    Run,
    Fail,
    Skip,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tests {
    RunOnMiss,
    RunAlways,
    RunNever,
}

pub struct CachingRunner<'a> {
    pub world: &'a Arc<World>,
    pub results: &'a Results,
    pub sandbox: &'a dyn Sandbox,
    pub farm: Option<&'a Dispatcher<'a>>,
    pub policy: Policy,
    pub chosen: Option<&'a Chosen<'a>>,
    /// Of what runs here. It is asked for only when something has run.
    pub origin: &'a (dyn Fn() -> Origin + Sync),
}

impl Runner for CachingRunner<'_> {
    fn look_up(&self, job: &Job) -> Result<Lookup, Problem> {
        let (action, store) = (&job.action, &self.world.store);
        self.farm.iter().for_each(|farm| farm.note_project(action));
        let reaches = Vec::from_iter(store.reaches().take(if action.shareable { usize::MAX } else { 1 }));
        match self.in_steady_view(job, |view| self.look_up_in(action, view, &reaches))? {
            Lookup::Miss { .. } if action.judge.is_some() && self.policy.tests == Tests::RunNever => {
                Ok(Lookup::Skipped)
            }
            Lookup::Miss { .. } if self.policy.builds == Builds::Skip => Ok(Lookup::Skipped),
            // It needs a core, as a miss does.
            Lookup::Hit(success) if self.chosen.is_some_and(|it| it.wants_to_repeat(action)) => {
                Ok(Lookup::Miss { recipe: success.trace.identity })
            }
            lookup => Ok(lookup),
        }
    }

    fn run(&self, job: &Job, grant: Grant, caller: &Caller<'_>) -> Result<Attempt, Problem> {
        let sickness = |after_trouble| grant.lease.as_ref().and_then(|lease| lease.check_health(after_trouble).err());
        if let Some(sickness) = sickness(false) {
            return Ok(Attempt::Void(sickness));
        }
        // A twin in another variant, or another process, may have stored the result while this action waited.
        let attempt =
            self.in_steady_view(job, |view| match self.look_up_in(&job.action, view, &[Reach::Local])? {
                _ if self.chosen.is_some_and(|it| it.wants_a_shell(&job.action)) => {
                    self.open_shell(&job.action, view, &grant, caller)
                }
                Lookup::Hit(success) => self.repeat_if_chosen(&job.action, view, success, &grant, caller).map(Some),
                Lookup::Needs { recipe, .. } | Lookup::Miss { recipe }
                    if self.policy.builds == Builds::Run || job.action.judge.is_some() =>
                {
                    match self.execute(&job.action, view, recipe, &grant, caller)? {
                        Attempt::Succeeded(success) => {
                            self.repeat_if_chosen(&job.action, view, success, &grant, caller).map(Some)
                        }
                        other => Ok(Some(other)),
                    }
                }
                _ => Ok(None),
            })?;
        let attempt = attempt.ok_or_else(|| {
            Problem::new(Blame::Action, "it is not in the cache, and `--no-build` forbids running it")
                .hint("build the same commit with `--remote-upload` first, in this namespace or the trusted one")
        })?;
        // A dying card gives wrong numbers as often as it gives a crash or a hang.
        if let Attempt::Failed(failed) = &attempt
            && let Some(sickness) = sickness(true)
        {
            return Ok(Attempt::Void(format!("{}, and {sickness}", failed.problem)));
        }
        Ok(attempt)
    }

    fn usage(&self, action: &Action) -> Option<Usage> {
        // Only the order of work depends on this, and a broken index is reported by the next lookup.
        self.world.store.index.get(Table::Usage, &usage_key(action)).ok().flatten()
    }

    fn place(&self, action: &Action) -> Place {
        match Dispatcher::obstacle(action) {
            _ if self.farm.is_none() || self.chosen.is_some_and(|it| it.wants_a_shell(action)) => Place::Here(None),
            None => Place::Farm,
            obstacle => Place::Here(obstacle),
        }
    }

    fn remember_needs(&self, failed: &Failed, needs: Vec<ViewPath>) -> Result<(), Problem> {
        let Some(evidence) = &failed.evidence else { return Ok(()) };
        let outcome = Outcome { details: Details { needs, ..Details::default() }, ..Outcome::default() };
        Ok(self.results.store(evidence, &Arc::new(outcome), self.world.store.index.batch())?)
    }
}

impl CachingRunner<'_> {
    /// Does `work` again, on a new disk, for as long as a file changes under it.
    fn in_steady_view<T>(&self, job: &Job, work: impl Fn(&Arc<ActionView>) -> Result<T, Error>) -> Result<T, Problem> {
        let Job { action, visible } = job;
        let mut attempts = 0;
        loop {
            attempts += 1;
            let view = ActionView::new(self.world, visible.clone(), action.sources.clone(), action.network);
            match work(&Arc::new(view.in_toolchain(&action.toolchain))) {
                Err(Error::Cache(forge_cache::Error::Changed(path))) if attempts == MOST_ATTEMPTS => {
                    return Err(Problem::new(Blame::Action, format!("{} keeps changing", path.display()))
                        .hint("stop what writes to it, or list it under `exclude` in forge.toml"));
                }
                Err(Error::Cache(forge_cache::Error::Changed(_))) => self.world.look_again(),
                outcome => return Ok(outcome?),
            }
        }
    }
}

pub(crate) fn usage_key(action: &Action) -> Key {
    Key::of(&(&action.info, action.outputs.first()))
}
