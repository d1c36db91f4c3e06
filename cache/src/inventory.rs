//! What a store holds on disk.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;
use serde::Serialize;
use walkdir::WalkDir;

use crate::layout::{key_in_name, key_of_fanned_out};
use crate::store::LASTING;
use crate::uses::space_of;
use crate::{Key, Result, Store, Table};

#[derive(Clone, Copy, Default, Serialize)]
pub struct Amount {
    pub count: u64,
    /// The space that they take on disk.
    pub bytes: u64,
}

impl Amount {
    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.bytes += other.bytes;
    }
}

/// How much a store holds, of each kind.
#[derive(Default, Serialize)]
pub struct Stats {
    /// The entries. Their bytes are those of the whole index and of the snapshots.
    pub entries: Amount,
    pub blobs: Amount,
    pub toolchains: Amount,
    /// The folders of the `caches` attribute.
    pub caches: Amount,
}

impl std::ops::AddAssign for Stats {
    fn add_assign(&mut self, other: Self) {
        self.entries.add(other.entries);
        self.blobs.add(other.blobs);
        self.toolchains.add(other.toolchains);
        self.caches.add(other.caches);
    }
}

impl Stats {
    /// What the size limit applies to.
    pub fn limited_bytes(&self) -> u64 {
        self.entries.bytes + self.blobs.bytes + self.toolchains.bytes
    }
}

/// All that is in `folder`, and the folder. What others remove meanwhile is passed over.
pub(crate) fn walk(folder: &Path) -> impl Iterator<Item = (PathBuf, Metadata)> {
    let items = WalkDir::new(folder).into_iter().flatten();
    items.filter_map(|item| item.metadata().ok().map(|metadata| (item.into_path(), metadata)))
}

/// The space that `folder` takes, without the inodes in `seen`, to which it adds its own.
pub(crate) fn space_under(folder: &Path, seen: &mut FxHashSet<u64>) -> u64 {
    walk(folder).filter(|(_, metadata)| seen.insert(metadata.ino())).map(|(_, metadata)| space_of(&metadata)).sum()
}

impl Store {
    pub(crate) fn blobs_on_disk(&self) -> Vec<(Key, PathBuf, Metadata)> {
        let blobs = self.root.join("blobs");
        walk(&blobs).filter_map(|(path, metadata)| Some((key_of_fanned_out(&path, &blobs)?, path, metadata))).collect()
    }

    pub(crate) fn roots_on_disk(&self) -> Vec<(Key, PathBuf)> {
        let items = self.root.join("roots").read_dir().into_iter().flatten().flatten();
        items.filter_map(|item| Some((key_in_name(&item.path())?, item.path()))).collect()
    }

    pub fn stats(&self) -> Result<Stats> {
        let space = |name: &str| space_under(&self.root.join(name), &mut FxHashSet::default());
        let blobs = self.blobs_on_disk();
        let caches = LASTING.iter().flat_map(|name| self.root.join(name).read_dir()).flatten().count();
        Ok(Stats {
            entries: Amount {
                count: self.index.rows(Table::Values)?.len() as u64,
                bytes: space("index.sqlite") + space("index.sqlite-wal") + space("snapshots"),
            },
            blobs: Amount { count: blobs.len() as u64, bytes: blobs.iter().map(|(_, _, file)| space_of(file)).sum() },
            toolchains: Amount { count: self.roots_on_disk().len() as u64, bytes: space("roots") },
            caches: Amount { count: caches as u64, bytes: LASTING.map(space).iter().sum() },
        })
    }
}
