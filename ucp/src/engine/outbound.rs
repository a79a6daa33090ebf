//! Sending messages: the one-frame fast path, and the queues behind it.

use ucs::{Result, View, ViewMut};
use uct::{Offer, Status, Token};
use zerocopy::IntoBytes;

use super::credit::cost;
use super::slots::{Op, Slot};
use super::{Delivery, Endpoint, NONE, Operations, State};
use crate::limits::RECORD;
use crate::wire::{self, Control, Start, malformed};
use crate::worker::Ticket;
use crate::{Buffer, Protocol, Request};

/// The frames that one link sends in one round.
const FRAMES_PER_ROUND: usize = 64;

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

/// What came of trying to move the request at the head of a queue.
pub(super) enum Step {
    /// A frame went, and more are to come.
    Again,
    /// It has left the queue.
    Next,
    /// It waits for credit.
    Wait,
}

impl State {
    /// Sends a message in one slot of a ring, if it is that short and nothing is in the way.
    #[inline(always)]
    fn send_in_slot(
        &mut self,
        interfaces: &mut [uct::Interface],
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        data: View<'_>,
    ) -> bool {
        let index = self.tx(endpoint);
        let Some(link) = self.links.get_mut(index as usize) else { return false };
        let (id, due) = if is_am { (wire::AM, 0) } else { (wire::TAG, data.len() + RECORD) };
        let lane = link.lane;
        let sent = data.len() < link.fast_below
            && link.credit.available >= due
            && interfaces.get_mut(lane).is_some_and(
                #[inline(always)]
                |interface| interface.am_in_slot(link.wire, id, key, data),
            );
        if sent {
            link.credit.available -= due;
            if let Some(lane) = self.lanes.get_mut(lane) {
                lane.stats.sent[Protocol::Short as usize].add(data.len());
            }
        }
        sent
    }

    /// Sends a message in one frame if nothing is in the way.
    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "it inlines, and a struct would only hide them")]
    fn send_frame(
        &mut self,
        interfaces: &mut [uct::Interface],
        index: u32,
        is_am: bool,
        key: u64,
        header: &[u8],
        data: View<'_>,
        token: Option<Token>,
    ) -> Option<Status> {
        let link = self.links.get_mut(index as usize)?;
        let len = header.len() + data.len();
        if len >= link.fast_below || (!is_am && link.credit.available < cost(len)) {
            return None;
        }
        let (interface, id) = (&mut interfaces[link.lane], if is_am { wire::AM } else { wire::TAG });
        let sent = if header.is_empty() {
            interface.am_zcopy(link.wire, id, &key.to_le_bytes(), data, token)
        } else {
            let pack = |out: &mut [u8]| {
                let rest = fill(fill(out, &key.to_le_bytes()), header);
                ViewMut::from(rest).copy_from(data);
                Ok(())
            };
            interface.am_bcopy(link.wire, id, 8 + len, pack, token)
        };
        let status = sent.ok()?;
        if !is_am {
            link.credit.available -= cost(len);
        }
        let lane = &mut self.lanes[link.lane];
        lane.stats.sent[if len <= lane.short { Protocol::Short } else { Protocol::Copied } as usize].add(data.len());
        Some(status)
    }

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
fn fill<'a>(out: &'a mut [u8], bytes: &[u8]) -> &'a mut [u8] {
    let (head, rest) = out.split_at_mut(bytes.len());
    ViewMut::from(head).copy_from(bytes.into());
    rest
}

/// Sends `prefix` and a range of a buffer as one frame.
pub(super) fn send_range(
    interface: &mut uct::Operations,
    wire: uct::Endpoint,
    id: u8,
    prefix: &[&[u8]],
    buffer: &mut Buffer,
    range: std::ops::Range<usize>,
    token: Token,
) -> Result<Status> {
    if let ([first, []] | [first], Some(bytes)) = (prefix, buffer.view()) {
        return interface.am_zcopy(wire, id, first, bytes.part(range.start, range.len()), Some(token));
    }
    let len = prefix.iter().map(|part| part.len()).sum::<usize>() + range.len();
    let pack = |out: &mut [u8]| buffer.read(range.start, prefix.iter().fold(out, |out, part| fill(out, part)).into());
    interface.am_bcopy(wire, id, len, pack, Some(token))
}

impl Operations {
    /// Sends a message that is finished on return.
    #[inline(always)]
    pub(super) fn try_send(
        &mut self,
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        header: &[u8],
        data: View<'_>,
    ) -> Result<()> {
        if header.is_empty() && self.state.send_in_slot(&mut self.interfaces, endpoint, is_am, key, data) {
            return Ok(());
        }
        self.try_send_frame(endpoint, is_am, key, header, data)
    }

    #[inline(never)]
    fn try_send_frame(
        &mut self,
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        header: &[u8],
        data: View<'_>,
    ) -> Result<()> {
        let index = match self.state.tx(endpoint) {
            index if self.state.links.get(index as usize).is_some_and(|link| link.fast_below > 0) => index,
            _ => self.open_link(endpoint)?,
        };
        if self.state.send_frame(&mut self.interfaces, index, is_am, key, header, data, None).is_some() {
            return Ok(());
        }
        let (link, len) = (self.state.link(index), header.len() + data.len());
        let (lane, short_of_credit) = (link.lane, !is_am && link.credit.available < cost(len));
        let limit = self.state.lanes[lane].table.single_frame_below();
        if len >= limit {
            return Err(ucs::error!(
                TooLarge,
                "{len} bytes cannot finish on return; on this endpoint, messages below {limit} can"
            ));
        }
        if short_of_credit {
            self.state.ask_for_credit(index, len);
        }
        Err(ucs::ErrorKind::WouldBlock.into())
    }

    /// Sends a message of any size.
    #[inline(always)]
    pub(super) fn post_send(
        &mut self,
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        header: &[u8],
        buffer: Buffer,
    ) -> Request {
        if let Some(data) = buffer.short()
            && header.is_empty()
            && self.state.send_in_slot(&mut self.interfaces, endpoint, is_am, key, data)
        {
            return Request::done(buffer);
        }
        // Taken apart, it leaves the request above in registers.
        match self.post_frame(endpoint, is_am, key, header, buffer) {
            Ok(buffer) => Request::done(buffer),
            Err(ticket) => Request::pending(ticket),
        }
    }

    /// Gives the buffer back if the message is done, and else a ticket.
    #[inline(never)]
    fn post_frame(
        &mut self,
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        header: &[u8],
        buffer: Buffer,
    ) -> Result<Buffer, Ticket> {
        let (link, token) = (self.state.tx(endpoint), Token(self.state.slots.next_id()));
        if let Some(data) = buffer.short() {
            let len = data.len();
            match self.state.send_frame(&mut self.interfaces, link, is_am, key, header, data, Some(token)) {
                Some(Status::Done(())) => return Ok(buffer),
                Some(Status::InProgress) => return Err(self.awaiting(link, buffer, len)),
                None => {}
            }
        }
        Err(self.out_of_line(move |this| this.queue_send(endpoint, is_am, key, header, buffer, Delivery::Auto, false)))
    }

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

    /// A request for what the transport has taken, with the next id as its token.
    #[inline(never)]
    pub(super) fn awaiting(&mut self, link: u32, buffer: Buffer, len: usize) -> Ticket {
        let id = self.state.begin(link, Op::Awaiting, buffer, len);
        self.state.ticket(id, false)
    }

    /// Adds an operation to an endpoint's queue, and starts it if it is the first.
    pub(super) fn enqueue(&mut self, endpoint: Endpoint, op: Op, buffer: Buffer, len: usize) -> Request {
        let index = match self.open_link(endpoint) {
            Ok(link) => link,
            Err(error) => return Request::failed(error, buffer),
        };
        let is_stream = matches!(op, Op::Writing(_));
        let id = self.state.begin(index, op, buffer, len);
        let link = self.state.link(index);
        let queue = if is_stream { &mut link.stream_sends } else { &mut link.queue };
        queue.push_back(id);
        if queue.len() == 1 && self.pump(index).1 {
            self.state.stir(index);
        }
        Request::pending(self.state.ticket(id, false))
    }

    /// Gives every listed link its turn, and counts the frames.
    pub(super) fn pump_all(&mut self) -> usize {
        self.state.untried = false;
        let (mut count, mut position) = (0, 0);
        while let Some(&link) = self.state.sending.get(position) {
            let (frames, more) = self.pump(link);
            count += frames;
            if more {
                position += 1;
            } else {
                self.state.link(link).listed = false;
                self.state.sending.swap_remove(position);
            }
        }
        count
    }

    /// Sends what a link has queued. Gives the count, and whether to try again without further news.
    fn pump(&mut self, index: u32) -> (usize, bool) {
        let mut frames = 0;
        let result = self.pump_queues(index, &mut frames);
        self.state.set_gate(index);
        self.state.untried |= frames >= FRAMES_PER_ROUND;
        // Any other error has ended the connection, and that news is on its way.
        (frames, frames >= FRAMES_PER_ROUND || result.is_err_and(|error| error.would_block()))
    }

    fn pump_queues(&mut self, index: u32, frames: &mut usize) -> Result<()> {
        let link = &mut self.state.links[index as usize];
        if !link.welcome {
            return Ok(());
        }
        let interface = &mut self.interfaces[link.lane];
        link.spent_offers.drain(..).for_each(|offer| _ = interface.withdraw(link.wire, offer));
        self.send_notes(index, frames)?;
        let mut blocked = Ok(());
        for which in 0..3 {
            let allowed = *frames + FRAMES_PER_ROUND;
            while let Some(&id) = self.state.link(index).queue_number(which).front().filter(|_| *frames < allowed) {
                match self.step(index, id) {
                    Ok(Step::Again) => {}
                    Ok(Step::Next) => _ = self.state.link(index).queue_number(which).pop_front(),
                    Ok(Step::Wait) => break,
                    Err(error) => {
                        blocked = Err(error);
                        break;
                    }
                }
                *frames += 1;
            }
        }
        self.send_notes(index, frames).and(blocked)
    }

    /// Sends a link's notes now, if there is room. It stays listed either way.
    pub(super) fn pump_notes(&mut self, link: u32) {
        _ = self.send_notes(link, &mut 0);
    }

    fn send_notes(&mut self, index: u32, frames: &mut usize) -> Result<()> {
        let link = &mut self.state.links[index as usize];
        while let Some((id, bytes)) = link.control.front().map(|note| note.pack()) {
            // With no token the note is sure to leave, though the call that made it may be the last for long.
            let token = (link.control.len() > 1).then_some(Token::IGNORED);
            self.interfaces[link.lane].am_zcopy(link.wire, id, &bytes, View::EMPTY, token)?;
            link.control.pop_front();
            *frames += 1;
        }
        Ok(())
    }

    /// Moves a queued request on by one frame. It fails only if it would block.
    fn step(&mut self, link: u32, id: u64) -> Result<Step> {
        let result = match self.state.slots.get(id).map(|slot| &slot.op) {
            Some(Op::Send(Send { phase: Phase::Queued, .. })) => self.start_send(link, id),
            Some(Op::Send(Send { phase: Phase::Sending, .. })) => self.send_data(link, id),
            Some(Op::Send(Send { phase: Phase::Lending, .. })) => self.lend(link, id),
            Some(Op::Transfer(_)) => self.step_transfer(link, id),
            Some(Op::Atomic(..) | Op::Flush | Op::Fence) => self.step_one_sided(link, id),
            Some(Op::Writing(_)) => self.step_stream(link, id),
            // It was cancelled, or timed out.
            _ => Ok(Step::Next),
        };
        result.or_else(|error| {
            if error.would_block() {
                return Err(error);
            }
            if let Some(Send { phase: Phase::Sending | Phase::Lending, .. }) = self.state.send_on(link, id) {
                self.withdraw_offer(id);
                self.state.link(link).control.push_back(Control::Cancel { id });
            }
            self.state.finish(id, Err(error));
            Ok(Step::Next)
        })
    }

    /// Sends a message's first frame.
    fn start_send(&mut self, index: u32, id: u64) -> Result<Step> {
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
            if let Err(error) = send_range(interface, link.wire, wire::START, &prefix, buffer, 0..0, Token::IGNORED) {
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
        let status = send_range(interface, link.wire, frame, &[first, &send.header], buffer, 0..count, token)?;
        if !send.is_am {
            link.credit.available -= cost(len);
        }
        let whole = if len + send.header.len() <= lane.short { Protocol::Short } else { Protocol::Copied };
        lane.stats.sent[if count == len { whole } else { Protocol::Fragmented } as usize].add(len);
        Ok(self.state.note_sent(id, count, status))
    }

    fn send_data(&mut self, index: u32, id: u64) -> Result<Step> {
        let link = &self.state.links[index as usize];
        let Slot { op: Op::Send(send), outcome, .. } = self.state.slots.at(id) else { return Ok(Step::Next) };
        // Whole cache lines, so that each frame's copy is aligned like the first.
        let end = send.end.min(send.sent + (self.state.lanes[link.lane].frame - 8) / 64 * 64);
        let token = if end == send.end { Token(id) } else { Token::IGNORED };
        let interface = &mut self.interfaces[link.lane];
        let status = send_range(
            interface,
            link.wire,
            wire::DATA,
            &[&id.to_le_bytes()],
            &mut outcome.buffer,
            send.sent..end,
            token,
        )?;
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

    fn ask_for_credit(&mut self, index: u32, len: usize) {
        let credit = &mut self.link(index).credit;
        if !credit.denied && !std::mem::replace(&mut credit.asked, true) {
            self.notify(index, Control::Want { bytes: cost(len) as u64 });
        }
    }
}
