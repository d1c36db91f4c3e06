//! Makes a link depend on the interface of each built shared library that it has read, in place of all its bytes.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use forge_sandbox::{Ask, Content, Error, Item, View, ViewPath};

use crate::model::Action;
use crate::view::libraries::{is_library_name, needs_of};
use crate::view::{ActionView, ViewEntry, interface};

const BITCODE_MAGIC: &[u8] = b"BC\xc0\xde";

/// Changes the `footprint` of an action with [`Action::is_a_plain_link`], unless that shows more than a linker at work.
pub(super) fn narrow(footprint: &mut BTreeMap<ViewPath, Ask>, action: &Action, view: &ActionView) -> Result<(), Error> {
    if !action.is_a_plain_link {
        return Ok(());
    }
    let read = footprint.iter().filter(|(_, ask)| **ask >= Ask::Content).map(|(path, _)| path);
    let (of_the_project, of_the_toolchain): (Vec<_>, Vec<_>) = read.partition(|path| path.under_forge().is_some());
    let is_a_built_library =
        |path: &&ViewPath| is_library_name(path.name()) && matches!(view.find(path), Ok(Some(ViewEntry::Blob { .. })));
    let mut libraries = Vec::from_iter(of_the_project.iter().copied().filter(is_a_built_library).cloned());
    // GCC compiles and assembles during the link if any object asks for that, and the code may hold an `.incbin`.
    let has_compiled = of_the_toolchain.iter().any(|tool| tool.name() == "lto1");
    if libraries.is_empty() || has_compiled || footprint.values().any(|ask| *ask == Ask::Everything) {
        return Ok(());
    }
    let is_lld = of_the_toolchain.iter().any(|tool| tool.name().contains_str("lld"));
    for path in of_the_project {
        if may_read_whole_libraries(path, is_lld, view)? {
            return Ok(());
        }
    }
    let loaded = loaded_by_the_tools(&of_the_toolchain, action, view)?;
    libraries.retain(|library| !loaded.contains(library));
    for library in libraries {
        footprint.insert(interface::path_of(&library), Ask::Content);
        footprint.insert(library, Ask::Kind);
    }
    Ok(())
}

/// Whether the project's file at `path` is a program, a linker script that may take a library for raw data, or bitcode.
fn may_read_whole_libraries(path: &ViewPath, is_lld: bool, view: &ActionView) -> Result<bool, Error> {
    let name = path.name();
    if name.ends_with(b".o") || name.ends_with(b".a") {
        // lld compiles bitcode during the link even without `-flto`.
        return Ok(is_lld && view.read(path)?.is_some_and(|bytes| bytes.contains_str(BITCODE_MAGIC)));
    }
    match view.look_up(path)? {
        Some(Item::File { .. }) if is_library_name(name) => Ok(false),
        Some(Item::File { mode, .. }) if mode.is_executable() => Ok(true),
        Some(Item::File { .. }) => Ok(view.read(path)?.is_some_and(|text| text.contains_str("binary"))),
        _ => Ok(false),
    }
}

/// The built libraries that the linker itself may run, as it would a `libz.so.1` from `deps`.
fn loaded_by_the_tools(tools: &[&ViewPath], action: &Action, view: &ActionView) -> Result<Vec<ViewPath>, Error> {
    let search_path = action.variable("LD_LIBRARY_PATH").unwrap_or_default();
    let mut folders = Vec::from_iter(search_path.split(':').map(|folder| action.working_folder.join(folder)));
    folders.retain(|folder| !search_path.is_empty() && folder.under_forge().is_some());
    let mut loaded = Vec::new();
    let mut to_examine = Vec::from_iter(tools.iter().filter(|_| !folders.is_empty()).map(|tool| (*tool).clone()));
    while let Some(tool) = to_examine.pop() {
        if !matches!(view.find(&tool)?, Some(ViewEntry::Disk(_) | ViewEntry::Blob { .. })) {
            continue;
        }
        let Content::File(file) = view.open(&tool)? else { continue };
        for name in needs_of(file, &tool).libraries {
            for folder in &folders {
                if let Some(library) = view.resolve(&folder.join(&name))?
                    && !loaded.contains(&library)
                {
                    loaded.push(library.clone());
                    to_examine.push(library);
                }
            }
        }
    }
    Ok(loaded)
}
