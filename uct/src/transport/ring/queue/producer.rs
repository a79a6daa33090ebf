//! The side of a queue that adds frames.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ucs::{ErrorKind, Result, View, ViewMut};

use super::{
    ALIGNED_FROM, IN_PAIR, INLINE, LEAD, LEAST_REACH, MARK, MAX_FRAME, Memory, PAIRED, Place, Position, REWOUND,
    ReplyBuffer, SPACED, Side, Word, announce_sleep, claim_sleeper, fetch_frame, pack_header, padded,
};

/// With the least reach, a producer rewinds if it can before it passes this offset, and takes the reply buffer only
/// for frames up to this length. Either keeps it within a page that is in use anyway.
const FIRST_DATA: u32 = 1024;
const FIRST_REPLY: usize = 4096 - LEAD;
/// The reply buffer gains only by lines that have just been read. A frame above this length takes it only if it answers
/// one of at least a quarter of its length.
const ANY_REPLY: usize = 2048;
/// A frame of this length reaches a distant core sooner through the data ring, whose lines are not fetched to be written.
const FAR_IN_DATA_RING: usize = 8192;

pub struct Producer<M> {
    memory: M,
    /// Whether frames that fit a slot take the reply buffer. Longer ones mostly do.
    short_in_reply_buffer: bool,
    /// The length of the peer's frame that the next one answers.
    answered: usize,
    sent: Position,
    /// The credit as last read, or the place of the last rewind if that is further.
    freed: Position,
    reach: u32,
    /// [`REWOUND`] if the next frame in the data ring has to tell of a rewind, or else zero.
    rewound: usize,
    /// Above zero while the consumer seems to run on a distant core, and below on a near one. Each guess moves it by
    /// one.
    distance: i8,
    guesses_distance: bool,
    /// When the credit was last read, the consumer had taken nearly all frames.
    consumer_keeps_up: bool,
}

impl<M: Memory> Producer<M> {
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            short_in_reply_buffer: false,
            answered: 0,
            sent: Position::default(),
            freed: Position::default(),
            reach: LEAST_REACH,
            rewound: 0,
            distance: 0,
            guesses_distance: true,
            consumer_keeps_up: false,
        }
    }

    /// One whose counters begin at `start`, and whose reach is unlimited.
    #[cfg(test)]
    pub(super) fn starting_at(self, start: Position) -> Self {
        Self { sent: start, freed: start, reach: self.memory.data_size(), ..self }
    }

    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Chooses whether frames that fit a slot take the reply buffer too.
    #[inline]
    pub fn use_reply_buffer_for_short(&mut self, enabled: bool) {
        self.short_in_reply_buffer = enabled;
    }

    /// Notes the length of the peer's last frame.
    #[inline]
    pub fn note_answered(&mut self, len: usize) {
        self.answered = len;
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
        let is_far = self.guesses_distance.then(|| self.memory.is_credit_far()).flatten();
        // Acquire: pairs with the store in `return_room`, so the consumer has finished reading.
        let mut freed = Position::unpack(self.memory.credit().load(Acquire));
        if freed.data.wrapping_sub(self.freed.data).cast_signed() < 0 {
            freed.data = self.freed.data;
        }
        // The credit itself lags by up to a quarter of the slots.
        self.consumer_keeps_up = self.sent.slots.wrapping_sub(freed.slots) <= u32::from(self.memory.last_slot()) / 3;
        if std::mem::replace(&mut self.freed, freed) != freed
            && let Some(is_far) = is_far
        {
            self.distance = (self.distance + if is_far { 1 } else { -1 }).clamp(-2, 3);
        }
    }

    /// Makes it neither near nor far for good, so that no timing decides where a frame goes.
    pub fn ignore_distance(&mut self) {
        self.guesses_distance = false;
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
    pub fn consumer_keeps_up(&self) -> bool {
        self.consumer_keeps_up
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
    pub(super) fn rewind(&mut self) -> bool {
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
            && (len <= ANY_REPLY || len / 4 <= self.answered)
            && (len <= FIRST_REPLY || self.reach > LEAST_REACH && !(len >= FAR_IN_DATA_RING && self.is_far()))
    }

    /// Adds a frame of `len` bytes, which `fill` writes. If that fails, nothing is added. It is for the caller to
    /// keep within the reach. One that `wants_gap` is spaced, if it lies in the data ring and there is room for that.
    #[inline(always)]
    pub fn push(
        &mut self,
        reply_buffer: &mut ReplyBuffer,
        id: u8,
        len: usize,
        wants_gap: bool,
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
        let (end, flags) = match place {
            Place::Data(_) if wants_gap && self.has_room(end.spaced()) => {
                (end.spaced(), std::mem::take(&mut self.rewound) | SPACED)
            }
            Place::Data(_) => (end, std::mem::take(&mut self.rewound)),
            Place::Slot(_) | Place::ReplyBuffer(_) => (end, 0),
        };
        // Release, both: pair with the loads in `next_header`. The reply buffer's also covers our reading of its last
        // frame.
        let header = pack_header(end.slots, len | flags, id);
        if in_reply_buffer {
            self.memory.reply_buffer().store(header | self.memory.mark() << MARK, Release);
            *reply_buffer = ReplyBuffer::Away;
        } else {
            self.memory.header(self.sent.slot(&self.memory)).store(header, Release);
        }
        self.sent = end;
        Ok(())
    }

    /// [`push`](Self::push) for a word and a payload that make a short frame. Tells whether it was added.
    #[inline(always)]
    pub fn push_short(&mut self, reply_buffer: &mut ReplyBuffer, id: u8, word: u64, payload: View<'_>) -> bool {
        if payload.len() > INLINE - 8 {
            return self.push_two_lines(id, word, payload);
        }
        // The credit is read again by `push`, once in a lap.
        if self.sent.slots.wrapping_sub(self.freed.slots) > self.memory.last_slot().into() {
            return false;
        }
        let (slot, count) = (self.sent.slot(&self.memory), self.sent.slots.wrapping_add(1));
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
        unsafe { write_short::<INLINE>(start, word, payload) };
        // Release: as in `push`.
        header.store(pack_header(count, 8 + payload.len(), id) | mark, Release);
        self.sent.slots = count;
        true
    }

    /// [`push_short`](Self::push_short) for what is too long for one slot. Two lines cross faster there than in the
    /// reply buffer.
    #[inline(always)]
    fn push_two_lines(&mut self, id: u8, word: u64, payload: View<'_>) -> bool {
        let (slot, last_slot) = (self.sent.slot(&self.memory), self.memory.last_slot());
        let (count, in_use) = (self.sent.slots.wrapping_add(1), self.sent.slots.wrapping_sub(self.freed.slots));
        if payload.len() > IN_PAIR - 8 || in_use >= last_slot.into() || slot == last_slot.into() {
            return false;
        }
        // The low bits of a count name its slot, so this is no header of the second's in any lap. Relaxed: the consumer
        // looks at that slot only after the store that publishes the first.
        let (covered, harmless) = (self.memory.header(slot + 1), pack_header(count, 0, 0));
        covered.store(harmless, Relaxed);
        // SAFETY: the pair has that many bytes, and the credit says that the consumer is done with both slots.
        unsafe { write_short::<IN_PAIR>(self.memory.bytes(Place::Slot(slot), Side::Producer), word, payload) };
        if ((covered.load(Relaxed) >> 32) as u8 ^ count.wrapping_add(1) as u8) & last_slot == 0 {
            covered.store(harmless, Relaxed);
            return false;
        }
        // Release: as in `push`.
        self.memory.header(slot).store(pack_header(count, PAIRED | (8 + payload.len()), id), Release);
        self.sent.slots = count.wrapping_add(1);
        true
    }

    /// [`push_short`](Self::push_short) for a payload that needs a pair, which reads the credit if it has to.
    #[inline(always)]
    pub fn push_pair(&mut self, id: u8, word: u64, payload: View<'_>) -> bool {
        (INLINE + 1..=IN_PAIR).contains(&(8 + payload.len()))
            && self.has_room(Position { slots: self.sent.slots.wrapping_add(2), ..self.sent })
            && self.push_two_lines(id, word, payload)
    }

    /// The slots and the bytes of the data ring that frames have taken so far. Both wrap.
    #[inline]
    pub fn counts(&self) -> (u32, u32) {
        (self.sent.slots, self.sent.data)
    }

    /// The frames whose room has not come back, oldest first. Of those that the consumer is done with, some are left
    /// out and some have other bytes.
    pub fn unreturned(&self) -> Vec<(u8, View<'_>)> {
        let (mut at, slots, mut frames) = (self.freed, u32::from(self.memory.last_slot()) + 1, Vec::new());
        while (1..=slots).contains(&self.sent.slots.wrapping_sub(at.slots)) {
            // Relaxed: the headers that count are our own.
            let [slot, reply] =
                [self.memory.header(at.slot(&self.memory)), self.memory.reply_buffer()].map(|word| word.load(Relaxed));
            let count = u64::from(at.slots.wrapping_add(1));
            let (header, in_reply_buffer) = if slot >> 32 == count { (slot, false) } else { (reply, true) };
            if in_reply_buffer && header >> MARK != count << 1 | self.memory.mark() {
                at.slots = count as u32;
                continue;
            }
            let len = (header as u32 & !(1 << MARK)) as usize >> 8;
            if len & REWOUND != 0 {
                at = at.rewound(&self.memory);
            }
            let Some((place, len, end)) = at.locate::<false>(&self.memory, len & !REWOUND, in_reply_buffer) else {
                break;
            };
            // SAFETY: `locate` keeps the frame in its place, which lives as long as `self`. A view allows other writers.
            let bytes = unsafe { View::from_raw(self.memory.bytes(place, Side::Producer).as_ptr(), len) };
            frames.push((header as u8, bytes));
            at = end;
        }
        frames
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
    /// one in a stream that is some frames ahead, since the next comes too soon.
    #[inline(always)]
    pub fn claim_data(&mut self, len: usize, is_stream: bool) {
        if is_stream && len < ALIGNED_FROM {
            let start = self.sent.data as usize + ALIGNED_FROM;
            return (0..len.div_ceil(64))
                .for_each(|line| self.memory.fetch(Place::Data(start + 64 * line), Side::Producer));
        }
        let (place, end) = self.sent.advance(&self.memory, len, false);
        if self.has_room(end) {
            fetch_frame(&self.memory, place, len, Side::Producer);
        }
    }

    /// The same for a frame whose whole lines are written without being fetched: only the lines of its `header` and of its end,
    /// which would hold up the rest.
    #[inline(always)]
    pub fn claim_ends(&mut self, header: usize, len: usize) {
        if let (Place::Data(start), end) = self.sent.advance(&self.memory, len, false)
            && self.has_room(end)
        {
            let partial = [start, start + header, start + len].into_iter().filter(|at| !at.is_multiple_of(64));
            partial.for_each(|at| self.memory.fetch(Place::Data(at), Side::Producer));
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

/// # Safety
/// `ROOM` bytes at `start` are ours to write.
#[inline(always)]
unsafe fn write_short<const ROOM: usize>(start: NonNull<u8>, word: u64, payload: View<'_>) {
    // SAFETY: the caller's promise.
    let (head, rest) = unsafe { start.cast::<[u8; ROOM]>().as_mut() }.split_at_mut(8);
    head.copy_from_slice(&word.to_le_bytes());
    ViewMut::from(rest).copy_from(payload);
}

#[cfg(test)]
mod tests {
    use super::super::MIN_DATA;
    use super::*;
    use crate::transport::ring::segment::{Segment, Slots};

    #[test]
    fn the_reply_buffer_takes_long_frames_on_a_busy_link_and_the_longest_only_for_a_near_core() {
        let (segment, _file) = Segment::create(Slots::Many, MIN_DATA).unwrap();
        let taken = [(LEAST_REACH, -1), (MIN_DATA as u32, -1), (MIN_DATA as u32, 1)].map(|(reach, distance)| {
            let sent = Position { slots: 1, data: 0 };
            let producer = Producer { sent, reach, distance, answered: 4000, ..Producer::new(segment.half(0)) };
            [4000, 8191, 8192].map(|len| producer.takes_reply_buffer(ReplyBuffer::Held, len))
        });
        assert_eq!(taken, [[true, false, false], [true; 3], [true, true, false]]);
    }

    #[test]
    fn a_long_frame_takes_the_reply_buffer_only_to_answer_a_long_one() {
        let (segment, _file) = Segment::create(Slots::Many, MIN_DATA).unwrap();
        let taken = [16, 2000].map(|answered| {
            let (sent, reach) = (Position { slots: 1, data: 0 }, MIN_DATA as u32);
            let producer = Producer { sent, reach, answered, ..Producer::new(segment.half(0)) };
            [2048, 8000, 8100].map(|len| producer.takes_reply_buffer(ReplyBuffer::Held, len))
        });
        assert_eq!(taken, [[true, false, false], [true, true, false]]);
    }
}
