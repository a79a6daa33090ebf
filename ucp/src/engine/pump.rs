//! The queues of a link's requests, and the turns in which they are served.

use ucs::{Result, View};
use uct::Token;
use uct::raw::RawOperations;

use super::outbound::{Phase, Send};
use super::slots::Op;
use super::{Endpoint, Operations};
use crate::wire::Control;
use crate::worker::Ticket;
use crate::{Buffer, Request};

/// The frames of short operations that one queue sends in one round. A backlog must leave faster than a caller
/// adds to it, or it would never end.
const FRAMES_PER_ROUND: usize = 1024;
/// An operation longer than this sends only one sixteenth as many.
const SHORT: usize = 1024;

/// What came of trying to move the request at the head of a queue.
pub(super) enum Step {
    /// A frame went, and more are to come.
    Again,
    /// It has left the queue.
    Next,
    /// It waits for credit.
    Wait,
}

impl Operations {
    /// A request for what the transport has taken, with the next id as its token.
    #[inline(never)]
    pub(super) fn awaiting(&mut self, link: u32, buffer: Buffer, len: usize) -> Ticket {
        let id = self.state.begin(link, Op::Awaiting, buffer, len);
        self.state.ticket(id, false)
    }

    /// Adds an operation to an endpoint's queue, and starts it if it is the first.
    pub(super) fn enqueue(&mut self, endpoint: Endpoint, op: Op, buffer: Buffer, len: usize) -> Request {
        let index = match self.open_link(endpoint) {
            Ok(link) => link,
            Err(error) => return Request::failed(error, buffer),
        };
        let is_stream = matches!(op, Op::Writing(_));
        let id = self.state.begin(index, op, buffer, len);
        let link = self.state.link(index);
        let queue = if is_stream { &mut link.stream_sends } else { &mut link.queue };
        queue.push_back(id);
        if queue.len() == 1 && self.pump(index).1 {
            self.state.stir(index);
        }
        Request::pending(self.state.ticket(id, false))
    }

    /// Gives every listed link its turn, and counts the frames.
    pub(super) fn pump_all(&mut self) -> usize {
        self.state.untried = false;
        let (mut count, mut position) = (0, 0);
        while let Some(&link) = self.state.sending.get(position) {
            let (frames, more) = self.pump(link);
            count += frames;
            if more {
                position += 1;
            } else {
                self.state.link(link).listed = false;
                self.state.sending.swap_remove(position);
            }
        }
        count
    }

    /// Sends what a link has queued. Gives the count, and whether to try again without further news.
    fn pump(&mut self, index: u32) -> (usize, bool) {
        let (mut frames, mut is_cut_short) = (0, false);
        let result = self.pump_queues(index, &mut frames, &mut is_cut_short);
        self.state.set_gate(index);
        self.state.untried |= is_cut_short;
        // Any other error has ended the connection, and that news is on its way.
        (frames, is_cut_short || result.is_err_and(|error| error.would_block()))
    }

    fn pump_queues(&mut self, index: u32, frames: &mut usize, is_cut_short: &mut bool) -> Result<()> {
        let link = &mut self.state.links[index as usize];
        if !link.welcome {
            return Ok(());
        }
        let interface = &mut self.interfaces[link.lane];
        link.spent_offers.drain(..).for_each(|offer| _ = interface.withdraw(link.wire, offer));
        self.send_notes(index, frames)?;
        let mut blocked = Ok(());
        for which in 0..3 {
            let mut spent = 0;
            while let Some(&id) = self.state.link(index).queue_number(which).front() {
                if spent >= FRAMES_PER_ROUND {
                    *is_cut_short = true;
                    break;
                }
                spent += if self.state.slots.at(id).outcome.buffer.len() > SHORT { 16 } else { 1 };
                match self.step(index, id) {
                    Ok(Step::Again) => {}
                    Ok(Step::Next) => _ = self.state.link(index).queue_number(which).pop_front(),
                    Ok(Step::Wait) => break,
                    Err(error) => {
                        blocked = Err(error);
                        break;
                    }
                }
                *frames += 1;
            }
        }
        self.send_notes(index, frames).and(blocked)
    }

    /// Sends a link's notes now, if there is room. It stays listed either way.
    pub(super) fn pump_notes(&mut self, link: u32) {
        _ = self.send_notes(link, &mut 0);
    }

    fn send_notes(&mut self, index: u32, frames: &mut usize) -> Result<()> {
        let link = &mut self.state.links[index as usize];
        while let Some((id, bytes)) = link.control.front().map(|note| note.pack()) {
            // With no token the note is sure to leave, though the call that made it may be the last for long.
            let token = (link.control.len() > 1).then_some(Token::IGNORED);
            self.interfaces[link.lane].am_zcopy(link.wire, id, &bytes, View::EMPTY, token)?;
            link.control.pop_front();
            link.twin.sent += 1;
            *frames += 1;
        }
        Ok(())
    }

    /// Moves a queued request on by one frame. It fails only if it would block.
    fn step(&mut self, link: u32, id: u64) -> Result<Step> {
        let result = match self.state.slots.get(id).map(|slot| &slot.op) {
            Some(Op::Send(Send { phase: Phase::Queued, .. })) => self.start_send(link, id),
            Some(Op::Send(Send { phase: Phase::Sending, .. })) => self.send_data(link, id),
            Some(Op::Send(Send { phase: Phase::Lending, .. })) => self.lend(link, id),
            Some(Op::Transfer(_)) => self.step_transfer(link, id),
            Some(Op::Atomic(..) | Op::Flush | Op::Fence) => self.step_one_sided(link, id),
            Some(Op::Writing(_)) => self.step_stream(link, id),
            // It was cancelled, or timed out.
            _ => Ok(Step::Next),
        };
        result.or_else(|error| {
            if error.would_block() {
                return Err(error);
            }
            if let Some(Send { phase: Phase::Sending | Phase::Lending, .. }) = self.state.send_on(link, id) {
                self.withdraw_offer(id);
                self.state.link(link).control.push_back(Control::Cancel { id });
            }
            self.state.finish(id, Err(error));
            Ok(Step::Next)
        })
    }
}
