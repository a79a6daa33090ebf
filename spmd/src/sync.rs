//! Locks, and the guards around user code that runs under them.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::{Error, Result};

/// User code never runs under our locks unguarded, so a poisoned one is still consistent.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Aborts if `body` unwinds, which would free buffers that are still lent to the worker. Panics of
/// handlers and operations are caught earlier; this is for the rest, such as a subscriber's.
#[inline]
pub(crate) fn never_unwinding<R>(body: impl FnOnce() -> R) -> R {
    struct Abort;
    impl Drop for Abort {
        fn drop(&mut self) {
            std::process::abort();
        }
    }
    let (guard, value) = (Abort, body());
    std::mem::forget(guard);
    value
}

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Marks the thread as running user code under the worker's lock, where a call would deadlock.
pub(crate) struct Callback(bool);

impl Callback {
    #[inline]
    pub fn enter() -> Callback {
        Callback(IN_CALLBACK.replace(true))
    }

    #[inline]
    pub fn forbid() -> Result<()> {
        if IN_CALLBACK.get() {
            Err(Error::Misuse("a handler or a reduction operation may not communicate or wait"))
        } else {
            Ok(())
        }
    }
}

impl Drop for Callback {
    #[inline]
    fn drop(&mut self) {
        IN_CALLBACK.set(self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_forbidden_until_the_outermost_callback_ends() {
        let outer = Callback::enter();
        drop(Callback::enter());
        assert!(Callback::forbid().is_err());
        drop(outer);
        assert!(Callback::forbid().is_ok());
    }
}
