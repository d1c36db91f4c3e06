//! Lays files over a root: a `.deb`, an archive, or a folder such as an install tree.

use bstr::ByteSlice;
use forge_cache::{Digest, Entry, Root, Store, Tree};

use crate::archive::{self, Content, Exclude, Member};
use crate::merge::merge;
use crate::{Result, debian};

const ARCHIVES: [&str; 6] = [".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst"];

/// Adds the `files` that one target made to `root`.
///
/// With a `prefix` they are an install tree, which goes there. Otherwise the packages and archives at their top are
/// unpacked, and wheels there are left for pip. If there is none of these, the files are themselves a part of the root.
pub fn add_layer(root: &mut Root, store: &Store, files: &Tree, prefix: Option<&str>) -> Result<()> {
    let to_unpack = |endings: &[&str]| if prefix.is_none() { top_level_files(files, endings) } else { Vec::new() };
    let packages = to_unpack(&[".deb"]);
    let archives = to_unpack(&ARCHIVES);
    let nothing = Exclude::default();
    if packages.is_empty() && archives.is_empty() && to_unpack(&[".whl"]).is_empty() {
        let member = |(path, entry): (&bstr::BString, &Entry)| Member {
            path: [prefix.unwrap_or_default().as_bytes(), b"/", path].concat().into(),
            content: Content::Own(entry.clone()),
            modified: forge_cache::FIXED_TIME,
        };
        return merge(root, "an install tree", files.iter().map(member));
    }
    for (name, blob) in archives {
        merge(root, &name, archive::members(store, &blob, &name, &nothing)?)?;
    }
    let packages = packages.iter().map(|(name, blob)| debian::Package::read(store, blob, name, &nothing));
    debian::install(root, store, packages.collect::<Result<_>>()?)
}

/// The packages and archives that [`add_layer`] unpacks from `files`, by their names.
pub(crate) fn archives_among(files: &Tree) -> Vec<(String, Digest)> {
    [top_level_files(files, &ARCHIVES), top_level_files(files, &[".deb"])].concat()
}

/// The names and blobs of the files at the top of `tree` that have one of the `endings`.
fn top_level_files(tree: &Tree, endings: &[&str]) -> Vec<(String, Digest)> {
    let mut found = Vec::new();
    for (path, entry) in tree.iter() {
        if let Entry::File { digest, .. } = entry
            && !path.contains(&b'/')
            && endings.iter().any(|ending| path.ends_with_str(ending))
        {
            found.push((path.to_string(), *digest));
        }
    }
    found
}
