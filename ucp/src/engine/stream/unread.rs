//! The bytes of one stream that have come and have not been read.

use std::collections::{BTreeMap, VecDeque};

use ucs::Result;

use crate::limits::STREAM_WINDOW;

/// The room that an empty stream keeps. One whose reader keeps up never needs more.
const KEPT: usize = 2 * STREAM_WINDOW;

/// Where some bytes were in their stream, and how many.
pub type Piece = (u64, usize);

#[derive(Default)]
pub struct Unread {
    /// What readers have given back, by position. It may have gaps, which other readers have kept.
    returned: BTreeMap<u64, VecDeque<u8>>,
    /// What no reader has had, and the position of its first byte.
    fresh: VecDeque<u8>,
    position: u64,
    len: usize,
}

impl Unread {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.fresh.extend(bytes);
        self.len += bytes.len();
    }

    /// Notes bytes that go straight to a reader while none are here, and gives where they were.
    pub fn pass_on(&mut self, len: usize) -> Piece {
        self.position += len as u64;
        (self.position - len as u64, len)
    }

    /// Hands up to `limit` bytes to `take`, each slice with the count before it, and adds where they were to `pieces`.
    /// A slice that `take` fails on stays.
    pub fn consume(
        &mut self,
        limit: usize,
        mut pieces: Option<&mut Vec<Piece>>,
        mut take: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<usize> {
        let mut done = 0;
        while done < limit && self.len > 0 {
            let mut returned = if self.returned.is_empty() { None } else { self.returned.pop_first() };
            let (position, bytes) =
                returned.as_mut().map_or((&mut self.position, &mut self.fresh), |(at, bytes)| (at, bytes));
            let count = bytes.as_slices().0.len().min(limit - done);
            let taken = take(done, &bytes.as_slices().0[..count]);
            if taken.is_ok() {
                if let Some(pieces) = &mut pieces {
                    match pieces.last_mut() {
                        Some((start, len)) if *start + *len as u64 == *position => *len += count,
                        _ => pieces.push((*position, count)),
                    }
                }
                bytes.drain(..count);
                (*position, self.len, done) = (*position + count as u64, self.len - count, done + count);
            }
            if let Some((position, bytes)) = returned.filter(|(_, bytes)| !bytes.is_empty()) {
                self.returned.insert(position, bytes);
            }
            taken?;
        }
        if self.fresh.is_empty() && self.fresh.capacity() > KEPT {
            self.fresh.shrink_to(KEPT);
        }
        Ok(done)
    }

    /// Undoes a [`consume`](Self::consume).
    pub fn put_back(&mut self, pieces: &[Piece], mut bytes: &[u8]) {
        for &(position, len) in pieces {
            let Some(piece) = bytes.split_off(..len) else { return };
            self.returned.insert(position, piece.to_vec().into());
            self.len += len;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(unread: &mut Unread, limit: usize) -> (Vec<Piece>, Vec<u8>) {
        let (mut pieces, mut bytes) = (Vec::new(), Vec::new());
        let count = unread.consume(limit, Some(&mut pieces), |before, slice| {
            assert_eq!(before, bytes.len());
            bytes.extend(slice);
            Ok(())
        });
        assert_eq!(count, Ok(bytes.len()));
        (pieces, bytes)
    }

    #[test]
    fn reads_that_are_given_back_in_any_order_restore_the_stream() {
        let (stream, mut random) = (Vec::from_iter(0..=255), fastrand::Rng::with_seed(1));
        for _ in 0..100 {
            let (mut unread, mut reads) = (Unread::default(), Vec::new());
            for part in stream.chunks(8) {
                unread.push(part);
                reads.push(read(&mut unread, random.usize(..20)));
                if random.bool() {
                    let (pieces, bytes) = reads.swap_remove(random.usize(..reads.len()));
                    unread.put_back(&pieces, &bytes);
                }
            }
            reads.iter().for_each(|(pieces, bytes)| unread.put_back(pieces, bytes));
            assert_eq!((unread.len(), read(&mut unread, usize::MAX).1), (256, stream.clone()));
        }
    }
}
