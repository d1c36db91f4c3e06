//! Takes a blob from the network, piece by piece, and tells whether it is the one that was named.

use std::io::{self, Write};

use zstd::stream::raw::{DParameter, Decoder};
use zstd::stream::zio;

use crate::digest::Hasher;
use crate::{Digest, Function, Key};

/// A frame says how much memory its reader needs. This is enough for every level of zstd below the `--ultra` ones.
const LARGEST_WINDOW_LOG: u32 = 24;

#[derive(Debug)]
pub(crate) enum SinkError {
    /// The sender's fault.
    Wrong,
    TooLarge,
    Disk(io::Error),
}

/// What some bytes should be.
pub(crate) struct Check {
    hash: Option<Key>,
    /// Any one may give the hash: Bazel's HTTP protocol does not say which it uses.
    hashers: Vec<Hasher>,
    size: Option<u64>,
    pub seen: u64,
}

impl Check {
    pub fn digest(function: Function, digest: &Digest) -> Self {
        Self { hash: Some(digest.hash), hashers: vec![function.hasher()], size: Some(digest.size), seen: 0 }
    }

    pub fn hash(hash: Key) -> Self {
        Self { hash: Some(hash), hashers: Function::ALL.map(Function::hasher).into(), size: None, seen: 0 }
    }

    pub fn nothing() -> Self {
        Self { hash: None, hashers: Vec::new(), size: None, seen: 0 }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.seen += bytes.len() as u64;
        self.hashers.iter_mut().for_each(|hasher| hasher.update(bytes));
    }

    pub fn holds(&self) -> bool {
        self.size.is_none_or(|size| size == self.seen)
            && self.hash.is_none_or(|hash| self.hashers.iter().any(|hasher| hasher.finish() == hash))
    }
}

struct Checked<W> {
    out: W,
    check: Check,
    largest: u64,
    /// Tells a failure here from one of the decoder.
    failure: Option<SinkError>,
}

impl<W: Write> Write for Checked<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.check.update(bytes);
        self.failure = match self.check.seen {
            seen if self.check.size.is_some_and(|size| seen > size) => Some(SinkError::Wrong),
            seen if seen > self.largest => Some(SinkError::TooLarge),
            _ => self.out.write_all(bytes).err().map(SinkError::Disk),
        };
        if self.failure.is_some() { Err(io::ErrorKind::Other.into()) } else { Ok(bytes.len()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) struct Sink<W: Write>(Decoding<W>);

enum Decoding<W: Write> {
    Plain(Checked<W>),
    Zstd(zio::Writer<Checked<W>, Decoder<'static>>),
}

impl<W: Write> Sink<W> {
    pub fn new(out: W, check: Check, largest: u64, is_compressed: bool) -> Result<Self, SinkError> {
        let checked = Checked { out, check, largest, failure: None };
        if !is_compressed {
            return Ok(Self(Decoding::Plain(checked)));
        }
        let mut decoder = Decoder::new().map_err(SinkError::Disk)?;
        decoder.set_parameter(DParameter::WindowLogMax(LARGEST_WINDOW_LOG)).map_err(SinkError::Disk)?;
        Ok(Self(Decoding::Zstd(zio::Writer::new(checked, decoder))))
    }

    pub fn take(&mut self, piece: &[u8]) -> Result<(), SinkError> {
        let (written, checked) = match &mut self.0 {
            Decoding::Plain(checked) => (checked.write_all(piece), checked),
            Decoding::Zstd(decoder) => (decoder.write_all(piece).and_then(|()| decoder.flush()), decoder.writer_mut()),
        };
        written.map_err(|_| checked.failure.take().unwrap_or(SinkError::Wrong))
    }

    pub fn finish(self) -> Result<W, SinkError> {
        let checked = match self.0 {
            Decoding::Plain(checked) => checked,
            Decoding::Zstd(decoder) => decoder.into_inner().0,
        };
        if checked.check.holds() { Ok(checked.out) } else { Err(SinkError::Wrong) }
    }
}

/// A whole blob that came in one message.
pub(crate) fn decode(function: Function, digest: &Digest, data: &[u8], is_compressed: bool) -> Option<Vec<u8>> {
    let mut sink = Sink::new(Vec::new(), Check::digest(function, digest), digest.size, is_compressed).ok()?;
    sink.take(data).and_then(|()| sink.finish()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_bytes_pass_however_they_are_packed() {
        let (function, bytes) = (Function::Sha256, vec![7; 3 << 20]);
        let digest = function.digest(&bytes);
        let packed = zstd::bulk::compress(&bytes, 3).unwrap();
        assert!(decode(function, &digest, &packed, true) == Some(bytes.clone()));
        assert!(decode(function, &digest, &bytes, false) == Some(bytes.clone()));
        assert!(decode(function, &digest, &bytes, true).is_none());
        assert!(decode(function, &digest, &packed[..packed.len() / 2], true).is_none());
        assert!(decode(function, &function.digest(&bytes[1..]), &packed, true).is_none());
        assert!(decode(Function::Blake3, &digest, &packed, true).is_none());
    }
}
