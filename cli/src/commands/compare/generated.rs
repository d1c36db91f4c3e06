//! Compares what configure and the build have written, in the build folder and among the sources.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use forge_cache::Signature;
use forge_engine::{Problem, ViewPath};
use walkdir::WalkDir;

use super::difference::Topic;
use super::files::{Comparer, File, Listing};
use crate::settings::Settings;

/// What CMake, Ninja, CTest, CPack, Git and Python keep for themselves, in any folder. `docs/comparing.md` has this list.
const BOOKKEEPING: [&str; 10] = [
    ".git",
    ".ninja_deps",
    ".ninja_log",
    "CMakeCache.txt",
    "CMakeFiles",
    "DartConfiguration.tcl",
    "_CPack_Packages",
    "__pycache__",
    "build.ninja",
    "cmake_install.cmake",
];
/// A compile may read such a file, wherever it is. CMake keeps unity sources and precompiled headers in `CMakeFiles`.
const SOURCE_EXTENSIONS: [&str; 6] = [".c", ".cpp", ".cxx", ".h", ".hpp", ".hxx"];

pub fn compare_build_folders(comparer: &mut Comparer<'_>) -> Result<(), Problem> {
    let places = &comparer.plain.places;
    let mut plain = Listing::of(&places.build())?.normalised(places);
    let mut forge = Listing::of(&comparer.result.path("build"))?;
    let declared = comparer.result.project.custom_outputs();
    for listing in [&mut plain, &mut forge] {
        listing.0.retain(|name, _| !is_bookkeeping(name) || declared.contains(&ViewPath::build().join(name)));
    }
    comparer.compare(Topic::Generated, "build/", &plain, &forge)
}

fn is_bookkeeping(path: &[u8]) -> bool {
    let is_a_source = SOURCE_EXTENSIONS.iter().any(|extension| path.ends_with_str(extension));
    for name in path.split_str("/") {
        if name == b"CMakeFiles" && is_a_source {
            continue;
        }
        if BOOKKEEPING.iter().any(|known| known.as_bytes() == name) {
            return true;
        }
    }
    false
}

/// What `stat` says of all that is under `top`, by relative path.
pub fn signatures(top: &Path) -> io::Result<BTreeMap<BString, Signature>> {
    let mut signatures = BTreeMap::new();
    for entry in WalkDir::new(top).min_depth(1).into_iter().filter_entry(|entry| entry.file_name() != ".git") {
        let entry = entry?;
        let name = entry.path().strip_prefix(top).unwrap_or(entry.path()).as_os_str().as_bytes();
        signatures.insert(name.into(), Signature::of(&entry.metadata()?));
    }
    Ok(signatures)
}

/// Compares each path of the workspace that either side has written or removed. `before` is from before the plain build.
pub fn compare_sources(
    comparer: &mut Comparer<'_>,
    before: &BTreeMap<BString, Signature>,
    settings: &Settings,
) -> Result<(), Problem> {
    let copy = &comparer.plain.places.sources;
    let deleted = &comparer.result.deleted_sources;
    let after = signatures(copy)?;
    let mut forge = Listing::of(&comparer.result.path("src"))?;
    let mut touched = BTreeSet::from_iter(forge.0.keys().chain(deleted).cloned());
    for name in before.keys().chain(after.keys()) {
        if before.get(name) != after.get(name) {
            touched.insert(name.clone());
        }
    }
    touched.retain(|name| !is_bookkeeping(name));
    forge.0.retain(|name, _| touched.contains(name));

    let workspace = settings.workspace();
    let mut plain = Listing::default();
    for name in touched {
        let relative = Path::new(OsStr::from_bytes(&name));
        let is_deleted = relative.ancestors().any(|path| deleted.contains(path.as_os_str().as_bytes().as_bstr()));
        let original = settings.root.join(&name);
        // What forge has left alone is as the user has it.
        if !forge.0.contains_key(&name) && !is_deleted && !workspace.excludes(&original) {
            forge.0.extend(File::at(original.as_path().to_owned()).map(|file| (name.clone(), file)));
        }
        let Some(file) = File::at(copy.join(relative)) else { continue };
        // A folder of the sources is only on the way to what was written, and neither build has chosen its mode.
        if file.is_folder() && before.contains_key(&name) && forge.0.get(&name).is_some_and(File::is_folder) {
            forge.0.remove(&name);
            continue;
        }
        plain.0.insert(name, file);
    }
    comparer.compare(Topic::Generated, "src/", &plain, &forge)
}
