//! Lists of blocks, and places in them.

use std::sync::Arc;

use ucs::{Result, error};
use uct::raw::Block;
use uct::{Access, RemoteKey};

/// Many blocks between one buffer and a peer's regions, for [`put_batch`](crate::Operations::put_batch) and
/// [`get_batch`](crate::Operations::get_batch). For blocks in several local regions, the buffer is
/// [`parts`](crate::Buffer::parts).
///
/// Prepare it once and post clones of it: clones share the list, and posting takes no longer for more blocks.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    list: Arc<List>,
    notification: Option<(u32, Vec<u8>)>,
}

#[derive(Clone, Debug, Default)]
struct List {
    blocks: Vec<Block>,
    /// The blocks before the first of `sections`, which are of the key that it is posted with.
    first: Extremes,
    sections: Vec<Section>,
    bytes: usize,
}

/// The blocks from `start` on, which are of one region.
#[derive(Clone, Debug)]
struct Section {
    start: usize,
    key: RemoteKey,
    extremes: Extremes,
}

/// Of some blocks, the one that ends last in the buffer and the one that does in the region. If those fit, all do.
#[derive(Clone, Debug, Default)]
struct Extremes(Option<[Block; 2]>);

impl Extremes {
    fn add(&mut self, block: Block) {
        let end = |start: u64, len: usize| u128::from(start) + len as u128;
        let [local, remote] = self.0.get_or_insert([block; 2]);
        if end(block.local as u64, block.len) > end(local.local as u64, local.len) {
            *local = block;
        }
        if end(block.remote, block.len) > end(remote.remote, remote.len) {
            *remote = block;
        }
    }

    fn check(&self, size: usize, key: &RemoteKey, needed: Access) -> Result<()> {
        let Some([Block { local, len, .. }, farthest]) = self.0 else { return Ok(()) };
        if local > size || len > size - local {
            return Err(error!(OutOfBounds, "{len} bytes at offset {local} of a buffer of {size} bytes"));
        }
        key.check(farthest.remote, farthest.len, needed)
    }
}

impl List {
    fn push(&mut self, block: Block) {
        let (start, extremes) = match self.sections.last_mut() {
            Some(section) => (section.start, &mut section.extremes),
            None => (0, &mut self.first),
        };
        extremes.add(block);
        self.bytes = self.bytes.saturating_add(block.len);
        let is_followed = |last: &&mut Block| {
            last.local.checked_add(last.len) == Some(block.local)
                && last.remote.checked_add(last.len as u64) == Some(block.remote)
        };
        match self.blocks[start..].last_mut().filter(is_followed) {
            Some(last) => last.len = last.len.saturating_add(block.len),
            None => self.blocks.push(block),
        }
    }
}

impl Batch {
    /// No blocks, and no notification.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `len` bytes, at the offset `local` of the buffer and `remote` of the region. If they follow the last block on
    /// both sides, the two move as one.
    pub fn push(&mut self, local: usize, remote: u64, len: usize) -> &mut Self {
        Arc::make_mut(&mut self.list).push(Block { local, remote, len });
        self
    }

    /// Adds `count` blocks of `len` bytes. The first is at the offsets `local` and `remote`, and each further one a
    /// stride after the last on each side.
    pub fn push_strided(
        &mut self,
        local: usize,
        remote: u64,
        len: usize,
        count: usize,
        local_stride: usize,
        remote_stride: u64,
    ) -> &mut Self {
        let list = Arc::make_mut(&mut self.list);
        for nth in 0..count {
            // What overflows is out of every bound.
            let local = local.saturating_add(local_stride.saturating_mul(nth));
            list.push(Block { local, remote: remote.saturating_add(remote_stride.saturating_mul(nth as u64)), len });
        }
        self
    }

    /// Makes the blocks that are added from now on those of another region of the same peer. Those before the first such
    /// call are of the key that the batch is posted with.
    pub fn region(&mut self, key: &RemoteKey) -> &mut Self {
        let list = Arc::make_mut(&mut self.list);
        list.sections.push(Section { start: list.blocks.len(), key: key.clone(), extremes: Extremes::default() });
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

    pub(crate) fn into_notification(self) -> Option<(u32, Vec<u8>)> {
        self.notification
    }

    pub(crate) fn bytes(&self) -> usize {
        self.list.bytes
    }

    /// Checks every block against a buffer of `size` bytes and its region, which for the first ones is that of `key`.
    pub(crate) fn check(&self, size: usize, key: &RemoteKey, needed: Access) -> Result<()> {
        self.list.first.check(size, key, needed)?;
        self.list.sections.iter().try_for_each(|section| section.extremes.check(size, &section.key, needed))
    }

    /// The keys of its regions, of which the first is `key`.
    pub(crate) fn keys<'a>(&'a self, key: &'a RemoteKey) -> impl Iterator<Item = &'a RemoteKey> {
        std::iter::once(key).chain(self.list.sections.iter().map(|section| &section.key))
    }

    /// Every block, with its region's key.
    pub(crate) fn blocks<'a>(&'a self, key: &'a RemoteKey) -> impl Iterator<Item = (Block, &'a RemoteKey)> {
        let blocks = self.list.blocks.iter().enumerate();
        blocks.map(move |(index, &block)| (block, self.section(Cursor(index, 0)).1.unwrap_or(key)))
    }

    /// The blocks up to the end of the section that `cursor` is in, and that section's key.
    pub(super) fn section(&self, cursor: Cursor) -> (&[Block], Option<&RemoteKey>) {
        let List { blocks, sections, .. } = &*self.list;
        let (begun, later) = sections.split_at(sections.partition_point(|section| section.start <= cursor.0));
        (&blocks[..later.first().map_or(blocks.len(), |next| next.start)], begun.last().map(|section| &section.key))
    }
}

/// A place in a list of blocks: which block, and how far into it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Cursor(usize, usize);

impl Cursor {
    /// What is left of the block that it is in.
    #[inline]
    pub fn rest(self, blocks: &[Block]) -> Option<Block> {
        let block = blocks.get(self.0)?;
        Some(Block { local: block.local + self.1, remote: block.remote + self.1 as u64, len: block.len - self.1 })
    }

    #[inline]
    pub fn advance(&mut self, blocks: &[Block], len: usize) {
        *self = if self.1 + len < blocks[self.0].len { Self(self.0, self.1 + len) } else { Self(self.0 + 1, 0) };
    }

    /// The blocks that it has finished since it was at `earlier`.
    pub fn finished(self, earlier: Self, blocks: &[Block]) -> &[Block] {
        &blocks[earlier.0..self.0]
    }

    /// Moves over as much as lies in the `size` bytes from `start` of the buffer on, up to `budget` bytes. It gives the
    /// pieces with their offsets from there.
    pub fn run(
        &mut self,
        blocks: &[Block],
        start: usize,
        size: usize,
        mut budget: usize,
    ) -> impl Iterator<Item = Block> {
        std::iter::from_fn(move || {
            let Block { local, remote, len } = self.rest(blocks).filter(|_| budget > 0)?;
            let local = if len == 0 { 0 } else { local.checked_sub(start).filter(|&local| local < size)? };
            let len = len.min(size - local).min(budget);
            budget -= len;
            self.advance(blocks, len);
            Some(Block { local, remote, len })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tuples(blocks: impl IntoIterator<Item = Block>) -> Vec<(usize, u64, usize)> {
        blocks.into_iter().map(|Block { local, remote, len }| (local, remote, len)).collect()
    }

    #[test]
    fn runs_visit_every_byte_once_and_every_empty_block() {
        let mut batch = Batch::new();
        batch.push(10, 100, 5).push(0, 0, 0).push(18, 200, 4).push(3, 300, 1);
        let (mut cursor, blocks) = (Cursor::default(), &batch.list.blocks);
        assert_eq!(tuples(cursor.run(blocks, 10, 10, 3)), [(0, 100, 3)]);
        assert_eq!(tuples(cursor.run(blocks, 10, 10, 99)), [(3, 103, 2), (0, 0, 0), (8, 200, 2)]);
        assert_eq!(tuples(cursor.run(blocks, 20, 10, 99)), [(0, 202, 2)]);
        assert_eq!(tuples(cursor.run(blocks, 0, 10, 99)), [(3, 300, 1)]);
        assert_eq!((cursor.rest(blocks), cursor.finished(Cursor::default(), blocks).len()), (None, 4));
    }

    #[test]
    fn blocks_merge_only_if_they_are_adjacent_on_both_sides() {
        let mut batch = Batch::new();
        batch.push_strided(0, 100, 4, 1000, 4, 4).push(4000, 0, 4).push(5000, 4, 4).push_strided(5004, 8, 2, 2, 2, 10);
        assert_eq!(tuples(batch.list.blocks.clone()), [(0, 100, 4000), (4000, 0, 4), (5000, 4, 6), (5006, 18, 2)]);
    }

    #[test]
    fn clones_share_the_list_until_one_is_changed() {
        let mut batch = Batch::new();
        let mut clone = batch.push(0, 0, 1).clone();
        assert!(Arc::ptr_eq(&batch.list, &clone.notify(1, b"own").list));
        assert_eq!([clone.push(1, 1, 1).bytes(), batch.bytes()], [2, 1]);
    }
}
