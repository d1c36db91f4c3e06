//! Runs the commands of one action, and adds up what they did. This is the one place in a build that calls a sandbox.
//!
//! Most actions are one command. A test may take several, each in a sandbox of its own on the same view.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bstr::ByteSlice;
use forge_cache::{Entry, FIXED_TIME, Store, Tree};
use forge_sandbox::{
    Ask, Command, Error, Exit, Interference, Layer, Observer, Output, ProcessorUse, Question, Run, Sandbox, View,
    ViewPath, temporary,
};

use super::memory_kills::shows_a_kill;
use super::{RunContext, hidden_faults, second_run, temporary_files};
use crate::model::{
    Action, Case, Event, FIXED_ENVIRONMENT, JOBS_VARIABLE, MemoryUse, Placement, ProcessLauncher, Sources, TestOutcome,
    variables,
};
use crate::state::Usage;
use crate::view::{ActionView, Fact, ViewEntry};

/// In bytes. A link that wrote less than this last time writes to memory.
const LITTLE_OUTPUT: u64 = 8 << 20;
/// In seconds. A link that took less than this last time has no use for a second core.
const BRIEF: f64 = 0.25;

const LOOKED_FOR_A_DEVICE: &str = "looked for a GPU, and sees none in the sandbox. If it then leaves out GPU code or tests, \
    name the architecture in `defines`, as with GPU_TARGETS or CMAKE_CUDA_ARCHITECTURES";

/// All that running an action has given.
#[derive(Default)]
pub struct Execution {
    /// Why the action has failed, as the end of a sentence about it. `None` if it has succeeded.
    pub failure_reason: Option<String>,
    /// What all its commands asked of the view.
    pub footprint: BTreeMap<ViewPath, Ask>,
    /// See [`Run::own_stats`]. It is empty for a test.
    pub own_stats: Vec<ViewPath>,
    /// What its last command wrote, with what the others wrote and that one did not.
    pub layer: Layer,
    /// What it printed, with its secrets masked.
    pub output: Vec<u8>,
    /// Whether a success says too little to be stored.
    pub is_uncacheable: bool,

    /// The next five are empty unless it is a test: see [`TestOutcome`].
    pub cases: Vec<Case>,
    pub filter: Option<String>,
    pub test_outputs: Tree,
    pub has_no_readers: bool,
    pub code_run: Option<String>,

    /// How long it took in all, without any time in a farm's queue.
    pub seconds: f64,
    /// The time of its longest command, and at most the timeout: one that beat its timeout must count as having done so.
    pub longest_command: Duration,
    pub memory: MemoryUse,
    pub last_exit: Option<Exit>,
    pub observer: Option<Observer>,
    pub processor: ProcessorUse,
    /// The identity of the device that it had.
    pub device: Option<String>,
    /// See [`forge_sandbox::COMPILERS_FINDERS`].
    pub has_run_a_compilers_finder: bool,
    pub placement: Option<Placement>,

    /// Whether a signal seems to have ended one of its commands, or a process of one.
    pub was_killed: bool,
    /// Whether the kernel killed any process of the machine for memory while it ran.
    pub memory_ran_out: bool,
    pub interference: Interference,
    /// See [`Run::lowered_limits`].
    pub lowered_limits: Vec<String>,
}

/// The command of an action, without what depends on the machine that runs it: its toolchain's files and its device.
pub fn command_for(action: &Action, view: &ActionView, cores: usize) -> Command {
    let mut environment = BTreeMap::new();
    for (name, value) in FIXED_ENVIRONMENT.iter().chain(action.conventions.environment) {
        environment.insert((*name).to_owned(), (*value).to_owned());
    }
    // A toolchain's set-up must give the same bytes on every machine. A project may take this variable for a wish to
    // build as a distribution does, so its actions do not get it.
    if action.changes_root {
        environment.insert("SOURCE_DATE_EPOCH".to_owned(), FIXED_TIME.to_string());
    }
    environment.insert(JOBS_VARIABLE.to_owned(), cores.to_string());
    for (name, value) in view.toolchain.environment.iter().chain(&*action.environment) {
        match variables::resolve(value, environment.get(name).map(String::as_str)) {
            Some(value) => environment.insert(name.clone(), value),
            None => environment.remove(name),
        };
    }
    if action.runs_any_tool && matches!(action.sources, Sources::Workspace) {
        view.route_git(&mut environment, !action.secrets.is_empty());
    }

    let mut folders = Vec::from_iter(action.outputs.iter().filter_map(|output| temporary::in_view(output).parent()));
    folders.extend_from_slice(&action.folders);
    let mut folders = Vec::from_iter(folders.iter().filter_map(|folder| through_links(folder, view)));
    folders.push(ViewPath::build());
    let place_of = |file: &ViewPath| view.place_of(file).unwrap_or_else(|_| file.clone());

    let mut command = Command {
        environment,
        folders,
        files: action.files.iter().map(|(path, content)| (place_of(path), content.clone())).collect(),
        discard: action.discard.iter().map(place_of).collect(),
        temporary_from_view: temporary_files::folders_from_view(action, view),
        leaves_temporary_files: action.leaves_temporary_files,
        is_compared_with_others: action.leaves_temporary_files && action.has_test_runner(),
        exact_sizes: action.exact_sizes,
        network: action.network,
        timeout: action.timeout,
        console: action.console,
        writes_little: action.writes_little,
        is_serial: action.is_serial && cores == 1,
        watches_faults: hidden_faults::needs_watching(action),
        watches_processor_files: action.runs_any_tool,
        waits_for_output: action.waits_for_output,
        limits: action.limits.clone(),
        secrets: action.secrets.clone(),
        ..Command::new(action.arguments.clone(), action.working_folder.clone())
    };
    if action.is_compile_or_link
        && let Some(usage) = Usage::load(&view.world.store, action)
    {
        tune_from_last_run(&mut command, usage, view, cores);
    }
    command
}

/// Where `mkdir -p` would make `folder`, which may lie behind a link. `None` if a link that leads nowhere is in the way.
fn through_links(folder: &ViewPath, view: &ActionView) -> Option<ViewPath> {
    let place = view.place_of(&folder.join("file")).ok()?.parent()?;
    let mut on_the_way = std::iter::successors(Some(place.clone()), ViewPath::parent);
    if on_the_way.any(|path| matches!(view.find(&path), Ok(Some(ViewEntry::Link(_))))) { None } else { Some(place) }
}

/// Makes a compile or a link quicker with what its last run has shown.
fn tune_from_last_run(command: &mut Command, usage: Usage, view: &ActionView, cores: usize) {
    if (1..LITTLE_OUTPUT).contains(&usage.written) {
        // `ar` rewrites its output in place, and ext4 then waits for the disk.
        command.writes_little = true;
        command.is_serial |= usage.seconds < BRIEF && cores == 1;
    }
    for tool in usage.large_tools {
        // Without a copy the sandbox serves the tool, and then meets any fault that this has met.
        if let Ok(Some(copy)) = view.copy_of_large_tool(&tool) {
            command.large_tools.insert(tool, copy);
        }
    }
}

/// Runs `command` in `sandbox`: once, or for a test as its [`crate::TestRunner`] sees fit. The caller adds to the
/// execution what only it knows: the time in all, the device and the placement.
pub fn run_commands(
    action: &Action,
    command: Command,
    view: &Arc<ActionView>,
    sandbox: &dyn Sandbox,
    context: &RunContext<'_>,
) -> Result<Execution, Error> {
    let mut processes = Processes {
        action,
        command,
        view,
        sandbox,
        context,
        failed_last_time: Vec::new(),
        log: Output::default(),
        execution: Execution::default(),
    };
    let outcome = match &action.test_runner {
        Some(test_runner) => {
            processes.failed_last_time = Usage::load(&view.world.store, action).unwrap_or_default().failed;
            test_runner.run_test(&mut processes)?
        }
        None => {
            let run = processes.run_process(Box::new(|_| {}))?;
            let failure_reason = failure_reason(action, &run);
            processes.execution.own_stats = run.own_stats;
            if failure_reason.is_none() {
                edit_the_output(action, &mut processes.execution.layer, &view.world.store)?;
            }
            TestOutcome { failure_reason, ..TestOutcome::default() }
        }
    };
    let TestOutcome {
        cases,
        failure_reason,
        filter,
        is_uncacheable,
        test_outputs,
        has_no_readers,
        code_run,
        spent_files,
    } = outcome;
    for file in spent_files {
        processes.execution.layer.written.remove(file.under_forge().unwrap_or_default());
        processes.execution.layer.times.remove(&file);
    }
    let output = processes.log.finish();
    Ok(Execution {
        failure_reason,
        output,
        is_uncacheable,
        cases,
        filter,
        test_outputs,
        has_no_readers,
        code_run,
        ..processes.execution
    })
}

/// Applies [`Action::output_edit`].
fn edit_the_output(action: &Action, layer: &mut Layer, store: &Store) -> Result<(), Error> {
    if let (Some(edit), Some(output)) = (action.output_edit, action.outputs.first())
        && let Some(&Entry::File { digest, mode }) = layer.get(output)
        && let Some(content) = (edit.apply)(&store.read_blob(&digest)?)
    {
        layer.insert(output, Entry::File { digest: store.add_bytes(&content)?, mode });
    }
    Ok(())
}

/// For an action that is no test.
fn failure_reason(action: &Action, run: &Run) -> Option<String> {
    if run.exit != Exit::SUCCESS {
        return Some(run.exit.to_string());
    }
    if !action.outputs_required {
        return None;
    }
    let missing = action.outputs.iter().find(|output| run.layer.get(output).is_none())?;
    Some(format!("did not create its output {missing}"))
}

struct Processes<'a> {
    action: &'a Action,
    command: Command,
    view: &'a Arc<ActionView>,
    sandbox: &'a dyn Sandbox,
    context: &'a RunContext<'a>,
    failed_last_time: Vec<(String, String)>,
    log: Output,
    /// The sum of the commands so far.
    execution: Execution,
}

impl ProcessLauncher for Processes<'_> {
    fn action(&self) -> &Action {
        self.action
    }

    fn store(&self) -> &Store {
        &self.view.world.store
    }

    fn failed_last_time(&self) -> &[(String, String)] {
        &self.failed_last_time
    }

    fn run_process(&mut self, change: Box<dyn FnOnce(&mut Command) + '_>) -> Result<Run, Error> {
        let mut command = self.command.clone();
        change(&mut command);
        second_run::make_hard_links_first(&mut command, self.view);
        self.view.start_counting_fetches(&self.action.inputs);
        let run = self.sandbox.run(&command, self.view.clone(), self.store(), self.context.stop)?;
        tracing::debug!(action = %self.action.info, time = ?run.time, "command {}", run.exit);
        for note in &run.notes {
            self.note(note);
        }
        if run.devices.has_looked_for_one && !self.action.project_paths.is_empty() && command.device_files.is_empty() {
            self.note(LOOKED_FOR_A_DEVICE);
        }
        if run.devices.has_opened_one {
            self.execution.footprint.insert(Fact::OpenedDevice.path(), Ask::Kind);
        }
        for line in self.action.secrets.mask(&run.output).lines_with_terminator() {
            if !self.action.conventions.chatter.iter().any(|start| line.starts_with_str(start)) {
                self.log.push(line);
            }
        }
        self.execution.add_files_of(&run);
        self.execution.add_measurements_of(&run, command.timeout);
        self.execution.add_faults_of(&run, self.action);
        Ok(run)
    }

    fn time_spent_fetching(&self) -> Duration {
        self.view.time_spent_fetching()
    }

    fn written(&self) -> &Layer {
        &self.execution.layer
    }

    fn log(&mut self, line: &str) {
        self.log.push(&self.action.secrets.mask(format!("\n[forge: {line}]\n").as_bytes()));
    }

    fn note(&self, text: &str) {
        (self.context.events)(Event::Note(format!("{} {}", self.action.info, self.action.secrets.mask_text(text))));
    }
}

impl Execution {
    pub(super) fn add_questions(&mut self, questions: &[Question]) {
        for Question { path, ask } in questions {
            let deepest = self.footprint.entry(path.clone()).or_insert(*ask);
            *deepest = (*deepest).max(*ask);
        }
    }

    fn add_files_of(&mut self, run: &Run) {
        self.add_questions(&run.footprint);
        for path in run.layer.deleted.iter().filter_map(ViewPath::under_forge) {
            self.layer.written.remove(path);
        }
        for (path, entry) in run.layer.written.iter() {
            self.layer.written.insert(path, entry.clone());
        }
        self.layer.deleted.clone_from(&run.layer.deleted);
        self.layer.hard_links.clone_from(&run.layer.hard_links);
        self.layer.times.retain(|path, _| run.layer.get(path).is_none());
        self.layer.times.extend(run.layer.times.clone());
        self.processor.add(run.processor);
        self.has_run_a_compilers_finder |= run.devices.has_run_a_compilers_finder;
        // One command that was not observed makes the whole action so.
        if self.observer != Some(Observer::Unobserved) {
            self.observer = Some(run.observer);
        }
    }

    fn add_measurements_of(&mut self, run: &Run, timeout: Option<Duration>) {
        self.longest_command = self.longest_command.max(run.time.min(timeout.unwrap_or(Duration::MAX)));
        self.memory.peak = self.memory.peak.max(run.peak_memory);
        let start = self.memory.samples.last().map_or(0.0, |(seconds, _)| *seconds);
        for &(seconds, bytes) in &run.memory {
            self.memory.peak = self.memory.peak.max(bytes);
            self.memory.samples.push((start + seconds, bytes));
        }
    }

    fn add_faults_of(&mut self, run: &Run, action: &Action) {
        self.last_exit = Some(run.exit);
        self.was_killed |= shows_a_kill(run, action.conventions) || matches!(run.interference, Interference::Signal(_));
        self.memory_ran_out |= run.memory_ran_out;
        self.interference = run.interference;
        self.lowered_limits.clone_from(&run.lowered_limits);
    }
}
