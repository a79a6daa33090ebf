//! The calling side of the handshake, run by the async thread over several addresses at once.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net;
use ucs::{AsyncContext, Error, ErrorKind, HandlerId, Interest, Result, error, lock};
use zerocopy::IntoBytes;

use super::Destination;
use super::handshake::{Welcome, new_socket, read_up_to};
use crate::address::{Hello, VERSION};
use crate::sys;

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// A listener whose backlog overflows resets some callers. So many resets are taken as that.
const RESETS: u32 = 8;
/// An attempt that the peer's host ignores is made anew after half to all of this time, which then doubles.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const DOUBLINGS: u32 = 2;

type Report = Box<dyn FnOnce(Result<Arc<OwnedFd>>) + Send>;

struct Dial {
    events: AsyncContext,
    local: Option<SocketAddr>,
    hello: Hello,
    expected: Welcome,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    untried: VecDeque<SocketAddr>,
    /// The timers, and the attempts under way.
    handlers: Vec<HandlerId>,
    attempts: usize,
    resets: u32,
    renewals: u32,
    failures: Vec<String>,
    /// A failure that is ours and not the peer's.
    local_failure: Option<Error>,
    /// The system's code for the latest of `failures`.
    errno: Option<i32>,
    report: Option<Report>,
}

/// Connects, and reports a socket on which `expected` came, or why there is none.
pub(super) fn dial(
    events: &AsyncContext,
    to: Destination,
    hello: Hello,
    expected: Welcome,
    timeout: Duration,
    report: Report,
) {
    let state = Mutex::new(State { report: Some(report), ..State::default() });
    let local = if let Destination::Bound { local, .. } = to { Some(local) } else { None };
    let dial = Arc::new(Dial { events: events.clone(), local, hello, expected, state });
    let late = dial.clone();
    let deadline = events.after(timeout, move |_| {
        let mut state = lock(&late.state);
        let failures = state.failures.iter().map(|failure| format!("; {failure}")).collect::<String>();
        late.finish(&mut state, Err(error!(Unreachable, "no answer within {timeout:?} (RUCX_TCP_TIMEOUT){failures}")));
    });
    lock(&dial.state).handlers.push(deadline);
    match to {
        Destination::Addresses(addresses) => dial.start(addresses),
        Destination::Bound { remote, .. } => dial.start(vec![remote]),
        Destination::Name(name) => {
            // Resolving blocks, so it gets a thread of its own.
            let resolved = dial.clone();
            let resolver = ucs::spawn_thread("rucx-resolve", move || match resolve(&name) {
                Ok(addresses) => resolved.start(addresses),
                Err(error) => {
                    resolved.finish(&mut lock(&resolved.state), Err(error!(Unreachable, "{name:?}: {error}")))
                }
            });
            if let Err(error) = resolver {
                dial.finish(&mut lock(&dial.state), Err(error));
            }
        }
    }
}

/// The standard library leaves the brackets on an IPv6 address whose zone is a device's name.
fn resolve(name: &str) -> io::Result<Vec<SocketAddr>> {
    Ok(name.replace(['[', ']'], "").to_socket_addrs()?.collect())
}

fn bind(socket: &OwnedFd, local: SocketAddr) -> Result<()> {
    // An earlier attempt or connection from the same port may linger.
    net::sockopt::set_socket_reuseaddr(socket, true).and_then(|()| net::bind(socket, &local)).map_err(|error| {
        match error {
            Errno::ADDRNOTAVAIL => error!(InvalidArgument, "{local} is not an address of this host"),
            _ => Error::system(format_args!("binding to {local}"), error),
        }
    })
}

impl Dial {
    fn start(self: &Arc<Self>, addresses: Vec<SocketAddr>) {
        let mut state = lock(&self.state);
        state.untried = addresses.into();
        if state.untried.len() > 1 && state.report.is_some() {
            let dial = self.clone();
            state.handlers.push(self.events.add_timer(STAGGER, move |_, _| dial.try_next(&mut lock(&dial.state))));
        }
        self.try_next(&mut state);
    }

    fn try_next(self: &Arc<Self>, state: &mut State) {
        while let Some(address) = state.untried.pop_front().filter(|_| state.report.is_some()) {
            match self.attempt(address) {
                Ok((handler, socket)) => {
                    let patience = FIRST_PATIENCE * (1 << state.renewals.min(DOUBLINGS));
                    let share = 500 + (ucs::random().unwrap_or(0) % 500) as u32;
                    let dial = self.clone();
                    let renewal =
                        self.events.after(patience * share / 1000, move |_| dial.renew(address, handler, &socket));
                    state.handlers.extend([handler, renewal]);
                    state.attempts += 1;
                    return;
                }
                Err(error) if error.kind() != ErrorKind::System => state.local_failure = Some(error),
                Err(error) => {
                    state.errno = error.errno();
                    state.failures.push(error.cause().to_owned());
                }
            }
        }
        if state.attempts == 0 {
            let unreachable = error!(Unreachable, "{}", state.failures.join("; ")).with_errno(state.errno);
            let error = state.local_failure.take().unwrap_or(unreachable);
            self.finish(state, Err(error));
        }
    }

    /// A full backlog drops packets. The kernel would resend them ever more rarely, and for a whole crowd of callers
    /// at the same moments, so that each time only a backlog's worth gets in.
    fn renew(self: &Arc<Self>, address: SocketAddr, attempt: HandlerId, socket: &Weak<OwnedFd>) {
        let is_ignored =
            |socket: &Arc<OwnedFd>| net::getpeername(socket).is_err() || sys::tcp_unacknowledged(socket.as_fd()) > 0;
        let state = &mut *lock(&self.state);
        if let Some(socket) = socket.upgrade().filter(is_ignored)
            && self.events.remove(attempt)
        {
            // Or the kernel would go on trying to deliver the greeting.
            _ = net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
            (state.attempts, state.renewals) = (state.attempts - 1, state.renewals + 1);
            state.untried.push_back(address);
            self.try_next(state);
        }
    }

    fn attempt(self: &Arc<Self>, address: SocketAddr) -> Result<(HandlerId, Weak<OwnedFd>)> {
        let socket = Arc::new(new_socket(&address).map_err(|error| Error::system(address, error))?);
        self.local.map_or(Ok(()), |local| bind(&socket, local))?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(Error::system(address, error)),
        }
        let (dial, mut greeted, mut answer) = (self.clone(), false, Vec::new());
        let weak = Arc::downgrade(&socket);
        let handler = self.events.add_descriptor(socket.clone(), Interest::Both, move |events, id| {
            let result = dial.advance(&socket, &mut greeted, &mut answer);
            let state = &mut *lock(&dial.state);
            match result {
                Ok(()) => dial.finish(state, Ok(socket.clone())),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => {
                    events.remove(id);
                    state.attempts -= 1;
                    if error.kind() == io::ErrorKind::ConnectionReset && state.resets < RESETS {
                        state.resets += 1;
                        state.untried.push_back(address);
                    } else {
                        state.errno = error.raw_os_error();
                        state.failures.push(format!("{address}: {error}"));
                    }
                    dial.try_next(state);
                }
            }
        })?;
        Ok((handler, weak))
    }

    fn advance(&self, socket: &OwnedFd, greeted: &mut bool, answer: &mut Vec<u8>) -> io::Result<()> {
        if !*greeted {
            // An empty socket takes so few bytes whole.
            sys::send(socket, self.hello.as_bytes())?;
            *greeted = true;
        }
        read_up_to(socket, answer, self.expected.len())?;
        if *answer == self.expected {
            Ok(())
        } else if !answer.starts_with(&Hello::MAGIC) {
            Err(io::Error::other("something other than rucx listens there"))
        } else if answer[4] != VERSION {
            Err(io::Error::other(format!("it speaks version {}, and this library version {VERSION}", answer[4])))
        } else {
            Err(io::Error::other("another worker or listener than the one wanted listens there"))
        }
    }

    fn finish(&self, state: &mut State, result: Result<Arc<OwnedFd>>) {
        state.handlers.drain(..).for_each(|handler| _ = self.events.remove(handler));
        if let Some(report) = state.report.take() {
            report(result);
        }
    }
}
