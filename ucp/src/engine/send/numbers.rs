//! Message numbers wrap, and a send may wait for its receive for longer than that takes.

use foldhash::HashSet;

use crate::ids::{ChannelId, MessageNumber};

const HALF: u32 = 1 << 31;

/// The numbers that were in use when each channel's counter last began a half of its range.
#[derive(Default)]
pub struct Reserved(HashSet<(ChannelId, MessageNumber)>);

impl Reserved {
    /// Whether a channel's next number may be used. `in_use` gives those of its unfinished sends.
    #[inline]
    pub fn admits<I>(&mut self, channel: ChannelId, number: MessageNumber, in_use: impl FnOnce() -> I) -> bool
    where
        I: Iterator<Item = MessageNumber>,
    {
        (self.0.is_empty() && !number.0.is_multiple_of(HALF)) || self.admits_with_care(channel, number, in_use)
    }

    #[cold]
    fn admits_with_care<I>(&mut self, channel: ChannelId, number: MessageNumber, in_use: impl FnOnce() -> I) -> bool
    where
        I: Iterator<Item = MessageNumber>,
    {
        if number.0.is_multiple_of(HALF) {
            self.0.retain(|&(other, _)| other != channel);
            self.0.extend(in_use().map(|number| (channel, number)));
        }
        !self.0.contains(&(channel, number))
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::*;
    use crate::ids::Id;

    #[test]
    fn a_number_that_is_still_in_use_after_a_wrap_is_passed_over() {
        let (mut reserved, channel) = (Reserved::default(), ChannelId::new(NonZeroU32::MIN));
        let mut admits = |number, in_use: &[u32]| {
            reserved.admits(channel, MessageNumber(number), || in_use.iter().copied().map(MessageNumber))
        };
        assert_eq!([HALF, 0, 1, 2, 3].map(|number| admits(number, &[2])), [true, true, true, false, true]);
        assert_eq!([HALF, 0, 2].map(|number| admits(number, &[])), [true; 3]);
    }
}
