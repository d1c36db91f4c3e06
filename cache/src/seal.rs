//! Bytes that prove which key they belong to, and that they are whole.
//!
//! Format 1 is 16 bytes of checksum, one byte that says whether zstd was used, and the bytes. Neither SQLite nor a
//! remote cache notices damage inside a value. With the checksum, which covers the key too, such damage is a miss and
//! never a wrong answer.

use std::io::Read;

use crate::Key;

const CHECKSUM_LENGTH: usize = 16;
const SMALLEST_TO_COMPRESS: usize = 400;
/// Enough for a root with as many files as an archive may have.
pub(crate) const LARGEST_VALUE: u64 = 512 << 20;

fn checksum(key: &Key, body: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(&key.0, body)
}

pub(crate) fn seal(key: &Key, bytes: &[u8]) -> Vec<u8> {
    let compressed = (bytes.len() >= SMALLEST_TO_COMPRESS).then(|| zstd::bulk::compress(bytes, 1).ok()).flatten();
    let body = [&[u8::from(compressed.is_some())], compressed.as_deref().unwrap_or(bytes)].concat();
    [&checksum(key, &body).as_bytes()[..CHECKSUM_LENGTH], &body].concat()
}

pub(crate) fn unseal(key: &Key, sealed: &[u8]) -> Option<Vec<u8>> {
    let (stored, body) = sealed.split_at_checked(CHECKSUM_LENGTH)?;
    if !checksum(key, body).as_bytes().starts_with(stored) {
        return None;
    }
    match body.split_first()? {
        (0, bytes) => Some(bytes.to_vec()),
        (_, compressed) => {
            let mut bytes = Vec::new();
            let length =
                zstd::Decoder::with_buffer(compressed).ok()?.take(LARGEST_VALUE).read_to_end(&mut bytes).ok()?;
            ((length as u64) < LARGEST_VALUE).then_some(bytes)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_value_is_a_miss() {
        let key = Key::of(&1);
        for bytes in [vec![7; 10], vec![7; 5000]] {
            let sealed = seal(&key, &bytes);
            assert_eq!(unseal(&key, &sealed), Some(bytes));
            assert_eq!(unseal(&Key::of(&2), &sealed), None);
            for position in 0..sealed.len() {
                let mut damaged = sealed.clone();
                damaged[position] ^= 1;
                assert_eq!(unseal(&key, &damaged), None);
            }
        }
    }
}
