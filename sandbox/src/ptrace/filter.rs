//! The seccomp filter that says which calls stop for the tracer.
//!
//! `seccompiler` cannot make it: its filters kill a 32-bit call, which here must stop too.

use std::collections::BTreeSet;
use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, sock_filter};

use super::{calls, faults, programs, system_calls};
use crate::protocol::Tracing;

/// `AUDIT_ARCH_X86_64`.
pub(super) const ARCHITECTURE: u32 = 0xC000_003E;
/// `__X32_SYSCALL_BIT`.
pub(super) const FIRST_OF_X32: u32 = 0x4000_0000;

// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;

const STOP: u32 = libc::SECCOMP_RET_TRACE;
const REFUSE: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

/// Installs the filter for this process and all that it starts. A tracer must have attached, or the calls that should
/// stop would fail.
pub(crate) fn install(tracing: Tracing) -> io::Result<()> {
    let load = |offset| instruction(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let give = |action| instruction(BPF_RET, action, 0, 0);
    let give_if = |test, value, action| [instruction(BPF_JMP | test, value, 0, 1), give(action)];
    let for_32_bits = if tracing.paths { STOP } else { libc::SECCOMP_RET_ALLOW };
    let is_native = instruction(BPF_JMP | BPF_JEQ, ARCHITECTURE, 1, 0);
    let mut program = vec![load(ARCH), is_native, give(for_32_bits), load(NUMBER)];
    program.extend(give_if(BPF_JGE, FIRST_OF_X32, for_32_bits));
    // A command that is traced only for faults can run again without a tracer, so it stops at this call and is not
    // denied it.
    program.extend(give_if(BPF_JEQ, calls::PIDFD_OPEN, if tracing.paths { REFUSE } else { STOP }));
    let mut stopped = BTreeSet::from([calls::PTRACE, calls::CLONE3]);
    if tracing.paths {
        program.extend(give_if(BPF_JGT, calls::LAST_KNOWN, REFUSE));
        program.extend(give_if(BPF_JEQ, calls::IO_URING_SETUP, REFUSE));
        stopped.extend((0..=calls::LAST_KNOWN).filter(|&number| calls::describe(number.into()).is_some()));
    }
    if tracing.rewrites {
        stopped.extend(calls::ALSO_REWRITTEN.map(|number| number as u32));
    }
    stopped.extend(programs::watched_calls());
    if tracing.faults {
        stopped.extend(faults::watched_calls());
    }
    // A `clone` stops only if its child would escape the tracer.
    stopped.remove(&calls::CLONE);
    for number in stopped {
        program.extend(give_if(BPF_JEQ, number, STOP));
    }
    let mut stop_if_any_bit = |number, argument: u32, bits| {
        program.extend([instruction(BPF_JMP | BPF_JEQ, number, 0, 4), load(FIRST_ARGUMENT + 8 * argument)]);
        program.extend(give_if(BPF_JSET, bits, STOP));
        program.push(give(libc::SECCOMP_RET_ALLOW));
    };
    stop_if_any_bit(calls::CLONE, 0, libc::CLONE_UNTRACED as u32);
    // A leak check waits in this way for each thread that it has stopped.
    stop_if_any_bit(calls::WAIT4, 2, libc::__WALL as u32);
    if tracing.rewrites {
        // `send` is this call too, with an address of no length.
        stop_if_any_bit(libc::SYS_sendto as u32, 5, u32::MAX);
    }
    program.push(give(libc::SECCOMP_RET_ALLOW));
    system_calls::install_filter(&mut program)
}
