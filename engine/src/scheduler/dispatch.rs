//! Puts each miss in the queue of this machine or of the farm, and decides which action starts next.

use std::time::{Duration, Instant};

use forge_cache::Key;

use super::Scheduler;
use super::constraints::Constraints;
use crate::exec::{Destination, Grant, Job};
use crate::graph::State;
use crate::model::{Event, NodeId};

/// For how long a miss waits for the lookups still in flight, one of which may be on a longer path.
const MAX_WAIT_FOR_LOOKUPS: Duration = Duration::from_millis(30);

impl Scheduler<'_, '_> {
    pub(super) fn enqueue(&mut self, node: NodeId, recipe_key: Key) {
        let Some(action) = self.action(node).cloned() else { return };
        let estimate = self.estimates.of(node, self.context.graph, self.runner);
        self.set_state(node, State::Queued);
        match self.runner.destination(&action) {
            Destination::Farm if !self.refused_by_farm.contains(&node) => {
                self.farm_queue.push(node, estimate.priority, Constraints::new(recipe_key, &action.resources));
                return;
            }
            Destination::ThisMachine(Some(reason)) => self.explain_local_run(node, reason),
            Destination::Farm | Destination::ThisMachine(None) => {}
        }
        if self.first_miss_at.is_none() {
            self.first_miss_at = Some(Instant::now());
        }
        let memory = action.resources.memory.or(estimate.peak_memory).unwrap_or(0);
        self.local_queue.push(node, estimate.priority, recipe_key, &action.resources, memory);
    }

    /// Says why an action does not go to the farm, once for each target and reason.
    pub(super) fn explain_local_run(&mut self, node: NodeId, reason: &str) {
        let Some(action) = self.action(node) else { return };
        let note = format!("{} runs on this machine: it {reason}", action.info.target);
        if self.local_run_notes.insert(note.clone()) {
            self.emit(Event::Note(note));
        }
    }

    /// Marks the next action that may start as running, and returns it for the caller to run.
    pub(super) fn next_to_run(&mut self) -> Option<(NodeId, Job, Grant)> {
        if self.is_winding_down {
            return None;
        }
        if let Some(node) = self.farm_queue.start_next() {
            let cores = self.action(node)?.resources.cores.unwrap_or(1);
            let is_alone = self.local_queue.must_run_alone(node);
            return self.start(node, Grant { cores, is_alone, is_remote: true, lease: None });
        }
        if self.should_wait_for_lookups() {
            return None;
        }
        self.next_to_run_locally()
    }

    fn should_wait_for_lookups(&self) -> bool {
        // After an edit the only miss must not wait. One start among several cores changes little.
        if self.local_queue.is_idle_with_several_cores() {
            return false;
        }
        self.lookups_in_flight > 0 && self.first_miss_at.is_some_and(|at| at.elapsed() < MAX_WAIT_FOR_LOOKUPS)
    }

    fn next_to_run_locally(&mut self) -> Option<(NodeId, Job, Grant)> {
        while let Some((node, grant)) = self.local_queue.start_next() {
            match grant {
                Ok(grant) => return self.start(node, grant),
                // This machine has no device that would do.
                Err(mut problem) => {
                    let has_no_farm = self.runner.destination(self.action(node)?) == Destination::ThisMachine(None);
                    if has_no_farm && problem.hints.is_empty() {
                        problem = problem.hint("`--remote-executor` runs it on a farm that has one");
                    }
                    self.cannot_run(node, problem);
                }
            }
        }
        if self.lookups_in_flight == 0 {
            self.first_miss_at = None;
        }
        None
    }

    fn start(&mut self, node: NodeId, grant: Grant) -> Option<(NodeId, Job, Grant)> {
        let job = self.job(node)?;
        self.set_state(node, State::Running);
        self.emit(Event::Started { id: node.index(), info: job.action.info.clone() });
        Some((node, job, grant))
    }
}
