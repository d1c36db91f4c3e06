//! The owners and modes of files, which a root does not keep. They are read from the archives that the files came in.

use std::collections::BTreeMap;
use std::io::{self, Read};

use bstr::{BString, ByteSlice};
use forge_cache::{Digest, References, Store, Whole};
use serde::{Deserialize, Serialize};

use super::packed::Part;
use crate::Result;
use crate::archive::{damaged, decompressed};

/// The files that forge rewrites in a root, so that they name the sandbox's user.
pub(super) const ACCOUNT_FILES: [&str; 2] = ["etc/group", "etc/passwd"];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Attributes {
    pub mode: u32,
    pub user: u64,
    pub group: u64,
}

/// What some archives say, and a root has lost.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Details {
    /// Of each path that is not root's with a usual mode.
    pub unusual: BTreeMap<BString, Attributes>,
    /// The text of each of [`ACCOUNT_FILES`].
    pub accounts: BTreeMap<BString, BString>,
}

impl Whole for Details {
    fn refer(&self, _: &Store, _: &mut References) -> forge_cache::Result<()> {
        Ok(())
    }
}

impl Details {
    pub fn of_layers(store: &Store, layers: &[Part]) -> Result<Self> {
        store.remember_everywhere(&("details of layers", layers), || {
            let mut details = Self::default();
            for layer in layers {
                details
                    .add_tar(store.open_blob(&layer.blob)?)
                    .map_err(|error| damaged("a layer of the base", error))?;
            }
            Ok(details)
        })
    }

    /// Each of `archives` is a `.deb` or a tar archive, with its name.
    pub fn of_archives(store: &Store, archives: &[(String, Digest)]) -> Result<Self> {
        let mut details = Self::default();
        for (name, blob) in archives {
            let file = store.open_blob(blob)?;
            let added = if name.ends_with(".deb") { details.add_package(file) } else { details.add_tar(file) };
            added.map_err(|error| damaged(name, error))?;
        }
        Ok(details)
    }

    fn add_package(&mut self, package: impl Read) -> io::Result<()> {
        let mut parts = ar::Archive::new(package);
        while let Some(part) = parts.next_entry().transpose()? {
            if part.header().identifier().starts_with(b"data.tar") {
                self.add_tar(part)?;
            }
        }
        Ok(())
    }

    fn add_tar(&mut self, archive: impl Read) -> io::Result<()> {
        for member in tar::Archive::new(decompressed(archive)?).entries()? {
            let mut member = member?;
            let written = member.path_bytes().into_owned();
            let path =
                BString::from(bstr::join("/", written.split_str("/").filter(|name| !matches!(*name, b"" | b"."))));
            let header = member.header();
            let attributes = Attributes {
                mode: header.mode()? & 0o7777,
                user: header.uid().unwrap_or(0),
                group: header.gid().unwrap_or(0),
            };
            let has_a_usual_mode = header.entry_type().is_symlink() || matches!(attributes.mode, 0o644 | 0o755);
            if has_a_usual_mode && attributes.user == 0 && attributes.group == 0 {
                self.unusual.remove(&path);
            } else {
                self.unusual.insert(path.clone(), attributes);
            }
            if ACCOUNT_FILES.iter().any(|file| path == *file) {
                let mut text = Vec::new();
                member.read_to_end(&mut text)?;
                self.accounts.insert(path, text.into());
            }
        }
        Ok(())
    }
}
