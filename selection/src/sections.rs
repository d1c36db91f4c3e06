//! Turns the sections of an object file into [`Section`]s: a hash of each one's own content, and its references.

use bstr::ByteSlice;
use indexmap::IndexSet;
use object::LittleEndian as LE;
use object::elf::{self, Rela64};
use rustc_hash::FxBuildHasher;

use crate::arrays::Array;
use crate::hashing::{Hash, Hasher};
use crate::object_file::{InputSection, InputSymbol, ObjectFile};
use crate::{NotUnderstood, Result, symbols};

/// Relocations whose value is an address, or a distance to one, or a place in a thread's variables. Others may hold a size.
const KNOWN_RELOCATIONS: [std::ops::RangeInclusive<u32>; 4] = [
    elf::R_X86_64_NONE..=elf::R_X86_64_PLT32,
    elf::R_X86_64_GOTPCREL..=elf::R_X86_64_PLTOFF64,
    elf::R_X86_64_GOTPC32_TLSDESC..=elf::R_X86_64_TLSDESC_CALL,
    elf::R_X86_64_GOTPCRELX..=elf::R_X86_64_REX_GOTPCRELX,
];

/// The number of a name in [`Names`].
pub(crate) type Name = u32;

/// The names of symbols and of files, each kept once.
#[derive(Default)]
pub(crate) struct Names(IndexSet<Box<[u8]>, FxBuildHasher>);

impl Names {
    pub fn add(&mut self, text: &[u8]) -> Name {
        self.find(text).unwrap_or_else(|| self.0.insert_full(text.into()).0 as Name)
    }

    pub fn find(&self, text: &[u8]) -> Option<Name> {
        self.0.get_index_of(text).map(|number| number as Name)
    }

    pub fn text(&self, name: Name) -> &[u8] {
        &self.0[name as usize]
    }
}

#[derive(Default)]
pub(crate) struct Section {
    /// The same for the same function or variable in every build. Several sections may share one.
    pub id: Hash,
    /// Its first symbol, or else its own name.
    pub name: Name,
    pub file: Name,
    /// A hash of its bytes and its relocations, without their targets.
    pub own: Hash,
    pub references: Vec<Reference>,
    /// Whether the recorder watches its functions. It leaves alone the toolchain's objects, which may run with signals blocked.
    pub is_watched: bool,
    /// Whether it is GoogleTest's own.
    pub is_framework: bool,
    pub is_comdat: bool,
    /// Whether another section has its id.
    pub has_a_namesake: bool,
    /// Whether an initialiser that refers to it affects whoever else does. That holds for a variable, for the function that
    /// makes a case, and for what stands for a kernel.
    pub is_shared: bool,
    /// A symbol that it uses, by which an initialiser may affect every case.
    pub impurity: Option<Name>,
}

#[derive(Clone, Copy)]
pub(crate) struct Reference {
    pub target: Target,
    /// The global symbol by which it names its target.
    pub symbol: Option<Name>,
    /// Where that symbol, or the function's entry, is in its section.
    pub offset: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// A section whose content counts, by its number.
    Content(u32),
    /// A function's entry, or a watched [`Array`]. Only its name counts, since the recorder shows whether it was used.
    Entry(u32),
    /// A symbol that is not resolved yet, or that is in another file. `is_exact` says that nothing is added to its address.
    Symbol { is_exact: bool },
}

/// Where a global symbol is.
#[derive(Clone, Copy)]
pub(crate) struct Definition {
    pub section: u32,
    pub offset: u32,
    pub address: u64,
    pub is_function: bool,
    pub is_weak: bool,
}

/// A place for a breakpoint.
pub(crate) struct Function {
    pub address: u64,
    pub section: u32,
    pub offset: u32,
    pub name: Name,
}

impl Reference {
    pub fn content_of(section: u32) -> Self {
        Self { target: Target::Content(section), symbol: None, offset: 0 }
    }

    pub fn section(&self) -> Option<u32> {
        match self.target {
            Target::Content(section) | Target::Entry(section) => Some(section),
            Target::Symbol { .. } => None,
        }
    }
}

impl Definition {
    /// A reference to it. See [`Target::Symbol`].
    pub fn reference(&self, symbol: Name, is_exact: bool) -> Reference {
        let target = if self.is_function && is_exact { Target::Entry } else { Target::Content };
        Reference { target: target(self.section), symbol: Some(symbol), offset: self.offset }
    }
}

/// The sections of one module, as far as they have been read.
#[derive(Default)]
pub(crate) struct Collected {
    /// The number that the first of `sections` has in the program.
    pub first_section: u32,
    /// The position of the module in the program.
    pub module: u32,
    pub sections: Vec<Section>,
    pub definitions: Vec<(Name, Definition)>,
    pub functions: Vec<Function>,
    pub arrays: Vec<Array>,
    /// The sections that a program can find through `__start_NAME`, each with that name and its address.
    pub enumerable: Vec<(Name, u64, u32)>,
    /// The lists of initialisers and of finalisers.
    pub function_lists: Vec<u32>,
}

/// One object file of a module.
pub(crate) struct Input<'a> {
    pub object: &'a ObjectFile<'a>,
    pub module: &'a [u8],
    /// As the link map names it.
    pub file: &'a [u8],
    pub is_watched: bool,
    /// For each section, its address if the linker has kept it.
    pub addresses: &'a [Option<u64>],
}

/// A part of an unwind table, with its relocations.
struct UnwindRecord<'a> {
    start: u64,
    bytes: &'a [u8],
    relocations: &'a [Rela64<LE>],
}

struct Reader<'a> {
    input: &'a Input<'a>,
    names: &'a mut Names,
    /// For each section of the object: its number in the program, if it is kept, and its named symbols.
    numbers: Vec<Option<u32>>,
    symbols: Vec<Vec<&'a InputSymbol<'a>>>,
    hasher: Hasher,
    references: Vec<Reference>,
}

pub(crate) fn collect(input: &Input<'_>, names: &mut Names, collected: &mut Collected) -> Result<()> {
    let object = input.object;
    let mut symbols = vec![Vec::new(); object.sections.len()];
    for symbol in object.symbols.iter().filter(|symbol| symbol.is_named()) {
        check_symbol(symbol, input)?;
        if let Some(section) = symbol.section {
            symbols[section].push(symbol);
        }
    }
    let mut next_number = collected.first_section + collected.sections.len() as u32;
    let mut numbers = Vec::new();
    for (position, section) in object.sections.iter().enumerate() {
        // A map lists neither an empty section nor, reliably, a merged one.
        let is_unlisted = (section.is_copied() && section.size == 0)
            || (section.is_merged() && symbols[position].iter().any(|symbol| symbol.is_global()));
        let is_kept = input.addresses[position].is_some() || is_unlisted;
        numbers.push(is_kept.then_some(next_number));
        next_number += u32::from(is_kept);
    }

    let has_symbol = |is_wanted: fn(&[u8]) -> bool| symbols.iter().flatten().any(|symbol| is_wanted(symbol.name));
    // A project may compile GoogleTest together with its own code, which must then get no exemption.
    let is_in_googletest = has_symbol(symbols::marks_the_framework) && !has_symbol(symbols::is_the_body_of_a_case);
    let unwind_records = unwind_records(object)?;
    let mut reader = Reader { input, names, numbers, symbols, hasher: Hasher::default(), references: Vec::new() };
    for (position, unwind_records) in unwind_records.iter().enumerate() {
        if let Some(number) = reader.numbers[position] {
            let section = reader.read(position, unwind_records, is_in_googletest)?;
            collected.sections.push(section);
            reader.list_symbols(position, number, collected);
        }
    }
    Ok(())
}

fn check_symbol(symbol: &InputSymbol<'_>, input: &Input<'_>) -> Result<()> {
    let what = if symbol.kind == elf::STT_GNU_IFUNC {
        "is chosen when it is loaded"
    } else if symbol.is_common {
        "is a common symbol"
    } else if symbol.section.is_some() && symbol.name.contains(&b'@') {
        "has several versions"
    } else {
        return Ok(());
    };
    if input.is_watched { Err(NotUnderstood(format!("{} {what}", symbols::demangled(symbol.name)))) } else { Ok(()) }
}

/// For each section of code, what `.eh_frame` says about it. That leads to its exception table, which has its `catch` types.
fn unwind_records<'a>(object: &ObjectFile<'a>) -> Result<Vec<Vec<UnwindRecord<'a>>>> {
    let mut found = Vec::from_iter(object.sections.iter().map(|_| Vec::new()));
    let damaged = || NotUnderstood::new("an object's unwind table cannot be read");
    for table in object.sections.iter().filter(|section| section.is_unwind_table()) {
        if !table.relocations.is_sorted_by_key(|relocation| relocation.r_offset.get(LE)) {
            return Err(damaged());
        }
        let word_at = |at: usize| Some(u32::from_le_bytes(*table.data.get(at..)?.first_chunk()?) as usize);
        // A record starts with its length and with the distance back to its common part, which both depend on its neighbours.
        let body_of = |at: usize| {
            let (start, end) = (at + 8, at + 4 + word_at(at)?);
            let count_before = |at: usize| table.relocations.partition_point(|it| it.r_offset.get(LE) < at as u64);
            let bytes = table.data.get(start..end)?;
            let bytes = &bytes[..bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)];
            let relocations = &table.relocations[count_before(start)..count_before(end)];
            Some(UnwindRecord { start: start as u64, bytes, relocations })
        };
        let mut at = 0;
        while let Some(length @ 1..) = word_at(at) {
            if let Some(distance @ 1..) = word_at(at + 4) {
                let own = body_of(at).ok_or_else(damaged)?;
                let common = (at + 4).checked_sub(distance).and_then(body_of).ok_or_else(damaged)?;
                let symbol = own.relocations.first().and_then(|it| object.symbols.get(it.r_sym(LE, false) as usize));
                if let Some(section) = symbol.and_then(|symbol| symbol.section) {
                    found[section].extend([own, common]);
                }
            }
            at += 4 + length;
        }
    }
    Ok(found)
}

impl Reader<'_> {
    fn read(
        &mut self,
        position: usize,
        unwind_records: &[UnwindRecord<'_>],
        is_in_googletest: bool,
    ) -> Result<Section> {
        let Input { object, module, file, is_watched, .. } = *self.input;
        let section = &object.sections[position];
        let symbols = &self.symbols[position];
        let first = symbols.iter().find(|symbol| symbol.is_global()).or(symbols.first()).copied();
        let name = first.map_or(section.name, |symbol| symbol.name);
        // Any object may supply a COMDAT function, so a global's file is not part of its name.
        let owner = if first.is_some_and(InputSymbol::is_global) { &[] } else { file };
        let id = self.hasher.bytes(module).bytes(owner).bytes(name).finish();

        let is_code = section.has_flag(elf::SHF_EXECINSTR);
        let is_variable = first.is_some() && is_changed_by_the_program(section, name);
        // GoogleTest's own variables, such as its list of cases, tie no initialisers together.
        let is_googletests_variable = is_in_googletest && symbols.iter().any(|it| symbols::is_of_googletest(it.name));
        // Its object may also hold a template that the project uses, or a function of the project's.
        let is_the_projects = |symbol: &&InputSymbol<'_>| symbol.is_global() && !symbols::is_of_googletest(symbol.name);
        let is_framework = is_in_googletest && section.group.is_none() && !symbols.iter().any(is_the_projects);
        let creates_a_case = symbols.iter().any(|symbol| symbols::creates_a_case(symbol.name));
        // The address of a constant may be what counts, so its name does, and a global's module.
        if is_code || is_variable || first.is_some_and(InputSymbol::is_global) {
            self.hasher.hash(id);
        } else if first.is_some() {
            // Compilers number some constants throughout a file.
            self.hasher.bytes(name.trim_end_with(|letter| letter.is_ascii_digit() && name.contains(&b'.')));
        }
        let flags = section.flags & !u64::from(elf::SHF_GROUP);
        self.hasher.number(flags).number(section.size).number(section.alignment).bytes(section.data);
        // AddressSanitizer checks the size of an array, which its section does not show, since that is padded.
        for symbol in symbols {
            self.hasher.number(symbol.size);
        }
        for relocation in section.relocations {
            self.add_relocation(relocation, 0, is_code)?;
        }
        for record in unwind_records {
            self.hasher.bytes(record.bytes);
            for relocation in record.relocations {
                self.add_relocation(relocation, record.start, false)?;
            }
        }
        Ok(Section {
            id,
            name: self.names.add(name),
            file: self.names.add(file),
            own: self.hasher.finish(),
            references: self.references.drain(..).collect(),
            is_watched,
            is_framework,
            is_comdat: section.group.is_some(),
            is_shared: is_watched && ((is_variable && !is_googletests_variable) || (creates_a_case && !is_framework)),
            has_a_namesake: false,
            impurity: None,
        })
    }

    /// `start` is where the relocation's offset counts from.
    fn add_relocation(&mut self, relocation: &Rela64<LE>, start: u64, is_in_code: bool) -> Result<()> {
        let object = self.input.object;
        let kind = relocation.r_type(LE, false);
        let addend = relocation.r_addend.get(LE);
        let symbol = object.symbols.get(relocation.r_sym(LE, false) as usize);
        let Some(symbol) = symbol.filter(|_| KNOWN_RELOCATIONS.iter().any(|known| known.contains(&kind))) else {
            return Err(NotUnderstood(format!("{} has a relocation of type {kind}", self.input.file.as_bstr())));
        };
        self.hasher.number(relocation.r_offset.get(LE) - start).number(kind);
        let added = added_to_the_address(kind, addend, is_in_code);
        if symbol.is_global() {
            self.hasher.number(addend.cast_unsigned());
            let target = Target::Symbol { is_exact: added == Some(0) };
            self.references.push(Reference { target, symbol: Some(self.names.add(symbol.name)), offset: 0 });
            return Ok(());
        }
        let place = symbol.section.map(|position| (position, &object.sections[position]));
        if let Some((_, section)) = place.filter(|(_, section)| section.is_merged()) {
            self.add_merged_entry(section, symbol, addend);
            return Ok(());
        }
        self.hasher.number(symbol.value).number(addend.cast_unsigned());
        let Some((position, section)) = place else { return Ok(()) };
        let Some(number) = self.numbers[position] else {
            // An exception table may name a copy of a function that the linker has dropped.
            if section.group.is_some() || !self.input.is_watched {
                return Ok(());
            }
            return Err(NotUnderstood(format!(
                "its map lacks {} of {}",
                section.name.as_bstr(),
                self.input.file.as_bstr()
            )));
        };
        let offset = added.map(|added| symbol.value.wrapping_add_signed(added));
        let is_an_entry = self.symbols[position].iter().any(|it| it.kind == elf::STT_FUNC && Some(it.value) == offset);
        self.references.push(match offset {
            Some(offset) if is_an_entry => {
                Reference { target: Target::Entry(number), symbol: None, offset: offset as u32 }
            }
            _ => Reference::content_of(number),
        });
        Ok(())
    }

    /// The other strings and constants of the section do not count, and nor does this one's place among them.
    fn add_merged_entry(&mut self, section: &InputSection<'_>, symbol: &InputSymbol<'_>, addend: i64) {
        let (offset, addend) = match symbol.kind {
            elf::STT_SECTION => (usize::try_from(addend).ok(), 0),
            _ => (usize::try_from(symbol.value).ok(), addend),
        };
        match offset.and_then(|offset| section.entry_at(offset)) {
            Some((entry, within)) => self.hasher.bytes(entry).number(within as u64),
            None => self.hasher.bytes(section.data).number(symbol.value),
        };
        self.hasher.number(addend.cast_unsigned());
    }

    fn list_symbols(&mut self, position: usize, number: u32, collected: &mut Collected) {
        let section = &self.input.object.sections[position];
        let start = self.input.addresses[position].unwrap_or(0);
        for symbol in &self.symbols[position] {
            let address = start.wrapping_add(symbol.value);
            let is_function = symbol.kind == elf::STT_FUNC && section.has_flag(elf::SHF_EXECINSTR);
            if symbol.is_global() {
                let is_weak = symbol.binding != elf::STB_GLOBAL;
                let definition =
                    Definition { section: number, offset: symbol.value as u32, address, is_function, is_weak };
                collected.definitions.push((self.names.add(symbol.name), definition));
            }
            let is_worth_a_breakpoint = symbol.value < section.size && !symbols::is_a_sanitizers_own(symbol.name);
            if is_function && self.input.is_watched && is_worth_a_breakpoint {
                let name = self.names.add(symbol.name);
                collected.functions.push(Function { address, section: number, offset: symbol.value as u32, name });
            }
        }
        if self.input.is_watched {
            collected.arrays.extend(Array::of(section, number, collected.module, start));
        }
        if !section.name.starts_with(b".") {
            collected.enumerable.push((self.names.add(section.name), start, number));
        }
        let is_a_list = matches!(section.kind, elf::SHT_INIT_ARRAY | elf::SHT_FINI_ARRAY | elf::SHT_PREINIT_ARRAY)
            || section.name.starts_with(b".ctors")
            || section.name.starts_with(b".dtors");
        if is_a_list && self.input.is_watched {
            collected.function_lists.push(number);
        }
    }
}

/// The loader alone writes to a table of addresses, such as a vtable or the pointer to a type that is caught.
fn is_changed_by_the_program(section: &InputSection<'_>, name: &[u8]) -> bool {
    // GCC puts a pointer called `router` in `.data.rel.router`.
    let is_for_the_loader = section.name == b".data.rel.ro" || section.name.starts_with(b".data.rel.ro.");
    section.has_flag(elf::SHF_WRITE) && !is_for_the_loader && !name.starts_with(b"DW.ref.")
}

/// How far from its symbol a relocation leads, if that is known. A call's distance counts from the end of its four bytes.
fn added_to_the_address(kind: u32, addend: i64, is_in_code: bool) -> Option<i64> {
    match kind {
        elf::R_X86_64_64 | elf::R_X86_64_32 | elf::R_X86_64_32S | elf::R_X86_64_GOTOFF64 => Some(addend),
        elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 if is_in_code => addend.checked_add(4),
        elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX => Some(0),
        elf::R_X86_64_GOT64 | elf::R_X86_64_PLTOFF64 => Some(0),
        _ => None,
    }
}
