//! Memoises values that are slow to make and never change, such as a download or an unpacked archive.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Digest, Error, Key, Namespace, References, Result, Root, RootId, Store, Tier, Tree};

/// A value that [`Store::remember`] can keep. It lists the blobs and records that it needs, so that they are uploaded
/// and collected with it.
pub trait Whole: Serialize + DeserializeOwned {
    /// Adds every blob and record that the value refers to.
    fn refer(&self, store: &Store, references: &mut References) -> Result<()>;
}

impl Whole for Digest {
    fn refer(&self, _: &Store, references: &mut References) -> Result<()> {
        references.blobs.push(*self);
        Ok(())
    }
}

impl Whole for Tree {
    fn refer(&self, _: &Store, references: &mut References) -> Result<()> {
        references.blobs.extend(self.blobs());
        Ok(())
    }
}

impl Whole for RootId {
    fn refer(&self, store: &Store, references: &mut References) -> Result<()> {
        references.own_records.push(self.0);
        Root::load(store, *self)?.tree().refer(store, references)
    }
}

impl<T: Whole> Whole for Vec<T> {
    fn refer(&self, store: &Store, references: &mut References) -> Result<()> {
        for item in self {
            item.refer(store, references)?;
        }
        Ok(())
    }
}

impl Store {
    /// What `make` gave when it was first called with this `recipe`, which must name all that it depends on.
    ///
    /// No action helps to make the value, so even a pull request's build puts it in this machine's trusted namespace.
    pub fn remember<T: Whole, E: From<Error>>(
        &self,
        recipe: &impl Serialize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.find_or_make(&Key::of(recipe), true, &Namespace::default(), make)
    }

    /// As [`Self::remember`], but shared with other machines through the remote cache. It is for the values that a
    /// build uses, and not for the intermediate steps that lead to them.
    pub fn remember_everywhere<T: Whole, E: From<Error>>(
        &self,
        recipe: &impl Serialize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.find_or_make(&Key::of(recipe), false, &Namespace::default(), make)
    }

    /// As [`Self::remember_everywhere`], for a value that a program of the checkout's has helped to make. Like the result
    /// of an action, it stays in this build's namespace.
    pub fn remember_in_own_namespace<T: Whole, E: From<Error>>(
        &self,
        recipe: &impl Serialize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.find_or_make(&Key::of(recipe), false, &self.namespaces[0], make)
    }

    fn find_or_make<T: Whole, E: From<Error>>(
        &self,
        key: &Key,
        is_local: bool,
        namespace: &Namespace,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let work_lock = self.work_lock(*key);
        let _guard = work_lock.lock();
        let tiers = if is_local { vec![Tier::Local] } else { self.tiers().collect() };
        for tier in tiers {
            if let Some((id, value)) = self.find(tier, key)? {
                self.note_use(id)?;
                return Ok(value);
            }
        }
        let value = make()?;
        let mut references = References { is_local, ..References::default() };
        value.refer(self, &mut references)?;
        self.put_in(namespace, key, &value, references, self.index.batch())?;
        Ok(value)
    }
}
