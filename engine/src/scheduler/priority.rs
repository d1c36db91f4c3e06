//! An action's priority: the recorded time of the longest path from it to the end of the build.

use std::collections::hash_map::Entry;

use petgraph::Direction::Incoming;
use rustc_hash::FxHashMap;

use crate::runner::Runner;
use crate::{Graph, NodeId, Work};

/// What an action that never ran is taken to need.
const UNKNOWN_MILLISECONDS: u64 = 1000;

/// A test that failed last time is what its user waits for, so it counts as a year of work.
const AFTER_FAILURE: u64 = 365 * 24 * 3600 * 1000;

/// Worked out only for misses and what follows them, so that hits cost no trip to the index.
#[derive(Default)]
pub(super) struct Priorities(FxHashMap<NodeId, (u64, Option<u64>)>);

impl Priorities {
    /// Also gives the most memory that it took last time.
    pub fn of(&mut self, start: NodeId, graph: &Graph, runner: &dyn Runner) -> (u64, Option<u64>) {
        let dependents = |node| graph.0.neighbors_directed(node, Incoming);
        let mut to_visit = vec![(start, false)];
        while let Some((node, dependents_known)) = to_visit.pop() {
            if dependents_known {
                let (own, usage) = match &graph.0[node].work {
                    Work::Run(action) => runner.usage(action).map_or((UNKNOWN_MILLISECONDS, None), |usage| {
                        let urgency = if usage.failed.is_empty() { 0 } else { AFTER_FAILURE };
                        ((usage.seconds * 1000.0) as u64 + urgency, Some(usage.memory))
                    }),
                    _ => (0, None),
                };
                let after = dependents(node).filter_map(|dependent| Some(self.0.get(&dependent)?.0)).max();
                self.0.insert(node, (own + after.unwrap_or(0), usage));
            } else if let Entry::Vacant(unknown) = self.0.entry(node) {
                // Entered at once, so that a cycle ends the walk.
                unknown.insert((0, None));
                to_visit.push((node, true));
                to_visit.extend(dependents(node).map(|dependent| (dependent, false)));
            }
        }
        self.0[&start]
    }
}
