//! Peers, and the connections to them.
//!
//! A [`Peer`] is who an endpoint names. A [`Link`] is one transport connection, and every exchange
//! stays on the link where it began. A peer has several links when both sides connected at once, or
//! one connected again; we send on one of them.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ucs::{Error, ErrorKind, Result, error};
use uct::Address;

use super::close::Closing;
use super::slots::Op;
use super::stream::Received;
use super::timers::Timer;
use super::twins::Twin;
use super::{NONE, State, credit};
use crate::limits;
use crate::wire::Control;

/// How long a link's failure waits for the end of its peer's other links. When a process exits they all end at once.
const DOUBT: Duration = Duration::from_millis(500);

/// A worker's handle to one peer. It is refused once closed, and by other workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub(super) peer: u32,
    pub(super) generation: std::num::NonZeroU32,
}

pub(super) struct Peer {
    pub endpoint: Endpoint,
    /// The link that we send on.
    pub tx: u32,
    pub links: Vec<u32>,
    /// What its messages are matched by: its worker's id, or a number of our own if we met at a listener.
    pub id: u64,
    pub met_at_listener: bool,
    pub address: Option<Address>,
    /// Calls of `connect` that have not been closed.
    pub holds: usize,
    /// Why nothing more can be sent.
    pub failure: Option<Error>,
    /// It ended before a flush had covered our last put.
    pub lost_puts: bool,
    /// It has closed its endpoint gracefully and not connected since, so however it ends is in good order.
    pub took_leave: bool,
    /// We have done so. Only a new connection tells it that we are back.
    pub was_left: bool,
    /// Nothing more will arrive either.
    pub gone: bool,
    /// Whether any receive has named it.
    pub awaited: bool,
    pub stream: Received,
    /// Why each cheaper transport was not used.
    pub passed_over: Vec<(uct::Transport, Error)>,
    /// Ours and the peer's, if we met at a listener.
    pub sockets: Option<(SocketAddr, SocketAddr)>,
}

pub(super) struct Link {
    pub lane: usize,
    pub wire: uct::Endpoint,
    /// Sizes below this go at once in one frame. Zero while anything waits in `queue`, or for a welcome.
    pub fast_below: usize,
    pub credit: credit::Credit,
    pub twin: Twin,
    pub peer: u32,
    /// The peer's handle and id, kept here for arrivals.
    pub source: Endpoint,
    pub source_id: u64,
    /// Notes, which go first; requests in order; data that was asked for; stream data.
    pub control: VecDeque<Control>,
    pub queue: VecDeque<u64>,
    pub bulk: VecDeque<u64>,
    pub stream_sends: VecDeque<u64>,
    /// Offers that the receiver is done with.
    pub spent_offers: Vec<uct::raw::Offer>,
    /// Messages that have begun to arrive, by the sender's id.
    pub inbound: HashMap<u64, usize>,
    /// The data frames that have come.
    pub data_frames: u64,
    /// Unfinished requests that use it.
    pub active: usize,
    /// In the `sending` list.
    pub listed: bool,
    /// False until a listener's owner has accepted.
    pub welcome: bool,
    /// A put or posted atomic may not have reached the target.
    pub unflushed: bool,
    pub stream_credit: usize,
    pub stream_unreturned: usize,
    pub closing: Option<Closing>,
    pub close_is_blocked: bool,
    /// Who has said that they have no more use for it.
    pub released_here: bool,
    pub released_there: bool,
    /// A listener has said that it will call back.
    pub moved: bool,
    /// The transport has ended it with this error, which is held back until this time at most.
    pub in_doubt: Option<(Instant, Error)>,
}

impl Peer {
    /// A process that exits after its close runs no destructor, which to the transport looks like a crash.
    fn explain(&self, error: Error) -> Error {
        if self.took_leave && error.kind() == ErrorKind::PeerFailed { ErrorKind::PeerClosed.into() } else { error }
    }
}

impl Link {
    /// The queues of requests, in the order that they are served.
    pub fn queue_number(&mut self, which: usize) -> &mut VecDeque<u64> {
        match which {
            0 => &mut self.queue,
            1 => &mut self.bulk,
            _ => &mut self.stream_sends,
        }
    }
}

/// A handle that no worker of this process has had lately.
fn new_endpoint(peer: u32) -> Endpoint {
    // Relaxed: only a counter.
    static GENERATIONS: AtomicU32 = AtomicU32::new(0);
    Endpoint { peer, generation: std::num::NonZeroU32::MIN | GENERATIONS.fetch_add(2, Ordering::Relaxed) }
}

#[cold]
fn stale() -> Error {
    error!(InvalidArgument, "the endpoint is closed, or is another worker's")
}

impl State {
    pub(super) fn add_peer(&mut self, id: u64, met_at_listener: bool) -> u32 {
        let index = self.peers.vacant_key() as u32;
        self.peers.insert(Peer {
            endpoint: new_endpoint(index),
            tx: NONE,
            links: Vec::new(),
            id,
            met_at_listener,
            address: None,
            holds: 0,
            failure: None,
            lost_puts: false,
            took_leave: false,
            was_left: false,
            gone: false,
            awaited: false,
            stream: Received::default(),
            passed_over: Vec::new(),
            sockets: None,
        });
        self.peers_by_id.insert(id, index);
        index
    }

    pub(super) fn peer_with_id(&mut self, id: u64) -> u32 {
        self.peers_by_id.get(&id).copied().unwrap_or_else(|| self.add_peer(id, false))
    }

    #[inline(always)]
    pub(super) fn peer(&mut self, endpoint: Endpoint) -> Result<&mut Peer> {
        self.peers.get_mut(endpoint.peer as usize).filter(|peer| peer.endpoint == endpoint).ok_or_else(stale)
    }

    /// The link on which an endpoint sends, if it has one.
    #[inline(always)]
    pub(super) fn tx(&self, endpoint: Endpoint) -> u32 {
        self.peers.get(endpoint.peer as usize).filter(|peer| peer.endpoint == endpoint).map_or(NONE, |peer| peer.tx)
    }

    #[inline(always)]
    pub(super) fn link(&mut self, link: u32) -> &mut Link {
        &mut self.links[link as usize]
    }

    pub(super) fn add_link(&mut self, peer: u32, lane: usize, wire: uct::Endpoint, welcome: bool) -> u32 {
        let index = self.links.vacant_key() as u32;
        let owner = &mut self.peers[peer as usize];
        owner.links.push(index);
        (owner.gone, owner.took_leave, owner.was_left) = (false, false, false);
        if owner.tx == NONE && owner.failure.is_none() {
            owner.tx = index;
        }
        self.links.insert(Link {
            lane,
            wire,
            fast_below: 0,
            credit: credit::Credit::default(),
            twin: Twin::default(),
            peer,
            source: owner.endpoint,
            source_id: owner.id,
            control: VecDeque::new(),
            queue: VecDeque::new(),
            bulk: VecDeque::new(),
            stream_sends: VecDeque::new(),
            spent_offers: Vec::new(),
            inbound: HashMap::default(),
            data_frames: 0,
            active: 0,
            listed: false,
            welcome,
            unflushed: false,
            stream_credit: limits::STREAM_WINDOW,
            stream_unreturned: 0,
            closing: None,
            close_is_blocked: false,
            released_here: false,
            released_there: false,
            moved: false,
            in_doubt: None,
        });
        self.budget.open_window();
        self.route(lane, wire, index);
        self.set_gate(index);
        index
    }

    pub(super) fn route(&mut self, lane: usize, wire: uct::Endpoint, link: u32) {
        let links = &mut self.lanes[lane].links;
        links.resize(links.len().max(wire.index() + 1), NONE);
        links[wire.index()] = link;
    }

    /// Opens the fast path if nothing is in its way, and closes it otherwise.
    pub(super) fn set_gate(&mut self, index: u32) {
        let link = &mut self.links[index as usize];
        let lane = &mut self.lanes[link.lane];
        link.fast_below = if link.welcome && link.queue.is_empty() { lane.table.single_frame_below() } else { 0 };
        if link.welcome && !std::mem::replace(&mut lane.table_shown, true) && *self.context.settings().protocol_info() {
            crate::worker::report(format_args!(
                "rucx: protocols of tagged and active messages on {}\n{}",
                lane.stats.transport, lane.table
            ));
        }
    }

    /// Lists a link as having something to send.
    pub(super) fn stir(&mut self, link: u32) {
        self.untried = true;
        if !std::mem::replace(&mut self.link(link).listed, true) {
            self.sending.push(link);
        }
    }

    pub(super) fn notify(&mut self, link: u32, note: Control) {
        self.link(link).control.push_back(note);
        self.stir(link);
    }

    /// Closes a link's transport endpoint, once the transport is free.
    pub(super) fn discard_wire(&mut self, link: u32, orderly: bool) {
        let Link { lane, wire, .. } = *self.link(link);
        self.route(lane, wire, NONE);
        self.posted.likely = NONE;
        self.discarded.push((lane, wire, orderly));
    }

    /// Removes a link, and ends everything on it with `error`.
    pub(super) fn remove_link(&mut self, index: u32, error: &Error, orderly: bool) {
        for inbound in std::mem::take(&mut self.link(index).inbound).into_values() {
            self.fail_inbound(inbound, error);
        }
        if self.link(index).active > 0 {
            for id in self.slots.find(|slot| slot.link == index) {
                self.finish(id, Err(error.clone()));
            }
        }
        self.discard_wire(index, orderly);
        let link = self.links.remove(index as usize);
        link.in_doubt.iter().for_each(|&(until, _)| self.timers.remove(until, Timer::Doubt(index)));
        if let Some(closing) = link.closing {
            let request = closing.request;
            self.finish(request, closing.result_of_end(error, link.unflushed));
        }
        self.budget.close_window(index, &link.credit);
        self.sending.retain(|&other| other != index);
        self.closing.retain(|&other| other != index);
        let peer = &mut self.peers[link.peer as usize];
        peer.links.retain(|&other| other != index);
        peer.stream.link.take_if(|newest| *newest == index);
        if peer.tx == index {
            peer.tx = NONE;
        }
    }

    /// A link has ended with `PeerFailed`. What looks like a crash may be the exit of a peer whose leave is still
    /// unread on another link, so the verdict waits for that one.
    #[cold]
    pub(super) fn on_failed(&mut self, index: u32, error: Error) {
        let peer = &self.peers[self.links[index as usize].peer as usize];
        let others = peer.links.iter().copied().filter(|&other| other != index);
        let (doubted, live): (Vec<_>, Vec<_>) =
            others.partition(|&other| self.links[other as usize].in_doubt.is_some());
        if !peer.took_leave && !live.is_empty() {
            let until = Instant::now() + DOUBT;
            self.link(index).in_doubt = Some((until, error));
            return self.set_timer(until, Timer::Doubt(index));
        }
        doubted.into_iter().for_each(|other| self.end_doubt(other));
        self.end_link(index, error);
    }

    pub(super) fn end_doubt(&mut self, index: u32) {
        if let Some((until, error)) = self.link(index).in_doubt.take() {
            self.timers.remove(until, Timer::Doubt(index));
            self.end_link(index, error);
        }
    }

    /// The transport, or the peer's conduct, has ended a link.
    #[cold]
    pub(super) fn end_link(&mut self, index: u32, error: Error) {
        let Link { peer, released_here, unflushed, .. } = *self.link(index);
        let error = self.peers[peer as usize].explain(error);
        if matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Exhausted) {
            tracing::warn!("a connection is given up: {error}");
        }
        let vital = self.peers[peer as usize].tx == index && !released_here;
        self.remove_link(index, &error, error.kind() == ErrorKind::PeerClosed);
        if vital {
            self.peers[peer as usize].lost_puts = unflushed;
            self.fail_peer(peer, error);
        } else {
            self.review_peer(peer);
        }
    }

    pub(super) fn fail_peer(&mut self, index: u32, error: Error) {
        tracing::debug!("peer {:016x}: {error}", self.peers[index as usize].id);
        self.peers[index as usize].failure.get_or_insert(error);
        self.review_peer(index);
    }

    /// Decides what becomes of a peer that may have lost its last link or hold.
    pub(super) fn review_peer(&mut self, index: u32) {
        let peer = &mut self.peers[index as usize];
        if !peer.links.is_empty() {
            return;
        }
        if peer.failure.is_some() && !peer.gone && peer.holds > 0 && !peer.met_at_listener {
            // It may have connected to us just before it ended, with messages that receives wait for.
            let endpoint = peer.endpoint;
            self.set_timer(Instant::now(), Timer::Departure(endpoint));
        } else {
            self.see_off(index);
        }
    }

    /// Ends what waits for a peer that has no links, and forgets the peer if nobody holds it.
    pub(super) fn see_off(&mut self, index: u32) {
        let peer = &mut self.peers[index as usize];
        let (endpoint, held) = (peer.endpoint, peer.holds > 0);
        if !peer.links.is_empty() || (held && peer.failure.is_none()) {
            return;
        }
        // Its leave may have come on another link than the one that ended first.
        peer.failure = peer.failure.take().map(|error| peer.explain(error));
        let error = peer.failure.clone().unwrap_or(ErrorKind::PeerClosed.into());
        if !std::mem::replace(&mut peer.gone, true) && held && !self.ended.contains(&endpoint) {
            self.ended.push_back(endpoint);
        }
        self.feed_stream(index);
        self.end_receives(index, &error);
        let peer = &self.peers[index as usize];
        // Unread stream bytes wait for whoever connects to this address later.
        if !held && (peer.stream.is_empty() || peer.met_at_listener) {
            self.peers_by_id.remove(&peer.id);
            self.peers.remove(index as usize);
        }
    }

    /// Ends the receives that name a peer.
    pub(super) fn end_receives(&mut self, index: u32, error: &Error) {
        let peer = &mut self.peers[index as usize];
        let source = peer.id;
        let mut waiting = Vec::from(peer.stream.receives.clone());
        if std::mem::take(&mut peer.awaited) {
            waiting.extend(self.slots.find(|slot| matches!(slot.op, Op::Posted) && slot.pattern.source == source));
        }
        // One that has matched goes on, but must not wait again if its message is withdrawn.
        if self.peers[index as usize].links.iter().any(|&link| self.links[link as usize].active > 0) {
            for id in self.slots.find(|slot| matches!(slot.op, Op::Receiving(_)) && slot.pattern.source == source) {
                self.slots.at(id).order = 0;
            }
        }
        waiting.into_iter().for_each(|id| self.withdraw_receive(id, error.clone()));
    }

    /// Makes a peer's old handles stale.
    pub(super) fn renew_endpoint(&mut self, index: u32) {
        let peer = &mut self.peers[index as usize];
        self.ended.retain(|&other| other != peer.endpoint);
        peer.endpoint = new_endpoint(index);
        peer.links.iter().for_each(|&link| self.links[link as usize].source = peer.endpoint);
    }
}
