//! Memory pools.

use std::collections::HashSet;

use ucs::{ErrorKind, Pool};

#[test]
fn blocks_are_aligned_and_do_not_overlap() {
    for align in [1, 8, 64, 4096] {
        let mut pool = Pool::new(100, align).unwrap().blocks_per_chunk(3);
        let mut blocks: Vec<_> = (0..10).map(|_| pool.get().unwrap()).collect();
        for (index, block) in blocks.iter_mut().enumerate() {
            assert_eq!((block.as_ptr() as usize % align, block.len()), (0, 100));
            block.fill(index as u8);
        }
        assert!(blocks.iter().enumerate().all(|(index, block)| block[..] == [index as u8; 100]));
    }
}

#[test]
fn it_grows_by_chunks_up_to_the_cap() {
    let mut pool = Pool::new(8, 8).unwrap().blocks_per_chunk(4).max_blocks(6);
    assert_eq!(pool.capacity(), 0);
    let (blocks, capacities): (Vec<_>, Vec<_>) = (0..6).map(|_| (pool.get().unwrap(), pool.capacity())).unzip();
    assert_eq!(capacities, [4, 4, 4, 4, 6, 6]);
    assert_eq!(pool.get().unwrap_err().kind(), ErrorKind::Exhausted);
    drop(blocks);
}

#[test]
fn blocks_return_by_put_and_by_drop_on_another_thread() {
    let mut pool = Pool::new(8, 8).unwrap().max_blocks(2);
    let (first, second) = (pool.get().unwrap(), pool.get().unwrap());
    let addresses = HashSet::from([first.as_ptr(), second.as_ptr()]);
    pool.put(first);
    std::thread::spawn(move || drop(second)).join().unwrap();
    let (first, second) = (pool.get().unwrap(), pool.get().unwrap());
    assert_eq!(HashSet::from([first.as_ptr(), second.as_ptr()]), addresses);
}

#[test]
fn a_foreign_block_goes_back_to_its_own_pool() {
    let (mut small, mut large) = (Pool::new(8, 8).unwrap().max_blocks(1), Pool::new(64, 8).unwrap());
    large.put(small.get().unwrap());
    assert_eq!((large.get().unwrap().len(), small.get().unwrap().len()), (64, 8));
}

/// A block that has lost its pages reads as zeros.
#[test]
fn pages_are_released_after_one_burst_and_kept_for_a_steady_load() {
    const LEN: usize = 64 << 10;
    let mut pool = Pool::new(LEN, LEN).unwrap().blocks_per_chunk(2).max_blocks(5).releasing_beyond(2);
    let kept = [(); 3].map(|()| {
        let mut blocks: Vec<_> = std::iter::from_fn(|| pool.try_get()).collect();
        let kept = blocks.iter().filter(|block| block[..] == [7; LEN]).count();
        blocks.iter_mut().for_each(|block| block.fill(7));
        blocks.into_iter().for_each(|block| pool.put(block));
        kept
    });
    assert_eq!(kept, [0, 2, 5]);
}

#[test]
fn a_block_outlives_its_pool() {
    let mut block = Pool::new(1 << 20, 8).unwrap().get().unwrap();
    block.fill(7);
    assert_eq!(block[(1 << 20) - 1], 7);
}

#[test]
fn impossible_shapes_are_errors() {
    for (size, align) in [(0, 8), (8, 0), (8, 3), (usize::MAX, 8)] {
        assert_eq!(Pool::new(size, align).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    let mut huge = Pool::new(1 << 40, 8).unwrap().blocks_per_chunk(1 << 40);
    assert_eq!(huge.get().unwrap_err().kind(), ErrorKind::Exhausted);
}
