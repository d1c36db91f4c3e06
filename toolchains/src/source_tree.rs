//! The part of an unpacked source that a rule wants.

use bstr::{BString, ByteSlice};
use forge_cache::{Entry, MOST_LINKS, Tree};

use crate::archive::Exclude;
use crate::{Fault, Result, Source};

#[derive(Default)]
pub struct Trim {
    pub strip_prefix: Option<String>,
    /// Globs, from the prefix.
    pub exclude: Vec<String>,
}

impl Trim {
    pub fn apply(&self, source: &Source, whole: &Tree) -> Result<Tree> {
        // A release has one top folder by convention, and it is no part of the project.
        let is_release = matches!(source, Source::PypiSource { .. });
        let prefix = match &self.strip_prefix {
            Some(prefix) => BString::from(prefix.trim_start_matches("./").trim_matches('/')),
            None => only_folder(whole).filter(|_| is_release).unwrap_or_default(),
        };
        if !prefix.is_empty() && !whole.get(&prefix).is_some_and(Entry::is_folder) {
            let tops: Vec<_> = top_entries(whole).take(8).map(|(name, _)| format!("`{name}`")).collect();
            return Err(Fault::Request.error(
                format!("{source} has no folder `{prefix}`"),
                format!("at its top it has {}", tops.join(", ")),
            ));
        }
        let (exclude, mut tree) = (Exclude::new(&self.exclude)?, Tree::default());
        for (path, entry) in within(whole, &prefix).filter(|(path, _)| !exclude.covers(path)) {
            tree.insert(path, entry.clone());
        }
        // A repository's links are shown as a checkout's are: they lead nowhere outside a view.
        let is_archive = !matches!(source, Source::GitRepository { .. });
        let escaping =
            tree.iter().find(|(path, entry)| is_archive && matches!(entry, Entry::Link(_)) && leads_out(&tree, path));
        match escaping {
            Some((path, Entry::Link(target))) => {
                let message = format!("{source} has a link that leads out of its folder: {path} -> {target}");
                Err(Fault::Content.error(message, format!("leave it out with `exclude = [\"{path}\"]`")))
            }
            _ => Ok(tree),
        }
    }
}

fn top_entries(tree: &Tree) -> impl Iterator<Item = (&BString, &Entry)> {
    tree.iter().filter(|(path, _)| !path.contains(&b'/'))
}

/// The folder that holds all the rest, if there is one.
pub(crate) fn only_folder(tree: &Tree) -> Option<BString> {
    match top_entries(tree).take(2).collect::<Vec<_>>().as_slice() {
        [(name, Entry::Folder(_))] => Some((*name).clone()),
        _ => None,
    }
}

/// What is in `folder`, by paths from there.
pub(crate) fn within<'a>(tree: &'a Tree, folder: &'a [u8]) -> impl Iterator<Item = (&'a [u8], &'a Entry)> {
    let skipped = if folder.is_empty() { 0 } else { folder.len() + 1 };
    tree.inside(folder).map(move |(path, entry)| (&path[skipped..], entry))
}

/// Other links count too: with `a -> .`, the target `a/..` is outside.
fn leads_out(tree: &Tree, link: &[u8]) -> bool {
    let (mut here, mut rest, mut links) = (Vec::new(), link.rsplit_str("/").collect::<Vec<_>>(), 0);
    while let Some(name) = rest.pop().filter(|_| links <= MOST_LINKS) {
        match name {
            b"" | b"." => {}
            b".." if here.pop().is_none() => return true,
            b".." => {}
            _ => {
                here.push(name);
                match tree.get(&here.join(&b'/')) {
                    Some(Entry::Link(target)) if target.starts_with(b"/") => return true,
                    Some(Entry::Link(target)) => {
                        here.pop();
                        rest.extend(target.rsplit_str("/"));
                        links += 1;
                    }
                    _ => {}
                }
            }
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_judged_by_where_it_really_leads() {
        let mut tree = Tree::default();
        let links = [
            ("here", ".", false),
            ("d/up", "../x", false),
            ("loop", "loop", false),
            ("root", "/etc", true),
            ("d/out", "../..", true),
            ("sly", "here/..", true),
        ];
        links.iter().for_each(|(path, target, _)| tree.insert(path.as_bytes(), Entry::Link((*target).into())));
        for (path, _, expected) in links {
            assert_eq!(leads_out(&tree, path.as_bytes()), expected, "{path}");
        }
    }
}
