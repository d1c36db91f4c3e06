//! The processes of one shard: first for the cases that failed last time, then past each crash, then for each retry.

use std::collections::VecDeque;
use std::sync::Arc;

use forge_cache::{Entry, Key, Store, Tree};
use forge_engine::{Bench, Case, Command, Exit, Judge, Judgement, Layer, Run, RunError, Verdict, ViewPath};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Name, TEST_FOLDER, TestOptions, UNDECLARED_OUTPUTS, coverage};

/// Raise it when a run that passed might now fail.
const VERSION: u32 = 2;

// A binary in which every case crashes or hangs must end too.
const MOST_CRASHES: usize = 50;
const MOST_TIMEOUTS: usize = 2;
const MOST_FRUITLESS_STARTS: usize = 3;

/// How a kind of test is started, and its verdicts read.
pub(super) trait Framework: Send + Sync {
    fn key(&self) -> Key;

    /// Its cases, if they are known before it runs.
    fn known(&self) -> &[Name] {
        &[]
    }

    /// If not, it is only ever asked for [`Selection::All`].
    fn can_select(&self) -> bool;

    fn run(&self, starter: &mut Starter<'_, '_>, selection: &Selection) -> Result<Round, RunError>;

    /// What `--test-filter` takes for some or all of these, which are at least one.
    fn filter_for(&self, failed: &[Name]) -> Option<String>;
}

pub(super) enum Selection {
    All,
    Only(FxHashSet<Name>),
    Except(FxHashSet<Name>),
}

impl Selection {
    pub fn covers(&self, name: &Name) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.contains(name),
            Self::Except(names) => !names.contains(name),
        }
    }
}

#[derive(Default)]
pub(super) struct Round {
    /// Each that was selected, whether or not it ran.
    pub cases: Vec<Case>,
    /// What went wrong that no failed case explains.
    pub complaint: Option<String>,
    pub ending: Ending,
    /// Those that did not fail, but whose process did. Its status may also stand for a fault of theirs, such as a leak.
    pub in_doubt: FxHashSet<Name>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Ending {
    #[default]
    Orderly,
    /// Another process may run the cases that this one never came to.
    Crashed,
    TimedOut,
}

impl Ending {
    pub fn cut_short_by(exit: Exit) -> Self {
        if matches!(exit, Exit::TimedOut(_)) { Self::TimedOut } else { Self::Crashed }
    }
}

impl Round {
    pub fn with(&self, verdicts: &[Verdict]) -> impl Iterator<Item = Name> {
        self.cases.iter().filter(|case| verdicts.contains(&case.verdict)).map(Name::of)
    }

    pub fn has(&self, verdict: Verdict) -> bool {
        self.cases.iter().any(|case| case.verdict == verdict)
    }

    fn is_good(&self) -> bool {
        self.complaint.is_none() && !self.has(Verdict::Failed) && !self.has(Verdict::NotRun)
    }

    /// Gives `settle` each case, with the same one from `later` if it is there. Returns those that are new there.
    fn update(&mut self, later: Vec<Case>, mut settle: impl FnMut(&mut Case, Option<Case>)) -> Vec<Case> {
        let mut by_name: FxHashMap<Name, VecDeque<Case>> = FxHashMap::default();
        later.into_iter().for_each(|case| by_name.entry(Name::of(&case)).or_default().push_back(case));
        for case in &mut self.cases {
            let again = by_name.get_mut(&Name::of(case)).and_then(VecDeque::pop_front);
            settle(case, again);
        }
        by_name.into_values().flatten().collect()
    }
}

fn keep_the_worse(case: &mut Case, again: Option<Case>) {
    let order = [Verdict::Skipped, Verdict::Passed, Verdict::Flaky, Verdict::NotRun, Verdict::Failed];
    let rank = |case: &Case| order.iter().position(|verdict| *verdict == case.verdict);
    if let Some(worse) = again.filter(|again| rank(again) > rank(case)) {
        *case = worse;
    }
}

/// Starts a shard's processes, as the command line wants them.
pub(super) struct Starter<'a, 'b> {
    bench: &'a mut Bench<'b>,
    options: &'a TestOptions,
    /// From 1, under `--runs-per-test`.
    run_number: u32,
    started: usize,
}

impl<'b> Starter<'_, 'b> {
    pub fn store(&self) -> &'b Store {
        self.bench.store()
    }

    pub fn bench(&mut self) -> &mut Bench<'b> {
        self.bench
    }

    pub fn run(&mut self, change: impl FnOnce(&mut Command)) -> Result<Run, RunError> {
        self.started += 1;
        self.bench.run(|command| {
            change(command);
            if self.options.coverage {
                command.environment.insert("GCOV_PREFIX".into(), format!("{}/{}", coverage::COUNTERS, self.started));
            }
            for name in ["TEST_RUN_NUMBER", "TEST_RANDOM_SEED"].into_iter().filter(|_| self.options.repeats > 0) {
                command.environment.insert(name.into(), self.run_number.to_string());
            }
            if let Some(wrapper) = &self.options.run_under {
                let script = format!("{} \"$@\"", for_a_program(wrapper));
                command.arguments.splice(..0, ["/bin/sh", "-c", &script, "sh"].map(Into::into));
            }
        })
    }
}

/// A debugger must be told that arguments follow, and to end with the program's status and not its own.
fn for_a_program(wrapper: &str) -> String {
    match wrapper.split_whitespace().next().filter(|program| program.ends_with("gdb")) {
        Some(_) => format!("{} -return-child-result --args", wrapper.trim_end().trim_end_matches("--args")),
        None => wrapper.to_owned(),
    }
}

pub(super) struct Series {
    pub framework: Box<dyn Framework>,
    pub name: String,
    /// Reported as skipped, so that they are not forgotten.
    pub disabled: Vec<Name>,
    pub retries: u32,
    pub options: Arc<TestOptions>,
    pub identity: Key,
    /// Whether a later test, or coverage, reads the files that it writes.
    pub has_readers: bool,
}

impl Judge for Series {
    fn key(&self) -> Key {
        // Without readers, a result lacks the files that held a secret.
        let may_lack_files = !self.has_readers && !self.options.secrets.is_empty();
        Key::of(&(VERSION, self.framework.key(), &self.disabled, self.retries, self.options.coverage, may_lack_files))
    }

    fn test_identity(&self) -> Option<Key> {
        Some(self.identity)
    }

    fn judge(&self, bench: &mut Bench<'_>) -> Result<Judgement, RunError> {
        let starter = &mut Starter { bench, options: &self.options, run_number: 1, started: 0 };
        let round = match self.options.run_under {
            Some(_) => self.framework.run(starter, &Selection::All)?,
            None => self.repeated(starter)?,
        };
        let (failed, complaint) = (Vec::from_iter(round.with(&[Verdict::Failed])), self.complaint(&round));
        let mut cases = round.cases;
        // A report in which no case has failed must never come from a failed run.
        let as_a_whole = complaint.iter().filter(|_| failed.is_empty());
        cases.extend(as_a_whole.map(|complaint| Name::alone(&self.name).with(Verdict::Failed, complaint)));
        // It may have skipped them for the state of the card, which is in no key.
        let is_all_skipped = !cases.is_empty() && cases.iter().all(|case| case.verdict == Verdict::Skipped);
        cases.extend(self.skipped());
        Ok(Judgement {
            cases,
            complaint,
            filter: Some(&failed)
                .filter(|failed| !failed.is_empty())
                .and_then(|failed| self.framework.filter_for(failed)),
            is_fleeting: is_all_skipped && bench.action.resources.device.is_some(),
            exhibits: exhibits(bench.written()),
            has_no_readers: !self.has_readers,
        })
    }

    fn unrun(&self, why: &str) -> Vec<Case> {
        let whole = [Name::alone(&self.name)];
        let names = Some(self.framework.known()).filter(|known| !known.is_empty()).unwrap_or(&whole);
        names.iter().map(|name| name.with(Verdict::NotRun, why)).chain(self.skipped()).collect()
    }
}

impl Series {
    fn skipped(&self) -> impl Iterator<Item = Case> {
        self.disabled.iter().map(|name| name.with(Verdict::Skipped, "disabled"))
    }

    fn complaint(&self, round: &Round) -> Option<String> {
        let those = |verdict| {
            let mut cases = round.cases.iter().filter(|case| case.verdict == verdict);
            let (first, more) = (cases.next()?, cases.count());
            Some((
                first,
                Name::of(first).to_string() + &if more > 0 { format!(" and {more} more") } else { String::new() },
            ))
        };
        match those(Verdict::Failed) {
            Some((first, names)) if names == self.name => {
                Some(first.message.lines().next().unwrap_or("failed").to_owned())
            }
            Some((_, names)) => Some(format!("failed {names}")),
            None => {
                round.complaint.clone().or_else(|| Some(format!("gave no verdict for {}", those(Verdict::NotRun)?.1)))
            }
        }
    }

    /// Each case has the worst of its verdicts.
    fn repeated(&self, starter: &mut Starter<'_, '_>) -> Result<Round, RunError> {
        let (first, runs) = (self.failed_first(starter)?, self.options.repeats + 1);
        let mut round = self.retried(starter, first)?;
        let mut failures: FxHashMap<Name, u32> = round.with(&[Verdict::Failed]).map(|name| (name, 1)).collect();
        for number in 2..=runs {
            starter.run_number = number;
            starter.bench.log(&format!("run {number} of {runs}"));
            let again = self.past_crashes(starter, &Selection::All)?;
            let again = self.retried(starter, again)?;
            again.with(&[Verdict::Failed]).for_each(|name| *failures.entry(name).or_default() += 1);
            round.complaint = round.complaint.take().or(again.complaint);
            let new = round.update(again.cases, keep_the_worse);
            round.cases.extend(new);
        }
        for case in round.cases.iter_mut().filter(|case| case.verdict == Verdict::Failed && runs > 1) {
            case.message = format!("failed in {} of {runs} runs: {}", failures[&Name::of(case)], case.message);
        }
        Ok(round)
    }

    fn failed_first(&self, starter: &mut Starter<'_, '_>) -> Result<Round, RunError> {
        let names =
            starter.bench.failed_before.iter().map(|(suite, case)| Name { suite: suite.clone(), case: case.clone() });
        let (suspects, known) =
            (FxHashSet::from_iter(names.filter(|name| *name != Name::alone(&self.name))), self.framework.known());
        let is_all = !known.is_empty() && known.iter().all(|name| suspects.contains(name));
        if self.framework.can_select() && !suspects.is_empty() && !is_all {
            starter.bench.log("first the cases that failed last time");
            let mut round = self.past_crashes(starter, &Selection::Only(suspects))?;
            if let Some(complaint) = self.complaint(&round).filter(|_| round.has(Verdict::Failed)) {
                starter.bench.note(&format!("{complaint} again"));
                starter.bench.log("then the others");
                let rest =
                    self.past_crashes(starter, &Selection::Except(round.cases.iter().map(Name::of).collect()))?;
                round.complaint = round.complaint.or(rest.complaint);
                round.cases.extend(rest.cases);
                round.in_doubt.extend(rest.in_doubt);
                return Ok(round);
            }
            // A case may fail only after another, so a pass counts only in the order of a first run.
            starter.bench.log("then all cases, in their own order");
        }
        self.past_crashes(starter, &Selection::All)
    }

    fn past_crashes(&self, starter: &mut Starter<'_, '_>, selection: &Selection) -> Result<Round, RunError> {
        let mut round = self.framework.run(starter, selection)?;
        let (mut crashes, mut timeouts, mut fruitless) = (0, 0, 0);
        let (mut settled, mut failures, mut given_up) = (0, 0, FxHashSet::default());
        while round.ending != Ending::Orderly {
            let mut pending = Vec::from_iter(round.with(&[Verdict::NotRun]));
            let now = (round.cases.len() - pending.len(), round.with(&[Verdict::Failed]).count());
            pending.retain(|name| !given_up.contains(&name.suite));
            // What sets the next suite up may be what crashes.
            if let Some(next) = pending.first().filter(|_| now.0 == settled) {
                given_up.insert(next.suite.clone());
                pending.retain(|name| !given_up.contains(&name.suite));
                fruitless += 1;
            }
            crashes += usize::from(now.1 > failures);
            timeouts += usize::from(round.ending == Ending::TimedOut);
            (settled, failures) = now;
            if pending.is_empty()
                || crashes == MOST_CRASHES
                || timeouts == MOST_TIMEOUTS
                || fruitless == MOST_FRUITLESS_STARTS
            {
                break;
            }
            starter.bench.log(&format!("going on with the {} cases that have not run", pending.len()));
            let Round { cases, complaint, ending, in_doubt } =
                self.framework.run(starter, &Selection::Only(pending.into_iter().collect()))?;
            (round.complaint, round.ending) = (round.complaint.take().or(complaint), ending);
            round.in_doubt.extend(in_doubt);
            round.update(cases, |case, again| {
                if let Some(again) = again.filter(|_| case.verdict == Verdict::NotRun) {
                    *case = again;
                }
            });
        }
        Ok(round)
    }

    /// A round that is good by now stays so only if each case has ended in a process that exited with 0.
    fn confirm(&self, starter: &mut Starter<'_, '_>, round: &mut Round) -> Result<(), RunError> {
        // Each turn fails the round, or leaves fewer in doubt.
        while round.is_good() && !round.in_doubt.is_empty() {
            starter.bench.log("again the other cases of the processes that failed");
            let again = self.past_crashes(starter, &Selection::Only(std::mem::take(&mut round.in_doubt)))?;
            (round.complaint, round.in_doubt) = (again.complaint, again.in_doubt);
            round.update(again.cases, keep_the_worse);
        }
        Ok(())
    }

    fn retried(&self, starter: &mut Starter<'_, '_>, mut round: Round) -> Result<Round, RunError> {
        self.confirm(starter, &mut round)?;
        for retry in 1..=self.retries {
            if round.is_good() {
                break;
            }
            starter.bench.log(&format!("retry {retry} of {}", self.retries));
            let is_whole = round.complaint.is_some() || !self.framework.can_select();
            let bad = round.with(&[Verdict::Failed, Verdict::NotRun]).collect();
            let again = self.past_crashes(starter, &if is_whole { Selection::All } else { Selection::Only(bad) })?;
            let (is_mended, whole) = (is_whole && again.is_good(), Name::alone(&self.name));
            let new = round.update(again.cases, |case, again| {
                case.verdict = match (case.verdict, again.as_ref().map(|again| again.verdict)) {
                    (Verdict::Failed, Some(Verdict::Passed | Verdict::Flaky)) => Verdict::Flaky,
                    (Verdict::Failed, None) if is_mended && Name::of(case) == whole => Verdict::Flaky,
                    // The retry is no better for having moved the failure to another case.
                    (Verdict::NotRun, _) | (_, Some(Verdict::Failed)) => {
                        return again.into_iter().for_each(|it| *case = it);
                    }
                    (verdict, _) => verdict,
                };
            });
            round.cases.extend(new.into_iter().filter(|_| is_whole));
            if let (Some(earlier), None) = (&round.complaint, &again.complaint)
                && !round.has(Verdict::Flaky)
            {
                round.cases.push(whole.with(Verdict::Flaky, earlier));
            }
            round.complaint = again.complaint;
            round.in_doubt = if is_mended { again.in_doubt } else { &round.in_doubt | &again.in_doubt };
            self.confirm(starter, &mut round)?;
        }
        Ok(round)
    }
}

/// Bazel's undeclared outputs, and what was written to the sources or the build folder.
fn exhibits(layer: &Layer) -> Tree {
    let mut tree = Tree::default();
    for (path, entry) in layer.written.iter().filter(|(_, entry)| **entry != Entry::Folder) {
        let whole = ViewPath::forge().join(path);
        match whole.under(TEST_FOLDER) {
            Some(inside) if whole.under(UNDECLARED_OUTPUTS).is_some() => tree.insert(inside, entry.clone()),
            Some(_) => {}
            None => tree.insert(path, entry.clone()),
        }
    }
    tree
}
