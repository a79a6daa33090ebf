//! A wrong address, key, length, alignment, id or setting gives a typed error that names the cause, and the worker goes on.

use std::sync::Arc;

use ucp::ErrorKind::{
    AccessDenied, InvalidArgument, InvalidKey, InvalidSetting, Misaligned, OutOfBounds, TooLarge, Unreachable,
};
use ucp::{Access, Atomic, Context, RemoteKey, Result, Transport};

use super::fixture::{Memory, Pair, bytes_of, contents, inbox, worker};
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};
use crate::transport::bad_input::{OUTSIDE, assert_names_both_versions};

suites! {
    ucp_err_test {
        range_outside_the_region,
        long_transfer_one_past_the_end,
        misaligned_word,
        missing_rights,
        revoked_region,
        errors_reach_queued_operations,
        bad_key,
        address_with_no_common_transport,
        departed_worker_is_unreachable,
        closed_or_foreign_endpoint,
        spent_or_foreign_request,
        header_past_its_limit,
        am_id_without_a_handler,
        shared_buffer_as_destination,
        settings_that_leave_no_transport,
    }
}

const LEN: usize = 64;

/// The error of a put may come from the request or from the next flush. The buffer comes back either way.
fn put(pair: &mut Pair, len: usize, key: &RemoteKey, offset: u64) -> Result<()> {
    let outcome = pair.call(|to, endpoint| to.put(endpoint, vec![0xFF; len], key, offset));
    assert_eq!(outcome.buffer.len(), len);
    outcome.result.and(pair.flush())
}

fn get(pair: &mut Pair, len: usize, key: &RemoteKey, offset: u64) -> Result<()> {
    let outcome = pair.call(|to, endpoint| to.get(endpoint, vec![0xFF; len], key, offset));
    assert_bytes(&bytes_of(outcome.buffer), &vec![0xFF; len], "the destination of a refused get");
    outcome.result
}

/// The outcomes of a posted and of a fetching atomic.
fn atomics(pair: &mut Pair, atomic: Atomic, key: &RemoteKey, offset: u64) -> [Result<()>; 2] {
    let posted = pair.call(|to, endpoint| to.atomic_post(endpoint, atomic, key, offset)).result.and(pair.flush());
    [posted, pair.call(|to, endpoint| to.atomic_fetch(endpoint, atomic, key, offset)).result]
}

/// Runs `misuse` against a region of each kind, which must be unchanged afterwards, with the endpoint working.
fn harmless(run: &Run, len: usize, access: Access, misuse: impl Fn(&mut Pair, &RemoteKey)) {
    let mut pair = Pair::new(run);
    for memory in Memory::BOTH {
        let (region, key) = pair.expose(memory, &pattern(1, len), access);
        misuse(&mut pair, &key);
        pair.flush().unwrap();
        pair.assert_works();
        assert_bytes(&contents(&region), &pattern(1, len), format_args!("{memory:?} memory"));
    }
    pair.assert_clean();
}

fn range_outside_the_region(run: &Run) {
    harmless(run, LEN, Access::all(), |pair, key| {
        for (offset, len) in OUTSIDE {
            let immediate = pair.retry(|to, endpoint| to.try_put(endpoint, &vec![0xFF; len], key, offset));
            for result in [immediate, put(pair, len, key, offset), get(pair, len, key, offset)] {
                assert_error(result, OutOfBounds, &format!("offset {offset}"));
            }
        }
        for offset in [LEN as u64, 1 << 32, u64::MAX - 7] {
            let results = [Atomic::add(1u32), Atomic::add(1u64)].map(|atomic| atomics(pair, atomic, key, offset));
            results
                .into_iter()
                .flatten()
                .for_each(|result| assert_error(result, OutOfBounds, &format!("offset {offset}")));
        }
    });
}

/// Not even the frames that would fit are moved.
fn long_transfer_one_past_the_end(run: &Run) {
    harmless(run, 1 << 20, Access::all(), |pair, key| {
        assert_error(put(pair, 1 << 20, key, 1), OutOfBounds, "1048576");
        assert_error(get(pair, 1 << 20, key, 1), OutOfBounds, "1048576");
    });
}

fn misaligned_word(run: &Run) {
    harmless(run, LEN, Access::all(), |pair, key| {
        for atomic in [Atomic::add(1u32), Atomic::add(1u64)] {
            for offset in 1..atomic.size() as u64 {
                let cause = format!("offset {offset}");
                atomics(pair, atomic, key, offset)
                    .into_iter()
                    .for_each(|result| assert_error(result, Misaligned, &cause));
            }
        }
    });
}

fn missing_rights(run: &Run) {
    harmless(run, LEN, Access::READ, |pair, key| {
        assert_error(put(pair, 8, key, 0), AccessDenied, "WRITE");
        atomics(pair, Atomic::add(1u64), key, 0)
            .into_iter()
            .for_each(|result| assert_error(result, AccessDenied, "ATOMIC"));
    });
    harmless(run, LEN, !Access::READ, |pair, key| assert_error(get(pair, 8, key, 0), AccessDenied, "READ"));
}

fn revoked_region(run: &Run) {
    const LONG: usize = 600_000;
    type Misuse = fn(&mut Pair, &RemoteKey) -> Vec<Result<()>>;
    let misuses: [Misuse; 5] = [
        |pair, key| vec![put(pair, 8, key, 0)],
        |pair, key| vec![put(pair, LONG, key, 0)],
        |pair, key| vec![get(pair, 8, key, 0)],
        |pair, key| vec![get(pair, LONG, key, 0)],
        |pair, key| atomics(pair, Atomic::add(1u64), key, 0).into(),
    ];
    for (memory, misuse) in Memory::BOTH.into_iter().flat_map(|memory| misuses.map(|misuse| (memory, misuse))) {
        let mut pair = Pair::new(run);
        let (region, key) = pair.expose(memory, &pattern(1, LONG), Access::all());
        region.revoke();
        for result in misuse(&mut pair, &key) {
            // On verbs the device refuses, and may fail the endpoint.
            if run.transport == Transport::Verbs && result.is_err() {
                pair = Pair::of(worker(run), pair.receiver);
            } else {
                assert_error(result, InvalidKey, "");
            }
        }
        pair.flush().unwrap();
        pair.assert_works();
        assert_bytes(&contents(&region), &pattern(1, LONG), format_args!("{memory:?} memory"));
    }
}

/// Bad operations wait in the queue among good ones, and only they fail.
fn errors_reach_queued_operations(run: &Run) {
    const LONG: usize = 8 << 20;
    let mut pair = Pair::new(run);
    let (region, key) = pair.expose(Memory::Registered, &vec![0; LONG + 8], Access::all());
    let (sender, endpoint, end) = (&mut pair.sender, pair.endpoint, LONG as u64);
    let requests = [
        (sender.put(endpoint, pattern(1, LONG), &key, 0), None),
        (sender.put(endpoint, vec![1; 9], &key, end), Some(OutOfBounds)),
        (sender.atomic_post(endpoint, Atomic::add(1u64), &key, 4), Some(Misaligned)),
        (sender.atomic_post(endpoint, Atomic::add(5u64), &key, end), None),
        (sender.atomic_fetch(endpoint, Atomic::add(1u64), &key, end + 8), Some(OutOfBounds)),
        (sender.get(endpoint, vec![0; 8], &key, u64::MAX), Some(OutOfBounds)),
        (sender.flush(endpoint), None),
    ];
    for (number, (request, error)) in requests.into_iter().enumerate() {
        assert_eq!(pair.sent(request).result.err().map(|error| error.kind()), error, "operation {number}");
    }
    assert_bytes(&contents(&region), &[pattern(1, LONG), 5u64.to_ne_bytes().into()].concat(), "the region");
}

fn bad_key(run: &Run) {
    let (mut pair, mut other) = (Pair::new(run), Pair::new(run));
    let (own, _) = pair.expose(Memory::Allocated, &[0; LEN], Access::all());
    let (packed, endpoint) = (own.pack_key(), pair.endpoint);
    (0..packed.len())
        .for_each(|len| assert_error(pair.sender.unpack_key(endpoint, &packed[..len]), InvalidKey, "short"));
    assert_names_both_versions(packed, InvalidKey, |bytes| pair.sender.unpack_key(endpoint, bytes));
    for memory in Memory::BOTH {
        let (region, key) = other.expose(memory, &[0; LEN], Access::all());
        assert_error(pair.sender.unpack_key(endpoint, &region.pack_key()), InvalidKey, "peer");
        assert_error(put(&mut pair, 8, &key, 0), InvalidKey, "peer");
        assert_bytes(&contents(&region), &[0; LEN], "the other peer's region");
    }
    pair.assert_works();
}

fn address_with_no_common_transport(run: &Run) {
    let mut pair = Pair::new(run);
    let stranger = worker(&run.with("UCX_TLS", if run.transport == Transport::Shm { "self" } else { "shm" }));
    assert_error(pair.sender.connect(&stranger.address()), Unreachable, "UCX_TLS");
    pair.assert_works();
}

fn departed_worker_is_unreachable(run: &Run) {
    let mut pair = Pair::new(run);
    let departed = pair.sender.connect(&worker(run).address()).unwrap();
    let outcome = pair.call(|to, _| to.tag_send_sync(departed, 1, pattern(1, 100)));
    assert_error(outcome.result, Unreachable, "");
    assert_bytes(&bytes_of(outcome.buffer), &pattern(1, 100), "the source, handed back");
    assert_error(pair.sender.status(departed), Unreachable, "");
    pair.assert_works();
}

fn closed_or_foreign_endpoint(run: &Run) {
    let (mut pair, other) = (Pair::new(run), worker(run));
    let (_region, key) = pair.expose(Memory::Allocated, &[0; LEN], Access::all());
    let (closed, foreign) = (pair.sender.connect(&other.address()).unwrap(), pair.back());
    pair.call(|to, _| to.close(closed)).result.unwrap();
    for stale in [closed, foreign] {
        let sender = &mut pair.sender;
        let requests = [
            sender.tag_send(stale, 1, vec![0; 8]),
            sender.tag_recv(ucp::Selector::ANY.sent_by(stale), vec![0; 8]),
            sender.am_send(stale, 1, &[], vec![0; 8]),
            sender.put(stale, vec![0; 8], &key, 0),
            sender.atomic_fetch(stale, Atomic::add(1u64), &key, 0),
            sender.flush(stale),
            sender.close(stale),
        ];
        for result in [sender.try_tag_send(stale, 1, b"short"), sender.fence(stale), sender.status(stale)] {
            assert_error(result, InvalidArgument, "endpoint");
        }
        requests.into_iter().for_each(|request| assert_error(pair.sent(request).result, InvalidArgument, "endpoint"));
    }
    pair.assert_works();
}

fn spent_or_foreign_request(run: &Run) {
    let mut pair = Pair::new(run);
    let mut receive = pair.receiver.tag_recv(1, vec![0; 2]);
    assert_error(pair.sender.test(&mut receive).unwrap().result, InvalidArgument, "another worker");
    pair.retry(|to, endpoint| to.try_tag_send(endpoint, 1, b"ok")).unwrap();
    assert_eq!(bytes_of(pair.wait_for("the message", |pair| pair.receiver.test(&mut receive)).buffer), b"ok");
    assert_error(pair.receiver.test(&mut receive).unwrap().result, InvalidArgument, "already");
}

fn header_past_its_limit(run: &Run) {
    let mut pair = Pair::new(run);
    let (inbox, limit) = (inbox(&mut pair.receiver, 1), pair.sender.max_am_header());
    let outcome = pair.call(|to, endpoint| to.am_send(endpoint, 1, &vec![0; limit + 1], b"data".to_vec()));
    assert_error(outcome.result, TooLarge, &limit.to_string());
    assert_eq!(bytes_of(outcome.buffer), b"data");
    assert_error(pair.sender.try_am_send(pair.endpoint, 1, &vec![0; limit + 1], &[]), TooLarge, &limit.to_string());
    pair.assert_works();
    assert!(inbox.try_recv().is_err());
}

/// Only the receiver can know, so it counts the message, and the sender finishes.
fn am_id_without_a_handler(run: &Run) {
    let mut pair = Pair::new(&run.with("UCX_LOG_LEVEL", "error"));
    for len in [0, 8, 100_000, 1 << 20] {
        pair.call(|to, endpoint| to.am_send(endpoint, 404, b"head", vec![0; len])).result.unwrap();
    }
    pair.assert_works();
    assert_eq!(pair.receiver.stats().unhandled_messages, 4);
    pair.assert_clean();
}

fn shared_buffer_as_destination(run: &Run) {
    let mut pair = Pair::new(run);
    for len in [8, 1 << 20] {
        let shared: Arc<[u8]> = vec![7; len].into();
        for memory in Memory::BOTH {
            let (_region, key) = pair.expose(memory, &vec![0; len], Access::READ);
            assert_error(
                pair.call(|to, endpoint| to.get(endpoint, shared.clone(), &key, 0)).result,
                InvalidArgument,
                "shared",
            );
        }
        // The message is not lost to the receive that cannot take it.
        let (refused, receive) = (pair.receiver.tag_recv(1, shared.clone()), pair.receiver.tag_recv(1, vec![0; len]));
        pair.call(|to, endpoint| to.tag_send(endpoint, 1, pattern(1, len))).result.unwrap();
        assert_error(pair.received(refused).result, InvalidArgument, "shared");
        assert_bytes(&bytes_of(pair.received(receive).buffer), &pattern(1, len), "the message");
        assert_bytes(&shared, &vec![7; len], "the shared buffer");
    }
    pair.assert_works();
}

fn settings_that_leave_no_transport(run: &Run) {
    let settings = run.with("UCX_TLS", "tcp").with("UCX_NET_DEVICES", "nonesuch0").settings();
    assert_error(Context::new(settings), InvalidSetting, "nonesuch0");
}
