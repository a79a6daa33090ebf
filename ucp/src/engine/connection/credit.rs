//! One channel's flow control, in both directions: credit for tagged messages, and a window for stream bytes.

use ucs::{Result, error};

use crate::limits::{FIRST_CREDIT, RECORD, STREAM_WINDOW};

/// What a message of `len` bytes costs.
#[inline]
pub fn cost(len: usize) -> usize {
    len.saturating_add(RECORD)
}

/// What a sender has heard since its last grant.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Supply {
    Granted,
    Asked,
    Denied,
}

pub struct Credit {
    /// As a sender: what we may still send.
    available: usize,
    supply: Supply,
    /// As a receiver: the last window that we granted, and what is left of it.
    window: usize,
    left: usize,
}

impl Default for Credit {
    fn default() -> Self {
        Self { available: FIRST_CREDIT, supply: Supply::Granted, window: FIRST_CREDIT, left: FIRST_CREDIT }
    }
}

impl Credit {
    #[inline]
    pub fn covers(&self, cost: usize) -> bool {
        self.available >= cost
    }

    #[inline]
    pub fn spend(&mut self, cost: usize) {
        self.available -= cost;
    }

    pub fn is_denied(&self) -> bool {
        self.supply == Supply::Denied
    }

    /// Tells whether the receiver should be asked for more. It is asked once for each grant.
    pub(super) fn begin_asking(&mut self) -> bool {
        let asks = self.supply == Supply::Granted;
        if asks {
            self.supply = Supply::Asked;
        }
        asks
    }

    pub fn on_grant(&mut self, bytes: usize) {
        (self.available, self.supply) = (self.available.saturating_add(bytes), Supply::Granted);
    }

    pub fn on_deny(&mut self) {
        self.supply = Supply::Denied;
    }

    /// What may arrive before a new window is due.
    #[inline]
    pub fn allowance(&self) -> usize {
        self.left.saturating_sub(self.window / 2)
    }

    /// Charges arrivals that stayed within the allowance.
    #[inline]
    pub fn charge_allowed(&mut self, cost: usize) {
        self.left -= cost;
    }

    /// Charges an arrival, and tells whether a new window is due.
    #[inline]
    pub(super) fn charge(&mut self, cost: usize) -> Result<bool> {
        self.left =
            self.left.checked_sub(cost).ok_or_else(|| error!(Protocol, "the peer sent more than its credit"))?;
        Ok(self.left < self.window / 2)
    }

    /// The last window, and what is left of it.
    pub(super) fn window(&self) -> (usize, usize) {
        (self.window, self.left)
    }

    pub(super) fn set_window(&mut self, window: usize) {
        (self.window, self.left) = (window, window);
    }
}

#[derive(Default)]
pub struct StreamWindow {
    /// The bytes that we have sent, and that have come, for which no grant has been made.
    sent: usize,
    received: usize,
    is_used: bool,
}

impl StreamWindow {
    /// Whether any bytes have gone either way.
    pub fn is_used(&self) -> bool {
        self.is_used
    }

    pub fn room(&self) -> usize {
        STREAM_WINDOW - self.sent
    }

    pub fn spend(&mut self, bytes: usize) {
        (self.sent, self.is_used) = (self.sent + bytes, true);
    }

    pub fn on_grant(&mut self, bytes: usize) {
        self.sent = self.sent.saturating_sub(bytes);
    }

    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        (self.received, self.is_used) = (self.received + bytes, true);
        if self.received > STREAM_WINDOW {
            Err(error!(Protocol, "the peer sent more than the stream's window"))
        } else {
            Ok(())
        }
    }

    /// The bytes that a grant would return now.
    pub fn owed(&self) -> usize {
        self.received
    }

    pub fn take_owed(&mut self) -> usize {
        std::mem::take(&mut self.received)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_asks_once_for_each_grant_and_not_while_it_is_denied() {
        let mut credit = Credit::default();
        assert_eq!([credit.begin_asking(), credit.begin_asking()], [true, false]);
        credit.on_deny();
        assert!(credit.is_denied() && !credit.begin_asking());
        credit.on_grant(1);
        assert!(credit.covers(FIRST_CREDIT + 1) && credit.begin_asking());
    }

    #[test]
    fn a_window_is_due_at_its_half_and_cannot_be_overdrawn() {
        let mut credit = Credit::default();
        assert_eq!([credit.charge(FIRST_CREDIT / 2), credit.charge(1)], [Ok(false), Ok(true)]);
        assert!(credit.charge(FIRST_CREDIT / 2).is_err() && StreamWindow::default().charge(STREAM_WINDOW + 1).is_err());
    }
}
