//! Exchanges: two workers of one host send each other long messages at once.
//!
//! Neither core is then free to help the other, so the pipeline costs each of them two copies, and a pull by
//! cross-memory attach one. Which is faster depends on the processor, on how far apart the cores are, and on whether
//! the data was just written. A mix is worse than either. So one worker times both ways and chooses for both directions:
//! it proposes a pull for its own message, and pulls the other's whatever that proposes.

use std::time::Instant;

use ucs::PAST_CACHES;

use crate::ids::RequestId;

/// The messages between two trials of the other way. Each trial that changes nothing doubles that, up to the longest.
const SHORTEST_PERIOD: u32 = 16;
const LONGEST_PERIOD: u32 = 256;
/// A pull leaves the source in the reader's cache, which slows its owner's next write. That is in no timing.
const PULL_SURCHARGE: f32 = 1.1;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Way {
    #[default]
    Pipeline,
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

/// What the choosing worker knows of its exchanges with one peer.
#[derive(Default)]
pub struct Exchanges {
    /// For lengths below 512 KiB, 2 MiB and 8 MiB, and for the rest.
    tuners: [Tuner; 4],
    /// How many of the next sends are taken for parts of exchanges: one for each receive that was.
    expected: u8,
    last_send: Option<(RequestId, Way)>,
    last_end: Option<Instant>,
}

impl Exchanges {
    fn tuner(&mut self, len: usize) -> &mut Tuner {
        &mut self.tuners[[512 << 10, 2 << 20, PAST_CACHES].partition_point(|&limit| limit <= len)]
    }

    /// The way to propose for a send that could take either.
    pub fn on_send(&mut self, request: RequestId, len: usize) -> Way {
        let way = if self.expected > 0 { self.tuner(len).way() } else { Way::Pipeline };
        (self.expected, self.last_send) = (self.expected.saturating_sub(1), Some((request, way)));
        way
    }

    /// The way to fetch a message that could take either, if it crosses one of ours. A send counts until its result
    /// has been taken, since a quick peer's pull can end it before we come to fetch.
    pub fn on_fetch(&mut self, exists: impl FnOnce(RequestId) -> bool) -> Option<Way> {
        let way = self.last_send.filter(|&(request, _)| exists(request)).map(|(_, way)| way);
        self.expected = if way.is_some() { self.expected.saturating_add(1) } else { 0 };
        way
    }

    /// A message that crossed ours has come whole. Its wait behind the one before does not count.
    pub fn on_end(&mut self, way: Way, len: usize, began: Instant, now: Instant) {
        let began = self.last_end.replace(now).map_or(began, |last_end| last_end.max(began));
        let (time, tuner) = ((now - began).as_secs_f32() / len.max(1) as f32, self.tuner(len));
        if way == tuner.way() {
            // A longer message finds the caches cold every time, so one is enough.
            let trial_len = if len < PAST_CACHES { 2 } else { 1 };
            tuner.record(if way == Way::Pull { PULL_SURCHARGE * time } else { time }, trial_len);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const LEN: usize = 1 << 20;

    /// How many of `count` exchanges are pulls, if one by the pipeline and one by a pull take these times.
    fn pulls(exchanges: &mut Exchanges, now: &mut Instant, count: usize, micros: [u64; 2]) -> usize {
        let exchange = |_: &usize| {
            let (way, began) = (exchanges.on_send(RequestId(1), LEN), *now);
            assert_eq!(exchanges.on_fetch(|_| true), Some(way));
            *now += Duration::from_micros(micros[way as usize]);
            exchanges.on_end(way, LEN, began, *now);
            way == Way::Pull
        };
        (0..count).filter(exchange).count()
    }

    #[test]
    fn it_follows_the_faster_way_and_seldom_tries_the_other() {
        let (exchanges, now) = (&mut Exchanges::default(), &mut Instant::now());
        assert_eq!(pulls(exchanges, now, 1000, [80, 120]), 12);
        // The way in use gets slower, which shows at once.
        assert_eq!(pulls(exchanges, now, 10, [300, 120]), 8);
        assert_eq!(pulls(exchanges, now, 1000, [300, 120]), 988);
        // The other gets faster, which the next trial shows.
        pulls(exchanges, now, LONGEST_PERIOD as usize + 2, [125, 120]);
        assert_eq!(pulls(exchanges, now, 1000, [125, 120]), 8);
    }

    #[test]
    fn a_send_that_crosses_nothing_takes_the_pipeline() {
        let (exchanges, now) = (&mut Exchanges::default(), &mut Instant::now());
        pulls(exchanges, now, 10, [300, 120]);
        assert_eq!(exchanges.tuner(16 * LEN).way(), Way::Pipeline);
        assert_eq!([1, 2].map(|id| exchanges.on_send(RequestId(id), LEN)), [Way::Pull, Way::Pipeline]);
        assert_eq!([true, false].map(|exists| exchanges.on_fetch(|_| exists)), [Some(Way::Pipeline), None]);
        assert_eq!(exchanges.on_send(RequestId(3), LEN), Way::Pipeline);
    }
}
