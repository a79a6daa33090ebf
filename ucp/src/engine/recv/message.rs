//! What users see of messages that they have not received yet.

use crate::Endpoint;
use crate::request::RequestHandle;

/// Which messages a receive or a probe accepts. A `u64` converts into the selector of exactly that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    tag: u64,
    mask: u64,
    source: Option<Endpoint>,
}

impl Selector {
    /// Every message.
    pub const ANY: Self = Self::masked(0, 0);

    /// Messages with exactly this tag.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }

    /// Messages whose tags equal `tag` in the bits that `mask` has set.
    #[inline]
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag, mask, source: None }
    }

    /// Only those of one peer. Such a receive fails when that peer has ended and has no message for it.
    #[inline]
    pub const fn sent_by(self, source: Endpoint) -> Self {
        Self { source: Some(source), ..self }
    }

    #[inline]
    pub(crate) fn parts(self) -> (u64, u64, Option<Endpoint>) {
        (self.tag, self.mask, self.source)
    }
}

impl From<u64> for Selector {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// What is known of a message apart from its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Its tag. The data of an active message has none that means anything.
    pub tag: u64,
    /// Its true length.
    pub len: usize,
    /// Its sender.
    pub source: Endpoint,
}

/// A message that only [`receive`](crate::Operations::receive) can get.
///
/// Dropping a tagged one puts it back in its place. Dropping an active message's data declines it, and its sender
/// finishes with success. To give the sender an error, [`refuse`](crate::Operations::refuse) it.
pub struct Message {
    handle: RequestHandle,
    envelope: Envelope,
}

impl Message {
    pub(super) fn new(handle: RequestHandle, envelope: Envelope) -> Self {
        Self { handle, envelope }
    }

    pub(crate) fn into_handle(self) -> RequestHandle {
        self.handle
    }

    /// Its tag, length and sender.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }
}

impl std::fmt::Debug for Message {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Message").field(&self.envelope).finish()
    }
}
