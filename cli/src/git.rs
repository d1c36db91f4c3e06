//! Runs Git in the workspace.

use std::process::{Command, Stdio};

use bstr::ByteSlice;
use forge_engine::{Blame, Problem, RealPath};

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
