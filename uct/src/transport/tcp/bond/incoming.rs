//! The stream that a bond receives, with no I/O.
//!
//! ```text
//! ... handed on | whole, and not yet handed on | gaps and islands |
//!           consumed                        received
//! ```
//! Each byte is written once. So a late or repeated slice changes nothing, and the owner reads what is whole with no lock.

use std::ops::Range;
use std::ptr::NonNull;

use ucs::{Result, error};

use super::super::frame::{HEADER, MAX_FRAME};
use super::ring::Ring;

/// More than a window of the shortest slices that a sender makes of a backlog.
const ISLANDS: usize = 8192;

#[derive(Default)]
pub(super) struct Incoming {
    ring: Ring,
    consumed: u64,
    received: u64,
    /// What has come beyond a gap, in order.
    islands: Vec<Range<u64>>,
}

/// What to do with the first bytes of a slice.
pub(super) enum Space<'a> {
    /// So many have come before.
    Skip(usize),
    Fill(&'a mut [u8]),
}

impl Incoming {
    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    /// Checks a slice that is about to arrive.
    pub fn admit(&self, slice: &Range<u64>, window: u64) -> Result<()> {
        if slice.end > self.consumed + window || self.islands.len() > ISLANDS {
            return Err(error!(Protocol, "the peer sent more than it may have outstanding"));
        }
        Ok(())
    }

    /// The place for the start of an admitted slice, which is not empty.
    pub fn space(&mut self, slice: Range<u64>) -> Space<'_> {
        let next = self.islands.get(self.islands.partition_point(|island| island.end <= slice.start));
        let known = match next {
            _ if slice.start < self.received => self.received,
            Some(island) if island.start <= slice.start => island.end,
            _ => {
                let end = next.map_or(slice.end, |island| island.start.min(slice.end));
                self.ring.reserve(self.consumed..self.islands.last().map_or(self.received, |last| last.end), end);
                // SAFETY: the only clone is the reader's, which reads from `consumed` to `received`. The ring has
                // room from there to `end`, and this range begins at `received` or later.
                return Space::Fill(unsafe { self.ring.get_mut(slice.start..end) });
            }
        };
        Space::Skip((known.min(slice.end) - slice.start) as usize)
    }

    /// Notes bytes that were written to the place that [`space`](Self::space) gave.
    pub fn filled(&mut self, mut range: Range<u64>) {
        let at = self.islands.partition_point(|island| island.end <= range.start);
        if self.islands.get(at).is_some_and(|next| next.start == range.end) {
            range.end = self.islands.remove(at).end;
        }
        match self.islands[..at].last_mut() {
            Some(previous) if previous.end == range.start => previous.end = range.end,
            None if self.received == range.start => self.received = range.end,
            _ => self.islands.insert(at, range),
        }
    }

    /// Takes the bytes that begin at the offset `at` of an admitted slice.
    pub fn write(&mut self, mut at: u64, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let count = match self.space(at..at + bytes.len() as u64) {
                Space::Skip(count) => count,
                Space::Fill(place) => {
                    let count = place.len();
                    place.copy_from_slice(&bytes[..count]);
                    self.filled(at..at + count as u64);
                    count
                }
            };
            (at, bytes) = (at + count as u64, &bytes[count..]);
        }
    }

    /// Frees what the stream's one reader has handed on, and shows it what has come. Tells whether there is more of that.
    pub fn refresh(&mut self, reader: &mut Reader) -> bool {
        self.consumed = reader.unread.start;
        reader.ring = if self.consumed < self.received { self.ring.clone() } else { Ring::default() };
        std::mem::replace(&mut reader.unread.end, self.received) < self.received
    }

    /// A copy of the stream's first frame, if it has this id and is whole, and nothing has been consumed.
    pub fn peek_first(&self, id: u8) -> Option<Vec<u8>> {
        let mut reader = Reader { ring: self.ring.clone(), unread: 0..self.received, joined: Vec::new() };
        let (found, _) = (self.consumed == 0).then(|| reader.next().ok())???;
        (found == id).then(|| self.ring.pieces(HEADER as u64..reader.position()).concat())
    }

    /// Frees the memory, if it holds nothing.
    pub fn shrink(&mut self) {
        if self.consumed == self.received && self.islands.is_empty() {
            self.ring = Ring::default();
        }
    }
}

/// Finds the frames in what was whole at the last [`Incoming::refresh`].
#[derive(Default)]
pub(super) struct Reader {
    ring: Ring,
    unread: Range<u64>,
    /// A copy of a frame that wraps.
    joined: Vec<u8>,
}

impl Reader {
    pub fn position(&self) -> u64 {
        self.unread.start
    }

    /// The next frame. Its bytes stay until the next call, or refresh.
    #[inline]
    pub fn next(&mut self) -> Result<Option<(u8, NonNull<[u8]>)>> {
        let start = self.unread.start + HEADER as u64;
        if start > self.unread.end {
            return Ok(None);
        }
        let header = self.read(self.unread.start..start).first_chunk().map_or(0, |&bytes| u32::from_le_bytes(bytes));
        let (id, len) = (header as u8, u64::from(header >> 8));
        if len > MAX_FRAME as u64 {
            return Err(error!(Protocol, "the peer sent a frame of {len} bytes; the limit is {MAX_FRAME}"));
        }
        if start + len > self.unread.end {
            return Ok(None);
        }
        self.unread.start = start + len;
        Ok(Some((id, self.read(start..start + len).into())))
    }

    #[inline]
    fn read(&mut self, range: Range<u64>) -> &[u8] {
        let first = self.ring.get(range.clone());
        if first.len() as u64 == range.end - range.start {
            return first;
        }
        self.joined.clear();
        self.ring.pieces(range).into_iter().for_each(|piece| self.joined.extend(piece));
        &self.joined
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::super::outgoing::Outgoing;
    use super::*;
    use crate::transport::Payload;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(200) })]

        #[test]
        fn slices_in_any_order_and_any_number_of_times_give_each_frame_once(
            steps in vec((0..3000usize, 1..4000u64, any::<usize>(), any::<bool>()), 1..60),
        ) {
            let (mut outgoing, mut incoming, mut reader) = (Outgoing::default(), Incoming::default(), Reader::default());
            let (mut sent, mut arrived, mut under_way) = (Vec::new(), Vec::new(), Vec::new());
            let mut deliver = |outgoing: &mut Outgoing, slice: Range<u64>| {
                incoming.write(slice.start, &outgoing.pieces(slice).concat());
                incoming.refresh(&mut reader);
                while let Some((id, bytes)) = reader.next().unwrap() {
                    // SAFETY: the reader has just given them.
                    arrived.push((id, unsafe { bytes.as_ref() }.to_vec()));
                }
                incoming.refresh(&mut reader);
                outgoing.on_consumed(incoming.consumed()).unwrap();
            };
            for (id, (len, cut, pick, repeats)) in (0..).zip(steps) {
                sent.push((id, (0..len).map(|at| (at % 251) as u8 ^ id).collect::<Vec<_>>()));
                outgoing.append(id, &[], Payload::Bytes((&sent[id as usize].1).into()), 1 + len % 2).unwrap();
                while let Some((range, _)) = outgoing.waiting() {
                    under_way.push(range.start..range.end.min(range.start + cut));
                    outgoing.take(range.end.min(range.start + cut));
                }
                let slice = under_way.swap_remove(pick % under_way.len());
                under_way.extend(repeats.then(|| slice.start.saturating_sub(cut)..slice.end));
                deliver(&mut outgoing, slice);
            }
            under_way.into_iter().for_each(|slice| deliver(&mut outgoing, slice));
            prop_assert!(arrived == sent && outgoing.consumed() == outgoing.end());
        }
    }

    #[test]
    fn a_peer_that_exceeds_the_window_or_acknowledges_too_much_is_refused() {
        let incoming = Incoming::default();
        assert!(incoming.admit(&(90..100), 100).is_ok() && incoming.admit(&(90..101), 100).is_err());
        assert!(Outgoing::default().on_consumed(1).is_err());
    }
}
