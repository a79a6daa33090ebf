//! What the other crates of this workspace need beyond the documented API. It may change in any release.
//!
//! `use uct::raw::*` brings in every extension trait. A method is `unsafe` if a wrong call could cause undefined
//! behaviour. A wrong call of any other can at worst lose or garble a message.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ucs::{AsyncContext, Result, Settings, View, ViewMut};

pub use crate::fields::{push as push_field, split as split_fields};
pub use crate::interface::{AttachOperations, DeviceOperations, OfferOperations, RailOperations, Readable};
pub use crate::memory::Block;
use crate::memory::foreign;
pub use crate::memory::foreign::LocalServer;
pub use crate::transport::{
    Dmabuf, DmabufCache, DmabufRange, Exposure, Intake, Lending, Loan, Offer, Otherwise, Partial, Reading, Registered,
    Run, Series, Taken,
};
pub use crate::tuner::Tuner;
use crate::{
    Access, Address, Attributes, Endpoint, Event, Interface, InterfaceBuilder, MemoryDomain, Operations, Region,
    RemoteKey, Span, Status, Token, Transport,
};

/// More of [`Operations`]: the short paths, and the way to its other parts.
pub trait RawOperations {
    /// Whether the connection's set-up is over, so that a send with no token goes straight to the ring, the kernel or
    /// the device. It stays true, and holds too for an endpoint that has ended, whose sends fail.
    fn is_established(&mut self, endpoint: Endpoint) -> bool;

    /// Has progress report a token as done, for a send that was done at once when its caller had expected a report.
    fn report_done(&mut self, token: Token);

    /// The quickest way to send: into a ring that has room. If it says false, it has sent nothing. With `SHORT` it
    /// makes no call, and so declines more. The caller sees to it that the endpoint is open and has no pending sends.
    fn am_in_ring<const SHORT: bool>(&mut self, endpoint: Endpoint, id: u8, header: u64, payload: View<'_>) -> bool;

    /// The quickest way to receive: shows the next message of an open endpoint's ring to `take`, with its id.
    /// Tells whether that took it, or gives `None` if it shows none.
    ///
    /// # Safety
    /// It must not be called from a handler of this interface's progress. It gives the ring's room back to the
    /// peer, who could then overwrite the bytes that the handler has borrowed.
    ///
    /// ```compile_fail,E0133
    /// use uct::raw::RawOperations;
    ///
    /// fn in_a_handler(operations: &mut uct::Operations, endpoint: uct::Endpoint) {
    ///     operations.take_from_ring::<true>(endpoint, uct::raw::Otherwise::Nothing, |_, _| true);
    /// }
    /// ```
    unsafe fn take_from_ring<const SHORT: bool>(
        &mut self,
        endpoint: Endpoint,
        otherwise: Otherwise,
        take: impl FnOnce(u8, &[u8]) -> bool,
    ) -> Option<bool>;

    /// Whether every message that has been sent to this interface is known to have been delivered.
    fn is_drained(&mut self) -> bool;

    /// For a handler of a message that has come by a ring: leaves that ring's later messages to the next round.
    fn cut_turn_short(&mut self);

    /// Comes before each frame of a long put, with the count of those that no flush has confirmed. When they are two or
    /// could fill a quarter of the ring, it would block until they have been served or recalled, unless attach has been
    /// lost. Recalled frames keep their room, and a ring full of them would hold up other messages.
    fn probe(&mut self, endpoint: Endpoint, unflushed: u64) -> Result<()>;

    /// Sends the first active messages of a series together, and counts them. The token is for the series' last.
    /// With `None` nothing has been sent: send them singly, which also tells of any error.
    fn am_series(&mut self, endpoint: Endpoint, series: Series<'_>, token: Token) -> Option<(usize, Status)>;

    /// Has progress tell of long active messages with this id before they are whole, if the transport can read their rest in place.
    /// One that is left alone comes as usual.
    fn announce_partials(&mut self, id: u8);

    /// The message that progress is telling of.
    fn partial(&mut self, endpoint: Endpoint) -> Option<Partial>;

    /// Takes as much of its data as has come, if `to` has room for all, and counts the bytes.
    fn read_partial(&mut self, endpoint: Endpoint, to: ViewMut<'_>) -> usize;

    /// Offers, by which a long message's receiver copies it by itself.
    fn offers(&mut self) -> OfferOperations<'_>;

    /// Rails and failover.
    fn rails(&mut self) -> RailOperations<'_>;

    /// RDMA on buffers that their caller keeps.
    fn device(&mut self) -> DeviceOperations<'_>;

    /// Puts and gets by cross-memory attach.
    fn attach(&mut self) -> AttachOperations<'_>;
}

impl RawOperations for Operations {
    fn is_established(&mut self, endpoint: Endpoint) -> bool {
        self.is_established(endpoint)
    }

    fn report_done(&mut self, token: Token) {
        self.report_done(token);
    }

    #[inline(always)]
    fn am_in_ring<const SHORT: bool>(&mut self, endpoint: Endpoint, id: u8, header: u64, payload: View<'_>) -> bool {
        self.am_in_ring::<SHORT>(endpoint, id, header, payload)
    }

    #[inline(always)]
    unsafe fn take_from_ring<const SHORT: bool>(
        &mut self,
        endpoint: Endpoint,
        otherwise: Otherwise,
        take: impl FnOnce(u8, &[u8]) -> bool,
    ) -> Option<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.take_from_ring::<SHORT>(endpoint, otherwise, take) }
    }

    #[inline]
    fn is_drained(&mut self) -> bool {
        self.is_drained()
    }

    fn cut_turn_short(&mut self) {
        self.cut_turn_short();
    }

    fn probe(&mut self, endpoint: Endpoint, unflushed: u64) -> Result<()> {
        self.probe(endpoint, unflushed)
    }

    fn am_series(&mut self, endpoint: Endpoint, series: Series<'_>, token: Token) -> Option<(usize, Status)> {
        self.am_series(endpoint, series, token)
    }

    fn announce_partials(&mut self, id: u8) {
        self.announce_partials(id);
    }

    fn partial(&mut self, endpoint: Endpoint) -> Option<Partial> {
        self.partial(endpoint)
    }

    fn read_partial(&mut self, endpoint: Endpoint, to: ViewMut<'_>) -> usize {
        self.read_partial(endpoint, to)
    }

    #[inline]
    fn offers(&mut self) -> OfferOperations<'_> {
        self.offers()
    }

    #[inline]
    fn rails(&mut self) -> RailOperations<'_> {
        self.rails()
    }

    #[inline]
    fn device(&mut self) -> DeviceOperations<'_> {
        self.device()
    }

    #[inline]
    fn attach(&mut self) -> AttachOperations<'_> {
        self.attach()
    }
}

/// More of [`RemoteKey`].
pub trait RawRemoteKey {
    /// Whether its region is one that cross-memory attach may reach.
    fn is_attached(&self) -> bool;

    /// Whether both are keys to one region.
    fn is_same(&self, other: &Self) -> bool;

    /// Its token, if [`pack_foreign_key`](RawMemoryDomain::pack_foreign_key) made it.
    fn foreign_token(&self) -> Option<u64>;
}

impl RawRemoteKey for RemoteKey {
    fn foreign_token(&self) -> Option<u64> {
        self.foreign_token()
    }

    #[inline]
    fn is_attached(&self) -> bool {
        self.attached().is_some()
    }

    #[inline]
    fn is_same(&self, other: &Self) -> bool {
        (self.domain(), self.name()) == (other.domain(), other.name())
    }
}

/// More of [`Region`].
pub trait RawRegion {
    /// For a region that is revoked: a process that may still hold a key through which it has mapped it, by the id that
    /// this has in its own namespace.
    fn mapper(&self) -> Option<u32>;
}

impl RawRegion for Region {
    fn mapper(&self) -> Option<u32> {
        self.mapper()
    }
}

/// More of [`Interface`]: other forms of progress. They end an arming, so their caller arms again before it sleeps.
pub trait RawInterface {
    /// [`Interface::progress`] that never ends at one answer.
    fn progress_in_full(&mut self, handler: impl FnMut(&mut Operations, Event<'_>)) -> usize;

    /// [`Interface::progress`] for a reader that deals with messages without the interface, and so can
    /// look up their endpoint once for many. Both callbacks get `state`.
    fn progress_in_runs<S>(
        &mut self,
        state: &mut S,
        reader: impl FnMut(&mut S, Endpoint, Run<'_>),
        handler: impl FnMut(&mut S, &mut Operations, Event<'_>),
    ) -> usize;

    /// A quick guess that it is time to call [`Interface::arm`], for a sleeper that polls a little first.
    fn is_ready(&mut self) -> bool;

    /// True only if a round would find nothing to do. It makes no system call, and looks only if links are few.
    fn is_idle(&mut self) -> bool;
}

impl RawInterface for Interface {
    #[inline(always)]
    fn progress_in_full(&mut self, handler: impl FnMut(&mut Operations, Event<'_>)) -> usize {
        self.progress_in_full(handler)
    }

    #[inline(always)]
    fn progress_in_runs<S>(
        &mut self,
        state: &mut S,
        reader: impl FnMut(&mut S, Endpoint, Run<'_>),
        handler: impl FnMut(&mut S, &mut Operations, Event<'_>),
    ) -> usize {
        self.progress_in_runs(state, reader, handler)
    }

    fn is_ready(&mut self) -> bool {
        self.is_ready()
    }

    #[inline(always)]
    fn is_idle(&mut self) -> bool {
        self.is_idle()
    }
}

/// More of [`InterfaceBuilder`].
pub trait RawInterfaceBuilder {
    /// Uses no device, so that nothing listens. A TCP interface can still reach listeners and accept their callers.
    fn no_devices(self) -> Self;
}

impl RawInterfaceBuilder for InterfaceBuilder {
    fn no_devices(self) -> Self {
        self.no_devices()
    }
}

/// More of [`Attributes`].
pub trait RawAttributes {
    /// Whether the interface reaches only this host, having no network device.
    fn is_intra_node(&self) -> bool;
}

impl RawAttributes for Attributes {
    fn is_intra_node(&self) -> bool {
        self.devices == [Self::MEMORY]
    }
}

/// More of [`Address`].
pub trait RawAddress {
    /// The same address without the routes of the transports that `keep` refuses.
    fn filtered(&self, keep: impl Fn(Transport) -> bool) -> Self;

    /// A hint that its interface runs under the same kernel as the domain.
    fn is_on_host_of(&self, domain: &MemoryDomain) -> bool;
}

impl RawAddress for Address {
    fn is_on_host_of(&self, domain: &MemoryDomain) -> bool {
        domain.host() != 0 && self.identity.host == domain.host()
    }

    fn filtered(&self, keep: impl Fn(Transport) -> bool) -> Self {
        self.filtered(keep)
    }
}

/// More of [`MemoryDomain`].
pub trait RawMemoryDomain: Sized {
    /// For the simulation, which polls `events` itself.
    fn with_async_context(settings: Settings, events: AsyncContext) -> Result<Self>;

    /// A key to memory that the caller serves by itself. Every operation of this layer refuses it with `Unsupported`.
    fn pack_foreign_key(&self, token: u64, start: u64, len: u64, access: Access) -> Vec<u8>;

    /// Listens under a random `id`. The async thread gives `answer` each caller's socket and request.
    fn serve_locally(&self, id: u64, answer: fn(Arc<OwnedFd>, [u64; 2])) -> Result<LocalServer>;

    /// Sends a request to such a server without waiting, and gives the socket.
    fn ask_locally(&self, id: u64, request: [u64; 2]) -> std::io::Result<OwnedFd>;
}

impl RawMemoryDomain for MemoryDomain {
    fn pack_foreign_key(&self, token: u64, start: u64, len: u64, access: Access) -> Vec<u8> {
        foreign::pack_key(self, token, start, len, access)
    }

    fn serve_locally(&self, id: u64, answer: fn(Arc<OwnedFd>, [u64; 2])) -> Result<LocalServer> {
        foreign::serve(self, id, answer)
    }

    fn ask_locally(&self, id: u64, request: [u64; 2]) -> std::io::Result<OwnedFd> {
        foreign::ask(self, id, request)
    }

    fn with_async_context(settings: Settings, events: AsyncContext) -> Result<Self> {
        Self::with_async_context(settings, events)
    }
}

/// More of [`Span`], for UCP's compact buffers.
pub trait RawSpan {
    /// Takes it apart: its region, offset and length.
    fn into_raw(self) -> (*const (), usize, usize);

    /// Puts it together again.
    ///
    /// # Safety
    /// The parts must be those that `into_raw` gave, and only one span that is made of them may be dropped.
    unsafe fn from_raw(region: *const (), offset: usize, len: usize) -> Self;
}

impl RawSpan for Span {
    #[inline]
    fn into_raw(self) -> (*const (), usize, usize) {
        self.into_raw()
    }

    #[inline]
    unsafe fn from_raw(region: *const (), offset: usize, len: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_raw(region, offset, len) }
    }
}

/// Each RDMA port of this machine, with its network, or with why it cannot be used and what to do about that.
pub fn describe_rdma_ports(settings: &Settings) -> Vec<(String, Result<String>)> {
    crate::transport::describe_ports(settings)
}
