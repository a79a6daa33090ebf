//! What the C interface and the tests need beyond the documented API. It may change in any release.
//!
//! `use ucp::raw::*` brings in every extension trait. A method is `unsafe` if a wrong call could cause undefined
//! behaviour.

use std::num::NonZeroU32;

use ucs::{AsyncContext, ErrorKind, Result, Settings, View, ViewMut};
use uct::MemoryDomain;
use uct::raw::RawMemoryDomain;

pub use crate::buffer::RawDestination;
use crate::engine::connection::{Queue, dial};
pub use crate::engine::fast::{CachedEndpoint, Receipt};
pub use crate::engine::recv::SpareMessage;
use crate::engine::recv::{RawReceive, store_with_care};
pub use crate::engine::request::Filled;
use crate::engine::request::{Finish, Op};
use crate::engine::schedule::Work;
use crate::engine::send::Heading;
use crate::engine::{Conventions, Likely, Parts, fast};
use crate::ids::{ClaimId, Id, StreamId};
use crate::matching::Pattern;
use crate::operations::post;
pub use crate::spares::Spares;
use crate::wire::{Control, Refusal};
use crate::{
    AmMessage, Buffer, Context, Delivery, Endpoint, Envelope, GpuBuffer, Message, Operations, Outcome, Request,
    Selector, Worker, WorkerBuilder, gpu, limits,
};

/// The pinned host memory that a worker has for one GPU.
pub const GPU_STAGING: usize = limits::GPU_STAGING;
/// The puts or gets on GPU regions that one connection has under way.
pub const GPU_OPERATIONS: usize = limits::GPU_OPERATIONS;
/// The mappings of peers' GPU memory that a process keeps.
pub const GPU_MAPPINGS: usize = limits::GPU_MAPPINGS;

/// What has finished.
#[derive(Debug)]
pub enum Finished {
    /// A request that was [watched](Operations::watch) by this token.
    Watched(u64),
    /// A *raw* receive or synchronous send, which is one that has no [`Request`], for a caller with handles of its own.
    Raw(Filled, Result<()>),
}

/// The number of a claimed message that has no [`Message`]. To use one that has ended is a panic, or reaches a later message.
#[derive(Clone, Copy, Debug)]
pub struct RawClaim(pub NonZeroU32);

/// More of [`Context`].
pub trait RawContext: Sized {
    /// For the simulation, which polls `events` itself.
    fn with_async_context(settings: Settings, events: AsyncContext) -> Result<Self>;
}

impl RawContext for Context {
    fn with_async_context(settings: Settings, events: AsyncContext) -> Result<Self> {
        Self::on(MemoryDomain::with_async_context(settings, events)?)
    }
}

/// Whether a process on this host could come to use a GPU. It loads nothing.
pub fn gpu_is_installed() -> bool {
    gpu::is_installed()
}

/// Whether this process has loaded a GPU's driver. It loads nothing.
pub fn gpu_is_loaded() -> bool {
    gpu::loaded().is_some()
}

/// Whether an address is GPU memory. The driver [is loaded](gpu_is_loaded).
pub fn is_gpu_memory(address: u64) -> bool {
    gpu::loaded().is_some_and(|driver| driver.owns(address))
}

/// Whether an address is GPU memory that the processor can reach too.
pub fn is_managed_memory(address: u64) -> bool {
    gpu::loaded().is_some_and(|driver| driver.is_managed(address))
}

/// The name of each GPU, by its ordinal. It loads the driver, and makes no context.
pub fn gpus() -> Result<Vec<String>> {
    gpu::open()?.devices()
}

/// [`GpuBuffer::from_raw`] for one operation, which no peer's mapping outlasts.
///
/// # Safety
/// As for `from_raw`, but only until that operation has ended.
pub unsafe fn gpu_memory_for_one_operation(address: u64, len: usize) -> Result<GpuBuffer> {
    // SAFETY: the caller's promise.
    unsafe { GpuBuffer::for_one_operation(address, len) }
}

/// The ordinal of the device of this thread's current context, if it has one.
pub fn current_gpu() -> Option<u32> {
    gpu::loaded()?.current_device()
}

/// More of [`WorkerBuilder`].
pub trait RawWorkerBuilder {
    /// Follows UCX where the Rust API differs: a forced close never ends the peer's own endpoint, a graceful one does
    /// not wait long for a message's receive, and unread stream bytes are buffered at once.
    fn ucx_conventions(self) -> Self;
}

impl RawWorkerBuilder for WorkerBuilder {
    fn ucx_conventions(self) -> Self {
        self.conventions(Conventions::Ucx)
    }
}

/// What progress may find without a whole round.
#[derive(Clone, Copy, Debug)]
pub enum Shortcut {
    /// A tagged message for which a receive waits.
    Expected,
    /// An active message.
    Active,
    /// What has [finished](RawOperations::next_end) outside progress.
    Finished,
}

/// More of [`Worker`]: the parts of [`progress`](Worker::progress).
pub trait RawWorker {
    /// True only if progress would find nothing to do, and nothing waits to be reported.
    fn is_idle(&mut self) -> bool;

    /// What is worth a try in place of a round.
    fn shortcut(&self) -> Option<Shortcut>;

    /// Counts a call that has taken [`Shortcut::Finished`], so that whole rounds still come.
    fn note_shortcut(&mut self);

    /// `Some(true)` means that it has ended a receive. A raw one comes here in place of
    /// [`next_end`](RawOperations::next_end). After `Some(false)` a try without `SHORT` may succeed.
    fn progress_by_shortcut<const SHORT: bool>(&mut self, filled: &mut Option<Filled>) -> Option<bool>;

    /// The same for an active message, which comes to `taken` in the box of `spare`.
    fn active_by_shortcut<const SHORT: bool>(
        &mut self,
        spare: &mut Option<SpareMessage>,
        taken: &mut Option<Box<AmMessage>>,
    ) -> Option<bool>;

    /// What follows if neither has done anything: a round, unless one frame of another kind ends it. It runs no handler.
    fn progress_in_full(&mut self) -> usize;

    /// Whether an active message waits for a handler.
    fn has_active_messages(&self) -> bool;

    /// Takes the oldest, of which there must be one, into a box that does not move its bytes.
    fn take_active_message(&mut self, spare: Option<SpareMessage>) -> Box<AmMessage>;

    /// Drops an active message, for less than `drop` costs, and keeps its box.
    fn recycle_active_message(&mut self, message: Box<AmMessage>) -> SpareMessage;

    /// [`arm`](Worker::arm), for a caller that sleeps with no call between.
    fn arm_once(&mut self) -> Result<bool>;
}

impl RawWorker for Worker {
    #[inline(always)]
    fn progress_by_shortcut<const SHORT: bool>(&mut self, filled: &mut Option<Filled>) -> Option<bool> {
        let (parts, interfaces) = self.engine().parts_mut();
        fast::take_raw::<SHORT>(parts, interfaces, filled)
    }

    #[inline(always)]
    fn active_by_shortcut<const SHORT: bool>(
        &mut self,
        spare: &mut Option<SpareMessage>,
        taken: &mut Option<Box<AmMessage>>,
    ) -> Option<bool> {
        let (parts, interfaces) = self.engine().parts_mut();
        let is_filled = fast::take_active::<SHORT>(parts, interfaces, spare.as_mut()?)?;
        *taken = spare.take_if(|_| is_filled).map(SpareMessage::into_message);
        Some(is_filled)
    }

    #[inline]
    fn shortcut(&self) -> Option<Shortcut> {
        let Parts { shortcut, requests, .. } = self.parts();
        if requests.has_tokens() {
            return shortcut.is_allowed().then_some(Shortcut::Finished);
        }
        match shortcut.likely()?.0 {
            Likely::Expected => Some(Shortcut::Expected),
            Likely::Active => Some(Shortcut::Active),
            Likely::Other | Likely::Backlog => None,
        }
    }

    #[inline(always)]
    fn is_idle(&mut self) -> bool {
        self.engine().is_idle()
    }

    #[inline]
    fn note_shortcut(&mut self) {
        self.engine().parts_mut().0.shortcut.note_use();
    }

    #[inline(always)]
    fn progress_in_full(&mut self) -> usize {
        let count = self.engine().advance();
        self.engine().end_round(count)
    }

    #[inline(always)]
    fn take_active_message(&mut self, spare: Option<SpareMessage>) -> Box<AmMessage> {
        self.engine().parts_mut().0.receives.mailbox().take_boxed(spare)
    }

    #[inline(always)]
    fn recycle_active_message(&mut self, message: Box<AmMessage>) -> SpareMessage {
        self.engine().parts_mut().0.receives.recycle(message)
    }

    #[inline]
    fn has_active_messages(&self) -> bool {
        self.has_active_messages()
    }

    fn arm_once(&mut self) -> Result<bool> {
        self.arm_to_sleep()
    }
}

/// More of [`Operations`].
pub trait RawOperations {
    /// A part of [`try_tag_send`](Operations::try_tag_send): it takes only what a ring does at once. With `SHORT` it makes
    /// no call, and so declines more.
    fn tag_in_ring<const SHORT: bool>(&mut self, to: &CachedEndpoint, tag: u64, data: View<'_>) -> bool;

    /// Whether operations wait in an endpoint's queue, so that no `try_` call would succeed.
    fn has_queue(&self, endpoint: Endpoint) -> bool;

    /// Whether an endpoint leads to this worker itself.
    fn is_to_self(&mut self, endpoint: Endpoint) -> bool;

    /// For such an endpoint: ends the raw receive that waits for a message, if nothing is in the way. That end is
    /// not reported again.
    fn tag_to_self(&mut self, to: &CachedEndpoint, tag: u64, data: View<'_>) -> Option<Filled>;

    /// [`tag_in_ring`](Self::tag_in_ring), for an active message with no header.
    fn am_in_ring<const SHORT: bool>(&mut self, to: &CachedEndpoint, id: u32, data: View<'_>) -> bool;

    /// [`tag_send`](Operations::tag_send), with a choice of how the data goes.
    fn tag_send_with(&mut self, endpoint: Endpoint, tag: u64, buffer: Buffer, delivery: Delivery) -> Request;

    /// [`tag_send_sync`](Operations::tag_send_sync), for a message that leaves at once in one frame. Its end is reported as
    /// a [raw](Finished::Raw) one. Otherwise it does nothing, and tells so.
    fn send_sync_raw(&mut self, to: &CachedEndpoint, tag: u64, buffer: Buffer, token: u64) -> bool;

    /// Changes [`WorkerBuilder::failover`] for the endpoints that are made from now on, and tells what it was.
    fn set_failover(&mut self, enabled: bool) -> bool;

    /// How a message of `len` bytes should go if its sender will wait for it before it receives.
    fn buffered_delivery(&self, len: usize) -> Delivery;

    /// Whether a `try_` call would put its bytes in the ring or the kernel, and not leave them with the async thread.
    /// It connects if need be.
    fn is_established(&mut self, endpoint: Endpoint) -> Result<bool>;

    /// Posts a [raw](Finished::Raw) receive, and gives the number that cancels it. It makes no call, and so declines
    /// unless the receive has only to wait.
    fn post_raw(&mut self, tag: u64, mask: u64, to: RawDestination, token: u64) -> Option<u64>;

    /// Whether a tagged message may wait for a receive, so that `post_raw` would decline.
    fn has_unexpected(&self) -> bool;

    /// Whether a receive would accept the oldest waiting message, or `None` if there is none. It is only a hint.
    fn accepts_first(&self, tag: u64, mask: u64) -> Option<bool>;

    /// Copies that message, if it is accepted and short, and fits.
    fn receive_first(&mut self, tag: u64, mask: u64, to: RawDestination) -> Option<Envelope>;

    /// Whether no message and no receive waits, and the next message has likely come to its ring. It is only a hint.
    fn is_behind_sender(&self) -> bool;

    /// Copies that message, if it is there and accepted, and fits.
    fn receive_from_ring<const SHORT: bool>(&mut self, tag: u64, mask: u64, to: RawDestination) -> Option<Envelope>;

    /// `post_raw`, which makes calls and so declines less. It copies a message that has all arrived at once.
    fn receive_raw(&mut self, tag: u64, mask: u64, to: RawDestination, token: u64) -> Receipt;

    /// Ends a raw receive that has no message, and tells whether it did. That end is not reported.
    fn cancel_raw(&mut self, number: u64) -> bool;

    /// Takes the place of [`next_finished`](Operations::next_finished), for a caller that posts raw receives.
    fn next_end(&mut self) -> Option<Finished>;

    /// Whether that would give one.
    fn has_finished(&self) -> bool;

    /// How many it would give.
    fn count_finished(&mut self) -> usize;

    /// [`tag_claim`](Operations::tag_claim), with no request. The claim lasts until it is received or adopted.
    fn claim_raw(&mut self, tag: u64, mask: u64) -> Option<(RawClaim, Envelope)>;

    /// Whether all of its message is here, so that [`receive`](Operations::receive) finishes at once.
    fn has_arrived(&self, claim: RawClaim) -> bool;

    /// Copies its message and ends it, if all of that is here and fits.
    fn receive_claim(&mut self, claim: RawClaim, to: RawDestination) -> Option<Envelope>;

    /// Makes it an ordinary claim.
    fn adopt_claim(&mut self, claim: RawClaim) -> Message;

    /// Waits until GPUs have finished with the buffers of all operations that have ended. None may wait for a stream.
    fn await_settling(&mut self);

    /// Copies bytes that are at hand to a buffer, which may be GPU memory, as a receive would.
    fn store(&mut self, bytes: &[u8], buffer: Buffer) -> Request;

    /// [`refuse`](Operations::refuse), with a code that the send's [`Outcome::value`] gets in its low half.
    fn refuse_with_code(&mut self, message: Message, kind: ErrorKind, code: i32);

    /// [`stream_send`](Operations::stream_send), on one of many streams. The documented calls use number zero.
    fn send_on_stream(&mut self, endpoint: Endpoint, stream: u64, buffer: Buffer) -> Request;

    /// A part of that: it takes only what a ring does at once.
    fn stream_in_ring(&mut self, endpoint: Endpoint, stream: u64, data: View<'_>) -> bool;

    /// [`stream_recv`](Operations::stream_recv) or its exact form, likewise.
    fn read_from_stream(&mut self, endpoint: Endpoint, stream: u64, buffer: Buffer, is_exact: bool) -> Request;

    /// [`try_stream_recv`](Operations::try_stream_recv), likewise.
    fn try_read_from_stream(&mut self, endpoint: Endpoint, stream: u64, to: ViewMut<'_>) -> Result<usize>;

    /// The unread bytes of one stream.
    fn unread_in_stream(&mut self, endpoint: Endpoint, stream: u64) -> usize;

    /// The endpoint and number of each stream that has unread bytes.
    fn all_readable_streams(&self) -> impl Iterator<Item = (Endpoint, u64)>;

    /// Cancels the reads of the stream `read`, and drops what it brings from now on. If the peer is connected, it also
    /// ends the stream `written`, after what was sent.
    fn close_streams(&mut self, endpoint: Endpoint, read: u64, written: u64);

    /// What the worker has asked of its RDMA device, if it has one.
    fn device_counters(&mut self) -> Option<uct::DeviceCounters>;

    /// Panics unless all that the worker keeps agrees. It takes time in proportion to that.
    fn check_invariants(&mut self);
}

impl RawOperations for Operations {
    #[inline(always)]
    fn tag_in_ring<const SHORT: bool>(&mut self, to: &CachedEndpoint, tag: u64, data: View<'_>) -> bool {
        let (parts, interfaces) = self.engine().parts_mut();
        fast::send_to_cached::<SHORT>(&mut parts.net, interfaces, to, Heading::tagged(tag), data)
    }

    #[inline]
    fn has_queue(&self, endpoint: Endpoint) -> bool {
        let net = &self.parts().net;
        net.channels.get(net.peers.sending(endpoint)).is_some_and(|channel| channel.head(Queue::Ordered).is_some())
    }

    fn is_to_self(&mut self, endpoint: Endpoint) -> bool {
        self.engine().parts_mut().0.net.is_own(endpoint)
    }

    #[inline(always)]
    fn tag_to_self(&mut self, to: &CachedEndpoint, tag: u64, data: View<'_>) -> Option<Filled> {
        self.engine().call(
            #[inline(always)]
            |parts, interfaces| fast::send_to_self(parts, interfaces, to, tag, data),
        )
    }

    #[inline(always)]
    fn am_in_ring<const SHORT: bool>(&mut self, to: &CachedEndpoint, id: u32, data: View<'_>) -> bool {
        let (parts, interfaces) = self.engine().parts_mut();
        fast::send_to_cached::<SHORT>(&mut parts.net, interfaces, to, Heading::active(id, &[]), data)
    }

    #[inline(always)]
    fn tag_send_with(&mut self, endpoint: Endpoint, tag: u64, buffer: Buffer, delivery: Delivery) -> Request {
        post::send(self.engine(), endpoint, Heading::tagged(tag), buffer, delivery)
    }

    #[inline(always)]
    fn send_sync_raw(&mut self, to: &CachedEndpoint, tag: u64, buffer: Buffer, token: u64) -> bool {
        self.engine().call(
            #[inline(always)]
            |parts, interfaces| fast::send_synchronous(parts, interfaces, to, tag, buffer, token),
        )
    }

    fn set_failover(&mut self, enabled: bool) -> bool {
        self.engine().parts_mut().0.net.set_failover(enabled)
    }

    fn buffered_delivery(&self, len: usize) -> Delivery {
        let is_chosen =
            [true, false].iter().any(|&intra| self.context().settings().rendezvous_threshold_for(intra).is_some());
        if len < limits::EAGER && !is_chosen { Delivery::Eager } else { Delivery::Auto }
    }

    fn is_established(&mut self, endpoint: Endpoint) -> Result<bool> {
        self.engine().call(|parts, interfaces| {
            let channel = dial::sending_channel(&mut parts.net, interfaces, endpoint)?;
            let (path, is_up) = (parts.net.channels[channel].path(), parts.net.channels[channel].is_up());
            Ok(is_up && uct::raw::RawOperations::is_established(&mut *interfaces[path.transport], path.endpoint))
        })
    }

    #[inline(always)]
    fn post_raw(&mut self, tag: u64, mask: u64, to: RawDestination, token: u64) -> Option<u64> {
        fast::post_raw(self.engine().parts_mut().0, Pattern { tag, mask, source: 0 }, RawReceive { to, token })
    }

    #[inline]
    fn has_unexpected(&self) -> bool {
        self.parts().receives.unmatched().has_queued() || self.parts().inbox.has_abandoned()
    }

    #[inline(always)]
    fn accepts_first(&self, tag: u64, mask: u64) -> Option<bool> {
        self.parts().receives.unmatched().accepts_first(&Pattern { tag, mask, source: 0 })
    }

    #[inline(always)]
    fn receive_first(&mut self, tag: u64, mask: u64, to: RawDestination) -> Option<Envelope> {
        fast::receive_first(self.engine().parts_unless_armed()?, Pattern { tag, mask, source: 0 }, to)
    }

    #[inline(always)]
    fn is_behind_sender(&self) -> bool {
        self.parts().shortcut.is_one_way() && self.parts().receives.is_empty()
    }

    #[inline(always)]
    fn receive_from_ring<const SHORT: bool>(&mut self, tag: u64, mask: u64, to: RawDestination) -> Option<Envelope> {
        let (parts, interfaces) = self.engine().parts_mut();
        fast::receive_from_ring::<SHORT>(parts, interfaces, Pattern { tag, mask, source: 0 }, to)
    }

    #[inline(always)]
    fn receive_raw(&mut self, tag: u64, mask: u64, to: RawDestination, token: u64) -> Receipt {
        self.engine().call(
            #[inline(always)]
            |parts, interfaces| {
                fast::receive_raw(parts, interfaces, Pattern { tag, mask, source: 0 }, RawReceive { to, token })
            },
        )
    }

    fn cancel_raw(&mut self, number: u64) -> bool {
        let Parts { receives, requests, .. } = self.engine().parts_mut().0;
        receives.posted().remove_raw(requests, number)
    }

    #[inline(always)]
    fn next_end(&mut self) -> Option<Finished> {
        let requests = &mut self.engine().parts_mut().0.requests;
        Some(match requests.tokens().pop()? {
            Finish::Filled(filled) => Finished::Raw(filled, Ok(())),
            Finish::Watched(token) => Finished::Watched(token),
            Finish::Adopted(token, id) => {
                let Outcome { result, tag, len, .. } = requests.remove(id);
                Finished::Raw(Filled { token, tag, len }, result)
            }
        })
    }

    #[inline]
    fn has_finished(&self) -> bool {
        self.parts().requests.has_tokens()
    }

    #[inline]
    fn count_finished(&mut self) -> usize {
        self.engine().parts_mut().0.requests.tokens().len()
    }

    #[inline(always)]
    fn claim_raw(&mut self, tag: u64, mask: u64) -> Option<(RawClaim, Envelope)> {
        let parts = self.engine().parts_mut().0;
        let pattern = post::pattern(parts, Selector::masked(tag, mask)).ok()?;
        parts.receives.unmatched_mut().claim_raw(&pattern).map(|(claim, envelope)| (RawClaim(claim.number()), envelope))
    }

    fn has_arrived(&self, claim: RawClaim) -> bool {
        self.parts().receives.unmatched().is_whole(ClaimId::new(claim.0))
    }

    #[inline(always)]
    fn receive_claim(&mut self, claim: RawClaim, to: RawDestination) -> Option<Envelope> {
        self.engine().call(
            #[inline(always)]
            |parts, _| parts.receives.unmatched_mut().take_raw(&mut parts.net, ClaimId::new(claim.0), to.view_mut()),
        )
    }

    fn adopt_claim(&mut self, claim: RawClaim) -> Message {
        let Parts { receives, requests, .. } = self.engine().parts_mut().0;
        receives.unmatched_mut().adopt(requests, ClaimId::new(claim.0))
    }

    fn await_settling(&mut self) {
        crate::operations::gpu::await_settling(self.engine());
    }

    fn store(&mut self, bytes: &[u8], buffer: Buffer) -> Request {
        crate::operations::gpu::store(self.engine(), buffer, |buffer| {
            let mut outcome = Outcome::new(Ok(()), buffer, bytes.len());
            store_with_care(&mut outcome, bytes);
            outcome
        })
    }

    fn refuse_with_code(&mut self, message: Message, kind: ErrorKind, code: i32) {
        post::refuse(self.engine(), message, Refusal { kind, code });
    }

    fn send_on_stream(&mut self, endpoint: Endpoint, stream: u64, buffer: Buffer) -> Request {
        post::write_stream(self.engine(), endpoint, StreamId(stream), buffer)
    }

    #[inline(always)]
    fn stream_in_ring(&mut self, endpoint: Endpoint, stream: u64, data: View<'_>) -> bool {
        let (parts, interfaces) = self.engine().parts_mut();
        fast::stream_in_ring(&mut parts.net, interfaces, endpoint, StreamId(stream), data)
    }

    fn read_from_stream(&mut self, endpoint: Endpoint, stream: u64, buffer: Buffer, is_exact: bool) -> Request {
        post::read_stream(self.engine(), endpoint, StreamId(stream), buffer, is_exact)
    }

    fn try_read_from_stream(&mut self, endpoint: Endpoint, stream: u64, to: ViewMut<'_>) -> Result<usize> {
        post::try_read_stream(self.engine(), endpoint, StreamId(stream), to)
    }

    fn unread_in_stream(&mut self, endpoint: Endpoint, stream: u64) -> usize {
        let parts = self.engine().parts_mut().0;
        if parts.net.peers.get(endpoint).is_ok() {
            parts.streams.unread_in(endpoint.peer(), StreamId(stream))
        } else {
            0
        }
    }

    fn all_readable_streams(&self) -> impl Iterator<Item = (Endpoint, u64)> {
        self.parts().streams.readable().map(|(peer, stream, _)| (self.parts().net.peers[peer].endpoint(), stream.0))
    }

    fn close_streams(&mut self, endpoint: Endpoint, read: u64, written: u64) {
        let parts = self.engine().parts_mut().0;
        let Ok(peer) = parts.net.peers.get(endpoint) else { return };
        let (sending, any, stream) = (peer.sending(), peer.channels().first().copied(), StreamId(written));
        parts.streams.close(&mut parts.requests, &mut parts.net, endpoint.peer(), StreamId(read), true);
        if sending.is_some() {
            let end = post::enqueue(
                self.engine(),
                endpoint,
                Work::Plain(Op::StreamEnding(stream), Queue::Stream),
                Buffer::empty(),
            );
            self.release(end);
        } else if let Some(channel) = any {
            self.engine().call(|parts, interfaces| {
                parts.net.channels.notify_now(interfaces, channel, Control::StreamEnd { stream })
            });
        }
    }

    fn device_counters(&mut self) -> Option<uct::DeviceCounters> {
        self.engine().parts().1.iter().find_map(|(_, interface)| interface.device_counters())
    }

    fn check_invariants(&mut self) {
        self.engine().parts_mut().0.check_invariants();
    }
}
