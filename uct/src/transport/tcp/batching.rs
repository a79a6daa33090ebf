//! Which frames of a link are held back, to be written together.
//!
//! A *batch* is the frames between two flushes. Its first is written at once, since it may be the only one. A caller that
//! waits for each send ends a batch at the first frame that is held, which then has cost a copy and a round for nothing.
//! So after such a batch, twice as many frames of the next are written at once.

use std::mem;

/// After a batch that held so many frames the next is likely long too, so its first frame waits as well.
const STREAMING: u32 = 7;
/// After this many it begins again, since a window of one more looks the same as a caller that waits.
const MOST_AT_ONCE: u32 = 32;

pub(super) struct Batching {
    /// The frames of this batch, and how many of them were held.
    frames: u32,
    held: u32,
    /// How many frames of a batch are written at once.
    at_once: u32,
    /// The round in which a stream's next frame is expected.
    streaming_until: u64,
}

impl Default for Batching {
    fn default() -> Self {
        Self { frames: 0, held: 0, at_once: 1, streaming_until: 0 }
    }
}

impl Batching {
    /// Whether a frame that may wait is to be held.
    #[inline]
    pub fn holds(&self, round: u64) -> bool {
        self.frames >= self.at_once || self.streaming_until >= round
    }

    #[inline]
    pub fn on_frame(&mut self, is_held: bool) {
        (self.frames, self.held) = (self.frames.saturating_add(1), self.held.saturating_add(is_held.into()));
    }

    /// The held frames have filled a write, however few they are.
    pub fn on_full(&mut self) {
        self.held = self.held.max(STREAMING);
    }

    pub fn on_flush(&mut self, round: u64) {
        let (frames, held) = (mem::take(&mut self.frames), mem::take(&mut self.held));
        self.at_once = if held == 1 && frames > 1 && self.at_once < MOST_AT_ONCE { 2 * self.at_once } else { 1 };
        self.streaming_until = if held >= STREAMING { round + 1 } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends up to `most` frames in a round, and counts those written at once. A caller that `waits` stops at one that is held.
    fn at_once(batching: &mut Batching, round: u64, most: u32, waits: bool) -> u32 {
        let mut count = 0;
        for _ in 0..most {
            let holds = batching.holds(round);
            batching.on_frame(holds);
            count += u32::from(!holds);
            if holds && waits {
                break;
            }
        }
        batching.on_flush(round);
        count
    }

    #[test]
    fn ever_fewer_frames_are_held_for_a_caller_that_waits_for_each() {
        let mut batching = Batching::default();
        assert_eq!([1, 2, 3, 4, 5, 6, 7].map(|round| at_once(&mut batching, round, 99, true)), [1, 2, 4, 8, 16, 32, 1]);
    }

    #[test]
    fn windows_of_any_length_are_soon_held_again() {
        for (window, blocking_rounds) in (3..=64).flat_map(|window| (0..8).map(move |rounds| (window, rounds))) {
            let mut batching = Batching::default();
            (1..=blocking_rounds).for_each(|round| _ = at_once(&mut batching, round, 99, true));
            let counts = [10, 11, 12, 13].map(|round| at_once(&mut batching, round, window, false));
            assert_eq!(counts[3], u32::from(window <= STREAMING), "windows of {window}: {counts:?}");
        }
    }

    #[test]
    fn a_stream_is_expected_only_in_the_next_round() {
        let mut batching = Batching::default();
        batching.on_full();
        batching.on_flush(5);
        assert_eq!([6, 7].map(|round| batching.holds(round)), [true, false]);
    }
}
