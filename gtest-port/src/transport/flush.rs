//! What has happened by the time that a flush or a drain ends.

use uct::{Access, Atomic, ErrorKind, Operations, Status, Token};

use super::fixture::{Answer, Initiates, Memory, Node, Pair, contents, numbered};
use super::rma::Form::{self, Bcopy, Short, Zcopy};
use crate::harness::{Driven, Run, assert_bytes, pattern, suites};

suites! {
    uct_flush_test {
        put_short_flush_ep = |run| puts_have_landed(run, Short, endpoint),
        put_bcopy_flush_ep = |run| puts_have_landed(run, Bcopy, endpoint),
        put_zcopy_flush_ep = |run| puts_have_landed(run, Zcopy, endpoint),
        put_bcopy_flush_iface = |run| puts_have_landed(run, Bcopy, interface),
        put_zcopy_flush_iface = |run| puts_have_landed(run, Zcopy, interface),
        get_flush_ep = |run| gets_are_answered(run, endpoint),
        get_flush_iface = |run| gets_are_answered(run, interface),
        am_flush_ep = |run| messages_will_arrive(run, endpoint),
        am_flush_iface = |run| messages_will_arrive(run, interface),
        idle_flush_is_done_at_once,
        each_of_many_flushes_covers_what_came_before,
        #[on(MAPPING)] flush_behind_a_get_asks_nothing_more,
        #[on(SOFTWARE)] flush_behind_a_get_reports_its_refusal,
        #[on(SOFTWARE)] flush_behind_an_atomic_fails_with_the_connection,
        flush_iface_covers_every_endpoint,
        #[on(PROCESSES)] drained_messages_outlive_their_sender,
    }
}

fn endpoint(pair: &mut Pair) {
    pair.flush().unwrap();
}

fn interface(pair: &mut Pair) {
    pair.until("the interface's flush", |pair| pair.sender.node.interface.flush_all().unwrap() == Status::Done(()));
}

fn puts_have_landed(run: &Run, form: Form, flush: fn(&mut Pair)) {
    let mut pair = Pair::new(run);
    let part = form.limit(pair.receiver.interface.attributes().rma).min(20_001);
    for memory in Memory::BOTH {
        let (region, key) = pair.expose(memory, &vec![0; 50 * part], Access::WRITE);
        for round in 0..run.count(10) as u64 {
            let bytes = pattern(round, region.len());
            for (index, part) in bytes.chunks(part).enumerate() {
                form.put(&mut pair, part, &key, (index * part.len()) as u64).unwrap();
            }
            flush(&mut pair);
            assert_bytes(&contents(&region), &bytes, format_args!("{memory:?} memory, round {round}"));
        }
    }
}

fn gets_are_answered(run: &Run, flush: fn(&mut Pair)) {
    let (mut pair, bytes) = (Pair::new(run), pattern(1, 2 << 20));
    for memory in Memory::BOTH {
        let (_region, key) = pair.expose(memory, &bytes, Access::READ);
        let copy = pair.sender.node.span(&vec![0; bytes.len()]);
        let get = |to: &mut Operations, endpoint, _| to.get_zcopy(endpoint, &copy, &key, 0, Token::IGNORED);
        pair.start(get).unwrap();
        flush(&mut pair);
        assert_bytes(&contents(copy.region()), &bytes, format_args!("{memory:?} memory"));
    }
}

/// Sends that may be held back, and a sender that makes no call after its flush.
fn messages_will_arrive(run: &Run, flush: fn(&mut Pair)) {
    let mut pair = Pair::new(run);
    for count in [1, 2, 10, run.count(3000)] {
        for number in 0..count as u64 {
            pair.start(|to, endpoint, _| to.am_zcopy(endpoint, 0, &[], &numbered(number, 100), Some(Token::IGNORED)))
                .unwrap();
        }
        flush(&mut pair);
        pair.receiver.until("the flushed messages", |node| node.log.messages.len() == count);
        (0..count as u64).for_each(|number| assert_bytes(&pair.receive().bytes, &numbered(number, 100), number));
    }
}

fn idle_flush_is_done_at_once(run: &Run) {
    let mut pair = Pair::new(run);
    let (_region, key) = pair.expose(Memory::Registered, &[0; 8], Access::WRITE);
    Short.put(&mut pair, b"1234", &key, 0).unwrap();
    pair.flush().unwrap();
    pair.settle();
    let sender = &mut pair.sender;
    assert_eq!(sender.node.interface.flush(sender.endpoint, Token(0)), Ok(Status::Done(())));
    assert_eq!(sender.node.interface.flush_all(), Ok(Status::Done(())));
}

fn each_of_many_flushes_covers_what_came_before(run: &Run) {
    let mut pair = Pair::new(run);
    let (region, key) = pair.expose(Memory::Registered, &[0; 8], Access::ATOMIC);
    let add_and_flush = |_| {
        pair.start(|to, endpoint, _| to.atomic_post(endpoint, Atomic::add(1u64), &key, 0, None)).unwrap();
        pair.start(Operations::flush).unwrap()
    };
    let flushes: Vec<_> = (0..run.count(1000)).map(add_and_flush).collect();
    for (earlier, flush) in (1..).zip(flushes) {
        pair.finish(flush).unwrap();
        assert!(region.atomic(0, Atomic::add(0u64)).unwrap() >= earlier, "flush {earlier} ended too soon");
    }
}

/// A pair that has nothing left to do, and whose initiator cannot serve itself by cross-memory attach.
fn settled_pair(run: &Run) -> Pair {
    let mut pair = Pair::new(&run.with("RUCX_SHM_CMA", "n"));
    pair.assert_works();
    pair.settle();
    pair
}

fn flush_behind_a_get_asks_nothing_more(run: &Run) {
    let mut pair = settled_pair(run);
    let (_region, key) = pair.expose(Memory::Registered, b"abcd", Access::READ);
    let get = pair.start(|to, endpoint, token| to.get_bcopy(endpoint, 4, |_| {}, &key, 0, token)).unwrap();
    let (flush, mut served) = (pair.start(Operations::flush).unwrap(), 0);
    pair.sender.until("the flush", |sender| {
        served += pair.receiver.step();
        sender.node.log.finished.contains_key(&flush)
    });
    assert_eq!(pair.sender.node.log.finished[&get], Ok(Answer::Data(b"abcd".into())));
    assert_eq!(served, 1);
}

fn flush_behind_a_get_reports_its_refusal(run: &Run) {
    let mut pair = settled_pair(run);
    let (region, key) = pair.expose(Memory::Registered, &[0; 8], Access::READ);
    region.revoke();
    pair.start(|to, endpoint, _| to.get_bcopy(endpoint, 8, |_| {}, &key, 0, Token::IGNORED)).unwrap();
    let flushes = [(); 2].map(|()| pair.start(Operations::flush).unwrap());
    let results = flushes.map(|flush| pair.finish(flush).map_err(|error| error.kind()));
    assert_eq!(results, [Err(ErrorKind::InvalidKey), Ok(Answer::None)]);
}

fn flush_behind_an_atomic_fails_with_the_connection(run: &Run) {
    let mut pair = settled_pair(run);
    let (_region, key) = pair.expose(Memory::Registered, &[0; 8], Access::ATOMIC);
    pair.start(|to, endpoint, token| to.atomic_fetch(endpoint, Atomic::add(1u64), &key, 0, token)).unwrap();
    let flush = pair.start(Operations::flush).unwrap();
    drop(pair.receiver);
    assert!(pair.sender.finish(flush).is_err());
}

fn flush_iface_covers_every_endpoint(run: &Run) {
    let mut nodes: Vec<_> = (0..4).map(|_| Node::new(run, false)).collect();
    let bytes = pattern(1, 100_000);
    let mut regions = Vec::new();
    for target in 1..nodes.len() {
        let region = Memory::Registered.region(nodes[target].interface.domain(), &vec![0; bytes.len()], Access::WRITE);
        let (address, source) = (nodes[target].interface.address(), nodes[0].span(&bytes));
        let sender = &mut nodes[0].interface;
        let endpoint = sender.connect(&address, &[]).unwrap();
        let key = sender.unpack_key(endpoint, &region.pack_key()).unwrap();
        sender
            .add_pending(endpoint, move |to| to.put_zcopy(endpoint, &source, &key, 0, Token::IGNORED).map(drop))
            .unwrap();
        regions.push(region);
    }
    nodes.until("the interface's flush", |nodes| nodes[0].interface.flush_all().unwrap() == Status::Done(()));
    regions.iter().for_each(|region| assert_bytes(&contents(region), &bytes, "a target's memory"));
}

/// The receiver makes its first call after the sender's process has ended.
fn drained_messages_outlive_their_sender(run: &Run) {
    const COUNT: u64 = 50;
    let role = run.role("sender", |run, parent| {
        let mut sender = Node::new(run, true).connect(&parent.receive(&mut ()));
        (0..COUNT).for_each(|number| _ = Bcopy.send(&mut sender, 0, &numbered(number, 100), true).unwrap());
        sender.call(Operations::drain).unwrap();
        std::process::exit(0);
    });
    let (mut receiver, sender) = (Node::new(run, false), role.spawn());
    sender.send(&receiver.address());
    sender.finish(&mut ());
    receiver.until("the sender's end", |node| !node.log.ended.is_empty());
    assert_eq!(receiver.log.messages.len() as u64, COUNT);
    (0..)
        .zip(receiver.log.messages)
        .for_each(|(number, message)| assert_bytes(&message.bytes, &numbered(number, 100), number));
}
