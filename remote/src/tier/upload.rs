//! Uploads the entries that a build makes or uses, while the build goes on.
//!
//! Blobs go first, then the entry, then the lists that lead to it, so that no reader finds a thing without its parts.

use std::collections::VecDeque;
use std::io::Seek;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashSet;

use super::download::{Downloader, Lookup};
use super::{Servers, keyspaces};
use crate::client::backend::{BATCH_BYTES, Keyspace, RequestError, batches};
use crate::client::{Direction, Kind, Remote, in_parallel};
use forge_cache::checksummed::encode_checksummed;
use forge_cache::{Digest, EntryId, Error, Key, Result, Store, WireEntry, encode, put_first};

/// How many entries are uploaded at once. Each takes several round trips, so many must be under way.
const WORKERS: usize = 32;
/// How many large blobs are uploaded at once. Each takes a compressor and its buffers.
const MOST_LARGE_AT_ONCE: usize = 4;
/// An entry on the server with more blobs than this is assumed to be complete. On S3, asking for every file of a
/// toolchain would take longer than the build.
const MOST_BLOBS_TO_RECHECK: usize = 1000;

/// An entry that waits for its upload.
#[derive(Clone, Copy)]
struct Offer {
    id: EntryId,
    /// Whether this build made the entry. If so it replaces the server's; if not, it is sent only if the server lacks
    /// it.
    is_new: bool,
}

#[derive(Default)]
struct Queue {
    /// Whether entries are accepted. Workers end once the queue is closed and empty.
    is_open: bool,
    waiting: VecDeque<Offer>,
    /// These get a second try at the end of the build.
    failed: Vec<Offer>,
}

/// The entries that wait for their upload, and what is known to need none.
#[derive(Default)]
pub(crate) struct Outbox {
    queue: Mutex<Queue>,
    changed: Condvar,
    /// The entries that came from the remote cache.
    downloaded: Mutex<FxHashSet<EntryId>>,
    /// The blobs that the server is known to have in this build's namespace.
    present: Mutex<FxHashSet<Digest>>,
    /// The upload of a large blob holds one of these.
    large_upload_locks: [Mutex<()>; MOST_LARGE_AT_ONCE],
}

impl Outbox {
    pub(super) fn note_download(&self, id: EntryId) {
        self.downloaded.lock().insert(id);
    }

    pub(super) fn offer(&self, remote: &Remote, id: EntryId, is_new: bool) {
        let mut queue = self.queue.lock();
        if queue.is_open && (is_new || !self.downloaded.lock().contains(&id)) {
            remote.counters.entries_not_uploaded.fetch_add(1, Relaxed);
            queue.waiting.push_back(Offer { id, is_new });
            self.changed.notify_one();
        }
    }

    /// Waits for an entry to upload. `None` once the queue is closed and empty.
    fn next(&self) -> Option<Offer> {
        let mut queue = self.queue.lock();
        self.changed.wait_while(&mut queue, |queue| queue.is_open && queue.waiting.is_empty());
        queue.waiting.pop_front()
    }
}

/// Closes the queue even if the build panics, so that the workers end.
struct CloseOnDrop<'a>(&'a Outbox);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.queue.lock().is_open = false;
        self.0.changed.notify_all();
    }
}

impl Servers {
    /// Does `work`, and then waits until what it made or used in `store` is uploaded, if this build uploads.
    pub fn uploading<T>(&self, store: &Store, stop: &AtomicBool, work: impl FnOnce() -> T) -> T {
        let remote = match &self.cache {
            Some(remote) if remote.options.uploads => remote,
            _ => return work(),
        };
        let uploader = Uploader { store, outbox: &self.outbox };
        remote.counters.entries_not_uploaded.store(0, Relaxed);
        self.outbox.queue.lock().is_open = true;
        let outcome = uploader.with_workers(remote, stop, work);
        // Failed uploads get a second try, since the remote cache may have come back during a long build.
        let mut queue = self.outbox.queue.lock();
        queue.waiting = std::mem::take(&mut queue.failed).into();
        drop(queue);
        uploader.with_workers(remote, stop, || outcome)
    }
}

/// Copies from one store to the remote cache.
struct Uploader<'a> {
    store: &'a Store,
    outbox: &'a Outbox,
}

impl Uploader<'_> {
    /// Runs `work` beside the upload workers, and then waits until they have emptied the queue.
    fn with_workers<T>(&self, remote: &Remote, stop: &AtomicBool, work: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            let _close = CloseOnDrop(self.outbox);
            for _ in 0..WORKERS {
                scope.spawn(|| self.run_worker(remote, stop));
            }
            work()
        })
    }

    fn run_worker(&self, remote: &Remote, stop: &AtomicBool) {
        while let Some(offer) = self.outbox.next() {
            if stop.load(Relaxed) {
                break;
            }
            match self.upload(remote, offer) {
                Ok(true) => {
                    remote.counters.entries_not_uploaded.fetch_sub(1, Relaxed);
                }
                Ok(false) => self.outbox.queue.lock().failed.push(offer),
                // Nobody has the entry's blobs any more. That is reported when something needs one of them.
                Err(Error::Lost(_)) => {}
                Err(error) => remote.warn(Direction::Write, &error.to_string()),
            }
        }
    }

    /// Uploads one entry if the remote cache needs it. Returns `false` if the server failed.
    fn upload(&self, remote: &Remote, offer: Offer) -> Result<bool> {
        let Some(wire_entry) = self.store.pack(offer.id)? else { return Ok(true) };
        let own = Keyspace { function: self.store.function, namespace: &self.store.namespaces[0] };
        if !offer.is_new {
            for keyspace in keyspaces(self.store) {
                match remote.wire_entry(keyspace, &wire_entry.key)? {
                    Lookup::NoAnswer => return Ok(false),
                    Lookup::Hit(theirs) if self.is_complete_on_server(remote, &theirs)? => {
                        if keyspace.namespace == own.namespace {
                            return self.add_to_lists(remote, own, &wire_entry);
                        }
                        return Ok(true);
                    }
                    Lookup::Hit(_) | Lookup::Miss => {}
                }
            }
        }
        self.send_entry(remote, own, &wire_entry)
    }

    /// Whether the server still has every part of an entry that it holds.
    fn is_complete_on_server(&self, remote: &Remote, wire_entry: &WireEntry) -> Result<bool> {
        let parts = parts_of(wire_entry);
        if parts.len() > MOST_BLOBS_TO_RECHECK {
            return Ok(true);
        }
        Ok(Downloader { store: self.store, remote }.unavailable(parts)?.is_empty())
    }

    /// Sends an entry's parts, the entry and its list items, in that order. Returns `false` if the server failed.
    fn send_entry(&self, remote: &Remote, keyspace: Keyspace<'_>, wire_entry: &WireEntry) -> Result<bool> {
        let parts = parts_of(wire_entry);
        let address = keyspace.address(Kind::Entry, &wire_entry.key);
        let encoded = wire_entry.encode_checksummed(&address);
        let is_stored = self.send_parts(remote, keyspace, &parts, &wire_entry.references.common_records)?
            && remote
                .ask(Direction::Write, "put_entry", |backend| backend.put(keyspace, &address, &encoded, &parts))?
                .is_some()
            && self.add_to_lists(remote, keyspace, wire_entry)?;
        if is_stored {
            remote.counters.entries_uploaded.fetch_add(1, Relaxed);
        }
        Ok(is_stored)
    }

    /// Sends those of `parts` that the server lacks. The ones in `records` are read from the index, and the rest are
    /// blobs. Returns `false` if the server failed.
    fn send_parts(
        &self,
        remote: &Remote,
        keyspace: Keyspace<'_>,
        parts: &[Digest],
        records: &[Digest],
    ) -> Result<bool> {
        let unknown = Vec::from_iter(parts.iter().copied().filter(|part| !self.outbox.present.lock().contains(part)));
        let Some(mut missing) =
            remote.ask(Direction::Write, "find_missing", |backend| backend.missing(keyspace, &unknown))?
        else {
            return Ok(false);
        };
        missing.extend(unknown.iter().filter(|part| remote.corrupt_blobs.lock().contains(part)));
        let content = |part: &Digest| {
            if records.contains(part) { self.store.index.record(part) } else { self.store.read_blob(part) }
        };
        let is_sent = in_parallel(&batches(missing), |batch| match batch[..] {
            [large] if large.size > BATCH_BYTES => {
                if records.contains(&large) {
                    self.store.add_bytes(&content(&large)?)?;
                }
                self.send_large(remote, keyspace, &large)
            }
            _ => {
                let contents = batch.iter().map(|part| Ok((*part, content(part)?))).collect::<Result<Vec<_>>>()?;
                Ok(remote
                    .ask(Direction::Write, "write_batch", |backend| backend.write_batch(keyspace, &contents))?
                    .is_some())
            }
        })?;
        if is_sent {
            self.outbox.present.lock().extend(unknown);
        }
        Ok(is_sent)
    }

    fn send_large(&self, remote: &Remote, keyspace: Keyspace<'_>, blob: &Digest) -> Result<bool> {
        // The hash picks the lock, so that of two workers with the same blob, the second finds it sent.
        let _guard = self.outbox.large_upload_locks[usize::from(blob.hash.0[0]) % MOST_LARGE_AT_ONCE].lock();
        if self.outbox.present.lock().contains(blob) {
            return Ok(true);
        }
        let file = self.store.open_blob(blob)?;
        let sent = remote.ask(Direction::Write, "write_large", |backend| {
            (&file).rewind().map_err(RequestError::Local)?;
            backend.write_large(keyspace, blob, &file)
        })?;
        if sent.is_some() {
            self.outbox.present.lock().insert(*blob);
        }
        Ok(sent.is_some())
    }

    /// Adds the entry's items to the server's lists. Returns `false` if the server failed.
    ///
    /// Another machine may write a list between the read and the write here. That costs a miss, until the next upload.
    fn add_to_lists(&self, remote: &Remote, keyspace: Keyspace<'_>, wire_entry: &WireEntry) -> Result<bool> {
        for (list, item) in &wire_entry.references.listings {
            let list_lock = self.store.work_lock(Key::of(&("list", list)));
            let _guard = list_lock.lock();
            let Some(mut items) = remote.list(keyspace, list)? else { return Ok(false) };
            if !items.contains(item) && put_first(&mut items, item) {
                let address = keyspace.address(Kind::List, list);
                let encoded = encode_checksummed(&address, &encode(&items));
                if remote
                    .ask(Direction::Write, "put_list", |backend| backend.put(keyspace, &address, &encoded, &[]))?
                    .is_none()
                {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

/// An entry's parts: the blobs and common records that are sent apart from it. The empty blob is left out, since every
/// cache has it.
fn parts_of(wire_entry: &WireEntry) -> Vec<Digest> {
    let references = &wire_entry.references;
    let mut parts = Vec::from_iter(references.blobs.iter().chain(&references.common_records).copied());
    parts.retain(|part| part.size > 0);
    parts.sort_unstable();
    parts.dedup();
    parts
}
