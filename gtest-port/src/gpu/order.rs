//! Streams, events, contexts and threads.

use std::time::{Duration, Instant};

use ucp::{Access, ErrorKind, GpuBuffer, WaitMode, Worker};

use super::driver::{self, Producer};
use super::one_sided::{BOTH, expose};
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};
use crate::protocol::fixture::{Pair, bytes_of, connect, context, from_gpu, on_gpu, worker};

suites! {
    ucp_gpu_order_test {
        send_waits_for_a_stream = |run| source_waits(run, false),
        send_waits_for_an_event = |run| source_waits(run, true),
        receive_waits_for_a_stream,
        deadline_ends_the_wait_for_a_stream,
        sleeper_wakes,
        any_thread_makes_progress,
        a_graph_may_be_captured_meanwhile,
        messages_between_gets_go_on,
        host_memory_is_refused,
    }
}

/// An eager message, and a rendezvous.
const LENGTHS: [usize; 2] = [100, 3 << 20];

fn after(producer: &Producer, memory: GpuBuffer) -> GpuBuffer {
    // SAFETY: the stream is never destroyed.
    unsafe { memory.after_stream(producer.stream) }.unwrap()
}

fn source_waits(run: &Run, by_event: bool) {
    driver::enter_context();
    let mut pair = Pair::new(run);
    // The first use pins memory, for which a real driver may wait for every stream.
    warm_up(&mut pair);
    for len in LENGTHS {
        let [source, received, target] = [(); 3].map(|()| on_gpu(&vec![0; len]));
        let ((_region, key), producer) = (expose(&mut pair, &target, BOTH), Producer::filling(&source, 7));
        let source = if by_event {
            // SAFETY: the event is never destroyed.
            unsafe { source.after_event(producer.event()) }.unwrap()
        } else {
            after(&producer, source)
        };
        let receive = pair.receiver.tag_recv(1, received.clone());
        let sends =
            [pair.sender.tag_send(pair.endpoint, 1, source.clone()), pair.sender.put(pair.endpoint, source, &key, 0)];
        pair.settle();
        assert!(!pair.receiver.is_finished(&receive) && !sends.iter().any(|send| pair.sender.is_finished(send)));
        producer.let_go();
        sends.into_iter().for_each(|send| pair.sent(send).result.unwrap());
        pair.received(receive).result.unwrap();
        [received, target].iter().for_each(|memory| assert_bytes(&from_gpu(memory), &vec![7; len], len));
    }
    pair.assert_clean();
}

/// Has both workers stage a message.
fn warm_up(pair: &mut Pair) {
    let receive = pair.receiver.tag_recv(0, on_gpu(&[0]));
    pair.call(|to, endpoint| to.tag_send(endpoint, 0, on_gpu(&[1]))).result.unwrap();
    pair.received(receive).result.unwrap();
}

fn a_graph_may_be_captured_meanwhile(run: &Run) {
    driver::enter_context();
    let mut pair = Pair::new(run);
    warm_up(&mut pair);
    let [source, received] = [7, 0].map(|byte| on_gpu(&[byte; 100]));
    driver::while_capturing(|| {
        let receive = pair.receiver.tag_recv(1, received.clone());
        pair.call(|to, endpoint| to.tag_send(endpoint, 1, source.clone())).result.unwrap();
        pair.received(receive).result.unwrap();
    });
    assert_eq!(from_gpu(&received), [7; 100]);
}

/// A message waits for the get before it, and must not for the one behind it.
fn messages_between_gets_go_on(run: &Run) {
    let mut pair = Pair::new(run);
    let region = pair.receiver.context().register(pattern(1, 1000), Access::READ).unwrap();
    let (key, to) = (pair.sender.unpack_key(pair.endpoint, &region.pack_key()).unwrap(), pair.endpoint);
    let buffers = [(); 3].map(|()| on_gpu(&[0; 1000]));
    let post =
        |buffer: &GpuBuffer| [pair.sender.get(to, buffer.clone(), &key, 0), pair.sender.tag_send(to, 1, vec![0])];
    Vec::from_iter(buffers.iter().flat_map(post)).into_iter().for_each(|request| pair.sent(request).result.unwrap());
    buffers.iter().for_each(|buffer| assert_bytes(&from_gpu(buffer), &pattern(1, 1000), "a get"));
}

/// The program's work on the buffer comes first, so the message lands on top of it.
fn receive_waits_for_a_stream(run: &Run) {
    driver::enter_context();
    let mut pair = Pair::new(run);
    warm_up(&mut pair);
    for len in LENGTHS {
        let (bytes, memory) = (pattern(1, len), on_gpu(&vec![0; len]));
        let (source, producer) = (on_gpu(&bytes), Producer::filling(&memory, 7));
        let receive = pair.receiver.tag_recv(1, after(&producer, memory));
        let send = pair.sender.tag_send(pair.endpoint, 1, source.clone());
        pair.settle();
        assert!(!pair.receiver.is_finished(&receive));
        producer.let_go();
        assert_bytes(&bytes_of(pair.received(receive).into_result().unwrap().buffer), &bytes, len);
        pair.sent(send).result.unwrap();
    }
}

/// The stream is never let go meanwhile, and the message is not lost.
fn deadline_ends_the_wait_for_a_stream(run: &Run) {
    driver::enter_context();
    let mut pair = Pair::new(run);
    warm_up(&mut pair);
    let (memory, bytes) = (on_gpu(&[0; 100]), pattern(1, 100));
    let producer = Producer::filling(&memory, 7);
    let waiting = after(&producer, memory.clone());
    let send = pair.sender.tag_send(pair.endpoint, 2, waiting.clone());
    pair.sender.set_deadline(&send, Instant::now());
    assert_error(pair.sent(send).result, ErrorKind::TimedOut, "deadline");

    pair.call(|to, endpoint| to.tag_send(endpoint, 1, bytes.clone())).result.unwrap();
    pair.await_unexpected(1);
    let receive = pair.receiver.tag_recv(1, waiting.clone());
    pair.receiver.set_deadline(&receive, Instant::now());
    assert_error(pair.received(receive).result, ErrorKind::TimedOut, "deadline");
    let receive = pair.receiver.tag_recv(1, vec![0; 100]);
    assert_bytes(&bytes_of(pair.received(receive).buffer), &bytes, "the message");
    producer.let_go();
    assert_bytes(&from_gpu(&waiting), &[7; 100], "the buffer");
    pair.assert_clean();
}

/// Each side sleeps whenever it may, so a copy whose end woke nobody would hang it.
fn sleeper_wakes(run: &Run) {
    let sleeper = || {
        let mut worker = context(run).worker().wakeup(true).build().unwrap();
        worker.set_wait_mode(WaitMode::Sleep);
        worker
    };
    let wait = |worker: &mut Worker, request| {
        worker.set_deadline(&request, Instant::now() + Duration::from_secs(60));
        worker.wait(request).into_result().unwrap().buffer
    };
    driver::enter_context();
    let (mut sender, mut receiver, target) = (sleeper(), sleeper(), on_gpu(&vec![0; LENGTHS[1]]));
    let region = receiver.context().register_gpu(target.clone(), BOTH).unwrap();
    let endpoint = connect(&mut sender, &receiver.address().to_bytes());
    let key = sender.unpack_key(endpoint, &region.pack_key()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for len in LENGTHS.into_iter().chain([1]) {
                let receive = receiver.tag_recv(1, on_gpu(&vec![0; len]));
                assert_bytes(&bytes_of(wait(&mut receiver, receive)), &vec![7; len], len);
            }
        });
        for len in LENGTHS {
            let (source, back) = (on_gpu(&vec![0; len]), on_gpu(&vec![0; len]));
            let producer = Producer::filling(&source, 7);
            let send = sender.tag_send(endpoint, 1, after(&producer, source.clone()));
            sender.until("the worker to be idle", |worker| worker.arm().unwrap());
            scope.spawn(producer.trigger());
            wait(&mut sender, send);
            let put = sender.put(endpoint, source, &key, 0);
            wait(&mut sender, put);
            let get = sender.get(endpoint, back, &key, 0);
            assert_bytes(&bytes_of(wait(&mut sender, get)), &vec![7; len], len);
        }
        sender.tag_send_blocking(endpoint, 1, &[7]).unwrap();
    });
}

fn any_thread_makes_progress(run: &Run) {
    let (mut pair, bytes) = (Pair::new(run), pattern(1, LENGTHS[1]));
    let receive = pair.receiver.tag_recv(1, on_gpu(&vec![0; bytes.len()]));
    let send = pair.sender.tag_send(pair.endpoint, 1, on_gpu(&bytes));
    let progress = move || {
        assert_bytes(&bytes_of(pair.received(receive).into_result().unwrap().buffer), &bytes, "the message");
        pair.sent(send).result.unwrap();
        drop(pair);
        driver::current_context()
    };
    assert_eq!((std::thread::spawn(progress).join().unwrap(), driver::current_context()), (0, 0));
}

fn host_memory_is_refused(run: &Run) {
    let (bytes, _worker) = ([0u8; 8], worker(run));
    // SAFETY: nothing is made of either.
    let wrap = |address, len| unsafe { GpuBuffer::from_raw(address, len) };
    assert_error(wrap(bytes.as_ptr().addr() as u64, 8), ErrorKind::InvalidArgument, "not GPU memory");
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"), "the driver was loaded");
    let memory = on_gpu(&bytes);
    assert_error(wrap(bytes.as_ptr().addr() as u64, 8), ErrorKind::InvalidArgument, "not GPU memory");
    assert_error(wrap(memory.address(), usize::MAX), ErrorKind::InvalidArgument, "not GPU memory");
}
