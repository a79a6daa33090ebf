//! The names of an engine's things, each a type of its own.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering};

use uct::Token;

/// The key of a [`Table`](crate::table::Table). It is never zero, so an `Option` of it is one word.
pub(crate) trait Id: Copy + Eq {
    fn new(index: NonZeroU32) -> Self;
    fn index(self) -> usize;
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(NonZeroU32);

        impl Id for $name {
            #[inline]
            fn new(index: NonZeroU32) -> Self {
                Self(index)
            }

            #[inline]
            fn index(self) -> usize {
                self.0.get() as usize
            }
        }
    )+};
}

ids! {
    /// Another worker, as this one knows it.
    PeerId,
    /// An ordered conversation with a peer.
    ChannelId,
    /// A message on its way out.
    SendId,
    /// A message on its way in.
    InboundId,
    /// A synchronous message in one frame, whose sender awaits its match.
    OwedId,
    /// A message that the user has taken out of matching.
    ClaimId,
    /// A one-sided operation that is queued, or takes several steps.
    RmaId,
    /// One operation's use of GPU memory.
    JobId,
}

impl ClaimId {
    /// What [`Id::new`] takes.
    #[inline]
    pub fn number(self) -> NonZeroU32 {
        self.0
    }
}

/// One of a worker's transports. The cheapest is the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TransportId(pub usize);

/// A request: a generation in the high half, and the index of its slot in the low half.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestId(pub u64);

impl RequestId {
    /// Ends a list. No slot has its index.
    pub const END: Self = Self(u64::MAX);

    #[inline]
    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }

    /// The id of the next request in the same slot.
    #[inline]
    pub fn successor(self) -> Self {
        Self(self.0.wrapping_add(1 << 32))
    }

    /// What a transport reports it by.
    #[inline]
    pub fn token(self) -> Token {
        Token(self.0)
    }
}

/// Numbers the messages of one channel and direction that take more than one frame. It wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct MessageNumber(pub u32);

/// One of the byte streams between two peers. The Rust API has only the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct StreamId(pub u64);

impl StreamId {
    pub const FIRST: Self = Self(0);
}

/// A worker's handle to one peer. It is refused once closed, and by other workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    peer: PeerId,
    generation: NonZeroU32,
}

impl Endpoint {
    /// Refused by every worker.
    pub(crate) const NOBODY: Self = Self { peer: PeerId(NonZeroU32::MAX), generation: NonZeroU32::MAX };

    /// A handle that no worker of this process has had lately.
    pub(crate) fn fresh(peer: PeerId) -> Self {
        // Relaxed: only a counter.
        static GENERATIONS: AtomicU32 = AtomicU32::new(0);
        Self { peer, generation: NonZeroU32::MIN | GENERATIONS.fetch_add(2, Ordering::Relaxed) }
    }

    #[inline]
    pub(crate) fn peer(self) -> PeerId {
        self.peer
    }
}
