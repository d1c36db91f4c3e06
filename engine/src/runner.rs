//! Gets one action's result: from the cache if it is there, else from the sandbox.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use bstr::BString;
use fixedbitset::FixedBitSet;
use forge_cache::{FIXED_TIME, Key, Reach, References, Table};
use forge_sandbox::{Command, Error, Exit, Run, Sandbox, View, ViewPath};
use serde::{Deserialize, Serialize};

use crate::keys::{Chunk, devices_of, is_random_draft, on_device, result_key};
use crate::lookup::regenerated_reads;
use crate::results::{Details, Evidence, Outcome};
use crate::{
    Action, ActionView, Blame, Case, Judgement, Lease, Origin, Problem, Results, Show, Toolchain, World, hints,
};

/// How often an action is tried while its sources keep changing under it.
const MOST_ATTEMPTS: usize = 4;

pub(crate) const FIXED_ENVIRONMENT: [(&str, &str); 9] = [
    ("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
    ("HOME", "/tmp/home"),
    ("TMPDIR", "/tmp"),
    ("USER", "forge"),
    ("LANG", "C.UTF-8"),
    ("TZ", "UTC"),
    // CMake skips a file whose time has not changed, and here no time ever does.
    ("CMAKE_INSTALL_ALWAYS", "1"),
    ("PYTHONDONTWRITEBYTECODE", "1"),
    ("PYTHONHASHSEED", "0"),
];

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
}

pub struct Failed {
    pub(crate) problem: Problem,
    pub(crate) seconds: f64,
    pub(crate) output: BString,
    pub(crate) cases: Vec<Case>,
    /// The paths under `/forge` that it looked for in vain.
    pub(crate) absent: Vec<ViewPath>,
    pub(crate) evidence: Option<Evidence>,
}

pub enum Attempt {
    Succeeded(Success),
    Failed(Box<Failed>),
    /// Its device is sick, in this way, so the run says nothing about the action.
    Void(String),
}

/// What an action holds while it runs.
pub struct Grant {
    pub(crate) cores: usize,
    pub(crate) lease: Option<Box<dyn Lease>>,
}

/// What an action took when it last ran.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Usage {
    pub(crate) seconds: f64,
    pub(crate) memory: u64,
}

/// All that the scheduler asks of the outside.
pub trait Runner: Sync {
    fn look_up(&self, job: &Job) -> Result<Lookup, Problem>;

    fn run(&self, job: &Job, grant: Grant, stop: &AtomicBool) -> Result<Attempt, Problem>;

    fn usage(&self, action: &Action) -> Option<Usage>;

    /// Makes the next lookup in the failed run's view answer [`Lookup::Needs`].
    fn remember_needs(&self, failed: &Failed, paths: Vec<ViewPath>) -> Result<(), Problem>;
}

/// What may run.
#[derive(Clone, Copy)]
pub struct Policy {
    /// Whether an action that is no test may.
    pub builds: bool,
    pub tests: Tests,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tests {
    RunOnMiss,
    RunAlways,
    RunNever,
}

pub struct LocalRunner<'a> {
    pub world: &'a Arc<World>,
    pub results: &'a Results,
    pub sandbox: &'a dyn Sandbox,
    pub policy: Policy,
    /// Of what runs here. It is asked for only when something has run.
    pub origin: &'a (dyn Fn() -> Origin + Sync),
}

impl Runner for LocalRunner<'_> {
    fn look_up(&self, job: &Job) -> Result<Lookup, Problem> {
        let (action, store) = (&job.action, &self.world.store);
        let reaches = Vec::from_iter(store.reaches().take(if action.shareable { usize::MAX } else { 1 }));
        match self.in_steady_view(job, |view| self.look_up_in(action, view, &reaches))? {
            Lookup::Miss { .. } if action.judge.is_some() && self.policy.tests == Tests::RunNever => {
                Ok(Lookup::Skipped)
            }
            lookup => Ok(lookup),
        }
    }

    fn run(&self, job: &Job, grant: Grant, stop: &AtomicBool) -> Result<Attempt, Problem> {
        let sickness = |after_trouble| grant.lease.as_ref().and_then(|lease| lease.check_health(after_trouble).err());
        if let Some(sickness) = sickness(false) {
            return Ok(Attempt::Void(sickness));
        }
        // A twin in another variant, or another process, may have stored the result while this action waited.
        let attempt =
            self.in_steady_view(job, |view| match self.look_up_in(&job.action, view, &[Reach::Local])? {
                Lookup::Hit(success) => Ok(Some(Attempt::Succeeded(success))),
                Lookup::Needs { recipe, .. } | Lookup::Miss { recipe }
                    if self.policy.builds || job.action.judge.is_some() =>
                {
                    self.execute(&job.action, view, recipe, &grant, stop).map(Some)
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

    fn remember_needs(&self, failed: &Failed, needs: Vec<ViewPath>) -> Result<(), Problem> {
        let Some(evidence) = &failed.evidence else { return Ok(()) };
        let outcome = Outcome { details: Details { needs, ..Details::default() }, ..Outcome::default() };
        Ok(self.results.store(evidence, &Arc::new(outcome), self.world.store.index.batch())?)
    }
}

impl LocalRunner<'_> {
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

    /// Also gives the seconds that it took.
    fn run_command(
        &self,
        action: &Action,
        command: &Command,
        view: &Arc<ActionView>,
        stop: &AtomicBool,
    ) -> Result<(Run, f64), Error> {
        loop {
            view.start_counting_fetches(&action.inputs);
            let started = Instant::now();
            let run = self.sandbox.run(command, view.clone(), &self.world.store, stop)?;
            // Waiting for the remote cache must not fail it. What has come so far is here for the next run.
            if !matches!(run.exit, Exit::TimedOut(_)) || !view.has_fetched() {
                return Ok((run, started.elapsed().as_secs_f64()));
            }
        }
    }

    fn execute(
        &self,
        action: &Action,
        view: &Arc<ActionView>,
        recipe: Key,
        grant: &Grant,
        stop: &AtomicBool,
    ) -> Result<Attempt, Error> {
        let (store, mut command) = (&self.world.store, command(action, &view.toolchain, grant.cores));
        view.toolchain.equip(&mut command, action.changes_root, store)?;
        grant.lease.iter().for_each(|lease| lease.equip(&mut command));
        let mut references = if action.shareable { References::default() } else { References::local() };
        let card = grant.lease.as_ref().map(|lease| lease.identity());
        card.iter().for_each(|card| references.list(devices_of(&recipe), card));
        let recipe = card.as_ref().map_or(recipe, |card| on_device(&recipe, card));
        let (mut run, seconds) = self.run_command(action, &command, view, stop)?;
        run.footprint
            .retain(|it| !is_random_draft(&it.path, &action.outputs) || !matches!(view.look_up(&it.path), Ok(None)));
        let footprint = Chunk::split(&run.footprint, store.function);
        let evidence = Evidence { recipe, key: result_key(&recipe, &footprint, view)?, footprint, references };
        view.check_opened_files()?;

        let Judgement { cases, complaint } = match &action.judge {
            Some(judge) => judge.judge(&run, store)?,
            None => Judgement { cases: Vec::new(), complaint: complaint(action, &run) },
        };
        if let Some(complaint) = complaint {
            let blame = if action.judge.is_some() { Blame::Test } else { Blame::Action };
            let mut problem = Problem::new(blame, format!("{} {complaint}", action.info));
            let asked = run.footprint.iter().map(|question| &question.path).filter(|path| path.under_forge().is_some());
            let absent: Vec<_> = asked.filter(|path| matches!(view.look_up(path), Ok(None))).cloned().collect();
            problem.hints = hints::for_failure(action, self.world, &absent, &run);
            if self.must_run_again(action) {
                self.results.revoke(&recipe, view)?;
            }
            let evidence = action.cacheable.then_some(evidence);
            return Ok(Attempt::Failed(Box::new(Failed {
                problem,
                seconds,
                output: run.output.into(),
                cases,
                absent,
                evidence,
            })));
        }

        let output = (!run.output.is_empty()).then(|| store.add_bytes(&run.output)).transpose()?;
        // The time includes the sandbox's own, but a run that beat its timeout must count as having done so.
        let counted = seconds.min(action.timeout.unwrap_or(Duration::MAX).as_secs_f64());
        let origin = Origin { card, ..(self.origin)() };
        let details = Details { output, cases, seconds: counted, needs: Vec::new(), origin };
        let outcome = Arc::new(Outcome { layer: run.layer, details });
        let mut batch = store.index.batch();
        batch.put(Table::Usage, usage_key(action), &Usage { seconds, memory: run.peak_memory });
        if action.cacheable {
            self.results.store(&evidence, &outcome, batch)?;
        } else {
            store.index.write(batch)?;
        }
        let shown = if action.show == Show::Never { BString::default() } else { run.output.into() };
        Ok(Attempt::Succeeded(Success {
            outcome,
            seconds: Some(seconds),
            shown,
            regenerated: regenerated_reads(action, &evidence.footprint),
        }))
    }
}

fn usage_key(action: &Action) -> Key {
    Key::of(&(&action.info, action.outputs.first()))
}

fn complaint(action: &Action, run: &Run) -> Option<String> {
    if run.exit != Exit::SUCCESS {
        return Some(run.exit.to_string());
    }
    let mut required = action.outputs.iter().filter(|_| action.outputs_required);
    required.find(|output| run.layer.get(output).is_none()).map(|output| format!("did not create its output {output}"))
}

fn command(action: &Action, toolchain: &Toolchain, cores: usize) -> Command {
    let fixed = FIXED_ENVIRONMENT.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
    let computed = [("SOURCE_DATE_EPOCH", FIXED_TIME.to_string()), ("FORGE_JOBS", cores.to_string())];
    let environment = fixed.chain(computed.map(|(name, value)| (name.to_owned(), value))).chain(
        toolchain.environment.iter().chain(&*action.environment).map(|(name, value)| (name.clone(), value.clone())),
    );
    Command {
        arguments: action.arguments.clone(),
        environment: environment.collect(),
        working_folder: action.working_folder.clone(),
        folders: action
            .outputs
            .iter()
            .filter_map(ViewPath::parent)
            .chain(action.folders.clone())
            .chain([ViewPath::build()])
            .collect(),
        files: action.files.clone(),
        discard: action.discard.clone(),
        exact_sizes: action.exact_sizes,
        network: action.network,
        timeout: action.timeout,
        root: None,
        furnishings: Vec::new(),
        sees_drivers: false,
    }
}
