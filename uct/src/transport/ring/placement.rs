//! How a frame is written to the data ring.
//!
//! A processor that reads a frame fetches the lines behind it by itself. If the next frame is being written there, the two
//! cores take those lines from each other. That costs most between distant ones, where a gap behind each frame is worth more
//! than reading several in one sweep.

use ucs::Processor;

/// From this length on, a frame for a distant core is uncached or overwritten: one of several, and a lone one.
const UNCACHED_FROM: usize = 2048;
const LONE_UNCACHED_FROM: usize = 3072;
/// From this length on, a frame is overwritten though its reader waits for it, and needs no gap.
const LONG_FROM: usize = 8000;
/// A lone frame is spaced below this length, and one of a burst for a distant core from that one on.
const LONE_SPACED_BELOW: usize = 4200;
const BURST_SPACED_FROM: usize = 704;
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
    /// Through the cache, by a copy that replaces a distant core's lines without fetching them. It takes the writer less time
    /// than `Uncached`, but a short frame reaches a reader that waits for it later.
    Overwritten { is_spaced: bool },
}

/// What a frame is likely to be part of.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Traffic {
    /// Nothing: the peer's frames come between ours.
    Lone,
    /// A burst, or a stream whose reader lags.
    Burst,
    /// A stream whose reader takes each frame as it comes.
    Followed,
}

/// What the choice depends on.
#[derive(Clone, Copy)]
pub(super) struct Circumstances {
    pub traffic: Traffic,
    pub is_far: bool,
    /// It is an active message. One-sided operations count on the ring's room.
    pub is_message: bool,
    pub reach: u32,
    pub processor: Processor,
}

impl Placement {
    #[inline(always)]
    pub fn choose(len: usize, Circumstances { traffic, is_far, is_message, reach, processor }: Circumstances) -> Self {
        let may_space = is_message && reach >= ROOMY_REACH;
        let (uncached_from, wants_gap) = match traffic {
            _ if !may_space => (UNCACHED_FROM, false),
            Traffic::Lone => (LONE_UNCACHED_FROM, len < LONE_SPACED_BELOW),
            Traffic::Burst => (UNCACHED_FROM, is_far && len >= BURST_SPACED_FROM),
            Traffic::Followed => (UNCACHED_FROM, is_far),
        };
        if !is_far || len < uncached_from {
            return if wants_gap { Self::Spaced } else { Self::Dense };
        }
        match (len, traffic) {
            _ if !processor.overwrites_lines() => Self::Uncached,
            (LONG_FROM.., _) => Self::Overwritten { is_spaced: false },
            (_, Traffic::Burst) => Self::Overwritten { is_spaced: may_space },
            (_, Traffic::Lone | Traffic::Followed) => Self::Uncached,
        }
    }

    #[inline(always)]
    pub fn is_spaced(self) -> bool {
        matches!(self, Self::Spaced | Self::Overwritten { is_spaced: true })
    }
}

#[cfg(test)]
mod tests {
    use super::Placement::*;
    use super::Traffic::*;
    use super::*;

    /// For a near core and for a far one.
    fn chosen_on(processor: Processor, traffic: Traffic, is_message: bool, reach: u32) -> [[Placement; 5]; 2] {
        [false, true].map(|is_far| {
            [200, 1000, 2500, 4104, 8200]
                .map(|len| Placement::choose(len, Circumstances { traffic, is_far, is_message, reach, processor }))
        })
    }

    fn chosen(traffic: Traffic, is_message: bool, reach: u32) -> [[Placement; 5]; 2] {
        chosen_on(Processor::EarlierAmd, traffic, is_message, reach)
    }

    #[test]
    fn far_frames_are_overwritten_where_the_processor_can_unless_they_are_short_and_awaited() {
        let (spaced, dense) = (Overwritten { is_spaced: true }, Overwritten { is_spaced: false });
        let [lone, burst, followed] =
            [Lone, Burst, Followed].map(|traffic| chosen_on(Processor::Zen5, traffic, true, ROOMY_REACH));
        assert_eq!(lone, [chosen(Lone, true, ROOMY_REACH)[0], [Spaced, Spaced, Spaced, Uncached, dense]]);
        assert_eq!(burst, [[Dense; 5], [Dense, Spaced, spaced, spaced, dense]]);
        assert_eq!(followed, [[Dense; 5], [Spaced, Spaced, Uncached, Uncached, dense]]);
        assert_eq!(chosen_on(Processor::Zen5, Burst, false, ROOMY_REACH)[1], [Dense, Dense, dense, dense, dense]);
    }

    #[test]
    fn messages_are_spaced_if_they_are_lone_or_go_far() {
        let [lone, burst, followed] = [Lone, Burst, Followed].map(|traffic| chosen(traffic, true, ROOMY_REACH));
        assert_eq!(lone, [[Spaced, Spaced, Spaced, Spaced, Dense], [Spaced, Spaced, Spaced, Uncached, Uncached]]);
        assert_eq!(burst, [[Dense; 5], [Dense, Spaced, Uncached, Uncached, Uncached]]);
        assert_eq!(followed, [[Dense; 5], [Spaced, Spaced, Uncached, Uncached, Uncached]]);
    }

    #[test]
    fn no_gap_takes_room_that_is_scarce_or_counted_on() {
        for traffic in [Lone, Burst, Followed] {
            for chosen in [chosen(traffic, false, ROOMY_REACH), chosen(traffic, true, ROOMY_REACH - 1)] {
                assert_eq!(chosen, [[Dense; 5], [Dense, Dense, Uncached, Uncached, Uncached]]);
            }
        }
    }
}
