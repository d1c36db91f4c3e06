//! A sandbox that is on a farm. It sends each command of one action, and tries again until the command has really run.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use forge_cache::{FIXED_NANOS, Store};
use forge_engine::{Action, ActionView, Event, JOBS_VARIABLE, Placement, Sources, time_from_path};
use forge_remote::{ExecuteRequest, FarmError, NewFolder, Progress, Properties, Stage};
use forge_sandbox::{Command, Console, Error, Kind, Run, Sandbox, View, ViewPath};
use parking_lot::Mutex;

use crate::executor::RemoteExecutor;
use crate::input_root::InputTree;
use crate::input_set::InputSet;
use crate::protocol::{self, Request, Response, WORKER_ARGUMENT, WorkerError, WorkerRun};

/// How often a command is sent to a farm that fails to run it.
const MOST_TRIES: usize = 4;
/// A command that uses a new placeholder in each of so many runs gets its whole view.
const MOST_WIDENINGS: usize = 6;
/// The worker's end keeps the command's timeout. The server's is longer by this, for staging and waiting for a device.
const TIME_AROUND_A_COMMAND: Duration = Duration::from_secs(600);
const FARM_HINT: &str = "it is the farm's fault, and nothing is cached: run the same command again, or go without it";

/// What has happened to the commands of an action so far.
#[derive(Default)]
pub(crate) struct RemoteRuns {
    pub placement: Placement,
    /// The identity of each different device that a command had.
    pub devices: Vec<String>,
    /// What was wrong with a device on which a command failed, before the command was tried again.
    pub failure_on_a_sick_device: Option<String>,
}

pub(crate) struct RemoteSandbox<'a> {
    pub executor: &'a RemoteExecutor<'a>,
    pub action: &'a Action,
    pub view: &'a ActionView,
    /// The action's id in `events`.
    pub id: usize,
    pub events: &'a (dyn Fn(Event) + Sync),
    pub runs: Mutex<RemoteRuns>,
}

/// Why one try has given no run.
enum TryError {
    /// The farm has no worker with these properties.
    NoWorker,
    /// Another try may do better.
    Transient(Error),
    Permanent(Error),
}

impl Sandbox for RemoteSandbox<'_> {
    fn run(&self, command: &Command, _: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        let mut input_set = self.add_declared_inputs();
        let mut widenings = 0;
        loop {
            let inputs = InputTree::of(self.view, &input_set, &self.executor.shared_folders)?;
            let request = self.request(command, &inputs, store)?;
            let WorkerRun { run, device } = self.try_until_it_runs(&request, store, stop)?;
            if inputs.has_lacked_git(&run.footprint, self.view)? {
                return Err(Error::RunLocallyInstead("has a step that asks Git".into()));
            }
            let placeholders = inputs.placeholders_used(&run.footprint, self.view)?;
            if placeholders.is_empty() {
                let devices = &mut self.runs.lock().devices;
                devices.extend(device.filter(|device| !devices.contains(device)));
                return Ok(run);
            }
            tracing::debug!(action = %self.action.info, "runs again with {} more paths", placeholders.len());
            input_set = self.add_to_input_set(placeholders);
            widenings += 1;
            if widenings >= MOST_WIDENINGS {
                input_set = Arc::new(InputSet::everything());
            }
        }
    }
}

impl RemoteSandbox<'_> {
    fn add_declared_inputs(&self) -> Arc<InputSet> {
        let mut files = Vec::new();
        if matches!(self.action.sources, Sources::Workspace) {
            for input in &self.action.inputs {
                if let Ok(Some(file)) = self.view.resolve(input)
                    && self.view.is_on_disk(&file)
                {
                    files.push(file);
                }
            }
        }
        self.executor.widen_input_set(|input_set| {
            for file in &files {
                input_set.add_file(file);
            }
        })
    }

    fn add_to_input_set(&self, placeholders: Vec<(ViewPath, Kind)>) -> Arc<InputSet> {
        self.executor.widen_input_set(|input_set| {
            for (path, kind) in placeholders {
                if kind == Kind::File && !input_set.contains(&path) && self.view.is_on_disk(&path) {
                    input_set.add_file(&path);
                } else {
                    input_set.add_exactly(path);
                }
            }
        })
    }

    /// The properties of each kind of worker that would do. The first is tried first.
    fn platforms(&self) -> Vec<Properties> {
        let resources = &self.action.resources;
        let isa = if cfg!(target_arch = "aarch64") { "arm-a64" } else { "x86-64" };
        let mut common = vec![("OSFamily", "linux".to_owned()), ("ISA", isa.to_owned())];
        if let Some(cores) = resources.cores
            && !resources.is_exclusive
        {
            common.push(("cpu", cores.to_string()));
        }
        if let Some(bytes) = resources.memory {
            common.push(("memory", bytes.to_string()));
        }
        let for_devices = match &resources.device {
            Some(device) => device.for_remote().platforms,
            None => vec![Vec::new()],
        };
        let with_common = |for_device| self.executor.farm.properties(common.iter().cloned().chain(for_device));
        for_devices.into_iter().map(with_common).collect()
    }

    fn request(&self, command: &Command, view: &InputTree, store: &Store) -> Result<ExecuteRequest<'static>, Error> {
        let toolchain = self.view.toolchain();
        let resources = &self.action.resources;
        let root = toolchain.root.ok_or_else(|| Error::RunLocallyInstead("uses the `host` toolchain".into()))?;
        let mut times = Vec::new();
        for file in &view.files {
            let time = self.view.modified(file)?;
            if time != time_from_path(file) {
                times.push((file.clone(), time));
            }
        }
        let folders = view.files.iter().flat_map(|file| std::iter::successors(file.parent(), ViewPath::parent));
        for folder in BTreeSet::from_iter(folders) {
            let time = self.view.folder_modified(&folder);
            if time != FIXED_NANOS {
                times.push((folder, time));
            }
        }
        let request = Request {
            function: store.function,
            command: Command { console: Console::Silent, ..command.clone() },
            toolchain: toolchain.clone(),
            links: view.links.clone(),
            modes: view.unusual_modes.clone(),
            times,
            device: resources.device.as_ref().map(|device| device.for_remote().description),
            wants_every_core: resources.is_exclusive && !self.action.environment.contains_key(JOBS_VARIABLE),
        };
        let program_folder = self.executor.program_folder()?;
        let toolchain_folder = self.executor.toolchain_folder(root)?;
        let mut inputs = NewFolder::default();
        inputs.add_folder(protocol::PROGRAM_FOLDER.as_bytes(), program_folder.clone());
        inputs.add_folder(protocol::TOOLCHAIN.as_bytes(), toolchain_folder.clone());
        inputs.add_folder(protocol::VIEW.as_bytes(), view.folder.clone());
        inputs.add_bytes(protocol::REQUEST, protocol::encode(&request)?, store.function);
        Ok(ExecuteRequest {
            arguments: &[protocol::PROGRAM, WORKER_ARGUMENT],
            shared: [program_folder, toolchain_folder].into_iter().chain(view.sources.clone()).collect(),
            inputs: inputs.finish(store.function),
            report: protocol::RESPONSE,
            outputs: protocol::OUTPUTS,
            timeout: command.timeout.map(|limit| limit.saturating_add(TIME_AROUND_A_COMMAND)),
        })
    }

    fn try_until_it_runs(
        &self,
        request: &ExecuteRequest<'_>,
        store: &Store,
        stop: &AtomicBool,
    ) -> Result<WorkerRun, Error> {
        let platforms = self.platforms();
        let mut tries = 0;
        for properties in &platforms {
            loop {
                match self.try_once(request, properties, store, stop) {
                    Ok(run) => return Ok(run),
                    Err(TryError::NoWorker) => break,
                    Err(TryError::Permanent(error)) => return Err(error),
                    Err(TryError::Transient(error)) => {
                        tries += 1;
                        if tries == MOST_TRIES {
                            return Err(error);
                        }
                    }
                }
            }
        }
        let wanted = Vec::from_iter(platforms.iter().map(describe)).join(", or with ");
        Err(Error::FarmFailed {
            why: format!("found no worker with {wanted} in {} s", self.executor.farm.options.wait.as_secs()),
            hint: "`--remote-wait` waits longer, and `[remote_properties]` in the settings renames properties".into(),
        })
    }

    fn try_once(
        &self,
        request: &ExecuteRequest<'_>,
        properties: &Properties,
        store: &Store,
        stop: &AtomicBool,
    ) -> Result<WorkerRun, TryError> {
        let farm = self.executor.farm;
        let queued_since = Cell::new(Instant::now());
        (self.events)(Event::Queued { id: self.id });
        let on_progress = |progress| self.report_progress(progress, properties, &queued_since);
        let executed = farm.execute(store, request, properties, stop, &on_progress);
        let executed = executed.map_err(|error| self.error_of_the_farm(error, properties))?;
        let Response { host, result } = protocol::decode(&executed.report).map_err(|error| {
            self.error_of_the_farm(
                FarmError::Failed(format!("the worker's response cannot be read: {error}")),
                properties,
            )
        })?;

        let time_of_the_command = result.as_ref().ok().map(|worker_run| worker_run.run.time);
        let time_on_worker = executed.time_on_worker.or(time_of_the_command).unwrap_or_default();
        {
            let placement = &mut self.runs.lock().placement;
            placement.queued_seconds += queued_since.get().elapsed().saturating_sub(time_on_worker).as_secs_f64();
            placement.worker = if executed.worker.is_empty() { farm.remote.printable(&host) } else { executed.worker };
        }

        let mut worker_run = result.map_err(|error| self.error_of_the_worker(error, properties))?;
        if let Some(wanted) = &self.action.resources.device
            && !worker_run.device.as_ref().is_some_and(|device| wanted.accepts(device))
        {
            return Err(TryError::Transient(self.could_not_run("it had another card", properties)));
        }
        for note in &mut worker_run.run.notes {
            *note = farm.remote.printable(note);
        }
        Ok(worker_run)
    }

    fn report_progress(&self, progress: Progress, properties: &Properties, queued_since: &Cell<Instant>) {
        let Self { id, events, .. } = *self;
        let farm = self.executor.farm;
        match progress {
            Progress::Sent => queued_since.set(Instant::now()),
            Progress::Overdue => events(Event::Note(format!(
                "no worker has taken an action with {} yet; forge gives up once nothing has run for {} s",
                describe(properties),
                farm.options.wait.as_secs()
            ))),
            Progress::Stage(Stage::Queued) => events(Event::Queued { id }),
            Progress::Stage(stage) => {
                let worker = match stage {
                    Stage::Running(name) => farm.remote.printable(&name),
                    _ => String::new(),
                };
                let placement = Placement { worker, queued_seconds: queued_since.get().elapsed().as_secs_f64() };
                events(Event::Placed { id, info: self.action.info.clone(), placement });
            }
        }
    }

    fn error_of_the_farm(&self, error: FarmError, properties: &Properties) -> TryError {
        let remote = &self.executor.farm.remote;
        match error {
            FarmError::Unmatched => TryError::NoWorker,
            // The program is there, so what is missing is the loader that it names.
            FarmError::Failed(why) if why.contains(protocol::PROGRAM) && why.contains("No such file or directory") => {
                TryError::Permanent(Error::FarmFailed {
                    why: format!(
                        "could not run on {}: the worker has no libc for forge's program ({why})",
                        remote.options.address
                    ),
                    hint: "a worker whose input root is its `/` needs the static release of forge on this machine"
                        .into(),
                })
            }
            FarmError::Failed(why) => TryError::Transient(self.could_not_run(&remote.printable(&why), properties)),
            FarmError::Hopeless(why) => TryError::Permanent(self.could_not_run(&why, properties)),
            FarmError::Stopped => TryError::Permanent(Error::Stopped),
            FarmError::Cache(error) => TryError::Permanent(error.into()),
        }
    }

    /// All that a worker says is another machine's text, so it is made printable first.
    fn error_of_the_worker(&self, error: WorkerError, properties: &Properties) -> TryError {
        let printable = |text: &str| self.executor.farm.remote.printable(text);
        match error {
            WorkerError::TooDeep(path) => TryError::Permanent(Error::TooDeep(printable(&path))),
            WorkerError::CannotSandbox(cause) => TryError::Permanent(Error::RunLocallyInstead(format!(
                "met a worker that cannot sandbox ({})",
                printable(&cause)
            ))),
            WorkerError::NoDevice { why, hint } => {
                let worker = format!("the worker `{}`", self.runs.lock().placement.worker);
                let why = printable(&why).replace("this machine", &worker);
                let mut hint = printable(&hint).replace("this machine", &worker);
                if hint.is_empty() {
                    hint = "its properties promise a card that it does not have".into();
                }
                TryError::Transient(Error::FarmFailed { why, hint })
            }
            WorkerError::SickDevice(why) => {
                let why = printable(&why);
                self.runs.lock().failure_on_a_sick_device = Some(format!("it failed, and {why}"));
                TryError::Transient(self.could_not_run(&why, properties))
            }
            WorkerError::Other(why) => TryError::Transient(self.could_not_run(&printable(&why), properties)),
        }
    }

    fn could_not_run(&self, why: &str, properties: &Properties) -> Error {
        let address = &self.executor.farm.remote.options.address;
        let why = format!("could not run on {address} with {}: {why}", describe(properties));
        Error::FarmFailed { why, hint: FARM_HINT.into() }
    }
}

fn describe(properties: &Properties) -> String {
    Vec::from_iter(properties.iter().map(|(name, value)| format!("{name}={value}"))).join(", ")
}
