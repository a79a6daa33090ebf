//! Active messages: between two interfaces, and from many to one.

use std::collections::HashMap;

use uct::{Endpoint, Error, ErrorKind, Event, Result, Status, Token, limits};

use super::fixture::{Initiates, Initiator, Node, Pair, numbered};
use super::rma::Form::{self, Bcopy, Short, Zcopy};
use crate::harness::{Driven, Run, Waiter, assert_bytes, assert_error, pattern, sizes_around, suites};

suites! {
    uct_p2p_am_test {
        am_short = |run| every_size(run, Short),
        am_bcopy = |run| every_size(run, Bcopy),
        am_zcopy = |run| every_size(run, Zcopy),
        #[on(TCP)] am_zcopy_ipv6 = |run| every_size(&run.over_ipv6(), Zcopy),
        every_id,
        forms_and_sizes_keep_their_order = mixed_stream,
        #[on(MAPPING)] smallest_ring_keeps_the_order = |run| mixed_stream(&run.with("RUCX_SHM_RING_SIZE", "64K")),
        #[on(SHM)] byte_counters_wrap,
        handler_replies,
        to_the_same_interface,
        done_send_needs_no_further_call,
        full_queue_would_block_and_loses_nothing,
        packer_runs_only_when_there_is_room,
        failed_packer_sends_nothing,
        panicking_handler_loses_no_later_message,
        served_interface_keeps_messages_for_its_owner,
    }
    uct_many2one_am_test {
        from_threads,
        #[on(PROCESSES)] from_processes,
        quiet_senders_are_still_heard,
        flood_starves_nobody,
    }
}

impl Form {
    /// Starts an active message. A short one has at least 8 bytes.
    #[track_caller]
    pub fn send(self, via: &mut impl Initiates, id: u8, bytes: &[u8], with_token: bool) -> Result<Token> {
        via.start(|to, endpoint, token| {
            let token = with_token.then_some(token);
            let status = match self {
                Short => {
                    let (header, payload) = bytes.split_first_chunk().unwrap();
                    to.am_short(endpoint, id, u64::from_le_bytes(*header), payload, token)
                }
                Bcopy => {
                    let pack = |out: &mut [u8]| {
                        out.copy_from_slice(bytes);
                        Ok(())
                    };
                    to.am_bcopy(endpoint, id, bytes.len(), pack, token)
                }
                Zcopy => {
                    let (header, payload) = bytes.split_at(bytes.len().min(bytes.len() % 37));
                    to.am_zcopy(endpoint, id, header, payload, token)
                }
            };
            assert!(with_token || status != Ok(Status::InProgress), "a send with no token is in progress");
            status
        })
    }
}

fn every_size(run: &Run, form: Form) {
    let mut pair = Pair::new(run);
    let limits = pair.receiver.interface.attributes().am;
    let sizes = sizes_around(
        (0..20).map(|power| 1 << power).chain([limits.short, limits.bcopy, limits.zcopy]),
        form.limit(limits),
    );
    for len in sizes.into_iter().filter(|&len| form != Short || len >= 8) {
        for with_token in [false, true] {
            let bytes = pattern(with_token.into(), len);
            let token = form.send(&mut pair, 5, &bytes, with_token).unwrap();
            let message = pair.receive();
            assert_bytes(&message.bytes, &bytes, format_args!("{len} bytes"));
            assert_eq!((message.id, message.endpoint), (5, pair.back()));
            pair.finish(token).unwrap();
        }
    }
}

fn every_id(run: &Run) {
    let mut pair = Pair::new(run);
    for id in 0..limits::AM_IDS {
        Form::ALL[usize::from(id) % 3].send(&mut pair, id, &[id; 9], true).unwrap();
    }
    for id in 0..limits::AM_IDS {
        let message = pair.receive();
        assert_eq!((message.id, message.bytes), (id, vec![id; 9]));
    }
}

/// Sends numbered messages of random forms and sizes, and flushes.
fn send_stream(run: &Run, via: &mut impl Initiates, stream: u8, count: usize) {
    let (limits, mut rng) = (via.initiator().node.interface.attributes().am, run.rng(stream.into()));
    for number in 0..count as u64 {
        let form = Form::ALL[rng.usize(..3)];
        let bound = (8 << rng.u32(..14)).min(form.limit(limits));
        form.send(via, stream, &numbered(number, rng.usize(8..=bound)), rng.bool()).unwrap();
    }
    via.flush().unwrap();
}

/// Checks the streams that a node receives: each in order, intact, and on an endpoint of its own.
#[derive(Default)]
struct Streams(HashMap<u8, (Endpoint, u64)>);

impl Streams {
    /// Takes what has come, and gives the count so far.
    fn check(&mut self, node: &mut Node) -> usize {
        for message in node.log.messages.drain(..) {
            let (endpoint, next) = self.0.entry(message.id).or_insert((message.endpoint, 0));
            assert_eq!(message.endpoint, *endpoint);
            let what = format_args!("message {next} of sender {}", message.id);
            assert_bytes(&message.bytes, &numbered(*next, message.bytes.len()), what);
            *next += 1;
        }
        self.0.values().map(|&(_, count)| count as usize).sum()
    }

    fn receive(node: &mut Node, senders: u8, each: usize) {
        let mut streams = Self::default();
        node.until("every message", |node| streams.check(node) >= usize::from(senders) * each);
        assert!((0..senders).all(|sender| streams.0[&sender].1 == each as u64));
        let endpoints: std::collections::HashSet<_> = streams.0.values().map(|stream| stream.0).collect();
        assert_eq!(endpoints.len(), usize::from(senders));
    }
}

fn mixed_stream(run: &Run) {
    let (mut pair, count) = (Pair::new(run), run.count(5000));
    send_stream(run, &mut pair, 0, count);
    Streams::receive(&mut pair.receiver, 1, count);
}

/// More than 4 GiB go through one ring, in frames of uneven lengths.
fn byte_counters_wrap(run: &Run) {
    let mut pair = Pair::new(&run.with("RUCX_SHM_RING_SIZE", "64K"));
    let limit = pair.receiver.interface.attributes().am.zcopy;
    let bytes = pattern(1, limit);
    let frame = |number: usize| &bytes[number % 1009..];
    let (count, mut sent, mut received) = (run.count(4400 << 20) / (limit - 504) + 1, 0, 0);
    let (Initiator { node, endpoint }, mut waiter) = (&mut pair.sender, Waiter::new("every frame"));
    while received < count {
        while sent < count && node.interface.am_zcopy(*endpoint, 0, &[], frame(sent), None).is_ok() {
            sent += 1;
        }
        waiter.round(pair.receiver.interface.progress(|_, event| {
            if let Event::Message { bytes, .. } = event {
                assert_bytes(bytes, frame(received), received);
                received += 1;
            }
        }));
    }
}

fn handler_replies(run: &Run) {
    let (mut pair, count) = (Pair::new(run), run.count(2000) as u64);
    let (mut sent, mut waiter) = (0, Waiter::new("the replies"));
    while (pair.sender.node.log.messages.len() as u64) < count {
        while sent < count && pair.attempt(|to, endpoint, _| to.am_short(endpoint, 1, sent, b"ping", None)).is_ok() {
            sent += 1;
        }
        let served = pair.receiver.interface.progress(|to, event| {
            let Event::Message { endpoint, bytes, .. } = event else { return };
            if to.am_zcopy(endpoint, 2, b"re", bytes, None).is_err_and(|error| error.would_block()) {
                let kept = bytes.to_vec();
                to.add_pending(endpoint, move |to| to.am_zcopy(endpoint, 2, b"re", &kept, None).map(drop)).unwrap();
            }
        });
        waiter.round(served + pair.sender.node.step());
    }
    for (number, reply) in (0u64..).zip(&pair.sender.node.log.messages) {
        assert_eq!((reply.id, reply.endpoint), (2, pair.sender.endpoint));
        assert_bytes(&reply.bytes, &[&b"re"[..], &number.to_le_bytes(), b"ping"].concat(), "a reply");
    }
}

fn to_the_same_interface(run: &Run) {
    let (node, count) = (Node::new(run, false), run.count(1000));
    let address = node.address();
    let mut both = node.connect(&address);
    send_stream(run, &mut both, 0, count);
    Streams::receive(&mut both.node, 1, count);
}

/// From the first message, sent while the connection is being made, to the one that takes the last room.
fn done_send_needs_no_further_call(run: &Run) {
    let mut pair = Pair::new(run);
    pair.sender.start(|to, endpoint, _| to.am_short(endpoint, 1, 0, b"first", None)).unwrap();
    let first = pair.receiver.wait_for("the first message", |node| node.log.messages.pop_front());
    assert!(first.bytes.ends_with(b"first"));
    let count = pair.fill();
    pair.receiver.until("the messages that were done", |node| node.log.messages.len() as u64 == count);
    pair.receive_fillers(0..count);
}

fn full_queue_would_block_and_loses_nothing(run: &Run) {
    let mut pair = Pair::new(run);
    for _ in 0..3 {
        let count = pair.fill();
        pair.receive_fillers(0..count);
    }
    pair.assert_works();
}

fn packer_runs_only_when_there_is_room(run: &Run) {
    let mut pair = Pair::new(run);
    let (count, len, mut calls) = (pair.fill(), pair.filler_len(), 0);
    let mut pack = |out: &mut [u8]| {
        calls += 1;
        out.copy_from_slice(&numbered(count, len));
        Ok(())
    };
    pair.call(|to, endpoint, _| to.am_bcopy(endpoint, 0, len, &mut pack, None)).unwrap();
    assert_eq!(calls, 1);
    pair.receive_fillers(0..count + 1);
}

fn failed_packer_sends_nothing(run: &Run) {
    let mut pair = Pair::new(run);
    for len in [8, pair.filler_len(), 8] {
        let pack = |out: &mut [u8]| {
            out.fill(0xFF);
            Err(Error::new(ErrorKind::InvalidArgument, "the packer gave up"))
        };
        let result = pair.call(|to, endpoint, token| to.am_bcopy(endpoint, 1, len, pack, Some(token)));
        assert_error(result, ErrorKind::InvalidArgument, "the packer gave up");
        pair.assert_works();
    }
}

fn panicking_handler_loses_no_later_message(run: &Run) {
    let mut pair = Pair::new(run);
    let count = pair.fill();
    pair.receiver.log.messages.clear();
    let mut waiter = Waiter::new("the handler to panic");
    let mut progress = || pair.receiver.interface.progress(|_, _| std::panic::resume_unwind(Box::new(())));
    while let Ok(work) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut progress)) {
        waiter.round(work);
    }
    pair.receive_fillers(1..count);
    pair.assert_works();
}

fn served_interface_keeps_messages_for_its_owner(run: &Run) {
    let (Node { interface, mut log }, count) = (Node::new(run, true), run.count(500));
    let mut sender = Node::new(run, true).connect(&interface.address().to_bytes());
    let served = interface.serve().unwrap();
    (0..count as u64).for_each(|number| _ = Bcopy.send(&mut sender, 0, &numbered(number, 400), false).unwrap());
    let mut waiter = Waiter::new("the stored messages");
    while log.messages.len() < count {
        served.wait(waiter.time_left());
        waiter.round(served.lock().progress(|_, event| log.record(event)));
    }
    (0..).zip(log.messages).for_each(|(number, message)| assert_bytes(&message.bytes, &numbered(number, 400), number));
}

const SENDERS: u8 = 8;

fn from_threads(run: &Run) {
    let (mut receiver, count) = (Node::new(run, false), run.count(1000));
    let address = &receiver.address();
    std::thread::scope(|scope| {
        for stream in 0..SENDERS {
            scope.spawn(move || send_stream(run, &mut Node::new(run, true).connect(address), stream, count));
        }
        Streams::receive(&mut receiver, SENDERS, count);
    });
}

fn from_processes(run: &Run) {
    let count = run.count(1000);
    let role = run.role("sender", |run, parent| {
        let mut sender = Node::new(run, true).connect(&parent.receive(&mut ()));
        send_stream(run, &mut sender, parent.receive(&mut ())[0], count);
        sender.call(uct::Operations::drain).unwrap();
    });
    let mut receiver = Node::new(run, false);
    let senders: Vec<_> = (0..SENDERS).map(|_| role.spawn()).collect();
    for (stream, sender) in (0..).zip(&senders) {
        sender.send(&receiver.address());
        sender.send(&[stream]);
    }
    Streams::receive(&mut receiver, SENDERS, count);
    senders.into_iter().for_each(|sender| sender.finish(&mut receiver));
}

/// A transport may poll quiet links less often.
fn quiet_senders_are_still_heard(run: &Run) {
    let mut receiver = Node::new(run, false);
    let mut senders: Vec<Initiator> = (0..20).map(|_| Node::new(run, false).connect(&receiver.address())).collect();
    let mut streams = Streams::default();
    for number in 0..3 {
        for (stream, sender) in (0..).zip(&mut senders) {
            Short.send(sender, stream, &numbered(number, 16), false).unwrap();
        }
        receiver.until("a message from each", |node| streams.check(node) == 20 * (number as usize + 1));
        (0..20_000).for_each(|_| _ = receiver.step());
    }
    assert_eq!(streams.check(&mut receiver), 60);
}

fn flood_starves_nobody(run: &Run) {
    let mut flood = Pair::new(run);
    flood.assert_works();
    let mut modest = Node::new(run, false).connect(&flood.receiver.address());
    Short.send(&mut modest, 9, &[0; 8], false).unwrap();
    flood.until("the modest sender's message", |pair| {
        for _ in 0..200 {
            _ = pair.attempt(|to, endpoint, _| {
                to.am_short(endpoint, 1, 0, &[], Some(Token::IGNORED)).map(|_| Status::Done(()))
            });
        }
        pair.sender.node.log.finished.clear();
        pair.receiver.log.messages.drain(..).any(|message| message.id == 9)
    });
}
