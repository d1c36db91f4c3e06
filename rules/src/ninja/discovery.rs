//! Finds the dependencies that a project forgot to declare, from the paths that an action looked for.

use std::collections::BTreeSet;
use std::rc::Rc;

use forge_cache::Entry;
use forge_engine::{ActionView, DependencyDiscovery, Expanded, Graph, Layer, NodeId, Problem, View, ViewPath, Work};

use super::import::{Imported, Project};

impl Project {
    /// Looks in the whole file and not in the graph, so that the answer does not depend on what else is being built.
    pub(super) fn discovery(self: &Rc<Self>, failed: usize) -> DependencyDiscovery {
        let project = self.clone();
        Rc::new(move |context, absent| {
            let mut found = Vec::new();
            for path in absent {
                let producer = project.imported().discover(failed, path);
                let node = match producer {
                    Some(producer) => Some(project.instantiate(context, producer)),
                    None => project.imported().folders_under(context.graph, failed, path),
                };
                found.extend(node.map(|node| (path.clone(), node)));
            }
            Ok(found)
        })
    }
}

impl Imported {
    /// Ninja learns from a depfile that a compile needs such a file made first. forge never updates the checkout's
    /// copy, so without the same lesson that compile would read the old one for ever.
    pub fn existing_outputs(&self, view: &ActionView) -> Result<BTreeSet<ViewPath>, Problem> {
        let mut existing = BTreeSet::new();
        for output in &self.summary.generated {
            if view.look_up(output)?.is_some() {
                existing.insert(output.clone());
            }
        }
        Ok(existing)
    }

    fn could_supply(&self, producer: usize, failed: usize) -> bool {
        let [made, needing] = [producer, failed].map(|edge| &self.manifest.edges[edge]);
        // `#include <random>` probes a program of that name, and is not asking for it.
        let is_coincidence = self.kind(needing) == "compile" && self.kind(made) != "custom";
        made.rule.is_some() && !is_coincidence && !self.closure(producer, |_| true).contains(&failed)
    }

    fn discover(&mut self, failed: usize, path: &ViewPath) -> Option<usize> {
        let producer = self.producers.get(path).copied().filter(|&producer| self.could_supply(producer, failed))?;
        self.discovered.entry(failed).or_default().push(producer);
        Some(producer)
    }

    /// The kernel gives up at a missing folder, before the file is named. A node that makes only the folders of the
    /// outputs under it lets the next attempt say which file it wants.
    fn folders_under(&mut self, graph: &mut Graph, failed: usize, folder: &ViewPath) -> Option<NodeId> {
        let outputs =
            self.producers.iter().filter(|(output, _)| output.under(folder).is_some_and(|rest| !rest.is_empty()));
        outputs.clone().find(|(_, producer)| self.could_supply(**producer, failed))?;
        let mut layer = Layer::default();
        outputs.filter_map(|(output, _)| output.parent()).for_each(|parent| layer.insert(&parent, Entry::FOLDER));
        let work = Work::expand(|_, _| Ok(Expanded::Layer { name: "the folders of outputs".into(), layer }));
        Some(*self.folder_nodes.entry(folder.clone()).or_insert_with(|| graph.add(work)))
    }
}
