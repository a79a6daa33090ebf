//! The shared memory of one link: two halves, each with one direction's queue.
//!
//! ```text
//! 0        128        256        384                512      2560      3072     20480         36864
//! | credit | consumer | producer | closed, present, | offers | request | reply  | 256 slots   | data ring |
//! |        | bell     | bell     | put, proof of id |        | lock    | buffer | of 64 bytes |           |
//! ```
//! The connecting side produces into the first half, whose reply buffer both directions use. Words that different sides
//! write lie 128 bytes apart, since processors fetch cache lines in pairs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

use super::cache;
use super::queue::{INLINE, MIN_DATA, Memory, Place, REPLY_BUFFER, Side, Word};
use crate::memory::{Mapping, create_file};
use crate::transport::RequestLock;

const CREDIT: usize = 0;
const BELLS: usize = 128;
const CLOSED: usize = 384;
const PRESENT: usize = 392;
const SECRET_ADDRESS: usize = 400;
const SECRET_COMPLEMENT: usize = 408;
const PUT: usize = 416;
const OFFERS_AT: usize = 512;
const REQUEST_LOCK: usize = 2560;
const REPLY_BUFFER_AT: usize = 3072;
const SLOTS_AT: usize = 20480;
const SLOT: usize = 64;
const SLOTS: usize = 256;
const DATA_AT: usize = SLOTS_AT + SLOTS * SLOT;

/// How many offers one side can have open.
pub const OFFERS: usize = 256;

const _: () = assert!(SLOT == 8 + INLINE && OFFERS_AT + 8 * OFFERS <= REQUEST_LOCK);
const _: () = assert!(REPLY_BUFFER_AT + REPLY_BUFFER <= SLOTS_AT && DATA_AT == 36864);

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }

    #[inline]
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
        let file = create_file("rucx-rings", 2 * (DATA_AT + data_size) as u64)?;
        let segment = Self::open(file.as_fd(), data_size)?;
        segment.half(0).set_present(true);
        Ok((segment, file))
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
        let [start, reply_buffer] =
            [which % 2 * (DATA_AT + self.data_size), REPLY_BUFFER_AT].map(|at| unsafe { self.mapping.start().add(at) });
        Half {
            start,
            reply_buffer,
            mark: which as u64 % 2,
            data_size: self.data_size as u32,
            _mapping: self.mapping.clone(),
        }
    }
}

pub struct Half {
    start: NonNull<u8>,
    reply_buffer: NonNull<u8>,
    mark: u64,
    data_size: u32,
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointers lead into a mapping that is `Send`, and that the half keeps.
unsafe impl Send for Half {}

impl Half {
    #[inline]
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

    /// Records how the producer ends the link, before it hangs up.
    pub fn set_closed(&self, orderly: bool) {
        // Release: pairs with the load in `is_closed`.
        self.word(CLOSED).store(orderly.into(), Ordering::Release);
    }

    /// Whether the producer has ended the link in good order.
    pub fn is_closed(&self) -> bool {
        // Acquire: pairs with the store in `set_closed`.
        self.word(CLOSED).load(Ordering::Acquire) != 0
    }

    pub fn set_present(&self, present: bool) {
        // Relaxed, as in `is_present`: the peer reads it after our hang-up.
        self.word(PRESENT).store(present.into(), Ordering::Relaxed);
    }

    /// Whether the producer's process has made or accepted the link, even if its driver has yet to take it up.
    pub fn is_present(&self) -> bool {
        self.word(PRESENT).load(Ordering::Relaxed) != 0
    }

    /// Records that the producer has put by cross-memory attach.
    pub fn set_put(&self) {
        // Release: pairs with the swap in `take_put`, after which the consumer looks at its memory.
        self.word(PUT).store(1, Ordering::Release);
    }

    /// Whether it has done so since the last call.
    pub fn take_put(&self) -> bool {
        // Acquire: pairs with the store in `set_put`.
        self.word(PUT).load(Ordering::Relaxed) != 0 && self.word(PUT).swap(0, Ordering::Acquire) != 0
    }

    /// Where the producer's process keeps a random word in private memory, and that word's complement.
    pub fn proof(&self) -> [&AtomicU64; 2] {
        [self.word(SECRET_ADDRESS), self.word(SECRET_COMPLEMENT)]
    }

    /// The lock on the producer's one-sided requests.
    #[inline]
    pub fn request_lock(&self) -> RequestLock<'_> {
        RequestLock(self.word(REQUEST_LOCK))
    }

    /// The word that holds the id of one of the producer's offers while that is open.
    pub fn offer(&self, id: u64) -> &AtomicU64 {
        self.word(OFFERS_AT + 8 * (id as usize % OFFERS))
    }
}

// SAFETY: `Segment::open` checked the data size, and the slots, the reply buffer and the data ring lie inside the
// mapping.
unsafe impl Memory for Half {
    type Word = AtomicU64;
    const SLOTS: u32 = SLOTS as u32;

    #[inline]
    fn data_size(&self) -> u32 {
        self.data_size
    }

    #[inline]
    fn header(&self, slot: usize) -> &AtomicU64 {
        self.word(SLOTS_AT + slot % SLOTS * SLOT)
    }

    #[inline]
    fn reply_buffer(&self) -> &AtomicU64 {
        // SAFETY: `Segment::half` took it from the first half's aligned offset.
        unsafe { self.reply_buffer.cast().as_ref() }
    }

    #[inline]
    fn mark(&self) -> u64 {
        self.mark
    }

    #[inline]
    fn fetch(&self, place: Place, side: Side) {
        cache::fetch(self.bytes(place, side).as_ptr(), side);
    }

    fn is_credit_far(&self) -> Option<bool> {
        cache::is_slow_to_read(self.credit())
    }

    #[inline]
    fn credit(&self) -> &AtomicU64 {
        self.word(CREDIT)
    }

    #[inline]
    fn bell(&self, side: Side) -> &AtomicU64 {
        self.word(BELLS + 128 * side as usize)
    }

    #[inline(always)]
    fn bytes(&self, place: Place, _: Side) -> NonNull<u8> {
        let (start, offset) = match place {
            Place::Slot(slot) => (self.start, SLOTS_AT + slot % SLOTS * SLOT + 8),
            Place::Data(offset) => (self.start, DATA_AT + (offset & (self.data_size as usize - 1))),
            Place::ReplyBuffer(offset) => (self.reply_buffer, offset % REPLY_BUFFER),
        };
        // SAFETY: each offset is reduced to lie inside its part.
        unsafe { start.add(offset) }
    }
}
