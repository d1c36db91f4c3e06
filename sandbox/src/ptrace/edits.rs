//! Has a stopped thread make another system call than the one that it asked for, and then hides that from it.
//!
//! New paths need room in the thread's memory. Its stack will not do, since that may be tiny, as in Go. So the first
//! edit after each `execve` makes the thread map one region, which forks and threads then have at the same address.

use std::collections::BTreeMap;
use std::ops::Range;

use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::system_calls;
use super::tracer::{CallError, write_bytes};
use super::x86_64::call_registers;

/// It lies below where linkers and Valgrind put a program, and where every sanitizer allows a program's own memory.
const REGION: Range<u64> = 0x2_0000..0x10_0000;
/// The length of the instruction `syscall`.
const INSTRUCTION_LENGTH: u64 = 2;

/// What becomes of a stopped system call.
pub(crate) enum Reply {
    Proceed,
    /// The call is not made, and returns this.
    Answer(i64),
    Edit(Edit),
    /// The thread stays stopped, and its call is handled again later.
    Later,
}

impl From<Errno> for Reply {
    fn from(errno: Errno) -> Self {
        Self::Answer(-(errno as i64))
    }
}

/// Gets the thread and the result of its call, and gives the result that the thread sees. A call that has started a
/// program has the result 0.
pub(crate) type Afterwards = Box<dyn FnOnce(i32, i64) -> Result<i64, CallError>>;

#[derive(Default)]
pub(crate) struct Edit {
    /// The call to make in place of the original.
    pub number: Option<i64>,
    /// New arguments, each with its position.
    pub arguments: Vec<(usize, Argument)>,
    pub afterwards: Option<Afterwards>,
}

impl From<Edit> for Reply {
    fn from(edit: Edit) -> Self {
        let changes_nothing = edit.number.is_none() && edit.arguments.is_empty() && edit.afterwards.is_none();
        if changes_nothing { Self::Proceed } else { Self::Edit(edit) }
    }
}

pub(crate) enum Argument {
    Number(u64),
    /// A pointer to these bytes, with a NUL after them.
    Bytes(Vec<u8>),
    /// A pointer to an array with 64 bits for each of these.
    Array(Vec<Argument>),
}

impl Argument {
    /// Appends what it points to to `memory`, which is going to be at `start`, and gives its value.
    fn lay_out(&self, start: u64, memory: &mut Vec<u8>) -> u64 {
        let bytes = match self {
            Self::Number(number) => return *number,
            Self::Bytes(bytes) => [bytes, &b"\0"[..]].concat(),
            Self::Array(items) => items.iter().flat_map(|item| item.lay_out(start, memory).to_ne_bytes()).collect(),
        };
        let address = start + memory.len() as u64;
        memory.extend(bytes);
        memory.resize(memory.len().next_multiple_of(size_of::<u64>()), 0);
        address
    }
}

/// A call that is under way with other registers than its thread has set.
struct EditedCall {
    original: user_regs_struct,
    /// The start of its part of [`REGION`].
    memory: Option<u64>,
    ending: Ending,
}

enum Ending {
    Return(Option<Afterwards>),
    /// The call was the one that maps [`REGION`], and the thread is to make its own again.
    Repeat,
}

/// The edits of one command.
#[derive(Default)]
pub(super) struct Editor {
    calls: FxHashMap<i32, EditedCall>,
    /// The start and the end of each part of [`REGION`] that is in use. Any two threads may share their memory.
    taken: BTreeMap<u64, u64>,
    /// The threads whose last edit was to map [`REGION`].
    have_just_mapped: FxHashSet<i32>,
}

impl Editor {
    /// Whether `thread` must stop again when its call returns.
    pub fn awaits(&self, thread: i32) -> bool {
        self.calls.contains_key(&thread)
    }

    pub fn apply(&mut self, thread: i32, reply: Reply) -> Result<(), CallError> {
        match reply {
            Reply::Proceed | Reply::Later => Ok(()),
            Reply::Answer(result) => Ok(system_calls::answer(thread, result)?),
            Reply::Edit(edit) => self.start(thread, edit),
        }
    }

    fn start(&mut self, thread: i32, edit: Edit) -> Result<(), CallError> {
        let lay_out = |start| {
            let mut memory = Vec::new();
            let values = Vec::from_iter(edit.arguments.iter().map(|(at, it)| (*at, it.lay_out(start, &mut memory))));
            (memory, values)
        };
        let Some(start) = self.find_room(lay_out(0).0.len() as u64) else {
            return self.apply(thread, Errno::E2BIG.into());
        };
        let (memory, values) = lay_out(start);
        if memory.is_empty() {
            return self.replace_call(thread, edit.number, &values, None, Ending::Return(edit.afterwards));
        }
        let has_just_mapped = self.have_just_mapped.remove(&thread);
        match write_bytes(thread, start, &memory) {
            Err(CallError::NothingToDo) if has_just_mapped => self.apply(thread, Errno::ENOMEM.into()),
            Err(CallError::NothingToDo) => self.map_region(thread),
            Err(error) => Err(error),
            Ok(()) => {
                self.replace_call(thread, edit.number, &values, Some(start), Ending::Return(edit.afterwards))?;
                self.taken.insert(start, start + memory.len() as u64);
                Ok(())
            }
        }
    }

    fn find_room(&self, length: u64) -> Option<u64> {
        let mut start = REGION.start;
        for (&next, &end) in &self.taken {
            if start + length <= next {
                break;
            }
            start = end;
        }
        (start + length <= REGION.end).then_some(start)
    }

    fn map_region(&mut self, thread: i32) -> Result<(), CallError> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
        let arguments = [REGION.start, REGION.end - REGION.start, protection as u64, flags as u64, u64::MAX, 0];
        self.have_just_mapped.insert(thread);
        let values = Vec::from_iter(arguments.into_iter().enumerate());
        self.replace_call(thread, Some(libc::SYS_mmap), &values, None, Ending::Repeat)
    }

    fn replace_call(
        &mut self,
        thread: i32,
        number: Option<i64>,
        values: &[(usize, u64)],
        memory: Option<u64>,
        ending: Ending,
    ) -> Result<(), CallError> {
        let original = ptrace::getregs(Pid::from_raw(thread))?;
        let mut edited = original;
        let registers = call_registers(&mut edited);
        if let Some(number) = number {
            *registers.number = number as u64;
        }
        for &(position, value) in values {
            *registers.arguments[position] = value;
        }
        if edited != original {
            ptrace::setregs(Pid::from_raw(thread), edited)?;
        }
        self.calls.insert(thread, EditedCall { original, memory, ending });
        Ok(())
    }

    /// Puts the registers back. A program expects that, and so does the kernel when it repeats a call after a signal.
    pub fn finish(&mut self, thread: i32) -> Result<(), CallError> {
        let Some(EditedCall { mut original, ending, .. }) = self.take(thread) else { return Ok(()) };
        let registers = call_registers(&mut original);
        match ending {
            Ending::Repeat => {
                *registers.result = *registers.number;
                *registers.next_instruction -= INSTRUCTION_LENGTH;
            }
            Ending::Return(afterwards) => {
                let mut result = *call_registers(&mut ptrace::getregs(Pid::from_raw(thread))?).result as i64;
                match afterwards.map(|afterwards| afterwards(thread, result)) {
                    None | Some(Err(CallError::NothingToDo)) => {}
                    Some(changed) => result = changed?,
                }
                *registers.result = result as u64;
            }
        }
        Ok(ptrace::setregs(Pid::from_raw(thread), original)?)
    }

    /// Ends the call with which the thread `former` has started a program, and become `thread`.
    pub fn finish_start(&mut self, former: i32, thread: i32) -> Result<(), CallError> {
        let call = self.take(former);
        self.forget(thread);
        if let Some(EditedCall { ending: Ending::Return(Some(afterwards)), .. }) = call {
            afterwards(thread, 0)?;
        }
        Ok(())
    }

    /// For a thread that has ended.
    pub fn forget(&mut self, thread: i32) {
        self.take(thread);
        self.have_just_mapped.remove(&thread);
    }

    fn take(&mut self, thread: i32) -> Option<EditedCall> {
        let call = self.calls.remove(&thread)?;
        if let Some(start) = call.memory {
            self.taken.remove(&start);
        }
        Some(call)
    }
}
