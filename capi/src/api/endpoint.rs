//! Creating, closing and querying endpoints.

use std::ffi::c_uint;
use std::net::SocketAddr;
use std::ptr;

use libc::FILE;
use ucp::raw::RawOperations;
use ucp::{ConnectionRequest, Destination, EndpointInfo, ErrorKind};

use crate::abi::*;
use crate::convert::{from_handle, print_comment, read_address, read_socket_address, socket_address, string};
use crate::state::callback::Callback;
use crate::state::endpoints::{Endpoint, Streams};
use crate::state::operations::Kind;
use crate::state::options::Options;
use crate::status::{Failure, Result, invalid, or_default, to_pointer, to_status};
use crate::worker::complete::deliver_completions;
use crate::worker::post::{finish_empty, post, reserve_request};
use crate::worker::progress::blocking;
use crate::worker::{Guard, Parts, Worker};

/// # Safety
/// `params` is valid as the C contract says.
unsafe fn configure(engine: &mut ucp::Worker, endpoint: &Endpoint, params: *const ucp_ep_params_t) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(ucp_err_handler_t { cb, arg }) = get!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER) {
            endpoint.set_error_handler(cb);
            endpoint.set_user_data(arg);
            // Others connect on first use, since MPI makes one for every rank.
            if cb.is_some() {
                _ = engine.watch_endpoint(endpoint.id());
            }
        }
        // As in UCX, the handler gets this in place of its own argument.
        if let Some(user_data) = get!(params.user_data if UCP_EP_PARAM_FIELD_USER_DATA) {
            endpoint.set_user_data(user_data);
        }
    }
}

fn info(endpoint: &Endpoint) -> Result<EndpointInfo> {
    Worker::of(endpoint).lock().engine.endpoint_info(endpoint.id()).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => Failure::new(UCS_ERR_NOT_CONNECTED),
        _ => error.into(),
    })
}

/// Connects as `params` says, and gives the peer's socket address or the endpoint's own streams, if it has them.
///
/// # Safety
/// `params` is valid as the C contract says.
unsafe fn connect(
    worker: &mut Guard,
    params: *const ucp_ep_params_t,
) -> Result<(ucp::Endpoint, Option<SocketAddr>, Option<Streams>)> {
    let settings = worker.worker().settings();
    let Parts { engine, endpoints, .. } = &mut **worker;
    // SAFETY: the caller's promise.
    unsafe {
        let flags = get!(params.flags if UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
        if let Some(socket) = get!(params.sockaddr if UCP_EP_PARAM_FIELD_SOCK_ADDR) {
            let remote = read_socket_address(socket)?;
            let destination = match get!(params.local_sockaddr if UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR) {
                Some(local) => Destination::Bound { local: read_socket_address(local)?, remote },
                None => remote.into(),
            };
            let client_id = settings.client_id.to_le_bytes();
            let private = if flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0 { &client_id[..] } else { &[] };
            return Ok((engine.connect_to(destination, private)?, Some(remote), None));
        }
        if flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0 {
            return Err(invalid("UCP_EP_PARAMS_FLAGS_CLIENT_SERVER needs a socket address"));
        }
        let address = get!(params.address if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
        let address = read_address(address.ok_or_else(|| invalid("an endpoint needs a peer"))?)?;
        let id = engine.connect(&address)?;
        let crossed = flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0 && address.id() == engine.address().id();
        Ok((id, None, settings.has_streams.then(|| endpoints.next_streams(address.id(), crossed))))
    }
}

/// Failures are always detected, so only the error-handling mode for failover changes anything.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_create(worker: &Worker, params: *const ucp_ep_params_t, out: *mut *mut Endpoint) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        let request = get!(params.conn_request if UCP_EP_PARAM_FIELD_CONN_REQUEST);
        let request = request.and_then(|request| from_handle(request.cast::<ConnectionRequest>()));
        let mut guard = worker.lock();
        let (id, remote, streams) = match request {
            Some(request) => {
                let remote = request.peer_address();
                (guard.engine.accept(*request)?, Some(remote), None)
            }
            None if get!(params.err_mode if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)
                == Some(UCP_ERR_HANDLING_MODE_FAILOVER) =>
            {
                let usual = guard.engine.set_failover(true);
                let connected = connect(&mut guard, params);
                guard.engine.set_failover(usual);
                connected?
            }
            None => connect(&mut guard, params)?,
        };
        let endpoint = guard.endpoints.add(worker.handle(), id, remote, streams);
        (*endpoint).set_to_self(guard.engine.is_to_self(id));
        if let Some(name) = get!(params.name if UCP_EP_PARAM_FIELD_NAME).and_then(|text| string(text)) {
            (*endpoint).set_name(&name);
        }
        configure(&mut guard.engine, &*endpoint, params);
        // The engine reports a peer's end once, which may have been before this endpoint was made.
        if let (Some(_), Err(error)) = ((*endpoint).error_handler(), guard.engine.status(id)) {
            guard.endpoints.fail(endpoint, Failure::from(error).status());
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
        configure(&mut Worker::of(endpoint).lock().engine, endpoint, params);
        Ok(ptr::null_mut())
    })
}

/// # Safety
/// The endpoint is live, and is not used again.
unsafe fn close(endpoint: *mut Endpoint, force: bool, options: &Options) -> Result<Opaque> {
    // SAFETY: the caller's promise.
    let (mut worker, id, streams, is_closed) =
        unsafe { (Worker::of(&*endpoint).lock(), (*endpoint).id(), (*endpoint).streams(), (*endpoint).is_closed()) };
    if is_closed {
        return Err(invalid("the endpoint has been closed already"));
    }
    reserve_request(&mut worker)?;
    // SAFETY: as above.
    if !unsafe { worker.endpoints.remove(endpoint) } {
        return finish_empty(&mut worker, options, Kind::Send);
    }
    if let Some(Streams { read, written }) = streams {
        worker.engine.close_streams(id, read, written);
    }
    if !force {
        return post(&mut worker, options, Kind::Flush(Some(id)), None, |engine| engine.close(id));
    }
    _ = worker.engine.abort(id);
    // Once this returns, the client may free what the cancelled operations' callbacks use.
    worker.engine.await_settling();
    deliver_completions(&mut worker);
    worker.endpoints.take_unreported(Some(id));
    finish_empty(&mut worker, options, Kind::Send)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nbx(endpoint: *mut Endpoint, param: *const ucp_request_param_t) -> Opaque {
    // SAFETY: the C contract.
    to_pointer(|| unsafe {
        let options = Worker::of(&*endpoint).read_options(param, Callback::SendNbx)?;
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
    unsafe { blocking(Worker::of(&*endpoint), || close(endpoint, false, &Options::PLAIN)) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_query(endpoint: &Endpoint, attr: *mut ucp_ep_attr_t) -> Status {
    // SAFETY: the C contract. An entry is written only as far as the caller's own size of it.
    to_status(|| unsafe {
        let _guard = Worker::of(endpoint).lock();
        let not_connected = Failure::new(UCS_ERR_NOT_CONNECTED);
        let remote = endpoint.remote_socket().ok_or(not_connected);
        let local = || remote.and_then(|_| info(endpoint)?.sockets.ok_or(not_connected));
        set!(attr.name if UCP_EP_ATTR_FIELD_NAME => endpoint.name());
        set!(attr.user_data if UCP_EP_ATTR_FIELD_USER_DATA => endpoint.user_data());
        set!(attr.local_sockaddr if UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR => socket_address(local()?.0));
        set!(attr.remote_sockaddr if UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR => socket_address(remote?));
        if let Some(list) = get!(attr.transports if UCP_EP_ATTR_FIELD_TRANSPORTS).filter(|list| list.num_entries > 0) {
            (*attr).transports.num_entries = 0;
            match info(endpoint) {
                // A listener's client has no transport until it is accepted.
                Err(failure) if failure.status() == UCS_ERR_NOT_CONNECTED => {}
                info => {
                    let entry = endpoint.transport_entry(&info?);
                    let len = list.entry_size.min(size_of_val(&entry));
                    list.entries.cast::<u8>().copy_from((&raw const entry).cast(), len);
                    (*attr).transports.num_entries = 1;
                }
            }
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
        let nanoseconds = info(endpoint)?.protocols.estimate(ucp::Memory::Ordinary, size);
        set!(attr.estimated_time if UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME => nanoseconds / 1e9);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_print_info(endpoint: &Endpoint, stream: *mut FILE) {
    or_default(|| {
        let info = Worker::of(endpoint).lock().engine.endpoint_info(endpoint.id());
        let text = info.map_or_else(|error| error.to_string(), |info| info.to_string());
        // SAFETY: the C contract.
        unsafe { print_comment(stream, &format!("UCP endpoint\n{text}")) }
    });
}
