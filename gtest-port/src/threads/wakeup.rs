//! One worker asleep on its descriptor.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ucp::{ErrorKind, Selector, WaitMode, Worker};

use super::fixture::{any_length, arm_idle, await_sleep, bytes, is_readable, long, sleeper};
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};
use crate::protocol::fixture::{Pair, connect, inbox, worker};

suites! {
    ucp_wakeup_test {
        sleeping_needs_the_builders_leave,
        an_arrival_before_arming_is_not_slept_through,
        an_arrival_after_arming_makes_the_descriptor_readable,
        a_signal_before_arming_is_kept,
        no_signal_is_lost,
        ping_pong_never_stalls,
        long_messages_pass_between_sleepers,
        a_sender_sleeps_until_there_is_room,
        an_immediate_sender_sleeps_until_there_is_room,
        a_deadline_wakes_a_sleeper,
        a_timeout_ends_a_sleep,
        a_peer_that_leaves_wakes_a_sleeper,
        #[on(PROCESSES)] a_peer_that_dies_wakes_a_sleeper,
        #[on(PROCESSES)] a_client_wakes_a_listeners_worker,
    }
}

/// Two connected workers that sleep at once.
fn sleepers(run: &Run) -> Pair {
    let mut pair = Pair::of(sleeper(run), sleeper(run));
    pair.assert_works();
    pair.settle();
    pair.sender.set_wait_mode(WaitMode::Sleep);
    pair.receiver.set_wait_mode(WaitMode::Sleep);
    pair
}

fn sleeping_needs_the_builders_leave(run: &Run) {
    let mut worker = worker(run);
    assert_error(worker.arm(), ErrorKind::Unsupported, "wakeup(true)");
    assert_error(worker.descriptor(), ErrorKind::Unsupported, "wakeup(true)");
    assert_error(worker.sleep(None), ErrorKind::Unsupported, "wakeup(true)");
}

fn an_arrival_before_arming_is_not_slept_through(run: &Run) {
    let Pair { mut sender, mut receiver, endpoint } = sleepers(run);
    for round in 0..run.count(50) as u64 {
        sender.tag_send_blocking(endpoint, round, b"early").unwrap();
        ().until("word of the message", |()| !receiver.arm().unwrap() || is_readable(&receiver));
        receiver.tag_recv_blocking(round, &mut [0; 5]).unwrap();
    }
}

fn an_arrival_after_arming_makes_the_descriptor_readable(run: &Run) {
    let Pair { mut sender, mut receiver, endpoint } = sleepers(run);
    for round in 0..run.count(50) as u64 {
        arm_idle(&mut receiver);
        sender.tag_send_blocking(endpoint, round, b"later").unwrap();
        ().until("the descriptor to be readable", |()| is_readable(&receiver));
        receiver.tag_recv_blocking(round, &mut [0; 5]).unwrap();
    }
}

fn a_signal_before_arming_is_kept(run: &Run) {
    let mut worker = sleeper(run);
    arm_idle(&mut worker);
    worker.signal().raise();
    worker.signal().raise();
    assert!(is_readable(&worker));
    worker.progress();
    assert!(!worker.arm().unwrap(), "progress must not use up a signal");
    assert!(worker.arm().unwrap() && !is_readable(&worker), "signals do not add up");
    // One that outlives its worker does no harm.
    let signal = worker.signal();
    drop(worker);
    signal.raise();
}

fn no_signal_is_lost(run: &Run) {
    let mut workers = [sleeper(run), sleeper(run)];
    let (signals, turn) = (workers.each_ref().map(Worker::signal), &AtomicUsize::new(0));
    thread::scope(|scope| {
        for (side, worker) in workers.iter_mut().enumerate() {
            let other = &signals[1 - side];
            scope.spawn(move || {
                for round in 0..run.count(500) {
                    while turn.load(Ordering::SeqCst) != 2 * round + side {
                        worker.sleep(None).unwrap();
                    }
                    turn.fetch_add(1, Ordering::SeqCst);
                    other.raise();
                }
            });
        }
    });
}

/// Echoes `rounds` messages between two sleepers.
fn echo(run: &Run, rounds: usize, len: usize) {
    let Pair { mut sender, mut receiver, endpoint } = sleepers(run);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut message = vec![0; len];
            for _ in 0..rounds {
                let envelope = receiver.tag_recv_blocking(Selector::ANY, &mut message).unwrap();
                receiver.tag_send_blocking(envelope.source, envelope.tag, &message).unwrap();
            }
        });
        let mut back = vec![0; len];
        for round in 0..rounds as u64 {
            let message = pattern(round, len);
            sender.tag_send_blocking(endpoint, round, &message).unwrap();
            sender.tag_recv_blocking(round, &mut back).unwrap();
            assert_bytes(&back, &message, "the echo");
        }
    });
}

/// `--scale 500` makes it a million round trips.
fn ping_pong_never_stalls(run: &Run) {
    echo(run, run.count(2000), 8);
}

fn long_messages_pass_between_sleepers(run: &Run) {
    echo(&run.with("RUCX_SHM_CMA", "n"), run.count(4), long(run));
}

fn a_sender_sleeps_until_there_is_room(run: &Run) {
    // More than a ring or a socket holds.
    let count = if run.transport == ucp::Transport::Tcp { 2000 } else { 200 };
    let Pair { mut sender, mut receiver, endpoint } = sleepers(run);
    let arrived = inbox(&mut receiver, 1);
    let (sent, message) = (AtomicUsize::new(0), pattern(1, 8000));
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..count {
                let request = sender.am_send_with(endpoint, 1, &[], message.clone(), ucp::Delivery::Eager);
                sender.wait(request).result.unwrap();
                sent.fetch_add(1, Ordering::SeqCst);
            }
        });
        await_sleep();
        for _ in 0..count {
            let got = receiver.wait_until(None, |_| arrived.try_recv().ok()).unwrap();
            assert_bytes(got.data(), &message, "a message");
        }
    });
    assert_eq!(sent.into_inner(), count);
}

fn an_immediate_sender_sleeps_until_there_is_room(run: &Run) {
    let Pair { mut sender, mut receiver, endpoint } = sleepers(&run.with("RUCX_UNEXPECTED_BUDGET", "1M"));
    let (count, sent) = (6000, AtomicUsize::new(0));
    thread::scope(|scope| {
        scope.spawn(|| {
            for tag in 0..count {
                let result = sender.wait_until(None, |sender| {
                    Some(sender.try_tag_send(endpoint, tag, &[7; 64]))
                        .filter(|result| !result.as_ref().is_err_and(ucp::Error::would_block))
                });
                result.unwrap().unwrap();
                sent.fetch_add(1, Ordering::SeqCst);
            }
        });
        await_sleep();
        assert!(sent.load(Ordering::SeqCst) < count as usize, "the sender was never held up");
        for tag in 0..count {
            assert_eq!(receiver.tag_recv_blocking(Selector::ANY, &mut [0; 64]).unwrap().tag, tag);
        }
    });
}

fn a_deadline_wakes_a_sleeper(run: &Run) {
    let mut worker = sleeper(run);
    let (request, deadline) = (worker.tag_recv(1, vec![0; 1]), Instant::now() + Duration::from_millis(10));
    worker.set_deadline(&request, deadline);
    assert_error(worker.wait(request).result, ErrorKind::TimedOut, "deadline");
    assert!(Instant::now() >= deadline);
}

fn a_timeout_ends_a_sleep(run: &Run) {
    let (mut worker, timeout) = (sleeper(run), Duration::from_millis(3));
    for mode in [WaitMode::Adaptive, WaitMode::Spin, WaitMode::Yield, WaitMode::Sleep] {
        worker.set_wait_mode(mode);
        let start = Instant::now();
        assert_eq!(worker.wait_until(Some(timeout), |_| None::<()>), None);
        assert!(start.elapsed() >= timeout, "{mode:?} gave up early");
    }
}

fn a_peer_that_leaves_wakes_a_sleeper(run: &Run) {
    let Pair { mut sender, receiver, endpoint } = sleepers(run);
    let request = sender.tag_recv(Selector::ANY.sent_by(endpoint), any_length());
    let waiter = thread::spawn(move || sender.wait(request).result);
    await_sleep();
    drop(receiver);
    assert_error(waiter.join().unwrap(), ErrorKind::PeerClosed, "");
}

fn a_peer_that_dies_wakes_a_sleeper(run: &Run) {
    let role = run.role("peer", |run, channel| {
        let mut worker = sleeper(run);
        channel.send(&worker.address().to_bytes());
        worker.wait_until(None, |worker| worker.tag_claim(1));
        channel.send(b"connected");
        worker.wait_until(None, |_| None::<()>);
    });
    let (mut peer, mut worker) = (role.spawn(), sleeper(run));
    let endpoint = connect(&mut worker, &peer.receive(&mut ()));
    worker.tag_send_blocking(endpoint, 1, b"hello").unwrap();
    peer.receive(&mut worker);
    let request = worker.tag_recv(Selector::ANY.sent_by(endpoint), any_length());
    let waiter = thread::spawn(move || worker.wait(request).result);
    await_sleep();
    drop(peer);
    assert_error(waiter.join().unwrap(), ErrorKind::PeerFailed, "");
}

fn a_client_wakes_a_listeners_worker(run: &Run) {
    let (mut server, mut client) = (sleeper(run), sleeper(run));
    let listener = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let request = server.wait_until(None, |_| listener.next_request()).unwrap();
            let endpoint = server.accept(request).unwrap();
            server.tag_send_blocking(endpoint, 1, b"welcome").unwrap();
            server.tag_recv_blocking(2, &mut [0; 6]).unwrap();
        });
        await_sleep();
        let endpoint = client.connect_to(listener.local_address(), &[]).unwrap();
        let request = client.tag_recv(1, any_length());
        assert_eq!(bytes(client.wait(request)), b"welcome");
        client.tag_send_blocking(endpoint, 2, b"thanks").unwrap();
    });
}
