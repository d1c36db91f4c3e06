//! The process that builds a sandbox around one command.
//!
//! It is forge's own program started again, because only a process with one thread can enter a user namespace. Its
//! standard input is a socket to forge, and its working folder is the action's scratch folder. It forks once: the
//! child is process 1 of the sandbox, and when that exits the kernel kills all the rest, whatever they did to hide.

pub(crate) mod channel;
mod enter;
mod mounts;
mod system_calls;

use std::ffi::OsStr;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::process::{self, Stdio};

use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, UsageWho, getrusage, setrlimit};
use nix::sys::{prctl, wait};
use nix::unistd::{self, ForkResult};
use serde::{Deserialize, Serialize};

pub use self::enter::{ENTER_NAME, command_in_root, enter_main};
pub(crate) use self::system_calls::{keep_large_allocations_lazy, window_size};
use crate::{Command, Console, Exit};

/// The `argv[0]` that makes the program a helper.
pub const HELPER_NAME: &str = "forge-sandbox";
/// The user and the group of every action.
pub const USER_ID: u32 = 1000;

/// What a pinned root takes from the machine when it has the network.
pub const NETWORK_FILES: [&str; 2] = ["etc/resolv.conf", "etc/ssl/certs/ca-certificates.crt"];

pub(crate) const UPPER: &str = "upper";
pub(crate) const ROOT_UPPER: &str = "root-upper";
pub(crate) const SCRATCH_FOLDERS: [&str; 5] = ["root", "view", UPPER, "work", "tmp"];

const NAMESPACE_CURE: &str = "forge needs user namespaces. In Docker, add `--security-opt seccomp=unconfined \
    --security-opt apparmor=unconfined --security-opt systempaths=unconfined`; on Ubuntu 24.04, set the sysctl \
    `kernel.apparmor_restrict_unprivileged_userns=0`; anywhere, `user.max_user_namespaces` must be above 0";

/// The helper's last words.
#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    Ended { exit: Exit, peak_memory: u64 },
    Unavailable { cause: String, cure: String },
}

/// Explains a step that failed.
fn unavailable<E: Into<io::Error>>(step: &str, cure: &str) -> impl FnOnce(E) -> Report {
    move |error| Report::Unavailable { cause: format!("cannot {step}: {}", error.into()), cure: cure.to_owned() }
}

pub fn helper_main() -> ! {
    system_calls::forget_the_caller();
    let served = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from).and_then(|socket| serve(&socket));
    process::exit(i32::from(served.is_err()))
}

fn serve(socket: &UnixStream) -> io::Result<()> {
    let command: Command = channel::receive(socket)?;
    let input = if command.console == Console::Attached { channel::receive_descriptor(socket)? } else { None };
    if let Err(report) = enter_namespaces(&command).and_then(|()| mounts::mount_view(socket, command.user())) {
        channel::send_descriptor(socket, None)?;
        return channel::send(socket, &report);
    }
    if let ForkResult::Parent { child } = system_calls::fork()? {
        wait::waitpid(child, None)?;
        return Ok(());
    }
    let lifeline = socket.try_clone()?;
    std::thread::spawn(move || {
        io::copy(&mut &lifeline, &mut io::sink()).ok();
        process::exit(1)
    });
    let report =
        mounts::enter_view(&command).and_then(|()| run(&command, input).map_err(unavailable("start", NAMESPACE_CURE)));
    channel::send(socket, &report.unwrap_or_else(|report| report))
}

/// Enters new user and mount namespaces, and the `others`, in which this process has the given ids.
fn unshare_as(others: CloneFlags, user: u32, group: u32) -> io::Result<()> {
    let (real_user, real_group) = (unistd::geteuid(), unistd::getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS | others)?;
    fs_err::write("/proc/self/setgroups", "deny")?;
    fs_err::write("/proc/self/uid_map", format!("{user} {real_user} 1"))?;
    fs_err::write("/proc/self/gid_map", format!("{group} {real_group} 1"))
}

fn enter_namespaces(command: &Command) -> Result<(), Report> {
    let mut namespaces = CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS;
    namespaces.set(CloneFlags::CLONE_NEWNET, !command.network);
    let enter = || -> io::Result<()> {
        unshare_as(namespaces, command.user(), command.user())?;
        unistd::sethostname("forge")?;
        if command.network { Ok(()) } else { system_calls::raise_loopback() }
    };
    enter().map_err(unavailable("enter new namespaces", NAMESPACE_CURE))
}

/// Runs the command as a child of process 1, and reaps the orphans until it has ended.
fn run(command: &Command, input: Option<OwnedFd>) -> io::Result<Report> {
    unistd::setsid()?;
    if let Some(terminal) = input.as_ref().filter(|input| input.is_terminal() && io::stdout().is_terminal()) {
        system_calls::control(terminal.as_fd())?;
    }
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    prctl::set_no_new_privs()?;
    let mut arguments = command.arguments.iter().map(|argument| OsStr::from_bytes(argument));
    let program = arguments.next().unwrap_or_default();
    let child = process::Command::new(program)
        .args(arguments)
        .envs(&command.environment)
        .current_dir(command.working_folder.as_path())
        .stdin(input.map_or_else(Stdio::null, Stdio::from))
        .spawn();
    let exit = match child {
        Ok(child) => system_calls::reap_until(child.id())?,
        Err(error) => {
            eprintln!("cannot run {} in {}: {error}", program.display(), command.working_folder);
            Exit::Status(127)
        }
    };
    let kilobytes = getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss();
    Ok(Report::Ended { exit, peak_memory: kilobytes.cast_unsigned() * 1024 })
}
