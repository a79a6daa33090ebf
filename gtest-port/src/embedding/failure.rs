//! Peers in other processes that end: in good order, or killed.

use ucp::{Access, Address, Buffer, Endpoint, ErrorKind, Selector, Worker};

use super::sides::*;
use crate::harness::{Channel, Child, Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_failure_test {
        #[on(PROCESSES)] close_and_exit_by_address = |run| close_and_exit(run, false),
        #[on(PROCESSES)] close_and_exit_at_a_listener = |run| close_and_exit(run, true),
        #[on(PROCESSES)] death_ends_only_that_peers_operations,
        #[on(PROCESSES)] sender_dies_after_announcing = |run| sender_dies(run, "auto", false),
        // These two stop a rendezvous halfway, and an RDMA device would finish it alone.
        #[on(SOCKETS)] sender_dies_mid_rendezvous = |run| sender_dies(&run.with("RUCX_SHM_CMA", "n"), "auto", true),
        #[on(PROCESSES)] sender_dies_after_its_first_fragments = |run| sender_dies(run, "inf", true),
        #[on(SOCKETS)] receiver_dies_mid_rendezvous,
        #[on(PROCESSES)] finished_sends_outlive_their_sender,
        #[on(PROCESSES)] dead_peers_address_is_unreachable,
        #[on(PROCESSES)] kills_at_random_moments,
    }
}

/// More than rings and socket buffers hold.
const HUGE: usize = 32 << 20;

/// The child's half of [`greet`].
fn answer(run: &Run, channel: &Channel) -> (Worker, Endpoint) {
    let mut child = worker(run);
    let endpoint = connect(&mut child, &channel.receive(&mut ()));
    channel.send(&child.address().to_bytes());
    let hello = child.tag_send_sync(endpoint, 0, Buffer::empty());
    alone(&mut child, hello).result.unwrap();
    (child, endpoint)
}

/// Swaps addresses with a child, and waits until it has connected.
fn greet(parent: &mut Worker, child: &mut Child) -> Endpoint {
    child.send(&parent.address().to_bytes());
    let address = child.receive(parent);
    let endpoint = connect(parent, &address);
    receive_alone(parent, 0);
    endpoint
}

/// Tells the parent, and makes no more progress.
fn stall(channel: &Channel) {
    channel.send(b"stalled");
    channel.receive(&mut ());
}

#[track_caller]
fn assert_end(parent: &mut Worker, endpoint: Endpoint, kind: ErrorKind) {
    let (ended, error) = parent.wait_for("the peer's end", |parent| parent.next_ended());
    assert_eq!((ended, error.kind()), (endpoint, kind), "{error}");
    assert_eq!(parent.status(endpoint), Err(error));
}

/// The sender runs no destructor, and leaves data unread. The receiver starts only when all sends are posted.
fn close_and_exit(run: &Run, at_listener: bool) {
    let sender = run.role("sender", |run, channel| {
        let (mut sender, endpoint) = if at_listener {
            let (mut sender, at) = (worker(run), String::from_utf8(channel.receive(&mut ())).unwrap());
            let endpoint = sender.connect_to(&*at, &[]).unwrap();
            (sender, endpoint)
        } else {
            answer(run, &channel)
        };
        (0..1000).for_each(|tag| drop(sender.tag_send(endpoint, tag, pattern(tag, 1000))));
        let close = sender.close(endpoint);
        channel.send(b"posted");
        alone(&mut sender, close).result.unwrap();
        std::process::exit(0);
    });
    let (mut receiver, mut sender) = (worker(run), sender.spawn());
    let endpoint = if at_listener {
        let listener = receiver.listen(LOOPBACK).unwrap();
        sender.send(listener.local_address().to_string().as_bytes());
        receiver.accept(next_request(&listener)).unwrap()
    } else {
        greet(&mut receiver, &mut sender)
    };
    sender.receive(&mut ());
    for tag in 0..1000 {
        _ = receiver.try_am_send(endpoint, 1, &[], &[0; 100]);
        assert_bytes(&receive_alone(&mut receiver, Selector::ANY.sent_by(endpoint)), &pattern(tag, 1000), tag);
    }
    sender.finish(&mut receiver);
    assert_end(&mut receiver, endpoint, ErrorKind::PeerClosed);
}

fn death_ends_only_that_peers_operations(run: &Run) {
    let victim = run.role("victim", |run, channel| {
        let (victim, _) = answer(run, &channel);
        let region = victim.context().register(vec![0; HUGE], Access::all()).unwrap();
        channel.send(&region.pack_key());
        channel.receive(&mut ());
    });
    // By cross-memory attach, puts and gets would not wait for the victim.
    let (mut sides, mut victim) = (Sides::new(&run.with("RUCX_SHM_CMA", "n")), victim.spawn());
    let to = greet(&mut sides.near, &mut victim);
    let key = victim.receive(&mut sides);
    let (bystander, near) = (sides.send(1, LARGE), &mut sides.near);
    let (key, open) = (near.unpack_key(to, &key).unwrap(), near.tag_recv(7, vec![0; 8]));
    let doomed = [
        (near.tag_send(to, 1, vec![0; LARGE]), LARGE),
        (near.tag_send_sync(to, 1, vec![0; 8]), 8),
        (near.am_send(to, 1, b"header", vec![0; LARGE]), LARGE),
        (near.tag_recv(Selector::ANY.sent_by(to), vec![0; 9]), 9),
        (near.stream_send(to, vec![0; HUGE]), HUGE),
        (near.stream_recv(to, vec![0; 10]), 10),
    ];
    // A device serves these without its worker.
    let one_sided = (run.transport != ucp::Transport::Verbs).then(|| {
        [(near.get(to, vec![0; 11], &key, 0), 11), (near.put(to, vec![0; HUGE], &key, 0), HUGE), (near.flush(to), 0)]
    });
    sides.settle();
    drop(victim);
    for (request, len) in doomed.into_iter().chain(one_sided.into_iter().flatten()) {
        let outcome = sides.near_outcome(request);
        assert_error(outcome.result, ErrorKind::PeerFailed, "");
        assert_eq!(outcome.buffer.len(), len);
    }
    assert_end(&mut sides.near, to, ErrorKind::PeerFailed);
    assert_error(sides.near.try_tag_send(to, 1, b"late"), ErrorKind::PeerFailed, "");
    let close = sides.near.close(to);
    assert_error(sides.near_outcome(close).result, ErrorKind::PeerFailed, "");
    sides.expect(1, 1, LARGE);
    sides.far.tag_send_blocking(sides.back, 7, b"alive").unwrap();
    assert_eq!(bytes(sides.near_outcome(open)), b"alive");
    sides.finish([bystander]);
    sides.assert_clean();
}

/// With `matched`, the receive has begun by then.
fn sender_dies(run: &Run, threshold: &str, matched: bool) {
    let run = run.with("UCX_RNDV_THRESH", threshold).with("RUCX_UNEXPECTED_BUDGET", "1G");
    let sender = run.role("sender", |run, channel| {
        let (mut sender, endpoint) = answer(run, &channel);
        let _send = sender.tag_send(endpoint, 1, vec![1; HUGE]);
        // One round moves only a part of it.
        let sent = |sender: &mut Worker, protocol| sender.stats().transports[0].sent(protocol).bytes > 0;
        let begun =
            |sender: &mut Worker| sent(sender, ucp::Protocol::Pipeline) || sent(sender, ucp::Protocol::Fragmented);
        if matched {
            sender.until("the data to begin", begun);
        }
        sender.transmit();
        stall(&channel);
    });
    let (mut sides, mut sender) = (Sides::new(&run), sender.spawn());
    let from = greet(&mut sides.far, &mut sender);
    assert_eq!(sides.await_arrival(1).len, HUGE);
    let early = matched.then(|| sides.far.tag_recv(1, vec![0; HUGE]));
    sender.receive(&mut sides);
    drop(sender);
    let (first, second) =
        (early.unwrap_or_else(|| sides.far.tag_recv(1, vec![0; HUGE])), sides.far.tag_recv(1, any_size()));
    let outcome = sides.far_outcome(first);
    assert_error(outcome.result, ErrorKind::PeerFailed, "");
    assert_eq!((outcome.buffer.len(), outcome.source), (HUGE, Some(from)));
    assert_end(&mut sides.far, from, ErrorKind::PeerFailed);
    let send = sides.send(1, LARGE);
    sides.expect_from(second, 1, LARGE);
    sides.finish([send]);
    sides.assert_clean();
}

fn receiver_dies_mid_rendezvous(run: &Run) {
    let run = run.with("RUCX_SHM_CMA", "n");
    let receiver = run.role("receiver", |run, channel| {
        let (mut receiver, _) = answer(run, &channel);
        let region = receiver.context().register(vec![0; HUGE], Access::all()).unwrap();
        let _receive = receiver.tag_recv(1, region.span(..).unwrap());
        receiver.until("the first bytes", |_| region.atomic(0, ucp::Atomic::add(0u64)) != Ok(0));
        stall(&channel);
    });
    let (mut sides, mut receiver) = (Sides::new(&run), receiver.spawn());
    let to = greet(&mut sides.near, &mut receiver);
    let send = sides.near.tag_send(to, 1, vec![1; HUGE]);
    receiver.receive(&mut sides);
    drop(receiver);
    let outcome = sides.near_outcome(send);
    assert_error(outcome.result, ErrorKind::PeerFailed, "");
    assert_eq!(outcome.buffer.len(), HUGE);
    sides.assert_clean();
}

fn finished_sends_outlive_their_sender(run: &Run) {
    let sender = run.role("sender", |run, channel| {
        let (mut sender, endpoint) = answer(run, &channel);
        (1..20).for_each(|tag| sender.tag_send_blocking(endpoint, tag, &pattern(tag, 100)).unwrap());
        let send = sender.stream_send(endpoint, b"unfinished".to_vec());
        alone(&mut sender, send).result.unwrap();
        // A device reads a posted send from its process, which must live until then. A get's answer shows that it has,
        // and needs no call by the receiver.
        let key = sender.unpack_key(endpoint, &channel.receive(&mut ())).unwrap();
        if run.transport == ucp::Transport::Verbs {
            let get = sender.get(endpoint, vec![0; 8], &key, 0);
            alone(&mut sender, get).result.unwrap();
        }
        stall(&channel);
    });
    let (mut receiver, mut sender) = (worker(run), sender.spawn());
    let from = greet(&mut receiver, &mut sender);
    let region = receiver.context().register(vec![0; 8], Access::READ).unwrap();
    sender.send(&region.pack_key());
    sender.receive(&mut ());
    drop(sender);
    assert_end(&mut receiver, from, ErrorKind::PeerFailed);
    (1..20).for_each(|tag| assert_eq!(receive_alone(&mut receiver, Selector::ANY.sent_by(from)), pattern(tag, 100)));
    let read = receiver.stream_recv(from, vec![0; 64]);
    assert_eq!(bytes(alone(&mut receiver, read)), b"unfinished");
    for request in [receiver.stream_recv(from, vec![0; 64]), receiver.tag_recv(Selector::ANY.sent_by(from), vec![0; 8])]
    {
        assert_error(alone(&mut receiver, request).result, ErrorKind::PeerFailed, "");
    }
}

fn dead_peers_address_is_unreachable(run: &Run) {
    let peer = run.role("peer", |run, channel| {
        let peer = worker(run);
        channel.send(&peer.address().to_bytes());
        channel.receive(&mut ());
    });
    let address = Address::from_bytes(&peer.spawn().receive(&mut ())).unwrap();
    let mut sides = Sides::new(run);
    let to = sides.near.connect(&address).unwrap();
    for request in
        [sides.near.tag_recv(Selector::ANY.sent_by(to), vec![0; 8]), sides.near.tag_send_sync(to, 1, vec![0; 8])]
    {
        assert_error(sides.near_outcome(request).result, ErrorKind::Unreachable, "");
    }
    sides.assert_clean();
}

/// Each child echoes until it is killed. What does come back is whole, and nothing is left behind.
fn kills_at_random_moments(run: &Run) {
    let echo = run.role("echo", |run, channel| {
        let (mut echo, endpoint) = answer(run, &channel);
        loop {
            let message = receive_alone(&mut echo, 1);
            drop(echo.tag_send(endpoint, 2, message));
        }
    });
    let (mut sides, mut rng) = (Sides::new(run), run.rng(0));
    let at_start = descriptors();
    for _ in 0..run.count(10) {
        let (near, mut child) = (&mut sides.near, echo.spawn());
        let to = greet(near, &mut child);
        let mut exchange = |_| {
            let len = rng.choice(SIZES).unwrap();
            (near.tag_send(to, 1, pattern(1, len)), near.tag_recv(Selector::tag(2).sent_by(to), any_size()), len)
        };
        let exchanges: Vec<_> = (0..30).map(&mut exchange).collect();
        let last = rng.usize(..30);
        near.until("some echoes", |near| near.is_finished(&exchanges[last].0));
        drop(child);
        for (send, receive, len) in exchanges {
            let (sent, echoed) = (alone(near, send), alone(near, receive));
            assert!(sent.result.is_ok() || sent.result.unwrap_err().kind() == ErrorKind::PeerFailed);
            match echoed.result {
                Ok(()) => assert_eq!(bytes(echoed), pattern(1, len)),
                failed => assert_error(failed, ErrorKind::PeerFailed, ""),
            }
        }
        assert_end(near, to, ErrorKind::PeerFailed);
        near.abort(to).unwrap();
    }
    sides.assert_clean();
    sides.until("the descriptors to return", |_| descriptors() <= at_start);
}
