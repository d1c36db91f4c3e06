//! Adds to a CMake target's folder of `forge-out` what it takes to run and debug its programs by hand.
//!
//! Other targets get the files as they were built, so none of this is in any key.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bstr::{BString, ByteSlice};
use forge_cache::{Digest, Entry, References, Store, Tree, Whole};
use forge_engine::{ActionView, Item, Problem, RunError, View, ViewPath, is_library_name};
use object::read::elf::{FileHeader, SectionHeader};
use object::{Endianness, ReadCache, ReadRef, elf};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

/// Raise it when [`for_debuggers`] changes.
const VERSION: u32 = 1;

const SOURCES: &[u8] = b"/forge/src";
/// It leads to a debugger's working folder. It is as long as [`SOURCES`], so nothing in the file has to move.
const HERE: &[u8] = b"././././/.";
/// The starts of the names of the sections that hold paths. In a `.dwo` file the names end in `.dwo`.
const SECTIONS_WITH_PATHS: [&str; 2] = [".debug_str", ".debug_line"];

/// The names of what CMake keeps for itself in a build folder.
const CMAKES_OWN: [&str; 7] = [
    "CMakeCache.txt",
    "CMakeFiles",
    "DartConfiguration.tcl",
    "Testing",
    "_deps",
    "compile_commands.json",
    "install_manifest.txt",
];
/// The endings of objects and static libraries, which are most of a build folder.
const INTERMEDIATE: [&str; 2] = [".a", ".o"];
/// The endings of the other files that a build puts right beside a program for its own use. A folder of data may hold such
/// files too, such as the headers of kernels that are compiled at run time.
const FOR_THE_BUILD: [&str; 9] = [".c", ".cc", ".cmake", ".cpp", ".cxx", ".d", ".h", ".hpp", ".ninja"];
/// The endings of the folders in which `ExternalProject` and Qt's generators work.
const WORK_FOLDERS: [&str; 2] = ["-prefix", "_autogen"];

/// A program, a library or a `.dwo` file, as a debugger at the top of the checkout needs it.
#[derive(Serialize, Deserialize)]
struct ForDebuggers {
    file: Digest,
    /// The files that hold its split DWARF, by their paths from the build folder.
    split_files: Vec<BString>,
}

impl Whole for ForDebuggers {
    fn refer(&self, store: &Store, references: &mut References) -> forge_cache::Result<()> {
        self.file.refer(store, references)
    }
}

/// `tree` has a target's files at their places in the build folder of `view`.
pub(crate) fn complete(tree: &mut Tree, view: &ActionView) -> Result<(), Problem> {
    let mut programs = Vec::new();
    for (place, entry) in tree.iter() {
        if matches!(entry, Entry::File { mode, .. } if mode.is_executable()) && !is_a_library(place) {
            programs.push(place.clone());
        }
    }
    for folder in BTreeSet::from_iter(programs.iter().map(|program| folder_of(program))) {
        add_data(tree, folder, view)?;
    }
    // A file such as `app.sha256` or `app.sig` may vouch for the bytes of `app`.
    let vouched_for = FxHashSet::from_iter(tree.iter().filter_map(|(place, entry)| {
        Some(BString::from(place.rsplit_once_str(".").filter(|_| entry.blob().is_some())?.0))
    }));
    let libraries = Vec::from_iter(tree.iter().map(|(place, _)| place).filter(|place| is_a_library(place)).cloned());
    for place in programs.into_iter().chain(libraries) {
        let Some(&Entry::File { digest, mode }) = tree.get(&place) else { continue };
        let ForDebuggers { file, split_files } = for_debuggers(digest, &view.world().store)?;
        if !vouched_for.contains(&place) {
            tree.insert(&place, Entry::File { digest: file, mode });
        }
        add_split_dwarf(tree, &place, &split_files, view)?;
    }
    Ok(())
}

fn is_a_library(place: &[u8]) -> bool {
    is_library_name(ViewPath::new(place).name())
}

/// The folder of the view that holds the file at `place`.
fn folder_of(place: &[u8]) -> ViewPath {
    ViewPath::build().join(place).join("..")
}

/// Adds what the build has put in a program's `folder`, apart from its own files and the folders of other targets.
fn add_data(tree: &mut Tree, folder: ViewPath, view: &ActionView) -> Result<(), Problem> {
    let entries_of = |folder: &ViewPath| {
        view.list(folder).map(|listing| Vec::from_iter(listing.iter().map(|(name, _)| folder.join(name))))
    };
    let mut paths = entries_of(&folder)?;
    paths
        .retain(|path| !has_an_ending(path, &FOR_THE_BUILD) || matches!(view.look_up(path), Ok(Some(Item::Folder(_)))));
    let mut visited = FxHashSet::from_iter([folder]);
    while let Some(path) = paths.pop() {
        let place = path.relative_to(&ViewPath::build());
        let is_left_out = CMAKES_OWN.iter().any(|own| path.name() == *own)
            || has_an_ending(&path, &INTERMEDIATE)
            || tree.get(&place).is_some_and(|entry| !entry.is_folder());
        if is_left_out || !visited.insert(path.clone()) {
            continue;
        }
        let entry = match view.entry(&path) {
            Ok(Some(entry)) => entry,
            // No test could read a file with two unordered writers either.
            Ok(None) | Err(RunError::Ambiguous { .. }) => continue,
            Err(error) => return Err(error.into()),
        };
        match entry {
            Entry::Folder(_)
                if has_an_ending(&path, &WORK_FOLDERS) || view.look_up(&path.join("CMakeFiles"))?.is_some() => {}
            Entry::Folder(_) => {
                tree.insert(&place, entry);
                paths.extend(entries_of(&path)?);
            }
            Entry::Link(target) => {
                let folder = path.join("..");
                paths.extend(
                    Some(folder.join(&target)).filter(|destination| destination.under(ViewPath::build()).is_some()),
                );
                tree.insert(&place, Entry::Link(link_outside(&folder, target, view)));
            }
            Entry::File { .. } => tree.insert(&place, entry),
        }
    }
    Ok(())
}

fn has_an_ending(path: &ViewPath, endings: &[&str]) -> bool {
    endings.iter().any(|ending| path.name().ends_with_str(ending))
}

/// What a link in `folder` must have as its `target` in order to lead to the same file from `forge-out`.
fn link_outside(folder: &ViewPath, target: BString, view: &ActionView) -> BString {
    let destination = folder.join(&target).without_checkout_name();
    if let Some(source) = destination.under(ViewPath::sources()) {
        view.world().workspace.root.join(source).as_bytes().into()
    } else if destination.under(ViewPath::build()).is_some() {
        destination.relative_to(folder)
    } else {
        target
    }
}

/// GDB looks for a `.dwo` file by its path from the folder of the program at `place`.
fn add_split_dwarf(tree: &mut Tree, place: &[u8], split_files: &[BString], view: &ActionView) -> Result<(), Problem> {
    let folder = folder_of(place);
    for name in split_files {
        let beside = folder.join(name);
        if let Some(beside) = beside.under(ViewPath::build())
            && let Some(Entry::File { digest, mode }) = view.entry(&ViewPath::build().join(name))?
        {
            tree.insert(beside, Entry::File { digest: for_debuggers(digest, &view.world().store)?.file, mode });
        }
    }
    Ok(())
}

fn for_debuggers(file: Digest, store: &Store) -> Result<ForDebuggers, Problem> {
    store.remember(&("for debuggers", VERSION, file), || {
        let sections = sections_with_paths(&ReadCache::new(store.open_blob(&file)?)).unwrap_or_default();
        let mut split_files = Vec::new();
        if sections.is_empty() {
            return Ok(ForDebuggers { file, split_files });
        }
        // A library with debug information may have gigabytes, so only the sections that change are held in memory.
        let mut copy = store.temporary_file()?;
        std::io::copy(&mut store.open_blob(&file)?, copy.as_file_mut())?;
        for (range, has_names_too) in sections.into_iter().filter(|(range, _)| range.end <= file.size) {
            let mut section = vec![0; (range.end - range.start) as usize];
            copy.as_file().read_exact_at(&mut section, range.start)?;
            make_paths_relative(&mut section, has_names_too);
            copy.as_file().write_all_at(&section, range.start)?;
            let names = section.split_str("\0").filter(|text| text.ends_with(b".dwo") && !text.starts_with(b"/"));
            split_files.extend(names.map(BString::from));
        }
        Ok(ForDebuggers { file: store.add_file(copy.path())?, split_files })
    })
}

/// Where each of the [`SECTIONS_WITH_PATHS`] is in `file`, and whether it holds the names of variables too. `None` if the
/// file is to stay as it is.
fn sections_with_paths<'a>(file: impl ReadRef<'a>) -> Option<Vec<(Range<u64>, bool)>> {
    let header = elf::FileHeader64::<Endianness>::parse(file).ok()?;
    let endian = header.endian().ok()?;
    let sections = header.sections(endian, file).ok()?;
    let mut found = Vec::new();
    for section in sections.iter() {
        let name = sections.section_name(endian, section).ok()?;
        // A program has the checksum of the separate file that holds its debug information, which has no code.
        if name == b".text" && section.sh_type(endian) == elf::SHT_NOBITS {
            return None;
        }
        let is_plain = section.sh_flags(endian) & u64::from(elf::SHF_COMPRESSED | elf::SHF_ALLOC) == 0;
        if is_plain && SECTIONS_WITH_PATHS.iter().any(|start| name.starts_with_str(start)) {
            let (start, size) = section.file_range(endian)?;
            found.push((start..start.checked_add(size)?, name.starts_with(b".debug_str")));
        }
    }
    Some(found)
}

/// A linker stores a string that is the end of another only once. So in a section that `has_names_too`, the bare folder
/// stays as it is: a variable named `src` would change with it.
fn make_paths_relative(section: &mut [u8], has_names_too: bool) {
    for start in Vec::from_iter(section.find_iter(SOURCES)) {
        let end = start + SOURCES.len();
        let starts_a_string = start == 0 || !section[start - 1].is_ascii_graphic();
        let is_the_folder = section.get(end) == Some(&b'/') || (section.get(end) == Some(&0) && !has_names_too);
        if starts_a_string && is_the_folder {
            section[start..end].copy_from_slice(HERE);
        }
    }
}
