//! Files that are known by another tool's hash, and are fetched only when something opens them.
//!
//! Until then each has a digest that is made from that hash. It is what keys hold, so a hit needs no download.

use std::sync::Arc;

use serde::Serialize;

use crate::{Digest, Entry, Key, Result, Store, Tree};

pub(crate) type Keeper = Arc<dyn Fn(&Store) -> Result<Digest> + Send + Sync>;

impl Store {
    /// `keep` adds the file that `name` stands for, and gives its real digest.
    pub fn promise(
        &self,
        name: &impl Serialize,
        size: u64,
        keep: impl Fn(&Store) -> Result<Digest> + Send + Sync + 'static,
    ) -> Digest {
        let promised = Digest { hash: Key::of(&("promise", name)), size };
        self.promises.lock().insert(promised, (Arc::new(keep), None));
        promised
    }

    /// Whether opening it may wait for a download.
    pub fn is_only_promised(&self, digest: &Digest) -> bool {
        self.promises.lock().get(digest).is_some_and(|(_, real)| real.is_none())
    }

    pub fn is_promise(&self, digest: &Digest) -> bool {
        self.promises.lock().contains_key(digest)
    }

    pub fn real_digest(&self, digest: &Digest) -> Result<Digest> {
        let Some((keep, real)) = self.promises.lock().get(digest).cloned() else { return Ok(*digest) };
        let real = real.map_or_else(|| keep(self), Ok)?;
        self.promises.lock().insert(*digest, (keep, Some(real)));
        Ok(real)
    }

    /// For a tree that outlives this process, or is compared with files.
    pub fn keep_promises(&self, tree: &mut Tree) -> Result<()> {
        let promised = tree.iter().filter(|(_, entry)| entry.blob().is_some_and(|it| self.is_promise(it)));
        for (path, entry) in Vec::from_iter(promised.map(|(path, entry)| (path.clone(), entry.clone()))) {
            if let Entry::File { digest, executable } = entry {
                tree.insert(&path, Entry::File { digest: self.real_digest(&digest)?, executable });
            }
        }
        Ok(())
    }
}
