//! The processor's counter as a clock.

use std::sync::OnceLock;
use std::time::Duration;

/// A reading of the processor's constant-rate counter, for measuring short intervals.
///
/// Use [`std::time::Instant`] for deadlines: the counters of two cores may differ slightly.
///
/// ```
/// let start = ucs::Ticks::now();
/// let spent = ucs::Ticks::to_duration(ucs::Ticks::now().since(start));
/// # assert!(spent.as_secs() < 60);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticks(u64);

impl Ticks {
    /// Reads the counter.
    #[inline(always)]
    pub fn now() -> Self {
        Self(counter())
    }

    /// The ticks from `earlier` to this reading, or zero if `earlier` is later.
    #[inline(always)]
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    /// The counter's rate. The first call measures it, which takes 10 ms.
    pub fn per_second() -> f64 {
        static RATE: OnceLock<f64> = OnceLock::new();
        *RATE.get_or_init(|| {
            let (ticks, nanos) = paired_reading();
            std::thread::sleep(Duration::from_millis(10));
            let (later_ticks, later_nanos) = paired_reading();
            (later_ticks - ticks) as f64 * 1e9 / (later_nanos - nanos) as f64
        })
    }

    /// Converts a number of ticks.
    pub fn to_duration(ticks: u64) -> Duration {
        Duration::from_secs_f64(ticks as f64 / Self::per_second())
    }
}

/// Both clocks at one moment: the tightest of several tries, since any one may be preempted.
fn paired_reading() -> (u64, u64) {
    let tries = (0..16).map(|_| (counter(), monotonic_nanos(), counter()));
    let (before, nanos, after) = tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).unwrap_or_default();
    (before.midpoint(after), nanos)
}

fn monotonic_nanos() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn counter() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
use monotonic_nanos as counter;
