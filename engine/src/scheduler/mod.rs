//! Walks the graph: looks each needed action up as soon as it is ready, and runs the misses as resources allow.
//!
//! One thread owns the graph. Lookups have threads of their own, so a hit never waits for a core.

mod limits;
mod priority;
mod queue;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use fixedbitset::FixedBitSet;
use forge_cache::Key;
use forge_sandbox::ViewPath;
use parking_lot::Mutex;
use petgraph::Direction::Incoming;
use petgraph::visit::EdgeRef;
use rustc_hash::FxHashSet;

pub use self::limits::Limits;
use self::priority::Priorities;
use self::queue::Queue;
use crate::graph::State;
use crate::results::Outcome;
use crate::runner::{Attempt, Failed, Job, Lookup, Runner, Success};
use crate::{Action, Blame, Event, Expanded, Expansion, Failure, Finished, Link, NodeId, Problem, Show, Work};

/// For how long a miss waits for the lookups still under way, one of which may be on a longer path.
const PATIENCE: Duration = Duration::from_millis(30);

enum Message {
    LookedUp(NodeId, Result<Lookup, Problem>),
    Ran(NodeId, Result<Attempt, Problem>),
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
    let (lookups, lookups_to_do) = mpsc::channel::<(NodeId, Job)>();
    let (messages, inbox) = mpsc::channel();
    let (lookups_to_do, stop) = (&Mutex::new(lookups_to_do), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..limits.lookup_threads {
            let messages = messages.clone();
            let next = || lookups_to_do.lock().recv().ok().filter(|_| !stop.load(Ordering::Relaxed));
            scope.spawn(move || {
                while let Some((node, job)) = next() {
                    messages.send(Message::LookedUp(node, guarded(|| runner.look_up(&job)))).ok();
                }
            });
        }
        let _stop_when_leaving = StopOnDrop(stop);
        let mut scheduler = Scheduler::new(context, runner, limits, lookups);
        roots.iter().for_each(|&root| scheduler.want(root));
        loop {
            scheduler.advance()?;
            while let Some((node, job, cores)) = scheduler.next_to_run() {
                let messages = messages.clone();
                scope.spawn(move || messages.send(Message::Ran(node, guarded(|| runner.run(&job, cores, stop)))).ok());
            }
            if interrupted.load(Ordering::Relaxed) {
                return Err(Problem::new(Blame::Interrupt, "interrupted"));
            }
            if scheduler.looking_up == 0 && scheduler.queue.is_idle() {
                return scheduler.check_for_cycle(roots);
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

struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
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
    lookups: Sender<(NodeId, Job)>,
    looking_up: usize,
    held_since: Option<Instant>,
    priorities: Priorities,
    queue: Queue,
}

impl<'a, 'b> Scheduler<'a, 'b> {
    fn new(context: Expansion<'a>, runner: &'b dyn Runner, limits: &Limits, lookups: Sender<(NodeId, Job)>) -> Self {
        Self {
            context,
            runner,
            keep_going: limits.keep_going,
            winding_down: false,
            ready: VecDeque::new(),
            counted: FxHashSet::default(),
            lookups,
            looking_up: 0,
            held_since: None,
            priorities: Priorities::default(),
            queue: Queue::new(limits),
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
        while let Some(node) = to_visit.pop() {
            let graph = &self.context.graph.0;
            if graph[node].state != State::Idle {
                continue;
            }
            let unfinished = || graph.neighbors(node).filter(|&dependency| graph[dependency].state != State::Done);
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
    }

    /// Takes each ready node as far as this thread can.
    fn advance(&mut self) -> Result<(), Problem> {
        while let Some(node) = self.ready.pop_front().filter(|_| !self.winding_down) {
            self.work_out_view(node);
            if let Some(job) = self.job(node) {
                self.set_state(node, State::LookingUp);
                self.looking_up += 1;
                self.lookups.send((node, job)).ok();
                continue;
            }
            let Work::Expand(expand) = std::mem::replace(&mut self.context.graph.0[node].work, Work::Join) else {
                self.finish(node, None);
                continue;
            };
            self.set_state(node, State::Idle);
            match expand(&mut self.context, node) {
                Ok(Expanded::Layer { name, layer }) => {
                    self.finish(node, Some((name, Arc::new(Outcome { layer, ..Outcome::default() }))));
                }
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
    }

    fn next_to_run(&mut self) -> Option<(NodeId, Job, usize)> {
        let patient = self.looking_up > 0 && self.held_since.is_some_and(|since| since.elapsed() < PATIENCE);
        if self.winding_down || patient {
            return None;
        }
        let Some((node, cores)) = self.queue.start_next() else {
            self.held_since = self.held_since.filter(|_| self.looking_up > 0);
            return None;
        };
        let job = self.job(node)?;
        self.set_state(node, State::Running);
        self.emit(Event::Started { id: node.index(), info: job.action.info.clone() });
        Some((node, job, cores))
    }

    fn receive(&mut self, message: Message) -> Result<(), Problem> {
        let (node, handled) = match message {
            Message::LookedUp(node, lookup) => {
                self.looking_up -= 1;
                (node, lookup.and_then(|lookup| self.looked_up(node, lookup)))
            }
            Message::Ran(node, attempt) => {
                self.queue.release(node);
                match attempt {
                    Ok(Ok(success)) => (node, self.succeed(node, success)),
                    Ok(Err(failed)) => (node, self.ran_and_failed(node, *failed)),
                    Err(problem) => (node, Err(problem)),
                }
            }
        };
        handled.or_else(|problem| {
            self.emit(Event::Withdrawn { id: node.index() });
            match self.action(node).filter(|_| problem.blame == Blame::Action) {
                Some(action) => self.report(node, problem.about(&action.info)),
                None => self.report(node, problem),
            }
        })
    }

    fn looked_up(&mut self, node: NodeId, lookup: Lookup) -> Result<(), Problem> {
        match lookup {
            Lookup::Hit(success) => self.succeed(node, success)?,
            Lookup::Miss { recipe } => self.enqueue(node, recipe),
            Lookup::Needs { recipe, paths } => {
                if self.rescue(node, &paths)?.is_empty() {
                    self.enqueue(node, recipe);
                }
            }
        }
        Ok(())
    }

    fn enqueue(&mut self, node: NodeId, recipe: Key) {
        let Some(action) = self.action(node).cloned() else { return };
        let (priority, usage) = self.priorities.of(node, self.context.graph, self.runner);
        let memory = action.resources.memory.or(usage.map(|usage| usage.memory)).unwrap_or(0);
        self.set_state(node, State::Queued);
        self.held_since.get_or_insert_with(Instant::now);
        self.queue.push(node, priority, recipe, &action.resources, memory);
    }

    /// Gives a node the dependencies that would have supplied `paths`, and sends it back to wait for them.
    /// Returns the paths for which it found any.
    fn rescue(&mut self, node: NodeId, paths: &[ViewPath]) -> Result<Vec<ViewPath>, Problem> {
        let Some(rescue) = self.context.graph.0[node].rescue.clone() else { return Ok(Vec::new()) };
        let mut found = rescue(&mut self.context, paths)?;
        found.retain(|(_, producer)| !self.context.graph.0[node].visible.contains(producer.index()));
        let Some(info) = self.action(node).filter(|_| !found.is_empty()).map(|action| action.info.clone()) else {
            return Ok(Vec::new());
        };
        self.emit(Event::Withdrawn { id: node.index() });
        self.set_state(node, State::Idle);
        for (path, producer) in &found {
            self.context.graph.depend(node, Link::Sees, *producer);
            if self.action(*producer).is_some() {
                self.emit(Event::Warning(format!("{info} needs {path}, but does not depend on what makes it")));
            }
        }
        self.want(node);
        Ok(found.into_iter().map(|(path, _)| path).collect())
    }

    fn succeed(&mut self, node: NodeId, success: Success) -> Result<(), Problem> {
        if !success.regenerated.is_empty() && !self.rescue(node, &success.regenerated)?.is_empty() {
            return Ok(());
        }
        let Some(action) = self.action(node) else { return Ok(()) };
        let (info, repeats_output) = (action.info.clone(), action.show == Show::Always);
        let Success { outcome, seconds, shown: output, .. } = success;
        let (name, cases) = (info.to_string(), outcome.details.cases.clone());
        self.emit(Event::Finished(Finished {
            id: node.index(),
            info,
            seconds,
            output,
            repeats_output,
            cases,
            failure: None,
        }));
        self.finish(node, Some((name, outcome)));
        Ok(())
    }

    fn finish(&mut self, node: NodeId, written: Option<(String, Arc<Outcome>)>) {
        let graph = &mut self.context.graph.0;
        graph[node].state = State::Done;
        if let Some((name, outcome)) = written {
            self.context.world.layers.write().add(node.index(), name, graph[node].visible.clone(), &outcome.layer);
            graph[node].outcome = Some(outcome);
        }
        let mut dependents = graph.neighbors_directed(node, Incoming).detach();
        while let Some(dependent) = dependents.next_node(graph) {
            if let State::Waiting(count) = &mut graph[dependent].state {
                *count -= 1;
                if *count == 0 {
                    self.ready.push_back(dependent);
                }
            }
        }
    }

    fn ran_and_failed(&mut self, node: NodeId, failed: Failed) -> Result<(), Problem> {
        let needs = self.rescue(node, &failed.absent)?;
        if !needs.is_empty() {
            return self.runner.remember_needs(&failed, needs);
        }
        let Some(action) = self.action(node).cloned() else { return Ok(()) };
        let Failed { problem, seconds, output, cases, .. } = failed;
        self.note_failure(node, problem.blame);
        let (info, failure) = (action.info.clone(), Some(Failure { problem, arguments: action.arguments.clone() }));
        self.emit(Event::Finished(Finished {
            id: node.index(),
            info,
            seconds: Some(seconds),
            output,
            repeats_output: false,
            cases,
            failure,
        }));
        Ok(())
    }

    fn report(&mut self, node: NodeId, problem: Problem) -> Result<(), Problem> {
        if matches!(problem.blame, Blame::Transient | Blame::Interrupt) {
            return Err(problem);
        }
        self.note_failure(node, problem.blame);
        self.emit(Event::Problem(problem));
        Ok(())
    }

    fn note_failure(&mut self, node: NodeId, blame: Blame) {
        self.winding_down |= !self.keep_going && !matches!(blame, Blame::Test | Blame::NoTests);
        self.fail(node);
    }

    fn fail(&mut self, node: NodeId) {
        let (graph, mut doomed) = (&mut self.context.graph.0, vec![node]);
        while let Some(node) = doomed.pop() {
            if std::mem::replace(&mut graph[node].state, State::Failed) != State::Failed {
                let dependents = graph.neighbors_directed(node, Incoming);
                doomed.extend(dependents.filter(|&dependent| matches!(graph[dependent].state, State::Waiting(_))));
            }
        }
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
