//! Shows a command the user and the host name that the other sandboxes give it with namespaces.
//!
//! As in a user namespace, there is one user and one group, and every other owner shows as `nobody`.

use nix::errno::Errno;
use nix::unistd::{getegid, geteuid};

use crate::Command;
use crate::ptrace::edits::{Argument, Edit, Reply};
use crate::ptrace::system_calls::Request;
use crate::ptrace::tracer::{CallError, read_bytes, write_bytes};
use crate::ptrace::x86_64;
use crate::run::HOST_NAME;

/// The kernel's `overflowuid`.
const NOBODY: u32 = 65534;
/// As an argument, this id means "leave it as it is".
const UNCHANGED: u32 = u32::MAX;
// The offsets of the user id, which the group id follows, in `struct stat` and in `struct statx`.
const OWNER_IN_STAT: u64 = 28;
const OWNER_IN_STATX: u64 = 20;
/// The length of each field of `struct utsname`. The host name is the second.
const UTSNAME_FIELD: usize = 65;

#[derive(Clone, Copy)]
pub(super) struct Identity {
    /// The id of both the user and the group.
    shown: u32,
    /// The user id and the group id.
    real: [u32; 2],
}

impl Identity {
    pub fn of(command: &Command) -> Self {
        Self { shown: command.user(), real: [geteuid().as_raw(), getegid().as_raw()] }
    }

    /// Adds to `reply`, which may have changed the call's paths, what the call needs for ids and names.
    pub fn adjust(self, thread: i32, request: &Request, reply: Reply) -> Result<Reply, CallError> {
        let mut edit = match reply {
            Reply::Answer(_) | Reply::Later => return Ok(reply),
            Reply::Edit(edit) => edit,
            Reply::Proceed => Edit::default(),
        };
        let arguments = request.arguments;
        match request.number as i64 {
            x86_64::SYS_STAT | x86_64::SYS_LSTAT | libc::SYS_fstat => {
                self.show_owner(&mut edit, arguments[1], OWNER_IN_STAT)
            }
            libc::SYS_newfstatat => self.show_owner(&mut edit, arguments[2], OWNER_IN_STAT),
            libc::SYS_statx => self.show_owner(&mut edit, arguments[4], OWNER_IN_STATX),
            x86_64::SYS_CHOWN | x86_64::SYS_LCHOWN | libc::SYS_fchown => return Ok(self.keep_owner(edit, request, 1)),
            libc::SYS_fchownat => return Ok(self.keep_owner(edit, request, 2)),
            libc::SYS_getuid
            | libc::SYS_geteuid
            | libc::SYS_getgid
            | libc::SYS_getegid
            | libc::SYS_setfsuid
            | libc::SYS_setfsgid => {
                return Ok(Reply::Answer(self.shown.into()));
            }
            libc::SYS_getresuid | libc::SYS_getresgid => {
                for &address in &arguments[..3] {
                    write_bytes(thread, address, &self.shown.to_ne_bytes())?;
                }
                return Ok(Reply::Answer(0));
            }
            libc::SYS_setuid | libc::SYS_setgid => return Ok(self.set_ids(&arguments[..1])),
            libc::SYS_setreuid | libc::SYS_setregid => return Ok(self.set_ids(&arguments[..2])),
            libc::SYS_setresuid | libc::SYS_setresgid => return Ok(self.set_ids(&arguments[..3])),
            libc::SYS_getgroups => return Ok(Reply::Answer(0)),
            libc::SYS_setgroups => return Ok(Errno::EPERM.into()),
            libc::SYS_uname => show_host_name(&mut edit, arguments[0]),
            _ => {}
        }
        Ok(edit.into())
    }

    fn are_all_known(self, ids: &[u64]) -> bool {
        ids.iter().all(|&id| [self.shown, UNCHANGED].contains(&(id as u32)))
    }

    fn set_ids(self, ids: &[u64]) -> Reply {
        if self.are_all_known(ids) { Reply::Answer(0) } else { Errno::EINVAL.into() }
    }

    /// For a `chown` whose two ids start at the argument `first`.
    fn keep_owner(self, mut edit: Edit, request: &Request, first: usize) -> Reply {
        if !self.are_all_known(&request.arguments[first..first + 2]) {
            return Errno::EINVAL.into();
        }
        edit.arguments.extend([first, first + 1].map(|position| (position, Argument::Number(UNCHANGED.into()))));
        edit.into()
    }

    fn show_owner(self, edit: &mut Edit, status: u64, offset: u64) {
        edit.afterwards = Some(Box::new(move |thread, result| {
            if result == 0 {
                let mut ids = read_bytes(thread, status + offset, 2 * size_of::<u32>())?;
                for (id, real) in ids.as_chunks_mut().0.iter_mut().zip(self.real) {
                    *id = if u32::from_ne_bytes(*id) == real { self.shown } else { NOBODY }.to_ne_bytes();
                }
                write_bytes(thread, status + offset, &ids)?;
            }
            Ok(result)
        }));
    }
}

fn show_host_name(edit: &mut Edit, names: u64) {
    edit.afterwards = Some(Box::new(move |thread, result| {
        if result == 0 {
            let mut field = HOST_NAME.as_bytes().to_vec();
            field.resize(UTSNAME_FIELD, 0);
            write_bytes(thread, names + UTSNAME_FIELD as u64, &field)?;
        }
        Ok(result)
    }));
}
