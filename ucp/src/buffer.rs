//! Memory that an operation owns while it is in flight.

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ucs::{Result, View, ViewMut, error};
use uct::Span;

use crate::Memory;

/// Data that is not contiguous, as a sequence of packed bytes. The other side may use any kind of buffer.
///
/// Pieces come in rising order and may end anywhere, even inside an element. After a sender has
/// cancelled, a receive starts again from offset zero. An error or a panic fails the operation.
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
/// A `Vec<u8>` (all of its length), a [`Span`] and, for sending, an `Arc<[u8]>` convert into one.
/// Nothing borrowed does, because forgetting the request would end the borrow and not the transfer:
///
/// ```compile_fail
/// fn receive(worker: &mut ucp::Worker) {
///     let mut bytes = [0; 8];
///     std::mem::forget(worker.tag_recv(1, &mut bytes[..]));
/// }
/// ```
pub struct Buffer(Kind);

// A plain tag is quicker to read than one hidden in a vector's capacity.
#[repr(u64)]
enum Kind {
    Raw(Raw),
    Vec(Vec<u8>),
    Span(Span),
    Shared(Arc<[u8]>),
    Other(Box<Other>),
}

enum Other {
    Growing {
        bytes: Vec<u8>,
        limit: usize,
    },
    /// `ends` has the packed offset at which each part ends.
    Parts {
        parts: Vec<Buffer>,
        ends: Vec<usize>,
    },
    Packed {
        datatype: Box<dyn Datatype>,
        len: usize,
    },
}

struct Raw(*mut u8, usize);

// SAFETY: the caller of `from_raw` gave up the memory, to whichever thread has the buffer.
unsafe impl Send for Raw {}

/// The bytes that pass through the stack at a time, between a datatype and memory that a peer may write.
const CHUNK: usize = 4096;

impl Buffer {
    /// No bytes.
    pub const fn empty() -> Self {
        Self(Kind::Raw(Raw(std::ptr::dangling_mut(), 0)))
    }

    /// Wraps memory whose lifetime the caller manages.
    ///
    /// # Safety
    /// `len` bytes at `start` must stay readable, and for a destination writable, until the operation's
    /// outcome has been taken or its worker has been dropped, and whenever the buffer is used again. Meanwhile
    /// no Rust reference may cover a destination, and no `&mut` a source.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self(Kind::Raw(Raw(start, len)))
    }

    /// Receives a message of unknown size: `bytes` is resized to fit it, up to `limit` bytes.
    pub fn growing(bytes: Vec<u8>, limit: usize) -> Self {
        Self(Kind::Other(Box::new(Other::Growing { bytes, limit })))
    }

    /// Scatter or gather: the parts, one after the other.
    pub fn parts(parts: Vec<Buffer>) -> Self {
        let mut end = 0usize;
        let ends = parts.iter().map(|part| {
            end = end.saturating_add(part.len());
            end
        });
        Self(Kind::Other(Box::new(Other::Parts { ends: ends.collect(), parts })))
    }

    /// Data that the user packs and unpacks.
    pub fn packed(datatype: impl Datatype) -> Self {
        Self(Kind::Other(Box::new(Other::Packed { len: datatype.packed_len(), datatype: Box::new(datatype) })))
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Kind::Other(other) => match &**other {
                Other::Growing { bytes, .. } => bytes.len(),
                Other::Parts { ends, .. } => ends.last().copied().unwrap_or(0),
                Other::Packed { len, .. } => *len,
            },
            _ => self.view().map_or(0, View::len),
        }
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The vector, if it was made from one or by [`growing`](Self::growing).
    pub fn into_vec(self) -> Result<Vec<u8>, Self> {
        match self.0 {
            Kind::Vec(bytes) => Ok(bytes),
            kind => {
                Self(kind).unbox(|other| if let Other::Growing { bytes, .. } = other { Ok(bytes) } else { Err(other) })
            }
        }
    }

    /// The span, if it was made from one.
    #[inline]
    pub fn into_span(self) -> Result<Span, Self> {
        if let Kind::Span(span) = self.0 { Ok(span) } else { Err(self) }
    }

    /// What was given to [`parts`](Self::parts).
    pub fn into_parts(self) -> Result<Vec<Buffer>, Self> {
        self.unbox(|other| if let Other::Parts { parts, .. } = other { Ok(parts) } else { Err(other) })
    }

    /// What was given to [`packed`](Self::packed).
    pub fn into_datatype<T: Datatype>(self) -> Result<T, Self> {
        self.unbox(|other| match other {
            Other::Packed { datatype, .. } if (&*datatype as &dyn Any).is::<T>() => {
                Ok(*(datatype as Box<dyn Any>).downcast().expect("the type was checked"))
            }
            other => Err(other),
        })
    }

    fn unbox<T>(self, pick: impl FnOnce(Other) -> Result<T, Other>) -> Result<T, Self> {
        let Kind::Other(other) = self.0 else { return Err(self) };
        pick(*other).map_err(|other| Self(Kind::Other(Box::new(other))))
    }

    /// The bytes, if they are contiguous.
    #[inline(always)]
    pub fn view(&self) -> Option<View<'_>> {
        Some(match &self.0 {
            // SAFETY: the caller of `from_raw` promised it.
            Kind::Raw(Raw(start, len)) => unsafe { View::from_raw(*start, *len) },
            Kind::Vec(bytes) => bytes.into(),
            Kind::Span(span) => span.view().into_view(),
            Kind::Shared(bytes) => bytes.into(),
            Kind::Other(other) => match &**other {
                Other::Growing { bytes, .. } => bytes.into(),
                _ => return None,
            },
        })
    }

    /// The bytes, if they are contiguous and may be written.
    #[inline(always)]
    pub(crate) fn view_mut(&mut self) -> Option<ViewMut<'_>> {
        match self.0 {
            Kind::Other(ref mut other) => match &mut **other {
                Other::Growing { bytes, .. } => Some(bytes.into()),
                _ => None,
            },
            _ => self.fixed_mut(),
        }
    }

    /// The bytes of a plain destination, whose length a message does not change.
    #[inline(always)]
    pub(crate) fn fixed_mut(&mut self) -> Option<ViewMut<'_>> {
        match &mut self.0 {
            // SAFETY: the caller of `from_raw` promised it for a destination.
            Kind::Raw(Raw(start, len)) => Some(unsafe { ViewMut::from_raw(*start, *len) }),
            Kind::Vec(bytes) => Some(bytes.into()),
            Kind::Span(span) => Some(span.view()),
            Kind::Shared(_) | Kind::Other(_) => None,
        }
    }

    /// Refuses a buffer that cannot be a destination, before it takes a message that would then be lost.
    #[inline(always)]
    pub(crate) fn check_writable(&self) -> Result<()> {
        if matches!(self.0, Kind::Shared(_)) { Err(read_only()) } else { Ok(()) }
    }

    pub(crate) fn is_raw(&self) -> bool {
        matches!(self.0, Kind::Raw(_))
    }

    pub(crate) fn span(&self) -> Option<&Span> {
        if let Kind::Span(span) = &self.0 { Some(span) } else { None }
    }

    pub(crate) fn memory(&self) -> Memory {
        match (self.span(), self.view()) {
            (Some(span), _) if span.region().is_allocated() => Memory::Allocated,
            (_, Some(_)) => Memory::Ordinary,
            (_, None) => Memory::Scattered,
        }
    }

    /// The most bytes that it can receive.
    pub(crate) fn capacity(&self) -> usize {
        match &self.0 {
            Kind::Other(other) => {
                if let Other::Growing { limit, .. } = **other {
                    limit
                } else {
                    self.len()
                }
            }
            _ => self.len(),
        }
    }

    /// Gets ready to receive `len` bytes, and gives how many of them fit.
    pub(crate) fn prepare(&mut self, len: usize) -> Result<usize> {
        let len = len.min(self.capacity());
        if let Kind::Other(other) = &mut self.0
            && let Other::Growing { bytes, .. } = &mut **other
        {
            let more = len.saturating_sub(bytes.len());
            bytes.try_reserve_exact(more).map_err(|_| error!(Exhausted, "no memory for a message of {len} bytes"))?;
            bytes.resize(len, 0);
        }
        Ok(len)
    }

    /// Fills `out` with the bytes from `offset` on. The range lies within the buffer.
    pub(crate) fn read(&mut self, offset: usize, mut out: ViewMut<'_>) -> Result<()> {
        if let Some(bytes) = self.view() {
            out.copy_from(bytes.part(offset, usize::MAX));
            return Ok(());
        }
        self.in_pieces(offset, out.len(), |piece, at, done, len| match piece {
            Piece::Part(part) => part.read(at, out.reborrow().part(done, len)),
            Piece::Packed(datatype, chunk) => {
                datatype.pack(at, chunk).map(|()| _ = out.reborrow().part(done, len).copy_from((&*chunk).into()))
            }
        })
    }

    /// Stores `bytes` from `offset` on. The range lies within the buffer.
    pub(crate) fn write(&mut self, offset: usize, bytes: View<'_>) -> Result<()> {
        if let Some(out) = self.view_mut() {
            out.part(offset, usize::MAX).copy_from(bytes);
            return Ok(());
        }
        self.in_pieces(offset, bytes.len(), |piece, at, done, len| match piece {
            Piece::Part(part) => part.write(at, bytes.part(done, len)),
            Piece::Packed(datatype, chunk) => {
                ViewMut::from(&mut *chunk).copy_from(bytes.part(done, len));
                datatype.unpack(at, chunk)
            }
        })
    }

    /// Calls `visit` with each piece of a range, its offset in that piece, the bytes before it, and its length.
    fn in_pieces(
        &mut self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(Piece<'_>, usize, usize, usize) -> Result<()>,
    ) -> Result<()> {
        let Kind::Other(other) = &mut self.0 else {
            return Err(read_only());
        };
        let mut done = 0;
        match &mut **other {
            Other::Parts { parts, ends } => {
                let first = ends.partition_point(|&end| end <= offset);
                for (part, &end) in parts.iter_mut().zip(&*ends).skip(first) {
                    let (left, part_len) = (end - (offset + done), part.len());
                    let count = left.min(len - done);
                    visit(Piece::Part(part), part_len - left, done, count)?;
                    done += count;
                    if done == len {
                        break;
                    }
                }
            }
            Other::Packed { datatype, .. } => {
                let mut chunk = [0; CHUNK];
                while done < len {
                    let count = CHUNK.min(len - done);
                    let piece = Piece::Packed(&mut **datatype, &mut chunk[..count]);
                    // The engine is in mid-step, so a panic must not pass through it.
                    match catch_unwind(AssertUnwindSafe(|| visit(piece, offset + done, done, count))) {
                        Err(_) => return Err(error!(InvalidArgument, "the datatype panicked")),
                        Ok(Err(error)) if error.would_block() => {
                            return Err(error!(InvalidArgument, "a datatype may not block"));
                        }
                        Ok(result) => result?,
                    }
                    done += count;
                }
            }
            Other::Growing { .. } => {}
        }
        Ok(())
    }

    /// A copy of the first `len` bytes, to hand a received message on to another receive.
    pub(crate) fn copy_out(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read(0, (&mut bytes).into()).map(|()| bytes)
    }
}

#[cold]
fn read_only() -> ucs::Error {
    error!(InvalidArgument, "a shared buffer cannot receive")
}

enum Piece<'a> {
    Part(&'a mut Buffer),
    Packed(&'a mut dyn Datatype, &'a mut [u8]),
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
        Self(Kind::Vec(bytes))
    }
}

impl From<Span> for Buffer {
    #[inline]
    fn from(span: Span) -> Self {
        Self(Kind::Span(span))
    }
}

impl From<Arc<[u8]>> for Buffer {
    fn from(bytes: Arc<[u8]>) -> Self {
        Self(Kind::Shared(bytes))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
