//! One build, from the patterns of a command line to `forge-out`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use bstr::BString;
use forge_cache::{Doubt, Key, Signature, Store, Tree};
use forge_engine::{
    Blame, Event, Expansion, Limits, LocalRunner, NodeId, OutputFolder, Policy, Problem, Program, Replay, Results,
    Snapshot, Tests, World, schedule,
};
use forge_rules::{FetchOptions, Pattern, Plan, Request};
use forge_sandbox::FuseSandbox;
use serde::Serialize;

use crate::arguments::{Common, Options};
use crate::caches::{Caches, pass_on_trouble};
use crate::interrupt::INTERRUPTED;
use crate::origin;
use crate::report::Report;
use crate::settings::Settings;

const HOST_WARNING: &str = "the `host` toolchain seldom hits on another machine, whose tools differ: \
    pin one with `debian_toolchain` or `oci_toolchain` to share results";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Goal {
    Build,
    Test,
    Run,
    /// Builds, and looks the tests up without running any.
    Export,
}

pub struct Session<'a> {
    pub goal: Goal,
    pub patterns: &'a [String],
    pub options: &'a Options,
    pub settings: &'a Settings,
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

/// Brings `roots` up to date on this machine.
pub fn run_locally(
    context: Expansion<'_>,
    roots: &[NodeId],
    results: &Results,
    policy: Policy,
    limits: &Limits,
) -> Result<(), Problem> {
    let world = context.world;
    let origin = LazyLock::new(|| origin::of_this_build(world.workspace.root.as_path()));
    let runner = LocalRunner { world, results, sandbox: &FuseSandbox, policy, origin: &|| origin.clone() };
    schedule(context, roots, &runner, limits, &INTERRUPTED)
}

/// What `forge run` starts, with the folder of its toolchain if that is pinned.
pub type Launch = (Program, Option<PathBuf>);

/// What each folder of `forge-out` should hold, and the program to run.
type Gathered = (Vec<(BString, Option<Tree>)>, Option<Program>);

impl Session<'_> {
    pub fn run(&self, report: &mut Report) -> Result<Option<Launch>, Problem> {
        self.caches()?.with_store(report, |store, report| {
            let Some(program) = self.attempt(store, report)? else { return Ok(None) };
            let root = program.toolchain.root.map(|root| store.root_folder(root)).transpose()?;
            store.hold_roots_for_good()?;
            Ok(Some((program, root)))
        })
    }

    pub fn caches(&self) -> Result<Caches<'_>, Problem> {
        Caches::new(self.settings, &self.options.common)
    }

    /// All that decides the build and is not a file.
    fn snapshot_key(&self, store: &Store) -> Result<Key, Problem> {
        let Settings { root, folder, excluded, .. } = self.settings;
        let parameters: BTreeMap<_, _> = self.options.common.parameters.iter().cloned().collect();
        let forge = Signature::of(&fs_err::metadata("/proc/self/exe")?);
        // Machines may share a home folder and differ in what no file shows, such as their processor.
        let boot = fs_err::read("/proc/sys/kernel/random/boot_id")?;
        let caches = (self.options.common.cache_namespace.clone().unwrap_or_default(), store.remote.is_some());
        Ok(Key::of(&(self.goal, self.patterns, root, folder, excluded, parameters, caches, forge, boot)))
    }

    pub fn attempt(&self, store: &Arc<Store>, report: &mut Report) -> Result<Option<Program>, Problem> {
        let key = self.snapshot_key(store)?;
        let mut snapshot = Snapshot::load(store, &key).filter(|_| store.doubt == Doubt::None);
        // These need to meet each result.
        let may_replay =
            !self.options.common.remote_upload && !self.options.no_cache_tests && self.goal != Goal::Export;
        if let Some(Replay { events, program }) =
            snapshot.as_mut().filter(|_| may_replay).and_then(Snapshot::take_replay)
        {
            store.repeat_uses(&key);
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
        if self.goal == Goal::Export {
            return Ok(None);
        }
        let (folders, program) = self.gather(&mut plan, &world, report)?;
        outputs.publish(&folders)?;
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
        let tests = if matches!(self.goal, Goal::Test | Goal::Export) { plan.tests.as_slice() } else { &[] };
        let mut roots = Vec::from_iter(plan.targets.iter().flat_map(|target| target.nodes()));
        let built = roots.len();
        roots.extend(tests.iter().map(|test| test.node));
        let Options { jobs, keep_going, no_build, no_cache_tests, .. } = *self.options;
        let when = match self.goal {
            Goal::Export => Tests::RunNever,
            _ if no_cache_tests => Tests::RunAlways,
            _ => Tests::RunOnMiss,
        };
        let limits = Limits::of_this_machine(&world.store, jobs.or(self.settings.jobs), keep_going);
        let mut may_warn = world.store.remote.is_some();
        let events = &mut |event| {
            if world.uses_host_toolchain() && std::mem::take(&mut may_warn) {
                report.take(Event::Warning(HOST_WARNING.into()));
            }
            pass_on_trouble(&world.store, report);
            report.take(event);
        };
        let context = Expansion { graph: &mut plan.graph, world, events };
        let scheduled = run_locally(context, &roots, results, Policy { builds: !no_build, tests: when }, &limits);

        let required = if self.goal == Goal::Export { &roots[..built] } else { &roots };
        for test in tests.iter().filter(|test| self.goal == Goal::Test && !plan.graph.is_done(test.node)) {
            report.take(Event::TestUnfinished { target: test.label.clone() });
        }
        scheduled?;
        if self.goal == Goal::Test && tests.is_empty() {
            let problem = Problem::new(Blame::NoTests, format!("no test matches {}", self.patterns.join(" ")));
            report.take(Event::Problem(problem.hint("`forge build` builds targets that are not tests")));
        }
        // Whatever went wrong unreported, unfinished work must not end in success.
        if report.tally.blames.is_empty() && !required.iter().all(|&root| plan.graph.is_done(root)) {
            return Err(Problem::new(Blame::Action, "the build stopped before it was complete"));
        }
        Ok(())
    }

    fn gather(&self, plan: &mut Plan, world: &Arc<World>, report: &mut Report) -> Result<Gathered, Problem> {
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
        Ok((folders, program))
    }
}
