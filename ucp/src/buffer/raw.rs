//! Memory whose lifetime the caller manages.

use ucs::ViewMut;

use super::Buffer;

#[derive(Clone, Copy, Debug)]
pub(super) struct Raw(pub *mut u8, pub usize);

// SAFETY: the caller of `Buffer::from_raw` gave up the memory, to whichever thread has this.
unsafe impl Send for Raw {}

/// A destination that owns nothing, and so is cheaper to keep than a [`Buffer`].
#[derive(Clone, Copy, Debug)]
pub struct RawDestination(Raw);

impl RawDestination {
    /// # Safety
    /// As for [`Buffer::from_raw`], of a destination.
    #[inline]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self(Raw(start, len))
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.1
    }

    #[inline]
    pub(crate) fn view_mut(&self) -> ViewMut<'_> {
        // SAFETY: the promise of `new`. A view allows other writers.
        unsafe { ViewMut::from_raw(self.0.0, self.0.1) }
    }

    #[inline]
    pub(crate) fn into_buffer(self) -> Buffer {
        // SAFETY: the promise of `new`.
        unsafe { Buffer::from_raw(self.0.0, self.0.1) }
    }
}
