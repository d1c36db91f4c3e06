//! Notices that a command has used a mount, with no tracer.

use std::io;
use std::path::Path;

use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};

/// Puts the kernel's mark of expiry on a mount of this sandbox. Any path that leads into the mount clears the mark.
pub(crate) struct MountWatch<'a>(&'a Path);

impl<'a> MountWatch<'a> {
    pub fn start(mount_point: &'a Path) -> io::Result<Self> {
        // The first such call only marks the mount, and says so with EAGAIN. One that has another inside it is busy, and
        // will count as used.
        match umount2(mount_point, MntFlags::MNT_EXPIRE) {
            Ok(()) | Err(Errno::EAGAIN | Errno::EBUSY) => Ok(Self(mount_point)),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Call it once the command has ended, since it takes an unused mount away.
    pub fn was_used(&self) -> bool {
        umount2(self.0, MntFlags::MNT_EXPIRE).is_err()
    }
}
