//! The async thread keeps the time, so progress reads no clock and a sleeper needs no timeout.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::{AsyncContext, HandlerId};

use crate::inbox::WorkerInbox;

/// A worker's one timer on the async thread. It may ring earlier than need be.
pub struct Alarm {
    events: AsyncContext,
    inbox: Arc<WorkerInbox>,
    set: Option<(Instant, HandlerId)>,
}

/// Rings after the async thread has been round `turns` more times. Connections that were waiting at the
/// time `at` have been handed over by then: accepting and greeting take a turn each.
fn ring(events: &AsyncContext, inbox: Arc<WorkerInbox>, at: Instant, turns: u8) {
    match turns.checked_sub(1) {
        Some(turns) => _ = events.after(Duration::ZERO, move |events| ring(events, inbox, at, turns)),
        None => inbox.ring_alarm(at),
    }
}

impl Alarm {
    pub fn new(events: &AsyncContext, inbox: Arc<WorkerInbox>) -> Self {
        Self { events: events.clone(), inbox, set: None }
    }

    /// Has it ring at `at`, or before.
    pub fn ring_by(&mut self, at: Instant) {
        if self.set.is_none_or(|(earlier, _)| at < earlier) {
            let (inbox, delay) = (self.inbox.clone(), at.saturating_duration_since(Instant::now()));
            let handler = self.events.after(delay, move |events| ring(events, inbox, Instant::now(), 3));
            self.set.replace((at, handler)).into_iter().for_each(|(_, later)| _ = self.events.remove(later));
        }
    }

    pub fn on_rung(&mut self, now: Instant) {
        self.set.take_if(|(at, _)| *at <= now);
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.set.iter().for_each(|&(_, handler)| _ = self.events.remove(handler));
    }
}
