//! The order in which links are read.

use super::link_set::LinkSet;
use crate::transport::BATCH;

/// One link's share of a round: one read, and a number of frames.
#[derive(Default)]
pub(super) struct Turn {
    frames: u32,
    has_read: bool,
}

impl Turn {
    #[inline]
    pub fn is_over(&self) -> bool {
        self.frames == 2 * BATCH
    }

    /// A short read does not show that nothing else is waiting, but the next round will do for that.
    #[inline]
    pub fn count_frame(&mut self) {
        (self.frames, self.has_read) = (self.frames + 1, true);
    }

    /// Tells whether the turn's read is still to be had.
    #[inline]
    pub fn take_read(&mut self) -> bool {
        !std::mem::replace(&mut self.has_read, true)
    }
}

/// The links to read until they would block, since readiness is edge-triggered. A round gives each one turn.
#[derive(Default)]
pub(super) struct ReadQueue {
    links: LinkSet,
    cursor: usize,
    turn: Turn,
}

impl ReadQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub fn insert(&mut self, link: u32) {
        self.links.insert(link);
    }

    /// Takes out a link that has been found empty outside its turn. It also ends the round.
    pub fn remove(&mut self, link: u32) {
        self.links.retain(|other| other != link);
        self.cursor = self.links.numbers().len();
    }

    #[inline]
    pub fn begin_round(&mut self) {
        (self.cursor, self.turn) = (0, Turn::default());
    }

    /// The link whose turn it is, unless the round is over.
    pub fn current(&mut self) -> Option<(u32, &mut Turn)> {
        Some((*self.links.numbers().get(self.cursor)?, &mut self.turn))
    }

    /// Goes on to the next link. This one has a turn in the next round if it `stays`.
    pub fn end_turn(&mut self, stays: bool) {
        if stays {
            self.cursor += 1;
        } else {
            self.links.swap_remove(self.cursor);
        }
        self.turn = Turn::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_visits_each_link_once_whichever_leave() {
        for leavers in 0..32u32 {
            let (mut queue, mut visited) = (ReadQueue::default(), Vec::new());
            (0..5).for_each(|link| queue.insert(link));
            while let Some((link, _)) = queue.current() {
                visited.push(link);
                queue.end_turn(leavers >> link & 1 == 0);
            }
            visited.sort_unstable();
            assert_eq!(
                (visited, queue.links.numbers().len()),
                (vec![0, 1, 2, 3, 4], 5 - leavers.count_ones() as usize)
            );
        }
    }
}
