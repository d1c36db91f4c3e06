//! Bytes from outside the workspace: the lock file that pins them, and how they are fetched and unpacked.

mod archive;
mod download;
mod error;
mod lock;
mod pypi;

pub use download::Downloader;
pub use error::{Error, Result};
pub use lock::{LOCK_FILE, Lock, Pin};
pub use pypi::{Pypi, Release};
