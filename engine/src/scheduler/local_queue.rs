//! The queue of actions that run on this machine, and the cores, memory, pools and devices that they hold.

use std::collections::BTreeMap;
use std::sync::Arc;

use forge_cache::Key;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Limits;
use super::constraints::Constraints;
use super::priority::QueuePosition;
use crate::exec::Grant;
use crate::model::{DeviceRequest, NodeId, Problem, Resources};

/// What an action needs before it can start, and then holds until it ends.
struct Requirements {
    constraints: Constraints,
    cores: usize,
    memory: u64,
    device: Option<Arc<dyn DeviceRequest>>,
}

pub(super) struct LocalQueue {
    total_cores: usize,
    total_memory: u64,
    waiting: BTreeMap<QueuePosition, Requirements>,
    running: FxHashMap<NodeId, Requirements>,
    /// The actions that must have the machine to themselves.
    run_alone: FxHashSet<NodeId>,
}

impl LocalQueue {
    pub fn new(limits: &Limits) -> Self {
        Self {
            total_cores: limits.cores,
            total_memory: limits.memory,
            waiting: BTreeMap::new(),
            running: FxHashMap::default(),
            run_alone: FxHashSet::default(),
        }
    }

    /// An action that asks for more than there is gets all there is, and so runs alone.
    pub fn push(&mut self, node: NodeId, priority: u64, recipe_key: Key, resources: &Resources, memory: u64) {
        let requirements = Requirements {
            constraints: Constraints::new(recipe_key, resources),
            cores: resources.cores_held(self.total_cores),
            memory: memory.min(self.total_memory),
            device: resources.device.clone(),
        };
        self.waiting.insert(QueuePosition::new(priority, node), requirements);
    }

    /// Takes the next action that may start, with what it then holds; or one that never can, with the reason.
    pub fn start_next(&mut self) -> Option<(NodeId, Result<Grant, Problem>)> {
        let (position, grant) = self.choose_next()?;
        let requirements = self.waiting.remove(&position)?;
        if grant.is_ok() {
            self.running.insert(position.node, requirements);
        }
        Some((position.node, grant))
    }

    /// Finds the action for [`Self::start_next`], and leases its device.
    fn choose_next(&self) -> Option<(QueuePosition, Result<Grant, Problem>)> {
        let free_cores = self.total_cores - self.running.values().map(|held| held.cores).sum::<usize>();
        let free_memory = self.total_memory - self.running.values().map(|held| held.memory).sum::<u64>();
        if free_cores == 0 || self.running.keys().any(|&node| self.must_run_alone(node)) {
            return None;
        }
        // Many actions share one device request. A request that found its devices busy is not tried again in this pass.
        let mut busy_requests = Vec::new();
        for (&position, needed) in &self.waiting {
            if needed.constraints.must_wait_for(self.running.values().map(|held| &held.constraints)) {
                continue;
            }
            if let Some(request) = &needed.device
                && busy_requests.iter().any(|&busy| Arc::ptr_eq(request, busy))
            {
                continue;
            }
            // Smaller actions do not overtake one that is short of room, or it might never get any.
            let is_alone = self.must_run_alone(position.node);
            if needed.cores > free_cores || needed.memory > free_memory || (is_alone && !self.is_idle()) {
                return None;
            }
            let lease = match &needed.device {
                None => None,
                Some(request) => match request.try_lease() {
                    Ok(Some(lease)) => Some(lease),
                    Ok(None) => {
                        busy_requests.push(request);
                        continue;
                    }
                    Err(problem) => return Some((position, Err(problem))),
                },
            };
            return Some((position, Ok(Grant { cores: needed.cores, is_alone, is_remote: false, lease })));
        }
        None
    }

    /// Frees the cores, memory and pools that `node` held, if it ran on this machine.
    pub fn release(&mut self, node: NodeId) {
        self.running.remove(&node);
    }

    /// Gives `node` the machine to itself whenever it runs from now on.
    pub fn set_run_alone(&mut self, node: NodeId) {
        self.run_alone.insert(node);
    }

    pub fn must_run_alone(&self, node: NodeId) -> bool {
        self.run_alone.contains(&node)
    }

    /// Whether no action is running.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn is_idle_with_several_cores(&self) -> bool {
        self.is_idle() && self.total_cores > 1
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }
}
