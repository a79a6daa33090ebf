//! Anonymous files, and mappings.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use ucs::ViewMut;

/// The longest file that this process may make. Growing one past that raises SIGXFSZ, which ends the process.
pub fn longest_file() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// The true length of a file, which must be sealed against shrinking.
pub fn sealed_len(file: BorrowedFd<'_>) -> io::Result<u64> {
    if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
        return Err(io::Error::other("the peer's memory is not sealed"));
    }
    Ok(fs::fstat(file)?.st_size as u64)
}

/// A file of `len` zeros that has no name and cannot shrink, so that no mapping of it can raise SIGBUS.
pub fn create_file(label: &str, len: u64) -> io::Result<OwnedFd> {
    if len > longest_file() {
        return Err(Errno::FBIG.into());
    }
    // `vm.memfd_noexec` may demand the flag, and kernels before 6.3 do not know it.
    let create = |more| fs::memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | more);
    let file = match create(MemfdFlags::NOEXEC_SEAL) {
        Err(Errno::INVAL) => create(MemfdFlags::empty()),
        created => created,
    }?;
    fs::ftruncate(&file, len)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// A readable and writable mapping.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the memory is reached only through views and atomics, which allow concurrent use.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps part of a file that [`create_file`] made, at `address` if one is given and free.
    pub fn part(file: BorrowedFd<'_>, offset: u64, len: usize, address: Option<usize>) -> io::Result<Self> {
        let flags = MapFlags::SHARED | if address.is_some() { MapFlags::FIXED_NOREPLACE } else { MapFlags::empty() };
        let wanted = ptr::without_provenance_mut(address.unwrap_or(0));
        // SAFETY: without MAP_FIXED, the call replaces no mapping.
        let start = unsafe { mm::mmap(wanted, len, ProtFlags::READ | ProtFlags::WRITE, flags, file, offset) }?;
        let mapping = Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::InvalidInput)?, len };
        // Valgrind and old kernels take the address as a hint.
        if address.is_some_and(|address| address != start.addr()) {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        Ok(mapping)
    }

    /// Maps zeros that are this process's alone, in huge pages if it can.
    pub fn private(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: without MAP_FIXED, the call replaces no mapping.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }?;
        // SAFETY: the advice changes no byte.
        _ = unsafe { mm::madvise(start, len, mm::Advice::LinuxHugepage) };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::InvalidInput)?, len })
    }

    /// Maps all of a peer's file, whose true size and seal are checked first.
    pub fn whole(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::part(file, 0, sealed_len(file)? as usize, None)
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn view(&self) -> ViewMut<'_> {
        // SAFETY: the range stays mapped while `self` lives, and we make no reference to it.
        unsafe { ViewMut::from_raw(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and views borrow `self`.
        _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
