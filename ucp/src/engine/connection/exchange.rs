//! Exchanges: two workers of one host send each other long messages at once.
//!
//! Neither core is then free to help the other, so the pipeline costs each of them two copies, and a pull by
//! cross-memory attach one. Which is faster depends on the processor, on how far apart the cores are, and on whether
//! the data was just written. A mix is worse than either. So one worker times both ways and chooses for both directions:
//! it proposes a pull for its own message, and pulls the other's whatever that proposes.

use std::time::Instant;

use super::ways::{Way, Ways};
use crate::ids::RequestId;

/// What the choosing worker knows of its exchanges with one peer.
#[derive(Default)]
pub struct Exchanges {
    ways: Ways<110>,
    /// How many of the next sends are taken for parts of exchanges: one for each receive that was.
    expected: u8,
    last_send: Option<(RequestId, Way)>,
}

impl Exchanges {
    /// The way to propose for a send that could take either.
    pub fn on_send(&mut self, request: RequestId, len: usize) -> Way {
        let way = if self.expected > 0 { self.ways.next(len) } else { Way::Pipeline };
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

    /// A message that crossed ours has come whole.
    pub fn on_end(&mut self, way: Way, len: usize, began: Instant, now: Instant) {
        self.ways.on_end(way, len, began, now);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use uct::raw::Tuner;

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
        pulls(exchanges, now, Tuner::LONGEST_PERIOD as usize + 2, [125, 120]);
        assert_eq!(pulls(exchanges, now, 1000, [125, 120]), 8);
    }

    #[test]
    fn a_send_that_crosses_nothing_takes_the_pipeline() {
        let (exchanges, now) = (&mut Exchanges::default(), &mut Instant::now());
        pulls(exchanges, now, 10, [300, 120]);
        assert_eq!(exchanges.ways.next(16 * LEN), Way::Pipeline);
        assert_eq!([1, 2].map(|id| exchanges.on_send(RequestId(id), LEN)), [Way::Pull, Way::Pipeline]);
        assert_eq!([true, false].map(|exists| exchanges.on_fetch(|_| exists)), [Some(Way::Pipeline), None]);
        assert_eq!(exchanges.on_send(RequestId(3), LEN), Way::Pipeline);
    }
}
