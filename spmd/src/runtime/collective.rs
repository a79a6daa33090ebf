//! One member's part in one collective: it carries out a schedule on the worker, or a round in shared memory.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;
use std::{ptr, slice};

use ucp::{Buffer, ErrorKind, Operations, Request, Selector};

use super::control::{Backoff, CollectiveId, Control};
use super::peers::{Peers, peer_error};
use super::shm::{Round, ShmRounds};
use crate::error::{Error, Result};
use crate::membership::{Membership, SIGNATURE_MASK};
use crate::op::Kernel;
use crate::schedule::{Area, Schedule, Shape, Span, Step};
use crate::sync::Callback;

/// The longest message that is first offered to the worker without a request.
const SHORT: usize = 1024;

/// A buffer that the caller keeps, and leaves alone, until the collective has ended.
#[derive(Clone, Copy)]
struct RawBuffer(*mut u8, usize);

// SAFETY: the caller gave up the memory, to whichever thread advances the collective.
unsafe impl Send for RawBuffer {}

/// The arguments of a collective.
pub(crate) struct Call<'a> {
    membership: &'a Arc<Membership>,
    shape: Shape,
    input: RawBuffer,
    output: RawBuffer,
    kernel: Option<Kernel>,
}

impl<'a> Call<'a> {
    /// # Safety
    /// Nothing else may touch or free `output`, or write or free `input`, until the call has been dropped or has
    /// succeeded at once, or its counter is done.
    #[inline]
    pub unsafe fn new(
        membership: &'a Arc<Membership>,
        shape: Shape,
        input: &[u8],
        output: &mut [u8],
        kernel: Option<Kernel>,
    ) -> Call<'a> {
        let input = RawBuffer(input.as_ptr().cast_mut(), input.len());
        Call { membership, shape, input, output: RawBuffer(output.as_mut_ptr(), output.len()), kernel }
    }

    pub(super) fn membership(&self) -> &'a Membership {
        self.membership
    }

    pub(super) fn shape(&self) -> Shape {
        self.shape
    }

    /// Tells whether the round has ended, and the call with it.
    #[inline]
    pub(super) fn try_round(
        &mut self,
        worker: &mut Operations,
        peers: &Peers,
        shm: &mut ShmRounds,
        round: &mut Round,
        id: CollectiveId,
        spin: bool,
    ) -> Result<bool> {
        // SAFETY: the promise of `new`.
        let data = unsafe { slice::from_raw_parts_mut(self.output.0, self.output.1) };
        let ended = advance_round(worker, peers, shm, round, (id, data, self.kernel.as_ref()), spin)?;
        if ended {
            discard(self.kernel.take());
        }
        Ok(ended)
    }
}

/// Posts when the round is due, and combines when all have. Tells whether it has.
#[inline(always)]
fn advance_round(
    worker: &mut Operations,
    peers: &Peers,
    shm: &mut ShmRounds,
    round: &mut Round,
    (id, data, kernel): (CollectiveId, &mut [u8], Option<&Kernel>),
    spin: bool,
) -> Result<bool> {
    if !shm.poll(round, id.digest(), data, spin, |rank| Control::Wake.send(worker, peers, rank)) {
        // Nothing else would tell us of a death.
        for (rank, has_job) in shm.missing(*round) {
            if !has_job {
                return Err(Error::RankFailed(rank));
            }
            peers.live_endpoint(rank)?;
        }
        return Ok(false);
    }
    let _inside = Callback::enter();
    let combined = catch_unwind(AssertUnwindSafe(|| shm.finish(*round, id.digest(), data, kernel)));
    combined.unwrap_or(Err(Error::OperationPanicked(peers.rank()))).map(|()| true)
}

/// What the operation captured is the user's, and so is its destructor.
#[inline]
fn discard(kernel: Option<Kernel>) {
    if kernel.is_some() {
        let _inside = Callback::enter();
        drop(catch_unwind(AssertUnwindSafe(|| drop(kernel))));
    }
}

struct Posted {
    request: Request,
    /// Indexes the members.
    peer: usize,
    /// For a receive, the length that must arrive.
    expected: Option<usize>,
}

/// What a collective that has ended leaves for the next.
#[derive(Default)]
pub(super) struct Allocations {
    schedule: Schedule,
    scratch: Vec<u8>,
    posted: Vec<Posted>,
}

impl Allocations {
    pub fn scratch_len(&self) -> usize {
        self.scratch.len()
    }
}

/// After a failure, a collective only waits to get its buffers back.
enum Status {
    Running,
    /// The other members have yet to hear of it.
    Failed(Error),
    /// They have heard, or need not.
    Revoked(Error),
}

pub(super) struct Collective {
    membership: Arc<Membership>,
    id: CollectiveId,
    status: Status,
    schedule: Schedule,
    next: usize,
    /// Set in place of the steps, until the round has ended.
    round: Option<Round>,
    /// Indexed by `Area`.
    areas: [RawBuffer; 3],
    scratch: Vec<u8>,
    kernel: Option<Kernel>,
    posted: Vec<Posted>,
    backoff: Backoff,
}

impl Collective {
    #[inline]
    pub fn new(call: Call<'_>, id: CollectiveId, round: Option<Round>, allocations: Allocations) -> Collective {
        let Call { membership, shape, input, output, kernel } = call;
        let (Allocations { mut schedule, mut scratch, posted }, place) = (allocations, membership.place());
        match round {
            Some(_) => schedule.clear(),
            None => schedule.plan(place, shape, shape.is_large(place.local.size)),
        }
        if scratch.len() < schedule.scratch() {
            scratch = vec![0; schedule.scratch()];
        }
        let areas = [input, output, RawBuffer(scratch.as_mut_ptr(), scratch.len())];
        let (membership, status, backoff) = (membership.clone(), Status::Running, Backoff::default());
        Collective { membership, id, status, schedule, next: 0, round, areas, scratch, kernel, posted, backoff }
    }

    /// Gives the result, once [`advance`](Self::advance) has said that it has ended.
    #[inline]
    pub fn finish(self) -> (Allocations, Result<()>) {
        let Collective { schedule, scratch, posted, status, kernel, .. } = self;
        discard(kernel);
        let result = match status {
            Status::Running => Ok(()),
            Status::Failed(reason) | Status::Revoked(reason) => Err(reason),
        };
        (Allocations { schedule, scratch, posted }, result)
    }

    pub fn id(&self) -> CollectiveId {
        self.id
    }

    pub fn context(&self) -> u32 {
        self.membership.me().context
    }

    pub fn steps_taken(&self) -> usize {
        self.next
    }

    pub fn has_failed(&self) -> bool {
        !matches!(self.status, Status::Running)
    }

    /// The address of a span, which lies within its area.
    fn locate(&self, span: Span) -> *mut u8 {
        let RawBuffer(start, len) = self.areas[span.area as usize];
        assert!(span.start + span.len <= len);
        start.wrapping_add(span.start)
    }

    /// The job's rank of a member.
    fn rank_of(&self, peer: usize) -> usize {
        self.membership.members()[peer].rank as usize
    }

    /// A member's rank in the job, and its id for this collective.
    fn at(&self, peer: usize) -> (usize, CollectiveId) {
        let channel = self.membership.members()[peer].channel(self.membership.traffic());
        (self.rank_of(peer), CollectiveId { channel, ..self.id })
    }

    /// The members that have yet to post in the round. Such a team has the job's ranks, in order.
    fn missing(&self, shm: Option<&ShmRounds>) -> impl Iterator<Item = usize> {
        self.round.zip(shm).into_iter().flat_map(|(round, shm)| shm.missing(round)).map(|(rank, _)| rank)
    }

    /// Counts a check for stalls. If it is time for queries, gives the ranks that it waits for, each with its id.
    pub fn stalled_on(&mut self, shm: Option<&ShmRounds>) -> Vec<(usize, CollectiveId)> {
        if !self.backoff.is_time_to_query() {
            return Vec::new();
        }
        self.posted.iter().map(|posted| posted.peer).chain(self.missing(shm)).map(|peer| self.at(peer)).collect()
    }

    /// Gives up. The first reason counts.
    pub fn fail(&mut self, worker: &mut Operations, reason: Error) {
        if !self.has_failed() {
            self.status = Status::Failed(reason);
            for posted in &self.posted {
                if worker.cancel(&posted.request) == ucp::Cancel::TooLate {
                    worker.set_deadline(&posted.request, Instant::now());
                }
            }
        }
    }

    /// Gives up, with no word to the other members.
    pub fn stop(&mut self, worker: &mut Operations, reason: &Error) {
        self.fail(worker, reason.clone());
        self.mark_revoked();
    }

    /// Gives the reason of a failure that was not yet revoked.
    fn mark_revoked(&mut self) -> Option<Error> {
        let Status::Failed(reason) = &self.status else { return None };
        let reason = reason.clone();
        self.status = Status::Revoked(reason.clone());
        Some(reason)
    }

    /// Tells the other members of a failure, once, and then gives its reason.
    #[inline]
    pub fn revoke_if_failed(&mut self, worker: &mut Operations, peers: &Peers) -> Option<Error> {
        let reason = self.mark_revoked()?;
        let members = (0..self.membership.members().len()).map(|peer| self.at(peer));
        for (rank, id) in members.filter(|&(rank, _)| rank != peers.rank()) {
            Control::Revoke(id, reason.clone()).send(worker, peers, rank);
        }
        Some(reason)
    }

    /// `rank` will make no more calls. What it has not matched by now, it never will.
    pub fn peer_left(&mut self, worker: &mut Operations, shm: Option<&ShmRounds>, rank: usize) {
        let mut with_rank = self.posted.iter().filter(|posted| self.rank_of(posted.peer) == rank);
        if with_rank.any(|posted| worker.cancel(&posted.request) == ucp::Cancel::Cancelled)
            || self.missing(shm).any(|missing| missing == rank)
        {
            self.fail(worker, Error::RankLeft(rank));
        }
    }

    /// Retires finished requests, and tells whether none is left.
    fn reap(&mut self, worker: &mut Operations) -> bool {
        let mut index = 0;
        while let Some(posted) = self.posted.get_mut(index) {
            let Some(outcome) = worker.test(&mut posted.request) else {
                index += 1;
                continue;
            };
            let Posted { peer, expected, .. } = self.posted.swap_remove(index);
            let alike = (outcome.tag ^ u64::from(self.id.signature)) & SIGNATURE_MASK == 0;
            match outcome.result {
                Err(error) if error.kind() != ErrorKind::Truncated => {
                    self.fail(worker, peer_error(Some(self.rank_of(peer)), error));
                }
                _ if expected.is_some_and(|len| len != outcome.len || !alike) => {
                    self.fail(worker, Error::CollectiveMismatch)
                }
                _ => {}
            }
        }
        self.posted.is_empty()
    }

    /// Takes all the steps that it can, and tells whether the collective has ended.
    pub fn advance(&mut self, worker: &mut Operations, peers: &Peers, shm: Option<&mut ShmRounds>) -> bool {
        if let (Some(round), Status::Running, Some(shm)) = (&mut self.round, &self.status, shm) {
            let RawBuffer(start, len) = self.areas[Area::Output as usize];
            // SAFETY: the output is lent to this collective, which has no request that uses it.
            let data = unsafe { slice::from_raw_parts_mut(start, len) };
            match advance_round(worker, peers, shm, round, (self.id, data, self.kernel.as_ref()), false) {
                Ok(false) => return false,
                Ok(true) => self.round = None,
                Err(reason) => self.fail(worker, reason),
            }
        }
        let (traffic, CollectiveId { sequence, signature, .. }) = (self.membership.traffic(), self.id);
        let low = (sequence as u32) << SIGNATURE_MASK.count_ones() | signature & SIGNATURE_MASK as u32;
        while let Some(&step) = self.schedule.steps().get(self.next).filter(|_| !self.has_failed()) {
            match step {
                Step::Wait if !self.reap(worker) => return false,
                Step::Wait => {}
                Step::Send(peer, span) => {
                    let (member, start) = (self.membership.members()[peer], self.locate(span));
                    let (endpoint, tag) = (peers.endpoint(member.rank as usize), member.tag(traffic, low));
                    // SAFETY: the span is in bounds, and schedules never write what is being sent.
                    let bytes = unsafe { slice::from_raw_parts(start, span.len) };
                    if span.len > SHORT || worker.try_tag_send(endpoint, tag, bytes).is_err() {
                        // SAFETY: as above, and the collective does not end before the request has.
                        let request = worker.tag_send(endpoint, tag, unsafe { Buffer::from_raw(start, span.len) });
                        self.posted.push(Posted { request, peer, expected: None });
                    }
                }
                Step::Receive(peer, span) => {
                    let from = peers.endpoint(self.rank_of(peer));
                    let selector =
                        Selector::masked(self.membership.me().tag(traffic, low), !SIGNATURE_MASK).sent_by(from);
                    // SAFETY: the span is in bounds and not of the input, no other step touches it
                    // before the next wait, and the collective does not end before the request has.
                    let request = worker.tag_recv(selector, unsafe { Buffer::from_raw(self.locate(span), span.len) });
                    self.posted.push(Posted { request, peer, expected: Some(span.len) });
                }
                // SAFETY: both spans are in bounds and equally long, and `to` is not of the input.
                Step::Copy { from, to } => unsafe {
                    ptr::copy(self.locate(from), self.locate(to), from.len.min(to.len))
                },
                Step::Combine { total, other, other_is_low } => {
                    // SAFETY: the spans are in bounds and apart, and no request is using `total`.
                    let (total, other) = unsafe {
                        (
                            slice::from_raw_parts_mut(self.locate(total), total.len),
                            slice::from_raw_parts(self.locate(other), other.len),
                        )
                    };
                    let (kernel, _inside) =
                        (self.kernel.as_ref().expect("a reduction has an operation"), Callback::enter());
                    if catch_unwind(AssertUnwindSafe(|| kernel(total, other, other_is_low))).is_err() {
                        self.fail(worker, Error::OperationPanicked(peers.rank()));
                    }
                }
            }
            self.next += 1;
        }
        self.reap(worker)
    }
}
