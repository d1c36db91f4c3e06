//! An entry as it travels, to a remote cache or in a bundle. Format 1 is a [`Parcel`] in postcard, sealed.

use serde::{Deserialize, Serialize};

use crate::digest::encode;
use crate::seal::{seal, unseal};
use crate::{EntryId, Key, Namespace, References, Result, Store, Table};

#[derive(Serialize, Deserialize)]
pub(crate) struct Parcel {
    pub key: Key,
    value: Vec<u8>,
    pub references: References,
    own_records: Vec<Vec<u8>>,
}

impl Parcel {
    /// `address` is where it is put. Found at any other, it does not open.
    pub fn seal(&self, address: &Key) -> Vec<u8> {
        seal(address, &encode(self))
    }

    pub fn open(address: &Key, sealed: &[u8]) -> Option<Self> {
        postcard::from_bytes(&unseal(address, sealed)?).ok()
    }
}

impl Store {
    /// `None` if the entry is gone, or is for this machine alone.
    pub(crate) fn pack(&self, id: EntryId) -> Result<Option<Parcel>> {
        let shared = self.references(id)?.filter(|(_, references)| !references.is_local);
        let (Some((key, references)), Some(value)) = (shared, self.index.bytes(Table::Values, &id.0)?) else {
            return Ok(None);
        };
        let own_records = references.own_records.iter().map(|digest| self.index.record(digest));
        Ok(Some(Parcel { key, value, own_records: own_records.collect::<Result<_>>()?, references }))
    }

    pub(crate) fn unpack(&self, namespace: &Namespace, parcel: &Parcel) -> Result<EntryId> {
        let mut batch = self.index.batch();
        parcel.own_records.iter().for_each(|record| _ = batch.add_record(record));
        self.write_entry(namespace, &parcel.key, &parcel.value, &parcel.references, batch)
    }
}
