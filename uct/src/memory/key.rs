//! Keys: what a peer needs to reach a region.

use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;
use std::{fmt, ptr};

use ucs::{Result, ViewMut, error};

use super::access::{Access, check, revoked};
use super::attached::Attached;
use super::file::Location;
use super::listing::Listed;
use super::packed_key::PackedKey;
use super::peers::{Hold, Mapped, PeerRegion, Sleeper};
use super::table::RegionName;

/// How long [`RemoteKey::view`] waits for an owner whose whole process is stopped.
const PATIENCE: Duration = Duration::from_secs(5);

/// What a key says of where a local peer finds its region.
pub(crate) enum Whereabouts {
    Allocated(Location),
    Listed(Listed),
}

/// The best way to a region.
pub(crate) enum Reach {
    /// It is mapped, or may yet be.
    Mapping(Arc<PeerRegion>),
    Attach(Arc<Attached>),
    Messages,
}

/// A peer's region, as [`Operations::unpack_key`](crate::Operations::unpack_key) gives it.
pub struct RemoteKey {
    domain: u64,
    name: RegionName,
    len: u64,
    start: u64,
    access: Access,
    /// Pointers into the mapping of `region`, kept here to save the short path some loads. Null until it is mapped.
    data: AtomicPtr<u8>,
    token: AtomicPtr<AtomicU64>,
    /// Present if the region is mapped, or may yet be.
    region: Option<Arc<Hold>>,
    attached: Option<Arc<Attached>>,
    grants: Option<Arc<[u8]>>,
    /// A higher layer serves the region. `domain` is then nobody's, which keeps the key off the short paths.
    is_foreign: bool,
}

impl RemoteKey {
    /// How many leading bytes [`packed_len`](Self::packed_len) needs.
    pub const PREFIX: usize = 6;

    /// The length of the packed key that begins with `prefix`, for callers that were not told it.
    pub fn packed_len(prefix: &[u8]) -> Result<usize> {
        PackedKey::measure(prefix)
    }

    /// Reads a key that belongs to the domain `owner` (zero if unknown). `reach` finds the way to its region,
    /// given its domain, whereabouts and token.
    pub(crate) fn unpack(bytes: &[u8], owner: u64, reach: impl FnOnce(u64, Whereabouts, u64) -> Reach) -> Result<Self> {
        let PackedKey { domain, name, access, len, start, location, listed, grants, is_foreign } =
            PackedKey::from_bytes(bytes)?;
        let (data, token, grants) =
            (AtomicPtr::default(), AtomicPtr::default(), (!grants.is_empty()).then(|| grants.into()));
        let mut key = Self {
            domain,
            name,
            len,
            start,
            access,
            data,
            token,
            region: None,
            attached: None,
            grants,
            is_foreign: false,
        };
        key.check_owner(owner)?;
        if is_foreign {
            return Ok(Self { domain: !domain | 1, is_foreign, ..key });
        }
        let whereabouts = location.map(Whereabouts::Allocated).or(listed.map(Whereabouts::Listed));
        let region = match whereabouts.map_or(Reach::Messages, |found| reach(domain, found, name.token.get())) {
            Reach::Mapping(region) => Hold::new(region),
            Reach::Attach(attached) => return Ok(Self { attached: Some(attached), ..key }),
            Reach::Messages => return Ok(key),
        };
        match region.map(None) {
            Poll::Ready(None) => return Ok(key),
            Poll::Ready(Some(mapped)) if !key.adopt(mapped) => {
                return Err(error!(InvalidKey, "its length or rights are not those of its region"));
            }
            _ => {}
        }
        key.region = Some(region);
        Ok(key)
    }

    /// Starts to use the mapping of `region`, if the key describes that truly.
    fn adopt(&self, mapped: &Mapped) -> bool {
        let is_true = (mapped.view().len() as u64, mapped.access()) == (self.len, self.access);
        if is_true {
            self.token.store(ptr::from_ref(mapped.token()).cast_mut(), Ordering::Relaxed);
            // Release: pairs with the loads in `direct` and `clone`, and publishes `token` and the mapping.
            self.data.store(mapped.view().as_ptr(), Ordering::Release);
        }
        is_true
    }

    /// Maps the region if its file has come, and tells whether it is mapped. Otherwise `sleeper` hears of that later.
    #[inline(never)]
    pub(crate) fn poll_mapping(&self, sleeper: Option<&Sleeper>) -> Poll<bool> {
        let Some(region) = &self.region else { return Poll::Ready(false) };
        region.map(sleeper).map(|mapped| mapped.is_some_and(|mapped| self.adopt(mapped)))
    }

    /// Whether the region is mapped, or may yet be.
    #[inline]
    pub(crate) fn is_mappable(&self) -> bool {
        self.region.is_some()
    }

    /// The region, if cross-memory attach may reach it.
    #[inline]
    pub(crate) fn attached(&self) -> Option<&Arc<Attached>> {
        self.attached.as_ref()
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

    /// Whether the region is mapped here, so that operations need nothing of the target. It never waits.
    ///
    /// If the owner had to be [asked](crate::Operations::unpack_key) for the region, it turns true with the answer.
    #[inline]
    pub fn is_mapped(&self) -> bool {
        // Relaxed: nothing is read through the pointer here.
        !self.data.load(Ordering::Relaxed).is_null()
            || self.is_mappable() && self.poll_mapping(None) == Poll::Ready(true)
    }

    /// The region's memory itself, if it is mapped and grants reading and writing.
    ///
    /// If the owner had to be [asked](crate::Operations::unpack_key) for the region, this waits for the answer, and
    /// after five seconds fails with `TimedOut`. It never waits once [`is_mapped`](Self::is_mapped) holds.
    ///
    /// Access through the view is not ordered by fences, and does not notice a later revocation.
    #[inline]
    pub fn view(&self) -> Result<ViewMut<'_>> {
        self.direct(0, self.len as usize, Access::READ | Access::WRITE)?.map_or_else(|| self.await_view(), Ok)
    }

    #[cold]
    fn await_view(&self) -> Result<ViewMut<'_>> {
        self.region.iter().for_each(|region| region.wait(PATIENCE));
        match self.poll_mapping(None) {
            Poll::Ready(true) => self.view(),
            Poll::Ready(false) => {
                Err(error!(Unsupported, "only allocated regions and sealed files of peers on this host are mapped"))
            }
            Poll::Pending => Err(error!(TimedOut, "the region's owner has not sent its memory within {PATIENCE:?}")),
        }
    }

    /// Checks a range against the region's length and rights.
    #[inline]
    pub fn check(&self, offset: u64, len: usize, needed: Access) -> Result<()> {
        check(offset, len, needed, self.len, self.access)
    }

    /// Checks a range, and gives its memory if that is mapped.
    #[inline(always)]
    pub(crate) fn direct(&self, offset: u64, len: usize, needed: Access) -> Result<Option<ViewMut<'_>>> {
        self.check(offset, len, needed)?;
        // Acquire: pairs with the store in `adopt`.
        let data = self.data.load(Ordering::Acquire);
        if data.is_null() {
            return Ok(None);
        }
        // SAFETY: `adopt` set the pointer before `data`, to a word in the mapping that `region` keeps.
        // Relaxed: see `Record::revoke`.
        if unsafe { &*self.token.load(Ordering::Relaxed) }.load(Ordering::Relaxed) != self.name.token.get() {
            return Err(revoked());
        }
        // SAFETY: the range is within `self.len`, which `adopt` checked against the mapping's true size.
        Ok(Some(unsafe { ViewMut::from_raw(data.add(offset as usize), len) }))
    }

    /// What the owner's devices let peers do.
    #[allow(dead_code, reason = "a build may have no transport whose devices register memory")]
    pub(crate) fn grants(&self) -> &[u8] {
        self.grants.as_deref().unwrap_or_default()
    }

    pub(crate) fn foreign_token(&self) -> Option<u64> {
        self.is_foreign.then_some(self.name.token.get())
    }

    pub(crate) fn check_owner(&self, owner: u64) -> Result<()> {
        if self.is_foreign {
            return Err(error!(
                Unsupported,
                "a GPU region takes no atomics, and only UCP's puts and gets with a request"
            ));
        }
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

impl Clone for RemoteKey {
    fn clone(&self) -> Self {
        // Acquire: pairs with the store in `adopt`, so `token` is set if `data` is.
        let (data, token) = (self.data.load(Ordering::Acquire).into(), self.token.load(Ordering::Relaxed).into());
        Self {
            data,
            token,
            region: self.region.clone(),
            attached: self.attached.clone(),
            grants: self.grants.clone(),
            ..*self
        }
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKey({} bytes, {:?}, mapped: {})", self.len, self.access, self.is_mapped())
    }
}
