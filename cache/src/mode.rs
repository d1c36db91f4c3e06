//! The permission bits of a file or a folder.

use std::fmt;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use serde::{Deserialize, Serialize};

/// What `chmod` sets. The constants are what a umask of 022 gives.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mode(u16);

impl Mode {
    pub const FILE: Self = Self(0o644);
    pub const PROGRAM: Self = Self(0o755);
    pub const FOLDER: Self = Self(0o755);

    /// From the `st_mode` of `stat`, whose bits for the kind of file are dropped.
    pub fn new(bits: u32) -> Self {
        Self((bits & 0o7777) as u16)
    }

    /// The mode of a file of which only the executable bit is known, as in Git.
    pub fn usual(is_executable: bool) -> Self {
        if is_executable { Self::PROGRAM } else { Self::FILE }
    }

    pub fn bits(self) -> u32 {
        u32::from(self.0) & 0o7777
    }

    pub fn is_executable(self) -> bool {
        self.0 & 0o100 != 0
    }

    pub fn permissions(self) -> Permissions {
        Permissions::from_mode(self.bits())
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:03o}", self.bits())
    }
}

impl fmt::Debug for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
