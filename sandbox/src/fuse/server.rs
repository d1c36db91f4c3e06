//! Answers the kernel's FUSE requests, for one command at a time.
//!
//! Each command has a [`FuseSession`], and finds its view in a new folder of the mount. So the kernel may cache every
//! answer, and still asks each command's questions anew. There is no READDIRPLUS: after it, a `stat` would never reach
//! the server, and so would be missing from the footprint.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use fuser::{
    AccessFlags, Config, Errno, FileAttr, FileHandle, FileType, Filesystem, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, Notifier, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry,
    ReplyOpen, Request, Session, SessionACL,
};
use parking_lot::Mutex;

use super::session::{Attributes, FOREVER, Found, FuseSession, ReadBefore};
use crate::protocol::ViewLocation;
use crate::recorder::Recorder;
use crate::{Command, Item, Kind, ViewPath, cores};

const FOLDER_SIZE: u64 = 4096;
/// For how many finished sessions the kernel keeps the folder. Such a folder is what keeps the pages of a compiler in
/// the kernel for the next command.
const SESSIONS_KEPT: u64 = 16;
/// For how many of a server's first sessions [`Command::large_tools`] are mounted from the machine. After an edit few
/// commands run, and mounting a compiler beats serving it. In a long build, serving it once wins.
const SESSIONS_WITH_MOUNTED_TOOLS: u64 = 16;

/// The handle on the thread that serves one worker's FUSE mount.
pub(super) struct Server {
    state: Arc<Mutex<State>>,
    notifier: Notifier,
    /// How many sessions have begun. A session's number is the name of its folder.
    sessions: u64,
}

/// What the serving thread shares with the thread that runs commands.
#[derive(Default)]
struct State {
    session: Option<FuseSession>,
    read_before: ReadBefore,
    buffer: Vec<u8>,
    /// The core that the command is pinned to, and since when.
    wanted_core: Option<(usize, Instant)>,
    /// The core that the serving thread is pinned to.
    core: Option<usize>,
}

impl Server {
    /// Serves `device` until its mount is gone.
    pub fn start(device: OwnedFd, user: u32) -> io::Result<Self> {
        let state = Arc::<Mutex<State>>::default();
        // The kernel already admits only the sandbox's user, whose id here is not the one it has inside.
        let connection =
            Session::from_fd(Requests { state: state.clone(), user }, device, SessionACL::All, Config::default());
        Ok(Self { state, notifier: connection?.spawn()?.notifier(), sessions: 0 })
    }

    /// Starts serving the view of `command`. Gives where that view is, and the machine's files to mount over it.
    pub fn begin_session(
        &mut self,
        recorder: Arc<Recorder>,
        command: &Command,
        core: Option<usize>,
    ) -> (ViewLocation, Vec<ViewPath>) {
        self.sessions += 1;
        let host_mounts = if self.sessions <= SESSIONS_WITH_MOUNTED_TOOLS {
            command.large_tools.keys().cloned().collect()
        } else {
            Vec::new()
        };
        let mut state = self.state.lock();
        state.session = Some(FuseSession::new(self.sessions, recorder, command.exact_sizes, host_mounts.clone()));
        state.wanted_core = core.map(|core| (core, Instant::now()));
        (ViewLocation::Served(self.sessions.to_string()), host_mounts)
    }

    pub fn end_session(&self) {
        self.state.lock().session = None;
        if let Some(oldest) = self.sessions.checked_sub(SESSIONS_KEPT) {
            // Dropping the old session's folder only frees memory, so a failure is ignored.
            self.notifier.inval_entry(INodeNo::ROOT, OsStr::new(&oldest.to_string())).ok();
        }
    }
}

/// The serving thread's handler of requests.
struct Requests {
    state: Arc<Mutex<State>>,
    user: u32,
}

impl Requests {
    /// Calls `ask` on the current session, after moving this thread to the command's core or off it.
    fn with_session<T>(&self, ask: impl FnOnce(&mut FuseSession, &ReadBefore) -> Result<T, Errno>) -> Result<T, Errno> {
        let State { session, read_before, wanted_core, core, .. } = &mut *self.state.lock();
        let wanted = match *wanted_core {
            Some((number, since)) if since.elapsed() < cores::PIN_DURATION => Some(number),
            _ => None,
        };
        if *core != wanted {
            *core = wanted;
            cores::pin_this_thread(wanted);
        }
        ask(session.as_mut().ok_or(Errno::ESTALE)?, read_before)
    }
}

impl Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Caching links only saves requests, so a kernel that cannot is no error.
        config.add_capabilities(InitFlags::FUSE_CACHE_SYMLINKS).ok();
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self
            .with_session(|session, read_before| session.look_up(request.pid(), parent, name.as_bytes(), read_before))
        {
            Ok(Some(Found { number, attributes, entry_lifetime, attribute_lifetime })) => {
                let attributes = for_the_kernel(number, &attributes, self.user);
                reply.entry_with_ttls(&attribute_lifetime, &entry_lifetime, &attributes, Generation(0));
            }
            // Unlike ENOENT, inode 0 lets the kernel remember the absence.
            Ok(None) => {
                reply.entry(&FOREVER, &for_the_kernel(INodeNo(0), &Attributes::USUAL_FOLDER, self.user), Generation(0))
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn getattr(&self, request: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let attributes = if number == INodeNo::ROOT {
            Ok((Attributes::USUAL_FOLDER, FOREVER))
        } else {
            self.with_session(|session, _| session.stat(request.pid(), number))
        };
        match attributes {
            Ok((attributes, lifetime)) => reply.attr(&lifetime, &for_the_kernel(number, &attributes, self.user)),
            Err(errno) => reply.error(errno),
        }
    }

    fn readlink(&self, _: &Request, number: INodeNo, reply: ReplyData) {
        match self.with_session(|session, _| session.inode(number).map(|(_, attributes)| attributes.item.clone())) {
            Ok(Item::Link(target)) => reply.data(&target),
            _ => reply.error(Errno::EINVAL),
        }
    }

    // Without an answer to `access`, the kernel takes every file for executable. The mount option `default_permissions`
    // is no way out, since with it the kernel asks for sizes all the time.
    fn access(&self, _: &Request, number: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        match self.with_session(|session, _| session.inode(number).map(|(_, attributes)| attributes.item.clone())) {
            Ok(Item::File { mode, .. }) if !mode.is_executable() && mask.contains(AccessFlags::X_OK) => {
                reply.error(Errno::EACCES)
            }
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
        let State { session, read_before, buffer, .. } = &mut *self.state.lock();
        buffer.resize(buffer.len().max(size as usize), 0);
        let piece = &mut buffer[..size as usize];
        match session.as_mut().ok_or(Errno::ESTALE).and_then(|session| session.read(number, offset, piece, read_before))
        {
            Ok(length) => reply.data(&piece[..length]),
            Err(errno) => reply.error(errno),
        }
    }

    fn readdir(&self, _: &Request, number: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let add = |inner, next, kind, name: &[u8]| reply.add(inner, next, file_type(kind), OsStr::from_bytes(name));
        match self.with_session(|session, _| session.list(number, offset, add)) {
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

fn for_the_kernel(number: INodeNo, attributes: &Attributes, user: u32) -> FileAttr {
    let (permissions, size) = match &attributes.item {
        Item::Folder(mode) => (mode.bits(), FOLDER_SIZE),
        Item::File { mode, size } => (mode.bits(), *size),
        Item::Link(target) => (0o777, target.len() as u64),
    };
    let time = UNIX_EPOCH + Duration::from_nanos(attributes.modified.max(0).cast_unsigned());
    FileAttr {
        ino: number,
        size,
        blocks: size.div_ceil(512),
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind: file_type(attributes.item.kind()),
        perm: permissions as u16,
        nlink: 1,
        uid: user,
        gid: user,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}
