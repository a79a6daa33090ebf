//! The share of the limit on locked memory that registrations may take if they only save copies, or serve further rails.
//!
//! The rest stays for keys and queue pairs, which have no other way.

use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// The limit is the process's, and so is this. Relaxed throughout: only a counter.
static TAKEN: AtomicU64 = AtomicU64::new(0);

/// Some bytes of the share, until the drop.
pub(super) struct Quota(u64, &'static AtomicU64);

impl Quota {
    pub fn take(len: usize) -> Option<Self> {
        let is_exempt = capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
        let limit = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt);
        Self::take_of(&TAKEN, limit.unwrap_or(u64::MAX), len as u64)
    }

    fn take_of(taken: &'static AtomicU64, limit: u64, len: u64) -> Option<Self> {
        let add = |taken: u64| taken.checked_add(len).filter(|&sum| sum <= limit / 2);
        taken.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok().map(|_| Self(len, taken))
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_of_the_limit_is_given_out_and_comes_back() {
        static TAKEN: AtomicU64 = AtomicU64::new(0);
        let first = Quota::take_of(&TAKEN, 64, 20);
        assert!(first.is_some() && Quota::take_of(&TAKEN, 64, 13).is_none());
        drop(first);
        assert!(Quota::take_of(&TAKEN, 64, 32).is_some());
    }
}
