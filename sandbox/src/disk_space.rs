//! Notices that the disk is full while a command runs.
//!
//! A command that could not write is not to blame for failing. It may also have exited with 0 all the same, as a
//! configure does that takes a failed link for a missing feature.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::output::Output;

/// With fewer free bytes than this, a disk counts as full.
const LEAST_SPACE: u64 = 64 << 10;
/// One large write can fail with much space left. So with fewer free bytes than this, a disk also counts as full if the
/// command prints that it is.
const LITTLE_SPACE: u64 = 2 << 30;

/// Remembers the least free space that the folders of one command have had.
pub(crate) struct SpaceGauge {
    scratch: PathBuf,
    /// Where the command's layer is written, which may be on another filesystem than `scratch`.
    write_folder: PathBuf,
    least_free: AtomicU64,
}

impl SpaceGauge {
    pub fn new(scratch: PathBuf, write_folder: PathBuf) -> Self {
        Self { scratch, write_folder, least_free: AtomicU64::new(u64::MAX) }
    }

    pub fn sample(&self) {
        for folder in [&self.write_folder, &self.scratch] {
            // The folder is gone if the helper has died, and a filesystem that reports no size says nothing about
            // space.
            let Ok(disk) = nix::sys::statvfs::statvfs(folder) else { continue };
            if disk.blocks() == 0 {
                continue;
            }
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
