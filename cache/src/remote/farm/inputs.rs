//! A command's files as the `Directory` messages of the Remote Execution API, and how they reach the farm.
//!
//! Those messages hold names as UTF-8, and Linux allows any bytes. A byte that is not UTF-8 travels as the
//! private-use character U+10FF00 plus its value; such a character in a real name travels as its four bytes.

use std::io::{Read, Seek};
use std::path::PathBuf;
use std::sync::Arc;

use bstr::{BString, ByteSlice, ByteVec};
use prost::Message;
use rustc_hash::FxHashSet;

use super::{Farm, FarmError};
use crate::remote::backend::{BATCH_BYTES, Fault, batches};
use crate::remote::in_lanes;
use crate::wire::{reapi, to_message};
use crate::{Digest, Error, Function, Key, Signature, Store, open_unchanged};

const FIRST_ESCAPE: u32 = 0x10_FF00;
/// With more, it is worth a round trip to ask for the top one alone.
const MOST_FOLDERS_TO_ASK_FOR: usize = 64;

/// Where a file's bytes are, should the farm lack them.
#[derive(Clone)]
pub enum Source {
    Stored,
    Bytes(Arc<[u8]>),
    Disk(PathBuf, Signature),
}

/// It holds no link, since many servers refuse those that lead out of their tree.
pub struct Folder {
    pub(super) digest: Digest,
    message: Arc<[u8]>,
    files: Vec<(Digest, Source)>,
    folders: Vec<Arc<Self>>,
}

#[derive(Default)]
pub struct NewFolder {
    message: reapi::Directory,
    files: Vec<(Digest, Source)>,
    folders: Vec<Arc<Folder>>,
}

impl NewFolder {
    pub fn add_file(&mut self, name: &[u8], digest: Digest, is_executable: bool, source: Source) {
        let (name, message) = (escape_name(name), Some(to_message(&digest)));
        self.message.files.push(reapi::FileNode { name, digest: message, is_executable, node_properties: None });
        self.files.push((digest, source));
    }

    pub fn add_bytes(&mut self, name: &str, bytes: Vec<u8>, function: Function) {
        self.add_file(name.as_bytes(), function.digest(&bytes), false, Source::Bytes(bytes.into()));
    }

    pub fn add_folder(&mut self, name: &[u8], folder: Arc<Folder>) {
        let digest = Some(to_message(&folder.digest));
        self.message.directories.push(reapi::DirectoryNode { name: escape_name(name), digest });
        self.folders.push(folder);
    }

    pub fn finish(mut self, function: Function) -> Arc<Folder> {
        self.message.files.sort_by(|a, b| a.name.cmp(&b.name));
        self.message.directories.sort_by(|a, b| a.name.cmp(&b.name));
        let (message, Self { files, folders, .. }) = (self.message.encode_to_vec(), self);
        Arc::new(Folder { digest: function.digest(&message), message: message.into(), files, folders })
    }
}

impl Folder {
    /// Each comes after all that are in it.
    fn all_but<'a>(&'a self, known: &FxHashSet<Digest>, seen: &mut FxHashSet<Digest>, found: &mut Vec<&'a Self>) {
        if !known.contains(&self.digest) && seen.insert(self.digest) {
            self.folders.iter().for_each(|inner| inner.all_but(known, seen, found));
            found.push(self);
        }
    }
}

/// What the farm is taken to have.
#[derive(Default)]
pub(super) struct Sent {
    present: FxHashSet<Digest>,
    /// How often that has been in doubt. Before the first time, a folder vouches for all that is in it.
    pub doubts: usize,
}

impl Sent {
    /// Many commands fail for one lost blob, and asking for everything once is enough.
    pub fn doubt(&mut self, doubts_when_sent: usize) {
        if self.doubts == doubts_when_sent {
            *self = Self { present: FxHashSet::default(), doubts: self.doubts + 1 };
        }
    }
}

impl Farm {
    /// Folders go last, inner ones first, so that no client finds a folder without its parts.
    pub(super) fn send(&self, store: &Store, top: &Folder) -> Result<(), FarmError> {
        let turn = store.turn(Key::of(&("farm", top.digest)));
        let (_alone, mut folders, sent) = (turn.lock(), Vec::new(), self.sent.lock());
        top.all_but(&sent.present, &mut FxHashSet::default(), &mut folders);
        let doubts = sent.doubts;
        drop(sent);
        let mut asked = Vec::from_iter(folders.iter().map(|folder| folder.digest));
        if doubts > 0 || folders.len() <= MOST_FOLDERS_TO_ASK_FOR || !self.missing(store, &[top.digest])?.is_empty() {
            let missing = self.missing(store, &asked)?;
            folders.retain(|folder| doubts > 0 || missing.contains(&folder.digest));
            let sent = self.sent.lock();
            let files = folders.iter().flat_map(|folder| &folder.files).filter(|(it, _)| !sent.present.contains(it));
            let files = rustc_hash::FxHashMap::from_iter(files.map(|(digest, source)| (*digest, source)));
            drop(sent);
            let unknown = Vec::from_iter(files.keys().copied());
            let groups = batches(self.missing(store, &unknown)?);
            in_lanes(&groups, |group| self.write(store, &Vec::from_iter(group.iter().map(|it| (*it, files[it])))))?;
            asked.extend(unknown);

            folders.retain(|folder| missing.contains(&folder.digest));
            let messages = Vec::from_iter(folders.iter().map(|it| (it.digest, Source::Bytes(it.message.clone()))));
            let mut rest = messages.as_slice();
            while !rest.is_empty() {
                let mut bytes = 0;
                let fits = |(digest, _): &&(Digest, Source)| (bytes += digest.size + 100, bytes <= BATCH_BYTES).1;
                let group = rest.split_off(..rest.iter().take_while(fits).count().max(1)).unwrap_or_default();
                self.write(store, &Vec::from_iter(group.iter().map(|(digest, source)| (*digest, source))))?;
            }
        }
        let mut sent = self.sent.lock();
        if sent.doubts == doubts {
            sent.present.extend(asked);
        }
        Ok(())
    }

    /// Every server has the empty blob.
    fn missing(&self, store: &Store, blobs: &[Digest]) -> Result<FxHashSet<Digest>, FarmError> {
        let blobs = Vec::from_iter(blobs.iter().copied().filter(|blob| blob.size > 0));
        self.ask(store, |server, place| server.missing(place, &blobs)).map(FxHashSet::from_iter)
    }

    /// One large blob, or several small ones.
    pub(super) fn write(&self, store: &Store, blobs: &[(Digest, &Source)]) -> Result<bool, FarmError> {
        let open = |digest: &Digest, source: &Source| match source {
            Source::Stored => store.open_blob(digest),
            Source::Bytes(bytes) => store.open_blob(&store.add_bytes(bytes)?),
            Source::Disk(path, signature) => open_unchanged(path, signature),
        };
        let written = match blobs {
            [(digest, source)] if digest.size > BATCH_BYTES => {
                let file = open(digest, source)?;
                self.ask(store, |server, place| {
                    (&file).rewind().map_err(Fault::Local)?;
                    server.write_large(place, digest, &file)
                })
            }
            _ => {
                let read = |(digest, source): &(Digest, &Source)| {
                    let mut bytes = Vec::new();
                    match source {
                        Source::Bytes(own) => bytes.extend_from_slice(own),
                        _ => _ = open(digest, source)?.read_to_end(&mut bytes)?,
                    }
                    Ok::<_, Error>((*digest, bytes))
                };
                let contents = blobs.iter().map(read).collect::<Result<Vec<_>, _>>()?;
                self.ask(store, |server, place| server.write_batch(place, &contents))
            }
        };
        // A server refuses a file that was edited on its way, or may not notice.
        for (digest, source) in blobs.iter().filter(|(_, source)| matches!(source, Source::Disk(..))) {
            open(digest, source)?;
        }
        written.map(|()| true)
    }
}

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
