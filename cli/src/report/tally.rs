//! The totals of a build so far.

use std::collections::{BTreeMap, BTreeSet};

use bstr::BString;
use forge_engine::{
    ActionMetadata, Blame, Case, DISABLED, Event, Finished, Info, MemoryUse, Observer, Origin, Placement, Problem,
    SharedFiles, TestPlan, Verdict,
};
use forge_remote::Traffic;
use serde::{Deserialize, Serialize};

/// In bytes, for one target in the JUnit file. Each log is a file of its own too.
const MOST_OUTPUT: usize = 1 << 20;

#[derive(Default)]
pub struct Tally {
    pub blames: Vec<Blame>,
    pub reuse: Reuse,
    pub(super) needed: usize,
    pub(super) finished: usize,
    pub(super) ran: Vec<Ran>,
    /// By label.
    pub(super) tests: BTreeMap<String, TestTarget>,
    /// Why the machine cannot run each of these targets.
    pub(super) unrun: BTreeMap<String, Problem>,
    /// If there is a remote cache.
    pub(super) traffic: Option<Traffic>,
    /// If there is a farm.
    pub(super) farm_traffic: Option<Traffic>,
    /// The events that say something even for a hit.
    lasting: Vec<Event>,
}

/// How many cases have run, and how many verdicts came from a cache. A case that has run twice counts twice.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Reuse {
    pub executed: usize,
    pub reused: usize,
    /// How long the shards of the reused cases took when they ran.
    pub seconds_saved: f64,
}

#[derive(Clone)]
pub(super) struct Ran {
    pub info: Info,
    pub seconds: f64,
    pub memory: MemoryUse,
    pub observer: Option<Observer>,
    pub placement: Option<Placement>,
}

#[derive(Default)]
pub(super) struct TestTarget {
    pub plan: Option<TestPlan>,
    pub cases: Vec<Case>,
    pub any_ran: bool,
    /// Those of `cases` that have run in this build.
    pub executed: Vec<Case>,
    /// Where its cached shards ran.
    pub origins: BTreeSet<Origin>,
    /// Whether it did not pass as a whole, whatever its cases say.
    pub unfinished: bool,
    pub has_opened_its_device: bool,
    pub files: Option<SharedFiles>,
    /// The output of its failed shards.
    pub output: BString,
}

impl TestTarget {
    /// If cases `may_repeat`, one that an earlier shard has reported keeps the worse of its two verdicts.
    fn add_cases(&mut self, cases: &[Case], may_repeat: bool) {
        if !may_repeat {
            return self.cases.extend_from_slice(cases);
        }
        let mut earlier = BTreeMap::<_, Vec<usize>>::new();
        for (position, case) in self.cases.iter().enumerate() {
            earlier.entry((case.suite.clone(), case.name.clone())).or_default().push(position);
        }
        for case in cases {
            match earlier.get_mut(&(case.suite.clone(), case.name.clone())).and_then(Vec::pop) {
                Some(position) if case.verdict.is_worse_than(self.cases[position].verdict) => {
                    self.cases[position] = case.clone();
                }
                Some(_) => {}
                None => self.cases.push(case.clone()),
            }
        }
    }

    /// One entry that stands for all its cases is nothing to count.
    pub fn has_known_cases(&self) -> bool {
        self.cases.len() > 1 || self.cases.iter().any(|case| case.verdict != Verdict::NotRun || !case.suite.is_empty())
    }

    /// Shards finish in any order.
    pub fn sorted_cases(&self) -> Vec<&Case> {
        let mut cases = Vec::from_iter(&self.cases);
        cases.sort_by_key(|case| (&case.suite, &case.name));
        cases
    }

    pub fn counts(&self) -> [usize; 5] {
        [Verdict::Passed, Verdict::Failed, Verdict::Flaky, Verdict::Skipped, Verdict::NotRun].map(|it| self.count(it))
    }

    pub fn count(&self, verdict: Verdict) -> usize {
        self.cases.iter().filter(|case| case.verdict == verdict).count()
    }
}

impl Tally {
    pub(super) fn count(&mut self, event: &Event) {
        match event {
            Event::Needed => self.needed += 1,
            Event::Unchanged { actions, .. } => {
                self.needed += actions;
                self.finished += actions;
            }
            Event::Finished(finished) => self.count_finished(finished),
            Event::Restarted => *self = Self { ran: std::mem::take(&mut self.ran), ..Self::default() },
            Event::Problem(problem) => self.blames.push(problem.blame),
            Event::Warning(_) => self.lasting.push(event.clone()),
            Event::TestUnfinished { target } => {
                let test = self.tests.entry(target.clone()).or_default();
                test.unfinished = true;
                // Its report must not look green for holding only what did run.
                if test.count(Verdict::Failed) + test.count(Verdict::NotRun) == 0 {
                    let (name, message) = ("all cases".to_owned(), "the target did not run to its end".to_owned());
                    test.cases.push(Case {
                        suite: String::new(),
                        name,
                        verdict: Verdict::NotRun,
                        seconds: 0.0,
                        message,
                    });
                }
            }
            Event::CannotRun { info, cases, problem } => {
                self.blames.push(problem.blame);
                self.unrun.entry(info.target.clone()).or_insert_with(|| problem.clone());
                if !cases.is_empty() {
                    self.tests.entry(info.target.clone()).or_default().cases.extend_from_slice(cases);
                }
            }
            Event::TestPlanned(plan) => {
                self.tests.entry(plan.target.clone()).or_default().plan = Some(plan.clone());
                self.lasting.push(event.clone());
            }
            Event::FilesOfPartition { target, files } => {
                self.tests.entry(target.clone()).or_default().files = Some(files.clone())
            }
            Event::Discarded { id } => self.discard(*id),
            Event::DeviceOpened { target } => {
                self.tests.entry(target.clone()).or_default().has_opened_its_device = true;
                self.lasting.push(event.clone());
            }
            Event::Started { .. } | Event::TakenBack { .. } | Event::Note(_) | Event::RemoteTrouble(_) => {}
            Event::Transfer { .. } | Event::TransferEnded { .. } | Event::Queued { .. } | Event::Placed { .. } => {}
        }
    }

    fn count_finished(&mut self, finished: &Finished) {
        let Finished { info, seconds, output, repeats_output, cases, origin, failure, .. } = finished;
        self.finished += 1;
        self.ran.extend(seconds.map(|seconds| Ran {
            info: info.clone(),
            seconds,
            memory: finished.memory.clone(),
            observer: finished.metadata.observer,
            placement: finished.metadata.placement.clone(),
        }));
        self.blames.extend(failure.as_ref().map(|failure| failure.problem.blame));
        if !cases.is_empty() {
            let test = self.tests.entry(info.target.clone()).or_default();
            let may_repeat = test.plan.as_ref().is_some_and(|plan| plan.may_repeat_cases);
            test.add_cases(cases, may_repeat);
            test.origins.extend(origin.as_deref().filter(|_| seconds.is_none()).cloned());
            test.any_ran |= seconds.is_some();
            let started = cases.iter().filter(|case| case.verdict != Verdict::NotRun && case.message != DISABLED);
            if seconds.is_some() {
                self.reuse.executed += started.clone().count();
                test.executed.extend(started.map(|case| Case { message: String::new(), ..case.clone() }));
            } else {
                self.reuse.reused += started.count();
                self.reuse.seconds_saved += finished.metadata.seconds_saved;
            }
            let room = if failure.is_some() { MOST_OUTPUT.saturating_sub(test.output.len()) } else { 0 };
            test.output.extend_from_slice(&output[output.len().saturating_sub(room)..]);
        }
        let output = if *repeats_output { output.as_slice() } else { b"" };
        if !cases.is_empty() || !output.is_empty() {
            self.lasting.push(Event::Finished(Finished {
                seconds: None,
                output: output.into(),
                memory: MemoryUse::default(),
                metadata: Box::new(ActionMetadata {
                    seconds_saved: seconds.unwrap_or(finished.metadata.seconds_saved),
                    ..(*finished.metadata).clone()
                }),
                ..finished.clone()
            }));
        }
    }

    /// Takes back the verdicts of the shard `id`.
    fn discard(&mut self, id: usize) {
        let is_the_shard = |event: &mut Event| matches!(event, Event::Finished(finished) if finished.id == id);
        let Some(Event::Finished(finished)) = self.lasting.extract_if(.., is_the_shard).next() else { return };
        let test = self.tests.entry(finished.info.target).or_default();
        for case in &finished.cases {
            test.cases.extract_if(.., |counted| counted == case).next();
        }
        if let Some(failure) = finished.failure {
            self.blames.extract_if(.., |blame| *blame == failure.problem.blame).next();
        }
    }

    /// Of a run on another machine. See [`TestPlan::may_repeat_cases`].
    pub fn add_cases(&mut self, target: &str, cases: Vec<Case>, may_repeat: bool) {
        if !cases.is_empty() {
            let test = self.tests.entry(target.to_owned()).or_default();
            test.any_ran = true;
            test.unfinished |= cases.iter().any(|case| case.verdict == Verdict::NotRun);
            test.add_cases(&cases, may_repeat);
        }
    }

    /// Whether an action that [matches](Info::matches) `part` has run.
    pub fn has_run(&self, part: &str) -> bool {
        self.ran.iter().any(|ran| ran.info.matches(part))
    }

    /// The cases that have run in this build, each with its target.
    pub fn executed_cases(&self) -> impl Iterator<Item = (&String, &Case)> {
        self.tests.iter().flat_map(|(target, test)| test.executed.iter().map(move |case| (target, case)))
    }

    pub fn cases_by_target(&self) -> BTreeMap<String, Vec<Case>> {
        self.tests.iter().map(|(target, test)| (target.clone(), test.cases.clone())).collect()
    }

    pub fn has_no_case(&self) -> bool {
        self.blames.is_empty() && self.tests.values().all(|test| test.cases.is_empty())
    }

    pub(super) fn cached(&self) -> usize {
        self.finished.saturating_sub(self.ran.len())
    }

    pub(super) fn cases(&self, verdict: Verdict) -> usize {
        self.tests.values().map(|test| test.count(verdict)).sum()
    }

    /// What the same build would report if everything were a hit. A failed build has no such rerun.
    pub fn events_of_a_rerun(&self) -> Option<Vec<Event>> {
        let silent = self.finished - self.lasting.iter().filter(|event| matches!(event, Event::Finished(_))).count();
        let unchanged = Event::Unchanged { actions: silent, seconds_saved: 0.0 };
        self.blames.is_empty().then(|| self.lasting.iter().cloned().chain([unchanged]).collect())
    }
}
