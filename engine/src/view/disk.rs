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
use forge_sandbox::{Kind, ViewPath};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use super::Observation;
use crate::model::RealPath;

/// The signatures that a snapshot's paths had when this build began, each with its digest if the snapshot has that.
pub(crate) type KnownFiles = FxHashMap<RealPath, (Signature, Option<Digest>)>;

/// Linux's own limits, in bytes.
const MAX_PATH_LENGTH: usize = 4095;
const MAX_NAME_LENGTH: usize = 255;

type Listing = Vec<(BString, Kind)>;

/// A cache of `stat`, digests and listings, whose answers never change.
pub struct Disk {
    store: Arc<Store>,
    known: Arc<KnownFiles>,
    /// Whether this is the build's first disk. Nothing is then known to have changed since the build began, so the
    /// signatures in `known` can stand in for `stat`.
    is_first: bool,
    /// Each path that has been asked about. `None` means that the path was absent.
    seen: RwLock<FxHashMap<RealPath, Option<Arc<Seen>>>>,
}

/// A file, a folder or a link. Devices, sockets and FIFOs count as absent.
pub struct Seen {
    pub path: RealPath,
    pub signature: Signature,
    /// The target, if this is a link.
    pub link: Option<BString>,
    /// Whether any later change is sure to alter the signature. See [`Signature::settle`].
    settled: bool,
    digest: OnceLock<Digest>,
    /// Whether forge has read the file's bytes for itself.
    was_read: AtomicBool,
    listing: OnceLock<Listing>,
    /// The hash of the listing that an earlier build has had. See [`Disk::inherit`].
    inherited_listing: Option<Key>,
}

impl Disk {
    pub(crate) fn new(store: Arc<Store>, known: Arc<KnownFiles>, is_first: bool) -> Self {
        Self { store, known, is_first, seen: RwLock::default() }
    }

    /// Takes over the answers of an earlier build, which must still hold, as if this build had asked the same. Its kept
    /// results rest on them.
    pub(crate) fn inherit(&self, observations: Vec<Observation>) -> Result<()> {
        let mut all_seen = self.seen.write();
        all_seen.reserve(observations.iter().map(|observation| 1 + observation.absent.len()).sum());
        for Observation { path, signature, settled, digest, listing, absent } in observations {
            all_seen.extend(absent.iter().map(|name| (path.join(name), None)));
            let seen = Seen {
                digest: digest.map(OnceLock::from).unwrap_or_default(),
                inherited_listing: listing,
                ..Seen::new(path.clone(), signature, settled)?
            };
            all_seen.insert(path, Some(Arc::new(seen)));
        }
        Ok(())
    }

    /// What is at `path`. No link is followed, not even in the folders above.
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
        let signature = match self.known.get(path) {
            Some((signature, _)) if self.is_first => Some(*signature),
            _ => read_signature(path)?,
        };
        let seen = match signature {
            Some(signature) => Some(Arc::new(Seen::new(path.clone(), signature, signature.settle())?)),
            None => None,
        };
        // If another thread has answered meanwhile, its answer stands.
        Ok(self.seen.write().entry(path.clone()).or_insert(seen).clone())
    }

    /// What `path` leads to, through every link.
    pub fn resolve(&self, path: &RealPath) -> Result<Option<Arc<Seen>>> {
        match follow_links(path, |path| self.step(path))? {
            Some(resolved) => self.stat(&resolved),
            None => Ok(None),
        }
    }

    /// Each link on the way to `path`, followed by what `path` leads to. Empty if it leads nowhere.
    pub fn trail(&self, path: &RealPath) -> Result<Vec<RealPath>> {
        let mut trail = Vec::new();
        let end = follow_links(path, |path| -> Result<Step> {
            let step = self.step(path)?;
            if matches!(step, Step::Link(_)) {
                trail.push(path.clone());
            }
            Ok(step)
        })?;
        let Some(end) = end else { return Ok(Vec::new()) };
        trail.push(end);
        Ok(trail)
    }

    fn step(&self, path: &RealPath) -> Result<Step> {
        let Some(seen) = self.stat(path)? else { return Ok(Step::Absent) };
        match &seen.link {
            Some(target) => Ok(Step::Link(target.clone())),
            None => Ok(Step::Present),
        }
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
        file.check_unchanged()?;
        Ok(bytes)
    }

    /// The entries of `folder`, sorted by name.
    pub fn list<'a>(&self, folder: &'a Seen) -> Result<&'a [(BString, Kind)]> {
        if let Some(listing) = folder.listing.get() {
            return Ok(listing);
        }
        let listing = read_listing(&folder.path)?;
        Ok(folder.listing.get_or_init(|| listing))
    }

    /// The files whose content the build has depended on. Every empty file counts, since its size gives its content.
    pub fn files_read(&self) -> Vec<RealPath> {
        let seen = self.seen.read();
        let files = seen.values().flatten().filter(|seen| seen.signature.is_file());
        files.filter(|file| file.content_is_known() || file.signature.size == 0).map(|file| file.path.clone()).collect()
    }

    /// Whether the build has asked anything that a change at `path` may answer otherwise.
    pub fn has_asked_about(&self, path: &RealPath) -> bool {
        let seen = self.seen.read();
        let folder = path.parent().and_then(|folder| seen.get(&folder)?.as_ref());
        seen.contains_key(path) || folder.is_some_and(|it| it.listing.get().is_some() || it.inherited_listing.is_some())
    }

    /// Whether the build has read the file at `path`, which has changed since.
    pub fn has_read_an_older(&self, path: &RealPath) -> bool {
        let seen = self.seen.read().get(path).cloned().flatten();
        seen.is_some_and(|seen| seen.content_is_known() && seen.check_unchanged().is_err())
    }

    /// Whether the build has read a file that was written after `start`.
    pub(crate) fn has_read_a_newer_file(&self, start: FileTime, is_ignored: &dyn Fn(&RealPath) -> bool) -> bool {
        let is_newer = |seen: &Seen| !seen.signature.is_folder() && seen.signature.may_have_changed_since(start);
        let was_read = |seen: &Seen| seen.content_is_known() || seen.link.is_some();
        self.seen.read().values().flatten().any(|seen| is_newer(seen) && was_read(seen) && !is_ignored(&seen.path))
    }

    /// Whether a folder has gained or lost an entry since `start`. The build may then have found a file absent that was
    /// there at first.
    pub(crate) fn has_a_changed_folder(&self, start: FileTime, is_ignored: &dyn Fn(&RealPath) -> bool) -> bool {
        let seen = self.seen.read();
        let mut folders = seen.values().flatten().filter(|seen| seen.signature.is_folder() && !is_ignored(&seen.path));
        folders.any(|folder| folder.signature.may_have_changed_since(start) || folder.check_unchanged().is_err())
    }

    /// A path about which the machine would now give another answer. Unless `compare_listings` is set, a folder
    /// only has to be a folder still.
    pub(crate) fn find_outdated(
        &self,
        compare_listings: bool,
        is_ignored: &dyn Fn(&RealPath) -> bool,
    ) -> Result<Option<RealPath>> {
        for (path, seen) in self.seen.read().iter() {
            let is_current = match (seen, read_signature(path)?) {
                (None, None) => true,
                (Some(seen), Some(now)) if seen.signature.is_folder() && !compare_listings => now.is_folder(),
                (Some(seen), Some(now)) => now == seen.signature || self.is_equivalent(seen, &now, is_ignored)?,
                _ => false,
            };
            if !is_current && !is_ignored(path) {
                return Ok(Some(path.clone()));
            }
        }
        Ok(None)
    }

    /// Whether a path that has another signature `now` is still the same in all that the build has learnt of it.
    fn is_equivalent(&self, seen: &Seen, now: &Signature, is_ignored: &dyn Fn(&RealPath) -> bool) -> Result<bool> {
        if now.mode != seen.signature.mode || now.is_link() {
            return Ok(false);
        }
        if let Some(listing) = seen.listing.get() {
            let counts = |(name, _): &&(BString, Kind)| !is_ignored(&seen.path.join(name));
            let listing_now = read_listing(&seen.path)?;
            return Ok(listing.iter().filter(counts).eq(listing_now.iter().filter(counts)));
        }
        if let Some(digest) = seen.digest.get() {
            return Ok(self.store.digest_of_file(seen.path.as_path(), now).is_ok_and(|now| now == *digest));
        }
        // A log that grows in the workspace must not restart each build whose globs pass it.
        Ok(!seen.content_is_known())
    }

    /// All that this disk has learnt, for a snapshot. An absent path is recorded with its folder.
    pub(crate) fn observations(&self) -> Vec<Observation> {
        let seen = self.seen.read();
        let mut absent_by_folder: FxHashMap<&[u8], Vec<BString>> = FxHashMap::default();
        for (path, _) in seen.iter().filter(|(_, seen)| seen.is_none()) {
            let name = path.name();
            let last_slash = path.as_bytes().len() - name.len() - 1;
            // Only the root keeps its slash.
            let folder = &path.as_bytes()[..last_slash.max(1)];
            absent_by_folder.entry(folder).or_default().push(name.into());
        }
        let observe = |seen: &Arc<Seen>| Observation {
            path: seen.path.clone(),
            signature: seen.signature,
            settled: seen.settled,
            digest: seen.digest.get().copied(),
            listing: seen.hash_of_listing(),
            absent: absent_by_folder.remove(seen.path.as_bytes()).unwrap_or_default(),
        };
        seen.values().flatten().map(observe).collect()
    }
}

impl Seen {
    fn new(path: RealPath, signature: Signature, settled: bool) -> Result<Self> {
        let link = if signature.is_link() {
            let target = fs_err::read_link(path.as_path()).map_err(|_| changed(&path))?;
            Some(target.into_os_string().into_vec().into())
        } else {
            None
        };
        Ok(Self {
            path,
            signature,
            link,
            settled,
            digest: OnceLock::new(),
            was_read: AtomicBool::new(false),
            listing: OnceLock::new(),
            inherited_listing: None,
        })
    }

    /// If two builds have had different listings under one signature, the hash matches neither.
    fn hash_of_listing(&self) -> Option<Key> {
        match (self.listing.get().map(Key::of), self.inherited_listing) {
            (Some(own), Some(inherited)) if own != inherited => Some(Key::of(&(own, inherited))),
            (own, inherited) => own.or(inherited),
        }
    }

    fn content_is_known(&self) -> bool {
        self.digest.get().is_some() || self.was_read.load(Ordering::Relaxed)
    }

    pub(crate) fn check_unchanged(&self) -> Result<()> {
        if read_signature(&self.path)? == Some(self.signature) { Ok(()) } else { Err(changed(&self.path)) }
    }
}

/// What [`follow_links`] finds at one path on its way.
pub(crate) enum Step {
    Absent,
    /// A file or a folder.
    Present,
    /// A link, with its target.
    Link(BString),
}

/// Walks `path` as the kernel would, asking `step` about each name. Returns `None` if the path leads nowhere, or
/// through too many links.
pub(crate) fn follow_links<E>(
    path: &ViewPath,
    mut step: impl FnMut(&ViewPath) -> Result<Step, E>,
) -> Result<Option<ViewPath>, E> {
    let mut resolved = ViewPath::root();
    // What is left to walk is `remaining[start..]`.
    let mut remaining = path.as_bytes().to_vec();
    let mut start = 0;
    let mut links_followed = 0;
    while start < remaining.len() {
        let end = match remaining[start..].iter().position(|&byte| byte == b'/') {
            Some(length) => start + length,
            None => remaining.len(),
        };
        let next = resolved.join(&remaining[start..end]);
        match step(&next)? {
            Step::Present => {
                resolved = next;
                start = end + 1;
            }
            Step::Link(target) if links_followed < MOST_LINKS => {
                if target.starts_with(b"/") {
                    resolved = ViewPath::root();
                }
                remaining = [target.as_slice(), &remaining[end..]].concat();
                start = 0;
                links_followed += 1;
            }
            Step::Link(_) | Step::Absent => return Ok(None),
        }
    }
    Ok(Some(resolved))
}

fn changed(path: &RealPath) -> Error {
    Error::Changed(path.as_path().to_owned())
}

/// What this user cannot reach is not there for an action either.
fn is_out_of_reach(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidFilename, InvalidInput, NotADirectory, NotFound, PermissionDenied};
    matches!(error.kind(), NotFound | NotADirectory | PermissionDenied | InvalidFilename | InvalidInput)
}

/// Asks the machine, not a [`Disk`]. Returns `None` for a path that counts as absent.
pub(super) fn read_signature(path: &RealPath) -> io::Result<Option<Signature>> {
    match fs_err::symlink_metadata(path.as_path()) {
        Ok(metadata) => Ok(signature_of(&metadata)),
        // A program could reach so deep a file by a relative path, so the file must not pass for absent.
        Err(_) if path.as_bytes().len() > MAX_PATH_LENGTH && path.name().len() <= MAX_NAME_LENGTH => {
            Err(io::Error::other(format!("a path is longer than {MAX_PATH_LENGTH} bytes: {:.100}…", path.to_string())))
        }
        Err(error) if is_out_of_reach(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

/// `None` for a file that counts as absent.
pub(super) fn signature_of(metadata: &std::fs::Metadata) -> Option<Signature> {
    kind(metadata.file_type()).map(|_| Signature::of(metadata))
}

fn kind(file_type: std::fs::FileType) -> Option<Kind> {
    if file_type.is_dir() {
        Some(Kind::Folder)
    } else if file_type.is_file() {
        Some(Kind::File)
    } else if file_type.is_symlink() {
        Some(Kind::Link)
    } else {
        None
    }
}

/// Asks the machine, not a [`Disk`]. The listing is sorted by name, and is empty for a folder that is out of reach.
pub(super) fn read_listing(folder: &RealPath) -> io::Result<Listing> {
    let mut listing = Listing::new();
    let entries = match fs_err::read_dir(folder.as_path()) {
        Ok(entries) => entries,
        Err(error) if is_out_of_reach(&error) => return Ok(listing),
        Err(error) => return Err(error),
    };
    for entry in entries {
        let entry = entry?;
        if let Some(kind) = kind(entry.file_type()?) {
            listing.push((entry.file_name().into_vec().into(), kind));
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
        let store = Arc::new(Store::open(&folder.path().join("cache"), forge_cache::DigestFunction::Blake3).unwrap());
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
        assert!(observations.iter().all(|observation| observation.still_holds(observation.current_signature(None))));
        std::fs::write(folder.path().join("wanted"), "").unwrap();
        assert!(!observations.iter().all(|observation| observation.still_holds(observation.current_signature(None))));
    }
}
