//! The part of the workspace that goes to the farm: each project's folder, and what has been found to be needed.

use std::collections::BTreeSet;

use forge_sandbox::ViewPath;

#[derive(Clone, Default)]
pub(crate) struct InputSet {
    projects: BTreeSet<ViewPath>,
    /// Files, and whole folders. They are kept from build to build, since each addition costs a run.
    pub learnt: BTreeSet<ViewPath>,
    /// Whether the set is the whole view, even the outputs that have not been downloaded.
    pub is_everything: bool,
    /// The number of changes so far, which tells whether a tree made from the set is still right.
    pub version: usize,
}

fn has_any_under(paths: &BTreeSet<ViewPath>, folder: &ViewPath) -> bool {
    let mut near =
        paths.range::<ViewPath, _>(folder..).take_while(|path| path.as_bytes().starts_with(folder.as_bytes()));
    near.any(|path| path.under(folder).is_some())
}

impl InputSet {
    pub fn new(learnt: BTreeSet<ViewPath>) -> Self {
        Self { learnt, ..Self::default() }
    }

    pub fn everything() -> Self {
        Self { is_everything: true, ..Self::default() }
    }

    /// Whether the set has this path, or a folder above it.
    pub fn contains(&self, path: &ViewPath) -> bool {
        let mut ancestors = std::iter::successors(Some(path.clone()), ViewPath::parent);
        self.is_everything || ancestors.any(|path| self.projects.contains(&path) || self.learnt.contains(&path))
    }

    /// Whether the set has this file by its own name. A file is not worth downloading just because its folder is sent.
    pub fn contains_exactly(&self, file: &ViewPath) -> bool {
        self.is_everything || self.learnt.contains(file)
    }

    pub fn has_anything_under(&self, folder: &ViewPath) -> bool {
        has_any_under(&self.projects, folder) || has_any_under(&self.learnt, folder)
    }

    pub fn add_project(&mut self, folder: &ViewPath) {
        if self.projects.insert(folder.clone()) {
            self.version += 1;
        }
    }

    pub fn add_exactly(&mut self, path: ViewPath) {
        if self.learnt.insert(path) {
            self.version += 1;
        }
    }

    /// Adds a source file with its whole folder, in which its headers are likely to be. The workspace's root and a folder
    /// that holds projects are too large for that, so there the file comes alone.
    pub fn add_file(&mut self, file: &ViewPath) {
        if file.under(ViewPath::sources()).is_none() || self.contains(file) {
            return;
        }
        let is_below_the_root = |path: &ViewPath| path.under(ViewPath::sources()).is_some_and(|rest| !rest.is_empty());
        match file.parent() {
            Some(folder) if is_below_the_root(&folder) && !has_any_under(&self.projects, &folder) => {
                self.add_exactly(folder);
            }
            _ => self.add_exactly(file.clone()),
        }
    }
}
