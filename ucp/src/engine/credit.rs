//! Back-pressure: tagged messages go ahead of their receives only on credit.
//!
//! A receiver grants each link a window, and renews it as messages arrive for as long as what it holds,
//! and all that it has granted, fit its budget. A sender that is denied announces its messages instead.

use ucs::{Result, error};

use super::State;
use super::outbound::Phase;
use super::slots::{Op, Slot};
use crate::Delivery;
use crate::limits::{FIRST_CREDIT, RECORD};
use crate::wire::Control;

/// What a message of `len` bytes costs.
#[inline(always)]
pub(super) fn cost(len: usize) -> usize {
    len.saturating_add(RECORD)
}

pub(super) struct Credit {
    /// As a sender: what we may still send.
    pub available: usize,
    /// We have asked, or been refused, since the last grant.
    pub asked: bool,
    pub denied: bool,
    /// As a receiver: the last window, and what is left of it.
    window: usize,
    left: usize,
}

impl Default for Credit {
    fn default() -> Self {
        Self { available: FIRST_CREDIT, asked: false, denied: false, window: FIRST_CREDIT, left: FIRST_CREDIT }
    }
}

impl Credit {
    /// What may arrive before a new window is due.
    #[inline(always)]
    pub fn allowance(&self) -> usize {
        self.left.saturating_sub(self.window / 2)
    }

    /// Charges arrivals that stayed within the allowance.
    #[inline(always)]
    pub fn spend(&mut self, cost: usize) {
        self.left -= cost;
    }
}

pub(super) struct Budget {
    limit: usize,
    /// What unexpected messages take now.
    pub held: usize,
    /// All windows together.
    granted: usize,
    /// Links whose windows were not renewed, and the level of `held` at which to try again.
    starved: Vec<u32>,
    resume_at: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit: limit.min(1 << 60), held: 0, granted: 0, starved: Vec::new(), resume_at: 0 }
    }

    pub fn open_window(&mut self) {
        self.granted += FIRST_CREDIT;
    }

    pub fn close_window(&mut self, link: u32, credit: &Credit) {
        self.granted -= credit.window;
        self.starved.retain(|&other| other != link);
    }

    #[inline(always)]
    pub fn may_resume(&self) -> bool {
        !self.starved.is_empty() && self.held <= self.resume_at
    }
}

impl State {
    /// Charges an arriving message to its link's window.
    #[inline]
    pub(super) fn charge(&mut self, link: u32, len: usize) -> Result<()> {
        let credit = &mut self.link(link).credit;
        credit.left =
            credit.left.checked_sub(cost(len)).ok_or_else(|| error!(Protocol, "the peer sent more than its credit"))?;
        if credit.left < credit.window / 2 {
            self.renew(link, 0, cost(len));
        }
        Ok(())
    }

    /// Grants a window of at least `needed` if the budget allows, with `arriving` still to be added to what is held.
    fn renew(&mut self, link: u32, needed: usize, arriving: usize) -> bool {
        let (budget, credit) = (&mut self.budget, &mut self.links[link as usize].credit);
        // Windows share half the budget. Past that each gets the least, so that idle peers starve nobody.
        let others = (budget.granted - credit.window).min(budget.limit / 2);
        let share = ((budget.limit / 2 - others) / 8).min(credit.window.saturating_mul(4)).min(4 << 20);
        let room = budget.limit.saturating_sub(budget.held + others + arriving);
        let wanted = share.min(room / 2).max(FIRST_CREDIT).max(needed).max(credit.left);
        let granted = wanted <= room;
        let window = if granted { wanted } else { credit.left };
        let bytes = (window - credit.left) as u64;
        budget.granted = budget.granted - credit.window + window;
        (credit.window, credit.left) = (window, window);
        if granted {
            self.notify(link, Control::Grant { bytes });
        } else if !budget.starved.contains(&link) {
            budget.starved.push(link);
            budget.resume_at = budget.held.saturating_sub(budget.limit / 8).max(budget.limit / 4);
        }
        granted
    }

    pub(super) fn resume_senders(&mut self) {
        if self.budget.may_resume() {
            std::mem::take(&mut self.budget.starved).into_iter().for_each(|link| _ = self.renew(link, 0, 0));
        }
    }

    pub(super) fn on_want(&mut self, link: u32, bytes: usize) {
        // If enough is left, a grant is on its way.
        if self.link(link).credit.left < bytes && !self.renew(link, bytes, 0) {
            self.notify(link, Control::Deny);
        }
    }

    pub(super) fn on_grant(&mut self, link: u32, bytes: usize) {
        let credit = &mut self.link(link).credit;
        (credit.available, credit.asked, credit.denied) = (credit.available.saturating_add(bytes), false, false);
        self.stir(link);
    }

    pub(super) fn on_deny(&mut self, index: u32) {
        let link = &mut self.links[index as usize];
        (link.credit.asked, link.credit.denied) = (false, true);
        // A small grant may follow at once; the message that asked must not ask for ever.
        if let Some(Slot { op: Op::Send(send), .. }) = link.queue.front().and_then(|&id| self.slots.get(id))
            && matches!(send.phase, Phase::Queued)
            && !send.is_am
        {
            send.delivery = Delivery::Rendezvous;
        }
        self.stir(index);
    }
}
