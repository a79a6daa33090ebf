//! A rank's operations in flight. It owns the parts, and passes between them what concerns more than one.

use std::any::Any;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucp::{Operations, Request};

use super::collective::Call;
use super::collectives::Collectives;
use super::control::{CollectiveId, Control};
use super::counters::{CounterId, Counters};
use super::peers::Peers;
use super::shm::ShmRounds;
use super::transfers::{Purpose, Transfers};
use crate::error::Error;

/// How often a wait looks for stalled operations.
pub(super) const STALL_CHECK: Duration = Duration::from_millis(500);

pub(crate) struct State {
    peers: Arc<Peers>,
    counters: Counters,
    transfers: Transfers,
    collectives: Collectives,
    inbox: Vec<Control>,
    /// Whether this rank will make no more calls.
    leaving: bool,
    last_stall_check: Option<Instant>,
}

impl State {
    pub(super) fn new(peers: Arc<Peers>) -> State {
        State {
            peers,
            counters: Counters::default(),
            transfers: Transfers::default(),
            collectives: Collectives::default(),
            inbox: Vec::new(),
            leaving: false,
            last_stall_check: None,
        }
    }

    /// Runs after each of the worker's rounds of progress, and tells whether anything happened.
    pub(super) fn advance(&mut self, worker: &mut Operations) -> bool {
        while let Some((endpoint, cause)) = worker.next_ended() {
            if let Some(rank) = self.peers.rank_of(endpoint) {
                if !self.leaving {
                    tracing::warn!("rank {} has lost rank {rank}: {cause}", self.peers.rank());
                }
                self.peers.mark_dead(rank);
            }
        }
        let mut worked = !self.inbox.is_empty();
        if worked {
            mem::take(&mut self.inbox).into_iter().for_each(|message| self.handle(worker, message));
        }
        let State { peers, counters, transfers, collectives, .. } = self;
        transfers.complete_finished(worker, peers, counters);
        worked |= collectives.advance(worker, peers, counters);
        worked |= transfers.start_flushes(worker, peers, counters);
        if counters.take_any_completed() {
            peers.note_activity();
            worked = true;
        }
        worked
    }

    /// Keeps a control message for the next [`advance`](Self::advance).
    pub(super) fn receive(&mut self, header: &[u8]) {
        self.inbox.extend(Control::decode(header, self.peers.size()));
    }

    fn handle(&mut self, worker: &mut Operations, message: Control) {
        let State { peers, transfers, collectives, .. } = self;
        match message {
            Control::Query { id, from, reply_to } if collectives.differs_from(id) => {
                Control::Differs(CollectiveId { channel: reply_to, ..id }).send(worker, peers, from);
            }
            Control::Query { id, from, .. } if self.leaving && !collectives.is_running(id) => {
                Control::Left(peers.rank()).send(worker, peers, from);
            }
            Control::Query { .. } | Control::Wake => {}
            Control::Differs(id) => collectives.mismatch(worker, id),
            Control::Left(rank) => {
                collectives.peer_left(worker, rank);
                transfers.peer_left(worker, rank);
            }
            Control::Revoke(id, reason) => collectives.revoke(worker, id, &reason),
        }
    }

    /// Queries the ranks on which operations have stalled, unless that was done lately.
    pub(super) fn check_stalls(&mut self, worker: &mut Operations, now: Instant) {
        if self.last_stall_check.is_some_and(|last| now - last < STALL_CHECK * 9 / 10) {
            return;
        }
        self.last_stall_check = Some(now);
        self.collectives.query_stalled(worker, &self.peers);
        let query = Control::Query { id: CollectiveId::default(), from: self.peers.rank(), reply_to: 0 };
        self.transfers.stalled_on().into_iter().for_each(|rank| query.send(worker, &self.peers, rank));
    }

    pub fn counters(&mut self) -> &mut Counters {
        &mut self.counters
    }

    /// Makes a request a part of a counter.
    pub fn track(
        &mut self,
        worker: &mut Operations,
        request: Request,
        purpose: Purpose,
        peer: Option<usize>,
        counter: CounterId,
    ) {
        self.transfers.track(worker, &self.peers, &mut self.counters, request, (counter, purpose), peer);
    }

    /// Makes the arrival of all that has been put to `rank` a part of a counter.
    pub fn track_arrival(&mut self, rank: usize, counter: CounterId) {
        self.transfers.track_arrival(&mut self.counters, rank, counter);
    }

    /// Starts a collective. With no counter, it has succeeded already.
    #[inline]
    pub fn start_collective(&mut self, worker: &mut Operations, call: Call<'_>, blocking: bool) -> Option<CounterId> {
        self.collectives.start(worker, &self.peers, &mut self.counters, call, blocking)
    }

    #[inline]
    pub(super) fn take_migration(&mut self) -> bool {
        self.collectives.take_migration()
    }

    /// Every rank must do this between the same two collectives.
    pub fn use_shm_rounds(&mut self, rounds: ShmRounds) {
        self.collectives.use_shm_rounds(rounds);
    }

    /// Nobody will wait for the counter.
    pub(super) fn detach(&mut self, worker: &mut Operations, counter: CounterId, buffers: Box<dyn Any + Send>) {
        if self.counters.detach(counter, buffers) {
            self.transfers.cancel_receives(worker, counter);
        }
    }

    /// Ends everything in flight, whatever the peers are doing.
    pub(super) fn stop_all(&mut self, worker: &mut Operations, reason: &Error) {
        self.transfers.stop_all(worker, reason);
        self.collectives.stop_all(worker, reason);
    }

    /// Begins to tell whoever queries that this rank has left, once no collective, put, get or message is
    /// unfinished. Tagged sends and receives may be.
    pub(super) fn try_leave(&mut self) -> bool {
        let settled = self.collectives.is_empty() && !self.transfers.has_one_sided();
        self.leaving |= settled;
        settled
    }

    pub(super) fn is_idle(&self) -> bool {
        self.collectives.is_empty() && self.transfers.is_empty()
    }
}
