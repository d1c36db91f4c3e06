//! A mirror: a folder on disk into which a part of a view is copied, path by path, as commands need it.
//!
//! A file is at first a hole of the right size, and gets its bytes when it is opened. Nothing here notes a question,
//! since more is copied than is asked for, and what one command has copied may serve another.

use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use forge_cache::{FIXED_NANOS, Mode, NANOS, Signature, Store};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use rustc_hash::FxHashMap;

use crate::recorder::Recorder;
use crate::{Command, Content, Error, Item, Kind, Layer, View, ViewPath, initial, stamps, upper};

pub(crate) struct Mirror {
    /// The path of the view that `folder` stands for.
    top: ViewPath,
    pub folder: PathBuf,
    /// The paths that have been looked up in the view, with `None` where it has nothing. Each is looked up once. From
    /// then on the disk has the last word, since the command may write there.
    entries: FxHashMap<ViewPath, Option<MirroredEntry>>,
}

/// A file, folder or link of the view that has been made on disk.
struct MirroredEntry {
    item: Item,
    /// In nanoseconds since 1970.
    modified: i64,
    /// Whether a file has its bytes, or a folder all its entries.
    is_whole: bool,
    /// Whether a folder has all its subfolders, so that its count of links is right.
    has_all_subfolders: bool,
    /// Whether the command may have changed the entry. A change within one tick of the clock would not show in
    /// `as_made`.
    is_touched: bool,
    /// The state of the entry when the mirror last wrote to it.
    as_made: DiskState,
}

/// What `stat` shows of an entry, for noticing that the command has changed it.
#[derive(PartialEq)]
struct DiskState {
    signature: Signature,
    blocks: u64,
}

fn state_of(metadata: &Metadata) -> DiskState {
    DiskState { signature: Signature::of(metadata), blocks: metadata.blocks() }
}

fn set_time(path: &Path, nanoseconds: i64) -> io::Result<()> {
    let time = TimeSpec::new(nanoseconds.div_euclid(NANOS), nanoseconds.rem_euclid(NANOS));
    Ok(utimensat(AT_FDCWD, path, &time, &time, UtimensatFlags::NoFollowSymlink)?)
}

/// Does `work`, which writes to the file or folder at `path`, even if the mode of that forbids it.
fn despite_its_mode<T>(path: &Path, mut work: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    match work() {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let permissions = fs_err::metadata(path)?.permissions();
            fs_err::set_permissions(path, Permissions::from_mode(permissions.mode() | 0o700))?;
            let outcome = work();
            fs_err::set_permissions(path, permissions)?;
            outcome
        }
        outcome => outcome,
    }
}

/// Creates `item` at `path`: a folder without its entries, or a file without its bytes.
fn make(path: &Path, item: Item, modified: i64) -> io::Result<MirroredEntry> {
    match &item {
        Item::Folder(mode) => {
            fs_err::create_dir(path)?;
            fs_err::set_permissions(path, mode.permissions())?;
        }
        Item::Link(target) => fs_err::os::unix::fs::symlink(OsStr::from_bytes(target), path)?,
        Item::File { mode, size } => {
            let file = fs_err::File::create_new(path)?;
            file.set_len(*size)?;
            file.set_permissions(mode.permissions())?;
            close(file, path, mode.is_executable())?;
        }
    }
    set_time(path, modified)?;
    Ok(MirroredEntry {
        item,
        modified,
        is_whole: false,
        has_all_subfolders: false,
        is_touched: false,
        as_made: state_of(&path.symlink_metadata()?),
    })
}

/// Closes a file, and for an executable waits until no process has it open for writing, since until then it cannot be
/// run.
///
/// A process that another thread is starting holds a copy of each descriptor for a moment. The lock that is taken here
/// goes with the last copy.
pub(crate) fn close(file: fs_err::File, path: &Path, executable: bool) -> io::Result<()> {
    if executable {
        file.file().lock()?;
        drop(file);
        File::open(path)?.lock_shared()?;
    }
    Ok(())
}

impl Mirror {
    pub fn new(top: ViewPath, folder: PathBuf) -> io::Result<Self> {
        let entries =
            FxHashMap::from_iter([(top.clone(), Some(make(&folder, Item::Folder(Mode::FOLDER), FIXED_NANOS)?))]);
        Ok(Self { top, folder, entries })
    }

    pub fn on_disk(&self, path: &ViewPath) -> PathBuf {
        self.folder.join(OsStr::from_bytes(path.under(&self.top).unwrap_or_default()))
    }

    fn entry(&self, path: &ViewPath) -> Option<&MirroredEntry> {
        self.entries.get(path)?.as_ref()
    }

    fn entry_mut(&mut self, path: &ViewPath) -> Option<&mut MirroredEntry> {
        self.entries.get_mut(path)?.as_mut()
    }

    /// What the view has at a path that has been looked up.
    pub fn item(&self, path: &ViewPath) -> Option<&Item> {
        self.entry(path).map(|copy| &copy.item)
    }

    /// Whether the folder at `path` is the view's, and not one that the command has made.
    pub fn shows_the_view_in(&self, path: &ViewPath) -> bool {
        self.entry(path).is_some_and(|copy| copy.item.kind() == Kind::Folder && !copy.is_touched)
    }

    /// Makes on disk what the view has at `path`, unless that was done before. The folder above has been through this.
    ///
    /// Says whether the view has a say in `path`, which it has not inside a folder that the command made.
    pub fn materialise(&mut self, view: &dyn View, path: &ViewPath) -> Result<bool, Error> {
        if self.entries.contains_key(path) {
            return Ok(true);
        }
        let Some(parent) = path.parent().filter(|parent| self.shows_the_view_in(parent)) else { return Ok(false) };
        let copy = match view.look_up(path)? {
            Some(item) => {
                let modified = item.modified(view, path)?;
                let folder = self.on_disk(&parent);
                let time_of_folder = Signature::of(&fs_err::metadata(&folder)?).modified;
                let copy = despite_its_mode(&folder, || make(&self.on_disk(path), item.clone(), modified))?;
                set_time(&folder, time_of_folder)?;
                Some(copy)
            }
            None => None,
        };
        self.entries.insert(path.clone(), copy);
        Ok(true)
    }

    /// Notes that the command may have changed what is at `path`.
    pub fn touch(&mut self, path: &ViewPath) {
        if let Some(copy) = self.entry_mut(path) {
            copy.is_touched = true;
        }
    }

    /// Removes from disk what the view has at `path`, so that something else can be put there.
    pub fn displace(&mut self, path: &ViewPath) -> io::Result<()> {
        self.touch(path);
        if self.item(path).is_some() {
            forge_cache::remove_whatever(&self.on_disk(path))?;
        }
        Ok(())
    }

    /// Gives a folder all its entries.
    pub fn populate(&mut self, view: &dyn View, folder: &ViewPath) -> Result<(), Error> {
        if self.shows_the_view_in(folder) && self.entry(folder).is_some_and(|copy| !copy.is_whole) {
            for (name, _) in view.list(folder)? {
                self.materialise(view, &folder.join(name))?;
            }
            if let Some(copy) = self.entry_mut(folder) {
                copy.is_whole = true;
            }
        }
        Ok(())
    }

    /// Gives a folder its subfolders. `stat` counts them in the folder's links, and Perl's `File::Find` enters no more
    /// than that count.
    pub fn populate_subfolders(&mut self, view: &dyn View, folder: &ViewPath) -> Result<(), Error> {
        if self.shows_the_view_in(folder)
            && self.entry(folder).is_some_and(|copy| !copy.is_whole && !copy.has_all_subfolders)
        {
            for (name, kind) in view.list(folder)? {
                if kind == Kind::Folder {
                    self.materialise(view, &folder.join(name))?;
                }
            }
            if let Some(copy) = self.entry_mut(folder) {
                copy.has_all_subfolders = true;
            }
        }
        Ok(())
    }

    /// Gives a file its bytes, unless the command has put its own there. `open` is called if they are the view's.
    pub fn fill(&mut self, path: &ViewPath, open: impl FnOnce() -> Result<Content, Error>) -> Result<(), Error> {
        let on_disk = self.on_disk(path);
        let Some(Some(copy)) = self.entries.get_mut(path) else { return Ok(()) };
        let Item::File { mode, .. } = copy.item else { return Ok(()) };
        if copy.is_whole {
            return open().map(drop);
        }
        if !on_disk.symlink_metadata().is_ok_and(|now| state_of(&now) == copy.as_made) {
            return Ok(());
        }
        let content = open()?;
        let mut file = despite_its_mode(&on_disk, || fs_err::OpenOptions::new().write(true).open(&on_disk))?;
        let copied = match content {
            Content::File(mut source) => io::copy(&mut source, file.file_mut()).map(drop),
            Content::Bytes(bytes) => file.write_all(&bytes),
        };
        let finished = copied
            .and_then(|()| close(file, &on_disk, mode.is_executable()))
            .and_then(|()| set_time(&on_disk, copy.modified));
        // Half a copy must not pass for the command's own file, or the next to open it would get that half.
        copy.as_made = state_of(&on_disk.symlink_metadata()?);
        copy.is_whole = finished.is_ok();
        Ok(finished?)
    }

    /// Makes unreadable a file whose bytes could not be copied, so that no command takes the hole for its content.
    pub fn withhold(&mut self, path: &ViewPath) -> io::Result<()> {
        let on_disk = self.on_disk(path);
        fs_err::set_permissions(&on_disk, Permissions::from_mode(0o200))?;
        let now = state_of(&on_disk.symlink_metadata()?);
        if let Some(copy) = self.entry_mut(path) {
            copy.as_made = now;
        }
        Ok(())
    }

    /// Waits until any further change must show in a signature.
    pub fn settle(&self) {
        for copy in self.entries.values().flatten() {
            _ = copy.as_made.signature.settle();
        }
    }

    /// Moves all that differs from the view into `store`, and gives it as a layer.
    pub fn collect(&mut self, recorder: &Recorder, command: &Command, store: &Store) -> Result<Layer, Error> {
        let initial_folders = initial::folders(command);
        let mut layer = Layer::default();
        let mut stayed = rustc_hash::FxHashSet::default();
        let mut written = Vec::new();
        let mut unchanged_folders = Vec::new();
        for found in upper::scan(&self.folder, &self.top)? {
            let is_the_views = self.entry(&found.path).is_some_and(|copy| match copy.item {
                _ if copy.is_touched => false,
                Item::Folder(mode) => found.metadata.is_dir() && found.mode() == mode,
                _ => Signature::of(&found.metadata) == copy.as_made.signature,
            });
            let is_discarded = found.is_discarded_by(command);
            if is_the_views || is_discarded {
                stayed.insert(found.path.clone());
                if found.metadata.is_dir() && !is_discarded {
                    unchanged_folders.push(found);
                }
                continue;
            }
            // A file may be touched and still be a hole, since the call that was to replace it may have failed.
            if self.entry(&found.path).is_some_and(|copy| !copy.is_whole) {
                self.fill(&found.path, || recorder.open(&found.path))?;
            }
            found.keep(&mut layer, command, store)?;
            written.push(found);
        }
        // The layer has the folders above its files, which need their modes, and those that forge made for the command.
        for folder in unchanged_folders {
            if layer.get(&folder.path).is_some() || initial_folders.contains(&folder.path) {
                folder.keep(&mut layer, command, store)?;
            }
        }
        stamps::add_to(&mut layer, &written, recorder)?;
        let copied = self.entries.iter().filter(|(path, copy)| copy.is_some() && **path != self.top);
        let is_gone = |path: &&ViewPath| !stayed.contains(*path) && layer.get(path).is_none();
        layer.deleted = Vec::from_iter(copied.map(|(path, _)| path).filter(is_gone).cloned());
        layer.deleted.sort_unstable();
        Ok(layer)
    }
}
