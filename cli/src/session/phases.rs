//! The phases of one attempt at a build.

use std::sync::Arc;
use std::thread::ScopedJoinHandle;

use bstr::BString;
use forge_cache::{Key, Signature, Store, Tree, Verification};
use forge_engine::{
    Debugging, DeterminismCheck, Event, GraphContext, KeptResults, OutputFolder, Problem, Replay, Snapshot, TestPolicy,
    World,
};
use forge_rules::{Plan, Request};
use forge_sandbox::Sandbox;
use tracing::debug_span;

use super::{Goal, Product, Session, affected, objects};
use crate::driver::Driver;
use crate::history::{BuildRecord, History};
use crate::report::Report;
use crate::secrets;
use crate::settings::Settings;
use crate::shell_variables;
use crate::tested::Tested;

/// What each folder of `forge-out` should hold.
type Folders = Vec<(BString, Option<Tree>)>;

impl Session<'_> {
    /// Builds once. The caller does so again if the cache has lost something, or a source has changed meanwhile.
    pub fn build_once(&self, store: &Arc<Store>, report: &mut Report) -> Result<Product, Problem> {
        let request = self.request()?;
        let snapshot_key = self.snapshot_key(&request, store)?;
        let mut snapshot = debug_span!("check the snapshot").in_scope(|| Snapshot::load(store, &snapshot_key));
        if store.verification != Verification::None {
            snapshot = None;
        }

        // If no file has changed since this command last ran, all there is to do is to say the same again.
        if self.may_replay()
            && let Some(Replay { events, program }) = snapshot.as_mut().and_then(Snapshot::take_replay)
        {
            tracing::debug!("nothing has changed since the last build");
            store.repeat_uses(&snapshot_key);
            for event in events {
                report.take(event);
            }
            if let (Some(watcher), Some(snapshot)) = (self.watcher, snapshot) {
                watcher.take_world(snapshot.into_world(store.clone(), self.settings.workspace())?);
            }
            return Ok(Product { program, ..Product::default() });
        }

        let sandbox: Arc<dyn Sandbox> = self.settings.sandbox_choice().sandbox().into();
        let (world, mut outputs, mut plan) = std::thread::scope(|scope| {
            // A sandbox takes some milliseconds to start, which the first action to run would otherwise wait for.
            if !self.options.no_build && self.options.files.is_empty() {
                scope.spawn(|| sandbox.get_ready(store));
            }
            self.plan(&request, snapshot, store)
        })?;
        self.keep_only_the_affected(&mut plan, store, report)?;
        if !self.options.files.is_empty() {
            objects::compile_alone(self, &mut plan, &world, &mut outputs, report)?;
            return Ok(Product::default());
        }
        if self.goal == Goal::Run {
            self.prepare_to_run(&mut plan)?;
        }

        let determinism_check = self.options.check_determinism.clone().map(DeterminismCheck::new);
        let mut driver = self.driver(&world);
        driver.use_sandbox(sandbox);
        driver.debugging = determinism_check.as_ref().map_or(Debugging::None, Debugging::Determinism);
        let mut record = BuildRecord::begin();
        let executed = self.execute(&mut plan, &driver, &mut outputs, &mut record, report);
        let ignored_variables = shell_variables::note_the_ignored(&plan, store, self.settings, report);
        let executed = executed.and(ignored_variables);
        if self.options.tests.partition.is_some() {
            report.tested = Some(Tested::of(&world, &request.parameters));
        }

        let Driver { sandbox, .. } = driver;
        let record = record.end(report);
        let settings = self.settings;
        std::thread::scope(|scope| {
            // The kernel takes some milliseconds to remove a sandbox's namespaces.
            scope.spawn(move || drop(sandbox));
            let mut history = Some(scope.spawn(|| History::add(record, store, settings)));
            executed?;
            let product = self.write_outputs(&mut plan, &world, &mut outputs, report)?;
            let replay = self.replay_of(&product, report);
            // With a server, the report has yet to count the uploads.
            if let Some(watcher) = self.watcher.filter(|_| !self.caches.has_a_server()) {
                // The user may run `forge explain` as soon as the result is shown, and that reads the history.
                history.take().map_or(Ok(()), join)?;
                watcher.show_result(report);
            }
            let mut kept = std::mem::take(&mut plan.graph.kept);
            let layers = world.take_layers();
            let is_export = self.goal == Goal::Export;
            let saved = scope.spawn(move || {
                let _phase = debug_span!("save the snapshot").entered();
                let secrets = &request.tests.secrets;
                if is_export {
                    Ok(())
                } else {
                    Snapshot::save(&snapshot_key, &world, &mut kept, &outputs, replay, secrets)
                }
            });
            debug_span!("free the graph").in_scope(|| drop((plan, layers)));
            join(saved).and(history.map_or(Ok(()), join)).map(|()| product)
        })
    }

    /// Loads and analyses the BUILD files, in a world that starts from the `snapshot`.
    fn plan(
        &self,
        request: &Request,
        snapshot: Option<Snapshot>,
        store: &Arc<Store>,
    ) -> Result<(Arc<World>, OutputFolder, Plan), Problem> {
        let workspace = self.settings.workspace();
        let (world, kept) = match snapshot {
            Some(snapshot) => std::thread::scope(|scope| {
                let may_use_kept_results = self.may_use_kept_results();
                let resumed = scope.spawn(move || snapshot.resume(store.clone(), workspace, may_use_kept_results));
                forge_rules::get_ready_to_load().and(join(resumed))
            })?,
            None => (World::new(store.clone(), workspace), KeptResults::default()),
        };
        if let Some(watcher) = self.watcher {
            watcher.take_world(world.clone());
        }
        let outputs = OutputFolder::create(&world)?;
        let mut plan = debug_span!("load and analyse").in_scope(|| Plan::new(&world, request))?;
        plan.graph.kept = kept;
        Ok((world, outputs, plan))
    }

    /// A hash of all that decides the build and is not a file.
    fn snapshot_key(&self, request: &Request, store: &Store) -> Result<Key, Problem> {
        let Settings { root, folder, outputs, excluded, .. } = self.settings;
        let Request { parameters, tags, tests, .. } = request;
        let forge = Signature::of_this_program()?;
        // Machines may share a home folder and differ in what no file shows, such as their processor.
        let boot = fs_err::read("/proc/sys/kernel/random/boot_id")?;
        let caches = (self.options.common.cache_namespace.clone().unwrap_or_default(), store.may_lack_blobs());
        // These decide no result. But a replay reads no BUILD file, so it cannot say that one of them is ignored.
        let shell = shell_variables::of_this_shell();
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
            shell,
        )))
    }

    /// Whether this command builds less, or does more, than the build that a snapshot stands for.
    fn is_partial(&self) -> bool {
        let options = self.options;
        options.affected_since.is_some() || !options.files.is_empty() || options.check_determinism.is_some()
    }

    /// A replay looks at no result, so it cannot serve a command that has to upload, rerun or read them.
    fn may_replay(&self) -> bool {
        !self.options.common.remote_upload
            && self.policy().tests == TestPolicy::RunOnMiss
            && !self.is_partial()
            && self.options.rerun.is_none()
            && self.options.tests.partition.is_none()
            && self.goal != Goal::Coverage
    }

    /// A kept result spares an action its lookup. Some flags need that lookup, or the list of the files that it reads.
    fn may_use_kept_results(&self) -> bool {
        let options = self.options;
        options.rerun.is_none() && options.check_determinism.is_none() && options.tests.partition.is_none()
    }

    /// What this command would say if it were run again with nothing changed.
    fn replay_of(&self, product: &Product, report: &Report) -> Option<Replay> {
        if self.is_partial() {
            return None;
        }
        Some(Replay { events: report.tally.events_of_a_rerun()?, program: product.program.clone() })
    }

    /// Applies `--affected-since`.
    fn keep_only_the_affected(&self, plan: &mut Plan, store: &Arc<Store>, report: &mut Report) -> Result<(), Problem> {
        let Some(since) = &self.options.affected_since else { return Ok(()) };
        if self.goal == Goal::Run {
            return Ok(());
        }
        let affected = affected::since(since, self, store)?;
        if plan.tests.is_empty() && matches!(self.goal, Goal::Test | Goal::Coverage) {
            return Err(self.no_test_matches());
        }
        plan.targets.retain(|target| affected.contains(&target.label.to_string()));
        plan.tests.retain(|test| affected.contains(&test.label));
        if plan.targets.is_empty() {
            report.take(Event::Note(format!("nothing is affected since {since}")));
        }
        Ok(())
    }

    /// Checks a plan for `forge run`, and leaves in it only the tests that a `command` waits for.
    fn prepare_to_run(&self, plan: &mut Plan) -> Result<(), Problem> {
        let [target] = &mut plan.targets[..] else {
            return Err(Problem::input("`forge run` needs exactly one target")
                .hint("name it, as in `forge run //tools:viewer`"));
        };
        secrets::of_command(target.secrets())?;
        target.prepare_to_run();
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

    fn write_outputs(
        &self,
        plan: &mut Plan,
        world: &Arc<World>,
        outputs: &mut OutputFolder,
        report: &mut Report,
    ) -> Result<Product, Problem> {
        if self.goal == Goal::Export {
            return Ok(Product::default());
        }
        let _phase = debug_span!("write forge-out").entered();
        let (folders, product) = self.gather(plan, world, report)?;
        outputs.publish(&folders)?;
        for warning in outputs.warnings.drain(..) {
            world.forbid_replay();
            report.take(Event::Warning(warning));
        }
        Ok(product)
    }

    fn gather(&self, plan: &mut Plan, world: &Arc<World>, report: &mut Report) -> Result<(Folders, Product), Problem> {
        let context = GraphContext { graph: &mut plan.graph, world, events: &mut |event| report.take(event) };
        let mut folders = Vec::new();
        let mut product = Product::default();
        // Programs that count their lines must not take the place of the real ones.
        if self.goal == Goal::Coverage {
            product.coverage = plan.coverage.merge(&context)?;
            return Ok((folders, product));
        }
        for target in &plan.targets {
            let is_built = target.nodes().all(|node| context.graph.is_done(node));
            let tree = if is_built { Some(target.outputs(&plan.projects, &context)?) } else { None };
            folders.push((target.label.path().into(), tree.filter(|tree| tree.iter().next().is_some())));
            if is_built && self.goal == Goal::Run {
                let program = product.program.insert(target.program(&context)?);
                folders.extend(target.run_in_place(program, &plan.projects, &context)?);
            }
        }
        Ok((folders, product))
    }
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
