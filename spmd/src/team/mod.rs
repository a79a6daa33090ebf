//! Teams: ordered groups of ranks with a message space of their own.

mod arguments;
mod tagged;

use std::fmt;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use tagged::Status;

use crate::error::{Error, Result, require};
use crate::event::Event;
use crate::group::Group;
use crate::lend;
use crate::membership::{Member, Membership, Traffic};
use crate::op::{self, Kernel, Plain, kernel};
use crate::runtime::{Purpose, Runtime};
use crate::schedule::{Kind, Root, Shape, Side};
use arguments::shape;
use tagged::{selector, status};

/// An ordered group of ranks with a message space of its own. An *inter-team* joins two disjoint
/// groups: its rank and size refer to the caller's side, and its roots, sources and destinations
/// to the other.
///
/// All members start a team's collectives in the same order, and that order alone pairs them up.
/// Any number may be pending, and may be waited for in any order. Any thread may call.
///
/// Each collective has a blocking form on slices, and a `start_` form that takes vectors and
/// gives them back through an [`Event`].
///
/// A clone is another handle on the same team. Dropping a team is local, and disturbs neither its
/// pending operations nor the teams made from it.
#[derive(Clone)]
pub struct Team {
    runtime: Arc<Runtime>,
    membership: Arc<Membership>,
    name: Arc<str>,
}

impl Team {
    pub(crate) fn new(runtime: &Arc<Runtime>, membership: Membership) -> Team {
        Team { runtime: runtime.clone(), membership: Arc::new(membership), name: Arc::default() }
    }

    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    /// The caller's rank in the team.
    pub fn rank(&self) -> usize {
        self.membership.place().rank
    }

    /// The number of members; in an inter-team, of the caller's side.
    pub fn size(&self) -> usize {
        self.membership.place().local.size
    }

    /// The size of the other side, if this is an inter-team.
    pub fn remote_size(&self) -> Option<usize> {
        self.membership.place().remote.map(|side| side.size)
    }

    /// Whether this is an inter-team.
    pub fn is_inter(&self) -> bool {
        self.membership.place().remote.is_some()
    }

    /// The members; in an inter-team, of the caller's side.
    pub fn group(&self) -> Group {
        self.group_of(self.membership.place().local)
    }

    /// The other side, if this is an inter-team.
    pub fn remote_group(&self) -> Option<Group> {
        self.membership.place().remote.map(|side| self.group_of(side))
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
        Group::new(self.membership.side(side).iter().map(|member| member.rank as usize).collect())
    }
}

/// Collectives.
impl Team {
    /// Returns once every member has entered. In an inter-team that covers both sides.
    pub fn barrier(&self) -> Result<()> {
        self.run::<u8>(Kind::Barrier, &[], &mut [], None)
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn start_barrier(&self) -> Result<Event> {
        let shape = shape::<u8>(&self.membership, Kind::Barrier, 0, Some(0))?.0;
        lend::start_collective::<u8, _>(&self.runtime, &self.membership, shape, vec![], vec![], None, |_, _| ())
    }

    /// Copies the root's `data` into everyone's. In an inter-team it goes to the other side only.
    pub fn broadcast<T: Plain>(&self, root: impl Into<Root>, data: &mut [T]) -> Result<()> {
        self.run(Kind::Broadcast(root.into()), &[], data, None)
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn start_broadcast<T: Plain>(&self, root: impl Into<Root>, data: Vec<T>) -> Result<Event<Vec<T>>> {
        self.start_in_place(Kind::Broadcast(root.into()), data, None)
    }

    /// Combines everyone's `data`, element by element, into the root's. The others keep theirs.
    /// In an inter-team the root gets the result over the other side. See [`op`].
    pub fn reduce<T: Plain>(
        &self,
        root: impl Into<Root>,
        data: &mut [T],
        op: impl Fn(T, T) -> T + Send + 'static,
    ) -> Result<()> {
        self.run(Kind::Reduce(root.into()), &[], data, Some(kernel(op)))
    }

    /// Starts a [`reduce`](Self::reduce).
    pub fn start_reduce<T: Plain>(
        &self,
        root: impl Into<Root>,
        data: Vec<T>,
        op: impl Fn(T, T) -> T + Send + 'static,
    ) -> Result<Event<Vec<T>>> {
        self.start_in_place(Kind::Reduce(root.into()), data, Some(kernel(op)))
    }

    /// Combines everyone's `data`, element by element, into everyone's. In an inter-team each side
    /// gets the result over the other side.
    ///
    /// The order of combining depends on the team's size alone, so a sum of floats has the same
    /// bits on every rank and in every run.
    pub fn allreduce<T: Plain>(&self, data: &mut [T], op: impl Fn(T, T) -> T + Send + 'static) -> Result<()> {
        self.run(Kind::Allreduce, &[], data, Some(kernel(op)))
    }

    /// Starts an [`allreduce`](Self::allreduce).
    pub fn start_allreduce<T: Plain>(
        &self,
        data: Vec<T>,
        op: impl Fn(T, T) -> T + Send + 'static,
    ) -> Result<Event<Vec<T>>> {
        self.start_in_place(Kind::Allreduce, data, Some(kernel(op)))
    }

    /// Gives rank r the combination of `data` over ranks 0 to r. An inter-team has no scan.
    pub fn scan<T: Plain>(&self, data: &mut [T], op: impl Fn(T, T) -> T + Send + 'static) -> Result<()> {
        self.run(Kind::Scan, &[], data, Some(kernel(op)))
    }

    /// Starts a [`scan`](Self::scan).
    pub fn start_scan<T: Plain>(&self, data: Vec<T>, op: impl Fn(T, T) -> T + Send + 'static) -> Result<Event<Vec<T>>> {
        self.start_in_place(Kind::Scan, data, Some(kernel(op)))
    }

    /// Collects everyone's `mine`, in rank order, in the root's `all`, which the others ignore.
    /// An inter-team's root collects the other side, and its own `mine` only gives the length.
    pub fn gather<T: Plain>(&self, root: impl Into<Root>, mine: &[T], all: &mut [T]) -> Result<()> {
        self.run(Kind::Gather(root.into()), mine, all, None)
    }

    /// Starts a [`gather`](Self::gather). The result is empty except at the root.
    pub fn start_gather<T: Plain>(&self, root: impl Into<Root>, mine: Vec<T>) -> Result<Event<Vec<T>>> {
        self.start_apart(Kind::Gather(root.into()), mine)
    }

    /// Deals the root's `all`, which the others ignore, into everyone's `mine`. An inter-team's
    /// root deals to the other side, and its own `mine` only gives the length.
    pub fn scatter<T: Plain>(&self, root: impl Into<Root>, all: &[T], mine: &mut [T]) -> Result<()> {
        self.run(Kind::Scatter(root.into()), all, mine, None)
    }

    /// Starts a [`scatter`](Self::scatter), which gives `mine` back.
    pub fn start_scatter<T: Plain>(&self, root: impl Into<Root>, all: Vec<T>, mine: Vec<T>) -> Result<Event<Vec<T>>> {
        let shape = shape::<T>(&self.membership, Kind::Scatter(root.into()), all.len(), Some(mine.len()))?.0;
        lend::start_collective(&self.runtime, &self.membership, shape, all, mine, None, |_, mine| mine)
    }

    /// Collects everyone's `mine`, in rank order, in everyone's `all`. In an inter-team each side
    /// collects the other.
    pub fn allgather<T: Plain>(&self, mine: &[T], all: &mut [T]) -> Result<()> {
        self.run(Kind::Allgather, mine, all, None)
    }

    /// Starts an [`allgather`](Self::allgather).
    pub fn start_allgather<T: Plain>(&self, mine: Vec<T>) -> Result<Event<Vec<T>>> {
        self.start_apart(Kind::Allgather, mine)
    }

    /// Cuts `input` into one block per rank and sends block j to rank j, who stores the one from
    /// rank i as block i of `output`. In an inter-team the blocks cross between the sides.
    pub fn alltoall<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(Kind::Alltoall, input, output, None)
    }

    /// Starts an [`alltoall`](Self::alltoall).
    pub fn start_alltoall<T: Plain>(&self, input: Vec<T>) -> Result<Event<Vec<T>>> {
        self.start_apart(Kind::Alltoall, input)
    }

    #[inline(always)]
    fn run<T: Plain>(&self, kind: Kind, input: &[T], output: &mut [T], kernel: Option<Kernel>) -> Result<()> {
        let shape = shape::<T>(&self.membership, kind, input.len(), Some(output.len()))?.0;
        lend::run_collective(&self.runtime, &self.membership, shape, input.as_bytes(), output.as_mut_bytes(), kernel)
    }

    fn start_in_place<T: Plain>(&self, kind: Kind, data: Vec<T>, kernel: Option<Kernel>) -> Result<Event<Vec<T>>> {
        let shape = shape::<T>(&self.membership, kind, 0, Some(data.len()))?.0;
        lend::start_collective(&self.runtime, &self.membership, shape, Vec::new(), data, kernel, |_, data| data)
    }

    fn start_apart<T: Plain>(&self, kind: Kind, input: Vec<T>) -> Result<Event<Vec<T>>> {
        let (shape, needed) = shape::<T>(&self.membership, kind, input.len(), None)?;
        let output = vec![T::new_zeroed(); needed];
        lend::start_collective(&self.runtime, &self.membership, shape, input, output, None, |_, output| output)
    }
}

/// Tagged messages between two members.
impl Team {
    /// Sends `data` to the member `to`, and returns once `data` may be reused. That can be as late
    /// as the matching receive. Messages to one member match in the order sent.
    pub fn send<T: Plain>(&self, to: usize, tag: u32, data: &[T]) -> Result<()> {
        let (rank, endpoint, tag) = self.destination(to, tag)?;
        lend::source(&self.runtime, Purpose::Send, rank, data.as_bytes().into(), |worker, buffer| {
            [worker.tag_send(endpoint, tag, buffer)]
        })
    }

    /// Starts a [`send`](Self::send), which gives `data` back.
    pub fn start_send<T: Plain>(&self, to: usize, tag: u32, data: Vec<T>) -> Result<Event<Vec<T>>> {
        let (rank, endpoint, tag) = self.destination(to, tag)?;
        let post = |worker: &mut ucp::Operations, buffer| {
            let request = worker.tag_send(endpoint, tag, buffer);
            worker.transmit();
            request
        };
        lend::vector(&self.runtime, Purpose::Send, Some(rank), data, post, |_, data| Ok(data))
    }

    /// A member's rank in the job, its endpoint, and the whole tag of a message to it.
    fn destination(&self, to: usize, tag: u32) -> Result<(usize, ucp::Endpoint, u64)> {
        let to = self.membership.peer(to)?;
        Ok((to.rank as usize, self.runtime.peers().endpoint(to.rank as usize), to.tag(Traffic::Tagged, tag)))
    }

    /// Receives a message into the start of `data`. `None` for `from` or `tag` matches any, but
    /// never the traffic of collectives or of other teams.
    pub fn receive<T: Plain>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        data: &mut [T],
    ) -> Result<Status> {
        let (selector, from) = selector(&self.membership, self.runtime.peers(), from.into(), tag.into())?;
        let post = |worker: &mut ucp::Operations, buffer| worker.tag_recv(selector, buffer);
        let outcome = lend::target(&self.runtime, Purpose::Receive, from, data.as_mut_bytes(), post)?;
        status(&self.membership, outcome, data)
    }

    /// Starts a [`receive`](Self::receive). It gives `data` back, cut to the message's length.
    pub fn start_receive<T: Plain>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        data: Vec<T>,
    ) -> Result<Event<(Vec<T>, Status)>> {
        let membership = self.membership.clone();
        let (selector, from) = selector(&self.membership, self.runtime.peers(), from.into(), tag.into())?;
        let post = |worker: &mut ucp::Operations, buffer| worker.tag_recv(selector, buffer);
        lend::vector(&self.runtime, Purpose::Receive, from, data, post, move |outcome, mut data| {
            let status = status(&membership, outcome, &data)?;
            data.truncate(status.count);
            Ok((data, status))
        })
    }
}

/// Making teams from teams.
impl Team {
    /// This rank as a member of a new team.
    fn new_member(&self) -> Result<Member> {
        Ok(Member { rank: self.membership.me().rank, context: self.runtime.new_context()? })
    }

    fn make(&self, sides: [Vec<Member>; 2]) -> Team {
        Team::new(&self.runtime, Membership::new(self.runtime.rank(), sides))
    }

    /// Collects one value from each member of both sides, in the membership's order.
    fn start_allgather_both<T: Plain, R>(
        &self,
        mine: T,
        finish: impl FnOnce(&Arc<Runtime>, [&[T]; 2]) -> R + Send + 'static,
    ) -> Result<Event<R>> {
        let shape = Shape { kind: Kind::AllgatherBoth, block: size_of::<T>(), unit: size_of::<T>() };
        let (all, place) = (vec![mine; self.membership.members().len()], self.membership.place());
        let boundary = place.remote.map_or(all.len(), |remote| remote.first.max(place.local.first));
        lend::start_collective(&self.runtime, &self.membership, shape, vec![mine], all, None, move |runtime, all| {
            finish(runtime, all.split_at(boundary).into())
        })
    }

    fn choices(&self, colour: u64, key: i64) -> Result<[Vec<Choice>; 2]> {
        let mine = Choice { member: self.new_member()?, colour, key };
        self.start_allgather_both(mine, |_, sides| sides.map(<[_]>::to_vec))?.wait()
    }

    /// A team with the same members in the same order, and a fresh message space. Collective.
    pub fn duplicate(&self) -> Result<Team> {
        self.start_duplicate()?.wait()
    }

    /// Starts a [`duplicate`](Self::duplicate), without waiting for any other member.
    pub fn start_duplicate(&self) -> Result<Event<Team>> {
        self.start_allgather_both(self.new_member()?, |runtime, sides| {
            Team::new(runtime, Membership::new(runtime.rank(), sides.map(<[_]>::to_vec)))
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
        let position = group.position(self.runtime.rank());
        // Disjoint groups of an ordinary team each become a team.
        let colour = position.map(|_| if self.is_inter() { 0 } else { group.members()[0] as u32 });
        let team = self.split(colour, position.unwrap_or(0) as i64)?;
        self.require_part(group)?;
        let agreed = team.as_ref().is_none_or(|team| team.group() == *group);
        require!(agreed, "the members of the group did not all pass the same group");
        Ok(team)
    }

    fn require_part(&self, group: &Group) -> Result<()> {
        let outsiders = group.difference(&self.group());
        require!(outsiders.size() == 0, "ranks {:?} of the job are not in the team", outsiders.members());
        Ok(())
    }

    /// A team of `group`, which only the group's members call for. It works when other members of
    /// this team have failed. `tag` tells apart calls that threads make at the same time.
    pub fn create_group(&self, group: &Group, tag: u16) -> Result<Team> {
        if self.is_inter() {
            return Err(Error::Misuse("create_group needs an ordinary team"));
        }
        self.require_part(group)?;
        require!(group.position(self.runtime.rank()).is_some(), "the caller is not in the group");
        let mut by_rank = self.membership.members().to_vec();
        by_rank.sort_unstable_by_key(|member| member.rank);
        let find = |&rank| by_rank[by_rank.partition_point(|member| (member.rank as usize) < rank)];
        self.subset(group.members().iter().map(find).collect(), tag).duplicate()
    }

    fn subset(&self, members: Vec<Member>, tag: u16) -> Team {
        Team::new(&self.runtime, Membership::subset(self.runtime.rank(), members, tag))
    }

    /// An inter-team of this team and another, which makes the same call. Collective over both.
    /// Only the member `leader` needs a `bridge`.
    pub fn create_inter(&self, leader: usize, bridge: Option<Bridge<'_>>) -> Result<Team> {
        if self.is_inter() {
            return Err(Error::Misuse("create_inter needs an ordinary team"));
        }
        self.membership.peer(leader)?;
        let local = self.start_allgather(vec![self.new_member()?])?.wait()?;
        let heard = match bridge {
            _ if self.rank() != leader => Ok(Vec::new()),
            Some(bridge) => bridge.exchange(&local),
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
            sides.each_ref().map(|side| Group::new(side.iter().map(|member| member.rank as usize).collect()));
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

impl Bridge<'_> {
    /// Trades member lists with the other leader.
    fn exchange(self, local: &[Member]) -> Result<Vec<Member>> {
        let mut pair = vec![self.team.membership.me(), self.team.membership.peer(self.remote_leader)?];
        require!(pair[0] != pair[1], "the remote leader is the caller");
        pair.sort_by_key(|member| member.rank);
        let pair = self.team.subset(pair, self.tag);
        let mut total = [local.len()];
        pair.allreduce(&mut total, op::sum)?;
        let mut padded = local.to_vec();
        padded.resize(total[0], local[0]);
        let both = pair.start_allgather(padded)?.wait()?;
        Ok(both[(1 - pair.rank()) * total[0]..][..total[0] - local.len()].to_vec())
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
