//! How a driver that polls shares its core.

use std::time::{Duration, Instant};

/// A yield that lasts this long has given the core to a thread that computes.
const TIME_SLICE: Duration = Duration::from_micros(500);
/// After such a yield a driver sleeps at once for this long: waking gets the core back, and yielding does not.
const SLEEPY_PERIOD: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Sharing {
    sleeps_until: Option<Instant>,
}

impl Sharing {
    /// Whether an idle driver should sleep without polling first.
    pub fn should_sleep(&self, now: Instant) -> bool {
        self.sleeps_until.is_some_and(|until| now < until)
    }

    pub fn note_yield(&mut self, before: Instant, after: Instant) {
        if after - before > TIME_SLICE {
            self.sleeps_until = Some(after + SLEEPY_PERIOD);
        }
    }

    /// Lets any other thread have the core, the peer's included.
    #[cfg(feature = "tokio")]
    pub fn give_way(&mut self, now: Instant) {
        std::thread::yield_now();
        self.note_yield(now, Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_yield_makes_it_sleep_and_only_for_a_while() {
        let (mut sharing, start) = (Sharing::default(), Instant::now());
        sharing.note_yield(start, start + TIME_SLICE);
        assert!(!sharing.should_sleep(start + TIME_SLICE));
        sharing.note_yield(start, start + 2 * TIME_SLICE);
        assert_eq!([SLEEPY_PERIOD, 2 * SLEEPY_PERIOD].map(|later| sharing.should_sleep(start + later)), [true, false]);
    }
}
