//! Connections. A [`Peer`](peer::Peer) is who an endpoint names. A [`Channel`] is an ordered conversation with a peer, to which
//! order, credit and requests belong. A [`Path`] is the transport connection that carries a channel.
//!
//! A peer has several channels when both sides connected at once, or one connected again. We send on one of them,
//! and every exchange stays on the channel where it began.

mod budget;
mod channel;
mod channels;
pub mod close;
mod counts;
mod credit;
pub mod dial;
mod early;
mod exchange;
pub mod fallback;
pub mod listener;
pub mod merge;
mod pacing;
mod path;
mod peer;
mod states;
mod timers;
mod transport;
mod ways;

use std::time::Duration;

use ucs::{Error, Result};

pub use self::budget::Budget;
pub use self::channel::{Channel, Prefix, Queue, Step, fill};
pub use self::channels::Channels;
pub use self::close::Closes;
pub use self::credit::cost;
use self::exchange::Exchanges;
pub use self::pacing::PacingEvent;
pub use self::path::{ChannelPath, Interfaces, Path, PathEvent, PathState};
pub use self::peer::{PeerEvent, Peers};
pub use self::states::Usage;
pub use self::timers::{Timer, Timers};
pub use self::transport::{TransportState, Transports};
pub use self::ways::{Way, Ways};
use crate::engine::request::Requests;
use crate::ids::{ChannelId, PeerId, RequestId, TransportId};
use crate::wire::{Control, Origin};
use crate::{Endpoint, TransportStats};

/// How long a channel's failure waits for word on its peer's other channels. When a process exits they all end at once.
const SUSPICION: Duration = Duration::from_millis(500);

/// The parts that know of connections. Each keeps its own state private.
pub struct Connections {
    pub transports: Transports,
    pub peers: Peers,
    pub channels: Channels,
    pub budget: Budget,
    pub closes: Closes,
    pub timers: Timers,
    /// That of the worker's address.
    own_id: u64,
    /// Whether new endpoints are to fail over.
    failover: bool,
}

impl Connections {
    pub fn new(own_id: u64, transports: Transports, budget: Budget) -> Self {
        let (peers, channels, closes, timers) = Default::default();
        Self { transports, peers, channels, budget, closes, timers, own_id, failover: false }
    }

    /// Sets whether new endpoints are to fail over, and tells whether they were.
    pub fn set_failover(&mut self, enabled: bool) -> bool {
        std::mem::replace(&mut self.failover, enabled)
    }

    /// The exchanges with a channel's peer, if it is this worker that chooses their way.
    pub fn exchanges(&mut self, id: ChannelId) -> Option<&mut Exchanges> {
        self.peers[self.channels[id].peer()].exchanges(self.own_id)
    }

    /// Whether an endpoint that is to fail over must keep off a channel.
    fn is_too_fragile(&self, id: ChannelId) -> bool {
        self.channels[id].is_fragile() && self.peers[self.channels[id].peer()].wants_failover()
    }

    pub fn add_channel(&mut self, peer: PeerId, path: Path, origin: Origin, state: PathState) -> ChannelId {
        let owner = &mut self.peers[peer];
        let id = self.channels.insert(Channel::new(owner.endpoint(), owner.source_id(), origin, path, state));
        tracing::debug!(
            "{id:?} of {peer:?} begins on {}: {origin:?}",
            self.transports[path.transport].stats().transport
        );
        owner.add_channel(id);
        self.budget.add_window();
        self.bind(id);
        id
    }

    /// Has a channel's frames come to it, and lets it send if its path is up.
    fn bind(&mut self, id: ChannelId) {
        let channel = &mut self.channels[id];
        let transport = &mut self.transports[channel.path().transport];
        transport.route(channel.path().endpoint, Some(id));
        if channel.is_up() {
            channel.counts().set_short(transport.short());
            channel.set_single_frame_limits(transport.begin_use());
        }
    }

    /// Stops routing a channel's frames, and gives its path.
    fn unbind(&mut self, id: ChannelId) -> Path {
        let path = self.channels[id].path();
        self.transports[path.transport].route(path.endpoint, None);
        path
    }

    /// Begins a graceful close, and gives its request. The peer's next send finds another channel.
    pub fn begin_close(&mut self, requests: &mut Requests, id: ChannelId) -> RequestId {
        let peer = self.channels[id].peer();
        self.peers.set_sending(peer, self.peers[peer].sending().filter(|&sending| sending != id));
        self.closes.begin(requests, &mut self.channels, id, self.peers.dials())
    }

    /// Removes a channel whose path has been closed, and that no request uses any more.
    pub fn remove_channel(&mut self, id: ChannelId, error: &Error, orderly: bool) {
        self.unbind(id);
        let channel = self.channels.remove(id);
        channel.add_counts_to(self.transports[channel.path().transport].counters());
        tracing::debug!("{id:?} of {:?} ends: {error}", channel.peer());
        self.timers.forget_channel(id);
        self.budget.remove_window(id, &channel);
        self.peers.remove_channel(channel.peer(), id);
        if !orderly {
            self.peers.note_lost(channel.source_id(), channel.origin());
        }
    }

    /// The channel on which an endpoint sends, if it has one.
    #[inline(always)]
    pub fn sending(&self, endpoint: Endpoint) -> Option<ChannelPath> {
        let channel = self.peers.sending(endpoint);
        let path = self.channels.get(channel)?.path();
        Some(ChannelPath { channel: channel?, path })
    }

    #[inline]
    pub fn channel_at(&self, transport: TransportId, endpoint: uct::Endpoint) -> Option<ChannelId> {
        self.transports.get(transport)?.channel_at(endpoint)
    }

    /// The counters of each transport.
    pub fn stats(&self) -> Vec<TransportStats> {
        let mut all = Vec::from_iter(self.transports.iter().map(|transport| transport.stats().clone()));
        self.channels.iter().for_each(|(_, channel)| channel.add_counts_to(&mut all[channel.path().transport.0]));
        all
    }

    pub fn transport_of(&mut self, channel: ChannelId) -> &mut TransportState {
        &mut self.transports[self.channels[channel].path().transport]
    }

    /// Charges an arriving tagged message to its channel's credit.
    #[inline]
    pub fn charge(&mut self, channel: ChannelId, len: usize) -> Result<()> {
        if self.channels[channel].credit().charge(cost(len))? {
            self.budget.renew(&mut self.channels, channel, 0, cost(len));
        }
        Ok(())
    }

    /// The peer's channels whose paths have not failed.
    pub fn live_channels(&self, peer: PeerId) -> Vec<ChannelId> {
        self.peers[peer].channels().iter().copied().filter(|&id| self.channels[id].suspicion().is_none()).collect()
    }

    /// Whether nothing of ours is unfinished on a channel.
    pub fn is_quiet(&self, requests: &Requests, id: ChannelId) -> bool {
        requests.count_on(id) == 0 && !self.channels[id].has_control()
    }

    /// Holds back a channel's failure. What looks like a crash may be the exit of a peer whose leave is still unread on
    /// another channel.
    pub fn suspect(&mut self, id: ChannelId, error: Error) {
        self.channels[id].on_path(PathEvent::Failed(error));
        self.timers.start(Timer::Suspect(id), SUSPICION);
        self.ping(self.channels[id].peer());
    }

    /// Has a peer's suspect channels ended at the next review.
    pub fn end_suspicion(&mut self, peer: PeerId) {
        for &id in self.peers[peer].channels() {
            if self.channels[id].suspicion().is_some() {
                self.timers.cancel(Timer::Suspect(id));
                self.channels.review(id);
            }
        }
    }

    /// Whether an endpoint leads from this worker to itself.
    #[inline]
    pub fn is_own(&mut self, endpoint: Endpoint) -> bool {
        self.peers.get(endpoint).is_ok_and(|peer| peer.source_id() == self.own_id)
    }

    /// The same for a channel.
    #[inline]
    pub fn is_to_self(&self, id: ChannelId) -> bool {
        self.channels[id].source_id() == self.own_id
    }

    /// Asks, on the channels that are left, whether a peer is alive.
    pub fn ping(&mut self, peer: PeerId) {
        self.live_channels(peer).into_iter().for_each(|id| self.channels.notify(id, Control::Ping));
    }

    /// Gives a channel to another record of the same worker.
    pub fn move_channel(&mut self, id: ChannelId, to: PeerId) {
        let channel = &mut self.channels[id];
        tracing::debug!("{id:?} moves from {:?} to {to:?}", channel.peer());
        self.peers.remove_channel(channel.peer(), id);
        self.peers[to].add_channel(id);
        channel.set_source(self.peers[to].endpoint());
    }

    pub fn check_invariants(&self) {
        for (id, channel) in self.channels.iter() {
            let (peer, path) = (&self.peers[channel.peer()], channel.path());
            assert!(peer.channels().contains(&id) && peer.endpoint() == channel.source(), "{id:?} has lost its peer");
            assert_eq!(self.channel_at(path.transport, path.endpoint), Some(id), "{id:?} is not routed");
            let is_watched = self.timers.runs(Timer::Suspect(id)) || self.channels.under_review().contains(&id);
            assert!(channel.suspicion().is_none() || is_watched, "{id:?} is suspect for ever");
            channel.check_invariants();
        }
        for (id, peer) in self.peers.iter() {
            assert!(peer.channels().iter().all(|&channel| self.channels[channel].peer() == id), "{id:?} shares one");
            let is_stuck = peer.is_failing() && peer.channels().is_empty() && !self.timers.runs(Timer::Departure(id));
            assert!(!is_stuck, "{id:?} has failed, and is never reported");
        }
        self.peers.check_invariants();
        self.channels.check_invariants();
        self.closes.check_invariants(&self.channels);
        self.budget.check_invariants(&self.channels);
    }
}
