//! Deadlines. The async thread keeps the time, so progress reads no clock and a sleeper needs no timeout.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::{AsyncContext, HandlerId, error};

use super::{Endpoint, Operations, State};
use crate::worker::Home;

#[derive(Clone, Copy)]
pub(super) enum Timer {
    Deadline(u64),
    /// Nothing more can come from a peer that has failed.
    Departure(Endpoint),
    /// A listener that said it had called back has not.
    CallBack(Endpoint),
    /// The other links of a failed link's peer have not ended too.
    Doubt(u32),
}

impl Timer {
    fn key(self) -> (u8, u64) {
        let pack = |endpoint: Endpoint| u64::from(endpoint.generation.get()) << 32 | u64::from(endpoint.peer);
        match self {
            Self::Deadline(id) => (0, id),
            Self::Departure(endpoint) => (1, pack(endpoint)),
            Self::CallBack(endpoint) => (2, pack(endpoint)),
            Self::Doubt(link) => (3, link.into()),
        }
    }

    fn from_key((kind, word): (u8, u64)) -> Self {
        let endpoint = Endpoint { peer: word as u32, generation: NonZeroU32::MIN | (word >> 32) as u32 };
        [Self::Deadline(word), Self::Departure(endpoint), Self::CallBack(endpoint), Self::Doubt(word as u32)]
            [usize::from(kind)]
    }
}

#[derive(Default)]
pub(super) struct Timers {
    due: BTreeSet<(Instant, (u8, u64))>,
    /// The one timer of the async thread, which may be earlier than need be.
    alarm: Option<(Instant, HandlerId)>,
}

impl Timers {
    pub fn remove(&mut self, at: Instant, timer: Timer) {
        self.due.remove(&(at, timer.key()));
    }
}

/// Rings after the async thread has been round `turns` more times. Connections that were waiting at the
/// time `at` have been handed over by then: accepting and greeting take a turn each.
fn ring(events: &AsyncContext, home: Arc<Home>, at: Instant, turns: u8) {
    match turns.checked_sub(1) {
        Some(turns) => _ = events.after(Duration::ZERO, move |events| ring(events, home, at, turns)),
        None => home.ring_alarm(at),
    }
}

impl State {
    pub(super) fn set_timer(&mut self, at: Instant, timer: Timer) {
        self.timers.due.insert((at, timer.key()));
        self.set_alarm();
    }

    fn set_alarm(&mut self) {
        let Some(&(first, _)) = self.timers.due.first() else { return };
        if self.timers.alarm.is_none_or(|(at, _)| first < at) {
            let (events, home) = (self.context.domain.async_context(), self.home.clone());
            let delay = first.saturating_duration_since(Instant::now());
            let alarm = events.after(delay, move |events| ring(events, home, Instant::now(), 3));
            self.timers.alarm.replace((first, alarm)).into_iter().for_each(|(_, later)| _ = events.remove(later));
        }
    }

    /// Takes up what other threads have left, and gives the time of an alarm that has rung.
    #[cold]
    pub(super) fn attend(&mut self) -> Option<Instant> {
        let alarm = self.home.take_attention();
        self.reap();
        alarm
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.timers.alarm.iter().for_each(|&(_, alarm)| _ = self.context.domain.async_context().remove(alarm));
    }
}

impl Operations {
    #[cold]
    pub(super) fn run_timers(&mut self, alarm: Option<Instant>) -> usize {
        let Some(now) = alarm else { return 0 };
        let mut count = 0;
        self.state.timers.alarm.take_if(|(at, _)| *at <= now);
        while let Some(&(at, key)) = self.state.timers.due.first().filter(|(at, _)| *at <= now) {
            self.state.timers.due.remove(&(at, key));
            count += 1;
            match Timer::from_key(key) {
                Timer::Deadline(id) => self.expire(id, error!(TimedOut, "the request's deadline passed")),
                Timer::Departure(endpoint) if self.state.peer(endpoint).is_ok() => self.state.see_off(endpoint.peer),
                Timer::CallBack(endpoint) => {
                    let link = self.state.tx(endpoint);
                    if self.state.links.get(link as usize).is_some_and(|link| !link.welcome) {
                        self.state.end_link(link, error!(Unreachable, "the listener's call back did not arrive"));
                    }
                }
                Timer::Doubt(link) => self.state.end_doubt(link),
                Timer::Departure(_) => {}
            }
        }
        self.state.set_alarm();
        count
    }
}
