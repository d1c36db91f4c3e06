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
//! | `entries/KEY`  | A [`WireEntry`], checksummed with that key      |
//! | `end`          | Nothing                                         |

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use forge_cache::checksummed::LARGEST_VALUE;
use forge_cache::{Digest, DigestFunction, Error, Key, Namespace, Store, WireEntry};

const HEADER: &str = "forge-bundle";
const VERSION: &str = "1";

#[derive(Debug, thiserror::Error)]
pub enum BundleError {
    /// What is wrong with the file, as the end of a sentence that starts with its name.
    #[error("{0}")]
    Unusable(String),
    #[error(transparent)]
    Cache(#[from] Error),
}

/// How much a bundle holds.
#[derive(Default)]
pub struct Contents {
    pub entries: usize,
    pub blobs: usize,
}

/// Writes a bundle of the entries that this process has used.
pub fn export(store: &Store, out: impl Write) -> forge_cache::Result<Contents> {
    let mut wire_entries = BTreeMap::new();
    for id in store.used() {
        if let Some(wire_entry) = store.pack(id)? {
            wire_entries.insert(wire_entry.key, wire_entry);
        }
    }
    let mut blobs: BTreeSet<Digest> = BTreeSet::new();
    let mut records: BTreeSet<Digest> = BTreeSet::new();
    for wire_entry in wire_entries.values() {
        blobs.extend(&wire_entry.references.blobs);
        records.extend(&wire_entry.references.common_records);
    }
    // Records that no lookup needs may never have been fetched, and an entry works without them.
    store.fetch_records(&Vec::from_iter(records.iter().copied()))?;
    records.retain(|record| store.index.record(record).is_ok());
    store.fetch_blobs(&Vec::from_iter(blobs.iter().copied()))?;

    let mut archive = tar::Builder::new(zstd::Encoder::new(out, 3)?);
    let mut append = |name: &str, size: u64, content: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, content)
    };
    let header = format!("{VERSION} {}\n", store.function.name());
    append(HEADER, header.len() as u64, &mut header.as_bytes())?;
    for blob in &blobs {
        append(&format!("blobs/{}", blob.hash), blob.size, &mut store.open_blob(blob)?)?;
    }
    for record in &records {
        append(&format!("records/{}", record.hash), record.size, &mut store.index.record(record)?.as_slice())?;
    }
    for (key, wire_entry) in &wire_entries {
        let encoded = wire_entry.encode_checksummed(key);
        append(&format!("entries/{key}"), encoded.len() as u64, &mut encoded.as_slice())?;
    }
    append("end", 0, &mut io::empty())?;
    archive.into_inner()?.finish()?.flush()?;
    Ok(Contents { entries: wire_entries.len(), blobs: blobs.len() })
}

/// Adds a bundle's entries to the store for the bundle's digest function, and returns that store. A damaged or
/// truncated bundle adds no entry.
pub fn import(
    file: impl Read,
    cache_directory: &Path,
    namespace: &Namespace,
) -> Result<(Store, Contents), BundleError> {
    let mut archive = tar::Archive::new(zstd::Decoder::with_buffer(BufReader::new(file)).map_err(Error::from)?);
    let mut members = archive.entries().map_err(damaged)?;
    let function = read_header(members.next().and_then(Result::ok))?;
    let store = Store::open(cache_directory, function)?;
    let mut wire_entries = Vec::new();
    let mut blobs = 0;
    let mut records = store.index.batch();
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
            ("entries", Some(key)) => match WireEntry::open(&key, &read_value(member)?) {
                Some(wire_entry) => {
                    wire_entries.push(wire_entry);
                    true
                }
                None => false,
            },
            _ => false,
        };
        if !is_right {
            return Err(damaged(format!("{name} is not what its name says")));
        }
    }
    store.index.write(records)?;
    for wire_entry in &wire_entries {
        store.note_use(store.unpack(namespace, wire_entry)?)?;
    }
    Ok((store, Contents { entries: wire_entries.len(), blobs }))
}

/// Checks the version in a bundle's first member, and returns the digest function that it names.
fn read_header(first: Option<tar::Entry<'_, impl Read>>) -> Result<DigestFunction, BundleError> {
    let header = match first {
        Some(member) if *member.path_bytes() == *HEADER.as_bytes() => {
            io::read_to_string(member.take(100)).unwrap_or_default()
        }
        _ => String::new(),
    };
    match header.trim().split_once(' ') {
        Some((VERSION, function)) => DigestFunction::named(function).ok_or_else(|| damaged("its header")),
        Some((version, _)) if version.parse::<u32>().is_ok() => {
            Err(BundleError::Unusable(format!("has format {version}, which needs a later forge")))
        }
        _ => Err(BundleError::Unusable("is no bundle of forge".into())),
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
        // An error with no OS error code comes from the decoder, so the bundle is at fault and not the disk.
        Error::Io(error) if error.raw_os_error().is_none() && error.kind() != io::ErrorKind::StorageFull => {
            damaged(error)
        }
        other => other.into(),
    })
}

/// The entry point for `scripts/fuzz`. It reads `bytes` as an uncompressed bundle, and, since few random inputs get
/// past a bundle's hashes, also as an entry and as a tree.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8], store: &Store) -> forge_cache::Result<()> {
    import(zstd::encode_all(bytes, 1)?.as_slice(), store.directory(), &Namespace::default()).ok();
    let key = Key::of(&"fuzz");
    if let Some(wire_entry) = WireEntry::open(&key, &forge_cache::checksummed::encode_checksummed(&key, bytes)) {
        store.pack(store.unpack(&Namespace::default(), &wire_entry)?).ok();
    }
    postcard::from_bytes::<forge_cache::Tree>(bytes).ok();
    Ok(())
}
