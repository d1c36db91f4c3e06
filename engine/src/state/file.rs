//! A file that one build leaves for the next: the line `forge snapshot 2`, a BLAKE3 hash, and a value in postcard.
//!
//! Such a file is never needed. One that is damaged, or of another version, reads as missing.

use std::path::Path;

use forge_cache::{DigestFunction, Store};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::model::Problem;

const MAGIC: &[u8; 17] = b"forge snapshot 2\n";
pub(super) const HEADER_LENGTH: usize = MAGIC.len() + 32;

pub fn write_state(store: &Store, path: &Path, value: &impl Serialize) -> Result<(), Problem> {
    let mut bytes = postcard::to_extend(value, vec![0; HEADER_LENGTH]).map_err(std::io::Error::other)?;
    let (header, body) = bytes.split_at_mut(HEADER_LENGTH);
    header.copy_from_slice(&[MAGIC.as_slice(), &DigestFunction::Blake3.digest(body).hash.0].concat());
    Ok(store.write_atomically(path, &bytes)?)
}

pub fn read_state<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let bytes = std::fs::read(path).ok()?;
    let (hash, body) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    if DigestFunction::Blake3.digest(body).hash.0 != *hash {
        return None;
    }
    postcard::from_bytes(body).ok()
}
