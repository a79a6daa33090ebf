//! `ucp_datatype_t`: from a C buffer, count and datatype to a [`Buffer`].

use std::mem::MaybeUninit;
use std::{ptr, slice};

use ucp::Buffer;
use ucp::raw::RawDestination;

use super::generic::{Cursor, Generic};
use super::gpu;
use crate::abi::*;
use crate::status::{Result, invalid, unsupported};

/// `ucp_dt_make_contig(1)`, which applies when a call names no datatype.
pub(crate) const BYTES: u64 = 1 << UCP_DATATYPE_SHIFT;

/// A class that UCX does not have, for contiguous GPU memory. Nothing that wants the host's takes it for contiguous.
const ON_GPU: u64 = 6;

/// An iov of up to this many bytes is cheaper to copy than to describe. MPICH sends its one-sided operations so, each behind
/// a header. More might not fit the stack of a user-level thread.
const JOINED: usize = 4096 + 256;

/// A buffer as C describes it.
#[derive(Clone, Copy)]
pub(crate) struct Data {
    start: Opaque,
    count: usize,
    datatype: u64,
}

impl Data {
    /// # Safety
    /// The three describe memory that stays, as the C contract says, until the operation completes.
    #[inline]
    pub(crate) unsafe fn new(start: *const std::ffi::c_void, count: usize, datatype: u64) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::located(start, count, datatype, false) }
    }

    /// [`new`](Self::new), for memory that may be known to be the host's.
    ///
    /// # Safety
    /// As for `new`.
    #[inline(always)]
    pub(crate) unsafe fn located(
        start: *const std::ffi::c_void,
        count: usize,
        mut datatype: u64,
        is_on_host: bool,
    ) -> Self {
        #[cold]
        fn locate(start: *const std::ffi::c_void, count: usize, datatype: u64) -> u64 {
            let has_bytes = datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG && datatype != 0 && count > 0;
            if has_bytes && gpu::holds(start) { datatype | ON_GPU } else { datatype }
        }
        if !is_on_host && gpu::is_possible() {
            datatype = locate(start, count, datatype);
        }
        Self { start: start.cast_mut(), count, datatype }
    }

    /// [`new`](Self::new), unless the driver would have to be asked. It makes no call.
    ///
    /// # Safety
    /// As for `new`.
    #[inline(always)]
    pub(crate) unsafe fn if_no_gpu(start: *const std::ffi::c_void, count: usize, datatype: u64) -> Option<Self> {
        (!gpu::is_possible()).then_some(Self { start: start.cast_mut(), count, datatype })
    }

    /// The size of an element, if the data is contiguous, on the host or on a GPU.
    pub(crate) fn element_anywhere(self) -> Option<usize> {
        let is_on_gpu = self.datatype & UCP_DATATYPE_CLASS_MASK == ON_GPU;
        self.element().or(is_on_gpu.then_some((self.datatype >> UCP_DATATYPE_SHIFT) as usize))
    }

    /// Whether any of it is GPU memory.
    #[inline]
    pub(crate) fn is_on_gpu(self) -> bool {
        gpu::is_possible()
            && match self.datatype & UCP_DATATYPE_CLASS_MASK {
                UCP_DATATYPE_IOV if self.count > 0 => {
                    // SAFETY: the promise of `new` covers the entries.
                    let entries = unsafe { slice::from_raw_parts(self.start.cast::<ucp_dt_iov_t>(), self.count) };
                    entries.iter().any(|entry| entry.length > 0 && gpu::holds(entry.buffer))
                }
                class => class == ON_GPU,
            }
    }

    /// The size of an element, if the data is contiguous and the host's.
    #[inline]
    pub(crate) fn element(self) -> Option<usize> {
        (self.datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
            .then_some((self.datatype >> UCP_DATATYPE_SHIFT) as usize)
    }

    /// The bytes, if they are contiguous and their length is sane.
    #[inline]
    pub(crate) fn view<'a>(self) -> Option<ucp::View<'a>> {
        let len = if self.datatype == BYTES { self.count } else { self.element()?.checked_mul(self.count)? };
        if len > isize::MAX as usize {
            return None;
        }
        // SAFETY: the promise of `new`.
        Some(unsafe { ucp::View::from_raw(non_null(self.start, len), len) })
    }

    #[inline]
    pub(crate) fn contiguous(self) -> Option<Buffer> {
        // SAFETY: the promise of `new`.
        self.view().map(|view| unsafe { Buffer::from_raw(view.as_ptr().cast_mut(), view.len()) })
    }

    /// [`view`](Self::view), for a destination.
    #[inline]
    pub(crate) fn raw_destination(self) -> Option<RawDestination> {
        // SAFETY: the promise of `new`.
        self.view().map(|view| unsafe { RawDestination::new(view.as_ptr().cast_mut(), view.len()) })
    }

    /// Shows the bytes to `send`, if there are fewer than `below` and they are contiguous or a short iov. Tells whether that
    /// has sent them.
    #[inline(always)]
    pub(crate) fn try_joined(self, below: usize, send: impl FnOnce(ucp::View<'_>) -> bool) -> bool {
        if self.datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_IOV && self.count > 0 {
            return !self.is_on_gpu() && self.try_iov(below, send);
        }
        self.view().is_some_and(|bytes| bytes.len() < below && send(bytes))
    }

    /// It is an iov of host memory, with at least one entry.
    #[inline(never)]
    fn try_iov(self, below: usize, send: impl FnOnce(ucp::View<'_>) -> bool) -> bool {
        // SAFETY: the promise of `new` covers the entries.
        let entries = unsafe { slice::from_raw_parts(self.start.cast::<ucp_dt_iov_t>(), self.count) };
        let add = |len: usize, entry: &ucp_dt_iov_t| len.checked_add(entry.length).filter(|&len| len <= JOINED);
        let Some(len) = entries.iter().try_fold(0, add).filter(|&len| len < below) else { return false };
        let mut scratch = [MaybeUninit::<u8>::uninit(); JOINED];
        entries.iter().fold(&mut scratch[..], |room, entry| {
            let (place, rest) = room.split_at_mut(entry.length);
            // SAFETY: that promise also covers what the entries point to.
            unsafe { place.as_mut_ptr().cast::<u8>().copy_from(non_null(entry.buffer, entry.length), entry.length) };
            rest
        });
        // SAFETY: the copies have filled `len` bytes.
        send(unsafe { ucp::View::from_raw(scratch.as_ptr().cast(), len) })
    }

    /// What to send.
    #[inline]
    pub(crate) fn source(self) -> Result<Buffer> {
        self.contiguous().map_or_else(|| self.gather(), Ok)
    }

    #[inline(never)]
    fn gather(self) -> Result<Buffer> {
        self.start_pack()?.map_or_else(|| self.vector(), |cursor| cursor.pack(cursor.len()?))
    }

    /// Where to receive. With `growing`, staging takes only as much memory as the message needs.
    #[inline]
    pub(crate) fn destination(self, growing: bool) -> Result<(Buffer, Option<Box<Cursor>>)> {
        self.contiguous().map_or_else(|| self.scatter(growing), |buffer| Ok((buffer, None)))
    }

    #[inline(never)]
    fn scatter(self, growing: bool) -> Result<(Buffer, Option<Box<Cursor>>)> {
        let Some(generic) = self.generic() else { return Ok((self.vector()?, None)) };
        // SAFETY: the promise of `new`.
        let cursor = unsafe { generic.start_unpack(self.start, self.count) }?;
        Ok((cursor.staging(growing)?, Some(Box::new(cursor))))
    }

    /// Copies a message that is at hand into place.
    pub(crate) fn fill(self, bytes: &[u8]) -> Result<Status> {
        let (buffer, cursor) = self.destination(true)?;
        let room = cursor.as_ref().map_or(Ok(buffer.len()), |cursor| cursor.len())?;
        if bytes.len() > room {
            return Ok(UCS_ERR_MESSAGE_TRUNCATED);
        }
        if let Some(cursor) = cursor {
            return Ok(cursor.unpack_bytes(bytes));
        }
        let mut rest = bytes;
        for part in buffer.into_parts().unwrap_or_else(|whole| vec![whole]).iter().filter_map(Buffer::view) {
            let (now, later) = rest.split_at(part.len().min(rest.len()));
            // SAFETY: by the promise of `new`, a destination is writable.
            unsafe { part.as_ptr().cast_mut().copy_from(now.as_ptr(), now.len()) };
            rest = later;
        }
        Ok(UCS_OK)
    }

    /// The number of bytes that a send would carry.
    pub(crate) fn packed_len(self) -> Result<usize> {
        self.start_pack()?.map_or_else(|| self.source().map(|buffer| buffer.len()), |cursor| cursor.len())
    }

    #[inline]
    fn generic(&self) -> Option<&Generic> {
        // SAFETY: the promise of `new` includes a live datatype.
        unsafe { Generic::of(self.datatype) }
    }

    /// Begins to pack, if the datatype is generic.
    #[inline]
    pub(crate) fn start_pack(self) -> Result<Option<Cursor>> {
        // SAFETY: the promise of `new`.
        self.generic().map(|generic| unsafe { generic.start_pack(self.start, self.count) }).transpose()
    }

    /// An iov or GPU memory, or else the reason why the datatype is refused.
    fn vector(self) -> Result<Buffer> {
        match self.datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_IOV if self.count == 0 => Ok(Buffer::empty()),
            // SAFETY: the promise of `new` covers the entries and what they point to.
            UCP_DATATYPE_IOV => unsafe {
                let entries = slice::from_raw_parts(self.start.cast::<ucp_dt_iov_t>(), self.count);
                let entries = entries.iter().filter(|entry| entry.length > 0);
                if self.is_on_gpu() {
                    let part = |entry: &ucp_dt_iov_t| match gpu::holds(entry.buffer) {
                        true => gpu::buffer(entry.buffer, entry.length),
                        false => Ok(Buffer::from_raw(entry.buffer.cast(), entry.length)),
                    };
                    return entries.map(part).collect::<Result<_>>().map(Buffer::parts);
                }
                let mut parts = entries.map(|entry| Buffer::from_raw(entry.buffer.cast(), entry.length));
                Ok(match (parts.next(), parts.next()) {
                    (Some(first), Some(second)) => Buffer::parts([first, second].into_iter().chain(parts).collect()),
                    (only, _) => only.unwrap_or_default(),
                })
            },
            ON_GPU if gpu::is_possible() => {
                let len = self.element_anywhere().map_or(0, |element| element.saturating_mul(self.count));
                // SAFETY: the promise of `new`.
                unsafe { gpu::buffer(self.start, len) }
            }
            UCP_DATATYPE_CONTIG => Err(invalid(format_args!("{} elements do not fit in memory", self.count))),
            _ => Err(unsupported("strided and scatter-gather-list datatypes")),
        }
    }
}

/// C passes null for no bytes, which Rust does not allow even then.
#[inline]
fn non_null(start: Opaque, len: usize) -> *const u8 {
    if len == 0 { ptr::dangling() } else { start.cast() }
}
