//! The actions that must run, and the cores, memory, pools and devices that they hold.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use forge_cache::Key;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Limits;
use super::turn::Turn;
use crate::runner::Grant;
use crate::{DeviceRequest, NodeId, Problem, Resources};

struct Claim {
    turn: Turn,
    cores: usize,
    memory: u64,
    device: Option<Arc<dyn DeviceRequest>>,
}

pub(super) struct Queue {
    cores: usize,
    memory: u64,
    /// Highest priority first, then in the order of the graph.
    waiting: BTreeMap<(Reverse<u64>, NodeId), Claim>,
    running: FxHashMap<NodeId, Claim>,
    /// Those that must have the machine to themselves.
    pub loners: FxHashSet<NodeId>,
}

impl Queue {
    pub fn new(limits: &Limits) -> Self {
        let (waiting, running, loners) = Default::default();
        Self { cores: limits.cores, memory: limits.memory, waiting, running, loners }
    }

    /// An action that asks for more than there is gets all there is, and so runs alone.
    pub fn push(&mut self, node: NodeId, priority: u64, recipe: Key, resources: &Resources, memory: u64) {
        let cores = resources.cores_held(self.cores);
        let (turn, device) = (Turn::of(recipe, resources), resources.device.clone());
        let claim = Claim { turn, cores, memory: memory.min(self.memory), device };
        self.waiting.insert((Reverse(priority), node), claim);
    }

    /// The next action that may start, with what it then holds; or one that never can, with the reason.
    pub fn start_next(&mut self) -> Option<(NodeId, Result<Grant, Problem>)> {
        let free_cores = self.cores - self.running.values().map(|claim| claim.cores).sum::<usize>();
        let free_memory = self.memory - self.running.values().map(|claim| claim.memory).sum::<u64>();
        let (mut busy, mut chosen) = (Vec::new(), None);
        if self.running.keys().any(|node| self.loners.contains(node)) {
            return None;
        }
        for (&place, claim) in self.waiting.iter().take_while(|_| free_cores > 0) {
            let is_busy = |device| busy.iter().any(|other| Arc::ptr_eq(device, other));
            let running = self.running.values().map(|other| &other.turn);
            if claim.turn.must_wait_for(running) || claim.device.as_ref().is_some_and(is_busy) {
                continue;
            }
            // Smaller actions do not overtake one that is short of room, or it might never get any.
            let is_alone = self.loners.contains(&place.1);
            if claim.cores > free_cores || claim.memory > free_memory || (is_alone && !self.is_idle()) {
                break;
            }
            match claim.device.as_ref().map(|device| device.try_lease()).transpose() {
                Ok(Some(None)) => busy.extend(claim.device.clone()),
                lease => {
                    chosen = Some((
                        place,
                        lease.map(|lease| Grant {
                            cores: claim.cores,
                            is_alone,
                            is_remote: false,
                            lease: lease.flatten(),
                        }),
                    ));
                    break;
                }
            }
        }
        let (place, grant) = chosen?;
        let claim = self.waiting.remove(&place)?;
        self.running.extend(grant.is_ok().then_some((place.1, claim)));
        Some((place.1, grant))
    }

    pub fn release(&mut self, node: NodeId) {
        self.running.remove(&node);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn has_cores_to_spare(&self) -> bool {
        self.is_idle() && self.cores > 1
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }
}
