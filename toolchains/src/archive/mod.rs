//! Unpacks an archive straight into the cache. No name in it ever becomes a path on disk, so none can lead out.

mod limits;
mod sparse;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Seek};

use bstr::{BString, ByteSlice};
use forge_cache::{Digest, Entry, FIXED_TIME, Mode, References, Store, Tree, Whole};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::{Deserialize, Serialize};
use tar::EntryType;

use self::limits::{DEEPEST_PATH, LARGEST_HEADER, LONGEST_PATH, Rationed, Tally};
use self::sparse::Sparse;
use crate::{Error, Fault, Result};

/// Raise it when the same archive would unpack to something else.
pub const VERSION: u32 = 2;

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

/// The library's message may quote a header, which can hold any bytes.
fn unreadable_tar(name: &str, error: io::Error) -> Error {
    damaged(name, error.to_string().escape_debug())
}

/// By its first bytes, since registries and URLs often give no name to go by.
pub(crate) fn decompressed<'a>(reader: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut reader = BufReader::with_capacity(1 << 16, reader);
    Ok(match reader.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(reader)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(reader)),
        [b'B', b'Z', b'h', _, 0x31, 0x41, ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(reader)),
        // The second is a skippable frame, with which pzstd starts.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(reader)?;
            // The most that `zstd --long` takes. The library's own limit is 27.
            decoder.window_log_max(31)?;
            Box::new(decoder)
        }
        _ => Box::new(reader),
    })
}

/// The members of a tar or zip archive, in its order.
pub(crate) fn members(store: &Store, blob: &Digest, name: &str, exclude: &Exclude) -> Result<Vec<Member>> {
    Reading::new(store, name, exclude).blob(blob)
}

/// As [`members`], but no whiteout is excluded: without it, a file that the image deletes would come back.
pub(crate) fn layer_members(store: &Store, blob: &Digest, name: &str, exclude: &Exclude) -> Result<Vec<Member>> {
    Reading { has_whiteouts: true, ..Reading::new(store, name, exclude) }.blob(blob)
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
    has_whiteouts: bool,
    tally: Tally,
    members: Vec<Member>,
}

impl<'a> Reading<'a> {
    fn new(store: &'a Store, name: &'a str, exclude: &'a Exclude) -> Self {
        Self { store, name, exclude, has_whiteouts: false, tally: Tally::default(), members: Vec::new() }
    }

    fn blob(self, blob: &Digest) -> Result<Vec<Member>> {
        let (mut file, mut start) = (self.store.open_blob(blob)?, [0; 4]);
        let is_zip = file.read_exact(&mut start).is_ok() && start == *b"PK\x03\x04";
        file.rewind()?;
        if is_zip { self.zip(file) } else { self.tar(file) }
    }

    fn tar(mut self, reader: impl Read) -> Result<Vec<Member>> {
        let (name, left) = (self.name, Cell::new(LARGEST_HEADER));
        let unreadable = |error| unreadable_tar(name, error);
        let mut archive =
            tar::Archive::new(Rationed { reader: decompressed(reader).map_err(unreadable)?, left: &left });
        for member in archive.entries().map_err(unreadable)? {
            let mut member = member.map_err(unreadable)?;
            left.set(u64::MAX);
            self.tar_member(&mut member)?;
            // What is left of it must not count as the next header.
            io::copy(&mut member, &mut io::sink()).map_err(unreadable)?;
            left.set(LARGEST_HEADER);
        }
        // The compression's own checksum comes after the last member.
        io::copy(&mut archive.into_inner().reader.take(1 << 20), &mut io::sink()).map_err(unreadable)?;
        Ok(self.members)
    }

    fn tar_member(&mut self, member: &mut tar::Entry<'_, impl Read>) -> Result<()> {
        let unreadable = |error| unreadable_tar(self.name, error);
        let (header, stored) = (member.header().clone(), member.size());
        let is_file = matches!(header.entry_type(), EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse);
        let mut sparse = if is_file { Sparse::of(member).map_err(unreadable)? } else { None };
        let written = sparse.as_mut().and_then(|it| it.name.take()).unwrap_or_else(|| member.path_bytes().into_owned());
        let size = sparse.as_ref().map_or(stored, |sparse| sparse.size);
        // Old archives have no type for a folder, only the slash.
        let is_folder = header.entry_type() == EntryType::Directory || (is_file && written.ends_with(b"/"));
        let Some(path) = self.admit(&written, size.max(stored), is_folder)? else { return Ok(()) };
        let target = member.link_name_bytes().unwrap_or_default().into_owned();
        self.count_target(&target)?;
        let mode = || header.mode().map_err(unreadable);
        let content = match (header.entry_type(), sparse) {
            _ if is_folder => Content::Own(Entry::FOLDER),
            (EntryType::Symlink, _) => self.link(&path, target)?,
            (EntryType::Link, _) => Content::HardLink(self.relative(&target)?),
            (_, Some(sparse)) => self.file(sparse.expand(member, stored).map_err(unreadable)?, size, mode()?)?,
            _ if is_file => self.file(member, size, mode()?)?,
            _ => return Ok(()),
        };
        self.members.push(Member { path, content, modified: header.mtime().unwrap_or(FIXED_TIME) });
        Ok(())
    }

    fn zip(mut self, file: std::fs::File) -> Result<Vec<Member>> {
        let unreadable = |error: zip::result::ZipError| damaged(self.name, error);
        let mut archive = zip::ZipArchive::new(BufReader::new(file)).map_err(unreadable)?;
        // A zip file lists its members, so one that is too large is refused before any of it is stored.
        let mut listed = Tally::default();
        for index in 0..archive.len() {
            listed.add(b"", archive.by_index_raw(index).map_err(unreadable)?.size());
            listed.check(self.name)?;
        }
        for index in 0..archive.len() {
            let mut member = archive.by_index(index).map_err(unreadable)?;
            let (size, mode) = (member.size(), member.unix_mode().unwrap_or(0o644));
            let is_folder = member.is_dir();
            let wanted = self.admit(member.name().map_err(unreadable)?.as_bytes(), size, is_folder)?;
            let Some(path) = wanted else { continue };
            let content = if is_folder {
                Content::Own(Entry::FOLDER)
            } else if member.is_symlink() {
                let mut target = Vec::new();
                member
                    .take(LONGEST_PATH as u64 + 1)
                    .read_to_end(&mut target)
                    .map_err(|error| damaged(self.name, error))?;
                self.count_target(&target)?;
                self.link(&path, target)?
            } else {
                self.file(&mut member, size, mode)?
            };
            self.members.push(Member { path, content, modified: FIXED_TIME });
        }
        Ok(self.members)
    }

    /// Counts a member against the limits before any of it is read. Gives its path, if it is wanted.
    fn admit(&mut self, path: &[u8], size: u64, is_folder: bool) -> Result<Option<BString>> {
        let path = self.relative(path)?;
        self.tally.add(&path, size);
        self.tally.check(self.name)?;
        if is_folder {
            self.tally.know_folder(&path);
        }
        let is_whiteout = self.has_whiteouts && path.rsplit_str("/").next().is_some_and(|it| it.starts_with(b".wh."));
        Ok(Some(path).filter(|path| !path.is_empty() && (is_whiteout || !self.exclude.covers(path))))
    }

    fn count_target(&mut self, target: &[u8]) -> Result<()> {
        self.tally.name_bytes += target.len();
        self.tally.check(self.name)
    }

    fn relative(&self, path: &[u8]) -> Result<BString> {
        let parts: Vec<_> = path.split_str("/").filter(|part| !matches!(*part, b"" | b".")).collect();
        if parts.contains(&b"..".as_slice()) || path.contains(&0) {
            let message = format!("cannot unpack {}: the path {} leads out of it", self.name, path.as_bstr());
            return Err(Fault::Content.error(message, "do not trust that archive"));
        } else if path.len() > LONGEST_PATH || parts.iter().any(|part| part.len() > 255) {
            let message = format!("cannot unpack {}: a path in it is longer than Linux allows", self.name);
            return Err(Fault::Content.error(message, format!("a path may have {LONGEST_PATH} bytes, and a name 255")));
        } else if parts.len() > DEEPEST_PATH {
            let message = format!("cannot unpack {}: a path in it has more than {DEEPEST_PATH} parts", self.name);
            return Err(Fault::Content.error(message, "pack it again without the deepest folders"));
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
                Ok(Content::Own(Entry::File { digest, mode: Mode::usual(mode & 0o100 != 0) }))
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
