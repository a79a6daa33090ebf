//! The worker's requests that are parts of counters, and the flushes that complete puts.

use std::collections::HashMap;
use std::mem;
use std::time::Instant;

use slab::Slab;
use ucp::{ErrorKind, Operations, Request};

use super::control::Backoff;
use super::counters::{CounterId, Counters, Outcome};
use super::peers::{Peers, peer_error};
use crate::error::Error;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Send,
    Receive,
    /// Anything that the target serves without a matching call.
    OneSided,
}

/// Whom the end of a request concerns.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Counter(CounterId, Purpose),
    /// The puts that this flush of a rank covers.
    Flush(usize),
}

struct Transfer {
    request: Request,
    owner: Owner,
    peer: Option<usize>,
    /// Why we stopped it.
    stopped: Option<Error>,
    backoff: Backoff,
}

impl Transfer {
    /// Whether it needs a matching call of the peer's.
    fn is_two_sided(&self) -> bool {
        matches!(self.owner, Owner::Counter(_, Purpose::Send | Purpose::Receive))
    }
}

/// The puts to one rank. One flush at a time covers all that came before it.
#[derive(Default)]
struct Unflushed {
    covered: Vec<CounterId>,
    later: Vec<CounterId>,
}

#[derive(Default)]
pub(super) struct Transfers {
    pending: Slab<Transfer>,
    unflushed: HashMap<usize, Unflushed>,
    /// Ranks that need a flush and have none under way.
    flush_due: Vec<usize>,
}

impl Transfers {
    /// Makes a request a part of a counter.
    pub fn track(
        &mut self,
        worker: &mut Operations,
        peers: &Peers,
        counters: &mut Counters,
        request: Request,
        (counter, purpose): (CounterId, Purpose),
        peer: Option<usize>,
    ) {
        counters.add_part(counter);
        self.insert(worker, peers, counters, request, Owner::Counter(counter, purpose), peer);
    }

    fn insert(
        &mut self,
        worker: &mut Operations,
        peers: &Peers,
        counters: &mut Counters,
        request: Request,
        owner: Owner,
        peer: Option<usize>,
    ) {
        let finished = worker.is_finished(&request);
        let index = self.pending.insert(Transfer { request, owner, peer, stopped: None, backoff: Backoff::default() });
        if finished {
            self.complete(worker, peers, counters, index);
        } else {
            worker.watch(&self.pending[index].request, index as u64);
        }
    }

    /// Makes the arrival of all that has been put to `rank` a part of a counter.
    pub fn track_arrival(&mut self, counters: &mut Counters, rank: usize, counter: CounterId) {
        let puts = self.unflushed.entry(rank).or_default();
        if puts.later.is_empty() && puts.covered.is_empty() {
            self.flush_due.push(rank);
        }
        if puts.later.last() != Some(&counter) {
            puts.later.push(counter);
            counters.add_part(counter);
        }
    }

    pub fn complete_finished(&mut self, worker: &mut Operations, peers: &Peers, counters: &mut Counters) {
        while let Some(token) = worker.next_finished() {
            self.complete(worker, peers, counters, token as usize);
        }
    }

    /// Tells whether any was due.
    pub fn start_flushes(&mut self, worker: &mut Operations, peers: &Peers, counters: &mut Counters) -> bool {
        let any = !self.flush_due.is_empty();
        while let Some(rank) = self.flush_due.pop() {
            let puts = self.unflushed.entry(rank).or_default();
            mem::swap(&mut puts.covered, &mut puts.later);
            let request = worker.flush(peers.endpoint(rank));
            self.insert(worker, peers, counters, request, Owner::Flush(rank), Some(rank));
        }
        any
    }

    fn complete(&mut self, worker: &mut Operations, peers: &Peers, counters: &mut Counters, index: usize) {
        let Transfer { mut request, owner, peer, stopped, .. } = self.pending.remove(index);
        let outcome = worker.test(&mut request).expect("the request has finished");
        let source = || outcome.source.and_then(|source| peers.rank_of(source));
        let result = match outcome.result {
            // The caller compares the true length with its buffer's.
            Err(error) if error.kind() != ErrorKind::Truncated => {
                Err(stopped.unwrap_or_else(|| peer_error(peer.or_else(source), error)))
            }
            _ if matches!(owner, Owner::Counter(_, Purpose::Receive)) => {
                Ok(Outcome { len: outcome.len, source: source().unwrap_or(usize::MAX), value: outcome.tag })
            }
            _ => Ok(Outcome { value: outcome.value, ..Outcome::default() }),
        };
        match owner {
            Owner::Counter(counter, _) => counters.end_part(counter, result),
            Owner::Flush(rank) => {
                let puts = self.unflushed.entry(rank).or_default();
                if !puts.later.is_empty() {
                    self.flush_due.push(rank);
                }
                puts.covered.drain(..).for_each(|counter| counters.end_part(counter, result.clone()));
            }
        }
    }

    /// Cancels the chosen requests that have not matched. They end with `reason`.
    fn cancel(&mut self, worker: &mut Operations, chosen: impl Fn(&Transfer) -> bool, reason: Option<Error>) {
        for (_, transfer) in self.pending.iter_mut().filter(|(_, transfer)| chosen(transfer)) {
            if worker.cancel(&transfer.request) == ucp::Cancel::Cancelled {
                transfer.stopped.clone_from(&reason);
            }
        }
    }

    pub fn cancel_receives(&mut self, worker: &mut Operations, counter: CounterId) {
        self.cancel(worker, |transfer| transfer.owner == Owner::Counter(counter, Purpose::Receive), None);
    }

    /// `rank` will make no more calls. What it has not matched by now, it never will.
    pub fn peer_left(&mut self, worker: &mut Operations, rank: usize) {
        let with_rank = |transfer: &Transfer| transfer.peer == Some(rank) && transfer.is_two_sided();
        self.cancel(worker, with_rank, Some(Error::RankLeft(rank)));
    }

    /// Ends every request, whatever the peers are doing.
    pub fn stop_all(&mut self, worker: &mut Operations, reason: &Error) {
        for (_, transfer) in &mut self.pending {
            transfer.stopped.get_or_insert_with(|| reason.clone());
            worker.set_deadline(&transfer.request, Instant::now());
        }
    }

    /// Counts a check for stalls, and gives the ranks that it is time to query.
    pub fn stalled_on(&mut self) -> Vec<usize> {
        let two_sided =
            self.pending.iter_mut().map(|(_, transfer)| transfer).filter(|transfer| transfer.is_two_sided());
        let mut ranks: Vec<_> =
            two_sided.filter_map(|transfer| transfer.peer.filter(|_| transfer.backoff.is_time_to_query())).collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    pub fn has_one_sided(&self) -> bool {
        !self.flush_due.is_empty() || self.pending.iter().any(|(_, transfer)| !transfer.is_two_sided())
    }

    pub fn is_empty(&self) -> bool {
        self.flush_due.is_empty() && self.pending.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::peers::single_rank;

    #[test]
    fn a_receive_stalls_on_its_source_and_fails_when_that_leaves() {
        let ((mut worker, peers), mut counters, mut transfers) =
            (single_rank(), Counters::default(), Transfers::default());
        let (counter, request) = (counters.create(), worker.tag_recv(1, vec![0; 8]));
        transfers.track(&mut worker, &peers, &mut counters, request, (counter, Purpose::Receive), Some(0));
        assert!(!transfers.is_empty() && !transfers.has_one_sided());
        assert_eq!([transfers.stalled_on(), transfers.stalled_on()], [vec![], vec![0]]);
        transfers.peer_left(&mut worker, 0);
        worker.progress();
        transfers.complete_finished(&mut worker, &peers, &mut counters);
        assert!(matches!(counters.take(counter), Some(Err(Error::RankLeft(0)))) && transfers.is_empty());
    }

    #[test]
    fn puts_to_one_rank_share_a_flush() {
        let ((mut worker, peers), mut counters, mut transfers) =
            (single_rank(), Counters::default(), Transfers::default());
        let [first, second] = [counters.create(), counters.create()];
        [first, first, second].into_iter().for_each(|counter| transfers.track_arrival(&mut counters, 0, counter));
        assert!(transfers.flush_due == [0] && transfers.has_one_sided() && !counters.is_done(first));
        assert!(transfers.start_flushes(&mut worker, &peers, &mut counters));
        let flushed = worker.wait_until(Some(std::time::Duration::from_secs(60)), |worker| {
            transfers.complete_finished(worker, &peers, &mut counters);
            transfers.is_empty().then_some(())
        });
        assert!(flushed.is_some() && counters.is_done(first) && counters.is_done(second));
    }
}
