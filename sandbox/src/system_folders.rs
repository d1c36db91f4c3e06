//! What a command finds in `/dev`, `/proc` and the other system folders, with mounts or without.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use crate::Command;

/// The files that a pinned root takes from the machine when its command has the network.
pub const NETWORK_FILES: [&str; 2] = ["etc/resolv.conf", "etc/ssl/certs/ca-certificates.crt"];
/// The folders that `forge run` takes from a pinned toolchain.
pub(crate) const FROM_THE_TOOLCHAIN: [&str; 8] = ["bin", "etc", "lib", "lib32", "lib64", "libx32", "sbin", "usr"];
/// The hint for a mount that cannot be made.
pub(crate) const MOUNT_CURE: &str =
    "choose another path for it in `mounts` or `caches`, or check that the machine still has it";
pub(crate) const HARMLESS_DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
/// The parts of `/proc` that are shown read-only. When forge runs as root, their permissions would not protect them.
pub(crate) const KERNEL_SETTINGS: [&str; 4] = ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"];
/// The only part of `/sys` that is shown. It describes the processors and their memory. Without it hwloc fails, and with
/// that PoCL and Open MPI.
pub(crate) const PROCESSORS: &str = "/sys/devices/system";

/// The real folders that a program sees as `/forge`, and as `/forge/src`.
#[derive(Clone, Copy)]
pub struct ForgeFolders<'a> {
    pub top: &'a Path,
    pub checkout: &'a Path,
}

/// Puts the links and the mount points of `/dev` in the empty folder `dev`, but for `ptmx`.
pub(crate) fn fill_dev(dev: &Path) -> io::Result<()> {
    for name in HARMLESS_DEVICES {
        File::create(dev.join(name))?;
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), dev.join(name))?;
    }
    std::fs::create_dir(dev.join("shm"))?;
    std::fs::create_dir(dev.join("pts"))
}

/// Makes a new `/tmp` at `tmp`, with the home folder in it.
pub(crate) fn fill_tmp(tmp: &Path) -> io::Result<()> {
    for (folder, mode) in [(tmp, 0o1777), (&tmp.join("home"), 0o755)] {
        std::fs::create_dir(folder)?;
        std::fs::set_permissions(folder, Permissions::from_mode(mode))?;
    }
    Ok(())
}

/// Makes sure that there is something at `at` on which `source` can be mounted.
pub(crate) fn mount_point(source: &Path, at: &Path) -> io::Result<()> {
    if at.exists() {
        Ok(())
    } else if source.is_dir() {
        fs_err::create_dir_all(at)
    } else {
        fs_err::create_dir_all(at.parent().unwrap_or(at))?;
        fs_err::write(at, "")
    }
}

/// The folders of `/proc` that `command` finds empty, since they would show it GPUs that are not its own.
pub(crate) fn hidden_in_proc(command: &Command) -> Vec<&'static str> {
    let mut folders = Vec::new();
    // `lspci` reads this one.
    if Path::new("/proc/bus/pci").exists() {
        folders.push("/proc/bus/pci");
    }
    // NVIDIA's driver lists its GPUs here, and configure scripts look for that.
    if !command.sees_device_drivers && Path::new("/proc/driver/nvidia").exists() {
        folders.push("/proc/driver");
    }
    folders
}

/// The files of `root` that describe a machine, and that this one has too.
pub(crate) fn files_from_the_machine(root: &Path) -> Vec<&'static str> {
    let files = NETWORK_FILES.into_iter().chain(["etc/passwd", "etc/group", "etc/hosts"]);
    files.filter(|file| Path::new("/").join(file).is_file() && root.join(file).is_file()).collect()
}
