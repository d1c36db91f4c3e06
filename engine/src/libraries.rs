//! Which shared libraries an ELF file needs, and where the loader would look for them.

use std::fs::File;

use bstr::ByteSlice;
use forge_sandbox::ViewPath;
use object::read::elf::{Dyn, FileHeader};
use object::{Endianness, ReadCache, elf};

pub(crate) fn is_named_like_one(name: &[u8]) -> bool {
    name.ends_with(b".so") || name.contains_str(".so.")
}

/// For each library, its possible paths along the file's own search path, in order. Nothing if the file is no
/// dynamically linked 64-bit ELF file.
pub(crate) fn needed_by(file: File, path: &ViewPath) -> Vec<Vec<ViewPath>> {
    read(&ReadCache::new(file), path).unwrap_or_default()
}

fn read(data: &ReadCache<File>, path: &ViewPath) -> Option<Vec<Vec<ViewPath>>> {
    let header = elf::FileHeader64::<Endianness>::parse(data).ok()?;
    let endian = header.endian().ok()?;
    let sections = header.sections(endian, data).ok()?;
    let (entries, strings) = sections.dynamic(endian, data).ok()??;
    let strings = sections.strings(endian, data, strings).ok()?;
    let texts = |tags: &'static [u32]| {
        let tagged = entries.iter().filter(move |entry| entry.tag32(endian).is_some_and(|tag| tags.contains(&tag)));
        tagged.filter_map(move |entry| strings.get(entry.val32(endian)?).ok())
    };
    let origin = path.parent()?;
    let folders: Vec<_> = texts(&[elf::DT_RPATH, elf::DT_RUNPATH])
        .flat_map(|list| list.split_str(":"))
        .filter(|folder| !folder.is_empty())
        .map(|folder| ViewPath::new(folder.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin)))
        .collect();
    Some(texts(&[elf::DT_NEEDED]).map(|name| folders.iter().map(|folder| folder.join(name)).collect()).collect())
}
