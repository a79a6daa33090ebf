//! Closing, dropping, and connecting again.

use std::any::Any;

use ucp::{Access, Context, ErrorKind, Selector};

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_close_test {
        graceful_close_delivers_everything = |run| JOINS.iter().for_each(|join| delivers_everything(join(run))),
        idle_close_needs_no_call_by_the_peer = |run| JOINS.iter().for_each(|join| needs_no_call(join(run))),
        closed_handle_is_refused = |run| JOINS.iter().for_each(|join| handle_is_refused(join(run))),
        both_sides_close_at_once = |run| JOINS.iter().for_each(|join| both_close(run, join(run))),
        forced_close_ends_requests_at_once = |run| JOINS.iter().for_each(|join| forced(join(run))),
        dropped_worker_is_an_orderly_end = |run| JOINS.iter().for_each(|join| dropped_worker(join(run))),
        close_has_a_deadline = |run| JOINS.iter().for_each(|join| close_times_out(join(run))),
        graceful_close_is_an_orderly_end,
        close_leaves_the_peers_endpoint_working,
        each_connect_needs_its_close,
        simultaneous_connect_keeps_order,
        simultaneous_connect_settles_on_one_connection,
        connect_again_keeps_order,
        peer_that_came_back_can_fail,
        late_close_spares_the_new_endpoint,
        cycles_by_address_return_descriptors = |run| cycles(run, false),
        cycles_at_a_listener_return_descriptors = |run| cycles(run, true),
        every_drop_order_is_harmless,
        forgotten_receive_is_harmless,
    }
}

const JOINS: [fn(&Run) -> Sides; 3] = [Sides::dialled, Sides::new, Sides::at_listener];

fn delivers_everything(mut sides: Sides) {
    let region = sides.far.context().register(vec![0; LARGE], Access::all()).unwrap();
    let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
    let mut requests: Vec<_> = (0..).zip(SIZES).map(|(tag, len)| sides.send(tag, len)).collect();
    requests.push(sides.near.put(sides.forth, pattern(9, LARGE), &key, 0));
    let close = sides.near.close(sides.forth);
    sides.settle();
    assert!(!sides.near.is_finished(&close), "a message still waits for its receive");
    (0..).zip(SIZES).for_each(|(tag, len)| sides.expect(Selector::ANY, tag, len));
    sides.finish([close]);
    assert_bytes(&contents(&region), &pattern(9, LARGE), "the put");
    requests.iter_mut().for_each(|request| sides.near.test(request).expect("it ended first").result.unwrap());
}

fn needs_no_call(mut sides: Sides) {
    let (send, close) = (sides.send(1, 100), sides.near.close(sides.forth));
    alone(&mut sides.near, close).result.unwrap();
    sides.near.test(&mut { send }).unwrap().result.unwrap();
    drop(sides.near);
    assert_eq!(receive_alone(&mut sides.far, 1), pattern(1, 100));
}

fn handle_is_refused(mut sides: Sides) {
    let (near, forth) = (&mut sides.near, sides.forth);
    let named = [near.tag_recv(Selector::ANY.sent_by(forth), vec![0; 8]), near.stream_recv(forth, vec![0; 8])];
    let (open, close) = (near.tag_recv(1, vec![0; 8]), near.close(forth));
    named
        .into_iter()
        .for_each(|mut request| assert_error(near.test(&mut request).unwrap().result, ErrorKind::Cancelled, ""));
    for stale in [forth, sides.back] {
        let requests = [
            near.tag_send(stale, 1, vec![0; 8]),
            near.tag_recv(Selector::ANY.sent_by(stale), vec![0; 8]),
            near.stream_send(stale, vec![0; 8]),
            near.flush(stale),
            near.close(stale),
        ];
        for mut request in requests {
            assert_error(near.test(&mut request).unwrap().result, ErrorKind::InvalidArgument, "closed");
        }
        assert_error(near.abort(stale), ErrorKind::InvalidArgument, "closed");
    }
    sides.finish([close]);
    assert!(!sides.near.is_finished(&open));
}

fn both_close(run: &Run, mut sides: Sides) {
    let (send, answer) = (sides.send(1, 100), sides.far.tag_send(sides.back, 2, vec![2; 100]));
    // A message that has yet to leave when its peer closes may fail.
    sides.humour_sim(run);
    let (here, there) = (sides.near.close(sides.forth), sides.far.close(sides.back));
    sides.finish([send, here]);
    [answer, there].into_iter().for_each(|request| sides.far_outcome(request).result.unwrap());
    sides.until("the connection to go", |sides| sides.near.stats().connections + sides.far.stats().connections == 0);
    assert_eq!((sides.near.next_ended(), sides.far.next_ended()), (None, None));
}

fn forced(mut sides: Sides) {
    let announced = sides.send(1, LARGE);
    sides.await_arrival(1);
    let waiting = sides.far.tag_recv(Selector::tag(2).sent_by(sides.back), vec![0; 8]);
    let (near, forth) = (&mut sides.near, sides.forth);
    let requests = [
        (announced, LARGE),
        (near.tag_send_sync(forth, 3, vec![0; 8]), 8),
        (near.stream_send(forth, vec![0; 4 << 20]), 4 << 20),
        (near.stream_recv(forth, vec![0; 9]), 9),
    ];
    near.abort(forth).unwrap();
    for (mut request, len) in requests {
        let outcome = near.test(&mut request).expect("it ends before the call returns");
        assert_error(outcome.result, ErrorKind::Cancelled, "");
        assert_eq!(outcome.buffer.len(), len);
    }
    assert_eq!(sides.far_end().kind(), ErrorKind::PeerFailed);
    assert_error(sides.far_outcome(waiting).result, ErrorKind::PeerFailed, "");
    let late = sides.far.tag_recv(1, any_size());
    assert_error(sides.far_outcome(late).result, ErrorKind::PeerFailed, "");
}

fn dropped_worker(mut sides: Sides) {
    let send = sides.send(1, 100);
    alone(&mut sides.near, send).result.unwrap();
    let unfinished = sides.send(2, LARGE);
    let Sides { near, mut far, back, .. } = sides;
    drop((near, unfinished));
    assert_eq!(far.wait_for("the end", |far| far.next_ended()), (back, ErrorKind::PeerClosed.into()));
    assert_eq!(receive_alone(&mut far, Selector::ANY.sent_by(back)), pattern(1, 100));
    let never = far.tag_recv(Selector::ANY.sent_by(back), any_size());
    assert_error(alone(&mut far, never).result, ErrorKind::PeerClosed, "");
    let close = far.close(back);
    alone(&mut far, close).result.unwrap();
}

fn close_times_out(mut sides: Sides) {
    let (mut send, close) = (sides.send(1, LARGE), sides.near.close(sides.forth));
    sides.near.set_deadline(&close, std::time::Instant::now());
    assert_error(alone(&mut sides.near, close).result, ErrorKind::TimedOut, "deadline");
    let outcome = sides.near.test(&mut send).expect("it ends with the close");
    assert_eq!((outcome.result.unwrap_err().kind(), outcome.buffer.len()), (ErrorKind::TimedOut, LARGE));
}

fn graceful_close_is_an_orderly_end(run: &Run) {
    for mut sides in [Sides::at_listener(run), Sides::at_listener(run).swapped()] {
        let waiting = sides.far.tag_recv(Selector::ANY.sent_by(sides.back), vec![0; 8]);
        let unwanted = sides.far.tag_send(sides.back, 1, vec![0; LARGE]);
        let close = sides.near.close(sides.forth);
        sides.finish([close]);
        assert_eq!(sides.far_end().kind(), ErrorKind::PeerClosed);
        for request in [waiting, unwanted] {
            assert_error(sides.far_outcome(request).result, ErrorKind::PeerClosed, "");
        }
        assert_error(sides.far.try_tag_send(sides.back, 1, b"late"), ErrorKind::PeerClosed, "");
        assert_eq!(sides.far.next_ended(), None, "an end is reported once");
    }
}

fn close_leaves_the_peers_endpoint_working(run: &Run) {
    let mut sides = Sides::dialled(run);
    let close = sides.near.close(sides.forth);
    sides.finish([close]);
    sides.settle();
    let mut sides = sides.swapped();
    for len in SIZES {
        let send = sides.send(1, len);
        sides.expect(1, 1, len);
        sides.finish([send]);
    }
}

fn each_connect_needs_its_close(run: &Run) {
    let mut sides = Sides::new(run);
    assert_eq!(sides.near.connect(&sides.far.address()), Ok(sides.forth));
    let first = sides.near.close(sides.forth);
    sides.finish([first]);
    sides.assert_works();
    let second = sides.near.close(sides.forth);
    sides.finish([second]);
    assert_error(sides.near.status(sides.forth), ErrorKind::InvalidArgument, "closed");
}

fn simultaneous_connect_keeps_order(run: &Run) {
    for _ in 0..run.count(5) {
        let mut sides = Sides::unused(worker(run), worker(run));
        let mut sends = [Vec::new(), Vec::new()];
        let lens = || (0..20).zip(SIZES.into_iter().cycle());
        for (tag, len) in lens() {
            for sends in &mut sends {
                sends.push(sides.send(tag, len));
                sides = sides.swapped();
            }
            sides.step();
        }
        for sends in sends {
            lens().for_each(|(tag, len)| sides.expect(Selector::ANY.sent_by(sides.back), tag, len));
            sides.finish(sends);
            sides = sides.swapped();
        }
        sides.assert_clean();
        both_close(run, sides);
    }
}

fn simultaneous_connect_settles_on_one_connection(run: &Run) {
    let mut sides = Sides::unused(worker(run), worker(run));
    for _ in 0..2 {
        let send = sides.send(1, 8);
        sides = sides.swapped();
        drop(send);
    }
    for _ in 0..2 {
        sides.expect(Selector::ANY, 1, 8);
        sides = sides.swapped();
    }
    sides.wait_for("one connection to be left", |sides| {
        (sides.near.stats().connections == 1 && sides.far.stats().connections == 1).then_some(())
    });
    sides.assert_clean();
    assert!(sides.near.next_ended().is_none() && sides.far.next_ended().is_none());
    both_close(run, sides);
}

/// The receiver makes no call until all the connections have come and gone.
fn connect_again_keeps_order(run: &Run) {
    let (mut near, mut far) = (worker(run), worker(run));
    for tag in 0..20 {
        let endpoint = near.connect(&far.address()).unwrap();
        let requests = [near.tag_send(endpoint, tag, pattern(tag, 50)), near.close(endpoint)];
        requests.into_iter().for_each(|request| alone(&mut near, request).result.unwrap());
    }
    (0..20).for_each(|tag| assert_eq!(receive_alone(&mut far, tag), pattern(tag, 50)));
}

/// Its earlier close must not pass for the end of its new stream, or make its failure look orderly.
fn peer_that_came_back_can_fail(run: &Run) {
    for mut sides in [Sides::dialled(run), Sides::new(run)] {
        let (close, end) = (sides.near.close(sides.forth), sides.far.stream_recv(sides.back, vec![0; 8]));
        sides.finish([close]);
        assert_eq!(bytes(sides.far_outcome(end)), []);
        sides.forth = sides.near.connect(&sides.far.address()).unwrap();
        sides.assert_works();
        let read = sides.far.stream_recv(sides.back, vec![0; 8]);
        assert!(!sides.far.is_finished(&read));
        sides.near.abort(sides.forth).unwrap();
        assert_eq!(sides.far_end().kind(), ErrorKind::PeerFailed);
    }
}

/// A close that ends after its side has connected again is no leave, whichever connection is used since.
fn late_close_spares_the_new_endpoint(run: &Run) {
    for (far_is_lower, far_dials_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut workers = [worker(run), worker(run)];
        workers.sort_by_key(|worker| if far_is_lower { !worker.address().id() } else { worker.address().id() });
        let [near, far] = workers;
        let mut sides = Sides::unused(near, far);
        let unmatched = sides.near.tag_send_sync(sides.forth, 1, pattern(1, 8));
        if far_dials_first {
            drop(sides.far.tag_send_sync(sides.back, 0, vec![0]));
            sides.wait_for("the far side's message", |sides| sides.near.tag_probe(0));
            sides.await_arrival(1);
        }
        let close = sides.near.close(sides.forth);
        sides.forth = sides.near.connect(&sides.far.address()).unwrap();
        let send = sides.send(2, 8);
        drop(sides.far.tag_send(sides.back, 0, vec![0]));
        sides.expect(2, 2, 8);
        sides.assert_works();
        sides.expect(1, 1, 8);
        sides.finish([unmatched, close, send]);
        sides.assert_works();

        let read = sides.far.stream_recv(sides.back, vec![0; 8]);
        assert!(!sides.far.is_finished(&read), "the stream ended, with {far_is_lower} and {far_dials_first}");
        let close = sides.near.close(sides.forth);
        sides.finish([close]);
        assert_eq!(bytes(sides.far_outcome(read)), []);
    }
}

fn cycles(run: &Run, at_listener: bool) {
    let at_start = descriptors();
    let mut sides = Sides::at_listener(run);
    let listener = sides.far.listen(LOOPBACK).unwrap();
    let kept = descriptors();
    for cycle in 0..run.count(100) as u64 {
        if at_listener {
            sides.forth = sides.near.connect_to(listener.local_address(), &[]).unwrap();
            sides.back = sides.far.accept(next_request(&listener)).unwrap();
        } else {
            sides.forth = sides.near.connect(&sides.far.address()).unwrap();
        }
        let send = sides.send(cycle, 100);
        sides.expect(Selector::ANY, cycle, 100);
        sides.finish([send]);
        if cycle % 3 == 0 {
            sides.near.abort(sides.forth).unwrap();
        } else {
            let close = sides.near.close(sides.forth);
            sides.finish([close]);
        }
        if at_listener {
            sides.far_end();
            drop(sides.far.close(sides.back));
        }
    }
    sides.until("the descriptors to return", |_| descriptors() <= kept);
    sides.until("only the first connection to be left", |sides| {
        [&sides.near, &sides.far].iter().all(|worker| (worker.stats().connections, worker.stats().requests) == (1, 0))
    });
    drop((sides, listener));
    ().until("all descriptors to return", |()| descriptors() == at_start);
}

/// With transfers under way both ways, while the peer goes on.
fn every_drop_order_is_harmless(run: &Run) {
    let mut far = worker(run);
    let target = far.context().register(vec![0; 64], Access::all()).unwrap();
    let (packed_key, at_start) = (target.pack_key(), descriptors());
    for mut order in 0..120usize {
        let context = Context::new(run.settings()).unwrap();
        let mut sides = Sides::unused(context.worker().build().unwrap(), far);
        sides.assert_works();
        let region = context.allocate(LARGE, Access::all()).unwrap();
        let key = sides.near.unpack_key(sides.forth, &packed_key).unwrap();
        let incoming = [1, 2].map(|tag| sides.far.tag_send(sides.back, tag, vec![0; LARGE]));
        let claimed = sides.wait_for("the announcement", |sides| sides.near.tag_claim(2));
        let Sides { mut near, forth, back, .. } = sides;
        far = sides.far;
        let requests = [
            near.tag_recv(1, region.span(..).unwrap()),
            near.tag_recv(3, vec![0; 8]),
            near.stream_recv(forth, vec![0; 8]),
            near.get(forth, vec![0; 64], &key, 0),
        ];
        let listener = near.listen(LOOPBACK).unwrap();
        let mut parts: Vec<Box<dyn Any>> = vec![
            Box::new(context),
            Box::new(near),
            Box::new((requests, claimed)),
            Box::new((region, key)),
            Box::new(listener),
        ];
        while let Some(position) = order.checked_rem(parts.len()) {
            order /= parts.len();
            drop(parts.remove(position));
            far.progress();
            parts.iter_mut().filter_map(|part| part.downcast_mut::<ucp::Worker>()).for_each(|near| _ = near.progress());
        }
        assert_eq!(far.wait_for("the end", |far| far.next_ended()), (back, ErrorKind::PeerClosed.into()));
        incoming.into_iter().for_each(|mut send| assert!(far.test(&mut send).is_some()));
        drop(far.close(back));
    }
    far.until("the descriptors to return", |_| descriptors() <= at_start);
}

/// It keeps its buffer and takes its message, as though its owner had yet to look.
fn forgotten_receive_is_harmless(run: &Run) {
    let mut sides = Sides::new(run);
    for len in SIZES {
        std::mem::forget(sides.far.tag_recv(Selector::ANY, vec![0; len]));
        let sends = [sides.send(1, len), sides.send(2, len)];
        sides.expect(Selector::ANY, 2, len);
        sides.finish(sends);
    }
}
