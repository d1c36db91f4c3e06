//! What this machine says of itself in the results that it makes.

use std::path::Path;

use bstr::ByteSlice;
use forge_engine::Origin;

use crate::environment::variable;
use crate::git::git;

pub fn of_this_build(workspace: &Path) -> Origin {
    let github = || {
        let [server, repository, run] = ["GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID"].map(variable);
        Some(format!("{}/{}/actions/runs/{}", server?, repository?, run?))
    };
    Origin {
        host: host(),
        commit: commit(workspace),
        link: ["BUILD_URL", "CI_JOB_URL", "BUILDKITE_BUILD_URL"].into_iter().find_map(variable).or_else(github),
        device: None,
    }
}

pub fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn commit(workspace: &Path) -> Option<String> {
    let variables = ["GIT_COMMIT", "CI_COMMIT_SHA", "GITHUB_SHA", "BUILDKITE_COMMIT"];
    checked_out(workspace).or_else(|| variables.into_iter().find_map(variable))
}

fn checked_out(workspace: &Path) -> Option<String> {
    let printed = git(&workspace.into(), &["rev-parse", "--verify", "HEAD"]).ok()?;
    Some(printed.trim().as_bstr().to_string())
}
