//! Listening on TCP sockets.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, sockopt};
use ucs::{Error, ErrorKind, Result};

use super::bonding;
use super::handshake::{Callee, Caller};
use super::plan::Ports;
use super::routes::{self, Route};
use super::socket::new_socket;
use crate::acceptor::Acceptor;
use crate::address::Identity;
use crate::{MemoryDomain, sys};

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
