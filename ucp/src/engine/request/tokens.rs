//! The tokens of watched requests that have finished.

/// A queue that is usually emptied whole, and so costs half of what a `VecDeque` does.
#[derive(Default)]
pub struct Tokens {
    tokens: Vec<u64>,
    taken: usize,
}

impl Tokens {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Adds a token if that needs no allocation.
    #[inline]
    pub fn try_push(&mut self, token: u64) -> bool {
        let fits = self.tokens.len() < self.tokens.capacity();
        if fits {
            self.tokens.push(token);
        }
        fits
    }

    #[inline]
    pub fn push(&mut self, token: u64) {
        if !self.try_push(token) {
            if self.taken > self.tokens.len() / 2 {
                self.tokens.drain(..std::mem::take(&mut self.taken));
            }
            // A run of arrivals ends where the room does.
            self.tokens.reserve(32);
            self.tokens.push(token);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<u64> {
        let token = *self.tokens.get(self.taken)?;
        self.taken += 1;
        if self.taken == self.tokens.len() {
            self.tokens.clear();
            self.taken = 0;
        }
        Some(token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_that_is_never_emptied_keeps_its_order_and_stays_small() {
        let mut tokens = Tokens::default();
        (0..3).for_each(|token| tokens.push(token));
        for token in 0..1000 {
            assert_eq!(tokens.pop(), Some(token));
            tokens.push(token + 3);
        }
        assert!(tokens.tokens.capacity() <= 128);
    }
}
