//! Byte streams.

use ucp::{Cancel, ErrorKind, limits};

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_stream_test {
        pieces_differ_between_the_sides,
        read_returns_what_is_there,
        shutdown_ends_one_direction,
        close_ends_the_stream_after_its_bytes,
        forced_close_is_not_an_end,
        unread_stream_holds_up_only_itself,
        cancelled_and_dropped_reads_lose_nothing,
        immediate_calls,
        bytes_wait_for_a_later_connect,
        connect_again_continues_the_stream,
    }
}

impl Sides {
    #[track_caller]
    fn write(&mut self, data: &[u8]) {
        let send = self.near.stream_send(self.forth, data.to_vec());
        let outcome = self.near_outcome(send);
        assert_eq!((outcome.result, outcome.len), (Ok(()), data.len()));
    }

    #[track_caller]
    fn read(&mut self, room: usize) -> Vec<u8> {
        let read = self.far.stream_recv(self.back, vec![0; room]);
        bytes(self.far_outcome(read))
    }

    #[track_caller]
    fn read_exact(&mut self, len: usize) -> Vec<u8> {
        let read = self.far.stream_recv_exact(self.back, vec![0; len]);
        bytes(self.far_outcome(read))
    }

    fn unread(&self) -> usize {
        self.far.readable_streams().map(|(_, len)| len).sum()
    }
}

/// From one byte to twice the window.
fn piece(rng: &mut fastrand::Rng, left: usize) -> usize {
    let longest = 1 << rng.u8(..22);
    rng.usize(1..=longest).min(left)
}

fn pieces_differ_between_the_sides(run: &Run) {
    let (data, mut rng) = (pattern(1, 5 << 20), run.rng(0));
    for mut sides in [Sides::unused(worker(run), worker(run)), Sides::at_listener(run)] {
        let (mut rest, mut sends, mut got) = (&data[..], Vec::new(), Vec::new());
        while !rest.is_empty() {
            let part = rest.split_off(..piece(&mut rng, rest.len())).unwrap();
            sends.push(sides.near.stream_send(sides.forth, part.to_vec()));
        }
        while got.len() < data.len() {
            let len = piece(&mut rng, data.len() - got.len());
            got.extend(if rng.bool() { sides.read(len) } else { sides.read_exact(len) });
        }
        assert_bytes(&got, &data, "the stream");
        sides.finish(sends);
        sides.assert_clean();
    }
}

fn read_returns_what_is_there(run: &Run) {
    let mut sides = Sides::new(run);
    let reads = [sides.far.stream_recv_exact(sides.back, vec![0; 4]), sides.far.stream_recv(sides.back, vec![0; 99])];
    sides.write(b"");
    sides.write(b"abc");
    sides.assert_works();
    assert!(!reads.iter().any(|read| sides.far.is_finished(read)));
    sides.write(b"def");
    assert_eq!(reads.map(|read| bytes(sides.far_outcome(read))), [&b"abcd"[..], b"ef"]);
}

fn shutdown_ends_one_direction(run: &Run) {
    for mut sides in [Sides::new(run), Sides::at_listener(run)] {
        let requests =
            [sides.near.stream_send(sides.forth, pattern(1, LARGE)), sides.near.stream_shutdown(sides.forth)];
        assert_bytes(&sides.read_exact(LARGE - 3), &pattern(1, LARGE)[..LARGE - 3], "the stream");
        let too_much = sides.far.stream_recv_exact(sides.back, vec![0; 10]);
        let outcome = sides.far_outcome(too_much);
        assert_error(outcome.result, ErrorKind::PeerClosed, "3 of 10");
        assert_eq!(outcome.buffer.into_vec().unwrap()[..outcome.len], pattern(1, LARGE)[LARGE - 3..]);
        assert_eq!([sides.read(8), sides.read(8)], [[], []]);
        sides.finish(requests);
        let mut sides = sides.swapped();
        sides.write(b"answer");
        assert_eq!(sides.read_exact(6), b"answer");
        sides.assert_clean();
    }
}

fn close_ends_the_stream_after_its_bytes(run: &Run) {
    for mut sides in [Sides::new(run), Sides::at_listener(run)] {
        let data = pattern(1, 3 * limits::STREAM_WINDOW);
        let requests = [sides.near.stream_send(sides.forth, data.clone()), sides.near.close(sides.forth)];
        let got: Vec<_> = std::iter::repeat_with(|| sides.read(100_000)).take_while(|part| !part.is_empty()).collect();
        assert_bytes(&got.concat(), &data, "the stream");
        sides.finish(requests);
    }
}

fn forced_close_is_not_an_end(run: &Run) {
    for mut sides in [Sides::new(run), Sides::at_listener(run)] {
        let read = sides.far.stream_recv(sides.back, vec![0; 8]);
        sides.near.abort(sides.forth).unwrap();
        assert_error(sides.far_outcome(read).result, ErrorKind::PeerFailed, "");
    }
}

fn unread_stream_holds_up_only_itself(run: &Run) {
    let (mut sides, data) = (Sides::new(run), pattern(1, 4 * limits::STREAM_WINDOW));
    let send = sides.near.stream_send(sides.forth, data.clone());
    sides.until("the window to fill", |sides| sides.unread() >= limits::STREAM_WINDOW);
    (0..20).for_each(|_| sides.assert_works());
    assert!(sides.unread() <= limits::STREAM_WINDOW * 3 / 2, "{} bytes wait", sides.unread());
    assert_eq!(sides.near.cancel(&send), Cancel::TooLate);
    assert_bytes(&sides.read_exact(data.len()), &data, "the stream");
    sides.finish([send]);
}

fn cancelled_and_dropped_reads_lose_nothing(run: &Run) {
    let (mut sides, mut rng, data) = (Sides::new(run), run.rng(0), pattern(1, 3 << 20));
    let (send, mut got) = (sides.near.stream_send(sides.forth, data.clone()), Vec::new());
    while got.len() < data.len() {
        let read = sides.far.stream_recv_exact(sides.back, vec![0; piece(&mut rng, usize::MAX)]);
        (0..rng.u8(..6)).for_each(|_| _ = sides.step());
        if rng.bool() {
            drop(read);
        } else if sides.far.cancel(&read) == Cancel::Finished {
            got.extend(bytes(sides.far_outcome(read)));
        }
    }
    assert_bytes(&got, &data, "the stream");
    sides.finish([send]);
    sides.assert_clean();
}

fn immediate_calls(run: &Run) {
    let (mut sides, data, mut room) = (Sides::new(run), pattern(1, 3 << 20), vec![0; 5000]);
    assert_error(sides.far.try_stream_recv(sides.back, &mut room), ErrorKind::WouldBlock, "");
    let count = |result: ucp::Result<usize>| result.unwrap_or_else(|error| error.would_block().then_some(0).unwrap());
    let (mut sent, mut got) = (0, Vec::new());
    sides.until("the stream", |sides| {
        sent += count(sides.near.try_stream_send(sides.forth, &data[sent..]));
        while let len @ 1.. = count(sides.far.try_stream_recv(sides.back, &mut room)) {
            got.extend(&room[..len]);
        }
        got.len() == data.len()
    });
    assert_bytes(&got, &data, "the stream");
    let shutdown = sides.near.stream_shutdown(sides.forth);
    sides.finish([shutdown]);
    sides.until("the end", |sides| sides.far.try_stream_recv(sides.back, &mut room) == Ok(0));
}

fn bytes_wait_for_a_later_connect(run: &Run) {
    let (mut near, mut far) = (worker(run), worker(run));
    let (address, forth) = (near.address(), near.connect(&far.address()).unwrap());
    for request in [near.stream_send(forth, b"left behind".to_vec()), near.close(forth)] {
        alone(&mut near, request).result.unwrap();
    }
    drop(near);
    far.until("the sender to go", |far| far.readable_streams().count() == 1 && far.stats().connections == 0);
    let back = far.connect(&address).unwrap();
    for expected in [&b"left behind"[..], b""] {
        let read = far.stream_recv(back, vec![0; 64]);
        assert_eq!(bytes(alone(&mut far, read)), expected);
    }
}

fn connect_again_continues_the_stream(run: &Run) {
    let mut sides = Sides::new(run);
    for round in 0..5 {
        sides.write(&pattern(round, 3000));
        sides.until("the bytes", |sides| sides.unread() == 3000);
        assert_eq!(sides.read_exact(3000), pattern(round, 3000));
        let close = sides.near.close(sides.forth);
        sides.finish([close]);
        assert_eq!(sides.read(8), []);
        sides.forth = sides.near.connect(&sides.far.address()).unwrap();
    }
}
