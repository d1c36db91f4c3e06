//! The sandbox that serves the view through FUSE, under an overlay that catches what is written.

mod recorder;
mod server;
mod upper;

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use forge_cache::Store;

use self::recorder::Recorder;
use crate::console::{Ends, Streams};
use crate::helper::{self, Report, channel};
use crate::memory::Watch;
use crate::output::Output;
use crate::{Command, Error, Exit, Run, Sandbox, View};

/// How often a running command is checked against its timeout and the wish to stop, in milliseconds.
const CHECK_INTERVAL: u8 = 50;

/// Starts the running program again as its helper, so `main` must hand [`crate::HELPER_NAME`] to
/// [`crate::helper_main`].
pub struct FuseSandbox;

impl Sandbox for FuseSandbox {
    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        helper::keep_large_allocations_lazy();
        let scratch = store.scratch()?.keep();
        let run = run_in(&scratch, command, view, store, stop);
        forge_cache::remove_tree(&scratch)?;
        run
    }
}

fn run_in(
    scratch: &Path,
    command: &Command,
    view: Arc<dyn View>,
    store: &Store,
    stop: &AtomicBool,
) -> Result<Run, Error> {
    for folder in helper::SCRATCH_FOLDERS {
        fs_err::create_dir(scratch.join(folder))?;
    }
    let upper = scratch.join(helper::UPPER);
    upper::prepare(&upper, command)?;

    let recorder = Arc::new(Recorder::new(view));
    let (streams, Ends { input, output }) = Streams::open(command.console)?;
    let helper = Helper::start(scratch, output)?;
    channel::send(&helper.socket, command)?;
    input.map(|input| channel::send_descriptor(&helper.socket, Some(input.as_fd()))).transpose()?;
    let server = match channel::receive_descriptor(&helper.socket)? {
        Some(device) => Some(server::start(device, recorder.clone(), command)?),
        None => None,
    };
    let mut memory = command.watches_memory.then(|| Watch::new(helper.process.id()));
    let (output, cut_short) = helper.watch(streams, &mut memory, command, stop)?;
    let report = channel::receive::<Report>(&helper.socket);
    drop(helper);
    if let Some(server) = server {
        server.join()?;
    }

    if stop.load(Ordering::Relaxed) && cut_short {
        return Err(Error::Stopped);
    }
    // A command that was served an error may still exit with 0, and its result must not be believed.
    recorder.take_error().map_or(Ok(()), Err)?;
    let (exit, peak_memory) = match (report, command.timeout) {
        (Ok(Report::Ended { exit, peak_memory }), _) => (exit, peak_memory),
        (Ok(Report::Unavailable { cause, cure }), _) => return Err(Error::Unavailable { cause, cure }),
        (Err(_), Some(limit)) if cut_short => (Exit::TimedOut(limit), 0),
        (Err(_), _) => return Err(io::Error::other("the sandbox's helper was killed").into()),
    };
    let mut layer = upper::collect(&upper, command, &recorder, store)?;
    if command.changes_root() {
        upper::collect_root(&scratch.join(helper::ROOT_UPPER), &mut layer, store)?;
    }
    let memory = memory.map(|watch| watch.samples).unwrap_or_default();
    Ok(Run {
        exit,
        memory,
        is_output_whole: output.is_whole(),
        output: output.finish(),
        footprint: recorder.footprint(),
        layer,
        peak_memory,
    })
}

/// The helper ends its sandbox when its socket closes, so not even `kill -9` of forge leaves a process behind.
struct Helper {
    process: process::Child,
    socket: UnixStream,
}

impl Helper {
    fn start(scratch: &Path, output: OwnedFd) -> io::Result<Self> {
        let (socket, their_socket) = UnixStream::pair()?;
        let process = process::Command::new("/proc/self/exe")
            .arg0(helper::HELPER_NAME)
            .env_clear()
            .current_dir(scratch)
            .stdin(OwnedFd::from(their_socket))
            .stdout(output.try_clone()?)
            .stderr(output)
            // Ctrl-C goes to forge alone, so that no action is blamed for dying of it.
            .process_group(0)
            .spawn()?;
        Ok(Self { process, socket })
    }

    /// Reads the output until the last process has ended. Also says whether the command had to be cut short.
    fn watch(
        &self,
        mut streams: Streams,
        memory: &mut Option<Watch>,
        command: &Command,
        stop: &AtomicBool,
    ) -> io::Result<(Output, bool)> {
        let started = Instant::now();
        let (mut output, mut cut_short) = (Output::default(), false);
        let mut buffer = vec![0; 64 * 1024];
        loop {
            memory.iter_mut().for_each(Watch::sample_if_due);
            let overdue = command.timeout.is_some_and(|limit| started.elapsed() > limit);
            if !cut_short && (overdue || stop.load(Ordering::Relaxed)) {
                cut_short = true;
                self.socket.shutdown(Shutdown::Write)?;
            }
            match streams.read(&mut buffer, CHECK_INTERVAL)? {
                None => {}
                Some(0) => return Ok((output, cut_short)),
                Some(length) => output.push(&buffer[..length]),
            }
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.socket.shutdown(Shutdown::Both).ok();
        self.process.wait().ok();
    }
}
