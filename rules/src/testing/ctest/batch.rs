//! Many tests of `gtest_discover_tests` in one process. CTest gives each its own, so one that fails gets that too.

use forge_cache::Key;
use forge_engine::{Case, RunError, Verdict};

use super::listing::Test;
use super::pattern;
use crate::testing::gtest::run_cases;
use crate::testing::{Ending, Framework, Name, Round, Selection, Starter};

const SKIP_EXPRESSION: &str = r"\[  SKIPPED \]";
const MOST_IN_A_FILTER: usize = 5;

/// The case that a test runs and the rest of its command, if nothing but GoogleTest's own verdict decides it.
pub(super) fn case_and_command(test: &Test) -> Option<(Name, Vec<String>)> {
    let properties = &test.properties;
    let is_plain = properties.skip_regular_expression == [SKIP_EXPRESSION]
        && !properties.will_fail
        && properties.skip_return_code.is_none()
        && [&properties.pass_regular_expression, &properties.fail_regular_expression, &properties.required_files]
            .iter()
            .all(|list| list.is_empty());
    let (filters, rest): (Vec<_>, Vec<_>) =
        test.command.iter().cloned().partition(|word| word.starts_with("--gtest_filter="));
    let [filter] = &filters[..] else { return None };
    let (suite, case) =
        filter.strip_prefix("--gtest_filter=").filter(|name| !name.contains([':', '-', '*', '?']))?.split_once('.')?;
    let keeps_the_report = !rest.iter().any(|word| word.starts_with("--gtest_output"));
    (is_plain && keeps_the_report).then(|| (Name { suite: suite.into(), case: case.into() }, rest))
}

#[derive(Default)]
pub(super) struct Batch {
    /// As CTest calls them.
    pub names: Vec<Name>,
    /// As GoogleTest does.
    pub cases: Vec<Name>,
}

impl Framework for Batch {
    fn key(&self) -> Key {
        Key::of(&("ctest batch", &self.names, &self.cases))
    }

    fn known(&self) -> &[Name] {
        &self.names
    }

    fn can_select(&self) -> bool {
        true
    }

    fn run(&self, starter: &mut Starter<'_, '_>, selection: &Selection) -> Result<Round, RunError> {
        let (names, cases): (Vec<_>, Vec<_>) =
            self.names.iter().zip(&self.cases).filter(|(name, _)| selection.covers(name)).unzip();
        let mut round = run_cases(starter, &cases, false)?;
        // The limit is each test's, so that many together have passed it says nothing.
        let was_cut_off = round.ending == Ending::TimedOut;
        let is_unexplained =
            round.complaint.take().is_some() && (round.ending == Ending::Orderly || !round.has(Verdict::NotRun));
        let first_unrun = round.cases.iter().position(|case| case.verdict == Verdict::NotRun);
        let needs_a_start = round.ending != Ending::Orderly && !round.has(Verdict::Failed);
        round.ending = if was_cut_off { Ending::Crashed } else { round.ending };
        for (index, (case, own)) in round.cases.iter_mut().zip(&cases).enumerate() {
            let has_failed = case.verdict == Verdict::Failed;
            if (has_failed && cases.len() > 1) || is_unexplained || (needs_a_start && first_unrun == Some(index)) {
                starter.bench().log(&format!("{own} alone"));
                let alone = run_alone(starter, own)?;
                *case = match alone.verdict {
                    Verdict::Passed if has_failed && !was_cut_off => {
                        own.with(Verdict::Flaky, &format!("it passed alone, and failed among others: {}", case.message))
                    }
                    _ => alone,
                };
            }
        }
        for (case, name) in round.cases.iter_mut().zip(names) {
            (case.suite, case.name) = (name.suite.clone(), name.case.clone());
        }
        Ok(round)
    }

    fn filter_for(&self, failed: &[Name]) -> Option<String> {
        Some(pattern::of(failed.iter().take(MOST_IN_A_FILTER).map(|name| &*name.case)))
    }
}

fn run_alone(starter: &mut Starter<'_, '_>, name: &Name) -> Result<Case, RunError> {
    let Round { mut cases, complaint, .. } = run_cases(starter, &[name], false)?;
    Ok(match (cases.pop().filter(|case| case.verdict != Verdict::NotRun), complaint) {
        (Some(case), None) => case,
        (_, complaint) => {
            name.with(Verdict::Failed, &format!("its process {}", complaint.as_deref().unwrap_or("gave no verdict")))
        }
    })
}
