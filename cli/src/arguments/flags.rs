//! The groups of flags that several commands share.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use forge_cache::Namespace;
use forge_rules::{Partition, TagFilter};
use serde::Deserialize;

use super::{name_and_value, restore_minus};

#[derive(Args)]
pub struct FarmFlags {
    /// A farm to run actions on: grpc://HOST:PORT or grpcs://HOST:PORT
    #[arg(long, value_name = "URL", env = "FORGE_REMOTE_EXECUTOR", hide_env_values = true)]
    pub remote_executor: Option<String>,
    /// Actions to have on the farm or in its queue [default: 64]
    #[arg(long, value_name = "N")]
    pub remote_jobs: Option<NonZero<u16>>,
    /// Give up on an action that is queued while nothing runs for so long [default: 600]
    #[arg(long, value_name = "SECONDS")]
    pub remote_wait: Option<NonZero<u32>>,
}

#[derive(Args)]
pub struct CacheFolderFlag {
    /// Where results are kept [default: forge in the XDG cache folder]
    #[arg(long, value_name = "DIR", env = "FORGE_CACHE_DIR")]
    pub cache_dir: Option<OsString>,
}

#[derive(Clone, Copy, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DigestChoice {
    /// The best that the remote cache takes
    #[value(alias = "")]
    Auto,
    Blake3,
    Sha256,
}

#[derive(Args)]
pub struct Watching {
    /// How to see what actions read [default: auto]
    #[arg(long, value_name = "WHICH", env = "FORGE_SANDBOX")]
    pub sandbox: Option<SandboxName>,
}

#[derive(Clone, Copy, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SandboxName {
    /// The first of the others that this machine allows
    #[value(alias = "")]
    Auto,
    /// Needs user namespaces and /dev/fuse
    Fuse,
    /// Needs user namespaces and ptrace
    Trace,
    /// Needs only ptrace, as in a default container
    Rewrite,
}

#[derive(Args)]
pub struct Selected {
    /// Labels and patterns: //miopen:gtest, :all, //..., or -//slow/... to leave some out
    #[arg(default_value = "...", value_parser = restore_minus)]
    pub patterns: Vec<String>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args)]
pub struct Options {
    /// Cores to use [default: all]
    #[arg(short, long, value_name = "N")]
    pub jobs: Option<NonZero<usize>>,
    /// After a failure, go on with all that does not depend on it
    #[arg(short, long)]
    pub keep_going: bool,
    /// Fail if anything but a test is not in the cache
    #[arg(long)]
    pub no_build: bool,
    /// Only the targets that `forge affected --since REV` lists
    #[arg(long, value_name = "REV")]
    pub affected_since: Option<String>,
    /// Compile only this source, in each project of the targets
    #[arg(long = "file", value_name = "PATH")]
    pub files: Vec<PathBuf>,
    /// Run actions again, and fail if their outputs differ from the cached ones [default: all]
    #[arg(long, value_name = "PART OF NAME", num_args = 0..=1, default_missing_value = "", require_equals = true)]
    pub check_determinism: Option<String>,
    /// Run actions again although they are cached, and replace their results [default: all]
    #[arg(long, value_name = "PART OF NAME", num_args = 0..=1, default_missing_value = "", require_equals = true)]
    #[arg(conflicts_with_all = ["no_build", "check_determinism"])]
    pub rerun: Option<String>,
    /// Only the targets with these tags: + is and, a comma is or, and - leaves out
    #[arg(long, value_name = "TAGS", allow_hyphen_values = true)]
    pub tags: Option<TagFilter>,
    #[command(flatten)]
    pub reports: Reports,
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub tests: Tests,
}

#[derive(Args)]
#[command(next_help_heading = "Tests")]
pub struct Tests {
    /// Only some cases: a filter of GoogleTest, a regular expression of CTest, or a -k or a node of pytest
    #[arg(long, value_name = "FILTER", allow_hyphen_values = true)]
    pub test_filter: Option<String>,
    /// Set a variable for tests. Without a value it has yours
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub test_env: Vec<String>,
    /// Whose output to show
    #[arg(long, value_name = "WHICH", default_value = "errors")]
    pub test_output: OutputChoice,
    /// Run the tests even if they have passed before
    #[arg(long)]
    pub no_cache_tests: bool,
    /// Also run the cases that `select = "functions"` would reuse, and fail if it has missed a failure
    #[arg(long, conflicts_with_all = ["no_cache_tests", "runs_per_test"])]
    pub audit_selection: bool,
    /// Run each test this often, cached or not. It passes if every run does
    #[arg(long, value_name = "N", default_value = "1")]
    pub runs_per_test: NonZero<u32>,
    /// Run each test, or the program of `forge run`, under a command such as gdb, with your terminal and no timeout
    #[arg(long, value_name = "CMD")]
    pub run_under: Option<String>,
    /// Run only this machine's share of the shards, from 1
    #[arg(long, value_name = "I/N")]
    pub partition: Option<Partition>,
    /// Divide the cases among the partitions by their times in an earlier --summary-json
    #[arg(long, value_name = "FILE", requires = "partition")]
    pub timings: Option<PathBuf>,
    /// Let the tests with the tag `no-sandbox` run as you, with all your files and your network
    #[arg(long)]
    pub allow_no_sandbox: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum OutputChoice {
    /// That of the shards that fail
    Errors,
    /// That of cached ones too
    All,
    /// As it comes, from one shard at a time
    Streamed,
}

#[derive(Args)]
pub struct Reports {
    /// Write what ran and what was cached as JSON, on failure too
    #[arg(long, value_name = "FILE")]
    pub summary_json: Option<PathBuf>,
    /// Write the verdict of each case as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Draw the memory of the actions that run, over time
    #[arg(long, value_name = "FILE")]
    pub memory_svg: Option<PathBuf>,
}

#[derive(Args)]
pub struct Common {
    /// Give a value to a `param()` of the BUILD files
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = name_and_value)]
    pub parameters: Vec<(String, String)>,
    /// Add the flags of [config.NAME] in the settings
    #[arg(long = "config", value_name = "NAME")]
    pub configs: Vec<String>,
    #[command(flatten)]
    pub cache_folder: CacheFolderFlag,
    #[command(flatten)]
    pub watching: Watching,
    /// A shared cache to read: grpc://HOST:PORT, grpcs://HOST:PORT or s3://BUCKET/PREFIX
    // Not parsed here, where an error would repeat it and any password in it.
    #[arg(long, value_name = "URL", env = "FORGE_REMOTE_CACHE", hide_env_values = true)]
    pub remote_cache: Option<String>,
    #[command(flatten)]
    pub farm: FarmFlags,
    /// Write to the remote cache too
    #[arg(long)]
    pub remote_upload: bool,
    /// Write results under this name, and read there and then from the trusted namespace
    #[arg(long, value_name = "NAME")]
    pub cache_namespace: Option<Namespace>,
    /// The hash that names files [default: auto]
    #[arg(long, value_name = "FUNCTION", env = "FORGE_DIGEST")]
    pub digest: Option<DigestChoice>,
    /// Download nothing, and leave the remote cache and the farm alone
    #[arg(long)]
    pub offline: bool,
    /// Fail rather than add to forge.lock
    #[arg(long)]
    pub locked: bool,
}

fn variable(text: &str) -> Result<String, &'static str> {
    if text.is_empty() || text.starts_with('=') { Err("it needs a name") } else { Ok(text.to_owned()) }
}

/// How `forge init` configures the project.
#[derive(Args)]
pub struct InitFlags {
    /// A definition for CMake
    #[arg(short = 'D', value_name = "NAME=VALUE", value_parser = name_and_value)]
    pub defines: Vec<(String, String)>,
    /// Take the variables of this configure preset
    #[arg(long, value_name = "NAME")]
    pub preset: Option<String>,
    /// Take the settings that were chosen for this build folder of CMake
    #[arg(long, value_name = "BUILD_DIR", conflicts_with = "preset")]
    pub from: Option<PathBuf>,
}
