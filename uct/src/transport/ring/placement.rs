//! How a frame is written to the data ring.
//!
//! A processor that reads a frame fetches the lines behind it by itself. If the next frame is being written there, the two
//! cores take those lines from each other. That costs most between distant ones, where a gap behind each frame is worth more
//! than reading several in one sweep.

/// From this length on, a frame for a distant core is written past the cache: one of several, and a lone one.
const UNCACHED_FROM: usize = 2048;
const LONE_UNCACHED_FROM: usize = 3072;
/// A lone frame is spaced below this length, and one of several for a distant core from that one on.
const LONE_SPACED_BELOW: usize = 4200;
const SPACED_FROM: usize = 704;
/// With a shorter reach the gaps would leave too little room for a burst.
const ROOMY_REACH: u32 = 256 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Placement {
    /// Through the cache, with the next frame right behind it.
    Dense,
    /// Through the cache, with a gap behind it.
    Spaced,
    /// Past the cache. It then reaches a distant core sooner than from ours.
    Uncached,
}

/// What the choice depends on.
#[derive(Clone, Copy)]
pub(super) struct Circumstances {
    /// The frame is likely to be the only one of its burst.
    pub is_lone: bool,
    pub is_far: bool,
    /// It is an active message. One-sided operations count on the ring's room.
    pub is_message: bool,
    pub reach: u32,
}

impl Placement {
    #[inline(always)]
    pub fn choose(len: usize, Circumstances { is_lone, is_far, is_message, reach }: Circumstances) -> Self {
        let may_space = is_message && reach >= ROOMY_REACH;
        if is_far && len >= if is_lone && may_space { LONE_UNCACHED_FROM } else { UNCACHED_FROM } {
            Self::Uncached
        } else if may_space && if is_lone { len < LONE_SPACED_BELOW } else { is_far && len >= SPACED_FROM } {
            Self::Spaced
        } else {
            Self::Dense
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Placement::*;
    use super::*;

    fn chosen(is_lone: bool, is_far: bool, is_message: bool, reach: u32) -> [Placement; 5] {
        [200, 1000, 2500, 4104, 8200]
            .map(|len| Placement::choose(len, Circumstances { is_lone, is_far, is_message, reach }))
    }

    #[test]
    fn messages_are_spaced_if_they_are_lone_or_go_far() {
        assert_eq!(chosen(false, false, true, ROOMY_REACH), [Dense; 5]);
        assert_eq!(chosen(false, true, true, ROOMY_REACH), [Dense, Spaced, Uncached, Uncached, Uncached]);
        assert_eq!(chosen(true, false, true, ROOMY_REACH), [Spaced, Spaced, Spaced, Spaced, Dense]);
        assert_eq!(chosen(true, true, true, ROOMY_REACH), [Spaced, Spaced, Spaced, Uncached, Uncached]);
    }

    #[test]
    fn no_gap_takes_room_that_is_scarce_or_counted_on() {
        for (is_message, reach) in [(false, ROOMY_REACH), (true, ROOMY_REACH - 1)] {
            for is_lone in [false, true] {
                assert_eq!(chosen(is_lone, false, is_message, reach), [Dense; 5]);
                assert_eq!(chosen(is_lone, true, is_message, reach), [Dense, Dense, Uncached, Uncached, Uncached]);
            }
        }
    }
}
