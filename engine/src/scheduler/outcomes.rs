//! What the scheduler does when a lookup, a run or a background task ends.

use forge_sandbox::ViewPath;

use super::Scheduler;
use super::threads::Message;
use crate::exec::{Failed, Lookup, RunOutcome, Success};
use crate::graph::{Dependency, EndedRun, State};
use crate::model::{ActionMetadata, Blame, Event, Failure, Finished, NodeId, Problem, Show};

impl Scheduler<'_, '_> {
    /// An error ends the build. See [`Self::report`].
    pub(super) fn handle_message(&mut self, message: Message) -> Result<(), Problem> {
        match message {
            Message::LookedUp(node, lookup) => {
                self.lookups_in_flight -= 1;
                if let Err(problem) = lookup.and_then(|lookup| self.handle_lookup(node, lookup)) {
                    self.handle_error(node, problem)?;
                }
            }
            Message::Ran(node, outcome) => {
                self.local_queue.release(node);
                let was_remote = self.farm_queue.release(node);
                if let Err(problem) = outcome.and_then(|outcome| self.handle_attempt(node, outcome, was_remote)) {
                    self.handle_error(node, problem)?;
                }
            }
            Message::TaskEnded(node, layer_name, layer) => {
                self.tasks_in_flight -= 1;
                match layer {
                    Ok(layer) => self.finish_with_layer(node, layer_name, layer),
                    Err(problem) => self.handle_error(node, problem)?,
                }
            }
            Message::Event(event) => self.emit(event),
        }
        Ok(())
    }

    fn handle_lookup(&mut self, node: NodeId, lookup: Lookup) -> Result<(), Problem> {
        match lookup {
            Lookup::Hit(success) => self.handle_success(node, success)?,
            Lookup::Miss { recipe_key } => self.enqueue(node, recipe_key),
            Lookup::Skipped => self.fail(node),
            Lookup::Needs { recipe_key, paths } => {
                if self.discover_dependencies(node, &paths)?.is_empty() {
                    self.enqueue(node, recipe_key);
                }
            }
        }
        Ok(())
    }

    fn handle_attempt(&mut self, node: NodeId, outcome: RunOutcome, was_remote: bool) -> Result<(), Problem> {
        match outcome {
            RunOutcome::Succeeded(success) => self.handle_success(node, success)?,
            RunOutcome::Failed(failed) => self.handle_failure(node, *failed)?,
            RunOutcome::DeviceBroke(fault) => {
                self.take_back(node);
                self.emit(Event::Warning(fault));
                self.ready.push_back(node);
            }
            RunOutcome::RunAgainAlone(reason) => {
                self.take_back(node);
                let name = self.action(node).map(|action| action.info.to_string()).unwrap_or_default();
                let alone = if was_remote { "" } else { " alone" };
                self.emit(Event::Note(format!("{name} {reason}, and runs again{alone}")));
                self.local_queue.set_run_alone(node);
                self.ready.push_back(node);
            }
            RunOutcome::CannotRun(problem) => {
                self.take_back(node);
                self.cannot_run(node, problem);
            }
            RunOutcome::RunLocally(reason) => {
                self.take_back(node);
                self.explain_local_run(node, &reason);
                self.refused_by_farm.insert(node);
                self.ready.push_back(node);
            }
            RunOutcome::EndBuild => self.is_ended_early = true,
        }
        Ok(())
    }

    /// Finishes an action that was a hit, or has run and succeeded.
    fn handle_success(&mut self, node: NodeId, success: Success) -> Result<(), Problem> {
        if !success.regenerated.is_empty() && !self.discover_dependencies(node, &success.regenerated)?.is_empty() {
            // The action read a file before another action had regenerated it, so its result does not count.
            return Ok(());
        }
        let fingerprint = self.keep(node, &success);
        let Some(action) = self.action(node) else { return Ok(()) };
        let info = action.info.clone();
        let repeats_output = action.show == Show::Always;
        let Success { result, seconds, output, test_outputs, memory, metadata, footprint, .. } = success;
        self.context.graph.nodes[node].footprint = footprint;
        let metadata = self.record_end(node, *metadata, seconds.is_some());
        let layer_name = info.to_string();
        let cases = result.cases.clone();
        let origin = if cases.is_empty() { None } else { Some(Box::new(result.origin.clone())) };
        self.emit(Event::Finished(Finished {
            id: node.index(),
            info,
            seconds,
            output,
            repeats_output,
            cases,
            origin,
            test_outputs,
            failure: None,
            memory,
            metadata,
        }));
        self.finish_with_result(node, layer_name, result, fingerprint);
        Ok(())
    }

    /// Fails an action that has run and failed, unless it only lacked a dependency.
    fn handle_failure(&mut self, node: NodeId, failed: Failed) -> Result<(), Problem> {
        let needs = self.discover_dependencies(node, &failed.absent)?;
        if !needs.is_empty() {
            return self.runner.remember_needs(&failed, needs);
        }
        let Some(action) = self.action(node).cloned() else { return Ok(()) };
        let Failed {
            problem, seconds, output, cases, test_outputs, filter, memory, metadata, footprint, layer, ..
        } = failed;
        self.context.graph.nodes[node].footprint = footprint;
        self.context.graph.nodes[node].layer_of_failure = Some(Box::new(layer));
        let metadata = self.record_end(node, metadata, true);
        self.record_failure(node, problem.blame);
        let failure = Failure { problem, arguments: action.masked_arguments().into(), filter };
        self.emit(Event::Finished(Finished {
            id: node.index(),
            info: action.info.clone(),
            seconds: Some(seconds),
            output,
            repeats_output: false,
            cases,
            origin: None,
            test_outputs,
            failure: Some(Box::new(failure)),
            memory,
            metadata,
        }));
        Ok(())
    }

    /// Reports a problem that kept a lookup, a run or a task from giving any result.
    fn handle_error(&mut self, node: NodeId, mut problem: Problem) -> Result<(), Problem> {
        self.take_back(node);
        if problem.blame == Blame::Action
            && let Some(action) = self.action(node)
        {
            problem = problem.about(&action.info);
        }
        self.report(node, problem)
    }

    /// Gives a node the dependencies that would have supplied `paths`, and sends it back to wait for them.
    /// Returns the paths for which a new dependency was found. If there are none, the node is left as it was.
    fn discover_dependencies(&mut self, node: NodeId, paths: &[ViewPath]) -> Result<Vec<ViewPath>, Problem> {
        let Some(discovery) = self.context.graph.nodes[node].discovery.clone() else { return Ok(Vec::new()) };
        let mut found = discovery(&mut self.context, paths)?;
        let visible = &self.context.graph.nodes[node].visible;
        found.retain(|(_, producer)| !visible.contains(producer.index()));
        if found.is_empty() {
            return Ok(Vec::new());
        }
        let Some(action) = self.action(node) else { return Ok(Vec::new()) };
        let info = action.info.clone();
        self.take_back(node);
        self.set_state(node, State::Idle);
        for (path, producer) in &found {
            self.context.graph.depend(node, Dependency::Input, *producer);
            if self.action(*producer).is_some() {
                self.emit(Event::Warning(format!("{info} needs {path}, but does not depend on what makes it")));
            }
        }
        self.want(node);
        Ok(found.into_iter().map(|(path, _)| path).collect())
    }

    /// Returns `metadata` with the run that `node` waited for last. If the node itself `has_run`, it becomes the last
    /// run for its dependents.
    fn record_end(&mut self, node: NodeId, metadata: ActionMetadata, has_run: bool) -> Box<ActionMetadata> {
        let last_run = &mut self.context.graph.nodes[node].last_run;
        let after = last_run.map(|run| run.node.index());
        self.actions_ended += 1;
        if has_run {
            *last_run = Some(EndedRun { sequence_number: self.actions_ended, node });
        }
        Box::new(ActionMetadata { after, ..metadata })
    }

    /// Says that `node` is no longer under way, although it has not finished.
    fn take_back(&mut self, node: NodeId) {
        self.emit(Event::TakenBack { id: node.index() });
    }

    /// Fails an action that has nowhere to run. A missing device stops nothing else: the actions that need none still
    /// build and run.
    pub(super) fn cannot_run(&mut self, node: NodeId, problem: Problem) {
        if let Some(action) = self.action(node).cloned() {
            let cases = action.cases_not_run(&format!("it {problem}"));
            self.emit(Event::CannotRun { info: action.info.clone(), cases, problem });
        }
        self.fail(node);
    }

    /// Fails `node` with `problem`. A problem that interrupts or restarts the whole build is returned instead.
    pub(super) fn report(&mut self, node: NodeId, problem: Problem) -> Result<(), Problem> {
        if matches!(problem.blame, Blame::Transient | Blame::Edited | Blame::Lesson | Blame::Interrupt) {
            return Err(self.without_a_second_chance(problem));
        }
        self.record_failure(node, problem.blame);
        self.emit(Event::Problem(problem));
        Ok(())
    }

    /// Keeps a build from starting again in a new order once a test has failed, since that might turn the test green.
    pub(super) fn without_a_second_chance(&self, problem: Problem) -> Problem {
        let has_failed_tests = self.failed_tests.iter().any(|test| !self.context.graph.nodes[*test].is_discarded);
        if problem.blame == Blame::Lesson && has_failed_tests {
            return Problem { blame: Blame::Action, ..problem }
                .hint("forge has stored what it needs for that: build again");
        }
        problem
    }

    fn record_failure(&mut self, node: NodeId, blame: Blame) {
        self.has_failures = true;
        let is_test_failure = matches!(blame, Blame::Test | Blame::NoTests);
        if is_test_failure {
            self.failed_tests.push(node);
        }
        if !self.keep_going && !is_test_failure && self.awaited.is_none() {
            self.awaited = Some(self.context.graph.forerunners.iter().flat_map(|find| find(node)).collect());
        }
        self.fail(node);
        self.wind_down_if_due();
    }

    pub(super) fn wind_down_if_due(&mut self) {
        let nodes = &self.context.graph.nodes;
        if let Some(awaited) = &mut self.awaited {
            awaited.retain(|node| !matches!(nodes[*node].state, State::Idle | State::Done | State::Failed));
            self.is_winding_down = awaited.is_empty();
        }
    }
}
