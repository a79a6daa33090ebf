//! The bytes of a key.
//!
//! ```text
//! 0      2         3        4        6          10       18            34       42      50
//! | "rK" | version | rights | length | features | domain | region name | length | start | fields ... |
//! ```
//! Numbers are little-endian. A reader ignores the feature bits, rights and [`fields`] that it does not know.

use ucs::{Result, error};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::access::Access;
use super::file::Location;
use super::listing::Listed;
use super::table::RegionName;
use crate::address::{VERSION, packed_len};
use crate::{fields, limits};

const MAGIC: [u8; 2] = *b"rK";
/// No feature is defined yet.
const FEATURES: u32 = 0;

/// A [`Location`], for a region that local peers may map.
const LOCATION: u8 = 1;
/// What the owner's devices let peers do, in their transport's own format.
const GRANTS: u8 = 2;
/// A [`Listed`], for a region that was not allocated.
const LISTED: u8 = 3;
/// Present if a higher layer serves the region. Its one byte is reserved.
const FOREIGN: u8 = 8;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 2],
    version: u8,
    access: u8,
    packed_len: U16,
    features: U32,
    domain: U64,
    name: RegionName,
    len: U64,
    start: U64,
}

const _: () = assert!(size_of::<Header>() == 50);

#[derive(Debug, PartialEq)]
pub(super) struct PackedKey<'a> {
    pub domain: u64,
    pub name: RegionName,
    pub access: Access,
    pub len: u64,
    /// The region's address in its owner's process.
    pub start: u64,
    pub location: Option<Location>,
    pub listed: Option<Listed>,
    pub grants: &'a [u8],
    pub is_foreign: bool,
}

impl<'a> PackedKey<'a> {
    /// The length of the key that begins with `prefix`.
    pub fn measure(prefix: &[u8]) -> Result<usize> {
        packed_len(prefix, MAGIC, size_of::<Header>()..=limits::KEY).map_err(|why| error!(InvalidKey, "{why}"))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let location = self.location.as_ref().map_or(&[][..], Location::as_bytes);
        let listed = self.listed.as_ref().map_or(&[][..], Listed::as_bytes);
        let (mut rest, foreign) = (Vec::new(), &[0][..self.is_foreign.into()]);
        for (kind, bytes) in [(LOCATION, location), (GRANTS, self.grants), (LISTED, listed), (FOREIGN, foreign)] {
            if !bytes.is_empty() {
                fields::push(&mut rest, kind, bytes);
            }
        }
        let header = Header {
            magic: MAGIC,
            version: VERSION,
            access: self.access.bits(),
            packed_len: U16::new((size_of::<Header>() + rest.len()) as u16),
            features: FEATURES.into(),
            domain: self.domain.into(),
            name: self.name,
            len: self.len.into(),
            start: self.start.into(),
        };
        [header.as_bytes(), &rest].concat()
    }

    /// Reads a key. Padding after it is ignored.
    pub fn from_bytes(bytes: &'a [u8]) -> Result<Self> {
        let len = Self::measure(bytes)?;
        let (header, rest) = (bytes.get(..len).and_then(|bytes| Header::read_from_prefix(bytes).ok()))
            .ok_or_else(|| error!(InvalidKey, "it is cut short: {} bytes of {len}", bytes.len()))?;
        let mut key = Self {
            domain: header.domain.get(),
            name: header.name,
            access: Access::from_bits_truncate(header.access),
            len: header.len.get(),
            start: header.start.get(),
            location: None,
            listed: None,
            grants: &[],
            is_foreign: false,
        };
        let damaged = || error!(InvalidKey, "one of its fields is cut short");
        for (kind, field) in fields::split(rest).ok_or_else(damaged)? {
            match kind {
                LOCATION => key.location = Some(Location::read_from_prefix(field).map_err(|_| damaged())?.0),
                GRANTS => key.grants = field,
                LISTED => key.listed = Some(Listed::read_from_prefix(field).map_err(|_| damaged())?.0),
                FOREIGN => key.is_foreign = true,
                _ => {}
            }
        }
        Ok(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> PackedKey<'static> {
        let name = RegionName { slot: 1.into(), generation: 2.into(), token: 3.into() };
        let location = Location { file: 4.into(), record: 5.into(), process: 6.into(), descriptor: 7.into() };
        PackedKey {
            domain: 8,
            name,
            access: Access::READ,
            len: 9,
            start: 10,
            location: Some(location),
            listed: Some(Listed { record: location, board: Location::default(), board_token: 11.into() }),
            grants: b"grants",
            is_foreign: true,
        }
    }

    fn with_own_length(mut bytes: Vec<u8>) -> Vec<u8> {
        let len = bytes.len() as u16;
        bytes[4..6].copy_from_slice(&len.to_le_bytes());
        bytes
    }

    #[test]
    fn it_survives_packing_and_padding() {
        assert_eq!(PackedKey::from_bytes(&[sample().to_bytes(), vec![0xFF; 9]].concat()), Ok(sample()));
    }

    #[test]
    fn a_field_may_grow() {
        let (mut bytes, field) = (sample().to_bytes(), size_of::<Header>());
        bytes[field + 1] += 1;
        bytes.insert(field + 3 + size_of::<Location>(), 0xFF);
        assert_eq!(PackedKey::from_bytes(&with_own_length(bytes)), Ok(sample()));
    }

    #[test]
    fn a_field_that_is_cut_short_is_refused() {
        let bytes = sample().to_bytes();
        for len in size_of::<Header>() + 1..size_of::<Header>() + 3 + size_of::<Location>() {
            let error = PackedKey::from_bytes(&with_own_length(bytes[..len].to_vec())).unwrap_err();
            assert_eq!(error.cause(), "one of its fields is cut short");
        }
    }
}
