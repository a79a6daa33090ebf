//! Messages on their way in, and their meeting with receives.

use ucs::{Error, ErrorKind, Result, ViewMut, error};
use uct::raw::{Offer, RawOperations, Taken};
use zerocopy::FromBytes;

use super::assist::Assist;
use super::credit::cost;
use super::slots::Op;
use super::{Endpoint, NONE, Operations, State};
use crate::Outcome;
use crate::matching::{Label, Waiting};
use crate::storage::Bytes;
use crate::wire::{Control, Start, malformed};

/// A message that no receive has.
pub(super) struct Arrival {
    pub label: Label,
    pub order: u64,
    pub source: Endpoint,
    pub len: usize,
    pub body: Body,
}

#[repr(u8)]
pub(super) enum Body {
    /// All that there is: less than `len` only if a receive that was too small has been dropped.
    Whole(Bytes),
    /// An entry of `inbound`.
    Coming(usize),
}

impl Waiting for Arrival {
    #[inline(always)]
    fn order(&self) -> u64 {
        self.order
    }

    #[inline(always)]
    fn label(&self) -> Label {
        self.label
    }
}

/// A message that began with `START`.
pub(super) struct Inbound {
    /// Its link while more is to come from there, or a note is owed.
    pub link: u32,
    pub id: u64,
    label: Label,
    order: u64,
    source: Endpoint,
    pub len: usize,
    /// The bytes that will come, and those that have.
    pub expected: usize,
    pub received: usize,
    pub flow: Flow,
    readable: bool,
    piped: bool,
    /// Present if a receive may pull from its end.
    pub assist: Option<Assist>,
    /// The sender waits to hear of the match.
    owes_done: bool,
    /// The bytes so far, unless a receive has them. An active message's begin with its header.
    staged: Vec<u8>,
    /// What it counts against the budget.
    charged: usize,
    pub owner: Owner,
}

pub(super) enum Flow {
    Announced(Option<Offer>),
    Lent(Box<super::read::Loan>),
    Flowing,
    Complete,
    Failed(Error),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Owner {
    /// The unexpected queue, or a [`Message`](super::Message).
    Waiting,
    Request(u64),
    /// An eager active message, to be delivered when whole.
    Handler,
}

#[cold]
fn truncate(outcome: &mut Outcome, kept: usize) {
    outcome.value = kept as u64;
    outcome.result = Err(error!(Truncated, "the message has {} bytes, and the buffer took {kept}", outcome.len));
}

impl State {
    #[inline(always)]
    pub(super) fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// A tagged message in one frame, which has been paid for.
    #[inline(always)]
    pub(super) fn on_tagged(&mut self, source: Endpoint, label: Label, data: &[u8]) {
        let order = self.tick();
        match self.take_posted(label) {
            Some(id) => self.deliver(id, label, order, source, data.len(), data),
            None => self.keep_unexpected(label, order, source, data),
        }
    }

    #[inline(never)]
    fn keep_unexpected(&mut self, label: Label, order: u64, source: Endpoint, data: &[u8]) {
        self.budget.held += cost(data.len());
        let arrival = Arrival { label, order, source, len: data.len(), body: Body::Whole(Bytes::EMPTY) };
        if let Body::Whole(bytes) = &mut self.unexpected.push(arrival).body {
            self.storage.store_in(bytes, data);
        }
    }

    /// Finishes a receive with the bytes of a message that is `len` long.
    #[inline(always)]
    fn deliver(&mut self, id: u64, label: Label, order: u64, source: Endpoint, len: usize, data: &[u8]) {
        let slot = self.slots.at(id);
        slot.set_received(source, label, order, len);
        let outcome = &mut slot.outcome;
        match outcome.buffer.short_mut() {
            Some(mut to) if to.len() >= len && data.len() == len => _ = to.copy_from(data.into()),
            _ => store_with_care(outcome, data),
        }
        let awaited = slot.is_awaited();
        self.slots.any_finished = true;
        if awaited {
            self.announce(id);
        }
    }

    /// Gives a message to a receive whose operation owns nothing.
    #[inline(always)]
    pub(super) fn assign(&mut self, id: u64, arrival: Arrival) {
        match arrival.body {
            Body::Whole(bytes) => {
                self.budget.held -= cost(bytes.len());
                self.deliver(id, arrival.label, arrival.order, arrival.source, arrival.len, &bytes);
                self.storage.recycle(bytes);
            }
            Body::Coming(entry) => self.attach(id, entry),
        }
    }

    /// Offers a message to the posted receives again, and else queues it in its old place.
    pub(super) fn rematch(&mut self, arrival: Arrival) {
        match self.take_posted(arrival.label) {
            Some(id) => self.assign(id, arrival),
            None => self.unexpected.restore(arrival),
        }
    }

    fn arrival_of(&self, entry: usize) -> Arrival {
        let Inbound { label, order, source, len, .. } = self.inbound[entry];
        Arrival { label, order, source, len, body: Body::Coming(entry) }
    }

    pub(super) fn on_start(&mut self, index: u32, bytes: &[u8]) -> Result<()> {
        let (start, mut rest) = Start::read_from_prefix(bytes).map_err(|_| malformed())?;
        let [is_am, announced, has_offer, synchronous] =
            [Start::IS_AM, Start::ANNOUNCED, Start::HAS_OFFER, Start::SYNCHRONOUS].map(|flag| start.flags & flag != 0);
        let mut offer = None;
        if has_offer {
            let (packed, after) = rest.split_first_chunk().ok_or_else(malformed)?;
            (offer, rest) = (Some(Offer::from_bytes(*packed)), after);
        }
        let (key, id, len) = (start.key.get(), start.id.get(), start.len.get() as usize);
        let header_len = if is_am { crate::wire::split_am_word(key).1 } else { 0 };
        let (header, data) = rest.split_at_checked(header_len).ok_or_else(malformed)?;
        if len > isize::MAX as usize || (announced && !data.is_empty()) || self.link(index).inbound.contains_key(&id) {
            return Err(malformed());
        }
        let charged = if is_am || announced { 0 } else { self.charge(index, len).map(|()| cost(len))? };
        let (order, link) = (self.tick(), &mut self.links[index as usize]);
        let entry = self.inbound.insert(Inbound {
            link: index,
            id,
            label: Label { tag: key, source: link.source_id },
            // An active message has no place among the tagged ones.
            order: if is_am { 0 } else { order },
            source: link.source,
            len,
            expected: len,
            received: 0,
            flow: if announced { Flow::Announced(offer) } else { Flow::Flowing },
            readable: announced && start.flags & Start::READABLE != 0,
            piped: start.flags & Start::PIPED != 0,
            assist: None,
            owes_done: synchronous && !announced,
            staged: if announced { Vec::new() } else { header.to_vec() },
            charged,
            owner: if is_am && !announced { Owner::Handler } else { Owner::Waiting },
        });
        link.inbound.insert(id, entry);
        self.lanes[link.lane].stats.received.add(len);
        self.budget.held += charged;
        let arrival = self.arrival_of(entry);
        if is_am && announced {
            self.queue_announced_message(arrival, header);
        } else if !is_am {
            match self.take_posted(arrival.label) {
                Some(receive) => self.attach(receive, entry),
                None => _ = self.unexpected.push(arrival),
            }
        }
        match self.link(index).inbound.get(&id) {
            Some(_) if !announced => self.feed(entry, data),
            _ => Ok(()),
        }
    }

    pub(super) fn on_data(&mut self, link: u32, bytes: &[u8]) -> Result<()> {
        let (id, data) = bytes.split_first_chunk().ok_or_else(malformed)?;
        self.link(link).data_frames += 1;
        // The data of a message that was given up is dropped.
        self.link(link).inbound.get(&u64::from_le_bytes(*id)).copied().map_or(Ok(()), |entry| self.feed(entry, data))
    }

    fn feed(&mut self, entry: usize, data: &[u8]) -> Result<()> {
        let inbound = &mut self.inbound[entry];
        if !matches!(inbound.flow, Flow::Flowing) || data.len() > inbound.expected - inbound.received {
            return Err(malformed());
        }
        let offset = inbound.received;
        inbound.received += data.len();
        if let Owner::Request(id) = inbound.owner {
            let buffer = &mut self.slots.at(id).outcome.buffer;
            if let Err(error) = buffer
                .write(offset.min(buffer.len()), (&data[..data.len().min(buffer.len().saturating_sub(offset))]).into())
            {
                self.discard(entry);
                self.finish(id, Err(error));
                return Ok(());
            }
        } else {
            // What was paid for in credit can be reserved whole. Anything else grows only as it comes.
            let room = if inbound.charged > 0 {
                inbound.staged.try_reserve_exact(inbound.expected - offset)
            } else {
                inbound.staged.try_reserve(data.len())
            };
            room.map_err(|_| error!(Exhausted, "no memory for a message of {} bytes", inbound.len))?;
            inbound.staged.extend_from_slice(data);
        }
        let pulled = inbound.assist.as_ref().map_or(0, |assist| assist.pulled);
        if inbound.received + pulled >= inbound.expected {
            let (link, id, early) = (inbound.link, inbound.id, inbound.received < inbound.expected);
            (inbound.flow, inbound.received) = (Flow::Complete, inbound.expected);
            if early {
                self.notify(link, Control::Taken { id, mapped: false });
            }
            self.complete(entry);
        }
        Ok(())
    }

    /// All that will come of a message has come.
    pub(super) fn complete(&mut self, entry: usize) {
        match self.inbound[entry].owner {
            Owner::Waiting if self.inbound[entry].owes_done => {}
            Owner::Waiting => self.unlink(entry),
            Owner::Handler => {
                let Inbound { label, source, staged, .. } = self.forget(entry);
                self.queue_message(source, label.tag, Bytes::Heap(staged));
            }
            Owner::Request(id) => {
                let Inbound { label, order, len, received, .. } = self.forget(entry);
                let slot = self.slots.at(id);
                let kept = received.min(slot.outcome.buffer.len());
                if kept < len {
                    truncate(&mut slot.outcome, kept);
                }
                slot.op = Op::Received { order, source_id: label.source };
                self.leave_link(id);
                self.announce(id);
            }
        }
    }

    fn unlink(&mut self, entry: usize) {
        let inbound = &mut self.inbound[entry];
        if let Some(link) = self.links.get_mut(std::mem::replace(&mut inbound.link, NONE) as usize) {
            link.inbound.remove(&inbound.id);
        }
    }

    fn forget(&mut self, entry: usize) -> Inbound {
        self.unlink(entry);
        let inbound = self.inbound.remove(entry);
        self.budget.held -= inbound.charged;
        inbound
    }

    /// Gives up a message, and lets its sender finish.
    pub(super) fn discard(&mut self, entry: usize) {
        let Inbound { link, id, owes_done, ref flow, .. } = self.inbound[entry];
        if link != NONE && (owes_done || matches!(flow, Flow::Announced(_) | Flow::Lent(_))) {
            self.notify(link, Control::Done { id });
        }
        self.forget(entry);
    }

    /// Gives a message that began with `START` to a receive.
    #[inline(never)]
    fn attach(&mut self, id: u64, entry: usize) {
        let (inbound, slot) = (&mut self.inbound[entry], self.slots.at(id));
        let outcome = &mut slot.outcome;
        (outcome.len, outcome.tag, outcome.source) = (inbound.len, inbound.label.tag, Some(inbound.source));
        let staged = std::mem::take(&mut inbound.staged);
        let prepared = match &inbound.flow {
            Flow::Failed(error) => Err(error.clone()),
            _ => outcome
                .buffer
                .prepare(inbound.len)
                .and_then(|fits| outcome.buffer.write(0, (&staged[..fits.min(staged.len())]).into())),
        };
        if let Err(error) = prepared {
            self.discard(entry);
            return self.finish(id, Err(error));
        }
        (slot.op, slot.link, inbound.owner) = (Op::Receiving(entry), inbound.link, Owner::Request(id));
        self.budget.held -= std::mem::take(&mut inbound.charged);
        let (link, message) = (inbound.link, inbound.id);
        if link != NONE {
            self.links[link as usize].active += 1;
            if std::mem::take(&mut inbound.owes_done) {
                self.notify(link, Control::Done { id: message });
            }
        }
        match self.inbound[entry].flow {
            Flow::Announced(_) | Flow::Lent(_) => self.fetches.push_back(entry),
            Flow::Flowing if self.inbound[entry].assist.is_some() => self.assisted.push_back(entry),
            Flow::Complete => self.complete(entry),
            _ => {}
        }
    }

    /// Ends a receive with `error`, and lets the message that it was getting wait for another.
    pub(super) fn detach_receive(&mut self, id: u64, entry: usize, error: Error) {
        let (inbound, buffer) = (&mut self.inbound[entry], &mut self.slots.at(id).outcome.buffer);
        // What did not fit, or cannot be read back, is lost; the next receive is told so.
        match buffer.copy_out(inbound.received.min(buffer.len())) {
            Ok(bytes) if bytes.len() == inbound.received => inbound.staged = bytes,
            _ => {
                inbound.flow = Flow::Failed(error!(Cancelled, "an earlier receive took part of this message"));
                self.unlink(entry);
            }
        }
        self.finish(id, Err(error));
        self.wait_again(entry);
    }

    /// Lets a message that has lost its receive wait for another.
    pub(super) fn wait_again(&mut self, entry: usize) {
        let inbound = &mut self.inbound[entry];
        inbound.owner = Owner::Waiting;
        inbound.assist.iter_mut().for_each(Assist::restart);
        let tagged = inbound.order != 0;
        if tagged { self.rematch(self.arrival_of(entry)) } else { self.discard(entry) }
    }

    /// Puts back the message of a finished receive whose outcome nobody will take.
    pub(super) fn put_back(&mut self, id: u64, order: u64, source_id: u64) {
        let outcome = &mut self.slots.at(id).outcome;
        let kept = match &outcome.result {
            Ok(()) => outcome.len,
            Err(error) if error.kind() == ErrorKind::Truncated => outcome.value as usize,
            Err(_) => return,
        };
        if let Some(source) = outcome.source.filter(|_| order != 0)
            && let Ok(bytes) = outcome.buffer.copy_out(kept)
        {
            self.budget.held += cost(bytes.len());
            let (label, len) = (Label { tag: outcome.tag, source: source_id }, outcome.len);
            self.rematch(Arrival { label, order, source, len, body: Body::Whole(Bytes::Heap(bytes)) });
        }
    }

    pub(super) fn on_cancel(&mut self, transport: &mut uct::Operations, link: u32, id: u64) {
        if let Some(&entry) = self.link(link).inbound.get(&id) {
            self.stop_reading(transport, entry);
            self.withdrawn(entry);
        }
    }

    /// The sender has taken a message back. It is as though it had never come.
    fn withdrawn(&mut self, entry: usize) {
        let error = error!(Cancelled, "the sender withdrew the message");
        let Inbound { owner, order, .. } = self.inbound[entry];
        match owner {
            Owner::Waiting if self.unexpected.remove(order).is_some() => _ = self.forget(entry),
            Owner::Request(id) if self.slots.at(id).order != 0 => {
                self.forget(entry);
                self.leave_link(id);
                self.repost(id);
            }
            _ => {
                self.inbound[entry].order = 0;
                self.fail_inbound(entry, &error);
            }
        }
    }

    /// Whether a message can wait among the tagged ones. An active message cannot, nor one that was withdrawn.
    pub(super) fn has_place(&self, entry: usize) -> bool {
        self.inbound[entry].order != 0
    }

    fn repost(&mut self, id: u64) {
        let slot = self.slots.at(id);
        (slot.op, slot.outcome.len, slot.outcome.source) = (Op::Posted, 0, None);
        let (order, pattern) = (slot.order, slot.pattern);
        match self.unexpected.take_match(&pattern) {
            Some(arrival) => self.assign(id, arrival),
            None => self.matcher().restore(order, pattern, id),
        }
        if let Some(&peer) = self.peers_by_id.get(&pattern.source) {
            self.peers[peer as usize].awaited = true;
        }
    }

    /// No more of a message will come. One that waits stays in line, so that its receive learns why.
    pub(super) fn fail_inbound(&mut self, entry: usize, error: &Error) {
        self.unlink(entry);
        let inbound = &mut self.inbound[entry];
        match inbound.owner {
            Owner::Waiting if matches!(inbound.flow, Flow::Complete) => {}
            Owner::Waiting => {
                (inbound.flow, inbound.staged) = (Flow::Failed(error.clone()), Vec::new());
                self.budget.held -= std::mem::take(&mut inbound.charged);
            }
            Owner::Handler => _ = self.forget(entry),
            Owner::Request(id) => {
                self.forget(entry);
                self.finish(id, Err(error.clone()));
            }
        }
    }
}

/// Stores a message in a buffer that is too small, not contiguous, or grows.
#[inline(never)]
fn store_with_care(outcome: &mut Outcome, data: &[u8]) {
    let buffer = &mut outcome.buffer;
    match buffer.prepare(data.len()).and_then(|fits| buffer.write(0, (&data[..fits]).into()).map(|()| fits)) {
        Ok(fits) if fits < outcome.len => truncate(outcome, fits),
        stored => outcome.result = stored.map(drop),
    }
}

impl Operations {
    /// Gets the data of announced messages that have matched: by copying it out, or by asking for it.
    pub(super) fn fetch_all(&mut self) -> usize {
        let mut count = 0;
        while let Some(entry) = self.state.fetches.pop_front() {
            self.fetch(entry);
            count += 1;
        }
        count
    }

    fn fetch(&mut self, entry: usize) {
        if self.state.inbound.get(entry).is_some_and(|inbound| inbound.readable) {
            return self.read(entry);
        }
        let state = &mut self.state;
        // It may have been withdrawn, or have lost its receive, since it was listed.
        let Some(&mut Inbound {
            flow: Flow::Announced(offer),
            owner: Owner::Request(id),
            link,
            id: message,
            len,
            piped,
            ..
        }) = state.inbound.get_mut(entry)
        else {
            return;
        };
        let (wire, buffer) = (&state.links[link as usize], &mut state.slots.at(id).outcome.buffer);
        let wanted = len.min(buffer.len());
        let taken = match (offer, buffer.view_mut().map(|to: ViewMut<'_>| to.part(0, wanted))) {
            (Some(offer), Some(_)) if piped => {
                state.inbound[entry].assist = Some(Assist::new(offer));
                state.assisted.push_back(entry);
                Ok(Taken::Unavailable)
            }
            (Some(offer), Some(to)) => self.interfaces[wire.lane].take(wire.wire, &offer, to),
            _ => Ok(Taken::Unavailable),
        };
        let inbound = &mut state.inbound[entry];
        inbound.expected = wanted;
        match taken {
            Ok(Taken::Withdrawn) => state.withdrawn(entry),
            Ok(Taken::Unavailable) => {
                inbound.flow = Flow::Flowing;
                state.notify(link, Control::Pull { id: message, len: wanted as u64 });
            }
            Ok(taken) => {
                inbound.received = wanted;
                state.notify(link, Control::Taken { id: message, mapped: taken == Taken::Mapped });
                state.complete(entry);
                // The sender can go on while we copy the next.
                self.pump_notes(link);
            }
            Err(error) => state.fail_inbound(entry, &error),
        }
    }
}
