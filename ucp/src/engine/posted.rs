//! Receives that wait for a message.
//!
//! The newest stand in a line that is threaded through their slots, where traffic that matches in order finds
//! them at the head. Anything else first moves the line into the matcher, whose entries are therefore older.

use super::State;
use super::credit::cost;
use super::slots::Notify;
use crate::matching::{self, Label};
use crate::wire;

/// Ends the line. It is no slot's id.
const END: u64 = u64::MAX;

pub(super) struct Posted {
    head: u64,
    tail: u64,
    matcher: matching::Posted<u64>,
}

impl Default for Posted {
    fn default() -> Self {
        Self { head: END, tail: END, matcher: matching::Posted::default() }
    }
}

impl State {
    /// Adds a receive whose order number is the highest so far.
    #[inline(always)]
    pub(super) fn post(&mut self, id: u64) {
        self.slots.at(id).next = END;
        let tail = std::mem::replace(&mut self.posted.tail, id);
        if self.posted.head == END { self.posted.head = id } else { self.slots.at(tail).next = id }
    }

    /// Takes the oldest receive that accepts a message.
    #[inline(always)]
    pub(super) fn take_posted(&mut self, label: Label) -> Option<u64> {
        if self.posted.matcher.is_empty() || !self.posted.matcher.may_accept(label) {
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
    /// it has given any. If it takes only `SHORT` ones, it makes no call.
    #[inline(never)]
    pub(super) fn deliver_expected<const SHORT: bool>(&mut self, link: u32, run: &mut uct::Run<'_>) -> bool {
        let Some(link) = self.links.get_mut(link as usize).filter(|link| !link.twin.reports) else { return false };
        let (Some(lane), true) = (self.lanes.get_mut(link.lane), self.posted.matcher.is_empty()) else { return false };
        let start = self.clock;
        let mut take = std::convert::identity(
            #[inline(always)]
            |bytes: &[u8]| {
                let (Some((&tag, data)), Some(slot)) =
                    (bytes.split_first_chunk(), self.slots.by_index(self.posted.head))
                else {
                    return false;
                };
                let label = Label { tag: u64::from_le_bytes(tag), source: link.source_id };
                if !slot.pattern.accepts(label) || !link.credit.allows(cost(data.len())) || slot.deadline.is_some() {
                    return false;
                }
                let Some(mut to) = slot.outcome.buffer.short_mut().filter(|to| to.len() >= data.len()) else {
                    return false;
                };
                match slot.notify {
                    Notify::Nobody => {}
                    Notify::Token(token) if self.finished.try_push(token) => {
                        std::mem::forget(std::mem::replace(&mut slot.notify, Notify::Nobody));
                    }
                    _ => return false,
                }
                (self.clock, self.posted.head) = (self.clock + 1, slot.next);
                link.credit.spend(cost(data.len()));
                lane.stats.received.add(data.len());
                to.copy_from(data.into());
                slot.set_received(link.source, label, self.clock, data.len());
                self.slots.any_finished = true;
                true
            },
        );
        if SHORT {
            run.take_short_while(wire::TAG, take);
        } else {
            run.take_while(
                #[inline(always)]
                |id, bytes| id == wire::TAG && take(bytes),
            );
        }
        self.clock != start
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
