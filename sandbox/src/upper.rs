//! The upper folder, which catches a command's writes and is named after an overlay's: how it becomes a layer.

use std::fs::{Metadata, Permissions};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use forge_cache::{Entry, Mode, Store};

use crate::protocol::ROOT_UPPER;
use crate::run::LONGEST_PATH;
use crate::{CHANGED_ROOT, Command, Error, Layer, Secrets, ViewPath, temporary};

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
    let mut entries = Vec::new();
    let mut folders = vec![(upper.to_owned(), top.clone())];
    while let Some((folder_on_disk, folder)) = folders.pop() {
        for found in fs_err::read_dir(folder_on_disk)? {
            let found = found?;
            let path = folder.join(found.file_name().as_bytes());
            if path.as_bytes().len() > LONGEST_PATH {
                return Err(Error::TooDeep(format!("{:.100}…", path.to_string())));
            }
            let metadata = found.metadata()?;
            if metadata.is_dir() {
                if metadata.permissions().mode() & 0o700 != 0o700 {
                    fs_err::set_permissions(found.path(), Permissions::from_mode(0o700))?;
                }
                folders.push((found.path(), path.clone()));
            }
            entries.push(UpperEntry { path, metadata, on_disk: found.path() });
        }
    }
    entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(entries)
}

impl UpperEntry {
    pub fn mode(&self) -> Mode {
        Mode::new(self.metadata.permissions().mode())
    }

    pub fn is_discarded_by(&self, command: &Command) -> bool {
        (!self.metadata.is_dir() && command.discard.contains(&self.path)) || temporary::is_thrown_away(self, command)
    }

    /// Moves this entry into `store` and `layer`, unless it is an overlay's mark of a deletion. A layer cannot hold a
    /// socket or a FIFO, but see [`Command::is_compared_with_others`].
    pub fn keep(&self, layer: &mut Layer, command: &Command, store: &Store) -> Result<(), Error> {
        let Self { path, on_disk, metadata } = self;
        let is_special = metadata.file_type().is_fifo() || metadata.file_type().is_socket();
        if metadata.is_dir() {
            layer.insert(path, Entry::Folder(self.mode()));
        } else if metadata.is_symlink() {
            layer.insert(path, Entry::Link(fs_err::read_link(on_disk)?.into_os_string().into_vec().into()));
        } else if metadata.is_file() {
            let digest = if holds_a_secret(on_disk, &command.secrets)? {
                store.add_private_file(on_disk)?
            } else {
                store.add_file(on_disk)?
            };
            layer.insert(path, Entry::File { digest, mode: self.mode() });
        } else if is_special && command.is_compared_with_others {
            layer.insert(path, Entry::File { digest: store.add_bytes(b"")?, mode: self.mode() });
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

/// What has been taken from an overlay's upper folder.
pub(crate) struct Taken {
    pub entries: Vec<UpperEntry>,
    /// The paths at which the lower folder no longer shows through. The layer may have nothing there, as after a
    /// deletion.
    pub covered: Vec<ViewPath>,
}

/// Moves all of an overlay's upper folder into `store` and `layer`.
pub(crate) fn take_from_overlay(
    upper: &Path,
    top: &ViewPath,
    command: &Command,
    layer: &mut Layer,
    store: &Store,
) -> Result<Taken, Error> {
    let is_opaque = |folder: &Path| match xattr::get(folder, "user.overlay.opaque") {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(false),
        value => value.map(|value| value.is_some_and(|value| value == b"y")),
    };
    let mut covered = Vec::new();
    let mut entries = scan(upper, top)?;
    entries.retain(|entry| !entry.is_discarded_by(command));
    for entry in &entries {
        entry.keep(layer, command, store)?;
        if !entry.metadata.is_dir() || is_opaque(&entry.on_disk)? {
            covered.push(entry.path.clone());
        }
    }
    Ok(Taken { entries, covered })
}

/// Adds to `layer` the changes to the root filesystem, if the command could make any.
pub(crate) fn collect_root(
    write_folder: &Path,
    command: &Command,
    layer: &mut Layer,
    store: &Store,
) -> Result<(), Error> {
    if command.changes_root() {
        let taken =
            take_from_overlay(&write_folder.join(ROOT_UPPER), &ViewPath::new(CHANGED_ROOT), command, layer, store)?;
        layer.deleted.extend(taken.covered);
    }
    Ok(())
}
