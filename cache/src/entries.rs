//! Entries: values by key, each with a list of all that it refers to.
//!
//! That list is what lets an entry be uploaded, bundled and collected as a whole, whatever its value means. An entry
//! is written last, so whoever finds it finds its records, and its blobs here or in the remote cache.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::digest::encode;
use crate::uses::now;
use crate::{Batch, Digest, Doubt, Error, Key, Namespace, Result, Store, Table};

const LONGEST_LIST: usize = 32;

/// An entry's key in this store, which holds its namespace too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EntryId(pub(crate) Key);

impl EntryId {
    pub(crate) fn new(namespace: &Namespace, key: &Key) -> Self {
        Self(if namespace.is_trusted() { *key } else { Key::of(&(namespace, key)) })
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct References {
    pub blobs: Vec<Digest>,
    /// These travel inside the entry.
    pub own_records: Vec<Digest>,
    /// These travel like blobs, since many entries have them.
    pub common_records: Vec<Digest>,
    pub(crate) listings: Vec<(Key, Vec<u8>)>,
    /// Whether it is of no use to another machine.
    pub is_local: bool,
}

impl References {
    pub fn local() -> Self {
        Self { is_local: true, ..Self::default() }
    }

    /// Puts `item` first in a list, wherever the entry goes. A list only says which keys are worth trying.
    pub fn list(&mut self, list: Key, item: &impl Serialize) {
        self.listings.push((list, encode(item)));
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &Digest> {
        self.own_records.iter().chain(&self.common_records)
    }
}

/// How far a lookup goes.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    Local,
    /// This store, and then one namespace of the remote cache.
    Remote(&'a Namespace),
}

/// Says whether the list has changed.
pub(crate) fn put_first(list: &mut Vec<Vec<u8>>, item: &[u8]) -> bool {
    if list.first().is_some_and(|first| first == item) {
        return false;
    }
    list.retain(|other| other != item);
    list.insert(0, item.to_vec());
    list.truncate(LONGEST_LIST);
    true
}

impl Store {
    /// Every reach, nearest first.
    pub fn reaches(&self) -> impl Iterator<Item = Reach<'_>> {
        let remote = self.namespaces.iter().filter(|_| self.remote.is_some());
        std::iter::once(Reach::Local).chain(remote.map(Reach::Remote))
    }

    /// Finding an entry is not using it: see [`Self::note_use`].
    pub fn find<T: DeserializeOwned>(&self, reach: Reach<'_>, key: &Key) -> Result<Option<(EntryId, T)>> {
        for namespace in &self.namespaces {
            if let Some(found) = self.load(EntryId::new(namespace, key))? {
                return Ok(Some(found));
            }
        }
        let Reach::Remote(namespace) = reach else { return Ok(None) };
        Ok(self.fetch_entry(namespace, key)?.map(|id| self.load(id)).transpose()?.flatten())
    }

    fn load<T: DeserializeOwned>(&self, id: EntryId) -> Result<Option<(EntryId, T)>> {
        let Some(value) = self.index.get(Table::Values, &id.0)? else { return Ok(None) };
        match if self.doubt == Doubt::None { Ok(true) } else { self.is_whole(id) } {
            Err(Error::Lost(_)) => Ok(None),
            is_whole => Ok(is_whole?.then_some((id, value))),
        }
    }

    fn is_whole(&self, id: EntryId) -> Result<bool> {
        let Some((_, references)) = self.references(id)? else { return Ok(false) };
        references.own_records.iter().try_for_each(|record| self.index.record(record).map(drop))?;
        if self.doubt == Doubt::Total {
            self.fetch_blobs(&references.blobs)?;
        }
        let absent = Vec::from_iter(references.blobs.into_iter().filter(|blob| self.check_blob(blob).is_err()));
        Ok(absent.is_empty() || (self.doubt == Doubt::Some && self.are_promised(absent)?))
    }

    /// With the key that the entry has on every machine.
    pub(crate) fn references(&self, id: EntryId) -> Result<Option<(Key, References)>> {
        self.index.get(Table::References, &id.0)
    }

    /// Writes an entry with `batch`, in the namespace of this build, and uses it.
    pub fn put(&self, key: &Key, value: &impl Serialize, references: References, batch: Batch) -> Result<EntryId> {
        self.put_in(&self.namespaces[0], key, value, references, batch)
    }

    pub(crate) fn put_in(
        &self,
        namespace: &Namespace,
        key: &Key,
        value: &impl Serialize,
        mut references: References,
        batch: Batch,
    ) -> Result<EntryId> {
        for digests in [&mut references.blobs, &mut references.own_records] {
            digests.sort_unstable();
            digests.dedup();
        }
        let id = self.write_entry(namespace, key, &encode(value), &references, batch)?;
        self.note_new(id).map(|()| id)
    }

    pub(crate) fn write_entry(
        &self,
        namespace: &Namespace,
        key: &Key,
        value: &[u8],
        references: &References,
        mut batch: Batch,
    ) -> Result<EntryId> {
        let id = EntryId::new(namespace, key);
        for (list, item) in &references.listings {
            self.add_to_list(list, item, &mut batch)?;
        }
        batch.put(Table::References, id.0, &(key, references));
        batch.put_bytes(Table::Values, id.0, value);
        batch.uses.push((id.0, now()));
        self.index.write(batch).map(|()| id)
    }

    /// Latest first. A remote reach gives that namespace's list alone.
    pub fn list<T: DeserializeOwned>(&self, reach: Reach<'_>, list: &Key) -> Result<Vec<T>> {
        let items = match reach {
            Reach::Local => self.index.get(Table::Lists, list)?,
            Reach::Remote(namespace) => self.fetch_list(namespace, list)?,
        };
        Ok(items.iter().flatten().filter_map(|item: &Vec<u8>| postcard::from_bytes(item).ok()).collect())
    }

    /// Makes `item` the first of this store's list.
    pub fn promote(&self, list: &Key, item: &impl Serialize) -> Result<()> {
        let mut batch = self.index.batch();
        self.add_to_list(list, &encode(item), &mut batch)?;
        self.index.write(batch)
    }

    fn add_to_list(&self, list: &Key, item: &[u8], batch: &mut Batch) -> Result<()> {
        let mut items = self.index.get(Table::Lists, list)?.unwrap_or_default();
        if put_first(&mut items, item) {
            batch.put(Table::Lists, *list, &items);
        }
        Ok(())
    }
}
