//! Makes Git give the same answers in the copy as in the checkout, from a repository of the copy's own.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bstr::ByteSlice;
use forge_engine::{Blame, Problem};
use walkdir::WalkDir;

use super::checkout::copy_tree;

/// Git sets these for its hooks. In the copy they would lead back to the user's repository.
pub const LOCATING_VARIABLES: [&str; 4] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"];

/// The top of the Git checkout that holds `root`, or `root` itself if there is none.
pub fn top_of(root: &Path) -> PathBuf {
    let top = path_from_git(root, "--show-toplevel").ok().filter(|top| root.starts_with(top));
    top.unwrap_or_else(|| root.to_owned())
}

/// Copies what a checkout has outside the workspace at `root`: its tracked files, and its `.git`.
pub fn copy_the_rest(top: &Path, root: &Path, top_copy: &Path, with_git: bool) -> Result<(), Problem> {
    for name in listed(top, &["ls-files", "-z"])? {
        let path = top.join(&name);
        if !path.starts_with(root) && path.symlink_metadata().is_ok() {
            // A submodule is listed as one name, and becomes an empty folder.
            copy_tree(&path, &top_copy.join(&name), &|inner| inner == path)?;
        }
    }
    if with_git {
        copy_tree(&top.join(".git"), &top_copy.join(".git"), &|_| true)?;
    }
    Ok(())
}

/// Readies each repository in the copy, submodules too.
pub fn settle(top: &Path, top_copy: &Path) -> Result<(), Problem> {
    let mut work_trees = Vec::new();
    let mut walk = WalkDir::new(top_copy).into_iter();
    while let Some(entry) = walk.next() {
        let entry = entry.map_err(std::io::Error::from)?;
        if entry.file_name() == ".git" {
            work_trees.extend(entry.path().parent().map(Path::to_owned));
            if entry.file_type().is_dir() {
                walk.skip_current_dir();
            }
        }
    }
    for copy in work_trees {
        let original = top.join(copy.strip_prefix(top_copy).unwrap_or(Path::new("")));
        // What Git does not take for a repository in the checkout is none in the copy either.
        if !path_from_git(&original, "--show-toplevel").is_ok_and(|found| found == original) {
            continue;
        }
        if !path_from_git(&copy, "--git-common-dir").is_ok_and(|folder| folder.starts_with(top_copy)) {
            give_own_repository(&original, &copy)?;
        }
        if !path_from_git(&copy, "--show-toplevel").is_ok_and(|found| found == copy) {
            git(&copy, &["config", "core.worktree", &copy.to_string_lossy()], b"")?;
        }
        hide_what_copying_changed(&original, &copy)?;
    }
    Ok(())
}

/// Replaces the `.git` of a linked worktree or a submodule, which leads out of the copy, with a whole repository.
fn give_own_repository(original: &Path, copy: &Path) -> Result<(), Problem> {
    let shared = path_from_git(original, "--git-common-dir")?;
    let own = path_from_git(original, "--git-dir")?;
    let repository = copy.join(".git");
    fs_err::remove_file(&repository)?;
    copy_tree(&shared, &repository, &|path| path != shared.join("worktrees"))?;
    if own != shared {
        copy_tree(&own, &repository, &|path| path != own.join("commondir") && path != own.join("gitdir"))?;
    }
    let config = repository.join("config").to_string_lossy().into_owned();
    git(Path::new("/"), &["config", "--file", &config, "core.worktree", ".."], b"")?;
    git(Path::new("/"), &["config", "--file", &config, "core.bare", "false"], b"")?;
    Ok(())
}

/// Excluded files and redirected links must not make the copy dirty, and neither must its new inodes.
fn hide_what_copying_changed(original: &Path, copy: &Path) -> Result<(), Problem> {
    let edited = listed(original, &["ls-files", "-z", "--modified"])?;
    let mut hidden = Vec::new();
    for name in listed(copy, &["ls-files", "-z", "--modified"])?.difference(&edited) {
        hidden.extend_from_slice(name.as_os_str().as_bytes());
        hidden.push(0);
    }
    git(copy, &["update-index", "--assume-unchanged", "-z", "--stdin"], &hidden)?;
    git(copy, &["update-index", "-q", "--unmerged", "--refresh"], b"")?;
    Ok(())
}

fn listed(folder: &Path, arguments: &[&str]) -> Result<BTreeSet<PathBuf>, Problem> {
    let printed = git(folder, arguments, b"")?;
    Ok(printed.split_str("\0").filter(|name| !name.is_empty()).map(|name| OsStr::from_bytes(name).into()).collect())
}

fn path_from_git(folder: &Path, flag: &str) -> Result<PathBuf, Problem> {
    let printed = git(folder, &["rev-parse", flag], b"")?;
    let path = OsStr::from_bytes(printed.strip_suffix(b"\n").unwrap_or(&printed));
    Ok(fs_err::canonicalize(folder.join(path))?)
}

fn git(folder: &Path, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>, Problem> {
    let mut input_file = tempfile::tempfile()?;
    input_file.write_all(input)?;
    input_file.rewind()?;
    let mut command = Command::new("git");
    // A file monitor would stay behind as a daemon, and without locks Git leaves the user's index alone.
    command.args(["-c", "core.fsmonitor=false", "--no-optional-locks"]).args(arguments);
    for name in LOCATING_VARIABLES {
        command.env_remove(name);
    }
    let output = command.current_dir(folder).stdin(Stdio::from(input_file)).output()?;
    if !output.status.success() {
        let message = format!("git {} fails in {}: {}", arguments[0], folder.display(), output.stderr.trim().as_bstr());
        return Err(Problem::new(Blame::Machine, message));
    }
    Ok(output.stdout)
}
