//! A FUSE session: one command's view, by inode number, for as long as that command runs.

use std::collections::hash_map::Entry;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use forge_cache::{FIXED_NANOS, Key, Mode};
use fuser::{Errno, INodeNo};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::recorder::Recorder;
use crate::{Ask, Content, Error, Item, Kind, ViewPath};

pub(super) const FOREVER: Duration = Duration::from_secs(1 << 30);
/// A linker may hold thousands of files open, and forge must not run out of descriptors for it.
const MOST_OPEN_FILES: usize = 4;

/// The toolchain's files that have been read through this mount. The kernel may have their pages, and so serve them
/// without asking.
pub(super) type ReadBefore = FxHashSet<INodeNo>;

pub(super) struct FuseSession {
    numbering: Numbering,
    recorder: Arc<Recorder>,
    exact_sizes: bool,
    /// The files that the machine's own are mounted over. The server sees their lookups, but not their reads.
    host_mounts: Vec<ViewPath>,
    /// The first process to send a request. It is forge's own and mounts `host_mounts`, so its lookups of those do not
    /// count as reads.
    first_process: Option<u32>,
    inodes: FxHashMap<INodeNo, (ViewPath, Attributes)>,
    /// The files read last, latest first.
    open_files: Vec<(INodeNo, Content)>,
    /// The folders listed so far, kept since a long listing takes several requests.
    listings: FxHashMap<INodeNo, Vec<(BString, Kind)>>,
}

/// All that `stat` shows of an inode.
#[derive(Clone)]
pub(super) struct Attributes {
    pub item: Item,
    /// In nanoseconds since 1970.
    pub modified: i64,
}

impl Attributes {
    pub const USUAL_FOLDER: Self = Self { item: Item::Folder(Mode::FOLDER), modified: FIXED_NANOS };
}

/// The answer to a lookup.
pub(super) struct Found {
    pub number: INodeNo,
    pub attributes: Attributes,
    /// For how long the kernel may resolve this name without asking again.
    pub entry_lifetime: Duration,
    /// For how long the kernel may answer `stat` without asking.
    pub attribute_lifetime: Duration,
}

/// Makes a function that keeps an error for forge to report, and gives the EIO that the command sees.
fn fail(recorder: &Recorder) -> impl Fn(Error) -> Errno {
    |error| {
        recorder.fail(error);
        Errno::EIO
    }
}

impl FuseSession {
    pub fn new(number: u64, recorder: Arc<Recorder>, exact_sizes: bool, host_mounts: Vec<ViewPath>) -> Self {
        Self {
            numbering: Numbering { session: number, toolchain: recorder.view.toolchain_identity() },
            recorder,
            exact_sizes,
            host_mounts,
            first_process: None,
            inodes: FxHashMap::default(),
            open_files: Vec::new(),
            listings: FxHashMap::default(),
        }
    }

    pub fn inode(&self, number: INodeNo) -> Result<&(ViewPath, Attributes), Errno> {
        self.inodes.get(&number).ok_or(Errno::ESTALE)
    }

    pub fn look_up(
        &mut self,
        process: u32,
        parent: INodeNo,
        name: &[u8],
        read_before: &ReadBefore,
    ) -> Result<Option<Found>, Errno> {
        self.recorder.set_asker(process);
        let is_mounting = *self.first_process.get_or_insert(process) == process;
        let (path, item) = if parent == INodeNo::ROOT {
            (ViewPath::root(), Item::Folder(Mode::FOLDER))
        } else {
            let path = self.inode(parent)?.0.join(name);
            let Some(item) = self.recorder.look_up(&path).map_err(fail(&self.recorder))? else { return Ok(None) };
            (path, item)
        };
        let number = self.numbering.of(&path, item.kind());
        let is_file = item.kind() == Kind::File;
        let hides_its_size = is_file && self.exact_sizes && path.under_forge().is_some();
        let is_host_mount = is_file && self.host_mounts.contains(&path);
        // The server will not see a read of such a file, so its lookup counts as one.
        if read_before.contains(&number) || (is_host_mount && !is_mounting) {
            self.recorder.open(&path).map_err(fail(&self.recorder))?;
        } else if is_file && !hides_its_size && !is_host_mount {
            self.recorder.note(&path, Ask::Size);
        }
        let modified = item.modified(&*self.recorder.view, &path).map_err(fail(&self.recorder))?;
        let attributes = Attributes { item, modified };
        self.inodes.insert(number, (path, attributes.clone()));
        // What the kernel must not cache is what has yet to be noted: the command's own lookup, or its `stat`.
        let entry_lifetime = if is_host_mount && is_mounting { Duration::ZERO } else { FOREVER };
        let attribute_lifetime = if hides_its_size { Duration::ZERO } else { FOREVER };
        Ok(Some(Found { number, attributes, entry_lifetime, attribute_lifetime }))
    }

    /// Also gives for how long the kernel may answer `stat` without asking.
    pub fn stat(&self, process: u32, number: INodeNo) -> Result<(Attributes, Duration), Errno> {
        let (path, attributes) = self.inode(number)?;
        self.recorder.set_asker(process);
        let must_ask_again = attributes.item.kind() == Kind::File && self.recorder.note_stat(path);
        Ok((attributes.clone(), if must_ask_again { Duration::ZERO } else { FOREVER }))
    }

    pub fn read(
        &mut self,
        number: INodeNo,
        offset: u64,
        buffer: &mut [u8],
        read_before: &mut ReadBefore,
    ) -> Result<usize, Errno> {
        if let Some(position) = self.open_files.iter().position(|(open, _)| *open == number) {
            self.open_files[..=position].rotate_right(1);
        } else {
            let (path, _) = self.inode(number)?;
            let content = self.recorder.open(path).map_err(fail(&self.recorder))?;
            if path.under_forge().is_none() {
                read_before.insert(number);
            }
            self.open_files.insert(0, (number, content));
            self.open_files.truncate(MOST_OPEN_FILES);
        }
        match &self.open_files[0].1 {
            Content::Bytes(bytes) => bytes.get(offset as usize..).unwrap_or_default().read(buffer),
            Content::File(file) => read_fully(file, buffer, offset),
        }
        .map_err(|error| fail(&self.recorder)(error.into()))
    }

    /// Hands `add` each entry from `offset` on, with the offset after it, until it says that it is full.
    pub fn list(
        &mut self,
        number: INodeNo,
        offset: u64,
        mut add: impl FnMut(INodeNo, u64, Kind, &[u8]) -> bool,
    ) -> Result<(), Errno> {
        let folder = self.inode(number)?.0.clone();
        if let Entry::Vacant(unlisted) = self.listings.entry(number) {
            let mut names = vec![(".".into(), Kind::Folder), ("..".into(), Kind::Folder)];
            names.extend(self.recorder.list(&folder).map_err(fail(&self.recorder))?);
            unlisted.insert(names);
        }
        for (next, (name, kind)) in (1..).zip(&self.listings[&number]).skip(offset as usize) {
            let is_full = add(self.numbering.of(&folder.join(name), *kind), next, *kind, name);
            if is_full {
                break;
            }
        }
        Ok(())
    }
}

/// Reads until `buffer` is full or the file ends, since the kernel takes a short read for the end of the file.
fn read_fully(file: &std::fs::File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read_at(&mut buffer[filled..], offset + filled as u64)? {
            0 => break,
            length => filled += length,
        }
    }
    Ok(filled)
}

/// Gives paths their inode numbers.
struct Numbering {
    session: u64,
    toolchain: Key,
}

impl Numbering {
    /// The number is a hash, so it does not depend on the order of the questions. A file of a toolchain keeps its
    /// number from session to session, and with that its pages, so a compiler is read once and not for each compile.
    fn of(&self, path: &ViewPath, kind: Kind) -> INodeNo {
        let lasts = kind != Kind::Folder && path.under_forge().is_none();
        let hash = Key::of(&(path, self.toolchain, if lasts { 0 } else { self.session }));
        // The overlay keeps the top bits for itself, and 0 and 1 are taken.
        INodeNo((hash.0.first_chunk().copied().map_or(0, u64::from_le_bytes) >> 4).max(2))
    }
}
