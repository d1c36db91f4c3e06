//! The upper folder, which catches a command's writes and is named after an overlay's: what is put there before the
//! command, and how it becomes a layer afterwards.

use std::ffi::OsStr;
use std::fs::{Metadata, Permissions};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use forge_cache::{Entry, Store};
use walkdir::WalkDir;

use crate::protocol::ROOT_UPPER;
use crate::run::LONGEST_PATH;
use crate::{CHANGED_ROOT, Command, Error, Layer, Secrets, ViewPath};

/// The folders that exist before the command starts, each after those above it.
pub(crate) fn initial_folders(command: &Command) -> Vec<ViewPath> {
    let named = command.folders.iter().cloned().chain(command.files.iter().filter_map(|(path, _)| path.parent()));
    let all = named.flat_map(|folder| std::iter::successors(Some(folder), ViewPath::parent));
    let mut folders = Vec::from_iter(all.chain([ViewPath::forge()]).filter(|folder| folder.under_forge().is_some()));
    folders.sort_unstable();
    folders.dedup();
    folders
}

/// Creates in `upper` the folders and files that `command` starts with. A folder that is there already is left alone.
pub(crate) fn prepare(upper: &Path, command: &Command) -> io::Result<()> {
    let on_disk = |path: &ViewPath| path.under_forge().map(|relative| upper.join(OsStr::from_bytes(relative)));
    for folder in initial_folders(command).iter().filter_map(on_disk).filter(|folder| !folder.is_dir()) {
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

/// A file, folder or link that is in an upper folder after the command has ended.
pub(crate) struct UpperEntry {
    pub path: ViewPath,
    pub on_disk: PathBuf,
    pub metadata: Metadata,
}

/// Lists all that is in `upper`, with the paths that it has when `upper` is at `top`.
///
/// Every mode is read before any file is stored, since storing a file changes the mode of its hard links too.
pub(crate) fn scan(upper: &Path, top: &ViewPath) -> Result<Vec<UpperEntry>, Error> {
    fs_err::set_permissions(upper, Permissions::from_mode(0o700)).ok();
    if let Ok(all) = walk(upper, top)
        && all.iter().all(UpperEntry::is_accessible)
    {
        return Ok(all);
    }
    // If this fails, the second walk says what is wrong, and where.
    forge_cache::make_accessible(upper).ok();
    walk(upper, top)
}

fn walk(upper: &Path, top: &ViewPath) -> Result<Vec<UpperEntry>, Error> {
    let mut entries = Vec::new();
    for found in WalkDir::new(upper).min_depth(1).sort_by_file_name() {
        let found = found.map_err(io::Error::from)?;
        let relative = found.path().strip_prefix(upper).unwrap_or(found.path());
        let path = top.join(relative.as_os_str().as_bytes());
        if path.as_bytes().len() > LONGEST_PATH {
            return Err(Error::TooDeep(format!("{:.100}…", path.to_string())));
        }
        let metadata = found.metadata().map_err(io::Error::from)?;
        entries.push(UpperEntry { path, metadata, on_disk: found.into_path() });
    }
    Ok(entries)
}

impl UpperEntry {
    fn is_accessible(&self) -> bool {
        !self.metadata.is_dir() || self.metadata.permissions().mode() & 0o700 == 0o700
    }

    /// Moves this entry into `store` and `layer`, unless it is a socket, a FIFO or an overlay's mark of a deletion.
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

/// Moves all of an overlay's upper folder into `store` and `layer`.
///
/// Gives the paths at which the lower folder no longer shows through. The layer may have nothing there, as after a
/// deletion.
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
    for entry in scan(upper, top)? {
        if !entry.metadata.is_dir() && command.discard.contains(&entry.path) {
            continue;
        }
        entry.keep(layer, &command.secrets, store)?;
        if !entry.metadata.is_dir() || is_opaque(&entry.on_disk)? {
            covered.push(entry.path);
        }
    }
    Ok(covered)
}

/// Adds to `layer` the changes to the root filesystem, if the command could make any.
pub(crate) fn collect_root(
    write_folder: &Path,
    command: &Command,
    layer: &mut Layer,
    store: &Store,
) -> Result<(), Error> {
    if command.changes_root() {
        let covered =
            take_from_overlay(&write_folder.join(ROOT_UPPER), &ViewPath::new(CHANGED_ROOT), command, layer, store)?;
        layer.deleted.extend(covered);
    }
    Ok(())
}
