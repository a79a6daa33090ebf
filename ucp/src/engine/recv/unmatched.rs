//! Tagged messages that no receive has: those in the unexpected queue, and those that the user has claimed.

use ucs::{Result, ViewMut};

use super::arrival::{Arrival, Body, Identity, deliver};
use super::held::{Held, HeldId};
use super::message::{Envelope, Message};
use super::owed::Owed;
use crate::Buffer;
use crate::engine::connection::{Connections, Interfaces, cost};
use crate::engine::request::{Op, Requests};
use crate::ids::{ChannelId, ClaimId, InboundId, RequestId};
use crate::matching::{Pattern, Unexpected};
use crate::table::Table;
use crate::wire::{Control, Refusal};

pub struct Unmatched {
    queue: Unexpected<Arrival>,
    /// How many messages have ever been queued.
    added: u64,
    claimed: Table<ClaimId, Arrival>,
    /// How many of those have no request, since their user keeps the id.
    raw_claims: usize,
    held: Held,
    owed: Owed,
}

impl Unmatched {
    pub(super) fn new() -> Result<Self> {
        let (queue, claimed, owed) = Default::default();
        Ok(Self { queue, added: 0, claimed, raw_claims: 0, held: Held::new()?, owed })
    }

    #[inline]
    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// How many messages have ever left the queue.
    #[inline]
    pub(super) fn taken(&self) -> u64 {
        self.added - self.queue.len() as u64
    }

    /// Queues a copy of a message in one frame. A synchronous one comes with its channel and its sender's request.
    #[inline(always)]
    pub(super) fn push_whole(
        &mut self,
        net: &mut Connections,
        identity: Identity,
        data: &[u8],
        sender: Option<(ChannelId, RequestId)>,
    ) {
        net.budget.hold(cost(data.len()));
        let bytes = self.held.copy(data);
        let body = match sender {
            Some((channel, request)) => Body::Synchronous(self.owed.insert(bytes, channel, request)),
            None => Body::Whole(bytes),
        };
        self.queue.push(Arrival { identity, body });
        self.added += 1;
    }

    pub(super) fn push_coming(&mut self, identity: Identity, id: InboundId) {
        self.queue.push(Arrival { identity, body: Body::Coming(id) });
        self.added += 1;
    }

    /// Holds the bytes that a receive has given back. The caller has to find their message a place.
    pub(super) fn keep(&mut self, net: &mut Connections, identity: Identity, bytes: Vec<u8>) -> Arrival {
        net.budget.hold(cost(bytes.len()));
        Arrival { identity, body: Body::Whole(self.held.keep(bytes)) }
    }

    /// Queues a message in its old place.
    pub(super) fn restore(&mut self, arrival: Arrival) {
        self.queue.restore(arrival);
        self.added += 1;
    }

    /// Takes a message that is still coming out of the queue, and tells whether it was there.
    pub(super) fn remove(&mut self, order: u64) -> bool {
        self.queue.remove(order).is_some()
    }

    #[inline]
    pub(super) fn take_match(&mut self, pattern: &Pattern) -> Option<Arrival> {
        self.queue.take_match(pattern)
    }

    #[inline]
    pub fn probe(&mut self, pattern: &Pattern) -> Option<Envelope> {
        self.queue.peek_match(pattern).map(Arrival::envelope)
    }

    /// Whether `pattern` accepts the oldest queued message, or `None` if there is none.
    #[inline(always)]
    pub fn accepts_first(&self, pattern: &Pattern) -> Option<bool> {
        self.queue.is_first(pattern)
    }

    /// Copies the oldest queued message that `pattern` accepts, if all of it is here and fits, and gives its envelope.
    /// Gives `None` if it accepts none.
    #[inline(always)]
    pub fn take_whole(
        &mut self,
        net: &mut Connections,
        interfaces: &mut Interfaces,
        pattern: &Pattern,
        mut to: ViewMut<'_>,
    ) -> Option<Option<Envelope>> {
        let Self { queue, held, owed, .. } = self;
        let taken = queue.take_match_if(
            pattern,
            #[inline(always)]
            |arrival| {
                let bytes = match arrival.body {
                    Body::Whole(bytes) => bytes,
                    Body::Synchronous(id) => owed.bytes(id),
                    Body::Coming(_) => return false,
                };
                take_held(held, net, bytes, arrival.identity.len, &mut to)
            },
        )?;
        if let Some(Arrival { body: Body::Synchronous(id), .. }) = taken
            && let Some((channel, request)) = owed.remove(id)
        {
            net.channels.notify_now(interfaces, channel, Control::Matched { request });
        }
        Some(taken.map(|arrival| arrival.envelope()))
    }

    /// [`take_whole`](Self::take_whole), for the oldest message if it is short.
    #[inline(always)]
    pub fn take_first(&mut self, net: &mut Connections, pattern: &Pattern, to: ViewMut<'_>) -> Option<Envelope> {
        let Self { queue, held, .. } = self;
        let taken = queue.take_first_if(
            pattern,
            #[inline(always)]
            |arrival| matches!(arrival.body, Body::Whole(id) if held.take_inline(id, arrival.identity.len, to)),
        )?;
        net.budget.release(cost(taken.identity.len));
        Some(taken.envelope())
    }

    /// Finishes a receive with a message that has left the queue, or else gives the record of one that is still coming.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        id: RequestId,
        Arrival { identity, body }: Arrival,
    ) -> Option<InboundId> {
        if let Some(bytes) = self.bytes_of(body) {
            deliver(requests, id, identity, self.held.get(bytes));
        }
        self.release(net, body, None)
    }

    /// Frees a message that has left the queue, and lets a synchronous sender finish: with an error if there is a
    /// `refusal`. Of one that is still coming it only gives the record.
    #[inline(always)]
    pub(super) fn release(&mut self, net: &mut Connections, body: Body, refusal: Option<Refusal>) -> Option<InboundId> {
        if let Some(bytes) = self.bytes_of(body) {
            net.budget.release(cost(self.held.get(bytes).len()));
            self.held.release(bytes);
        }
        match body {
            Body::Whole(_) => {}
            Body::Synchronous(id) => {
                if let Some((channel, request)) = self.owed.remove(id) {
                    net.channels.notify(channel, Control::answer(request, refusal));
                }
            }
            Body::Coming(id) => return Some(id),
        }
        None
    }

    #[inline(always)]
    fn bytes_of(&self, body: Body) -> Option<HeldId> {
        match body {
            Body::Whole(bytes) => Some(bytes),
            Body::Synchronous(id) => Some(self.owed.bytes(id)),
            Body::Coming(_) => None,
        }
    }

    pub(super) fn on_channel_end(&mut self, channel: ChannelId) {
        self.owed.on_channel_end(channel);
    }

    #[inline]
    pub fn claim_match(&mut self, requests: &mut Requests, pattern: &Pattern) -> Option<Message> {
        self.queue.take_match(pattern).map(|arrival| self.claim(requests, arrival))
    }

    pub(super) fn claim(&mut self, requests: &mut Requests, arrival: Arrival) -> Message {
        let claim = self.claimed.insert(arrival);
        self.give_request(requests, claim)
    }

    /// [`claim_match`](Self::claim_match), with no request.
    #[inline(always)]
    pub fn claim_raw(&mut self, pattern: &Pattern) -> Option<(ClaimId, Envelope)> {
        let arrival = self.queue.take_match(pattern)?;
        self.raw_claims += 1;
        Some((self.claimed.insert(arrival), arrival.envelope()))
    }

    /// Makes a raw claim an ordinary one.
    pub fn adopt(&mut self, requests: &mut Requests, claim: ClaimId) -> Message {
        self.raw_claims -= 1;
        self.give_request(requests, claim)
    }

    fn give_request(&mut self, requests: &mut Requests, claim: ClaimId) -> Message {
        let envelope = self.claimed[claim].envelope();
        let id = requests.insert(Op::Claimed(claim), Buffer::empty(), 0).id();
        Message::new(requests.handle(id, true), envelope)
    }

    /// Whether a claimed message has all arrived.
    pub fn is_whole(&self, claim: ClaimId) -> bool {
        matches!(self.claimed[claim].body, Body::Whole(_))
    }

    /// A claimed message's place among the others.
    pub(super) fn order_of(&self, id: ClaimId) -> u64 {
        self.claimed[id].identity.order
    }

    pub(super) fn take_claimed(&mut self, requests: &mut Requests, id: RequestId) -> Arrival {
        let Op::Claimed(claim) = requests[id].op() else { unreachable!("a message's handle is used once") };
        requests[id].set_op(Op::Awaiting);
        self.claimed.remove(claim)
    }

    /// Copies a message and ends its raw claim, if all of it is here and fits.
    #[inline(always)]
    pub fn take_raw(&mut self, net: &mut Connections, claim: ClaimId, mut to: ViewMut<'_>) -> Option<Envelope> {
        let Arrival { body: Body::Whole(bytes), identity } = self.claimed[claim] else { return None };
        take_held(&mut self.held, net, bytes, identity.len, &mut to).then(|| {
            self.raw_claims -= 1;
            self.claimed.remove(claim).envelope()
        })
    }

    /// Shows the record of each message that is still coming to `check`. Gives what the others count against the budget.
    pub(super) fn check_invariants(&self, claims: usize, check: impl Fn(InboundId)) -> usize {
        assert_eq!(claims + self.raw_claims, self.claimed.len(), "a claim has no handle");
        let (mut whole, mut synchronous, mut charged) = (0, 0, 0);
        for &Arrival { body, .. } in self.queue.iter().chain(self.claimed.iter().map(|(_, arrival)| arrival)) {
            match body {
                Body::Whole(_) => whole += 1,
                Body::Synchronous(_) => synchronous += 1,
                Body::Coming(id) => check(id),
            }
            charged += self.bytes_of(body).map_or(0, |bytes| cost(self.held.get(bytes).len()));
        }
        assert_eq!(whole + synchronous, self.held.len(), "bytes are held for no message");
        assert_eq!(synchronous, self.owed.len(), "an answer is owed for no message");
        charged
    }
}

/// Copies a message of `len` bytes and frees them, if they are all here and fit. Tells whether it did.
#[inline(always)]
fn take_held(held: &mut Held, net: &mut Connections, id: HeldId, len: usize, to: &mut ViewMut<'_>) -> bool {
    let data = held.get(id);
    let fits = data.len() == len && len <= to.len();
    if fits {
        to.copy_from(data.into());
        held.release(id);
        net.budget.release(cost(len));
    }
    fits
}
