//! Waiting, always with a deadline, and without holding a core that another thread needs.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// When this process's case has taken too long.
pub(super) static DEADLINE: OnceLock<Instant> = OnceLock::new();

/// Rounds without work that are polled at once. The simulated transport idles for a few on purpose.
const SPINS: u32 = 32;
/// Further such rounds that yield, before the rest sleep.
const YIELDS: u32 = 64;

/// The pacing of one wait loop.
pub struct Waiter<'a> {
    what: &'a str,
    idle: u32,
}

impl<'a> Waiter<'a> {
    /// `what` completes the failure message "timed out waiting for ...".
    pub fn new(what: &'a str) -> Self {
        Self { what, idle: 0 }
    }

    /// Ends a round of the loop that did `work` things. Fails the case at its deadline.
    #[track_caller]
    pub fn round(&mut self, work: usize) {
        assert!(!self.time_left().is_zero(), "timed out waiting for {}", self.what);
        self.idle = if work > 0 { 0 } else { self.idle.saturating_add(1) };
        if self.idle > SPINS + YIELDS {
            std::thread::sleep(Duration::from_micros(100));
        } else if self.idle > SPINS {
            std::thread::yield_now();
        }
    }

    /// The timeout for a blocking call, after which the next [`round`](Self::round) fails.
    pub fn time_left(&self) -> Duration {
        DEADLINE.get().expect("a case is running").saturating_duration_since(Instant::now())
    }
}

/// Peers that one thread drives in turn.
pub trait Driven {
    /// Makes progress once on each, and counts what that did.
    fn step(&mut self) -> usize;

    /// Steps until `ready` gives a value.
    #[track_caller]
    fn wait_for<T>(&mut self, what: &str, mut ready: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut waiter = Waiter::new(what);
        loop {
            if let Some(value) = ready(self) {
                return value;
            }
            waiter.round(self.step());
        }
    }

    /// Steps until `done` holds.
    #[track_caller]
    fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        self.wait_for(what, |this| done(this).then_some(()));
    }

    /// Steps until many rounds in a row find nothing to do: the prelude to checking that something has not happened.
    #[track_caller]
    fn settle(&mut self) {
        let mut waiter = Waiter::new("the peers to fall idle");
        while waiter.idle <= SPINS {
            waiter.round(self.step());
        }
    }
}

/// Nothing to drive: for waiting on another thread or process.
impl Driven for () {
    fn step(&mut self) -> usize {
        0
    }
}

impl<T: Driven> Driven for [T] {
    fn step(&mut self) -> usize {
        self.iter_mut().map(T::step).sum()
    }
}
