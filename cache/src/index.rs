//! The SQLite index: small values by key.
//!
//! Format 1 is the table `entries(kind, key, value)`, whose values are [`crate::checksummed`], and the table
//! `uses(key, time)`, which has a time in nanoseconds at which each entry was still in use.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::unistd::{AccessFlags, access};
use parking_lot::Mutex;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checksummed::{decode_checksummed, encode_checksummed};
use crate::digest::encode;
use crate::{Digest, DigestFunction, Error, Key, Result};

/// About how many bytes a row takes beside its value: the key, twice, and SQLite's own bytes.
const ROW_OVERHEAD: usize = 100;
/// A write-ahead log shorter than this is left as it is when the index is closed.
const LONGEST_KEPT_LOG: u64 = 1 << 20;

/// What a value is. The numbers are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Table {
    /// Bytes under their own digest: roots, execution records, and the chunks of footprints.
    Records = 0,
    /// The items of each list.
    Lists = 1,
    /// The value of each entry.
    Values = 2,
    /// What the engine has learnt from earlier runs, such as the resources that an action took.
    Usage = 3,
    /// The stat cache: the signature and the digest of files, by their path.
    Stats = 4,
    /// The references of each entry. They are apart from the values, since a hit does not need them.
    References = 5,
}

/// Writes to the index that become visible together.
pub struct Batch {
    function: DigestFunction,
    rows: Vec<(Table, Key, Vec<u8>)>,
    /// Entries that were used, each with the time of that use.
    pub(crate) uses: Vec<(Key, i64)>,
}

impl Batch {
    pub fn put(&mut self, table: Table, key: Key, value: &impl Serialize) {
        self.put_bytes(table, key, &encode(value));
    }

    pub(crate) fn put_bytes(&mut self, table: Table, key: Key, bytes: &[u8]) {
        self.rows.push((table, key, encode_checksummed(&key, bytes)));
    }

    pub fn add_record(&mut self, bytes: &[u8]) -> Digest {
        let digest = self.function.digest(bytes);
        self.put_bytes(Table::Records, digest.hash, bytes);
        digest
    }
}

/// The SQLite database of a store. It is opened on first use, so that a build with nothing to do never pays for it.
pub struct Index {
    path: PathBuf,
    function: DigestFunction,
    connection: Mutex<Option<Connection>>,
    /// How many bytes this process has written.
    pub(crate) grown: AtomicU64,
}

impl Index {
    pub(crate) fn new(path: PathBuf, function: DigestFunction) -> Self {
        Self { path, function, connection: Mutex::new(None), grown: AtomicU64::new(0) }
    }

    pub(crate) fn close(&self) {
        let Some(connection) = self.connection.lock().take() else { return };
        // Moving the log into the database waits for the disk twice, which is too long for each small build.
        let is_short = self.path.with_extension("sqlite-wal").metadata().is_ok_and(|log| log.len() < LONGEST_KEPT_LOG);
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, is_short).ok();
    }

    pub fn batch(&self) -> Batch {
        Batch { function: self.function, rows: Vec::new(), uses: Vec::new() }
    }

    /// The value under `key`. A damaged one counts as absent.
    pub fn get<T: DeserializeOwned>(&self, table: Table, key: &Key) -> Result<Option<T>> {
        Ok(self.bytes(table, key)?.and_then(|bytes| postcard::from_bytes(&bytes).ok()))
    }

    /// The bytes of a record, or [`Error::Lost`].
    pub fn record(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.bytes(Table::Records, &digest.hash)?.ok_or(Error::Lost(*digest))
    }

    pub fn put(&self, table: Table, key: Key, value: &impl Serialize) -> Result<()> {
        let mut batch = self.batch();
        batch.put(table, key, value);
        self.write(batch)
    }

    pub fn write(&self, batch: Batch) -> Result<()> {
        self.with_connection(|connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let mut insert = transaction.prepare_cached(
                "INSERT INTO entries VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?3 WHERE value != ?3",
            )?;
            for (table, key, value) in &batch.rows {
                let written = insert.execute(params![*table as u8, key.0, value])?;
                self.grown.fetch_add((written * (value.len() + ROW_OVERHEAD)) as u64, Ordering::Relaxed);
            }
            let mut note_use = transaction
                .prepare_cached("INSERT INTO uses VALUES (?1, ?2) ON CONFLICT DO UPDATE SET time = max(time, ?2)")?;
            for (key, time) in &batch.uses {
                note_use.execute(params![key.0, time])?;
            }
            drop(insert);
            drop(note_use);
            transaction.commit()
        })
    }

    /// The key of each row, with about the space that it takes.
    pub(crate) fn rows(&self, table: Table) -> Result<Vec<(Key, u64)>> {
        let pairs = self.pairs("SELECT key, length(value) FROM entries WHERE kind = ?1", [table as u8])?;
        Ok(pairs.into_iter().map(|(key, length)| (key, length.cast_unsigned() + ROW_OVERHEAD as u64)).collect())
    }

    pub(crate) fn uses(&self) -> Result<Vec<(Key, i64)>> {
        self.pairs("SELECT key, time FROM uses", [])
    }

    fn pairs(&self, query: &str, parameters: impl rusqlite::Params) -> Result<Vec<(Key, i64)>> {
        self.with_connection(|connection| {
            connection.prepare(query)?.query_map(parameters, |row| Ok((Key(row.get(0)?), row.get(1)?)))?.collect()
        })
    }

    /// Removes rows, and gives their space back to the filesystem.
    pub(crate) fn remove(&self, rows: &[(Table, Key)]) -> Result<()> {
        self.with_connection(|connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let mut delete = transaction.prepare("DELETE FROM entries WHERE kind = ?1 AND key = ?2")?;
            for (table, key) in rows {
                delete.execute(params![*table as u8, key.0])?;
            }
            drop(delete);
            let delete_stale_uses = "DELETE FROM uses WHERE key NOT IN (SELECT key FROM entries WHERE kind = ?1)";
            transaction.execute(delete_stale_uses, [Table::Values as u8])?;
            transaction.commit()?;
            // This pragma frees one page for each row that is fetched.
            connection.pragma_query(None, "incremental_vacuum", |_| Ok(()))?;
            connection.pragma_update_and_check(None, "wal_checkpoint", "TRUNCATE", |_| Ok(()))
        })
    }

    pub(crate) fn bytes(&self, table: Table, key: &Key) -> Result<Option<Vec<u8>>> {
        let encoded = self.with_connection(|connection| {
            connection
                .prepare_cached("SELECT value FROM entries WHERE kind = ?1 AND key = ?2")?
                .query_row(params![table as u8, key.0], |row| Ok(row.get::<_, Vec<u8>>(0).ok()))
                .optional()
        })?;
        Ok(encoded.flatten().and_then(|encoded| decode_checksummed(key, &encoded)))
    }

    fn with_connection<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let mut slot = self.connection.lock();
        let outcome = match &mut *slot {
            Some(connection) => work(connection),
            None => {
                let _lock = self.lock_against_other_processes()?;
                connect(&self.path).and_then(|connection| work(slot.insert(connection)))
            }
        };
        outcome.map_err(|source| self.handle_error(source, &mut slot))
    }

    /// Tells a fault of the machine from damage to the database. A damaged one is closed and set aside.
    fn handle_error(&self, source: rusqlite::Error, connection: &mut Option<Connection>) -> Error {
        use ErrorCode::{CannotOpen, DatabaseBusy, DatabaseLocked, DiskFull, FileLockingProtocolFailed};
        use ErrorCode::{OutOfMemory, PermissionDenied, ReadOnly, SystemIoFailure};
        match source.sqlite_error_code() {
            // SQLite calls it an I/O error if its shared memory cannot grow.
            Some(DiskFull | SystemIoFailure | CannotOpen) if self.is_disk_full() => {
                let what = format!("no space is left for {}", self.path.display());
                std::io::Error::new(std::io::ErrorKind::StorageFull, what).into()
            }
            Some(
                CannotOpen
                | DatabaseBusy
                | DatabaseLocked
                | FileLockingProtocolFailed
                | OutOfMemory
                | PermissionDenied
                | SystemIoFailure,
            ) => Error::Index { path: self.path.clone(), source },
            Some(ReadOnly) if access(&self.path, AccessFlags::W_OK).is_err() => {
                Error::Index { path: self.path.clone(), source }
            }
            // Damage can show as almost any error: a missing column, a later version, a value of another type.
            _ => {
                *connection = None;
                self.set_aside().err().unwrap_or(Error::DamagedIndex)
            }
        }
    }

    fn is_disk_full(&self) -> bool {
        let disk = self.path.parent().and_then(|folder| nix::sys::statvfs::statvfs(folder).ok());
        disk.is_some_and(|disk| disk.blocks_available() * disk.fragment_size() < 16 << 20)
    }

    /// SQLite does not wait when two processes switch a new database to WAL at once: one of them fails.
    fn lock_against_other_processes(&self) -> Result<fs_err::File> {
        let lock = fs_err::File::create(self.path.with_extension("lock"))?;
        lock.file().lock()?;
        Ok(lock)
    }

    /// Renames the database's files to `*.damaged`, so that the next use starts an empty one.
    fn set_aside(&self) -> Result<()> {
        let _lock = self.lock_against_other_processes()?;
        for extension in ["sqlite-wal", "sqlite-shm", "sqlite"] {
            let file = self.path.with_extension(extension);
            if file.exists() {
                fs_err::rename(&file, file.with_added_extension("damaged"))?;
            }
        }
        Ok(())
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(Duration::from_secs(60))?;
    connection.execute_batch(
        "PRAGMA auto_vacuum = INCREMENTAL;
         PRAGMA journal_mode = WAL;
         PRAGMA synchronous = NORMAL;
         CREATE TABLE IF NOT EXISTS entries (
             kind INTEGER NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, PRIMARY KEY (kind, key)
         );
         CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time INTEGER NOT NULL) WITHOUT ROWID;",
    )?;
    Ok(connection)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index(folder: &tempfile::TempDir) -> Index {
        Index::new(folder.path().join("index.sqlite"), DigestFunction::Blake3)
    }

    #[test]
    fn a_damaged_index_is_set_aside() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("index.sqlite"), vec![b'x'; 8192]).unwrap();
        let index = index(&folder);
        assert!(matches!(index.get::<u8>(Table::Values, &Key::of(&1)), Err(Error::DamagedIndex)));
        index.put(Table::Values, Key::of(&1), &5u8).unwrap();
        assert_eq!(index.get::<u8>(Table::Values, &Key::of(&1)).unwrap(), Some(5));
    }

    #[test]
    fn no_changed_byte_of_its_header_or_its_schema_is_lasting_damage() {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let key = Key::of(&1);
        index(&folder).put(Table::Values, key, &5u8).unwrap();
        let sound = std::fs::read(folder.path().join("index.sqlite")).unwrap();
        for (position, change) in (0..120).chain(3700..4096).flat_map(|position| [(position, 1), (position, 0x83)]) {
            let folder = tempfile::tempdir_in("/dev/shm").unwrap();
            let mut bytes = sound.clone();
            bytes[position] ^= change;
            std::fs::write(folder.path().join("index.sqlite"), bytes).unwrap();
            let attempt = || {
                let index = index(&folder);
                index
                    .put(Table::Values, key, &6u8)
                    .and_then(|()| index.uses())
                    .and_then(|_| index.get(Table::Values, &key))
            };
            let found = match attempt() {
                Err(Error::DamagedIndex) => attempt(),
                found => found,
            };
            assert_eq!(found.unwrap(), Some(6u8), "at {position}");
        }
    }

    #[test]
    fn writers_that_start_together_lose_nothing() {
        let folder = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for writer in 0..8u32 {
                let index = index(&folder);
                scope.spawn(move || {
                    for n in 0..50 {
                        index.put(Table::Values, Key::of(&(writer, n)), &n).unwrap();
                    }
                });
            }
        });
        let index = index(&folder);
        for (writer, n) in (0..8u32).flat_map(|writer| (0..50).map(move |n| (writer, n))) {
            assert_eq!(index.get(Table::Values, &Key::of(&(writer, n))).unwrap(), Some(n));
        }
    }
}
