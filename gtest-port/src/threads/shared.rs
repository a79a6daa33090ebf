//! Many threads on one shared worker.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ucp::{ErrorKind, Selector, WaitMode};

use super::fixture::{Side, any_length, await_sleep, long, sleepy};
use crate::harness::{Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_shared_test {
        threads_exchange_spinning_first = |run| exchange(run, WaitMode::Adaptive),
        threads_exchange_sleeping_at_once = |run| exchange(run, WaitMode::Sleep),
        sleepers_are_woken_in_any_order,
        a_handler_on_one_thread_wakes_another,
        a_signal_wakes_every_waiter,
        a_leader_that_times_out_is_replaced,
        a_request_that_another_condition_ends_wakes_its_waiter,
        a_blocking_call_through_the_guard_strands_nobody,
        a_panic_in_a_handler_leaves_the_worker_usable,
        a_peer_that_leaves_wakes_every_waiter,
    }
}

const THREADS: u64 = 4;

fn exchange(run: &Run, mode: WaitMode) {
    let ([near, far], rounds) = (&Side::pair(run), run.count(100) as u64);
    near.worker.lock().set_wait_mode(mode);
    far.worker.lock().set_wait_mode(mode);
    thread::scope(|scope| {
        for tag in 0..THREADS {
            scope.spawn(move || (0..rounds).for_each(|_| far.send(tag, far.receive(tag))));
            scope.spawn(move || {
                for round in 0..rounds {
                    let len = if round % 100 == tag { long(run) / 4 } else { 8 + round as usize % 3 * 1000 };
                    let message = pattern(round * THREADS + tag, len);
                    near.send(tag, message.clone());
                    assert_bytes(&near.receive(tag), &message, format_args!("echo {round} of thread {tag}"));
                }
            });
        }
    });
}

fn sleepers_are_woken_in_any_order(run: &Run) {
    let [near, far] = &Side::pair(run);
    thread::scope(|scope| {
        let mut waiters: Vec<_> = (0..16).map(|tag| (tag, scope.spawn(move || far.receive(tag)))).collect();
        await_sleep();
        run.rng(0).shuffle(&mut waiters);
        for (tag, waiter) in waiters {
            near.send(tag, pattern(tag, 100));
            assert_bytes(&waiter.join().unwrap(), &pattern(tag, 100), tag);
        }
    });
}

fn a_handler_on_one_thread_wakes_another(run: &Run) {
    let ([near, far], count) = (&Side::pair(&sleepy(run)), Arc::new(AtomicUsize::new(0)));
    let counted = count.clone();
    far.worker.lock().set_am_handler(1, move |_, _| _ = counted.fetch_add(1, Ordering::SeqCst));
    thread::scope(|scope| {
        let count = &count;
        let wait = |goal| move || far.worker.wait_until(None, |_| (count.load(Ordering::SeqCst) == goal).then_some(()));
        let waiters: Vec<_> = (1..=8).map(|goal| scope.spawn(wait(goal))).collect();
        for waiter in waiters {
            let request = near.worker.lock().am_send(near.peer, 1, &[], Vec::new());
            near.worker.wait(request).result.unwrap();
            waiter.join().unwrap();
        }
    });
}

fn a_signal_wakes_every_waiter(run: &Run) {
    let ([near, _far], flag) = (Side::pair(run), AtomicBool::new(false));
    let signal = near.worker.lock().signal();
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| near.worker.wait_until(None, |_| flag.load(Ordering::SeqCst).then_some(())));
        }
        await_sleep();
        flag.store(true, Ordering::SeqCst);
        signal.raise();
    });
}

fn a_leader_that_times_out_is_replaced(run: &Run) {
    let ([near, far], timeout) = (&Side::pair(&sleepy(run)), Duration::from_millis(2));
    for round in 0..run.count(10) as u64 {
        thread::scope(|scope| {
            let (start, waiter) = (Instant::now(), scope.spawn(|| far.receive(round)));
            assert_eq!(far.worker.wait_until(Some(timeout), |_| None::<()>), None);
            assert!(start.elapsed() >= timeout);
            near.send(round, pattern(round, 8));
            assert_eq!(waiter.join().unwrap(), pattern(round, 8));
        });
    }
}

fn a_request_that_another_condition_ends_wakes_its_waiter(run: &Run) {
    let ([near, _far], woken) = (Side::pair(run), AtomicBool::new(false));
    let (request, mut peer) = (near.worker.lock().tag_recv(Selector::ANY.sent_by(near.peer), vec![]), Some(near.peer));
    let (signal, mut calls) = (near.worker.lock().signal(), 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_error(near.worker.wait(request).result, ErrorKind::Cancelled, "");
            woken.store(true, Ordering::SeqCst);
            signal.raise();
        });
        await_sleep();
        near.worker.wait_until(None, |worker| {
            calls += 1;
            peer.take_if(|_| calls == 2).into_iter().for_each(|peer| worker.abort(peer).unwrap());
            woken.load(Ordering::SeqCst).then_some(())
        });
    });
}

fn a_blocking_call_through_the_guard_strands_nobody(run: &Run) {
    let [near, _far] = &Side::pair(&sleepy(run));
    let turn = &AtomicUsize::new(0);
    for round in 1..=run.count(50) {
        thread::scope(|scope| {
            scope.spawn(|| near.worker.wait_until(None, |_| (turn.load(Ordering::SeqCst) == round).then_some(())));
            thread::sleep(Duration::from_micros(200));
            // The second turn takes the signal that the first has sent to the sleeper, if it is quick enough.
            drop(near.worker.lock());
            let mut guard = near.worker.lock();
            guard.sleep(Some(Duration::ZERO)).unwrap();
            turn.store(round, Ordering::SeqCst);
        });
    }
}

fn a_panic_in_a_handler_leaves_the_worker_usable(run: &Run) {
    let [near, far] = &Side::pair(run);
    far.worker.lock().set_am_handler(1, |_, _| resume_unwind(Box::new("on purpose")));
    let request = near.worker.lock().am_send(near.peer, 1, &[], Vec::new());
    near.worker.wait(request).result.unwrap();
    catch_unwind(AssertUnwindSafe(|| far.worker.wait_until(None, |_| None::<()>))).unwrap_err();
    near.send(1, b"still".to_vec());
    assert_eq!(far.receive(1), b"still");
}

fn a_peer_that_leaves_wakes_every_waiter(run: &Run) {
    let [near, far] = Side::pair(run);
    near.send(9, Vec::new());
    far.receive(9);
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                let request = near.worker.lock().tag_recv(Selector::ANY.sent_by(near.peer), any_length());
                assert_error(near.worker.wait(request).result, ErrorKind::PeerClosed, "");
            });
        }
        await_sleep();
        drop(far);
    });
}
