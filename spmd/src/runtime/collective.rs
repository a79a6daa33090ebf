//! Carries out schedules on the worker.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;
use std::{mem, ptr, slice};

use ucp::{Buffer, ErrorKind, Operations, Request, Selector};
use zerocopy::IntoBytes;

use super::board::{Boards, Turn};
use super::control::{Label, wake};
use super::state::{Outcome, State, Ticket};
use super::{Callback, Peers, Runtime};
use crate::op::{Kernel, Plain};
use crate::schedule::{Area, Kind, Root, Schedule, Shape, Span, Step};
use crate::team::roster::{Roster, SIGNATURE_MASK, mix};
use crate::{Error, Event, Result};

/// The longest message that is first offered to the worker without a request.
const SHORT: usize = 1024;
/// How often a blocking call looks at a board before it goes to serve the network.
const GLANCES: usize = 200;
/// How many finished runs are kept for their allocations, and how much scratch memory in each.
const SPARE_RUNS: usize = 8;
const SPARE_SCRATCH: usize = 8 << 20;

/// A buffer that the caller keeps, and leaves alone, until the run has ended.
#[derive(Clone, Copy)]
struct Lent(*mut u8, usize);

// SAFETY: the lender gave up the memory, to whichever thread advances the run.
unsafe impl Send for Lent {}

struct Posted {
    request: Request,
    /// Indexes the roster.
    peer: usize,
    /// For a receive, the length that must arrive.
    expected: Option<usize>,
}

/// One member's part in one collective.
pub(super) struct Run {
    pub roster: Arc<Roster>,
    pub label: Label,
    schedule: Schedule,
    next: usize,
    /// Set in place of the steps, until the turn has ended.
    turn: Option<Turn>,
    /// Indexed by `Area`.
    areas: [Lent; 3],
    scratch: Vec<u8>,
    kernel: Option<Kernel>,
    posted: Vec<Posted>,
    /// Once set, the run only waits to get its buffers back.
    failure: Option<Error>,
    /// Whether the other members have heard of the failure.
    announced: bool,
    /// The sweeps that it has lived through.
    pub age: u32,
}

#[derive(Default)]
pub(super) struct Collectives {
    pub active: Vec<(Ticket, Run)>,
    spare: Vec<(Schedule, Vec<u8>, Vec<Posted>)>,
}

impl Collectives {
    pub fn is_idle(&self) -> bool {
        self.active.is_empty()
    }
}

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
        Kind::Census => (9, None),
    };
    let sizes = match root {
        // Its sides name the root differently, and a bystander's buffer means nothing.
        Some(_) if is_inter => [0; 3],
        Some(Root::Rank(root)) => [root, shape.block, shape.unit],
        _ => [0, shape.block, shape.unit],
    };
    (sizes.into_iter().fold(0, |hash, size| mix(hash, size as u64)) as u32) << 4 | code
}

/// Posts on the board when the turn is due, and reads it when all have. Tells whether it has.
///
/// # Safety
/// Nothing else uses `output` meanwhile.
#[inline(always)]
unsafe fn take_turn(
    turn: &mut Turn,
    worker: &mut Operations,
    (peers, boards): (&Peers, &Boards),
    (label, output, kernel): (Label, Lent, Option<&Kernel>),
    glances: usize,
) -> Result<bool> {
    if !boards.is_due(*turn) {
        return Ok(false);
    }
    // SAFETY: the caller's promise.
    let (data, me) = (unsafe { slice::from_raw_parts_mut(output.0, output.1) }, peers.rank);
    let others = || (0..boards.size()).filter(|&rank| rank != me);
    let just_posted = !mem::replace(&mut turn.posted, true);
    if just_posted {
        boards.post(me, *turn, label, data);
    }
    let full = boards.is_full(me, *turn, 0);
    if full && just_posted {
        for rank in others().filter(|&rank| boards.has_rung(rank, *turn)) {
            wake(worker, peers, rank);
        }
    }
    if !full && (glances == 0 || !boards.is_full(me, *turn, glances)) {
        let rings = !mem::replace(&mut turn.rang, true);
        if rings {
            boards.ring(me, *turn);
        }
        if !rings || !boards.is_full(me, *turn, 0) {
            // Nothing else would tell us of a death.
            for rank in others() {
                if !boards.has_posted(rank, *turn)? {
                    peers.endpoint(rank)?;
                }
            }
            return Ok(false);
        }
    }
    let _inside = Callback::enter();
    let read = catch_unwind(AssertUnwindSafe(|| boards.read(me, *turn, label, data, kernel)));
    read.unwrap_or(Err(Error::OperationPanicked(me))).map(|()| true)
}

/// What the operation captured is the user's, and so is its destructor.
#[inline]
fn discard(kernel: Option<Kernel>) {
    if kernel.is_some() {
        let _inside = Callback::enter();
        drop(catch_unwind(AssertUnwindSafe(|| drop(kernel))));
    }
}

impl Run {
    /// The address of a span, which lies within its area.
    fn locate(&self, span: Span) -> *mut u8 {
        let Lent(start, len) = self.areas[span.area as usize];
        assert!(span.start + span.len <= len);
        start.wrapping_add(span.start)
    }

    /// The members that it waits for, as indices into the roster.
    pub fn awaited(&self, peers: &Peers) -> impl Iterator<Item = usize> {
        self.posted.iter().map(|posted| posted.peer).chain(self.absent(peers))
    }

    /// The members that have yet to post on the board.
    fn absent(&self, peers: &Peers) -> impl Iterator<Item = usize> {
        let turn = self.turn.filter(|turn| turn.posted).zip(peers.boards.get());
        turn.into_iter().flat_map(|(turn, boards)| {
            (0..self.roster.members.len()).filter(move |&rank| !boards.has_posted(rank, turn).unwrap_or(false))
        })
    }

    /// Gives up, because some member has said so.
    pub fn stop(&mut self, worker: &mut Operations, reason: &Error) {
        self.announced = true;
        self.fail(worker, reason.clone());
    }

    pub fn fail(&mut self, worker: &mut Operations, reason: Error) {
        if self.failure.is_none() {
            self.failure = Some(reason);
            for posted in &self.posted {
                if worker.cancel(&posted.request) == ucp::Cancel::TooLate {
                    worker.set_deadline(&posted.request, Instant::now());
                }
            }
        }
    }

    /// `rank` will make no more calls. What it has not matched by now, it never will.
    pub fn desert(&mut self, worker: &mut Operations, peers: &Peers, rank: usize) {
        let mut with_rank = self.posted.iter().filter(|posted| self.roster.members[posted.peer].rank as usize == rank);
        if with_rank.any(|posted| worker.cancel(&posted.request) == ucp::Cancel::Cancelled)
            || self.absent(peers).any(|absent| absent == rank)
        {
            self.fail(worker, Error::RankLeft(rank));
        }
    }

    /// Retires finished requests, and tells whether none is left.
    fn reap(&mut self, worker: &mut Operations, peers: &Peers) -> bool {
        let mut index = 0;
        while let Some(posted) = self.posted.get_mut(index) {
            let Some(outcome) = worker.test(&mut posted.request) else {
                index += 1;
                continue;
            };
            let Posted { peer, expected, .. } = self.posted.swap_remove(index);
            let alike = (outcome.tag ^ u64::from(self.label.signature)) & SIGNATURE_MASK == 0;
            match outcome.result {
                Err(error) if error.kind() != ErrorKind::Truncated => {
                    self.fail(worker, peers.blame(Some(self.roster.members[peer].rank as usize), error));
                }
                _ if expected.is_some_and(|len| len != outcome.len || !alike) => {
                    self.fail(worker, Error::CollectiveMismatch)
                }
                _ => {}
            }
        }
        self.posted.is_empty()
    }

    /// Takes all the steps that it can, and tells whether the run has ended.
    fn advance(&mut self, worker: &mut Operations, peers: &Peers) -> bool {
        if let (Some(turn), None, Some(boards)) = (&mut self.turn, &self.failure, peers.boards.get()) {
            let work = (self.label, self.areas[Area::Output as usize], self.kernel.as_ref());
            // SAFETY: the output is lent to this run, which has no request that uses it.
            match unsafe { take_turn(turn, worker, (peers, boards), work, 0) } {
                Ok(false) => return false,
                Ok(true) => self.turn = None,
                Err(reason) => self.fail(worker, reason),
            }
        }
        let (lane, Label { sequence, signature, .. }) = (self.roster.lane, self.label);
        let low = (sequence as u32) << SIGNATURE_MASK.count_ones() | signature & SIGNATURE_MASK as u32;
        while let Some(&step) = self.schedule.steps.get(self.next).filter(|_| self.failure.is_none()) {
            match step {
                Step::Wait if !self.reap(worker, peers) => return false,
                Step::Wait => {}
                Step::Send(peer, span) => {
                    let (member, start) = (self.roster.members[peer], self.locate(span));
                    let (endpoint, tag) = (peers.endpoints[member.rank as usize], member.tag(lane, low));
                    // SAFETY: the span is in bounds, and schedules never write what is being sent.
                    let bytes = unsafe { slice::from_raw_parts(start, span.len) };
                    if span.len > SHORT || worker.try_tag_send(endpoint, tag, bytes).is_err() {
                        // SAFETY: as above, and the run does not end before the request has.
                        let request = worker.tag_send(endpoint, tag, unsafe { Buffer::from_raw(start, span.len) });
                        self.posted.push(Posted { request, peer, expected: None });
                    }
                }
                Step::Receive(peer, span) => {
                    let from = peers.endpoints[self.roster.members[peer].rank as usize];
                    let selector = Selector::masked(self.roster.me().tag(lane, low), !SIGNATURE_MASK).sent_by(from);
                    // SAFETY: the span is in bounds and not of the input, no other step touches it
                    // before the next wait, and the run does not end before the request has.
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
                        self.fail(worker, Error::OperationPanicked(peers.rank));
                    }
                }
            }
            self.next += 1;
        }
        self.reap(worker, peers)
    }
}

impl State {
    /// Starts a collective. With no ticket, it has succeeded already.
    ///
    /// # Safety
    /// Nothing else may touch or free `output`, or write or free `input`, until the tally is done.
    unsafe fn start(
        &mut self,
        worker: &mut Operations,
        roster: &Arc<Roster>,
        shape: Shape,
        [input, output]: [Lent; 2],
        kernel: Option<Kernel>,
        blocking: bool,
    ) -> Option<Ticket> {
        let label = Label {
            channel: roster.me().channel(roster.lane),
            sequence: roster.next_sequence(),
            signature: signature(shape, roster.place.remote.is_some()),
        };
        let mut failure = self.control.note_start(label);
        let (announced, boards) = (failure.is_some(), self.peers.boards.get());
        let mut turn = boards.and_then(|boards| boards.admit(roster, shape));
        // A turn that ends within the call needs no run.
        if let (Some(turn), None, Some(boards)) = (&mut turn, &failure, boards) {
            let glances = if blocking && boards.roomy { GLANCES } else { 0 };
            // SAFETY: the caller's promise.
            match unsafe { take_turn(turn, worker, (&self.peers, boards), (label, output, kernel.as_ref()), glances) } {
                Ok(true) => {
                    discard(kernel);
                    return None;
                }
                Ok(false) => {}
                Err(reason) => failure = Some(reason),
            }
        }
        let (mut schedule, mut scratch, posted) = self.collectives.spare.pop().unwrap_or_default();
        match turn {
            Some(_) => schedule.clear(),
            None => schedule.plan(roster.place, shape, shape.is_large(roster.place.local.size)),
        }
        if scratch.len() < schedule.scratch {
            scratch = vec![0; schedule.scratch];
        }
        let areas = [input, output, Lent(scratch.as_mut_ptr(), scratch.len())];
        let roster = roster.clone();
        let mut run =
            Run { roster, label, schedule, next: 0, turn, areas, scratch, kernel, posted, failure, announced, age: 0 };
        if run.advance(worker, &self.peers) && run.failure.is_none() {
            drop(self.retire(run));
            return None;
        }
        // Messages that the transports hold back must leave, though this call may be the last for long.
        worker.transmit();
        let ticket = self.tally();
        self.add_part(ticket);
        self.collectives.active.push((ticket, run));
        Some(ticket)
    }

    fn retire(&mut self, run: Run) -> Result<Outcome> {
        let Run { schedule, scratch, posted, failure, kernel, .. } = run;
        if self.collectives.spare.len() < SPARE_RUNS && scratch.len() <= SPARE_SCRATCH {
            self.collectives.spare.push((schedule, scratch, posted));
        }
        discard(kernel);
        failure.map_or(Ok(Outcome::default()), Err)
    }

    /// Tells whether any took a step.
    pub(super) fn advance_collectives(&mut self, worker: &mut Operations) -> bool {
        let (mut index, mut worked) = (0, false);
        while let Some((_, run)) = self.collectives.active.get_mut(index) {
            let before = run.next;
            let ended = run.advance(worker, &self.peers);
            worked |= run.next != before;
            if let Some(reason) = &run.failure
                && !mem::replace(&mut run.announced, true)
            {
                self.control.revoke(worker, &self.peers, &run.roster, run.label, reason);
                worked = true;
            }
            if ended {
                let (ticket, run) = self.collectives.active.swap_remove(index);
                let result = self.retire(run);
                self.end_part(ticket, result);
            } else {
                index += 1;
            }
        }
        if worked {
            worker.transmit();
        }
        worked
    }

    pub(super) fn stop_collectives(&mut self, worker: &mut Operations, reason: &Error) {
        self.collectives.active.iter_mut().for_each(|(_, run)| run.stop(worker, reason));
    }
}

fn lend(input: &[u8], output: &mut [u8]) -> [Lent; 2] {
    [Lent(input.as_ptr().cast_mut(), input.len()), Lent(output.as_mut_ptr(), output.len())]
}

impl Runtime {
    pub fn run_collective(
        &self,
        roster: &Arc<Roster>,
        shape: Shape,
        input: &[u8],
        output: &mut [u8],
        kernel: Option<Kernel>,
    ) -> Result<()> {
        let buffers = lend(input, output);
        // SAFETY: both borrows last until `finish` returns, which is when the tally is done.
        let ticket =
            self.enter(|worker, state| Ok(unsafe { state.start(worker, roster, shape, buffers, kernel, true) }))?;
        ticket.map_or(Ok(()), |ticket| self.finish(ticket).map(drop))
    }

    pub fn start_collective<T: Plain, R>(
        self: &Arc<Self>,
        roster: &Arc<Roster>,
        shape: Shape,
        input: Vec<T>,
        mut output: Vec<T>,
        kernel: Option<Kernel>,
        finish: impl FnOnce(&Arc<Runtime>, Vec<T>) -> R + Send + 'static,
    ) -> Result<Event<R>> {
        let buffers = lend(input.as_bytes(), output.as_mut_bytes());
        // SAFETY: the vectors move into the event's closure, which is neither called nor dropped
        // until the tally is done.
        let ticket =
            self.enter(|worker, state| Ok(unsafe { state.start(worker, roster, shape, buffers, kernel, false) }))?;
        Ok(Event::new(self, ticket, move |runtime, _| {
            drop(input);
            Ok(finish(runtime, output))
        }))
    }
}
