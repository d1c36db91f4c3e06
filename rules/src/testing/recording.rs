//! Runs processes with the recorder preloaded, and gathers what it has written.

use bstr::ByteSlice;
use forge_cache::{Key, Store};
use forge_engine::{Case, Command, Exit, Layer, ProcessLauncher, Run, RunError, TestOutcome, TestRunner, ViewPath};
use forge_selection::{FOLDER, NotUnderstood, RECORDER, Record, VERSION};

use super::selected_program::Group;

/// The recorder is blamed only if a process fails with it and passes without it this many times in a row. A flaky case must not
/// get a try that its target does not allow, and does that at most once in 1,024 runs.
const ROUNDS_TO_BLAME_THE_RECORDER: usize = 5;

fn path_of_the_record() -> ViewPath {
    ViewPath::new(FOLDER).join("record")
}

/// It is empty if the recorder has written none.
pub(super) fn record_in(layer: &Layer, store: &Store) -> Result<Vec<u8>, RunError> {
    match layer.get(&path_of_the_record()).and_then(|entry| entry.blob()) {
        Some(blob) => Ok(store.read_blob(blob)?),
        None => Ok(Vec::new()),
    }
}

fn preload_the_recorder(command: &mut Command, table: &[u8]) {
    let recorder = ViewPath::new(FOLDER).join("recorder.so");
    // GCC's AddressSanitizer would refuse to start, since it is not the first library.
    for (name, start) in [("LD_PRELOAD", recorder.to_string()), ("ASAN_OPTIONS", "verify_asan_link_order=0".into())] {
        let value = command.environment.get(name).map_or_else(|| start.clone(), |own| format!("{start}:{own}"));
        command.environment.insert(name.into(), value);
    }
    for (path, content) in [(recorder, RECORDER), (ViewPath::new(FOLDER).join("table"), table)] {
        command.discard.push(path.clone());
        command.files.push((path, content.into()));
    }
}

fn passes(command: &Command, processes: &mut dyn ProcessLauncher) -> Result<bool, RunError> {
    Ok(processes.run_process(Box::new(|template| template.clone_from(command)))?.exit == Exit::SUCCESS)
}

/// Records a run that lists the cases. It never fails: the ordinary listing reports what is wrong with the program.
pub(super) struct StartUpRunner {
    pub table: Vec<u8>,
}

impl TestRunner for StartUpRunner {
    fn key(&self) -> Key {
        Key::of(&("start-up", VERSION, self.table.as_bstr()))
    }

    fn test_identity(&self) -> Option<Key> {
        None
    }

    fn run_test(&self, processes: &mut dyn ProcessLauncher) -> Result<TestOutcome, RunError> {
        let run = processes.run_process(Box::new(|command| {
            command.environment.remove("GTEST_OUTPUT");
            preload_the_recorder(command, &self.table);
        }))?;
        let has_failed = run.exit != Exit::SUCCESS;
        let spent_files = if has_failed { vec![path_of_the_record()] } else { Vec::new() };
        Ok(TestOutcome { is_uncacheable: has_failed, spent_files, ..TestOutcome::default() })
    }

    fn cases_not_run(&self, _: &str) -> Vec<Case> {
        Vec::new()
    }
}

/// What the processes of one shard have run so far.
pub(super) struct Recording<'a> {
    group: &'a Group,
    /// After an error, no further process is recorded.
    record: Result<Record, NotUnderstood>,
}

impl<'a> Recording<'a> {
    pub fn new(group: &'a Group) -> Self {
        Self { group, record: Ok(Record::default()) }
    }

    /// As [`ProcessLauncher::run_process`]. A process whose verdict may be the recorder's doing runs again without it.
    pub fn run(
        &mut self,
        processes: &mut dyn ProcessLauncher,
        change: impl FnOnce(&mut Command),
    ) -> Result<Run, RunError> {
        let Ok(record) = &mut self.record else { return processes.run_process(Box::new(change)) };
        let selector = &self.group.program.selector;
        let mut unrecorded = None;
        let run = processes.run_process(Box::new(|command| {
            change(command);
            unrecorded = Some(command.clone());
            preload_the_recorder(command, selector.table());
        }))?;
        let file = record_in(&run.layer, processes.store())?;
        if let Err(why) = record.add(&file, &selector.program) {
            self.record = Err(why);
        }
        let is_in_doubt = run.exit != Exit::SUCCESS || Record::shows_a_death_by_sigtrap(&file);
        let Some(unrecorded) = unrecorded.filter(|_| is_in_doubt) else { return Ok(run) };
        if self.record.is_ok() {
            self.record = Err(NotUnderstood::new("it has failed under the recorder"));
        }
        processes.log("again without the recorder");
        let second = processes.run_process(Box::new(|command| command.clone_from(&unrecorded)))?;
        if run.exit == Exit::SUCCESS || second.exit != Exit::SUCCESS {
            return Ok(second);
        }
        let mut recorded = unrecorded.clone();
        preload_the_recorder(&mut recorded, selector.table());
        for _ in 1..ROUNDS_TO_BLAME_THE_RECORDER {
            processes.log("again with the recorder and without it, to tell whether that was the cause");
            if passes(&recorded, processes)? || !passes(&unrecorded, processes)? {
                return Ok(run);
            }
        }
        Ok(second)
    }

    /// Adds what has been recorded to the `outcome` of the shard.
    pub fn finish(self, outcome: &mut TestOutcome, processes: &dyn ProcessLauncher) {
        outcome.spent_files.push(path_of_the_record());
        let Group { program, suite } = self.group;
        match self.record {
            _ if outcome.failure_reason.is_some() => {}
            Ok(record) => {
                outcome.code_run = Some(program.selector.question(&record, suite));
            }
            Err(why) => {
                if program.noted.lock().insert(why.to_string()) {
                    processes.note(&format!("depends on its program as a whole, since {why}"));
                }
            }
        }
    }
}
