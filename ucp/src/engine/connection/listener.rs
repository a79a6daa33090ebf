//! Meeting at a socket address.
//!
//! The client's introduction holds its address and a random cookie. If shared memory reaches that address, the server
//! calls back there with the cookie, and the channel's TCP path is replaced. The client sends nothing until it knows
//! which, so no order can be lost.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use ucs::{Bell, Result, View, error, random};
use uct::raw::*;
use uct::{Address, Attributes, Capabilities, Destination, Interface, Transport};

use super::path::{Interfaces, Path, PathEvent, PathState};
use super::timers::Timer;
use super::transport::TransportState;
use super::{Connections, dial};
use crate::ids::{ChannelId, TransportId};
use crate::inbox::WorkerInbox;
use crate::wire::{Control, Introduction, Origin};
use crate::{Context, Endpoint, limits};

type Sockets = Option<(SocketAddr, SocketAddr)>;

/// A TCP port at which workers ask to connect. Dropping it frees the port and rejects those who wait.
///
/// It is `Send` and `Sync`. Each request wakes the worker that made the listener; any worker may accept it.
#[derive(Debug)]
pub struct Listener(uct::Listener);

impl Listener {
    pub(crate) fn bind(
        context: &Context,
        address: SocketAddr,
        notify: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self> {
        uct::Listener::bind(context.domain(), address, notify).map(Self)
    }

    /// Where it listens.
    pub fn local_address(&self) -> SocketAddr {
        self.0.local_address()
    }

    /// The request that has waited longest. It never blocks.
    pub fn next_request(&self) -> Option<ConnectionRequest> {
        std::iter::from_fn(|| self.0.next_request()).find_map(ConnectionRequest::read)
    }
}

/// A client that waits to be [accepted](crate::Operations::accept). Dropping it rejects the client.
pub struct ConnectionRequest {
    incoming: uct::ConnectionRequest,
    cookie: u64,
    uses_tcp: bool,
    address: Address,
    private_data: Vec<u8>,
}

impl ConnectionRequest {
    fn read(incoming: uct::ConnectionRequest) -> Option<Self> {
        let Introduction::Client { cookie, address, uses_tcp, private_data } =
            Introduction::unpack(incoming.introduction())?
        else {
            return None;
        };
        let (address, private_data) = (Address::from_bytes(address).ok()?, private_data.to_vec());
        Some(Self { incoming, cookie, uses_tcp, address, private_data })
    }

    /// What the client passed to [`connect_to`](crate::Operations::connect_to). Anyone who can reach the port can send any.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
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

/// The TCP transport. If `UCX_TLS` leaves it out, it is opened for handshakes alone.
pub fn tcp(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    context: &Context,
    inbox: &WorkerInbox,
) -> Result<TransportId> {
    if let Some((id, _)) = interfaces.iter().find(|(_, interface)| interface.attributes().transport == Transport::Tcp) {
        return Ok(id);
    }
    let builder = Interface::builder(context.domain(), Transport::Tcp).no_devices();
    let interface = builder.sibling(&interfaces[TransportId(0)]).open()?;
    inbox.watch(&interface)?;
    net.transports.push(TransportState::new(context.settings(), interface.attributes(), false));
    Ok(interfaces.push(interface))
}

pub fn connect_to(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    tcp: TransportId,
    listener: Destination,
    private_data: &[u8],
) -> Result<Endpoint> {
    if private_data.len() > limits::PRIVATE_DATA {
        return Err(error!(
            TooLarge,
            "{} bytes of private data; the limit is {}",
            private_data.len(),
            limits::PRIVATE_DATA
        ));
    }
    if interfaces.iter().count() > 1 {
        // A call back that found no descriptors could only wait, so their lack is reported now.
        let spare = [(); 3].map(|()| Bell::new());
        spare.into_iter().try_for_each(|bell| bell.map(drop))?;
    }
    let address =
        &dial::own_address(&net.transports, interfaces).filtered(|transport| transport != Transport::Tcp).to_bytes();
    let (cookie, uses_tcp) = (random()?, net.transports[tcp].carries_data());
    let introduction = Introduction::Client { cookie, address, uses_tcp, private_data }.pack();
    interfaces[tcp].rails().set_failover(net.failover);
    let path = Path { transport: tcp, endpoint: interfaces[tcp].connect_to(listener, &introduction)? };
    let peer = net.peers.add_from_listener(cookie);
    net.add_channel(peer, path, Origin::Listener, PathState::Requested);
    Ok(dial::hold(net, peer))
}

pub fn accept(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    tcp: TransportId,
    request: ConnectionRequest,
) -> Result<Endpoint> {
    let (source_id, over_tcp) = (random()?, request.uses_tcp && net.transports[tcp].carries_data());
    let sockets = request.incoming.local_address().map(|ours| (request.peer_address(), ours));
    // Only on this host is it known at once whether a call back gets through.
    let wanted = |link: &Attributes| {
        link.transport != Transport::Tcp && (!over_tcp || link.capabilities.contains(Capabilities::MAPPED))
    };
    let (call_back, mut passed_over) = (Introduction::CallBack { cookie: request.cookie, sockets }, Vec::new());
    let moved = match dial::dial(&net.transports, interfaces, &request.address, &call_back, wanted, &mut passed_over) {
        Err(error) if !over_tcp => {
            let why = error.cause();
            return Err(error!(
                Unreachable,
                "TCP is left out by UCX_TLS on one side, and nothing else reaches the client: {why}"
            ));
        }
        moved => moved.ok(),
    };
    let interface = &mut interfaces[tcp];
    let endpoint = interface.accept(request.incoming)?;
    let peer = net.peers.add_from_listener(source_id);
    net.peers[peer].note_sockets(interface.socket_addresses(endpoint));
    *net.peers[peer].passed_over() = passed_over;
    let (id, frame) = if moved.is_some() { Control::Moved } else { Control::Welcome }.pack();
    // A new socket has room. If the client has gone, that news is on its way.
    _ = interface.am_zcopy(endpoint, id, &frame, View::EMPTY, None);
    if moved.is_some() {
        _ = interface.close(endpoint);
    }
    net.add_channel(peer, moved.unwrap_or(Path { transport: tcp, endpoint }), Origin::Listener, PathState::Up);
    Ok(dial::hold(net, peer))
}

fn on_answer(net: &mut Connections, id: ChannelId, event: PathEvent, sockets: Sockets) {
    net.peers[net.channels[id].peer()].note_sockets(sockets);
    net.channels[id].on_path(event);
    net.bind(id);
    net.channels.schedule_send(id);
}

pub fn on_welcome(net: &mut Connections, id: ChannelId, sockets: Sockets) {
    if net.transport_of(id).carries_data() {
        on_answer(net, id, PathEvent::Welcome, sockets);
    }
}

pub fn on_moved(net: &mut Connections, id: ChannelId, sockets: Sockets, patience: Duration) {
    on_answer(net, id, PathEvent::Moved, sockets);
    if net.channels[id].path_state().awaits_listener() {
        net.timers.start(Timer::CallBack(id), patience);
    }
}

/// Gives a client's channel the path on which its server has called back. False if no channel waits for that.
pub fn on_call_back(net: &mut Connections, path: Path, cookie: u64, sockets: Sockets) -> bool {
    let channel = net.peers.current(cookie).and_then(|peer| net.peers[peer].channels().first().copied());
    let Some(id) = channel.filter(|&id| net.channels[id].path_state().awaits_listener()) else { return false };
    let old = net.unbind(id);
    net.channels.discard(old, true);
    net.channels[id].set_path(path);
    net.timers.cancel(Timer::CallBack(id));
    // The call back may overtake everything on the TCP path, so it names that one's ends.
    on_answer(net, id, PathEvent::CalledBack, sockets);
    true
}
