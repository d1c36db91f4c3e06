//! Many tests of `gtest_discover_tests` in one process. CTest gives each its own, so one that fails gets that too.

use forge_cache::Key;
use forge_engine::{RunError, Verdict};

use super::listing::Test;
use super::single::Single;
use super::{apply, pattern};
use crate::testing::gtest::{request_xml_report, run_cases};
use crate::testing::{CaseSelection, Framework, Name, ProcessEnd, ProcessSpawner, Round};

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
    names: Vec<Name>,
    /// Each as CTest runs it, and as GoogleTest calls it.
    members: Vec<(Single, Name)>,
}

impl Batch {
    pub fn add(&mut self, single: Single, case: Name) {
        self.names.push(single.name.clone());
        self.members.push((single, case));
    }
}

impl Framework for Batch {
    fn key(&self) -> Key {
        Key::of(&("ctest batch", &self.members))
    }

    fn known_cases(&self) -> &[Name] {
        &self.names
    }

    fn can_select(&self) -> bool {
        true
    }

    fn run(&self, spawner: &mut ProcessSpawner<'_>, selection: &CaseSelection) -> Result<Round, RunError> {
        let members = self.members.iter().filter(|(single, _)| selection.covers(&single.name));
        let (singles, cases): (Vec<_>, Vec<_>) = members.map(|(single, case)| (single, case)).unzip();
        let mut round = run_cases(spawner, &cases, false, |command| {
            apply(&singles[0].unset, command);
            request_xml_report(&mut command.environment);
        })?;
        // The limit is each test's, so that many together have passed it says nothing.
        let was_cut_off = round.end == ProcessEnd::TimedOut;
        let is_unexplained =
            round.failure_reason.take().is_some() && (round.end == ProcessEnd::Normal || !round.has(Verdict::NotRun));
        let first_unrun = round.cases.iter().position(|case| case.verdict == Verdict::NotRun);
        let needs_a_start = round.end != ProcessEnd::Normal && !round.has(Verdict::Failed);
        round.end = if was_cut_off { ProcessEnd::Crashed } else { round.end };
        let unconfirmed = std::mem::take(&mut round.unconfirmed);
        for (index, (case, single)) in round.cases.iter_mut().zip(singles).enumerate() {
            let (has_failed, is_unconfirmed) = (case.verdict == Verdict::Failed, unconfirmed.contains(cases[index]));
            // Together they would only be cut off again.
            let is_too_slow = was_cut_off && is_unconfirmed;
            if has_failed || is_unexplained || is_too_slow || (needs_a_start && first_unrun == Some(index)) {
                spawner.processes().log(&format!("{} alone", single.name));
                let alone = single.run_alone(spawner)?;
                *case = match alone.verdict {
                    Verdict::Passed if has_failed && !was_cut_off => {
                        let message = format!("it passed alone, and failed in a batch: {}", case.message);
                        single.name.with(Verdict::Flaky, &message)
                    }
                    _ => alone,
                };
            } else {
                (case.suite, case.name) = (single.name.suite.clone(), single.name.case.clone());
                round.unconfirmed.extend(is_unconfirmed.then(|| single.name.clone()));
            }
        }
        Ok(round)
    }

    fn filter_for(&self, failed: &[Name]) -> Option<String> {
        Some(pattern::of(failed.iter().take(MOST_IN_A_FILTER).map(|name| &*name.case)))
    }
}
