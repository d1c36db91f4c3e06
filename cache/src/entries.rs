//! Entries: values by key, each with a list of all that it refers to.
//!
//! That list is what lets an entry be uploaded, bundled and collected as a whole, whatever its value means. An entry
//! is written last, so whoever finds it finds its records, and its blobs here or in the remote cache.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::digest::encode;
use crate::uses::now;
use crate::{Batch, Digest, Error, Key, Namespace, Result, Store, Table, Verification};

/// How many items a list keeps.
const LONGEST_LIST: usize = 32;

/// An entry's name in this store: its key, combined with its namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EntryId(pub(crate) Key);

impl EntryId {
    pub(crate) fn new(namespace: &Namespace, key: &Key) -> Self {
        Self(if namespace.is_trusted() { *key } else { Key::of(&(namespace, key)) })
    }
}

/// All that an entry refers to.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct References {
    pub blobs: Vec<Digest>,
    /// Records that belong to this entry, and travel inside it.
    pub own_records: Vec<Digest>,
    /// Records that many entries share, and that therefore travel apart from it, like blobs.
    pub common_records: Vec<Digest>,
    /// The lists that lead to this entry: the key of each, and the encoded item to put in it.
    pub listings: Vec<(Key, Vec<u8>)>,
    /// Whether the entry is of no use to another machine, and so is never uploaded or bundled.
    pub is_local: bool,
}

impl References {
    /// No references, for an entry that stays on this machine.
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

/// A cache tier: how far a lookup goes.
#[derive(Clone, Copy)]
pub enum Tier<'a> {
    /// This store alone.
    Local,
    /// This store, and then one namespace of the remote cache.
    Remote(&'a Namespace),
}

/// Moves or adds `item` to the front of `list`, and returns whether that changed the list.
pub fn put_first(list: &mut Vec<Vec<u8>>, item: &[u8]) -> bool {
    if list.first().is_some_and(|first| first == item) {
        return false;
    }
    list.retain(|other| other != item);
    list.insert(0, item.to_vec());
    list.truncate(LONGEST_LIST);
    true
}

impl Store {
    /// Every cache tier, nearest first.
    pub fn tiers(&self) -> impl Iterator<Item = Tier<'_>> {
        let remote_namespaces = if self.has_remote_cache() { self.namespaces.as_slice() } else { &[] };
        std::iter::once(Tier::Local).chain(remote_namespaces.iter().map(Tier::Remote))
    }

    /// Looks up the entry under `key`. Finding an entry does not mark it as used: see [`Self::note_use`].
    pub fn find<T: DeserializeOwned>(&self, tier: Tier<'_>, key: &Key) -> Result<Option<(EntryId, T)>> {
        for namespace in &self.namespaces {
            if let Some(found) = self.load(EntryId::new(namespace, key))? {
                return Ok(Some(found));
            }
        }
        let Tier::Remote(namespace) = tier else { return Ok(None) };
        let Some(id) = self.fetch_entry(namespace, key)? else { return Ok(None) };
        self.load(id)
    }

    fn load<T: DeserializeOwned>(&self, id: EntryId) -> Result<Option<(EntryId, T)>> {
        let Some(value) = self.index.get(Table::Values, &id.0)? else { return Ok(None) };
        if self.verification == Verification::None {
            return Ok(Some((id, value)));
        }
        match self.is_whole(id) {
            Ok(true) => Ok(Some((id, value))),
            Ok(false) | Err(Error::Lost(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether the entry's own records and blobs can be had, as far as the verification level checks.
    fn is_whole(&self, id: EntryId) -> Result<bool> {
        let Some((_, references)) = self.references(id)? else { return Ok(false) };
        for record in &references.own_records {
            self.index.record(record)?;
        }
        if self.verification == Verification::Contents {
            self.fetch_blobs(&references.blobs)?;
        }
        let absent = Vec::from_iter(references.blobs.into_iter().filter(|blob| self.check_blob(blob).is_err()));
        Ok(absent.is_empty() || (self.verification == Verification::Presence && self.remote_has_blobs(absent)?))
    }

    /// The key that an entry has on every machine, and its references.
    pub(crate) fn references(&self, id: EntryId) -> Result<Option<(Key, References)>> {
        self.index.get(Table::References, &id.0)
    }

    /// Writes an entry in the namespace of this build, in one transaction with `batch`. The entry is marked as used,
    /// and offered for upload.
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
        self.note_new(id)?;
        Ok(id)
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
        self.index.write(batch)?;
        Ok(id)
    }

    /// The items of a list, latest first. A remote tier gives the list of its namespace alone, without the local items.
    pub fn list<T: DeserializeOwned>(&self, tier: Tier<'_>, list: &Key) -> Result<Vec<T>> {
        let items = match tier {
            Tier::Local => self.index.get(Table::Lists, list)?,
            Tier::Remote(namespace) => self.fetch_list(namespace, list)?,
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
