//! Lazy blobs: files that are known by another tool's hash, and are fetched only when something opens them.
//!
//! A lazy blob has a placeholder digest that is made from that hash. Keys hold the placeholder, so a cache hit needs no
//! download.

use std::sync::Arc;

use serde::Serialize;

use crate::{Digest, Entry, Key, Result, Store, Tree};

/// Adds the content of a lazy blob to the store, and returns its real digest.
type Fetcher = Arc<dyn Fn(&Store) -> Result<Digest> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct LazyBlob {
    fetch: Fetcher,
    /// `None` until the blob has been fetched.
    real_digest: Option<Digest>,
}

impl Store {
    /// Registers a lazy blob, and returns its placeholder digest. `fetch` adds the file that `name` stands for to the
    /// store, and returns its real digest.
    pub fn add_lazy_blob(
        &self,
        name: &impl Serialize,
        size: u64,
        fetch: impl Fn(&Store) -> Result<Digest> + Send + Sync + 'static,
    ) -> Digest {
        // The string "promise" goes into stored keys, so it must not change.
        let lazy = Digest { hash: Key::of(&("promise", name)), size };
        self.lazy_blobs.lock().insert(lazy, LazyBlob { fetch: Arc::new(fetch), real_digest: None });
        lazy
    }

    /// Whether `digest` is that of a lazy blob whose opening may wait for a download.
    pub fn is_unfetched_lazy_blob(&self, digest: &Digest) -> bool {
        self.lazy_blobs.lock().get(digest).is_some_and(|blob| blob.real_digest.is_none())
    }

    pub fn is_lazy_blob(&self, digest: &Digest) -> bool {
        self.lazy_blobs.lock().contains_key(digest)
    }

    /// The digest of a lazy blob's content, which this fetches if need be. Any other digest is returned as it is.
    pub fn real_digest(&self, digest: &Digest) -> Result<Digest> {
        let Some(LazyBlob { fetch, real_digest }) = self.lazy_blobs.lock().get(digest).cloned() else {
            return Ok(*digest);
        };
        let real = match real_digest {
            Some(real) => real,
            None => fetch(self)?,
        };
        self.lazy_blobs.lock().insert(*digest, LazyBlob { fetch, real_digest: Some(real) });
        Ok(real)
    }

    /// Fetches the lazy blobs in `tree`, and puts their real digests in it. A tree needs this if it outlives the
    /// process, or is compared with files.
    pub fn fetch_lazy_blobs(&self, tree: &mut Tree) -> Result<()> {
        let lazy = tree.iter().filter(|(_, entry)| entry.blob().is_some_and(|it| self.is_lazy_blob(it)));
        for (path, entry) in Vec::from_iter(lazy.map(|(path, entry)| (path.clone(), entry.clone()))) {
            if let Entry::File { digest, mode } = entry {
                tree.insert(&path, Entry::File { digest: self.real_digest(&digest)?, mode });
            }
        }
        Ok(())
    }
}
