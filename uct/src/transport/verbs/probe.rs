//! The read with which a callee learns that packets get through, before either side relies on a queue pair.
//!
//! The completion queue belongs to the interface's owner, who may make no call. So the read is not signalled, and the
//! async thread watches the word into which it brings the zeros of the caller's flush target.

use std::sync::atomic::Ordering;

use ucs::Result;

use super::queue_pair::{Local, QueuePair, Remote, Request, Work};
use super::send::REQUEST;
use super::words::Word;

pub(super) struct Probe(pub Word);

impl Probe {
    /// Posts the read, as the queue pair's request number zero.
    ///
    /// # Safety
    /// Unless it has been answered, this must be dropped after the queue pair.
    pub unsafe fn start(&self, pair: &QueuePair, zeros: Remote) -> Result<()> {
        self.0.value().store(u64::MAX, Ordering::Relaxed);
        let (work, local) = (Work::Read(zeros), Local::Registered(self.0.element()));
        // SAFETY: the caller's promise.
        unsafe { pair.post(&[Request { id: REQUEST, work, local, signalled: false, fenced: false }]) }
    }

    pub fn is_answered(&self) -> bool {
        self.0.value().load(Ordering::Relaxed) == 0
    }
}
