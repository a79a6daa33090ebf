//! Starting an operation, and what the posting call returns.

use ucp::raw::RawOperations;

use super::complete::{complete, store_results};
use super::lock::{Guard, Parts};
use crate::abi::*;
use crate::state::callback::Callback;
use crate::state::generic::Cursor;
use crate::state::operations::Kind;
use crate::state::options::{Options, immediately};
use crate::state::request::{Completion, RAW_RECEIVE, Request, Vacant};
use crate::status::{Result, status_pointer};

/// Starts an operation, and gives what the posting call returns.
#[inline(always)]
pub(crate) fn post(
    worker: &mut Guard,
    options: &Options,
    kind: Kind,
    cursor: Option<Box<Cursor>>,
    start: impl FnOnce(&mut ucp::Operations) -> ucp::Request,
) -> Result<Opaque> {
    if options.only_immediate() && !matches!(kind, Kind::Flush(_)) {
        return immediately(None);
    }
    reserve_request(worker)?;
    let may_finish = |engine: &ucp::Worker| match kind {
        Kind::DataReceive => false,
        // It covers the results that delivery writes, also of operations that its own start has ended.
        Kind::Flush(_) => !engine.has_finished(),
        _ => true,
    };
    let Parts { engine, operations, .. } = &mut **worker;
    if let Some(outcome) = operations.start(engine, may_finish, start) {
        let completion = store_results(worker, kind, cursor, outcome);
        return Ok(finish_now(worker, options, kind, completion));
    }
    let request = (!options.is_implicit()).then(|| begin_request(worker, options, options.callback));
    let token = worker.operations.keep(kind, cursor, request);
    // SAFETY: it has just begun.
    request.inspect(|request| unsafe { request.set_token(token) });
    Ok(request.map_or(status_pointer(UCS_INPROGRESS), Request::pointer))
}

/// Begins the request whose address a raw receive has just been posted with.
///
/// # Safety
/// The worker's pool gave `vacant` for these options, and has not changed since.
#[inline(always)]
pub(crate) unsafe fn begin_raw(worker: &mut Guard, vacant: Vacant, number: u64, options: &Options) -> Opaque {
    let handle = worker.worker().handle();
    // SAFETY: the caller's promise, and by the C contract the client has lent an external request for this operation.
    unsafe {
        let request = worker.requests.begin(handle, vacant, options.callback, options.user_data);
        request.set_token(number | RAW_RECEIVE);
        request.pointer()
    }
}

/// Once an operation has started it is too late to run out of memory.
#[inline]
pub(crate) fn reserve_request(worker: &mut Guard) -> Result<()> {
    if worker.requests.is_empty() { add_request(worker) } else { Ok(()) }
}

#[cold]
fn add_request(worker: &mut Guard) -> Result<()> {
    // The client's hook runs, so the pool is not borrowed.
    let request = worker.requests.area().allocate()?;
    // SAFETY: it is new, and of the pool's area.
    unsafe { worker.requests.add(request) };
    Ok(())
}

/// A request has been reserved, unless it is external.
#[inline(always)]
pub(crate) fn begin_request(worker: &mut Guard, options: &Options, callback: Callback) -> Request {
    let (handle, vacant) = (worker.worker().handle(), worker.requests.peek(options.external));
    // SAFETY: by the C contract, the client has lent an external request for this operation.
    unsafe { worker.requests.begin(handle, vacant.expect("a request was reserved"), callback, options.user_data) }
}

/// What a posting call returns for an operation that has ended already. A request has been reserved.
#[inline(always)]
pub(crate) fn finish_now(worker: &mut Guard, options: &Options, kind: Kind, completion: Completion) -> Opaque {
    let is_receive = matches!(kind, Kind::TagReceive | Kind::MessageReceive | Kind::DataReceive | Kind::StreamReceive);
    if !options.may_skip_request() && (is_receive || completion.status == UCS_OK) {
        let request = begin_request(worker, options, options.callback);
        complete(worker, request, completion);
        return request.pointer();
    }
    // Open MPI ignores what the call returns, and asks its own storage.
    if options.external.is_some() {
        let request = begin_request(worker, options, Callback::None);
        complete(worker, request, completion);
    }
    if is_receive && !options.recv_info.is_null() {
        // SAFETY: the C contract gives the member of the union by the kind of call.
        unsafe {
            match kind {
                Kind::TagReceive | Kind::MessageReceive => (options.recv_info.cast::<ucp_tag_recv_info_t>())
                    .write(ucp_tag_recv_info_t { sender_tag: completion.tag, length: completion.len }),
                _ => options.recv_info.cast::<usize>().write(completion.len),
            }
        }
    }
    status_pointer(completion.status)
}

/// What a posting call returns for an operation that had nothing to do.
#[cold]
pub(crate) fn finish_empty(worker: &mut Guard, options: &Options, kind: Kind) -> Result<Opaque> {
    reserve_request(worker)?;
    Ok(finish_now(worker, options, kind, Completion::of(UCS_OK)))
}
