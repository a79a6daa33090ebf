//! Tagged messages.

use std::ffi::{c_int, c_void};
use std::ptr;

use ucp::{Message, Selector};

use crate::abi::*;
use crate::convert::{from_handle, into_handle};
use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::operation::Kind;
use crate::options::{Callback, Options, immediately};
use crate::request::{Request, refuse};
use crate::status::{Result, guarded, invalid, or_default, pointer_status, status_pointer, to_pointer};
use crate::worker::Worker;

/// What a probe that leaves the message returns. It is only ever compared with null.
const PEEKED: *mut Message = ptr::dangling_mut();

/// # Safety
/// As for [`Data::new`].
#[inline(always)]
unsafe fn send(endpoint: &Endpoint, start: *const c_void, count: usize, tag: u64, options: &Options) -> Result<Opaque> {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(start, count, options.datatype) };
    if let Some(bytes) = data.view().filter(|bytes| bytes.len() < endpoint.direct_below() && options.may_skip_request())
        && endpoint.lock().engine.try_tag_send(endpoint.id, tag, bytes).is_ok()
    {
        return Ok(ptr::null_mut());
    }
    post_send(endpoint, data, tag, *options)
}

#[inline(never)]
fn post_send(endpoint: &Endpoint, data: Data, tag: u64, options: Options) -> Result<Opaque> {
    endpoint.learn_direct_limit();
    if options.only_immediate() {
        return immediately(data.view().map(|bytes| endpoint.lock().engine.try_tag_send(endpoint.id, tag, bytes)));
    }
    let buffer = data.source()?;
    endpoint.lock().post(
        &options,
        Kind::Send,
        None,
        #[inline(always)]
        |engine| engine.tag_send(endpoint.id, tag, buffer),
    )
}

/// # Safety
/// As for [`Data::new`].
unsafe fn send_sync(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    tag: u64,
    options: &Options,
) -> Result<Opaque> {
    // SAFETY: the caller's promise.
    let buffer = unsafe { Data::new(start, count, options.datatype) }.source()?;
    endpoint.lock().post(options, Kind::Send, None, |engine| engine.tag_send_sync(endpoint.id, tag, buffer))
}

/// # Safety
/// As for [`Data::new`].
#[inline(always)]
unsafe fn receive(
    worker: &Worker,
    start: Opaque,
    count: usize,
    tag: u64,
    mask: u64,
    options: &Options,
) -> Result<Opaque> {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(start, count, options.datatype) };
    if let Some(mut worker) = worker.unlocked()
        && let Some(request) = data.short().and_then(
            #[inline(always)]
            |buffer| worker.post_waiting(options, tag, mask, buffer),
        )
    {
        return Ok(request);
    }
    post_receive(worker, data, tag, mask, *options)
}

#[inline(never)]
fn post_receive(worker: &Worker, data: Data, tag: u64, mask: u64, options: Options) -> Result<Opaque> {
    let (buffer, cursor) = data.destination(true)?;
    let mut worker = worker.lock();
    worker.reserve_waiting();
    worker.post(
        &options,
        Kind::TagReceive,
        cursor,
        #[inline(always)]
        |engine| engine.tag_recv(Selector::masked(tag, mask), buffer),
    )
}

/// # Safety
/// As for [`Data::new`], and `message` is what a probe returned.
unsafe fn receive_probed(
    worker: &Worker,
    start: Opaque,
    count: usize,
    message: *mut Message,
    options: &Options,
) -> Result<Opaque> {
    if message == PEEKED || message.is_null() {
        return Err(invalid("only a message that a probe has removed can be received"));
    }
    // SAFETY: the caller's promise. The handle is used up only if the receive starts.
    unsafe {
        let (buffer, cursor) = Data::new(start, count, options.datatype).destination(true)?;
        worker.lock().post(options, Kind::MessageReceive, cursor, |engine| {
            engine.receive(*from_handle(message).expect("it is not null"), buffer)
        })
    }
}

/// The body of an `nbx` receive, whose external request tells of a failure too.
///
/// # Safety
/// `param` is valid as the C contract says.
#[inline(always)]
unsafe fn receiving(
    worker: &Worker,
    param: *const ucp_request_param_t,
    post: impl FnOnce(&Options) -> Result<Opaque>,
) -> Opaque {
    // SAFETY: the caller's promise. A call that fails has not used its request.
    unsafe {
        guarded(|| post(&Options::read(worker, param, Callback::TagNbx)?)).unwrap_or_else(|failure| {
            if (*param).op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST != 0 {
                Request::from_returned((*param).request).inspect(|&request| refuse(request, worker, failure));
            }
            status_pointer(failure.status())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbx(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    tag: u64,
    param: *const ucp_request_param_t,
) -> Opaque {
    /// The longest message that shares a ring's slot with its tag. Only a hint: the ring checks.
    const IN_SLOT: usize = 48;

    /// Tries a ring, and keeps nothing of `param` in registers.
    #[inline(always)]
    unsafe fn in_ring<const SHORT: bool>(
        endpoint: &Endpoint,
        start: *const c_void,
        count: usize,
        tag: u64,
        param: *const ucp_request_param_t,
    ) -> bool {
        // SAFETY: the C contract.
        unsafe {
            if let Some(bytes) =
                Options::plain_datatype(param).and_then(|datatype| Data::new(start, count, datatype).view())
                && let Some(mut worker) = endpoint.worker().unlocked()
            {
                return or_default(
                    #[inline(always)]
                    || worker.engine.tag_in_ring::<SHORT>(endpoint.id, tag, bytes),
                );
            }
        }
        false
    }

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
            if in_ring::<false>(endpoint, start, count, tag, param) {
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
            send(endpoint, start, count, tag, &Options::read(endpoint.worker(), param, Callback::SendNbx)?)
        })
    }
    // SAFETY: the C contract.
    unsafe {
        // The commonest case comes first, where it makes no call.
        if count <= IN_SLOT && in_ring::<true>(endpoint, start, count, tag, param) {
            return ptr::null_mut();
        }
        longer(endpoint, start, count, tag, param)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nb(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    datatype: u64,
    tag: u64,
    callback: Option<SendCallback>,
) -> Opaque {
    // SAFETY: the C contract.
    to_pointer(|| unsafe { send(endpoint, start, count, tag, &Options::legacy(datatype, 0, callback, Callback::Send)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbr(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    datatype: u64,
    tag: u64,
    request: Request,
) -> Status {
    // SAFETY: the C contract.
    pointer_status(to_pointer(|| unsafe { send(endpoint, start, count, tag, &Options::external(datatype, request)) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    tag: u64,
    param: *const ucp_request_param_t,
) -> Opaque {
    // SAFETY: the C contract.
    to_pointer(|| unsafe {
        send_sync(endpoint, start, count, tag, &Options::read(endpoint.worker(), param, Callback::SendNbx)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_sync_nb(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    datatype: u64,
    tag: u64,
    callback: Option<SendCallback>,
) -> Opaque {
    // SAFETY: the C contract.
    to_pointer(|| unsafe {
        send_sync(endpoint, start, count, tag, &Options::legacy(datatype, 0, callback, Callback::Send))
    })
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
    #[inline(never)]
    unsafe extern "C" fn in_full(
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
                post_receive(worker, Data::new(start, count, options.datatype), tag, mask, *options)
            })
        }
    }
    // SAFETY: the C contract.
    unsafe {
        // The commonest case comes first, where it makes no call.
        if let Some(options) = Options::read_common(param, Callback::TagNbx)
            && let Some(mut guard) = worker.unlocked()
            && let Some(buffer) = Data::new(start, count, options.datatype).short()
            && let Some(request) = or_default(
                #[inline(always)]
                || guard.post_waiting(&options, tag, mask, buffer),
            )
        {
            return request;
        }
        in_full(worker, start, count, tag, mask, param)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nb(
    worker: &Worker,
    start: Opaque,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    callback: Option<TagCallback>,
) -> Opaque {
    let options = Options::legacy(datatype, 0, callback, Callback::Tag).never_immediate();
    // SAFETY: the C contract.
    to_pointer(|| unsafe { receive(worker, start, count, tag, mask, &options) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: &Worker,
    start: Opaque,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    request: Request,
) -> Status {
    let options = Options::external(datatype, request).never_immediate();
    // SAFETY: the C contract. A call that fails has not used its request.
    unsafe {
        guarded(|| receive(worker, start, count, tag, mask, &options))
            .inspect_err(|&failure| refuse(request, worker, failure))
            .map_or_else(|failure| failure.status(), |_| UCS_OK)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_probe_nb(
    worker: &Worker,
    tag: u64,
    mask: u64,
    remove: c_int,
    info: *mut ucp_tag_recv_info_t,
) -> *mut Message {
    let found = guarded(|| {
        let (mut worker, selector) = (worker.lock(), Selector::masked(tag, mask));
        Ok(match remove {
            0 => worker.engine.tag_probe(selector).map(|envelope| (envelope, PEEKED)),
            _ => worker.engine.tag_claim(selector).map(|message| (message.envelope(), into_handle(message))),
        })
    });
    let Ok(Some((envelope, handle))) = found else { return ptr::null_mut() };
    // SAFETY: the C contract.
    unsafe { info.write(ucp_tag_recv_info_t { sender_tag: envelope.tag, length: envelope.len }) };
    handle
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &Worker,
    start: Opaque,
    count: usize,
    message: *mut Message,
    param: *const ucp_request_param_t,
) -> Opaque {
    // SAFETY: the C contract.
    unsafe { receiving(worker, param, |options| receive_probed(worker, start, count, message, options)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: &Worker,
    start: Opaque,
    count: usize,
    datatype: u64,
    message: *mut Message,
    callback: Option<TagCallback>,
) -> Opaque {
    let options = Options::legacy(datatype, 0, callback, Callback::Tag).never_immediate();
    // SAFETY: the C contract.
    to_pointer(|| unsafe { receive_probed(worker, start, count, message, &options) })
}
