//! The owner's side of a bond: when to write, when a send is done, and which frame comes next.
//!
//! It follows a plain link's rules. A lone frame is written at once, those behind it are held back until the next round
//! or the send timer, and a token is reported once its frame is in the kernel or a device. Unlike there, a sustained run of
//! long frames is held back too, since they have been copied anyway.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use ucs::{Error, ErrorKind, Result, error};

use super::super::batching::Batching;
use super::super::frame::{GOODBYE, HEADER, REJECTED};
use super::super::read_queue::Turn;
use super::super::receive::Received;
use super::super::send::{COPY_LIMIT, Flushed, Resources};
use super::incoming::Reader;
use super::path::Devices;
use super::shared::Handle;
use super::state::State;
use super::terms::Terms;
use crate::transport::send_timer::SendTimer;
use crate::transport::{Notice, Notices, Payload};
use crate::{Status, Token};

/// So many rounds with no long frame end a run. A sender that waits for an answer makes many more.
const PAUSE: u64 = 8;

/// The long frames that have been sent with no pause between.
#[derive(Default)]
struct LongRun {
    bytes: u64,
    last_round: u64,
}

impl LongRun {
    #[inline]
    fn bytes_in(&self, round: u64) -> u64 {
        if round - self.last_round > PAUSE { 0 } else { self.bytes }
    }

    /// Whether a frame of `len` bytes goes on with a run that is worth gathering.
    #[inline]
    fn is_sustained(&self, len: u64, round: u64, terms: &Terms) -> bool {
        len >= terms.long_frame() && self.bytes_in(round) >= terms.gather_after()
    }

    #[inline]
    fn add(&mut self, len: u64, round: u64, terms: &Terms) {
        if len >= terms.long_frame() {
            *self = Self { bytes: self.bytes_in(round) + len, last_round: round };
        }
    }
}

pub(super) struct Link {
    bond: Handle,
    reader: Reader,
    /// Where the reader was when it last freed what it had handed on.
    freed: u64,
    /// Each is done when the stream is written up to its offset.
    waiting: VecDeque<(u64, Token)>,
    /// Done when the peer's host has everything.
    draining: Vec<Token>,
    batching: Batching,
    long_run: LongRun,
    /// Only room on a path, or word from the peer, can move its sends on.
    is_blocked: bool,
    /// A socket has reported room since the last write.
    may_have_room: bool,
    /// The length of a frame that was refused, if no sleeper has been told of room since.
    refused: Option<usize>,
}

/// Sees to it that what is unsent goes with no further call.
#[inline]
fn schedule(bond: &Handle, state: &mut State, timer: &mut SendTimer) {
    timer.note_use();
    if !state.set_scheduled(true) && !bond.terms().is_simulated {
        timer.start(Some(Arc::downgrade(bond) as _));
    }
}

fn pump(state: &mut State, may_have_room: &mut bool, devices: Devices<'_, '_>) {
    if mem::take(may_have_room) {
        state.unblock();
    }
    state.pump(devices);
}

impl Link {
    pub fn new(bond: Handle) -> Self {
        let (reader, waiting, draining) = Default::default();
        let (is_blocked, may_have_room, refused) = (false, false, None);
        Self {
            bond,
            reader,
            freed: 0,
            waiting,
            draining,
            batching: Batching::default(),
            long_run: LongRun::default(),
            is_blocked,
            may_have_room,
            refused,
        }
    }

    pub fn bond(&self) -> &Handle {
        &self.bond
    }

    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub fn unblock(&mut self) {
        (self.is_blocked, self.may_have_room) = (false, true);
    }

    /// Takes a frame. A call of [`flush`](Self::flush) must follow in the next round, whatever this gives.
    #[inline]
    pub fn send(
        &mut self,
        resources: &mut Resources,
        devices: Devices<'_, '_>,
        (id, header, payload): (u8, &[u8], Payload<'_>),
        token: Option<Token>,
    ) -> Result<Status> {
        let len = HEADER + header.len() + payload.len();
        let holds = len <= COPY_LIMIT && token.is_some() && self.batching.holds(resources.round);
        let gathers = self.long_run.is_sustained(len as u64, resources.round, self.bond.terms()) && token.is_some();
        self.bond.with(|state| {
            if !state.has_room(len) {
                self.refused = Some(len);
                return Err(ErrorKind::WouldBlock.into());
            }
            let end = state.append(id, header, payload)?;
            self.batching.on_frame(holds);
            self.long_run.add(len as u64, resources.round, self.bond.terms());
            if (!holds || state.is_backed_up()) && !(gathers && state.may_gather()) {
                pump(state, &mut self.may_have_room, devices);
                if !state.has_unsent() && state.end().is_none() {
                    return Ok(Status::Done(()));
                }
            }
            schedule(&self.bond, state, &mut resources.timer);
            let Some(token) = token else { return Ok(Status::Done(())) };
            if token != Token::IGNORED {
                self.waiting.push_back((end, token));
            }
            Ok(Status::InProgress)
        })
    }

    /// Writes what was held back, and reports what has been written.
    pub fn flush(&mut self, resources: &mut Resources, devices: Devices<'_, '_>, notices: &mut Notices) -> Flushed {
        let written;
        (written, self.is_blocked) = self.bond.with(|state| {
            state.end_watchers();
            pump(state, &mut self.may_have_room, devices);
            let has_unsent = state.has_unsent();
            if has_unsent {
                schedule(&self.bond, state, &mut resources.timer);
            }
            let is_stuck = !state.is_established() || self.refused.is_some_and(|len| !state.has_room(len));
            (state.is_established().then(|| state.written()), has_unsent || is_stuck)
        });
        self.report_written(written, notices);
        if self.is_blocked {
            return Flushed::Blocked;
        }
        self.batching.on_flush(resources.round);
        if self.refused.take().is_some() { Flushed::Relieved } else { Flushed::Written }
    }

    fn report_written(&mut self, written: Option<u64>, notices: &mut Notices) {
        let count = self.waiting.partition_point(|&(end, _)| Some(end) <= written);
        notices.extend(self.waiting.drain(..count).map(|(_, token)| Notice::Completed(token, Ok(()))));
    }

    /// Reports `token` from a flush when all that was sent is written, or from
    /// [`check_delivery`](Self::check_delivery) when it is `delivered`.
    pub fn drain(&mut self, delivered: bool, token: Token) -> Status {
        self.bond.with(|state| {
            if delivered && !state.is_delivered() {
                state.await_delivery(true);
                self.draining.push(token);
            } else if !state.is_established() || state.written() < state.length() || !self.waiting.is_empty() {
                self.waiting.push_back((state.length(), token));
            } else {
                return Status::Done(());
            }
            Status::InProgress
        })
    }

    /// Tells whether nobody waits for delivery any more.
    pub fn check_delivery(&mut self, notices: &mut Notices) -> bool {
        if !self.draining.is_empty() && self.bond.with(|state| state.is_delivered()) {
            self.bond.with(|state| state.await_delivery(false));
            notices.extend(self.draining.drain(..).map(|token| Notice::Completed(token, Ok(()))));
        }
        self.draining.is_empty()
    }

    /// Gives the next frame of this turn, or the error that ends the link. It calls `on_read` if it has read bytes, with
    /// whether a flush must follow.
    #[inline]
    pub fn next(&mut self, turn: &mut Turn, mut on_read: impl FnMut(bool)) -> Result<Received> {
        while !turn.is_over() {
            let must_free = self.reader.position() - self.freed >= self.bond.terms().report_after();
            match if must_free { None } else { self.reader.next()? } {
                Some((GOODBYE, _)) => return Err(ErrorKind::PeerClosed.into()),
                Some((REJECTED, _)) => return Err(error!(Rejected, "the listener's owner declined it")),
                Some((id, bytes)) => {
                    turn.count_frame();
                    return Ok(Received::Frame(id, bytes));
                }
                None => {
                    if let Some(end) = self.refill(!must_free && turn.take_read(), &mut on_read).filter(|_| !must_free)
                    {
                        return end;
                    }
                }
            }
        }
        Ok(Received::Paused)
    }

    /// Frees what was handed on, and looks for more. Gives how the turn ends if there is none.
    #[inline(never)]
    fn refill(&mut self, reads: bool, on_read: &mut dyn FnMut(bool)) -> Option<Result<Received>> {
        self.freed = self.reader.position();
        self.bond.with(|state| {
            let mut has_grown = state.refresh(&mut self.reader);
            let has_read = reads && state.read(false);
            has_grown |= has_read && state.refresh(&mut self.reader);
            let must_flush = state.has_unsent() && !self.is_blocked;
            if has_read || must_flush {
                on_read(must_flush);
            }
            match state.end().cloned() {
                _ if has_grown => None,
                // A path's last bytes are read as it is lost.
                Some(error) => Some(Err(error)).filter(|_| !state.refresh(&mut self.reader)),
                None => Some(Ok(if has_read || !reads { Received::Paused } else { Received::Drained })),
            }
        })
    }

    /// Ends the link in good order. `on_written` is given the sends that are not done, and how they end.
    pub fn close(
        mut self,
        notices: &mut Notices,
        on_written: impl FnOnce(Vec<Token>, Result<()>) + Send + 'static,
    ) -> Reader {
        let written = self.bond.with(|state| {
            state.pump(None);
            state.is_established().then(|| state.written())
        });
        self.report_written(written, notices);
        notices
            .extend(self.draining.into_iter().map(|token| Notice::Completed(token, Err(ErrorKind::Cancelled.into()))));
        let tokens: Vec<_> = self.waiting.into_iter().map(|(_, token)| token).collect();
        self.bond.close(GOODBYE, move |result| {
            if !tokens.is_empty() {
                on_written(tokens, result);
            }
        });
        self.reader
    }

    /// Ends the link by force. Bytes that reached the kernel have been sent, whatever happens after.
    pub fn abort(mut self, error: &Error, notices: &mut Notices) -> Reader {
        let written = self.bond.with(|state| {
            state.finish(error.clone());
            state.is_established().then(|| state.written())
        });
        self.report_written(written, notices);
        let tokens = self.waiting.into_iter().map(|(_, token)| token).chain(self.draining);
        notices.extend(tokens.map(|token| Notice::Completed(token, Err(error.clone()))));
        self.reader
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_long_frames_beyond_the_first_mebibyte_of_a_run_are_gathered() {
        const LONG: u64 = 256 << 10;
        let (terms, mut run) = (Terms::propose(&Default::default(), true, false).unwrap(), LongRun::default());
        // Each with its round.
        let frames = [(LONG, 1), (LONG, 1), (LONG, 2), (LONG, 3), (8, 3), (LONG, 3), (LONG, 11), (8, 15), (LONG, 20)];
        let gathered = frames.map(|(len, round)| (run.is_sustained(len, round, &terms), run.add(len, round, &terms)).0);
        assert_eq!(gathered, [false, false, false, false, false, true, true, false, false]);
    }
}
