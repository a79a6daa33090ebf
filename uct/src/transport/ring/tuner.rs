//! Whether a dialogue of short frames is faster through the reply buffer or through the slots.
//!
//! The reply buffer wins between distant cores if each reply is written before the peer's polling takes the line back,
//! and loses otherwise. That depends on the caller, so one side times both ways and the other follows it.

use std::time::Instant;

/// Slots between two looks at the clock, at least. A lap is longer.
const TIMED_SLOTS: u32 = 128;
/// One lap in this many tries the way that is not preferred.
const PERIOD: u32 = 16;

/// Times the laps of a producer for a [`ReplyPathTuner`].
#[derive(Default)]
pub(super) struct LapTimer {
    tuner: ReplyPathTuner,
    /// The count of slots at which the lap began, and the time, which the first lap lacks.
    first: u32,
    began: Option<Instant>,
}

impl LapTimer {
    /// Ends the lap at this count of `slots`, if it is long enough, and tells whether the next uses the reply buffer.
    #[inline]
    pub fn end_lap(&mut self, slots: u32, now: impl FnOnce() -> Instant) -> Option<bool> {
        let count @ TIMED_SLOTS.. = slots.wrapping_sub(self.first) else { return None };
        let now = now();
        self.first = slots;
        let time = now - self.began.replace(now)?;
        Some(self.tuner.end_lap(time.as_nanos() as u64 / u64::from(count)))
    }
}

#[derive(Default)]
struct ReplyPathTuner {
    prefers_reply_buffer: bool,
    laps: u32,
    /// The time of a frame in the last two laps that went the preferred way. A lap can be slow by chance, but
    /// not fast, so the lesser counts.
    usual: [u64; 2],
    /// The other way was faster in the last trial. It is tried again soon, and must be so twice.
    has_won: bool,
}

impl ReplyPathTuner {
    /// Takes the time of a frame in the lap that has ended, and tells whether the next uses the reply buffer.
    fn end_lap(&mut self, time: u64) -> bool {
        let (was_trying, usual) = (self.is_trying(), self.usual[0].min(self.usual[1]));
        self.laps = (self.laps + 1) % PERIOD;
        if !was_trying {
            self.usual = [self.usual[1], time];
        } else if time >= usual - usual / 32 {
            self.has_won = false;
        } else if std::mem::replace(&mut self.has_won, true) {
            (self.prefers_reply_buffer, self.has_won) = (!self.prefers_reply_buffer, false);
        } else {
            self.laps = 0;
        }
        self.prefers_reply_buffer != self.is_trying()
    }

    fn is_trying(&self) -> bool {
        self.laps == 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The laps of one period that use the reply buffer, after two periods with these `times` by slots and by reply
    /// buffer.
    fn laps_in_reply_buffer(tuner: &mut ReplyPathTuner, times: [u64; 2]) -> u32 {
        let laps = (0..3 * PERIOD).map(|_| {
            let in_reply_buffer = tuner.prefers_reply_buffer != tuner.is_trying();
            u32::from(tuner.end_lap(times[usize::from(in_reply_buffer)]))
        });
        laps.collect::<Vec<_>>()[2 * PERIOD as usize..].iter().sum()
    }

    #[test]
    fn it_follows_the_faster_way_and_keeps_trying_the_other() {
        let mut tuner = ReplyPathTuner::default();
        for (times, expected) in [([300, 200], PERIOD - 1), ([100, 200], 1), ([100, 99], 1), ([100, 90], PERIOD - 1)] {
            assert_eq!(laps_in_reply_buffer(&mut tuner, times), expected, "{times:?}");
        }
    }

    #[test]
    fn two_slow_laps_change_nothing() {
        for first_slow in 0..2 * PERIOD {
            let mut tuner = ReplyPathTuner::default();
            for lap in 0..3 * PERIOD {
                let time = if tuner.is_trying() { 120 } else { 100 };
                tuner.end_lap(if (first_slow..first_slow + 2).contains(&lap) { 1000 } else { time });
                assert!(!tuner.prefers_reply_buffer, "in lap {lap}, with slow ones from {first_slow}");
            }
        }
    }
}
