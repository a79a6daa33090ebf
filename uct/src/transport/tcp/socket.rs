//! Making TCP sockets, and listening on them.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType, sockopt};
use ucs::{Error, ErrorKind, Result, error, fork};

use super::bonding;
use super::handshake::{Callee, Caller};
use super::plan::{Ports, Way};
use super::routes::{self, Route};
use crate::acceptor::{self, Acceptor};
use crate::address::Identity;
use crate::{MemoryDomain, sys};

fn new_socket(address: &SocketAddr) -> io::Result<OwnedFd> {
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

/// Within one host nothing is congested, and where the default is BBR its pacing costs a third of the bandwidth.
pub(super) fn tune(socket: &OwnedFd, ours: SocketAddr, theirs: SocketAddr) {
    if ours.ip() == theirs.ip() {
        _ = sockopt::set_tcp_congestion(socket, "reno");
    }
}

/// Listens at `address`, on the first free one of `ports`, for callers that hold `identity`.
pub(super) fn listen(
    domain: &MemoryDomain,
    address: SocketAddr,
    ports: RangeInclusive<u16>,
    identity: Identity,
    admit: impl Fn(Caller) + Send + Sync + 'static,
) -> Result<(Acceptor, SocketAddr)> {
    let (socket, bound) = bind(address, ports)?;
    Ok((answer(domain, socket, bound, identity, admit)?, bound))
}

fn answer(
    domain: &MemoryDomain,
    socket: OwnedFd,
    bound: SocketAddr,
    identity: Identity,
    admit: impl Fn(Caller) + Send + Sync + 'static,
) -> Result<Acceptor> {
    let owner = domain.clone();
    let admit = move |caller| bonding::admit(&owner, bound, caller).into_iter().for_each(&admit);
    Acceptor::open(domain, socket, Callee::new(identity, admit))
}

/// A second socket on the port of `first`, which gets the callers that come by `device` and answers them by it. The
/// routing table would answer all of a subnet's callers by one device.
fn bind_twin(first: &OwnedFd, address: SocketAddr, device: &str) -> io::Result<OwnedFd> {
    let twin = new_socket(&address)?;
    [first, &twin].into_iter().try_for_each(|socket| sockopt::set_socket_reuseport(socket, true))?;
    sockopt::set_socket_reuseaddr(&twin, true)?;
    sys::bind_to_device(twin.as_fd(), device)?;
    net::bind(&twin, &address)?;
    net::listen(&twin, i32::MAX)?;
    Ok(twin)
}

/// A listening socket at `address`, on the first free one of `ports`.
fn bind(mut address: SocketAddr, ports: RangeInclusive<u16>) -> Result<(OwnedFd, SocketAddr)> {
    let mut bind = |port| -> io::Result<(OwnedFd, SocketAddr)> {
        address.set_port(port);
        let socket = new_socket(&address)?;
        // A restarted server must not wait for its old connections to time out.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &address)?;
        // With address reuse, it is listening that finds the port taken.
        net::listen(&socket, i32::MAX)?;
        let bound = net::getsockname(&socket)?.try_into()?;
        Ok((socket, bound))
    };
    let taken = |result: &io::Result<_>| result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse);
    let bound = ports.clone().map(&mut bind).find(|result| !taken(result)).unwrap_or(Err(Errno::ADDRINUSE.into()));
    let (socket, bound) = bound.map_err(|error| match ports.into_inner() {
        (first, last) if first == last => Error::system(format_args!("listening at {address}"), error),
        (first, last) => {
            Error::system(format_args!("listening at {} on UCX_TCP_PORT_RANGE={first}-{last}", address.ip()), error)
        }
    })?;
    tracing::debug!("listening at {bound}");
    Ok((socket, bound))
}

/// Listens at the addresses of `devices`, and gives the route to them. There may be none.
pub(super) fn listen_on(
    domain: &MemoryDomain,
    devices: &[String],
    identity: Identity,
    admit: impl Fn(Caller) + Clone + Send + Sync + 'static,
) -> Result<(Vec<Acceptor>, Route, Ports)> {
    let (mut acceptors, mut addresses, mut failure) = (Vec::new(), Vec::new(), None);
    let ips = routes::addresses_of(domain.settings(), devices)?;
    let ports = Ports::survey(&ips);
    for ip in ips {
        match bind(SocketAddr::new(ip, 0), domain.settings().tcp_port_range().clone()) {
            Ok((socket, address)) => {
                let twin = ports.ambiguous_device(ip).and_then(|device| bind_twin(&socket, address, device).ok());
                for socket in twin.into_iter().chain([socket]) {
                    acceptors.push(answer(domain, socket, address, identity, admit.clone())?);
                }
                addresses.push(address);
            }
            // An address may be listed and not yet usable.
            Err(error) if error.kind() == ErrorKind::System => failure = Some(error),
            Err(error) => return Err(error),
        }
    }
    failure
        .filter(|_| acceptors.is_empty())
        .map_or_else(|| Ok((acceptors, Route::new(addresses).with_speeds(|ip| ports.speed_at(ip)), ports)), Err)
}
