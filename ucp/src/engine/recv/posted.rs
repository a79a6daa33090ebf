//! Receives that wait for a message.
//!
//! The newest stand in a line that is threaded through their slots, where traffic that matches in order finds
//! them at the head. Anything else first moves the line into the matcher, whose entries are therefore older.

use crate::engine::request::{Requests, Slot};
use crate::ids::RequestId;
use crate::matching::{self, Label};

pub struct Posted {
    head: RequestId,
    /// Meaningless while the line is empty, as the head's `previous` is.
    tail: RequestId,
    matcher: matching::Posted<RequestId>,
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
    pub fn prepare(&mut self, slot: &mut Slot, pattern: matching::Pattern) {
        let (order, posting) = (self.next_seq(), slot.posting());
        (posting.pattern, posting.order, posting.next, posting.previous) = (pattern, order, RequestId::END, self.tail);
    }

    /// Adds the receive that was prepared last.
    #[inline]
    pub fn push(&mut self, requests: &mut Requests, id: RequestId) {
        let tail = std::mem::replace(&mut self.tail, id);
        if self.head == RequestId::END { self.head = id } else { requests[tail].posting().next = id }
    }

    /// Takes the oldest receive that accepts a message.
    #[inline]
    pub(super) fn take_match(&mut self, requests: &mut Requests, label: Label) -> Option<RequestId> {
        if !self.has_prior_claim(label) {
            let posting = requests.listed(self.head)?.0.posting();
            if posting.pattern.accepts(label) {
                return Some(std::mem::replace(&mut self.head, posting.next));
            }
            // A lone receive, such as a barrier's, stays where its message finds it soonest.
            if posting.next == RequestId::END {
                return None;
            }
        }
        self.search(requests, label)
    }

    #[inline(never)]
    fn search(&mut self, requests: &mut Requests, label: Label) -> Option<RequestId> {
        self.matcher(requests).take_match(label)
    }

    /// The matcher, with every posted receive in it.
    fn matcher(&mut self, requests: &mut Requests) -> &mut matching::Posted<RequestId> {
        while let Some((slot, _)) = requests.listed(self.head) {
            let posting = *slot.posting();
            self.matcher.push(posting.order, posting.pattern, std::mem::replace(&mut self.head, posting.next));
        }
        &mut self.matcher
    }

    /// Puts a receive back in its old place.
    pub(super) fn restore(&mut self, requests: &mut Requests, id: RequestId) {
        let posting = *requests[id].posting();
        self.matcher(requests).restore(posting.order, posting.pattern, id);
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
    use crate::engine::request::Op;
    use crate::inbox::WorkerInbox;
    use crate::matching::Pattern;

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
                    assert_eq!(posted.take_match(&mut requests, Label { tag, source: 1 }), expected);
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
