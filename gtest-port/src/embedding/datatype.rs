//! Buffers in parts and user-packed data, which differ between the two sides.

use ucp::{Access, Buffer, Datatype, Delivery, ErrorKind, Result};

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, assert_error, pattern, suites};

suites! {
    ucp_datatype_test {
        tagged = |run| every_pairing(run, |sides, from, to| {
            let requests = (sides.far.tag_recv(1, to), sides.near.tag_send(sides.forth, 1, from));
            sides.finish([requests.1]);
            received(sides, requests.0)
        }),
        tagged_unexpected = |run| every_pairing(run, |sides, from, to| {
            let send = sides.near.tag_send(sides.forth, 1, from);
            sides.await_arrival(1);
            let receive = sides.far.tag_recv(1, to);
            sides.finish([send]);
            received(sides, receive)
        }),
        active_message = |run| every_pairing(run, |sides, from, to| {
            let kept = inbox(&mut sides.far, 1);
            let send = sides.near.am_send_with(sides.forth, 1, b"header", from, Delivery::Rendezvous);
            let data = sides.wait_for("the handler", |_| kept.try_recv().ok()).take_rendezvous().unwrap();
            let receive = sides.far.receive(data, to);
            sides.finish([send]);
            received(sides, receive)
        }),
        stream = |run| every_pairing(run, |sides, from, to| {
            let requests = (sides.far.stream_recv_exact(sides.back, to), sides.near.stream_send(sides.forth, from));
            sides.finish([requests.1]);
            received(sides, requests.0)
        }),
        put_and_get = |run| every_pairing(run, |sides, from, to| {
            let (context, len) = (sides.far.context(), from.len());
            let region = if len % 2 == 0 { context.allocate(len + 3, Access::all()) } else { context.register(vec![0; len + 3], Access::all()) };
            let key = sides.near.unpack_key(sides.forth, &region.as_ref().unwrap().pack_key()).unwrap();
            let put = sides.near.put(sides.forth, from, &key, 3);
            sides.near.fence(sides.forth).unwrap();
            let get = sides.near.get(sides.forth, to, &key, 3);
            sides.finish([put]);
            sides.near_outcome(get).into_result().unwrap().buffer
        }),
        truncation_fills_what_there_is,
        failing_pack_withdraws_the_message,
        failing_unpack_fails_only_the_receive,
    }
}

/// Every other byte of a vector. From `fails_at` on it reports an error, or panics.
struct Strided {
    bytes: Vec<u8>,
    next: usize,
    fails_at: usize,
    panics: bool,
}

impl Strided {
    const GAP: u8 = 0xee;

    fn new(packed: &[u8]) -> Self {
        let bytes = packed.iter().flat_map(|&byte| [byte, Self::GAP]).collect();
        Self { bytes, next: 0, fails_at: usize::MAX, panics: false }
    }

    fn piece(&mut self, offset: usize, len: usize) -> Result<impl Iterator<Item = &mut u8>> {
        assert!(offset == self.next || offset == 0, "a piece at {offset} follows one that ended at {}", self.next);
        self.next = offset + len;
        match self.next > self.fails_at {
            true if self.panics => std::panic::resume_unwind(Box::new(())),
            true => Err(ucs::error!(InvalidArgument, "the datatype gave up")),
            false => Ok(self.bytes[2 * offset..2 * self.next].iter_mut().step_by(2)),
        }
    }
}

impl Datatype for Strided {
    fn packed_len(&self) -> usize {
        self.bytes.len() / 2
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.piece(offset, out.len()).map(|piece| piece.zip(out).for_each(|(from, to)| *to = *from))
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.piece(offset, bytes.len()).map(|piece| piece.zip(bytes).for_each(|(to, from)| *to = *from))
    }
}

#[derive(Clone, Copy, Debug)]
enum Shape {
    Plain,
    Packed,
    /// Parts of any shape, some of them empty.
    Parts,
}

impl Shape {
    const ALL: [Self; 3] = [Self::Plain, Self::Packed, Self::Parts];

    fn buffer(self, rng: &mut fastrand::Rng, data: &[u8]) -> Buffer {
        match self {
            Self::Plain => data.to_vec().into(),
            Self::Packed => Buffer::packed(Strided::new(data)),
            Self::Parts => {
                let mut cuts: Vec<_> = (0..rng.usize(..12)).map(|_| rng.usize(..=data.len())).collect();
                cuts.extend([0, 0, data.len(), data.len()]);
                cuts.sort_unstable();
                let part = |ends: &[usize]| {
                    let shape = if rng.u8(..16) == 0 { Self::Parts } else { Self::ALL[rng.usize(..2)] };
                    shape.buffer(rng, &data[ends[0]..ends[1]])
                };
                Buffer::parts(cuts.windows(2).map(part).collect())
            }
        }
    }
}

fn flatten(buffer: Buffer) -> Vec<u8> {
    let parts = |buffer: Buffer| buffer.into_parts().map(|parts| parts.into_iter().flat_map(flatten).collect());
    buffer.into_vec().or_else(parts).unwrap_or_else(|buffer| {
        let Strided { bytes, .. } = buffer.into_datatype().unwrap();
        assert!(bytes.iter().skip(1).step_by(2).all(|&gap| gap == Strided::GAP));
        bytes.into_iter().step_by(2).collect()
    })
}

#[track_caller]
fn received(sides: &mut Sides, request: ucp::Request) -> Buffer {
    sides.far_outcome(request).into_result().unwrap().buffer
}

fn every_pairing(run: &Run, transfer: impl Fn(&mut Sides, Buffer, Buffer) -> Buffer) {
    let (mut sides, mut rng) = (Sides::new(run), run.rng(0));
    for len in [0, 1, 57, 500, 8185, 70_000, 300_001] {
        for (from, to) in Shape::ALL.into_iter().flat_map(|from| Shape::ALL.map(|to| (from, to))) {
            let data = pattern(rng.u64(..), len);
            let filled = transfer(&mut sides, from.buffer(&mut rng, &data), to.buffer(&mut rng, &vec![0; len]));
            assert_bytes(&flatten(filled), &data, format_args!("from {from:?} to {to:?}"));
        }
    }
    sides.assert_clean();
}

fn truncation_fills_what_there_is(run: &Run) {
    let (mut sides, mut rng) = (Sides::new(run), run.rng(0));
    for (len, shape) in SIZES[1..].iter().flat_map(|&len| Shape::ALL.map(|shape| (len, shape))) {
        let (receive, send) = (sides.far.tag_recv(1, shape.buffer(&mut rng, &vec![0; len / 3])), sides.send(1, len));
        let outcome = sides.far_outcome(receive);
        assert_error(outcome.result, ErrorKind::Truncated, "");
        assert_bytes(&flatten(outcome.buffer), &pattern(1, len)[..len / 3], format_args!("{shape:?}"));
        sides.finish([send]);
    }
    sides.assert_clean();
}

/// Datatypes that fail at their first byte or their last, with the cause that the operation reports.
fn failing() -> impl Iterator<Item = (Buffer, &'static str)> {
    let ways = |&len: &usize| [(len, 0, false), (len, len - 1, false), (len, len - 1, true)];
    SIZES[1..].iter().flat_map(ways).map(|(len, fails_at, panics)| {
        let datatype = Strided { fails_at, panics, ..Strided::new(&vec![0; len]) };
        (Buffer::packed(datatype), if panics { "panicked" } else { "gave up" })
    })
}

fn failing_pack_withdraws_the_message(run: &Run) {
    let mut sides = Sides::new(run);
    for (buffer, cause) in failing() {
        let (receive, send) = (sides.far.tag_recv(1, any_size()), sides.near.tag_send(sides.forth, 1, buffer));
        assert_error(sides.near_outcome(send).result, ErrorKind::InvalidArgument, cause);
        let next = sides.send(1, 8);
        sides.expect_from(receive, 1, 8);
        sides.finish([next]);
    }
    sides.assert_clean();
}

fn failing_unpack_fails_only_the_receive(run: &Run) {
    let mut sides = Sides::new(run);
    for (buffer, cause) in failing() {
        let (send, receive) = (sides.send(1, buffer.len()), sides.far.tag_recv(1, buffer));
        assert_error(sides.far_outcome(receive).result, ErrorKind::InvalidArgument, cause);
        sides.finish([send]);
    }
    sides.assert_clean();
}
