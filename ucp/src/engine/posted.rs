//! Receives that wait for a message.
//!
//! The newest stand in a line that is threaded through their slots, where traffic that matches in order finds
//! them at the head. Anything else first moves the line into the matcher, whose entries are therefore older.

use super::State;
use crate::matching::{self, Label};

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
