//! What a send's completion promises, and what becomes of a posted send whose sender makes no further call.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, getpid, kill_process};
use ucp::Selector;
use uct::raw::RawOperations;
use uct::{Access, Address, ErrorKind, Event, Operations, Status, Token};

use super::host::*;
use super::traffic::*;
use crate::harness::{Driven, Run, Waiter, assert_bytes, assert_error, pattern, suites};
use crate::transport::fixture::{Answer, Initiates, Initiator, Memory, Node, Pair, numbered};

suites! {
    fault_delivery_test {
        #[on(SOCKETS)] killed_after_its_first_uct_send,
        #[on(SOCKETS)] killed_after_its_first_ucp_send,
        #[on(SOCKETS)] sends_wait_for_the_connection = |run| send_to_a_stopped_peer(run, true),
        #[on(SOCKETS)] sends_fail_with_the_connection = |run| send_to_a_stopped_peer(run, false),
        #[on(REAL)] posted_uct_sends_need_no_further_call,
        #[on(REAL)] posted_ucp_sends_need_no_further_call,
        #[on(SOCKETS)] sends_behind_a_full_transport_need_no_further_call,
        #[on(TCP)] answers_need_no_further_call,
        #[on(TCP)] sleeper_learns_that_its_send_was_written,
        #[on(TCP)] closing_in_a_round_passes_over_no_link,
        #[on(TCP)] unread_end_is_not_that_of_the_next_link,
    }
}

const RUNS: usize = 20;

fn die() {
    kill_process(getpid(), Signal::KILL).unwrap();
}

/// Sends a numbered message with a token, and makes no other call.
fn post(sender: &mut impl Initiates, number: u64, len: usize) -> uct::Result<Token> {
    sender.attempt(|to, endpoint, token| to.am_zcopy(endpoint, 0, &[], &numbered(number, len), Some(token)))
}

#[track_caller]
fn expect(receiver: &mut Node, number: u64, len: usize) {
    let message = receiver.wait_for("a message", |receiver| receiver.log.messages.pop_front());
    assert_bytes(&message.bytes, &numbered(number, len), format_args!("message {number}"));
}

fn killed_after_its_first_uct_send(run: &Run) {
    let role = run.role("sender", |run, channel| {
        let mut sender = Node::new(run, false).connect(&channel.receive(&mut ()));
        let token = post(&mut sender, 1, 8).unwrap();
        sender.finish(token).unwrap();
        die();
    });
    let mut receiver = Node::new(run, false);
    for _ in 0..RUNS {
        let sender = role.spawn();
        sender.send(&receiver.address());
        expect(&mut receiver, 1, 8);
    }
}

fn killed_after_its_first_ucp_send(run: &Run) {
    let role = run.role("sender", |run, channel| {
        let mut sender = worker(run);
        let receiver = connect(&mut sender, &channel.receive(&mut ()));
        let send = sender.tag_send(receiver, 1, pattern(1, 8));
        alone(&mut sender, send).result.unwrap();
        die();
    });
    let mut receiver = worker(run);
    for _ in 0..RUNS {
        let sender = role.spawn();
        sender.send(&receiver.address().to_bytes());
        assert_eq!(receive_alone(&mut receiver, Selector::tag(1)), pattern(1, 8));
    }
}

/// The peer answers no handshake, and its backlog has no room for a local greeting.
fn send_to_a_stopped_peer(run: &Run, resumes: bool) {
    let role = run.role("receiver", |run, channel| {
        let mut receiver = Node::new(run, false);
        channel.send(&receiver.address());
        (0..3).for_each(|number| expect(&mut receiver, number, [8, 16, 4000][number as usize]));
        channel.receive(&mut ());
    });
    own_network(run);
    std::fs::write("/proc/sys/net/core/somaxconn", "1").unwrap();
    let mut receiver = role.spawn();
    let address = receiver.receive(&mut ());
    receiver.stop();
    let mut node = Node::new(run, false);
    (0..2).for_each(|_| _ = node.interface.connect(&Address::from_bytes(&address).unwrap(), &[]).unwrap());
    let mut sender = node.connect(&address);
    let tokens = [
        sender.attempt(Operations::flush),
        sender.attempt(|to, endpoint, token| to.am_short(endpoint, 0, 0, &[], Some(token))),
        post(&mut sender, 1, 16),
        post(&mut sender, 2, 4000),
        sender.attempt(Operations::flush),
        sender.attempt(Operations::drain),
    ];
    sender.settle();
    assert_eq!(sender.node.log.in_progress.len(), tokens.len(), "something finished with no connection");
    assert!(!sender.node.interface.is_established(sender.endpoint));
    if resumes {
        receiver.resume();
        tokens.into_iter().for_each(|token| _ = sender.finish(token.unwrap()).unwrap());
        assert!(sender.node.interface.is_established(sender.endpoint));
        receiver.send(b"done");
        receiver.finish(&mut ());
    } else {
        drop(receiver);
        tokens.into_iter().for_each(|token| assert_error(sender.finish(token.unwrap()), ErrorKind::Unreachable, ""));
    }
}

/// Each burst joins a batch whose earlier frames have left without the sender.
fn posted_uct_sends_need_no_further_call(run: &Run) {
    let mut pair = Pair::new(run);
    pair.assert_works();
    pair.call(Operations::drain).unwrap();
    let (Pair { mut sender, mut receiver }, mut tokens) = (pair, Vec::new());
    for burst in [0..3, 3..4, 4..6] {
        for number in burst.clone() {
            if number == 3 {
                let bytes = numbered(number, 16);
                sender.node.interface.am_zcopy(sender.endpoint, 0, &[], &bytes, Some(Token::IGNORED)).unwrap();
            } else {
                tokens.push(post(&mut sender, number, 16).unwrap());
            }
        }
        burst.for_each(|number| expect(&mut receiver, number, 16));
    }
    tokens.into_iter().for_each(|token| _ = sender.finish(token).unwrap());
}

fn posted_ucp_sends_need_no_further_call(run: &Run) {
    let [mut sender, mut receiver] = [(); 2].map(|()| worker(run));
    let endpoint = connect(&mut sender, &receiver.address().to_bytes());
    let mut sends = Vec::new();
    // The first burst meets the connection's set-up.
    for burst in [0..2, 2..3, 3..5] {
        sends.extend(burst.clone().map(|tag| sender.tag_send(endpoint, tag, pattern(tag, 4))));
        burst.for_each(|tag| assert_eq!(receive_alone(&mut receiver, Selector::tag(tag)), pattern(tag, 4)));
        sends.drain(..).for_each(|send| alone(&mut sender, send).result.unwrap());
    }
}

/// Posts until the transport refuses, and gives the tokens.
fn fill(sender: &mut Initiator, len: usize) -> Vec<Token> {
    (0..).map_while(|number| post(sender, number, len).inspect_err(|error| assert!(error.would_block())).ok()).collect()
}

/// The last of the long frames has a tail that found no room.
fn sends_behind_a_full_transport_need_no_further_call(run: &Run) {
    for is_long in [false, true] {
        let mut pair = Pair::new(run);
        pair.assert_works();
        pair.call(Operations::drain).unwrap();
        let Pair { mut sender, mut receiver } = pair;
        let len = if is_long { sender.node.interface.attributes().am.zcopy } else { 1000 };
        let tokens = fill(&mut sender, len);
        (0..tokens.len() as u64).for_each(|number| expect(&mut receiver, number, len));
        tokens.into_iter().for_each(|token| _ = sender.finish(token).unwrap());
    }
}

/// The target fills its socket, answers, and makes no call after that round.
fn answers_need_no_further_call(run: &Run) {
    let mut pair = Pair::new(run);
    let (_region, key) = pair.expose(Memory::Registered, &pattern(1, 64), Access::READ);
    let get = pair.start(|to, endpoint, token| to.get_short(endpoint, &mut [0; 64], &key, 0, token)).unwrap();
    pair.sender.call(|to, endpoint, token| to.am_short(endpoint, 1, 0, &[], Some(token))).unwrap();
    let (Pair { mut sender, mut receiver }, mut is_answered, mut waiter) = (pair, false, Waiter::new("the get"));
    while !is_answered {
        waiter.round(receiver.interface.progress(|to, event| match event {
            // Short frames are taken for as long as the send buffer has room, which leaves some for the answer.
            Event::Accepted { endpoint, .. } => {
                while to.am_zcopy(endpoint, 0, &[], &[0; 1000], Some(Token::IGNORED)).is_ok() && {
                    to.transmit();
                    to.flush(endpoint, Token::IGNORED) == Ok(Status::Done(()))
                } {}
            }
            Event::Message { .. } => is_answered = true,
            _ => {}
        }));
    }
    assert_eq!(sender.finish(get), Ok(Answer::Data(pattern(1, 64))));
}

fn sleeper_learns_that_its_send_was_written(run: &Run) {
    let receiver = Node::new(run, false);
    let mut pair = Pair { sender: Node::new(run, true).connect(&receiver.address()), receiver };
    pair.assert_works();
    pair.until("the sender to arm", |pair| pair.sender.node.interface.arm().unwrap());
    let [_, held] = [0, 1].map(|number| post(&mut pair, number, 8).unwrap());
    assert!(pair.sender.node.log.in_progress.contains(&held));
    let descriptor = pair.sender.node.interface.descriptor().unwrap();
    let is_readable = || poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
    ().until("the descriptor to become readable", |()| is_readable());
    pair.sender.node.step();
    assert_eq!(pair.sender.node.log.finished.remove(&held), Some(Ok(Answer::None)));
}

fn closing_in_a_round_passes_over_no_link(run: &Run) {
    const LINKS: usize = 4;
    let mut pair = Pair::new(run);
    let address = pair.receiver.interface.address();
    let mut endpoints = vec![pair.sender.endpoint];
    endpoints.resize_with(LINKS, || pair.sender.node.interface.connect(&address, &[]).unwrap());
    pair.until("the connections", |pair| pair.receiver.log.accepted.len() == LINKS);
    for endpoint in endpoints {
        pair.sender.endpoint = endpoint;
        post(&mut pair.sender, 0, 8).unwrap();
        pair.sender.call(Operations::drain).unwrap();
    }
    let mut heard = Vec::new();
    pair.receiver.interface.progress(|to, event| {
        let Event::Message { endpoint, .. } = event else { return };
        heard.push(endpoint);
        if let [first, _] = heard[..] {
            to.close(first).unwrap();
        }
    });
    assert_eq!(heard.len(), LINKS);
}

/// One round finds a link's end and then another's message, whose handler gives the first one's number to a new link.
fn unread_end_is_not_that_of_the_next_link(run: &Run) {
    let mut pair = Pair::new(run);
    let (first, back) = (pair.sender.endpoint, pair.back());
    pair.sender.call(Operations::drain).unwrap();
    pair.sender.endpoint = pair.sender.node.interface.connect(&pair.receiver.interface.address(), &[]).unwrap();
    pair.until("the second connection", |pair| pair.receiver.log.accepted.len() == 2);
    pair.settle();
    pair.sender.node.interface.abort(first).unwrap();
    post(&mut pair.sender, 0, 8).unwrap();
    pair.sender.call(Operations::drain).unwrap();
    let (address, mut next) = (pair.sender.node.interface.address(), None);
    pair.receiver.interface.progress(|to, event| {
        if let Event::Message { .. } = event {
            to.close(back).unwrap();
            next = Some(to.connect(&address, &[]).unwrap());
        }
    });
    assert_eq!(next.unwrap().index(), back.index());
    assert_eq!(pair.receiver.interface.status(next.unwrap()), Ok(()));
}
