//! The cache's second tier: other machines that may have what this one lacks.
//!
//! This crate speaks no network protocol. `forge-remote` implements [`RemoteTier`] for real servers.

use crate::{Digest, EntryId, Key, Namespace, Result, Store};

/// A remote cache, a farm that keeps the outputs of its actions, or both. A server that fails is a miss, and never an
/// error: only a fault of this machine is one.
pub trait RemoteTier: Send + Sync {
    /// Whether there is a remote cache, with entries and lists. A farm alone has only blobs.
    fn has_entries(&self) -> bool;

    /// Copies the entry under `key` into `store`, if the remote cache has one in that namespace.
    fn fetch_entry(&self, store: &Store, namespace: &Namespace, key: &Key) -> Result<Option<EntryId>>;

    /// The encoded items of a list, latest first. `None` if the remote cache does not answer.
    fn fetch_list(&self, store: &Store, namespace: &Namespace, list: &Key) -> Result<Option<Vec<Vec<u8>>>>;

    /// Copies into `store` each of these blobs that it lacks and a server has.
    fn fetch_blobs(&self, store: &Store, blobs: &[Digest]) -> Result<()>;

    /// As [`Self::fetch_blobs`], for [`crate::References::common_records`].
    fn fetch_records(&self, store: &Store, records: &[Digest]) -> Result<()>;

    /// Whether the servers say that they have all of these blobs.
    fn has_blobs(&self, store: &Store, blobs: Vec<Digest>) -> Result<bool>;

    /// Queues an entry for upload, if this build uploads. One that `is_new` replaces what the remote cache has.
    fn offer(&self, id: EntryId, is_new: bool);
}

impl Store {
    /// Whether an entry here may refer to blobs that only another machine has.
    pub fn may_lack_blobs(&self) -> bool {
        self.remote.is_some()
    }

    pub fn has_remote_cache(&self) -> bool {
        self.remote.as_ref().is_some_and(|remote| remote.has_entries())
    }

    /// Fetches the blobs that are not here yet. One that cannot be had is no error until it is opened.
    pub fn fetch_blobs(&self, blobs: &[Digest]) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        remote.fetch_blobs(self, blobs)
    }

    /// As [`Self::fetch_blobs`], for [`crate::References::common_records`].
    pub fn fetch_records(&self, records: &[Digest]) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        remote.fetch_records(self, records)
    }

    pub(crate) fn fetch_entry(&self, namespace: &Namespace, key: &Key) -> Result<Option<EntryId>> {
        let Some(remote) = &self.remote else { return Ok(None) };
        remote.fetch_entry(self, namespace, key)
    }

    pub(crate) fn fetch_list(&self, namespace: &Namespace, list: &Key) -> Result<Option<Vec<Vec<u8>>>> {
        let Some(remote) = &self.remote else { return Ok(None) };
        remote.fetch_list(self, namespace, list)
    }

    pub(crate) fn remote_has_blobs(&self, blobs: Vec<Digest>) -> Result<bool> {
        let Some(remote) = &self.remote else { return Ok(false) };
        remote.has_blobs(self, blobs)
    }

    pub(crate) fn offer(&self, id: EntryId, is_new: bool) {
        if let Some(remote) = &self.remote {
            remote.offer(id, is_new);
        }
    }
}
