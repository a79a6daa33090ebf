//! `ucp_ep_h`: creating, closing, error handlers and queries.
//!
//! The engine has one endpoint for each peer, and each C endpoint is one hold on it.

use std::cell::{Cell, OnceCell};
use std::collections::{HashMap, VecDeque};
use std::ffi::{CString, c_uint};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::FILE;
use ucp::{EndpointInfo, ErrorKind};

use crate::abi::*;
use crate::convert::{from_handle, into_handle, name, print_comment, string};
use crate::listener::{ConnectionRequest, read_socket_address, socket_address};
use crate::operation::{Ending, Kind};
use crate::options::{Callback, Options};
use crate::rma::blocking;
use crate::status::{Failure, Result, invalid, or_default, to_pointer, to_status, unsupported};
use crate::worker::{Guard, Worker, read_address};

/// How many closed endpoints a worker keeps for the sake of handlers that were given them.
const REMEMBERED: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The client made it, and will close it.
    Own,
    /// The same, but a handler was given it for replies, and cannot know when it is closed.
    Lent,
    /// Made for a handler's reply, so the client will not close it.
    ForReplies,
    /// It reaches its peer for as long as another endpoint does, and gives errors from then on.
    Closed,
}

pub(crate) struct Endpoint {
    worker: *const Worker,
    pub id: ucp::Endpoint,
    pub user_data: Cell<Opaque>,
    handler: Cell<Option<(ErrorCallback, Opaque)>>,
    name: Name,
    role: Cell<Role>,
    /// One more than [`Endpoint::direct_below`], or zero until that is known.
    direct_limit: AtomicUsize,
    /// The transport's name and the device's, which C borrows.
    names: OnceCell<[CString; 2]>,
}

impl Endpoint {
    /// The worker outlives the endpoint, which a callback may close at any time.
    #[inline(always)]
    pub(crate) fn worker<'a>(&self) -> &'a Worker {
        // SAFETY: destroying a worker destroys its endpoints.
        unsafe { &*self.worker }
    }

    #[inline(always)]
    pub(crate) fn lock<'a>(&self) -> Guard<'a> {
        self.worker().lock()
    }

    /// # Safety
    /// `params` is valid as the C contract says.
    unsafe fn configure(&self, params: *const ucp_ep_params_t) {
        // SAFETY: the caller's promise.
        unsafe {
            let handler = get!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER);
            if let Some(ucp_err_handler_t { cb, arg }) = handler {
                self.handler.set(cb.map(|call| (call, arg)));
            }
            // The two share a place in UCX, so each stands in for the other.
            let user_data = get!(params.user_data if UCP_EP_PARAM_FIELD_USER_DATA);
            if let Some(user_data) = user_data.or(self.handler.get().map(|(_, arg)| arg)) {
                self.user_data.set(user_data);
            }
        }
    }

    /// Messages below this size are first offered to the engine without a request.
    #[inline(always)]
    pub(crate) fn direct_below(&self) -> usize {
        // Relaxed: only a hint, since the engine checks each message itself.
        self.direct_limit.load(Ordering::Relaxed).saturating_sub(1)
    }

    #[inline]
    pub(crate) fn learn_direct_limit(&self) {
        if self.direct_limit.load(Ordering::Relaxed) == 0
            && let Ok(info) = self.lock().engine.endpoint_info(self.id)
        {
            // On TCP only sends that have a request are coalesced.
            let below = if info.transport == ucp::Transport::Tcp { 0 } else { info.immediate_below };
            self.direct_limit.store(below.saturating_add(1), Ordering::Relaxed);
        }
    }

    fn info(&self) -> Result<EndpointInfo> {
        self.lock().engine.endpoint_info(self.id).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => Failure::new(UCS_ERR_NOT_CONNECTED),
            _ => error.into(),
        })
    }
}

/// A worker's C endpoints, which it owns.
#[derive(Default)]
pub(crate) struct Endpoints {
    open: HashMap<ucp::Endpoint, Vec<*mut Endpoint>>,
    /// Lent ones that have been closed, oldest first.
    closed: VecDeque<*mut Endpoint>,
    /// Endpoints whose error handlers are due.
    failed: VecDeque<(*mut Endpoint, Status)>,
    /// The first failure on each endpoint that no request has reported.
    unreported: Vec<(ucp::Endpoint, Status)>,
}

impl Endpoints {
    pub(crate) fn first(&self, id: ucp::Endpoint) -> Option<*mut Endpoint> {
        self.open.get(&id)?.first().copied()
    }

    pub(crate) fn note_unreported(&mut self, id: ucp::Endpoint, status: Status) {
        if self.open.contains_key(&id) && self.unreported.iter().all(|&(other, _)| other != id) {
            self.unreported.push((id, status));
        }
    }

    /// For one endpoint, or for all.
    #[inline]
    pub(crate) fn take_unreported(&mut self, id: Option<ucp::Endpoint>) -> Option<Status> {
        let matching = self.unreported.extract_if(.., |(other, _)| id.is_none_or(|id| id == *other));
        matching.last().map(|(_, status)| status)
    }

    /// # Safety
    /// The endpoint is open, and its owner does not use it again.
    unsafe fn remove(&mut self, id: ucp::Endpoint, endpoint: *mut Endpoint) {
        self.failed.retain(|&(other, _)| other != endpoint);
        let siblings = self.open.entry(id).or_default();
        siblings.retain(|&other| other != endpoint);
        if siblings.is_empty() {
            self.open.remove(&id);
        }
        // SAFETY: the caller's promise, and what is freed is on no list.
        unsafe {
            if (*endpoint).role.replace(Role::Closed) != Role::Lent {
                return drop(from_handle(endpoint));
            }
            if self.closed.len() == REMEMBERED {
                drop(self.closed.pop_front().and_then(|oldest| from_handle(oldest)));
            }
        }
        self.closed.push_back(endpoint);
    }
}

impl Drop for Endpoints {
    fn drop(&mut self) {
        // SAFETY: each came from `add_endpoint`, and its worker is going.
        self.open.values().flatten().chain(&self.closed).for_each(|&endpoint| drop(unsafe { from_handle(endpoint) }));
    }
}

impl Guard<'_> {
    /// Wraps a hold on the engine's endpoint.
    pub(crate) fn add_endpoint(&mut self, id: ucp::Endpoint, text: &str, is_for_replies: bool) -> *mut Endpoint {
        let (user_data, handler, direct_limit, names) = Default::default();
        let endpoint = into_handle(Endpoint {
            worker: self.0,
            id,
            user_data,
            handler,
            name: name(text),
            role: Cell::new(if is_for_replies { Role::ForReplies } else { Role::Own }),
            direct_limit,
            names,
        });
        // The client's own come first, since they carry its user data.
        let siblings = self.endpoints.open.entry(id).or_default();
        siblings.insert(if is_for_replies { siblings.len() } else { 0 }, endpoint);
        endpoint
    }

    pub(crate) fn reply_endpoint(&mut self, id: ucp::Endpoint) -> Opaque {
        let endpoint = self.endpoints.first(id).unwrap_or_else(|| {
            // If the sender has gone already, the replies fail.
            _ = self.engine.keep(id);
            self.add_endpoint(id, "reply", true)
        });
        // SAFETY: an open endpoint is live.
        unsafe { &(*endpoint).role }.update(|role| if role == Role::Own { Role::Lent } else { role });
        endpoint.cast()
    }

    #[inline(always)]
    pub(crate) fn has_failures(&mut self) -> bool {
        while let Some((id, error)) = self.engine.next_ended() {
            self.note_end(id, error);
        }
        !self.endpoints.failed.is_empty()
    }

    #[cold]
    fn note_end(&mut self, id: ucp::Endpoint, error: ucp::Error) {
        let state = &mut **self;
        let (cause, expected) = (error.to_string(), error.kind() == ErrorKind::PeerClosed);
        let status = Failure::from(error).status();
        for &endpoint in state.endpoints.open.get(&id).into_iter().flatten() {
            // SAFETY: an open endpoint is live.
            match unsafe { ((*endpoint).handler.get(), (*endpoint).role.get() == Role::ForReplies) } {
                (Some(_), _) => state.endpoints.failed.push_back((endpoint, status)),
                // The client may still hold the pointer, so only the engine's side is freed.
                (None, true) => _ = state.engine.abort(id),
                (None, false) if expected => {}
                (None, false) => tracing::warn!("an endpoint without an error handler has ended: {cause}"),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn deliver_failures(&mut self) -> usize {
        if self.has_failures() { self.run_error_handlers() } else { 0 }
    }

    #[cold]
    fn run_error_handlers(&mut self) -> usize {
        let mut count = 0;
        while let Some((endpoint, status)) = self.endpoints.failed.pop_front() {
            // SAFETY: closing an endpoint takes it off the list. The handler is the client's.
            unsafe { (*endpoint).handler.get().inspect(|(call, arg)| call(*arg, endpoint.cast(), status)) };
            count += 1;
        }
        count
    }
}

/// Failures are always detected, so the error-handling mode changes nothing.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_create(worker: &Worker, params: *const ucp_ep_params_t, out: *mut *mut Endpoint) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        let request = get!(params.conn_request if UCP_EP_PARAM_FIELD_CONN_REQUEST);
        // Taken first, so that a failure below rejects the client.
        let request = request.and_then(|request| from_handle(request.cast::<ConnectionRequest>()));
        if get!(params.err_mode if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)
            .is_some_and(|mode| mode > UCP_ERR_HANDLING_MODE_PEER)
        {
            return Err(unsupported("failover"));
        }
        if (*params).field_mask & UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR != 0 {
            return Err(unsupported("binding an endpoint to a local socket address"));
        }
        let mut guard = worker.lock();
        let id = if let Some(request) = request {
            guard.engine.accept(*request)?
        } else if let Some(socket) = get!(params.sockaddr if UCP_EP_PARAM_FIELD_SOCK_ADDR) {
            let flags = get!(params.flags if UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
            let client_id = worker.client_id.to_le_bytes();
            let private = if flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0 { &client_id[..] } else { &[] };
            guard.engine.connect_to(read_socket_address(socket)?, private)?
        } else {
            let address = get!(params.address if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
            guard.engine.connect(&read_address(address.ok_or_else(|| invalid("an endpoint needs a peer"))?)?)?
        };
        let given = get!(params.name if UCP_EP_PARAM_FIELD_NAME).and_then(|text| string(text));
        let endpoint = guard.add_endpoint(id, given.as_deref().unwrap_or("endpoint"), false);
        (*endpoint).configure(params);
        // The engine reports a peer's end once, which may have been before this endpoint was made.
        if let (Some(_), Err(error)) = ((*endpoint).handler.get(), guard.engine.status(id)) {
            guard.has_failures();
            guard.endpoints.failed.retain(|&(other, _)| other != endpoint);
            guard.endpoints.failed.push_back((endpoint, Failure::from(error).status()));
        }
        out.write(endpoint);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_modify_nb(endpoint: &Endpoint, params: *const ucp_ep_params_t) -> Opaque {
    // SAFETY: the C contract.
    to_pointer(|| unsafe {
        let peer = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_CONN_REQUEST;
        if (*params).field_mask & peer != 0 {
            return Err(invalid("an endpoint's peer cannot be changed"));
        }
        let _guard = endpoint.lock();
        endpoint.configure(params);
        Ok(ptr::null_mut())
    })
}

/// # Safety
/// The endpoint is live, and is not used again.
unsafe fn close(endpoint: *mut Endpoint, force: bool, options: &Options) -> Result<Opaque> {
    // SAFETY: the caller's promise.
    let (mut worker, id, role) = unsafe { ((*endpoint).lock(), (*endpoint).id, (*endpoint).role.get()) };
    if role == Role::Closed {
        return Err(invalid("the endpoint has been closed already"));
    }
    worker.reserve_request()?;
    // SAFETY: as above.
    unsafe { worker.endpoints.remove(id, endpoint) };
    if !force {
        return worker.post(options, Kind::Flush(Some(id)), None, |engine| engine.close(id));
    }
    // A reply endpoint whose peer has ended has no hold left to give up.
    _ = worker.engine.abort(id);
    // Once this returns, the client may free what the cancelled operations' callbacks use.
    worker.deliver_completions();
    worker.reserve_request()?;
    worker.endpoints.take_unreported(Some(id));
    Ok(worker.finish_now(options, Kind::Send, Ending { status: UCS_OK, tag: 0, len: 0 }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nbx(endpoint: *mut Endpoint, param: *const ucp_request_param_t) -> Opaque {
    // SAFETY: the C contract.
    to_pointer(|| unsafe {
        let options = Options::read((*endpoint).worker(), param, Callback::SendNbx)?;
        close(endpoint, options.flags & UCP_EP_CLOSE_FLAG_FORCE != 0, &options)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nb(endpoint: *mut Endpoint, mode: c_uint) -> Opaque {
    // SAFETY: the C contract.
    to_pointer(|| unsafe { close(endpoint, mode == UCP_EP_CLOSE_MODE_FORCE, &Options::PLAIN) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_disconnect_nb(endpoint: *mut Endpoint) -> Opaque {
    // SAFETY: the C contract.
    to_pointer(|| unsafe { close(endpoint, false, &Options::PLAIN) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_destroy(endpoint: *mut Endpoint) {
    // SAFETY: the C contract.
    unsafe { blocking((*endpoint).worker(), || close(endpoint, false, &Options::PLAIN)) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_query(endpoint: &Endpoint, attr: *mut ucp_ep_attr_t) -> Status {
    // SAFETY: the C contract. An entry is written only as far as the caller's own size of it.
    to_status(|| unsafe {
        let _guard = endpoint.lock();
        let sockets = || endpoint.info()?.sockets.ok_or(Failure::new(UCS_ERR_NOT_CONNECTED));
        set!(attr.name if UCP_EP_ATTR_FIELD_NAME => endpoint.name);
        set!(attr.user_data if UCP_EP_ATTR_FIELD_USER_DATA => endpoint.user_data.get());
        set!(attr.local_sockaddr if UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR => socket_address(sockets()?.0));
        set!(attr.remote_sockaddr if UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR => socket_address(sockets()?.1));
        if let Some(list) = get!(attr.transports if UCP_EP_ATTR_FIELD_TRANSPORTS).filter(|list| list.num_entries > 0) {
            let info = endpoint.info()?;
            let names = [info.transport.to_string(), info.devices.join(",")];
            let [transport, device] =
                endpoint.names.get_or_init(|| names.map(|name| CString::new(name).unwrap_or_default()));
            let entry = ucp_transport_entry_t { transport_name: transport.as_ptr(), device_name: device.as_ptr() };
            list.entries.cast::<u8>().copy_from((&raw const entry).cast(), list.entry_size.min(size_of_val(&entry)));
            (*attr).transports.num_entries = 1;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_evaluate_perf(
    endpoint: &Endpoint,
    param: *const ucp_ep_evaluate_perf_param_t,
    attr: *mut ucp_ep_evaluate_perf_attr_t,
) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        let size = get!(param.message_size if UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE)
            .ok_or_else(|| invalid("no message size"))?;
        let nanoseconds = endpoint.info()?.protocols.estimate(ucp::Memory::Ordinary, size);
        set!(attr.estimated_time if UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME => nanoseconds / 1e9);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_print_info(endpoint: &Endpoint, stream: *mut FILE) {
    or_default(|| {
        let info = endpoint.lock().engine.endpoint_info(endpoint.id);
        let text = info.map_or_else(|error| error.to_string(), |info| info.to_string());
        // SAFETY: the C contract.
        unsafe { print_comment(stream, &format!("UCP endpoint\n{text}")) }
    });
}
