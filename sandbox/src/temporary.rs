//! `/tmp`, which holds the home folder too, and `/dev/shm`.
//!
//! The steps of a plain build share these folders, so one step may leave a file there for another. A layer holds only
//! paths under `/forge`, so the file `/tmp/x` is `/forge/temporary/tmp/x` in layers, views and footprints.

use std::path::PathBuf;

use bstr::ByteSlice;
use forge_cache::Store;

use crate::upper::{self, UpperEntry};
use crate::{Command, Error, Layer, ViewPath};

pub const TMP: &str = "/tmp";
pub const HOME: &str = "/tmp/home";
pub const SHARED_MEMORY: &str = "/dev/shm";
/// Where a view has the temporary folders.
pub const IN_VIEW: &str = "/forge/temporary";
/// For what forge's own wrappers write. It is never kept.
pub const FORGES_OWN: &str = "/tmp/home/.cache/forge";

/// The paths that start with one of these are never kept. They are caches and locks that change no result, and keeping
/// them would make each user of a tool wait for the one before.
const NEVER_KEPT: [&str; 24] = [
    FORGES_OWN,
    "/dev/shm/__KMP_REGISTERED_LIB_",
    "/dev/shm/rocm_smi_",
    "/tmp/home/.cache/ccache",
    "/tmp/home/.cache/clang",
    "/tmp/home/.cache/comgr",
    "/tmp/home/.cache/fontconfig",
    "/tmp/home/.cache/go-build",
    "/tmp/home/.cache/matplotlib",
    "/tmp/home/.cache/mesa_shader_cache",
    "/tmp/home/.cache/miopen",
    "/tmp/home/.cache/pip",
    "/tmp/home/.cache/pocl",
    "/tmp/home/.cache/sccache",
    "/tmp/home/.ccache",
    "/tmp/home/.config/miopen/",
    "/tmp/home/.cupy/",
    "/tmp/home/.nv/",
    "/tmp/home/.triton/",
    "/tmp/hsperfdata_",
    "/tmp/ompi.",
    "/tmp/pytest-of-",
    "/tmp/sccache/",
    "/tmp/torchinductor_",
];

/// Where a view has what a command finds at `path`. That is `path` itself, outside the temporary folders.
pub fn in_view(path: &ViewPath) -> ViewPath {
    if path.under(TMP).is_some() || path.under(SHARED_MEMORY).is_some() {
        ViewPath::new([IN_VIEW.as_bytes(), path.as_bytes()].concat())
    } else {
        path.clone()
    }
}

/// The reverse of [`in_view`].
pub fn in_sandbox(path: &ViewPath) -> ViewPath {
    path.under(IN_VIEW).map_or_else(|| path.clone(), ViewPath::new)
}

/// The folders of the view that `command` finds made, for its temporary folders that come from the view.
pub(crate) fn initial_folders(command: &Command) -> Vec<ViewPath> {
    let mut folders = Vec::new();
    for folder in [TMP, HOME, SHARED_MEMORY].map(ViewPath::new) {
        if command.has_temporary_from_view(&folder) {
            folders.push(in_view(&folder));
        }
    }
    folders
}

/// Whether `entry` is in a temporary folder, and must stay out of the layer of `command`.
pub(crate) fn is_thrown_away(entry: &UpperEntry, command: &Command) -> bool {
    if entry.path.under(IN_VIEW).is_none() {
        return false;
    }
    let path = in_sandbox(&entry.path);
    let as_a_folder = [path.as_bytes(), b"/"].concat();
    !command.leaves_temporary_files
        || NEVER_KEPT.iter().any(|start| as_a_folder.starts_with_str(start))
        || command.mounts.iter().any(|(mount_point, _)| path.under(mount_point).is_some())
}

/// Completes `layer` with what `command` has left in the temporary folders that do not come from the view. `fresh` has
/// each of those with its place on disk.
pub(crate) fn collect(
    fresh: &[(ViewPath, PathBuf)],
    command: &Command,
    layer: &mut Layer,
    store: &Store,
) -> Result<(), Error> {
    if !command.leaves_temporary_files {
        layer.deleted.retain(|path| path.under(IN_VIEW).is_none());
        return Ok(());
    }
    for (folder, on_disk) in fresh {
        for entry in upper::scan(on_disk, &in_view(folder))? {
            if !is_thrown_away(&entry, command) {
                entry.keep(layer, command, store)?;
            }
        }
    }

    // A layer has a temporary folder only if it has something to put there, since later commands are slower with one.
    let mut made_by_others = Vec::from([FORGES_OWN, "/tmp/home/.config", SHARED_MEMORY].map(ViewPath::new));
    made_by_others.extend(command.mounts.iter().map(|(mount_point, _)| mount_point.clone()));
    for path in &made_by_others {
        let folders = std::iter::successors(Some(in_view(path)), ViewPath::parent);
        for folder in folders.take_while(|folder| folder.under(IN_VIEW).is_some()) {
            let relative = folder.under_forge().unwrap_or_default();
            if layer.get(&folder).is_some_and(|entry| entry.is_folder()) && layer.written.inside(relative).count() == 0
            {
                layer.written.remove(relative);
            }
        }
    }
    Ok(())
}
