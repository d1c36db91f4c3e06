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
use crate::helper::{self, Floor, Ready, Refusal, Report, Setup, Whereabouts, channel};
use crate::memory::Watch;
use crate::output::Output;
use crate::recorder::Recorder;
use crate::{Command, Error, Exit, Layer, Observer, Run, ViewPath, cores};

/// How often a running command is checked against its timeout and the wish to stop, in milliseconds.
const CHECK_INTERVAL: u8 = 50;
const LEAST_SPACE: u64 = 64 << 10;
/// A compiler removes what it could not finish, so the disk is no longer quite full.
const LITTLE_SPACE: u64 = 2 << 30;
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

    /// If the command is to be traced, `attach` gets the id of the sandbox's process 1, which waits for it.
    pub fn run(
        &self,
        command: &Command,
        (view, lent): (Whereabouts, Vec<ViewPath>),
        core: Option<usize>,
        stop: &AtomicBool,
        attach: impl FnOnce(i32) -> Result<(), Error>,
    ) -> Result<Ended, Error> {
        let floor = &Floor { view, lent, core, room: self.room_name(command).into() };
        let (streams, Ends { input, output }) = Streams::open(command.console)?;
        channel::send(&self.socket, &(command, floor)).map_err(was_killed)?;
        for stream in [Some(output), input] {
            channel::send_descriptor(&self.socket, stream.as_ref().map(AsFd::as_fd)).map_err(was_killed)?;
        }
        if floor.is_traced() {
            attach(channel::receive::<Result<_, Refusal>>(&self.socket).map_err(was_killed)??)?;
            channel::send(&self.socket, &()).map_err(was_killed)?;
        }
        let mut memory = command.watches_memory.then(|| Watch::new(self.process.id()));
        let started = Instant::now();
        let (output, cut_short) = self.watch(streams, &mut memory, core, command, stop)?;
        let time = started.elapsed();
        let report = channel::receive(&self.socket);
        if stop.load(Ordering::Relaxed) && cut_short {
            return Err(Error::Stopped);
        }
        self.check_space(command, &output)?;
        Ok(Ended { output, memory: memory.map(|watch| watch.samples).unwrap_or_default(), time, report, cut_short })
    }

    /// A command that could not write is not to blame, and may have exited with 0 all the same.
    fn check_space(&self, command: &Command, output: &Output) -> io::Result<()> {
        for folder in [&self.room(command), &self.scratch] {
            // The helper may have gone, and a disk of no size says nothing.
            let Some(disk) = nix::sys::statvfs::statvfs(folder).ok().filter(|disk| disk.blocks() > 0) else { continue };
            let free = disk.blocks_available() * disk.fragment_size();
            let has_no_inodes = disk.files() > 0 && disk.files_available() == 0;
            if free < LEAST_SPACE || has_no_inodes || (free < LITTLE_SPACE && output.holds("No space left on device")) {
                let what = format!("no space is left for an action in {}", self.scratch.display());
                return Err(io::Error::new(io::ErrorKind::StorageFull, what));
            }
        }
        Ok(())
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

    /// Reads the output until the last process has ended. Also says whether the command had to be cut short.
    fn watch(
        &self,
        mut streams: Streams,
        memory: &mut Option<Watch>,
        mut core: Option<usize>,
        command: &Command,
        stop: &AtomicBool,
    ) -> io::Result<(Output, bool)> {
        let started = Instant::now();
        let (mut output, mut cut_short) = (Output::default(), false);
        let mut buffer = vec![0; 64 * 1024];
        loop {
            memory.iter_mut().for_each(Watch::sample_if_due);
            if core.take_if(|_| started.elapsed() > cores::STAY).is_some() {
                cores::release_all_under(self.process.id());
            }
            let overdue = command.timeout.is_some_and(|limit| started.elapsed() > limit);
            if !cut_short && (overdue || stop.load(Ordering::Relaxed)) {
                cut_short = true;
                channel::send(&self.socket, &()).ok();
            }
            match streams.read(&mut buffer, CHECK_INTERVAL)? {
                None => {}
                Some(0) => return Ok((output, cut_short)),
                Some(length) => output.push(&buffer[..length]),
            }
        }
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
