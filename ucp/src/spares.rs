//! Vectors that have held early messages, kept for later ones.
//!
//! An allocator gives the pages of many freed blocks back to the system, and to fault them in again costs several times
//! the copy.

use std::collections::TryReserveError;

use foldhash::HashMap;

/// The allocator's own lists are quicker for anything shorter.
const SHORTEST: usize = 512;

/// It keeps at most `LIMIT` bytes.
#[derive(Default)]
pub(crate) struct Spares<const LIMIT: usize> {
    /// By capacity.
    lists: HashMap<usize, Vec<Vec<u8>>>,
    bytes: usize,
}

/// Rounds up by less than an eighth, so that lengths share few lists.
fn capacity_for(len: usize) -> usize {
    len.next_multiple_of(1 << len.max(8).ilog2() >> 3)
}

impl<const LIMIT: usize> Spares<LIMIT> {
    /// An empty vector with room for `len` bytes.
    pub fn take(&mut self, len: usize) -> Result<Vec<u8>, TryReserveError> {
        let (capacity, mut new) = (capacity_for(len), Vec::new());
        if capacity >= SHORTEST
            && let Some(spare) = self.lists.get_mut(&capacity).and_then(Vec::pop)
        {
            self.bytes -= capacity;
            return Ok(spare);
        }
        // Those of other lengths would leave no room for this one.
        if capacity >= SHORTEST && self.bytes + capacity > LIMIT {
            *self = Self::default();
        }
        new.try_reserve_exact(capacity).map(|()| new)
    }

    /// Keeps a vector, or frees it.
    pub fn put(&mut self, mut spare: Vec<u8>) {
        let capacity = spare.capacity();
        if capacity >= SHORTEST && capacity == capacity_for(capacity) && self.bytes + capacity <= LIMIT {
            spare.clear();
            self.lists.entry(capacity).or_default().push(spare);
            self.bytes += capacity;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vectors_come_back_empty_up_to_the_limit_and_give_way_to_other_lengths() {
        let mut spares = Spares::<3000>::default();
        let mut used = [1000; 3].map(|len| spares.take(len).unwrap());
        used.iter_mut().for_each(|bytes| bytes.push(7));
        let second = used[1].as_ptr();
        used.into_iter().for_each(|bytes| spares.put(bytes));
        assert_eq!(spares.bytes, 2048);
        let again = spares.take(1010).unwrap();
        assert_eq!((again.as_ptr(), again.len(), spares.bytes), (second, 0, 1024));
        let other = spares.take(2500).unwrap();
        spares.put(other);
        spares.take(SHORTEST - 64).unwrap();
        assert_eq!(spares.bytes, 2560);
    }

    #[test]
    fn a_capacity_holds_its_length_and_wastes_little() {
        for len in (0..5000).chain([(1 << 20) + 1]) {
            let capacity = capacity_for(len);
            assert!((len..=len + len / 8).contains(&capacity) && capacity_for(capacity) == capacity, "{len}");
        }
    }
}
