//! The notices by which ranks turn a wait that cannot end into an error.
//!
//! A member whose collective fails *revokes* it, and all later ones of the team, at every member:
//! most of them wait for a live peer, who will now never send.
//!
//! A wait that has stalled *asks* the peers that it waits for. One who started a different
//! collective answers with a revocation. One who is finishing the job says that it has *left*; that
//! notice follows all its messages, so whatever is still unmatched never will be.

use std::collections::HashMap;
use std::mem;
use std::time::{Duration, Instant};

use ucp::{Buffer, Operations};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::state::{Purpose, State};
use super::{Peers, am_id};
use crate::Error;
use crate::team::roster::{Lane, Roster};

/// How often a wait looks for stalled operations.
pub(super) const SWEEP: Duration = Duration::from_millis(500);
/// How many collectives a rank remembers after they have ended.
const HISTORY: usize = 256;

/// Names one collective at one member.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Label {
    pub sequence: u64,
    pub channel: u32,
    pub signature: u32,
}

impl Label {
    /// What all members of one collective have in common.
    pub fn digest(self) -> u64 {
        self.sequence << 32 | u64::from(self.signature)
    }

    /// Whether revoking `self` also fails `other`. Subsets' sequence numbers have no order.
    fn covers(self, other: Label) -> bool {
        let ordered = self.channel & 3 == Lane::Collective as u32;
        self.channel == other.channel && (self.sequence == other.sequence || ordered && self.sequence < other.sequence)
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Notice {
    /// In the receiver's terms.
    label: Label,
    kind: u32,
    /// The sender, or in a revocation the rank at fault.
    rank: u32,
    /// In a question, the sender's own channel.
    reply_to: u64,
}

mod kind {
    pub const ASK: u32 = 0;
    pub const LEFT: u32 = 1;
    /// The answer to a question about a collective that differs here.
    pub const DIFFERS: u32 = 2;
    pub const REVOKE_MISMATCH: u32 = 3;
    pub const REVOKE_PANIC: u32 = 4;
    pub const REVOKE_LEFT: u32 = 5;
    pub const REVOKE_FAILED: u32 = 6;
    /// Only ends a sleep.
    pub const WAKE: u32 = 7;
}

#[derive(Default)]
pub(super) struct Control {
    pub inbox: Vec<Notice>,
    /// Whether this rank will make no more calls.
    pub leaving: bool,
    revoked: HashMap<u32, Vec<(Label, Error)>>,
    history: Vec<Label>,
    started: usize,
    swept: Option<Instant>,
}

fn send(worker: &mut Operations, peers: &Peers, to: usize, notice: Notice) {
    // If the peer is dead, it needs no notice.
    let request = worker.am_send(peers.endpoints[to], am_id::NOTICE, notice.as_bytes(), Buffer::empty());
    worker.release(request);
}

pub(super) fn wake(worker: &mut Operations, peers: &Peers, to: usize) {
    send(worker, peers, to, Notice { label: Label::default(), kind: kind::WAKE, rank: 0, reply_to: 0 });
}

/// Counts a sweep. Asks come after 2, 4, 8 and so on, then every 64, so that a rank that computes
/// for hours does not come back to a flood of them.
fn is_time_to_ask(age: &mut u32) -> bool {
    *age += 1;
    *age >= 2 && (age.is_power_of_two() || age.is_multiple_of(64))
}

impl Control {
    /// Remembers a collective, and says why it must fail if it is revoked already.
    #[inline]
    pub fn note_start(&mut self, label: Label) -> Option<Error> {
        match self.history.get_mut(self.started % HISTORY) {
            Some(oldest) => *oldest = label,
            None => self.history.push(label),
        }
        self.started += 1;
        let revoked = self.revoked.get(&label.channel)?;
        revoked.iter().find(|(from, _)| from.covers(label)).map(|(_, reason)| reason.clone())
    }

    pub fn revoke(&mut self, worker: &mut Operations, peers: &Peers, roster: &Roster, label: Label, reason: &Error) {
        let (kind, rank) = match *reason {
            Error::CollectiveMismatch => (kind::REVOKE_MISMATCH, 0),
            Error::OperationPanicked(rank) => (kind::REVOKE_PANIC, rank),
            Error::RankLeft(rank) => (kind::REVOKE_LEFT, rank),
            Error::RankFailed(rank) => (kind::REVOKE_FAILED, rank),
            _ => (kind::REVOKE_FAILED, peers.rank),
        };
        self.remember(label, reason);
        for member in &roster.members {
            let label = Label { channel: member.channel(roster.lane), ..label };
            let notice = Notice { label, kind, rank: rank as u32, reply_to: 0 };
            match member.rank as usize {
                to if to == peers.rank => self.inbox.push(notice),
                to => send(worker, peers, to, notice),
            }
        }
    }

    fn remember(&mut self, label: Label, reason: &Error) {
        let known = self.revoked.entry(label.channel).or_default();
        if !known.iter().any(|(from, _)| from.covers(label)) {
            known.push((label, reason.clone()));
        }
    }
}

impl State {
    /// Tells whether there were any.
    pub(super) fn read_notices(&mut self, worker: &mut Operations) -> bool {
        if self.control.inbox.is_empty() {
            return false;
        }
        for notice in mem::take(&mut self.control.inbox) {
            if (notice.rank as usize) < self.peers.endpoints.len() {
                self.read(worker, notice);
            }
        }
        true
    }

    fn read(&mut self, worker: &mut Operations, notice: Notice) {
        let (label, rank) = (notice.label, notice.rank as usize);
        let same = |other: &Label| (other.channel, other.sequence) == (label.channel, label.sequence);
        let mut runs = self.collectives.active.iter_mut().map(|(_, run)| run);
        let reason = match notice.kind {
            kind::ASK => {
                let mine = runs.map(|run| run.label).chain(self.control.history.iter().copied()).find(same);
                let kind = match mine.filter(|_| label.channel & 3 == Lane::Collective as u32) {
                    Some(mine) if mine.signature != label.signature => kind::DIFFERS,
                    _ if self.control.leaving && !self.collectives.active.iter().any(|(_, run)| same(&run.label)) => {
                        kind::LEFT
                    }
                    _ => return,
                };
                let label = Label { channel: notice.reply_to as u32, ..label };
                return send(
                    worker,
                    &self.peers,
                    rank,
                    Notice { label, kind, rank: self.peers.rank as u32, reply_to: 0 },
                );
            }
            kind::DIFFERS => {
                return runs.find(|run| same(&run.label)).map_or((), |run| run.fail(worker, Error::CollectiveMismatch));
            }
            kind::LEFT => {
                // The barrier that ends the job is the one call that it still makes.
                runs.filter(|run| run.roster.me().context != super::context::FINISH)
                    .for_each(|run| run.desert(worker, &self.peers, rank));
                let matched = |purpose| matches!(purpose, Purpose::Send | Purpose::Receive);
                let reason = Error::RankLeft(rank);
                return self.stop_flights(
                    worker,
                    |flight| flight.peer == Some(rank) && matched(flight.purpose),
                    Some(&reason),
                );
            }
            kind::WAKE => return,
            kind::REVOKE_MISMATCH => Error::CollectiveMismatch,
            kind::REVOKE_PANIC => Error::OperationPanicked(rank),
            kind::REVOKE_LEFT => Error::RankLeft(rank),
            _ => Error::RankFailed(rank),
        };
        runs.filter(|run| label.covers(run.label)).for_each(|run| run.stop(worker, &reason));
        self.control.remember(label, &reason);
    }

    /// Asks about the operations that have stalled, unless that was done lately.
    pub(super) fn sweep(&mut self, worker: &mut Operations) {
        let now = Instant::now();
        if self.control.swept.is_some_and(|last| now - last < SWEEP * 9 / 10) {
            return;
        }
        self.control.swept = Some(now);
        let ask = Notice { label: Label::default(), kind: kind::ASK, rank: self.peers.rank as u32, reply_to: 0 };
        for (_, run) in &mut self.collectives.active {
            if is_time_to_ask(&mut run.age) {
                for member in run.awaited(&self.peers).map(|peer| run.roster.members[peer]) {
                    let label = Label { channel: member.channel(run.roster.lane), ..run.label };
                    send(
                        worker,
                        &self.peers,
                        member.rank as usize,
                        Notice { label, reply_to: run.label.channel.into(), ..ask },
                    );
                }
            }
        }
        let matched =
            self.flights.iter_mut().filter(|(_, flight)| matches!(flight.purpose, Purpose::Send | Purpose::Receive));
        let mut ranks: Vec<_> =
            matched.filter_map(|(_, flight)| flight.peer.filter(|_| is_time_to_ask(&mut flight.age))).collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks.into_iter().for_each(|rank| send(worker, &self.peers, rank, ask));
    }
}
