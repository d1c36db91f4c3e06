//! Lays files over a root: a `.deb`, an archive, or a folder such as an install tree.

use bstr::ByteSlice;
use forge_cache::{Digest, Entry, Root, Store, Tree};

use crate::archive::{self, Content, Exclude, Member};
use crate::{Result, debian};

const ARCHIVES: [&str; 6] = [".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst"];

/// Adds what one target made. With a `prefix` that is an install tree. Otherwise the packages and archives at its
/// top are unpacked, and if it has none, it is itself a part of the root. Its wheels are left for pip.
pub fn add_layer(root: &mut Root, store: &Store, files: &Tree, prefix: Option<&str>) -> Result<()> {
    let named =
        |endings: &[&str]| -> Vec<(String, Digest)> {
            let on_top = files.iter().filter(|(path, _)| prefix.is_none() && !path.contains(&b'/'));
            let matching = on_top.filter(|(path, _)| endings.iter().any(|ending| path.ends_with_str(ending)));
            matching
                .filter_map(|(path, entry)| {
                    if let Entry::File { digest, .. } = entry { Some((path.to_string(), *digest)) } else { None }
                })
                .collect()
        };
    let (packages, archives, nothing) = (named(&[".deb"]), named(&ARCHIVES), Exclude::default());
    if packages.is_empty() && archives.is_empty() && named(&[".whl"]).is_empty() {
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

/// As dpkg does it: a folder and a link to a folder never replace each other, so `/lib` still leads to `/usr/lib`.
pub(crate) fn merge(root: &mut Root, name: &str, members: impl IntoIterator<Item = Member>) -> Result<()> {
    for Member { path, content, modified } in members {
        let place = root.place_of(&path);
        match (content, root.tree().get(&place)) {
            (Content::Own(Entry::Folder), Some(Entry::Link(_)))
            | (Content::Own(Entry::Link(_)), Some(Entry::Folder)) => {}
            // `/bin/x -> /usr/bin/x` is from before the two folders became one.
            (Content::Own(Entry::Link(target)), _) if target.starts_with(b"/") && root.place_of(&target) == place => {}
            (content, _) => put(root, name, Member { path, content, modified })?,
        }
    }
    Ok(())
}

pub(crate) fn put(root: &mut Root, name: &str, member: Member) -> Result<()> {
    match member.content {
        Content::Own(entry) => root.insert_dated(&member.path, entry, member.modified),
        Content::HardLink(original) if root.copy(&original, &member.path) => {}
        Content::HardLink(original) => return Err(archive::no_original(name, &member.path, &original)),
    }
    Ok(())
}
