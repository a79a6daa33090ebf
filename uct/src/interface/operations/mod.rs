//! [`Operations`]: endpoints and active messages here, one-sided calls in `rma`, and progress in `receive` and `short`.
//!
//! Each other file has a type of its own, which borrows the parts that its subject needs.

mod attached;
#[allow(unsafe_code)]
mod in_place;
mod offers;
mod pace;
mod partials;
mod rails;
#[allow(unsafe_code)]
mod receive;
mod rma;
#[allow(unsafe_code)]
mod short;

use std::fmt;
use std::net::SocketAddr;

use ucs::{Error, ErrorKind, Result, View, error};

pub use self::attached::AttachOperations;
pub use self::in_place::{DeviceOperations, Readable};
pub use self::offers::OfferOperations;
pub use self::rails::RailOperations;
use super::backend::Backend;
use super::connection;
use super::one_sided::Initiator;
use crate::address::{Address, Identity};
use crate::attributes::{Attributes, Capabilities, DeviceCounters};
use crate::limits;
use crate::memory::{MemoryDomain, Ranges};
use crate::transport::tcp::{ConnectionRequest, Destination};
use crate::transport::{Notice, Payload, RING_SHORT, Series};
use crate::types::{Endpoint, Status, Token};

/// A send that is retried until it no longer would block.
type Pending = Box<dyn FnMut(&mut Operations) -> Result<()> + Send>;

type Connections = connection::Connections<Pending>;

/// Stands for the drains of [`Operations::flush_all`].
const FLUSH_ALL: Token = Token(u64::MAX - 1);

/// The calls that start operations. An event handler gets this too, so it can send but cannot call progress.
///
/// Short and bcopy sends take an `Option<Token>`. With `None` they are done on return or fail, and the async
/// thread may be left to deliver them. With a token they are done only once they are in the peer's ring, the kernel or
/// the device, and the transport may hold them back for about a millisecond, to write many at once. The caller's bytes
/// are copied either way.
///
/// The type is unsized, so that a handler cannot swap it for another while a message borrows from it:
///
/// ```compile_fail
/// fn swap(one: &mut uct::Operations, other: &mut uct::Operations) {
///     std::mem::swap(one, other);
/// }
/// ```
pub struct Operations<Unsized: ?Sized = [()]> {
    backend: Backend,
    connections: Connections,
    attributes: Attributes,
    /// Links that [`Operations::flush_all`] has asked to drain, and that have not reported.
    draining: usize,
    /// What this round has served by message, in bytes.
    served: usize,
    pace: pace::Pace,
    ranges: Ranges,
    identity: Identity,
    domain: MemoryDomain,
    _unsized: Unsized,
}

impl Operations<[(); 0]> {
    pub(super) fn new(backend: Backend, attributes: Attributes, identity: Identity, domain: MemoryDomain) -> Self {
        let connections = Connections::new(attributes.capabilities.contains(Capabilities::MAPPED));
        Self {
            backend,
            connections,
            attributes,
            draining: 0,
            served: 0,
            pace: pace::Pace::default(),
            ranges: Ranges::default(),
            identity,
            domain,
            _unsized: [],
        }
    }
}

impl Operations {
    /// Capabilities, limits and costs.
    #[inline]
    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    /// The requests made of its RDMA device, if it has one.
    pub fn device_counters(&self) -> Option<DeviceCounters> {
        self.backend.device_counters()
    }

    /// The domain that it was opened on.
    pub fn domain(&self) -> &MemoryDomain {
        &self.domain
    }

    /// What a peer needs to connect.
    pub fn address(&self) -> Address {
        Address::new(self.identity, self.attributes.transport, self.backend.route())
    }

    /// Connects to an interface, which gets `introduction` in [`Event::Accepted`]. It never blocks and needs
    /// no call by the peer, and the endpoint can be used at once. What is known to be out of reach fails
    /// here with `Unreachable`; the rest is reported by [`Event::Ended`].
    ///
    /// [`Event::Accepted`]: crate::Event::Accepted
    /// [`Event::Ended`]: crate::Event::Ended
    pub fn connect(&mut self, peer: &Address, introduction: &[u8]) -> Result<Endpoint> {
        check_introduction(introduction)?;
        let transport = self.attributes.transport;
        let route = peer.route(transport).ok_or_else(|| error!(Unreachable, "the peer does not offer {transport}"))?;
        let link = self.backend.connect(peer, route, introduction)?;
        Ok(self.connections.add(link, peer.identity.domain))
    }

    /// Connects to a [`Listener`](crate::Listener). Only TCP can. If its owner declines, the endpoint ends with
    /// `Rejected`.
    pub fn connect_to(&mut self, listener: impl Into<Destination>, introduction: &[u8]) -> Result<Endpoint> {
        check_introduction(introduction)?;
        let link = self.backend.with_sockets(|sockets| sockets.connect_to(listener.into(), introduction));
        let link = link.ok_or_else(no_sockets)??;
        Ok(self.connections.add(link, 0))
    }

    /// Takes up a listener's caller. Only TCP can.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<Endpoint> {
        let (link, domain) = self.backend.with_sockets(|sockets| sockets.accept(request)).ok_or_else(no_sockets)?;
        Ok(self.connections.add(link, domain))
    }

    /// Our socket address and the peer's, for a TCP endpoint whose handshake has finished.
    pub fn socket_addresses(&mut self, endpoint: Endpoint) -> Option<(SocketAddr, SocketAddr)> {
        self.connections.find(endpoint).ok()?;
        self.backend.with_sockets(|sockets| sockets.socket_addresses(endpoint.link))?
    }

    /// Gives the error that ended the endpoint's connection, if one has.
    pub fn status(&mut self, endpoint: Endpoint) -> Result<()> {
        self.connections.status(endpoint)
    }

    pub(crate) fn is_established(&mut self, endpoint: Endpoint) -> bool {
        self.connections.find(endpoint).is_err() || self.backend.is_established(endpoint.link)
    }

    pub(crate) fn report_done(&mut self, token: Token) {
        self.backend.notify(Notice::Completed(token, Ok(())));
    }

    /// Closes an endpoint in good order, without blocking. What was sent still arrives while this process
    /// lives; [`drain`](Self::drain) first to outlast it. Unanswered operations end with `Cancelled`.
    pub fn close(&mut self, endpoint: Endpoint) -> Result<()> {
        self.end(endpoint, true)
    }

    /// Closes an endpoint by force. What was sent may be lost, and the peer sees `PeerFailed`.
    pub fn abort(&mut self, endpoint: Endpoint) -> Result<()> {
        self.end(endpoint, false)
    }

    fn end(&mut self, endpoint: Endpoint, orderly: bool) -> Result<()> {
        let connection = self.connections.find(endpoint)?;
        // A peer that broke the protocol is not told that all went well.
        let orderly = orderly && connection.failure().is_none_or(|error| error.kind() != ErrorKind::Protocol);
        self.fail(endpoint.link, ErrorKind::Cancelled.into());
        // A pending send may have closed it already.
        if self.connections.remove(endpoint) {
            self.backend.close(endpoint.link, orderly);
        }
        Ok(())
    }

    /// Ends everything that a connection has outstanding. Its pending sends see the error.
    fn fail(&mut self, link: u32, error: Error) {
        let (error, unanswered, pending) = self.connections.fail(link, error);
        unanswered.into_iter().for_each(|token| self.backend.notify(Notice::Completed(token, Err(error.clone()))));
        pending.into_iter().for_each(|mut send| _ = send(self));
    }

    pub(super) fn identity(&self) -> Identity {
        self.identity
    }

    #[inline]
    fn initiator(&mut self, link: u32) -> Initiator<'_> {
        Initiator::new(&mut self.backend, link, self.connections.at(link).requests(), self.attributes.rma.bcopy)
    }
}

/// What is borrowed for one subject.
impl Operations {
    #[inline]
    pub(crate) fn offers(&mut self) -> OfferOperations<'_> {
        let Self { connections, backend, .. } = self;
        OfferOperations { connections, backend }
    }

    #[inline]
    pub(crate) fn rails(&mut self) -> RailOperations<'_> {
        let Self { connections, backend, attributes, .. } = self;
        RailOperations { connections, backend, attributes }
    }

    #[inline]
    pub(crate) fn device(&mut self) -> DeviceOperations<'_> {
        let Self { connections, backend, attributes, .. } = self;
        DeviceOperations { connections, backend, attributes }
    }

    #[inline]
    pub(crate) fn attach(&mut self) -> AttachOperations<'_> {
        let Self { connections, backend, attributes, domain, ranges, .. } = self;
        AttachOperations { connections, backend, attributes, domain, ranges }
    }
}

/// Active messages.
impl Operations {
    /// Sends eight bytes of header, little-endian, and a short payload.
    #[inline(always)]
    pub fn am_short<'a>(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: impl Into<View<'a>>,
        token: Option<Token>,
    ) -> Result<Status> {
        let payload = payload.into();
        if payload.len() <= RING_SHORT - 8
            && self.connections.is_open(endpoint)
            && self.am_in_ring::<true>(endpoint, id, header, payload)
        {
            return Ok(Status::Done(()));
        }
        self.send_short(endpoint, id, header, payload, token)
    }

    /// Sends `len` bytes that `pack` writes straight into the transport's buffer. It is called at most
    /// once, and only if there is room. If it fails, nothing is sent.
    #[inline]
    pub fn am_bcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        mut pack: impl FnMut(&mut [u8]) -> Result<()>,
        token: Option<Token>,
    ) -> Result<Status> {
        let limit = self.attributes.am.bcopy;
        self.send_am(endpoint, id, &[], Payload::Packed(len, &mut pack), limit, token)
    }

    /// Sends a header and a payload from where they lie: to the socket, or into the peer's ring.
    /// Both are free again on return.
    #[inline(always)]
    pub fn am_zcopy<'a>(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        payload: impl Into<View<'a>>,
        token: Option<Token>,
    ) -> Result<Status> {
        let limit = self.attributes.am.zcopy;
        self.send_am(endpoint, id, header, Payload::Bytes(payload.into()), limit, token)
    }

    pub(crate) fn am_series(
        &mut self,
        endpoint: Endpoint,
        series: Series<'_>,
        token: Token,
    ) -> Option<(usize, Status)> {
        let is_valid = series.id < limits::AM_IDS && series.part <= self.attributes.am.zcopy - 8;
        self.connections.admit(endpoint).ok().filter(|_| is_valid)?;
        self.backend.send_series(endpoint.link, series, token)
    }

    /// Queues a send that would block. Progress calls the endpoint's pending sends in order, each until it
    /// returns anything but `WouldBlock`; until then other sends on the endpoint would block. If the endpoint
    /// ends or is closed, each is called a last time and sees the error.
    pub fn add_pending(
        &mut self,
        endpoint: Endpoint,
        send: impl FnMut(&mut Operations) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.status(endpoint)?;
        self.connections.add_pending(endpoint.link, Box::new(send));
        self.backend.wake_sleeper();
        Ok(())
    }

    /// Writes what the transport has held back. Progress does so too.
    #[inline]
    pub fn transmit(&mut self) {
        self.backend.transmit();
    }

    #[inline(never)]
    fn send_short(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: View<'_>,
        token: Option<Token>,
    ) -> Result<Status> {
        self.send_am(endpoint, id, &header.to_le_bytes(), Payload::Bytes(payload), self.attributes.am.short, token)
    }

    #[inline(always)]
    fn send_am(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        payload: Payload<'_>,
        limit: usize,
        token: Option<Token>,
    ) -> Result<Status> {
        let len = header.len().saturating_add(payload.len());
        if id >= limits::AM_IDS || len > limit {
            return Err(bad_message(id, len, limit));
        }
        self.connections.admit(endpoint)?;
        self.backend.send(endpoint.link, id, header, payload, token)
    }
}

#[cold]
fn bad_message(id: u8, len: usize, limit: usize) -> Error {
    if id >= limits::AM_IDS {
        return error!(InvalidArgument, "active message id {id}; ids are below {}", limits::AM_IDS);
    }
    error!(TooLarge, "an active message of {len} bytes; this form carries {limit}")
}

fn no_sockets() -> Error {
    error!(Unsupported, "only tcp connects by socket address")
}

fn check_introduction(introduction: &[u8]) -> Result<()> {
    if introduction.len() > limits::INTRODUCTION {
        return Err(error!(
            TooLarge,
            "an introduction of {} bytes; the limit is {}",
            introduction.len(),
            limits::INTRODUCTION
        ));
    }
    Ok(())
}

impl fmt::Debug for Operations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Interface({}, {:?})", self.attributes.transport, self.attributes.devices)
    }
}
