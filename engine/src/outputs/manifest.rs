//! The list of all that forge has written in `forge-out`. Nothing else there is removed or overwritten.
//!
//! `forge-out` may be a link to a disk that holds a user's own files, and a user may save a file beside an output.
//!
//! Format 1 is the file `.forge-files`: the line `forge outputs 1`, and each path with a NUL after it. A folder's path
//! ends in `/`. A path is added before it is written, so a build that is killed leaves nothing unlisted.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use forge_cache::Store;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

use crate::model::{Problem, RealPath};

const FILE_NAME: &str = ".forge-files";
const HEADER: &[u8] = b"forge outputs 1\n";
/// A file has this name until all its bytes are written.
const UNFINISHED: &str = ".forge-unfinished";
pub(crate) const GITIGNORE: &str = ".gitignore";
const IGNORE_EVERYTHING: &[u8] = b"*\n";
/// The files that the first release put in `forge-out` without keeping them in the cache.
const FILES_OF_THE_FIRST_RELEASE: [&str; 4] =
    [GITIGNORE, ".compdb/compile_commands.json", "coverage.info", "report.html"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Made {
    Folder,
    FileOrLink,
}

/// It holds the folder's lock for as long as it lives.
pub struct Manifest {
    /// With no link in its path.
    root: RealPath,
    /// Whether `forge-out` is an ordinary folder, and not a link or a mount that leads to a place with other uses.
    is_plain_folder: bool,
    paths: BTreeMap<BString, Made>,
    has_changed: bool,
    _lock: fs_err::File,
}

impl Manifest {
    /// Makes the folder if it is missing.
    pub(crate) fn open(forge_out: &RealPath, store: &Store) -> Result<Self, Problem> {
        fs_err::create_dir_all(forge_out.as_path())?;
        let mut manifest = Self::read(forge_out, &[store])?;
        let ignore = manifest.root.join(GITIGNORE);
        // In a folder with other uses, that file would hide the user's own work from Git.
        let lacks_ignore = ignore.as_path().symlink_metadata().is_err()
            && (manifest.is_plain_folder || manifest.other_names()?.is_empty());
        if lacks_ignore {
            manifest.add(&ignore, Made::FileOrLink);
        }
        manifest.save()?;
        if lacks_ignore {
            fs_err::write(ignore.as_path(), IGNORE_EVERYTHING)?;
        }
        Ok(manifest)
    }

    fn read(forge_out: &RealPath, stores: &[&Store]) -> Result<Self, Problem> {
        let root = RealPath::from(fs_err::canonicalize(forge_out.as_path())?.as_path());
        let lock = fs_err::File::open(root.as_path())?;
        lock.file().lock()?;
        let is_mount = statx(CWD, root.as_path(), AtFlags::empty(), StatxFlags::empty())
            .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
        let is_plain_folder = !forge_out.as_path().is_symlink() && !is_mount;
        let file = root.join(FILE_NAME);
        let mut manifest = Self { root, is_plain_folder, paths: BTreeMap::new(), has_changed: false, _lock: lock };
        match fs_err::read(file.as_path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                if manifest.is_plain_folder && manifest.is_of_the_first_release() {
                    manifest.adopt_outputs_of_the_first_release(stores)?;
                }
                manifest.has_changed = true;
            }
            bytes => {
                let bytes = bytes?;
                let unreadable =
                    || Problem::input(format!("{file} is no list that this forge reads")).hint("remove it");
                // A power cut may leave it empty.
                let list = if bytes.is_empty() { &[] } else { bytes.strip_prefix(HEADER).ok_or_else(unreadable)? };
                manifest.paths = list.split_str("\0").filter_map(parse_path).collect();
            }
        }
        Ok(manifest)
    }

    /// Whether the first release, which kept no list, has written here. Only its `.gitignore` shows that.
    fn is_of_the_first_release(&self) -> bool {
        !self.paths.contains_key(GITIGNORE.as_bytes())
            && std::fs::read(self.root.join(GITIGNORE).as_path()).is_ok_and(|text| text == IGNORE_EVERYTHING)
    }

    /// Whether a file that is not listed, and is where an output belongs, is likely to be an output all the same. The
    /// first release may have written it, or a CI server may have restored it without the list.
    pub(crate) fn may_have_unlisted_outputs(&self) -> bool {
        self.is_plain_folder || self.is_of_the_first_release()
    }

    /// Lists what the first release has left in a folder that it made. A user may have saved files there too, so a
    /// file counts only if one of `stores` has its bytes, or it has the name of one of forge's reports.
    fn adopt_outputs_of_the_first_release(&mut self, stores: &[&Store]) -> io::Result<()> {
        for found in walkdir::WalkDir::new(self.root.as_path()).min_depth(1) {
            let found = found?;
            let path = RealPath::from(found.path());
            let is_a_report = FILES_OF_THE_FIRST_RELEASE.iter().any(|name| path == self.root.join(name));
            let is_an_output =
                || found.file_type().is_symlink() || stores.iter().any(|store| has_bytes_of(store, &path));
            if found.file_type().is_dir() {
                self.add(&path, Made::Folder);
            } else if is_a_report || (found.depth() > 1 && is_an_output()) {
                self.add(&path, Made::FileOrLink);
            }
        }
        Ok(())
    }

    pub(crate) fn root(&self) -> &RealPath {
        &self.root
    }

    pub(crate) fn lists(&self, path: &RealPath) -> bool {
        path.under(&self.root).is_some_and(|relative| self.paths.contains_key(relative))
    }

    pub(crate) fn add(&mut self, path: &RealPath, made: Made) {
        if let Some(relative) = path.under(&self.root).filter(|relative| !relative.is_empty()) {
            self.has_changed |= self.paths.insert(relative.to_owned(), made) != Some(made);
        }
    }

    pub(crate) fn save(&mut self) -> io::Result<()> {
        if !std::mem::take(&mut self.has_changed) {
            return Ok(());
        }
        let mut bytes = HEADER.to_vec();
        for (path, made) in &self.paths {
            bytes.extend_from_slice(path);
            bytes.extend_from_slice(if *made == Made::Folder { b"/\0" } else { b"\0" });
        }
        write_whole(&self.root.join(FILE_NAME), |file| file.write_all(&bytes))
    }

    /// Removes what is at `path`, if forge made it and, for a folder, nothing is in it. Says whether the path is free.
    pub(crate) fn remove(&mut self, path: &RealPath) -> io::Result<bool> {
        let Some(relative) = path.under(&self.root) else { return Ok(false) };
        let made = self.paths.get(relative).copied();
        // Behind a link that has taken the place of a folder, the same names are someone else's.
        let folder = path.as_path().with_file_name("");
        let is_reachable = folder.canonicalize().is_ok_and(|real| real == folder);
        match path.as_path().symlink_metadata().ok().filter(|_| is_reachable) {
            None => {}
            Some(_) if made.is_none() => return Ok(false),
            Some(found) if found.is_dir() => match in_writable_folder(path, || fs_err::remove_dir(path.as_path())) {
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => return Ok(false),
                removed => removed?,
            },
            Some(found) if made == Some(Made::Folder) && !found.is_symlink() => return Ok(false),
            Some(_) => in_writable_folder(path, || fs_err::remove_file(path.as_path()))?,
        }
        self.has_changed |= self.paths.remove(relative).is_some();
        Ok(true)
    }

    /// What forge has made at and under `top`, each before the folders above it.
    pub(crate) fn paths_under(&self, top: &RealPath) -> Vec<RealPath> {
        let start = BString::from(top.under(&self.root).unwrap_or_default());
        let near = self.paths.range(start.clone()..).take_while(|(path, _)| path.starts_with(&start));
        let mut paths = Vec::from_iter(near.map(|(path, _)| self.root.join(path)));
        paths.retain(|path| path.under(top).is_some());
        paths.reverse();
        paths
    }

    /// The names in the folder, but for the two files that describe it.
    fn other_names(&self) -> io::Result<Vec<BString>> {
        let mut names = Vec::new();
        for entry in fs_err::read_dir(self.root.as_path())? {
            let name = entry?.file_name();
            if name != FILE_NAME && name != GITIGNORE {
                names.push(BString::from(name.as_bytes()));
            }
        }
        names.sort_unstable();
        Ok(names)
    }

    /// Removes all that forge has made in `forge_out`, and that folder if nothing else is in it. Gives the names that stay.
    pub fn clean(forge_out: &RealPath, stores: &[Store]) -> Result<Vec<BString>, Problem> {
        if !forge_out.as_path().is_dir() {
            return Ok(Vec::new());
        }
        let mut manifest = Self::read(forge_out, &Vec::from_iter(stores))?;
        let had_paths = !manifest.paths.is_empty();
        let ignore = manifest.root.join(GITIGNORE);
        for path in manifest.paths_under(&manifest.root) {
            if path != ignore {
                manifest.remove(&path)?;
            }
        }
        let others = manifest.other_names()?;
        if others.is_empty() && manifest.is_plain_folder && manifest.remove(&ignore)? {
            forge_cache::remove_whatever(manifest.root.join(FILE_NAME).as_path())?;
            fs_err::remove_dir(manifest.root.as_path())?;
        } else if had_paths {
            manifest.save()?;
        }
        Ok(others)
    }

    /// Lists a report that forge has written at `file`, if that is in `forge_out`, so that `forge clean` removes it.
    pub fn add_report(forge_out: &RealPath, file: &Path) -> Result<(), Problem> {
        let (Ok(root), Ok(file)) = (forge_out.as_path().canonicalize(), file.canonicalize()) else { return Ok(()) };
        // A folder of the first release has no list until a build or a clean has made one.
        let is_of_the_first_release = !root.join(FILE_NAME).exists() && root.join(GITIGNORE).exists();
        if !file.starts_with(&root) || is_of_the_first_release {
            return Ok(());
        }
        let mut manifest = Self::read(forge_out, &[])?;
        manifest.add(&RealPath::from(file.as_path()), Made::FileOrLink);
        for folder in file.ancestors().skip(1) {
            manifest.add(&RealPath::from(folder), Made::Folder);
        }
        Ok(manifest.save()?)
    }
}

/// Whether `path` is a file whose bytes are a blob of `store`, so that an action has made them.
pub(crate) fn has_bytes_of(store: &Store, path: &RealPath) -> bool {
    let is_a_file = path.as_path().symlink_metadata().is_ok_and(|found| found.is_file());
    let digest = || std::fs::File::open(path.as_path()).and_then(|file| store.function.digest_of_reader(file));
    is_a_file && digest().is_ok_and(|digest| store.check_blob(&digest).is_ok())
}

/// `None` for a path that could lead out of the folder, which forge never lists.
fn parse_path(text: &[u8]) -> Option<(BString, Made)> {
    let (path, made) = text.strip_suffix(b"/").map_or((text, Made::FileOrLink), |path| (path, Made::Folder));
    let is_plain = path.split_str("/").all(|name| !matches!(name, b"" | b"." | b".."));
    is_plain.then(|| (path.into(), made))
}

/// Does `work`, which makes or removes `path`, even if the folder above is an output that is read-only.
pub(crate) fn in_writable_folder<T, E: From<io::Error>>(
    path: &RealPath,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let folder = path.as_path().with_file_name("");
    let permissions = fs_err::metadata(&folder)?.permissions();
    if permissions.mode() & 0o200 != 0 {
        return work();
    }
    fs_err::set_permissions(&folder, Permissions::from_mode(permissions.mode() | 0o200))?;
    let outcome = work();
    fs_err::set_permissions(&folder, permissions)?;
    outcome
}

/// Gives `path` all that `fill` writes, or leaves it as it was. The caller holds the lock of a [`Manifest`].
pub(crate) fn write_whole(path: &RealPath, fill: impl FnOnce(&mut std::fs::File) -> io::Result<()>) -> io::Result<()> {
    let unfinished = path.as_path().with_file_name(UNFINISHED);
    std::fs::remove_file(&unfinished).ok();
    let written = fill(fs_err::File::create_new(&unfinished)?.file_mut());
    let placed = written.and_then(|()| fs_err::rename(&unfinished, path.as_path()));
    placed.inspect_err(|_| _ = std::fs::remove_file(&unfinished))
}
