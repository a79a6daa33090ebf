//! Who is in a team, and how its messages are kept apart from all others.
//!
//! Every rank numbers its own teams, with a counter that never repeats: the *context*. Members
//! learn each other's contexts when a team is made, and a message carries its receiver's. So making
//! a team needs no agreement on a number, and a late message cannot reach a later team.
//!
//! ```text
//!             63      34 33  32 31       12 11        0
//! tagged:    | context | lane |       user's tag       |
//! otherwise: | context | lane |  sequence  | signature |
//! ```

use std::sync::atomic::{AtomicU64, Ordering};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::schedule::{Place, Side};

pub(crate) const CONTEXTS: u64 = 1 << 30;
pub(crate) const SIGNATURE_MASK: u64 = (1 << 12) - 1;

#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Member {
    /// In the job.
    pub rank: u32,
    pub context: u32,
}

/// The kinds of traffic that share a context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lane {
    Tagged,
    Collective,
    /// Collectives among a part of the team, which make new teams.
    Subset,
}

impl Member {
    /// The upper half of the tags of messages to this member.
    pub fn channel(self, lane: Lane) -> u32 {
        self.context << 2 | lane as u32
    }

    pub fn tag(self, lane: Lane, low: u32) -> u64 {
        u64::from(self.channel(lane)) << 32 | u64::from(low)
    }
}

#[derive(Debug)]
pub(crate) struct Roster {
    /// Both sides of an inter-team, in an order that all members share.
    pub members: Vec<Member>,
    pub place: Place,
    /// Where its collectives travel.
    pub lane: Lane,
    sequence: AtomicU64,
}

impl Roster {
    /// The roster of the job's rank `me`, who is in one of the `sides`. The second is empty except
    /// in an inter-team.
    pub fn new(me: usize, sides: [Vec<Member>; 2]) -> Roster {
        let first = Side { first: 0, size: sides[0].len() };
        let second = Side { first: first.size, size: sides[1].len() };
        let members = sides.concat();
        let index = members.iter().position(|member| member.rank as usize == me);
        let index = index.expect("a rank makes only the teams that it is in");
        let (local, remote) = if index < first.size { (first, second) } else { (second, first) };
        let place = Place { rank: index - local.first, local, remote: (remote.size != 0).then_some(remote) };
        Roster { members, place, lane: Lane::Collective, sequence: AtomicU64::new(0) }
    }

    /// Some members of a team, who meet for two collectives at most, without the rest. Meetings
    /// are told apart by who comes and by `tag`, and leave the team's own sequence alone.
    pub fn subset(me: usize, members: Vec<Member>, tag: u16) -> Roster {
        let who = members.iter().fold(0, |hash, member| mix(hash, member.rank.into()));
        let sequence = AtomicU64::new((who >> 1) + 2 * u64::from(tag));
        Roster { lane: Lane::Subset, sequence, ..Roster::new(me, [members, Vec::new()]) }
    }

    pub fn me(&self) -> Member {
        self.members[self.place.local.first + self.place.rank]
    }

    pub fn side(&self, side: Side) -> &[Member] {
        &self.members[side.first..][..side.size]
    }

    /// Numbers the next collective. The caller holds the worker's lock, which orders the accesses.
    pub fn next_sequence(&self) -> u64 {
        let sequence = self.sequence.load(Ordering::Relaxed);
        self.sequence.store(sequence + 1, Ordering::Relaxed);
        sequence
    }
}

/// A hash step that is the same in every build.
pub(crate) fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}
