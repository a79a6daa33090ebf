//! Calls between `arm` and the sleep, which must not void the arming.

use std::time::Duration;

use uct::{Access, Address, ErrorKind, Operations, Token};

use super::event::{assert_wakes, fall_asleep, is_readable, sleepers};
use super::fixture::{Initiates, Memory, Node, Pair, contents, numbered};
use crate::harness::{Driven, Run, assert_bytes, assert_error, assert_no_system_call_per_round, pattern, suites};

suites! {
    uct_arming_test {
        reply_on_a_new_endpoint_wakes,
        held_sends_are_reported,
        room_for_a_refused_send_wakes,
        pending_send_is_tried,
        long_put_ends,
        close_reports_its_operations,
        progress_keeps_the_arming,
        refused_send_does_not_keep_it_awake,
        #[on(MAPPING)] polling_after_arming_makes_no_system_call,
    }
}

/// A pair whose sender is armed, and makes progress only when its descriptor is readable.
struct Armed(Pair);

impl Armed {
    fn new(mut pair: Pair) -> Self {
        pair.settle();
        fall_asleep(&mut pair.sender.node);
        Self(pair)
    }

    fn sender(&mut self) -> &mut Node {
        &mut self.0.sender.node
    }

    /// Makes one attempt, or on the transport that refuses at random, as many as it takes.
    fn start(&mut self, mut operation: impl super::fixture::Operation<()>) -> Token {
        ().wait_for("room", |()| self.0.attempt(&mut operation).inspect_err(|error| assert!(error.would_block())).ok())
    }

    #[track_caller]
    fn finish(&mut self, token: Token) -> uct::Result<()> {
        self.wait_for("a report to the sleeper", |armed| armed.sender().log.finished.remove(&token)).map(drop)
    }
}

impl Driven for Armed {
    fn step(&mut self) -> usize {
        if is_readable(self.sender(), Duration::ZERO) {
            while self.sender().step() > 0 || !self.sender().interface.arm().unwrap() {}
        }
        self.0.receiver.step()
    }
}

fn reply_on_a_new_endpoint_wakes(run: &Run) {
    let mut armed = Armed::new(sleepers(run));
    let address = armed.0.receiver.interface.address();
    let endpoint = armed.sender().interface.connect(&address, &[]).unwrap();
    let back =
        armed.wait_for("the connection", |armed| armed.0.receiver.log.accepted.get(1).map(|accepted| accepted.0));
    armed.until("room", |armed| armed.0.receiver.interface.am_short(back, 1, 0, b"reply", None).is_ok());
    assert_eq!(armed.wait_for("the reply", |armed| armed.sender().log.messages.pop_front()).endpoint, endpoint);
}

fn held_sends_are_reported(run: &Run) {
    let mut armed = Armed::new(sleepers(run));
    let tokens = [(); 5].map(|()| armed.start(|to, endpoint, token| to.am_short(endpoint, 1, 0, b"held", Some(token))));
    tokens.into_iter().for_each(|token| armed.finish(token).unwrap());
    armed.until("the messages", |armed| armed.0.receiver.log.messages.len() == tokens.len());
}

fn room_for_a_refused_send_wakes(run: &Run) {
    let Armed(mut pair) = Armed::new(sleepers(run));
    let (len, mut sent) = (pair.filler_len(), 0);
    while pair.attempt(|to, endpoint, _| to.am_zcopy(endpoint, 0, &[], &numbered(sent, len), None)).is_ok() {
        sent += 1;
    }
    pair.receiver.until("the messages", |node| node.log.messages.len() as u64 == sent);
    assert_wakes(&pair.sender.node);
}

fn pending_send_is_tried(run: &Run) {
    let mut armed = Armed::new(sleepers(run));
    let endpoint = armed.0.sender.endpoint;
    let send = move |to: &mut Operations| to.am_short(endpoint, 1, 0, b"pending", None).map(drop);
    armed.sender().interface.add_pending(endpoint, send).unwrap();
    armed.until("the message", |armed| !armed.0.receiver.log.messages.is_empty());
}

/// It is longer than any ring, so its rest waits for room.
fn long_put_ends(run: &Run) {
    let (mut pair, bytes) = (sleepers(run), pattern(1, crate::threads::fixture::long(run) * 3));
    let (region, key) = pair.expose(Memory::Registered, &vec![0; bytes.len()], Access::WRITE);
    let (span, mut armed) = (pair.sender.node.span(&bytes), Armed::new(pair));
    let put = armed.start(|to, endpoint, token| to.put_zcopy(endpoint, &span, &key, 0, token));
    armed.finish(put).unwrap();
    let flush = armed.wait_for("room", |armed| armed.0.attempt(Operations::flush).ok());
    armed.finish(flush).unwrap();
    assert_bytes(&contents(&region), &bytes, "the region");
}

fn close_reports_its_operations(run: &Run) {
    let mut pair = sleepers(run);
    let (_region, key) = pair.expose(Memory::Registered, &[0; 8], Access::all());
    // No device makes a 32-bit atomic, so it stays unanswered.
    let fetch =
        pair.sender.start(|to, endpoint, token| to.atomic_fetch(endpoint, uct::Atomic::add(1u32), &key, 0, token));
    fall_asleep(&mut pair.sender.node);
    pair.sender.node.interface.close(pair.sender.endpoint).unwrap();
    assert_wakes(&pair.sender.node);
    assert_error(pair.finish(fetch.unwrap()), ErrorKind::Cancelled, "");
}

/// Progress takes up a link that the arming did not know.
fn progress_keeps_the_arming(run: &Run) {
    let mut sleeper = Node::new(run, true);
    fall_asleep(&mut sleeper);
    let mut caller = Node::new(run, false).connect(&sleeper.address());
    sleeper.until("the connection", |node| !node.log.accepted.is_empty());
    caller.call(|to, endpoint, _| to.am_short(endpoint, 1, 0, b"later", None)).unwrap();
    assert_wakes(&sleeper);
}

/// A sender that arms, tries again and only then sleeps must not spin.
fn refused_send_does_not_keep_it_awake(run: &Run) {
    let mut pair = sleepers(run);
    let bytes = vec![0; pair.filler_len()];
    pair.fill();
    ().until("a refusal that leaves the descriptor quiet", |()| {
        fall_asleep(&mut pair.sender.node);
        let refused = pair.attempt(|to, endpoint, _| to.am_zcopy(endpoint, 0, &[], &bytes, None)).is_err();
        refused && !is_readable(&pair.sender.node, Duration::ZERO)
    });
}

/// Each round sends until the ring refuses, and receives it all.
fn polling_after_arming_makes_no_system_call(run: &Run) {
    let [mut sender, mut receiver] = [(); 2].map(|()| Node::new(run, true));
    let endpoint = sender.interface.connect(&Address::from_bytes(&receiver.address()).unwrap(), &[]).unwrap();
    receiver.until("the connection", |node| !node.log.accepted.is_empty());
    [&mut sender, &mut receiver].into_iter().for_each(fall_asleep);
    assert_no_system_call_per_round(move || {
        while sender.interface.am_short(endpoint, 1, 0, &[], None).is_ok() {}
        while receiver.interface.progress(|_, _| {}) + sender.interface.progress(|_, _| {}) > 0 {}
    });
}
