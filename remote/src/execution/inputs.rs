//! A command's files as the `Directory` messages of the Remote Execution API, and how they reach the farm.
//!
//! Those messages hold names as UTF-8, and Linux allows any bytes. A byte that is not UTF-8 travels as the
//! private-use character U+10FF00 plus its value; such a character in a real name travels as its four bytes.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::sync::Arc;

use bstr::{BString, ByteSlice, ByteVec};
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Farm, FarmError};
use crate::client::backend::{BATCH_BYTES, RequestError, batches};
use crate::client::in_parallel;
use crate::wire::{reapi, to_message};
use forge_cache::{Digest, DigestFunction, Error, Key, Signature, Store, open_unchanged};

const FIRST_ESCAPE: u32 = 0x10_FF00;
/// With more folders than this, it is worth a round trip to ask first whether the farm has the top one.
const MOST_FOLDERS_TO_ASK_FOR: usize = 64;
/// About how many bytes a blob's digest and framing add to a batch.
const BATCH_OVERHEAD: u64 = 100;

/// Where a file's bytes are, should the farm lack them.
#[derive(Clone)]
pub enum Source {
    /// A blob of the store.
    Stored,
    Bytes(Arc<[u8]>),
    /// A file outside the store, which must still have this signature when it is read.
    Disk(PathBuf, Signature),
}

impl Source {
    fn open(&self, store: &Store, digest: &Digest) -> Result<File, Error> {
        match self {
            Self::Stored => store.open_blob(digest),
            Self::Bytes(bytes) => store.open_blob(&store.add_bytes(bytes)?),
            Self::Disk(path, signature) => open_unchanged(path, signature),
        }
    }

    fn read(&self, store: &Store, digest: &Digest) -> Result<Vec<u8>, Error> {
        if let Self::Bytes(bytes) = self {
            return Ok(bytes.to_vec());
        }
        let mut bytes = Vec::new();
        self.open(store, digest)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

/// A folder of a command's inputs, with all that is in it. It holds no symbolic link, since many servers refuse those
/// that lead out of their tree.
pub struct Folder {
    pub(super) digest: Digest,
    /// The encoded `Directory` message.
    message: Arc<[u8]>,
    files: Vec<(Digest, Source)>,
    folders: Vec<Arc<Self>>,
}

/// A builder for a [`Folder`].
#[derive(Default)]
pub struct NewFolder {
    message: reapi::Directory,
    files: Vec<(Digest, Source)>,
    folders: Vec<Arc<Folder>>,
}

impl NewFolder {
    pub fn add_file(&mut self, name: &[u8], digest: Digest, is_executable: bool, source: Source) {
        self.message.files.push(reapi::FileNode {
            name: escape_name(name),
            digest: Some(to_message(&digest)),
            is_executable,
            node_properties: None,
        });
        self.files.push((digest, source));
    }

    pub fn add_bytes(&mut self, name: &str, bytes: Vec<u8>, function: DigestFunction) {
        self.add_file(name.as_bytes(), function.digest(&bytes), false, Source::Bytes(bytes.into()));
    }

    pub fn add_folder(&mut self, name: &[u8], folder: Arc<Folder>) {
        let digest = Some(to_message(&folder.digest));
        self.message.directories.push(reapi::DirectoryNode { name: escape_name(name), digest });
        self.folders.push(folder);
    }

    pub fn finish(mut self, function: DigestFunction) -> Arc<Folder> {
        self.message.files.sort_by(|a, b| a.name.cmp(&b.name));
        self.message.directories.sort_by(|a, b| a.name.cmp(&b.name));
        let message = self.message.encode_to_vec();
        Arc::new(Folder {
            digest: function.digest(&message),
            message: message.into(),
            files: self.files,
            folders: self.folders,
        })
    }
}

impl Folder {
    /// Adds this folder and those in it to `found`, except the `known` ones. Each comes after all that are in it.
    fn collect_unknown<'a>(
        &'a self,
        known: &FxHashSet<Digest>,
        seen: &mut FxHashSet<Digest>,
        found: &mut Vec<&'a Self>,
    ) {
        if !known.contains(&self.digest) && seen.insert(self.digest) {
            for inner in &self.folders {
                inner.collect_unknown(known, seen, found);
            }
            found.push(self);
        }
    }
}

/// The files and folders that the farm is believed to have.
#[derive(Default)]
pub(super) struct KnownInputs {
    present: FxHashSet<Digest>,
    /// How often that belief has been dropped, because the farm may have lost a blob. While this is 0, a folder that
    /// the farm has is taken to prove that it has all that is in the folder.
    pub generation: usize,
}

impl KnownInputs {
    /// Forgets what the farm has, unless that has been done since `generation_when_sent`. Many commands fail for one
    /// lost blob, and checking everything once is enough.
    pub fn invalidate(&mut self, generation_when_sent: usize) {
        if self.generation == generation_when_sent {
            *self = Self { present: FxHashSet::default(), generation: self.generation + 1 };
        }
    }
}

impl Farm {
    /// Uploads all that the farm lacks of `top`. Folders go after files, inner ones first, so that no client finds a
    /// folder without its contents.
    pub(super) fn upload_folder(&self, store: &Store, top: &Folder) -> Result<(), FarmError> {
        let folder_lock = store.work_lock(Key::of(&("farm", top.digest)));
        let _guard = folder_lock.lock();
        let mut folders = Vec::new();
        let known = self.known_inputs.lock();
        top.collect_unknown(&known.present, &mut FxHashSet::default(), &mut folders);
        let generation = known.generation;
        drop(known);

        let may_have_lost_files = generation > 0;
        let mut checked = Vec::from_iter(folders.iter().map(|folder| folder.digest));
        let has_whole_tree = !may_have_lost_files
            && folders.len() > MOST_FOLDERS_TO_ASK_FOR
            && self.missing(store, &[top.digest])?.is_empty();
        if !has_whole_tree {
            let missing = self.missing(store, &checked)?;
            folders.retain(|folder| may_have_lost_files || missing.contains(&folder.digest));
            checked.extend(self.upload_files(store, &folders)?);
            folders.retain(|folder| missing.contains(&folder.digest));
            self.upload_directory_messages(store, &folders)?;
        }
        let mut known = self.known_inputs.lock();
        if known.generation == generation {
            known.present.extend(checked);
        }
        Ok(())
    }

    /// Uploads the files directly in `folders` that the farm lacks. Returns every digest that it asked the farm about.
    fn upload_files(&self, store: &Store, folders: &[&Folder]) -> Result<Vec<Digest>, FarmError> {
        let mut sources = FxHashMap::default();
        let known = self.known_inputs.lock();
        for (digest, source) in folders.iter().flat_map(|folder| &folder.files) {
            if !known.present.contains(digest) {
                sources.insert(*digest, source);
            }
        }
        drop(known);
        let unknown = Vec::from_iter(sources.keys().copied());
        in_parallel(&batches(self.missing(store, &unknown)?), |batch| {
            let blobs = Vec::from_iter(batch.iter().map(|digest| (*digest, sources[digest])));
            self.upload_batch(store, &blobs).map(|()| true)
        })?;
        Ok(unknown)
    }

    /// Uploads the messages of `folders` one batch after another, which keeps inner folders ahead of outer ones.
    fn upload_directory_messages(&self, store: &Store, folders: &[&Folder]) -> Result<(), FarmError> {
        let sources = Vec::from_iter(folders.iter().map(|folder| Source::Bytes(folder.message.clone())));
        let mut batch = Vec::new();
        let mut bytes = 0;
        for (folder, source) in folders.iter().zip(&sources) {
            let size = folder.digest.size + BATCH_OVERHEAD;
            if !batch.is_empty() && bytes + size > BATCH_BYTES {
                self.upload_batch(store, &batch)?;
                batch.clear();
                bytes = 0;
            }
            batch.push((folder.digest, source));
            bytes += size;
        }
        if !batch.is_empty() {
            self.upload_batch(store, &batch)?;
        }
        Ok(())
    }

    /// Those of `blobs` that the farm lacks. It is not asked about the empty blob, which every server has.
    fn missing(&self, store: &Store, blobs: &[Digest]) -> Result<FxHashSet<Digest>, FarmError> {
        let blobs = Vec::from_iter(blobs.iter().copied().filter(|blob| blob.size > 0));
        self.ask(store, "find_missing", |server, keyspace| server.missing(keyspace, &blobs)).map(FxHashSet::from_iter)
    }

    /// Uploads one large blob, or several small ones.
    fn upload_batch(&self, store: &Store, blobs: &[(Digest, &Source)]) -> Result<(), FarmError> {
        let written = match blobs {
            [(digest, source)] if digest.size > BATCH_BYTES => {
                let file = source.open(store, digest)?;
                self.ask(store, "write_large", |server, keyspace| {
                    (&file).rewind().map_err(RequestError::Local)?;
                    server.write_large(keyspace, digest, &file)
                })
            }
            _ => {
                let mut contents = Vec::new();
                for (digest, source) in blobs {
                    contents.push((*digest, source.read(store, digest)?));
                }
                self.ask(store, "write_batch", |server, keyspace| server.write_batch(keyspace, &contents))
            }
        };
        // A server may refuse a file that was edited during its upload, or may not notice. Opening the file again
        // reports the edit in both cases.
        for (digest, source) in blobs {
            if matches!(source, Source::Disk(..)) {
                source.open(store, digest)?;
            }
        }
        written
    }
}

/// A file name as valid UTF-8, in which each other byte is a private-use character. [`unescape_name`] reverses it.
pub fn escape_name(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for (start, end, character) in bytes.char_indices() {
        if u32::from(character) < FIRST_ESCAPE && bytes[start..end].is_utf8() {
            text.push(character);
        } else {
            text.extend(bytes[start..end].iter().filter_map(|&byte| char::from_u32(FIRST_ESCAPE + u32::from(byte))));
        }
    }
    text
}

/// The file name that [`escape_name`] turned into `text`.
pub fn unescape_name(text: &str) -> BString {
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match u32::from(character).checked_sub(FIRST_ESCAPE) {
            Some(byte) => bytes.push(byte as u8),
            None => bytes.push_char(character),
        }
    }
    bytes.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_comes_back_as_it_was() {
        for name in [&b"latin1-\xe9\xff"[..], "é \u{10FFE9} \u{FFFD}".as_bytes()] {
            assert_eq!(unescape_name(&escape_name(name)), name);
        }
    }
}
