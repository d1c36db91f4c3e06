//! The first process of a sandbox. All the others end with it, whatever they did to hide.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::process;

use nix::sys::prctl;
use nix::sys::resource::{Resource, UsageWho, getrusage, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{self, Pid};

use super::{Floor, NAMESPACE_CURE, Report, channel, mounts, system_calls, unavailable};
use crate::{Command, Exit, trace};

pub(super) fn main(
    helper: &UnixStream,
    command: &Command,
    floor: &Floor,
    input: Option<OwnedFd>,
    output: OwnedFd,
) -> ! {
    let live = || -> io::Result<()> {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        unistd::dup2_stdout(&output).and_then(|()| unistd::dup2_stderr(&output))?;
        if floor.tracing.is_on() {
            channel::receive::<()>(helper)?;
        }
        let start = |()| run(command, floor, input).map_err(unavailable("start", NAMESPACE_CURE));
        channel::send(helper, &mounts::enter_view(command, floor).and_then(start))
    };
    system_calls::exit_at_once(i32::from(live().is_err()))
}

/// Runs the command, and reaps the orphans until it has ended.
fn run(command: &Command, floor: &Floor, input: Option<OwnedFd>) -> io::Result<Report> {
    unistd::setsid()?;
    if let Some(terminal) = input.as_ref().filter(|input| input.is_terminal() && io::stdout().is_terminal()) {
        system_calls::control(terminal.as_fd())?;
    }
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    prctl::set_no_new_privs()?;
    prctl::set_child_subreaper(true)?;
    // When memory runs out, the kernel should take an action and not forge.
    std::fs::write("/proc/self/oom_score_adj", "1000").ok();
    if floor.tracing.is_on() {
        trace::install_filter(floor.tracing)?;
    }
    let mut arguments = command.arguments.iter().map(|argument| OsStr::from_bytes(argument));
    let program = arguments.next().unwrap_or_default();
    unistd::dup2_stdin(input.map_or_else(|| File::open("/dev/null").map(OwnedFd::from), Ok)?)?;
    let start = |program: &OsStr, first: Option<&OsStr>| {
        let mut child = process::Command::new(program);
        child.args(first).args(arguments.clone()).envs(&command.environment);
        if !command.limits.is_empty() {
            system_calls::start_with_limits(&mut child, command.limits.clone());
        }
        child.current_dir(command.working_folder.as_path()).spawn()
    };
    let child = match start(program, None) {
        // A script with no `#!`, which `execvp` and so CTest give to the shell.
        Err(error) if error.raw_os_error() == Some(libc::ENOEXEC) => start("/bin/sh".as_ref(), Some(program)),
        child => child,
    };
    let exit = match child {
        Ok(child) => system_calls::reap_until(child.id())?,
        Err(error) => {
            eprintln!("cannot run {} in {}: {error}", program.display(), command.working_folder);
            Exit::Status(127)
        }
    };
    let peak_memory = getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss().cast_unsigned() * 1024;
    end_all_descendants();
    Ok(Report {
        exit,
        peak_memory,
        leaves_no_trace: !command.changes_root() && (command.network || !has_sent_packets()?),
    })
}

/// The orphans of each child that is killed become children in turn.
pub(super) fn end_all_descendants() {
    while system_calls::reap_one(libc::WNOHANG) {
        if process::id() == 1 {
            // Here -1 is all the others in this namespace.
            kill(Pid::from_raw(-1), Signal::SIGKILL).ok();
        } else {
            let children = crate::memory::children_of(process::id());
            children.into_iter().for_each(|child| _ = kill(Pid::from_raw(child.cast_signed()), Signal::SIGKILL));
        }
        system_calls::reap_one(0);
    }
}

/// A connection keeps its port for a minute after its processes have ended.
fn has_sent_packets() -> io::Result<bool> {
    let devices = std::fs::read_to_string("/proc/net/dev")?;
    let mut counts = devices.lines().filter_map(|line| line.split_once(':')).flat_map(|(_, it)| it.split_whitespace());
    Ok(counts.any(|count| count != "0"))
}
