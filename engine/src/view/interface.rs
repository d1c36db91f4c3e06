//! The interface of a shared library: all of it that can show in a program which is linked against it.
//!
//! A linker copies no code from such a library, and no address. It reads the dynamic symbols with their versions, the
//! dynamic section and some notes. For a variable it may reserve room in the program, so that variable's size, alignment
//! and protection count, and so do its aliases. A section that is not known to be irrelevant counts as a whole.
//!
//! A footprint asks for the interface of `/forge/PATH` at the made-up path `/forge/interfaces/PATH`.

use bstr::ByteSlice;
use forge_cache::{Key, References, Store, Whole, encode};
use forge_sandbox::{Error, ViewPath};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, ReadCache, ReadRef, elf};
use serde::{Deserialize, Serialize};

use super::{ActionView, ViewEntry};

const FOLDER: &str = "/forge/interfaces";

/// Raise it when [`hash_interface`] changes.
const VERSION: u32 = 1;

/// The starts of the names of sections that only the loader, the running program or a debugger reads. `.dynsym` and
/// `.dynamic` hold addresses, and are hashed entry by entry.
const NOT_FOR_THE_LINKER: [&str; 33] = [
    ".bss",
    ".comment",
    ".data",
    ".debug_",
    ".dynamic",
    ".dynsym",
    ".eh_frame",
    ".fini",
    ".gcc_except_table",
    ".gdb_index",
    ".gnu.build.attributes",
    ".gnu.hash",
    ".got",
    ".hash",
    ".hipFatBinSegment",
    ".hip_fatbin",
    ".init",
    ".note.gnu.build-id",
    ".nvFatBinSegment",
    ".nv_fatbin",
    ".plt",
    ".rela.",
    ".relr.",
    ".relro_padding",
    ".rodata",
    ".sframe",
    ".shstrtab",
    ".strtab",
    ".symtab",
    ".tbss",
    ".tdata",
    ".text",
    ".tm_clone_table",
];

/// The tags of the dynamic section whose values are addresses, or the sizes of tables for the loader.
const ADDRESS_TAGS: [u32; 24] = [
    elf::DT_FINI,
    elf::DT_FINI_ARRAY,
    elf::DT_FINI_ARRAYSZ,
    elf::DT_GNU_HASH,
    elf::DT_HASH,
    elf::DT_INIT,
    elf::DT_INIT_ARRAY,
    elf::DT_INIT_ARRAYSZ,
    elf::DT_JMPREL,
    elf::DT_PLTGOT,
    elf::DT_PLTRELSZ,
    elf::DT_RELA,
    elf::DT_RELACOUNT,
    elf::DT_RELASZ,
    DT_RELR,
    DT_RELRSZ,
    elf::DT_STRTAB,
    elf::DT_SYMTAB,
    elf::DT_TLSDESC_GOT,
    elf::DT_TLSDESC_PLT,
    elf::DT_VERDEF,
    elf::DT_VERNEED,
    elf::DT_VERSYM,
    elf::DT_DEBUG,
];
const DT_RELRSZ: u32 = 35;
const DT_RELR: u32 = 36;

#[derive(Serialize, Deserialize)]
struct Interface(Key);

impl Whole for Interface {
    fn refer(&self, _: &Store, _: &mut References) -> forge_cache::Result<()> {
        Ok(())
    }
}

/// The made-up path that stands for the interface of `library`, which is under `/forge`.
pub(crate) fn path_of(library: &ViewPath) -> ViewPath {
    ViewPath::new(FOLDER).join(library.under_forge().unwrap_or_default())
}

/// The library whose interface `path` stands for, if it is such a made-up path.
pub(crate) fn library_asked_at(path: &ViewPath) -> Option<ViewPath> {
    path.under(FOLDER).filter(|rest| !rest.is_empty()).map(|rest| ViewPath::forge().join(rest))
}

impl ActionView {
    /// `None` unless a layer has a file at `library`. A file that is not understood counts as a whole.
    pub(super) fn interface_of(&self, library: &ViewPath) -> Result<Option<Key>, Error> {
        let Some(ViewEntry::Blob { digest, .. }) = self.find_to_open(library)? else { return Ok(None) };
        let store = &self.world.store;
        // A machine that only looks links up then need not download the library.
        let Interface(key) = store.remember_everywhere(&(FOLDER, VERSION, digest), || {
            let file = ReadCache::new(store.open_blob(&digest)?);
            Ok::<_, Error>(Interface(hash_interface(&file).unwrap_or(digest.hash)))
        })?;
        Ok(Some(key))
    }
}

/// `None` unless `file` is a shared library for x86-64 or AArch64, with section headers.
fn hash_interface<'a>(file: impl ReadRef<'a>) -> Option<Key> {
    let header = elf::FileHeader64::<Endianness>::parse(file).ok()?;
    let endian = header.endian().ok()?;
    let machine = header.e_machine(endian);
    if header.e_type(endian) != elf::ET_DYN || !matches!(machine, elf::EM_X86_64 | elf::EM_AARCH64) {
        return None;
    }
    let ident = header.e_ident();
    let mut description = encode(&(ident.data, ident.os_abi, ident.abi_version, machine, header.e_flags(endian)));
    let sections = header.sections(endian, file).ok()?;
    for section in sections.iter() {
        let name = sections.section_name(endian, section).ok()?;
        if !NOT_FOR_THE_LINKER.iter().any(|start| name.starts_with_str(start)) {
            description.extend(encode(&(name, section.sh_type(endian), section.data(endian, file).ok()?)));
        }
    }

    // A name in the dynamic section or in a symbol is a position in `.dynstr`, which has been added as a whole.
    let (entries, _) = sections.dynamic(endian, file).ok()??;
    for entry in entries {
        let is_an_address = entry.tag32(endian).is_some_and(|tag| ADDRESS_TAGS.contains(&tag));
        description.extend(encode(&(entry.d_tag(endian), if is_an_address { 0 } else { entry.d_val(endian) })));
    }

    let segments = header.program_headers(endian, file).ok()?;
    let symbols = sections.symbols(endian, file, elf::SHT_DYNSYM).ok()?;
    let mut addresses = Vec::from_iter(symbols.iter().map(|symbol| symbol.st_value(endian)));
    addresses.sort_unstable();
    addresses.dedup();
    for (index, symbol) in symbols.enumerate() {
        let address = symbol.st_value(endian);
        description.extend(encode(&(symbol.st_name(endian), symbol.st_info(), symbol.st_other())));
        let Some(section) = symbols.symbol_section(endian, symbol, index).ok()? else {
            description.extend(encode(&(0u8, symbol.st_shndx(endian), address, symbol.st_size(endian))));
            continue;
        };
        let section = sections.section(section).ok()?;
        // Two symbols are aliases if they have the same rank.
        let rank = addresses.binary_search(&address).ok()?;
        description.extend(encode(&(1u8, rank, section.sh_type(endian), section.sh_flags(endian))));
        if !matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC) {
            let alignment = address.trailing_zeros().min(section.sh_addralign(endian).max(1).trailing_zeros());
            let mut protections = Vec::new();
            for segment in segments {
                if address.wrapping_sub(segment.p_vaddr(endian)) < segment.p_memsz(endian) {
                    protections.push((segment.p_type(endian), segment.p_flags(endian)));
                }
            }
            let name = sections.section_name(endian, section).ok()?;
            description.extend(encode(&(symbol.st_size(endian), alignment, name, protections)));
        }
    }
    Some(Key::of(&description.as_bstr()))
}
