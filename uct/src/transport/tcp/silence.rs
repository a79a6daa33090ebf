//! When a socket's silence means that its peer's host is gone.
//!
//! A kernel answers at most one probe of a closed window in 500 ms (`tcp_invalid_ratelimit`). So a stopped peer may leave
//! one unanswered, and looks long silent for the round trip of the next. One look therefore proves nothing.

use std::time::{Duration, Instant};

/// Since when each look at a socket has found it silent.
#[derive(Default)]
pub(super) struct Suspicion(Option<Instant>);

impl Suspicion {
    /// Takes one of the looks that come each `period`, and tells whether to give the socket up. That is before its
    /// `silence` passes `limit`.
    pub fn confirms(&mut self, silence: Duration, limit: Duration, period: Duration, now: Instant) -> bool {
        self.0 = (silence > limit - 2 * period).then(|| self.0.unwrap_or(now));
        // A late look may have the next right behind it.
        self.0.is_some_and(|since| now - since >= period / 2)
    }
}
