//! What the handler of an active message can do.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::channel;

use ucp::{Access, Buffer, Delivery, ErrorKind};

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_handler_test {
        kept_messages_stay_intact,
        reply_needs_no_address,
        rendezvous_goes_where_the_receiver_says,
        declined_rendezvous_lets_the_sender_finish,
        replies_into_a_full_ring_keep_their_order,
        reply_reaches_a_sender_that_has_closed,
        handler_closes_its_endpoint = |run| handler_ends(run, false),
        handler_aborts_its_endpoint = |run| handler_ends(run, true),
        panic_leaves_the_worker_usable,
        panic_ends_a_blocking_receive,
    }
}

/// They outlast later traffic, and the worker.
fn kept_messages_stay_intact(run: &Run) {
    let mut sides = Sides::new(run);
    let (kept, longest) = (inbox(&mut sides.far, 1), sides.near.max_am_header());
    let shapes: Vec<_> =
        threshold_sizes(&sides.near).into_iter().flat_map(|len| [0, 1, longest].map(|header| (header, len))).collect();
    for &(header, len) in &shapes {
        let send = sides.near.am_send_with(sides.forth, 1, &pattern(1, header), pattern(2, len), Delivery::Eager);
        sides.finish([send]);
    }
    let too_long = sides.near.am_send(sides.forth, 1, &vec![0; longest + 1], Buffer::empty());
    assert_error(sides.near_outcome(too_long).result, ErrorKind::TooLarge, &longest.to_string());
    sides.assert_clean();
    drop(sides);
    let kept: Vec<_> = kept.try_iter().collect();
    assert_eq!(kept.len(), shapes.len());
    for (message, (header, len)) in kept.iter().zip(shapes) {
        assert_bytes(message.header(), &pattern(1, header), "the header");
        assert_bytes(message.data(), &pattern(2, len), "the data");
    }
}

fn reply_needs_no_address(run: &Run) {
    let mut workers = [(); 3].map(|()| worker(run));
    workers[0].set_am_handler(1, |server, message| {
        drop(server.tag_send(message.source(), 2, pattern(message.header()[0].into(), LARGE)));
    });
    let address = workers[0].address();
    let receives = [1, 2].map(|client| {
        let endpoint = workers[client].connect(&address).unwrap();
        drop(workers[client].am_send(endpoint, 1, &[client as u8], Buffer::empty()));
        (client, endpoint, workers[client].tag_recv(2, any_size()))
    });
    for (client, endpoint, mut receive) in receives {
        let outcome = workers.wait_for("the reply", |workers| workers[client].test(&mut receive));
        assert_eq!(outcome.source, Some(endpoint));
        assert_bytes(&bytes(outcome), &pattern(client as u64, LARGE), "the reply");
    }
}

/// Inside the handler, or later and in another order.
fn rendezvous_goes_where_the_receiver_says(run: &Run) {
    let mut sides = Sides::new(run);
    let region = sides.far.context().allocate(LARGE + 7, Access::all()).unwrap();
    let (target, (started, receives), kept) = (region.clone(), channel(), inbox(&mut sides.far, 2));
    sides.far.set_am_handler(1, move |far, mut message| {
        assert_eq!((message.header(), message.data()), (&b"now"[..], &[][..]));
        let data = message.take_rendezvous().unwrap();
        let span = target.span(7..7 + data.envelope().len).unwrap();
        started.send(far.receive(data, span)).unwrap();
    });
    let send = |sides: &mut Sides, id, len| {
        sides.near.am_send_with(sides.forth, id, b"now", pattern(id.into(), len), Delivery::Rendezvous)
    };
    let later = SIZES.map(|len| send(&mut sides, 2, len));
    for len in SIZES {
        let request = send(&mut sides, 1, len);
        let receive = sides.wait_for("the handler", |_| receives.try_recv().ok());
        sides.far_outcome(receive).result.unwrap();
        assert_bytes(&region.view().into_view().part(7, len).to_vec(), &pattern(1, len), "the region");
        sides.finish([request]);
    }
    assert!(!later.iter().any(|send| sides.near.is_finished(send)));
    for (mut message, len) in kept.try_iter().zip(SIZES).collect::<Vec<_>>().into_iter().rev() {
        let receive = sides.far.receive(message.take_rendezvous().unwrap(), any_size());
        assert_bytes(&bytes(sides.far_outcome(receive)), &pattern(2, len), "the kept message");
    }
    sides.finish(later);
    sides.assert_clean();
}

fn declined_rendezvous_lets_the_sender_finish(run: &Run) {
    let mut sides = Sides::new(run);
    sides.far.set_am_handler(1, |_, _| {});
    sides.far.set_am_handler(2, |far, mut message| drop(far.receive(message.take_rendezvous().unwrap(), any_size())));
    // The third has no handler.
    let sends = [1, 2, 3].map(|id| sides.near.am_send(sides.forth, id, &[], vec![0; LARGE]));
    sides.finish(sends);
    sides.assert_clean();
    assert_eq!(sides.far.stats().unhandled_messages, 1);
}

/// The asker makes no call while 20 MB of replies are posted.
fn replies_into_a_full_ring_keep_their_order(run: &Run) {
    let mut sides = Sides::new(run);
    let (count, replies, (done, handled)) = (run.count(5000).max(3000) as u64, inbox(&mut sides.near, 2), channel());
    let len = |nth| if nth % 2 == 0 { 8000 } else { 8 };
    sides.far.set_am_handler(1, move |far, message| {
        for nth in 0..count {
            let (to, data) = (message.source(), pattern(nth, len(nth)));
            if far.try_am_send(to, 2, &[], &data).is_err() {
                drop(far.am_send_with(to, 2, &[], data, Delivery::Eager));
            }
        }
        done.send(far.stats().queued_sends).unwrap();
    });
    sides.near.am_send_blocking(sides.forth, 1, &[], b"").unwrap();
    assert!(sides.far.wait_for("the handler", |_| handled.try_recv().ok()) > 0, "the ring never filled");
    for nth in 0..count {
        let reply = sides.wait_for("a reply", |_| replies.try_recv().ok());
        assert_bytes(reply.data(), &pattern(nth, len(nth)), nth);
    }
    sides.assert_clean();
}

fn reply_reaches_a_sender_that_has_closed(run: &Run) {
    let (mut near, mut far) = (worker(run), worker(run));
    far.set_am_handler(1, |far, message| drop(far.tag_send(message.source(), 2, pattern(2, LARGE))));
    let endpoint = near.connect(&far.address()).unwrap();
    for request in [near.am_send(endpoint, 1, &[], Buffer::empty()), near.close(endpoint)] {
        alone(&mut near, request).result.unwrap();
    }
    let (mut receive, mut workers) = (near.tag_recv(2, any_size()), [near, far]);
    assert_bytes(&bytes(workers.wait_for("the reply", |workers| workers[0].test(&mut receive))), &pattern(2, LARGE), 2);
    workers.until("the connection to go", |workers| workers.iter().all(|worker| worker.stats().connections == 0));
}

/// More messages from that endpoint are waiting for the handler.
fn handler_ends(run: &Run, by_force: bool) {
    let mut sides = Sides::at_listener(run);
    let mut first = true;
    sides.far.set_am_handler(1, move |far, mut message| {
        let source = message.source();
        if let Some(data) = message.take_rendezvous() {
            drop(far.receive(data, any_size()));
        }
        if !std::mem::take(&mut first) {
            // It goes if the connection is still closing, and is refused if not.
            drop(far.tag_send(source, 3, b"late".to_vec()));
        } else if by_force {
            far.abort(source).unwrap();
        } else {
            drop((far.tag_send(source, 2, pattern(2, 3000)), far.close(source)));
        }
    });
    let sends = SIZES.map(|len| sides.near.am_send(sides.forth, 1, &[], vec![0; len]));
    let mut sides = sides.swapped();
    assert_eq!(sides.far_end().kind(), if by_force { ErrorKind::PeerFailed } else { ErrorKind::PeerClosed });
    if !by_force {
        sides.expect(2, 2, 3000);
    }
    assert!(sends.iter().all(|send| sides.far.is_finished(send)));
    sides.until("the requests to be freed", |sides| sides.near.stats().requests == 0);
}

fn panic_leaves_the_worker_usable(run: &Run) {
    let mut sides = Sides::new(run);
    let (seen, order) = channel();
    sides.far.set_am_handler(1, move |_, message| {
        seen.send(message.header()[0]).unwrap();
        if message.header()[0] % 2 == 0 {
            resume_unwind(Box::new(()));
        }
    });
    let lens = (0..20).zip(SIZES.into_iter().cycle());
    let sends: Vec<_> = lens.map(|(nth, len)| sides.near.am_send(sides.forth, 1, &[nth], vec![0; len])).collect();
    for _ in 0..10 {
        assert!(catch_unwind(AssertUnwindSafe(|| sides.until("a panic", |_| false))).is_err());
    }
    sides.finish(sends);
    sides.assert_clean();
    assert!(order.try_iter().eq(0..20));
}

/// Its buffer is borrowed, so it must not stay posted.
fn panic_ends_a_blocking_receive(run: &Run) {
    let (mut sides, mut borrowed) = (Sides::new(run), [0; 8]);
    sides.far.set_am_handler(1, |_, _| resume_unwind(Box::new(())));
    sides.near.am_send_blocking(sides.forth, 1, &[], b"").unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| sides.far.tag_recv_blocking(1, &mut borrowed))).is_err());
    let send = sides.send(1, 8);
    sides.expect(1, 1, 8);
    sides.finish([send]);
    assert_eq!(borrowed, [0; 8]);
    sides.assert_clean();
}
