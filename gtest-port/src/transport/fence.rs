//! A fence orders an endpoint's earlier one-sided operations before its later ones.

use std::sync::atomic::Ordering::SeqCst;

use uct::AtomicOp::{Add, And, Or, Xor};
use uct::{Access, Atomic, AtomicOp};

use super::amo::Width::{self, W32, W64};
use super::fixture::{Initiates, Initiator, Memory, Pair, contents};
use crate::harness::{Driven, Run, assert_bytes, pattern, suites};

suites! {
    uct_fence_test {
        add32 = |run| post_then_fetch(run, W32, Add),
        add64 = |run| post_then_fetch(run, W64, Add),
        and32 = |run| post_then_fetch(run, W32, And),
        and64 = |run| post_then_fetch(run, W64, And),
        or32 = |run| post_then_fetch(run, W32, Or),
        or64 = |run| post_then_fetch(run, W64, Or),
        xor32 = |run| post_then_fetch(run, W32, Xor),
        xor64 = |run| post_then_fetch(run, W64, Xor),
        put_before_flag,
        get_before_put,
    }
}

/// Every pairing of two kinds of memory. One may be mapped while the other is reached by message.
fn pairings() -> impl Iterator<Item = (Memory, Memory)> {
    Memory::BOTH.into_iter().flat_map(|first| Memory::BOTH.map(|second| (first, second)))
}

fn post_then_fetch(run: &Run, width: Width, op: AtomicOp) {
    let (mut pair, mut rng) = (Pair::new(run), run.rng(0));
    for memory in Memory::BOTH {
        let (region, key) = pair.expose(memory, &width.framed(0), Access::ATOMIC);
        for round in 0..run.count(1000) {
            let (word, operand, offset) = (width.cut(rng.u64(..)), rng.u64(..), width.offset());
            let (post, fetch) = (width.atomic(op, operand, 0), width.atomic(op, 0, 0));
            region.write(0, &width.framed(word)).unwrap();
            pair.start(|to, endpoint, token| to.atomic_post(endpoint, post, &key, offset, Some(token))).unwrap();
            pair.fence();
            let token =
                pair.start(|to, endpoint, token| to.atomic_fetch(endpoint, fetch, &key, offset, token)).unwrap();
            pair.flush().unwrap();
            let reply = pair.finish(token).unwrap().value();
            assert_eq!(reply, width.model(op, word, operand, 0), "{memory:?} memory, round {round}");
        }
    }
}

/// Looks at the receiver's memory after every call of progress.
struct Watched<F> {
    pair: Pair,
    look: F,
}

impl<F: FnMut()> Driven for Watched<F> {
    fn step(&mut self) -> usize {
        (self.look)();
        self.pair.step()
    }
}

impl<F: FnMut()> Initiates for Watched<F> {
    fn initiator(&mut self) -> &mut Initiator {
        &mut self.pair.sender
    }
}

/// Whoever sees the flag sees the data, from an endpoint's first operations on.
fn put_before_flag(run: &Run) {
    // A short put is still on its way when the fence returns; a long one keeps the fence itself waiting.
    for ((data_memory, flag_memory), len) in pairings().flat_map(|pairing| [(pairing, 100), (pairing, 1 << 20)]) {
        let mut pair = Pair::new(run);
        let (data, data_key) = pair.expose(data_memory, &vec![0; len], Access::WRITE);
        let (flag, flag_key) = pair.expose(flag_memory, &[0; 8], Access::ATOMIC);
        for round in 1..=2 {
            let bytes = pattern(round, len);
            let source = pair.sender.node.span(&bytes);
            let mut seen = false;
            let mut look = || {
                if !seen && flag.word64(0).unwrap().load(SeqCst) == round {
                    assert_bytes(&contents(&data), &bytes, format_args!("{data_memory:?} data, {flag_memory:?} flag"));
                    seen = true;
                }
            };
            let mut watched = Watched { pair, look: &mut look };
            watched.start(|to, endpoint, token| to.put_zcopy(endpoint, &source, &data_key, 0, token)).unwrap();
            watched.fence();
            watched.start(|to, endpoint, _| to.atomic_post(endpoint, Atomic::add(1u64), &flag_key, 0, None)).unwrap();
            (watched.look)();
            watched.flush().unwrap();
            pair = watched.pair;
            look();
            assert!(seen, "the flag was not set by the time of the flush");
        }
    }
}

/// A fenced put does not reach the bytes that an earlier get is still reading.
fn get_before_put(run: &Run) {
    const LEN: usize = 3 << 19;
    let mut pair = Pair::new(run);
    for memory in Memory::BOTH {
        let old = pattern(1, LEN);
        let (region, key) = pair.expose(memory, &old, Access::all());
        let copy = pair.sender.node.span(&vec![0; LEN]);
        let get = pair.start(|to, endpoint, token| to.get_zcopy(endpoint, &copy, &key, 0, token)).unwrap();
        pair.fence();
        pair.start(|to, endpoint, _| to.put_short(endpoint, b"the last", &key, LEN as u64 - 8, None)).unwrap();
        pair.flush().unwrap();
        pair.finish(get).unwrap();
        assert_bytes(&contents(copy.region()), &old, format_args!("{memory:?} memory"));
        assert!(contents(&region).ends_with(b"the last"));
    }
}
