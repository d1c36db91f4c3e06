//! Copies the workspace for the plain build, so that nothing that the build does can reach the user's checkout.

use std::ffi::{OsStr, OsString};
use std::fs::{FileTimes, Metadata, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use forge_engine::Problem;
use fs_err::os::unix::fs::symlink;
use walkdir::WalkDir;

use super::repository;
use crate::settings::Settings;

/// Copies the workspace to its own path below `place`, and gives the root of the copy.
///
/// Beside the copy and each folder above it are links to what the machine has there, so `../` leads where it did.
pub fn copy_workspace(settings: &Settings, place: &Path, with_git: bool) -> Result<PathBuf, Problem> {
    let root = settings.root.as_path();
    let top = repository::top_of(root);
    let top_copy = mirror_surroundings(&top, place)?;
    let root_copy = top_copy.join(root.strip_prefix(&top).unwrap_or(Path::new(""))).components().collect::<PathBuf>();

    let workspace = settings.workspace();
    let is_wanted = |path: &Path| {
        let in_git = path.strip_prefix(root).is_ok_and(|rest| rest.iter().any(|name| name == ".git"));
        if in_git { with_git } else { !workspace.excludes(&path.into()) }
    };
    fs_err::create_dir_all(&root_copy)?;
    copy_tree(root, &root_copy, &is_wanted)?;
    if top != root {
        repository::copy_the_rest(&top, root, &top_copy, with_git)?;
    }
    redirect_links(&top, &top_copy)?;
    repository::settle(&top, &top_copy)?;
    Ok(root_copy)
}

/// Makes the folders of the path `top` below `place`, with links to all else that is in them. Gives the last.
fn mirror_surroundings(top: &Path, place: &Path) -> io::Result<PathBuf> {
    let mut real = PathBuf::from("/");
    let mut mirror = place.to_owned();
    for name in top.iter().skip(1) {
        let own_name = unquoted(name);
        fs_err::create_dir_all(mirror.join(&own_name))?;
        // A folder above the workspace may be closed to listing.
        for entry in real.read_dir().into_iter().flatten().flatten() {
            let entry_name = entry.file_name();
            if entry_name != own_name && entry_name != name && entry_name != ".git" {
                symlink(entry.path(), mirror.join(entry_name))?;
            }
        }
        if name != own_name {
            symlink(&own_name, mirror.join(name))?;
        }
        real.push(name);
        mirror.push(own_name);
    }
    Ok(mirror)
}

/// A name that CMake does not quote, as it does not quote `/forge/src`. Quotes would be a difference in every file.
fn unquoted(name: &OsStr) -> OsString {
    name.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "_").into()
}

/// Copies the file, link or folder `from` with its modes and times. What `is_wanted` refuses is left out whole.
pub fn copy_tree(from: &Path, to: &Path, is_wanted: &dyn Fn(&Path) -> bool) -> io::Result<()> {
    if let Some(parent) = to.parent() {
        fs_err::create_dir_all(parent)?;
    }
    let mut folders = Vec::new();
    for entry in WalkDir::new(from).follow_root_links(false).into_iter().filter_entry(|entry| is_wanted(entry.path())) {
        let entry = entry?;
        let mut destination = to.to_owned();
        destination.extend(entry.path().strip_prefix(from).unwrap_or(Path::new("")));
        let metadata = entry.metadata()?;
        if metadata.is_dir() {
            fs_err::create_dir_all(&destination)?;
            folders.push((destination, metadata));
            continue;
        }
        if destination.symlink_metadata().is_ok() {
            fs_err::remove_file(&destination)?;
        }
        if metadata.is_symlink() {
            symlink(fs_err::read_link(entry.path())?, &destination)?;
        } else if metadata.is_file() {
            fs_err::copy(entry.path(), &destination)?;
            set_times(&destination, &metadata)?;
        }
    }
    // A folder's time changes while it is filled, and its mode may forbid that.
    for (folder, metadata) in folders.iter().rev() {
        set_times(folder, metadata)?;
        fs_err::set_permissions(folder, metadata.permissions())?;
    }
    Ok(())
}

fn set_times(path: &Path, like: &Metadata) -> io::Result<()> {
    let times = FileTimes::new().set_accessed(like.accessed()?).set_modified(like.modified()?);
    fs_err::File::open(path)?.file().set_times(times)
}

/// Points each link of the copy that leads into the real checkout at the same place in the copy.
fn redirect_links(top: &Path, top_copy: &Path) -> io::Result<()> {
    for entry in WalkDir::new(top_copy) {
        let entry = entry?;
        if !entry.path_is_symlink() {
            continue;
        }
        // A link may lead to a file that the build has yet to write.
        let destination = entry.path().canonicalize().or_else(|_| fs_err::read_link(entry.path()))?;
        if !destination.starts_with(top_copy)
            && let Ok(inside) = destination.strip_prefix(top)
        {
            fs_err::remove_file(entry.path())?;
            symlink(top_copy.join(inside), entry.path())?;
        }
    }
    Ok(())
}

/// Opens every folder under `top` to its owner, since a read-only one cannot be emptied.
pub fn make_removable(top: &Path) {
    for entry in WalkDir::new(top).into_iter().flatten() {
        if entry.file_type().is_dir() {
            std::fs::set_permissions(entry.path(), Permissions::from_mode(0o700)).ok();
        }
    }
}
