//! Checked traffic, for cases to put under a fault.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;

use ucp::{Access, Atomic, Endpoint, Error, Listener, Request, Result, Selector, Worker};

pub use crate::embedding::sides::*;
use crate::harness::{Channel, Child, Driven, Role, Run, assert_bytes, pattern};
use crate::protocol::fixture::{Memory, region};

/// Sends a message to a peer that does the same, and gives the peer's.
pub fn swap(worker: &mut Worker, peer: Endpoint, tag: u64, bytes: Vec<u8>) -> Vec<u8> {
    let send = worker.tag_send(peer, tag, bytes);
    let theirs = receive_alone(worker, Selector::tag(tag).sent_by(peer));
    alone(worker, send).result.unwrap();
    theirs
}

/// Messages of each size, and put, get and atomics on each kind of memory, both ways. The peer calls it too.
pub fn exercise(worker: &mut Worker, peer: Endpoint) {
    let own = fastrand::u64(..);
    let theirs = u64::from_ne_bytes(swap(worker, peer, 1, own.to_ne_bytes().into()).try_into().unwrap());
    for len in SIZES {
        assert_bytes(&swap(worker, peer, 2, pattern(own, len)), &pattern(theirs, len), "a message");
    }
    for memory in Memory::BOTH {
        let exposed = region(worker.context(), memory, &vec![0; 8 + LARGE], Access::all());
        let key = swap(worker, peer, 3, exposed.pack_key());
        let key = worker.unpack_key(peer, &key).unwrap();
        let put = worker.put(peer, pattern(own, LARGE), &key, 8);
        worker.fence(peer).unwrap();
        let (add, get) =
            (worker.atomic_fetch(peer, Atomic::add(own), &key, 0), worker.get(peer, vec![0; LARGE], &key, 8));
        let flush = worker.flush(peer);
        [put, add, flush].into_iter().for_each(|request| alone(worker, request).result.unwrap());
        assert_bytes(&bytes(alone(worker, get)), &pattern(own, LARGE), "a get");
        swap(worker, peer, 4, Vec::new());
        assert_eq!(exposed.word64(0).unwrap().load(SeqCst), theirs);
        assert_bytes(&contents(&exposed)[8..], &pattern(theirs, LARGE), "a put");
    }
}

/// Closes an endpoint gracefully.
#[track_caller]
pub fn close(worker: &mut Worker, endpoint: Endpoint) {
    let close = worker.close(endpoint);
    alone(worker, close).result.unwrap();
}

/// Gives a role's address to the case, and connects to the address that comes back.
pub fn meet(worker: &mut Worker, channel: &Channel) -> Endpoint {
    channel.send(&worker.address().to_bytes());
    connect(worker, &channel.receive(&mut ()))
}

/// The case's half of [`meet`].
pub fn greet(worker: &mut Worker, child: &mut Child) -> Endpoint {
    let address = child.receive(&mut ());
    child.send(&worker.address().to_bytes());
    connect(worker, &address)
}

/// Lets two roles [`meet`] each other, and waits for them to end.
pub fn introduce(mut pair: [Child; 2]) {
    let addresses = pair.each_mut().map(|child| child.receive(&mut ()));
    pair.iter().zip(addresses.iter().rev()).for_each(|(child, address)| child.send(address));
    pair.into_iter().for_each(|child| child.finish(&mut ()));
}

/// Reads a socket address that came over a channel.
pub fn socket_address(bytes: &[u8]) -> SocketAddr {
    str::from_utf8(bytes).unwrap().parse().unwrap()
}

/// A server that accepts every client, and sends every message back.
pub struct Echo {
    pub worker: Worker,
    pub listener: Listener,
    /// The clients of the listener that have ended.
    pub ended: Vec<Error>,
    /// Several, since one that has matched waits for its sender.
    receives: [Request; 4],
}

impl Echo {
    pub fn new(mut worker: Worker, at: SocketAddr) -> Self {
        let receives = [(); 4].map(|()| worker.tag_recv(Selector::ANY, any_size()));
        Self { listener: worker.listen(at).unwrap(), worker, ended: Vec::new(), receives }
    }

    /// Gives the case its two addresses, for [`Server::of`].
    pub fn announce(&self, channel: &Channel) {
        channel.send(&self.worker.address().to_bytes());
        channel.send(self.listener.local_address().to_string().as_bytes());
    }

    /// Declares a role that serves until it gets a word.
    pub fn role(run: &Run) -> Role {
        run.role("echo", |run, channel| {
            let mut echo = Self::new(worker(run), LOOPBACK);
            echo.announce(&channel);
            channel.receive(&mut echo);
        })
    }
}

impl Driven for Echo {
    fn step(&mut self) -> usize {
        let Self { worker, listener, ended, receives } = self;
        // A client may have left.
        let accepted = listener.next_request().map(|request| worker.accept(request));
        let work = worker.progress() + usize::from(accepted.is_some());
        for receive in receives {
            if let Some(outcome) = worker.test(receive) {
                *receive = worker.tag_recv(Selector::ANY, any_size());
                if let (Ok(()), Some(source)) = (outcome.result, outcome.source) {
                    drop(worker.tag_send(source, outcome.tag, outcome.buffer));
                }
            }
        }
        while let Some((endpoint, error)) = worker.next_ended() {
            ended.push(error);
            worker.abort(endpoint).unwrap();
        }
        work
    }
}

/// An [`Echo`] in another process.
pub struct Server {
    pub process: Child,
    pub address: Vec<u8>,
    pub port: SocketAddr,
}

impl Server {
    pub fn of(mut process: Child) -> Self {
        Self { address: process.receive(&mut ()), port: socket_address(&process.receive(&mut ())), process }
    }

    /// An endpoint to it, by either way of meeting.
    pub fn join(&self, worker: &mut Worker, at_listener: bool) -> Endpoint {
        if at_listener { worker.connect_to(self.port, &[]).unwrap() } else { connect(worker, &self.address) }
    }
}

/// A message on its way to an [`Echo`] and back.
pub struct Question {
    requests: [Request; 2],
    seed: u64,
    len: usize,
}

impl Question {
    pub fn new(worker: &mut Worker, to: Endpoint, len: usize) -> Self {
        let seed = fastrand::u64(..);
        let send = worker.tag_send(to, seed, pattern(seed, len));
        Self { requests: [send, worker.tag_recv(Selector::tag(seed).sent_by(to), any_size())], seed, len }
    }

    pub fn has_ended(&self, worker: &mut Worker) -> bool {
        self.requests.iter().all(|request| worker.is_finished(request))
    }

    /// Waits for the answer, which must be whole if there is one.
    pub fn finish(self, worker: &mut Worker) -> Result<()> {
        let [send, receive] = self.requests;
        alone(worker, send).result?;
        let answer = alone(worker, receive).into_result()?;
        assert_bytes(&bytes(answer), &pattern(self.seed, self.len), "the echo");
        Ok(())
    }
}

/// One round trip to an [`Echo`].
pub fn ask(worker: &mut Worker, to: Endpoint, len: usize) -> Result<()> {
    Question::new(worker, to, len).finish(worker)
}

/// A round trip of each size, which must succeed.
#[track_caller]
pub fn assert_echoes(worker: &mut Worker, to: Endpoint) {
    for len in SIZES {
        ask(worker, to, len).unwrap();
    }
}
