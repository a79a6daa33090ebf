//! The kinds of processor whose caches are best used in different ways.

/// Data of about this length no longer stays in a processor's caches: a copy's end pushes its start out.
pub const PAST_CACHES: usize = 8 << 20;

/// What a copy or a prefetch has to know of the processor.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Processor {
    /// An AMD processor up to Zen 4. Its `rep movsb` is slow for many pairs of addresses.
    EarlierAmd = 1,
    /// An AMD processor from Zen 5 on. Its fastest copy is `rep movsb`.
    Zen5,
    /// A Xeon of the Skylake family, on which one core's uncached stores are slower than ordinary ones.
    SkylakeServer,
    /// Any other.
    Other,
}

impl Processor {
    /// The one that this runs on.
    #[inline]
    pub fn get() -> Self {
        use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

        /// Zero until it has been read, which is slow in a virtual machine. Relaxed: every writer stores the same.
        /// A `OnceLock` would hang a child that is forked while another thread reads.
        static KNOWN: AtomicU8 = AtomicU8::new(0);

        let known = KNOWN.load(Relaxed);
        let kinds = [Self::EarlierAmd, Self::Zen5, Self::SkylakeServer, Self::Other];
        kinds.into_iter().find(|&kind| kind as u8 == known).unwrap_or_else(|| {
            let kind = Self::read();
            KNOWN.store(kind as u8, Relaxed);
            kind
        })
    }

    /// Whether its cores may lie in complexes that share no cache.
    pub fn has_complexes(self) -> bool {
        matches!(self, Self::EarlierAmd | Self::Zen5)
    }

    /// Whether a copy of some KiB replaces the destination's cache lines without fetching them from memory or another core.
    #[inline]
    pub fn overwrites_lines(self) -> bool {
        self == Self::Zen5
    }

    /// The length from which a copy is better written past the cache. That gains less where no line is fetched anyway.
    #[inline]
    pub fn uncached_from(self) -> usize {
        if self.overwrites_lines() { 2 * PAST_CACHES } else { PAST_CACHES }
    }

    #[cold]
    #[cfg(target_arch = "x86_64")]
    fn read() -> Self {
        #[allow(unused_unsafe, reason = "the call is safe from Rust 1.94")]
        // SAFETY: every x86-64 processor has the instruction.
        let [vendor, signature] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
        Self::identify(vendor.ebx.to_le_bytes(), signature.eax)
    }

    /// From the start of the vendor's name and the signature, as `cpuid` gives them.
    #[cfg(target_arch = "x86_64")]
    fn identify(vendor: [u8; 4], signature: u32) -> Self {
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        let model = (signature >> 4 & 0xf) | (signature >> 12 & 0xf0);
        match (&vendor, family, model) {
            (b"Auth", 0x1a.., _) => Self::Zen5,
            (b"Auth", ..) => Self::EarlierAmd,
            (_, 6, 0x55) => Self::SkylakeServer,
            _ => Self::Other,
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn read() -> Self {
        Self::Other
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_kernel_on_the_vendor() {
        let is_amd = std::fs::read_to_string("/proc/cpuinfo").unwrap().contains("AuthenticAMD");
        assert_eq!([(); 2].map(|()| Processor::get().has_complexes()), [is_amd; 2]);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn signatures_tell_the_kinds_apart() {
        let (milan, genoa, turin) = (0x00a0_0f11, 0x00a1_0f11, 0x00b0_0f21);
        let kinds = [milan, genoa, turin].map(|signature| Processor::identify(*b"Auth", signature));
        assert_eq!(kinds, [Processor::EarlierAmd, Processor::EarlierAmd, Processor::Zen5]);
        let (cascade_lake, ice_lake) = (0x0005_0657, 0x0006_06a6);
        let kinds = [cascade_lake, ice_lake].map(|signature| Processor::identify(*b"Genu", signature));
        assert_eq!(kinds, [Processor::SkylakeServer, Processor::Other]);
    }
}
