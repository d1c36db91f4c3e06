//! The process that builds a sandbox around each command that it is given.
//!
//! It is forge's own program started again, because only a process with one thread can enter a user namespace. Its
//! standard input is a socket to forge, and its working folder is its scratch folder. Its commands share its user,
//! network and UTS namespaces, and for each it forks a process 1 with mounts, processes and IPC of its own.

pub(crate) mod channel;
mod enter;
mod first_process;
mod mounts;
mod system_calls;

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{self, Pid};
use serde::{Deserialize, Serialize};

pub use self::enter::{ENTER_NAME, command_in_root, enter_main};
pub use self::system_calls::tune_allocator;
pub(crate) use self::system_calls::{process_handle, window_size};
use crate::trace::Tracing;
use crate::{Command, Exit, ViewPath, cores, limits};

/// The `argv[0]` that makes the program a helper.
pub const HELPER_NAME: &str = "forge-sandbox";
/// The user and the group of every action.
pub const USER_ID: u32 = 1000;

/// What a pinned root takes from the machine when it has the network.
pub const NETWORK_FILES: [&str; 2] = ["etc/resolv.conf", "etc/ssl/certs/ca-certificates.crt"];

/// One of these holds what a command writes. Its `/tmp` is beside them, unless it writes little.
pub(crate) const DISK_ROOM: &str = "disk";
pub(crate) const MEMORY_ROOM: &str = "memory";
pub(crate) const UPPER: &str = "upper";
pub(crate) const ROOT_UPPER: &str = "root-upper";
pub(crate) const TMP: &str = "tmp";
pub(crate) const LASTING_FOLDERS: [&str; 4] = ["root", "view", DISK_ROOM, MEMORY_ROOM];

const NAMESPACE_CURE: &str = "forge needs user namespaces.
    Docker: add `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`
    Kubernetes: give the container's `securityContext` `seccompProfile: {type: Unconfined}` and \
    `appArmorProfile: {type: Unconfined}`
    Ubuntu 24.04: run `sysctl kernel.apparmor_restrict_unprivileged_userns=0`
    Anywhere: the sysctl `user.max_user_namespaces` must be above 0";

/// What all the commands of one helper have in common.
#[derive(Serialize, Deserialize)]
pub(crate) struct Setup {
    pub user: u32,
    pub network: bool,
    pub mounts_fuse: bool,
    pub changes_root: bool,
}

impl Setup {
    pub fn of(command: &Command, mounts_fuse: bool) -> Self {
        Self { user: command.user(), network: command.network, mounts_fuse, changes_root: command.changes_root() }
    }

    /// That of most commands.
    pub fn usual(mounts_fuse: bool) -> Self {
        Self { user: USER_ID, network: false, mounts_fuse, changes_root: false }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Ready {
    pub may_use_the_disk: bool,
}

/// Where one command's view is.
#[derive(Serialize, Deserialize)]
pub(crate) enum Whereabouts {
    /// In this folder of the FUSE mount.
    Served(String),
    /// `/forge` is in [`UPPER`], and the rest in `toolchain`.
    Copied { toolchain: ViewPath },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Floor {
    pub view: Whereabouts,
    pub room: String,
    /// The parts of the machine that are mounted over the view's own.
    pub lent: Vec<ViewPath>,
    /// See [`crate::cores`].
    pub core: Option<usize>,
    pub tracing: Tracing,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub exit: Exit,
    pub peak_memory: u64,
    pub leaves_no_trace: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Refusal {
    pub cause: String,
    pub cure: String,
}

/// Explains a step that failed.
fn unavailable<E: Into<io::Error>>(step: &str, cure: &str) -> impl FnOnce(E) -> Refusal {
    move |error| {
        let error = error.into();
        // That is what `unshare` says of too many namespaces, too.
        let is_full = forge_cache::is_out_of_space(&error) && !step.contains("namespaces");
        let cure = if is_full { forge_cache::SPACE_CURE } else { cure };
        Refusal { cause: format!("cannot {step}: {error}"), cure: cure.to_owned() }
    }
}

pub fn helper_main() -> ! {
    system_calls::forget_the_caller();
    if let Ok(socket) = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from) {
        // forge learns of any trouble by the silence. The room may be a mount of this process that it has yet to read.
        serve(&socket).ok();
        first_process::end_all_descendants();
        socket.shutdown(Shutdown::Write).and_then(|()| io::copy(&mut &socket, &mut io::sink())).ok();
    }
    process::exit(0)
}

fn serve(socket: &UnixStream) -> io::Result<()> {
    let setup: Setup = channel::receive(socket)?;
    // First, since a user namespace keeps the limit on processes that its maker had.
    limits::apply_usual()?;
    let (ready, device) = match enter_namespaces(&setup).and_then(|()| mounts::prepare(&setup)) {
        Ok(prepared) => prepared,
        Err(refusal) => return channel::send(socket, &Err::<Ready, _>(refusal)),
    };
    channel::send(socket, &Ok::<_, Refusal>(ready))?;
    device.map(|device| channel::send_descriptor(socket, Some(device.as_fd()))).transpose()?;
    let numbers_processes = may_mount_proc()?;
    // If process 1 is killed and has no namespace to take with it, its orphans come here.
    prctl::set_child_subreaper(true)?;
    let mut ending = None;
    loop {
        let (command, floor): (Command, Floor) = channel::receive(socket)?;
        cores::stay_on(floor.core);
        let output = channel::receive_descriptor(socket)?.ok_or(io::ErrorKind::UnexpectedEof)?;
        let (input, (ours, theirs)) = (channel::receive_descriptor(socket)?, UnixStream::pair()?);
        let first = match system_calls::fork_first_process(numbers_processes)
            .map_err(unavailable("enter namespaces", NAMESPACE_CURE))
        {
            Ok(Some(first)) => first,
            Ok(None) => {
                drop(ours);
                first_process::main(&theirs, &command, &floor, input, output)
            }
            Err(refusal) => return channel::send(socket, &Err::<Report, _>(refusal)),
        };
        drop((input, output, theirs));
        // It has ended all the others before it reports, so forge need not wait for its mounts to go.
        let was_sent =
            attend(socket, &ours, first, &floor).is_some_and(|report| channel::send(socket, &report).is_ok());
        if !was_sent {
            kill(first, Signal::SIGKILL)?;
        } else if numbers_processes {
            // Nor need the next command: unmounting waits for every core to pass a quiet point.
            ending.replace(first).map(|earlier| waitpid(earlier, None)).transpose()?;
            continue;
        }
        let status = waitpid(first, None)?;
        first_process::end_all_descendants();
        match status {
            _ if was_sent => {}
            WaitStatus::Signaled(_, signal, _) => {
                let report = Report { exit: Exit::Signal(signal as i32), peak_memory: 0, leaves_no_trace: false };
                return channel::send(socket, &Ok::<_, Refusal>(report));
            }
            _ => return Ok(()),
        }
    }
}

/// Docker and Kubernetes mask parts of `/proc`, and then the kernel mounts no other. A command's process ids must
/// match the `/proc` that it has, so it gets no PID namespace there.
fn may_mount_proc() -> io::Result<bool> {
    match system_calls::fork_first_process(true) {
        Ok(Some(child)) => Ok(waitpid(child, None)? == WaitStatus::Exited(child, 0)),
        Ok(None) => system_calls::exit_at_once(i32::from(mounts::mount_new_proc("root").is_err())),
        Err(_) => Ok(false),
    }
}

/// Waits for the report of process 1. There is none if that was killed, or if forge speaks or hangs up first.
fn attend(forge: &UnixStream, own: &UnixStream, first: Pid, floor: &Floor) -> Option<Result<Report, Refusal>> {
    if floor.tracing.is_on() {
        channel::send(forge, &Ok::<_, Refusal>(first.as_raw())).ok()?;
        channel::receive::<()>(forge).and_then(|()| channel::send(own, &())).ok()?;
    }
    let mut both = [own.as_fd(), forge.as_fd()].map(|socket| PollFd::new(socket, PollFlags::POLLIN));
    poll(&mut both, PollTimeout::NONE).ok()?;
    if both[1].any() == Some(true) { None } else { channel::receive(own).ok() }
}

/// Enters new user and mount namespaces, and the `others`, in which this process has the given ids.
fn unshare_as(others: CloneFlags, user: u32, group: u32) -> io::Result<()> {
    let (real_user, real_group) = (unistd::geteuid(), unistd::getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS | others)?;
    fs_err::write("/proc/self/setgroups", "deny")?;
    fs_err::write("/proc/self/uid_map", format!("{user} {real_user} 1"))?;
    fs_err::write("/proc/self/gid_map", format!("{group} {real_group} 1"))
}

fn enter_namespaces(setup: &Setup) -> Result<(), Refusal> {
    let mut namespaces = CloneFlags::CLONE_NEWUTS;
    namespaces.set(CloneFlags::CLONE_NEWNET, !setup.network);
    let enter = || -> io::Result<()> {
        unshare_as(namespaces, setup.user, setup.user)?;
        unistd::sethostname("forge")?;
        if setup.network { Ok(()) } else { system_calls::raise_loopback() }
    };
    enter().map_err(unavailable("enter new namespaces", NAMESPACE_CURE))
}
