//! Builds the sandbox's filesystem. Paths are relative to the scratch folder, so no name of the user's ever has to
//! be quoted in a mount option.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{chdir, pivot_root};

use super::{NAMESPACE_CURE, ROOT_UPPER, Report, UPPER, channel, system_calls, unavailable};
use crate::{Command, Furnishing, PinnedRoot, ViewPath};

const FUSE_CURE: &str = "forge needs to read and write /dev/fuse. Load the `fuse` module and `chmod 666 /dev/fuse`; \
    in Docker, add `--device /dev/fuse`";
const OVERLAY_CURE: &str = "forge needs Linux 5.12 or later, and a cache on a local filesystem that is not itself an \
    overlay. Point `--cache-dir` at one; in Docker, at a volume";
const FURNISHING_CURE: &str =
    "choose another path for it in `mounts` or `caches`, or check that the machine still has it";

pub(super) fn mount_new(kind: &str, at: impl AsRef<Path>, flags: MsFlags, options: &str) -> nix::Result<()> {
    mount(Some(kind), at.as_ref(), Some(kind), flags | MsFlags::MS_NOSUID, Some(options))
}

pub(super) fn bind(source: impl AsRef<Path>, at: impl AsRef<Path>) -> nix::Result<()> {
    mount(Some(source.as_ref()), at.as_ref(), None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
}

/// When forge runs as root, the sandbox's user owns the machine's devices and kernel settings.
pub(super) fn bind_read_only(source: impl AsRef<Path>, at: impl AsRef<Path>) -> io::Result<()> {
    bind(source, &at)?;
    system_calls::make_read_only(at.as_ref())
}

/// Makes sure that there is something at `at` on which `source` can be mounted.
pub(super) fn mount_point(source: &Path, at: &Path) -> io::Result<()> {
    if at.exists() {
        Ok(())
    } else if source.is_dir() {
        fs_err::create_dir_all(at)
    } else {
        fs_err::create_dir_all(at.parent().unwrap_or(at)).and_then(|()| fs_err::write(at, ""))
    }
}

pub(super) fn keep_mounts_private() -> nix::Result<()> {
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
}

pub(super) fn change_root(new: &Path) -> nix::Result<()> {
    chdir(new)?;
    pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    chdir("/")
}

/// Mounts the view at `view` and hands its device to forge. The kernel takes only a device that was opened in the
/// user namespace of the mount.
pub(super) fn mount_view(socket: &UnixStream, user: u32) -> Result<(), Report> {
    keep_mounts_private().map_err(unavailable("mount in a user namespace", NAMESPACE_CURE))?;
    let device =
        File::options().read(true).write(true).open("/dev/fuse").map_err(unavailable("open /dev/fuse", FUSE_CURE))?;
    let options = format!("fd={},rootmode=40000,user_id={user},group_id={user}", device.as_raw_fd());
    mount_new("fuse", "view", MsFlags::MS_RDONLY | MsFlags::MS_NODEV, &options)
        .map_err(unavailable("mount a FUSE filesystem", FUSE_CURE))?;
    channel::send_descriptor(socket, Some(device.as_fd())).map_err(unavailable("pass on /dev/fuse", FUSE_CURE))
}

/// Mounts the rest at `root`, and makes that the root.
pub(super) fn enter_view(command: &Command) -> Result<(), Report> {
    umask(Mode::from_bits_truncate(0o022));
    mount_root(command).map_err(unavailable("mount the toolchain", OVERLAY_CURE))?;
    mount_overlay("view/forge", UPPER, "work", "root/forge").map_err(unavailable("mount an overlay", OVERLAY_CURE))?;
    mount_tmp().map_err(unavailable("mount /tmp", NAMESPACE_CURE))?;
    mount_dev().map_err(unavailable("mount /dev", OVERLAY_CURE))?;
    mount_proc(command.sees_drivers).map_err(unavailable("mount /proc", NAMESPACE_CURE))?;
    mount_sys().map_err(unavailable("mount /sys", NAMESPACE_CURE))?;
    if command.changes_root() || command.furnishings.iter().any(|(path, _)| path.under("/run").is_some()) {
        mount_new("tmpfs", "root/run", MsFlags::empty(), "mode=755")
            .map_err(unavailable("mount /run", NAMESPACE_CURE))?;
    }
    for (path, furnishing) in &command.furnishings {
        furnish(path, furnishing).map_err(unavailable(&format!("provide {path}"), FURNISHING_CURE))?;
    }
    change_root(Path::new("root")).map_err(unavailable("change the root folder", NAMESPACE_CURE))
}

fn mount_overlay(lower: &str, upper: &str, work: &str, at: &str) -> nix::Result<()> {
    // `volatile` skips the sync at unmount, which would take longer than all the rest together.
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work},userxattr,volatile");
    mount_new("overlay", at, MsFlags::MS_NODEV, &options)
}

fn mount_root(command: &Command) -> io::Result<()> {
    match &command.root {
        None => Ok(bind("view", "root")?),
        Some(PinnedRoot { folder, writable: false }) => bind_read_only(folder.as_path(), "root"),
        Some(PinnedRoot { folder, writable: true }) => {
            ["root-lower", ROOT_UPPER, "root-work"].into_iter().try_for_each(fs_err::create_dir)?;
            bind_read_only(folder.as_path(), "root-lower")?;
            Ok(mount_overlay("root-lower", ROOT_UPPER, "root-work", "root")?)
        }
    }
}

fn furnish(path: &ViewPath, furnishing: &Furnishing) -> io::Result<()> {
    let under = |top: &str| Path::new(top).join(path.as_path().strip_prefix("/").unwrap_or(path.as_path()));
    let at = under("root");
    // The root has not changed yet, so a link would lead to the machine's own files.
    if at.ancestors().any(Path::is_symlink) {
        return Err(io::Error::other("a link is in its way"));
    }
    let link = |target: &Path| fs_err::create_dir_all(at.parent().unwrap_or(&at)).and_then(|()| symlink(target, &at));
    let (source, writable) = match furnishing {
        Furnishing::Link(target) => return link(target.as_path()),
        Furnishing::FromView if under("view").is_symlink() => return link(&under("view").read_link()?),
        Furnishing::FromView => (under("view"), false),
        Furnishing::Bind { real, writable } => (real.as_path().to_owned(), *writable),
    };
    mount_point(&source, &at)?;
    if writable { Ok(bind(source, at)?) } else { bind_read_only(source, at) }
}

fn mount_tmp() -> io::Result<()> {
    std::fs::create_dir("tmp/home")?;
    std::fs::set_permissions("tmp", Permissions::from_mode(0o1777))?;
    Ok(bind("tmp", "root/tmp")?)
}

fn mount_dev() -> io::Result<()> {
    mount_new("tmpfs", "root/dev", MsFlags::empty(), "mode=755")?;
    for name in ["null", "zero", "full", "random", "urandom", "tty"] {
        let at = format!("root/dev/{name}");
        File::create(&at)?;
        bind_read_only(format!("/dev/{name}"), &at)?;
    }
    for (name, target) in [
        ("fd", "/proc/self/fd"),
        ("stdin", "/proc/self/fd/0"),
        ("stdout", "/proc/self/fd/1"),
        ("stderr", "/proc/self/fd/2"),
        ("ptmx", "pts/ptmx"),
    ] {
        symlink(target, format!("root/dev/{name}"))?;
    }
    std::fs::create_dir("root/dev/shm")?;
    std::fs::create_dir("root/dev/pts")?;
    Ok(mount_new("devpts", "root/dev/pts", MsFlags::MS_NOEXEC, "ptmxmode=666")?)
}

/// Only the processors and their memory. Without those hwloc fails, and with it PoCL and Open MPI.
fn mount_sys() -> io::Result<()> {
    let (processors, at) = (Path::new("/sys/devices/system"), Path::new("root/sys/devices/system"));
    if processors.is_dir() {
        mount_new("tmpfs", "root/sys", MsFlags::empty(), "mode=755")?;
        mount_point(processors, at)?;
        bind_read_only(processors, at)?;
    }
    Ok(())
}

fn mount_proc(sees_drivers: bool) -> io::Result<()> {
    mount_new("proc", "root/proc", MsFlags::MS_NODEV | MsFlags::MS_NOEXEC, "")?;
    for settings in ["root/proc/sys", "root/proc/sysrq-trigger", "root/proc/irq", "root/proc/bus"] {
        if Path::new(settings).exists() {
            bind_read_only(settings, settings)?;
        }
    }
    // NVIDIA's driver lists its cards there, and configure scripts look.
    if !sees_drivers && Path::new("root/proc/driver/nvidia").exists() {
        mount_new("tmpfs", "root/proc/driver", MsFlags::MS_RDONLY, "mode=555")?;
    }
    Ok(())
}
