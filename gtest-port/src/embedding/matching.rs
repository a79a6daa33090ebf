//! Synchronous sends, probes, claims, sources, unknown sizes and truncation.

use ucp::{Buffer, ErrorKind, Selector};

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_receive_test {
        synchronous_send_waits_for_its_match,
        probe_leaves_the_message,
        claim_takes_the_message_out_of_matching,
        dropped_claim_goes_back_in_its_place,
        claim_is_refused_by_another_worker,
        receive_from_one_peer,
        unknown_size_up_to_a_limit,
        truncation_gives_the_true_length,
        #[on(SHM)] dialogue_does_not_shut_out_another_peer,
    }
}

fn synchronous_send_waits_for_its_match(run: &Run) {
    let mut sides = Sides::new(run);
    for len in threshold_sizes(&sides.near) {
        let send = sides.near.tag_send_sync(sides.forth, 1, pattern(1, len));
        sides.await_arrival(1);
        sides.assert_works();
        assert!(!sides.near.is_finished(&send), "{len} bytes finished with no receive");
        sides.expect(1, 1, len);
        // The receiver need not call again.
        sides.humour_sim(run);
        alone(&mut sides.near, send).result.unwrap();

        let receive = sides.far.tag_recv(2, any_size());
        let send = sides.near.tag_send_sync(sides.forth, 2, pattern(2, len));
        sides.finish([send]);
        sides.expect_from(receive, 2, len);
    }
    sides.assert_clean();
}

fn probe_leaves_the_message(run: &Run) {
    let mut sides = Sides::new(run);
    assert_eq!(sides.far.tag_probe(Selector::ANY), None);
    let sends: Vec<_> = (0x10..).zip(SIZES).map(|(tag, len)| sides.send(tag, len)).collect();
    sides.await_arrival(0x14);
    assert_eq!(sides.far.tag_probe(Selector::masked(0x20, 0xf0)), None);
    for (tag, len) in (0x10..).zip(SIZES) {
        for selector in [Selector::ANY, Selector::tag(tag), Selector::masked(0x1f, 0xf0).sent_by(sides.back)] {
            let envelope = sides.far.tag_probe(selector).unwrap();
            assert_eq!((envelope.tag, envelope.len, envelope.source), (tag, len, sides.back));
        }
        sides.expect(Selector::ANY, tag, len);
    }
    sides.finish(sends);
    sides.assert_clean();
}

fn claim_takes_the_message_out_of_matching(run: &Run) {
    let mut sides = Sides::new(run);
    for len in threshold_sizes(&sides.near) {
        let first = sides.send(1, len);
        let message = sides.wait_for("the claim", |sides| sides.far.tag_claim(Selector::ANY));
        assert_eq!((message.envelope().tag, message.envelope().len), (1, len));
        assert_eq!(sides.far.tag_probe(Selector::ANY), None);
        // Every other time, the rest of it has not come yet.
        let second = (len % 2 == 0).then(|| sides.send(2, 8));
        second.iter().for_each(|_| sides.expect(Selector::ANY, 2, 8));
        let receive = sides.far.receive(message, vec![0; len]);
        sides.expect_from(receive, 1, len);
        sides.finish(second.into_iter().chain([first]));
    }
    sides.assert_clean();
}

fn dropped_claim_goes_back_in_its_place(run: &Run) {
    let mut sides = Sides::new(run);
    let sends: Vec<_> = (0..).zip(SIZES).map(|(tag, len)| sides.send(tag, len)).collect();
    sides.await_arrival(4);
    drop([3, 0, 4, 1].map(|tag| sides.far.tag_claim(tag).unwrap()));
    (0..).zip(SIZES).for_each(|(tag, len)| sides.expect(Selector::ANY, tag, len));
    sides.finish(sends);
    sides.assert_clean();
}

fn claim_is_refused_by_another_worker(run: &Run) {
    let mut sides = Sides::new(run);
    let send = sides.send(1, LARGE);
    let message = sides.wait_for("the claim", |sides| sides.far.tag_claim(1));
    let wrong = sides.near.receive(message, vec![0; 8]);
    assert_error(sides.near_outcome(wrong).result, ErrorKind::InvalidArgument, "another worker's");
    sides.expect(1, 1, LARGE);
    sides.finish([send]);
}

fn receive_from_one_peer(run: &Run) {
    let mut workers = [(); 4].map(|()| worker(run));
    let address = workers[0].address();
    let sources = [1, 2, 3].map(|peer| workers[peer].address()).map(|address| workers[0].connect(&address).unwrap());
    for (len, early) in SIZES.into_iter().flat_map(|len| [(len, true), (len, false)]) {
        let post = |receiver: &mut ucp::Worker| {
            [2, 0, 1].map(|peer| (peer, receiver.tag_recv(Selector::tag(1).sent_by(sources[peer]), any_size())))
        };
        let receives = early.then(|| post(&mut workers[0]));
        for (peer, sender) in workers[1..].iter_mut().enumerate() {
            let endpoint = sender.connect(&address).unwrap();
            drop(sender.tag_send(endpoint, 1, pattern(peer as u64, len)));
        }
        workers.until("the messages", |workers| early || workers[0].stats().unexpected_messages == 3);
        for (peer, mut receive) in receives.unwrap_or_else(|| post(&mut workers[0])) {
            let outcome = workers.wait_for("a message", |workers| workers[0].test(&mut receive));
            assert_eq!(outcome.source, Some(sources[peer]));
            assert_bytes(&bytes(outcome), &pattern(peer as u64, len), format_args!("from peer {peer}"));
        }
    }
}

fn unknown_size_up_to_a_limit(run: &Run) {
    let mut sides = Sides::new(run);
    let mut sizes = threshold_sizes(&sides.near);
    run.rng(0).shuffle(&mut sizes);
    let mut reused = vec![0; 100];
    for len in sizes {
        let (receive, send) = (sides.far.tag_recv(1, Buffer::growing(reused, LARGE)), sides.send(1, len));
        let outcome = sides.far_outcome(receive);
        assert_eq!(outcome.len, len);
        assert_eq!(outcome.result.err().map(|error| error.kind()), (len > LARGE).then_some(ErrorKind::Truncated));
        reused = outcome.buffer.into_vec().unwrap();
        assert_bytes(&reused, &pattern(1, len)[..len.min(LARGE)], "the vector");
        sides.finish([send]);
    }
}

fn truncation_gives_the_true_length(run: &Run) {
    let mut sides = Sides::new(run);
    let region = sides.far.context().register(vec![0; 1 << 20], ucp::Access::all()).unwrap();
    for len in threshold_sizes(&sides.near).into_iter().filter(|&len| len > 0) {
        for (room, early) in [(0, true), (0, false), (len / 2, true), (len - 1, false), (len - 1, true)] {
            region.write(0, &vec![0xee; len]).unwrap();
            let post = |sides: &mut Sides| sides.far.tag_recv(Selector::ANY, region.span(..room).unwrap());
            let (receive, send) = (early.then(|| post(&mut sides)), sides.send(9, len));
            let receive = receive.unwrap_or_else(|| {
                sides.await_arrival(9);
                post(&mut sides)
            });
            let outcome = sides.far_outcome(receive);
            assert_error(outcome.result, ErrorKind::Truncated, &format!("{len} bytes"));
            assert_eq!((outcome.len, outcome.tag, outcome.source), (len, 9, Some(sides.back)));
            let mut expected = pattern(9, len);
            expected[room..].fill(0xee);
            assert_bytes(
                &region.view().into_view().part(0, len).to_vec(),
                &expected,
                format_args!("{room} bytes of room"),
            );
            sides.finish([send]);
        }
    }
    sides.assert_clean();
}

/// Each call of progress finds an awaited message, and so may end early. Only shared memory delivers within a known
/// count of calls.
fn dialogue_does_not_shut_out_another_peer(run: &Run) {
    let mut sides = Sides::new(run);
    let mut third = worker(run);
    let to_far = third.connect(&sides.far.address()).unwrap();
    for len in [8, 200] {
        let (hello, receive) = (third.tag_send(to_far, 2, vec![1]), sides.far.tag_recv(2, any_size()));
        sides.wait_for("the third worker's message", |sides| {
            third.progress();
            sides.far.is_finished(&receive).then_some(())
        });
        alone(&mut third, hello).result.unwrap();
        for turn in 0..12 {
            if turn == 4 {
                third.try_tag_send(to_far, 3, &[1]).unwrap();
            }
            let (mut receive, send) = (sides.far.tag_recv(1, vec![0; len]), sides.send(1, len));
            sides.far.progress();
            assert_eq!(sides.far.test(&mut receive).map(bytes), Some(pattern(1, len)));
            alone(&mut sides.near, send).result.unwrap();
        }
        assert!(sides.far.tag_probe(3).is_some(), "eight calls have passed the other peer by");
        assert_eq!(receive_alone(&mut sides.far, 3), [1]);
    }
}
