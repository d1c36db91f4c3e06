//! [`Store`], the handle to a cache directory, and the paths in it. Other files of this crate add its methods by topic.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tempfile::{NamedTempFile, TempDir, TempPath};

use crate::lazy_blobs::LazyBlob;
use crate::scratch::Scratch;
use crate::uses::Uses;
use crate::{Digest, DigestFunction, Index, Key, Namespace, RemoteTier, Result, layout};

/// The parent folders of [`Store::lasting_folder`]: for the trusted namespace, and for all the others.
pub(crate) const LASTING: [&str; 2] = ["lasting", "untrusted"];

/// How much a lookup checks that an entry's blobs exist. The level rises each time that a build meets a lost blob and
/// starts again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verification {
    /// An entry that is found is assumed to be whole.
    None,
    /// Each blob is checked on this machine, or else the remote cache is asked whether it has it.
    Presence,
    /// Each blob is fetched, since only a download proves that the remote cache can deliver it.
    Contents,
}

/// One user's cache, for one digest function. Many processes may use it at once.
pub struct Store {
    pub index: Index,
    pub function: DigestFunction,
    pub verification: Verification,
    /// The servers to ask for what this machine lacks.
    pub remote: Option<Arc<dyn RemoteTier>>,
    /// The namespaces that lookups read, in order. New entries are written to the first.
    pub namespaces: Vec<Namespace>,
    pub(crate) root: PathBuf,
    /// The blobs that this process has written or checked.
    pub(crate) checked_blobs: Mutex<FxHashSet<Digest>>,
    /// See [`Self::add_private_file`].
    pub(crate) private_blobs: Mutex<FxHashMap<Digest, TempPath>>,
    /// How many bytes of files this process has added.
    pub(crate) grown: AtomicU64,
    pub(crate) uses: Mutex<Uses>,
    /// The lazy blobs, by their placeholder digest.
    pub(crate) lazy_blobs: Mutex<FxHashMap<Digest, LazyBlob>>,
    /// The folders of the roots that this process uses. Each has a shared lock, which keeps the collector away.
    pub(crate) roots_in_use: Mutex<Vec<File>>,
    scratch: Mutex<Option<Scratch>>,
    /// See [`Self::work_lock`].
    work_locks: Mutex<FxHashMap<Key, Arc<Mutex<bool>>>>,
}

fn folder_of(function: DigestFunction) -> &'static str {
    match function {
        DigestFunction::Blake3 => "v1",
        DigestFunction::Sha256 => "v1-sha256",
    }
}

impl DigestFunction {
    /// The digest function that `checkout` last used with a farm. Its builds without a farm use it too, so that they
    /// find the same results.
    pub fn kept(cache_directory: &Path, checkout: &Key) -> Option<Self> {
        Self::named(&std::fs::read_to_string(cache_directory.join(format!("v1/checkouts/{checkout}"))).ok()?)
    }

    /// Saves this as the digest function of `checkout`, for [`Self::kept`].
    pub fn keep(self, cache_directory: &Path, checkout: &Key) -> std::io::Result<()> {
        if Self::kept(cache_directory, checkout) != Some(self) {
            fs_err::create_dir_all(cache_directory.join("v1/checkouts"))?;
            fs_err::write(cache_directory.join(format!("v1/checkouts/{checkout}")), self.name())?;
        }
        Ok(())
    }
}

impl Store {
    pub fn open(cache_directory: &Path, function: DigestFunction) -> Result<Self> {
        let root = cache_directory.join(folder_of(function));
        layout::check_is_a_cache(&root)?;
        fs_err::create_dir_all(root.join("snapshots"))?;
        let root = fs_err::canonicalize(root)?;
        Ok(Self {
            index: Index::new(root.join("index.sqlite"), function),
            function,
            verification: Verification::None,
            remote: None,
            namespaces: vec![Namespace::default()],
            root,
            checked_blobs: Mutex::default(),
            private_blobs: Mutex::default(),
            grown: AtomicU64::new(0),
            uses: Mutex::default(),
            lazy_blobs: Mutex::default(),
            roots_in_use: Mutex::default(),
            scratch: Mutex::default(),
            work_locks: Mutex::default(),
        })
    }

    /// Opens the store of each digest function that builds have used in this cache directory.
    pub fn open_all(cache_directory: &Path) -> Result<Vec<Self>> {
        let used =
            DigestFunction::ALL.into_iter().filter(|function| cache_directory.join(folder_of(*function)).exists());
        used.map(|function| Self::open(cache_directory, function)).collect()
    }

    /// Makes the store write entries to `namespace`, and read them from there and then from the trusted namespace.
    /// Namespaces are kept apart on this machine too, since its next build may be one of the main branch.
    pub fn enter(&mut self, namespace: &Namespace) {
        self.namespaces = vec![namespace.clone(), Namespace::default()];
        self.namespaces.dedup();
    }

    /// Leaves the disk as dropping the store would. It is for a store that is never dropped.
    pub fn close(&self) {
        self.scratch.lock().take();
        self.index.close();
    }

    /// The cache directory, with no link in its path.
    pub fn directory(&self) -> &Path {
        self.root.parent().unwrap_or(&self.root)
    }

    /// Where the engine keeps the snapshot by which it tells that the command with this `key` has nothing to do.
    pub fn snapshot_path(&self, key: &Key) -> PathBuf {
        self.root.join("snapshots").join(key.to_string())
    }

    /// Where the record of one checkout's builds is. It outlives collections.
    pub fn history_path(&self, checkout: &Key) -> Result<PathBuf> {
        let folder = self.root.join("histories");
        fs_err::create_dir_all(&folder)?;
        Ok(folder.join(checkout.to_string()))
    }

    /// Where the engine records the cases of one test that have failed. It may not exist.
    pub fn failures_folder(&self, test: &Key) -> PathBuf {
        self.root.join("failures").join(test.to_string())
    }

    /// A folder that lasts between builds, whose content is up to the actions that ask for it by `name`. Untrusted
    /// builds get another one, since a pull request's actions must not leave anything for those of the main branch.
    pub fn lasting_folder(&self, name: &str) -> Result<PathBuf> {
        let [trusted, untrusted] = LASTING;
        let parent = if self.namespaces[0].is_trusted() { trusted } else { untrusted };
        let folder = self.root.join(parent).join(name);
        fs_err::create_dir_all(&folder)?;
        Ok(folder)
    }

    /// The lock that threads take so that only one of them does the `work` with this key at a time. They may use the
    /// flag in it to note that the work is done.
    pub fn work_lock(&self, work: Key) -> Arc<Mutex<bool>> {
        self.work_locks.lock().entry(work).or_default().clone()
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

    /// Writes `bytes` at `offset` of a file of the cache, which must exist. Its reader has to notice a partial write.
    pub fn write_at(&self, path: &Path, offset: u64, bytes: &[u8]) -> Result<()> {
        File::options().write(true).open(path)?.write_all_at(bytes, offset)?;
        self.grown.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        Ok(())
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
