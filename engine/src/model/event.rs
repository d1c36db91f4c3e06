//! All that a build has to say. Whatever is shown or reported is drawn from these.

use bstr::BString;
use forge_cache::{Key, Tree};
use serde::{Deserialize, Serialize};

use super::{ActionMetadata, Case, Info, MemoryUse, Origin, Placement, Problem, SharedFiles};

/// An `id` tells the actions of one build apart.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// One more action is needed. The total grows as the graph expands.
    Needed,
    /// An action was not in the cache, and runs now.
    Started {
        id: usize,
        info: Info,
    },
    /// A started action waits for a worker of the farm.
    Queued {
        id: usize,
    },
    /// A worker of the farm has taken an action. The farm may not say which worker.
    Placed {
        id: usize,
        info: Info,
        placement: Placement,
    },
    /// A started action was taken back, to run later or never.
    TakenBack {
        id: usize,
    },
    Finished(Finished),
    /// The machine or the farm lacks what an action needs. The problem is the end of a sentence about its target.
    CannotRun {
        info: Info,
        cases: Vec<Case>,
        problem: Problem,
    },
    /// So many bytes of a download have arrived.
    Transfer {
        name: String,
        done: u64,
        total: Option<u64>,
    },
    TransferEnded {
        name: String,
    },
    /// The last run of the command shows that so many actions, for which there is no other event, are up to date.
    Unchanged {
        actions: usize,
        /// How long the runs took that made their results.
        seconds_saved: f64,
    },
    /// Everything is looked up again from the start, and reported again.
    Restarted,
    Note(String),
    /// A warning about the build. A replay of the build gives it again.
    Warning(String),
    /// A warning about the remote cache. A replay of the build does not give it again.
    RemoteTrouble(String),
    Problem(Problem),
    TestPlanned(TestPlan),
    /// The verdicts of a finished shard count for nothing, since it has missed another's files. Its cases run again.
    Discarded {
        id: usize,
    },
    /// What the tests of this machine's partition have changed and used.
    FilesOfPartition {
        target: String,
        files: SharedFiles,
    },
    /// A process of this test target has opened its device.
    DeviceOpened {
        target: String,
    },
    /// A test target that was asked for has not passed, whether or not any of it ran.
    TestUnfinished {
        target: String,
    },
}

/// An action that has its result, from the cache or from a run, or that has failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finished {
    pub id: usize,
    pub info: Info,
    /// How long it ran, or `None` for a hit.
    pub seconds: Option<f64>,
    /// The part of its output to show.
    pub output: BString,
    /// Whether a hit would show that output too.
    pub repeats_output: bool,
    pub cases: Vec<Case>,
    /// Where its cases ran, if it has passed and has any.
    pub origin: Option<Box<Origin>>,
    /// For a test that has just failed or turned out flaky: its log as `test.log`, and the files that it wrote.
    pub test_outputs: Option<Tree>,
    pub failure: Option<Box<Failure>>,
    pub memory: MemoryUse,
    pub metadata: Box<ActionMetadata>,
}

impl Finished {
    /// For work of forge's own that counts as an action, and has nothing to show.
    pub fn quietly(id: usize, info: Info, seconds: Option<f64>) -> Self {
        Self {
            id,
            metadata: Box::new(ActionMetadata::new(Key::of(&info), true)),
            info,
            seconds,
            output: BString::default(),
            repeats_output: false,
            cases: Vec::new(),
            origin: None,
            test_outputs: None,
            failure: None,
            memory: MemoryUse::default(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub problem: Problem,
    /// The command that failed.
    pub arguments: Vec<BString>,
    /// See [`crate::TestOutcome::filter`].
    pub filter: Option<String>,
}

/// How a test target is split into shards, and this machine's part in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TestPlan {
    pub target: String,
    /// The same on every machine that splits the same cases in the same way.
    pub fingerprint: Key,
    pub shards: usize,
    /// The shards that this machine runs, counted from 0.
    pub own: Vec<usize>,
    pub needs_device: bool,
    /// Whether cases of one name in different shards are one case, as when a program ignores its shard's number.
    pub may_repeat_cases: bool,
    /// Whether a filter of the command line may have left it no case.
    pub is_filtered: bool,
}
