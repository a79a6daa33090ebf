//! Puts and gets that take several calls of the transport: long ones, scattered ones and batches.

use ucs::{Completion, Result, error};
use uct::{Access, RemoteKey, Reply, Status, Token};

use super::outbound::Send;
use super::pump::Step;
use super::slots::{Op, Slot};
use super::{Delivery, Endpoint, Operations, State};
use crate::wire::am_word;
use crate::{Buffer, Outcome, Request};

#[derive(Clone, Copy, Debug)]
struct Block {
    local: usize,
    remote: u64,
    len: usize,
}

/// Many blocks between one buffer and one region, for [`put_batch`](Operations::put_batch) and
/// [`get_batch`](Operations::get_batch).
#[derive(Clone, Debug, Default)]
pub struct Batch {
    blocks: Vec<Block>,
    notification: Option<(u32, Vec<u8>)>,
}

impl Batch {
    /// No blocks, and no notification.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `len` bytes, at the offset `local` of the buffer and `remote` of the region.
    pub fn push(&mut self, local: usize, remote: u64, len: usize) -> &mut Self {
        self.blocks.push(Block { local, remote, len });
        self
    }

    /// Sends an active message with this header once all the blocks have been moved. It is not sent if any failed.
    pub fn notify(&mut self, id: u32, header: &[u8]) -> &mut Self {
        self.notification = Some((id, header.to_vec()));
        self
    }
}

/// A place in a list of blocks: which block, and how far into it.
#[derive(Clone, Copy, Default, PartialEq)]
struct Cursor(usize, usize);

impl Cursor {
    /// What is left of the block that it is in.
    fn rest(self, blocks: &[Block]) -> Option<Block> {
        blocks.get(self.0).map(|block| Block {
            local: block.local + self.1,
            remote: block.remote + self.1 as u64,
            len: block.len - self.1,
        })
    }

    fn advance(&mut self, blocks: &[Block], len: usize) {
        *self = if self.1 + len < blocks[self.0].len { Self(self.0, self.1 + len) } else { Self(self.0 + 1, 0) };
    }
}

/// A put or get that takes more than one call of the transport.
pub(super) struct Transfer {
    is_put: bool,
    key: RemoteKey,
    batch: Batch,
    /// It ends only when the target has the data.
    flushes: bool,
    issued: Cursor,
    answered: Cursor,
    /// One for the issuing, and one for each report that the transport owes.
    parts: Completion,
}

impl Transfer {
    pub fn has_begun(&self) -> bool {
        self.issued != Cursor::default() || self.parts.outstanding() > 1
    }
}

impl State {
    pub(super) fn on_transferred(&mut self, id: u64, result: Result<Reply<'_>>) {
        let Slot { op: Op::Transfer(transfer), outcome, .. } = self.slots.at(id) else { return };
        let result = result.and_then(|reply| match (reply, transfer.answered.rest(&transfer.batch.blocks)) {
            (Reply::Data(bytes), Some(block)) => {
                transfer.answered.advance(&transfer.batch.blocks, bytes.len());
                outcome.buffer.write(block.local, (&bytes[..bytes.len().min(block.len)]).into())
            }
            _ => Ok(()),
        });
        self.finish_transfer_part(id, result);
    }

    fn finish_transfer_part(&mut self, id: u64, result: Result<()>) {
        let Slot { op, link, .. } = self.slots.at(id);
        let Op::Transfer(transfer) = op else { return };
        // After a failure the answers no longer line up with the blocks, so it ends at once.
        let failed = result.is_err();
        if !transfer.parts.finish(result) && !failed {
            return;
        }
        match (transfer.parts.result(), transfer.batch.notification.take()) {
            (Ok(()), Some((handler, header))) => {
                let mut send = Send::new(true, am_word(handler, header.len()), &header, 0, Delivery::Eager, false);
                send.follows_batch = true;
                let link = *link;
                *op = Op::Send(send);
                self.link(link).queue.push_back(id);
                self.set_gate(link);
                self.stir(link);
            }
            (result, _) => self.finish(id, result),
        }
    }
}

impl Operations {
    pub(super) fn transfer_one(
        &mut self,
        endpoint: Endpoint,
        is_put: bool,
        buffer: Buffer,
        key: &RemoteKey,
        offset: u64,
    ) -> Request {
        let batch = Batch { blocks: vec![Block { local: 0, remote: offset, len: buffer.len() }], notification: None };
        self.transfer(endpoint, is_put, buffer, key, batch, false)
    }

    /// Puts every block of a batch, and finishes when the target has them all and the notification is sent.
    /// If any block is out of bounds, none is moved.
    pub fn put_batch(
        &mut self,
        endpoint: Endpoint,
        buffer: impl Into<Buffer>,
        key: &RemoteKey,
        batch: Batch,
    ) -> Request {
        self.transfer(endpoint, true, buffer.into(), key, batch, true)
    }

    /// Gets every block of a batch, and finishes when they are all here and the notification is sent.
    pub fn get_batch(
        &mut self,
        endpoint: Endpoint,
        buffer: impl Into<Buffer>,
        key: &RemoteKey,
        batch: Batch,
    ) -> Request {
        self.transfer(endpoint, false, buffer.into(), key, batch, false)
    }

    fn transfer(
        &mut self,
        endpoint: Endpoint,
        is_put: bool,
        buffer: Buffer,
        key: &RemoteKey,
        batch: Batch,
        flushes: bool,
    ) -> Request {
        let size = buffer.len();
        let check = |block: &Block| {
            if block.local > size || block.len > size - block.local {
                return Err(error!(
                    OutOfBounds,
                    "{} bytes at offset {} of a buffer of {size} bytes", block.len, block.local
                ));
            }
            key.check(block.remote, block.len, if is_put { Access::WRITE } else { Access::READ })
        };
        let header = batch.notification.as_ref().map_or(&[][..], |(_, header)| header);
        if let Err(error) = batch.blocks.iter().try_for_each(check).and_then(|()| self.check_header(header)) {
            return Request::failed(error, buffer);
        }
        let len = batch.blocks.iter().map(|block| block.len).fold(0, usize::saturating_add);
        let (issued, answered) = Default::default();
        let transfer =
            Transfer { is_put, key: key.clone(), batch, flushes, issued, answered, parts: Completion::new(1) };
        self.enqueue(endpoint, Op::Transfer(Box::new(transfer)), buffer, len)
    }

    pub(super) fn step_transfer(&mut self, index: u32, id: u64) -> Result<Step> {
        let link = &mut self.state.links[index as usize];
        let (interface, stats) = (&mut self.interfaces[link.lane], &mut self.state.lanes[link.lane].stats);
        let Slot { op: Op::Transfer(transfer), outcome: Outcome { buffer, .. }, .. } = self.state.slots.at(id) else {
            return Ok(Step::Next);
        };
        let Transfer { is_put, key, batch: Batch { blocks, .. }, flushes, issued, answered, parts } = &mut **transfer;
        let Some(Block { local, remote, len: left }) = issued.rest(blocks) else {
            if *flushes && interface.flush(link.wire, Token(id))? == Status::InProgress {
                parts.add(1);
            }
            // The notification must find the request gone from the head of the queue.
            link.queue.pop_front();
            self.state.finish_transfer_part(id, Ok(()));
            return Ok(Step::Again);
        };
        let copied = if *is_put {
            interface.mapped_destination(link.wire, key, remote, left)?.map(|to| buffer.read(local, to))
        } else {
            interface.mapped_source(link.wire, key, remote, left)?.map(|from| buffer.write(local, from))
        };
        let (len, status) = match copied {
            Some(result) => (left, result.map(Status::Done)?),
            None => {
                let len = left.min(interface.attributes().rma.bcopy);
                // Frames are written in order, so the report of a put's last covers them all.
                let token = if *is_put && (*flushes || len < left) { Token::IGNORED } else { Token(id) };
                let status = match buffer.view() {
                    _ if !*is_put => interface.get_bcopy(link.wire, len, |_| {}, key, remote, token)?,
                    Some(bytes) => interface.put_short(link.wire, bytes.part(local, len), key, remote, Some(token))?,
                    None => {
                        interface.put_bcopy(link.wire, len, |out| buffer.read(local, out), key, remote, Some(token))?
                    }
                };
                link.unflushed |= *is_put;
                (len, if token == Token::IGNORED { Status::Done(()) } else { status })
            }
        };
        if len == left {
            if *is_put { &mut stats.puts } else { &mut stats.gets }.add(blocks[issued.0].len);
        }
        issued.advance(blocks, len);
        match status {
            Status::InProgress => parts.add(1),
            Status::Done(()) => *answered = *issued,
        }
        Ok(Step::Again)
    }
}
