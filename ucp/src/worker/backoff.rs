//! What a waiter does between polls that find nothing.

use std::time::{Duration, Instant};

/// Idle polls between looks at the clock, and between yields while the core is ours alone.
const SPINS: u32 = 256;
/// A yield that takes longer than this has let another thread run.
const HANDED_OVER: Duration = Duration::from_micros(3);
/// One that takes longer than this has gone to a thread that computes, and does not give the core back.
pub(crate) const TIME_SLICE: Duration = Duration::from_micros(500);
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
enum Contention {
    Nobody,
    /// Threads that soon yield in their turn.
    Pollers,
    /// A thread that keeps the core for a time slice. Waiting for a peer on another core costs far less.
    Computing,
}

impl Contention {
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
    mode: WaitMode,
    spin_time: Duration,
    contention: Contention,
    /// The last sleep was shorter than `spin_time`.
    slept_briefly: bool,
}

/// One spell of idleness.
#[derive(Default)]
pub(crate) struct Idle {
    polls: u32,
    since: Option<Instant>,
}

impl Idle {
    /// When a pause first read the clock.
    pub fn since(&self) -> Option<Instant> {
        self.since
    }

    /// Whether the pause before this one read the clock, so that a deadline costs little to check.
    pub fn is_timed(&self) -> bool {
        self.polls.is_multiple_of(SPINS)
    }
}

impl Backoff {
    pub fn new(spin_time: Duration) -> Self {
        Self { mode: WaitMode::default(), spin_time, contention: Contention::Nobody, slept_briefly: false }
    }

    pub fn set_mode(&mut self, mode: WaitMode) {
        self.mode = mode;
    }

    #[cfg(feature = "tokio")]
    pub fn spin_time(&self) -> Duration {
        self.spin_time
    }

    /// How long a future polls, in this mode, before it relies on a driver.
    pub fn polling_time(&self) -> Duration {
        match self.mode {
            WaitMode::Spin | WaitMode::Yield => Duration::MAX,
            WaitMode::Adaptive => self.spin_time,
            WaitMode::Sleep => Duration::ZERO,
        }
    }

    /// Whether a sleep should begin by polling, because the last one was short.
    pub fn polls_before_sleep(&self, timeout: Option<Duration>) -> bool {
        self.slept_briefly && self.mode == WaitMode::Adaptive && timeout.is_none_or(|left| left > self.spin_time)
    }

    pub fn note_sleep(&mut self, length: Duration) {
        self.slept_briefly = length < self.spin_time;
    }

    /// For a waiter that has polled for long enough.
    pub fn skip_polling(&mut self) {
        self.slept_briefly = false;
    }

    /// Takes over what a copy has learnt while it paused outside a lock.
    pub fn learn_from(&mut self, copy: &Self) {
        self.contention = copy.contention;
    }

    /// A copy for a progress thread, which shares its core with the program more often than not.
    pub fn for_progress_thread(&self) -> Self {
        Self { mode: WaitMode::Adaptive, contention: Contention::Pollers, ..*self }
    }

    /// Pauses after an idle poll. Returns true, without pausing, if the waiter should sleep instead.
    #[inline]
    pub fn pause(&mut self, idle: &mut Idle, can_sleep: bool) -> bool {
        idle.polls = idle.polls.wrapping_add(1);
        match self.mode {
            WaitMode::Spin => false,
            WaitMode::Adaptive if self.contention != Contention::Pollers && !idle.is_timed() => false,
            _ => self.yield_core(idle, can_sleep),
        }
    }

    fn yield_core(&mut self, idle: &mut Idle, can_sleep: bool) -> bool {
        let now = Instant::now();
        let waited = now - *idle.since.get_or_insert(now);
        let has_spun = waited >= self.spin_time;
        idle.polls = 0;
        if can_sleep && (self.mode == WaitMode::Sleep || (self.mode == WaitMode::Adaptive && has_spun)) {
            return true;
        }
        if self.mode != WaitMode::Adaptive || self.contention != Contention::Computing || waited >= PATIENCE {
            std::thread::yield_now();
            self.contention = Contention::after_yield(now.elapsed());
        }
        false
    }
}
