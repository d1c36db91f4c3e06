//! Unpacks an archive straight into the cache. No name in it ever becomes a path on disk, so none can lead out.

use std::io::{self, BufRead, BufReader, Read, Seek};

use bstr::{BString, ByteSlice};
use forge_cache::{Digest, Entry, FIXED_TIME, References, Store, Tree, Whole};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};
use tar::EntryType;

use crate::{Error, Fault, Result};

/// Raise it when the same archive would unpack to something else.
pub const VERSION: u32 = 1;

const LARGEST_UNPACKED: u64 = 32 << 30;
const MOST_ENTRIES: usize = 2_000_000;
const LONGEST_PATH: usize = 4096;

#[derive(Serialize, Deserialize)]
pub(crate) struct Member {
    /// Relative, with no `.`, `..` or empty part.
    pub path: BString,
    pub content: Content,
    pub modified: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Content {
    Own(Entry),
    HardLink(BString),
}

impl Whole for Member {
    fn refer(&self, _: &Store, references: &mut References) -> forge_cache::Result<()> {
        if let Content::Own(entry) = &self.content {
            references.blobs.extend(entry.blob());
        }
        Ok(())
    }
}

/// Paths to leave out, with all that is in them.
#[derive(Default)]
pub(crate) struct Exclude {
    pub patterns: Vec<String>,
    set: GlobSet,
}

impl Exclude {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let wrong = |error: globset::Error| {
            Fault::Request.error(format!("in `exclude`: {error}"), "globs look like `/usr/share/doc` or `**/*.a`")
        };
        let mut set = GlobSetBuilder::new();
        for pattern in patterns.iter().map(|pattern| pattern.trim_matches('/')) {
            for pattern in [pattern, &format!("{pattern}/**")] {
                set.add(GlobBuilder::new(pattern).literal_separator(true).build().map_err(wrong)?);
            }
        }
        Ok(Self { patterns: patterns.to_vec(), set: set.build().map_err(wrong)? })
    }

    pub fn covers(&self, path: &[u8]) -> bool {
        self.set.is_match(path.to_path_lossy())
    }
}

pub(crate) fn damaged(name: &str, cause: impl std::fmt::Display) -> Error {
    Fault::Content.error(
        format!("cannot unpack {name}: {cause}"),
        "forge reads zip, and tar with gzip, xz, bzip2, zstd or no compression",
    )
}

/// By its first bytes, since registries and URLs often give no name to go by.
pub(crate) fn decompressed<'a>(reader: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut reader = BufReader::with_capacity(1 << 16, reader);
    Ok(match reader.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(reader)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(reader)),
        [b'B', b'Z', b'h', _, 0x31, 0x41, ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(reader)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(reader)?),
        _ => Box::new(reader),
    })
}

/// The members of a tar or zip archive, in its order.
pub(crate) fn members(store: &Store, blob: &Digest, name: &str, exclude: &Exclude) -> Result<Vec<Member>> {
    let (mut file, mut start) = (store.open_blob(blob)?, [0; 4]);
    let is_zip = file.read_exact(&mut start).is_ok() && start == *b"PK\x03\x04";
    file.rewind()?;
    if is_zip { Reading::new(store, name, exclude).zip(file) } else { tar_members(store, file, name, exclude) }
}

pub(crate) fn tar_members(store: &Store, reader: impl Read, name: &str, exclude: &Exclude) -> Result<Vec<Member>> {
    Reading::new(store, name, exclude).tar(reader)
}

/// An archive on its own. A member that lies behind a link turns that link into a folder.
pub(crate) fn unpack(store: &Store, blob: &Digest, name: &str) -> Result<Tree> {
    let mut tree = Tree::default();
    for Member { path, content, .. } in members(store, blob, name, &Exclude::default())? {
        let entry = match content {
            Content::Own(entry) => entry,
            Content::HardLink(original) => {
                tree.get(&original).cloned().ok_or_else(|| no_original(name, &path, &original))?
            }
        };
        tree.insert(&path, entry);
    }
    if tree.iter().next().is_none() { Err(damaged(name, "it is empty")) } else { Ok(tree) }
}

pub(crate) fn no_original(name: &str, path: &BString, original: &BString) -> Error {
    let message = format!("cannot unpack {name}: {path} is a hard link to {original}, which is missing or excluded");
    Fault::Content.error(message, "exclude both or neither")
}

struct Reading<'a> {
    store: &'a Store,
    name: &'a str,
    exclude: &'a Exclude,
    size: u64,
    count: usize,
    members: Vec<Member>,
}

impl<'a> Reading<'a> {
    fn new(store: &'a Store, name: &'a str, exclude: &'a Exclude) -> Self {
        Self { store, name, exclude, size: 0, count: 0, members: Vec::new() }
    }

    fn tar(mut self, reader: impl Read) -> Result<Vec<Member>> {
        let unreadable = |error: io::Error| damaged(self.name, error.to_string().escape_debug());
        let mut archive = tar::Archive::new(decompressed(reader).map_err(unreadable)?);
        for member in archive.entries().map_err(unreadable)? {
            let mut member = member.map_err(unreadable)?;
            let Some(path) = self.admit(&member.path_bytes(), member.size())? else { continue };
            let (header, size) = (member.header().clone(), member.size());
            let target = member.link_name_bytes().unwrap_or_default().into_owned();
            let content = match header.entry_type() {
                EntryType::Directory => Content::Own(Entry::Folder),
                EntryType::Symlink => self.link(&path, target)?,
                EntryType::Link => Content::HardLink(self.relative(&target)?),
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    self.file(&mut member, size, header.mode().map_err(unreadable)?)?
                }
                _ => continue,
            };
            self.members.push(Member { path, content, modified: header.mtime().unwrap_or(FIXED_TIME) });
        }
        // The compression's own checksum comes after the last member.
        io::copy(&mut archive.into_inner().take(1 << 20), &mut io::sink()).map_err(unreadable)?;
        Ok(self.members)
    }

    fn zip(mut self, file: std::fs::File) -> Result<Vec<Member>> {
        let unreadable = |error: zip::result::ZipError| damaged(self.name, error);
        let mut archive = zip::ZipArchive::new(BufReader::new(file)).map_err(unreadable)?;
        for index in 0..archive.len() {
            let mut member = archive.by_index(index).map_err(unreadable)?;
            let (size, mode) = (member.size(), member.unix_mode().unwrap_or(0o644));
            let Some(path) = self.admit(member.name().map_err(unreadable)?.as_bytes(), size)? else { continue };
            let content = if member.is_dir() {
                Content::Own(Entry::Folder)
            } else if member.is_symlink() {
                let mut target = Vec::new();
                member
                    .take(LONGEST_PATH as u64 + 1)
                    .read_to_end(&mut target)
                    .map_err(|error| damaged(self.name, error))?;
                self.link(&path, target)?
            } else {
                self.file(&mut member, size, mode)?
            };
            self.members.push(Member { path, content, modified: FIXED_TIME });
        }
        Ok(self.members)
    }

    /// Counts a member against the limits before any of it is read. Gives its path, if it is wanted.
    fn admit(&mut self, path: &[u8], size: u64) -> Result<Option<BString>> {
        (self.size, self.count) = (self.size.saturating_add(size), self.count + 1);
        if self.size > LARGEST_UNPACKED || self.count > MOST_ENTRIES {
            let message =
                format!("{} holds more than {} GiB or {MOST_ENTRIES} entries", self.name, LARGEST_UNPACKED >> 30);
            return Err(Fault::Content.error(message, "split it into several archives"));
        }
        Ok(Some(self.relative(path)?).filter(|path| !path.is_empty() && !self.exclude.covers(path)))
    }

    fn relative(&self, path: &[u8]) -> Result<BString> {
        let parts: Vec<_> = path.split_str("/").filter(|part| !matches!(*part, b"" | b".")).collect();
        if parts.contains(&b"..".as_slice()) || path.contains(&0) {
            let message = format!("cannot unpack {}: the path {} leads out of it", self.name, path.as_bstr());
            return Err(Fault::Content.error(message, "do not trust that archive"));
        } else if path.len() > LONGEST_PATH || parts.iter().any(|part| part.len() > 255) {
            return Err(damaged(self.name, "a path in it is longer than Linux allows"));
        }
        Ok(parts.join(&b'/').into())
    }

    fn link(&self, path: &BString, target: Vec<u8>) -> Result<Content> {
        if target.is_empty() || target.contains(&0) || target.len() > LONGEST_PATH {
            return Err(damaged(self.name, format!("the link {path} has no valid target")));
        }
        Ok(Content::Own(Entry::Link(target.into())))
    }

    fn file(&self, content: impl Read, size: u64, mode: u32) -> Result<Content> {
        use io::ErrorKind::{InvalidData, InvalidInput, Other, UnexpectedEof};
        match self.store.add_reader(content.take(size.saturating_add(1))) {
            Ok(digest) if digest.size == size => {
                Ok(Content::Own(Entry::File { digest, executable: mode & 0o100 != 0 }))
            }
            Ok(_) => Err(damaged(self.name, "it is cut short")),
            Err(forge_cache::Error::Io(error))
                if matches!(error.kind(), InvalidData | InvalidInput | UnexpectedEof | Other) =>
            {
                Err(damaged(self.name, error))
            }
            Err(error) => Err(error.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unpack_header(path: &[u8], size: u64) -> Result<Tree> {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path);
        header.set_size(size);
        header.set_mode(0o755);
        header.set_cksum();
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), forge_cache::Function::Blake3).unwrap();
        unpack(&store, &store.add_bytes(header.as_bytes()).unwrap(), "a.tar")
    }

    #[test]
    fn paths_stay_inside_the_tree() {
        assert!(matches!(
            unpack_header(b"/./a//b", 0).unwrap().get(b"a/b"),
            Some(Entry::File { executable: true, .. })
        ));
        let error = unpack_header(b"a/../../b", 0).unwrap_err();
        assert_eq!(error.to_string(), "cannot unpack a.tar: the path a/../../b leads out of it");
    }

    #[test]
    fn a_member_is_refused_by_its_header_if_too_large_and_by_its_end_if_cut_short() {
        assert!(unpack_header(b"a", 33 << 30).unwrap_err().to_string().contains("more than 32 GiB"));
        assert!(unpack_header(b"a", 100).unwrap_err().to_string().contains("cut short"));
    }
}
