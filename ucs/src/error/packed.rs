//! An error in one word, so that a fast path's `Result` stays in registers.

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use super::ErrorKind;

type Detail = (ErrorKind, String, Option<i32>);

/// A bare kind, shifted left over a set bit, or else the pointer of an `Arc<Detail>`, which is even.
pub struct Packed(NonNull<Detail>);

const _: () = assert!(align_of::<Detail>() >= 2);

// SAFETY: it is a number, or an `Arc` of something that is `Send` and `Sync`.
unsafe impl Send for Packed {}
// SAFETY: as above.
unsafe impl Sync for Packed {}

impl Packed {
    #[inline]
    pub fn bare(kind: ErrorKind) -> Self {
        Self(NonNull::without_provenance(NonZeroUsize::MIN | (kind as usize) << 1))
    }

    pub fn with_cause(kind: ErrorKind, cause: String, errno: Option<i32>) -> Self {
        Self(NonNull::new(Arc::into_raw(Arc::new((kind, cause, errno))).cast_mut()).expect("an allocation is not null"))
    }

    #[inline]
    fn is_bare(&self) -> bool {
        self.0.addr().get() & 1 == 1
    }

    #[inline]
    pub fn parts(&self) -> (ErrorKind, &str) {
        if self.is_bare() {
            // SAFETY: `bare` made these bits from a kind, which is a `u8`.
            return (unsafe { std::mem::transmute::<u8, ErrorKind>((self.0.addr().get() >> 1) as u8) }, "");
        }
        // SAFETY: `self` holds one count of the `Arc`.
        let (kind, cause, _) = unsafe { self.0.as_ref() };
        (*kind, cause)
    }

    pub fn errno(&self) -> Option<i32> {
        // SAFETY: unless it is bare, `self` holds one count of the `Arc`.
        if self.is_bare() { None } else { unsafe { self.0.as_ref() }.2 }
    }
}

impl Clone for Packed {
    #[inline]
    fn clone(&self) -> Self {
        if !self.is_bare() {
            // SAFETY: `self` holds one count of the `Arc`, and the copy takes the new one.
            unsafe { Arc::increment_strong_count(self.0.as_ptr()) };
        }
        Self(self.0)
    }
}

impl Drop for Packed {
    #[inline]
    fn drop(&mut self) {
        if !self.is_bare() {
            // SAFETY: `self` holds one count of the `Arc`, and is not used again.
            unsafe { Arc::decrement_strong_count(self.0.as_ptr()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_outlive_their_originals() {
        let copies = [
            Packed::bare(ErrorKind::System).clone(),
            Packed::with_cause(ErrorKind::WouldBlock, "why".into(), Some(7)).clone(),
        ];
        assert_eq!(copies.each_ref().map(Packed::parts), [(ErrorKind::System, ""), (ErrorKind::WouldBlock, "why")]);
        assert_eq!(copies.each_ref().map(Packed::errno), [None, Some(7)]);
        assert_eq!(size_of::<crate::Result<()>>(), size_of::<usize>());
    }
}
