//! The life of an endpoint: connecting, closing, and the peer's end.

use std::collections::HashSet;

use uct::{Access, Atomic, Error, ErrorKind, Event, Operations, Token, limits};

use super::fixture::{Initiates, Initiator, Memory, Node, Pair, numbered};
use super::rma::Form::Short;
use crate::harness::{Driven, Run, Waiter, assert_bytes, assert_error, pattern, suites};

suites! {
    uct_ep_test {
        introduction_and_id_reach_the_peer,
        peers_connect_to_each_other_at_once,
        close_delivers_what_was_sent = |run| end_after_sending(run, |mut sender| {
            sender.node.interface.close(sender.endpoint).unwrap();
            Some(sender)
        }),
        drop_delivers_what_was_sent = |run| end_after_sending(run, |_| None),
        abort_is_seen_as_failure,
        close_cancels_unanswered_operations,
        handler_closes_its_endpoint,
        connect_and_close_cycles_leak_no_descriptor,
        #[on(TCP)] address_family_is_the_one_chosen,
    }
    uct_peer_failure_test {
        departed_interface_is_unreachable,
        #[on(PROCESSES)] killed_peer_fails_only_its_own_operations,
    }
}

#[track_caller]
fn end_of(node: &mut Node) -> Error {
    node.wait_for("an endpoint's end", |node| node.log.ended.values().next().cloned())
}

fn introduction_and_id_reach_the_peer(run: &Run) {
    let mut nodes = [Node::new(run, false), Node::new(run, false)];
    for len in [0, 1, 1000, limits::INTRODUCTION] {
        let address = nodes[1].interface.address();
        nodes[0].interface.connect(&address, &pattern(1, len)).unwrap();
        let (_, peer, introduction) = nodes.wait_for("the connection", |nodes| nodes[1].log.accepted.pop());
        assert_eq!(peer, nodes[0].interface.address().id());
        assert_bytes(&introduction, &pattern(1, len), "the introduction");
    }
}

fn peers_connect_to_each_other_at_once(run: &Run) {
    let (one, other) = (Node::new(run, false), Node::new(run, false));
    let addresses = (one.address(), other.address());
    let mut sides = [one.connect(&addresses.1), other.connect(&addresses.0)];
    for side in &mut sides {
        (0..20).for_each(|number| _ = Short.send(side, 0, &numbered(number, 16), false).unwrap());
    }
    sides.until("both sides' messages", |sides| sides.iter().all(|side| side.node.log.messages.len() == 20));
    for (number, message) in sides.iter().flat_map(|side| (0..).zip(&side.node.log.messages)) {
        assert_bytes(&message.bytes, &numbered(number, 16), number);
    }
}

fn end_after_sending(run: &Run, end: fn(Initiator) -> Option<Initiator>) {
    let mut pair = Pair::new(run);
    let (count, len) = (pair.fill(), pair.filler_len());
    let Pair { sender, mut receiver } = pair;
    let _kept = end(sender);
    assert_eq!(end_of(&mut receiver).kind(), ErrorKind::PeerClosed);
    assert_eq!(receiver.log.messages.len() as u64, count);
    (0..)
        .zip(receiver.log.messages)
        .for_each(|(number, message)| assert_bytes(&message.bytes, &numbered(number, len), number));
}

fn abort_is_seen_as_failure(run: &Run) {
    let mut pair = Pair::new(run);
    pair.assert_works();
    let back = pair.back();
    pair.receiver.interface.abort(back).unwrap();
    assert_eq!(end_of(&mut pair.sender.node).kind(), ErrorKind::PeerFailed);
    assert_error(pair.sender.node.interface.status(pair.sender.endpoint), ErrorKind::PeerFailed, "");
    assert_error(Short.send(&mut pair, 0, &[0; 8], false), ErrorKind::PeerFailed, "");
    assert_error(pair.flush(), ErrorKind::PeerFailed, "");
    pair.sender.node.interface.close(pair.sender.endpoint).unwrap();
}

/// Starts operations that need an answer. On a device that answers by itself, they may succeed.
fn start_unanswered(sender: &mut Initiator, packed_key: &[u8]) -> Vec<Token> {
    let (key, span) = (sender.key(packed_key), sender.node.span(&[0; 8]));
    let fetch = sender.start(|to, endpoint, token| to.atomic_fetch(endpoint, Atomic::add(1u64), &key, 0, token));
    let get = sender.start(|to, endpoint, token| to.get_zcopy(endpoint, &span, &key, 0, token));
    vec![fetch.unwrap(), get.unwrap(), sender.start(Operations::flush).unwrap()]
}

#[track_caller]
fn assert_ended_with(run: &Run, sender: &mut Initiator, tokens: Vec<Token>, kind: ErrorKind) {
    for result in tokens.into_iter().map(|token| sender.finish(token)) {
        if result.is_err() || run.transport != uct::Transport::Verbs {
            assert_error(result, kind, "");
        }
    }
}

fn close_cancels_unanswered_operations(run: &Run) {
    let mut pair = Pair::new(run);
    pair.assert_works();
    let (region, _) = pair.expose(Memory::Registered, &[0; 8], Access::all());
    let tokens = start_unanswered(&mut pair.sender, &region.pack_key());
    pair.sender.node.interface.close(pair.sender.endpoint).unwrap();
    assert_ended_with(run, &mut pair.sender, tokens, ErrorKind::Cancelled);
    // The answers that the target still sends must not be reported.
    pair.until("the target's end", |pair| !pair.receiver.log.ended.is_empty());
    pair.settle();
}

fn handler_closes_its_endpoint(run: &Run) {
    let mut pair = Pair::new(run);
    pair.fill();
    let (expected, mut handled, mut waiter) = (numbered(0, pair.filler_len()), 0, Waiter::new("the close"));
    while pair.sender.node.log.ended.is_empty() {
        let work = pair.receiver.interface.progress(|to, event| {
            let Event::Message { endpoint, bytes, .. } = event else { return };
            to.close(endpoint).unwrap();
            assert_bytes(bytes, &expected, "the message, after its endpoint was closed");
            handled += 1;
        });
        waiter.round(work + pair.sender.node.step());
    }
    assert_eq!(handled, 1);
}

/// What this process's descriptors refer to.
fn descriptors() -> Vec<String> {
    let links = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.ok()?.path().read_link().ok());
    links.map(|link| link.display().to_string()).collect()
}

fn connect_and_close_cycles_leak_no_descriptor(run: &Run) {
    let mut pair = Pair::new(run);
    pair.assert_works();
    let (address, before) = (pair.receiver.interface.address(), descriptors().len());
    for _ in 0..run.count(100) {
        pair.sender.endpoint = pair.sender.node.interface.connect(&address, &[]).unwrap();
        pair.assert_works();
        pair.sender.node.interface.close(pair.sender.endpoint).unwrap();
        let ended = pair.wait_for("the end", |pair| pair.receiver.log.ended.drain().next());
        pair.receiver.interface.close(ended.0).unwrap();
    }
    pair.until("the descriptors to be closed", |_| descriptors().len() <= before);
}

fn address_family_is_the_one_chosen(run: &Run) {
    for (run, table) in [(run.with("UCX_TCP_AF_PRIO", "inet"), "tcp"), (run.over_ipv6(), "tcp6")] {
        let before: HashSet<_> = descriptors().into_iter().collect();
        let mut pair = Pair::new(&run);
        pair.assert_works();
        let ours: HashSet<_> = descriptors().into_iter().filter(|link| !before.contains(link)).collect();
        // The kernel's table may leave out a row while it changes.
        pair.until(&format!("the connection to show in /proc/net/{table}"), |_| {
            let rows = std::fs::read_to_string(format!("/proc/net/{table}")).unwrap();
            let mut rows = rows.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
            rows.any(|row| row[3] == "01" && ours.contains(&format!("socket:[{}]", row[9])))
        });
    }
}

fn departed_interface_is_unreachable(run: &Run) {
    let mut pair = Pair::new(run);
    let address = Node::new(run, false).interface.address();
    let node = &mut pair.sender.node;
    let error = node.interface.connect(&address, &[]).map_or_else(|error| error, |_| end_of(node));
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    pair.assert_works();
}

fn killed_peer_fails_only_its_own_operations(run: &Run) {
    let role = run.role("victim", |run, parent| {
        let mut node = Node::new(run, false);
        let region = Memory::Registered.region(node.interface.domain(), &[0; 8], Access::all());
        parent.send(&node.address());
        node.until("the parent", |node| !node.log.messages.is_empty());
        parent.send(&region.pack_key());
        parent.receive(&mut ());
    });
    let (Pair { sender, receiver }, mut victim) = (Pair::new(run), role.spawn());
    let (survivor, mut sender) = (sender.endpoint, sender.node.connect(&victim.receive(&mut ())));
    Short.send(&mut sender, 0, &[0; 8], false).unwrap();
    let packed_key = victim.receive(&mut sender);
    let tokens = start_unanswered(&mut sender, &packed_key);
    drop(victim);
    assert_eq!(end_of(&mut sender.node).kind(), ErrorKind::PeerFailed);
    assert_ended_with(run, &mut sender, tokens, ErrorKind::PeerFailed);
    assert!(sender.node.log.ended.keys().eq([&sender.endpoint]));
    sender.endpoint = survivor;
    Pair { sender, receiver }.assert_works();
}
