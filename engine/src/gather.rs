//! Lifts files out of a view, into a tree that works wherever it is put.

use bstr::BString;
use forge_cache::{Entry, Tree};
use forge_sandbox::{Content, Error, View, ViewPath};
use rustc_hash::FxHashSet;

use crate::{ActionView, libraries};

pub struct Gatherer<'a> {
    view: &'a ActionView,
    /// Files under it keep their place in the tree. Others go to the top.
    root: ViewPath,
    tree: Tree,
    visited: FxHashSet<BString>,
    /// Each file that may be a program or a library: where it is in the view, and in the tree.
    binaries: Vec<(ViewPath, BString)>,
}

impl<'a> Gatherer<'a> {
    pub fn new(view: &'a ActionView, root: ViewPath) -> Self {
        Self { view, root, tree: Tree::default(), visited: FxHashSet::default(), binaries: Vec::new() }
    }

    pub fn place_of(&self, path: &ViewPath) -> BString {
        path.under(&self.root).unwrap_or(path.name()).into()
    }

    /// Adds what is at `path`, if anything is, and all that is in it.
    pub fn add(&mut self, path: &ViewPath) -> Result<(), Error> {
        self.add_at(path.clone(), self.place_of(path), true)
    }

    /// Adds a folder without what is in it.
    pub fn add_alone(&mut self, path: &ViewPath) -> Result<(), Error> {
        self.add_at(path.clone(), self.place_of(path), false)
    }

    fn add_at(&mut self, path: ViewPath, place: BString, whole_folders: bool) -> Result<(), Error> {
        // With each path go the links that were followed to reach it, so that a loop of them ends.
        let mut to_add = vec![(path, place, Vec::new())];
        while let Some((path, place, mut links)) = to_add.pop() {
            let Some(mut entry) = self.view.entry(&path)?.filter(|_| self.visited.insert(place.clone())) else {
                continue;
            };
            if let Entry::Link(target) = &entry {
                let folder = path.parent().unwrap_or_else(ViewPath::root);
                let destination = folder.join(target);
                if destination.under(&self.root).is_some() && path.under(&self.root) == Some(place.as_ref()) {
                    if target.starts_with(b"/") {
                        entry = Entry::Link(destination.relative_to(&folder));
                    }
                    to_add.push((destination.clone(), self.place_of(&destination), Vec::new()));
                } else if let Some(end) = self.view.resolve(&path)?.filter(|end| end.under_forge().is_some())
                    && !links.contains(&path)
                {
                    // Outside the sandbox such a link would lead nowhere, so what it leads to takes its place.
                    self.visited.remove(&place);
                    links.push(path);
                    to_add.push((end, place, links));
                    continue;
                }
            }
            match &entry {
                Entry::Folder if whole_folders || !links.is_empty() => {
                    for (name, _) in self.view.list(&path)? {
                        to_add.push((path.join(&name), inside(&place, &name), links.clone()));
                    }
                }
                Entry::File { executable, .. } if *executable || libraries::is_named_like_one(path.name()) => {
                    self.binaries.push((path, place.clone()));
                }
                _ => {}
            }
            if !place.is_empty() {
                self.tree.insert(&place, entry);
            }
        }
        Ok(())
    }

    /// Adds the shared libraries that were built, and that the files so far would load. One from outside the root
    /// goes beside the file that needs it.
    pub fn add_libraries(&mut self) -> Result<(), Error> {
        self.view.fetch(self.binaries.iter().map(|(path, _)| path))?;
        while let Some((path, place)) = self.binaries.pop() {
            let Some(path) = self.view.resolve(&path)? else { continue };
            let Content::File(file) = self.view.open(&path)? else { continue };
            for candidates in libraries::needed_by(file, &path) {
                for library in candidates {
                    let Some(found) = self.view.resolve(&library)? else { continue };
                    if library.under(&self.root).is_some() {
                        self.add(&library)?;
                    } else if found.under_forge().is_some() {
                        let beside = ViewPath::new(&place).join("..").join(library.name());
                        self.add_at(found, beside.as_bytes()[1..].into(), false)?;
                    }
                    break;
                }
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Tree {
        self.tree
    }
}

fn inside(place: &[u8], name: &[u8]) -> BString {
    if place.is_empty() { name.into() } else { [place, b"/", name].concat().into() }
}
