//! The choice between the two ways in which long data comes from a peer on this host, by timing both.

use std::time::Instant;

use ucs::PAST_CACHES;
use uct::raw::Tuner;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Way {
    /// In frames through a ring, at a copy on each core.
    #[default]
    Pipeline,
    /// By cross-memory attach, at one copy.
    Pull,
}

/// The choices for one kind of transfer. A pull leaves the source in the reader's cache, which slows its owner's next write.
/// That is in no timing, so a pull counts as `PULL_PERCENT` of its time.
#[derive(Default)]
pub struct Ways<const PULL_PERCENT: u8> {
    /// For lengths below 512 KiB, 2 MiB and 8 MiB, and for the rest. Times are for a byte.
    tuners: [Tuner; 4],
    last_end: Option<Instant>,
}

fn class_of(len: usize) -> usize {
    [512 << 10, 2 << 20, PAST_CACHES].partition_point(|&limit| limit <= len)
}

impl<const PULL_PERCENT: u8> Ways<PULL_PERCENT> {
    pub fn next(&self, len: usize) -> Way {
        if self.tuners[class_of(len)].uses_second() { Way::Pull } else { Way::Pipeline }
    }

    /// A transfer has come whole. Its wait behind the one before does not count.
    pub fn on_end(&mut self, way: Way, len: usize, began: Instant, now: Instant) {
        let began = self.last_end.replace(now).map_or(began, |last_end| last_end.max(began));
        if way == self.next(len) {
            let (time, tuner) = ((now - began).as_secs_f32() / len.max(1) as f32, &mut self.tuners[class_of(len)]);
            // A longer message finds the caches cold every time, so one is enough.
            let trial_len = if len < PAST_CACHES { 2 } else { 1 };
            tuner.record(if way == Way::Pull { f32::from(PULL_PERCENT) / 100.0 * time } else { time }, trial_len);
        }
    }
}
