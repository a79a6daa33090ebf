//! Threads that leave the host process alone.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};

use crate::{Error, Result, error};

/// Starts a thread with every signal blocked, so that signals go to the program's own threads.
pub fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let builder = Builder::new().name(name.to_owned());
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // The thread inherits the mask, so it never runs unmasked.
    // SAFETY: `sigfillset` initialises `all` before `pthread_sigmask` reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = builder.spawn(body);
    // SAFETY: the call above initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread.map_err(|error| match error.raw_os_error() {
        Some(libc::EAGAIN) => {
            error!(Exhausted, "starting the thread {name}: {error}; raise the limit on threads (ulimit -u, pids.max)")
        }
        _ => Error::system(format_args!("starting the thread {name}"), error),
    })
}

/// Locks a mutex, also after a holder panicked: a panic in a user's handler must not disable the library.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
