//! An entry as it travels, to a remote cache or in a bundle.
//!
//! Format 1 is a [`WireEntry`] in postcard, in the checksummed encoding of [`crate::checksummed`].

use serde::{Deserialize, Serialize};

use crate::checksummed::{decode_checksummed, encode_checksummed};
use crate::digest::encode;
use crate::{EntryId, Key, Namespace, References, Result, Store, Table};

/// An entry with the contents of its own records. Its blobs and common records travel apart from it.
#[derive(Serialize, Deserialize)]
pub struct WireEntry {
    pub key: Key,
    value: Vec<u8>,
    pub references: References,
    own_records: Vec<Vec<u8>>,
}

impl WireEntry {
    /// Encodes the entry for storing at `address`. The checksum covers the address, so it decodes at no other.
    pub fn encode_checksummed(&self, address: &Key) -> Vec<u8> {
        encode_checksummed(address, &encode(self))
    }

    /// Reverses [`Self::encode_checksummed`]. `None` if the bytes are damaged, or were made for another address.
    pub fn open(address: &Key, encoded: &[u8]) -> Option<Self> {
        postcard::from_bytes(&decode_checksummed(address, encoded)?).ok()
    }
}

impl Store {
    /// The entry in the form in which it travels. `None` if it is gone, or is for this machine alone.
    pub fn pack(&self, id: EntryId) -> Result<Option<WireEntry>> {
        let references = self.references(id)?;
        let value = self.index.bytes(Table::Values, &id.0)?;
        let Some((key, references)) = references else { return Ok(None) };
        let Some(value) = value else { return Ok(None) };
        if references.is_local {
            return Ok(None);
        }
        let own_records = references.own_records.iter().map(|digest| self.index.record(digest));
        Ok(Some(WireEntry { key, value, own_records: own_records.collect::<Result<_>>()?, references }))
    }

    /// Writes an entry from another machine into `namespace` of this store.
    pub fn unpack(&self, namespace: &Namespace, wire_entry: &WireEntry) -> Result<EntryId> {
        let mut batch = self.index.batch();
        for record in &wire_entry.own_records {
            batch.add_record(record);
        }
        self.write_entry(namespace, &wire_entry.key, &wire_entry.value, &wire_entry.references, batch)
    }
}
