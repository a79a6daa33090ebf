//! Giving requests back.

use crate::state::request::Request;
use crate::status::or_default;
use crate::worker::Worker;
use crate::worker::complete::release;

/// # Safety
/// The request has begun, and its worker lives.
#[inline(always)]
unsafe fn free(request: Request, keep_callback: bool) {
    #[inline(never)]
    unsafe extern "C" fn in_full(request: Request, keep_callback: bool) {
        // SAFETY: the caller's promise.
        or_default(|| unsafe {
            release(&mut Worker::from_handle(request.worker_handle()).lock(), request, keep_callback)
        });
    }

    // SAFETY: the caller's promise.
    unsafe {
        let worker = Worker::from_handle(request.worker_handle());
        if !worker.unlocked().is_some_and(|mut guard| guard.requests.take_back_completed(request)) {
            in_full(request, keep_callback);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_free(request: Request) {
    // SAFETY: the C contract.
    unsafe { free(request, false) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_release(request: Request) {
    // SAFETY: the C contract.
    unsafe { free(request, true) }
}
