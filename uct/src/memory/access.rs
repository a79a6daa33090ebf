//! Rights to a region, and the check of one access.

use ucs::{Error, Result, error};

bitflags::bitflags! {
    /// What peers may do to a region. Its owner may always do everything.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Get.
        const READ = 1;
        /// Put.
        const WRITE = 1 << 1;
        /// Atomic operations.
        const ATOMIC = 1 << 2;
    }
}

#[cold]
pub(super) fn revoked() -> Error {
    error!(InvalidKey, "its region was dropped or revoked, or is another peer's")
}

/// Checks an access of `len` bytes at `offset` against a region's size and rights.
#[inline]
pub(super) fn check(offset: u64, len: usize, needed: Access, size: u64, granted: Access) -> Result<()> {
    #[cold]
    fn refusal(offset: u64, len: usize, needed: Access, size: u64, granted: Access) -> Error {
        if granted.contains(needed) {
            error!(OutOfBounds, "{len} bytes at offset {offset} of a region of {size} bytes")
        } else {
            error!(AccessDenied, "the operation needs {needed:?}, and the region grants {granted:?}")
        }
    }
    if granted.contains(needed) && offset <= size && len as u64 <= size - offset {
        return Ok(());
    }
    Err(refusal(offset, len, needed, size, granted))
}
