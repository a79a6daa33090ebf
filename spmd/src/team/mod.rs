//! Teams: ordered groups of ranks with a message space of their own.

mod collectives;
mod constructors;
pub(crate) mod roster;
mod tagged;

use std::fmt;
use std::sync::Arc;

pub use constructors::Bridge;
pub use tagged::Status;

use crate::error::require;
use crate::runtime::Runtime;
use crate::schedule::Side;
use crate::{Group, Result};
use roster::{Member, Roster};

/// An ordered group of ranks with a message space of its own. An *inter-team* joins two disjoint
/// groups: its rank and size refer to the caller's side, and its roots, sources and destinations
/// to the other.
///
/// All members start a team's collectives in the same order, and that order alone pairs them up.
/// Any number may be pending, and may be waited for in any order. Any thread may call.
///
/// Each collective has a blocking form on slices, and a `start_` form that takes vectors and
/// gives them back through an [`Event`](crate::Event).
///
/// A clone is another handle on the same team. Dropping a team is local, and disturbs neither its
/// pending operations nor the teams made from it.
#[derive(Clone)]
pub struct Team {
    runtime: Arc<Runtime>,
    roster: Arc<Roster>,
    name: Arc<str>,
}

impl Team {
    pub(crate) fn new(runtime: &Arc<Runtime>, roster: Roster) -> Team {
        Team { runtime: runtime.clone(), roster: Arc::new(roster), name: Arc::default() }
    }

    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    /// The caller's rank in the team.
    pub fn rank(&self) -> usize {
        self.roster.place.rank
    }

    /// The number of members; in an inter-team, of the caller's side.
    pub fn size(&self) -> usize {
        self.roster.place.local.size
    }

    /// The size of the other side, if this is an inter-team.
    pub fn remote_size(&self) -> Option<usize> {
        self.roster.place.remote.map(|side| side.size)
    }

    /// Whether this is an inter-team.
    pub fn is_inter(&self) -> bool {
        self.roster.place.remote.is_some()
    }

    /// The members; in an inter-team, of the caller's side.
    pub fn group(&self) -> Group {
        self.group_of(self.roster.place.local)
    }

    /// The other side, if this is an inter-team.
    pub fn remote_group(&self) -> Option<Group> {
        self.roster.place.remote.map(|side| self.group_of(side))
    }

    /// A label for diagnostics: `world`, `self`, the one given to [`named`](Self::named), or empty.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Labels this handle and its future clones.
    #[must_use]
    pub fn named(self, name: &str) -> Team {
        Team { name: name.into(), ..self }
    }

    fn group_of(&self, side: Side) -> Group {
        Group(self.roster.side(side).iter().map(|member| member.rank as usize).collect())
    }

    /// Those whom roots, sources and destinations name.
    #[inline]
    fn peers(&self) -> &[Member] {
        self.roster.side(self.roster.place.peers())
    }

    fn peer(&self, rank: usize) -> Result<Member> {
        let peers = self.peers();
        require!(rank < peers.len(), "rank {rank} is not in a team of {}", peers.len());
        Ok(peers[rank])
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Team").field("name", &self.name).field("rank", &self.rank()))
            .field("group", &self.group())
            .field("remote_group", &self.remote_group())
            .finish()
    }
}
