//! The cases that a binary says it has.

use bstr::ByteSlice;
use forge_cache::Key;
use forge_engine::{Case, Exit, ProcessLauncher, RunError, TestOutcome, TestRunner, Verdict};

use crate::testing::Name;
use crate::testing::junit::{self, Reported};

pub(in crate::testing) struct ListingRunner;

impl TestRunner for ListingRunner {
    fn test_identity(&self) -> Option<Key> {
        None
    }

    fn key(&self) -> Key {
        Key::of(&"gtest listing 1")
    }

    fn run_test(&self, processes: &mut dyn ProcessLauncher) -> Result<TestOutcome, RunError> {
        let run = processes.run_process(Box::new(|_| {}))?;
        let failure_reason = match (run.exit, junit::read(&run.layer, processes.store())?) {
            (Exit::SUCCESS, Some(report)) => report.err(),
            (Exit::SUCCESS, None) => (!run.is_output_whole).then(|| "printed too long a list of cases".to_owned()),
            (exit, _) => Some(format!("{exit} while listing its cases")),
        };
        let cases = failure_reason
            .iter()
            .map(|failure_reason| Name::alone("listing").with(Verdict::Failed, failure_reason))
            .collect();
        Ok(TestOutcome { cases, failure_reason, ..TestOutcome::default() })
    }

    fn cases_not_run(&self, _: &str) -> Vec<Case> {
        Vec::new()
    }
}

pub(super) fn is_disabled(name: &Name) -> bool {
    [&name.suite, &name.case].iter().any(|part| part.starts_with("DISABLED_") || part.contains("/DISABLED_"))
}

/// Since 1.8.1 GoogleTest also writes its listing as XML, which no banner can confuse.
pub(super) fn from_report(report: Result<Vec<Reported>, String>) -> Result<Vec<Name>, String> {
    Ok(report?.into_iter().map(|case| Name { suite: case.suite, case: case.name }).collect())
}

pub(super) fn from_text(printed: &[u8]) -> Vec<Name> {
    let text = printed.to_str_lossy();
    let (mut names, mut suite) = (Vec::new(), None);
    for line in text.lines().map(|line| line.split("  # ").next().unwrap_or(line).trim_end()) {
        let is_one_word = |word: &&str| !word.is_empty() && !word.contains(' ');
        match (line.strip_prefix("  ").filter(is_one_word), suite) {
            (Some(case), Some(suite)) => names.push(Name { suite: String::from(suite), case: case.to_owned() }),
            _ => suite = line.strip_suffix('.').filter(is_one_word),
        }
    }
    names
}

/// The bytes as a printed listing and as a report, with the first line as a filter.
pub fn fuzz(bytes: &[u8]) {
    let reported = from_report(junit::parse(bytes).map_err(|error| error.to_string())).unwrap_or_default();
    let filter = bytes.lines().next().unwrap_or_default().to_str_lossy();
    for name in from_text(bytes).into_iter().chain(reported).filter(|name| !is_disabled(name)) {
        super::filter::admits(&filter, &name.to_string());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn banners_and_comments_are_not_cases() {
        let text = "Running main() from x.cc\nPRNG seed: 5.\n  indented\nSmoke/Conv.  # TypeParam = float\n  \
            Run/0  # GetParam() = 0x55d0\n  DISABLED_Slow/0\nPlain.\n  One\n";
        let names = from_text(text.as_bytes());
        let found: Vec<_> = names.iter().map(|name| (name.to_string(), is_disabled(name))).collect();
        assert_eq!(
            found,
            [
                ("Smoke/Conv.Run/0".into(), false),
                ("Smoke/Conv.DISABLED_Slow/0".into(), true),
                ("Plain.One".into(), false)
            ]
        );
    }
}
