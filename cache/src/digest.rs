//! The two kinds of hash: a [`Digest`] names bytes, and a [`Key`] names a description of something.

use std::fmt;
use std::io::{self, BufReader, Read, Write};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::Digest as _;

/// The hash and the length of some bytes, as in the Remote Execution API.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest {
    pub hash: Key,
    pub size: u64,
}

/// What makes the digests of a store. BLAKE3 is quicker, but many servers take only SHA-256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DigestFunction {
    Blake3,
    Sha256,
}

impl DigestFunction {
    /// Every digest function, the preferred one first.
    pub const ALL: [Self; 2] = [Self::Blake3, Self::Sha256];

    pub fn name(self) -> &'static str {
        match self {
            Self::Blake3 => "blake3",
            Self::Sha256 => "sha256",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|function| function.name() == name)
    }

    pub fn digest(self, bytes: &[u8]) -> Digest {
        let hash = match self {
            Self::Blake3 => blake3::hash(bytes).into(),
            Self::Sha256 => sha2::Sha256::digest(bytes).into(),
        };
        Digest { hash: Key(hash), size: bytes.len() as u64 }
    }

    pub fn digest_of_reader(self, reader: impl Read) -> io::Result<Digest> {
        let mut hasher = self.hasher();
        let size = io::copy(&mut BufReader::with_capacity(1 << 16, reader), &mut hasher)?;
        Ok(Digest { hash: hasher.finish(), size })
    }

    pub fn hasher(self) -> Hasher {
        match self {
            Self::Blake3 => Hasher::Blake3(Box::default()),
            Self::Sha256 => Hasher::Sha256(sha2::Sha256::new()),
        }
    }
}

/// Hashes bytes that arrive in pieces.
#[derive(Clone)]
pub enum Hasher {
    Blake3(Box<blake3::Hasher>),
    Sha256(sha2::Sha256),
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Blake3(hasher) => {
                hasher.update(bytes);
            }
            Self::Sha256(hasher) => hasher.update(bytes),
        }
    }

    pub fn finish(&self) -> Key {
        Key(match self {
            Self::Blake3(hasher) => hasher.finalize().into(),
            Self::Sha256(hasher) => hasher.clone().finalize().into(),
        })
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.hash, self.size)
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A 256-bit hash. [`Key::of`] makes one from a description, and a [`Digest`] holds one of some bytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub [u8; 32]);

// The derived implementation would serialise the array one byte at a time.
impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer)?.try_into().map(Self).map_err(serde::de::Error::custom)
    }
}

impl Key {
    /// Hashes the postcard encoding, in which every sequence carries its length: two values of one type that differ
    /// never give the same bytes.
    pub fn of(description: &impl Serialize) -> Self {
        DigestFunction::Blake3.digest(&encode(description)).hash
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).ok().map(|()| Self(bytes))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// `value` in postcard, the encoding of all that is stored or hashed into a key.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::with_capacity(512))
        .expect("postcard encodes every type whose sequences know their length")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_empty_digests_are_the_published_ones() {
        for (function, expected) in [
            (DigestFunction::Blake3, "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262/0"),
            (DigestFunction::Sha256, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855/0"),
        ] {
            assert_eq!(function.digest(b"").to_string(), expected);
            assert_eq!(function.digest_of_reader(io::empty()).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn moving_a_boundary_between_fields_changes_the_key() {
        assert_ne!(Key::of(&("ab", "c")), Key::of(&("a", "bc")));
    }
}
