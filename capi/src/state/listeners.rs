//! `ucp_listener_h`, and a worker's list of them.

use std::net::SocketAddr;

use ucp::ConnectionRequest;

use crate::abi::*;
use crate::convert::{from_handle, into_handle};

/// The client's callback for a new connection, with its argument.
#[derive(Clone, Copy)]
pub(crate) enum ConnectionHandler {
    /// It gets the request, to accept or reject.
    Request(ListenerCallback, Opaque),
    /// The legacy one gets an endpoint.
    Accept(ListenerCallback, Opaque),
}

pub(crate) struct Listener {
    engine: ucp::Listener,
    worker: Opaque,
    handler: ConnectionHandler,
}

impl Listener {
    pub(crate) fn worker_handle(&self) -> Opaque {
        self.worker
    }

    pub(crate) fn local_address(&self) -> SocketAddr {
        self.engine.local_address()
    }
}

#[derive(Default)]
pub(crate) struct Listeners(Vec<*mut Listener>);

impl Listeners {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn add(&mut self, worker: Opaque, engine: ucp::Listener, handler: ConnectionHandler) -> *mut Listener {
        let listener = into_handle(Listener { engine, worker, handler });
        self.0.push(listener);
        listener
    }

    /// # Safety
    /// The listener came from [`add`](Self::add), and is not used again.
    pub(crate) unsafe fn remove(&mut self, listener: *mut Listener) -> Option<Box<Listener>> {
        self.0.retain(|&other| other != listener);
        // SAFETY: the caller's promise.
        unsafe { from_handle(listener) }
    }

    pub(crate) fn next_request(&self) -> Option<(ConnectionRequest, ConnectionHandler)> {
        self.0.iter().find_map(|&listener| {
            // SAFETY: destroying a listener takes it off the list.
            let listener = unsafe { &*listener };
            Some((listener.engine.next_request()?, listener.handler))
        })
    }
}
