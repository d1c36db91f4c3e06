//! The remote cache and the farm of one build, as the second tier of its store.

mod download;
mod upload;

use std::sync::Arc;

use forge_cache::{Digest, EntryId, Key, Namespace, RemoteTier, Result, Store};

use self::download::Downloader;
use self::upload::Outbox;
use crate::client::backend::Keyspace;
use crate::{Farm, Remote};

/// The servers of one build. It serves a single [`Store`], since it remembers what that store has sent and fetched.
pub struct Servers {
    cache: Option<Arc<Remote>>,
    farm: Option<Arc<Farm>>,
    outbox: Outbox,
}

impl Servers {
    pub fn new(cache: Option<Arc<Remote>>, farm: Option<Arc<Farm>>) -> Self {
        Self { cache, farm, outbox: Outbox::default() }
    }

    /// The servers that may have a blob, in the order in which they are asked.
    fn blob_sources(&self) -> Vec<&Remote> {
        let mut sources = Vec::new();
        if let Some(farm) = &self.farm {
            sources.push(&farm.remote);
        }
        if let Some(cache) = &self.cache
            && !sources.iter().any(|farm| farm.options.address == cache.options.address)
        {
            sources.push(cache);
        }
        sources
    }
}

impl RemoteTier for Servers {
    fn has_entries(&self) -> bool {
        self.cache.is_some()
    }

    fn fetch_entry(&self, store: &Store, namespace: &Namespace, key: &Key) -> Result<Option<EntryId>> {
        let Some(remote) = &self.cache else { return Ok(None) };
        let id = Downloader { store, remote }.fetch_entry(namespace, key)?;
        if let Some(id) = id {
            self.outbox.note_download(id);
        }
        Ok(id)
    }

    fn fetch_list(&self, store: &Store, namespace: &Namespace, list: &Key) -> Result<Option<Vec<Vec<u8>>>> {
        let Some(remote) = &self.cache else { return Ok(None) };
        remote.list(Keyspace { function: store.function, namespace }, list)
    }

    fn fetch_blobs(&self, store: &Store, blobs: &[Digest]) -> Result<()> {
        for remote in self.blob_sources() {
            Downloader { store, remote }.fetch_blobs(blobs)?;
        }
        Ok(())
    }

    fn fetch_records(&self, store: &Store, records: &[Digest]) -> Result<()> {
        let Some(remote) = &self.cache else { return Ok(()) };
        Downloader { store, remote }.fetch_records(records)
    }

    fn has_blobs(&self, store: &Store, mut blobs: Vec<Digest>) -> Result<bool> {
        for remote in self.blob_sources() {
            blobs = Downloader { store, remote }.unavailable(blobs)?;
        }
        Ok(blobs.is_empty())
    }

    fn offer(&self, id: EntryId, is_new: bool) {
        if let Some(remote) = &self.cache {
            self.outbox.offer(remote, id, is_new);
        }
    }
}

/// The keyspaces that `store` reads, in order: that of its own namespace, and then the trusted one.
fn keyspaces(store: &Store) -> impl DoubleEndedIterator<Item = Keyspace<'_>> {
    store.namespaces.iter().map(|namespace| Keyspace { function: store.function, namespace })
}
