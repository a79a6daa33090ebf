//! How much of their data rings the links of one interface may use.
//!
//! Each link has [`LEAST_REACH`] bytes for free, and asks for more when it is busy. An interface with many links is
//! likely one of as many on its host, so its allowance falls as its links grow, and the host's total stays level.

use super::queue::{LEAST_REACH, MIN_DATA};

/// So many links may use their whole rings, whatever the size.
pub(super) const UNLIMITED_LINKS: usize = 4;
/// The interfaces of a host share as many bytes as this many rings have.
const HOST_RINGS: usize = 16;
const LEAST_TOTAL: usize = 256 * 1024;
/// No link gets more than its share among this many.
const SHARERS: usize = 16;
/// Once links that were refused have carried this much, it is worth the faults to take pages from idle ones.
const REVIEW_AFTER: usize = 4 << 20;

pub(super) struct Allowance {
    ring_size: usize,
    links: usize,
    /// All reaches together, less what each has for free.
    used: usize,
    /// What links that were refused have carried since the last review.
    refused: usize,
}

/// Which links a review takes their pages from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Review {
    Idle,
    All,
}

impl Allowance {
    pub fn new(ring_size: usize) -> Self {
        Self { ring_size, links: 0, used: 0, refused: 0 }
    }

    pub fn set_links(&mut self, links: usize) {
        self.links = links;
    }

    fn total(&self) -> usize {
        match self.links {
            ..=UNLIMITED_LINKS => usize::MAX,
            links => LEAST_TOTAL.max(HOST_RINGS * self.ring_size / links),
        }
    }

    /// The reach, up to `wanted`, that a link which has `reach` may have now.
    pub fn offer(&self, reach: u32, wanted: u32) -> u32 {
        let total = self.total();
        let share = MIN_DATA.max(total / self.links.clamp(1, SHARERS));
        let offer = share.min(wanted as usize).max(reach as usize) as u32;
        if self.used + (offer - reach) as usize <= total { offer } else { reach }
    }

    /// Notes that a link's reach has changed. One that ends goes back to the least.
    pub fn note_reach(&mut self, before: u32, after: u32) {
        debug_assert!(before.min(after) >= LEAST_REACH);
        self.used = self.used + after as usize - before as usize;
    }

    /// Notes that a link has carried `bytes` more, and has only the least reach.
    pub fn note_refusal(&mut self, bytes: usize) {
        self.refused += bytes;
    }

    /// The review that is due. An excess is borne up to double, so that a link that comes and goes costs the others
    /// nothing.
    pub fn take_review(&mut self) -> Option<Review> {
        if self.used / 2 > self.total() {
            return Some(Review::All);
        }
        (self.refused >= REVIEW_AFTER).then(|| {
            self.refused = 0;
            Review::Idle
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RING: u32 = 2 << 20;

    /// Lets each link in turn take what it can, and gives their reaches.
    fn grow_all(allowance: &mut Allowance, links: usize) -> Vec<u32> {
        allowance.set_links(links);
        let grow = |_| {
            let reach = allowance.offer(LEAST_REACH, RING);
            allowance.note_reach(LEAST_REACH, reach);
            reach
        };
        (0..links).map(grow).collect()
    }

    #[test]
    fn a_host_on_which_all_talk_to_all_has_a_level_total() {
        for links in 1..=128 {
            let reaches = grow_all(&mut Allowance::new(RING as usize), links);
            let used: u32 = reaches.iter().map(|reach| reach - LEAST_REACH).sum();
            assert!(used as usize * links <= HOST_RINGS * RING as usize, "{links} links take {used} bytes");
            assert!(links > UNLIMITED_LINKS || reaches.iter().all(|&reach| reach == RING));
            let grown = reaches.iter().filter(|&&reach| reach >= MIN_DATA as u32).count();
            assert!(grown == links || (links > SHARERS && grown >= 5), "{grown} of {links} links have grown");
        }
    }

    #[test]
    fn reviews_follow_a_large_excess_and_much_refused_traffic() {
        let mut allowance = Allowance::new(RING as usize);
        grow_all(&mut allowance, 4);
        let reviews = [5, 8, 9].map(|links| {
            allowance.set_links(links);
            allowance.take_review()
        });
        assert_eq!(reviews, [None, None, Some(Review::All)]);
        (0..4).for_each(|_| allowance.note_reach(RING, LEAST_REACH));
        let reviews = [REVIEW_AFTER - 1, 1, 1].map(|bytes| {
            allowance.note_refusal(bytes);
            allowance.take_review()
        });
        assert_eq!(reviews, [None, Some(Review::Idle), None]);
    }
}
