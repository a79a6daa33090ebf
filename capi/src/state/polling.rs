//! Giving up the core for callers that never do.
//!
//! MPI libraries poll without yielding, so with more ranks than cores each message would cost a time
//! slice. Progress yields after a spell of idleness, and sooner while others take short turns.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Polls of one worker between looks at the thread's state.
const ROUND: usize = 32;
/// Idle time before a yield, while the core is ours alone. It is a time, since a poll of TCP costs thirty of shm.
const MAX_IDLE_LIMIT: Duration = Duration::from_micros(32);
const MIN_IDLE_LIMIT: Duration = Duration::from_nanos(250);
/// A round counts for this much at most. The rest was the caller's own work.
const LONGEST_ROUND: Duration = Duration::from_micros(8);
/// Work puts off a yield by this factor at most: a rank that retries a lock's atomic operation always has some.
const BUSY_FACTOR: u32 = 8;
/// A yield that takes longer than this has let another thread run.
const HANDED_OVER: Duration = Duration::from_micros(3);
/// One that takes longer than this has gone to a thread that computes, and does not give the core back.
const TIME_SLICE: Duration = Duration::from_micros(500);

// Or two pollers would take each other for such threads.
const _: () = assert!(MAX_IDLE_LIMIT.as_nanos() * (BUSY_FACTOR as u128) < TIME_SLICE.as_nanos());

/// A worker's round of polls.
#[derive(Default)]
pub(crate) struct Polls {
    made: usize,
    work: usize,
    /// The last round did nothing, and no poll has found work since.
    is_quiet: bool,
}

impl Polls {
    /// Notes work that took no poll of its own.
    #[inline]
    pub(crate) fn add_work(&mut self, count: usize) {
        self.work |= count;
    }

    /// Notes a poll that did `count` things. At the end of a round, tells whether any did something.
    #[inline]
    pub(crate) fn record(&mut self, count: usize) -> Option<bool> {
        self.made += 1;
        self.add_work(count);
        (self.made == ROUND).then(|| {
            let was_busy = self.work != 0;
            *self = Self { is_quiet: !was_busy, ..Self::default() };
            was_busy
        })
    }

    /// Whether the next poll is likely to find nothing.
    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    #[inline]
    pub(crate) fn end_quiet(&mut self) {
        self.is_quiet = false;
    }
}

/// When a thread yields.
#[derive(Clone, Copy)]
struct YieldTimer {
    /// The time of the idle rounds in a row, and of all rounds since the last yield.
    idle: Duration,
    polled: Duration,
    /// The idle time that leads to a yield.
    idle_limit: Duration,
}

impl YieldTimer {
    const ALONE: Self = Self { idle: Duration::ZERO, polled: Duration::ZERO, idle_limit: MAX_IDLE_LIMIT };

    fn after_round(self, spent: Duration, was_busy: bool) -> Self {
        let spent = spent.min(LONGEST_ROUND);
        Self { idle: if was_busy { Duration::ZERO } else { self.idle + spent }, polled: self.polled + spent, ..self }
    }

    fn is_due(self) -> bool {
        self.idle >= self.idle_limit || self.polled >= BUSY_FACTOR * self.idle_limit
    }

    fn after_yield(self, away: Duration) -> Self {
        let idle_limit = match away {
            // Waiting for a peer on another core costs far less than losing a second slice.
            _ if away > TIME_SLICE => MAX_IDLE_LIMIT,
            _ if away > HANDED_OVER => MIN_IDLE_LIMIT.max(self.idle_limit / 4),
            // The scheduler may decline one yield on a crowded core, so the limit rises gradually.
            _ => MAX_IDLE_LIMIT.min(2 * self.idle_limit),
        };
        Self { idle_limit, ..Self::ALONE }
    }
}

/// Ends a round. The state is the thread's, so that one busy worker keeps its idle ones from yielding.
#[inline(never)]
pub(crate) fn end_round(was_busy: bool) {
    thread_local! {
        /// With the end of the last round.
        static TIMER: Cell<(YieldTimer, Option<Instant>)> = const { Cell::new((YieldTimer::ALONE, None)) };
    }
    let ((timer, last), mut now) = (TIMER.get(), Instant::now());
    let mut timer = timer.after_round(now - last.unwrap_or(now), was_busy);
    if timer.is_due() {
        std::thread::yield_now();
        let began = std::mem::replace(&mut now, Instant::now());
        timer = timer.after_yield(now - began);
    }
    TIMER.set((timer, Some(now)));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time of polling until the next yield, after yields that took these microseconds.
    fn polled_after(yields: &[u64], round: Duration, busy: bool) -> Duration {
        let timer =
            yields.iter().fold(YieldTimer::ALONE, |timer, &away| timer.after_yield(Duration::from_micros(away)));
        std::iter::successors(Some(timer), |timer| Some(timer.after_round(round, busy)))
            .find(|timer| timer.is_due())
            .unwrap()
            .polled
    }

    #[test]
    fn pollers_that_share_a_core_take_short_turns() {
        assert_eq!(polled_after(&[20; 4], MIN_IDLE_LIMIT, false), MIN_IDLE_LIMIT);
        assert_eq!(polled_after(&[20, 20, 20, 20, 1], MIN_IDLE_LIMIT, false), 2 * MIN_IDLE_LIMIT);
    }

    #[test]
    fn a_neighbour_that_computes_is_not_handed_the_core_sooner() {
        assert_eq!(polled_after(&[20, 20, 20, 20, 3000], MIN_IDLE_LIMIT, false), MAX_IDLE_LIMIT);
    }

    #[test]
    fn a_thread_that_spins_on_a_lock_yields_too_however_slow_its_polls() {
        assert_eq!(polled_after(&[20; 4], MIN_IDLE_LIMIT, true), BUSY_FACTOR * MIN_IDLE_LIMIT);
        for round in [MIN_IDLE_LIMIT, LONGEST_ROUND] {
            assert_eq!(polled_after(&[], round, true), BUSY_FACTOR * MAX_IDLE_LIMIT);
        }
    }
}
