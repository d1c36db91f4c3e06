//! The part of an action's view under `/forge`, as a tree that a farm can stage.
//!
//! What is not in the input set is sent as a placeholder: an empty file or folder of the same name. So listings are
//! true, and a command's footprint shows whether it has used a placeholder, in which case it must run again with more.

use std::sync::Arc;

use bstr::BString;
use forge_cache::{DigestFunction, Mode};
use forge_engine::{ActionView, Sources, ViewEntry, is_about_git};
use forge_remote::{Folder, NewFolder, Source};
use forge_sandbox::{Ask, Error, Kind, Question, View, ViewPath};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::input_set::InputSet;

/// One folder of a view, with all that is under it.
pub(crate) struct InputTree {
    pub folder: Arc<Folder>,
    /// The folder `/forge/src`, if it is directly in this one.
    pub sources: Option<Arc<Folder>>,
    /// Symbolic links travel beside the tree, since a server may refuse absolute ones.
    pub links: Vec<(ViewPath, BString)>,
    /// A farm keeps only the executable bit, so any other mode travels beside the tree too.
    pub unusual_modes: Vec<(ViewPath, Mode)>,
    /// The files that are sent with their content.
    pub files: Vec<ViewPath>,
    placeholders: FxHashMap<ViewPath, Kind>,
}

/// The trees of the workspace's folders that no action has written in. They are the same for every action.
#[derive(Default)]
pub(crate) struct SharedFolders(Mutex<FxHashMap<ViewPath, (Versions, Arc<InputTree>)>>);

/// What a shared tree was made from.
#[derive(Clone, Copy, PartialEq)]
struct Versions {
    disk: usize,
    input_set: usize,
}

impl InputTree {
    pub fn of(view: &ActionView, input_set: &InputSet, shared: &SharedFolders) -> Result<Arc<Self>, Error> {
        TreeMaker { view, input_set, shared }.tree_of(&ViewPath::forge())
    }

    /// Whether a run with this footprint has looked for a repository or for an answer of Git, neither of which is sent.
    pub fn has_lacked_git(&self, footprint: &[Question], view: &ActionView) -> Result<bool, Error> {
        for Question { path, .. } in footprint {
            let is_a_wrapper_folder = path.under("/forge/git/bin").is_some() || path.as_bytes() == b"/forge/git";
            if is_about_git(path) && !is_a_wrapper_folder && !self.has_sent(path) && view.look_up(path)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A repository that an action has made in the build folder is sent like any other files there.
    fn has_sent(&self, path: &ViewPath) -> bool {
        self.files.iter().any(|file| file.under(path).is_some())
    }

    /// The placeholders that made a difference to a run with this footprint.
    pub fn placeholders_used(&self, footprint: &[Question], view: &ActionView) -> Result<Vec<(ViewPath, Kind)>, Error> {
        let mut used = Vec::new();
        for Question { path, ask } in footprint {
            // A placeholder has the right name and kind, and nothing else.
            if *ask > Ask::Kind
                && let Some(kind) = self.placeholders.get(path)
            {
                used.push((path.clone(), *kind));
            } else if view.look_up(path)?.is_some()
                && let Some(folder) = path.parent()
                && let Some(kind) = self.placeholders.get(&folder)
            {
                used.push((folder, *kind));
            }
        }
        Ok(used)
    }
}

struct TreeMaker<'a> {
    view: &'a ActionView,
    input_set: &'a InputSet,
    shared: &'a SharedFolders,
}

impl TreeMaker<'_> {
    fn tree_of(&self, folder: &ViewPath) -> Result<Arc<InputTree>, Error> {
        let Self { view, input_set, shared } = self;
        let is_shared = matches!(view.sources(), Sources::Workspace)
            && folder.under(ViewPath::sources()).is_some()
            && !input_set.is_everything
            && !view.is_in_a_layer(folder);
        let (disk_version, _) = view.disk();
        let versions = Versions { disk: disk_version, input_set: input_set.version };
        if is_shared
            && let Some((made_from, tree)) = shared.0.lock().get(folder)
            && *made_from == versions
        {
            return Ok(tree.clone());
        }

        let is_whole_folder_sent = matches!(view.sources(), Sources::Only(_)) || input_set.contains(folder);
        let mut tree = NewTree::new(view.world().store.function);
        for (name, kind) in view.list(folder)? {
            let path = folder.join(&name);
            let is_in_input_set = is_whole_folder_sent || input_set.contains(&path);
            self.add_entry(&mut tree, path, kind, is_in_input_set)?;
        }
        let tree = tree.finish();
        if is_shared {
            shared.0.lock().insert(folder.clone(), (versions, tree.clone()));
        }
        Ok(tree)
    }

    fn add_entry(&self, tree: &mut NewTree, path: ViewPath, kind: Kind, is_in_input_set: bool) -> Result<(), Error> {
        let Self { view, input_set, .. } = self;
        let store = &view.world().store;
        let entry = match view.find(&path) {
            Ok(Some(entry)) => entry,
            Ok(None) => return Ok(()),
            // Two actions have written this path. It need only be listed: a command that asks about it fails here.
            Err(Error::Ambiguous { .. }) => {
                match kind {
                    Kind::Folder => tree.add_empty_folder(&path),
                    _ => tree.links.push((path.clone(), path.name().into())),
                }
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        let mode = match &entry {
            ViewEntry::Folder(mode) | ViewEntry::Blob { mode, .. } | ViewEntry::MadeUp(_, mode) => *mode,
            ViewEntry::Disk(file) => view.mode_of(file),
            ViewEntry::Link(_) => Mode::FILE,
        };
        let executable = mode.is_executable();
        if mode != Mode::usual(executable || kind == Kind::Folder) {
            tree.unusual_modes.push((path.clone(), mode));
        }
        match entry {
            ViewEntry::MadeUp(bytes, _) => {
                let digest = store.function.digest(&bytes);
                tree.folder.add_file(path.name(), digest, executable, Source::Bytes(bytes));
            }
            ViewEntry::Link(target) => tree.links.push((path, target)),
            ViewEntry::Blob { digest, .. } => {
                if store.is_lazy_blob(&digest) && !input_set.contains_exactly(&path) {
                    tree.add_placeholder_file(path, executable);
                } else {
                    tree.folder.add_file(path.name(), store.real_digest(&digest)?, executable, Source::Stored);
                    tree.files.push(path);
                }
            }
            ViewEntry::Disk(_) if !is_in_input_set => tree.add_placeholder_file(path, executable),
            ViewEntry::Disk(file) => {
                let (_, disk) = view.disk();
                match disk.digest(&file) {
                    // A file that cannot be read is an error only for a command that needs it.
                    Err(forge_cache::Error::Io(_)) if !input_set.contains_exactly(&path) => {
                        tree.add_placeholder_file(path, executable);
                    }
                    digest => {
                        let source = Source::Disk(file.path.as_path().into(), file.signature);
                        tree.folder.add_file(path.name(), digest?, executable, source);
                        tree.files.push(path);
                    }
                }
            }
            ViewEntry::Folder(_) => {
                if path == ViewPath::sources()
                    || is_about_git(&path)
                    || is_in_input_set
                    || input_set.has_anything_under(&path)
                    || view.is_in_a_layer(&path)
                {
                    tree.add_tree(&path, &*self.tree_of(&path)?);
                } else {
                    tree.add_empty_folder(&path);
                    tree.placeholders.insert(path, Kind::Folder);
                }
            }
        }
        Ok(())
    }
}

/// An [`InputTree`] in the making.
struct NewTree {
    function: DigestFunction,
    folder: NewFolder,
    sources: Option<Arc<Folder>>,
    links: Vec<(ViewPath, BString)>,
    unusual_modes: Vec<(ViewPath, Mode)>,
    files: Vec<ViewPath>,
    placeholders: FxHashMap<ViewPath, Kind>,
}

impl NewTree {
    fn new(function: DigestFunction) -> Self {
        Self {
            function,
            folder: NewFolder::default(),
            sources: None,
            links: Vec::new(),
            unusual_modes: Vec::new(),
            files: Vec::new(),
            placeholders: FxHashMap::default(),
        }
    }

    fn add_placeholder_file(&mut self, path: ViewPath, executable: bool) {
        self.folder.add_file(path.name(), self.function.digest(b""), executable, Source::Bytes([].into()));
        self.placeholders.insert(path, Kind::File);
    }

    fn add_empty_folder(&mut self, path: &ViewPath) {
        self.folder.add_folder(path.name(), NewFolder::default().finish(self.function));
    }

    fn add_tree(&mut self, path: &ViewPath, inner: &InputTree) {
        self.folder.add_folder(path.name(), inner.folder.clone());
        if *path == ViewPath::sources() {
            self.sources = Some(inner.folder.clone());
        }
        self.links.extend_from_slice(&inner.links);
        self.unusual_modes.extend_from_slice(&inner.unusual_modes);
        self.files.extend_from_slice(&inner.files);
        self.placeholders.extend(inner.placeholders.clone());
    }

    fn finish(self) -> Arc<InputTree> {
        let Self { function, folder, sources, links, unusual_modes, files, placeholders } = self;
        Arc::new(InputTree { folder: folder.finish(function), sources, links, unusual_modes, files, placeholders })
    }
}
