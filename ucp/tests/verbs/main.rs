//! RDMA on the memory itself, and going on over TCP. `scripts/ci/verbs` runs these tests on Soft-RoCE, and
//! `scripts/ci/verbs-stand-in` on the stand-in for libibverbs.

mod in_place;
mod stand_in;
mod table;
mod two_ports;

use std::time::{Duration, Instant};

use ucp::*;

const LEN: usize = 1 << 20;

struct Pair {
    sender: Worker,
    receiver: Worker,
    endpoint: Endpoint,
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

/// A region of the pattern.
fn region(context: &Context, len: usize) -> Region {
    context.register(pattern(len), Access::all()).unwrap()
}

fn bytes(region: &Region) -> Vec<u8> {
    region.view().into_view().to_vec()
}

impl Pair {
    fn new() -> Self {
        let settings = Settings::default().with("UCX_TLS", "tcp,verbs").unwrap().with("UCX_RNDV_THRESH", "8k").unwrap();
        let [mut sender, receiver] =
            [(); 2].map(|()| Context::new(settings.clone()).unwrap().worker().build().unwrap());
        let endpoint = sender.connect(&receiver.address()).unwrap();
        Self { sender, receiver, endpoint }
    }

    fn until<T>(&mut self, mut condition: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            if let Some(value) = condition(self) {
                return value;
            }
            assert!(Instant::now() < deadline, "no result in time");
            self.sender.progress();
            self.receiver.progress();
            std::thread::yield_now();
        }
    }

    /// The sender's key to a region of the receiver's, once they are connected.
    fn key(&mut self, region: &Region) -> RemoteKey {
        let send = self.send(8);
        self.receive(send, vec![0; 8]).result.unwrap();
        self.sender.unpack_key(self.endpoint, &region.pack_key()).unwrap()
    }

    fn counters(&mut self) -> [uct::DeviceCounters; 2] {
        [&mut self.sender, &mut self.receiver].map(|worker| raw::RawOperations::device_counters(&mut **worker).unwrap())
    }

    fn send(&mut self, len: usize) -> Request {
        self.sender.tag_send(self.endpoint, 1, pattern(len))
    }

    /// Receives a message, and lets its send finish.
    fn receive(&mut self, mut send: Request, buffer: impl Into<Buffer>) -> Outcome {
        let mut receive = self.receiver.tag_recv(1, buffer);
        self.until(|pair| pair.sender.test(&mut send)).result.unwrap();
        self.until(|pair| pair.receiver.test(&mut receive))
    }

    /// Gives a send and a receive whose read has begun.
    fn begin_read(&mut self) -> (Request, Request) {
        let send = self.send(LEN);
        let source = self.until(|pair| pair.receiver.tag_probe(1)).source;
        let receive = self.receiver.tag_recv(1, vec![0; LEN]);
        // One marker follows the request for a key, and another follows the key.
        self.receiver.try_tag_send(source, 2, &[]).unwrap();
        let wait = |worker: &mut Worker| {
            let marker = |worker: &mut Worker| worker.tag_claim(2).map(|marker| worker.receive(marker, Vec::new()));
            let marker = worker.wait_until(Some(Duration::from_secs(60)), marker).unwrap();
            worker.wait(marker).result.unwrap();
        };
        wait(&mut self.sender);
        self.sender.try_tag_send(self.endpoint, 2, &[]).unwrap();
        assert_eq!(self.sender.cancel(&send), Cancel::TooLate);
        wait(&mut self.receiver);
        (send, receive)
    }

    fn sent(&self, protocol: Protocol) -> u64 {
        let verbs = self.sender.stats().transports.into_iter().find(|stats| stats.transport == Transport::Verbs);
        verbs.unwrap().sent(protocol).count
    }
}

#[test]
#[ignore = "needs a verbs device"]
fn long_messages_are_read_and_scattered_receives_get_frames() {
    let mut pair = Pair::new();
    // The last is longer than one request on Soft-RoCE.
    for len in [LEN, (8 << 20) + 1] {
        let send = pair.send(len);
        assert!(pair.receive(send, vec![0; len]).into_result().unwrap().buffer.into_vec().unwrap() == pattern(len));
    }
    for fits in [0, LEN - 1] {
        let send = pair.send(LEN);
        let outcome = pair.receive(send, vec![0; fits]);
        assert_eq!((outcome.result.unwrap_err().kind(), outcome.len), (ErrorKind::Truncated, LEN));
        assert!(outcome.buffer.into_vec().unwrap() == pattern(fits));
    }
    assert_eq!([Protocol::Read, Protocol::Pipeline].map(|protocol| pair.sent(protocol)), [4, 0]);

    let send = pair.send(LEN);
    let outcome = pair.receive(send, Buffer::parts(vec![vec![0; 5].into(), vec![0; LEN - 5].into()]));
    let parts = outcome.into_result().unwrap().buffer.into_parts().unwrap();
    assert!(parts.into_iter().flat_map(|part| part.into_vec().unwrap()).eq(pattern(LEN)));
    assert_eq!(pair.sent(Protocol::Pipeline), 1);
}

#[test]
#[ignore = "needs a verbs device"]
fn a_receive_that_ends_in_mid_read_leaves_the_message_for_the_next() {
    let mut pair = Pair::new();
    for is_dropped in [true, false] {
        let (send, mut receive) = pair.begin_read();
        let mut returned = vec![0; LEN];
        if is_dropped {
            drop(receive);
        } else {
            pair.receiver.set_deadline(&receive, Instant::now());
            let outcome = pair.until(|pair| pair.receiver.test(&mut receive));
            // The read may win the race with the timer.
            if outcome.result.is_ok() {
                continue;
            }
            returned = outcome.buffer.into_vec().unwrap();
            returned.fill(0);
        }
        assert!(pair.receive(send, vec![0; LEN]).into_result().unwrap().buffer.into_vec().unwrap() == pattern(LEN));
        assert!(returned.iter().all(|&byte| byte == 0));
    }
    pair.until(|pair| (pair.receiver.stats().requests == 0).then_some(()));
}

/// A frame that waits behind the read may make the sender end its registration.
#[test]
#[ignore = "needs a verbs device"]
fn no_frame_leaves_while_a_device_reads_for_a_receive_that_has_ended() {
    let mut pair = Pair::new();
    let first = pair.send(8);
    let back = pair.receive(first, vec![0; 8]).source.unwrap();
    let announced = pair.receiver.tag_send(back, 3, pattern(LEN));
    pair.until(|pair| pair.sender.tag_probe(3));
    let (reads, send) = (pair.counters()[1].reads, pair.send(LEN));
    let receive = pair.receiver.tag_recv(1, vec![0; LEN]);
    // No round follows the one that posts the read, so its completion is not seen.
    pair.until(|pair| (pair.counters()[1].reads > reads).then_some(()));
    drop(receive);
    assert!(pair.receiver.tag_probe(1).is_some());
    let sends = pair.counters()[1].sends;
    assert_eq!(pair.receiver.cancel(&announced), Cancel::Cancelled);
    assert_eq!(pair.counters()[1].sends, sends);
    pair.until(|pair| pair.sender.tag_probe(3).is_none().then_some(()));
    assert!(pair.receive(send, vec![0; LEN]).into_result().unwrap().buffer.into_vec().unwrap() == pattern(LEN));
}

#[test]
#[ignore = "needs a verbs device"]
fn a_send_that_no_receive_has_matched_can_be_cancelled() {
    let mut pair = Pair::new();
    let send = pair.send(LEN);
    pair.until(|pair| pair.receiver.tag_probe(1));
    assert_eq!(pair.sender.cancel(&send), Cancel::Cancelled);
    let send = pair.send(LEN + 1);
    assert_eq!(pair.receive(send, vec![0; 2 * LEN]).into_result().unwrap().len, LEN + 1);
}
