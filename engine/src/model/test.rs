//! Tests: actions whose success is more than an exit status, and which may take several processes.

use std::time::Duration;

use forge_cache::{Key, Store, Tree};
use forge_sandbox::{Command, Error, Layer, Run, Secrets, ViewPath};
use serde::{Deserialize, Serialize};

use super::Action;

/// The message of a case that counts as skipped because its source disables it.
pub const DISABLED: &str = "disabled";

/// Runs one shard of a test and reads its verdicts, or lists its cases. The rules implement it for each test framework.
pub trait TestRunner: Send + Sync {
    /// A hash of all that the verdicts depend on, apart from the action and what it reads. It is in the recipe key.
    fn key(&self) -> Key;

    /// The same for every shard of one test, whatever `--test-filter` selects. `None` for a runner that only lists cases.
    fn test_identity(&self) -> Option<Key>;

    /// Runs the action's command through `processes`, as often as it takes to give each case a verdict.
    fn run_test(&self, processes: &mut dyn ProcessLauncher) -> Result<TestOutcome, Error>;

    /// The shard's cases, each marked as not run for the reason `why`.
    fn cases_not_run(&self, why: &str) -> Vec<Case>;
}

/// Runs the commands of one action, each in a sandbox of its own on the same view.
pub trait ProcessLauncher {
    fn action(&self) -> &Action;

    fn store(&self) -> &Store;

    /// The suite and the name of each case that failed when this action last ran on this machine.
    fn failed_last_time(&self) -> &[(String, String)];

    /// Runs the action's command as `change` leaves it. All that `change` depends on must be in [`TestRunner::key`].
    fn run_process(&mut self, change: Box<dyn FnOnce(&mut Command) + '_>) -> Result<Run, Error>;

    /// For how long the commands have waited for downloads so far.
    fn time_spent_fetching(&self) -> Duration;

    /// All that the commands have written so far.
    fn written(&self) -> &Layer;

    /// Adds a line of forge's own to the action's log.
    fn log(&mut self, line: &str);

    /// Tells the user something at once. `text` is the end of a sentence about the action.
    fn note(&self, text: &str);
}

/// What a [`TestRunner`] has found.
#[derive(Default)]
pub struct TestOutcome {
    pub cases: Vec<Case>,
    /// Why the action has failed, as the end of a sentence about it. `None` if it has passed.
    pub failure_reason: Option<String>,
    /// The `--test-filter` that would run the failed cases alone.
    pub filter: Option<String>,
    /// Whether a pass says too little to be stored.
    pub is_uncacheable: bool,
    /// The files that a person may want to see, beside the log, if all did not go well.
    pub test_outputs: Tree,
    /// Whether nothing reads the files that the test wrote, so that those with a secret can be left out of its result.
    pub has_no_readers: bool,
    /// Which code of the action's [`Action::selection`] its processes have run, if that is known. It can be part of a path.
    pub code_run: Option<String>,
    /// Files that it wrote and that are of no further use.
    pub spent_files: Vec<ViewPath>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub suite: String,
    pub name: String,
    pub verdict: Verdict,
    pub seconds: f64,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Failed,
    Skipped,
    NotRun,
    /// It failed, and then passed.
    Flaky,
}

impl Verdict {
    pub fn is_worse_than(self, other: Self) -> bool {
        let best_to_worst = [Self::Skipped, Self::Passed, Self::Flaky, Self::NotRun, Self::Failed];
        let rank = |verdict| best_to_worst.iter().position(|ranked| *ranked == verdict);
        rank(self) > rank(other)
    }
}

impl Case {
    /// Its name with its suite's, if it has a suite.
    pub fn shown_name(&self) -> String {
        if self.suite.is_empty() { self.name.clone() } else { format!("{}.{}", self.suite, self.name) }
    }

    pub(crate) fn full_name(&self) -> (&str, &str) {
        (&self.suite, &self.name)
    }

    pub(crate) fn mask(&mut self, secrets: &Secrets) {
        if !secrets.is_empty() {
            self.suite = secrets.mask_name(&self.suite);
            self.name = secrets.mask_name(&self.name);
            self.message = secrets.mask_text(&self.message);
        }
    }

    /// Reports this failed case as flaky among the `cases` of the run that then passed. A failure of a shard as a whole
    /// is none of those cases, and is added to them.
    pub fn mark_flaky_in(self, cases: &mut Vec<Self>) {
        let message = format!("it passed when forge ran it again, after this: {}", self.message);
        let flaky = Self { verdict: Verdict::Flaky, message, ..self };
        match cases.iter_mut().find(|case| case.full_name() == flaky.full_name()) {
            Some(case) => *case = Self { seconds: case.seconds, ..flaky },
            None => cases.push(flaky),
        }
    }
}
