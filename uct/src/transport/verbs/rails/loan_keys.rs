//! A loan has room for the key of one port. Those of the others go before it, in a frame of the driver's own.
//!
//! ```text
//! | the region's address (8) | its length (8) | the loan's key (4) | grants ... |
//! ```
//! Both sides remember the same last few regions, so a region's keys are sent once.

use std::collections::VecDeque;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::super::pins::Grant;
use super::super::queue_pair::Remote;
use super::ports::MOST_PORTS;

const REMEMBERED: usize = 128;

#[derive(Clone, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Region {
    address: U64,
    len: U64,
    rkey: U32,
}

const _: () = assert!(size_of::<Region>() == 20);

#[derive(PartialEq)]
pub(in crate::transport::verbs) struct RegionKeys(Region, Vec<Grant>);

impl RegionKeys {
    pub fn new(start: Remote, len: usize, grants: Vec<Grant>) -> Self {
        Self(Region { address: start.address.into(), len: (len as u64).into(), rkey: start.rkey.into() }, grants)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [self.0.as_bytes(), self.1.as_bytes()].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (region, rest) = Region::read_from_prefix(bytes).ok()?;
        Some(Self(region, <[Grant]>::ref_from_bytes(rest).ok()?.iter().take(MOST_PORTS).copied().collect()))
    }
}

/// The keys that one side of a link has sent to the other, oldest first.
#[derive(Default)]
pub(in crate::transport::verbs) struct LoanKeys(VecDeque<RegionKeys>);

impl LoanKeys {
    pub fn contains(&self, keys: &RegionKeys) -> bool {
        self.0.contains(keys)
    }

    pub fn add(&mut self, keys: RegionKeys) {
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        self.0.push_back(keys);
    }

    /// The further keys to the region that lent bytes lie in. Addresses are random, so a region that has gone is not found.
    pub fn grants(&self, lent: Remote) -> &[Grant] {
        let is_around = |RegionKeys(Region { address, len, rkey }, _): &&RegionKeys| {
            rkey.get() == lent.rkey && lent.address.wrapping_sub(address.get()) < len.get()
        };
        self.0.iter().rfind(is_around).map_or(&[], |keys| &keys.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_regions_are_found_by_key_and_address() {
        let (at, mut known) = (|address, rkey| Remote { address, rkey }, LoanKeys::default());
        for nth in 0..=REMEMBERED as u32 {
            let grant = Grant { adapter: 1, atomics: 0, rkey: (1000 + nth).into() };
            let bytes = RegionKeys::new(at(100, nth), 10, vec![grant]).to_bytes();
            assert!((0..bytes.len()).filter(|&len| RegionKeys::from_bytes(&bytes[..len]).is_some()).eq([20]));
            known.add(RegionKeys::from_bytes(&bytes).unwrap());
        }
        let found = [at(100, 0), at(99, 1), at(100, 1), at(109, 2), at(110, 2)]
            .map(|lent| known.grants(lent).first().map(|grant| grant.rkey.get()));
        assert_eq!(found, [None, None, Some(1001), Some(1002), None]);
    }
}
