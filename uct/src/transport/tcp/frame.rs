//! Frames on a byte stream, with no I/O.
//!
//! ```text
//! 0    1             4
//! | id | length (LE) | bytes ... |
//! ```

use std::ops::Range;

use ucs::{Result, error};

use crate::transport::Partial;

pub const HEADER: usize = 4;
/// What a [`Partial`] begins with.
const WORD: usize = 8;
/// The longest frame.
pub const MAX_FRAME: usize = 256 * 1024 + 64;
/// A read, or a batch of held-back frames, takes this much, apart from the frame that crosses its end.
pub const WINDOW: usize = 64 * 1024;
/// The size of a buffer.
pub const BUFFER: usize = WINDOW + MAX_FRAME + 4 * LINE;

/// The sender ends the link in good order.
pub const GOODBYE: u8 = 255;
/// The listener's owner declined the link.
pub const REJECTED: u8 = 254;
/// The sender waits for the acknowledgement of its bytes, which the kernel would delay by 40 ms or more.
pub const HURRY: u8 = 253;

/// Bytes that mean nothing.
pub const PADDING: u8 = 252;
/// The sender asks for a [`RECEIPT`] with this frame's first eight bytes.
pub const RECEIPT_REQUEST: u8 = 250;
/// The sender has read the request with these eight bytes, and so all before it.
pub const RECEIPT: u8 = 249;
/// What a long frame's payload is aligned to.
pub const LINE: usize = 64;

/// The longest that [`padded_header`] gives.
pub const PADDED_HEADER: usize = 2 * HEADER + LINE;

/// The header of a frame of `len` bytes, behind a frame of padding that makes a multiple of [`LINE`] with it and the
/// frame's `first` bytes; and the length of the two.
///
/// The kernel copies with `rep movsb`, which on AMD processors is 20 times slower when the destination lies
/// 1 to 31 bytes past the source, modulo the page size. A header before an aligned payload makes just that.
pub fn padded_header(id: u8, first: usize, len: usize) -> ([u8; PADDED_HEADER], usize) {
    let (mut bytes, fill) = ([0; PADDED_HEADER], (2 * HEADER + first).wrapping_neg() % LINE);
    bytes[..HEADER].copy_from_slice(&header(PADDING, fill));
    bytes[HEADER + fill..][..HEADER].copy_from_slice(&header(id, len));
    (bytes, 2 * HEADER + fill)
}

pub fn header(id: u8, len: usize) -> [u8; HEADER] {
    ((len as u32) << 8 | u32::from(id)).to_le_bytes()
}

/// A [`RECEIPT`] or a request for one. It takes a whole line, so that what follows stays aligned.
pub fn receipt(id: u8, position: u64) -> [u8; LINE] {
    let mut bytes = [0; LINE];
    bytes[..HEADER].copy_from_slice(&header(id, LINE - HEADER));
    bytes[HEADER..][..8].copy_from_slice(&position.to_le_bytes());
    bytes
}

/// The position in the bytes of such a frame.
pub fn position(bytes: &[u8]) -> Result<u64> {
    let word =
        bytes.first_chunk().ok_or_else(|| error!(Protocol, "the peer sent a receipt's frame with no position"))?;
    Ok(u64::from_le_bytes(*word))
}

/// Finds frames in a buffer of [`BUFFER`] bytes. A long frame is read to where it began, so it is never moved.
#[derive(Default)]
pub struct Deframer {
    start: usize,
    end: usize,
}

impl Deframer {
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// The id of the first frame and where its bytes will be, once its header is there.
    #[inline]
    fn first(&self, buffer: &[u8]) -> Option<(u8, Range<usize>)> {
        let header = u32::from_le_bytes(*buffer[self.start..self.end].first_chunk()?);
        Some((header as u8, self.start + HEADER..self.start + HEADER + (header >> 8) as usize))
    }

    /// Takes the next whole frame.
    #[inline]
    pub fn next(&mut self, buffer: &[u8]) -> Result<Option<(u8, Range<usize>)>> {
        let Some((id, bytes)) = self.first(buffer) else { return Ok(None) };
        if bytes.len() > MAX_FRAME {
            return Err(error!(Protocol, "the peer sent a frame of {} bytes; the limit is {MAX_FRAME}", bytes.len()));
        }
        if bytes.end > self.end {
            return Ok(None);
        }
        self.start = bytes.end;
        Ok(Some((id, bytes)))
    }

    /// Where to read to, once `next` has nothing. It is never empty.
    pub fn space<'a>(&mut self, buffer: &'a mut [u8]) -> &'a mut [u8] {
        let frame_len = self.first(buffer).map_or(0, |(_, bytes)| bytes.len());
        if self.start >= WINDOW || frame_len < WINDOW / 8 {
            buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        // With the next padding and header in hand, the read after this one can take a whole long frame.
        &mut buffer[self.end..(WINDOW + 2 * LINE).max(self.start + HEADER + frame_len + 2 * LINE)]
    }

    pub fn filled(&mut self, count: usize) {
        self.end += count;
    }

    /// Once `next` has nothing: the id of the frame that has begun, what it is, and where its data so far lies.
    pub fn partial(&self, buffer: &[u8]) -> Option<(u8, Partial, Range<usize>)> {
        let (id, bytes) = self.first(buffer)?;
        let word = u64::from_le_bytes(*buffer[bytes.start..self.end].first_chunk()?);
        Some((id, Partial { word, len: bytes.len() - WORD }, bytes.start + WORD..self.end))
    }

    /// One that has only the header and the word of a frame, whose data will be aligned.
    pub fn beginning(buffer: &mut [u8], id: u8, Partial { word, len }: Partial) -> Self {
        let start = LINE - HEADER - WORD;
        buffer[start..LINE - WORD].copy_from_slice(&header(id, WORD + len));
        buffer[LINE - WORD..LINE].copy_from_slice(&word.to_le_bytes());
        Self { start, end: LINE }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Feeds `stream` in reads no longer than `cuts` allows, in turn.
    fn deframe(mut stream: &[u8], cuts: &[usize]) -> Result<Vec<(u8, Vec<u8>)>> {
        let (mut deframer, mut buffer, mut frames) = (Deframer::default(), vec![0; BUFFER], Vec::new());
        for &cut in cuts.iter().cycle() {
            while let Some((id, bytes)) = deframer.next(&buffer)? {
                frames.push((id, buffer[bytes].to_vec()));
            }
            if stream.is_empty() {
                break;
            }
            let space = deframer.space(&mut buffer);
            assert!(!space.is_empty());
            let count = cut.min(space.len()).min(stream.len());
            space[..count].copy_from_slice(&stream[..count]);
            deframer.filled(count);
            stream = &stream[count..];
        }
        Ok(frames)
    }

    fn cuts() -> impl Strategy<Value = Vec<usize>> {
        vec(prop_oneof![1..8usize, 1..5000usize, Just(usize::MAX)], 1..20)
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(128) })]

        #[test]
        fn any_split_of_the_bytes_gives_the_same_frames(
            shapes in vec((any::<u8>(), prop_oneof![4 => 0..40usize, 2 => 0..20_000usize, 1 => WINDOW - 12..WINDOW + 4, 1 => MAX_FRAME - 1..=MAX_FRAME]), 0..16),
            cuts in cuts(),
        ) {
            let frames: Vec<(u8, Vec<u8>)> = shapes.iter().map(|&(id, len)| (id, (0..len).map(|at| (at % 251) as u8 ^ id).collect())).collect();
            let stream: Vec<u8> = frames.iter().flat_map(|(id, bytes)| [&header(*id, bytes.len())[..], bytes].concat()).collect();
            prop_assert!(deframe(&stream, &cuts).unwrap() == frames);
        }

        #[test]
        fn noise_gives_what_it_gives_in_one_piece(noise in vec(prop_oneof![3 => Just(0u8), 1 => any::<u8>()], 0..2000), cuts in cuts()) {
            prop_assert_eq!(deframe(&noise, &cuts), deframe(&noise, &[usize::MAX]));
        }
    }

    #[test]
    fn a_frame_past_the_limit_is_refused_at_its_header() {
        assert_eq!(deframe(&header(0, MAX_FRAME + 1), &[4]).unwrap_err().kind(), ucs::ErrorKind::Protocol);
    }
}
