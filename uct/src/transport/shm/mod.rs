//! `shm`: links between processes of one user on one host.
//!
//! The caller makes the segment, connects to the peer's Unix socket, and sends one packet: its hello and
//! introduction, with the segment's file attached. It needs no answer, so its frames count as sent from then on.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use ucs::{Error, Result, error};

use super::ring::{AsyncEvent, Call, Connector, End, Rings, Segment};
use crate::acceptor::{Acceptor, Handshake, local_address, local_socket};
use crate::address::Identity;
use crate::greeting::Hello;
use crate::inbox::Inbox;
use crate::{MemoryDomain, Transport, limits, sys};

/// No event tells of room in the peer's backlog, so a caller that has found none tries this often.
const RETRY_PERIOD: Duration = Duration::from_millis(2);

pub(super) fn open(domain: &MemoryDomain, identity: Identity, _devices: &[String]) -> Result<Rings> {
    let inbox = Inbox::new()?;
    let acceptor = Acceptor::open_local(domain, identity.id, Callee { identity, inbox: inbox.clone() })?;
    Rings::new(domain, identity, Transport::Shm, inbox, Box::new(acceptor))
}

impl Connector for Acceptor {
    fn route(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&self, details: Call<'_>) -> Result<(End, bool)> {
        call(details)
    }
}

struct Callee {
    identity: Identity,
    inbox: Arc<Inbox<AsyncEvent>>,
}

impl Handshake for Callee {
    type State = Option<(Segment, Hello, Vec<u8>)>;

    fn advance(&self, socket: &OwnedFd, state: &mut Self::State) -> io::Result<()> {
        let mut packet = [0; limits::GREETING + limits::INTRODUCTION];
        let (len, file) = sys::receive_descriptor(socket.as_fd(), &mut packet)?;
        let (hello, introduction) = Hello::from_bytes(&packet[..len])?;
        if !hello.is_for(&self.identity) || introduction.len() > limits::INTRODUCTION {
            return Err(io::Error::other("it does not hold this interface's address, or says too much"));
        }
        *state = Some((Segment::open(file.as_fd(), hello.ring_size)?, hello, introduction.to_vec()));
        Ok(())
    }

    fn admit(&self, socket: Arc<OwnedFd>, state: Self::State) {
        if let Some((segment, hello, introduction)) = state {
            tracing::debug!("an shm link from {:016x} is accepted", hello.id);
            End { socket, segment }.deliver(&self.inbox, hello, introduction);
        }
    }
}

/// The calling side, until its packet has been sent.
struct Calling {
    address: SocketAddrUnix,
    socket: Arc<OwnedFd>,
    packet: Vec<u8>,
    file: OwnedFd,
}

impl Calling {
    /// `WouldBlock` means that a later try may succeed.
    fn advance(&mut self) -> io::Result<()> {
        match net::connect(&self.socket, &self.address) {
            Ok(()) | Err(Errno::ISCONN) => {}
            Err(error) => return Err(error.into()),
        }
        sys::trusted_peer(self.socket.as_fd())?;
        let Err(error) = sys::send_descriptor(self.socket.as_fd(), &self.packet, self.file.as_fd()) else {
            return Ok(());
        };
        match Errno::from_io_error(&error) {
            // A user may have only `ulimit -n` descriptors in flight, which peers that are slow to accept use up.
            Some(Errno::TOOMANYREFS) => {}
            // The peer has stopped waiting for the packet. If it has ended, the next connection is refused.
            Some(Errno::PIPE | Errno::CONNRESET) => self.socket = Arc::new(local_socket()?),
            _ => return Err(error),
        }
        Err(io::ErrorKind::WouldBlock.into())
    }
}

/// Makes a link to `peer`, and tells whether its greeting has been sent. If the kernel has no room for that,
/// the async thread goes on trying, and reports to the inbox.
fn call(Call { domain, peer, hello, slots, introduction, inbox, link, .. }: Call<'_>) -> Result<(End, bool)> {
    // Some containers hide the host's id, or make one up.
    let is_known = peer.host != 0 && domain.host() != 0 && domain.settings().shm_directory().is_none();
    if is_known && peer.host != domain.host() {
        return Err(error!(Unreachable, "the peer is on another host"));
    }
    let prepare = || -> io::Result<_> {
        let address = local_address(domain.settings(), peer.id)?;
        Ok((address, Arc::new(local_socket()?), Segment::create(slots, hello.ring_size)?))
    };
    let (address, socket, (segment, file)) = prepare().map_err(|error| Error::system("making a connection", error))?;
    let end = End { socket: socket.clone(), segment };
    let mut calling = Calling { address, socket, packet: [&hello.to_bytes(), introduction].concat(), file };
    tracing::debug!("shm link {} connects to {:016x}", link.number, peer.id);
    match calling.advance() {
        Ok(()) => return Ok((end, true)),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
        Err(error) if matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound) => {
            return Err(error!(
                Unreachable,
                "the peer has ended, or is in another network namespace (see RUCX_SHM_DIR)"
            ));
        }
        Err(error) => return Err(error!(Unreachable, "{error}")),
    }
    tracing::debug!("shm link {} waits for the peer to take its greeting", link.number);
    // The handle keeps the thread running: frames that had no token count as sent.
    let (events, deadline) = (domain.async_context().clone(), Instant::now() + *domain.settings().tcp_timeout());
    let inbox = inbox.clone();
    domain.async_context().add_timer(RETRY_PERIOD, move |_, timer| {
        match calling.advance() {
            Ok(()) => inbox.post(AsyncEvent::Connected(link, calling.socket.clone())),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && Instant::now() < deadline => return,
            Err(error) => {
                tracing::debug!("shm link {} cannot connect: {error}", link.number);
                inbox.post(AsyncEvent::Gone(link));
            }
        }
        events.remove(timer);
    });
    Ok((end, false))
}

#[cfg(test)]
mod tests {
    use super::super::ring::{MIN_DATA, Slots};
    use super::*;
    use crate::fields;

    const OWN: Identity = Identity { host: 0, domain: 1, id: 2, token: 3, sleeps: false };

    fn listen() -> (OwnedFd, SocketAddrUnix) {
        let address = SocketAddrUnix::new_abstract_name(&sys::random().unwrap().to_le_bytes()).unwrap();
        let socket = local_socket().unwrap();
        net::bind(&socket, &address).and_then(|()| net::listen(&socket, 1)).unwrap();
        (socket, address)
    }

    fn calling(address: SocketAddrUnix, packet: Vec<u8>) -> Calling {
        Calling {
            address,
            socket: Arc::new(local_socket().unwrap()),
            packet,
            file: Segment::create(Slots::Few, MIN_DATA).unwrap().1,
        }
    }

    /// The introduction that the callee finds in its next connection.
    fn answer(listener: &OwnedFd) -> io::Result<Vec<u8>> {
        let (callee, mut state) = (Callee { identity: OWN, inbox: Inbox::new().unwrap() }, None);
        callee.advance(&net::accept(listener)?, &mut state).map(|()| state.unwrap().2)
    }

    fn hello() -> Vec<u8> {
        Hello::new(&OWN, &OWN, MIN_DATA).to_bytes()
    }

    #[test]
    fn a_caller_that_was_dropped_before_its_packet_connects_again() {
        let (listener, address) = listen();
        let mut calling = calling(address, [&hello()[..], b"me"].concat());
        net::connect(&calling.socket, &calling.address).unwrap();
        drop(net::accept(&listener).unwrap());
        assert_eq!(calling.advance().unwrap_err().kind(), io::ErrorKind::WouldBlock);
        calling.advance().unwrap();
        assert_eq!(answer(&listener).unwrap(), b"me");
    }

    #[test]
    fn a_later_release_is_taken_and_version_1_is_named() {
        let (mut later, mut old) = (hello(), hello());
        fields::push(&mut later, 200, b"unknown");
        (later[6], later[43], old[4]) = (later.len() as u8, 0xFF, 1);
        let [later, old] = [later, old].map(|hello| {
            let (listener, address) = listen();
            calling(address, [&hello[..], b"me"].concat()).advance().unwrap();
            answer(&listener).map_err(|error| error.to_string())
        });
        assert_eq!(later, Ok(b"me".into()));
        assert_eq!(old, Err("it speaks version 1, and this library version 2".into()));
    }
}
