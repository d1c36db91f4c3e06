//! Which shared libraries an ELF file needs, and where the loader would look for them.

use std::fs::File;

use bstr::ByteSlice;
use forge_sandbox::ViewPath;
use object::read::elf::{Dyn, FileHeader};
use object::{Endianness, ReadCache, elf};

pub(crate) fn is_library_name(name: &[u8]) -> bool {
    name.ends_with(b".so") || name.contains_str(".so.")
}

/// For each library that `file` needs, its possible paths along the file's own search path, in order. Empty unless the
/// file is a dynamically linked 64-bit ELF file.
pub(crate) fn needed_by(file: File, path: &ViewPath) -> Vec<Vec<ViewPath>> {
    parse_needed(&ReadCache::new(file), path).unwrap_or_default()
}

fn parse_needed(data: &ReadCache<File>, path: &ViewPath) -> Option<Vec<Vec<ViewPath>>> {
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
    let mut libraries = Vec::new();
    for name in strings_tagged(&[elf::DT_NEEDED]) {
        libraries.push(search_path.iter().map(|folder| folder.join(name)).collect());
    }
    Some(libraries)
}
