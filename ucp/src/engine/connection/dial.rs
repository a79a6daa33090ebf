//! Endpoints from addresses: the choice of transport, and both sides of a new channel.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use ucs::{Error, ErrorKind, Result, error};
use uct::raw::{RawAttributes, RawOperations};
use uct::{Address, Attributes, Capabilities, Rail, Transport};

use super::path::{Interfaces, Path, PathState};
use super::peer::PeerEvent;
use super::states::Usage;
use super::timers::Timer;
use super::transport::Transports;
use super::{Connections, merge};
use crate::ids::{ChannelId, PeerId, TransportId};
use crate::wire::{Introduction, Origin};
use crate::{Endpoint, ProtocolTable};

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
    /// Why cross-memory attach to the peer has failed, if it has. Long messages, puts and gets then go through the ring,
    /// and need the peer's progress.
    pub attach_lost: Option<Error>,
    /// Why GPU memory is staged through the host, if it always is or once had to be. Otherwise puts, gets and rendezvous
    /// between two GPUs take one copy; on `verbs` only a rendezvous does, by RDMA, with a GPU on either side or both.
    pub gpu_staged: Option<Error>,
    /// The pairs of network devices that can carry it, the best first. There are none on `self` and `shm`, and there may be
    /// none until it has connected.
    pub rails: Vec<Rail>,
    /// Whether it outlasts a failed rail.
    pub fails_over: bool,
}

impl fmt::Display for EndpointInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "transport {} on {}", self.transport, self.devices.join(", "))?;
        self.passed_over.iter().try_for_each(|(transport, why)| writeln!(f, "not {transport}: {}", why.cause()))?;
        self.attach_lost.iter().try_for_each(|why| writeln!(f, "no cross-memory attach: {}", why.cause()))?;
        if crate::gpu::is_loaded() {
            writeln!(f, "GPU memory: {}", crate::gpu::describe_way(self.transport, self.gpu_staged.as_ref()))?;
        }
        self.rails.iter().try_for_each(|rail| writeln!(f, "rail {rail}"))?;
        if self.fails_over {
            writeln!(f, "with failover")?;
        }
        self.protocols.fmt(f)
    }
}

pub fn own_address(transports: &Transports, interfaces: &Interfaces) -> Address {
    let mut addresses = transports.for_data(interfaces).map(|(_, interface)| interface.address());
    let mut address = addresses.next().expect("a worker has a transport");
    addresses.for_each(|sibling| address.merge(&sibling).expect("a worker's interfaces are siblings"));
    address
}

pub fn connect(net: &mut Connections, interfaces: &Interfaces, address: &Address) -> Result<Endpoint> {
    let ours: Vec<_> = net.transports.for_data(interfaces).map(|(state, _)| state.stats().transport).collect();
    let theirs: Vec<_> = address.transports().collect();
    if address.id() == 0 || !theirs.iter().any(|transport| ours.contains(transport)) {
        return Err(error!(
            Unreachable,
            "the peer has the transports {theirs:?}, and this worker {ours:?}; see UCX_TLS"
        ));
    }
    let peer = net.peers.healthy(address.id());
    net.peers[peer].set_address(address.clone());
    net.peers[peer].want_failover(net.failover);
    Ok(hold(net, peer))
}

pub fn hold(net: &mut Connections, id: PeerId) -> Endpoint {
    net.peers[id].hold();
    // Whoever holds it already has to hear of a suspect channel's failure.
    let is_owed = |channel| net.peers[id].holds() > 1 && net.channels[channel].suspicion().is_some();
    if net.peers[id].sending().is_some_and(|channel| !may_send_on(net, channel) && !is_owed(channel)) {
        net.peers.set_sending(id, None);
    }
    net.peers[id].endpoint()
}

/// An endpoint of our own keeps off a channel that we have given up, since the peer may close it. Replies have no other.
fn may_send_on(net: &Connections, id: ChannelId) -> bool {
    let (channel, peer) = (&net.channels[id], &net.peers[net.channels[id].peer()]);
    let is_ours = || !peer.was_left() && channel.usage().0 == Usage::Active && !net.closes.contains(id);
    // Once we have sent on a channel, another could overtake it.
    let is_fit = !net.is_too_fragile(id)
        || channel.frames_sent() > 0
        || channel.puts() > 0
        || peer.holds() > 1 && peer.sending() == Some(id);
    peer.own_address().is_none() || (channel.suspicion().is_none() && is_ours() && is_fit)
}

/// The channel on which an endpoint sends. It connects if there is none.
pub fn sending_channel(net: &mut Connections, interfaces: &mut Interfaces, endpoint: Endpoint) -> Result<ChannelId> {
    let peer = net.peers.get(endpoint)?;
    if let Some(channel) = peer.sending() {
        return Ok(channel);
    }
    peer.failure().cloned().map_or(Ok(()), Err)?;
    let (id, address) = (endpoint.peer(), peer.own_address().cloned());
    let usable = net.peers[id].channels().iter().copied().filter(|&channel| may_send_on(net, channel));
    if let Some(channel) = usable.max_by_key(|&channel| net.channels[channel].usage().1 == Usage::Active) {
        net.peers.set_sending(id, Some(channel));
        return Ok(channel);
    }
    let dialled =
        address.ok_or(ErrorKind::PeerClosed.into()).and_then(|address| dial_peer(net, interfaces, id, &address));
    // More descriptors or memory may be free next time.
    if let Some(error) = dialled.as_ref().err().filter(|error| error.kind() != ErrorKind::Exhausted) {
        net.peers.on(id, PeerEvent::Lost(error.clone()));
        net.timers.start(Timer::Departure(id), Duration::ZERO);
        net.ping(id);
    }
    dialled
}

fn dial_peer(net: &mut Connections, interfaces: &mut Interfaces, id: PeerId, address: &Address) -> Result<ChannelId> {
    let serial = net.peers.next_serial();
    net.peers[id].passed_over().clear();
    let path = dial_worker(net, interfaces, id, address, serial)?;
    if address.id() == net.own_id {
        // We need not wait to hear that we have come back.
        net.peers[id].note_dial(serial);
    }
    let could_take_over = |(other, interface): (TransportId, &uct::Interface)| {
        let is_offered = address.transports().any(|offered| offered == interface.attributes().transport);
        other > path.transport && net.transports[other].carries_data() && is_offered
    };
    if !is_rdma(interfaces[path.transport].attributes()) || !interfaces.iter().any(could_take_over) {
        return Ok(net.add_channel(id, path, Origin::Dialled(serial), PathState::Up));
    }
    let channel = net.add_channel(id, path, Origin::Dialled(serial), PathState::Trying);
    net.channels.schedule_send(channel);
    Ok(channel)
}

/// A device's network and its locked memory are apart from those of the other transports.
fn is_rdma(attributes: &Attributes) -> bool {
    attributes.capabilities.contains(Capabilities::DEVICE_RMA)
}

/// Connects to a peer's worker by a transport that it has not passed over. It warns of the first peer that an RDMA device misses.
pub(super) fn dial_worker(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    id: PeerId,
    address: &Address,
    serial: u64,
) -> Result<Path> {
    let introduction = Introduction::Worker { serial, lost: net.peers.lost_with(address.id()) };
    let wants_failover = net.peers[id].wants_failover();
    let is_shared = |transport| address.transports().any(|offered| offered == transport);
    let mut fallbacks = net.transports.for_data(interfaces).map(|(_, interface)| interface.attributes());
    let can_fail_over = fallbacks.any(|link| !link.is_intra_node() && !is_rdma(link) && is_shared(link.transport));
    drop(fallbacks);
    let passed_over = net.peers[id].passed_over();
    for (_, interface) in interfaces.iter_mut() {
        interface.rails().set_failover(wants_failover);
        if wants_failover && can_fail_over && is_rdma(interface.attributes()) {
            let why = error!(Unsupported, "with failover, its ports are rails of a TCP connection");
            passed_over.push((interface.attributes().transport, why));
        }
    }
    let tried: Vec<_> = passed_over.iter().map(|(transport, _)| *transport).collect();
    let path = dial(
        &net.transports,
        interfaces,
        address,
        &introduction,
        |link| !tried.contains(&link.transport),
        passed_over,
    )?;
    let used = interfaces[path.transport].attributes().transport;
    if wants_failover && is_rdma(interfaces[path.transport].attributes()) && net.transports[path.transport].note_miss()
    {
        tracing::warn!("going on without failover, which needs tcp beside {used} on both sides; see UCX_TLS");
    }
    for (missed, interface) in interfaces.iter().filter(|(_, interface)| is_rdma(interface.attributes())) {
        let transport = interface.attributes().transport;
        if let Some((_, why)) = passed_over.iter().find(|(other, _)| *other == transport)
            && is_shared(transport)
            && !wants_failover
            && net.transports[missed].note_miss()
        {
            tracing::warn!("going on over {used} to a peer that {transport} does not reach: {}", why.cause());
        }
    }
    Ok(path)
}

/// Connects by the cheapest transport that `wanted` allows and that reaches the address.
pub(super) fn dial(
    transports: &Transports,
    interfaces: &mut Interfaces,
    address: &Address,
    introduction: &Introduction<'_>,
    wanted: impl Fn(&Attributes) -> bool,
    passed_over: &mut Vec<(Transport, Error)>,
) -> Result<Path> {
    for (transport, interface) in interfaces.iter_mut() {
        if transports[transport].carries_data() && wanted(interface.attributes()) {
            match interface.connect(address, &introduction.pack()) {
                Ok(endpoint) => return Ok(Path { transport, endpoint }),
                Err(error) if error.kind() == ErrorKind::Exhausted && !is_rdma(interface.attributes()) => {
                    return Err(error);
                }
                Err(error) => passed_over.push((interface.attributes().transport, error)),
            }
        }
    }
    if let Some((_, error)) = passed_over.iter().find(|(_, error)| error.kind() == ErrorKind::Exhausted) {
        return Err(error.clone());
    }
    let reasons: Vec<_> = passed_over.iter().map(|(transport, why)| format!("{transport}: {}", why.cause())).collect();
    Err(error!(Unreachable, "{}", reasons.join("; ")))
}

/// Takes up a channel that a worker has dialled, and gives its peer. `lost` are the channels that it has seen fail.
pub fn on_accepted(
    net: &mut Connections,
    interface: &mut uct::Operations,
    path: Path,
    worker: u64,
    serial: u64,
    lost: &[Origin],
) -> PeerId {
    let known = net.peers.current(worker);
    let channels = known.map(|id| net.peers[id].channels().to_vec()).unwrap_or_default();
    let dead: Vec<_> = channels.into_iter().filter(|&id| lost.contains(&net.channels[id].origin())).collect();
    let id = match known.map(|id| (id, &net.peers[id])) {
        // Our side of the old connection will fail too, and must not take the new one along.
        Some((_, peer)) if peer.sending().is_some_and(|sending| dead.contains(&sending)) => {
            net.peers.add_worker(worker)
        }
        // It may have connected just before it ended, with messages that receives wait for.
        Some((id, peer)) if peer.is_failing() && lost.is_empty() => id,
        _ => net.peers.healthy(worker),
    };
    dead.into_iter()
        .for_each(|id| net.suspect(id, error!(PeerFailed, "it has lost this connection, and made another")));
    let channel = net.add_channel(id, path, Origin::Accepted(serial), PathState::Up);
    net.channels[channel]
        .set_fragile(!interface.attributes().is_intra_node() && !interface.rails().fails_over(path.endpoint));
    if net.is_too_fragile(channel) && net.peers[id].sending() == Some(channel) {
        net.peers.set_sending(id, None);
    }
    net.peers[id].note_dial(serial);
    merge::on_accepted(net, channel);
    if net.peers[id].is_failing() {
        net.ping(id);
    }
    id
}

pub fn endpoint_info(net: &mut Connections, interfaces: &mut Interfaces, endpoint: Endpoint) -> Result<EndpointInfo> {
    let channel = sending_channel(net, interfaces, endpoint)?;
    let (channel, peer) = (&net.channels[channel], &mut net.peers[endpoint.peer()]);
    if channel.path_state().awaits_listener() {
        return Err(ErrorKind::WouldBlock.into());
    }
    let used = channel.path().transport;
    let attach_lost = interfaces[used].attach().attach_refusal(channel.path().endpoint);
    let (rails, fails_over) = (
        interfaces[used].rails().list(channel.path().endpoint),
        interfaces[used].rails().fails_over(channel.path().endpoint),
    );
    let (attributes, protocols) = (interfaces[used].attributes(), net.transports[used].table().clone());
    let cheaper = interfaces.iter().filter(|&(id, _)| id < used).map(|(_, interface)| interface.attributes().transport);
    let reason = |transport| {
        let tried = peer.passed_over().iter().find(|(other, _)| *other == transport).cloned();
        tried.unwrap_or_else(|| {
            (transport, error!(Unreachable, "the connection was the peer's choice, or a listener's"))
        })
    };
    Ok(EndpointInfo {
        transport: attributes.transport,
        devices: attributes.devices.clone(),
        passed_over: cheaper.map(reason).collect(),
        immediate_below: protocols.single_frame_limits().unallocated,
        protocols,
        sockets: peer.sockets(),
        attach_lost,
        gpu_staged: None,
        rails,
        fails_over,
    })
}
