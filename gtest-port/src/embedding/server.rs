//! What a server needs: buffers that it holds already, and memory that stays bounded.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use ucp::{Access, Buffer, Delivery, ErrorKind, Protocol, Selector, Worker};

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_owner_test {
        owners_come_back_as_they_went,
        owners_get_the_protocols_of_a_vector,
        shared_owners_cannot_receive,
        #[on(MAPPING)] bytes_are_pulled_from_an_idle_sender,
    }
    ucp_am_budget_test {
        kept_messages_hold_up_their_sender_alone,
        sender_that_makes_no_progress_is_held_up_too,
        no_budget_holds_up_nobody,
        #[on(MAPPING)] immediate_sends_need_no_progress,
    }
    ucp_discard_test {
        late_replies_take_no_budget,
        discard_takes_one_message,
        discard_ends_at_its_deadline_or_with_its_peer,
        receive_into_takes_either_protocol,
    }
}

fn owners_come_back_as_they_went(run: &Run) {
    let mut sides = Sides::new(run);
    for count in [0, 3, 5000, 150_000] {
        let values = Vec::from_iter((0..count).map(|nth| nth as f32 / 3.0));
        let (from, to) = (values.clone(), vec![0f32; count].into_boxed_slice());
        let places = (from.as_ptr(), to.as_ptr());
        let (send, receive) =
            (sides.near.tag_send(sides.forth, 1, Buffer::from_owner(from)), sides.far.tag_recv(1, to));
        let to: Box<[f32]> = sides.far_outcome(receive).into_result().unwrap().buffer.into_owner().unwrap();
        let from: Vec<f32> = sides.near_outcome(send).into_result().unwrap().buffer.into_owner().unwrap();
        assert!(*to == values && (from.as_ptr(), to.as_ptr()) == places, "{count} values");

        let data = Bytes::from(pattern(1, count + 1));
        let region = sides.far.context().register(vec![0; data.len()], Access::all()).unwrap();
        let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
        let put = sides.near.put(sides.forth, data.clone(), &key, 0);
        assert_eq!(sides.near_outcome(put).buffer.into_owner::<Bytes>().unwrap().as_ptr(), data.as_ptr());
        sides.near.fence(sides.forth).unwrap();
        let get = sides.near.get(sides.forth, BytesMut::zeroed(data.len()), &key, 0);
        assert_eq!(sides.near_outcome(get).into_result().unwrap().buffer.into_owner::<BytesMut>().unwrap(), data);
    }
}

fn owners_get_the_protocols_of_a_vector(run: &Run) {
    // Which side finishes a pipeline is a race.
    let run = &run.with("RUCX_SHM_CMA", "n");
    let forms: [fn(Vec<u8>) -> Buffer; 2] = [Buffer::from, |bytes| Bytes::from(bytes).into()];
    let [vector, owner] = forms.map(|form| {
        let mut sides = Sides::new(run);
        for len in threshold_sizes(&sides.near) {
            let send = sides.near.tag_send(sides.forth, 1, form(pattern(1, len)));
            sides.expect(1, 1, len);
            sides.finish([send]);
        }
        Vec::from_iter(Protocol::ALL.iter().map(|&protocol| sent_by(&sides.near, |other| other == protocol)))
    });
    assert_eq!(owner, vector);
}

fn shared_owners_cannot_receive(run: &Run) {
    let mut worker = worker(run);
    let receive = worker.tag_recv(1, Bytes::from_static(b"constant"));
    let outcome = alone(&mut worker, receive);
    assert_error(outcome.result, ErrorKind::InvalidArgument, "cannot receive");
    assert_eq!(outcome.buffer.into_owner::<Bytes>().unwrap(), "constant");
}

fn bytes_are_pulled_from_an_idle_sender(run: &Run) {
    let (mut sides, data) = (Sides::new(run), pattern(1, 4 << 20));
    let send = sides.near.tag_send(sides.forth, 1, Bytes::from(data.clone()));
    assert_bytes(&receive_alone(&mut sides.far, 1), &data, "the message");
    sides.finish([send]);
}

const BUDGET: usize = 1 << 20;
/// The budget, the two windows that a sender may send unasked, and a little.
const BOUND: usize = 3 << 20;
const REQUEST: usize = 4000;

/// Sends requests, each after the one before has finished, until one has not. Gives that one, and the count.
/// The first `least` must finish.
fn flood(sides: &mut Sides, least: usize, most: usize) -> (Option<ucp::Request>, usize) {
    let body: Arc<[u8]> = pattern(1, REQUEST).into();
    for sent in 1..=most {
        let mut send = sides.near.am_send_with(sides.forth, 1, &sent.to_le_bytes(), body.clone(), Delivery::Eager);
        if sent <= least {
            sides.until("a request within the budget", |sides| sides.near.is_finished(&send));
        } else if !sides.near.is_finished(&send) {
            sides.settle();
        }
        let Some(outcome) = sides.near.test(&mut send) else { return (Some(send), sent) };
        outcome.result.unwrap();
    }
    (None, most)
}

fn kept_messages_hold_up_their_sender_alone(run: &Run) {
    let (mut sides, mut other) = (Sides::new(run), worker(run));
    let (kept, others) = (inbox(&mut sides.far, 1), inbox(&mut sides.far, 2));
    sides.far.set_am_budget(BUDGET);
    for _ in 0..3 {
        let (waiting, sent) = flood(&mut sides, BUDGET / 2 / REQUEST, 2 * BOUND / REQUEST);
        assert!(sent * REQUEST < BOUND, "{sent} requests were sent");

        let endpoint = other.connect(&sides.far.address()).unwrap();
        let _send = other.am_send(endpoint, 2, &[], vec![0; 8]);
        sides.wait_for("another peer's message", |_| (other.progress(), others.try_recv().ok()).1);

        // Another thread may drop them.
        let mut messages = Vec::new();
        sides.until("the requests that were sent", |_| {
            messages.extend(kept.try_iter().take(sent - 1 - messages.len()));
            messages.len() == sent - 1
        });
        std::thread::spawn(|| drop(messages)).join().unwrap();
        sides.finish(waiting);
        let last = sides.wait_for("the request that waited", |_| kept.try_recv().ok());
        assert_eq!(last.header(), sent.to_le_bytes());
    }
}

fn sender_that_makes_no_progress_is_held_up_too(run: &Run) {
    let mut sides = Sides::new(run);
    let kept = inbox(&mut sides.far, 1);
    sides.far.set_am_budget(BUDGET);
    for _ in 0..2 * BOUND / 400 {
        drop(sides.near.am_send(sides.forth, 1, &[], vec![0; 400]));
        sides.far.progress();
    }
    let count = kept.try_iter().count();
    assert!(count * 400 < BOUND, "{count} messages came");
}

fn no_budget_holds_up_nobody(run: &Run) {
    let (mut sides, count) = (Sides::new(run), 2 * BOUND / REQUEST);
    let kept = inbox(&mut sides.far, 1);
    flood(&mut sides, count, count);
    let mut all = Vec::new();
    sides.until("every message", |_| {
        all.extend(kept.try_iter());
        all.len() == count
    });
}

fn immediate_sends_need_no_progress(run: &Run) {
    let mut sides = Sides::new(run);
    let kept = inbox(&mut sides.far, 1);
    for _ in 0..BOUND / REQUEST {
        sides.near.try_am_send(sides.forth, 1, &[], &[0; REQUEST]).unwrap();
        sides.far.wait_for("the message", |_| kept.try_recv().ok());
    }
}

fn late_replies_take_no_budget(run: &Run) {
    let mut sides = Sides::new(&run.with("RUCX_UNEXPECTED_BUDGET", "1M"));
    for (tag, len) in (0..run.count(500) as u64).zip(SIZES.into_iter().cycle()) {
        let (is_early, selector) = (tag % 2 == 0, Selector::tag(tag).sent_by(sides.back));
        let send = sides.send(tag, len);
        if is_early {
            sides.await_arrival(tag);
        }
        sides.far.tag_discard(selector, None);
        sides.finish([send]);
    }
    sides.assert_clean();
}

fn discard_takes_one_message(run: &Run) {
    let mut sides = Sides::new(run);
    sides.far.tag_discard(1, None);
    let sends = [sides.send(1, 8), sides.send(1, 9)];
    sides.expect(1, 1, 9);
    sides.finish(sends);
    sides.assert_clean();
}

fn discard_ends_at_its_deadline_or_with_its_peer(run: &Run) {
    let Sides { near, mut far, back, .. } = Sides::new(run);
    far.tag_discard(Selector::ANY.sent_by(back), None);
    far.tag_discard(1, Some(std::time::Instant::now()));
    far.until("the deadline", |far| far.stats().requests == 1);
    drop(near);
    far.until("the discard to end", |far: &mut Worker| far.stats().requests == 0);
}

fn receive_into_takes_either_protocol(run: &Run) {
    let mut sides = Sides::new(run);
    let kept = inbox(&mut sides.far, 1);
    for (len, delivery) in SIZES.into_iter().flat_map(|len| [(len, Delivery::Eager), (len, Delivery::Rendezvous)]) {
        for room in [None, Some(len / 2)] {
            let send = sides.near.am_send_with(sides.forth, 1, b"header", pattern(1, len), delivery);
            let message = sides.wait_for("the message", |_| kept.try_recv().ok());
            let receive = sides.far.receive_into(message, room.map_or_else(any_size, |room| vec![0; room].into()));
            let (outcome, fits) = (sides.far_outcome(receive), room.unwrap_or(len));
            let expected = if fits < len { Err(ErrorKind::Truncated) } else { Ok(()) };
            assert_eq!(
                (outcome.result.map_err(|error| error.kind()), outcome.len, outcome.source),
                (expected, len, Some(sides.back))
            );
            assert_bytes(&outcome.buffer.into_vec().unwrap(), &pattern(1, len)[..fits], format_args!("{delivery:?}"));
            sides.finish([send]);
        }
    }
    sides.assert_clean();
}
