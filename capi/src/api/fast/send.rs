//! Sending tagged and active messages.

use std::ffi::{c_uint, c_void};
use std::ops::RangeBounds;
use std::ptr;

use ucp::raw::RawOperations;

use super::{IN_PAIR, IN_SLOT};
use crate::abi::*;
use crate::api::am;
use crate::api::tag::send;
use crate::state::callback::Callback;
use crate::state::datatype::Data;
use crate::state::endpoints::Endpoint;
use crate::state::gpu;
use crate::state::options::Options;
use crate::state::request::Request;
use crate::status::{Result, or_default, pointer_status, to_pointer};
use crate::worker::Worker;
use crate::worker::complete::deliver_to_self;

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
    if options.may_skip_request()
        && data.try_joined(
            endpoint.direct_below(),
            #[inline(always)]
            |bytes| {
                let engine = &mut Worker::of(endpoint).lock().engine;
                !engine.has_queue(endpoint.id()) && engine.try_tag_send(endpoint.id(), tag, bytes).is_ok()
            },
        )
    {
        return Ok(ptr::null_mut());
    }
    send(endpoint, data, tag, *options)
}

/// Tries a ring for a message with one of these `lengths`, and keeps nothing of `param` in registers.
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
    lengths: impl RangeBounds<usize>,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(bytes) =
            Options::plain_datatype(param).and_then(|datatype| Data::if_no_gpu(start, count, datatype)?.view())
            && lengths.contains(&bytes.len())
            && let Some(mut worker) = Worker::of(endpoint).unlocked()
        {
            return or_default(
                #[inline(always)]
                || worker.engine.tag_in_ring::<SHORT>(endpoint.cached(), tag, bytes),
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
            if send_in_ring::<false>(endpoint, start, count, tag, param, ..) {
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
                    deliver_to_self(&mut Worker::of(endpoint).lock(), endpoint.cached(), tag, bytes)
                },
            );
            if is_received.is_some() { ptr::null_mut() } else { longer(endpoint, start, count, tag, param) }
        }
    }

    #[inline(never)]
    unsafe extern "C" fn in_pair(
        endpoint: &Endpoint,
        start: *const c_void,
        count: usize,
        tag: u64,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        // SAFETY: the C contract.
        unsafe {
            if send_in_ring::<true>(endpoint, start, count, tag, param, IN_SLOT + 1..=IN_PAIR) {
                return ptr::null_mut();
            }
            longer(endpoint, start, count, tag, param)
        }
    }

    #[inline(never)]
    unsafe extern "C" fn in_slot(
        endpoint: &Endpoint,
        start: *const c_void,
        count: usize,
        tag: u64,
        param: *const ucp_request_param_t,
    ) -> Opaque {
        // SAFETY: the C contract.
        unsafe {
            if send_in_ring::<true>(endpoint, start, count, tag, param, ..=IN_SLOT) {
                return ptr::null_mut();
            }
            in_pair(endpoint, start, count, tag, param)
        }
    }

    // SAFETY: the C contract.
    unsafe {
        match endpoint.is_to_self() {
            true => to_self(endpoint, start, count, tag, param),
            false if count <= IN_SLOT => in_slot(endpoint, start, count, tag, param),
            false if count <= IN_PAIR => in_pair(endpoint, start, count, tag, param),
            false => longer(endpoint, start, count, tag, param),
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

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_send_nbx(
    endpoint: &Endpoint,
    id: c_uint,
    header: *const u8,
    header_len: usize,
    start: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> Opaque {
    // SAFETY: the C contract.
    unsafe {
        let is_sent = or_default(
            #[inline(always)]
            || {
                let (id, flags) =
                    (u16::try_from(id).ok().filter(|_| header_len == 0 && count <= IN_PAIR)?, Options::flags(param));
                let datatype = Options::plain_datatype(param).filter(|_| flags & UCP_AM_SEND_FLAG_RNDV == 0)?;
                let bytes = Data::if_no_gpu(start, count, datatype)?.view()?;
                let mut guard = Worker::of(endpoint).unlocked()?;
                Some(guard.engine.am_in_ring::<true>(endpoint.cached(), am::engine_id(id, flags), bytes))
            },
        );
        if is_sent == Some(true) {
            return ptr::null_mut();
        }
        am::send_in_full(endpoint, id, header, header_len, start, count, param)
    }
}
