//! Values that are slow to make and never change, such as a download or an unpacked archive.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Digest, Error, Key, Result, Root, RootId, Store, Table, Tree};

/// A value that refers to other things in the store.
pub trait Whole: Serialize + DeserializeOwned {
    /// Gives [`Error::Lost`] unless all of them are there.
    fn check(&self, store: &Store) -> Result<()>;
}

impl Whole for Digest {
    fn check(&self, store: &Store) -> Result<()> {
        store.check_blob(self)
    }
}

impl Whole for Tree {
    fn check(&self, store: &Store) -> Result<()> {
        self.blobs().try_for_each(|blob| store.check_blob(blob))
    }
}

impl Whole for RootId {
    fn check(&self, store: &Store) -> Result<()> {
        Root::load(store, *self)?.tree().check(store)
    }
}

impl<T: Whole> Whole for Vec<T> {
    fn check(&self, store: &Store) -> Result<()> {
        self.iter().try_for_each(|item| item.check(store))
    }
}

impl Store {
    /// What `make` gave when it was first called with this `recipe`, which must name all that it depends on.
    pub fn remember<T: Whole, E: From<Error>>(
        &self,
        recipe: &impl Serialize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let key = Key::of(recipe);
        let turn = self.turn(key);
        let _alone = turn.lock();
        if let Some(value) = self.index.get::<T>(Table::Remembered, &key)? {
            match if self.suspect { value.check(self) } else { Ok(()) } {
                Err(Error::Lost(_)) => {}
                checked => return Ok(checked.map(|()| value)?),
            }
        }
        let value = make()?;
        self.index.put(Table::Remembered, key, &value)?;
        Ok(value)
    }
}
