//! Where TCP's handshake meets bonds: dialling their sockets, and taking those of callers.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::Duration;

use ucs::{AsyncContext, Error, Result, error, lock};

use super::bond::{self, Connected, Dialler, Handle, Terms};
use super::dial::{self, Dialled, Dialling, Target};
use super::handshake::{Call, Caller, Purpose};
use super::plan::Way;
use super::{socket, watchdog};
use crate::MemoryDomain;
use crate::address::Identity;

pub(super) struct TcpDialler {
    events: AsyncContext,
    /// Only a caller makes a first connection.
    first: Option<(Target, Call)>,
    /// The latest try at that.
    opening: Mutex<Option<Dialling>>,
    further: Call,
    stall: Duration,
}

impl TcpDialler {
    pub fn of_caller(
        events: &AsyncContext,
        to: Target,
        [own, peer]: [&Identity; 2],
        introduction: &[u8],
        terms: &Terms,
    ) -> Self {
        let first = Some((to, Call::opening(own, peer, introduction, Some(terms.opening()))));
        Self { first, further: joining(own, terms.key_at(false)), ..Self::of_callee(events, own, terms) }
    }

    pub fn of_callee(events: &AsyncContext, own: &Identity, terms: &Terms) -> Self {
        let (further, stall) = (joining(own, terms.key_at(true)), terms.opening().stall);
        Self { events: events.clone(), first: None, opening: Mutex::new(None), further, stall }
    }
}

fn joining(own: &Identity, [id, token]: [u64; 2]) -> Call {
    Call::new(own, &Identity { id, token, ..Identity::default() }, &[])
}

impl Dialler for TcpDialler {
    fn dial(&self, ways: Option<Vec<Way>>, patience: Duration, report: Box<dyn FnOnce(Result<Connected>) + Send>) {
        let (is_first, stall) = (ways.is_none(), self.stall);
        let further = ways.map(|ways| (Target::Ways(ways), self.further.clone()));
        let Some((to, call)) = further.or_else(|| self.first.clone()) else { return };
        let describe = move |Dialled { socket, takes_bonds }| {
            let (ours, theirs) = socket::addresses(&socket).ok_or_else(|| error!(PeerFailed, "it hung up at once"))?;
            socket::tune(&socket, ours, theirs);
            if !takes_bonds {
                // No empty records will show a silence.
                watchdog::keep_alive(&socket, stall).map_err(|error| Error::system("watching a socket", error))?;
            }
            Ok((socket as _, (ours.ip(), theirs.ip()), theirs.into(), takes_bonds))
        };
        let dialling =
            dial::dial(&self.events, to, call, patience, Box::new(move |dialled| report(dialled.and_then(describe))));
        if is_first {
            *lock(&self.opening) = Some(dialling);
        }
    }

    fn withdraw(&self) {
        let opening = lock(&self.opening).take();
        opening.into_iter().for_each(Dialling::withdraw);
    }
}

/// Gives a caller's socket to its bond, if it has one. Gives the caller back if the owner is to hear of it.
pub(super) fn admit(domain: &MemoryDomain, listening: SocketAddr, mut caller: Caller) -> Option<Caller> {
    let ends = |socket: &OwnedFd| {
        let (ours, theirs) = socket::addresses(socket).unwrap_or((listening, listening));
        socket::tune(socket, ours, theirs);
        (ours.ip().to_canonical(), theirs.ip().to_canonical())
    };
    match caller.purpose {
        Purpose::Plain => {}
        Purpose::Open(opening) => {
            let (terms, socket) = (Terms::accept(domain.settings(), opening), caller.socket.clone());
            caller.bond = Some(Handle::answer(domain.async_context(), terms, socket, ends(&caller.socket))?);
        }
        Purpose::Join(key) => {
            bond::join(key, caller.socket.clone(), ends(&caller.socket));
            return None;
        }
    }
    Some(caller)
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::time::Instant;

    use ucs::ErrorKind;

    use super::super::{Tcp, frame};
    use super::*;
    use crate::greeting::{self, Hello, Welcome};
    use crate::transport::{Driver, Notice, Notices, Payload};

    /// Less than `RUCX_TCP_TIMEOUT`, which would end any of these connections.
    const PATIENCE: Duration = Duration::from_secs(20);

    /// A driver that opens a bond, its link, and the listener's socket, from which the hello has been read.
    fn calling(failover: bool) -> (Tcp, u32, TcpStream) {
        let (domain, nobody) = (MemoryDomain::new(Default::default()).unwrap(), Identity::default());
        let mut tcp = Tcp::open(&domain, nobody, &[], |_, _| Vec::new()).unwrap();
        tcp.failover = failover;
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::sockopt::set_socket_timeout(&listener, rustix::net::sockopt::Timeout::Recv, Some(PATIENCE))
            .unwrap();
        let to = Target::Ways(vec![listener.local_addr().unwrap().into()]);
        let link = tcp.call_bond(to, Vec::new(), &nobody, &[]).unwrap();
        let mut far = listener.accept().unwrap().0;
        far.set_read_timeout(Some(PATIENCE)).unwrap();
        far.set_write_timeout(Some(PATIENCE)).unwrap();
        let start = take(&mut far, Hello::SHORTEST);
        take(&mut far, greeting::message_len(&start).unwrap().unwrap() - start.len());
        (tcp, link, far)
    }

    fn take(far: &mut TcpStream, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        far.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn rest(far: &mut TcpStream) -> Vec<u8> {
        let mut bytes = Vec::new();
        far.read_to_end(&mut bytes).unwrap();
        bytes
    }

    fn welcome(far: &mut TcpStream, takes_bonds: bool) {
        let mut bytes = Welcome { id: 0 }.to_bytes();
        bytes[16] *= u8::from(takes_bonds);
        far.write_all(&bytes).unwrap();
    }

    #[test]
    fn a_forced_close_before_the_welcome_hangs_up() {
        let (mut tcp, link, mut far) = calling(false);
        tcp.close(link, false, &mut Notices::new());
        assert_eq!(rest(&mut far), []);
    }

    #[test]
    fn a_forced_close_after_the_introduction_tells_the_callee() {
        let (mut tcp, link, mut far) = calling(true);
        welcome(&mut far, true);
        assert_eq!(take(&mut far, 3), b"G\0\0");
        tcp.close(link, false, &mut Notices::new());
        far.write_all(b"A").unwrap();
        let record = rest(&mut far);
        assert_eq!((record.len(), record.first()), (24, Some(&2)), "one record, with the flag of an end");
    }

    #[test]
    fn a_listener_without_bonds_gets_a_plain_link() {
        // More than a bond's window, each way.
        const COUNT: u8 = 40;
        const LEN: usize = 200_000;
        let ((mut tcp, link, mut far), notices) = (calling(false), &mut Notices::new());
        let echo = std::thread::spawn(move || {
            welcome(&mut far, false);
            take(&mut far, 3);
            far.write_all(b"A").unwrap();
            let frames = take(&mut far, usize::from(COUNT) * (frame::HEADER + LEN));
            far.write_all(&[frame::header(frame::PADDING, 0), frame::header(frame::HURRY, 0)].concat()).unwrap();
            far.write_all(&frames).unwrap();
            rest(&mut far)
        });
        let (mut sent, mut echoed, began) = (0, 0, Instant::now());
        while echoed < COUNT {
            if sent < COUNT && tcp.send(link, sent, &[], Payload::Bytes((&vec![sent; LEN]).into()), None).is_ok() {
                sent += 1;
            }
            tcp.poll(notices);
            while let Some(frame) = tcp.next_frame(notices) {
                // SAFETY: the driver keeps them until it is next asked for a frame.
                assert!(frame.id == echoed && unsafe { frame.bytes.as_ref() } == vec![echoed; LEN]);
                echoed += 1;
            }
            assert!(notices.is_empty() && began.elapsed() < PATIENCE, "{sent} sent, {echoed} echoed");
            std::thread::yield_now();
        }
        tcp.close(link, true, notices);
        assert_eq!(echo.join().unwrap(), frame::header(frame::GOODBYE, 0));
    }

    #[test]
    fn failover_refuses_a_listener_without_bonds() {
        let ((mut tcp, _, mut far), notices, began) = (calling(true), &mut Notices::new(), Instant::now());
        welcome(&mut far, false);
        while notices.is_empty() && began.elapsed() < PATIENCE {
            tcp.poll(notices);
            assert!(tcp.next_frame(notices).is_none());
            std::thread::yield_now();
        }
        let Some(Notice::Ended(_, error)) = notices.pop_front() else { panic!("the link has not ended") };
        assert!(error.kind() == ErrorKind::Unreachable && error.to_string().contains("RUCX_FAILOVER"), "{error}");
    }
}
