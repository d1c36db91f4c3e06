//! Starts a user's program on a pinned toolchain's system folders, or with a `/forge`, and with all else of the machine as it is.
//!
//! A program that was linked against one toolchain's libraries seldom runs on another's. This is no sandbox.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command};

use nix::mount::MsFlags;
use nix::sched::CloneFlags;
use nix::sys::wait::{WaitStatus, waitpid};

use super::mounts::{bind, bind_read_only, change_root, keep_mounts_private, mount_new};
use super::unshare_as;
use crate::system_calls;
use crate::system_folders::{FROM_THE_TOOLCHAIN, ForgeFolders, files_from_the_machine, mount_point};

/// The `argv[0]` that makes forge's program start another in a toolchain's root: see [`enter_main`].
pub const ENTER_NAME: &str = "forge-enter";

/// A command that starts `program` with the system folders of `root`, and with a `/forge`.
pub fn command_in(root: Option<&Path>, forge: Option<ForgeFolders<'_>>, program: &Path) -> Command {
    if root.is_none() && forge.is_none() {
        return Command::new(program);
    }
    let folders = [root, forge.map(|forge| forge.top), forge.map(|forge| forge.checkout)];
    let mut command = Command::new("/proc/self/exe");
    command.arg0(ENTER_NAME).args(folders.map(|folder| folder.unwrap_or(Path::new("")))).arg(program);
    command
}

/// The `main` of a process that [`command_in`] has started.
pub fn enter_main() -> ! {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    if let [_, root, top, checkout, program, rest @ ..] = arguments.as_slice() {
        let root = (!root.is_empty()).then(|| Path::new(root));
        let forge = (!top.is_empty()).then(|| ForgeFolders { top: Path::new(top), checkout: Path::new(checkout) });
        let entered = if may_mount() { enter(root, forge) } else { crate::rewrite::enter::enter(root, forge) };
        let error = match entered {
            Ok(()) => Command::new(program).args(rest).exec(),
            Err(error) => error,
        };
        eprintln!("error: cannot start {}: {error}", program.display());
    }
    process::exit(1)
}

fn enter_namespaces() -> io::Result<()> {
    unshare_as(CloneFlags::empty(), nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw())?;
    Ok(keep_mounts_private()?)
}

/// A child finds out, since AppArmor lets a process into a user namespace and only then denies it the rest.
fn may_mount() -> bool {
    match system_calls::fork_into(CloneFlags::empty()) {
        Ok(Some(child)) => waitpid(child, None) == Ok(WaitStatus::Exited(child, 0)),
        Ok(None) => system_calls::exit_at_once(i32::from(enter_namespaces().is_err())),
        Err(_) => false,
    }
}

/// Gives this process a root with the folders that [`command_in`] names, and with the machine's own for all the rest.
fn enter(root: Option<&Path>, forge: Option<ForgeFolders<'_>>) -> io::Result<()> {
    let here = std::env::current_dir()?;
    // Any folder serves to build the new root on, since no bind mount takes an unbindable one along.
    let new = root.map(|root| root.join("proc")).or(forge.map(|forge| forge.top.join("build")));
    let Some(new) = new else { return Ok(()) };
    enter_namespaces()?;
    mount_new("tmpfs", &new, MsFlags::empty(), "mode=755")?;
    nix::mount::mount(None::<&str>, &new, None::<&str>, MsFlags::MS_UNBINDABLE, None::<&str>)?;
    if let Some(ForgeFolders { top, checkout }) = forge {
        fs_err::create_dir(new.join("forge"))?;
        bind(top, new.join("forge"))?;
        bind(checkout, new.join("forge/src"))?;
    }
    match root {
        Some(root) => mount_with_toolchain(root, &new)?,
        None => mount_entries(Path::new("/"), &new, false, |_| true)?,
    }
    // What the program wrote right in `/` or `/opt` would be lost.
    let read_only = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    nix::mount::mount(None::<&str>, &new, None::<&str>, read_only, None::<&str>)?;
    change_root(&new)?;
    std::env::set_current_dir(here)
}

fn mount_with_toolchain(root: &Path, new: &Path) -> io::Result<()> {
    let machine = Path::new("/");
    let is_system = |name: &OsStr| FROM_THE_TOOLCHAIN.iter().any(|system| name == *system);
    mount_entries(root, new, true, is_system)?;
    mount_entries(machine, new, false, |name| !is_system(name) && name != "opt")?;
    // `/opt` gets the entries of both: vendors install toolchains there, and some people keep their work there.
    fs_err::create_dir(new.join("opt"))?;
    mount_entries(&root.join("opt"), &new.join("opt"), true, |_| true)?;
    mount_entries(&machine.join("opt"), &new.join("opt"), false, |_| true)?;
    for file in files_from_the_machine(new) {
        bind_read_only(machine.join(file), new.join(file))?;
    }
    Ok(())
}

/// Mounts the chosen entries of `from` in `to`, unless their names are taken. A link is copied.
fn mount_entries(from: &Path, to: &Path, read_only: bool, is_chosen: impl Fn(&OsStr) -> bool) -> io::Result<()> {
    for entry in std::fs::read_dir(from).into_iter().flatten() {
        let entry = entry?;
        let source = entry.path();
        let at = to.join(entry.file_name());
        if !is_chosen(&entry.file_name()) || at.symlink_metadata().is_ok() {
            continue;
        }
        if entry.file_type()?.is_symlink() {
            fs_err::os::unix::fs::symlink(fs_err::read_link(source)?, at)?;
            continue;
        }
        mount_point(&source, &at)?;
        if read_only { bind_read_only(source, at)? } else { bind(source, at)? }
    }
    Ok(())
}
