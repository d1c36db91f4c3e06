//! Roots written out as folders, for sandboxes to mount.
//!
//! | In `roots/`   | Holds                                                                                  |
//! |---------------|----------------------------------------------------------------------------------------|
//! | `HASH/`       | A root                                                                                 |
//! | `HASH.stamp`  | A hash of what `stat` said of all of it when it was last known to be right             |
//! | `files/`      | A second name for each file, so that roots with the same file at one path share it     |
//!
//! Keys hold what a root should have, so damage to its folder would go into results unseen. Each process checks the folder
//! before its first use. The stamp covers the boot too: nothing is synced, and a power cut may lose content alone.

use std::ffi::OsStr;
use std::fs::{Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use nix::fcntl::{AT_FDCWD, FcntlArg, FdFlag, fcntl};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use walkdir::WalkDir;

use crate::blobs::BLOCK;
use crate::{Digest, Entry, Key, Mode, Result, Root, RootId, Signature, Store, remove_tree};

/// Raise it when the same root would give another folder.
const LAYOUT_VERSION: u32 = 2;

impl Store {
    /// A folder that holds exactly that root. It must only be mounted read-only.
    pub fn root_folder(&self, id: RootId) -> Result<PathBuf> {
        let folder = self.root.join("roots").join(id.0.hash.to_string());
        let work_lock = self.work_lock(id.0.hash);
        let mut is_checked = work_lock.lock();
        if !*is_checked {
            let in_use = lock_folder(&folder)?;
            self.roots_in_use.lock().push(in_use);
            self.check_stamp(&folder, id)?;
            *is_checked = true;
        }
        Ok(folder)
    }

    /// Keeps the collector away from the roots in use for as long as this process lives, even after an `exec`.
    pub fn hold_roots_for_good(&self) -> Result<()> {
        for in_use in self.roots_in_use.lock().drain(..) {
            fcntl(&in_use, FcntlArg::F_SETFD(FdFlag::empty())).map_err(io::Error::from)?;
            std::mem::forget(in_use);
        }
        Ok(())
    }

    /// Repairs the folder unless its stamp shows that it is unchanged. The stamp's lock keeps other processes waiting.
    fn check_stamp(&self, folder: &Path, id: RootId) -> Result<()> {
        let mut stamp =
            fs_err::OpenOptions::new().read(true).append(true).create(true).open(folder.with_extension("stamp"))?;
        stamp.file().lock()?;
        let mut recorded = Vec::new();
        stamp.read_to_end(&mut recorded)?;
        if !stamp_of(folder).is_ok_and(|now| now.0 == *recorded) {
            stamp.set_len(0)?;
            let root = Root::load(self, id)?;
            self.remove_wrong_entries(folder, &root)?;
            self.add_missing_entries(folder, &root)?;
            stamp.write_all(&stamp_of(folder)?.0)?;
        }
        Ok(())
    }

    /// Removes from `folder` all that `root` lacks, or has otherwise.
    fn remove_wrong_entries(&self, folder: &Path, root: &Root) -> Result<()> {
        let mut found = WalkDir::new(folder).min_depth(1).into_iter();
        while let Some(item) = found.next().transpose().map_err(io::Error::from)? {
            let path = item.path().strip_prefix(folder).unwrap_or(item.path()).as_os_str().as_bytes();
            if root.tree().get(path).is_some_and(|entry| self.matches_entry(item.path(), entry, root.time_of(path))) {
                continue;
            }
            if item.file_type().is_dir() {
                found.skip_current_dir();
                remove_tree(item.path())?;
            } else {
                fs_err::remove_file(item.path())?;
            }
        }
        Ok(())
    }

    /// Creates in `folder` all of `root` that is not there, and sets the modes and times of folders and links.
    fn add_missing_entries(&self, folder: &Path, root: &Root) -> Result<()> {
        let on_disk = |path: &[u8]| folder.join(OsStr::from_bytes(path));
        let missing = Vec::from_iter(root.tree().iter().filter(|(path, _)| on_disk(path).symlink_metadata().is_err()));
        self.fetch_blobs(&Vec::from_iter(missing.iter().filter_map(|(_, entry)| entry.blob().copied())))?;
        for (path, entry) in missing {
            match entry {
                Entry::Folder(_) => fs_err::create_dir(on_disk(path))?,
                Entry::Link(target) => fs_err::os::unix::fs::symlink(OsStr::from_bytes(target), on_disk(path))?,
                Entry::File { digest, .. } => {
                    let shared = Key::of(&(path, entry, root.time_of(path)));
                    self.place_file(&on_disk(path), &shared, digest, entry, root.time_of(path))?;
                }
            }
        }
        // Times are set last, since each new entry changes the time of its folder.
        for (path, entry) in root.tree().iter() {
            if !matches!(entry, Entry::File { .. }) {
                set_attributes(&on_disk(path), entry, root.time_of(path))?;
            }
        }
        set_attributes(&on_disk(b""), &Entry::FOLDER, root.time_of(b""))?;
        Ok(())
    }

    /// Whether what is at `path` matches `entry`. A file must have the right mode, time and content.
    fn matches_entry(&self, path: &Path, entry: &Entry, modified: u64) -> bool {
        let has_content = |found: &Metadata, digest: &Digest| {
            found.size() == digest.size
                && std::fs::File::open(path)
                    .and_then(|file| self.function.digest_of_reader(file))
                    .is_ok_and(|it| it == *digest)
        };
        path.symlink_metadata().is_ok_and(|found| match entry {
            Entry::Folder(_) => found.is_dir(),
            Entry::Link(target) => {
                path.read_link().is_ok_and(|found| found.as_os_str().as_bytes() == target.as_slice())
            }
            Entry::File { digest, .. } => {
                found.is_file()
                    && found.mode() & 0o7777 == mode_of(entry)
                    && found.mtime() == modified.cast_signed()
                    && has_content(&found, digest)
            }
        })
    }

    /// Creates a file of a root: as a hard link to the copy named `shared` in `roots/files`, or else from its blob.
    fn place_file(&self, path: &Path, shared: &Key, digest: &Digest, entry: &Entry, modified: u64) -> Result<()> {
        let name = shared.to_string();
        let folder = self.root.join("roots/files").join(&name[..2]);
        let shared = folder.join(name);
        if self.matches_entry(&shared, entry, modified) && std::fs::hard_link(&shared, path).is_ok() {
            return Ok(());
        }
        io::copy(&mut self.open_blob(digest)?, fs_err::File::create_new(path)?.file_mut())?;
        set_attributes(path, entry, modified)?;
        self.grown.fetch_add(digest.size.next_multiple_of(BLOCK), Ordering::Relaxed);
        // Sharing only saves space, so another process may win the name.
        fs_err::create_dir_all(folder)?;
        std::fs::remove_file(&shared).ok();
        std::fs::hard_link(path, &shared).ok();
        Ok(())
    }
}

/// Makes the folder if need be, and takes a shared lock on it.
fn lock_folder(folder: &Path) -> io::Result<std::fs::File> {
    loop {
        // Repairing the folder through a link would empty whatever that leads to.
        if folder.is_symlink() {
            return Err(io::Error::other(format!("{} is a link, which forge did not make", folder.display())));
        }
        fs_err::create_dir_all(folder)?;
        let held = match std::fs::File::open(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            opened => opened?,
        };
        held.lock_shared()?;
        // The collector may have removed it while this waited.
        if held.metadata()?.nlink() > 0 {
            return Ok(held);
        }
    }
}

/// A hash that changes if anything in `folder` does, or if the machine reboots.
fn stamp_of(folder: &Path) -> io::Result<Key> {
    let signature = |item: walkdir::Result<walkdir::DirEntry>| Ok(Signature::of(&item?.metadata()?));
    let signatures = WalkDir::new(folder).into_iter().map(signature).collect::<walkdir::Result<Vec<_>>>()?;
    Ok(Key::of(&(LAYOUT_VERSION, signatures, fs_err::read("/proc/sys/kernel/random/boot_id")?)))
}

/// A root keeps only the executable bit. Its files have one owner, who must be able to read and check them all.
fn mode_of(entry: &Entry) -> u32 {
    match entry {
        Entry::File { mode, .. } => Mode::usual(mode.is_executable()).bits(),
        _ => Mode::FOLDER.bits(),
    }
}

fn set_attributes(path: &Path, entry: &Entry, modified: u64) -> io::Result<()> {
    if !matches!(entry, Entry::Link(_)) {
        fs_err::set_permissions(path, Permissions::from_mode(mode_of(entry)))?;
    }
    let time = TimeSpec::new(modified.cast_signed(), 0);
    Ok(utimensat(AT_FDCWD, path, &time, &time, UtimensatFlags::NoFollowSymlink)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damage_to_a_root_is_repaired_before_its_next_use() {
        let cache = tempfile::tempdir().unwrap();
        let store = Store::open(cache.path(), crate::DigestFunction::Blake3).unwrap();
        let mut root = Root::default();
        root.insert_dated(
            b"bin/tool.py",
            Entry::File { digest: store.add_bytes(b"right").unwrap(), mode: Mode::PROGRAM },
            7,
        );
        root.insert(b"link", Entry::Link("bin".into()));
        let id = root.save(&store).unwrap();
        let damages = [
            "true",
            "cp -p bin/tool.py x; printf wrong > bin/tool.py; touch -r x bin/tool.py; rm x",
            "chmod -x bin/tool.py",
            "rm -r bin",
            "rm link; mkdir -p link/extra",
            "rm -r \"$PWD\"",
        ];
        let folder = store.root_folder(id).unwrap();
        for damage in damages {
            let script = format!("sleep 0.02; {damage}");
            assert!(
                std::process::Command::new("sh").args(["-c", &script]).current_dir(&folder).status().unwrap().success()
            );
            Store::open(cache.path(), crate::DigestFunction::Blake3).unwrap().root_folder(id).unwrap();
            let tool = folder.join("link/tool.py");
            assert_eq!(std::fs::read(&tool).unwrap(), b"right", "{damage}");
            assert_eq!((tool.metadata().unwrap().mode() & 0o777, tool.metadata().unwrap().mtime()), (0o755, 7));
            assert_eq!(WalkDir::new(&folder).into_iter().count(), 4, "{damage}");
        }
    }
}
