//! Entries and all that they refer to, as one file for a CI artifact or a site with no network.
//!
//! Format 1 is a `tar.zst` with these members, in this order. So an entry is read after all that it needs, and a bundle
//! that was cut short is known by its missing end.
//!
//! | Member         | Holds                                           |
//! |----------------|-------------------------------------------------|
//! | `forge-bundle` | The version and the digest function: `1 blake3` |
//! | `blobs/HASH`   | A file's content                                |
//! | `records/HASH` | A record that entries have in common            |
//! | `entries/KEY`  | A [`Parcel`], sealed for that key               |
//! | `end`          | Nothing                                         |

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use crate::parcel::Parcel;
use crate::seal::LARGEST_VALUE;
use crate::{Digest, Error, Function, Key, Namespace, Store};

const HEADER: &str = "forge-bundle";
const VERSION: &str = "1";

#[derive(Debug, thiserror::Error)]
pub enum BundleError {
    /// The end of a sentence about the file.
    #[error("{0}")]
    Unusable(String),
    #[error(transparent)]
    Cache(#[from] Error),
}

#[derive(Default)]
pub struct Contents {
    pub entries: usize,
    pub blobs: usize,
}

impl Store {
    /// Writes the entries that this process has used.
    pub fn export(&self, out: impl Write) -> crate::Result<Contents> {
        let parcels = self.used().into_iter().filter_map(|id| self.pack(id).transpose());
        let parcels = parcels.map(|parcel| parcel.map(|it| (it.key, it))).collect::<Result<BTreeMap<_, _>, _>>()?;
        let blobs = BTreeSet::from_iter(parcels.values().flat_map(|parcel| parcel.references.blobs.iter().copied()));
        let mut records = BTreeSet::from_iter(parcels.values().flat_map(|parcel| &parcel.references.common_records));
        // Those that no lookup needs may never have been fetched, and an entry does without them.
        self.fetch_records(&Vec::from_iter(records.iter().copied().copied()))?;
        records.retain(|record| self.index.record(record).is_ok());
        self.fetch_blobs(&Vec::from_iter(blobs.iter().copied()))?;

        let mut archive = tar::Builder::new(zstd::Encoder::new(out, 3)?);
        let mut append = |name: &str, size: u64, content: &mut dyn Read| {
            let mut header = tar::Header::new_gnu();
            header.set_size(size);
            header.set_mode(0o644);
            archive.append_data(&mut header, name, content)
        };
        let header = format!("{VERSION} {}\n", self.function.name());
        append(HEADER, header.len() as u64, &mut header.as_bytes())?;
        for blob in &blobs {
            append(&format!("blobs/{}", blob.hash), blob.size, &mut self.open_blob(blob)?)?;
        }
        for record in records {
            append(&format!("records/{}", record.hash), record.size, &mut self.index.record(record)?.as_slice())?;
        }
        for (key, parcel) in &parcels {
            let sealed = parcel.seal(key);
            append(&format!("entries/{key}"), sealed.len() as u64, &mut sealed.as_slice())?;
        }
        append("end", 0, &mut io::empty())?;
        archive.into_inner()?.finish()?.flush()?;
        Ok(Contents { entries: parcels.len(), blobs: blobs.len() })
    }

    /// Adds a bundle's entries to the store for its digest function, which it gives. One that is not whole adds none.
    pub fn import(
        file: impl Read,
        cache_directory: &Path,
        namespace: &Namespace,
    ) -> Result<(Store, Contents), BundleError> {
        let mut archive = tar::Archive::new(zstd::Decoder::with_buffer(BufReader::new(file)).map_err(Error::from)?);
        let mut members = archive.entries().map_err(damaged)?;
        let header = members.next().and_then(Result::ok).filter(|first| *first.path_bytes() == *HEADER.as_bytes());
        let header = header.and_then(|header| io::read_to_string(header.take(100)).ok()).unwrap_or_default();
        let function = match header.trim().split_once(' ') {
            Some((VERSION, function)) => Function::named(function).ok_or_else(|| damaged("its header"))?,
            Some((version, _)) if version.parse::<u32>().is_ok() => {
                return Err(BundleError::Unusable(format!("has format {version}, which needs a later forge")));
            }
            _ => return Err(BundleError::Unusable("is no bundle of forge".into())),
        };
        let store = Store::open(cache_directory, function)?;
        let (mut parcels, mut blobs, mut records) = (Vec::new(), 0, store.index.batch());
        loop {
            let mut member = members.next().ok_or_else(|| damaged("it ends early"))?.map_err(damaged)?;
            let name = String::from_utf8_lossy(&member.path_bytes()).escape_debug().to_string();
            let (kind, hash) = name.split_once('/').map_or((&*name, None), |(kind, hash)| (kind, Key::from_hex(hash)));
            let is_right = match (kind, hash) {
                ("end", None) => break,
                ("blobs", Some(hash)) => {
                    blobs += 1;
                    add_blob(&store, &mut member)?.hash == hash
                }
                ("records", Some(hash)) => records.add_record(&read_value(member)?).hash == hash,
                ("entries", Some(key)) => Parcel::open(&key, &read_value(member)?).map(|it| parcels.push(it)).is_some(),
                _ => false,
            };
            if !is_right {
                return Err(damaged(format!("{name} is not what its name says")));
            }
        }
        store.index.write(records)?;
        for parcel in &parcels {
            store.note_use(store.unpack(namespace, parcel)?)?;
        }
        Ok((store, Contents { entries: parcels.len(), blobs }))
    }
}

/// Whether a file starts as a bundle does. The first thing in a tar is the name of its first member.
pub fn is_a_bundle(file: impl Read) -> bool {
    let mut name = [0; HEADER.len()];
    zstd::Decoder::new(file).and_then(|mut tar| tar.read_exact(&mut name)).is_ok() && name == *HEADER.as_bytes()
}

fn damaged(why: impl std::fmt::Display) -> BundleError {
    BundleError::Unusable(format!("is damaged: {why}"))
}

fn read_value(member: impl Read) -> Result<Vec<u8>, BundleError> {
    let mut bytes = Vec::new();
    member.take(LARGEST_VALUE).read_to_end(&mut bytes).map_err(damaged)?;
    Ok(bytes)
}

fn add_blob(store: &Store, member: impl Read) -> Result<Digest, BundleError> {
    store.add_reader(member).map_err(|error| match error {
        // What the decoder says has no number of the system's.
        Error::Io(error) if error.raw_os_error().is_none() && error.kind() != io::ErrorKind::StorageFull => {
            damaged(error)
        }
        other => other.into(),
    })
}

/// For `scripts/fuzz`. The bytes are a bundle before its compression, and, since little gets past a bundle's hashes,
/// also an entry and a tree.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8], store: &Store) -> crate::Result<()> {
    Store::import(zstd::encode_all(bytes, 1)?.as_slice(), store.directory(), &Namespace::default()).ok();
    let key = Key::of(&"fuzz");
    if let Some(parcel) = Parcel::open(&key, &crate::seal::seal(&key, bytes)) {
        store.pack(store.unpack(&Namespace::default(), &parcel)?).ok();
    }
    postcard::from_bytes::<crate::Tree>(bytes).ok();
    Ok(())
}
