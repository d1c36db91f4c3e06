//! The actions that must run, and the cores, memory and pools that they hold.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use forge_cache::Key;
use rustc_hash::FxHashMap;

use super::Limits;
use crate::{NodeId, Pool, Resources};

struct Claim {
    recipe: Key,
    cores: usize,
    memory: u64,
    pool: Option<Pool>,
}

pub(super) struct Queue {
    cores: usize,
    memory: u64,
    /// Highest priority first, then in the order of the graph.
    waiting: BTreeMap<(Reverse<u64>, NodeId), Claim>,
    running: FxHashMap<NodeId, Claim>,
}

impl Queue {
    pub fn new(limits: &Limits) -> Self {
        Self { cores: limits.cores, memory: limits.memory, waiting: BTreeMap::new(), running: FxHashMap::default() }
    }

    /// An action that asks for more than there is gets all there is, and so runs alone.
    pub fn push(&mut self, node: NodeId, priority: u64, recipe: Key, resources: &Resources, memory: u64) {
        let cores = resources.cores.unwrap_or(1).clamp(1, self.cores);
        let claim = Claim { recipe, cores, memory: memory.min(self.memory), pool: resources.pool.clone() };
        self.waiting.insert((Reverse(priority), node), claim);
    }

    /// The next action that may start, and the cores that it then holds.
    pub fn start_next(&mut self) -> Option<(NodeId, usize)> {
        let free_cores = self.cores - self.running.values().map(|claim| claim.cores).sum::<usize>();
        let free_memory = self.memory - self.running.values().map(|claim| claim.memory).sum::<u64>();
        let (&place, claim) =
            self.waiting.iter().take_while(|_| free_cores > 0).find(|(_, claim)| !self.is_held_back(claim))?;
        // Smaller actions do not overtake one that is short of room, or it might never get any.
        if claim.cores > free_cores || claim.memory > free_memory {
            return None;
        }
        let (node, cores) = (place.1, claim.cores);
        self.running.insert(node, self.waiting.remove(&place)?);
        Some((node, cores))
    }

    /// An action waits for a running twin, whose result is likely to be its own.
    fn is_held_back(&self, claim: &Claim) -> bool {
        let in_pool = self.running.values().filter(|other| other.pool == claim.pool).count();
        claim.pool.as_ref().is_some_and(|pool| in_pool >= pool.depth.max(1))
            || self.running.values().any(|other| other.recipe == claim.recipe)
    }

    pub fn release(&mut self, node: NodeId) {
        self.running.remove(&node);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }
}
