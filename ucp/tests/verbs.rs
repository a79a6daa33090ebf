//! Rendezvous by RDMA read, and going on over TCP. `scripts/ci/verbs` runs these tests on Soft-RoCE, and
//! `scripts/ci/verbs-stand-in` on the stand-in for libibverbs.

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

mod stand_in {
    use super::*;

    /// Workers on two of the stand-in's devices, and the receiver's context.
    fn between(devices: [&str; 2], transports: &str) -> (Pair, Context) {
        let settings = Settings::default().with("UCX_TLS", transports).unwrap().with("RUCX_TCP_TIMEOUT", "2s").unwrap();
        let contexts = devices.map(|device| {
            Context::new(settings.clone().with("UCX_NET_DEVICES", &format!("lo,{device}:1")).unwrap()).unwrap()
        });
        let [mut sender, receiver] = contexts.each_ref().map(|context| context.worker().build().unwrap());
        let endpoint = sender.connect(&receiver.address()).unwrap();
        (Pair { sender, receiver, endpoint }, contexts[1].clone())
    }

    #[test]
    #[ignore = "needs the stand-in"]
    fn what_was_queued_for_a_peer_that_verbs_cannot_reach_goes_over_tcp() {
        for (devices, cause) in [
            (["ib", "ib_second"], None),
            (["ib", "roce"], Some("RoCE v2")),
            (["roce", "roce_unrouted"], Some("no route")),
            (["roce_mute", "roce"], Some("finding a path")),
            (["roce", "roce_mute"], Some("finding a path")),
            (["ib", "ib_far"], Some("no packet")),
        ] {
            let (mut pair, context) = between(devices, "tcp,verbs");
            let region = context.allocate(100, Access::all()).unwrap();
            let key = pair.sender.unpack_key(pair.endpoint, &region.pack_key()).unwrap();
            let lengths = [8, LEN, 0, 5000].repeat(5);
            let sends: Vec<_> = lengths.iter().map(|&len| pair.send(len)).collect();
            let put = pair.sender.put(pair.endpoint, pattern(100), &key, 0);
            let flush = pair.sender.flush(pair.endpoint);
            // The other side connects at the same time.
            let back = pair.receiver.connect(&pair.sender.address()).unwrap();
            let (answer, mut answered) =
                (pair.receiver.tag_send(back, 2, pattern(3)), pair.sender.tag_recv(2, vec![0; 3]));
            for (send, len) in sends.into_iter().zip(lengths) {
                let received = pair.receive(send, vec![0; len]).into_result().unwrap();
                assert!(received.buffer.into_vec().unwrap() == pattern(len), "{devices:?}");
            }
            for mut request in [put, flush] {
                pair.until(|pair| pair.sender.test(&mut request)).result.unwrap();
            }
            assert_eq!(region.view().into_view().to_vec(), pattern(100));
            assert_eq!(pair.until(|pair| pair.sender.test(&mut answered)).buffer.into_vec().unwrap(), pattern(3));
            pair.receiver.wait(answer).result.unwrap();

            let info = pair.sender.endpoint_info(pair.endpoint).unwrap();
            assert_eq!(info.transport, if cause.is_some() { Transport::Tcp } else { Transport::Verbs }, "{devices:?}");
            assert!(cause.is_none_or(|cause| info.passed_over[0].1.cause().contains(cause)), "{devices:?}: {info}");
        }
    }

    #[test]
    #[ignore = "needs the stand-in"]
    fn a_sleeper_is_woken_to_send_and_to_close_on_either_transport() {
        for device in ["roce", "roce_mute"] {
            let (mut pair, _) = between(["roce", device], "tcp,verbs");
            let (send, close) = (pair.send(8), pair.sender.close(pair.endpoint));
            for request in [send, close] {
                pair.sender.set_deadline(&request, Instant::now() + Duration::from_secs(60));
                pair.sender.wait(request).result.unwrap();
            }
            assert_eq!(pair.until(|pair| pair.receiver.tag_probe(1)).len, 8);
        }
    }

    #[test]
    #[ignore = "needs the stand-in"]
    fn without_tcp_the_peer_is_unreachable() {
        let (mut pair, _) = between(["roce", "roce_mute"], "verbs");
        let mut send = pair.send(8);
        assert_eq!(pair.until(|pair| pair.sender.test(&mut send)).result.unwrap_err().kind(), ErrorKind::Unreachable);
    }
}
