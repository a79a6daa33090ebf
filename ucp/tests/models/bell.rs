//! A descriptor that can be rung, and slept on under the model checker.

use loom::sync::{Condvar, Mutex};
use real_std::cell::RefCell;
use real_std::os::fd::{AsFd, BorrowedFd};
use real_std::sync::Arc;

#[derive(Clone)]
pub struct Bell(Arc<(Mutex<bool>, Condvar, real_ucs::Bell)>);

// The checker runs all of a model's threads on one.
real_std::thread_local!(static NEWEST: RefCell<Option<Bell>> = const { RefCell::new(None) });

impl Bell {
    pub fn new() -> real_ucs::Result<Self> {
        let bell = Self(Arc::new((Mutex::new(false), Condvar::new(), real_ucs::Bell::new()?)));
        NEWEST.set(Some(bell.clone()));
        Ok(bell)
    }

    /// The one that was made last, which its owner keeps private.
    pub fn newest() -> Self {
        NEWEST.take().unwrap()
    }

    pub fn ring(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }

    pub fn silence(&self) {
        *self.0.0.lock().unwrap() = false;
    }

    pub fn is_ringing(&self) -> bool {
        *self.0.0.lock().unwrap()
    }

    /// Sleeps until it is readable.
    pub fn wait(&self) {
        let mut ringing = self.0.0.lock().unwrap();
        while !*ringing {
            ringing = self.0.1.wait(ringing).unwrap();
        }
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.2.as_fd()
    }
}
