//! The overlay's upper folder: what is put there before the command, and the layer that it holds afterwards.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use forge_cache::{Entry, Store};
use walkdir::WalkDir;

use super::recorder::Recorder;
use crate::{CHANGED_ROOT, Command, Error, Item, Layer, ViewPath};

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

/// Moves the files of `upper` into `store`, and into `layer` under `top`. Gives the places where what lay below does
/// not show through, although the layer may have nothing there.
fn take(
    upper: &Path,
    top: &ViewPath,
    discard: &[ViewPath],
    layer: &mut Layer,
    store: &Store,
) -> Result<Vec<ViewPath>, Error> {
    let mut covered = Vec::new();
    forge_cache::make_accessible(upper)?;
    // Every mode is read first, since storing a file changes the mode of its other names too.
    let with_metadata = |found: walkdir::DirEntry| Ok((found.metadata()?, found));
    let everything =
        WalkDir::new(upper).min_depth(1).sort_by_file_name().into_iter().map(|found| with_metadata(found?));
    for (metadata, found) in everything.collect::<walkdir::Result<Vec<_>>>().map_err(io::Error::from)? {
        let (on_disk, kind) = (found.path(), found.file_type());
        let path = top.join(on_disk.strip_prefix(upper).unwrap_or(on_disk).as_os_str().as_bytes());
        if kind.is_dir() {
            layer.insert(&path, Entry::Folder);
            if xattr::get(on_disk, "user.overlay.opaque")?.is_none_or(|value| value != b"y") {
                continue;
            }
        } else if discard.contains(&path) {
            continue;
        } else if kind.is_symlink() {
            layer.insert(&path, Entry::Link(fs_err::read_link(on_disk)?.into_os_string().into_vec().into()));
        } else if kind.is_file() {
            let executable = metadata.permissions().mode() & 0o100 != 0;
            layer.insert(&path, Entry::File { digest: store.add_file(on_disk)?, executable });
        }
        // What is left is the overlay's mark of a deletion, or a socket or FIFO, which has no content to keep.
        covered.push(path);
    }
    Ok(covered)
}

pub(super) fn collect_root(upper: &Path, layer: &mut Layer, store: &Store) -> Result<(), Error> {
    let covered = take(upper, &ViewPath::new(CHANGED_ROOT), &[], layer, store)?;
    layer.deleted.extend(covered);
    Ok(())
}

pub(super) fn collect(upper: &Path, command: &Command, below: &Recorder, store: &Store) -> Result<Layer, Error> {
    let mut layer = Layer::default();
    let mut covered = take(upper, &ViewPath::forge(), &command.discard, &mut layer, store)?;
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
