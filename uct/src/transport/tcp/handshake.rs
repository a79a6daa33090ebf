//! The accepting side of a connection's first bytes.
//!
//! ```text
//! caller: Hello  ->            -> GO, introduction, frames ...
//! callee:           Welcome
//! ```
//! A caller may try several addresses at once. The welcome shows it which of them leads to the right
//! peer, and the callee hears of a connection only when the caller has chosen it.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketType, sockopt};
use ucs::{Error, Result, fork};
use zerocopy::FromBytes;

use crate::acceptor::{self, Acceptor, Handshake};
use crate::address::{Hello, Identity, VERSION};
use crate::{MemoryDomain, sys};

pub(super) const GO: u8 = b'G';

/// The magic number, the version and the callee's id.
pub(super) type Welcome = [u8; 13];

pub(super) fn welcome(id: u64) -> Welcome {
    let mut bytes = [VERSION; 13];
    bytes[..4].copy_from_slice(&Hello::MAGIC);
    bytes[5..].copy_from_slice(&id.to_le_bytes());
    bytes
}

pub(super) fn new_socket(address: &SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = fork::private_socket(|| net::socket_with(family, SocketType::STREAM, acceptor::FLAGS, None))?;
    // Accepted sockets inherit it.
    sockopt::set_tcp_nodelay(&socket, true)?;
    Ok(socket)
}

/// Reads until `bytes` holds `len` bytes, and no further.
pub(crate) fn read_up_to(socket: &OwnedFd, bytes: &mut Vec<u8>, len: usize) -> io::Result<()> {
    while bytes.len() < len {
        let mut piece = vec![0; len - bytes.len()];
        match net::recv(socket, &mut piece[..], RecvFlags::DONTWAIT)? {
            (0, _) => {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other side hung up in the handshake"));
            }
            (count, _) => bytes.extend(&piece[..count]),
        }
    }
    Ok(())
}

/// A caller whose handshake has finished.
pub(crate) struct Caller {
    pub socket: Arc<OwnedFd>,
    pub id: u64,
    pub domain: u64,
    pub introduction: Vec<u8>,
}

struct Host<F> {
    identity: Identity,
    admit: F,
}

impl<F: Fn(Caller) + Send + Sync + 'static> Handshake for Host<F> {
    type State = Vec<u8>;

    fn advance(&self, socket: &OwnedFd, bytes: &mut Vec<u8>) -> io::Result<()> {
        let greeted = bytes.len() >= size_of::<Hello>();
        read_up_to(socket, bytes, Hello::MAGIC.len())?;
        if !bytes.starts_with(&Hello::MAGIC) {
            return Err(io::Error::other("it does not speak this protocol"));
        }
        read_up_to(socket, bytes, size_of::<Hello>())?;
        let hello =
            Hello::read_from_prefix(bytes).ok().map(|(hello, _)| hello).filter(|hello| hello.is_for(&self.identity));
        if !greeted {
            // A refusal still shows our version, so that the caller can name it.
            sys::send(socket, &welcome(if hello.is_some() { self.identity.id } else { u64::MAX }))?;
        }
        let hello = hello.ok_or_else(|| io::Error::other("it has another version, or does not hold our address"))?;
        read_up_to(socket, bytes, size_of::<Hello>() + 1 + usize::from(hello.introduction_len.get()))?;
        if bytes[size_of::<Hello>()] == GO { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    fn admit(&self, socket: Arc<OwnedFd>, bytes: Vec<u8>) {
        if let Ok((hello, [_go, introduction @ ..])) = Hello::read_from_prefix(&bytes) {
            (self.admit)(Caller {
                socket,
                id: hello.id.get(),
                domain: hello.domain.get(),
                introduction: introduction.to_vec(),
            });
        }
    }
}

/// Listens at `address`, on the first free one of `ports`, for callers that hold `identity`.
pub(super) fn listen(
    domain: &MemoryDomain,
    mut address: SocketAddr,
    ports: RangeInclusive<u16>,
    identity: Identity,
    admit: impl Fn(Caller) + Send + Sync + 'static,
) -> Result<(Acceptor, SocketAddr)> {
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
    Ok((Acceptor::open(domain, socket, Host { identity, admit })?, bound))
}
