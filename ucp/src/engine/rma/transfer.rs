//! Puts and gets that take several calls of the transport: long ones, scattered ones and batches.

use std::collections::{BTreeMap, VecDeque};
use std::iter::once;

use ucs::{Error, Result, View};
use uct::limits::ATTACHED_CALL;
use uct::raw::{Block, RawOperations, Registered};
use uct::{Access, Capabilities, Endpoint, RemoteKey, Reply, Status, Token};

use super::batch::{Batch, Cursor};
use super::route::should_attach;
use crate::engine::connection::Channel;
use crate::{Buffer, TransportStats};

/// The most blocks that one step copies. They fit one system call.
pub(super) const BLOCKS_PER_STEP: usize = 1000;
/// Up to this length a copy costs less than a transfer, or than a request for each part of a buffer.
const SHORT: usize = 256;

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

#[derive(PartialEq)]
enum Stage {
    Issuing,
    /// With the count of the channel's puts that its flush covers, if it has one.
    Issued(Option<u64>),
    /// It ends with this error, once the device has finished with its buffer.
    Failing(Error),
}

pub struct Transfer {
    direction: Direction,
    key: RemoteKey,
    batch: Batch,
    /// It is one put or get, and so attaches only to a target that is away.
    is_single: bool,
    stage: Stage,
    issued: Cursor,
    /// Where in the buffer the answers to its gets go, and their lengths, oldest first.
    asked: VecDeque<(usize, usize)>,
    /// The reports that the transport owes.
    unreported: usize,
    /// Present on a transport with a device.
    in_place: Option<Box<InPlace>>,
}

#[derive(Default)]
struct InPlace {
    /// How many of the reports that are owed are of requests on the buffer itself.
    unreported: usize,
    /// The parts of the buffer that the transfer has come to, by their offsets, and whether the device can work on each.
    parts: BTreeMap<usize, Option<Registered>>,
}

impl Transfer {
    /// Checks every block against a buffer of `size` bytes and its key.
    pub fn new(direction: Direction, key: &RemoteKey, batch: Batch, size: usize) -> Result<Self> {
        batch.check(size, key, direction.needs())?;
        let (key, stage, (issued, asked)) = (key.clone(), Stage::Issuing, Default::default());
        Ok(Self { direction, key, batch, is_single: false, stage, issued, asked, unreported: 0, in_place: None })
    }

    pub(super) fn of_single(self) -> Self {
        Self { is_single: true, ..self }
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

    /// Whether a device may be working on its buffer.
    pub fn is_in_place(&self) -> bool {
        self.unreported > 0 && self.in_place.as_ref().is_some_and(|own| own.unreported > 0)
    }

    /// Its result, if it may end.
    pub fn result(&self) -> Option<Result<()>> {
        match &self.stage {
            Stage::Issued(_) if self.unreported == 0 => Some(Ok(())),
            Stage::Failing(error) if !self.is_in_place() => Some(Err(error.clone())),
            _ => None,
        }
    }

    /// Issues no more. The first error stays.
    pub fn fail(&mut self, error: Error) {
        if !matches!(self.stage, Stage::Failing(_)) {
            self.stage = Stage::Failing(error);
        }
    }

    /// The id and header of the active message that is to follow it.
    pub fn into_notification(self) -> Option<(u32, Vec<u8>)> {
        self.batch.into_notification()
    }

    /// Moves a run of blocks, or issues the next frame, or ends the issuing.
    pub fn step(
        &mut self,
        channel: &mut Channel,
        interface: &mut uct::Operations,
        stats: &mut TransportStats,
        buffer: &mut Buffer,
        token: Token,
    ) -> Result<()> {
        if !self.is_issuing() || self.step_in_place(channel, interface, stats, buffer, token)? {
            return Ok(());
        }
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
        let may_copy = !self.is_single || should_attach(channel, interface, key, is_put, self.len())?;
        let run = Run { interface, endpoint, key };
        if may_copy && if is_put { run.put(part, pieces) } else { run.get(part, pieces) }? {
            self.issued = after;
        } else {
            // Whole cache lines, so that each frame's copy is aligned like the first.
            let most = interface.attributes().rma.bcopy;
            let len = if left <= most { left } else { most / 64 * 64 };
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

    /// Has a device move a run of blocks on the buffer itself, and tells whether it could.
    fn step_in_place(
        &mut self,
        channel: &mut Channel,
        interface: &mut uct::Operations,
        stats: &mut TransportStats,
        buffer: &mut Buffer,
        token: Token,
    ) -> Result<bool> {
        let (endpoint, before, (blocks, key)) = (channel.path().endpoint, self.issued, self.batch.section(self.issued));
        let has_device = interface.attributes().capabilities.contains(Capabilities::DEVICE_RMA);
        let Some(block) = before.rest(blocks).filter(|_| has_device) else { return Ok(false) };
        let (key, is_get, size) = (key.unwrap_or(&self.key), self.direction == Direction::Get, buffer.len());
        let (start, part) = buffer.part_at(block.local);
        let bytes = if is_get { part.view_mut().map(|bytes| bytes.into_view()) } else { part.view() };
        let Some(bytes) = bytes.filter(|bytes| bytes.len() == size || bytes.len() > SHORT) else {
            return Ok(false);
        };
        let own = self.in_place.get_or_insert_default();
        let local = own.parts.entry(start).or_insert_with(|| {
            let share = self.batch.bytes() as f64 * (bytes.len() as f64 / size as f64);
            interface.device().register_for(endpoint, key, bytes, is_get, share as usize)
        });
        let Some(local) = local else { return Ok(false) };
        let mut after = before;
        let mut run = after.run(blocks, start, bytes.len(), local.longest());
        // SAFETY: a run lies within its part. The request keeps the buffer untouched for as long as `is_in_place`, unless
        // the path has been closed or the buffer taken back.
        let Some(status) = unsafe { interface.device().move_in_place(endpoint, key, local, &mut run, token) }? else {
            return Ok(false);
        };
        drop(run);
        let reports = usize::from(status == Status::InProgress);
        (self.issued, self.unreported, own.unreported) = (after, self.unreported + reports, own.unreported + reports);
        channel.note_put(!is_get);
        after.finished(before, blocks).iter().for_each(|block| self.direction.count(stats, block.len));
        Ok(true)
    }

    pub fn on_reported(&mut self, channel: &mut Channel, buffer: &mut Buffer, result: Result<Reply<'_>>) {
        self.unreported -= 1;
        if let (Ok(Reply::Value(_)), Some(own)) = (&result, &mut self.in_place) {
            own.unreported -= 1;
            return;
        }
        if let Stage::Issued(Some(puts)) = self.stage {
            channel.confirm_puts(puts, &result.clone().map(drop));
        }
        let stored = match (result, self.asked.pop_front()) {
            // After a failure the answers no longer line up with the blocks.
            _ if matches!(self.stage, Stage::Failing(_)) => Ok(()),
            (Ok(Reply::Data(bytes)), Some((local, len))) => buffer.write(local, View::from(bytes).part(0, len)),
            (result, _) => result.map(drop),
        };
        stored.unwrap_or_else(|error| self.fail(error));
    }
}

/// Whether a put or a get that would fit a bounce buffer should be a transfer, since a device can work on it where it lies.
#[inline]
pub(super) fn moves_in_place(
    interface: &mut uct::Operations,
    endpoint: Endpoint,
    bytes: View<'_>,
    key: &RemoteKey,
    is_get: bool,
) -> bool {
    (SHORT + 1..=interface.attributes().rma.bcopy).contains(&bytes.len())
        && interface.device().register_for(endpoint, key, bytes, is_get, bytes.len()).is_some()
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
            (None, _) if !interface.attach().attaches(endpoint, key) => return Ok(false),
            (None, Some(from)) => return interface.attach().put_attached(endpoint, key, once((from, blocks))),
            (None, None) => {
                let block = blocks.next().unwrap_or_default();
                let mut staged = vec![0; block.len];
                buffer.read(block.local, (&mut staged).into())?;
                return interface.attach().put_attached(
                    endpoint,
                    key,
                    once(((&staged).into(), [Block { local: 0, ..block }])),
                );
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
            (None, _) if !interface.attach().attaches(endpoint, key) => return Ok(false),
            (None, Some(to)) => return interface.attach().get_attached(endpoint, key, once((to, blocks))),
            (None, None) => {
                let block = blocks.next().unwrap_or_default();
                let mut staged = vec![0; block.len];
                if !interface.attach().get_attached(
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
