//! Tells the cache's own files from those of the user, who may have named any folder as the cache.
//!
//! Nothing in the cache's folder is removed unless its name is one that forge would have given it.

use std::io;
use std::path::Path;

use crate::Key;

/// Every name that may be directly in a store's folder, apart from the index's files.
const NAMES: [&str; 11] = [
    "blobs",
    "checkouts",
    "failures",
    "histories",
    "lasting",
    "remotes",
    "roots",
    "scratch",
    "size",
    "snapshots",
    "untrusted",
];

/// Refuses a folder that has the name of a store's, and that something else has filled.
pub(crate) fn check_is_a_cache(root: &Path) -> io::Result<()> {
    // A folder with an index and snapshots is a store, even if a stray file is in it.
    if root.join("index.sqlite").is_file() && root.join("snapshots").is_dir() {
        return Ok(());
    }
    for entry in std::fs::read_dir(root).into_iter().flatten() {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if !NAMES.contains(&&*name) && !name.starts_with("index.") {
            return Err(io::Error::other(format!("{} is no cache of forge's: it holds `{name}`", root.display())));
        }
    }
    Ok(())
}

/// The key that is the whole name of a file or a folder.
pub(crate) fn key_in_name(path: &Path) -> Option<Key> {
    Key::from_hex(path.file_name()?.to_str()?)
}

/// The key of a file at `XX/KEY` in `folder`, where `XX` is the start of the key.
pub(crate) fn key_of_fanned_out(path: &Path, folder: &Path) -> Option<Key> {
    let key = key_in_name(path)?;
    (path.parent()? == folder.join(&key.to_string()[..2])).then_some(key)
}
