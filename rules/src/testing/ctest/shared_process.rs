//! Runs a batch of discovered GoogleTest cases in one process, for `batch = True`.
//!
//! CTest gives each case a process of its own, so one that fails here gets that too.

use bstr::{BString, ByteSlice};
use forge_cache::Key;
use forge_engine::{Command, RunError, Verdict, ViewPath};

use super::judge::Judge;
use super::listing::{Test, Variables};
use crate::testing::gtest::{request_xml_report, run_cases};
use crate::testing::{CaseSelection, Framework, Name, PREMATURE_EXIT, ProcessEnd, ProcessSpawner, Round};

const SKIP_EXPRESSION: &str = r"\[  SKIPPED \]";
/// The properties that one process can honour for all its cases.
const SHARED_PROPERTIES: [&str; 11] = [
    "COST",
    "DEF_SOURCE_LINE",
    "ENVIRONMENT",
    "ENVIRONMENT_MODIFICATION",
    "LABELS",
    "PROCESSORS",
    "RESOURCE_LOCK",
    "RUN_SERIAL",
    "SKIP_REGULAR_EXPRESSION",
    "TIMEOUT",
    "WORKING_DIRECTORY",
];

/// The GoogleTest case that a test runs, and the rest of its command.
pub(super) fn case_and_command(test: &Test) -> Option<(Name, Vec<BString>)> {
    let (filters, rest): (Vec<_>, Vec<_>) =
        test.command.iter().cloned().partition(|word| word.starts_with(b"--gtest_filter="));
    let [filter] = &filters[..] else { return None };
    let name = filter.to_str().ok()?.strip_prefix("--gtest_filter=")?;
    let (suite, case) = name.split_once('.').filter(|_| !name.contains([':', '-', '*', '?']))?;
    Some((Name { suite: suite.into(), case: case.into() }, rest))
}

pub(super) struct SharedProcess {
    /// Runs a case alone.
    judge: Judge,
    /// GoogleTest's name for each of the judge's members.
    cases: Vec<Name>,
    command: Vec<BString>,
    working_folder: ViewPath,
    variables: Variables,
    /// In seconds. It is the limit of each case, and so only a reason to cut the process off.
    timeout: f64,
}

impl SharedProcess {
    /// `tests` are the members of `judge`, and `before` gives the variables that CTest would start with. The judge comes back
    /// if anything but GoogleTest's own verdict decides the tests.
    pub fn of(
        judge: Judge,
        tests: &[&Test],
        default_timeout: f64,
        before: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, Judge> {
        let first = tests[0];
        let Some((_, command)) = case_and_command(first) else { return Err(judge) };
        let Ok(variables) = first.properties.variables(before) else { return Err(judge) };
        let is_plain = first.properties.skip_regular_expression == [SKIP_EXPRESSION]
            && first.definition.iter().all(|[name, _]| SHARED_PROPERTIES.iter().any(|shared| name == shared))
            && !command.iter().any(|word| word.starts_with(b"--gtest_output"));
        if !is_plain {
            return Err(judge);
        }
        Ok(Self {
            judge,
            cases: tests.iter().filter_map(|test| case_and_command(test)).map(|(case, _)| case).collect(),
            command,
            working_folder: first.working_folder(),
            variables,
            timeout: first.properties.timeout.unwrap_or(default_timeout),
        })
    }

    fn start_in_place_of_ctest(&self, command: &mut Command) {
        command.arguments.clone_from(&self.command);
        command.working_folder = self.working_folder.clone();
        command.timeout = std::time::Duration::try_from_secs_f64(self.timeout).ok().filter(|limit| !limit.is_zero());
        command.environment.insert("PWD".into(), self.working_folder.to_string());
        command.environment.insert("TEST_PREMATURE_EXIT_FILE".into(), PREMATURE_EXIT.into());
        for (name, value) in &self.variables {
            match value {
                Some(value) => command.environment.insert(name.clone(), value.clone()),
                None => command.environment.remove(name),
            };
        }
        request_xml_report(&mut command.environment);
    }
}

impl Framework for SharedProcess {
    fn key(&self) -> Key {
        Key::of(&("ctest cases in one process", self.judge.key()))
    }

    fn known_cases(&self) -> &[Name] {
        self.judge.known_cases()
    }

    fn can_select(&self) -> bool {
        true
    }

    fn run(&self, spawner: &mut ProcessSpawner<'_>, selection: &CaseSelection) -> Result<Round, RunError> {
        let members = self.judge.names.iter().zip(&self.cases).filter(|(name, _)| selection.covers(name));
        let (names, cases): (Vec<_>, Vec<_>) = members.unzip();
        let mut round = run_cases(spawner, &cases, false, |command| self.start_in_place_of_ctest(command))?;
        // The limit is for one test, so a process that runs many may exceed it although none of them does.
        let was_cut_off = round.end == ProcessEnd::TimedOut;
        let is_unexplained =
            round.failure_reason.take().is_some() && (round.end == ProcessEnd::Normal || !round.has(Verdict::NotRun));
        let first_unrun = round.cases.iter().position(|case| case.verdict == Verdict::NotRun);
        let needs_a_start = round.end != ProcessEnd::Normal && !round.has(Verdict::Failed);
        if was_cut_off {
            round.end = ProcessEnd::Crashed;
        }
        let unconfirmed = std::mem::take(&mut round.unconfirmed);
        for (index, (case, name)) in round.cases.iter_mut().zip(names).enumerate() {
            let has_failed = case.verdict == Verdict::Failed;
            let is_unconfirmed = unconfirmed.contains(cases[index]);
            // Together they would only be cut off again.
            let is_too_slow = was_cut_off && is_unconfirmed;
            if has_failed || is_unexplained || is_too_slow || (needs_a_start && first_unrun == Some(index)) {
                spawner.processes().log(&format!("{name} alone"));
                let mut alone = self.judge.run(spawner, &CaseSelection::Only([name.clone()].into_iter().collect()))?;
                *case = match alone.cases.swap_remove(0) {
                    alone if alone.verdict == Verdict::Passed && has_failed && !was_cut_off => {
                        name.with(Verdict::Flaky, &format!("it passed alone, and failed in a batch: {}", case.message))
                    }
                    alone => alone,
                };
            } else {
                case.suite.clone_from(&name.suite);
                case.name.clone_from(&name.case);
                if is_unconfirmed {
                    round.unconfirmed.insert(name.clone());
                }
            }
        }
        Ok(round)
    }

    fn filter_for(&self, failed: &[Name]) -> Option<String> {
        self.judge.filter_for(failed)
    }
}
