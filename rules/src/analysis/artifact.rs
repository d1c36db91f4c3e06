//! Files as rules know them: sources, and outputs that are yet to be made.

use std::collections::BTreeMap;
use std::sync::Arc;

use forge_cache::Tree;
use forge_engine::{ActionView, Gatherer, GraphContext, Item, NodeId, Problem, RealPath, Sources, View, ViewPath};

use crate::Label;

/// A file or a folder.
#[derive(Clone)]
pub(crate) struct Artifact {
    /// Where every action finds it.
    pub path: ViewPath,
    pub origin: Origin,
    /// The artifact's path in `forge-out` is relative to this folder.
    pub root: ViewPath,
    /// What goes to `forge-out`: `path` itself, or the folder that `path` is a link into.
    pub contents: ViewPath,
    pub in_place: Option<InPlace>,
}

#[derive(Clone)]
pub(crate) enum Origin {
    Source(RealPath),
    /// The node whose layer holds it, and nothing else that its action wrote.
    Made(NodeId),
    Toolchain,
}

/// A CMake target where it was built. Tests run there, since they are often compiled with such paths.
#[derive(Clone)]
pub(crate) struct InPlace {
    pub project: u32,
    /// The node that builds the target.
    pub built: NodeId,
    /// The node that adds `link` to that.
    pub node: NodeId,
    pub link: ViewPath,
}

/// Where a target's outputs are in every view.
pub(crate) fn output_folder(label: &Label) -> ViewPath {
    ViewPath::new("/forge/out").join(label.path())
}

impl Artifact {
    pub fn new(path: ViewPath, origin: Origin, root: ViewPath) -> Self {
        Self { contents: path.clone(), path, origin, root, in_place: None }
    }

    pub fn node(&self) -> Option<NodeId> {
        if let Origin::Made(node) = self.origin { Some(node) } else { None }
    }

    pub fn is_file(&self, context: &GraphContext<'_>) -> Result<bool, Problem> {
        let view = self.view(context);
        let found = view.resolve(&self.path)?.map(|path| view.look_up(&path)).transpose()?;
        Ok(matches!(found, Some(Some(Item::File { .. }))))
    }

    /// A view that holds only this.
    pub fn view(&self, context: &GraphContext<'_>) -> ActionView {
        context.view_after(self.node(), only_sources([self]))
    }
}

pub(crate) fn only_sources<'a>(artifacts: impl IntoIterator<Item = &'a Artifact>) -> Sources {
    let source = |artifact: &Artifact| match &artifact.origin {
        Origin::Source(real) => Some((artifact.path.clone(), real.clone())),
        Origin::Made(_) | Origin::Toolchain => None,
    };
    Sources::Only(Arc::new(artifacts.into_iter().filter_map(source).collect::<BTreeMap<_, _>>()))
}

/// The artifacts as they would lie in one folder of `forge-out`.
pub(crate) fn gather<'a>(
    artifacts: impl IntoIterator<Item = &'a Artifact>,
    context: &GraphContext<'_>,
) -> Result<Tree, Problem> {
    let mut tree = Tree::default();
    for artifact in artifacts.into_iter().filter(|artifact| !matches!(artifact.origin, Origin::Toolchain)) {
        let view = artifact.view(context);
        let mut gatherer = Gatherer::new(&view, artifact.root.clone());
        gatherer.add(&artifact.contents)?;
        for (path, entry) in gatherer.finish().iter() {
            if tree.get(path).is_some_and(|other| other != entry) {
                return Err(Problem::input(format!("there are two different outputs called {path}"))
                    .hint("rename one, or build their targets by name"));
            }
            tree.insert(path, entry.clone());
        }
    }
    Ok(tree)
}

/// As [`gather`], but one folder gives what is in it, and one file is at the top whatever its path.
pub(super) fn gather_loose(artifacts: &[Artifact], context: &GraphContext<'_>) -> Result<Tree, Problem> {
    let [only] = artifacts else { return gather(artifacts, context) };
    let view = only.view(context);
    let path = view.resolve(&only.path)?.unwrap_or_else(|| only.path.clone());
    let top = if only.is_file(context)? { path.join("..") } else { path.clone() };
    let mut gatherer = Gatherer::new(&view, top);
    gatherer.add(&path)?;
    Ok(gatherer.finish())
}

/// As [`gather_loose`], for a tree that goes into a toolchain or an image, and so outlives this process.
pub(super) fn gather_fetched(artifacts: &[Artifact], context: &GraphContext<'_>) -> Result<Tree, Problem> {
    let mut tree = gather_loose(artifacts, context)?;
    context.world.store.fetch_lazy_blobs(&mut tree)?;
    Ok(tree)
}
