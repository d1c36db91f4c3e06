//! Brings entries, lists and blobs from the remote cache into the store.

use std::fs::Permissions;
use std::io::Seek;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::Ordering::Relaxed;

use super::backend::{BATCH_BYTES, Fault, Fetched, Place, batches};
use super::{Direction, Kind, Remote, in_lanes};
use crate::parcel::Parcel;
use crate::seal::unseal;
use crate::{Digest, EntryId, Key, Namespace, Result, Store};

impl Remote {
    /// The outer `None` is a failure. A value that does not `open` is as good as absent, and may be replaced.
    fn value<T>(
        &self,
        place: Place<'_>,
        address: &Key,
        open: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<Option<Option<T>>> {
        let opened = match self.ask(Direction::Read, |backend| backend.get(place, address))? {
            None => return Ok(None),
            Some(Fetched::Absent) => return Ok(Some(None)),
            Some(Fetched::Found(sealed)) => open(&sealed),
            Some(Fetched::Wrong) => None,
        };
        if opened.is_none() {
            self.warn(Direction::Read, "it gave a damaged entry");
        }
        Ok(Some(opened))
    }

    pub(super) fn parcel(&self, place: Place<'_>, key: &Key) -> Result<Option<Option<Parcel>>> {
        let address = place.address(Kind::Entry, key);
        self.value(place, &address, |sealed| Parcel::open(&address, sealed).filter(|parcel| parcel.key == *key))
    }

    pub(super) fn list(&self, place: Place<'_>, list: &Key) -> Result<Option<Vec<Vec<u8>>>> {
        let address = place.address(Kind::List, list);
        let items = self.value(place, &address, |sealed| postcard::from_bytes(&unseal(&address, sealed)?).ok())?;
        Ok(items.map(Option::unwrap_or_default))
    }

    fn accept<T>(&self, blob: &Digest, fetched: Fetched<T>) -> Option<T> {
        match fetched {
            Fetched::Found(content) => return Some(content),
            Fetched::Absent => {}
            Fetched::Wrong => {
                self.wrong.lock().insert(*blob);
                self.warn(Direction::Read, &format!("it gave other bytes for {blob}"));
            }
        }
        None
    }
}

impl Store {
    pub(crate) fn fetch_entry(&self, namespace: &Namespace, key: &Key) -> Result<Option<EntryId>> {
        let (Some(remote), place) = (&self.remote, Place { function: self.function, namespace }) else {
            return Ok(None);
        };
        let Some(parcel) = remote.parcel(place, key)?.flatten() else { return Ok(None) };
        // Into this build's own namespace: a pull request may have named a server of its own in forge.toml.
        let id = self.unpack(&self.namespaces[0], &parcel)?;
        self.outbox.needs_no_upload(id);
        remote.counters.found.fetch_add(1, Relaxed);
        Ok(Some(id))
    }

    pub(crate) fn fetch_list(&self, namespace: &Namespace, list: &Key) -> Result<Option<Vec<Vec<u8>>>> {
        let place = Place { function: self.function, namespace };
        self.remote.as_ref().map_or(Ok(None), |remote| remote.list(place, list))
    }

    /// Fetches those that are not here yet. One that cannot be had is no error until it is opened.
    pub fn fetch_blobs(&self, blobs: &[Digest]) -> Result<()> {
        let keep = |contents: Vec<Vec<u8>>| contents.iter().try_for_each(|content| self.add_bytes(content).map(drop));
        self.sources().try_for_each(|remote| {
            self.fetch(remote, Vec::from_iter(blobs.iter().copied().filter(|blob| self.is_remote(blob))), keep)
        })
    }

    /// As [`Self::fetch_blobs`], for [`crate::References::common_records`].
    pub fn fetch_records(&self, records: &[Digest]) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let is_absent = |record: &Digest| self.index.record(record).is_err();
        let absent = Vec::from_iter(records.iter().copied().filter(is_absent));
        let keep = |contents: Vec<Vec<u8>>| {
            let mut batch = self.index.batch();
            contents.iter().for_each(|content| _ = batch.add_record(content));
            self.index.write(batch)
        };
        self.fetch(remote, absent.clone(), keep)?;
        let arrived_as_files = absent.iter().filter(|record| record.size > BATCH_BYTES && !self.is_remote(record));
        arrived_as_files.into_iter().try_for_each(|record| keep(vec![self.read_blob(record)?]))
    }

    /// Whether the remote cache or the farm says of each of these that it has it.
    pub(crate) fn are_promised(&self, blobs: Vec<Digest>) -> Result<bool> {
        self.are_promised_by(self.sources(), blobs)
    }

    pub(super) fn are_promised_by<'a>(
        &self,
        sources: impl IntoIterator<Item = &'a Remote>,
        mut blobs: Vec<Digest>,
    ) -> Result<bool> {
        for remote in sources {
            let (wrong, mut rest): (Vec<_>, _) = blobs.into_iter().partition(|it| remote.wrong.lock().contains(it));
            rest.retain(|blob| blob.size > 0);
            for place in self.places().rev() {
                if !rest.is_empty() {
                    rest = remote.ask(Direction::Read, |backend| backend.missing(place, &rest))?.unwrap_or(rest);
                }
            }
            blobs = [wrong, rest].concat();
        }
        Ok(blobs.is_empty())
    }

    /// Large ones become blobs, and the others go to `keep`.
    fn fetch(
        &self,
        remote: &Remote,
        mut wanted: Vec<Digest>,
        keep: impl Fn(Vec<Vec<u8>>) -> Result<()> + Sync,
    ) -> Result<()> {
        wanted.sort_unstable();
        wanted.dedup();
        if wanted.iter().any(|blob| blob.size == 0) {
            keep(vec![Vec::new()])?;
        }
        wanted.retain(|blob| blob.size > 0 && !remote.wrong.lock().contains(blob));
        let fetch_batch = |batch: &Vec<Digest>| match batch[..] {
            [large] if large.size > BATCH_BYTES => self.fetch_large(remote, &large),
            _ => keep(self.fetch_small(remote, batch.clone())?).map(|()| true),
        };
        in_lanes(&batches(wanted), fetch_batch).map(drop)
    }

    /// Most blobs are in the trusted namespace, and a digest makes any place as good as another.
    fn fetch_small(&self, remote: &Remote, mut wanted: Vec<Digest>) -> Result<Vec<Vec<u8>>> {
        let mut contents = Vec::new();
        for place in self.places().rev() {
            let Some(answers) = remote.ask(Direction::Read, |backend| backend.read_batch(place, &wanted))? else {
                break;
            };
            for (blob, answer) in std::mem::take(&mut wanted).into_iter().zip(answers) {
                remote.accept(&blob, answer).map_or_else(|| wanted.push(blob), |content| contents.push(content));
            }
            if wanted.is_empty() {
                break;
            }
        }
        Ok(contents)
    }

    fn fetch_large(&self, remote: &Remote, blob: &Digest) -> Result<bool> {
        let turn = self.turn(Key::of(&("download", blob)));
        let _alone = turn.lock();
        for place in self.places().rev().take_while(|_| self.is_remote(blob)) {
            let temporary = self.temporary_file()?;
            let answer = remote.ask(Direction::Read, |backend| {
                temporary.as_file().set_len(0).and_then(|()| temporary.as_file().rewind()).map_err(Fault::Local)?;
                backend.read_large(place, blob, temporary.as_file())
            })?;
            if answer.and_then(|answer| remote.accept(blob, answer)).is_some() {
                temporary.as_file().set_permissions(Permissions::from_mode(0o444))?;
                self.place_blob(temporary.path(), blob)?;
            }
        }
        Ok(true)
    }
}
