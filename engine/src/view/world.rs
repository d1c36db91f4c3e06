//! What all the actions of one build share: the cache, the workspace, the disk and the layers written so far.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use forge_cache::{Digest, FileTime, Key, Root, RootId, Store};
use forge_sandbox::Sandbox;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use super::checkouts::Checkouts;
use super::clock::Clock;
use super::facts::{Processor, THIS_PROCESSOR};
use super::git::GitState;
use super::layers::Layers;
use super::loader_cache::LoaderCache;
use super::{Disk, KnownFiles};
use crate::model::{DeviceRequest, RealPath};

/// The folder of the workspace in which a build's outputs are put.
pub const OUTPUT_FOLDER: &str = "forge-out";

/// Where the sources are, and where the outputs go.
#[derive(Clone)]
pub struct Workspace {
    /// The top folder of the checkout. Its path has no link in it.
    pub root: RealPath,
    /// `forge-out`, or what stands for it if the checkout cannot be written.
    pub outputs: RealPath,
    excluded: Vec<RealPath>,
}

impl Workspace {
    pub fn new(root: RealPath, mut excluded: Vec<RealPath>) -> Self {
        excluded.push(root.join(OUTPUT_FOLDER));
        Self { outputs: root.join(OUTPUT_FOLDER), root, excluded }
    }

    /// Whether `path` is no source: it is in no view, no glob and no package.
    pub fn excludes(&self, path: &RealPath) -> bool {
        if let Some(relative) = path.under(&self.root) {
            let mut names = relative.split(|&byte| byte == b'/');
            if names.any(|name| matches!(name, b".git" | b"__pycache__")) {
                return true;
            }
        }
        // An excluded folder that holds the whole workspace does not count, or there would be no sources at all.
        self.excluded.iter().any(|folder| path.under(folder).is_some() && self.root.under(folder).is_none())
    }
}

/// The state that all the actions of one build share.
pub struct World {
    pub store: Arc<Store>,
    pub workspace: Workspace,
    pub(crate) cache_directory: RealPath,
    pub(crate) layers: Arc<RwLock<Layers>>,
    pub(crate) clock: Clock,
    known: Arc<KnownFiles>,
    /// The pinned roots that have been loaded so far.
    roots: Mutex<FxHashMap<RootId, Arc<Root>>>,
    generation: Mutex<Arc<DiskGeneration>>,
    /// The disks that [`Self::replace_disk`] has replaced. They are kept because actions have finished on them.
    earlier_disks: Mutex<Vec<Arc<Disk>>>,
    /// A time from before the build's first look at any file.
    start: FileTime,
    /// The files of the workspace that forge itself has written during this build.
    own_writes: Mutex<Vec<RealPath>>,
    sandbox: Mutex<Option<Weak<dyn Sandbox>>>,
    /// A request that any device of this machine would meet.
    any_device: OnceLock<Arc<dyn DeviceRequest>>,
    uses_processor: AtomicBool,
    can_replay: AtomicBool,
    uses_host: AtomicBool,
}

/// A disk, with the caches that hold only for that disk. A new generation starts when a file turns out to have changed.
pub(crate) struct DiskGeneration {
    /// How many generations this build had before this one.
    pub number: usize,
    pub disk: Arc<Disk>,
    /// The hash of the answers to each chunk of questions about the toolchain, by the chunk's digest and
    /// [`crate::ActionView::toolchain_settings`].
    pub toolchain_answers: RwLock<FxHashMap<(Digest, Key), Key>>,
    /// The result of [`crate::ActionView::hash_unobserved_tree`] for each path that an unobserved command may have read.
    pub lent_trees: Mutex<FxHashMap<RealPath, Arc<OnceLock<Key>>>>,
    /// What `/etc/ld.so.cache` says, by [`crate::ActionView::toolchain_settings`].
    pub loader_caches: Mutex<FxHashMap<Key, Arc<LoaderCache>>>,
    /// The result of [`crate::ActionView::copy_of_large_tool`] for each tool.
    pub tool_copies: Mutex<FxHashMap<RealPath, RealPath>>,
    pub checkouts: Checkouts,
    pub git: GitState,
    /// The mode that a plain file got when the checkout was made. See [`crate::ActionView::mode_of`].
    pub usual_mode: OnceLock<u32>,
}

impl DiskGeneration {
    fn new(store: &Arc<Store>, known: &Arc<KnownFiles>, number: usize) -> Arc<Self> {
        let is_first = number == 0;
        let disk = Arc::new(Disk::new(store.clone(), known.clone(), is_first));
        Arc::new(Self {
            number,
            disk,
            toolchain_answers: RwLock::default(),
            lent_trees: Mutex::default(),
            loader_caches: Mutex::default(),
            tool_copies: Mutex::default(),
            checkouts: Checkouts::default(),
            git: GitState::default(),
            usual_mode: OnceLock::new(),
        })
    }
}

/// What the last run of the same command has left for a [`World`] to start from.
pub(crate) struct PreviousBuild {
    pub known: KnownFiles,
    /// A time from before the paths in `known` were compared with the disk.
    pub checked_at: FileTime,
}

impl PreviousBuild {
    fn none() -> Self {
        Self { known: KnownFiles::default(), checked_at: FileTime::now() }
    }
}

impl World {
    pub fn new(store: Arc<Store>, workspace: Workspace) -> Arc<Self> {
        Self::after(PreviousBuild::none(), store, workspace)
    }

    pub(crate) fn after(previous: PreviousBuild, store: Arc<Store>, mut workspace: Workspace) -> Arc<Self> {
        let cache_directory = RealPath::from(store.directory());
        workspace.excluded.push(cache_directory.clone());
        let known = Arc::new(previous.known);
        let generation = Mutex::new(DiskGeneration::new(&store, &known, 0));
        let clock = Clock::starting_at(FileTime::now());
        Arc::new(Self {
            store,
            workspace,
            cache_directory,
            layers: Arc::new(RwLock::new(Layers::new(clock))),
            clock,
            known,
            roots: Mutex::default(),
            generation,
            earlier_disks: Mutex::default(),
            start: previous.checked_at,
            own_writes: Mutex::default(),
            sandbox: Mutex::default(),
            any_device: OnceLock::new(),
            uses_processor: AtomicBool::new(false),
            can_replay: AtomicBool::new(true),
            uses_host: AtomicBool::new(false),
        })
    }

    /// Whatever decides what is built must be read through this disk, or a snapshot would miss a change to it.
    pub fn disk(&self) -> Arc<Disk> {
        self.generation.lock().disk.clone()
    }

    pub(crate) fn generation(&self) -> Arc<DiskGeneration> {
        self.generation.lock().clone()
    }

    /// Takes out what the build has written, so that one thread can free that while another saves the snapshot.
    pub fn take_layers(&self) -> impl Sized + use<> {
        std::mem::replace(&mut *self.layers.write(), Layers::new(self.clock))
    }

    /// The tree of a pinned toolchain.
    pub fn root(&self, id: RootId) -> forge_cache::Result<Arc<Root>> {
        let mut roots = self.roots.lock();
        if let Some(root) = roots.get(&id) {
            return Ok(root.clone());
        }
        let root = Arc::new(Root::load(&self.store, id)?);
        roots.insert(id, root.clone());
        Ok(root)
    }

    /// A disk that has seen nothing yet, and that no view shares.
    pub(crate) fn new_disk(&self) -> Disk {
        Disk::new(self.store.clone(), self.known.clone(), false)
    }

    /// Forgets what was seen, because a file has changed. Running actions keep the disk that they started with.
    pub(crate) fn replace_disk(&self) {
        let mut generation = self.generation.lock();
        self.earlier_disks.lock().push(generation.disk.clone());
        *generation = DiskGeneration::new(&self.store, &self.known, generation.number + 1);
        self.forbid_replay();
    }

    /// Names a file that was edited in such a way that the build may have mixed old and new.
    ///
    /// A mix takes two things: the build has seen something from after its start, and an answer that it had is out of
    /// date. An edit that came after the last look at the disk is no mix, and is left for the next build.
    pub(crate) fn find_edit_during_the_build(&self) -> forge_cache::Result<Option<String>> {
        let own_writes = self.own_writes.lock();
        let is_ignored = &|path: &RealPath| self.workspace.excludes(path) || own_writes.contains(path);
        let mut disks = self.earlier_disks.lock().clone();
        disks.push(self.disk());
        let has_read_a_newer_file = disks.iter().any(|disk| disk.has_read_a_newer_file(self.start, is_ignored));
        if !has_read_a_newer_file && !disks.iter().any(|disk| disk.has_a_changed_folder(self.start, is_ignored)) {
            return Ok(None);
        }
        // Editors and indexers add files all the time. That alone must not count as an edit.
        let compare_listings = has_read_a_newer_file;
        let name_of = |path: &RealPath| match path.under(&self.workspace.root) {
            Some(relative) if !relative.is_empty() => relative.to_string(),
            _ => path.to_string(),
        };
        for disk in disks {
            if let Some(path) = disk.find_outdated(compare_listings, is_ignored)? {
                return Ok(Some(name_of(&path)));
            }
        }
        Ok(None)
    }

    /// Says that forge itself has written a file of the workspace, which is no reason to build again.
    pub fn note_own_write(&self, path: RealPath) {
        self.own_writes.lock().push(path);
        // What this build has seen of the file is out of date.
        self.forbid_replay();
    }

    /// A snapshot of a build that calls this holds only for the same processor.
    pub(crate) fn processor(&self) -> Processor {
        self.uses_processor.store(true, Ordering::Relaxed);
        *THIS_PROCESSOR
    }

    pub(crate) fn processor_if_used(&self) -> Option<Key> {
        self.uses_processor.load(Ordering::Relaxed).then(|| Key::of(&*THIS_PROCESSOR))
    }

    /// Tells it how to find this machine's devices, which it does only if an action depends on that.
    pub fn use_devices(&self, any_device: Arc<dyn DeviceRequest>) {
        self.any_device.get_or_init(|| any_device);
    }

    pub(crate) fn has_a_device(&self) -> bool {
        self.any_device.get().is_some_and(|device| !device.identities().is_empty())
    }

    /// Lends the sandbox in which Git is run to answer the questions of actions.
    pub fn use_sandbox(&self, sandbox: &Arc<dyn Sandbox>) {
        *self.sandbox.lock() = Some(Arc::downgrade(sandbox));
    }

    pub(super) fn sandbox(&self) -> Option<Arc<dyn Sandbox>> {
        self.sandbox.lock().as_ref()?.upgrade()
    }

    /// Says that the same command might do more next time, even if no file changes.
    pub fn forbid_replay(&self) {
        self.can_replay.store(false, Ordering::Relaxed);
    }

    pub(crate) fn note_host_toolchain(&self) {
        self.uses_host.store(true, Ordering::Relaxed);
    }

    /// Whether an action whose result could be shared depends on this machine's own tools.
    pub fn uses_host_toolchain(&self) -> bool {
        self.uses_host.load(Ordering::Relaxed)
    }

    pub(crate) fn can_replay(&self) -> bool {
        self.can_replay.load(Ordering::Relaxed)
    }
}
