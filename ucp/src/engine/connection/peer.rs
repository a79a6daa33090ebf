//! Peers: who an endpoint names, who holds it, and how it ends.
//!
//! A record that has failed stays so for those who hold it. A worker that connects again gets a new record, with
//! an endpoint of its own, so nothing that is done with the old one can harm the new connection.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use ucs::{Error, ErrorKind, Result, error};
use uct::{Address, Transport};

use super::exchange::Exchanges;
use crate::Endpoint;
use crate::ids::{ChannelId, PeerId};
use crate::table::Table;
use crate::wire::Origin;

/// How many failed channels a worker remembers, and how many of those it names to one peer.
const REMEMBERED: usize = 256;
const NAMED: usize = 4;

/// ```text
/// Open <--Left, Connected--> Left
///   '--Lost--> Failing <--Lost--'     Failing --Drained--> Ended
/// ```
#[derive(Clone, Debug, PartialEq)]
enum PeerState {
    Open,
    /// It has closed its endpoint gracefully and not connected since, so however it ends is in good order.
    Left,
    /// Nothing more can be sent. Messages may still arrive.
    Failing(Error),
    /// Nothing more will arrive either.
    Ended(Error),
}

#[derive(Clone, Debug)]
pub enum PeerEvent {
    /// A channel has been added.
    Connected,
    Left,
    /// The channel that we send on has ended, or none could be made.
    Lost(Error),
    /// Its last channel has ended.
    Drained,
}

/// A process that exits after its close runs no destructor, which to the transport looks like a crash.
fn as_orderly(error: Error) -> Error {
    if error.kind() == ErrorKind::PeerFailed { ErrorKind::PeerClosed.into() } else { error }
}

impl PeerState {
    fn after(self, event: PeerEvent) -> Self {
        match (self, event) {
            (Self::Left, PeerEvent::Connected) => Self::Open,
            (Self::Open, PeerEvent::Left) => Self::Left,
            (Self::Open, PeerEvent::Lost(error)) => Self::Failing(error),
            // Its leave may come on another channel than the one that ends first.
            (Self::Left, PeerEvent::Lost(error)) | (Self::Failing(error), PeerEvent::Left) => {
                Self::Failing(as_orderly(error))
            }
            (Self::Failing(error), PeerEvent::Drained) => Self::Ended(error),
            (Self::Open | Self::Left, PeerEvent::Drained) => Self::Ended(ErrorKind::PeerClosed.into()),
            (unchanged, _) => unchanged,
        }
    }
}

/// How we came to know a peer.
enum Contact {
    /// By its worker's id. The address is known once `connect` has been called.
    Worker(Option<Address>),
    /// At a listener, with our socket address and the peer's.
    Listener(Option<(SocketAddr, SocketAddr)>),
}

pub struct Peer {
    endpoint: Endpoint,
    /// The channel that we send on.
    sending: Option<ChannelId>,
    channels: Vec<ChannelId>,
    /// What its messages are matched by: its worker's id, or a random number if we met at a listener.
    source_id: u64,
    contact: Contact,
    /// Calls of `connect` and `keep` that have not been closed.
    holds: usize,
    state: PeerState,
    /// It ended before a flush had covered our last put.
    has_lost_puts: bool,
    /// We have told it that we left. Only a new channel tells it that we are back.
    was_left: bool,
    /// The serial number of the newest channel that it has dialled.
    newest_dial: u64,
    /// Why each cheaper transport was not used.
    passed_over: Vec<(Transport, Error)>,
    /// An endpoint to it was made with failover.
    wants_failover: bool,
    exchanges: Option<Box<Exchanges>>,
}

impl Peer {
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    #[inline]
    pub fn source_id(&self) -> u64 {
        self.source_id
    }

    fn on(&mut self, event: PeerEvent) {
        let next = self.state.clone().after(event);
        if next != self.state {
            tracing::debug!("{:?} ({:016x}) is {next:?}", self.endpoint.peer(), self.source_id);
        }
        self.state = next;
        if self.failure().is_some() {
            self.sending = None;
        }
    }

    /// Why nothing more can be sent.
    pub fn failure(&self) -> Option<&Error> {
        if let PeerState::Failing(error) | PeerState::Ended(error) = &self.state { Some(error) } else { None }
    }

    /// Why nothing more will arrive.
    #[inline]
    pub fn end(&self) -> Option<&Error> {
        if let PeerState::Ended(error) = &self.state { Some(error) } else { None }
    }

    pub fn is_failing(&self) -> bool {
        matches!(self.state, PeerState::Failing(_))
    }

    pub fn has_left(&self) -> bool {
        self.state == PeerState::Left
    }

    /// What a channel's failure means, given what the peer has said.
    pub fn explain(&self, error: Error) -> Error {
        let is_orderly = self.has_left() || self.failure().is_some_and(|error| error.kind() == ErrorKind::PeerClosed);
        if is_orderly { as_orderly(error) } else { error }
    }

    /// They are kept by the worker with the lower id. Peers that met at a listener have no ids to compare.
    pub(super) fn exchanges(&mut self, own_id: u64) -> Option<&mut Exchanges> {
        (matches!(self.contact, Contact::Worker(_)) && own_id < self.source_id)
            .then(|| &mut **self.exchanges.get_or_insert_default())
    }

    pub(super) fn wants_failover(&self) -> bool {
        self.wants_failover
    }

    pub(super) fn want_failover(&mut self, wants: bool) {
        self.wants_failover |= wants;
    }

    pub fn note_lost_puts(&mut self) {
        self.has_lost_puts = true;
    }

    /// The result of a flush that has no channel. A peer that left in good order has lost nothing but puts.
    pub fn flush_result(&self) -> Result<()> {
        let loss = self.failure().filter(|error| error.kind() != ErrorKind::PeerClosed || self.has_lost_puts);
        loss.cloned().map_or(Ok(()), Err)
    }

    #[inline]
    pub fn sending(&self) -> Option<ChannelId> {
        self.sending
    }

    pub fn channels(&self) -> &[ChannelId] {
        &self.channels
    }

    pub(super) fn add_channel(&mut self, id: ChannelId) {
        self.on(PeerEvent::Connected);
        self.channels.push(id);
        self.was_left = false;
        if self.failure().is_none() {
            self.sending.get_or_insert(id);
        }
    }

    pub fn holds(&self) -> usize {
        self.holds
    }

    pub(super) fn hold(&mut self) {
        self.holds += 1;
    }

    pub(super) fn was_left(&self) -> bool {
        self.was_left
    }

    pub(super) fn set_left(&mut self, left: bool) {
        self.was_left = left;
    }

    pub(super) fn note_dial(&mut self, serial: u64) {
        self.newest_dial = self.newest_dial.max(serial);
    }

    /// Whether it has dialled more than so many channels.
    pub fn has_dialled_since(&self, dials: u64) -> bool {
        self.newest_dial > dials
    }

    pub fn met_at_listener(&self) -> bool {
        matches!(self.contact, Contact::Listener(_))
    }

    pub fn address(&self) -> Option<&Address> {
        if let Contact::Worker(address) = &self.contact { address.as_ref() } else { None }
    }

    /// Its address, if we hold an endpoint that we made from that. Any other endpoint only answers.
    pub fn own_address(&self) -> Option<&Address> {
        self.address().filter(|_| self.holds > 0)
    }

    pub(super) fn set_address(&mut self, address: Address) {
        self.contact = Contact::Worker(Some(address));
    }

    pub(super) fn sockets(&self) -> Option<(SocketAddr, SocketAddr)> {
        if let Contact::Listener(sockets) = self.contact { sockets } else { None }
    }

    pub(super) fn note_sockets(&mut self, sockets: Option<(SocketAddr, SocketAddr)>) {
        if let Contact::Listener(known) = &mut self.contact {
            *known = sockets.or(*known);
        }
    }

    pub(super) fn passed_over(&mut self) -> &mut Vec<(Transport, Error)> {
        &mut self.passed_over
    }
}

#[derive(Default)]
pub struct Peers {
    table: Table<PeerId, Peer>,
    /// The record that a worker's next channel joins.
    current: HashMap<u64, PeerId>,
    /// Held endpoints that have ended, and have not been reported.
    ended: VecDeque<Endpoint>,
    /// Channels that failed, oldest first, with their peers' ids. The other side may not know yet.
    lost: VecDeque<(u64, Origin)>,
    dials: u64,
    /// Rises whenever an endpoint may have ceased to send on its channel.
    epoch: u64,
}

#[cold]
fn stale() -> Error {
    error!(InvalidArgument, "the endpoint is closed, or is another worker's")
}

impl Peers {
    fn add(&mut self, source_id: u64, contact: Contact) -> PeerId {
        let id = self.table.insert(Peer {
            endpoint: Endpoint::fresh(self.table.next_id()),
            sending: None,
            channels: Vec::new(),
            source_id,
            contact,
            holds: 0,
            state: PeerState::Open,
            has_lost_puts: false,
            was_left: false,
            newest_dial: 0,
            passed_over: Vec::new(),
            wants_failover: false,
            exchanges: None,
        });
        self.current.insert(source_id, id);
        id
    }

    /// A new record of a worker, which takes the place of any other.
    pub(super) fn add_worker(&mut self, worker: u64) -> PeerId {
        self.add(worker, Contact::Worker(None))
    }

    pub(super) fn add_from_listener(&mut self, source_id: u64) -> PeerId {
        self.add(source_id, Contact::Listener(None))
    }

    pub fn current(&self, source_id: u64) -> Option<PeerId> {
        self.current.get(&source_id).copied()
    }

    /// A worker's record, in which nothing has failed.
    pub fn healthy(&mut self, worker: u64) -> PeerId {
        let Some((id, peer)) = self.current(worker).map(|id| (id, &mut self.table[id])) else {
            return self.add_worker(worker);
        };
        // It was kept for its unread stream bytes, and nobody has seen it end.
        if peer.end().is_some() && peer.holds == 0 {
            (peer.state, peer.has_lost_puts) = (PeerState::Open, false);
        }
        if peer.failure().is_some() { self.add_worker(worker) } else { id }
    }

    pub fn remove(&mut self, id: PeerId) {
        self.detach(id);
        self.table.remove(id);
        self.epoch += 1;
    }

    /// While this stays the same, so does each channel that [`sending`](Self::sending) has given.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// A peer whose endpoint or whose sending channel is about to change.
    fn changing(&mut self, id: PeerId) -> &mut Peer {
        self.epoch += 1;
        &mut self.table[id]
    }

    pub fn on(&mut self, id: PeerId, event: PeerEvent) {
        self.changing(id).on(event);
    }

    pub(super) fn set_sending(&mut self, id: PeerId, channel: Option<ChannelId>) {
        self.changing(id).sending = channel;
    }

    pub(super) fn remove_channel(&mut self, id: PeerId, channel: ChannelId) {
        let peer = self.changing(id);
        peer.channels.retain(|&other| other != channel);
        peer.sending.take_if(|sending| *sending == channel);
    }

    pub fn is_current(&self, id: PeerId) -> bool {
        self.current(self[id].source_id) == Some(id)
    }

    /// Has its worker's next channel begin a new record.
    pub fn detach(&mut self, id: PeerId) {
        if self.is_current(id) {
            self.current.remove(&self.table[id].source_id);
        }
    }

    #[inline]
    pub fn get(&mut self, endpoint: Endpoint) -> Result<&mut Peer> {
        self.table.get_mut(endpoint.peer()).filter(|peer| peer.endpoint == endpoint).ok_or_else(stale)
    }

    /// The channel on which an endpoint sends, if it has one.
    #[inline]
    pub fn sending(&self, endpoint: Endpoint) -> Option<ChannelId> {
        self.table.get(endpoint.peer()).filter(|peer| peer.endpoint == endpoint)?.sending
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        self.table.iter()
    }

    /// The endpoints that have a channel to send on.
    pub fn connected(&self) -> Vec<Endpoint> {
        self.iter().filter(|(_, peer)| peer.sending.is_some()).map(|(_, peer)| peer.endpoint).collect()
    }

    /// Gives up one hold on an endpoint. With the last, its handles go stale, and this gives true.
    pub fn release(&mut self, endpoint: Endpoint) -> Result<bool> {
        self.get(endpoint)?;
        let peer = self.changing(endpoint.peer());
        peer.holds = peer.holds.saturating_sub(1);
        if peer.holds == 0 {
            peer.endpoint = Endpoint::fresh(endpoint.peer());
        }
        Ok(peer.holds == 0)
    }

    /// Notes that a peer's last channel has ended, and gives the cause. Whoever holds it is told once.
    pub fn on_drained(&mut self, id: PeerId) -> Error {
        let peer = &self.table[id];
        if peer.end().is_none() && peer.holds > 0 {
            self.ended.push_back(peer.endpoint);
        }
        self.on(id, PeerEvent::Drained);
        self.table[id].end().cloned().expect("every state ends when it is drained")
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    pub fn next_ended(&mut self) -> Option<(Endpoint, Error)> {
        // One that has been closed meanwhile is passed over.
        loop {
            let endpoint = self.ended.pop_front()?;
            if let Some(error) = self.get(endpoint).ok().and_then(|peer| peer.end()) {
                return Some((endpoint, error.clone()));
            }
        }
    }

    /// Forgets the oldest reports while their endpoints are closed, for a program that never asks for them.
    pub fn prune_ended(&mut self) {
        while self.ended.front().copied().is_some_and(|endpoint| self.get(endpoint).is_err()) {
            self.ended.pop_front();
        }
    }

    pub(super) fn note_lost(&mut self, worker: u64, channel: Origin) {
        if channel != Origin::Listener {
            self.lost.drain(..self.lost.len().saturating_sub(REMEMBERED - 1));
            self.lost.push_back((worker, channel));
        }
    }

    pub(super) fn lost_with(&self, worker: u64) -> Vec<Origin> {
        self.lost.iter().rev().filter(|(other, _)| *other == worker).map(|&(_, channel)| channel).take(NAMED).collect()
    }

    /// How many channels this worker has dialled.
    pub fn dials(&self) -> u64 {
        self.dials
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.dials += 1;
        self.dials
    }

    pub(super) fn check_invariants(&self) {
        for (id, peer) in self.iter() {
            assert!(peer.sending.is_none_or(|channel| peer.channels.contains(&channel)), "{id:?} sends on another's");
            assert!(peer.failure().is_none() || peer.sending.is_none(), "{id:?} has failed, and still sends");
            assert!(peer.end().is_none() || peer.channels.is_empty(), "{id:?} has ended, and has channels");
        }
        assert!(self.current.iter().all(|(&worker, &id)| self.table[id].source_id == worker), "a record is mixed up");
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, id: PeerId) -> &Peer {
        &self.table[id]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.table[id]
    }
}

#[cfg(test)]
mod tests {
    use ErrorKind::{PeerClosed, PeerFailed, Unreachable};

    use super::PeerState::*;
    use super::*;

    #[test]
    fn every_state_meets_every_event() {
        let (failing, ended) = (|kind: ErrorKind| Failing(kind.into()), |kind: ErrorKind| Ended(kind.into()));
        let lost = |kind: ErrorKind| PeerEvent::Lost(kind.into());
        let events = [PeerEvent::Connected, PeerEvent::Left, lost(PeerFailed), lost(Unreachable), PeerEvent::Drained];
        let crashed = || failing(PeerFailed);
        for (state, expected) in [
            (Open, [Open, Left, crashed(), failing(Unreachable), ended(PeerClosed)]),
            (Left, [Open, Left, failing(PeerClosed), failing(Unreachable), ended(PeerClosed)]),
            (crashed(), [crashed(), failing(PeerClosed), crashed(), crashed(), ended(PeerFailed)]),
            (ended(PeerFailed), [PeerFailed; 5].map(ended)),
        ] {
            assert_eq!(events.clone().map(|event| state.clone().after(event)), expected, "{state:?}");
        }
    }

    #[test]
    fn whatever_takes_an_endpoint_off_its_channel_begins_an_epoch() {
        fn channel() -> ChannelId {
            crate::ids::Id::new(std::num::NonZeroU32::MIN)
        }
        let changes: [fn(&mut Peers, PeerId); 6] = [
            |peers, id| peers.on(id, PeerEvent::Lost(PeerFailed.into())),
            |peers, id| drop(peers.on_drained(id)),
            |peers, id| peers.set_sending(id, None),
            |peers, id| peers.remove_channel(id, channel()),
            |peers, id| drop(peers.release(peers[id].endpoint())),
            |peers, id| peers.remove(id),
        ];
        for (nth, change) in changes.iter().enumerate() {
            let mut peers = Peers::default();
            let id = peers.healthy(7);
            peers[id].add_channel(channel());
            let (endpoint, epoch) = (peers[id].endpoint(), peers.epoch());
            assert_eq!(peers.sending(endpoint), Some(channel()));
            change(&mut peers, id);
            assert_eq!((peers.sending(endpoint), peers.epoch() > epoch), (None, true), "change {nth}");
        }
    }

    #[test]
    fn a_held_peer_ends_once_and_its_worker_starts_afresh() {
        let mut peers = Peers::default();
        let old = peers.healthy(7);
        peers[old].hold();
        assert_eq!(peers.healthy(7), old);
        peers.on(old, PeerEvent::Lost(PeerFailed.into()));
        assert_eq!([peers.on_drained(old), peers.on_drained(old)].map(|error| error.kind()), [PeerFailed; 2]);
        let reported = Some((peers[old].endpoint(), PeerFailed.into()));
        assert_eq!([peers.next_ended(), peers.next_ended()], [reported, None]);

        let new = peers.healthy(7);
        peers.remove(old);
        assert_eq!((peers.current(7), peers[new].failure()), (Some(new), None));
    }
}
