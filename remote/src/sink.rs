//! Receives a blob from the network piece by piece, decompresses it, and checks it against its digest.

use std::io::{self, Write};

use zstd::stream::raw::{DParameter, Decoder};
use zstd::stream::zio;

use forge_cache::{Digest, DigestFunction, Hasher, Key};

/// Limits the memory that a zstd frame may demand of its reader. This is enough for every level below the `--ultra`
/// ones.
const LARGEST_WINDOW_LOG: u32 = 24;

#[derive(Debug)]
pub(crate) enum SinkError {
    /// The sender's bytes do not match the digest, or cannot be decompressed.
    Wrong,
    TooLarge,
    Disk(io::Error),
}

/// The hash and size that some bytes should have, and the state of hashing them.
pub(crate) struct Check {
    hash: Option<Key>,
    /// The bytes pass if any one of these gives the hash: Bazel's HTTP protocol does not say which function it uses.
    hashers: Vec<Hasher>,
    size: Option<u64>,
    /// How many bytes have been hashed.
    pub seen: u64,
}

impl Check {
    pub fn digest(function: DigestFunction, digest: &Digest) -> Self {
        Self { hash: Some(digest.hash), hashers: vec![function.hasher()], size: Some(digest.size), seen: 0 }
    }

    /// Expects `hash` by any digest function, and any size.
    pub fn hash(hash: Key) -> Self {
        Self { hash: Some(hash), hashers: DigestFunction::ALL.map(DigestFunction::hasher).into(), size: None, seen: 0 }
    }

    /// Accepts any bytes.
    pub fn nothing() -> Self {
        Self { hash: None, hashers: Vec::new(), size: None, seen: 0 }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.seen += bytes.len() as u64;
        for hasher in &mut self.hashers {
            hasher.update(bytes);
        }
    }

    /// Whether the bytes so far have the expected hash and size.
    pub fn holds(&self) -> bool {
        self.size.is_none_or(|size| size == self.seen)
            && self.hash.is_none_or(|hash| self.hashers.iter().any(|hasher| hasher.finish() == hash))
    }
}

/// Passes bytes on to `out` while it hashes them, and fails as soon as there are too many.
struct Checked<W> {
    out: W,
    check: Check,
    largest: u64,
    /// Why the last write failed. It tells a failure of this writer from one of the decoder in front of it.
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

/// Receives one blob or value into a `W`. What is written there may be trusted only if [`Self::finish`] succeeds.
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

    pub fn write_piece(&mut self, piece: &[u8]) -> Result<(), SinkError> {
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

/// Decompresses and checks a blob that came whole in one message. `None` if it does not match `digest`.
pub(crate) fn decode(function: DigestFunction, digest: &Digest, data: &[u8], is_compressed: bool) -> Option<Vec<u8>> {
    let mut sink = Sink::new(Vec::new(), Check::digest(function, digest), digest.size, is_compressed).ok()?;
    sink.write_piece(data).ok()?;
    sink.finish().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_bytes_pass_however_they_are_packed() {
        let function = DigestFunction::Sha256;
        let bytes = vec![7; 3 << 20];
        let digest = function.digest(&bytes);
        let packed = zstd::bulk::compress(&bytes, 3).unwrap();
        assert!(decode(function, &digest, &packed, true) == Some(bytes.clone()));
        assert!(decode(function, &digest, &bytes, false) == Some(bytes.clone()));
        assert!(decode(function, &digest, &bytes, true).is_none());
        assert!(decode(function, &digest, &packed[..packed.len() / 2], true).is_none());
        assert!(decode(function, &function.digest(&bytes[1..]), &packed, true).is_none());
        assert!(decode(DigestFunction::Blake3, &digest, &packed, true).is_none());
    }
}
