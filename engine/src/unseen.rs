//! Finds what an action would have seen of other actions' files, had they all run in one folder.
//!
//! A view hides the files of the actions that its own does not depend on. Plain tools hide nothing, so a project with a
//! missing dependency may still work there. The footprint shows whether the action has looked where another one wrote.

use std::sync::Arc;

use forge_cache::Entry;
use forge_sandbox::{Ask, Item, Question, View, ViewPath, temporary};
use rustc_hash::FxHashMap;

use crate::action_cache::Chunk;
use crate::exec::temporary_files::{ANY_RANDOM_NAME, looks_random};
use crate::graph::GraphContext;
use crate::model::{Action, NodeId, Problem, Sources};
use crate::state::PathHash;
use crate::view::{ActionView, GitQuestion};

/// A path that one action has used, and that another has changed out of its sight.
pub struct UnseenWrite {
    pub path: ViewPath,
    pub writer: NodeId,
    /// Whether the path is a folder that both have made. No footprint shows what an action does in a folder of its own
    /// making, so nothing yet says that it needs the writer's files.
    pub is_a_common_folder: bool,
}

/// The nodes that have changed the answer to each question. It shows that most kept results have no unseen write, without
/// their actions or their footprints.
pub struct WrittenPaths(FxHashMap<PathHash, Vec<NodeId>>);

impl GraphContext<'_> {
    /// Indexes the layers of `writers`. The folders that every reader has from the node `base` are left out.
    pub fn written_paths(&self, writers: impl Iterator<Item = NodeId>, base: NodeId) -> WrittenPaths {
        let view = self.view_after(Some(base), Sources::Workspace);
        let mut index = FxHashMap::<_, Vec<_>>::default();
        for writer in writers {
            let Some(layer) = self.layer(writer) else { continue };
            let written = layer.written.iter().map(|(path, _)| ViewPath::forge().join(path));
            for path in written.chain(layer.deleted.iter().cloned()) {
                let has_only_folders = self.world.layers.read().has_only_folders_at(&path);
                if has_only_folders && matches!(view.look_up(&path), Ok(Some(Item::Folder(_)))) {
                    continue;
                }
                for (asked, ask) in [(&path, Ask::Kind), (&path, Ask::Content), (&path.join(".."), Ask::Content)] {
                    index.entry(PathHash::of(asked, ask)).or_default().push(writer);
                }
            }
        }
        WrittenPaths(index)
    }

    /// Whether `reader` has a kept result, and has surely used none of the `written` paths of the nodes that `may_matter`.
    pub fn has_surely_missed_nothing(
        &self,
        reader: NodeId,
        written: &WrittenPaths,
        may_matter: impl Fn(NodeId) -> bool,
    ) -> bool {
        let Some(kept) = self.graph.kept_result(reader) else { return false };
        let mut writers = self.graph.kept.paths_of(&kept).filter_map(|path| written.0.get(&path)).flatten();
        writers.all(|&writer| self.sees(reader, writer) || !may_matter(writer))
    }

    /// The unseen writes of the finished nodes that `may_matter`, for the node `reader`, whose `action` has ended.
    pub fn unseen_writes(
        &self,
        reader: NodeId,
        action: &Action,
        may_matter: impl Fn(NodeId) -> bool,
    ) -> Result<Vec<UnseenWrite>, Problem> {
        let footprint = self.chunks_of(reader)?;
        let before = self.graph.nodes[reader].visible.without_own_layer();
        let view = ActionView::new(self.world, before.clone(), action.sources.clone(), false);

        let mut unseen = Vec::new();
        for (path, only_presence_counts) in self.paths_used(reader, &footprint) {
            if is_made_beforehand(&path, action) {
                continue;
            }
            let mut writers = self.world.layers.read().unseen_writers(&path, &before);
            writers.retain(|(writer, _)| *writer != reader.index() && may_matter(NodeId::new(*writer)));
            if writers.is_empty() {
                continue;
            }
            // A path with two conflicting writers cannot be looked up. Ordering those is another lesson.
            let Ok(seen) = view.look_up(&path) else { continue };
            for (writer, entry) in writers {
                let writer = NodeId::new(writer);
                let is_a_folder = entry.as_ref().is_some_and(Entry::is_folder);
                let looks_the_same = match &seen {
                    None => entry.is_none(),
                    Some(Item::Folder(_)) => is_a_folder,
                    Some(_) => only_presence_counts && entry.is_some() && !is_a_folder,
                };
                if looks_the_same
                    || (is_a_folder && !action.runs_any_tool && !self.may_look_inside(&footprint, &path, writer))
                {
                    continue;
                }
                let has_made_it = self.layer(reader).and_then(|layer| layer.get(&path)).is_some_and(Entry::is_folder);
                unseen.push(UnseenWrite { path: path.clone(), writer, is_a_common_folder: is_a_folder && has_made_it });
            }
        }
        Ok(unseen)
    }

    /// Whether the view of `node` has the files of `other`.
    pub fn sees(&self, node: NodeId, other: NodeId) -> bool {
        self.graph.nodes[node].visible.contains(other.index())
    }

    /// Whether the action of `node` has succeeded or failed.
    pub fn has_ended(&self, node: NodeId) -> bool {
        self.graph.nodes[node].is_kept || !self.graph.nodes[node].footprint.is_empty()
    }

    /// The paths under `/forge` that an action has asked about or written. Each comes with whether it has only seen the
    /// name in a listing.
    fn paths_used(&self, node: NodeId, footprint: &[Arc<Chunk>]) -> Vec<(ViewPath, bool)> {
        let layers = self.world.layers.read();
        let mut paths = Vec::new();
        for chunk in footprint.iter().filter(|chunk| chunk.is_about_the_project()) {
            for Question { path, ask } in &chunk.questions {
                paths.push((path.clone(), false));
                if path.name() == ANY_RANDOM_NAME {
                    let folder = path.join("..");
                    let names = layers.names_in(&folder).iter().filter(|name| looks_random(name));
                    paths.extend(names.map(|name| (folder.join(name), false)));
                }
                if *ask == Ask::Content {
                    paths.extend(layers.names_in(path).iter().map(|name| (path.join(name), true)));
                }
            }
        }
        // Git's answers come from the sources, which the footprint does not name.
        if paths.iter().any(|(path, _)| GitQuestion::at(path).is_some()) {
            paths.extend(layers.paths_under(&ViewPath::sources()).into_iter().map(|path| (path, false)));
        }
        let written = self.layer(node).into_iter().flat_map(|layer| layer.written.iter());
        paths.extend(written.map(|(path, _)| (ViewPath::forge().join(path), false)));
        paths
    }

    /// A compiler or a linker passes over a search folder that is missing, and tries the same name in the next one. So
    /// its footprint has each name that it may have wanted from `folder`.
    fn may_look_inside(&self, footprint: &[Arc<Chunk>], folder: &ViewPath, writer: NodeId) -> bool {
        let Some(layer) = self.layer(writer) else { return false };
        let mut questions = footprint.iter().flat_map(|chunk| &chunk.questions);
        questions.any(|question| !question.path.is_root() && layer.get(&folder.join(question.path.name())).is_some())
    }
}

/// Whether `path` is a folder that is there whenever the action runs, such as one where an output of it goes.
fn is_made_beforehand(path: &ViewPath, action: &Action) -> bool {
    let is_temporary = |folder: &str| temporary::in_view(&ViewPath::new(folder)).under(path).is_some();
    (action.runs_any_tool && (is_temporary(temporary::HOME) || is_temporary(temporary::SHARED_MEMORY)))
        || action.outputs.iter().any(|output| output.under(path).is_some_and(|rest| !rest.is_empty()))
        || action.folders.iter().any(|folder| folder.under(path).is_some())
}
