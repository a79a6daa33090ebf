//! Handles and results of an interface's operations.

use ucs::{Error, Result};

/// A two-way connection to one peer. The handle is refused once closed, and by other interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub(crate) link: u32,
    pub(crate) generation: u32,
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
    /// Only after `raw::RawOperations::announce_partials`.
    #[doc(hidden)]
    Partial { endpoint: Endpoint },
}
