//! What all the actions of one build share: the cache, the workspace, the disk and the layers written so far.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bstr::BString;
use forge_cache::{Digest, FileTime, Key, Root, RootId, Store};
use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::disk::Known;
use crate::keys::PROCESSOR;
use crate::layers::Layers;
use crate::{Blame, Disk, Problem, RealPath, Snapshot, ViewPath};

pub const OUTPUT_FOLDER: &str = "forge-out";

#[derive(Clone)]
pub struct Workspace {
    /// With no link in its path.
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
        let is_litter = |name: &[u8]| matches!(name, b".git" | b"__pycache__");
        path.under(&self.root).is_some_and(|relative| relative.split(|&byte| byte == b'/').any(is_litter))
            || self.excluded.iter().any(|folder| path.under(folder).is_some() && self.root.under(folder).is_none())
    }
}

pub struct World {
    pub store: Arc<Store>,
    pub workspace: Workspace,
    pub(crate) cache_directory: RealPath,
    pub(crate) layers: RwLock<Layers>,
    /// What the last run of this command left for this one, and what this one leaves. It may only save time.
    pub earlier_notes: Vec<BString>,
    pub notes: Mutex<Vec<BString>>,
    /// The sources that have changed since that run, as views have them.
    pub(crate) edited: FxHashSet<ViewPath>,
    known: Arc<Known>,
    roots: Mutex<FxHashMap<RootId, Arc<Root>>>,
    machine: Mutex<Arc<Machine>>,
    /// Those that [`Self::look_again`] has replaced. Actions have finished on them.
    earlier_disks: Mutex<Vec<Arc<Disk>>>,
    /// From before the first look at any file.
    start: FileTime,
    own_writes: Mutex<Vec<RealPath>>,
    uses_processor: AtomicBool,
    repeatable: AtomicBool,
    uses_host: AtomicBool,
}

/// A disk, with what has been worked out from it.
pub(crate) struct Machine {
    /// How many this build had before it.
    pub number: usize,
    pub disk: Arc<Disk>,
    /// The answers to each chunk of questions about the toolchain, by [`crate::ActionView::surroundings`].
    pub toolchain_answers: RwLock<FxHashMap<(Digest, Key), Key>>,
    /// The state of each part that an unobserved command may have read.
    pub lent: Mutex<FxHashMap<RealPath, Arc<OnceLock<Key>>>>,
}

impl Machine {
    fn new(store: &Arc<Store>, known: &Arc<Known>, number: usize) -> Arc<Self> {
        let (toolchain_answers, lent) = Default::default();
        let disk = Arc::new(Disk::new(store.clone(), known.clone(), number == 0));
        Arc::new(Self { number, disk, toolchain_answers, lent })
    }
}

impl World {
    pub fn new(store: Arc<Store>, mut workspace: Workspace, earlier: Option<&Snapshot>) -> Arc<Self> {
        let cache_directory = RealPath::from(store.directory());
        workspace.excluded.push(cache_directory.clone());
        let known = Arc::new(earlier.map(Snapshot::known).unwrap_or_default());
        let machine = Mutex::new(Machine::new(&store, &known, 0));
        let changed = earlier.into_iter().flat_map(Snapshot::changed_paths);
        let edited = changed.filter_map(|path| Some(ViewPath::sources().join(path.under(&workspace.root)?))).collect();
        Arc::new(Self {
            store,
            workspace,
            cache_directory,
            layers: RwLock::default(),
            earlier_notes: earlier.map(Snapshot::notes).unwrap_or_default(),
            notes: Mutex::default(),
            edited,
            known,
            roots: Mutex::default(),
            machine,
            earlier_disks: Mutex::default(),
            start: earlier.map_or_else(FileTime::now, Snapshot::loaded_at),
            own_writes: Mutex::default(),
            uses_processor: AtomicBool::new(false),
            repeatable: AtomicBool::new(true),
            uses_host: AtomicBool::new(false),
        })
    }

    /// Whatever decides what is built must be read through this, or a snapshot would miss a change to it.
    pub fn disk(&self) -> Arc<Disk> {
        self.machine.lock().disk.clone()
    }

    pub(crate) fn machine(&self) -> Arc<Machine> {
        self.machine.lock().clone()
    }

    pub(crate) fn root(&self, id: RootId) -> forge_cache::Result<Arc<Root>> {
        let mut roots = self.roots.lock();
        match roots.get(&id) {
            Some(root) => Ok(root.clone()),
            None => Ok(roots.entry(id).or_insert(Arc::new(Root::load(&self.store, id)?)).clone()),
        }
    }

    pub(crate) fn new_disk(&self) -> Disk {
        Disk::new(self.store.clone(), self.known.clone(), false)
    }

    /// Forgets what was seen, because a file has changed. Running actions keep the disk that they started with.
    pub(crate) fn look_again(&self) {
        let mut machine = self.machine.lock();
        self.earlier_disks.lock().push(machine.disk.clone());
        *machine = Machine::new(&self.store, &self.known, machine.number + 1);
        self.forbid_replay();
    }

    /// Fails if the build may have mixed what one file held before an edit with what it, or another, held after.
    pub(crate) fn check_files_were_of_one_moment(&self) -> Result<(), Problem> {
        let own_writes = self.own_writes.lock();
        let is_ignored = &|path: &RealPath| self.workspace.excludes(path) || own_writes.contains(path);
        let mut disks = self.earlier_disks.lock().clone();
        disks.push(self.disk());
        if disks.iter().all(|disk| disk.is_all_from(self.start, is_ignored)) {
            return Ok(());
        }
        for disk in disks {
            if let Some(path) = disk.find_outdated(is_ignored)? {
                let shown = path.under(&self.workspace.root).filter(|rest| !rest.is_empty());
                let shown = shown.map_or_else(|| path.to_string(), ToString::to_string);
                return Err(Problem::new(Blame::Edited, format!("{shown} changed during the build"))
                    .hint("it keeps changing: stop what writes to it, or list it under `exclude` in forge.toml"));
            }
        }
        Ok(())
    }

    /// Says that forge itself has written a file of the workspace, which is no reason to build again.
    pub fn note_own_write(&self, path: RealPath) {
        self.own_writes.lock().push(path);
        // What this build has seen of the file is out of date.
        self.forbid_replay();
    }

    /// The model of this machine's processor. A snapshot of a build that asks holds only for the same model.
    pub(crate) fn processor(&self) -> Key {
        self.uses_processor.store(true, Ordering::Relaxed);
        *PROCESSOR
    }

    pub(crate) fn processor_if_used(&self) -> Option<Key> {
        self.uses_processor.load(Ordering::Relaxed).then(|| *PROCESSOR)
    }

    /// Says that the same command might do more next time, even if no file changes.
    pub fn forbid_replay(&self) {
        self.repeatable.store(false, Ordering::Relaxed);
    }

    pub(crate) fn note_host_toolchain(&self) {
        self.uses_host.store(true, Ordering::Relaxed);
    }

    /// Whether an action whose result could be shared depends on this machine's own tools.
    pub fn uses_host_toolchain(&self) -> bool {
        self.uses_host.load(Ordering::Relaxed)
    }

    pub(crate) fn is_repeatable(&self) -> bool {
        self.repeatable.load(Ordering::Relaxed)
    }
}
