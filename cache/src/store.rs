//! One user's cache directory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tempfile::{NamedTempFile, TempDir};

use crate::scratch::Scratch;
use crate::{Digest, Index, Key, Result};

pub struct Store {
    pub index: Index,
    /// Whether it has lost something, so that what an entry refers to is checked before the entry is believed.
    pub suspect: bool,
    pub(crate) root: PathBuf,
    /// The blobs that this process has written or checked.
    pub(crate) sound_blobs: Mutex<FxHashSet<Digest>>,
    scratch: Mutex<Option<Scratch>>,
    turns: Mutex<FxHashMap<Key, Arc<Mutex<bool>>>>,
}

impl Store {
    pub fn open(cache_directory: &Path) -> Result<Self> {
        let root = cache_directory.join("v1");
        fs_err::create_dir_all(root.join("snapshots"))?;
        let root = fs_err::canonicalize(root)?;
        let index = Index::new(root.join("index.sqlite"));
        let (sound_blobs, scratch, turns) = Default::default();
        Ok(Self { index, suspect: false, root, sound_blobs, scratch, turns })
    }

    /// The cache directory, with no link in its path.
    pub fn directory(&self) -> &Path {
        self.root.parent().unwrap_or(&self.root)
    }

    pub fn snapshot_path(&self, key: &Key) -> PathBuf {
        self.root.join("snapshots").join(key.to_string())
    }

    /// A folder whose content is up to the actions that ask for it by `name`.
    pub fn lasting_folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.root.join("lasting").join(name);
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
        fs_err::write(&temporary, bytes)?;
        Ok(fs_err::rename(&temporary, path)?)
    }

    fn scratch_root(&self) -> Result<PathBuf> {
        let mut slot = self.scratch.lock();
        let scratch = match &mut *slot {
            Some(scratch) => scratch,
            None => slot.insert(Scratch::claim(&self.root.join("scratch"))?),
        };
        Ok(scratch.path.clone())
    }
}
