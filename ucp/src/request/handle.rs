//! Claims on a worker's slots, which may outlive the worker and be dropped on any thread.
//!
//! Each handle holds a count of the worker's [`WorkerInbox`]. The pool keeps the counts of redeemed handles
//! for the next ones, so a request costs no locked instruction.

use std::sync::Arc;

use crate::ids::RequestId;
use crate::inbox::WorkerInbox;

/// Set in a handle's pointer if a sleeping worker should hear of its drop.
const URGENT: usize = 1;

const _: () = assert!(align_of::<WorkerInbox>() > URGENT);

/// Names a slot of a worker. Dropping it tells the worker.
pub(crate) struct RequestHandle {
    id: RequestId,
    inbox: *const WorkerInbox,
}

// SAFETY: it is an `Arc<WorkerInbox>`, and `WorkerInbox` is `Send` and `Sync`.
unsafe impl Send for RequestHandle {}
// SAFETY: as above.
unsafe impl Sync for RequestHandle {}

impl RequestHandle {
    #[inline]
    pub fn id(&self) -> RequestId {
        self.id
    }
}

impl Drop for RequestHandle {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn abandon(inbox: Arc<WorkerInbox>, id: RequestId, urgent: bool) {
            inbox.abandon(id.0, urgent);
        }
        // SAFETY: the handle holds one count, and is not used again.
        let inbox = unsafe { Arc::from_raw(self.inbox.map_addr(|address| address & !URGENT)) };
        abandon(inbox, self.id, self.inbox.addr() & URGENT != 0);
    }
}

/// Issues one worker's handles.
pub(crate) struct HandlePool {
    /// From `Arc::into_raw`. The pool holds one count for itself, and `spare` more.
    inbox: *const WorkerInbox,
    spare: usize,
}

// SAFETY: as for a handle.
unsafe impl Send for HandlePool {}

impl HandlePool {
    pub fn new(inbox: Arc<WorkerInbox>) -> Self {
        Self { inbox: Arc::into_raw(inbox), spare: 0 }
    }

    #[inline]
    pub fn issue(&mut self, id: RequestId, urgent: bool) -> RequestHandle {
        match self.spare.checked_sub(1) {
            Some(spare) => self.spare = spare,
            // SAFETY: the pool holds a count.
            None => unsafe { Arc::increment_strong_count(self.inbox) },
        }
        RequestHandle { id, inbox: self.inbox.map_addr(|address| address | usize::from(urgent)) }
    }

    #[inline]
    pub fn issued(&self, handle: &RequestHandle) -> bool {
        handle.inbox.addr() ^ self.inbox.addr() <= URGENT
    }

    /// Takes back the handle in `place`, if it is ours, so that the worker is not told of its drop. Moving the handle
    /// out first would go through the stack.
    #[inline(always)]
    pub fn redeem<P>(
        &mut self,
        place: &mut P,
        handle: fn(&P) -> Option<&RequestHandle>,
        empty: P,
    ) -> Option<RequestId> {
        let id = handle(place).filter(|handle| self.issued(handle))?.id;
        std::mem::forget(std::mem::replace(place, empty));
        self.spare += 1;
        Some(id)
    }
}

impl Drop for HandlePool {
    fn drop(&mut self) {
        // SAFETY: the pool holds that many counts.
        (0..=self.spare).for_each(|_| unsafe { Arc::decrement_strong_count(self.inbox) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_balance_whatever_goes_first() {
        let (inbox, other) = (WorkerInbox::new(false).unwrap(), WorkerInbox::new(false).unwrap());
        let (mut pool, mut stranger) = (HandlePool::new(inbox.clone()), HandlePool::new(other.clone()));
        let [mut first, mut second, mut third] = [1, 2, 3].map(|id| Some(pool.issue(RequestId(id), id == 2)));
        assert_eq!(pool.redeem(&mut second, Option::as_ref, None), Some(RequestId(2)));
        assert_eq!(stranger.redeem(&mut first, Option::as_ref, None), None);
        let fourth = pool.issue(RequestId(4), true);
        assert_eq!(pool.redeem(&mut third, Option::as_ref, None), Some(RequestId(3)));
        drop((pool, stranger, first, fourth));
        assert_eq!(inbox.take_abandoned(), [1, 4]);
        assert_eq!([&inbox, &other].map(Arc::strong_count), [1, 1]);
    }
}
