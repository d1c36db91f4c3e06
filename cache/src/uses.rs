//! When each entry was last used, kept without a write to the index for each hit.
//!
//! A journal is the ids of some entries, 32 bytes each. A running process appends to the one in its scratch folder,
//! which protects those entries from the collector. When it ends, its journal moves beside the snapshot of its command,
//! and the time of that file stands for every entry in it. So a build with nothing to do touches one file.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rustc_hash::FxHashSet;

use crate::layout::key_in_name;
use crate::{EntryId, Key, Result, Signature, Store};

/// The name of the journal in a scratch folder, and its extension beside a snapshot.
pub(crate) const JOURNAL: &str = "uses";

/// Nanoseconds since 1970.
pub(crate) fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as i64)
}

/// The entries that this process has used.
#[derive(Default)]
pub(crate) struct Uses {
    ids: FxHashSet<EntryId>,
    journal: Option<File>,
}

/// Each entry of a journal, with the journal's time. A journal that is gone has no entries.
pub(crate) fn read_journal(path: &Path) -> Vec<(Key, i64)> {
    let Ok(metadata) = path.metadata() else { return Vec::new() };
    let Ok(bytes) = std::fs::read(path) else { return Vec::new() };
    bytes.as_chunks().0.iter().map(|id| (Key(*id), Signature::of(&metadata).modified)).collect()
}

impl Store {
    /// Says that this build needs an entry. If the build uploads, the remote cache gets it unless it has it.
    pub fn note_use(&self, id: EntryId) -> Result<()> {
        self.note_uses(&[id])
    }

    /// As [`Self::note_use`], with one write for all.
    pub fn note_uses(&self, ids: &[EntryId]) -> Result<()> {
        for id in self.add_to_journal(ids)? {
            self.offer(id, false);
        }
        Ok(())
    }

    /// As [`Self::note_use`], for an entry that this build has made. Its upload replaces what the remote cache has.
    pub(crate) fn note_new(&self, id: EntryId) -> Result<()> {
        self.add_to_journal(&[id])?;
        self.offer(id, true);
        Ok(())
    }

    /// Returns those of the `used` entries that this process has not used before.
    fn add_to_journal(&self, used: &[EntryId]) -> Result<Vec<EntryId>> {
        let Uses { ids, journal } = &mut *self.uses.lock();
        let new = Vec::from_iter(used.iter().copied().filter(|id| ids.insert(*id)));
        if new.is_empty() {
            return Ok(new);
        }
        let journal = match journal {
            Some(journal) => journal,
            None => journal.insert(fs_err::File::create(self.scratch_root()?.join(JOURNAL))?.into()),
        };
        journal.write_all(Vec::from_iter(new.iter().map(|id| id.0.0)).as_flattened())?;
        Ok(new)
    }

    /// The entries that this process has used.
    pub fn used(&self) -> Vec<EntryId> {
        self.uses.lock().ids.iter().copied().collect()
    }

    /// Saves this process's uses as the journal of `command`. Entries that only its old journal has keep their time, in
    /// the index.
    pub fn keep_uses(&self, command: &Key) -> Result<()> {
        let path = self.journal_of(command);
        let uses = self.uses.lock();
        let mut batch = self.index.batch();
        batch.uses.extend(read_journal(&path).into_iter().filter(|(key, _)| !uses.ids.contains(&EntryId(*key))));
        if !batch.uses.is_empty() {
            self.index.write(batch)?;
        }
        self.write_atomically(&path, Vec::from_iter(uses.ids.iter().map(|id| id.0.0)).as_flattened())
    }

    /// Says that `command` has used again what it used last time.
    pub fn repeat_uses(&self, command: &Key) {
        // At worst those entries look older than they are.
        File::open(self.journal_of(command)).and_then(|journal| journal.set_modified(SystemTime::now())).ok();
    }

    fn journal_of(&self, command: &Key) -> PathBuf {
        self.snapshot_path(command).with_extension(JOURNAL)
    }

    /// Moves what the journals say into the index, and removes them with their snapshots. Without a snapshot no build
    /// can skip its lookups, so this is how builds learn that an entry is gone.
    pub fn forget_snapshots(&self) -> Result<()> {
        let files = fs_err::read_dir(self.root.join("snapshots"))?.map(|file| Ok(file?.path()));
        let mut files = files.collect::<io::Result<Vec<_>>>()?;
        files.retain(|file| key_in_name(&file.with_extension("")).is_some());
        let mut batch = self.index.batch();
        let journals = files.iter().filter(|file| file.extension().is_some_and(|extension| extension == JOURNAL));
        batch.uses.extend(journals.flat_map(|journal| read_journal(journal)));
        self.index.write(batch)?;
        for file in &files {
            remove_if_there(file)?;
        }
        Ok(())
    }
}

pub fn remove_if_there(file: &Path) -> io::Result<()> {
    match fs_err::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// What a file takes of its disk.
pub(crate) fn space_of(metadata: &std::fs::Metadata) -> u64 {
    metadata.blocks() * 512
}
