//! The checksummed encoding: bytes that prove which key they belong to, and that they are whole.
//!
//! Format 1 is 16 bytes of checksum, one byte that says whether zstd was used, and the bytes. Neither SQLite nor a
//! remote cache notices damage inside a value. With the checksum, which covers the key too, such damage is a miss and
//! never a wrong answer.

use std::io;

use parking_lot::Mutex;
use zstd::bulk::{Compressor, Decompressor};

use crate::Key;

const CHECKSUM_LENGTH: usize = 16;
const SMALLEST_TO_COMPRESS: usize = 400;
/// The size limit of a decoded value. It is enough for a root with as many files as an archive may have.
pub const LARGEST_VALUE: u64 = 512 << 20;

fn checksum(key: &Key, body: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(&key.0, body)
}

/// Runs `work` with a zstd context from the pool `idle`, since making one takes longer than using it on a small value.
fn reusing<T>(
    idle: &Mutex<Vec<T>>,
    make: impl FnOnce() -> io::Result<T>,
    work: impl FnOnce(&mut T) -> io::Result<Vec<u8>>,
) -> Option<Vec<u8>> {
    let found = idle.lock().pop();
    let mut context = found.or_else(|| make().ok())?;
    let bytes = work(&mut context).ok()?;
    idle.lock().push(context);
    Some(bytes)
}

fn compress(bytes: &[u8]) -> Option<Vec<u8>> {
    static IDLE: Mutex<Vec<Compressor<'static>>> = Mutex::new(Vec::new());
    reusing(&IDLE, || Compressor::new(1), |it| it.compress(bytes))
}

/// Encodes `bytes` for storing under `key`.
pub fn encode_checksummed(key: &Key, bytes: &[u8]) -> Vec<u8> {
    let compressed = if bytes.len() >= SMALLEST_TO_COMPRESS { compress(bytes) } else { None };
    let body = [&[u8::from(compressed.is_some())], compressed.as_deref().unwrap_or(bytes)].concat();
    [&checksum(key, &body).as_bytes()[..CHECKSUM_LENGTH], &body].concat()
}

/// Reverses [`encode_checksummed`]. `None` if the bytes are damaged, or were encoded for another key.
pub fn decode_checksummed(key: &Key, encoded: &[u8]) -> Option<Vec<u8>> {
    let (stored, body) = encoded.split_at_checked(CHECKSUM_LENGTH)?;
    if !checksum(key, body).as_bytes().starts_with(stored) {
        return None;
    }
    match body.split_first()? {
        (0, bytes) => Some(bytes.to_vec()),
        (_, compressed) => {
            static IDLE: Mutex<Vec<Decompressor<'static>>> = Mutex::new(Vec::new());
            let length = zstd::zstd_safe::get_frame_content_size(compressed).ok()?.filter(|it| *it < LARGEST_VALUE)?;
            reusing(&IDLE, Decompressor::new, |it| it.decompress(compressed, length as usize))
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
            let encoded = encode_checksummed(&key, &bytes);
            assert_eq!(decode_checksummed(&key, &encoded), Some(bytes));
            assert_eq!(decode_checksummed(&Key::of(&2), &encoded), None);
            for position in 0..encoded.len() {
                let mut damaged = encoded.clone();
                damaged[position] ^= 1;
                assert_eq!(decode_checksummed(&key, &damaged), None);
            }
        }
    }
}
