//! Sleeping and waking.

use std::ffi::c_int;
use std::io;
use std::os::fd::AsRawFd;

use ucp::raw::RawWorker;

use crate::abi::*;
use crate::status::{Failure, Result, to_status, unsupported};
use crate::worker::Worker;
use crate::worker::progress::arm;

/// Adds the worker's descriptor to the caller's epoll set, if the parameters name one.
///
/// # Safety
/// `params` is valid as the C contract says.
pub(super) unsafe fn join_event_set(engine: &ucp::Worker, params: *const ucp_worker_params_t) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(set) = get!(params.event_fd if UCP_WORKER_PARAM_FIELD_EVENT_FD) else { return Ok(()) };
        let edge =
            get!(params.events if UCP_WORKER_PARAM_FIELD_EVENTS).is_some_and(|events| events & UCP_WAKEUP_EDGE != 0);
        let user_data = get!(params.user_data if UCP_WORKER_PARAM_FIELD_USER_DATA).unwrap_or_default();
        let events = libc::EPOLLIN | if edge { libc::EPOLLET } else { 0 };
        let mut event = libc::epoll_event { events: events as u32, u64: user_data.expose_provenance() as u64 };
        if libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, engine.descriptor()?.as_raw_fd(), &raw mut event) != 0 {
            return Err(ucp::Error::system("adding the worker to the epoll set", io::Error::last_os_error()).into());
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_get_efd(worker: &Worker, out: *mut c_int) -> Status {
    to_status(|| {
        if worker.settings().has_event_set {
            return Err(unsupported("ucp_worker_get_efd on a worker that was given an event descriptor"));
        }
        let descriptor = worker.lock().engine.descriptor()?.as_raw_fd();
        // SAFETY: the C contract.
        unsafe { out.write(descriptor) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: &Worker) -> Status {
    to_status(|| if arm(&mut worker.lock(), ucp::Worker::arm)? { Ok(()) } else { Err(Failure::new(UCS_ERR_BUSY)) })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: &Worker) -> Status {
    to_status(|| {
        let mut guard = worker.lock();
        let mut watched = libc::pollfd { fd: guard.engine.descriptor()?.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        if arm(&mut guard, ucp::Worker::arm_once)? {
            drop(guard);
            // SAFETY: one valid entry. A signal ends the wait early, which callers must allow for anyway.
            unsafe { libc::poll(&raw mut watched, 1, -1) };
        }
        Ok(())
    })
}

/// The header allows this to return at once.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: Opaque, _address: Opaque) {
    std::hint::spin_loop();
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: &Worker) -> Status {
    to_status(|| {
        worker.wake();
        Ok(())
    })
}
