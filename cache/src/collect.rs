//! Keeps a store under a size, by removing the entries that were used longest ago and all that only they refer to.
//!
//! Builds may run meanwhile. What they have used or written is spared, and so are the roots that they have mounted.
//! A build that finds an entry just before it goes meets a lost blob, and starts again.

use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::inventory::{space_under, walk};
use crate::layout::key_of_fanned_out;
use crate::scratch::Scratch;
use crate::uses::{JOURNAL, now, read_journal, remove_if_there, space_of};
use crate::{EntryId, Key, References, Result, Signature, Store, Table, remove_tree};

/// File times come from a clock that lags by up to one tick, which is this many nanoseconds.
const TICK: i64 = 10_000_000;

/// What one collection did.
pub struct Collected {
    /// How many entries were removed.
    pub entries: usize,
    pub bytes_before: u64,
    pub bytes_after: u64,
}

/// All that no kept entry refers to so far, with its size. What is left here at the end is removed.
struct Unclaimed {
    blobs: FxHashMap<Key, (PathBuf, u64)>,
    records: FxHashMap<Key, u64>,
    lists: FxHashMap<Key, u64>,
    roots: FxHashMap<Key, PathBuf>,
}

impl Unclaimed {
    /// How many bytes keeping an entry would add. Roots share files, which count once, by their inode.
    fn cost(&self, references: &References, inodes: &mut FxHashSet<u64>) -> u64 {
        let blobs = references.blobs.iter().filter_map(|blob| Some(self.blobs.get(&blob.hash)?.1));
        let records = references.records().filter_map(|record| self.records.get(&record.hash).copied());
        let lists = references.listings.iter().filter_map(|(list, _)| self.lists.get(list).copied());
        let roots = references.records().filter_map(|record| self.roots.get(&record.hash));
        blobs.chain(records).chain(lists).chain(roots.map(|root| space_under(root, inodes))).sum()
    }

    fn claim(&mut self, references: &References) {
        for blob in &references.blobs {
            self.blobs.remove(&blob.hash);
        }
        for (list, _) in &references.listings {
            self.lists.remove(list);
        }
        for record in references.records() {
            self.records.remove(&record.hash);
            self.roots.remove(&record.hash);
        }
    }
}

impl Store {
    /// Adds what this process has written to the estimate of the size, and says whether to collect.
    pub fn is_too_big(&self, limit: u64) -> Result<bool> {
        let grown = self.grown.swap(0, Ordering::Relaxed) + self.index.grown.swap(0, Ordering::Relaxed);
        if grown == 0 {
            return Ok(false);
        }
        let [measured, since] = self.update_size(|[measured, since]| [measured, since.saturating_add(grown)])?;
        // A build that needs more than the limit must not collect in vain each time.
        Ok(measured.saturating_add(since) > limit && since > limit / 20)
    }

    /// Changes the file `size`, which holds two numbers: the size after the last collection, and the growth since.
    fn update_size(&self, change: impl FnOnce([u64; 2]) -> [u64; 2]) -> io::Result<[u64; 2]> {
        let mut options = fs_err::OpenOptions::new();
        let (mut file, _) = options.read(true).write(true).create(true).open(self.root.join("size"))?.into_parts();
        file.lock()?;
        let mut bytes = [[0; 8]; 2];
        file.read_exact(bytes.as_flattened_mut()).ok();
        let numbers = change(bytes.map(u64::from_le_bytes));
        file.write_all_at(numbers.map(u64::to_le_bytes).as_flattened(), 0)?;
        Ok(numbers)
    }

    /// Collects garbage until the store is no larger than `limit` bytes, as far as running builds allow.
    pub fn collect(&self, limit: u64) -> Result<Collected> {
        let one_at_a_time = fs_err::File::open(&self.root)?;
        one_at_a_time.file().lock()?;
        let bytes_before = self.stats()?.limited_bytes();
        let entries = if bytes_before > limit { self.evict(limit)? } else { 0 };
        let bytes_after = self.stats()?.limited_bytes();
        self.update_size(|_| [bytes_after, 0])?;
        Ok(Collected { entries, bytes_before, bytes_after })
    }

    /// Keeps the most recently used entries that fit in `limit`, and removes the rest. Returns how many it removed.
    fn evict(&self, limit: u64) -> Result<usize> {
        self.forget_snapshots()?;
        // In this order, whatever is written meanwhile is either claimed by an entry that is seen, or not listed.
        let started = now();
        let rows = |table| Ok::<_, crate::Error>(FxHashMap::from_iter(self.index.rows(table)?));
        let blobs = self.blobs_on_disk();
        let roots = self.roots_on_disk();
        let records = rows(Table::Records)?;
        let lists = rows(Table::Lists)?;
        let values = rows(Table::Values)?;
        let references = rows(Table::References)?;
        let mut times = FxHashMap::from_iter(self.index.uses()?);

        // What running builds have used is spared, and so is all that was written since the first of them started.
        let running = Scratch::all_in_use(&self.root.join("scratch"))?;
        for (key, _) in running.iter().flat_map(|(folder, _)| read_journal(&folder.join(JOURNAL))) {
            times.insert(key, i64::MAX);
        }
        let spared_since = running.iter().map(|(_, since)| *since).fold(started - TICK, i64::min);
        let (old_blobs, new_blobs): (Vec<_>, Vec<_>) =
            blobs.into_iter().partition(|(_, _, file)| Signature::of(file).changed < spared_since);
        // `None` once the limit is used up.
        let mut room = limit.checked_sub(new_blobs.iter().map(|(_, _, file)| space_of(file)).sum());
        let blobs = old_blobs.into_iter().map(|(hash, path, file)| (hash, (path, space_of(&file)))).collect();
        let mut unclaimed = Unclaimed { blobs, records, lists, roots: roots.into_iter().collect() };

        let mut newest_first = Vec::from_iter(values.keys().map(|key| (times.get(key).copied().unwrap_or(0), *key)));
        newest_first.sort_unstable_by(|a, b| b.cmp(a));
        let mut inodes = FxHashSet::default();
        let mut evicted = Vec::new();
        for (time, key) in newest_first {
            let is_in_use = time >= spared_since;
            let found = if is_in_use || room.is_some() { self.references(EntryId(key))? } else { None };
            let Some((_, referred)) = found else {
                evicted.push(key);
                continue;
            };
            let own = values[&key] + references.get(&key).unwrap_or(&0);
            room = room.and_then(|room| room.checked_sub(own + unclaimed.cost(&referred, &mut inodes)));
            if is_in_use || room.is_some() { unclaimed.claim(&referred) } else { evicted.push(key) }
        }
        self.remove(&evicted, unclaimed)?;
        Ok(evicted.len())
    }

    /// Removes `entries`, and then all that is `unclaimed`. Entries go first, so that none is found without its blobs.
    fn remove(&self, entries: &[Key], unclaimed: Unclaimed) -> Result<()> {
        let mut rows =
            Vec::from_iter(entries.iter().flat_map(|key| [(Table::Values, *key), (Table::References, *key)]));
        rows.extend(unclaimed.records.into_keys().map(|key| (Table::Records, key)));
        rows.extend(unclaimed.lists.into_keys().map(|key| (Table::Lists, key)));
        // The whole stat cache goes. Nothing tells which of its files still exist, and those are only hashed again.
        rows.extend(self.index.rows(Table::Stats)?.into_iter().map(|(key, _)| (Table::Stats, key)));
        self.index.remove(&rows)?;
        for (path, _) in unclaimed.blobs.values() {
            remove_if_there(path)?;
        }
        for root in unclaimed.roots.values() {
            let folder = fs_err::File::open(root)?;
            if folder.file().try_lock().is_ok() {
                remove_if_there(&root.with_extension("stamp"))?;
                remove_tree(root)?;
            }
        }
        self.remove_unused_root_files()
    }

    /// Removes the files in `roots/files` that no root has a hard link to any more.
    fn remove_unused_root_files(&self) -> Result<()> {
        let shared_files = self.root.join("roots/files");
        for (path, file) in walk(&shared_files) {
            if file.is_file() && file.nlink() == 1 && key_of_fanned_out(&path, &shared_files).is_some() {
                remove_if_there(&path)?;
            }
        }
        Ok(())
    }
}
