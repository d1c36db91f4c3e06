//! Has the real CTest run some of a project's tests, from a `CTestTestfile.cmake` that holds just those.
//!
//! So each verdict is CTest's own, and the tests of one run share their folders, their network and their servers.

use std::sync::LazyLock;

use bstr::{BString, ByteSlice, ByteVec};
use forge_cache::Key;
use forge_engine::{Case, DISABLED, Exit, Run, RunError, Verdict, ViewPath};
use regex::bytes::Regex;
use rustc_hash::FxHashMap;

use super::listing::Test;
use super::pattern;
use crate::testing::junit::{self, Reported};
use crate::testing::script::output_tail;
use crate::testing::{CaseSelection, Framework, Name, ProcessSpawner, Round};

/// Where CTest runs.
pub(super) const FOLDER: &str = "/forge/test/ctest";
const TEST_FILE: &str = "/forge/test/ctest/CTestTestfile.cmake";
/// How many failed tests the suggested `--test-filter` names, and the end of the log repeats.
const MOST_NAMED: usize = 5;
const TIMED_OUT: &str = "timed out";

pub(super) struct Judge {
    /// The commands of the test file that come before the tests.
    pub preamble: BString,
    pub members: Vec<Member>,
    /// The names of the members that are reported.
    pub names: Vec<Name>,
    /// Whether any member can run without the others.
    pub is_a_batch: bool,
}

pub(super) struct Member {
    pub name: Name,
    /// The commands of the test file that define it.
    pub definition: BString,
    /// If not, another partition reports it, and it runs here for the sake of the files that it leaves.
    pub is_reported: bool,
}

/// `word` as a quoted argument of CMake's language.
pub(super) fn quoted(word: impl AsRef<[u8]>) -> Vec<u8> {
    let mut text = vec![b'"'];
    for &byte in word.as_ref() {
        match byte {
            b'"' | b'\\' | b'$' => text.extend([b'\\', byte]),
            b'\r' => text.extend(b"\\r"),
            _ => text.push(byte),
        }
    }
    text.push(b'"');
    text
}

/// The commands that define `test`, with `command` as its command and with the `more` properties at the end.
pub(super) fn definition_of(test: &Test, command: &[BString], more: &[[BString; 2]]) -> BString {
    let mut text = BString::from("add_test(");
    text.push_str(quoted(&test.unique_name));
    for word in command {
        text.push_str([b" ", &quoted(word)[..]].concat());
    }
    text.push_str([b")\nset_tests_properties(", &quoted(&test.unique_name)[..], b" PROPERTIES"].concat());
    // CTest would take the folder of the test file for the default, and its own for the start of a relative one.
    let folder = ["WORKING_DIRECTORY".into(), test.working_folder().as_bytes().into()];
    for word in test.definition.iter().chain([&folder]).chain(more).flatten() {
        text.push_str([b" ", &quoted(word)[..]].concat());
    }
    text.push_str(")\n");
    text
}

impl Judge {
    /// The path and the text of the test file with the `selected` members.
    pub fn test_file(&self, selected: &CaseSelection) -> (ViewPath, BString) {
        let mut text = self.preamble.clone();
        for member in self.members.iter().filter(|member| selected.covers(&member.name)) {
            text.push_str(&member.definition);
        }
        (ViewPath::new(TEST_FILE), text)
    }

    fn run_once(&self, spawner: &mut ProcessSpawner<'_>, selection: &CaseSelection) -> Result<Round, RunError> {
        let run = spawner.run_launcher(|command| {
            command.files.retain(|(path, _)| path.as_bytes() != TEST_FILE.as_bytes());
            command.files.push(self.test_file(selection));
        })?;
        let members = Vec::from_iter(self.members.iter().filter(|member| selection.covers(&member.name)));
        let mut round = Round::default();
        let mut has_any_failed = false;
        match junit::read(&run.layer, spawner.store())? {
            // CTest reports its tests in the order of their definitions.
            Some(Ok(reported)) if reported.len() == members.len() => {
                let endings = endings_in(&run);
                for (number, (member, reported)) in (1..).zip(members.iter().zip(reported)) {
                    let case = case_of(&member.name, reported, endings.get(&number).map_or("failed", String::as_str));
                    has_any_failed |= case.verdict == Verdict::Failed;
                    if member.is_reported {
                        round.cases.push(case);
                    }
                }
            }
            _ => {
                let reported = members.iter().filter(|member| member.is_reported);
                round.cases =
                    reported.map(|member| member.name.with(Verdict::NotRun, "CTest gave no verdict")).collect();
                round.failure_reason = Some(format!("{} before CTest had reported on its tests", run.exit));
            }
        }
        if run.exit != Exit::SUCCESS && !has_any_failed {
            round.failure_reason.get_or_insert_with(|| {
                if run.output.contains_str("Problem executing post-test") {
                    "failed in a command of CTEST_CUSTOM_POST_TEST".to_owned()
                } else {
                    format!("{} although no test failed", run.exit)
                }
            });
        }
        Ok(round)
    }
}

impl Framework for Judge {
    fn key(&self) -> Key {
        Key::of(&("ctest", &self.names, self.is_a_batch))
    }

    fn known_cases(&self) -> &[Name] {
        &self.names
    }

    fn can_select(&self) -> bool {
        self.is_a_batch
    }

    fn may_start_with_failures(&self) -> bool {
        false
    }

    fn run(&self, spawner: &mut ProcessSpawner<'_>, selection: &CaseSelection) -> Result<Round, RunError> {
        loop {
            let fetching_before = spawner.processes().time_spent_fetching();
            let round = self.run_once(spawner, selection)?;
            let failed = Vec::from_iter(round.cases.iter().filter(|case| case.verdict == Verdict::Failed));
            // CTest's clock does not stop while forge downloads a file for the test.
            if spawner.processes().time_spent_fetching() > fetching_before
                && failed.iter().any(|case| case.message.starts_with(TIMED_OUT))
            {
                spawner.processes().log("again, since a test has timed out while it waited for a download");
                continue;
            }
            // A person is shown the end of the log, which would otherwise be about the last tests.
            for case in failed.iter().take(if round.cases.len() > 1 { MOST_NAMED } else { 0 }) {
                spawner.processes().log(&format!("{} {}", case.name, case.message.trim_end()));
            }
            return Ok(round);
        }
    }

    fn filter_for(&self, failed: &[Name]) -> Option<String> {
        Some(pattern::of(failed.iter().take(MOST_NAMED).map(|name| &*name.case)))
    }
}

/// How each failed test has ended, by its number. CTest's report does not say that, and its output does.
fn endings_in(run: &Run) -> FxHashMap<usize, String> {
    static LINE: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"(?m-u)^[ 0-9/]*Test +#([0-9]+): .*\*\*\*(Timeout|Exception: [A-Za-z ]*[a-z])";
        Regex::new(pattern).expect("the pattern is valid")
    });
    let mut endings = FxHashMap::default();
    for (_, [number, ending]) in LINE.captures_iter(&run.output).map(|line| line.extract()) {
        let ending = match ending.strip_prefix(b"Exception: ") {
            Some(kind) => format!("crashed: {}", kind.as_bstr()),
            None => TIMED_OUT.to_owned(),
        };
        endings.insert(number.to_str_lossy().parse().unwrap_or(0), ending);
    }
    endings
}

/// `ending` is what to say of a test that has run and failed.
fn case_of(name: &Name, reported: Reported, ending: &str) -> Case {
    let reason = reported.message.trim();
    let printed = output_tail(reported.printed.as_bytes());
    let case = match (reported.status.as_str(), reason) {
        ("run", _) => name.with(Verdict::Passed, ""),
        ("disabled", _) => name.with(Verdict::Skipped, DISABLED),
        ("notrun", _) if reason.starts_with("SKIP_") => name.with(Verdict::Skipped, ""),
        ("notrun", "Fixture dependency failed") => name.with(Verdict::NotRun, "a fixture that it needs has failed"),
        ("notrun", "Unable to find executable") => {
            name.with(Verdict::Failed, &format!("has no program: is what makes it among `targets`?\n{printed}"))
        }
        ("notrun", _) => name.with(Verdict::Failed, &format!("could not start: {reason}\n{printed}")),
        _ if reason.contains("regular expression") => {
            name.with(Verdict::Failed, &format!("{ending}: {}\n{printed}", reason.replace('\n', " ")))
        }
        _ => name.with(Verdict::Failed, &format!("{ending}\n{printed}")),
    };
    Case { seconds: reported.seconds, ..case }
}
