//! The futures that a service awaits.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Instant;

use ucp::{ErrorKind, WaitMode, limits};

use super::fixture::{Side, any_length, block_on, bytes, long, poll_once, sleepy};
use crate::embedding::sides::LOOPBACK;
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_service_test {
        requests_and_replies,
        a_deadline_ends_a_future,
        an_end_can_be_awaited,
        a_queue_bounds_what_waits_in_it,
        waiters_are_woken_only_by_their_own_events,
        a_client_can_be_looked_at_and_rejected,
        a_queue_outlives_its_driver,
        a_send_thread_sends_past_an_unhandled_message,
        locking_twice_panics,
    }
}

fn requests_and_replies(run: &Run) {
    let [near, far] = Side::pair(&sleepy(run));
    let (requests, lens) = (far.worker.am_receiver(1), [0, 8, 20_000, long(run)]);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            block_on(async {
                for _ in lens {
                    let request = requests.next().await;
                    let source = request.source();
                    let body = bytes(far.worker.receive_into(request, any_length()).await);
                    far.worker.tag_send(source, 2, body).await.result.unwrap();
                }
            });
        });
        block_on(async {
            for len in lens {
                near.worker.am_send(near.peer, 1, b"header", pattern(1, len)).await.result.unwrap();
                assert_bytes(&bytes(near.worker.tag_recv(2, any_length()).await), &pattern(1, len), "the reply");
            }
            near.worker.close(near.peer).await.result.unwrap();
        });
    });
}

fn a_deadline_ends_a_future(run: &Run) {
    let [near, _far] = Side::pair(&sleepy(run));
    let outcome = block_on(near.worker.tag_recv(1, vec![0; 8]).deadline(Instant::now()));
    assert_error(outcome.result, ErrorKind::TimedOut, "deadline");
}

fn an_end_can_be_awaited(run: &Run) {
    let [near, far] = Side::pair(&sleepy(run));
    let mut ends = [(); 3].map(|()| Box::pin(near.worker.ended(near.peer)));
    ends.iter_mut().for_each(|end| assert!(poll_once(end).is_pending()));
    ().until("the connection", |()| {
        (near.worker.progress(), far.worker.progress(), far.worker.lock().stats().connections).2 == 1
    });
    let [first, second, dropped] = ends;
    drop((dropped, far));
    let causes = [block_on(first), block_on(second), block_on(near.worker.ended(near.peer))];
    assert_eq!(causes.map(|cause| cause.kind()), [ErrorKind::PeerClosed; 3]);
    near.worker.progress();
    assert_eq!(near.worker.lock().stats().requests, 0);

    let [near, _far] = Side::pair(&sleepy(run));
    let mut end = Box::pin(near.worker.ended(near.peer));
    assert!(poll_once(&mut end).is_pending());
    near.worker.lock().abort(near.peer).unwrap();
    assert_eq!(block_on(end).kind(), ErrorKind::Cancelled);
}

fn a_queue_bounds_what_waits_in_it(run: &Run) {
    const LEN: usize = 100_000;
    let (mut sides, count) = (Side::pair(run), limits::AM_BUDGET / LEN + 50);
    let (requests, body) = (sides[1].worker.am_receiver(1), Arc::<[u8]>::from(vec![0; LEN]));
    let (sender, peer) = (sides[0].worker.clone(), sides[0].peer);
    let mut last = None;
    for _ in 0..count {
        last = Some(sender.lock().am_send_with(peer, 1, &[], body.clone(), ucp::Delivery::Eager));
        sides.settle();
    }
    assert!(!sender.lock().is_finished(last.as_ref().unwrap()), "the sender was never held up");
    for _ in 0..count {
        sides.until("a request", |_| poll_once(&mut pin!(requests.next())).is_ready());
    }
    sender.wait(last.unwrap()).result.unwrap();
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

fn waiters_are_woken_only_by_their_own_events(run: &Run) {
    let [near, far] = Side::pair(&sleepy(run));
    far.worker.lock().set_wait_mode(WaitMode::Sleep);
    let (listener, requests) = (far.worker.listen(LOOPBACK).unwrap(), far.worker.am_receiver(1));
    let (mut accept, mut next, mut end) =
        (pin!(listener.accept()), pin!(requests.next()), pin!(far.worker.ended(far.peer)));
    let wakes = [(); 3].map(|()| Arc::new(Wakes::default()));
    let (wakers, counts) =
        (wakes.clone().map(Waker::from), || wakes.each_ref().map(|wakes| wakes.0.load(Ordering::SeqCst)));
    let [first, second, third] = &mut wakers.each_ref().map(Context::from_waker);
    assert!(accept.as_mut().poll(first).is_pending() && next.as_mut().poll(second).is_pending());
    assert!(end.as_mut().poll(third).is_pending());
    for _ in 0..20 {
        let receive = far.worker.tag_recv(1, any_length());
        block_on(near.worker.tag_send(near.peer, 1, vec![0; 8])).result.unwrap();
        bytes(block_on(receive));
    }
    assert_eq!(counts(), [0; 3]);

    block_on(near.worker.am_send(near.peer, 1, &[], vec![0; 8])).result.unwrap();
    ().until("the request's wake-up", |()| counts() == [0, 1, 0]);
    let client = near.worker.lock().connect_to(listener.local_address(), &[]).unwrap();
    ().until("the client's wake-up", |()| counts() == [1, 1, 0]);
    assert!(next.as_mut().poll(second).is_ready());
    let accepted = block_on(accept).unwrap();
    block_on(near.worker.post(|worker| worker.flush(client))).result.unwrap();
    block_on(near.worker.close(client)).result.unwrap();
    assert_eq!(block_on(far.worker.ended(accepted)).kind(), ErrorKind::PeerClosed);
}

fn a_client_can_be_looked_at_and_rejected(run: &Run) {
    let [near, far] = Side::pair(&sleepy(run));
    let listener = far.worker.listen(LOOPBACK).unwrap();
    let client = near.worker.lock().connect_to(listener.local_address(), b"who").unwrap();
    let request = block_on(listener.next_request());
    assert_eq!(request.private_data(), b"who");
    request.reject();
    assert_eq!(block_on(near.worker.ended(client)).kind(), ErrorKind::Rejected);
}

fn a_queue_outlives_its_driver(run: &Run) {
    let [near, far] = Side::pair(&sleepy(run));
    let (requests, runtime) =
        (far.worker.am_receiver(1), tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap());
    let driver = runtime.spawn(far.worker.clone().drive());
    runtime.block_on(async {
        tokio::task::yield_now().await;
        let waiter = tokio::spawn(async move { requests.next().await.id() });
        tokio::task::yield_now().await;
        driver.abort();
        assert!(driver.await.unwrap_err().is_cancelled());
        near.worker.am_send(near.peer, 1, &[], vec![0; 8]).await.result.unwrap();
        assert_eq!(waiter.await.unwrap(), 1);
    });
}

fn a_send_thread_sends_past_an_unhandled_message(run: &Run) {
    const COUNT: usize = 1000;
    let [near, far] = Side::pair(run);
    let arrived = crate::protocol::fixture::inbox(&mut far.worker.lock(), 1);
    near.worker.progress_thread(ucp::Role::Send).spawn().unwrap();
    block_on(far.worker.am_send(far.peer, 1, &[], vec![0; 8])).result.unwrap();
    (0..COUNT).for_each(|_| drop(near.worker.am_send(near.peer, 1, &[], vec![0; 4000])));
    (0..COUNT).for_each(|_| drop(far.worker.wait_until(None, |_| arrived.try_recv().ok())));
}

fn locking_twice_panics(run: &Run) {
    let [Side { worker, peer }, _far] = Side::pair(run);
    std::panic::set_hook(Box::new(|_| {}));
    let panic = catch_unwind(AssertUnwindSafe(|| worker.wait(worker.lock().flush(peer)))).unwrap_err();
    drop(std::panic::take_hook());
    assert!(panic.downcast_ref::<&str>().unwrap().contains("locked the SharedWorker already"));
    worker.lock().abort(peer).unwrap();
}
