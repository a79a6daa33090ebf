//! Connections to a socket address, for peers that have no other way to swap addresses.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use ucs::{Result, lock};

use super::frame::REJECTED;
use super::handshake::Caller;
use super::linger::Linger;
use super::listening::listen;
use crate::acceptor::Acceptor;
use crate::address::Identity;
use crate::{MemoryDomain, limits};

/// A TCP port at which anyone may ask for a connection. Dropping it frees the port and rejects those who wait.
pub struct Listener {
    _acceptor: Acceptor,
    address: SocketAddr,
    waiting: Arc<Mutex<VecDeque<ConnectionRequest>>>,
}

impl Listener {
    /// Listens at `address`; port 0 lets the system choose. The async thread calls `notify` for each caller.
    pub fn bind(domain: &MemoryDomain, address: SocketAddr, notify: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        let waiting = Arc::new(Mutex::new(VecDeque::new()));
        let (queue, rejecter) = (Arc::downgrade(&waiting), domain.clone());
        let admit = move |caller: Caller| {
            let peer = rustix::net::getpeername(&caller.socket).ok().flatten().and_then(|peer| peer.try_into().ok());
            let request =
                ConnectionRequest { peer: peer.unwrap_or(address), caller: Some(caller), domain: rejecter.clone() };
            if let Some(queue) = queue.upgrade().filter(|queue| lock(queue).len() < limits::WAITING_CALLERS) {
                lock(&queue).push_back(request);
                notify();
            }
        };
        let (acceptor, address) = listen(domain, address, address.port()..=address.port(), Identity::default(), admit)?;
        Ok(Self { _acceptor: acceptor, address, waiting })
    }

    /// Where it listens.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// The caller that has waited longest.
    pub fn next_request(&self) -> Option<ConnectionRequest> {
        lock(&self.waiting).pop_front()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.address)
    }
}

/// A caller at a [`Listener`]. Any TCP interface can [`accept`](crate::Operations::accept) it; dropping it rejects it.
pub struct ConnectionRequest {
    caller: Option<Caller>,
    peer: SocketAddr,
    domain: MemoryDomain,
}

impl ConnectionRequest {
    /// What the caller sent with its request.
    pub fn introduction(&self) -> &[u8] {
        self.caller.as_ref().map_or(&[], |caller| &caller.introduction)
    }

    /// Where the caller's packets come from.
    pub fn peer_address(&self) -> SocketAddr {
        self.peer
    }

    /// The address that the caller reached.
    pub fn local_address(&self) -> Option<SocketAddr> {
        rustix::net::getsockname(&self.caller.as_ref()?.socket).ok()?.try_into().ok()
    }

    pub(crate) fn into_caller(mut self) -> Caller {
        self.caller.take().expect("only this and drop take the caller")
    }
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        let events = self.domain.async_context();
        if let Some(caller) = self.caller.take().filter(|_| !events.is_inherited()) {
            tracing::debug!("the caller from {} is rejected", self.peer);
            match caller.bond {
                Some(bond) => bond.close(REJECTED, drop),
                None => Linger::new(Vec::new(), REJECTED, *self.domain.settings().tcp_timeout(), None)
                    .start(events, caller.socket),
            }
        }
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionRequest({})", self.peer)
    }
}
