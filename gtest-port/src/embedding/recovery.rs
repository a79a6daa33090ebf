//! After a forced close or a failure: who is told, what goes on working, and how a new connection starts.

use ucp::{Access, Batch, ErrorKind, Selector};

use super::sides::*;
use crate::harness::{Driven, Run, assert_error, pattern, suites};

suites! {
    ucp_recovery_test {
        redial_after_a_forced_close_is_answered,
        redial_after_a_failure_starts_afresh,
        forced_close_spares_the_peers_own_endpoint,
        forced_closes_to_a_hung_peer_leave_few_connections,
        watched_endpoint_learns_of_an_end_without_sending,
        watched_endpoint_to_nobody_ends_once,
        flush_connects,
        flush_after_a_confirmed_batch_has_lost_nothing,
        #[on(SOCKETS)] lost_puts_fail_every_flush,
        #[on(SOCKETS)] a_dropped_put_that_never_left_fails_the_flush_and_the_close,
    }
}

/// The server has made no call between the forced close and the new connection.
fn redial_after_a_forced_close_is_answered(run: &Run) {
    for server_keeps in [false, true] {
        let (client, mut server) = (worker(run), worker(run));
        let asked = inbox(&mut server, 1);
        let mut workers = [client, server];
        for round in 0..run.count(20) as u64 {
            let address = workers[1].address();
            let endpoint = workers[0].connect(&address).unwrap();
            let _question = workers[0].am_send(endpoint, 1, &[], pattern(round, 8));
            let question = workers.wait_for("the question", |_| asked.try_recv().ok());
            if server_keeps {
                workers[1].keep(question.source()).unwrap();
            }
            let mut reply = workers[1].tag_send_sync(question.source(), round, question.data().to_vec());
            let mut answer = workers[0].tag_recv(round, any_size());
            workers.wait_for("the reply", |workers| workers[1].test(&mut reply)).result.unwrap();
            assert_eq!(
                bytes(workers.wait_for("the answer", |workers| workers[0].test(&mut answer))),
                pattern(round, 8)
            );
            workers[0].abort(endpoint).unwrap();
        }
    }
}

fn redial_after_a_failure_starts_afresh(run: &Run) {
    let mut sides = Sides::new(run);
    let waiting = sides.far.tag_recv(Selector::ANY.sent_by(sides.back), any_size());
    sides.near.abort(sides.forth).unwrap();
    assert_error(sides.far_outcome(waiting).result, ErrorKind::PeerFailed, "");
    assert_eq!(sides.far_end().kind(), ErrorKind::PeerFailed);
    let failed = sides.back;
    let mut sides = Sides::unused(sides.near, sides.far);
    assert_ne!(sides.back, failed);
    sides.assert_works();
    assert_error(sides.far.status(failed), ErrorKind::PeerFailed, "");
    sides.far.abort(failed).unwrap();
    sides.assert_clean();
    assert_eq!((sides.near.next_ended(), sides.far.next_ended()), (None, None));
}

fn forced_close_spares_the_peers_own_endpoint(run: &Run) {
    for mut sides in [Sides::new(run), Sides::dialled(run), Sides::dialled(run).swapped()] {
        sides.assert_works();
        sides.near.abort(sides.forth).unwrap();
        let mut sides = sides.swapped();
        for len in SIZES.into_iter().chain(SIZES) {
            let send = sides.send(1, len);
            sides.expect(1, 1, len);
            sides.finish([send]);
        }
        assert_eq!((sides.near.status(sides.forth), sides.near.next_ended()), (Ok(()), None));
    }
}

fn forced_closes_to_a_hung_peer_leave_few_connections(run: &Run) {
    let mut sides = Sides::dialled(run);
    for _ in 0..40 {
        drop(sides.send(1, LARGE));
        sides.near.abort(sides.forth).unwrap();
        sides.forth = sides.near.connect(&sides.far.address()).unwrap();
    }
    assert!(sides.near.stats().connections <= 8, "{}", sides.near.stats());
    // A receive that named the near side would fail if it heard of a forced close before the new connection.
    let send = sides.send(2, 8);
    sides.expect(2, 2, 8);
    sides.finish([send]);
    sides.assert_works();
}

fn watched_endpoint_learns_of_an_end_without_sending(run: &Run) {
    let mut sides = Sides::unused(worker(run), worker(run));
    sides.settle();
    assert_eq!(sides.near.stats().connections, 0, "an endpoint connects on first use");
    sides.near.watch_endpoint(sides.forth).unwrap();
    sides.until("the connection", |sides| sides.far.stats().connections == 1);
    let Sides { mut near, far, forth, .. } = sides;
    drop(far);
    assert_eq!(near.wait_for("the end", |near| near.next_ended()), (forth, ErrorKind::PeerClosed.into()));
}

fn watched_endpoint_to_nobody_ends_once(run: &Run) {
    let (mut near, address) = (worker(run), worker(run).address());
    let endpoint = near.connect(&address).unwrap();
    near.watch_endpoint(endpoint).unwrap();
    let (ended, error) = near.wait_for("the end", |near| near.next_ended());
    assert_eq!((ended, error.kind()), (endpoint, ErrorKind::Unreachable));
    near.watch_endpoint(endpoint).unwrap();
    near.settle();
    assert_eq!(near.next_ended(), None);
}

fn flush_connects(run: &Run) {
    let (mut near, address) = (worker(run), worker(run).address());
    let endpoint = near.connect(&address).unwrap();
    let flush = near.flush(endpoint);
    assert_error(alone(&mut near, flush).result, ErrorKind::Unreachable, "");
}

fn flush_after_a_confirmed_batch_has_lost_nothing(run: &Run) {
    for (is_allocated, notifies) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut sides = Sides::new(run);
        let (context, access) = (sides.far.context(), Access::all());
        let region = if is_allocated { context.allocate(64, access) } else { context.register(vec![0; 64], access) };
        let key = sides.near.unpack_key(sides.forth, &region.as_ref().unwrap().pack_key()).unwrap();
        let (_notified, mut batch) = (inbox(&mut sides.far, 1), Batch::new());
        batch.push(0, 32, 32).push(32, 0, 32);
        if notifies {
            batch.notify(1, b"moved");
        }
        let put = sides.near.put_batch(sides.forth, pattern(1, 64), &key, batch);
        sides.finish([put]);
        let Sides { mut near, far, forth, .. } = sides;
        drop(far);
        near.wait_for("the end", |near| near.next_ended());
        for request in [near.flush(forth), near.close(forth)] {
            alone(&mut near, request).result.unwrap();
        }
    }
}

fn lost_puts_fail_every_flush(run: &Run) {
    let mut sides = Sides::new(&run.with("RUCX_SHM_CMA", "n"));
    let region = sides.far.context().register(vec![0; 8], Access::all()).unwrap();
    let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
    sides.assert_works();
    let Sides { mut near, far, forth, .. } = sides;
    near.put_blocking(forth, b"12345678", &key, 0).unwrap();
    drop(far);
    near.wait_for("the end", |near| near.next_ended());
    assert_eq!(contents(&region), [0; 8], "the target has made no progress since the put");
    for request in [near.flush(forth), near.flush(forth), near.close(forth)] {
        assert!(alone(&mut near, request).result.is_err());
    }
}

fn a_dropped_put_that_never_left_fails_the_flush_and_the_close(run: &Run) {
    for closes_early in [false, true] {
        let mut sides = Sides::new(&run.with("RUCX_SHM_CMA", "n").with("UCX_RNDV_THRESH", "inf"));
        let region = sides.far.context().register(vec![0; 8], Access::all()).unwrap();
        let key = sides.near.unpack_key(sides.forth, &region.pack_key()).unwrap();
        sides.assert_works();
        let leave = sides.far.close(sides.back);
        sides.far_outcome(leave).result.unwrap();
        let Sides { mut near, far, forth, .. } = sides;
        // The put queues behind messages for which the transport has no room.
        while near.stats().queued_sends < 100 {
            drop(near.tag_send(forth, 1, vec![0; 1000]));
        }
        drop(near.put(forth, vec![1; 8], &key, 0));
        let close = closes_early.then(|| near.close(forth));
        drop(far);
        let requests = close.map(|close| vec![close]).unwrap_or_else(|| {
            near.wait_for("the end", |near| near.next_ended());
            vec![near.flush(forth), near.close(forth)]
        });
        for request in requests {
            assert_error(alone(&mut near, request).result, ErrorKind::PeerClosed, "");
        }
        assert_eq!(contents(&region), [0; 8]);
    }
}
