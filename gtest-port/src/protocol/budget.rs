//! What a short operation may not cost: an allocation, or on shared memory a system call.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ucp::{Access, Atomic, Buffer};

use super::fixture::{Memory, Pair};
use crate::harness::{Driven, Run, assert_no_allocation_per_round, assert_no_system_call_per_round, suites};

suites! {
    ucp_budget_test {
        #[on(REAL)] expected_tag_allocates_nothing = |run| assert_no_allocation_per_round(run, tagged(run, true)),
        #[on(REAL)] unexpected_tag_allocates_nothing = |run| assert_no_allocation_per_round(run, tagged(run, false)),
        #[on(REAL)] am_allocates_nothing = |run| assert_no_allocation_per_round(run, active(run)),
        #[on(REAL)] one_sided_allocates_nothing = |run| {
            Memory::BOTH.into_iter().for_each(|memory| assert_no_allocation_per_round(run, one_sided(run, memory)));
        },
        #[on(MAPPING)] tag_makes_no_system_call = |run| assert_no_system_call_per_round(tagged(run, true)),
        #[on(MAPPING)] am_makes_no_system_call = |run| assert_no_system_call_per_round(active(run)),
        #[on(MAPPING)] one_sided_makes_no_system_call = |run| assert_no_system_call_per_round(one_sided(run, Memory::Allocated)),
        #[on(SHM)] idle_tcp_adds_no_system_call = |run| assert_no_system_call_per_round(tagged(&run.with("UCX_TLS", "shm,tcp"), true)),
    }
}

/// A round is a borrowed and an owned send, with their receives. The buffers go round.
fn tagged(run: &Run, expected: bool) -> impl FnMut() + Send + use<> {
    let mut pair = Pair::new(run);
    let [mut source, mut destination] = [(); 2].map(|()| Buffer::from(vec![0; 8]));
    move || {
        for borrowed in [true, false] {
            let early = expected.then(|| pair.receiver.tag_recv(1, std::mem::take(&mut destination)));
            if borrowed {
                pair.retry(|to, endpoint| to.try_tag_send(endpoint, 1, b"12345678")).unwrap();
            } else {
                source = pair.call(|to, endpoint| to.tag_send(endpoint, 1, std::mem::take(&mut source))).buffer;
            }
            let receive = early.unwrap_or_else(|| {
                pair.await_unexpected(1);
                pair.receiver.tag_recv(1, std::mem::take(&mut destination))
            });
            let outcome = pair.received(receive);
            assert_eq!((outcome.result, outcome.len), (Ok(()), 8));
            destination = outcome.buffer;
        }
    }
}

/// A round is a request, and its handler's reply.
fn active(run: &Run) -> impl FnMut() + Send + use<> {
    let (mut pair, replies) = (Pair::new(run), Arc::new(AtomicU64::new(0)));
    let counted = replies.clone();
    pair.receiver.set_am_handler(1, |to, message| {
        let reply = to.am_send(message.source(), 2, message.header(), Buffer::empty());
        to.release(reply);
    });
    pair.sender.set_am_handler(2, move |_, _| _ = counted.fetch_add(1, Relaxed));
    move || {
        let before = replies.load(Relaxed);
        pair.retry(|to, endpoint| to.try_am_send(endpoint, 1, b"head", b"12345678")).unwrap();
        pair.until("the reply", |_| replies.load(Relaxed) > before);
    }
}

/// A round is a put, an atomic, a get and a flush.
fn one_sided(run: &Run, memory: Memory) -> impl FnMut() + Send + use<> {
    let (mut pair, mut buffer) = (Pair::new(run), Buffer::from(vec![0; 8]));
    let exposed = pair.expose(memory, &[0; 16], Access::all());
    move || {
        let ((_region, key), owned) = (&exposed, std::mem::take(&mut buffer));
        let owned = pair.call(|to, endpoint| to.put(endpoint, owned, key, 0)).into_result().unwrap().buffer;
        pair.call(|to, endpoint| to.atomic_fetch(endpoint, Atomic::add(1u64), key, 8)).result.unwrap();
        buffer = pair.call(|to, endpoint| to.get(endpoint, owned, key, 0)).into_result().unwrap().buffer;
        pair.flush().unwrap();
    }
}
