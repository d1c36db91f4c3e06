//! An action's view: the toolchain, its part of the workspace, and the layers of its ancestors on top.
//!
//! [`ActionView::find`] says what is at a path, and all else is built on it. It asks one of these files:
//!
//! | Path             | File         | Content                                                     |
//! |------------------|--------------|-------------------------------------------------------------|
//! | under `/forge`   | `layers.rs`  | What the action's ancestors wrote or deleted                |
//! |                  | `sources.rs` | The workspace, wherever no layer has changed it             |
//! |                  | `git/`       | The repositories, and Git's answers about them              |
//! | outside `/forge` | `pinned.rs`  | The root of a pinned toolchain                              |
//! |                  | `host.rs`    | This machine's system folders, if the toolchain has no root |
//!
//! Sources and system folders are read through a [`Disk`], so that all actions see the same files. `answers.rs` turns
//! what a view has into the values that keys hold. `times.rs` gives each file its time.

mod answers;
mod checkouts;
mod clock;
mod disk;
mod facts;
mod git;
mod host;
pub(crate) mod interface;
mod layers;
pub(crate) mod libraries;
mod links;
pub(crate) mod loader_cache;
mod observation;
mod pinned;
mod read_ahead;
mod selection;
mod sources;
mod times;
mod visible;
mod world;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bstr::BString;
use forge_cache::{Digest, Entry, Key, Mode, open_unchanged};
use forge_sandbox::{Content, Error, Item, Kind, View, ViewPath};
use parking_lot::{Mutex, RwLock};

pub(crate) use self::answers::Answer;
pub use self::clock::time_from_path;
pub(crate) use self::disk::KnownFiles;
pub use self::disk::{Disk, Seen};
pub(crate) use self::disk::{Step, follow_links};
pub(crate) use self::facts::{Fact, Processor, THIS_PROCESSOR};
pub use self::git::is_about_git;
pub(crate) use self::git::{GitAccess, GitQuestion};
use self::layers::Layers;
pub(crate) use self::observation::{Change as PathChange, Observation};
use self::read_ahead::{FetchTime, ReadAhead};
pub(crate) use self::selection::SelectionQuestion;
pub(crate) use self::visible::Visible;
use self::world::DiskGeneration;
pub(crate) use self::world::PreviousBuild;
pub use self::world::{OUTPUT_FOLDER, Workspace, World};
use crate::model::{FutureToolchain, Selection, Sources, Toolchain};

/// The files that one action can see.
pub struct ActionView {
    pub(crate) world: Arc<World>,
    /// The disk that was current when the view was made. The view keeps it even if the world moves on to another.
    pub(crate) generation: Arc<DiskGeneration>,
    pub(crate) toolchain: Arc<Toolchain>,
    /// Whether the action may use the network, and so sees the resolver's settings and the certificates in `/etc`.
    network: bool,
    layers: Arc<RwLock<Layers>>,
    /// The nodes whose layers are in the view.
    visible: Visible,
    sources: Sources,
    /// The files of the disk that the action has opened, for [`Self::check_opened_files`].
    opened: Mutex<Vec<Arc<Seen>>>,
    read_ahead: Mutex<ReadAhead>,
    fetch_time: Mutex<FetchTime>,
    /// See [`crate::Action::runs_any_tool`].
    pub(crate) compares_times: bool,
    pub(crate) git: GitAccess,
    /// The processor that the view's answers describe, if that is not this machine's.
    pub(crate) other_processor: Mutex<Option<Processor>>,
    /// Whether a miss of the action would run on a farm.
    pub(crate) goes_to_a_farm: AtomicBool,
    pub(crate) adjustments: Adjustments,
    /// See [`crate::Action::selection`].
    pub(crate) selection: Option<Arc<dyn Selection>>,
}

/// The costly ways to be true to a plain build, which few actions need. See `exec/second_run.rs`.
#[derive(Default)]
pub(crate) struct Adjustments {
    /// Whether even the files that are as Git checked them out have their real order of times.
    pub shows_real_times: AtomicBool,
    /// The groups of paths that are made hard links of each other before each command.
    pub hard_links: Mutex<Vec<Vec<ViewPath>>>,
    /// Whether the action runs Git itself, since what it writes changes Git's answers.
    pub runs_real_git: AtomicBool,
}

/// What is at a path, and where its content comes from.
pub enum ViewEntry {
    Folder(Mode),
    /// A symbolic link, with its target.
    Link(BString),
    /// A file in the store, from a layer or a pinned toolchain. `rivals` names two actions that wrote different things
    /// at the path, neither of which depends on the other. Such a file cannot be opened.
    Blob {
        digest: Digest,
        mode: Mode,
        rivals: Option<(String, String)>,
    },
    /// A file of this machine: a source, or a part of the `host` toolchain.
    Disk(Arc<Seen>),
    /// A file that forge generates, such as `/etc/passwd`, with its content.
    MadeUp(Arc<[u8]>, Mode),
}

impl ViewEntry {
    const FOLDER: Self = Self::Folder(Mode::FOLDER);

    fn text(text: impl AsRef<[u8]>) -> Self {
        Self::MadeUp(text.as_ref().into(), Mode::FILE)
    }

    fn kind(&self) -> Kind {
        match self {
            Self::Folder(_) => Kind::Folder,
            Self::Link(_) => Kind::Link,
            Self::Blob { .. } | Self::Disk(_) | Self::MadeUp(..) => Kind::File,
        }
    }
}

impl From<Arc<Seen>> for ViewEntry {
    fn from(seen: Arc<Seen>) -> Self {
        match &seen.link {
            Some(target) => Self::Link(target.clone()),
            None if seen.signature.is_folder() => Self::FOLDER,
            None => Self::Disk(seen),
        }
    }
}

impl ActionView {
    pub(crate) fn new(world: &Arc<World>, visible: Visible, sources: Sources, network: bool) -> Self {
        Self {
            world: world.clone(),
            generation: world.generation(),
            toolchain: Arc::default(),
            network,
            layers: world.layers.clone(),
            visible,
            sources,
            opened: Mutex::default(),
            read_ahead: Mutex::default(),
            fetch_time: Mutex::default(),
            compares_times: true,
            git: GitAccess::Shown,
            other_processor: Mutex::default(),
            goes_to_a_farm: AtomicBool::new(false),
            adjustments: Adjustments::default(),
            selection: None,
        }
    }

    /// This view with another toolchain, whose node must be done.
    pub fn in_toolchain(self, toolchain: &FutureToolchain) -> Self {
        Self { toolchain: toolchain.get(), ..self }
    }

    pub fn world(&self) -> &World {
        &self.world
    }

    pub fn toolchain(&self) -> &Toolchain {
        &self.toolchain
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// The disk that the view's sources come from, with a number that no other disk of this build has.
    pub fn disk(&self) -> (usize, &Disk) {
        (self.generation.number, &self.generation.disk)
    }

    pub(crate) fn processor(&self) -> Processor {
        self.other_processor.lock().unwrap_or_else(|| self.world.processor())
    }

    /// Whether `path` is a file of the machine, and not one of a layer.
    pub fn is_on_disk(&self, path: &ViewPath) -> bool {
        matches!(self.find(path), Ok(Some(ViewEntry::Disk(_))))
    }

    /// Whether one of the view's layers has changed `path`, or anything under it.
    pub fn is_in_a_layer(&self, path: &ViewPath) -> bool {
        self.layers.read().touches(path, &self.visible)
    }

    /// Whether one action has written both files, and no later one has written either.
    pub fn have_one_writer(&self, first: &ViewPath, second: &ViewPath) -> bool {
        let layers = self.layers.read();
        let writer = layers.last_writer_of(first, &self.visible);
        writer.is_some() && writer == layers.last_writer_of(second, &self.visible)
    }

    /// All the names of the file at `path`, or none if it has only one.
    pub(crate) fn hard_links_of(&self, path: &ViewPath) -> Vec<ViewPath> {
        self.layers.read().hard_links_of(path, &self.visible)
    }

    /// A hash of all that decides what the view has outside `/forge`, apart from the disk.
    pub(crate) fn toolchain_settings(&self) -> Key {
        let Toolchain { root, host_paths, links, .. } = &*self.toolchain;
        Key::of(&(self.network, root, host_paths, links))
    }

    /// `path` with the links in its folders resolved, as far as those folders exist. Its last name is not followed.
    pub fn place_of(&self, path: &ViewPath) -> Result<ViewPath, Error> {
        for folder in std::iter::successors(path.parent(), ViewPath::parent) {
            if let Some(resolved) = self.resolve(&folder)? {
                return Ok(resolved.join(path.under(&folder).unwrap_or_default()));
            }
        }
        Ok(path.clone())
    }

    /// Where `path` leads, through every link, if it leads anywhere.
    pub fn resolve(&self, path: &ViewPath) -> Result<Option<ViewPath>, Error> {
        // Under `/forge` nothing is found below a link. So a file that is found there has no link above it, and most
        // paths need no walk.
        if path.under_forge().is_some()
            && matches!(self.find(path), Ok(Some(ViewEntry::Disk(_) | ViewEntry::Blob { .. })))
        {
            return Ok(Some(path.clone()));
        }
        follow_links(path, |path| match self.find(path)? {
            None => Ok(Step::Absent),
            Some(ViewEntry::Link(target)) => Ok(Step::Link(target)),
            Some(_) => Ok(Step::Present),
        })
    }

    /// The content of the file that `path` leads to, or `None` if it leads to no file.
    pub fn read(&self, path: &ViewPath) -> Result<Option<Vec<u8>>, Error> {
        let Some(path) = self.resolve(path)? else { return Ok(None) };
        let content = match self.find_to_open(&path)? {
            Some(ViewEntry::Blob { digest, .. }) => self.world.store.read_blob(&digest)?,
            Some(ViewEntry::Disk(file)) => self.generation.disk.read(&file)?,
            Some(ViewEntry::MadeUp(bytes, _)) => bytes.to_vec(),
            Some(ViewEntry::Folder(_) | ViewEntry::Link(_)) | None => return Ok(None),
        };
        Ok(Some(content))
    }

    /// What is at `path`, as an entry of a tree. The content of a file is put in the store if it is not there yet.
    pub fn entry(&self, path: &ViewPath) -> Result<Option<Entry>, Error> {
        let Some(found) = self.find_to_open(path)? else { return Ok(None) };
        let entry = match found {
            ViewEntry::Folder(mode) => Entry::Folder(mode),
            ViewEntry::Link(target) => Entry::Link(target),
            ViewEntry::Blob { digest, mode, .. } => Entry::File { digest, mode },
            ViewEntry::MadeUp(bytes, mode) => Entry::File { digest: self.world.store.add_bytes(&bytes)?, mode },
            ViewEntry::Disk(file) => Entry::File { digest: self.add_to_store(&file)?, mode: self.mode_of(&file) },
        };
        Ok(Some(entry))
    }

    fn add_to_store(&self, file: &Seen) -> Result<Digest, Error> {
        let store = &self.world.store;
        let digest = self.generation.disk.digest(file)?;
        if store.check_blob(&digest).is_err() {
            store.add_reader(open_unchanged(file.path.as_path(), &file.signature)?)?;
            file.check_unchanged()?;
        }
        Ok(digest)
    }

    /// Fails if a file has changed since it was opened, even if it has been changed back.
    pub(crate) fn check_opened_files(&self) -> Result<(), Error> {
        let mut opened = self.opened.lock();
        opened.sort_unstable_by_key(Arc::as_ptr);
        opened.dedup_by_key(|file| Arc::as_ptr(file));
        for file in opened.iter() {
            file.check_unchanged()?;
        }
        Ok(())
    }

    /// What is at `path`. No link is followed.
    pub fn find(&self, path: &ViewPath) -> Result<Option<ViewEntry>, Error> {
        match path.under_forge() {
            None => Ok(self.find_in_toolchain(path)?),
            Some(relative) if relative.is_empty() => Ok(Some(ViewEntry::FOLDER)),
            Some(_) => self.find_under_forge(path),
        }
    }

    fn find_in_toolchain(&self, path: &ViewPath) -> forge_cache::Result<Option<ViewEntry>> {
        match self.toolchain.root {
            Some(root) => self.find_in_root(root, path),
            None => self.find_on_host(path),
        }
    }

    fn find_under_forge(&self, path: &ViewPath) -> Result<Option<ViewEntry>, Error> {
        let resolved = self.layers.read().resolve(path, &self.visible);
        let Some(resolved) = resolved else {
            return if is_about_git(path) { self.find_for_git(path) } else { Ok(self.find_source(path)?) };
        };
        match (resolved.entry, resolved.rivals) {
            // Looking at a file with conflicting writers is harmless, and is how a third writer replaces it.
            (Some(Entry::File { digest, mode }), rivals) => Ok(Some(ViewEntry::Blob { digest, mode, rivals })),
            (_, Some((first, second))) => Err(Error::Ambiguous { path: path.clone(), first, second }),
            (Some(Entry::Folder(mode)), None) => Ok(Some(ViewEntry::Folder(mode))),
            (Some(Entry::Link(target)), None) => Ok(Some(ViewEntry::Link(target))),
            // A layer has deleted the path.
            (None, None) => Ok(None),
        }
    }

    /// Like [`Self::find`], for a caller that needs the content. A file with conflicting writers is then an error.
    fn find_to_open(&self, path: &ViewPath) -> Result<Option<ViewEntry>, Error> {
        match self.find(path)? {
            Some(ViewEntry::Blob { rivals: Some((first, second)), .. }) => {
                Err(Error::Ambiguous { path: path.clone(), first, second })
            }
            found => Ok(found),
        }
    }

    fn list_in_toolchain(&self, folder: &ViewPath) -> forge_cache::Result<Vec<(BString, Kind)>> {
        match self.toolchain.root {
            Some(root) => self.list_in_root(root, folder),
            None => self.list_on_host(folder),
        }
    }

    /// Lists the sources in `folder`, with the additions and deletions of the view's layers. A `.git` among the sources
    /// is not listed: see `git/repository.rs`.
    fn list_under_forge(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>, Error> {
        let below = if is_about_git(folder) { self.list_for_git(folder)? } else { self.list_sources(folder)? };
        let mut listing = BTreeMap::from_iter(below);
        let layers = self.layers.read();
        for name in layers.names_in(folder) {
            let Some(resolved) = layers.resolve(&folder.join(name), &self.visible) else { continue };
            match resolved.entry {
                Some(Entry::Folder(_)) => listing.insert(name.clone(), Kind::Folder),
                Some(Entry::File { .. }) => listing.insert(name.clone(), Kind::File),
                Some(Entry::Link(_)) => listing.insert(name.clone(), Kind::Link),
                None => listing.remove(name),
            };
        }
        if folder.under(ViewPath::sources()).is_some() {
            listing.remove(&BString::from(".git"));
        }
        Ok(listing.into_iter().collect())
    }
}

impl View for ActionView {
    fn toolchain_identity(&self) -> Key {
        Key::of(&(self.generation.number, self.toolchain_settings()))
    }

    fn time_spent_fetching(&self) -> Duration {
        self.fetch_time.lock().total()
    }

    fn may_mount_from_host(&self, path: &ViewPath) -> Result<bool, Error> {
        Ok(self.hash_unobserved_tree(path)?.is_some())
    }

    fn root_folder(&self) -> Result<Option<PathBuf>, Error> {
        Ok(self.toolchain.root.map(|root| self.world.store.root_folder(root)).transpose()?)
    }

    fn look_up(&self, path: &ViewPath) -> Result<Option<Item>, Error> {
        let Some(found) = self.find(path)? else { return Ok(None) };
        let item = match found {
            ViewEntry::Folder(mode) => Item::Folder(mode),
            ViewEntry::Link(target) => Item::Link(target),
            ViewEntry::Blob { digest, mode, .. } => Item::File { mode, size: digest.size },
            ViewEntry::MadeUp(bytes, mode) => Item::File { mode, size: bytes.len() as u64 },
            ViewEntry::Disk(seen) => Item::File { mode: self.mode_of(&seen), size: seen.signature.size },
        };
        Ok(Some(item))
    }

    fn modified(&self, file: &ViewPath) -> Result<i64, Error> {
        self.shown_time(file)
    }

    fn folder_modified(&self, folder: &ViewPath) -> i64 {
        self.shown_time_of_folder(folder)
    }

    fn open(&self, path: &ViewPath) -> Result<Content, Error> {
        match self.find_to_open(path)? {
            Some(ViewEntry::Blob { digest, .. }) => self.open_blob(path, &digest).map(Content::File),
            Some(ViewEntry::MadeUp(bytes, _)) => Ok(Content::Bytes(bytes)),
            Some(ViewEntry::Disk(seen)) => {
                let file = open_unchanged(seen.path.as_path(), &seen.signature)?;
                self.opened.lock().push(seen);
                Ok(Content::File(file))
            }
            _ => Err(std::io::Error::other(format!("{path} is not a file")).into()),
        }
    }

    fn list(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>, Error> {
        if folder.under_forge().is_some() { self.list_under_forge(folder) } else { Ok(self.list_in_toolchain(folder)?) }
    }
}
