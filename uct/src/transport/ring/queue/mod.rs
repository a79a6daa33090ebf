//! A queue of frames with one producer and one consumer, and the wake-up of either.
//!
//! Each frame takes a slot. One that fits lies in the slot itself, and a longer one in the data
//! ring, at a place that both sides work out alike. The slot's header is stored last:
//! ```text
//! 63           32   31      30        29       28     27     8 7   0
//! | slot's count | mark | rewound | paired | spaced | length | id |
//! ```
//! A *spaced* frame of the data ring has an unused gap behind it.
//!
//! A message that is a little too long for a slot may take a *pair* of them. Its bytes then cover the second's header,
//! so the producer checks that they cannot pass for one in a later lap.
//!
//! A link's two queues also share a *reply buffer*: room for one header and frame, which the side that last read it may
//! write in place of a slot. A dialogue so stays on the same cache lines, which move
//! once for each message where the ring's move twice. The mark tells whose header lies there.
//!
//! A page takes memory once it is used, so a producer may keep to the start of its data ring: its *reach*. When the
//! consumer has taken all the data, the producer can *rewind*: skip to the ring's start, and say so in the next long
//! frame's header. That makes the length too great for the fast paths, so only `pop` looks for it.
//!
//! The consumer returns room in batches, as one word: the data bytes and the slots that it has used.
//! All counters wrap. Nothing that the other side writes is trusted to be in range.

mod consumer;
mod producer;
#[cfg(test)]
mod tests;

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{self, Relaxed};

pub use self::consumer::{Consumer, Intake};
pub use self::producer::Producer;

/// The bytes that fit in a slot beside its header.
pub const INLINE: usize = 56;
/// The bytes that fit in a pair of slots. A frame is *short* if it would fit one, or lies in a pair.
const IN_PAIR: usize = INLINE + 64;
/// The longest frame. Two of them and a batch of unreturned room fit in the smallest data ring.
pub const MAX_FRAME: usize = 16 * 1024 + 64;
pub const MIN_DATA: usize = 64 * 1024;
/// The bytes of the reply buffer.
pub const REPLY_BUFFER: usize = LEAD + MAX_FRAME;
const FETCHED: usize = 4096 + 64;
/// A frame of this length or more begins [`LEAD`] bytes into a cache line, so that the data after its first word is
/// aligned.
pub const ALIGNED_FROM: usize = 1024;
const LEAD: usize = 56;
const MARK: u32 = 31;
/// Bits of a header, counted from the length's first.
const REWOUND: usize = 1 << 22;
const PAIRED: usize = 1 << 21;
const SPACED: usize = 1 << 20;
/// The gap behind a spaced frame. It is longer than the processor of its reader looks ahead.
const GAP: u32 = 2048;
/// The reach of a new producer, which holds the longest frame.
pub const LEAST_REACH: u32 = 17 * 1024;

const _: () = assert!(2 * REPLY_BUFFER.next_multiple_of(64) + MIN_DATA / 4 <= MIN_DATA);
const _: () = assert!(padded(MAX_FRAME) <= LEAST_REACH);

/// A shared 64-bit word. The model checker supplies its own.
pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn full_fence();
}

/// Where a frame's bytes lie.
#[derive(Clone, Copy)]
pub enum Place {
    Slot(usize),
    Data(usize),
    ReplyBuffer(usize),
}

/// Where the reply buffer is, as one side sees it. Exactly one side begins with it.
#[derive(Clone, Copy, PartialEq)]
pub enum ReplyBuffer {
    Away,
    /// It has brought a frame that is still being read.
    InUse,
    Held,
}

#[derive(Clone, Copy)]
pub enum Side {
    Consumer,
    Producer,
}

/// The memory of one queue, all zeros at first.
///
/// # Safety
/// `bytes` must be valid while `self` lives: for [`IN_PAIR`] bytes from any slot, and to the end of the reply buffer's
/// [`REPLY_BUFFER`] bytes and of the data ring's `data_size`. That size must be a power of two, at least [`MIN_DATA`].
pub unsafe trait Memory {
    type Word: Word;

    /// One less than the count of slots, which is a power of two.
    fn last_slot(&self) -> u8;
    fn data_size(&self) -> u32;
    fn header(&self, slot: usize) -> &Self::Word;
    /// The reply buffer's header, which is its first word.
    fn reply_buffer(&self) -> &Self::Word;
    /// Zero for one of a link's queues, and one for the other.
    fn mark(&self) -> u64;
    fn credit(&self) -> &Self::Word;
    /// The data bytes that the consumer has used. Unlike the credit it is always current, and it is seldom read.
    fn consumed(&self) -> &Self::Word;
    /// Not zero while that side sleeps.
    fn bell(&self, side: Side) -> &Self::Word;
    /// The bytes that `side` is about to use.
    fn bytes(&self, place: Place, side: Side) -> NonNull<u8>;
    /// A hint that `side` will soon use the cache line at `place`.
    fn fetch(&self, _place: Place, _side: Side) {}
    /// A guess at whether the credit, if it has just changed, was written on a distant core.
    fn is_credit_far(&self) -> Option<bool> {
        None
    }
}

/// The bytes of the data ring that a frame takes.
#[inline(always)]
const fn padded(len: usize) -> u32 {
    (if len >= ALIGNED_FROM { LEAD + len } else { len }).next_multiple_of(64) as u32
}

/// How far one side has come.
#[derive(Clone, Copy, Default, PartialEq)]
struct Position {
    slots: u32,
    data: u32,
}

impl Position {
    /// Where a frame of `len` bytes goes, and the position after it. A frame never wraps around.
    #[inline(always)]
    fn advance<M: Memory>(self, memory: &M, len: usize, in_reply_buffer: bool) -> (Place, Self) {
        let (slots, aligned) = (self.slots.wrapping_add(1), len >= ALIGNED_FROM);
        if in_reply_buffer {
            return (Place::ReplyBuffer(if aligned { LEAD } else { 8 }), Self { slots, ..self });
        }
        if len <= INLINE {
            return (Place::Slot(self.slot(memory)), Self { slots, ..self });
        }
        let lead = if aligned { LEAD } else { 0 };
        let (size, padded) = (memory.data_size(), padded(len));
        let offset = self.data & (size - 1);
        let (offset, skipped) = if padded > size - offset { (0, size - offset) } else { (offset, 0) };
        (Place::Data(offset as usize + lead), Self { slots, data: self.data.wrapping_add(skipped + padded) })
    }

    /// [`advance`](Self::advance) by the length in a header, which it gives without its flag. It declines a frame that
    /// tells of a rewind or is too long, and with `SHORT` any that is not short.
    #[inline(always)]
    fn locate<const SHORT: bool>(
        self,
        memory: &impl Memory,
        len: usize,
        in_reply_buffer: bool,
    ) -> Option<(Place, usize, Self)> {
        if len <= if SHORT { INLINE } else { MAX_FRAME } {
            let (place, end) = self.advance(memory, len, in_reply_buffer);
            return Some((place, len, end));
        }
        if !SHORT && (INLINE + 1..=MAX_FRAME).contains(&(len ^ SPACED)) && !in_reply_buffer {
            let (place, end) = self.advance(memory, len ^ SPACED, false);
            return Some((place, len ^ SPACED, end.spaced()));
        }
        let end = Self { slots: self.slots.wrapping_add(2), ..self };
        (len ^ PAIRED <= IN_PAIR && !in_reply_buffer).then(|| (Place::Slot(self.slot(memory)), len ^ PAIRED, end))
    }

    /// The end of a gap that begins here.
    #[inline(always)]
    fn spaced(self) -> Self {
        Self { data: self.data.wrapping_add(GAP), ..self }
    }

    /// The next start of the data ring, unless it is at one.
    fn rewound(self, memory: &impl Memory) -> Self {
        Self { data: self.data.wrapping_add(self.data.wrapping_neg() & (memory.data_size() - 1)), ..self }
    }

    #[inline]
    fn slot(self, memory: &impl Memory) -> usize {
        (self.slots as u8 & memory.last_slot()).into()
    }

    /// Whether a frame may take the reply buffer. One run of 256 frames in 4,096 does not, or a slot's old header
    /// could outlive the wrap of the count and pass for a new one.
    #[inline]
    fn takes(self, reply_buffer: ReplyBuffer) -> bool {
        reply_buffer == ReplyBuffer::Held && !(self.slots / 256).wrapping_add(2).is_multiple_of(4096)
    }

    fn pack(self) -> u64 {
        u64::from(self.data) << 32 | u64::from(self.slots)
    }

    #[inline]
    fn unpack(word: u64) -> Self {
        Self { slots: word as u32, data: (word >> 32) as u32 }
    }
}

#[inline]
fn pack_header(count: u32, len: usize, id: u8) -> u64 {
    u64::from(count) << 32 | (len as u64) << 8 | u64::from(id)
}

/// Fetches the start of a frame that lies in no slot. The processor sees the rest coming by itself.
#[inline(never)]
fn fetch_frame<M: Memory>(memory: &M, place: Place, len: usize, side: Side) {
    let lines = |start: usize| (start / 64 * 64..start + len.min(FETCHED)).step_by(64);
    match place {
        Place::Slot(_) => {}
        Place::Data(start) => lines(start).for_each(|at| memory.fetch(Place::Data(at), side)),
        Place::ReplyBuffer(start) => lines(start).skip(1).for_each(|at| memory.fetch(Place::ReplyBuffer(at), side)),
    }
}

/// Tells whether `side` sleeps and must be woken, after we stored what it waits for.
#[inline]
fn claim_sleeper<M: Memory>(memory: &M, side: Side) -> bool {
    // Pairs with the fence that follows `announce_sleep`: either we see the bell, or the sleeper sees our store.
    M::Word::full_fence();
    memory.bell(side).load(Relaxed) != 0 && memory.bell(side).swap(0, Relaxed) != 0
}

fn announce_sleep<M: Memory>(memory: &M, side: Side) {
    if memory.bell(side).load(Relaxed) == 0 {
        memory.bell(side).store(1, Relaxed);
    }
}
