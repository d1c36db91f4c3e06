//! Answers the kernel's FUSE requests from the view.
//!
//! The kernel may cache every answer for the life of the mount, since each action has a mount of its own. There is
//! no READDIRPLUS: after it, a `stat` would never reach the server, and so would be missing from the footprint.

use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use bstr::BString;
use forge_cache::{FIXED_TIME, Key};
use fuser::{
    BackgroundSession, Config, Errno, FileAttr, FileHandle, FileType, Filesystem, Generation, INodeNo, LockOwner,
    OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEntry, ReplyOpen, Request, Session, SessionACL,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::recorder::Recorder;
use crate::{Ask, Command, Content, Item, Kind, ViewPath};

const FOREVER: Duration = Duration::from_secs(1 << 30);
const FOLDER_SIZE: u64 = 4096;
/// A linker may hold thousands of files open, and forge must not run out of descriptors for it.
const MOST_OPEN_FILES: usize = 4;

/// Serves `device` until its mount is gone.
pub(super) fn start(device: OwnedFd, recorder: Arc<Recorder>, command: &Command) -> io::Result<BackgroundSession> {
    let mut state = State::default();
    state.inodes.insert(INodeNo::ROOT, (ViewPath::root(), Item::Folder));
    let (exact_sizes, user) = (command.exact_sizes, command.user());
    let server = Server { recorder, exact_sizes, user, state: Mutex::new(state), buffer: Mutex::default() };
    // The kernel already admits only the sandbox's user, whose id here is not the one it has inside.
    Session::from_fd(server, device, SessionACL::All, Config::default())?.spawn()
}

struct Server {
    recorder: Arc<Recorder>,
    exact_sizes: bool,
    user: u32,
    state: Mutex<State>,
    buffer: Mutex<Vec<u8>>,
}

#[derive(Default)]
struct State {
    inodes: FxHashMap<INodeNo, (ViewPath, Item)>,
    /// The files read last, latest first.
    open_files: Vec<(INodeNo, Content)>,
    /// A long listing takes several requests.
    listings: FxHashMap<INodeNo, Vec<(BString, Kind)>>,
}

impl Server {
    fn inode(&self, number: INodeNo) -> Result<(ViewPath, Item), Errno> {
        self.state.lock().inodes.get(&number).cloned().ok_or(Errno::ESTALE)
    }

    /// For how long the kernel may keep the attributes, and so answer `stat` without asking.
    fn attribute_lifetime(&self, path: &ViewPath, item: &Item) -> Duration {
        let is_file = item.kind() == Kind::File;
        if is_file && self.exact_sizes && path.under_forge().is_some() {
            return Duration::ZERO;
        }
        if is_file {
            self.recorder.note(path, Ask::Size);
        }
        FOREVER
    }

    fn look_up(&self, parent: INodeNo, name: &OsStr) -> Result<(FileAttr, Duration), Errno> {
        let path = self.inode(parent)?.0.join(name.as_bytes());
        let Some(item) = self.recorder.look_up(&path).map_err(|error| self.recorder.fail(error))? else {
            // Unlike ENOENT, inode 0 lets the kernel remember the absence.
            return Ok((attributes(INodeNo(0), &Item::Folder, self.user), FOREVER));
        };
        let number = inode_number(&path);
        let answer = (attributes(number, &item, self.user), self.attribute_lifetime(&path, &item));
        self.state.lock().inodes.insert(number, (path, item));
        Ok(answer)
    }

    fn read_file(&self, number: INodeNo, offset: u64, buffer: &mut [u8]) -> Result<usize, Errno> {
        let State { inodes, open_files, .. } = &mut *self.state.lock();
        if let Some(position) = open_files.iter().position(|(open, _)| *open == number) {
            open_files[..=position].rotate_right(1);
        } else {
            let (path, _) = inodes.get(&number).ok_or(Errno::ESTALE)?;
            open_files.insert(0, (number, self.recorder.open(path).map_err(|error| self.recorder.fail(error))?));
            open_files.truncate(MOST_OPEN_FILES);
        }
        match &open_files[0].1 {
            Content::Bytes(bytes) => bytes.get(offset as usize..).unwrap_or_default().read(buffer),
            Content::File(file) => read_fully(file, buffer, offset),
        }
        .map_err(|error| self.recorder.fail(error.into()))
    }

    fn fill_listing(&self, number: INodeNo, offset: u64, reply: &mut ReplyDirectory) -> Result<(), Errno> {
        let (folder, _) = self.inode(number)?;
        let listings = &mut self.state.lock().listings;
        if let Entry::Vacant(unlisted) = listings.entry(number) {
            let mut names = vec![(".".into(), Kind::Folder), ("..".into(), Kind::Folder)];
            names.extend(self.recorder.list(&folder).map_err(|error| self.recorder.fail(error))?);
            unlisted.insert(names);
        }
        for (position, (name, kind)) in listings[&number].iter().enumerate().skip(offset as usize) {
            let next = position as u64 + 1;
            if reply.add(inode_number(&folder.join(name)), next, file_type(*kind), OsStr::from_bytes(name)) {
                break;
            }
        }
        Ok(())
    }
}

impl Filesystem for Server {
    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.look_up(parent, name) {
            Ok((attributes, lifetime)) => reply.entry_with_ttls(&lifetime, &FOREVER, &attributes, Generation(0)),
            Err(errno) => reply.error(errno),
        }
    }

    fn getattr(&self, _: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.inode(number) {
            Ok((path, item)) => {
                if item.kind() == Kind::File {
                    self.recorder.note(&path, Ask::Size);
                }
                reply.attr(&FOREVER, &attributes(number, &item, self.user));
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn readlink(&self, _: &Request, number: INodeNo, reply: ReplyData) {
        match self.inode(number) {
            Ok((_, Item::Link(target))) => reply.data(&target),
            _ => reply.error(Errno::EINVAL),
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
        let buffer = &mut *self.buffer.lock();
        buffer.resize(buffer.len().max(size as usize), 0);
        match self.read_file(number, offset, &mut buffer[..size as usize]) {
            Ok(length) => reply.data(&buffer[..length]),
            Err(errno) => reply.error(errno),
        }
    }

    fn readdir(&self, _: &Request, number: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        match self.fill_listing(number, offset, &mut reply) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }
}

/// The kernel takes a short read for the end of the file.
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

/// A function of the path, so that it does not depend on the order of the questions.
fn inode_number(path: &ViewPath) -> INodeNo {
    if path.is_root() {
        return INodeNo::ROOT;
    }
    let hash = Key::of(path).0.iter().take(8).fold(0, |number, &byte| number << 8 | u64::from(byte));
    // The overlay keeps the top bits for itself, and 0 and 1 are taken.
    INodeNo((hash >> 4).max(2))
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
