//! Regions and spans.
//!
//! An allocated region is a file that local peers map. A page follows its data:
//! ```text
//! | data, padded to whole pages | token (0 once revoked) | length | rights | ... |
//! ```

use std::ops::{Bound, RangeBounds};
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::{fmt, io};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::param::page_size;
use ucs::{Error, Result, View, ViewMut, error};

use super::table::check;
use super::{Access, Atomic, Mapping, MemoryDomain, RegionName, create_file, key};
use crate::sys;
#[cfg(feature = "verbs")]
use crate::transport::verbs::Pins;

/// Offsets in the page that follows an allocated region's data.
pub(super) mod trailer {
    pub const TOKEN: usize = 0;
    pub const LEN: usize = 8;
    pub const ACCESS: usize = 16;
}

/// A region's memory.
pub(super) struct Backing {
    start: NonNull<u8>,
    len: usize,
    /// Before the owner, so that devices lose the memory before it is freed.
    #[cfg(feature = "verbs")]
    pins: Pins,
    owner: Owner,
}

enum Owner {
    File { file: OwnedFd, data: Mapping, trailer: Mapping },
    Heap(Vec<u8>),
    User,
}

// SAFETY: the memory is reached only through views and atomics, which allow concurrent use.
unsafe impl Send for Backing {}
// SAFETY: as above.
unsafe impl Sync for Backing {}

impl Backing {
    fn new(start: NonNull<u8>, len: usize, owner: Owner) -> Self {
        Self {
            start,
            len,
            #[cfg(feature = "verbs")]
            pins: Pins::default(),
            owner,
        }
    }

    #[inline]
    pub fn apply(&self, atomic: Atomic, offset: usize) -> Result<u64> {
        #[cfg(feature = "verbs")]
        return self.pins.apply(atomic, self.view(), offset);
        #[cfg(not(feature = "verbs"))]
        atomic.apply(self.view(), offset)
    }

    #[inline]
    pub fn view(&self) -> ViewMut<'_> {
        // SAFETY: `owner` keeps the memory, or the caller of `register_raw` does; we make no reference to it.
        unsafe { ViewMut::from_raw(self.start.as_ptr(), self.len) }
    }

    pub fn file(&self) -> Option<&OwnedFd> {
        match &self.owner {
            Owner::File { file, .. } => Some(file),
            _ => None,
        }
    }
}

struct Registration {
    domain: MemoryDomain,
    name: RegionName,
    access: Access,
    backing: Arc<Backing>,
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

impl MemoryDomain {
    /// Allocates a region of zeros, aligned to a page. Local peers map it, which is the fastest way
    /// to reach it. It takes one descriptor.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        self.allocate_region(len, access, None)
    }

    /// [`allocate`](Self::allocate), at a page-aligned address where nothing is mapped yet.
    pub fn allocate_at(&self, address: usize, len: usize, access: Access) -> Result<Region> {
        self.allocate_region(len, access, Some(address))
    }

    fn allocate_region(&self, len: usize, access: Access, address: Option<usize>) -> Result<Region> {
        let page = page_size();
        let allocate = || -> io::Result<Backing> {
            let padded = len.max(1).checked_next_multiple_of(page).filter(|&padded| padded < 1 << 62);
            let padded = padded.ok_or(rustix::io::Errno::NOMEM)?;
            let file = create_file("rucx-region", padded + page)?;
            let data = Mapping::part(file.as_fd(), 0, padded, address)?;
            let trailer = Mapping::part(file.as_fd(), padded, page, None)?;
            Ok(Backing::new(data.start(), len, Owner::File { file, data, trailer }))
        };
        let backing = allocate().map_err(|error| Error::system(format_args!("allocating {len} bytes"), error))?;
        self.start_lending()?;
        self.add_region(backing, access)
    }

    /// Makes a region of a vector's bytes, where they are. [`Region::into_vec`] gives the vector back.
    ///
    /// Peers reach it through the owner's interface, which must make progress or be
    /// [served](crate::Interface::serve).
    pub fn register(&self, mut bytes: Vec<u8>, access: Access) -> Result<Region> {
        let start = NonNull::new(bytes.as_mut_ptr()).unwrap_or(NonNull::dangling());
        self.add_region(Backing::new(start, bytes.len(), Owner::Heap(bytes)), access)
    }

    /// [`register`](Self::register), for memory whose lifetime the caller manages.
    ///
    /// # Safety
    /// `len` bytes at `start` must stay valid for whatever is done through the region, its spans and
    /// its keys, and no Rust reference may cover bytes that are being changed that way. Peers' access
    /// ends when [`Region::revoke`] returns, or the last handle is dropped.
    pub unsafe fn register_raw(&self, start: *mut u8, len: usize, access: Access) -> Result<Region> {
        let start = NonNull::new(start).or((len == 0).then(NonNull::dangling));
        let start = start.ok_or_else(|| error!(InvalidArgument, "{len} bytes at a null address"))?;
        self.add_region(Backing::new(start, len, Owner::User), access)
    }

    fn add_region(&self, backing: Backing, access: Access) -> Result<Region> {
        let token = sys::random()?;
        if let Owner::File { trailer, .. } = &backing.owner {
            // Relaxed: a peer gets the file through the table's lock and a socket.
            trailer.word(trailer::TOKEN).store(token, Ordering::Relaxed);
            trailer.word(trailer::LEN).store(backing.len as u64, Ordering::Relaxed);
            trailer.word(trailer::ACCESS).store(access.bits().into(), Ordering::Relaxed);
        }
        let backing = Arc::new(backing);
        let name = self.table().insert(token, access, backing.clone());
        Ok(Region(Arc::new(Registration { domain: self.clone(), name, access, backing })))
    }
}

impl Region {
    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.backing.len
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
        matches!(self.0.backing.owner, Owner::File { .. })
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
        let offset = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len().max(offset),
        };
        let len =
            end.checked_sub(offset).ok_or_else(|| error!(InvalidArgument, "the range {offset}..{end} is reversed"))?;
        self.range(offset, len)?;
        Ok(Span { region: self.clone(), offset, len })
    }

    /// The bytes that a peer needs to reach this region. It registers the region with the RDMA devices on
    /// which the domain has opened interfaces.
    pub fn pack_key(&self) -> Vec<u8> {
        #[cfg(feature = "verbs")]
        // SAFETY: the bytes are this region's.
        let (grants, mappable) = unsafe {
            self.pins().expose(
                self.0.domain.adapters(),
                self.view().into_view(),
                self.name().token.get(),
                self.access(),
            )
        };
        #[cfg(not(feature = "verbs"))]
        let (grants, mappable) = ([], true);
        key::pack(self.0.domain.id(), self, mappable, &grants)
    }

    /// Makes every key fail from now on. The memory stays. A mapped peer's operation that has already
    /// passed its check may still land.
    pub fn revoke(&self) {
        self.0.revoke();
    }

    /// Revokes the region and gives back the vector that was registered. Fails if it was not made from
    /// one, or while another handle exists.
    pub fn into_vec(self) -> Result<Vec<u8>, Self> {
        if !matches!(self.0.backing.owner, Owner::Heap(_)) {
            return Err(self);
        }
        let registration = Arc::try_unwrap(self.0).map_err(Self)?;
        let mut backing = registration.backing.clone();
        drop(registration);
        loop {
            match Arc::try_unwrap(backing) {
                Ok(Backing { owner: Owner::Heap(bytes), .. }) => return Ok(bytes),
                Ok(_) => unreachable!("the owner was checked above"),
                // The async thread is finding out that there is no file to lend.
                Err(shared) => backing = shared,
            }
            std::thread::yield_now();
        }
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn pins(&self) -> &Pins {
        &self.0.backing.pins
    }

    pub(crate) fn name(&self) -> RegionName {
        self.0.name
    }

    pub(crate) fn domain_id(&self) -> u64 {
        self.0.domain.id()
    }
}

impl Registration {
    fn revoke(&self) {
        if self.domain.async_context().is_inherited() {
            return;
        }
        self.domain.table().remove(self.name);
        #[cfg(feature = "verbs")]
        self.backing.pins.revoke();
        if let Owner::File { trailer, .. } = &self.backing.owner {
            // Release: a peer that finds the region revoked can, after a fence, read what was last written there.
            trailer.word(trailer::TOKEN).store(0, Ordering::Release);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.revoke();
        if let Owner::File { file, data, .. } = &self.backing.owner
            && !self.domain.async_context().is_inherited()
        {
            // Peers may keep their mappings for long; the pages need not stay for that.
            _ = fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, data.len() as u64);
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
        unsafe { ViewMut::from_raw(self.region.0.backing.start.as_ptr().add(self.offset), self.len) }
    }

    /// Takes it apart, for UCP's compact buffers: its region, offset and length.
    #[inline(always)]
    pub(crate) fn into_raw(self) -> (*const (), usize, usize) {
        (Arc::into_raw(self.region.0).cast(), self.offset, self.len)
    }

    /// Puts it together again.
    ///
    /// # Safety
    /// The parts must be those that `into_raw` gave, and only one span that is made of them may be dropped.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(region: *const (), offset: usize, len: usize) -> Self {
        // SAFETY: the caller's promise.
        Self { region: Region(unsafe { Arc::from_raw(region.cast()) }), offset, len }
    }
}
