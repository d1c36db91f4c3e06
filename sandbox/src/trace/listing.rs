//! Answers `getdents64` in the order of the names, since the disk's own order differs between machines.
//!
//! A folder's position stands for the last name that was given, so removing entries while reading skips none.

use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

/// The length of a `struct linux_dirent64` before the name.
const HEADER_LENGTH: usize = 19;

/// The state of one command's listings.
#[derive(Default)]
pub(crate) struct Listings {
    /// Every name that has been given to the command. The one at index `n` has the position `n + 1`.
    names: Vec<Vec<u8>>,
    positions: FxHashMap<Vec<u8>, u64>,
    /// The folder that was read last, and its entries. They are kept since a long listing takes several calls.
    last_folder: PathBuf,
    last_entries: Vec<Entry>,
}

struct Entry {
    name: Vec<u8>,
    inode: u64,
    kind: u8,
}

/// The key by which names are sorted. `.` and `..` come first.
fn order(name: &[u8]) -> (bool, &[u8]) {
    (!matches!(name, b"." | b".."), name)
}

fn read(folder: &Path) -> io::Result<Vec<Entry>> {
    let own =
        |name: &str| Ok(Entry { name: name.into(), inode: folder.join(name).metadata()?.ino(), kind: libc::DT_DIR });
    let inner = std::fs::read_dir(folder)?.map(|entry| {
        let entry = entry?;
        let kind = match entry.file_type()? {
            kind if kind.is_dir() => libc::DT_DIR,
            kind if kind.is_file() => libc::DT_REG,
            kind if kind.is_symlink() => libc::DT_LNK,
            _ => libc::DT_UNKNOWN,
        };
        Ok(Entry { name: entry.file_name().into_vec(), inode: entry.ino(), kind })
    });
    let mut entries = [own("."), own("..")].into_iter().chain(inner).collect::<io::Result<Vec<_>>>()?;
    entries.sort_unstable_by(|a, b| order(&a.name).cmp(&order(&b.name)));
    Ok(entries)
}

impl Listings {
    /// The entries after `position` that fit in `capacity` bytes, and the position after them.
    pub fn next(&mut self, folder: PathBuf, mut position: u64, capacity: usize) -> io::Result<(Vec<u8>, u64)> {
        if position == 0 || self.last_folder != folder {
            self.last_entries = read(&folder)?;
            self.last_folder = folder;
        }
        let entries = &self.last_entries;
        let mut bytes = Vec::new();
        let given = position.checked_sub(1).and_then(|index| self.names.get(index as usize));
        let start = given.map_or(0, |given| entries.partition_point(|entry| order(&entry.name) <= order(given)));
        for Entry { name, inode, kind } in &entries[start..] {
            let length = (HEADER_LENGTH + name.len() + 1).next_multiple_of(8);
            let end = bytes.len() + length;
            if end > capacity && bytes.is_empty() {
                return Err(io::ErrorKind::InvalidInput.into());
            } else if end > capacity {
                break;
            }
            position = *self.positions.entry(name.clone()).or_insert_with(|| {
                self.names.push(name.clone());
                self.names.len() as u64
            });
            let length = (length as u16).to_ne_bytes();
            bytes.extend([&inode.to_ne_bytes()[..], &position.to_ne_bytes(), &length, &[*kind], name].concat());
            bytes.resize(end, 0);
        }
        Ok((bytes, position))
    }
}
