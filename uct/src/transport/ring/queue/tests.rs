//! The queue's real code under the model checker, and across the wrap of its counters.

use std::cell::UnsafeCell;

use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Arc, Notify};
use ucs::{ErrorKind, View};

use super::super::segment::{Half, Segment, Slots};
use super::*;

impl Word for AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        // The checker orders a plain store loosely against another thread's swap; a swap it orders exactly.
        self.swap(value, order);
    }

    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }

    fn full_fence() {
        fence(Ordering::SeqCst);
    }
}

/// Two slots, a reply buffer and the start of a data ring. `guards` lets the checker see each use of their bytes.
#[derive(Default)]
struct Shared {
    words: [AtomicU64; 7],
    guards: [loom::cell::UnsafeCell<()>; 4],
    bytes: [UnsafeCell<[[u64; 32]; 4]>; 4],
}

/// One direction's memory, and the one whose reply buffer it uses.
#[derive(Clone)]
struct Model(Arc<Shared>, Arc<Shared>);

// SAFETY: each place has room for 1024 bytes, and the tests send nothing longer.
unsafe impl Memory for Model {
    type Word = AtomicU64;

    fn last_slot(&self) -> u8 {
        1
    }

    fn data_size(&self) -> u32 {
        MIN_DATA as u32
    }

    fn header(&self, slot: usize) -> &AtomicU64 {
        &self.0.words[slot]
    }

    fn reply_buffer(&self) -> &AtomicU64 {
        &self.1.words[5]
    }

    fn mark(&self) -> u64 {
        (!Arc::ptr_eq(&self.0, &self.1)).into()
    }

    fn credit(&self) -> &AtomicU64 {
        &self.0.words[2]
    }

    fn consumed(&self) -> &AtomicU64 {
        &self.0.words[6]
    }

    fn bell(&self, side: Side) -> &AtomicU64 {
        &self.0.words[3 + side as usize]
    }

    fn bytes(&self, place: Place, side: Side) -> NonNull<u8> {
        let (shared, index) = match place {
            Place::Slot(slot) => (&self.0, slot),
            Place::ReplyBuffer(_) => (&self.1, 2),
            Place::Data(0) => (&self.0, 3),
            Place::Data(offset) => panic!("a frame lies at {offset}"),
        };
        match side {
            Side::Producer => shared.guards[index].with_mut(|_| ()),
            Side::Consumer => shared.guards[index].with(|_| ()),
        }
        NonNull::new(shared.bytes[index].get().cast()).unwrap()
    }
}

/// One side of a link.
struct End<M> {
    producer: Producer<M>,
    consumer: Consumer<M>,
}

impl<M: Memory> End<M> {
    /// The side that connects, and the other. Both send even short frames by the reply buffer.
    fn pair(memory: impl Fn(usize) -> M) -> [Self; 2] {
        [(0, ReplyBuffer::Held), (1, ReplyBuffer::Away)].map(|(side, reply_buffer)| {
            let mut producer = Producer::new(memory(side));
            producer.use_reply_buffer_for_short(true);
            Self { producer, consumer: Consumer::new(memory(1 - side), reply_buffer) }
        })
    }

    fn push(&mut self, value: u8, len: usize) -> bool {
        self.push_spaced_if(false, value, len)
    }

    fn push_spaced_if(&mut self, wants_gap: bool, value: u8, len: usize) -> bool {
        let fill = |out: &mut [u8]| {
            out.fill(value);
            Ok(())
        };
        self.producer.push(self.consumer.reply_buffer(), value, len, wants_gap, fill).is_ok()
    }

    fn push_short(&mut self, value: u8) -> bool {
        let word = u64::from_le_bytes([value; 8]);
        self.producer.push_short(self.consumer.reply_buffer(), value, word, View::EMPTY) || self.push(value, 8)
    }

    fn pop(&mut self) -> Option<Frame> {
        // SAFETY: the room has not been returned yet.
        self.consumer.pop().unwrap().map(|(id, bytes)| (id, unsafe { bytes.as_ref() }.to_vec()))
    }

    /// Takes one frame. It declines the second, which it has looked at all the same.
    fn take_while(&mut self) -> Option<Frame> {
        let (mut frame, last) = (None, self.consumer.count().wrapping_add(2));
        self.consumer.take_while::<true>(last, |id, bytes| {
            (frame.is_none() && frame.replace((id, bytes.to_vec())).is_none()).into()
        });
        frame
    }

    /// Takes one frame, after declining it once.
    fn take_one(&mut self) -> Option<Frame> {
        assert!(!self.consumer.take_one::<true>(|_| 2, |_, _, _| false)?);
        let mut frame = None;
        let is_taken =
            self.consumer.take_one::<false>(|_| 0, |id, bytes, _| frame.replace((id, bytes.to_vec())).is_none());
        assert_eq!(is_taken, Some(true));
        frame
    }
}

fn modelled() -> [End<Model>; 2] {
    let halves: [Arc<Shared>; 2] = Default::default();
    End::pair(|side| Model(halves[side].clone(), halves[0].clone()))
}

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(3);
    checker.check(model);
}

#[test]
fn frames_arrive_in_order_and_no_wake_up_is_lost() {
    pass_frames(|end, value| end.push(value, 8), End::pop);
}

#[test]
fn the_same_holds_for_short_pushes_and_runs() {
    pass_frames(End::push_short, End::take_while);
}

#[test]
fn the_same_holds_for_frames_taken_singly() {
    pass_frames(End::push_short, End::take_one);
}

/// A pair takes both slots, so each waits for the room of the one before.
#[test]
fn a_pair_is_seen_whole_and_its_second_slot_is_no_frame() {
    check(|| {
        let [mut sending, mut receiving] = modelled();
        let sender = loom::thread::spawn(move || {
            for value in 1..=2 {
                while !sending.producer.push_pair(value, u64::from_le_bytes([value; 8]), (&[value; 100]).into()) {
                    loom::thread::yield_now();
                }
            }
        });
        for value in 1..=2 {
            while receiving.consumer.is_empty() {
                loom::thread::yield_now();
            }
            assert_eq!(receiving.take_while(), Some((value, vec![value; 108])));
            assert!(receiving.consumer.is_empty());
            receiving.consumer.return_room();
        }
        sender.join().unwrap();
    });
}

/// The two frames of each turn have equal headers in both directions, and the first takes the reply buffer.
#[test]
fn the_reply_buffer_goes_to_and_fro_without_a_race_or_an_echo() {
    check(|| {
        let [mut one, mut other] = modelled();
        let receive = |end: &mut End<Model>, value| {
            while end.consumer.is_empty() {
                loom::thread::yield_now();
            }
            assert_eq!(end.pop(), Some((value, vec![value; 8])));
            end.consumer.return_room();
        };
        let answerer = loom::thread::spawn(move || {
            (1..=2).for_each(|value| receive(&mut other, value));
            assert!(*other.consumer.reply_buffer() == ReplyBuffer::Held && other.consumer.is_empty());
            assert!(other.push(1, 8) && other.push_short(2));
        });
        assert!(one.push_short(1) && one.push(2, 8));
        (1..=2).for_each(|value| receive(&mut one, value));
        assert!(*one.consumer.reply_buffer() == ReplyBuffer::Held && one.consumer.is_empty());
        answerer.join().unwrap();
    });
}

/// Each frame takes the same bytes, so the producer waits, asleep, for the one before to be consumed.
#[test]
fn a_rewind_waits_for_the_consumer_and_no_wake_up_is_lost() {
    check(|| {
        let [mut receiving, mut sending] = modelled();
        let bell = Arc::new(Notify::new());
        let producer_bell = bell.clone();
        let sender = loom::thread::spawn(move || {
            for value in 1..=3 {
                while !sending.producer.rewind() {
                    sending.producer.announce_sleep();
                    AtomicU64::full_fence();
                    if !sending.producer.rewind() {
                        producer_bell.wait();
                    }
                }
                assert!(sending.push(value, 100));
            }
        });
        for value in 1..=3 {
            while receiving.consumer.is_empty() {
                loom::thread::yield_now();
            }
            assert_eq!(receiving.pop(), Some((value, vec![value; 100])));
            if receiving.consumer.return_room() && receiving.consumer.claim_sleeper() {
                bell.notify();
            }
        }
        sender.join().unwrap();
    });
}

type Frame = (u8, Vec<u8>);

/// The first takes the reply buffer, and the last a slot that has been used.
const FRAMES: u8 = 4;

/// Frames through two slots, with both sides sleeping. A lost wake-up shows as a deadlock, and a
/// slot that is reused or read too early as a race on its guard.
fn pass_frames(push: fn(&mut End<Model>, u8) -> bool, pop: fn(&mut End<Model>) -> Option<Frame>) {
    check(move || {
        let [mut sending, mut receiving] = modelled();
        let bells = Arc::new([Notify::new(), Notify::new()]);
        let producer_bells = bells.clone();
        let sender = loom::thread::spawn(move || {
            for value in 1..=FRAMES {
                while !push(&mut sending, value) {
                    sending.producer.announce_sleep();
                    AtomicU64::full_fence();
                    if !sending.producer.fits(8) {
                        producer_bells[Side::Producer as usize].wait();
                    }
                }
                if sending.producer.claim_sleeper() {
                    producer_bells[Side::Consumer as usize].notify();
                }
            }
        });
        for value in 1..=FRAMES {
            while receiving.consumer.is_empty() {
                receiving.consumer.announce_sleep();
                AtomicU64::full_fence();
                if receiving.consumer.is_empty() {
                    bells[Side::Consumer as usize].wait();
                }
            }
            assert_eq!(pop(&mut receiving), Some((value, vec![value; 8])));
            if receiving.consumer.return_room() && receiving.consumer.claim_sleeper() {
                bells[Side::Producer as usize].notify();
            }
        }
        sender.join().unwrap();
    });
}

/// A link in real memory, whose counters all begin at `start`.
fn shared(start: u32) -> [End<Half>; 2] {
    shared_with(Slots::Many, start)
}

fn shared_with(slots: Slots, start: u32) -> [End<Half>; 2] {
    let ((segment, _file), start) = (Segment::create(slots, MIN_DATA).unwrap(), Position { slots: start, data: start });
    End::pair(|side| segment.half(side))
        .map(|end| End { producer: end.producer.starting_at(start), consumer: end.consumer.starting_at(start) })
}

fn len_of(count: usize) -> usize {
    [0, 1, INLINE, INLINE + 1, ALIGNED_FROM - 1, MAX_FRAME, ALIGNED_FROM][count * 31 % 97 % 7]
}

#[test]
fn order_and_content_hold_while_the_counters_wrap() {
    for start in [(1 << 31) - 1024, u32::MAX - 1023] {
        let [mut sending, mut receiving] = shared(start);
        let (mut sent, mut received) = (0, 0);
        while received < 5000 {
            while sending.push(sent as u8, len_of(sent)) {
                sent += 1;
            }
            assert_eq!(receiving.pop(), Some((received as u8, vec![received as u8; len_of(received)])));
            receiving.consumer.return_room();
            received += 1;
        }
    }
}

/// Each way of taking a frame has its turn, and the producer rewinds now and then.
#[test]
fn spaced_frames_keep_their_order_and_their_gaps_take_room() {
    let [mut sending, mut receiving] = shared(u32::MAX - 1023);
    let (mut waiting, mut sent, mut gaps) = (std::collections::VecDeque::new(), 0, 0);
    for step in 0..20_000usize {
        let (choice, before) = (step.wrapping_mul(0x9E37_79B9) >> 16, sending.producer.counts().1);
        let mut taken = None;
        match choice % 32 {
            0 => _ = sending.producer.rewind(),
            1..15 if sending.push_spaced_if(choice & 32 != 0, sent as u8, len_of(sent)) => {
                gaps += usize::from(sending.producer.counts().1.wrapping_sub(before) == padded(len_of(sent)) + GAP);
                waiting.push_back((sent as u8, vec![sent as u8; len_of(sent)]));
                sent += 1;
            }
            1..15 => assert!(!waiting.is_empty(), "an empty queue has no room"),
            15..20 => {
                let last = receiving.consumer.count().wrapping_add(1);
                receiving
                    .consumer
                    .take_while::<false>(last, |id, bytes| taken.replace((id, bytes.to_vec())).is_none().into());
            }
            20..25 => {
                receiving
                    .consumer
                    .take_one::<false>(|_| 0, |id, bytes, _| taken.replace((id, bytes.to_vec())).is_none());
            }
            25..28 => taken = receiving.take_while(),
            _ => assert_eq!(receiving.pop(), waiting.pop_front(), "in step {step}"),
        }
        assert!(taken.is_none() || taken == waiting.pop_front(), "in step {step}");
        receiving.consumer.return_room();
        let readable: Vec<_> =
            sending.producer.unreturned().into_iter().map(|(id, bytes)| (id, bytes.to_vec())).collect();
        assert!(readable.ends_with(waiting.make_contiguous()), "in step {step}");
    }
    assert!(gaps > 1000, "{gaps}");
}

#[test]
fn a_gap_is_left_out_if_only_the_frame_has_room() {
    let [_, mut sending] = shared(0);
    while sending.push_spaced_if(true, 1, 900) {}
    assert_eq!(sending.producer.counts(), (23, 21 * (960 + GAP) + 2 * 960));
}

#[test]
fn the_credit_shows_whether_the_consumer_keeps_up() {
    let [mut receiving, mut sending] = shared(0);
    let keeps_up = [0, 150, 0].map(|backlog| {
        for _ in 0..1000 {
            assert!(sending.push(1, 8));
            while sending.producer.counts().0 - receiving.consumer.count() > backlog {
                receiving.pop();
                receiving.consumer.return_room();
            }
        }
        sending.producer.consumer_keeps_up()
    });
    assert_eq!(keeps_up, [true, false, true]);
}

/// A slot that a dialogue had never used would pass, with its zeros, for the frame whose count is zero.
#[test]
fn a_dialogue_hears_nothing_else_when_its_count_wraps() {
    let mut ends = shared(u32::MAX - 1023);
    for turn in 0..5000 {
        let [sending, receiving] = &mut ends;
        assert!(receiving.consumer.is_empty() && sending.push(turn as u8, len_of(turn)));
        assert_eq!(receiving.pop(), Some((turn as u8, vec![turn as u8; len_of(turn)])));
        receiving.consumer.return_room();
        ends.swap(0, 1);
    }
}

#[test]
fn nor_does_a_reply_buffer_that_was_never_used() {
    let [mut sending, mut receiving] = shared(u32::MAX - 1023);
    sending.producer.use_reply_buffer_for_short(false);
    for turn in 0..2000 {
        assert!(receiving.consumer.is_empty() && sending.push(1, 8), "in turn {turn}");
        assert_eq!(receiving.pop(), Some((1, vec![1; 8])));
        receiving.consumer.return_room();
    }
}

/// Each payload has, where it covers the second slot's header, what would be that slot's header one lap later.
#[test]
fn the_bytes_of_a_pair_never_pass_for_a_header() {
    for (slots, forges) in [(Slots::Few, true), (Slots::Many, true), (Slots::Many, false)] {
        let ([mut sending, mut receiving], mut pairs) = (shared_with(slots, u32::MAX - 1023), 0);
        for turn in 0..5000usize {
            let (before, choice) = (sending.producer.counts().0, turn.wrapping_mul(0x9E37_79B9) >> 16);
            let mut payload = vec![turn as u8; IN_PAIR - 8];
            if forges && choice % 3 == 0 {
                payload[48..56]
                    .copy_from_slice(&pack_header(before.wrapping_add(2 + slots as u32), 1, 1).to_le_bytes());
            }
            payload.truncate(choice / 3 % (IN_PAIR - 7));
            let (End { producer, consumer }, frame) = (&mut sending, [&[7; 8], &payload[..]].concat());
            let (word, view) = (u64::from_le_bytes([7; 8]), View::from(&payload));
            if !producer.push_short(consumer.reply_buffer(), 9, word, view) && !producer.push_pair(9, word, view) {
                let fill = |out: &mut [u8]| {
                    out.copy_from_slice(&frame);
                    Ok(())
                };
                producer.push(consumer.reply_buffer(), 9, frame.len(), false, fill).unwrap();
            }
            pairs += producer.counts().0.wrapping_sub(before) / 2;
            assert_eq!(producer.unreturned().pop().map(|(id, bytes)| (id, bytes.to_vec())), Some((9, frame.clone())));
            let taken = (turn % 2 == 0).then(|| receiving.take_while()).flatten().or_else(|| receiving.pop());
            assert_eq!(taken, Some((9, frame)), "in turn {turn}");
            receiving.consumer.return_room();
            assert!(receiving.consumer.is_empty(), "in turn {turn}");
        }
        assert!(pairs > 1500, "{pairs}");
    }
}

#[test]
fn a_damaged_header_is_an_error() {
    let in_slot = [0x7F_FFFF, PAIRED | 121, SPACED | INLINE, SPACED | (MAX_FRAME + 1), SPACED | PAIRED | 64];
    let in_reply_buffer = [0x7F_FFFF, PAIRED | 64, SPACED | 64];
    for (in_reply_buffer, len) in
        in_slot.map(|len| (false, len)).into_iter().chain(in_reply_buffer.map(|len| (true, len)))
    {
        let [_, mut receiving] = shared(0);
        let memory = receiving.consumer.memory();
        Word::store(
            if in_reply_buffer { memory.reply_buffer() } else { memory.header(0) },
            pack_header(1, len, 0),
            Relaxed,
        );
        assert_eq!(receiving.consumer.take_one::<false>(|_| 0, |_, _, _| true), Some(false));
        assert_eq!(receiving.consumer.pop_short(), None);
        assert_eq!(receiving.consumer.pop().unwrap_err().kind(), ErrorKind::Protocol);
    }
}

#[test]
fn a_frame_that_is_put_back_comes_again_and_its_producer_can_still_read_it() {
    let mut ends = shared(u32::MAX - 1023);
    for turn in 0..3000 {
        let [sending, receiving] = &mut ends;
        let frames: Vec<_> = (turn..turn + 1 + turn % 2).map(|nth| (nth as u8, vec![nth as u8; len_of(nth)])).collect();
        frames.iter().for_each(|(id, bytes)| assert!(sending.push(*id, bytes.len())));
        for (taken, frame) in frames.iter().enumerate() {
            receiving.pop();
            receiving.consumer.put_back(frame.1.len());
            receiving.consumer.return_room();
            let readable: Vec<_> =
                sending.producer.unreturned().into_iter().map(|(id, bytes)| (id, bytes.to_vec())).collect();
            assert!(readable.ends_with(&frames[taken..]), "in turn {turn}");
            assert_eq!(receiving.pop().as_ref(), Some(frame));
        }
        receiving.consumer.return_room();
        ends.rotate_left(turn % 3 % 2);
    }
}

/// The producer's reach comes and goes, frames are put back, and the counters wrap.
#[test]
fn frames_keep_their_order_and_stay_within_the_reach() {
    let [mut sending, mut receiving] = shared_with(Slots::Few, u32::MAX - 1023);
    assert!(sending.producer.reset_reach());
    let (mut waiting, mut sent) = (std::collections::VecDeque::new(), 0);
    for step in 0..20_000usize {
        let choice = step.wrapping_mul(0x9E37_79B9) >> 16;
        match choice % 64 {
            0 => sending.producer.extend_reach(2 * sending.producer.reach()),
            1 | 2 if sending.producer.reset_reach() => sending.producer.memory().free_pages(false),
            3..30 if sending.producer.fits(len_of(sent)) => {
                assert!(sending.push(sent as u8, len_of(sent)));
                assert!(sending.producer.counts().1 % MIN_DATA as u32 <= sending.producer.reach());
                waiting.push_back((sent as u8, vec![sent as u8; len_of(sent)]));
                sent += 1;
            }
            3..30 => assert!(!waiting.is_empty(), "an empty queue has no room"),
            30..34 => receiving.pop().into_iter().for_each(|(_, bytes)| receiving.consumer.put_back(bytes.len())),
            _ => assert_eq!(receiving.pop(), waiting.pop_front()),
        }
        receiving.consumer.return_room();
        let readable: Vec<_> =
            sending.producer.unreturned().into_iter().map(|(id, bytes)| (id, bytes.to_vec())).collect();
        assert!(readable.ends_with(waiting.make_contiguous()), "in step {step}");
    }
    assert!(sent > 5000);
}
