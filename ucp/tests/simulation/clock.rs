//! Virtual time. This program's own `clock_gettime` takes the place of the C library's, so every `Instant` that
//! the library makes on a simulating thread is virtual, and the library needs no clock of its own.

use std::cell::Cell;
use std::time::{Duration, Instant};

thread_local!(static NOW: Cell<Option<Duration>> = const { Cell::new(None) });

/// Stops this thread's clock, so that only [`advance`] moves it.
pub fn start() {
    NOW.set(Some(Duration::from_secs(1_000_000)));
    let before = Instant::now();
    advance(Duration::from_secs(1));
    assert_eq!(before.elapsed(), Duration::from_secs(1), "the standard library does not read the virtual clock");
}

pub fn advance(time: Duration) {
    NOW.set(NOW.get().map(|now| now + time));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> libc::c_int {
    let Some(now) = NOW.get().filter(|_| clock == libc::CLOCK_MONOTONIC) else {
        // SAFETY: the caller's pointer goes to the call that it meant.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as libc::c_int;
    };
    // SAFETY: the caller gave room for one `timespec`.
    unsafe { time.write(libc::timespec { tv_sec: now.as_secs() as _, tv_nsec: now.subsec_nanos().into() }) };
    0
}
