//! Futures and streams on tokio.

use std::io;
use std::thread;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use ucp::{Role, limits};

use super::fixture::{Side, await_sleep, long, sleepy, threads_named};
use crate::harness::{Run, assert_bytes, pattern, suites};
use crate::protocol::fixture::inbox;

suites! {
    ucp_tokio_test {
        tasks_exchange_with_the_driver = |run| exchange(run, true),
        tasks_exchange_without_the_driver = |run| exchange(run, false),
        select_loses_nothing_with_the_driver = |run| select(run, true),
        select_loses_nothing_without_the_driver = |run| select(run, false),
        streams_echo_with_the_driver = |run| echo(run, true),
        streams_echo_without_the_driver = |run| echo(run, false),
        an_idle_driver_sleeps_and_needs_no_thread,
        a_driver_sleeps_beside_threads,
        futures_outlive_their_driver,
        threads_do_not_rely_on_a_stalled_driver,
        an_abort_is_an_error_and_not_the_streams_end,
    }
}

fn two_threads() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_io().build().unwrap()
}

fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_io().build().unwrap()
}

fn start(run: &Run, driven: bool) -> (Runtime, [Side; 2]) {
    let (runtime, sides) = (two_threads(), Side::pair(&sleepy(run)));
    for side in sides.iter().filter(|_| driven) {
        runtime.spawn(side.worker.clone().drive());
    }
    (runtime, sides)
}

/// Starts a driver, and lets the runtime run until it has.
fn drive(runtime: &Runtime, side: &Side) -> tokio::task::JoinHandle<ucp::Result<()>> {
    let (tell, running) = tokio::sync::oneshot::channel();
    let mut tell = Some(tell);
    side.worker.set_progress_hook(move |_| tell.take().is_some_and(|tell| tell.send(()).is_err()));
    let driver = runtime.spawn(side.worker.clone().drive());
    runtime.block_on(running).unwrap();
    driver
}

fn exchange(run: &Run, driven: bool) {
    let ((runtime, [near, far]), rounds, long) = (start(run, driven), run.count(50) as u64, long(run) / 4);
    let (mut tasks, _inside) = (JoinSet::new(), runtime.enter());
    for tag in 0..8 {
        let (near, far) = (near.clone(), far.clone());
        tasks.spawn(async move {
            for _ in 0..rounds {
                far.send_async(tag, far.receive_async(tag).await).await;
            }
        });
        tasks.spawn(async move {
            for round in 0..rounds {
                let message = pattern(round * 8 + tag, if round % 50 == tag { long } else { 24 });
                near.send_async(tag, message.clone()).await;
                assert_bytes(&near.receive_async(tag).await, &message, format_args!("echo {round} of task {tag}"));
            }
        });
    }
    runtime.block_on(tasks.join_all());
}

fn select(run: &Run, driven: bool) {
    let ((runtime, [near, far]), count, long) = (start(run, driven), run.count(100) as u64, long(run) / 4);
    let (message, mut rng) = (move |index| pattern(index, [8, 20_000, long][index as usize % 20 / 9]), run.rng(0));
    let sender = near.clone();
    let receiver = runtime.spawn(async move {
        let mut losses = 0;
        let mut sending = JoinSet::new();
        for index in 0..count {
            // The other branch grows more patient, so that it wins at many stages, and in the end loses.
            for patience in 0.. {
                let yields = rng.usize(..=patience * patience);
                let other = async {
                    for _ in 0..yields {
                        tokio::task::yield_now().await;
                    }
                };
                tokio::select! {
                    got = far.receive_async(1) => {
                        assert_bytes(&got, &message(index), index);
                        break;
                    }
                    () = other => losses += 1,
                }
                if losses == 1 {
                    let sender = sender.clone();
                    sending.spawn(async move {
                        for index in 0..count {
                            sender.send_async(1, message(index)).await;
                        }
                    });
                }
            }
        }
        sending.join_all().await;
    });
    runtime.block_on(receiver).unwrap();
}

fn echo(run: &Run, driven: bool) {
    let (runtime, [near, far]) = start(run, driven);
    // More than both windows hold, so each writer has to wait for its reader.
    let data = pattern(1, 4 * limits::STREAM_WINDOW + 5);
    let (mut writer, mut reader, sent) = (near.worker.stream(near.peer), near.worker.stream(near.peer), data.clone());
    let (mut from, mut to) = tokio::io::split(far.worker.stream(far.peer));
    let echoing = runtime.spawn(async move {
        let count = tokio::io::copy(&mut from, &mut to).await?;
        to.shutdown().await.map(|()| count)
    });
    let writing = runtime.spawn(async move {
        writer.write_all(&sent).await?;
        writer.flush().await?;
        writer.shutdown().await
    });
    await_sleep();
    assert!(!writing.is_finished(), "the writer was never held up");

    let mut back = Vec::new();
    runtime.block_on(reader.read_to_end(&mut back)).unwrap();
    assert_bytes(&back, &data, "the echo");
    runtime.block_on(writing).unwrap().unwrap();
    assert_eq!(runtime.block_on(echoing).unwrap().unwrap(), data.len() as u64);
}

/// Lets a receive and a read fall asleep, and wakes them.
fn sleep_and_wake(runtime: &Runtime, [near, far]: &[Side; 2]) {
    let (receiver, mut stream) = (far.clone(), far.worker.stream(far.peer));
    let receive = runtime.spawn(async move { receiver.receive_async(1).await });
    let read = runtime.spawn(async move { stream.read_u8().await });
    await_sleep();
    near.send(1, b"awake".to_vec());
    assert_eq!(runtime.block_on(receive).unwrap(), b"awake");
    await_sleep();
    let request = near.worker.lock().stream_send(near.peer, vec![42]);
    near.worker.wait(request).result.unwrap();
    assert_eq!(runtime.block_on(read).unwrap().unwrap(), 42);
}

fn an_idle_driver_sleeps_and_needs_no_thread(run: &Run) {
    let (runtime, sides) = (two_threads(), Side::pair(run));
    drive(&runtime, &sides[1]);
    sleep_and_wake(&runtime, &sides);
    assert_eq!(threads_named("rucx-receive"), 0);
}

fn a_driver_sleeps_beside_threads(run: &Run) {
    let (runtime, sides) = (two_threads(), Side::pair(run));
    drive(&runtime, &sides[1]);
    runtime.spawn(sides[1].worker.clone().drive());
    sides[1].worker.progress_thread(Role::Receive).spawn().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(sides[1].receive(2), b"last"));
        sleep_and_wake(&runtime, &sides);
        sides[0].send(2, b"last".to_vec());
    });
}

fn futures_outlive_their_driver(run: &Run) {
    let (runtime, [near, far]) = (two_threads(), Side::pair(run));
    let (driver, prober) = (drive(&runtime, &far), far.worker.clone());
    let receive = runtime.spawn(async move { far.receive_async(1).await });
    let probe = runtime.spawn(async move { prober.until(|worker| worker.tag_probe(2)).await });
    await_sleep();
    driver.abort();
    assert!(runtime.block_on(driver).unwrap_err().is_cancelled());
    near.send(1, b"orphan".to_vec());
    assert_eq!(runtime.block_on(receive).unwrap(), b"orphan");
    near.send(2, vec![0; 3]);
    assert_eq!(runtime.block_on(probe).unwrap().len, 3);
}

fn threads_do_not_rely_on_a_stalled_driver(run: &Run) {
    let (runtime, [near, far]) = (one_thread(), Side::pair(&sleepy(run)));
    // From here on nothing runs the runtime, whose driver has gone to sleep.
    drive(&runtime, &far);
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(far.receive(1), b"waiter"));
        await_sleep();
        near.send(1, b"waiter".to_vec());
    });
    let handled = inbox(&mut far.worker.lock(), 1);
    far.worker.progress_thread(Role::Receive).spawn().unwrap();
    await_sleep();
    let request = near.worker.lock().am_send(near.peer, 1, b"thread", Vec::new());
    near.worker.wait(request).result.unwrap();
    assert_eq!(handled.recv().unwrap().header(), b"thread");
}

fn an_abort_is_an_error_and_not_the_streams_end(run: &Run) {
    let (runtime, [near, far]) = start(run, true);
    runtime.block_on(async {
        let (mut writer, mut reader) = (near.worker.stream(near.peer), far.worker.stream(far.peer));
        writer.write_u32(7).await.unwrap();
        assert_eq!(reader.read_u32().await.unwrap(), 7);
        reader.write_u8(1).await.unwrap();
        writer.read_u8().await.unwrap();
        near.worker.lock().abort(near.peer).unwrap();
        let error = reader.read_u8().await.unwrap_err();
        assert_ne!(error.kind(), io::ErrorKind::UnexpectedEof, "{error}");
        reader.write_u8(0).await.unwrap_err();
    });
}
