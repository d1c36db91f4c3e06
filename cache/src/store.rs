//! One user's cache directory, for one digest function.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tempfile::{NamedTempFile, TempDir, TempPath};

use crate::promise::Keeper;
use crate::remote::Outbox;
use crate::scratch::Scratch;
use crate::uses::Uses;
use crate::{Digest, Farm, Function, Index, Key, Namespace, Remote, Result, layout};

/// For the trusted namespace, and for all the others.
pub(crate) const LASTING: [&str; 2] = ["lasting", "untrusted"];

/// How far an entry is believed to be whole. It grows each time that a build meets a lost blob and starts again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Doubt {
    None,
    /// Each of its blobs is checked here, or the remote cache is asked whether it has it.
    Some,
    /// Each is fetched, since nothing but having it proves that it can be had.
    Total,
}

pub struct Store {
    pub index: Index,
    pub function: Function,
    pub doubt: Doubt,
    /// Where what is not here may be.
    pub remote: Option<Arc<Remote>>,
    /// Where actions run, and leave their outputs.
    pub farm: Option<Arc<Farm>>,
    /// All are read, in this order, and the first is written.
    pub(crate) namespaces: Vec<Namespace>,
    pub(crate) root: PathBuf,
    /// The blobs that this process has written or checked.
    pub(crate) sound_blobs: Mutex<FxHashSet<Digest>>,
    /// See [`Self::add_private_file`].
    pub(crate) private_blobs: Mutex<FxHashMap<Digest, TempPath>>,
    /// How many bytes of files this process has added.
    pub(crate) grown: AtomicU64,
    pub(crate) uses: Mutex<Uses>,
    /// Each with its real digest, once that is known.
    pub(crate) promises: Mutex<FxHashMap<Digest, (Keeper, Option<Digest>)>>,
    pub(crate) outbox: Outbox,
    /// Each has a shared lock, which keeps the collector away.
    pub(crate) roots_in_use: Mutex<Vec<File>>,
    scratch: Mutex<Option<Scratch>>,
    turns: Mutex<FxHashMap<Key, Arc<Mutex<bool>>>>,
}

fn folder_of(function: Function) -> &'static str {
    match function {
        Function::Blake3 => "v1",
        Function::Sha256 => "v1-sha256",
    }
}

impl Function {
    /// The one that `checkout` last used with a farm. Its builds without one go on with the same results.
    pub fn kept(cache_directory: &Path, checkout: &Key) -> Option<Self> {
        Self::named(&std::fs::read_to_string(cache_directory.join(format!("v1/checkouts/{checkout}"))).ok()?)
    }

    pub fn keep(self, cache_directory: &Path, checkout: &Key) -> std::io::Result<()> {
        if Self::kept(cache_directory, checkout) != Some(self) {
            fs_err::create_dir_all(cache_directory.join("v1/checkouts"))?;
            fs_err::write(cache_directory.join(format!("v1/checkouts/{checkout}")), self.name())?;
        }
        Ok(())
    }
}

impl Store {
    pub fn open(cache_directory: &Path, function: Function) -> Result<Self> {
        let root = cache_directory.join(folder_of(function));
        layout::check_is_a_cache(&root)?;
        fs_err::create_dir_all(root.join("snapshots"))?;
        let root = fs_err::canonicalize(root)?;
        let (sound_blobs, grown, uses, promises, outbox, roots_in_use, scratch, turns) = Default::default();
        Ok(Self {
            index: Index::new(root.join("index.sqlite"), function),
            function,
            doubt: Doubt::None,
            remote: None,
            farm: None,
            namespaces: vec![Namespace::default()],
            root,
            sound_blobs,
            private_blobs: Mutex::default(),
            grown,
            uses,
            promises,
            outbox,
            roots_in_use,
            scratch,
            turns,
        })
    }

    /// Those that builds have used.
    pub fn open_all(cache_directory: &Path) -> Result<Vec<Self>> {
        let used = Function::ALL.into_iter().filter(|function| cache_directory.join(folder_of(*function)).exists());
        used.map(|function| Self::open(cache_directory, function)).collect()
    }

    /// Entries are then written there, and read from there and then from the trusted namespace. That holds on this
    /// machine too, where the next build may be one of the main branch.
    pub fn enter(&mut self, namespace: &Namespace) {
        self.namespaces = vec![namespace.clone(), Namespace::default()];
        self.namespaces.dedup();
    }

    /// Does what dropping it would do to the disk, for one that is never dropped.
    pub fn close(&self) {
        self.scratch.lock().take();
        self.index.close();
    }

    /// The cache directory, with no link in its path.
    pub fn directory(&self) -> &Path {
        self.root.parent().unwrap_or(&self.root)
    }

    pub fn snapshot_path(&self, key: &Key) -> PathBuf {
        self.root.join("snapshots").join(key.to_string())
    }

    /// Where the record of one checkout's builds is. It outlives collections.
    pub fn history_path(&self, checkout: &Key) -> Result<PathBuf> {
        let folder = self.root.join("histories");
        Ok(fs_err::create_dir_all(&folder).map(|()| folder.join(checkout.to_string()))?)
    }

    /// Where the engine records the cases of one test that have failed. It may not exist.
    pub fn failures_folder(&self, test: &Key) -> PathBuf {
        self.root.join("failures").join(test.to_string())
    }

    /// A folder whose content is up to the actions that ask for it by `name`. A pull request's actions must not
    /// leave anything there for those of the main branch.
    pub fn lasting_folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.root.join(LASTING[usize::from(!self.namespaces[0].is_trusted())]).join(name);
        Ok(fs_err::create_dir_all(&folder).map(|()| folder)?)
    }

    /// A lock for the threads that would do the same work, with a flag that is theirs to set.
    pub(crate) fn turn(&self, work: Key) -> Arc<Mutex<bool>> {
        self.turns.lock().entry(work).or_default().clone()
    }

    /// A new folder on the filesystem of the blobs. If this process is killed, a later one removes it.
    pub fn scratch(&self) -> Result<TempDir> {
        Ok(tempfile::tempdir_in(self.scratch_root()?)?)
    }

    /// A file that [`Self::add_file`] can take.
    pub fn temporary_file(&self) -> Result<NamedTempFile> {
        Ok(NamedTempFile::new_in(self.scratch_root()?)?)
    }

    /// Writes a file of the cache so that a reader finds all of it or none.
    pub fn write_atomically(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let temporary = self.temporary_file()?.into_temp_path();
        // ext4 writes a file out at once if it was truncated, or renamed over another, which takes milliseconds.
        fs_err::OpenOptions::new().write(true).open(&temporary)?.write_all(bytes)?;
        let replaced = path.metadata().map_or(0, |metadata| metadata.len());
        self.grown.fetch_add((bytes.len() as u64).saturating_sub(replaced), Ordering::Relaxed);
        let exchanged = renameat2(AT_FDCWD, &*temporary, AT_FDCWD, path, RenameFlags::RENAME_EXCHANGE);
        Ok(exchanged.or_else(|_| fs_err::rename(&temporary, path))?)
    }

    pub(crate) fn scratch_root(&self) -> Result<PathBuf> {
        let mut slot = self.scratch.lock();
        let scratch = match &mut *slot {
            Some(scratch) => scratch,
            None => slot.insert(Scratch::claim(&self.root.join("scratch"))?),
        };
        Ok(scratch.path.clone())
    }
}
