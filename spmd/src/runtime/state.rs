//! A rank's operations in flight.
//!
//! A *tally* counts the unfinished parts of whatever someone may wait for: an event, a blocking
//! call, or a thread's implicit operations of one kind. A part is a request of the worker, a put
//! that awaits a flush, or a collective.

use std::any::Any;
use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, ThreadId};
use std::time::Instant;

use slab::Slab;
use ucp::{ErrorKind, Operations, Request};

use super::Peers;
use super::collective::Collectives;
use super::control::Control;
use crate::{Error, Implicit, Result};

/// Names a tally.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ticket(usize);

/// What a receive or an atomic operation gave.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outcome {
    pub len: usize,
    pub source: usize,
    /// The tag, or the previous value.
    pub value: u64,
}

struct Tally {
    remaining: usize,
    /// Keeps the first error.
    result: Result<Outcome>,
    /// The buffers of a dropped event, which must outlive its parts.
    orphan: Option<Box<dyn Any + Send>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Send,
    Receive,
    /// Anything that the target serves without a matching call.
    Served,
    Flush,
}

pub(super) struct Flight {
    request: Request,
    pub purpose: Purpose,
    pub peer: Option<usize>,
    ticket: Option<Ticket>,
    /// Why we stopped it.
    stopped: Option<Error>,
    /// The sweeps that it has lived through.
    pub age: u32,
}

/// The puts to one rank. One flush at a time covers all that came before it.
#[derive(Default)]
struct Unflushed {
    covered: Vec<Ticket>,
    later: Vec<Ticket>,
}

pub(crate) struct State {
    pub(super) peers: Arc<Peers>,
    tallies: Slab<Tally>,
    pub(super) flights: Slab<Flight>,
    unflushed: HashMap<usize, Unflushed>,
    /// Ranks that need a flush and have none under way.
    flush_due: Vec<usize>,
    /// Each thread's implicit tallies. The empty kind stands for its open access region.
    implicit: HashMap<(ThreadId, Implicit), Ticket>,
    pub(super) collectives: Collectives,
    pub(super) control: Control,
    /// Whether a tally has ended since the last round.
    news: bool,
}

impl State {
    pub(super) fn new(peers: Arc<Peers>) -> State {
        State {
            peers,
            tallies: Slab::new(),
            flights: Slab::new(),
            unflushed: HashMap::new(),
            flush_due: Vec::new(),
            implicit: HashMap::new(),
            collectives: Collectives::default(),
            control: Control::default(),
            news: false,
        }
    }

    /// Runs after each of the worker's rounds of progress, and tells whether anything happened.
    pub(super) fn advance(&mut self, worker: &mut Operations) -> bool {
        while let Some((endpoint, cause)) = worker.next_ended() {
            if let Some(&rank) = self.peers.ranks.get(&endpoint) {
                if !self.control.leaving {
                    tracing::warn!("rank {} has lost rank {rank}: {cause}", self.peers.rank);
                }
                // Relaxed: it guards no data.
                self.peers.dead[rank].store(true, Ordering::Relaxed);
            }
        }
        let mut worked = self.read_notices(worker);
        while let Some(token) = worker.next_finished() {
            self.land(worker, token as usize);
        }
        worked |= self.advance_collectives(worker);
        while let Some(rank) = self.flush_due.pop() {
            let puts = self.unflushed.entry(rank).or_default();
            mem::swap(&mut puts.covered, &mut puts.later);
            let request = worker.flush(self.peers.endpoints[rank]);
            self.track(worker, request, Purpose::Flush, Some(rank), None);
            worked = true;
        }
        if mem::take(&mut self.news) {
            self.peers.note_activity();
            worked = true;
        }
        worked
    }

    pub fn tally(&mut self) -> Ticket {
        Ticket(self.tallies.insert(Tally { remaining: 0, result: Ok(Outcome::default()), orphan: None }))
    }

    /// The calling thread's tally for implicit operations of one kind.
    pub fn implicit_tally(&mut self, kind: Implicit) -> Ticket {
        let thread = thread::current().id();
        let known = [Implicit::empty(), kind].into_iter().find_map(|kind| self.implicit.get(&(thread, kind)));
        known.copied().unwrap_or_else(|| {
            let ticket = self.tally();
            self.implicit.insert((thread, kind), ticket);
            ticket
        })
    }

    /// The same, if it exists. With `take`, later operations get a new one.
    pub fn find_implicit(&mut self, kind: Implicit, take: bool) -> Option<Ticket> {
        let key = (thread::current().id(), kind);
        if take { self.implicit.remove(&key) } else { self.implicit.get(&key).copied() }
    }

    pub(super) fn add_part(&mut self, ticket: Ticket) {
        self.tallies[ticket.0].remaining += 1;
    }

    pub(super) fn end_part(&mut self, ticket: Ticket, result: Result<Outcome>) {
        let tally = &mut self.tallies[ticket.0];
        if tally.result.is_ok() {
            tally.result = result;
        }
        tally.remaining -= 1;
        if tally.remaining == 0 {
            self.news = true;
            if tally.orphan.is_some() {
                self.tallies.remove(ticket.0);
            }
        }
    }

    pub fn is_done(&self, ticket: Ticket) -> bool {
        self.tallies[ticket.0].remaining == 0
    }

    /// Ends the tally and gives its result, if it is done.
    pub fn take(&mut self, ticket: Ticket) -> Option<Result<Outcome>> {
        self.is_done(ticket).then(|| self.tallies.remove(ticket.0).result)
    }

    /// Nobody will wait for the tally.
    pub(super) fn abandon(&mut self, worker: &mut Operations, ticket: Ticket, buffers: Box<dyn Any + Send>) {
        if self.take(ticket).is_none() {
            self.tallies[ticket.0].orphan = Some(buffers);
            self.stop_flights(
                worker,
                |flight| flight.purpose == Purpose::Receive && flight.ticket == Some(ticket),
                None,
            );
        }
    }

    /// Makes a request a part of a tally.
    pub fn track(
        &mut self,
        worker: &mut Operations,
        request: Request,
        purpose: Purpose,
        peer: Option<usize>,
        ticket: Option<Ticket>,
    ) {
        ticket.inspect(|&ticket| self.add_part(ticket));
        let finished = worker.is_finished(&request);
        let index = self.flights.insert(Flight { request, purpose, peer, ticket, stopped: None, age: 0 });
        if finished { self.land(worker, index) } else { worker.watch(&self.flights[index].request, index as u64) }
    }

    /// Makes the arrival of all that has been put to `rank` a part of a tally.
    pub fn track_arrival(&mut self, rank: usize, ticket: Ticket) {
        let puts = self.unflushed.entry(rank).or_default();
        if puts.later.is_empty() && puts.covered.is_empty() {
            self.flush_due.push(rank);
        }
        if puts.later.last() != Some(&ticket) {
            puts.later.push(ticket);
            self.add_part(ticket);
        }
    }

    fn land(&mut self, worker: &mut Operations, index: usize) {
        let Flight { mut request, purpose, peer, ticket, stopped, .. } = self.flights.remove(index);
        let outcome = worker.test(&mut request).expect("the request has finished");
        let result = match outcome.result {
            // The caller compares the true length with its buffer's.
            Err(error) if error.kind() != ErrorKind::Truncated => {
                let source = outcome.source.and_then(|source| self.peers.ranks.get(&source).copied());
                Err(stopped.unwrap_or_else(|| self.peers.blame(peer.or(source), error)))
            }
            _ if purpose == Purpose::Receive => {
                let source = outcome.source.and_then(|source| self.peers.ranks.get(&source).copied());
                Ok(Outcome { len: outcome.len, source: source.unwrap_or(usize::MAX), value: outcome.tag })
            }
            _ => Ok(Outcome { value: outcome.value, ..Outcome::default() }),
        };
        if let (Purpose::Flush, Some(rank)) = (purpose, peer) {
            let puts = self.unflushed.entry(rank).or_default();
            if !puts.later.is_empty() {
                self.flush_due.push(rank);
            }
            for ticket in mem::take(&mut puts.covered) {
                self.end_part(ticket, result.clone());
            }
        } else if let Some(ticket) = ticket {
            self.end_part(ticket, result);
        }
    }

    /// Cancels the chosen requests that have not matched. They end with `reason`.
    pub(super) fn stop_flights(
        &mut self,
        worker: &mut Operations,
        chosen: impl Fn(&Flight) -> bool,
        reason: Option<&Error>,
    ) {
        for (_, flight) in self.flights.iter_mut().filter(|(_, flight)| chosen(flight)) {
            if worker.cancel(&flight.request) == ucp::Cancel::Cancelled {
                flight.stopped = reason.cloned();
            }
        }
    }

    /// Ends everything in flight, whatever the peers are doing.
    pub(super) fn stop_everything(&mut self, worker: &mut Operations, reason: &Error) {
        for (_, flight) in &mut self.flights {
            flight.stopped.get_or_insert_with(|| reason.clone());
            worker.set_deadline(&flight.request, Instant::now());
        }
        self.stop_collectives(worker, reason);
    }

    /// Whether no collective, put, get or message is unfinished. Tagged sends and receives may be.
    pub(super) fn is_settled(&self) -> bool {
        let matched = |flight: &Flight| matches!(flight.purpose, Purpose::Send | Purpose::Receive);
        self.collectives.is_idle()
            && self.flush_due.is_empty()
            && self.flights.iter().all(|(_, flight)| matched(flight))
    }
}
