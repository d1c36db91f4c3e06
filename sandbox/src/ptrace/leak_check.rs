//! Lets LeakSanitizer work under the tracer, although a thread can have only one.
//!
//! As a program ends, LeakSanitizer starts an *inspector* that shares its memory. That attaches to each thread, to stop it
//! and to read its registers, and detaches once it has searched the heap. The tracer does those few things in its place.
//! They are the ones in `sanitizer_stoptheworld_linux_libcdep.cpp` of LLVM's compiler-rt, which GCC has too.

use std::collections::VecDeque;

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::calls::{self, USES_PTRACE};
use super::edits::{Argument, Edit, Reply};
use super::system_calls::{self, Request, Stop};
use super::tracer::{CallError, read_numbers, write_bytes};
use super::x86_64::GET_REGISTERS;

/// What `wait4` gives for a thread that SIGSTOP has stopped.
const STATUS_OF_A_STOP: i32 = (libc::SIGSTOP << 8) | 0x7f;
/// In bytes. It is far more than any processor's registers take.
const LARGEST_REGISTER_SET: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct LeakChecks {
    /// The threads that are about to start an inspector.
    starters: FxHashSet<i32>,
    /// Each inspector, with the thread that has started it.
    inspectors: FxHashMap<i32, i32>,
    /// The threads that an inspector has asked to attach to.
    targets: FxHashMap<i32, Target>,
    /// The stops that were held back, and are due now.
    released: VecDeque<(i32, Stop)>,
}

struct Target {
    inspector: i32,
    /// Its id as the inspector knows it, which is another in a PID namespace.
    inner_id: i32,
    /// Where it is held, once it has stopped. Until then the inspector waits.
    stop: Option<Stop>,
}

impl LeakChecks {
    pub fn next_released(&mut self) -> Option<(i32, Stop)> {
        self.released.pop_front()
    }

    /// Notes a stop, and says whether the thread must stay there for an inspector.
    pub fn holds_back(&mut self, thread: i32, stop: Stop) -> bool {
        match stop {
            Stop::Forked if self.starters.remove(&thread) => {
                self.inspectors.extend(system_calls::thread_of_event(thread).map(|inspector| (inspector, thread)));
            }
            Stop::Ended { .. } if self.inspectors.remove(&thread).is_some() => {
                let own = self.targets.extract_if(|_, target| target.inspector == thread);
                self.released.extend(own.filter_map(|(thread, target)| Some((thread, target.stop?))));
            }
            _ => {}
        }
        let Some(target) = self.targets.get_mut(&thread) else { return false };
        if target.stop.replace(stop).is_none() {
            self.released.push_back((target.inspector, Stop::Call));
        }
        let has_ended = matches!(stop, Stop::Ended { .. });
        if has_ended {
            self.targets.remove(&thread);
        }
        !has_ended
    }

    /// The reply to a call that is part of a leak check.
    pub fn reply_to(&mut self, thread: i32, request: &Request) -> Result<Option<Reply>, CallError> {
        let [first, second, ..] = request.arguments;
        let inspector_flags = (libc::CLONE_VM | libc::CLONE_UNTRACED) as u64;
        Ok(match request.number as u32 {
            calls::CLONE if first & inspector_flags == inspector_flags => {
                self.starters.insert(thread);
                let flags = Argument::Number(first & !(libc::CLONE_UNTRACED as u64));
                Some(Edit { arguments: vec![(0, flags)], ..Edit::default() }.into())
            }
            // Later versions first try whether the call is allowed at all.
            calls::PTRACE if first == u64::from(libc::PTRACE_ATTACH) && second == 0 => Some(Errno::ESRCH.into()),
            calls::PTRACE if self.inspectors.contains_key(&thread) => Some(self.inspect(thread, request)?),
            calls::WAIT4 if self.held_by(thread, first as i32).is_some() => {
                write_bytes(thread, second, &STATUS_OF_A_STOP.to_ne_bytes())?;
                Some(Reply::Answer((first as i32).into()))
            }
            _ => None,
        })
    }

    /// The thread that `inspector` holds, and knows as `inner_id`.
    fn held_by(&self, inspector: i32, inner_id: i32) -> Option<i32> {
        let is_it =
            |target: &Target| target.inspector == inspector && target.inner_id == inner_id && target.stop.is_some();
        self.targets.iter().find(|(_, target)| is_it(target)).map(|(thread, _)| *thread)
    }

    /// Answers a `ptrace` call of `inspector`.
    fn inspect(&mut self, inspector: i32, request: &Request) -> Result<Reply, CallError> {
        let [operation, inner_id, address, data, ..] = request.arguments;
        let Some(held) = self.held_by(inspector, inner_id as i32) else {
            let attaches = operation as u32 == libc::PTRACE_ATTACH;
            return Ok(if attaches { self.attach(inspector, inner_id as i32) } else { Errno::ESRCH.into() });
        };
        match operation as u32 {
            libc::PTRACE_ATTACH => {}
            libc::PTRACE_DETACH => {
                self.released.extend(self.targets.remove(&held).and_then(|it| Some((held, it.stop?))))
            }
            _ if operation == GET_REGISTERS => {
                let size = size_of::<libc::user_regs_struct>();
                write_bytes(inspector, data, &system_calls::register_set(held, libc::NT_PRSTATUS as u64, size)?)?;
            }
            libc::PTRACE_GETREGSET => {
                let [buffer, capacity] = read_numbers(inspector, data)?;
                let registers =
                    match system_calls::register_set(held, address, capacity.min(LARGEST_REGISTER_SET) as usize) {
                        Ok(registers) => registers,
                        Err(errno) => return Ok(errno.into()),
                    };
                write_bytes(inspector, buffer, &registers)?;
                write_bytes(inspector, data + size_of::<u64>() as u64, &registers.len().to_ne_bytes())?;
            }
            _ => return Err(CallError::Untraceable(USES_PTRACE)),
        }
        Ok(Reply::Answer(0))
    }

    fn attach(&mut self, inspector: i32, inner_id: i32) -> Reply {
        let thread = self.inspectors.get(&inspector).and_then(|starter| live_sibling(*starter, inner_id));
        match thread.filter(|thread| ptrace::interrupt(Pid::from_raw(*thread)).is_ok()) {
            Some(thread) => {
                self.targets.insert(thread, Target { inspector, inner_id, stop: None });
                Reply::Later
            }
            None => Errno::ESRCH.into(),
        }
    }
}

/// The thread of the same process as `thread` that has `inner_id` in its own PID namespace, unless it has exited.
fn live_sibling(thread: i32, inner_id: i32) -> Option<i32> {
    for sibling in std::fs::read_dir(format!("/proc/{thread}/task")).ok()?.flatten() {
        let status = std::fs::read(sibling.path().join("status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:")).unwrap_or_default();
        if ids.split_whitespace().next_back() == Some(&inner_id.to_string()) && !status.contains("State:\tZ") {
            return sibling.file_name().to_str()?.parse().ok();
        }
    }
    None
}
