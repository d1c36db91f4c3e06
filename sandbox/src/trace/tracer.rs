//! Follows every process of a command, and prepares the stage for each of its calls.

use std::io::{self, IoSlice, IoSliceMut, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use super::calls::{self, Call, Follow, Named, Use};
use super::faults::FaultWatch;
use super::listing::Listings;
use super::stage::{Place, Stage, from_outside};
use super::system_calls::{self, Request, Stop};
use super::{Obstacle, filter, interpreter};
use crate::recorder::Recorder;
use crate::{Error, Kind, ViewPath};

const PAGE: usize = 4096;
/// As many as the kernel follows, and the loader of the last.
const MOST_INTERPRETERS: usize = 6;
const IS_CLOSED: Obstacle = "has a process that cannot be looked into";

enum Halt {
    /// The thread has gone, or the kernel will refuse the call.
    Moot,
    Obstacle(Obstacle),
    Error(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// Of a look into a thread. A call that was not understood must not go on.
impl From<io::Error> for Halt {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ESRCH | libc::ENOENT | libc::EFAULT | libc::EBADF) => Self::Moot,
            Some(libc::EPERM | libc::EACCES) => Self::Obstacle(IS_CLOSED),
            Some(libc::ENAMETOOLONG) => Self::Error(Error::TooDeep("a folder that it went into".into())),
            _ => Self::Error(error.into()),
        }
    }
}

impl From<Errno> for Halt {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Returns when `first` and all that it started have ended. An error goes to `recorder`.
///
/// With a `stage`, each path that they name is put in place there. With a `watch`, it sees their calls and their ends.
pub(super) fn follow(
    first: i32,
    mut stage: Option<&mut Stage<'_>>,
    mut watch: Option<&mut FaultWatch<'_>>,
    recorder: &Recorder,
) -> Option<Obstacle> {
    let (mut listings, mut obstacle, mut is_doomed) = (Listings::default(), None, false);
    while let Some((thread, stop)) = system_calls::next_stop() {
        if let Some(watch) = &mut watch {
            watch.note_stop(thread, &stop);
        }
        if matches!(stop, Stop::Call) && !is_doomed {
            let prepare = |request| {
                if let Some(watch) = &mut watch {
                    watch.note_call(&request);
                }
                check_stays_traced(thread, &request)?;
                match &mut stage {
                    Some(stage) => Stopped { thread, request, stage }.prepare(&mut listings),
                    None => Ok(()),
                }
            };
            let prepared = system_calls::request(thread).map_err(Halt::from).and_then(prepare);
            is_doomed = !matches!(prepared, Ok(()) | Err(Halt::Moot));
            match prepared {
                Err(Halt::Obstacle(found)) => obstacle = Some(found),
                Err(Halt::Error(error)) => recorder.fail(error),
                _ => {}
            }
            if is_doomed {
                kill(Pid::from_raw(first), Signal::SIGKILL).ok();
            }
        }
        // Without a PID namespace, the end of the first is not that of one that has stopped here.
        match stop {
            Stop::Ended { .. } => {}
            _ if is_doomed => _ = kill(Pid::from_raw(thread), Signal::SIGKILL),
            _ => system_calls::resume(thread, &stop),
        }
    }
    obstacle
}

/// Halts at a call that cannot work under a tracer, or that would take a process out of its sight.
fn check_stays_traced(thread: i32, request: &Request) -> Result<(), Halt> {
    // A negative number is no call at all.
    let is_x32 = (filter::FIRST_OF_X32..1 << 31).contains(&(request.number as u32));
    if request.architecture != filter::ARCHITECTURE || is_x32 {
        return Err(Halt::Obstacle("makes 32-bit system calls"));
    }
    let escapes = match request.number as u32 {
        // The filter stops a `clone` only if it has CLONE_UNTRACED.
        calls::PTRACE | calls::CLONE => true,
        calls::CLONE3 => {
            let [flags] = read_numbers(thread, request.arguments[0])?;
            flags & libc::CLONE_UNTRACED as u64 != 0
        }
        _ => false,
    };
    if escapes { Err(Halt::Obstacle(calls::USES_PTRACE)) } else { Ok(()) }
}

fn read_bytes(thread: i32, address: u64, length: usize) -> Result<Vec<u8>, Halt> {
    let (mut bytes, there) = (vec![0; length], [RemoteIoVec { base: address as usize, len: length }]);
    let read = process_vm_readv(Pid::from_raw(thread), &mut [IoSliceMut::new(&mut bytes)], &there)?;
    if read == length { Ok(bytes) } else { Err(Halt::Moot) }
}

fn read_numbers<const COUNT: usize>(thread: i32, address: u64) -> Result<[u64; COUNT], Halt> {
    let bytes = read_bytes(thread, address, COUNT * 8)?;
    Ok(std::array::from_fn(|index| u64::from_ne_bytes(bytes.as_chunks().0[index])))
}

/// A thread at the start of a call.
struct Stopped<'a, 'b> {
    thread: i32,
    request: Request,
    stage: &'a mut Stage<'b>,
}

impl Stopped<'_, '_> {
    fn prepare(&mut self, listings: &mut Listings) -> Result<(), Halt> {
        let Request { number, arguments, .. } = self.request;
        match calls::describe(number).ok_or(Halt::Moot)? {
            Call::One(named) => self.named(named),
            Call::Rename(old, new) if arguments[4] & u64::from(libc::RENAME_EXCHANGE) != 0 => {
                self.named(old).and_then(|()| self.named(Named { purpose: Use::Move, ..new }))
            }
            Call::Two(old, new) | Call::Rename(old, new) => self.named(old).and_then(|()| self.named(new)),
            Call::Open { folder, path } => self.open(folder, path, arguments[path + 1]),
            Call::OpenHow => match read_numbers(self.thread, arguments[2])? {
                [_, _, resolve] if resolve & libc::RESOLVE_IN_ROOT != 0 => Err(Halt::Obstacle(calls::MOVES_ITS_ROOT)),
                [flags, ..] => self.open(Some(0), 1, flags),
            },
            Call::Socket => {
                let address = read_bytes(
                    self.thread,
                    arguments[1],
                    (arguments[2] as u32 as usize).min(size_of::<libc::sockaddr_un>()),
                )?;
                let path = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes()).ok_or(Halt::Moot)?;
                let path = path.split_str("\0").next().filter(|path| !path.is_empty()).ok_or(Halt::Moot)?;
                self.serve(libc::AT_FDCWD, path, Use::Probe, true).map(drop)
            }
            Call::List { is_modern } => self.list(is_modern.then_some(listings)),
            Call::Obstacle(obstacle) => Err(Halt::Obstacle(obstacle)),
        }
    }

    fn open(&mut self, folder: Option<usize>, path: usize, flags: u64) -> Result<(), Halt> {
        let (purpose, follows) = calls::opening(flags as i32);
        self.named(Named { folder, path, purpose, follow: if follows { Follow::Always } else { Follow::Never } })
    }

    fn named(&mut self, Named { folder, path, purpose, follow }: Named) -> Result<(), Halt> {
        let arguments = self.request.arguments;
        let follows = match follow {
            Follow::Always => true,
            Follow::Never => false,
            Follow::Unless(flags) => arguments[flags] as i32 & libc::AT_SYMLINK_NOFOLLOW == 0,
            Follow::If(flags) => arguments[flags] as i32 & libc::AT_SYMLINK_FOLLOW != 0,
        };
        let (folder, path) = (folder.map_or(libc::AT_FDCWD, |at| arguments[at] as i32), self.text(arguments[path])?);
        // With no path the call is about the descriptor, whose opening has noted its kind and size.
        let mut place = match purpose {
            Use::Probe | Use::Stat if path.is_empty() => return Ok(()),
            _ if path.is_empty() => {
                let own = format!("/proc/self/fd/{folder}");
                self.serve(folder, if folder == libc::AT_FDCWD { b"." } else { own.as_bytes() }, purpose, true)?
            }
            _ => self.serve(folder, &path, purpose, follows)?,
        };
        for _ in (0..MOST_INTERPRETERS).take_while(|_| purpose == Use::Run) {
            let program = place.filter(|place| place.kind == Some(Kind::File)).ok_or(Halt::Moot)?;
            let next = interpreter::of(&from_outside(self.thread, &program.path)).ok_or(Halt::Moot)?;
            place = self.serve(libc::AT_FDCWD, &next, Use::Run, true)?;
        }
        Ok(())
    }

    fn serve(&mut self, folder: i32, path: &[u8], purpose: Use, follows: bool) -> Result<Option<Place>, Halt> {
        let start = if path.starts_with(b"/") { ViewPath::root() } else { self.path_of(folder)? };
        let place = self.stage.walk(self.thread, start, path, follows)?;
        place.iter().try_for_each(|place| self.stage.serve(place, purpose))?;
        Ok(place)
    }

    fn list(&mut self, listings: Option<&mut Listings>) -> Result<(), Halt> {
        let [descriptor, buffer, room, ..] = self.request.arguments;
        let path = self.path_of(descriptor as i32)?;
        let folder = self.stage.observed_folder(&path).ok_or(Halt::Moot)?;
        self.stage.serve(&Place { path, kind: Some(Kind::Folder) }, Use::List)?;
        let listings = listings.ok_or(Halt::Moot)?;
        let status = std::fs::read(format!("/proc/{}/status", self.thread))?;
        let process = status.lines().find_map(|line| line.strip_prefix(b"Tgid:")?.to_str().ok()?.trim().parse().ok());
        let mut file = system_calls::borrow_file(process.ok_or(Halt::Moot)?, descriptor as i32)?;
        // The kernel knows which error to give.
        let next = file.stream_position().and_then(|position| listings.next(folder, position, room as u32 as usize));
        let (entries, position) = next.map_err(|_| Halt::Moot)?;
        let there = [RemoteIoVec { base: buffer as usize, len: entries.len() }];
        process_vm_writev(Pid::from_raw(self.thread), &[IoSlice::new(&entries)], &there)?;
        file.seek(SeekFrom::Start(position))?;
        Ok(system_calls::answer(self.thread, entries.len() as i64)?)
    }

    fn path_of(&self, descriptor: i32) -> Result<ViewPath, Halt> {
        let link = if descriptor == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{descriptor}") };
        let path = std::fs::read_link(format!("/proc/{}/{link}", self.thread))?;
        // A pipe or a socket has none.
        let path = path.as_os_str().as_bytes();
        path.starts_with(b"/").then(|| ViewPath::new(path)).ok_or(Halt::Moot)
    }

    /// A read must not reach into a page that the text does not.
    fn text(&self, address: u64) -> Result<Vec<u8>, Halt> {
        let mut text = Vec::new();
        while text.len() < libc::PATH_MAX as usize {
            let (start, at) = (text.len(), address.wrapping_add(text.len() as u64));
            text.extend(read_bytes(self.thread, at, (PAGE - at as usize % PAGE).min(256))?);
            if let Some(length) = text[start..].find_byte(0) {
                text.truncate(start + length);
                return Ok(text);
            }
        }
        Err(Halt::Moot)
    }
}
