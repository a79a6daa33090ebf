//! Claims on a worker's slots, which may outlive the worker and be dropped on any thread.
//!
//! Each ticket holds a count of the worker's [`Home`]. The office keeps the counts of redeemed tickets
//! for the next ones, so a request costs no locked instruction.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::Home;
use crate::request::Stage;

/// Set in a ticket's pointer if a sleeping worker should hear of its drop.
const URGENT: usize = 1;

const _: () = assert!(align_of::<Home>() > URGENT);

/// Names a slot of a worker. Dropping it tells the worker.
pub(crate) struct Ticket {
    id: u64,
    home: *const Home,
}

// SAFETY: it is an `Arc<Home>`, and `Home` is `Send` and `Sync`.
unsafe impl Send for Ticket {}
// SAFETY: as above.
unsafe impl Sync for Ticket {}

impl Ticket {
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.id
    }
}

impl Drop for Ticket {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn abandon(home: Arc<Home>, id: u64, urgent: bool) {
            home.abandon(id, urgent);
        }
        // SAFETY: the ticket holds one count, and is not used again.
        let home = unsafe { Arc::from_raw(self.home.map_addr(|address| address & !URGENT)) };
        abandon(home, self.id, self.home.addr() & URGENT != 0);
    }
}

/// Issues one worker's tickets.
pub(crate) struct Office {
    /// From `Arc::into_raw`. The office holds one count for itself, and `spare` more.
    home: *const Home,
    spare: usize,
}

// SAFETY: as for a ticket.
unsafe impl Send for Office {}

impl Office {
    pub fn new(home: Arc<Home>) -> Self {
        Self { home: Arc::into_raw(home), spare: 0 }
    }

    #[inline(always)]
    pub fn issue(&mut self, id: u64, urgent: bool) -> Ticket {
        match self.spare.checked_sub(1) {
            Some(spare) => self.spare = spare,
            // SAFETY: the office holds a count.
            None => unsafe { Arc::increment_strong_count(self.home) },
        }
        Ticket { id, home: self.home.map_addr(|address| address | usize::from(urgent)) }
    }

    #[inline(always)]
    pub fn issued(&self, ticket: &Ticket) -> bool {
        ticket.home.addr() ^ self.home.addr() <= URGENT
    }

    /// Takes back a ticket, so that the worker is not told of its drop. Another office's is dropped.
    #[inline(always)]
    pub fn redeem(&mut self, ticket: Ticket) -> Option<u64> {
        self.issued(&ticket).then(|| {
            self.spare += 1;
            ManuallyDrop::new(ticket).id
        })
    }

    /// Takes back a request's ticket, if it has one of ours. Moving the ticket out first would go through the stack.
    #[inline(always)]
    pub fn redeem_in(&mut self, stage: &mut Stage) -> Option<u64> {
        let Stage::Pending(ticket) = stage else { return None };
        let id = self.issued(ticket).then_some(ticket.id)?;
        std::mem::forget(std::mem::replace(stage, Stage::Taken));
        self.spare += 1;
        Some(id)
    }
}

impl Drop for Office {
    fn drop(&mut self) {
        // SAFETY: the office holds that many counts.
        (0..=self.spare).for_each(|_| unsafe { Arc::decrement_strong_count(self.home) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_balance_whatever_goes_first() {
        let (home, other) = (Home::new(false).unwrap(), Home::new(false).unwrap());
        let (mut office, mut stranger) = (Office::new(home.clone()), Office::new(other.clone()));
        let [first, second, third] = [1, 2, 3].map(|id| office.issue(id, id == 2));
        assert_eq!((office.redeem(second), stranger.redeem(first)), (Some(2), None));
        let fourth = office.issue(4, true);
        assert_eq!(office.redeem(third), Some(3));
        drop((office, stranger, fourth));
        assert_eq!(home.take_abandoned(), [1, 4]);
        assert_eq!([&home, &other].map(Arc::strong_count), [1, 1]);
    }
}
