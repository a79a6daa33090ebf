//! Cancelling, deadlines, and dropped requests.

use std::time::{Duration, Instant};

use ucp::{Access, Atomic, Buffer, Cancel, ErrorKind, Request, Selector, Transport, Worker};

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_cancel_test {
        unmatched_receive,
        finished_request,
        queued_sends_leave_the_rest_in_order,
        send_that_nobody_receives,
        claimed_message_is_withdrawn,
        receive_races_arrival,
        send_races_its_receive = |run| send_races(run, false),
        deadline_races_the_transfer = |run| send_races(run, true),
        #[on(PROCESSES)] send_races_a_receiver_in_another_process,
        deadlines_against_a_stalled_peer,
        deadline_of_a_receive_keeps_its_message,
        deadline_can_be_moved,
        #[on(SHM)] answers_that_have_come_beat_their_deadline,
        dropped_receive_loses_nothing,
        dropped_send_goes_on,
    }
}

/// Cancels a request, which must work, and gives its buffer.
#[track_caller]
fn take_back(worker: &mut Worker, mut request: Request) -> Buffer {
    assert_eq!(worker.cancel(&request), Cancel::Cancelled);
    let outcome = worker.test(&mut request).expect("a cancelled request has ended");
    assert_error(outcome.result, ErrorKind::Cancelled, "");
    outcome.buffer
}

/// A buffer that its sender moves in frames. An RDMA device would read a contiguous one with no call by either side.
fn in_frames(run: &Run, bytes: Vec<u8>) -> Buffer {
    if run.transport == Transport::Verbs { Buffer::parts(vec![bytes.into()]) } else { bytes.into() }
}

fn unmatched_receive(run: &Run) {
    let mut sides = Sides::new(run);
    let [first, second, third] = [(); 3].map(|()| sides.far.tag_recv(Selector::ANY, vec![9; 8]));
    assert_eq!(take_back(&mut sides.far, second).into_vec().unwrap(), [9; 8]);
    let sends = [sides.send(1, 8), sides.send(2, 8)];
    sides.expect_from(first, 1, 8);
    sides.expect_from(third, 2, 8);
    sides.finish(sends);
    sides.assert_clean();
}

fn finished_request(run: &Run) {
    let mut sides = Sides::new(run);
    for len in SIZES {
        let (receive, send) = (sides.far.tag_recv(1, any_size()), sides.send(1, len));
        sides.until("both to finish", |sides| sides.far.is_finished(&receive) && sides.near.is_finished(&send));
        assert_eq!([sides.far.cancel(&receive), sides.near.cancel(&send)], [Cancel::Finished; 2]);
        sides.expect_from(receive, 1, len);
        sides.finish([send]);
    }
}

fn queued_sends_leave_the_rest_in_order(run: &Run) {
    let mut sides = Sides::new(run);
    let sends: Vec<_> = (0..2000).map(|tag| sides.send(tag, 4000)).collect();
    assert!(sides.near.stats().queued_sends > 1000);
    let mut kept = Vec::new();
    for (tag, send) in (0..).zip(sends) {
        if tag >= 1000 && tag % 3 != 0 {
            assert_eq!(take_back(&mut sides.near, send).len(), 4000);
        } else {
            kept.push((tag, send));
        }
    }
    for (tag, send) in kept {
        sides.expect(Selector::ANY, tag, 4000);
        sides.finish([send]);
    }
    sides.assert_clean();
}

fn send_that_nobody_receives(run: &Run) {
    let mut sides = Sides::new(run);
    let send = sides.near.tag_send(sides.forth, 1, vec![1; 10 << 20]);
    sides.await_arrival(1);
    assert_eq!(take_back(&mut sides.near, send).len(), 10 << 20);
    // The receiver has not heard yet, so this matches first and has to go back to waiting.
    let (receive, send) = (sides.far.tag_recv(1, any_size()), sides.send(1, 8));
    sides.expect_from(receive, 1, 8);
    sides.finish([send]);

    let send = sides.send(2, LARGE);
    sides.await_arrival(2);
    take_back(&mut sides.near, send);
    // The sender need not call again.
    sides.humour_sim(run);
    sides.far.until("the announcement to go", |far| far.tag_probe(2).is_none());
    sides.assert_clean();
}

fn claimed_message_is_withdrawn(run: &Run) {
    let mut sides = Sides::new(run);
    for receives in [true, false] {
        let send = sides.send(1, LARGE);
        let message = sides.wait_for("the claim", |sides| sides.far.tag_claim(1));
        take_back(&mut sides.near, send);
        sides.assert_works();
        if receives {
            let receive = sides.far.receive(message, any_size());
            assert_error(sides.far_outcome(receive).result, ErrorKind::Cancelled, "withdrew");
        } else {
            drop(message);
        }
        sides.assert_clean();
    }
}

/// Lets either side make progress a few times.
fn stir(sides: &mut Sides, rng: &mut fastrand::Rng, most: usize) {
    for _ in 0..rng.usize(..=most) {
        if rng.bool() { &mut sides.near } else { &mut sides.far }.progress();
    }
}

/// Mostly short, since the races are at the start.
fn some_size(rng: &mut fastrand::Rng) -> usize {
    if rng.u8(..40) == 0 { rng.choice([40_000, 300_000]).unwrap() } else { rng.usize(1..1500) }
}

/// One round lets its receive finish, since on a slow transport no random one might.
fn stir_or_finish(sides: &mut Sides, rng: &mut fastrand::Rng, most: usize, receive: Option<&ucp::Request>) {
    match receive {
        Some(receive) => sides.until("the first round's receive", |sides| sides.far.is_finished(receive)),
        None => stir(sides, rng, most),
    }
}

fn receive_races_arrival(run: &Run) {
    let (mut sides, mut rng) = (Sides::new(run), run.rng(0));
    let region = sides.far.context().register(vec![0; 300_000], Access::all()).unwrap();
    let (rounds, mut cancelled) = (run.count(10_000).max(200), 0);
    for tag in 0..rounds as u64 {
        let len = some_size(&mut rng);
        region.write(0, &vec![0; len]).unwrap();
        let (receive, send) = (sides.far.tag_recv(Selector::ANY, region.span(..len).unwrap()), sides.send(tag, len));
        stir_or_finish(&mut sides, &mut rng, 4, (tag == 0).then_some(&receive));
        let (answer, outcome) = (sides.far.cancel(&receive), sides.far_outcome(receive));
        let expected = if answer == Cancel::Cancelled {
            assert_error(outcome.result, ErrorKind::Cancelled, "");
            sides.expect(Selector::ANY, tag, len);
            cancelled += 1;
            vec![0; len]
        } else {
            assert_eq!((outcome.result, outcome.tag), (Ok(()), tag));
            pattern(tag, len)
        };
        sides.finish([send]);
        assert_bytes(&region.view().into_view().part(0, len).to_vec(), &expected, format_args!("after {answer:?}"));
    }
    assert!(0 < cancelled && cancelled < rounds, "there was no race: {cancelled} of {rounds} were cancelled");
    sides.assert_clean();
}

/// A short message follows each one, so the receive shows which came first.
fn send_races(run: &Run, by_deadline: bool) {
    for cma in ["y", "n"] {
        let run = run.with("UCX_RNDV_THRESH", "100").with("RUCX_SHM_CMA", cma);
        let (mut sides, mut rng) = (Sides::new(&run), run.rng(0));
        let (rounds, mut stopped) = (run.count(if by_deadline { 300 } else { 2000 }).max(200), 0);
        for round in 0..rounds {
            let len = 100 + some_size(&mut rng);
            let early = rng.bool().then(|| sides.far.tag_recv(Selector::ANY, any_size()));
            // A deadline in the middle of a device's read fails the endpoint.
            let buffer = if by_deadline { in_frames(&run, pattern(1, len)) } else { pattern(1, len).into() };
            let send = sides.near.tag_send(sides.forth, 1, buffer);
            stir(&mut sides, &mut rng, 3);
            let receive = early.unwrap_or_else(|| sides.far.tag_recv(Selector::ANY, any_size()));
            stir_or_finish(&mut sides, &mut rng, 6, (round == 0).then_some(&receive));
            let outcome = if by_deadline {
                sides.near.set_deadline(&send, Instant::now());
                alone(&mut sides.near, send)
            } else {
                let (answer, outcome) = (sides.near.cancel(&send), sides.near_outcome(send));
                assert_eq!(answer == Cancel::Cancelled, outcome.result.is_err(), "{answer:?}, {outcome:?}");
                outcome
            };
            // A late read of the buffer would now deliver rubbish.
            let parts = outcome.buffer.into_parts().unwrap_or_else(|whole| vec![whole]);
            parts.into_iter().for_each(|part| std::hint::black_box(&mut part.into_vec().unwrap()).fill(0));
            let marker = sides.send(2, 8);
            let received = sides.far_outcome(receive);
            // A deadline may pass just after the last bytes have left.
            assert!((received.tag == 1) == outcome.result.is_ok() || (by_deadline && received.tag == 1));
            if received.tag == 1 {
                assert_bytes(&bytes(received), &pattern(1, len), "the message");
                sides.expect(Selector::ANY, 2, 8);
            } else {
                assert_eq!(bytes(received), pattern(2, 8));
                stopped += 1;
            }
            sides.finish([marker]);
        }
        assert!(0 < stopped && stopped < rounds, "there was no race: {stopped} of {rounds} were stopped");
        sides.assert_clean();
    }
}

/// Here the receiver copies while the sender cancels and overwrites.
fn send_races_a_receiver_in_another_process(run: &Run) {
    const END: u64 = u64::MAX;
    let run = run.with("UCX_RNDV_THRESH", "100");
    let receiver = run.role("receiver", |run, channel| {
        let (mut receiver, mut tags) = (worker(run), Vec::new());
        channel.send(&receiver.address().to_bytes());
        loop {
            let receive = receiver.tag_recv(Selector::ANY, any_size());
            let outcome = alone(&mut receiver, receive);
            let tag = outcome.tag;
            if tag == END {
                break channel.send(&tags);
            }
            assert_bytes(&bytes(outcome), &pattern(tag, 20_000), tag);
            tags.extend(tag.to_le_bytes());
        }
    });
    let (mut sender, mut receiver, mut rng) = (worker(&run), receiver.spawn(), run.rng(0));
    let to = connect(&mut sender, &receiver.receive(&mut ()));
    let mut delivered = Vec::new();
    for tag in 0..run.count(1000).min(8000) as u64 {
        let (send, start) = (sender.tag_send(to, tag, pattern(tag, 20_000)), Instant::now());
        let patience = Duration::from_nanos(1 << rng.u8(8..18));
        sender.until("the moment", |sender| start.elapsed() > patience || sender.is_finished(&send));
        let (answer, outcome) = (sender.cancel(&send), alone(&mut sender, send));
        assert_eq!(answer == Cancel::Cancelled, outcome.result.is_err());
        delivered.extend(outcome.result.iter().flat_map(|()| tag.to_le_bytes()));
        std::hint::black_box(outcome.buffer.into_vec().unwrap().as_mut_slice()).fill(0);
    }
    sender.tag_send_blocking(to, END, b"").unwrap();
    assert_bytes(&receiver.receive(&mut sender), &delivered, "the tags that arrived");
}

fn deadlines_against_a_stalled_peer(run: &Run) {
    const HUGE: usize = 16 << 20;
    // By cross-memory attach, puts and gets would not wait for the peer.
    let mut sides = Sides::new(&run.with("RUCX_SHM_CMA", "n"));
    let region = sides.far.context().register(vec![0; HUGE], Access::all()).unwrap();
    let (near, to) = (&mut sides.near, sides.forth);
    let key = near.unpack_key(to, &region.pack_key()).unwrap();
    let mut requests = vec![
        near.tag_recv(1, vec![0; 8]),
        near.stream_recv(to, vec![0; 8]),
        near.tag_send(to, 1, vec![0; LARGE]),
        near.am_send(to, 1, &[], vec![0; LARGE]),
        near.tag_send_sync(to, 2, pattern(2, 8)),
        near.stream_send(to, vec![0; HUGE]),
    ];
    // A device serves these without its worker.
    if run.transport != Transport::Verbs {
        requests.extend([
            near.get(to, vec![0; 8], &key, 0),
            near.atomic_fetch(to, Atomic::add(1u64), &key, 0),
            near.get(to, vec![0; HUGE], &key, 0),
            near.put(to, vec![0; HUGE], &key, 0),
            near.flush(to),
        ]);
    }
    // The last goes first, or the end of one would let the next begin.
    let deadline = Instant::now() + Duration::from_millis(20);
    (0..)
        .zip(requests.iter().rev())
        .for_each(|(nth, request)| near.set_deadline(request, deadline + Duration::from_nanos(nth)));
    for request in requests {
        assert_error(alone(near, request).result, ErrorKind::TimedOut, "deadline");
        assert!(Instant::now() >= deadline);
    }
    // The peer wakes, and answers what nobody waits for any more.
    sides.assert_works();
    if sides.far.tag_probe(2).is_some() {
        sides.expect(2, 2, 8);
    }
    let get = sides.near.get(to, vec![1; 100], &key, 8);
    assert_eq!(bytes(sides.near_outcome(get)), [0; 100]);
    sides.assert_clean();
}

/// The sender stalls with a part of its data sent.
fn deadline_of_a_receive_keeps_its_message(run: &Run) {
    const HUGE: usize = 8 << 20;
    let mut sides = Sides::new(&run.with("RUCX_SHM_CMA", "n"));
    let region = sides.far.context().register(vec![0; HUGE], Access::all()).unwrap();
    let receive = sides.far.tag_recv(1, region.span(..).unwrap());
    let send = sides.near.tag_send(sides.forth, 1, in_frames(run, pattern(1, HUGE)));
    sides.until("the first bytes", |_| region.atomic(0, Atomic::add(0u64)) != Ok(0));
    assert_eq!([sides.far.cancel(&receive), sides.near.cancel(&send)], [Cancel::TooLate; 2]);
    sides.far.set_deadline(&receive, Instant::now());
    assert_error(alone(&mut sides.far, receive).result, ErrorKind::TimedOut, "");
    region.write(0, &vec![0; HUGE]).unwrap();
    sides.expect(1, 1, HUGE);
    assert_bytes(&contents(&region), &vec![0; HUGE], "the returned buffer");
    sides.finish([send]);
    sides.assert_clean();
}

fn deadline_can_be_moved(run: &Run) {
    let mut sides = Sides::new(run);
    let [later, sooner, met] = [1, 2, 3].map(|tag| sides.far.tag_recv(tag, any_size()));
    let (now, far_off) = (Instant::now(), Instant::now() + Duration::from_secs(3600));
    for (request, deadline) in [(&later, now), (&later, far_off), (&sooner, far_off), (&sooner, now), (&met, far_off)] {
        sides.far.set_deadline(request, deadline);
    }
    assert_error(sides.far_outcome(sooner).result, ErrorKind::TimedOut, "");
    let sends = [sides.send(1, 8), sides.send(3, 8)];
    sides.expect_from(later, 1, 8);
    sides.expect_from(met, 3, 8);
    sides.finish(sends);
}

/// On shared memory a message has arrived when its send returns.
fn answers_that_have_come_beat_their_deadline(run: &Run) {
    let mut sides = Sides::new(run);
    let (question, now) = (sides.far.tag_send(sides.back, 9, vec![1]), Instant::now());
    let receives = [1, 2].map(|tag| sides.far.tag_recv(tag, any_size()));
    let sends = [sides.send(1, 8), sides.send(2, 8)];
    receives.iter().for_each(|receive| sides.far.set_deadline(receive, now));
    for (tag, receive) in (1..).zip(receives) {
        sides.expect_from(receive, tag, 8);
    }
    sides.finish(sends);
    sides.far_outcome(question).result.unwrap();
}

/// Receives are dropped before their match, in mid-transfer, and finished.
fn dropped_receive_loses_nothing(run: &Run) {
    for cma in ["y", "n"] {
        let (mut sides, mut rng) = (Sides::new(&run.with("RUCX_SHM_CMA", cma)), run.rng(0));
        let lens: Vec<_> = (0..run.count(60)).map(|_| rng.choice(SIZES).unwrap()).collect();
        let sends: Vec<_> = (0..).zip(&lens).map(|(tag, &len)| sides.send(tag, len)).collect();
        for (tag, len) in (0..).zip(lens) {
            for _ in 0..rng.usize(..4) {
                let receives =
                    [any_size(), vec![0; LARGE].into()].map(|buffer| sides.far.tag_recv(Selector::ANY, buffer));
                stir(&mut sides, &mut rng, 8);
                for receive in receives {
                    if rng.bool() { drop(receive) } else { sides.far.release(receive) }
                }
            }
            sides.expect(Selector::ANY, tag, len);
        }
        sides.finish(sends);
        sides.assert_clean();
    }
}

fn dropped_send_goes_on(run: &Run) {
    let mut sides = Sides::new(run);
    (0..).zip(SIZES).for_each(|(tag, len)| drop(sides.send(tag, len)));
    (0..).zip(SIZES).for_each(|(tag, len)| sides.expect(Selector::ANY, tag, len));
    sides.until("the requests to be freed", |sides| sides.near.stats().requests == 0);
}
