//! How a link's memory and socket reach the drivers at its two ends.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ucs::Result;

use super::segment::{Segment, Slots};
use crate::address::Identity;
use crate::greeting::Hello;
use crate::inbox::Inbox;
use crate::memory::MemoryDomain;
use crate::transport::links::LinkName;

/// One end of a link, before the driver takes it up.
pub(in crate::transport) struct End {
    pub socket: Arc<OwnedFd>,
    pub segment: Segment,
}

impl End {
    /// Accepts a caller's link for the driver that reads `inbox`. From now on the end of this process is a failure of
    /// the caller's peer, whether or not the driver has made progress.
    pub fn deliver(self, inbox: &Inbox<AsyncEvent>, hello: Hello, introduction: Vec<u8>) {
        let own = self.segment.half(1);
        own.set_present(true);
        if let Err(_unsent) = inbox.try_post(AsyncEvent::Called(self, hello, introduction)) {
            // The interface is gone. The socket closes only after this.
            own.set_present(false);
        }
    }
}

/// What other threads tell the driver.
pub(in crate::transport) enum AsyncEvent {
    Called(End, Hello, Vec<u8>),
    /// A link that had to wait for the peer has sent its greeting, on this socket.
    Connected(LinkName, Arc<OwnedFd>),
    Gone(LinkName),
}

/// A link that is about to be made.
pub(in crate::transport) struct Call<'a> {
    pub domain: &'a MemoryDomain,
    pub peer: &'a Identity,
    /// This transport's part of the peer's address.
    pub route: &'a [u8],
    pub hello: Hello,
    pub slots: Slots,
    pub introduction: &'a [u8],
    /// Where later events of the link go, and its name in them.
    pub inbox: &'a Arc<Inbox<AsyncEvent>>,
    pub link: LinkName,
}

/// Makes links, and until it is dropped [delivers](End::deliver) those of callers.
pub(in crate::transport) trait Connector: Send {
    /// This transport's part of our address.
    fn route(&self) -> Vec<u8>;

    /// Gives our end of a new link, and tells whether its socket is connected. If not, an event follows.
    fn connect(&self, call: Call<'_>) -> Result<(End, bool)>;
}
