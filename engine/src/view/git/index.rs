//! The `.git/index` of a view. The real one holds the inode and the times of each file, which a view does not show.

use std::io::{Seek, Write};
use std::path::Path;
use std::sync::Arc;

use bstr::ByteSlice;
use forge_cache::{FileTime, Key};
use forge_sandbox::Error;
use rustc_hash::FxHashSet;

use super::GitAccess;
use super::repository::Repository;

impl Repository<'_> {
    pub(super) fn index(&self) -> Result<Arc<[u8]>, Error> {
        let state = &self.view.generation.git;
        if self.view.git != GitAccess::Answering {
            return state.made_once(Key::of(&("index", &self.own)), || self.index_of_any_clone());
        }
        let changes = self.view.layers.read().changes_under(&self.place, &self.view.visible);
        state.made_once(Key::of(&("index for answers", &self.own, changes)), || self.index_for_answers())
    }

    /// It holds only names, modes and contents. So a step that names it as an input has the same key in every clone.
    fn index_of_any_clone(&self) -> Result<Vec<u8>, Error> {
        let listing = self.run_git(&["ls-files", "-z", "-t", "--stage"], |_| {})?;
        let mut entries = Vec::new();
        let mut left_out = Vec::new();
        for (tag, entry) in listing.split_str("\0").filter_map(|line| line.split_once_str(" ")) {
            entries.extend([entry, b"\0"]);
            // A file that a sparse checkout (tag `S`) or `exclude` leaves out must not seem deleted.
            if let Some((_, name)) = entry.split_once_str("\t")
                && (tag == b"S" || (tag == b"H" && self.view.world.workspace.excludes(&self.work_tree.join(name))))
            {
                left_out.extend([name, b"\0"]);
            }
        }
        let folder = self.view.world.store.scratch()?;
        let index = folder.path().join("index");
        self.update(&index, &["--index-version", "2", "-z", "--index-info"], &entries.concat())?;
        self.update(&index, &["--skip-worktree", "-z", "--stdin"], &left_out.concat())
    }

    /// It marks each unchanged file as such, so that Git need not read the whole checkout through the sandbox.
    fn index_for_answers(&self) -> Result<Vec<u8>, Error> {
        let listed_at = FileTime::now();
        // Each line is a tag, a mode, an id and a stage, then a tab and a name. A changed file comes again, with `C`.
        let listing = self.run_git(&["ls-files", "-z", "-t", "--stage", "--cached", "--modified"], |_| {})?;
        let lines = listing.split_str("\0").filter_map(|line| line.split_once_str("\t"));
        let mut unchanged = FxHashSet::default();
        for (about, name) in lines {
            // Asking the disk also makes a snapshot watch the file.
            let seen = self.disk().stat(&self.work_tree.join(name))?;
            let is_settled = seen.is_some_and(|seen| !seen.signature.may_have_changed_since(listed_at));
            let is_a_submodule = about.starts_with(b"H 160000");
            if about.starts_with(b"H")
                && is_settled
                && !is_a_submodule
                && !self.view.is_in_a_layer(&self.place.join(name))
            {
                unchanged.insert(name);
            } else {
                unchanged.remove(name);
            }
        }
        let folder = self.view.world.store.scratch()?;
        let copy = folder.path().join("index");
        fs_err::copy(self.own.join("index").as_path(), &copy)?;
        let names = bstr::concat(unchanged.into_iter().flat_map(|name| [name, b"\0"]));
        self.update(&copy, &["--no-split-index", "--assume-unchanged", "-z", "--stdin"], &names)
    }

    /// Runs `git update-index` on the file `index`, and gives its bytes.
    fn update(&self, index: &Path, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>, Error> {
        let mut input_file = self.view.world.store.temporary_file()?.into_file();
        input_file.write_all(input)?;
        input_file.rewind()?;
        self.run_git(&[&["update-index", "--force-write-index"], arguments].concat(), |git| {
            git.env("GIT_INDEX_FILE", index).stdin(input_file);
        })?;
        Ok(fs_err::read(index)?)
    }
}
