//! One build, from the patterns of a command line to `forge-out`.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use bstr::BString;
use forge_cache::{Doubt, Key, Signature, Store, Tree};
use forge_engine::{
    Blame, Builds, CachingRunner, Chosen, Dispatcher, Event, Expansion, Graph, Info, Limits, NodeId, OUTPUT_FOLDER,
    OutputFolder, Policy, Problem, Program, Replay, Results, Snapshot, Tests, World, schedule,
};
use forge_rules::{Coverage, Plan, Request};
use forge_sandbox::Sandbox;
use serde::Serialize;

use crate::arguments::Options;
use crate::caches::{Caches, pass_on_trouble};
use crate::exhibits::Exhibits;
use crate::history::{Build, History};
use crate::interrupt::INTERRUPTED;
use crate::origin;
use crate::report::Report;
use crate::request::{request, test_options};
use crate::secrets;
use crate::settings::Settings;
use crate::tested::Tested;
use crate::{affected, objects};

const HOST_WARNING: &str = "the `host` toolchain seldom hits on another machine, whose tools differ: \
    pin one with `debian_toolchain` or `oci_toolchain` to share results";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Goal {
    Build,
    Test,
    Coverage,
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

pub fn bring_up_to_date(
    context: Expansion<'_>,
    roots: &[NodeId],
    results: &Results,
    policy: Policy,
    chosen: Option<&Chosen<'_>>,
    limits: &Limits,
) -> Result<(), Problem> {
    bring_up_to_date_in(&*policy.sandbox.sandbox(), context, roots, results, policy, chosen, limits)
}

fn bring_up_to_date_in(
    sandbox: &dyn Sandbox,
    context: Expansion<'_>,
    roots: &[NodeId],
    results: &Results,
    policy: Policy,
    chosen: Option<&Chosen<'_>>,
    limits: &Limits,
) -> Result<(), Problem> {
    let world = context.world;
    let origin = LazyLock::new(|| origin::of_this_build(world.workspace.root.as_path()));
    let dispatcher = policy.uses_farm.then(|| Dispatcher::of(world)).flatten();
    let runner = CachingRunner {
        world,
        results,
        sandbox,
        farm: dispatcher.as_ref(),
        policy: policy.clone(),
        chosen,
        origin: &|| origin.clone(),
    };
    std::thread::scope(|scope| {
        if policy.builds == Builds::Run {
            scope.spawn(|| {
                sandbox.get_ready(&world.store);
                LazyLock::force(&origin);
            });
        }
        schedule(context, roots, &runner, limits, &INTERRUPTED)
    })
}

fn joined<T>(thread: std::thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// What a build gives beside its events and `forge-out`.
#[derive(Default)]
pub struct Product {
    pub program: Option<Program>,
    /// The folder of the program's toolchain, if that is pinned.
    pub root: Option<PathBuf>,
    pub coverage: Coverage,
}

/// What each folder of `forge-out` should hold.
type Folders = Vec<(BString, Option<Tree>)>;

impl Session<'_> {
    pub fn run(&self, report: &mut Report) -> Result<Product, Problem> {
        let Settings { root, outputs, .. } = self.settings;
        if *outputs != root.join(OUTPUT_FOLDER) {
            report.take(Event::Note(format!("the checkout cannot be written, so the outputs are in {outputs}")));
        }
        self.caches()?.with_store(report, |store, report| {
            let mut product = self.attempt(store, report)?;
            if let Some(root) = product.program.as_ref().and_then(|program| program.toolchain.root) {
                product.root = Some(store.root_folder(root)?);
                store.hold_roots_for_good()?;
            }
            Ok(product)
        })
    }

    pub fn caches(&self) -> Result<Caches<'_>, Problem> {
        Caches::new(self.settings, &self.options.common)
    }

    pub fn request(&self) -> Result<Request, Problem> {
        Ok(Request {
            tags: self.options.tags.clone().unwrap_or_default(),
            tests: test_options(&self.options.tests, self.settings, self.goal == Goal::Coverage),
            ..request(self.settings, &self.options.common, self.patterns)?
        })
    }

    fn runs_tests(&self) -> bool {
        matches!(self.goal, Goal::Test | Goal::Coverage | Goal::Run)
    }

    pub fn policy(&self) -> Policy {
        let flags = &self.options.tests;
        let tests = match self.goal {
            Goal::Export => Tests::RunNever,
            _ if flags.no_cache_tests || flags.runs_per_test.get() > 1 => Tests::RunAlways,
            _ => Tests::RunOnMiss,
        };
        let builds = if self.options.no_build { Builds::Fail } else { Builds::Run };
        Policy {
            builds,
            tests,
            rerun: self.options.rerun.clone(),
            watches_memory: self.options.reports.memory_svg.is_some(),
            sandbox: self.settings.sandbox_choice(),
            uses_farm: true,
        }
    }

    /// Whether it is about less, or more, than the build that a snapshot stands for.
    fn is_partial(&self) -> bool {
        let Options { affected_since, files, check_determinism, .. } = self.options;
        affected_since.is_some() || !files.is_empty() || check_determinism.is_some()
    }

    pub fn limits(&self, store: &Store) -> Limits {
        Limits::of_this_machine(store, self.options.jobs.or(self.settings.jobs), self.options.keep_going)
    }

    /// Brings some nodes up to date, with no snapshot, no tests and no history. Says whether all are.
    pub fn reach(
        &self,
        graph: &mut Graph,
        world: &Arc<World>,
        roots: &[NodeId],
        report: &mut Report,
    ) -> Result<bool, Problem> {
        let context = Expansion { graph, world, events: &mut |event| report.take(event) };
        bring_up_to_date(
            context,
            roots,
            &Results::new(world.store.clone(), None),
            self.policy(),
            None,
            &self.limits(&world.store),
        )?;
        Ok(roots.iter().all(|root| graph.is_done(*root)))
    }

    /// All that decides the build and is not a file.
    fn snapshot_key(&self, request: &Request, store: &Store) -> Result<Key, Problem> {
        let Settings { root, folder, outputs, excluded, .. } = self.settings;
        let Request { parameters, tags, tests, .. } = request;
        let forge = Signature::of(&fs_err::metadata("/proc/self/exe")?);
        // Machines may share a home folder and differ in what no file shows, such as their processor.
        let boot = fs_err::read("/proc/sys/kernel/random/boot_id")?;
        let caches = (self.options.common.cache_namespace.clone().unwrap_or_default(), store.may_lack_blobs());
        Ok(Key::of(&(
            self.goal,
            self.patterns,
            (root, folder, outputs),
            excluded,
            parameters,
            tags,
            tests,
            caches,
            forge,
            boot,
        )))
    }

    pub fn attempt(&self, store: &Arc<Store>, report: &mut Report) -> Result<Product, Problem> {
        let request = self.request()?;
        let key = self.snapshot_key(&request, store)?;
        let mut snapshot = Snapshot::load(store, &key).filter(|_| store.doubt == Doubt::None);
        // The others need to meet each result.
        let may_replay = !self.options.common.remote_upload
            && self.policy().tests == Tests::RunOnMiss
            && !self.is_partial()
            && self.options.rerun.is_none()
            && self.options.tests.partition.is_none()
            && self.goal != Goal::Coverage;
        if let Some(Replay { events, program }) =
            snapshot.as_mut().filter(|_| may_replay).and_then(Snapshot::take_replay)
        {
            store.repeat_uses(&key);
            events.into_iter().for_each(|event| report.take(event));
            return Ok(Product { program, ..Product::default() });
        }
        let world = World::new(store.clone(), self.settings.workspace(), snapshot.as_ref());
        let mut outputs = OutputFolder::create(&world)?;
        let (plan, results) = std::thread::scope(|scope| {
            let results = scope.spawn(move || Results::new(store.clone(), snapshot.as_ref()));
            (Plan::new(&world, &request), joined(results))
        });
        let mut plan = plan?;
        if let Some(since) = self.options.affected_since.as_deref().filter(|_| self.goal != Goal::Run) {
            let affected = affected::since(since, self, store)?;
            if plan.tests.is_empty() && matches!(self.goal, Goal::Test | Goal::Coverage) {
                return Err(self.no_test_matches());
            }
            plan.targets.retain(|target| affected.contains(&target.label.to_string()));
            plan.tests.retain(|test| affected.contains(&test.label));
            if plan.targets.is_empty() {
                report.take(Event::Note(format!("nothing is affected since {since}")));
            }
        }
        if !self.options.files.is_empty() {
            return objects::compile_alone(self, &mut plan, &world, &mut outputs, report).map(|()| Product::default());
        }
        if self.goal == Goal::Run {
            self.prepare_to_run(&mut plan)?;
        }

        let (mut build, settings, sandbox) = (Build::begin(), self.settings, self.policy().sandbox.sandbox());
        let executed = self.execute(&mut plan, &world, (&results, &*sandbox), &mut outputs, &mut build, report);
        if self.options.tests.partition.is_some() {
            report.tested = Some(Tested::of(&world, &request.parameters));
        }
        let build = build.end(report);
        let product = std::thread::scope(|scope| {
            // The kernel takes some milliseconds over a helper's namespaces.
            scope.spawn(move || drop(sandbox));
            let history = scope.spawn(|| History::add(build, store, settings));
            executed?;
            let (folders, product) = self.gather(&mut plan, &world, report)?;
            if self.goal != Goal::Export {
                outputs.publish(&folders)?;
                for warning in outputs.warnings.drain(..) {
                    world.forbid_replay();
                    report.take(Event::Warning(warning));
                }
                let events = report.tally.events_of_a_rerun().filter(|_| !self.is_partial());
                let replay = events.map(|events| Replay { events, program: product.program.clone() });
                Snapshot::save(&key, &world, &results, &outputs, replay, &request.tests.secrets)?;
            }
            joined(history).map(|()| product)
        })?;
        // Freeing a large graph takes as long as a small compile, and the process is about to end.
        std::mem::forget((plan, results, world));
        Ok(product)
    }

    /// The only tests that it leaves in the plan are those that a `command` waits for.
    fn prepare_to_run(&self, plan: &mut Plan) -> Result<(), Problem> {
        let [target] = &plan.targets[..] else {
            return Err(Problem::input("`forge run` needs exactly one target")
                .hint("name it, as in `forge run //tools:viewer`"));
        };
        secrets::of_command(target.secrets())?;
        plan.tests = target.gates();
        let flags = &self.options.tests;
        if !plan.tests.is_empty()
            && (flags.test_filter.is_some() || flags.partition.is_some() || flags.run_under.is_some())
        {
            return Err(Problem::input(format!("{} waits for whole tests", target.label))
                .hint("leave out `--test-filter`, `--partition` and `--run-under`"));
        }
        Ok(())
    }

    fn execute(
        &self,
        plan: &mut Plan,
        world: &Arc<World>,
        (results, sandbox): (&Results, &dyn Sandbox),
        outputs: &mut OutputFolder,
        build: &mut Build,
        report: &mut Report,
    ) -> Result<(), Problem> {
        let Self { settings, options, .. } = *self;
        let tests = if self.runs_tests() || self.goal == Goal::Export { plan.tests.as_slice() } else { &[] };
        let mut roots = Vec::from_iter(plan.targets.iter().flat_map(|target| target.nodes()));
        let built = roots.len();
        roots.extend(tests.iter().map(|test| test.node));
        let part = options.check_determinism.as_deref();
        let matches = &|info: &Info| part.is_some_and(|part| info.matches(part));
        let chosen =
            part.map(|_| Chosen { matches, shell: None, has_begun: false.into(), shell_exit: Default::default() });
        let (mut may_warn, mut exhibits) = (world.store.remote.is_some(), Exhibits { outputs, settings, options });
        let events = &mut |mut event| {
            if world.uses_host_toolchain() && std::mem::take(&mut may_warn) {
                report.take(Event::Warning(HOST_WARNING.into()));
            }
            pass_on_trouble(&world.store, report);
            let kept = if let Event::Finished(finished) = &mut event { exhibits.keep(finished) } else { Ok(None) };
            build.take(&event);
            let also = kept.unwrap_or_else(|problem| Some(Event::Problem(problem)));
            [event].into_iter().chain(also).for_each(|event| report.take(event));
        };
        let context = Expansion { graph: &mut plan.graph, world, events };
        let limits = self.limits(&world.store);
        let scheduled = bring_up_to_date_in(sandbox, context, &roots, results, self.policy(), chosen.as_ref(), &limits);

        for test in tests.iter().filter(|test| self.runs_tests() && !plan.graph.is_done(test.node)) {
            report.take(Event::TestUnfinished { target: test.label.clone() });
        }
        scheduled?;
        if chosen.is_some_and(|chosen| !chosen.has_begun.into_inner()) && report.tally.blames.is_empty() {
            return Err(Problem::input("`--check-determinism` matches no action")
                .hint("it takes a part of a name, as in `=compile`"));
        }
        if options.rerun.as_ref().is_some_and(|part| !report.tally.has_run(part)) && report.tally.blames.is_empty() {
            return Err(
                Problem::input("`--rerun` matches no action").hint("it takes a part of a name, as in `=configure`")
            );
        }
        if self.runs_tests() && self.goal != Goal::Run {
            self.lack_of_tests(tests.is_empty(), report).into_iter().for_each(|it| report.take(Event::Problem(it)));
        }
        // Whatever went wrong unreported, unfinished work must not end in success.
        let required = if self.runs_tests() { &roots } else { &roots[..built] };
        if report.tally.blames.is_empty() && !required.iter().all(|&root| plan.graph.is_done(root)) {
            return Err(Problem::new(Blame::Action, "the build stopped before it was complete"));
        }
        Ok(())
    }

    fn no_test_matches(&self) -> Problem {
        let with_tags = if self.options.tags.is_some() { " with those tags" } else { "" };
        Problem::new(Blame::NoTests, format!("no test matches {}{with_tags}", self.patterns.join(" ")))
            .hint("`forge build` builds targets that are not tests")
    }

    fn lack_of_tests(&self, has_no_target: bool, report: &Report) -> Option<Problem> {
        let flags = &self.options.tests;
        if self.options.affected_since.is_some() && has_no_target {
            return None;
        } else if has_no_target {
            return Some(self.no_test_matches());
        }
        let filter = flags.test_filter.as_ref().filter(|_| flags.partition.is_none() && report.tally.has_no_case())?;
        let hint = "it is a filter for `gtest`, a regular expression for `ctest`, and a `-k` or a node for `pytest`";
        Some(Problem::new(Blame::NoTests, format!("no case matches `--test-filter {filter}`")).hint(hint))
    }

    fn gather(&self, plan: &mut Plan, world: &Arc<World>, report: &mut Report) -> Result<(Folders, Product), Problem> {
        let context = Expansion { graph: &mut plan.graph, world, events: &mut |event| report.take(event) };
        let (mut folders, mut product) = (Vec::new(), Product::default());
        // Programs that count their lines must not take the place of the real ones.
        if self.goal == Goal::Coverage {
            return Ok((folders, Product { coverage: plan.coverage.merge(&context)?, ..product }));
        } else if self.goal == Goal::Export {
            return Ok((folders, product));
        }
        for target in &plan.targets {
            let is_built = target.nodes().all(|node| context.graph.is_done(node));
            let tree = is_built.then(|| target.outputs(&context)).transpose()?;
            folders.push((target.label.path().into(), tree.filter(|tree| tree.iter().next().is_some())));
            if is_built && self.goal == Goal::Run {
                product.program = Some(target.program(&context)?);
            }
        }
        Ok((folders, product))
    }
}
