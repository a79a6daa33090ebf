//! Messages that have a request, from their first frame to their end.

use ucs::{Result, ViewMut};
use uct::raw::{Offer, RawOperations};
use uct::{Status, Token};
use zerocopy::IntoBytes;

use super::credit::cost;
use super::link::Link;
use super::pump::Step;
use super::slots::{Op, Slot};
use super::{Delivery, Endpoint, NONE, Operations, State};
use crate::wire::{self, Control, Start, malformed};
use crate::{Buffer, Protocol, Request};

pub(super) enum Phase {
    Queued,
    Announced,
    /// The receiver has asked for a key to the data, and then: it has been sent.
    Lending,
    Lent,
    /// Frames of data are going out.
    Sending,
    /// All frames have been handed to the transport.
    Sent,
}

pub(super) struct Send {
    pub is_am: bool,
    /// The tag, or the active message's word.
    pub key: u64,
    pub header: Vec<u8>,
    pub delivery: Delivery,
    /// It is a batch's notification: the buffer is the batch's, and is not sent.
    pub follows_batch: bool,
    pub phase: Phase,
    /// The bytes sent, of `end`.
    sent: usize,
    end: usize,
    offer: Option<Box<Offer>>,
    /// The buffer, while the receiver may read it.
    pub loan: Option<uct::Region>,
    /// What has yet to happen: the receiver's word of the match, and the transport's of the last frame.
    unmatched: bool,
    unwritten: bool,
}

impl Send {
    pub fn new(is_am: bool, key: u64, header: &[u8], len: usize, delivery: Delivery, synchronous: bool) -> Self {
        let (header, phase) = (header.to_vec(), Phase::Queued);
        Self {
            is_am,
            key,
            header,
            delivery,
            follows_batch: false,
            phase,
            sent: 0,
            end: len,
            offer: None,
            loan: None,
            unmatched: synchronous,
            unwritten: true,
        }
    }
}

impl State {
    pub(super) fn send_on(&mut self, link: u32, id: u64) -> Option<&mut Send> {
        match self.slots.get(id) {
            Some(Slot { op: Op::Send(send), link: own, .. }) if *own == link => Some(send),
            _ => None,
        }
    }

    fn count_sent(&mut self, link: u32, protocol: Protocol, len: usize) {
        let lane = self.link(link).lane;
        self.lanes[lane].stats.sent[protocol as usize].add(len);
    }

    /// The receiver asks for an announced message. If it was cancelled, word of that is on its way.
    pub(super) fn on_pull(&mut self, link: u32, id: u64, len: usize) -> Result<()> {
        let Some(send) = self.send_on(link, id) else { return Ok(()) };
        if !matches!(send.phase, Phase::Announced | Phase::Lent) || len > send.end {
            return Err(malformed());
        }
        (send.phase, send.end, send.unmatched, send.loan) = (Phase::Sending, len, false, None);
        // An offer stays open until the last frame, and until then either side may finish the copying.
        if send.offer.is_none() {
            self.count_sent(link, Protocol::Pipeline, len);
        }
        self.link(link).bulk.push_back(id);
        self.stir(link);
        Ok(())
    }

    pub(super) fn on_done(&mut self, link: u32, id: u64, protocol: Protocol) {
        let Some(send) = self.send_on(link, id) else { return };
        send.unmatched = false;
        if matches!(send.phase, Phase::Announced) || (send.offer.is_some() && protocol != Protocol::Pipeline) {
            self.finish_taken(id, protocol);
        } else if matches!(send.phase, Phase::Lending | Phase::Lent) {
            self.finish_taken(id, Protocol::Read);
        } else if !send.unwritten {
            self.finish(id, Ok(()));
        }
    }

    /// Ends an announced send whose receiver has copied the data, or does not want it.
    pub(super) fn finish_taken(&mut self, id: u64, protocol: Protocol) {
        let Slot { link, outcome, .. } = self.slots.at(id);
        let (link, len) = (*link, outcome.len);
        self.retire_offer(link, id);
        self.count_sent(link, protocol, len);
        self.finish(id, Ok(()));
    }

    /// Leaves an offer that the receiver is done with for `pump` to end.
    fn retire_offer(&mut self, link: u32, id: u64) {
        if let Some(offer) = self.send_on(link, id).and_then(|send| send.offer.take()) {
            self.link(link).spent_offers.push(*offer);
            self.stir(link);
        }
    }

    pub(super) fn on_written(&mut self, id: u64, result: Result<()>) {
        if let Op::Send(send) = &mut self.slots.at(id).op {
            send.unwritten = false;
            if result.is_err() || !send.unmatched {
                self.finish(id, result);
            }
        }
    }
}

/// Copies `bytes` to the start of `out`, and gives the rest.
#[inline(always)]
pub(super) fn fill<'a>(out: &'a mut [u8], bytes: &[u8]) -> &'a mut [u8] {
    let (head, rest) = out.split_at_mut(bytes.len());
    ViewMut::from(head).copy_from(bytes.into());
    rest
}

/// Sends `prefix` and a range of a buffer as one frame.
pub(super) fn send_range(
    interface: &mut uct::Operations,
    link: &mut Link,
    id: u8,
    prefix: &[&[u8]],
    buffer: &mut Buffer,
    range: std::ops::Range<usize>,
    token: Token,
) -> Result<Status> {
    let status = if let ([first, []] | [first], Some(bytes)) = (prefix, buffer.view()) {
        interface.am_zcopy(link.wire, id, first, bytes.part(range.start, range.len()), Some(token))
    } else {
        let len = prefix.iter().map(|part| part.len()).sum::<usize>() + range.len();
        let pack =
            |out: &mut [u8]| buffer.read(range.start, prefix.iter().fold(out, |out, part| fill(out, part)).into());
        interface.am_bcopy(link.wire, id, len, pack, Some(token))
    };
    status.inspect(|_| link.twin.sent += 1)
}

impl Operations {
    #[inline(never)]
    #[expect(clippy::too_many_arguments, reason = "keeps building a `Send` off the fast path")]
    pub(super) fn queue_send(
        &mut self,
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        header: &[u8],
        buffer: Buffer,
        delivery: Delivery,
        synchronous: bool,
    ) -> Request {
        let len = buffer.len();
        self.enqueue(endpoint, Op::Send(Send::new(is_am, key, header, len, delivery, synchronous)), buffer, len)
    }

    /// Sends a message's first frame.
    pub(super) fn start_send(&mut self, index: u32, id: u64) -> Result<Step> {
        let State { links, lanes, slots, .. } = &mut self.state;
        let link = &mut links[index as usize];
        let (lane, interface) = (&mut lanes[link.lane], &mut self.interfaces[link.lane]);
        let Slot { op: Op::Send(send), outcome, .. } = slots.at(id) else { return Ok(Step::Next) };
        let (buffer, len) = (&mut outcome.buffer, send.end);
        let memory = buffer.memory();
        let mut announce = match send.delivery {
            Delivery::Auto => lane.table.select(memory, len).is_rendezvous(),
            delivery => delivery == Delivery::Rendezvous,
        };
        if !announce && !send.is_am && link.credit.available < cost(len) {
            if !link.credit.denied {
                self.state.ask_for_credit(index, len);
                return Ok(Step::Wait);
            }
            announce = true;
        }
        let mut start = Start {
            key: send.key.into(),
            len: (len as u64).into(),
            id: id.into(),
            flags: if send.is_am { Start::IS_AM } else { 0 },
        };
        if announce {
            let protocol = lane.table.select_rendezvous(memory, len);
            let reachable = protocol != Protocol::Pipeline || interface.attributes().pull.is_some();
            start.flags |= match protocol {
                Protocol::Read => Start::READABLE,
                Protocol::Pipeline => Start::PIPED,
                _ => 0,
            };
            let offer = buffer
                .view()
                .filter(|_| reachable)
                .and_then(|bytes| buffer.with_span(|span| interface.offer(link.wire, bytes, span)));
            start.flags |= Start::ANNOUNCED | if offer.is_some() { Start::HAS_OFFER } else { 0 };
            let packed = offer.map(Offer::to_bytes);
            let prefix = [start.as_bytes(), packed.as_ref().map_or(&[], |bytes| bytes), &send.header];
            if let Err(error) = send_range(interface, link, wire::START, &prefix, buffer, 0..0, Token::IGNORED) {
                offer.into_iter().for_each(|offer| _ = interface.withdraw(link.wire, offer));
                return Err(error);
            }
            (send.phase, send.offer) = (Phase::Announced, offer.map(Box::new));
            return Ok(Step::Next);
        }
        let key = send.key.to_le_bytes();
        let (frame, first): (u8, &[u8]) =
            match (send.unmatched || key.len() + send.header.len() + len > lane.frame, send.is_am) {
                (false, false) => (wire::TAG, &key),
                (false, true) => (wire::AM, &key),
                (true, _) => {
                    start.flags |= if send.unmatched { Start::SYNCHRONOUS } else { 0 };
                    (wire::START, start.as_bytes())
                }
            };
        let count = len.min(lane.frame - first.len() - send.header.len());
        let token = if count == len { Token(id) } else { Token::IGNORED };
        let status = send_range(interface, link, frame, &[first, &send.header], buffer, 0..count, token)?;
        if !send.is_am {
            link.credit.available -= cost(len);
        }
        if count == len {
            lane.count_whole(len + send.header.len(), len);
        } else {
            lane.stats.sent[Protocol::Fragmented as usize].add(len);
        }
        Ok(self.state.note_sent(id, count, status))
    }

    pub(super) fn send_data(&mut self, index: u32, id: u64) -> Result<Step> {
        let link = &mut self.state.links[index as usize];
        let Slot { op: Op::Send(send), outcome, .. } = self.state.slots.at(id) else { return Ok(Step::Next) };
        // Whole cache lines, so that each frame's copy is aligned like the first.
        let end = send.end.min(send.sent + (self.state.lanes[link.lane].frame - 8) / 64 * 64);
        let token = if end == send.end { Token(id) } else { Token::IGNORED };
        let interface = &mut self.interfaces[link.lane];
        let status =
            send_range(interface, link, wire::DATA, &[&id.to_le_bytes()], &mut outcome.buffer, send.sent..end, token)?;
        if let Some(offer) = send.offer.take_if(|_| token != Token::IGNORED) {
            interface.withdraw(link.wire, *offer);
            self.state.count_sent(index, Protocol::Pipeline, end);
        }
        Ok(self.state.note_sent(id, end, status))
    }

    /// Ends a send's offer. False if the receiver has taken the data.
    pub(super) fn withdraw_offer(&mut self, id: u64) -> bool {
        let index = self.state.slots.at(id).link;
        debug_assert_ne!(index, NONE);
        let offer = self.state.send_on(index, id).and_then(|send| send.offer.take());
        let link = self.state.link(index);
        offer.is_none_or(|offer| self.interfaces[link.lane].withdraw(link.wire, *offer))
    }
}

impl State {
    /// Notes that a message's frames up to `sent` have gone, the last with `status`.
    fn note_sent(&mut self, id: u64, sent: usize, status: Status) -> Step {
        let Op::Send(send) = &mut self.slots.at(id).op else { return Step::Next };
        (send.sent, send.phase) = (sent, if sent < send.end { Phase::Sending } else { Phase::Sent });
        if sent < send.end {
            return Step::Again;
        }
        if status == Status::Done(()) {
            self.on_written(id, Ok(()));
        }
        Step::Next
    }

    pub(super) fn ask_for_credit(&mut self, index: u32, len: usize) {
        let credit = &mut self.link(index).credit;
        if !credit.denied && !std::mem::replace(&mut credit.asked, true) {
            self.notify(index, Control::Want { bytes: cost(len) as u64 });
        }
    }
}
