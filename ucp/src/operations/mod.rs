//! The calls of a worker that make no progress. Each checks its arguments and hands the work to the engine.

pub(crate) mod gpu;
mod one_sided;
pub(crate) mod post;

use std::fmt;
use std::net::SocketAddr;
use std::time::Instant;

use ucs::{Error, ErrorKind, Result, View, ViewMut, error};
use uct::{Address, Atomic, Destination, Region, RemoteKey};

use crate::engine::connection::{Queue, dial, fallback, listener};
use crate::engine::request::{Finish, Notify, Op};
use crate::engine::rma::Direction;
use crate::engine::schedule::{self, Work};
use crate::engine::send::Heading;
use crate::engine::{Engine, cancel, endpoint, stream};
use crate::ids::StreamId;
use crate::wire::Refusal;
use crate::{
    AmMessage, Batch, Buffer, Cancel, ConnectionRequest, Context, Delivery, Endpoint, EndpointInfo, Envelope, Listener,
    Message, Outcome, ProtocolTable, Request, Selector, Stats,
};

/// The calls of a [`Worker`](crate::Worker) that do not make progress. None of them blocks.
///
/// An active-message handler gets this too, so it can send and post receives, but not call progress:
///
/// ```compile_fail
/// fn reenter(worker: &mut ucp::Worker) {
///     worker.set_am_handler(1, |operations, _| {
///         operations.progress();
///     });
/// }
/// ```
// Unsized, so that a handler cannot swap away an engine to which a blocking call has lent its buffer.
pub struct Operations<Unsized: ?Sized = [()]> {
    engine: Engine,
    _unsized: Unsized,
}

impl Operations<[(); 0]> {
    pub(crate) fn new(engine: Engine) -> Self {
        Self { engine, _unsized: [] }
    }
}

/// The worker itself.
impl Operations {
    #[inline]
    pub(crate) fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    pub(crate) fn parts(&self) -> &crate::engine::Parts {
        self.engine.parts().0
    }

    /// The context that the worker was made from.
    pub fn context(&self) -> &Context {
        &self.parts().context
    }

    /// What a peer needs to connect. It admits whoever holds it.
    pub fn address(&self) -> Address {
        let (parts, interfaces) = self.engine.parts();
        dial::own_address(&parts.net.transports, interfaces)
    }

    /// Each transport's attributes, and the protocols that an endpoint on it gets. The cheapest comes first.
    pub fn transports(&self) -> impl Iterator<Item = (&uct::Attributes, &ProtocolTable)> {
        let (parts, interfaces) = self.engine.parts();
        parts.net.transports.for_data(interfaces).map(|(state, interface)| (interface.attributes(), state.table()))
    }

    /// The longest header of an active message.
    pub fn max_am_header(&self) -> usize {
        post::max_am_header(&self.engine)
    }

    /// The counters as they are now.
    pub fn stats(&self) -> Stats {
        self.parts().stats()
    }

    /// Writes what the transports have held back for coalescing. Progress does so too.
    pub fn transmit(&mut self) {
        self.engine.transmit();
        self.engine.call(|_, _| {});
    }
}

/// Endpoints.
impl Operations {
    /// Makes an endpoint to the worker with this address, which may be this one.
    ///
    /// It never blocks and needs no call by the peer. The connection is made on first use, by the cheapest
    /// transport that reaches the peer; if none does, operations fail with `Unreachable`. Connecting to one
    /// worker again gives the same endpoint, which then needs one more [`close`](Self::close). If that one has
    /// failed, it gives a new one, which starts afresh.
    pub fn connect(&mut self, address: &Address) -> Result<Endpoint> {
        self.engine.call(|parts, interfaces| dial::connect(&mut parts.net, interfaces, address))
    }

    /// Holds an endpoint that came with a message, as though `connect` had given it: it stays valid, its end is
    /// reported, and it needs a [`close`](Self::close).
    pub fn keep(&mut self, endpoint: Endpoint) -> Result<()> {
        let net = &mut self.engine.parts_mut().0.net;
        net.peers.get(endpoint)?;
        dial::hold(net, endpoint.peer());
        Ok(())
    }

    /// Connects an endpoint now, so that [`next_ended`](Self::next_ended) reports its peer's end even if it never sends.
    /// A peer that cannot be reached is reported there too.
    pub fn watch_endpoint(&mut self, endpoint: Endpoint) -> Result<()> {
        self.engine.call(|parts, interfaces| {
            let connected = dial::sending_channel(&mut parts.net, interfaces, endpoint);
            if parts.net.peers.get(endpoint)?.failure().is_some() { Ok(()) } else { connected.map(drop) }
        })
    }

    /// Gives the error that ended an endpoint, if one has: `PeerClosed` if the peer left in good order, and
    /// `PeerFailed` if it died. An endpoint that has been neither used nor [watched](Self::watch_endpoint) notices nothing.
    pub fn status(&mut self, endpoint: Endpoint) -> Result<()> {
        self.engine.parts_mut().0.net.peers.get(endpoint)?.failure().cloned().map_or(Ok(()), Err)
    }

    /// An endpoint that has ended, with the cause, after its last message has arrived. Each held endpoint is
    /// given once, and still has to be closed.
    #[inline]
    pub fn next_ended(&mut self) -> Option<(Endpoint, Error)> {
        let peers = &mut self.engine.parts_mut().0.net.peers;
        if peers.has_ended() { peers.next_ended() } else { None }
    }

    /// Tells which transport and protocols an endpoint uses, and why not the others. It connects if need be.
    /// Until a listener's owner has accepted, it would block.
    pub fn endpoint_info(&mut self, endpoint: Endpoint) -> Result<EndpointInfo> {
        self.engine.call(|parts, interfaces| {
            let info = dial::endpoint_info(&mut parts.net, interfaces, endpoint)?;
            let (channel, (gpu, others)) = (parts.net.peers.sending(endpoint), parts.split_gpu());
            Ok(EndpointInfo { gpu_staged: channel.and_then(|channel| gpu.why_staged(&others, channel)), ..info })
        })
    }

    /// Listens at a socket address; port 0 lets the system choose. One port is enough for all traffic both ways.
    pub fn listen(&mut self, address: SocketAddr) -> Result<Listener> {
        let inbox = self.parts().inbox.clone();
        Listener::bind(self.context(), address, move || inbox.call_attention())
    }

    /// Connects to a listener, given as a socket address or as `"HOST:PORT"`. It never blocks.
    ///
    /// The endpoint can be used at once; its operations wait until the listener's owner has accepted, or fail with
    /// `Rejected` or `Unreachable`. A [`flush`](Self::flush) waits for just that. On one host it moves to shared memory.
    pub fn connect_to(&mut self, listener: impl Into<Destination>, private_data: &[u8]) -> Result<Endpoint> {
        self.engine.call(|parts, interfaces| {
            let tcp = listener::tcp(&mut parts.net, interfaces, &parts.context, &parts.inbox)?;
            listener::connect_to(&mut parts.net, interfaces, tcp, listener.into(), private_data)
        })
    }

    /// Accepts a client, and gives the endpoint to it. If the two have no transport in common, the client is rejected.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<Endpoint> {
        self.engine.call(|parts, interfaces| {
            let tcp = listener::tcp(&mut parts.net, interfaces, &parts.context, &parts.inbox)?;
            listener::accept(&mut parts.net, interfaces, tcp, request)
        })
    }

    /// Closes an endpoint gracefully, without blocking. The handle is stale at once, and receives that name it are
    /// cancelled; sends, puts and gets go on.
    ///
    /// The request finishes when they have, and what was sent would arrive even if this process exited. For an idle
    /// endpoint that needs no call by the peer. A peer that we met at a listener then sees `PeerClosed`. One that
    /// has an endpoint of its own to our address sees the end of our stream, and `PeerClosed` when this worker or
    /// its process ends.
    ///
    /// A message that nobody receives holds the close up. To bound that, [set a deadline](Self::set_deadline) on the
    /// request: what is unfinished then is closed by force.
    pub fn close(&mut self, endpoint: Endpoint) -> Request {
        self.engine.call(|parts, interfaces| endpoint::close(parts, interfaces, endpoint))
    }

    /// Closes an endpoint by force. Its operations end with `Cancelled` before this returns, what was sent may be
    /// lost, and the peer sees `PeerFailed`. If the endpoint is held more than once, this only gives up a hold.
    /// An operation on GPU memory ends only when the device has finished with it.
    ///
    /// If both sides made their endpoints with [`connect`](Self::connect), the peer's goes on working. It ends only if a
    /// receive there names it, if the two have used their streams, if a receive here is in the midst of one of its
    /// messages, or if we have unflushed puts on their way as messages.
    pub fn abort(&mut self, endpoint: Endpoint) -> Result<()> {
        self.engine.call(|parts, interfaces| endpoint::abort(parts, interfaces, endpoint))
    }
}

/// Tagged and active messages.
impl Operations {
    /// Sends a tagged message. Messages on one endpoint match in the order sent.
    ///
    /// When it has finished, the message arrives with no further call here. A long one, or any beyond
    /// the receiver's budget, finishes only after a receive has matched it.
    #[inline(always)]
    pub fn tag_send(&mut self, endpoint: Endpoint, tag: u64, buffer: impl Into<Buffer>) -> Request {
        post::send(&mut self.engine, endpoint, Heading::tagged(tag), buffer.into(), Delivery::Auto)
    }

    /// [`tag_send`](Self::tag_send), which finishes only after a receive has matched.
    #[inline]
    pub fn tag_send_sync(&mut self, endpoint: Endpoint, tag: u64, buffer: impl Into<Buffer>) -> Request {
        Request::pending(post::send_synchronous(&mut self.engine, endpoint, tag, buffer.into()))
    }

    /// Sends a short tagged message that is finished on return, with no request, or does nothing.
    ///
    /// It fails with `TooLarge` from [`EndpointInfo::immediate_below`](crate::EndpointInfo::immediate_below)
    /// bytes on, and with `WouldBlock` while there is no room; past the receiver's budget, that lasts until
    /// it receives. On TCP each such message is a system call, where [`tag_send`](Self::tag_send) coalesces.
    #[inline(always)]
    pub fn try_tag_send<'a>(&mut self, endpoint: Endpoint, tag: u64, data: impl Into<View<'a>>) -> Result<()> {
        post::try_send(&mut self.engine, endpoint, Heading::tagged(tag), data.into())
    }

    /// Posts a receive. Receives match in the order posted.
    ///
    /// A message longer than the buffer fills it and gives `Truncated`, with the true length and tag in
    /// the outcome; the sender finishes as usual. For messages of unknown size use [`Buffer::growing`].
    #[inline(always)]
    pub fn tag_recv(&mut self, selector: impl Into<Selector>, buffer: impl Into<Buffer>) -> Request {
        post::receive(&mut self.engine, selector.into(), buffer.into())
    }

    /// Looks at the oldest waiting message that the selector accepts, and leaves it. It makes no progress.
    pub fn tag_probe(&mut self, selector: impl Into<Selector>) -> Option<Envelope> {
        let parts = self.engine.parts_mut().0;
        post::pattern(parts, selector.into()).ok().and_then(|pattern| parts.receives.unmatched_mut().probe(&pattern))
    }

    /// A matched probe: takes the oldest waiting message that the selector accepts out of matching.
    pub fn tag_claim(&mut self, selector: impl Into<Selector>) -> Option<Message> {
        let parts = self.engine.parts_mut().0;
        post::pattern(parts, selector.into())
            .ok()
            .and_then(|pattern| parts.receives.unmatched_mut().claim_match(&mut parts.requests, &pattern))
    }

    /// Receives a claimed message, or the data of an active message that its sender still has.
    pub fn receive(&mut self, message: Message, buffer: impl Into<Buffer>) -> Request {
        let handle = message.into_handle();
        let is_ours = self.parts().requests.issued(&handle).then_some(());
        let is_ours = is_ours.ok_or_else(|| error!(InvalidArgument, "the message is another worker's"));
        let buffer = match post::destination(&mut self.engine, buffer.into(), is_ours) {
            Ok(buffer) => buffer,
            Err((error, buffer)) => return Request::failed(error, buffer),
        };
        let parts = self.engine.parts_mut().0;
        parts.receives.receive_claimed(&mut parts.requests, &mut parts.net, handle.id(), buffer);
        post::fetch_now(&mut self.engine);
        Request::pending(handle)
    }

    /// Receives the data of an active message, whether that came along or its sender still has it.
    pub fn receive_into(&mut self, mut message: AmMessage, buffer: impl Into<Buffer>) -> Request {
        match message.take_rendezvous() {
            Some(data) => self.receive(data, buffer),
            None => gpu::store(&mut self.engine, buffer.into(), |buffer| message.store_in(buffer)),
        }
    }

    /// Drops one message that the selector accepts, now or when it comes: a reply that is no longer awaited, say.
    /// Its send finishes as usual.
    ///
    /// Until then it is a posted receive, which ends at `deadline` or with a peer that it names.
    pub fn tag_discard(&mut self, selector: impl Into<Selector>, deadline: Option<Instant>) {
        let request = self.tag_recv(selector, Buffer::empty());
        deadline.into_iter().for_each(|deadline| self.set_deadline(&request, deadline));
        let requests = &mut self.engine.parts_mut().0.requests;
        match requests.redeem(request) {
            Some(id) if requests[id].is_finished() => drop(requests.remove(id)),
            id => id.into_iter().for_each(|id| requests.detach(id)),
        }
    }

    /// Bounds what the program may keep of one peer's active messages. Each counts as its bytes plus
    /// [`RECORD`](crate::limits::RECORD), from its handler's call until it is dropped.
    ///
    /// Past `bytes`, that peer's next active message waits, with all that follows it on its endpoint, until half as much
    /// is kept. Other peers go on. What was under way still arrives, and a peer that uses only
    /// [`try_am_send`](Self::try_am_send) is first held up when it makes progress.
    ///
    /// By default there is no bound: with one, a program that keeps messages until a later one comes could hang.
    pub fn set_am_budget(&mut self, bytes: usize) {
        self.engine.parts_mut().0.receives.set_am_budget(bytes);
    }

    /// Gives up a claimed message, or the data of an active message, and has its send fail with an error of this kind.
    /// A send that has finished already hears nothing. A kind that speaks of a connection arrives as `Rejected`.
    pub fn refuse(&mut self, message: Message, kind: ErrorKind) {
        post::refuse(&mut self.engine, message, Refusal { kind, code: 0 });
    }

    /// Sends an active message to the peer's handler for `id`. The header is copied.
    ///
    /// The handlers of one endpoint's messages run in the order sent, whatever their ids and sizes.
    #[inline(always)]
    pub fn am_send(&mut self, endpoint: Endpoint, id: u32, header: &[u8], data: impl Into<Buffer>) -> Request {
        self.am_send_with(endpoint, id, header, data, Delivery::Auto)
    }

    /// [`am_send`](Self::am_send), with a choice of how the data goes.
    #[inline(always)]
    pub fn am_send_with(
        &mut self,
        endpoint: Endpoint,
        id: u32,
        header: &[u8],
        data: impl Into<Buffer>,
        delivery: Delivery,
    ) -> Request {
        match post::check_header(&self.engine, header) {
            Ok(()) => post::send(&mut self.engine, endpoint, Heading::active(id, header), data.into(), delivery),
            Err(error) => Request::failed(error, data.into()),
        }
    }

    /// Sends a short active message that is finished on return, as [`try_tag_send`](Self::try_tag_send) does.
    /// The header counts towards its size.
    #[inline(always)]
    pub fn try_am_send<'a>(
        &mut self,
        endpoint: Endpoint,
        id: u32,
        header: &[u8],
        data: impl Into<View<'a>>,
    ) -> Result<()> {
        post::check_header(&self.engine, header)?;
        post::try_send(&mut self.engine, endpoint, Heading::active(id, header), data.into())
    }
}

/// Put, get and atomics.
impl Operations {
    /// Reads a key that the endpoint's peer made with [`Region::pack_key`](crate::Region::pack_key). It connects, and
    /// never waits for the peer.
    pub fn unpack_key(&mut self, endpoint: Endpoint, bytes: &[u8]) -> Result<RemoteKey> {
        self.engine.call(|parts, interfaces| {
            let channel = dial::sending_channel(&mut parts.net, interfaces, endpoint)?;
            let path = parts.net.channels[channel].path();
            interfaces[path.transport].unpack_key(path.endpoint, bytes)
        })
    }

    /// [Revokes](Region::revoke) a region of our own, and succeeds when no further write can land in it, even if the
    /// writer is stopped or killed.
    ///
    /// A peer that maps the region can write until it drops its key. Until then this fails with `Unsupported` and that
    /// peer's process id, and may be called again. No peer maps a [window](Region::window).
    pub fn revoke(&mut self, region: &Region) -> Request {
        one_sided::revoke(region)
    }

    /// Writes the buffer at `offset` of the key's region.
    ///
    /// When it has finished the buffer is free. A [`flush`](Self::flush) shows that the target has the data, or
    /// refused it. A message sent later on the endpoint arrives after it.
    #[inline(always)]
    pub fn put(&mut self, endpoint: Endpoint, buffer: impl Into<Buffer>, key: &RemoteKey, offset: u64) -> Request {
        one_sided::put(&mut self.engine, endpoint, buffer.into(), key, offset)
    }

    /// A put that is finished on return, or does nothing. Unless the key is mapped, it must fit one frame.
    #[inline(always)]
    pub fn try_put<'a>(
        &mut self,
        endpoint: Endpoint,
        data: impl Into<View<'a>>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        let data = data.into();
        one_sided::at_once(
            &mut self.engine,
            endpoint,
            #[inline(always)]
            |direct| direct.put(data, key, offset, None),
        )
    }

    /// Fills the buffer from `offset` of the key's region. It does not see puts that are posted after it.
    #[inline(always)]
    pub fn get(&mut self, endpoint: Endpoint, buffer: impl Into<Buffer>, key: &RemoteKey, offset: u64) -> Request {
        one_sided::get(&mut self.engine, endpoint, buffer.into(), key, offset)
    }

    /// Puts every block of a batch, and finishes when the target has them all and the notification is sent.
    /// If any block is out of bounds, none is moved.
    pub fn put_batch(
        &mut self,
        endpoint: Endpoint,
        buffer: impl Into<Buffer>,
        key: &RemoteKey,
        batch: Batch,
    ) -> Request {
        one_sided::transfer(&mut self.engine, endpoint, Direction::FlushedPut, buffer.into(), key, batch)
    }

    /// Gets every block of a batch, and finishes when they are all here and the notification is sent.
    pub fn get_batch(
        &mut self,
        endpoint: Endpoint,
        buffer: impl Into<Buffer>,
        key: &RemoteKey,
        batch: Batch,
    ) -> Request {
        one_sided::transfer(&mut self.engine, endpoint, Direction::Get, buffer.into(), key, batch)
    }

    /// Applies an atomic operation without asking for the previous value. It finishes as a put does.
    #[inline(always)]
    pub fn atomic_post(&mut self, endpoint: Endpoint, atomic: Atomic, key: &RemoteKey, offset: u64) -> Request {
        one_sided::atomic(&mut self.engine, endpoint, atomic, key, offset, false)
    }

    /// An [`atomic_post`](Self::atomic_post) that is finished on return, or does nothing.
    #[inline(always)]
    pub fn try_atomic_post(&mut self, endpoint: Endpoint, atomic: Atomic, key: &RemoteKey, offset: u64) -> Result<()> {
        one_sided::at_once(
            &mut self.engine,
            endpoint,
            #[inline(always)]
            |direct| direct.post(atomic, key, offset, None),
        )
    }

    /// Applies an atomic operation, and gives the previous value as [`Outcome::value`](crate::Outcome::value).
    #[inline(always)]
    pub fn atomic_fetch(&mut self, endpoint: Endpoint, atomic: Atomic, key: &RemoteKey, offset: u64) -> Request {
        one_sided::atomic(&mut self.engine, endpoint, atomic, key, offset, true)
    }

    /// Finishes when the endpoint's earlier puts and atomics have changed the target's memory, its gets have
    /// finished, and its queued messages have left or been announced. It reports the first put or posted
    /// atomic that the target refused. It needs no answer unless operations went by message.
    ///
    /// It connects if need be, and so fails if the peer cannot be reached. Puts that were lost with a peer make every later
    /// flush fail.
    pub fn flush(&mut self, endpoint: Endpoint) -> Request {
        self.engine.call(|parts, interfaces| {
            // What a dropped put has borrowed is free when the flush has finished.
            cancel::reap(parts);
            schedule::flush(parts, interfaces, endpoint, true)
        })
    }

    /// [`flush`](Self::flush), for every endpoint that is connected and has not ended.
    pub fn flush_all(&mut self) -> Request {
        self.engine.call(|parts, interfaces| {
            cancel::reap(parts);
            let group = parts.requests.insert(Op::Group { left: 1 }, Buffer::empty(), 0).id();
            for endpoint in parts.net.peers.connected() {
                let flush = schedule::flush(parts, interfaces, endpoint, false);
                parts.requests.add_member(group, flush);
            }
            parts.requests.finish_member(group, Ok(()));
            Request::pending(parts.requests.handle(group, false))
        })
    }

    /// Orders the endpoint's earlier puts, gets and atomics before its later ones, on any region. It does not wait.
    pub fn fence(&mut self, endpoint: Endpoint) -> Result<()> {
        one_sided::fence(&mut self.engine, endpoint)
    }

    /// [`fence`](Self::fence), on each endpoint. It gives no order between endpoints.
    pub fn fence_all(&mut self) {
        // An endpoint that has ended has nothing left to order.
        self.parts().net.peers.connected().into_iter().for_each(|endpoint| _ = self.fence(endpoint));
    }
}

/// Byte streams.
impl Operations {
    /// Adds bytes to the stream to a peer. All endpoints between two workers that were made from addresses share one
    /// stream each way. It finishes as the reader makes room, or, once that has read nothing for half a second, as far as
    /// its budget allows. If it fails, [`Outcome::len`](crate::Outcome::len) bytes went.
    pub fn stream_send(&mut self, endpoint: Endpoint, buffer: impl Into<Buffer>) -> Request {
        post::write_stream(&mut self.engine, endpoint, StreamId::FIRST, buffer.into())
    }

    /// Ends the stream to a peer, after what was sent. The endpoint stays open for everything else.
    pub fn stream_shutdown(&mut self, endpoint: Endpoint) -> Request {
        post::enqueue(
            &mut self.engine,
            endpoint,
            Work::Plain(Op::StreamEnding(StreamId::FIRST), Queue::Stream),
            Buffer::empty(),
        )
    }

    /// Adds as many bytes to the stream as can be finished on return, and counts them. With no room it would block.
    pub fn try_stream_send<'a>(&mut self, endpoint: Endpoint, data: impl Into<View<'a>>) -> Result<usize> {
        self.engine.call(|parts, interfaces| {
            let channel = fallback::sending_channel(&mut parts.net, interfaces, endpoint)?;
            let interface = &mut interfaces[parts.net.channels[channel].path().transport];
            stream::write::try_write(&mut parts.net, interface, channel, data.into())
        })
    }

    /// Reads at least one byte of a peer's stream. A length of zero is the stream's orderly end.
    pub fn stream_recv(&mut self, endpoint: Endpoint, buffer: impl Into<Buffer>) -> Request {
        post::read_stream(&mut self.engine, endpoint, StreamId::FIRST, buffer.into(), false)
    }

    /// Fills the buffer from a peer's stream. If the stream ends first, it fails with `PeerClosed`.
    pub fn stream_recv_exact(&mut self, endpoint: Endpoint, buffer: impl Into<Buffer>) -> Request {
        post::read_stream(&mut self.engine, endpoint, StreamId::FIRST, buffer.into(), true)
    }

    /// Reads what has arrived of a peer's stream, and counts it. Zero is the stream's end; with nothing there it would block.
    pub fn try_stream_recv<'a>(&mut self, endpoint: Endpoint, to: impl Into<ViewMut<'a>>) -> Result<usize> {
        post::try_read_stream(&mut self.engine, endpoint, StreamId::FIRST, to.into())
    }

    /// The endpoints whose streams have unread bytes, and how many.
    pub fn readable_streams(&self) -> impl Iterator<Item = (Endpoint, usize)> {
        let first = self.parts().streams.readable().filter(|&(_, stream, _)| stream == StreamId::FIRST);
        first.map(|(peer, _, len)| (self.parts().net.peers[peer].endpoint(), len))
    }
}

/// Requests.
impl Operations {
    /// Gives a request's outcome if it has finished. It makes no progress.
    ///
    /// Asking again, or asking another worker, gives an outcome with the error `InvalidArgument`.
    #[inline(always)]
    pub fn test(&mut self, request: &mut Request) -> Option<Outcome> {
        self.engine.parts_mut().0.requests.test(request)
    }

    /// Whether [`test`](Self::test) would give an outcome.
    #[inline(always)]
    pub fn is_finished(&mut self, request: &Request) -> bool {
        self.parts().requests.unfinished(request).is_none()
    }

    /// Has [`next_finished`](Self::next_finished) give `token` once the request has finished, which may be now.
    /// This replaces an earlier token.
    #[inline(always)]
    pub fn watch(&mut self, request: &Request, token: u64) {
        let requests = &mut self.engine.parts_mut().0.requests;
        match requests.unfinished(request) {
            Some(id) => drop(requests.set_notify(id, Notify::Token(token))),
            None => self.engine.call(|parts, _| parts.requests.tokens().push(Finish::Watched(token))),
        }
    }

    /// The token of a watched request that has finished, in the order that they did.
    #[inline]
    pub fn next_finished(&mut self) -> Option<u64> {
        // A caller that posts raw receives asks by another call.
        let Finish::Watched(token) = self.engine.parts_mut().0.requests.tokens().pop()? else { return None };
        Some(token)
    }

    /// Does what dropping the request does, at once and without a lock.
    #[inline]
    pub fn release(&mut self, request: Request) {
        if let Some(id) = self.engine.parts_mut().0.requests.redeem(request) {
            self.engine.call(|parts, _| cancel::abandon(parts, id));
        }
    }

    /// Stops an operation, if it can still be as though it had never been posted. It needs nothing of the peer.
    ///
    /// That holds for a receive that has not matched, and a send that is queued or only announced. A receive
    /// that matched a send as it was being cancelled goes back to waiting, and may then get a later message
    /// than a receive that was posted after it.
    pub fn cancel(&mut self, request: &Request) -> Cancel {
        let Some(id) = self.parts().requests.unfinished(request) else { return Cancel::Finished };
        self.engine.call(|parts, interfaces| cancel::cancel(parts, interfaces, id, ErrorKind::Cancelled.into()))
    }

    /// Ends the request with `TimedOut` at `deadline`, whatever the peer is doing, and frees its buffer.
    ///
    /// What can be cancelled is. Beyond that, a message that was partly sent is withdrawn unless the receiver has
    /// copied the rest, and one that was partly received waits for another receive. A put, an atomic or a message
    /// that had left may still take effect.
    /// On verbs, ending a send that the receiver's device is reading fails the endpoint.
    /// A receive, a put or a get on whose buffer its own device works ends when the device has finished.
    pub fn set_deadline(&mut self, request: &Request, deadline: Instant) {
        if let Some(id) = self.parts().requests.unfinished(request) {
            self.engine.set_deadline(id, deadline);
        }
    }
}

impl fmt::Debug for Operations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({:016x})", self.address().id())
    }
}
