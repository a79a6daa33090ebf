//! Keeps an arming good while the interface's owner goes on making calls.
//!
//! A driver promises a wake-up only for what it knew of when it was armed. So a later call that starts something arms
//! it again, or else rings a bell of the interface's own, which stays readable until the next `arm`.

use std::os::fd::BorrowedFd;

use rustix::event::epoll;
use ucs::{Error, Result};

use crate::inbox::Inbox;
use crate::memory::Sleeper;

/// How often calls renew one arming. After that the bell rings, so that an interface that is only polled from then on
/// makes no more system calls for it.
const RENEWALS: u8 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Arming {
    /// Nobody relies on the descriptor.
    #[default]
    Off,
    /// The driver is armed, and may be armed again this often.
    On(u8),
    /// The bell has been rung.
    Rung,
}

impl Arming {
    /// The state after a call that the driver's arming may not cover. `renew` arms the driver, and tells whether it is
    /// idle.
    fn after_call(self, renew: impl FnOnce() -> bool) -> Self {
        match self {
            Self::On(left @ 1..) if renew() => Self::On(left - 1),
            Self::On(_) => Self::Rung,
            settled => settled,
        }
    }
}

#[derive(Default)]
pub(super) struct Wakeup {
    arming: Arming,
    /// Present if the interface may sleep. The async thread rings it too, when memory that was awaited can be mapped.
    bell: Option<Sleeper>,
    /// It has rung, and no `arm` has said false for that yet. A driver may say only once that a send would now go.
    has_news: bool,
}

impl Wakeup {
    /// Adds a bell to the driver's epoll set.
    pub fn new(set: BorrowedFd<'_>) -> Result<Self> {
        let bell = Inbox::new()?;
        epoll::add(set, &bell, epoll::EventData::new_u64(u64::MAX), epoll::EventFlags::IN)
            .map_err(|error| Error::system("creating an epoll set", error))?;
        Ok(Self { bell: Some(bell), ..Self::default() })
    }

    pub fn sleeper(&self) -> Option<&Sleeper> {
        self.bell.as_ref()
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        matches!(self.arming, Arming::On(_))
    }

    /// A quick guess that [`arm`](Self::arm) would say false for a reason of its own.
    pub fn is_ready(&self) -> bool {
        self.has_news || self.bell.as_ref().is_some_and(|bell| bell.is_filled())
    }

    /// Makes the next [`arm`](Self::arm) say false.
    pub fn add_news(&mut self) {
        self.has_news = true;
    }

    /// Begins a new arming, if `arm_driver` finds nothing to do.
    pub fn arm(&mut self, arm_driver: impl FnOnce() -> bool) -> bool {
        self.silence();
        let is_idle = !std::mem::take(&mut self.has_news) && arm_driver();
        self.arming = if is_idle { Arming::On(RENEWALS) } else { Arming::Off };
        is_idle
    }

    /// See [`Arming::after_call`].
    #[cold]
    pub fn after_call(&mut self, renew: impl FnOnce() -> bool) {
        let was_on = self.is_on();
        self.arming = self.arming.after_call(renew);
        if let Some(bell) = self.bell.as_ref().filter(|_| was_on && self.arming == Arming::Rung) {
            bell.post(());
        }
    }

    #[inline]
    pub fn is_off(&self) -> bool {
        self.arming == Arming::Off
    }

    pub fn replace(&mut self, arming: Arming) -> Arming {
        std::mem::replace(&mut self.arming, arming)
    }

    /// Ends the arming, for a caller who will arm again before it next sleeps.
    #[inline]
    pub fn end(&mut self) {
        if self.arming == Arming::Rung {
            self.silence();
        }
        self.arming = Arming::Off;
    }

    fn silence(&mut self) {
        if let Some(bell) = self.bell.as_ref().filter(|bell| bell.is_filled()) {
            self.has_news |= !bell.take().is_empty();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Arming::{Off, On, Rung};

    #[test]
    fn a_call_renews_an_arming_or_rings() {
        // `None`: the driver must be left alone.
        let table = [
            (Off, None, Off),
            (Rung, None, Rung),
            (On(0), None, Rung),
            (On(2), Some(true), On(1)),
            (On(2), Some(false), Rung),
        ];
        for (before, is_idle, after) in table {
            assert_eq!(before.after_call(|| is_idle.unwrap()), after, "{before:?}");
        }
    }
}
