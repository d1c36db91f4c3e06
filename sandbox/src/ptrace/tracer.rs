//! The tracer's loop, which follows every process of a command and handles each of its stops.

use std::io::{self, IoSlice, IoSliceMut};

use bstr::ByteSlice;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use rustc_hash::FxHashSet;

use super::calls::{self, UntraceableReason};
use super::edits::{Editor, Reply};
use super::faults::FaultWatch;
use super::filter;
use super::leak_check::LeakChecks;
use super::programs::ProgramWatch;
use super::system_calls::{self, Request, Stop};
use crate::Error;
use crate::recorder::Recorder;

const PAGE: usize = 4096;
const CANNOT_BE_INSPECTED: UntraceableReason = "has a process that cannot be looked into";

/// Does a sandbox's work for each system call that the filter stops.
pub(crate) trait CallHandler: Send {
    /// Called while `thread` is stopped, before the kernel sees `request`.
    fn before_call(&mut self, thread: i32, request: Request) -> Result<Reply, CallError>;
}

/// Why the handling of a system call ended early.
pub(crate) enum CallError {
    /// There is nothing more to do for the call, as when the thread has gone or the kernel will refuse the call.
    /// The command goes on.
    NothingToDo,
    /// The call is not made, and fails with this error.
    Refused(Errno),
    /// The command is killed. Its sandbox decides by the reason whether it runs again, and how.
    Untraceable(UntraceableReason),
    /// The command is killed, and the run fails.
    Failed(Error),
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Sorts the errors of reading a thread's memory or its files in `/proc`: either the kernel would fail in the same way, or
/// the tracer has not understood the call.
impl From<io::Error> for CallError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ESRCH | libc::ENOENT | libc::EFAULT | libc::EBADF) => Self::NothingToDo,
            Some(libc::EPERM | libc::EACCES) => Self::Untraceable(CANNOT_BE_INSPECTED),
            Some(libc::ENAMETOOLONG) => Self::Failed(Error::TooDeep("a folder that it went into".into())),
            _ => Self::Failed(error.into()),
        }
    }
}

impl From<Errno> for CallError {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Follows the processes of one command.
pub(super) struct Tracer<'a, 'b, 'c> {
    /// It sees their calls.
    handler: Option<&'a mut dyn CallHandler>,
    /// It sees their calls and their ends.
    faults: Option<&'a mut FaultWatch<'b>>,
    programs: &'a mut ProgramWatch<'c>,
    editor: Editor,
    leak_checks: LeakChecks,
}

impl<'a, 'b, 'c> Tracer<'a, 'b, 'c> {
    pub fn new(
        handler: Option<&'a mut dyn CallHandler>,
        faults: Option<&'a mut FaultWatch<'b>>,
        programs: &'a mut ProgramWatch<'c>,
    ) -> Self {
        Self { handler, faults, programs, editor: Editor::default(), leak_checks: LeakChecks::default() }
    }

    /// Traces `first` and all that it starts, until they have ended. An error goes to `recorder`.
    ///
    /// If the command turns out to be untraceable, this kills it and gives the reason.
    pub fn follow(mut self, first: i32, recorder: &Recorder) -> Option<UntraceableReason> {
        self.programs.places.note_thread(first);
        let mut alive = FxHashSet::from_iter([first]);
        while let Some((thread, stop)) = self.leak_checks.next_released().or_else(system_calls::next_stop) {
            match stop {
                Stop::Ended { .. } => _ = alive.remove(&thread),
                Stop::Started { former } if former != thread => _ = alive.remove(&former),
                _ => _ = alive.insert(thread),
            }
            if self.leak_checks.holds_back(thread, stop) {
                continue;
            }
            if let Some(faults) = &mut self.faults {
                faults.note_stop(thread, &stop);
            }
            let untraceable = match self.handle_stop(thread, stop) {
                Ok(false) => continue,
                Ok(true) | Err(CallError::NothingToDo | CallError::Refused(_)) => {
                    system_calls::resume(thread, &stop, self.editor.awaits(thread));
                    continue;
                }
                Err(CallError::Untraceable(reason)) => Some(reason),
                Err(CallError::Failed(error)) => {
                    recorder.fail(error);
                    None
                }
            };
            kill_all(alive);
            return untraceable;
        }
        None
    }

    /// Says whether the thread may go on.
    fn handle_stop(&mut self, thread: i32, stop: Stop) -> Result<bool, CallError> {
        let places = self.programs.places;
        match stop {
            Stop::Call => match self.handle_call(thread) {
                Ok(Reply::Later) => return Ok(false),
                Err(CallError::Refused(errno)) => self.editor.apply(thread, errno.into())?,
                reply => self.editor.apply(thread, reply?)?,
            },
            Stop::Returned => self.editor.finish(thread)?,
            Stop::Started { former } => self.editor.finish_start(former, thread)?,
            Stop::Ended { .. } => self.editor.forget(thread),
            // A new thread and the one that has made it each stop once, in either order.
            Stop::Forked => places.note_thread(system_calls::thread_of_event(thread).unwrap_or(thread)),
            Stop::Signal(_) | Stop::Suspended => places.note_thread(thread),
        }
        Ok(true)
    }

    /// Shows the call at which `thread` has stopped to the watches, and then to the handler.
    fn handle_call(&mut self, thread: i32) -> Result<Reply, CallError> {
        let request = system_calls::request(thread)?;
        if let Some(faults) = &mut self.faults {
            faults.note_call(&request);
        }
        check_is_64_bit(&request)?;
        if let Some(reply) = self.leak_checks.reply_to(thread, &request)? {
            return Ok(reply);
        }
        check_stays_traced(thread, &request)?;
        match self.programs.note_call(thread, &request) {
            Ok(()) | Err(CallError::NothingToDo | CallError::Refused(_)) => {}
            Err(error) => return Err(error),
        }
        match &mut self.handler {
            Some(handler) => handler.before_call(thread, request),
            None => Ok(Reply::Proceed),
        }
    }
}

/// Kills these `threads`, and then each that stops, until none is left. Without a PID namespace, killing the first process
/// does not end the others.
fn kill_all(threads: FxHashSet<i32>) {
    let later = std::iter::from_fn(system_calls::next_stop).filter(|(_, stop)| !matches!(stop, Stop::Ended { .. }));
    for thread in threads.into_iter().chain(later.map(|(thread, _)| thread)) {
        kill(Pid::from_raw(thread), Signal::SIGKILL).ok();
    }
}

fn check_is_64_bit(request: &Request) -> Result<(), CallError> {
    // A negative number is no call at all.
    let is_x32 = (filter::FIRST_OF_X32..1 << 31).contains(&(request.number as u32));
    if request.architecture != filter::ARCHITECTURE || is_x32 {
        return Err(CallError::Untraceable(calls::MAKES_32_BIT_CALLS));
    }
    Ok(())
}

/// Fails at a call that cannot work under a tracer, or that would take a process out of its sight.
fn check_stays_traced(thread: i32, request: &Request) -> Result<(), CallError> {
    let escapes = match request.number as u32 {
        // The filter stops a `clone` only if it has CLONE_UNTRACED.
        calls::PTRACE | calls::CLONE | calls::PIDFD_OPEN => true,
        calls::CLONE3 => {
            let [flags] = read_numbers(thread, request.arguments[0])?;
            flags & libc::CLONE_UNTRACED as u64 != 0
        }
        _ => false,
    };
    if escapes { Err(CallError::Untraceable(calls::USES_PTRACE)) } else { Ok(()) }
}

/// Reads from the memory of a stopped thread.
pub(crate) fn read_bytes(thread: i32, address: u64, length: usize) -> Result<Vec<u8>, CallError> {
    let mut bytes = vec![0; length];
    let there = [RemoteIoVec { base: address as usize, len: length }];
    let read = process_vm_readv(Pid::from_raw(thread), &mut [IoSliceMut::new(&mut bytes)], &there)?;
    if read == length { Ok(bytes) } else { Err(CallError::NothingToDo) }
}

/// Writes to the memory of a stopped thread.
pub(crate) fn write_bytes(thread: i32, address: u64, bytes: &[u8]) -> Result<(), CallError> {
    let there = [RemoteIoVec { base: address as usize, len: bytes.len() }];
    let written = process_vm_writev(Pid::from_raw(thread), &[IoSlice::new(bytes)], &there)?;
    if written == bytes.len() { Ok(()) } else { Err(CallError::NothingToDo) }
}

/// Reads an array of pointers that ends in a null one, such as a program's arguments.
pub(crate) fn read_pointers(thread: i32, address: u64) -> Result<Vec<u64>, CallError> {
    let mut pointers = Vec::new();
    if address == 0 {
        return Ok(pointers);
    }
    loop {
        match read_numbers(thread, address.wrapping_add(size_of_val(&pointers[..]) as u64))? {
            [0] => return Ok(pointers),
            [pointer] => pointers.push(pointer),
        }
    }
}

/// Reads a text that ends in a NUL, and is shorter than `limit`, from the memory of a stopped thread. No read crosses
/// into the next page, which may not be mapped.
pub(crate) fn read_text(thread: i32, address: u64, limit: usize) -> Result<Vec<u8>, CallError> {
    let mut text = Vec::new();
    while text.len() < limit {
        let start = text.len();
        let at = address.wrapping_add(start as u64);
        text.extend(read_bytes(thread, at, (PAGE - at as usize % PAGE).min(256))?);
        if let Some(length) = text[start..].find_byte(0) {
            text.truncate(start + length);
            return Ok(text);
        }
    }
    Err(CallError::Refused(Errno::ENAMETOOLONG))
}

/// Reads 64-bit numbers from the memory of a stopped thread.
pub(crate) fn read_numbers<const COUNT: usize>(thread: i32, address: u64) -> Result<[u64; COUNT], CallError> {
    let bytes = read_bytes(thread, address, COUNT * 8)?;
    Ok(std::array::from_fn(|index| u64::from_ne_bytes(bytes.as_chunks().0[index])))
}
