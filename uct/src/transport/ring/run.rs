//! The frames that wait in one ring, for a reader that takes many in a tight loop.

use super::queue::Consumer;
use super::segment::Half;
use crate::limits::AM_IDS;

/// Active messages of one endpoint, oldest first. What a reader leaves becomes events.
pub struct Run<'a> {
    consumer: &'a mut Consumer<Half>,
    /// The count of slots at which it ends.
    last: u32,
    first: (u8, bool),
}

impl<'a> Run<'a> {
    #[inline]
    pub(super) fn new(consumer: &'a mut Consumer<Half>, most: u32, id: u8, is_short: bool) -> Self {
        Self { last: consumer.count().wrapping_add(most), first: (id, is_short), consumer }
    }

    /// The first message's id, and whether it is short.
    #[inline]
    pub fn first(&self) -> (u8, bool) {
        self.first
    }

    /// Shows each message's id and bytes to `take`, until that declines one.
    #[inline(always)]
    pub fn take_while(&mut self, mut take: impl FnMut(u8, &[u8]) -> bool) {
        self.consumer.take_while::<false>(
            self.last,
            #[inline(always)]
            |id, bytes| id < AM_IDS && take(id, bytes),
        );
    }

    /// The same for messages of one id, which with `SHORT` have to be short. Any other counts as declined.
    #[inline(always)]
    pub fn take_all_of<const SHORT: bool>(&mut self, wanted: u8, mut take: impl FnMut(&[u8]) -> bool) {
        self.consumer.take_while::<SHORT>(
            self.last,
            #[inline(always)]
            |id, bytes| id == wanted && id < AM_IDS && take(bytes),
        );
    }
}

impl std::fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Run")
    }
}
