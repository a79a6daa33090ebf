//! Shared words.

use loom::sync::atomic::Ordering::{self, SeqCst};
use loom::sync::atomic::fence;

/// The checker's word, with what it lacks. It takes `SeqCst` for `AcqRel` except in a fence, so this adds the fences.
#[derive(Default)]
pub struct AtomicU64(loom::sync::atomic::AtomicU64);

impl AtomicU64 {
    pub fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }

    pub fn store(&self, value: u64, order: Ordering) {
        // The checker orders a plain store loosely against another thread's swap; a swap it orders exactly.
        self.0.swap(value, order);
        if order == SeqCst {
            fence(SeqCst);
        }
    }

    pub fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.0.swap(value, order)
    }

    pub fn compare_exchange(&self, old: u64, new: u64, success: Ordering, failure: Ordering) -> Result<u64, u64> {
        self.0.compare_exchange(old, new, success, failure)
    }
}
