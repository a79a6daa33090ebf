//! A dropped receive loses nothing, whatever its buffer and whenever it is dropped.

use ucp::{Access, Buffer, Datatype, Request, Result, Worker};

use super::sides::*;
use crate::harness::{Driven, Run, assert_bytes, pattern, suites};

suites! {
    ucp_put_back_test {
        tagged = |run| every_form_and_moment(run, tagged),
        claimed = |run| every_form_and_moment(run, claimed),
        stream = |run| every_form_and_moment(run, stream),
        finished_reads_go_back_in_any_order,
    }
}

/// It keeps nothing, and so cannot pack.
struct Sink(usize);

impl Datatype for Sink {
    fn packed_len(&self) -> usize {
        self.0
    }

    fn unpack(&mut self, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

/// What it packs is not what it was given.
struct Lossy(usize);

impl Datatype for Lossy {
    fn packed_len(&self) -> usize {
        self.0
    }

    fn pack(&mut self, _: usize, out: &mut [u8]) -> Result<()> {
        out.fill(0);
        Ok(())
    }

    fn unpack(&mut self, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

type Form = fn(&Worker, usize) -> Buffer;

const FORMS: [(&str, Form); 7] = [
    ("a vector", |_, len| vec![0; len].into()),
    ("a growing vector", |_, len| Buffer::growing(Vec::new(), len)),
    ("registered memory", |worker, len| {
        worker.context().register(vec![0; len], Access::empty()).unwrap().span(..).unwrap().into()
    }),
    ("allocated memory", |worker, len| {
        worker.context().allocate(len, Access::empty()).unwrap().span(..).unwrap().into()
    }),
    ("a datatype that cannot pack", |_, len| Buffer::packed(Sink(len))),
    ("a datatype that packs other bytes", |_, len| Buffer::packed(Lossy(len))),
    ("parts", |_, len| Buffer::parts(vec![vec![0; len / 2].into(), Buffer::packed(Sink(len - len / 2))])),
];

/// Sends `pattern(1, len)`, and gives the send, a receive into the buffer, and the call that receives it again.
type Begin = fn(&mut Sides, usize, Buffer) -> (Request, Request, fn(&mut Sides, usize) -> Request);

fn tagged(sides: &mut Sides, len: usize, buffer: Buffer) -> (Request, Request, fn(&mut Sides, usize) -> Request) {
    (sides.send(1, len), sides.far.tag_recv(1, buffer), |sides, _| sides.far.tag_recv(1, any_size()))
}

fn claimed(sides: &mut Sides, len: usize, buffer: Buffer) -> (Request, Request, fn(&mut Sides, usize) -> Request) {
    let send = sides.send(1, len);
    let message = sides.wait_for("the message", |sides| sides.far.tag_claim(1));
    (send, sides.far.receive(message, buffer), |sides, _| sides.far.tag_recv(1, any_size()))
}

fn stream(sides: &mut Sides, len: usize, buffer: Buffer) -> (Request, Request, fn(&mut Sides, usize) -> Request) {
    let send = sides.near.stream_send(sides.forth, pattern(1, len));
    let again = |sides: &mut Sides, len| sides.far.stream_recv_exact(sides.back, vec![0; len]);
    (send, sides.far.stream_recv_exact(sides.back, buffer), again)
}

/// The moments are after more and more steps, until the receive had finished.
fn every_form_and_moment(run: &Run, begin: Begin) {
    for (attach, len) in [("y", 8), ("y", 20_000), ("y", 300_000), ("n", 300_000)] {
        let mut sides = Sides::new(&run.with("RUCX_SHM_CMA", attach));
        for (form, buffer) in FORMS {
            let mut steps = 0;
            ().until("the last moment", |()| {
                let buffer = buffer(&sides.far, len);
                let (send, dropped, receive_again) = begin(&mut sides, len, buffer);
                (0..steps).for_each(|_| _ = sides.step());
                let had_finished = sides.far.is_finished(&dropped);
                drop(dropped);
                let again = receive_again(&mut sides, len);
                let got = bytes(sides.far_outcome(again));
                assert_bytes(&got, &pattern(1, len), format_args!("{form}, dropped after {steps} steps"));
                sides.finish([send]);
                steps = 2 * steps + 1;
                had_finished
            });
        }
        sides.assert_clean();
    }
}

fn finished_reads_go_back_in_any_order(run: &Run) {
    let mut sides = Sides::new(run);
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2], [1, 2, 0], [0, 2, 1], [2, 0, 1]] {
        let send = sides.near.stream_send(sides.forth, b"aabbccdd".to_vec());
        let mut reads = [(); 3].map(|()| Some(sides.far.stream_recv_exact(sides.back, vec![0; 2])));
        sides.until("the reads", |sides| reads.iter().flatten().all(|read| sides.far.is_finished(read)));
        for nth in order {
            sides.far.release(reads[nth].take().unwrap());
        }
        let again = sides.far.stream_recv_exact(sides.back, vec![0; 8]);
        assert_eq!(bytes(sides.far_outcome(again)), b"aabbccdd", "dropped in the order {order:?}");
        sides.finish([send]);
    }
}
