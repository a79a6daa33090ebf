//! A region's memory, wherever it came from.

use std::ptr::NonNull;

use ucs::{Result, ViewMut};

use super::arena::Allocation;
use super::atomic::Atomic;
use super::listing::Listing;
use super::pins::Pins;
use super::user_file::UserFile;

pub(super) struct Backing {
    start: NonNull<u8>,
    len: usize,
    /// Before the storage, so that devices lose the memory before it is freed.
    pins: Pins,
    listing: Listing,
    storage: Storage,
}

/// What keeps the memory.
pub(super) enum Storage {
    Allocated(Allocation),
    Vector(Vec<u8>),
    File(UserFile),
    Caller,
}

// SAFETY: the memory is reached only through views and atomics, which allow concurrent use.
unsafe impl Send for Backing {}
// SAFETY: as above.
unsafe impl Sync for Backing {}

impl Backing {
    /// The first `len` bytes of an allocation.
    pub fn allocated(allocation: Allocation, len: usize) -> Self {
        let bytes = allocation.view().part(0, len);
        Self::new(bytes.as_ptr(), bytes.len(), Storage::Allocated(allocation))
    }

    pub fn vector(mut bytes: Vec<u8>) -> Self {
        Self::new(bytes.as_mut_ptr(), bytes.len(), Storage::Vector(bytes))
    }

    pub fn file(file: UserFile) -> Self {
        Self::new(file.view().as_ptr(), file.view().len(), Storage::File(file))
    }

    /// # Safety
    /// As for [`MemoryDomain::register_raw`](crate::MemoryDomain::register_raw). Only no bytes may be at null.
    pub unsafe fn borrowed(start: *mut u8, len: usize) -> Self {
        Self::new(start, len, Storage::Caller)
    }

    fn new(start: *mut u8, len: usize, storage: Storage) -> Self {
        let start = NonNull::new(start).unwrap_or(NonNull::dangling());
        Self { start, len, pins: Pins::default(), listing: Listing::default(), storage }
    }

    #[inline]
    pub fn view(&self) -> ViewMut<'_> {
        // SAFETY: `storage` keeps the memory, or the caller of `borrowed` does; we make no reference to it.
        unsafe { ViewMut::from_raw(self.start.as_ptr(), self.len) }
    }

    #[inline]
    pub fn apply(&self, atomic: Atomic, offset: usize) -> Result<u64> {
        self.pins.apply(atomic, self.view(), offset)
    }

    pub fn pins(&self) -> &Pins {
        &self.pins
    }

    pub fn listing(&self) -> &Listing {
        &self.listing
    }

    pub fn mapper(&self) -> Option<u32> {
        match &self.storage {
            Storage::Allocated(allocation) => allocation.entry().mapper(),
            Storage::File(_) => self.listing.mapper(),
            _ => None,
        }
    }

    #[inline]
    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// Ends the access of peers that go round the owner: through devices, cross-memory attach and mappings.
    pub fn revoke(&self) {
        self.pins.revoke();
        self.listing.revoke();
        if let Storage::Allocated(allocation) = &self.storage {
            allocation.entry().revoke();
        }
    }

    /// Takes the memory from the devices, and gives what keeps it.
    pub fn into_storage(self) -> Storage {
        drop(self.pins);
        self.storage
    }
}
