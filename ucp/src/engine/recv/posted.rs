//! Receives that wait for a message.
//!
//! The newest stand in a line that is threaded through their slots, where traffic that matches in order finds
//! them at the head. Anything else first moves the line into the matcher, whose entries are therefore older.
//!
//! A *raw* receive has no slot, and so goes straight to the matcher. It gets one only if its message needs more than
//! a copy.

use ucs::View;

use crate::buffer::RawDestination;
use crate::engine::request::{Filled, Notify, Op, Posting, Requests, Slot};
use crate::ids::RequestId;
use crate::matching::{self, Entry, Label, Pattern};

/// A receive into memory whose lifetime the caller manages.
#[derive(Clone, Copy)]
pub struct RawReceive {
    pub to: RawDestination,
    /// What its end is reported by.
    pub token: u64,
}

#[derive(Clone, Copy)]
pub enum Receive {
    InSlot(RequestId),
    Raw(RawReceive),
}

impl Entry<Receive> {
    /// Copies a message to a raw receive that has room, if `report` takes the result. Tells whether it did.
    #[inline(always)]
    pub fn fill(&self, tag: u64, data: View<'_>, report: impl FnOnce(Filled) -> bool) -> bool {
        let Receive::Raw(RawReceive { to, token }) = self.item else { return false };
        let fills = to.len() >= data.len() && report(Filled { token, tag, len: data.len() });
        if fills {
            to.view_mut().copy_from(data);
        }
        fills
    }

    /// Its request, which for a raw receive is made now.
    #[inline]
    pub(super) fn into_request(self, requests: &mut Requests) -> RequestId {
        match self.item {
            Receive::InSlot(id) => id,
            Receive::Raw(raw) => adopt(requests, self.order, self.pattern, raw),
        }
    }
}

#[inline(never)]
fn adopt(requests: &mut Requests, order: u64, pattern: Pattern, RawReceive { to, token }: RawReceive) -> RequestId {
    let slot = requests.insert(Op::Posted, to.into_buffer(), 0);
    (slot.posting().order, slot.posting().pattern) = (order, pattern);
    slot.set_raw(token);
    slot.id()
}

pub struct Posted {
    head: RequestId,
    /// Meaningless while the line is empty, as the head's `previous` is.
    tail: RequestId,
    matcher: matching::Posted<Receive>,
    /// Numbers receives and arrivals in order.
    match_seq: u64,
}

/// How far a run of deliveries to the head of the line has come. It stays in registers until the run ends.
pub struct Cursor {
    pub head: RequestId,
    pub match_seq: u64,
}

impl Default for Posted {
    fn default() -> Self {
        Self { head: RequestId::END, tail: RequestId::END, matcher: matching::Posted::default(), match_seq: 0 }
    }
}

impl Posted {
    #[inline]
    pub fn next_seq(&mut self) -> u64 {
        self.match_seq += 1;
        self.match_seq
    }

    /// Whether every receive stands in the line.
    #[inline]
    pub fn are_in_line(&self) -> bool {
        self.matcher.is_empty()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.are_in_line() && !self.has_line()
    }

    #[inline]
    pub fn has_line(&self) -> bool {
        self.head != RequestId::END
    }

    /// Whether a receive that is older than the line may have a right to a message.
    #[inline]
    pub fn has_prior_claim(&self, label: Label) -> bool {
        !self.are_in_line() && self.matcher.may_accept(label)
    }

    #[inline]
    pub fn cursor(&self) -> Cursor {
        Cursor { head: self.head, match_seq: self.match_seq }
    }

    /// Ends a run of deliveries, and counts them.
    #[inline]
    pub fn advance(&mut self, to: Cursor) -> u64 {
        self.head = to.head;
        to.match_seq - std::mem::replace(&mut self.match_seq, to.match_seq)
    }

    /// Readies the slot of a new receive to be [pushed](Self::push), while it is at hand.
    #[inline]
    pub fn prepare(&mut self, slot: &mut Slot, pattern: Pattern) {
        let (order, posting) = (self.next_seq(), slot.posting());
        (posting.pattern, posting.order, posting.next, posting.previous) = (pattern, order, RequestId::END, self.tail);
    }

    /// Adds the receive that was prepared last.
    #[inline]
    pub fn push(&mut self, requests: &mut Requests, id: RequestId) {
        let tail = std::mem::replace(&mut self.tail, id);
        if self.head == RequestId::END { self.head = id } else { requests[tail].posting().next = id }
    }

    /// Adds a raw receive if that takes no call, and gives its order number.
    #[inline(always)]
    pub fn try_push_raw(&mut self, pattern: Pattern, raw: RawReceive) -> Option<u64> {
        let order = self.match_seq + 1;
        if self.has_line() || !self.matcher.try_push(Entry { order, pattern, item: Receive::Raw(raw) }) {
            return None;
        }
        self.match_seq = order;
        Some(order)
    }

    /// Adds a raw receive, and gives its order number.
    #[inline]
    pub fn push_raw(&mut self, requests: &mut Requests, pattern: Pattern, raw: RawReceive) -> u64 {
        let order = self.next_seq();
        self.matcher(requests).push(Entry { order, pattern, item: Receive::Raw(raw) });
        order
    }

    /// Ends the raw receive with this order number, unless it has a message. Its end is not reported.
    pub fn remove_raw(&mut self, requests: &mut Requests, order: u64) -> bool {
        let removed = self.matcher.remove(order);
        // It has had a message, which its sender withdrew.
        if let Some(Entry { item: Receive::InSlot(id), .. }) = removed {
            requests.set_notify(id, Notify::Nobody);
            drop(requests.remove(id));
        }
        removed.is_some()
    }

    /// The receives in the matcher's list, oldest first. Raw ones are among them.
    #[inline(always)]
    pub fn listed(&self) -> &[Entry<Receive>] {
        self.matcher.listed()
    }

    /// Whether some receives have waited so long that they are hashed. They are older than the listed ones.
    #[inline(always)]
    pub fn has_hashed(&self) -> bool {
        self.matcher.has_hashed()
    }

    /// Whether one of those accepts a message. If there are none, it makes no call.
    #[inline(always)]
    pub fn is_for_hashed(&self, label: Label) -> bool {
        self.has_hashed() && self.matcher.accepts_hashed(label)
    }

    /// Whether the receive at which a shortcut looks accepts a message. An older one may still take it.
    #[inline(always)]
    pub fn is_for_first(&self, requests: &mut Requests, label: Label) -> bool {
        match self.listed() {
            [first, ..] => matches!(first.item, Receive::Raw(_)) && first.pattern.accepts(label),
            [] => requests.listed(self.head).is_some_and(|(head, _)| head.posting().pattern.accepts(label)),
        }
    }

    /// Drops the first `count` of the [`listed`](Self::listed), which were raw and have been filled.
    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        self.matcher.skip(count);
    }

    /// Drops one of them, likewise.
    #[inline(always)]
    pub fn remove_listed(&mut self, position: usize) {
        self.matcher.remove_listed(position);
    }

    /// Takes the oldest receive that accepts a message.
    #[inline(always)]
    pub(super) fn take_match(&mut self, requests: &mut Requests, label: Label) -> Option<Entry<Receive>> {
        if !self.has_line() {
            return self.matcher.take_match(label);
        }
        if !self.has_prior_claim(label) {
            let Posting { pattern, order, next, .. } = *requests[self.head].posting();
            if pattern.accepts(label) {
                return Some(Entry { order, pattern, item: Receive::InSlot(std::mem::replace(&mut self.head, next)) });
            }
            // A lone receive, such as a barrier's, stays where its message finds it soonest.
            if next == RequestId::END {
                return None;
            }
        }
        self.search(requests, label)
    }

    /// [`take_match`](Self::take_match), for a message that needs a request.
    pub(super) fn take_request(&mut self, requests: &mut Requests, label: Label) -> Option<RequestId> {
        self.take_match(requests, label).map(|entry| entry.into_request(requests))
    }

    #[inline(never)]
    fn search(&mut self, requests: &mut Requests, label: Label) -> Option<Entry<Receive>> {
        self.matcher(requests).take_match(label)
    }

    /// The matcher, with every posted receive in it.
    #[inline]
    fn matcher(&mut self, requests: &mut Requests) -> &mut matching::Posted<Receive> {
        while let Some((slot, _)) = requests.listed(self.head) {
            let Posting { pattern, order, next, .. } = *slot.posting();
            self.matcher.push(Entry { order, pattern, item: Receive::InSlot(std::mem::replace(&mut self.head, next)) });
        }
        &mut self.matcher
    }

    /// Puts a receive back in its old place.
    pub(super) fn restore(&mut self, requests: &mut Requests, id: RequestId) {
        let Posting { pattern, order, .. } = *requests[id].posting();
        self.matcher(requests).restore(Entry { order, pattern, item: Receive::InSlot(id) });
    }

    pub(super) fn remove(&mut self, requests: &mut Requests, id: RequestId) {
        let posting = *requests[id].posting();
        if requests.listed(self.head).is_none_or(|(head, _)| posting.order < head.posting().order) {
            self.matcher.remove(posting.order);
            return;
        }
        if self.head == id {
            self.head = posting.next
        } else {
            requests[posting.previous].posting().next = posting.next
        }
        if self.tail == id {
            self.tail = posting.previous
        } else {
            requests[posting.next].posting().previous = posting.previous
        }
    }

    /// Looks at every receive in the matcher, so it is for counters and checks.
    pub fn count_raw(&self) -> usize {
        self.matcher.iter().filter(|receive| matches!(receive, Receive::Raw(_))).count()
    }

    pub(super) fn len(&self, requests: &mut Requests) -> usize {
        let first = Some(self.head).filter(|&id| id != RequestId::END);
        let line =
            std::iter::successors(first, |&id| Some(requests[id].posting().next).filter(|&id| id != RequestId::END));
        line.count() + self.matcher.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;
    use crate::inbox::WorkerInbox;

    #[test]
    fn it_matches_as_a_naive_list_does_while_receives_are_cancelled_anywhere() {
        let (mut requests, mut random) = (Requests::new(WorkerInbox::new(false).unwrap()), fastrand::Rng::with_seed(1));
        let (mut posted, mut naive) = (Posted::default(), Vec::new());
        for _ in 0..20_000 {
            let tag = if random.u8(..30) == 0 { 1 } else { 0 };
            let gone = match random.u8(..4) {
                0 | 1 => {
                    let slot = requests.insert(Op::Posted, Buffer::empty(), 0);
                    posted.prepare(slot, Pattern { tag, mask: 1, source: 0 });
                    naive.push((slot.id(), tag));
                    posted.push(&mut requests, naive[naive.len() - 1].0);
                    None
                }
                2 => {
                    let expected = naive.iter().position(|&(_, other)| other == tag).map(|at| naive.remove(at).0);
                    assert_eq!(posted.take_request(&mut requests, Label { tag, source: 1 }), expected);
                    expected
                }
                _ => random
                    .choice(0..naive.len())
                    .map(|at| naive.remove(at).0)
                    .inspect(|&id| posted.remove(&mut requests, id)),
            };
            gone.into_iter().for_each(|id| drop(requests.remove(id)));
            assert_eq!(posted.len(&mut requests), naive.len());
        }
    }
}
