//! How the bytes of one flow move, whatever it is for.
//!
//! ```text
//! source:  Offering --Pieces--> Sent         destination:  Receiving --Data...--> Landing
//!              '--> Sending --Data...--^                       '--Pieces...--> Pulling
//! ```

use std::collections::VecDeque;
use std::task::Waker;

use ucs::{Error, Result, error};
use uct::Token;
use zerocopy::little_endian::U64;

use super::pull::Pull;
use crate::Context;
use crate::buffer::Staged;
use crate::engine::connection::{Channel, fill};
use crate::gpu::{Piece, SLOT};
use crate::limits::GPU_STAGING;
use crate::wire::gpu::{Ending, Entry, FlowId, Frame};
use crate::wire::{self, malformed};

/// The frames that one channel's flows send in one round.
const FRAMES_PER_ROUND: usize = 64;

pub enum Stage {
    /// It will name its memory for the peer, once the user's work on that has ended.
    Offering,
    /// With the bytes so far.
    Sending(usize),
    Sent,
    Receiving(usize),
    Pulling(Pull),
    /// No more will come, and the device has yet to finish.
    Landing,
}

/// One turn of a channel's flows.
pub struct Turn<'a> {
    pub channel: &'a mut Channel,
    pub interface: &'a mut uct::Operations,
    pub context: &'a Context,
    pub waker: &'a Waker,
    /// The frames that go before any data.
    pub outbox: &'a mut VecDeque<Vec<u8>>,
    pub budget: &'a mut Budget,
}

pub struct Budget {
    frames: usize,
    /// The bytes that flows may still begin to fetch from the GPU.
    fetching: usize,
    /// The transport has no room, and wakes a sleeper when it has.
    is_blocked: bool,
}

impl Budget {
    pub fn new() -> Self {
        Self { frames: 0, fetching: GPU_STAGING, is_blocked: false }
    }

    pub fn frames(&self) -> usize {
        self.frames
    }

    pub fn is_spent(&self) -> bool {
        self.frames >= FRAMES_PER_ROUND
    }
}

impl Turn<'_> {
    /// Sends what waits in the outbox, and tells whether data may follow.
    pub fn send_outbox(&mut self) -> bool {
        while !self.budget.is_blocked && !self.budget.is_spent() && self.channel.is_up() {
            let Some(frame) = self.outbox.front() else { return true };
            // Any other error has ended the path, and that news is on its way.
            match self.channel.send_bytes(self.interface, wire::GPU, &[], frame.into(), Some(Token::IGNORED)) {
                Ok(_) => (_, self.budget.frames) = (self.outbox.pop_front(), self.budget.frames + 1),
                Err(_) => self.budget.is_blocked = true,
            }
        }
        false
    }

    fn offer(&mut self, id: FlowId, job: &Staged, len: usize) -> Result<()> {
        let (server, pieces) =
            (self.context.gpu().server()?, job.share(len, *self.context.settings().cuda_ipc_cache())?);
        let entries = Vec::from_iter(pieces.iter().map(|piece| [piece.id, piece.offset, piece.len].map(U64::new)));
        let frames = entries.chunks(Frame::entries_in(self.interface.attributes().am.bcopy));
        self.outbox.extend(frames.map(|pieces| Frame::Pieces { server, pieces }.pack(id)));
        Ok(())
    }

    /// Sends from `sent` on for as long as the device and the transport keep up. It fails if the memory cannot be read.
    fn send_data(&mut self, id: FlowId, job: &Staged, sent: &mut usize, len: usize) -> Result<()> {
        let (word, endpoint) = (Frame::Data(&[]).pack(id), self.channel.path().endpoint);
        let longest = (self.interface.attributes().am.bcopy - word.len()) / 64 * 64;
        while *sent < len && self.budget.fetching > 0 && !job.is_waiting() && self.send_outbox() {
            let (count, mut read) = (longest.min(len - *sent), Ok(()));
            let pack = |out: &mut [u8]| {
                job.read(*sent, fill(out, &word).into()).inspect_err(|error| read = Err(error.clone()))
            };
            match (self.interface.am_bcopy(endpoint, wire::GPU, word.len() + count, pack, Some(Token::IGNORED)), read) {
                (Ok(_), _) => {
                    self.channel.count_frame();
                    (*sent, self.budget.frames) = (*sent + count, self.budget.frames + 1);
                }
                (_, Ok(())) => self.budget.is_blocked = true,
                (_, Err(error)) if error.would_block() => {
                    self.budget.fetching = self.budget.fetching.saturating_sub((len - *sent).clamp(SLOT, 4 * SLOT));
                    break;
                }
                (_, failure) => return failure,
            }
        }
        Ok(())
    }
}

/// What came of a flow's turn.
pub enum Stepped {
    Waiting,
    /// Its memory cannot be shared, for this reason. It has gone on to send frames.
    Declined(Error),
    Sent,
    Ended(Ending),
}

impl Stage {
    pub fn is_destination(&self) -> bool {
        matches!(self, Self::Receiving(_) | Self::Pulling(_) | Self::Landing)
    }

    pub fn step(&mut self, id: FlowId, job: &Staged, len: usize, turn: &mut Turn<'_>) -> Stepped {
        let status = |result| Stepped::Ended(Ending::Status(result));
        match self {
            Self::Offering if len > 0 && job.is_waiting() => return Stepped::Waiting,
            Self::Offering => {
                if let Err(why) = if len > 0 { turn.offer(id, job, len) } else { Ok(()) } {
                    *self = Self::Sending(0);
                    return Stepped::Declined(why);
                }
            }
            Self::Sending(sent) => match turn.send_data(id, job, sent, len) {
                Ok(()) if *sent == len => {}
                Ok(()) => return Stepped::Waiting,
                failure => return status(failure),
            },
            Self::Receiving(received) if *received < len => return Stepped::Waiting,
            Self::Receiving(_) | Self::Landing => return job.landed().map_or(Stepped::Waiting, status),
            Self::Pulling(pull) => {
                return match pull.step(job, len, turn.context.gpu(), turn.waker) {
                    Ok(false) => Stepped::Waiting,
                    Ok(true) => status(Ok(())),
                    Err(why) => Stepped::Ended(Ending::Unshared(why)),
                };
            }
            Self::Sent => return Stepped::Waiting,
        }
        *self = Self::Sent;
        Stepped::Sent
    }

    /// The outer error is the peer's breach of the protocol, and the inner one ends the flow.
    pub fn on_data(&mut self, job: &Staged, len: usize, bytes: &[u8]) -> Result<Result<()>> {
        match self {
            Self::Receiving(received) if bytes.len() <= len - *received => {
                *received += bytes.len();
                Ok(job.write(*received - bytes.len(), bytes.into(), false))
            }
            _ => Err(malformed()),
        }
    }

    pub fn on_pieces(&mut self, len: usize, server: u64, pieces: &[Entry]) -> Result<()> {
        if let Self::Receiving(0) = self {
            *self = Self::Pulling(Pull::new(server));
        }
        let Self::Pulling(pull) = self else { return Err(malformed()) };
        let mut pieces = pieces.iter().map(|entry| entry.map(U64::get));
        match pieces.all(|[id, offset, count]| pull.push(Piece { id, offset, len: count }, len)) {
            true => Ok(()),
            false => Err(error!(Protocol, "the peer names more GPU memory than was asked for")),
        }
    }
}
