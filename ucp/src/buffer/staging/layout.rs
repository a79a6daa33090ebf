//! Where the bytes of one operation lie. A *position* counts them in the order that they travel.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use ucs::{Error, Result, error};

use super::super::Buffer;
use crate::gpu::{Copy, Exposed, Gpu, GpuBuffer, Stream};

/// What keeps some GPU memory.
pub enum Owner {
    Buffer(GpuBuffer),
    Region(Arc<Exposed>),
}

impl Owner {
    pub fn buffer(&self) -> &GpuBuffer {
        match self {
            Self::Buffer(buffer) => buffer,
            Self::Region(region) => &region.buffer,
        }
    }

    /// Runs `action`, which may queue copies of the memory on `stream`, unless that has been revoked.
    pub fn admit<T>(&self, stream: Option<&Arc<Stream>>, action: impl FnOnce() -> Result<T>) -> Result<T> {
        match self {
            Self::Buffer(_) => action(),
            Self::Region(region) => region.admission.admit(stream, action).unwrap_or_else(|| Err(revoked())),
        }
    }
}

pub fn revoked() -> Error {
    error!(InvalidKey, "its region was dropped or revoked, or is another peer's")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// At this offset of the operation's buffer.
    Host(usize),
    Gpu {
        address: u64,
        owner: usize,
    },
}

impl Place {
    fn plus(self, bytes: usize) -> Self {
        match self {
            Self::Host(offset) => Self::Host(offset + bytes),
            Self::Gpu { address, owner } => Self::Gpu { address: address + bytes as u64, owner },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Segment {
    pub position: usize,
    pub len: usize,
    pub place: Place,
}

#[derive(Default)]
pub struct Layout {
    segments: Vec<Segment>,
    owners: Vec<Owner>,
    /// The index of each owner, by its place in the buffer or the address of its region.
    indexes: HashMap<usize, usize>,
    len: usize,
}

impl Layout {
    /// Adds a range of a buffer, within which it lies.
    pub fn push_range(&mut self, buffer: &mut Buffer, mut range: Range<usize>) -> Result<()> {
        while !range.is_empty() {
            let (start, part) = buffer.part_at(range.start);
            let len = range.len().min(start + part.len() - range.start);
            let place = match part.gpu() {
                Some(memory) => {
                    let owner = self.owner_at(start, || Owner::Buffer(memory.clone()))?;
                    Place::Gpu { address: memory.address() + (range.start - start) as u64, owner }
                }
                None => Place::Host(range.start),
            };
            self.push(place, len)?;
            range.start += len;
        }
        Ok(())
    }

    /// Adds a range of a region, within which it lies.
    pub fn push_region(&mut self, region: &Arc<Exposed>, offset: u64, len: usize) -> Result<()> {
        let owner = self.owner_at(Arc::as_ptr(region).addr(), || Owner::Region(region.clone()))?;
        self.push(Place::Gpu { address: region.buffer.address() + offset, owner }, len)
    }

    fn owner_at(&mut self, key: usize, make: impl FnOnce() -> Owner) -> Result<usize> {
        if let Some(&index) = self.indexes.get(&key) {
            return Ok(index);
        }
        let owner = make();
        if self.gpu().is_some_and(|gpu| gpu.context != owner.buffer().gpu().context) {
            return Err(error!(InvalidArgument, "one operation names memory of two GPUs, or of two CUDA contexts"));
        }
        self.indexes.insert(key, self.owners.len());
        self.owners.push(owner);
        Ok(self.owners.len() - 1)
    }

    fn push(&mut self, place: Place, len: usize) -> Result<()> {
        let position = self.len;
        self.len = position.checked_add(len).ok_or_else(|| error!(TooLarge, "the blocks' lengths overflow"))?;
        match self.segments.last_mut() {
            Some(last) if last.place.plus(last.len) == place => last.len += len,
            _ => self.segments.extend((len > 0).then_some(Segment { position, len, place })),
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn gpu(&self) -> Option<Gpu> {
        self.owners.first().map(|owner| owner.buffer().gpu())
    }

    pub fn owners(&self) -> &[Owner] {
        &self.owners
    }

    /// Whether it has bytes, and all are on the GPU.
    pub fn is_all_on_gpu(&self) -> bool {
        self.len > 0 && self.segments.iter().all(|segment| matches!(segment.place, Place::Gpu { .. }))
    }

    /// What lies at these positions.
    pub fn segments(&self, range: Range<usize>) -> impl Iterator<Item = Segment> {
        let first = self.segments.partition_point(|segment| segment.position + segment.len <= range.start);
        let clipped = self.segments[first..].iter().map(move |segment| {
            let position = segment.position.max(range.start);
            let len = range.end.min(segment.position + segment.len).saturating_sub(position);
            Segment { position, len, place: segment.place.plus(position - segment.position) }
        });
        clipped.take_while(|segment| segment.len > 0)
    }

    /// Queues copies, each of which uses the memory of the owner beside it.
    ///
    /// # Safety
    /// As for [`Stream::copy`].
    pub unsafe fn queue(&self, stream: &Arc<Stream>, copies: &[(usize, Copy)]) -> Result<()> {
        copies.chunk_by(|one, other| one.0 == other.0).try_for_each(|run| {
            let copies = Vec::from_iter(run.iter().map(|&(_, copy)| copy));
            // SAFETY: the caller's promise.
            self.owners[run[0].0].admit(Some(stream), || unsafe { stream.copy(&copies) })
        })
    }
}

/// The ranges of a buffer that a batch reads, in order, for a reader who names them by their offsets.
#[derive(Default)]
pub struct Blocks {
    /// Each with its position.
    ranges: Vec<(Range<usize>, usize)>,
    current: usize,
}

impl Blocks {
    pub fn push(&mut self, range: Range<usize>, position: usize) {
        self.ranges.push((range, position));
    }

    /// A position of these bytes: the first from `earliest` on, if there is one. Blocks that overlap hold the same bytes.
    pub fn position(&mut self, wanted: Range<usize>, earliest: usize) -> Option<usize> {
        let find = |index: usize| {
            let (range, position) = &self.ranges[index];
            (range.start <= wanted.start && wanted.end <= range.end)
                .then(|| (index, position + wanted.start - range.start))
        };
        let ahead = (self.current..self.ranges.len()).filter_map(find).find(|&(_, position)| position >= earliest);
        let (index, position) = ahead.or_else(|| (0..self.ranges.len()).find_map(find))?;
        self.current = index;
        Some(position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjacent_ranges_merge_and_segments_are_clipped() {
        let (mut layout, mut buffer) = (Layout::default(), Buffer::parts(vec![vec![0; 10].into(), vec![0; 10].into()]));
        [5..15, 0..0, 15..16, 2..4].into_iter().for_each(|range| layout.push_range(&mut buffer, range).unwrap());
        let segments = |range| Vec::from_iter(layout.segments(range).map(|it| (it.position, it.len, it.place)));
        assert_eq!(segments(0..99), [(0, 11, Place::Host(5)), (11, 2, Place::Host(2))]);
        assert_eq!(segments(10..12), [(10, 1, Place::Host(15)), (11, 1, Place::Host(2))]);
        assert_eq!(segments(3..3), []);
    }

    #[test]
    fn a_reader_is_followed_through_repeated_and_overlapping_blocks() {
        let mut blocks = Blocks::default();
        [(10..20, 0), (10..20, 10), (5..15, 20)].into_iter().for_each(|(range, at)| blocks.push(range, at));
        let mut earliest = 0;
        let positions = [10..15, 15..20, 15..20, 10..20, 5..15, 18..20, 0..1]
            .map(|wanted| blocks.position(wanted, earliest).inspect(|&position| earliest = position));
        assert_eq!(positions, [Some(0), Some(5), Some(5), Some(10), Some(20), Some(8), None]);
    }
}
