//! Bytes that prove which key they belong to, and that they are whole.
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
/// Enough for a root with as many files as an archive may have.
pub(crate) const LARGEST_VALUE: u64 = 512 << 20;

fn checksum(key: &Key, body: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(&key.0, body)
}

/// Making one of zstd's contexts takes longer than using it on a small value.
fn reusing<T>(
    idle: &Mutex<Vec<T>>,
    make: impl FnOnce() -> io::Result<T>,
    work: impl FnOnce(&mut T) -> io::Result<Vec<u8>>,
) -> Option<Vec<u8>> {
    let found = idle.lock().pop();
    let mut context = found.or_else(|| make().ok())?;
    work(&mut context).ok().inspect(|_| idle.lock().push(context))
}

fn compress(bytes: &[u8]) -> Option<Vec<u8>> {
    static IDLE: Mutex<Vec<Compressor<'static>>> = Mutex::new(Vec::new());
    reusing(&IDLE, || Compressor::new(1), |it| it.compress(bytes))
}

pub(crate) fn seal(key: &Key, bytes: &[u8]) -> Vec<u8> {
    let compressed = (bytes.len() >= SMALLEST_TO_COMPRESS).then(|| compress(bytes)).flatten();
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
