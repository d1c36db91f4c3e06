//! Rewrites an object file so that each constant array has pages of its own. No flag of a compiler or of a linker does this.
//!
//! The cache holds the rewritten objects, so raise [`crate::VERSION`] whenever this file's output changes.

use std::collections::BTreeMap;

use object::elf::{self, FileHeader64, Rela64, SectionHeader64, Sym64};
use object::{LittleEndian as LE, Pod};

use crate::arrays::{PAGE_SIZE, is_a_constant_array};
use crate::object_file::{InputSection, InputSymbol, ObjectFile};

/// What surrounds an array on its pages. Zeros would end a text whose own NUL has been lost.
const FILLER: u8 = 0xa5;
/// An object with more constants than this holds no kernels, and would only grow.
const MOST_IN_AN_OBJECT: usize = 1024;
/// In bytes. An array grows by its alignment, so one with more than this is left alone.
const LARGEST_ALIGNMENT: u64 = 64 << 10;

/// The object `file` with each constant array on pages of its own. `None` if there is nothing to change.
pub fn give_arrays_their_own_pages(file: &[u8]) -> Option<Vec<u8>> {
    let object = ObjectFile::parse(file).ok()?;
    let arrays = arrays_in(&object);
    // `move_references` can adjust only relocations of the usual form, RELA.
    let has_other_relocations = object.sections.iter().any(|it| matches!(it.kind, elf::SHT_REL | elf::SHT_CREL));
    if arrays.is_empty() || arrays.len() > MOST_IN_AN_OBJECT || has_other_relocations {
        return None;
    }
    let mut changed = file.to_vec();
    for (position, array) in &arrays {
        // The longer section goes to the end of the file, so that no other has to move.
        let offset = changed.len().next_multiple_of(size_of::<u64>());
        let margin = margin_of(array);
        // At least one byte of filler follows the array.
        let size = (margin + array.size + 1).next_multiple_of(PAGE_SIZE);
        changed.resize(offset + margin as usize, FILLER);
        changed.extend_from_slice(array.data);
        changed.resize(offset + size as usize, FILLER);
        let header = &mut section_headers(&mut changed, &object)?[*position];
        header.sh_offset.set(LE, offset as u64);
        header.sh_size.set(LE, size);
        // The section starts at a multiple of twice the margin, so the array is aligned to the margin and no more.
        header.sh_addralign.set(LE, (2 * margin).max(PAGE_SIZE));
    }
    move_references(&mut changed, &object, &arrays)?;
    Some(changed)
}

/// The constant arrays, by the positions of their sections.
fn arrays_in<'a>(object: &'a ObjectFile<'a>) -> BTreeMap<usize, &'a InputSection<'a>> {
    let mut arrays = BTreeMap::new();
    for symbol in object.symbols.iter().filter(|symbol| symbol.is_named()) {
        let Some(position) = symbol.section else { continue };
        let section = &object.sections[position];
        // A section whose name the project has chosen may be a part of a table that a linker script gathers.
        let has_its_usual_name = section.name.strip_prefix(b".rodata.") == Some(symbol.name);
        if is_a_constant_array(section) && has_its_usual_name && section.alignment <= LARGEST_ALIGNMENT {
            arrays.insert(position, section);
        }
    }
    arrays
}

/// How far into its pages an array starts. There it has the alignment that it asks for and no more, so a case that needs more
/// fails, as it may in a plain build.
fn margin_of(array: &InputSection<'_>) -> u64 {
    array.alignment.max(1)
}

/// Adds each array's margin to its symbols, and to the relocations that count from the start of its section.
fn move_references(
    file: &mut [u8],
    object: &ObjectFile<'_>,
    arrays: &BTreeMap<usize, &InputSection<'_>>,
) -> Option<()> {
    let margin_at = |symbol: &InputSymbol<'_>| arrays.get(&symbol.section?).map(|array| margin_of(array));
    for header in section_headers(file, object)?.to_vec() {
        if header.sh_type.get(LE) == elf::SHT_SYMTAB {
            for (entry, symbol) in entries_of::<Sym64<LE>>(file, &header)?.iter_mut().zip(&object.symbols) {
                if let Some(margin) = margin_at(symbol).filter(|_| symbol.kind != elf::STT_SECTION) {
                    entry.st_value.set(LE, symbol.value + margin);
                }
            }
        } else if header.sh_type.get(LE) == elf::SHT_RELA {
            for entry in entries_of::<Rela64<LE>>(file, &header)? {
                let symbol = object.symbols.get(entry.r_sym(LE, false) as usize)?;
                if let Some(margin) = margin_at(symbol).filter(|_| symbol.kind == elf::STT_SECTION) {
                    entry.r_addend.set(LE, entry.r_addend.get(LE) + margin.cast_signed());
                }
            }
        }
    }
    Some(())
}

fn section_headers<'a>(file: &'a mut [u8], object: &ObjectFile<'_>) -> Option<&'a mut [SectionHeader64<LE>]> {
    let (file_header, _) = object::from_bytes::<FileHeader64<LE>>(file).ok()?;
    let start = file_header.e_shoff.get(LE) as usize;
    let (headers, _) = object::slice_from_bytes_mut(file.get_mut(start..)?, object.sections.len()).ok()?;
    Some(headers)
}

fn entries_of<'a, Entry: Pod>(file: &'a mut [u8], section: &SectionHeader64<LE>) -> Option<&'a mut [Entry]> {
    let start = section.sh_offset.get(LE) as usize;
    let bytes = file.get_mut(start..)?.get_mut(..section.sh_size.get(LE) as usize)?;
    object::slice_from_all_bytes_mut(bytes).ok()
}
