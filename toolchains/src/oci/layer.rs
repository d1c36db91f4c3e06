//! Packs the difference between two roots as a layer of an image.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};
use forge_cache::{Digest, Entry, Mode, References, Root, Store, Tree, Whole};
use serde::{Deserialize, Serialize};

use super::attributes::{ACCOUNT_FILES, Attributes, Details};
use super::packed::Part;
use crate::Result;
use crate::archive::decompressed;
use crate::download::sha256_of;
use crate::pack::{Packing, pack_with};

/// The folder in which a root has only a mount point of forge's sandbox.
const SANDBOX_FOLDER: &[u8] = b"forge";
/// The modes that every system gives these folders, for an image with no base that could say so.
const SYSTEM_FOLDERS: [(&str, u32); 3] = [("root", 0o700), ("tmp", 0o1777), ("var/tmp", 0o1777)];

#[derive(Serialize, Deserialize)]
pub(super) struct NewLayer {
    pub part: Part,
    /// The SHA-256 of the tar archive before compression, by which an image's configuration names it.
    pub diff_id: String,
}

impl Whole for NewLayer {
    fn refer(&self, store: &Store, references: &mut References) -> forge_cache::Result<()> {
        self.part.blob.refer(store, references)
    }
}

/// The layer that turns `lower` into `upper`. `base` is about the files of `lower`, and `added` about the new ones.
pub(super) fn between(store: &Store, lower: &Root, upper: &Root, base: &Details, added: &Details) -> Result<NewLayer> {
    // An archive may name `/lib` what a link puts in `/usr/lib`.
    let added = BTreeMap::from_iter(added.attributes.iter().map(|(path, it)| (upper.place_of(path), *it)));
    let mut changes = changes(store, lower, upper, &added)?;
    for path in ACCOUNT_FILES.map(str::as_bytes) {
        if let (Some(Entry::File { digest, mode }), Some(original)) =
            (changes.get(path).cloned(), base.accounts.get(path.as_bstr()))
        {
            let before = lower.tree().get(path).and_then(Entry::blob);
            changes
                .insert(path, Entry::File { digest: with_original_accounts(store, original, before, &digest)?, mode });
        }
    }
    store.fetch_blobs(&Vec::from_iter(changes.blobs().copied()))?;

    let blob = pack_with(&changes, Packing::Gzip, store, &|path, entry, header| {
        header.set_mtime(upper.time_of(path));
        if let Some(Attributes { mode, user, group }) = attributes_of(path, entry, lower, base, &added) {
            header.set_mode(mode);
            header.set_uid(user);
            header.set_gid(group);
        }
    })?;
    let diff_id = format!("sha256:{}", sha256_of(decompressed(store.open_blob(&blob)?)?)?);
    Ok(NewLayer { part: Part::layer(store, blob)?, diff_id })
}

/// The new, changed and `added` entries, and an empty file `.wh.NAME` for each that has gone.
fn changes(store: &Store, lower: &Root, upper: &Root, added: &BTreeMap<BString, Attributes>) -> Result<Tree> {
    let mut changes = Tree::default();
    for (path, entry) in upper.tree().iter() {
        let is_unchanged = match lower.tree().get(path) {
            // The same bytes may have come with another owner.
            Some(_) if entry.blob().is_some() && added.contains_key(path) => false,
            Some(before) => before == entry && lower.time_of(path) == upper.time_of(path),
            None => path == SANDBOX_FOLDER,
        };
        if !is_unchanged {
            changes.insert(path, entry.clone());
        }
    }
    let whiteout = Entry::File { digest: store.add_bytes(b"")?, mode: Mode::FILE };
    for (path, _) in lower.tree().iter().filter(|(path, _)| upper.tree().get(path).is_none()) {
        match path.rsplit_once_str("/") {
            None => changes.insert(&[b".wh.", path.as_slice()].concat(), whiteout.clone()),
            Some((folder, name)) if upper.tree().get(folder).is_some_and(Entry::is_folder) => {
                changes.insert(&[folder, b"/.wh.", name].concat(), whiteout.clone());
            }
            // Its folder has gone too.
            Some(_) => {}
        }
    }
    // The folders above a change are in the layer as well, and must not get another mode by that.
    for (path, entry) in upper.tree().iter() {
        if entry.is_folder() && changes.get(path).is_some() {
            changes.insert(path, entry.clone());
        }
    }
    Ok(changes)
}

/// `None` for an entry that is root's, with the mode that it has in the root.
fn attributes_of(
    path: &BString,
    entry: &Entry,
    lower: &Root,
    base: &Details,
    added: &BTreeMap<BString, Attributes>,
) -> Option<Attributes> {
    let of_the_base = base.attributes.get(path).copied();
    match (lower.tree().get(path), entry) {
        // As under dpkg, a folder that exists stays as it is.
        (Some(Entry::Folder(_)), Entry::Folder(_)) if of_the_base.is_some() => of_the_base,
        (before, Entry::Folder(_)) => match SYSTEM_FOLDERS.iter().find(|(folder, _)| path == folder) {
            Some(&(_, mode)) => Some(Attributes { mode, user: 0, group: 0 }),
            None if before.is_some_and(Entry::is_folder) => None,
            None => added.get(path).copied(),
        },
        _ if added.contains_key(path) => added.get(path).copied(),
        // `setup` has changed the content of a file, whose real mode it could not see. A new program gets no old privilege.
        (Some(Entry::File { mode: Mode::FILE, .. }), Entry::File { mode: Mode::FILE, .. }) => of_the_base,
        _ => None,
    }
}

/// A file of accounts that `setup` has changed from `before` to `after`, as if it had started from the image's `original`.
fn with_original_accounts(store: &Store, original: &[u8], before: Option<&Digest>, after: &Digest) -> Result<Digest> {
    let before = before.map(|blob| store.read_blob(blob)).transpose()?.unwrap_or_default();
    let after = store.read_blob(after)?;
    let has = |text: &[u8], line: &[u8]| text.lines().any(|other| other == line);
    let name_in = |line: &[u8]| line.split_str(":").next().map(BString::from);
    let new_lines = Vec::from_iter(after.lines().filter(|line| !has(&before, line)));
    let mut text = Vec::new();
    for line in original.lines() {
        let was_removed = has(&before, line) && !has(&after, line);
        if !was_removed && !new_lines.iter().any(|new| name_in(new) == name_in(line)) {
            text.extend([line, b"\n"].concat());
        }
    }
    for line in new_lines {
        text.extend([line, b"\n"].concat());
    }
    Ok(store.add_bytes(&text)?)
}
