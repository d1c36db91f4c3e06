//! Where the paths of a command really are.
//!
//! In a sandbox with mounts, the kernel knows that, and forge reaches a command's files through its `/proc/PID/root`. The
//! `rewrite` sandbox has no mounts, so it keeps a table that works as they would.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::ViewPath;

/// A file or a folder of the machine that a command finds at another path.
pub(crate) struct Place {
    pub at: ViewPath,
    /// It has no link in it, so it is what `/proc` says of an open file there.
    pub real: ViewPath,
    pub is_writable: bool,
}

/// The default is for a sandbox with mounts.
#[derive(Default)]
pub(crate) struct Places {
    /// A later place hides those at or under its path.
    pub list: Vec<Place>,
    /// The folders with changed copies of programs, each of which is at `FOLDER/ID/PATH OF THE ORIGINAL`.
    pub program_folders: Vec<ViewPath>,
    /// Whether `/proc` and `/dev/pts` must have only the command's own processes and terminals, as new mounts would.
    pub hides_strangers: bool,
    /// Every thread that the command has had.
    threads: Mutex<FxHashSet<i32>>,
}

impl Places {
    pub fn add(&mut self, at: impl AsRef<[u8]>, real: impl AsRef<Path>, is_writable: bool) -> io::Result<()> {
        let real = fs_err::canonicalize(real.as_ref())?.as_path().into();
        self.list.push(Place { at: ViewPath::new(at), real, is_writable });
        Ok(())
    }

    /// The place that holds `path`. `None` in a sandbox with mounts.
    pub fn holding(&self, path: &ViewPath) -> Option<&Place> {
        self.list.iter().rfind(|place| path.under(&place.at).is_some())
    }

    pub fn is_read_only(&self, path: &ViewPath) -> bool {
        self.holding(path).is_some_and(|place| !place.is_writable)
    }

    /// The path by which the command itself gets at `path`, which has no link above it.
    pub fn real(&self, path: &ViewPath) -> ViewPath {
        match self.holding(path) {
            Some(place) => place.real.join(path.under(&place.at).unwrap_or_default()),
            None => path.clone(),
        }
    }

    /// Where forge finds what `thread` has at `path`, which has no link above it.
    pub fn locate(&self, thread: i32, path: &ViewPath) -> PathBuf {
        let (start, rest) = match path.under("/proc/self").or_else(|| path.under("/proc/thread-self")) {
            Some(rest) => (format!("/proc/{thread}/"), rest.as_bytes()),
            None if self.list.is_empty() => (format!("/proc/{thread}/root"), path.as_bytes()),
            None => return self.real(path).as_path().to_owned(),
        };
        OsString::from_vec([start.as_bytes(), rest].concat()).into()
    }

    /// The path that the command knows for `real`, which `/proc` has given. `None` if that is outside the sandbox, or is
    /// no path, as for a pipe.
    pub fn seen_as(&self, real: &[u8]) -> Option<ViewPath> {
        if !real.starts_with(b"/") {
            return None;
        }
        let real = ViewPath::new(real);
        if self.list.is_empty() {
            return Some(real);
        }
        if let Some(rest) = self.program_folders.iter().find_map(|folder| real.under(folder)) {
            return Some(ViewPath::new(rest.split_once_str("/")?.1));
        }
        let holders = self.list.iter().filter(|place| real.under(&place.real).is_some());
        let place = holders.max_by_key(|place| place.real.as_bytes().len())?;
        Some(place.at.join(real.under(&place.real)?))
    }

    /// What the command must read in a link of `/proc` whose target is `real`.
    pub fn target_in_proc(&self, real: BString) -> BString {
        match self.seen_as(&real) {
            Some(path) if real != "/" => path.as_bytes().into(),
            _ => real,
        }
    }

    /// The path that one of the thread's descriptors stands for, or `AT_FDCWD`.
    pub fn path_of(&self, thread: i32, descriptor: i32) -> io::Result<Option<ViewPath>> {
        let link = if descriptor == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{descriptor}") };
        let real = std::fs::read_link(format!("/proc/{thread}/{link}"))?;
        Ok(self.seen_as(real.as_os_str().as_bytes()))
    }

    pub fn note_thread(&self, thread: i32) {
        self.threads.lock().insert(thread);
    }

    /// Whether `path` stands for a process or a terminal that is not the command's, and must be hidden.
    pub fn is_a_strangers(&self, path: &ViewPath) -> bool {
        let number_in =
            |folder: &str| path.under(folder)?.to_str().ok()?.parse::<i32>().ok().filter(|_| self.hides_strangers);
        if let Some(process) = number_in("/proc") {
            return !self.threads.lock().contains(&process);
        }
        number_in("/dev/pts")
            .is_some_and(|terminal| !self.threads.lock().iter().any(|thread| has_open(*thread, terminal)))
    }
}

/// Whether `thread` has either end of the pseudo-terminal with this number open.
fn has_open(thread: i32, terminal: i32) -> bool {
    let process = PathBuf::from(format!("/proc/{thread}"));
    for descriptor in process.join("fd").read_dir().into_iter().flatten().flatten() {
        let details = std::fs::read_to_string(process.join("fdinfo").join(descriptor.file_name())).unwrap_or_default();
        if details.lines().any(|line| line == format!("tty-index:\t{terminal}"))
            || descriptor.path().read_link().is_ok_and(|file| file == Path::new(&format!("/dev/pts/{terminal}")))
        {
            return true;
        }
    }
    false
}
