//! The `.git` of a fetched repository, so that a project which takes its version from Git gets a true one.
//!
//! It has the pinned commit whole, and of the commits before it only their messages and tags. That is enough for
//! `git describe` and `git rev-list --count`, and is a small part of a full clone.

use std::io::Write;

use bstr::{BString, ByteSlice};
use forge_cache::{Entry, Mode, Tree};

use super::Repository;
use crate::Result;

/// Git's own spelling of a depth without a limit. Unlike `--unshallow`, it is no error in a complete repository.
const WHOLE_DEPTH: &str = "--depth=2147483647";

impl Repository<'_> {
    /// Adds `.git` to the files of `commit`, which has been fetched.
    pub(super) fn add_history(&self, commit: &str, tree: &mut Tree) -> Result<()> {
        let store = self.context.store;
        let fetch = ["fetch", "--quiet", "--tags", "--filter=tree:0", WHOLE_DEPTH, "--", &self.remote];
        // A server that gives only what a branch or a tag names has already sent all its history.
        if self.printed(&["rev-parse", "--is-shallow-repository"])?.trim() == b"true" {
            self.run_fetch(&[&fetch[..], &[commit]].concat())?.map_err(|why| self.failed(&why))?;
        }
        let tags =
            self.printed(&["for-each-ref", "--merged", commit, "--format=%(objectname) %(refname)", "refs/tags"])?;

        let mut objects = store.temporary_file()?;
        objects.write_all(&self.printed(&["rev-list", commit])?)?;
        objects.write_all(&self.printed(&["rev-list", "--objects", "--no-walk", commit])?)?;
        objects.write_all(&tags)?;
        let made = store.scratch()?;
        let mut pack = self.git(&["pack-objects", "--quiet", "--threads=1"]);
        pack.arg(made.path().join("pack")).stdin(objects.reopen()?);
        let mut index = self.git(&["read-tree", commit]);
        index.env("GIT_INDEX_FILE", made.path().join("index"));
        for mut command in [pack, index] {
            let output = command.output()?;
            if !output.status.success() {
                return Err(self.failed(&output.stderr.trim().to_str_lossy()));
            }
        }

        let mut add = |path: &str, digest| {
            tree.insert(format!(".git/{path}").as_bytes(), Entry::File { digest, mode: Mode::FILE })
        };
        for entry in fs_err::read_dir(made.path())? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let path = if name == "index" { name } else { format!("objects/pack/{name}") };
            add(&path, store.add_file(&entry.path())?);
        }
        add("HEAD", store.add_bytes(format!("{commit}\n").as_bytes())?);
        add("packed-refs", store.add_bytes(&tags)?);
        add("config", store.add_bytes(b"[core]\n\trepositoryformatversion = 0\n")?);
        // The remote may itself be a shallow clone.
        let shallow = self.folder.path().join("shallow");
        if shallow.exists() {
            add("shallow", store.add_bytes(&fs_err::read(shallow)?)?);
        }
        tree.insert(b".git/refs", Entry::FOLDER);
        Ok(())
    }

    fn printed(&self, arguments: &[&str]) -> Result<BString> {
        self.run(arguments)?.map_err(|why| self.failed(&why))
    }
}
