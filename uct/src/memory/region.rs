//! Regions and spans.

use std::collections::HashMap;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::RangeBounds;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use ucs::{Result, View, ViewMut, error, lock};

use super::access::{Access, check, revoked};
use super::atomic::Atomic;
use super::backing::{Backing, Storage};
use super::exports::Exports;
use super::file::{Description, Location, Source};
use super::packed_key::PackedKey;
use super::pins::Pins;
use super::table::RegionName;

struct Registration {
    exports: Arc<Exports>,
    name: RegionName,
    access: Access,
    /// Shared with the table until the region is revoked.
    backing: ManuallyDrop<Arc<Backing>>,
    /// Present in a window: the region that keeps its memory, which is no window.
    whole: Option<Region>,
    /// Its windows that have not been dropped, or `None` once it is revoked.
    windows: Mutex<Option<HashMap<RegionName, Arc<Backing>>>>,
}

/// Memory that peers can reach with a key.
///
/// A peer may write it at any time, so it is never a slice: copy in, copy out, or use atomics.
/// Clones and [`Span`]s are handles to the same memory. When the last goes, keys stop working.
///
/// ```compile_fail
/// fn borrow(region: &uct::Region) -> &[u8] {
///     region.as_ref()
/// }
/// ```
#[derive(Clone)]
pub struct Region(Arc<Registration>);

impl Region {
    pub(super) fn new(exports: Arc<Exports>, backing: Backing, access: Access, token: u64) -> Self {
        Self::within(None, exports, backing, access, token)
    }

    fn within(whole: Option<Self>, exports: Arc<Exports>, backing: Backing, access: Access, token: u64) -> Self {
        let (backing, windows) = (Arc::new(backing), Mutex::new(Some(HashMap::new())));
        let name = exports.table().insert(token, access, backing.clone());
        Self(Arc::new(Registration { exports, name, access, backing: ManuallyDrop::new(backing), whole, windows }))
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.view().len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What peers may do.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// Whether the library allocated it, so that local peers can map it.
    #[inline]
    pub fn is_allocated(&self) -> bool {
        matches!(self.0.backing.storage(), Storage::Allocated(_))
    }

    /// All the bytes.
    #[inline]
    pub fn view(&self) -> ViewMut<'_> {
        self.0.backing.view()
    }

    #[inline]
    fn range(&self, offset: usize, len: usize) -> Result<ViewMut<'_>> {
        check(offset as u64, len, Access::empty(), self.len() as u64, Access::empty())?;
        Ok(self.view().part(offset, len))
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        let from = self.range(offset, to.len())?;
        ViewMut::from(to).copy_from(from.into_view());
        Ok(())
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.range(offset, from.len())?.copy_from(View::from(from));
        Ok(())
    }

    /// An aligned 32-bit word. Its operations are atomic with those of peers.
    #[inline]
    pub fn word32(&self, offset: usize) -> Result<&AtomicU32> {
        self.view().word32(offset)
    }

    /// An aligned 64-bit word. Its operations are atomic with those of peers, except in a domain whose only
    /// transport is verbs: there, change a word that peers also change with [`atomic`](Self::atomic).
    #[inline]
    pub fn word64(&self, offset: usize) -> Result<&AtomicU64> {
        self.view().word64(offset)
    }

    /// Applies an operation as a peer would, and gives the previous value.
    pub fn atomic(&self, offset: usize, atomic: Atomic) -> Result<u64> {
        self.0.backing.apply(atomic, offset)
    }

    /// A handle to a range, to be the source or destination of operations.
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span> {
        let (offset, len) = ucs::offset_and_len(range, self.len())?;
        self.range(offset, len)?;
        Ok(Span { region: self.clone(), offset, len })
    }

    /// A *window*: a second region over a range of this one's memory, with a key of its own. Give one to each peer or
    /// transfer, and [revoking](Self::revoke) it shuts out that one's unfinished writes while all other keys go on working.
    ///
    /// No peer maps a window, so its revocation is always final. It keeps this region alive, and is revoked with it.
    /// It may grant reading and writing as far as this region does, and has no windows of its own.
    pub fn window(&self, range: impl RangeBounds<usize>, access: Access) -> Result<Self> {
        let (span, allowed) = (self.span(range)?, self.access() - Access::ATOMIC);
        if !allowed.contains(access) {
            return Err(error!(InvalidArgument, "a window with {access:?}; this region's may grant {allowed:?}"));
        }
        if self.0.whole.is_some() || self.0.exports.is_inherited() {
            return Err(error!(InvalidArgument, "a window of a window, or of a region of the parent process"));
        }
        let (token, mut windows) = (ucs::random()?, lock(&self.0.windows));
        let windows = windows.as_mut().ok_or_else(revoked)?;
        // SAFETY: the window keeps this region, and so the memory, and is revoked whenever this region is.
        let backing = unsafe { Backing::borrowed(span.view().as_ptr(), span.len()) };
        let window = Self::within(Some(self.clone()), self.0.exports.clone(), backing, access, token);
        windows.insert(window.name(), Arc::clone(&window.0.backing));
        Ok(window)
    }

    /// The bytes that a peer needs to reach this region. It registers the region with the RDMA devices on
    /// which the domain has opened interfaces.
    pub fn pack_key(&self) -> Vec<u8> {
        let Registration { exports, name, access, backing, .. } = &*self.0;
        let (pins, bytes) = (backing.pins(), self.view().into_view());
        pins.settle(|| access.contains(Access::ATOMIC) && exports.confines_atomics());
        // SAFETY: the bytes are this region's.
        let grants = exports.devices().map(|devices| unsafe { devices.expose(pins, bytes, name.token.get(), *access) });
        let (len, start) = (bytes.len() as u64, bytes.as_ptr().expose_provenance() as u64);
        let listed = self.source().filter(|_| !exports.is_inherited()).and_then(|source| {
            let description = Description { len, access: *access, start, source };
            backing.listing().get_or_publish(|| exports.publish(name.token.get(), description))
        });
        PackedKey {
            domain: exports.id(),
            name: *name,
            access: *access,
            len,
            start,
            listed,
            location: self.location().filter(|_| !pins.is_confined()),
            grants: &grants.unwrap_or_default(),
            is_foreign: false,
        }
        .to_bytes()
    }

    /// What its record is to say of its bytes, unless it has had one since it was allocated, or has no bytes.
    fn source(&self) -> Option<Source> {
        let is_mappable = self.0.whole.is_none() && !self.pins().is_confined();
        match self.0.whole.as_ref().unwrap_or(self).0.backing.storage() {
            _ if self.is_allocated() || self.is_empty() => None,
            Storage::File(file) if is_mappable || file.source() == Source::Unsealed => Some(file.source()),
            _ => Some(Source::Private),
        }
    }

    /// Makes every key fail from now on, and those of its windows. The memory stays.
    ///
    /// When it returns no write can land any more, even if the writer is stopped or killed. It waits at most for the
    /// copies that are under way in the kernel, of [`ATTACHED_CALL`](crate::limits::ATTACHED_CALL) bytes each. The
    /// exception is a peer that maps the region: its operation may still land if it has passed its check. Give such
    /// peers [windows](Self::window) where that matters.
    pub fn revoke(&self) {
        self.0.revoke();
    }

    /// Revokes the region and gives back the vector that was registered. Fails if it was not made from
    /// one, or while another handle exists.
    pub fn into_vec(self) -> Result<Vec<u8>, Self> {
        if !matches!(self.0.backing.storage(), Storage::Vector(_)) || self.0.exports.is_inherited() {
            return Err(self);
        }
        let registration = Arc::try_unwrap(self.0).map_err(Self)?;
        let backing = Arc::clone(&registration.backing);
        drop(registration);
        match Arc::into_inner(backing).map(Backing::into_storage) {
            Some(Storage::Vector(bytes)) => Ok(bytes),
            _ => unreachable!("the storage was checked above, and the table has let go of it"),
        }
    }

    pub(crate) fn mapper(&self) -> Option<u32> {
        self.0.backing.mapper()
    }

    pub(crate) fn pins(&self) -> &Pins {
        self.0.backing.pins()
    }

    /// Where local peers find it, if it is allocated.
    pub(crate) fn location(&self) -> Option<Location> {
        match self.0.backing.storage() {
            Storage::Allocated(allocation) => Some(allocation.entry().location()),
            _ => None,
        }
    }

    pub(crate) fn name(&self) -> RegionName {
        self.0.name
    }

    pub(crate) fn domain_id(&self) -> u64 {
        self.0.exports.id()
    }
}

impl Registration {
    fn revoke(&self) {
        let revoke = |name, backing: &Backing| {
            self.exports.table().remove(name);
            backing.revoke();
        };
        if !self.exports.is_inherited() {
            revoke(self.name, &self.backing);
            // The lock stays, so that a second caller too returns only when they are all revoked.
            let mut windows = lock(&self.windows);
            windows.take().into_iter().flatten().for_each(|(name, backing)| revoke(name, &backing));
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.revoke();
        if !self.exports.is_inherited() {
            self.backing.listing().free();
            if let Some(whole) = &self.whole {
                lock(&whole.0.windows).as_mut().and_then(|windows| windows.remove(&self.name));
            }
        }
        // SAFETY: the field is not used again.
        let backing = unsafe { ManuallyDrop::take(&mut self.backing) };
        // A forked child shares the pages with its parent.
        if let Some(Storage::Allocated(allocation)) = Arc::into_inner(backing).map(Backing::into_storage)
            && !self.exports.is_inherited()
        {
            allocation.free();
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes, {:?})", self.len(), self.access())
    }
}

/// A range of a [`Region`], which it keeps alive. Spans may overlap, and many operations may use one at once.
#[derive(Clone, Debug)]
pub struct Span {
    region: Region,
    offset: usize,
    len: usize,
}

impl Span {
    /// The region that it lies in.
    #[inline]
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Where in the region it begins.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes.
    #[inline]
    pub fn view(&self) -> ViewMut<'_> {
        // SAFETY: `Region::span` checked the range, and `self` keeps the region.
        unsafe { ViewMut::from_raw(self.region.view().as_ptr().add(self.offset), self.len) }
    }

    /// The `len` bytes at `offset` of this span.
    pub(crate) fn part(&self, offset: usize, len: usize) -> Result<Self> {
        self.region.span(self.offset + offset..self.offset + offset + len)
    }

    /// Takes it apart, for UCP's compact buffers: its region, offset and length.
    #[inline]
    pub(crate) fn into_raw(self) -> (*const (), usize, usize) {
        (Arc::into_raw(self.region.0).cast(), self.offset, self.len)
    }

    /// Puts it together again.
    ///
    /// # Safety
    /// The parts must be those that `into_raw` gave, and only one span that is made of them may be dropped.
    #[inline]
    pub(crate) unsafe fn from_raw(region: *const (), offset: usize, len: usize) -> Self {
        // SAFETY: the caller's promise.
        Self { region: Region(unsafe { Arc::from_raw(region.cast()) }), offset, len }
    }
}
