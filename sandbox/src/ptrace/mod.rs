//! Follows the processes of a command with ptrace, for all sandboxes.
//!
//! The `trace` sandbox needs a tracer to see which paths a command names, and the `rewrite` sandbox to make [`edits`] to
//! them. Any sandbox may use one to watch for [`faults`] of the machine, and for the [`programs`] that a command starts.
//! The helper installs a seccomp [`filter`] that picks the system calls of interest, and a thread of forge, which
//! [`session`] starts, runs the [`tracer`] that handles them.

pub(crate) mod calls;
pub(crate) mod edits;
mod faults;
pub(crate) mod filter;
mod leak_check;
mod programs;
pub(crate) mod session;
pub(crate) mod system_calls;
pub(crate) mod tracer;
pub(crate) mod x86_64;
