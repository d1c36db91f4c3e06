//! One build, from the patterns of a command line to `forge-out`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use forge_cache::{Key, Signature, Store};
use forge_engine::{
    Blame, Event, Expansion, Limits, LocalRunner, OutputFolder, Problem, Program, Replay, Results, Snapshot, World,
    schedule,
};
use forge_rules::{FetchOptions, Pattern, Plan, Request};
use forge_sandbox::FuseSandbox;
use serde::Serialize;

use crate::arguments::{Common, Options};
use crate::interrupt::INTERRUPTED;
use crate::report::Report;
use crate::settings::Settings;

/// How often a build starts again because the cache lost something or a file changed under it.
const MOST_RESTARTS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Goal {
    Build,
    Test,
    Run,
}

pub struct Session<'a> {
    pub goal: Goal,
    pub patterns: &'a [String],
    pub options: &'a Options,
    pub settings: &'a Settings,
}

/// After a restart the cache is not trusted to hold what its entries name.
pub fn open_store(settings: &Settings, common: &Common, is_restart: bool) -> Result<Arc<Store>, Problem> {
    let store = Store::open(settings.cache_directory(common.cache_dir.as_deref())?);
    let mut store = store.map_err(|error| Problem::from(error).hint("choose another folder with `--cache-dir`"))?;
    store.suspect = is_restart;
    Ok(Arc::new(store))
}

pub fn request(settings: &Settings, common: &Common, patterns: &[String]) -> Result<Request, Problem> {
    let (mirrors, credentials) = (settings.mirrors.clone(), settings.credentials.clone());
    Ok(Request {
        patterns: patterns.iter().map(|pattern| Pattern::parse(pattern, &settings.folder)).collect::<Result<_, _>>()?,
        parameters: common.parameters.iter().cloned().collect(),
        fetch: FetchOptions { mirrors, credentials, offline: common.offline, locked: common.locked },
        gpu: settings.gpu.clone(),
    })
}

/// `attempt` is told whether it follows one that failed for a passing reason.
pub fn with_restarts<T>(
    report: &mut Report,
    attempt: impl Fn(&mut Report, bool) -> Result<T, Problem>,
) -> Result<T, Problem> {
    let mut restarts = 0;
    loop {
        match attempt(report, restarts > 0) {
            Err(problem) if problem.blame == Blame::Transient && restarts < MOST_RESTARTS => {
                report.take(Event::Note(format!("{problem}; starting again")));
                report.take(Event::Restarted);
                restarts += 1;
            }
            outcome => return outcome,
        }
    }
}

/// What `forge run` starts, with the folder of its toolchain if that is pinned.
pub type Launch = (Program, Option<PathBuf>);

impl Session<'_> {
    pub fn run(&self, report: &mut Report) -> Result<Option<Launch>, Problem> {
        with_restarts(report, |report, is_restart| {
            let store = open_store(self.settings, &self.options.common, is_restart)?;
            let Some(program) = self.attempt(&store, report)? else { return Ok(None) };
            let root = program.toolchain.root.map(|root| store.root_folder(root)).transpose()?;
            Ok(Some((program, root)))
        })
    }

    /// All that decides the build and is not a file.
    fn snapshot_key(&self) -> Result<Key, Problem> {
        let Settings { root, folder, excluded, .. } = self.settings;
        let parameters: BTreeMap<_, _> = self.options.common.parameters.iter().cloned().collect();
        let forge = Signature::of(&fs_err::metadata("/proc/self/exe")?);
        // Machines may share a home folder and differ in what no file shows, such as their processor.
        let boot = fs_err::read("/proc/sys/kernel/random/boot_id")?;
        Ok(Key::of(&(self.goal, self.patterns, root, folder, excluded, parameters, forge, boot)))
    }

    fn attempt(&self, store: &Arc<Store>, report: &mut Report) -> Result<Option<Program>, Problem> {
        let key = self.snapshot_key()?;
        let mut snapshot = Snapshot::load(store, &key).filter(|_| !store.suspect);
        if let Some(Replay { events, program }) = snapshot.as_mut().and_then(Snapshot::take_replay) {
            events.into_iter().for_each(|event| report.take(event));
            return Ok(program);
        }
        let world = World::new(store.clone(), self.settings.workspace(), snapshot.as_ref());
        let results = Results::new(store.clone(), snapshot.as_ref());
        drop(snapshot);
        let mut outputs = OutputFolder::create(&world)?;
        let mut plan = Plan::new(&world, &request(self.settings, &self.options.common, self.patterns)?)?;
        if self.goal == Goal::Run && plan.targets.len() != 1 {
            return Err(Problem::input("`forge run` needs exactly one target")
                .hint("name it, as in `forge run //tools:viewer`"));
        }

        self.execute(&mut plan, &world, &results, report)?;
        let program = self.publish(&mut plan, &world, &mut outputs, report)?;
        let replay = report.tally.events_of_a_rerun().map(|events| Replay { events, program: program.clone() });
        Snapshot::save(&key, &world, &results, &outputs, replay).map(|()| program)
    }

    fn execute(
        &self,
        plan: &mut Plan,
        world: &Arc<World>,
        results: &Results,
        report: &mut Report,
    ) -> Result<(), Problem> {
        let tests = if self.goal == Goal::Test { plan.tests.as_slice() } else { &[] };
        let roots: Vec<_> =
            plan.targets.iter().flat_map(|target| target.nodes()).chain(tests.iter().map(|test| test.node)).collect();
        let runner = LocalRunner { world, results, sandbox: &FuseSandbox };
        let limits = Limits::of_this_machine(self.options.jobs.or(self.settings.jobs), self.options.keep_going);
        let context = Expansion { graph: &mut plan.graph, world, events: &mut |event| report.take(event) };
        let scheduled = schedule(context, &roots, &runner, &limits, &INTERRUPTED);

        for test in tests.iter().filter(|test| !plan.graph.is_done(test.node)) {
            report.take(Event::TestUnfinished { target: test.label.clone() });
        }
        scheduled?;
        if self.goal == Goal::Test && tests.is_empty() {
            let problem = Problem::new(Blame::NoTests, format!("no test matches {}", self.patterns.join(" ")));
            report.take(Event::Problem(problem.hint("`forge build` builds targets that are not tests")));
        }
        // Whatever went wrong unreported, unfinished work must not end in success.
        if report.tally.blames.is_empty() && !roots.iter().all(|&root| plan.graph.is_done(root)) {
            return Err(Problem::new(Blame::Action, "the build stopped before it was complete"));
        }
        Ok(())
    }

    fn publish(
        &self,
        plan: &mut Plan,
        world: &Arc<World>,
        outputs: &mut OutputFolder,
        report: &mut Report,
    ) -> Result<Option<Program>, Problem> {
        let context = Expansion { graph: &mut plan.graph, world, events: &mut |event| report.take(event) };
        let (mut folders, mut program) = (Vec::new(), None);
        for target in &plan.targets {
            let is_built = target.nodes().all(|node| context.graph.is_done(node));
            let tree = is_built.then(|| target.outputs(&context)).transpose()?;
            folders.push((target.label.path().into(), tree.filter(|tree| tree.iter().next().is_some())));
            if is_built && self.goal == Goal::Run {
                program = Some(target.program(&context)?);
            }
        }
        outputs.publish(&folders).map(|()| program)
    }
}
