//! Makes an install tree work at another place than the prefix that it was built for.
//!
//! Most CMake packages find their files relative to themselves. A `.pc` file, a `foo-config` script or a hand-written
//! package names the prefix instead, and would lead another project to the machine's own `/usr/local`.

use bstr::ByteSlice;
use forge_cache::{Entry, Store, Tree};
use forge_engine::{Problem, ViewPath};

/// The ends of the names of the files that tell other builds where a package is.
const PACKAGE_FILES: [&str; 4] = [".pc", ".cmake", ".la", "-config"];

/// `tree`, with `place` wherever its package files and its links name one of its own files by one of `prefixes`.
pub(super) fn relocated(tree: &Tree, prefixes: &[ViewPath], place: &str, store: &Store) -> Result<Tree, Problem> {
    let rewrite = |text: &[u8]| prefixes.iter().fold(text.to_vec(), |text, prefix| replace(&text, prefix, place, tree));
    let mut relocated = tree.clone();
    for (path, entry) in tree.iter() {
        match entry {
            Entry::Link(target) => relocated.insert(path, Entry::Link(rewrite(target).into())),
            Entry::File { digest, mode } if PACKAGE_FILES.iter().any(|end| path.ends_with_str(end)) => {
                let text = store.read_blob(digest)?;
                if !text.contains(&0) {
                    relocated.insert(path, Entry::File { digest: store.add_bytes(&rewrite(&text))?, mode: *mode });
                }
            }
            _ => {}
        }
    }
    Ok(relocated)
}

/// A path under `prefix` that the tree does not have is another package's, and stays as it is.
fn replace(text: &[u8], prefix: &ViewPath, place: &str, tree: &Tree) -> Vec<u8> {
    let is_in_a_path = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._+-".contains(byte);
    let mut replaced = Vec::new();
    for word in text.chunk_by(|a, b| is_in_a_path(a) == is_in_a_path(b)) {
        // A flag such as `-I` or `-isystem` may come right before the path.
        let start = if word.starts_with(b"-") { word.find_byte(b'/').unwrap_or(0) } else { 0 };
        let (flag, path) = word.split_at(start);
        // After a variable, as in `${prefix}/lib`, a slash starts no absolute path.
        let follows_a_variable = flag.is_empty() && replaced.last().is_some_and(|last| b"})".contains(last));
        match path.strip_prefix(prefix.as_bytes()) {
            Some(rest) if !follows_a_variable && !prefix.is_root() && is_in(tree, rest) => {
                replaced.extend([flag, place.as_bytes(), rest].concat());
            }
            _ => replaced.extend_from_slice(word),
        }
    }
    replaced
}

/// `rest` is what follows the prefix in a path.
fn is_in(tree: &Tree, rest: &[u8]) -> bool {
    let path = ViewPath::new(rest);
    (rest.is_empty() || rest.starts_with(b"/")) && (path.is_root() || tree.get(&path.as_bytes()[1..]).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_trees_own_paths_are_rewritten() {
        let mut tree = Tree::default();
        tree.insert(b"include/a", Entry::FOLDER);
        let text = "prefix=/opt/a\n-I/opt/a/include/a -I/opt/a/other /opt/ab /x/opt/a ${root}/opt/a \"/opt/a/\"";
        let expected = "prefix=/new\n-I/new/include/a -I/opt/a/other /opt/ab /x/opt/a ${root}/opt/a \"/new/\"";
        assert_eq!(replace(text.as_bytes(), &ViewPath::new("/opt/a"), "/new", &tree).as_bstr(), expected);
    }
}
