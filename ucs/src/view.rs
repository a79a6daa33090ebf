//! Bytes that a peer may change at any time.
//!
//! Another process, a device or another thread can write such memory while we copy it, so it is
//! never a `&[u8]`. Rust's memory model has no per-byte atomic copy and leaves a racing plain copy
//! undefined; it does not speak of other processes at all. We rely on what compilers and processors
//! do: the copy stands between two compiler barriers, so it is made once and its result is never
//! re-read from the source. A race then gives a mixture of old and new bytes and nothing worse.
//! The model likewise leaves open racing atomics of different widths on one word; processors make each atomic.
//! Copies give no ordering: use a flush, a message or an atomic for that.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::copy::{copy, copy_past_cache};
use crate::{Result, error};

/// Bytes to read, which may change meanwhile. Any `&[u8]` converts into one.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    start: *const u8,
    len: usize,
    _memory: PhantomData<&'a [u8]>,
}

/// Bytes to write, which others may read or write meanwhile. Any `&mut [u8]` converts into one.
#[derive(Debug)]
pub struct ViewMut<'a> {
    start: *mut u8,
    len: usize,
    _memory: PhantomData<&'a mut [u8]>,
}

impl<'a> View<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self { start: ptr::dangling(), len: 0, _memory: PhantomData };

    /// Wraps raw memory.
    ///
    /// # Safety
    /// `len` bytes at `start` must be readable for `'a`, and no `&mut` may cover them.
    #[inline]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, _memory: PhantomData }
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The part that begins at `offset` and has at most `len` bytes. It is cut at the end of the view.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start.wrapping_add(offset), len: len.min(self.len - offset), _memory: PhantomData }
    }

    /// Appends a copy of the bytes to `vec`.
    #[inline]
    pub fn append_to(self, vec: &mut Vec<u8>) {
        vec.reserve(self.len);
        // SAFETY: the vector has room for the bytes, and the copy initialises them.
        unsafe {
            copy(self.start, vec.as_mut_ptr().add(vec.len()), self.len);
            vec.set_len(vec.len() + self.len);
        }
    }

    /// A copy of the bytes.
    pub fn to_vec(self) -> Vec<u8> {
        let mut vec = Vec::new();
        self.append_to(&mut vec);
        vec
    }
}

impl<'a> ViewMut<'a> {
    /// Wraps raw memory.
    ///
    /// # Safety
    /// `len` bytes at `start` must be readable and writable for `'a`, and no reference may cover them.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self { start, len, _memory: PhantomData }
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The same bytes, for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { start: self.start, len: self.len, _memory: PhantomData }
    }

    /// The same bytes, to read.
    #[inline]
    pub fn into_view(self) -> View<'a> {
        View { start: self.start, len: self.len, _memory: PhantomData }
    }

    /// The part that begins at `offset` and has at most `len` bytes. It is cut at the end of the view.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        let View { start, len, .. } = self.into_view().part(offset, len);
        Self { start: start.cast_mut(), len, _memory: PhantomData }
    }

    /// Copies as much of `source` as fits to the start of this view, and returns the count.
    #[inline(always)]
    pub fn copy_from(&mut self, source: View<'_>) -> usize {
        let len = self.len.min(source.len);
        // SAFETY: both views are valid for `len` bytes.
        unsafe { copy(source.start, self.start, len) };
        len
    }

    /// [`copy_from`](Self::copy_from), with stores that go past the cache where the processor has fast ones.
    #[doc(hidden)]
    pub fn copy_uncached_from(&mut self, source: View<'_>) -> usize {
        let len = self.len.min(source.len);
        // SAFETY: both views are valid for `len` bytes.
        unsafe { copy_past_cache(source.start, self.start, len) };
        len
    }

    /// The 32-bit word at `offset`, which must be naturally aligned.
    #[inline]
    pub fn word32(self, offset: usize) -> Result<&'a AtomicU32> {
        // SAFETY: the word is aligned and lies in the view, which is writable for `'a`.
        self.word(offset).map(|word| unsafe { AtomicU32::from_ptr(word) })
    }

    /// The 64-bit word at `offset`, which must be naturally aligned.
    #[inline]
    pub fn word64(self, offset: usize) -> Result<&'a AtomicU64> {
        // SAFETY: the word is aligned and lies in the view, which is writable for `'a`.
        self.word(offset).map(|word| unsafe { AtomicU64::from_ptr(word) })
    }

    #[inline]
    fn word<T>(self, offset: usize) -> Result<*mut T> {
        #[cold]
        fn refusal(offset: usize, size: usize, len: usize) -> crate::Error {
            if offset > len || size > len - offset {
                return error!(OutOfBounds, "a {size}-byte word at offset {offset} of {len} bytes");
            }
            error!(Misaligned, "a {size}-byte word at offset {offset}")
        }
        let (size, word) = (size_of::<T>(), self.start.wrapping_add(offset));
        if offset <= self.len && size <= self.len - offset && word.addr().is_multiple_of(size) {
            return Ok(word.cast());
        }
        Err(refusal(offset, size, self.len))
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for View<'a> {
    #[inline]
    fn from(bytes: &'a T) -> Self {
        let bytes = bytes.as_ref();
        Self { start: bytes.as_ptr(), len: bytes.len(), _memory: PhantomData }
    }
}

impl<'a, T: AsMut<[u8]> + ?Sized> From<&'a mut T> for ViewMut<'a> {
    #[inline]
    fn from(bytes: &'a mut T) -> Self {
        let bytes = bytes.as_mut();
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), _memory: PhantomData }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_is_cut_at_the_end() {
        assert_eq!(View::from(b"abcd").part(2, usize::MAX).to_vec(), b"cd");
        assert!(View::from(b"abcd").part(usize::MAX, 1).is_empty());
    }
}
