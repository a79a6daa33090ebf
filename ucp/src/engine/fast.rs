//! The short send and the short receive. Whatever a function here declines, it has not touched, and the general
//! paths deal with it. With `SHORT` a function makes no call, and so declines more.
//!
//! A *run* is the frames that wait in one ring, which are taken in one loop.

use ucs::{View, ViewMut};
use uct::raw::{RawOperations, Run};
use uct::{Status, Token};

use super::connection::{Channel, Connections, Interfaces, Prefix, Queue, Transports, cost, fill};
use super::parts::Parts;
use super::recv::{Cursor, Posted, RawReceive, Receive};
use super::request::{Filled, Finish, Requests};
use super::send::Heading;
use crate::ids::{ChannelId, RequestId, StreamId, TransportId};
use crate::limits::STREAM_WINDOW;
use crate::matching::{Entry, Label, Pattern};
use crate::wire::{Control, Start};
use crate::{Endpoint, Envelope, Traffic, wire};

/// Calls of progress in a row that may end after one message.
pub const SHORTCUTS: u32 = 7;
/// A header and data of up to this many bytes are cheaper to join on the stack than in the ring.
const JOINED: usize = 128;

/// What has come of posting a raw receive.
#[derive(Clone, Copy, Debug)]
pub enum Receipt {
    /// It has its message.
    Received(Envelope),
    /// It waits for one, and is cancelled by this number.
    Posted(u64),
    /// Nothing has been done.
    Declined,
}

/// Sends a message in one frame of a ring, if nothing is in the way.
#[inline(always)]
pub fn send_in_ring<const SHORT: bool>(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    endpoint: Endpoint,
    heading: Heading<'_>,
    data: View<'_>,
) -> bool {
    heading.header.is_empty() && send_parts::<SHORT>(net, interfaces, endpoint, heading, data, data.len())
}

/// `payload` is the header, and then `data_len` bytes of data.
#[inline(always)]
fn send_parts<const SHORT: bool>(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    endpoint: Endpoint,
    heading: Heading<'_>,
    payload: View<'_>,
    data_len: usize,
) -> bool {
    let Some(channel) = net.channels.get_mut(net.peers.sending(endpoint)) else { return false };
    let path = channel.path();
    let sent = payload.len() < channel.fast_below()
        && channel.admits(heading.is_am, payload.len())
        && interfaces.get_mut(path.transport).is_some_and(
            #[inline(always)]
            |interface| interface.am_in_ring::<SHORT>(path.endpoint, heading.frame(), heading.key, payload),
        );
    if sent {
        channel.spend(heading.is_am, payload.len());
        channel.count_frame();
        if let Some(transport) = net.transports.get_mut(path.transport) {
            transport.count_whole(payload.len(), data_len);
        }
    }
    sent
}

/// Sends bytes of a stream in one frame of a ring, if nothing is in the way.
#[inline]
pub fn stream_in_ring(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    endpoint: Endpoint,
    stream: StreamId,
    data: View<'_>,
) -> bool {
    let Some(channel) = net.channels.get_mut(net.peers.sending(endpoint)) else { return false };
    let (path, interface) = (channel.path(), &mut interfaces[channel.path().transport]);
    let sent = channel.is_up()
        && channel.head(Queue::Stream).is_none()
        && data.len() <= channel.stream_room()
        && (interface.am_in_ring::<true>(path.endpoint, wire::STREAM, stream.0, data)
            || interface.am_in_ring::<false>(path.endpoint, wire::STREAM, stream.0, data));
    if sent {
        channel.stream_window().spend(data.len());
        channel.count_frame();
        net.transports[path.transport].counters().streamed.add(data.len());
    }
    sent
}

/// Sends a message in one frame of any transport, if nothing is in the way.
#[inline(always)]
pub fn send_frame(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    id: ChannelId,
    heading: Heading<'_>,
    data: View<'_>,
    token: Option<Token>,
) -> Option<Status> {
    let (channel, len) = (net.channels.get_mut(id)?, heading.header.len() + data.len());
    let (path, word) = (channel.path(), heading.key.to_le_bytes());
    if len >= channel.fast_below() || !channel.admits(heading.is_am, len) {
        return None;
    }
    let interface = &mut interfaces[path.transport];
    let sent = if heading.header.is_empty() {
        interface.am_zcopy(path.endpoint, heading.frame(), &word, data, token)
    } else if let Some(prefix) = Prefix::join(&[&word, heading.header], data.len()) {
        interface.am_zcopy(path.endpoint, heading.frame(), prefix.bytes(), data, token)
    } else {
        let pack = |out: &mut [u8]| {
            ViewMut::from(fill(fill(out, &word), heading.header)).copy_from(data);
            Ok(())
        };
        interface.am_bcopy(path.endpoint, heading.frame(), word.len() + len, pack, token)
    };
    let status = sent.ok()?;
    channel.spend(heading.is_am, len);
    channel.count_frame();
    net.transports[path.transport].count_whole(len, data.len());
    Some(status)
}

/// [`send_in_ring`], for an active message with a header.
#[inline]
pub fn join_in_ring(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    endpoint: Endpoint,
    heading: Heading<'_>,
    data: View<'_>,
) -> bool {
    let mut room = [0; JOINED];
    let Some(joined) = room.get_mut(..heading.header.len() + data.len()) else { return false };
    ViewMut::from(fill(joined, heading.header)).copy_from(data);
    let payload = View::from(&*joined);
    send_parts::<true>(net, interfaces, endpoint, heading, payload, data.len())
        || send_parts::<false>(net, interfaces, endpoint, heading, payload, data.len())
}

/// Posts a raw receive if it has only to wait, and that takes no call. Gives the number that cancels it.
#[inline(always)]
pub fn post_raw(parts: &mut Parts, pattern: Pattern, raw: RawReceive) -> Option<u64> {
    if parts.inbox.has_abandoned() || parts.receives.has_unexpected() {
        return None;
    }
    parts.receives.posted().try_push_raw(pattern, raw)
}

/// [`post_raw`], which also takes a message that has all arrived.
#[inline(always)]
pub fn receive_raw(parts: &mut Parts, pattern: Pattern, raw: RawReceive) -> Receipt {
    if parts.inbox.has_abandoned() {
        return Receipt::Declined;
    }
    match parts.receives.take_whole(&mut parts.net, &pattern, raw.to.view_mut()) {
        Some(taken) => taken.map_or(Receipt::Declined, Receipt::Received),
        None => Receipt::Posted(parts.receives.posted().push_raw(&mut parts.requests, pattern, raw)),
    }
}

/// Counts tagged messages that have stayed within their channel's allowance.
#[inline(always)]
fn charge(channel: &mut Channel, transports: &mut Transports, received: Traffic) {
    channel.credit().charge_allowed(received.bytes as usize + received.count as usize * cost(0));
    if let Some(transport) = transports.get_mut(channel.path().transport) {
        transport.counters().received.merge(received);
    }
}

/// A run of deliveries to raw receives.
struct Fills<'a> {
    receives: &'a [Entry<Receive>],
    source: u64,
    allowance: usize,
    received: Traffic,
}

impl<'a> Fills<'a> {
    #[inline(always)]
    fn begin(posted: &'a Posted, channel: &mut Channel) -> Self {
        let (source, allowance) = (channel.source_id(), channel.credit().allowance());
        Self { receives: posted.oldest(), source, allowance, received: Traffic::default() }
    }

    /// Gives a tagged frame to the oldest receive, if that is raw, needs no care, and `report` takes the result.
    #[inline(always)]
    fn fill(&mut self, bytes: &[u8], report: impl FnOnce(Filled) -> bool) -> bool {
        let (Some((tag, data)), [receive, rest @ ..]) = (wire::split_word(bytes), self.receives) else { return false };
        let is_filled = receive.pattern.accepts(Label { tag, source: self.source })
            && cost(data.len()) <= self.allowance
            && receive.fill(tag, data, report);
        if is_filled {
            (self.receives, self.allowance) = (rest, self.allowance - cost(data.len()));
            self.received.add(data.len());
        }
        is_filled
    }
}

/// What a run of deliveries to the head of the line of receives changes, kept in registers until its end.
struct Deliveries {
    cursor: Cursor,
    allowance: usize,
}

impl Deliveries {
    #[inline(always)]
    fn begin(posted: &Posted, channel: &mut Channel) -> Self {
        Self { cursor: posted.cursor(), allowance: channel.credit().allowance() }
    }

    /// Gives a tagged frame to the receive at the head of the line, if that needs no care.
    /// With `SHORT` all receives must be in line.
    #[inline(always)]
    fn deliver<const SHORT: bool>(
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

    /// Gives the count of messages.
    #[inline(always)]
    fn end(self, posted: &mut Posted, channel: &mut Channel, transports: &mut Transports) -> u64 {
        let (count, spent) = (posted.advance(self.cursor), channel.credit().allowance() - self.allowance);
        charge(channel, transports, Traffic { count, bytes: spent as u64 - count * cost(0) as u64 });
        count
    }
}

/// In place of a round of progress: gives one message of the likely channel to the receive at the head of the line.
/// Tells whether it did, or gives `None` if there is no frame to try.
#[inline(always)]
pub fn take_shortcut<const SHORT: bool>(parts: &mut Parts, interfaces: &mut Interfaces) -> Option<bool> {
    take_likely::<SHORT>(
        parts,
        interfaces,
        #[inline(always)]
        |posted, requests, channel, transports, bytes| {
            let mut one = Deliveries::begin(posted, channel);
            (!SHORT || posted.are_in_line())
                && one.deliver::<SHORT>(posted, requests, channel, bytes)
                && one.end(posted, channel, transports) > 0
        },
    )
}

/// [`take_shortcut`], for a raw receive. Its end comes to `filled`, and is not queued.
#[inline(always)]
pub fn take_raw_shortcut<const SHORT: bool>(
    parts: &mut Parts,
    interfaces: &mut Interfaces,
    filled: &mut Option<Filled>,
) -> Option<bool> {
    take_likely::<SHORT>(
        parts,
        interfaces,
        #[inline(always)]
        |posted, requests, channel, transports, bytes| {
            // It must not overtake the ends that are queued.
            let report = |it| !requests.has_tokens() && filled.replace(it).is_none();
            let mut one = Fills::begin(posted, channel);
            let is_filled = one.fill(bytes, report);
            if is_filled {
                charge(channel, transports, one.received);
                posted.skip(1);
            }
            is_filled
        },
    )
}

/// Offers the likely channel's next frame to `deliver`, if that is a tagged message.
#[inline(always)]
fn take_likely<const SHORT: bool>(
    parts: &mut Parts,
    interfaces: &mut Interfaces,
    deliver: impl FnOnce(&mut Posted, &mut Requests, &mut Channel, &mut Transports, &[u8]) -> bool,
) -> Option<bool> {
    let Parts { receives, requests, net, shortcut, inbox, .. } = parts;
    let channel = net.channels.get_mut(shortcut.likely)?;
    if shortcut.left == 0 || channel.counts_arrivals() || inbox.wants_attention() {
        return None;
    }
    let (path, transports) = (channel.path(), &mut net.transports);
    let interface = interfaces.get_mut(path.transport)?;
    // SAFETY: a handler of an interface's progress does not get `Interfaces`, so none is running.
    let is_taken = unsafe {
        interface.take_from_ring::<SHORT>(
            path.endpoint,
            wire::TAG,
            #[inline(always)]
            |bytes| deliver(receives.posted(), requests, channel, transports, bytes),
        )
    }?;
    if is_taken {
        shortcut.left -= 1;
        requests.note_finished();
    } else if !SHORT {
        shortcut.likely = None;
    }
    Some(is_taken)
}

/// Takes the whole messages at the head of a ring. Any that needs more care is left to become an event.
#[inline(always)]
pub fn on_run(parts: &mut Parts, transport: TransportId, endpoint: uct::Endpoint, mut run: Run<'_>) {
    let Some(channel) = parts.net.channel_at(transport, endpoint) else { return };
    // Or each active message would first be tried, twice, as an awaited tagged one.
    parts.shortcut.likely = None;
    let took_any = match run.first() {
        (wire::TAG, is_short) if !parts.receives.posted().oldest().is_empty() => match is_short {
            true => deliver_raw::<true>(parts, channel, &mut run),
            false => deliver_raw::<false>(parts, channel, &mut run),
        },
        (wire::TAG, _) if !parts.receives.posted().has_line() => false,
        (wire::TAG, true) if parts.receives.posted().are_in_line() => {
            deliver_expected::<true>(parts, channel, &mut run)
        }
        (wire::TAG, _) => deliver_expected::<false>(parts, channel, &mut run),
        (wire::AM, true) => queue_short_messages(parts, channel, &mut run),
        (wire::AM, false) => false,
        (wire::STREAM, _) => return take_streamed(parts, channel, &mut run),
        (wire::START | wire::MATCHED, _) => return take_synchronous(parts, channel, &mut run),
        _ => return,
    };
    if !took_any {
        take_mixed(parts, channel, &mut run);
    }
}

/// Gives messages to the receives at the head of the line, for as long as that needs no care. Tells whether it gave any.
#[inline(never)]
fn deliver_expected<const SHORT: bool>(parts: &mut Parts, id: ChannelId, run: &mut Run<'_>) -> bool {
    let Parts { receives, requests, net, shortcut, .. } = parts;
    let Some(channel) = net.channels.get_mut(id).filter(|channel| !channel.counts_arrivals()) else { return false };
    let posted = receives.posted();
    let mut all = Deliveries::begin(posted, channel);
    let mut take = std::convert::identity(
        #[inline(always)]
        |bytes: &[u8]| all.deliver::<SHORT>(posted, requests, channel, bytes),
    );
    if SHORT {
        run.take_short_while(wire::TAG, take);
    } else {
        run.take_while(
            #[inline(always)]
            |id, bytes| id == wire::TAG && take(bytes),
        );
    }
    let count = all.end(posted, channel, &mut net.transports);
    shortcut.likely = (count == 1).then_some(id);
    if count > 0 {
        requests.note_finished();
    }
    count > 0
}

/// [`deliver_expected`], for raw receives.
#[inline(never)]
fn deliver_raw<const SHORT: bool>(parts: &mut Parts, id: ChannelId, run: &mut Run<'_>) -> bool {
    let Parts { receives, requests, net, shortcut, .. } = parts;
    let Some(channel) = net.channels.get_mut(id).filter(|channel| !channel.counts_arrivals()) else { return false };
    let (mut all, tokens) = (Fills::begin(receives.posted(), channel), requests.tokens());
    let mut take = std::convert::identity(
        #[inline(always)]
        |bytes: &[u8]| all.fill(bytes, |filled| tokens.try_push(Finish::Filled(filled))),
    );
    if SHORT {
        run.take_short_while(wire::TAG, take);
    } else {
        run.take_while(
            #[inline(always)]
            |id, bytes| id == wire::TAG && take(bytes),
        );
    }
    let received = all.received;
    receives.posted().skip(received.count as usize);
    charge(channel, &mut net.transports, received);
    shortcut.likely = (received.count == 1).then_some(id);
    if received.count > 0 {
        requests.note_finished();
    }
    received.count > 0
}

/// Queues short active messages, for as long as that needs no call. Tells whether it queued any.
#[inline(never)]
fn queue_short_messages(parts: &mut Parts, id: ChannelId, run: &mut Run<'_>) -> bool {
    let Some(channel) = parts.net.channels.get(id).filter(|channel| !channel.counts_arrivals()) else { return false };
    let Some(transport) = parts.net.transports.get_mut(channel.path().transport) else { return false };
    let (mut filler, mut bytes) = (parts.receives.mailbox().filler(), 0);
    run.take_short_while(
        wire::AM,
        #[inline(always)]
        |frame| {
            let Some((word, rest)) = wire::split_word(frame) else { return false };
            filler.add(channel.source(), word, rest).map(|len| bytes += len as u64).is_some()
        },
    );
    let count = filler.end() as u64;
    transport.counters().received.merge(Traffic { count, bytes });
    count > 0
}

#[inline(never)]
fn take_streamed(parts: &mut Parts, id: ChannelId, run: &mut Run<'_>) {
    let Parts { streams, requests, net, .. } = parts;
    if net.channels.get(id).is_some_and(|channel| !channel.counts_arrivals()) {
        run.take_while(|frame, bytes| {
            let Some((stream, data)) = wire::split_word(bytes).filter(|_| frame == wire::STREAM) else { return false };
            net.channels[id].stream_owed() + data.len() <= STREAM_WINDOW
                && streams.on_bytes(requests, net, id, StreamId(stream), data).is_ok()
        });
    }
}

/// Takes synchronous messages in one frame for which a receive waits, and the answers to ours.
#[inline(never)]
fn take_synchronous(parts: &mut Parts, id: ChannelId, run: &mut Run<'_>) {
    let Parts { sends, receives, requests, net, .. } = parts;
    if net.channels.get(id).is_none_or(Channel::counts_arrivals) {
        return;
    }
    run.take_while(|frame, bytes| {
        if let (wire::MATCHED, Some(Control::Matched { request })) = (frame, Control::unpack(wire::MATCHED, bytes)) {
            sends.on_acknowledged(requests, net, id, request, None);
            return true;
        }
        let Some((start, data)) = Start::of_synchronous(bytes).filter(|_| frame == wire::START) else { return false };
        let channel = &mut net.channels[id];
        let label = Label { tag: start.key.get(), source: channel.source_id() };
        let is_taken = cost(data.len()) <= channel.credit().allowance()
            && receives.on_awaited(requests, channel.source(), label, data);
        if is_taken {
            channel.credit().charge_allowed(cost(data.len()));
            net.transport_of(id).counters().received.add(data.len());
            net.channels.notify(id, Control::Matched { request: RequestId(start.request.get()) });
        }
        is_taken
    });
}

#[inline(never)]
fn take_mixed(parts: &mut Parts, id: ChannelId, run: &mut Run<'_>) {
    let Parts { receives, requests, net, .. } = parts;
    let Some(channel) = net.channels.get_mut(id).filter(|channel| !channel.counts_arrivals()) else { return };
    let (source, source_id, allowance) = (channel.source(), channel.source_id(), channel.credit().allowance());
    let (mut spent, mut received) = (0, Traffic::default());
    run.take_while(
        #[inline(always)]
        |frame, bytes| {
            let Some((key, rest)) = wire::split_word(bytes) else { return false };
            if frame == wire::TAG && spent + cost(rest.len()) <= allowance {
                spent += cost(rest.len());
                received.add(rest.len());
                receives.on_tagged(requests, net, source, Label { tag: key, source: source_id }, rest);
                return true;
            }
            frame == wire::AM && receives.on_active(source, key, rest).map(|len| received.add(len)).is_some()
        },
    );
    net.channels[id].credit().charge_allowed(spent);
    net.transport_of(id).counters().received.merge(received);
}
