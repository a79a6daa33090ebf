//! The kinds of processor whose caches are best used in different ways.

/// What a copy or a prefetch has to know of the processor.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Processor {
    /// Its cores come in complexes that share no cache, and its `rep movsb` is slow for many pairs of addresses.
    Amd = 1,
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
        [Self::Amd, Self::SkylakeServer, Self::Other].into_iter().find(|&kind| kind as u8 == known).unwrap_or_else(
            || {
                let kind = Self::read();
                KNOWN.store(kind as u8, Relaxed);
                kind
            },
        )
    }

    #[cold]
    #[cfg(target_arch = "x86_64")]
    fn read() -> Self {
        #[allow(unused_unsafe, reason = "the call is safe from Rust 1.94")]
        // SAFETY: every x86-64 processor has the instruction.
        let [vendor, signature] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
        // Family 6 and model 0x55, in any stepping.
        match (&vendor.ebx.to_le_bytes(), signature.eax & 0x0fff_0ff0) {
            (b"Auth", _) => Self::Amd,
            (_, 0x0005_0650) => Self::SkylakeServer,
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
        assert_eq!([(); 2].map(|()| Processor::get() == Processor::Amd), [is_amd; 2]);
    }
}
