//! A link's send queue: batching, selective signalling, and what each completion ends.
//!
//! Requests are numbered, and a queue pair completes them in order, so one completion stands for all before it.

use std::collections::VecDeque;
use std::sync::Arc;

use rdma_mummy_sys::ibv_sge;
use ucs::{Error, ErrorKind, Result};

use super::buffers::{Buffer, Chunk};
use super::ibv::{BURST, Memory};
use super::queue_pair::{INLINE, Local, Remote, Request, Work};
use super::receive::LEAST_WINDOW;
use super::wire::{Line, Station};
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
pub(super) struct Supplies {
    station: Arc<Station>,
    pub chunks: Vec<Arc<Chunk>>,
    free: Vec<Buffer>,
    /// For the bytes of gets, which the interface gives back.
    pub vectors: Vec<Vec<u8>>,
    /// Takes the results that nobody wants.
    pub sink: ibv_sge,
    /// Requests that have not completed, and how many the completion queue could hold if all failed.
    outstanding: u64,
    budget: u64,
    /// Counts calls of progress.
    pub round: u64,
    /// Ends of operations, for the interface.
    pub ended: Notices,
    /// A request found no room, and then: some has been made since.
    pub refused: bool,
    pub relieved: bool,
    pub counters: DeviceCounters,
    pub timer: SendTimer,
}

impl Supplies {
    pub fn new(station: &Arc<Station>, budget: u32) -> Result<Self> {
        let (chunk, mut free) = Chunk::new(&station.adapter.context, CHUNK, Access::empty())?;
        Ok(Self {
            station: station.clone(),
            chunks: vec![Arc::new(chunk)],
            sink: free.remove(0).element(8),
            free,
            vectors: Vec::new(),
            outstanding: 0,
            budget: budget.into(),
            round: 1,
            ended: Notices::new(),
            refused: false,
            relieved: false,
            counters: DeviceCounters::default(),
            timer: SendTimer::new(&station.events)?,
        })
    }

    pub fn refuse(&mut self) -> Error {
        self.refused = true;
        ErrorKind::WouldBlock.into()
    }

    pub fn relieve(&mut self) {
        self.relieved |= std::mem::take(&mut self.refused);
    }

    pub fn buffer(&mut self) -> Result<Buffer> {
        if self.free.is_empty()
            && self.chunks.len() < MOST_CHUNKS
            && let Ok((chunk, buffers)) = Chunk::new(&self.station.adapter.context, CHUNK, Access::empty())
        {
            self.chunks.push(Arc::new(chunk));
            self.free.extend(buffers);
        }
        self.free.pop().ok_or_else(|| self.refuse())
    }

    /// Copies bytes to where the device can take them.
    #[inline]
    pub fn stage(&mut self, header: &[u8], payload: Payload<'_>) -> Result<(Local, Option<Sequel>)> {
        let len = header.len() + payload.len();
        if len <= self.station.adapter.inline {
            let mut bytes = [0; INLINE];
            return payload.write(header, &mut bytes[..len]).map(|()| (Local::Inline(bytes, len), None));
        }
        let mut buffer = self.buffer()?;
        match payload.write(header, buffer.bytes(len)) {
            Ok(()) => Ok((Local::Registered(buffer.element(len)), Some(Sequel::Free(buffer)))),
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

    fn finish(&mut self, sequel: Sequel, result: Result<()>) {
        let buffer = match (sequel, result) {
            (Sequel::Free(buffer), _) => buffer,
            (Sequel::Data(mut buffer, len, token), Ok(())) => {
                let mut bytes = self.vectors.pop().unwrap_or_default();
                bytes.clear();
                bytes.extend_from_slice(buffer.bytes(len));
                self.ended.push_back(Notice::Read(token, bytes));
                buffer
            }
            (Sequel::Value(mut buffer, token), Ok(())) => {
                self.ended.push_back(Notice::Fetched(token, buffer.word()));
                buffer
            }
            (Sequel::Copy(mut buffer, to, token), Ok(())) => {
                to.view().copy_from((&*buffer.bytes(to.len())).into());
                self.report(token, Ok(()));
                buffer
            }
            (
                Sequel::Data(buffer, _, token) | Sequel::Value(buffer, token) | Sequel::Copy(buffer, _, token),
                failed,
            ) => {
                self.report(token, failed);
                buffer
            }
            (Sequel::InPlace { token, .. } | Sequel::Filled(token) | Sequel::Flush(token), result) => {
                return self.report(token, result);
            }
        };
        self.free.push(buffer);
    }
}

/// What a request holds, and what follows its completion.
pub(super) enum Sequel {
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
    /// A read into memory whose registration the caller holds.
    Filled(Token),
    Flush(Token),
}

#[derive(Default)]
pub(super) struct Outbox {
    /// Requests that the line has not been given yet.
    fresh: Vec<Request>,
    /// Done when the device has every request.
    held_tokens: Vec<Token>,
    sequels: VecDeque<(u64, Sequel)>,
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
    /// No request since the last read has been fenced.
    follows_read: bool,
    /// The round in which the doorbell last rang.
    round: u64,
    pub frames: u64,
    /// The frames that the peer has allowed beyond the least window.
    pub granted: u64,
}

impl Outbox {
    pub fn has_credit(&self) -> bool {
        self.frames < self.granted + u64::from(LEAST_WINDOW)
    }

    #[inline]
    pub fn has_room(&self, supplies: &Supplies) -> bool {
        self.issued - self.completed + CONTROL_PLACES < supplies.station.depth.into()
            && supplies.outstanding < supplies.budget
    }

    /// The very last place is the goodbye's.
    pub fn has_control_room(&self, supplies: &Supplies) -> bool {
        self.issued - self.completed + 1 < supplies.station.depth.into()
    }

    pub fn is_idle(&self) -> bool {
        self.issued == self.completed
    }

    pub fn has_work(&self) -> bool {
        self.issued > self.rung || !self.held_tokens.is_empty() || !self.flushes.is_empty()
    }

    /// The id of the last unfinished request that writes to a caller's memory.
    pub fn last_filling(&self) -> Option<u64> {
        let fills = |sequel: &_| matches!(sequel, &Sequel::InPlace { is_filled: true, .. } | &Sequel::Filled(_));
        self.sequels.iter().rfind(|(_, sequel)| fills(sequel)).map(|(number, _)| number << 1 | REQUEST)
    }

    /// Lets a read in place end with no report, so that its token can be used again.
    pub fn forget_read(&mut self, abandoned: Token) {
        for (_, sequel) in &mut self.sequels {
            if matches!(sequel, Sequel::Filled(token) if *token == abandoned) {
                *sequel = Sequel::Filled(Token::IGNORED);
            }
        }
    }

    /// Adds a request, for which there is room.
    #[inline]
    pub fn push(&mut self, supplies: &mut Supplies, work: Work, local: Local, sequel: Option<Sequel>) {
        (self.issued, supplies.outstanding) = (self.issued + 1, supplies.outstanding + 1);
        let counters = &mut supplies.counters;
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
        // A device may carry out a read after later requests, and it must not see what they do.
        let is_read = matches!(work, Work::Read(_));
        let fenced = std::mem::replace(&mut self.follows_read, is_read) && !is_read;
        // Whatever is scarce must come back without further traffic.
        self.is_awaited |= supplies.outstanding >= supplies.budget / 2
            || match &sequel {
                None => false,
                Some(Sequel::Free(_)) => supplies.free.len() < CHUNK / 4,
                Some(_) => true,
            };
        let signalled = self.issued - self.signalled >= SIGNAL_PERIOD;
        if signalled {
            (self.signalled, supplies.counters.signalled) = (self.issued, supplies.counters.signalled + 1);
        }
        self.fresh.push(Request { id: self.issued << 1 | REQUEST, work, local, signalled, fenced });
        self.sequels.extend(sequel.map(|sequel| (self.issued, sequel)));
    }

    /// Asks for the last request's completion.
    pub fn await_last(&mut self) {
        self.is_awaited = true;
    }

    /// Whether the last request may wait for others. A round's first does not, so that a lone one is not delayed.
    #[inline]
    pub fn may_hold(&self, supplies: &Supplies) -> bool {
        self.round == supplies.round && self.issued - self.rung < BURST as u64
    }

    /// Leaves the requests for a later doorbell.
    #[inline]
    pub fn hold(&mut self, supplies: &mut Supplies, line: &mut Line) {
        // SAFETY: as in `ring`.
        unsafe { line.hold(&mut self.fresh, &mut supplies.timer) };
    }

    /// Reports a token when the device has every request so far.
    pub fn await_posting(&mut self, token: Token) {
        self.held_tokens.push(token);
    }

    /// Posts what is held. If that fails, the link must end.
    #[inline]
    pub fn ring(&mut self, supplies: &mut Supplies, line: &mut Line, landmark: Remote) -> Result<()> {
        if !self.flushes.is_empty() && self.has_control_room(supplies) {
            // An acknowledged write may still be on its way through the peer's bus; a read pushes it home.
            let follows_read = self.follows_read;
            self.push(supplies, Work::Read(landmark), Local::Registered(supplies.sink), None);
            self.sequels.extend(self.flushes.drain(..).map(|token| (self.issued, Sequel::Flush(token))));
            (self.follows_read, self.is_awaited) = (follows_read, true);
        }
        if self.issued > self.rung {
            let is_awaited = std::mem::take(&mut self.is_awaited);
            if is_awaited && self.signalled < self.issued {
                (self.signalled, supplies.counters.signalled) = (self.issued, supplies.counters.signalled + 1);
            }
            supplies.counters.doorbells += (self.issued - self.rung).div_ceil(BURST as u64);
            (self.round, self.rung) = (supplies.round, self.issued);
            // SAFETY: each request's memory is the sink or is in its sequel, which stays until it has
            // completed or the line is dropped.
            unsafe { line.post(&mut self.fresh, is_awaited) }?;
        }
        if !self.held_tokens.is_empty() && line.is_ready() {
            self.held_tokens.drain(..).for_each(|token| supplies.report(token, Ok(())));
        }
        Ok(())
    }

    /// Starts a flush if one is needed. With `delivered`, frames too must have been acknowledged.
    pub fn flush(&mut self, supplies: &mut Supplies, line: &mut Line, delivered: bool, token: Token) -> Status {
        if self.one_sided > self.flushed || !self.flushes.is_empty() || (delivered && !self.is_idle()) {
            self.flushes.push(token);
        } else if self.has_work() || !line.is_ready() {
            self.held_tokens.push(token);
        } else if !supplies.ended.is_empty() {
            supplies.ended.push_back(Notice::Completed(token, Ok(())));
        } else {
            return Status::Done(());
        }
        Status::InProgress
    }

    /// Ends the requests up to the one with this id.
    pub fn complete(&mut self, supplies: &mut Supplies, id: u64) {
        let number = (id >> 1).clamp(self.completed, self.issued);
        supplies.outstanding -= number - self.completed;
        self.completed = number;
        let ended = self.sequels.partition_point(|(own, _)| *own <= number);
        for (own, sequel) in self.sequels.drain(..ended) {
            // Whatever brings an answer shows as much as a flush's read.
            if !matches!(sequel, Sequel::Free(_) | Sequel::InPlace { is_filled: false, .. }) {
                self.flushed = own;
            }
            supplies.finish(sequel, Ok(()));
        }
        self.follows_read &= !self.is_idle();
        supplies.relieve();
    }

    /// Ends everything. The queue pair must be gone.
    pub fn fail(mut self, supplies: &mut Supplies, error: &Error) {
        supplies.outstanding -= self.issued - self.completed;
        self.sequels.drain(..).for_each(|(_, sequel)| supplies.finish(sequel, Err(error.clone())));
        self.held_tokens.into_iter().chain(self.flushes).for_each(|token| supplies.report(token, Err(error.clone())));
        supplies.relieve();
    }
}
