//! Sends messages and descriptors over a socket: that between forge and a helper, and that between a helper and a
//! sandbox's first process. [`crate::protocol`] has the messages.

use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use crate::system_calls::receive_descriptor;

pub(crate) fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    socket.write_all(&[bytes.len().to_ne_bytes().as_slice(), &bytes].concat())
}

pub(crate) fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let mut bytes = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

/// Sends one byte, with the descriptor attached if there is one. So the receiver also learns that there is none.
pub(crate) fn send_descriptor(socket: &UnixStream, descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let descriptor = descriptor.map(|descriptor| [descriptor.as_raw_fd()]);
    let rights = descriptor.as_ref().map(|descriptor| ControlMessage::ScmRights(descriptor));
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(&[0])], rights.as_slice(), MsgFlags::empty(), None)?;
    Ok(())
}
