//! Bytes on their way off the GPU: fetched ahead of their reader, so that the device's copies overlap the network's.

use std::collections::VecDeque;
use std::ops::Range;

use ucs::{ErrorKind, Result, View, ViewMut};

use super::super::Buffer;
use super::COPIES;
use super::layout::{Layout, Place};
use crate::gpu::{Copy, Pinned, SLOT, Stager, SyncPoint, Way};

/// How far it fetches past the start of the last read.
const AHEAD: usize = 4 * SLOT;

enum Store {
    Pinned(Pinned, SyncPoint),
    /// Its pinned buffer was needed by another operation, while its reader was held up.
    Heap(Vec<u8>),
}

#[derive(Default)]
pub struct Outgoing {
    /// Side by side, with their positions.
    chunks: VecDeque<(Range<usize>, Store)>,
    last: SyncPoint,
    /// Its reader waits for a pinned buffer.
    is_starved: bool,
}

impl Outgoing {
    /// Fills `out` from `position` on, or else would block. What lies before that is taken to be needed no more.
    pub fn read(
        &mut self,
        stager: &mut Stager,
        layout: &Layout,
        buffer: &mut Buffer,
        position: usize,
        mut out: ViewMut<'_>,
    ) -> Result<()> {
        let end = position + out.len();
        while self.chunks.front().is_some_and(|(range, _)| !range.contains(&position)) {
            self.drop_first(stager);
        }
        self.fetch(stager, layout, buffer, position, end.max(position + AHEAD).min(layout.len()))?;
        self.is_starved = self.chunks.back().is_none_or(|(range, _)| range.end < end);
        let needed = || self.chunks.iter().take_while(|(range, _)| range.start < end);
        let is_here = |store: &Store| !matches!(*store, Store::Pinned(_, sync_point) if !stager.has_passed(sync_point));
        if !needed().all(|(_, store)| is_here(store)) || self.is_starved {
            return Err(ErrorKind::WouldBlock.into());
        }
        for (range, store) in needed() {
            let bytes = match store {
                Store::Pinned(pinned, _) => stager.bytes(pinned).into_view().part(0, range.len()),
                Store::Heap(bytes) => View::from(bytes),
            };
            let start = range.start.max(position);
            out.reborrow().part(start - position, usize::MAX).copy_from(bytes.part(start - range.start, usize::MAX));
        }
        Ok(())
    }

    fn fetch(
        &mut self,
        stager: &mut Stager,
        layout: &Layout,
        buffer: &mut Buffer,
        from: usize,
        to: usize,
    ) -> Result<()> {
        while let start = self.chunks.back().map_or(from, |(range, _)| range.end)
            && start < to
        {
            let Some(pinned) = stager.take_pinned()? else { break };
            let (mut copies, mut end) = (Vec::new(), start);
            let result = layout.segments(start..start + SLOT).take(COPIES).try_for_each(|segment| {
                let place = stager.bytes(&pinned).part(segment.position - start, segment.len);
                end += segment.len;
                match segment.place {
                    Place::Host(offset) => return buffer.read(offset, place),
                    Place::Gpu { address: from, owner } => copies
                        .push((owner, Copy { to: place.as_ptr().expose_provenance() as u64, from, len: segment.len })),
                }
                Ok(())
            });
            // SAFETY: the job keeps the memory, and the stager the pinned buffer, until the sync point has passed.
            let result = result.and_then(|()| unsafe { layout.queue(stager.stream(Way::FromDevice), &copies) });
            self.last = stager.mark(Way::FromDevice);
            self.chunks.push_back((start..end, Store::Pinned(pinned, self.last)));
            result?;
        }
        Ok(())
    }

    fn drop_first(&mut self, stager: &mut Stager) {
        if let Some((_, Store::Pinned(pinned, sync_point))) = self.chunks.pop_front() {
            stager.give_back(pinned, sync_point);
        }
    }

    pub fn clear(&mut self, stager: &mut Stager) {
        (0..self.chunks.len()).for_each(|_| self.drop_first(stager));
        self.is_starved = false;
    }

    /// Moves what has arrived out of its pinned buffers, and counts them.
    pub fn unpin(&mut self, stager: &mut Stager) -> usize {
        let mut count = 0;
        for (range, store) in &mut self.chunks {
            if let Store::Pinned(pinned, sync_point) = store
                && stager.has_passed(*sync_point)
                && let bytes = stager.bytes(pinned).into_view().part(0, range.len()).to_vec()
                && let Store::Pinned(pinned, sync_point) = std::mem::replace(store, Store::Heap(bytes))
            {
                stager.give_back(pinned, sync_point);
                count += 1;
            }
        }
        count
    }

    pub fn is_starved(&self) -> bool {
        self.is_starved
    }

    pub fn is_active(&self) -> bool {
        self.is_starved || !self.chunks.is_empty()
    }

    pub fn has_ended(&self, stager: &Stager) -> bool {
        stager.has_passed(self.last)
    }
}
