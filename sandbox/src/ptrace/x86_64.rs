//! The registers and the numbers that only x86-64 has.
//!
//! No tracer runs on another processor (see [`crate::trace::check_architecture`]), but forge must still compile there.

use libc::user_regs_struct;

pub(crate) const SYS_STAT: i64 = 4;
pub(crate) const SYS_LSTAT: i64 = 6;
pub(crate) const SYS_ACCESS: i64 = 21;
pub(crate) const SYS_CREAT: i64 = 85;
pub(crate) const SYS_LINK: i64 = 86;
pub(crate) const SYS_READLINK: i64 = 89;
pub(crate) const SYS_CHOWN: i64 = 92;
pub(crate) const SYS_LCHOWN: i64 = 94;

/// The request `PTRACE_GETREGS`.
pub(crate) const GET_REGISTERS: u64 = 12;

/// The registers of a thread that is stopped at a system call.
pub(crate) struct CallRegisters<'a> {
    pub number: &'a mut u64,
    pub arguments: [&'a mut u64; 6],
    /// Before the instruction `syscall` it holds the call's number.
    pub result: &'a mut u64,
    pub next_instruction: &'a mut u64,
}

#[cfg(target_arch = "x86_64")]
pub(crate) fn call_registers(all: &mut user_regs_struct) -> CallRegisters<'_> {
    let user_regs_struct { orig_rax, rdi, rsi, rdx, r10, r8, r9, rax, rip, .. } = all;
    CallRegisters { number: orig_rax, arguments: [rdi, rsi, rdx, r10, r8, r9], result: rax, next_instruction: rip }
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn call_registers(_: &mut user_regs_struct) -> CallRegisters<'_> {
    unreachable!("only x86-64 is traced")
}
