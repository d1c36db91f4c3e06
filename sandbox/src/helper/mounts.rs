//! Builds the sandbox's filesystem. Paths are relative to the scratch folder, so no name of the user's ever has to
//! be quoted in a mount option.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{chdir, pivot_root};

use super::{NAMESPACE_CURE, Report, UPPER, USER_ID, channel, system_calls, unavailable};

const FUSE_CURE: &str = "forge needs to read and write /dev/fuse. Load the `fuse` module and `chmod 666 /dev/fuse`; \
    in Docker, add `--device /dev/fuse`";
const OVERLAY_CURE: &str = "forge needs Linux 5.12 or later, and a cache on a local filesystem that is not itself an \
    overlay. Point `--cache-dir` at one; in Docker, at a volume";

fn mount_new(kind: &str, at: &str, flags: MsFlags, options: &str) -> nix::Result<()> {
    mount(Some(kind), at, Some(kind), flags | MsFlags::MS_NOSUID, Some(options))
}

fn bind(source: &str, at: &str) -> nix::Result<()> {
    mount(Some(source), at, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
}

/// When forge runs as root, the sandbox's user owns the machine's devices and kernel settings.
fn bind_read_only(source: &str, at: &str) -> io::Result<()> {
    bind(source, at)?;
    system_calls::make_read_only(at)
}

/// Mounts the view at `root` and hands its device to forge. The kernel takes only a device that was opened in the
/// user namespace of the mount.
pub(super) fn mount_view(socket: &UnixStream) -> Result<(), Report> {
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
        .map_err(unavailable("mount in a user namespace", NAMESPACE_CURE))?;
    let device =
        File::options().read(true).write(true).open("/dev/fuse").map_err(unavailable("open /dev/fuse", FUSE_CURE))?;
    let options = format!("fd={},rootmode=40000,user_id={USER_ID},group_id={USER_ID}", device.as_raw_fd());
    mount_new("fuse", "root", MsFlags::MS_RDONLY | MsFlags::MS_NODEV, &options)
        .map_err(unavailable("mount a FUSE filesystem", FUSE_CURE))?;
    channel::send_descriptor(socket, Some(device.as_fd())).map_err(unavailable("pass on /dev/fuse", FUSE_CURE))
}

/// Mounts the rest, and makes the view the root.
pub(super) fn enter_view() -> Result<(), Report> {
    // `volatile` skips the sync at unmount, which would take longer than all the rest together.
    let options = format!("lowerdir=root/forge,upperdir={UPPER},workdir=work,userxattr,volatile");
    mount_new("overlay", "root/forge", MsFlags::MS_NODEV, &options)
        .map_err(unavailable("mount an overlay", OVERLAY_CURE))?;
    mount_tmp().map_err(unavailable("mount /tmp", NAMESPACE_CURE))?;
    mount_dev().map_err(unavailable("mount /dev", OVERLAY_CURE))?;
    mount_proc().map_err(unavailable("mount /proc", NAMESPACE_CURE))?;
    chdir("root")
        .and_then(|()| pivot_root(".", "."))
        .and_then(|()| umount2(".", MntFlags::MNT_DETACH))
        .and_then(|()| chdir("/"))
        .map_err(unavailable("change the root folder", NAMESPACE_CURE))
}

fn mount_tmp() -> io::Result<()> {
    std::fs::create_dir("tmp/home")?;
    std::fs::set_permissions("tmp", Permissions::from_mode(0o1777))?;
    Ok(bind("tmp", "root/tmp")?)
}

fn mount_dev() -> io::Result<()> {
    mount_new("tmpfs", "root/dev", MsFlags::empty(), "mode=755")?;
    for name in ["null", "zero", "full", "random", "urandom"] {
        let at = format!("root/dev/{name}");
        File::create(&at)?;
        bind_read_only(&format!("/dev/{name}"), &at)?;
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

fn mount_proc() -> io::Result<()> {
    mount_new("proc", "root/proc", MsFlags::MS_NODEV | MsFlags::MS_NOEXEC, "")?;
    for settings in ["root/proc/sys", "root/proc/sysrq-trigger", "root/proc/irq", "root/proc/bus"] {
        if Path::new(settings).exists() {
            bind_read_only(settings, settings)?;
        }
    }
    Ok(())
}
