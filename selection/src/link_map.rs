//! Reads the map that GNU ld, gold or lld writes for `-Map`.

use bstr::ByteSlice;

use crate::{NotUnderstood, Result};

/// A section of an input file that is not empty, and where the linker has put it.
#[derive(Debug, PartialEq)]
pub(crate) struct MapEntry<'a> {
    /// An object's path, or `ARCHIVE(MEMBER)`.
    pub file: &'a [u8],
    pub section: &'a [u8],
    pub address: u64,
    pub size: u64,
}

pub(crate) fn parse(map: &[u8]) -> Result<Vec<MapEntry<'_>>> {
    let mut entries = if map.trim_ascii_start().starts_with(b"VMA ") {
        map.lines().filter_map(lld_entry).collect()
    } else {
        // What comes before this heading includes the sections that were discarded.
        let start = ["\nLinker script and memory map\n", "Memory map\n"].iter().find_map(|heading| map.find(heading));
        gnu_entries(&map[start.ok_or_else(|| NotUnderstood::new("its linker is not GNU ld, gold or lld"))?..])
    };
    entries.retain(|entry| entry.size > 0 && entry.file != b"<internal>" && !entry.file.is_empty());
    Ok(entries)
}

/// The first word of `text`, and what follows the spaces after it.
fn split_word(text: &[u8]) -> (&[u8], &[u8]) {
    let text = text.trim_ascii_start();
    let (word, rest) = text.split_at(text.find_byte(b' ').unwrap_or(text.len()));
    (word, rest.trim_ascii_start())
}

fn hexadecimal(digits: &[u8]) -> Option<u64> {
    u64::from_str_radix(digits.to_str().ok()?, 16).ok()
}

/// A line has two addresses, a size, an alignment and `FILE:(SECTION)`.
fn lld_entry(line: &[u8]) -> Option<MapEntry<'_>> {
    let (address, rest) = split_word(line);
    let (_, rest) = split_word(rest);
    let (size, rest) = split_word(rest);
    let (_, place) = split_word(rest);
    let (file, section) = place.strip_suffix(b")")?.rsplit_once_str(":(")?;
    // A demangled symbol may hold `::(anonymous namespace)`.
    if file.ends_with(b":") || section.contains(&b' ') {
        return None;
    }
    Some(MapEntry { file, section, address: hexadecimal(address)?, size: hexadecimal(size)? })
}

/// An entry is one space, a section, an address, a size and a file. A long section's name has a line of its own.
fn gnu_entries(map: &[u8]) -> Vec<MapEntry<'_>> {
    let mut entries = Vec::new();
    let mut name_on_last_line = None;
    for line in map.lines() {
        let starts_an_entry = matches!(line, [b' ', first, ..] if *first != b' ' && *first != b'*');
        let (section, rest) = match name_on_last_line.take() {
            _ if starts_an_entry => split_word(line),
            Some(section) => (section, line),
            None => continue,
        };
        if rest.is_empty() {
            name_on_last_line = Some(section);
        }
        let (address, rest) = split_word(rest);
        let (size, file) = split_word(rest);
        let number = |word: &[u8]| hexadecimal(word.strip_prefix(b"0x")?);
        if let (Some(address), Some(size)) = (number(address), number(size)) {
            entries.push(MapEntry { file, section, address, size });
        }
    }
    entries
}
