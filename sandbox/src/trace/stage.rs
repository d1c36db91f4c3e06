//! One command's files on disk: each path is noted and made real just before the kernel would walk it.

use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use bstr::{BString, ByteSlice};
use forge_cache::MOST_LINKS;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::calls::Use;
use super::mirror::Mirror;
use crate::recorder::Recorder;
use crate::{Ask, Command, Error, Furnishing, Item, Kind, ViewPath, upper};

/// What is mounted over the toolchain's folders of these names, beside `/forge`.
const FRESH: [&str; 5] = ["/dev", "/proc", "/run", "/sys", "/tmp"];

pub(super) struct Stage<'a> {
    command: &'a Command,
    recorder: &'a Recorder,
    toolchain: &'a Mutex<Mirror>,
    pub project: Mirror,
    /// Those that have been walked to, with no link on the way, and that no call has tried to remove or move.
    known_folders: FxHashSet<ViewPath>,
    /// A call is seen before it is made, so nothing says when such a one is over.
    unsteady_folders: FxHashSet<ViewPath>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    Project,
    Toolchain,
    /// It is not observed, but a link there may lead to what is.
    Nobody,
}

/// A path with no link above it, and what is there now.
pub(super) struct Place {
    pub path: ViewPath,
    pub kind: Option<Kind>,
}

/// Where forge finds what `thread` has at `path`, which has no link above it.
pub(super) fn from_outside(thread: i32, path: &ViewPath) -> PathBuf {
    let (start, rest) = match path.under("/proc/self").or_else(|| path.under("/proc/thread-self")) {
        Some(rest) => (format!("/proc/{thread}/"), rest.as_bytes()),
        None => (format!("/proc/{thread}/root"), path.as_bytes()),
    };
    std::ffi::OsString::from_vec([start.as_bytes(), rest].concat()).into()
}

/// With the target of a link.
fn examine(path: &Path) -> io::Result<(Kind, BString)> {
    let found = path.symlink_metadata()?;
    Ok(match found.is_symlink() {
        true => (Kind::Link, path.read_link()?.into_os_string().into_vec().into()),
        false => (if found.is_dir() { Kind::Folder } else { Kind::File }, BString::default()),
    })
}

impl<'a> Stage<'a> {
    /// Makes all that must exist before the command starts.
    pub fn new(
        command: &'a Command,
        recorder: &'a Recorder,
        toolchain: &'a Mutex<Mirror>,
        folder: PathBuf,
    ) -> Result<Self, Error> {
        let (project, known_folders) =
            (Mirror::new(ViewPath::forge(), folder)?, [ViewPath::root()].into_iter().collect());
        let mut stage =
            Self { command, recorder, toolchain, project, known_folders, unsteady_folders: FxHashSet::default() };
        let folders = upper::first_folders(command).into_iter().map(|folder| (folder, true));
        for (path, is_folder) in folders.chain(command.files.iter().map(|(path, _)| (path.clone(), false))) {
            stage.decide(Owner::Project, &path)?;
            if !(is_folder && stage.project.shows_the_view_in(&path)) {
                stage.project.displace(&path)?;
            }
        }
        upper::prepare(&stage.project.folder, command)?;

        let fresh = FRESH.into_iter().chain(["/forge"]).map(ViewPath::new).filter(|_| command.root.is_none());
        for mount_point in fresh.chain(command.furnishings.iter().map(|(path, _)| path.clone())) {
            let way = Vec::from_iter(std::iter::successors(Some(mount_point), ViewPath::parent));
            for path in way.iter().rev().skip(1) {
                let is_inside = path.under_forge().is_some_and(|rest| !rest.is_empty());
                if is_inside || command.root.is_none() {
                    stage.decide(if is_inside { Owner::Project } else { Owner::Toolchain }, path)?;
                }
            }
        }
        Ok(stage)
    }

    /// Gives the files that must be mounted, since they will not be copied.
    pub fn make_room_for_tools(&self) -> Result<Vec<ViewPath>, Error> {
        for tool in &self.command.large_tools {
            let way = Vec::from_iter(std::iter::successors(Some(tool.clone()), ViewPath::parent));
            way.iter().rev().try_for_each(|path| self.toolchain.lock().decide(&*self.recorder.view, path).map(drop))?;
        }
        Ok(self.command.large_tools.clone())
    }

    fn owner(&self, path: &ViewPath) -> Owner {
        match self.command.furnishings.iter().rfind(|(at, _)| path.under(at).is_some()) {
            Some((_, Furnishing::FromView)) => Owner::Toolchain,
            Some(_) => Owner::Nobody,
            None if path.under_forge().is_some() => Owner::Project,
            None if self.command.root.is_some() || FRESH.iter().any(|it| path.under(it).is_some()) => Owner::Nobody,
            None => Owner::Toolchain,
        }
    }

    fn in_mirror<T>(&mut self, owner: Owner, work: impl FnOnce(&mut Mirror, &Recorder) -> T) -> T {
        match owner {
            Owner::Project => work(&mut self.project, self.recorder),
            _ => work(&mut self.toolchain.lock(), self.recorder),
        }
    }

    fn decide(&mut self, owner: Owner, path: &ViewPath) -> Result<Option<Item>, Error> {
        self.in_mirror(owner, |mirror, recorder| {
            if mirror.decide(&*recorder.view, path)? {
                recorder.note(path, Ask::Kind);
            }
            Ok(mirror.item(path).cloned())
        })
    }

    fn step(&mut self, thread: i32, path: &ViewPath) -> Result<Option<(Kind, BString)>, Error> {
        if self.known_folders.contains(path) {
            return Ok(Some((Kind::Folder, BString::default())));
        }
        let found = self.find(thread, path)?;
        // Others than the command change what is in `/proc`, and in what is mounted from the machine.
        let is_steady = || {
            path.parent().is_some_and(|parent| self.known_folders.contains(&parent))
                && !self.unsteady_folders.contains(path)
                && path.under("/proc").is_none()
                && !self.command.furnishings.iter().any(|(at, _)| path.under(at).is_some())
        };
        if matches!(found, Some((Kind::Folder, _))) && is_steady() {
            self.known_folders.insert(path.clone());
        }
        Ok(found)
    }

    fn find(&mut self, thread: i32, path: &ViewPath) -> Result<Option<(Kind, BString)>, Error> {
        Ok(match self.owner(path) {
            Owner::Nobody => examine(&from_outside(thread, path)).ok(),
            Owner::Toolchain => self.decide(Owner::Toolchain, path)?.map(|item| match item {
                Item::Link(target) => (Kind::Link, target),
                other => (other.kind(), BString::default()),
            }),
            Owner::Project => {
                self.decide(Owner::Project, path)?;
                let found = examine(&self.project.on_disk(path));
                if found.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
                    self.project.touch(path);
                }
                found.ok()
            }
        })
    }

    /// Walks `path` from the folder `start`, as the kernel is about to. `None` if it fails before its last name.
    pub fn walk(&mut self, thread: i32, start: ViewPath, path: &[u8], follows: bool) -> Result<Option<Place>, Error> {
        let (mut here, mut rest, mut position, mut links) = (start, path.to_vec(), 0, 0);
        if let Some(slash) = path.trim_end_with(|c| c == '/').rfind_byte(b'/').filter(|_| !path.contains_str("..")) {
            let folder = here.join(&path[..=slash]);
            if self.known_folders.contains(&folder) {
                (here, position) = (folder, slash + 1);
            }
        }
        loop {
            let end = rest[position..].find_byte(b'/').map_or(rest.len(), |length| position + length);
            let (name, is_last) = (&rest[position..end], rest[end..].iter().all(|&byte| byte == b'/'));
            let next = if name.is_empty() && position == 0 { ViewPath::root() } else { here.join(name) };
            let is_known = matches!(name, b"" | b"." | b"..");
            let found = if is_known { Some((Kind::Folder, BString::default())) } else { self.step(thread, &next)? };
            match found {
                // A slash at the end follows a link too.
                Some((Kind::Link, target)) if follows || end < rest.len() => {
                    // What `/proc` says of a pipe or of a removed file is no path.
                    let is_made_up = next.under("/proc").is_some() && target.ends_with(b" (deleted)");
                    if links == MOST_LINKS || is_made_up {
                        return Ok(None);
                    }
                    (rest, position, links) = ([target.as_slice(), &rest[end..]].concat(), 0, links + 1);
                }
                _ if is_last => return Ok(Some(Place { path: next, kind: found.map(|(kind, _)| kind) })),
                Some((Kind::Folder, _)) => (here, position) = (next, end + 1),
                _ => return Ok(None),
            }
        }
    }

    /// Notes and copies what a call that does this to `place` learns and needs.
    pub fn serve(&mut self, place: &Place, purpose: Use) -> Result<(), Error> {
        let (path, owner) = (&place.path, self.owner(&place.path));
        if place.kind == Some(Kind::Folder) && matches!(purpose, Use::Remove | Use::Replace | Use::Move) {
            self.unsteady_folders.insert(path.clone());
            // A folder that holds others cannot be removed, so what is known of those still holds.
            self.known_folders.remove(path);
            if purpose == Use::Move {
                self.known_folders.retain(|known| known.under(path).is_none());
            }
        }
        let Some(kind) = place.kind.filter(|_| owner != Owner::Nobody) else { return Ok(()) };
        if kind == Kind::Folder && purpose == Use::Move && owner == Owner::Project {
            return self.copy_all_under(path, owner, None).map(drop);
        } else if !matches!(purpose, Use::Probe | Use::Stat) && self.command.large_tools.contains(path) {
            return self.recorder.open(path).map(drop);
        }
        self.in_mirror(owner, |mirror, recorder| {
            match (kind, purpose) {
                (Kind::File, Use::Stat) if mirror.item(path).is_some() => recorder.note(path, Ask::Size),
                (Kind::File, Use::Read | Use::Run | Use::Change | Use::Move) => {
                    mirror.fill(path, || recorder.open(path))?
                }
                (Kind::Folder, Use::Stat) => unless_disputed(mirror.count_folders(&*recorder.view, path))?,
                // A folder that gained its entries only when they were read would change under `tar`.
                (Kind::Folder, Use::Read | Use::Change) => unless_disputed(mirror.populate(&*recorder.view, path))?,
                (Kind::Folder, Use::List | Use::Remove | Use::Replace) if mirror.shows_the_view_in(path) => {
                    mirror.populate(&*recorder.view, path)?;
                    recorder.note(path, Ask::Content);
                }
                _ => {}
            }
            if kind != Kind::Folder && owner == Owner::Project && matches!(purpose, Use::Change | Use::Replace) {
                mirror.touch(path);
            }
            Ok(())
        })
    }

    /// Where forge can list a folder that is observed.
    pub fn observed_folder(&mut self, folder: &ViewPath) -> Option<PathBuf> {
        let owner = self.owner(folder);
        (owner != Owner::Nobody).then(|| self.in_mirror(owner, |mirror, _| mirror.on_disk(folder)))
    }

    /// Makes the whole view real, and notes it as read. Gives the parts of the machine that must be mounted for that.
    pub fn copy_everything(&mut self, stop: &AtomicBool) -> Result<Vec<ViewPath>, Error> {
        self.copy_all_under(&ViewPath::forge(), Owner::Project, Some(stop))?;
        self.project.settle();
        match self.command.root {
            Some(_) => Ok(Vec::new()),
            None => self.copy_all_under(&ViewPath::root(), Owner::Toolchain, Some(stop)),
        }
    }

    /// With `stop`, it is for a command that nothing will watch.
    fn copy_all_under(
        &mut self,
        top: &ViewPath,
        owner: Owner,
        stop: Option<&AtomicBool>,
    ) -> Result<Vec<ViewPath>, Error> {
        let (mut to_copy, mut lent, recorder) = (vec![top.clone()], Vec::new(), self.recorder);
        while let Some(path) = to_copy.pop() {
            if stop.is_some_and(|stop| stop.load(Ordering::Relaxed)) {
                return Err(Error::Stopped);
            } else if self.decide(owner, &path)?.is_none() || (owner == Owner::Toolchain && path == ViewPath::forge()) {
                continue;
            } else if owner == Owner::Toolchain && recorder.view.lends(&path)? {
                recorder.note(&path, Ask::Everything);
                lent.push(path);
                continue;
            }
            self.in_mirror(owner, |mirror, _| {
                if mirror.shows_the_view_in(&path) {
                    mirror.populate(&*recorder.view, &path)?;
                    to_copy.extend(recorder.list(&path)?.iter().map(|(name, _)| path.join(name)));
                }
                let open = || recorder.view.open(&path).inspect(|_| recorder.note(&path, Ask::Content));
                match mirror.fill(&path, open) {
                    // Only a command that opens such a file should fail.
                    Err(error) if stop.is_some() && is_unreadable(&error) => {
                        recorder.note(&path, Ask::Size);
                        Ok(mirror.withhold(&path)?)
                    }
                    filled => filled,
                }
            })?;
        }
        Ok(lent)
    }
}

/// For what is copied ahead of need. The error comes again if the command gets as far as that entry.
fn unless_disputed(copied: Result<(), Error>) -> Result<(), Error> {
    if let Err(Error::Ambiguous { .. }) = copied { Ok(()) } else { copied }
}

fn is_unreadable(error: &Error) -> bool {
    match error {
        Error::Cache(forge_cache::Error::Io(error)) => error.kind() == io::ErrorKind::PermissionDenied,
        other => matches!(other, Error::Ambiguous { .. }),
    }
}
