//! Checks all that a store holds, and removes what is damaged.

use crate::uses::remove_if_there;
use crate::{EntryId, Key, Result, Store, Table};

/// How much [`Store::verify`] checked, and what it found.
#[derive(Default)]
pub struct Verified {
    pub blobs: usize,
    pub entries: usize,
    /// One line for each thing that was removed, with the reason.
    pub damage: Vec<String>,
}

impl Store {
    /// Checks every blob and every row of the index, and removes what is damaged. An absent blob is no damage, since it
    /// may never have been fetched.
    pub fn verify(&self) -> Result<Verified> {
        let mut verified = Verified::default();
        let damaged_blobs = self.verify_blobs(&mut verified)?;
        let mut damaged_rows = self.verify_rows(&mut verified)?;
        damaged_rows.extend(self.verify_entries(&damaged_blobs, &mut verified)?);
        if !damaged_rows.is_empty() {
            self.index.remove(&damaged_rows)?;
            self.forget_snapshots()?;
        }
        // Without its stamp, every byte of a root is checked before its next use.
        for (_, root) in self.roots_on_disk() {
            remove_if_there(&root.with_extension("stamp"))?;
        }
        Ok(verified)
    }

    /// Removes the blobs whose bytes do not match their name, and returns their hashes.
    fn verify_blobs(&self, verified: &mut Verified) -> Result<Vec<Key>> {
        let mut damaged_blobs = Vec::new();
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
        Ok(damaged_blobs)
    }

    /// Returns the rows that fail their checksum, other than those of entries.
    fn verify_rows(&self, verified: &mut Verified) -> Result<Vec<(Table, Key)>> {
        let mut rows = Vec::new();
        for table in [Table::Records, Table::Lists, Table::Usage, Table::Stats] {
            for (key, _) in self.index.rows(table)? {
                if self.index.bytes(table, &key)?.is_none() {
                    verified.damage.push(format!("the index's row {key} fails its checksum"));
                    rows.push((table, key));
                }
            }
        }
        Ok(rows)
    }

    /// Returns the rows of the entries that are damaged, lack a record of their own, or refer to a damaged blob.
    fn verify_entries(&self, damaged_blobs: &[Key], verified: &mut Verified) -> Result<Vec<(Table, Key)>> {
        let mut rows = Vec::new();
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
        Ok(rows)
    }
}
