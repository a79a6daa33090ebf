//! TCP connections for another transport's set-up, with the same greeting, routes and dialling as TCP's own.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ucs::{Error, Result, error};

pub(crate) use super::handshake::{Caller, read_up_to};
use super::routes::{self, Route};
use super::{Destination, dial, handshake};
use crate::acceptor::Acceptor;
use crate::address::{Hello, Identity};
use crate::{MemoryDomain, sys};

/// Listens until dropped.
pub(crate) struct Side {
    _acceptors: Vec<Acceptor>,
    route: Route,
    identity: Identity,
    domain: MemoryDomain,
}

impl Side {
    /// Listens on the IP devices that `UCX_NET_DEVICES` allows, or on all if it allows none.
    pub fn open(
        domain: &MemoryDomain,
        identity: Identity,
        admit: impl Fn(Caller) + Clone + Send + Sync + 'static,
    ) -> Result<Self> {
        let settings = domain.settings();
        let mut devices = routes::device_names(settings)?;
        if devices.iter().any(|name| settings.net_devices().allows(name)) {
            devices.retain(|name| settings.net_devices().allows(name));
        }
        let (mut acceptors, mut addresses) = (Vec::new(), Vec::new());
        let mut failure = error!(Unsupported, "setting up connections needs a network device with an IP address");
        for ip in routes::addresses_of(settings, &devices)? {
            let ports = settings.tcp_port_range().clone();
            match handshake::listen(domain, SocketAddr::new(ip, 0), ports, identity, admit.clone()) {
                Ok((acceptor, address)) => {
                    acceptors.push(acceptor);
                    addresses.push(address);
                }
                Err(error) => failure = error,
            }
        }
        if acceptors.is_empty() {
            return Err(failure);
        }
        Ok(Self { _acceptors: acceptors, route: Route::new(addresses), identity, domain: domain.clone() })
    }

    pub fn route(&self) -> Vec<u8> {
        self.route.pack()
    }

    /// Starts to connect. `report` gets a socket whose greeting and introduction have been sent.
    pub fn call(
        &self,
        peer: &Identity,
        route: &[u8],
        introduction: &[u8],
        report: impl FnOnce(Result<Arc<OwnedFd>>) + Send + 'static,
    ) -> Result<()> {
        let to = Destination::Addresses(self.route.candidates(route, peer.host == self.identity.host)?);
        let opening = [&[handshake::GO], introduction].concat();
        let introduce = move |socket: Arc<OwnedFd>| match sys::send(&socket, &opening) {
            Ok(count) if count == opening.len() => Ok(socket),
            Ok(_) => Err(error!(Exhausted, "a new socket's buffer is too small (net.ipv4.tcp_wmem)")),
            Err(error) => Err(Error::new(ucs::ErrorKind::Unreachable, error)),
        };
        let (hello, timeout) = (Hello::new(&self.identity, peer, introduction), *self.domain.settings().tcp_timeout());
        let report = Box::new(move |socket: Result<_>| report(socket.and_then(introduce)));
        dial::dial(self.domain.async_context(), to, hello, handshake::welcome(peer.id), timeout, report);
        Ok(())
    }
}
