//! From a posting call to its callback.

use std::ptr;

use ucp::{Cancel, Number, Outcome};

use crate::abi::*;
use crate::datatype::Cursor;
use crate::options::{Callback, Options, immediately};
use crate::request::{Owner, Pool, Request};
use crate::status::{Result, status_of, status_pointer};
use crate::worker::{Guard, State, Worker};

/// What an operation is, as far as its completion cares.
#[derive(Clone, Copy)]
#[repr(u64)] // Narrower fields stall the loads that copy it.
pub(crate) enum Kind {
    Send,
    /// The only kind that can be cancelled.
    TagReceive,
    /// Of a message that has been matched already.
    MessageReceive,
    /// Of an active message's data, which C expects never to finish at once.
    DataReceive,
    StreamReceive,
    /// A put or a get. If it fails and nobody is told, the next flush is.
    Transfer(ucp::Endpoint),
    /// An atomic operation, with the place and width of its result, if it fetches one.
    Atomic(ucp::Endpoint, Opaque, usize),
    /// Of one endpoint, or of all. A close counts too.
    Flush(Option<ucp::Endpoint>),
}

/// An operation in progress. Its key in the [`Table`] is its token in the engine.
struct Operation {
    /// `None` while the entry is free.
    engine: Option<ucp::Request>,
    request: Option<Request>,
    kind: Kind,
    cursor: Option<Box<Cursor>>,
    callback: Callback,
    user_data: Opaque,
    /// While it is free: the next entry that is.
    next: usize,
}

impl Operation {
    /// Frees an entry whose outcome has been taken, which leaves the engine's request nothing to drop.
    #[inline(always)]
    fn vacate(&mut self, key: usize, free: &mut usize) {
        std::mem::forget(self.engine.take());
        self.next = std::mem::replace(free, key);
    }
}

/// A contiguous tagged receive that had only to wait. The engine knows it by a [`Number`].
#[derive(Clone, Copy)]
struct Waiting {
    request: Option<Request>,
    callback: Callback,
    user_data: Opaque,
}

/// Entries are filled and emptied in place: moving one whole costs as much as a short message.
#[derive(Default)]
pub(crate) struct Table {
    entries: Vec<Operation>,
    /// Heads the list of free entries, which ends with the one to be added.
    free: usize,
    /// By the index of their numbers.
    waiting: Vec<Waiting>,
}

impl Table {
    #[cold]
    fn grow(&mut self) {
        let (kind, callback, user_data, next) = (Kind::Send, Callback::None, ptr::null_mut(), self.entries.len() + 1);
        self.entries.push(Operation { engine: None, request: None, kind, cursor: None, callback, user_data, next });
    }
}

/// An outcome in C's terms.
#[derive(Clone, Copy)]
pub(crate) struct Ending {
    pub status: Status,
    pub tag: u64,
    pub len: usize,
}

#[inline(always)]
fn begin_request(pool: &mut Pool, worker: &Worker, options: &Options) -> Request {
    let (request, owner) = match options.external {
        Some(request) => (request, Owner::External),
        None => (pool.take().expect("a request was reserved"), Owner::Client),
    };
    // SAFETY: it is free, or the client has lent it for this operation.
    unsafe { request.begin(worker, owner) };
    request
}

impl Guard<'_> {
    /// Starts an operation, and gives what the posting call returns.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        options: &Options,
        kind: Kind,
        cursor: Option<Box<Cursor>>,
        start: impl FnOnce(&mut ucp::Operations) -> ucp::Request,
    ) -> Result<Opaque> {
        if options.only_immediate() && !matches!(kind, Kind::Flush(_)) {
            return immediately(None);
        }
        self.reserve_request()?;
        // A flush covers the results that delivery writes, so it must not overtake undelivered completions.
        let deferred =
            matches!(kind, Kind::DataReceive) || (matches!(kind, Kind::Flush(_)) && self.engine.has_finished());
        let state = &mut **self;
        let key = state.operations.free;
        if key >= state.operations.entries.len() {
            state.operations.grow();
        }
        let entry = &mut state.operations.entries[key];
        // A free entry has nothing to drop.
        std::mem::forget(entry.engine.replace(start(&mut state.engine)));
        let engine = entry.engine.as_mut().expect("it was just stored");
        if !deferred && let Some(outcome) = state.engine.test(engine) {
            std::mem::forget(entry.engine.take());
            let ending = self.conclude(kind, cursor, outcome);
            return Ok(self.finish_now(options, kind, ending));
        }
        state.engine.watch(engine, key as u64);
        state.operations.free = entry.next;
        (entry.kind, entry.callback, entry.user_data) = (kind, options.callback, options.user_data);
        std::mem::forget(std::mem::replace(&mut entry.cursor, cursor));
        let request = (!options.is_implicit()).then(|| self.begin_request(options));
        if let Some(request) = request {
            // SAFETY: it has just begun.
            unsafe { (*request.header()).operation = key as u64 };
        }
        self.operations.entries[key].request = request;
        Ok(request.map_or(status_pointer(UCS_INPROGRESS), Request::pointer))
    }

    /// [`post`](Self::post) for a short tagged receive that has only to wait. Otherwise it does nothing.
    #[inline(always)]
    pub(crate) fn post_waiting(&mut self, options: &Options, tag: u64, mask: u64, to: ucp::Buffer) -> Option<Opaque> {
        if options.only_immediate() || self.requests.is_empty() {
            return None;
        }
        let worker = self.0;
        let State { engine, operations, requests, .. } = &mut **self;
        let number = engine.next_number();
        let entry = operations.waiting.get_mut(number.index())?;
        if !engine.post_numbered(tag, mask, to) {
            return None;
        }
        let request = begin_request(requests, worker, options);
        // SAFETY: it has just begun.
        unsafe { (*request.header()).operation = number.token() };
        *entry = Waiting { request: Some(request), callback: options.callback, user_data: options.user_data };
        Some(request.pointer())
    }

    /// Lets a later receive in the engine's next slot be one that waits.
    #[inline(always)]
    pub(crate) fn reserve_waiting(&mut self) {
        let (needed, waiting) = (self.engine.next_number().index() + 1, &mut self.operations.waiting);
        if waiting.len() < needed {
            waiting.resize(needed, Waiting { request: None, callback: Callback::None, user_data: ptr::null_mut() });
        }
    }

    /// Once an operation has started it is too late to run out of memory.
    #[inline(always)]
    pub(crate) fn reserve_request(&mut self) -> Result<()> {
        if self.requests.is_empty() { self.add_request() } else { Ok(()) }
    }

    #[cold]
    fn add_request(&mut self) -> Result<()> {
        let area = self.requests.area;
        let request = area.allocate()?;
        self.requests.all.push(request);
        // SAFETY: it is new.
        unsafe { self.requests.put(request) };
        Ok(())
    }

    #[inline(always)]
    fn begin_request(&mut self, options: &Options) -> Request {
        let worker = self.0;
        begin_request(&mut self.requests, worker, options)
    }

    /// What a posting call returns for an operation that has ended already. A request has been reserved.
    #[inline(always)]
    pub(crate) fn finish_now(&mut self, options: &Options, kind: Kind, ending: Ending) -> Opaque {
        let is_receive =
            matches!(kind, Kind::TagReceive | Kind::MessageReceive | Kind::DataReceive | Kind::StreamReceive);
        if !options.may_skip_request() && (is_receive || ending.status == UCS_OK) {
            let request = self.begin_request(options);
            self.complete(request, options.callback, options.user_data, ending);
            return request.pointer();
        }
        // Open MPI ignores what the call returns, and asks its own storage.
        if options.external.is_some() {
            let request = self.begin_request(options);
            self.complete(request, Callback::None, options.user_data, ending);
        }
        if is_receive && !options.recv_info.is_null() {
            // SAFETY: the C contract gives the member of the union by the kind of call.
            unsafe {
                match kind {
                    Kind::TagReceive | Kind::MessageReceive => (options.recv_info.cast::<ucp_tag_recv_info_t>())
                        .write(ucp_tag_recv_info_t { sender_tag: ending.tag, length: ending.len }),
                    _ => options.recv_info.cast::<usize>().write(ending.len),
                }
            }
        }
        status_pointer(ending.status)
    }

    /// Moves an outcome's results to where the client wants them.
    #[inline(always)]
    fn conclude(&mut self, kind: Kind, cursor: Option<Box<Cursor>>, outcome: Outcome) -> Ending {
        let Outcome { result, buffer, len, tag, value, .. } = outcome;
        let mut status = status_of(result);
        if let Some(cursor) = cursor {
            status = self.unpack(*cursor, status, buffer, len);
        }
        match kind {
            // C has no orderly end of a stream. Empty reads do not come here.
            Kind::StreamReceive if status == UCS_OK && len == 0 => status = UCS_ERR_CONNECTION_RESET,
            // SAFETY: the C contract keeps the reply buffer until now.
            Kind::Atomic(_, to, 4) if status == UCS_OK => unsafe { to.cast::<u32>().write_unaligned(value as u32) },
            // SAFETY: as above.
            Kind::Atomic(_, to, 8) if status == UCS_OK => unsafe { to.cast::<u64>().write_unaligned(value) },
            Kind::Flush(endpoint) => status = self.endpoints.take_unreported(endpoint).unwrap_or(status),
            _ => {}
        }
        Ending { status, tag, len }
    }

    /// Runs a datatype's last callbacks. They may post, so the reserved request is kept from them.
    #[inline(never)]
    fn unpack(&mut self, cursor: Cursor, status: Status, staged: ucp::Buffer, len: usize) -> Status {
        let reserved = self.requests.take();
        let unpacked =
            cursor.unpack(staged, if matches!(status, UCS_OK | UCS_ERR_MESSAGE_TRUNCATED) { len } else { 0 });
        // SAFETY: it came from the pool, and has not been used.
        reserved.inspect(|&request| unsafe { self.requests.put(request) });
        if status == UCS_OK { unpacked } else { status }
    }

    /// Completes a request and calls back. The callback may free it, and post it again.
    #[inline(always)]
    fn complete(&mut self, request: Request, callback: Callback, user_data: Opaque, ending: Ending) {
        let Ending { status, tag, len } = ending;
        // SAFETY: the request is in progress, and the header is not touched once it is complete.
        // The callback is the client's, of the type that its posting call takes.
        unsafe {
            let released = (*request.header()).owner == Owner::Pool;
            request.complete(status, tag, len);
            match callback {
                Callback::None => {}
                Callback::TagNbx(call) => {
                    call(request.pointer(), status, &ucp_tag_recv_info_t { sender_tag: tag, length: len }, user_data)
                }
                other => other.call(request.pointer(), status, tag, len, user_data),
            }
            if released {
                self.requests.put(request);
            }
        }
    }

    /// Ends the operation with this token, if the engine has. A cancelled one leaves a stale token behind.
    #[inline(always)]
    pub(crate) fn deliver(&mut self, token: u64) {
        let Some(number) = Number::from_token(token) else { return self.deliver_entry(token as usize) };
        if let Some((result, tag, len)) = self.engine.test_numbered(number)
            && let Waiting { request: Some(request), callback, user_data } = self.operations.waiting[number.index()]
        {
            self.complete(request, callback, user_data, Ending { status: status_of(result), tag, len });
        }
    }

    #[inline(never)]
    fn deliver_entry(&mut self, key: usize) {
        let state = &mut **self;
        let operation = &mut state.operations.entries[key];
        let Some(engine) = &mut operation.engine else { return };
        let Some(outcome) = state.engine.test(engine) else { return };
        let Operation { request, kind, callback, user_data, .. } = *operation;
        let cursor = operation.cursor.take();
        operation.vacate(key, &mut state.operations.free);
        let ending = self.conclude(kind, cursor, outcome);
        if ending.status != UCS_OK
            && let Kind::Transfer(endpoint) | Kind::Atomic(endpoint, ..) = kind
            // SAFETY: the request is still in progress.
            && request.is_none_or(|request| unsafe { (*request.header()).owner } == Owner::Pool)
        {
            self.endpoints.note_unreported(endpoint, ending.status);
        }
        if let Some(request) = request {
            self.complete(request, callback, user_data, ending);
        }
    }

    #[inline(always)]
    pub(crate) fn deliver_completions(&mut self) -> usize {
        let mut count = 0;
        while let Some(token) = self.engine.next_finished() {
            self.deliver(token);
            count += 1;
        }
        count
    }

    /// Ends a tagged receive that has not matched, and calls back at once.
    pub(crate) fn cancel(&mut self, token: u64) {
        let state = &mut **self;
        let answer = match (Number::from_token(token), state.operations.entries.get(token as usize)) {
            (Some(number), _) => state.engine.cancel_numbered(number),
            (_, Some(Operation { engine: Some(engine), kind: Kind::TagReceive, .. })) => state.engine.cancel(engine),
            _ => return,
        };
        if answer == Cancel::Cancelled {
            self.deliver(token);
        }
    }

    /// The client has let go of an operation's request.
    #[inline(never)]
    pub(crate) fn detach(&mut self, token: u64, keep_callback: bool) {
        if let Some(number) = Number::from_token(token).filter(|_| !keep_callback) {
            self.operations.waiting[number.index()].callback = Callback::None;
        }
        let Some(operation) = self.operations.entries.get_mut(token as usize) else { return };
        if !keep_callback {
            operation.callback = Callback::None;
        }
        // Nobody will make progress on its behalf, so it must not be held back for coalescing.
        if matches!(operation.kind, Kind::Send | Kind::Atomic(..)) {
            self.engine.transmit();
        }
    }
}
