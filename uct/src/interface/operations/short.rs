//! The short paths, which only rings have. Each leaves whatever it declines to the general ones.

use ucs::View;

use super::{Operations, pace};
use crate::limits;
use crate::transport::{Otherwise, Run};
use crate::types::{Endpoint, Event};

impl Operations {
    #[inline(always)]
    pub(crate) fn am_in_ring<const SHORT: bool>(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: View<'_>,
    ) -> bool {
        let Some((rings, _)) = self.backend.rings() else { return false };
        id < limits::AM_IDS && rings.send_word::<SHORT>(endpoint.link, id, header, payload)
    }

    /// # Safety
    /// No handler of progress may be running: see [`RawOperations`](crate::raw::RawOperations::take_from_ring).
    #[inline(always)]
    pub(crate) unsafe fn take_from_ring<const SHORT: bool>(
        &mut self,
        endpoint: Endpoint,
        otherwise: Otherwise,
        take: impl FnOnce(u8, &[u8]) -> bool,
    ) -> Option<bool> {
        self.backend.rings()?.0.take_one::<SHORT>(
            endpoint.link,
            otherwise,
            #[inline(always)]
            |id, bytes| id < limits::AM_IDS && take(id, bytes),
        )
    }

    #[inline]
    pub(crate) fn is_drained(&mut self) -> bool {
        self.backend.rings().is_some_and(|(rings, _)| rings.is_drained())
    }

    /// Whether a round would find nothing to do. It may not be able to tell. The caller has `chores` things to do.
    #[inline(always)]
    pub(in crate::interface) fn is_idle(&mut self, chores: usize) -> bool {
        chores + self.backend.notice_count() + self.connections.retry_count() == 0
            && match self.backend.rings() {
                Some((rings, _)) => rings.peek_ready().is_none(),
                None => self.backend.is_at_rest(),
            }
    }

    pub(crate) fn cut_turn_short(&mut self) {
        self.backend.rings().into_iter().for_each(|(rings, _)| rings.cut_turn_short());
    }

    /// In place of a round of progress, if it would find nothing, or first of all the answer in a dialogue, after which
    /// the rest can wait. Gives the count of events. The caller has `chores` things to do that need a round.
    #[inline(always)]
    pub(in crate::interface) fn try_short_round(
        &mut self,
        chores: usize,
        handler: &mut impl FnMut(&mut Operations, Event<'_>),
    ) -> Option<usize> {
        let chores = chores + self.backend.notice_count() + self.connections.retry_count();
        let (rings, _) = self.backend.rings().filter(|_| chores == 0)?;
        let Some(link) = rings.peek_ready() else {
            if self.pace.on_idle_round() {
                pace::pause();
            }
            return Some(0);
        };
        let frame = rings.take_answer(link)?;
        // SAFETY: the frame's turn ends only below.
        let count = unsafe { self.deliver(frame, handler) };
        if let Some((rings, _)) = self.backend.rings() {
            rings.end_answer();
        }
        Some(count)
    }

    /// Gives each busy ring's messages to `reader`. Returns the count taken, and whether a round would find nothing
    /// more.
    #[inline(always)]
    pub(in crate::interface) fn read_runs(&mut self, mut reader: impl FnMut(Endpoint, Run<'_>)) -> (usize, bool) {
        let (count, is_quiet) = match self.backend.rings() {
            Some((rings, notices)) => {
                rings.begin_round(notices);
                // A link's notice must come before its frames.
                if !notices.is_empty() {
                    return (0, false);
                }
                let (count, more) = rings.poll_hot(
                    #[inline(always)]
                    |link, run| {
                        if let Some(endpoint) = self.connections.live(link) {
                            reader(endpoint, run);
                        }
                    },
                );
                (count, !more)
            }
            None => (0, self.backend.is_at_rest()),
        };
        (count, is_quiet && !self.connections.has_retries())
    }
}
