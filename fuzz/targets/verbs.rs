//! What a peer says to set up a queue pair, its port's address, and its keys. It runs on the stand-in for libibverbs.
#![no_main]

use std::cell::RefCell;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use arbitrary::Arbitrary;
use fuzz::Damage;
use fuzz::handshake::{self, PATIENCE};
use uct::{Access, Address, Atomic, Endpoint, Event, Interface, MemoryDomain, Region, Settings, Token, Transport};

/// How long the interface gets to act on an input. A set-up that waits for a packet would take seconds.
const SPELL: Duration = Duration::from_millis(2);
/// Where an address's one route begins, and the length of the port's address that begins the route.
const ROUTE: usize = 45;
const PORT: usize = 35;

#[derive(Arbitrary, Debug)]
enum Input {
    /// The notes before the queue pairs are connected, and those after.
    Notes(Damage, Damage),
    Port(Damage),
    Key {
        is_read_only: bool,
        damage: Damage,
        offset: u16,
    },
}

struct Rig {
    interface: Interface,
    /// A region for anything, and one that nothing may change.
    regions: [Region; 2],
    address: Vec<u8>,
}

impl Rig {
    fn new() -> Self {
        fuzz::require_own_network();
        let domain = MemoryDomain::new(Settings::default().with("UCX_TLS", "verbs").unwrap()).unwrap();
        let interface = Interface::builder(&domain, Transport::Verbs).open().unwrap();
        let regions = [Access::all(), Access::READ].map(|access| domain.register(vec![0; 4096], access).unwrap());
        let mut rig = Self { address: interface.address().to_bytes(), interface, regions };
        let (mut socket, notes) = rig.call();
        socket.write_all(&notes).unwrap();
        assert!(rig.await_ready(&socket, PATIENCE), "valid notes have set up no connection");
        rig
    }

    /// Opens a side connection, and gives the notes that connect the interface's new queue pair to itself.
    fn call(&self) -> (TcpStream, Vec<u8>) {
        // The port follows the network namespace and a field's header.
        let port = u16::from_le_bytes(*self.address[ROUTE + PORT + 11..].first_chunk().unwrap());
        let socket = handshake::call(SocketAddr::from(([127, 0, 0, 1], port)), &self.address[22..38], &[]).unwrap();
        let start = handshake::take(&socket, 2).unwrap();
        let offer = handshake::take(&socket, start[1].into()).unwrap();
        socket.set_nonblocking(true).unwrap();
        (socket, [&start[..], &offer, b"R\0"].concat())
    }

    /// Makes progress, and closes what has ended.
    fn progress(&mut self, mut on_completed: impl FnMut(Token)) {
        self.interface.progress(|operations, event| match event {
            Event::Accepted { endpoint, .. } => _ = operations.am_short(endpoint, 1, 2, b"short", None),
            Event::Ended { endpoint, .. } => _ = operations.close(endpoint),
            Event::Completed { token, .. } => on_completed(token),
            _ => {}
        });
        std::thread::yield_now();
    }

    fn await_ready(&mut self, mut socket: &TcpStream, patience: Duration) -> bool {
        let (began, mut note) = (Instant::now(), [0; 2]);
        while socket.read(&mut note).is_err() && began.elapsed() < patience {
            self.progress(drop);
        }
        note == *b"R\0"
    }

    /// Waits for what was sent on an endpoint, and ends it.
    fn finish(&mut self, endpoint: Endpoint) {
        let (began, mut is_done) = (Instant::now(), self.interface.flush(endpoint, Token(0)).is_err());
        while !is_done && began.elapsed() < SPELL {
            self.progress(|token| is_done |= token == Token(0));
        }
        _ = self.interface.abort(endpoint);
    }

    fn run(&mut self, input: &Input) {
        match input {
            Input::Notes(first, later) => {
                let (mut socket, notes) = self.call();
                _ = socket.write_all(&first.done_to(&notes));
                self.await_ready(&socket, SPELL);
                _ = socket.write_all(&later.done_to(b"G\x08\x01\0\0\0\0\0\0\0F\x03why"));
            }
            Input::Port(damage) => {
                let (mut bytes, mut port) = (self.address.clone(), damage.done_to(&self.address[ROUTE..][..PORT]));
                port.resize(PORT, 0);
                bytes[ROUTE..][..PORT].copy_from_slice(&port);
                let Ok(endpoint) = self.interface.connect(&Address::from_bytes(&bytes).unwrap(), &[]) else { return };
                self.finish(endpoint);
            }
            &Input::Key { is_read_only, ref damage, offset } => {
                let endpoint = self.interface.connect(&Address::from_bytes(&self.address).unwrap(), &[]).unwrap();
                let bytes = damage.done_to(&self.regions[usize::from(is_read_only)].pack_key());
                if let Ok(key) = self.interface.unpack_key(endpoint, &bytes) {
                    _ = self.interface.put_short(endpoint, b"put", &key, offset.into(), None);
                    _ = self.interface.atomic_post(endpoint, Atomic::add(1u64), &key, offset.into(), None);
                    _ = self.interface.get_short(endpoint, &mut [0; 16], &key, offset.into(), Token(1));
                }
                self.finish(endpoint);
            }
        }
        self.progress(drop);
        assert!(self.regions[1].view().into_view().to_vec() == [0; 4096], "a region without the right was written");
    }
}

thread_local!(static RIG: RefCell<Rig> = RefCell::new(Rig::new()));

libfuzzer_sys::fuzz_target!(|input: Input| RIG.with_borrow_mut(|rig| rig.run(&input)));
