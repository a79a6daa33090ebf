//! Progress.

use std::ffi::c_uint;

use ucp::raw::{RawWorker, Shortcut};

use crate::status::or_default;
use crate::worker::progress::{poll, poll_active, poll_expected, poll_finished, poll_idle, poll_shared};
use crate::worker::{Guard, Worker};

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: &Worker) -> c_uint {
    /// Runs a shortcut on a worker that needs no lock.
    #[inline(always)]
    fn unlocked<T: Default>(worker: &Worker, shortcut: impl FnOnce(&mut Guard) -> T) -> T {
        or_default(
            #[inline(always)]
            || worker.unlocked().map_or_else(T::default, |mut guard| shortcut(&mut guard)),
        )
    }

    #[inline(never)]
    extern "C" fn in_full(worker: &Worker) -> c_uint {
        or_default(
            #[inline(always)]
            || poll(worker) as c_uint,
        )
    }

    #[inline(never)]
    extern "C" fn longer(worker: &Worker) -> c_uint {
        if unlocked(worker, poll_expected::<false>) == Some(true) { 1 } else { in_full(worker) }
    }

    #[inline(never)]
    extern "C" fn expected(worker: &Worker) -> c_uint {
        match unlocked(worker, poll_expected::<true>) {
            Some(true) => 1,
            Some(false) => longer(worker),
            None => in_full(worker),
        }
    }

    #[inline(never)]
    extern "C" fn longer_active(worker: &Worker) -> c_uint {
        if unlocked(worker, poll_active::<false>) == Some(true) { 1 } else { in_full(worker) }
    }

    #[inline(never)]
    extern "C" fn active(worker: &Worker) -> c_uint {
        match unlocked(worker, poll_active::<true>) {
            Some(true) => 1,
            Some(false) => longer_active(worker),
            None => in_full(worker),
        }
    }

    #[inline(never)]
    extern "C" fn finished(worker: &Worker) -> c_uint {
        unlocked(worker, poll_finished) as c_uint
    }

    #[inline(never)]
    extern "C" fn locked(worker: &Worker) -> c_uint {
        or_default(
            #[inline(always)]
            || poll_shared(worker) as c_uint,
        )
    }

    #[inline(never)]
    extern "C" fn idle(worker: &Worker) -> c_uint {
        if unlocked(worker, poll_idle) { 0 } else { by_shortcut(worker) }
    }

    #[inline(always)]
    fn by_shortcut(worker: &Worker) -> c_uint {
        match worker.unlocked().and_then(|guard| guard.engine.shortcut()) {
            Some(Shortcut::Expected) => expected(worker),
            Some(Shortcut::Active) => active(worker),
            Some(Shortcut::Finished) => finished(worker),
            None => in_full(worker),
        }
    }

    let Some(guard) = worker.unlocked() else { return locked(worker) };
    if guard.polls.is_quiet() { idle(worker) } else { by_shortcut(worker) }
}
