//! What a waiter does between polls that find nothing.

use std::time::{Duration, Instant};

/// Idle polls between looks at the clock, and between yields while the core is ours alone.
const SPINS: u32 = 256;
/// A yield that takes longer than this has let another thread run.
const HANDED_OVER: Duration = Duration::from_micros(3);
/// One that takes longer than this has gone to a thread that computes, and does not give the core back.
const TIME_SLICE: Duration = Duration::from_micros(500);
/// Beside such a thread, the idle time before a yield. It is below the default spin time, so that a change is noticed.
const PATIENCE: Duration = Duration::from_micros(50);

/// What blocking calls do while the worker is idle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitMode {
    /// Poll for `RUCX_SPIN_TIME`, then sleep if the worker can, and else yield. While other threads that
    /// poll want the core, every poll yields.
    #[default]
    Adaptive,
    /// Never give up the core.
    Spin,
    /// Yield after every poll, and never sleep.
    Yield,
    /// Sleep at once if the worker can, and else yield.
    Sleep,
}

/// Who else wants the core, by the last yield.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Company {
    Nobody,
    /// Threads that soon yield in their turn.
    Pollers,
    /// A thread that keeps the core for a time slice. Waiting for a peer on another core costs far less.
    Computing,
}

impl Company {
    fn after_yield(away: Duration) -> Self {
        match away {
            _ if away > TIME_SLICE => Self::Computing,
            _ if away > HANDED_OVER => Self::Pollers,
            _ => Self::Nobody,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Backoff {
    pub mode: WaitMode,
    pub spin_time: Duration,
    pub company: Company,
    /// The last sleep was shorter than `spin_time`.
    pub brisk: bool,
}

/// One spell of idleness.
#[derive(Default)]
pub(crate) struct Idle {
    polls: u32,
    pub since: Option<Instant>,
}

impl Idle {
    /// Whether the pause before this one read the clock, so that a deadline costs little to check.
    pub fn is_timed(&self) -> bool {
        self.polls.is_multiple_of(SPINS)
    }
}

impl Backoff {
    pub fn new(spin_time: Duration) -> Self {
        Self { mode: WaitMode::default(), spin_time, company: Company::Nobody, brisk: false }
    }

    /// Pauses after an idle poll. Returns true, without pausing, if the waiter should sleep instead.
    #[inline]
    pub fn pause(&mut self, idle: &mut Idle, can_sleep: bool) -> bool {
        idle.polls = idle.polls.wrapping_add(1);
        match self.mode {
            WaitMode::Spin => false,
            WaitMode::Adaptive if self.company != Company::Pollers && !idle.is_timed() => false,
            _ => self.give_way(idle, can_sleep),
        }
    }

    fn give_way(&mut self, idle: &mut Idle, can_sleep: bool) -> bool {
        let now = Instant::now();
        let waited = now - *idle.since.get_or_insert(now);
        let tired = waited >= self.spin_time;
        idle.polls = 0;
        if can_sleep && (self.mode == WaitMode::Sleep || (self.mode == WaitMode::Adaptive && tired)) {
            return true;
        }
        if self.mode != WaitMode::Adaptive || self.company != Company::Computing || waited >= PATIENCE {
            std::thread::yield_now();
            self.company = Company::after_yield(now.elapsed());
        }
        false
    }
}
