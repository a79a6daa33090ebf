//! The frames of one-sided operations.

use ucs::{Error, ErrorKind, error};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::limits;
use crate::memory::RegionName;

/// A refusal's frame holds one byte, an index into these.
pub(super) const REFUSALS: [ErrorKind; 4] =
    [ErrorKind::InvalidKey, ErrorKind::OutOfBounds, ErrorKind::AccessDenied, ErrorKind::Misaligned];

pub(super) fn refusal_code(kind: ErrorKind) -> u8 {
    REFUSALS.iter().position(|&known| known == kind).unwrap_or(0) as u8
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Place {
    pub region: RegionName,
    pub offset: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Get {
    pub place: Place,
    pub len: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Modify {
    pub place: Place,
    pub operand: U64,
    pub expected: U64,
    pub op: u8,
    pub wide: u8,
}

const _: () =
    assert!(size_of::<Place>() == limits::RMA_OVERHEAD && size_of::<Get>() == 28 && size_of::<Modify>() == 42);

pub(super) fn malformed() -> Error {
    error!(Protocol, "the peer sent a malformed or unexpected one-sided message")
}
