//! Blocks of one size, carved from chunks.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::{fmt, slice};

use rustix::param::page_size;

use crate::{Result, error, lock};

/// Aligned blocks of one size. The pool grows by chunks, up to a cap.
///
/// [`get`](Self::get) and [`put`](Self::put) use no lock and no atomic instruction. A block that is
/// dropped instead, on any thread, finds its way back under a lock. Blocks may outlive the pool.
///
/// ```
/// let mut pool = ucs::Pool::new(100, 64)?.blocks_per_chunk(2).max_blocks(2);
/// let mut first = pool.get()?;
/// first[..5].copy_from_slice(b"hello");
/// let second = pool.get()?;
/// assert_eq!(pool.get().unwrap_err().kind(), ucs::ErrorKind::Exhausted);
/// pool.put(first);
/// assert_eq!(pool.get()?.as_ptr() as usize % 64, 0);
/// # Ok::<(), ucs::Error>(())
/// ```
pub struct Pool {
    free: Vec<Block>,
    /// The most blocks in `free` once one is given back.
    kept: usize,
    /// Free blocks that have no pages. The last `released` of them have had some.
    spare: Vec<Block>,
    released: usize,
    store: Arc<Store>,
    layout: Layout,
    blocks_per_chunk: usize,
    max_blocks: usize,
    capacity: usize,
}

/// The memory, which lives until the pool and its last block are gone.
struct Store {
    block_size: usize,
    chunks: Mutex<Vec<(Address, Layout)>>,
    dropped: Mutex<Vec<Address>>,
}

#[derive(Clone, Copy)]
struct Address(NonNull<u8>);

// SAFETY: an address is only a number; `Block` decides who may use the memory.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

/// One block of a [`Pool`]. It holds zeros at first, and later whatever its last user wrote.
pub struct Block {
    // Two words move in registers. A third would send them through the stack, and stall behind the block's own filling.
    start: Address,
    store: Arc<Store>,
}

impl Pool {
    /// A pool of blocks of `size` bytes, aligned to `align`. It allocates nothing until first used.
    pub fn new(size: usize, align: usize) -> Result<Self> {
        let layout = Layout::from_size_align(size, align).ok().filter(|_| size > 0).ok_or_else(|| {
            error!(
                InvalidArgument,
                "a pool needs a size above zero and a power-of-two alignment, not {size} and {align}"
            )
        })?;
        let blocks_per_chunk = (64 * 1024 / size).max(1);
        Ok(Self {
            free: Vec::new(),
            kept: usize::MAX,
            spare: Vec::new(),
            released: 0,
            store: Arc::new(Store { block_size: size, chunks: Mutex::default(), dropped: Mutex::default() }),
            layout,
            blocks_per_chunk,
            max_blocks: usize::MAX,
            capacity: 0,
        })
    }

    /// Sets how many blocks the pool adds at a time. The default is 64 KiB's worth.
    pub fn blocks_per_chunk(mut self, count: usize) -> Self {
        self.blocks_per_chunk = count.max(1);
        self
    }

    /// Caps the number of blocks. The default is no cap.
    pub fn max_blocks(mut self, count: usize) -> Self {
        self.max_blocks = count;
        self
    }

    /// Gives the system the pages of free blocks beyond `count`. Each time that such a block is needed again the pool
    /// keeps one more, so a single burst leaves nothing behind, and a steady load soon pays for no faults.
    #[doc(hidden)]
    pub fn releasing_beyond(mut self, count: usize) -> Self {
        self.kept = count;
        self
    }

    /// The length of each block.
    #[inline]
    pub fn block_size(&self) -> usize {
        self.layout.size()
    }

    /// How many blocks exist, in use or free.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Takes a block, or fails with `Exhausted` at the cap.
    #[inline]
    pub fn get(&mut self) -> Result<Block> {
        match self.free.pop() {
            Some(block) => Ok(block),
            None => self.refill(),
        }
    }

    /// [`get`](Self::get), for callers to whom the cap is no error.
    #[inline]
    pub fn try_get(&mut self) -> Option<Block> {
        self.free.pop().or_else(|| self.try_refill())
    }

    #[cold]
    fn try_refill(&mut self) -> Option<Block> {
        let spent = self.spare.is_empty() && self.capacity >= self.max_blocks && lock(&self.store.dropped).is_empty();
        if spent { None } else { self.refill().ok() }
    }

    /// Gives a block back. A block of another pool goes to that pool.
    #[inline]
    pub fn put(&mut self, block: Block) {
        if Arc::ptr_eq(&block.store, &self.store) {
            if self.free.len() < self.kept { self.free.push(block) } else { self.release(block) }
        }
    }

    #[cold]
    fn release(&mut self, mut block: Block) {
        release_pages(&mut block);
        self.spare.push(block);
        self.released += 1;
    }

    #[cold]
    fn refill(&mut self) -> Result<Block> {
        let store = self.store.clone();
        let block = |start| Block { start, store: store.clone() };
        self.free.extend(lock(&store.dropped).drain(..).map(block));
        if self.free.is_empty() {
            if self.spare.is_empty() {
                let starts = self.grow()?;
                self.spare.extend(starts.into_iter().rev().map(block));
            } else if self.released > 0 {
                (self.released, self.kept) = (self.released - 1, self.kept + 1);
            }
            let taken = if self.kept == usize::MAX { self.spare.len() } else { 1 };
            self.free.extend(self.spare.drain(self.spare.len() - taken..));
        }
        self.get()
    }

    fn grow(&mut self) -> Result<Vec<Address>> {
        let count = self.blocks_per_chunk.min(self.max_blocks.saturating_sub(self.capacity));
        if count == 0 {
            return Err(error!(Exhausted, "all {} blocks of the pool are in use", self.capacity));
        }
        let stride = self.layout.pad_to_align().size();
        let no_memory = || error!(Exhausted, "no memory for {count} blocks of {stride} bytes");
        // Aligned by hand: the allocator would write the zeros of an aligned chunk, and so touch all its pages.
        let align = self.layout.align();
        let layout =
            Layout::array::<u8>(stride.saturating_mul(count).saturating_add(align)).map_err(|_| no_memory())?;
        // SAFETY: the size is not zero.
        let chunk = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(no_memory)?;
        lock(&self.store.chunks).push((Address(chunk), layout));
        self.capacity += count;
        let first = chunk.addr().get().wrapping_neg() % align;
        // SAFETY: each offset lies inside the chunk, since `first` is below `align`.
        Ok((0..count).map(|index| Address(unsafe { chunk.add(first + index * stride) })).collect())
    }
}

/// Gives the system the whole pages among `bytes`, whose contents are lost. A device that had them pinned keeps the old ones.
pub fn release_pages(bytes: &mut [u8]) {
    let skipped = bytes.as_ptr().addr().wrapping_neg() % page_size();
    if let Some(pages) = bytes.get_mut(skipped..).filter(|pages| pages.len() >= page_size()) {
        let len = pages.len() / page_size() * page_size();
        // Through the C library, where an MPI library's cache of registrations looks for such calls.
        // SAFETY: those pages are the caller's alone, and any bytes are valid in them.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), len, libc::MADV_DONTNEED) };
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        for (start, layout) in lock(&self.chunks).drain(..) {
            // SAFETY: `grow` allocated it with this layout, and each block holds the store, so none is left.
            unsafe { dealloc(start.0.as_ptr(), layout) };
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        lock(&self.store.dropped).push(self.start);
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, belong to this block alone, and live as long as `store`.
        unsafe { slice::from_raw_parts(self.start.0.as_ptr(), self.store.block_size) }
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.start.0.as_ptr(), self.store.block_size) }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes)", self.len())
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} blocks of {} bytes)", self.capacity, self.block_size())
    }
}
