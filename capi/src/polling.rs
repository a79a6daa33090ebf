//! Giving up the core for callers that never do.
//!
//! MPI libraries poll without yielding, so with more ranks than cores each message would cost a time
//! slice. Progress yields after a spell of idleness, and sooner while others take short turns.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Polls of one worker between looks at the thread's state.
const ROUND: usize = 16;
/// Idle rounds before a yield, while the core is ours alone.
const PATIENCE: u32 = 128;
/// Work puts off a yield by this factor at most: a rank that retries a lock's atomic operation always has some.
const BUSY_FACTOR: u32 = 8;
/// A yield that takes longer than this has let another thread run.
const HANDED_OVER: Duration = Duration::from_micros(3);

/// One that takes longer than this has gone to a thread that computes, and does not give the core back.
const TIME_SLICE: Duration = Duration::from_micros(500);

/// A worker's round of polls.
#[derive(Default)]
pub(crate) struct Polls {
    made: usize,
    work: usize,
}

impl Polls {
    /// Notes a poll that did `count` things. At the end of a round, tells whether any did something.
    #[inline(always)]
    pub(crate) fn record(&mut self, count: usize) -> Option<bool> {
        self.made += 1;
        self.work |= count;
        (self.made == ROUND).then(|| std::mem::take(self).work != 0)
    }
}

/// When a thread yields.
#[derive(Clone, Copy)]
struct Pace {
    /// Idle rounds in a row.
    idle: u32,
    /// All rounds since the last yield.
    rounds: u32,
    /// How many idle ones lead to a yield.
    patience: u32,
}

impl Pace {
    const ALONE: Self = Self { idle: 0, rounds: 0, patience: PATIENCE };

    fn after_round(self, was_busy: bool) -> Self {
        Self { idle: if was_busy { 0 } else { self.idle + 1 }, rounds: self.rounds + 1, ..self }
    }

    fn is_due(self) -> bool {
        self.idle >= self.patience || self.rounds >= BUSY_FACTOR * self.patience
    }

    fn after_yield(self, away: Duration) -> Self {
        let patience = match away {
            // Waiting for a peer on another core costs far less than losing a second slice.
            _ if away > TIME_SLICE => PATIENCE,
            _ if away > HANDED_OVER => (self.patience / 4).max(1),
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
        static PACE: Cell<Pace> = const { Cell::new(Pace::ALONE) };
    }
    let mut pace = PACE.get().after_round(was_busy);
    if pace.is_due() {
        let began = Instant::now();
        std::thread::yield_now();
        pace = pace.after_yield(began.elapsed());
    }
    PACE.set(pace);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rounds until the next yield, after yields that took these microseconds.
    fn rounds_after(yields: &[u64], busy: bool) -> u32 {
        let pace = yields.iter().fold(Pace::ALONE, |pace, &away| pace.after_yield(Duration::from_micros(away)));
        std::iter::successors(Some(pace), |pace| Some(pace.after_round(busy)))
            .find(|pace| pace.is_due())
            .unwrap()
            .rounds
    }

    #[test]
    fn pollers_that_share_a_core_take_short_turns() {
        assert_eq!(rounds_after(&[20; 4], false), 1);
        assert_eq!(rounds_after(&[20, 20, 20, 20, 1], false), 2);
    }

    #[test]
    fn a_neighbour_that_computes_is_not_handed_the_core_sooner() {
        assert_eq!(rounds_after(&[20, 20, 20, 20, 3000], false), PATIENCE);
    }

    #[test]
    fn a_thread_that_spins_on_a_lock_yields_too() {
        assert_eq!(rounds_after(&[20; 4], true), BUSY_FACTOR);
        assert_eq!(rounds_after(&[], true), BUSY_FACTOR * PATIENCE);
    }
}
