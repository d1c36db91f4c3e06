//! Keeps each target's folder in `forge-out` equal to its outputs.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use bstr::BString;
use forge_cache::{Entry, Tree, remove_whatever};

use crate::disk::{Observation, Seen};
use crate::{Blame, Disk, Problem, RealPath, World};

const IGNORE_EVERYTHING: &[u8] = b"*\n";

pub struct OutputFolder {
    world: Arc<World>,
    /// With no link in its path: `forge-out` itself may be a link to a bigger disk.
    root: RealPath,
    /// The disk on which everything was last found to be right.
    checked: Option<Disk>,
}

impl OutputFolder {
    /// Call it before anything lists the workspace root, or the new folder would count as a change.
    pub fn create(world: &Arc<World>) -> Result<Self, Problem> {
        let path = &world.workspace.outputs;
        fs_err::create_dir_all(path.as_path())?;
        let root = RealPath::from(fs_err::canonicalize(path.as_path())?.as_path());
        let ignore = root.join(".gitignore");
        if !ignore.as_path().exists() {
            fs_err::write(ignore.as_path(), IGNORE_EVERYTHING)?;
        }
        Ok(Self { world: world.clone(), root, checked: None })
    }

    /// Gives each folder exactly the entries of its tree. With `None` it is removed: a target that did not build
    /// must not leave older outputs to be taken for today's.
    pub fn publish(&mut self, folders: &[(BString, Option<Tree>)]) -> Result<(), Problem> {
        let lock = fs_err::File::open(self.root.as_path())?;
        lock.file().lock()?;
        // The second pass finds nothing to mend, and so leaves observations that a snapshot can rely on.
        for _ in 0..4 {
            let (disk, mut mended) = (self.world.new_disk(), false);
            disk.resolve(&self.world.workspace.outputs.join(".gitignore"))?;
            self.fetch(&disk, folders)?;
            for (folder, tree) in folders {
                let folder = self.root.join(folder);
                mended |= match tree {
                    Some(tree) => self.mend(&disk, &folder, tree)?,
                    None => disk.stat(&folder)?.map(|_| remove_whatever(folder.as_path())).transpose()?.is_some(),
                };
            }
            if !mended {
                self.checked = Some(disk);
                return Ok(());
            }
        }
        Err(Problem::new(Blame::Machine, format!("{} does not keep what forge writes there", self.root))
            .hint("stop what else writes to it, or make it a link to a folder on a Linux filesystem"))
    }

    pub(crate) fn observations(&self) -> Vec<Observation> {
        self.checked.as_ref().map(Disk::observations).unwrap_or_default()
    }

    /// All that is to be written comes from the remote cache at once.
    fn fetch(&self, disk: &Disk, folders: &[(BString, Option<Tree>)]) -> Result<(), Problem> {
        let mut wanted = Vec::new();
        for (folder, tree) in folders.iter().filter(|_| self.world.store.may_lack_blobs()) {
            for (path, entry) in tree.iter().flat_map(Tree::iter) {
                let seen = disk.stat(&self.root.join(folder).join(path))?;
                wanted.extend(entry.blob().filter(|_| !seen.is_some_and(|seen| matches(disk, &seen, entry))));
            }
        }
        Ok(self.world.store.fetch_blobs(&wanted)?)
    }

    /// Says whether anything was wrong.
    fn mend(&self, disk: &Disk, folder: &RealPath, tree: &Tree) -> Result<bool, Problem> {
        let mut mended = false;
        let mut above: Vec<_> = std::iter::successors(Some(folder.clone()), RealPath::parent).collect();
        above.retain(|path| path.under(&self.root).is_some_and(|rest| !rest.is_empty()));
        let above = above.into_iter().rev().map(|path| (path, &Entry::Folder));
        for (path, entry) in above.chain(tree.iter().map(|(path, entry)| (folder.join(path), entry))) {
            let seen = disk.stat(&path)?;
            let Some(seen) = seen.filter(|seen| matches(disk, seen, entry)) else {
                self.write(&path, entry)?;
                mended = true;
                continue;
            };
            if *entry == Entry::Folder && path.under(folder).is_some() {
                for inner in disk.list(&seen)?.iter().map(|(name, _)| path.join(name)) {
                    if inner.under(folder).is_some_and(|relative| tree.get(relative).is_none()) {
                        remove_whatever(inner.as_path())?;
                        mended = true;
                    }
                }
            }
        }
        Ok(mended)
    }

    fn write(&self, path: &RealPath, entry: &Entry) -> Result<(), Problem> {
        let destination = path.as_path();
        if *entry == Entry::Folder && destination.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            return Ok(());
        }
        // Removed and never overwritten: it may be running, or be a link to something of the user's.
        remove_whatever(destination)?;
        match entry {
            Entry::Folder => fs_err::create_dir(destination)?,
            Entry::Link(target) => fs_err::os::unix::fs::symlink(OsStr::from_bytes(target), destination)?,
            Entry::File { digest, executable } => {
                let mut temporary = tempfile::NamedTempFile::new_in(destination.parent().unwrap_or(destination))?;
                io::copy(&mut self.world.store.open_blob(digest)?, temporary.as_file_mut())?;
                temporary.as_file().set_permissions(Permissions::from_mode(if *executable { 0o755 } else { 0o644 }))?;
                fs_err::rename(temporary.into_temp_path(), destination)?;
            }
        }
        Ok(())
    }
}

/// A file that cannot be read is as wrong as one with other bytes.
fn matches(disk: &Disk, seen: &Seen, entry: &Entry) -> bool {
    match entry {
        Entry::Folder => seen.signature.is_folder(),
        Entry::Link(target) => seen.link.as_ref() == Some(target),
        Entry::File { digest, executable } => {
            seen.signature.is_file()
                && seen.signature.is_executable() == *executable
                && seen.signature.size == digest.size
                && disk.digest(seen).is_ok_and(|found| found == *digest)
        }
    }
}
