//! Workers on the transport under test, driven in turn by one thread.

use std::sync::mpsc::{self, Receiver};

use ucp::{
    Access, Address, AmMessage, Buffer, Context, Endpoint, GpuBuffer, Operations, Outcome, Protocol, Region, RemoteKey,
    Request, Result, Selector, Worker, limits,
};

use crate::harness::{Driven, Run, assert_bytes, sizes_around};
pub use crate::transport::fixture::{Memory, contents};

/// A context with the run's settings.
pub fn context(run: &Run) -> Context {
    Context::new(run.settings()).unwrap()
}

/// A worker on a context of its own, as a process would have.
pub fn worker(run: &Run) -> Worker {
    context(run).worker().build().unwrap()
}

/// Connects to the worker whose address has these bytes.
pub fn connect(worker: &mut Worker, address: &[u8]) -> Endpoint {
    worker.connect(&Address::from_bytes(address).unwrap()).unwrap()
}

impl Driven for Worker {
    fn step(&mut self) -> usize {
        self.progress()
    }
}

/// Drives one worker until its request has ended.
#[track_caller]
pub fn finish(worker: &mut Worker, mut request: Request) -> Outcome {
    Driven::wait_for(worker, "a request to end", |worker| worker.test(&mut request))
}

/// Keeps the active messages that a worker gets for `id`.
pub fn inbox(worker: &mut Worker, id: u32) -> Receiver<AmMessage> {
    let (keep, inbox) = mpsc::channel();
    worker.set_am_handler(id, move |_, message| _ = keep.send(message));
    inbox
}

/// A region of `memory` that holds `bytes`.
pub fn region(context: &Context, memory: Memory, bytes: &[u8], access: Access) -> Region {
    if memory == Memory::Registered {
        return context.register(bytes.to_vec(), access).unwrap();
    }
    let region = context.allocate(bytes.len(), access).unwrap();
    region.write(0, bytes).unwrap();
    region
}

/// Where a buffer's bytes lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Heap,
    Registered,
    Allocated,
    /// Only for the suites of `--gpu`.
    Gpu,
}

/// What lies on each side of a span.
const GUARD: [u8; 5] = [0xC3; 5];

impl Kind {
    /// Those of the host.
    pub const ALL: [Self; 3] = [Self::Heap, Self::Registered, Self::Allocated];

    /// A buffer of `worker` that holds `bytes`. A span lies between guards, which [`bytes_of`] checks.
    pub fn buffer(self, worker: &Operations, bytes: &[u8]) -> Buffer {
        let memory = match self {
            Self::Heap => return bytes.to_vec().into(),
            Self::Registered => Memory::Registered,
            Self::Allocated => Memory::Allocated,
            Self::Gpu => return on_gpu(bytes).into(),
        };
        // On verbs, the row of allocated memory is for regions that grant reading.
        let is_on_verbs = worker.context().devices().iter().any(|device| device.transport == ucp::Transport::Verbs);
        let access = if is_on_verbs && self == Self::Allocated { Access::READ } else { Access::empty() };
        let region = region(worker.context(), memory, &[&GUARD, bytes, &GUARD].concat(), access);
        region.span(GUARD.len()..GUARD.len() + bytes.len()).unwrap().into()
    }

    /// Its row in a protocol table.
    pub fn row(self) -> ucp::Memory {
        match self {
            Self::Allocated => ucp::Memory::Allocated,
            Self::Gpu => ucp::Memory::Scattered,
            _ => ucp::Memory::Ordinary,
        }
    }
}

/// GPU memory that holds `bytes`, at an odd place in its allocation.
pub fn on_gpu(bytes: &[u8]) -> GpuBuffer {
    let memory = GpuBuffer::allocate(0, GUARD.len() + bytes.len()).unwrap();
    let memory = memory.slice(GUARD.len()..memory.len()).unwrap();
    memory.write(0, bytes).unwrap();
    memory
}

pub fn from_gpu(memory: &GpuBuffer) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

/// The bytes of a buffer that [`Kind::buffer`] made, or of any vector.
#[track_caller]
pub fn bytes_of(buffer: Buffer) -> Vec<u8> {
    buffer.into_gpu().map(|memory| from_gpu(&memory)).or_else(Buffer::into_vec).unwrap_or_else(|buffer| {
        let whole = contents(buffer.into_span().expect("a vector or a span").region());
        assert!(whole.starts_with(&GUARD) && whole.ends_with(&GUARD), "bytes outside a span were written");
        whole[GUARD.len()..whole.len() - GUARD.len()].to_vec()
    })
}

/// How many messages a worker has sent by the protocols that `which` takes.
pub fn sent_by(worker: &Operations, which: impl Fn(Protocol) -> bool) -> u64 {
    let stats = worker.stats();
    let protocols = Protocol::ALL.iter().copied().filter(|&protocol| which(protocol));
    protocols.flat_map(|protocol| stats.transports.iter().map(move |on| on.sent(protocol).count)).sum()
}

/// Two workers, and the sender's endpoint to the receiver.
pub struct Pair {
    pub sender: Worker,
    pub receiver: Worker,
    pub endpoint: Endpoint,
}

impl Pair {
    /// The sender has called `connect`, and nothing else has happened.
    pub fn new(run: &Run) -> Self {
        Self::of(worker(run), worker(run))
    }

    /// The same, for workers that the case has built.
    pub fn of(mut sender: Worker, receiver: Worker) -> Self {
        Self { endpoint: connect(&mut sender, &receiver.address().to_bytes()), sender, receiver }
    }

    /// The receiver's endpoint to the sender. Each call holds it once more.
    pub fn back(&mut self) -> Endpoint {
        self.receiver.connect(&self.sender.address()).unwrap()
    }

    /// Drives both until a request of the sender has ended.
    #[track_caller]
    pub fn sent(&mut self, mut request: Request) -> Outcome {
        self.wait_for("a request of the sender", |pair| pair.sender.test(&mut request))
    }

    /// Drives both until a request of the receiver has ended.
    #[track_caller]
    pub fn received(&mut self, mut request: Request) -> Outcome {
        self.wait_for("a request of the receiver", |pair| pair.receiver.test(&mut request))
    }

    /// Starts an operation on the sender's endpoint, and waits for it.
    #[track_caller]
    pub fn call(&mut self, start: impl FnOnce(&mut Operations, Endpoint) -> Request) -> Outcome {
        let request = start(&mut self.sender, self.endpoint);
        self.sent(request)
    }

    /// Repeats one of the sender's `try_` calls for as long as it would block.
    #[track_caller]
    pub fn retry(&mut self, mut attempt: impl FnMut(&mut Operations, Endpoint) -> Result<()>) -> Result<()> {
        self.wait_for("room to send", |pair| {
            Some(attempt(&mut pair.sender, pair.endpoint))
                .filter(|result| !result.as_ref().is_err_and(ucp::Error::would_block))
        })
    }

    #[track_caller]
    pub fn flush(&mut self) -> Result<()> {
        self.call(Operations::flush).result
    }

    /// Drives both until a message that `selector` accepts waits at the receiver.
    #[track_caller]
    pub fn await_unexpected(&mut self, selector: impl Into<Selector> + Copy) {
        self.until("an unexpected message", |pair| pair.receiver.tag_probe(selector).is_some());
    }

    /// A region of the receiver that holds `bytes`, and the sender's key to it.
    pub fn expose(&mut self, memory: Memory, bytes: &[u8], access: Access) -> (Region, RemoteKey) {
        let region = region(self.receiver.context(), memory, bytes, access);
        let key = self.sender.unpack_key(self.endpoint, &region.pack_key()).unwrap();
        (region, key)
    }

    /// Message sizes on both sides of each change of protocol, of the longest frame, and of the first credit.
    pub fn sizes(&self, kind: Kind) -> Vec<usize> {
        let (attributes, table) = self.sender.transports().next().unwrap();
        let changes = table.rows(kind.row()).map(|(sizes, _)| *sizes.start());
        // A frame begins with the tag.
        let frames = [attributes.am.short - 8, attributes.am.bcopy - 8];
        let mut sizes = sizes_around(changes.chain(frames).chain([limits::FIRST_CREDIT - limits::RECORD]), 4 << 20);
        sizes.push((1 << 20) + 3);
        sizes
    }

    /// Checks that the endpoint still carries a message, and that no other waits before it.
    #[track_caller]
    pub fn assert_works(&mut self) {
        let receive = self.receiver.tag_recv(Selector::ANY, vec![0; 14]);
        self.call(|to, endpoint| to.tag_send(endpoint, 77, b"still in order".to_vec())).result.unwrap();
        let outcome = self.received(receive);
        assert_eq!((outcome.result, outcome.tag, outcome.len), (Ok(()), 77, 14));
        assert_bytes(&bytes_of(outcome.buffer), b"still in order", "the next message");
    }

    /// Checks that neither worker keeps anything for operations that have ended.
    #[track_caller]
    pub fn assert_clean(&mut self) {
        self.settle();
        for stats in [self.sender.stats(), self.receiver.stats()] {
            let left = [
                stats.requests,
                stats.posted_receives,
                stats.queued_sends,
                stats.unexpected_messages,
                stats.unexpected_bytes,
            ];
            assert_eq!(left, [0; 5], "{stats}");
        }
    }
}

impl Driven for Pair {
    fn step(&mut self) -> usize {
        self.sender.progress() + self.receiver.progress()
    }
}
