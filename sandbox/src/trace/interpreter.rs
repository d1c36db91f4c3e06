//! The program that the kernel opens to run another, with no system call that a tracer could see.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use bstr::ByteSlice;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, ReadCache, elf};

/// How much of a `#!` line the kernel reads: its `BINPRM_BUF_SIZE`.
const MOST_OF_FIRST_LINE: u64 = 256;
/// The longest chain of interpreters: as many `#!` lines as the kernel follows, and the loader of the last program.
pub(crate) const MOST_INTERPRETERS: usize = 6;

pub(crate) struct Interpreter {
    pub path: Vec<u8>,
    pub named_by: NamedBy,
}

pub(crate) enum NamedBy {
    /// A `#!` line, all the rest of which is one argument.
    Script { argument: Option<Vec<u8>> },
    /// The program header at this offset in an ELF file.
    Elf { header: u64, is_64_bit: bool },
}

/// The program in a script's `#!` line, or an ELF program's dynamic loader.
pub(crate) fn of(program: &Path) -> io::Result<Option<Interpreter>> {
    // Opening a FIFO would hang, and the kernel runs only regular files.
    if !program.metadata()?.is_file() {
        return Ok(None);
    }
    let file = File::open(program)?;
    let mut start = Vec::new();
    (&file).take(MOST_OF_FIRST_LINE).read_to_end(&mut start)?;
    Ok(named_in(file, &start))
}

/// `start` has the first bytes of `file`.
fn named_in(file: File, start: &[u8]) -> Option<Interpreter> {
    if let Some(line) = start.strip_prefix(b"#!") {
        let is_blank = |c: char| c == ' ' || c == '\t';
        let line = line.split(|byte| b"\n\0".contains(byte)).next()?.trim_with(is_blank);
        let (path, rest) = line.split_at(line.find_byteset(b" \t").unwrap_or(line.len()));
        let argument = Some(rest.trim_with(is_blank).to_vec()).filter(|argument| !argument.is_empty());
        return (!path.is_empty()).then(|| Interpreter { path: path.to_vec(), named_by: NamedBy::Script { argument } });
    }
    let data = &ReadCache::new(file);
    loader::<elf::FileHeader64<Endianness>>(data).or_else(|| loader::<elf::FileHeader32<Endianness>>(data))
}

fn loader<Header: FileHeader>(data: &ReadCache<File>) -> Option<Interpreter> {
    let file = Header::parse(data).ok()?;
    let endian = file.endian().ok()?;
    for (number, segment) in file.program_headers(endian, data).ok()?.iter().enumerate() {
        if let Ok(Some(path)) = segment.interpreter(endian, data) {
            let header = file.e_phoff(endian).into() + (number * size_of::<Header::ProgramHeader>()) as u64;
            return Some(Interpreter {
                path: path.to_vec(),
                named_by: NamedBy::Elf { header, is_64_bit: file.is_type_64() },
            });
        }
    }
    None
}
