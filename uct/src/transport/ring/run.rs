//! The frames that wait in one ring, for a reader that takes many in a tight loop.

use super::queue::{Consumer, Intake};
use super::segment::Half;
use crate::limits::AM_IDS;

/// What follows if one frame is not taken by itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Otherwise {
    /// Nothing does.
    Nothing,
    /// A round of progress, which need not look at a ring that has just been found empty.
    Round,
    /// Such a round, whose reader has room for several. If the peer's last burst was long, it is left to that.
    Run,
}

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

    /// Shows each message's id and bytes to `take`, until that wants no more.
    #[inline(always)]
    pub fn take_while(&mut self, mut take: impl FnMut(u8, &[u8]) -> Intake) {
        self.consumer.take_while::<false>(
            self.last,
            #[inline(always)]
            |id, bytes| if id < AM_IDS { take(id, bytes) } else { Intake::Declined },
        );
    }

    /// The same for messages of one id, which with `SHORT` have to be short. Any other counts as declined.
    #[inline(always)]
    pub fn take_all_of<const SHORT: bool>(&mut self, wanted: u8, mut take: impl FnMut(&[u8]) -> Intake) {
        self.consumer.take_while::<SHORT>(
            self.last,
            #[inline(always)]
            |id, bytes| if id == wanted && id < AM_IDS { take(bytes) } else { Intake::Declined },
        );
    }
}

impl std::fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Run")
    }
}
