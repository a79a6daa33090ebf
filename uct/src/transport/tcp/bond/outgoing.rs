//! The stream that a bond sends, with no I/O.
//!
//! ```text
//! ... consumed by the peer | given to paths | backlog |
//!                      consumed           next       end
//! ```

use std::collections::VecDeque;
use std::ops::Range;

use ucs::{Result, error};

use super::super::frame::{self, HEADER};
use super::ring::Ring;
use crate::transport::Payload;

#[derive(Default)]
pub(super) struct Outgoing {
    /// It is never cloned.
    ring: Ring,
    consumed: u64,
    next: u64,
    end: u64,
    /// What lost paths had been given, in order.
    again: VecDeque<Range<u64>>,
    /// Where in the backlog the count of paths to use changes, and what it is before there.
    widths: VecDeque<(u64, usize)>,
    last_width: usize,
}

impl Outgoing {
    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn backlog(&self) -> u64 {
        self.end - self.next
    }

    /// Adds a frame, whose slices may go by `width` paths.
    #[inline]
    pub fn append(&mut self, id: u8, header: &[u8], payload: Payload<'_>, width: usize) -> Result<()> {
        let len = header.len() + payload.len();
        let range = self.end..self.end + (HEADER + len) as u64;
        self.ring.reserve(self.consumed..self.end, range.end);
        // SAFETY: the ring has no clone.
        let place = unsafe { self.ring.get_mut(range.clone()) };
        if place.len() == HEADER + len {
            place[..HEADER].copy_from_slice(&frame::header(id, len));
            payload.write(header, &mut place[HEADER..])?;
        } else {
            self.append_wrapped(id, header, payload)?;
        }
        if width != self.last_width {
            self.widths.extend((self.next < self.end).then_some((self.end, self.last_width)));
            self.last_width = width;
        }
        self.end = range.end;
        Ok(())
    }

    #[inline(never)]
    fn append_wrapped(&mut self, id: u8, header: &[u8], payload: Payload<'_>) -> Result<()> {
        let (head, mut packed) = (frame::header(id, header.len() + payload.len()), Vec::new());
        let data = match payload {
            Payload::Bytes(bytes) => bytes,
            Payload::Packed(len, pack) => {
                packed.resize(len, 0);
                pack(&mut packed)?;
                (&packed).into()
            }
        };
        let mut at = self.end;
        for mut part in [(&head).into(), header.into(), data] {
            while !part.is_empty() {
                // SAFETY: the ring has no clone.
                let count =
                    ucs::ViewMut::from(unsafe { self.ring.get_mut(at..at + part.len() as u64) }).copy_from(part);
                (at, part) = (at + count as u64, part.part(count, usize::MAX));
            }
        }
        Ok(())
    }

    /// What is to be sent next, and by how many paths.
    #[inline]
    pub fn waiting(&self) -> Option<(Range<u64>, usize)> {
        let (end, width) = self.widths.front().copied().unwrap_or((self.end, self.last_width));
        Some((self.again.front().cloned().unwrap_or(self.next..end), width)).filter(|(range, _)| !range.is_empty())
    }

    /// Notes that a path has taken what was waiting, up to `end`.
    pub fn take(&mut self, end: u64) {
        match self.again.front_mut() {
            Some(range) if end < range.end => range.start = end,
            Some(_) => _ = self.again.pop_front(),
            None => {
                self.next = end;
                if self.widths.front().is_some_and(|&(until, _)| until == end) {
                    self.widths.pop_front();
                }
            }
        }
    }

    /// The bytes of a slice. Those that the peer has consumed may have been overwritten, and it will drop them.
    pub fn pieces(&self, slice: Range<u64>) -> [&[u8]; 2] {
        self.ring.pieces(slice)
    }

    /// Whether the kernel may refer to those bytes, in place of a copy. See [`Ring::owns_pages`].
    pub fn owns_pages(&self) -> bool {
        self.ring.owns_pages()
    }

    /// Queues the slices of a path that may not have delivered them.
    pub fn send_again(&mut self, slices: impl IntoIterator<Item = Range<u64>>) {
        let unconsumed = slices.into_iter().map(|slice| slice.start.max(self.consumed)..slice.end);
        self.again.extend(unconsumed.filter(|slice| !slice.is_empty()));
        self.again.make_contiguous().sort_by_key(|slice| slice.start);
    }

    /// Takes the peer's count, which may be older than one from another path.
    pub fn on_consumed(&mut self, count: u64) -> Result<()> {
        if count > self.next {
            return Err(error!(Protocol, "the peer acknowledges bytes that were never sent"));
        }
        self.consumed = self.consumed.max(count);
        self.again.retain_mut(|slice| {
            slice.start = slice.start.max(count);
            !slice.is_empty()
        });
        Ok(())
    }

    /// Frees the memory, if it holds nothing. No path may be in the middle of a slice.
    pub fn shrink(&mut self) {
        if self.consumed == self.end {
            self.ring = Ring::default();
        }
    }
}
