//! The side that checks, serves and answers.

use std::collections::VecDeque;

use ucs::{ErrorKind, Result, View, ViewMut, error};
use zerocopy::FromBytes;

use super::wire::{Get, Modify, Place, REFUSALS, malformed};
use crate::interface::backend::Backend;
use crate::limits;
use crate::memory::{Access, Atomic, AtomicOp, Table};
use crate::transport::Payload;
use crate::transport::frame_id::{ANSWER, FETCH, FLUSH, GET, POST, PUT, REFUSAL};
use crate::types::Token;

/// What one connection owes its peer.
#[derive(Default)]
pub(in crate::interface) struct Answers {
    /// Those that found no room, as frames.
    queued: VecDeque<(u8, Vec<u8>)>,
    queued_bytes: usize,
    /// The first refusal since the peer's last flush.
    refusal: Option<ErrorKind>,
}

impl Answers {
    pub fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }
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

    /// Serves a frame from `table`, where a get may ask for `limit` bytes. An error is the peer's breach of the
    /// protocol.
    #[inline]
    pub fn serve(&mut self, table: &Table, limit: usize, id: u8, bytes: &[u8]) -> Result<()> {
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
            FLUSH => match self.answers.refusal.take() {
                Some(kind) => Err(kind.into()),
                None => {
                    self.answer(ANSWER, View::EMPTY);
                    Ok(())
                }
            },
            _ => return Err(malformed()),
        };
        match (served, id) {
            (Ok(()), _) => {}
            (Err(error), PUT | POST) => _ = self.answers.refusal.get_or_insert(error.kind()),
            (Err(error), _) => {
                let code = REFUSALS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
                self.answer(REFUSAL, (&[code as u8]).into());
            }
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
