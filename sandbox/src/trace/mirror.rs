//! A folder on disk that takes on a part of a view, path by path.
//!
//! A file is at first a hole of the right size, and gets its bytes when it is opened. Nothing here notes a question,
//! since more is copied than is asked for, and what one command has copied may serve another.

use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use forge_cache::{FIXED_TIME, Signature, Store};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use rustc_hash::FxHashMap;

use crate::recorder::Recorder;
use crate::{Command, Content, Error, Item, Kind, Layer, View, ViewPath, upper};

pub(super) struct Mirror {
    top: ViewPath,
    pub folder: PathBuf,
    /// Each path is decided once. From then on the disk has the last word, since the command may write there.
    decided: FxHashMap<ViewPath, Option<Copy>>,
}

struct Copy {
    item: Item,
    /// Whether a file has its bytes, or a folder all its entries.
    is_whole: bool,
    is_counted: bool,
    /// Whether the command may have changed it. A change within one tick of the clock would not show in `as_made`.
    is_touched: bool,
    as_made: (Signature, u64),
}

fn state_of(metadata: &Metadata) -> (Signature, u64) {
    (Signature::of(metadata), metadata.blocks())
}

fn set_time(path: &Path, seconds: u64) -> io::Result<()> {
    let time = TimeSpec::new(seconds.cast_signed(), 0);
    Ok(utimensat(AT_FDCWD, path, &time, &time, UtimensatFlags::NoFollowSymlink)?)
}

fn make(path: &Path, item: Item) -> io::Result<Copy> {
    match &item {
        Item::Folder => {
            fs_err::create_dir(path).and_then(|()| fs_err::set_permissions(path, Permissions::from_mode(0o755)))?;
        }
        Item::Link(target) => fs_err::os::unix::fs::symlink(OsStr::from_bytes(target), path)?,
        Item::File { executable, size, .. } => {
            let file = fs_err::File::create_new(path)?;
            file.set_len(*size)?;
            file.set_permissions(Permissions::from_mode(if *executable { 0o755 } else { 0o644 }))?;
            close(file, path, *executable)?;
        }
    }
    set_time(path, if let Item::File { modified, .. } = item { modified } else { FIXED_TIME })?;
    Ok(Copy {
        item,
        is_whole: false,
        is_counted: false,
        is_touched: false,
        as_made: state_of(&path.symlink_metadata()?),
    })
}

/// A process that another thread is starting holds a copy of each descriptor for a moment, and a file that is open
/// for writing cannot be run. The lock goes with the last copy.
fn close(file: fs_err::File, path: &Path, executable: bool) -> io::Result<()> {
    if executable {
        file.file().lock()?;
        drop(file);
        File::open(path)?.lock_shared()?;
    }
    Ok(())
}

impl Mirror {
    pub fn new(top: ViewPath, folder: PathBuf) -> io::Result<Self> {
        let decided = FxHashMap::from_iter([(top.clone(), Some(make(&folder, Item::Folder)?))]);
        Ok(Self { top, folder, decided })
    }

    pub fn on_disk(&self, path: &ViewPath) -> PathBuf {
        self.folder.join(OsStr::from_bytes(path.under(&self.top).unwrap_or_default()))
    }

    fn copy(&self, path: &ViewPath) -> Option<&Copy> {
        self.decided.get(path)?.as_ref()
    }

    /// What the view has at a path that has been decided.
    pub fn item(&self, path: &ViewPath) -> Option<&Item> {
        self.copy(path).map(|copy| &copy.item)
    }

    /// Whether the folder at `path` is the view's, and not one that the command has made.
    pub fn shows_the_view_in(&self, path: &ViewPath) -> bool {
        self.copy(path).is_some_and(|copy| copy.item == Item::Folder && !copy.is_touched)
    }

    /// Says whether the view has a say in `path`. The folder above it has been decided.
    pub fn decide(&mut self, view: &dyn View, path: &ViewPath) -> Result<bool, Error> {
        if self.decided.contains_key(path) {
            return Ok(true);
        }
        let Some(parent) = path.parent().filter(|parent| self.shows_the_view_in(parent)) else { return Ok(false) };
        let copy = view.look_up(path)?.map(|item| make(&self.on_disk(path), item)).transpose()?;
        if copy.is_some() {
            set_time(&self.on_disk(&parent), FIXED_TIME)?;
        }
        self.decided.insert(path.clone(), copy);
        Ok(true)
    }

    pub fn touch(&mut self, path: &ViewPath) {
        self.decided.get_mut(path).into_iter().flatten().for_each(|copy| copy.is_touched = true);
    }

    /// Takes away what the view has at `path`, to make room for something else.
    pub fn displace(&mut self, path: &ViewPath) -> io::Result<()> {
        self.touch(path);
        self.item(path).map_or(Ok(()), |_| forge_cache::remove_whatever(&self.on_disk(path)))
    }

    /// Gives a folder all its entries.
    pub fn populate(&mut self, view: &dyn View, folder: &ViewPath) -> Result<(), Error> {
        if self.shows_the_view_in(folder) && self.copy(folder).is_some_and(|copy| !copy.is_whole) {
            view.list(folder)?.iter().try_for_each(|(name, _)| self.decide(view, &folder.join(name)).map(drop))?;
            self.decided.get_mut(folder).into_iter().flatten().for_each(|copy| copy.is_whole = true);
        }
        Ok(())
    }

    /// Gives a folder its folders, which `stat` counts: Perl's `File::Find` enters no more than that.
    pub fn count_folders(&mut self, view: &dyn View, folder: &ViewPath) -> Result<(), Error> {
        if self.shows_the_view_in(folder) && self.copy(folder).is_some_and(|copy| !copy.is_whole && !copy.is_counted) {
            let mut inner = view.list(folder)?.into_iter().filter(|(_, kind)| *kind == Kind::Folder);
            inner.try_for_each(|(name, _)| self.decide(view, &folder.join(name)).map(drop))?;
            self.decided.get_mut(folder).into_iter().flatten().for_each(|copy| copy.is_counted = true);
        }
        Ok(())
    }

    /// Gives a file its bytes, unless the command has put its own there. `open` is called if they are the view's.
    pub fn fill(&mut self, path: &ViewPath, open: impl FnOnce() -> Result<Content, Error>) -> Result<(), Error> {
        let on_disk = self.on_disk(path);
        let Some(Some(copy)) = self.decided.get_mut(path) else { return Ok(()) };
        let Item::File { executable, modified, .. } = copy.item else { return Ok(()) };
        if copy.is_whole {
            return open().map(drop);
        } else if !on_disk.symlink_metadata().is_ok_and(|now| state_of(&now) == copy.as_made) {
            return Ok(());
        }
        let (content, mut file) = (open()?, fs_err::OpenOptions::new().write(true).open(&on_disk)?);
        let copied = match content {
            Content::File(mut source) => io::copy(&mut source, file.file_mut()).map(drop),
            Content::Bytes(bytes) => file.write_all(&bytes),
        };
        let finished =
            copied.and_then(|()| close(file, &on_disk, executable)).and_then(|()| set_time(&on_disk, modified));
        // Half a copy must not pass for the command's own file, or the next to open it would get that half.
        (copy.is_whole, copy.as_made) = (finished.is_ok(), state_of(&on_disk.symlink_metadata()?));
        Ok(finished?)
    }

    /// Makes a file that has no bytes unreadable.
    pub fn withhold(&mut self, path: &ViewPath) -> io::Result<()> {
        let on_disk = self.on_disk(path);
        fs_err::set_permissions(&on_disk, Permissions::from_mode(0o200))?;
        let now = state_of(&on_disk.symlink_metadata()?);
        self.decided.get_mut(path).into_iter().flatten().for_each(|copy| copy.as_made = now);
        Ok(())
    }

    /// Waits until any further change must show in a signature.
    pub fn settle(&self) {
        self.decided.values().flatten().for_each(|copy| _ = copy.as_made.0.settle());
    }

    /// Moves all that differs from the view into `store`.
    pub fn collect(&mut self, recorder: &Recorder, command: &Command, store: &Store) -> Result<Layer, Error> {
        let (mut layer, mut stayed) = (Layer::default(), rustc_hash::FxHashSet::default());
        for left in upper::survey(&self.folder, &self.top)? {
            let is_the_views = self.copy(&left.path).is_some_and(|copy| match copy.item.kind() {
                _ if copy.is_touched => false,
                Kind::Folder => left.metadata.is_dir(),
                _ => Signature::of(&left.metadata) == copy.as_made.0,
            });
            if is_the_views || (!left.metadata.is_dir() && command.discard.contains(&left.path)) {
                stayed.insert(left.path);
                continue;
            }
            // The call that was to replace it may have failed.
            if self.copy(&left.path).is_some_and(|copy| !copy.is_whole) {
                self.fill(&left.path, || recorder.open(&left.path))?;
            }
            left.keep(&mut layer, &command.secrets, store)?;
        }
        let copied = self.decided.iter().filter(|(path, copy)| copy.is_some() && **path != self.top);
        let is_gone = |path: &&ViewPath| !stayed.contains(*path) && layer.get(path).is_none();
        layer.deleted = Vec::from_iter(copied.map(|(path, _)| path).filter(is_gone).cloned());
        layer.deleted.sort_unstable();
        Ok(layer)
    }
}
