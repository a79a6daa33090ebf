//! Memory that an operation owns while it is in flight.

mod copy;
mod handle;
mod owner;
mod raw;
mod staging;

use std::any::{Any, TypeId};
use std::fmt;
use std::sync::Arc;

use ucs::{Result, View, ViewMut, error};
use uct::Span;

use self::handle::Handle;
use self::owner::Owner;
use self::raw::Raw;
pub use self::raw::RawDestination;
pub(crate) use self::staging::{COPIES, Layout, Staged, Staging, revoked};
use crate::{GpuBuffer, Memory};

/// Data that is not contiguous, as a sequence of packed bytes. The other side may use any kind of buffer.
///
/// Pieces come in rising order and may end anywhere, even inside an element. After a sender has
/// cancelled, a receive starts again from offset zero. An error or a panic fails the operation.
///
/// A receive also keeps a copy of the packed bytes in its [`Buffer`], so that dropping it loses no message.
pub trait Datatype: Any + Send {
    /// The number of packed bytes to send, or that can be received.
    fn packed_len(&self) -> usize;

    /// Fills `out` with the packed bytes from `offset` on.
    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<()> {
        Err(error!(Unsupported, "the datatype cannot pack {} bytes at {offset}", out.len()))
    }

    /// Takes the packed bytes that begin at `offset`.
    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        Err(error!(Unsupported, "the datatype cannot unpack {} bytes at {offset}", bytes.len()))
    }
}

/// The source or destination of an operation, which hands it back in its [`Outcome`](crate::Outcome).
///
/// A `Vec<u8>` (all of its length), a [`Span`], a [`GpuBuffer`] and a `Box<[T]>` of plain values convert into one, and for sending an
/// `Arc<[u8]>`. So do `BytesMut` and `Bytes`, with the feature `bytes`. [`from_owner`](Self::from_owner) takes any other owner.
/// Nothing borrowed does, because forgetting the request would end the borrow and not the transfer:
///
/// ```compile_fail
/// fn receive(worker: &mut ucp::Worker) {
///     let mut bytes = [0; 8];
///     std::mem::forget(worker.tag_recv(1, &mut bytes[..]));
/// }
/// ```
pub struct Buffer(Handle);

const _: () = assert!(size_of::<Option<Buffer>>() == 16);

enum Kind {
    Raw(Raw),
    Vec(Vec<u8>),
    Span(Span),
    Shared(Arc<[u8]>),
    Owned(TypeId, Owner),
    Growing {
        bytes: Vec<u8>,
        limit: usize,
    },
    /// `ends` has the packed offset at which each part ends.
    Parts {
        parts: Vec<Buffer>,
        ends: Vec<usize>,
        is_on_gpu: bool,
    },
    Gpu(GpuBuffer),
    /// Stands for another buffer while its request lasts. No user sees one.
    Staged(Staged),
    Packed {
        datatype: Box<dyn Datatype>,
        len: usize,
        received: Vec<u8>,
    },
}

impl Kind {
    #[inline(never)]
    fn len(&self) -> usize {
        match self {
            Self::Parts { ends, .. } => ends.last().copied().unwrap_or(0),
            Self::Packed { len, .. } => *len,
            Self::Gpu(memory) => memory.len(),
            Self::Staged(job) => job.len(),
            _ => self.view().map_or(0, View::len),
        }
    }

    #[inline]
    fn view(&self) -> Option<View<'_>> {
        Some(match self {
            // SAFETY: the caller of `from_raw` promised it.
            Self::Raw(Raw(start, len)) => unsafe { View::from_raw(*start, *len) },
            Self::Vec(bytes) | Self::Growing { bytes, .. } => bytes.into(),
            Self::Span(span) => span.view().into_view(),
            Self::Shared(bytes) => bytes.into(),
            Self::Owned(_, owner) => owner.view(),
            Self::Parts { .. } | Self::Packed { .. } | Self::Gpu(_) | Self::Staged(_) => return None,
        })
    }

    #[inline]
    fn view_mut(&mut self) -> Option<ViewMut<'_>> {
        match self {
            // SAFETY: the caller of `from_raw` promised it for a destination.
            Self::Raw(Raw(start, len)) => Some(unsafe { ViewMut::from_raw(*start, *len) }),
            Self::Vec(bytes) | Self::Growing { bytes, .. } => Some(bytes.into()),
            Self::Span(span) => Some(span.view()),
            Self::Owned(_, owner) => owner.view_mut(),
            Self::Shared(_) | Self::Parts { .. } | Self::Packed { .. } | Self::Gpu(_) | Self::Staged(_) => None,
        }
    }

    #[inline(never)]
    fn check_writable(&self) -> Result<()> {
        match self {
            Self::Shared(_) => Err(read_only()),
            Self::Owned(_, owner) if !owner.is_writable() => Err(read_only()),
            Self::Parts { parts, .. } => parts.iter().try_for_each(Buffer::check_writable),
            _ => Ok(()),
        }
    }
}

impl Buffer {
    #[inline(always)]
    fn new(kind: Kind) -> Self {
        Self(Handle::new(kind))
    }

    /// No bytes.
    pub const fn empty() -> Self {
        Self(Handle::EMPTY)
    }

    /// Wraps memory whose lifetime the caller manages.
    ///
    /// # Safety
    /// `len` bytes at `start` must stay readable, and for a destination writable, until the operation's
    /// outcome has been taken or its worker has been dropped, and whenever the buffer is used again. Meanwhile
    /// no Rust reference may cover a destination, and no `&mut` a source.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self(Handle::raw(start, len))
    }

    /// Receives a message of unknown size: `bytes` is resized to fit it, up to `limit` bytes.
    pub fn growing(bytes: Vec<u8>, limit: usize) -> Self {
        Self::new(Kind::Growing { bytes, limit })
    }

    /// Scatter or gather: the parts, one after the other.
    pub fn parts(parts: Vec<Buffer>) -> Self {
        let mut end = 0usize;
        let ends = parts.iter().map(|part| {
            end = end.saturating_add(part.len());
            end
        });
        Self::new(Kind::Parts { ends: ends.collect(), is_on_gpu: parts.iter().any(Self::is_on_gpu), parts })
    }

    /// Data that the user packs and unpacks.
    pub fn packed(datatype: impl Datatype) -> Self {
        Self::new(Kind::Packed { len: datatype.packed_len(), datatype: Box::new(datatype), received: Vec::new() })
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.boxed().map_or(self.0.short_len(), Kind::len)
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The vector, if it was made from one or by [`growing`](Self::growing).
    #[inline]
    pub fn into_vec(self) -> Result<Vec<u8>, Self> {
        match self.0.into_kind() {
            Kind::Vec(bytes) | Kind::Growing { bytes, .. } => Ok(bytes),
            kind => Err(Self::new(kind)),
        }
    }

    /// The span, if it was made from one.
    #[inline]
    pub fn into_span(self) -> Result<Span, Self> {
        match self.0.into_kind() {
            Kind::Span(span) => Ok(span),
            kind => Err(Self::new(kind)),
        }
    }

    /// The GPU memory, if it was made from that.
    pub fn into_gpu(self) -> Result<GpuBuffer, Self> {
        match self.0.into_kind() {
            Kind::Gpu(memory) => Ok(memory),
            kind => Err(Self::new(kind)),
        }
    }

    /// What was given to [`parts`](Self::parts).
    pub fn into_parts(self) -> Result<Vec<Buffer>, Self> {
        match self.0.into_kind() {
            Kind::Parts { parts, .. } => Ok(parts),
            kind => Err(Self::new(kind)),
        }
    }

    /// What was given to [`packed`](Self::packed).
    pub fn into_datatype<T: Datatype>(self) -> Result<T, Self> {
        match self.0.into_kind() {
            Kind::Packed { datatype, .. } if (&*datatype as &dyn Any).is::<T>() => {
                Ok(*(datatype as Box<dyn Any>).downcast().expect("the type was checked"))
            }
            kind => Err(Self::new(kind)),
        }
    }

    /// The bytes, if they are contiguous and in the host's memory.
    #[inline(always)]
    pub fn view(&self) -> Option<View<'_>> {
        match self.0.boxed() {
            Some(kind) => kind.view(),
            None => self.short(),
        }
    }

    /// The bytes of a plain source that is not very long.
    #[inline(always)]
    pub(crate) fn short(&self) -> Option<View<'_>> {
        // SAFETY: the handle owns the bytes, or the caller of `from_raw` promised them.
        self.0.boxed().is_none().then(|| unsafe { View::from_raw(self.0.short_start(), self.0.short_len()) })
    }

    /// The bytes, if they are contiguous and may be written.
    #[inline(always)]
    pub(crate) fn view_mut(&mut self) -> Option<ViewMut<'_>> {
        if self.0.is_short_destination() { self.short_mut() } else { self.0.boxed_mut()?.view_mut() }
    }

    /// The bytes of a plain destination that is not very long. A message does not change its length.
    #[inline(always)]
    pub(crate) fn short_mut(&mut self) -> Option<ViewMut<'_>> {
        // SAFETY: the handle owns a vector or a span, or the caller of `from_raw` promised it for a destination.
        self.0.is_short_destination().then(|| unsafe { ViewMut::from_raw(self.0.short_start(), self.0.short_len()) })
    }

    /// Refuses a buffer that cannot be a destination, before it takes a message that would then be lost.
    #[inline(always)]
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.0.is_short_destination() {
            return Ok(());
        }
        self.0.boxed().map_or_else(|| Err(read_only()), Kind::check_writable)
    }

    /// The innermost part that holds the byte at `offset`, and the offset at which it begins. A buffer that has no such
    /// part gives itself.
    pub(crate) fn part_at(&mut self, offset: usize) -> (usize, &mut Self) {
        if !matches!(self.0.boxed(), Some(Kind::Parts { .. })) || offset >= self.len() {
            return (0, self);
        }
        let Some(Kind::Parts { parts, ends, .. }) = self.0.boxed_mut() else { unreachable!("it was checked above") };
        let index = ends.partition_point(|&end| end <= offset);
        let start = ends[..index].last().copied().unwrap_or(0);
        let (within, part) = parts[index].part_at(offset - start);
        (start + within, part)
    }

    /// Whether it is plain memory that may be written, and is not very long.
    #[inline(always)]
    pub(crate) fn is_short_destination(&self) -> bool {
        self.0.is_short_destination()
    }

    /// Whether any of its bytes are on a GPU, so that it has to be [staged](Staging::bind).
    #[inline]
    pub(crate) fn is_on_gpu(&self) -> bool {
        match self.0.boxed() {
            Some(Kind::Gpu(memory)) => !memory.is_empty(),
            Some(Kind::Parts { is_on_gpu, .. }) => *is_on_gpu,
            _ => false,
        }
    }

    fn gpu(&self) -> Option<&GpuBuffer> {
        if let Some(Kind::Gpu(memory)) = self.0.boxed() { Some(memory) } else { None }
    }

    #[inline]
    pub(crate) fn staged(&self) -> Option<&Staged> {
        if let Some(Kind::Staged(job)) = self.0.boxed() { Some(job) } else { None }
    }

    /// Whether it is this borrowed memory, or stands for a job on it.
    pub(crate) fn borrows(&self, memory: View<'_>) -> bool {
        let is_same = |bytes: View<'_>| !bytes.is_empty() && bytes.as_ptr() == memory.as_ptr();
        self.staged().map_or_else(|| self.is_raw() && self.view().is_some_and(is_same), |job| job.borrows(memory))
    }

    pub(crate) fn is_raw(&self) -> bool {
        self.0.with(|kind| matches!(kind, Kind::Raw(_)))
    }

    /// Shows the span, if it was made from one.
    pub(crate) fn with_span<T>(&self, look: impl FnOnce(Option<&Span>) -> T) -> T {
        self.0.with(|kind| look(if let Kind::Span(span) = kind { Some(span) } else { None }))
    }

    pub(crate) fn memory(&self) -> Memory {
        self.0.with(|kind| match kind {
            Kind::Span(span) if span.region().is_allocated() => Memory::Allocated,
            Kind::Parts { .. } | Kind::Packed { .. } | Kind::Gpu(_) | Kind::Staged(_) => Memory::Scattered,
            _ => Memory::Ordinary,
        })
    }

    /// The most bytes that it can receive.
    pub(crate) fn capacity(&self) -> usize {
        if let Some(Kind::Growing { limit, .. }) = self.0.boxed() { *limit } else { self.len() }
    }

    /// Gets ready to receive `len` bytes, and gives how many of them fit.
    pub(crate) fn prepare(&mut self, len: usize) -> Result<usize> {
        let len = len.min(self.capacity());
        if let Some(Kind::Growing { bytes, .. }) = self.0.boxed_mut() {
            let more = len.saturating_sub(bytes.len());
            bytes.try_reserve_exact(more).map_err(|_| error!(Exhausted, "no memory for a message of {len} bytes"))?;
            bytes.resize(len, 0);
        }
        Ok(len)
    }
}

#[cold]
fn read_only() -> ucs::Error {
    error!(InvalidArgument, "a shared buffer cannot receive")
}

impl Default for Buffer {
    #[inline]
    fn default() -> Self {
        Self::empty()
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Self::new(Kind::Vec(bytes))
    }
}

impl From<Span> for Buffer {
    #[inline]
    fn from(span: Span) -> Self {
        Self::new(Kind::Span(span))
    }
}

impl From<GpuBuffer> for Buffer {
    fn from(memory: GpuBuffer) -> Self {
        Self::new(Kind::Gpu(memory))
    }
}

impl From<Arc<[u8]>> for Buffer {
    fn from(bytes: Arc<[u8]>) -> Self {
        Self::new(Kind::Shared(bytes))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
