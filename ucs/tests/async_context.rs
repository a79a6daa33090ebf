//! Async events.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use ucs::{AsyncContext, ErrorKind, Interest};

const DEADLINE: Duration = Duration::from_secs(60);
const NOW: Option<Duration> = Some(Duration::ZERO);

fn pair() -> (UnixStream, Arc<UnixStream>) {
    let (near, far) = UnixStream::pair().unwrap();
    far.set_nonblocking(true).unwrap();
    (near, Arc::new(far))
}

#[test]
fn the_thread_serves_a_descriptor() {
    let context = AsyncContext::threaded().unwrap();
    let (mut near, far) = pair();
    let (report, reports) = mpsc::channel();
    let handler = context.add_descriptor(far.clone(), Interest::Readable, move |_, _| {
        let mut byte = [0];
        while let Ok(1) = (&*far).read(&mut byte) {
            report.send(byte[0]).unwrap();
        }
    });
    for byte in 0..100 {
        near.write_all(&[byte]).unwrap();
        assert_eq!(reports.recv_timeout(DEADLINE), Ok(byte));
    }
    assert!(context.remove(handler.unwrap()));
    assert_eq!(reports.recv_timeout(DEADLINE), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn a_polled_context_runs_handlers_only_inside_poll() {
    let context = AsyncContext::polled().unwrap();
    let (mut near, far) = pair();
    let (report, reports) = mpsc::channel();
    let id = context.add_descriptor(far, Interest::Readable, move |_, id| report.send(id).unwrap()).unwrap();
    assert_eq!(context.poll(NOW), Ok(0));
    near.write_all(b"x").unwrap();
    assert!(reports.try_recv().is_err());
    assert_eq!((context.poll(NOW), reports.try_recv()), (Ok(1), Ok(id)));
    assert!(context.remove(id) && !context.remove(id));
    near.write_all(b"x").unwrap_err();
}

#[test]
fn a_hang_up_handler_ignores_data() {
    let context = AsyncContext::polled().unwrap();
    let (mut near, far) = pair();
    context.add_descriptor(far, Interest::HangUp, |_, _| {}).unwrap();
    near.write_all(b"x").unwrap();
    assert_eq!(context.poll(NOW), Ok(0));
    drop(near);
    assert_eq!(context.poll(Some(DEADLINE)), Ok(1));
}

#[test]
fn timers_repeat_until_removed_and_never_fire_early() {
    let context = AsyncContext::threaded().unwrap();
    context.add_timer(Duration::MAX, |_, _| unreachable!());
    let (report, reports) = mpsc::channel();
    let (start, period, mut calls) = (Instant::now(), Duration::from_millis(2), 0);
    context.add_timer(period, move |context, id| {
        calls += 1;
        report.send(start.elapsed() >= period * calls).unwrap();
        if calls == 3 {
            context.remove(id);
        }
    });
    assert_eq!(std::iter::from_fn(|| reports.recv_timeout(DEADLINE).ok()).collect::<Vec<_>>(), [true; 3]);
}

#[test]
fn a_handler_adds_and_removes_others() {
    let context = AsyncContext::polled().unwrap();
    let (report, reports) = mpsc::channel();
    let (tell, told) = mpsc::channel();
    let removed = report.clone();
    context.after(Duration::ZERO, move |context| {
        context.remove(told.try_recv().unwrap());
        assert_eq!(context.poll(NOW).unwrap_err().kind(), ErrorKind::InvalidArgument);
        context.after(Duration::ZERO, move |_| report.send("added").unwrap());
    });
    tell.send(context.after(Duration::ZERO, move |_| removed.send("removed").unwrap())).unwrap();
    assert_eq!((context.poll(NOW), context.poll(NOW), context.poll(NOW)), (Ok(1), Ok(1), Ok(0)));
    assert_eq!(reports.try_iter().collect::<Vec<_>>(), ["added"]);
}

#[test]
fn many_threads_add_and_remove_at_once() {
    let context = AsyncContext::threaded().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..200 {
                    let (report, reports) = mpsc::channel();
                    let id =
                        context.add_descriptor(pair().1, Interest::Writable, move |_, id| _ = report.send(id)).unwrap();
                    assert_eq!(reports.recv_timeout(DEADLINE), Ok(id));
                    assert!(context.remove(id));
                }
            });
        }
    });
}

#[test]
fn a_handler_that_panics_is_removed_and_the_rest_go_on() {
    let context = AsyncContext::polled().unwrap();
    let id = context.add_timer(Duration::ZERO, |_, _| panic!("on purpose"));
    context.after(Duration::ZERO, |_| {});
    assert_eq!(context.poll(NOW), Ok(2));
    assert!(!context.remove(id));
}

#[test]
fn dropping_the_context_drops_its_handlers() {
    let context = AsyncContext::threaded().unwrap();
    let (held, released) = mpsc::channel::<()>();
    context.add_timer(DEADLINE * 2, move |_, _| _ = held.send(()));
    drop(context);
    assert_eq!(released.recv_timeout(DEADLINE), Err(mpsc::RecvTimeoutError::Disconnected));
}
