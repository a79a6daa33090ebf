//! `ucp_listener_h` and `ucp_conn_request_h`.

use ucp::ConnectionRequest;

use crate::abi::*;
use crate::convert::{from_handle, read_socket_address, socket_address};
use crate::state::listeners::{ConnectionHandler, Listener};
use crate::status::{invalid, or_default, to_status};
use crate::worker::Worker;

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_create(
    worker: &Worker,
    params: *const ucp_listener_params_t,
    out: *mut *mut Listener,
) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        let socket = get!(params.sockaddr if UCP_LISTENER_PARAM_FIELD_SOCK_ADDR)
            .ok_or_else(|| invalid("no address to listen at"))?;
        let handler = match (
            get!(params.conn_handler if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER),
            get!(params.accept_handler if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER),
        ) {
            (Some(ucp_listener_conn_handler_t { cb: Some(call), arg }), None) => ConnectionHandler::Request(call, arg),
            (None, Some(ucp_listener_accept_handler_t { cb: Some(call), arg })) => ConnectionHandler::Accept(call, arg),
            _ => return Err(invalid("a listener needs exactly one handler")),
        };
        let mut guard = worker.lock();
        let engine = guard.engine.listen(read_socket_address(socket)?)?;
        out.write(guard.listeners.add(worker.handle(), engine, handler));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_destroy(listener: *mut Listener) {
    // SAFETY: the C contract, by which the worker is still there.
    or_default(|| unsafe {
        let removed = Worker::from_handle((*listener).worker_handle()).lock().listeners.remove(listener);
        drop(removed);
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_query(listener: &Listener, attr: *mut ucp_listener_attr_t) -> Status {
    // SAFETY: the C contract.
    unsafe { set!(attr.sockaddr if UCP_LISTENER_ATTR_FIELD_SOCKADDR => socket_address(listener.local_address())) };
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_reject(_listener: Opaque, request: *mut ConnectionRequest) -> Status {
    to_status(|| {
        // SAFETY: the C contract.
        unsafe { from_handle(request) }.ok_or_else(|| invalid("a null connection request"))?.reject();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_conn_request_query(request: &ConnectionRequest, attr: *mut ucp_conn_request_attr_t) -> Status {
    let client_id = request.private_data().try_into().map_or(0, u64::from_le_bytes);
    // SAFETY: the C contract.
    unsafe {
        set!(attr.client_address if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR => socket_address(request.peer_address()));
        set!(attr.client_id if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID => client_id);
    }
    UCS_OK
}
