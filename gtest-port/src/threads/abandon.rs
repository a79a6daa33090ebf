//! Futures that are dropped or forgotten, at every stage of their operations. These cases suit valgrind.

use ucp::{Access, Operations, Outcome, Request, WaitMode};

use super::fixture::{Side, any_length, bytes, long, poll_once};
use crate::harness::{Driven, Run, assert_bytes, pattern, suites};
use crate::protocol::fixture::contents;

suites! {
    ucp_abandon_test {
        a_dropped_receive_loses_no_message = |run| receive(run, Fate::Dropped),
        a_forgotten_receive_takes_one_message = |run| receive(run, Fate::Forgotten),
        a_dropped_send_arrives = |run| send(run, Fate::Dropped),
        a_forgotten_send_arrives = |run| send(run, Fate::Forgotten),
        dropped_puts_and_gets_go_on = |run| transfer(run, Fate::Dropped),
        forgotten_puts_and_gets_go_on = |run| transfer(run, Fate::Forgotten),
        a_dropped_read_loses_no_bytes,
        a_worker_may_go_under_its_forgotten_futures,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Dropped,
    Forgotten,
}

impl Driven for Side {
    fn step(&mut self) -> usize {
        self.worker.progress().into()
    }
}

/// Two connected sides that only the case drives.
fn sides(run: &Run) -> [Side; 2] {
    let mut sides = Side::pair(run);
    for side in &sides {
        side.worker.lock().set_wait_mode(WaitMode::Yield);
    }
    for from in [0, 1] {
        let request = sides[from].worker.lock().tag_send_sync(sides[from].peer, 0, Vec::new());
        let receive = sides[1 - from].worker.lock().tag_recv(0, Vec::new());
        finish(&mut sides, from, request).result.unwrap();
        finish(&mut sides, 1 - from, receive).result.unwrap();
    }
    sides
}

fn finish(sides: &mut [Side; 2], side: usize, mut request: Request) -> Outcome {
    sides.wait_for("a request to end", |sides| sides[side].worker.lock().test(&mut request))
}

/// Calls `attempt` for more and more steps, until it tells that its operation had finished by then.
fn at_every_stage(mut attempt: impl FnMut(usize) -> bool) {
    let mut steps = 0;
    ().until("the last stage", |()| {
        let finished = attempt(steps);
        steps += 1 + steps / 2;
        finished
    });
}

/// The same for short, fragmented and long messages, with and without cross-memory attach.
fn at_every_size_and_stage(run: &Run, mut attempt: impl FnMut(&mut [Side; 2], Vec<u8>, usize) -> bool) {
    for (attach, len) in [("y", 8), ("y", 20_000), ("y", long(run) / 4), ("n", long(run) / 4)] {
        let sides = &mut sides(&run.with("RUCX_SHM_CMA", attach));
        at_every_stage(|steps| attempt(sides, pattern(steps as u64, len), steps));
    }
}

/// Posts on the first side, takes `steps` turns on alternate sides, and abandons the future. Tells if it had finished.
fn abandon(sides: &mut [Side; 2], steps: usize, fate: Fate, post: impl FnOnce(&mut Operations) -> Request) -> bool {
    let worker = sides[0].worker.clone();
    let future = worker.post(|worker| post(worker));
    (1..=steps).for_each(|step| _ = sides[step % 2].step());
    let finished = worker.lock().is_finished(future.request());
    if fate == Fate::Forgotten {
        std::mem::forget(future);
    }
    finished
}

fn assert_no_request_is_left(sides: &mut [Side; 2]) {
    sides.until("the requests to be freed", |sides| sides.iter().all(|side| side.worker.lock().stats().requests == 0));
}

fn receive(run: &Run, fate: Fate) {
    at_every_size_and_stage(run, |sides, message, steps| {
        let sends =
            [&message[..], b"next"].map(|data| sides[1].worker.lock().tag_send(sides[1].peer, 1, data.to_vec()));
        let finished = abandon(sides, steps, fate, |worker| worker.tag_recv(1, any_length()));
        for expected in [&message[..], b"next"].into_iter().skip((fate == Fate::Forgotten).into()) {
            let request = sides[0].worker.lock().tag_recv(1, any_length());
            assert_bytes(&bytes(finish(sides, 0, request)), expected, format_args!("after {steps} steps"));
        }
        sends.into_iter().for_each(|send| finish(sides, 1, send).result.unwrap());
        if fate == Fate::Dropped {
            assert_no_request_is_left(sides);
        }
        finished
    });
}

fn send(run: &Run, fate: Fate) {
    at_every_size_and_stage(run, |sides, message, steps| {
        let (request, peer) = (sides[1].worker.lock().tag_recv(1, any_length()), sides[0].peer);
        let finished = abandon(sides, steps, fate, |worker| worker.tag_send(peer, 1, message.clone()));
        assert_bytes(&bytes(finish(sides, 1, request)), &message, format_args!("after {steps} steps"));
        if fate == Fate::Dropped {
            assert_no_request_is_left(sides);
        }
        finished
    });
}

fn transfer(run: &Run, fate: Fate) {
    let (sides, len) = (&mut sides(run), long(run) / 4);
    let [local, remote] =
        sides.each_ref().map(|side| side.worker.lock().context().register(vec![0; len], Access::all()).unwrap());
    let peer = sides[0].peer;
    let key = sides[0].worker.lock().unpack_key(peer, &remote.pack_key()).unwrap();
    let flush = |sides: &mut [Side; 2]| {
        let request = sides[0].worker.lock().flush(peer);
        finish(sides, 0, request).result.unwrap();
    };
    at_every_stage(|steps| {
        let data = pattern(steps as u64, len);
        let put = abandon(sides, steps, fate, |worker| worker.put(peer, data.clone(), &key, 0));
        flush(sides);
        let got = abandon(sides, steps, fate, |worker| worker.get(peer, local.span(..).unwrap(), &key, 0));
        abandon(sides, steps, fate, |worker| worker.get(peer, vec![0; len], &key, 0));
        flush(sides);
        assert_bytes(&contents(&local), &data, format_args!("after {steps} steps"));
        put && got
    });
}

fn a_dropped_read_loses_no_bytes(run: &Run) {
    at_every_size_and_stage(run, |sides, message, steps| {
        let (send, peer) = (sides[1].worker.lock().stream_send(sides[1].peer, message.clone()), sides[0].peer);
        let read = |worker: &mut Operations| worker.stream_recv_exact(peer, vec![0; message.len()]);
        let finished = abandon(sides, steps, Fate::Dropped, read);
        let request = read(&mut sides[0].worker.lock());
        assert_bytes(&bytes(finish(sides, 0, request)), &message, format_args!("after {steps} steps"));
        finish(sides, 1, send).result.unwrap();
        finished
    });
}

fn a_worker_may_go_under_its_forgotten_futures(run: &Run) {
    let message = pattern(1, long(run) / 4);
    at_every_stage(|steps| {
        let mut sides = sides(run);
        let (near, far) = (sides[0].peer, sides[1].peer);
        let mut send = sides[1].worker.lock().tag_send(far, 1, message.clone());
        let mut receive = sides[1].worker.lock().tag_recv(ucp::Selector::tag(1).sent_by(far), any_length());
        let mut polled = sides[0].worker.post(|worker| worker.tag_recv(2, any_length()));
        assert!(poll_once(&mut polled).is_pending());
        std::mem::forget(polled);
        abandon(&mut sides, 0, Fate::Forgotten, |worker| worker.tag_recv(1, any_length()));
        let finished = abandon(&mut sides, steps, Fate::Forgotten, |worker| worker.tag_send(near, 1, message.clone()));

        let [gone, mut left] = sides;
        drop(gone);
        drop(left.wait_for("the send to end", |left| left.worker.lock().test(&mut send)));
        let outcome = left.wait_for("the receive to end", |left| left.worker.lock().test(&mut receive));
        if finished || outcome.result.is_ok() {
            assert_bytes(&bytes(outcome), &message, format_args!("after {steps} steps"));
        }
        finished
    });
}
