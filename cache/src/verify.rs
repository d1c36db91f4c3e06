//! Checks all that a store holds, and removes what is damaged.

use crate::uses::remove_if_there;
use crate::{EntryId, Result, Store, Table};

#[derive(Default)]
pub struct Verified {
    pub blobs: usize,
    pub entries: usize,
    /// Each says what was removed, and why.
    pub damage: Vec<String>,
}

impl Store {
    /// A blob that is absent is no damage: it may be one that was never fetched.
    pub fn verify(&self) -> Result<Verified> {
        let (mut verified, mut damaged_blobs, mut rows) = (Verified::default(), Vec::new(), Vec::new());
        for (hash, path, _) in self.blobs_on_disk() {
            verified.blobs += 1;
            match std::fs::File::open(&path).and_then(|file| self.function.digest_of_reader(file)) {
                Ok(found) if found.hash == hash => {}
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                _ => {
                    remove_if_there(&path)?;
                    verified.damage.push(format!("the blob {hash} has other bytes"));
                    damaged_blobs.push(hash);
                }
            }
        }
        for table in [Table::Records, Table::Lists, Table::Usage, Table::Stats] {
            for (key, _) in self.index.rows(table)? {
                if self.index.bytes(table, &key)?.is_none() {
                    verified.damage.push(format!("the index's row {key} fails its checksum"));
                    rows.push((table, key));
                }
            }
        }
        for (key, _) in self.index.rows(Table::Values)? {
            verified.entries += 1;
            let references = self.references(EntryId(key))?.map(|(_, references)| references);
            let is_whole = self.index.bytes(Table::Values, &key)?.is_some()
                && references.is_some_and(|references| {
                    references.own_records.iter().all(|record| self.index.record(record).is_ok())
                        && !references.blobs.iter().any(|blob| damaged_blobs.contains(&blob.hash))
                });
            if !is_whole {
                verified.damage.push(format!("the entry {key} is not whole"));
                rows.extend([(Table::Values, key), (Table::References, key)]);
            }
        }
        if !rows.is_empty() {
            self.index.remove(&rows)?;
            self.forget_snapshots()?;
        }
        // Without its stamp, every byte of a root is checked before its next use.
        self.roots_on_disk().iter().try_for_each(|(_, root)| remove_if_there(&root.with_extension("stamp")))?;
        Ok(verified)
    }
}
