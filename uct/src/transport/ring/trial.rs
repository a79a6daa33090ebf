//! Whether a dialogue of short frames is faster through the baton or through the slots.
//!
//! The baton wins between distant cores if each reply is written before the peer's polling takes the line back,
//! and loses otherwise. That depends on the caller, so one side times both ways and the other follows it.

/// One lap in this many tries the way that is not preferred.
const PERIOD: u32 = 16;

#[derive(Default)]
pub(super) struct Trial {
    prefers_baton: bool,
    laps: u32,
    /// The time of a frame in the last lap that went the preferred way.
    usual: u64,
}

impl Trial {
    /// Takes the time of a frame in the lap that has ended, and tells whether the next uses the baton.
    pub fn end_lap(&mut self, time: u64) -> bool {
        if !self.is_trying() {
            self.usual = time;
        } else if time < self.usual - self.usual / 32 {
            self.prefers_baton = !self.prefers_baton;
        }
        self.laps = (self.laps + 1) % PERIOD;
        self.prefers_baton != self.is_trying()
    }

    fn is_trying(&self) -> bool {
        self.laps == 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_faster_way_and_keeps_trying_the_other() {
        let (mut trial, mut by_baton) = (Trial::default(), false);
        for (times, expected) in [([300, 200], PERIOD - 1), ([100, 200], 1), ([100, 99], 1), ([100, 90], PERIOD - 1)] {
            let laps = (0..2 * PERIOD).map(|_| {
                by_baton = trial.end_lap(times[usize::from(by_baton)]);
                u32::from(by_baton)
            });
            assert_eq!(laps.collect::<Vec<_>>()[PERIOD as usize..].iter().sum::<u32>(), expected, "{times:?}");
        }
    }
}
