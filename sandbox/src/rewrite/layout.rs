//! Makes the folders that one command finds at `/dev`, `/tmp` and so on, and the table of their places.
//!
//! It gives what `helper/mounts.rs` gives in the other sandboxes.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::places::Places;
use crate::protocol::ROOT_UPPER;
use crate::run::HOST_NAME;
use crate::system_folders::{
    HARMLESS_DEVICES, KERNEL_SETTINGS, MOUNT_CURE, PROCESSORS, fill_dev, fill_tmp, hidden_in_proc, mount_point,
};
use crate::worker::Worker;
use crate::{Command, Error, Mount, ViewPath, processor, temporary};

pub(super) struct Layout {
    pub places: Arc<Places>,
    /// For small files of forge's own. It is in memory, and its path is short enough for a socket's address.
    pub small_files: PathBuf,
    /// For the changed copies of programs that only this command may use, and for those that all may.
    pub own_programs: ViewPath,
    pub shared_programs: ViewPath,
}

impl Layout {
    /// `toolchain` is the mirror of all that the view has outside `/forge`.
    pub fn make(command: &Command, worker: &Worker, toolchain: &Path, shared_programs: &Path) -> Result<Self, Error> {
        let small_files = fs_err::canonicalize(worker.memory_folder())?.join("own");
        let own_programs = worker.write_folder(command).join("programs");
        fs_err::create_dir(&small_files)?;
        fs_err::create_dir(&own_programs)?;
        let mut builder = Builder { places: Places::default(), small_files: &small_files };
        match &command.root {
            None => builder.places.add("/", toolchain, false)?,
            Some(root) if root.writable => {
                builder.places.add("/", worker.write_folder(command).join(ROOT_UPPER), true)?
            }
            Some(root) => builder.places.add("/", root.folder.as_path(), false)?,
        }
        builder.places.add("/forge", worker.upper(command), true)?;
        builder.add_dev()?;
        builder.add_temporary_folders(command, worker)?;
        builder.add_proc_and_sys(command)?;
        if command.changes_root() || command.mounts.iter().any(|(path, _)| path.under("/run").is_some()) {
            builder.add_empty_folder("/run", true)?;
        }
        for (path, wanted) in &command.mounts {
            builder.provide(path, wanted, toolchain).map_err(|error| Error::Unavailable {
                cause: format!("cannot provide {path}: {error}"),
                cure: MOUNT_CURE.into(),
            })?;
        }

        let mut places = builder.places;
        let own_programs = ViewPath::from(fs_err::canonicalize(own_programs)?.as_path());
        let shared_programs = ViewPath::from(fs_err::canonicalize(shared_programs)?.as_path());
        places.program_folders = vec![own_programs.clone(), shared_programs.clone()];
        places.hides_strangers = true;
        Ok(Self { places: Arc::new(places), small_files, own_programs, shared_programs })
    }

    /// The real paths that the command may open for writing.
    pub fn writable(&self) -> Vec<ViewPath> {
        let open = self.places.list.iter().filter(|place| place.is_writable || is_a_device(place.real.as_path()));
        open.map(|place| place.real.clone()).collect()
    }

    pub fn clear(&self) -> io::Result<()> {
        forge_cache::remove_tree(&self.small_files)
    }
}

pub(super) fn is_a_device(real: &Path) -> bool {
    real.metadata().is_ok_and(|found| found.file_type().is_char_device())
}

struct Builder<'a> {
    places: Places,
    small_files: &'a Path,
}

impl Builder<'_> {
    /// A path in `small_files` for the next place.
    fn new_name(&self) -> PathBuf {
        self.small_files.join(format!("place-{}", self.places.list.len()))
    }

    fn add_empty_folder(&mut self, at: &str, is_writable: bool) -> io::Result<PathBuf> {
        let folder = self.new_name();
        fs_err::create_dir(&folder)?;
        fs_err::set_permissions(&folder, Permissions::from_mode(0o755))?;
        self.places.add(at, &folder, is_writable)?;
        Ok(folder)
    }

    /// Shows a path of the machine as it is, if the machine has it.
    fn add_from_the_machine(&mut self, path: &str, is_writable: bool) -> io::Result<()> {
        if Path::new(path).exists() { self.places.add(path, path, is_writable) } else { Ok(()) }
    }

    fn add_dev(&mut self) -> io::Result<()> {
        let dev = self.add_empty_folder("/dev", true)?;
        fill_dev(&dev)?;
        fs_err::write(dev.join("ptmx"), "")?;
        for name in HARMLESS_DEVICES {
            self.add_from_the_machine(&format!("/dev/{name}"), false)?;
        }
        self.add_from_the_machine("/dev/pts", true)?;
        self.add_from_the_machine("/dev/ptmx", false)
    }

    fn add_temporary_folders(&mut self, command: &Command, worker: &Worker) -> io::Result<()> {
        for folder in &command.temporary_from_view {
            let in_view = self.places.real(&temporary::in_view(folder));
            fs_err::set_permissions(in_view.as_path(), Permissions::from_mode(0o1777))?;
            self.places.add(folder, in_view.as_path(), true)?;
        }
        for (folder, real) in worker.fresh_folders(command) {
            if folder.as_bytes() == temporary::TMP.as_bytes() {
                fill_tmp(&real)?
            } else {
                fs_err::create_dir(&real)?
            }
            self.places.add(folder, real, true)?;
        }
        Ok(())
    }

    fn add_proc_and_sys(&mut self, command: &Command) -> io::Result<()> {
        self.places.add("/proc", "/proc", true)?;
        for settings in KERNEL_SETTINGS {
            self.add_from_the_machine(settings, false)?;
        }
        let host_name = self.new_name();
        fs_err::write(&host_name, format!("{HOST_NAME}\n"))?;
        self.places.add("/proc/sys/kernel/hostname", host_name, false)?;
        for folder in hidden_in_proc(command) {
            self.add_empty_folder(folder, false)?;
        }
        if Path::new(PROCESSORS).is_dir() {
            let sys = self.add_empty_folder("/sys", false)?;
            fs_err::create_dir_all(sys.join("devices/system"))?;
            self.places.add(PROCESSORS, PROCESSORS, false)?;
        }
        for path in processor::watched_files().filter(|_| command.watches_processor_files) {
            let copy = self.new_name();
            processor::write_copy(path, &copy)?;
            self.places.add(path, copy, false)?;
        }
        Ok(())
    }

    /// Puts one entry of [`Command::mounts`] in place.
    fn provide(&mut self, path: &ViewPath, wanted: &Mount, toolchain: &Path) -> io::Result<()> {
        let at = self.places.real(path).as_path().to_owned();
        // A link would lead to the machine's own files.
        if at.ancestors().any(Path::is_symlink) {
            return Err(io::Error::other("a link is in its way"));
        }
        if !at.exists() && self.places.is_read_only(path) {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        let link =
            |target: &Path| fs_err::create_dir_all(at.parent().unwrap_or(&at)).and_then(|()| symlink(target, &at));
        let in_view = ViewPath::from(toolchain).join(&path.as_bytes()[1..]).as_path().to_owned();
        let (source, is_writable) = match wanted {
            Mount::Link(target) => return link(target.as_path()),
            Mount::Text(text) => {
                let copy = self.new_name();
                fs_err::write(&copy, text)?;
                (copy, false)
            }
            Mount::FromView if in_view.is_symlink() => return link(&in_view.read_link()?),
            Mount::FromView => (in_view, false),
            Mount::Bind { real, writable } => (real.as_path().to_owned(), *writable),
        };
        mount_point(&source, &at)?;
        self.places.add(path, source, is_writable)
    }
}
