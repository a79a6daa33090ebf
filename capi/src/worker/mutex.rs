//! The recursive lock of a multi-threaded worker.
//!
//! It is released by a plain store. A locked instruction there would wait until a frame that has just been written to
//! a ring has its cache line, which is a quarter of a short round trip. The price is that a thread which goes to sleep
//! at that moment is not woken, so each sleep has a limit.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustix::thread::futex::{self, Flags, Timespec};

/// Tries before a sleep. Most calls hold the lock for less than these take.
const SPINS: u32 = 100;
const LONGEST_SLEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

#[derive(Default)]
pub(super) struct Mutex {
    /// One while it is held.
    word: AtomicU32,
    /// The holder, or zero, and how often it has locked again. Relaxed: a thread finds its own id only if it stored it.
    holder: AtomicUsize,
    depth: AtomicU32,
    /// Relaxed: only a hint.
    sleepers: AtomicU32,
}

impl Mutex {
    /// `thread` is not zero, and no other living thread has it.
    #[inline(always)]
    pub(super) fn lock(&self, thread: usize) {
        if self.holder.load(Relaxed) == thread {
            return self.depth.store(self.depth.load(Relaxed) + 1, Relaxed);
        }
        if !self.try_take() {
            self.wait();
        }
        self.holder.store(thread, Relaxed);
    }

    #[inline(always)]
    fn try_take(&self) -> bool {
        // Acquire: pairs with the store in `unlock`.
        self.word.compare_exchange(0, 1, Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn wait(&self) {
        let spin = || {
            (0..SPINS).any(|_| {
                std::hint::spin_loop();
                self.word.load(Relaxed) == 0 && self.try_take()
            })
        };
        while !spin() {
            self.sleepers.fetch_add(1, Relaxed);
            // Whatever ends the sleep, the word decides.
            _ = futex::wait(&self.word, Flags::PRIVATE, 1, Some(&LONGEST_SLEEP));
            self.sleepers.fetch_sub(1, Relaxed);
        }
    }

    /// Undoes a [`lock`](Self::lock) by this thread.
    #[inline(always)]
    pub(super) fn unlock(&self) {
        if let Some(depth) = self.depth.load(Relaxed).checked_sub(1) {
            return self.depth.store(depth, Relaxed);
        }
        self.holder.store(0, Relaxed);
        if self.sleepers.load(Relaxed) > 0 {
            return self.release_to_sleeper();
        }
        // Release, here and below: pairs with the exchange in `try_take`.
        self.word.store(0, Release);
    }

    #[cold]
    fn release_to_sleeper(&self) {
        self.word.store(0, Release);
        _ = futex::wake(&self.word, Flags::PRIVATE, 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_exclude_each_other_until_their_outermost_unlock() {
        let (mutex, count) = (&Mutex::default(), &AtomicUsize::new(0));
        let add = move |thread, turn: usize| {
            (0..2).for_each(|_| mutex.lock(thread));
            let seen = count.load(Relaxed);
            mutex.unlock();
            if turn.is_multiple_of(100) {
                std::thread::yield_now();
            }
            count.store(seen + 1, Relaxed);
            mutex.unlock();
        };
        std::thread::scope(|scope| {
            (1..=4).for_each(|thread| _ = scope.spawn(move || (0..10_000).for_each(|turn| add(thread, turn))));
        });
        assert_eq!(count.load(Relaxed), 40_000);
    }
}
