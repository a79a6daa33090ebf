//! Futures, on an executor that offers nothing but a waker.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use ucp::{Cancel, ErrorKind, Role, Selector};

use super::fixture::{Side, any_length, await_sleep, block_on, bytes, long, poll_once, sleepy, threads_named};
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_future_test {
        ping_pong_spinning_first = ping_pong,
        ping_pong_sleeping_at_once = |run| ping_pong(&sleepy(run)),
        a_sleeping_future_starts_one_thread,
        a_sleeping_future_uses_the_users_thread,
        waiting_conditions_sleep,
        a_condition_is_woken_by_room_to_send,
        only_the_latest_waker_counts,
        one_task_awaits_many,
        cancelling_and_deadlines_end_a_future,
        a_peer_that_leaves_wakes_a_future,
    }
}

fn ping_pong(run: &Run) {
    let ([near, far], rounds) = (&Side::pair(run), run.count(300) as u64);
    thread::scope(|scope| {
        scope.spawn(|| {
            block_on(async {
                for _ in 0..rounds {
                    far.send_async(2, far.receive_async(1).await).await;
                }
            })
        });
        block_on(async {
            for round in 0..rounds {
                let message = pattern(round, if round == 1 { long(run) } else { 8 });
                near.send_async(1, message.clone()).await;
                assert_bytes(&near.receive_async(2).await, &message, round);
            }
        });
    });
}

/// Lets a few futures fall asleep, wakes them, and counts the library's threads.
fn threads_for_sleeping_futures([near, far]: &[Side; 2]) -> usize {
    thread::scope(|scope| {
        for tag in 0..3 {
            scope.spawn(move || assert_eq!(block_on(far.receive_async(tag)), pattern(tag, 8)));
        }
        ().until("a thread to drive", |()| threads_named("rucx-receive") + threads_named("own") > 0);
        await_sleep();
        (0..3).for_each(|tag| near.send(tag, pattern(tag, 8)));
    });
    threads_named("rucx-receive")
}

fn a_sleeping_future_starts_one_thread(run: &Run) {
    assert_eq!(threads_for_sleeping_futures(&Side::pair(run)), 1);
}

fn a_sleeping_future_uses_the_users_thread(run: &Run) {
    let (sides, (tell, running)) = (Side::pair(run), std::sync::mpsc::channel());
    let (body, mut tell) = (sides[1].worker.progress_thread(Role::Receive), Some(tell));
    sides[1].worker.set_progress_hook(move |_| tell.take().is_some_and(|tell| tell.send(()).is_ok()));
    thread::Builder::new().name("own".into()).spawn(move || body.run()).unwrap();
    running.recv().unwrap();
    assert_eq!(threads_for_sleeping_futures(&sides), 0);
}

fn waiting_conditions_sleep(run: &Run) {
    let [near, far] = &Side::pair(run);
    thread::scope(|scope| {
        let probe = |tag| move || block_on(far.worker.until(|worker| worker.tag_probe(tag)));
        let waiters: Vec<_> = (0..3).map(|tag| scope.spawn(probe(tag))).collect();
        for (tag, waiter) in (0..).zip(waiters) {
            await_sleep();
            near.send(tag, vec![0; 5]);
            assert_eq!(waiter.join().unwrap().len, 5);
        }
    });
}

fn a_condition_is_woken_by_room_to_send(run: &Run) {
    let ([near, far], count) = (&Side::pair(&sleepy(run)), 2000);
    thread::scope(|scope| {
        scope.spawn(|| {
            for tag in 0..count {
                let sent = near.worker.until(|worker| {
                    Some(worker.try_tag_send(near.peer, tag, &pattern(tag, 200)))
                        .filter(|result| !result.as_ref().is_err_and(ucp::Error::would_block))
                });
                block_on(sent).unwrap();
            }
        });
        await_sleep();
        (0..count).for_each(|tag| assert_bytes(&far.receive(tag), &pattern(tag, 200), tag));
    });
}

fn only_the_latest_waker_counts(run: &Run) {
    let [near, far] = &Side::pair(&sleepy(run));
    let mut receive = far.worker.post(|worker| worker.tag_recv(1, any_length()));
    assert!(poll_once(&mut receive).is_pending());
    thread::scope(|scope| {
        scope.spawn(move || assert_eq!(bytes(block_on(receive)), b"moved"));
        await_sleep();
        near.send(1, b"moved".to_vec());
    });
}

fn one_task_awaits_many(run: &Run) {
    let ([near, far], count) = (&Side::pair(&sleepy(run)), run.count(100) as u64);
    let post = |tag| far.worker.post(|worker| worker.tag_recv(tag, any_length()));
    let (mut receives, mut order): (Vec<_>, Vec<_>) = (0..count).map(|tag| ((tag, post(tag)), tag)).unzip();
    run.rng(0).shuffle(&mut order);
    thread::scope(|scope| {
        scope.spawn(|| order.iter().for_each(|&tag| near.send(tag, pattern(tag, 300))));
        block_on(poll_fn(|task| {
            receives.retain_mut(|(tag, receive)| {
                let polled = Pin::new(receive).poll(task);
                polled.map(|outcome| assert_bytes(&bytes(outcome), &pattern(*tag, 300), *tag)).is_pending()
            });
            if receives.is_empty() { Poll::Ready(()) } else { Poll::Pending }
        }));
    });
}

fn cancelling_and_deadlines_end_a_future(run: &Run) {
    let [near, _far] = &Side::pair(run);
    let receive = near.worker.post(|worker| worker.tag_recv(1, vec![7; 3]));
    assert_eq!(near.worker.lock().cancel(receive.request()), Cancel::Cancelled);
    let outcome = block_on(receive);
    assert_error(outcome.result, ErrorKind::Cancelled, "");
    assert_eq!(outcome.buffer.into_vec().unwrap(), [7; 3]);

    // The peer makes no call, and yet the buffer comes back.
    let send = near.worker.post(|worker| worker.tag_send(near.peer, 1, pattern(1, long(run))));
    near.worker.lock().set_deadline(send.request(), Instant::now() + Duration::from_millis(10));
    let outcome = block_on(send);
    assert_error(outcome.result, ErrorKind::TimedOut, "deadline");
    assert_bytes(&outcome.buffer.into_vec().unwrap(), &pattern(1, long(run)), "the buffer");
}

fn a_peer_that_leaves_wakes_a_future(run: &Run) {
    let [near, far] = Side::pair(run);
    near.send(9, Vec::new());
    far.receive(9);
    let receive = near.worker.post(|worker| worker.tag_recv(Selector::ANY.sent_by(near.peer), any_length()));
    thread::scope(|scope| {
        scope.spawn(|| assert_error(block_on(receive).result, ErrorKind::PeerClosed, ""));
        await_sleep();
        drop(far);
    });
}
