//! The actions that must run on the farm. They hold nothing of this machine, and the farm shares out its own.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::turn::Turn;
use crate::NodeId;

pub(super) struct FarmQueue {
    most_in_flight: usize,
    waiting: BTreeMap<(Reverse<u64>, NodeId), Turn>,
    in_flight: FxHashMap<NodeId, Turn>,
}

impl FarmQueue {
    pub fn new(most_in_flight: usize) -> Self {
        Self { most_in_flight, waiting: BTreeMap::new(), in_flight: FxHashMap::default() }
    }

    pub fn push(&mut self, node: NodeId, priority: u64, turn: Turn) {
        self.waiting.insert((Reverse(priority), node), turn);
    }

    pub fn start_next(&mut self) -> Option<NodeId> {
        let mut waiting = self.waiting.iter().take_while(|_| self.in_flight.len() < self.most_in_flight);
        let (&place, _) = waiting.find(|(_, turn)| !turn.must_wait_for(self.in_flight.values()))?;
        self.in_flight.insert(place.1, self.waiting.remove(&place)?);
        Some(place.1)
    }

    /// Whether it was in flight.
    pub fn release(&mut self, node: NodeId) -> bool {
        self.in_flight.remove(&node).is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }
}
