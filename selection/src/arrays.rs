//! Constant arrays that have pages of their own, such as embedded kernels. `recorder/arrays.c` sees which of them a process
//! reads, so a table of them all depends only on their names.

use object::elf;

use crate::Program;
use crate::object_file::InputSection;
use crate::sections::Target;

pub(crate) const PAGE_SIZE: u64 = 4096;
/// In bytes. A smaller constant is a number, such as a kernel's length.
const SMALLEST_ARRAY: u64 = 16;
/// Each watched array takes a mapping, and Linux gives a process about 65,000.
const MOST_WATCHED: usize = 10_000;

pub(crate) struct Array {
    pub section: u32,
    /// The position of its module in the program.
    pub module: u32,
    pub address: u32,
    pub size: u32,
}

pub(crate) fn is_a_constant_array(section: &InputSection<'_>) -> bool {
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
