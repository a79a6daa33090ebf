//! From an operation's outcome to its callback.

use ucp::raw::{CachedEndpoint, Filled, Finished, RawOperations};
use ucp::{Outcome, View};

use super::lock::{Guard, Parts};
use crate::abi::*;
use crate::state::callback::Callback;
use crate::state::generic::Cursor;
use crate::state::operations::Kind;
use crate::state::request::{Completion, RAW_RECEIVE, Request};
use crate::state::staging;
use crate::status::status_of;

/// Moves an outcome's results to where the client wants them.
#[inline(always)]
pub(super) fn store_results(
    worker: &mut Guard,
    kind: Kind,
    cursor: Option<Box<Cursor>>,
    outcome: Outcome,
) -> Completion {
    let Outcome { result, buffer, len, tag, value, .. } = outcome;
    let mut status = status_of(result);
    match cursor {
        Some(cursor) => status = unpack(worker, *cursor, status, buffer, len),
        None => staging::recycle(buffer),
    }
    match kind {
        // A handler that refuses a message gives its own status.
        Kind::Send if status != UCS_OK && (value as i32) < 0 => status = value as Status,
        // C has no orderly end of a stream. Empty reads do not come here.
        Kind::StreamReceive if status == UCS_OK && len == 0 => status = UCS_ERR_CONNECTION_RESET,
        // SAFETY: the C contract keeps the reply buffer until now.
        Kind::Atomic(_, to, 4) if status == UCS_OK => unsafe { to.cast::<u32>().write_unaligned(value as u32) },
        // SAFETY: as above.
        Kind::Atomic(_, to, 8) if status == UCS_OK => unsafe { to.cast::<u64>().write_unaligned(value) },
        Kind::Flush(endpoint) => status = worker.endpoints.take_unreported(endpoint).unwrap_or(status),
        _ => {}
    }
    Completion { status, tag, len }
}

/// Runs a datatype's last callbacks. They may post, so the reserved request is kept from them.
#[inline(never)]
fn unpack(worker: &mut Guard, cursor: Cursor, status: Status, staged: ucp::Buffer, len: usize) -> Status {
    let reserved = worker.requests.take();
    let unpacked = cursor.unpack(staged, if matches!(status, UCS_OK | UCS_ERR_MESSAGE_TRUNCATED) { len } else { 0 });
    // SAFETY: it came from the pool, and has not been used.
    reserved.inspect(|&request| unsafe { worker.requests.put(request) });
    if status == UCS_OK { unpacked } else { status }
}

/// Completes a request and calls back. The callback may free it, and post it again.
#[inline(always)]
pub(super) fn complete(worker: &mut Guard, request: Request, completion: Completion) {
    let Completion { status, tag, len } = completion;
    // SAFETY: the request is in progress, and the header is not touched once it is complete.
    // The callback is the client's, of the type that its posting call takes.
    unsafe {
        let (is_released, (callback, user_data)) = (request.is_released(), request.callback());
        request.complete(completion);
        match callback {
            Callback::None => {}
            Callback::TagNbx(call) => {
                call(request.pointer(), status, &ucp_tag_recv_info_t { sender_tag: tag, length: len }, user_data)
            }
            other => other.call(request.pointer(), status, tag, len, user_data),
        }
        if is_released {
            worker.requests.put(request);
        }
    }
}

/// Completes a raw operation that the engine has ended.
#[inline(always)]
pub(crate) fn deliver_raw(worker: &mut Guard, Filled { token, tag, len }: Filled, status: Status) {
    // SAFETY: each raw operation is posted with the address of its request.
    complete(worker, unsafe { Request::from_address(token) }, Completion { status, tag, len });
}

/// Completes the receive that waits for a worker's message to itself, if nothing is in the way. What its callback sends
/// waits for progress, or a chain of those would overflow the stack.
#[inline(always)]
pub(crate) fn deliver_to_self(worker: &mut Guard, to: &CachedEndpoint, tag: u64, data: View<'_>) -> Option<()> {
    if worker.is_in_own_send {
        return None;
    }
    let filled = worker.engine.tag_to_self(to, tag, data)?;
    worker.is_in_own_send = true;
    deliver_raw(worker, filled, UCS_OK);
    worker.is_in_own_send = false;
    Some(())
}

/// Completes an operation of the table, if the engine has finished it.
#[inline(never)]
fn deliver_entry(worker: &mut Guard, index: usize) {
    let Parts { engine, operations, .. } = &mut **worker;
    let Some((outcome, kind, cursor, request)) = operations.take_finished(engine, index) else { return };
    let completion = store_results(worker, kind, cursor, outcome);
    if completion.status != UCS_OK
        && let Kind::Transfer(endpoint) | Kind::Atomic(endpoint, ..) = kind
        // SAFETY: the request is still in progress.
        && request.is_none_or(|request| unsafe { request.is_released() })
    {
        worker.endpoints.note_unreported(endpoint, completion.status);
    }
    if let Some(request) = request {
        complete(worker, request, completion);
    }
}

/// Those that its callbacks cause wait for the next call, or a worker that sends to itself could stay here for ever.
#[inline(always)]
pub(crate) fn deliver_completions(worker: &mut Guard) -> usize {
    let (queued, mut count) = (worker.engine.count_finished(), 0);
    while count < queued
        && let Some(finished) = worker.engine.next_end()
    {
        match finished {
            Finished::Raw(filled, result) => deliver_raw(worker, filled, status_of(result)),
            Finished::Watched(token) => deliver_entry(worker, token as usize),
        }
        count += 1;
    }
    count
}

/// Ends a tagged receive that has not matched, and calls back at once.
///
/// # Safety
/// The request is in progress on this worker.
pub(crate) unsafe fn cancel(worker: &mut Guard, request: Request) {
    // SAFETY: the caller's promise.
    let (token, Parts { engine, operations, .. }) = (unsafe { request.token() }, &mut **worker);
    if token & RAW_RECEIVE != 0 && engine.cancel_raw(token ^ RAW_RECEIVE) {
        complete(worker, request, Completion::of(UCS_ERR_CANCELED));
    } else if operations.cancel(engine, token) {
        deliver_entry(worker, token as usize);
    }
}

/// Gives a request back. Its operation goes on. Doing so twice is harmless until it is reused.
///
/// # Safety
/// The request has begun on this worker.
#[inline]
pub(crate) unsafe fn release(worker: &mut Guard, request: Request, keep_callback: bool) {
    // SAFETY: the caller's promise; the lock guards all of the header but its status.
    unsafe {
        if worker.requests.take_back_completed(request) || !request.release() {
            return;
        }
        if !keep_callback {
            request.drop_callback();
        }
        // Nobody will make progress on its behalf, so it must not be held back.
        if worker.operations.is_coalescing(request.token()) {
            worker.engine.transmit();
        }
    }
}
