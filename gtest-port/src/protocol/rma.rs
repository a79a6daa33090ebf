//! Put, get, flush and fence.

use std::sync::atomic::Ordering::SeqCst;

use ucp::{Access, Atomic, Buffer, Delivery, Selector};

use super::fixture::Kind::{self, Allocated, Gpu, Heap, Registered};
use super::fixture::{Memory, Pair, bytes_of, connect, contents, finish, inbox, region, worker};
use crate::harness::{Driven, Run, assert_bytes, pattern, sizes_around, suites};

suites! {
    ucp_rma_test {
        put_heap = |run| puts(run, Heap),
        put_registered = |run| puts(run, Registered),
        put_allocated = |run| puts(run, Allocated),
        get_heap = |run| gets(run, Heap),
        get_registered = |run| gets(run, Registered),
        get_allocated = |run| gets(run, Allocated),
        #[on(TCP)] put_ipv6 = |run| puts(&run.over_ipv6(), Heap),
        #[on(TCP)] get_ipv6 = |run| gets(&run.over_ipv6(), Heap),
        many_outstanding_with_one_flush,
        flush_all_covers_every_endpoint,
        get_does_not_see_a_later_put,
        message_arrives_after_an_earlier_put,
        random_operations_match_a_model,
        #[on(PROCESSES)] blocking_calls_across_processes,
    }
    ucp_gpu_rma_test {
        put_to_host = |run| puts(run, Gpu),
        get_from_host = |run| gets(run, Gpu),
    }
    ucp_fence_test {
        put_before_flag,
        #[on(PROCESSES)] put_before_flag_across_processes,
        get_before_atomic,
    }
    ucp_zero_length_test {
        every_operation = zero_length,
        every_operation_by_rendezvous = |run| zero_length(&run.with("UCX_RNDV_THRESH", "0")),
    }
}

/// Each size with each kind of target, at an odd offset.
fn cases(pair: &Pair) -> Vec<(Memory, usize)> {
    let frame = pair.sender.transports().next().unwrap().0.rma.bcopy;
    let sizes = sizes_around([32, 4096, frame, 2 * frame, 1 << 20], usize::MAX);
    Memory::BOTH.into_iter().flat_map(|memory| sizes.iter().map(move |&len| (memory, len))).collect()
}

const OFFSET: usize = 13;

fn puts(run: &Run, kind: Kind) {
    let mut pair = Pair::new(run);
    for (memory, len) in cases(&pair) {
        let (mut expected, bytes) = (pattern(1, len + 20), pattern(2, len));
        let ((region, key), source) =
            (pair.expose(memory, &expected, Access::WRITE), kind.buffer(&pair.sender, &bytes));
        let outcome = pair.call(|to, endpoint| to.put(endpoint, source, &key, OFFSET as u64)).into_result().unwrap();
        assert_eq!(outcome.len, len);
        // The source is free now, so changing it must not change what arrives.
        match outcome.buffer.into_span() {
            Ok(span) => _ = span.view().copy_from((&vec![0; len]).into()),
            Err(buffer) => std::hint::black_box(&mut bytes_of(buffer)).fill(0),
        }
        pair.flush().unwrap();
        expected[OFFSET..OFFSET + len].copy_from_slice(&bytes);
        assert_bytes(&contents(&region), &expected, format_args!("{len} bytes into {memory:?} memory"));
    }
    pair.assert_clean();
}

fn gets(run: &Run, kind: Kind) {
    let mut pair = Pair::new(run);
    for (memory, len) in cases(&pair) {
        let bytes = pattern(1, OFFSET + len);
        let ((_region, key), destination) =
            (pair.expose(memory, &bytes, Access::READ), kind.buffer(&pair.sender, &vec![0; len]));
        let outcome =
            pair.call(|to, endpoint| to.get(endpoint, destination, &key, OFFSET as u64)).into_result().unwrap();
        assert_eq!(outcome.len, len);
        assert_bytes(&bytes_of(outcome.buffer), &bytes[OFFSET..], format_args!("{len} bytes of {memory:?} memory"));
    }
    pair.assert_clean();
}

fn many_outstanding_with_one_flush(run: &Run) {
    const PART: usize = 200;
    let (mut pair, bytes) = (Pair::new(run), pattern(1, run.count(10_000) * PART));
    for memory in Memory::BOTH {
        let (region, key) = pair.expose(memory, &vec![0; bytes.len()], Access::all());
        for (offset, part) in (0..).step_by(PART).zip(bytes.chunks(PART)) {
            if offset % 7 == 0 && pair.sender.try_put(pair.endpoint, part, &key, offset).is_ok() {
                continue;
            }
            drop(pair.sender.put(pair.endpoint, part.to_vec(), &key, offset));
        }
        pair.flush().unwrap();
        assert_bytes(&contents(&region), &bytes, format_args!("{memory:?} memory"));
        let get = |offset| pair.sender.get(pair.endpoint, vec![0; PART], &key, offset as u64);
        let gets: Vec<_> = (0..bytes.len()).step_by(PART).map(get).collect();
        pair.flush().unwrap();
        for (mut get, part) in gets.into_iter().zip(bytes.chunks(PART)) {
            let outcome = pair.sender.test(&mut get).expect("a flush ends after earlier gets");
            assert_bytes(&bytes_of(outcome.into_result().unwrap().buffer), part, "a get");
        }
    }
    pair.assert_clean();
}

fn flush_all_covers_every_endpoint(run: &Run) {
    let (mut workers, bytes) = ([(); 4].map(|()| worker(run)), pattern(1, 700_000));
    let (sender, targets) = workers.split_first_mut().unwrap();
    let put = |target: &ucp::Worker| {
        let region = region(target.context(), Memory::Registered, &vec![0; bytes.len()], Access::WRITE);
        let endpoint = connect(sender, &target.address().to_bytes());
        let key = sender.unpack_key(endpoint, &region.pack_key()).unwrap();
        drop(sender.put(endpoint, bytes.clone(), &key, 0));
        region
    };
    let regions: Vec<_> = targets.iter().map(put).collect();
    let mut flush = sender.flush_all();
    workers.wait_for("the flush", |workers| workers[0].test(&mut flush)).result.unwrap();
    regions.iter().for_each(|region| assert_bytes(&contents(region), &bytes, "a target's memory"));
}

fn get_does_not_see_a_later_put(run: &Run) {
    let mut pair = Pair::new(run);
    for (memory, len) in Memory::BOTH.into_iter().flat_map(|memory| [(memory, 8), (memory, 600_000)]) {
        let (_region, key) = pair.expose(memory, &pattern(0, len), Access::all());
        let get_and_put = |round| {
            let get = pair.sender.get(pair.endpoint, vec![0; len], &key, 0);
            drop(pair.sender.put(pair.endpoint, pattern(round + 1, len), &key, 0));
            pair.sender.fence(pair.endpoint).unwrap();
            (round, get)
        };
        for (round, get) in (0..5).map(get_and_put).collect::<Vec<_>>() {
            assert_bytes(
                &bytes_of(pair.sent(get).buffer),
                &pattern(round, len),
                format_args!("{memory:?}, get {round}"),
            );
        }
        pair.flush().unwrap();
    }
}

fn message_arrives_after_an_earlier_put(run: &Run) {
    let mut pair = Pair::new(run);
    for (memory, len) in Memory::BOTH.into_iter().flat_map(|memory| [(memory, 8), (memory, 3 << 20)]) {
        let (region, key) = pair.expose(memory, &vec![0; len], Access::WRITE);
        drop(pair.sender.put(pair.endpoint, pattern(1, len), &key, 0));
        drop(pair.sender.tag_send(pair.endpoint, 1, Vec::new()));
        let receive = pair.receiver.tag_recv(1, Vec::new());
        pair.received(receive).result.unwrap();
        assert_bytes(&contents(&region), &pattern(1, len), format_args!("{memory:?} memory"));
    }
}

/// Fenced operations on two regions are all posted before any is waited for.
fn random_operations_match_a_model(run: &Run) {
    const LEN: usize = 64 << 10;
    let (mut pair, mut rng) = (Pair::new(run), run.rng(0));
    let mut models = [pattern(1, LEN), pattern(2, LEN)];
    let regions = [0, 1].map(|index| pair.expose(Memory::BOTH[index], &models[index], Access::all()));
    let mut requests = Vec::new();
    for _ in 0..run.count(2000) {
        let (index, bound) = (rng.usize(..2), 1 << rng.u32(..=16));
        let (model, key, len) = (&mut models[index], &regions[index].1, rng.usize(..=bound));
        let (at, sender, endpoint) = (rng.usize(..=LEN - len), &mut pair.sender, pair.endpoint);
        let (request, bytes, value) = match rng.u8(..3) {
            0 => {
                rng.fill(&mut model[at..at + len]);
                (sender.put(endpoint, model[at..at + len].to_vec(), key, at as u64), None, 0)
            }
            1 => (sender.get(endpoint, vec![0; len], key, at as u64), Some(model[at..at + len].to_vec()), 0),
            _ => {
                let (word, new) = (rng.usize(..LEN / 8), rng.u64(..));
                let old = std::mem::replace(&mut model.as_chunks_mut().0[word], new.to_ne_bytes());
                (sender.atomic_fetch(endpoint, Atomic::swap(new), key, 8 * word as u64), None, u64::from_ne_bytes(old))
            }
        };
        requests.push((request, bytes, value));
        pair.sender.fence(endpoint).unwrap();
        (0..rng.u8(..3)).for_each(|_| _ = pair.step());
    }
    for (step, (request, bytes, value)) in requests.into_iter().enumerate() {
        let outcome = pair.sent(request).into_result().unwrap();
        assert_eq!(outcome.value, value, "step {step}");
        if let Some(bytes) = bytes {
            assert_bytes(&bytes_of(outcome.buffer), &bytes, format_args!("step {step}"));
        }
    }
    pair.flush().unwrap();
    regions.iter().zip(&models).for_each(|((region, _), model)| assert_bytes(&contents(region), model, "at the end"));
    pair.assert_clean();
}

fn blocking_calls_across_processes(run: &Run) {
    const LEN: usize = (1 << 20) + 1;
    let role = run.role("initiator", |run, parent| {
        let (mut worker, mut bytes) = (worker(run), vec![0; LEN]);
        let endpoint = connect(&mut worker, &parent.receive(&mut ()));
        let key = worker.unpack_key(endpoint, &parent.receive(&mut ())).unwrap();
        worker.get_blocking(endpoint, &mut bytes, &key, 0).unwrap();
        assert_bytes(&bytes, &pattern(1, LEN), "the get");
        worker.put_blocking(endpoint, &pattern(2, LEN), &key, 0).unwrap();
        let flush = worker.flush(endpoint);
        finish(&mut worker, flush).result.unwrap();
    });
    let mut target = worker(run);
    for memory in Memory::BOTH {
        let (region, initiator) = (region(target.context(), memory, &pattern(1, LEN), Access::all()), role.spawn());
        initiator.send(&target.address().to_bytes());
        initiator.send(&region.pack_key());
        initiator.finish(&mut target);
        assert_bytes(&contents(&region), &pattern(2, LEN), format_args!("{memory:?} memory"));
    }
}

/// The memory of the data and of the flag, and the data's length. One may be mapped while the other is not.
fn fence_cases() -> impl Iterator<Item = (Memory, Memory, usize)> {
    let pairings = Memory::BOTH.into_iter().flat_map(|data| Memory::BOTH.map(|flag| (data, flag)));
    pairings.flat_map(|(data, flag)| [(data, flag, 100), (data, flag, 1 << 20)])
}

/// Puts a round's data, fences, and adds to the flag.
fn publish(worker: &mut ucp::Worker, endpoint: ucp::Endpoint, keys: &[ucp::RemoteKey; 2], round: u64) {
    drop(worker.put(endpoint, pattern(round, keys[0].len() as usize), &keys[0], 0));
    worker.fence(endpoint).unwrap();
    drop(worker.atomic_post(endpoint, Atomic::add(1u64), &keys[1], 0));
}

/// Whoever sees the flag sees the data, from an endpoint's first operations on.
fn put_before_flag(run: &Run) {
    for (data_memory, flag_memory, len) in fence_cases() {
        let mut pair = Pair::new(run);
        let (data, data_key) = pair.expose(data_memory, &vec![0; len], Access::WRITE);
        let (flag, flag_key) = pair.expose(flag_memory, &[0; 8], Access::ATOMIC);
        for round in 1..=2 {
            publish(&mut pair.sender, pair.endpoint, &[data_key.clone(), flag_key.clone()], round);
            pair.until("the flag", |_| flag.word64(0).unwrap().load(SeqCst) == round);
            assert_bytes(
                &contents(&data),
                &pattern(round, len),
                format_args!("{data_memory:?} data, {flag_memory:?} flag"),
            );
        }
    }
}

fn put_before_flag_across_processes(run: &Run) {
    let role = run.role("publisher", |run, parent| {
        let mut worker = worker(run);
        let endpoint = connect(&mut worker, &parent.receive(&mut ()));
        let keys = [(); 2].map(|()| worker.unpack_key(endpoint, &parent.receive(&mut ())).unwrap());
        for round in 1..=2 {
            publish(&mut worker, endpoint, &keys, round);
            parent.receive(&mut worker);
        }
    });
    let mut target = worker(run);
    for (data_memory, flag_memory, len) in fence_cases() {
        let data = region(target.context(), data_memory, &vec![0; len], Access::WRITE);
        let (flag, publisher) = (region(target.context(), flag_memory, &[0; 8], Access::ATOMIC), role.spawn());
        [target.address().to_bytes(), data.pack_key(), flag.pack_key()].iter().for_each(|bytes| publisher.send(bytes));
        for round in 1..=2 {
            target.until("the flag", |_| flag.word64(0).unwrap().load(SeqCst) == round);
            assert_bytes(
                &contents(&data),
                &pattern(round, len),
                format_args!("{data_memory:?} data, {flag_memory:?} flag"),
            );
            publisher.send(b"seen");
        }
        publisher.finish(&mut target);
    }
}

/// A target that sees the flag may reuse the memory that the get was reading.
fn get_before_atomic(run: &Run) {
    let mut pair = Pair::new(run);
    for (data_memory, flag_memory, len) in fence_cases() {
        let (data, data_key) = pair.expose(data_memory, &pattern(1, len), Access::READ);
        let (flag, flag_key) = pair.expose(flag_memory, &[0; 8], Access::ATOMIC);
        let get = pair.sender.get(pair.endpoint, vec![0; len], &data_key, 0);
        pair.sender.fence(pair.endpoint).unwrap();
        drop(pair.sender.atomic_post(pair.endpoint, Atomic::add(1u64), &flag_key, 0));
        pair.until("the flag", |_| flag.word64(0).unwrap().load(SeqCst) == 1);
        data.write(0, &vec![0; len]).unwrap();
        assert_bytes(
            &bytes_of(pair.sent(get).buffer),
            &pattern(1, len),
            format_args!("{data_memory:?} data, {flag_memory:?} flag"),
        );
    }
}

/// At the highest log level, where a diagnostic might look at bytes that are not there.
fn zero_length(run: &Run) {
    let mut pair = Pair::new(&run.with("UCX_LOG_LEVEL", "trace"));
    let inbox = inbox(&mut pair.receiver, 1);
    for kind in Kind::ALL {
        let empty = |worker: &ucp::Operations| kind.buffer(worker, &[]);
        for (memory, bytes) in Memory::BOTH.into_iter().flat_map(|memory| [(memory, &b""[..]), (memory, b"untouched")])
        {
            let ((region, key), end) = (pair.expose(memory, bytes, Access::all()), bytes.len() as u64);
            pair.call(|to, endpoint| to.put(endpoint, empty(to), &key, end)).result.unwrap();
            pair.retry(|to, endpoint| to.try_put(endpoint, &[], &key, 0)).unwrap();
            assert_eq!(pair.call(|to, endpoint| to.get(endpoint, empty(to), &key, end)).into_result().unwrap().len, 0);
            pair.flush().unwrap();
            assert_eq!(contents(&region), bytes);
        }
        // An empty message matches, and keeps its place.
        let buffers = [b"a".to_vec().into(), empty(&pair.sender), Buffer::empty(), b"b".to_vec().into()];
        let sends: Vec<_> =
            (0..).zip(buffers).map(|(tag, buffer)| pair.sender.tag_send(pair.endpoint, tag, buffer)).collect();
        for (tag, len) in [(0, 1), (1, 0), (2, 0), (3, 1)] {
            let buffer = kind.buffer(&pair.receiver, &vec![0; len]);
            let receive = pair.receiver.tag_recv(Selector::ANY, buffer);
            let outcome = pair.received(receive);
            assert_eq!((outcome.result, outcome.tag, outcome.len), (Ok(()), tag, len));
        }
        sends.into_iter().for_each(|send| pair.sent(send).result.unwrap());
        for how in [Delivery::Auto, Delivery::Eager, Delivery::Rendezvous] {
            let source = empty(&pair.sender);
            let send = pair.sender.am_send_with(pair.endpoint, 1, &[], source, how);
            let mut message = pair.wait_for("an empty active message", |_| inbox.try_recv().ok());
            assert!(message.header().is_empty() && message.data().is_empty());
            if let Some(announced) = message.take_rendezvous() {
                let receive = pair.receiver.receive(announced, Buffer::empty());
                pair.received(receive).result.unwrap();
            }
            pair.sent(send).result.unwrap();
        }
    }
    pair.assert_clean();
}
