//! Starts the processes of one shard, with what the command line adds to each: coverage, a run number, a wrapper.

use forge_cache::Store;
use forge_engine::{Command, ProcessLauncher, Run, RunError, TestOutcome};

use super::recording::Recording;
use super::selected_program::Group;
use super::{TestOptions, coverage};

/// The engine's [`ProcessLauncher`], with the test options applied to each process.
pub(super) struct ProcessSpawner<'a> {
    processes: &'a mut dyn ProcessLauncher,
    options: &'a TestOptions,
    /// Which run of `--runs-per-test` this is, from 1.
    run_number: u32,
    /// The number of processes so far. It gives each process a folder of its own for coverage counters.
    started: usize,
    recording: Option<Recording<'a>>,
}

impl<'a> ProcessSpawner<'a> {
    pub fn new(processes: &'a mut dyn ProcessLauncher, options: &'a TestOptions, group: Option<&'a Group>) -> Self {
        Self { processes, options, run_number: 1, started: 0, recording: group.map(Recording::new) }
    }

    /// Adds which functions the processes have run to `outcome`, if they were recorded.
    pub fn finish(self, outcome: &mut TestOutcome) {
        if let Some(recording) = self.recording {
            recording.finish(outcome, self.processes);
        }
    }

    pub fn set_run_number(&mut self, run_number: u32) {
        self.run_number = run_number;
    }

    pub fn store(&self) -> &Store {
        self.processes.store()
    }

    /// The engine's runner, for the log and for helper commands, to which the test options do not apply.
    pub fn processes(&mut self) -> &mut dyn ProcessLauncher {
        self.processes
    }

    /// Runs the action's command, as changed first by `change` and then by the test options.
    pub fn run(&mut self, change: impl FnOnce(&mut Command)) -> Result<Run, RunError> {
        let wrapper = self.options.run_under.as_deref();
        self.run_launcher(|command| {
            change(command);
            if let Some(wrapper) = wrapper {
                let script = format!("{} \"$@\"", with_debugger_flags(wrapper));
                command.arguments.splice(..0, ["/bin/sh", "-c", &script, "sh"].map(Into::into));
            }
        })
    }

    /// As [`Self::run`], for a command that starts the tests itself, and so must apply `--run-under` itself.
    pub fn run_launcher(&mut self, change: impl FnOnce(&mut Command)) -> Result<Run, RunError> {
        self.started += 1;
        let with_options = |command: &mut Command| {
            change(command);
            if self.options.coverage {
                command.environment.insert("GCOV_PREFIX".into(), format!("{}/{}", coverage::COUNTERS, self.started));
            }
            if self.options.repeats > 0 {
                for name in ["TEST_RUN_NUMBER", "TEST_RANDOM_SEED"] {
                    command.environment.insert(name.into(), self.run_number.to_string());
                }
            }
        };
        match &mut self.recording {
            Some(recording) => recording.run(self.processes, with_options),
            None => self.processes.run_process(Box::new(with_options)),
        }
    }
}

/// Completes the wrapper of `--run-under` if it is a gdb, which must be told that arguments follow, and to exit with
/// the program's status and not its own.
pub(super) fn with_debugger_flags(wrapper: &str) -> String {
    let is_gdb = wrapper.split_whitespace().next().is_some_and(|program| program.ends_with("gdb"));
    if is_gdb {
        format!("{} -return-child-result --args", wrapper.trim_end().trim_end_matches("--args"))
    } else {
        wrapper.to_owned()
    }
}
