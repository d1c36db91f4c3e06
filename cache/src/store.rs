//! One user's cache directory.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use tempfile::TempDir;

use crate::scratch::Scratch;
use crate::{Digest, Index, Key, Result};

pub struct Store {
    pub index: Index,
    pub(crate) root: PathBuf,
    /// The blobs that this process has written or checked.
    pub(crate) sound_blobs: Mutex<FxHashSet<Digest>>,
    scratch: Mutex<Option<Scratch>>,
}

impl Store {
    pub fn open(cache_directory: &Path) -> Result<Self> {
        let root = cache_directory.join("v1");
        fs_err::create_dir_all(root.join("snapshots"))?;
        let root = fs_err::canonicalize(root)?;
        let index = Index::new(root.join("index.sqlite"));
        Ok(Self { index, root, sound_blobs: Mutex::default(), scratch: Mutex::default() })
    }

    /// The cache directory, with no link in its path.
    pub fn directory(&self) -> &Path {
        self.root.parent().unwrap_or(&self.root)
    }

    pub fn snapshot_path(&self, key: &Key) -> PathBuf {
        self.root.join("snapshots").join(key.to_string())
    }

    /// A new folder on the filesystem of the blobs. If this process is killed, a later one removes it.
    pub fn scratch(&self) -> Result<TempDir> {
        Ok(tempfile::tempdir_in(self.scratch_root()?)?)
    }

    /// Writes a file of the cache so that a reader finds all of it or none.
    pub fn write_atomically(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let temporary = tempfile::NamedTempFile::new_in(self.scratch_root()?)?.into_temp_path();
        fs_err::write(&temporary, bytes)?;
        Ok(fs_err::rename(&temporary, path)?)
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
