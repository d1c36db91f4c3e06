//! Trees of files. A tree is stored as its leaves, in order, since they imply the folders above them.
//! Only a folder with an unusual mode is stored too.

use std::collections::BTreeMap;

use bstr::{BStr, BString, ByteSlice};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Digest, Mode};

/// Linux's own limit on a path. Without a limit, the folders above a single leaf could fill any memory.
const LONGEST_PATH: usize = 4095;
/// The limit on all the paths of a decoded tree together.
const MOST_PATH_BYTES: usize = 512 << 20;

/// What is at one path of a [`Tree`]. It is unrelated to the entries of the cache, which [`crate::EntryId`] names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "StoredEntry", into = "StoredEntry")]
pub enum Entry {
    Folder(Mode),
    File { digest: Digest, mode: Mode },
    Link(BString),
}

impl Entry {
    /// A folder with the usual mode.
    pub const FOLDER: Self = Self::Folder(Mode::FOLDER);

    pub fn blob(&self) -> Option<&Digest> {
        if let Self::File { digest, .. } = self { Some(digest) } else { None }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder(_))
    }
}

/// An [`Entry`] as it is stored and hashed. Nearly all entries have a usual mode, which is left out. The order of the
/// variants is part of the format.
#[derive(Serialize, Deserialize)]
enum StoredEntry {
    UsualFolder,
    UsualFile { digest: Digest, is_executable: bool },
    Link(BString),
    Folder(Mode),
    File { digest: Digest, mode: Mode },
}

impl From<Entry> for StoredEntry {
    fn from(entry: Entry) -> Self {
        match entry {
            Entry::Folder(Mode::FOLDER) => Self::UsualFolder,
            Entry::Folder(mode) => Self::Folder(mode),
            Entry::File { digest, mode: Mode::FILE } => Self::UsualFile { digest, is_executable: false },
            Entry::File { digest, mode: Mode::PROGRAM } => Self::UsualFile { digest, is_executable: true },
            Entry::File { digest, mode } => Self::File { digest, mode },
            Entry::Link(target) => Self::Link(target),
        }
    }
}

impl From<StoredEntry> for Entry {
    fn from(stored: StoredEntry) -> Self {
        match stored {
            StoredEntry::UsualFolder => Self::FOLDER,
            StoredEntry::UsualFile { digest, is_executable } => Self::File { digest, mode: Mode::usual(is_executable) },
            StoredEntry::Link(target) => Self::Link(target),
            StoredEntry::Folder(mode) => Self::Folder(mode),
            StoredEntry::File { digest, mode } => Self::File { digest, mode },
        }
    }
}

/// Entries by relative path. Every folder above an entry is an entry too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tree(BTreeMap<BString, Entry>);

impl Tree {
    /// Adds an entry and the folders above it. An entry in the way of those folders becomes one.
    pub fn insert(&mut self, path: &[u8], entry: Entry) {
        for slash in (0..path.len()).rev().filter(|&position| path[position] == b'/') {
            if self.get(&path[..slash]).is_some_and(Entry::is_folder) {
                break;
            }
            self.0.insert(path[..slash].into(), Entry::FOLDER);
        }
        if !entry.is_folder() && self.get(path).is_some_and(Entry::is_folder) {
            self.remove(path);
        }
        self.0.insert(path.into(), entry);
    }

    /// Removes an entry, and all that is in it.
    pub fn remove(&mut self, path: &[u8]) {
        let inside: Vec<_> = self.inside(path).map(|(inner, _)| inner.clone()).collect();
        for inner in &inside {
            self.0.remove(inner);
        }
        self.0.remove(path.as_bstr());
    }

    /// All that is in `folder`, at any depth.
    pub fn inside(&self, folder: &[u8]) -> impl Iterator<Item = (&BString, &Entry)> {
        let start = BString::from(if folder.is_empty() { Vec::new() } else { [folder, b"/"].concat() });
        self.0.range(start.clone()..).take_while(move |(path, _)| path.starts_with(&start))
    }

    /// What is directly in `folder`, sorted by name.
    pub fn children(&self, folder: &[u8]) -> Vec<(&BStr, &Entry)> {
        let start = if folder.is_empty() { Vec::new() } else { [folder, b"/"].concat() };
        let mut children = Vec::new();
        let mut rest = self.0.range(BString::from(start.clone())..);
        while let Some((path, entry)) = rest.next()
            && let Some(name) = path.strip_prefix(start.as_slice())
        {
            match name.find_byte(b'/') {
                None => children.push((name.as_bstr(), entry)),
                // `0` is the byte after `/`, so this skips all that is in one subfolder.
                Some(slash) => rest = self.0.range(BString::from([&start, &name[..slash], b"0"].concat())..),
            }
        }
        children
    }

    pub fn get(&self, path: &[u8]) -> Option<&Entry> {
        self.0.get(path.as_bstr())
    }

    /// Every entry, by path. Each folder comes before what is in it.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&BString, &Entry)> {
        self.0.iter()
    }

    pub fn blobs(&self) -> impl Iterator<Item = &Digest> {
        self.0.values().filter_map(Entry::blob)
    }
}

impl Serialize for Tree {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut entries = self.0.iter().peekable();
        let mut leaves = Vec::new();
        while let Some((path, entry)) = entries.next() {
            let is_inside = |next: &BString| next.strip_prefix(path.as_slice()).is_some_and(|rest| rest[0] == b'/');
            if *entry != Entry::FOLDER || !entries.peek().is_some_and(|(next, _)| is_inside(next)) {
                leaves.push((path, entry));
            }
        }
        leaves.serialize(serializer)
    }
}

/// The bytes may come from another machine, so a path that could lead out of the tree is rejected.
impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut tree = Self::default();
        let mut path_bytes = 0;
        for (path, entry) in Vec::<(&BStr, Entry)>::deserialize(deserializer)? {
            let is_plain = path.split(|byte| *byte == b'/').all(|name| !matches!(name, b"" | b"." | b".."));
            if !is_plain || path.contains(&0) || path.len() > LONGEST_PATH || path_bytes > MOST_PATH_BYTES {
                return Err(serde::de::Error::custom("a tree has a bad path"));
            }
            let before = tree.0.len();
            tree.insert(path, entry);
            path_bytes += tree.0.len().saturating_sub(before) * path.len();
        }
        Ok(tree)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DigestFunction;
    use crate::digest::encode;

    fn file(content: &str) -> Entry {
        Entry::File {
            digest: DigestFunction::Blake3.digest(content.as_bytes()),
            mode: Mode::usual(content.starts_with("#!")),
        }
    }

    #[test]
    fn a_tree_comes_back_whole_whatever_its_names() {
        let mut tree = Tree::default();
        tree.insert(b"a/b/tool", file("#!"));
        tree.insert(b"a-b", file("sorts between a and a/b"));
        tree.insert(b"a/empty", Entry::FOLDER);
        tree.insert(b"private", Entry::Folder(Mode::new(0o700)));
        tree.insert(b"private/key", Entry::File { digest: DigestFunction::Blake3.digest(b""), mode: Mode::new(0o600) });
        tree.insert(b"latin1-\xe9/\xff", Entry::Link(b"../\xfe".into()));
        tree.insert("é \u{10FFE9} \u{FFFD}".as_bytes(), file(""));
        assert_eq!(postcard::from_bytes(&encode(&tree)), Ok(tree));
    }

    #[test]
    fn a_folders_children_are_found_among_names_that_sort_between_them() {
        let mut tree = Tree::default();
        for path in ["top/a/deep/x", "top/a-b", "top/a0", "top/b/y", "top-other", "top0"] {
            tree.insert(path.as_bytes(), file(""));
        }
        let names =
            |folder: &str| Vec::from_iter(tree.children(folder.as_bytes()).iter().map(|(name, _)| name.to_string()));
        assert_eq!(names("top"), ["a", "a-b", "a0", "b"]);
        assert_eq!(names(""), ["top", "top-other", "top0"]);
    }

    #[test]
    fn no_stored_path_leads_out_of_its_tree() {
        for path in ["", "/a", "a/", "a/../..", "./a", "a\0", &"a/".repeat(3000)] {
            let bytes = encode(&vec![(BString::from(path), Entry::FOLDER)]);
            assert!(postcard::from_bytes::<Tree>(&bytes).is_err(), "{path}");
        }
    }

    #[test]
    fn nothing_is_ever_inside_a_link() {
        let mut tree = Tree::default();
        tree.insert(b"a", Entry::Link("/etc".into()));
        tree.insert(b"a/passwd", file(""));
        assert_eq!(tree.get(b"a"), Some(&Entry::FOLDER));
        tree.insert(b"a", Entry::Link("/etc".into()));
        assert_eq!(tree.get(b"a/passwd"), None);
    }
}
