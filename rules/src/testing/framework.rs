//! What each kind of test gives the shard runner: a way to run some of its cases, and their verdicts.

use std::collections::VecDeque;

use forge_cache::Key;
use forge_engine::{Case, Exit, RunError, Verdict};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Name;
use super::spawner::ProcessSpawner;

/// How one kind of test (GoogleTest, CTest, pytest, a script) starts a shard's cases and reads their verdicts.
pub(super) trait Framework: Send + Sync {
    /// A hash of all that [`Self::run`] depends on beside the action. It is part of the shard's key.
    fn key(&self) -> Key;

    /// The shard's cases, or none if they are not known before it runs.
    fn known_cases(&self) -> &[Name] {
        &[]
    }

    /// Whether the framework can run a part of the shard. If not, it is only ever asked for [`CaseSelection::All`].
    fn can_select(&self) -> bool;

    /// Whether the cases that failed last time may run first, and so without the files of those before them.
    fn may_start_with_failures(&self) -> bool {
        self.can_select()
    }

    /// Runs the selected cases once. Going on after a crash, and retrying, are the shard runner's jobs.
    fn run(&self, spawner: &mut ProcessSpawner<'_>, selection: &CaseSelection) -> Result<Round, RunError>;

    /// The value of `--test-filter` that runs some or all of `failed`, which is never empty.
    fn filter_for(&self, failed: &[Name]) -> Option<String>;
}

/// Which of a shard's cases to run.
pub(super) enum CaseSelection {
    All,
    Only(FxHashSet<Name>),
    Except(FxHashSet<Name>),
}

impl CaseSelection {
    pub fn covers(&self, name: &Name) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.contains(name),
            Self::Except(names) => !names.contains(name),
        }
    }
}

/// How a test process ended.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum ProcessEnd {
    /// The framework finished, whether or not its cases passed.
    #[default]
    Normal,
    /// The process died early. Another process may run the cases that this one never reached.
    Crashed,
    TimedOut,
}

impl ProcessEnd {
    /// The end of a process that stopped before its framework had finished.
    pub fn cut_short_by(exit: Exit) -> Self {
        if matches!(exit, Exit::TimedOut(_)) { Self::TimedOut } else { Self::Crashed }
    }
}

/// The results of running a selection of cases. The shard runner merges later rounds into the first.
#[derive(Default)]
pub(super) struct Round {
    /// Every selected case, whether or not it ran.
    pub cases: Vec<Case>,
    /// What went wrong that no failed case explains.
    pub failure_reason: Option<String>,
    pub end: ProcessEnd,
    /// The cases that did not fail, but whose process did. The process's exit status may also stand for a fault of
    /// theirs, such as a leak.
    pub unconfirmed: FxHashSet<Name>,
}

impl Round {
    /// The names of the cases that have one of `verdicts`.
    pub fn names_with(&self, verdicts: &[Verdict]) -> impl Iterator<Item = Name> {
        self.cases.iter().filter(|case| verdicts.contains(&case.verdict)).map(Name::of)
    }

    pub fn has(&self, verdict: Verdict) -> bool {
        self.cases.iter().any(|case| case.verdict == verdict)
    }

    /// Whether every case has run and nothing has failed. Some cases may still be unconfirmed.
    pub fn is_passing(&self) -> bool {
        self.failure_reason.is_none() && !self.has(Verdict::Failed) && !self.has(Verdict::NotRun)
    }

    /// Calls `merge_case` with each case of this round, and with the case of the same name in `later` if there is one.
    /// Cases that share a name are paired in order. Returns the cases of `later` that are left over.
    pub fn merge(&mut self, later: Vec<Case>, mut merge_case: impl FnMut(&mut Case, Option<Case>)) -> Vec<Case> {
        let mut by_name: FxHashMap<Name, VecDeque<Case>> = FxHashMap::default();
        for case in later {
            by_name.entry(Name::of(&case)).or_default().push_back(case);
        }
        for case in &mut self.cases {
            let rerun = by_name.get_mut(&Name::of(case)).and_then(VecDeque::pop_front);
            merge_case(case, rerun);
        }
        by_name.into_values().flatten().collect()
    }
}
