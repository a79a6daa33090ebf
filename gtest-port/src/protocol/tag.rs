//! Tagged messages of every size, through every protocol.

use ucp::{ErrorKind, Protocol, Request, Selector, Worker};

use self::When::{Early, Late};
use super::fixture::Kind::{self, Allocated, Gpu, Heap, Registered};
use super::fixture::{Pair, bytes_of, connect, finish, sent_by, worker};
use crate::harness::{Driven, Run, assert_bytes, assert_error, forbid_cross_memory_attach, pattern, suites};

suites! {
    ucp_tag_xfer_test {
        heap_expected = |run| every_size(run, Heap, Heap, Early),
        heap_unexpected = |run| every_size(run, Heap, Heap, Late),
        registered_expected = |run| every_size(run, Registered, Registered, Early),
        registered_unexpected = |run| every_size(run, Registered, Registered, Late),
        allocated_expected = |run| every_size(run, Allocated, Allocated, Early),
        allocated_unexpected = |run| every_size(run, Allocated, Allocated, Late),
        heap_to_allocated = |run| every_size(run, Heap, Allocated, Early),
        allocated_to_heap = |run| every_size(run, Allocated, Heap, Late),
        #[on(TCP)] heap_ipv6 = |run| every_size(&run.over_ipv6(), Heap, Heap, Early),
        #[on(MAPPING)] without_cma = |run| every_size(&run.with("RUCX_SHM_CMA", "n"), Heap, Heap, Late),
        rndv_thresh_0 = |run| with_threshold(run, "0", 0),
        rndv_thresh_1k = |run| with_threshold(run, "1k", 1024),
        rndv_thresh_inf = |run| with_threshold(run, "inf", usize::MAX),
        #[on(MAPPING)] rndv_thresh_intra = |run| with_threshold(run, "intra:1k,inter:inf", 1024),
        #[on(TCP)] rndv_thresh_inter = |run| with_threshold(run, "intra:inf,inter:1k", 1024),
        #[on(MAPPING)] allocated_buffer_is_mapped,
        #[on(MAPPING)] busy_sender_holds_nobody_up,
        #[on(SHM)] sender_that_was_busy_is_not_awaited_again,
        immediate_sends,
        blocking_calls_between_threads,
        to_the_same_worker,
        #[on(SELF)] to_the_same_worker_is_one_plain_copy,
        both_ways_at_once,
        #[on(SHM)] exchanges_try_pulls_in_both_directions,
        finished_send_needs_no_further_call,
        #[on(PROCESSES)] across_processes = |run| across_processes(run, &Kind::ALL),
    }
    ucp_tag_length_test {
        heap_expected = |run| every_capacity(run, Heap, Early),
        heap_unexpected = |run| every_capacity(run, Heap, Late),
        allocated_expected = |run| every_capacity(run, Allocated, Early),
        allocated_unexpected = |run| every_capacity(run, Allocated, Late),
    }
    ucp_gpu_tag_test {
        expected = |run| every_size(run, Gpu, Gpu, Early),
        unexpected = |run| every_size(run, Gpu, Gpu, Late),
        from_heap = |run| every_size(run, Heap, Gpu, Early),
        from_allocated = |run| every_size(run, Allocated, Gpu, Late),
        to_heap = |run| every_size(run, Gpu, Heap, Late),
        rndv_thresh_0 = |run| every_size(&run.with("UCX_RNDV_THRESH", "0"), Gpu, Gpu, Early),
        rndv_thresh_inf = |run| every_size(&run.with("UCX_RNDV_THRESH", "inf"), Gpu, Gpu, Late),
        lengths_expected = |run| every_capacity(run, Gpu, Early),
        lengths_unexpected = |run| every_capacity(run, Gpu, Late),
        #[on(PROCESSES)] across_processes = |run| across_processes(run, &[Gpu]),
    }
    ucp_cma_test {
        #[on(SHM)] forbidden_before_connecting = |run| without_attach(run, false),
        #[on(SHM)] forbidden_in_mid_transfer = |run| without_attach(run, true),
    }
}

/// When the receive is posted: before the message arrives, or after.
#[derive(Clone, Copy, Debug, PartialEq)]
enum When {
    Early,
    Late,
}

const UNTOUCHED: u8 = 0xEE;

/// Sends `len` bytes to a receive with room for `capacity`. One rule holds for all: the buffer gets what fits, the
/// outcome has the true tag and length, and the sender finishes.
fn transfer(pair: &mut Pair, (from, len): (Kind, usize), (to, capacity): (Kind, usize), when: When) {
    let what = format!("{len} {from:?} bytes into {capacity} {to:?} bytes, posted {when:?}");
    let (bytes, tag) = (pattern(1, len), 0xABCD << 48 | len as u64);
    let post = |receiver: &mut Worker| {
        let buffer = to.buffer(receiver, &vec![UNTOUCHED; capacity]);
        receiver.tag_recv(Selector::masked(0xABCD << 48, 0xFFFF << 48), buffer)
    };
    let early = (when == Early).then(|| post(&mut pair.receiver));
    let source = from.buffer(&pair.sender, &bytes);
    let send = pair.sender.tag_send(pair.endpoint, tag, source);
    let receive = early.unwrap_or_else(|| {
        pair.await_unexpected(tag);
        post(&mut pair.receiver)
    });
    let (received, sent) = (pair.received(receive), pair.sent(send));
    assert_eq!((sent.result, sent.len), (Ok(()), len), "{what}");
    assert_bytes(&bytes_of(sent.buffer), &bytes, "the source, handed back");
    let error = (capacity < len).then_some(ErrorKind::Truncated);
    assert_eq!(
        (received.result.err().map(|error| error.kind()), received.tag, received.len),
        (error, tag, len),
        "{what}"
    );
    let mut expected = bytes;
    expected.resize(capacity, UNTOUCHED);
    assert_bytes(&bytes_of(received.buffer), &expected, what);
}

fn every_size(run: &Run, from: Kind, to: Kind, when: When) {
    let mut pair = Pair::new(run);
    let info = pair.sender.endpoint_info(pair.endpoint).unwrap();
    assert_eq!(info.transport, run.transport);
    for len in pair.sizes(from) {
        // A rendezvous may fall back to another, as the system allows.
        let chosen = info.protocols.select(from.row(), len);
        let as_chosen = |protocol: Protocol| protocol == chosen || (protocol.is_rendezvous() && chosen.is_rendezvous());
        let before = sent_by(&pair.sender, as_chosen);
        transfer(&mut pair, (from, len), (to, len), when);
        assert_eq!(sent_by(&pair.sender, as_chosen), before + 1, "{len} bytes did not go by {chosen:?}");
    }
    pair.assert_clean();
}

fn every_capacity(run: &Run, kind: Kind, when: When) {
    let mut pair = Pair::new(run);
    for len in pair.sizes(kind) {
        for capacity in [0, len.saturating_sub(1), len + 1] {
            transfer(&mut pair, (kind, len), (kind, capacity), when);
            pair.assert_works();
        }
    }
    pair.assert_clean();
}

/// Below the threshold a send finishes with no receive. From it on, it waits for one.
fn with_threshold(run: &Run, setting: &str, threshold: usize) {
    let mut pair = Pair::new(&run.with("UCX_RNDV_THRESH", setting));
    for len in pair.sizes(Heap) {
        let send = pair.sender.tag_send(pair.endpoint, 1, pattern(1, len));
        pair.await_unexpected(1);
        if len < threshold {
            pair.until("an eager send", |pair| pair.sender.is_finished(&send));
        } else {
            pair.settle();
            assert!(!pair.sender.is_finished(&send), "{len} bytes did not wait for their receive");
        }
        let receive = pair.receiver.tag_recv(1, vec![0; len]);
        assert_bytes(&bytes_of(pair.received(receive).into_result().unwrap().buffer), &pattern(1, len), len);
        pair.sent(send).result.unwrap();
    }
    pair.assert_clean();
}

/// The mapping is fetched in the background, so the first messages may go another way.
fn allocated_buffer_is_mapped(run: &Run) {
    let (mut pair, len) = (Pair::new(run), 1 << 20);
    let span = Allocated.buffer(&pair.sender, &vec![0; len]).into_span().unwrap();
    let mut seed = 0;
    pair.until("a message through the mapping", |pair| {
        seed += 1;
        span.view().copy_from((&pattern(seed, len)).into());
        let receive = pair.receiver.tag_recv(1, vec![0; len]);
        pair.call(|to, endpoint| to.tag_send(endpoint, 1, span.clone())).result.unwrap();
        assert_bytes(&bytes_of(pair.received(receive).buffer), &pattern(seed, len), seed);
        sent_by(&pair.sender, |protocol| protocol == Protocol::Mapped) >= 3
    });
}

/// The sender makes some rounds of progress, or none, and stays away. The first receive is dropped on the way.
fn busy_sender_holds_nobody_up(run: &Run) {
    let mut pair = Pair::new(run);
    pair.assert_works();
    for (seed, (rounds, patience)) in (0..).zip([(0, 0), (0, 1), (0, 66), (1, 0), (3, 70), (9, 200)]) {
        let bytes = pattern(seed, (8 << 20) + 5);
        let send = pair.sender.tag_send(pair.endpoint, 1, bytes.clone());
        pair.await_unexpected(1);
        let dropped = pair.receiver.tag_recv(1, vec![0; bytes.len()]);
        (0..rounds).for_each(|_| _ = pair.sender.progress() + pair.receiver.progress());
        (0..patience).for_each(|_| _ = pair.receiver.progress());
        drop(dropped);
        let receive = pair.receiver.tag_recv(1, vec![0; bytes.len()]);
        assert_bytes(&bytes_of(finish(&mut pair.receiver, receive).into_result().unwrap().buffer), &bytes, seed);
        pair.sent(send).result.unwrap();
    }
    assert_eq!(sent_by(&pair.sender, |protocol| protocol == Protocol::Pull), 6);
    pair.assert_clean();
}

fn sender_that_was_busy_is_not_awaited_again(run: &Run) {
    let mut pair = Pair::new(run);
    pair.assert_works();
    let ended_at_once = [0, 1].map(|seed| {
        let bytes = pattern(seed, 1 << 20);
        let send = pair.sender.tag_send(pair.endpoint, 1, bytes.clone());
        pair.await_unexpected(1);
        let receive = pair.receiver.tag_recv(1, vec![0; bytes.len()]);
        let is_finished = pair.receiver.is_finished(&receive);
        assert_bytes(&bytes_of(finish(&mut pair.receiver, receive).into_result().unwrap().buffer), &bytes, seed);
        pair.sent(send).result.unwrap();
        is_finished
    });
    assert_eq!(ended_at_once, [false, true]);
    pair.assert_clean();
}

/// Whichever way is faster here, two of the first six exchanges are a trial of pulls.
fn exchanges_try_pulls_in_both_directions(run: &Run) {
    const LEN: usize = 600_000;
    let mut workers = [worker(run), worker(run)];
    let endpoints = [0, 1].map(|side| {
        let address = workers[1 - side].address();
        workers[side].connect(&address).unwrap()
    });
    let pulls = (0..6).map(|round| {
        let posted = [0, 1].map(|side| {
            let send = workers[side].tag_send(endpoints[side], round, pattern(2 * round + side as u64, LEN));
            (side, send, workers[side].tag_recv(round, vec![0; LEN]))
        });
        for (side, mut send, mut receive) in posted {
            let outcome = workers.wait_for("a message", |workers| workers[side].test(&mut receive));
            let expected = pattern(2 * round + 1 - side as u64, LEN);
            assert_bytes(&bytes_of(outcome.into_result().unwrap().buffer), &expected, round);
            workers.wait_for("a send", |workers| workers[side].test(&mut send)).result.unwrap();
        }
        [0, 1].map(|side| sent_by(&workers[side], |protocol| protocol == Protocol::Pull))
    });
    let pulls: Vec<_> = pulls.collect();
    assert!(pulls[5].iter().all(|&count| count >= 2), "{pulls:?}");
}

fn immediate_sends(run: &Run) {
    let mut pair = Pair::new(run);
    let limit = pair.sender.endpoint_info(pair.endpoint).unwrap().immediate_below;
    for len in pair.sizes(Heap).into_iter().chain([limit - 1, limit]) {
        let bytes = pattern(1, len);
        let result = pair.retry(|to, endpoint| to.try_tag_send(endpoint, 1, &bytes));
        if len >= limit {
            assert_error(result, ErrorKind::TooLarge, &limit.to_string());
            continue;
        }
        result.unwrap();
        let receive = pair.receiver.tag_recv(1, vec![0; len]);
        assert_bytes(&bytes_of(finish(&mut pair.receiver, receive).into_result().unwrap().buffer), &bytes, len);
    }
    pair.assert_clean();
}

fn blocking_calls_between_threads(run: &Run) {
    let mut pair = Pair::new(run);
    let (sizes, Pair { sender, receiver, endpoint }) = (&pair.sizes(Heap), &mut pair);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sizes.iter().for_each(|&len| sender.tag_send_blocking(*endpoint, len as u64, &pattern(1, len)).unwrap())
        });
        for &len in sizes {
            let mut bytes = vec![0; len];
            let envelope = receiver.tag_recv_blocking(Selector::ANY, &mut bytes).unwrap();
            assert_eq!((envelope.tag, envelope.len), (len as u64, len));
            assert_bytes(&bytes, &pattern(1, len), len);
        }
    });
}

/// Posts a send and a receive of every size at once.
fn post_all(worker: &mut Worker, peer: &[u8], kind: Kind, sizes: &[usize]) -> Vec<(usize, Request)> {
    let (endpoint, mut requests) = (connect(worker, peer), Vec::new());
    for &len in sizes {
        let (source, destination) = (kind.buffer(worker, &pattern(1, len)), kind.buffer(worker, &vec![0; len]));
        requests.push((len, worker.tag_send(endpoint, 1, source)));
        requests.push((len, worker.tag_recv(1, destination)));
    }
    requests
}

fn check_all(worker: &mut Worker, requests: Vec<(usize, Request)>) {
    for (len, request) in requests {
        let outcome = finish(worker, request).into_result().unwrap();
        assert_eq!(outcome.len, len);
        assert_bytes(&bytes_of(outcome.buffer), &pattern(1, len), len);
    }
}

fn to_the_same_worker(run: &Run) {
    let mut pair = Pair::new(run);
    for kind in Kind::ALL {
        let (sizes, address) = (pair.sizes(kind), pair.sender.address().to_bytes());
        let requests = post_all(&mut pair.sender, &address, kind, &sizes);
        check_all(&mut pair.sender, requests);
    }
}

fn to_the_same_worker_is_one_plain_copy(run: &Run) {
    let (mut worker, data) = (worker(run), pattern(1, 4 << 20));
    let address = worker.address().to_bytes();
    let endpoint = connect(&mut worker, &address);
    forbid_cross_memory_attach();
    for room in [data.len(), 1 << 20] {
        let (send, receive) = (worker.tag_send(endpoint, 1, data.clone()), worker.tag_recv(1, vec![0; room]));
        assert_bytes(&bytes_of(finish(&mut worker, receive).buffer), &data[..room], room);
        finish(&mut worker, send).result.unwrap();
    }
    assert_eq!(sent_by(&worker, |protocol| protocol == Protocol::Pull), 2);
}

/// The two connect to each other at the same moment, too.
fn both_ways_at_once(run: &Run) {
    let mut pair = Pair::new(run);
    let (sizes, addresses) = (pair.sizes(Heap), [&pair.sender, &pair.receiver].map(|side| side.address().to_bytes()));
    let forth = post_all(&mut pair.sender, &addresses[1], Heap, &sizes);
    let back = post_all(&mut pair.receiver, &addresses[0], Heap, &sizes);
    pair.until("every request", |pair| {
        forth.iter().all(|(_, request)| pair.sender.is_finished(request))
            && back.iter().all(|(_, request)| pair.receiver.is_finished(request))
    });
    check_all(&mut pair.sender, forth);
    check_all(&mut pair.receiver, back);
    pair.assert_clean();
}

/// A burst may be coalesced, but a send that is reported as finished has left.
fn finished_send_needs_no_further_call(run: &Run) {
    let mut pair = Pair::new(run);
    for burst in [1, 2, 10, 100] {
        let sends: Vec<_> = (0..burst).map(|tag| pair.sender.tag_send(pair.endpoint, tag, pattern(tag, 20))).collect();
        sends.into_iter().for_each(|send| pair.sent(send).result.unwrap());
        for tag in 0..burst {
            let receive = pair.receiver.tag_recv(Selector::ANY, vec![0; 20]);
            assert_bytes(&bytes_of(finish(&mut pair.receiver, receive).buffer), &pattern(tag, 20), tag);
        }
    }
}

fn across_processes(run: &Run, kinds: &[Kind]) {
    let exchange = |worker: &mut Worker, peer: &[u8]| {
        for &kind in kinds {
            let requests = post_all(worker, peer, kind, &Pair::new(run).sizes(kind));
            check_all(worker, requests);
        }
    };
    let role = run.role("peer", |run, parent| {
        let mut worker = worker(run);
        parent.send(&worker.address().to_bytes());
        exchange(&mut worker, &parent.receive(&mut ()));
        parent.receive(&mut worker);
    });
    let (mut worker, mut peer) = (worker(run), role.spawn());
    peer.send(&worker.address().to_bytes());
    exchange(&mut worker, &peer.receive(&mut ()));
    peer.send(b"done");
    peer.finish(&mut worker);
}

/// A filter refuses cross-memory attach in both processes: from the start, or once it has been used and further
/// messages have been announced.
fn without_attach(run: &Run, in_mid_transfer: bool) {
    const SIZES: [usize; 3] = [8, 16 << 10, 8 << 20];
    let role = run.role("sender", |run, parent| {
        if !in_mid_transfer {
            forbid_cross_memory_attach();
        }
        let mut worker = worker(run);
        let endpoint = connect(&mut worker, &parent.receive(&mut ()));
        for round in 0..3 {
            let pulled = sent_by(&worker, |protocol| protocol == Protocol::Pull);
            let sends = SIZES.map(|len| worker.tag_send(endpoint, len as u64, pattern(round, len)));
            if round == 1 {
                forbid_cross_memory_attach();
            }
            sends.into_iter().for_each(|send| finish(&mut worker, send).result.unwrap());
            if round > 0 || !in_mid_transfer {
                assert_eq!(sent_by(&worker, |protocol| protocol == Protocol::Pull), pulled, "the filter had no effect");
            }
        }
        let close = worker.close(endpoint);
        finish(&mut worker, close).result.unwrap();
    });
    let sender = role.spawn();
    if !in_mid_transfer {
        forbid_cross_memory_attach();
    }
    let mut worker = worker(run);
    sender.send(&worker.address().to_bytes());
    for round in 0..3 {
        if round == 1 {
            worker.until("the long message's announcement", |worker| worker.tag_probe(SIZES[2] as u64).is_some());
            forbid_cross_memory_attach();
        }
        for len in SIZES {
            let receive = worker.tag_recv(len as u64, vec![0; len]);
            assert_bytes(
                &bytes_of(finish(&mut worker, receive).into_result().unwrap().buffer),
                &pattern(round, len),
                len,
            );
        }
    }
    sender.finish(&mut worker);
}
