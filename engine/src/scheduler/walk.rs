//! Walks the graph: which nodes are wanted, which are ready, and what the end of a node means for its dependents.

use std::sync::Arc;

use forge_sandbox::Layer;
use petgraph::Direction::Incoming;
use petgraph::visit::EdgeRef;

use super::Scheduler;
use super::kept::Unchanged;
use crate::action_cache::ActionResult;
use crate::exec::Job;
use crate::graph::{Dependency, Expanded, Expander, Node, State, Work};
use crate::model::{Event, NodeId, Problem};
use crate::state::Fingerprint;
use crate::view::Visible;

impl Scheduler<'_, '_> {
    /// Asks for an idle node and all that it depends on.
    pub(super) fn want(&mut self, root: NodeId) {
        let mut to_visit = vec![root];
        let mut with_failed_dependency = Vec::new();
        while let Some(node) = to_visit.pop() {
            let nodes = &self.context.graph.nodes;
            if nodes[node].state != State::Idle {
                continue;
            }
            let mut unmet = 0;
            let mut has_failed_dependency = false;
            for edge in nodes.edges(node) {
                let state = nodes[edge.target()].state;
                if !is_met(*edge.weight(), state) {
                    unmet += 1;
                    has_failed_dependency |= state == State::Failed;
                    to_visit.push(edge.target());
                }
            }
            if has_failed_dependency {
                with_failed_dependency.push(node);
            }
            self.set_state(node, State::Waiting(unmet));
            if unmet == 0 {
                self.make_ready(node);
            }
            if self.action(node).is_some() && self.announced.insert(node) {
                self.emit(Event::Needed);
            }
        }
        for node in with_failed_dependency {
            self.fail(node);
        }
    }

    fn make_ready(&mut self, node: NodeId) {
        let Node { kept_name, work, .. } = &self.context.graph.nodes[node];
        if matches!(work, Work::Expand(_)) && kept_name.is_some_and(|name| self.context.graph.kept.has(name)) {
            self.likely_kept.push(node);
        } else {
            self.ready.push_back(node);
        }
    }

    /// Takes each ready node as far as the scheduler's thread can. Of those that are likely to have a kept result it takes
    /// only some, so that the actions which follow from an edit do not wait for them all.
    pub(super) fn advance_ready_nodes(&mut self) -> Result<(), Problem> {
        // Finishing kept results keeps this thread busy, which must not slow a command down.
        if !self.likely_kept.is_empty() {
            forge_sandbox::step_aside();
        }
        let mut unchanged = Unchanged::default();
        while !self.is_winding_down {
            let next = match self.ready.pop_front() {
                None if unchanged.has_room() => self.next_likely_kept(),
                next => next,
            };
            let Some(node) = next else { break };
            self.context.graph.check_size()?;
            self.inherit_from_dependencies(node);
            if self.finish_if_kept(node, &mut unchanged)? {
                continue;
            }
            if let Some(job) = self.job(node) {
                self.start_lookup(node, job);
                continue;
            }
            // An expander or a task can be called only once, so it is taken out of the node.
            match std::mem::replace(&mut self.context.graph.nodes[node].work, Work::Join) {
                Work::Expand(expander) => self.expand(node, expander)?,
                Work::Background(layer_name, task) => {
                    self.set_state(node, State::Running);
                    self.tasks_in_flight += 1;
                    self.tasks_to_start.push((node, layer_name, task));
                }
                Work::Join | Work::Run(_) => self.finish_join(node),
            }
        }
        self.report_unchanged(unchanged)
    }

    /// Works out which layers a ready node sees, and which run it waited for last.
    fn inherit_from_dependencies(&mut self, node: NodeId) {
        let nodes = &mut self.context.graph.nodes;
        let inputs = nodes.edges(node).filter(|edge| *edge.weight() == Dependency::Input).map(|edge| edge.target());
        let visible = Visible::of(node.index(), inputs.clone().map(|input| (input.index(), &nodes[input].visible)));
        let fingerprint = inputs.fold(Fingerprint::default(), |sum, input| sum.plus(nodes[input].fingerprint));
        nodes[node].visible = visible;
        nodes[node].fingerprint = fingerprint;
        nodes[node].last_run = nodes.neighbors(node).filter_map(|dependency| nodes[dependency].last_run).max();
    }

    fn start_lookup(&mut self, node: NodeId, job: Job) {
        self.set_state(node, State::LookingUp);
        self.lookups_in_flight += 1;
        // An action that follows a run is likely to miss too, so it goes ahead unless more nodes are ready.
        let follows_a_run = self.context.graph.nodes[node].last_run.is_some();
        let is_urgent = follows_a_run && self.ready.is_empty();
        self.lookups.push(node, job, is_urgent);
        self.hurry_the_siblings_of(node);
    }

    fn expand(&mut self, node: NodeId, expander: Expander) -> Result<(), Problem> {
        // Only an idle node can be given dependencies, and be wanted again.
        self.set_state(node, State::Idle);
        match expander(&mut self.context, node) {
            Ok(Expanded::Layer { name, layer }) => self.finish_with_layer(node, name, layer),
            Ok(Expanded::Failed) => self.fail(node),
            Ok(Expanded::Then(work)) => {
                self.context.graph.nodes[node].work = work;
                self.want(node);
            }
            Err(problem) => self.report(node, problem)?,
        }
        Ok(())
    }

    /// Finishes a node that is no action, but has written a layer.
    pub(super) fn finish_with_layer(&mut self, node: NodeId, layer_name: String, layer: Layer) {
        let result = ActionResult { layer, ..ActionResult::default() };
        let fingerprint = self.context.graph.nodes[node].fingerprint.after(None, Some(&result.layer));
        self.finish_with_result(node, layer_name, Arc::new(result), fingerprint);
    }

    /// Finishes a node that only groups its dependencies.
    fn finish_join(&mut self, node: NodeId) {
        let Node { visible, fingerprint, .. } = &mut self.context.graph.nodes[node];
        *visible = std::mem::take(visible).for_sharing();
        *fingerprint = fingerprint.after(None, None);
        self.finish(node);
    }

    /// Adds the layer of `result` to the views that see `node`, and finishes the node. `fingerprint` covers that layer.
    pub(super) fn finish_with_result(
        &mut self,
        node: NodeId,
        layer_name: String,
        result: Arc<ActionResult>,
        fingerprint: Fingerprint,
    ) {
        let Node { visible, is_kept, .. } = &self.context.graph.nodes[node];
        self.context.world.layers.write().add(node.index(), layer_name, visible.clone(), &result.layer);
        // Few kept results are asked for again. Decoding those anew is quicker than holding and freeing thousands.
        if !is_kept {
            self.context.graph.nodes[node].result = result.into();
        }
        self.context.graph.nodes[node].fingerprint = fingerprint;
        self.finish(node);
    }

    /// Marks `node` as done, and makes ready each dependent that waited for nothing else.
    fn finish(&mut self, node: NodeId) {
        self.set_state(node, State::Done);
        let mut dependents = self.context.graph.nodes.neighbors_directed(node, Incoming).detach();
        while let Some(dependent) = dependents.next_node(&self.context.graph.nodes) {
            self.count_met_dependency(dependent);
        }
    }

    /// Marks `node` as failed, and with it every waiting node that cannot go on without it.
    pub(super) fn fail(&mut self, node: NodeId) {
        let nodes = &mut self.context.graph.nodes;
        let mut to_fail = vec![node];
        let mut unblocked = Vec::new();
        while let Some(node) = to_fail.pop() {
            if nodes[node].state == State::Failed {
                continue;
            }
            nodes[node].state = State::Failed;
            for edge in nodes.edges_directed(node, Incoming) {
                let dependent = edge.source();
                if !matches!(nodes[dependent].state, State::Waiting(_)) {
                    continue;
                }
                if is_met(*edge.weight(), State::Failed) {
                    unblocked.push(dependent);
                } else {
                    to_fail.push(dependent);
                }
            }
        }
        for dependent in unblocked {
            self.count_met_dependency(dependent);
        }
    }

    /// Records that `node` has one dependency less to wait for.
    fn count_met_dependency(&mut self, node: NodeId) {
        if let State::Waiting(unmet) = &mut self.context.graph.nodes[node].state {
            *unmet -= 1;
            if *unmet == 0 {
                self.make_ready(node);
            }
        }
    }

    /// Call it when nothing is left to do. A root that still waits can then only be waiting for a cycle.
    pub(super) fn report_any_cycle(&mut self, roots: &[NodeId]) {
        if self.is_winding_down {
            return;
        }
        let Some(cycle) = self.find_cycle(roots) else { return };
        let actions = cycle.into_iter().filter_map(|node| self.action(node));
        let mut names: Vec<_> = actions.map(|action| action.info.to_string()).collect();
        if let Some(first) = names.first() {
            names.push(first.clone());
        }
        self.emit(Event::Problem(Problem::input(format!("actions form a cycle: {}", names.join(" → ")))));
    }

    /// Follows waiting dependencies from the first waiting root, until a node comes up a second time.
    fn find_cycle(&self, roots: &[NodeId]) -> Option<Vec<NodeId>> {
        let nodes = &self.context.graph.nodes;
        let is_waiting = |node: &NodeId| matches!(nodes[*node].state, State::Waiting(_));
        let mut path = Vec::new();
        let mut node = roots.iter().copied().find(is_waiting)?;
        loop {
            if let Some(start) = path.iter().position(|&earlier| earlier == node) {
                return Some(path.split_off(start));
            }
            path.push(node);
            node = nodes.neighbors(node).find(is_waiting)?;
        }
    }
}

/// Whether a dependent need no longer wait for a dependency of this `kind` that is in this `state`.
fn is_met(kind: Dependency, state: State) -> bool {
    match state {
        State::Done => true,
        State::Failed => kind == Dependency::OrderOnlyEvenOnFailure,
        _ => false,
    }
}
