//! The actions that wait to be looked up. After an edit, those on the way from it to the end of the build come first.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex};
use petgraph::Direction::Incoming;
use rustc_hash::FxHashSet;

use super::Scheduler;
use crate::NodeId;
use crate::runner::Job;

/// Fewer take no time in any order.
const FEWEST_TO_SORT: usize = 32;

#[derive(Default)]
pub(super) struct Lookups {
    /// And whether it is closed.
    waiting: Mutex<(VecDeque<(NodeId, Job)>, bool)>,
    changed: Condvar,
}

impl Lookups {
    pub fn push(&self, node: NodeId, job: Job, is_urgent: bool) {
        let (jobs, _) = &mut *self.waiting.lock();
        if is_urgent {
            jobs.push_front((node, job))
        } else {
            jobs.push_back((node, job))
        }
        self.changed.notify_one();
    }

    /// `None` once it is closed.
    pub fn next(&self) -> Option<(NodeId, Job)> {
        let mut waiting = self.waiting.lock();
        self.changed.wait_while(&mut waiting, |(jobs, is_closed)| jobs.is_empty() && !*is_closed);
        waiting.0.pop_front()
    }

    pub fn close(&self) {
        *self.waiting.lock() = (VecDeque::new(), true);
        self.changed.notify_all();
    }
}

impl Scheduler<'_, '_> {
    /// First the actions that have an edited input, and then the others that their dependents wait for.
    pub(super) fn put_edits_first(&mut self, ready_before: usize) {
        let (graph, edited) = (&self.context.graph.0, &self.context.world.edited);
        if self.ready.len() < ready_before + FEWEST_TO_SORT || edited.is_empty() {
            return;
        }
        let is_edited =
            |node: &NodeId| self.action(*node).is_some_and(|it| it.inputs.iter().any(|it| edited.contains(it)));
        let first = FxHashSet::from_iter(self.ready.iter().copied().filter(is_edited));
        let dependents = FxHashSet::from_iter(first.iter().flat_map(|node| graph.neighbors_directed(*node, Incoming)));
        let second = FxHashSet::from_iter(dependents.into_iter().flat_map(|node| graph.neighbors(node)));
        self.ready.make_contiguous().sort_by_cached_key(|node| (!first.contains(node), !second.contains(node)));
    }
}
