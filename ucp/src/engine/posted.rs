//! Receives that wait for a message.
//!
//! The newest stand in a line that is threaded through their slots, where traffic that matches in order finds
//! them at the head. Anything else first moves the line into the matcher, whose entries are therefore older.

use uct::raw::RawOperations;

use super::credit::cost;
use super::link::Link;
use super::slots::{Notify, Slots};
use super::tokens::Tokens;
use super::{Lane, NONE, Operations, State};
use crate::matching::{self, Label};
use crate::{Traffic, wire};

/// Ends the line. It is no slot's id.
pub(super) const END: u64 = u64::MAX;
/// Calls of progress in a row that may end after one message.
pub(super) const SHORTCUTS: u32 = 7;

pub(super) struct Posted {
    head: u64,
    tail: u64,
    matcher: matching::Posted<u64>,
    /// The link whose last run was one expected message, as in a dialogue. Progress looks there first.
    pub likely: u32,
    /// How many more calls may do so, before a whole round is due.
    pub shortcuts: u32,
}

impl Default for Posted {
    fn default() -> Self {
        Self { head: END, tail: END, matcher: matching::Posted::default(), likely: NONE, shortcuts: 0 }
    }
}

impl Posted {
    /// Whether every receive stands in the line.
    #[inline(always)]
    pub fn are_in_line(&self) -> bool {
        self.matcher.is_empty()
    }

    /// Whether a receive that is older than the line may have a right to a message.
    #[inline(always)]
    fn has_prior_claim(&self, label: Label) -> bool {
        !self.are_in_line() && self.matcher.may_accept(label)
    }
}

/// What a run of deliveries changes, kept in registers until its end.
struct Deliveries {
    head: u64,
    clock: u64,
    allowance: usize,
}

impl Deliveries {
    #[inline(always)]
    fn begin(posted: &Posted, clock: u64, link: &Link) -> Self {
        Self { head: posted.head, clock, allowance: link.credit.allowance() }
    }

    /// Gives a tagged frame to the receive at the head of the line, if that needs no care and `report` takes its token.
    /// With `SHORT` all receives must be in line.
    #[inline(always)]
    fn deliver<const SHORT: bool>(
        &mut self,
        posted: &Posted,
        slots: &mut Slots,
        link: &Link,
        bytes: &[u8],
        report: impl FnOnce(u64) -> bool,
    ) -> bool {
        let (Some((&tag, data)), Some(slot)) = (bytes.split_first_chunk(), slots.by_index(self.head)) else {
            return false;
        };
        let label = Label { tag: u64::from_le_bytes(tag), source: link.source_id };
        if !slot.pattern.accepts(label) || self.allowance < cost(data.len()) || slot.deadline.is_some() {
            return false;
        }
        if !SHORT && posted.has_prior_claim(label) {
            return false;
        }
        let Some(mut to) = slot.outcome.buffer.short_mut().filter(|to| to.len() >= data.len()) else { return false };
        match slot.notify {
            Notify::Nobody => {}
            Notify::Token(token) if report(token) => {
                std::mem::forget(std::mem::replace(&mut slot.notify, Notify::Nobody))
            }
            _ => return false,
        }
        to.copy_from(data.into());
        (self.head, self.clock, self.allowance) = (slot.next, self.clock + 1, self.allowance - cost(data.len()));
        slot.set_received(link.source, label, self.clock, data.len());
        true
    }

    /// Gives the count of messages.
    #[inline(always)]
    fn end(self, posted: &mut Posted, clock: &mut u64, link: &mut Link, lanes: &mut [Lane]) -> u64 {
        let (count, spent) = (self.clock - *clock, link.credit.allowance() - self.allowance);
        (posted.head, *clock) = (self.head, self.clock);
        link.credit.spend(spent);
        if let Some(lane) = lanes.get_mut(link.lane) {
            lane.stats.received.merge(Traffic { count, bytes: spent as u64 - count * cost(0) as u64 });
        }
        count
    }
}

impl Operations {
    /// In place of a round of progress: gives one message of the likely link to the receive that waits for it.
    /// Tells whether it did, or gives `None` if there is no frame to try. The token of a receive that is watched
    /// goes to `report`, which may decline it.
    #[inline(always)]
    pub(crate) fn take_shortcut<const SHORT: bool>(
        &mut self,
        report: impl FnOnce(&mut Tokens, u64) -> bool,
    ) -> Option<bool> {
        let State { links, lanes, slots, posted, clock, finished, home, .. } = &mut self.state;
        let link = links.get_mut(posted.likely as usize)?;
        if posted.shortcuts == 0 || link.twin.reports || home.wants_attention() {
            return None;
        }
        if SHORT && !posted.are_in_line() {
            return Some(false);
        }
        let interface = self.interfaces.get_mut(link.lane)?;
        #[allow(unsafe_code)]
        // SAFETY: a handler of progress gets the state and not the engine, so none is running.
        let is_taken = unsafe {
            interface.take_from_ring::<SHORT>(
                link.wire,
                wire::TAG,
                #[inline(always)]
                |bytes| {
                    let mut one = Deliveries::begin(posted, *clock, link);
                    one.deliver::<SHORT>(posted, slots, link, bytes, |token| report(finished, token))
                        && one.end(posted, clock, link, lanes) > 0
                },
            )
        }?;
        if is_taken {
            (posted.shortcuts, slots.any_finished) = (posted.shortcuts - 1, true);
        }
        Some(is_taken)
    }
}

impl State {
    /// Adds a receive whose order number is the highest so far.
    #[inline(always)]
    pub(super) fn post(&mut self, id: u64) {
        self.slots.at(id).next = END;
        self.join_line(id);
    }

    /// [`post`](Self::post), for a slot whose `next` is [`END`].
    #[inline(always)]
    pub(super) fn join_line(&mut self, id: u64) {
        let tail = std::mem::replace(&mut self.posted.tail, id);
        if self.posted.head == END { self.posted.head = id } else { self.slots.at(tail).next = id }
    }

    /// Takes the oldest receive that accepts a message.
    #[inline(always)]
    pub(super) fn take_posted(&mut self, label: Label) -> Option<u64> {
        if !self.posted.has_prior_claim(label) {
            let id = self.posted.head;
            let slot = self.slots.by_index(id)?;
            if slot.pattern.accepts(label) {
                self.posted.head = slot.next;
                return Some(id);
            }
        }
        self.search_posted(label)
    }

    /// Gives messages to the receives at the head of the line, for as long as that needs no care. Tells whether
    /// it has given any. If it takes only `SHORT` ones, it makes no call, and all receives must be in line.
    #[inline(never)]
    pub(super) fn deliver_expected<const SHORT: bool>(&mut self, index: u32, run: &mut uct::raw::Run<'_>) -> bool {
        let Self { links, lanes, slots, posted, clock, finished, .. } = self;
        let Some(link) = links.get_mut(index as usize).filter(|link| !link.twin.reports) else { return false };
        let mut all = Deliveries::begin(posted, *clock, link);
        let mut take = std::convert::identity(
            #[inline(always)]
            |bytes: &[u8]| all.deliver::<SHORT>(posted, slots, link, bytes, |token| finished.try_push(token)),
        );
        if SHORT {
            run.take_short_while(wire::TAG, take);
        } else {
            run.take_while(
                #[inline(always)]
                |id, bytes| id == wire::TAG && take(bytes),
            );
        }
        let count = all.end(posted, clock, link, lanes);
        posted.likely = if count == 1 { index } else { NONE };
        slots.any_finished |= count > 0;
        count > 0
    }

    #[inline(never)]
    fn search_posted(&mut self, label: Label) -> Option<u64> {
        self.matcher().take_match(label)
    }

    /// The matcher, with every posted receive in it.
    pub(super) fn matcher(&mut self) -> &mut matching::Posted<u64> {
        while let Some(slot) = self.slots.by_index(self.posted.head) {
            self.posted.matcher.push(slot.order, slot.pattern, slot.id);
            self.posted.head = slot.next;
        }
        &mut self.posted.matcher
    }
}
