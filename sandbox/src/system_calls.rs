//! The system calls that have no safe wrapper, except for the tracer's, which are in `ptrace/system_calls.rs`.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io::{self, IoSliceMut};
use std::net::Ipv6Addr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::socket::{AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockType, recvmsg, socket};
use nix::unistd::Pid;

use crate::{Exit, ResourceLimits, limits};

/// Drops what a process inherits through `exec`: open files, and ignored or blocked signals.
pub(crate) fn drop_inherited_state() {
    // SAFETY: this is the first thing that the helper does, so nothing in it owns a descriptor above 2.
    unsafe { libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0) };
    for each in Signal::iterator().filter(|each| *each != Signal::SIGPIPE) {
        // SAFETY: the default action runs no code of ours. SIGKILL and SIGSTOP refuse, and need no reset.
        unsafe { signal(each, SigHandler::SigDfl) }.ok();
    }
    SigSet::empty().thread_set_mask().ok();
}

/// Forks into new `namespaces`. Gives `None` in the child.
///
/// It uses `clone`, since with `unshare` a process can make a PID namespace only once.
pub(crate) fn fork_into(namespaces: CloneFlags) -> nix::Result<Option<Pid>> {
    let flags = namespaces.bits() | libc::SIGCHLD;
    // SAFETY: without a stack this is `fork`. Its callers have one thread, so no lock is held.
    let child = Errno::result(unsafe { libc::syscall(libc::SYS_clone, libc::c_long::from(flags), 0, 0, 0, 0) })?;
    Ok(if child > 0 { Some(Pid::from_raw(child as i32)) } else { None })
}

/// Gives up all capabilities. With `no_new_privs`, not even root gets them back by starting a program.
pub(crate) fn drop_capabilities() -> io::Result<()> {
    // `_LINUX_CAPABILITY_VERSION_3` for this thread, and its three sets in two halves.
    let header = [0x2008_0522_u32, 0];
    let sets = [0_u32; 6];
    // SAFETY: both have the kernel's layout, and outlive the call.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), sets.as_ptr()) })?;
    Ok(())
}

/// Lets a process that is not an ancestor trace this one, which Yama otherwise forbids. Without Yama it fails, harmlessly.
pub(crate) fn allow_any_tracer() {
    // SAFETY: it takes only numbers.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
}

/// Makes `child` start with the `chosen` limits. They are set in the child alone, since the sandbox's first process
/// might not fit in them.
pub(crate) fn start_with_limits(child: &mut Command, chosen: ResourceLimits) {
    // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
    unsafe { child.pre_exec(move || Ok(limits::apply_chosen(&chosen)?)) };
}

/// Exits without running exit handlers or flushing buffers, which a forked process shares with its parent.
pub(crate) fn exit_at_once(status: i32) -> ! {
    // SAFETY: it runs no code of ours.
    unsafe { libc::_exit(status) }
}

/// Waits for any child, with these flags of `waitpid`. Says whether there was a child to wait for.
pub(crate) fn reap_one(flags: i32) -> bool {
    // SAFETY: with no place for the status, it touches no memory.
    unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::__WALL | flags) >= 0 }
}

/// Reaps every child until `process` has ended. Unlike `nix`'s, it copes with death by a real-time signal.
pub(crate) fn reap_until(process: u32) -> io::Result<Exit> {
    loop {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        if Errno::result(unsafe { libc::wait(&raw mut status) })?.cast_unsigned() == process {
            let status = ExitStatus::from_raw(status);
            return Ok(status.signal().map_or(Exit::Status(status.code().unwrap_or(1)), Exit::Signal));
        }
    }
}

/// Brings up the loopback interface. A new network namespace has it down, and tests often talk to themselves over it.
///
/// It gets a second address of each family. With only 127.0.0.1 and ::1, a lookup with `AI_ADDRCONFIG` takes the machine for
/// one without that family, and refuses even those two.
pub(crate) fn raise_loopback() -> io::Result<()> {
    let control = |family, request: libc::Ioctl, argument: *const libc::c_void| -> io::Result<()> {
        let socket = socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
        // SAFETY: each request below reads one structure of the type that it is given, which outlives the call.
        Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request, argument) })?;
        Ok(())
    };
    let request_for = |name: &str, ifr_ifru| {
        let ifr_name = std::array::from_fn(|index| name.as_bytes().get(index).map_or(0, |byte| *byte as libc::c_char));
        libc::ifreq { ifr_name, ifr_ifru }
    };
    let up = request_for("lo", libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short });
    control(AddressFamily::Inet, libc::SIOCSIFFLAGS as _, (&raw const up).cast())?;

    // A port, and then 127.0.0.2.
    let sa_data = [0, 0, 127, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0];
    let ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data };
    let alias = request_for("lo:1", libc::__c_anonymous_ifr_ifru { ifru_addr });
    control(AddressFamily::Inet, libc::SIOCSIFADDR as _, (&raw const alias).cast())?;

    // The kernel's `struct in6_ifreq`: an address, the length of its prefix, and the number of the interface.
    #[repr(C)]
    struct Ipv6Request([u8; 16], u32, libc::c_int);
    let link_local = Ipv6Request(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1).octets(), 64, 1);
    // The kernel may have no IPv6.
    control(AddressFamily::Inet6, libc::SIOCSIFADDR as _, (&raw const link_local).cast()).ok();
    Ok(())
}

pub(crate) fn window_size(terminal: BorrowedFd<'_>) -> io::Result<libc::winsize> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCGWINSZ writes one `winsize`, which outlives the call.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCGWINSZ, &raw mut size) })?;
    Ok(size)
}

/// Makes `terminal` the controlling terminal of this process's session, so that Ctrl-C there becomes a signal here.
pub(crate) fn set_controlling_terminal(terminal: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: TIOCSCTTY takes a number, and touches no memory.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSCTTY, 0) })?;
    Ok(())
}

/// Makes a mount and all below it read-only. Unlike a remount, `mount_setattr` need not repeat the flags that the user
/// namespace has locked.
pub(crate) fn make_read_only(mount_point: &Path) -> io::Result<()> {
    let path = CString::new(mount_point.as_os_str().as_bytes())?;
    let change = libc::mount_attr { attr_set: libc::MOUNT_ATTR_RDONLY, attr_clr: 0, propagation: 0, userns_fd: 0 };
    // SAFETY: `path` ends in a NUL, the size is that of `change`, and both outlive the call.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            libc::AT_RECURSIVE,
            &raw const change,
            size_of_val(&change),
        )
    })?;
    Ok(())
}

/// Receives what [`crate::channel::send_descriptor`] has sent.
pub(crate) fn receive_descriptor(socket: &UnixStream) -> io::Result<Option<OwnedFd>> {
    let mut byte = [0];
    let mut space = nix::cmsg_space!(RawFd);
    let mut buffers = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    Ok(message.cmsgs()?.find_map(|control| match control {
        // SAFETY: the kernel has just made this descriptor for us, and nothing else knows of it.
        ControlMessageOwned::ScmRights(received) => received.first().map(|&raw| unsafe { OwnedFd::from_raw_fd(raw) }),
        _ => None,
    }))
}
