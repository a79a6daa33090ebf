//! An interface that records its events, and loops with deadlines.

use std::collections::HashMap;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use uct::*;

pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Peer {
    pub interface: Interface,
    pub messages: Vec<Vec<u8>>,
    /// A get's bytes, or an atomic's value in little-endian order.
    pub completed: HashMap<Token, Result<Vec<u8>>>,
    pub accepted: Vec<Endpoint>,
    pub ended: HashMap<Endpoint, Error>,
}

pub fn domain() -> MemoryDomain {
    MemoryDomain::new(Settings::default()).unwrap()
}

/// Runs the calling test again in a process of its own. There it gives `None`. `memlock` is the stand-in's limit on
/// locked memory there.
pub fn child(test: &str, memlock: &str) -> Option<Child> {
    std::env::var_os("VERBS_TEST_CHILD").is_none().then(|| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "--nocapture", "--exact", test])
            .env("VERBS_TEST_CHILD", "1")
            .env("STAND_IN_MEMLOCK", memlock);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap()
    })
}

pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + seed) % 251) as u8).collect()
}

pub fn until(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !done() {
        assert!(Instant::now() < deadline, "no result within {PATIENCE:?}");
        std::thread::yield_now();
    }
}

/// An initiator, its endpoint, and a target that has not made a call yet.
pub fn pair() -> (Peer, Endpoint, Peer) {
    let (mut initiator, target) = (Peer::new(&domain(), Transport::Verbs), Peer::new(&domain(), Transport::Verbs));
    let endpoint = initiator.connect(&target);
    (initiator, endpoint, target)
}

impl Peer {
    pub fn new(domain: &MemoryDomain, transport: Transport) -> Self {
        let interface = Interface::builder(domain, transport).wakeup(true).open().unwrap();
        let (completed, ended) = Default::default();
        Self { interface, messages: Vec::new(), completed, accepted: Vec::new(), ended }
    }

    pub fn connect(&mut self, target: &Self) -> Endpoint {
        self.interface.connect(&target.interface.address(), &[]).unwrap()
    }

    pub fn key(&mut self, endpoint: Endpoint, region: &Region) -> RemoteKey {
        self.interface.unpack_key(endpoint, &region.pack_key()).unwrap()
    }

    pub fn allocate(&self, len: usize) -> Region {
        self.interface.domain().allocate(len, Access::all()).unwrap()
    }

    pub fn counters(&self) -> DeviceCounters {
        self.interface.device_counters().unwrap()
    }

    pub fn progress(&mut self) -> usize {
        self.interface.progress(|_, event| match event {
            Event::Message { bytes, .. } => self.messages.push(bytes.to_vec()),
            Event::Completed { token, result } => {
                let bytes = result.map(|reply| match reply {
                    Reply::Data(bytes) => bytes.to_vec(),
                    Reply::Value(value) => value.to_le_bytes().to_vec(),
                    _ => Vec::new(),
                });
                assert!(self.completed.insert(token, bytes).is_none(), "{token:?} was reported twice");
            }
            Event::Accepted { endpoint, .. } => self.accepted.push(endpoint),
            Event::Ended { endpoint, error } => assert!(self.ended.insert(endpoint, error).is_none()),
            _ => {}
        })
    }

    /// Makes progress, here and at `others`, until `attempt` gives something.
    pub fn drive<T>(&mut self, others: &mut [&mut Self], mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut outcome = None;
        until(|| {
            outcome = attempt(self);
            if outcome.is_none() {
                self.progress();
                others.iter_mut().for_each(|other| _ = other.progress());
            }
            outcome.is_some()
        });
        outcome.unwrap()
    }

    /// Repeats a call until it is not refused for want of room.
    pub fn retry<T>(
        &mut self,
        others: &mut [&mut Self],
        mut call: impl FnMut(&mut Operations) -> Result<T>,
    ) -> Result<T> {
        self.drive(others, |own| {
            Some(call(&mut own.interface)).filter(|result| !result.as_ref().is_err_and(Error::would_block))
        })
    }

    pub fn finish(&mut self, others: &mut [&mut Self], token: Token) -> Result<Vec<u8>> {
        self.drive(others, |own| own.completed.remove(&token))
    }

    pub fn flush(&mut self, others: &mut [&mut Self], endpoint: Endpoint) -> Result<()> {
        let token = Token(1 << 60);
        match self.retry(others, |own| own.flush(endpoint, token))? {
            Status::Done(()) => Ok(()),
            Status::InProgress => self.finish(others, token).map(drop),
        }
    }

    pub fn fetch(&mut self, others: &mut [&mut Self], endpoint: Endpoint, atomic: Atomic, key: &RemoteKey) -> u64 {
        match self.retry(others, |own| own.atomic_fetch(endpoint, atomic, key, 0, Token(0))).unwrap() {
            Status::Done(value) => value,
            Status::InProgress => u64::from_le_bytes(self.finish(others, Token(0)).unwrap().try_into().unwrap()),
        }
    }

    pub fn end_of(&mut self, others: &mut [&mut Self], endpoint: Endpoint) -> Error {
        self.drive(others, |own| own.ended.remove(&endpoint))
    }
}
