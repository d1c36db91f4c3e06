//! Trees of files, stored as the `Directory` messages of the Remote Execution API, one record for each folder.
//!
//! Those messages hold names as UTF-8, and Linux allows any bytes. A byte that is not UTF-8 is stored as the
//! private-use character U+10FF00 plus its value; such a character in a real name is stored as its four bytes.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice, ByteVec};
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::wire::{from_message, reapi, to_message};
use crate::{Batch, Digest, Error, Index, References, Result};

const FIRST_ESCAPE: u32 = 0x10_FF00;
/// Twice what an archive may hold.
const MOST_ENTRIES: usize = 4_000_000;
const MOST_PATH_BYTES: usize = 256 << 20;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Entry {
    Folder,
    File { digest: Digest, executable: bool },
    Link(BString),
}

impl Entry {
    pub fn blob(&self) -> Option<&Digest> {
        if let Self::File { digest, .. } = self { Some(digest) } else { None }
    }
}

/// Entries by relative path. Every folder above an entry is an entry too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tree(BTreeMap<BString, Entry>);

impl Tree {
    /// Adds an entry and the folders above it. An entry in the way of those folders becomes one.
    pub fn insert(&mut self, path: &[u8], entry: Entry) {
        for slash in path.rfind_iter("/") {
            if self.0.insert(path[..slash].into(), Entry::Folder) == Some(Entry::Folder) {
                break;
            }
        }
        if entry != Entry::Folder && self.get(path) == Some(&Entry::Folder) {
            self.remove(path);
        }
        self.0.insert(path.into(), entry);
    }

    /// Removes an entry, and all that is in it.
    pub fn remove(&mut self, path: &[u8]) {
        let inside: Vec<_> = self.inside(path).map(|(inner, _)| inner.clone()).collect();
        inside.iter().for_each(|inner| drop(self.0.remove(inner)));
        self.0.remove(path.as_bstr());
    }

    /// All that is in `folder`, at any depth.
    pub fn inside(&self, folder: &[u8]) -> impl Iterator<Item = (&BString, &Entry)> {
        let start = BString::from(if folder.is_empty() { Vec::new() } else { [folder, b"/"].concat() });
        self.0.range(start.clone()..).take_while(move |(path, _)| path.starts_with(&start))
    }

    pub fn get(&self, path: &[u8]) -> Option<&Entry> {
        self.0.get(path.as_bstr())
    }

    /// Each folder comes before its entries.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&BString, &Entry)> {
        self.0.iter()
    }

    pub fn blobs(&self) -> impl Iterator<Item = &Digest> {
        self.0.values().filter_map(Entry::blob)
    }

    /// Adds the tree's folders to `batch` and all of it to `references`, and gives the digest of the top folder.
    pub fn save(&self, batch: &mut Batch, references: &mut References) -> Digest {
        references.blobs.extend(self.blobs());
        let mut unfinished: BTreeMap<&[u8], reapi::Directory> = BTreeMap::new();
        for (path, entry) in self.iter().rev() {
            let (parent, name) = path.rsplit_once_str("/").unwrap_or((b"", path));
            let name = escape(name);
            match entry {
                Entry::Folder => {
                    let digest = save_folder(unfinished.remove(path.as_slice()).unwrap_or_default(), batch, references);
                    let node = reapi::DirectoryNode { name, digest: Some(to_message(&digest)) };
                    unfinished.entry(parent).or_default().directories.push(node);
                }
                Entry::File { digest, executable } => {
                    let digest = Some(to_message(digest));
                    let node = reapi::FileNode { name, digest, is_executable: *executable, node_properties: None };
                    unfinished.entry(parent).or_default().files.push(node);
                }
                Entry::Link(target) => {
                    let node = reapi::SymlinkNode { name, target: escape(target), node_properties: None };
                    unfinished.entry(parent).or_default().symlinks.push(node);
                }
            }
        }
        save_folder(unfinished.remove(b"".as_slice()).unwrap_or_default(), batch, references)
    }

    pub fn load(index: &Index, top: &Digest) -> Result<Self> {
        let (mut entries, mut path_bytes) = (BTreeMap::new(), 0);
        let mut folders = vec![(BString::default(), *top)];
        while let Some((prefix, digest)) = folders.pop() {
            let lost = || Error::Lost(digest);
            // A few records that each name the next twice would make a tree that no memory holds.
            path_bytes += prefix.len();
            if entries.len() > MOST_ENTRIES || path_bytes > MOST_PATH_BYTES {
                return Err(lost());
            }
            let folder = reapi::Directory::decode(index.record(&digest)?.as_slice()).map_err(|_| lost())?;
            let path_of = |name: &str| match unescape(name) {
                name if matches!(name.as_slice(), b"" | b"." | b"..") || name.find_byteset("/\0").is_some() => {
                    Err(lost())
                }
                name => Ok(BString::from([prefix.as_slice(), &name].concat())),
            };
            for file in folder.files {
                let digest = from_message(file.digest.as_ref()).ok_or_else(lost)?;
                entries.insert(path_of(&file.name)?, Entry::File { digest, executable: file.is_executable });
            }
            for link in folder.symlinks {
                entries.insert(path_of(&link.name)?, Entry::Link(unescape(&link.target)));
            }
            for inner in folder.directories {
                let mut path = path_of(&inner.name)?;
                entries.insert(path.clone(), Entry::Folder);
                path.push(b'/');
                folders.push((path, from_message(inner.digest.as_ref()).ok_or_else(lost)?));
            }
        }
        Ok(Self(entries))
    }
}

fn save_folder(mut folder: reapi::Directory, batch: &mut Batch, references: &mut References) -> Digest {
    folder.files.sort_by(|a, b| a.name.cmp(&b.name));
    folder.directories.sort_by(|a, b| a.name.cmp(&b.name));
    folder.symlinks.sort_by(|a, b| a.name.cmp(&b.name));
    let digest = batch.add_record(&folder.encode_to_vec());
    references.own_records.push(digest);
    digest
}

fn escape(bytes: &[u8]) -> String {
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

fn unescape(text: &str) -> BString {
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
    use crate::{Function, Store};

    fn file(content: &str) -> Entry {
        Entry::File { digest: Function::Blake3.digest(content.as_bytes()), executable: content.starts_with("#!") }
    }

    #[test]
    fn a_tree_comes_back_whole_whatever_its_names() {
        let mut tree = Tree::default();
        tree.insert(b"a/b/tool", file("#!"));
        tree.insert(b"a-b", file("sorts between a and a/b"));
        tree.insert(b"a/empty", Entry::Folder);
        tree.insert(b"latin1-\xe9/\xff", Entry::Link(b"../\xfe".into()));
        tree.insert("é \u{10FFE9} \u{FFFD}".as_bytes(), file(""));
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), Function::Blake3).unwrap();
        let mut batch = store.index.batch();
        let digest = tree.save(&mut batch, &mut References::default());
        store.index.write(batch).unwrap();
        assert_eq!(Tree::load(&store.index, &digest).unwrap(), tree);
    }

    #[test]
    fn the_empty_tree_is_the_empty_blob() {
        let mut batch = Index::new("unused".into(), Function::Sha256).batch();
        assert_eq!(Tree::default().save(&mut batch, &mut References::default()), Function::Sha256.digest(b""));
    }

    #[test]
    fn nothing_is_ever_inside_a_link() {
        let mut tree = Tree::default();
        tree.insert(b"a", Entry::Link("/etc".into()));
        tree.insert(b"a/passwd", file(""));
        assert_eq!(tree.get(b"a"), Some(&Entry::Folder));
        tree.insert(b"a", Entry::Link("/etc".into()));
        assert_eq!(tree.get(b"a/passwd"), None);
    }
}
