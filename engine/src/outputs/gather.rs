//! Copies files out of a view, into a tree that works wherever it is put.

use bstr::BString;
use forge_cache::{Entry, Tree};
use forge_sandbox::{Content, Error, View, ViewPath};
use rustc_hash::FxHashSet;

use crate::view::{ActionView, libraries};

/// Builds a tree from files of a view. Here a `path` is where a file is in the view, and a `place` is where it goes in
/// the tree.
pub struct Gatherer<'a> {
    view: &'a ActionView,
    /// A file under this folder keeps its relative path in the tree. Any other file goes to the top.
    root: ViewPath,
    tree: Tree,
    /// The places that are taken.
    visited: FxHashSet<BString>,
    /// The path and the place of each file that may be a program or a library.
    binaries: Vec<(ViewPath, BString)>,
}

/// A file, folder or link that is yet to be added.
struct Pending {
    path: ViewPath,
    place: BString,
    /// The links that were followed to reach `path`. They are kept so that a loop of links ends.
    links: Vec<ViewPath>,
}

impl<'a> Gatherer<'a> {
    pub fn new(view: &'a ActionView, root: ViewPath) -> Self {
        Self { view, root, tree: Tree::default(), visited: FxHashSet::default(), binaries: Vec::new() }
    }

    /// Where in the tree the file at `path` goes.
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
        let mut to_add = vec![Pending { path, place, links: Vec::new() }];
        while let Some(Pending { path, place, mut links }) = to_add.pop() {
            let Some(mut entry) = self.view.entry(&path)? else { continue };
            if !self.visited.insert(place.clone()) {
                continue;
            }
            match &entry {
                Entry::Link(target) => {
                    let folder = path.parent().unwrap_or_else(ViewPath::root);
                    let destination = folder.join(target);
                    let keeps_its_place = path.under(&self.root) == Some(place.as_ref());
                    if keeps_its_place && destination.under(&self.root).is_some() {
                        // The link works in the tree too, once it is relative and its destination is there.
                        if target.starts_with(b"/") {
                            entry = Entry::Link(destination.relative_to(&folder));
                        }
                        let place = self.place_of(&destination);
                        to_add.push(Pending { path: destination, place, links: Vec::new() });
                    } else if let Some(resolved) = self.view.resolve(&path)?
                        && resolved.under_forge().is_some()
                        && !links.contains(&path)
                    {
                        // Outside the sandbox such a link would lead nowhere, so what it leads to takes its place.
                        self.visited.remove(&place);
                        links.push(path);
                        to_add.push(Pending { path: resolved, place, links });
                        continue;
                    }
                }
                Entry::Folder(_) => {
                    // A folder that replaces a link is always added whole.
                    if whole_folders || !links.is_empty() {
                        for (name, _) in self.view.list(&path)? {
                            to_add.push(Pending {
                                path: path.join(&name),
                                place: join_place(&place, &name),
                                links: links.clone(),
                            });
                        }
                    }
                }
                Entry::File { mode, .. } => {
                    if mode.is_executable() || libraries::is_library_name(path.name()) {
                        self.binaries.push((path, place.clone()));
                    }
                }
            }
            // The empty place is the top of the tree, which needs no entry.
            if !place.is_empty() {
                self.tree.insert(&place, entry);
            }
        }
        Ok(())
    }

    /// Adds the shared libraries that were built, and that the files so far would load. A library from outside the
    /// root goes beside the file that needs it.
    pub fn add_libraries(&mut self) -> Result<(), Error> {
        self.view.fetch(self.binaries.iter().map(|(path, _)| path))?;
        // The place of each file that has a `RUNPATH`, and where in the file its tag is.
        let mut runpaths = Vec::new();
        let mut must_be_inherited = false;
        // Each library that is added joins `binaries`, so its own libraries follow.
        while let Some((path, place)) = self.binaries.pop() {
            let Some(path) = self.view.resolve(&path)? else { continue };
            let Content::File(file) = self.view.open(&path)? else { continue };
            let needs = libraries::needs_of(file, &path);
            // An installed library seldom has a search path, and its own libraries are in its folder.
            let lacks_a_search_path = needs.search_path.is_empty() && path.under(&self.root).is_none();
            let folders = if lacks_a_search_path { Vec::from_iter(path.parent()) } else { needs.search_path };
            for name in &needs.libraries {
                let is_added = self.add_library(name, &folders, &place)?;
                must_be_inherited |= is_added && lacks_a_search_path;
            }
            runpaths.extend(needs.runpath_tag.map(|offset| (place, offset)));
        }
        if must_be_inherited {
            for (place, offset) in runpaths {
                self.pass_on_runpath(&place, offset)?;
            }
        }
        Ok(())
    }

    /// Adds the library `name` from the first of `folders` that has it, as the loader would, unless that belongs to the
    /// toolchain. `needed_at` is the place of the file that needs the library. Says whether the tree has it now.
    fn add_library(&mut self, name: &[u8], folders: &[ViewPath], needed_at: &BString) -> Result<bool, Error> {
        for library in folders.iter().map(|folder| folder.join(name)) {
            let Some(resolved) = self.view.resolve(&library)? else { continue };
            if library.under(&self.root).is_some() {
                self.add(&library)?;
            } else if resolved.under_forge().is_some() {
                let beside = ViewPath::new(needed_at).join("..").join(library.name());
                self.add_at(resolved, beside.as_bytes()[1..].into(), false)?;
            } else {
                return Ok(false);
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// Changes the file at `place`, so that a library without a search path still finds the libraries beside it.
    fn pass_on_runpath(&mut self, place: &[u8], offset: usize) -> Result<(), Error> {
        let Some(&Entry::File { digest, mode }) = self.tree.get(place) else { return Ok(()) };
        let store = &self.view.world().store;
        let mut bytes = store.read_blob(&digest)?;
        libraries::let_libraries_inherit_runpath(&mut bytes, offset);
        self.tree.insert(place, Entry::File { digest: store.add_bytes(&bytes)?, mode });
        Ok(())
    }

    pub fn finish(self) -> Tree {
        self.tree
    }
}

fn join_place(place: &[u8], name: &[u8]) -> BString {
    if place.is_empty() { name.into() } else { [place, b"/", name].concat().into() }
}
