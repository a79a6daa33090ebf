//! Cancel, deadlines, revocation and failures, while the stand-in holds the device's copies back.
//!
//! A call that waited for the device would hang these cases, and the stand-in aborts if memory goes under a copy.

use std::time::Instant;

use ucp::{Cancel, ErrorKind, Request, Worker, raw};

use super::driver::stand_in::{self, Count};
use super::one_sided::{BOTH, expose};
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};
use crate::protocol::fixture::{Memory, Pair, bytes_of, connect, finish, from_gpu, on_gpu, worker};

suites! {
    ucp_gpu_stand_in_ending_test {
        nothing_ends_before_the_device_has,
        cancelled_send_waits_for_its_copy,
        deadlines_and_aborts_wait_for_copies,
        dropped_receive_gives_its_message_back,
        deadline_in_mid_message_loses_nothing,
        #[on(MAPPING)] withdrawn_copy_is_not_delivered,
        revocation_is_final,
        dropped_worker_waits_for_its_copies,
        #[on(REAL)] idle_peers_do_not_keep_the_pool,
        device_fails,
        memory_cannot_be_pinned,
    }
}

const LEN: usize = 3 << 20;

/// Drives both until the device has been given a copy, and they have nothing more to do.
fn await_copy(pair: &mut Pair) {
    pair.until("a copy to be queued", |_| stand_in::count(Count::PendingCopies) > 0);
    pair.settle();
}

fn nothing_ends_before_the_device_has(run: &Run) {
    let mut pair = Pair::new(run);
    for len in [8, LEN] {
        let (bytes, memory, source) = (pattern(1, len), on_gpu(&vec![0; len]), on_gpu(&pattern(1, len)));
        let ((_region, key), (_host_region, host_key)) =
            (expose(&mut pair, &memory, BOTH), pair.expose(Memory::Allocated, &bytes, BOTH));
        for case in 0..5 {
            memory.write(0, &vec![0; len]).unwrap();
            stand_in::hold(true);
            let (sender, endpoint) = (&mut pair.sender, pair.endpoint);
            let first = match case {
                0 => sender.tag_send(endpoint, 1, bytes.clone()),
                1 => sender.tag_send(endpoint, 1, source.clone()),
                2 => sender.put(endpoint, bytes.clone(), &key, 0),
                3 => sender.put(endpoint, source.clone(), &key, 0),
                _ => sender.get(endpoint, memory.clone(), &host_key, 0),
            };
            let last = if case < 2 { pair.receiver.tag_recv(1, memory.clone()) } else { sender.flush(endpoint) };
            await_copy(&mut pair);
            let side = if case < 2 { &mut pair.receiver } else { &mut pair.sender };
            assert!(!side.is_finished(&last), "case {case} of {len} bytes");
            assert!(case == 0 || !pair.sender.is_finished(&first), "case {case} of {len} bytes");
            stand_in::hold(false);
            if case < 2 { pair.received(last) } else { pair.sent(last) }.result.unwrap();
            assert_eq!(stand_in::count(Count::PendingCopies), 0);
            assert_bytes(&from_gpu(&memory), &bytes, case);
            pair.sent(first).result.unwrap();
        }
    }
    assert!(stand_in::count(Count::PinnedBytes) <= 2 * raw::GPU_STAGING);
    let maps = matches!(run.transport, ucp::Transport::InProcess | ucp::Transport::Shm);
    assert_eq!(stand_in::count(Count::CopiedOnDevice), if maps { 2 * LEN + 8 } else { 0 });
    pair.assert_clean();
}

/// Checks that a request whose operation has ended gives its buffer back only after the device's copies.
#[track_caller]
fn assert_held(pair: &mut Pair, request: Request, kind: ErrorKind) {
    pair.settle();
    assert!(!pair.sender.is_finished(&request), "the device still uses the buffer");
    stand_in::hold(false);
    let outcome = pair.sent(request);
    assert_error(outcome.result, kind, "");
    drop(outcome.buffer.into_gpu().unwrap());
}

fn cancelled_send_waits_for_its_copy(run: &Run) {
    let (mut pair, memory) = (Pair::new(run), on_gpu(&[1; 100]));
    stand_in::hold(true);
    let send = pair.sender.tag_send(pair.endpoint, 1, memory);
    await_copy(&mut pair);
    assert_eq!(pair.sender.cancel(&send), Cancel::Cancelled);
    assert_held(&mut pair, send, ErrorKind::Cancelled);
    pair.assert_works();
    pair.assert_clean();
}

fn deadlines_and_aborts_wait_for_copies(run: &Run) {
    let (mut pair, target) = (Pair::new(run), on_gpu(&vec![0; LEN]));
    let ((_region, key), (_host_region, host_key)) =
        (expose(&mut pair, &target, BOTH), pair.expose(Memory::Registered, &vec![0; LEN], BOTH));
    for (is_put, aborts) in [(true, false), (false, false), (true, true)] {
        let memory = on_gpu(&vec![0; LEN]);
        stand_in::hold(true);
        let (sender, endpoint) = (&mut pair.sender, pair.endpoint);
        let request =
            if is_put { sender.put(endpoint, memory, &host_key, 0) } else { sender.get(endpoint, memory, &key, 0) };
        await_copy(&mut pair);
        assert!(is_put || pair.sender.cancel(&request) == Cancel::TooLate);
        if aborts {
            pair.sender.abort(pair.endpoint).unwrap();
            return assert_held(&mut pair, request, ErrorKind::Cancelled);
        }
        pair.sender.set_deadline(&request, Instant::now());
        // The flush can end only when the deadline has passed.
        pair.flush().unwrap();
        if is_put || matches!(run.transport, ucp::Transport::InProcess | ucp::Transport::Shm) {
            assert_held(&mut pair, request, ErrorKind::TimedOut);
        } else {
            // It was the target's device that was held.
            assert_error(pair.sent(request).result, ErrorKind::TimedOut, "");
            stand_in::hold(false);
        }
        pair.assert_works();
        pair.assert_clean();
    }
}

fn receive_on_host(pair: &mut Pair, bytes: &[u8]) {
    let receive = pair.receiver.tag_recv(1, vec![0; bytes.len()]);
    assert_bytes(&bytes_of(pair.received(receive).into_result().unwrap().buffer), bytes, "the message");
}

fn dropped_receive_gives_its_message_back(run: &Run) {
    let mut pair = Pair::new(run);
    // With more than the pool holds, some of it has not been given to the device.
    let sizes = if run.transport == ucp::Transport::Sim { vec![100] } else { vec![100, raw::GPU_STAGING + LEN] };
    for (len, has_landed) in sizes.into_iter().flat_map(|len| [(len, false), (len, true)]) {
        let (bytes, memory) = (pattern(1, len), on_gpu(&vec![0; len]));
        stand_in::hold(!has_landed);
        let receive = pair.receiver.tag_recv(1, memory);
        pair.call(|to, endpoint| to.tag_send(endpoint, 1, bytes.clone())).result.unwrap();
        if has_landed {
            pair.until("the receive", |pair| pair.receiver.is_finished(&receive))
        } else {
            await_copy(&mut pair)
        }
        stand_in::hold(false);
        pair.receiver.release(receive);
        receive_on_host(&mut pair, &bytes);
    }
    pair.until("the last copy", |pair| pair.receiver.stats().requests == 0);
    pair.assert_clean();
}

fn deadline_in_mid_message_loses_nothing(run: &Run) {
    let (mut pair, bytes) =
        (Pair::new(run), pattern(1, if run.transport == ucp::Transport::Sim { LEN } else { 64 << 20 }));
    let receive = pair.receiver.tag_recv(1, on_gpu(&vec![0; bytes.len()]));
    stand_in::hold(true);
    let send = pair.sender.tag_send(pair.endpoint, 1, bytes.clone());
    pair.until("a copy to be queued", |_| stand_in::count(Count::PendingCopies) > 0);
    stand_in::hold(false);
    pair.receiver.set_deadline(&receive, Instant::now());
    assert_error(finish(&mut pair.receiver, receive).result, ErrorKind::TimedOut, "");
    receive_on_host(&mut pair, &bytes);
    pair.sent(send).result.unwrap();
}

/// The sender has its buffer back and changes it, while the receiver has not heard of that.
fn withdrawn_copy_is_not_delivered(run: &Run) {
    let (mut pair, source) = (Pair::new(run), on_gpu(&vec![1; LEN]));
    let receive = pair.receiver.tag_recv(1, on_gpu(&vec![0; LEN]));
    stand_in::hold(true);
    let send = pair.sender.tag_send(pair.endpoint, 1, source.clone());
    await_copy(&mut pair);
    assert_eq!(pair.sender.cancel(&send), Cancel::TooLate);
    pair.sender.set_deadline(&send, Instant::now());
    // Deadlines pass in order.
    let timer = pair.sender.tag_recv(1, Vec::new());
    pair.sender.set_deadline(&timer, Instant::now());
    assert_error(finish(&mut pair.sender, timer).result, ErrorKind::TimedOut, "");
    stand_in::hold(false);
    assert_error(finish(&mut pair.sender, send).result, ErrorKind::TimedOut, "");
    assert_eq!(stand_in::count(Count::PendingCopies), 0, "the receiver's device still reads the buffer");
    source.write(0, &vec![2; LEN]).unwrap();
    let send = pair.sender.tag_send(pair.endpoint, 1, source);
    assert_bytes(&bytes_of(pair.received(receive).into_result().unwrap().buffer), &vec![2; LEN], "the second message");
    pair.sent(send).result.unwrap();
    pair.assert_clean();
}

fn revocation_is_final(run: &Run) {
    let mut pair = Pair::new(run);
    for is_put in [true, false] {
        let (target, memory) = (on_gpu(&vec![0; LEN]), on_gpu(&vec![1; LEN]));
        let (region, key) = expose(&mut pair, &target, BOTH);
        stand_in::hold(true);
        let (sender, endpoint) = (&mut pair.sender, pair.endpoint);
        let request =
            if is_put { sender.put(endpoint, vec![1; LEN], &key, 0) } else { sender.get(endpoint, memory, &key, 0) };
        pair.until("a copy to be queued", |_| stand_in::count(Count::PendingCopies) > 0);
        stand_in::hold(false);
        region.revoke();
        target.write(0, &vec![9; LEN]).unwrap();
        let outcome = pair.sent(request);
        match outcome.result {
            Ok(()) => {
                assert!(!bytes_of(outcome.buffer).contains(&9), "a get saw what was written after the revocation")
            }
            failure => assert_error(failure, ErrorKind::InvalidKey, "revoked"),
        }
        assert_bytes(&from_gpu(&target), &vec![9; LEN], "the region");
        _ = pair.flush();
    }
}

fn dropped_worker_waits_for_its_copies(run: &Run) {
    let (mut pair, memory) = (Pair::new(run), on_gpu(&vec![0; LEN]));
    stand_in::hold(true);
    let _requests = (pair.receiver.tag_recv(1, memory), pair.sender.tag_send(pair.endpoint, 1, vec![1; LEN]));
    await_copy(&mut pair);
    stand_in::hold(false);
    drop(pair);
    assert_eq!([Count::PendingCopies, Count::PinnedBytes, Count::Allocations].map(stand_in::count), [0; 3]);
}

/// Each has asked for a long message and then makes no progress, so what was fetched for it stays.
fn idle_peers_do_not_keep_the_pool(run: &Run) {
    let (mut pair, memory) = (Pair::new(run), on_gpu(&vec![1; 32 << 20]));
    let mut idle: Vec<(Worker, Request)> = Vec::new();
    for _ in 0..6 {
        let mut peer = worker(run);
        let endpoint = connect(&mut pair.sender, &peer.address().to_bytes());
        drop(pair.sender.tag_send(endpoint, 1, memory.clone()));
        pair.sender.until("the announcement", |_| peer.progress() == 0 && peer.tag_probe(1).is_some());
        let receive = peer.tag_recv(1, vec![0; memory.len()]);
        idle.push((peer, receive));
        pair.sender.until("the device", |sender| sender.progress() == 0 && stand_in::count(Count::PendingCopies) == 0);
    }
    pair.sender.settle();
    drop(pair.sender.tag_send(pair.endpoint, 1, memory.slice(0..LEN).unwrap()));
    receive_on_host(&mut pair, &vec![1; LEN]);
    assert_eq!(stand_in::count(Count::PinnedBytes), raw::GPU_STAGING);
}

fn device_fails(run: &Run) {
    let (mut pair, [source, destination]) = (Pair::new(run), [(); 2].map(|()| on_gpu(&[0; 100])));
    stand_in::hold(true);
    let receive = pair.receiver.tag_recv(1, destination);
    pair.call(|to, endpoint| to.tag_send(endpoint, 1, vec![0; 100])).result.unwrap();
    let send = pair.sender.tag_send(pair.endpoint, 2, source.clone());
    await_copy(&mut pair);
    stand_in::fault();
    let again = pair.sender.tag_send(pair.endpoint, 2, source);
    for outcome in [pair.received(receive), pair.sent(send), pair.sent(again)] {
        assert_error(outcome.result, ErrorKind::System, "CUDA_ERROR_ILLEGAL_ADDRESS");
    }
    pair.assert_works();
    pair.assert_clean();
}

fn memory_cannot_be_pinned(run: &Run) {
    let (mut pair, memory) = (Pair::new(run), on_gpu(&[1; 100]));
    stand_in::fail("cuMemHostAlloc", 2);
    assert_error(pair.call(|to, at| to.tag_send(at, 1, memory.clone())).result, ErrorKind::Exhausted, "cuMemHostAlloc");
    stand_in::fail("", 0);
    pair.call(|to, endpoint| to.tag_send(endpoint, 1, memory)).result.unwrap();
    receive_on_host(&mut pair, &[1; 100]);
}
