//! Unpacks a tar archive straight into the cache. No name in it ever becomes a path on disk, so none can lead out.

use std::io::{self, Read};

use forge_cache::{Entry, Store, Tree};
use tar::EntryType;

use crate::{Error, Result};

const LARGEST_UNPACKED: u64 = 32 << 30;
const MOST_ENTRIES: usize = 2_000_000;

pub(crate) fn unpack(reader: impl Read, name: &str, store: &Store) -> Result<Tree> {
    let bad = |cause: String| Error::BadArchive { file: name.to_owned(), cause };
    let unreadable = |error: io::Error| bad(error.to_string());
    let relative = |path: &[u8]| {
        let parts: Vec<_> = path.split(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b".")).collect();
        if parts.contains(&b"..".as_slice()) || path.contains(&0) {
            return Err(bad(format!("the path {} leads out of it", String::from_utf8_lossy(path))));
        }
        Ok(parts.join(&b'/'))
    };
    let (mut tree, mut size, mut archive) = (Tree::default(), 0u64, tar::Archive::new(reader));
    for (count, member) in archive.entries().map_err(unreadable)?.enumerate() {
        let mut member = member.map_err(unreadable)?;
        size = size.saturating_add(member.size());
        if size > LARGEST_UNPACKED || count >= MOST_ENTRIES {
            return Err(bad(format!("it holds more than {} GiB or {MOST_ENTRIES} entries", LARGEST_UNPACKED >> 30)));
        }
        let path = relative(&member.path_bytes())?;
        let target = member.link_name_bytes().unwrap_or_default().into_owned();
        let entry = match member.header().entry_type() {
            EntryType::Directory => Entry::Folder,
            EntryType::Symlink => Entry::Link(target.into()),
            EntryType::Link => {
                tree.get(&relative(&target)?).cloned().ok_or_else(|| bad("a hard link has no target".into()))?
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let executable = member.header().mode().map_err(unreadable)? & 0o100 != 0;
                Entry::File { digest: store.add_reader(&mut member)?, executable }
            }
            _ => continue,
        };
        if !path.is_empty() {
            tree.insert(&path, entry);
        }
    }
    Ok(tree)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unpack_one(path: &[u8]) -> Result<Tree> {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path);
        header.set_size(0);
        header.set_mode(0o755);
        header.set_cksum();
        let folder = tempfile::tempdir().unwrap();
        unpack(header.as_bytes().as_slice(), "a.tar", &Store::open(folder.path()).unwrap())
    }

    #[test]
    fn paths_stay_inside_the_tree() {
        assert!(matches!(unpack_one(b"/./a//b").unwrap().get(b"a/b"), Some(Entry::File { executable: true, .. })));
        assert_eq!(
            unpack_one(b"a/../../b").unwrap_err().to_string(),
            "cannot unpack a.tar: the path a/../../b leads out of it"
        );
    }
}
