//! Back-pressure: what may arrive ahead of its receive is bounded by one budget for the whole worker.
//!
//! A receiver grants each channel a window of credit, and renews it as messages arrive for as long as what it holds,
//! and all that it has granted, fit the budget. A sender that is denied uses rendezvous instead.

use std::time::Duration;

use super::channel::Channel;
use super::channels::Channels;
use super::timers::{Timer, Timers};
use crate::engine::request::Requests;
use crate::ids::{ChannelId, RequestId};
use crate::limits::FIRST_CREDIT;
use crate::table::IdSet;
use crate::wire::Control;

/// A send that a receiver's budget has held for one to two times this long is reported.
const HELD_PERIOD: Duration = Duration::from_millis(1500);

pub struct Budget {
    limit: usize,
    /// What unexpected messages, and stream bytes beyond their windows, take now.
    held: usize,
    /// All windows together.
    granted: usize,
    /// Channels whose windows were not renewed, and the level of `held` at which to try again.
    starved: IdSet<ChannelId>,
    resume_at: usize,
    /// As a sender: the sends that were denied in this period and the one before. `None` once that has been reported.
    denied: Option<[Vec<RequestId>; 2]>,
}

/// The window for a channel that has `window` now and needs `least`, if the budget allows it.
fn next_window(limit: usize, held: usize, others: usize, window: usize, least: usize) -> Option<usize> {
    // Windows share half the budget. Past that each gets the least, so that idle peers starve nobody.
    let others = others.min(limit / 2);
    let share = ((limit / 2 - others) / 8).min(window.saturating_mul(4)).min(4 << 20);
    let room = limit.saturating_sub(held + others);
    Some(share.min(room / 2).max(FIRST_CREDIT).max(least)).filter(|&wanted| wanted <= room)
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let (starved, denied) = (IdSet::default(), Some(Default::default()));
        Self { limit: limit.min(1 << 60), held: 0, granted: 0, starved, resume_at: 0, denied }
    }

    pub fn held(&self) -> usize {
        self.held
    }

    #[inline]
    pub fn hold(&mut self, bytes: usize) {
        self.held += bytes;
    }

    #[inline]
    pub fn release(&mut self, bytes: usize) {
        self.held -= bytes;
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.held + self.granted.min(self.limit / 2) + bytes <= self.limit
    }

    pub(super) fn add_window(&mut self) {
        self.granted += FIRST_CREDIT;
    }

    pub(super) fn remove_window(&mut self, id: ChannelId, channel: &Channel) {
        self.granted -= channel.granted();
        self.starved.remove(id);
    }

    /// Grants a window of at least `needed` if the budget allows, with `arriving` still to be added to what is held.
    pub(super) fn renew(&mut self, channels: &mut Channels, id: ChannelId, needed: usize, arriving: usize) -> bool {
        let credit = channels[id].credit();
        let (window, left) = credit.window();
        let others = self.granted - window;
        let granted = next_window(self.limit, self.held + arriving, others, window, needed.max(left));
        credit.set_window(granted.unwrap_or(left));
        self.granted = others + granted.unwrap_or(left);
        match granted {
            Some(window) => channels.notify(id, Control::Grant { bytes: (window - left) as u64 }),
            None if self.starved.insert(id) => {
                self.resume_at = self.held.saturating_sub(self.limit / 8).max(self.limit / 4);
            }
            None => {}
        }
        granted.is_some()
    }

    #[inline]
    pub fn may_resume(&self) -> bool {
        !self.starved.members().is_empty() && self.held <= self.resume_at
    }

    pub fn resume_senders(&mut self, channels: &mut Channels) {
        if self.may_resume() {
            let starved = self.starved.members().to_vec();
            starved.iter().for_each(|&id| self.starved.remove(id));
            starved.into_iter().for_each(|id| _ = self.renew(channels, id, 0, 0));
        }
    }

    pub fn on_want(&mut self, channels: &mut Channels, id: ChannelId, bytes: usize) {
        // If enough is left, a grant is on its way.
        if channels[id].credit().window().1 < bytes && !self.renew(channels, id, bytes, 0) {
            channels.notify(id, Control::Deny);
        }
    }

    /// Notes a send of ours that waits only because its receiver's budget is used up.
    pub fn note_denied(&mut self, timers: &mut Timers, send: RequestId) {
        if let Some([recent, _]) = &mut self.denied {
            recent.push(send);
            timers.start(Timer::HeldSends, HELD_PERIOD);
        }
    }

    /// Warns, once, if a send has waited for a whole period: a program that sends before it receives hangs like that.
    pub fn report_denied(&mut self, requests: &Requests, timers: &mut Timers) {
        let Some([recent, older]) = &mut self.denied else { return };
        if older.iter().any(|&send| requests.pending(send).is_some()) {
            self.denied = None;
            return tracing::warn!(
                "a send has waited for seconds because its receiver's budget is used up; \
                 receive sooner, or raise RUCX_UNEXPECTED_BUDGET there"
            );
        }
        *older = std::mem::take(recent);
        if !older.is_empty() {
            timers.start(Timer::HeldSends, HELD_PERIOD);
        }
    }

    pub(super) fn check_invariants(&self, channels: &Channels) {
        assert_eq!(self.granted, channels.iter().map(|(_, channel)| channel.granted()).sum(), "windows are miscounted");
        assert!(self.starved.members().iter().all(|&id| channels.get(id).is_some()), "a starved channel has ended");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 64 << 20;

    #[test]
    fn a_window_grows_fourfold_up_to_its_share() {
        let grown = std::iter::successors(Some(FIRST_CREDIT), |&window| next_window(LIMIT, 0, 0, window, 0));
        assert_eq!(grown.take(5).collect::<Vec<_>>(), [64, 256, 1024, 4096, 4096].map(|kib| kib << 10));
    }

    #[test]
    fn idle_peers_starve_nobody_and_held_messages_do() {
        assert_eq!(next_window(LIMIT, 0, 10 * LIMIT, FIRST_CREDIT, 0), Some(FIRST_CREDIT));
        assert_eq!(next_window(LIMIT, LIMIT - FIRST_CREDIT + 1, 0, FIRST_CREDIT, 0), None);
        assert_eq!([LIMIT, LIMIT + 1].map(|needed| next_window(LIMIT, 0, 0, 0, needed)), [Some(LIMIT), None]);
    }
}
