//! The first process of a sandbox, which the helper forks for each command. It mounts the view, starts the command and
//! reports its end. All the other processes end with it, whatever they did to hide.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process;
use std::time::Duration;

use nix::sys::prctl;
use nix::sys::resource::{Resource, UsageWho, getrusage, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{self, Pid};

use super::{NAMESPACE_CURE, mounts, unavailable};
use crate::devices::DeviceWatch;
use crate::mount_watch::MountWatch;
use crate::protocol::{LaunchPlan, Report};
use crate::ptrace::filter;
use crate::{Command, Exit, ProcessorUse, channel, cores, system_calls, temporary};

const REAPING_INTERVAL: Duration = Duration::from_millis(2);

pub(super) fn main(
    helper: &UnixStream,
    command: &Command,
    plan: &LaunchPlan,
    input: Option<OwnedFd>,
    output: OwnedFd,
) -> ! {
    let run_and_report = || -> io::Result<()> {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        unistd::dup2_stdout(&output)?;
        unistd::dup2_stderr(&output)?;
        if plan.tracing.is_on() {
            // The helper sends this once the tracer has attached.
            channel::receive::<()>(helper)?;
        }
        let start = |()| run(command, plan, input).map_err(unavailable("start", NAMESPACE_CURE));
        channel::send(helper, &mounts::enter_view(command, plan).and_then(start))
    };
    system_calls::exit_at_once(i32::from(run_and_report().is_err()))
}

/// Runs the command, and reaps the orphans until it has ended.
fn run(command: &Command, plan: &LaunchPlan, input: Option<OwnedFd>) -> io::Result<Report> {
    // Without mounts, the tracer sees all that these watch for.
    let has_mounts = !plan.tracing.rewrites;
    let device_files = command.device_files.iter().filter(|_| has_mounts);
    let device_watches = device_files.map(DeviceWatch::start).collect::<io::Result<Vec<_>>>()?;
    let mut shared_memory_watch = None;
    if has_mounts && command.watches_shared_memory() {
        shared_memory_watch = Some(MountWatch::start(Path::new(temporary::SHARED_MEMORY))?);
    }
    let folder_watches = plan.left_out.iter().map(|folder| MountWatch::start(folder.as_path()));
    let folder_watches = folder_watches.collect::<io::Result<Vec<_>>>()?;
    prepare_process(plan, input)?;
    // The command could see a pin, so it only starts on its core.
    cores::pin_this_thread(None);
    let exit = if command.waits_for_output { run_until_output_closes(command)? } else { start_and_wait(command)? };
    let peak_memory = getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss().cast_unsigned() * 1024;
    end_all_descendants();
    // A command with the network uses the machine's, so its packets leave nothing in the helper's namespaces.
    let is_reusable = !command.changes_root() && (command.network || !has_mounts || !has_sent_packets()?);
    let processor = if has_mounts && command.watches_processor_files {
        ProcessorUse::shown_by_files()?
    } else {
        ProcessorUse::default()
    };
    let has_opened_a_device = device_watches.iter().any(DeviceWatch::was_opened);
    let has_used_shared_memory = shared_memory_watch.is_some_and(|watch| watch.was_used());
    let used = plan.left_out.iter().zip(folder_watches).filter(|(_, watch)| watch.was_used());
    let missed = used.map(|(folder, _)| folder.clone()).collect();
    Ok(Report { missed, exit, peak_memory, processor, has_opened_a_device, has_used_shared_memory, is_reusable })
}

/// Gives the command a pipe of its own for its output, and passes that on until the last process has closed it.
fn run_until_output_closes(command: &Command) -> io::Result<Exit> {
    let mut to_forge = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (mut reader, writer) = io::pipe()?;
    unistd::dup2_stdout(&writer)?;
    unistd::dup2_stderr(&writer)?;
    drop(writer);
    let closed = File::options().write(true).open("/dev/null")?;
    let copier = std::thread::spawn(move || io::copy(&mut reader, &mut to_forge));

    let exit = start_and_wait(command)?;
    unistd::dup2_stdout(&closed)?;
    unistd::dup2_stderr(&closed)?;
    // What is left in the background may wait for an orphan to go away, so those are still reaped.
    while !copier.is_finished() && system_calls::reap_one(libc::WNOHANG) {
        std::thread::sleep(REAPING_INTERVAL);
    }
    copier.join().unwrap_or(Ok(0))?;
    Ok(exit)
}

/// Gives this process the session, the settings and the standard input that the command inherits.
fn prepare_process(plan: &LaunchPlan, input: Option<OwnedFd>) -> io::Result<()> {
    unistd::setsid()?;
    if let Some(terminal) = &input
        && terminal.is_terminal()
        && io::stdout().is_terminal()
    {
        system_calls::set_controlling_terminal(terminal.as_fd())?;
    }
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    prctl::set_no_new_privs()?;
    prctl::set_child_subreaper(true)?;
    // When memory runs out, the kernel should take an action and not forge.
    std::fs::write("/proc/self/oom_score_adj", "1000").ok();
    if plan.tracing.is_on() {
        filter::install(plan.tracing)?;
    }
    let input = match input {
        Some(input) => input,
        None => File::open("/dev/null")?.into(),
    };
    unistd::dup2_stdin(input)?;
    Ok(())
}

/// Starts the command's program and waits for its end. As in a shell, one that cannot start has the status 127.
fn start_and_wait(command: &Command) -> io::Result<Exit> {
    let mut arguments = command.arguments.iter().map(|argument| OsStr::from_bytes(argument));
    let program = arguments.next().unwrap_or_default();
    let start = |program: &OsStr, script: Option<&OsStr>| {
        let mut child = process::Command::new(program);
        child.args(script).args(arguments.clone()).envs(&command.environment);
        if !command.limits.is_empty() {
            system_calls::start_with_limits(&mut child, command.limits.clone());
        }
        child.current_dir(command.working_folder.as_path()).spawn()
    };
    let child = match start(program, None) {
        // The program is a script with no `#!`. `execvp`, and so CTest, give such a script to the shell.
        Err(error) if error.raw_os_error() == Some(libc::ENOEXEC) => start("/bin/sh".as_ref(), Some(program)),
        child => child,
    };
    match child {
        Ok(child) => system_calls::reap_until(child.id()),
        Err(error) => {
            eprintln!("cannot run {} in {}: {error}", program.display(), command.working_folder);
            Ok(Exit::Status(127))
        }
    }
}

/// Kills and reaps every descendant of this process. It loops, since the orphans of a killed child become children.
pub(super) fn end_all_descendants() {
    while system_calls::reap_one(libc::WNOHANG) {
        if process::id() == 1 {
            // Here -1 is all the others in this namespace.
            kill(Pid::from_raw(-1), Signal::SIGKILL).ok();
        } else {
            for child in crate::memory::children_of(process::id()) {
                kill(Pid::from_raw(child.cast_signed()), Signal::SIGKILL).ok();
            }
        }
        system_calls::reap_one(0);
    }
}

/// Whether anything has used this network namespace. A connection keeps its port for a minute after its processes have
/// ended, which the next command could notice.
fn has_sent_packets() -> io::Result<bool> {
    let devices = std::fs::read_to_string("/proc/net/dev")?;
    let mut counts = devices.lines().filter_map(|line| line.split_once(':')).flat_map(|(_, it)| it.split_whitespace());
    Ok(counts.any(|count| count != "0"))
}
