//! Puts edges in order that share a file although neither depends on the other.
//!
//! Ninja runs all edges in one folder, so an edge sees whatever the ones before it have left. forge runs them side by
//! side, and afterwards compares what each has looked at with what the others wrote. If an edge has missed a file of one
//! that `ninja -j1` runs before it, forge stores that lesson and starts the build again.
//!
//! A lesson is applied only where `ninja -j1` would have the same order. So one that is no longer needed, or that comes
//! from another machine, can cost time and cannot change a result.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::rc::Rc;

use forge_cache::{Entry, Key, Store};
use forge_engine::{Blame, Expanded, Graph, GraphContext, Layer, NodeId, Problem, UnseenWrite, ViewPath, Work};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::import::{Imported, Project, in_build_folder};
use crate::lessons;

/// One edge must see what another does. Each is named by its first output.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Lesson {
    reader: ViewPath,
    writer: ViewPath,
    /// A hash of the writer's command. Another command may no longer make `folder`.
    command: Key,
    /// If the reader only has to find this folder made, it need not wait for the writer.
    folder: Option<ViewPath>,
}

/// What one build knows about the order of a project's edges.
#[derive(Default)]
pub(super) struct Order {
    lessons: BTreeSet<Lesson>,
    /// The lessons that the wanted edges have had no use for so far.
    unapplied: Vec<Lesson>,
    /// The edges of the targets that the build wants.
    targets: Vec<usize>,
    /// The folders that each edge must find made.
    folders: FxHashMap<usize, Vec<ViewPath>>,
    /// The edge of each node that has been added.
    pub edges: FxHashMap<NodeId, usize>,
    /// How many of those nodes had ended at the last check.
    ended_when_checked: usize,
}

impl Order {
    /// Loads the lessons that are stored under `list`, here and in the remote cache.
    pub fn load(store: &Store, list: &Key) -> Result<Self, Problem> {
        let lessons = lessons::load::<Lesson>(store, list)?;
        Ok(Self { unapplied: lessons.iter().cloned().collect(), lessons, ..Self::default() })
    }

    /// Says that the build wants `target`. Call it for every target before the first is added to the graph.
    pub fn want(&mut self, target: usize) {
        self.targets.push(target);
    }

    /// A node that makes the folders which `edge` must find, if there are any.
    pub fn folders_for(&self, edge: usize, graph: &mut Graph) -> Option<NodeId> {
        let mut layer = Layer::default();
        for folder in self.folders.get(&edge)? {
            layer.insert(folder, Entry::FOLDER);
        }
        Some(graph.add(Work::expand(|_, _| Ok(Expanded::Layer { name: "an earlier step".into(), layer }))))
    }
}

impl Imported {
    /// Turns the lessons about the wanted edges into dependencies.
    pub fn apply_lessons(&mut self) {
        if self.order.unapplied.is_empty() {
            return;
        }
        let mut wanted = FxHashSet::default();
        for &target in &self.order.targets {
            let more = self.closure(target, |edge| !wanted.contains(&edge));
            wanted.extend(more);
        }
        let positions = self.serial_positions();
        for lesson in std::mem::take(&mut self.order.unapplied) {
            let find = |output| self.producers.get(output).copied().filter(|edge| wanted.contains(edge));
            let (Some(reader), Some(writer)) = (find(&lesson.reader), find(&lesson.writer)) else {
                self.order.unapplied.push(lesson);
                continue;
            };
            if positions[writer] >= positions[reader] || self.command_hash(writer) != lesson.command {
                // Forgetting it lets the next check learn it anew, should it hold again.
                self.order.lessons.remove(&lesson);
                continue;
            }
            match lesson.folder {
                Some(folder) => self.order.folders.entry(reader).or_default().push(folder),
                None => self.discovered.entry(reader).or_default().push(writer),
            }
        }
    }

    /// Each edge's position in a build with `ninja -j1`, which always starts the ready edge that is first in the file.
    /// Leaving out the edges that a target does not need keeps the order of the others.
    fn serial_positions(&self) -> Vec<usize> {
        let count = self.manifest.edges.len();
        let mut dependents = vec![Vec::new(); count];
        let mut unmet = vec![0; count];
        for (edge, unmet) in unmet.iter_mut().enumerate() {
            for dependency in self.declared_dependencies(edge) {
                dependents[dependency].push(edge);
                *unmet += 1;
            }
        }
        let mut ready = BinaryHeap::from_iter((0..count).filter(|edge| unmet[*edge] == 0).map(Reverse));
        let mut positions = vec![count; count];
        let mut next_position = 0;
        while let Some(Reverse(edge)) = ready.pop() {
            positions[edge] = next_position;
            next_position += 1;
            for &dependent in &dependents[edge] {
                unmet[dependent] -= 1;
                if unmet[dependent] == 0 {
                    ready.push(Reverse(dependent));
                }
            }
        }
        positions
    }

    /// The nodes of the custom commands that `ninja -j1` would have run before the edge of `node`.
    pub fn custom_commands_before(&self, node: NodeId) -> Vec<NodeId> {
        let mut earlier = Vec::new();
        let Some(&edge) = self.order.edges.get(&node) else { return earlier };
        let positions = self.serial_positions();
        for (&other_node, &other) in &self.order.edges {
            if self.summary.is_compile[other] || positions[other] >= positions[edge] {
                continue;
            }
            if self.manifest.edges[other].rule.is_some() && self.runs_any_tool(&self.manifest.edges[other]) {
                earlier.push(other_node);
            }
        }
        earlier
    }

    fn command_hash(&self, edge: usize) -> Key {
        Key::of(&self.manifest.variable(&self.manifest.edges[edge], "command").ok())
    }

    fn lesson(&self, reader: usize, writer: usize, folder: Option<ViewPath>) -> Lesson {
        let name =
            |edge: usize| in_build_folder(self.manifest.edges[edge].all_outputs().next().map_or(&[], |first| first));
        Lesson { reader: name(reader), writer: name(writer), command: self.command_hash(writer), folder }
    }

    /// Whether the edge `reader` can have a use for the files of the edge `writer`.
    fn may_use_files_of(&self, reader: usize, writer: usize) -> bool {
        let reader = &self.manifest.edges[reader];
        let writer = &self.manifest.edges[writer];
        // `#include <random>` probes a program of that name, and is not asking for it.
        self.runs_any_tool(reader)
            || self.runs_any_tool(writer)
            || (self.kind(reader) == "link" && self.kind(writer) != "compile")
    }
}

impl Project {
    /// Each unseen write of an edge that `ninja -j1` runs before the reader, as the reader's node and the write. They are
    /// sorted by the reader's position, and for one reader the last writer comes first.
    fn misses(
        self: &Rc<Self>,
        imported: &Imported,
        context: &GraphContext<'_>,
    ) -> Result<Vec<(NodeId, UnseenWrite)>, Problem> {
        let edges = &imported.order.edges;
        // A kept result is a compiler's or a linker's, and those miss no compile's files.
        let writers = edges.iter().filter(|(_, edge)| !imported.summary.is_compile[**edge]).map(|(node, _)| *node);
        let written = context.written_paths(writers.clone(), self.node);
        let mut writers = writers.map(|node| &imported.manifest.edges[edges[&node]]);
        let has_custom_commands = writers.any(|edge| edge.rule.is_some() && imported.runs_any_tool(edge));
        let mut misses = Vec::new();
        for (&node, &edge) in edges {
            if imported.summary.is_compile[edge] && !has_custom_commands {
                continue;
            }
            let may_matter = |writer| {
                edges.get(&writer).is_some_and(|&other| imported.may_use_files_of(edge, other))
                    && !context.sees(writer, node)
            };
            if !context.has_ended(node) || context.has_surely_missed_nothing(node, &written, may_matter) {
                continue;
            }
            let writes = match context.action_of(node) {
                Some(action) => context.unseen_writes(node, action, may_matter)?,
                None => match self.shared_work(imported, edge, context)? {
                    Work::Run(action) => context.unseen_writes(node, &action, may_matter)?,
                    _ => Vec::new(),
                },
            };
            misses.extend(writes.into_iter().map(|write| (node, write)));
        }
        if !misses.is_empty() {
            let positions = imported.serial_positions();
            let position = |node: &NodeId| positions[edges[node]];
            misses.retain(|(reader, write)| position(&write.writer) < position(reader));
            misses.sort_by_key(|(reader, write)| (position(reader), Reverse(position(&write.writer))));
        }
        Ok(misses)
    }

    /// Fails with [`Blame::Lesson`] if the edges that have ended teach a new lesson.
    pub(crate) fn check_order(self: &Rc<Self>, context: &GraphContext<'_>) -> Result<(), Problem> {
        let _phase = tracing::debug_span!("check the order").entered();
        let imported = &mut *self.imported();
        let ended = imported.order.edges.keys().filter(|node| context.has_ended(**node)).count();
        if std::mem::replace(&mut imported.order.ended_when_checked, ended) == ended {
            return Ok(());
        }
        let mut first_news = None;
        // The edges that the new lessons put before each edge, directly or not.
        let mut put_before = FxHashMap::<usize, FxHashSet<usize>>::default();
        let mut folders_taught = FxHashSet::default();
        for (node, UnseenWrite { path, writer: writer_node, is_a_common_folder }) in self.misses(imported, context)? {
            let reader = imported.order.edges[&node];
            let writer = imported.order.edges[&writer_node];
            if put_before.get(&reader).is_some_and(|earlier| earlier.contains(&writer)) {
                continue;
            }
            let lesson = imported.lesson(reader, writer, is_a_common_folder.then(|| path.clone()));
            if is_a_common_folder && !folders_taught.insert((reader, path.clone())) {
                continue;
            }
            if !is_a_common_folder {
                let mut earlier = put_before.get(&writer).cloned().unwrap_or_default();
                earlier.insert(writer);
                put_before.entry(reader).or_default().extend(earlier);
            }
            if imported.order.lessons.insert(lesson) && first_news.is_none() {
                let [reader, writer] = [node, writer_node].map(|node| context.name_of(node));
                first_news = Some(format!("{reader} uses {path}, but does not depend on {writer}, which writes it"));
            }
        }
        let Some(message) = first_news else { return Ok(()) };
        lessons::save(&context.world.store, self.key_of_lessons(), &imported.order.lessons, self.is_shareable())?;
        Err(Problem::new(Blame::Lesson, message).about(self.label()))
    }

    /// The key of the list that leads to the project's lessons.
    pub(super) fn key_of_lessons(&self) -> Key {
        Key::of(&("order of edges", self.label(), &self.source_folder))
    }
}
