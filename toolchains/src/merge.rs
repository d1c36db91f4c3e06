//! Puts the members of an archive or a package into a root filesystem.

use forge_cache::{Entry, Root};

use crate::Result;
use crate::archive::{self, Content, Member};

/// Adds `members` as dpkg does: a folder and a link to a folder never replace each other, so `/lib` still leads to
/// `/usr/lib`. `name` is what errors call the archive.
pub(crate) fn merge(root: &mut Root, name: &str, members: impl IntoIterator<Item = Member>) -> Result<()> {
    for Member { path, content, modified } in members {
        let resolved = root.place_of(&path);
        match (content, root.tree().get(&resolved)) {
            (Content::Own(Entry::Folder(_)), Some(Entry::Link(_)))
            | (Content::Own(Entry::Link(_)), Some(Entry::Folder(_))) => {}
            // A link such as `/bin/x -> /usr/bin/x` is from before the two folders became one, and would now lead to
            // itself.
            (Content::Own(Entry::Link(target)), _)
                if target.starts_with(b"/") && root.place_of(&target) == resolved => {}
            (content, _) => put(root, name, Member { path, content, modified })?,
        }
    }
    Ok(())
}

/// Adds one member in the place of whatever is at its path, as a layer of an image does.
pub(crate) fn put(root: &mut Root, name: &str, member: Member) -> Result<()> {
    match member.content {
        Content::Own(entry) => root.insert_dated(&member.path, entry, member.modified),
        Content::HardLink(original) if root.copy(&original, &member.path) => {}
        Content::HardLink(original) => return Err(archive::no_original(name, &member.path, &original)),
    }
    Ok(())
}
