//! The actions that must run on the farm. They hold nothing of this machine, and the farm shares out its own.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use forge_cache::Key;
use rustc_hash::FxHashMap;

use crate::NodeId;

pub(super) struct FarmQueue {
    most_in_flight: usize,
    /// Each with its recipe key.
    waiting: BTreeMap<(Reverse<u64>, NodeId), Key>,
    in_flight: FxHashMap<NodeId, Key>,
}

impl FarmQueue {
    pub fn new(most_in_flight: usize) -> Self {
        Self { most_in_flight, waiting: BTreeMap::new(), in_flight: FxHashMap::default() }
    }

    pub fn push(&mut self, node: NodeId, priority: u64, recipe: Key) {
        self.waiting.insert((Reverse(priority), node), recipe);
    }

    /// An action waits for a twin in flight, whose result is likely to be its own.
    pub fn start_next(&mut self) -> Option<NodeId> {
        let mut waiting = self.waiting.iter().take_while(|_| self.in_flight.len() < self.most_in_flight);
        let (&place, &recipe) = waiting.find(|(_, recipe)| !self.in_flight.values().any(|other| other == *recipe))?;
        self.waiting.remove(&place);
        self.in_flight.insert(place.1, recipe);
        Some(place.1)
    }

    pub fn release(&mut self, node: NodeId) {
        self.in_flight.remove(&node);
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }
}
