//! The program that the kernel opens to run another, with no system call that a tracer could see.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use bstr::ByteSlice;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, ReadCache, elf};

/// How much of a `#!` line the kernel reads: its `BINPRM_BUF_SIZE`.
const MOST_OF_FIRST_LINE: u64 = 256;

/// The path in a script's `#!` line, or that of an ELF program's dynamic loader.
pub(super) fn of(program: &Path) -> Option<Vec<u8>> {
    // Without O_NONBLOCK, opening would hang if the program is a FIFO.
    let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(program).ok()?;
    let mut start = Vec::new();
    (&file).take(MOST_OF_FIRST_LINE).read_to_end(&mut start).ok()?;
    if let Some(line) = start.strip_prefix(b"#!") {
        let mut words = line.split_str("\n").next()?.split(|byte| b" \t\0".contains(byte));
        return words.find(|word| !word.is_empty()).map(<[u8]>::to_vec);
    }
    let data = &ReadCache::new(file);
    loader::<elf::FileHeader64<Endianness>>(data).or_else(|| loader::<elf::FileHeader32<Endianness>>(data))
}

fn loader<Header: FileHeader>(data: &ReadCache<std::fs::File>) -> Option<Vec<u8>> {
    let header = Header::parse(data).ok()?;
    let endian = header.endian().ok()?;
    let mut segments = header.program_headers(endian, data).ok()?.iter();
    segments.find_map(|segment| segment.interpreter(endian, data).ok()?).map(<[u8]>::to_vec)
}
