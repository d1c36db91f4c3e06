//! The answer for `/etc/ld.so.cache`.
//!
//! Every program reads that file, and every package installed rewrites it. Only its entries outside the default
//! folders count: the loader finds the others without it, by lookups that are in the footprint anyway.
//!
//! The layout is `struct cache_file_new` in glibc's `dl-cache.h`.

use bstr::ByteSlice;
use forge_cache::Key;

pub(super) const PATH: &[u8] = b"/etc/ld.so.cache";

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_SIZE: usize = 48;
const ENTRY_SIZE: usize = 24;

/// A hash of the entries that count. A file in an unknown format counts as a whole.
pub(super) fn key(bytes: &[u8]) -> Key {
    let hashed: Result<Vec<Library<'_>>, &[u8]> = non_default_entries(bytes).ok_or(bytes);
    Key::of(&hashed)
}

/// A library's flags, name and path.
type Library<'a> = (usize, &'a [u8], &'a [u8]);

/// The libraries outside the default folders, or `None` if the file cannot be parsed.
fn non_default_entries(bytes: &[u8]) -> Option<Vec<Library<'_>>> {
    if !bytes.starts_with(MAGIC) {
        return None;
    }
    let u32_at = |offset: usize| Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?) as usize);
    let string_at = |offset: usize| bytes.get(offset..)?.split_str("\0").next();
    let count = u32_at(MAGIC.len())?;
    let multiarch = format!("/lib/{}-linux-gnu", std::env::consts::ARCH);
    let mut entries = Vec::new();
    for index in 0..count {
        let start = HEADER_SIZE + index * ENTRY_SIZE;
        let flags = u32_at(start)?;
        let name = string_at(u32_at(start + 4)?)?;
        let path = string_at(u32_at(start + 8)?)?;
        let (folder, _) = path.rsplit_once_str("/")?;
        let folder = folder.strip_prefix(b"/usr").unwrap_or(folder);
        if !matches!(folder, b"/lib" | b"/lib64") && folder != multiarch.as_bytes() {
            entries.push((flags, name, path));
        }
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(paths: &[&str]) -> Vec<u8> {
        let mut bytes = [MAGIC, &(paths.len() as u32).to_ne_bytes(), &[0; 24]].concat();
        let mut offset = HEADER_SIZE + paths.len() * ENTRY_SIZE;
        for path in paths {
            let name = offset + path.rfind('/').unwrap() + 1;
            bytes.extend([0x303, name as u32, offset as u32, 0, 0, 0].iter().flat_map(|number| number.to_ne_bytes()));
            offset += path.len() + 1;
        }
        bytes.extend(paths.iter().flat_map(|path| path.bytes().chain([0])));
        bytes
    }

    #[test]
    fn only_libraries_outside_the_default_folders_count() {
        let before = key(&cache(&["/lib/libc.so.6", "/opt/rocm/lib/libhip.so"]));
        assert_eq!(key(&cache(&["/usr/lib/libnew.so", "/lib/libc.so.6", "/opt/rocm/lib/libhip.so"])), before);
        assert_ne!(key(&cache(&["/lib/libc.so.6", "/opt/rocm-7/lib/libhip.so"])), before);
    }

    #[test]
    fn this_machines_file_is_understood() {
        assert!(non_default_entries(&std::fs::read("/etc/ld.so.cache").unwrap()).is_some());
    }
}
