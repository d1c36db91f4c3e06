//! Runs one shard to its verdict, in as many processes as that takes.
//!
//! The steps, outermost first:
//! - `run_repeatedly` runs the shard once, or as often as `--runs-per-test` says.
//! - `run_last_failures_first` begins the first run with the cases that failed last time, for an early answer.
//! - `retry_failures` gives failed cases the target's `retries`.
//! - `confirm_passes` reruns the cases that passed in a process that failed.
//! - `run_past_crashes`, which all of these call, starts a new process for the cases that a crash kept from running.

use std::sync::Arc;

use forge_cache::{Key, Tree};
use forge_engine::{Case, DISABLED, Layer, ProcessLauncher, RunError, TestOutcome, TestRunner, Verdict, ViewPath};
use rustc_hash::{FxHashMap, FxHashSet};

use super::framework::{CaseSelection, Framework, ProcessEnd, Round};
use super::selected_program::Group;
use super::spawner::ProcessSpawner;
use super::{Name, TEST_FOLDER, TestOptions, UNDECLARED_OUTPUTS};

/// Part of every shard's key. Raise it when a run that passed might now fail, so that cached passes are dropped.
const VERSION: u32 = 3;

// Limits on restarts, since a binary in which every case crashes or hangs must end too.
const MAX_CRASHES: usize = 50;
const MAX_TIMEOUTS: usize = 2;
const MAX_STARTS_WITHOUT_PROGRESS: usize = 3;

/// The [`TestRunner`] of one shard's action, for any kind of test.
pub(super) struct ShardRunner {
    pub framework: Box<dyn Framework>,
    /// The shard's name. It also names the case that stands for the shard as a whole.
    pub name: String,
    /// Disabled cases are reported as skipped, so that they are not forgotten.
    pub disabled: Vec<Name>,
    pub retries: u32,
    pub options: Arc<TestOptions>,
    /// See [`TestRunner::test_identity`].
    pub identity: Key,
    /// If the functions that it runs are recorded.
    pub group: Option<Group>,
}

impl TestRunner for ShardRunner {
    fn key(&self) -> Key {
        let key = Key::of(&(VERSION, self.framework.key(), &self.disabled, self.retries, self.options.coverage));
        if self.group.is_some() { Key::of(&(key, forge_selection::VERSION)) } else { key }
    }

    fn test_identity(&self) -> Option<Key> {
        Some(self.identity)
    }

    fn run_test(&self, processes: &mut dyn ProcessLauncher) -> Result<TestOutcome, RunError> {
        let mut spawner = ProcessSpawner::new(processes, &self.options, self.group.as_ref());
        let round = if self.options.run_under.is_some() {
            self.framework.run(&mut spawner, &CaseSelection::All)?
        } else {
            self.run_repeatedly(&mut spawner)?
        };
        let failed = Vec::from_iter(round.names_with(&[Verdict::Failed]));
        let failure_reason = self.failure_reason(&round);

        let mut cases = round.cases;
        // A report in which no case has failed must never come from a failed run.
        if let Some(reason) = &failure_reason
            && failed.is_empty()
        {
            cases.push(self.whole_shard().with(Verdict::Failed, reason));
        }
        // A GPU test may skip all its cases because of the GPU's state, which is in no key, so that is not cached.
        let is_all_skipped = !cases.is_empty() && cases.iter().all(|case| case.verdict == Verdict::Skipped);
        cases.extend(self.disabled_cases());

        let filter = if failed.is_empty() { None } else { self.framework.filter_for(&failed) };
        let processes = spawner.processes();
        let mut outcome = TestOutcome {
            cases,
            failure_reason,
            filter,
            is_uncacheable: is_all_skipped && processes.action().resources.device.is_some(),
            test_outputs: test_outputs(processes.written()),
            has_no_readers: !self.options.coverage,
            ..TestOutcome::default()
        };
        spawner.finish(&mut outcome);
        Ok(outcome)
    }

    fn cases_not_run(&self, why: &str) -> Vec<Case> {
        let mut cases = Vec::from_iter(self.framework.known_cases().iter().map(|name| name.with(Verdict::NotRun, why)));
        if cases.is_empty() {
            cases.push(self.whole_shard().with(Verdict::NotRun, why));
        }
        cases.extend(self.disabled_cases());
        cases
    }
}

impl ShardRunner {
    /// The name under which a result is reported that belongs to no single case.
    fn whole_shard(&self) -> Name {
        Name::alone(&self.name)
    }

    fn disabled_cases(&self) -> impl Iterator<Item = Case> {
        self.disabled.iter().map(|name| name.with(Verdict::Skipped, DISABLED))
    }

    /// Why `round` fails the shard, as the end of a sentence about the shard. `None` if it does not.
    fn failure_reason(&self, round: &Round) -> Option<String> {
        if let Some((first, names)) = summarise(round, Verdict::Failed) {
            if names == self.name {
                // The sentence already names the shard, so the case's message says more than its name.
                return Some(first.message.lines().next().unwrap_or("failed").to_owned());
            }
            return Some(format!("failed {names}"));
        }
        if let Some(reason) = &round.failure_reason {
            return Some(reason.clone());
        }
        let (_, names) = summarise(round, Verdict::NotRun)?;
        Some(format!("gave no verdict for {names}"))
    }

    /// Runs the shard as often as `--runs-per-test` says. Each case gets the worst of its verdicts.
    fn run_repeatedly(&self, spawner: &mut ProcessSpawner<'_>) -> Result<Round, RunError> {
        let first = self.run_last_failures_first(spawner)?;
        let runs = self.options.repeats + 1;
        let mut round = self.retry_failures(spawner, first)?;
        let mut failures: FxHashMap<Name, u32> = round.names_with(&[Verdict::Failed]).map(|name| (name, 1)).collect();
        for number in 2..=runs {
            spawner.set_run_number(number);
            spawner.processes().log(&format!("run {number} of {runs}"));
            let rerun = self.run_past_crashes(spawner, &CaseSelection::All)?;
            let rerun = self.retry_failures(spawner, rerun)?;
            for name in rerun.names_with(&[Verdict::Failed]) {
                *failures.entry(name).or_default() += 1;
            }
            round.failure_reason = round.failure_reason.or(rerun.failure_reason);
            let new_cases = round.merge(rerun.cases, keep_the_worse);
            round.cases.extend(new_cases);
        }
        if runs > 1 {
            for case in round.cases.iter_mut().filter(|case| case.verdict == Verdict::Failed) {
                case.message = format!("failed in {} of {runs} runs: {}", failures[&Name::of(case)], case.message);
            }
        }
        Ok(round)
    }

    /// Runs all cases, beginning with those that failed last time, so that the user hears at once if they still fail.
    fn run_last_failures_first(&self, spawner: &mut ProcessSpawner<'_>) -> Result<Round, RunError> {
        let last_failures = self.last_failures(spawner.processes());
        let known = self.framework.known_cases();
        let all_failed = !known.is_empty() && known.iter().all(|name| last_failures.contains(name));
        if !self.framework.may_start_with_failures() || last_failures.is_empty() || all_failed {
            return self.run_past_crashes(spawner, &CaseSelection::All);
        }

        spawner.processes().log("first the cases that failed last time");
        let mut round = self.run_past_crashes(spawner, &CaseSelection::Only(last_failures))?;
        if round.has(Verdict::Failed)
            && let Some(failure_reason) = self.failure_reason(&round)
        {
            spawner.processes().note(&format!("{failure_reason} again"));
            spawner.processes().log("then the others");
            let others = CaseSelection::Except(round.cases.iter().map(Name::of).collect());
            let rest = self.run_past_crashes(spawner, &others)?;
            round.failure_reason = round.failure_reason.or(rest.failure_reason);
            round.cases.extend(rest.cases);
            round.unconfirmed.extend(rest.unconfirmed);
            return Ok(round);
        }
        // A case may fail only after another, so a pass counts only in the order of a first run.
        spawner.processes().log("then all cases, in their own order");
        self.run_past_crashes(spawner, &CaseSelection::All)
    }

    /// The cases that failed when the shard last ran, without the one for the whole shard, which cannot be selected.
    fn last_failures(&self, processes: &dyn ProcessLauncher) -> FxHashSet<Name> {
        let whole_shard = self.whole_shard();
        let mut names = FxHashSet::default();
        for (suite, case) in processes.failed_last_time() {
            let name = Name { suite: suite.clone(), case: case.clone() };
            if name != whole_shard {
                names.insert(name);
            }
        }
        names
    }

    /// Runs `selection`. After each crash or timeout, a new process takes the cases that have not run.
    fn run_past_crashes(&self, spawner: &mut ProcessSpawner<'_>, selection: &CaseSelection) -> Result<Round, RunError> {
        let mut round = self.framework.run(spawner, selection)?;
        let mut restarts = Restarts::default();
        while round.end != ProcessEnd::Normal {
            let Some(pending) = restarts.next_cases(&round) else { break };
            spawner.processes().log(&format!("going on with the {} cases that have not run", pending.len()));
            let rest = self.framework.run(spawner, &CaseSelection::Only(pending.into_iter().collect()))?;
            round.failure_reason = round.failure_reason.or(rest.failure_reason);
            round.end = rest.end;
            round.unconfirmed.extend(rest.unconfirmed);
            round.merge(rest.cases, replace_if_not_run);
        }
        Ok(round)
    }

    /// Reruns the unconfirmed cases of a passing round. The round goes on passing only if each case has ended in a
    /// process that exited with 0.
    fn confirm_passes(&self, spawner: &mut ProcessSpawner<'_>, round: &mut Round) -> Result<(), RunError> {
        // The loop ends, since each turn fails the round or leaves fewer cases unconfirmed.
        while round.is_passing() && !round.unconfirmed.is_empty() {
            spawner.processes().log("again the other cases of the processes that failed");
            let unconfirmed = CaseSelection::Only(std::mem::take(&mut round.unconfirmed));
            let rerun = self.run_past_crashes(spawner, &unconfirmed)?;
            round.failure_reason = rerun.failure_reason;
            round.unconfirmed = rerun.unconfirmed;
            round.merge(rerun.cases, keep_the_worse);
        }
        Ok(())
    }

    /// Retries until `round` passes or the target's `retries` are used up.
    fn retry_failures(&self, spawner: &mut ProcessSpawner<'_>, mut round: Round) -> Result<Round, RunError> {
        self.confirm_passes(spawner, &mut round)?;
        for retry in 1..=self.retries {
            if round.is_passing() {
                break;
            }
            spawner.processes().log(&format!("retry {retry} of {}", self.retries));
            self.retry_once(spawner, &mut round)?;
            self.confirm_passes(spawner, &mut round)?;
        }
        Ok(round)
    }

    /// Reruns what has not passed, and merges the results into `round`. What fails and then passes is flaky.
    fn retry_once(&self, spawner: &mut ProcessSpawner<'_>, round: &mut Round) -> Result<(), RunError> {
        // A failure that no case explains could come from any of them.
        let reruns_all = round.failure_reason.is_some() || !self.framework.can_select();
        let selection = if reruns_all {
            CaseSelection::All
        } else {
            CaseSelection::Only(round.names_with(&[Verdict::Failed, Verdict::NotRun]).collect())
        };
        let retry = self.run_past_crashes(spawner, &selection)?;
        let whole_shard_passed = reruns_all && retry.is_passing();
        let whole_shard = self.whole_shard();

        let new_cases = round.merge(retry.cases, |case, retried| match retried {
            Some(retried) => merge_retried_case(case, retried),
            None => {
                // The case for the whole shard is absent from a retry that reports cases of its own.
                if case.verdict == Verdict::Failed && whole_shard_passed && Name::of(case) == whole_shard {
                    case.verdict = Verdict::Flaky;
                }
            }
        });
        if reruns_all {
            round.cases.extend(new_cases);
        }
        // A failure that no case explained, and that is now gone, must still show as a flake.
        if let Some(earlier_reason) = &round.failure_reason
            && retry.failure_reason.is_none()
            && !round.has(Verdict::Flaky)
        {
            round.cases.push(whole_shard.with(Verdict::Flaky, earlier_reason));
        }
        round.failure_reason = retry.failure_reason;
        round.unconfirmed =
            if whole_shard_passed { retry.unconfirmed } else { &round.unconfirmed | &retry.unconfirmed };
        Ok(())
    }
}

/// Decides, after each process that crashed or timed out, whether another one is worth starting.
#[derive(Default)]
struct Restarts {
    /// The processes that ended early and added a failed case.
    crashes: usize,
    timeouts: usize,
    starts_without_progress: usize,
    /// How many cases had a verdict after the previous process.
    finished_before: usize,
    /// How many cases had failed after the previous process.
    failed_before: usize,
    abandoned_suites: FxHashSet<String>,
}

impl Restarts {
    /// Counts the process that has just ended `round`. Returns the cases for the next process, or `None` to stop.
    fn next_cases(&mut self, round: &Round) -> Option<Vec<Name>> {
        let mut pending = Vec::from_iter(round.names_with(&[Verdict::NotRun]));
        let finished = round.cases.len() - pending.len();
        let failed = round.names_with(&[Verdict::Failed]).count();

        pending.retain(|name| !self.abandoned_suites.contains(&name.suite));
        // If the process finished no case, the set-up of the next suite may be what crashes, so that suite is left out.
        if finished == self.finished_before
            && let Some(next) = pending.first()
        {
            self.abandoned_suites.insert(next.suite.clone());
            pending.retain(|name| !self.abandoned_suites.contains(&name.suite));
            self.starts_without_progress += 1;
        }
        if failed > self.failed_before {
            self.crashes += 1;
        }
        if round.end == ProcessEnd::TimedOut {
            self.timeouts += 1;
        }
        self.finished_before = finished;
        self.failed_before = failed;

        let is_at_a_limit = self.crashes == MAX_CRASHES
            || self.timeouts == MAX_TIMEOUTS
            || self.starts_without_progress == MAX_STARTS_WITHOUT_PROGRESS;
        if pending.is_empty() || is_at_a_limit { None } else { Some(pending) }
    }
}

fn keep_the_worse(case: &mut Case, rerun: Option<Case>) {
    if let Some(rerun) = rerun
        && rerun.verdict.is_worse_than(case.verdict)
    {
        *case = rerun;
    }
}

fn replace_if_not_run(case: &mut Case, rerun: Option<Case>) {
    if let Some(rerun) = rerun
        && case.verdict == Verdict::NotRun
    {
        *case = rerun;
    }
}

fn merge_retried_case(case: &mut Case, retried: Case) {
    match (case.verdict, retried.verdict) {
        (Verdict::Failed, Verdict::Passed | Verdict::Flaky) => case.verdict = Verdict::Flaky,
        (Verdict::NotRun, _) => *case = retried,
        // Even a case that had passed fails now: a retry is no better for having moved the failure to another case.
        (_, Verdict::Failed) => *case = retried,
        _ => {}
    }
}

/// The first case with `verdict`, and a phrase for all of them, such as "Suite.Case and 2 more".
fn summarise(round: &Round, verdict: Verdict) -> Option<(&Case, String)> {
    let mut cases = round.cases.iter().filter(|case| case.verdict == verdict);
    let first = cases.next()?;
    let more = cases.count();
    let name = Name::of(first);
    let phrase = if more > 0 { format!("{name} and {more} more") } else { name.to_string() };
    Some((first, phrase))
}

/// The files of a shard that a person may want to see: Bazel's undeclared outputs, and what the shard wrote to the
/// sources or the build folder.
fn test_outputs(layer: &Layer) -> Tree {
    let mut tree = Tree::default();
    for (path, entry) in layer.written.iter().filter(|(_, entry)| !entry.is_folder()) {
        let absolute = ViewPath::forge().join(path);
        match absolute.under(TEST_FOLDER) {
            Some(inside) if absolute.under(UNDECLARED_OUTPUTS).is_some() => tree.insert(inside, entry.clone()),
            Some(_) => {}
            None => tree.insert(path, entry.clone()),
        }
    }
    tree
}
