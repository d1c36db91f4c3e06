//! forge's side of a helper: a place where commands run, one after another.
//!
//! Starting a process and making a network namespace cost as much as a small compile, so a build reuses its cells.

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

use crate::console::{Ends, Streams};
use crate::disk_space::SpaceGauge;
use crate::helper::{self, Floor, Ready, Refusal, Report, Setup, Whereabouts, channel};
use crate::memory::Watch;
use crate::output::Output;
use crate::recorder::Recorder;
use crate::trace::Tracing;
use crate::{Command, Error, Exit, Interference, Layer, Observer, Run, View, ViewPath, cores, limits};

/// How often a running command is checked against its timeout and the wish to stop, in milliseconds.
const CHECK_INTERVAL: u8 = 50;
/// With more than these idle and none of use, the oldest goes.
const MOST_IDLE: usize = 8;

/// Cells that wait for a command, by all that they were set up for.
pub(crate) struct Idle<T>(Mutex<Vec<(Key, T)>>);

impl<T> Default for Idle<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Idle<T> {
    pub fn take(&self, wanted: Key) -> Option<T> {
        let mut idle = self.0.lock();
        let position = idle.iter().rposition(|(key, _)| *key == wanted);
        if position.is_none() && idle.len() > MOST_IDLE {
            idle.remove(0);
        }
        Some(idle.remove(position?).1)
    }

    pub fn put(&self, key: Key, cell: T) {
        self.0.lock().push((key, cell));
    }
}

/// The helper ends its sandbox when its socket closes, so not even `kill -9` of forge leaves a process behind.
pub(crate) struct Cell {
    process: process::Child,
    socket: UnixStream,
    scratch: PathBuf,
    may_use_the_disk: bool,
}

/// A command whose processes have all ended.
pub(crate) struct Ended {
    output: Output,
    memory: Vec<(f64, u64)>,
    time: Duration,
    report: io::Result<Result<Report, Refusal>>,
    cut_short: bool,
    pub interference: Interference,
}

impl From<Refusal> for Error {
    fn from(Refusal { cause, cure }: Refusal) -> Self {
        Self::Unavailable { cause, cure }
    }
}

impl Cell {
    /// Also gives the FUSE device, if `setup` asks for one.
    pub fn start(setup: &Setup, store: &Store) -> Result<(Self, Option<OwnedFd>), Error> {
        let (scratch, (socket, their_socket)) = (store.scratch()?.keep(), UnixStream::pair()?);
        helper::LASTING_FOLDERS.into_iter().try_for_each(|folder| fs_err::create_dir(scratch.join(folder)))?;
        let process = process::Command::new("/proc/self/exe")
            .arg0(helper::HELPER_NAME)
            .env_clear()
            .current_dir(&scratch)
            .stdin(OwnedFd::from(their_socket))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Ctrl-C goes to forge alone, so that no action is blamed for dying of it.
            .process_group(0)
            .spawn()?;
        let mut cell = Self { process, socket, scratch, may_use_the_disk: true };
        channel::send(&cell.socket, setup).map_err(was_killed)?;
        let Ready { may_use_the_disk } = channel::receive::<Result<_, Refusal>>(&cell.socket).map_err(was_killed)??;
        cell.may_use_the_disk = may_use_the_disk;
        let device = if setup.mounts_fuse { channel::receive_descriptor(&cell.socket)? } else { None };
        Ok((cell, device))
    }

    fn room_name(&self, command: &Command) -> &'static str {
        if command.writes_little || !self.may_use_the_disk { helper::MEMORY_ROOM } else { helper::DISK_ROOM }
    }

    /// Where forge finds what `command` writes.
    pub fn room(&self, command: &Command) -> PathBuf {
        match self.room_name(command) {
            helper::DISK_ROOM => self.scratch.join(helper::DISK_ROOM),
            mounted => format!("/proc/{}/cwd/{mounted}", self.process.id()).into(),
        }
    }

    /// What becomes the layer.
    pub fn upper(&self, command: &Command) -> PathBuf {
        self.room(command).join(helper::UPPER)
    }

    pub fn floor(&self, command: &Command, view: Whereabouts, lent: Vec<ViewPath>, tracing: Tracing) -> Floor {
        Floor { view, lent, core: None, room: self.room_name(command).into(), tracing }
    }

    pub fn space_gauge(&self, command: &Command) -> SpaceGauge {
        SpaceGauge::new(self.scratch.clone(), self.room(command))
    }

    /// If the command is to be traced, `attach` gets the id of the sandbox's process 1, which waits for it.
    pub fn run(
        &self,
        command: &Command,
        floor: &Floor,
        space: &SpaceGauge,
        view: &dyn View,
        stop: &AtomicBool,
        attach: impl FnOnce(i32) -> Result<(), Error>,
    ) -> Result<Ended, Error> {
        let (mut streams, Ends { input, output }) = Streams::open(command.console, &command.secrets)?;
        channel::send(&self.socket, &(command, floor)).map_err(was_killed)?;
        for stream in [Some(output), input] {
            channel::send_descriptor(&self.socket, stream.as_ref().map(AsFd::as_fd)).map_err(was_killed)?;
        }
        if floor.tracing.is_on() {
            attach(channel::receive::<Result<_, Refusal>>(&self.socket).map_err(was_killed)??)?;
            channel::send(&self.socket, &()).map_err(was_killed)?;
        }

        let clock = Clock::start(view);
        let mut memory = command.watches_memory.then(|| Watch::new(self.process.id()));
        let mut core = floor.core;
        let mut output = Output::default();
        let mut cut_short = false;
        let mut buffer = vec![0; 64 * 1024];
        let mut last_space_sample = Instant::now();
        // The output closes when the last process has ended.
        loop {
            if let Some(memory) = &mut memory {
                memory.sample_if_due();
            }
            if last_space_sample.elapsed() >= Duration::from_millis(CHECK_INTERVAL.into()) {
                space.sample();
                last_space_sample = Instant::now();
            }
            if core.take_if(|_| clock.started.elapsed() > cores::STAY).is_some() {
                cores::release_all_under(self.process.id());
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

        let report = channel::receive(&self.socket);
        if stop.load(Ordering::Relaxed) && cut_short {
            return Err(Error::Stopped);
        }
        space.check(&output)?;
        let memory = memory.map(|watch| watch.samples).unwrap_or_default();
        Ok(Ended { output, memory, time, report, cut_short, interference: Interference::NotWatched })
    }

    /// Ends whatever runs here, and the helper.
    pub fn close(&self) {
        self.socket.shutdown(Shutdown::Both).ok();
    }

    /// Removes all that a command has left.
    pub fn clear(&self, command: &Command) -> io::Result<()> {
        remove_whatever(&self.scratch.join(helper::TMP))?;
        fs_err::read_dir(self.room(command))?.try_for_each(|entry| remove_tree(&entry?.path()))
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

fn was_killed(_: io::Error) -> io::Error {
    io::Error::other("the sandbox's helper was killed")
}

impl Ended {
    /// Whether the next command could not tell that the cell has been used.
    pub fn leaves_no_trace(&self) -> bool {
        !self.cut_short && matches!(self.report, Ok(Ok(Report { leaves_no_trace: true, .. })))
    }

    pub fn into_run(
        self,
        command: &Command,
        recorder: &Recorder,
        observer: Observer,
        collect: impl FnOnce() -> Result<Layer, Error>,
    ) -> Result<Run, Error> {
        // A command that was served an error may still exit with 0, and its result must not be believed.
        recorder.take_error().map_or(Ok(()), Err)?;
        let (exit, peak_memory) = match (self.report, command.timeout.filter(|_| self.cut_short)) {
            (Ok(Err(refusal)), _) => return Err(refusal.into()),
            (Ok(Ok(Report { peak_memory, .. })), Some(limit)) => (Exit::TimedOut(limit), peak_memory),
            (Ok(Ok(Report { exit, peak_memory, .. })), None) => (exit, peak_memory),
            (Err(error), _) => return Err(was_killed(error).into()),
        };
        Ok(Run {
            exit,
            layer: collect()?,
            time: self.time,
            memory: self.memory,
            is_output_whole: self.output.is_whole(),
            output: self.output.finish(),
            footprint: recorder.footprint(),
            peak_memory,
            observer,
            memory_ran_out: false,
            // forge ends a command that is out of time from outside, too.
            interference: if self.cut_short { Interference::None } else { self.interference },
            lowered_limits: limits::shortfalls(&command.limits),
            notes: Vec::new(),
        })
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        self.close();
        self.process.wait().ok();
        // What stays is removed with this process's scratch folder, or by the next process.
        remove_tree(&self.scratch).ok();
    }
}
