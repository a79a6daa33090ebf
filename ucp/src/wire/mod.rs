//! What workers say to each other. A *frame* is one UCT active message. Numbers are little-endian.
//!
//! | Id | Bytes |
//! |---|---|
//! | `TAG` | tag (8), data |
//! | `AM` | word (8), header, data |
//! | `START` | [`Start`], an offer or a loan if flagged, an active message's header, the first data |
//! | `DATA` | the message's number (4), the low half of the offset (4), data |
//! | `STREAM` | the stream's number (8), data |
//! | `KEY` | the message's number (4), zeros (4), a key to its data |
//! | 16 to 63 | a [`Control`] frame |
//! | `GPU` | a frame of a [flow](gpu) |
//! | 64 and above | what a later release may send to any peer; it is passed over |
//!
//! An active message's word has its id in the low half and its header's length in the high half.

mod control;
pub(crate) mod gpu;
mod introduction;

use ucs::{Error, error};
use uct::raw::Offer;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(crate) use self::control::{Control, MATCHED, Refusal, Release};
pub(crate) use self::introduction::{Introduction, Origin};
use crate::ids::MessageNumber;

pub(crate) const TAG: u8 = 0;
pub(crate) const AM: u8 = 1;
pub(crate) const START: u8 = 2;
pub(crate) const DATA: u8 = 3;
pub(crate) const STREAM: u8 = 4;
pub(crate) const KEY: u8 = 5;
pub(crate) const FIRST_OPTIONAL: u8 = 64;
/// Sent only to a peer whose key or RTS shows that it knows of GPUs.
pub(crate) const GPU: u8 = 96;

/// The length of the word that each frame but `START` begins with. Rings align the data behind it.
pub(crate) const WORD: usize = 8;

/// Begins a message that does not fit one frame, waits for its receive, or wants to hear of its match.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Start {
    /// The tag, or the active message's word.
    pub key: U64,
    pub len: U64,
    /// The sender's request, which the receiver's control frames name.
    pub request: U64,
    /// What the sender's later frames name it by.
    pub number: U32,
    pub flags: u8,
}

const _: () = assert!(size_of::<Start>() == 29);

impl Start {
    pub const IS_AM: u8 = 1;
    /// A request to send (RTS): the sender keeps the data until a receive has matched.
    pub const RTS: u8 = 2;
    /// An offer follows, or with `READABLE` a loan.
    pub const HAS_OFFER: u8 = 4;
    /// The sender wants `Matched` when a receive matches.
    pub const SYNCHRONOUS: u8 = 8;
    /// The sender would expose the data for an RDMA read.
    pub const READABLE: u8 = 16;
    /// The sender would rather send frames, and its offer is for when it is busy.
    pub const PIPED: u8 = 32;
    /// The data is on a GPU, and the sender would let the receiver map it.
    pub const ON_GPU: u8 = 128;
    /// The most that comes before an active message's header.
    pub const LONGEST: usize = size_of::<Self>() + Offer::LEN;

    /// Reads a frame that holds all of a synchronous tagged message.
    #[inline]
    pub fn of_synchronous(frame: &[u8]) -> Option<(&Self, &[u8])> {
        let (start, data) = Self::ref_from_prefix(frame).ok()?;
        (start.flags == Self::SYNCHRONOUS && start.len.get() == data.len() as u64).then_some((start, data))
    }
}

#[inline]
pub(crate) fn am_word(id: u32, header_len: usize) -> u64 {
    (header_len as u64) << 32 | u64::from(id)
}

/// The id and the header's length.
#[inline]
pub(crate) fn split_am_word(word: u64) -> (u32, usize) {
    (word as u32, (word >> 32) as usize)
}

/// Begins a `DATA` or `KEY` frame. The offset wraps, as TCP's sequence numbers do.
pub(crate) fn data_word(number: MessageNumber, offset: usize) -> [u8; WORD] {
    ((offset as u64) << 32 | u64::from(number.0)).to_le_bytes()
}

/// The message's number and the low half of the offset.
pub(crate) fn split_data_word(word: u64) -> (MessageNumber, u32) {
    (MessageNumber(word as u32), (word >> 32) as u32)
}

/// A frame's first word, and the rest.
#[inline]
pub(crate) fn split_word(bytes: &[u8]) -> Option<(u64, &[u8])> {
    bytes.split_first_chunk().map(|(word, rest)| (u64::from_le_bytes(*word), rest))
}

#[cold]
pub(crate) fn malformed() -> Error {
    error!(Protocol, "the peer sent a malformed or unexpected message")
}
