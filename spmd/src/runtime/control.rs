//! The control messages by which ranks turn a wait that cannot end into an error.
//!
//! A member whose collective fails *revokes* it, and all later ones of the team, at every member:
//! most of them wait for a live peer, who will now never send.
//!
//! A wait that has stalled *queries* the peers that it waits for. One who started a different
//! collective says that it *differs*. One who is finishing the job says that it has *left*; that
//! message follows all its others, so whatever is still unmatched never will be.

use ucp::{Buffer, Operations};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::peers::{Peers, am_id};
use crate::error::Error;
use crate::membership::Traffic;

/// Names one collective at one member.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct CollectiveId {
    pub sequence: u64,
    pub channel: u32,
    pub signature: u32,
}

impl CollectiveId {
    /// What all members of one collective have in common.
    #[inline]
    pub fn digest(self) -> u64 {
        self.sequence << 32 | u64::from(self.signature)
    }

    /// Whether the sequence number is a place in its team's order. Those of subsets are not.
    pub fn is_ordered(self) -> bool {
        self.channel & 3 == Traffic::Collective as u32
    }

    /// Whether both are one call of one team, whatever the arguments.
    pub fn is_same_call(self, other: CollectiveId) -> bool {
        (self.channel, self.sequence) == (other.channel, other.sequence)
    }

    /// Whether revoking `self` also fails `other`.
    pub fn covers(self, other: CollectiveId) -> bool {
        self.is_same_call(other) || self.is_ordered() && self.channel == other.channel && self.sequence < other.sequence
    }
}

/// Collectives are named in the receiver's terms.
#[derive(Clone, Debug)]
pub(super) enum Control {
    /// `reply_to` is the sender's own channel. A query about a tagged message has the default id.
    Query {
        id: CollectiveId,
        from: usize,
        reply_to: u32,
    },
    Left(usize),
    Differs(CollectiveId),
    Revoke(CollectiveId, Error),
    /// Only ends a sleep.
    Wake,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    id: CollectiveId,
    kind: u32,
    /// The sender, or in a revocation the rank at fault.
    rank: u32,
    reply_to: u64,
}

const _: () = assert!(size_of::<Header>() == 32);

mod kind {
    pub const QUERY: u32 = 0;
    pub const LEFT: u32 = 1;
    pub const DIFFERS: u32 = 2;
    pub const REVOKE_MISMATCH: u32 = 3;
    pub const REVOKE_PANIC: u32 = 4;
    pub const REVOKE_LEFT: u32 = 5;
    pub const REVOKE_FAILED: u32 = 6;
    pub const WAKE: u32 = 7;
}

impl Control {
    fn encode(&self, sender: usize) -> Header {
        let none = CollectiveId::default();
        let (kind, id, rank, reply_to) = match *self {
            Control::Query { id, from, reply_to } => (kind::QUERY, id, from, reply_to),
            Control::Left(rank) => (kind::LEFT, none, rank, 0),
            Control::Differs(id) => (kind::DIFFERS, id, sender, 0),
            Control::Revoke(id, Error::CollectiveMismatch) => (kind::REVOKE_MISMATCH, id, sender, 0),
            Control::Revoke(id, Error::OperationPanicked(rank)) => (kind::REVOKE_PANIC, id, rank, 0),
            Control::Revoke(id, Error::RankLeft(rank)) => (kind::REVOKE_LEFT, id, rank, 0),
            Control::Revoke(id, Error::RankFailed(rank)) => (kind::REVOKE_FAILED, id, rank, 0),
            Control::Revoke(id, _) => (kind::REVOKE_FAILED, id, sender, 0),
            Control::Wake => (kind::WAKE, none, sender, 0),
        };
        Header { id, kind, rank: rank as u32, reply_to: reply_to.into() }
    }

    /// Reads a message of a job of `size` ranks.
    pub fn decode(bytes: &[u8], size: usize) -> Option<Control> {
        let Header { id, kind, rank, reply_to } = Header::read_from_bytes(bytes).ok()?;
        let rank = Some(rank as usize).filter(|&rank| rank < size)?;
        Some(match kind {
            kind::QUERY => Control::Query { id, from: rank, reply_to: reply_to as u32 },
            kind::LEFT => Control::Left(rank),
            kind::DIFFERS => Control::Differs(id),
            kind::WAKE => Control::Wake,
            kind::REVOKE_MISMATCH => Control::Revoke(id, Error::CollectiveMismatch),
            kind::REVOKE_PANIC => Control::Revoke(id, Error::OperationPanicked(rank)),
            kind::REVOKE_LEFT => Control::Revoke(id, Error::RankLeft(rank)),
            _ => Control::Revoke(id, Error::RankFailed(rank)),
        })
    }

    pub fn send(&self, worker: &mut Operations, peers: &Peers, to: usize) {
        let header = self.encode(peers.rank());
        // If the peer is dead, it needs no message.
        let request = worker.am_send(peers.endpoint(to), am_id::CONTROL, header.as_bytes(), Buffer::empty());
        worker.release(request);
    }
}

/// Counts the checks for stalls that an operation has lived through.
#[derive(Default)]
pub(super) struct Backoff(u32);

impl Backoff {
    /// Counts a check. Queries come after 2, 4, 8 and so on, then every 64, so that a rank that
    /// computes for hours does not come back to a flood of them.
    pub fn is_time_to_query(&mut self) -> bool {
        self.0 += 1;
        self.0 >= 2 && (self.0.is_power_of_two() || self.0.is_multiple_of(64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: CollectiveId = CollectiveId { sequence: 7, channel: 5, signature: 9 };

    #[test]
    fn each_message_survives_the_wire() {
        let reasons =
            [Error::CollectiveMismatch, Error::OperationPanicked(2), Error::RankLeft(2), Error::RankFailed(2)];
        let others =
            [Control::Query { id: ID, from: 1, reply_to: 13 }, Control::Left(1), Control::Differs(ID), Control::Wake];
        for message in reasons.map(|reason| Control::Revoke(ID, reason)).into_iter().chain(others) {
            let decoded = Control::decode(message.encode(1).as_bytes(), 3).unwrap();
            assert_eq!(format!("{decoded:?}"), format!("{message:?}"));
        }
    }

    #[test]
    fn any_other_reason_names_the_sender() {
        let header = Control::Revoke(ID, Error::Finished).encode(1);
        assert!(matches!(Control::decode(header.as_bytes(), 2), Some(Control::Revoke(ID, Error::RankFailed(1)))));
        assert!(Control::decode(header.as_bytes(), 1).is_none(), "that rank is outside the job");
        assert!(Control::decode(&header.as_bytes()[1..], 2).is_none());
    }

    #[test]
    fn queries_become_rare() {
        let mut backoff = Backoff::default();
        let queries: Vec<_> = (1..=200).filter(|_| backoff.is_time_to_query()).collect();
        assert_eq!(queries, [2, 4, 8, 16, 32, 64, 128, 192]);
    }
}
