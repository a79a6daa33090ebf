//! What a driver has if a device makes puts, gets and atomics by itself.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ucs::{Result, View, ViewMut};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::dmabuf::{Dmabuf, DmabufCache, DmabufRange, Exposure};
use super::payload::Payload;
use crate::memory::{Atomic, Block, Region, RemoteKey, Span};
use crate::types::{Status, Token};

/// A place in a peer's registered memory.
#[derive(Clone, Copy)]
pub(crate) struct Remote {
    pub address: u64,
    pub rkey: u32,
}

/// A buffer that our device can work on where it lies. Its pages may stay pinned until this is dropped.
pub struct Registered {
    pub(super) address: u64,
    pub(super) lkey: u32,
    pub(super) is_filled: bool,
    pub(super) longest: usize,
    pub(super) registration: Arc<dyn Send + Sync>,
    /// The local key and the registration for each further port, if the buffer may be striped.
    pub(super) further: Vec<Option<(u32, Arc<dyn Send + Sync>)>>,
}

impl Registered {
    /// The most bytes in one block.
    pub fn longest(&self) -> usize {
        self.longest
    }
}

impl fmt::Debug for Registered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Registered({:#x})", self.address)
    }
}

/// A read or a claim that is under way.
#[derive(Debug)]
pub struct Reading {
    bytes: usize,
    /// Present if later frames may pass it. They do not once it is set.
    is_awaited: Option<Arc<AtomicBool>>,
}

impl Reading {
    pub(crate) fn new(bytes: usize) -> Self {
        Self { bytes, is_awaited: None }
    }

    pub(super) fn unordered(bytes: usize, is_awaited: Arc<AtomicBool>) -> Self {
        Self { bytes, is_awaited: Some(is_awaited) }
    }

    /// How many leading bytes of the destination are being read.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Keeps what is sent on its endpoint from now on behind it, for a caller who may answer the peer before its end.
    pub fn abandon(&self) {
        // Relaxed: the interface's owner both sets it and reads it.
        self.is_awaited.iter().for_each(|is_awaited| is_awaited.store(true, Ordering::Relaxed));
    }
}

/// A buffer that the peer's device may read once it has claimed it. Send it the [bytes](Self::to_bytes).
///
/// A word of the lender's settles who comes first. While the loan is open it holds `open`. A claim adds one to that, and
/// a withdrawal two, each by compare-and-swap. The word only rises, so a late claim cannot win its next loan.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Loan {
    address: U64,
    rkey: U32,
    word: U64,
    word_rkey: U32,
    open: U64,
}

impl Loan {
    /// The length of a packed loan.
    pub const LEN: usize = 32;

    pub(super) fn new(bytes: Remote, word: Remote, open: u64) -> Self {
        let (address, rkey) = (bytes.address.into(), bytes.rkey.into());
        Self { address, rkey, word: word.address.into(), word_rkey: word.rkey.into(), open: open.into() }
    }

    /// Packs it.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        zerocopy::transmute!(self)
    }

    /// Reads what the peer packed.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        zerocopy::transmute!(bytes)
    }

    /// Whether a claim that found `value` has won, or an earlier one has.
    pub fn is_won(&self, value: u64) -> bool {
        value.wrapping_sub(self.open.get()) <= 1
    }

    pub(crate) fn at(&self, offset: u64) -> Remote {
        Remote { address: self.address.get().wrapping_add(offset), rkey: self.rkey.get() }
    }

    pub(crate) fn word(&self) -> Remote {
        Remote { address: self.word.get(), rkey: self.word_rkey.get() }
    }

    pub(super) fn open(&self) -> u64 {
        self.open.get()
    }

    pub(super) fn claim(&self) -> Atomic {
        Atomic::compare_swap(self.open(), self.open().wrapping_add(1))
    }

    pub(super) fn withdrawal(&self) -> Atomic {
        Atomic::compare_swap(self.open(), self.open().wrapping_add(2))
    }
}

/// The lender's side of a [`Loan`]. Once it is dropped, the peer reads no more: a loan that is open is withdrawn, and
/// one that is claimed and not [settled](Self::settle) fails its endpoint.
pub trait Lending: Send {
    /// What to send to the peer.
    fn loan(&self) -> Loan;

    /// Whether the peer has claimed it, and may be reading.
    fn is_claimed(&self) -> bool;

    /// Makes every later claim fail. False if one has come first.
    fn withdraw(&mut self) -> bool;

    /// Notes the peer's word that it will neither claim nor read any more.
    fn settle(&mut self);
}

/// Behind [`Capabilities::DEVICE_RMA`](crate::Capabilities::DEVICE_RMA). A link's requests and frames keep one order,
/// but for the claims and reads of messages.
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
    fn transfer(
        &mut self,
        link: u32,
        span: Span,
        remote: (Remote, &RemoteKey),
        is_filled: bool,
        token: Token,
    ) -> Result<()>;

    /// Finds or makes a registration of a buffer, if that costs less than to copy `moved` of its bytes.
    fn register(&mut self, link: u32, bytes: View<'_>, is_filled: bool, moved: usize) -> Option<Registered>;

    /// Reads or writes as many blocks as there is room for, at offsets from `region`. It is done if all were empty.
    ///
    /// # Safety
    /// As for [`DeviceOperations::move_in_place`](crate::raw::DeviceOperations::move_in_place).
    unsafe fn move_in_place(
        &mut self,
        link: u32,
        local: &Registered,
        region: (Remote, &RemoteKey),
        blocks: &mut dyn Iterator<Item = Block>,
        token: Token,
    ) -> Result<Status>;

    /// Starts to fill a buffer that is not empty, and gives how much of it. `None` if it is long and cannot be registered.
    /// A place with no key is a loan's.
    ///
    /// # Safety
    /// As for `move_in_place`.
    unsafe fn read_in_place(
        &mut self,
        link: u32,
        to: ViewMut<'_>,
        from: (Remote, Option<&RemoteKey>),
        token: Token,
    ) -> Result<Option<Reading>>;

    /// The same, for `len` bytes of a dmabuf.
    ///
    /// # Safety
    /// As for `move_in_place`.
    unsafe fn read_into_dmabuf(
        &mut self,
        link: u32,
        to: DmabufRange,
        len: usize,
        from: Remote,
        token: Token,
    ) -> Result<usize>;

    /// Ends a link at once if the device still works on a buffer of those three calls.
    fn take_back(&mut self, link: u32);

    fn register_dmabuf(
        &mut self,
        cache: &DmabufCache,
        is_filled: bool,
        export: &dyn Fn() -> Result<Dmabuf>,
    ) -> Result<DmabufRange>;

    fn expose_dmabuf(&mut self, link: u32, from: DmabufRange, len: usize) -> Option<Exposure>;

    /// Whether [`lend`](Self::lend) is worth trying. It registers nothing.
    fn can_lend(&self, bytes: View<'_>) -> bool;

    fn lend(&mut self, link: u32, bytes: View<'_>) -> Option<Box<dyn Lending>>;

    fn claim(&mut self, link: u32, loan: &Loan, token: Token) -> Result<()>;

    /// Has a region's keys register it only with the ports by which this link's peer reads.
    fn limit_key(&mut self, link: u32, region: &Region);

    fn post_atomic(&mut self, link: u32, atomic: Atomic, word: Remote, token: Option<Token>) -> Result<Status>;

    fn fetch_atomic(&mut self, link: u32, atomic: Atomic, word: Remote, token: Token) -> Result<()>;
}
