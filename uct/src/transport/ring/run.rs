//! The frames that wait in one ring, for a reader that takes many in a tight loop.

use super::queue::Consumer;
use super::segment::Half;

/// Active messages of one endpoint, oldest first. See [`Interface::progress_in_runs`](crate::Interface).
pub struct Run<'a> {
    pub(super) consumer: &'a mut Consumer<Half>,
    pub(super) budget: &'a mut u32,
}

impl Run<'_> {
    /// Shows each message's id and bytes to `take`, until that declines one. What is left becomes events.
    #[inline(always)]
    pub fn take_while(self, mut take: impl FnMut(u8, &[u8]) -> bool) {
        *self.budget -= self.consumer.skim(
            *self.budget,
            #[inline(always)]
            |id, bytes| id < crate::limits::AM_IDS && take(id, bytes),
        );
    }
}

impl std::fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Run")
    }
}
