//! The helper: the process that builds a sandbox around each command that it is given.
//!
//! It is forge's own program started again, because only a process with one thread can enter a user namespace. Its
//! standard input is a socket to forge, and its working folder is its scratch folder. Its commands share its user,
//! network and UTS namespaces. For each command it forks a [`first_process`] with mount, PID and IPC namespaces of its
//! own. The helper of the `rewrite` sandbox does all that [`without_namespaces`].

mod enter;
mod first_process;
mod mounts;
mod without_namespaces;

use std::io;
use std::net::Shutdown;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process;
use std::sync::LazyLock;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{self, Pid};

pub use self::enter::{ENTER_NAME, command_in, enter_main};
use crate::processor::CPUINFO;
use crate::protocol::{LaunchPlan, Method, Ready, Report, Setup, SetupError};
use crate::run::HOST_NAME;
use crate::{Command, Exit, ProcessorUse, channel, cores, limits, system_calls};

const OF_EACH_COMMAND: CloneFlags = CloneFlags::CLONE_NEWNS.union(CloneFlags::CLONE_NEWIPC);

const NAMESPACE_CURE: &str = "`--sandbox auto` does without namespaces where it must. To allow them:
    Docker: add `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`
    Kubernetes: give the container's `securityContext` `seccompProfile: {type: Unconfined}` and \
    `appArmorProfile: {type: Unconfined}`
    Ubuntu 24.04: run `sysctl kernel.apparmor_restrict_unprivileged_userns=0`
    Anywhere: the sysctl `user.max_user_namespaces` must be above 0";

/// Makes a function that turns the error of a failed `step` into a message with the hint `cure`.
fn unavailable<E: Into<io::Error>>(step: &str, cure: &str) -> impl FnOnce(E) -> SetupError {
    move |error| {
        let error = error.into();
        // `unshare` also says ENOSPC when there are too many namespaces, which is no full disk.
        let is_full = forge_cache::is_out_of_space(&error) && !step.contains("namespaces");
        let cure = if is_full { forge_cache::SPACE_CURE } else { cure };
        SetupError { cause: format!("cannot {step}: {error}"), cure: cure.to_owned() }
    }
}

/// The `main` of a process whose `argv[0]` is [`crate::HELPER_NAME`].
pub fn helper_main() -> ! {
    system_calls::drop_inherited_state();
    if let Ok(socket) = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from) {
        // An error needs no message, since forge notices that no answer comes.
        serve(&socket).ok();
        first_process::end_all_descendants();
        // The helper stays until forge hangs up: the write folder may be a mount of this process that forge has yet to
        // read.
        socket.shutdown(Shutdown::Write).and_then(|()| io::copy(&mut &socket, &mut io::sink())).ok();
        without_namespaces::clean_up();
    }
    process::exit(0)
}

/// Sets this process up as forge asks, and then runs commands until forge hangs up or one leaves the helper unusable.
fn serve(socket: &UnixStream) -> io::Result<()> {
    let setup: Setup = channel::receive(socket)?;
    if set_up(socket, &setup)?.is_break() {
        return Ok(());
    }
    let namespaces = match setup.method {
        Method::Rewrite => CloneFlags::empty(),
        _ if may_mount_proc()? => OF_EACH_COMMAND | CloneFlags::CLONE_NEWPID,
        _ => OF_EACH_COMMAND,
    };
    // If a first process is killed and has no PID namespace to take with it, its orphans come here.
    prctl::set_child_subreaper(true)?;
    let mut runner = CommandRunner { socket, namespaces, unreaped: None };
    while runner.run_next()?.is_continue() {}
    Ok(())
}

/// Makes the namespaces and mounts that all commands share, and tells forge how that went.
fn set_up(socket: &UnixStream, setup: &Setup) -> io::Result<ControlFlow<()>> {
    // The limits come first, since a user namespace keeps the limit on processes that its maker had.
    limits::apply_usual()?;
    umask(Mode::from_bits_truncate(0o022));
    let prepared = match setup.method {
        Method::Rewrite => without_namespaces::prepare().map(|ready| (ready, None)),
        Method::Fuse | Method::Trace => enter_namespaces(setup).and_then(|()| mounts::prepare(setup)),
    };
    let (ready, device) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => {
            channel::send(socket, &Err::<Ready, _>(error))?;
            return Ok(ControlFlow::Break(()));
        }
    };
    channel::send(socket, &Ok::<_, SetupError>(ready))?;
    if let Some(device) = device {
        channel::send_descriptor(socket, Some(device.as_fd()))?;
    }
    Ok(ControlFlow::Continue(()))
}

/// Runs the commands that forge sends, one at a time.
struct CommandRunner<'a> {
    socket: &'a UnixStream,
    /// Those that each command gets for itself.
    namespaces: CloneFlags,
    /// The first process of the previous command, which has reported but may still be unmounting.
    unreaped: Option<Pid>,
}

impl CommandRunner<'_> {
    /// Receives a command, forks its first process, and passes that one's report on to forge. Says whether the helper
    /// can take another command.
    fn run_next(&mut self) -> io::Result<ControlFlow<()>> {
        let (command, plan): (Command, LaunchPlan) = channel::receive(self.socket)?;
        cores::pin_this_thread(plan.core);
        if command.watches_processor_files {
            // Reading it is slow on a large machine, so the helper does that once for all its commands.
            LazyLock::force(&CPUINFO);
        }
        let output = channel::receive_descriptor(self.socket)?.ok_or(io::ErrorKind::UnexpectedEof)?;
        let input = channel::receive_descriptor(self.socket)?;
        let (ours, theirs) = UnixStream::pair()?;
        let forked = system_calls::fork_into(self.namespaces);
        let first = match forked.map_err(unavailable("enter namespaces", NAMESPACE_CURE)) {
            Ok(Some(first)) => first,
            Ok(None) => {
                drop(ours);
                first_process::main(&theirs, &command, &plan, input, output)
            }
            Err(error) => {
                channel::send(self.socket, &Err::<Report, _>(error))?;
                return Ok(ControlFlow::Break(()));
            }
        };
        drop(input);
        drop(output);
        drop(theirs);
        // The first process ends all the others before it reports, so forge need not wait for its mounts to go.
        if let Some(report) = wait_for_report(self.socket, &ours, first, &plan)
            && channel::send(self.socket, &report).is_ok()
        {
            self.reap(first)?;
            return Ok(ControlFlow::Continue(()));
        }
        self.kill_and_report(first, &plan)?;
        Ok(ControlFlow::Break(()))
    }

    /// Cleans up after a first process whose report has gone to forge.
    fn reap(&mut self, first: Pid) -> io::Result<()> {
        if self.namespaces.contains(CloneFlags::CLONE_NEWPID) {
            // Unmounting waits for every core to pass a quiet point. So that the next command need not wait for that,
            // each first process is reaped one command later.
            if let Some(earlier) = self.unreaped.replace(first) {
                waitpid(earlier, None)?;
            }
        } else {
            waitpid(first, None)?;
            first_process::end_all_descendants();
        }
        Ok(())
    }

    /// Ends a command for which forge has no report. If a signal ended its first process, reports that signal.
    fn kill_and_report(&self, first: Pid, plan: &LaunchPlan) -> io::Result<()> {
        kill(first, Signal::SIGKILL)?;
        let status = waitpid(first, None)?;
        first_process::end_all_descendants();
        if let WaitStatus::Signaled(_, signal, _) = status {
            let report = Report {
                exit: Exit::Signal(signal as i32),
                peak_memory: 0,
                processor: ProcessorUse::default(),
                has_opened_a_device: false,
                has_used_shared_memory: false,
                missed: plan.left_out.clone(),
                is_reusable: false,
            };
            channel::send(self.socket, &Ok::<_, SetupError>(report))?;
        }
        Ok(())
    }
}

/// Tries whether a new `/proc` can be mounted, and so whether commands can have a PID namespace.
///
/// Docker and Kubernetes mask parts of `/proc`, and then the kernel mounts no other. A command's process ids must
/// match the `/proc` that it has, so it gets no PID namespace there.
fn may_mount_proc() -> io::Result<bool> {
    match system_calls::fork_into(OF_EACH_COMMAND | CloneFlags::CLONE_NEWPID) {
        Ok(Some(child)) => Ok(waitpid(child, None)? == WaitStatus::Exited(child, 0)),
        Ok(None) => system_calls::exit_at_once(i32::from(mounts::mount_new_proc("root").is_err())),
        Err(_) => Ok(false),
    }
}

/// Waits for the report of the first process, to which `child` is the socket. There is no report if that process was
/// killed, or if forge speaks or hangs up first.
fn wait_for_report(
    forge: &UnixStream,
    child: &UnixStream,
    first: Pid,
    plan: &LaunchPlan,
) -> Option<Result<Report, SetupError>> {
    if plan.tracing.is_on() {
        // The first process must not start the command before the tracer has attached.
        channel::send(forge, &Ok::<_, SetupError>(first.as_raw())).ok()?;
        channel::receive::<()>(forge).and_then(|()| channel::send(child, &())).ok()?;
    }
    let mut both = [child.as_fd(), forge.as_fd()].map(|socket| PollFd::new(socket, PollFlags::POLLIN));
    poll(&mut both, PollTimeout::NONE).ok()?;
    if both[1].any() == Some(true) { None } else { channel::receive(child).ok() }
}

/// Enters new user and mount namespaces, and the `others`, in which this process has the given ids.
fn unshare_as(others: CloneFlags, user: u32, group: u32) -> io::Result<()> {
    let real_user = unistd::geteuid();
    let real_group = unistd::getegid();
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS | others)?;
    fs_err::write("/proc/self/setgroups", "deny")?;
    fs_err::write("/proc/self/uid_map", format!("{user} {real_user} 1"))?;
    fs_err::write("/proc/self/gid_map", format!("{group} {real_group} 1"))
}

fn enter_namespaces(setup: &Setup) -> Result<(), SetupError> {
    let mut namespaces = CloneFlags::CLONE_NEWUTS;
    namespaces.set(CloneFlags::CLONE_NEWNET, !setup.network);
    let enter = || -> io::Result<()> {
        unshare_as(namespaces, setup.user, setup.user)?;
        unistd::sethostname(HOST_NAME)?;
        if setup.network { Ok(()) } else { system_calls::raise_loopback() }
    };
    enter().map_err(unavailable("enter new namespaces", NAMESPACE_CURE))
}
