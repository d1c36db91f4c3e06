//! The sections and symbols of one object file.

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, Rela64};
use object::read::elf::{FileHeader, SectionHeader, Sym};

use crate::{NotUnderstood, Result};

pub(crate) struct ObjectFile<'a> {
    pub sections: Vec<InputSection<'a>>,
    pub symbols: Vec<InputSymbol<'a>>,
}

pub(crate) struct InputSection<'a> {
    pub name: &'a [u8],
    pub kind: u32,
    pub flags: u64,
    pub size: u64,
    pub alignment: u64,
    pub entry_size: u64,
    /// It is empty for zeroed data.
    pub data: &'a [u8],
    pub relocations: &'a [Rela64<LE>],
    /// The number of its COMDAT group. The linker keeps one copy of each such group, from any object.
    pub group: Option<usize>,
}

pub(crate) struct InputSymbol<'a> {
    pub name: &'a [u8],
    pub kind: u8,
    pub binding: u8,
    /// `None` if it is undefined, absolute or common.
    pub section: Option<usize>,
    pub is_common: bool,
    pub value: u64,
    pub size: u64,
}

impl<'a> ObjectFile<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        let header =
            FileHeader64::<LE>::parse(data).map_err(|_| NotUnderstood::new("an object is not ELF, as with LTO"))?;
        let table = header.sections(LE, data)?;
        let mut sections = Vec::with_capacity(table.len());
        for section in table.iter() {
            sections.push(InputSection {
                name: table.section_name(LE, section)?,
                kind: section.sh_type(LE),
                flags: section.sh_flags(LE),
                size: section.sh_size(LE),
                alignment: section.sh_addralign(LE),
                entry_size: section.sh_entsize(LE),
                data: section.data(LE, data)?,
                relocations: &[],
                group: None,
            });
        }
        let damaged = || NotUnderstood::new("an object names a section that it lacks");
        for (number, section) in table.iter().enumerate() {
            if let Some((relocations, _)) = section.rela(LE, data)? {
                sections.get_mut(section.sh_info(LE) as usize).ok_or_else(damaged)?.relocations = relocations;
            }
            for member in section.group(LE, data)?.map_or(&[][..], |(_, members)| members) {
                sections.get_mut(member.get(LE) as usize).ok_or_else(damaged)?.group = Some(number);
            }
        }

        let table = table.symbols(LE, data, elf::SHT_SYMTAB)?;
        let mut symbols = Vec::with_capacity(table.len());
        for (number, symbol) in table.enumerate() {
            let section = table.symbol_section(LE, symbol, number)?.map(|section| section.0);
            if section.is_some_and(|section| section >= sections.len()) {
                return Err(damaged());
            }
            symbols.push(InputSymbol {
                name: table.symbol_name(LE, symbol)?,
                kind: symbol.st_type(),
                binding: symbol.st_bind(),
                section,
                is_common: symbol.st_shndx(LE) == elf::SHN_COMMON,
                value: symbol.st_value(LE),
                size: symbol.st_size(LE),
            });
        }
        Ok(Self { sections, symbols })
    }
}

impl InputSection<'_> {
    pub fn has_flag(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    pub fn is_unwind_table(&self) -> bool {
        self.name == b".eh_frame"
    }

    /// Whether the linker keeps one copy of each of its strings or constants.
    pub fn is_merged(&self) -> bool {
        self.has_flag(elf::SHF_MERGE) && self.entry_size > 0 && self.relocations.is_empty()
    }

    /// Whether the linker copies it into the module's memory in one piece.
    pub fn is_copied(&self) -> bool {
        let is_rewritten = self.kind == elf::SHT_NOTE || self.is_unwind_table() || self.name == b".sframe";
        self.has_flag(elf::SHF_ALLOC) && !is_rewritten && !self.is_merged()
    }

    /// The string or the constant of a merged section that holds `offset`, and where in it that is.
    pub fn entry_at(&self, offset: usize) -> Option<(&[u8], usize)> {
        let size = self.entry_size as usize;
        let mut start = offset - offset % size;
        let mut end = start;
        if self.has_flag(elf::SHF_STRINGS) {
            let is_an_end = |at: usize| self.data.get(at..at + size).is_none_or(|it| it.iter().all(|byte| *byte == 0));
            while start >= size && !is_an_end(start - size) {
                start -= size;
            }
            while !is_an_end(end) {
                end += size;
            }
        }
        Some((self.data.get(start..end.checked_add(size)?)?, offset - start))
    }
}

impl InputSymbol<'_> {
    pub fn is_global(&self) -> bool {
        self.binding != elf::STB_LOCAL
    }

    /// Whether it names a function or a variable, and not a place that the compiler has made up.
    pub fn is_named(&self) -> bool {
        // Clang numbers the exception tables throughout a file.
        let is_made_up = self.name.starts_with(b".L") || self.name.starts_with(b"GCC_except_table");
        !self.name.is_empty() && !is_made_up && !matches!(self.kind, elf::STT_SECTION | elf::STT_FILE)
    }
}
