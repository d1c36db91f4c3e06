//! What a linked program or shared library says about itself.

use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, SectionTable, Sym, SymbolTable};
use object::{LittleEndian as LE, ReadRef, SymbolIndex};

use crate::hashing::{Hash, Hasher};
use crate::{NotUnderstood, Result};

type Elf = FileHeader64<LE>;

/// The tags of the dynamic section whose values are strings.
const STRING_TAGS: [u32; 6] =
    [elf::DT_NEEDED, elf::DT_SONAME, elf::DT_RPATH, elf::DT_RUNPATH, elf::DT_FILTER, elf::DT_AUXILIARY];

pub(crate) struct Linked<'a> {
    pub data: &'a [u8],
    header: &'a Elf,
    segments: &'a [ProgramHeader64<LE>],
    sections: SectionTable<'a, Elf>,
    symbols: SymbolTable<'a, Elf>,
}

impl<'a> Linked<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        let header = Elf::parse(data).map_err(|_| NotUnderstood::new("it is no 64-bit ELF file"))?;
        if header.e_machine(LE) != elf::EM_X86_64 || !cfg!(target_arch = "x86_64") {
            return Err(NotUnderstood::new("functions are recorded only on x86-64"));
        }
        let sections = header.sections(LE, data)?;
        let symbols = sections.symbols(LE, data, elf::SHT_SYMTAB)?;
        if symbols.is_empty() {
            return Err(NotUnderstood::new("it is stripped"));
        }
        Ok(Self { data, header, segments: header.program_headers(LE, data)?, sections, symbols })
    }

    pub fn has_an_interpreter(&self) -> bool {
        self.segments.iter().any(|segment| segment.p_type(LE) == elf::PT_INTERP)
    }

    /// Where its ELF header is loaded, and its dynamic section.
    pub fn landmarks(&self) -> Option<(u64, u64)> {
        let header = self.segments.iter().find(|it| it.p_type(LE) == elf::PT_LOAD && it.p_offset(LE) == 0)?;
        let dynamic = self.segments.iter().find(|it| it.p_type(LE) == elf::PT_DYNAMIC)?;
        Some((header.p_vaddr(LE), dynamic.p_vaddr(LE)))
    }

    pub fn bytes_at(&self, address: u64, size: u64) -> Option<&'a [u8]> {
        let mut loaded = self.segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD);
        loaded.find_map(|segment| segment.data_range(LE, self.data, address, size).ok()?)
    }

    /// A hash of what it tells the loader, apart from its symbols and any address.
    pub fn hash_of_settings(&self) -> Result<Hash> {
        let mut hasher = Hasher::default();
        hasher.number(self.header.e_type(LE));
        for segment in self.segments {
            if segment.p_type(LE) == elf::PT_GNU_STACK {
                hasher.number(segment.p_flags(LE)).number(segment.p_memsz(LE));
            }
            if let Some(interpreter) = segment.interpreter(LE, self.data)? {
                hasher.bytes(interpreter);
            }
        }
        if let Some((entries, strings)) = self.sections.dynamic(LE, self.data)? {
            let strings = self.sections.strings(LE, self.data, strings)?;
            for entry in entries {
                match entry.tag32(LE) {
                    Some(tag) if STRING_TAGS.contains(&tag) => hasher.number(tag).bytes(entry.string(LE, strings)?),
                    Some(tag @ (elf::DT_FLAGS | elf::DT_FLAGS_1)) => hasher.number(tag).number(entry.d_val(LE)),
                    _ => continue,
                };
            }
        }
        Ok(hasher.finish())
    }

    /// The name and the address of each symbol that it defines.
    pub fn definitions(&self) -> impl Iterator<Item = (&'a [u8], u64)> {
        let defined = self.symbols.iter().filter(|symbol| !symbol.is_undefined(LE));
        defined.filter_map(|symbol| Some((self.symbols.symbol_name(LE, symbol).ok()?, symbol.st_value(LE))))
    }

    /// The symbols that it leaves to the loader, which may bind them to another module.
    pub fn bound_by_the_loader(&self) -> Result<Vec<&'a [u8]>> {
        let symbols = self.sections.symbols(LE, self.data, elf::SHT_DYNSYM)?;
        let mut names = Vec::new();
        for section in self.sections.iter().filter(|section| section.link(LE) == symbols.section()) {
            for relocation in section.rela(LE, self.data)?.map_or(&[][..], |(relocations, _)| relocations) {
                let number = relocation.r_sym(LE, false) as usize;
                if number != 0 {
                    names.push(symbols.symbol_name(LE, symbols.symbol(SymbolIndex(number))?)?);
                }
            }
        }
        Ok(names)
    }
}

/// The name of each dynamic symbol of a module, and whether the module defines it. `None` for any other file.
pub(crate) fn dynamic_symbols<'a>(file: impl ReadRef<'a>) -> Option<Vec<(&'a [u8], bool)>> {
    let sections = Elf::parse(file).ok()?.sections(LE, file).ok()?;
    let symbols = sections.symbols(LE, file, elf::SHT_DYNSYM).ok()?;
    // One read of all the names is much quicker than one for each.
    let names = sections.section(symbols.string_section()).ok()?.data(LE, file).ok()?;
    let names = object::StringTable::new(names, 0, names.len() as u64);
    symbols.iter().map(|symbol| Some((symbol.name(LE, names).ok()?, !symbol.is_undefined(LE)))).collect()
}
