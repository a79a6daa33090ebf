//! Bytes that a peer may change at any time, and the one copy routine that touches them.
//!
//! Another process, a device or another thread can write such memory while we copy it, so it is
//! never a `&[u8]`. Rust's memory model has no per-byte atomic copy and leaves a racing plain copy
//! undefined; it does not speak of other processes at all. We rely on what compilers and processors
//! do: the copy stands between two compiler barriers, so it is made once and its result is never
//! re-read from the source. A race then gives a mixture of old and new bytes and nothing worse.
//! The model likewise leaves open racing atomics of different widths on one word; processors make each atomic.
//! Copies give no ordering: use a flush, a message or an atomic for that.

use std::arch::asm;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicU32, AtomicU64};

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

    /// [`copy_from`](Self::copy_from), with stores that go past the cache where the processor has them.
    #[doc(hidden)]
    pub fn copy_uncached_from(&mut self, source: View<'_>) -> usize {
        #[cfg(target_arch = "x86_64")]
        if let len @ 64.. = self.len.min(source.len)
            && self.start.addr().abs_diff(source.start.addr()) >= len
            && is_x86_feature_detected!("avx")
        {
            // SAFETY: both views are valid for `len` bytes, and they are apart. The barriers are those of `copy`.
            unsafe {
                asm!("", options(nostack, preserves_flags));
                copy_uncached(source.start, self.start, len);
                asm!("", options(nostack, preserves_flags));
            }
            return len;
        }
        self.copy_from(source)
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

/// Copies between ranges that may overlap. Short messages are copied without a call.
///
/// # Safety
/// Both ranges must be valid for `len` bytes.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Copies the first and the last `T` of the range, which between them cover it.
    #[inline(always)]
    unsafe fn ends<T>(from: *const u8, to: *mut u8, len: usize) {
        let last = len - size_of::<T>();
        // SAFETY: the caller's range holds at least one `T`.
        unsafe {
            let (head, tail) = (from.cast::<T>().read_unaligned(), from.add(last).cast::<T>().read_unaligned());
            to.cast::<T>().write_unaligned(head);
            to.add(last).cast::<T>().write_unaligned(tail);
        }
    }
    // SAFETY: the barriers are empty; each arm stays within the caller's `len` bytes.
    unsafe {
        asm!("", options(nostack, preserves_flags));
        // A word is one store: a peer that polls it sees it once, and may then reuse it.
        if len == 8 {
            to.cast::<u64>().write_unaligned(from.cast::<u64>().read_unaligned());
        } else if len > 8 {
            if len > 64 {
                copy_long(from, to, len);
            } else if len > 32 {
                // Arrays would go through the stack.
                let read = |at| from.add(at).cast::<u128>().read_unaligned();
                let write = |at, part| to.add(at).cast::<u128>().write_unaligned(part);
                let parts = (read(0), read(16), read(len - 32), read(len - 16));
                _ = (write(0, parts.0), write(16, parts.1), write(len - 32, parts.2), write(len - 16, parts.3));
            } else if len > 16 {
                ends::<u128>(from, to, len);
            } else {
                ends::<u64>(from, to, len);
            }
        } else if len > 1 {
            if len > 4 {
                ends::<u32>(from, to, len);
            } else if len & 4 != 0 {
                to.cast::<u32>().write_unaligned(from.cast::<u32>().read_unaligned());
            } else {
                ends::<u16>(from, to, len);
            }
        } else if len > 0 {
            to.write(from.read());
        }
        asm!("", options(nostack, preserves_flags));
    }
}

/// The C library copies this much without `rep movsb`.
const STRIDE: usize = 2048;

/// On AMD processors `rep movsb` is 20 times slower when the destination lies 1 to 31 bytes past the source,
/// modulo the page size. Such a copy is made in strides.
///
/// # Safety
/// As for [`copy`].
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    if len <= STRIDE {
        // SAFETY: the caller's promise.
        return unsafe { ptr::copy(from, to, len) };
    }
    let ahead = to.addr().wrapping_sub(from.addr());
    #[cfg(target_arch = "x86_64")]
    if len >= UNCACHED && to.addr().abs_diff(from.addr()) >= len && is_x86_feature_detected!("avx") {
        // SAFETY: the caller's promise, and the ranges are apart.
        return unsafe { copy_uncached(from, to, len) };
    }
    #[cfg(target_arch = "x86_64")]
    fetch_page_starts(from, len);
    if !(1..32).contains(&(ahead % 4096)) || ahead < len {
        // SAFETY: the caller's promise.
        return unsafe { ptr::copy(from, to, len) };
    }
    for at in (0..len).step_by(STRIDE) {
        // SAFETY: the piece lies within both ranges, and the destination does not begin inside the source.
        unsafe { ptr::copy(from.add(at), to.add(at), STRIDE.min(len - at)) };
    }
}

/// The processor's own prefetching stops at the end of each page. This starts it on the next few.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn fetch_page_starts(from: *const u8, len: usize) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

    let mut page = 4096 - from.addr() % 4096;
    while len > 4096 && page + 256 <= len.min(16 * 1024) {
        // SAFETY: a prefetch changes nothing.
        (0..4).for_each(|line| unsafe { _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(page + 64 * line).cast()) });
        page += 4096;
    }
}

/// A copy this long would only push itself out of the cache.
#[cfg(target_arch = "x86_64")]
const UNCACHED: usize = 8 << 20;

/// Copies with stores that do not first read the destination.
///
/// # Safety
/// As for [`copy`]. The processor must have AVX, the ranges must not overlap, and `len` must be 64 or more.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_uncached(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    let head = to.addr().wrapping_neg() % 64;
    let end = head + (len - head) / 64 * 64;
    // SAFETY: all three parts lie within the ranges, and the streaming stores are aligned. The fence orders
    // them before whatever follows, as ordinary stores are.
    unsafe {
        ptr::copy(from, to, head);
        for line in (head..end).step_by(64) {
            // As in `fetch_page_starts`.
            _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(line + 4096).cast());
            let (low, high) =
                (_mm256_loadu_si256(from.add(line).cast()), _mm256_loadu_si256(from.add(line + 32).cast()));
            _mm256_stream_si256(to.add(line).cast(), low);
            _mm256_stream_si256(to.add(line + 32).cast(), high);
        }
        _mm_sfence();
        ptr::copy(from.add(end), to.add(end), len - end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_short_length_is_copied_exactly() {
        let source: Vec<u8> = (1..=80).collect();
        for len in 0..=70 {
            let mut target = [0; 80];
            assert_eq!(ViewMut::from(&mut target).part(3, 77).copy_from(View::from(&source).part(1, len)), len);
            assert_eq!(target[3..3 + len], source[1..1 + len]);
            assert!(target[..3].iter().chain(&target[3 + len..]).all(|&byte| byte == 0));
        }
    }

    #[test]
    fn long_copies_are_exact_at_any_distance_and_may_overlap() {
        let before: Vec<u8> = (0..32 * 1024).map(|at| (at % 251) as u8).collect();
        for (from, to) in [(0, 8), (0, 4104), (0, 12296), (0, 12320), (4088, 0), (16376, 0)] {
            let (mut bytes, mut expected) = (before.clone(), before.clone());
            expected.copy_within(from..from + 9001, to);
            let all = ViewMut::from(&mut bytes);
            // SAFETY: both ranges lie in `bytes`.
            unsafe { copy(all.as_ptr().add(from), all.as_ptr().add(to), 9001) };
            assert!(bytes == expected, "from {from} to {to}");
        }
    }

    #[test]
    fn a_copy_longer_than_the_cache_is_exact_at_its_ends() {
        let source: Vec<u8> = (0..(8 << 20) + 77).map(|at| (at % 251) as u8).collect();
        let mut target = vec![0; source.len() + 8];
        ViewMut::from(&mut target).part(3, usize::MAX).copy_from((&source).into());
        assert!(target == [&[0; 3], &source[..], &[0; 5]].concat());
    }

    #[test]
    fn an_uncached_copy_is_exact_at_any_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for (at, len) in (0..64).flat_map(|at| [0, 63, 64, 65, 191, 255].map(|len| (at, len))) {
            let mut target = [0; 320];
            assert_eq!(ViewMut::from(&mut target).part(at, len).copy_uncached_from((&source).into()), len);
            assert_eq!(target[..], [&vec![0; at], &source[..len], &vec![0; 320 - at - len]].concat());
        }
    }

    #[test]
    fn a_part_is_cut_at_the_end() {
        assert_eq!(View::from(b"abcd").part(2, usize::MAX).to_vec(), b"cd");
        assert!(View::from(b"abcd").part(usize::MAX, 1).is_empty());
    }
}
