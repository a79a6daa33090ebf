//! A thread that serves one-sided operations while the interface's owner makes no calls.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use ucs::fork::Origin;
use ucs::{Error, Result, lock};

use super::progress::Interface;
use crate::inbox::Inbox;
use crate::types::Event;
use crate::{limits, sys};

/// The thread stays out of the way for this long after the owner's last call.
const COURTESY: Duration = Duration::from_millis(1);

/// An [`Interface`] with a thread that answers puts, gets and atomics whenever the owner is not using it.
///
/// Active messages and other events wait for the owner's next call of progress. Past
/// [`limits::SERVED_BACKLOG`] of those the thread receives nothing more until then.
pub struct Served {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

struct Shared {
    state: Mutex<State>,
    /// Signalled when events are stored.
    stored: Condvar,
    /// Wakes the thread.
    kick: Arc<Inbox<()>>,
}

struct State {
    interface: Interface,
    /// The owner has used the interface since the thread last looked.
    touched: bool,
    /// The thread relies on an arming, and is woken when the owner uses the interface.
    asleep: bool,
    stopped: bool,
}

impl Interface {
    /// Starts a thread that serves one-sided operations. The interface must allow
    /// [sleeping](crate::InterfaceBuilder::wakeup).
    pub fn serve(self) -> Result<Served> {
        let descriptor =
            self.descriptor()?.try_clone_to_owned().map_err(|error| Error::system("copying a descriptor", error))?;
        let state = State { interface: self, touched: false, asleep: false, stopped: false };
        let shared = Arc::new(Shared { state: Mutex::new(state), stored: Condvar::new(), kick: Inbox::new()? });
        let served = shared.clone();
        let thread = ucs::spawn_thread("rucx-serve", move || served.serve(&descriptor))?;
        Ok(Served { shared, thread: Some(thread), origin: Origin::here() })
    }
}

impl Shared {
    fn serve(&self, descriptor: &OwnedFd) {
        loop {
            let mut guard = lock(&self.state);
            let State { interface, touched, asleep, stopped } = &mut *guard;
            if self.kick.is_filled() {
                self.kick.take();
            }
            if *stopped {
                return;
            }
            let (operations, backlog) = interface.parts();
            let full = backlog.bytes() >= limits::SERVED_BACKLOG;
            let mut store = |_: &mut _, event: Event<'_>| {
                backlog.push(event);
                self.stored.notify_all();
            };
            // A pending send that panics must not end the service.
            let idle =
                full || catch_unwind(AssertUnwindSafe(|| operations.run(&mut store))).is_ok_and(|count| count == 0);
            let owner_is_active = std::mem::take(touched);
            *asleep = !owner_is_active && idle && (full || operations.arm(true));
            // The owner's guard wakes the thread, whatever the owner does.
            operations.end_arming();
            let asleep = *asleep;
            drop(guard);
            match (asleep, full) {
                (true, false) => sys::wait_readable([self.kick.as_fd(), descriptor.as_fd()], None),
                (true, true) => sys::wait_readable([self.kick.as_fd()], None),
                _ if owner_is_active && idle => sys::wait_readable([self.kick.as_fd()], Some(COURTESY)),
                _ => {}
            }
        }
    }
}

impl Served {
    /// Takes the interface from the thread, until the guard is dropped. To sleep, use [`wait`](Self::wait) here.
    pub fn lock(&self) -> ServedGuard<'_> {
        ServedGuard { state: lock(&self.shared.state), kick: &self.shared.kick }
    }

    /// Sleeps until progress has events to give, or the time is up. Tells which.
    pub fn wait(&self, timeout: Duration) -> bool {
        let idle = |state: &mut State| state.interface.parts().1.is_empty();
        let waited = self.shared.stored.wait_timeout_while(lock(&self.shared.state), timeout, idle);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        lock(&self.shared.state).stopped = true;
        self.shared.kick.post(());
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl fmt::Debug for Served {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Served")
    }
}

/// The owner's turn with a [`Served`] interface.
pub struct ServedGuard<'a> {
    state: MutexGuard<'a, State>,
    kick: &'a Inbox<()>,
}

impl Deref for ServedGuard<'_> {
    type Target = Interface;

    fn deref(&self) -> &Interface {
        &self.state.interface
    }
}

impl DerefMut for ServedGuard<'_> {
    fn deref_mut(&mut self) -> &mut Interface {
        self.state.touched = true;
        if std::mem::take(&mut self.state.asleep) {
            self.kick.post(());
        }
        &mut self.state.interface
    }
}
