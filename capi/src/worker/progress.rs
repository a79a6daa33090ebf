//! Progress, and the handlers that it runs: for connections, active messages and errors.

use std::ptr;

use ucp::raw::{RawOperations, RawWorker, Shortcut};
use ucp::{AmMessage, ErrorKind, Message};

use super::complete::{deliver_completions, deliver_raw, release};
use super::lock::{Guard, Parts, Worker};
use crate::abi::*;
use crate::convert::into_handle;
use crate::state::listeners::ConnectionHandler;
use crate::state::messages::{AmHandler, WANTS_REPLY};
use crate::state::polling::end_round;
use crate::state::request::Request;
use crate::status::{Failure, Result, guarded, pointer_status};

/// Lets the engine work, then tells the client what came of it.
#[inline(always)]
pub(crate) fn poll(worker: &Worker) -> usize {
    poll_in_full(worker.lock())
}

/// [`poll`], with the shortcuts, for a worker that has a lock.
#[inline(always)]
pub(crate) fn poll_shared(worker: &Worker) -> usize {
    let mut guard = worker.lock();
    let count = match guard.engine.shortcut() {
        Some(Shortcut::Expected) => (poll_expected::<false>(&mut guard) == Some(true)).into(),
        Some(Shortcut::Active) => (poll_active::<false>(&mut guard) == Some(true)).into(),
        Some(Shortcut::Finished) => poll_finished(&mut guard),
        None => 0,
    };
    if count > 0 { count } else { poll_in_full(guard) }
}

/// In place of [`poll`]: completes a receive whose message has come by the shortcut. It gives what the engine does.
#[inline(always)]
pub(crate) fn poll_expected<const SHORT: bool>(worker: &mut Guard) -> Option<bool> {
    let mut filled = None;
    let is_taken = worker.engine.progress_by_shortcut::<SHORT>(&mut filled)?;
    if let Some(filled) = filled {
        worker.polls.add_work(1);
        deliver_raw(worker, filled, UCS_OK);
    } else if !SHORT && is_taken {
        worker.polls.add_work(1);
        deliver_completions(worker);
    }
    Some(is_taken)
}

/// In place of [`poll`], on a worker with no lock: tells whether there is nothing to do.
#[inline(always)]
pub(crate) fn poll_idle(worker: &mut Guard) -> bool {
    let is_idle = !worker.endpoints.has_failed() && worker.engine.is_idle();
    if !is_idle {
        worker.polls.end_quiet();
    } else if let Some(was_busy) = worker.polls.record(0) {
        end_round(was_busy);
    }
    is_idle
}

/// In place of [`poll`]: completes what other calls have ended.
#[inline(always)]
pub(crate) fn poll_finished(worker: &mut Guard) -> usize {
    worker.engine.note_shortcut();
    worker.polls.add_work(1);
    deliver_completions(worker)
}

#[inline(always)]
fn poll_in_full(mut guard: Guard) -> usize {
    let mut count = guard.engine.progress_in_full();
    // A connection request counts as the engine's work.
    if count > 0 && !guard.listeners.is_empty() {
        run_connection_handlers(&mut guard);
    }
    count += deliver_completions(&mut guard);
    if guard.engine.has_active_messages() {
        count += run_am_handlers(&mut guard);
    }
    if has_failures(&mut guard) {
        count += run_error_handlers(&mut guard);
    }
    let ended_round = guard.polls.record(count);
    drop(guard);
    if let Some(was_busy) = ended_round {
        end_round(was_busy);
    }
    count
}

/// The blocking form of a call. `post` gives a status, or a request of this worker that nobody else holds.
pub(crate) fn blocking(worker: &Worker, post: impl FnOnce() -> Result<Opaque>) -> Status {
    let waited = guarded(|| {
        let returned = post()?;
        // SAFETY: the request has just been made for us.
        Ok(Request::from_returned(returned)
            .map_or(pointer_status(returned), |request| unsafe { wait(worker, request) }))
    });
    waited.unwrap_or_else(Failure::status)
}

/// # Safety
/// The request is this worker's, and nobody else holds it.
#[inline(never)]
unsafe fn wait(worker: &Worker, request: Request) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        while request.status() == UCS_INPROGRESS {
            poll(worker);
        }
        let status = request.status();
        release(&mut worker.lock(), request, false);
        status
    }
}

/// True if nothing is to be done until the descriptor is readable.
pub(crate) fn arm(worker: &mut Guard, arm_engine: fn(&mut ucp::Worker) -> ucp::Result<bool>) -> Result<bool> {
    let is_idle = !worker.engine.has_finished() && !has_failures(worker) && arm_engine(&mut worker.engine)?;
    worker.set_armed(is_idle);
    Ok(is_idle)
}

#[inline(never)]
fn run_connection_handlers(worker: &mut Guard) {
    let handle = worker.worker().handle();
    // A handler may destroy any listener, so each search starts afresh.
    while let Some((request, handler)) = worker.listeners.next_request() {
        match handler {
            // SAFETY: the client's handler, with the handle that its kind takes.
            ConnectionHandler::Request(call, arg) => unsafe { call(into_handle(request).cast(), arg) },
            ConnectionHandler::Accept(call, arg) => {
                let remote = request.peer_address();
                // The cause is logged, and the client is rejected.
                let Ok(id) = worker.engine.accept(request).map_err(Failure::from) else { continue };
                let endpoint = worker.endpoints.add(handle, id, Some(remote), None);
                // SAFETY: as above.
                unsafe { call(endpoint.cast(), arg) }
            }
        }
    }
}

#[inline(never)]
fn run_am_handlers(worker: &mut Guard) -> usize {
    let mut count = 0;
    while let Parts { engine, active_messages, .. } = &mut **worker
        && let Some(message) = active_messages.next(engine)
    {
        run_am_handler(worker, message);
        count += 1;
    }
    // What handlers have sent must not wait for a call that may never come.
    worker.engine.transmit();
    count
}

/// In place of [`poll`]: runs the handler of an active message that has come by the shortcut, if one has. It gives
/// what the engine does.
#[inline(always)]
pub(crate) fn poll_active<const SHORT: bool>(worker: &mut Guard) -> Option<bool> {
    let (Parts { engine, active_messages, polls, .. }, mut taken) = (&mut **worker, None);
    let is_taken = active_messages.next_by_shortcut::<SHORT>(engine, &mut taken)?;
    if let Some(message) = taken {
        polls.add_work(1);
        run_am_handler(worker, message);
        worker.engine.transmit();
    }
    Some(is_taken)
}

#[inline(always)]
fn run_am_handler(worker: &mut Guard, mut message: Box<AmMessage>) {
    let (id, handle) = (message.id() & !WANTS_REPLY, worker.worker().handle());
    let Parts { engine, endpoints, active_messages, .. } = &mut **worker;
    let Some(handler) = active_messages.handler(id) else {
        tracing::warn!("an active message with id {id} was dropped, because that id has no handler");
        return refuse(engine, message.take_rendezvous(), UCS_ERR_INVALID_PARAM);
    };
    let reply_ep: Opaque = match message.id() & WANTS_REPLY {
        0 => ptr::null_mut(),
        _ => endpoints.for_reply(handle, engine, message.source()).cast(),
    };
    let mut copy = Vec::new();
    let (data, len, is_rendezvous) = active_messages.enter(&mut message, &mut copy);
    let status = match handler {
        AmHandler::Legacy(..) if is_rendezvous => {
            tracing::error!("the legacy handler of id {id} cannot take a rendezvous; send with UCP_AM_SEND_FLAG_EAGER");
            UCS_ERR_INVALID_PARAM
        }
        // SAFETY: the client's handler, with bytes that `message` and `copy` keep.
        AmHandler::Legacy(call, arg) => unsafe { call(arg, data, len, reply_ep, UCP_CB_PARAM_FLAG_DATA) },
        AmHandler::Nbx(call, arg) => {
            let recv_attr = if is_rendezvous { UCP_AM_RECV_ATTR_FLAG_RNDV } else { UCP_AM_RECV_ATTR_FLAG_DATA }
                | if reply_ep.is_null() { 0 } else { UCP_AM_RECV_ATTR_FIELD_REPLY_EP };
            let (header, param) = (message.header(), ucp_am_recv_param_t { recv_attr, reply_ep });
            // SAFETY: as above.
            unsafe { call(arg, header.as_ptr().cast(), header.len(), data, len, &raw const param) }
        }
    };
    match (worker.active_messages.leave(), status) {
        (Some(descriptor), UCS_INPROGRESS) => return worker.active_messages.keep(descriptor, (message, copy)),
        (Some(descriptor), _) if status < UCS_OK => refuse(&mut worker.engine, descriptor.rendezvous, status),
        _ => {}
    }
    let Parts { engine, active_messages, .. } = &mut **worker;
    active_messages.recycle(engine, message);
}

/// Has the send of a rendezvous end with `status`.
fn refuse(engine: &mut ucp::Worker, rendezvous: Option<Message>, status: Status) {
    if let Some(message) = rendezvous {
        engine.refuse_with_code(message, ErrorKind::Rejected, status.into());
    }
}

/// Takes note of the peers that have ended, and tells whether an error handler is due.
#[inline]
fn has_failures(parts: &mut Parts) -> bool {
    while let Some((id, error)) = parts.engine.next_ended() {
        note_end(parts, id, error);
    }
    parts.endpoints.has_failed()
}

#[cold]
fn note_end(Parts { engine, endpoints, .. }: &mut Parts, id: ucp::Endpoint, error: ucp::Error) {
    let is_handled = endpoints.note_end(engine, id, Failure::from(error.clone()).status());
    if !is_handled && error.kind() != ErrorKind::PeerClosed {
        tracing::warn!("an endpoint without an error handler has ended: {error}");
    }
}

#[cold]
fn run_error_handlers(worker: &mut Guard) -> usize {
    let mut count = 0;
    while let Some((endpoint, status)) = worker.endpoints.next_failed() {
        // SAFETY: the endpoint is open, and the handler is the client's.
        unsafe { (*endpoint).error_handler().inspect(|call| call((*endpoint).user_data(), endpoint.cast(), status)) };
        count += 1;
    }
    count
}
