//! Constant arrays that have pages of their own, such as embedded kernels. `recorder/arrays.c` sees which of them a process
//! reads, so a table of them all depends only on their names.

use std::collections::BTreeMap;

use object::elf::{self, FileHeader64, SectionHeader64};
use object::{LittleEndian as LE, U64};

use crate::Program;
use crate::object_file::{InputSection, ObjectFile};
use crate::sections::Target;

const PAGE_SIZE: u64 = 4096;
/// In bytes. A smaller constant is a number, such as a kernel's length.
const SMALLEST_ARRAY: u64 = 16;
/// What follows an array on its last page. Zeros would end a text whose own NUL has been lost.
const FILLER: u8 = 0xa5;
/// An object with more constants than this holds no kernels, and would only grow.
const MOST_IN_AN_OBJECT: usize = 1024;
/// Each watched array takes a mapping, and Linux gives a process about 65,000.
const MOST_WATCHED: usize = 10_000;

pub(crate) struct Array {
    pub section: u32,
    /// The position of its module in the program.
    pub module: u32,
    pub address: u32,
    pub size: u32,
}

fn is_a_constant_array(section: &InputSection<'_>) -> bool {
    section.name.starts_with(b".rodata.")
        && section.kind == elf::SHT_PROGBITS
        && section.flags == u64::from(elf::SHF_ALLOC)
        && section.relocations.is_empty()
        && section.size >= SMALLEST_ARRAY
}

impl Array {
    /// `None` unless `input`, which is at `address`, is a constant array that shares no page.
    pub fn of(input: &InputSection<'_>, section: u32, module: u32, address: u64) -> Option<Self> {
        let has_its_own_pages = address.is_multiple_of(PAGE_SIZE) && input.size.is_multiple_of(PAGE_SIZE);
        if !is_a_constant_array(input) || !has_its_own_pages {
            return None;
        }
        Some(Self { section, module, address: address.try_into().ok()?, size: input.size.try_into().ok()? })
    }
}

/// The object `file` with each constant array aligned to a page, and filled up to the end of one. `None` if there is nothing
/// to change. No flag of a compiler or of a linker does this.
///
/// Compiles are cached with this change, so another result needs a new [`crate::VERSION`].
pub fn give_arrays_their_own_pages(file: &[u8]) -> Option<Vec<u8>> {
    let object = ObjectFile::parse(file).ok()?;
    let mut arrays = BTreeMap::new();
    for symbol in object.symbols.iter().filter(|symbol| symbol.is_named()) {
        let Some(position) = symbol.section else { continue };
        let section = &object.sections[position];
        // A section whose name the project has chosen may be a part of a table that a linker script gathers.
        if is_a_constant_array(section) && section.name.strip_prefix(b".rodata.") == Some(symbol.name) {
            arrays.insert(position, section);
        }
    }
    if arrays.is_empty() || arrays.len() > MOST_IN_AN_OBJECT {
        return None;
    }
    let (file_header, _) = object::from_bytes::<FileHeader64<LE>>(file).ok()?;
    let start_of_headers = file_header.e_shoff.get(LE) as usize;
    let mut changed = file.to_vec();
    for (position, array) in arrays {
        // The longer array goes to the end of the file, so that no other section has to move.
        let offset = changed.len().next_multiple_of(SMALLEST_ARRAY as usize);
        let size = array.size.next_multiple_of(PAGE_SIZE);
        changed.resize(offset, 0);
        changed.extend_from_slice(array.data);
        changed.resize(offset + size as usize, FILLER);
        let start_of_header = start_of_headers + position * size_of::<SectionHeader64<LE>>();
        let (header, _) = object::from_bytes_mut::<SectionHeader64<LE>>(&mut changed[start_of_header..]).ok()?;
        header.sh_offset = U64::new(LE, offset as u64);
        header.sh_size = U64::new(LE, size);
        header.sh_addralign = U64::new(LE, array.alignment.max(PAGE_SIZE));
    }
    Some(changed)
}

impl Program {
    /// Makes each reference to an array count only its name. `copied` are the sections that the loader may copy elsewhere,
    /// where no read would be seen.
    pub(crate) fn watch_arrays(&mut self, copied: &[u32]) {
        self.arrays.retain(|array| !copied.contains(&array.section));
        self.arrays.sort_unstable_by_key(|array| (array.module, array.address));
        self.arrays.truncate(MOST_WATCHED);
        let mut is_watched = vec![false; self.sections.len()];
        for array in &self.arrays {
            is_watched[array.section as usize] = true;
        }
        for reference in self.sections.iter_mut().flat_map(|section| &mut section.references) {
            if let Target::Content(target) = reference.target
                && is_watched[target as usize]
            {
                reference.target = Target::Entry(target);
            }
        }
    }
}
