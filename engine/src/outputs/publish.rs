//! Puts each target's outputs in its folder of `forge-out`, and takes away those of earlier builds.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use bstr::BString;
use forge_cache::{Entry, Mode, Tree};

use super::manifest::{GITIGNORE, Made, Manifest, has_bytes_of, in_writable_folder, write_whole};
use crate::model::{Blame, Problem, RealPath};
use crate::view::{Disk, Observation, Seen, World};

/// One pass writes, and the next finds nothing to mend. More are needed only if something else writes there too.
const MOST_PASSES: usize = 4;

/// What should be at each path. A folder comes before what is in it.
type Wanted<'a> = BTreeMap<RealPath, &'a Entry>;

pub struct OutputFolder {
    world: Arc<World>,
    /// The disk on which everything was last found to be right.
    checked: Option<Disk>,
    /// What the user should be told of the last calls.
    pub warnings: Vec<String>,
}

impl OutputFolder {
    /// Call it before anything lists the workspace root, or the new folder would count as a change.
    pub fn create(world: &Arc<World>) -> Result<Self, Problem> {
        if !world.workspace.outputs.as_path().exists() {
            Manifest::open(&world.workspace.outputs, &world.store)?;
        }
        Ok(Self { world: world.clone(), checked: None, warnings: Vec::new() })
    }

    /// Gives each folder the entries of its tree, and nothing else of forge's. With `None` it is removed: a target that
    /// did not build must not leave older outputs to be taken for today's.
    pub fn publish(&mut self, folders: &[(BString, Option<Tree>)]) -> Result<(), Problem> {
        let mut manifest = Manifest::open(&self.world.workspace.outputs, &self.world.store)?;
        let mut wanted = Wanted::new();
        for (folder, tree) in folders {
            let Some(tree) = tree else { continue };
            let folder = manifest.root().join(folder);
            wanted.extend(tree.iter().map(|(path, entry)| (folder.join(path), entry)));
            add_folders(&mut wanted, &folder, manifest.root());
        }
        let tops = Vec::from_iter(folders.iter().map(|(folder, _)| manifest.root().join(folder)));
        for top in &tops {
            for path in manifest.paths_under(top).iter().filter(|path| !wanted.contains_key(*path)) {
                manifest.remove(path)?;
            }
        }
        let disk = self.write_all(&wanted, &mut manifest)?;
        // A snapshot must notice the outputs that another command line adds to these folders.
        for path in wanted.keys().chain(&tops) {
            if let Some(folder) = disk.stat(path)?.filter(|seen| seen.signature.is_folder()) {
                disk.list(&folder)?;
            }
        }
        disk.resolve(&self.world.workspace.outputs.join(GITIGNORE))?;
        self.checked = Some(disk);
        Ok(())
    }

    /// Writes one file, at `path` from `forge-out`.
    pub fn publish_file(&mut self, path: &str, content: &[u8]) -> Result<(), Problem> {
        let mut manifest = Manifest::open(&self.world.workspace.outputs, &self.world.store)?;
        let path = manifest.root().join(path);
        let entry = Entry::File { digest: self.world.store.add_bytes(content)?, mode: Mode::FILE };
        let mut wanted = Wanted::new();
        add_folders(&mut wanted, &path, manifest.root());
        wanted.insert(path, &entry);
        self.write_all(&wanted, &mut manifest).map(drop)
    }

    pub(crate) fn observations(&self) -> Vec<Observation> {
        self.checked.as_ref().map(Disk::observations).unwrap_or_default()
    }

    /// Gives a disk that has found everything right, and so has observations that a snapshot can rely on.
    fn write_all(&mut self, wanted: &Wanted<'_>, manifest: &mut Manifest) -> Result<Disk, Problem> {
        let may_have_unlisted_outputs = manifest.may_have_unlisted_outputs();
        for _ in 0..MOST_PASSES {
            let disk = self.world.new_disk();
            let mut wrong = Vec::new();
            let mut has_set_modes = false;
            // A link may be where a folder belongs, and what is behind that link is not in the folder.
            let mut new_folders = BTreeSet::new();
            for (path, &entry) in wanted {
                let is_in_a_new_folder = path.parent().is_some_and(|folder| new_folders.contains(&folder));
                let seen = if is_in_a_new_folder { None } else { disk.stat(path)? };
                if let Some(seen) = &seen
                    && let Entry::Folder(mode) = entry
                    && seen.signature.is_folder()
                    && !has_mode(seen, *mode)
                    && manifest.lists(path)
                {
                    has_set_modes = true;
                    fs_err::set_permissions(path.as_path(), mode.permissions())?;
                } else if !seen.as_ref().is_some_and(|seen| matches(&disk, seen, entry)) {
                    new_folders.extend(entry.is_folder().then_some(path));
                    wrong.push((path, entry, seen));
                } else if may_have_unlisted_outputs {
                    manifest.add(path, made(entry));
                }
            }
            // All that is to be written comes from the remote cache at once.
            self.world
                .store
                .fetch_blobs(&Vec::from_iter(wrong.iter().filter_map(|(_, entry, _)| entry.blob().copied())))?;
            for (path, entry, seen) in &wrong {
                // An old output is removed and never overwritten: it may be running, or have another name too.
                if let Some(seen) = seen
                    && !manifest.remove(path)?
                {
                    if !may_have_unlisted_outputs || seen.signature.is_folder() {
                        return Err(in_the_way(path));
                    }
                    self.clear_unlisted(seen)?;
                }
                manifest.add(path, made(entry));
            }
            manifest.save()?;
            if wrong.is_empty() && !has_set_modes {
                return Ok(disk);
            }
            for (path, entry, _) in wrong {
                in_writable_folder(path, || self.write(path, entry))?;
            }
        }
        Err(Problem::new(Blame::Machine, format!("{} does not keep what forge writes there", manifest.root()))
            .hint("stop what else writes to it, or make it a link to a folder on a Linux filesystem"))
    }

    /// Frees the path of a file that is either an unlisted output or the user's. It is an output if the cache has its
    /// bytes. Otherwise nothing can tell, and it is kept under another name.
    fn clear_unlisted(&mut self, file: &Seen) -> Result<(), Problem> {
        let path = file.path.as_path();
        if has_bytes_of(&self.world.store, &file.path) {
            return Ok(fs_err::remove_file(path)?);
        }
        let kept = path.with_added_extension("kept");
        if kept.symlink_metadata().is_ok() {
            return Err(in_the_way(&file.path));
        }
        fs_err::rename(path, &kept)?;
        self.warnings.push(format!("{} was in the way of an output, and is now {}", file.path, kept.display()));
        Ok(())
    }

    fn write(&self, path: &RealPath, entry: &Entry) -> Result<(), Problem> {
        match entry {
            Entry::Folder(mode) => {
                fs_err::create_dir(path.as_path())?;
                if *mode != Mode::FOLDER {
                    fs_err::set_permissions(path.as_path(), mode.permissions())?;
                }
            }
            Entry::Link(target) => fs_err::os::unix::fs::symlink(OsStr::from_bytes(target), path.as_path())?,
            Entry::File { digest, mode } => {
                let mut content = self.world.store.open_blob(digest)?;
                write_whole(path, |file| {
                    io::copy(&mut content, file)?;
                    file.set_permissions(mode.permissions())
                })?;
            }
        }
        Ok(())
    }
}

/// Adds `path` as a folder, and those between it and `root`.
fn add_folders(wanted: &mut Wanted<'_>, path: &RealPath, root: &RealPath) {
    for folder in std::iter::successors(Some(path.clone()), RealPath::parent).take_while(|folder| folder != root) {
        wanted.insert(folder, &Entry::FOLDER);
    }
}

fn made(entry: &Entry) -> Made {
    if entry.is_folder() { Made::Folder } else { Made::FileOrLink }
}

fn in_the_way(path: &RealPath) -> Problem {
    Problem::input(format!("{path} is in the way of an output, and forge did not make it"))
        .hint("move it away or remove it, or make forge-out a link to a folder of its own")
}

/// A folder may inherit the set-group-id bit from the folder above, which is left alone.
fn has_mode(folder: &Seen, mode: Mode) -> bool {
    let found = Mode::new(folder.signature.mode);
    found == mode || Mode::new(found.bits() & !0o2000) == mode
}

/// A file that cannot be read is as wrong as one with other bytes, unless its mode is meant to forbid that.
fn matches(disk: &Disk, seen: &Seen, entry: &Entry) -> bool {
    match entry {
        Entry::Folder(_) => seen.signature.is_folder(),
        Entry::Link(target) => seen.link.as_ref() == Some(target),
        Entry::File { digest, mode } => {
            seen.signature.is_file()
                && Mode::new(seen.signature.mode) == *mode
                && seen.signature.size == digest.size
                && disk.digest(seen).map_or(mode.bits() & 0o400 == 0, |found| found == *digest)
        }
    }
}
