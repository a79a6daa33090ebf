//! Receives that have a number in place of a [`Request`](crate::Request), for the C interface, which has handles of its own.

use ucs::{ErrorKind, Result};

use super::Operations;
use super::posted::END;
use super::slots::{Notify, Op};
use crate::matching::Pattern;
use crate::{Buffer, Cancel, Outcome};

/// A receive's number, which is also its token for [`next_finished`](Operations::next_finished).
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Number(u64);

impl Number {
    /// Sets them apart from the caller's other tokens. No slot's index is that high.
    const MARK: u64 = 1 << 31;

    /// The number that a token stands for, if any.
    #[inline(always)]
    pub fn from_token(token: u64) -> Option<Self> {
        (token & Self::MARK != 0).then_some(Self(token ^ Self::MARK))
    }

    #[inline(always)]
    pub fn token(self) -> u64 {
        self.0 | Self::MARK
    }

    /// A small number that no other unfinished receive has.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

#[doc(hidden)]
impl Operations {
    /// The number that the next such receive gets.
    #[inline(always)]
    pub fn next_number(&self) -> Number {
        Number(self.state.slots.next_id())
    }

    /// Posts a receive and watches it. It makes no call, and so drops the buffer and gives false unless the receive
    /// has only to wait.
    #[inline(always)]
    pub fn post_numbered(&mut self, tag: u64, mask: u64, buffer: Buffer) -> bool {
        let (token, state) = (self.next_number().token(), &mut self.state);
        if state.home.has_abandoned()
            || !state.unexpected.is_empty()
            || !state.slots.has_free()
            || buffer.check_writable().is_err()
        {
            return false;
        }
        let order = state.tick();
        let slot = state.slots.insert(Op::Posted, buffer, 0);
        (slot.pattern, slot.order, slot.next) = (Pattern { tag, mask, source: 0 }, order, END);
        // A free slot notifies nobody, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut slot.notify, Notify::Token(token)));
        let id = slot.id;
        state.join_line(id);
        true
    }

    /// Frees such a receive if it has finished, and gives its result, tag and length.
    #[inline(always)]
    pub fn test_numbered(&mut self, number: Number) -> Option<(Result<()>, u64, usize)> {
        self.state.slots.get(number.0).filter(|slot| slot.is_finished())?;
        let Outcome { result, tag, len, .. } = self.state.slots.remove(number.0);
        Some((result, tag, len))
    }

    /// As [`cancel`](Self::cancel).
    pub fn cancel_numbered(&mut self, number: Number) -> Cancel {
        if self.state.slots.is_pending(number.0) {
            self.stop(number.0, ErrorKind::Cancelled.into())
        } else {
            Cancel::Finished
        }
    }

    /// Whether [`next_finished`](Self::next_finished) would give a token.
    pub fn has_finished(&self) -> bool {
        !self.state.finished.is_empty()
    }
}
