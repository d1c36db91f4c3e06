//! The folder that catches a command's writes: what is put there before it, and the layer that it holds afterwards.

use std::ffi::OsStr;
use std::fs::{Metadata, Permissions};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use forge_cache::{Entry, Store};
use walkdir::WalkDir;

use crate::helper::ROOT_UPPER;
use crate::run::LONGEST_PATH;
use crate::{CHANGED_ROOT, Command, Error, Layer, Secrets, ViewPath};

/// The folders that exist before the command starts, each after those above it.
pub(crate) fn first_folders(command: &Command) -> Vec<ViewPath> {
    let named = command.folders.iter().cloned().chain(command.files.iter().filter_map(|(path, _)| path.parent()));
    let all = named.flat_map(|folder| std::iter::successors(Some(folder), ViewPath::parent));
    let mut folders = Vec::from_iter(all.chain([ViewPath::forge()]).filter(|folder| folder.under_forge().is_some()));
    folders.sort_unstable();
    folders.dedup();
    folders
}

/// Leaves alone the folders that are there.
pub(crate) fn prepare(upper: &Path, command: &Command) -> io::Result<()> {
    let on_disk = |path: &ViewPath| path.under_forge().map(|relative| upper.join(OsStr::from_bytes(relative)));
    for folder in first_folders(command).iter().filter_map(on_disk).filter(|folder| !folder.is_dir()) {
        fs_err::create_dir(&folder)?;
        // The caller's umask must not show.
        fs_err::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    for (path, bytes) in &command.files {
        if let Some(file) = on_disk(path) {
            fs_err::write(&file, bytes)?;
            fs_err::set_permissions(&file, Permissions::from_mode(0o644))?;
        }
    }
    Ok(())
}

pub(crate) struct Left {
    pub path: ViewPath,
    pub on_disk: PathBuf,
    pub metadata: Metadata,
}

/// All that is in `upper`, as if that were at `top`. Every mode is read before a file is stored, since storing one
/// changes the mode of its other names too.
pub(crate) fn survey(upper: &Path, top: &ViewPath) -> Result<Vec<Left>, Error> {
    fs_err::set_permissions(upper, Permissions::from_mode(0o700)).ok();
    if let Some(all) = walk(upper, top).ok().filter(|all| all.iter().all(Left::is_accessible)) {
        return Ok(all);
    }
    // The walk says what is wrong, and where.
    forge_cache::make_accessible(upper).ok();
    walk(upper, top)
}

fn walk(upper: &Path, top: &ViewPath) -> Result<Vec<Left>, Error> {
    let left = |found: walkdir::DirEntry| {
        let path = top.join(found.path().strip_prefix(upper).unwrap_or(found.path()).as_os_str().as_bytes());
        if path.as_bytes().len() > LONGEST_PATH {
            return Err(Error::TooDeep(format!("{:.100}…", path.to_string())));
        }
        Ok(Left { path, metadata: found.metadata().map_err(io::Error::from)?, on_disk: found.into_path() })
    };
    let everything = WalkDir::new(upper).min_depth(1).sort_by_file_name().into_iter();
    everything.map(|found| left(found.map_err(io::Error::from)?)).collect()
}

impl Left {
    fn is_accessible(&self) -> bool {
        !self.metadata.is_dir() || self.metadata.permissions().mode() & 0o700 == 0o700
    }

    /// Moves it into `store` and `layer`, unless it is a socket, a FIFO or an overlay's mark of a deletion.
    pub fn keep(&self, layer: &mut Layer, secrets: &Secrets, store: &Store) -> Result<(), Error> {
        let Self { path, on_disk, metadata } = self;
        if metadata.is_dir() {
            layer.insert(path, Entry::Folder);
        } else if metadata.is_symlink() {
            layer.insert(path, Entry::Link(fs_err::read_link(on_disk)?.into_os_string().into_vec().into()));
        } else if metadata.is_file() {
            let executable = metadata.permissions().mode() & 0o100 != 0;
            let digest = if holds_a_secret(on_disk, secrets)? {
                store.add_private_file(on_disk)?
            } else {
                store.add_file(on_disk)?
            };
            layer.insert(path, Entry::File { digest, executable });
        }
        Ok(())
    }
}

fn holds_a_secret(file: &Path, secrets: &Secrets) -> io::Result<bool> {
    if secrets.is_empty() {
        return Ok(false);
    }
    // The command may have left it unreadable.
    fs_err::set_permissions(file, Permissions::from_mode(0o444))?;
    secrets.occur_in_stream(fs_err::File::open(file)?)
}

/// Keeps all of an overlay's upper folder. Gives the places where what lay below does not show through, although the
/// layer may have nothing there.
pub(crate) fn take_from_overlay(
    upper: &Path,
    top: &ViewPath,
    command: &Command,
    layer: &mut Layer,
    store: &Store,
) -> Result<Vec<ViewPath>, Error> {
    let is_opaque = |folder: &Path| match xattr::get(folder, "user.overlay.opaque") {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(false),
        value => value.map(|value| value.is_some_and(|value| value == b"y")),
    };
    let mut covered = Vec::new();
    for left in survey(upper, top)? {
        if !left.metadata.is_dir() && command.discard.contains(&left.path) {
            continue;
        }
        left.keep(layer, &command.secrets, store)?;
        if !left.metadata.is_dir() || is_opaque(&left.on_disk)? {
            covered.push(left.path);
        }
    }
    Ok(covered)
}

/// Adds the changes to the root, if the command could make any.
pub(crate) fn collect_root(room: &Path, command: &Command, layer: &mut Layer, store: &Store) -> Result<(), Error> {
    if command.changes_root() {
        let covered = take_from_overlay(&room.join(ROOT_UPPER), &ViewPath::new(CHANGED_ROOT), command, layer, store)?;
        layer.deleted.extend(covered);
    }
    Ok(())
}
