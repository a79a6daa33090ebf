//! Meeting at a socket address.
//!
//! The client's introduction holds its address and a random cookie:
//! ```text
//! | version | cookie (8) | uses TCP (1) | address | private data |
//! ```
//! If shared memory reaches that address, the server calls back there with the cookie, and the TCP
//! connection is dropped. The client sends nothing until it knows which, so no order can be lost.

use std::fmt;
use std::net::SocketAddr;
use std::time::Instant;

use ucs::{Bell, Result, error, random};
use uct::raw::{RawAddress, RawInterfaceBuilder};
use uct::{Address, Capabilities, Destination, Interface, Transport};

use super::timers::Timer;
use super::{Endpoint, Lane, Operations, State};
use crate::limits;
use crate::wire::{self, Control};

/// A TCP port at which workers ask to connect. Dropping it frees the port and rejects those who wait.
///
/// It is `Send` and `Sync`. Each request wakes the worker that made the listener; any worker may accept it.
#[derive(Debug)]
pub struct Listener(uct::Listener);

impl Listener {
    /// Where it listens.
    pub fn local_address(&self) -> SocketAddr {
        self.0.local_address()
    }

    /// The request that has waited longest. It never blocks.
    pub fn next_request(&self) -> Option<ConnectionRequest> {
        std::iter::from_fn(|| self.0.next_request()).find_map(ConnectionRequest::read)
    }
}

/// A client that waits to be [accepted](Operations::accept). Dropping it rejects the client.
pub struct ConnectionRequest {
    incoming: uct::ConnectionRequest,
    cookie: [u8; 8],
    uses_tcp: bool,
    address: Address,
    private_at: usize,
}

impl ConnectionRequest {
    fn read(incoming: uct::ConnectionRequest) -> Option<Self> {
        let bytes = incoming.introduction();
        let (&cookie, rest) = bytes.strip_prefix(&[wire::VERSION])?.split_first_chunk()?;
        let (&uses_tcp, rest) = rest.split_first()?;
        let (address, len) = (Address::from_bytes(rest).ok()?, Address::packed_len(rest).ok()?);
        let private_at = bytes.len() - rest.len() + len;
        Some(Self { incoming, cookie, uses_tcp: uses_tcp != 0, address, private_at })
    }

    /// What the client passed to [`connect_to`](Operations::connect_to). Anyone who can reach the port can send any.
    pub fn private_data(&self) -> &[u8] {
        &self.incoming.introduction()[self.private_at..]
    }

    /// Where the client's packets come from.
    pub fn peer_address(&self) -> SocketAddr {
        self.incoming.peer_address()
    }

    /// Declines. The client's operations fail with `Rejected`.
    pub fn reject(self) {}
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionRequest({})", self.peer_address())
    }
}

impl State {
    pub(super) fn on_sockets(&mut self, link: u32, sockets: Option<(SocketAddr, SocketAddr)>) {
        let peer = self.link(link).peer;
        let known = &mut self.peers[peer as usize].sockets;
        *known = sockets.or(*known);
    }

    pub(super) fn on_welcome(&mut self, index: u32) {
        let link = &mut self.links[index as usize];
        if !std::mem::replace(&mut link.welcome, self.lanes[link.lane].carries_data) {
            self.set_gate(index);
            self.stir(index);
        }
    }

    pub(super) fn on_moved(&mut self, index: u32) {
        let link = &mut self.links[index as usize];
        if !link.welcome && !std::mem::replace(&mut link.moved, true) {
            let source = link.source;
            self.set_timer(Instant::now() + *self.context.settings().tcp_timeout(), Timer::CallBack(source));
        }
    }

    /// Whether a link's TCP connection has done its job.
    pub(super) fn awaits_call_back(&mut self, link: u32) -> bool {
        self.link(link).moved && !self.link(link).welcome
    }

    /// Moves a client's link to the connection on which its server has called back.
    pub(super) fn on_call_back(&mut self, lane: usize, wire: uct::Endpoint, introduction: &[u8]) -> bool {
        let Some((&cookie, sockets)) = introduction.split_first_chunk() else { return false };
        let peer = self.peers_by_id.get(&u64::from_le_bytes(cookie));
        let link = peer.and_then(|&peer| self.peers[peer as usize].links.first().copied());
        let Some(index) = link.filter(|&link| !self.link(link).welcome) else { return false };
        // The call back may overtake everything on the TCP connection, so it names that one's ends.
        let sockets = str::from_utf8(sockets).ok().and_then(|text| text.split_once(' '));
        self.on_sockets(index, sockets.and_then(|(ours, theirs)| ours.parse().ok().zip(theirs.parse().ok())));
        self.discard_wire(index, true);
        let link = self.link(index);
        (link.lane, link.wire) = (lane, wire);
        self.route(lane, wire, index);
        self.on_welcome(index);
        true
    }
}

impl Operations {
    /// Listens at a socket address; port 0 lets the system choose. One port is enough for all traffic both ways.
    pub fn listen(&mut self, address: SocketAddr) -> Result<Listener> {
        let home = self.state.home.clone();
        uct::Listener::bind(&self.state.context.domain, address, move || home.call_attention()).map(Listener)
    }

    /// The TCP lane. If `UCX_TLS` leaves TCP out, one is opened for handshakes alone.
    fn tcp_lane(&mut self) -> Result<usize> {
        if let Some(lane) =
            self.interfaces.iter().position(|interface| interface.attributes().transport == Transport::Tcp)
        {
            return Ok(lane);
        }
        let interface = Interface::builder(&self.state.context.domain, Transport::Tcp)
            .no_devices()
            .sibling(&self.interfaces[0])
            .open()?;
        self.state.home.watch(&interface)?;
        self.state.lanes.push(Lane::new(&self.state.context, &interface, false));
        self.interfaces.push(interface);
        Ok(self.interfaces.len() - 1)
    }

    /// Connects to a listener, given as a socket address or as `"HOST:PORT"`. It never blocks.
    ///
    /// The endpoint can be used at once; its operations wait until the listener's owner has accepted, or fail with
    /// `Rejected` or `Unreachable`. A [`flush`](Self::flush) waits for just that. On one host it moves to shared memory.
    pub fn connect_to(&mut self, listener: impl Into<Destination>, private_data: &[u8]) -> Result<Endpoint> {
        if private_data.len() > limits::PRIVATE_DATA {
            return Err(error!(
                TooLarge,
                "{} bytes of private data; the limit is {}",
                private_data.len(),
                limits::PRIVATE_DATA
            ));
        }
        let (lane, cookie) = (self.tcp_lane()?, random()?);
        if self.interfaces.len() > 1 {
            // A call back that found no descriptors could only wait, so their lack is reported now.
            let spare = [(); 3].map(|()| Bell::new());
            spare.into_iter().try_for_each(|bell| bell.map(drop))?;
        }
        let address = self.address().filtered(|transport| transport != Transport::Tcp).to_bytes();
        let uses_tcp = self.state.lanes[lane].carries_data.into();
        let introduction = [&[wire::VERSION][..], &cookie.to_le_bytes(), &[uses_tcp], &address, private_data].concat();
        let wire = self.interfaces[lane].connect_to(listener, &introduction)?;
        let peer = self.state.add_peer(cookie, true);
        self.state.add_link(peer, lane, wire, false);
        let endpoint = self.state.peers[peer as usize].endpoint;
        self.keep(endpoint).map(|()| endpoint)
    }

    /// Accepts a client, and gives the endpoint to it. If the two have no transport in common, the client is rejected.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<Endpoint> {
        let tcp = self.tcp_lane()?;
        let over_tcp = request.uses_tcp && self.state.lanes[tcp].carries_data;
        let peer = self.state.add_peer(random()?, true);
        let sockets = request.incoming.local_address().map(|ours| format!("{} {ours}", request.peer_address()));
        let introduction = [&[wire::VERSION][..], &request.cookie, sockets.unwrap_or_default().as_bytes()].concat();
        // Only on this host is it known at once whether a call back gets through.
        let wanted = |link: &uct::Attributes| {
            link.transport != Transport::Tcp && (!over_tcp || link.capabilities.contains(Capabilities::MAPPED))
        };
        let moved = match self.dial(peer, &request.address, &introduction, wanted) {
            Err(error) if !over_tcp => {
                self.state.see_off(peer);
                return Err(error!(
                    Unreachable,
                    "TCP is left out by UCX_TLS on one side, and nothing else reaches the client: {}",
                    error.cause()
                ));
            }
            moved => moved.ok(),
        };
        let interface = &mut self.interfaces[tcp];
        let wire = interface.accept(request.incoming)?;
        self.state.peers[peer as usize].sockets = interface.socket_addresses(wire);
        let (id, note) = if moved.is_some() { Control::Moved } else { Control::Welcome }.pack();
        // A new socket has room. If the client has gone, that news is on its way.
        _ = interface.am_zcopy(wire, id, &note, ucs::View::EMPTY, None);
        if moved.is_some() {
            interface.close(wire)?;
        }
        let (lane, wire) = moved.unwrap_or((tcp, wire));
        self.state.add_link(peer, lane, wire, true);
        let endpoint = self.state.peers[peer as usize].endpoint;
        self.keep(endpoint).map(|()| endpoint)
    }
}
