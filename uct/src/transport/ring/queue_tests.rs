//! The queue's real code under the model checker, and across the wrap of its counters.

use std::cell::UnsafeCell;

use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Arc, Notify};

use super::super::segment::Segment;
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

/// Two slots. `guards` lets the checker see each use of a slot's bytes.
struct Model {
    words: [AtomicU64; 5],
    guards: [loom::cell::UnsafeCell<()>; 2],
    slots: [UnsafeCell<[u8; INLINE]>; 2],
}

// SAFETY: the slots have `INLINE` bytes, and the tests send nothing longer.
unsafe impl Memory for Arc<Model> {
    type Word = AtomicU64;
    const SLOTS: u32 = 2;

    fn data_size(&self) -> u32 {
        MIN_DATA as u32
    }

    fn header(&self, slot: usize) -> &AtomicU64 {
        &self.words[slot]
    }

    fn credit(&self) -> &AtomicU64 {
        &self.words[2]
    }

    fn bell(&self, side: Side) -> &AtomicU64 {
        &self.words[3 + side as usize]
    }

    fn bytes(&self, place: Place, side: Side) -> NonNull<u8> {
        let Place::Slot(slot) = place else { unreachable!() };
        match side {
            Side::Producer => self.guards[slot].with_mut(|_| ()),
            Side::Consumer => self.guards[slot].with(|_| ()),
        }
        NonNull::new(self.slots[slot].get().cast()).unwrap()
    }
}

fn push<M: Memory>(producer: &mut Producer<M>, value: u8, len: usize) -> bool {
    let fill = |out: &mut [u8]| {
        out.fill(value);
        Ok(())
    };
    producer.push(value, len, fill).is_ok()
}

fn pop<M: Memory>(consumer: &mut Consumer<M>) -> Option<(u8, Vec<u8>)> {
    // SAFETY: the room has not been returned yet.
    consumer.pop().unwrap().map(|(id, bytes)| (id, unsafe { bytes.as_ref() }.to_vec()))
}

#[test]
fn frames_arrive_in_order_and_no_wake_up_is_lost() {
    pass_frames(|producer, value| push(producer, value, 8), pop);
}

#[test]
fn the_same_holds_for_short_pushes_and_skimming() {
    pass_frames(
        |producer, value| {
            producer.push_short(value, u64::from_le_bytes([value; 8]), View::EMPTY) || push(producer, value, 8)
        },
        |consumer| {
            let mut frame = None;
            // It declines the second, which it has looked at all the same.
            let last = consumer.count().wrapping_add(2);
            consumer.skim::<INLINE>(last, |id, bytes| frame.is_none() && frame.replace((id, bytes.to_vec())).is_none());
            frame
        },
    );
}

type Frame = (u8, Vec<u8>);

/// Three frames through two slots, with both sides sleeping. A lost wake-up shows as a deadlock, and a
/// slot that is reused or read too early as a race on its guard.
fn pass_frames(push: fn(&mut Producer<Arc<Model>>, u8) -> bool, pop: fn(&mut Consumer<Arc<Model>>) -> Option<Frame>) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(3);
    checker.check(move || {
        let slots = [const { UnsafeCell::new([0; INLINE]) }; 2];
        let model = Arc::new(Model { words: Default::default(), guards: Default::default(), slots });
        let (mut producer, mut consumer) = (Producer::new(model.clone()), Consumer::new(model));
        let bells = Arc::new([Notify::new(), Notify::new()]);
        let producer_bells = bells.clone();
        let sender = loom::thread::spawn(move || {
            for value in 1..=3 {
                while !push(&mut producer, value) {
                    producer.announce_sleep();
                    AtomicU64::full_fence();
                    if !producer.fits(8) {
                        producer_bells[Side::Producer as usize].wait();
                    }
                }
                if producer.claim_sleeper() {
                    producer_bells[Side::Consumer as usize].notify();
                }
            }
        });
        for value in 1..=3 {
            while consumer.is_empty() {
                consumer.announce_sleep();
                AtomicU64::full_fence();
                if consumer.is_empty() {
                    bells[Side::Consumer as usize].wait();
                }
            }
            assert_eq!(pop(&mut consumer), Some((value, vec![value; 8])));
            if consumer.return_room() && consumer.claim_sleeper() {
                bells[Side::Producer as usize].notify();
            }
        }
        sender.join().unwrap();
    });
}

#[test]
fn order_and_content_hold_while_the_counters_wrap() {
    for start in [(1 << 31) - 1024, u32::MAX - 1023] {
        let (segment, _file) = Segment::create(MIN_DATA).unwrap();
        let start = Position { slots: start, data: start };
        let mut producer = Producer { memory: segment.half(0), sent: start, freed: start };
        let mut consumer = Consumer { memory: segment.half(0), taken: start, returned: start };
        Word::store(consumer.memory.credit(), start.pack(), Relaxed);
        let len = |count: usize| [0, 1, INLINE, INLINE + 1, 1000, MAX_FRAME, 8][count * 31 % 97 % 7];
        let (mut sent, mut received) = (0, 0);
        while received < 5000 {
            while push(&mut producer, sent as u8, len(sent)) {
                sent += 1;
            }
            assert_eq!(pop(&mut consumer), Some((received as u8, vec![received as u8; len(received)])));
            consumer.return_room();
            received += 1;
        }
    }
}

#[test]
fn a_damaged_header_is_an_error() {
    let (segment, _file) = Segment::create(MIN_DATA).unwrap();
    Word::store(segment.half(0).header(0), 1 << 32 | 0xFFFF_FF00, Relaxed);
    assert_eq!(Consumer::new(segment.half(0)).pop().unwrap_err().kind(), ErrorKind::Protocol);
}
