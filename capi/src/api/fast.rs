//! The calls that a short tagged message makes, with their shortcuts.
//!
//! Each tries its commonest case first, in a function that makes no call and takes no lock. What that declines goes to
//! an `in_full` function, out of line, which behaves the same.

use std::ffi::{c_uint, c_void};
use std::ptr;

use ucp::Envelope;
use ucp::raw::{RawOperations, RawWorker, Shortcut};

use super::tag::{receive, receive_plain, receiving, send};
use crate::abi::*;
use crate::state::callback::Callback;
use crate::state::datatype::Data;
use crate::state::endpoints::Endpoint;
use crate::state::gpu;
use crate::state::operations::Kind;
use crate::state::options::Options;
use crate::state::request::{Completion, Request};
use crate::status::{Result, guarded, or_default, pointer_status, to_pointer};
use crate::worker::complete::release;
use crate::worker::post::{begin_raw, finish_now};
use crate::worker::progress::{poll, poll_active, poll_expected, poll_finished, poll_shared};
use crate::worker::{Guard, Worker};

/// The longest message that makes a short frame with its tag. Only a hint: the ring checks.
const SHORT_MESSAGE: usize = 112;

/// Sends without a request if the engine can, and in full otherwise.
///
/// # Safety
/// As for [`Data::new`].
#[inline(always)]
unsafe fn send_directly(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    tag: u64,
    options: &Options,
) -> Result<Opaque> {
    // SAFETY: the caller's promise.
    let data = unsafe { options.data(start, count) };
    if let Some(bytes) = data.view().filter(|bytes| bytes.len() < endpoint.direct_below() && options.may_skip_request())
        && let mut worker = Worker::of(endpoint).lock()
        && !worker.engine.has_queue(endpoint.id())
        && worker.engine.try_tag_send(endpoint.id(), tag, bytes).is_ok()
    {
        return Ok(ptr::null_mut());
    }
    send(endpoint, data, tag, *options)
}

/// Tries a ring, and keeps nothing of `param` in registers.
///
/// # Safety
/// The C contract of `ucp_tag_send_nbx`.
#[inline(always)]
unsafe fn send_in_ring<const SHORT: bool>(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    tag: u64,
    param: *const ucp_request_param_t,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(bytes) =
            Options::plain_datatype(param).and_then(|datatype| Data::if_no_gpu(start, count, datatype)?.view())
            && let Some(mut worker) = Worker::of(endpoint).unlocked()
        {
            return or_default(
                #[inline(always)]
                || worker.engine.tag_in_ring::<SHORT>(endpoint.id(), tag, bytes),
            );
        }
    }
    false
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbx(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    tag: u64,
    param: *const ucp_request_param_t,
) -> Opaque {
    #[inline(never)]
    unsafe extern "C" fn longer(
        endpoint: &Endpoint,
        start: *const c_void,
        count: usize,
        tag: u64,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        // SAFETY: the C contract.
        unsafe {
            if send_in_ring::<false>(endpoint, start, count, tag, param) {
                ptr::null_mut()
            } else {
                in_full(endpoint, start, count, tag, param)
            }
        }
    }

    #[inline(never)]
    unsafe extern "C" fn in_full(
        endpoint: &Endpoint,
        start: *const c_void,
        count: usize,
        tag: u64,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        // SAFETY: the C contract.
        to_pointer(|| unsafe {
            send_directly(endpoint, start, count, tag, &Worker::of(endpoint).read_options(param, Callback::SendNbx)?)
        })
    }

    #[inline(never)]
    unsafe extern "C" fn to_self(
        endpoint: &Endpoint,
        start: *const c_void,
        count: usize,
        tag: u64,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        // SAFETY: the C contract.
        unsafe {
            let is_received = or_default(
                #[inline(always)]
                || {
                    let bytes = Data::if_no_gpu(start, count, Options::plain_datatype(param)?)?.view()?;
                    Some(Worker::of(endpoint).lock().engine.tag_to_self(endpoint.id(), tag, bytes))
                },
            );
            if is_received == Some(true) { ptr::null_mut() } else { longer(endpoint, start, count, tag, param) }
        }
    }

    #[inline(never)]
    unsafe extern "C" fn short(
        endpoint: &Endpoint,
        start: *const c_void,
        count: usize,
        tag: u64,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        // SAFETY: the C contract.
        unsafe {
            if count <= SHORT_MESSAGE && send_in_ring::<true>(endpoint, start, count, tag, param) {
                return ptr::null_mut();
            }
            longer(endpoint, start, count, tag, param)
        }
    }

    // SAFETY: the C contract.
    unsafe {
        match endpoint.is_to_self() {
            true => to_self(endpoint, start, count, tag, param),
            false => short(endpoint, start, count, tag, param),
        }
    }
}

gpu::twice!(
    #[unsafe(no_mangle)]
    unsafe extern "C" fn ucp_tag_send_nb<const NO_GPU: bool>(
        endpoint: &Endpoint,
        start: *const c_void,
        count: usize,
        datatype: u64,
        tag: u64,
        callback: Option<SendCallback>,
    ) -> Opaque {
        let options = Options::legacy(datatype, 0, callback, Callback::Send).on_host_if(NO_GPU);
        // SAFETY: the C contract.
        to_pointer(|| unsafe { send_directly(endpoint, start, count, tag, &options) })
    }
);

gpu::twice!(
    #[unsafe(no_mangle)]
    unsafe extern "C" fn ucp_tag_send_nbr<const NO_GPU: bool>(
        endpoint: &Endpoint,
        start: *const c_void,
        count: usize,
        datatype: u64,
        tag: u64,
        request: Request,
    ) -> Status {
        let options = Options::external(datatype, request).on_host_if(NO_GPU);
        // SAFETY: the C contract.
        pointer_status(to_pointer(|| unsafe { send_directly(endpoint, start, count, tag, &options) }))
    }
);

/// Posts a contiguous receive that has only to wait. Otherwise it does nothing.
#[inline(always)]
fn post_raw(worker: &Worker, data: Data, tag: u64, mask: u64, options: &Options) -> Option<Opaque> {
    let (mut guard, to) = (worker.unlocked()?, data.raw_destination()?);
    let request = guard.requests.peek(options.external).filter(|_| !options.only_immediate())?;
    let number = guard.engine.post_raw(tag, mask, to, request.address())?;
    Some(begin_raw(&mut guard, number, options))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: &Worker,
    start: Opaque,
    count: usize,
    tag: u64,
    mask: u64,
    param: *const ucp_request_param_t,
) -> Opaque {
    gpu::twice!(
        #[inline(never)]
        unsafe extern "C" fn in_full<const NO_GPU: bool>(
            worker: &Worker,
            start: Opaque,
            count: usize,
            tag: u64,
            mask: u64,
            param: *const ucp_request_param_t,
        ) -> Opaque {
            // SAFETY: the C contract.
            unsafe {
                receiving(worker, param, |options| {
                    let data = options.on_host_if(NO_GPU).data(start, count);
                    // With CUDA loaded, this is the first that is known of where the memory lies.
                    let posted = (!NO_GPU).then(|| post_raw(worker, data, tag, mask, options)).flatten();
                    posted.map_or_else(|| receive(worker, data, tag, mask, *options), Ok)
                })
            }
        }
    );

    #[inline(never)]
    unsafe extern "C" fn among_unexpected(
        worker: &Worker,
        start: Opaque,
        count: usize,
        tag: u64,
        mask: u64,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        // SAFETY: the C contract.
        unsafe {
            or_default(
                #[inline(always)]
                || {
                    let options = Options::read_common(param, Callback::TagNbx)?;
                    let data = Data::if_no_gpu(start, count, options.datatype)?;
                    receive_plain(&mut *worker.unlocked()?, data, tag, mask, &options)
                },
            )
            .unwrap_or_else(|| in_full(worker, start, count, tag, mask, param))
        }
    }

    #[inline(never)]
    unsafe extern "C" fn first_unexpected(
        worker: &Worker,
        start: Opaque,
        count: usize,
        tag: u64,
        mask: u64,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        // SAFETY: the C contract.
        unsafe {
            or_default(
                #[inline(always)]
                || {
                    let options = Options::read_common(param, Callback::TagNbx)?;
                    let to = Data::if_no_gpu(start, count, options.datatype)?.raw_destination()?;
                    let mut guard = worker.unlocked().filter(|guard| !guard.requests.is_empty())?;
                    let Envelope { tag, len, .. } = guard.engine.receive_first(tag, mask, to)?;
                    Some(finish_now(&mut guard, &options, Kind::TagReceive, Completion { status: UCS_OK, tag, len }))
                },
            )
            .unwrap_or_else(|| among_unexpected(worker, start, count, tag, mask, param))
        }
    }

    #[inline(never)]
    unsafe extern "C" fn waiting(
        worker: &Worker,
        start: Opaque,
        count: usize,
        tag: u64,
        mask: u64,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        // SAFETY: the C contract.
        unsafe {
            or_default(
                #[inline(always)]
                || {
                    let options = Options::read_common(param, Callback::TagNbx)?;
                    post_raw(worker, Data::if_no_gpu(start, count, options.datatype)?, tag, mask, &options)
                },
            )
            .unwrap_or_else(|| in_full(worker, start, count, tag, mask, param))
        }
    }

    // SAFETY: the C contract.
    unsafe {
        match worker.unlocked().and_then(|guard| guard.engine.accepts_first(tag, mask)) {
            None => waiting(worker, start, count, tag, mask, param),
            Some(true) => first_unexpected(worker, start, count, tag, mask, param),
            Some(false) => among_unexpected(worker, start, count, tag, mask, param),
        }
    }
}

#[inline(always)]
fn receive_legacy(worker: &Worker, data: Data, tag: u64, mask: u64, options: Options) -> Result<Opaque> {
    let options = options.never_immediate();
    match post_raw(worker, data, tag, mask, &options) {
        Some(request) => Ok(request),
        None => receive(worker, data, tag, mask, options),
    }
}

gpu::twice!(
    #[unsafe(no_mangle)]
    unsafe extern "C" fn ucp_tag_recv_nb<const NO_GPU: bool>(
        worker: &Worker,
        start: Opaque,
        count: usize,
        datatype: u64,
        tag: u64,
        mask: u64,
        callback: Option<TagCallback>,
    ) -> Opaque {
        // SAFETY: the C contract.
        let data = unsafe { Data::located(start, count, datatype, NO_GPU) };
        to_pointer(|| receive_legacy(worker, data, tag, mask, Options::legacy(datatype, 0, callback, Callback::Tag)))
    }
);

gpu::twice!(
    #[unsafe(no_mangle)]
    unsafe extern "C" fn ucp_tag_recv_nbr<const NO_GPU: bool>(
        worker: &Worker,
        start: Opaque,
        count: usize,
        datatype: u64,
        tag: u64,
        mask: u64,
        request: Request,
    ) -> Status {
        // SAFETY: the C contract. A call that fails has not used its request.
        unsafe {
            let data = Data::located(start, count, datatype, NO_GPU);
            let Err(failure) =
                guarded(|| receive_legacy(worker, data, tag, mask, Options::external(datatype, request)))
            else {
                return UCS_OK;
            };
            request.complete_unstarted(worker.handle(), Completion::of(failure.status()));
            failure.status()
        }
    }
);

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
    extern "C" fn active(worker: &Worker) -> c_uint {
        if unlocked(worker, poll_active) { 1 } else { in_full(worker) }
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

    let Some(guard) = worker.unlocked() else { return locked(worker) };
    match guard.engine.shortcut() {
        Some(Shortcut::Expected) => expected(worker),
        Some(Shortcut::Active) => active(worker),
        Some(Shortcut::Finished) => finished(worker),
        None => in_full(worker),
    }
}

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
