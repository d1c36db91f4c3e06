//! Which shared libraries an ELF file needs, and where the loader would look for them.

use std::fs::File;

use bstr::{BString, ByteSlice};
use forge_sandbox::{Content, Error, View, ViewPath};
use object::read::elf::{Dyn, FileHeader, SectionHeader};
use object::{Endianness, ReadCache, elf};

use super::ActionView;

pub fn is_library_name(name: &[u8]) -> bool {
    name.ends_with(b".so") || name.contains_str(".so.")
}

/// What a dynamically linked 64-bit ELF file tells the loader.
#[derive(Default)]
pub(crate) struct Needs {
    /// The names of its libraries.
    pub libraries: Vec<BString>,
    /// The folders of its `RPATH` or `RUNPATH`, in order.
    pub search_path: Vec<ViewPath>,
    /// Where in the file the tag of its `RUNPATH` is.
    pub runpath_tag: Option<usize>,
}

/// Any other kind of file needs nothing.
pub(crate) fn needs_of(file: File, path: &ViewPath) -> Needs {
    parse_needed(&ReadCache::new(file), path).unwrap_or_default()
}

/// The libraries under `/forge` that the loader is likely to load for `program`, in its order, each with the name by which it is
/// asked for. `library_path` has the folders of `LD_LIBRARY_PATH`.
pub fn loaded_libraries(
    program: &ViewPath,
    library_path: &[ViewPath],
    view: &ActionView,
) -> Result<Vec<(BString, ViewPath)>, Error> {
    let mut loaded = vec![(BString::default(), program.clone())];
    let mut search_path = library_path.to_vec();
    let mut next = 0;
    while let Some((_, module)) = loaded.get(next) {
        next += 1;
        let Content::File(file) = view.open(module)? else { continue };
        let needs = needs_of(file, module);
        search_path.extend(needs.search_path);
        for name in needs.libraries {
            for folder in search_path.iter().filter(|folder| folder.under_forge().is_some()) {
                if loaded.iter().all(|(other, _)| *other != name)
                    && let Some(library) = view.resolve(&folder.join(&name))?
                {
                    loaded.push((name.clone(), library));
                }
            }
        }
    }
    Ok(loaded.split_off(1))
}

/// Turns the `RUNPATH` whose tag is at `offset` into an `RPATH`, which the loader also searches for the libraries of the
/// file's libraries.
pub(crate) fn let_libraries_inherit_runpath(file: &mut [u8], offset: usize) {
    file[offset] = elf::DT_RPATH as u8;
}

fn parse_needed(data: &ReadCache<File>, path: &ViewPath) -> Option<Needs> {
    let header = elf::FileHeader64::<Endianness>::parse(data).ok()?;
    let endian = header.endian().ok()?;
    let sections = header.sections(endian, data).ok()?;
    let (entries, string_section) = sections.dynamic(endian, data).ok()??;
    let strings = sections.strings(endian, data, string_section).ok()?;
    let strings_tagged = |tags: &'static [u32]| {
        let tagged = entries.iter().filter(move |entry| entry.tag32(endian).is_some_and(|tag| tags.contains(&tag)));
        tagged.filter_map(move |entry| strings.get(entry.val32(endian)?).ok())
    };
    let origin = path.parent()?;
    let mut search_path = Vec::new();
    for list in strings_tagged(&[elf::DT_RPATH, elf::DT_RUNPATH]) {
        for folder in list.split_str(":").filter(|folder| !folder.is_empty()) {
            search_path.push(ViewPath::new(folder.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin)));
        }
    }
    let section = sections.iter().find(|section| section.sh_type(endian) == elf::SHT_DYNAMIC)?;
    let start = usize::try_from(section.sh_offset(endian)).ok()?;
    let position = entries.iter().position(|entry| entry.tag32(endian) == Some(elf::DT_RUNPATH));
    // The tags differ only in their low byte, which comes first on a little-endian machine.
    let runpath_tag =
        position.filter(|_| header.is_little_endian()).map(|index| start + size_of_val(&entries[..index]));
    Some(Needs { libraries: strings_tagged(&[elf::DT_NEEDED]).map(BString::from).collect(), search_path, runpath_tag })
}
