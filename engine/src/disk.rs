//! The machine's files as one build saw them.
//!
//! A [`Disk`] asks each question once and keeps the answer. So all actions that share it see the same files, what an
//! action was served is what goes into its key, and the list of answers is all that a snapshot has to check. When a
//! file turns out to have changed, the disk is not corrected but replaced.

use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bstr::BString;
use forge_cache::{Digest, Error, FileTime, Key, MOST_LINKS, Result, Signature, Store, open_unchanged};
use forge_sandbox::{Kind, Secrets, ViewPath};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// An absolute path on the machine. It has the same form as a path in a view.
pub type RealPath = ViewPath;

/// The signatures that a snapshot's paths had when this build began, each with its digest if the snapshot has that.
pub(crate) type Known = FxHashMap<RealPath, (Signature, Option<Digest>)>;

/// Linux's own limits.
const LONGEST_PATH: usize = 4095;
const LONGEST_NAME: usize = 255;

type Listing = Vec<(BString, Kind)>;

pub struct Disk {
    store: Arc<Store>,
    known: Arc<Known>,
    /// Whether nothing is known to have changed since the build began.
    is_first: bool,
    seen: RwLock<FxHashMap<RealPath, Option<Arc<Seen>>>>,
}

/// A file, a folder or a link. Devices, sockets and FIFOs count as absent.
pub struct Seen {
    pub path: RealPath,
    pub signature: Signature,
    pub link: Option<BString>,
    settled: bool,
    digest: OnceLock<Digest>,
    /// Whether forge has read its bytes for itself.
    was_read: AtomicBool,
    listing: OnceLock<Listing>,
}

impl Disk {
    pub(crate) fn new(store: Arc<Store>, known: Arc<Known>, is_first: bool) -> Self {
        Self { store, known, is_first, seen: RwLock::default() }
    }

    /// Follows no link, not even in the folders above.
    pub fn stat(&self, path: &RealPath) -> Result<Option<Arc<Seen>>> {
        if let Some(seen) = self.seen.read().get(path) {
            return Ok(seen.clone());
        }
        // The folder is seen first, so that its signature vouches for what is absent from it.
        if let Some(parent) = path.parent()
            && !self.stat(&parent)?.is_some_and(|parent| parent.signature.is_folder())
        {
            return Ok(None);
        }
        let at_first = self.known.get(path).filter(|_| self.is_first);
        let seen = match at_first.map_or_else(|| signature(path), |(signature, _)| Ok(Some(*signature)))? {
            Some(signature) => {
                let settled = signature.settle();
                let link = signature.is_link().then(|| fs_err::read_link(path.as_path())).transpose();
                let link = link.map_err(|_| changed(path))?.map(|target| target.into_os_string().into_vec().into());
                let (digest, was_read, listing) = Default::default();
                Some(Arc::new(Seen { path: path.clone(), signature, link, settled, digest, was_read, listing }))
            }
            None => None,
        };
        Ok(self.seen.write().entry(path.clone()).or_insert(seen).clone())
    }

    /// Follows every link.
    pub fn resolve(&self, path: &RealPath) -> Result<Option<Arc<Seen>>> {
        let step = |path: &RealPath| Ok::<_, Error>(self.stat(path)?.map(|seen| seen.link.clone()));
        follow_links(path, step)?.map_or(Ok(None), |resolved| self.stat(&resolved))
    }

    /// Each link on the way to `path`, and last what it leads to. Nothing if it leads nowhere.
    pub fn trail(&self, path: &RealPath) -> Result<Vec<RealPath>> {
        let links = std::cell::RefCell::new(Vec::new());
        let end = follow_links(path, |path| {
            let link = self.stat(path)?.map(|seen| seen.link.clone());
            links.borrow_mut().extend(link.iter().flatten().map(|_| path.clone()));
            Ok::<_, Error>(link)
        })?;
        Ok(end.map(|end| links.into_inner().into_iter().chain([end]).collect()).unwrap_or_default())
    }

    pub fn digest(&self, file: &Seen) -> Result<Digest> {
        if let Some(digest) = file.digest.get() {
            return Ok(*digest);
        }
        let digest = match self.known.get(&file.path) {
            Some((signature, Some(digest))) if *signature == file.signature => *digest,
            _ => self.store.digest_of_file(file.path.as_path(), &file.signature)?,
        };
        Ok(*file.digest.get_or_init(|| digest))
    }

    pub fn read(&self, file: &Seen) -> Result<Vec<u8>> {
        file.was_read.store(true, Ordering::Relaxed);
        let mut bytes = Vec::new();
        open_unchanged(file.path.as_path(), &file.signature)?.read_to_end(&mut bytes)?;
        file.check_unchanged().map(|()| bytes)
    }

    /// Sorted by name.
    pub fn list<'a>(&self, folder: &'a Seen) -> Result<&'a [(BString, Kind)]> {
        if let Some(listing) = folder.listing.get() {
            return Ok(listing);
        }
        let listing = list(&folder.path)?;
        Ok(folder.listing.get_or_init(|| listing))
    }

    /// The files whose content the build has depended on. Of an empty one, the size says all.
    pub fn files_read(&self) -> Vec<RealPath> {
        let seen = self.seen.read();
        let files = seen.values().flatten().filter(|seen| seen.signature.is_file());
        files.filter(|file| file.content_is_known() || file.signature.size == 0).map(|file| file.path.clone()).collect()
    }

    /// Whether every answer is what the machine had at `start`. If so they fit together, whatever has changed since.
    pub(crate) fn is_all_from(&self, start: FileTime, is_ignored: &dyn Fn(&RealPath) -> bool) -> bool {
        self.seen.read().values().flatten().all(|seen| {
            // A folder is asked about its entries long after its own `stat`.
            let is_from_start = !seen.signature.may_have_changed_since(start)
                && (!seen.signature.is_folder() || seen.check_unchanged().is_ok());
            is_from_start || is_ignored(&seen.path)
        })
    }

    /// A path about which the machine would now give another answer.
    pub(crate) fn find_outdated(&self, is_ignored: &dyn Fn(&RealPath) -> bool) -> Result<Option<RealPath>> {
        for (path, seen) in self.seen.read().iter() {
            let is_current = match (seen, signature(path)?) {
                (None, None) => true,
                (Some(seen), Some(now)) => now == seen.signature || self.is_as_it_was(seen, &now, is_ignored)?,
                _ => false,
            };
            if !is_current && !is_ignored(path) {
                return Ok(Some(path.clone()));
            }
        }
        Ok(None)
    }

    /// Whether a path that has another signature `now` is still the same in all that the build has learnt of it.
    fn is_as_it_was(&self, seen: &Seen, now: &Signature, is_ignored: &dyn Fn(&RealPath) -> bool) -> Result<bool> {
        if now.mode != seen.signature.mode || now.is_link() {
            return Ok(false);
        } else if let Some(listing) = seen.listing.get() {
            let counts = |(name, _): &&(BString, Kind)| !is_ignored(&seen.path.join(name));
            return Ok(listing.iter().filter(counts).eq(list(&seen.path)?.iter().filter(counts)));
        } else if let Some(digest) = seen.digest.get() {
            return Ok(self.store.digest_of_file(seen.path.as_path(), now).is_ok_and(|now| now == *digest));
        }
        // A log that grows in the workspace must not restart each build whose globs pass it.
        Ok(!seen.content_is_known())
    }

    pub(crate) fn observations(&self) -> Vec<Observation> {
        let seen = self.seen.read();
        let mut absent: FxHashMap<&[u8], Vec<BString>> = FxHashMap::default();
        for (path, _) in seen.iter().filter(|(_, seen)| seen.is_none()) {
            let (bytes, name) = (path.as_bytes(), path.name());
            absent.entry(&bytes[..(bytes.len() - name.len() - 1).max(1)]).or_default().push(name.into());
        }
        let observe = |seen: &Arc<Seen>| Observation {
            path: seen.path.clone(),
            signature: seen.signature,
            settled: seen.settled,
            digest: seen.digest.get().copied(),
            listing: seen.listing.get().map(Key::of),
            absent: absent.remove(seen.path.as_bytes()).unwrap_or_default(),
        };
        seen.values().flatten().map(observe).collect()
    }
}

impl Seen {
    fn content_is_known(&self) -> bool {
        self.digest.get().is_some() || self.was_read.load(Ordering::Relaxed)
    }

    pub(crate) fn check_unchanged(&self) -> Result<()> {
        if signature(&self.path)? == Some(self.signature) { Ok(()) } else { Err(changed(&self.path)) }
    }
}

/// All that a build learnt about one path.
#[derive(Serialize, Deserialize)]
pub(crate) struct Observation {
    path: RealPath,
    signature: Signature,
    settled: bool,
    digest: Option<Digest>,
    listing: Option<Key>,
    /// The names that were looked for in this folder in vain.
    absent: Vec<BString>,
}

impl Observation {
    /// Takes out the absent names that have a secret in them. The folder's listing vouches for their absence instead.
    pub fn hide_secret_names(&mut self, secrets: &Secrets) {
        if secrets.is_empty() || secrets.occur_in(self.path.as_bytes()) {
            return;
        }
        let folder = &self.path;
        let hidden = Vec::from_iter(self.absent.extract_if(.., |name| secrets.occur_in(folder.join(name).as_bytes())));
        if !hidden.is_empty() && self.listing.is_none() {
            let mut listing = list(folder).unwrap_or_default();
            listing.retain(|(name, _)| !hidden.contains(name));
            self.listing = Some(Key::of(&listing));
        }
    }

    pub fn look(&self) -> Option<Signature> {
        signature(&self.path).ok()?
    }

    pub fn still_holds(&self, now: Option<Signature>) -> bool {
        let Some(now) = now else { return false };
        if self.settled && now == self.signature {
            return true;
        }
        // A folder's signature changes with every temporary file in it, so its questions are asked again.
        now.is_folder()
            && now.mode == self.signature.mode
            && self.absent.iter().all(|name| matches!(signature(&self.path.join(name)), Ok(None)))
            && self.listing.is_none_or(|key| list(&self.path).is_ok_and(|listing| Key::of(&listing) == key))
    }

    pub fn path_if_changed(&self, now: Option<Signature>) -> Option<&RealPath> {
        (now != Some(self.signature)).then_some(&self.path)
    }

    pub fn known(&self, now: Signature) -> (RealPath, (Signature, Option<Digest>)) {
        (self.path.clone(), (now, self.digest.filter(|_| self.settled && now == self.signature)))
    }
}

/// Walks `path` as the kernel would. `step` says whether a path exists, and if it is a link, what its target is.
pub(crate) fn follow_links<E>(
    path: &ViewPath,
    step: impl Fn(&ViewPath) -> Result<Option<Option<BString>>, E>,
) -> Result<Option<ViewPath>, E> {
    let (mut here, mut rest, mut position, mut links) = (ViewPath::root(), path.as_bytes().to_vec(), 0, 0);
    while position < rest.len() {
        let end = rest[position..].iter().position(|&byte| byte == b'/').map_or(rest.len(), |length| position + length);
        let next = here.join(&rest[position..end]);
        position = end + 1;
        match step(&next)? {
            Some(None) => here = next,
            Some(Some(target)) if links < MOST_LINKS => {
                if target.starts_with(b"/") {
                    here = ViewPath::root();
                }
                (rest, position, links) = ([target.as_slice(), &rest[end..]].concat(), 0, links + 1);
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(here))
}

fn changed(path: &RealPath) -> Error {
    Error::Changed(path.as_path().to_owned())
}

/// What this user cannot reach is not there for an action either.
fn is_out_of_reach(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidFilename, InvalidInput, NotADirectory, NotFound, PermissionDenied};
    matches!(error.kind(), NotFound | NotADirectory | PermissionDenied | InvalidFilename | InvalidInput)
}

fn signature(path: &RealPath) -> io::Result<Option<Signature>> {
    match fs_err::symlink_metadata(path.as_path()) {
        Ok(metadata) => Ok(kind(metadata.file_type()).map(|_| Signature::of(&metadata))),
        // A program could reach it by a relative path, so it must not pass for absent.
        Err(_) if path.as_bytes().len() > LONGEST_PATH && path.name().len() <= LONGEST_NAME => {
            Err(io::Error::other(format!("a path is longer than {LONGEST_PATH} bytes: {:.100}…", path.to_string())))
        }
        Err(error) if is_out_of_reach(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

fn kind(file_type: std::fs::FileType) -> Option<Kind> {
    let kinds =
        [(file_type.is_dir(), Kind::Folder), (file_type.is_file(), Kind::File), (file_type.is_symlink(), Kind::Link)];
    kinds.into_iter().find_map(|(matches, kind)| matches.then_some(kind))
}

fn list(folder: &RealPath) -> io::Result<Listing> {
    let mut listing = Listing::new();
    match fs_err::read_dir(folder.as_path()) {
        Err(error) if is_out_of_reach(&error) => {}
        entries => {
            for entry in entries? {
                let entry = entry?;
                listing.extend(kind(entry.file_type()?).map(|kind| (entry.file_name().into_vec().into(), kind)));
            }
        }
    }
    listing.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    Ok(listing)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn disk() -> (tempfile::TempDir, RealPath, Disk) {
        let folder = tempfile::tempdir().unwrap();
        let root = RealPath::from(folder.path().canonicalize().unwrap().as_path());
        let store = Arc::new(Store::open(&folder.path().join("cache"), forge_cache::Function::Blake3).unwrap());
        (folder, root, Disk::new(store, Arc::default(), true))
    }

    #[test]
    fn links_are_followed_as_the_kernel_does() {
        let (folder, root, disk) = disk();
        std::fs::create_dir_all(folder.path().join("a/b")).unwrap();
        std::fs::write(folder.path().join("a/file"), "").unwrap();
        symlink("a/b", folder.path().join("down")).unwrap();
        symlink("down/../file", folder.path().join("link")).unwrap();
        symlink("loop", folder.path().join("loop")).unwrap();
        assert_eq!(disk.resolve(&root.join("link")).unwrap().unwrap().path, root.join("a/file"));
        assert!(disk.resolve(&root.join("loop")).unwrap().is_none());
    }

    #[test]
    fn a_new_file_matters_only_if_it_was_looked_for() {
        let (folder, root, disk) = disk();
        assert!(disk.stat(&root.join("wanted")).unwrap().is_none());
        let observations = disk.observations();
        std::fs::write(folder.path().join("other"), "").unwrap();
        assert!(observations.iter().all(|it| it.still_holds(it.look())));
        std::fs::write(folder.path().join("wanted"), "").unwrap();
        assert!(!observations.iter().all(|it| it.still_holds(it.look())));
    }
}
