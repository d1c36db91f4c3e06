//! Reads the paths out of each stopped system call, and has the stage record and copy them before the call goes on.

use std::io::{IoSlice, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use nix::unistd::Pid;

use super::interpreter;
use super::listing::Listings;
use super::stage::{ResolvedPath, Stage, path_through_proc};
use crate::ptrace::calls::{self, Call, Follow, PathArgument, PathUse};
use crate::ptrace::system_calls::{self, Request};
use crate::ptrace::tracer::{CallError, CallHandler, read_bytes, read_numbers, read_text};
use crate::{Kind, ViewPath};

/// The longest chain of interpreters: as many `#!` lines as the kernel follows, and the loader of the last program.
const MOST_INTERPRETERS: usize = 6;

/// The `trace` sandbox's handler for the system calls of one command.
pub(super) struct Interceptor<'a, 'b> {
    stage: &'a mut Stage<'b>,
    listings: Listings,
}

impl<'a, 'b> Interceptor<'a, 'b> {
    pub fn new(stage: &'a mut Stage<'b>) -> Self {
        Self { stage, listings: Listings::default() }
    }
}

impl CallHandler for Interceptor<'_, '_> {
    fn before_call(&mut self, thread: i32, request: Request) -> Result<(), CallError> {
        StoppedCall { thread, request, stage: self.stage }.prepare(&mut self.listings)
    }
}

/// A system call that a stopped thread is about to make.
struct StoppedCall<'a, 'b> {
    thread: i32,
    request: Request,
    stage: &'a mut Stage<'b>,
}

impl StoppedCall<'_, '_> {
    fn prepare(&mut self, listings: &mut Listings) -> Result<(), CallError> {
        let Request { number, arguments, .. } = self.request;
        match calls::describe(number).ok_or(CallError::NothingToDo)? {
            Call::One(named) => self.stage_argument(named),
            Call::Rename(old, new) if arguments[4] & u64::from(libc::RENAME_EXCHANGE) != 0 => {
                self.stage_argument(old)?;
                self.stage_argument(PathArgument { purpose: PathUse::Move, ..new })
            }
            Call::Two(old, new) | Call::Rename(old, new) => {
                self.stage_argument(old)?;
                self.stage_argument(new)
            }
            Call::Open { folder, path } => self.open(folder, path, arguments[path + 1]),
            Call::OpenHow => match read_numbers(self.thread, arguments[2])? {
                [_, _, resolve] if resolve & libc::RESOLVE_IN_ROOT != 0 => {
                    Err(CallError::Untraceable(calls::MOVES_ITS_ROOT))
                }
                [flags, ..] => self.open(Some(0), 1, flags),
            },
            Call::Socket => self.stage_socket(arguments[1], arguments[2] as u32 as usize),
            Call::List { is_modern } => self.list(if is_modern { Some(listings) } else { None }),
            Call::Untraceable(reason) => Err(CallError::Untraceable(reason)),
        }
    }

    /// Stages the path in a socket address, if the address has one.
    fn stage_socket(&mut self, pointer: u64, length: usize) -> Result<(), CallError> {
        let address = read_bytes(self.thread, pointer, length.min(size_of::<libc::sockaddr_un>()))?;
        let path = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes()).ok_or(CallError::NothingToDo)?;
        let path = path.split_str("\0").next().filter(|path| !path.is_empty()).ok_or(CallError::NothingToDo)?;
        self.stage_path(libc::AT_FDCWD, path, PathUse::Probe, true)?;
        Ok(())
    }

    fn open(&mut self, folder: Option<usize>, path: usize, flags: u64) -> Result<(), CallError> {
        let (purpose, follows) = calls::opening(flags as i32);
        self.stage_argument(PathArgument {
            folder,
            path,
            purpose,
            follow: if follows { Follow::Always } else { Follow::Never },
        })
    }

    /// Stages one of the paths that the call names.
    fn stage_argument(&mut self, argument: PathArgument) -> Result<(), CallError> {
        let PathArgument { folder, path, purpose, follow } = argument;
        let arguments = self.request.arguments;
        let follows = match follow {
            Follow::Always => true,
            Follow::Never => false,
            Follow::Unless(flags) => arguments[flags] as i32 & libc::AT_SYMLINK_NOFOLLOW == 0,
            Follow::If(flags) => arguments[flags] as i32 & libc::AT_SYMLINK_FOLLOW != 0,
        };
        let folder = folder.map_or(libc::AT_FDCWD, |at| arguments[at] as i32);
        let path = read_text(self.thread, arguments[path], libc::PATH_MAX as usize)?;
        // With no path the call is about the descriptor, whose opening has noted its kind and size.
        let resolved = match purpose {
            PathUse::Probe | PathUse::Stat if path.is_empty() => return Ok(()),
            _ if path.is_empty() => {
                let own = format!("/proc/self/fd/{folder}");
                self.stage_path(folder, if folder == libc::AT_FDCWD { b"." } else { own.as_bytes() }, purpose, true)?
            }
            _ => self.stage_path(folder, &path, purpose, follows)?,
        };
        if purpose == PathUse::Run {
            self.stage_interpreters(resolved)?;
        }
        Ok(())
    }

    /// Stages the interpreters that the kernel opens to run a program, with no system call that would stop here.
    fn stage_interpreters(&mut self, mut resolved: Option<ResolvedPath>) -> Result<(), CallError> {
        for _ in 0..MOST_INTERPRETERS {
            let program =
                resolved.filter(|resolved| resolved.kind == Some(Kind::File)).ok_or(CallError::NothingToDo)?;
            let next = interpreter::of(&path_through_proc(self.thread, &program.path)).ok_or(CallError::NothingToDo)?;
            resolved = self.stage_path(libc::AT_FDCWD, &next, PathUse::Run, true)?;
        }
        Ok(())
    }

    /// Resolves `path` from the descriptor `folder`, and stages what the call needs there.
    fn stage_path(
        &mut self,
        folder: i32,
        path: &[u8],
        purpose: PathUse,
        follows: bool,
    ) -> Result<Option<ResolvedPath>, CallError> {
        let start = if path.starts_with(b"/") { ViewPath::root() } else { self.path_of(folder)? };
        let resolved = self.stage.walk(self.thread, start, path, follows)?;
        if let Some(resolved) = &resolved {
            self.stage.serve(resolved, purpose)?;
        }
        Ok(resolved)
    }

    /// Stages a folder that is being listed. With `listings`, also answers the call in the kernel's place, so that the
    /// entries are sorted.
    fn list(&mut self, listings: Option<&mut Listings>) -> Result<(), CallError> {
        let [descriptor, buffer, capacity, ..] = self.request.arguments;
        let path = self.path_of(descriptor as i32)?;
        let folder = self.stage.observed_folder(&path).ok_or(CallError::NothingToDo)?;
        self.stage.serve(&ResolvedPath { path, kind: Some(Kind::Folder) }, PathUse::List)?;
        let listings = listings.ok_or(CallError::NothingToDo)?;
        let status = std::fs::read(format!("/proc/{}/status", self.thread))?;
        let process = status.lines().find_map(|line| line.strip_prefix(b"Tgid:")?.to_str().ok()?.trim().parse().ok());
        let mut file = system_calls::borrow_file(process.ok_or(CallError::NothingToDo)?, descriptor as i32)?;
        // If this fails, the call is left to the kernel, which knows which error to give.
        let next =
            file.stream_position().and_then(|position| listings.next(folder, position, capacity as u32 as usize));
        let (entries, position) = next.map_err(|_| CallError::NothingToDo)?;
        let there = [RemoteIoVec { base: buffer as usize, len: entries.len() }];
        process_vm_writev(Pid::from_raw(self.thread), &[IoSlice::new(&entries)], &there)?;
        file.seek(SeekFrom::Start(position))?;
        Ok(system_calls::answer(self.thread, entries.len() as i64)?)
    }

    /// The path that one of the thread's descriptors stands for.
    fn path_of(&self, descriptor: i32) -> Result<ViewPath, CallError> {
        let link = if descriptor == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{descriptor}") };
        let path = std::fs::read_link(format!("/proc/{}/{link}", self.thread))?;
        // A pipe or a socket has no path.
        let path = path.as_os_str().as_bytes();
        if path.starts_with(b"/") { Ok(ViewPath::new(path)) } else { Err(CallError::NothingToDo) }
    }
}
