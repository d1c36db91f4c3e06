//! Files as rules know them: sources, and outputs that are yet to be made.

use std::collections::BTreeMap;
use std::sync::Arc;

use forge_engine::{ActionView, Expansion, NodeId, RealPath, Sources, ViewPath};

use crate::Label;

/// A file or a folder.
#[derive(Clone)]
pub(crate) struct Artifact {
    /// Where every action finds it.
    pub path: ViewPath,
    pub origin: Origin,
    /// Its place in `forge-out` is its path from here.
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
}

/// A CMake target where it was built. Tests run there, since they are often compiled with such paths.
#[derive(Clone)]
pub(crate) struct InPlace {
    pub project: u32,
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

    /// A view that holds only this.
    pub fn view(&self, context: &Expansion<'_>) -> ActionView {
        context.view_after(self.node(), only_sources([self]))
    }
}

pub(crate) fn only_sources<'a>(artifacts: impl IntoIterator<Item = &'a Artifact>) -> Sources {
    let source = |artifact: &Artifact| match &artifact.origin {
        Origin::Source(real) => Some((artifact.path.clone(), real.clone())),
        Origin::Made(_) => None,
    };
    Sources::Only(Arc::new(artifacts.into_iter().filter_map(source).collect::<BTreeMap<_, _>>()))
}
