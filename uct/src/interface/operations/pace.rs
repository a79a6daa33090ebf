//! The pace of progress for a caller that polls its own memory for the answer to a put.
//!
//! Between distant cores a loop that looks without a pause sees the peer's store half as late again as one that pauses.

use ucs::{Processor, Ticks};

/// The idle rounds in a row that may still pause, and one before them that does not: a stream of puts makes only that one.
const ROUNDS: u8 = 65;

#[derive(Default)]
pub(super) struct Pace {
    rounds_left: u8,
}

impl Pace {
    /// A short put has gone straight to the peer's memory.
    #[inline(always)]
    pub fn on_put(&mut self) {
        self.rounds_left = ROUNDS;
    }

    /// Tells whether a round that has found nothing is to pause.
    #[inline(always)]
    pub fn on_idle_round(&mut self) -> bool {
        if self.rounds_left == 0 {
            return false;
        }
        self.rounds_left -= 1;
        self.rounds_left < ROUNDS - 1
    }
}

/// Waits for some tens of cycles. On Zen 5 the processor's own pause gains little, and a reading of the counter much more.
#[inline(always)]
pub(super) fn pause() {
    match Processor::get() {
        Processor::Zen5 => _ = std::hint::black_box(Ticks::now()),
        _ => std::hint::spin_loop(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wait_just_after_a_put_pauses() {
        let mut pace = Pace::default();
        assert!(!pace.on_idle_round());
        pace.on_put();
        assert!((0..1000).filter(|_| pace.on_idle_round()).eq(1..=64));
    }
}
