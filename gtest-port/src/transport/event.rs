//! Sleeping on an interface's descriptor. No wait here has a timeout short of the deadline, so a lost wake-up fails.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use uct::{Access, Capabilities, ErrorKind};

use super::fixture::{Initiates, Initiator, Memory, Node, Pair, numbered};
use super::rma::Form::Short;
use crate::harness::{Driven, Run, Waiter, assert_bytes, assert_error, suites};

suites! {
    uct_event_test {
        message_wakes_the_receiver,
        connection_wakes_the_receiver,
        answer_wakes_the_initiator,
        room_wakes_the_sender,
        end_of_the_peer_wakes,
        idle_descriptor_falls_quiet,
        untried_send_of_a_closed_endpoint_does_not_keep_it_awake,
        arming_with_work_waiting_does_not_sleep,
        ping_pong_between_sleeping_threads,
        #[on(PROCESSES)] ping_pong_between_sleeping_processes,
        #[on(TCP)] ping_pong_ipv6 = |run| ping_pong_between_sleeping_threads(&run.over_ipv6()),
        sleeping_must_be_asked_for,
    }
}

pub fn is_readable(node: &Node, timeout: Duration) -> bool {
    let descriptor = node.interface.descriptor().unwrap();
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&timeout.try_into().unwrap())).unwrap() > 0
}

/// Makes progress until the interface is armed and its descriptor is quiet.
#[track_caller]
pub fn fall_asleep(node: &mut Node) {
    node.until("a quiet descriptor", |node| node.interface.arm().unwrap() && !is_readable(node, Duration::ZERO));
}

#[track_caller]
pub fn assert_wakes(node: &Node) {
    assert!(is_readable(node, Waiter::new("").time_left()), "the descriptor did not become readable");
}

pub fn sleepers(run: &Run) -> Pair {
    let receiver = Node::new(run, true);
    let mut pair = Pair { sender: Node::new(run, true).connect(&receiver.address()), receiver };
    pair.assert_works();
    pair
}

fn message_wakes_the_receiver(run: &Run) {
    let mut pair = sleepers(run);
    for number in 0..run.count(100) as u64 {
        fall_asleep(&mut pair.receiver);
        Short.send(&mut pair.sender, 0, &numbered(number, 16), false).unwrap();
        assert_wakes(&pair.receiver);
        assert_bytes(&pair.receive().bytes, &numbered(number, 16), number);
    }
}

fn connection_wakes_the_receiver(run: &Run) {
    let mut receiver = Node::new(run, true);
    fall_asleep(&mut receiver);
    let sender = Node::new(run, false).connect(&receiver.address());
    assert_wakes(&receiver);
    Pair { sender, receiver }.assert_works();
}

fn answer_wakes_the_initiator(run: &Run) {
    let mut pair = sleepers(run);
    let (_region, key) = pair.expose(Memory::Registered, &7u64.to_ne_bytes(), Access::ATOMIC);
    let token =
        pair.sender.start(|to, endpoint, token| to.atomic_fetch(endpoint, uct::Atomic::add(1u64), &key, 0, token));
    let token = token.unwrap();
    fall_asleep(&mut pair.sender.node);
    // A device may have answered by itself.
    if !pair.sender.node.log.finished.contains_key(&token) {
        pair.receiver.until("the initiator's descriptor", |_| is_readable(&pair.sender.node, Duration::ZERO));
    }
    assert_eq!(pair.finish(token).unwrap().value(), 7);
}

fn room_wakes_the_sender(run: &Run) {
    let mut pair = sleepers(run);
    let (sent, len) = (pair.fill(), pair.filler_len());
    let total = 3 * sent;
    let Pair { sender, receiver } = &mut pair;
    std::thread::scope(|scope| {
        scope.spawn(|| receiver.until("every message", |node| node.log.messages.len() as u64 == total));
        for number in sent..total {
            sender.start(|to, endpoint, _| to.am_zcopy(endpoint, 0, &[], &numbered(number, len), None)).unwrap();
        }
    });
    pair.receive_fillers(0..total);
}

fn end_of_the_peer_wakes(run: &Run) {
    let Pair { sender, mut receiver } = sleepers(run);
    fall_asleep(&mut receiver);
    drop(sender);
    assert_wakes(&receiver);
    receiver.until("the end", |node| !node.log.ended.is_empty());
    fall_asleep(&mut receiver);
}

/// A descriptor that stayed readable would make a sleeper spin.
fn idle_descriptor_falls_quiet(run: &Run) {
    let mut pair = sleepers(run);
    let count = pair.fill();
    pair.receive_fillers(0..count);
    for node in [&mut pair.sender.node, &mut pair.receiver] {
        let nap = Duration::from_millis(10);
        node.until("a sleep that lasts", |node| node.interface.arm().unwrap() && !is_readable(node, nap));
    }
}

fn arming_with_work_waiting_does_not_sleep(run: &Run) {
    let mut pair = sleepers(run);
    for number in 0..run.count(100) as u64 {
        Short.send(&mut pair.sender, 0, &numbered(number, 16), false).unwrap();
        if pair.receiver.interface.arm().unwrap() {
            assert_wakes(&pair.receiver);
        }
        assert_bytes(&pair.receive().bytes, &numbered(number, 16), number);
    }
}

/// One side of the exchange. The other side's messages come on an endpoint of their own.
fn ping_pong(run: &Run, mut side: Initiator, serves: bool) {
    for number in 0..run.count(2000) as u64 {
        let ball = numbered(number, 16);
        if serves {
            Short.send(&mut side, 0, &ball, true).unwrap();
        }
        assert_bytes(&side.wait_for("the ball", |side| side.node.log.messages.pop_front()).bytes, &ball, number);
        if !serves {
            Short.send(&mut side, 0, &ball, false).unwrap();
        }
    }
    // The other side may have left already.
    _ = side.call(uct::Operations::drain);
}

fn ping_pong_between_sleeping_threads(run: &Run) {
    let (one, other) = (Node::new(run, true), Node::new(run, true));
    let addresses = (one.address(), other.address());
    let (one, other) = (one.connect(&addresses.1), other.connect(&addresses.0));
    std::thread::scope(|scope| {
        scope.spawn(|| ping_pong(run, one, true));
        ping_pong(run, other, false);
    });
}

fn ping_pong_between_sleeping_processes(run: &Run) {
    let role = run.role("opponent", |run, parent| {
        let node = Node::new(run, true);
        parent.send(&node.address());
        ping_pong(run, node.connect(&parent.receive(&mut ())), false);
    });
    let (node, mut opponent) = (Node::new(run, true), role.spawn());
    opponent.send(&node.address());
    ping_pong(run, node.connect(&opponent.receive(&mut ())), true);
    opponent.finish(&mut ());
}

fn sleeping_must_be_asked_for(run: &Run) {
    let mut node = Node::new(run, false);
    assert!(!node.interface.attributes().capabilities.contains(Capabilities::WAKEUP));
    assert!(Node::new(run, true).interface.attributes().capabilities.contains(Capabilities::WAKEUP));
    assert_error(node.interface.descriptor(), ErrorKind::Unsupported, "wakeup");
    assert_error(node.interface.arm(), ErrorKind::Unsupported, "wakeup");
    assert_error(node.interface.sleep(None), ErrorKind::Unsupported, "wakeup");
    assert_error(node.interface.serve(), ErrorKind::Unsupported, "wakeup");
}

fn untried_send_of_a_closed_endpoint_does_not_keep_it_awake(run: &Run) {
    let mut pair = sleepers(run);
    let (node, endpoint) = (&mut pair.sender.node, pair.sender.endpoint);
    fall_asleep(node);
    node.interface.add_pending(endpoint, |_: &mut uct::Operations| Ok(())).unwrap();
    node.interface.abort(endpoint).unwrap();
    fall_asleep(node);
}
