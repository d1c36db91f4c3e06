//! The tracer's system calls. `nix`'s `waitpid` and `cont` cannot pass on a real-time signal.
#![allow(unsafe_code)]

use std::io;

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

/// What `PTRACE_O_TRACESYSGOOD` gives in place of a signal.
const RETURN_FROM_A_CALL: i32 = libc::SIGTRAP | 0x80;

/// Why a traced thread has stopped.
#[derive(Clone, Copy)]
pub(crate) enum Stop {
    /// The thread is about to make a system call that the filter has picked.
    Call,
    /// The thread is back from a call after which it was asked to stop.
    Returned,
    /// The thread has replaced its program. It has its process's id from now on, and had the id `former` before.
    Started { former: i32 },
    /// The thread is about to get this signal, or none for 0.
    Signal(i32),
    /// SIGSTOP or its like has suspended the thread.
    Suspended,
    /// The thread has started a process or another thread.
    Forked,
    /// The thread has ended. `signal` is what killed it, if a signal did.
    Ended { signal: Option<i32> },
}

/// A system call that a stopped thread is about to make.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub architecture: u32,
    pub number: u64,
    pub arguments: [u64; 6],
}

pub(super) fn install_filter(program: &mut [libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    // Older kernels would otherwise take the filter for a wish to run without speculation, at half the speed.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: `program` points to as many instructions as it says, and both outlive the call.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    })?;
    Ok(())
}

pub(super) fn attach(process: i32, stops_at_starts: bool) -> nix::Result<()> {
    let mut options = Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK | Options::PTRACE_O_TRACECLONE;
    options |= Options::PTRACE_O_TRACESECCOMP | Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_EXITKILL;
    options.set(Options::PTRACE_O_TRACEEXEC, stops_at_starts);
    ptrace::seize(Pid::from_raw(process), options)
}

/// Waits for any thread that this one traces. `None` when none is left.
pub(super) fn next_stop() -> Option<(i32, Stop)> {
    let mut status = 0;
    let thread = loop {
        // SAFETY: `status` outlives the call.
        match Errno::result(unsafe { libc::waitpid(-1, &raw mut status, libc::__WALL | libc::__WNOTHREAD) }) {
            Err(Errno::EINTR) => {}
            waited => break waited.ok()?,
        }
    };
    let stop = match (status >> 16, libc::WSTOPSIG(status)) {
        _ if !libc::WIFSTOPPED(status) => {
            let signal = if libc::WIFSIGNALED(status) { Some(libc::WTERMSIG(status)) } else { None };
            Stop::Ended { signal }
        }
        (0, RETURN_FROM_A_CALL) => Stop::Returned,
        (libc::PTRACE_EVENT_EXEC, _) => Stop::Started { former: thread_of_event(thread).unwrap_or(thread) },
        (0, signal) => Stop::Signal(signal),
        (libc::PTRACE_EVENT_SECCOMP, _) => Stop::Call,
        (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => Stop::Suspended,
        (libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE, _) => Stop::Forked,
        _ => Stop::Signal(0),
    };
    Some((thread, stop))
}

/// Lets a stopped thread go on. A failure is ignored: it means that the thread has been killed meanwhile.
pub(super) fn resume(thread: i32, stop: &Stop, stops_at_return: bool) {
    let (request, signal) = match *stop {
        Stop::Ended { .. } => return,
        Stop::Suspended => (libc::PTRACE_LISTEN, 0),
        Stop::Signal(signal) => (libc::PTRACE_CONT, signal),
        Stop::Call | Stop::Forked if stops_at_return => (libc::PTRACE_SYSCALL, 0),
        Stop::Call | Stop::Returned | Stop::Started { .. } | Stop::Forked => (libc::PTRACE_CONT, 0),
    };
    // SAFETY: none of these requests touches memory.
    unsafe { libc::ptrace(request, thread, 0usize, signal as usize) };
}

/// The thread that a stop is about: at a [`Stop::Forked`] the one that `stopped` has just started.
pub(super) fn thread_of_event(stopped: i32) -> Option<i32> {
    ptrace::getevent(Pid::from_raw(stopped)).ok().map(|thread| thread as i32)
}

/// Whether a process sent the signal at which `thread` has stopped. The kernel sends some itself, as when a terminal
/// closes.
pub(super) fn was_sent_by_a_process(thread: i32) -> bool {
    ptrace::getsiginfo(Pid::from_raw(thread)).is_ok_and(|info| info.si_code <= libc::SI_USER)
}

/// The call at which `thread` has stopped, at a [`Stop::Call`].
pub(super) fn request(thread: i32) -> nix::Result<Request> {
    // SAFETY: all zeros is a value of this struct of numbers. The kernel writes at most the size that it is told, and
    // at a seccomp stop it fills this member of the union.
    unsafe {
        let mut info: libc::ptrace_syscall_info = std::mem::zeroed();
        Errno::result(libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, thread, size_of_val(&info), &raw mut info))?;
        Ok(Request { architecture: info.arch, number: info.u.seccomp.nr, arguments: info.u.seccomp.args })
    }
}

/// At most `capacity` bytes of the registers of a stopped `thread`. `kind` is an ELF note's type, such as `NT_PRSTATUS`.
pub(super) fn register_set(thread: i32, kind: u64, capacity: usize) -> nix::Result<Vec<u8>> {
    let mut bytes = vec![0_u8; capacity];
    let mut vector = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: capacity };
    // SAFETY: the kernel writes at most `iov_len` bytes, and then the length. Both places outlive the call.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_GETREGSET, thread, kind, &raw mut vector) })?;
    bytes.truncate(vector.iov_len);
    Ok(bytes)
}

/// Makes the call at which `thread` has stopped return `result` without being made.
pub(super) fn answer(thread: i32, result: i64) -> nix::Result<()> {
    // The offsets of `orig_rax` and `rax` in x86-64's `struct user`.
    let number = 15 * 8;
    let returned = 10 * 8;
    ptrace::write_user(Pid::from_raw(thread), std::ptr::without_provenance_mut(number), -1)?;
    ptrace::write_user(Pid::from_raw(thread), std::ptr::without_provenance_mut(returned), result)
}
