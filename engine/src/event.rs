//! All that a build has to say. Whatever is shown or reported is drawn from these.

use bstr::BString;
use forge_cache::{Key, Traffic, Tree};
use serde::{Deserialize, Serialize};

use crate::{Case, Info, Origin, Placement, Problem, Trace};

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
    /// A worker has taken it. The farm may not say which.
    Placed {
        id: usize,
        info: Info,
        placement: Placement,
    },
    /// A started action was taken back, to run later or never.
    Withdrawn {
        id: usize,
    },
    Finished(Finished),
    /// The machine or the farm lacks what an action needs. The problem is the end of a sentence about its target.
    Unrun {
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
    /// A snapshot shows that this many actions, for which there is no other event, are up to date.
    Unchanged(usize),
    /// Everything is looked up again from the start, and reported again.
    Restarted,
    Note(String),
    Warning(String),
    /// A warning about the remote cache, which the same command need not give again.
    RemoteTrouble(String),
    /// The totals of the whole command.
    Traffic(Traffic),
    FarmTraffic(Traffic),
    Problem(Problem),
    TestPlanned(TestPlan),
    /// These cases cannot run, for a failure that has its own event.
    Blocked {
        target: String,
        cases: Vec<Case>,
    },
    /// A test target that was asked for and did not pass, whether or not any of it ran.
    TestUnfinished {
        target: String,
    },
}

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
    /// Of a success that has cases.
    pub origin: Option<Box<Origin>>,
    /// Of a test that has just failed, or passed on a retry: `test.log`, and what its judge adds.
    pub exhibits: Option<Tree>,
    pub failure: Option<Box<Failure>>,
    pub memory: Memory,
    pub trace: Box<Trace>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub problem: Problem,
    pub arguments: Vec<BString>,
    /// See [`crate::Judgement::filter`].
    pub filter: Option<String>,
}

/// How a test target is split, and this machine's part in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TestPlan {
    pub target: String,
    /// The same on every machine that splits the same cases in the same way.
    pub fingerprint: Key,
    pub shards: usize,
    /// From 0.
    pub own: Vec<usize>,
    pub needs_device: bool,
    /// Whether a filter of the command line may have left it no case.
    pub is_filtered: bool,
}

impl Finished {
    /// For work of forge's own that counts as an action.
    pub fn quietly(id: usize, info: Info, seconds: Option<f64>) -> Self {
        let (output, cases, origin, exhibits, failure, memory) = Default::default();
        let trace = Box::new(Trace::named(Key::of(&info)));
        Self { id, info, seconds, output, repeats_output: false, cases, origin, exhibits, failure, memory, trace }
    }
}

/// What an action took while it ran, in bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Memory {
    /// Of its largest process, or of all together if it was watched.
    pub peak: u64,
    /// If it was watched: seconds from its start, and all its processes together.
    pub samples: Vec<(f64, u64)>,
}
