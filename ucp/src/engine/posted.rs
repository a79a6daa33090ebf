//! Receives that wait for a message.
//!
//! The newest stand in a line that is threaded through their slots, where traffic that matches in order finds
//! them at the head. Anything else first moves the line into the matcher, whose entries are therefore older.

use super::State;
use super::slots::Notify;
use crate::limits::RECORD;
use crate::matching::{self, Label};
use crate::{Traffic, wire};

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
        if self.posted.matcher.is_empty() {
            let id = self.posted.head;
            let slot = self.slots.by_index(id)?;
            if slot.pattern.accepts(label) {
                self.posted.head = slot.next;
                return Some(id);
            }
        }
        self.search_posted(label)
    }

    /// Gives short messages to the receives at the head of the line, for as long as that needs no call.
    /// Tells whether it has left one.
    #[inline(never)]
    pub(super) fn deliver_expected(&mut self, link: u32, run: &mut uct::Run<'_>) -> bool {
        let Some(link) = self.links.get_mut(link as usize).filter(|_| self.posted.matcher.is_empty()) else {
            return true;
        };
        let (start, allowance) = (self.clock, link.credit.allowance());
        let (mut order, mut head, mut left) = (start, self.posted.head, allowance);
        let stopped = run.take_short_while(
            wire::TAG,
            #[inline(always)]
            |bytes| {
                let (Some((&tag, data)), Some(slot)) = (bytes.split_first_chunk(), self.slots.by_index(head)) else {
                    return false;
                };
                let label = Label { tag: u64::from_le_bytes(tag), source: link.source_id };
                if !slot.pattern.accepts(label) || left < RECORD + data.len() || slot.deadline.is_some() {
                    return false;
                }
                let Some(mut to) = slot.outcome.buffer.short_mut().filter(|to| to.len() >= data.len()) else {
                    return false;
                };
                match slot.notify {
                    Notify::Nobody => {}
                    Notify::Token(token) if self.finished.len() < self.finished.capacity() => {
                        self.finished.push_back(token);
                        std::mem::forget(std::mem::replace(&mut slot.notify, Notify::Nobody));
                    }
                    _ => return false,
                }
                (order, head, left) = (order + 1, slot.next, left - RECORD - data.len());
                to.copy_from(data.into());
                slot.set_received(link.source, label, order, data.len());
                true
            },
        );
        let (count, spent) = (order - start, allowance - left);
        (self.clock, self.posted.head) = (order, head);
        self.slots.any_finished |= count > 0;
        link.credit.spend(spent);
        if let Some(lane) = self.lanes.get_mut(link.lane) {
            lane.stats.received.merge(Traffic { count, bytes: spent as u64 - count * RECORD as u64 });
        }
        stopped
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
