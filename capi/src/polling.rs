//! Giving up the core for callers that never do.
//!
//! MPI libraries poll without yielding, so with more ranks than cores each message would cost a time
//! slice. Progress yields after a spell of idleness, and sooner while others take short turns.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Polls of one worker between looks at the thread's state.
const ROUND: usize = 32;
/// Idle time before a yield, while the core is ours alone. It is a time, since a poll of TCP costs thirty of shm.
const PATIENCE: Duration = Duration::from_micros(32);
const LEAST_PATIENCE: Duration = Duration::from_nanos(250);
/// A round counts for this much at most. The rest was the caller's own work.
const LONGEST_ROUND: Duration = Duration::from_micros(8);
/// Work puts off a yield by this factor at most: a rank that retries a lock's atomic operation always has some.
const BUSY_FACTOR: u32 = 8;
/// A yield that takes longer than this has let another thread run.
const HANDED_OVER: Duration = Duration::from_micros(3);
/// One that takes longer than this has gone to a thread that computes, and does not give the core back.
const TIME_SLICE: Duration = Duration::from_micros(500);

// Or two pollers would take each other for such threads.
const _: () = assert!(PATIENCE.as_nanos() * (BUSY_FACTOR as u128) < TIME_SLICE.as_nanos());

/// A worker's round of polls.
#[derive(Default)]
pub(crate) struct Polls {
    made: usize,
    work: usize,
}

impl Polls {
    /// Notes work that took no poll of its own.
    #[inline(always)]
    pub(crate) fn add_work(&mut self, count: usize) {
        self.work |= count;
    }

    /// Notes a poll that did `count` things. At the end of a round, tells whether any did something.
    #[inline(always)]
    pub(crate) fn record(&mut self, count: usize) -> Option<bool> {
        self.made += 1;
        self.add_work(count);
        (self.made == ROUND).then(|| std::mem::take(self).work != 0)
    }
}

/// When a thread yields.
#[derive(Clone, Copy)]
struct Pace {
    /// The time of the idle rounds in a row, and of all rounds since the last yield.
    idle: Duration,
    polled: Duration,
    /// The idle time that leads to a yield.
    patience: Duration,
}

impl Pace {
    const ALONE: Self = Self { idle: Duration::ZERO, polled: Duration::ZERO, patience: PATIENCE };

    fn after_round(self, spent: Duration, was_busy: bool) -> Self {
        let spent = spent.min(LONGEST_ROUND);
        Self { idle: if was_busy { Duration::ZERO } else { self.idle + spent }, polled: self.polled + spent, ..self }
    }

    fn is_due(self) -> bool {
        self.idle >= self.patience || self.polled >= BUSY_FACTOR * self.patience
    }

    fn after_yield(self, away: Duration) -> Self {
        let patience = match away {
            // Waiting for a peer on another core costs far less than losing a second slice.
            _ if away > TIME_SLICE => PATIENCE,
            _ if away > HANDED_OVER => LEAST_PATIENCE.max(self.patience / 4),
            // The scheduler may decline one yield on a crowded core, so trust returns gradually.
            _ => PATIENCE.min(2 * self.patience),
        };
        Self { patience, ..Self::ALONE }
    }
}

/// Ends a round. The state is the thread's, so that one busy worker keeps its idle ones from yielding.
#[inline(never)]
pub(crate) fn share_the_core(was_busy: bool) {
    thread_local! {
        /// With the end of the last round.
        static PACE: Cell<(Pace, Option<Instant>)> = const { Cell::new((Pace::ALONE, None)) };
    }
    let ((pace, last), mut now) = (PACE.get(), Instant::now());
    let mut pace = pace.after_round(now - last.unwrap_or(now), was_busy);
    if pace.is_due() {
        std::thread::yield_now();
        let began = std::mem::replace(&mut now, Instant::now());
        pace = pace.after_yield(now - began);
    }
    PACE.set((pace, Some(now)));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time of polling until the next yield, after yields that took these microseconds.
    fn polled_after(yields: &[u64], round: Duration, busy: bool) -> Duration {
        let pace = yields.iter().fold(Pace::ALONE, |pace, &away| pace.after_yield(Duration::from_micros(away)));
        std::iter::successors(Some(pace), |pace| Some(pace.after_round(round, busy)))
            .find(|pace| pace.is_due())
            .unwrap()
            .polled
    }

    #[test]
    fn pollers_that_share_a_core_take_short_turns() {
        assert_eq!(polled_after(&[20; 4], LEAST_PATIENCE, false), LEAST_PATIENCE);
        assert_eq!(polled_after(&[20, 20, 20, 20, 1], LEAST_PATIENCE, false), 2 * LEAST_PATIENCE);
    }

    #[test]
    fn a_neighbour_that_computes_is_not_handed_the_core_sooner() {
        assert_eq!(polled_after(&[20, 20, 20, 20, 3000], LEAST_PATIENCE, false), PATIENCE);
    }

    #[test]
    fn a_thread_that_spins_on_a_lock_yields_too_however_slow_its_polls() {
        assert_eq!(polled_after(&[20; 4], LEAST_PATIENCE, true), BUSY_FACTOR * LEAST_PATIENCE);
        for round in [LEAST_PATIENCE, LONGEST_ROUND] {
            assert_eq!(polled_after(&[], round, true), BUSY_FACTOR * PATIENCE);
        }
    }
}
