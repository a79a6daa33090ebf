//! Puts, gets and batches on GPU regions, and the other operations in every mix of memory.

use ucp::{Access, Atomic, Batch, Buffer, Delivery, ErrorKind, GpuBuffer, GpuRegion, RemoteKey, raw};

use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};
use crate::protocol::fixture::Kind::{self, Gpu, Heap};
use crate::protocol::fixture::{Memory, Pair, bytes_of, contents, from_gpu, inbox, on_gpu};

suites! {
    ucp_gpu_region_test {
        with_gpu = |run| puts_and_gets(run, Gpu),
        with_host = |run| puts_and_gets(run, Heap),
        batch_from_gpu = |run| batch(run, Gpu),
        batch_from_host = |run| batch(run, Heap),
        batch_on_a_host_region,
        many_outstanding_with_one_flush,
        later_operations_see_a_put,
        refusals,
    }
    ucp_gpu_mix_test {
        stream,
        parts_on_both_sides,
        eager_active_message,
        bad_input,
    }
}

pub const BOTH: Access = Access::READ.union(Access::WRITE);

/// A GPU region of the receiver, and the sender's key to it.
pub fn expose(pair: &mut Pair, memory: &GpuBuffer, access: Access) -> (GpuRegion, RemoteKey) {
    let region = pair.receiver.context().register_gpu(memory.clone(), access).unwrap();
    let key = pair.sender.unpack_key(pair.endpoint, &region.pack_key()).unwrap();
    (region, key)
}

fn puts_and_gets(run: &Run, kind: Kind) {
    let mut pair = Pair::new(run);
    for len in [0, 1, 300, 70_000, 512 << 10, (3 << 20) + 1] {
        let (mut expected, bytes) = (pattern(1, len + 20), pattern(2, len));
        let memory = on_gpu(&expected);
        let ((_region, key), source) = (expose(&mut pair, &memory, BOTH), kind.buffer(&pair.sender, &bytes));
        assert_eq!((key.len(), key.access(), key.remote_start()), (len as u64 + 20, BOTH, memory.address()));
        let outcome = pair.call(|to, endpoint| to.put(endpoint, source, &key, 13)).into_result().unwrap();
        expected[13..13 + len].copy_from_slice(&bytes);
        assert_bytes(&from_gpu(&memory), &expected, format_args!("a put of {len} bytes"));
        assert_eq!((outcome.len, bytes_of(outcome.buffer)), (len, bytes));

        let destination = kind.buffer(&pair.sender, &vec![0; len]);
        let outcome = pair.call(|to, endpoint| to.get(endpoint, destination, &key, 7)).into_result().unwrap();
        assert_bytes(&bytes_of(outcome.buffer), &expected[7..7 + len], format_args!("a get of {len} bytes"));
    }
    let stats = pair.sender.stats();
    assert_eq!((stats.transports[0].puts.count, stats.transports[0].gets.count), (6, 6));
    pair.assert_clean();
}

const BLOCK: usize = 96;

/// Where the block that is at `index` of a buffer goes.
fn scattered(index: usize, count: usize) -> usize {
    index * 7919 % count * BLOCK
}

fn batch(run: &Run, kind: Kind) {
    let (mut pair, count) = (Pair::new(run), 5000);
    let pools = [(); 2].map(|()| on_gpu(&vec![0; count * BLOCK]));
    let exposed = pools.each_ref().map(|pool| expose(&mut pair, pool, BOTH));
    let (bytes, notifications, mut batch) = (pattern(1, 2 * count * BLOCK), inbox(&mut pair.receiver, 3), Batch::new());
    for (layer, (_, key)) in exposed.iter().enumerate() {
        batch.region(key);
        (0..count)
            .rev()
            .for_each(|at| _ = batch.push((layer * count + at) * BLOCK, scattered(at, count) as u64, BLOCK));
    }
    batch.notify(3, b"moved");
    let (source, key) = (kind.buffer(&pair.sender, &bytes), &exposed[0].1);
    let put = pair.sender.put_batch(pair.endpoint, source, key, batch.clone());
    // The notification alone shows that the device has the blocks.
    assert_eq!(pair.wait_for("the notification", |_| notifications.try_recv().ok()).header(), b"moved");
    for (pool, blocks) in pools.iter().map(from_gpu).zip(bytes.chunks(count * BLOCK)) {
        blocks
            .chunks(BLOCK)
            .enumerate()
            .for_each(|(at, block)| assert_bytes(&pool[scattered(at, count)..][..BLOCK], block, at));
    }
    assert_eq!(pair.sent(put).into_result().unwrap().len, bytes.len());

    let destination = kind.buffer(&pair.sender, &vec![0; bytes.len()]);
    let outcome = pair.call(|to, endpoint| to.get_batch(endpoint, destination, key, batch)).into_result().unwrap();
    assert_bytes(&bytes_of(outcome.buffer), &bytes, "the blocks, fetched back");
    pair.wait_for("the notification", |_| notifications.try_recv().ok());
    pair.assert_clean();
}

fn batch_on_a_host_region(run: &Run) {
    let (mut pair, count) = (Pair::new(run), 2000);
    let notifications = inbox(&mut pair.receiver, 3);
    for memory in Memory::BOTH {
        let ((region, key), bytes) = (pair.expose(memory, &vec![0; count * BLOCK], BOTH), pattern(1, count * BLOCK));
        let mut batch = Batch::new();
        (0..count).for_each(|at| _ = batch.push(scattered(at, count), (at * BLOCK) as u64, BLOCK));
        // A block may be read twice.
        batch.push(0, 0, BLOCK).notify(3, b"");
        pair.call(|to, endpoint| to.put_batch(endpoint, on_gpu(&bytes), &key, batch.clone())).result.unwrap();
        let stored = contents(&region);
        stored
            .chunks(BLOCK)
            .enumerate()
            .for_each(|(at, block)| assert_bytes(block, &bytes[scattered(at, count)..][..BLOCK], at));
        let outcome = pair.call(|to, endpoint| to.get_batch(endpoint, on_gpu(&vec![0; bytes.len()]), &key, batch));
        assert_bytes(&bytes_of(outcome.into_result().unwrap().buffer), &bytes, format_args!("{memory:?} memory"));
        (0..2).for_each(|_| drop(pair.wait_for("a notification", |_| notifications.try_recv().ok())));
    }
    pair.assert_clean();
}

fn many_outstanding_with_one_flush(run: &Run) {
    let (mut pair, count) = (Pair::new(run), 5 * raw::GPU_OPERATIONS);
    let (bytes, memory) = (pattern(1, count * BLOCK), on_gpu(&vec![0; count * BLOCK]));
    let ((_region, gpu_key), source) = (expose(&mut pair, &memory, BOTH), on_gpu(&bytes));
    let (_host_region, host_key) = pair.expose(Memory::Registered, &bytes, BOTH);
    let block = |memory: &GpuBuffer, at: usize| memory.slice(at..at + BLOCK).unwrap();
    (0..bytes.len())
        .step_by(BLOCK)
        .for_each(|at| drop(pair.sender.put(pair.endpoint, block(&source, at), &gpu_key, at as u64)));
    pair.flush().unwrap();
    assert_bytes(&from_gpu(&memory), &bytes, "the puts");
    for key in [gpu_key, host_key] {
        let destination = on_gpu(&vec![0; bytes.len()]);
        let get = |at| pair.sender.get(pair.endpoint, block(&destination, at), &key, at as u64);
        let gets = Vec::from_iter((0..bytes.len()).step_by(BLOCK).map(get));
        pair.flush().unwrap();
        for mut get in gets {
            pair.sender.test(&mut get).expect("a flush ends after earlier gets").result.unwrap();
        }
        assert_bytes(&from_gpu(&destination), &bytes, "the gets");
    }
    pair.assert_clean();
}

fn later_operations_see_a_put(run: &Run) {
    let (mut pair, len) = (Pair::new(run), 600_000);
    let memory = on_gpu(&vec![0; len]);
    let (_region, key) = expose(&mut pair, &memory, BOTH);
    for (round, kind) in (0..).zip([Gpu, Heap, Gpu]) {
        let [first, second, third] = [0, 1, 2].map(|nth| pattern(3 * round + nth, len));
        let [one, other, last, room] = [&first, &second, &third, &third].map(|bytes| kind.buffer(&pair.sender, bytes));
        let (sender, endpoint) = (&mut pair.sender, pair.endpoint);
        drop(sender.put(endpoint, one, &key, 0));
        let get = sender.get(endpoint, room, &key, 0);
        drop(sender.put(endpoint, other, &key, 0));
        sender.fence(endpoint).unwrap();
        drop(sender.put(endpoint, last, &key, 0));
        drop(sender.tag_send(endpoint, round, vec![1]));
        pair.await_unexpected(round);
        assert_bytes(&from_gpu(&memory), &third, "the region, when the message has come");
        assert_bytes(&bytes_of(pair.sent(get).buffer), &first, "the get between two puts");
    }
}

fn refusals(run: &Run) {
    let (mut pair, memory) = (Pair::new(run), on_gpu(&[5; 64]));
    assert_error(pair.receiver.context().register_gpu(memory.clone(), Access::all()), ErrorKind::Unsupported, "atomic");
    let ((readable, read_key), (region, key)) =
        (expose(&mut pair, &memory, Access::READ), expose(&mut pair, &memory, BOTH));
    let (_host_region, host_key) = pair.expose(Memory::Registered, &[0; 64], BOTH);
    assert_error(pair.call(|to, at| to.put(at, vec![0; 8], &read_key, 0)).result, ErrorKind::AccessDenied, "WRITE");
    assert_error(pair.call(|to, at| to.get(at, vec![0; 8], &key, 57)).result, ErrorKind::OutOfBounds, "offset 57");
    assert_error(
        pair.call(|to, at| to.atomic_fetch(at, Atomic::add(1u64), &key, 0)).result,
        ErrorKind::Unsupported,
        "atomics",
    );
    assert_error(pair.retry(|to, at| to.try_put(at, &[1], &key, 0)), ErrorKind::Unsupported, "with a request");
    assert_error(key.view(), ErrorKind::Unsupported, "mapped");
    let mut mixed = Batch::new();
    mixed.push(0, 0, 1).region(&key).push(0, 0, 1);
    assert_error(
        pair.call(|to, at| to.put_batch(at, vec![0], &host_key, mixed)).result,
        ErrorKind::InvalidArgument,
        "both",
    );

    // The target checks for itself: this key claims more length and more rights than its region has.
    let mut forged = readable.pack_key();
    (forged[3], forged[35]) = (BOTH.bits(), 1);
    let forged = pair.sender.unpack_key(pair.endpoint, &forged).unwrap();
    assert_error(pair.call(|to, at| to.get(at, vec![0; 65], &forged, 0)).result, ErrorKind::OutOfBounds, "64 bytes");
    assert_error(pair.call(|to, at| to.put(at, vec![0; 8], &forged, 0)).result, ErrorKind::AccessDenied, "WRITE");
    assert_error(pair.flush(), ErrorKind::AccessDenied, "WRITE");

    region.revoke();
    assert_error(pair.call(|to, at| to.get(at, on_gpu(&[0; 8]), &key, 0)).result, ErrorKind::InvalidKey, "revoked");
    drop(pair.sender.put(pair.endpoint, on_gpu(&[0; 8]), &key, 0));
    assert_error(pair.flush(), ErrorKind::InvalidKey, "revoked");
    assert_bytes(&from_gpu(&memory), &[5; 64], "the region");
    pair.assert_works();
    pair.assert_clean();
}

fn stream(run: &Run) {
    let (mut pair, mut random) = (Pair::new(run), run.rng(0));
    let (back, bytes) = (pair.back(), pattern(1, 5 << 20));
    let mut cuts = |kinds: [Kind; 3]| {
        let mut ends = Vec::from_iter((0..8).map(|_| random.usize(1..bytes.len())).chain([0, bytes.len()]));
        ends.sort_unstable();
        Vec::from_iter(ends.windows(2).zip(kinds.into_iter().cycle()).map(|(ends, kind)| (ends[0]..ends[1], kind)))
    };
    for (range, kind) in cuts([Gpu, Gpu, Heap]) {
        let buffer = kind.buffer(&pair.sender, &bytes[range]);
        drop(pair.sender.stream_send(pair.endpoint, buffer));
    }
    let post = |(range, kind): (std::ops::Range<usize>, Kind)| {
        let buffer = kind.buffer(&pair.receiver, &vec![0; range.len()]);
        (range, pair.receiver.stream_recv_exact(back, buffer))
    };
    for (range, read) in Vec::from_iter(cuts([Heap, Gpu, Gpu]).into_iter().map(post)) {
        assert_bytes(&bytes_of(pair.received(read).into_result().unwrap().buffer), &bytes[range], "a read");
    }
    pair.assert_clean();
}

fn parts_on_both_sides(run: &Run) {
    let mut pair = Pair::new(run);
    for (len, kinds) in [(900, [Gpu, Heap]), (900, [Gpu, Gpu]), (3 << 20, [Heap, Gpu]), (3 << 20, [Gpu, Gpu])] {
        let bytes = pattern(1, len);
        let cut = |bytes: &[u8], count: usize| {
            let parts = bytes.chunks(len / count + 1).zip(kinds.into_iter().cycle());
            Buffer::parts(parts.map(|(part, kind)| kind.buffer(&pair.sender, part)).collect())
        };
        let (source, destination) = (cut(&bytes, 100), cut(&vec![0; len], 7));
        let (send, receive) = (pair.sender.tag_send(pair.endpoint, 1, source), pair.receiver.tag_recv(1, destination));
        for outcome in [pair.received(receive), pair.sent(send)] {
            let parts = outcome.into_result().unwrap().buffer.into_parts().unwrap();
            assert_bytes(&Vec::from_iter(parts.into_iter().flat_map(bytes_of)), &bytes, format_args!("{kinds:?}"));
        }
    }
    pair.assert_clean();
}

fn eager_active_message(run: &Run) {
    let mut pair = Pair::new(run);
    let (messages, bytes) = (inbox(&mut pair.receiver, 1), pattern(1, 100_000));
    pair.call(|to, endpoint| to.am_send_with(endpoint, 1, b"", on_gpu(&bytes), Delivery::Eager)).result.unwrap();
    let message = pair.wait_for("the message", |_| messages.try_recv().ok());
    let receive = pair.receiver.receive_into(message, on_gpu(&vec![0; bytes.len()]));
    assert_bytes(&bytes_of(pair.received(receive).into_result().unwrap().buffer), &bytes, "its data");
    pair.assert_clean();
}

fn bad_input(run: &Run) {
    let memory = GpuBuffer::allocate(0, 100).unwrap();
    assert_eq!(from_gpu(&memory), [0; 100]);
    assert_error(memory.slice(50..101), ErrorKind::OutOfBounds, "51 bytes at 50");
    let tail = memory.slice(40..).unwrap();
    assert_eq!((tail.address() - memory.address(), tail.len()), (40, 60));
    assert_error(memory.write(usize::MAX, &[1]), ErrorKind::OutOfBounds, "100 bytes");
    assert_error(GpuBuffer::allocate(1000, 1), ErrorKind::InvalidArgument, "CUDA_ERROR_INVALID_DEVICE");
    assert_error(GpuBuffer::allocate(0, 1 << 50), ErrorKind::Exhausted, "CUDA_ERROR_OUT_OF_MEMORY");

    let mut pair = Pair::new(&run.with("UCX_TLS", "^cuda"));
    assert_error(pair.receiver.context().register_gpu(memory.clone(), BOTH), ErrorKind::Unsupported, "UCX_TLS");
    let receive = pair.receiver.tag_recv(1, memory.clone());
    for outcome in [pair.received(receive), pair.call(|to, endpoint| to.tag_send(endpoint, 1, memory.clone()))] {
        assert_error(outcome.result, ErrorKind::Unsupported, "UCX_TLS");
        assert_eq!(outcome.buffer.into_gpu().unwrap().address(), memory.address());
    }
}
