//! What can go wrong in the cache.

use std::io;
use std::path::PathBuf;

use crate::Digest;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A lazy blob cannot be fetched. The strings are the message and a hint.
    #[error("{0}")]
    LazyBlobUnavailable(String, String),
    /// Something that an entry refers to is missing or damaged. Running its producer again replaces it.
    #[error("the cache has lost {0}")]
    Lost(Digest),
    /// The index was damaged and has been set aside. A new [`crate::Store`] starts an empty one.
    #[error("the cache's index was damaged")]
    DamagedIndex,
    /// A file no longer has the [`crate::Signature`] with which it was first seen.
    #[error("{} changed while forge was reading it", .0.display())]
    Changed(PathBuf),
    #[error("cannot use the cache's index {}: {source}", path.display())]
    Index { path: PathBuf, source: rusqlite::Error },
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The hint to show with an error that [`is_out_of_space`].
pub const SPACE_CURE: &str =
    "free some space: `forge cache gc --max-size SIZE` shrinks the cache, and `--cache-dir` moves it and the sandboxes";

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
