//! TCP connections for another transport's set-up, with the same greeting, routes and dialling as TCP's own.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ucs::{Result, error};

use super::destination::Destination;
use super::handshake::Call;
pub(crate) use super::handshake::{Caller, read_up_to};
use super::routes::{self, Route};
use super::{dial, listening};
use crate::MemoryDomain;
use crate::acceptor::Acceptor;
use crate::address::Identity;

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
        let (acceptors, route, _) = listening::listen_on(domain, &devices, identity, admit)?;
        if acceptors.is_empty() {
            return Err(error!(Unsupported, "setting up connections needs a network device with an IP address"));
        }
        Ok(Self { _acceptors: acceptors, route, identity, domain: domain.clone() })
    }

    pub fn route(&self) -> Vec<u8> {
        self.route.pack()
    }

    /// Starts to connect. `report` gets a socket whose handshake has finished.
    pub fn call(
        &self,
        peer: &Identity,
        route: &[u8],
        introduction: &[u8],
        report: impl FnOnce(Result<Arc<OwnedFd>>) + Send + 'static,
    ) -> Result<()> {
        let to = Destination::Addresses(self.route.candidates(route, peer.host == self.identity.host)?);
        let (call, timeout) = (Call::new(&self.identity, peer, introduction), *self.domain.settings().tcp_timeout());
        let report = move |result: Result<dial::Dialled>| report(result.map(|dialled| dialled.socket));
        dial::dial(self.domain.async_context(), to.into(), call, timeout, Box::new(report));
        Ok(())
    }
}
