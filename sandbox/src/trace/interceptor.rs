//! Reads the paths out of each stopped system call, and has the stage record and copy them before the call goes on.

use std::io;

use bstr::ByteSlice;
use nix::errno::Errno;

use super::interpreter::{self, MOST_INTERPRETERS};
use super::listing::Listings;
use super::stage::{ResolvedPath, Stage, Walk};
use crate::ptrace::calls::{self, Call, Follow, PathArgument, PathUse};
use crate::ptrace::edits::{Argument, Edit, Reply};
use crate::ptrace::system_calls::Request;
use crate::ptrace::tracer::{CallError, CallHandler, read_bytes, read_numbers, read_text, write_bytes};
use crate::{Kind, ViewPath};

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
    fn before_call(&mut self, thread: i32, request: Request) -> Result<Reply, CallError> {
        let mut call = StoppedCall { thread, request, stage: self.stage };
        match calls::describe(request.number).ok_or(CallError::NothingToDo)? {
            Call::Socket => {
                let address = call.socket_address(request.arguments[1], request.arguments[2])?;
                let path = path_in_address(&address).ok_or(CallError::NothingToDo)?;
                call.stage_path(libc::AT_FDCWD, path, PathUse::Probe, true)?;
            }
            Call::List { is_modern } => return call.list(is_modern, &mut self.listings),
            other => {
                for argument in call.path_arguments(other)? {
                    if let Some(staged) = call.stage_argument(argument)?
                        && argument.purpose == PathUse::Run
                    {
                        call.stage_interpreters(staged.walk)?;
                    }
                }
            }
        }
        Ok(Reply::Proceed)
    }
}

/// A system call that a stopped thread is about to make.
pub(crate) struct StoppedCall<'a, 'b> {
    pub thread: i32,
    pub request: Request,
    pub stage: &'a mut Stage<'b>,
}

/// A path whose files are on disk now.
pub(crate) struct StagedPath {
    /// As the call has it. It is empty if the call is about a descriptor.
    pub text: Vec<u8>,
    /// The folder where it starts.
    pub start: ViewPath,
    pub walk: Walk,
}

/// The path in a socket address, if it has one.
pub(crate) fn path_in_address(address: &[u8]) -> Option<&[u8]> {
    let path = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes())?;
    path.split_str("\0").next().filter(|path| !path.is_empty())
}

impl StoppedCall<'_, '_> {
    /// The paths that the call names, given what [`calls::describe`] says of it.
    pub fn path_arguments(&self, call: Call) -> Result<Vec<PathArgument>, CallError> {
        let arguments = self.request.arguments;
        Ok(match call {
            Call::One(named) => vec![named],
            Call::Rename(old, new) if arguments[4] & u64::from(libc::RENAME_EXCHANGE) != 0 => {
                vec![old, PathArgument { purpose: PathUse::Move, ..new }]
            }
            Call::Two(old, new) | Call::Rename(old, new) => vec![old, new],
            Call::Open { folder, path } => vec![calls::opening(folder, path, arguments[path + 1] as i32)],
            Call::OpenHow => match read_numbers(self.thread, arguments[2])? {
                [_, _, resolve] if resolve & libc::RESOLVE_IN_ROOT != 0 => {
                    return Err(CallError::Untraceable(calls::MOVES_ITS_ROOT));
                }
                [flags, ..] => vec![calls::opening(Some(0), 1, flags as i32)],
            },
            Call::Untraceable(reason) => return Err(CallError::Untraceable(reason)),
            Call::Socket | Call::List { .. } => Vec::new(),
        })
    }

    pub fn socket_address(&self, pointer: u64, length: u64) -> Result<Vec<u8>, CallError> {
        read_bytes(self.thread, pointer, (length as u32 as usize).min(size_of::<libc::sockaddr_un>()))
    }

    /// The descriptor at which `argument` starts.
    pub fn folder_of(&self, argument: PathArgument) -> i32 {
        argument.folder.map_or(libc::AT_FDCWD, |at| self.request.arguments[at] as i32)
    }

    /// Stages one of the paths that the call names. `None` if it only examines a descriptor, whose opening has noted
    /// its kind and size.
    pub fn stage_argument(&mut self, argument: PathArgument) -> Result<Option<StagedPath>, CallError> {
        let PathArgument { path, purpose, follow, .. } = argument;
        let arguments = self.request.arguments;
        let follows = match follow {
            Follow::Always => true,
            Follow::Never => false,
            Follow::Unless(flags) => arguments[flags] as i32 & libc::AT_SYMLINK_NOFOLLOW == 0,
            Follow::If(flags) => arguments[flags] as i32 & libc::AT_SYMLINK_FOLLOW != 0,
        };
        let folder = self.folder_of(argument);
        let text = match arguments[path] {
            0 => Vec::new(),
            address => read_text(self.thread, address, libc::PATH_MAX as usize)?,
        };
        if !text.is_empty() {
            // A call that makes or removes a name follows no link there, even if a slash comes after it.
            let is_about_the_name = argument.creates || matches!(purpose, PathUse::Remove | PathUse::Move);
            let name = text.trim_end_with(|c| c == '/');
            let walked = if is_about_the_name && !follows && !name.is_empty() { name } else { &text };
            let staged = self.stage_path(folder, walked, purpose, follows)?;
            return Ok(Some(StagedPath { text, ..staged }));
        }
        if matches!(purpose, PathUse::Probe | PathUse::Stat) {
            return Ok(None);
        }
        let own = if folder == libc::AT_FDCWD { ".".to_owned() } else { format!("/proc/self/fd/{folder}") };
        Ok(Some(StagedPath { text, ..self.stage_path(folder, own.as_bytes(), purpose, true)? }))
    }

    /// Stages the interpreters that the kernel opens to run a program, with no system call that would stop here.
    fn stage_interpreters(&mut self, mut walk: Walk) -> Result<(), CallError> {
        for _ in 0..MOST_INTERPRETERS {
            let program = walk.ok().filter(|it| it.kind == Some(Kind::File)).ok_or(CallError::NothingToDo)?;
            let next = interpreter::of(&self.stage.places.locate(self.thread, &program.path))?;
            walk = self.stage_path(libc::AT_FDCWD, &next.ok_or(CallError::NothingToDo)?.path, PathUse::Run, true)?.walk;
        }
        Ok(())
    }

    /// Resolves `text` from the descriptor `folder`, and stages what the call needs there.
    pub fn stage_path(
        &mut self,
        folder: i32,
        text: &[u8],
        purpose: PathUse,
        follows: bool,
    ) -> Result<StagedPath, CallError> {
        let start = match text {
            [b'/', ..] => ViewPath::root(),
            _ => match self.stage.places.path_of(self.thread, folder) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(CallError::Refused(Errno::EBADF)),
                start => start?.ok_or(CallError::Refused(Errno::ENOTDIR))?,
            },
        };
        self.stage.recorder.set_asker(self.thread.cast_unsigned());
        let walk = self.stage.walk(self.thread, start.clone(), text, follows)?;
        if let Ok(resolved) = &walk {
            self.stage.serve(resolved, purpose)?;
        }
        Ok(StagedPath { text: text.to_vec(), start, walk })
    }

    /// Stages a folder that is being listed. A call that `is_modern` is also answered in the kernel's place, so that the
    /// entries are sorted.
    pub fn list(&mut self, is_modern: bool, listings: &mut Listings) -> Result<Reply, CallError> {
        let [descriptor, buffer, capacity, ..] = self.request.arguments;
        let path = self.stage.places.path_of(self.thread, descriptor as i32)?.ok_or(CallError::NothingToDo)?;
        let folder = self.stage.observed_folder(&path).ok_or(CallError::NothingToDo)?;
        self.stage.serve(&ResolvedPath { path, kind: Some(Kind::Folder), is_behind_a_link: false }, PathUse::List)?;
        if !is_modern {
            return Ok(Reply::Proceed);
        }
        let details = std::fs::read(format!("/proc/{}/fdinfo/{}", self.thread, descriptor as i32))?;
        let position = details.lines().find_map(|line| line.strip_prefix(b"pos:")?.to_str().ok()?.trim().parse().ok());
        // If this fails, the call is left to the kernel, which knows which error to give.
        let next = position.and_then(|position| listings.next(folder, position, capacity as u32 as usize).ok());
        let (entries, position) = next.ok_or(CallError::NothingToDo)?;
        if entries.is_empty() {
            return Ok(Reply::Answer(0));
        }
        write_bytes(self.thread, buffer, &entries)?;
        // The thread moves its own position, since a container does not let a tracer borrow its descriptor.
        Ok(Reply::Edit(Edit {
            number: Some(libc::SYS_lseek),
            arguments: vec![(1, Argument::Number(position)), (2, Argument::Number(libc::SEEK_SET as u64))],
            afterwards: Some(Box::new(move |_, result| Ok(if result < 0 { result } else { entries.len() as i64 }))),
        }))
    }
}
