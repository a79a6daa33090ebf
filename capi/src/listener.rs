//! `ucp_listener_h` and `ucp_conn_request_h`.

use std::net::SocketAddr;

use libc::sockaddr_storage;
use rustix::net::SocketAddrAny;
pub(crate) use ucp::ConnectionRequest;

use crate::abi::*;
use crate::convert::{from_handle, into_handle};
use crate::status::{Failure, Result, invalid, or_default, to_status};
use crate::worker::{Guard, Worker};

pub(crate) struct Listener {
    engine: ucp::Listener,
    worker: *const Worker,
    handler: (ListenerCallback, Opaque),
    /// The legacy handler is given an endpoint, not a request.
    accepts: bool,
}

/// # Safety
/// The address has the length that it claims.
pub(crate) unsafe fn read_socket_address(socket: ucs_sock_addr_t) -> Result<SocketAddr> {
    let lengths = size_of::<libc::sockaddr_in>()..=size_of::<sockaddr_storage>();
    let refused = || invalid("the socket address is neither IPv4 nor IPv6");
    if socket.addr.is_null() || !lengths.contains(&(socket.addrlen as usize)) {
        return Err(refused());
    }
    // SAFETY: the caller's promise, and the length fits.
    unsafe { SocketAddrAny::read(socket.addr.cast(), socket.addrlen) }.try_into().map_err(|_| refused())
}

pub(crate) fn socket_address(address: SocketAddr) -> sockaddr_storage {
    let address = SocketAddrAny::from(address);
    // SAFETY: zeros are a valid storage, which holds an address of any family.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        (&raw mut storage).cast::<u8>().copy_from(address.as_ptr().cast(), address.addr_len() as usize);
        storage
    }
}

impl Guard<'_> {
    #[inline(never)]
    pub(crate) fn deliver_connections(&mut self) {
        // A handler may destroy any listener, so each search starts afresh.
        while let Some((request, (call, arg), accepts)) = self.listeners.iter().find_map(|&listener| {
            // SAFETY: destroying a listener takes it off the list.
            let listener = unsafe { &*listener };
            Some((listener.engine.next_request()?, listener.handler, listener.accepts))
        }) {
            let handle: Opaque = if accepts {
                // The cause is logged, and the client is rejected.
                let Ok(id) = self.engine.accept(request).map_err(Failure::from) else { continue };
                self.add_endpoint(id, "accepted", false).cast()
            } else {
                into_handle(request).cast()
            };
            // SAFETY: the client's handler, with the handle that its kind takes.
            unsafe { call(handle, arg) };
        }
    }
}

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
        let (handler, accepts) = match (
            get!(params.conn_handler if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER),
            get!(params.accept_handler if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER),
        ) {
            (Some(ucp_listener_conn_handler_t { cb: Some(call), arg }), None) => ((call, arg), false),
            (None, Some(ucp_listener_accept_handler_t { cb: Some(call), arg })) => ((call, arg), true),
            _ => return Err(invalid("a listener needs exactly one handler")),
        };
        let mut guard = worker.lock();
        let engine = guard.engine.listen(read_socket_address(socket)?)?;
        let listener = into_handle(Listener { engine, worker, handler, accepts });
        guard.listeners.push(listener);
        out.write(listener);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_destroy(listener: *mut Listener) {
    // SAFETY: the C contract, by which the worker is still there.
    or_default(|| unsafe {
        (*(*listener).worker).lock().listeners.retain(|&other| other != listener.cast_const());
        drop(from_handle(listener));
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_query(listener: &Listener, attr: *mut ucp_listener_attr_t) -> Status {
    // SAFETY: the C contract.
    unsafe {
        set!(attr.sockaddr if UCP_LISTENER_ATTR_FIELD_SOCKADDR => socket_address(listener.engine.local_address()))
    };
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
