//! Calls between arming and the sleep. The sleeper makes progress only when its descriptor is readable.

use ucp::{Access, Atomic, Endpoint, RemoteKey, Request, Selector, Worker};

use super::fixture::{any_length, arm_idle, is_readable, long, sleeper};
use crate::harness::{Driven, Run, suites};
use crate::protocol::fixture::{Pair, inbox};

suites! {
    ucp_arming_test {
        calls_on_a_new_endpoint_wake_the_sleeper = |run| calls(run, false),
        calls_on_an_old_endpoint_wake_the_sleeper = |run| calls(run, true),
        a_message_wakes_the_sleeper_after_any_call,
        a_receive_of_an_announced_message_wakes_the_sleeper,
    }
}

/// Drives `other`, and `armed` only when it is woken, until a request of that one has finished.
#[track_caller]
fn sleep_until_finished(armed: &mut Worker, other: &mut Worker, mut request: Request, what: &str) {
    let mut finished = armed.test(&mut request);
    other.until(what, |_| {
        if is_readable(armed) {
            while finished.is_none() && (armed.progress() > 0 || !armed.arm().unwrap()) {
                finished = armed.test(&mut request);
            }
        }
        finished.is_some()
    });
    finished.unwrap().result.unwrap();
}

fn calls(run: &Run, is_connected: bool) {
    type Call = fn(&mut Worker, Endpoint, &dyn Fn(&mut Worker) -> RemoteKey, usize) -> Request;
    let calls: [(&str, Call); 10] = [
        ("a short send", |worker, to, _, _| worker.tag_send(to, 1, vec![0; 8])),
        ("a synchronous send", |worker, to, _, _| worker.tag_send_sync(to, 1, vec![0; 8])),
        ("a long send", |worker, to, _, len| worker.tag_send(to, 1, vec![0; len])),
        ("an active message", |worker, to, _, len| worker.am_send_with(to, 1, &[], vec![0; len], ucp::Delivery::Eager)),
        ("a stream's bytes", |worker, to, _, len| worker.stream_send(to, vec![0; len])),
        ("a put", |worker, to, key, len| {
            let key = key(worker);
            worker.put(to, vec![0; len], &key, 0)
        }),
        ("a get", |worker, to, key, len| {
            let key = key(worker);
            worker.get(to, vec![0; len], &key, 0)
        }),
        ("an atomic", |worker, to, key, _| {
            let key = key(worker);
            worker.atomic_fetch(to, Atomic::add(1u64), &key, 0)
        }),
        ("a flush", |worker, to, _, _| worker.flush(to)),
        ("a close", |worker, to, _, len| {
            drop(worker.tag_send(to, 1, vec![0; len]));
            worker.close(to)
        }),
    ];
    for (what, call) in calls {
        let (mut pair, len) = (Pair::of(sleeper(run), sleeper(run)), long(run) / 4);
        if is_connected {
            pair.assert_works();
            pair.settle();
        }
        let (back, Pair { mut sender, mut receiver, endpoint }) = (pair.back(), pair);
        let region = receiver.context().register(vec![0; len], Access::all()).unwrap();
        let _served = (receiver.tag_recv(Selector::ANY, any_length()), inbox(&mut receiver, 1));
        let _read = what.contains("stream").then(|| receiver.stream_recv_exact(back, vec![0; len]));
        arm_idle(&mut sender);
        let request =
            call(&mut sender, endpoint, &|worker| worker.unpack_key(endpoint, &region.pack_key()).unwrap(), len);
        sleep_until_finished(&mut sender, &mut receiver, request, what);
    }
}

fn a_message_wakes_the_sleeper_after_any_call(run: &Run) {
    let calls: [fn(&mut Worker, Endpoint); 4] = [
        |worker, _| _ = worker.progress(),
        |worker, _| (0..100).for_each(|_| _ = worker.progress()),
        |worker, to| _ = worker.try_tag_send(to, 2, b"short"),
        |worker, to| drop(worker.tag_send(to, 2, vec![0; 3000])),
    ];
    let mut pair = Pair::of(sleeper(run), sleeper(run));
    pair.assert_works();
    let back = pair.back();
    for call in calls {
        pair.settle();
        let receive = pair.sender.tag_recv(1, any_length());
        arm_idle(&mut pair.sender);
        call(&mut pair.sender, pair.endpoint);
        let _send = pair.receiver.tag_send(back, 1, vec![0; 8]);
        sleep_until_finished(&mut pair.sender, &mut pair.receiver, receive, "the message");
    }
}

fn a_receive_of_an_announced_message_wakes_the_sleeper(run: &Run) {
    for attach in ["y", "n"] {
        let run = &run.with("RUCX_SHM_CMA", attach);
        let mut pair = Pair::of(sleeper(run), sleeper(run));
        let _send = pair.sender.tag_send(pair.endpoint, 1, vec![0; long(run)]);
        pair.await_unexpected(1);
        pair.settle();
        arm_idle(&mut pair.receiver);
        let receive = pair.receiver.tag_recv(1, any_length());
        sleep_until_finished(&mut pair.receiver, &mut pair.sender, receive, "the message's data");
    }
}
