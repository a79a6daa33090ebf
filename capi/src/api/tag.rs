//! Tagged messages. The plain send and receive calls are in `fast`, and come here when they find no shortcut.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::num::NonZeroU32;
use std::ptr;

use ucp::raw::{RawClaim, RawOperations, Receipt};
use ucp::{Buffer, Envelope, Selector};

use crate::abi::*;
use crate::state::callback::Callback;
use crate::state::datatype::Data;
use crate::state::endpoints::Endpoint;
use crate::state::generic::Cursor;
use crate::state::operations::Kind;
use crate::state::options::{Options, immediately};
use crate::state::request::{Completion, Request};
use crate::status::{Result, guarded, invalid, status_pointer, to_pointer};
use crate::worker::post::{begin_raw, begin_request, finish_now, post, reserve_request};
use crate::worker::{Guard, Worker};

/// What a probe that leaves the message returns. It is neither null, an error nor a claim's handle.
const PEEKED: Opaque = ptr::without_provenance_mut(1 << 32);

/// A generic datatype of up to this many bytes needs no memory, if a ring takes it at once.
const PACKED_ON_STACK: usize = 4096;

#[inline(never)]
pub(super) fn send(endpoint: &Endpoint, data: Data, tag: u64, options: Options) -> Result<Opaque> {
    if options.only_immediate() {
        let engine = &mut Worker::of(endpoint).lock().engine;
        let bytes = data.view().filter(|_| endpoint.may_finish_at_once(engine));
        return immediately(bytes.map(|bytes| engine.try_tag_send(endpoint.id(), tag, bytes)));
    }
    let buffer = match data.start_pack()? {
        Some(cursor) => match send_packed(endpoint, &cursor, tag, &options)? {
            Some(buffer) => buffer,
            None => return Ok(ptr::null_mut()),
        },
        None => data.source()?,
    };
    let mut worker = Worker::of(endpoint).lock();
    endpoint.learn_direct_limit(&mut worker.engine);
    // Data that was packed for this call may not have been tried yet.
    if data.element().is_none()
        && options.may_skip_request()
        && buffer.view().is_some_and(|bytes| worker.engine.tag_in_ring::<false>(endpoint.cached(), tag, bytes))
    {
        return Ok(ptr::null_mut());
    }
    let delivery = options.delivery(&worker.engine, buffer.len());
    post(
        &mut worker,
        &options,
        Kind::Send,
        None,
        #[inline(always)]
        |engine| engine.tag_send_with(endpoint.id(), tag, buffer, delivery),
    )
}

/// Packs a generic datatype, and sends it if it is short and a ring takes it at once. Otherwise it gives the packed bytes.
#[inline(never)]
fn send_packed(endpoint: &Endpoint, cursor: &Cursor, tag: u64, options: &Options) -> Result<Option<Buffer>> {
    let (len, mut scratch) = (cursor.len()?, [MaybeUninit::uninit(); PACKED_ON_STACK]);
    let Some(room) = scratch.get_mut(..len).filter(|_| options.may_skip_request()) else {
        return cursor.pack(len).map(Some);
    };
    let bytes = cursor.pack_in(room)?;
    let is_sent = Worker::of(endpoint).lock().engine.tag_in_ring::<false>(endpoint.cached(), tag, bytes.into());
    Ok((!is_sent).then(|| bytes.to_vec().into()))
}

/// # Safety
/// As for [`Data::new`].
#[inline(always)]
unsafe fn send_sync(
    endpoint: &Endpoint,
    start: *const c_void,
    count: usize,
    tag: u64,
    options: &Options,
) -> Result<Opaque> {
    // SAFETY: the caller's promise.
    let data = unsafe { options.data(start, count) };
    if let Some(buffer) = data.contiguous().filter(|_| !options.only_immediate())
        && let mut worker = Worker::of(endpoint).lock()
        && let Some(request) = worker.requests.peek(options.external)
        && worker.engine.send_sync_raw(endpoint.cached(), tag, buffer, request.address())
    {
        return Ok(begin_request(&mut worker, options, options.callback).pointer());
    }
    send_sync_in_full(endpoint, data, tag, *options)
}

#[inline(never)]
fn send_sync_in_full(endpoint: &Endpoint, data: Data, tag: u64, options: Options) -> Result<Opaque> {
    let buffer = data.source()?;
    post(&mut Worker::of(endpoint).lock(), &options, Kind::Send, None, |engine| {
        engine.tag_send_sync(endpoint.id(), tag, buffer)
    })
}

/// Starts a contiguous receive, if it has only to wait or its message has all arrived. Otherwise it does nothing.
#[inline(always)]
pub(super) fn receive_plain(worker: &mut Guard, data: Data, tag: u64, mask: u64, options: &Options) -> Option<Opaque> {
    let (to, request) = (data.raw_destination()?, worker.requests.peek(options.external)?);
    match worker.engine.receive_raw(tag, mask, to, request.address()) {
        Receipt::Declined => None,
        // SAFETY: the engine does not touch the pool.
        Receipt::Posted(number) => Some(unsafe { begin_raw(worker, request, number, options) }),
        Receipt::Received(Envelope { tag, len, .. }) => {
            Some(finish_now(worker, options, Kind::TagReceive, Completion { status: UCS_OK, tag, len }))
        }
    }
}

#[inline(never)]
pub(super) fn receive(worker: &Worker, data: Data, tag: u64, mask: u64, options: Options) -> Result<Opaque> {
    if options.only_immediate() {
        return receive_if_arrived(worker, data, tag, mask, &options);
    }
    let mut worker = worker.lock();
    reserve_request(&mut worker)?;
    if let Some(returned) = receive_plain(&mut worker, data, tag, mask, &options) {
        return Ok(returned);
    }
    let (buffer, cursor) = data.destination(true)?;
    post(
        &mut worker,
        &options,
        Kind::TagReceive,
        cursor,
        #[inline(always)]
        |engine| engine.tag_recv(Selector::masked(tag, mask), buffer),
    )
}

#[cold]
fn receive_if_arrived(worker: &Worker, data: Data, tag: u64, mask: u64, options: &Options) -> Result<Opaque> {
    if data.is_on_gpu() {
        return immediately(None);
    }
    let mut worker = worker.lock();
    let Some((claim, _)) = worker.engine.claim_raw(tag, mask) else { return immediately(None) };
    let (has_arrived, message) = (worker.engine.has_arrived(claim), worker.engine.adopt_claim(claim));
    if !has_arrived {
        // Dropping the message puts it back in its place.
        return immediately(None);
    }
    let (buffer, cursor) = data.destination(true)?;
    post(&mut worker, &options.known_immediate(), Kind::MessageReceive, cursor, |engine| {
        engine.receive(message, buffer)
    })
}

/// The handle of a message that a probe has removed: bits of its worker's address, and below them the number of its claim.
fn handle_of(worker: &Worker, claim: RawClaim) -> Opaque {
    ptr::without_provenance_mut((worker.handle().addr() >> 6 << 32) | claim.0.get() as usize)
}

#[inline(always)]
fn receive_probed(worker: &Worker, data: Data, message: Opaque, options: &Options) -> Result<Opaque> {
    let claim = NonZeroU32::new(message.addr() as u32).map(RawClaim);
    let Some(claim) = claim.filter(|&claim| handle_of(worker, claim) == message) else {
        return Err(invalid("only a message that a probe of this worker has removed can be received"));
    };
    if let Some(to) = data.raw_destination()
        && let mut worker = worker.lock()
        && !worker.requests.is_empty()
        && let Some(Envelope { tag, len, .. }) = worker.engine.receive_claim(claim, to)
    {
        return Ok(finish_now(&mut worker, options, Kind::MessageReceive, Completion { status: UCS_OK, tag, len }));
    }
    receive_probed_in_full(worker, data, claim, *options)
}

/// The claim is used up only if the receive starts.
#[inline(never)]
fn receive_probed_in_full(worker: &Worker, data: Data, claim: RawClaim, options: Options) -> Result<Opaque> {
    if options.only_immediate() && (data.is_on_gpu() || !worker.lock().engine.has_arrived(claim)) {
        return immediately(None);
    }
    let ((buffer, cursor), mut worker) = (data.destination(true)?, worker.lock());
    post(&mut worker, &options.known_immediate(), Kind::MessageReceive, cursor, |engine| {
        let message = engine.adopt_claim(claim);
        engine.receive(message, buffer)
    })
}

/// The body of an `nbx` receive, whose external request tells of a failure too.
///
/// # Safety
/// `param` is valid as the C contract says.
#[inline]
pub(super) unsafe fn receiving(
    worker: &Worker,
    param: *const ucp_request_param_t,
    start: impl FnOnce(&Options) -> Result<Opaque>,
) -> Opaque {
    // SAFETY: the caller's promise. A call that fails has not used its request.
    unsafe {
        guarded(|| start(&worker.read_options(param, Callback::TagNbx)?)).unwrap_or_else(|failure| {
            if (*param).op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST != 0 {
                Request::from_returned((*param).request)
                    .inspect(|request| request.complete_unstarted(worker.handle(), Completion::of(failure.status())));
            }
            status_pointer(failure.status())
        })
    }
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
        send_sync(endpoint, start, count, tag, &Worker::of(endpoint).read_options(param, Callback::SendNbx)?)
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
unsafe extern "C" fn ucp_tag_probe_nb(
    worker: &Worker,
    tag: u64,
    mask: u64,
    remove: c_int,
    info: *mut ucp_tag_recv_info_t,
) -> Opaque {
    #[inline(never)]
    unsafe extern "C" fn in_full(
        worker: &Worker,
        tag: u64,
        mask: u64,
        remove: c_int,
        info: *mut ucp_tag_recv_info_t,
    ) -> Opaque {
        let found = guarded(|| {
            let engine = &mut worker.lock().engine;
            Ok(match remove {
                0 => engine.tag_probe(Selector::masked(tag, mask)).map(|envelope| (envelope, PEEKED)),
                _ => engine.claim_raw(tag, mask).map(|(claim, envelope)| (envelope, handle_of(worker, claim))),
            })
        });
        let Ok(Some((envelope, handle))) = found else { return ptr::null_mut() };
        // SAFETY: the C contract.
        unsafe { info.write(ucp_tag_recv_info_t { sender_tag: envelope.tag, length: envelope.len }) };
        handle
    }

    if worker.unlocked().is_some_and(|guard| !guard.engine.has_unexpected()) {
        return ptr::null_mut();
    }
    // SAFETY: the C contract.
    unsafe { in_full(worker, tag, mask, remove, info) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &Worker,
    start: Opaque,
    count: usize,
    message: Opaque,
    param: *const ucp_request_param_t,
) -> Opaque {
    // SAFETY: the C contract.
    unsafe { receiving(worker, param, |options| receive_probed(worker, options.data(start, count), message, options)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: &Worker,
    start: Opaque,
    count: usize,
    datatype: u64,
    message: Opaque,
    callback: Option<TagCallback>,
) -> Opaque {
    let options = Options::legacy(datatype, 0, callback, Callback::Tag).never_immediate();
    // SAFETY: the C contract.
    to_pointer(|| unsafe { receive_probed(worker, options.data(start, count), message, &options) })
}
