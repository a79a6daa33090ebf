//! What a driver has if a peer can copy a buffer out by itself.

use ucs::{Error, Result, View, ViewMut};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::request_lock::RequestLock;
use crate::memory::{Location, Span};

/// Behind [`Capabilities::OFFERS`](crate::Capabilities::OFFERS). [`RawOperations`](crate::raw::RawOperations)
/// describes the calls.
pub(crate) trait Offering {
    fn offer(&mut self, link: u32, bytes: View<'_>, span: Option<&Span>) -> Option<Offer>;
    fn withdraw(&mut self, link: u32, offer: &Offer) -> bool;
    /// Unless it `closes` the offer, the owner can still withdraw it.
    fn take(&mut self, link: u32, offer: &Offer, to: ViewMut<'_>, closes: bool) -> Result<Taken>;
    /// Wakes the peer after a put by cross-memory attach, as a put by message would.
    fn announce_put(&mut self, link: u32);
    /// Why taking by cross-memory attach has stopped working.
    fn refusal(&mut self, link: u32) -> Option<Error>;
    /// The lock on the peer's one-sided requests.
    fn inbound_lock(&mut self, link: u32) -> Option<RequestLock<'_>>;
    /// The lock on ours.
    fn outbound_lock(&mut self, link: u32) -> Option<RequestLock<'_>>;
    /// How many one-sided frames a link holds each way.
    fn slots(&mut self, link: u32) -> usize;
    /// Our latest frames, oldest first. All that the peer has yet to finish with are among them.
    fn sent_frames(&mut self, link: u32) -> Vec<(u8, View<'_>)>;
    /// The bytes of the data ring that brings the peer's frames.
    fn inbound_size(&mut self, link: u32) -> usize;
    /// The bytes that our frames may now use of theirs.
    fn outbound_reach(&mut self, link: u32) -> usize;
    /// Returns the frame that was given last, of `len` bytes, to its queue. False means that the peer has gone.
    fn put_back(&mut self, link: u32, len: usize) -> bool;
}

/// A buffer that the peer may copy out by itself. Send it the [bytes](Self::to_bytes).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Offer {
    pub(super) id: U64,
    pub(super) address: U64,
    /// The region, and the buffer's offset in it. Zeros unless the buffer lies in an allocated one.
    pub(super) location: Location,
    pub(super) token: U64,
    pub(super) offset: U64,
}

impl Offer {
    /// The length of a packed offer.
    pub const LEN: usize = 56;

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
