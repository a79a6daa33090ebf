//! An ordered conversation with a peer: its queues, its credit, and the frames that it sends.

use std::collections::VecDeque;
use std::ops::Range;

use ucs::{Error, ErrorKind, Result, View, ViewMut};
use uct::raw::{RawOperations, Series};
use uct::{Status, Token};

use super::counts::Counts;
use super::credit::{Credit, StreamWindow, cost};
use super::early::EarlyFrames;
use super::pacing::Pacing;
use super::path::{Path, PathEvent, PathState};
use super::states::{Merge, MergeEvent, Usage};
use crate::ids::{MessageNumber, PeerId, RequestId};
use crate::protocol::SingleFrameLimits;
use crate::wire::{self, Control, Origin};
use crate::{Buffer, Endpoint, Memory, TransportStats};

/// A channel's queues of requests, in the order that they are served. Control frames go before them all.
#[derive(Clone, Copy)]
pub enum Queue {
    /// Messages and one-sided operations, in the order posted.
    Ordered,
    /// Data that the receiver has asked for.
    Bulk,
    Stream,
}

/// What came of trying to move the request at the head of a queue.
pub enum Step {
    /// It has moved on, and has more frames to send.
    Again,
    /// It has left the queue.
    Next,
    /// It waits for credit.
    Wait,
}

pub struct Channel {
    path: Path,
    /// Sizes below this go at once in one frame. It is the limit of unallocated memory, or zero while anything is in the way.
    fast_below: usize,
    credit: Credit,
    pacing: Pacing,
    counts: Counts,
    merge: Merge,
    /// The peer's handle and the id by which its messages are matched, kept here for arrivals.
    source: Endpoint,
    source_id: u64,
    origin: Origin,
    state: PathState,
    single_frame_limits: SingleFrameLimits,
    early: EarlyFrames,
    control: VecDeque<Control>,
    /// The device's reads for receives that have lost their message.
    draining_reads: u32,
    queues: [VecDeque<RequestId>; 3],
    stream_window: StreamWindow,
    next_number: MessageNumber,
    /// Puts and posted atomics that went by message, and how many of them a flush has covered.
    puts: u64,
    puts_confirmed: u64,
    /// The first put that was refused on this side, after it was posted, and that no flush has reported.
    refusal: Option<Error>,
    here: Usage,
    there: Usage,
    /// We have told the peer to send no active messages.
    is_peer_paused: bool,
    /// The peer has dialled it over a network, without failover.
    is_fragile: bool,
}

/// Copies `bytes` to the start of `out`, and gives the rest.
#[inline]
pub fn fill<'a>(out: &'a mut [u8], bytes: &[u8]) -> &'a mut [u8] {
    let (head, rest) = out.split_at_mut(bytes.len());
    ViewMut::from(head).copy_from(bytes.into());
    rest
}

/// What comes before a frame's data, in one piece, so that the data need not be copied behind it.
pub struct Prefix([u8; Self::LONGEST], usize);

impl Prefix {
    const LONGEST: usize = 256;
    /// Less data than this is as quickly copied.
    const LEAST_DATA: usize = 4096;

    #[inline]
    pub fn join(parts: &[&[u8]], data_len: usize) -> Option<Self> {
        let len = parts.iter().map(|part| part.len()).sum();
        (data_len >= Self::LEAST_DATA && len <= Self::LONGEST).then(|| {
            let mut bytes = [0; Self::LONGEST];
            parts.iter().fold(&mut bytes[..], |out, part| fill(out, part));
            Self(bytes, len)
        })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0[..self.1]
    }
}

impl Channel {
    pub(super) fn new(source: Endpoint, source_id: u64, origin: Origin, path: Path, state: PathState) -> Self {
        Self {
            path,
            fast_below: 0,
            credit: Credit::default(),
            pacing: Pacing::default(),
            counts: Counts::default(),
            merge: Merge::Apart,
            source,
            source_id,
            origin,
            state,
            single_frame_limits: SingleFrameLimits::default(),
            early: EarlyFrames::default(),
            control: VecDeque::new(),
            draining_reads: 0,
            queues: Default::default(),
            stream_window: StreamWindow::default(),
            next_number: MessageNumber::default(),
            puts: 0,
            puts_confirmed: 0,
            refusal: None,
            here: Usage::Active,
            there: Usage::Active,
            is_peer_paused: false,
            is_fragile: false,
        }
    }

    pub fn peer(&self) -> PeerId {
        self.source.peer()
    }

    #[inline]
    pub fn source(&self) -> Endpoint {
        self.source
    }

    pub fn set_source(&mut self, source: Endpoint) {
        self.source = source;
    }

    #[inline]
    pub fn source_id(&self) -> u64 {
        self.source_id
    }

    pub fn origin(&self) -> Origin {
        self.origin
    }

    #[inline]
    pub fn path(&self) -> Path {
        self.path
    }

    pub(super) fn is_fragile(&self) -> bool {
        self.is_fragile
    }

    pub(super) fn set_fragile(&mut self, is_fragile: bool) {
        self.is_fragile = is_fragile;
    }

    /// Replaces a path on which nothing has been sent.
    pub(super) fn set_path(&mut self, path: Path) {
        debug_assert!(!self.is_up(), "the short paths may have a copy of it");
        self.path = path;
    }

    pub(super) fn take_early(&mut self) -> EarlyFrames {
        std::mem::take(&mut self.early)
    }

    pub fn path_state(&self) -> &PathState {
        &self.state
    }

    pub fn on_path(&mut self, event: PathEvent) {
        self.state = self.state.clone().after(event);
        tracing::debug!("a path of {:?} is {:?}", self.peer(), self.state);
        self.update_gate();
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        matches!(self.state, PathState::Up)
    }

    pub fn is_trying(&self) -> bool {
        matches!(self.state, PathState::Trying)
    }

    pub fn suspicion(&self) -> Option<&Error> {
        if let PathState::Suspect(error) = &self.state { Some(error) } else { None }
    }

    /// Our use of it, and the peer's.
    pub fn usage(&self) -> (Usage, Usage) {
        (self.here, self.there)
    }

    pub(super) fn release_here(&mut self, how: Usage) {
        self.here = self.here.after(how);
    }

    pub(super) fn on_peer_usage(&mut self, said: Usage) {
        self.there = self.there.after(said);
    }

    pub(super) fn merge(&self) -> Merge {
        self.merge
    }

    pub(super) fn on_merge(&mut self, event: MergeEvent) {
        self.merge = self.merge.after(event);
    }

    #[inline]
    pub fn counts_arrivals(&self) -> bool {
        matches!(self.merge, Merge::Reporting { .. })
    }

    /// Keeps it from being merged, since an operation that has timed out may still be under way.
    pub fn pin(&mut self) {
        self.on_merge(MergeEvent::TimedOut);
    }

    #[inline]
    pub fn credit(&mut self) -> &mut Credit {
        &mut self.credit
    }

    pub(super) fn granted(&self) -> usize {
        self.credit.window().0
    }

    /// Whether a message of `len` bytes may go now.
    #[inline(always)]
    pub fn admits(&self, is_am: bool, len: usize) -> bool {
        if is_am { self.pacing.has_room() } else { self.credit.covers(cost(len)) }
    }

    /// Counts a message that was admitted.
    #[inline(always)]
    pub fn spend(&mut self, is_am: bool, len: usize) {
        if is_am { self.pacing.spend(len) } else { self.credit.spend(cost(len)) }
    }

    pub(super) fn pacing(&mut self) -> &mut Pacing {
        &mut self.pacing
    }

    pub fn is_round_due(&self) -> bool {
        self.pacing.is_round_due()
    }

    /// Tells whether that is a change.
    pub fn set_peer_paused(&mut self, is_paused: bool) -> bool {
        std::mem::replace(&mut self.is_peer_paused, is_paused) != is_paused
    }

    pub fn stream_window(&mut self) -> &mut StreamWindow {
        &mut self.stream_window
    }

    pub fn stream_room(&self) -> usize {
        self.stream_window.room()
    }

    #[inline]
    pub fn stream_owed(&self) -> usize {
        self.stream_window.owed()
    }

    #[inline]
    pub fn note_put(&mut self, by_message: bool) {
        self.puts += u64::from(by_message);
    }

    /// What a flush that begins now covers.
    pub fn puts(&self) -> u64 {
        self.puts
    }

    /// Notes the end of such a flush. If the target refused a put, that has been reported, and is not a loss.
    pub fn confirm_puts(&mut self, puts: u64, result: &Result<()>) {
        use ErrorKind::{AccessDenied, InvalidKey, Misaligned, OutOfBounds};
        if let Ok(()) | Err(InvalidKey | OutOfBounds | AccessDenied | Misaligned) = result.as_ref().map_err(Error::kind)
        {
            self.puts_confirmed = self.puts_confirmed.max(puts);
        }
    }

    pub fn note_refused_put(&mut self, error: &Error) {
        self.refusal.get_or_insert_with(|| error.clone());
    }

    #[inline]
    pub fn take_refusal(&mut self) -> Result<()> {
        self.refusal.take().map_or(Ok(()), Err)
    }

    pub fn unconfirmed_puts(&self) -> u64 {
        self.puts - self.puts_confirmed
    }

    pub fn has_unconfirmed_puts(&self) -> bool {
        self.unconfirmed_puts() > 0
    }

    #[inline]
    pub fn fast_below(&self) -> usize {
        self.fast_below
    }

    /// Whether a message of `len` bytes takes one frame, once nothing is in the way.
    #[inline]
    pub fn takes_whole(&self, len: usize) -> bool {
        self.is_up() && len < self.single_frame_limits.unallocated
    }

    /// Whether the peer is to copy a buffer by itself, though a frame may hold it.
    #[inline(always)]
    pub fn leaves_to_peer(&self, buffer: &Buffer) -> bool {
        buffer.len() >= self.single_frame_limits.allocated && buffer.memory() == Memory::Allocated
    }

    pub(super) fn set_single_frame_limits(&mut self, limits: SingleFrameLimits) {
        self.single_frame_limits = limits;
        self.update_gate();
    }

    /// Whether an operation may go at once without overtaking another.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.is_up() && self.queues[Queue::Ordered as usize].is_empty()
    }

    fn update_gate(&mut self) {
        self.fast_below = if self.is_clear() { self.single_frame_limits.unallocated } else { 0 };
    }

    /// Gives the length of that queue.
    pub fn enqueue(&mut self, queue: Queue, id: RequestId) -> usize {
        self.queues[queue as usize].push_back(id);
        self.update_gate();
        self.queues[queue as usize].len()
    }

    /// One that has been cancelled stays in line until it reaches the head.
    #[inline]
    pub fn head(&self, queue: Queue) -> Option<RequestId> {
        self.queues[queue as usize].front().copied()
    }

    pub fn dequeue(&mut self, queue: Queue) {
        self.queues[queue as usize].pop_front();
        self.update_gate();
    }

    pub fn queued(&self) -> impl Iterator<Item = RequestId> {
        self.queues.iter().flatten().copied()
    }

    pub(super) fn push_control(&mut self, frame: Control) {
        // Only the newest count matters.
        if let Control::FramesSeen { .. } = frame {
            self.control.retain(|queued| !matches!(queued, Control::FramesSeen { .. }));
        }
        self.control.push_back(frame);
    }

    pub fn has_control(&self) -> bool {
        !self.control.is_empty()
    }

    /// Whether a device is reading for a receive that has lost its message. Until it has, the sender must hear nothing
    /// that would make it end its registration.
    #[inline]
    pub fn is_draining(&self) -> bool {
        self.draining_reads > 0
    }

    pub fn begin_draining(&mut self) {
        self.draining_reads += 1;
    }

    pub fn end_draining(&mut self) {
        self.draining_reads -= 1;
    }

    /// Sends the control frames that wait, and adds them to `count`.
    #[inline]
    pub fn send_control(&mut self, interface: &mut uct::Operations, count: &mut usize) -> Result<()> {
        if self.has_control() { self.send_queued_control(interface, count) } else { Ok(()) }
    }

    /// Sends a control frame, if the path is a ring that takes it at once.
    #[inline]
    pub(super) fn control_in_ring(&mut self, interface: &mut uct::Operations, frame: Control) -> bool {
        let (id, bytes) = frame.pack();
        let sent = wire::split_word(&bytes)
            .filter(|_| self.is_up())
            .is_some_and(|(word, rest)| interface.am_in_ring::<true>(self.path.endpoint, id, word, rest.into()));
        self.counts.add_frames(sent.into());
        sent
    }

    fn send_queued_control(&mut self, interface: &mut uct::Operations, count: &mut usize) -> Result<()> {
        while let Some(&frame) = self.control.front().filter(|_| self.is_up() && !self.is_draining()) {
            if !self.control_in_ring(interface, frame) {
                // With no token the frame leaves at once, though the call that made it may be the last for long.
                let ((id, bytes), token) = (frame.pack(), (self.control.len() > 1).then_some(Token::IGNORED));
                self.send_bytes(interface, id, &bytes, View::EMPTY, token)?;
            }
            self.control.pop_front();
            *count += 1;
        }
        Ok(())
    }

    /// All but those of one-sided operations.
    #[inline]
    pub fn frames_sent(&self) -> u64 {
        self.counts.frames_sent()
    }

    /// Counts a frame that did not go through one of its own methods.
    #[inline]
    pub fn count_frame(&mut self) {
        self.counts.add_frames(1);
    }

    #[inline]
    pub fn counts(&mut self) -> &mut Counts {
        &mut self.counts
    }

    pub(super) fn add_counts_to(&self, stats: &mut TransportStats) {
        self.counts.add_to(stats);
    }

    pub fn next_message_number(&mut self) -> MessageNumber {
        self.next_number.0 = self.next_number.0.wrapping_add(1);
        self.next_number
    }

    pub fn send_bytes(
        &mut self,
        interface: &mut uct::Operations,
        id: u8,
        prefix: &[u8],
        bytes: View<'_>,
        token: Option<Token>,
    ) -> Result<Status> {
        let status = interface.am_zcopy(self.path.endpoint, id, prefix, bytes, token)?;
        if self.is_trying() {
            self.early.keep(id, prefix, bytes, token);
        }
        self.count_frame();
        Ok(status)
    }

    /// Sends the first frames of a series, if the transport gains by that, and counts them.
    pub fn send_series(
        &mut self,
        interface: &mut uct::Operations,
        series: Series<'_>,
        token: Token,
    ) -> Option<(usize, Status)> {
        let sent = (!self.is_trying()).then(|| interface.am_series(self.path.endpoint, series, token))?;
        sent.inspect(|&(count, _)| self.counts.add_frames(count))
    }

    /// Sends the parts of `prefix` and a range of a buffer as one frame.
    pub fn send_range(
        &mut self,
        interface: &mut uct::Operations,
        id: u8,
        prefix: &[&[u8]],
        buffer: &mut Buffer,
        range: Range<usize>,
        token: Token,
    ) -> Result<Status> {
        // Most frames of a scattered buffer lie in one of its parts.
        let (start, part) = buffer.part_at(range.start);
        let bytes = part.view().map(|all| all.part(range.start - start, range.len()));
        if let Some(bytes) = bytes.filter(|bytes| bytes.len() == range.len()) {
            if let [first, []] | [first] = prefix {
                return self.send_bytes(interface, id, first, bytes, Some(token));
            }
            if let Some(prefix) = Prefix::join(prefix, range.len()) {
                return self.send_bytes(interface, id, prefix.bytes(), bytes, Some(token));
            }
        }
        let len = prefix.iter().map(|part| part.len()).sum::<usize>() + range.len();
        let (endpoint, mut early) = (self.path.endpoint, self.is_trying().then_some(&mut self.early));
        let pack = |out: &mut [u8]| {
            buffer.read(range.start, prefix.iter().fold(&mut *out, |out, part| fill(out, part)).into())?;
            early.iter_mut().for_each(|early| early.keep(id, out, View::EMPTY, Some(token)));
            Ok(())
        };
        interface.am_bcopy(endpoint, id, len, pack, Some(token)).inspect(|_| self.count_frame())
    }

    pub(super) fn check_invariants(&self) {
        assert!(self.fast_below == 0 || self.is_clear(), "the fast path would overtake a queued request");
        assert!(self.puts_confirmed <= self.puts, "a put was confirmed before it was made");
    }
}
