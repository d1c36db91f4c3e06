//! Finds the files that a project's compiles may include, without running one. It takes every branch of an `#if`.

use std::collections::BTreeSet;

use bstr::{BString, ByteSlice};
use forge_engine::{ActionView, Item, Problem, View, ViewPath};
use regex::bytes::Regex;

/// The group is the name, unless a macro gives that, or a comment or a line break comes before it.
const DIRECTIVE: &str = r#"(?-u)(?:(?:#|%:)[ \t]*(?:include|import|embed)|__has_include)(?:_next)?\b[ \t(]*(?:[<"]([^>"\n]+)[>"]|[A-Za-z_/\\])"#;
/// The endings of the files that a macro is taken to name.
const HEADERS: [&str; 12] =
    [".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tpp", ".tcc", ".def", ".txx"];

#[derive(Default)]
pub struct Includes {
    files: BTreeSet<ViewPath>,
    has_a_macro_for_a_name: bool,
}

impl Includes {
    /// `paths` are the sources, and the files and folders that flags name. `names` are those that flags may have included.
    /// Only paths under `/forge` are followed.
    pub fn find(view: &ActionView, paths: &BTreeSet<ViewPath>, names: &BTreeSet<String>) -> Result<Self, Problem> {
        let directive = Regex::new(DIRECTIVE).expect("the pattern is valid");
        let mut folders = Vec::new();
        let mut to_read = Vec::new();
        for path in paths.iter().filter(|path| path.under_forge().is_some()) {
            match view.resolve(path)?.map(|path| view.look_up(&path)).transpose()?.flatten() {
                Some(Item::Folder(_)) => folders.push(path),
                Some(_) => to_read.push(path.clone()),
                None => {}
            }
        }
        for name in names {
            to_read.extend(folders.iter().map(|folder| folder.join(name)));
        }

        let mut found = Self::default();
        let mut searched = BTreeSet::<BString>::new();
        while let Some(path) = to_read.pop() {
            let place = path.clone().without_checkout_name();
            if path.under_forge().is_none() || found.files.contains(&place) {
                continue;
            }
            let Some(text) = view.read(&path)? else { continue };
            found.files.insert(place);
            to_read.extend(view.resolve(&path)?);
            for captures in directive.captures_iter(&text) {
                let Some(name) = captures.get(1).map(|name| name.as_bytes()) else {
                    found.has_a_macro_for_a_name = true;
                    continue;
                };
                to_read.push(path.join("..").join(name));
                if searched.insert(name.into()) {
                    to_read.extend(folders.iter().map(|folder| folder.join(name)));
                }
            }
        }
        Ok(found)
    }

    pub fn may_have(&self, path: &ViewPath) -> bool {
        let is_a_header = HEADERS.iter().any(|ending| path.name().ends_with_str(ending));
        self.files.contains(path) || (self.has_a_macro_for_a_name && is_a_header)
    }
}
