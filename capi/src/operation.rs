//! From a posting call to its callback.

use std::mem::transmute;
use std::ptr;

use ucp::{Cancel, Outcome};

use crate::abi::*;
use crate::convert::host_memory;
use crate::datatype::{BYTES, Cursor};
use crate::request::{Owner, Request};
use crate::status::{Failure, Result, invalid, status_of, status_pointer, unsupported};
use crate::worker::{Guard, Worker};

#[derive(Clone, Copy)]
pub(crate) enum Callback {
    None,
    Send(SendCallback),
    SendNbx(SendNbxCallback),
    Tag(TagCallback),
    TagNbx(TagNbxCallback),
    Length(LengthCallback),
    LengthNbx(LengthNbxCallback),
}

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

/// A `ucp_request_param_t`, or what a legacy call implies.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    /// The `UCP_OP_ATTR_FLAG_` bits matter; each field below has its default.
    mask: u32,
    pub flags: u32,
    pub datatype: u64,
    external: Option<Request>,
    callback: Callback,
    user_data: Opaque,
    /// Where a receive that finishes at once reports its tag and length, or its length alone.
    pub recv_info: Opaque,
}

/// Set by no caller: the operation gets no request, and is left to a flush.
const IMPLICIT: u32 = 1 << 31;

impl Options {
    pub(crate) const PLAIN: Self = Self {
        mask: 0,
        flags: 0,
        datatype: BYTES,
        external: None,
        callback: Callback::None,
        user_data: ptr::null_mut(),
        recv_info: ptr::null_mut(),
    };
    pub(crate) const IMPLICIT: Self = Self { mask: IMPLICIT, ..Self::PLAIN };

    /// `wrap` is the [`Callback`] variant for the member of the union that this call uses.
    ///
    /// # Safety
    /// `param` is valid as the C contract says, and `F` is that member's function pointer type.
    #[inline(always)]
    pub(crate) unsafe fn read<F>(
        worker: &Worker,
        param: *const ucp_request_param_t,
        wrap: fn(F) -> Callback,
    ) -> Result<Self> {
        // SAFETY: the caller's promise; each field is read only if its bit is set.
        unsafe {
            let mask = (*param).op_attr_mask & !IMPLICIT;
            macro_rules! field {
                ($name:ident if $bit:ident else $default:expr) => {
                    if mask & $bit != 0 { (*param).$name } else { $default }
                };
            }
            if mask
                & (UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
                != 0
            {
                check_rare_fields(
                    worker,
                    mask,
                    field!(memory_type if UCP_OP_ATTR_FIELD_MEMORY_TYPE else UCS_MEMORY_TYPE_HOST),
                )?;
            }
            let callback = field!(cb if UCP_OP_ATTR_FIELD_CALLBACK else ptr::null_mut());
            Ok(Self {
                mask,
                flags: field!(flags if UCP_OP_ATTR_FIELD_FLAGS else 0),
                datatype: field!(datatype if UCP_OP_ATTR_FIELD_DATATYPE else BYTES),
                external: transmute::<Opaque, Option<Request>>(
                    field!(request if UCP_OP_ATTR_FIELD_REQUEST else ptr::null_mut()),
                ),
                callback: if callback.is_null() { Callback::None } else { wrap(std::mem::transmute_copy(&callback)) },
                user_data: field!(user_data if UCP_OP_ATTR_FIELD_USER_DATA else ptr::null_mut()),
                recv_info: field!(recv_info if UCP_OP_ATTR_FIELD_RECV_INFO else ptr::null_mut()),
            })
        }
    }

    #[inline(always)]
    pub(crate) fn legacy<F>(datatype: u64, flags: u32, callback: Option<F>, wrap: fn(F) -> Callback) -> Self {
        Self { datatype, flags, callback: callback.map_or(Callback::None, wrap), ..Self::PLAIN }
    }

    #[inline(always)]
    pub(crate) fn external(datatype: u64, request: Request) -> Self {
        Self { datatype, external: Some(request), ..Self::PLAIN }
    }

    /// The same, but with a request and a callback even if it finishes at once.
    #[inline(always)]
    pub(crate) fn never_immediate(self) -> Self {
        Self { mask: self.mask | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, ..self }
    }

    /// Whether a send that finishes at once has only to return null.
    #[inline(always)]
    pub(crate) fn may_skip_request(&self) -> bool {
        self.mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL == 0
    }

    /// Whether the call must finish at once or do nothing.
    #[inline(always)]
    pub(crate) fn only_immediate(&self) -> bool {
        self.mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL != 0
    }
}

#[cold]
fn check_rare_fields(worker: &Worker, mask: u32, memory_type: std::ffi::c_int) -> Result<()> {
    const BOTH: u32 = UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    if mask & UCP_OP_ATTR_FIELD_REMOTE_DATATYPE != 0 {
        return Err(unsupported("remote datatypes"));
    }
    if mask & BOTH == BOTH {
        return Err(invalid("immediate completion is both forced and forbidden"));
    }
    host_memory(memory_type, worker.api_minor)
}

/// The result of a call under `UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL`. `None` is one that was not tried.
#[inline]
pub(crate) fn immediately(tried: Option<ucp::Result<()>>) -> Result<Opaque> {
    match tried {
        Some(Ok(())) => Ok(ptr::null_mut()),
        Some(Err(error)) if error.kind() != ucp::ErrorKind::TooLarge => Err(error.into()),
        _ => Err(Failure::new(UCS_ERR_NO_RESOURCE)),
    }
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
}

/// Entries are filled and emptied in place: moving one whole costs as much as a short message.
#[derive(Default)]
pub(crate) struct Table {
    entries: Vec<Operation>,
    free: Vec<usize>,
}

impl Table {
    #[cold]
    fn grow(&mut self) -> usize {
        let (kind, callback, user_data) = (Kind::Send, Callback::None, ptr::null_mut());
        self.entries.push(Operation { engine: None, request: None, kind, cursor: None, callback, user_data });
        self.entries.len() - 1
    }

    /// Frees an entry whose outcome has been taken, which leaves the engine's request nothing to drop.
    #[inline(always)]
    fn vacate(&mut self, key: usize) {
        // SAFETY: a plain store through a reference, without the drop.
        unsafe { ptr::write(&mut self.entries[key].engine, None) };
        self.free.push(key);
    }
}

/// An outcome in C's terms.
#[derive(Clone, Copy)]
pub(crate) struct Ending {
    pub status: Status,
    pub tag: u64,
    pub len: usize,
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
        let deferred = matches!(kind, Kind::DataReceive) || (matches!(kind, Kind::Flush(_)) && self.has_completions());
        let state = &mut **self;
        let key = state.operations.free.pop().unwrap_or_else(|| state.operations.grow());
        let place = &mut state.operations.entries[key].engine;
        // SAFETY: a plain store through a reference; a free entry has nothing to drop.
        unsafe { ptr::write(place, Some(start(&mut state.engine))) };
        let engine = place.as_mut().expect("it was just stored");
        if !deferred && let Some(outcome) = state.engine.test(engine) {
            state.operations.vacate(key);
            let ending = self.conclude(kind, cursor, outcome);
            return Ok(self.finish_now(options, kind, ending));
        }
        state.engine.watch(engine, key as u64);
        let request = (options.mask & IMPLICIT == 0).then(|| self.begin_request(options));
        if let Some(request) = request {
            // SAFETY: it has just begun.
            unsafe { (*request.header()).operation = key };
        }
        let entry = &mut self.operations.entries[key];
        (entry.request, entry.kind, entry.cursor) = (request, kind, cursor);
        (entry.callback, entry.user_data) = (options.callback, options.user_data);
        Ok(request.map_or(status_pointer(UCS_INPROGRESS), Request::pointer))
    }

    /// Once an operation has started it is too late to run out of memory.
    #[inline(always)]
    pub(crate) fn reserve_request(&mut self) -> Result<()> {
        if self.requests.free.is_empty() { self.add_request() } else { Ok(()) }
    }

    #[cold]
    fn add_request(&mut self) -> Result<()> {
        let area = self.requests.area;
        let request = area.allocate()?;
        self.requests.all.push(request);
        self.requests.free.push(request);
        Ok(())
    }

    #[inline(always)]
    fn begin_request(&mut self, options: &Options) -> Request {
        let (request, owner) = match options.external {
            Some(request) => (request, Owner::External),
            None => (self.requests.free.pop().expect("a request was reserved"), Owner::Client),
        };
        // SAFETY: it is free, or the client has lent it for this operation.
        unsafe { request.begin(self.0, owner) };
        request
    }

    /// What a posting call returns for an operation that has ended already. A request has been reserved.
    #[inline(always)]
    pub(crate) fn finish_now(&mut self, options: &Options, kind: Kind, ending: Ending) -> Opaque {
        let is_receive =
            matches!(kind, Kind::TagReceive | Kind::MessageReceive | Kind::DataReceive | Kind::StreamReceive);
        if options.mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL != 0 && (is_receive || ending.status == UCS_OK) {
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
        let reserved = self.requests.free.pop();
        let unpacked =
            cursor.unpack(staged, if matches!(status, UCS_OK | UCS_ERR_MESSAGE_TRUNCATED) { len } else { 0 });
        self.requests.free.extend(reserved);
        if status == UCS_OK { unpacked } else { status }
    }

    /// Completes a request and calls back. The callback may free it, and post it again.
    #[inline(always)]
    fn complete(&mut self, request: Request, callback: Callback, user_data: Opaque, ending: Ending) {
        let (Ending { status, len, .. }, pointer) = (ending, request.pointer());
        let mut info = ucp_tag_recv_info_t { sender_tag: ending.tag, length: len };
        // SAFETY: the request is in progress, and the header is not touched once it is complete.
        // The callback is the client's, of the type that its posting call takes.
        unsafe {
            let released = (*request.header()).owner == Owner::Pool;
            request.complete(status, ending.tag, len);
            match callback {
                Callback::None => {}
                Callback::Send(call) => call(pointer, status),
                Callback::SendNbx(call) => call(pointer, status, user_data),
                Callback::Tag(call) => call(pointer, status, &raw mut info),
                Callback::TagNbx(call) => call(pointer, status, &raw const info, user_data),
                Callback::Length(call) => call(pointer, status, len),
                Callback::LengthNbx(call) => call(pointer, status, len, user_data),
            }
            if released {
                self.requests.free.push(request);
            }
        }
    }

    /// Ends the operation with this key, if the engine has. A cancelled one leaves a stale token behind.
    #[inline(always)]
    fn deliver(&mut self, key: usize) {
        let state = &mut **self;
        let operation = &mut state.operations.entries[key];
        let Some(engine) = &mut operation.engine else { return };
        let Some(outcome) = state.engine.test(engine) else { return };
        let Operation { request, kind, callback, user_data, .. } = *operation;
        let cursor = operation.cursor.take();
        state.operations.vacate(key);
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
            self.deliver(token as usize);
            count += 1;
        }
        count
    }

    /// Whether the next progress has a completion to deliver.
    pub(crate) fn has_completions(&mut self) -> bool {
        let state = &mut **self;
        let tokens: Vec<u64> = std::iter::from_fn(|| state.engine.next_finished()).collect();
        // Watching a finished request queues its token again.
        for &token in &tokens {
            state.operations.entries[token as usize].engine.iter().for_each(|engine| state.engine.watch(engine, token));
        }
        !tokens.is_empty()
    }

    /// Ends a tagged receive that has not matched, and calls back at once.
    pub(crate) fn cancel(&mut self, key: usize) {
        let state = &mut **self;
        if let Some(Operation { engine: Some(engine), kind: Kind::TagReceive, .. }) = state.operations.entries.get(key)
            && state.engine.cancel(engine) == Cancel::Cancelled
        {
            self.deliver(key);
        }
    }

    /// The client has let go of an operation's request.
    #[inline(never)]
    pub(crate) fn detach(&mut self, key: usize, keep_callback: bool) {
        let Some(operation) = self.operations.entries.get_mut(key) else { return };
        if !keep_callback {
            operation.callback = Callback::None;
        }
        // Nobody will make progress on its behalf, so it must not be held back for coalescing.
        if matches!(operation.kind, Kind::Send | Kind::Atomic(..)) {
            self.engine.transmit();
        }
    }
}
