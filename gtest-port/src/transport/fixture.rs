//! Interfaces that record their events, and check the contract of tokens while they do.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;

use uct::{
    Access, Address, Endpoint, Error, Event, Interface, MemoryDomain, Operations, Region, RemoteKey, Reply, Result,
    Span, Status, Token,
};

use crate::harness::{Driven, Run, Waiter, assert_bytes, pattern};

/// Where a region's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Allocated,
    Registered,
}

impl Memory {
    pub const BOTH: [Self; 2] = [Self::Allocated, Self::Registered];

    /// A region that holds `bytes`.
    pub fn region(self, domain: &MemoryDomain, bytes: &[u8], access: Access) -> Region {
        if self == Self::Registered {
            return domain.register(bytes.to_vec(), access).unwrap();
        }
        let region = domain.allocate(bytes.len(), access).unwrap();
        region.write(0, bytes).unwrap();
        region
    }
}

/// A copy of a region's bytes.
pub fn contents(region: &Region) -> Vec<u8> {
    region.view().into_view().to_vec()
}

/// What a finished operation brought, whether it finished at once or later.
#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    None,
    Data(Vec<u8>),
    Value(u64),
}

impl Answer {
    #[track_caller]
    pub fn value(self) -> u64 {
        let Self::Value(value) = self else { panic!("expected an atomic's previous value, but got {self:?}") };
        value
    }
}

impl From<()> for Answer {
    fn from((): ()) -> Self {
        Self::None
    }
}

impl From<u64> for Answer {
    fn from(value: u64) -> Self {
        Self::Value(value)
    }
}

#[derive(Debug)]
pub struct Message {
    pub endpoint: Endpoint,
    pub id: u8,
    pub bytes: Vec<u8>,
}

/// The events of an interface so far.
#[derive(Default)]
pub struct Log {
    pub messages: VecDeque<Message>,
    /// The endpoint, the peer's id and its introduction.
    pub accepted: Vec<(Endpoint, u64, Vec<u8>)>,
    pub ended: HashMap<Endpoint, Error>,
    pub finished: HashMap<Token, Result<Answer>>,
    pub in_progress: HashSet<Token>,
    tokens: u64,
}

impl Log {
    pub fn record(&mut self, event: Event<'_>) {
        match event {
            Event::Message { endpoint, id, bytes } => {
                assert!(!self.ended.contains_key(&endpoint), "a message came after its endpoint's end");
                self.messages.push_back(Message { endpoint, id, bytes: bytes.to_vec() });
            }
            Event::Completed { token, result } => {
                assert!(self.in_progress.remove(&token), "{token:?} was reported, and is not in progress");
                let answer = result.map(|reply| match reply {
                    Reply::Data(bytes) => Answer::Data(bytes.to_vec()),
                    Reply::Value(value) => Answer::Value(value),
                    _ => Answer::None,
                });
                self.finished.insert(token, answer);
            }
            Event::Accepted { endpoint, peer, introduction } => {
                self.accepted.push((endpoint, peer, introduction.into()))
            }
            Event::Ended { endpoint, error } => assert_eq!(self.ended.insert(endpoint, error), None, "a second end"),
            other => panic!("an event of an unknown kind: {other:?}"),
        }
    }
}

/// An interface on a domain of its own, as a process would have.
pub struct Node {
    pub interface: Interface,
    pub log: Log,
}

impl Node {
    pub fn new(run: &Run, wakeup: bool) -> Self {
        let domain = MemoryDomain::new(run.settings()).unwrap();
        let interface = Interface::builder(&domain, run.transport).wakeup(wakeup).open().unwrap();
        Self { interface, log: Log::default() }
    }

    /// The bytes of its address.
    pub fn address(&self) -> Vec<u8> {
        self.interface.address().to_bytes()
    }

    /// Local memory that holds `bytes`.
    pub fn span(&self, bytes: &[u8]) -> Span {
        Memory::Registered.region(self.interface.domain(), bytes, Access::empty()).span(..).unwrap()
    }

    /// Connects to the interface that has this address.
    pub fn connect(mut self, address: &[u8]) -> Initiator {
        let endpoint = self.interface.connect(&Address::from_bytes(address).unwrap(), &[]).unwrap();
        Initiator { node: self, endpoint }
    }
}

impl Driven for Node {
    fn step(&mut self) -> usize {
        self.interface.progress(|_, event| self.log.record(event))
    }
}

/// One call of UCT, given the endpoint and a fresh token.
pub trait Operation<T>: FnMut(&mut Operations, Endpoint, Token) -> Result<Status<T>> {}
impl<T, F: FnMut(&mut Operations, Endpoint, Token) -> Result<Status<T>>> Operation<T> for F {}

/// Starts operations on one endpoint and waits for them, driving whatever must be driven.
pub trait Initiates: Driven {
    fn initiator(&mut self) -> &mut Initiator;

    /// Makes one attempt at an operation.
    fn attempt<T: Into<Answer>>(&mut self, mut operation: impl Operation<T>) -> Result<Token> {
        let Initiator { node: Node { interface, log }, endpoint } = self.initiator();
        log.tokens += 1;
        let token = Token(log.tokens);
        match operation(interface, *endpoint, token)? {
            Status::Done(answer) => _ = log.finished.insert(token, Ok(answer.into())),
            Status::InProgress => _ = log.in_progress.insert(token),
        }
        Ok(token)
    }

    /// Repeats an operation for as long as it would block.
    #[track_caller]
    fn start<T: Into<Answer>>(&mut self, mut operation: impl Operation<T>) -> Result<Token> {
        self.wait_for("room to send", |this| {
            Some(this.attempt(&mut operation)).filter(|result| !result.as_ref().is_err_and(Error::would_block))
        })
    }

    /// Waits for an operation's end.
    #[track_caller]
    fn finish(&mut self, token: Token) -> Result<Answer> {
        self.wait_for("an operation to end", |this| this.initiator().node.log.finished.remove(&token))
    }

    /// [`start`](Self::start), then [`finish`](Self::finish).
    #[track_caller]
    fn call<T: Into<Answer>>(&mut self, operation: impl Operation<T>) -> Result<Answer> {
        let token = self.start(operation)?;
        self.finish(token)
    }

    #[track_caller]
    fn flush(&mut self) -> Result<()> {
        self.call(Operations::flush).map(drop)
    }

    #[track_caller]
    fn fence(&mut self) {
        self.call(|to, endpoint, _| to.fence(endpoint).map(Status::Done)).unwrap();
    }

    /// Unpacks a key of the peer.
    #[track_caller]
    fn key(&mut self, packed: &[u8]) -> RemoteKey {
        let Initiator { node, endpoint } = self.initiator();
        node.interface.unpack_key(*endpoint, packed).unwrap()
    }
}

/// A node and its endpoint to a target that somebody else drives, or nobody.
pub struct Initiator {
    pub node: Node,
    pub endpoint: Endpoint,
}

impl Driven for Initiator {
    /// Sleeps when idle if it may, since on a busy machine a sleeper gets its core back sooner than one who yields.
    fn step(&mut self) -> usize {
        let work = self.node.step();
        if work == 0 && self.node.interface.descriptor().is_ok() {
            self.node.interface.sleep(Some(Waiter::new("an event").time_left())).unwrap();
            return 1;
        }
        work
    }
}

impl Initiates for Initiator {
    fn initiator(&mut self) -> &mut Initiator {
        self
    }
}

/// A sender and a receiver, driven in turn by one thread.
pub struct Pair {
    pub sender: Initiator,
    pub receiver: Node,
}

impl Pair {
    /// The sender has called `connect`, and neither side has made progress.
    pub fn new(run: &Run) -> Self {
        let receiver = Node::new(run, false);
        Self { sender: Node::new(run, false).connect(&receiver.address()), receiver }
    }

    /// A region of the receiver that holds `bytes`, and the sender's key to it.
    pub fn expose(&mut self, memory: Memory, bytes: &[u8], access: Access) -> (Region, RemoteKey) {
        let region = memory.region(self.receiver.interface.domain(), bytes, access);
        let key = self.key(&region.pack_key());
        (region, key)
    }

    /// The receiver's endpoint to the sender.
    pub fn back(&mut self) -> Endpoint {
        self.wait_for("the connection", |pair| pair.receiver.log.accepted.first().map(|accepted| accepted.0))
    }

    /// The receiver's next message.
    #[track_caller]
    pub fn receive(&mut self) -> Message {
        self.wait_for("a message", |pair| pair.receiver.log.messages.pop_front())
    }

    /// Checks that the endpoint still carries a message, and that no other comes before it.
    #[track_caller]
    pub fn assert_works(&mut self) {
        self.call(|to, endpoint, _| to.am_short(endpoint, 77, u64::from_le_bytes(*b"still in"), b" order", None))
            .unwrap();
        let Message { id, bytes, .. } = self.receive();
        assert_bytes(&bytes, b"still in order", "the next message");
        assert_eq!(id, 77);
    }

    /// Sends [`numbered`] messages, from 0 on, until the transport has no room. Gives their count.
    pub fn fill(&mut self) -> u64 {
        self.assert_works();
        let (len, mut sent, mut refusals) = (self.filler_len(), 1, 0);
        // The sender may have yet to learn that its connection is made.
        self.sender.start(|to, endpoint, _| to.am_zcopy(endpoint, 0, &[], &numbered(0, len), None)).unwrap();
        // A transport may refuse now and then although it has room.
        while refusals < 100 {
            match self.attempt(|to, endpoint, _| to.am_zcopy(endpoint, 0, &[], &numbered(sent, len), None)) {
                Ok(_) => (sent, refusals) = (sent + 1, 0),
                Err(error) if error.would_block() => refusals += 1,
                Err(error) => panic!("{error}"),
            }
            assert!(sent as usize * len < 256 << 20, "the transport queues without bound");
        }
        sent
    }

    /// The length of the messages of [`fill`](Self::fill).
    pub fn filler_len(&self) -> usize {
        self.sender.node.interface.attributes().am.bcopy.min(8192)
    }

    /// Receives those messages.
    #[track_caller]
    pub fn receive_fillers(&mut self, numbers: Range<u64>) {
        for number in numbers {
            assert_bytes(&self.receive().bytes, &numbered(number, self.filler_len()), format_args!("message {number}"));
        }
    }
}

/// A message of `len` bytes, at least 8, that begins with its number.
pub fn numbered(number: u64, len: usize) -> Vec<u8> {
    [&number.to_le_bytes()[..], &pattern(number, len - 8)].concat()
}

impl Driven for Pair {
    fn step(&mut self) -> usize {
        self.sender.node.step() + self.receiver.step()
    }
}

impl Initiates for Pair {
    fn initiator(&mut self) -> &mut Initiator {
        &mut self.sender
    }
}
