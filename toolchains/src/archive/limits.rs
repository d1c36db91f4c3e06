//! How much one archive may hold, so that a small download cannot fill the disk or the memory.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::{self, Read};

use bstr::ByteSlice;

use crate::{Fault, Result};

pub(super) const LARGEST_UNPACKED: u64 = 128 << 30;
pub(super) const MOST_ENTRIES: usize = 2_000_000;
/// Of all paths and targets of links together, since they stay in memory.
pub(super) const MOST_NAME_BYTES: usize = 512 << 20;
pub(super) const LONGEST_PATH: usize = 4096;
pub(super) const DEEPEST_PATH: usize = 256;
/// Of a tar member's long names, attributes and map of holes.
pub(super) const LARGEST_HEADER: u64 = 1 << 20;

/// What an archive has brought so far.
#[derive(Default)]
pub(super) struct Tally {
    pub size: u64,
    pub entries: usize,
    pub name_bytes: usize,
    folders: HashSet<Vec<u8>>,
}

impl Tally {
    /// The folders above a member count even if the archive does not list them, since the tree will hold them.
    pub fn add(&mut self, path: &[u8], size: u64) {
        self.size = self.size.saturating_add(size);
        (self.entries, self.name_bytes) = (self.entries + 1, self.name_bytes + path.len());
        for slash in path.rfind_iter("/") {
            if !self.folders.insert(path[..slash].to_vec()) {
                break;
            }
            (self.entries, self.name_bytes) = (self.entries + 1, self.name_bytes + slash);
        }
    }

    /// A member that has been added is a folder, which must not count again for what is in it.
    pub fn know_folder(&mut self, path: &[u8]) {
        self.folders.insert(path.to_vec());
    }

    pub fn check(&self, archive: &str) -> Result<()> {
        let limit = if self.size > LARGEST_UNPACKED {
            format!("{} GiB", LARGEST_UNPACKED >> 30)
        } else if self.entries > MOST_ENTRIES {
            format!("{MOST_ENTRIES} entries")
        } else if self.name_bytes > MOST_NAME_BYTES {
            format!("{} MiB of names", MOST_NAME_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(Fault::Content.error(format!("{archive} holds more than {limit}"), "split it into several archives"))
    }
}

/// Fails once `left` bytes are read. The tar library takes a header into memory whole, whatever size it claims.
pub(super) struct Rationed<'a, R> {
    pub reader: R,
    pub left: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left.get() == 0 {
            return Err(io::Error::other(format!("a header in it is larger than {} MiB", LARGEST_HEADER >> 20)));
        }
        let length = self.reader.by_ref().take(self.left.get()).read(buffer)?;
        self.left.set(self.left.get() - length as u64);
        Ok(length)
    }
}
