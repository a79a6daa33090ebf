//! The queue of the short paths. It is usually emptied whole, and so costs half of what a `VecDeque` does.

use std::ops::Deref;

/// It dereferences to its items, oldest first.
pub(crate) struct Fifo<T> {
    items: Vec<T>,
    /// How many of them have left. It is zero if all have.
    taken: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { items: Vec::new(), taken: 0 }
    }
}

impl<T> Deref for Fifo<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        self.items.get(self.taken..).unwrap_or_default()
    }
}

impl<T: Copy> Fifo<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    #[inline]
    pub fn first(&self) -> Option<&T> {
        self.items.get(self.taken)
    }

    /// Adds an item if that takes no call.
    #[inline(always)]
    pub fn try_push(&mut self, item: T) -> bool {
        let fits = self.items.len() < self.items.capacity();
        if fits {
            self.items.push(item);
        }
        fits
    }

    #[inline(always)]
    pub fn push(&mut self, item: T) {
        while !self.try_push(item) {
            self.make_room();
        }
    }

    #[cold]
    fn make_room(&mut self) {
        if self.taken > self.items.len() / 2 {
            self.items.drain(..std::mem::take(&mut self.taken));
        }
        // A run of arrivals ends where the room does.
        self.items.reserve(32);
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        self.first().copied().inspect(|_| self.skip(1))
    }

    /// Drops the oldest `count`.
    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        self.taken += count;
        if self.taken >= self.items.len() {
            self.items.clear();
            self.taken = 0;
        }
    }

    /// Takes an item out, and closes the gap from the nearer end.
    #[inline]
    pub fn remove(&mut self, position: usize) -> Option<T> {
        let (item, at) = (*self.get(position)?, self.taken + position);
        if position <= self.len() / 2 {
            self.items.copy_within(self.taken..at, self.taken + 1);
            self.skip(1);
        } else {
            self.items.remove(at);
        }
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_vector() {
        let (mut fifo, mut naive, mut random) = (Fifo::default(), Vec::new(), fastrand::Rng::with_seed(1));
        for item in 0..10_000 {
            let position = random.usize(..=naive.len());
            match random.u8(..6) {
                0 => assert_eq!(fifo.pop(), (!naive.is_empty()).then(|| naive.remove(0))),
                1 => assert_eq!(fifo.remove(position), (position < naive.len()).then(|| naive.remove(position))),
                2 => fifo.skip(naive.drain(..position.min(2)).len()),
                _ => (fifo.push(item), naive.push(item)).0,
            }
            assert_eq!((&*fifo, fifo.is_empty(), fifo.first()), (&*naive, naive.is_empty(), naive.first()));
        }
    }

    #[test]
    fn one_that_is_never_emptied_stays_small() {
        let mut fifo = Fifo::default();
        (0..3).for_each(|item| fifo.push(item));
        for item in 0..1000 {
            assert_eq!(fifo.pop(), Some(item));
            fifo.push(item + 3);
        }
        assert!(fifo.items.capacity() <= 128);
    }
}
