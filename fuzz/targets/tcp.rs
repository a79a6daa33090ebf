//! TCP's handshake, frames and one-sided messages, on loopback sockets, towards both the callee and the caller.
#![no_main]

use std::cell::RefCell;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use arbitrary::Arbitrary;
use fuzz::Damage;
use rustix::event::{PollFd, PollFlags, poll};
use uct::raw::RawInterfaceBuilder;
use uct::{Access, Atomic, Event, Interface, Listener, MemoryDomain, Region, RemoteKey, Settings, Token, Transport};

#[derive(Arbitrary, Debug)]
struct Input {
    to_caller: bool,
    /// The lengths of the first writes.
    cuts: [u8; 4],
    handshake: Option<Damage>,
    frames: Damage,
}

struct Rig {
    interface: Interface,
    listener: Listener,
    knocks: UnixDatagram,
    /// Where the interface calls to.
    fake: TcpListener,
    /// A region for anything, and one that nothing may change.
    regions: [Region; 2],
    key: RemoteKey,
    /// What each side really said: its handshake, and its frames.
    caller: [Vec<u8>; 2],
    callee: [Vec<u8>; 2],
}

fn ask(interface: &mut Interface, endpoint: uct::Endpoint, key: &RemoteKey) {
    interface.am_short(endpoint, 1, 2, b"short", None).unwrap();
    interface.put_short(endpoint, b"put", key, 8, None).unwrap();
    interface.get_short(endpoint, &mut [0; 16], key, 0, Token(1)).unwrap();
    interface.atomic_post(endpoint, Atomic::add(1u32), key, 16, None).unwrap();
    interface.atomic_fetch(endpoint, Atomic::swap(1u64), key, 24, Token(2)).unwrap();
    interface.flush(endpoint, Token(3)).unwrap();
}

impl Rig {
    /// Relays a real conversation, and records it.
    fn new() -> Self {
        let domain = MemoryDomain::new(Settings::default().with("UCX_TLS", "tcp").unwrap()).unwrap();
        let mut interface = Interface::builder(&domain, Transport::Tcp).no_devices().wakeup(true).open().unwrap();
        let (knock, knocks) = UnixDatagram::pair().unwrap();
        knocks.set_nonblocking(true).unwrap();
        let listener = Listener::bind(&domain, ([127, 0, 0, 1], 0).into(), move || _ = knock.send(&[0])).unwrap();
        let fake = TcpListener::bind("127.0.0.1:0").unwrap();
        let regions = [Access::all(), Access::READ].map(|access| domain.register(vec![0; 4096], access).unwrap());

        let endpoint = interface.connect_to(fake.local_addr().unwrap(), b"introduction").unwrap();
        let [key, read_only] =
            regions.each_ref().map(|region| interface.unpack_key(endpoint, &region.pack_key()).unwrap());
        let ends = [fake.accept().unwrap().0, TcpStream::connect(listener.local_address()).unwrap()];
        let mut relay = |from: usize, prepare: &dyn Fn(&mut Interface)| {
            prepare(&mut interface);
            let (mut said, mut bytes, mut quiet) = (Vec::new(), [0; 4096], 0);
            ends[from].set_read_timeout(Some(Duration::from_millis(10))).unwrap();
            while said.is_empty() || quiet < 20 {
                listener.next_request().into_iter().for_each(|caller| _ = interface.accept(caller).unwrap());
                interface.progress(|_, _| {});
                (&ends[from]).read(&mut bytes).map_or_else(|_| quiet += 1, |count| said.extend(&bytes[..count]));
            }
            (&ends[1 - from]).write_all(&said).unwrap();
            said
        };
        let [hello, welcome, go, ack] = [0, 1, 0, 1].map(|from| relay(from, &|_| {}));
        let requests = relay(0, &|interface| {
            ask(interface, endpoint, &key);
            interface.get_short(endpoint, &mut [0; 8], &read_only, 0, Token(4)).unwrap();
        });
        let answers = relay(1, &|_| {});
        let (caller, callee) = ([[hello, go].concat(), requests], [[welcome, ack].concat(), answers]);
        Self { interface, listener, knocks, fake, regions, key, caller, callee }
    }

    fn run(&mut self, input: &Input) {
        let endpoint =
            input.to_caller.then(|| self.interface.connect_to(self.fake.local_addr().unwrap(), &[]).unwrap());
        let (mut socket, [handshake, frames]) = if let Some(endpoint) = endpoint {
            ask(&mut self.interface, endpoint, &self.key);
            (self.fake.accept().unwrap().0, &self.callee)
        } else {
            (TcpStream::connect(self.listener.local_address()).unwrap(), &self.caller)
        };
        let handshake = input.handshake.as_ref().map_or(handshake.clone(), |damage| damage.done_to(handshake));
        let stream = [handshake, input.frames.done_to(frames)].concat();
        socket.set_nonblocking(true).unwrap();
        socket.set_nodelay(true).unwrap();
        let (mut rest, mut cuts) = (&stream[..], input.cuts.iter().map(|&cut| usize::from(cut)));
        // Whatever was said, the library has to hang up once we have.
        loop {
            match socket.write(&rest[..cuts.next().unwrap_or(usize::MAX).min(rest.len())]) {
                Ok(count) => rest = &rest[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => rest = &[],
            }
            if rest.is_empty() {
                _ = socket.shutdown(Shutdown::Write);
            }
            while self.knocks.recv(&mut [0]).is_ok() {}
            while let Some(caller) = self.listener.next_request() {
                self.interface.accept(caller).unwrap();
            }
            self.interface.progress(|operations, event| {
                if let Event::Ended { endpoint, .. } = event {
                    operations.close(endpoint).unwrap();
                }
            });
            match socket.read(&mut [0; 16 << 10]) {
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    if self.interface.arm().unwrap() {
                        let (bell, room) = (self.interface.descriptor().unwrap(), PollFlags::OUT);
                        let wanted = if rest.is_empty() { PollFlags::IN } else { PollFlags::IN | room };
                        let mut all = [
                            PollFd::new(&socket, wanted),
                            PollFd::new(&bell, PollFlags::IN),
                            PollFd::new(&self.knocks, PollFlags::IN),
                        ];
                        _ = poll(&mut all, None);
                    }
                }
                _ => break,
            }
        }
        // A caller that was dropped in its handshake has dialled again.
        if let Some(endpoint) = endpoint {
            _ = self.interface.abort(endpoint);
            while poll(&mut [PollFd::new(&self.fake, PollFlags::IN)], Some(&Default::default())) == Ok(1) {
                _ = self.fake.accept();
            }
        }
        assert!(self.regions[1].view().into_view().to_vec() == [0; 4096], "a region without the right was written");
    }
}

thread_local!(static RIG: RefCell<Rig> = RefCell::new(Rig::new()));

libfuzzer_sys::fuzz_target!(|input: Input| RIG.with_borrow_mut(|rig| rig.run(&input)));
