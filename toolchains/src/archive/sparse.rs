//! Files with holes in a PAX archive, which the tar library leaves packed: GNU's formats 0.0, 0.1 and 1.0.

use std::io::{self, Read};

use bstr::ByteSlice;

use super::limits::LARGEST_HEADER;

const BLOCK: usize = 512;

#[derive(Default)]
pub(super) struct Sparse {
    /// The header's own name is made up, unless this is missing.
    pub name: Option<Vec<u8>>,
    /// With the holes.
    pub size: u64,
    /// An offset and a length for each stretch of data.
    map: Vec<u64>,
    /// In format 1.0 the map stands in front of the data.
    map_is_in_content: bool,
}

fn wrong_map() -> io::Error {
    io::Error::other("a sparse file in it has a wrong map of its holes")
}

fn number(digits: &[u8]) -> io::Result<u64> {
    digits.to_str().ok().and_then(|digits| digits.parse().ok()).ok_or_else(wrong_map)
}

impl Sparse {
    pub fn of(member: &mut tar::Entry<'_, impl Read>) -> io::Result<Option<Self>> {
        let mut found: Option<Self> = None;
        // The library cannot split a record whose value holds a line break, as an extended attribute may.
        for record in member.pax_extensions()?.into_iter().flatten().flatten() {
            let Some(key) = record.key_bytes().strip_prefix(b"GNU.sparse.") else { continue };
            let (sparse, value) = (found.get_or_insert_default(), record.value_bytes());
            match (key, value) {
                (b"name", _) => sparse.name = Some(value.to_vec()),
                (b"size" | b"realsize", _) => sparse.size = number(value)?,
                (b"offset" | b"numbytes", _) => sparse.map.push(number(value)?),
                (b"map", _) => sparse.map = value.split_str(",").map(number).collect::<Result<_, _>>()?,
                (b"major", b"1") => sparse.map_is_in_content = true,
                (b"major", b"0") | (b"minor", b"0" | b"1") | (b"numblocks", _) => {}
                _ => return Err(io::Error::other("a sparse file in it has an unknown format")),
            }
        }
        Ok(found)
    }

    /// The file's bytes, from the `stored` bytes of its member.
    pub fn expand(mut self, mut content: impl Read, mut stored: u64) -> io::Result<impl Read> {
        if self.map_is_in_content {
            let length;
            (self.map, length) = read_map(&mut content)?;
            stored = stored.checked_sub(length).ok_or_else(wrong_map)?;
        }
        let (mut stretches, mut end) = (Vec::new(), 0);
        // The last stretch stands for a hole at the end.
        for stretch in self.map.chunks(2).chain([[self.size, 0].as_slice()]) {
            let &[offset, length] = stretch else { return Err(wrong_map()) };
            stretches.push((offset.checked_sub(end).ok_or_else(wrong_map)?, length));
            end = offset.checked_add(length).ok_or_else(wrong_map)?;
            stored = stored.checked_sub(length).ok_or_else(wrong_map)?;
        }
        stretches.reverse();
        if stored == 0 { Ok(Expanded { content, stretches }) } else { Err(wrong_map()) }
    }
}

/// The count of stretches and then their numbers, one to a line, in whole blocks. Gives the blocks' length too.
fn read_map(content: &mut impl Read) -> io::Result<(Vec<u64>, u64)> {
    let (mut numbers, mut line, mut block) = (Vec::new(), Vec::new(), [0; BLOCK]);
    for length in (BLOCK as u64..=LARGEST_HEADER).step_by(BLOCK) {
        content.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(number(&std::mem::take(&mut line))?);
            if numbers[0].checked_mul(2) == Some(numbers.len() as u64 - 1) {
                return Ok((numbers.split_off(1), length));
            }
        }
    }
    Err(io::Error::other(format!("the map of a sparse file in it is larger than {} MiB", LARGEST_HEADER >> 20)))
}

struct Expanded<R> {
    content: R,
    /// What is left of each hole and of the data after it, the next one last.
    stretches: Vec<(u64, u64)>,
}

impl<R: Read> Read for Expanded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.stretches.last() == Some(&(0, 0)) {
            self.stretches.pop();
        }
        let (length, left) = match self.stretches.last_mut() {
            None => return Ok(0),
            Some((0, data)) => (self.content.by_ref().take(*data).read(buffer)?, data),
            Some((hole, _)) => (io::repeat(0).take(*hole).read(buffer)?, hole),
        };
        *left -= length as u64;
        Ok(length)
    }
}
