//! The side of a queue that takes frames.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release};

use ucs::{Result, error};

use super::{
    ALIGNED_FROM, IN_PAIR, INLINE, MARK, MAX_FRAME, Memory, Place, Position, REWOUND, ReplyBuffer, SPACED, Side, Word,
    announce_sleep, claim_sleeper, fetch_frame,
};

/// What a reader has made of a frame. `false` converts into `Declined`, and `true` into `Taken`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Intake {
    /// It stays in the queue.
    Declined,
    /// The next may follow.
    Taken,
    /// It is taken, and no other is wanted. A look for one would wait for a cache line that the producer may hold.
    Last,
}

impl From<bool> for Intake {
    #[inline(always)]
    fn from(is_taken: bool) -> Self {
        if is_taken { Self::Taken } else { Self::Declined }
    }
}

pub struct Consumer<M> {
    memory: M,
    reply_buffer: ReplyBuffer,
    taken: Position,
    returned: Position,
    /// What [`Memory::consumed`] holds.
    consumed: u32,
    took_pair: bool,
    last_len: usize,
}

impl<M: Memory> Consumer<M> {
    pub fn new(memory: M, reply_buffer: ReplyBuffer) -> Self {
        if reply_buffer == ReplyBuffer::Held {
            // As though the peer had sent it. Zeros would pass there for our header when the count wraps.
            memory.reply_buffer().store(memory.mark() << MARK, Release);
        }
        let (taken, returned) = Default::default();
        Self { memory, reply_buffer, taken, returned, consumed: 0, took_pair: false, last_len: 0 }
    }

    /// One whose counters begin at `start`.
    #[cfg(test)]
    pub(super) fn starting_at(self, start: Position) -> Self {
        self.memory.credit().store(start.pack(), Release);
        self.memory.consumed().store(start.data.into(), Release);
        Self { taken: start, returned: start, consumed: start.data, ..self }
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
        let found = match self.taken.locate::<false>(&self.memory, len, in_reply_buffer) {
            Some(found) => found,
            None => self.follow_rewind(len, in_reply_buffer)?,
        };
        if let (Place::Data(start), len @ ALIGNED_FROM.., _) = found {
            self.fetch_halves(start, len);
        }
        Ok(Some((id, self.pass(found))))
    }

    /// Fetches the first lines of each half of a long frame, since a copy may begin at both. They travel while it is matched.
    #[inline(never)]
    fn fetch_halves(&self, start: usize, len: usize) {
        for at in (0..5).flat_map(|line| [start, start + len / 2].map(|half| half + 64 * line)) {
            self.memory.fetch(Place::Data(at), Side::Consumer);
        }
    }

    /// Locates a frame whose header has a length that is too great.
    #[inline(never)]
    fn follow_rewind(&mut self, len: usize, in_reply_buffer: bool) -> Result<(Place, usize, Position)> {
        (self.taken.rewound(&self.memory).locate::<false>(&self.memory, len ^ REWOUND, in_reply_buffer))
            .ok_or_else(|| error!(Protocol, "the peer's ring holds a frame longer than {MAX_FRAME} bytes"))
    }

    /// [`pop`](Self::pop), for a short frame.
    #[inline(always)]
    pub fn pop_short(&mut self) -> Option<(u8, NonNull<[u8]>)> {
        let (id, len, in_reply_buffer) = self.next_header()?;
        Some((id, self.pass(self.taken.locate::<true>(&self.memory, len, in_reply_buffer)?)))
    }

    /// Moves past a frame that has been located, and gives its bytes.
    #[inline(always)]
    fn pass(&mut self, (place, len, end): (Place, usize, Position)) -> NonNull<[u8]> {
        self.move_past(place, len, end);
        NonNull::slice_from_raw_parts(self.memory.bytes(place, Side::Consumer), len)
    }

    #[inline(always)]
    fn move_past(&mut self, place: Place, len: usize, end: Position) {
        (self.took_pair, self.taken, self.last_len) = (end.slots.wrapping_sub(self.taken.slots) == 2, end, len);
        if let Place::ReplyBuffer(_) = place {
            self.reply_buffer = ReplyBuffer::InUse;
        }
    }

    /// Undoes the taking of the last frame, which had `len` bytes and was neither a pair nor spaced. No `return_room` may have come between.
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
    #[inline(always)]
    pub fn look_ahead(&self, count: u32) {
        let slots = (0..count).map(|ahead| Position { slots: self.taken.slots.wrapping_add(ahead), data: 0 });
        slots.for_each(|at| self.memory.fetch(Place::Slot(at.slot(&self.memory)), Side::Consumer));
    }

    /// [`next_header`](Self::next_header), for one who polls. After a pair it watches both lines of the next, which
    /// then travel together.
    #[inline(always)]
    fn poll_header(&self) -> Option<(u8, usize, bool)> {
        let header = self.next_header();
        if header.is_none() && self.took_pair {
            self.memory.fetch(Place::Slot(self.taken.slot(&self.memory) + 1), Side::Consumer);
        }
        header
    }

    /// The next frame's id, whether it is short, and whether it is in the reply buffer. Its next cache lines are
    /// fetched, so that they travel while it is matched.
    #[inline(always)]
    pub fn fetch_next(&self) -> Option<(u8, bool, bool)> {
        let (id, len, in_reply_buffer) = self.poll_header()?;
        let short = self.taken.locate::<true>(&self.memory, len, in_reply_buffer);
        match short {
            Some((_, ..=INLINE, _)) => {}
            Some((Place::Slot(slot), ..)) => self.memory.fetch(Place::Slot(slot + 1), Side::Consumer),
            _ => self.fetch_frame(len, in_reply_buffer),
        }
        Some((id, short.is_some(), in_reply_buffer))
    }

    /// Starts to fetch the next frame, which lies in no slot.
    #[inline(always)]
    fn fetch_frame(&self, len: usize, in_reply_buffer: bool) {
        let len = len & !SPACED;
        // The reply buffer's first line has brought the header.
        let first = if in_reply_buffer { Place::ReplyBuffer(64) } else { Place::Data(self.taken.data as usize) };
        self.memory.fetch(first, Side::Consumer);
        if len > if in_reply_buffer { INLINE + 64 } else { 64 } {
            fetch_frame(&self.memory, self.taken.advance(&self.memory, len, in_reply_buffer).0, len, Side::Consumer);
        }
    }

    /// The length of the last frame.
    #[inline]
    pub fn last_len(&self) -> usize {
        self.last_len
    }

    /// Whether the last frame was a pair.
    #[inline]
    pub fn took_pair(&self) -> bool {
        self.took_pair
    }

    /// How many slots the frames so far have taken. It wraps.
    #[inline]
    pub fn count(&self) -> u32 {
        self.taken.slots
    }

    /// Shows the next frame to `take`, with whether it lies in the reply buffer, and takes it unless that declines.
    /// With `SHORT` it must be short. Gives `None` if there is no frame, and otherwise fetches the slots that are `expected`
    /// after a pair or another frame.
    #[inline(always)]
    pub fn take_one<const SHORT: bool>(
        &mut self,
        expected: impl FnOnce(bool) -> u32,
        take: impl FnOnce(u8, &[u8], bool) -> bool,
    ) -> Option<bool> {
        let (id, len, in_reply_buffer) = self.poll_header()?;
        self.look_ahead(expected(self.took_pair));
        let Some((place, len, end)) = self.taken.locate::<SHORT>(&self.memory, len, in_reply_buffer) else {
            self.fetch_frame(len, in_reply_buffer);
            return Some(false);
        };
        let start = self.memory.bytes(place, Side::Consumer);
        // SAFETY: `locate` keeps the frame in its place, and it is ours until `return_room`.
        let is_taken = take(id, unsafe { NonNull::slice_from_raw_parts(start, len).as_ref() }, in_reply_buffer);
        if is_taken {
            self.move_past(place, len, end);
        }
        Some(is_taken)
    }

    /// Takes frames until the count has reached `last`, a long one finds room owed, or `take` wants no more. With
    /// `SHORT` they must be short.
    #[inline(always)]
    pub fn take_while<const SHORT: bool>(&mut self, last: u32, mut take: impl FnMut(u8, &[u8]) -> Intake) {
        while self.taken.slots.wrapping_sub(last).cast_signed() < 0
            && let Some((id, len, in_reply_buffer)) = self.next_header()
            && let Some((place, len, end)) = self.taken.locate::<SHORT>(&self.memory, len, in_reply_buffer)
            && (len <= IN_PAIR || !self.owes_room())
        {
            let start = self.memory.bytes(place, Side::Consumer);
            // SAFETY: `locate` keeps the frame in its place, and it is ours until `return_room`.
            let intake = take(id, unsafe { NonNull::slice_from_raw_parts(start, len).as_ref() });
            if intake != Intake::Declined {
                self.move_past(place, len, end);
            }
            if intake != Intake::Taken {
                break;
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
