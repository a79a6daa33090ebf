//! What workers say to each other, as UCT active messages. Numbers are little-endian.
//!
//! | Id | Bytes |
//! |---|---|
//! | `TAG` | tag (8), data |
//! | `AM` | word (8), header, data |
//! | `START` | [`Start`], an offer if flagged, an active message's header, the first data |
//! | `DATA` | the sender's id for the message (8), the next data |
//! | `STREAM` | data |
//! | `KEY` | the sender's id for the message (8), a key to its data |
//! | the rest | two words (16), of which [`Control`] gives the meaning |
//!
//! An active message's word has its id in the low half and its header's length in the high half.
//! A connection's introduction is [`VERSION`] and the dialler's number for the link (4), unless it comes of a listener.

use ucs::{Error, error};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(crate) const VERSION: u8 = 1;

pub(crate) const TAG: u8 = 0;
pub(crate) const AM: u8 = 1;
pub(crate) const START: u8 = 2;
pub(crate) const DATA: u8 = 3;
pub(crate) const STREAM: u8 = 4;
pub(crate) const KEY: u8 = 5;

/// Begins a message that does not fit one frame, waits for its receive, or wants to hear of its match.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Start {
    /// The tag, or the active message's word.
    pub key: U64,
    pub len: U64,
    pub id: U64,
    pub flags: u8,
}

const _: () = assert!(size_of::<Start>() == 25);

impl Start {
    pub const IS_AM: u8 = 1;
    /// The sender keeps the data until it is asked for.
    pub const ANNOUNCED: u8 = 2;
    pub const HAS_OFFER: u8 = 4;
    /// The sender wants `Done` when a receive matches.
    pub const SYNCHRONOUS: u8 = 8;
    /// The sender would lend the data for an RDMA read.
    pub const READABLE: u8 = 16;
    /// The sender would rather send frames, and its offer is for when it is busy.
    pub const PIPED: u8 = 32;
    /// The most that comes before an active message's header.
    pub const LONGEST: usize = size_of::<Self>() + uct::raw::Offer::LEN;
}

/// Short notes, which overtake queued messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// Send the first `len` bytes of the announced message.
    Pull {
        id: u64,
        len: u64,
    },
    /// Send a key to the announced message.
    Lend {
        id: u64,
    },
    /// The message has been matched, or declined.
    Done {
        id: u64,
    },
    /// The receiver has copied the announced message out, through a mapping or not.
    Taken {
        id: u64,
        mapped: bool,
    },
    /// The sender has withdrawn the message.
    Cancel {
        id: u64,
    },
    /// More credit for tagged messages.
    Grant {
        bytes: u64,
    },
    /// The next message needs this much credit.
    Want {
        bytes: u64,
    },
    /// The budget is used up: announce until the next grant.
    Deny,
    StreamGrant {
        bytes: u64,
    },
    StreamEnd,
    /// The sender has no more use for this connection. The side that hears it and has none either closes it.
    /// If it `stays`, it has an endpoint on another connection, and this is not its leave.
    Release {
        stays: bool,
    },
    /// So many frames have come on the link that the receiver dialled under this number.
    Heard {
        serial: u64,
        frames: u64,
    },
    /// The sender has given up that link for this one.
    Joined {
        serial: u64,
    },
    /// A listener's owner accepted, and traffic stays on this connection.
    Welcome,
    /// A listener's owner accepted, and has called back on another transport.
    Moved,
}

impl Control {
    pub fn pack(self) -> (u8, [u8; 16]) {
        let (id, words) = match self {
            Self::Pull { id, len } => (16, [id, len]),
            Self::Lend { id } => (32, [id, 0]),
            Self::Done { id } => (17, [id, 0]),
            Self::Cancel { id } => (18, [id, 0]),
            Self::Grant { bytes } => (19, [bytes, 0]),
            Self::Want { bytes } => (20, [bytes, 0]),
            Self::Deny => (21, [0; 2]),
            Self::StreamGrant { bytes } => (22, [bytes, 0]),
            Self::StreamEnd => (23, [0; 2]),
            Self::Release { stays } => (24, [stays.into(), 0]),
            Self::Welcome => (25, [0; 2]),
            Self::Moved => (26, [0; 2]),
            Self::Taken { id, mapped } => (27, [id, mapped.into()]),
            Self::Heard { serial, frames } => (28, [serial, frames]),
            Self::Joined { serial } => (29, [serial, 0]),
        };
        (id, zerocopy::transmute!(words.map(U64::new)))
    }

    pub fn unpack(id: u8, bytes: &[u8]) -> Option<Self> {
        let [first, second] = <[U64; 2]>::read_from_bytes(bytes).ok()?.map(U64::get);
        Some(match id {
            16 => Self::Pull { id: first, len: second },
            17 => Self::Done { id: first },
            18 => Self::Cancel { id: first },
            19 => Self::Grant { bytes: first },
            20 => Self::Want { bytes: first },
            21 => Self::Deny,
            22 => Self::StreamGrant { bytes: first },
            23 => Self::StreamEnd,
            24 => Self::Release { stays: first != 0 },
            25 => Self::Welcome,
            26 => Self::Moved,
            27 => Self::Taken { id: first, mapped: second != 0 },
            28 => Self::Heard { serial: first, frames: second },
            29 => Self::Joined { serial: first },
            32 => Self::Lend { id: first },
            _ => return None,
        })
    }
}

#[inline(always)]
pub(crate) fn am_word(id: u32, header_len: usize) -> u64 {
    (header_len as u64) << 32 | u64::from(id)
}

/// The id and the header's length.
#[inline(always)]
pub(crate) fn split_am_word(word: u64) -> (u32, usize) {
    (word as u32, (word >> 32) as usize)
}

#[cold]
pub(crate) fn malformed() -> Error {
    error!(Protocol, "the peer sent a malformed or unexpected message")
}
