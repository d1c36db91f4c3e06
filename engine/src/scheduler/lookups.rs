//! The queue that feeds the lookup threads.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex};

use crate::exec::Job;
use crate::model::NodeId;

#[derive(Default)]
pub(super) struct LookupQueue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    jobs: VecDeque<(NodeId, Job)>,
    /// Set when the build ends, to let the lookup threads exit.
    is_closed: bool,
}

impl LookupQueue {
    /// An urgent job goes ahead of all the jobs that are waiting.
    pub fn push(&self, node: NodeId, job: Job, is_urgent: bool) {
        let mut state = self.state.lock();
        if is_urgent {
            state.jobs.push_front((node, job));
        } else {
            state.jobs.push_back((node, job));
        }
        self.changed.notify_one();
    }

    /// Waits for a job. Returns `None` once the queue is closed.
    pub fn next(&self) -> Option<(NodeId, Job)> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.jobs.is_empty() && !state.is_closed);
        state.jobs.pop_front()
    }

    /// Drops the waiting jobs, and wakes every lookup thread.
    pub fn close(&self) {
        *self.state.lock() = QueueState { jobs: VecDeque::new(), is_closed: true };
        self.changed.notify_all();
    }
}
