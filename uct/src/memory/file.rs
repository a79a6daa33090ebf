//! A file of allocated regions, as its owner and local peers both see it.
//!
//! The file is sparse. Each region takes whole pages, and has a *record* in one of the pages that hold records:
//! ```text
//! 0                        8        16                          24      32                       56        64
//! | token (0 once revoked) | length | rights, source, descriptor | start | device, inode, offset | holders |
//! ```
//! A region that the library did not allocate has a record here too, and its bytes elsewhere.
//!
//! In place of its first record, each such page has the file's *stamp*: a random word that no key carries. The file begins
//! with such a page. So what a peer has written into a region never passes for a record.
//!
//! Processes map the file in aligned *windows*, so that thousands of small regions take only a few mappings.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use ucs::ViewMut;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::access::Access;
use super::holders::Holders;
use super::mapping::{Mapping, sealed_len};

/// The bytes of a window. What does not lie within one gets a mapping of its own.
pub(super) const WINDOW: u64 = 2 << 20;
/// The bytes of a record.
pub(super) const RECORD: usize = 64;

/// The name that the system shows for the file with this id.
pub(super) fn label(id: u64) -> String {
    format!("rucx-regions-{id:016x}")
}

/// Where a local peer finds an allocated region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Location {
    /// The file's random id, which is never zero.
    pub(super) file: U64,
    /// The offset of the region's record.
    pub(super) record: U64,
    /// The owner's process id and its descriptor of the file. Only hints: the id means nothing in another namespace.
    pub(super) process: U32,
    pub(super) descriptor: U32,
}

const _: () = assert!(size_of::<Location>() == 24);

/// A range of a file, mapped.
#[derive(Clone)]
pub(super) struct Extent {
    mapping: Arc<Mapping>,
    start: usize,
    len: usize,
}

impl Extent {
    /// Maps a range by itself, at `address` if one is given.
    pub fn alone(file: BorrowedFd<'_>, offset: u64, len: usize, address: Option<usize>) -> io::Result<Self> {
        if sealed_len(file)?.checked_sub(offset).is_none_or(|left| left < len as u64) {
            return Err(outside());
        }
        Self::unchecked(file, offset, len, address)
    }

    /// The same, for a caller that has checked the file's length.
    pub fn unchecked(file: BorrowedFd<'_>, offset: u64, len: usize, address: Option<usize>) -> io::Result<Self> {
        Ok(Self { mapping: Arc::new(Mapping::part(file, offset, len, address)?), start: 0, len })
    }

    /// A range of this one, cut at its end.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { mapping: self.mapping.clone(), start: self.start + offset, len: len.min(self.len - offset) }
    }

    pub fn view(&self) -> ViewMut<'_> {
        self.mapping.view().part(self.start, self.len)
    }
}

fn outside() -> io::Error {
    io::Error::other("the range is not in the file")
}

/// The windows of one file that are mapped, by offset. Each lasts as long as an extent in it.
#[derive(Default)]
pub(super) struct Windows(HashMap<u64, Weak<Mapping>>);

impl Windows {
    /// Maps a range. It calls `open` for the file unless the range's window is mapped already.
    pub fn map(
        &mut self,
        offset: u64,
        len: usize,
        open: impl FnOnce() -> io::Result<Arc<OwnedFd>>,
    ) -> io::Result<Extent> {
        let (window, start) = (offset - offset % WINDOW, (offset % WINDOW) as usize);
        if len > WINDOW as usize - start {
            return Extent::alone(open()?.as_fd(), offset, len, None);
        }
        let mapping = match self.0.get(&window).and_then(Weak::upgrade) {
            Some(mapping) => mapping,
            None => {
                let file = open()?;
                let left = sealed_len(file.as_fd())?.checked_sub(window).ok_or_else(outside)?;
                let mapping = Arc::new(Mapping::part(file.as_fd(), window, left.min(WINDOW) as usize, None)?);
                if self.0.len() == self.0.capacity() {
                    self.0.retain(|_, mapping| mapping.strong_count() > 0);
                }
                self.0.insert(window, Arc::downgrade(&mapping));
                mapping
            }
        };
        (start + len <= mapping.len()).then_some(Extent { mapping, start, len }).ok_or_else(outside)
    }
}

/// What a record says of its region.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Description {
    pub len: u64,
    pub access: Access,
    /// An allocated region's offset in this file, and any other's address in its owner's process.
    pub start: u64,
    pub source: Source,
}

/// Where a region's bytes are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Source {
    Allocated,
    /// In memory that only cross-memory attach reaches.
    Private,
    /// In a file that may shrink, which therefore no peer maps.
    Unsealed,
    Sealed(FileName),
}

/// The owner's descriptor of a file, what proves that it is that file, and a region's offset in it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct FileName {
    pub descriptor: u32,
    pub device: u64,
    pub inode: u64,
    pub offset: u64,
}

/// A region's record. Once the region is gone it serves another, which has another token.
pub(super) struct Record(Extent);

impl Record {
    pub fn new(extent: Extent) -> io::Result<Self> {
        let fits = extent.view().word64(RECORD - 8).is_ok();
        fits.then_some(Self(extent)).ok_or_else(|| io::Error::other("the region's record is misaligned"))
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        self.0.view().word64(8 * index).expect("`new` checked the last word")
    }

    /// The word that holds the region's token until it is revoked.
    pub fn token(&self) -> &AtomicU64 {
        self.word(0)
    }

    /// Fills a record that is new or revoked.
    pub fn publish(&self, token: u64, Description { len, access, start, source }: Description) {
        let (kind, FileName { descriptor, device, inode, offset }) = match source {
            Source::Allocated => (0, FileName::default()),
            Source::Private => (1, FileName::default()),
            Source::Unsealed => (2, FileName::default()),
            Source::Sealed(name) => (3, name),
        };
        let packed = u64::from(access.bits()) | kind << 8 | u64::from(descriptor) << 32;
        // Pairs with the fence in `read`: whoever sees a new word also sees that the old token is gone.
        fence(Ordering::Release);
        (1..)
            .zip([len, packed, start, device, inode, offset, Holders::none(token)])
            .for_each(|(at, word)| self.word(at).store(word, Ordering::Relaxed));
        // Release: pairs with the first load in `read`.
        self.token().store(token, Ordering::Release);
    }

    pub fn revoke(&self) {
        // Release: a peer that finds the region revoked can, after a fence, read what was last written there.
        self.token().store(0, Ordering::Release);
    }

    pub fn holders(&self) -> Holders<'_> {
        Holders(self.word(7))
    }

    /// The description, if the record is that of the region with this token.
    pub fn read(&self, token: u64) -> Option<Description> {
        // Acquire, and the fence: pair with those in `publish`.
        let before = self.token().load(Ordering::Acquire);
        let [len, packed, start, device, inode, offset] =
            [1, 2, 3, 4, 5, 6].map(|at| self.word(at).load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        let source = match (packed >> 8) as u8 {
            0 => Source::Allocated,
            1 => Source::Private,
            2 => Source::Unsealed,
            3 => Source::Sealed(FileName { descriptor: (packed >> 32) as u32, device, inode, offset }),
            _ => return None,
        };
        (token != 0 && [before, self.token().load(Ordering::Relaxed)] == [token; 2]).then(|| Description {
            len,
            access: Access::from_bits_truncate(packed as u8),
            start,
            source,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::mapping::create_file;
    use super::*;

    fn file(len: u64) -> Arc<OwnedFd> {
        Arc::new(create_file("test", len).unwrap())
    }

    #[test]
    fn ranges_of_one_window_share_a_mapping() {
        let (file, mut windows) = (file(2 * WINDOW), Windows::default());
        let first = windows.map(0, 8, || Ok(file.clone())).unwrap();
        let last = windows.map(WINDOW - 8, 8, || panic!("the window is mapped")).unwrap();
        assert_eq!(last.view().as_ptr().addr() - first.view().as_ptr().addr(), WINDOW as usize - 8);
    }

    #[test]
    fn nothing_past_the_end_of_the_file_is_mapped() {
        let (end, mut windows) = (WINDOW + (1 << 16), Windows::default());
        let file = file(end);
        for (offset, len) in [(end - 4, 8), (end, 1), (2 * WINDOW, 1), (0, end as usize + 1), (u64::MAX, 2)] {
            assert!(windows.map(offset, len, || Ok(file.clone())).is_err(), "{len} bytes at {offset}");
        }
        windows.map(0, end as usize, || Ok(file.clone())).unwrap();
    }

    #[test]
    fn a_record_answers_only_to_its_token() {
        let record = Record::new(Extent::alone(file(64).as_fd(), 0, RECORD, None).unwrap()).unwrap();
        let sealed = Source::Sealed(FileName { descriptor: 3, device: 4, inode: 5, offset: 6 });
        let [old, new] = [(1, sealed), (2, Source::Private)].map(|(len, source)| Description {
            len,
            access: Access::READ,
            start: 4096 * len,
            source,
        });
        record.publish(7, old);
        assert_eq!([7, 8].map(|token| record.read(token)), [Some(old), None]);
        record.revoke();
        assert_eq!([7, 0].map(|token| record.read(token)), [None, None]);
        record.publish(8, new);
        assert_eq!([7, 8].map(|token| record.read(token)), [None, Some(new)]);
    }
}
