//! Gives the remote cache the entries that a build makes or uses, while the build goes on.
//!
//! Blobs go first, then the entry, then the lists that lead to it, so that no reader finds a thing without its parts.

use std::collections::VecDeque;
use std::io::Seek;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashSet;

use super::backend::{BATCH_BYTES, Fault, Place, batches};
use super::{Direction, Kind, Remote, in_lanes};
use crate::digest::encode;
use crate::entries::put_first;
use crate::parcel::Parcel;
use crate::seal::seal;
use crate::{Digest, EntryId, Error, Key, Result, Store};

/// An entry takes several round trips, so many must be under way.
const WORKERS: usize = 32;
/// Each takes a compressor and its buffers.
const MOST_LARGE_AT_ONCE: usize = 4;
/// On S3, asking for every file of a toolchain would take longer than the build.
const MOST_BLOBS_TO_RECHECK: usize = 1000;

#[derive(Clone, Copy)]
struct Offer {
    id: EntryId,
    /// Whether it replaces what the remote cache may have.
    is_new: bool,
}

#[derive(Default)]
struct Queue {
    is_open: bool,
    waiting: VecDeque<Offer>,
    failed: Vec<Offer>,
}

#[derive(Default)]
pub(crate) struct Outbox {
    queue: Mutex<Queue>,
    changed: Condvar,
    downloaded: Mutex<FxHashSet<EntryId>>,
    /// What the namespace of this build is known to have.
    present: Mutex<FxHashSet<Digest>>,
    large_turns: [Mutex<()>; MOST_LARGE_AT_ONCE],
}

impl Outbox {
    pub(super) fn needs_no_upload(&self, id: EntryId) {
        self.downloaded.lock().insert(id);
    }

    fn next(&self) -> Option<Offer> {
        let mut queue = self.queue.lock();
        self.changed.wait_while(&mut queue, |queue| queue.is_open && queue.waiting.is_empty());
        queue.waiting.pop_front()
    }
}

struct CloseOnDrop<'a>(&'a Outbox);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.queue.lock().is_open = false;
        self.0.changed.notify_all();
    }
}

impl Store {
    /// Does `work`, and then waits until what it made or used is uploaded, if this build uploads.
    pub fn uploading<T>(&self, stop: &AtomicBool, work: impl FnOnce() -> T) -> T {
        let Some(remote) = self.remote.as_ref().filter(|remote| remote.options.uploads) else { return work() };
        remote.counters.owed.store(0, Relaxed);
        self.outbox.queue.lock().is_open = true;
        let outcome = self.with_workers(remote, stop, work);
        // The remote cache may have come back during a long build.
        let mut queue = self.outbox.queue.lock();
        queue.waiting = std::mem::take(&mut queue.failed).into();
        drop(queue);
        self.with_workers(remote, stop, || outcome)
    }

    fn with_workers<T>(&self, remote: &Remote, stop: &AtomicBool, work: impl FnOnce() -> T) -> T {
        let worker = || {
            while let Some(offer) = self.outbox.next().filter(|_| !stop.load(Relaxed)) {
                match self.upload(remote, offer) {
                    Ok(true) => _ = remote.counters.owed.fetch_sub(1, Relaxed),
                    Ok(false) => self.outbox.queue.lock().failed.push(offer),
                    // Nobody has its blobs any more, which shows when something needs one.
                    Err(Error::Lost(_)) => {}
                    Err(error) => remote.warn(Direction::Write, &error.to_string()),
                }
            }
        };
        std::thread::scope(|scope| {
            let _close = CloseOnDrop(&self.outbox);
            (0..WORKERS).for_each(|_| _ = scope.spawn(worker));
            work()
        })
    }

    pub(crate) fn offer(&self, id: EntryId, is_new: bool) {
        let mut queue = self.outbox.queue.lock();
        if let Some(remote) = &self.remote
            && queue.is_open
            && (is_new || !self.outbox.downloaded.lock().contains(&id))
        {
            remote.counters.owed.fetch_add(1, Relaxed);
            queue.waiting.push_back(Offer { id, is_new });
            self.outbox.changed.notify_one();
        }
    }

    /// Says whether the remote cache has it now.
    fn upload(&self, remote: &Remote, Offer { id, is_new }: Offer) -> Result<bool> {
        let Some(parcel) = self.pack(id)? else { return Ok(true) };
        let own = Place { function: self.function, namespace: &self.namespaces[0] };
        for place in self.places().filter(|_| !is_new) {
            let Some(theirs) = remote.parcel(place, &parcel.key)? else { return Ok(false) };
            let Some(parts) = theirs.as_ref().map(parts_of) else { continue };
            if parts.len() > MOST_BLOBS_TO_RECHECK || self.are_promised_by([remote], parts)? {
                return if place.namespace == own.namespace {
                    self.add_to_lists(remote, own, &parcel)
                } else {
                    Ok(true)
                };
            }
        }
        let (parts, address) = (parts_of(&parcel), own.address(Kind::Entry, &parcel.key));
        let sealed = parcel.seal(&address);
        let is_stored = self.send_parts(remote, own, &parts, &parcel.references.common_records)?
            && remote.ask(Direction::Write, |backend| backend.put(own, &address, &sealed, &parts))?.is_some()
            && self.add_to_lists(remote, own, &parcel)?;
        remote.counters.stored.fetch_add(is_stored.into(), Relaxed);
        Ok(is_stored)
    }

    fn send_parts(&self, remote: &Remote, place: Place<'_>, parts: &[Digest], records: &[Digest]) -> Result<bool> {
        let unknown = Vec::from_iter(parts.iter().copied().filter(|part| !self.outbox.present.lock().contains(part)));
        let Some(mut missing) = remote.ask(Direction::Write, |backend| backend.missing(place, &unknown))? else {
            return Ok(false);
        };
        missing.extend(unknown.iter().filter(|part| remote.wrong.lock().contains(part)));
        let content =
            |part: &Digest| if records.contains(part) { self.index.record(part) } else { self.read_blob(part) };
        let is_sent = in_lanes(&batches(missing), |batch| match batch[..] {
            [large] if large.size > BATCH_BYTES => {
                if records.contains(&large) {
                    self.add_bytes(&content(&large)?)?;
                }
                self.send_large(remote, place, &large)
            }
            _ => {
                let contents = batch.iter().map(|part| Ok((*part, content(part)?))).collect::<Result<Vec<_>>>()?;
                Ok(remote.ask(Direction::Write, |backend| backend.write_batch(place, &contents))?.is_some())
            }
        })?;
        self.outbox.present.lock().extend(unknown.into_iter().filter(|_| is_sent));
        Ok(is_sent)
    }

    fn send_large(&self, remote: &Remote, place: Place<'_>, blob: &Digest) -> Result<bool> {
        // Chosen by the hash, so that two who have the same blob take turns.
        let _turn = self.outbox.large_turns[usize::from(blob.hash.0[0]) % MOST_LARGE_AT_ONCE].lock();
        if self.outbox.present.lock().contains(blob) {
            return Ok(true);
        }
        let file = self.open_blob(blob)?;
        let sent = remote.ask(Direction::Write, |backend| {
            (&file).rewind().map_err(Fault::Local)?;
            backend.write_large(place, blob, &file)
        })?;
        Ok(sent.map(|()| self.outbox.present.lock().insert(*blob)).is_some())
    }

    /// Another machine may write between the read and the write. That costs a miss, until the next upload.
    fn add_to_lists(&self, remote: &Remote, place: Place<'_>, parcel: &Parcel) -> Result<bool> {
        for (list, item) in &parcel.references.listings {
            let turn = self.turn(Key::of(&("list", list)));
            let _alone = turn.lock();
            let Some(mut items) = remote.list(place, list)? else { return Ok(false) };
            if !items.contains(item) && put_first(&mut items, item) {
                let address = place.address(Kind::List, list);
                let sealed = seal(&address, &encode(&items));
                if remote.ask(Direction::Write, |backend| backend.put(place, &address, &sealed, &[]))?.is_none() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

/// All that travels apart from the entry. Every cache has the empty blob.
fn parts_of(parcel: &Parcel) -> Vec<Digest> {
    let references = &parcel.references;
    let mut parts = Vec::from_iter(references.blobs.iter().chain(&references.common_records).copied());
    parts.retain(|part| part.size > 0);
    parts.sort_unstable();
    parts.dedup();
    parts
}
