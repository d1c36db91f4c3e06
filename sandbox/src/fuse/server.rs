//! Answers the kernel's FUSE requests, for one command at a time.
//!
//! Each command finds its view in a new folder of the mount, so the kernel may cache every answer, and still asks each
//! command's questions anew. There is no READDIRPLUS: after it, a `stat` would never reach the server, and so would be
//! missing from the footprint.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use forge_cache::FIXED_TIME;
use fuser::{
    AccessFlags, Config, Errno, FileAttr, FileHandle, FileType, Filesystem, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, Notifier, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry,
    ReplyOpen, Request, Session, SessionACL,
};
use parking_lot::Mutex;

use super::visit::{FOREVER, Found, ReadBefore, Visit};
use crate::helper::Whereabouts;
use crate::recorder::Recorder;
use crate::{Command, Item, Kind, ViewPath, cores};

const FOLDER_SIZE: u64 = 4096;
/// The folder of a command that has ended is what keeps the pages of its compiler in the kernel for the next.
const VISITS_KEPT: u64 = 16;
/// After an edit few commands run, and mounting a compiler beats serving it. In a long build serving it once wins.
const VISITS_WITH_MOUNTED_TOOLS: u64 = 16;

pub(super) struct Server {
    state: Arc<Mutex<State>>,
    notifier: Notifier,
    visits: u64,
}

#[derive(Default)]
struct State {
    visit: Option<Visit>,
    read_before: ReadBefore,
    buffer: Vec<u8>,
    /// The core that the command stays on, and since when.
    wanted_core: Option<(usize, Instant)>,
    core: Option<usize>,
}

impl Server {
    /// Serves `device` until its mount is gone.
    pub fn start(device: OwnedFd, user: u32) -> io::Result<Self> {
        let state = Arc::<Mutex<State>>::default();
        // The kernel already admits only the sandbox's user, whose id here is not the one it has inside.
        let session =
            Session::from_fd(Requests { state: state.clone(), user }, device, SessionACL::All, Config::default());
        Ok(Self { state, notifier: session?.spawn()?.notifier(), visits: 0 })
    }

    pub fn begin_visit(
        &mut self,
        recorder: Arc<Recorder>,
        command: &Command,
        core: Option<usize>,
    ) -> (Whereabouts, Vec<ViewPath>) {
        self.visits += 1;
        let lent = if self.visits <= VISITS_WITH_MOUNTED_TOOLS { command.large_tools.clone() } else { Vec::new() };
        let mut state = self.state.lock();
        state.visit = Some(Visit::new(self.visits, recorder, command.exact_sizes, lent.clone()));
        state.wanted_core = core.map(|core| (core, Instant::now()));
        (Whereabouts::Served(self.visits.to_string()), lent)
    }

    pub fn end_visit(&self) {
        self.state.lock().visit = None;
        if let Some(oldest) = self.visits.checked_sub(VISITS_KEPT) {
            // It only frees memory.
            self.notifier.inval_entry(INodeNo::ROOT, OsStr::new(&oldest.to_string())).ok();
        }
    }
}

struct Requests {
    state: Arc<Mutex<State>>,
    user: u32,
}

impl Requests {
    fn visit<T>(&self, ask: impl FnOnce(&mut Visit, &ReadBefore) -> Result<T, Errno>) -> Result<T, Errno> {
        let State { visit, read_before, wanted_core, core, .. } = &mut *self.state.lock();
        let wanted = wanted_core.filter(|(_, since)| since.elapsed() < cores::STAY).map(|(core, _)| core);
        if std::mem::replace(core, wanted) != wanted {
            cores::stay_on(wanted);
        }
        ask(visit.as_mut().ok_or(Errno::ESTALE)?, read_before)
    }
}

impl Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // It only saves requests.
        config.add_capabilities(InitFlags::FUSE_CACHE_SYMLINKS).ok();
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.visit(|visit, read_before| visit.look_up(request.pid(), parent, name.as_bytes(), read_before)) {
            Ok(Some(Found { number, item, entry_lifetime, attribute_lifetime })) => {
                let attributes = attributes(number, &item, self.user);
                reply.entry_with_ttls(&attribute_lifetime, &entry_lifetime, &attributes, Generation(0));
            }
            // Unlike ENOENT, inode 0 lets the kernel remember the absence.
            Ok(None) => reply.entry(&FOREVER, &attributes(INodeNo(0), &Item::Folder, self.user), Generation(0)),
            Err(errno) => reply.error(errno),
        }
    }

    fn getattr(&self, _: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match if number == INodeNo::ROOT { Ok(Item::Folder) } else { self.visit(|visit, _| visit.stat(number)) } {
            Ok(item) => reply.attr(&FOREVER, &attributes(number, &item, self.user)),
            Err(errno) => reply.error(errno),
        }
    }

    fn readlink(&self, _: &Request, number: INodeNo, reply: ReplyData) {
        match self.visit(|visit, _| visit.stat(number)) {
            Ok(Item::Link(target)) => reply.data(&target),
            _ => reply.error(Errno::EINVAL),
        }
    }

    // Without it the kernel takes every file for executable. `default_permissions` would ask for sizes all the time.
    fn access(&self, _: &Request, number: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        match self.visit(|visit, _| visit.inode(number).map(|(_, item)| item.clone())) {
            Ok(Item::File { executable: false, .. }) if mask.contains(AccessFlags::X_OK) => reply.error(Errno::EACCES),
            _ => reply.ok(),
        }
    }

    // ENOSYS tells the kernel to open and close without asking. Content counts as seen when it is first read.
    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    // Opening a folder is not listing it: the overlay opens one to copy it up.
    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn read(
        &self,
        _: &Request,
        number: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let State { visit, read_before, buffer, .. } = &mut *self.state.lock();
        buffer.resize(buffer.len().max(size as usize), 0);
        let piece = &mut buffer[..size as usize];
        match visit.as_mut().ok_or(Errno::ESTALE).and_then(|visit| visit.read(number, offset, piece, read_before)) {
            Ok(length) => reply.data(&piece[..length]),
            Err(errno) => reply.error(errno),
        }
    }

    fn readdir(&self, _: &Request, number: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let add = |inner, next, kind, name: &[u8]| reply.add(inner, next, file_type(kind), OsStr::from_bytes(name));
        match self.visit(|visit, _| visit.list(number, offset, add)) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }
}

fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::Folder => FileType::Directory,
        Kind::File => FileType::RegularFile,
        Kind::Link => FileType::Symlink,
    }
}

fn attributes(number: INodeNo, item: &Item, user: u32) -> FileAttr {
    let (perm, size, modified) = match item {
        Item::Folder => (0o755, FOLDER_SIZE, FIXED_TIME),
        Item::File { executable, size, modified } => (if *executable { 0o755 } else { 0o644 }, *size, *modified),
        Item::Link(target) => (0o777, target.len() as u64, FIXED_TIME),
    };
    let time = UNIX_EPOCH + Duration::from_secs(modified);
    FileAttr {
        ino: number,
        size,
        blocks: size.div_ceil(512),
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind: file_type(item.kind()),
        perm,
        nlink: 1,
        uid: user,
        gid: user,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}
