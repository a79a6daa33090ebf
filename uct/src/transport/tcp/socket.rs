//! Making TCP sockets.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType, sockopt};
use ucs::{Error, Result, error, fork};

use super::plan::Way;
use crate::{acceptor, sys};

pub(super) fn new_socket(address: &SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = fork::private_socket(|| net::socket_with(family, SocketType::STREAM, acceptor::FLAGS, None))?;
    // Accepted sockets inherit it.
    sockopt::set_tcp_nodelay(&socket, true)?;
    Ok(socket)
}

/// Starts to connect.
pub(super) fn connect(&Way { remote, local, ref device }: &Way) -> Result<OwnedFd> {
    let socket = new_socket(&remote).map_err(|error| Error::system(remote, error))?;
    // Before Linux 5.7 that takes a privilege. The routing table then decides.
    device.iter().for_each(|device| _ = sys::bind_to_device(socket.as_fd(), device));
    if let Some(local) = local {
        // An earlier attempt or connection from the same port may linger.
        let bound = sockopt::set_socket_reuseaddr(&socket, true).and_then(|()| net::bind(&socket, &local));
        bound.map_err(|error| match error {
            Errno::ADDRNOTAVAIL => error!(InvalidArgument, "{local} is not an address of this host"),
            _ => Error::system(format_args!("binding to {local}"), error),
        })?;
    }
    match net::connect(&socket, &remote) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(Error::system(remote, error)),
    }
}

/// A socket's own address and its peer's.
pub(super) fn addresses(socket: &impl AsFd) -> Option<(SocketAddr, SocketAddr)> {
    Some((net::getsockname(socket).ok()?.try_into().ok()?, net::getpeername(socket).ok()??.try_into().ok()?))
}

/// Whether a connection stays within this host.
pub(super) fn is_local(ours: SocketAddr, theirs: SocketAddr) -> bool {
    ours.ip() == theirs.ip()
}

/// Within one host nothing is congested, and where the default is BBR its pacing costs a third of the bandwidth.
pub(super) fn tune(socket: &OwnedFd, ours: SocketAddr, theirs: SocketAddr) {
    if is_local(ours, theirs) {
        _ = sockopt::set_tcp_congestion(socket, "reno");
    }
}
