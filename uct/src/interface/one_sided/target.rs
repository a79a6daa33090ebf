//! The side that checks, serves and answers.

use std::collections::VecDeque;

use ucs::{Result, View, ViewMut, error};
use zerocopy::FromBytes;

use super::wire::{Get, Modify, Place, malformed, refusal_code};
use crate::interface::backend::Backend;
use crate::limits;
use crate::memory::{Access, Atomic, AtomicOp, Table};
use crate::transport::frame_id::{ANSWER, FETCH, FLUSH, GET, POST, PUT, REFUSAL};
use crate::transport::{Payload, RequestLock, Verdict};
use crate::types::Token;

/// What one connection owes its peer.
#[derive(Default)]
pub(in crate::interface) struct Answers {
    /// Those that found no room, as frames.
    queued: VecDeque<(u8, Vec<u8>)>,
    queued_bytes: usize,
    /// One more than the code of the first refusal since the peer's last flush, or zero.
    refusal: u8,
    /// The count of requests that have been served or skipped.
    passed: u64,
}

impl Answers {
    pub fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }
}

/// What has come of a frame.
#[derive(PartialEq)]
pub(in crate::interface) enum Outcome {
    Passed,
    /// Its initiator has recalled it, so it is in its queue again.
    PutBack,
}

/// Serves the peer of one link.
pub(in crate::interface) struct Target<'a> {
    backend: &'a mut Backend,
    link: u32,
    answers: &'a mut Answers,
}

impl<'a> Target<'a> {
    pub fn new(backend: &'a mut Backend, link: u32, answers: &'a mut Answers) -> Self {
        Self { backend, link, answers }
    }

    /// The bytes that the frame of a get asks for.
    pub fn asked_for(frame: &[u8]) -> usize {
        Get::read_from_bytes(frame).map_or(0, |get| get.len.get() as usize)
    }

    /// Serves a frame from `table`, where a get may ask for `limit` bytes. An error ends the connection.
    #[inline]
    pub fn serve(&mut self, table: &Table, limit: usize, id: u8, bytes: &[u8]) -> Result<Outcome> {
        let number = self.answers.passed + 1;
        match self.lock().map(|lock| lock.claim(number)) {
            None => self.carry_out(table, limit, id, bytes)?,
            Some(Verdict::Serve(before)) => {
                self.answers.refusal = before.refusal;
                self.carry_out(table, limit, id, bytes)?;
                let refusal = self.answers.refusal;
                self.lock().into_iter().for_each(|lock| lock.served(before, refusal));
                self.backend.note_served();
            }
            Some(Verdict::Skip) => {}
            Some(Verdict::Wait)
                if self.backend.offering().is_some_and(|ring| ring.put_back(self.link, bytes.len())) =>
            {
                return Ok(Outcome::PutBack);
            }
            // The frames that follow a write may count on it.
            Some(Verdict::Wait) if !matches!(id, GET | FLUSH) => {
                return Err(error!(PeerFailed, "its process ended, or it closed the connection by force"));
            }
            Some(Verdict::Wait) => {}
        }
        self.answers.passed = number;
        Ok(Outcome::Passed)
    }

    #[inline]
    fn lock(&mut self) -> Option<RequestLock<'_>> {
        self.backend.offering()?.inbound_lock(self.link)
    }

    #[inline]
    fn carry_out(&mut self, table: &Table, limit: usize, id: u8, bytes: &[u8]) -> Result<()> {
        let served = match id {
            PUT => {
                let (Place { region, offset }, data) = Place::read_from_prefix(bytes).map_err(|_| malformed())?;
                table
                    .access(region, offset.get(), data.len(), Access::WRITE, |mut to| Ok(to.copy_from(data.into())))
                    .map(drop)
            }
            GET => {
                let Get { place, len } = Get::read_from_bytes(bytes).map_err(|_| malformed())?;
                if len.get() as usize > limit {
                    return Err(malformed());
                }
                let answer = |from: ViewMut<'_>| {
                    self.answer(ANSWER, from.into_view());
                    Ok(())
                };
                table.access(place.region, place.offset.get(), len.get() as usize, Access::READ, answer)
            }
            POST | FETCH => {
                let Modify { place, operand, expected, op, wide } =
                    Modify::read_from_bytes(bytes).map_err(|_| malformed())?;
                let op = AtomicOp::from_code(op).ok_or_else(malformed)?;
                let atomic = Atomic { op, wide: wide != 0, operand: operand.get(), expected: expected.get() };
                table.apply(place.region, place.offset.get(), atomic).map(|value| {
                    if id == FETCH {
                        self.answer(ANSWER, (&value.to_le_bytes()).into());
                    }
                })
            }
            FLUSH => {
                match std::mem::take(&mut self.answers.refusal).checked_sub(1) {
                    Some(code) => self.answer(REFUSAL, (&[code]).into()),
                    None => self.answer(ANSWER, View::EMPTY),
                }
                Ok(())
            }
            _ => return Err(malformed()),
        };
        match (served, id) {
            (Ok(()), _) => {}
            (Err(_), PUT | POST) if self.answers.refusal != 0 => {}
            (Err(error), PUT | POST) => self.answers.refusal = refusal_code(error.kind()) + 1,
            (Err(error), _) => self.answer(REFUSAL, (&[refusal_code(error.kind())]).into()),
        }
        if self.answers.queued.len() > limits::AWAITED_REPLIES || self.answers.queued_bytes > 2 * limits::AWAITED_BYTES
        {
            return Err(error!(Protocol, "the peer asks for more than it may have outstanding"));
        }
        Ok(())
    }

    /// Sends the queued answers for which there is room, and counts them.
    pub fn send_queued(&mut self) -> usize {
        let mut sent = 0;
        while let Some((id, bytes)) = self.answers.queued.pop_front() {
            if !self.send(id, (&bytes).into()) {
                self.answers.queued.push_front((id, bytes));
                break;
            }
            self.answers.queued_bytes -= bytes.len();
            sent += 1;
        }
        sent
    }

    /// Sends an answer, or keeps a copy: a later put must not change what a get saw.
    fn answer(&mut self, id: u8, bytes: View<'_>) {
        if self.answers.has_queued() || !self.send(id, bytes) {
            self.answers.queued.push_back((id, bytes.to_vec()));
            self.answers.queued_bytes += bytes.len();
        }
    }

    fn send(&mut self, id: u8, bytes: View<'_>) -> bool {
        self.backend.send(self.link, id, &[], Payload::Bytes(bytes), Some(Token::IGNORED)).is_ok()
    }
}
