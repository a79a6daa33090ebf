//! Tagged messages: the calls.

use ucs::{Result, View, error};

use super::inbound::{Arrival, Body};
use super::slots::Op;
use super::{Delivery, Endpoint, NONE, Operations, State};
use crate::matching::Pattern;
use crate::worker::Ticket;
use crate::{Buffer, Request};

/// Which messages a receive or a probe accepts. A `u64` converts into the selector of exactly that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    tag: u64,
    mask: u64,
    source: Option<Endpoint>,
}

impl Selector {
    /// Every message.
    pub const ANY: Self = Self::masked(0, 0);

    /// Messages with exactly this tag.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }

    /// Messages whose tags equal `tag` in the bits that `mask` has set.
    #[inline]
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag, mask, source: None }
    }

    /// Only those of one peer. Such a receive fails when that peer has ended and has no message for it.
    #[inline]
    pub const fn sent_by(self, source: Endpoint) -> Self {
        Self { source: Some(source), ..self }
    }
}

impl From<u64> for Selector {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// What is known of a message apart from its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Its tag. The data of an active message has none that means anything.
    pub tag: u64,
    /// Its true length.
    pub len: usize,
    /// Its sender.
    pub source: Endpoint,
}

/// A message that only [`receive`](Operations::receive) can get.
///
/// Dropping a tagged one puts it back in its place. Dropping an active message's data declines it, and its sender finishes.
pub struct Message {
    ticket: Ticket,
    envelope: Envelope,
}

impl Message {
    /// Its tag, length and sender.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }
}

impl std::fmt::Debug for Message {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Message").field(&self.envelope).finish()
    }
}

impl Arrival {
    fn envelope(&self) -> Envelope {
        Envelope { tag: self.label.tag, len: self.len, source: self.source }
    }
}

impl State {
    pub(super) fn hold(&mut self, arrival: Arrival) -> Message {
        let envelope = arrival.envelope();
        let id = self.slots.insert(Op::Held(Box::new(arrival)), Buffer::empty(), 0).id;
        Message { ticket: self.ticket(id, true), envelope }
    }

    pub(super) fn release_held(&mut self, id: u64) {
        match std::mem::replace(&mut self.slots.at(id).op, Op::Finished) {
            Op::Held(arrival) => match arrival.body {
                Body::Coming(entry) if !self.has_place(entry) => self.discard(entry),
                _ => self.rematch(*arrival),
            },
            _ => unreachable!("only a held message is released"),
        }
    }

    #[inline(always)]
    fn pattern(&mut self, selector: Selector) -> Result<Pattern> {
        self.reap();
        let source = match selector.source {
            Some(source) => self.peer(source)?.id,
            None => 0,
        };
        Ok(Pattern { tag: selector.tag, mask: selector.mask, source })
    }
}

impl Operations {
    /// Sends a tagged message. Messages on one endpoint match in the order sent.
    ///
    /// When it has finished, the message arrives with no further call here. A long one, or any beyond
    /// the receiver's budget, finishes only after a receive has matched it.
    #[inline(always)]
    pub fn tag_send(&mut self, endpoint: Endpoint, tag: u64, buffer: impl Into<Buffer>) -> Request {
        self.post_send(endpoint, false, tag, &[], buffer.into(), Delivery::Auto)
    }

    /// [`tag_send`](Self::tag_send), which finishes only after a receive has matched.
    pub fn tag_send_sync(&mut self, endpoint: Endpoint, tag: u64, buffer: impl Into<Buffer>) -> Request {
        self.queue_send(endpoint, false, tag, &[], buffer.into(), Delivery::Auto, true)
    }

    /// Sends a short tagged message that is finished on return, with no request, or does nothing.
    ///
    /// It fails with `TooLarge` from [`EndpointInfo::immediate_below`](crate::EndpointInfo::immediate_below)
    /// bytes on, and with `WouldBlock` while there is no room; past the receiver's budget, that lasts until
    /// it receives. On TCP each such message is a system call, where [`tag_send`](Self::tag_send) coalesces.
    #[inline(always)]
    pub fn try_tag_send<'a>(&mut self, endpoint: Endpoint, tag: u64, data: impl Into<View<'a>>) -> Result<()> {
        self.try_send(endpoint, false, tag, &[], data.into())
    }

    /// Posts a receive. Receives match in the order posted.
    ///
    /// A message longer than the buffer fills it and gives `Truncated`, with the true length and tag in
    /// the outcome; the sender finishes as usual. For messages of unknown size use [`Buffer::growing`].
    #[inline(always)]
    pub fn tag_recv(&mut self, selector: impl Into<Selector>, buffer: impl Into<Buffer>) -> Request {
        let (selector, buffer) = (selector.into(), buffer.into());
        let pattern = match buffer.check_writable().and_then(|()| self.state.pattern(selector)) {
            Ok(pattern) => pattern,
            Err(error) => return Request::failed(error, buffer),
        };
        let order = self.state.tick();
        let slot = self.state.slots.insert(Op::Posted, buffer, 0);
        (slot.pattern, slot.order) = (pattern, order);
        let id = slot.id;
        if self.state.unexpected.is_empty() || !self.take_unexpected(id) {
            self.state.post(id);
            if let Some(source) = selector.source {
                self.await_peer(source, id);
            }
        }
        Request::pending(self.state.ticket(id, true))
    }

    /// Gives a new receive the oldest waiting message that it accepts, if there is one.
    #[inline(never)]
    fn take_unexpected(&mut self, id: u64) -> bool {
        let Some(arrival) = self.state.unexpected.take_match(&self.state.slots.at(id).pattern) else { return false };
        self.state.assign(id, arrival);
        self.fetch_now();
        true
    }

    #[inline(always)]
    fn fetch_now(&mut self) {
        if !self.state.fetches.is_empty() || self.state.untried {
            self.catch_up();
        }
    }

    /// Makes sure that a peer's end will be noticed by the receive `id`.
    #[inline]
    pub(super) fn await_peer(&mut self, source: Endpoint, id: u64) {
        let peer = &mut self.state.peers[source.peer as usize];
        peer.awaited = true;
        if let Some(error) = peer.failure.as_ref().filter(|_| peer.gone) {
            let error = error.clone();
            self.state.withdraw_receive(id, error);
        } else if peer.tx == NONE {
            // A failure reaches the receive when the peer is seen off.
            _ = self.open_link(source);
        }
    }

    /// Looks at the oldest waiting message that the selector accepts, and leaves it. It makes no progress.
    pub fn tag_probe(&mut self, selector: impl Into<Selector>) -> Option<Envelope> {
        let pattern = self.state.pattern(selector.into()).ok()?;
        self.state.unexpected.peek_match(&pattern).map(Arrival::envelope)
    }

    /// A matched probe: takes the oldest waiting message that the selector accepts out of matching.
    pub fn tag_claim(&mut self, selector: impl Into<Selector>) -> Option<Message> {
        let pattern = self.state.pattern(selector.into()).ok()?;
        self.state.unexpected.take_match(&pattern).map(|arrival| self.state.hold(arrival))
    }

    /// Whether all of a claimed message is here, so that [`receive`](Self::receive) finishes at once.
    #[doc(hidden)]
    pub fn has_arrived(&mut self, message: &Message) -> bool {
        self.state.office.issued(&message.ticket)
            && matches!(&self.state.slots.at(message.ticket.id()).op, Op::Held(arrival) if matches!(arrival.body, Body::Whole(_)))
    }

    /// Receives a claimed message, or the data of an active message that its sender still has.
    pub fn receive(&mut self, message: Message, buffer: impl Into<Buffer>) -> Request {
        let buffer = buffer.into();
        if let Err(error) = buffer.check_writable() {
            return Request::failed(error, buffer);
        }
        if !self.state.office.issued(&message.ticket) {
            return Request::failed(error!(InvalidArgument, "the message is another worker's"), buffer);
        }
        let id = message.ticket.id();
        let slot = self.state.slots.at(id);
        (slot.outcome.buffer, slot.order) = (buffer, 0);
        if let Op::Held(arrival) = std::mem::replace(&mut slot.op, Op::Receiving(usize::MAX)) {
            self.state.assign(id, *arrival);
            self.fetch_now();
        }
        Request::pending(message.ticket)
    }
}
