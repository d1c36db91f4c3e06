//! What the scheduler makes of each lookup, run and task that ends.

use std::sync::Arc;
use std::time::Instant;

use forge_cache::Key;
use forge_sandbox::ViewPath;
use petgraph::Direction::Incoming;
use petgraph::visit::EdgeRef;

use super::turn::Turn;
use super::{Message, Scheduler};
use crate::graph::State;
use crate::results::Outcome;
use crate::runner::{Attempt, Failed, Lookup, Place, Success};
use crate::{Blame, Event, Failure, Finished, Layer, Link, NodeId, Problem, Show, Trace, secrets};

impl Scheduler<'_, '_> {
    pub(super) fn receive(&mut self, message: Message) -> Result<(), Problem> {
        let (node, handled) = match message {
            Message::LookedUp(node, lookup) => {
                self.looking_up -= 1;
                (node, lookup.and_then(|lookup| self.looked_up(node, lookup)))
            }
            Message::Ran(node, attempt) => {
                self.queue.release(node);
                let was_remote = self.farm_queue.release(node);
                match attempt {
                    Ok(Attempt::Succeeded(success)) => (node, self.succeed(node, success)),
                    Ok(Attempt::Failed(failed)) => (node, self.ran_and_failed(node, *failed)),
                    Ok(Attempt::Void(sickness)) => {
                        self.emit(Event::Withdrawn { id: node.index() });
                        self.emit(Event::Warning(sickness));
                        self.ready.push_back(node);
                        return Ok(());
                    }
                    Ok(Attempt::Crowded(what)) => {
                        self.emit(Event::Withdrawn { id: node.index() });
                        let name = self.action(node).map(|action| action.info.to_string()).unwrap_or_default();
                        let how = if was_remote { "" } else { " alone" };
                        self.emit(Event::Note(format!("{name} {what}, and runs again{how}")));
                        self.queue.loners.insert(node);
                        self.ready.push_back(node);
                        return Ok(());
                    }
                    Ok(Attempt::Unserved(problem)) => {
                        self.emit(Event::Withdrawn { id: node.index() });
                        self.cannot_run(node, problem);
                        return Ok(());
                    }
                    Ok(Attempt::Returned(why)) => {
                        self.emit(Event::Withdrawn { id: node.index() });
                        self.say_why_it_runs_here(node, &why);
                        self.returned.insert(node);
                        self.ready.push_back(node);
                        return Ok(());
                    }
                    Err(problem) => (node, Err(problem)),
                }
            }
            Message::TaskEnded(node, name, layer) => {
                self.in_background -= 1;
                (node, layer.map(|layer| self.finish_with(node, name, layer)))
            }
            Message::Said(event) => {
                self.emit(event);
                return Ok(());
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
            Lookup::Skipped => self.fail(node),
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
        let (priority, last_peak) = self.priorities.of(node, self.context.graph, self.runner);
        let memory = action.resources.memory.or(last_peak).unwrap_or(0);
        self.set_state(node, State::Queued);
        match self.runner.place(&action) {
            Place::Farm if !self.returned.contains(&node) => {
                return self.farm_queue.push(node, priority, Turn::of(recipe, &action.resources));
            }
            Place::Here(Some(why)) => self.say_why_it_runs_here(node, why),
            _ => {}
        }
        self.held_since.get_or_insert_with(Instant::now);
        self.queue.push(node, priority, recipe, &action.resources, memory);
    }

    fn say_why_it_runs_here(&mut self, node: NodeId, why: &str) {
        let note = self.action(node).map(|action| format!("{} runs on this machine: it {why}", action.info.target));
        if let Some(note) = note.filter(|note| self.kept_here.insert(note.clone())) {
            self.emit(Event::Note(note));
        }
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
        let Success { outcome, seconds, shown: output, exhibits, memory, trace, .. } = success;
        let trace = self.traced(node, *trace, seconds.is_some());
        let (name, cases) = (info.to_string(), outcome.details.cases.clone());
        let origin = (!cases.is_empty()).then(|| Box::new(outcome.details.origin.clone()));
        self.emit(Event::Finished(Finished {
            id: node.index(),
            info,
            seconds,
            output,
            repeats_output,
            cases,
            origin,
            exhibits,
            failure: None,
            memory,
            trace,
        }));
        self.finish(node, Some((name, outcome)));
        Ok(())
    }

    fn traced(&mut self, node: NodeId, trace: Trace, has_run: bool) -> Box<Trace> {
        let latest = &mut self.context.graph.0[node].latest;
        let after = latest.map(|(_, earlier)| earlier.index());
        self.runs_ended += 1;
        *latest = has_run.then_some((self.runs_ended, node)).or(*latest);
        Box::new(Trace { after, ..trace })
    }

    pub(super) fn finish(&mut self, node: NodeId, written: Option<(String, Arc<Outcome>)>) {
        let graph = &mut self.context.graph.0;
        graph[node].state = State::Done;
        if let Some((name, outcome)) = written {
            self.context.world.layers.write().add(node.index(), name, graph[node].visible.clone(), &outcome.layer);
            graph[node].outcome = Some(outcome);
        }
        let (mut dependents, ready_before) = (graph.neighbors_directed(node, Incoming).detach(), self.ready.len());
        while let Some(dependent) = dependents.next_node(&self.context.graph.0) {
            self.wait_for_one_less(dependent);
        }
        self.put_edits_first(ready_before);
    }

    fn wait_for_one_less(&mut self, node: NodeId) {
        if let State::Waiting(count) = &mut self.context.graph.0[node].state {
            *count -= 1;
            if *count == 0 {
                self.ready.push_back(node);
            }
        }
    }

    pub(super) fn finish_with(&mut self, node: NodeId, name: String, layer: Layer) {
        self.finish(node, Some((name, Arc::new(Outcome { layer, ..Outcome::default() }))));
    }

    /// A missing device stops nothing else: what needs none still builds and runs.
    pub(super) fn cannot_run(&mut self, node: NodeId, problem: Problem) {
        if let Some(action) = self.action(node).cloned() {
            let cases = action.cases_not_run(&format!("it {problem}"));
            self.emit(Event::Unrun { info: action.info.clone(), cases, problem });
        }
        self.fail(node);
    }

    fn ran_and_failed(&mut self, node: NodeId, failed: Failed) -> Result<(), Problem> {
        let needs = self.rescue(node, &failed.absent)?;
        if !needs.is_empty() {
            return self.runner.remember_needs(&failed, needs);
        }
        let Some(action) = self.action(node).cloned() else { return Ok(()) };
        let Failed { problem, seconds, output, cases, exhibits, filter, memory, trace, .. } = failed;
        let trace = self.traced(node, trace, true);
        self.note_failure(node, problem.blame);
        let (info, failure) = (
            action.info.clone(),
            Some(Box::new(Failure { problem, arguments: secrets::masked_arguments(&action).into(), filter })),
        );
        self.emit(Event::Finished(Finished {
            id: node.index(),
            info,
            seconds: Some(seconds),
            output,
            repeats_output: false,
            cases,
            origin: None,
            exhibits,
            failure,
            memory,
            trace,
        }));
        Ok(())
    }

    pub(super) fn report(&mut self, node: NodeId, problem: Problem) -> Result<(), Problem> {
        if matches!(problem.blame, Blame::Transient | Blame::Edited | Blame::Interrupt) {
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

    pub(super) fn fail(&mut self, node: NodeId) {
        let (graph, mut doomed, mut released) = (&mut self.context.graph.0, vec![node], Vec::new());
        while let Some(node) = doomed.pop() {
            if std::mem::replace(&mut graph[node].state, State::Failed) != State::Failed {
                let edges = graph.edges_directed(node, Incoming);
                for edge in edges.filter(|edge| matches!(graph[edge.source()].state, State::Waiting(_))) {
                    if *edge.weight() == Link::Outlasts { &mut released } else { &mut doomed }.push(edge.source());
                }
            }
        }
        released.into_iter().for_each(|dependent| self.wait_for_one_less(dependent));
    }
}
