//! Active messages of every size, through every protocol.

use std::sync::mpsc::Receiver;

use ucp::{AmMessage, Delivery, ErrorKind};

use super::fixture::Kind::{self, Allocated, Gpu, Heap, Registered};
use super::fixture::{Pair, bytes_of, connect, finish, inbox, worker};
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_am_test {
        heap = |run| every_size(run, Heap, Delivery::Auto),
        registered = |run| every_size(run, Registered, Delivery::Auto),
        allocated = |run| every_size(run, Allocated, Delivery::Auto),
        forced_eager = |run| every_size(run, Heap, Delivery::Eager),
        forced_rendezvous = |run| every_size(run, Heap, Delivery::Rendezvous),
        #[on(TCP)] heap_ipv6 = |run| every_size(&run.over_ipv6(), Heap, Delivery::Auto),
        header_and_data_around_the_end_of_a_frame,
        immediate_sends,
        each_id_has_its_own_handler,
        handlers_run_in_order_across_protocols,
        handler_replies_into_a_full_queue,
        #[on(PROCESSES)] echo_across_processes,
    }
    ucp_gpu_am_test {
        every_size = |run| every_size(run, Gpu, Delivery::Auto),
        forced_eager = |run| every_size(run, Gpu, Delivery::Eager),
        forced_rendezvous = |run| every_size(run, Gpu, Delivery::Rendezvous),
    }
}

#[track_caller]
fn next(pair: &mut Pair, inbox: &Receiver<AmMessage>) -> AmMessage {
    pair.wait_for("an active message", |_| inbox.try_recv().ok())
}

/// A message's data, fetched into a buffer of `kind` if the sender still has it.
#[track_caller]
fn data_of(pair: &mut Pair, mut message: AmMessage, kind: Kind) -> Vec<u8> {
    let Some(announced) = message.take_rendezvous() else { return message.data().to_vec() };
    assert!(message.data().is_empty());
    let buffer = kind.buffer(&pair.receiver, &vec![0; announced.envelope().len]);
    let receive = pair.receiver.receive(announced, buffer);
    bytes_of(pair.received(receive).into_result().unwrap().buffer)
}

fn transfer(
    pair: &mut Pair,
    inbox: &Receiver<AmMessage>,
    header_len: usize,
    (kind, len): (Kind, usize),
    how: Delivery,
) {
    let what = format!("a header of {header_len} bytes and {len} {kind:?} bytes");
    let (header, data) = (pattern(1, header_len), pattern(2, len));
    let source = kind.buffer(&pair.sender, &data);
    let table = pair.sender.transports().next().unwrap().1;
    let (eager, send) = match how {
        Delivery::Auto => {
            (!table.select(kind.row(), len).is_rendezvous(), pair.sender.am_send(pair.endpoint, 3, &header, source))
        }
        _ => (how == Delivery::Eager, pair.sender.am_send_with(pair.endpoint, 3, &header, source, how)),
    };
    let message = next(pair, inbox);
    assert_eq!((message.id(), message.data().len()), (3, if eager { len } else { 0 }), "{what}");
    assert_bytes(message.header(), &header, &what);
    assert_bytes(&data_of(pair, message, kind), &data, &what);
    assert_bytes(&bytes_of(pair.sent(send).into_result().unwrap().buffer), &data, "the source, handed back");
}

fn every_size(run: &Run, kind: Kind, how: Delivery) {
    let mut pair = Pair::new(run);
    let inbox = inbox(&mut pair.receiver, 3);
    for len in pair.sizes(kind) {
        for header_len in [0, 13, pair.sender.max_am_header()] {
            transfer(&mut pair, &inbox, header_len, (kind, len), how);
        }
    }
    pair.assert_clean();
}

fn header_and_data_around_the_end_of_a_frame(run: &Run) {
    let mut pair = Pair::new(run);
    let (inbox, limits) = (inbox(&mut pair.receiver, 3), pair.sender.transports().next().unwrap().0.am);
    for frame in [limits.short, limits.bcopy] {
        for total in frame.saturating_sub(40)..frame + 2 {
            transfer(&mut pair, &inbox, total.min(11), (Heap, total.saturating_sub(11)), Delivery::Eager);
        }
    }
    pair.assert_clean();
}

fn immediate_sends(run: &Run) {
    let mut pair = Pair::new(run);
    let (inbox, limit) =
        (inbox(&mut pair.receiver, 3), pair.sender.endpoint_info(pair.endpoint).unwrap().immediate_below);
    for len in [0, 1, limit - 5] {
        pair.retry(|to, endpoint| to.try_am_send(endpoint, 3, b"head", &pattern(1, len))).unwrap();
        let message = Driven::wait_for(&mut pair.receiver, "a message that was done", |_| inbox.try_recv().ok());
        assert_eq!(message.header(), b"head");
        assert_bytes(message.data(), &pattern(1, len), len);
    }
    let result = pair.retry(|to, endpoint| to.try_am_send(endpoint, 3, b"head", &vec![0; limit - 4]));
    assert_error(result, ErrorKind::TooLarge, &limit.to_string());
}

fn each_id_has_its_own_handler(run: &Run) {
    let mut pair = Pair::new(run);
    let inboxes = [0, 1, 127, 128, 255, 256, 0xFFFF, 0x1_0000, u32::MAX].map(|id| (id, inbox(&mut pair.receiver, id)));
    for (id, _) in inboxes.iter().rev() {
        pair.call(|to, endpoint| to.am_send(endpoint, *id, &id.to_le_bytes(), Vec::new())).result.unwrap();
    }
    for (id, inbox) in &inboxes {
        let message = next(&mut pair, inbox);
        assert_eq!((message.id(), message.header()), (*id, &id.to_le_bytes()[..]));
    }
    assert!(inboxes.iter().all(|(_, inbox)| inbox.try_recv().is_err()));
}

/// The messages are kept until all have come, so their data must outlast their handlers.
fn handlers_run_in_order_across_protocols(run: &Run) {
    let (mut pair, mut rng) = (Pair::new(run), run.rng(0));
    let (inbox, mut sizes) = (inbox(&mut pair.receiver, 3), pair.sizes(Heap).repeat(2));
    rng.shuffle(&mut sizes);
    let start = |(number, &len): (u64, _)| {
        let (header, data) = (number.to_le_bytes(), pattern(number, len));
        match rng.choice([Delivery::Auto, Delivery::Auto, Delivery::Eager, Delivery::Rendezvous]).unwrap() {
            Delivery::Auto => pair.sender.am_send(pair.endpoint, 3, &header, data),
            how => pair.sender.am_send_with(pair.endpoint, 3, &header, data, how),
        }
    };
    let sends: Vec<_> = (0..).zip(&sizes).map(start).collect();
    let messages: Vec<_> = sizes.iter().map(|_| next(&mut pair, &inbox)).collect();
    for ((number, message), len) in (0u64..).zip(messages).zip(sizes) {
        assert_eq!(message.header(), number.to_le_bytes());
        assert_bytes(&data_of(&mut pair, message, Heap), &pattern(number, len), number);
    }
    sends.into_iter().for_each(|send| pair.sent(send).result.unwrap());
    pair.assert_clean();
}

/// Each small request gets a long reply, so the replies outrun the room for them.
fn handler_replies_into_a_full_queue(run: &Run) {
    let (mut pair, count) = (Pair::new(run), run.count(1000) as u64);
    let replies = inbox(&mut pair.sender, 2);
    pair.receiver.set_am_handler(1, |to, message| {
        let number = u64::from_le_bytes(message.header().try_into().unwrap());
        drop(to.am_send_with(message.source(), 2, &[], pattern(number, 8000), Delivery::Eager));
    });
    (0..count).for_each(|number| drop(pair.sender.am_send(pair.endpoint, 1, &number.to_le_bytes(), Vec::new())));
    pair.receiver.settle();
    for number in 0..count {
        let reply = next(&mut pair, &replies);
        assert_eq!(reply.source(), pair.endpoint);
        assert_bytes(reply.data(), &pattern(number, 8000), number);
    }
    pair.assert_clean();
}

fn echo_across_processes(run: &Run) {
    let role = run.role("echo", |run, parent| {
        let mut worker = worker(run);
        worker.set_am_handler(1, |to, message| {
            drop(to.am_send_with(message.source(), 2, message.header(), message.data().to_vec(), Delivery::Eager));
        });
        parent.send(&worker.address().to_bytes());
        parent.receive(&mut worker);
    });
    let (mut worker, mut echo) = (worker(run), role.spawn());
    let (endpoint, replies) = (connect(&mut worker, &echo.receive(&mut ())), inbox(&mut worker, 2));
    let sizes = Pair::new(run).sizes(Heap);
    let send = |&len: &usize| worker.am_send_with(endpoint, 1, b"echo", pattern(1, len), Delivery::Eager);
    for (send, len) in sizes.iter().map(send).collect::<Vec<_>>().into_iter().zip(sizes) {
        finish(&mut worker, send).result.unwrap();
        let reply = Driven::wait_for(&mut worker, "the echo", |_| replies.try_recv().ok());
        assert_eq!(reply.header(), b"echo");
        assert_bytes(reply.data(), &pattern(1, len), len);
    }
    echo.send(b"done");
    echo.finish(&mut worker);
}
