//! Finishes the nodes whose [kept results](crate::KeptResults) still hold, and keeps new results for the next build.

use std::sync::Arc;

use forge_cache::EntryId;
use petgraph::Direction::Incoming;

use super::Scheduler;
use crate::exec::Success;
use crate::graph::{Node, State, Work};
use crate::model::{ActionMetadata, Event, Finished, NodeId, Problem};
use crate::state::{Fingerprint, NewResult};

/// After so many kept results the scheduler looks at its messages again. They take about half a millisecond.
const MOST_AT_ONCE: usize = 128;

/// The kept results that have been used and not yet reported.
#[derive(Default)]
pub(super) struct Unchanged {
    entries: Vec<EntryId>,
    /// How many of them have had no event of their own.
    silent: usize,
    seconds_saved: f64,
}

impl Unchanged {
    pub fn has_room(&self) -> bool {
        self.entries.len() < MOST_AT_ONCE
    }
}

impl Scheduler<'_, '_> {
    /// `node` has no kept result, so its dependents may have to run. Moves their other ready dependencies, such as a library's
    /// other objects, to the top of `likely_kept`, so that the library's link need not wait for every kept result.
    pub(super) fn hurry_the_siblings_of(&mut self, node: NodeId) {
        if self.likely_kept.is_empty() {
            return;
        }
        let nodes = &self.context.graph.nodes;
        for dependent in nodes.neighbors_directed(node, Incoming) {
            if self.dependents_served.insert(dependent) {
                let is_ready = |sibling: &NodeId| nodes[*sibling].state == State::Waiting(0);
                self.likely_kept.extend(nodes.neighbors(dependent).filter(is_ready));
            }
        }
    }

    /// Skips the nodes that no longer wait, since a hurried one is listed twice. Call it only when `ready` is empty, since a
    /// hurried node may be listed there too.
    pub(super) fn next_likely_kept(&mut self) -> Option<NodeId> {
        loop {
            let node = self.likely_kept.pop()?;
            if self.context.graph.nodes[node].state == State::Waiting(0) {
                return Some(node);
            }
        }
    }

    /// Finishes a ready node if it has a kept result that holds for its view, and says whether it had.
    pub(super) fn finish_if_kept(&mut self, node: NodeId, unchanged: &mut Unchanged) -> Result<bool, Problem> {
        let graph = &mut *self.context.graph;
        let Node { kept_name: Some(name), fingerprint, .. } = graph.nodes[node] else { return Ok(false) };
        let Some(kept) = graph.kept.find(name, fingerprint) else { return Ok(false) };
        let details = kept.details()?;
        let view_after = kept.view_after;
        unchanged.entries.push(kept.entry);
        graph.nodes[node].is_kept = true;
        if !matches!(graph.nodes[node].work, Work::Run(_)) {
            graph.nodes[node].work = Work::Join;
        }

        let result = details.result;
        let layer_name = details.info.to_string();
        if result.output.is_none() && !self.announced.contains(&node) {
            unchanged.silent += 1;
            unchanged.seconds_saved += result.seconds;
        } else {
            if self.announced.insert(node) {
                self.emit(Event::Needed);
            }
            let output = result.output.map(|output| self.context.world.store.read_blob(&output)).transpose()?;
            let metadata = ActionMetadata::new(details.identity, true);
            self.emit(Event::Finished(Finished {
                output: output.unwrap_or_default().into(),
                repeats_output: true,
                metadata: Box::new(ActionMetadata { record: result.record, seconds_saved: result.seconds, ..metadata }),
                ..Finished::quietly(node.index(), details.info, None)
            }));
        }
        self.finish_with_result(node, layer_name, Arc::new(result), view_after);
        Ok(true)
    }

    pub(super) fn report_unchanged(&mut self, unchanged: Unchanged) -> Result<(), Problem> {
        if !unchanged.entries.is_empty() {
            self.context.world.store.note_uses(&unchanged.entries)?;
            self.emit(Event::Unchanged { actions: unchanged.silent, seconds_saved: unchanged.seconds_saved });
        }
        Ok(())
    }

    /// Keeps the result of an action that has succeeded, if it may be kept. Gives the fingerprint of its view with its layer.
    pub(super) fn keep(&mut self, node: NodeId, success: &Success) -> Fingerprint {
        let graph = &mut *self.context.graph;
        let Node { kept_name, fingerprint: view, ref work, .. } = graph.nodes[node];
        let Success { result, footprint, keepable, .. } = success;
        let view_after = view.after(kept_name, Some(&result.layer));
        if let (Some(name), Some(keepable), Work::Run(action)) = (kept_name, keepable, work) {
            let (entry, inputs) = (keepable.entry, &keepable.inputs);
            graph.kept.add(NewResult { name, view, view_after, action, result, footprint, entry, inputs });
        }
        view_after
    }
}
