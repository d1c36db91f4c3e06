//! Compares what two programs or libraries tell the loader: where to look, and for what.

use std::io;
use std::path::Path;

use bstr::{BString, ByteSlice};
use object::read::elf::{Dyn, FileHeader};
use object::{Endianness, ReadCache, elf};

use super::difference::Topic;
use super::files::Comparer;

const TAGS: [(u32, &str); 4] =
    [(elf::DT_RPATH, "RPATH"), (elf::DT_RUNPATH, "RUNPATH"), (elf::DT_SONAME, "SONAME"), (elf::DT_NEEDED, "NEEDED")];

/// Two binary files that are not ELF have nothing to compare.
pub fn compare(comparer: &mut Comparer<'_>, topic: Topic, subject: &str, plain: &Path, forge: &Path) -> io::Result<()> {
    let plain = dynamic_strings(plain)?;
    let forge = dynamic_strings(forge)?;
    let places = &comparer.plain.places;
    for (tag, name) in TAGS {
        // CMake replaces the RPATH of a program in the build folder when it installs it.
        if topic == Topic::Generated && matches!(tag, elf::DT_RPATH | elf::DT_RUNPATH) {
            continue;
        }
        let plain = places.normalise_plain(&values_of(&plain, tag));
        let forge = places.normalise_forge(&values_of(&forge, tag));
        if plain != forge {
            comparer.differences.add(topic, subject, name, &plain.to_str_lossy(), &forge.to_str_lossy());
        }
    }
    Ok(())
}

fn values_of(strings: &[(u32, BString)], wanted: u32) -> Vec<u8> {
    let values = Vec::from_iter(strings.iter().filter(|(tag, _)| *tag == wanted).map(|(_, value)| value));
    if values.is_empty() { b"(none)".to_vec() } else { bstr::join(" ", values) }
}

/// Each entry of the file's dynamic section that holds a string, with its tag.
fn dynamic_strings(path: &Path) -> io::Result<Vec<(u32, BString)>> {
    let data = ReadCache::new(fs_err::File::open(path)?);
    let found = parse::<elf::FileHeader64<Endianness>>(&data).or_else(|| parse::<elf::FileHeader32<Endianness>>(&data));
    Ok(found.unwrap_or_default())
}

fn parse<Header: FileHeader<Endian = Endianness>>(data: &ReadCache<fs_err::File>) -> Option<Vec<(u32, BString)>> {
    let header = Header::parse(data).ok()?;
    let endian = header.endian().ok()?;
    let sections = header.sections(endian, data).ok()?;
    let (entries, string_section) = sections.dynamic(endian, data).ok()??;
    let strings = sections.strings(endian, data, string_section).ok()?;
    let mut found = Vec::new();
    for entry in entries.iter().filter(|entry| entry.is_string(endian)) {
        found.push((entry.tag32(endian)?, strings.get(entry.val32(endian)?).ok()?.into()));
    }
    Some(found)
}
