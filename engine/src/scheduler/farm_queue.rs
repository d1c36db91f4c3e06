//! The queue of actions that run on the farm.
//!
//! These actions hold no core, memory or device of this machine, and the farm shares out its own. So only their number
//! and their [`Constraints`] hold them back.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::constraints::Constraints;
use super::priority::QueuePosition;
use crate::model::NodeId;

pub(super) struct FarmQueue {
    max_in_flight: usize,
    waiting: BTreeMap<QueuePosition, Constraints>,
    in_flight: FxHashMap<NodeId, Constraints>,
}

impl FarmQueue {
    pub fn new(max_in_flight: usize) -> Self {
        Self { max_in_flight, waiting: BTreeMap::new(), in_flight: FxHashMap::default() }
    }

    pub fn push(&mut self, node: NodeId, priority: u64, constraints: Constraints) {
        self.waiting.insert(QueuePosition::new(priority, node), constraints);
    }

    /// Takes the first action that may start, and counts it as in flight.
    pub fn start_next(&mut self) -> Option<NodeId> {
        if self.in_flight.len() >= self.max_in_flight {
            return None;
        }
        let in_flight = self.in_flight.values();
        let (&position, _) =
            self.waiting.iter().find(|(_, constraints)| !constraints.must_wait_for(in_flight.clone()))?;
        let constraints = self.waiting.remove(&position)?;
        self.in_flight.insert(position.node, constraints);
        Some(position.node)
    }

    /// Records that the run of `node` has ended. Returns whether that run was on the farm.
    pub fn release(&mut self, node: NodeId) -> bool {
        self.in_flight.remove(&node).is_some()
    }

    /// Whether no action is in flight.
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }
}
