//! An action's priority: the recorded time of the critical path, the longest from the action to the end of the build.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;

use petgraph::Direction::Incoming;
use rustc_hash::FxHashMap;

use crate::exec::Runner;
use crate::graph::{Graph, Work};
use crate::model::NodeId;

/// The time assumed for an action that has never run.
const DEFAULT_MILLISECONDS: u64 = 1000;

/// A test that failed last time is what its user waits for, so it counts as a year of work.
const FAILED_TEST_MILLISECONDS: u64 = 365 * 24 * 3600 * 1000;

/// The order of a queue: highest priority first, then in the order of the graph.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueuePosition {
    priority: Reverse<u64>,
    pub node: NodeId,
}

impl QueuePosition {
    pub fn new(priority: u64, node: NodeId) -> Self {
        Self { priority: Reverse(priority), node }
    }
}

/// What earlier runs say about a node.
#[derive(Clone, Copy, Default)]
pub(super) struct Estimate {
    /// In milliseconds.
    pub priority: u64,
    /// The most memory that the node's action took when it last ran.
    pub peak_memory: Option<u64>,
}

/// Estimates are worked out only for misses and their dependents, so that hits cost no trip to the index.
#[derive(Default)]
pub(super) struct Estimates {
    by_node: FxHashMap<NodeId, Estimate>,
}

impl Estimates {
    /// Estimates `start`, after each of its dependents that has no estimate yet.
    pub fn of(&mut self, start: NodeId, graph: &Graph, runner: &dyn Runner) -> Estimate {
        let dependents = |node| graph.nodes.neighbors_directed(node, Incoming);
        let mut to_visit = vec![(start, false)];
        while let Some((node, dependents_are_estimated)) = to_visit.pop() {
            if dependents_are_estimated {
                let mut estimate = estimate_without_dependents(&graph.nodes[node].work, runner);
                let later = dependents(node).filter_map(|dependent| self.by_node.get(&dependent));
                estimate.priority += later.map(|dependent| dependent.priority).max().unwrap_or(0);
                self.by_node.insert(node, estimate);
            } else if let Entry::Vacant(entry) = self.by_node.entry(node) {
                // A placeholder goes in at once, so that a cycle ends the walk.
                entry.insert(Estimate::default());
                to_visit.push((node, true));
                to_visit.extend(dependents(node).map(|dependent| (dependent, false)));
            }
        }
        self.by_node[&start]
    }
}

fn estimate_without_dependents(work: &Work, runner: &dyn Runner) -> Estimate {
    let Work::Run(action) = work else { return Estimate::default() };
    let Some(usage) = runner.usage(action) else {
        return Estimate { priority: DEFAULT_MILLISECONDS, peak_memory: None };
    };
    let mut priority = (usage.seconds * 1000.0) as u64;
    if !usage.failed.is_empty() {
        priority += FAILED_TEST_MILLISECONDS;
    }
    Estimate { priority, peak_memory: Some(usage.memory) }
}
