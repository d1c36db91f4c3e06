//! Stages one command's files on disk: just before the kernel walks a path, each step of it is noted in the footprint
//! and copied from the view.

use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bstr::{BString, ByteSlice};
use forge_cache::MOST_LINKS;
use nix::errno::Errno;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::mirror::Mirror;
use super::unobserved::Wanted;
use crate::places::Places;
use crate::ptrace::calls::PathUse;
use crate::recorder::Recorder;
use crate::{Ask, Command, Error, Item, Kind, Mount, ViewPath, initial, temporary};

/// The folders that the sandbox mounts over the toolchain's own, besides `/forge`.
const SANDBOX_MOUNTS: [&str; 5] = ["/dev", "/proc", "/run", "/sys", "/tmp"];

/// One command's files on disk: a mirror of `/forge` that is its own, and a shared mirror of the toolchain.
pub(crate) struct Stage<'a> {
    command: &'a Command,
    pub recorder: &'a Recorder,
    toolchain: &'a Mutex<Mirror>,
    /// For finding what is in no mirror.
    pub places: Arc<Places>,
    pub project: Mirror,
    /// The folders that need no second look: they were reached with no link on the way, and no call has tried to remove
    /// or move them.
    known_folders: FxHashSet<ViewPath>,
    /// The folders that a call has tried to remove or move. They never count as known again, since a call is seen
    /// before it is made, and nothing says when it is over.
    unsteady_folders: FxHashSet<ViewPath>,
}

/// Which mirror holds a path.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    Project,
    Toolchain,
    /// The path is in [`Command::root`], which has all its files already. It is only observed.
    RootFolder,
    /// The path is in no mirror and is not observed, but a link there may lead to a path that is.
    Nobody,
}

impl Owner {
    fn path_in_mirror(self, path: &ViewPath) -> ViewPath {
        if self == Self::Project { temporary::in_view(path) } else { path.clone() }
    }
}

/// A path with no link above it, and what is there now.
pub(crate) struct ResolvedPath {
    pub path: ViewPath,
    pub kind: Option<Kind>,
    /// Whether the way there has led through a link.
    pub is_behind_a_link: bool,
}

/// The parts of a view that the helper must see to.
#[derive(Default)]
pub(crate) struct NotCopied {
    /// See [`crate::protocol::LaunchPlan::host_mounts`].
    pub host_mounts: Vec<ViewPath>,
    /// See [`crate::protocol::LaunchPlan::left_out`].
    pub left_out: Vec<ViewPath>,
}

/// Where a walk ends, or the error with which the kernel would end it before its last name.
pub(crate) type Walk = Result<ResolvedPath, Errno>;

/// The kind of what is at a path, with its target if it is a link.
type Finding = Result<(Kind, BString), Errno>;

fn examine(path: &Path) -> Finding {
    let errno = |error: io::Error| Errno::from_raw(error.raw_os_error().unwrap_or(libc::ENOENT));
    let found = path.symlink_metadata().map_err(errno)?;
    if found.is_symlink() {
        return Ok((Kind::Link, path.read_link().map_err(errno)?.into_os_string().into_vec().into()));
    }
    let kind = if found.is_dir() { Kind::Folder } else { Kind::File };
    Ok((kind, BString::default()))
}

fn finding_of(item: Option<Item>) -> Finding {
    match item {
        Some(Item::Link(target)) => Ok((Kind::Link, target)),
        Some(other) => Ok((other.kind(), BString::default())),
        None => Err(Errno::ENOENT),
    }
}

/// What a call learns by using something that is read-only.
fn learnt_by(purpose: PathUse, kind: Kind) -> Ask {
    match (kind, purpose) {
        (Kind::File, PathUse::Stat) => Ask::Size,
        (Kind::File, PathUse::Read | PathUse::Run | PathUse::Change | PathUse::Move) => Ask::Content,
        (Kind::Folder, PathUse::List) => Ask::Content,
        _ => Ask::Kind,
    }
}

/// The root, each folder on the way to `path`, and then `path` itself.
fn path_from_root(path: &ViewPath) -> Vec<ViewPath> {
    let mut steps = Vec::from_iter(std::iter::successors(Some(path.clone()), ViewPath::parent));
    steps.reverse();
    steps
}

impl<'a> Stage<'a> {
    /// Makes all that must exist before the command starts.
    pub fn new(
        command: &'a Command,
        recorder: &'a Recorder,
        toolchain: &'a Mutex<Mirror>,
        folder: PathBuf,
    ) -> Result<Self, Error> {
        let mut stage = Self {
            command,
            recorder,
            toolchain,
            places: Arc::default(),
            project: Mirror::new(ViewPath::forge(), folder)?,
            known_folders: FxHashSet::from_iter([ViewPath::root()]),
            unsteady_folders: FxHashSet::default(),
        };
        stage.make_initial_files()?;
        if command.root.is_none() {
            for mount_point in SANDBOX_MOUNTS.into_iter().chain(["/forge"]) {
                stage.stage_mount_point(&ViewPath::new(mount_point))?;
            }
        }
        for (mount_point, _) in &command.mounts {
            stage.stage_mount_point(mount_point)?;
        }
        Ok(stage)
    }

    /// Writes the command's own folders and files, in the place of whatever else the view has at their paths.
    fn make_initial_files(&mut self) -> Result<(), Error> {
        let command = self.command;
        for folder in initial::folders(command) {
            self.materialise(Owner::Project, &folder)?;
            if !self.project.shows_the_view_in(&folder) {
                self.project.displace(&folder)?;
            }
        }
        for (file, _) in &command.files {
            self.materialise(Owner::Project, file)?;
            self.project.displace(file)?;
        }
        initial::create(&self.project.folder, command, &*self.recorder.view)
    }

    /// Copies what the view has at `mount_point` and on the way there, so that the helper can mount on it.
    fn stage_mount_point(&mut self, mount_point: &ViewPath) -> Result<(), Error> {
        for path in path_from_root(mount_point).iter().skip(1) {
            if self.command.has_temporary_from_view(path) {
                self.materialise(Owner::Project, path)?;
            }
            if path.under_forge().is_some_and(|rest| !rest.is_empty()) {
                self.materialise(Owner::Project, path)?;
            } else if self.command.root.is_none() {
                self.materialise(Owner::Toolchain, path)?;
            }
        }
        Ok(())
    }

    /// Makes a mount point for each of [`Command::large_tools`], which are mounted and not copied. Gives their paths.
    pub fn stage_large_tools(&self) -> Result<Vec<ViewPath>, Error> {
        for tool in self.command.large_tools.keys() {
            for path in path_from_root(tool) {
                self.toolchain.lock().materialise(&*self.recorder.view, &path)?;
            }
        }
        Ok(self.command.large_tools.keys().cloned().collect())
    }

    fn owner(&self, path: &ViewPath) -> Owner {
        match self.command.mounts.iter().rfind(|(at, _)| path.under(at).is_some()) {
            Some((_, Mount::FromView)) => Owner::Toolchain,
            Some(_) => Owner::Nobody,
            None if path.under_forge().is_some() || self.command.has_temporary_from_view(path) => Owner::Project,
            None if self.command.changes_root() || SANDBOX_MOUNTS.iter().any(|it| path.under(it).is_some()) => {
                Owner::Nobody
            }
            None if self.command.root.is_some() => Owner::RootFolder,
            None => Owner::Toolchain,
        }
    }

    fn in_mirror<T>(&mut self, owner: Owner, work: impl FnOnce(&mut Mirror, &Recorder) -> T) -> T {
        match owner {
            Owner::Project => work(&mut self.project, self.recorder),
            _ => work(&mut self.toolchain.lock(), self.recorder),
        }
    }

    /// Makes on disk what the view has at `path`, notes the lookup in the footprint, and gives the view's item.
    fn materialise(&mut self, owner: Owner, path: &ViewPath) -> Result<Option<Item>, Error> {
        let path = &owner.path_in_mirror(path);
        self.in_mirror(owner, |mirror, recorder| {
            if mirror.materialise(&*recorder.view, path)? {
                recorder.note(path, Ask::Kind);
            }
            Ok(mirror.item(path).cloned())
        })
    }

    /// One step of a walk: as [`Self::find`], but remembers the folders that cannot change.
    fn step(&mut self, thread: i32, path: &ViewPath) -> Result<Finding, Error> {
        if self.known_folders.contains(path) {
            return Ok(Ok((Kind::Folder, BString::default())));
        }
        let found = self.find(thread, path)?;
        // Other programs may change what is in `/proc` and in what is mounted from the machine.
        let is_steady = || {
            path.parent().is_some_and(|parent| self.known_folders.contains(&parent))
                && !self.unsteady_folders.contains(path)
                && path.under("/proc").is_none()
                && !self.command.mounts.iter().any(|(at, _)| path.under(at).is_some())
        };
        if matches!(found, Ok((Kind::Folder, _))) && is_steady() {
            self.known_folders.insert(path.clone());
        }
        Ok(found)
    }

    /// The kind of what `thread` finds at `path` now, with its target if it is a link.
    fn find(&mut self, thread: i32, path: &ViewPath) -> Result<Finding, Error> {
        Ok(match self.owner(path) {
            Owner::Nobody if self.places.is_a_strangers(path) => Err(Errno::ENOENT),
            Owner::Nobody => examine(&self.places.locate(thread, path)),
            Owner::Toolchain => finding_of(self.materialise(Owner::Toolchain, path)?),
            Owner::RootFolder => finding_of(self.recorder.look_up(path)?),
            Owner::Project => {
                let path = &temporary::in_view(path);
                self.materialise(Owner::Project, path)?;
                let found = examine(&self.project.on_disk(path));
                if found == Err(Errno::ENOENT) {
                    self.project.touch(path);
                }
                found
            }
        })
    }

    /// Where a `link` with this `target` leads. `None` for one in `/proc` that only the kernel can follow, since it stands
    /// for a pipe, a removed file or one outside the sandbox.
    fn destination(&self, link: &ViewPath, target: BString) -> Option<BString> {
        if link.under("/proc").is_none() {
            return Some(target);
        }
        if target.starts_with(b"/") && target != "/" {
            let path = self.places.seen_as(&target).filter(|_| !target.ends_with(b" (deleted)"))?;
            return Some(path.as_bytes().into());
        }
        if target.contains(&b':') { None } else { Some(target) }
    }

    /// Walks `path` from the folder `start`, as the kernel is about to.
    pub fn walk(&mut self, thread: i32, start: ViewPath, path: &[u8], follows: bool) -> Result<Walk, Error> {
        let mut here = start;
        let mut rest = path.to_vec();
        let mut position = 0;
        let mut links = 0;
        // Most paths lie in a folder that is known already, and then only the last name has to be walked.
        if let Some(slash) = path.trim_end_with(|c| c == '/').rfind_byte(b'/')
            && !path.contains_str("..")
        {
            let folder = here.join(&path[..=slash]);
            if self.known_folders.contains(&folder) {
                here = folder;
                position = slash + 1;
            }
        }
        loop {
            let end = rest[position..].find_byte(b'/').map_or(rest.len(), |length| position + length);
            let name = &rest[position..end];
            let is_last = rest[end..].iter().all(|&byte| byte == b'/');
            let next = if name.is_empty() && position == 0 { ViewPath::root() } else { here.join(name) };
            let is_known = matches!(name, b"" | b"." | b"..");
            let mut found = if is_known { Ok((Kind::Folder, BString::default())) } else { self.step(thread, &next)? };
            // A slash at the end follows a link too.
            if let Ok((Kind::Link, target)) = &mut found
                && (follows || end < rest.len())
            {
                if links == MOST_LINKS {
                    return Ok(Err(Errno::ELOOP));
                }
                if let Some(target) = self.destination(&next, std::mem::take(target)) {
                    rest = [target.as_slice(), &rest[end..]].concat();
                    position = 0;
                    links += 1;
                    continue;
                }
                found = Ok((Kind::File, BString::default()));
            }
            let kind = match found {
                Ok((Kind::Folder, _)) if !is_last => {
                    here = next;
                    position = end + 1;
                    continue;
                }
                Ok(_) if !is_last => return Ok(Err(Errno::ENOTDIR)),
                Ok((kind, _)) => Some(kind),
                Err(Errno::ENOENT) if is_last => None,
                Err(errno) => return Ok(Err(errno)),
            };
            return Ok(Ok(ResolvedPath { path: next, kind, is_behind_a_link: links > 0 }));
        }
    }

    /// Before a call uses `resolved` for `purpose`: notes what the call will learn, and copies what it will need.
    pub fn serve(&mut self, resolved: &ResolvedPath, purpose: PathUse) -> Result<(), Error> {
        let path = &resolved.path;
        let owner = self.owner(path);
        if resolved.kind == Some(Kind::Folder) && matches!(purpose, PathUse::Remove | PathUse::Replace | PathUse::Move)
        {
            self.unsteady_folders.insert(path.clone());
            // A folder that holds others cannot be removed, so what is known of those still holds.
            self.known_folders.remove(path);
            if purpose == PathUse::Move {
                self.known_folders.retain(|known| known.under(path).is_none());
            }
        }
        let Some(kind) = resolved.kind else { return Ok(()) };
        if owner == Owner::Nobody {
            return Ok(());
        }
        if owner == Owner::RootFolder {
            self.recorder.note(path, learnt_by(purpose, kind));
            return Ok(());
        }
        let path = &owner.path_in_mirror(path);
        if kind == Kind::Folder && purpose == PathUse::Move && owner == Owner::Project {
            return self.copy_all_under(path, owner, None).map(drop);
        }
        if !matches!(purpose, PathUse::Probe | PathUse::Stat) && self.command.large_tools.contains_key(path) {
            return self.recorder.open(path).map(drop);
        }
        self.in_mirror(owner, |mirror, recorder| {
            match (kind, purpose) {
                (Kind::File, PathUse::Stat) if mirror.item(path).is_some() => _ = recorder.note_stat(path),
                (Kind::File, PathUse::Read | PathUse::Run | PathUse::Change | PathUse::Move) => {
                    mirror.fill(path, || recorder.open(path))?
                }
                (Kind::Folder, PathUse::Stat) => ignore_ambiguity(mirror.populate_subfolders(&*recorder.view, path))?,
                // A folder that gained its entries only when they were read would change under `tar`.
                (Kind::Folder, PathUse::Read | PathUse::Change) => {
                    ignore_ambiguity(mirror.populate(&*recorder.view, path))?
                }
                (Kind::Folder, PathUse::List | PathUse::Remove | PathUse::Replace)
                    if mirror.shows_the_view_in(path) =>
                {
                    mirror.populate(&*recorder.view, path)?;
                    recorder.note(path, Ask::Content);
                }
                _ => {}
            }
            if kind != Kind::Folder && owner == Owner::Project && matches!(purpose, PathUse::Change | PathUse::Replace)
            {
                mirror.touch(path);
            }
            Ok(())
        })
    }

    /// Where forge can list a folder that is observed.
    pub fn observed_folder(&mut self, folder: &ViewPath) -> Option<PathBuf> {
        match self.owner(folder) {
            Owner::Nobody => None,
            Owner::RootFolder => {
                Some(self.command.root.as_ref()?.folder.join(&folder.as_bytes()[1..]).as_path().into())
            }
            owner => Some(self.in_mirror(owner, |mirror, _| mirror.on_disk(&owner.path_in_mirror(folder)))),
        }
    }

    /// Copies the view and notes it as read, for a command that is not traced.
    pub fn copy_everything(&mut self, wanted: &Wanted, stop: &AtomicBool) -> Result<NotCopied, Error> {
        let mut not_copied = self.copy_all_under(&ViewPath::forge(), Owner::Project, Some((wanted, stop)))?;
        self.project.settle();
        if self.command.root.is_none() {
            not_copied.host_mounts =
                self.copy_all_under(&ViewPath::root(), Owner::Toolchain, Some((wanted, stop)))?.host_mounts;
        } else {
            self.recorder.note(&ViewPath::root(), Ask::Everything);
        }
        Ok(not_copied)
    }

    /// Copies all at and under `top`, and notes it as read.
    ///
    /// `untraced` is given only for a command that is not traced. Then a file that cannot be read is no error yet.
    fn copy_all_under(
        &mut self,
        top: &ViewPath,
        owner: Owner,
        untraced: Option<(&Wanted, &AtomicBool)>,
    ) -> Result<NotCopied, Error> {
        let recorder = self.recorder;
        let mut to_copy = vec![top.clone()];
        let mut not_copied = NotCopied::default();
        while let Some(path) = to_copy.pop() {
            if untraced.is_some_and(|(_, stop)| stop.load(Ordering::Relaxed)) {
                return Err(Error::Stopped);
            }
            if self.materialise(owner, &path)?.is_none() || (owner == Owner::Toolchain && path == ViewPath::forge()) {
                continue;
            }
            if owner == Owner::Toolchain && recorder.view.may_mount_from_host(&path)? {
                recorder.note(&path, Ask::Everything);
                not_copied.host_mounts.push(path);
                continue;
            }
            if self.project.shows_the_view_in(&path) && untraced.is_some_and(|(wanted, _)| wanted.leaves_out(&path)) {
                not_copied.left_out.push(path);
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
                    Err(error) if untraced.is_some() && is_unreadable(&error) => {
                        recorder.note(&path, Ask::Size);
                        Ok(mirror.withhold(&path)?)
                    }
                    filled => filled,
                }
            })?;
        }
        Ok(not_copied)
    }
}

/// Ignores [`Error::Ambiguous`] in what is copied ahead of need. The error comes again if the command gets as far as
/// that entry.
fn ignore_ambiguity(copied: Result<(), Error>) -> Result<(), Error> {
    if let Err(Error::Ambiguous { .. }) = copied { Ok(()) } else { copied }
}

fn is_unreadable(error: &Error) -> bool {
    match error {
        Error::Cache(forge_cache::Error::Io(error)) => error.kind() == io::ErrorKind::PermissionDenied,
        other => matches!(other, Error::Ambiguous { .. }),
    }
}
