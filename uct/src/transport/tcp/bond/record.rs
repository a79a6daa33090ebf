//! What a path carries: records, each a header and a slice of the stream, which may be empty.
//!
//! ```text
//! 0       1      2          4        8        16         24
//! | flags | rank | reserved | length | offset | consumed | slice ... |
//! ```

use std::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(super) const HEADER: usize = size_of::<Header>();

/// The sender waits for the kernel's acknowledgement, which would be delayed.
pub(super) const HURRY: u8 = 1;
/// The sender has ended the bond. All that it wants to be read is in the receiver's sockets.
pub(super) const END: u8 = 2;

/// The frame that may begin a stream, in which a side says where else it can be reached: fields of the two kinds below.
pub(super) const ROUTES: u8 = 251;
pub(super) const TCP_ROUTE: u8 = 1;
pub(super) const PORT_ADDRESS: u8 = 2;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    pub flags: u8,
    /// The caller's opinion of this path.
    pub rank: u8,
    reserved: [u8; 2],
    len: U32,
    offset: U64,
    /// How much of the other stream the sender has consumed.
    pub consumed: U64,
}

const _: () = assert!(HEADER == 24);

impl Header {
    pub fn new(flags: u8, rank: u8, slice: &Range<u64>, consumed: u64) -> Self {
        let (len, offset) = (U32::new((slice.end - slice.start) as u32), slice.start.into());
        Self { flags, rank, reserved: [0; 2], len, offset, consumed: consumed.into() }
    }

    pub fn slice(&self) -> Range<u64> {
        self.offset.get()..self.offset.get().saturating_add(self.len.get().into())
    }
}

/// What the headers of one read come to.
#[derive(Clone, Copy)]
pub(super) struct Heard {
    pub flags: u8,
    pub rank: u8,
    pub bytes: u64,
}

impl Heard {
    pub fn add(earlier: Option<Self>, header: &Header) -> Self {
        let (flags, bytes) = earlier.map_or((0, 0), |earlier| (earlier.flags, earlier.bytes));
        Self { flags: flags | header.flags, rank: header.rank, bytes: bytes + u64::from(header.len.get()) }
    }
}
