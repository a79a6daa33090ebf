//! The engine's own timers. They read no clock: the engine passes the time in.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::ids::{ChannelId, PeerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timer {
    /// Nothing more can come from a peer that has failed.
    Departure(PeerId),
    /// A listener that said it had called back has not.
    CallBack(ChannelId),
    /// The other channels of a failed channel's peer have neither ended nor answered.
    Suspect(ChannelId),
    /// A close has waited long enough for messages to be matched.
    ClosePatience(ChannelId),
    /// A stream's window has been full for a while.
    StreamStall(ChannelId),
    /// Sends that a receiver's budget holds are looked at.
    HeldSends,
}

#[derive(Default)]
pub struct Timers {
    /// `None` until [`stamp`](Self::stamp) has told the time.
    running: HashMap<Timer, Option<Instant>>,
    unstamped: Vec<(Timer, Duration)>,
    due: BTreeSet<(Instant, Timer)>,
}

impl Timers {
    /// Starts a timer, unless it runs already.
    pub fn start(&mut self, timer: Timer, delay: Duration) {
        self.running.entry(timer).or_insert_with(|| {
            self.unstamped.push((timer, delay));
            None
        });
    }

    pub fn runs(&self, timer: Timer) -> bool {
        self.running.contains_key(&timer)
    }

    pub fn cancel(&mut self, timer: Timer) {
        if let Some(Some(at)) = self.running.remove(&timer) {
            self.due.remove(&(at, timer));
        }
    }

    pub(super) fn forget_channel(&mut self, channel: ChannelId) {
        let kinds = [Timer::CallBack, Timer::Suspect, Timer::ClosePatience, Timer::StreamStall];
        kinds.into_iter().for_each(|kind| self.cancel(kind(channel)));
    }

    /// How many wait for [`stamp`](Self::stamp).
    #[inline]
    pub fn unstamped(&self) -> usize {
        self.unstamped.len()
    }

    /// Tells the timers that were started since the last call when that was.
    pub fn stamp(&mut self, now: Instant) {
        // A timer that was cancelled and started again has the later delay.
        for (timer, delay) in self.unstamped.drain(..).rev() {
            if let Some(at @ None) = self.running.get_mut(&timer) {
                self.due.insert((*at.insert(now + delay), timer));
            }
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.due.first().map(|&(at, _)| at)
    }

    pub fn take_overdue(&mut self, now: Instant) -> Option<Timer> {
        let &(_, timer) = self.due.first().filter(|(at, _)| *at <= now)?;
        self.cancel(timer);
        Some(timer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_runs_from_its_stamp_and_is_not_put_off_by_a_second_start() {
        let (mut timers, now, second) = (Timers::default(), Instant::now(), Duration::from_secs(1));
        timers.start(Timer::HeldSends, second);
        timers.cancel(Timer::HeldSends);
        timers.start(Timer::HeldSends, 2 * second);
        assert_eq!((timers.take_overdue(now + 9 * second), timers.next()), (None, None));
        timers.stamp(now);
        timers.start(Timer::HeldSends, 5 * second);
        timers.stamp(now);
        let overdue = [1, 2, 9].map(|seconds| timers.take_overdue(now + seconds * second));
        assert_eq!(overdue, [None, Some(Timer::HeldSends), None]);
    }
}
