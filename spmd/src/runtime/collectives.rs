//! A rank's collectives in flight: starting, advancing and revoking them.

use ucp::Operations;

use super::collective::{Allocations, Call, Collective};
use super::control::{CollectiveId, Control};
use super::counters::{CounterId, Counters, Outcome};
use super::history::History;
use super::peers::Peers;
use super::shm::{self, ShmRounds};
use crate::error::{Error, Result};
use crate::membership::{Membership, Traffic, context, mix};
use crate::schedule::{Kind, Root, Shape};

/// How many finished collectives are kept for their allocations, and how much scratch memory in each.
const SPARES: usize = 8;
const SPARE_SCRATCH: usize = 8 << 20;
/// The teams that have rounds in shared memory.
const SHM_TEAMS: [u32; shm::TEAMS] = [context::WORLD, context::NAMED_BARRIER];

/// A digest of the arguments on which all members must agree.
fn signature(shape: Shape, is_inter: bool) -> u32 {
    let (code, root) = match shape.kind {
        Kind::Barrier => (0, None),
        Kind::Broadcast(root) => (1, Some(root)),
        Kind::Reduce(root) => (2, Some(root)),
        Kind::Allreduce => (3, None),
        Kind::Scan => (4, None),
        Kind::Gather(root) => (5, Some(root)),
        Kind::Scatter(root) => (6, Some(root)),
        Kind::Allgather => (7, None),
        Kind::Alltoall => (8, None),
        Kind::AllgatherBoth => (9, None),
    };
    let sizes = match root {
        // Its sides name the root differently, and a bystander's buffer means nothing.
        Some(_) if is_inter => [0; 3],
        Some(Root::Rank(root)) => [root, shape.block, shape.unit],
        _ => [0, shape.block, shape.unit],
    };
    (sizes.into_iter().fold(0, |hash, size| mix(hash, size as u64)) as u32) << 4 | code
}

/// The team's number in [`ShmRounds`], if the collective can be a round there.
#[inline]
fn shm_team(membership: &Membership, shape: Shape) -> Option<usize> {
    let fits = matches!(shape.kind, Kind::Barrier | Kind::Allreduce) && shape.block <= shm::MAX_BYTES;
    let team = SHM_TEAMS.iter().position(|&context| context == membership.me().context);
    team.filter(|_| fits && membership.traffic() == Traffic::Collective)
}

#[derive(Default)]
pub(super) struct Collectives {
    active: Vec<(CounterId, Collective)>,
    spare: Vec<Allocations>,
    history: History,
    shm: Option<ShmRounds>,
}

impl Collectives {
    pub fn use_shm_rounds(&mut self, rounds: ShmRounds) {
        self.shm = Some(rounds);
    }

    pub fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    /// With no counter, the collective has succeeded already.
    pub fn start(
        &mut self,
        worker: &mut Operations,
        peers: &Peers,
        counters: &mut Counters,
        mut call: Call<'_>,
        blocking: bool,
    ) -> Option<CounterId> {
        let (membership, shape) = (call.membership(), call.shape());
        let id = CollectiveId {
            channel: membership.me().channel(membership.traffic()),
            sequence: membership.next_sequence(),
            signature: signature(shape, membership.place().remote.is_some()),
        };
        let (revoked, mut failure) = (self.history.start(id), None);
        let mut round = self.shm.as_mut().and_then(|shm| Some(shm.begin(shm_team(membership, shape)?)));
        // A round that ends within the call needs no record.
        if let (Some(round), None, Some(shm)) = (&mut round, &revoked, &mut self.shm) {
            match call.try_round(worker, peers, shm, round, id, blocking) {
                Ok(true) => return None,
                Ok(false) => {}
                Err(reason) => failure = Some(reason),
            }
        }
        let mut collective = Collective::new(call, id, round, self.spare.pop().unwrap_or_default());
        revoked.inspect(|reason| collective.stop(worker, reason));
        failure.into_iter().for_each(|reason| collective.fail(worker, reason));
        if collective.advance(worker, peers, self.shm.as_mut()) && !collective.has_failed() {
            drop(self.retire(collective));
            return None;
        }
        // Messages that the transports hold back must leave, though this call may be the last for long.
        worker.transmit();
        let counter = counters.create();
        counters.add_part(counter);
        self.active.push((counter, collective));
        Some(counter)
    }

    #[inline]
    pub fn take_migration(&mut self) -> bool {
        self.shm.as_mut().is_some_and(ShmRounds::take_migration)
    }

    fn retire(&mut self, collective: Collective) -> Result<Outcome> {
        let (allocations, result) = collective.finish();
        if self.spare.len() < SPARES && allocations.scratch_len() <= SPARE_SCRATCH {
            self.spare.push(allocations);
        }
        result.map(|()| Outcome::default())
    }

    /// Tells whether any took a step.
    pub fn advance(&mut self, worker: &mut Operations, peers: &Peers, counters: &mut Counters) -> bool {
        let (mut index, mut worked) = (0, false);
        while let Some((_, collective)) = self.active.get_mut(index) {
            let (id, before) = (collective.id(), collective.steps_taken());
            let ended = collective.advance(worker, peers, self.shm.as_mut());
            worked |= collective.steps_taken() != before;
            if let Some(reason) = collective.revoke_if_failed(worker, peers) {
                self.revoke(worker, id, &reason);
                worked = true;
            }
            if ended {
                let (counter, collective) = self.active.swap_remove(index);
                counters.end_part(counter, self.retire(collective));
            } else {
                index += 1;
            }
        }
        if worked {
            worker.transmit();
        }
        worked
    }

    fn each(&mut self) -> impl Iterator<Item = &mut Collective> {
        self.active.iter_mut().map(|(_, collective)| collective)
    }

    /// Fails the collectives that `id` covers, now and when they start. Every member has been told.
    pub fn revoke(&mut self, worker: &mut Operations, id: CollectiveId, reason: &Error) {
        self.each().filter(|collective| id.covers(collective.id())).for_each(|covered| covered.stop(worker, reason));
        self.history.revoke(id, reason);
    }

    pub fn stop_all(&mut self, worker: &mut Operations, reason: &Error) {
        self.each().for_each(|collective| collective.stop(worker, reason));
    }

    /// A member has answered that it made this call with other arguments.
    pub fn mismatch(&mut self, worker: &mut Operations, id: CollectiveId) {
        if let Some(collective) = self.each().find(|collective| collective.id().is_same_call(id)) {
            collective.fail(worker, Error::CollectiveMismatch);
        }
    }

    /// `rank` will make no more calls, but for the barrier that ends the job.
    pub fn peer_left(&mut self, worker: &mut Operations, rank: usize) {
        for (_, collective) in self.active.iter_mut().filter(|(_, other)| other.context() != context::FINISH) {
            collective.peer_left(worker, self.shm.as_ref(), rank);
        }
    }

    /// Counts a check for stalls.
    pub fn query_stalled(&mut self, worker: &mut Operations, peers: &Peers) {
        for (_, collective) in &mut self.active {
            for (rank, id) in collective.stalled_on(self.shm.as_ref()) {
                Control::Query { id, from: peers.rank(), reply_to: collective.id().channel }.send(worker, peers, rank);
            }
        }
    }

    pub fn is_running(&self, id: CollectiveId) -> bool {
        self.active.iter().any(|(_, collective)| collective.id().is_same_call(id))
    }

    /// Whether this rank is known to have made the call with other arguments.
    pub fn differs_from(&self, id: CollectiveId) -> bool {
        let mut known = self.active.iter().map(|(_, collective)| collective.id()).chain(self.history.recent());
        id.is_ordered() && known.find(|mine| mine.is_same_call(id)).is_some_and(|mine| mine.signature != id.signature)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_covers_what_all_members_know() {
        let of = |kind, block, is_inter| signature(Shape { kind, block, unit: 4 }, is_inter);
        let [first, second] = [0, 1].map(|rank| Kind::Broadcast(Root::Rank(rank)));
        let distinct = [of(first, 8, false), of(first, 12, false), of(second, 8, false), of(Kind::Allreduce, 8, false)];
        assert_eq!(std::collections::HashSet::from(distinct).len(), 4);
        assert_eq!(of(first, 8, true), of(Kind::Broadcast(Root::Beside), 0, true));
    }
}
