//! Builds the sandbox's filesystem. Paths are relative to the scratch folder, so no name of the user's ever has to
//! be quoted in a mount option.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{chdir, chroot, pivot_root};

use super::{NAMESPACE_CURE, unavailable, without_namespaces};
use crate::protocol::{
    LaunchPlan, MEMORY_FOLDER, Method, ROOT_UPPER, Ready, SHM, Setup, SetupError, TMP, UPPER, ViewLocation,
};
use crate::system_folders::{
    HARMLESS_DEVICES, KERNEL_SETTINGS, MOUNT_CURE, PROCESSORS, fill_dev, fill_tmp, hidden_in_proc, mount_point,
};
use crate::{Command, Mount, PinnedRoot, ViewPath, processor, system_calls, temporary};

const FUSE_CURE: &str = "forge needs to read and write /dev/fuse. Load the `fuse` module and `chmod 666 /dev/fuse`; \
    in Docker, add `--device /dev/fuse`. Or use `--sandbox trace`, which does without it";
const OVERLAY_CURE: &str = "forge needs Linux 5.12 or later, with the `overlay` module";

pub(super) fn mount_new(kind: &str, at: impl AsRef<Path>, flags: MsFlags, options: &str) -> nix::Result<()> {
    mount(Some(kind), at.as_ref(), Some(kind), flags | MsFlags::MS_NOSUID, Some(options))
}

pub(super) fn bind(source: impl AsRef<Path>, at: impl AsRef<Path>) -> nix::Result<()> {
    mount(Some(source.as_ref()), at.as_ref(), None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
}

/// Binds `source` read-only. Permissions would not protect it: when forge runs as root, the sandbox's user owns the
/// machine's devices and kernel settings.
pub(super) fn bind_read_only(source: impl AsRef<Path>, at: impl AsRef<Path>) -> io::Result<()> {
    bind(source, &at)?;
    system_calls::make_read_only(at.as_ref())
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

/// Mounts what lasts as long as the helper. Also gives the FUSE device, if there is one.
pub(super) fn prepare(setup: &Setup) -> Result<(Ready, Option<File>), SetupError> {
    keep_mounts_private().map_err(unavailable("mount in a user namespace", NAMESPACE_CURE))?;
    let mounts_fuse = setup.method == Method::Fuse;
    let device = if mounts_fuse { Some(mount_fuse(setup.user)?) } else { None };
    let needs_overlay = mounts_fuse || setup.changes_root;
    // An overlay's upper folder cannot be on another overlay, which is a container's usual root, nor on NFS.
    let may_use_the_disk =
        !needs_overlay || try_overlay().err().is_none_or(|error| forge_cache::is_out_of_space(&error));
    mount_new("tmpfs", MEMORY_FOLDER, MsFlags::MS_NODEV, "mode=755")
        .map_err(unavailable("mount a tmpfs", NAMESPACE_CURE))?;
    Ok((Ready { may_use_the_disk }, device))
}

/// Mounts a FUSE filesystem at `view`, and gives its device for forge to serve. The helper opens the device, since the
/// kernel takes only one that was opened in the user namespace of the mount.
fn mount_fuse(user: u32) -> Result<File, SetupError> {
    let device =
        File::options().read(true).write(true).open("/dev/fuse").map_err(unavailable("open /dev/fuse", FUSE_CURE))?;
    let options = format!("fd={},rootmode=40000,user_id={user},group_id={user}", device.as_raw_fd());
    mount_new("fuse", "view", MsFlags::MS_RDONLY | MsFlags::MS_NODEV, &options)
        .map_err(unavailable("mount a FUSE filesystem", FUSE_CURE))?;
    Ok(device)
}

/// Tests whether the scratch folder's filesystem can hold the upper folder of an overlay.
fn try_overlay() -> io::Result<()> {
    fs_err::create_dir("trial")?;
    mount_overlay(Path::new("root"), Path::new("trial"), "root")?;
    // Where the upper folder falls short in some ways, the kernel makes the mount read-only.
    let is_writable = File::create("root/file").map(drop);
    umount2("root", MntFlags::MNT_DETACH)?;
    is_writable
}

/// Mounts one command's files at `root`, and makes that the root. A command without mounts is only confined.
pub(super) fn enter_view(command: &Command, plan: &LaunchPlan) -> Result<(), SetupError> {
    let view = match &plan.view {
        ViewLocation::Served(folder) => Path::new("view").join(folder),
        ViewLocation::Copied { toolchain } => toolchain.as_path().to_owned(),
        ViewLocation::Rewritten { writable } => return without_namespaces::confine(writable),
    };
    // These need not be made read-only here: whatever is mounted from the view is read-only, and these with it.
    for path in &plan.host_mounts {
        let real = command.large_tools.get(path).unwrap_or(path);
        bind(real.as_path(), under(&view, path)).map_err(unavailable(&format!("mount {path}"), NAMESPACE_CURE))?;
    }
    let write_folder = Path::new(&plan.write_folder);
    mount_root(command, &view, write_folder).map_err(unavailable("mount the toolchain", OVERLAY_CURE))?;
    let project = match plan.view {
        ViewLocation::Served(_) => mount_overlay(&view.join("forge"), &write_folder.join(UPPER), "root/forge"),
        _ => bind(write_folder.join(UPPER), "root/forge").map_err(io::Error::from),
    };
    project.map_err(unavailable("mount /forge", OVERLAY_CURE))?;
    for folder in plan.left_out.iter().map(|folder| under("root", folder)) {
        bind(&folder, &folder).map_err(unavailable("mount /forge", NAMESPACE_CURE))?;
    }
    mount_dev().map_err(unavailable("mount /dev", OVERLAY_CURE))?;
    mount_temporary_folders(command).map_err(unavailable("mount /tmp", NAMESPACE_CURE))?;
    mount_proc(command).map_err(unavailable("mount /proc", NAMESPACE_CURE))?;
    mount_sys().map_err(unavailable("mount /sys", NAMESPACE_CURE))?;
    if command.watches_processor_files {
        mount_processor_files().map_err(unavailable("mount /proc/cpuinfo", NAMESPACE_CURE))?;
    }
    if command.changes_root() || command.mounts.iter().any(|(path, _)| path.under("/run").is_some()) {
        mount_new("tmpfs", "root/run", MsFlags::empty(), "mode=755")
            .map_err(unavailable("mount /run", NAMESPACE_CURE))?;
    }
    for (path, wanted) in &command.mounts {
        provide(&view, path, wanted).map_err(unavailable(&format!("provide {path}"), MOUNT_CURE))?;
    }
    let changed = if command.changes_root() { change_root(Path::new("root")) } else { cover_root("root") };
    changed.map_err(unavailable("change the root folder", NAMESPACE_CURE))
}

/// Makes `new` the root by mounting it over the old one.
///
/// Unlike [`change_root`] this unmounts nothing, and so need not wait for the other cores. The old root can be
/// uncovered only with this namespace's capabilities, which any user but root loses when it starts a program.
fn cover_root(new: &str) -> nix::Result<()> {
    chdir(new)?;
    mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)?;
    chroot(".")
}

fn mount_overlay(lower: &Path, upper: &Path, at: &str) -> io::Result<()> {
    let lower = lower.display();
    let upper = upper.display();
    fs_err::create_dir(format!("{upper}-work"))?;
    // `volatile` skips the sync at unmount, which would take longer than all the rest together.
    let options = format!("lowerdir={lower},upperdir={upper},workdir={upper}-work,userxattr,volatile");
    Ok(mount_new("overlay", at, MsFlags::MS_NODEV, &options)?)
}

fn mount_root(command: &Command, view: &Path, write_folder: &Path) -> io::Result<()> {
    match &command.root {
        None => bind_read_only(view, "root"),
        Some(PinnedRoot { folder, writable: false }) => bind_read_only(folder.as_path(), "root"),
        Some(PinnedRoot { folder, writable: true }) => {
            fs_err::create_dir("root-lower")?;
            fs_err::create_dir(write_folder.join(ROOT_UPPER))?;
            bind_read_only(folder.as_path(), "root-lower")?;
            mount_overlay(Path::new("root-lower"), &write_folder.join(ROOT_UPPER), "root")
        }
    }
}

fn under(top: impl AsRef<Path>, path: &ViewPath) -> PathBuf {
    top.as_ref().join(path.as_path().strip_prefix("/").unwrap_or(path.as_path()))
}

/// Puts one entry of [`Command::mounts`] in place.
fn provide(view: &Path, path: &ViewPath, wanted: &Mount) -> io::Result<()> {
    let at = under("root", path);
    let in_view = under(view, path);
    // The root has not changed yet, so a link would lead to the machine's own files.
    if at.ancestors().any(Path::is_symlink) {
        return Err(io::Error::other("a link is in its way"));
    }
    let link = |target: &Path| fs_err::create_dir_all(at.parent().unwrap_or(&at)).and_then(|()| symlink(target, &at));
    let (source, writable) = match wanted {
        Mount::Link(target) => return link(target.as_path()),
        Mount::Text(text) => {
            let copy = Path::new("root/dev/copy");
            std::fs::write(copy, text)?;
            mount_point(copy, &at)?;
            bind_read_only(copy, at)?;
            return std::fs::remove_file(copy);
        }
        Mount::FromView if in_view.is_symlink() => return link(&in_view.read_link()?),
        Mount::FromView => (in_view, false),
        Mount::Bind { real, writable } => (real.as_path().to_owned(), *writable),
    };
    mount_point(&source, &at)?;
    if writable { Ok(bind(source, at)?) } else { bind_read_only(source, at) }
}

fn mount_temporary_folders(command: &Command) -> io::Result<()> {
    for folder in &command.temporary_from_view {
        let in_view = under("root", &temporary::in_view(folder));
        std::fs::set_permissions(&in_view, Permissions::from_mode(0o1777))?;
        bind(in_view, under("root", folder))?;
    }
    if command.watches_shared_memory() {
        let shared_memory = Path::new(MEMORY_FOLDER).join(SHM);
        std::fs::create_dir(&shared_memory)?;
        bind(shared_memory, "root/dev/shm")?;
    }
    if command.has_temporary_from_view(&ViewPath::new(temporary::TMP)) {
        return Ok(());
    }
    let tmp = Path::new(if command.writes_little { MEMORY_FOLDER } else { "." }).join(TMP);
    fill_tmp(&tmp)?;
    Ok(bind(tmp, "root/tmp")?)
}

fn mount_dev() -> io::Result<()> {
    mount_new("tmpfs", "root/dev", MsFlags::empty(), "mode=755")?;
    fill_dev(Path::new("root/dev"))?;
    for name in HARMLESS_DEVICES {
        bind_read_only(format!("/dev/{name}"), format!("root/dev/{name}"))?;
    }
    symlink("pts/ptmx", "root/dev/ptmx")?;
    Ok(mount_new("devpts", "root/dev/pts", MsFlags::MS_NOEXEC, "ptmxmode=666")?)
}

fn mount_sys() -> io::Result<()> {
    let processors = Path::new(PROCESSORS);
    let at = Path::new("root/sys/devices/system");
    if processors.is_dir() {
        mount_new("tmpfs", "root/sys", MsFlags::empty(), "mode=755")?;
        mount_point(processors, at)?;
        bind_read_only(processors, at)?;
    }
    Ok(())
}

/// The mounts are not read-only, since the kernel would then not record a read.
fn mount_processor_files() -> io::Result<()> {
    let copy = Path::new("root/dev/copy");
    for path in processor::watched_files() {
        processor::write_copy(path, copy)?;
        bind(copy, format!("root{path}"))?;
        std::fs::remove_file(copy)?;
    }
    Ok(())
}

pub(super) fn mount_new_proc(at: &str) -> nix::Result<()> {
    mount_new("proc", at, MsFlags::MS_NODEV | MsFlags::MS_NOEXEC, "")
}

fn mount_proc(command: &Command) -> io::Result<()> {
    let has_pid_namespace = std::process::id() == 1;
    if has_pid_namespace {
        mount_new_proc("root/proc")?;
    } else {
        bind("/proc", "root/proc")?;
    }
    for settings in KERNEL_SETTINGS.map(|path| format!("root{path}")) {
        if Path::new(&settings).exists() {
            bind_read_only(&settings, &settings)?;
        }
    }
    for folder in hidden_in_proc(command) {
        mount_new("tmpfs", format!("root{folder}"), MsFlags::MS_RDONLY, "mode=555")?;
    }
    Ok(())
}
