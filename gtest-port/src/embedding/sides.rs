//! Two workers that one thread drives, joined by address or at a listener.

use std::net::{Ipv4Addr, SocketAddr};

use ucp::{Buffer, ConnectionRequest, Endpoint, Error, Listener, Memory, Outcome, Request, Selector, Worker};

use crate::harness::{Driven, Run, assert_bytes, pattern, sizes_around};
pub use crate::protocol::fixture::{connect, contents, finish as alone, inbox, sent_by, worker};

/// A size that waits for its receive, and is more than any ring holds.
pub const LARGE: usize = 600_000;
/// A size of each kind on every transport: one frame, perhaps several, and rendezvous.
pub const SIZES: [usize; 5] = [0, 8, 3000, 40_000, LARGE];
pub const LOOPBACK: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// Receives a message of any size with only this worker making progress.
#[track_caller]
pub fn receive_alone(worker: &mut Worker, selector: impl Into<Selector>) -> Vec<u8> {
    let request = worker.tag_recv(selector, any_size());
    bytes(alone(worker, request))
}

pub fn any_size() -> Buffer {
    Buffer::growing(Vec::new(), usize::MAX)
}

/// What a successful receive, read or get has put in its vector.
#[track_caller]
pub fn bytes(outcome: Outcome) -> Vec<u8> {
    outcome.result.unwrap();
    let mut bytes = outcome.buffer.into_vec().unwrap();
    assert!(outcome.len <= bytes.len());
    bytes.truncate(outcome.len);
    bytes
}

/// Sizes on each side of every change of protocol.
pub fn threshold_sizes(worker: &Worker) -> Vec<usize> {
    let rows = worker.transports().flat_map(|(_, table)| Memory::ALL.iter().flat_map(|&memory| table.rows(memory)));
    sizes_around(rows.map(|(sizes, _)| *sizes.start()).chain([LARGE]), 1 << 20)
}

/// The descriptors that this process has open.
pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[track_caller]
pub fn next_request(listener: &Listener) -> ConnectionRequest {
    ().wait_for("a connection request", |()| listener.next_request())
}

/// The `near` side mostly sends, and the `far` side receives.
pub struct Sides {
    pub near: Worker,
    pub far: Worker,
    /// The near worker's endpoint, and the far one's.
    pub forth: Endpoint,
    pub back: Endpoint,
}

impl Driven for Sides {
    fn step(&mut self) -> usize {
        self.near.progress() + self.far.progress()
    }
}

impl Sides {
    /// Each has an endpoint to the other's address, and neither has used it.
    pub fn unused(mut near: Worker, mut far: Worker) -> Self {
        let (forth, back) = (near.connect(&far.address()).unwrap(), far.connect(&near.address()).unwrap());
        Self { near, far, forth, back }
    }

    /// Joined by address, over the one connection that the near side has made.
    pub fn dialled(run: &Run) -> Self {
        let mut sides = Self::unused(worker(run), worker(run));
        let send = sides.send(0, 0);
        sides.await_arrival(0);
        sides.expect(0, 0, 0);
        sides.finish([send]);
        sides
    }

    /// Joined by address, with a connection that each side has made.
    pub fn new(run: &Run) -> Self {
        let mut sides = Self::unused(worker(run), worker(run));
        sides.assert_works();
        sides
    }

    /// The near side is the client of the far side's listener.
    pub fn at_listener(run: &Run) -> Self {
        let (mut near, mut far) = (worker(run), worker(run));
        let listener = far.listen(LOOPBACK).unwrap();
        let forth = near.connect_to(listener.local_address(), &[]).unwrap();
        let back = far.accept(next_request(&listener)).unwrap();
        let mut sides = Self { near, far, forth, back };
        sides.assert_works();
        sides
    }

    pub fn swapped(self) -> Self {
        Self { near: self.far, far: self.near, forth: self.back, back: self.forth }
    }

    /// Waits for a request of the near worker.
    #[track_caller]
    pub fn near_outcome(&mut self, mut request: Request) -> Outcome {
        self.wait_for("a request of the near side", |sides| sides.near.test(&mut request))
    }

    /// Waits for a request of the far worker.
    #[track_caller]
    pub fn far_outcome(&mut self, mut request: Request) -> Outcome {
        self.wait_for("a request of the far side", |sides| sides.far.test(&mut request))
    }

    /// Starts to send `pattern(tag, len)`.
    pub fn send(&mut self, tag: u64, len: usize) -> Request {
        self.near.tag_send(self.forth, tag, pattern(tag, len))
    }

    /// Requires requests of the near worker to succeed.
    #[track_caller]
    pub fn finish(&mut self, requests: impl IntoIterator<Item = Request>) {
        for request in requests {
            self.near_outcome(request).result.unwrap();
        }
    }

    /// Receives at the far side, and requires what [`send`](Self::send) sends.
    #[track_caller]
    pub fn expect(&mut self, selector: impl Into<Selector>, tag: u64, len: usize) {
        let request = self.far.tag_recv(selector, any_size());
        self.expect_from(request, tag, len);
    }

    #[track_caller]
    pub fn expect_from(&mut self, request: Request, tag: u64, len: usize) {
        let outcome = self.far_outcome(request);
        assert_eq!((&outcome.result, outcome.tag), (&Ok(()), tag), "a message of {len} bytes");
        assert_bytes(&bytes(outcome), &pattern(tag, len), format_args!("the message with tag {tag}"));
    }

    /// Waits until the far side has a message that it has not received.
    #[track_caller]
    pub fn await_arrival(&mut self, tag: u64) -> ucp::Envelope {
        self.wait_for("a message to arrive", |sides| sides.far.tag_probe(tag))
    }

    /// A message goes each way. Whatever was sent before has then arrived.
    #[track_caller]
    pub fn assert_works(&mut self) {
        const TAG: u64 = u64::MAX;
        let send = self.send(TAG, 5);
        self.expect(Selector::tag(TAG).sent_by(self.back), TAG, 5);
        let (answer, receive) = (self.far.tag_send(self.back, TAG, vec![7]), self.near.tag_recv(TAG, any_size()));
        assert_eq!(bytes(self.near_outcome(receive)), [7]);
        self.finish([send]);
        self.far_outcome(answer).result.unwrap();
    }

    /// Nothing is left over on either side.
    #[track_caller]
    pub fn assert_clean(&mut self) {
        self.assert_works();
        for stats in [self.near.stats(), self.far.stats()] {
            let left = [stats.requests, stats.posted_receives, stats.unexpected_messages, stats.unexpected_bytes];
            assert_eq!(left, [0; 4], "{stats}");
        }
    }

    /// Lets both send what has been refused, on the one transport that refuses with room to spare.
    pub fn humour_sim(&mut self, run: &Run) {
        if run.transport == ucp::Transport::Sim {
            self.settle();
        }
    }

    /// Waits for the far side to learn that its endpoint has ended.
    #[track_caller]
    pub fn far_end(&mut self) -> Error {
        let (endpoint, error) = self.wait_for("the endpoint's end", |sides| sides.far.next_ended());
        assert_eq!(endpoint, self.back);
        error
    }
}
