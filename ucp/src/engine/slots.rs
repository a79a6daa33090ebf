//! Where unfinished requests live.

use std::mem::ManuallyDrop;
use std::task::Waker;
use std::time::Instant;

use ucs::{Completion, Result};

use super::inbound::Arrival;
use super::outbound::Send;
use super::timers::Timer;
use super::transfer::Transfer;
use super::{Endpoint, NONE, State};
use crate::matching::{Label, Pattern};
use crate::worker::Ticket;
use crate::{Buffer, Outcome};

/// What a request is doing.
#[repr(u8)]
pub(super) enum Op {
    Free,
    Finished,
    /// A finished receive, with what it takes to put its message back.
    Received {
        order: u64,
        source_id: u64,
    },
    /// A finished read of a stream.
    Read(Endpoint),
    Posted,
    /// A matched receive, with its entry in `inbound`.
    Receiving(usize),
    /// A dropped receive whose buffer a device is still filling.
    Orphaned(#[expect(dead_code, reason = "it is held, not read")] Box<uct::raw::Reading>),
    /// A message that the user has taken out of matching.
    Held(Box<Arrival>),
    Send(Send),
    /// Only the transport's report is awaited. A get's bytes come with it.
    Awaiting,
    Transfer(Box<Transfer>),
    Atomic(Box<(uct::Atomic, uct::RemoteKey, u64)>, bool),
    Flush,
    Fence,
    /// Waits for other requests.
    Parent(Box<Completion>),
    Close(u32),
    Reading {
        from: Endpoint,
        exact: bool,
    },
    /// Bytes for a stream, or with `true` its end.
    Writing(bool),
}

/// Who hears of a request's end.
pub(super) enum Notify {
    Nobody,
    Token(u64),
    Waker(Waker),
    /// It has no handle any more, so its slot is freed.
    Detached,
    Parent(u64),
}

pub(super) struct Slot {
    /// Its generation and its index.
    pub id: u64,
    pub op: Op,
    /// The link whose `active` counts it.
    pub link: u32,
    pub notify: Notify,
    pub deadline: Option<Instant>,
    /// A receive's pattern and place in line. The place is zero if it may have no other message than the one it has.
    pub pattern: Pattern,
    pub order: u64,
    /// The id that follows it in the list of free slots, or in the line of posted receives.
    pub next: u64,
    /// Holds the buffer meanwhile.
    pub outcome: Outcome,
}

impl Slot {
    #[inline(always)]
    pub fn is_finished(&self) -> bool {
        matches!(self.op, Op::Finished | Op::Received { .. } | Op::Read(_))
    }

    /// Marks a receive, whose operation owns nothing, as finished with a message.
    #[inline(always)]
    pub fn set_received(&mut self, source: Endpoint, label: Label, order: u64, len: usize) {
        (self.outcome.len, self.outcome.tag, self.outcome.source) = (len, label.tag, Some(source));
        std::mem::forget(std::mem::replace(&mut self.op, Op::Received { order, source_id: label.source }));
    }

    /// Whether its end needs more than a change of state.
    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        self.deadline.is_some() || !matches!(self.notify, Notify::Nobody)
    }
}

#[derive(Default)]
pub(super) struct Slots {
    slots: Vec<Slot>,
    /// Heads the list of free slots, which ends with the one to be added.
    next_id: u64,
    /// Slots that hold a waker.
    pub wakers: usize,
    /// A request has finished since a shared worker last asked.
    pub any_finished: bool,
}

impl Slots {
    pub fn count(&self, wanted: impl Fn(&Op) -> bool) -> usize {
        self.slots.iter().filter(|slot| wanted(&slot.op)).count()
    }

    /// The id that the next `insert` gives, to be a transport's token before it is known to be needed.
    #[inline(always)]
    pub fn next_id(&self) -> u64 {
        self.next_id
    }

    #[inline(always)]
    pub fn has_free(&self) -> bool {
        (self.next_id as u32 as usize) < self.slots.len()
    }

    #[cold]
    fn grow(&mut self) {
        let (id, outcome) = (self.slots.len() as u64, Outcome::new(Ok(()), Buffer::empty(), 0));
        self.slots.push(Slot {
            id,
            op: Op::Free,
            link: NONE,
            notify: Notify::Nobody,
            deadline: None,
            pattern: Pattern::default(),
            order: 0,
            next: id + 1,
            outcome,
        });
    }

    #[inline(always)]
    pub fn insert(&mut self, op: Op, buffer: Buffer, len: usize) -> &mut Slot {
        // Nothing that owns memory is live across a call, which would put it on the stack for the unwinder.
        let (op, buffer) = (ManuallyDrop::new(op), ManuallyDrop::new(buffer));
        let index = self.next_id as u32 as usize;
        if !self.has_free() {
            self.grow();
        }
        let slot = &mut self.slots[index];
        self.next_id = slot.next;
        let (op, buffer) = (ManuallyDrop::into_inner(op), ManuallyDrop::into_inner(buffer));
        // A free slot owns nothing, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut slot.op, op));
        std::mem::forget(std::mem::replace(&mut slot.outcome, Outcome::new(Ok(()), buffer, len)));
        slot
    }

    #[inline(always)]
    pub fn get(&mut self, id: u64) -> Option<&mut Slot> {
        self.slots.get_mut(id as u32 as usize).filter(|slot| slot.id == id)
    }

    pub fn is_pending(&self, id: u64) -> bool {
        self.slots.get(id as u32 as usize).is_some_and(|slot| slot.id == id && !slot.is_finished())
    }

    /// The slot that an id has or had, if there is one.
    #[inline(always)]
    pub fn by_index(&mut self, id: u64) -> Option<&mut Slot> {
        self.slots.get_mut(id as u32 as usize)
    }

    /// The slot of a request that is known to exist.
    #[inline(always)]
    pub fn at(&mut self, id: u64) -> &mut Slot {
        &mut self.slots[id as u32 as usize]
    }

    /// Frees a slot that is finished, or whose operation has been taken out.
    #[inline(always)]
    pub fn remove(&mut self, id: u64) -> Outcome {
        let slot = &mut self.slots[id as u32 as usize];
        slot.id = id.wrapping_add(1 << 32);
        slot.next = std::mem::replace(&mut self.next_id, slot.id);
        std::mem::forget(std::mem::replace(&mut slot.op, Op::Free));
        let Outcome { ref mut result, ref mut buffer, len, tag, source, value } = slot.outcome;
        Outcome { result: std::mem::replace(result, Ok(())), buffer: std::mem::take(buffer), len, tag, source, value }
    }

    pub fn find(&self, wanted: impl Fn(&Slot) -> bool) -> Vec<u64> {
        self.slots.iter().filter(|slot| wanted(slot)).map(|slot| slot.id).collect()
    }
}

impl State {
    #[inline(always)]
    pub(super) fn ticket(&mut self, id: u64, urgent: bool) -> Ticket {
        self.office.issue(id, urgent)
    }

    /// Makes a request that uses a link.
    #[inline(always)]
    pub(super) fn begin(&mut self, link: u32, op: Op, buffer: Buffer, len: usize) -> u64 {
        self.link(link).active += 1;
        let slot = self.slots.insert(op, buffer, len);
        slot.link = link;
        slot.id
    }

    /// Takes a request off its link's count.
    #[inline(always)]
    pub(super) fn leave_link(&mut self, id: u64) {
        let link = std::mem::replace(&mut self.slots.at(id).link, NONE);
        if link != NONE {
            self.link(link).active -= 1;
        }
    }

    /// Ends a request, unless it has ended already.
    pub(super) fn finish(&mut self, id: u64, result: Result<()>) {
        if let Some(slot) = self.slots.get(id).filter(|slot| !slot.is_finished() && !matches!(slot.op, Op::Free)) {
            (slot.op, slot.outcome.result) = (Op::Finished, result);
            self.leave_link(id);
            self.announce(id);
        }
    }

    /// Tells whoever waits that a request has finished.
    pub(super) fn announce(&mut self, id: u64) {
        self.slots.any_finished = true;
        if let Some(deadline) = self.slots.at(id).deadline.take() {
            self.timers.remove(deadline, Timer::Deadline(id));
        }
        match self.set_notify(id, Notify::Nobody) {
            Notify::Nobody => {}
            Notify::Token(token) => self.finished.push(token),
            Notify::Waker(waker) => self.woken.push(waker),
            Notify::Detached => drop(self.slots.remove(id)),
            Notify::Parent(parent) => {
                let result = self.slots.remove(id).result;
                self.finish_part(parent, result);
            }
        }
    }

    pub(super) fn finish_part(&mut self, parent: u64, result: Result<()>) {
        if let Some(Slot { op: Op::Parent(parts), .. }) = self.slots.get(parent)
            && parts.finish(result)
        {
            let result = parts.result();
            self.finish(parent, result);
        }
    }

    #[inline]
    pub(super) fn set_notify(&mut self, id: u64, notify: Notify) -> Notify {
        self.slots.wakers += usize::from(matches!(notify, Notify::Waker(_)));
        let before = std::mem::replace(&mut self.slots.at(id).notify, notify);
        self.slots.wakers -= usize::from(matches!(before, Notify::Waker(_)));
        before
    }
}
