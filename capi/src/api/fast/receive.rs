//! Posting tagged receives.

use ucp::Envelope;
use ucp::raw::{RawDestination, RawOperations};

use super::IN_PAIR;
use crate::abi::*;
use crate::api::tag::{receive, receive_plain, receiving};
use crate::state::callback::Callback;
use crate::state::datatype::Data;
use crate::state::gpu;
use crate::state::operations::Kind;
use crate::state::options::Options;
use crate::state::request::{Completion, Request};
use crate::status::{Result, guarded, or_default, to_pointer};
use crate::worker::Worker;
use crate::worker::post::{begin_raw, finish_now};

/// Posts a contiguous receive that has only to wait. Otherwise it does nothing. It asks for the options before and after.
#[inline(always)]
fn post_raw(worker: &Worker, data: Data, tag: u64, mask: u64, options: impl Fn() -> Options) -> Option<Opaque> {
    let (mut guard, to) = (worker.unlocked()?, data.raw_destination()?);
    let request = guard.requests.peek(options().external).filter(|_| !options().only_immediate())?;
    let number = guard.engine.post_raw(tag, mask, to, request.address())?;
    // SAFETY: the engine does not touch the pool.
    Some(unsafe { begin_raw(&mut guard, request, number, &options()) })
}

/// Finishes a contiguous receive at once, if `copy` has a message for it. Otherwise it does nothing.
///
/// The two halves stop panics separately, so that the call's arguments need not outlast the client's callback.
///
/// # Safety
/// The C contract of `ucp_tag_recv_nbx`.
#[inline(always)]
unsafe fn receive_now(
    worker: &Worker,
    start: Opaque,
    count: usize,
    param: *const ucp_request_param_t,
    copy: impl FnOnce(&mut ucp::Worker, RawDestination) -> Option<Envelope>,
) -> Option<Opaque> {
    // SAFETY: the caller's promise.
    let to = unsafe { Data::if_no_gpu(start, count, Options::read_common(param, Callback::TagNbx)?.datatype)? };
    let (mut guard, to) = (worker.unlocked().filter(|guard| !guard.requests.is_empty())?, to.raw_destination()?);
    let (tag, len) = or_default(
        #[inline(always)]
        || copy(&mut guard.engine, to).map(|Envelope { tag, len, .. }| (tag, len)),
    )?;
    Some(to_pointer(
        #[inline(always)]
        || {
            // SAFETY: the caller's promise.
            let options = unsafe { Options::read_again(param, Callback::TagNbx) };
            Ok(finish_now(&mut guard, &options, Kind::TagReceive, Completion { status: UCS_OK, tag, len }))
        },
    ))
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
                    let posted = (!NO_GPU).then(|| post_raw(worker, data, tag, mask, || *options)).flatten();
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
            receive_now(
                worker,
                start,
                count,
                param,
                #[inline(always)]
                |engine, to| engine.receive_first(tag, mask, to),
            )
            .unwrap_or_else(|| among_unexpected(worker, start, count, tag, mask, param))
        }
    }

    #[inline(never)]
    unsafe extern "C" fn in_ring<const SHORT: bool>(
        worker: &Worker,
        start: Opaque,
        count: usize,
        tag: u64,
        mask: u64,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        // SAFETY: the C contract.
        unsafe {
            receive_now(
                worker,
                start,
                count,
                param,
                #[inline(always)]
                |engine, to| engine.receive_from_ring::<SHORT>(tag, mask, to),
            )
            .unwrap_or_else(|| waiting(worker, start, count, tag, mask, param))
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
                    post_raw(
                        worker,
                        Data::if_no_gpu(start, count, options.datatype)?,
                        tag,
                        mask,
                        #[inline(always)]
                        || Options::read_again(param, Callback::TagNbx),
                    )
                },
            )
            .unwrap_or_else(|| in_full(worker, start, count, tag, mask, param))
        }
    }

    // SAFETY: the C contract.
    unsafe {
        match worker.unlocked().and_then(|guard| guard.engine.accepts_first(tag, mask)) {
            None if worker.unlocked().is_some_and(|guard| guard.engine.is_behind_sender()) => match count {
                ..=IN_PAIR => in_ring::<true>(worker, start, count, tag, mask, param),
                _ => in_ring::<false>(worker, start, count, tag, mask, param),
            },
            None => waiting(worker, start, count, tag, mask, param),
            Some(true) => first_unexpected(worker, start, count, tag, mask, param),
            Some(false) => among_unexpected(worker, start, count, tag, mask, param),
        }
    }
}

#[inline(always)]
fn receive_legacy(worker: &Worker, data: Data, tag: u64, mask: u64, options: Options) -> Result<Opaque> {
    let options = options.never_immediate();
    match post_raw(worker, data, tag, mask, || options) {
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
