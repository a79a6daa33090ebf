//! Vectors that have held messages, kept for later ones.
//!
//! An allocator gives the pages of many freed blocks back to the system, and to fault them in again costs several times
//! the copy.

use std::collections::{BTreeMap, TryReserveError};

/// The allocator's own lists are quicker for anything shorter.
const SHORTEST: usize = 512;

/// Freed vectors, of at most `LIMIT` bytes in all.
#[derive(Debug, Default)]
pub struct Spares<const LIMIT: usize> {
    /// By capacity. No list is empty.
    lists: BTreeMap<usize, Vec<Vec<u8>>>,
    bytes: usize,
}

impl<const LIMIT: usize> Spares<LIMIT> {
    /// None yet.
    pub const fn new() -> Self {
        Self { lists: BTreeMap::new(), bytes: 0 }
    }

    /// An empty vector with room for `len` bytes and at most an eighth more, if one has been kept. If none has, all
    /// are freed: lengths that do not repeat would only pile up.
    pub fn reuse(&mut self, len: usize) -> Option<Vec<u8>> {
        let mut spare = self.reuse_uncleared(len)?;
        spare.clear();
        Some(spare)
    }

    /// [`reuse`](Self::reuse), with the bytes that it last held, so that it takes that length again without being filled.
    pub fn reuse_uncleared(&mut self, len: usize) -> Option<Vec<u8>> {
        if !(SHORTEST..=LIMIT).contains(&len) {
            return None;
        }
        let Some((&capacity, list)) = self.lists.range_mut(len..=len + len / 8).next() else {
            *self = Self::new();
            return None;
        };
        let spare = list.pop();
        if list.is_empty() {
            self.lists.remove(&capacity);
        }
        self.bytes -= capacity;
        spare
    }

    /// [`reuse`](Self::reuse), or else a new one.
    pub fn take(&mut self, len: usize) -> Result<Vec<u8>, TryReserveError> {
        let mut vector = self.reuse(len).unwrap_or_default();
        vector.try_reserve_exact(len).map(|()| vector)
    }

    /// Keeps a vector, or frees it.
    pub fn put(&mut self, spare: Vec<u8>) {
        let capacity = spare.capacity();
        if capacity >= SHORTEST && capacity <= LIMIT - self.bytes {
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
        let mut spares = Spares::<2800>::new();
        let mut used = [1000; 3].map(|len| spares.take(len).unwrap());
        used.iter_mut().for_each(|bytes| bytes.push(7));
        let second = used[1].as_ptr();
        used.into_iter().for_each(|bytes| spares.put(bytes));
        assert_eq!(spares.bytes, 2000);
        let again = spares.take(900).unwrap();
        assert_eq!((again.as_ptr(), again.len(), spares.bytes), (second, 0, 1000));
        assert_eq!(spares.reuse_uncleared(900), Some(vec![7]));
        spares.put(again);
        let other = spares.take(800).unwrap();
        spares.put(other);
        // Neither would be kept.
        assert_eq!((spares.reuse(SHORTEST - 1), spares.reuse(2801), spares.bytes), (None, None, 800));
    }
}
