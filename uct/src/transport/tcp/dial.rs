//! The calling side of the handshake, run by the async thread over several addresses at once.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net;
use ucs::{AsyncContext, Error, HandlerId, Interest, Result, error, lock};
use zerocopy::IntoBytes;

use super::Destination;
use super::handshake::{Welcome, new_socket, read_up_to};
use crate::address::{Hello, VERSION};
use crate::sys;

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// A listener whose backlog overflows resets some callers. So many resets are taken as that.
const RESETS: u32 = 8;

type Report = Box<dyn FnOnce(Result<Arc<OwnedFd>>) + Send>;

struct Dial {
    events: AsyncContext,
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
    failures: Vec<String>,
    /// A failure that is ours and not the peer's.
    exhausted: Option<Error>,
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
    let dial = Arc::new(Dial { events: events.clone(), hello, expected, state });
    let late = dial.clone();
    let deadline = events.after(timeout, move |_| {
        let mut state = lock(&late.state);
        let failures = state.failures.iter().map(|failure| format!("; {failure}")).collect::<String>();
        late.finish(&mut state, Err(error!(Unreachable, "no answer within {timeout:?} (RUCX_TCP_TIMEOUT){failures}")));
    });
    lock(&dial.state).handlers.push(deadline);
    match to {
        Destination::Addresses(addresses) => dial.start(addresses),
        Destination::Name(name) => {
            // Resolving blocks, so it gets a thread of its own.
            let resolved = dial.clone();
            let resolver = ucs::spawn_thread("rucx-resolve", move || match name.to_socket_addrs() {
                Ok(addresses) => resolved.start(addresses.collect()),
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
                Ok(handler) => {
                    state.handlers.push(handler);
                    state.attempts += 1;
                    return;
                }
                Err(error) if error.kind() == ucs::ErrorKind::Exhausted => state.exhausted = Some(error),
                Err(error) => state.failures.push(error.cause().to_owned()),
            }
        }
        if state.attempts == 0 {
            let error = state.exhausted.take().unwrap_or_else(|| error!(Unreachable, "{}", state.failures.join("; ")));
            self.finish(state, Err(error));
        }
    }

    fn attempt(self: &Arc<Self>, address: SocketAddr) -> Result<HandlerId> {
        let socket = Arc::new(new_socket(&address).map_err(|error| Error::system(address, error))?);
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(Error::system(address, error)),
        }
        let (dial, mut greeted, mut answer) = (self.clone(), false, Vec::new());
        self.events.add_descriptor(socket.clone(), Interest::Both, move |events, id| {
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
                        state.failures.push(format!("{address}: {error}"));
                    }
                    dial.try_next(state);
                }
            }
        })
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
