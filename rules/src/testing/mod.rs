//! Tests of every kind.
//!
//! A kind splits a target into [`Shard`]s, each with a [`Framework`] that reads one process's verdicts. What follows a
//! crash or a failure is the same for all ([`shard_runner`]), and so are partitions, order and coverage ([`tester`]).

pub(crate) mod coverage;
pub(crate) mod ctest;
pub(crate) mod each_source;
mod framework;
pub(crate) mod gtest;
mod junit;
mod layout;
mod options;
pub(crate) mod pytest;
mod recording;
pub(crate) mod script;
mod selected_program;
mod selection;
mod shard_runner;
mod spawner;
mod tester;
mod timings;

use std::sync::Arc;

use forge_engine::{Action, Case, Run, Verdict, ViewPath};
use serde::Serialize;

use self::framework::{CaseSelection, Framework, ProcessEnd, Round};
pub use self::options::{Partition, TagFilter, TestOptions, TestOutput};
pub(crate) use self::selection::Select;
use self::spawner::ProcessSpawner;
use self::tester::Shard;
pub(crate) use self::tester::Tester;
pub use self::tester::unused_card_problem;
pub use self::timings::Timings;

/// What forge and a test tell each other is in here.
const TEST_FOLDER: &str = "/forge/test";
const REPORT: &str = "/forge/test/report.xml";
const PREMATURE_EXIT: &str = "/forge/test/running";
const UNDECLARED_OUTPUTS: &str = "/forge/test/outputs";
const SHARD_STATUS: &str = "/tmp/shard_status";
/// In bytes. The rest is in the log.
const LONGEST_MESSAGE: usize = 16 << 10;

/// The name of one test case.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
struct Name {
    /// Empty where the tool has no such thing.
    suite: String,
    case: String,
}

impl Name {
    /// A name without a suite.
    fn alone(case: &str) -> Self {
        Self { suite: String::new(), case: case.to_owned() }
    }

    fn of(case: &Case) -> Self {
        Self { suite: case.suite.clone(), case: case.name.clone() }
    }

    /// The result of the case of this name.
    fn with(&self, verdict: Verdict, message: &str) -> Case {
        let message = message[..message.floor_char_boundary(LONGEST_MESSAGE)].to_owned();
        Case { suite: self.suite.clone(), name: self.case.clone(), verdict, seconds: 0.0, message }
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}{}", self.suite, if self.suite.is_empty() { "" } else { "." }, self.case)
    }
}

fn set_variable(action: &mut Action, name: &str, value: impl ToString) {
    Arc::make_mut(&mut action.environment).insert(name.to_owned(), value.to_string());
}

/// Sets Bazel's variables for a shard, or with another `prefix` GoogleTest's.
fn set_shard(action: &mut Action, prefix: &str, index: usize, total: usize) {
    set_variable(action, &format!("{prefix}_TOTAL_SHARDS"), total);
    set_variable(action, &format!("{prefix}_SHARD_INDEX"), index);
    set_variable(action, &format!("{prefix}_SHARD_STATUS_FILE"), SHARD_STATUS);
}

fn shard_name(index: usize, total: usize) -> String {
    format!("shard {} of {total}", index + 1)
}

/// The name of a set of `count` cases.
fn name_of_set(first: &str, count: usize) -> String {
    if count == 1 { first.to_owned() } else { format!("{first} and {} more", count - 1) }
}

/// Hashes `name` to a number below `buckets`.
/// The number is the same on every machine and in every release, whatever other names there are.
fn bucket(name: &[u8], buckets: usize) -> usize {
    let hash = forge_cache::DigestFunction::Blake3.digest(name).hash.0;
    u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]]) as usize % buckets
}

/// A failure reason, if the process left [`PREMATURE_EXIT`] behind. A framework makes that file when it starts, and
/// removes it when it ends.
fn exited_early(run: &Run) -> Option<String> {
    run.layer.get(&ViewPath::new(PREMATURE_EXIT)).map(|_| "exited before its test framework had finished".to_owned())
}
