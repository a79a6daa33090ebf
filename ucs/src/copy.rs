//! The one copy routine that touches a view's bytes. The module `view` says what it relies on.

use std::arch::asm;
use std::ptr;

#[cfg(target_arch = "x86_64")]
use crate::{PAST_CACHES, Processor};

/// Sixteen bytes in one register. On x86-64 a `u128` may take two of the few general ones.
#[cfg(target_arch = "x86_64")]
type Wide = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Wide = u128;

/// Copies between ranges that may overlap. Short messages are copied without a call.
///
/// # Safety
/// Both ranges must be valid for `len` bytes.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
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
            // Arrays would go through the stack.
            let read = |at| from.add(at).cast::<Wide>().read_unaligned();
            let write = |at, part| to.add(at).cast::<Wide>().write_unaligned(part);
            if len > 128 {
                copy_long(from, to, len);
            } else if len > 64 {
                let (head, tail) = ((read(0), read(16), read(32), read(48)), len - 64);
                let rest = (read(tail), read(tail + 16), read(tail + 32), read(tail + 48));
                _ = (write(0, head.0), write(16, head.1), write(32, head.2), write(48, head.3));
                _ = (write(tail, rest.0), write(tail + 16, rest.1), write(tail + 32, rest.2), write(tail + 48, rest.3));
            } else if len > 32 {
                let parts = (read(0), read(16), read(len - 32), read(len - 16));
                _ = (write(0, parts.0), write(16, parts.1), write(len - 32, parts.2), write(len - 16, parts.3));
            } else if len > 16 {
                ends::<Wide>(from, to, len);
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

/// [`copy`], with stores that go past the cache where the processor has fast ones.
///
/// # Safety
/// As for [`copy`].
#[inline]
pub(crate) unsafe fn copy_past_cache(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= 64
        && to.addr().abs_diff(from.addr()) >= len
        && is_x86_feature_detected!("avx")
        && Processor::get() != Processor::SkylakeServer
    {
        // SAFETY: the caller's promise, and the ranges are apart. The barriers are those of `copy`.
        unsafe {
            asm!("", options(nostack, preserves_flags));
            copy_uncached(from, to, len);
            asm!("", options(nostack, preserves_flags));
        }
        return;
    }
    // SAFETY: the caller's promise.
    unsafe { copy(from, to, len) }
}

/// The C library copies this much without `rep movsb`.
#[cfg(target_arch = "x86_64")]
const WITHOUT_REP: usize = 2048;
/// On Zen 5 `rep movsb` gains above this length.
#[cfg(target_arch = "x86_64")]
const ZEN5_WITHOUT_REP: usize = 1100;

/// # Safety
/// As for [`copy`].
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len > ZEN5_WITHOUT_REP && to.addr().abs_diff(from.addr()) >= len && is_x86_feature_detected!("avx") {
        // SAFETY: the caller's promise, and the ranges are apart.
        unsafe {
            match Processor::get() {
                Processor::SkylakeServer if len >= PAST_CACHES => return copy_fetching(from, to, len),
                processor if len >= processor.uncached_from() => return copy_uncached(from, to, len),
                Processor::Zen5 => return copy_string(from, to, len),
                _ if len <= WITHOUT_REP => {}
                Processor::EarlierAmd => return copy_halves(from, to, len),
                _ => fetch_page_starts(from, len),
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe { ptr::copy(from, to, len) }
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

/// Copies with `rep movsb`, which the C library takes only for some lengths, by its version.
///
/// # Safety
/// As for [`copy`]. The ranges must not overlap, and `len` must not be zero.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn copy_string(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: it moves `len` bytes in all, upwards, since the direction flag is clear in every `asm!`.
    unsafe {
        // The stores of `rep movsb` land in any order, so the last byte, which some programs poll, gets one of its own.
        asm!(
            "rep movsb",
            "mov cl, [rsi]",
            "mov [rdi], cl",
            inout("rcx") len - 1 => _,
            inout("rsi") from => _,
            inout("rdi") to => _,
            options(nostack, preserves_flags),
        );
    }
}

/// Copies both halves at once, a cache line of each by turns. An AMD processor up to Zen 4 then has more lines on their way than in one
/// sweep. Its `rep movsb` is besides up to 20 times slower, by where in their pages the two ranges begin.
///
/// # Safety
/// As for [`copy`]. The processor must have AVX, the ranges must not overlap, and `len` must be 128 or more.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_halves(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_storeu_si256};

    // SAFETY: every line that is passed below lies within both ranges.
    let copy_line = |at: usize| unsafe {
        let (low, high) = (_mm256_loadu_si256(from.add(at).cast()), _mm256_loadu_si256(from.add(at + 32).cast()));
        _mm256_storeu_si256(to.add(at).cast(), low);
        _mm256_storeu_si256(to.add(at + 32).cast(), high);
    };
    // The loop's stores are aligned, and the others may cover some of their bytes again. But the last byte, which some
    // programs poll, is written once and last.
    let head = to.addr().wrapping_neg() % 64;
    let half = (len - head - 1) / 128 * 64;
    copy_line(0);
    for at in (head..head + half).step_by(64) {
        copy_line(at);
        copy_line(at + half);
    }
    copy_line(len - 128);
    copy_line(len - 64);
}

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

/// Copies with ordinary stores, and fetches both ranges well ahead.
///
/// # Safety
/// As for [`copy`]. The ranges must not overlap.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_fetching(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

    let end = len / 64 * 64;
    // SAFETY: every piece lies within the ranges, and a prefetch changes nothing.
    unsafe {
        for line in (0..end).step_by(64) {
            _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(line + 2048).cast());
            _mm_prefetch::<_MM_HINT_T0>(to.wrapping_add(line + 2048).cast());
            ptr::copy_nonoverlapping(from.add(line), to.add(line), 64);
        }
        ptr::copy_nonoverlapping(from.add(end), to.add(end), len - end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Processor, View, ViewMut};

    #[test]
    fn every_short_length_is_copied_exactly() {
        let source: Vec<u8> = (1..=140).collect();
        for len in 0..=135 {
            let mut target = [0; 140];
            assert_eq!(ViewMut::from(&mut target).part(3, 137).copy_from(View::from(&source).part(1, len)), len);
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
        let source: Vec<u8> = (0..Processor::get().uncached_from() + 77).map(|at| (at % 251) as u8).collect();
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
    #[cfg(target_arch = "x86_64")]
    fn a_copy_by_halves_is_exact_at_any_alignment_and_length() {
        if !is_x86_feature_detected!("avx") {
            return eprintln!("skipped: the processor has no AVX");
        }
        let source: Vec<u8> = (0..400).map(|at| (at % 251 + 1) as u8).collect();
        for (at, len) in (0..64).flat_map(|at| (128..400).map(move |len| (at, len))) {
            let mut target = [0; 500];
            // SAFETY: both ranges hold `len` bytes, and they are apart.
            unsafe { copy_halves(source.as_ptr(), target.as_mut_ptr().add(at), len) };
            assert_eq!(target[..], [&vec![0; at], &source[..len], &vec![0; 500 - at - len]].concat());
        }
    }

    /// # Safety
    /// `copy` takes any two ranges that are apart, at each of these lengths.
    #[cfg(target_arch = "x86_64")]
    unsafe fn assert_exact(copy: unsafe fn(*const u8, *mut u8, usize), lengths: [usize; 5]) {
        let source: Vec<u8> = (1..=255).collect();
        for len in lengths {
            let (from, mut target) = (&source[..len], [0; 320]);
            // SAFETY: both ranges hold `len` bytes, and they are apart.
            unsafe { copy(from.as_ptr(), target.as_mut_ptr().add(3), len) };
            assert_eq!(target[..], [&[0; 3], from, &vec![0; 317 - len]].concat());
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_string_copy_is_exact_on_any_processor() {
        // SAFETY: no length is zero.
        unsafe { assert_exact(copy_string, [1, 2, 64, 65, 255]) };
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_fetching_copy_is_exact_on_any_processor() {
        // SAFETY: it takes any length.
        unsafe { assert_exact(copy_fetching, [0, 63, 64, 65, 255]) };
    }
}
