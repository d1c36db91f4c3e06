//! Adds the shards of one test target to the graph, and decides whether the target has passed.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forge_cache::Key;
use forge_engine::{
    Action, ActionView, Blame, Console, Dependency, DependencyDiscovery, Event, Expanded, GraphContext, JOBS_VARIABLE,
    NodeId, Problem, Resources, Show, Sources, TestPlan, TestRunner, Verdict, ViewPath, Work,
};

use super::coverage::CoverageCollector;
use super::shard_runner::ShardRunner;
use super::{
    Framework, Name, PREMATURE_EXIT, REPORT, TEST_FOLDER, TestOptions, TestOutput, UNDECLARED_OUTPUTS, bucket,
    set_variable,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(900);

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
    /// See [`TestRunner::test_identity`].
    pub identity: Key,
}

/// A part of a test target that runs, and is cached, as one action.
pub(super) struct Shard {
    pub action: Action,
    pub framework: Box<dyn Framework>,
    /// Shards of one group run on the same machine. Consecutive groups go to the partitions in turn.
    pub partition_group: usize,
    pub disabled: Vec<Name>,
    /// The nodes whose files the shard sees, beside [`Tester::ready`].
    pub inputs: Vec<NodeId>,
    pub discovery: Option<DependencyDiscovery>,
    pub predecessors: Vec<Predecessor>,
}

/// An earlier shard of the same partition group. The later shard waits for it, and sees its files.
pub(super) struct Predecessor {
    /// An index into the target's shards.
    pub shard: usize,
    /// Whether the later shard cannot run if this one fails.
    pub must_pass: bool,
}

impl Shard {
    pub fn new(action: Action, partition_group: usize, framework: impl Framework + 'static) -> Self {
        Self {
            action,
            framework: Box::new(framework),
            partition_group,
            disabled: Vec::new(),
            inputs: Vec::new(),
            discovery: None,
            predecessors: Vec::new(),
        }
    }
}

/// The nodes that run shards' actions. The list is shared, since an ordered shard adds its node later.
type RunNodes = Rc<RefCell<Vec<NodeId>>>;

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
        let run_nodes = RunNodes::default();
        let shard_nodes = self.add_shards(context, shards, &run_nodes);
        for &shard in &shard_nodes {
            context.graph.depend(node, Dependency::OrderOnlyEvenOnFailure, shard);
        }
        Expanded::Then(Work::expand(move |context, node| {
            let passed = Vec::from_iter(run_nodes.take().into_iter().filter(|run| context.graph.is_done(*run)));
            for report in self.coverage.add_reports(context, self.label(), &passed)? {
                context.graph.depend(node, Dependency::OrderOnly, report);
            }
            Ok(Expanded::Then(Work::expand(move |context, _| self.conclude(context, &shard_nodes, &passed))))
        }))
    }

    /// Adds a node for each shard of this machine's partition, announces the plan, and returns those nodes.
    fn add_shards(&self, context: &mut GraphContext<'_>, shards: Vec<Shard>, run_nodes: &RunNodes) -> Vec<NodeId> {
        let mut has_successor = vec![false; shards.len()];
        for predecessor in shards.iter().flat_map(|shard| &shard.predecessors) {
            has_successor[predecessor.shard] = true;
        }
        // The offset keeps the first shards of all targets from going to the same partition.
        let offset = bucket(self.label().as_bytes(), 1 << 16);
        // One entry for each shard, which is `None` if another partition runs it.
        let mut nodes: Vec<Option<NodeId>> = Vec::new();
        let mut fingerprints = Vec::new();
        for (index, shard) in shards.into_iter().enumerate() {
            let Shard { mut action, framework, partition_group, disabled, mut inputs, discovery, predecessors } = shard;
            set_jobs_variable(&mut action);
            let shard_runner = ShardRunner {
                framework,
                name: action.info.name.clone(),
                disabled,
                retries: self.retries,
                options: self.options.clone(),
                identity: self.identity,
                has_readers: has_successor[index] || self.options.coverage,
            };
            action.info.name = action.secrets.mask_name(&action.info.name);
            fingerprints.push(Key::of(&(shard_runner.key(), partition_group, &action.arguments, &*action.environment)));
            if !self.is_in_own_partition(offset + partition_group) {
                nodes.push(None);
                continue;
            }

            action.test_runner = Some(Arc::new(shard_runner));
            self.apply_output_options(&mut action);
            inputs.push(self.ready);
            let pending = PendingShard { action, inputs, discovery, run_nodes: run_nodes.clone() };
            let mut waits_for = Vec::new();
            for predecessor in predecessors {
                if let Some(node) = nodes[predecessor.shard] {
                    waits_for.push(PredecessorNode { node, must_pass: predecessor.must_pass });
                }
            }
            let is_ordered = !waits_for.is_empty() || has_successor[index];
            let node = if is_ordered { pending.add_ordered(context, waits_for) } else { pending.add(context) };
            nodes.push(Some(node));
        }
        (context.events)(Event::TestPlanned(TestPlan {
            target: self.label().to_owned(),
            fingerprint: Key::of(&fingerprints),
            shards: nodes.len(),
            own: (0..nodes.len()).filter(|index| nodes[*index].is_some()).collect(),
            needs_device: self.template.resources.device.is_some(),
            is_filtered: self.options.filter.is_some(),
        }));
        nodes.into_iter().flatten().collect()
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

    /// Decides whether the target has passed, once its shards have ended.
    fn conclude(
        &self,
        context: &GraphContext<'_>,
        shard_nodes: &[NodeId],
        passed_runs: &[NodeId],
    ) -> Result<Expanded, Problem> {
        if !shard_nodes.iter().all(|shard| context.graph.is_done(*shard)) {
            return Ok(Expanded::Failed);
        }
        // A part of a target says nothing about the whole, so the merge of the partitions makes the checks below.
        if self.options.partition.is_some() {
            return Ok(Expanded::Then(Work::Join));
        }
        let mut cases = passed_runs.iter().flat_map(|run| context.cases(*run)).peekable();
        let has_cases = cases.peek().is_some();
        if !has_cases && self.options.filter.is_none() {
            return Err(self.no_cases_problem("check what it selects"));
        }
        let needs_device = self.template.resources.device.is_some();
        if has_cases && needs_device && cases.all(|case| case.verdict == Verdict::Skipped) {
            let message = format!("{} needs a GPU, and every case of it was skipped", self.label());
            return Err(Problem::new(Blame::Machine, message)
                .hint("its tests may not have found the card: `--test-output all` shows what they said"));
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

/// A shard whose action is complete, and not yet in the graph.
struct PendingShard {
    action: Action,
    inputs: Vec<NodeId>,
    discovery: Option<DependencyDiscovery>,
    run_nodes: RunNodes,
}

/// A [`Predecessor`] that is in the graph.
struct PredecessorNode {
    node: NodeId,
    must_pass: bool,
}

impl PendingShard {
    /// Adds the node that runs the shard's action.
    fn add(self, context: &mut GraphContext<'_>) -> NodeId {
        let run = context.graph.add_with(Work::Run(Arc::new(self.action)), Dependency::Input, self.inputs);
        if let Some(discovery) = self.discovery {
            context.graph.set_discovery(run, discovery);
        }
        self.run_nodes.borrow_mut().push(run);
        run
    }

    /// Adds a node that runs the shard once `predecessors` have ended. It holds their files and the shard's.
    fn add_ordered(self, context: &mut GraphContext<'_>, predecessors: Vec<PredecessorNode>) -> NodeId {
        let earlier_nodes = Vec::from_iter(predecessors.iter().map(|predecessor| predecessor.node));
        let gate = Work::expand(move |context, node| Ok(self.start_after(context, node, &predecessors)));
        context.graph.add_with(gate, Dependency::OrderOnlyEvenOnFailure, earlier_nodes)
    }

    /// Expands `node` now that `predecessors` have ended. The shard sees the files of those that passed.
    fn start_after(
        mut self,
        context: &mut GraphContext<'_>,
        node: NodeId,
        predecessors: &[PredecessorNode],
    ) -> Expanded {
        if predecessors.iter().any(|earlier| earlier.must_pass && !context.graph.is_done(earlier.node)) {
            let cases = self.action.cases_not_run("a fixture that it needs has failed");
            (context.events)(Event::Blocked { target: self.action.info.target.clone(), cases });
            return Expanded::Failed;
        }
        for earlier in predecessors {
            if context.graph.is_done(earlier.node) {
                context.graph.depend(node, Dependency::Input, earlier.node);
                self.inputs.push(earlier.node);
            }
        }
        let name = self.action.info.to_string();
        let run = self.add(context);
        context.graph.depend(node, Dependency::OrderOnly, run);
        Expanded::Then(Work::expand(move |context, _| {
            let mut layer = context.layer(run).cloned().unwrap_or_default();
            // The next shard must not find this one's report.
            layer.written.remove(ViewPath::new(TEST_FOLDER).under_forge().unwrap_or_default());
            Ok(Expanded::Layer { name, layer })
        }))
    }
}
