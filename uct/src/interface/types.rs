//! Handles and results of an interface's operations.

use ucs::{Error, Result};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::memory::RegionName;

/// A two-way connection to one peer. The handle is refused once closed, and by other interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub(super) link: u32,
    pub(super) generation: u32,
}

impl Endpoint {
    /// A small number that no other open endpoint of the interface has, for indexing a table.
    #[inline]
    pub fn index(self) -> usize {
        self.link as usize
    }
}

/// The caller's name for an operation, given back by [`Event::Completed`]. The two highest values are reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

impl Token {
    /// Lets an operation finish later, with no event. A flush waits for it.
    pub const IGNORED: Self = Self(u64::MAX);
}

/// How far an accepted operation has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// A whole word, so that a `Result` of it is a pair of registers.
#[repr(u64)]
pub enum Status<T = ()> {
    /// It has finished, and no event follows. A message will arrive with no further call.
    Done(T),
    /// Its token will be reported, exactly once, by a later call of progress.
    InProgress,
}

/// What a finished operation brought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reply<'a> {
    /// Nothing.
    None,
    /// The bytes of a short or bcopy get.
    Data(&'a [u8]),
    /// The previous value of an atomic operation's word.
    Value(u64),
}

/// Something that progress found. Borrowed bytes are valid during the handler only.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// An active message. Those of one endpoint come in the order sent.
    Message {
        /// Where it came from, and where replies go.
        endpoint: Endpoint,
        /// The sender's id for it.
        id: u8,
        /// Its header and payload, joined.
        bytes: &'a [u8],
    },
    /// An operation that was in progress has ended.
    Completed {
        /// The token that it was given.
        token: Token,
        /// How it ended.
        result: Result<Reply<'a>>,
    },
    /// A peer has connected. Close the endpoint when done with it.
    Accepted {
        /// The new endpoint.
        endpoint: Endpoint,
        /// The [id](crate::Address::id) of the peer's address.
        peer: u64,
        /// What the peer passed to `connect`.
        introduction: &'a [u8],
    },
    /// A connection has ended, after its last message. Its operations have been reported, and new ones
    /// fail with this error. The endpoint still has to be closed.
    Ended {
        /// Its endpoint.
        endpoint: Endpoint,
        /// `PeerClosed` for an orderly end.
        error: Error,
    },
}

/// A buffer that the peer may copy out by itself. Send it the [bytes](Self::to_bytes).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Offer {
    pub(crate) ticket: U64,
    pub(crate) address: U64,
    /// Zeros unless the buffer lies in an allocated region.
    pub(crate) region: RegionName,
    pub(crate) offset: U64,
}

impl Offer {
    /// The length of a packed offer.
    pub const LEN: usize = 40;

    /// Packs it.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        zerocopy::transmute!(self)
    }

    /// Reads what the peer packed.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        zerocopy::transmute!(bytes)
    }

    /// The same offer, for a taker that does not want the first `count` bytes.
    pub fn skip(self, count: usize) -> Self {
        let [address, offset] = [self.address, self.offset].map(|at| at.get().saturating_add(count as u64).into());
        Self { address, offset, ..self }
    }
}

/// What came of taking an [`Offer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Taken {
    /// The bytes were copied through a mapping, and the owner can no longer withdraw them.
    Mapped,
    /// The same, by cross-memory attach.
    Pulled,
    /// The owner withdrew it. The destination may have been written.
    Withdrawn,
    /// The bytes cannot be reached, so the owner has to send them. The destination may have been written.
    Unavailable,
}
