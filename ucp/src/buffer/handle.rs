//! A buffer in two words, so that it passes through calls and queues in registers.
//!
//! A wider value is copied with vector loads, which stall behind the narrower stores that made it.
//! ```text
//! 63                            24 23      3 2    0
//! | a capacity, or a span's offset | length | form |
//! ```
//! What does not fit is boxed: one allocation is nothing beside a message of megabytes.

use std::mem::ManuallyDrop;
use std::num::NonZeroU64;
use std::ptr;
use std::sync::Arc;

use uct::Span;
use uct::raw::RawSpan;

use super::{Kind, Raw};

const RAW: u64 = 1;
const VEC: u64 = 2;
const SPAN: u64 = 3;
const SHARED: u64 = 4;
const BOXED: u64 = 5;

const FORM_BITS: u32 = 3;
const LEN_BITS: u32 = 21;
const EXTRA_BITS: u32 = 64 - LEN_BITS - FORM_BITS;

/// Owns a [`Kind`]. The pointer is that of the bytes, of a span's region, or of the box.
pub(super) struct Handle(*mut u8, NonZeroU64);

// SAFETY: it owns a `Kind`, which is `Send`.
unsafe impl Send for Handle {}

#[inline(always)]
fn fits(len: usize, extra: usize) -> bool {
    (len as u64) < 1 << LEN_BITS && (extra as u64) < 1 << EXTRA_BITS
}

impl Handle {
    pub const EMPTY: Self = Self::join(ptr::dangling_mut(), RAW, 0, 0);

    #[inline(always)]
    const fn join(pointer: *mut u8, form: u64, len: usize, extra: usize) -> Self {
        let word = ((extra as u64) << LEN_BITS | len as u64) << FORM_BITS | form;
        Self(pointer, NonZeroU64::new(word).expect("no form is zero"))
    }

    #[inline(always)]
    pub fn new(kind: Kind) -> Self {
        match kind {
            Kind::Raw(Raw(start, len)) if fits(len, 0) => Self::join(start, RAW, len, 0),
            Kind::Vec(bytes) if fits(bytes.len(), bytes.capacity()) => {
                let mut bytes = ManuallyDrop::new(bytes);
                Self::join(bytes.as_mut_ptr(), VEC, bytes.len(), bytes.capacity())
            }
            Kind::Span(span) if fits(span.len(), span.offset()) => {
                let (region, offset, len) = span.into_raw();
                Self::join(region.cast_mut().cast(), SPAN, len, offset)
            }
            Kind::Shared(bytes) if fits(bytes.len(), 0) => {
                let bytes = Arc::into_raw(bytes);
                Self::join(bytes.cast_mut().cast(), SHARED, bytes.len(), 0)
            }
            kind => Self::join(Box::into_raw(Box::new(kind)).cast(), BOXED, 0, 0),
        }
    }

    /// The same as `new`, which for this kind would be left with a call to drop it.
    #[inline(always)]
    pub fn raw(start: *mut u8, len: usize) -> Self {
        #[cold]
        fn boxed(start: *mut u8, len: usize) -> Handle {
            Handle::new(Kind::Raw(Raw(start, len)))
        }
        if fits(len, 0) { Self::join(start, RAW, len, 0) } else { boxed(start, len) }
    }

    #[inline(always)]
    fn form(&self) -> u64 {
        self.1.get() % (1 << FORM_BITS)
    }

    /// The length, unless it is boxed.
    #[inline(always)]
    pub fn short_len(&self) -> usize {
        (self.1.get() >> FORM_BITS) as usize % (1 << LEN_BITS)
    }

    #[inline(always)]
    fn extra(&self) -> usize {
        (self.1.get() >> (LEN_BITS + FORM_BITS)) as usize
    }

    #[inline(always)]
    pub fn into_kind(self) -> Kind {
        let this = ManuallyDrop::new(self);
        let (pointer, len, extra) = (this.0, this.short_len(), this.extra());
        // SAFETY: each arm undoes the arm of `new` that chose the form, and `self` is not dropped.
        unsafe {
            match this.form() {
                RAW => Kind::Raw(Raw(pointer, len)),
                VEC => Kind::Vec(Vec::from_raw_parts(pointer, len, extra)),
                SPAN => Kind::Span(Span::from_raw(pointer.cast(), extra, len)),
                SHARED => Kind::Shared(Arc::from_raw(ptr::slice_from_raw_parts(pointer, len))),
                _ => *Box::from_raw(pointer.cast()),
            }
        }
    }

    /// Shows what it owns.
    #[inline(always)]
    pub fn with<T>(&self, look: impl FnOnce(&Kind) -> T) -> T {
        match self.boxed() {
            Some(kind) => look(kind),
            // The second owner is never dropped, and only lends a shared reference.
            None => look(&ManuallyDrop::new(Self(self.0, self.1).into_kind())),
        }
    }

    #[inline(always)]
    pub fn boxed(&self) -> Option<&Kind> {
        // SAFETY: in this form the pointer is that of a box that `self` owns.
        (self.form() == BOXED).then(|| unsafe { &*self.0.cast() })
    }

    #[inline(always)]
    pub fn boxed_mut(&mut self) -> Option<&mut Kind> {
        // SAFETY: as in `boxed`.
        (self.form() == BOXED).then(|| unsafe { &mut *self.0.cast() })
    }

    /// Where the bytes begin, unless it is boxed.
    #[inline(always)]
    pub fn short_start(&self) -> *mut u8 {
        if self.form() != SPAN {
            return self.0;
        }
        // SAFETY: these are the parts of a span that `self` owns, and this copy of it is not dropped.
        let span = ManuallyDrop::new(unsafe { Span::from_raw(self.0.cast(), self.extra(), self.short_len()) });
        span.view().as_ptr()
    }

    /// Whether it is not boxed, and its bytes may be written.
    #[inline(always)]
    pub fn is_short_destination(&self) -> bool {
        self.form() < SHARED
    }
}

impl Drop for Handle {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn free(handle: ManuallyDrop<Handle>) {
            drop(ManuallyDrop::into_inner(handle).into_kind());
        }

        if self.form() != RAW {
            free(ManuallyDrop::new(Self(self.0, self.1)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;

    const LENGTHS: [usize; 5] = [0, 1, (1 << LEN_BITS) - 1, 1 << LEN_BITS, (1 << LEN_BITS) + 1];

    #[test]
    fn a_vector_comes_back_with_its_length_and_capacity() {
        for len in LENGTHS {
            let mut bytes = Vec::with_capacity(len + 9);
            bytes.resize(len, 7);
            let before = (bytes.as_ptr(), len, bytes.capacity());
            let buffer = Buffer::from(bytes);
            assert_eq!(buffer.view().map(|view| (view.as_ptr(), view.len())), Some((before.0, len)));
            let bytes = buffer.into_span().unwrap_err().into_vec().unwrap();
            assert_eq!((bytes.as_ptr(), bytes.len(), bytes.capacity()), before);
        }
    }

    #[test]
    fn shared_bytes_are_held_once_and_never_written() {
        for len in LENGTHS {
            let bytes = Arc::<[u8]>::from(vec![7; len]);
            let mut buffer = Buffer::from(bytes.clone());
            assert!(buffer.view_mut().is_none() && buffer.check_writable().is_err());
            assert_eq!((buffer.len(), Arc::strong_count(&bytes)), (len, 2));
            drop(Buffer::parts(vec![buffer]).check_writable().unwrap_err());
            assert_eq!(Arc::strong_count(&bytes), 1);
        }
    }

    #[test]
    fn a_span_keeps_its_range() {
        let domain = uct::MemoryDomain::new(ucs::Settings::default()).unwrap();
        let region = domain.register(vec![0; 3 << LEN_BITS], uct::Access::all()).unwrap();
        for (offset, len) in LENGTHS.into_iter().rev().zip(LENGTHS) {
            let mut buffer = Buffer::from(region.span(offset..offset + len).unwrap());
            let start = region.view().as_ptr().wrapping_add(offset);
            assert_eq!(buffer.view_mut().map(|view| (view.as_ptr(), view.len())), Some((start, len)));
            let span = buffer.into_vec().unwrap_err().into_span().unwrap();
            assert_eq!((span.offset(), span.len()), (offset, len));
        }
    }
}
