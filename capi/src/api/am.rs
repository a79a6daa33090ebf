//! Active messages, in both interfaces.

use std::ffi::{c_uint, c_void};
use std::{ptr, slice};

use ucp::raw::RawOperations;
use ucp::{Delivery, View};

use super::fast::IN_PAIR;
use crate::abi::*;
use crate::state::callback::Callback;
use crate::state::datatype::Data;
use crate::state::endpoints::Endpoint;
use crate::state::messages::{AmHandler, Descriptor, WANTS_REPLY};
use crate::state::operations::Kind;
use crate::state::options::{Options, immediately};
use crate::state::request::Completion;
use crate::status::{Result, invalid, or_default, to_pointer, to_status};
use crate::worker::Worker;
use crate::worker::post::{finish_now, post, reserve_request};

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: &Worker,
    id: u16,
    callback: Option<AmCallback>,
    arg: Opaque,
    _flags: u32,
) -> Status {
    to_status(|| {
        worker.lock().active_messages.set_handler(id, callback.map(|call| AmHandler::Legacy(call, arg)));
        Ok(())
    })
}

fn checked_id(id: c_uint) -> Result<u16> {
    id.try_into().map_err(|_| invalid(format_args!("the active-message id {id} is above {}", u16::MAX)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_set_am_recv_handler(worker: &Worker, param: *const ucp_am_handler_param_t) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        let (id, callback) = (get!(param.id if UCP_AM_HANDLER_PARAM_FIELD_ID)
            .zip(get!(param.cb if UCP_AM_HANDLER_PARAM_FIELD_CB)))
        .ok_or_else(|| invalid("a handler needs an id and a callback"))?;
        let arg = get!(param.arg if UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default();
        worker.lock().active_messages.set_handler(checked_id(id)?, callback.map(|call| AmHandler::Nbx(call, arg)));
        Ok(())
    })
}

#[inline]
pub(super) fn engine_id(id: u16, flags: u32) -> u32 {
    u32::from(id) | if flags & UCP_AM_SEND_FLAG_REPLY != 0 { WANTS_REPLY } else { 0 }
}

/// Tells whether a message has gone with no request.
#[inline(always)]
fn try_send(engine: &mut ucp::Worker, endpoint: &Endpoint, id: u32, header: &[u8], bytes: View<'_>) -> bool {
    let is_in_ring = match bytes.len() {
        _ if !header.is_empty() => false,
        ..=IN_PAIR => engine.am_in_ring::<true>(endpoint.cached(), id, bytes),
        _ => engine.am_in_ring::<false>(endpoint.cached(), id, bytes),
    };
    is_in_ring || engine.try_am_send(endpoint.id(), id, header, bytes).is_ok()
}

#[inline(always)]
fn send(endpoint: &Endpoint, id: u16, header: &[u8], data: Data, options: &Options) -> Result<Opaque> {
    let id = engine_id(id, options.flags);
    let delivery = match options.flags & (UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV) {
        0 => Delivery::Auto,
        UCP_AM_SEND_FLAG_EAGER => Delivery::Eager,
        UCP_AM_SEND_FLAG_RNDV => Delivery::Rendezvous,
        _ => return Err(invalid("an active message cannot be both eager and a rendezvous")),
    };
    if options.only_immediate() {
        let engine = &mut Worker::of(endpoint).lock().engine;
        let bytes = data.view().filter(|_| delivery != Delivery::Rendezvous && endpoint.may_finish_at_once(engine));
        return immediately(bytes.map(|bytes| engine.try_am_send(endpoint.id(), id, header, bytes)));
    }
    if delivery != Delivery::Rendezvous
        && options.may_skip_request()
        && data.try_joined(endpoint.direct_below().saturating_sub(header.len()), |bytes| {
            try_send(&mut Worker::of(endpoint).lock().engine, endpoint, id, header, bytes)
        })
    {
        return Ok(ptr::null_mut());
    }
    let buffer = data.source()?;
    let mut worker = Worker::of(endpoint).lock();
    endpoint.learn_direct_limit(&mut worker.engine);
    let delivery = if delivery == Delivery::Auto { options.delivery(&worker.engine, buffer.len()) } else { delivery };
    post(&mut worker, options, Kind::Send, None, |engine| {
        engine.am_send_with(endpoint.id(), id, header, buffer, delivery)
    })
}

/// The body of `ucp_am_send_nbx`, which is in `fast`.
///
/// # Safety
/// The C contract of that call.
#[inline(never)]
pub(super) unsafe extern "C" fn send_in_full(
    endpoint: &Endpoint,
    id: c_uint,
    header: *const u8,
    header_len: usize,
    start: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> Opaque {
    // SAFETY: the caller's promise.
    to_pointer(|| unsafe {
        let options = Worker::of(endpoint).read_options(param, Callback::SendNbx)?;
        let header = if header_len == 0 { &[] } else { slice::from_raw_parts(header, header_len) };
        send(endpoint, checked_id(id)?, header, options.data(start, count), &options)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_send_nb(
    endpoint: &Endpoint,
    id: u16,
    start: *const c_void,
    count: usize,
    datatype: u64,
    callback: Option<SendCallback>,
    flags: c_uint,
) -> Opaque {
    // A legacy handler gets whole messages.
    let flags = flags & UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER;
    let options = Options::legacy(datatype, flags, callback, Callback::Send);
    // SAFETY: the C contract.
    to_pointer(|| send(endpoint, id, &[], unsafe { Data::new(start, count, datatype) }, &options))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: &Worker,
    data: Opaque,
    start: Opaque,
    count: usize,
    param: *const ucp_request_param_t,
) -> Opaque {
    // SAFETY: the C contract. An eager descriptor's bytes are kept by `_backing`, or by its running handler.
    to_pointer(|| unsafe {
        let options = worker.read_options(param, Callback::LengthNbx)?;
        let (to, mut worker) = (options.data(start, count), worker.lock());
        let is_on_gpu = to.is_on_gpu();
        if options.only_immediate() && (is_on_gpu || worker.active_messages.is_rendezvous(data)) {
            return immediately(None);
        }
        reserve_request(&mut worker)?;
        let (Descriptor { data, len, rendezvous }, _backing) = worker.active_messages.take(data)?;
        if let Some(message) = rendezvous {
            let (buffer, cursor) = to.destination(true)?;
            return post(&mut worker, &options, Kind::DataReceive, cursor, |engine| engine.receive(message, buffer));
        }
        if is_on_gpu {
            let (bytes, buffer) = (if len == 0 { &[] } else { slice::from_raw_parts(data.cast(), len) }, to.source()?);
            return post(&mut worker, &options, Kind::DataReceive, None, |engine| engine.store(bytes, buffer));
        }
        let status = to.fill(slice::from_raw_parts(data.cast(), len))?;
        // A datatype's callback may have used the reserved request.
        reserve_request(&mut worker)?;
        Ok(finish_now(&mut worker, &options, Kind::DataReceive, Completion { status, tag: 0, len }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: &Worker, data: Opaque) {
    or_default(|| drop(worker.lock().active_messages.take(data)));
}
