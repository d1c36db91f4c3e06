//! Walks the graph: looks each needed action up as soon as it is ready, and runs the misses as resources allow.
//!
//! One thread owns the graph. Lookups have threads of their own, so a hit never waits for a core.
//!
//! [`schedule`] is the main loop. An action passes through these files:
//!
//! 1. `walk.rs` marks it as wanted, and sends it to be looked up once its dependencies are done. `kept.rs` spares
//!    it that if its result from the last build still holds.
//! 2. `dispatch.rs` puts a miss in the queue of this machine or of the farm, and starts it when there is room.
//! 3. `threads.rs` makes the calls to the [`Runner`], and sends each result back as a message.
//! 4. `outcomes.rs` handles that message: the action finishes, fails, or goes round again.

mod constraints;
mod dispatch;
mod farm_queue;
mod kept;
mod limits;
mod local_queue;
mod lookups;
mod outcomes;
mod priority;
#[cfg(test)]
mod tests;
mod threads;
mod walk;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use self::farm_queue::FarmQueue;
pub use self::limits::Limits;
use self::local_queue::LocalQueue;
use self::lookups::LookupQueue;
use self::priority::Estimates;
use self::threads::Threads;
use crate::exec::{Job, Runner};
use crate::graph::{GraphContext, State, Task, Work};
use crate::model::{Action, Blame, Event, NodeId, Problem};

/// The longest wait for a message. No message announces an interrupt, a device that another process has given back,
/// or the end of a miss's wait for lookups.
const POLL_INTERVAL: Duration = Duration::from_millis(30);

/// Brings `roots` up to date, or as many as it can. Failures are events; an error means that the build was
/// interrupted, or should start again.
pub(crate) fn schedule(
    context: GraphContext<'_>,
    roots: &[NodeId],
    runner: &dyn Runner,
    limits: &Limits,
    interrupted: &AtomicBool,
) -> Result<(), Problem> {
    let (messages, inbox) = mpsc::channel();
    let lookups = LookupQueue::default();
    let stop = AtomicBool::new(false);
    let world = context.world;
    world.layers.write().reserve(context.graph.kept.count());
    std::thread::scope(|scope| {
        let threads = Threads { scope, runner, world, lookups: &lookups, stop: &stop, messages: &messages };
        for _ in 0..limits.lookup_threads {
            threads.spawn_lookup_thread();
        }
        let mut scheduler = Scheduler::new(context, runner, limits, &lookups);
        for &root in roots {
            scheduler.want(root);
        }
        loop {
            scheduler.advance_ready_nodes()?;
            for (node, layer_name, task) in scheduler.tasks_to_start.drain(..) {
                threads.spawn_task(node, layer_name, task);
            }
            while let Some((node, job, grant)) = scheduler.next_to_run() {
                threads.spawn_run(node, job, grant);
            }
            if interrupted.load(Ordering::Relaxed) {
                return Err(Problem::new(Blame::Interrupt, "interrupted"));
            }
            if scheduler.has_ended() {
                scheduler.report_any_cycle(roots);
                for check in std::mem::take(&mut scheduler.context.graph.final_checks) {
                    check(&scheduler.context).map_err(|problem| scheduler.without_a_second_chance(problem))?;
                }
                return scheduler.check_for_edits();
            }
            let longest_wait = if scheduler.has_nodes_to_advance() { Duration::ZERO } else { POLL_INTERVAL };
            if let Ok(first) = inbox.recv_timeout(longest_wait) {
                scheduler.handle_message(first)?;
                for message in inbox.try_iter() {
                    scheduler.handle_message(message)?;
                }
                scheduler.wind_down_if_due();
            }
            if scheduler.is_ended_early {
                return Ok(());
            }
        }
    })
}

struct Scheduler<'a, 'b> {
    context: GraphContext<'a>,
    runner: &'b dyn Runner,
    /// See [`Limits::keep_going`].
    keep_going: bool,
    has_failures: bool,
    failed_tests: Vec<NodeId>,
    /// After the first failure: the nodes that must end before the build winds down. See [`crate::Graph::wait_after_a_failure`].
    awaited: Option<Vec<NodeId>>,
    /// After a failure nothing new starts, but running actions may finish: their results are worth keeping.
    is_winding_down: bool,
    /// See [`crate::exec::RunOutcome::EndBuild`].
    is_ended_early: bool,

    /// The wanted nodes that have no dependency left to wait for.
    ready: VecDeque<NodeId>,
    /// The same, for those that are likely to have a kept result. They come after all the others.
    likely_kept: Vec<NodeId>,
    /// The nodes whose ready dependencies have been moved to the top of `likely_kept`, which is done once for each.
    dependents_served: FxHashSet<NodeId>,
    lookups: &'b LookupQueue,
    /// How many lookups are queued or under way.
    lookups_in_flight: usize,
    /// The background tasks that have no thread yet, each with the name of its layer.
    tasks_to_start: Vec<(NodeId, String, Task)>,
    /// How many background tasks have not ended, including `tasks_to_start`.
    tasks_in_flight: usize,
    /// How many actions have ended, hits included. It numbers each [`crate::graph::EndedRun`].
    actions_ended: usize,

    estimates: Estimates,
    local_queue: LocalQueue,
    farm_queue: FarmQueue,
    /// When the current batch of lookups put its first miss in the local queue.
    first_miss_at: Option<Instant>,
    /// The actions that the farm could not take, and that therefore run on this machine.
    refused_by_farm: FxHashSet<NodeId>,

    /// The actions for which [`Event::Needed`] has been sent. An action that is wanted again must not count twice.
    announced: FxHashSet<NodeId>,
    /// The notes sent so far that say why a target runs on this machine, so that none is repeated.
    local_run_notes: FxHashSet<String>,
    has_announced_device_wait: bool,
}

impl<'a, 'b> Scheduler<'a, 'b> {
    fn new(context: GraphContext<'a>, runner: &'b dyn Runner, limits: &Limits, lookups: &'b LookupQueue) -> Self {
        Self {
            context,
            runner,
            keep_going: limits.keep_going,
            has_failures: false,
            failed_tests: Vec::new(),
            awaited: None,
            is_winding_down: false,
            is_ended_early: false,
            ready: VecDeque::new(),
            likely_kept: Vec::new(),
            dependents_served: FxHashSet::default(),
            lookups,
            lookups_in_flight: 0,
            tasks_to_start: Vec::new(),
            tasks_in_flight: 0,
            actions_ended: 0,
            estimates: Estimates::default(),
            local_queue: LocalQueue::new(limits),
            farm_queue: FarmQueue::new(limits.remote_jobs),
            first_miss_at: None,
            refused_by_farm: FxHashSet::default(),
            announced: FxHashSet::default(),
            local_run_notes: FxHashSet::default(),
            has_announced_device_wait: false,
        }
    }

    fn emit(&mut self, event: Event) {
        (self.context.events)(event);
    }

    fn set_state(&mut self, node: NodeId, state: State) {
        self.context.graph.nodes[node].state = state;
    }

    /// The action of `node`, or `None` if the node does another kind of work.
    fn action(&self, node: NodeId) -> Option<&Arc<Action>> {
        match &self.context.graph.nodes[node].work {
            Work::Run(action) => Some(action),
            _ => None,
        }
    }

    fn job(&self, node: NodeId) -> Option<Job> {
        let action = self.action(node)?.clone();
        let visible = self.context.graph.nodes[node].visible.clone();
        Some(Job { action, visible })
    }

    fn has_nodes_to_advance(&self) -> bool {
        !self.is_winding_down && !self.likely_kept.is_empty()
    }

    /// Whether nothing is under way, and nothing more will start.
    fn has_ended(&mut self) -> bool {
        let has_running_actions = !self.local_queue.is_idle() || !self.farm_queue.is_idle();
        if has_running_actions || self.lookups_in_flight > 0 || self.tasks_in_flight > 0 || self.has_nodes_to_advance()
        {
            return false;
        }
        if self.is_winding_down || !self.local_queue.has_waiting() {
            return true;
        }
        // This build holds nothing, so a queued action can only be waiting for another process.
        if !self.has_announced_device_wait {
            self.has_announced_device_wait = true;
            self.emit(Event::Note("waiting for a device that another forge process holds".into()));
        }
        false
    }

    /// Has the build start again if it may have mixed old and new files. A build with a failure only warns, since
    /// running a failed test again could turn it green.
    fn check_for_edits(&mut self) -> Result<(), Problem> {
        let Some(file) = self.context.world.find_edit_during_the_build()? else { return Ok(()) };
        let message = format!("{file} changed during the build");
        if !self.has_failures {
            let hint = "it keeps changing: stop what writes to it, or list it under `exclude` in forge.toml";
            return Err(Problem::new(Blame::Edited, message).hint(hint));
        }
        self.context.world.forbid_replay();
        self.emit(Event::Warning(format!("{message}, which may be what made it fail")));
        Ok(())
    }
}
