//! When to look for the answer to a lone frame.
//!
//! A look that comes too early takes the slot's cache line from the peer, which has to fetch it again to write its answer.
//! A look just after that write saves the transfer, and any later one only loses time. So a reader in a steady, quick
//! dialogue with one peer times several waits before its first look, and keeps one that is clearly better than none.
//!
//! Times are in ticks of the processor's counter, and waits in the units of [`cache::wait`].

use ucs::Ticks;

use super::cache;

/// A lap is so many answers, and each wait is tried for so many laps.
const LAP: u32 = 8;
const LAPS: usize = 3;
/// The waits that are tried are the multiples of a step, up to the longest.
const STEP: u64 = 32;
const LONGEST: u64 = 12 * STEP;
/// A dialogue with slower round trips has little to gain.
const SLOWEST: u64 = 4000;
/// A wait that lengthens a round trip by this much ends the search.
const TOO_LATE: u64 = 400;
/// The answers before the first search, after one that has found a wait, and after one that has not.
const FIRST_REST: u32 = 256;
const REST: u32 = 4096;
const LONG_REST: u32 = 4 * REST;

/// ```text
/// Resting --> Before --> Searching --> After --> Resting
///    ^----------'
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// The wait stays as it is.
    Resting,
    /// Times laps with no wait.
    Before,
    /// `plain` is the quickest of those, and `best` the least usual lap so far, with its wait.
    Searching { plain: u64, best: (u64, u64) },
    /// Times laps with no wait again, since the program may have changed its pace meanwhile.
    After { plain: u64, best: (u64, u64) },
}

impl Stage {
    /// The next stage and its wait, after laps with this `wait`, of which these were the quickest and the middle one.
    fn after(self, wait: u64, quickest: u64, usual: u64) -> (Self, u64) {
        match self {
            Self::Resting => (Self::Before, 0),
            Self::Before if usual > SLOWEST * u64::from(LAP) => (Self::Resting, 0),
            Self::Before => (Self::Searching { plain: quickest, best: (usual, 0) }, STEP),
            Self::Searching { plain, best } => {
                let best = best.min((usual, wait));
                match wait == LONGEST || quickest > plain + TOO_LATE * u64::from(LAP) {
                    true => (Self::After { plain, best }, 0),
                    false => (Self::Searching { plain, best }, wait + STEP),
                }
            }
            Self::After { plain, best: (lap, wait) } => {
                (Self::Resting, if lap + lap / 64 < plain.min(quickest) { wait } else { 0 })
            }
        }
    }
}

pub(super) struct AnswerTuner {
    /// The link that was last to expect an answer.
    link: u32,
    wait: u64,
    /// The answers until the lap or the rest ends.
    left: u32,
    stage: Stage,
    /// The times of this stage's laps so far.
    laps: [u64; LAPS],
    count: usize,
    began: Ticks,
}

impl AnswerTuner {
    pub fn new() -> Self {
        let began = Ticks::now();
        Self { link: 0, wait: 0, left: FIRST_REST, stage: Stage::Resting, laps: [0; LAPS], count: 0, began }
    }

    /// Comes before the first look for an answer on a link.
    #[cold]
    #[inline(never)]
    pub fn wait_for_answer(&mut self, link: u32) {
        if self.count_answer(link) {
            let now = Ticks::now();
            let began = std::mem::replace(&mut self.began, now);
            self.end_lap(now.since(began));
        }
        cache::wait(self.wait);
    }

    /// Tells whether a lap or a rest ends.
    fn count_answer(&mut self, link: u32) -> bool {
        if link != self.link {
            *self = Self { link, wait: 0, left: FIRST_REST, stage: Stage::Resting, ..*self };
        }
        self.left -= 1;
        self.left == 0
    }

    fn end_lap(&mut self, time: u64) {
        self.laps[self.count] = time;
        (self.count, self.left) = (self.count + 1, LAP);
        if self.count == LAPS || self.stage == Stage::Resting {
            self.laps.sort_unstable();
            (self.stage, self.wait) = self.stage.after(self.wait, self.laps[0], self.laps[LAPS / 2]);
            self.count = 0;
            if self.stage == Stage::Resting {
                self.left = if self.wait > 0 { REST } else { LONG_REST };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The wait before each of so many answers, on the links that `link` gives, if a round trip takes `time(nth, wait)`.
    fn waits(count: u32, link: fn(u32) -> u32, time: impl Fn(u32, u64) -> u64) -> Vec<u64> {
        let (mut tuner, mut lap) = (AnswerTuner::new(), 0);
        let waits = (0..count).map(|nth| {
            if tuner.count_answer(link(nth)) {
                tuner.end_lap(std::mem::take(&mut lap));
            }
            lap += time(nth, tuner.wait);
            tuner.wait
        });
        waits.collect()
    }

    /// A look before the answer has been written costs a transfer.
    fn round_trip(written: u64, wait: u64) -> u64 {
        400 + 2 * if wait < written { written + 100 } else { wait }
    }

    #[test]
    fn it_keeps_the_shortest_wait_that_outlasts_the_write_and_follows_a_change() {
        let waits = waits(3 * REST, |_| 1, |nth, wait| round_trip(if nth < REST { 5 * STEP - 3 } else { 0 }, wait));
        assert_eq!([0, REST - 1, 2 * REST].map(|nth| waits[nth as usize]), [0, 5 * STEP, 0]);
    }

    #[test]
    fn a_program_that_speeds_up_by_itself_gets_no_wait() {
        let waits = waits(REST, |_| 1, |nth, _| if nth < FIRST_REST + 100 { 2000 } else { 1000 });
        assert_eq!(waits.last(), Some(&0));
    }

    #[test]
    fn no_wait_is_tried_in_a_slow_dialogue_or_among_several_peers() {
        let slow = waits(2 * LONG_REST, |_| 1, |_, wait| SLOWEST + round_trip(STEP, wait));
        let among_several = waits(3 * REST, |nth| nth / 200 % 2, |_, wait| round_trip(STEP, wait));
        assert_eq!([slow, among_several].map(|waits| waits.into_iter().max()), [Some(0); 2]);
    }

    #[test]
    fn a_search_ends_once_waits_only_lose() {
        let longest = waits(REST, |_| 1, |_, wait| round_trip(0, wait)).into_iter().max();
        assert_eq!(longest, Some((TOO_LATE / 2 + 1).next_multiple_of(STEP)));
    }
}
