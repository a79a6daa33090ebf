//! For how long a local target is reached by attach, after messages have had to wait for it.

use std::mem::take;
use std::time::{Duration, Instant};

use super::recall::PATIENCE;

/// The least time for which a target is taken to be away.
const SHORTEST: Duration = Duration::from_micros(250);
/// What so many messages gain over attach pays for finding a target away.
const WORTHWHILE: u64 = 128;

/// About what attach takes, in nanoseconds: for a call, and for each block in it.
const CALL: u64 = 1700;
const BLOCK: u64 = 300;
/// A byte is reckoned as slow as one from a distant core's cache, so that only waiting makes a message look worse. If the
/// target was seen to leave all requests waiting, it is reckoned as one from our own.
const FAR_BYTES_PER_NANOSECOND: u64 = 4;
const OWN_BYTES_PER_NANOSECOND: u64 = 14;
/// A wait counts as a loss of so many nanoseconds at most, since a target that polls may lose its core now and then.
const GREATEST_LOSS: u64 = 5000;
/// The sum of losses and gains at which a target lags.
const LAGGING: u64 = 8 * GREATEST_LOSS;

/// For how long a target is taken to be away. That doubles each time, up to `LONGEST` milliseconds, unless the target has
/// served many requests since the last. So one that calls now and then costs few waits.
#[derive(Default)]
pub(super) struct Absence<const LONGEST: u64> {
    until: Option<Instant>,
    length: Duration,
    /// The count of requests that were done when it last began.
    done: u64,
}

impl<const LONGEST: u64> Absence<LONGEST> {
    /// The target has come to `served` in the count of requests, which is now `done`.
    pub fn begin(&mut self, served: u64, done: u64, now: Instant) {
        let has_served = served.wrapping_sub(std::mem::replace(&mut self.done, done)) >= WORTHWHILE;
        let doubled = (2 * self.length).clamp(SHORTEST, Duration::from_millis(LONGEST));
        self.length = if has_served { SHORTEST } else { doubled };
        self.until = Some(now + self.length);
    }

    #[inline]
    pub fn lasts(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.until.take_if(|until| now() >= *until);
        self.until.is_some()
    }
}

/// Whether a target *lags*: it makes progress, but so seldom that waiting for it takes longer than attach would.
#[derive(Default)]
pub(super) struct Lag {
    /// The first and the last look that found this wait unfinished. A later one would count the initiator's own work.
    looks: Option<(Instant, Instant)>,
    /// What attach would have taken for the blocks since the last wait, from a distant core's cache and from our own.
    far_time: u64,
    own_time: u64,
    /// The count of requests done when that ended, and whether a look has found it the same since.
    done: u64,
    has_stood_still: bool,
    /// What the waits have lost on balance.
    loss: u64,
    absence: Absence<8>,
}

impl Lag {
    #[inline]
    pub fn on_block(&mut self, len: usize) {
        self.far_time += BLOCK.max(len as u64 / FAR_BYTES_PER_NANOSECOND);
        self.own_time += BLOCK.max(len as u64 / OWN_BYTES_PER_NANOSECOND);
    }

    /// At the last look the target had come to `done` in the count of requests.
    pub fn on_count(&mut self, done: u64) {
        self.has_stood_still |= done == self.done && self.looks.is_some_and(|(first, last)| last - first >= PATIENCE);
    }

    pub fn on_waiting(&mut self, now: Instant) {
        self.looks.get_or_insert((now, now)).1 = now;
    }

    /// The wait is over, with so many requests `done`.
    pub fn on_answered(&mut self, done: u64, has_target_attached: impl FnOnce() -> bool) {
        let (far_time, own_time) = (take(&mut self.far_time), take(&mut self.own_time));
        let attach_time = CALL + if take(&mut self.has_stood_still) { own_time } else { far_time };
        self.done = done;
        let Some((first, last)) = self.looks.take() else { return self.loss = self.loss.saturating_sub(attach_time) };
        let mut waited = (last - first).as_nanos() as u64;
        // Its own call, taken to be like ours, would end once it went by message too.
        if waited > attach_time && has_target_attached() {
            waited -= attach_time;
        }
        self.loss = (self.loss + waited.min(attach_time + GREATEST_LOSS)).saturating_sub(attach_time);
        if self.loss >= LAGGING {
            self.loss = 0;
            self.absence.begin(done, done, last);
        }
    }

    #[inline]
    pub fn lasts(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.absence.lasts(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absence_doubles_until_the_target_has_served_many_requests() {
        let (mut absence, now, mut done) = (Absence::<256>::default(), Instant::now(), 0);
        let mut after_serving = |served: u64| {
            absence.begin(done + served, done + served + 1, now);
            done += served + 1;
            let length = absence.length;
            assert!(absence.lasts(|| now + length / 2) && !absence.lasts(|| now + length));
            length
        };
        assert_eq!([0, 3, WORTHWHILE - 1, WORTHWHILE].map(&mut after_serving), [1, 2, 4, 1].map(|n| n * SHORTEST));
        assert_eq!([0; 20].map(after_serving)[19], Duration::from_millis(256));
    }

    /// After how many waits, of these microseconds in turn, for so many blocks of `len` bytes, a target lags.
    fn waits_until_lag(micros: &[u64], blocks: usize, len: usize) -> Option<u64> {
        waits_beside_attach(micros, blocks, len, false)
    }

    fn waits_beside_attach(micros: &[u64], blocks: usize, len: usize, has_target_attached: bool) -> Option<u64> {
        let (mut lag, mut now) = (Lag::default(), Instant::now());
        (1..=1000).zip(micros.iter().cycle()).find_map(|(count, &wait)| {
            (0..blocks).for_each(|_| lag.on_block(len));
            lag.on_waiting(now);
            now += Duration::from_micros(wait);
            lag.on_waiting(now);
            lag.on_answered(count, || has_target_attached);
            lag.lasts(|| now).then_some(count)
        })
    }

    #[test]
    fn a_target_does_not_lag_by_attaching_itself() {
        assert_eq!([false, true].map(|attaches| waits_beside_attach(&[12], 1, 20_000, attaches)), [Some(8), None]);
        assert_eq!(waits_beside_attach(&[50], 1, 20_000, true), Some(8));
    }

    #[test]
    fn a_long_wait_is_a_loss_only_if_the_target_has_left_all_requests_waiting() {
        let lags = |(served, after)| {
            let (mut lag, now) = (Lag::default(), Instant::now());
            for done in (0..100).step_by(2) {
                lag.on_block(32 << 10);
                [now, now + after].into_iter().for_each(|look| lag.on_waiting(look));
                lag.on_count(done + served);
                lag.on_waiting(now + Duration::from_micros(9));
                lag.on_answered(done + 2, || false);
            }
            lag.lasts(|| now)
        };
        assert_eq!([(0, PATIENCE), (1, PATIENCE), (0, PATIENCE / 2)].map(lags), [true, false, false]);
    }

    #[test]
    fn a_target_lags_only_if_its_waits_lose_on_balance() {
        assert_eq!([1, 4, 9, 1000].map(|wait| waits_until_lag(&[wait], 1, 8)), [None, Some(20), Some(8), Some(8)]);
        assert_eq!(waits_until_lag(&[1, 1, 1, 1, 1, 1, 1000], 1, 8), None);
        assert_eq!([(64, 8), (4, 16 << 10)].map(|(blocks, len)| waits_until_lag(&[9], blocks, len)), [None; 2]);
    }
}
