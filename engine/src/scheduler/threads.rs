//! The threads that look actions up, run them and do background tasks, and the messages that they send the scheduler.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::thread::Scope;

use forge_sandbox::Layer;

use super::lookups::LookupQueue;
use crate::exec::{Grant, Job, Lookup, RunContext, RunOutcome, Runner};
use crate::graph::{Background, Task};
use crate::model::{Blame, Event, NodeId, Problem};
use crate::view::World;

/// What another thread tells the scheduler's thread.
pub(super) enum Message {
    LookedUp(NodeId, Result<Lookup, Problem>),
    Ran(NodeId, Result<RunOutcome, Problem>),
    /// A background task has ended. The text is the name of its layer.
    TaskEnded(NodeId, String, Result<Layer, Problem>),
    /// A run or a task has an event to pass on.
    Event(Event),
}

/// Starts threads in one scope. Dropping it tells them all to stop, however the build ends, so that the scope can end.
pub(super) struct Threads<'scope, 'env> {
    pub scope: &'scope Scope<'scope, 'env>,
    pub runner: &'env dyn Runner,
    pub world: &'env Arc<World>,
    pub lookups: &'env LookupQueue,
    pub stop: &'env AtomicBool,
    pub messages: &'env Sender<Message>,
}

impl Threads<'_, '_> {
    pub fn spawn_lookup_thread(&self) {
        let Self { runner, lookups, messages, .. } = *self;
        self.scope.spawn(move || {
            while let Some((node, job)) = lookups.next() {
                forge_sandbox::step_aside();
                let lookup = catch_panic(|| runner.look_up(&job));
                messages.send(Message::LookedUp(node, lookup)).ok();
            }
        });
    }

    pub fn spawn_task(&self, node: NodeId, layer_name: String, task: Task) {
        let Self { world, stop, messages, .. } = *self;
        self.scope.spawn(move || {
            let events = &|event| drop(messages.send(Message::Event(event)));
            let layer = catch_panic(|| task(&Background { world, events, stop }));
            messages.send(Message::TaskEnded(node, layer_name, layer)).ok();
        });
    }

    pub fn spawn_run(&self, node: NodeId, job: Job, grant: Grant) {
        let Self { runner, stop, messages, .. } = *self;
        self.scope.spawn(move || {
            let events = &|event| drop(messages.send(Message::Event(event)));
            let context = RunContext { id: node.index(), grant, stop, events };
            let outcome = catch_panic(|| runner.run(&job, &context));
            // The context holds the device's lease. The device must be free before the scheduler hears of the end.
            drop(context);
            messages.send(Message::Ran(node, outcome)).ok();
        });
    }
}

impl Drop for Threads<'_, '_> {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.lookups.close();
    }
}

/// Turns a panic into a problem. A thread that panicked would otherwise leave the scheduler waiting for ever.
fn catch_panic<T>(work: impl FnOnce() -> Result<T, Problem>) -> Result<T, Problem> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result,
        Err(_) => Err(Problem::new(Blame::Action, "forge hit a bug of its own")),
    }
}
