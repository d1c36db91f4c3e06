//! The graph of a build. It only ever grows, and only the scheduler's thread touches it.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use fixedbitset::FixedBitSet;
use forge_cache::Digest;
use forge_sandbox::{Layer, ViewPath};
use petgraph::graph::{DiGraph, NodeIndex};

use crate::results::Outcome;
use crate::{Action, ActionView, Case, Event, Problem, Sources, World};

pub type NodeId = NodeIndex<u32>;

/// Each holds a bit for every earlier one, which comes to 4 GB for so many.
const MOST_NODES: usize = 250_000;

/// How a node depends on another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    /// The other's layer is in its view, with all that the other sees.
    Sees,
    /// It only waits. This keeps one project's build folder out of another's.
    After,
    /// It waits, and goes on even if the other fails.
    Outlasts,
}

type Expander = Box<dyn FnOnce(&mut Expansion<'_>, NodeId) -> Result<Expanded, Problem>>;

pub(crate) type Task = Box<dyn FnOnce(&Background<'_>) -> Result<Layer, Problem> + Send>;

/// Given the paths that an action looked for in vain or read too early, finds the nodes that it should have depended on.
pub type Rescue = Rc<dyn Fn(&mut Expansion<'_>, &[ViewPath]) -> Result<Vec<(ViewPath, NodeId)>, Problem>>;

pub enum Work {
    /// Nothing but to wait for its dependencies.
    Join,
    Run(Arc<Action>),
    /// Decides what to do once its dependencies are done, and may add nodes.
    Expand(Expander),
    /// Work of forge's own that is too slow for the scheduler's thread, with the name of its layer. It holds no core.
    Background(String, Task),
}

impl Work {
    pub fn expand(expander: impl FnOnce(&mut Expansion<'_>, NodeId) -> Result<Expanded, Problem> + 'static) -> Self {
        Self::Expand(Box::new(expander))
    }

    pub fn background(
        name: String,
        task: impl FnOnce(&Background<'_>) -> Result<Layer, Problem> + Send + 'static,
    ) -> Self {
        Self::Background(name, Box::new(task))
    }
}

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
    /// Nothing has asked for it.
    Idle,
    /// For this many dependencies.
    Waiting(usize),
    LookingUp,
    Queued,
    Running,
    Done,
    /// It failed, or a dependency did.
    Failed,
}

pub(crate) struct Node {
    pub work: Work,
    pub state: State,
    pub rescue: Option<Rescue>,
    /// The nodes whose layers it sees, and itself. It is known once its dependencies are done.
    pub visible: Arc<FixedBitSet>,
    pub outcome: Option<Arc<Outcome>>,
    /// The last action to run among itself and all that it waited for: when it ended, by a count, and its node.
    pub latest: Option<(usize, NodeId)>,
}

/// An edge leads from a node to its dependency.
#[derive(Default)]
pub struct Graph(pub(crate) DiGraph<Node, Link>);

impl Graph {
    pub fn add(&mut self, work: Work) -> NodeId {
        let toolchain = if let Work::Run(action) = &work { action.toolchain.node } else { None };
        let node = self.0.add_node(Node {
            work,
            state: State::Idle,
            rescue: None,
            visible: Arc::default(),
            outcome: None,
            latest: None,
        });
        toolchain.into_iter().for_each(|toolchain| self.depend(node, Link::Sees, toolchain));
        node
    }

    pub fn add_with(&mut self, work: Work, link: Link, dependencies: impl IntoIterator<Item = NodeId>) -> NodeId {
        let node = self.add(work);
        dependencies.into_iter().for_each(|dependency| self.depend(node, link, dependency));
        node
    }

    /// `node` must be new, or the one that is expanding.
    pub fn depend(&mut self, node: NodeId, link: Link, dependency: NodeId) {
        debug_assert_eq!(self.0[node].state, State::Idle);
        self.0.add_edge(node, dependency, link);
    }

    pub fn set_rescue(&mut self, node: NodeId, rescue: Rescue) {
        self.0[node].rescue = Some(rescue);
    }

    /// The accounts of the actions that `roots` depend on, or `None` unless all of those are done.
    pub fn accounts_under(&self, roots: impl IntoIterator<Item = NodeId>) -> Option<Vec<Digest>> {
        let (mut to_visit, mut seen, mut accounts) =
            (Vec::from_iter(roots), FixedBitSet::with_capacity(self.0.node_count()), Vec::new());
        while let Some(node) = to_visit.pop() {
            if !seen.put(node.index()) {
                self.is_done(node).then_some(())?;
                accounts.extend(self.0[node].outcome.as_ref().and_then(|outcome| outcome.details.account));
                to_visit.extend(self.0.neighbors(node));
            }
        }
        Some(accounts)
    }

    pub fn check_size(&self) -> Result<(), Problem> {
        if self.0.node_count() <= MOST_NODES {
            return Ok(());
        }
        Err(Problem::input(format!("the build has more than {MOST_NODES} steps")).hint("ask for fewer targets at once"))
    }

    pub fn is_done(&self, node: NodeId) -> bool {
        self.0[node].state == State::Done
    }
}

/// What a task in the background may use.
pub struct Background<'a> {
    pub world: &'a Arc<World>,
    pub events: &'a (dyn Fn(Event) + Sync),
    /// Set when the build no longer waits for it.
    pub stop: &'a AtomicBool,
}

/// What a node may do while it expands.
pub struct Expansion<'a> {
    pub graph: &'a mut Graph,
    pub world: &'a Arc<World>,
    pub events: &'a mut dyn FnMut(Event),
}

impl Expansion<'_> {
    /// The files as they are after `node`, or with no layer at all, in the `host` toolchain.
    pub fn view_after(&self, node: Option<NodeId>, sources: Sources) -> ActionView {
        let visible = node.map(|node| self.graph.0[node].visible.clone());
        ActionView::new(self.world, visible.unwrap_or_default(), sources, false)
    }

    /// What a finished node wrote itself.
    pub fn layer(&self, node: NodeId) -> Option<&Layer> {
        self.graph.0[node].outcome.as_ref().map(|outcome| &outcome.layer)
    }

    /// Of an action, without its target and its kind.
    pub fn name_of(&self, node: NodeId) -> String {
        if let Work::Run(action) = &self.graph.0[node].work { action.info.name.clone() } else { String::new() }
    }

    /// The verdicts of a test that has passed.
    pub fn cases(&self, node: NodeId) -> &[Case] {
        self.graph.0[node].outcome.as_ref().map_or(&[], |outcome| &outcome.details.cases)
    }

    /// What a finished action printed.
    pub fn output(&self, node: NodeId) -> Result<Vec<u8>, Problem> {
        let digest = self.graph.0[node].outcome.as_ref().and_then(|outcome| outcome.details.output);
        Ok(digest.map(|digest| self.world.store.read_blob(&digest)).transpose()?.unwrap_or_default())
    }
}
