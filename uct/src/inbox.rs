//! News from other threads to an interface, which costs progress one load while there is none.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};
use ucs::{Error, Result, lock};

/// A queue whose descriptor is readable exactly while it holds something.
pub(crate) struct Inbox<T> {
    /// A hint, so `Relaxed` throughout: the mutex orders the items, and a sleeper relies on `bell`.
    filled: AtomicBool,
    /// `None` once the owner is gone.
    items: Mutex<Option<Vec<T>>>,
    bell: OwnedFd,
}

impl<T> Inbox<T> {
    pub fn new() -> Result<Arc<Self>> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::system("creating an event descriptor", error))?;
        Ok(Arc::new(Self { filled: AtomicBool::new(false), items: Mutex::new(Some(Vec::new())), bell }))
    }

    /// Adds an item, or drops it if the owner is gone.
    pub fn post(&self, item: T) {
        let mut guard = lock(&self.items);
        if let Some(items) = &mut *guard {
            items.push(item);
            self.filled.store(true, Ordering::Relaxed);
            _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    #[inline]
    pub fn is_filled(&self) -> bool {
        self.filled.load(Ordering::Relaxed)
    }

    pub fn take(&self) -> Vec<T> {
        let mut items = lock(&self.items);
        self.filled.store(false, Ordering::Relaxed);
        _ = rustix::io::read(&self.bell, &mut [0; 8]);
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
