//! The overlay's upper folder: what is put there before the command, and the layer that it holds afterwards.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use forge_cache::{Entry, Store};

use super::recorder::Recorder;
use crate::{Command, Error, Item, Layer, ViewPath};

pub(super) fn prepare(upper: &Path, command: &Command) -> io::Result<()> {
    let on_disk = |path: &ViewPath| path.under_forge().map(|relative| upper.join(OsStr::from_bytes(relative)));
    let parents = command.files.iter().filter_map(|(path, _)| path.parent());
    for folder in command.folders.iter().cloned().chain(parents).filter_map(|folder| on_disk(&folder)) {
        fs_err::create_dir_all(&folder)?;
        // The caller's umask must not show.
        for made in folder.ancestors().take_while(|made| made.starts_with(upper)) {
            fs_err::set_permissions(made, Permissions::from_mode(0o755))?;
        }
    }
    for (path, bytes) in &command.files {
        if let Some(file) = on_disk(path) {
            fs_err::write(&file, bytes)?;
            fs_err::set_permissions(&file, Permissions::from_mode(0o644))?;
        }
    }
    Ok(())
}

/// Moves the files into `store`.
pub(super) fn collect(upper: &Path, command: &Command, below: &Recorder, store: &Store) -> Result<Layer, Error> {
    let mut layer = Layer::default();
    // Places where the view does not show through, although the layer may have nothing there.
    let mut covered = Vec::new();
    let mut folders: Vec<(PathBuf, ViewPath)> = vec![(upper.to_owned(), ViewPath::forge())];
    while let Some((on_disk, folder)) = folders.pop() {
        for found in fs_err::read_dir(on_disk)? {
            let found = found?;
            let (on_disk, path) = (found.path(), folder.join(found.file_name().as_bytes()));
            let metadata = found.metadata()?;
            let entry = if metadata.is_dir() {
                if metadata.permissions().mode() & 0o700 != 0o700 {
                    fs_err::set_permissions(&on_disk, Permissions::from_mode(0o700))?;
                }
                if xattr::get(&on_disk, "user.overlay.opaque")?.is_some_and(|value| value == b"y") {
                    covered.push(path.clone());
                }
                folders.push((on_disk, path.clone()));
                layer.insert(&path, Entry::Folder);
                continue;
            } else if command.discard.contains(&path) {
                continue;
            } else if metadata.is_symlink() {
                Some(Entry::Link(fs_err::read_link(&on_disk)?.into_os_string().into_vec().into()))
            } else if metadata.is_file() {
                let executable = metadata.permissions().mode() & 0o100 != 0;
                Some(Entry::File { digest: store.add_file(&on_disk)?, executable })
            } else {
                // A character device is the overlay's mark of a deletion. Sockets and FIFOs have no content to keep.
                None
            };
            if let Some(entry) = entry {
                layer.insert(&path, entry);
            }
            covered.push(path);
        }
    }
    // The overlay looks below a name before it lets anything take that name's place. Where it did not, the view has
    // no such folder, and asking now would only put random temporary names in the footprint.
    covered.retain(|path| below.has_asked_about(path));
    layer.deleted = deletions(covered, &layer, below)?;
    Ok(layer)
}

/// What the view has at or under the `covered` paths, and the layer has not.
fn deletions(mut covered: Vec<ViewPath>, layer: &Layer, below: &Recorder) -> Result<Vec<ViewPath>, Error> {
    let mut deleted = Vec::new();
    while let Some(path) = covered.pop() {
        let Some(item) = below.look_up(&path)? else { continue };
        if item == Item::Folder {
            covered.extend(below.list(&path)?.iter().map(|(name, _)| path.join(name)));
        }
        if layer.get(&path).is_none() {
            deleted.push(path);
        }
    }
    deleted.sort_unstable();
    deleted.dedup();
    Ok(deleted)
}
