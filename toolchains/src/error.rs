//! What can go wrong with an outside source.

use std::io;
use std::ops::Range;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{message}")]
    BadLock { message: String, span: Range<usize> },
    #[error("no Python package index is set up")]
    NoIndex,
    #[error("the Python package index is not an HTTP URL: {0}")]
    BadIndex(String),
    #[error("the package index has no {0}")]
    NotPublished(String),
    #[error("{0} is not in the cache, and forge is offline")]
    Offline(String),
    #[error("cannot download {what}: {cause}")]
    Download { what: String, cause: String },
    #[error("{file} has the SHA-256 {found}, but the lock file says {expected}")]
    Checksum { file: String, expected: String, found: String },
    #[error("cannot unpack {file}: {cause}")]
    BadArchive { file: String, cause: String },
    #[error(transparent)]
    Cache(#[from] forge_cache::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Cache(error.into())
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
