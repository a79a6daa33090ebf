//! Peer copy: the receiver copies out of the sender's memory, through a mapping or by cross-memory attach.
//!
//! ```text
//! sender:    RTS, with an offer  ->
//! receiver:                          copies ...  Copied
//! ```
//! A *tail pull* does that beside a pipeline: the sender sends frames from the message's start, and whenever none come,
//! the receiver copies from its end. Two cores and the ring are faster than one core and the kernel, and this way a busy
//! sender still holds nobody up. Only the receiver writes the destination, so it can be given back at any moment.

use std::ops::Range;
use std::time::{Duration, Instant};

use ucs::{Result, ViewMut};
use uct::raw::{Offer, RawOperations, Taken};

use crate::engine::request::{Op, Requests};
use crate::ids::RequestId;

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

/// The most messages that are pulled whole before the pipeline is tried again.
const MOST_PULLS: u8 = 32;

/// What a receiver knows of the frames from one sender.
///
/// A sender that computes, or has no core, is late with them. Programs repeat themselves, so the next messages are
/// then pulled whole, with no wait.
#[derive(Default)]
pub struct SenderHistory {
    frames: u64,
    /// How many are pulled so, which each late message doubles and each prompt one halves; and how many of those are left.
    pulls: u8,
    left: u8,
}

impl SenderHistory {
    #[inline]
    pub fn count_frame(&mut self) {
        self.frames += 1;
    }

    /// Tells whether a message is to be pulled whole, and counts it.
    pub fn skips_pipeline(&mut self) -> bool {
        self.left.checked_sub(1).inspect(|&left| self.left = left).is_some()
    }

    fn on_first_frame(&mut self, is_late: bool) {
        self.pulls = if is_late { (2 * self.pulls).clamp(1, MOST_PULLS) } else { self.pulls / 2 };
        self.left = if is_late { self.pulls } else { 0 };
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pace {
    /// No frame has come for so many rounds, since about this time.
    Waiting {
        rounds: u64,
        since: Option<Instant>,
    },
    Pulling {
        piece: usize,
    },
}

impl Pace {
    const PATIENT: Self = Self::Waiting { rounds: 0, since: None };

    /// After a round in which no frame came.
    fn after_silence(self, missing: usize, now: impl FnOnce() -> Instant) -> Self {
        let Self::Waiting { rounds, since } = self else { return self };
        let rounds = rounds + 1;
        if !rounds.is_multiple_of(LOOK) {
            return Self::Waiting { rounds, since };
        }
        let now = now();
        let since = since.unwrap_or(now);
        let patience = LONGEST_WAIT.min(Duration::from_nanos((missing / BYTES_PER_NANOSECOND) as u64));
        match (now - since).max(Duration::from_nanos(rounds * ROUND)) >= patience {
            true => Self::Pulling { piece: FIRST_PIECE },
            false => Self::Waiting { rounds, since: Some(since) },
        }
    }
}

pub struct TailPull {
    offer: Offer,
    /// The bytes at the end of the message that have been copied.
    pulled: usize,
    /// The data frames that the channel had brought at the last look, if there has been one.
    frames: Option<u64>,
    /// Its sender has been found prompt or late.
    is_judged: bool,
    pace: Pace,
}

/// What came of a round of a tail pull.
pub enum Pulled {
    /// Nothing yet, or a piece.
    Partly,
    TheRest,
    /// The frames will bring the rest, or word of why not.
    Impossible,
}

/// Copies a whole message, or as much as `to` takes.
pub fn copy(
    interface: &mut uct::Operations,
    endpoint: uct::Endpoint,
    offer: Offer,
    to: Option<ViewMut<'_>>,
) -> Result<Taken> {
    to.map_or(Ok(Taken::Unavailable), |to| interface.offers().take(endpoint, &offer, to))
}

/// Copies a message that a worker has sent to itself, which needs no system call. Tells whether it could.
pub fn copy_own(requests: &mut Requests, send: RequestId, receive: RequestId) -> bool {
    matches!(requests.pending(send), Some(Op::Send(_))) && {
        // The buffer leaves its slot, so that both can be borrowed.
        let source = std::mem::take(requests[send].buffer());
        let copied = source.view().zip(requests[receive].buffer().view_mut()).map(|(from, mut to)| to.copy_from(from));
        *requests[send].buffer() = source;
        copied.is_some()
    }
}

impl TailPull {
    pub fn new(offer: Offer) -> Self {
        Self { offer, pulled: 0, frames: None, is_judged: false, pace: Pace::PATIENT }
    }

    pub fn pulled(&self) -> usize {
        self.pulled
    }

    /// Forgets what was copied into a buffer that has gone.
    pub fn restart(&mut self) {
        *self = Self::new(self.offer);
    }

    /// Notes a round, and gives the length of the piece to copy if it is time for one.
    fn next_piece(&mut self, from: &mut SenderHistory, missing: usize, now: impl FnOnce() -> Instant) -> Option<usize> {
        let has_frames = self.frames.replace(from.frames).is_some_and(|frames| frames != from.frames);
        self.pace = if has_frames { Pace::PATIENT } else { self.pace }.after_silence(missing, now);
        let piece = if let Pace::Pulling { piece } = self.pace { Some(piece) } else { None };
        if (has_frames || piece.is_some()) && !std::mem::replace(&mut self.is_judged, true) {
            from.on_first_frame(!has_frames);
        }
        piece
    }

    /// Notes a round, and copies a piece of `missing` if it is time.
    pub fn step(
        &mut self,
        interface: &mut uct::Operations,
        endpoint: uct::Endpoint,
        from: &mut SenderHistory,
        missing: Range<usize>,
        to: ViewMut<'_>,
        now: impl FnOnce() -> Instant,
    ) -> Pulled {
        let end = missing.end - self.pulled;
        let Some(piece) = self.next_piece(from, end - missing.start, now) else { return Pulled::Partly };
        let start = end.saturating_sub(piece).max(missing.start);
        let (offer, to, is_last) = (self.offer.skip(start), to.part(start, end - start), start == missing.start);
        // Until a frame has come the sender may still cancel, so the last piece must win the offer.
        let taken = if is_last {
            interface.offers().take(endpoint, &offer, to)
        } else {
            interface.offers().sample(endpoint, &offer, to)
        };
        if !matches!(taken, Ok(Taken::Pulled | Taken::Mapped)) {
            return Pulled::Impossible;
        }
        (self.pulled, self.pace) = (missing.end - start, Pace::Pulling { piece: LARGEST_PIECE.min(2 * piece) });
        if is_last { Pulled::TheRest } else { Pulled::Partly }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The silent rounds before a pull, if each look at the clock finds it `tick` later.
    fn rounds_waited(missing: usize, tick: Duration) -> u64 {
        let (mut pace, mut now) = (Pace::PATIENT, Instant::now());
        let mut is_pulling = || {
            pace = pace.after_silence(missing, || {
                now += tick;
                now
            });
            pace == Pace::Pulling { piece: FIRST_PIECE }
        };
        (1..).find(|_| is_pulling()).unwrap()
    }

    #[test]
    fn a_late_sender_is_pulled_from_for_ever_longer_and_a_prompt_one_is_not() {
        let (mut from, now) = (SenderHistory::default(), Instant::now());
        let mut pulled_after = |silent_rounds| {
            let mut pull = TailPull::new(Offer::from_bytes([0; Offer::LEN]));
            (0..silent_rounds).for_each(|_| _ = pull.next_piece(&mut from, 12 * 1024, || now));
            from.count_frame();
            (0..100).for_each(|_| _ = pull.next_piece(&mut from, 12 * 1024, || now));
            std::iter::from_fn(|| from.skips_pipeline().then_some(())).count()
        };
        let (prompt, late) = (63, 64);
        assert_eq!([prompt, late, late, late, prompt, prompt, late].map(&mut pulled_after), [0, 1, 2, 4, 0, 0, 2]);
        assert_eq!([late; 5].map(&mut pulled_after), [4, 8, 16, 32, 32]);
    }

    #[test]
    fn the_wait_is_about_as_long_as_the_pull_and_bounded() {
        let tick = Duration::from_micros(10);
        assert_eq!(
            [100, 120_000, 1_200_000, 1 << 40].map(|missing| rounds_waited(missing, tick) / LOOK),
            [1, 2, 11, 201]
        );
        // A clock that stands still does not hold it for ever.
        assert_eq!(rounds_waited(12 * 1024, Duration::ZERO), 64);
    }
}
