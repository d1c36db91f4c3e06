//! The answers about `/etc/ld.so.cache`.
//!
//! Every program reads that file, and every installed library changes it. The loader uses only the entries of the
//! libraries that it seeks. It then looks each of those up in some folder, whether or not the file had an entry. So the
//! footprint shows their names, and gets one question for each, at the made-up path `/etc/ld.so.cache/NAME`.
//!
//! The layout is `struct cache_file_new` in glibc's `dl-cache.h`.

use std::collections::BTreeMap;
use std::sync::Arc;

use bstr::{BStr, BString, ByteSlice};
use forge_cache::{Key, References, Store, Whole};
use forge_sandbox::{Ask, Error, ViewPath};
use serde::{Deserialize, Serialize};

use super::libraries::is_library_name;
use super::{ActionView, ViewEntry};

const PATH: &str = "/etc/ld.so.cache";

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_SIZE: usize = 48;
const ENTRY_SIZE: usize = 24;

/// What the file says.
#[derive(Serialize, Deserialize)]
pub(crate) enum LoaderCache {
    /// A hash of the entries under each name, in their order.
    Libraries(BTreeMap<BString, Key>),
    /// A hash of a file in an unknown format, which counts as a whole.
    Unknown(Key),
}

impl Whole for LoaderCache {
    fn refer(&self, _: &Store, _: &mut References) -> forge_cache::Result<()> {
        Ok(())
    }
}

/// Puts a question for each library in the place of a read of the whole file.
pub(crate) fn narrow(footprint: &mut BTreeMap<ViewPath, Ask>, arguments: &[BString]) {
    let file = ViewPath::new(PATH);
    let reads_it_by_itself = arguments.iter().any(|argument| argument.contains_str(file.name()));
    if reads_it_by_itself || !matches!(footprint.get(&file), Some(Ask::Size | Ask::Content)) {
        return;
    }
    let mut questions = Vec::new();
    for (path, ask) in footprint.iter().filter(|(path, _)| path.under_forge().is_none()) {
        // `ldconfig -p` prints all of it. On Ubuntu the program is `ldconfig.real`.
        if *ask == Ask::Content && path.name().starts_with(b"ldconfig") {
            return;
        }
        if may_be_a_library(path) {
            questions.push((file.join(path.name()), Ask::Content));
        }
    }
    footprint.insert(file, Ask::Kind);
    footprint.extend(questions);
}

/// A library may have any name. The loader's last try for one is right in `/usr/lib` or `/usr/lib64`.
fn may_be_a_library(path: &ViewPath) -> bool {
    let name = path.name();
    let is_in_the_last_folder =
        path.parent().is_some_and(|folder| matches!(folder.as_bytes(), b"/usr/lib" | b"/usr/lib64"));
    let is_without_an_ending = name.starts_with(b"lib") && !name.contains(&b'.');
    is_in_the_last_folder || is_without_an_ending || (is_library_name(name) && !name.starts_with(b"ld.so."))
}

/// The library whose entries `path` stands for, if it is such a made-up path.
pub(crate) fn library_asked_at(path: &ViewPath) -> Option<&BStr> {
    path.under(PATH).filter(|name| !name.is_empty())
}

impl ActionView {
    pub(super) fn entries_of_library(&self, name: &BStr) -> Result<Option<Key>, Error> {
        Ok(match &*self.loader_cache()? {
            LoaderCache::Libraries(libraries) => libraries.get(name).copied(),
            LoaderCache::Unknown(whole) => Some(*whole),
        })
    }

    fn loader_cache(&self) -> Result<Arc<LoaderCache>, Error> {
        let mut known = self.generation.loader_caches.lock();
        if let Some(cache) = known.get(&self.toolchain_settings()) {
            return Ok(cache.clone());
        }
        let path = ViewPath::new(PATH);
        let read = || Ok::<_, Error>(parse(&self.read(&path)?.unwrap_or_default()));
        let cache = match self.find(&path)? {
            // A machine that only looks results up then needs no file of a pinned toolchain.
            Some(ViewEntry::Blob { digest, .. }) => self.world.store.remember_everywhere(&(PATH, digest), read)?,
            _ => read()?,
        };
        Ok(known.entry(self.toolchain_settings()).or_insert(Arc::new(cache)).clone())
    }
}

fn parse(bytes: &[u8]) -> LoaderCache {
    // Before glibc 2.32, the same entries in an older layout come first.
    match bytes.find(MAGIC).and_then(|start| hash_entries(&bytes[start..])) {
        Some(libraries) => LoaderCache::Libraries(libraries),
        None => LoaderCache::Unknown(Key::of(&bytes)),
    }
}

fn hash_entries(bytes: &[u8]) -> Option<BTreeMap<BString, Key>> {
    let u32_at = |offset: usize| Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?) as usize);
    let string_at = |offset: usize| bytes.get(offset..)?.split_str("\0").next();
    let mut libraries = BTreeMap::<BString, Key>::new();
    for index in 0..u32_at(MAGIC.len())? {
        let start = HEADER_SIZE + index * ENTRY_SIZE;
        let flags = u32_at(start)?;
        let name = string_at(u32_at(start + 4)?)?.as_bstr();
        let path = string_at(u32_at(start + 8)?)?;
        let hash = Key::of(&(libraries.get(name), flags, path));
        libraries.insert(name.into(), hash);
    }
    Some(libraries)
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

    fn entries(bytes: &[u8], name: &str) -> Option<Key> {
        let LoaderCache::Libraries(libraries) = parse(bytes) else { panic!("the format is unknown") };
        libraries.get(name.as_bytes().as_bstr()).copied()
    }

    #[test]
    fn only_a_librarys_own_entries_count_for_it() {
        let of_hip = |paths: &[&str]| entries(&cache(paths), "libhip.so");
        let before = of_hip(&["/lib/libc.so.6", "/opt/rocm/lib/libhip.so"]);
        assert_eq!(of_hip(&["/opt/rocm/lib/libnew.so", "/opt/rocm/lib/libhip.so"]), before);
        assert_ne!(of_hip(&["/opt/rocm-7/lib/libhip.so", "/opt/rocm/lib/libhip.so"]), before);
        assert_eq!(of_hip(&["/lib/libc.so.6"]), None);
    }

    #[test]
    fn this_machines_file_is_understood() {
        assert!(entries(&std::fs::read(PATH).unwrap(), "libc.so.6").is_some());
    }
}
