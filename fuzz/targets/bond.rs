//! A bond's opening, records and routes, towards both the callee and the caller, on paths that come and go.
//!
//! The records may say anything, but their slices hold the true bytes of one stream. So whatever messages the
//! interface gives must be that stream's, once each and in order.
#![no_main]

use std::cell::RefCell;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use arbitrary::Arbitrary;
use fuzz::handshake::{self, PATIENCE, field};
use fuzz::{Damage, Len};
use uct::raw::RawOperations;
use uct::{Endpoint, Event, Interface, Listener, MemoryDomain, Settings, Transport};

const ROUTES_FRAME: u8 = 251;
/// The id of the stream's messages. Past its end come zeros, which are empty messages with the id 0.
const MESSAGE: u8 = 1;

#[derive(Arbitrary, Debug, Default)]
struct Input {
    to_caller: bool,
    /// What our hello says after the key: the stall, and the flags.
    terms: Option<(u32, u8)>,
    routes: Option<Damage>,
    messages: Vec<Len>,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Record {
        path: u8,
        flags: u8,
        rank: u8,
        offset: Offset,
        len: Len,
        consumed: Offset,
    },
    /// A header that promises this many bytes, after which its path is silent.
    Unfinished(u8, u32),
    AddPath,
    Cut(u8),
    /// The interface sends a message.
    Send(Len),
}

/// A place in a stream.
#[derive(Arbitrary, Clone, Copy, Debug)]
enum Offset {
    Start,
    Next,
    Before(Len),
    After(Len),
    Any(u64),
}

impl Offset {
    fn from(self, next: u64) -> u64 {
        match self {
            Self::Start => 0,
            Self::Next => next,
            Self::Before(len) => next.saturating_sub(len.get() as u64),
            Self::After(len) => next.saturating_add(len.get() as u64),
            Self::Any(offset) => offset,
        }
    }
}

fn frame(id: u8, bytes: &[u8]) -> Vec<u8> {
    [&((bytes.len() as u32) << 8 | u32::from(id)).to_le_bytes()[..], bytes].concat()
}

fn header(flags: u8, rank: u8, len: u32, offset: u64, consumed: u64) -> Vec<u8> {
    [&[flags, rank, 0, 0][..], &len.to_le_bytes(), &offset.to_le_bytes(), &consumed.to_le_bytes()].concat()
}

struct Rig {
    interface: Interface,
    listener: Listener,
    /// The key of the last bond that we opened.
    key: u128,
}

/// Our end of one bond.
struct Peer {
    /// Where the interface calls to, if it is the caller.
    port: Option<TcpListener>,
    paths: Vec<TcpStream>,
}

impl Rig {
    fn new() -> Self {
        fuzz::require_own_network();
        let settings = Settings::default().with("UCX_TLS", "tcp").and_then(|all| all.with("RUCX_FAILOVER", "y"));
        let domain = MemoryDomain::new(settings.unwrap()).unwrap();
        let interface = Interface::builder(&domain, Transport::Tcp).open().unwrap();
        let listener = Listener::bind(&domain, ([127, 0, 0, 1], 0).into(), || {}).unwrap();
        let mut rig = Self { interface, listener, key: 0 };
        [false, true].into_iter().for_each(|to_caller| rig.check_that_it_is_understood(to_caller));
        rig
    }

    /// Fails if the wire has changed, so that this target would test no more than the refusal of a stranger.
    fn check_that_it_is_understood(&mut self, to_caller: bool) {
        let (endpoint, peer) = self.open(&Input { to_caller, ..Input::default() });
        let (stream, began, mut has_come) = (frame(MESSAGE, b"hello"), Instant::now(), false);
        assert!(self.interface.rails().fails_over(endpoint), "the link is no bond");
        (&peer.paths[0]).write_all(&[header(0, 64, stream.len() as u32, 0, 0), stream].concat()).unwrap();
        while !has_come {
            assert!(began.elapsed() < PATIENCE, "a valid record has brought no message");
            self.interface.progress(|_, event| has_come |= matches!(event, Event::Message { bytes: b"hello", .. }));
        }
        self.interface.abort(endpoint).unwrap();
    }

    fn open(&mut self, input: &Input) -> (Endpoint, Peer) {
        if input.to_caller {
            let port = TcpListener::bind("127.0.0.1:0").unwrap();
            let endpoint = self.interface.connect_to(port.local_addr().unwrap(), &[]).unwrap();
            let path = handshake::answer(port.accept().unwrap().0).unwrap();
            port.set_nonblocking(true).unwrap();
            while !self.interface.is_established(endpoint) {
                self.interface.progress(|_, _| {});
                std::thread::yield_now();
            }
            return (endpoint, Peer { port: Some(port), paths: vec![path] });
        }
        self.key += 1;
        let (stall, flags) = input.terms.unwrap_or((1000, 1));
        let opening = field(2, &[&self.key.to_le_bytes()[..], &stall.to_le_bytes(), &[flags]].concat());
        let path = handshake::call(self.listener.local_address(), &[0; 16], &opening).unwrap();
        let request = std::iter::repeat_with(std::thread::yield_now).find_map(|()| self.listener.next_request());
        (self.interface.accept(request.unwrap()).unwrap(), Peer { port: None, paths: vec![path] })
    }

    /// The frame in which a peer says where else it can be reached: at a TCP route, and at an RDMA port's address.
    fn routes(&self, damage: &Damage) -> Vec<u8> {
        let address = self.interface.address().to_bytes();
        let (host, network) = (&address[6..14], &address[45..53]);
        let route = [host, network, &field(4, &[1, 0, 127, 0, 0, 1, 10, 0])].concat();
        let fields = damage.done_to(&[field(1, &route), field(2, &address)].concat());
        frame(ROUTES_FRAME, &fields[..fields.len().min(1 << 16)])
    }

    fn run(&mut self, input: &Input) {
        let messages = Vec::from_iter((1..=8).zip(&input.messages).map(|(byte, len)| vec![byte; len.get()]));
        let frames = messages.iter().map(|message| frame(MESSAGE, message));
        let stream = Vec::from_iter(input.routes.iter().map(|damage| self.routes(damage)).chain(frames)).concat();
        let (endpoint, Peer { port, mut paths }) = self.open(input);
        let (mut next, mut sent, mut expected, mut silent) = (0, 0, messages.iter(), Vec::new());
        for step in input.steps.iter().take(32) {
            let chosen = |index: u8| usize::from(index).checked_rem(paths.len());
            match *step {
                Step::Record { path, flags, rank, offset, len, consumed } => {
                    let (offset, len) = (offset.from(next), len.get());
                    let mut slice = stream.get(offset as usize..).unwrap_or_default().to_vec();
                    slice.resize(len, 0);
                    next = offset.saturating_add(len as u64);
                    let record = [header(flags, rank, len as u32, offset, consumed.from(sent)), slice].concat();
                    // After part of a record, a path's next bytes would pass for the rest of the slice.
                    if let Some(index) = chosen(path)
                        && paths[index].set_nonblocking(true).and_then(|()| paths[index].write_all(&record)).is_err()
                    {
                        silent.push(paths.remove(index));
                    }
                }
                Step::Unfinished(path, len) => {
                    if let Some(mut path) = chosen(path).map(|index| paths.remove(index)) {
                        _ = path.write_all(&header(0, 64, len, next, 0));
                        silent.push(path);
                    }
                }
                Step::AddPath => paths.extend(match &port {
                    Some(port) => port.accept().and_then(|(socket, _)| handshake::answer(socket)),
                    None => handshake::call(self.listener.local_address(), &self.key.to_le_bytes(), &[]),
                }),
                Step::Cut(path) => drop(chosen(path).map(|index| paths.remove(index))),
                Step::Send(len) => {
                    let is_taken = self.interface.am_zcopy(endpoint, MESSAGE, &[], &vec![0; len.get()], None).is_ok();
                    sent += if is_taken { 4 + len.get() as u64 } else { 0 };
                }
            }
            for _ in 0..3 {
                self.interface.progress(|_, event| {
                    if let Event::Message { id, bytes, .. } = event {
                        let wanted = expected.next().map_or((0, &[][..]), |message| (MESSAGE, message));
                        assert!((id, bytes) == wanted, "a message is lost, repeated or changed");
                    }
                });
            }
            for mut path in &paths {
                _ = path.set_nonblocking(true).and_then(|()| path.read(&mut [0; 1 << 16]));
            }
        }
        std::hint::black_box(self.interface.rails().list(endpoint));
        self.interface.abort(endpoint).unwrap();
        self.interface.progress(|_, _| {});
    }
}

thread_local!(static RIG: RefCell<Rig> = RefCell::new(Rig::new()));

libfuzzer_sys::fuzz_target!(|input: Input| RIG.with_borrow_mut(|rig| rig.run(&input)));
