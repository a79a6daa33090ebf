//! Copying from both ends: the sender pipes a long message from its start, and whenever nothing comes, the
//! receiver pulls from its end by cross-memory attach.
//!
//! Two cores and the ring are faster than one core and the kernel, and this way a busy sender still holds
//! nobody up. Only the receiver writes the destination, so it can be given back at any moment.

use std::time::{Duration, Instant};

use uct::raw::{Offer, RawOperations, Taken};

use super::Operations;
use super::inbound::{Flow, Owner};
use crate::wire::Control;

/// A silent sender is often only filling its next buffer. So the receiver waits for about as long as the pull would
/// take, by this rate, and loses at most that much to a sender that stays away.
const BYTES_PER_NANOSECOND: usize = 12;
const LONGEST_WAIT: Duration = Duration::from_millis(2);
/// Idle rounds between looks at the clock. Each counts for this many nanoseconds at least.
const LOOK: u64 = 32;
const ROUND: u64 = 16;
/// The pieces double while the sender stays away.
const FIRST_PIECE: usize = 64 * 1024;
const LARGEST_PIECE: usize = 4 << 20;

pub(super) struct Assist {
    offer: Offer,
    /// The bytes at the end of the message that have been pulled.
    pub pulled: usize,
    /// The data frames that the link had brought at the last look, and the rounds and time since the last of them.
    frames: u64,
    idle: u64,
    since: Option<Instant>,
    is_overdue: bool,
    piece: usize,
}

impl Assist {
    pub fn new(offer: Offer) -> Self {
        Self { offer, pulled: 0, frames: 0, idle: 0, since: None, is_overdue: false, piece: FIRST_PIECE }
    }

    /// Notes a round in which the link has brought `frames` in all, and tells whether to pull.
    fn is_due(&mut self, frames: u64, missing: usize) -> bool {
        if self.frames != frames {
            *self = Self { pulled: self.pulled, frames, ..Self::new(self.offer) };
        }
        self.idle += 1;
        if !self.is_overdue && self.idle.is_multiple_of(LOOK) {
            let waited =
                self.since.get_or_insert_with(Instant::now).elapsed().max(Duration::from_nanos(self.idle * ROUND));
            self.is_overdue = waited >= LONGEST_WAIT.min(Duration::from_nanos((missing / BYTES_PER_NANOSECOND) as u64));
        }
        self.is_overdue
    }

    /// Forgets what was pulled into a buffer that has gone.
    pub fn restart(&mut self) {
        *self = Self::new(self.offer);
    }
}

impl Operations {
    /// Pulls a piece of the oldest such message, if its sender has been silent. The short wait for that counts as work.
    pub(super) fn assist(&mut self) -> usize {
        let state = &mut self.state;
        while let Some(&entry) = state.assisted.front() {
            // It may have ended, or have lost its receive.
            let found = state.inbound.get_mut(entry).filter(|inbound| matches!(inbound.flow, Flow::Flowing));
            let Some((Owner::Request(id), inbound)) = found.map(|inbound| (inbound.owner, inbound)) else {
                state.assisted.pop_front();
                continue;
            };
            let (Some(assist), Some(mut to)) = (&mut inbound.assist, state.slots.at(id).outcome.buffer.view_mut())
            else {
                state.assisted.pop_front();
                continue;
            };
            let link = &state.links[inbound.link as usize];
            let end = inbound.expected - assist.pulled;
            if !assist.is_due(link.data_frames, end.saturating_sub(inbound.received)) {
                return 1;
            }
            let start = end.saturating_sub(assist.piece).max(inbound.received);
            let (offer, last) = (assist.offer.skip(start), start == inbound.received);
            to = to.part(start, end - start);
            // Until a frame has come the sender may still cancel, so the last piece must win the offer.
            let interface = &mut self.interfaces[link.lane];
            let taken =
                if last { interface.take(link.wire, &offer, to) } else { interface.sample(link.wire, &offer, to) };
            if !matches!(taken, Ok(Taken::Pulled | Taken::Mapped)) {
                // The frames will bring the rest, or word of why not.
                state.assisted.pop_front();
                continue;
            }
            (assist.pulled, assist.piece) = (inbound.expected - start, LARGEST_PIECE.min(2 * assist.piece));
            if last {
                let (link, message) = (inbound.link, inbound.id);
                inbound.received = inbound.expected;
                state.notify(link, Control::Taken { id: message, mapped: false });
                state.complete(entry);
            }
            return 1;
        }
        0
    }
}
