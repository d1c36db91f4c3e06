//! Notices that the disk is full while a command runs.
//!
//! A command that could not write is not to blame for failing. It may also have exited with 0 all the same, as a
//! configure does that takes a failed link for a missing feature.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::output::Output;

const LEAST_SPACE: u64 = 64 << 10;
/// One large request fails with much space left, so with under this much a command's own word counts.
const LITTLE_SPACE: u64 = 2 << 30;

/// Remembers the least free space that the folders of one command have had.
pub(crate) struct SpaceGauge {
    scratch: PathBuf,
    /// Where its layer is written, which may be another filesystem.
    room: PathBuf,
    least_free: AtomicU64,
}

impl SpaceGauge {
    pub fn new(scratch: PathBuf, room: PathBuf) -> Self {
        Self { scratch, room, least_free: AtomicU64::new(u64::MAX) }
    }

    pub fn sample(&self) {
        for folder in [&self.room, &self.scratch] {
            // The helper may have gone, and a disk of no size says nothing.
            let Some(disk) = nix::sys::statvfs::statvfs(folder).ok().filter(|disk| disk.blocks() > 0) else { continue };
            let has_no_inodes = disk.files() > 0 && disk.files_available() == 0;
            let free = if has_no_inodes { 0 } else { disk.blocks_available() * disk.fragment_size() };
            self.least_free.fetch_min(free, Ordering::Relaxed);
        }
    }

    /// Fails if the disk has been full at any sample, or is so now.
    pub fn check(&self, output: &Output) -> io::Result<()> {
        self.sample();
        let free = self.least_free.load(Ordering::Relaxed);
        if free < LEAST_SPACE || (free < LITTLE_SPACE && output.holds("No space left on device")) {
            let what = format!("no space is left for an action in {}", self.scratch.display());
            return Err(io::Error::new(io::ErrorKind::StorageFull, what));
        }
        Ok(())
    }
}
