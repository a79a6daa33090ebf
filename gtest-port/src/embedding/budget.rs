//! Back-pressure: the budget for unexpected messages.

use std::collections::VecDeque;

use ucp::{ErrorKind, Protocol, Selector, Worker, limits};

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_back_pressure_test {
        late_receiver_holds_no_more_than_its_budget,
        last_message_can_be_received_first,
        others_are_served_while_it_is_full,
        eager_sending_resumes,
        immediate_sends_block_until_there_is_room,
        many_senders_share_one_budget,
        message_longer_than_the_budget,
    }
}

const BUDGET: usize = 1 << 20;

fn tight(run: &Run) -> Run {
    run.with("RUCX_UNEXPECTED_BUDGET", "1M")
}

#[track_caller]
fn assert_within_budget(worker: &Worker) {
    let held = worker.stats().unexpected_bytes;
    assert!(held <= BUDGET, "{held} bytes are held");
}

/// Sends three budgets' worth with tags from zero, and waits until all have arrived or been announced.
fn overfill(sides: &mut Sides) -> Vec<ucp::Request> {
    let sends = (0..3000).map(|tag| sides.send(tag, 1000)).collect();
    sides.await_arrival(2999);
    assert_within_budget(&sides.far);
    assert!(sides.far.stats().unexpected_bytes > BUDGET / 2, "the budget is hardly used");
    sends
}

/// The sender keeps 64 sends outstanding. The receiver starts when that has stalled, and is slow now and then.
fn late_receiver_holds_no_more_than_its_budget(run: &Run) {
    let (mut sides, total) = (Sides::new(&tight(run)), run.count(200_000).max(10_000) as u64);
    let (mut window, mut sent) = (VecDeque::new(), 0u64);
    let mut send_more = |sides: &mut Sides| {
        while window.front_mut().and_then(|send| sides.near.test(send)).map(|done| done.result.unwrap()).is_some() {
            window.pop_front();
        }
        while window.len() < 64 && sent < total {
            window.push_back(sides.near.tag_send(sides.forth, 1, sent.to_le_bytes().to_vec()));
            sent += 1;
        }
    };
    for nth in 0..total {
        if nth % 50_000 == 0 && total - nth >= 10_000 {
            sides.until("the sender to stall", |sides| {
                send_more(sides);
                let stats = sides.far.stats();
                stats.unexpected_messages - stats.unexpected_bytes / (8 + limits::RECORD) == 64
            });
            assert_within_budget(&sides.far);
        }
        let mut receive = sides.far.tag_recv(1, vec![0; 8]);
        let outcome = sides.wait_for("a message", |sides| {
            send_more(sides);
            sides.far.test(&mut receive)
        });
        assert_eq!(bytes(outcome), nth.to_le_bytes());
    }
    sides.finish(window);
    sides.assert_clean();
}

fn last_message_can_be_received_first(run: &Run) {
    let mut sides = Sides::new(&tight(run));
    let (mut sends, end) = (overfill(&mut sides), 3000 + run.count(10_000) as u64);
    sends.extend((3000..end).map(|tag| sides.send(tag, 1000)));
    sides.expect(end - 1, end - 1, 1000);
    assert_within_budget(&sides.far);
    assert!(!sides.near.is_finished(&sends[3000]), "an announced send stays pending");
    (0..end - 1).for_each(|tag| sides.expect(Selector::ANY, tag, 1000));
    sides.finish(sends);
    sides.assert_clean();
}

fn others_are_served_while_it_is_full(run: &Run) {
    let mut sides = Sides::new(&tight(run));
    let (_sends, kept) = (overfill(&mut sides), inbox(&mut sides.far, 1));
    drop(sides.near.am_send(sides.forth, 1, b"active", vec![]));
    drop(sides.near.stream_send(sides.forth, vec![5]));
    let read = sides.far.stream_recv(sides.back, vec![0; 8]);
    assert_eq!(bytes(sides.far_outcome(read)), [5]);
    assert_eq!(sides.wait_for("the handler", |_| kept.try_recv().ok()).header(), b"active");

    let Sides { near: _flooder, far, .. } = sides;
    let mut other = Sides::unused(worker(run), far);
    for (tag, len) in (5000..5200).zip([8, 3000, 40_000].into_iter().cycle()) {
        let send = other.send(tag, len);
        other.expect(tag, tag, len);
        other.finish([send]);
    }
}

fn eager_sending_resumes(run: &Run) {
    let mut sides = Sides::new(&tight(run));
    for _ in 0..3 {
        let sends = overfill(&mut sides);
        (0..3000).for_each(|tag| sides.expect(Selector::ANY, tag, 1000));
        sides.finish(sends);
        sides.assert_clean();
        let before = sent_by(&sides.near, Protocol::is_rendezvous);
        let sends: Vec<_> = (0..300).map(|tag| sides.send(tag, 1000)).collect();
        sides.finish(sends);
        assert_eq!(sent_by(&sides.near, Protocol::is_rendezvous), before);
        (0..300).for_each(|tag| sides.expect(Selector::ANY, tag, 1000));
    }
}

fn immediate_sends_block_until_there_is_room(run: &Run) {
    let mut sides = Sides::new(&tight(run));
    let sends = overfill(&mut sides);
    let try_send = |sides: &mut Sides| sides.near.try_tag_send(sides.forth, 3000, &pattern(3000, 100));
    // What is left of the last credit may take a few.
    sides.settle();
    let (mut extra, mut blocked) = (0, 0);
    sides.until("a hundred refusals in a row", |sides| {
        match try_send(sides) {
            Ok(()) => (extra, blocked) = (extra + 1, 0),
            refused => {
                assert_error(refused, ErrorKind::WouldBlock, "");
                blocked += 1;
            }
        }
        assert!(extra < 100, "the budget does not hold them");
        blocked == 100
    });
    assert_within_budget(&sides.far);
    (0..3000).for_each(|tag| sides.expect(Selector::ANY, tag, 1000));
    sides.until("room", |sides| try_send(sides).is_ok());
    (0..=extra).for_each(|_| sides.expect(Selector::ANY, 3000, 100));
    sides.finish(sends);
    sides.assert_clean();
}

fn many_senders_share_one_budget(run: &Run) {
    const SENDERS: usize = 8;
    let mut workers: Vec<_> = (0..=SENDERS).map(|_| worker(&tight(run))).collect();
    let address = workers[0].address();
    // A peer that connects once the budget is full still brings its first credit, so all connect first.
    for sender in &mut workers[1..] {
        let endpoint = sender.connect(&address).unwrap();
        sender.endpoint_info(endpoint).unwrap();
    }
    workers.until("every connection", |workers| workers[0].stats().connections == SENDERS);
    for (nth, sender) in (0..).zip(&mut workers[1..]) {
        let endpoint = sender.connect(&address).unwrap();
        (0..300).for_each(|seed| drop(sender.tag_send(endpoint, nth, pattern(seed, 3000))));
    }
    workers.until("every message or its announcement", |workers| {
        assert_within_budget(&workers[0]);
        workers[0].stats().unexpected_messages == SENDERS * 300
    });
    for (seed, nth) in (0..300).flat_map(|seed| (0..SENDERS as u64).map(move |nth| (seed, nth))) {
        let mut receive = workers[0].tag_recv(nth, any_size());
        let outcome = workers.wait_for("a message", |workers| workers[0].test(&mut receive));
        assert_bytes(&bytes(outcome), &pattern(seed, 3000), format_args!("from sender {nth}"));
    }
}

/// Whatever the threshold says.
fn message_longer_than_the_budget(run: &Run) {
    let mut sides = Sides::new(&tight(run).with("UCX_RNDV_THRESH", "inf"));
    let send = sides.send(1, 3 * BUDGET);
    sides.await_arrival(1);
    assert_within_budget(&sides.far);
    // The refusal must not hold back short messages for good.
    sides.assert_works();
    let short: Vec<_> = (2..400).map(|tag| sides.send(tag, 100)).collect();
    sides.finish(short);
    sides.expect(1, 1, 3 * BUDGET);
    (2..400).for_each(|tag| sides.expect(Selector::ANY, tag, 100));
    sides.finish([send]);
}
