//! Puts and gets of one block by cross-memory attach, of which a burst shares system calls.
//!
//! The first few of a burst are copied as they are posted. Later ones are held in their channel's queue until enough have
//! gathered, until anything else is posted there, or until the next call of progress.

use std::time::{Duration, Instant};

use ucs::Result;
use uct::limits::ATTACHED_CALL;
use uct::raw::{Block, RawOperations, RawRemoteKey};
use uct::{Endpoint, RemoteKey};

use super::batch::Batch;
use super::route::{LONGEST_UNTIMED, should_attach};
use super::transfer::{Direction, Transfer};
use crate::Buffer;
use crate::engine::connection::Channel;

/// So many in a row make a burst, and it lasts while at least so many gather.
const BURST: usize = 8;
/// A longer pause ends a row.
const PAUSE: Duration = Duration::from_micros(20);
/// A system call costs a longer block too little to hold it back.
const LONGEST_HELD: usize = 64 * 1024;
/// The most that are held.
const HELD: usize = 256;

/// A put or get of a whole contiguous buffer, on a key that cross-memory attach may reach.
pub struct Single {
    direction: Direction,
    key: RemoteKey,
    offset: u64,
}

impl Single {
    /// `None` if it is no such operation, or would be refused.
    pub fn new(direction: Direction, key: &RemoteKey, offset: u64, buffer: &mut Buffer) -> Option<Self> {
        let is_plain = if direction == Direction::Get { buffer.view_mut().is_some() } else { buffer.view().is_some() };
        (key.is_attached() && is_plain && key.check(offset, buffer.len(), direction.needs()).is_ok()).then(|| Self {
            direction,
            key: key.clone(),
            offset,
        })
    }

    pub(super) fn direction(&self) -> Direction {
        self.direction
    }

    pub(super) fn attaches(&self, channel: &Channel, interface: &mut uct::Operations, len: usize) -> Result<bool> {
        should_attach(channel, interface, &self.key, self.direction != Direction::Get, len)
    }

    /// Whether it is a long get that could attach now.
    pub(super) fn is_timed(&self, interface: &mut uct::Operations, endpoint: Endpoint, len: usize) -> bool {
        self.direction == Direction::Get && len > LONGEST_UNTIMED && interface.attach().attaches(endpoint, &self.key)
    }

    /// Its offset, if it can share a system call with `first`.
    pub(super) fn offset_beside(&self, first: &Self) -> Option<u64> {
        (self.direction == first.direction && self.key.is_same(&first.key)).then_some(self.offset)
    }

    /// Copies buffers, its own among them, each at its offset. False means that they have to go by message.
    pub(super) fn copy<'a>(
        &self,
        interface: &mut uct::Operations,
        endpoint: Endpoint,
        buffers: impl Iterator<Item = (&'a mut Buffer, u64)>,
    ) -> Result<bool> {
        let buffers = buffers.map(|(buffer, remote)| ([Block { local: 0, remote, len: buffer.len() }], buffer));
        const CHECKED: &str = "`new` has checked the buffer";
        if self.direction == Direction::Get {
            interface.attach().get_attached(
                endpoint,
                &self.key,
                buffers.map(|(all, to)| (to.view_mut().expect(CHECKED), all)),
            )
        } else {
            interface.attach().put_attached(
                endpoint,
                &self.key,
                buffers.map(|(all, from)| (from.view().expect(CHECKED), all)),
            )
        }
    }

    /// The same operation, of `len` bytes, in the form that can go by message.
    pub(super) fn to_transfer(&self, len: usize) -> Result<Transfer> {
        let mut batch = Batch::new();
        batch.push(0, self.offset, len);
        Transfer::new(self.direction, &self.key, batch, len).map(Transfer::of_single)
    }
}

/// The last copy since a flush. One that is flushed at once begins no burst, so the first reads no clock.
#[derive(Clone, Copy)]
enum LastCopy {
    None,
    Untimed,
    EndedAt(Instant),
}

/// Decides which of a worker's [`Single`]s are held.
pub struct Burst<C = fn() -> Instant> {
    /// How many have come in a row.
    row: usize,
    copied: LastCopy,
    /// The blocks and bytes that have been held since.
    held: (usize, usize),
    /// One that found its queue empty is on its way there, to be held.
    expects_first: bool,
    now: C,
}

impl<C: Fn() -> Instant> Burst<C> {
    pub(super) fn new(now: C) -> Self {
        Self { row: 0, copied: LastCopy::None, held: (0, 0), expects_first: false, now }
    }

    /// Notes one of `len` bytes that finds its queue empty, and tells whether it is to be queued.
    pub(super) fn on_first(&mut self, len: usize) -> bool {
        self.row = match self.copied {
            LastCopy::Untimed => 1,
            LastCopy::EndedAt(then) if (self.now)() - then < PAUSE => self.row + 1,
            _ => 0,
        };
        self.expects_first = self.takes(len);
        self.expects_first
    }

    fn takes(&self, len: usize) -> bool {
        self.row >= BURST && len <= LONGEST_HELD
    }

    /// Whether one of `len` bytes that has just been queued is to wait there.
    pub fn holds(&mut self, len: usize, is_first: bool) -> bool {
        // It has been queued for another reason, such as to go by message.
        if is_first && !std::mem::take(&mut self.expects_first) {
            self.row = 0;
        }
        let (blocks, bytes) = (self.held.0 + 1, self.held.1.saturating_add(len));
        let holds = self.takes(len) && blocks < HELD && bytes < ATTACHED_CALL;
        self.held = if holds { (blocks, bytes) } else { (0, 0) };
        holds
    }

    pub(super) fn on_copied(&mut self, count: usize) {
        if self.row >= BURST && count < BURST {
            self.row = 0;
        }
        self.copied =
            if let LastCopy::None = self.copied { LastCopy::Untimed } else { LastCopy::EndedAt((self.now)()) };
        self.held = (0, 0);
    }

    /// Notes a flush that has found its queue empty.
    #[inline]
    pub fn on_flush(&mut self) {
        self.copied = LastCopy::None;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Posts blocks `pause` apart, and gives the count of each copy. A caller that `waits` for each makes progress.
    fn copies(count: usize, len: usize, pause: Duration, waits: bool) -> Vec<usize> {
        let now = Cell::new(Instant::now());
        let (mut burst, mut queued, mut copies) = (Burst::new(|| now.get()), 0, Vec::new());
        for _ in 0..count {
            now.set(now.get() + pause);
            queued += 1;
            let is_queued = queued > 1 || burst.on_first(len);
            if !(is_queued && burst.holds(len, queued == 1)) || waits {
                burst.on_copied(queued);
                copies.push(std::mem::take(&mut queued));
            }
        }
        copies
    }

    #[test]
    fn one_that_goes_by_message_is_not_held_for_an_earlier_burst() {
        assert!(!Burst { row: BURST, ..Burst::new(Instant::now) }.holds(32 << 10, true));
    }

    #[test]
    fn blocks_that_are_flushed_one_by_one_are_neither_held_nor_timed() {
        let mut burst = Burst::new(|| panic!("the clock was read"));
        for _ in 0..2 * BURST {
            assert!(!burst.on_first(8));
            burst.on_copied(1);
            burst.on_flush();
        }
    }

    #[test]
    fn only_a_burst_of_short_blocks_is_held() {
        assert_eq!(copies(BURST + 2 * HELD, 512, Duration::ZERO, false), [&[1; BURST][..], &[HELD; 2]].concat());
        assert_eq!(copies(BURST + 32, 32 << 10, Duration::ZERO, false), [&[1; BURST][..], &[32]].concat());
        for (len, pause, waits) in
            [(512, PAUSE, false), (LONGEST_HELD + 1, Duration::ZERO, false), (8, PAUSE / 2, true)]
        {
            assert_eq!(copies(100, len, pause, waits), [1; 100]);
        }
    }
}
