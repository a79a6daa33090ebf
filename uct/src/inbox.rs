//! Events from other threads to an interface, which costs progress one load while there is none.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ucs::{Bell, Result, lock};

/// A queue whose descriptor is readable exactly while it holds something.
pub(crate) struct Inbox<T> {
    /// A hint, so `Relaxed` throughout: the mutex orders the items, and a sleeper relies on `bell`.
    filled: AtomicBool,
    /// `None` once the owner is gone.
    items: Mutex<Option<Vec<T>>>,
    bell: Bell,
}

impl<T> Inbox<T> {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { filled: AtomicBool::new(false), items: Mutex::new(Some(Vec::new())), bell: Bell::new()? }))
    }

    /// Adds an item, or drops it if the owner is gone.
    pub fn post(&self, item: T) {
        _ = self.try_post(item);
    }

    /// Adds an item, or gives it back if the owner is gone.
    pub fn try_post(&self, item: T) -> Result<(), T> {
        let mut guard = lock(&self.items);
        let Some(items) = &mut *guard else { return Err(item) };
        items.push(item);
        self.filled.store(true, Ordering::Relaxed);
        self.bell.ring();
        Ok(())
    }

    #[inline]
    pub fn is_filled(&self) -> bool {
        self.filled.load(Ordering::Relaxed)
    }

    pub fn take(&self) -> Vec<T> {
        let mut items = lock(&self.items);
        self.filled.store(false, Ordering::Relaxed);
        self.bell.silence();
        items.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Takes the last items and refuses later ones.
    pub fn close(&self) -> Vec<T> {
        lock(&self.items).take().unwrap_or_default()
    }
}

impl<T> AsFd for Inbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
