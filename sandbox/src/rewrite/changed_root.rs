//! A root that a command may change. Without an overlay it is a whole copy, which is compared afterwards.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use forge_cache::{Signature, Store};
use rustc_hash::FxHashMap;

use crate::{CHANGED_ROOT, Command, Error, Layer, PinnedRoot, ViewPath, upper};

pub(super) struct ChangedRoot {
    folder: PathBuf,
    /// Each entry as it was before the command, by its path in a layer.
    before: FxHashMap<ViewPath, Signature>,
}

impl ChangedRoot {
    pub fn copy(root: &PinnedRoot, folder: PathBuf, stop: &AtomicBool) -> Result<Self, Error> {
        let mut folders = Vec::new();
        let mut to_copy = vec![(root.folder.as_path().to_owned(), folder.clone())];
        while let Some((original, copy)) = to_copy.pop() {
            if stop.load(Ordering::Relaxed) {
                return Err(Error::Stopped);
            }
            let metadata = fs_err::symlink_metadata(&original)?;
            if metadata.is_dir() {
                fs_err::create_dir(&copy)?;
                for entry in fs_err::read_dir(&original)? {
                    let entry = entry?;
                    to_copy.push((entry.path(), copy.join(entry.file_name())));
                }
                folders.push((copy, metadata.permissions()));
            } else if metadata.is_symlink() {
                fs_err::os::unix::fs::symlink(fs_err::read_link(&original)?, &copy)?;
            } else {
                fs_err::copy(&original, &copy)?;
                // Python takes a `.pyc` file for stale if its source has another time.
                fs_err::File::open(&copy)?.file().set_modified(metadata.modified()?)?;
            }
        }
        for (folder, permissions) in folders.into_iter().rev() {
            fs_err::set_permissions(folder, permissions)?;
        }

        let entries = upper::scan(&folder, &ViewPath::new(CHANGED_ROOT))?.into_iter();
        let before = FxHashMap::from_iter(entries.map(|entry| (entry.path, Signature::of(&entry.metadata))));
        for signature in before.values() {
            signature.settle();
        }
        Ok(Self { folder, before })
    }

    /// Adds to `layer` what the command has changed.
    pub fn collect(mut self, command: &Command, layer: &mut Layer, store: &Store) -> Result<(), Error> {
        let mut unchanged_folders = Vec::new();
        for entry in upper::scan(&self.folder, &ViewPath::new(CHANGED_ROOT))? {
            let before = self.before.remove(&entry.path);
            if before == Some(Signature::of(&entry.metadata)) {
                if entry.metadata.is_dir() {
                    unchanged_folders.push(entry);
                }
                continue;
            }
            let was_a_folder = before.is_some_and(|before| before.mode & libc::S_IFMT == libc::S_IFDIR);
            if before.is_some() && !(was_a_folder && entry.metadata.is_dir()) {
                layer.deleted.push(entry.path.clone());
            }
            entry.keep(layer, command, store)?;
        }
        // The layer has the folders above its files, which need their modes.
        for folder in unchanged_folders {
            if layer.get(&folder.path).is_some() {
                folder.keep(layer, command, store)?;
            }
        }
        layer.deleted.extend(self.before.into_keys());
        layer.deleted.sort_unstable();
        Ok(())
    }
}
