//! Hints to the processor's caches, and a guess at how far off the peer's core is. None changes a result.

use std::sync::atomic::AtomicU64;

use super::queue::Side;

/// Starts to bring a cache line here: a producer wants to write it, and a consumer to read it.
#[inline]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn fetch(line: *const u8, side: Side) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing, and processors that lack one ignore it.
    unsafe {
        use std::arch::asm;
        match side {
            Side::Producer => asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly)),
            Side::Consumer => asm!("prefetcht0 [{}]", in(reg) line, options(nostack, preserves_flags, readonly)),
        }
    }
}

/// Keeps later loads from starting for so many multiplications, of about a nanosecond each. A pause, or a reading of the
/// counter, would be too coarse.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn wait(count: u64) {
    #[cfg(target_arch = "x86_64")]
    if count > 0 {
        // SAFETY: it changes only two registers of its own and the flags, and every x86-64 processor has the fence.
        unsafe {
            std::arch::asm!(
                "2:",
                "imul {product}, {product}",
                "dec {count}",
                "jnz 2b",
                "lfence",
                product = inout(reg) count => _,
                count = inout(reg) count => _,
                options(nostack),
            );
        }
    }
}

/// Whether reading `word` takes as long as a trip to another core complex. It answers only on AMD processors,
/// where data crosses that gap faster through memory than from cache to cache.
#[cfg(target_arch = "x86_64")]
pub fn is_slow_to_read(word: &AtomicU64) -> Option<bool> {
    use std::arch::x86_64::{_mm_lfence, _mm_mfence};
    use std::sync::atomic::Ordering::Relaxed;

    use ucs::{Processor, Ticks};

    /// A line comes from a core of the same complex in about 60 ticks, and from another in about 280.
    const FAR: u64 = 170;

    if !Processor::get().has_complexes() {
        return None;
    }
    let fenced_now = || {
        // SAFETY: every x86-64 processor has the fences.
        unsafe {
            _mm_lfence();
            let now = Ticks::now();
            _mm_lfence();
            now
        }
    };
    // SAFETY: as above. Our own stores must not be in the way.
    unsafe { _mm_mfence() };
    let (idle, before) = (fenced_now(), fenced_now());
    std::hint::black_box(word.load(Relaxed));
    Some(fenced_now().since(before) > before.since(idle) + FAR)
}

#[cfg(not(target_arch = "x86_64"))]
pub fn is_slow_to_read(_: &AtomicU64) -> Option<bool> {
    None
}
