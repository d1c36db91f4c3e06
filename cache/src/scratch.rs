//! A folder that lasts as long as its process, however that process ends.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::Signature;

/// An empty file, whose time is when the process first needed the folder. It also marks the folder as forge's.
const STARTED: &str = "started";

pub(crate) struct Scratch {
    pub path: PathBuf,
    /// The kernel drops the lock when the process dies, which tells others that the folder is abandoned.
    _in_use: File,
}

impl Scratch {
    /// Makes a folder under `parent`, and removes the abandoned ones there.
    pub fn claim(parent: &Path) -> io::Result<Self> {
        Self::all_in_use(parent)?;
        // Held so that nobody finds a folder between its creation and its lock.
        let claiming = fs_err::File::open(parent)?;
        claiming.file().lock()?;
        let path = tempfile::Builder::new().prefix("").tempdir_in(parent)?.keep();
        let in_use = File::open(&path)?;
        in_use.lock()?;
        fs_err::write(path.join(STARTED), "")?;
        Ok(Self { path, _in_use: in_use })
    }

    /// The folder of each running process, with the time before which it wrote nothing to the cache. The other
    /// folders are removed.
    pub fn all_in_use(parent: &Path) -> io::Result<Vec<(PathBuf, i64)>> {
        fs_err::create_dir_all(parent)?;
        let claiming = fs_err::File::open(parent)?;
        claiming.file().lock()?;
        let mut in_use = Vec::new();
        for entry in fs_err::read_dir(parent)? {
            let path = entry?.path();
            if File::open(&path).is_ok_and(|folder| folder.try_lock().is_ok()) {
                // What cannot be removed now costs only space, and the next process tries again.
                remove_scratch(&path).ok();
            } else if let Ok(started) = path.join(STARTED).metadata() {
                in_use.push((path, Signature::of(&started).modified));
            }
        }
        Ok(in_use)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        remove_scratch(&self.path).ok();
    }
}

/// Removes a scratch folder. One without the file [`STARTED`] is not forge's, and is left alone. That file goes last,
/// so that the next process can finish an interrupted removal.
fn remove_scratch(folder: &Path) -> io::Result<()> {
    let mark = folder.join(STARTED);
    if folder.is_symlink() || !mark.metadata().is_ok_and(|mark| mark.is_file() && mark.len() == 0) {
        return Ok(());
    }
    for entry in fs_err::read_dir(folder)? {
        let path = entry?.path();
        if path != mark {
            remove_whatever(&path)?;
        }
    }
    remove_tree(folder)
}

/// Removes a folder, including the folders in it that their owner may not enter or write.
pub fn remove_tree(root: &Path) -> io::Result<()> {
    match fs_err::remove_dir_all(root) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            make_accessible(root)?;
            fs_err::remove_dir_all(root)
        }
        outcome => outcome,
    }
}

/// Removes what is at `path`, if anything is.
pub fn remove_whatever(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => remove_tree(path),
        Ok(_) => fs_err::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// Lets the owner read, enter and write every folder. `walkdir` would open each one before its mode could be changed.
fn make_accessible(root: &Path) -> io::Result<()> {
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        fs_err::set_permissions(&folder, Permissions::from_mode(0o700))?;
        for entry in fs_err::read_dir(&folder)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                folders.push(entry.path());
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn abandoned_folders_are_removed_and_those_in_use_are_kept() {
        let parent = tempfile::tempdir().unwrap();
        let in_use = Scratch::claim(parent.path()).unwrap();
        let abandoned = parent.path().join("abandoned");
        std::fs::create_dir_all(abandoned.join("inner")).unwrap();
        std::fs::write(abandoned.join(STARTED), "").unwrap();
        let someone_elses = parent.path().join("Photos/2020");
        std::fs::create_dir_all(&someone_elses).unwrap();
        let _next = Scratch::claim(parent.path()).unwrap();
        assert!(in_use.path.exists());
        assert!(someone_elses.exists());
        assert!(!abandoned.exists());
    }
}
