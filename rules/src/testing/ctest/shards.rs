//! Makes the shard that runs some units of a project's tests.

use bstr::{BString, ByteSlice, ByteVec};
use forge_engine::{Action, Pool, ToolConventions, ViewPath};

use super::Target;
use super::judge::{self, Judge, Member, quoted};
use super::lister::PROJECTS_CUSTOM_FILE;
use super::listing::Test;
use super::shared_process::SharedProcess;
use crate::TOOL_CONVENTIONS;
use crate::testing::spawner::with_debugger_flags;
use crate::testing::tester::DEFAULT_TIMEOUT;
use crate::testing::{CaseSelection, Name, REPORT, Shard, name_of_set, set_variable};

/// The report holds the end of a failed test's output, and nothing of a passed one's. The log has all of both.
const LIMITS_OF_THE_REPORT: &str = "set(CTEST_CUSTOM_MAXIMUM_PASSED_TEST_OUTPUT_SIZE 1)
set(CTEST_CUSTOM_MAXIMUM_FAILED_TEST_OUTPUT_SIZE 4000)
set(CTEST_CUSTOM_TEST_OUTPUT_TRUNCATION head)
";

const CONVENTIONS: ToolConventions = ToolConventions {
    // CTest prints these about its own start, and about files that only the sandbox has.
    chatter: &[
        "UpdateCTestConfiguration ",
        "Parse Config file:",
        " Add coverage exclude ",
        "Test project /forge/test",
        "Constructing a list of tests",
        "Done constructing a list of tests",
        "Updating test list for fixtures",
        "Added 0 tests ",
        "Checking test dependency graph",
        "Output from these tests are in: ",
        "Use \"--rerun-failed ",
    ],
    ..TOOL_CONVENTIONS
};

impl Target {
    /// `units` are positions in [`Self::units`]. The shard reports the tests of those that `is_reported`.
    /// See [`Self::builds_in_full`].
    pub(super) fn shard_of(&self, units: &[usize], is_reported: impl Fn(usize) -> bool, builds_in_full: bool) -> Shard {
        let mut numbers = Vec::new();
        for &unit in units {
            numbers.extend(self.units[unit].tests.iter().map(|&test| (test, is_reported(unit))));
        }
        numbers.sort_unstable();
        let tests = Vec::from_iter(numbers.iter().map(|(number, _)| &self.listing.tests[*number]));

        let mut action = self.action_without_tests();
        let first = &self.units[units[0]];
        action.info.name = name_of_set(&first.name, units.len());
        let is_a_batch = units.len() == 1 && first.is_a_batch;
        let mut judge = Judge { preamble: BString::default(), members: Vec::new(), names: Vec::new(), is_a_batch };
        let mut inputs = Vec::new();
        for (&(number, is_reported), test) in numbers.iter().zip(&tests) {
            let mut command = test.command.clone();
            if let Some(build) = self.builds.get(&number) {
                command = vec![self.tools.ninja.clone(), "-C".into(), "/forge/build".into()];
                if builds_in_full {
                    command.extend_from_slice(&build.targets);
                } else {
                    let file = ViewPath::new(judge::FOLDER).join(format!("{}.ninja", judge.members.len()));
                    command.extend(["-f".into(), file.as_bytes().into()]);
                    action.files.push((file, build.ninja_file.clone()));
                    inputs.extend_from_slice(&build.nodes);
                }
            }
            self.add_needs_of(test, &mut action);
            let name = Name::alone(&test.name);
            if is_reported {
                judge.names.push(name.clone());
            }
            judge.members.push(Member { name, definition: self.definition_of(test, command), is_reported });
        }
        if !self.listing.resource_spec.is_empty() {
            let file = quoted(ViewPath::build().join(&self.listing.resource_spec));
            judge.preamble.push_str([b"set(CTEST_RESOURCE_SPEC_FILE ", &file[..], b")\n"].concat());
        }
        action.files.push(judge.test_file(&CaseSelection::All));
        action.discard.extend(action.files.iter().map(|(path, _)| path.clone()));

        let shared = if is_a_batch && self.may_share_processes() {
            let timeout = self.default_timeout().to_str_lossy().parse().unwrap_or(0.0);
            SharedProcess::of(judge, &tests, timeout, |name| action.variable(name))
        } else {
            Err(judge)
        };
        let mut shard = match shared {
            Ok(shared) => Shard::new(action, units[0], shared),
            Err(judge) => Shard::new(action, units[0], judge),
        };
        shard.inputs = inputs;
        if is_a_batch {
            shard.group = first.group.clone();
        }
        shard
    }

    /// Only CTest itself applies its options and the project's variables.
    fn may_share_processes(&self) -> bool {
        self.settings.shares_processes
            && self.settings.arguments.for_running.is_empty()
            && self.listing.variables.is_empty()
            && self.tester.options.run_under.is_none()
    }

    /// In seconds, for a test that has no limit of its own.
    fn default_timeout(&self) -> BString {
        match (self.tester.own_timeout, &self.listing.timeout) {
            (None, Some(of_the_project)) => of_the_project.clone(),
            (own, _) => own.unwrap_or(DEFAULT_TIMEOUT).as_secs().to_string().into(),
        }
    }

    fn action_without_tests(&self) -> Action {
        let mut action = self.tester.template.clone();
        // CTest keeps each test to its limit.
        action.timeout = None;
        action.conventions = &CONVENTIONS;
        action.leaves_temporary_files = true;
        action.working_folder = ViewPath::new(judge::FOLDER);
        action.arguments.clear();
        // Tests inherit this from the shell in which CTest is started.
        set_variable(&mut action, "PWD", ViewPath::build());
        let mut prelude = self.listing.variables.clone();
        if self.tester.options.run_under.is_some() {
            // Ctrl-C at a debugger's prompt reaches CTest too.
            prelude.push_str("trap '' INT\n");
        }
        if !prelude.is_empty() {
            prelude.push_str("PWD=/forge/build exec \"$@\"");
            action.arguments.extend(["/bin/sh".into(), "-c".into(), prelude, "sh".into()]);
        }
        action.arguments.push(self.tools.ctest.clone());
        action.arguments.extend(["--verbose", "--output-junit", REPORT].map(Into::into));
        action.arguments.extend_from_slice(&self.settings.arguments.for_running);

        let custom = if self.listing.has_commands { PROJECTS_CUSTOM_FILE } else { "" };
        let folder = &action.working_folder;
        action.files.push((folder.join("CTestCustom.cmake"), [custom, LIMITS_OF_THE_REPORT].concat().into()));
        let settings = [b"TimeOut: ", &self.default_timeout()[..], b"\n"].concat();
        action.files.push((folder.join("DartConfiguration.tcl"), settings.into()));
        // The first of these repeats all the tests' output.
        for log in ["LastTest.log", "LastTestsFailed.log", "CTestCostData.txt"] {
            action.discard.push(folder.join("Testing/Temporary").join(log));
        }
        action
    }

    /// Adds to `action` the program of `test`, and what the scheduler must reserve for it.
    fn add_needs_of(&self, test: &Test, action: &mut Action) {
        let program = test.command.first().map(|program| test.working_folder().join(program));
        action.inputs.extend(program.filter(|program| !action.inputs.contains(program)));

        let resources = &mut action.resources;
        resources.is_exclusive |= test.properties.run_serial;
        resources.cores = resources.cores.max(test.properties.processors);
        let mut locks = Vec::from_iter(test.properties.resource_lock.iter().map(|lock| format!("lock {lock}")));
        // Each CTest would hand out the same resources.
        let has_a_spec = !self.listing.resource_spec.is_empty()
            || self.settings.arguments.for_running.iter().any(|word| word == "--resource-spec-file");
        if has_a_spec && test.has_property("RESOURCE_GROUPS") {
            locks.push("CTest's resources".to_owned());
        }
        for name in locks {
            if resources.pools.iter().all(|pool| pool.name != name) {
                resources.pools.push(Pool { name, depth: 1 });
            }
        }
    }

    /// As [`judge::definition_of`], with `--run-under` applied.
    fn definition_of(&self, test: &Test, mut command: Vec<BString>) -> BString {
        let Some(wrapper) = &self.tester.options.run_under else { return judge::definition_of(test, &command, &[]) };
        // CTest looks for a bare name in the working folder first.
        let mut script = "case $1 in */*) ;; *) PATH=.:$PATH ;; esac\n".to_owned();
        if wrapper.split_whitespace().next().is_some_and(|program| program.ends_with("db")) {
            // A debugger needs the terminal, which CTest keeps for itself.
            script += "exec </proc/$PPID/fd/0 >/proc/$PPID/fd/1 2>&1\n";
        }
        script += &format!("{} \"$@\"", with_debugger_flags(wrapper));
        command.splice(..0, ["/bin/sh", "-c", &script, "sh"].map(Into::into));
        // This is the longest limit that CTest takes.
        judge::definition_of(test, &command, &[["TIMEOUT".into(), "9000000".into()]])
    }
}
