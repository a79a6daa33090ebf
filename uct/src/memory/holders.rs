//! The count of keys through which peers could still write to a region's mapping.
//!
//! It is a word of the region's record:
//! ```text
//! 0            22      39          40                       64
//! | process id | count | uncertain | bits of region's token |
//! ```
//! The process is the last that took a key. The count is *uncertain* if that process's end would not end it: several
//! have taken keys, or the id is of another namespace.

use std::sync::atomic::{AtomicU64, Ordering, fence};

const PROCESS: u64 = (1 << 22) - 1;
const ONE: u64 = 1 << 22;
const UNCERTAIN: u64 = 1 << 39;
/// A count that gets this far stays there.
const COUNT: u64 = UNCERTAIN - ONE;
const TAG: u64 = !0 << 40;

pub(super) struct Holders<'a>(pub &'a AtomicU64);

impl Holders<'_> {
    /// The word of a new region.
    pub fn none(token: u64) -> u64 {
        token & TAG
    }

    /// Counts a key of `process`, whose id the owner can look up if it `is_visible`. The token is checked afterwards.
    pub fn add(&self, token: u64, process: u32, is_visible: bool) {
        let process = u64::from(process) & PROCESS;
        self.update(token, |word| {
            let is_alone = word & COUNT == 0 || word & (PROCESS | UNCERTAIN) == process;
            word & TAG | ((word & COUNT) + ONE) | process | if is_alone && is_visible { 0 } else { UNCERTAIN }
        });
        // Pairs with the fence in `find`: the owner sees the key, or its user sees that the token is gone.
        fence(Ordering::SeqCst);
    }

    pub fn remove(&self, token: u64) {
        self.update(token, |word| if word & COUNT == 0 { word } else { word - ONE });
    }

    /// The record may have come to serve another region.
    fn update(&self, token: u64, change: impl Fn(u64) -> u64) {
        let change = |word| (word & TAG == token & TAG && word & COUNT != COUNT).then(|| change(word));
        // Release: pairs with the load in `find`, and shows the owner what was written through the key.
        _ = self.0.fetch_update(Ordering::Release, Ordering::Relaxed, change);
    }

    /// A process that may still write, in a region whose token has been cleared.
    pub fn find(&self, is_alive: impl FnOnce(u32) -> bool) -> Option<u32> {
        // Pairs with the fence in `add`.
        fence(Ordering::SeqCst);
        // Acquire: pairs with `update`.
        let word = self.0.load(Ordering::Acquire);
        let is_uncertain = word & UNCERTAIN != 0 || word & COUNT == COUNT;
        Some((word & PROCESS) as u32).filter(|&process| word & COUNT != 0 && (is_uncertain || is_alive(process)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: u64 = 5 << 50;

    /// What `find` gives if the last process lives, and if it is dead.
    fn found(added: &[(u32, bool)], removed: &[u64]) -> [Option<u32>; 2] {
        let word = AtomicU64::new(Holders::none(TOKEN));
        added.iter().for_each(|&(process, is_visible)| Holders(&word).add(TOKEN, process, is_visible));
        removed.iter().for_each(|&token| Holders(&word).remove(token));
        [true, false].map(|is_alive| Holders(&word).find(|_| is_alive))
    }

    #[test]
    fn a_region_is_held_until_its_keys_are_dropped_or_their_only_process_is_dead() {
        assert_eq!(found(&[], &[]), [None, None]);
        assert_eq!(found(&[(7, true); 2], &[TOKEN]), [Some(7), None]);
        assert_eq!(found(&[(7, true); 2], &[TOKEN; 2]), [None, None]);
        assert_eq!(found(&[(7, false)], &[]), [Some(7), Some(7)]);
        assert_eq!(found(&[(7, true), (8, true), (8, true)], &[]), [Some(8), Some(8)]);
    }

    #[test]
    fn a_key_to_an_earlier_region_or_too_many_keys_lose_no_count() {
        assert_eq!(found(&[(7, true)], &[TOKEN << 1])[0], Some(7));
        let many = 1 << 17;
        assert_eq!(found(&vec![(7, true); many], &vec![TOKEN; many - 1]), [Some(7); 2]);
    }
}
