//! What the other crates of this workspace need beyond the documented API. It may change in any release.
//!
//! `use uct::raw::*` brings in every extension trait. A method is `unsafe` if a wrong call could cause undefined
//! behaviour. A wrong call of any other can at worst lose or garble a message.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ucs::{AsyncContext, Error, Result, Settings, View, ViewMut};

pub use crate::fields::{push as push_field, split as split_fields};
pub use crate::interface::Readable;
pub use crate::memory::Block;
use crate::memory::foreign;
pub use crate::memory::foreign::LocalServer;
pub use crate::transport::{
    Dmabuf, DmabufCache, DmabufRange, Exposure, Lending, Loan, Offer, Reading, Registered, Run, Series, Taken,
};
use crate::{
    Access, Address, Attributes, Endpoint, Event, Interface, InterfaceBuilder, MemoryDomain, Operations, Rail, Region,
    RemoteKey, Span, Status, Token, Transport,
};

/// More of [`Operations`]: the short paths, offers, RDMA in place, and cross-memory attach.
pub trait RawOperations {
    /// Whether the connection's set-up is over, so that a send with no token goes straight to the ring, the kernel or
    /// the device. It stays true, and holds too for an endpoint that has ended, whose sends fail.
    fn is_established(&mut self, endpoint: Endpoint) -> bool;

    /// Has progress report a token as done, for a send that was done at once when its caller had expected a report.
    fn report_done(&mut self, token: Token);

    /// Whether the connections that it makes from now on fail over, if its transport can. It begins as `RUCX_FAILOVER`.
    fn set_failover(&mut self, enabled: bool);

    /// Whether the endpoint's connection outlasts a failed rail. The side that connected has decided that.
    fn fails_over(&mut self, endpoint: Endpoint) -> bool;

    /// The endpoint's rails, the best first.
    fn rails(&mut self, endpoint: Endpoint) -> Vec<Rail>;

    /// The quickest way to send: into a ring that has room. If it says false, it has sent nothing. With `SHORT` it
    /// makes no call, and so declines more. The caller sees to it that the endpoint is open and has no pending sends.
    fn am_in_ring<const SHORT: bool>(&mut self, endpoint: Endpoint, id: u8, header: u64, payload: View<'_>) -> bool;

    /// The quickest way to receive: shows the next message of an open endpoint's ring to `take`, with its id.
    /// Tells whether that took it, or gives `None` if there is none. Unless it did, a round of progress should follow.
    ///
    /// # Safety
    /// It must not be called from a handler of this interface's progress. It gives the ring's room back to the
    /// peer, who could then overwrite the bytes that the handler has borrowed.
    ///
    /// ```compile_fail,E0133
    /// use uct::raw::RawOperations;
    ///
    /// fn in_a_handler(operations: &mut uct::Operations, endpoint: uct::Endpoint) {
    ///     operations.take_from_ring::<true>(endpoint, |_, _| true);
    /// }
    /// ```
    unsafe fn take_from_ring<const SHORT: bool>(
        &mut self,
        endpoint: Endpoint,
        take: impl FnOnce(u8, &[u8]) -> bool,
    ) -> Option<bool>;

    /// Whether every message that has been sent to this interface is known to have been delivered.
    fn is_drained(&mut self) -> bool;

    /// For a handler of a message that has come by a ring: leaves that ring's later messages to the next round.
    fn cut_turn_short(&mut self);

    /// Lets the peer [`take`](Self::take) `bytes`, which should stay as they are until the offer is
    /// [withdrawn](Self::withdraw). If they are a span's, pass it too, so that the peer can map them.
    /// Gives `None` if the transport has no offers, or the endpoint too many.
    ///
    /// The taker reads through the kernel or a mapping of its own, so bytes that are freed too soon only arrive
    /// garbled.
    fn offer(&mut self, endpoint: Endpoint, bytes: View<'_>, span: Option<&Span>) -> Option<Offer>;

    /// Ends an offer; call it once for each. Gives false if the peer has taken the bytes already. Otherwise
    /// it never will. Either way they are free again, whatever the peer is doing.
    fn withdraw(&mut self, endpoint: Endpoint, offer: Offer) -> bool;

    /// Fills `to` with the first bytes of what the peer offered.
    fn take(&mut self, endpoint: Endpoint, offer: &Offer, to: ViewMut<'_>) -> Result<Taken>;

    /// [`take`](Self::take), but the offer stays open, so the peer can still withdraw it.
    fn sample(&mut self, endpoint: Endpoint, offer: &Offer, to: ViewMut<'_>) -> Result<Taken>;

    /// Gives a buffer's registration, if devices reach the key's region and that costs less than to copy `moved` bytes.
    /// It is that of a region around the buffer, the device's on-demand paging, or a new one.
    fn register_for(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        bytes: View<'_>,
        is_filled: bool,
        moved: usize,
    ) -> Option<Registered>;

    /// Starts an RDMA read or write for each of as many blocks as there is room for. Their end comes with the token, as
    /// a [`Reply::Value`](crate::Reply::Value). Gives `None`, having taken no block, if they have to go another way.
    /// After an error none has been started, though some may have been taken.
    ///
    /// # Safety
    /// The blocks lie within the buffer, and none is [too long](Registered::longest). The buffer stays valid, and no
    /// reference covers one that is filled, until the token is reported, the endpoint is closed, the interface is
    /// dropped, or [`take_back`](Self::take_back) returns.
    unsafe fn move_in_place(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        local: &Registered,
        blocks: &mut dyn Iterator<Item = Block>,
        token: Token,
    ) -> Result<Option<Status>>;

    /// Starts to fill the beginning of `to` by RDMA read, whose end comes with the token. It may overtake operations
    /// that went by message. Gives `None`, having done nothing, unless devices reach both sides.
    ///
    /// # Safety
    /// The buffer stays as for [`move_in_place`](Self::move_in_place).
    unsafe fn read_in_place(
        &mut self,
        endpoint: Endpoint,
        to: ViewMut<'_>,
        from: &Readable,
        offset: u64,
        token: Token,
    ) -> Result<Option<Reading>>;

    /// The same, into `len` bytes of a dmabuf that was registered here for being filled.
    ///
    /// # Safety
    /// The memory stays as for [`move_in_place`](Self::move_in_place).
    unsafe fn read_into_dmabuf(
        &mut self,
        endpoint: Endpoint,
        to: DmabufRange,
        len: usize,
        from: &Readable,
        offset: u64,
        token: Token,
    ) -> Result<Option<Reading>>;

    /// Frees the buffers of those three calls before it returns. If the device still works on one, the endpoint fails.
    fn take_back(&mut self, endpoint: Endpoint);

    /// Finds the device's registration of some memory in its cache, or else registers what `export` gives. It is for
    /// our reads to fill, or else for peers to read. An error says why the memory has to be copied.
    fn register_dmabuf(
        &mut self,
        cache: &DmabufCache,
        is_filled: bool,
        export: &dyn Fn() -> Result<Dmabuf>,
    ) -> Result<DmabufRange>;

    /// Makes a key to `len` bytes of a dmabuf that was registered here for peers. `None` if the endpoint has ended.
    fn expose_dmabuf(&mut self, endpoint: Endpoint, from: DmabufRange, len: usize) -> Option<Exposure>;

    /// Notes that a region's keys will go only to this endpoint's peer, so that they register it with no port in vain.
    fn limit_key(&mut self, endpoint: Endpoint, region: &Region);

    /// Whether the bytes lie in a region that grants reading, and that a device could [`lend`](Self::lend).
    fn can_lend(&mut self, bytes: View<'_>) -> bool;

    /// Lets the peer's device read such bytes, with no further call here. Bytes that are freed too soon only arrive garbled.
    fn lend(&mut self, endpoint: Endpoint, bytes: View<'_>) -> Option<Box<dyn Lending>>;

    /// Starts to claim the peer's loan. The token comes with the value for [`Loan::is_won`].
    fn claim(&mut self, endpoint: Endpoint, loan: &Loan, token: Token) -> Option<Reading>;

    /// Whether [`put_attached`](Self::put_attached) and [`get_attached`](Self::get_attached) would be tried now.
    fn attaches(&mut self, endpoint: Endpoint, key: &RemoteKey) -> bool;

    /// Whether the peer has made no progress since requests that it left unserved were last carried out for it.
    fn is_bypassed(&mut self, endpoint: Endpoint) -> bool;

    /// Would block until the requests so far have been served or recalled, unless attach has been lost.
    fn probe(&mut self, endpoint: Endpoint) -> Result<()>;

    /// Whether the peer [is bypassed](Self::is_bypassed) or was lately, or the region is a file that may shrink.
    fn prefers_attach(&mut self, endpoint: Endpoint, key: &RemoteKey) -> bool;

    /// Writes blocks of buffers to the key's region by cross-memory attach, many in one system call. Gives true when the
    /// target has them all. False means that they have to go by message, though some may have been written.
    fn put_attached<'a, B: IntoIterator<Item = Block>>(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        buffers: impl Iterator<Item = (View<'a>, B)>,
    ) -> Result<bool>;

    /// The same, the other way.
    fn get_attached<'a, B: IntoIterator<Item = Block>>(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        buffers: impl Iterator<Item = (ViewMut<'a>, B)>,
    ) -> Result<bool>;

    /// Sends the first active messages of a series together, and counts them. The token is for the series' last.
    /// With `None` nothing has been sent: send them singly, which also tells of any error.
    fn am_series(&mut self, endpoint: Endpoint, series: Series<'_>, token: Token) -> Option<(usize, Status)>;

    /// Why cross-memory attach to the endpoint's peer has failed, if it has.
    fn attach_refusal(&mut self, endpoint: Endpoint) -> Option<Error>;
}

impl RawOperations for Operations {
    fn is_established(&mut self, endpoint: Endpoint) -> bool {
        self.is_established(endpoint)
    }

    fn report_done(&mut self, token: Token) {
        self.report_done(token);
    }

    fn set_failover(&mut self, enabled: bool) {
        self.set_failover(enabled);
    }

    fn fails_over(&mut self, endpoint: Endpoint) -> bool {
        self.fails_over(endpoint)
    }

    fn rails(&mut self, endpoint: Endpoint) -> Vec<Rail> {
        self.rails(endpoint)
    }

    #[inline(always)]
    fn am_in_ring<const SHORT: bool>(&mut self, endpoint: Endpoint, id: u8, header: u64, payload: View<'_>) -> bool {
        self.am_in_ring::<SHORT>(endpoint, id, header, payload)
    }

    #[inline(always)]
    unsafe fn take_from_ring<const SHORT: bool>(
        &mut self,
        endpoint: Endpoint,
        take: impl FnOnce(u8, &[u8]) -> bool,
    ) -> Option<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.take_from_ring::<SHORT>(endpoint, take) }
    }

    #[inline]
    fn is_drained(&mut self) -> bool {
        self.is_drained()
    }

    fn cut_turn_short(&mut self) {
        self.cut_turn_short();
    }

    fn offer(&mut self, endpoint: Endpoint, bytes: View<'_>, span: Option<&Span>) -> Option<Offer> {
        self.offer(endpoint, bytes, span)
    }

    fn withdraw(&mut self, endpoint: Endpoint, offer: Offer) -> bool {
        self.withdraw(endpoint, offer)
    }

    fn take(&mut self, endpoint: Endpoint, offer: &Offer, to: ViewMut<'_>) -> Result<Taken> {
        self.copy_offer(endpoint, offer, to, true)
    }

    fn sample(&mut self, endpoint: Endpoint, offer: &Offer, to: ViewMut<'_>) -> Result<Taken> {
        self.copy_offer(endpoint, offer, to, false)
    }

    #[inline]
    fn register_for(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        bytes: View<'_>,
        is_filled: bool,
        moved: usize,
    ) -> Option<Registered> {
        self.register_for(endpoint, key, bytes, is_filled, moved)
    }

    unsafe fn move_in_place(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        local: &Registered,
        blocks: &mut dyn Iterator<Item = Block>,
        token: Token,
    ) -> Result<Option<Status>> {
        // SAFETY: the caller's promise.
        unsafe { self.move_in_place(endpoint, key, local, blocks, token) }
    }

    unsafe fn read_in_place(
        &mut self,
        endpoint: Endpoint,
        to: ViewMut<'_>,
        from: &Readable,
        offset: u64,
        token: Token,
    ) -> Result<Option<Reading>> {
        // SAFETY: the caller's promise.
        unsafe { self.read_in_place(endpoint, to, from, offset, token) }
    }

    unsafe fn read_into_dmabuf(
        &mut self,
        endpoint: Endpoint,
        to: DmabufRange,
        len: usize,
        from: &Readable,
        offset: u64,
        token: Token,
    ) -> Result<Option<Reading>> {
        // SAFETY: the caller's promise.
        unsafe { self.read_into_dmabuf(endpoint, to, len, from, offset, token) }
    }

    fn register_dmabuf(
        &mut self,
        cache: &DmabufCache,
        is_filled: bool,
        export: &dyn Fn() -> Result<Dmabuf>,
    ) -> Result<DmabufRange> {
        self.register_dmabuf(cache, is_filled, export)
    }

    fn expose_dmabuf(&mut self, endpoint: Endpoint, from: DmabufRange, len: usize) -> Option<Exposure> {
        self.expose_dmabuf(endpoint, from, len)
    }

    fn take_back(&mut self, endpoint: Endpoint) {
        self.take_back(endpoint);
    }

    fn limit_key(&mut self, endpoint: Endpoint, region: &Region) {
        self.limit_key(endpoint, region);
    }

    fn can_lend(&mut self, bytes: View<'_>) -> bool {
        self.can_lend(bytes)
    }

    fn lend(&mut self, endpoint: Endpoint, bytes: View<'_>) -> Option<Box<dyn Lending>> {
        self.lend(endpoint, bytes)
    }

    fn claim(&mut self, endpoint: Endpoint, loan: &Loan, token: Token) -> Option<Reading> {
        self.claim(endpoint, loan, token)
    }

    #[inline]
    fn attaches(&mut self, endpoint: Endpoint, key: &RemoteKey) -> bool {
        self.attaches(endpoint, key)
    }

    #[inline]
    fn is_bypassed(&mut self, endpoint: Endpoint) -> bool {
        self.is_bypassed(endpoint)
    }

    fn probe(&mut self, endpoint: Endpoint) -> Result<()> {
        self.probe(endpoint)
    }

    fn prefers_attach(&mut self, endpoint: Endpoint, key: &RemoteKey) -> bool {
        self.prefers_attach(endpoint, key)
    }

    fn put_attached<'a, B: IntoIterator<Item = Block>>(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        buffers: impl Iterator<Item = (View<'a>, B)>,
    ) -> Result<bool> {
        self.put_attached(endpoint, key, buffers)
    }

    fn get_attached<'a, B: IntoIterator<Item = Block>>(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        buffers: impl Iterator<Item = (ViewMut<'a>, B)>,
    ) -> Result<bool> {
        self.copier(endpoint, key)?.map_or(Ok(false), |copier| copier.read(buffers))
    }

    fn am_series(&mut self, endpoint: Endpoint, series: Series<'_>, token: Token) -> Option<(usize, Status)> {
        self.am_series(endpoint, series, token)
    }

    fn attach_refusal(&mut self, endpoint: Endpoint) -> Option<Error> {
        self.attach_refusal(endpoint)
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
