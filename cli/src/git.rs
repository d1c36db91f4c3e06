//! Runs Git in the workspace.

use std::process::{Command, Stdio};

use bstr::{BString, ByteSlice};
use forge_engine::{Blame, Problem, RealPath, Workspace};

/// Gives what Git has printed.
pub fn git(root: &RealPath, arguments: &[&str]) -> Result<Vec<u8>, Problem> {
    let output = Command::new("git").args(arguments).current_dir(root.as_path()).stdin(Stdio::null()).output();
    let output =
        output.map_err(|error| Problem::new(Blame::Machine, format!("cannot run git: {error}")).hint("install it"))?;
    if !output.status.success() {
        return Err(Problem::input(format!("git {}: {}", arguments[0], output.stderr.trim().as_bstr()))
            .hint("in a shallow clone, fetch that commit first"));
    }
    Ok(output.stdout)
}

/// Runs a Git command that lists paths with `-z`. Gives them from the workspace's root, without the excluded ones.
pub fn list_paths(workspace: &Workspace, arguments: &[&str]) -> Result<Vec<BString>, Problem> {
    let mut paths = Vec::new();
    for name in git(&workspace.root, arguments)?.split_str("\0") {
        // `--directory` ends a folder's name with a slash.
        let name = name.trim_end_with(|c| c == '/');
        if !name.is_empty() && !workspace.excludes(&workspace.root.join(name)) {
            paths.push(name.into());
        }
    }
    Ok(paths)
}
