//! The part of the workspace that goes to the farm: each project's folder, and what has been found to be needed.

use std::collections::BTreeSet;

use forge_sandbox::ViewPath;

#[derive(Clone, Default)]
pub(crate) struct Scope {
    projects: BTreeSet<ViewPath>,
    /// Files, and whole folders. It is kept from build to build, since each addition costs a run.
    pub learnt: BTreeSet<ViewPath>,
    /// Whether it is the whole view, promised files too.
    pub is_everything: bool,
    /// It grows with each change.
    pub version: usize,
}

fn has_any_under(paths: &BTreeSet<ViewPath>, folder: &ViewPath) -> bool {
    let near = paths.range(folder..).take_while(|path| path.as_bytes().starts_with(folder.as_bytes()));
    near.into_iter().any(|path| path.under(folder).is_some())
}

impl Scope {
    pub fn everything() -> Self {
        Self { is_everything: true, ..Self::default() }
    }

    pub fn holds(&self, path: &ViewPath) -> bool {
        let mut way = std::iter::successors(Some(path.clone()), ViewPath::parent);
        self.is_everything || way.any(|it| self.projects.contains(&it) || self.learnt.contains(&it))
    }

    /// For a file that is not worth downloading just because its neighbours are sent.
    pub fn names(&self, file: &ViewPath) -> bool {
        self.is_everything || self.learnt.contains(file)
    }

    pub fn reaches_into(&self, folder: &ViewPath) -> bool {
        has_any_under(&self.projects, folder) || has_any_under(&self.learnt, folder)
    }

    pub fn add_project(&mut self, folder: &ViewPath) {
        self.version += usize::from(self.projects.insert(folder.clone()));
    }

    pub fn add_exactly(&mut self, path: ViewPath) {
        self.version += usize::from(self.learnt.insert(path));
    }

    /// A file brings its folder, in which its headers are likely to be, unless that is on the way to a project.
    pub fn add_file(&mut self, file: &ViewPath) {
        if file.under(ViewPath::sources()).is_some() && !self.holds(file) {
            let is_narrow = |it: &ViewPath| it.under(ViewPath::sources()).is_some_and(|rest| !rest.is_empty());
            let folder = file.parent().filter(|it| is_narrow(it) && !has_any_under(&self.projects, it));
            self.add_exactly(folder.unwrap_or_else(|| file.clone()));
        }
    }
}
