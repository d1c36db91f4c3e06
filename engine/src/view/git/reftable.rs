//! The references of a repository that keeps them in a reftable.
//!
//! Such a table holds the reflogs too, and those can hold the address of a `git pull`, with its login. So a view has the
//! references alone, in Git's older format.

use bstr::ByteSlice;
use forge_cache::Key;
use forge_sandbox::Error;

use super::repository::{Repository, read_if_there};
use crate::view::ViewEntry;

const LIST_OF_TABLES: &str = "reftable/tables.list";

/// Whether the path `inside` of `.git` is one in which the older format keeps references.
pub(super) fn is_a_file_of_references(inside: &[u8]) -> bool {
    matches!(inside, b"HEAD" | b"packed-refs") || inside.starts_with(b"refs/")
}

impl Repository<'_> {
    pub(super) fn has_a_reftable(&self) -> Result<bool, Error> {
        Ok(self.disk().resolve(&self.shared.join(LIST_OF_TABLES))?.is_some())
    }

    pub(super) fn find_in_place_of_a_reftable(&self, inside: &[u8]) -> Result<Option<ViewEntry>, Error> {
        if inside.starts_with(b"refs/") {
            return Ok(None);
        }
        // Git replaces the list whenever a reference changes, so reading it makes a snapshot watch them all.
        for folder in [&self.own, &self.shared] {
            read_if_there(self.disk(), &folder.join(LIST_OF_TABLES))?;
        }
        let text = self.view.generation.git.made_once(Key::of(&("reftable", &self.own, inside)), || {
            if inside == b"HEAD" {
                self.head()
            } else {
                self.run_git(&["for-each-ref", "--format=%(objectname) %(refname)"], |_| {})
            }
        })?;
        Ok(Some(ViewEntry::text(text)))
    }

    fn head(&self) -> Result<Vec<u8>, Error> {
        let branch = self.run_git(&["branch", "--show-current"], |_| {})?;
        if branch.trim().is_empty() {
            return self.run_git(&["rev-parse", "HEAD"], |_| {});
        }
        Ok([b"ref: refs/heads/", branch.as_slice()].concat())
    }
}
