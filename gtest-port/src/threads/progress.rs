//! Progress threads.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use ucp::{Access, Atomic, Delivery, Role};

use super::fixture::{Side, await_sleep, bytes, long, sleepy, threads_named};
use crate::harness::{Driven, Run, assert_bytes, pattern, suites};
use crate::protocol::fixture::{contents, inbox};

suites! {
    ucp_progress_thread_test {
        a_computing_target_answers_on_the_librarys_thread = |run| computing_target(run, Starter::Library),
        a_computing_target_answers_on_the_users_thread = |run| computing_target(run, Starter::User),
        a_computing_sender_finishes_on_the_librarys_thread = |run| computing_sender(run, Starter::Library),
        a_computing_sender_finishes_on_the_users_thread = |run| computing_sender(run, Starter::User),
        a_send_thread_runs_no_handler_and_no_hook,
        a_receive_thread_runs_the_hook,
        a_receive_thread_outlives_a_handlers_panic,
        threads_sleep_beside_a_sleeping_waiter,
        waiters_see_what_the_threads_did,
        threads_end_with_the_last_handle,
    }
}

#[derive(Clone, Copy)]
enum Starter {
    Library,
    User,
}

fn start(side: &Side, role: Role, starter: Starter) {
    let body = side.worker.progress_thread(role);
    assert_eq!(body.role(), role);
    match starter {
        Starter::Library => body.spawn().unwrap(),
        Starter::User => drop(thread::spawn(move || body.run())),
    }
}

/// Nothing calls the target's worker once its thread has started.
fn computing_target(run: &Run, starter: Starter) {
    let ([near, target], len) = (Side::pair(run), long(run));
    // Unlike allocated memory, this is reached only through the target's worker.
    let region = target.worker.lock().context().register(pattern(1, len), Access::all()).unwrap();
    target.worker.lock().set_am_handler(1, |operations, message| {
        drop(operations.tag_send(message.source(), 1, message.data().to_vec()));
    });
    start(&target, Role::Receive, starter);
    await_sleep();

    let key = near.worker.lock().unpack_key(near.peer, &region.pack_key()).unwrap();
    let request = near.worker.lock().get(near.peer, vec![0; len], &key, 0);
    assert_bytes(&bytes(near.worker.wait(request)), &pattern(1, len), "the get");

    drop(near.worker.lock().put(near.peer, vec![0; len], &key, 0));
    let request = near.worker.lock().flush(near.peer);
    near.worker.wait(request).result.unwrap();
    assert_bytes(&contents(&region), &vec![0; len], "the put");

    for round in 0..run.count(100) as u64 {
        let request = near.worker.lock().atomic_fetch(near.peer, Atomic::add(1u64), &key, 0);
        assert_eq!(near.worker.wait(request).into_result().unwrap().value, round);
        drop(near.worker.lock().am_send(near.peer, 1, &[], pattern(round, 40)));
        assert_bytes(&near.receive(1), &pattern(round, 40), "the handler's reply");
    }
}

/// Nothing calls the sender's worker once it has posted.
fn computing_sender(run: &Run, starter: Starter) {
    // The receiver must not be able to help itself.
    let [sender, far] = Side::pair(&run.with("RUCX_SHM_CMA", "n"));
    start(&sender, Role::Send, starter);
    let lengths = [long(run), 8, 30_000, 30_000, 30_000, long(run)];
    for (seed, len) in (0..).zip(lengths) {
        drop(sender.worker.lock().tag_send(sender.peer, 1, pattern(seed, len)));
    }
    await_sleep();
    for (seed, len) in (0..).zip(lengths) {
        assert_bytes(&far.receive(1), &pattern(seed, len), seed);
    }
}

fn a_send_thread_runs_no_handler_and_no_hook(run: &Run) {
    let ([sender, far], hooked) = (Side::pair(&run.with("RUCX_SHM_CMA", "n")), Arc::new(AtomicUsize::new(0)));
    let (handled, counted) = (inbox(&mut sender.worker.lock(), 1), hooked.clone());
    sender.worker.set_progress_hook(move |_| counted.fetch_add(1, Ordering::SeqCst) == usize::MAX);
    start(&sender, Role::Send, Starter::Library);
    let request = far.worker.lock().am_send_with(far.peer, 1, b"later", Vec::new(), Delivery::Eager);
    drop(sender.worker.lock().tag_send(sender.peer, 1, pattern(1, long(run))));
    far.worker.wait(request).result.unwrap();

    assert_bytes(&far.receive(1), &pattern(1, long(run)), "the message");
    assert!(handled.try_recv().is_err() && hooked.load(Ordering::SeqCst) == 0);
    assert_eq!(sender.worker.wait_until(None, |_| handled.try_recv().ok()).unwrap().header(), b"later");
}

fn a_receive_thread_runs_the_hook(run: &Run) {
    let [near, target] = Side::pair(run);
    target.worker.set_progress_hook(|worker| {
        let claimed = worker.tag_claim(1);
        let busy = claimed.is_some();
        if let Some(message) = claimed {
            let source = message.envelope().source;
            let mut request = worker.receive(message, vec![0; 8]);
            let buffer = worker.test(&mut request).expect("a short message is here whole").buffer;
            drop(worker.tag_send(source, 2, buffer));
        }
        busy
    });
    start(&target, Role::Receive, Starter::Library);
    for round in 0..run.count(100) as u64 {
        near.send(1, pattern(round, 8));
        assert_eq!(near.receive(2), pattern(round, 8));
    }
}

fn a_receive_thread_outlives_a_handlers_panic(run: &Run) {
    let [near, target] = Side::pair(run);
    target.worker.lock().set_am_handler(1, |_, _| resume_unwind(Box::new("on purpose")));
    target.worker.lock().set_am_handler(2, |operations, message| {
        drop(operations.tag_send(message.source(), 1, b"alive".to_vec()));
    });
    start(&target, Role::Receive, Starter::Library);
    for id in [1, 1, 2] {
        drop(near.worker.lock().am_send(near.peer, id, &[], Vec::new()));
    }
    assert_eq!(near.receive(1), b"alive");
}

fn threads_sleep_beside_a_sleeping_waiter(run: &Run) {
    let [near, far] = &Side::pair(run);
    thread::scope(|scope| {
        scope.spawn(|| near.send(1, pattern(1, long(run))));
        await_sleep();
        start(near, Role::Receive, Starter::Library);
        start(near, Role::Send, Starter::Library);
        await_sleep();
        assert_bytes(&far.receive(1), &pattern(1, long(run)), "the message");
    });
}

/// Each side pings the other and waits for a count that a handler raises, on whichever thread.
fn waiters_see_what_the_threads_did(run: &Run) {
    let sides = Side::pair(&sleepy(run));
    let counts = sides.each_ref().map(|side| {
        let (count, mut worker) = (Arc::new(AtomicUsize::new(0)), side.worker.lock());
        let counted = count.clone();
        worker.set_am_handler(1, |operations, ping| drop(operations.am_send(ping.source(), 2, &[], Vec::new())));
        worker.set_am_handler(2, move |_, _| _ = counted.fetch_add(1, Ordering::SeqCst));
        drop(worker);
        start(side, Role::Send, Starter::User);
        start(side, Role::Receive, Starter::User);
        count
    });
    thread::scope(|scope| {
        for (side, count) in sides.iter().zip(&counts) {
            scope.spawn(move || {
                for round in 1..=run.count(300) {
                    drop(side.worker.lock().am_send(side.peer, 1, &[], Vec::new()));
                    side.worker.wait_until(None, |_| (count.load(Ordering::SeqCst) == round).then_some(()));
                }
            });
        }
    });
}

fn threads_end_with_the_last_handle(run: &Run) {
    let ([near, _far], (report, ended)) = (Side::pair(run), mpsc::channel());
    let late = [Role::Receive, Role::Send].map(|role| {
        start(&near, role, Starter::Library);
        let (body, report) = (near.worker.progress_thread(role), report.clone());
        thread::spawn(move || {
            body.run();
            report.send(())
        });
        near.worker.progress_thread(role)
    });
    let running = || [threads_named("rucx-receive"), threads_named("rucx-send")];
    ().until("the library's threads to start", |()| running() == [1, 1]);
    drop(near.clone());
    await_sleep();
    assert!(ended.try_recv().is_err() && running() == [1, 1], "a thread ended while a handle was left");

    drop(near);
    assert_eq!(ended.iter().take(2).count(), 2);
    ().until("the library's threads to end", |()| running() == [0, 0]);
    // One that is started too late returns at once.
    late.into_iter().for_each(ucp::ProgressThread::run);
}
