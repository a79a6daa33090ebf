//! What is known of the job's ranks, with no lock.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ucp::{Endpoint, ErrorKind};

use crate::error::{Error, Result, require};

/// The worker's active-message ids.
pub(crate) mod am_id {
    pub const CONTROL: u32 = 0;
    pub const USER: u32 = 1;
}

pub(crate) struct Peers {
    rank: usize,
    endpoints: Vec<Endpoint>,
    ranks: HashMap<Endpoint, usize>,
    dead: Vec<AtomicBool>,
    /// Counts handlers that have run and operations that have ended.
    activity: AtomicU64,
}

impl Peers {
    pub(super) fn new(rank: usize, endpoints: Vec<Endpoint>) -> Peers {
        Peers {
            rank,
            ranks: endpoints.iter().copied().zip(0..).collect(),
            dead: endpoints.iter().map(|_| AtomicBool::new(false)).collect(),
            endpoints,
            activity: AtomicU64::new(0),
        }
    }

    /// This process's own rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.endpoints.len()
    }

    /// The endpoint of a rank that is known to be in the job.
    #[inline]
    pub fn endpoint(&self, rank: usize) -> Endpoint {
        self.endpoints[rank]
    }

    /// Checks that a rank is in the job and not known to be dead.
    pub fn live_endpoint(&self, rank: usize) -> Result<Endpoint> {
        require!(rank < self.size(), "rank {rank} is not in a job of {}", self.size());
        // Relaxed: it guards no data.
        if self.dead[rank].load(Ordering::Relaxed) { Err(Error::RankFailed(rank)) } else { Ok(self.endpoints[rank]) }
    }

    pub fn rank_of(&self, endpoint: Endpoint) -> Option<usize> {
        self.ranks.get(&endpoint).copied()
    }

    pub(super) fn mark_dead(&self, rank: usize) {
        // Relaxed: it guards no data.
        self.dead[rank].store(true, Ordering::Relaxed);
    }

    /// The caller holds the worker's lock, so it is the only writer.
    pub fn note_activity(&self) {
        // Release: pairs with `activity`, whose caller then reads what a handler wrote.
        self.activity.store(self.activity.load(Ordering::Relaxed) + 1, Ordering::Release);
    }

    pub(super) fn activity(&self) -> u64 {
        // Acquire: pairs with `note_activity`.
        self.activity.load(Ordering::Acquire)
    }
}

/// Names the rank, if the error means that it is gone.
pub(crate) fn peer_error(rank: Option<usize>, error: ucp::Error) -> Error {
    match (rank, error.kind()) {
        (Some(rank), ErrorKind::PeerFailed | ErrorKind::PeerClosed | ErrorKind::Unreachable) => Error::RankFailed(rank),
        _ => Error::Transport(error),
    }
}

/// A worker, as the only rank of a job.
#[cfg(test)]
pub(super) fn single_rank() -> (ucp::Worker, Peers) {
    let settings = ucp::Settings::default().with("UCX_TLS", "self").unwrap();
    let mut worker = ucp::Context::new(settings).unwrap().worker().build().unwrap();
    let address = worker.address();
    let peers = Peers::new(0, vec![worker.connect(&address).unwrap()]);
    (worker, peers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dead_or_unknown_rank_has_no_live_endpoint() {
        let (_worker, peers) = single_rank();
        assert_eq!(peers.rank_of(peers.live_endpoint(0).unwrap()), Some(0));
        assert!(matches!(peers.live_endpoint(1), Err(Error::BadArgument(_))));
        peers.mark_dead(0);
        assert!(matches!(peers.live_endpoint(0), Err(Error::RankFailed(0))));
    }

    #[test]
    fn only_the_loss_of_a_known_peer_names_a_rank() {
        assert!(matches!(peer_error(Some(3), ErrorKind::PeerClosed.into()), Error::RankFailed(3)));
        assert!(matches!(peer_error(None, ErrorKind::PeerClosed.into()), Error::Transport(_)));
        assert!(matches!(peer_error(Some(3), ErrorKind::InvalidKey.into()), Error::Transport(_)));
    }
}
