//! One build, from the patterns of a command line to `forge-out`.

use std::collections::BTreeMap;
use std::sync::Arc;

use bstr::BString;
use forge_cache::{Key, Signature, Store};
use forge_engine::{
    Blame, Event, Expansion, Limits, LocalRunner, OutputFolder, Problem, Replay, Results, Snapshot, World, schedule,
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

pub fn open_store(settings: &Settings, common: &Common) -> Result<Arc<Store>, Problem> {
    let store = Store::open(settings.cache_directory(common.cache_dir.as_deref())?);
    store.map(Arc::new).map_err(|error| Problem::from(error).hint("choose another folder with `--cache-dir`"))
}

pub fn request(
    settings: &Settings,
    common: &Common,
    patterns: &[String],
    distrust_cache: bool,
) -> Result<Request, Problem> {
    let (pypi_mirror, offline, locked) = (settings.pypi_mirror.clone(), common.offline, common.locked);
    Ok(Request {
        patterns: patterns.iter().map(|pattern| Pattern::parse(pattern, &settings.folder)).collect::<Result<_, _>>()?,
        parameters: common.parameters.iter().cloned().collect(),
        fetch: FetchOptions { pypi_mirror, offline, locked, distrust_cache },
    })
}

impl Session<'_> {
    /// For [`Goal::Run`], gives the program as a path from the workspace root.
    pub fn run(&self, report: &mut Report) -> Result<Option<BString>, Problem> {
        let mut restarts = 0;
        loop {
            match self.attempt(report, restarts > 0) {
                Err(problem) if problem.blame == Blame::Transient && restarts < MOST_RESTARTS => {
                    report.take(Event::Note(format!("{problem}; starting again")));
                    report.take(Event::Restarted);
                    restarts += 1;
                }
                outcome => return outcome,
            }
        }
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

    fn attempt(&self, report: &mut Report, is_restart: bool) -> Result<Option<BString>, Problem> {
        let (store, key) = (open_store(self.settings, &self.options.common)?, self.snapshot_key()?);
        let mut snapshot = Snapshot::load(&store, &key).filter(|_| !is_restart);
        if let Some(Replay { events, program }) = snapshot.as_mut().and_then(Snapshot::take_replay) {
            events.into_iter().for_each(|event| report.take(event));
            return Ok(program);
        }
        let world = World::new(store.clone(), self.settings.workspace(), snapshot.as_ref());
        let results = if is_restart { Results::distrusting(store) } else { Results::new(store, snapshot.as_ref()) };
        drop(snapshot);
        let mut outputs = OutputFolder::create(&world)?;
        let mut plan = Plan::new(&world, &request(self.settings, &self.options.common, self.patterns, is_restart)?)?;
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
    ) -> Result<Option<BString>, Problem> {
        let context = Expansion { graph: &mut plan.graph, world, events: &mut |event| report.take(event) };
        let (mut folders, mut program) = (Vec::new(), None);
        for target in &plan.targets {
            let is_built = target.nodes().all(|node| context.graph.is_done(node));
            let tree = is_built.then(|| target.outputs(&context)).transpose()?;
            folders.push((target.label.path().into(), tree.filter(|tree| tree.iter().next().is_some())));
            if is_built && self.goal == Goal::Run {
                let folder = format!("{}/{}/", forge_engine::OUTPUT_FOLDER, target.label.path());
                program = Some([folder.as_bytes(), &target.program(&context)?].concat().into());
            }
        }
        outputs.publish(&folders).map(|()| program)
    }
}
