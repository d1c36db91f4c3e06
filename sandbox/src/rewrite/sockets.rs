//! Keeps a command to its own servers, although it shares the machine's network.
//!
//! It may send only to this machine, and connect only to a port that it has bound itself. A socket with a path gets the real
//! one, as a file does.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::layout::Layout;
use crate::ptrace::calls::{PathUse, UntraceableReason};
use crate::ptrace::edits::{Argument, Edit, Reply};
use crate::ptrace::tracer::{CallError, read_bytes, read_numbers, write_bytes};
use crate::trace::interceptor::{StoppedCall, path_in_address};
use crate::{Command, Console, Error, ViewPath};

pub(super) const NEEDS_FIXED_PORTS: UntraceableReason = "binds a port of its own choosing while another action has one";

const TURN_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A datagram may go to any loopback port from this one on, since it may answer a socket whose port the kernel has chosen.
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// The size of a `struct mmsghdr`.
const MESSAGE_SIZE: u64 = 64;
/// `sendmmsg` sends no more than this many messages.
const MOST_MESSAGES: u64 = 1024;

/// The right to bind ports of one's own choosing. One command has it at a time, since two may choose the same port.
///
/// It is the name of an abstract socket, and so holds among all that share a loopback, until its process ends.
pub(super) struct PortsTurn(#[expect(dead_code, reason = "dropping it ends the turn")] UnixDatagram);

impl PortsTurn {
    fn try_take() -> io::Result<Option<Self>> {
        match UnixDatagram::bind_addr(&std::os::unix::net::SocketAddr::from_abstract_name("forge: fixed ports")?) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            socket => Ok(Some(Self(socket?))),
        }
    }

    pub fn wait(stop: &AtomicBool) -> Result<Self, Error> {
        while !stop.load(Ordering::Relaxed) {
            if let Some(turn) = Self::try_take()? {
                return Ok(turn);
            }
            std::thread::sleep(TURN_CHECK_INTERVAL);
        }
        Err(Error::Stopped)
    }
}

pub(super) struct Sockets<'a> {
    command: &'a Command,
    layout: &'a Layout,
    turn: Option<PortsTurn>,
    known: Arc<Mutex<Known>>,
    /// A short link to each real folder that holds a socket, since an address has room for only 108 bytes.
    links: FxHashMap<ViewPath, ViewPath>,
}

#[derive(Default)]
struct Known {
    /// The addresses that the command has bound, each after its protocol. It learns of a port that the kernel has chosen
    /// through `getsockname`.
    addresses: FxHashSet<(Vec<u8>, SocketAddr)>,
    /// For each real path that a socket is bound to, the command's own text.
    names: FxHashMap<Vec<u8>, Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum AddressUse {
    Bind,
    Connect,
    Send,
}

/// The address in the bytes of a `sockaddr_in` or a `sockaddr_in6`.
fn internet_address(bytes: &[u8]) -> Option<SocketAddr> {
    let family = u16::from_ne_bytes(*bytes.first_chunk()?);
    let port = u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?);
    let host = match i32::from(family) {
        libc::AF_INET => IpAddr::from(*bytes.get(4..)?.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*bytes.get(8..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(host.to_canonical(), port))
}

/// The protocol of the socket that a call is about, such as `TCP`, for either version of IP.
fn protocol_of(call: &StoppedCall<'_, '_>) -> Vec<u8> {
    let socket = format!("/proc/{}/fd/{}", call.thread, call.request.arguments[0] as i32);
    let name = xattr::get_deref(socket, "system.sockprotoname").ok().flatten().unwrap_or_default();
    name.into_iter().take_while(u8::is_ascii_uppercase).collect()
}

/// NCCL, Gloo and MPI serve on the first interface that they find, which here is the machine's own and not loopback.
fn is_this_machines(host: IpAddr) -> bool {
    // To connect a datagram socket sends nothing. It only chooses the sender's address, which for the machine is the same.
    let sender = || {
        let any: IpAddr = if host.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect((host, 1))?;
        socket.local_addr()
    };
    host.is_loopback() || host.is_unspecified() || sender().is_ok_and(|sender| sender.ip() == host)
}

/// Whether a packet to the local `address` gets to a socket that is bound to `bound`.
fn leads_to(address: SocketAddr, bound: SocketAddr) -> bool {
    let host = match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        host => host,
    };
    let takes_any = bound.ip().is_unspecified() && (bound.is_ipv6() || host.is_ipv4());
    address.port() == bound.port() && (takes_any || bound.ip() == host)
}

fn unix_address(path: &[u8]) -> Vec<u8> {
    [&(libc::AF_UNIX as u16).to_ne_bytes(), path].concat()
}

impl<'a> Sockets<'a> {
    pub fn new(command: &'a Command, layout: &'a Layout, turn: Option<PortsTurn>) -> Self {
        Self { command, layout, turn, known: Arc::default(), links: FxHashMap::default() }
    }

    pub fn handle(&mut self, call: &mut StoppedCall<'_, '_>) -> Result<Reply, CallError> {
        match call.request.number as i64 {
            libc::SYS_bind => self.with_address_at(call, 1, AddressUse::Bind),
            libc::SYS_connect => self.with_address_at(call, 1, AddressUse::Connect),
            libc::SYS_sendto => self.with_address_at(call, 4, AddressUse::Send),
            libc::SYS_sendmsg => self.send_message(call),
            libc::SYS_sendmmsg => self.send_messages(call),
            _ => self.give_name(call),
        }
    }

    /// For a call whose address is the argument at `position`, and the next one its length.
    fn with_address_at(
        &mut self,
        call: &mut StoppedCall<'_, '_>,
        position: usize,
        purpose: AddressUse,
    ) -> Result<Reply, CallError> {
        let address = call.socket_address(call.request.arguments[position], call.request.arguments[position + 1])?;
        let mut edit = Edit::default();
        if let Some(real) = self.translate(call, &address, purpose)? {
            edit.arguments =
                vec![(position + 1, Argument::Number(real.len() as u64)), (position, Argument::Bytes(real))];
        }
        if let Some(bound) = internet_address(&address).filter(|it| purpose == AddressUse::Bind && it.port() != 0) {
            let known = self.known.clone();
            let protocol = protocol_of(call);
            edit.afterwards = Some(Box::new(move |_, result| {
                if result == 0 {
                    known.lock().addresses.insert((protocol, bound));
                }
                Ok(result)
            }));
        }
        Ok(edit.into())
    }

    fn send_message(&mut self, call: &mut StoppedCall<'_, '_>) -> Result<Reply, CallError> {
        // A `struct msghdr` starts with the address and its length.
        let message @ [pointer, length, ..] = read_numbers::<7>(call.thread, call.request.arguments[1])?;
        if pointer == 0 {
            return Ok(Reply::Proceed);
        }
        let address = call.socket_address(pointer, length)?;
        let Some(real) = self.translate(call, &address, AddressUse::Send)? else { return Ok(Reply::Proceed) };
        let mut fields = Vec::from(message.map(Argument::Number));
        fields[1] = Argument::Number(real.len() as u64);
        fields[0] = Argument::Bytes(real);
        Ok(Edit { arguments: vec![(1, Argument::Array(fields))], ..Edit::default() }.into())
    }

    fn send_messages(&mut self, call: &mut StoppedCall<'_, '_>) -> Result<Reply, CallError> {
        let [_, messages, count, ..] = call.request.arguments;
        for number in 0..u64::from(count as u32).min(MOST_MESSAGES) {
            let [pointer, length] = read_numbers(call.thread, messages.wrapping_add(number * MESSAGE_SIZE))?;
            if pointer == 0 {
                continue;
            }
            let address = call.socket_address(pointer, length)?;
            // The kernel writes into these messages, so they cannot be copied. Programs then send each alone.
            if self.translate(call, &address, AddressUse::Send)?.is_some() {
                return Ok(Errno::ENOSYS.into());
            }
        }
        Ok(Reply::Proceed)
    }

    /// The address that the kernel must get in place of `address`, if that is another.
    fn translate(
        &mut self,
        call: &mut StoppedCall<'_, '_>,
        address: &[u8],
        purpose: AddressUse,
    ) -> Result<Option<Vec<u8>>, CallError> {
        if let Some(address) = internet_address(address).filter(|_| !self.command.network) {
            return self.check_internet(&protocol_of(call), address, purpose).map(|()| None);
        }
        let Some(text) = path_in_address(address) else { return Ok(None) };
        // A datagram's sender comes with its real path.
        if self.known.lock().names.contains_key(text) {
            return Ok(None);
        }
        let staged = call.stage_path(libc::AT_FDCWD, text, PathUse::Probe, purpose != AddressUse::Bind)?;
        let path = staged.walk.map_err(CallError::Refused)?.path;
        let places = &self.layout.places;
        if purpose == AddressUse::Bind && places.is_read_only(&path) {
            return Err(CallError::Refused(Errno::EROFS));
        }
        let real = self.shortened(&places.real(&path)).map_err(Error::from)?;
        if purpose == AddressUse::Bind {
            self.known.lock().names.insert(real.as_bytes().to_vec(), text.to_vec());
        }
        Ok(Some(unix_address(real.as_bytes())))
    }

    /// Gives the errors of a network that has only this machine, and on it only the command's own servers.
    fn check_internet(&mut self, protocol: &[u8], address: SocketAddr, purpose: AddressUse) -> Result<(), CallError> {
        let is_local = is_this_machines(address.ip());
        let is_own =
            self.known.lock().addresses.iter().any(|(own, bound)| own == protocol && leads_to(address, *bound));
        let errno = match purpose {
            AddressUse::Bind if !is_local => Errno::EADDRNOTAVAIL,
            _ if !is_local => Errno::ENETUNREACH,
            _ if is_own || address.port() == 0 => return Ok(()),
            AddressUse::Bind => return self.take_turn(address.port()),
            AddressUse::Send if protocol == b"UDP" && address.port() >= FIRST_UNPRIVILEGED_PORT => return Ok(()),
            AddressUse::Send | AddressUse::Connect => Errno::ECONNREFUSED,
        };
        Err(CallError::Refused(errno))
    }

    /// Makes sure that the command may bind `port`.
    fn take_turn(&mut self, port: u16) -> Result<(), CallError> {
        let is_the_kernels_choice = self.known.lock().addresses.iter().any(|(_, bound)| bound.port() == port);
        // A person's shell must neither start again, nor keep others waiting for as long as it is open.
        if self.turn.is_none() && !is_the_kernels_choice && self.command.console != Console::Attached {
            let turn = PortsTurn::try_take().map_err(Error::from)?;
            self.turn = Some(turn.ok_or(CallError::Untraceable(NEEDS_FIXED_PORTS))?);
        }
        Ok(())
    }

    fn shortened(&mut self, real: &ViewPath) -> io::Result<ViewPath> {
        let folder = real.join("..");
        if let Some(link) = self.links.get(&folder) {
            return Ok(link.join(real.name()));
        }
        let link = self.layout.small_files.join(format!("s{}", self.links.len()));
        fs_err::os::unix::fs::symlink(folder.as_path(), &link)?;
        Ok(self.links.entry(folder).or_insert(ViewPath::new(link.as_os_str().as_bytes())).join(real.name()))
    }

    /// Handles `getsockname` and `getpeername`.
    fn give_name(&self, call: &StoppedCall<'_, '_>) -> Result<Reply, CallError> {
        let [_, buffer, length_pointer, ..] = call.request.arguments;
        let read_length = move |thread| -> Result<usize, CallError> {
            let bytes = read_bytes(thread, length_pointer, size_of::<u32>())?;
            Ok(u32::from_ne_bytes(bytes.as_chunks().0[0]) as usize)
        };
        let capacity = read_length(call.thread)?;
        let is_own_end = call.request.number as i64 == libc::SYS_getsockname;
        let known = self.known.clone();
        let protocol = protocol_of(call);
        let afterwards = move |thread, result| {
            if result != 0 {
                return Ok(result);
            }
            let address = read_bytes(thread, buffer, read_length(thread)?.min(capacity))?;
            let mut known = known.lock();
            if let Some(address) = internet_address(&address).filter(|_| is_own_end) {
                known.addresses.insert((protocol, address));
            }
            if let Some(text) = path_in_address(&address).and_then(|real| known.names.get(real)) {
                let mut shown = [&unix_address(text), &b"\0"[..]].concat();
                write_bytes(thread, length_pointer, &(shown.len() as u32).to_ne_bytes())?;
                shown.resize(shown.len().max(address.len()).min(capacity), 0);
                write_bytes(thread, buffer, &shown)?;
            }
            Ok(result)
        };
        Ok(Edit { afterwards: Some(Box::new(afterwards)), ..Edit::default() }.into())
    }
}
