//! What a driver has if a device makes puts, gets and atomics by itself.

use ucs::{Result, ViewMut};

use super::payload::Payload;
use crate::memory::{Atomic, RemoteKey, Span};
use crate::types::{Status, Token};

/// A place in a peer's registered memory.
#[derive(Clone, Copy)]
pub(crate) struct Remote {
    pub address: u64,
    pub rkey: u32,
}

/// Ends a device's right to some memory when it is dropped.
pub(crate) type Registration = Box<dyn Send + Sync>;

/// Behind [`Capabilities::DEVICE_RMA`](crate::Capabilities::DEVICE_RMA). A link's requests and frames keep one order.
/// A request that finds no room fails with `WouldBlock`, and one that takes a token reports it as a notice.
pub(crate) trait Rdma {
    /// Where a checked offset of a key is for the peer's device, if that can reach it, and can apply `atomic` there.
    fn remote(&mut self, link: u32, key: &RemoteKey, offset: u64, atomic: Option<Atomic>) -> Option<Remote>;

    /// The most bytes in one request on registered memory.
    fn longest_message(&self) -> usize;

    /// Writes through a bounce buffer, or inline.
    fn write(&mut self, link: u32, data: Payload<'_>, to: Remote, token: Option<Token>) -> Result<Status>;

    /// Reads through a bounce buffer: into a span, or else for the handler.
    fn read(&mut self, link: u32, len: usize, from: Remote, to: Option<Span>, token: Token) -> Result<()>;

    /// Takes back the vector of a get that has been reported.
    fn recycle(&mut self, bytes: Vec<u8>);

    /// Whether the device should, and can, work on a span where it lies. This may register its region.
    fn reaches(&self, span: &Span, is_filled: bool) -> bool;

    /// Reads into, or writes from, a span that the device [reaches](Self::reaches).
    fn transfer(&mut self, link: u32, span: Span, remote: Remote, is_filled: bool, token: Token) -> Result<()>;

    /// Registers `to` and reads into it. Gives the registration, unless that fails.
    ///
    /// # Safety
    /// Until the registration is dropped, the bytes must stay writable and no reference may cover them.
    unsafe fn read_in_place(
        &mut self,
        link: u32,
        to: ViewMut<'_>,
        from: Remote,
        token: Token,
    ) -> Result<Option<Registration>>;

    fn post_atomic(&mut self, link: u32, atomic: Atomic, word: Remote, token: Option<Token>) -> Result<Status>;

    fn fetch_atomic(&mut self, link: u32, atomic: Atomic, word: Remote, token: Token) -> Result<()>;
}
