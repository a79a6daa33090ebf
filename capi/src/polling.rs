//! Giving up the core for callers that never do.
//!
//! MPI libraries poll without yielding, so with more ranks than cores each message would cost a time
//! slice. Progress yields after a spell of idleness, and sooner while that lets others run.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Polls of one worker between looks at the thread's state.
const ROUND: usize = 16;
/// Idle rounds before a yield, while the core is ours alone.
const PATIENCE: u32 = 128;
/// A yield that takes longer than this has let another thread run.
const HANDED_OVER: Duration = Duration::from_micros(3);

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

/// Ends a round. The state is the thread's, so that one busy worker keeps its idle ones from yielding.
#[inline(never)]
pub(crate) fn share_the_core(was_busy: bool) {
    thread_local! {
        /// Idle rounds in a row, and how many lead to a yield.
        static IDLE: Cell<(u32, u32)> = const { Cell::new((0, PATIENCE)) };
    }
    IDLE.set(match IDLE.get() {
        (_, patience) if was_busy => (0, patience),
        (rounds, patience) if rounds + 1 < patience => (rounds + 1, patience),
        (_, patience) => {
            let began = Instant::now();
            std::thread::yield_now();
            // The scheduler may decline one yield on a crowded core, so trust returns gradually.
            (0, if began.elapsed() > HANDED_OVER { 1 } else { PATIENCE.min(2 * patience) })
        }
    });
}
