//! Writes a tree as a tar archive whose bytes depend on nothing else.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use bstr::BString;
use forge_cache::{Digest, Entry, FIXED_TIME, Mode, Result, Store, Tree};
use serde::Serialize;
use tar::{EntryType, Header};

#[derive(Clone, Copy, Serialize)]
pub enum Packing {
    Zstd,
    Gzip,
}

/// Changes the header of the entry at a path, before that is written.
type Adjust<'a> = &'a dyn Fn(&BString, &Entry, &mut Header);

pub fn pack(tree: &Tree, packing: Packing, store: &Store) -> Result<Digest> {
    pack_with(tree, packing, store, &|_, _, _| {})
}

pub(crate) fn pack_with(tree: &Tree, packing: Packing, store: &Store, adjust: Adjust<'_>) -> Result<Digest> {
    let file = store.temporary_file()?;
    match packing {
        Packing::Zstd => write_tar(tree, zstd::Encoder::new(file.as_file(), 9)?, store, adjust)?.finish()?,
        Packing::Gzip => {
            write_tar(tree, flate2::write::GzEncoder::new(file.as_file(), Default::default()), store, adjust)?
                .finish()?
        }
    };
    store.add_file(file.path())
}

fn write_tar<W: Write>(tree: &Tree, out: W, store: &Store, adjust: Adjust<'_>) -> Result<W> {
    let mut archive = tar::Builder::new(out);
    for (path, entry) in tree.iter() {
        let mut header = Header::new_gnu();
        header.set_mtime(FIXED_TIME);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mode(match entry {
            Entry::Folder(mode) | Entry::File { mode, .. } => mode.bits(),
            Entry::Link(_) => Mode::PROGRAM.bits(),
        });
        header.set_size(entry.blob().map_or(0, |blob| blob.size));
        header.set_entry_type(match entry {
            Entry::Folder(_) => EntryType::Directory,
            Entry::File { .. } => EntryType::Regular,
            Entry::Link(_) => EntryType::Symlink,
        });
        adjust(path, entry, &mut header);
        let path = OsStr::from_bytes(path);
        match entry {
            Entry::Folder(_) => archive.append_data(&mut header, path, io::empty())?,
            Entry::File { digest, .. } => archive.append_data(&mut header, path, store.open_blob(digest)?)?,
            Entry::Link(target) => archive.append_link(&mut header, path, OsStr::from_bytes(target))?,
        }
    }
    Ok(archive.into_inner()?)
}
