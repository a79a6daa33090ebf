//! Giving one frame to whoever waits for it.

use crate::buffer::RawDestination;
use crate::engine::connection::{Channel, cost};
use crate::engine::parts::Parts;
use crate::engine::recv::{Cursor, Posted, Receive};
use crate::engine::request::{Filled, Finish, Requests};
use crate::ids::{ChannelId, RequestId, StreamId};
use crate::limits::STREAM_WINDOW;
use crate::matching::{Entry, Label, Pattern};
use crate::wire::{Control, Start};
use crate::{Envelope, Traffic, wire};

/// Counts tagged messages that have stayed within their channel's allowance.
#[inline(always)]
pub fn charge(channel: &mut Channel, received: Traffic) {
    channel.credit().charge_allowed(received.bytes as usize + received.count as usize * cost(0));
    channel.counts().received().merge(received);
}

/// Copies a tagged frame to a destination, if `pattern` accepts it and that needs no care.
#[inline(always)]
pub fn deliver_to(channel: &mut Channel, pattern: Pattern, to: RawDestination, bytes: &[u8]) -> Option<Envelope> {
    let (tag, data) = wire::split_word(bytes)?;
    let fits = data.len() <= to.len() && cost(data.len()) <= channel.credit().allowance();
    if !fits || !pattern.accepts(Label { tag, source: channel.source_id() }) {
        return None;
    }
    to.view_mut().copy_from(data.into());
    charge(channel, Traffic { count: 1, bytes: data.len() as u64 });
    Some(Envelope { tag, len: data.len(), source: channel.source() })
}

/// A run of deliveries to raw receives.
pub struct Fills<'a> {
    posted: &'a Posted,
    receives: &'a [Entry<Receive>],
    source: u64,
    allowance: usize,
    received: Traffic,
}

impl<'a> Fills<'a> {
    #[inline(always)]
    pub fn begin(posted: &'a Posted, channel: &mut Channel) -> Self {
        let (source, allowance) = (channel.source_id(), channel.credit().allowance());
        Self { posted, receives: posted.listed(), source, allowance, received: Traffic::default() }
    }

    /// Gives a tagged frame to the first listed receive, if that is raw, needs no care, and `report` takes the result.
    /// With `SHORT` no receive may be hashed.
    #[inline(always)]
    pub fn fill<const SHORT: bool>(&mut self, bytes: &[u8], report: impl FnOnce(Filled) -> bool) -> bool {
        let (Some((tag, data)), [receive, rest @ ..]) = (wire::split_word(bytes), self.receives) else { return false };
        let label = Label { tag, source: self.source };
        let is_filled = receive.pattern.accepts(label)
            && (SHORT || !self.posted.is_for_hashed(label))
            && cost(data.len()) <= self.allowance
            && receive.fill(tag, data.into(), report);
        if is_filled {
            (self.receives, self.allowance) = (rest, self.allowance - cost(data.len()));
            self.received.add(data.len());
        }
        is_filled
    }

    /// Whether a listed receive is left.
    #[inline(always)]
    pub fn has_receives(&self) -> bool {
        !self.receives.is_empty()
    }

    /// What has been delivered. [`Posted::skip`] and [`charge`] have to follow.
    #[inline(always)]
    pub fn end(self) -> Traffic {
        self.received
    }
}

/// What a run of deliveries to the head of the line of receives changes, kept in registers until its end.
pub struct Deliveries {
    cursor: Cursor,
    allowance: usize,
}

impl Deliveries {
    #[inline(always)]
    pub fn begin(posted: &Posted, channel: &mut Channel) -> Self {
        Self { cursor: posted.cursor(), allowance: channel.credit().allowance() }
    }

    /// Gives a tagged frame to the receive at the head of the line, if that needs no care.
    /// With `SHORT` all receives must be in line.
    #[inline(always)]
    pub fn deliver<const SHORT: bool>(
        &mut self,
        posted: &Posted,
        requests: &mut Requests,
        channel: &Channel,
        bytes: &[u8],
    ) -> bool {
        let (Some((tag, data)), Some((slot, tokens))) = (wire::split_word(bytes), requests.listed(self.cursor.head))
        else {
            return false;
        };
        let label = Label { tag, source: channel.source_id() };
        if !slot.posting().pattern.accepts(label)
            || self.allowance < cost(data.len())
            || (!SHORT && posted.has_prior_claim(label))
        {
            return false;
        }
        if !slot.fill_at_once(data, |token| tokens.try_push(Finish::Watched(token))) {
            return false;
        }
        self.cursor = Cursor { head: slot.posting().next, match_seq: self.cursor.match_seq + 1 };
        self.allowance -= cost(data.len());
        slot.set_received(channel.source(), label, self.cursor.match_seq, data.len());
        true
    }

    /// Whether a receive is left in line.
    #[inline(always)]
    pub fn has_receives(&self) -> bool {
        self.cursor.head != RequestId::END
    }

    /// Gives the count of messages.
    #[inline(always)]
    pub fn end(self, posted: &mut Posted, channel: &mut Channel) -> u64 {
        let (count, spent) = (posted.advance(self.cursor), channel.credit().allowance() - self.allowance);
        charge(channel, Traffic { count, bytes: spent as u64 - count * cost(0) as u64 });
        count
    }
}

/// What [`take_frame`] has taken.
#[derive(Clone, Copy)]
pub enum Taken {
    /// A tagged message for the receive at which a shortcut looks.
    Expected,
    /// A synchronous message, whose sender is owed this answer.
    Synchronous(Control),
    Active,
    Other,
}

/// From this length on, the copy of a synchronous message takes longer than a second look at its frame.
const ANSWERED_FIRST_FROM: usize = 512;

/// The answer that [`take_frame`] would give for a synchronous message, if that is worth sending before the copy.
#[inline(always)]
pub fn foresee_answer(parts: &mut Parts, id: ChannelId, frame: u8, bytes: &[u8]) -> Option<Control> {
    if frame != wire::START || bytes.len() < ANSWERED_FIRST_FROM {
        return None;
    }
    let (channel, (start, data)) = (parts.net.channels.get_mut(id)?, Start::of_synchronous(bytes)?);
    let label = Label { tag: start.key.get(), source: channel.source_id() };
    (cost(data.len()) <= channel.credit().allowance()
        && parts.receives.posted().is_for_first(&mut parts.requests, label))
    .then(|| Control::Matched { request: RequestId(start.request.get()) })
}

/// Takes a frame that is a whole message, a stream's bytes, or the answer to a synchronous message, if that needs no
/// care. The channel does not count its arrivals.
#[inline(always)]
pub fn take_frame(parts: &mut Parts, id: ChannelId, frame: u8, bytes: &[u8]) -> Option<Taken> {
    let Parts { sends, receives, streams, requests, net, .. } = parts;
    let (channel, (key, rest)) = (net.channels.get_mut(id)?, wire::split_word(bytes)?);
    let (source, label) = (channel.source(), Label { tag: key, source: channel.source_id() });
    let allowance = channel.credit().allowance();
    match frame {
        wire::TAG if cost(rest.len()) <= allowance => {
            charge(channel, Traffic { count: 1, bytes: rest.len() as u64 });
            let taken = if receives.posted().is_for_first(requests, label) { Taken::Expected } else { Taken::Other };
            receives.on_tagged(requests, net, source, label, rest);
            Some(taken)
        }
        wire::AM => {
            channel.counts().received().add(receives.mailbox().add_copy(source, key, rest)?);
            Some(Taken::Active)
        }
        wire::STREAM if channel.stream_owed() + rest.len() <= STREAM_WINDOW => {
            streams.on_bytes(requests, net, id, StreamId(key), rest).ok().map(|()| Taken::Other)
        }
        wire::START => {
            let (start, data) = Start::of_synchronous(bytes).filter(|(_, data)| cost(data.len()) <= allowance)?;
            charge(channel, Traffic { count: 1, bytes: data.len() as u64 });
            Some(receives.on_synchronous(requests, net, id, start, data).map_or(Taken::Other, Taken::Synchronous))
        }
        wire::MATCHED => {
            let Control::Matched { request } = Control::unpack(wire::MATCHED, bytes)? else { return None };
            sends.on_acknowledged(requests, net, id, request, None);
            Some(Taken::Other)
        }
        _ => None,
    }
}
