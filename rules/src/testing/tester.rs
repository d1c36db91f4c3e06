//! Adds the shards of one test target to the graph, and decides whether the target has passed.

use std::sync::Arc;
use std::time::Duration;

use forge_cache::Key;
use forge_engine::{
    Action, ActionView, Blame, Console, Dependency, DependencyDiscovery, Event, Expanded, GraphContext, JOBS_VARIABLE,
    NodeId, Problem, Resources, Show, Sources, TestPlan, Verdict, ViewPath, Work,
};

use super::coverage::CoverageCollector;
use super::selected_program::Group;
use super::shard_runner::ShardRunner;
use super::{
    Framework, Name, PREMATURE_EXIT, REPORT, TestOptions, TestOutput, UNDECLARED_OUTPUTS, bucket, set_variable, timings,
};

/// For a test whose target sets no `timeout`.
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(900);

const NO_CARD_HINT: &str = "configure saw no card, so a CMake project may have left out its GPU tests: name the \
    architecture in the `defines` of its `cmake_project`, as with GPU_TARGETS or CMAKE_CUDA_ARCHITECTURES";

/// What all shards of one test target have in common.
#[derive(Clone)]
pub(crate) struct Tester {
    /// The action that each shard's action is a changed copy of.
    pub template: Action,
    /// The node whose view holds all that the tests need.
    pub ready: NodeId,
    pub retries: u32,
    pub options: Arc<TestOptions>,
    pub coverage: CoverageCollector,
    /// See [`forge_engine::TestRunner::test_identity`].
    pub identity: Key,
    /// The target's `timeout`, if it sets one.
    pub own_timeout: Option<Duration>,
    /// Whether the target has the tag `no-sandbox`.
    pub is_unconfined: bool,
    /// See [`TestPlan::may_repeat_cases`].
    pub may_repeat_cases: bool,
}

/// A part of a test target that runs, and is cached, as one action.
pub(super) struct Shard {
    pub action: Action,
    pub framework: Box<dyn Framework>,
    /// Consecutive numbers go to the partitions in turn.
    pub partition_group: usize,
    pub disabled: Vec<Name>,
    /// The nodes whose files the shard sees, beside [`Tester::ready`].
    pub inputs: Vec<NodeId>,
    pub discovery: Option<DependencyDiscovery>,
    /// If the functions that it runs are to be recorded.
    pub group: Option<Group>,
}

impl Shard {
    pub fn new(action: Action, partition_group: usize, framework: impl Framework + 'static) -> Self {
        let framework = Box::new(framework);
        Self {
            action,
            framework,
            partition_group,
            disabled: Vec::new(),
            inputs: Vec::new(),
            discovery: None,
            group: None,
        }
    }
}

impl Tester {
    /// Turns `action` into the template of a test, with the variables that Bazel gives its tests.
    pub fn prepare(action: &mut Action, options: &TestOptions) {
        for (name, value) in [
            ("TEST_SRCDIR", "/forge"),
            ("TEST_WORKSPACE", "src"),
            ("TEST_TARGET", &action.info.target.clone()),
            ("TEST_TMPDIR", "/tmp"),
            ("TEST_UNDECLARED_OUTPUTS_DIR", UNDECLARED_OUTPUTS),
            ("TEST_PREMATURE_EXIT_FILE", PREMATURE_EXIT),
            ("XML_OUTPUT_FILE", REPORT),
        ] {
            set_variable(action, name, value);
        }
        for (name, value) in &options.environment {
            set_variable(action, name, value);
        }
        action.secrets = options.secrets.clone();
        if options.stays_local {
            // A farm keeps each command, with its environment, in its cache.
            action.must_run_locally = Some("gets a value from your environment or your settings, by `--test-env`");
        }
        action.info.kind = "test".into();
        action.working_folder = ViewPath::sources();
        action.folders.push(ViewPath::new(UNDECLARED_OUTPUTS));
        action.timeout.get_or_insert(DEFAULT_TIMEOUT);
        action.show = Show::Never;
    }

    /// The value for [`Self::identity`]. `template` must be prepared, and not yet changed for a filter or a shard.
    pub fn identity_of(template: &Action) -> Key {
        let Action { info, arguments, environment, limits, resources, timeout, .. } = template;
        Key::of(&(&info.target, arguments, &**environment, limits, resources.cores, timeout))
    }

    pub fn label(&self) -> &str {
        &self.template.info.target
    }

    pub fn view(&self, context: &GraphContext<'_>) -> ActionView {
        context.view_after(Some(self.ready), Sources::Workspace).in_toolchain(&self.template.toolchain)
    }

    /// How many shards to make. Under `--run-under` it is one, since nobody wants a debugger for each shard.
    pub(super) fn shard_count(&self, wanted: usize) -> usize {
        if self.options.run_under.is_some() { 1 } else { wanted.max(1) }
    }

    pub(super) fn no_cases_problem(&self, hint: &str) -> Problem {
        Problem::new(Blame::NoTests, format!("{} holds no case to run", self.label())).hint(hint)
    }

    /// Expands `node`, which is done once the shards of this machine's partition have passed.
    pub(super) fn run(self, context: &mut GraphContext<'_>, node: NodeId, shards: Vec<Shard>) -> Expanded {
        let runs = self.start_all(context, node, shards);
        Expanded::Then(self.conclusion(runs))
    }

    /// Starts the shards of this machine's partition, and gives their nodes.
    pub(super) fn start_all(&self, context: &mut GraphContext<'_>, node: NodeId, shards: Vec<Shard>) -> Vec<NodeId> {
        let own = self.announce(context, &shards);
        let mut runs = Vec::new();
        for (index, shard) in shards.into_iter().enumerate() {
            if own.binary_search(&index).is_ok() {
                runs.push(self.start(context, node, shard));
            }
        }
        runs
    }

    /// Announces the target's plan, and gives the positions of the shards that fall to this machine.
    pub(super) fn announce(&self, context: &mut GraphContext<'_>, shards: &[Shard]) -> Vec<usize> {
        // The offset keeps the first shards of all targets from going to the same partition.
        let offset = bucket(self.label().as_bytes(), 1 << 16);
        let mut own = Vec::new();
        let mut fingerprints = Vec::new();
        let slots = self.slots_of(shards);
        for (index, Shard { action, framework, partition_group, disabled, .. }) in shards.iter().enumerate() {
            let command = (&action.arguments, &*action.environment, action.resources.cores, &action.files);
            fingerprints.push(Key::of(&(framework.key(), disabled, partition_group, command)));
            if self.is_in_own_partition(offset + slots[index]) {
                own.push(index);
            }
        }
        (context.events)(Event::TestPlanned(TestPlan {
            target: self.label().to_owned(),
            fingerprint: Key::of(&(fingerprints, self.retries, self.options.coverage)),
            shards: shards.len(),
            own: own.clone(),
            needs_device: self.template.resources.device.is_some(),
            may_repeat_cases: self.may_repeat_cases,
            is_filtered: self.options.filter.is_some(),
        }));
        own
    }

    /// A number for each shard. Consecutive numbers go to the partitions in turn.
    fn slots_of(&self, shards: &[Shard]) -> Vec<usize> {
        let mut slots = Vec::from_iter(shards.iter().map(|shard| shard.partition_group));
        if let (Some(partition), Some(timings)) = (self.options.partition, self.options.timings.of(self.label())) {
            // Shards whose cases are not known beforehand all count the same.
            let time_of =
                |shard: &Shard| shard.framework.known_cases().iter().map(|name| timings.of(name)).sum::<f64>();
            let times = Vec::from_iter(shards.iter().map(|shard| time_of(shard).max(timings::LEAST_TIME)));
            for (slot, members) in timings::pack(&times, partition.count).into_iter().enumerate() {
                for shard in members {
                    slots[shard] = slot;
                }
            }
        }
        slots
    }

    /// The whole action that runs `shard`.
    pub(super) fn action_of(&self, shard: Shard) -> Action {
        let Shard { mut action, framework, disabled, group, .. } = shard;
        set_jobs_variable(&mut action);
        if let Some(group) = &group {
            // An explicit input's content is in the recipe key.
            action.inputs.clear();
            action.selection = Some(group.program.clone());
        }
        action.test_runner = Some(Arc::new(ShardRunner {
            framework,
            name: action.info.name.clone(),
            disabled,
            retries: self.retries,
            options: self.options.clone(),
            identity: self.identity,
            group,
        }));
        action.info.name = action.secrets.mask_name(&action.info.name);
        self.apply_output_options(&mut action);
        if self.is_unconfined {
            action.is_unconfined = true;
            action.cacheable = false;
            action.must_run_locally = Some("has the tag `no-sandbox`");
        }
        action
    }

    /// Adds the node that runs `shard`, and makes `node` wait for its end.
    pub(super) fn start(&self, context: &mut GraphContext<'_>, node: NodeId, mut shard: Shard) -> NodeId {
        let mut inputs = std::mem::take(&mut shard.inputs);
        let discovery = shard.discovery.take();
        let action = self.action_of(shard);
        let is_refused = self.is_unconfined && !self.options.allows_no_sandbox;
        let work = if is_refused { refusal_to_leave_the_sandbox(action) } else { Work::Run(Arc::new(action)) };
        inputs.push(self.ready);
        let run = context.graph.add_with(work, Dependency::Input, inputs);
        if let Some(discovery) = discovery {
            context.graph.set_discovery(run, discovery);
        }
        context.graph.depend(node, Dependency::OrderOnlyEvenOnFailure, run);
        run
    }

    /// The work that decides whether the target has passed, once its `runs` have ended.
    pub(super) fn conclusion(self, runs: Vec<NodeId>) -> Work {
        Work::expand(move |context, node| {
            let passed = Vec::from_iter(runs.iter().copied().filter(|run| context.graph.is_done(*run)));
            for report in self.coverage.add_reports(context, self.label(), &passed)? {
                context.graph.depend(node, Dependency::OrderOnly, report);
            }
            Ok(Expanded::Then(Work::expand(move |context, _| self.conclude(context, &runs))))
        })
    }

    /// Whether `slot` falls to this machine when consecutive slots go to the partitions in turn.
    fn is_in_own_partition(&self, slot: usize) -> bool {
        self.options.partition.is_none_or(|partition| slot % partition.count + 1 == partition.index)
    }

    /// Applies `--test-output` and `--run-under`. A shard that uses the terminal runs alone.
    fn apply_output_options(&self, action: &mut Action) {
        if self.options.output != TestOutput::Errors {
            action.show = Show::Always;
        }
        if self.options.run_under.is_some() {
            action.console = Console::Attached;
            action.timeout = None;
            action.cacheable = false;
        } else if self.options.output == TestOutput::Streamed {
            action.console = Console::Streamed;
        }
        if action.console != Console::Silent {
            action.resources.is_exclusive = true;
        }
    }

    fn conclude(&self, context: &mut GraphContext<'_>, runs: &[NodeId]) -> Result<Expanded, Problem> {
        let needs_device = self.template.resources.device.is_some();
        let has_opened_it = needs_device && runs.iter().any(|run| context.has_opened_its_device(*run));
        if has_opened_it {
            (context.events)(Event::DeviceOpened { target: self.label().to_owned() });
        }
        if !runs.iter().all(|run| context.graph.is_done(*run)) {
            return Ok(Expanded::Failed);
        }
        // A part of a target says nothing about the whole, so the merge of the partitions makes the checks below.
        if self.options.partition.is_some() {
            return Ok(Expanded::Then(Work::Join));
        }
        let mut cases = runs.iter().flat_map(|run| context.cases(*run)).peekable();
        let has_cases = cases.peek().is_some();
        if !has_cases && self.options.filter.is_none() {
            return Err(self.no_cases_problem("check what it selects"));
        }
        if has_cases && needs_device && cases.all(|case| case.verdict == Verdict::Skipped) {
            let message = format!("{} needs a GPU, and every case of it was skipped", self.label());
            return Err(Problem::new(Blame::Machine, message)
                .hint("its tests may not have found the card: `--test-output all` shows what they said"));
        }
        // A filter may rightly select only cases that need no card.
        if needs_device && !has_opened_it && self.options.filter.is_none() {
            return Err(unused_card_problem(self.label()));
        }
        Ok(Expanded::Then(Work::Join))
    }
}

/// A test may take another path when it has more cores. So it is told the number that it has asked for, whatever
/// `--jobs` allows, and that number is in its key. One that runs alone and has asked for none is told the machine's.
fn set_jobs_variable(shard: &mut Action) {
    let Resources { cores, is_exclusive, .. } = shard.resources;
    if (cores.is_some() || !is_exclusive) && !shard.environment.contains_key(JOBS_VARIABLE) {
        set_variable(shard, JOBS_VARIABLE, cores.unwrap_or(1));
    }
}

/// The error for a GPU target whose cases have all passed without its card.
pub fn unused_card_problem(label: &str) -> Problem {
    Problem::new(Blame::Machine, format!("{label} needs a GPU, and none of its processes opened the card"))
        .hint(NO_CARD_HINT)
        .hint("if these tests need no card, remove `gpu` from the target")
}

/// The work that counts the cases of `shard` as not run.
fn refusal_to_leave_the_sandbox(shard: Action) -> Work {
    Work::expand(move |context, _| {
        let problem = Problem::new(Blame::Machine, "has the tag `no-sandbox`, and may not run outside the sandbox")
            .hint("pass `--allow-no-sandbox`, or put `allow_no_sandbox = true` in your own settings");
        let cases = shard.cases_not_run(&format!("it {problem}"));
        (context.events)(Event::CannotRun { info: shard.info, cases, problem });
        Ok(Expanded::Failed)
    })
}
