//! The owners and modes of files, which a root does not keep. They are read from the archives that the files came in.

use std::collections::BTreeMap;
use std::io::{self, Read};

use bstr::{BString, ByteSlice};
use forge_cache::{Digest, References, Store, Whole};
use serde::{Deserialize, Serialize};

use super::packed::Part;
use crate::archive::{damaged, decompressed};
use crate::{Fault, Result};

/// The files that forge rewrites in a root, so that they name the sandbox's user.
pub(super) const ACCOUNT_FILES: [&str; 2] = ["etc/group", "etc/passwd"];
/// Extended attributes that only describe the machine on which an archive was packed.
const LABELS_OF_A_MACHINE: [&str; 2] = ["com.apple.", "security.selinux"];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Attributes {
    pub mode: u32,
    pub user: u64,
    pub group: u64,
}

/// What some archives say, and a root has lost.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Details {
    /// For the layers of an image, only of the paths that are not root's with a usual mode.
    pub attributes: BTreeMap<BString, Attributes>,
    /// The text of each of [`ACCOUNT_FILES`].
    pub accounts: BTreeMap<BString, BString>,
    /// A member that a root cannot hold whole.
    special_file: Option<BString>,
}

impl Whole for Details {
    fn refer(&self, _: &Store, _: &mut References) -> forge_cache::Result<()> {
        Ok(())
    }
}

impl Details {
    pub fn of_layers(store: &Store, layers: &[Part]) -> Result<Self> {
        store.remember_everywhere(&("attributes of layers", layers), || {
            let mut details = Self::default();
            for layer in layers {
                details
                    .add_tar(store.open_blob(&layer.blob)?)
                    .map_err(|error| damaged("a layer of the base", error))?;
            }
            details.attributes.retain(|_, it| !(matches!(it.mode, 0o644 | 0o755) && it.user == 0 && it.group == 0));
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
            if let Some(path) = &details.special_file {
                return Err(Fault::Content.error(
                    format!(
                        "/{path} in {name} is a FIFO or a device, or has extended attributes, which forge cannot pack"
                    ),
                    "add that archive to the base, with a Dockerfile",
                ));
            }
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
            let kind = header.entry_type();
            if kind.is_symlink() && attributes.user == 0 && attributes.group == 0 {
                self.attributes.remove(&path);
            } else {
                self.attributes.insert(path.clone(), attributes);
            }
            let has_extended_attributes = member.pax_extensions()?.into_iter().flatten().flatten().any(|it| {
                let name = it.key_bytes().strip_prefix(b"SCHILY.xattr.");
                name.is_some_and(|name| !LABELS_OF_A_MACHINE.iter().any(|label| name.starts_with(label.as_bytes())))
            });
            if has_extended_attributes || kind.is_fifo() || kind.is_character_special() || kind.is_block_special() {
                self.special_file = Some(path.clone());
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
