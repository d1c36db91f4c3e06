//! A sandbox worker: forge's handle on one helper process, which runs commands one after another.
//!
//! Starting a process and making a network namespace cost as much as a small compile, so a build reuses its workers.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use forge_cache::{Key, Store, remove_tree, remove_whatever};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::console::{CommandEnds, Streams};
use crate::devices::DeviceUse;
use crate::disk_space::SpaceGauge;
use crate::memory::MemoryWatch;
use crate::output::Output;
use crate::processor::ProcessorUse;
use crate::protocol::{self, LaunchPlan, Method, Ready, Report, Setup, SetupError, Tracing, ViewLocation};
use crate::recorder::Recorder;
use crate::{
    Ask, Command, Error, Exit, Interference, Layer, Observer, Run, View, ViewPath, channel, limits, temporary,
};

/// How often a running command is checked against its timeout and the wish to stop, in milliseconds.
const CHECK_INTERVAL: u8 = 50;
/// When more workers than this are idle and none suits the next command, the oldest is ended.
const MOST_IDLE: usize = 8;

/// Idle workers, oldest first, each with the key of the [`Setup`] that it was started for.
pub(crate) struct WorkerPool<T>(Mutex<Vec<(Key, T)>>);

impl<T> Default for WorkerPool<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> WorkerPool<T> {
    /// Takes out the most recently used worker that has the `wanted` key.
    pub fn take(&self, wanted: Key) -> Option<T> {
        let mut idle = self.0.lock();
        if let Some(position) = idle.iter().rposition(|(key, _)| *key == wanted) {
            let (_, worker) = idle.remove(position);
            return Some(worker);
        }
        if idle.len() > MOST_IDLE {
            idle.remove(0);
        }
        None
    }

    pub fn put(&self, key: Key, worker: T) {
        self.0.lock().push((key, worker));
    }
}

impl WorkerPool<Worker> {
    /// Takes an idle worker that was started for `setup`, or starts one.
    pub fn take_or_start(&self, setup: &Setup, store: &Store) -> Result<Worker, Error> {
        match self.take(Key::of(setup)) {
            Some(worker) => Ok(worker),
            None => Ok(Worker::start(setup, store)?.0),
        }
    }
}

/// A running helper process, the socket to it, and its scratch folder.
///
/// The helper ends its sandbox when the socket closes, so not even `kill -9` of forge leaves a process behind.
pub(crate) struct Worker {
    process: process::Child,
    socket: UnixStream,
    pub scratch: PathBuf,
    may_use_the_disk: bool,
}

/// A command whose processes have all ended, and whose written files are not collected yet.
pub(crate) struct FinishedCommand {
    progress: Progress,
    /// The outer error means that the helper died without a report.
    report: io::Result<Result<Report, SetupError>>,
    pub interference: Interference,
    /// As far as a tracer has seen.
    pub processor: ProcessorUse,
    pub devices: DeviceUse,
}

/// What forge gathers about a command while it runs.
struct Progress {
    output: Output,
    /// See [`Run::memory`].
    memory: Vec<(f64, u64)>,
    time: Duration,
    /// Whether forge told the helper to end the command, for its timeout or because the build is stopping.
    cut_short: bool,
}

impl Worker {
    /// Starts a helper and waits until it is ready. Also gives the FUSE device, if `setup` asks for one.
    pub fn start(setup: &Setup, store: &Store) -> Result<(Self, Option<OwnedFd>), Error> {
        let scratch = store.scratch()?.keep();
        let (socket, their_socket) = UnixStream::pair()?;
        for folder in protocol::PERMANENT_FOLDERS {
            fs_err::create_dir(scratch.join(folder))?;
        }
        let process = process::Command::new("/proc/self/exe")
            .arg0(protocol::HELPER_NAME)
            .env_clear()
            .current_dir(&scratch)
            .stdin(OwnedFd::from(their_socket))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Ctrl-C goes to forge alone, so that no action is blamed for dying of it.
            .process_group(0)
            .spawn()?;
        let mut worker = Self { process, socket, scratch, may_use_the_disk: true };
        channel::send(&worker.socket, setup).map_err(was_killed)?;
        let ready: Ready = worker.receive_answer()?;
        worker.may_use_the_disk = ready.may_use_the_disk;
        let device = if setup.method == Method::Fuse { channel::receive_descriptor(&worker.socket)? } else { None };
        Ok((worker, device))
    }

    fn receive_answer<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let answer: Result<T, SetupError> = channel::receive(&self.socket).map_err(was_killed)?;
        Ok(answer?)
    }

    fn write_folder_name(&self, command: &Command) -> &'static str {
        if command.writes_little || !self.may_use_the_disk { protocol::MEMORY_FOLDER } else { protocol::DISK_FOLDER }
    }

    /// The folder that holds all that `command` writes, by a path that works in this process.
    pub fn write_folder(&self, command: &Command) -> PathBuf {
        match self.write_folder_name(command) {
            protocol::DISK_FOLDER => self.scratch.join(protocol::DISK_FOLDER),
            _ => self.memory_folder(),
        }
    }

    /// Only the helper has this tmpfs mounted, so the way there leads through its working folder.
    pub fn memory_folder(&self) -> PathBuf {
        format!("/proc/{}/cwd/{}", self.process.id(), protocol::MEMORY_FOLDER).into()
    }

    /// The folder that catches the writes of `command` under `/forge`, and so becomes its layer.
    pub fn upper(&self, command: &Command) -> PathBuf {
        self.write_folder(command).join(protocol::UPPER)
    }

    /// The temporary folders of `command` that start empty and that forge can read, each with its place in this process.
    pub fn fresh_folders(&self, command: &Command) -> Vec<(ViewPath, PathBuf)> {
        let mut folders = Vec::new();
        let tmp = ViewPath::new(temporary::TMP);
        if !command.has_temporary_from_view(&tmp) {
            let parent = if command.writes_little { self.memory_folder() } else { self.scratch.clone() };
            folders.push((tmp, parent.join(protocol::TMP)));
        }
        if command.watches_shared_memory() {
            folders.push((ViewPath::new(temporary::SHARED_MEMORY), self.memory_folder().join(protocol::SHM)));
        }
        folders
    }

    pub fn launch_plan(
        &self,
        command: &Command,
        view: ViewLocation,
        host_mounts: Vec<ViewPath>,
        tracing: Tracing,
    ) -> LaunchPlan {
        LaunchPlan {
            view,
            host_mounts,
            left_out: Vec::new(),
            core: None,
            write_folder: self.write_folder_name(command).into(),
            tracing,
        }
    }

    pub fn space_gauge(&self, command: &Command) -> SpaceGauge {
        SpaceGauge::new(self.scratch.clone(), self.write_folder(command))
    }

    /// Runs `command` until all its processes have ended.
    ///
    /// If `plan` asks for tracing, `attach` gets the id of the sandbox's first process, which waits until it returns.
    pub fn run(
        &self,
        command: &Command,
        plan: &LaunchPlan,
        space: &SpaceGauge,
        view: &dyn View,
        stop: &AtomicBool,
        attach: impl FnOnce(i32) -> Result<(), Error>,
    ) -> Result<FinishedCommand, Error> {
        let (mut streams, ends) = Streams::open(command.console, &command.secrets)?;
        self.send_command(command, plan, ends).map_err(was_killed)?;
        if plan.tracing.is_on() {
            let first_process = self.receive_answer()?;
            attach(first_process)?;
            channel::send(&self.socket, &()).map_err(was_killed)?;
        }
        let progress = self.supervise(command, &mut streams, space, view, stop)?;
        let report = channel::receive(&self.socket);
        if stop.load(Ordering::Relaxed) && progress.cut_short {
            return Err(Error::Stopped);
        }
        space.check(&progress.output)?;
        Ok(FinishedCommand {
            progress,
            report,
            interference: Interference::NotWatched,
            processor: ProcessorUse::default(),
            devices: DeviceUse::default(),
        })
    }

    /// Hands a command to the helper. forge closes its copies of `ends`, or it would never see the output close.
    fn send_command(&self, command: &Command, plan: &LaunchPlan, ends: CommandEnds) -> io::Result<()> {
        channel::send(&self.socket, &(command, plan))?;
        for stream in [Some(ends.output), ends.input] {
            channel::send_descriptor(&self.socket, stream.as_ref().map(AsFd::as_fd))?;
        }
        Ok(())
    }

    /// Reads the command's output until it closes, which is when the last process has ended.
    ///
    /// Between reads it samples memory and disk space, and ends the command at its timeout or when `stop` is set.
    fn supervise(
        &self,
        command: &Command,
        streams: &mut Streams,
        space: &SpaceGauge,
        view: &dyn View,
        stop: &AtomicBool,
    ) -> io::Result<Progress> {
        let clock = Clock::start(view);
        let mut memory = if command.watches_memory { Some(MemoryWatch::new(self.process.id())) } else { None };
        let mut output = Output::default();
        let mut cut_short = false;
        let mut buffer = vec![0; 64 * 1024];
        let mut last_space_sample = Instant::now();
        loop {
            if let Some(memory) = &mut memory {
                memory.sample_if_due();
            }
            if last_space_sample.elapsed() >= Duration::from_millis(CHECK_INTERVAL.into()) {
                space.sample();
                last_space_sample = Instant::now();
            }
            let overdue = command.timeout.is_some_and(|limit| clock.elapsed() > limit);
            if !cut_short && (overdue || stop.load(Ordering::Relaxed)) {
                cut_short = true;
                channel::send(&self.socket, &()).ok();
            }
            match streams.read(&mut buffer, CHECK_INTERVAL)? {
                None => {}
                Some(0) => break,
                Some(length) => output.push(&buffer[..length]),
            }
        }
        let time = clock.elapsed();
        let memory = memory.map(|watch| watch.samples).unwrap_or_default();
        Ok(Progress { output, memory, time, cut_short })
    }

    /// Ends the helper, and with it any command that it is running.
    pub fn close(&self) {
        self.socket.shutdown(Shutdown::Both).ok();
    }

    /// Removes all that `command` wrote, so that the next command starts with empty folders.
    pub fn clear(&self, command: &Command) -> io::Result<()> {
        for (_, folder) in self.fresh_folders(command) {
            remove_whatever(&folder)?;
        }
        for entry in fs_err::read_dir(self.write_folder(command))? {
            remove_tree(&entry?.path())?;
        }
        Ok(())
    }
}

/// The time that a command has had for itself. It stands still while the view downloads a file for the command.
struct Clock<'a> {
    view: &'a dyn View,
    started: Instant,
    fetching_before: Duration,
}

impl<'a> Clock<'a> {
    fn start(view: &'a dyn View) -> Self {
        Self { view, started: Instant::now(), fetching_before: view.time_spent_fetching() }
    }

    fn elapsed(&self) -> Duration {
        let fetching = self.view.time_spent_fetching().saturating_sub(self.fetching_before);
        self.started.elapsed().saturating_sub(fetching)
    }
}

/// Explains an error on the helper's socket, whose own text would mean nothing to the user.
fn was_killed(_: io::Error) -> io::Error {
    io::Error::other("the sandbox's helper was killed")
}

impl FinishedCommand {
    /// Whether the worker may run another command, which must not be able to tell that the worker has been used.
    pub fn is_worker_reusable(&self) -> bool {
        !self.progress.cut_short && matches!(self.report, Ok(Ok(Report { is_reusable: true, .. })))
    }

    /// See [`Report::missed`].
    pub fn missed(&self) -> Vec<ViewPath> {
        if let Ok(Ok(report)) = &self.report { report.missed.clone() } else { Vec::new() }
    }

    /// Builds the result. `collect` stores the written files, and is called only if the result can be believed.
    pub fn into_run(
        self,
        command: &Command,
        recorder: &Recorder,
        observer: Observer,
        collect: impl FnOnce() -> Result<Layer, Error>,
    ) -> Result<Run, Error> {
        // A command that was served an error may still exit with 0, and its result must not be believed.
        if let Some(error) = recorder.take_error() {
            return Err(error);
        }
        let Report { exit, peak_memory, mut processor, has_opened_a_device, has_used_shared_memory, .. } =
            self.report.map_err(was_killed)??;
        processor.add(self.processor);
        if has_used_shared_memory {
            recorder.note(&temporary::in_view(&ViewPath::new(temporary::SHARED_MEMORY)), Ask::Content);
        }
        let Progress { output, memory, time, cut_short } = self.progress;
        let exit = match command.timeout {
            Some(limit) if cut_short => Exit::TimedOut(limit),
            _ => exit,
        };
        Ok(Run {
            exit,
            layer: collect()?,
            time,
            memory,
            is_output_whole: output.is_whole(),
            output: output.finish(),
            own_stats: recorder.take_own_stats(),
            footprint: recorder.footprint(),
            peak_memory,
            observer,
            processor,
            devices: DeviceUse { has_opened_one: has_opened_a_device || self.devices.has_opened_one, ..self.devices },
            memory_ran_out: false,
            // forge's own kill at a timeout also comes from outside the command, but is no interference.
            interference: if cut_short { Interference::None } else { self.interference },
            lowered_limits: limits::shortfalls(&command.limits),
            notes: Vec::new(),
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.close();
        self.process.wait().ok();
        // A helper that was killed has left its folder in `/dev/shm`.
        if let Ok(outside) = self.scratch.join(protocol::MEMORY_FOLDER).read_link() {
            remove_tree(&outside).ok();
        }
        // What cannot be removed now goes with this process's scratch folder, or is removed by the next forge.
        remove_tree(&self.scratch).ok();
    }
}
