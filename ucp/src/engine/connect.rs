//! Endpoints from addresses, and the choice of transport.

use std::fmt;
use std::net::SocketAddr;

use ucs::{Error, ErrorKind, Result, error};
use uct::{Address, Transport};

use super::{Endpoint, NONE, Operations};
use crate::{ProtocolTable, wire};

/// What an endpoint uses, and why. It prints as text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointInfo {
    /// Its transport.
    pub transport: Transport,
    /// That transport's devices.
    pub devices: Vec<String>,
    /// The cheaper transports, each with the reason that it is not used.
    pub passed_over: Vec<(Transport, Error)>,
    /// The protocol for each size of message.
    pub protocols: ProtocolTable,
    /// Messages below this size can be finished on return.
    pub immediate_below: usize,
    /// Our socket address and the peer's, if we met at a listener.
    pub sockets: Option<(SocketAddr, SocketAddr)>,
}

impl fmt::Display for EndpointInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "transport {} on {}", self.transport, self.devices.join(", "))?;
        self.passed_over.iter().try_for_each(|(transport, why)| writeln!(f, "not {transport}: {}", why.cause()))?;
        self.protocols.fmt(f)
    }
}

impl Operations {
    /// Makes an endpoint to the worker with this address, which may be this one.
    ///
    /// It never blocks and needs no call by the peer. The connection is made on first use, by the cheapest
    /// transport that reaches the peer; if none does, operations fail with `Unreachable`. Connecting to one
    /// worker again gives the same endpoint, which then needs one more [`close`](Self::close).
    pub fn connect(&mut self, address: &Address) -> Result<Endpoint> {
        let ours: Vec<_> = self.transports().map(|(attributes, _)| attributes.transport).collect();
        let theirs: Vec<_> = address.transports().collect();
        if address.id() == 0 || !theirs.iter().any(|transport| ours.contains(transport)) {
            return Err(error!(
                Unreachable,
                "the peer has the transports {theirs:?}, and this worker {ours:?}; see UCX_TLS"
            ));
        }
        let index = self.state.peer_with_id(address.id());
        let peer = &mut self.state.peers[index as usize];
        peer.address = Some(address.clone());
        let endpoint = peer.endpoint;
        self.keep(endpoint).map(|()| endpoint)
    }

    /// Holds an endpoint that came with a message, as though `connect` had given it: it stays valid, its end is
    /// reported, and it needs a [`close`](Self::close).
    pub fn keep(&mut self, endpoint: Endpoint) -> Result<()> {
        self.state.peer(endpoint)?.holds += 1;
        let peer = &mut self.state.peers[endpoint.peer as usize];
        // The peer may close a link that we have given up.
        let given_up = |link: &super::Link| peer.was_left || link.released_here || link.closing.is_some();
        if peer.address.is_some() && self.state.links.get(peer.tx as usize).is_some_and(given_up) {
            peer.tx = NONE;
        }
        Ok(())
    }

    /// The link on which an endpoint sends. It connects if there is none.
    pub(super) fn open_link(&mut self, endpoint: Endpoint) -> Result<u32> {
        let peer = self.state.peer(endpoint)?;
        if let Some(error) = &peer.failure {
            return Err(error.clone());
        }
        if peer.tx != NONE {
            return Ok(peer.tx);
        }
        let peer = &mut self.state.peers[endpoint.peer as usize];
        let address = peer.address.clone().filter(|_| peer.holds > 0);
        let usable = |link: &&u32| {
            address.is_none() || {
                let link = &self.state.links[**link as usize];
                !peer.was_left && !link.released_here && link.closing.is_none()
            }
        };
        let is_kept = |link: &&u32| !self.state.links[**link as usize].twin.is_given_up;
        if let Some(&link) = peer.links.iter().filter(usable).max_by_key(is_kept) {
            peer.tx = link;
            return Ok(link);
        }
        self.state.dials = self.state.dials.wrapping_add(1);
        let serial = self.state.dials;
        let dialled = match &address {
            Some(address) => {
                self.dial(endpoint.peer, address, &[&[wire::VERSION][..], &serial.to_le_bytes()].concat(), |_| true)
            }
            None => Err(ErrorKind::PeerClosed.into()),
        };
        match dialled {
            Ok((lane, wire)) => {
                let link = self.state.add_link(endpoint.peer, lane, wire, true);
                let twin = &mut self.state.link(link).twin;
                (twin.serial, twin.dialled_here) = (serial, true);
                Ok(link)
            }
            // More descriptors or memory may be free next time.
            Err(error) if error.kind() == ErrorKind::Exhausted => Err(error),
            Err(error) => {
                self.state.fail_peer(endpoint.peer, error.clone());
                Err(error)
            }
        }
    }

    /// Connects by the cheapest transport that `wanted` allows and that reaches the address.
    pub(super) fn dial(
        &mut self,
        peer: u32,
        address: &Address,
        introduction: &[u8],
        wanted: impl Fn(&uct::Attributes) -> bool,
    ) -> Result<(usize, uct::Endpoint)> {
        let passed_over = &mut self.state.peers[peer as usize].passed_over;
        passed_over.clear();
        for (lane, interface) in self.interfaces.iter_mut().enumerate() {
            if self.state.lanes[lane].carries_data && wanted(interface.attributes()) {
                match interface.connect(address, introduction) {
                    Ok(wire) => return Ok((lane, wire)),
                    Err(error) if error.kind() == ErrorKind::Exhausted => return Err(error),
                    Err(error) => passed_over.push((interface.attributes().transport, error)),
                }
            }
        }
        let reasons: Vec<_> =
            passed_over.iter().map(|(transport, why)| format!("{transport}: {}", why.cause())).collect();
        Err(error!(Unreachable, "{}", reasons.join("; ")))
    }

    /// Gives the error that ended an endpoint, if one has: `PeerClosed` if the peer left in good order, and
    /// `PeerFailed` if it died. An endpoint that has not been used notices nothing.
    pub fn status(&mut self, endpoint: Endpoint) -> Result<()> {
        self.state.peer(endpoint)?.failure.clone().map_or(Ok(()), Err)
    }

    /// An endpoint that has ended, with the cause, after its last message has arrived. Each held endpoint is
    /// given once, and still has to be closed.
    #[inline]
    pub fn next_ended(&mut self) -> Option<(Endpoint, Error)> {
        let endpoint = self.state.ended.pop_front()?;
        Some((endpoint, self.status(endpoint).err()?))
    }

    /// Tells which transport and protocols an endpoint uses, and why not the others. It connects if need be.
    /// Until a listener's owner has accepted, it would block.
    pub fn endpoint_info(&mut self, endpoint: Endpoint) -> Result<EndpointInfo> {
        let link = self.open_link(endpoint)?;
        let (link, peer) = (&self.state.links[link as usize], &self.state.peers[endpoint.peer as usize]);
        if !link.welcome {
            return Err(ErrorKind::WouldBlock.into());
        }
        let (attributes, protocols) =
            (self.interfaces[link.lane].attributes(), self.state.lanes[link.lane].table.clone());
        let reason = |transport| {
            let tried = peer.passed_over.iter().find(|(other, _)| *other == transport);
            tried.cloned().unwrap_or_else(|| {
                (transport, error!(Unreachable, "the connection was the peer's choice, or a listener's"))
            })
        };
        Ok(EndpointInfo {
            transport: attributes.transport,
            devices: attributes.devices.clone(),
            passed_over: self.interfaces[..link.lane]
                .iter()
                .map(|cheaper| reason(cheaper.attributes().transport))
                .collect(),
            immediate_below: protocols.single_frame_below(),
            protocols,
            sockets: peer.sockets,
        })
    }
}
