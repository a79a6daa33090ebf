//! Active messages, in both interfaces.

use std::cell::UnsafeCell;
use std::collections::{HashMap, VecDeque};
use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use ucp::{AmMessage, Delivery, Message};

use crate::abi::*;
use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::operation::{Ending, Kind};
use crate::options::{Callback, Options, immediately};
use crate::status::{Result, invalid, or_default, to_pointer, to_status};
use crate::worker::{Guard, Worker};

/// Above C's 16-bit ids: the sender has asked that the handler get an endpoint for replies.
const WANTS_REPLY: u32 = 1 << 16;
/// Descriptors that lead to no bytes are numbers from here up, where no memory is.
const FIRST_NUMBER: usize = 1 << (usize::BITS - 2);
/// An iov of up to this many bytes is cheaper to copy than to describe. MPICH sends its one-sided operations so.
const JOINED: usize = 1024;

#[derive(Clone, Copy)]
enum Handler {
    Legacy(AmCallback, Opaque),
    Nbx(AmNbxCallback, Opaque),
}

/// Messages that the engine has handed over, in order.
#[derive(Default)]
pub(crate) struct Inbox(UnsafeCell<VecDeque<AmMessage>>);

struct InboxPointer(*mut VecDeque<AmMessage>);

// SAFETY: it is used only by the engine of the worker that owns the inbox, under that worker's lock.
unsafe impl Send for InboxPointer {}

/// What a `data` pointer that a handler was given stands for.
struct Descriptor {
    data: Opaque,
    len: usize,
    rendezvous: Option<Message>,
}

/// Keeps a descriptor's bytes: the message, and the copy that alignment may have needed.
type Backing = (Box<AmMessage>, Vec<u8>);

pub(crate) struct ActiveMessages {
    handlers: Vec<Option<Handler>>,
    alignment: usize,
    /// Of the handlers that are running, unless they have fetched or released it.
    current: Vec<Option<Descriptor>>,
    kept: HashMap<Opaque, (Descriptor, Backing)>,
    numbers: usize,
}

impl ActiveMessages {
    pub(crate) fn new(alignment: usize) -> Self {
        Self { handlers: Vec::new(), alignment, current: Vec::new(), kept: HashMap::new(), numbers: 0 }
    }

    fn set_handler(&mut self, id: u16, handler: Option<Handler>) {
        let id = usize::from(id);
        self.handlers.resize(self.handlers.len().max(id + 1), None);
        self.handlers[id] = handler;
    }

    fn describe(&mut self, message: &mut AmMessage, copy: &mut Vec<u8>) -> Descriptor {
        let rendezvous = message.take_rendezvous();
        let bytes = message.data();
        let data = if bytes.is_empty() {
            self.numbers = (self.numbers + self.alignment) % FIRST_NUMBER;
            ptr::without_provenance_mut(FIRST_NUMBER + self.numbers)
        } else if bytes.as_ptr().addr() & (self.alignment - 1) == 0 {
            bytes.as_ptr().cast_mut()
        } else {
            copy.reserve_exact(bytes.len() + self.alignment);
            let padding = copy.as_ptr().align_offset(self.alignment);
            copy.resize(padding, 0);
            copy.extend_from_slice(bytes);
            copy.as_mut_ptr().wrapping_add(padding)
        };
        let len = rendezvous.as_ref().map_or(bytes.len(), |message| message.envelope().len);
        Descriptor { data: data.cast(), len, rendezvous }
    }

    fn take(&mut self, data: Opaque) -> Result<(Descriptor, Option<Backing>)> {
        if let Some(descriptor) = self.current.iter_mut().find_map(|slot| slot.take_if(|it| it.data == data)) {
            return Ok((descriptor, None));
        }
        let kept = self.kept.remove(&data).ok_or_else(|| invalid("not the data of an active message that was kept"))?;
        Ok((kept.0, Some(kept.1)))
    }
}

impl Guard<'_> {
    /// Has the engine queue every message, so that handlers run when it is not borrowed.
    pub(crate) fn route_active_messages(&mut self) {
        let inbox = InboxPointer(self.0.inbox.0.get());
        self.engine.set_fallback_am_handler(move |_, message| {
            let inbox = &inbox;
            // SAFETY: the inbox outlives the engine, and is not borrowed across a call into it.
            unsafe { (*inbox.0).push_back(message) }
        });
    }

    #[inline(always)]
    fn inbox(&mut self) -> &mut VecDeque<AmMessage> {
        // SAFETY: the guard keeps other threads out, and while it is borrowed the engine cannot run.
        unsafe { &mut *self.0.inbox.0.get() }
    }

    #[inline(always)]
    pub(crate) fn has_active_messages(&mut self) -> bool {
        !self.inbox().is_empty()
    }

    #[inline(never)]
    pub(crate) fn deliver_active_messages(&mut self) -> usize {
        let mut count = 0;
        while let Some(message) = self.inbox().pop_front() {
            // Short data lies inside the message, which must not move once C has seen it.
            self.run_handler(Box::new(message));
            count += 1;
        }
        // What handlers have sent must not wait for a call that may never come.
        self.engine.transmit();
        count
    }

    fn run_handler(&mut self, mut message: Box<AmMessage>) {
        let id = message.id() & !WANTS_REPLY;
        let Some(&Some(handler)) = self.active_messages.handlers.get(id as usize) else {
            return tracing::warn!("an active message with id {id} was dropped, because that id has no handler");
        };
        let reply_ep =
            if message.id() & WANTS_REPLY != 0 { self.reply_endpoint(message.source()) } else { ptr::null_mut() };
        let mut copy = Vec::new();
        let descriptor = self.active_messages.describe(&mut message, &mut copy);
        let (data, len, announced) = (descriptor.data, descriptor.len, descriptor.rendezvous.is_some());
        self.active_messages.current.push(Some(descriptor));
        let status = match handler {
            Handler::Legacy(..) if announced => {
                tracing::error!(
                    "the legacy handler of id {id} cannot take a rendezvous; send with UCP_AM_SEND_FLAG_EAGER"
                );
                UCS_OK
            }
            // SAFETY: the client's handler, with bytes that `message` and `copy` keep.
            Handler::Legacy(call, arg) => unsafe { call(arg, data, len, reply_ep, UCP_CB_PARAM_FLAG_DATA) },
            Handler::Nbx(call, arg) => {
                let recv_attr = if announced { UCP_AM_RECV_ATTR_FLAG_RNDV } else { UCP_AM_RECV_ATTR_FLAG_DATA }
                    | if reply_ep.is_null() { 0 } else { UCP_AM_RECV_ATTR_FIELD_REPLY_EP };
                let (header, param) = (message.header(), ucp_am_recv_param_t { recv_attr, reply_ep });
                // SAFETY: as above.
                unsafe { call(arg, header.as_ptr().cast(), header.len(), data, len, &raw const param) }
            }
        };
        if let Some(descriptor) = self.active_messages.current.pop().flatten().filter(|_| status == UCS_INPROGRESS) {
            self.active_messages.kept.insert(data, (descriptor, (message, copy)));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: &Worker,
    id: u16,
    callback: Option<AmCallback>,
    arg: Opaque,
    _flags: u32,
) -> Status {
    to_status(|| {
        worker.lock().active_messages.set_handler(id, callback.map(|call| Handler::Legacy(call, arg)));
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
        worker.lock().active_messages.set_handler(checked_id(id)?, callback.map(|call| Handler::Nbx(call, arg)));
        Ok(())
    })
}

#[inline(always)]
fn send(endpoint: &Endpoint, id: u16, header: &[u8], data: Data, options: &Options) -> Result<Opaque> {
    let id = u32::from(id) | if options.flags & UCP_AM_SEND_FLAG_REPLY != 0 { WANTS_REPLY } else { 0 };
    let delivery = match options.flags & (UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV) {
        0 => Delivery::Auto,
        UCP_AM_SEND_FLAG_EAGER => Delivery::Eager,
        UCP_AM_SEND_FLAG_RNDV => Delivery::Rendezvous,
        _ => return Err(invalid("an active message cannot be both eager and a rendezvous")),
    };
    if options.only_immediate() {
        let bytes = data.view().filter(|_| delivery != Delivery::Rendezvous);
        return immediately(bytes.map(|bytes| endpoint.lock().engine.try_am_send(endpoint.id, id, header, bytes)));
    }
    let mut scratch = [MaybeUninit::uninit(); JOINED];
    if delivery != Delivery::Rendezvous
        && options.may_skip_request()
        && let Some(bytes) =
            data.joined(&mut scratch).filter(|bytes| header.len() + bytes.len() < endpoint.direct_below())
        && endpoint.lock().engine.try_am_send(endpoint.id, id, header, bytes).is_ok()
    {
        return Ok(ptr::null_mut());
    }
    endpoint.learn_direct_limit();
    let buffer = data.source()?;
    endpoint
        .lock()
        .post(options, Kind::Send, None, |engine| engine.am_send_with(endpoint.id, id, header, buffer, delivery))
}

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
    to_pointer(|| unsafe {
        let options = Options::read(endpoint.worker(), param, Callback::SendNbx)?;
        let header = if header_len == 0 { &[] } else { slice::from_raw_parts(header, header_len) };
        send(endpoint, checked_id(id)?, header, Data::new(start, count, options.datatype), &options)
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
        let options = Options::read(worker, param, Callback::LengthNbx)?;
        if options.only_immediate() {
            return immediately(None);
        }
        let (to, mut worker) = (Data::new(start, count, options.datatype), worker.lock());
        worker.reserve_request()?;
        let (Descriptor { data, len, rendezvous }, _backing) = worker.active_messages.take(data)?;
        if let Some(message) = rendezvous {
            let (buffer, cursor) = to.destination(true)?;
            return worker.post(&options, Kind::DataReceive, cursor, |engine| engine.receive(message, buffer));
        }
        let status = to.fill(slice::from_raw_parts(data.cast(), len))?;
        // A datatype's callback may have used the reserved request.
        worker.reserve_request()?;
        Ok(worker.finish_now(&options, Kind::DataReceive, Ending { status, tag: 0, len }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: &Worker, data: Opaque) {
    or_default(|| drop(worker.lock().active_messages.take(data)));
}
