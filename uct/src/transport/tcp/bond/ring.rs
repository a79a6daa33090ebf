//! The memory of a stream: a ring that is addressed by offsets in the stream, and grows with what it must hold.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

const SMALLEST: usize = 4096;

/// Bytes whose count is a power of two.
struct Storage(NonNull<[u8]>);

// SAFETY: it owns plain bytes, and `Ring::get_mut` makes its callers keep writes apart from reads.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: `Ring::grow` leaked this box, and nothing borrows from it now.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A clone reads the same memory, and keeps it when the original moves to a larger one.
#[derive(Clone, Default)]
pub(super) struct Ring {
    storage: Option<Arc<Storage>>,
    /// An offset that lies at the start of the memory.
    base: u64,
}

impl Ring {
    #[inline]
    fn capacity(&self) -> usize {
        self.storage.as_ref().map_or(0, |storage| storage.0.len())
    }

    #[inline]
    fn place(&self, range: Range<u64>) -> NonNull<[u8]> {
        let Some(storage) = &self.storage else { return NonNull::from(&mut [][..]) };
        let at = range.start.wrapping_sub(self.base) as usize & (storage.0.len() - 1);
        let len = (range.end.saturating_sub(range.start) as usize).min(storage.0.len() - at);
        // SAFETY: `at` is within the memory.
        NonNull::slice_from_raw_parts(unsafe { storage.0.cast::<u8>().add(at) }, len)
    }

    /// The bytes of `range`, up to where the ring wraps.
    #[inline]
    pub fn get(&self, range: Range<u64>) -> &[u8] {
        // SAFETY: they are initialised and live as long as `self`. Callers of `get_mut` do not write them meanwhile.
        unsafe { self.place(range).as_ref() }
    }

    /// The bytes before and after the wrap.
    #[inline]
    pub fn pieces(&self, range: Range<u64>) -> [&[u8]; 2] {
        let first = self.get(range.clone());
        [first, self.get(range.start + first.len() as u64..range.end)]
    }

    /// [`get`](Self::get), for writing.
    ///
    /// # Safety
    /// No clone reads those bytes while they are borrowed.
    #[inline]
    pub unsafe fn get_mut(&mut self, range: Range<u64>) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { self.place(range).as_mut() }
    }

    /// Makes room from the start of `kept` up to `end`, and keeps the bytes of `kept`.
    #[inline]
    pub fn reserve(&mut self, kept: Range<u64>, end: u64) {
        if kept.is_empty() {
            // The same cache lines serve again.
            self.base = kept.start;
        }
        if end - kept.start > self.capacity() as u64 {
            self.grow(kept, end);
        }
    }

    #[cold]
    fn grow(&mut self, kept: Range<u64>, end: u64) {
        let mut bytes = vec![0; ((end - kept.start) as usize).next_power_of_two().max(SMALLEST)];
        let [first, second] = self.pieces(kept.clone());
        bytes[..first.len()].copy_from_slice(first);
        bytes[first.len()..][..second.len()].copy_from_slice(second);
        let storage = Storage(NonNull::from(Box::leak(bytes.into_boxed_slice())));
        *self = Self { storage: Some(Arc::new(storage)), base: kept.start };
    }
}
