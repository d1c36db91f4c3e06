//! The SQLite index: small values by key.
//!
//! Format 1 is one table, `entries(kind, key, value)`. A value is 16 bytes of checksum, one byte that says whether
//! zstd was used, and the bytes. SQLite does not notice damage inside a value; with the checksum, which covers the
//! key too, such damage is a miss and never a wrong answer.

use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::digest::encode;
use crate::{Digest, Error, Key, Result};

const CHECKSUM_LENGTH: usize = 16;
const SMALLEST_TO_COMPRESS: usize = 400;

/// What a value is. The numbers are stored.
#[derive(Clone, Copy)]
pub enum Table {
    /// Bytes under their own digest: the folders of trees, roots, and the chunks of footprints.
    Records = 0,
    Footprints = 1,
    Results = 2,
    Usage = 3,
    Stats = 4,
    Remembered = 5,
}

/// Values that become visible together.
#[derive(Default)]
pub struct Batch(Vec<(Table, Key, Vec<u8>)>);

impl Batch {
    pub fn put(&mut self, table: Table, key: Key, value: &impl Serialize) {
        self.0.push((table, key, seal(&key, &encode(value))));
    }

    pub fn add_record(&mut self, bytes: &[u8]) -> Digest {
        let digest = Digest::of(bytes);
        self.0.push((Table::Records, digest.hash, seal(&digest.hash, bytes)));
        digest
    }
}

/// Opened on first use, so that a build with nothing to do never pays for it.
pub struct Index {
    path: PathBuf,
    connection: Mutex<Option<Connection>>,
}

impl Index {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, connection: Mutex::new(None) }
    }

    pub fn get<T: DeserializeOwned>(&self, table: Table, key: &Key) -> Result<Option<T>> {
        Ok(self.bytes(table, key)?.and_then(|bytes| postcard::from_bytes(&bytes).ok()))
    }

    pub fn record(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.bytes(Table::Records, &digest.hash)?.ok_or(Error::Lost(*digest))
    }

    pub fn put(&self, table: Table, key: Key, value: &impl Serialize) -> Result<()> {
        let mut batch = Batch::default();
        batch.put(table, key, value);
        self.write(batch)
    }

    pub fn write(&self, batch: Batch) -> Result<()> {
        self.with_connection(|connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let mut insert = transaction.prepare_cached(
                "INSERT INTO entries VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?3 WHERE value != ?3",
            )?;
            for (table, key, value) in &batch.0 {
                insert.execute(params![*table as u8, key.0, value])?;
            }
            drop(insert);
            transaction.commit()
        })
    }

    fn bytes(&self, table: Table, key: &Key) -> Result<Option<Vec<u8>>> {
        let sealed = self.with_connection(|connection| {
            connection
                .prepare_cached("SELECT value FROM entries WHERE kind = ?1 AND key = ?2")?
                .query_row(params![table as u8, key.0], |row| Ok(row.get::<_, Vec<u8>>(0).ok()))
                .optional()
        })?;
        Ok(sealed.flatten().and_then(|sealed| unseal(key, &sealed)))
    }

    fn with_connection<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let mut slot = self.connection.lock();
        let outcome = match &mut *slot {
            Some(connection) => work(connection),
            None => {
                let _alone = self.lock_against_other_processes()?;
                connect(&self.path).and_then(|connection| work(slot.insert(connection)))
            }
        };
        outcome.map_err(|source| match source.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                *slot = None;
                self.set_aside().err().unwrap_or(Error::DamagedIndex)
            }
            _ => Error::Index { path: self.path.clone(), source },
        })
    }

    /// SQLite does not wait when two processes switch a new database to WAL at once: one of them fails.
    fn lock_against_other_processes(&self) -> Result<fs_err::File> {
        let lock = fs_err::File::create(self.path.with_extension("lock"))?;
        lock.file().lock()?;
        Ok(lock)
    }

    fn set_aside(&self) -> Result<()> {
        let _alone = self.lock_against_other_processes()?;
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
        "PRAGMA journal_mode = WAL;
         PRAGMA synchronous = NORMAL;
         CREATE TABLE IF NOT EXISTS entries (
             kind INTEGER NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, PRIMARY KEY (kind, key)
         );",
    )?;
    Ok(connection)
}

fn checksum(key: &Key, body: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(&key.0, body)
}

fn seal(key: &Key, bytes: &[u8]) -> Vec<u8> {
    let compressed = (bytes.len() >= SMALLEST_TO_COMPRESS).then(|| zstd::bulk::compress(bytes, 1).ok()).flatten();
    let body = [&[u8::from(compressed.is_some())], compressed.as_deref().unwrap_or(bytes)].concat();
    [&checksum(key, &body).as_bytes()[..CHECKSUM_LENGTH], &body].concat()
}

fn unseal(key: &Key, sealed: &[u8]) -> Option<Vec<u8>> {
    let (stored, body) = sealed.split_at_checked(CHECKSUM_LENGTH)?;
    if !checksum(key, body).as_bytes().starts_with(stored) {
        return None;
    }
    match body.split_first()? {
        (0, bytes) => Some(bytes.to_vec()),
        (_, compressed) => zstd::decode_all(compressed).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index(folder: &tempfile::TempDir) -> Index {
        Index::new(folder.path().join("index.sqlite"))
    }

    #[test]
    fn a_damaged_value_is_a_miss() {
        let key = Key::of(&1);
        for bytes in [vec![7; 10], vec![7; 5000]] {
            let sealed = seal(&key, &bytes);
            assert_eq!(unseal(&key, &sealed), Some(bytes));
            assert_eq!(unseal(&Key::of(&2), &sealed), None);
            for position in 0..sealed.len() {
                let mut damaged = sealed.clone();
                damaged[position] ^= 1;
                assert_eq!(unseal(&key, &damaged), None);
            }
        }
    }

    #[test]
    fn a_damaged_index_is_set_aside() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("index.sqlite"), vec![b'x'; 8192]).unwrap();
        let index = index(&folder);
        assert!(matches!(index.get::<u8>(Table::Results, &Key::of(&1)), Err(Error::DamagedIndex)));
        index.put(Table::Results, Key::of(&1), &5u8).unwrap();
        assert_eq!(index.get::<u8>(Table::Results, &Key::of(&1)).unwrap(), Some(5));
    }

    #[test]
    fn writers_that_start_together_lose_nothing() {
        let folder = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for writer in 0..8u32 {
                let index = index(&folder);
                scope
                    .spawn(move || (0..50).for_each(|n| index.put(Table::Results, Key::of(&(writer, n)), &n).unwrap()));
            }
        });
        let index = index(&folder);
        for (writer, n) in (0..8u32).flat_map(|writer| (0..50).map(move |n| (writer, n))) {
            assert_eq!(index.get(Table::Results, &Key::of(&(writer, n))).unwrap(), Some(n));
        }
    }
}
