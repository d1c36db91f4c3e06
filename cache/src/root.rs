//! The root filesystem of a pinned toolchain: a tree, and the time of each file.
//!
//! Times are kept because Python trusts a `.pyc` file only if it names the time of its source. In format 1 a root is
//! one postcard record, named by its digest.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use crate::digest::encode;
use crate::{Digest, Entry, Error, NANOS, Result, Store, Tree};

/// 2000-01-01, in seconds since 1970: the time of folders, links and whatever else has none of its own.
pub const FIXED_TIME: u64 = 946_684_800;
/// [`FIXED_TIME`] in nanoseconds.
pub const FIXED_NANOS: i64 = FIXED_TIME.cast_signed() * NANOS;

/// How many symbolic links one path may go through, as in Linux.
pub const MOST_LINKS: usize = 40;

/// The digest of a saved [`Root`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RootId(pub(crate) Digest);

/// The root filesystem of a toolchain, as a tree of blobs. [`Store::root_folder`] writes it out.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Root {
    tree: Tree,
    /// The modification time of each file that does not have [`FIXED_TIME`].
    times: BTreeMap<BString, u64>,
}

impl Root {
    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// The time that actions see. No key holds a time, so only Python's sources show their own.
    pub fn time_of(&self, path: &[u8]) -> u64 {
        if path.ends_with(b".py") { self.stored_time_of(path) } else { FIXED_TIME }
    }

    fn stored_time_of(&self, path: &[u8]) -> u64 {
        self.times.get(path.as_bstr()).copied().unwrap_or(FIXED_TIME)
    }

    /// Where `path` leads through every link, whether or not anything is there. As after `chroot`, it never leads out
    /// of the root.
    pub fn resolve(&self, path: &[u8]) -> BString {
        let mut here = BString::default();
        let mut links = 0;
        let mut rest: Vec<&[u8]> = path.rsplit_str("/").collect();
        while let Some(name) = rest.pop() {
            let folder_length = here.len();
            match name {
                b"" | b"." => continue,
                b".." => {
                    let parent_length = here.rfind_byte(b'/').unwrap_or(0);
                    here.truncate(parent_length);
                    continue;
                }
                _ if here.is_empty() => here.extend_from_slice(name),
                _ => here.extend([b"/", name].concat()),
            }
            if let Some(Entry::Link(target)) = self.tree.get(&here)
                && links < MOST_LINKS
            {
                here.truncate(if target.starts_with(b"/") { 0 } else { folder_length });
                rest.extend(target.rsplit_str("/"));
                links += 1;
            }
        }
        here
    }

    /// As [`Self::resolve`], but a link at the end is not followed.
    pub fn place_of(&self, path: &[u8]) -> BString {
        match path.rsplit_once_str("/").unwrap_or((b"", path)) {
            (_, b"" | b"." | b"..") => self.resolve(path),
            (folder, name) => bstr::join("/", [&self.resolve(folder), name]).trim_start_with(|c| c == '/').into(),
        }
    }

    /// What `path` leads to.
    pub fn follow(&self, path: &[u8]) -> Option<&Entry> {
        self.tree.get(&self.resolve(path))
    }

    /// Replaces what is at `path`. A folder keeps what is in it.
    pub fn insert(&mut self, path: &[u8], entry: Entry) {
        self.insert_dated(path, entry, FIXED_TIME);
    }

    /// As [`Self::insert`], with a modification time in seconds since 1970. Only a file keeps it.
    pub fn insert_dated(&mut self, path: &[u8], entry: Entry, modified: u64) {
        let place = self.place_of(path);
        if place.is_empty() {
            return;
        }
        if modified != FIXED_TIME && matches!(entry, Entry::File { .. }) {
            self.times.insert(place.clone(), modified);
        } else {
            self.times.remove(&place);
        }
        self.tree.insert(&place, entry);
    }

    /// Gives the file at `original` a second name, and says whether there is such a file.
    pub fn copy(&mut self, original: &[u8], path: &[u8]) -> bool {
        let original = self.place_of(original);
        match self.tree.get(&original).cloned() {
            None | Some(Entry::Folder(_)) => false,
            Some(entry) => {
                self.insert_dated(path, entry, self.stored_time_of(&original));
                true
            }
        }
    }

    /// Removes `path` and all that is in it.
    pub fn remove(&mut self, path: &[u8]) {
        self.tree.remove(&self.place_of(path));
    }

    pub fn save(mut self, store: &Store) -> Result<RootId> {
        self.times.retain(|path, _| matches!(self.tree.get(path), Some(Entry::File { .. })));
        let mut batch = store.index.batch();
        let digest = batch.add_record(&encode(&self));
        store.index.write(batch)?;
        Ok(RootId(digest))
    }

    pub fn load(store: &Store, id: RootId) -> Result<Self> {
        postcard::from_bytes(&store.index.record(&id.0)?).map_err(|_| Error::Lost(id.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_through_a_link_stays_in_the_root() {
        let mut root = Root::default();
        root.insert(b"lib", Entry::Link("usr/lib".into()));
        root.insert(b"up", Entry::Link("../../../etc".into()));
        root.insert(b"usr/absolute", Entry::Link("/lib".into()));
        root.insert(b"loop", Entry::Link("loop".into()));
        for (path, place) in
            [("lib/a", "usr/lib/a"), ("up/b", "etc/b"), ("usr/absolute/c", "usr/lib/c"), ("loop/d", "loop/d")]
        {
            root.insert(path.as_bytes(), Entry::FOLDER);
            assert_eq!(root.tree().get(place.as_bytes()), Some(&Entry::FOLDER), "{path}");
        }
        root.remove(b"lib");
        assert!(root.follow(b"usr/lib/a").is_some() && root.follow(b"lib/a").is_none());
    }
}
