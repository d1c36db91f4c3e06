//! Compares what is in two files, in the way that suits their format.

use std::io::{self, Read};
use std::path::Path;

use bstr::ByteSlice;
use forge_engine::Problem;

use super::difference::Topic;
use super::files::Comparer;
use super::{elf, packages};

/// As in Git, a file is text unless it has a NUL among its first bytes.
const TELLING_BYTES: u64 = 8000;
/// For one file. The rest are counted.
const MOST_LINES_SHOWN: usize = 5;
/// ELF, archives and LLVM's bitcode. What is in them follows from the commands and the sources, which are compared.
const STARTS_OF_CODE: [&[u8]; 4] = [b"\x7fELF", b"!<arch>", b"!<thin>", b"BC\xc0\xde"];
/// Binary formats that hold the clock or a path in an encoded form.
const DATED_FORMATS: [&str; 9] = ["gch", "gcm", "gcno", "gz", "mod", "pch", "pcm", "pdf", "pyc"];

pub fn compare(
    comparer: &mut Comparer<'_>,
    topic: Topic,
    subject: &str,
    plain: &Path,
    forge: &Path,
) -> Result<(), Problem> {
    if packages::is_a_package(plain)? && packages::is_a_package(forge)? {
        return packages::compare(comparer, subject, plain, forge);
    }
    match (text_of(plain)?, text_of(forge)?) {
        (Some(plain), Some(forge)) => compare_texts(comparer, topic, subject, &plain, &forge),
        (Some(_), None) => comparer.differences.add(topic, subject, "content", "text", "binary"),
        (None, Some(_)) => comparer.differences.add(topic, subject, "content", "binary", "text"),
        (None, None) => compare_binaries(comparer, topic, subject, plain, forge)?,
    }
    Ok(())
}

fn compare_binaries(
    comparer: &mut Comparer<'_>,
    topic: Topic,
    subject: &str,
    plain: &Path,
    forge: &Path,
) -> io::Result<()> {
    let mut start = Vec::new();
    fs_err::File::open(plain)?.take(TELLING_BYTES).read_to_end(&mut start)?;
    if STARTS_OF_CODE.iter().any(|magic| start.starts_with(magic)) {
        return elf::compare(comparer, topic, subject, plain, forge);
    }
    if plain.extension().is_some_and(|extension| DATED_FORMATS.iter().any(|known| extension == *known)) {
        return Ok(());
    }
    let plain = fs_err::read(plain)?;
    let forge = fs_err::read(forge)?;
    // The length of a path moves all that follows it, so such a file cannot be normalised.
    let holds_a_path = comparer.plain.places.normalise_plain(&plain) != plain;
    if plain != forge && !holds_a_path {
        let first = plain.iter().zip(&forge).take_while(|(plain, forge)| plain == forge).count();
        let [plain, forge] = [plain, forge].map(|bytes| format!("{} bytes", bytes.len()));
        comparer.differences.add(topic, subject, &format!("other bytes from offset {first}"), &plain, &forge);
    }
    Ok(())
}

/// The text of a file, or the text that it is the gzip of, as a manual page often is.
fn text_of(path: &Path) -> io::Result<Option<Vec<u8>>> {
    if path.extension().is_some_and(|extension| extension == "gz")
        && let Ok(text) = text_from(flate2::read::MultiGzDecoder::new(fs_err::File::open(path)?))
    {
        return Ok(text);
    }
    read_if_text(path)
}

pub fn read_if_text(path: &Path) -> io::Result<Option<Vec<u8>>> {
    text_from(fs_err::File::open(path)?)
}

fn text_from(mut reader: impl Read) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    reader.by_ref().take(TELLING_BYTES).read_to_end(&mut bytes)?;
    if bytes.contains(&0) {
        return Ok(None);
    }
    reader.read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

fn compare_texts(comparer: &mut Comparer<'_>, topic: Topic, subject: &str, plain: &[u8], forge: &[u8]) {
    if plain == forge {
        return;
    }
    let plain = comparer.plain.places.normalise_plain(plain);
    let forge = comparer.plain.places.normalise_forge(forge);
    let plain = Vec::from_iter(plain.lines_with_terminator());
    let forge = Vec::from_iter(forge.lines_with_terminator());
    let clock = comparer.clock();
    let mut differing = Vec::new();
    for index in 0..plain.len().max(forge.len()) {
        match (plain.get(index), forge.get(index)) {
            (Some(plain), Some(forge)) if clock.same_but_for_the_time(plain, forge) => {}
            _ => differing.push(index),
        }
    }
    // After a line that only one side has, lines of one number no longer belong together.
    let most = if plain.len() == forge.len() { MOST_LINES_SHOWN } else { 1 };
    for (position, &index) in differing.iter().take(most).enumerate() {
        let mut aspect = format!("line {}", index + 1);
        if plain.len() != forge.len() {
            aspect += &format!(", of {} lines against {}", plain.len(), forge.len());
        } else if position + 1 == most && differing.len() > most {
            aspect += &format!(", and {} more", differing.len() - most);
        }
        let lines = [plain.get(index), forge.get(index)];
        let [one, other] = lines.map(|line| line.copied().unwrap_or_default());
        let first_byte = one.iter().zip(other).take_while(|(one, other)| one == other).count();
        let [plain, forge] = lines.map(|line| match line {
            Some(line) if line.ends_with(b"\n") => comparer.differences.excerpt(line, first_byte),
            Some(line) => comparer.differences.excerpt(line, first_byte) + " (with no newline)",
            None => "(the end of the file)".to_owned(),
        });
        comparer.differences.add(topic, subject, &aspect, &plain, &forge);
    }
}
