//! The choice between the two ways in which long data comes from a peer on this host, by timing both.

use std::time::Instant;

use ucs::PAST_CACHES;

/// The messages between two trials of the other way. Each trial that changes nothing doubles that, up to the longest.
const SHORTEST_PERIOD: u32 = 16;
pub(super) const LONGEST_PERIOD: u32 = 256;
/// A pull leaves the source in the reader's cache, which slows its owner's next write. That is in no timing.
const PULL_SURCHARGE: f32 = 1.1;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Way {
    /// In frames through a ring, at a copy on each core.
    #[default]
    Pipeline,
    /// By cross-memory attach, at one copy.
    Pull,
}

impl Way {
    fn other(self) -> Self {
        if self == Self::Pull { Self::Pipeline } else { Self::Pull }
    }
}

/// The choice for messages of about one length. Times are for a byte.
struct Tuner {
    preferred: Way,
    /// The last two times of the way in use. The first of a trial finds the caches cold, and any can be slow by chance,
    /// so the lesser counts.
    times: [f32; 2],
    /// The other way's time when it was last in use.
    other_time: f32,
    is_trying: bool,
    /// The messages until a trial begins or ends.
    left: u32,
    period: u32,
}

impl Default for Tuner {
    fn default() -> Self {
        let (times, other_time) = ([f32::INFINITY; 2], f32::INFINITY);
        Self { preferred: Way::Pipeline, times, other_time, is_trying: false, left: 3, period: SHORTEST_PERIOD }
    }
}

impl Tuner {
    fn way(&self) -> Way {
        if self.is_trying { self.preferred.other() } else { self.preferred }
    }

    fn record(&mut self, time: f32, trial_len: u32) {
        (self.times, self.left) = ([self.times[1], time], self.left - 1);
        let time = self.times[0].min(self.times[1]);
        if !self.is_trying && (self.left == 0 || time > 1.25 * self.other_time) {
            (self.is_trying, self.left, self.other_time) = (true, trial_len, time);
            self.times = [f32::INFINITY; 2];
        } else if self.is_trying && self.left == 0 {
            if time < self.other_time {
                (self.preferred, self.period) = (self.preferred.other(), SHORTEST_PERIOD);
            } else {
                self.times = [std::mem::replace(&mut self.other_time, time); 2];
                self.period = LONGEST_PERIOD.min(2 * self.period);
            }
            (self.is_trying, self.left) = (false, self.period);
        }
    }
}

/// The choices for one kind of transfer.
#[derive(Default)]
pub struct Ways {
    /// For lengths below 512 KiB, 2 MiB and 8 MiB, and for the rest.
    tuners: [Tuner; 4],
    last_end: Option<Instant>,
}

fn class_of(len: usize) -> usize {
    [512 << 10, 2 << 20, PAST_CACHES].partition_point(|&limit| limit <= len)
}

impl Ways {
    pub fn next(&self, len: usize) -> Way {
        self.tuners[class_of(len)].way()
    }

    /// A transfer has come whole. Its wait behind the one before does not count.
    pub fn on_end(&mut self, way: Way, len: usize, began: Instant, now: Instant) {
        let began = self.last_end.replace(now).map_or(began, |last_end| last_end.max(began));
        let (time, tuner) = ((now - began).as_secs_f32() / len.max(1) as f32, &mut self.tuners[class_of(len)]);
        if way == tuner.way() {
            // A longer message finds the caches cold every time, so one is enough.
            let trial_len = if len < PAST_CACHES { 2 } else { 1 };
            tuner.record(if way == Way::Pull { PULL_SURCHARGE * time } else { time }, trial_len);
        }
    }
}
