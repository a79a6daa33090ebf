//! Receiving: where tagged messages meet their receives, and active messages wait for their handlers.

mod arrival;
mod backlog;
mod held;
mod inbound;
mod kept;
mod mailbox;
mod message;
mod owed;
mod posted;
mod unmatched;

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use ucs::{Error, ErrorKind, Result, error};
use uct::raw::Reading;
use zerocopy::FromBytes;

pub use self::arrival::store_with_care;
use self::arrival::{Arrival, Body, Identity, deliver_matched};
use self::backlog::Backlog;
pub use self::inbound::GpuFetch;
use self::inbound::{Inbounds, Owner, Sender};
use self::kept::Kept;
pub use self::mailbox::{AmMessage, Mailbox, SpareMessage};
pub use self::message::{Envelope, Message, Selector};
pub use self::posted::{Cursor, Posted, RawReceive, Receive};
pub use self::unmatched::Unmatched;
use super::connection::{Connections, Interfaces, cost};
use super::rendezvous::Method;
use super::request::{Op, RequestList, Requests};
use crate::ids::{ChannelId, InboundId, MessageNumber, PeerId, RequestId};
use crate::inbox::WorkerInbox;
use crate::matching::Label;
use crate::table::PerId;
use crate::wire::{self, Control, Refusal, Start, malformed};
use crate::{Buffer, Endpoint};

/// A receive that has lost its message, while a device still fills its buffer.
struct Draining {
    _reading: Reading,
    /// What it ends with afterwards. With `None` it waits for another message.
    error: Option<Error>,
}

pub struct Receives {
    posted: Posted,
    unmatched: Unmatched,
    backlog: Backlog,
    inbound: Inbounds,
    mailbox: Mailbox,
    kept: Kept,
    /// The receives that name each peer.
    named: PerId<PeerId, RequestList>,
    draining: HashMap<RequestId, Draining>,
}

impl Receives {
    pub fn new(now: fn() -> Instant) -> Result<Self> {
        let (posted, backlog, kept, named, draining) = Default::default();
        let (unmatched, inbound, mailbox) = (Unmatched::new()?, Inbounds::new(now), Mailbox::new()?);
        Ok(Self { posted, unmatched, backlog, inbound, mailbox, kept, named, draining })
    }

    #[inline]
    pub fn unmatched(&self) -> &Unmatched {
        &self.unmatched
    }

    #[inline]
    pub fn unmatched_mut(&mut self) -> &mut Unmatched {
        &mut self.unmatched
    }

    #[inline]
    pub fn posted(&mut self) -> &mut Posted {
        &mut self.posted
    }

    #[inline]
    pub fn mailbox(&mut self) -> &mut Mailbox {
        &mut self.mailbox
    }

    #[inline(always)]
    pub fn recycle(&mut self, mut message: Box<AmMessage>) -> SpareMessage {
        if let Some(bytes) = message.take_assembled() {
            self.inbound.recycle(bytes);
        }
        self.mailbox.recycle(message)
    }

    pub fn inbound(&mut self) -> &mut Inbounds {
        &mut self.inbound
    }

    #[inline]
    pub fn active_messages(&self) -> usize {
        self.mailbox.len()
    }

    #[inline]
    pub fn am_budget(&self) -> Option<usize> {
        self.kept.limit()
    }

    pub fn set_am_budget(&mut self, limit: usize) {
        self.kept.set_limit(limit);
    }

    /// Counts an active message against the budget, until it is dropped.
    #[inline(never)]
    pub fn charge(&mut self, net: &mut Connections, inbox: &Arc<WorkerInbox>, message: &mut AmMessage) {
        // A peer that has gone, or been closed, can be told nothing.
        if net.peers.get(message.source()).is_ok() {
            let len = message.header().len() + message.data().len();
            message.set_charge(self.kept.charge(net, inbox, message.source().peer(), len));
        }
    }

    pub fn resume_senders(&mut self, net: &mut Connections) {
        self.kept.resume(net);
    }

    pub fn raw_receives(&self) -> usize {
        self.posted.count_raw()
    }

    pub fn unhandled(&self) -> u64 {
        self.mailbox.unhandled()
    }

    /// Whether no tagged message and no receive waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.posted.is_empty() && !self.unmatched.has_queued()
    }

    /// Whether frames may be left in their ring while so many messages are `queued`. They must not wait while a deadline is judged.
    #[inline]
    fn may_hold_back(&self, requests: &Requests, queued: usize) -> bool {
        self.unmatched.queued() >= queued && self.posted.is_empty() && requests.next_deadline().is_none()
    }

    #[inline]
    fn has_backlog(&self, requests: &Requests) -> bool {
        self.may_hold_back(requests, backlog::LEAST)
    }

    /// Whether the user should get to probe after a tagged message's first frame, of `len` bytes, before [more are read](backlog).
    #[inline]
    pub fn ends_turn(&self, requests: &Requests, len: usize) -> bool {
        len > backlog::LONG_FRAME && self.may_hold_back(requests, 1)
    }

    /// How many tagged messages are to be read from a channel now, if the user is working through a [backlog].
    #[inline]
    pub fn quota(&mut self, requests: &Requests, channel: ChannelId) -> Option<u64> {
        self.has_backlog(requests)
            .then(|| self.backlog.quota(channel, self.unmatched.queued(), self.unmatched.taken()))?
    }

    /// Whether the user has taken a message of a backlog since either of these was last called, so that more can wait.
    #[inline]
    pub fn is_backlog_shrinking(&mut self, requests: &Requests) -> bool {
        self.has_backlog(requests) && self.backlog.is_shrinking(self.unmatched.taken())
    }

    /// A tagged message in one frame, which has been paid for. Tells whether a receive waited for it.
    #[inline(always)]
    pub fn on_tagged(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        source: Endpoint,
        label: Label,
        data: &[u8],
    ) -> bool {
        self.on_whole(requests, net, (source, label), data, None)
    }

    /// A synchronous message in one frame, which has been paid for. Gives the answer, if a receive waited for it.
    #[inline(always)]
    pub fn on_synchronous(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        channel: ChannelId,
        start: &Start,
        data: &[u8],
    ) -> Option<Control> {
        let (from, request) = (&net.channels[channel], RequestId(start.request.get()));
        let label = Label { tag: start.key.get(), source: from.source_id() };
        let is_matched = self.on_whole(requests, net, (from.source(), label), data, Some((channel, request)));
        is_matched.then_some(Control::Matched { request })
    }

    /// Gives a message in one frame to a receive, and tells so, or else queues it with its `sender` if that waits.
    #[inline(always)]
    fn on_whole(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        (source, label): (Endpoint, Label),
        data: &[u8],
        sender: Option<(ChannelId, RequestId)>,
    ) -> bool {
        let identity = Identity { label, order: self.posted.next_seq(), source, len: data.len() };
        let Some(receive) = self.posted.take_match(requests, label) else {
            self.unmatched.push_whole(net, identity, data, sender);
            return false;
        };
        deliver_matched(requests, receive, identity, data);
        true
    }

    pub fn on_start(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        channel: ChannelId,
        bytes: &[u8],
    ) -> Result<()> {
        if let Some((start, data)) = Start::of_synchronous(bytes) {
            net.charge(channel, data.len())?;
            net.channels[channel].counts().received().add(data.len());
            let answer = self.on_synchronous(requests, net, channel, start, data);
            answer.into_iter().for_each(|answer| net.channels.notify(channel, answer));
            return Ok(());
        }
        let (start, rest) = Start::read_from_prefix(bytes).map_err(|_| malformed())?;
        let [is_am, is_rts, is_synchronous] =
            [Start::IS_AM, Start::RTS, Start::SYNCHRONOUS].map(|flag| start.flags & flag != 0);
        let (method, rest) = Method::unpack(start.flags, rest).ok_or_else(malformed)?;
        let (key, len, number) = (start.key.get(), start.len.get() as usize, MessageNumber(start.number.get()));
        let (header, data) =
            rest.split_at_checked(if is_am { wire::split_am_word(key).1 } else { 0 }).ok_or_else(malformed)?;
        if len > isize::MAX as usize || (is_rts && !data.is_empty()) || self.inbound.find(channel, number).is_some() {
            return Err(malformed());
        }
        let charged = if is_am || is_rts { 0 } else { net.charge(channel, len).map(|()| cost(len))? };
        net.budget.hold(charged);
        net.channels[channel].counts().received().add(len);
        let (source, label) =
            (net.channels[channel].source(), Label { tag: key, source: net.channels[channel].source_id() });
        let identity = Identity { label, order: if is_am { 0 } else { self.posted.next_seq() }, source, len };
        let sender = Sender {
            channel,
            number,
            request: RequestId(start.request.get()),
            awaits_match: is_synchronous && !is_rts,
        };
        let id = self.inbound.insert(identity, sender, is_rts.then_some(method), header, charged);
        if is_am && is_rts {
            let message = self.unmatched.claim(requests, Arrival { identity, body: Body::Coming(id) });
            self.mailbox.add_announced(key, header, message);
        } else if !is_am {
            match self.posted.take_request(requests, label) {
                Some(receive) => self.inbound.attach(requests, net, id, receive),
                None => self.unmatched.push_coming(identity, id),
            }
        }
        if is_rts { Ok(()) } else { self.on_data(requests, net, channel, number, 0, data) }
    }

    pub fn on_data(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        channel: ChannelId,
        number: MessageNumber,
        offset: u32,
        data: &[u8],
    ) -> Result<()> {
        // The data of a message that was given up is dropped.
        let Some(id) = self.inbound.find(channel, number) else { return Ok(()) };
        if let Some((identity, bytes)) = self.inbound.feed(requests, net, id, offset, data)? {
            self.mailbox.add_assembled(identity.source, identity.label.tag, bytes);
        }
        Ok(())
    }

    /// A frame of data has begun to arrive.
    pub fn on_partial(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        interface: &mut uct::Operations,
        channel: ChannelId,
    ) {
        self.inbound.read_in_place(requests, net, interface, channel);
    }

    pub fn on_key(
        &mut self,
        channel: ChannelId,
        number: MessageNumber,
        key: impl FnOnce() -> Result<uct::RemoteKey>,
    ) -> Result<()> {
        self.inbound.find(channel, number).map_or(Ok(()), |id| self.inbound.on_key(id, key().map_err(|_| malformed())?))
    }

    /// A device has finished a read for a matched receive.
    pub fn on_read(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        id: InboundId,
        result: Result<uct::Reply<'_>>,
    ) {
        match result {
            Ok(reply) => self.inbound.on_read(id, if let uct::Reply::Value(value) = reply { value } else { 0 }),
            Err(error) => self.inbound.fail(requests, net, id, &error),
        }
    }

    /// Gives a new receive the oldest waiting message that it accepts, if there is one.
    #[inline]
    pub fn take_unexpected(&mut self, requests: &mut Requests, net: &mut Connections, id: RequestId) -> bool {
        let Some(arrival) = self.unmatched.take_match(&requests[id].posting().pattern) else { return false };
        self.assign(requests, net, id, arrival);
        true
    }

    #[inline(always)]
    fn assign(&mut self, requests: &mut Requests, net: &mut Connections, id: RequestId, arrival: Arrival) {
        if let Some(inbound) = self.unmatched.deliver(requests, net, id, arrival) {
            self.inbound.attach(requests, net, inbound, id);
        }
    }

    /// Offers a message that has lost its receive or its claim to the posted receives, and else queues it in its old place.
    fn rematch(&mut self, requests: &mut Requests, net: &mut Connections, arrival: Arrival) {
        if let Body::Coming(id) = arrival.body
            && self.inbound.identity(id).order == 0
        {
            return self.inbound.discard(net, id, None);
        }
        match self.posted.take_request(requests, arrival.identity.label) {
            Some(id) => self.assign(requests, net, id, arrival),
            None => self.unmatched.restore(arrival),
        }
    }

    pub fn receive_claimed(&mut self, requests: &mut Requests, net: &mut Connections, id: RequestId, buffer: Buffer) {
        let arrival = self.unmatched.take_claimed(requests, id);
        (*requests[id].buffer(), requests[id].posting().order) = (buffer, 0);
        self.assign(requests, net, id, arrival);
    }

    /// Ends a claim. With a `refusal` its message is given up, and otherwise a tagged one goes back in its place.
    pub fn release_claimed(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        id: RequestId,
        refusal: Option<Refusal>,
    ) {
        let arrival = self.unmatched.take_claimed(requests, id);
        if refusal.is_none() {
            self.rematch(requests, net, arrival);
        } else if let Some(inbound) = self.unmatched.release(net, arrival.body, refusal) {
            self.inbound.discard(net, inbound, refusal);
        }
        requests.finish(id, Ok(()));
    }

    /// The place of the tagged message that a request has, if it has one.
    pub fn order_of(&mut self, op: Op) -> Option<u64> {
        match op {
            Op::Received { order, .. } => Some(order),
            Op::Receiving(id) => Some(self.inbound.identity(id).order),
            Op::Claimed(id) => Some(self.unmatched.order_of(id)),
            _ => None,
        }
    }

    /// Ends a receive that has not matched.
    pub fn withdraw(&mut self, requests: &mut Requests, id: RequestId, error: Error) {
        self.posted.remove(requests, id);
        requests.finish(id, Err(error));
    }

    /// Ends a matched receive with `error`, and lets its message wait for another. If a device is filling the buffer,
    /// the receive ends when that has.
    pub fn detach(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        id: RequestId,
        inbound: InboundId,
        error: Error,
    ) {
        let reading = self.inbound.detach(requests, inbound);
        self.leave_message(requests, net, id, reading, Some(error));
        let identity = *self.inbound.identity(inbound);
        self.rematch(requests, net, Arrival { identity, body: Body::Coming(inbound) });
    }

    /// Ends a receive that has lost its message, or with no `error` lets it wait for another.
    fn leave_message(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        id: RequestId,
        reading: Option<Reading>,
        error: Option<Error>,
    ) {
        if let Some(_reading) = reading {
            requests[id].set_op(Op::Draining);
            requests[id].channel().into_iter().for_each(|channel| net.channels[channel].begin_draining());
            return drop(self.draining.insert(id, Draining { _reading, error }));
        }
        if error.is_some() || requests[id].posting().order == 0 {
            return requests.finish(id, Err(error.unwrap_or_else(withdrawn)));
        }
        requests.leave_channel(id);
        requests[id].set_op(Op::Posted);
        (requests[id].outcome().len, requests[id].outcome().source) = (0, None);
        if !self.take_unexpected(requests, net, id) {
            self.posted.restore(requests, id);
        }
    }

    /// A device has finished with a receive's buffer, or has lost it. That receive goes on as was planned, but does not
    /// wait again if there is a `failure`.
    pub fn end_draining(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        id: RequestId,
        failure: Option<Error>,
    ) {
        if let Some(channel) = requests[id].channel() {
            net.channels[channel].end_draining();
            net.channels.schedule_send(channel);
        }
        let error = self.draining.remove(&id).and_then(|draining| draining.error).or(failure);
        self.leave_message(requests, net, id, None, error);
    }

    /// Keeps a receive that is draining from waiting for another message.
    pub fn doom_draining(&mut self, id: RequestId, error: Error) {
        self.draining.get_mut(&id).into_iter().for_each(|draining| _ = draining.error.get_or_insert(error.clone()));
    }

    /// Puts back the message of a finished receive whose outcome nobody will take.
    pub fn put_back(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        id: RequestId,
        order: u64,
        source_id: u64,
    ) {
        let outcome = requests[id].outcome();
        let kept = match outcome.result.as_ref().map_err(Error::kind) {
            Ok(()) => outcome.len,
            Err(ErrorKind::Truncated) => outcome.value as usize,
            Err(_) => return,
        };
        let Some(source) = outcome.source.filter(|_| order != 0) else { return };
        // With no memory for the bytes, the next receive at least learns of the message.
        let bytes = outcome.buffer.read_back(kept).unwrap_or_default();
        let identity =
            Identity { label: Label { tag: outcome.tag, source: source_id }, order, source, len: outcome.len };
        let arrival = self.unmatched.keep(net, identity, bytes);
        self.rematch(requests, net, arrival);
    }

    pub fn on_cancel(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        channel: ChannelId,
        number: MessageNumber,
    ) {
        self.inbound.find(channel, number).into_iter().for_each(|id| self.on_withdrawn(requests, net, id));
    }

    /// The sender has taken a message back. It is as though it had never come.
    fn on_withdrawn(&mut self, requests: &mut Requests, net: &mut Connections, id: InboundId) {
        let order = std::mem::take(&mut self.inbound.identity(id).order);
        match self.inbound.owner(id) {
            Owner::Waiting if self.unmatched.remove(order) => self.inbound.forget(net, id),
            Owner::Request(receive) => {
                let reading = self.inbound.interrupt(id);
                self.inbound.forget(net, id);
                self.leave_message(requests, net, receive, reading, None);
            }
            _ => self.inbound.fail(requests, net, id, &withdrawn()),
        }
    }

    /// No more will come of the messages that have begun on a channel.
    pub fn fail_channel(&mut self, requests: &mut Requests, net: &mut Connections, channel: ChannelId, error: &Error) {
        self.unmatched.on_channel_end(channel);
        for id in self.inbound.on_channel_end(channel) {
            match (self.inbound.owner(id), self.inbound.interrupt(id)) {
                (Owner::Request(receive), reading @ Some(_)) => {
                    self.inbound.forget(net, id);
                    self.leave_message(requests, net, receive, reading, Some(error.clone()));
                }
                _ => self.inbound.fail(requests, net, id, error),
            }
        }
    }

    #[inline]
    pub fn note_named(&mut self, requests: &Requests, peer: PeerId, id: RequestId) {
        self.named.at(peer).push(id, |&other| requests.pending(other).is_some());
    }

    pub fn awaits(&self, requests: &Requests, peer: PeerId) -> bool {
        self.named.get(peer).is_some_and(|named| named.iter().any(|id| requests.pending(id).is_some()))
    }

    /// Ends the receives that name a peer. One that has matched goes on, but must not wait again if its message is withdrawn.
    pub fn end_named(&mut self, requests: &mut Requests, peer: PeerId, error: &Error) {
        for id in self.named.take(peer).iter() {
            match requests.pending(id) {
                Some(Op::Posted) => self.withdraw(requests, id, error.clone()),
                Some(Op::AwaitingEnd) => requests.finish(id, Err(error.clone())),
                Some(_) => requests[id].posting().order = 0,
                None => {}
            }
        }
    }

    /// How many matched messages wait for [`fetch_all`](Self::fetch_all).
    #[inline]
    pub fn listed(&self) -> usize {
        self.inbound.listed()
    }

    #[inline]
    pub fn has_fetches(&self) -> bool {
        self.inbound.has_fetches()
    }

    /// Gets the data of matched messages: by copying it out, or by asking for it. Counts what it did.
    pub fn fetch_all(&mut self, requests: &mut Requests, net: &mut Connections, interfaces: &mut Interfaces) -> usize {
        let mut count = 0;
        while let Some(id) = self.inbound.next_fetch() {
            if !self.inbound.fetch(requests, net, interfaces, id) {
                self.on_withdrawn(requests, net, id);
            }
            count += 1;
        }
        count + self.inbound.pull_tail(requests, net, interfaces)
    }

    /// Gives what messages count against the budget.
    pub fn check_invariants(&self, requests: &mut Requests, net: &Connections) -> usize {
        let count = |wanted: fn(Op) -> bool| requests.all().filter(|slot| wanted(slot.op())).count();
        let held = self.unmatched.check_invariants(count(|op| matches!(op, Op::Claimed(_))), |id| {
            assert_eq!(self.inbound.owner(id), Owner::Waiting, "{id:?} has two owners");
        });
        assert_eq!(count(|op| op == Op::Draining), self.draining.len(), "a read has no receive");
        let posted = count(|op| op == Op::Posted) + self.raw_receives();
        assert_eq!(posted, self.posted.len(requests), "a posted receive is not in line");
        held + self.inbound.check_invariants(requests, net)
    }
}

fn withdrawn() -> Error {
    error!(Cancelled, "the sender withdrew the message")
}
