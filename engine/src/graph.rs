//! The graph of a build. It only ever grows, and only the scheduler's thread touches it.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use fixedbitset::FixedBitSet;
use forge_cache::{Digest, Key};
use forge_sandbox::{Layer, ViewPath};
use petgraph::graph::DiGraph;

use crate::action_cache::{ActionResult, Chunk, Recipe};
use crate::exec::{Job, which_are_cached};
use crate::explain::{ExecutionRecord, Knowledge};
use crate::model::{Action, Case, Event, NodeId, Problem, Sources};
use crate::state::{Fingerprint, KeptGroup, KeptName, KeptResult, KeptResults};
use crate::view::{ActionView, Fact, Visible, World};

/// Each node's [`Node::visible`] may hold a bit for every earlier node, which comes to 4 GB at this limit.
const MAX_NODES: usize = 250_000;

/// How a node depends on another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dependency {
    /// The dependency's layer is in the node's view, with all the layers that the dependency sees.
    Input,
    /// The node only waits for the dependency. That keeps one project's build folder out of another's view.
    OrderOnly,
    /// The node waits for the dependency, and goes on even if the dependency fails.
    OrderOnlyEvenOnFailure,
}

/// The function of a [`Work::Expand`].
pub(crate) type Expander = Box<dyn FnOnce(&mut GraphContext<'_>, NodeId) -> Result<Expanded, Problem>>;

/// The function of a [`Work::Background`].
pub(crate) type Task = Box<dyn FnOnce(&Background<'_>) -> Result<Layer, Problem> + Send>;

/// Given the paths that an action looked for in vain or read too early, finds the nodes that it should have
/// depended on.
pub type DependencyDiscovery =
    Rc<dyn Fn(&mut GraphContext<'_>, &[ViewPath]) -> Result<Vec<(ViewPath, NodeId)>, Problem>>;

type Forerunners = Box<dyn Fn(NodeId) -> Vec<NodeId>>;
type FinalCheck = Box<dyn FnOnce(&GraphContext<'_>) -> Result<(), Problem>>;

/// What a node does once its dependencies are done.
pub enum Work {
    /// Nothing: the node only groups its dependencies.
    Join,
    Run(Arc<Action>),
    /// Calls a function on the scheduler's thread, which decides what the node does and may add nodes.
    Expand(Expander),
    /// A task of forge's own that is too slow for the scheduler's thread, with the name of its layer. It holds no core.
    Background(String, Task),
}

impl Work {
    pub fn expand(expander: impl FnOnce(&mut GraphContext<'_>, NodeId) -> Result<Expanded, Problem> + 'static) -> Self {
        Self::Expand(Box::new(expander))
    }

    pub fn background(
        name: String,
        task: impl FnOnce(&Background<'_>) -> Result<Layer, Problem> + Send + 'static,
    ) -> Self {
        Self::Background(name, Box::new(task))
    }
}

/// What an expanding node has decided.
pub enum Expanded {
    /// The node is done, and this is its layer. `name` says who wrote it.
    Layer { name: String, layer: Layer },
    /// The node waits for the dependencies that it has been given, and then does this.
    Then(Work),
    /// The node fails, for a reason that has been reported.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Nothing has asked for the node.
    Idle,
    /// The node is wanted, and waits for this many dependencies.
    Waiting(usize),
    LookingUp,
    /// The lookup has missed, and the action waits for resources.
    Queued,
    Running,
    Done,
    /// The node failed, or a dependency did.
    Failed,
}

pub(crate) struct Node {
    pub work: Work,
    pub state: State,
    pub discovery: Option<DependencyDiscovery>,
    /// This node, and the nodes whose layers it sees. The set is empty until its dependencies are done.
    pub visible: Visible,
    /// Of the layers that it sees, and once it is done of those with its own.
    pub fingerprint: Fingerprint,
    /// See [`Graph::keep_result`].
    pub kept_name: Option<KeptName>,
    /// Whether its result is a kept one. It may then have no action, and its `footprint` is empty until it is loaded.
    pub is_kept: bool,
    /// See [`GraphContext::discard`].
    pub is_discarded: bool,
    /// What the node has produced. Read it through [`Graph::result_of`], since a kept result is decoded only then.
    pub result: OnceCell<Arc<ActionResult>>,
    /// That of its action, once that has succeeded or failed.
    pub footprint: Vec<Arc<Chunk>>,
    /// What its action wrote, if that has failed.
    pub layer_of_failure: Option<Box<Layer>>,
    /// The run that ended last, among this node and all that it waited for. `None` if none of them has had to run.
    pub last_run: Option<EndedRun>,
}

/// An action that has run in this build. Of two, the greater ended later.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EndedRun {
    /// How many actions had ended when this one did.
    pub sequence_number: usize,
    pub node: NodeId,
}

#[derive(Default)]
pub struct Graph {
    /// An edge leads from a node to its dependency.
    pub(crate) nodes: DiGraph<Node, Dependency>,
    pub(crate) final_checks: Vec<FinalCheck>,
    pub(crate) forerunners: Vec<Forerunners>,
    /// The results of the last run of this command, to which this build adds.
    pub kept: KeptResults,
}

impl Graph {
    /// Adds a node. An action depends at once on the node that provides its toolchain.
    pub fn add(&mut self, work: Work) -> NodeId {
        let toolchain = if let Work::Run(action) = &work { action.toolchain.node } else { None };
        let node = self.nodes.add_node(Node {
            work,
            state: State::Idle,
            discovery: None,
            visible: Visible::default(),
            fingerprint: Fingerprint::default(),
            kept_name: None,
            is_kept: false,
            is_discarded: false,
            result: OnceCell::new(),
            footprint: Vec::new(),
            layer_of_failure: None,
            last_run: None,
        });
        if let Some(toolchain) = toolchain {
            self.depend(node, Dependency::Input, toolchain);
        }
        node
    }

    /// Adds a node with dependencies that are all of one kind.
    pub fn add_with(
        &mut self,
        work: Work,
        dependency_kind: Dependency,
        dependencies: impl IntoIterator<Item = NodeId>,
    ) -> NodeId {
        let node = self.add(work);
        for dependency in dependencies {
            self.depend(node, dependency_kind, dependency);
        }
        node
    }

    /// `node` must be new, or the one that is expanding.
    pub fn depend(&mut self, node: NodeId, dependency_kind: Dependency, dependency: NodeId) {
        debug_assert_eq!(self.nodes[node].state, State::Idle);
        self.nodes.add_edge(node, dependency, dependency_kind);
    }

    /// Each action that the graph has so far, to be changed before the build starts.
    pub fn actions_mut(&mut self) -> impl Iterator<Item = (NodeId, &mut Arc<Action>)> {
        let ids = self.nodes.node_indices();
        ids.zip(self.nodes.node_weights_mut()).filter_map(|(id, node)| match &mut node.work {
            Work::Run(action) => Some((id, action)),
            _ => None,
        })
    }

    /// `check` is called when nothing is left to run, even after a failure. Its problem ends the build.
    pub fn check_at_the_end(&mut self, check: impl FnOnce(&GraphContext<'_>) -> Result<(), Problem> + 'static) {
        self.final_checks.push(Box::new(check));
    }

    /// `find` names the nodes whose files a failed node may have missed. The build goes on until they have ended, so
    /// that a [final check](Self::check_at_the_end) can tell.
    pub fn wait_after_a_failure(&mut self, find: impl Fn(NodeId) -> Vec<NodeId> + 'static) {
        self.forerunners.push(Box::new(find));
    }

    /// Keeps the result of the node's action for the next build. If [`Self::kept`] has a result of that `name`, the node
    /// may be one that expands into its action. It is then expanded only if that result no longer holds.
    pub fn keep_result(&mut self, node: NodeId, name: KeptName) {
        self.nodes[node].kept_name = Some(name);
    }

    pub fn set_discovery(&mut self, node: NodeId, discovery: DependencyDiscovery) {
        self.nodes[node].discovery = Some(discovery);
    }

    /// The execution records of the actions that `roots` depend on, or `None` unless all of those are done.
    pub fn records_under(&self, roots: impl IntoIterator<Item = NodeId>) -> Option<Vec<Digest>> {
        let mut to_visit = Vec::from_iter(roots);
        let mut visited = FixedBitSet::with_capacity(self.nodes.node_count());
        let mut records = Vec::new();
        while let Some(node) = to_visit.pop() {
            let was_visited = visited.put(node.index());
            if was_visited {
                continue;
            }
            if !self.is_done(node) {
                return None;
            }
            records.extend(self.result_of(node).and_then(|result| result.record));
            to_visit.extend(self.nodes.neighbors(node));
        }
        Some(records)
    }

    /// The result of a finished node, if it has one.
    fn result_of(&self, node: NodeId) -> Option<&ActionResult> {
        let result = &self.nodes[node].result;
        if result.get().is_none() {
            // The scheduler has decoded these bytes once, so that cannot fail.
            let details = self.kept_result(node)?.details().ok()?;
            result.get_or_init(|| Arc::new(details.result));
        }
        result.get().map(Arc::as_ref)
    }

    pub(crate) fn kept_result(&self, node: NodeId) -> Option<KeptResult<'_>> {
        let node = &self.nodes[node];
        if node.is_kept { self.kept.get(node.kept_name?) } else { None }
    }

    /// Makes room for so many more nodes, with a few dependencies each.
    pub fn reserve(&mut self, nodes: usize) {
        self.nodes.reserve_nodes(nodes);
        self.nodes.reserve_edges(3 * nodes);
    }

    pub fn check_size(&self) -> Result<(), Problem> {
        if self.nodes.node_count() <= MAX_NODES {
            return Ok(());
        }
        Err(Problem::input(format!("the build has more than {MAX_NODES} steps")).hint("ask for fewer targets at once"))
    }

    pub fn is_done(&self, node: NodeId) -> bool {
        self.nodes[node].state == State::Done
    }
}

/// What a task in the background may use.
pub struct Background<'a> {
    pub world: &'a Arc<World>,
    pub events: &'a (dyn Fn(Event) + Sync),
    /// Set when the build no longer waits for the task.
    pub stop: &'a AtomicBool,
}

/// What a node may do while it expands.
pub struct GraphContext<'a> {
    pub graph: &'a mut Graph,
    pub world: &'a Arc<World>,
    pub events: &'a mut dyn FnMut(Event),
}

impl GraphContext<'_> {
    /// The files as they are after `node`, or with no layer at all, in the `host` toolchain.
    pub fn view_after(&self, node: Option<NodeId>, sources: Sources) -> ActionView {
        let visible = node.map(|node| self.graph.nodes[node].visible.clone());
        ActionView::new(self.world, visible.unwrap_or_default(), sources, false)
    }

    /// The group of the actions that are made from `template` after the finished node `base`. `details` must cover all
    /// else that decides their commands.
    pub fn kept_group(&self, template: &Action, base: NodeId, details: Key) -> Result<KeptGroup, Problem> {
        let view = self.view_after(Some(base), Sources::Workspace).in_toolchain(&template.toolchain);
        let Action { info, cacheable, shareable, timeout, sees_git, .. } = template;
        let of_the_template = (Recipe::of(template, &view)?.key(), info, cacheable, shareable, timeout, sees_git);
        let of_the_view = (view.toolchain_settings(), self.graph.nodes[base].fingerprint);
        Ok(KeptGroup(Key::of(&(of_the_template, of_the_view, details))))
    }

    /// The footprint of an action that has ended. That of a kept result is read from the cache.
    pub(crate) fn chunks_of(&self, node: NodeId) -> Result<Vec<Arc<Chunk>>, Problem> {
        let Some(kept) = self.graph.kept_result(node) else { return Ok(self.graph.nodes[node].footprint.clone()) };
        let digests = self.graph.kept.footprint_of(&kept);
        Ok(digests.iter().map(|digest| Chunk::load(&self.world.store, digest)).collect::<Result<_, _>>()?)
    }

    /// Call it before [`Self::questions_of`] for a node whose result may be a kept one.
    pub fn load_footprint(&mut self, node: NodeId) -> Result<(), Problem> {
        if self.graph.nodes[node].footprint.is_empty() {
            self.graph.nodes[node].footprint = self.chunks_of(node)?;
        }
        Ok(())
    }

    /// Says that the verdicts of a shard which has ended count for nothing, since another shard takes its place.
    pub fn discard(&mut self, shard: NodeId) {
        self.graph.nodes[shard].is_discarded = true;
        (self.events)(Event::Discarded { id: shard.index() });
    }

    /// What a finished node wrote itself.
    pub fn layer(&self, node: NodeId) -> Option<&Layer> {
        self.graph.result_of(node).map(|result| &result.layer)
    }

    /// What an action wrote, whether it has succeeded or failed. The files of a failure may not be in the store.
    pub fn written_by(&self, node: NodeId) -> Option<&Layer> {
        self.layer(node).or(self.graph.nodes[node].layer_of_failure.as_deref())
    }

    /// What an action that has succeeded or failed has asked about the paths under `/forge`.
    pub fn questions_of(&self, node: NodeId) -> impl Iterator<Item = (&ViewPath, Knowledge)> {
        let modules =
            self.action_of(node).and_then(|action| action.selection.as_ref()).map_or(&[][..], |it| it.modules());
        let chunks = self.graph.nodes[node].footprint.iter().filter(|chunk| chunk.is_about_the_project());
        chunks.flat_map(|chunk| &chunk.questions).map(|question| {
            (&question.path, if modules.contains(&question.path) { Knowledge::Content } else { question.ask.into() })
        })
    }

    /// Whether a process of an action that has ended has opened the device that it was lent.
    pub fn has_opened_its_device(&self, node: NodeId) -> bool {
        self.questions_of(node).any(|(path, _)| Fact::at(path) == Some(Fact::OpenedDevice))
    }

    /// All that a finished action looked at. `None` if the cache no longer has that.
    pub fn footprint(&self, node: NodeId) -> Option<Vec<(ViewPath, Knowledge)>> {
        ExecutionRecord::load(&self.world.store, &self.record_of(node)?)?.questions(&self.world.store)
    }

    /// The [`ExecutionRecord`] of a finished action. It stands for all that the action was given and has read.
    pub fn record_of(&self, node: NodeId) -> Option<Digest> {
        self.graph.result_of(node)?.record
    }

    /// How long the longest command of a finished action took, wherever it ran.
    pub fn seconds_of(&self, node: NodeId) -> Option<f64> {
        Some(self.graph.result_of(node)?.seconds)
    }

    /// For each action, whether the cache would have its result if it depended on the finished node `after`.
    pub fn which_are_cached(&self, actions: Vec<Action>, after: NodeId) -> Result<Vec<bool>, Problem> {
        let visible = &self.graph.nodes[after].visible;
        let jobs = actions.into_iter().map(|action| Job { action: Arc::new(action), visible: visible.clone() });
        which_are_cached(self.world, &Vec::from_iter(jobs))
    }

    /// The action of `node`, if that is its work.
    pub fn action_of(&self, node: NodeId) -> Option<&Action> {
        if let Work::Run(action) = &self.graph.nodes[node].work { Some(action) } else { None }
    }

    /// The name of a node's action, without its target and its kind. Any other node has an empty name.
    pub fn name_of(&self, node: NodeId) -> String {
        match self.action_of(node) {
            Some(action) => action.info.name.clone(),
            None => {
                self.graph.kept_result(node).and_then(|kept| Some(kept.details().ok()?.info.name)).unwrap_or_default()
            }
        }
    }

    /// The verdicts of a test that has passed.
    pub fn cases(&self, node: NodeId) -> &[Case] {
        self.graph.result_of(node).map_or(&[], |result| &result.cases)
    }

    /// What a finished action printed.
    pub fn output(&self, node: NodeId) -> Result<Vec<u8>, Problem> {
        let digest = self.graph.result_of(node).and_then(|result| result.output);
        match digest {
            Some(digest) => Ok(self.world.store.read_blob(&digest)?),
            None => Ok(Vec::new()),
        }
    }
}
