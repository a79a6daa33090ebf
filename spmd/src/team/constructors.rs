//! Making teams from teams.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Team;
use super::roster::{Member, Roster};
use crate::error::require;
use crate::op::Plain;
use crate::schedule::{Kind, Shape};
use crate::{Error, Event, Group, Result, op};

/// How the leader of one side of a new inter-team reaches the other's.
#[derive(Clone, Copy, Debug)]
pub struct Bridge<'a> {
    /// A team that both leaders are in.
    pub team: &'a Team,
    /// The other leader's rank in it.
    pub remote_leader: usize,
    /// The same at both leaders. It tells apart inter-teams that they make at the same time.
    pub tag: u16,
}

/// What a member brings to a split or a merge.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Choice {
    member: Member,
    colour: u64,
    key: i64,
}

impl Team {
    /// This rank as a member of a new team.
    fn enrol(&self) -> Result<Member> {
        Ok(Member { rank: self.roster.me().rank, context: self.runtime.new_context()? })
    }

    fn make(&self, sides: [Vec<Member>; 2]) -> Team {
        Team::new(&self.runtime, Roster::new(self.runtime.rank, sides))
    }

    /// Collects one value from each member of both sides, in the roster's order.
    fn start_census<T: Plain, R>(
        &self,
        mine: T,
        finish: impl FnOnce(&std::sync::Arc<crate::runtime::Runtime>, [&[T]; 2]) -> R + Send + 'static,
    ) -> Result<Event<R>> {
        let shape = Shape { kind: Kind::Census, block: size_of::<T>(), unit: size_of::<T>() };
        let (all, place) = (vec![mine; self.roster.members.len()], self.roster.place);
        let boundary = place.remote.map_or(all.len(), |remote| remote.first.max(place.local.first));
        self.runtime.start_collective(&self.roster, shape, vec![mine], all, None, move |runtime, all| {
            finish(runtime, all.split_at(boundary).into())
        })
    }

    fn choices(&self, colour: u64, key: i64) -> Result<[Vec<Choice>; 2]> {
        let mine = Choice { member: self.enrol()?, colour, key };
        self.start_census(mine, |_, sides| sides.map(<[_]>::to_vec))?.wait()
    }

    /// A team with the same members in the same order, and a fresh message space. Collective.
    pub fn duplicate(&self) -> Result<Team> {
        self.start_duplicate()?.wait()
    }

    /// Starts a [`duplicate`](Self::duplicate), without waiting for any other member.
    pub fn start_duplicate(&self) -> Result<Event<Team>> {
        self.start_census(self.enrol()?, |runtime, sides| {
            Team::new(runtime, Roster::new(runtime.rank, sides.map(<[_]>::to_vec)))
        })
    }

    /// One team for each colour, ordered by `key` and then by rank. Collective.
    ///
    /// A member with no colour gets `None`. In an inter-team, equal colours of the two sides are
    /// joined, and a colour that one side lacks gives `None`.
    pub fn split(&self, colour: Option<u32>, key: i64) -> Result<Option<Team>> {
        let mine = colour.map_or(u64::MAX, u64::from);
        let sides = self.choices(mine, key)?.map(|mut side| {
            side.retain(|choice| choice.colour == mine);
            side.sort_by_key(|choice| choice.key);
            side.iter().map(|choice| choice.member).collect::<Vec<_>>()
        });
        let one_sided = self.is_inter() && sides.iter().any(Vec::is_empty);
        Ok((colour.is_some() && !one_sided).then(|| self.make(sides)))
    }

    /// A team of `group`, which is a part of this team. Collective: members outside the group
    /// call too, and get `None`. In an inter-team each side passes a part of itself.
    pub fn create(&self, group: &Group) -> Result<Option<Team>> {
        let position = group.position(self.runtime.rank);
        // Disjoint groups of an ordinary team each become a team.
        let colour = position.map(|_| if self.is_inter() { 0 } else { group.members()[0] as u32 });
        let team = self.split(colour, position.unwrap_or(0) as i64)?;
        self.require_part(group)?;
        let agreed = team.as_ref().is_none_or(|team| team.group() == *group);
        require!(agreed, "the members of the group did not all pass the same group");
        Ok(team)
    }

    fn require_part(&self, group: &Group) -> Result<()> {
        let strangers = group.difference(&self.group());
        require!(strangers.size() == 0, "ranks {:?} of the job are not in the team", strangers.members());
        Ok(())
    }

    /// A team of `group`, which only the group's members call for. It works when other members of
    /// this team have failed. `tag` tells apart calls that threads make at the same time.
    pub fn create_group(&self, group: &Group, tag: u16) -> Result<Team> {
        if self.is_inter() {
            return Err(Error::Misuse("create_group needs an ordinary team"));
        }
        self.require_part(group)?;
        require!(group.position(self.runtime.rank).is_some(), "the caller is not in the group");
        let mut by_rank = self.roster.members.clone();
        by_rank.sort_unstable_by_key(|member| member.rank);
        let find = |&rank| by_rank[by_rank.partition_point(|member| (member.rank as usize) < rank)];
        self.meeting(group.members().iter().map(find).collect(), tag).duplicate()
    }

    fn meeting(&self, members: Vec<Member>, tag: u16) -> Team {
        Team::new(&self.runtime, Roster::subset(self.runtime.rank, members, tag))
    }

    /// An inter-team of this team and another, which makes the same call. Collective over both.
    /// Only the member `leader` needs a `bridge`.
    pub fn create_inter(&self, leader: usize, bridge: Option<Bridge<'_>>) -> Result<Team> {
        if self.is_inter() {
            return Err(Error::Misuse("create_inter needs an ordinary team"));
        }
        self.peer(leader)?;
        let local = self.start_allgather(vec![self.enrol()?])?.wait()?;
        let heard = match bridge {
            _ if self.rank() != leader => Ok(Vec::new()),
            Some(bridge) => bridge.swap(&local),
            None => Err(Error::BadArgument("the leader needs a bridge".into())),
        };
        // A leader who failed announces an empty side, so that the others do not wait for ever.
        let mut size = [heard.as_ref().map_or(0, Vec::len)];
        self.broadcast(leader, &mut size)?;
        let mut remote = heard?;
        require!(size != [0], "the leader could not reach the other side");
        remote.resize(size[0], local[0]);
        self.broadcast(leader, &mut remote)?;

        let mut sides = [local, remote];
        let [ours, theirs] =
            sides.each_ref().map(|side| Group(side.iter().map(|member| member.rank as usize).collect()));
        require!(ours.intersection(&theirs).size() == 0, "the two sides overlap");
        sides.sort_by_key(|side| side[0].rank);
        Ok(self.make(sides))
    }

    /// An ordinary team of both sides of this inter-team. Collective.
    ///
    /// The side that passes `false` comes first. If both pass the same, one of them does.
    pub fn merge(&self, high: bool) -> Result<Team> {
        if !self.is_inter() {
            return Err(Error::Misuse("merge needs an inter-team"));
        }
        let mut sides = self.choices(0, high.into())?;
        let united = |side: &Vec<Choice>| side.iter().all(|choice| choice.key == side[0].key);
        require!(sides.iter().all(united), "the members of one side passed different values of `high`");
        sides.sort_by_key(|side| side[0].key);
        Ok(self.make([sides.iter().flatten().map(|choice| choice.member).collect(), Vec::new()]))
    }
}

impl Bridge<'_> {
    /// Trades member lists with the other leader.
    fn swap(self, local: &[Member]) -> Result<Vec<Member>> {
        let mut pair = vec![self.team.roster.me(), self.team.peer(self.remote_leader)?];
        require!(pair[0] != pair[1], "the remote leader is the caller");
        pair.sort_by_key(|member| member.rank);
        let pair = self.team.meeting(pair, self.tag);
        let mut total = [local.len()];
        pair.allreduce(&mut total, op::sum)?;
        let mut padded = local.to_vec();
        padded.resize(total[0], local[0]);
        let both = pair.start_allgather(padded)?.wait()?;
        Ok(both[(1 - pair.rank()) * total[0]..][..total[0] - local.len()].to_vec())
    }
}
