//! A queue of frames with one producer and one consumer, and the wake-up of either.
//!
//! Each frame takes one slot. A short frame lies in the slot itself, and a longer one in the data
//! ring, at a place that both sides work out alike. The slot's header is stored last:
//! ```text
//! 63            32   31      30     29     8 7   0
//! | frame's count | mark | rewound | length | id |
//! ```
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

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use ucs::{ErrorKind, Result, View, ViewMut, error};

/// The bytes that fit in a slot beside its header.
pub const INLINE: usize = 56;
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
/// The bit of a header, counted from the length's first.
const REWOUND: usize = 1 << 22;
/// The reach of a new producer, which holds the longest frame.
pub const LEAST_REACH: u32 = 17 * 1024;
/// With the least reach, a producer rewinds if it can before it passes this offset, and takes the reply buffer only
/// for frames up to this length. Either keeps it within a page that is in use anyway.
const FIRST_DATA: u32 = 1024;
const FIRST_REPLY: usize = 4096 - LEAD;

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
/// `bytes` must be valid while `self` lives: for [`INLINE`] bytes in a slot, and to the end of the reply buffer's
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

pub struct Producer<M> {
    memory: M,
    /// Whether frames that fit a slot take the reply buffer. Longer ones always do.
    short_in_reply_buffer: bool,
    sent: Position,
    /// The credit as last read, or the place of the last rewind if that is further.
    freed: Position,
    reach: u32,
    /// [`REWOUND`] if the next frame in the data ring has to tell of a rewind, or else zero.
    rewound: usize,
    /// Above zero while the consumer seems to run on a distant core, and below on a near one. Each guess moves it by
    /// one.
    distance: i8,
}

impl<M: Memory> Producer<M> {
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            short_in_reply_buffer: false,
            sent: Position::default(),
            freed: Position::default(),
            reach: LEAST_REACH,
            rewound: 0,
            distance: 0,
        }
    }

    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Chooses whether frames that fit a slot take the reply buffer too.
    #[inline]
    pub fn use_reply_buffer_for_short(&mut self, enabled: bool) {
        self.short_in_reply_buffer = enabled;
    }

    #[inline(always)]
    fn has_room(&mut self, end: Position) -> bool {
        let (slots, size) = (u32::from(self.memory.last_slot()) + 1, self.memory.data_size());
        let fits =
            |freed: Position| end.slots.wrapping_sub(freed.slots) <= slots && end.data.wrapping_sub(freed.data) <= size;
        fits(self.freed) || {
            self.read_credit();
            fits(self.freed)
        }
    }

    #[inline(never)]
    fn read_credit(&mut self) {
        let is_far = self.memory.is_credit_far();
        // Acquire: pairs with the store in `return_room`, so the consumer has finished reading.
        let mut freed = Position::unpack(self.memory.credit().load(Acquire));
        if freed.data.wrapping_sub(self.freed.data).cast_signed() < 0 {
            freed.data = self.freed.data;
        }
        if std::mem::replace(&mut self.freed, freed) != freed
            && let Some(is_far) = is_far
        {
            self.distance = (self.distance + if is_far { 1 } else { -1 }).clamp(-2, 3);
        }
    }

    #[inline]
    pub fn is_far(&self) -> bool {
        self.distance > 0
    }

    #[inline]
    pub fn is_near(&self) -> bool {
        self.distance < 0
    }

    #[inline]
    pub fn reach(&self) -> u32 {
        self.reach
    }

    /// Whether its reach is the whole data ring.
    #[inline]
    pub fn is_unlimited(&self) -> bool {
        self.reach == self.memory.data_size()
    }

    pub fn extend_reach(&mut self, reach: u32) {
        self.reach = reach.clamp(self.reach, self.memory.data_size());
    }

    /// Goes back to the least reach, if nothing is in the data ring, and tells whether it did.
    pub fn reset_reach(&mut self) -> bool {
        let is_empty = self.rewind();
        if is_empty {
            self.reach = LEAST_REACH;
        }
        is_empty
    }

    /// Skips to the start of the data ring, if nothing is in it, and tells whether it did.
    fn rewind(&mut self) -> bool {
        // Acquire: pairs with the store in `return_room`, so the consumer has finished reading.
        let is_empty = self.rewound != 0 || self.memory.consumed().load(Acquire) == self.sent.data.into();
        if is_empty {
            self.sent = self.sent.rewound(&self.memory);
            (self.freed.data, self.rewound) = (self.sent.data, REWOUND);
        }
        is_empty
    }

    /// Whether a frame of `len` bytes would end within the reach. It rewinds if that is due.
    pub fn is_in_reach(&mut self, len: usize) -> bool {
        let end = (self.sent.data & (self.memory.data_size() - 1)) + padded(len);
        let due_past = if self.reach == LEAST_REACH { FIRST_DATA } else { self.reach };
        len <= INLINE || self.is_unlimited() || end <= due_past || self.rewind() || end <= self.reach
    }

    /// Whether a frame of `len` bytes is in reach, and would be taken.
    pub fn fits(&mut self, len: usize) -> bool {
        self.is_in_reach(len) && self.has_room(self.sent.advance(&self.memory, len, false).1)
    }

    /// Whether a frame of `len` bytes would go in the reply buffer.
    #[inline(always)]
    pub fn takes_reply_buffer(&self, reply_buffer: ReplyBuffer, len: usize) -> bool {
        (len > INLINE || self.short_in_reply_buffer)
            && self.sent.takes(reply_buffer)
            && (len <= FIRST_REPLY || self.reach > LEAST_REACH)
    }

    /// Adds a frame of `len` bytes, which `fill` writes. If that fails, nothing is added. It is for the caller to
    /// keep within the reach.
    #[inline(always)]
    pub fn push(
        &mut self,
        reply_buffer: &mut ReplyBuffer,
        id: u8,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        assert!(len <= MAX_FRAME);
        let in_reply_buffer = self.takes_reply_buffer(*reply_buffer, len);
        let (place, end) = self.sent.advance(&self.memory, len, in_reply_buffer);
        if !self.has_room(end) {
            return Err(ErrorKind::WouldBlock.into());
        }
        // SAFETY: `advance` keeps the frame in its place. The credit says that the consumer is done with a slot
        // or the data ring, and a reply buffer that we hold is ours alone.
        fill(unsafe { NonNull::slice_from_raw_parts(self.memory.bytes(place, Side::Producer), len).as_mut() })?;
        // Release, both: pair with the loads in `next_header`. The reply buffer's also covers our reading of its last
        // frame.
        let rewound = if matches!(place, Place::Data(_)) { std::mem::take(&mut self.rewound) } else { 0 };
        let header = pack_header(end.slots, len | rewound, id);
        if in_reply_buffer {
            self.memory.reply_buffer().store(header | self.memory.mark() << MARK, Release);
            *reply_buffer = ReplyBuffer::Away;
        } else {
            self.memory.header(self.sent.slot(&self.memory)).store(header, Release);
        }
        self.sent = end;
        Ok(())
    }

    /// [`push`](Self::push) for a word and a payload that would fit a slot. Tells whether it was added.
    #[inline(always)]
    pub fn push_short(&mut self, reply_buffer: &mut ReplyBuffer, id: u8, word: u64, payload: View<'_>) -> bool {
        let (slot, count) = (self.sent.slot(&self.memory), self.sent.slots.wrapping_add(1));
        // The credit is read again by `push`, once in a lap.
        if payload.len() > INLINE - 8 || self.sent.slots.wrapping_sub(self.freed.slots) > self.memory.last_slot().into()
        {
            return false;
        }
        let (start, header, mark) = if self.sent.takes(*reply_buffer) && self.short_in_reply_buffer {
            *reply_buffer = ReplyBuffer::Away;
            (
                self.memory.bytes(Place::ReplyBuffer(8), Side::Producer),
                self.memory.reply_buffer(),
                self.memory.mark() << MARK,
            )
        } else {
            (self.memory.bytes(Place::Slot(slot), Side::Producer), self.memory.header(slot), 0)
        };
        // SAFETY: the place has that many bytes, and is ours as in `push`.
        let (head, rest) = unsafe { start.cast::<[u8; INLINE]>().as_mut() }.split_at_mut(8);
        head.copy_from_slice(&word.to_le_bytes());
        ViewMut::from(rest).copy_from(payload);
        // Release: as in `push`.
        header.store(pack_header(count, 8 + payload.len(), id) | mark, Release);
        self.sent.slots = count;
        true
    }

    /// The frames added so far, and the bytes of the data ring that they took. Both wrap.
    #[inline]
    pub fn counts(&self) -> (u32, u32) {
        (self.sent.slots, self.sent.data)
    }

    /// The frames whose room has not come back, oldest first. Of those that the consumer is done with, some are left
    /// out and some have other bytes.
    pub fn unreturned(&self) -> impl Iterator<Item = (u8, View<'_>)> {
        let mut at = self.freed;
        (0..self.sent.slots.wrapping_sub(at.slots).min(u32::from(self.memory.last_slot()) + 1)).filter_map(move |_| {
            // Relaxed: the headers that count are our own.
            let [slot, reply] =
                [self.memory.header(at.slot(&self.memory)), self.memory.reply_buffer()].map(|word| word.load(Relaxed));
            let count = u64::from(at.slots.wrapping_add(1));
            let (header, in_reply_buffer) = if slot >> 32 == count { (slot, false) } else { (reply, true) };
            let len = (header as u32 & !(1 << MARK)) as usize >> 8;
            if len & REWOUND != 0 {
                at = at.rewound(&self.memory);
            }
            let len = (len & !REWOUND).min(MAX_FRAME);
            let (place, end) = at.advance(&self.memory, len, in_reply_buffer);
            at = end;
            // SAFETY: `advance` keeps the frame in its place, which lives as long as `self`. A view allows other writers.
            let bytes = unsafe { View::from_raw(self.memory.bytes(place, Side::Producer).as_ptr(), len) };
            (!in_reply_buffer || header >> MARK == count << 1 | self.memory.mark()).then_some((header as u8, bytes))
        })
    }

    /// Fetches the first cache line of a reply buffer that has just come.
    #[inline]
    pub fn claim_reply_buffer(&self) {
        self.memory.fetch(Place::ReplyBuffer(0), Side::Producer);
    }

    /// Fetches the cache line of the slot that is `distance` frames off.
    /// A store that has to wait for its line holds up all later ones.
    #[inline]
    pub fn look_ahead(&self, distance: u32) {
        let slot = Position { slots: self.sent.slots.wrapping_add(distance), data: 0 }.slot(&self.memory);
        self.memory.fetch(Place::Slot(slot), Side::Producer);
    }

    /// Fetches the part of the data ring that another frame of `len` bytes would take, if it is free. For a short
    /// one that is some frames ahead, since the next comes too soon.
    #[inline(always)]
    pub fn claim_data(&mut self, len: usize) {
        if len < ALIGNED_FROM {
            let start = self.sent.data as usize + ALIGNED_FROM;
            return (0..len.div_ceil(64))
                .for_each(|line| self.memory.fetch(Place::Data(start + 64 * line), Side::Producer));
        }
        let (place, end) = self.sent.advance(&self.memory, len, false);
        if self.has_room(end) {
            fetch_frame(&self.memory, place, len, Side::Producer);
        }
    }

    /// After a push: whether the consumer must be woken.
    #[inline]
    pub fn claim_sleeper(&self) -> bool {
        claim_sleeper(&self.memory, Side::Consumer)
    }

    /// Asks to be woken by returned room. A full fence, and then `fits`, must follow.
    pub fn announce_sleep(&self) {
        announce_sleep(&self.memory, Side::Producer);
    }
}

pub struct Consumer<M> {
    memory: M,
    reply_buffer: ReplyBuffer,
    taken: Position,
    returned: Position,
    /// What [`Memory::consumed`] holds.
    consumed: u32,
}

impl<M: Memory> Consumer<M> {
    pub fn new(memory: M, reply_buffer: ReplyBuffer) -> Self {
        Self { memory, reply_buffer, taken: Position::default(), returned: Position::default(), consumed: 0 }
    }

    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Where the reply buffer is. The producer of the link's other queue changes that when it sends it back.
    #[inline]
    pub fn reply_buffer(&mut self) -> &mut ReplyBuffer {
        &mut self.reply_buffer
    }

    /// The next frame's id and length, and whether it lies in the reply buffer.
    #[inline(always)]
    fn next_header(&self) -> Option<(u8, usize, bool)> {
        match self.next_in_slot() {
            Some((id, len)) => Some((id, len, false)),
            None => self.next_in_reply_buffer().map(|(id, len)| (id, len, true)),
        }
    }

    #[inline(always)]
    fn next_in_slot(&self) -> Option<(u8, usize)> {
        // Acquire: pairs with the store in `push`.
        let header = self.memory.header(self.taken.slot(&self.memory)).load(Acquire);
        ((header >> 32) as u32 == self.taken.slots.wrapping_add(1))
            .then_some((header as u8, (header as u32 >> 8) as usize))
    }

    #[inline(always)]
    fn next_in_reply_buffer(&self) -> Option<(u8, usize)> {
        if self.reply_buffer != ReplyBuffer::Away {
            return None;
        }
        // Acquire: as above.
        let header = self.memory.reply_buffer().load(Acquire);
        let (wanted, len) =
            (u64::from(self.taken.slots.wrapping_add(1)) << 1 | self.memory.mark(), header as u32 & !(1 << MARK));
        (header >> MARK == wanted).then_some((header as u8, (len >> 8) as usize))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next_header().is_none()
    }

    /// Takes the next frame's id and bytes, which stay ours until `return_room`.
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<(u8, NonNull<[u8]>)>> {
        let Some((id, len, in_reply_buffer)) = self.next_header() else { return Ok(None) };
        let len = if len > MAX_FRAME { self.follow_rewind(len)? } else { len };
        Ok(Some((id, self.pass(len, in_reply_buffer))))
    }

    /// Gives the true length of a frame whose header has one that is too great.
    #[inline(never)]
    fn follow_rewind(&mut self, len: usize) -> Result<usize> {
        if len ^ REWOUND > MAX_FRAME {
            return Err(error!(Protocol, "the peer's ring holds a frame longer than {MAX_FRAME} bytes"));
        }
        self.taken = self.taken.rewound(&self.memory);
        Ok(len ^ REWOUND)
    }

    /// [`pop`](Self::pop), for a frame that would fit a slot.
    #[inline(always)]
    pub fn pop_short(&mut self) -> Option<(u8, NonNull<[u8]>)> {
        let (id, len @ ..=INLINE, in_reply_buffer) = self.next_header()? else { return None };
        Some((id, self.pass(len, in_reply_buffer)))
    }

    /// Moves past the next frame, and gives its bytes.
    #[inline(always)]
    fn pass(&mut self, len: usize, in_reply_buffer: bool) -> NonNull<[u8]> {
        let (place, end) = self.taken.advance(&self.memory, len, in_reply_buffer);
        self.taken = end;
        if in_reply_buffer {
            self.reply_buffer = ReplyBuffer::InUse;
        }
        NonNull::slice_from_raw_parts(self.memory.bytes(place, Side::Consumer), len)
    }

    /// Undoes the taking of the last frame, which had `len` bytes. No `return_room` may have come between.
    pub fn put_back(&mut self, len: usize) {
        self.taken.slots = self.taken.slots.wrapping_sub(1);
        if self.next_in_slot().is_some() {
            // What it skipped at the end of the data ring stays skipped.
            let padded = Position::default().advance(&self.memory, len, false).1.data;
            self.taken.data = self.taken.data.wrapping_sub(padded);
        } else {
            self.reply_buffer = ReplyBuffer::Away;
        }
    }

    /// Fetches the next slots, in which frames are likely to wait.
    pub fn look_ahead(&self, count: u32) {
        let slots = (0..count).map(|ahead| Position { slots: self.taken.slots.wrapping_add(ahead), data: 0 });
        slots.for_each(|at| self.memory.fetch(Place::Slot(at.slot(&self.memory)), Side::Consumer));
    }

    /// The next frame's id and length, and whether it is in the reply buffer. A long one's first bytes are fetched, so
    /// that they travel while it is matched.
    #[inline(always)]
    pub fn fetch_next(&self) -> Option<(u8, usize, bool)> {
        let (id, len, in_reply_buffer) = self.next_header()?;
        if len > INLINE {
            self.fetch_frame(len, in_reply_buffer);
        }
        Some((id, len, in_reply_buffer))
    }

    /// Starts to fetch the next frame, which lies in no slot.
    #[inline(always)]
    fn fetch_frame(&self, len: usize, in_reply_buffer: bool) {
        // The reply buffer's first line has brought the header.
        let first = if in_reply_buffer { Place::ReplyBuffer(64) } else { Place::Data(self.taken.data as usize) };
        self.memory.fetch(first, Side::Consumer);
        if len > if in_reply_buffer { INLINE + 64 } else { 64 } {
            fetch_frame(&self.memory, self.taken.advance(&self.memory, len, in_reply_buffer).0, len, Side::Consumer);
        }
    }

    /// How many frames have been taken. It wraps.
    #[inline]
    pub fn count(&self) -> u32 {
        self.taken.slots
    }

    /// Shows the next frame to `take`, with whether it lies in the reply buffer, and takes it unless that declines.
    /// With `SHORT` it must be one that would fit a slot. Gives `None` if there is no frame.
    #[inline(always)]
    pub fn take_one<const SHORT: bool>(&mut self, take: impl FnOnce(u8, &[u8], bool) -> bool) -> Option<bool> {
        let (id, len, in_reply_buffer) = self.next_header()?;
        if len > if SHORT { INLINE } else { MAX_FRAME } {
            self.fetch_frame(len, in_reply_buffer);
            return Some(false);
        }
        let place = self.taken.advance(&self.memory, len, in_reply_buffer).0;
        let start = self.memory.bytes(place, Side::Consumer);
        // SAFETY: `advance` keeps the frame in its place, and it is ours until `return_room`.
        let is_taken = take(id, unsafe { NonNull::slice_from_raw_parts(start, len).as_ref() }, in_reply_buffer);
        if is_taken {
            self.taken = self.taken.advance(&self.memory, len, in_reply_buffer).1;
            if in_reply_buffer {
                self.reply_buffer = ReplyBuffer::InUse;
            }
        }
        Some(is_taken)
    }

    /// Takes frames that would fit a slot, until the count is `last` or `take` declines one. The reply buffer's ends
    /// the run.
    #[inline(always)]
    pub fn take_short_while(&mut self, last: u32, mut take: impl FnMut(u8, &[u8]) -> bool) {
        while self.taken.slots != last
            && let Some((id, len @ ..=INLINE, in_reply_buffer)) = self.next_header()
        {
            let start = self.memory.bytes(self.taken.advance(&self.memory, len, in_reply_buffer).0, Side::Consumer);
            // SAFETY: the frame lies within its place, which is ours until `return_room`.
            if !take(id, unsafe { NonNull::slice_from_raw_parts(start, len).as_ref() }) {
                break;
            }
            self.taken.slots = self.taken.slots.wrapping_add(1);
            if in_reply_buffer {
                self.reply_buffer = ReplyBuffer::InUse;
                break;
            }
        }
    }

    /// Takes frames until the count is `last`, a long one finds room owed, or `take` declines one.
    #[inline(always)]
    pub fn take_while(&mut self, last: u32, mut take: impl FnMut(u8, &[u8]) -> bool) {
        while self.taken.slots != last
            && let Some((id, len @ ..=MAX_FRAME, in_reply_buffer)) = self.next_header()
            && (len <= INLINE || !self.owes_room())
        {
            let (place, end) = self.taken.advance(&self.memory, len, in_reply_buffer);
            let start = self.memory.bytes(place, Side::Consumer);
            // SAFETY: `advance` keeps the frame in its place, and it is ours until `return_room`.
            if !take(id, unsafe { NonNull::slice_from_raw_parts(start, len).as_ref() }) {
                break;
            }
            self.taken = end;
            if in_reply_buffer {
                self.reply_buffer = ReplyBuffer::InUse;
            }
        }
    }

    /// Whether a quarter of the queue has been taken and not given back.
    #[inline(always)]
    pub fn owes_room(&self) -> bool {
        self.taken.slots.wrapping_sub(self.returned.slots) > u32::from(self.memory.last_slot() / 4)
            || self.taken.data.wrapping_sub(self.returned.data) >= self.memory.data_size() / 4
    }

    /// Whether [`return_room`](Self::return_room) would tell the producer anything.
    pub fn owes_word(&self) -> bool {
        self.owes_room() || self.taken.data != self.consumed
    }

    /// Ends the use of the frames taken so far, and gives back their room if it is owed. Tells whether the producer
    /// may have more room now.
    #[inline(always)]
    pub fn return_room(&mut self) -> bool {
        if self.reply_buffer == ReplyBuffer::InUse {
            self.reply_buffer = ReplyBuffer::Held;
        }
        let due = self.owes_room();
        if due {
            // Release: pairs with the load in `read_credit`.
            self.memory.credit().store(self.taken.pack(), Release);
            self.returned = self.taken;
        }
        let has_consumed = self.taken.data != self.consumed;
        if has_consumed {
            // Release: pairs with the load in `rewind`.
            self.memory.consumed().store(self.taken.data.into(), Release);
            self.consumed = self.taken.data;
        }
        due || has_consumed
    }

    /// After returning room: whether the producer must be woken.
    pub fn claim_sleeper(&self) -> bool {
        claim_sleeper(&self.memory, Side::Producer)
    }

    /// Asks to be woken by a frame. A full fence, and then `is_empty`, must follow.
    pub fn announce_sleep(&self) {
        announce_sleep(&self.memory, Side::Consumer);
    }
}

#[cfg(test)]
#[path = "queue_tests.rs"]
mod tests;
