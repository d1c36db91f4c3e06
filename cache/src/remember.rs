//! Values that are slow to make and never change, such as a download or an unpacked archive.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Digest, Error, Key, Namespace, Reach, References, Result, Root, RootId, Store, Tree};

/// A value that refers to other things in the store.
pub trait Whole: Serialize + DeserializeOwned {
    /// Adds all of them to `references`.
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
        self.iter().try_for_each(|item| item.refer(store, references))
    }
}

impl Store {
    /// What `make` gave when it was first called with this `recipe`, which must name all that it depends on.
    pub fn remember<T: Whole, E: From<Error>>(
        &self,
        recipe: &impl Serialize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.find_or_make(&Key::of(recipe), true, make)
    }

    /// As [`Self::remember`], on any machine. It is for what a build uses, and not for the steps that lead there.
    pub fn remember_everywhere<T: Whole, E: From<Error>>(
        &self,
        recipe: &impl Serialize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.find_or_make(&Key::of(recipe), false, make)
    }

    fn find_or_make<T: Whole, E: From<Error>>(
        &self,
        key: &Key,
        is_local: bool,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let turn = self.turn(*key);
        let _alone = turn.lock();
        for reach in self.reaches().filter(|reach| !is_local || matches!(reach, Reach::Local)) {
            if let Some((id, value)) = self.find(reach, key)? {
                return Ok(self.note_use(id).map(|()| value)?);
            }
        }
        let (value, mut references) = (make()?, References { is_local, ..References::default() });
        value.refer(self, &mut references)?;
        // No action had a hand in it, so a pull request's build may make it for all builds on this machine.
        self.put_in(&Namespace::default(), key, &value, references, self.index.batch())?;
        Ok(value)
    }
}
