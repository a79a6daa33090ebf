//! What the engine keeps for one request.

use std::mem::{forget, replace};
use std::task::Waker;
use std::time::Instant;

use super::tokens::Finish;
use crate::ids::{ChannelId, ClaimId, InboundId, MessageNumber, RequestId, RmaId, SendId, StreamId};
use crate::matching::{Label, Pattern};
use crate::{Buffer, Endpoint, Outcome};

/// What a request is doing. An id in it leads to the state that the protocol keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Op {
    Free,
    Finished,
    /// A finished receive, with what it takes to put its message back.
    Received {
        order: u64,
        source_id: u64,
    },
    /// A finished read of a stream.
    StreamRead,
    Posted,
    Receiving(InboundId),
    /// A receive that has lost its message, and whose buffer a device is still filling.
    Draining,
    Claimed(ClaimId),
    Send(SendId),
    /// A queued message with this tag, which takes one frame.
    Whole(u64),
    /// A synchronous message that has gone in one frame.
    AwaitingMatch(MessageNumber),
    /// Only the transport's report is awaited. A get's bytes come with it.
    Awaiting,
    Rma(RmaId),
    Fence,
    /// A flush that is queued, and then one that covers so many of its channel's puts.
    Flush,
    Flushing {
        puts: u64,
    },
    /// Waits for so many other requests.
    Group {
        left: usize,
    },
    Close(ChannelId),
    /// It ends when a peer does.
    AwaitingEnd,
    StreamReading,
    StreamWriting(StreamId),
    StreamEnding(StreamId),
    /// A put or a get on GPU regions.
    Gpu,
    /// Holds up its channel's queue until the device has the data of what came before.
    GpuBarrier(Barrier),
    /// Its protocol has ended, and a device has yet to finish with its buffer.
    Settling,
}

/// What a [`GpuBarrier`](Op::GpuBarrier) follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Barrier {
    Put,
    Get,
    /// A get from a host region into GPU memory.
    HostGet,
}

/// Who hears of a request's end.
pub enum Notify {
    Nobody,
    Token(u64),
    /// It stands for a raw operation with this token.
    Raw(u64),
    Waker(Waker),
    /// It has no handle any more, so its slot is freed.
    Detached,
    Group(RequestId),
}

/// A tagged receive's place among the others.
#[derive(Clone, Copy)]
pub struct Posting {
    pub pattern: Pattern,
    /// Zero if it may have no other message than the one that it has.
    pub order: u64,
    /// Its neighbours in the line of receives. Free slots are listed through `next` too.
    pub next: RequestId,
    pub previous: RequestId,
}

pub struct Slot {
    pub(super) id: RequestId,
    pub(super) op: Op,
    pub(super) channel: Option<ChannelId>,
    pub(super) notify: Notify,
    pub(super) deadline: Option<Instant>,
    pub(super) posting: Posting,
    /// Holds the buffer meanwhile.
    pub(super) outcome: Outcome,
}

impl Slot {
    pub(super) fn free(index: usize) -> Self {
        let (id, next) = (RequestId(index as u64), RequestId(index as u64 + 1));
        let posting = Posting { pattern: Pattern::default(), order: 0, next, previous: RequestId::END };
        let outcome = Outcome::new(Ok(()), Buffer::empty(), 0);
        Self { id, op: Op::Free, channel: None, notify: Notify::Nobody, deadline: None, posting, outcome }
    }

    #[inline]
    pub fn id(&self) -> RequestId {
        self.id
    }

    #[inline]
    pub fn op(&self) -> Op {
        self.op
    }

    #[inline]
    pub fn set_op(&mut self, op: Op) {
        self.op = op;
    }

    /// The channel that it keeps busy.
    pub fn channel(&self) -> Option<ChannelId> {
        self.channel
    }

    #[inline]
    pub fn posting(&mut self) -> &mut Posting {
        &mut self.posting
    }

    #[inline]
    pub fn outcome(&mut self) -> &mut Outcome {
        &mut self.outcome
    }

    #[inline]
    pub fn buffer(&mut self) -> &mut Buffer {
        &mut self.outcome.buffer
    }

    #[inline]
    pub fn is_finished(&self) -> bool {
        matches!(self.op, Op::Finished | Op::Received { .. } | Op::StreamRead)
    }

    /// Whether its end needs more than a change of state.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.deadline.is_some() || !matches!(self.notify, Notify::Nobody)
    }

    /// Whether its buffer is this borrowed memory.
    pub fn borrows(&self, memory: ucs::View<'_>) -> bool {
        self.outcome.buffer.borrows(memory)
    }

    /// Has a new request, which gets no handle, reported by `token`.
    #[inline]
    pub fn set_raw(&mut self, token: u64) {
        debug_assert!(!self.is_awaited());
        forget(replace(&mut self.notify, Notify::Raw(token)));
    }

    /// Takes its token, if its end needs nothing more than to report that.
    #[inline]
    pub(super) fn take_token(&mut self) -> Option<Finish> {
        let finish = match (&self.notify, self.deadline) {
            (&Notify::Token(token), None) => Finish::Watched(token),
            (&Notify::Raw(token), None) => Finish::Adopted(token, self.id),
            _ => return None,
        };
        forget(replace(&mut self.notify, Notify::Nobody));
        Some(finish)
    }

    #[inline]
    pub fn set_received(&mut self, source: Endpoint, label: Label, order: u64, len: usize) {
        (self.outcome.len, self.outcome.tag, self.outcome.source) = (len, label.tag, Some(source));
        self.op = Op::Received { order, source_id: label.source };
    }

    /// Copies a message to a plain buffer that has room, if nobody awaits the request or `report` takes its token.
    /// Tells whether it did.
    #[inline(always)]
    pub fn fill_at_once(&mut self, data: &[u8], report: impl FnOnce(u64) -> bool) -> bool {
        if self.deadline.is_some() {
            return false;
        }
        let Some(mut to) = self.outcome.buffer.short_mut().filter(|to| to.len() >= data.len()) else { return false };
        match self.notify {
            Notify::Nobody => {}
            Notify::Token(token) if report(token) => forget(replace(&mut self.notify, Notify::Nobody)),
            _ => return false,
        }
        to.copy_from(data.into());
        true
    }
}
