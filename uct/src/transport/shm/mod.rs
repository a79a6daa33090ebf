//! `shm`: links between processes of one user on one host.
//!
//! The caller makes the segment, connects to the peer's Unix socket, and sends one packet: its greeting
//! and introduction, with the segment's file attached. It needs no answer, so it can send frames at once.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net;
use ucs::{Error, Result, error};
use zerocopy::{FromBytes, IntoBytes};

use super::links::LinkName;
use super::ring::{End, News, Rings, Segment, Setup};
use crate::acceptor::{Acceptor, Handshake, local_address, local_socket};
use crate::address::{Hello, Identity};
use crate::inbox::Inbox;
use crate::{MemoryDomain, Transport, limits, sys};

pub(super) fn open(domain: &MemoryDomain, identity: Identity) -> Result<Rings> {
    let inbox = Inbox::new()?;
    let acceptor = Acceptor::open_local(domain, identity.id, Host { identity, inbox: inbox.clone() })?;
    Rings::new(domain, identity, Transport::Shm, inbox, Setup::Socket(acceptor))
}

struct Host {
    identity: Identity,
    inbox: Arc<Inbox<News>>,
}

impl Handshake for Host {
    type State = Option<(Segment, Hello, Vec<u8>)>;

    fn advance(&self, socket: &OwnedFd, state: &mut Self::State) -> io::Result<()> {
        let mut packet = [0; size_of::<Hello>() + limits::INTRODUCTION];
        let (len, file) = sys::receive_descriptor(socket.as_fd(), &mut packet)?;
        sys::trusted_peer(socket.as_fd())?;
        let (hello, introduction) = (Hello::read_from_prefix(&packet[..len]).ok())
            .filter(|(hello, _)| hello.is_for(&self.identity))
            .ok_or_else(|| io::Error::other("it does not hold this interface's address"))?;
        *state = Some((Segment::open(file.as_fd(), hello.ring_size.get() as usize)?, hello, introduction.to_vec()));
        Ok(())
    }

    fn admit(&self, socket: Arc<OwnedFd>, state: Self::State) {
        if let Some((segment, hello, introduction)) = state {
            self.inbox.post(News::Called(End { socket, segment }, hello, introduction));
        }
    }
}

/// Makes a link to `peer`, and tells whether its greeting has been sent. If the kernel has no room for that,
/// the async thread goes on trying, and reports to `caller`.
pub(super) fn call(
    domain: &MemoryDomain,
    peer: &Identity,
    hello: Hello,
    introduction: &[u8],
    (inbox, link): (Arc<Inbox<News>>, LinkName),
) -> Result<(End, bool)> {
    // Some containers hide the host's id, or make one up.
    let is_known = peer.host != 0 && domain.host() != 0 && domain.settings().shm_directory().is_none();
    if is_known && peer.host != domain.host() {
        return Err(error!(Unreachable, "the peer is on another host"));
    }
    let prepare = || -> io::Result<_> {
        Ok((
            local_address(domain, peer.id)?,
            Arc::new(local_socket()?),
            Segment::create(hello.ring_size.get() as usize)?,
        ))
    };
    let (address, socket, (segment, file)) = prepare().map_err(|error| Error::system("making a connection", error))?;
    let end = End { socket: socket.clone(), segment };
    let packet = [hello.as_bytes(), introduction].concat();
    let attempt = move || -> io::Result<()> {
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::ISCONN) => {}
            Err(error) => return Err(error.into()),
        }
        sys::trusted_peer(socket.as_fd())?;
        match sys::send_descriptor(socket.as_fd(), &packet, file.as_fd()) {
            // A user may have only `ulimit -n` descriptors in flight, which peers that are slow to accept use up.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::TOOMANYREFS) => Err(Errno::AGAIN.into()),
            sent => sent,
        }
    };
    match attempt() {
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
    // The handle keeps the thread running: frames in the segment count as sent.
    let (events, deadline) = (domain.async_context().clone(), Instant::now() + *domain.settings().tcp_timeout());
    domain.async_context().add_timer(Duration::from_millis(2), move |_, timer| {
        match attempt() {
            Ok(()) => inbox.post(News::Connected(link)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && Instant::now() < deadline => return,
            Err(_) => inbox.post(News::Gone(link)),
        }
        events.remove(timer);
    });
    Ok((end, false))
}
