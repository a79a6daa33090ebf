//! Outcomes, cancelling, deadlines, and requests that were dropped.

use std::task::Waker;
use std::time::Instant;

use ucs::{Error, ErrorKind, error};

use super::outbound::Phase;
use super::slots::{Notify, Op};
use super::timers::Timer;
use super::{Operations, State};
use crate::request::Stage;
use crate::wire::Control;
use crate::worker::Ticket;
use crate::{Buffer, Cancel, Outcome, Request};

impl State {
    /// The id of a request of ours that has not finished.
    #[inline(always)]
    fn unfinished(&mut self, request: &Request) -> Option<u64> {
        let Stage::Pending(ticket) = &*request.0 else { return None };
        (self.office.issued(ticket) && !self.slots.at(ticket.id()).is_finished()).then_some(ticket.id())
    }

    /// Ends a receive or a read that holds no message.
    pub(super) fn withdraw_receive(&mut self, id: u64, error: Error) {
        let slot = self.slots.at(id);
        match slot.op {
            Op::Reading { from, .. } => self.unread(id, from),
            _ => {
                let order = slot.order;
                self.matcher().remove(order);
            }
        }
        self.finish(id, Err(error));
    }

    /// Deals with a request whose handle is gone.
    pub(super) fn abandon(&mut self, id: u64) {
        self.set_notify(id, Notify::Nobody);
        let cancelled = Error::from(ErrorKind::Cancelled);
        match self.slots.at(id).op {
            Op::Posted | Op::Reading { .. } => self.withdraw_receive(id, cancelled),
            Op::Receiving(inbound) => {
                if self.orphan(id, inbound) {
                    return;
                }
                self.detach_receive(id, inbound, cancelled)
            }
            Op::Received { order, source_id } => self.put_back(id, order, source_id),
            Op::Read(from) => self.unread(id, from),
            Op::Held(_) => self.release_held(id),
            Op::Finished => {}
            _ => return drop(self.set_notify(id, Notify::Detached)),
        }
        drop(self.slots.remove(id));
    }

    /// Deals with the requests that have been dropped. Matching must not see them.
    #[inline(always)]
    pub(super) fn reap(&mut self) {
        if self.home.has_abandoned() {
            self.abandon_all();
        }
    }

    #[cold]
    fn abandon_all(&mut self) {
        self.home.take_abandoned().into_iter().for_each(|id| self.abandon(id));
    }
}

impl Operations {
    /// Gives a request's outcome if it has finished. It makes no progress.
    ///
    /// Asking again, or asking another worker, gives an outcome with the error `InvalidArgument`.
    #[inline(always)]
    pub fn test(&mut self, request: &mut Request) -> Option<Outcome> {
        let Stage::Pending(ticket) = &*request.0 else { return Some(request.take_ready().unwrap_or_else(misused)) };
        if !self.state.office.issued(ticket) {
            return Some(misused());
        }
        if !self.state.slots.at(ticket.id()).is_finished() {
            return None;
        }
        self.state.office.redeem_in(&mut request.0).map(|id| self.state.slots.remove(id))
    }

    /// Whether [`test`](Self::test) would give an outcome.
    #[inline(always)]
    pub fn is_finished(&mut self, request: &Request) -> bool {
        self.state.unfinished(request).is_none()
    }

    /// Has [`next_finished`](Self::next_finished) give `token` once the request has finished, which may be now.
    /// This replaces an earlier token.
    #[inline(always)]
    pub fn watch(&mut self, request: &Request, token: u64) {
        match self.state.unfinished(request) {
            Some(id) => drop(self.state.set_notify(id, Notify::Token(token))),
            None => self.state.finished.push(token),
        }
    }

    /// The token of a watched request that has finished, in the order that they did.
    #[inline(always)]
    pub fn next_finished(&mut self) -> Option<u64> {
        self.state.finished.pop()
    }

    /// Does what dropping the request does, at once and without a lock.
    #[inline]
    pub fn release(&mut self, request: Request) {
        if let Stage::Pending(ticket) = request.into_stage()
            && let Some(id) = self.state.office.redeem(ticket)
        {
            self.state.abandon(id);
        }
    }

    /// Stops an operation, if it can still be as though it had never been posted. It needs nothing of the peer.
    ///
    /// That holds for a receive that has not matched, and a send that is queued or only announced. A receive
    /// that matched a send as it was being cancelled goes back to waiting, and may then get a later message
    /// than a receive that was posted after it.
    pub fn cancel(&mut self, request: &Request) -> Cancel {
        match self.state.unfinished(request) {
            Some(id) => self.stop(id, ErrorKind::Cancelled.into()),
            None => Cancel::Finished,
        }
    }

    /// Ends the request with `TimedOut` at `deadline`, whatever the peer is doing, and frees its buffer.
    ///
    /// What can be cancelled is. Beyond that, a message that was partly sent is withdrawn unless the receiver has
    /// copied the rest, and one that was partly received waits for another receive. A put, an atomic or a message
    /// that had left may still take effect.
    /// On verbs, ending a send that the receiver's device is reading fails the endpoint.
    pub fn set_deadline(&mut self, request: &Request, deadline: Instant) {
        if let Some(id) = self.state.unfinished(request) {
            if let Some(earlier) = self.state.slots.at(id).deadline.replace(deadline) {
                self.state.timers.remove(earlier, Timer::Deadline(id));
            }
            self.state.set_timer(deadline, Timer::Deadline(id));
        }
    }

    pub(super) fn stop(&mut self, id: u64, error: Error) -> Cancel {
        let slot = self.state.slots.at(id);
        let link = slot.link;
        match &mut slot.op {
            Op::Posted | Op::Reading { .. } => {
                self.state.withdraw_receive(id, error);
                return Cancel::Cancelled;
            }
            Op::Send(send) if matches!(send.phase, Phase::Announced) => {
                if !self.withdraw_offer(id) {
                    self.state.finish_taken(id, crate::Protocol::Pull);
                    return Cancel::Finished;
                }
                self.state.notify(link, Control::Cancel { id });
                // A receive may wait for this message, and the caller has no reason to make progress soon.
                self.pump_notes(link);
            }
            Op::Send(send) if matches!(send.phase, Phase::Queued) && !send.follows_batch => {}
            Op::Transfer(transfer) if !transfer.has_begun() => {}
            Op::Writing(_) if slot.outcome.len == 0 => {}
            Op::Atomic(..) | Op::Flush => {}
            _ => return Cancel::TooLate,
        }
        // What was queued behind it may go now.
        self.state.stir(link);
        self.state.finish(id, Err(error));
        Cancel::Cancelled
    }

    /// Ends a request whatever its state, so that its buffer is not touched again.
    pub(super) fn expire(&mut self, id: u64, error: Error) {
        if self.stop(id, error.clone()) != Cancel::TooLate {
            return;
        }
        let slot = self.state.slots.at(id);
        let link = slot.link;
        self.state.links.get_mut(link as usize).into_iter().for_each(|link| link.twin.is_pinned = true);
        match &slot.op {
            &Op::Receiving(inbound) => {
                self.stop_reading(inbound);
                self.state.detach_receive(id, inbound, error.clone())
            }
            Op::Send(send) if matches!(send.phase, Phase::Sending | Phase::Lending | Phase::Lent) => {
                if !self.withdraw_offer(id) {
                    return self.state.finish_taken(id, crate::Protocol::Pull);
                }
                self.state.notify(link, Control::Cancel { id })
            }
            &Op::Close(link) => {
                let peer = self.abort_link(link, &error);
                self.state.review_peer(peer);
            }
            Op::Transfer(_) | Op::Writing(_) => self.state.stir(link),
            _ => {}
        }
        self.state.finish(id, Err(error));
    }

    /// Ends a request now and drops it.
    pub(crate) fn abort_request(&mut self, request: Request) {
        if let Some(id) = self.state.unfinished(&request) {
            self.expire(id, ErrorKind::Cancelled.into());
        }
        self.release(request);
    }

    /// Ends whatever uses borrowed memory, when a panic has left no handle to it.
    #[cold]
    pub(crate) fn take_back(&mut self, memory: ucs::View<'_>) {
        let uses_it = |bytes: ucs::View<'_>| !bytes.is_empty() && bytes.as_ptr() == memory.as_ptr();
        for id in self
            .state
            .slots
            .find(|slot| slot.outcome.buffer.is_raw() && slot.outcome.buffer.view().is_some_and(uses_it))
        {
            if self.state.slots.get(id).is_some_and(|slot| !slot.is_finished()) {
                self.expire(id, ErrorKind::Cancelled.into());
            }
            self.state.slots.get(id).into_iter().for_each(|slot| slot.outcome.buffer = Buffer::empty());
        }
    }

    /// Runs a slow path. It gives a small value, so that a fast path beside it can keep its request in registers.
    #[inline(never)]
    pub(super) fn out_of_line(&mut self, post: impl FnOnce(&mut Self) -> Request) -> Ticket {
        let mut request = post(self);
        let outcome = request.take_ready();
        if let Stage::Pending(ticket) = request.into_stage() {
            return ticket;
        }
        let slot = self.state.slots.insert(Op::Finished, Buffer::empty(), 0);
        slot.outcome = outcome.unwrap_or_else(misused);
        let id = slot.id;
        self.state.ticket(id, false)
    }

    pub(crate) fn set_waker(&mut self, request: &Request, waker: &Waker) {
        if let Some(id) = self.state.unfinished(request) {
            self.state.set_notify(id, Notify::Waker(waker.clone()));
        }
    }

    /// Has every request's waker called, though it has not finished.
    pub(crate) fn wake_all(&mut self) {
        for id in self.state.slots.find(|slot| matches!(slot.notify, Notify::Waker(_))) {
            if let Notify::Waker(waker) = self.state.set_notify(id, Notify::Nobody) {
                self.state.woken.push(waker);
            }
        }
    }

    /// Whether a request has finished since the last call. Many calls besides progress can finish one.
    #[inline]
    pub(crate) fn take_any_finished(&mut self) -> bool {
        std::mem::take(&mut self.state.slots.any_finished)
    }

    /// How many requests hold a waker.
    pub(crate) fn wakers(&self) -> usize {
        self.state.slots.wakers
    }

    /// The wakers of requests that have finished.
    #[inline]
    pub(crate) fn woken(&mut self) -> &mut Vec<Waker> {
        &mut self.state.woken
    }
}

#[inline(always)]
fn misused() -> Outcome {
    #[cold]
    fn error() -> Error {
        error!(InvalidArgument, "the request's outcome was taken already, or it is another worker's")
    }
    Outcome::new(Err(error()), Buffer::empty(), 0)
}
