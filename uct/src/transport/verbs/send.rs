//! A link's send queue: batching, selective signalling, and what each completion ends.
//!
//! Requests are numbered, and a queue pair completes them in order, so one completion stands for all before it.

use std::collections::VecDeque;
use std::sync::Arc;

use ucs::{Error, ErrorKind, Result, ViewMut};

use super::abi::ibv_sge;
use super::buffers::{Buffer, Chunk};
use super::ibv::{BURST, Memory};
use super::queue_pair::{INLINE, Local, Remote, Request, Work};
use super::receive::LEAST_WINDOW;
use super::wire::{Connection, Shared};
use crate::transport::send_timer::SendTimer;
use crate::transport::{Notice, Notices, Payload};
use crate::{Access, DeviceCounters, Span, Status, Token};

/// One request in so many is signalled, if nothing else asks for that.
const SIGNAL_PERIOD: u64 = 16;
/// Places in a send queue that only grants, flushes and the goodbye may take.
const CONTROL_PLACES: u64 = 4;
const CHUNK: usize = 32;
const MOST_CHUNKS: usize = 32;
/// Set in the ids of requests. Those of receives are addresses, and even.
pub(super) const REQUEST: u64 = 1;

/// What the links of an interface share for sending.
pub(super) struct SendResources {
    shared: Arc<Shared>,
    chunks: Vec<Arc<Chunk>>,
    free: Vec<Buffer>,
    /// For the bytes of gets, which the interface gives back.
    vectors: Vec<Vec<u8>>,
    /// Takes the results that nobody wants.
    sink: ibv_sge,
    /// Requests that have not completed, how many the completion queue could hold if all failed, and how many of those
    /// may be others than grants and flushes.
    outstanding: u64,
    capacity: u64,
    budget: u64,
    /// Counts calls of progress.
    round: u64,
    /// Ends of operations, for the interface.
    ended: Notices,
    /// A request found no room, and then: some has been made since.
    refused: bool,
    has_new_room: bool,
    counters: DeviceCounters,
    timer: SendTimer,
}

impl SendResources {
    pub fn new(shared: &Arc<Shared>, capacity: u32) -> Result<Self> {
        let (chunk, mut free) = Chunk::new(&shared.adapter.context, CHUNK, Access::empty())?;
        Ok(Self {
            shared: shared.clone(),
            chunks: vec![Arc::new(chunk)],
            sink: free.remove(0).element(8),
            free,
            vectors: Vec::new(),
            outstanding: 0,
            capacity: capacity.into(),
            budget: u64::from(capacity) * 2 / 3,
            round: 1,
            ended: Notices::new(),
            refused: false,
            has_new_room: false,
            counters: DeviceCounters::default(),
            timer: SendTimer::new(&shared.events)?,
        })
    }

    /// The memory of its buffers, for a link that outlasts it.
    pub fn chunks(&self) -> Vec<Arc<Chunk>> {
        self.chunks.clone()
    }

    pub fn sink(&self) -> ibv_sge {
        self.sink
    }

    pub fn counters(&self) -> DeviceCounters {
        let further = self.shared.rail_ports.iter().skip(1).map(|port| &port.adapter);
        let registrations = further.chain([&self.shared.adapter]).map(|adapter| adapter.context.registrations()).sum();
        DeviceCounters { registrations, ..self.counters }
    }

    pub fn counters_mut(&mut self) -> &mut DeviceCounters {
        &mut self.counters
    }

    #[inline]
    pub fn count_copy(&mut self, len: usize) {
        self.counters.copied = self.counters.copied.wrapping_add(len as u64);
    }

    pub fn timer(&mut self) -> &mut SendTimer {
        &mut self.timer
    }

    pub fn begin_round(&mut self) {
        self.round += 1;
    }

    pub fn recycle(&mut self, bytes: Vec<u8>) {
        self.vectors.push(bytes);
    }

    pub fn has_reports(&self) -> bool {
        !self.ended.is_empty()
    }

    #[inline]
    pub fn take_reports(&mut self, notices: &mut Notices) {
        if self.has_reports() {
            notices.append(&mut self.ended);
        }
    }

    /// Whether room has been made for a request that was refused. It counts once.
    pub fn take_new_room(&mut self) -> bool {
        std::mem::take(&mut self.has_new_room)
    }

    pub fn refuse(&mut self) -> Error {
        self.refused = true;
        ErrorKind::WouldBlock.into()
    }

    pub fn note_room(&mut self) {
        self.has_new_room |= std::mem::take(&mut self.refused);
    }

    pub fn buffer(&mut self) -> Result<Buffer> {
        if self.free.is_empty()
            && self.chunks.len() < MOST_CHUNKS
            && let Ok((chunk, buffers)) = Chunk::new(&self.shared.adapter.context, CHUNK, Access::empty())
        {
            self.chunks.push(Arc::new(chunk));
            self.free.extend(buffers);
        }
        self.free.pop().ok_or_else(|| self.refuse())
    }

    /// Copies bytes to where the device can take them.
    #[inline]
    pub fn stage(&mut self, header: &[u8], payload: Payload<'_>) -> Result<(Local, Option<CompletionAction>)> {
        let len = header.len() + payload.len();
        if len <= self.shared.adapter.inline {
            self.count_copy(len);
            let mut bytes = [0; INLINE];
            return payload.write(header, &mut bytes[..len]).map(|()| (Local::Inline(bytes, len), None));
        }
        let mut buffer = self.buffer()?;
        self.count_copy(len);
        match payload.write(header, buffer.bytes(len)) {
            Ok(()) => Ok((Local::Registered(buffer.element(len)), Some(CompletionAction::Free(buffer)))),
            Err(error) => {
                self.free.push(buffer);
                Err(error)
            }
        }
    }

    pub fn report(&mut self, token: Token, result: Result<()>) {
        if token != Token::IGNORED {
            self.ended.push_back(Notice::Completed(token, result));
        }
    }

    pub fn report_all(&mut self, mut notices: Notices) {
        self.ended.append(&mut notices);
    }

    pub fn finish(&mut self, action: CompletionAction, result: Result<()>) {
        let buffer = match (action, result) {
            (CompletionAction::Free(buffer), _) => buffer,
            (CompletionAction::Data(mut buffer, len, token), Ok(())) => {
                let mut bytes = self.vectors.pop().unwrap_or_default();
                bytes.clear();
                bytes.extend_from_slice(buffer.bytes(len));
                // The handler copies them once more.
                self.count_copy(2 * len);
                self.ended.push_back(Notice::Read(token, bytes));
                buffer
            }
            (CompletionAction::Value(mut buffer, token), Ok(())) => {
                self.ended.push_back(Notice::Fetched(token, buffer.word()));
                buffer
            }
            (CompletionAction::Copy(mut buffer, to, token), Ok(())) => {
                to.view().copy_from((&*buffer.bytes(to.len())).into());
                self.count_copy(to.len());
                self.report(token, Ok(()));
                buffer
            }
            (CompletionAction::CopyOut(mut buffer, Destination(start, len), token), Ok(())) => {
                // SAFETY: the promise made to `Destination::new`.
                unsafe { ViewMut::from_raw(start, len) }.copy_from((&*buffer.bytes(len)).into());
                self.count_copy(len);
                self.report(token, Ok(()));
                buffer
            }
            (CompletionAction::Moved { token, .. }, Ok(())) => return self.ended.push_back(Notice::Fetched(token, 0)),
            (
                CompletionAction::Data(buffer, _, token)
                | CompletionAction::Value(buffer, token)
                | CompletionAction::Copy(buffer, _, token)
                | CompletionAction::CopyOut(buffer, _, token),
                failed,
            ) => {
                self.report(token, failed);
                buffer
            }
            (
                CompletionAction::InPlace { token, .. }
                | CompletionAction::Moved { token, .. }
                | CompletionAction::Flush(token),
                result,
            ) => {
                return self.report(token, result);
            }
        };
        self.free.push(buffer);
    }
}

/// A part of a buffer that its caller keeps.
pub(super) struct Destination(*mut u8, usize);

// SAFETY: the caller of `new` gave up the bytes, to whichever thread has the interface.
unsafe impl Send for Destination {}

impl Destination {
    /// # Safety
    /// The bytes stay writable, with no reference to them, for as long as this.
    pub unsafe fn new(bytes: ViewMut<'_>) -> Self {
        Self(bytes.as_ptr(), bytes.len())
    }
}

/// What a request holds, and what follows its completion.
pub(super) enum CompletionAction {
    Free(Buffer),
    Data(Buffer, usize, Token),
    Value(Buffer, Token),
    Copy(Buffer, Span, Token),
    /// The device works on the caller's memory. The registration is dropped before the span.
    InPlace {
        _memory: Arc<Memory>,
        _span: Span,
        is_filled: bool,
        token: Token,
    },
    /// It ends a run of requests on a buffer that their caller keeps.
    Moved {
        _registration: Arc<dyn Send + Sync>,
        is_filled: bool,
        token: Token,
    },
    CopyOut(Buffer, Destination, Token),
    Flush(Token),
}

impl CompletionAction {
    pub fn borrows(&self) -> bool {
        matches!(self, Self::Moved { .. } | Self::CopyOut(..))
    }

    /// Whether its request brings an answer, which shows as much as a flush's read.
    fn is_answered(&self) -> bool {
        !matches!(self, Self::Free(_) | Self::InPlace { is_filled: false, .. } | Self::Moved { is_filled: false, .. })
    }
}

#[derive(Default)]
pub(super) struct SendQueue {
    depth: u64,
    /// Requests that the line has not been given yet.
    fresh: Vec<Request>,
    /// Done when the device has every request.
    held_tokens: Vec<Token>,
    actions: VecDeque<(u64, CompletionAction)>,
    /// Flushes that wait for a place in the queue.
    flushes: Vec<Token>,
    /// The numbers of the last request, the last at a doorbell, the last signalled one and the last completed one.
    issued: u64,
    rung: u64,
    signalled: u64,
    completed: u64,
    /// The last one-sided request, and the last request that a flush has covered.
    one_sided: u64,
    flushed: u64,
    /// A held request has someone waiting for it.
    is_awaited: bool,
    /// No request since the last read or atomic has been fenced.
    needs_fence: bool,
    /// The round in which the doorbell last rang.
    round: u64,
    frames: u64,
    /// The frames that the peer has allowed beyond the least window.
    granted: u64,
    /// The bytes of its requests: those that go out, and those that come back.
    moved: [u64; 2],
}

impl SendQueue {
    pub fn new(depth: u32) -> Self {
        Self { depth: depth.into(), ..Self::default() }
    }

    /// The frames sent so far.
    pub fn frames(&self) -> u64 {
        self.frames
    }

    pub fn moved(&self) -> [u64; 2] {
        self.moved
    }

    /// The last one-sided request, unless it is known to have reached the peer's memory.
    pub fn last_unconfirmed(&self) -> Option<u64> {
        Some(self.one_sided).filter(|&last| !self.has_confirmed(last))
    }

    pub fn has_confirmed(&self, request: u64) -> bool {
        request <= self.flushed
    }

    pub fn use_credit(&mut self) {
        self.frames += 1;
    }

    pub fn add_credit(&mut self, frames: u32) {
        self.granted += u64::from(frames);
    }

    pub fn has_credit(&self) -> bool {
        self.frames < self.granted + u64::from(LEAST_WINDOW)
    }

    #[inline]
    pub fn has_room(&self, resources: &SendResources) -> bool {
        self.issued - self.completed + CONTROL_PLACES < self.depth && resources.outstanding < resources.budget
    }

    /// For how many requests [`has_room`](Self::has_room) would hold.
    pub fn room(&self, resources: &SendResources) -> usize {
        let own = self.depth.saturating_sub(self.issued - self.completed + CONTROL_PLACES);
        own.min(resources.budget.saturating_sub(resources.outstanding)) as usize
    }

    /// The very last place is the goodbye's.
    pub fn has_control_room(&self, resources: &SendResources) -> bool {
        self.issued - self.completed + 1 < self.depth && resources.outstanding < resources.capacity
    }

    pub fn is_idle(&self) -> bool {
        self.issued == self.completed
    }

    pub fn has_work(&self) -> bool {
        self.issued > self.rung || !self.held_tokens.is_empty() || !self.flushes.is_empty()
    }

    fn last_with(&self, wanted: impl Fn(&CompletionAction) -> bool) -> Option<u64> {
        self.actions.iter().rfind(|(_, action)| wanted(action)).map(|(number, _)| number << 1 | REQUEST)
    }

    /// The id of the last unfinished request on a buffer that its caller keeps.
    pub fn last_borrowing(&self) -> Option<u64> {
        self.last_with(CompletionAction::borrows)
    }

    /// The same, or of a later one that fills a span. Neither may outlast the interface.
    pub fn last_unsafe_to_leave(&self) -> Option<u64> {
        self.last_with(|action| action.borrows() || matches!(action, CompletionAction::InPlace { is_filled: true, .. }))
    }

    /// Adds a request, for which there is room.
    #[inline]
    pub fn push(&mut self, resources: &mut SendResources, work: Work, local: Local, action: Option<CompletionAction>) {
        (self.issued, resources.outstanding) = (self.issued + 1, resources.outstanding + 1);
        let counters = &mut resources.counters;
        counters.inline += u64::from(matches!(local, Local::Inline(..)));
        *match work {
            Work::Send(_) => &mut counters.sends,
            Work::Write(_) => &mut counters.writes,
            Work::Read(_) => &mut counters.reads,
            Work::Add(..) | Work::CompareSwap { .. } => &mut counters.atomics,
        } += 1;
        if !matches!(work, Work::Send(_)) {
            self.one_sided = self.issued;
        }
        // A device may carry out a read or an atomic after later requests other than reads, and it must not see what
        // they do.
        let has_answer = !matches!(work, Work::Send(_) | Work::Write(_));
        self.moved[usize::from(has_answer)] += local.len() as u64;
        let fenced = std::mem::replace(&mut self.needs_fence, has_answer) && !matches!(work, Work::Read(_));
        // Whatever is scarce must come back without further traffic.
        self.is_awaited |= resources.outstanding >= resources.budget / 2
            || match &action {
                None => false,
                Some(CompletionAction::Free(_)) => resources.free.len() < CHUNK / 4,
                Some(_) => true,
            };
        let signalled = self.issued - self.signalled >= SIGNAL_PERIOD;
        if signalled {
            (self.signalled, resources.counters.signalled) = (self.issued, resources.counters.signalled + 1);
        }
        self.fresh.push(Request { id: self.issued << 1 | REQUEST, work, local, signalled, fenced });
        self.actions.extend(action.map(|action| (self.issued, action)));
    }

    /// Asks for the last request's completion.
    pub fn await_last(&mut self) {
        self.is_awaited = true;
    }

    /// Whether the last request may wait for others. A round's first does not, so that a lone one is not delayed.
    #[inline]
    pub fn may_hold(&self, resources: &SendResources) -> bool {
        self.round == resources.round && self.issued - self.rung < BURST as u64
    }

    /// Leaves the requests for a later doorbell.
    #[inline]
    pub fn hold(&mut self, resources: &mut SendResources, line: &mut Connection) {
        // SAFETY: as in `ring`.
        unsafe { line.hold(&mut self.fresh, &mut resources.timer) };
    }

    /// Reports a token when the device has every request so far.
    pub fn await_posting(&mut self, token: Token) {
        self.held_tokens.push(token);
    }

    /// Posts what is held. If that fails, the link must end.
    #[inline]
    pub fn ring(&mut self, resources: &mut SendResources, line: &mut Connection, flush_target: Remote) -> Result<()> {
        if !self.flushes.is_empty() && self.has_control_room(resources) {
            // An acknowledged write may still be on its way through the peer's bus; a read pushes it home.
            let needs_fence = self.needs_fence;
            self.push(resources, Work::Read(flush_target), Local::Registered(resources.sink), None);
            self.actions.extend(self.flushes.drain(..).map(|token| (self.issued, CompletionAction::Flush(token))));
            (self.needs_fence, self.is_awaited) = (needs_fence, true);
        }
        if self.issued > self.rung {
            let is_awaited = std::mem::take(&mut self.is_awaited);
            if is_awaited && self.signalled < self.issued {
                (self.signalled, resources.counters.signalled) = (self.issued, resources.counters.signalled + 1);
            }
            resources.counters.doorbells += (self.issued - self.rung).div_ceil(BURST as u64);
            (self.round, self.rung) = (resources.round, self.issued);
            // SAFETY: each request's memory is the sink, or is kept or promised for its completion action or a later
            // one, which stays until it has completed or the line is dropped.
            unsafe { line.post(&mut self.fresh, is_awaited) }?;
        }
        if !self.held_tokens.is_empty() && line.is_ready() {
            self.on_posted(resources);
        }
        Ok(())
    }

    /// The device has every request.
    pub fn on_posted(&mut self, resources: &mut SendResources) {
        self.held_tokens.drain(..).for_each(|token| resources.report(token, Ok(())));
    }

    /// Starts a flush if one is needed. With `delivered`, frames too must have been acknowledged.
    pub fn flush(
        &mut self,
        resources: &mut SendResources,
        line: &mut Connection,
        delivered: bool,
        token: Token,
    ) -> Status {
        if self.one_sided > self.flushed || !self.flushes.is_empty() || (delivered && !self.is_idle()) {
            self.flushes.push(token);
        } else if self.has_work() || !line.is_ready() {
            self.held_tokens.push(token);
        } else if !resources.ended.is_empty() {
            resources.ended.push_back(Notice::Completed(token, Ok(())));
        } else {
            return Status::Done(());
        }
        Status::InProgress
    }

    /// Ends the requests up to the one with this id.
    pub fn complete(&mut self, resources: &mut SendResources, id: u64) {
        let number = (id >> 1).clamp(self.completed, self.issued);
        resources.outstanding -= number - self.completed;
        self.completed = number;
        let ended = self.actions.partition_point(|(own, _)| *own <= number);
        for (own, action) in self.actions.drain(..ended) {
            if action.is_answered() {
                self.flushed = own;
            }
            resources.finish(action, Ok(()));
        }
        self.needs_fence &= !self.is_idle();
        resources.note_room();
    }

    /// Ends everything. The queue pair must be gone.
    pub fn fail(mut self, resources: &mut SendResources, error: &Error) {
        resources.outstanding -= self.issued - self.completed;
        self.actions.drain(..).for_each(|(_, action)| resources.finish(action, Err(error.clone())));
        self.held_tokens.into_iter().chain(self.flushes).for_each(|token| resources.report(token, Err(error.clone())));
        resources.note_room();
    }
}
