//! Who carries out the one-sided requests that wait in a ring: their target, or else their initiator.
//!
//! Both sides number the request frames of one direction from 1, and share a word:
//! ```text
//! 0         1          2          3         8      64
//! | serving | recalled | bypassed | refusal | done |
//! ```
//! The target locks it for one request at a time. An initiator that has waited long enough *recalls* all that are not
//! done, and carries out as many as it can. Meanwhile the target reads no frame past them, and afterwards it skips those
//! that are done. So each takes effect once, and before every frame that follows it.
//!
//! `ucp/tests/models/request_lock.rs` checks this file.

use std::sync::atomic::{AtomicU64, Ordering};

const SERVING: u64 = 1;
const RECALLED: u64 = 2;
/// The last request that is done was the initiator's work, and the target has yet to come to it.
const BYPASSED: u64 = 4;
const REFUSAL_AT: u32 = 3;
const DONE_AT: u32 = 8;

/// How far the requests have been carried out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    pub done: u64,
    /// Below 32: what the next flush is to report, or zero.
    pub refusal: u8,
}

impl Progress {
    fn unpack(word: u64) -> Self {
        Self { done: word >> DONE_AT, refusal: word as u8 >> REFUSAL_AT }
    }

    fn pack(self) -> u64 {
        self.done << DONE_AT | u64::from(self.refusal << REFUSAL_AT)
    }
}

/// What a target is to do with a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// [`RequestLock::served`] must follow.
    Serve(Progress),
    Skip,
    /// Leave it in the ring, with all that follows it.
    Wait,
}

#[derive(Clone, Copy)]
pub struct RequestLock<'a>(pub &'a AtomicU64);

/// The target's calls.
impl RequestLock<'_> {
    #[inline]
    pub fn claim(self, number: u64) -> Verdict {
        // Acquire, here and below: pairs with the store in `release`, and shows what the initiator wrote.
        let word = self.0.load(Ordering::Acquire);
        let progress = Progress::unpack(word);
        if number == progress.done && word & BYPASSED != 0 {
            // Relaxed: only a hint. If this fails, the initiator has recalled more.
            _ = self.0.compare_exchange(word, word & !BYPASSED, Ordering::Relaxed, Ordering::Relaxed);
        }
        if number <= progress.done {
            return Verdict::Skip;
        }
        let locked = progress.pack() | SERVING;
        if word & RECALLED == 0 && self.0.compare_exchange(word, locked, Ordering::Acquire, Ordering::Relaxed).is_ok() {
            Verdict::Serve(progress)
        } else {
            Verdict::Wait
        }
    }

    /// Unlocks after the request that followed `before`.
    #[inline]
    pub fn served(self, before: Progress, refusal: u8) {
        let after = Progress { done: before.done + 1, refusal };
        // Release: pairs with the exchange in `recall`. It keeps a bit that `cancel` has set meanwhile.
        self.0.fetch_xor(before.pack() ^ SERVING ^ after.pack(), Ordering::Release);
    }

    /// Whether the initiator has the lock. For a sleeper, a full fence comes first.
    pub fn is_recalled(self) -> bool {
        self.0.load(Ordering::Relaxed) & RECALLED != 0
    }
}

/// The initiator's calls.
impl RequestLock<'_> {
    /// A hint: the count of requests that are done.
    pub fn done(self) -> u64 {
        Progress::unpack(self.0.load(Ordering::Relaxed)).done
    }

    /// A hint: the target has not read the ring since the last recall.
    #[inline]
    pub fn is_bypassed(self) -> bool {
        self.0.load(Ordering::Relaxed) & BYPASSED != 0
    }

    /// Locks, unless the target is serving. [`release`](Self::release) must follow.
    pub fn recall(self) -> Option<Progress> {
        let lock = |word| (word & SERVING == 0).then_some(word | RECALLED);
        // Acquire: pairs with `served`, so that our copies follow the target's.
        self.0.fetch_update(Ordering::Acquire, Ordering::Relaxed, lock).ok().map(Progress::unpack)
    }

    /// Unlocks. The target may sleep meanwhile, and has to be woken.
    pub fn release(self, before: Progress, after: Progress) {
        let bypassed = if after.done == before.done { 0 } else { BYPASSED };
        let unlock = |word| Some(after.pack() | word & BYPASSED | bypassed);
        // Release: pairs with the loads in `claim`.
        _ = self.0.fetch_update(Ordering::Release, Ordering::Relaxed, unlock);
    }

    /// Locks for good, so that the target begins no further request.
    pub fn cancel(self) {
        // Relaxed: nothing is published. The target's exchange fails, or came first.
        self.0.fetch_or(RECALLED, Ordering::Relaxed);
    }
}
