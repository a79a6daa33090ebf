//! The memory of a stream: a ring that is addressed by offsets in the stream, and grows with what it must hold.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};

const SMALLEST: usize = 4096;
const PAGE: u64 = 4096;
/// A ring of this size has pages of its own, and each byte lies as far into a page as its offset in the stream says. The
/// kernel may copy from the sender's ring straight to the receiver's, and some distances
/// would make that slow.
const LARGE: usize = 256 << 10;

/// Bytes whose count is a power of two.
struct Storage {
    bytes: NonNull<[u8]>,
    is_mapped: bool,
}

// SAFETY: it owns plain bytes, and `Ring::get_mut` makes its callers keep writes apart from reads.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

impl Storage {
    fn new(len: usize) -> Self {
        // SAFETY: the call replaces no mapping.
        let map = || unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
        };
        match (len >= LARGE).then(map).and_then(|start| NonNull::new(start.ok()?.cast())) {
            Some(start) => Self { bytes: NonNull::slice_from_raw_parts(start, len), is_mapped: true },
            None => Self { bytes: NonNull::from(Box::leak(vec![0; len].into_boxed_slice())), is_mapped: false },
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: `new` has mapped the bytes or leaked their box, and nothing borrows from them now.
        unsafe {
            if self.is_mapped {
                _ = mm::munmap(self.bytes.as_ptr().cast(), self.bytes.len());
            } else {
                drop(Box::from_raw(self.bytes.as_ptr()));
            }
        }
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
        self.storage.as_ref().map_or(0, |storage| storage.bytes.len())
    }

    #[inline]
    fn place(&self, range: Range<u64>) -> NonNull<[u8]> {
        let Some(storage) = &self.storage else { return NonNull::from(&mut [][..]) };
        let at = range.start.wrapping_sub(self.base) as usize & (storage.bytes.len() - 1);
        let len = (range.end.saturating_sub(range.start) as usize).min(storage.bytes.len() - at);
        // SAFETY: `at` is within the memory.
        NonNull::slice_from_raw_parts(unsafe { storage.bytes.cast::<u8>().add(at) }, len)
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

    /// Whether its pages stay as they are for whoever refers to them, once it has grown out of them or is dropped. Those of
    /// the heap would be used again.
    pub fn owns_pages(&self) -> bool {
        self.storage.as_ref().is_some_and(|storage| storage.is_mapped)
    }

    /// Makes room from the start of `kept` up to `end`, and keeps the bytes of `kept`.
    #[inline]
    pub fn reserve(&mut self, kept: Range<u64>, end: u64) {
        if kept.is_empty() {
            // The same cache lines serve again.
            self.begin_at(kept.start);
        }
        if end - kept.start > self.capacity() as u64 {
            self.grow(kept, end);
        }
    }

    #[inline]
    fn begin_at(&mut self, offset: u64) {
        self.base = if self.capacity() >= LARGE { offset - offset % PAGE } else { offset };
    }

    #[cold]
    fn grow(&mut self, kept: Range<u64>, end: u64) {
        let storage = Storage::new(((end - kept.start) as usize).next_power_of_two().max(SMALLEST));
        let (old, mut at) = (std::mem::replace(self, Self { storage: Some(Arc::new(storage)), base: 0 }), kept.start);
        self.begin_at(at);
        while at < kept.end {
            let from = old.get(at..kept.end);
            // SAFETY: the new memory has no clone.
            let to = unsafe { self.get_mut(at..at + from.len() as u64) };
            to.copy_from_slice(&from[..to.len()]);
            at += to.len() as u64;
        }
    }
}
