//! A message that no receive has, and how a whole one reaches its buffer.

use ucs::error;

use super::held::HeldId;
use super::message::Envelope;
use super::posted::Receive;
use crate::engine::request::{Finish, Requests};
use crate::ids::{InboundId, OwedId, RequestId};
use crate::matching::{Entry, Label, Waiting};
use crate::{Endpoint, Outcome};

#[derive(Clone, Copy)]
pub struct Identity {
    pub label: Label,
    /// Its place among the tagged messages. Zero for an active message, and for one that was withdrawn.
    pub order: u64,
    pub source: Endpoint,
    pub len: usize,
}

#[derive(Clone, Copy)]
pub struct Arrival {
    pub identity: Identity,
    pub body: Body,
}

#[derive(Clone, Copy)]
pub enum Body {
    /// All that there is: less than its length only if a receive that was too small has been dropped.
    Whole(HeldId),
    /// It is whole too, and its sender is to hear of the match.
    Synchronous(OwedId),
    Coming(InboundId),
}

impl Waiting for Arrival {
    #[inline]
    fn order(&self) -> u64 {
        self.identity.order
    }

    #[inline]
    fn label(&self) -> Label {
        self.identity.label
    }
}

impl Arrival {
    #[inline]
    pub fn envelope(&self) -> Envelope {
        Envelope { tag: self.identity.label.tag, len: self.identity.len, source: self.identity.source }
    }
}

#[cold]
pub fn truncate(outcome: &mut Outcome, kept: usize) {
    outcome.value = kept as u64;
    outcome.result = Err(error!(Truncated, "the message has {} bytes, and the buffer took {kept}", outcome.len));
}

/// [`deliver`], for a receive that a whole message has just matched.
#[inline(always)]
pub fn deliver_matched(requests: &mut Requests, receive: Entry<Receive>, identity: Identity, data: &[u8]) {
    let report = |filled| {
        requests.tokens().push(Finish::Filled(filled));
        true
    };
    if receive.fill(identity.label.tag, data.into(), report) {
        return requests.note_finished();
    }
    let id = receive.into_request(requests);
    deliver(requests, id, identity, data);
}

/// Finishes a receive that uses no channel with the bytes of a message.
#[inline(always)]
pub fn deliver(requests: &mut Requests, id: RequestId, identity: Identity, data: &[u8]) {
    let slot = &mut requests[id];
    slot.set_received(identity.source, identity.label, identity.order, identity.len);
    let outcome = slot.outcome();
    match outcome.buffer.short_mut() {
        Some(mut to) if to.len() >= identity.len && data.len() == identity.len => _ = to.copy_from(data.into()),
        _ => return deliver_with_care(requests, id, data),
    }
    if slot.is_awaited() {
        requests.report_to_waiter(id);
    }
    requests.note_finished();
}

#[inline(never)]
fn deliver_with_care(requests: &mut Requests, id: RequestId, data: &[u8]) {
    store_with_care(requests[id].outcome(), data);
    requests.report(id);
}

/// Stores a message in a buffer that is too small, not contiguous, or grows.
#[inline(never)]
pub fn store_with_care(outcome: &mut Outcome, data: &[u8]) {
    let buffer = &mut outcome.buffer;
    match buffer.prepare(data.len()).and_then(|fits| buffer.receive(0, (&data[..fits]).into()).map(|()| fits)) {
        Ok(fits) if fits < outcome.len => truncate(outcome, fits),
        stored => outcome.result = stored.map(drop),
    }
}
