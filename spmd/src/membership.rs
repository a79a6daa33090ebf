//! Who is in a team, and how its messages are kept apart from all others.
//!
//! Every rank numbers its own teams, with a counter that never repeats: the *context*. Members
//! learn each other's contexts when a team is made, and a message carries its receiver's. So making
//! a team needs no agreement on a number, and a late message cannot reach a later team.
//!
//! ```text
//!             63      34 33  32 31       12 11        0
//! tagged:    | context | kind |       user's tag       |
//! otherwise: | context | kind |  sequence  | signature |
//! ```

use std::sync::atomic::{AtomicU64, Ordering};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Result, require};
use crate::schedule::{Place, Side};

/// The contexts of the teams that every rank has from the start.
pub(crate) mod context {
    pub const WORLD: u32 = 0;
    pub const ALONE: u32 = 1;
    pub const NAMED_BARRIER: u32 = 2;
    pub const FINISH: u32 = 3;
    pub const ATTACH: u32 = 4;
    pub const FIRST_FREE: u64 = 5;
}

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
pub(crate) enum Traffic {
    Tagged,
    Collective,
    /// Collectives among a part of the team, which make new teams.
    Subset,
}

impl Member {
    /// The upper half of the tags of messages to this member.
    pub fn channel(self, traffic: Traffic) -> u32 {
        self.context << 2 | traffic as u32
    }

    pub fn tag(self, traffic: Traffic, low: u32) -> u64 {
        u64::from(self.channel(traffic)) << 32 | u64::from(low)
    }
}

#[derive(Debug)]
pub(crate) struct Membership {
    /// Both sides of an inter-team, in an order that all members share.
    members: Vec<Member>,
    place: Place,
    /// Where its collectives travel.
    traffic: Traffic,
    sequence: AtomicU64,
}

impl Membership {
    /// The membership of the job's rank `me`, who is in one of the `sides`. The second is empty except
    /// in an inter-team.
    pub fn new(me: usize, sides: [Vec<Member>; 2]) -> Membership {
        let first = Side { first: 0, size: sides[0].len() };
        let second = Side { first: first.size, size: sides[1].len() };
        let members = sides.concat();
        let index = members.iter().position(|member| member.rank as usize == me);
        let index = index.expect("a rank makes only the teams that it is in");
        let (local, remote) = if index < first.size { (first, second) } else { (second, first) };
        let place = Place { rank: index - local.first, local, remote: (remote.size != 0).then_some(remote) };
        Membership { members, place, traffic: Traffic::Collective, sequence: AtomicU64::new(0) }
    }

    /// Some members of a team, who run two collectives at most, without the rest. Subsets
    /// are told apart by their members and by `tag`, and leave the team's own sequence alone.
    pub fn subset(me: usize, members: Vec<Member>, tag: u16) -> Membership {
        let who = members.iter().fold(0, |hash, member| mix(hash, member.rank.into()));
        let sequence = AtomicU64::new((who >> 1) + 2 * u64::from(tag));
        Membership { traffic: Traffic::Subset, sequence, ..Membership::new(me, [members, Vec::new()]) }
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn place(&self) -> Place {
        self.place
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// Those whom roots, sources and destinations name.
    #[inline]
    pub fn peers(&self) -> &[Member] {
        self.side(self.place.peers())
    }

    pub fn peer(&self, rank: usize) -> Result<Member> {
        let peers = self.peers();
        require!(rank < peers.len(), "rank {rank} is not in a team of {}", peers.len());
        Ok(peers[rank])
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

/// The team of `sides`, as the job's rank `me` sees it. Each member's context is its rank plus 10.
#[cfg(test)]
pub(crate) fn example(me: usize, sides: [&[u32]; 2]) -> Membership {
    Membership::new(me, sides.map(|side| side.iter().map(|&rank| Member { rank, context: rank + 10 }).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_an_inter_team_peers_are_the_other_side() {
        let membership = example(2, [&[7, 5], &[4, 2, 0]]);
        assert_eq!((membership.place().rank, membership.me().context), (1, 12));
        assert_eq!(membership.peer(1).unwrap().rank, 5);
        assert!(membership.peer(2).is_err());
    }

    #[test]
    fn a_tag_has_its_context_and_traffic_above_the_users_bits() {
        let last = Member { rank: 0, context: (CONTEXTS - 1) as u32 };
        assert_eq!(last.tag(Traffic::Tagged, u32::MAX), 0xffff_fffc_ffff_ffff);
        assert_eq!(Member { context: 1, ..last }.tag(Traffic::Subset, 3), 0x6_0000_0003);
    }
}
