//! Puts and gets that take several calls of the transport: long ones, scattered ones and batches.

use ucs::{Result, error};
use uct::{Access, RemoteKey, Reply, Status, Token};

use crate::engine::connection::Channel;
use crate::{Buffer, TransportStats};

#[derive(Clone, Copy, Debug)]
struct Block {
    local: usize,
    remote: u64,
    len: usize,
}

/// Many blocks between one buffer and one region, for [`put_batch`](crate::Operations::put_batch) and
/// [`get_batch`](crate::Operations::get_batch).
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

    /// The header of its notification.
    pub(crate) fn header(&self) -> &[u8] {
        self.notification.as_ref().map_or(&[], |(_, header)| header)
    }
}

/// A place in a list of blocks: which block, and how far into it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Cursor(usize, usize);

impl Cursor {
    /// What is left of the block that it is in.
    fn rest(self, blocks: &[Block]) -> Option<Block> {
        let block = blocks.get(self.0)?;
        Some(Block { local: block.local + self.1, remote: block.remote + self.1 as u64, len: block.len - self.1 })
    }

    fn advance(&mut self, blocks: &[Block], len: usize) {
        *self = if self.1 + len < blocks[self.0].len { Self(self.0, self.1 + len) } else { Self(self.0 + 1, 0) };
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Get,
    Put,
    /// A put that ends only when the target has the data.
    FlushedPut,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Issuing,
    /// With the count of the channel's puts that its flush covers, if it has one.
    Issued(Option<u64>),
}

pub struct Transfer {
    direction: Direction,
    key: RemoteKey,
    batch: Batch,
    stage: Stage,
    issued: Cursor,
    answered: Cursor,
    /// The reports that the transport owes.
    unreported: usize,
}

impl Transfer {
    /// Checks every block against a buffer of `size` bytes and the key.
    pub fn new(direction: Direction, key: &RemoteKey, batch: Batch, size: usize) -> Result<Self> {
        for &Block { local, remote, len } in &batch.blocks {
            if local > size || len > size - local {
                return Err(error!(OutOfBounds, "{len} bytes at offset {local} of a buffer of {size} bytes"));
            }
            key.check(remote, len, if direction == Direction::Get { Access::READ } else { Access::WRITE })?;
        }
        let (issued, answered) = Default::default();
        Ok(Self { direction, key: key.clone(), batch, stage: Stage::Issuing, issued, answered, unreported: 0 })
    }

    pub fn len(&self) -> usize {
        self.batch.blocks.iter().map(|block| block.len).fold(0, usize::saturating_add)
    }

    pub fn has_begun(&self) -> bool {
        self.issued != Cursor::default() || self.stage != Stage::Issuing
    }

    pub fn is_issuing(&self) -> bool {
        self.stage == Stage::Issuing
    }

    pub fn is_done(&self) -> bool {
        !self.is_issuing() && self.unreported == 0
    }

    /// The id and header of the active message that is to follow it.
    pub fn into_notification(self) -> Option<(u32, Vec<u8>)> {
        self.batch.notification
    }

    /// Issues the next piece, or ends the issuing.
    pub fn step(
        &mut self,
        channel: &mut Channel,
        interface: &mut uct::Operations,
        stats: &mut TransportStats,
        buffer: &mut Buffer,
        token: Token,
    ) -> Result<()> {
        let (endpoint, key, blocks) = (channel.path().endpoint, &self.key, &self.batch.blocks);
        let (is_put, flushes) = (self.direction != Direction::Get, self.direction == Direction::FlushedPut);
        let Some(Block { local, remote, len: left }) = self.issued.rest(blocks) else {
            match flushes.then(|| interface.flush(endpoint, token)).transpose()? {
                Some(Status::InProgress) => self.unreported += 1,
                Some(Status::Done(())) => channel.confirm_puts(channel.puts(), &Ok(())),
                None => {}
            }
            self.stage = Stage::Issued(flushes.then(|| channel.puts()));
            return Ok(());
        };
        let copied = match is_put {
            true => interface.mapped_destination(endpoint, key, remote, left)?.map(|to| buffer.read(local, to)),
            false => interface.mapped_source(endpoint, key, remote, left)?.map(|from| buffer.write(local, from)),
        };
        let (len, status) = match copied {
            Some(result) => (left, result.map(Status::Done)?),
            None => {
                let len = left.min(interface.attributes().rma.bcopy);
                // Frames are written in order, so the report of a put's last covers them all.
                let token = if is_put && (flushes || len < left) { Token::IGNORED } else { token };
                let status = match buffer.view() {
                    _ if !is_put => interface.get_bcopy(endpoint, len, |_| {}, key, remote, token)?,
                    Some(bytes) => interface.put_short(endpoint, bytes.part(local, len), key, remote, Some(token))?,
                    None => {
                        interface.put_bcopy(endpoint, len, |out| buffer.read(local, out), key, remote, Some(token))?
                    }
                };
                channel.note_put(is_put);
                (len, if token == Token::IGNORED { Status::Done(()) } else { status })
            }
        };
        if len == left {
            if is_put { &mut stats.puts } else { &mut stats.gets }.add(blocks[self.issued.0].len);
        }
        self.issued.advance(blocks, len);
        match status {
            Status::InProgress => self.unreported += 1,
            Status::Done(()) => self.answered = self.issued,
        }
        Ok(())
    }

    pub fn on_reported(&mut self, channel: &mut Channel, buffer: &mut Buffer, result: Result<Reply<'_>>) -> Result<()> {
        self.unreported -= 1;
        if let Stage::Issued(Some(puts)) = self.stage {
            channel.confirm_puts(puts, &result.clone().map(drop));
        }
        let (Reply::Data(bytes), Some(block)) = (result?, self.answered.rest(&self.batch.blocks)) else {
            return Ok(());
        };
        self.answered.advance(&self.batch.blocks, bytes.len());
        buffer.write(block.local, (&bytes[..bytes.len().min(block.len)]).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_visits_every_byte_once_and_every_empty_block() {
        let mut batch = Batch::new();
        batch.push(10, 100, 5).push(0, 0, 0).push(20, 200, 2);
        let (mut cursor, mut pieces) = (Cursor::default(), Vec::new());
        while let Some(Block { local, remote, len }) = cursor.rest(&batch.blocks) {
            pieces.push((local, remote, len.min(3)));
            cursor.advance(&batch.blocks, len.min(3));
        }
        assert_eq!(pieces, [(10, 100, 3), (13, 103, 2), (0, 0, 0), (20, 200, 2)]);
    }
}
