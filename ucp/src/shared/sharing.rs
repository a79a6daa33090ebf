//! How a driver that polls shares its core.

use std::time::{Duration, Instant};

use crate::worker::TIME_SLICE;

/// After a yield that has lasted a time slice, a driver sleeps at once for this long: waking gets the core back, and yielding does not.
const NO_POLLING_PERIOD: Duration = Duration::from_millis(100);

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
            self.sleeps_until = Some(after + NO_POLLING_PERIOD);
        }
    }

    /// Lets any other thread have the core, the peer's included.
    #[cfg(feature = "tokio")]
    pub fn yield_core(&mut self, now: Instant) {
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
        assert_eq!(
            [NO_POLLING_PERIOD, 2 * NO_POLLING_PERIOD].map(|later| sharing.should_sleep(start + later)),
            [true, false]
        );
    }
}
