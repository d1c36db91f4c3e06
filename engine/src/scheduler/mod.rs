//! Walks the graph: looks each needed action up as soon as it is ready, and runs the misses as resources allow.
//!
//! One thread owns the graph. Lookups have threads of their own, so a hit never waits for a core.

mod farm_queue;
mod limits;
mod lookups;
mod outcomes;
mod priority;
mod queue;
#[cfg(test)]
mod tests;
mod turn;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use fixedbitset::FixedBitSet;
use petgraph::visit::EdgeRef;
use rustc_hash::FxHashSet;

use self::farm_queue::FarmQueue;
pub use self::limits::Limits;
use self::lookups::Lookups;
use self::priority::Priorities;
use self::queue::Queue;
use crate::graph::{State, Task};
use crate::runner::{Attempt, Caller, Grant, Job, Lookup, Place, Runner};
use crate::{Action, Background, Blame, Event, Expanded, Expansion, Layer, Link, NodeId, Problem, Work};

/// For how long a miss waits for the lookups still under way, one of which may be on a longer path.
const PATIENCE: Duration = Duration::from_millis(30);

enum Message {
    LookedUp(NodeId, Result<Lookup, Problem>),
    Ran(NodeId, Result<Attempt, Problem>),
    TaskEnded(NodeId, String, Result<Layer, Problem>),
    Said(Event),
}

/// Brings `roots` up to date, or as many as it can. Failures are events; an error means that the build was
/// interrupted, or should start again.
pub fn schedule(
    context: Expansion<'_>,
    roots: &[NodeId],
    runner: &dyn Runner,
    limits: &Limits,
    interrupted: &AtomicBool,
) -> Result<(), Problem> {
    let (messages, inbox) = mpsc::channel();
    let (lookups, stop) = (&Lookups::default(), &AtomicBool::new(false));
    let world = context.world;
    std::thread::scope(|scope| {
        for _ in 0..limits.lookup_threads {
            let messages = messages.clone();
            scope.spawn(move || {
                while let Some((node, job)) = lookups.next() {
                    forge_sandbox::step_aside();
                    messages.send(Message::LookedUp(node, guarded(|| runner.look_up(&job)))).ok();
                }
            });
        }
        let _stop_when_leaving = StopOnDrop(stop, lookups);
        let mut scheduler = Scheduler::new(context, runner, limits, lookups);
        roots.iter().for_each(|&root| scheduler.want(root));
        loop {
            scheduler.advance()?;
            for (node, name, task) in scheduler.tasks.drain(..) {
                let messages = messages.clone();
                scope.spawn(move || {
                    let events = &|event| drop(messages.send(Message::Said(event)));
                    let layer = guarded(|| task(&Background { world, events, stop }));
                    messages.send(Message::TaskEnded(node, name, layer)).ok()
                });
            }
            while let Some((node, job, grant)) = scheduler.next_to_run() {
                let messages = messages.clone();
                scope.spawn(move || {
                    let events = &|event| drop(messages.send(Message::Said(event)));
                    let caller = Caller { id: node.index(), stop, events };
                    messages.send(Message::Ran(node, guarded(|| runner.run(&job, grant, &caller)))).ok()
                });
            }
            if interrupted.load(Ordering::Relaxed) {
                return Err(Problem::new(Blame::Interrupt, "interrupted"));
            }
            if scheduler.has_ended() {
                scheduler.check_for_cycle(roots)?;
                return world.check_files_were_of_one_moment();
            }
            if let Ok(first) = inbox.recv_timeout(PATIENCE) {
                std::iter::once(first).chain(inbox.try_iter()).try_for_each(|message| scheduler.receive(message))?;
            }
        }
    })
}

/// A thread that panicked would otherwise leave the scheduler waiting for ever.
fn guarded<T>(work: impl FnOnce() -> Result<T, Problem>) -> Result<T, Problem> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Problem::new(Blame::Action, "forge hit a bug of its own")))
}

struct StopOnDrop<'a>(&'a AtomicBool, &'a Lookups);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
        self.1.close();
    }
}

struct Scheduler<'a, 'b> {
    context: Expansion<'a>,
    runner: &'b dyn Runner,
    keep_going: bool,
    /// After a failure nothing new starts, but what runs may finish: its result is worth keeping.
    winding_down: bool,
    ready: VecDeque<NodeId>,
    counted: FxHashSet<NodeId>,
    lookups: &'b Lookups,
    looking_up: usize,
    runs_ended: usize,
    /// Yet to be started.
    tasks: Vec<(NodeId, String, Task)>,
    in_background: usize,
    has_waited_for_others: bool,
    held_since: Option<Instant>,
    priorities: Priorities,
    queue: Queue,
    farm_queue: FarmQueue,
    /// Those that the farm could not take.
    returned: FxHashSet<NodeId>,
    /// Each target with each reason that has been given for running it here.
    kept_here: FxHashSet<String>,
}

impl<'a, 'b> Scheduler<'a, 'b> {
    fn new(context: Expansion<'a>, runner: &'b dyn Runner, limits: &Limits, lookups: &'b Lookups) -> Self {
        Self {
            context,
            runner,
            keep_going: limits.keep_going,
            winding_down: false,
            ready: VecDeque::new(),
            counted: FxHashSet::default(),
            lookups,
            looking_up: 0,
            runs_ended: 0,
            tasks: Vec::new(),
            in_background: 0,
            has_waited_for_others: false,
            held_since: None,
            priorities: Priorities::default(),
            queue: Queue::new(limits),
            farm_queue: FarmQueue::new(limits.remote_jobs),
            returned: FxHashSet::default(),
            kept_here: FxHashSet::default(),
        }
    }

    fn emit(&mut self, event: Event) {
        (self.context.events)(event);
    }

    fn set_state(&mut self, node: NodeId, state: State) {
        self.context.graph.0[node].state = state;
    }

    fn action(&self, node: NodeId) -> Option<&Arc<Action>> {
        if let Work::Run(action) = &self.context.graph.0[node].work { Some(action) } else { None }
    }

    fn job(&self, node: NodeId) -> Option<Job> {
        Some(Job { action: self.action(node)?.clone(), visible: self.context.graph.0[node].visible.clone() })
    }

    /// Asks for an idle node and all that it depends on.
    fn want(&mut self, root: NodeId) {
        let (mut to_visit, mut doomed) = (vec![root], Vec::new());
        let ready_before = self.ready.len();
        while let Some(node) = to_visit.pop() {
            let graph = &self.context.graph.0;
            if graph[node].state != State::Idle {
                continue;
            }
            let is_over = |state, link| state == State::Done || (state == State::Failed && link == Link::Outlasts);
            let awaited = graph.edges(node).filter(|edge| !is_over(graph[edge.target()].state, *edge.weight()));
            let unfinished = || awaited.clone().map(|edge| edge.target());
            let count = unfinished().count();
            to_visit.extend(unfinished());
            if unfinished().any(|dependency| graph[dependency].state == State::Failed) {
                doomed.push(node);
            }
            self.set_state(node, State::Waiting(count));
            if count == 0 {
                self.ready.push_back(node);
            }
            if self.action(node).is_some() && self.counted.insert(node) {
                self.emit(Event::Needed);
            }
        }
        doomed.into_iter().for_each(|node| self.fail(node));
        self.put_edits_first(ready_before);
    }

    /// Takes each ready node as far as this thread can.
    fn advance(&mut self) -> Result<(), Problem> {
        while let Some(node) = self.ready.pop_front().filter(|_| !self.winding_down) {
            self.context.graph.check_size()?;
            self.work_out_view(node);
            if let Some(job) = self.job(node) {
                self.set_state(node, State::LookingUp);
                self.looking_up += 1;
                self.lookups.push(node, job, self.context.graph.0[node].latest.is_some() && self.ready.is_empty());
                continue;
            }
            let expand = match std::mem::replace(&mut self.context.graph.0[node].work, Work::Join) {
                Work::Expand(expand) => expand,
                Work::Background(name, task) => {
                    self.set_state(node, State::Running);
                    self.in_background += 1;
                    self.tasks.push((node, name, task));
                    continue;
                }
                Work::Join | Work::Run(_) => {
                    self.finish(node, None);
                    continue;
                }
            };
            self.set_state(node, State::Idle);
            match expand(&mut self.context, node) {
                Ok(Expanded::Layer { name, layer }) => self.finish_with(node, name, layer),
                Ok(Expanded::Failed) => self.fail(node),
                Ok(Expanded::Then(work)) => {
                    self.context.graph.0[node].work = work;
                    self.want(node);
                }
                Err(problem) => self.report(node, problem)?,
            }
        }
        Ok(())
    }

    fn work_out_view(&mut self, node: NodeId) {
        let graph = &mut self.context.graph.0;
        let mut visible = FixedBitSet::new();
        visible.grow_and_insert(node.index());
        for edge in graph.edges(node).filter(|edge| *edge.weight() == Link::Sees) {
            visible.union_with(&graph[edge.target()].visible);
        }
        graph[node].visible = Arc::new(visible);
        graph[node].latest = graph.neighbors(node).filter_map(|dependency| graph[dependency].latest).max();
    }

    fn next_to_run(&mut self) -> Option<(NodeId, Job, Grant)> {
        let patient = self.looking_up > 0 && self.held_since.is_some_and(|since| since.elapsed() < PATIENCE);
        if self.winding_down {
            return None;
        } else if let Some(node) = self.farm_queue.start_next() {
            let cores = self.action(node)?.resources.cores.unwrap_or(1);
            let is_alone = self.queue.loners.contains(&node);
            return self.start(node, Grant { cores, is_alone, is_remote: true, lease: None });
        } else if patient && !self.queue.has_cores_to_spare() {
            // After an edit the only miss must not wait. One start among several cores changes little.
            return None;
        }
        while let Some((node, grant)) = self.queue.start_next() {
            match grant {
                Ok(grant) => return self.start(node, grant),
                Err(problem) => {
                    let has_no_farm = matches!(self.runner.place(self.action(node)?), Place::Here(None));
                    let hint = "`--remote-executor` runs it on a farm that has one";
                    let wants_a_hint = has_no_farm && problem.hints.is_empty();
                    self.cannot_run(node, if wants_a_hint { problem.hint(hint) } else { problem });
                }
            }
        }
        self.held_since = self.held_since.filter(|_| self.looking_up > 0);
        None
    }

    fn start(&mut self, node: NodeId, grant: Grant) -> Option<(NodeId, Job, Grant)> {
        let job = self.job(node)?;
        self.set_state(node, State::Running);
        self.emit(Event::Started { id: node.index(), info: job.action.info.clone() });
        Some((node, job, grant))
    }

    fn has_ended(&mut self) -> bool {
        if self.looking_up > 0 || self.in_background > 0 || !self.queue.is_idle() || !self.farm_queue.is_idle() {
            return false;
        }
        let waits_for_others = self.queue.has_waiting() && !self.winding_down;
        if waits_for_others && !std::mem::replace(&mut self.has_waited_for_others, true) {
            self.emit(Event::Note("waiting for a device that another forge process holds".into()));
        }
        !waits_for_others
    }

    /// With nothing left to do, a root that still waits can only be waiting for itself.
    fn check_for_cycle(&mut self, roots: &[NodeId]) -> Result<(), Problem> {
        let graph = &self.context.graph.0;
        let is_waiting = |node: &NodeId| matches!(graph[*node].state, State::Waiting(_));
        let (mut trail, mut next) = (Vec::new(), roots.iter().copied().find(is_waiting).filter(|_| !self.winding_down));
        while let Some(node) = next {
            if let Some(start) = trail.iter().position(|&earlier| earlier == node) {
                let actions = trail[start..].iter().filter_map(|&node| self.action(node));
                let mut names: Vec<_> = actions.map(|action| action.info.to_string()).collect();
                names.extend(names.first().cloned());
                self.emit(Event::Problem(Problem::input(format!("actions form a cycle: {}", names.join(" → ")))));
                break;
            }
            trail.push(node);
            next = graph.neighbors(node).find(is_waiting);
        }
        Ok(())
    }
}
