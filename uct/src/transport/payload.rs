//! The bytes of a frame that is being sent.

use ucs::{Result, View, ViewMut};

/// Writes a payload in place. If it fails, nothing is sent.
pub(crate) type Packer<'a> = &'a mut dyn FnMut(&mut [u8]) -> Result<()>;

/// The part of a frame that follows its header.
pub(crate) enum Payload<'a> {
    Bytes(View<'a>),
    Packed(usize, Packer<'a>),
}

impl Payload<'_> {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Packed(len, _) => *len,
        }
    }

    /// Fills `out`, which is exactly as long as `header` and the payload together.
    #[inline(always)]
    pub fn write(self, header: &[u8], out: &mut [u8]) -> Result<()> {
        let (head, rest) = out.split_at_mut(header.len());
        ViewMut::from(head).copy_from(header.into());
        match self {
            Self::Bytes(bytes) => _ = ViewMut::from(rest).copy_from(bytes),
            Self::Packed(_, pack) => pack(rest)?,
        }
        Ok(())
    }

    /// [`write`](Self::write), for bytes that this core will not read again.
    #[inline(never)]
    pub fn write_uncached(self, header: &[u8], out: &mut [u8]) -> Result<()> {
        let Self::Bytes(bytes) = self else { return self.write(header, out) };
        let (head, rest) = out.split_at_mut(header.len());
        ViewMut::from(head).copy_from(header.into());
        ViewMut::from(rest).copy_uncached_from(bytes);
        Ok(())
    }
}

/// Long frames that carry successive parts of the same bytes, each behind a word of its own.
#[derive(Clone, Copy, Debug)]
pub struct Series<'a> {
    /// Their id.
    pub id: u8,
    /// One for each frame, and at most [`LONGEST`](Self::LONGEST).
    pub words: &'a [[u8; 8]],
    /// What the parts make up.
    pub bytes: View<'a>,
    /// The length of each part. The last may be shorter.
    pub part: usize,
}

impl<'a> Series<'a> {
    /// The most frames of one.
    pub const LONGEST: usize = 8;

    /// Each frame's header and payload.
    pub(crate) fn frames(self) -> impl Iterator<Item = (&'a [u8], View<'a>)> {
        let words = self.words.iter().take(Self::LONGEST).enumerate();
        words.map(move |(index, word)| (&word[..], self.bytes.part(index * self.part, self.part)))
    }
}

/// An active message of which only the start has come. It is a word and then data, like a frame of a [`Series`].
///
/// The word's high half is an offset. What is left after a part of the data has been read is a message like any other, whose offset
/// is that much further.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Partial {
    /// Its first eight bytes, as a little-endian number.
    pub word: u64,
    /// The length of its data.
    pub len: usize,
}

impl Partial {
    /// What is left of it after `count` bytes of data.
    pub(crate) fn after(self, count: usize) -> Self {
        Self { word: self.word.wrapping_add((count as u64) << 32), len: self.len - count }
    }
}
