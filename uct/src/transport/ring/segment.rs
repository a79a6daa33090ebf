//! The shared memory of one link: two halves, each with one direction's queue.
//!
//! ```text
//! 0        128        256        384                512       3072      20480         36864
//! | credit | consumer | producer | closed, address, | tickets | baton   | 256 slots   | data ring |
//! |        | bell     | bell     | nonce            |         |         | of 64 bytes |           |
//! ```
//! The connecting side produces into the first half, whose baton both directions use. Words that different sides
//! write lie 128 bytes apart, since processors fetch cache lines in pairs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

use super::cache;
use super::queue::{BATON, INLINE, MIN_DATA, Memory, Place, Side, Word};
use crate::memory::{Mapping, create_file};

const CREDIT: usize = 0;
const BELLS: usize = 128;
const CLOSED: usize = 384;
const ADDRESS: usize = 392;
const NONCE: usize = 400;
const TICKETS_AT: usize = 512;
const BATON_AT: usize = 3072;
const SLOTS_AT: usize = 20480;
const SLOT: usize = 64;
const SLOTS: usize = 256;
const DATA_AT: usize = SLOTS_AT + SLOTS * SLOT;

/// How many offers one side can have open.
pub const TICKETS: usize = 256;

const _: () = assert!(SLOT == 8 + INLINE && TICKETS_AT + 8 * TICKETS <= BATON_AT);
const _: () = assert!(BATON_AT + BATON <= SLOTS_AT && DATA_AT == 36864);

impl Word for AtomicU64 {
    #[inline(always)]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline(always)]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline(always)]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }

    #[inline(always)]
    fn full_fence() {
        fence(Ordering::SeqCst);
    }
}

#[derive(Clone)]
pub struct Segment {
    mapping: Arc<Mapping>,
    data_size: usize,
}

impl Segment {
    /// Makes a segment whose data rings have `data_size` bytes each, and the file to pass on.
    pub fn create(data_size: usize) -> io::Result<(Self, OwnedFd)> {
        let file = create_file("rucx-rings", 2 * (DATA_AT + data_size))?;
        Ok((Self::open(file.as_fd(), data_size)?, file))
    }

    pub fn open(file: BorrowedFd<'_>, data_size: usize) -> io::Result<Self> {
        let mapping = Arc::new(Mapping::whole(file)?);
        let usable = data_size.is_power_of_two() && (MIN_DATA..=1 << 30).contains(&data_size);
        if !usable || mapping.len() != 2 * (DATA_AT + data_size) {
            return Err(io::Error::other("the rings do not have the size that the peer gave"));
        }
        Ok(Self { mapping, data_size })
    }

    /// Half 0 or half 1.
    pub fn half(&self, which: usize) -> Half {
        // SAFETY: `open` checked that the mapping holds two halves.
        let [start, baton] =
            [which % 2 * (DATA_AT + self.data_size), BATON_AT].map(|at| unsafe { self.mapping.start().add(at) });
        Half { start, baton, mark: which as u64 % 2, data_size: self.data_size as u32, _mapping: self.mapping.clone() }
    }
}

pub struct Half {
    start: NonNull<u8>,
    baton: NonNull<u8>,
    mark: u64,
    data_size: u32,
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointers lead into a mapping that is `Send`, and that the half keeps.
unsafe impl Send for Half {}

impl Half {
    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        debug_assert!(offset < DATA_AT && offset.is_multiple_of(8));
        // SAFETY: every caller's offset is aligned and below `DATA_AT`, so inside the half.
        unsafe { self.start.add(offset).cast().as_ref() }
    }

    /// Maps the data ring's pages now. Kernels before 5.14 refuse, and map them on first use.
    #[cold]
    pub fn populate(&self) {
        let ring = self.start.as_ptr().wrapping_add(DATA_AT);
        let before = ring.addr() % page_size();
        // SAFETY: the range is the data ring, from the start of its first page, and the advice changes no byte.
        _ = unsafe { madvise(ring.sub(before).cast(), before + self.data_size as usize, Advice::LinuxPopulateWrite) };
    }

    /// Not zero once the producer has ended the link in good order.
    pub fn closed(&self) -> &AtomicU64 {
        self.word(CLOSED)
    }

    /// Where the producer's process has the nonce. Zero until it has taken up the link.
    pub fn address(&self) -> &AtomicU64 {
        self.word(ADDRESS)
    }

    /// A random number. Finding it at that address proves that a process id is still the producer's.
    pub fn nonce(&self) -> &AtomicU64 {
        self.word(NONCE)
    }

    /// The word that decides the fate of one of the producer's offers.
    pub fn ticket(&self, ticket: u64) -> &AtomicU64 {
        self.word(TICKETS_AT + 8 * (ticket as usize % TICKETS))
    }
}

// SAFETY: `Segment::open` checked the data size, and the slots, the baton and the data ring lie inside the mapping.
unsafe impl Memory for Half {
    type Word = AtomicU64;
    const SLOTS: u32 = SLOTS as u32;

    #[inline(always)]
    fn data_size(&self) -> u32 {
        self.data_size
    }

    #[inline(always)]
    fn header(&self, slot: usize) -> &AtomicU64 {
        self.word(SLOTS_AT + slot % SLOTS * SLOT)
    }

    #[inline(always)]
    fn baton(&self) -> &AtomicU64 {
        // SAFETY: `Segment::half` took it from the first half's aligned offset.
        unsafe { self.baton.cast().as_ref() }
    }

    #[inline(always)]
    fn mark(&self) -> u64 {
        self.mark
    }

    #[inline(always)]
    fn fetch(&self, place: Place, side: Side) {
        cache::fetch(self.bytes(place, side).as_ptr(), side);
    }

    fn is_credit_far(&self) -> Option<bool> {
        cache::is_slow_to_read(self.credit())
    }

    #[inline(always)]
    fn credit(&self) -> &AtomicU64 {
        self.word(CREDIT)
    }

    #[inline(always)]
    fn bell(&self, side: Side) -> &AtomicU64 {
        self.word(BELLS + 128 * side as usize)
    }

    #[inline(always)]
    fn bytes(&self, place: Place, _: Side) -> NonNull<u8> {
        let (start, offset) = match place {
            Place::Slot(slot) => (self.start, SLOTS_AT + slot % SLOTS * SLOT + 8),
            Place::Data(offset) => (self.start, DATA_AT + (offset & (self.data_size as usize - 1))),
            Place::Baton(offset) => (self.baton, offset % BATON),
        };
        // SAFETY: each offset is reduced to lie inside its part.
        unsafe { start.add(offset) }
    }
}
