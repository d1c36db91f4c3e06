//! What `stat` says of a file, as evidence that it has not changed.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Nanoseconds in a second.
pub const NANOS: i64 = 1_000_000_000;
/// FAT rounds times to two seconds. A time with no fraction is taken to come from such a filesystem.
const COARSEST_TICK: i64 = 2 * NANOS;
/// A time further ahead than this comes from another clock, which waiting will not catch up with.
const LONGEST_WAIT: i64 = COARSEST_TICK + NANOS / 10;

/// A moment by the clock from which the kernel stamps files, in nanoseconds since 1970.
#[derive(Clone, Copy)]
pub struct FileTime(pub i64);

impl FileTime {
    pub fn now() -> Self {
        Self(clock_gettime(ClockId::CLOCK_REALTIME_COARSE).map_or(0, |now| now.tv_sec() * NANOS + now.tv_nsec()))
    }
}

/// What `stat` says of a file. It holds the change time, which no program can set, so an edit that restores the size
/// and the modification time still shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    pub mode: u32,
    pub size: u64,
    /// The modification time, in nanoseconds since 1970.
    pub modified: i64,
    pub(crate) changed: i64,
    inode: u64,
}

impl Signature {
    pub fn of(metadata: &Metadata) -> Self {
        let nanos = |seconds: i64, fraction: i64| seconds.wrapping_mul(NANOS).wrapping_add(fraction);
        Self {
            mode: metadata.mode(),
            size: metadata.size(),
            modified: nanos(metadata.mtime(), metadata.mtime_nsec()),
            changed: nanos(metadata.ctime(), metadata.ctime_nsec()),
            inode: metadata.ino(),
        }
    }

    /// The signature of the running forge executable. It differs between builds of forge.
    pub fn of_this_program() -> std::io::Result<Self> {
        Ok(Self::of(&fs_err::metadata("/proc/self/exe")?))
    }

    /// Waits until any further change must give another signature, and says whether that moment has come.
    ///
    /// The kernel stamps files from a clock that ticks every few milliseconds, so two changes within one tick can
    /// share a signature. What is read after this call is safe to remember under it.
    pub fn settle(&self) -> bool {
        let tick = self.tick();
        loop {
            let Ok(now) = clock_gettime(ClockId::CLOCK_REALTIME_COARSE) else { return false };
            let ahead = self.changed.saturating_add(tick).saturating_sub(now.tv_sec() * NANOS + now.tv_nsec());
            if !(0..=LONGEST_WAIT).contains(&ahead) {
                return ahead < 0;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Whether the file's last change may have been at or after `moment`.
    pub fn may_have_changed_since(&self, moment: FileTime) -> bool {
        self.changed.saturating_add(self.tick()) >= moment.0
    }

    /// How much too early the filesystem may have dated a change.
    fn tick(&self) -> i64 {
        if self.changed % NANOS == 0 { COARSEST_TICK } else { 0 }
    }

    pub fn is_file(&self) -> bool {
        self.mode & nix::libc::S_IFMT == nix::libc::S_IFREG
    }

    pub fn is_folder(&self) -> bool {
        self.mode & nix::libc::S_IFMT == nix::libc::S_IFDIR
    }

    pub fn is_link(&self) -> bool {
        self.mode & nix::libc::S_IFMT == nix::libc::S_IFLNK
    }

    pub fn is_executable(&self) -> bool {
        self.mode & 0o100 != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_right_after_settling_always_shows() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for _ in 0..20 {
            let before = file.as_file().metadata().unwrap();
            assert!(Signature::of(&before).settle());
            file.as_file().set_modified(before.modified().unwrap()).unwrap();
            assert_ne!(Signature::of(&file.as_file().metadata().unwrap()), Signature::of(&before));
        }
    }

    #[test]
    fn a_time_in_the_future_is_not_trusted() {
        let signature = Signature { mode: 0, size: 0, modified: 0, changed: i64::MAX - 1, inode: 0 };
        assert!(!signature.settle());
    }
}
