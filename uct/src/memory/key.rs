//! Keys: what a peer needs to reach a region.
//!
//! ```text
//! 0      2         3        4        6           7        15            31       39      47
//! | "rK" | version | rights | length | allocated | domain | region name | length | start | verbs' grants ... |
//! ```

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ucs::{Result, ViewMut, error};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::sharing::PeerRegion;
use super::table::{check, revoked};
use super::{Access, MemoryDomain, Region, RegionName};
use crate::address::{VERSION, packed_len};
use crate::limits;
#[cfg(feature = "verbs")]
use crate::transport::verbs::Grant;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Packed {
    magic: [u8; 2],
    version: u8,
    access: u8,
    packed_len: U16,
    allocated: u8,
    domain: U64,
    name: RegionName,
    len: U64,
    start: U64,
}

const _: () = assert!(size_of::<Packed>() == 47);

pub(super) fn pack(domain: u64, region: &Region, mappable: bool, grants: &[u8]) -> Vec<u8> {
    let key = Packed {
        magic: *b"rK",
        version: VERSION,
        access: region.access().bits(),
        packed_len: U16::new((size_of::<Packed>() + grants.len()) as u16),
        allocated: (mappable && region.is_allocated()).into(),
        domain: domain.into(),
        name: region.name(),
        len: U64::new(region.len() as u64),
        start: U64::new(region.view().as_ptr().addr() as u64),
    };
    [key.as_bytes(), grants].concat()
}

/// A peer's region, as [`Operations::unpack_key`](crate::Operations::unpack_key) gives it.
#[derive(Clone)]
pub struct RemoteKey {
    domain: u64,
    name: RegionName,
    len: u64,
    start: u64,
    access: Access,
    mapped: Option<Mapped>,
    #[cfg(feature = "verbs")]
    grants: Option<Arc<[Grant]>>,
}

/// Pointers into `_region`, kept here to save the fast path a load each.
#[derive(Clone)]
struct Mapped {
    data: NonNull<u8>,
    token: NonNull<AtomicU64>,
    _region: Arc<PeerRegion>,
}

// SAFETY: the pointers lead into a mapping that is `Send` and `Sync`, and that `_region` keeps.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

impl RemoteKey {
    /// How many leading bytes [`packed_len`](Self::packed_len) needs.
    pub const PREFIX: usize = 6;

    /// The length of the packed key that begins with `prefix`, for callers that were not told it.
    pub fn packed_len(prefix: &[u8]) -> Result<usize> {
        packed_len(prefix, *b"rK", size_of::<Packed>()..=limits::KEY).map_err(|why| error!(InvalidKey, "{why}"))
    }

    /// Reads a key that belongs to the domain `owner` (zero if unknown), and maps its region through `mapper`.
    pub(crate) fn unpack(bytes: &[u8], owner: u64, mapper: Option<&MemoryDomain>) -> Result<Self> {
        let len = Self::packed_len(bytes)?;
        let (packed, _grants) = (bytes.get(..len).and_then(|bytes| Packed::read_from_prefix(bytes).ok()))
            .ok_or_else(|| error!(InvalidKey, "it is cut short: {} bytes of {len}", bytes.len()))?;
        let mut key = Self {
            domain: packed.domain.get(),
            name: packed.name,
            len: packed.len.get(),
            start: packed.start.get(),
            access: Access::from_bits_truncate(packed.access),
            mapped: None,
            #[cfg(feature = "verbs")]
            grants: <[Grant]>::ref_from_bytes(_grants).ok().filter(|grants| !grants.is_empty()).map(Arc::from),
        };
        key.check_owner(owner)?;
        if let Some(region) =
            mapper.filter(|_| packed.allocated != 0).and_then(|own| own.borrow_now(key.domain, key.name))
        {
            if (region.len as u64, region.access) != (key.len, key.access) {
                return Err(error!(InvalidKey, "its length or rights are not those of its region"));
            }
            key.mapped = Some(Mapped { data: region.mapping.start(), token: region.token().into(), _region: region });
        }
        Ok(key)
    }

    /// The region's length.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the region has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What the region allows.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Where the region begins in its owner's address space, for turning the owner's pointers into offsets.
    #[inline]
    pub fn remote_start(&self) -> u64 {
        self.start
    }

    /// Whether the region is mapped here, so that operations need nothing of the target.
    #[inline]
    pub fn is_mapped(&self) -> bool {
        self.mapped.is_some()
    }

    /// The region's memory itself, if it is mapped and grants reading and writing.
    ///
    /// Access through the view is not ordered by fences, and does not notice a later revocation.
    pub fn view(&self) -> Result<ViewMut<'_>> {
        self.direct(0, self.len as usize, Access::READ | Access::WRITE)?
            .ok_or_else(|| error!(Unsupported, "only allocated regions of peers on this host are mapped"))
    }

    /// Checks a range against the region's length and rights.
    #[inline(always)]
    pub fn check(&self, offset: u64, len: usize, needed: Access) -> Result<()> {
        check(offset, len, needed, self.len, self.access)
    }

    /// Checks a range, and gives its memory if that is mapped.
    #[inline(always)]
    pub(crate) fn direct(&self, offset: u64, len: usize, needed: Access) -> Result<Option<ViewMut<'_>>> {
        self.check(offset, len, needed)?;
        let Some(mapped) = &self.mapped else { return Ok(None) };
        // SAFETY: the word is in the mapping, which `mapped` keeps.
        // Relaxed: see `Registration::revoke`.
        if unsafe { mapped.token.as_ref() }.load(Ordering::Relaxed) != self.name.token.get() {
            return Err(revoked());
        }
        // SAFETY: the range is within `self.len`, which `unpack` checked against the mapping's true size.
        Ok(Some(unsafe { ViewMut::from_raw(mapped.data.as_ptr().add(offset as usize), len) }))
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn grants(&self) -> &[Grant] {
        self.grants.as_deref().unwrap_or_default()
    }

    pub(crate) fn check_owner(&self, owner: u64) -> Result<()> {
        if self.domain == 0 || (owner != 0 && owner != self.domain) {
            return Err(error!(InvalidKey, "it is not a key of this endpoint's peer"));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn domain(&self) -> u64 {
        self.domain
    }

    #[inline]
    pub(crate) fn name(&self) -> RegionName {
        self.name
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKey({} bytes, {:?}, mapped: {})", self.len, self.access, self.is_mapped())
    }
}
