//! Puts and gets that take several calls of the transport: long ones, scattered ones and batches.

use std::collections::VecDeque;
use std::iter::once;

use ucs::{Error, Result, View};
use uct::limits::ATTACHED_CALL;
use uct::raw::{Block, RawOperations};
use uct::{Access, Endpoint, RemoteKey, Reply, Status, Token};

use super::batch::{Batch, Cursor};
use crate::engine::connection::Channel;
use crate::{Buffer, TransportStats};

/// The most blocks that one step copies. They fit one system call.
pub(super) const BLOCKS_PER_STEP: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Get,
    Put,
    /// A put that ends only when the target has the data.
    FlushedPut,
}

impl Direction {
    pub(super) fn needs(self) -> Access {
        if self == Self::Get { Access::READ } else { Access::WRITE }
    }

    /// A put's request may have been dropped, so the next flush has to tell too.
    pub(super) fn on_refused(self, channel: &mut Channel, error: &Error) {
        if self == Self::Put && !error.would_block() {
            channel.note_refused_put(error);
        }
    }

    pub(super) fn count(self, stats: &mut TransportStats, len: usize) {
        if self == Self::Get { &mut stats.gets } else { &mut stats.puts }.add(len);
    }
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
    /// Where in the buffer the answers to its gets go, and their lengths, oldest first.
    asked: VecDeque<(usize, usize)>,
    /// The reports that the transport owes.
    unreported: usize,
}

impl Transfer {
    /// Checks every block against a buffer of `size` bytes and its key.
    pub fn new(direction: Direction, key: &RemoteKey, batch: Batch, size: usize) -> Result<Self> {
        batch.check(size, key, direction.needs())?;
        let (issued, asked) = Default::default();
        Ok(Self { direction, key: key.clone(), batch, stage: Stage::Issuing, issued, asked, unreported: 0 })
    }

    pub fn len(&self) -> usize {
        self.batch.bytes()
    }

    pub(super) fn direction(&self) -> Direction {
        self.direction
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
        self.batch.into_notification()
    }

    /// Copies a run of blocks, or issues the next frame, or ends the issuing.
    pub fn step(
        &mut self,
        channel: &mut Channel,
        interface: &mut uct::Operations,
        stats: &mut TransportStats,
        buffer: &mut Buffer,
        token: Token,
    ) -> Result<()> {
        let (endpoint, before, (blocks, key)) = (channel.path().endpoint, self.issued, self.batch.section(self.issued));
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
        let (key, (start, part), mut after) = (key.unwrap_or(&self.key), buffer.part_at(local), before);
        let pieces = after.run(blocks, start, part.len(), ATTACHED_CALL).take(BLOCKS_PER_STEP);
        let run = Run { interface, endpoint, key };
        let is_copied = if is_put { run.put(part, pieces) } else { run.get(part, pieces) };
        if is_copied? {
            self.issued = after;
        } else {
            let len = left.min(interface.attributes().rma.bcopy);
            // Frames are written in order, so the report of a put's last covers them all.
            let token = if is_put && (flushes || len < left) { Token::IGNORED } else { token };
            let status = match buffer.view() {
                _ if !is_put => interface.get_bcopy(endpoint, len, |_| {}, key, remote, token)?,
                Some(bytes) => interface.put_short(endpoint, bytes.part(local, len), key, remote, Some(token))?,
                None => interface.put_bcopy(endpoint, len, |out| buffer.read(local, out), key, remote, Some(token))?,
            };
            channel.note_put(is_put);
            self.issued.advance(blocks, len);
            self.unreported += usize::from(status == Status::InProgress && token != Token::IGNORED);
            self.asked.extend((!is_put).then_some((local, len)));
        }
        self.issued.finished(before, blocks).iter().for_each(|block| self.direction.count(stats, block.len));
        Ok(())
    }

    pub fn on_reported(&mut self, channel: &mut Channel, buffer: &mut Buffer, result: Result<Reply<'_>>) -> Result<()> {
        self.unreported -= 1;
        if let Stage::Issued(Some(puts)) = self.stage {
            channel.confirm_puts(puts, &result.clone().map(drop));
        }
        match (result?, self.asked.pop_front()) {
            (Reply::Data(bytes), Some((local, len))) => buffer.write(local, View::from(bytes).part(0, len)),
            _ => Ok(()),
        }
    }
}

/// Blocks that are copied with no help from the target: through a mapping, or by cross-memory attach.
struct Run<'a> {
    interface: &'a mut uct::Operations,
    endpoint: Endpoint,
    key: &'a RemoteKey,
}

/// Each tells whether it has copied the blocks, of which a buffer that is not contiguous gets only one.
impl Run<'_> {
    fn put(self, buffer: &mut Buffer, mut blocks: impl Iterator<Item = Block>) -> Result<bool> {
        let Self { interface, endpoint, key } = self;
        match (interface.mapped_destination(endpoint, key, 0, key.len() as usize)?, buffer.view()) {
            (Some(mut region), Some(from)) => blocks.for_each(|Block { local, remote, len }| {
                region.reborrow().part(remote as usize, len).copy_from(from.part(local, len));
            }),
            (Some(region), None) => {
                let Block { local, remote, len } = blocks.next().unwrap_or_default();
                buffer.read(local, region.part(remote as usize, len))?;
            }
            (None, _) if !interface.attaches(endpoint, key) => return Ok(false),
            (None, Some(from)) => return interface.put_attached(endpoint, key, once((from, blocks))),
            (None, None) => {
                let block = blocks.next().unwrap_or_default();
                let mut staged = vec![0; block.len];
                buffer.read(block.local, (&mut staged).into())?;
                return interface.put_attached(endpoint, key, once(((&staged).into(), [Block { local: 0, ..block }])));
            }
        }
        Ok(true)
    }

    fn get(self, buffer: &mut Buffer, mut blocks: impl Iterator<Item = Block>) -> Result<bool> {
        let Self { interface, endpoint, key } = self;
        match (interface.mapped_source(endpoint, key, 0, key.len() as usize)?, buffer.view_mut()) {
            (Some(region), Some(mut to)) => blocks.for_each(|Block { local, remote, len }| {
                to.reborrow().part(local, len).copy_from(region.part(remote as usize, len));
            }),
            (Some(region), None) => {
                let Block { local, remote, len } = blocks.next().unwrap_or_default();
                buffer.write(local, region.part(remote as usize, len))?;
            }
            (None, _) if !interface.attaches(endpoint, key) => return Ok(false),
            (None, Some(to)) => return interface.get_attached(endpoint, key, once((to, blocks))),
            (None, None) => {
                let block = blocks.next().unwrap_or_default();
                let mut staged = vec![0; block.len];
                if !interface.get_attached(
                    endpoint,
                    key,
                    once(((&mut staged).into(), [Block { local: 0, ..block }])),
                )? {
                    return Ok(false);
                }
                buffer.write(block.local, (&staged).into())?;
            }
        }
        Ok(true)
    }
}
