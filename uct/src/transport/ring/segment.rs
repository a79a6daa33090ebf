//! The shared memory of one link: two halves, each with one direction's queue, and the reply buffer. Each of the three
//! begins at a multiple of 4 KiB. This is a half:
//!
//! ```text
//! 0        128        256        384        512                640       768      3072
//! | credit | consumed | consumer | producer | closed, present, | request | offers | 256 or 64 slots | data |
//! |        |          | bell     | bell     | put, proof of id | lock    |        | of 64 bytes     | ring |
//! ```
//! The connecting side produces into the first half. Words that different sides write lie 128 bytes apart, since
//! processors fetch cache lines in pairs. With 64 slots and the least reach, a half uses six pages.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

use super::cache;
use super::queue::{INLINE, LEAST_REACH, MIN_DATA, Memory, Place, REPLY_BUFFER, Side, Word};
use crate::memory::{Mapping, create_file};
use crate::transport::RequestLock;

const CREDIT: usize = 0;
const CONSUMED: usize = 128;
const BELLS: usize = 256;
const CLOSED: usize = 512;
const PRESENT: usize = 520;
const SECRET_ADDRESS: usize = 528;
const SECRET_COMPLEMENT: usize = 536;
const PUT: usize = 544;
const REQUEST_LOCK: usize = 640;
const OFFERS_AT: usize = 768;
const SLOTS_AT: usize = 3072;
const SLOT: usize = 64;
const PAGE: usize = 4096;

/// How many offers one side can have open.
pub const OFFERS: usize = 256;

const _: () = assert!(SLOT == 8 + INLINE && OFFERS_AT + 8 * OFFERS <= SLOTS_AT);
const _: () = assert!(SLOTS_AT + Slots::Few as usize * SLOT + LEAST_REACH as usize == 6 * PAGE);

/// How many slots each queue has.
#[derive(Clone, Copy)]
pub enum Slots {
    Few = 64,
    Many = 256,
}

/// The bytes of a half.
fn half_len(slots: Slots, data_size: usize) -> usize {
    (SLOTS_AT + slots as usize * SLOT + data_size).next_multiple_of(PAGE)
}

fn file_len(slots: Slots, data_size: usize) -> usize {
    2 * half_len(slots, data_size) + REPLY_BUFFER.next_multiple_of(PAGE)
}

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
    slots: Slots,
    data_size: usize,
}

impl Segment {
    /// Makes a segment whose data rings have `data_size` bytes each, and the file to pass on.
    pub fn create(slots: Slots, data_size: usize) -> io::Result<(Self, OwnedFd)> {
        let file = create_file("rucx-rings", file_len(slots, data_size) as u64)?;
        let segment = Self::open(file.as_fd(), data_size)?;
        segment.half(0).set_present(true);
        Ok((segment, file))
    }

    /// Maps a segment. Its length tells how many slots it has.
    pub fn open(file: BorrowedFd<'_>, data_size: usize) -> io::Result<Self> {
        let mapping = Arc::new(Mapping::whole(file)?);
        let usable = data_size.is_power_of_two() && (MIN_DATA..=1 << 30).contains(&data_size);
        let fits = |&slots: &Slots| usable && mapping.len() == file_len(slots, data_size);
        let Some(slots) = [Slots::Few, Slots::Many].into_iter().find(fits) else {
            return Err(io::Error::other("the rings do not have the size that the peer gave"));
        };
        Ok(Self { mapping, slots, data_size })
    }

    /// Half 0 or half 1.
    pub fn half(&self, which: usize) -> Half {
        let (len, slots) = (half_len(self.slots, self.data_size), self.slots as usize);
        let offsets = [which % 2 * len, which % 2 * len + SLOTS_AT + slots * SLOT, 2 * len];
        // SAFETY: `open` checked that the mapping holds two halves and the reply buffer.
        let [start, data, reply_buffer] = offsets.map(|at| unsafe { self.mapping.start().add(at) });
        Half {
            start,
            data,
            reply_buffer,
            mark: which as u64 % 2,
            data_size: self.data_size as u32,
            last_slot: (slots - 1) as u8,
            _mapping: self.mapping.clone(),
        }
    }
}

pub struct Half {
    start: NonNull<u8>,
    data: NonNull<u8>,
    reply_buffer: NonNull<u8>,
    mark: u64,
    data_size: u32,
    last_slot: u8,
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointers lead into a mapping that is `Send`, and that the half keeps.
unsafe impl Send for Half {}

impl Half {
    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        debug_assert!(offset < MIN_DATA && offset.is_multiple_of(8));
        // SAFETY: every caller's offset is aligned and below `MIN_DATA`, so inside the half.
        unsafe { self.start.add(offset).cast().as_ref() }
    }

    /// Maps the pages of the data ring's first `len` bytes now, since faults would cost many times as much. Kernels
    /// before 5.14 refuse, and map them on first use.
    pub fn populate(&self, len: u32) {
        let before = self.data.addr().get() % page_size();
        let len = before + len.min(self.data_size) as usize;
        // SAFETY: the range is in the mapping, which begins at a page, and the advice changes no byte.
        _ = unsafe { madvise(self.data.sub(before).as_ptr().cast(), len, Advice::LinuxPopulateWrite) };
    }

    /// Frees the data ring's pages beyond the least reach, and if told to the reply buffer's beyond its first. They
    /// must hold no frame.
    pub fn free_pages(&self, with_reply_buffer: bool) {
        let data = (self.data, LEAST_REACH as usize, self.data_size as usize);
        let reply_buffer = (self.reply_buffer, PAGE, REPLY_BUFFER.next_multiple_of(PAGE));
        for (start, from, to) in [data].into_iter().chain(with_reply_buffer.then_some(reply_buffer)) {
            let first = (start.addr().get() + from).next_multiple_of(page_size());
            let len = (start.addr().get() + to).saturating_sub(first) / page_size() * page_size();
            // SAFETY: the range lies in that part. The advice writes zeros there, as the peer could.
            _ = unsafe { madvise(start.as_ptr().with_addr(first).cast(), len, Advice::LinuxRemove) };
        }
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
// mapping. So does a pair that begins at any slot below 256.
unsafe impl Memory for Half {
    type Word = AtomicU64;

    #[inline]
    fn last_slot(&self) -> u8 {
        self.last_slot
    }

    #[inline]
    fn data_size(&self) -> u32 {
        self.data_size
    }

    #[inline]
    fn header(&self, slot: usize) -> &AtomicU64 {
        self.word(SLOTS_AT + slot % 256 * SLOT)
    }

    #[inline]
    fn reply_buffer(&self) -> &AtomicU64 {
        // SAFETY: `Segment::half` took it from an aligned offset.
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
    fn consumed(&self) -> &AtomicU64 {
        self.word(CONSUMED)
    }

    #[inline]
    fn bell(&self, side: Side) -> &AtomicU64 {
        self.word(BELLS + 128 * side as usize)
    }

    #[inline(always)]
    fn bytes(&self, place: Place, _: Side) -> NonNull<u8> {
        let (start, offset) = match place {
            Place::Slot(slot) => (self.start, SLOTS_AT + slot % 256 * SLOT + 8),
            Place::Data(offset) => (self.data, offset & (self.data_size as usize - 1)),
            Place::ReplyBuffer(offset) => (self.reply_buffer, offset % REPLY_BUFFER),
        };
        // SAFETY: each offset is reduced to lie inside its part.
        unsafe { start.add(offset) }
    }
}
