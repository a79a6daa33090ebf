//! Finds the ranges of addresses that hold a buffer. Ranges may overlap and nest.

use std::collections::BTreeMap;
use std::ops::Range;

/// Ranges are grouped by the number of bits in their length, which bounds how far before a buffer each may begin.
#[derive(Default)]
pub(super) struct ByAddress {
    /// From the bits, the start and the slot to the end.
    ranges: BTreeMap<(u32, usize, usize), usize>,
}

fn bits(range: &Range<usize>) -> u32 {
    usize::BITS - range.len().leading_zeros()
}

impl ByAddress {
    pub fn insert(&mut self, range: Range<usize>, slot: usize) {
        self.ranges.insert((bits(&range), range.start, slot), range.end);
    }

    pub fn remove(&mut self, range: Range<usize>, slot: usize) {
        self.ranges.remove(&(bits(&range), range.start, slot));
    }

    /// The slots of the ranges that hold all of `wanted`, the longest groups first.
    pub fn around(&self, wanted: Range<usize>) -> impl Iterator<Item = usize> {
        let (least, Range { start, end }) = (bits(&wanted).max(1), wanted);
        let group_below = |bits: u32| self.ranges.range(..(bits, 0, 0)).next_back().map(|(key, _)| key.0);
        let groups = std::iter::successors(group_below(u32::MAX), move |&bits| group_below(bits));
        groups.take_while(move |&bits| bits >= least).flat_map(move |bits| {
            let earliest = start.saturating_sub(usize::MAX >> (usize::BITS - bits));
            let near = self.ranges.range((bits, earliest, 0)..=(bits, start, usize::MAX)).rev();
            near.filter(move |(_, own_end)| **own_end >= end).map(|(key, _)| key.2)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_agrees_with_brute_force(
            ranges in prop::collection::vec((0..100usize, 0..70usize, any::<bool>()), 0..40),
            (start, len) in (0..120usize, 1..40usize),
        ) {
            let (mut index, mut expected) = (ByAddress::default(), Vec::new());
            for (slot, &(own, own_len, is_removed)) in ranges.iter().enumerate() {
                index.insert(own..own + own_len, slot);
                if is_removed {
                    index.remove(own..own + own_len, slot);
                } else if own <= start && start + len <= own + own_len {
                    expected.push(slot);
                }
            }
            let mut found = Vec::from_iter(index.around(start..start + len));
            found.sort_unstable();
            prop_assert_eq!(found, expected);
        }
    }
}
