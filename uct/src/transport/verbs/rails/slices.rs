//! Cuts a transfer into a share for each rail, with no I/O.

use crate::memory::Block;

/// A share is a multiple of this, but for the last.
const GRAIN: usize = 16 << 10;
/// Shares are worked out in at most so many steps.
const STEPS: usize = 64;

/// How busy a rail is.
#[derive(Clone, Copy)]
pub(super) struct Load {
    /// The bytes that it has been given and has not moved.
    pub backlog: usize,
    pub gigabits: f64,
}

/// Gives each rail a run of `blocks`, such that all would finish at about the same time. A run may be empty.
pub(super) fn cut(blocks: &[Block], loads: &[Load]) -> Vec<Vec<Block>> {
    let mut left: usize = blocks.iter().map(|block| block.len).sum();
    let (step, mut shares) = (left.div_ceil(STEPS).next_multiple_of(GRAIN), vec![0; loads.len()]);
    while left > 0 {
        let end = |rail: &usize| (loads[*rail].backlog + shares[*rail] + step) as f64 / loads[*rail].gigabits;
        let soonest = (0..loads.len()).min_by(|one, other| end(one).total_cmp(&end(other))).expect("there is a rail");
        shares[soonest] += step;
        left = left.saturating_sub(step);
    }
    let (mut blocks, mut rest) = (blocks.iter().copied(), None);
    let take = |mut share: usize| {
        let mut run = Vec::new();
        while share > 0
            && let Some(Block { local, remote, len: whole }) = rest.take().or_else(|| blocks.next())
        {
            let len = whole.min(share);
            run.push(Block { local, remote, len });
            rest = (len < whole).then(|| Block { local: local + len, remote: remote + len as u64, len: whole - len });
            share -= len;
        }
        run
    };
    shares.into_iter().map(take).collect()
}

/// Whether two blocks have a byte of their destinations in common, so that their order matters.
pub(in crate::transport::verbs) fn overlap(blocks: &[Block], is_read: bool) -> bool {
    let start = |block: &Block| if is_read { block.local as u64 } else { block.remote };
    let mut ranges = Vec::from_iter(blocks.iter().map(|block| (start(block), block.len as u64)));
    ranges.sort_unstable();
    ranges.windows(2).any(|pair| pair[1].0 - pair[0].0 < pair[0].1)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn block(local: usize, remote: u64, len: usize) -> Block {
        Block { local, remote, len }
    }

    #[test]
    fn shares_follow_speed_and_backlog() {
        const MIB: usize = 1 << 20;
        let shares = |loads: &[(usize, f64)]| {
            let loads =
                Vec::from_iter(loads.iter().map(|&(backlog, gigabits)| Load { backlog: backlog * MIB, gigabits }));
            let runs = cut(&[block(0, 0, 16 * MIB)], &loads);
            Vec::from_iter(runs.iter().map(|run| run.iter().map(|slice| slice.len).sum::<usize>() / MIB))
        };
        assert_eq!(shares(&[(0, 100.0); 4]), [4; 4]);
        assert_eq!(shares(&[(0, 100.0), (0, 300.0)]), [4, 12]);
        assert_eq!(shares(&[(6, 100.0), (0, 100.0)]), [5, 11]);
        assert_eq!(shares(&[(0, 100.0), (20, 100.0)]), [16, 0]);
    }

    #[test]
    fn only_destinations_can_overlap() {
        let one_source = [block(0, 10, 10), block(9, 0, 10)];
        assert_eq!([true, false].map(|is_read| overlap(&one_source, is_read)), [true, false]);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(200) })]

        #[test]
        fn the_runs_join_up_to_the_blocks(lens in vec(1..300_000usize, 1..20), loads in vec((0..1usize << 20, 2..400u32), 1..5)) {
            let blocks = Vec::from_iter(lens.iter().enumerate().map(|(nth, &len)| block(nth << 20, (nth as u64) << 21, len)));
            let loads = Vec::from_iter(loads.into_iter().map(|(backlog, speed)| Load { backlog, gigabits: speed.into() }));
            let mut joined = Vec::<Block>::new();
            for run in cut(&blocks, &loads) {
                prop_assert!(run.len() <= blocks.len() && run.iter().all(|slice| slice.len > 0));
                for slice in run {
                    match joined.last_mut() {
                        Some(last) if (last.local + last.len, last.remote + last.len as u64) == (slice.local, slice.remote) => last.len += slice.len,
                        _ => joined.push(slice),
                    }
                }
            }
            prop_assert_eq!(joined, blocks);
        }
    }
}
