//! A connection's first bytes, on both sides.
//!
//! ```text
//! caller: hello ->         -> GO (the introduction) ->     -> frames ...
//! callee:          welcome                             ACK    frames ...
//! ```
//! A caller may try several addresses at once. The welcome shows it which of them leads to the right peer, and the
//! callee hears of a connection only when the caller has chosen it. Until its ACK the callee may drop the connection
//! to make room for others. So the caller sends no frame before that, and can start again.

use std::io;
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::net::{self, RecvFlags};

use super::bond::{self, Handle};
use crate::acceptor::Handshake;
use crate::address::{Features, Identity};
use crate::greeting::{self, Hello, Opening, Welcome};
use crate::{fields, limits, sys};

/// The kind of the field that holds the introduction.
const GO: u8 = b'G';
const ACK: u8 = b'A';

/// Reads until `bytes` holds `len` bytes, and no further.
pub(crate) fn read_up_to(socket: &OwnedFd, bytes: &mut Vec<u8>, len: usize) -> io::Result<()> {
    while bytes.len() < len {
        let mut piece = vec![0; len - bytes.len()];
        match net::recv(socket, &mut piece[..], RecvFlags::DONTWAIT)? {
            (0, _) => {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other side hung up in the handshake"));
            }
            (count, _) => bytes.extend(&piece[..count]),
        }
    }
    Ok(())
}

/// Reads a hello or a welcome. A stranger or another version shows in the first bytes, however few follow.
fn read_greeting(socket: &OwnedFd, bytes: &mut Vec<u8>, shortest: usize) -> io::Result<()> {
    let read = read_up_to(socket, bytes, shortest);
    let len = greeting::message_len(bytes)?;
    read.and_then(|()| read_up_to(socket, bytes, len.unwrap_or(shortest)))
}

fn unexpected() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it does not follow the handshake")
}

/// What a caller says, and whom it wants.
#[derive(Clone)]
pub(super) struct Call {
    hello: Vec<u8>,
    go: Vec<u8>,
    welcome: Welcome,
    /// Without failover a bond can go on as a plain link.
    needs_bonds: bool,
}

impl Call {
    /// `to` is the default identity for a listener.
    pub fn new(from: &Identity, to: &Identity, introduction: &[u8]) -> Self {
        Self::opening(from, to, introduction, None)
    }

    /// The same, for a connection that may begin a bond.
    pub fn opening(from: &Identity, to: &Identity, introduction: &[u8], opening: Option<Opening>) -> Self {
        let mut hello = Hello::new(from, to, 0);
        hello.opening = opening;
        let mut go = Vec::new();
        fields::push(&mut go, GO, introduction);
        let needs_bonds = opening.is_some_and(|opening| opening.fails_over);
        Self { hello: hello.to_bytes(), go, welcome: Welcome { id: to.id }, needs_bonds }
    }
}

/// The calling side on one socket.
#[derive(Default)]
pub(super) struct Calling {
    is_welcomed: bool,
    takes_bonds: bool,
    /// Of the present exchange: the count of bytes sent, and the answer so far.
    sent: usize,
    answer: Vec<u8>,
}

/// How far the calling side has come.
#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// The right peer has answered. Going on chooses this socket.
    Welcomed,
    Acknowledged,
}

impl Calling {
    /// Whether the welcome has that feature.
    pub fn takes_bonds(&self) -> bool {
        self.takes_bonds
    }

    /// Goes on to the next step, or fails with `WouldBlock`.
    pub fn advance(&mut self, socket: &OwnedFd, call: &Call) -> io::Result<Step> {
        let message = if self.is_welcomed { &call.go } else { &call.hello };
        while self.sent < message.len() {
            self.sent += sys::send(socket, &message[self.sent..])?;
        }
        if self.is_welcomed {
            read_up_to(socket, &mut self.answer, 1)?;
            return if self.answer == [ACK] { Ok(Step::Acknowledged) } else { Err(unexpected()) };
        }
        read_greeting(socket, &mut self.answer, Welcome::SHORTEST).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput => io::Error::other("something other than rucx listens there"),
            _ => error,
        })?;
        if Welcome::from_bytes(&self.answer)? != call.welcome {
            return Err(io::Error::other("another worker or listener than the one wanted listens there"));
        }
        let takes_bonds = Welcome::features(&self.answer)?.contains(Features::BONDS);
        if call.needs_bonds && !takes_bonds {
            return Err(io::Error::other("its release has no failover; see RUCX_FAILOVER"));
        }
        *self = Self { is_welcomed: true, takes_bonds, ..Self::default() };
        Ok(Step::Welcomed)
    }
}

/// A caller whose handshake has finished.
pub(crate) struct Caller {
    pub socket: Arc<OwnedFd>,
    pub id: u64,
    pub domain: u64,
    pub introduction: Vec<u8>,
    pub(super) purpose: Purpose,
    /// The bond that it has opened, which has the socket too.
    pub(super) bond: Option<Handle>,
}

/// What a caller's connection is for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Plain,
    Open(Opening),
    /// A further path of the bond with this key.
    Join([u64; 2]),
}

/// The answering side, for callers that hold `identity`.
pub(super) struct Callee<F> {
    identity: Identity,
    admit: F,
}

/// The answering side on one socket.
#[derive(Default)]
pub(super) struct Answering {
    /// Present once it has been welcomed.
    hello: Option<Hello>,
    /// What has come of the caller's present message.
    bytes: Vec<u8>,
}

impl<F> Callee<F> {
    pub fn new(identity: Identity, admit: F) -> Self {
        Self { identity, admit }
    }

    fn read_hello(&self, socket: &OwnedFd, bytes: &mut Vec<u8>) -> io::Result<Hello> {
        read_greeting(socket, bytes, Hello::SHORTEST)?;
        let (hello, _) = Hello::from_bytes(&mem::take(bytes))?;
        if !hello.is_for(&self.identity) && !bond::is_known(hello.target()) {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it does not hold our address"));
        }
        Ok(hello)
    }
}

impl<F: Fn(Caller) + Send + Sync + 'static> Handshake for Callee<F> {
    type State = Answering;

    fn advance(&self, socket: &OwnedFd, Answering { hello, bytes }: &mut Answering) -> io::Result<()> {
        // A socket takes the few bytes of these answers whole.
        if hello.is_none() {
            let [id, _] = hello
                .insert(self.read_hello(socket, bytes).inspect_err(|error| {
                    // So that the caller can name the cause.
                    if matches!(error.kind(), io::ErrorKind::Unsupported | io::ErrorKind::PermissionDenied) {
                        _ = sys::send(socket, &Welcome::REFUSAL.to_bytes());
                    }
                })?)
                .target();
            sys::send(socket, &Welcome { id }.to_bytes())?;
        }
        read_up_to(socket, bytes, fields::HEADER)?;
        let Some((GO, len @ ..=limits::INTRODUCTION)) = fields::peek(bytes) else { return Err(unexpected()) };
        read_up_to(socket, bytes, fields::HEADER + len)?;
        sys::send(socket, &[ACK]).map(drop)
    }

    fn admit(&self, socket: Arc<OwnedFd>, Answering { hello, mut bytes }: Answering) {
        if let Some(hello @ Hello { id, domain, opening, .. }) = hello {
            let purpose = if hello.is_for(&self.identity) {
                opening.map_or(Purpose::Plain, Purpose::Open)
            } else {
                Purpose::Join(hello.target())
            };
            (self.admit)(Caller {
                socket,
                id,
                domain,
                introduction: bytes.split_off(fields::HEADER),
                purpose,
                bond: None,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc;

    use super::*;

    const CALLER: Identity = Identity { host: 0, domain: 1, id: 2, token: 3, sleeps: false };
    const CALLEE: Identity = Identity { host: 0, domain: 4, id: 5, token: 6, sleeps: false };

    fn pair() -> [OwnedFd; 2] {
        <[_; 2]>::from(UnixStream::pair().unwrap()).map(OwnedFd::from)
    }

    fn kind<T>(result: io::Result<T>) -> Result<T, io::ErrorKind> {
        result.map_err(|error| error.kind())
    }

    #[test]
    fn the_callee_admits_only_a_caller_that_has_chosen_it() {
        let ([near, far], (tell, told)) = (pair(), mpsc::channel());
        let (call, callee) =
            (Call::new(&CALLER, &CALLEE, b"me"), Callee::new(CALLEE, move |caller| _ = tell.send(caller)));
        let (mut calling, mut answering) = (Calling::default(), Answering::default());
        assert_eq!(kind(calling.advance(&near, &call)), Err(io::ErrorKind::WouldBlock));
        assert_eq!(kind(callee.advance(&far, &mut answering)), Err(io::ErrorKind::WouldBlock));
        assert_eq!(kind(calling.advance(&near, &call)), Ok(Step::Welcomed));
        assert_eq!(kind(callee.advance(&far, &mut answering)), Err(io::ErrorKind::WouldBlock));
        assert_eq!(kind(calling.advance(&near, &call)), Err(io::ErrorKind::WouldBlock));
        callee.advance(&far, &mut answering).unwrap();
        assert_eq!(kind(calling.advance(&near, &call)), Ok(Step::Acknowledged));
        callee.admit(Arc::new(far), answering);
        let Caller { id, domain, introduction, .. } = told.try_recv().unwrap();
        assert_eq!((id, domain, &introduction[..]), (CALLER.id, CALLER.domain, &b"me"[..]));
    }

    #[test]
    fn a_wrong_token_is_refused_and_the_caller_is_told() {
        let ([near, far], mut calling) = (pair(), Calling::default());
        let call = Call::new(&CALLER, &Identity { token: 7, ..CALLEE }, &[]);
        assert_eq!(kind(calling.advance(&near, &call)), Err(io::ErrorKind::WouldBlock));
        let refusal = Callee::new(CALLEE, drop).advance(&far, &mut Answering::default());
        assert_eq!(kind(refusal), Err(io::ErrorKind::PermissionDenied));
        assert!(calling.advance(&near, &call).unwrap_err().to_string().contains("another worker"));
    }
}
