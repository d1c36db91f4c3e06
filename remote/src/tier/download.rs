//! Brings entries, lists and blobs from the remote cache into the store.

use std::fs::Permissions;
use std::io::Seek;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::Ordering::Relaxed;

use super::keyspaces;
use crate::client::backend::{BATCH_BYTES, Fetched, Keyspace, RequestError, batches};
use crate::client::{Direction, Kind, Remote, in_parallel};
use forge_cache::checksummed::decode_checksummed;
use forge_cache::{Digest, EntryId, Key, Namespace, Result, Store, WireEntry};

/// The outcome of looking for a value in the remote cache.
pub(super) enum Lookup<T> {
    Hit(T),
    /// The value is absent, or damaged. Either way an upload may replace it.
    Miss,
    /// The server failed, so nothing is known.
    NoAnswer,
}

impl Remote {
    /// Reads the value at `address`. If `decode` rejects it, the user is warned and it is a miss.
    fn value<T>(
        &self,
        keyspace: Keyspace<'_>,
        address: &Key,
        decode: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<Lookup<T>> {
        let decoded = match self.ask(Direction::Read, "get_value", |backend| backend.get(keyspace, address))? {
            None => return Ok(Lookup::NoAnswer),
            Some(Fetched::Absent) => return Ok(Lookup::Miss),
            Some(Fetched::Found(encoded)) => decode(&encoded),
            Some(Fetched::Corrupt) => None,
        };
        let Some(value) = decoded else {
            self.warn(Direction::Read, "it gave a damaged entry");
            return Ok(Lookup::Miss);
        };
        Ok(Lookup::Hit(value))
    }

    pub(super) fn wire_entry(&self, keyspace: Keyspace<'_>, key: &Key) -> Result<Lookup<WireEntry>> {
        let address = keyspace.address(Kind::Entry, key);
        self.value(keyspace, &address, |encoded| {
            WireEntry::open(&address, encoded).filter(|wire_entry| wire_entry.key == *key)
        })
    }

    /// The encoded items of a list. An absent list is empty, and `None` means that the server failed.
    pub(super) fn list(&self, keyspace: Keyspace<'_>, list: &Key) -> Result<Option<Vec<Vec<u8>>>> {
        let address = keyspace.address(Kind::List, list);
        let decode = |encoded: &[u8]| postcard::from_bytes(&decode_checksummed(&address, encoded)?).ok();
        Ok(match self.value(keyspace, &address, decode)? {
            Lookup::Hit(items) => Some(items),
            Lookup::Miss => Some(Vec::new()),
            Lookup::NoAnswer => None,
        })
    }

    /// The content of a fetched blob. A corrupt one is noted, so that it is not fetched again and an upload replaces
    /// it.
    fn accept<T>(&self, blob: &Digest, fetched: Fetched<T>) -> Option<T> {
        match fetched {
            Fetched::Found(content) => return Some(content),
            Fetched::Absent => {}
            Fetched::Corrupt => {
                self.corrupt_blobs.lock().insert(*blob);
                self.warn(Direction::Read, &format!("it gave other bytes for {blob}"));
            }
        }
        None
    }
}

/// Copies from one server into one store.
pub(super) struct Downloader<'a> {
    pub store: &'a Store,
    pub remote: &'a Remote,
}

impl Downloader<'_> {
    pub fn fetch_entry(&self, namespace: &Namespace, key: &Key) -> Result<Option<EntryId>> {
        let Self { store, remote } = self;
        let keyspace = Keyspace { function: store.function, namespace };
        let Lookup::Hit(wire_entry) = remote.wire_entry(keyspace, key)? else { return Ok(None) };
        // The entry goes into this build's own namespace, even if the server calls it trusted: a pull request may have
        // named a server of its own in forge.toml.
        let id = store.unpack(&store.namespaces[0], &wire_entry)?;
        remote.counters.entries_downloaded.fetch_add(1, Relaxed);
        Ok(Some(id))
    }

    pub fn fetch_blobs(&self, blobs: &[Digest]) -> Result<()> {
        let absent = blobs.iter().copied().filter(|blob| self.store.is_remote(blob)).collect();
        self.fetch(absent, |contents| {
            for content in contents {
                self.store.add_bytes(&content)?;
            }
            Ok(())
        })
    }

    pub fn fetch_records(&self, records: &[Digest]) -> Result<()> {
        let store = self.store;
        let is_absent = |record: &Digest| store.index.record(record).is_err();
        let absent = Vec::from_iter(records.iter().copied().filter(is_absent));
        let keep = |contents: Vec<Vec<u8>>| {
            let mut batch = store.index.batch();
            for content in &contents {
                batch.add_record(content);
            }
            store.index.write(batch)
        };
        self.fetch(absent.clone(), keep)?;
        // A large record has arrived as a blob, and still has to go into the index.
        for record in &absent {
            if record.size > BATCH_BYTES && !store.is_remote(record) {
                keep(vec![store.read_blob(record)?])?;
            }
        }
        Ok(())
    }

    /// Those of `blobs` that the server lacks, or for which it has sent corrupt bytes.
    pub fn unavailable(&self, blobs: Vec<Digest>) -> Result<Vec<Digest>> {
        let remote = self.remote;
        let (corrupt, mut rest): (Vec<_>, _) =
            blobs.into_iter().partition(|blob| remote.corrupt_blobs.lock().contains(blob));
        rest.retain(|blob| blob.size > 0);
        for keyspace in keyspaces(self.store).rev() {
            if !rest.is_empty() {
                rest = remote
                    .ask(Direction::Read, "find_missing", |backend| backend.missing(keyspace, &rest))?
                    .unwrap_or(rest);
            }
        }
        Ok([corrupt, rest].concat())
    }

    /// Downloads `wanted`. Large blobs go straight into the store, and the contents of small ones go to `keep`.
    fn fetch(&self, mut wanted: Vec<Digest>, keep: impl Fn(Vec<Vec<u8>>) -> Result<()> + Sync) -> Result<()> {
        wanted.sort_unstable();
        wanted.dedup();
        if wanted.iter().any(|blob| blob.size == 0) {
            keep(vec![Vec::new()])?;
        }
        wanted.retain(|blob| blob.size > 0 && !self.remote.corrupt_blobs.lock().contains(blob));
        in_parallel(&batches(wanted), |batch| -> Result<bool> {
            match batch[..] {
                [large] if large.size > BATCH_BYTES => self.fetch_large(&large)?,
                _ => keep(self.fetch_small(batch.clone())?)?,
            }
            Ok(true)
        })?;
        Ok(())
    }

    /// The contents of those of `wanted` that the server has. The trusted namespace is asked first, since most blobs
    /// are there, and a blob that matches its digest is as good from one namespace as from another.
    fn fetch_small(&self, mut wanted: Vec<Digest>) -> Result<Vec<Vec<u8>>> {
        let remote = self.remote;
        let mut contents = Vec::new();
        for keyspace in keyspaces(self.store).rev() {
            let Some(answers) =
                remote.ask(Direction::Read, "read_batch", |backend| backend.read_batch(keyspace, &wanted))?
            else {
                break;
            };
            for (blob, answer) in std::mem::take(&mut wanted).into_iter().zip(answers) {
                match remote.accept(&blob, answer) {
                    Some(content) => contents.push(content),
                    None => wanted.push(blob),
                }
            }
            if wanted.is_empty() {
                break;
            }
        }
        Ok(contents)
    }

    /// Streams one blob into the store. Other threads that want it wait, and then find it there.
    fn fetch_large(&self, blob: &Digest) -> Result<()> {
        let download_lock = self.store.work_lock(Key::of(&("download", blob)));
        let _guard = download_lock.lock();
        for keyspace in keyspaces(self.store).rev() {
            if !self.store.is_remote(blob) {
                break;
            }
            let temporary = self.store.temporary_file()?;
            let answer = self.remote.ask(Direction::Read, "read_large", |backend| {
                // A retry starts again from an empty file.
                let mut file = temporary.as_file();
                file.set_len(0).map_err(RequestError::Local)?;
                file.rewind().map_err(RequestError::Local)?;
                backend.read_large(keyspace, blob, file)
            })?;
            if answer.and_then(|answer| self.remote.accept(blob, answer)).is_some() {
                temporary.as_file().set_permissions(Permissions::from_mode(0o444))?;
                self.store.place_blob(temporary.path(), blob)?;
            }
        }
        Ok(())
    }
}
