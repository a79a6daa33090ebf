//! Connecting, which the async thread does: over several addresses at once, and again if the callee hangs up.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::net;
use ucs::{AsyncContext, Error, ErrorKind, HandlerId, Interest, Result, error, lock};

use super::destination::Destination;
use super::handshake::{Call, Calling, Step};
use super::plan::Way;
use super::socket;
use crate::{limits, sys};

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// A listener whose backlog overflows resets some callers. So many quick hang-ups are taken as that.
const QUICK_HANG_UPS: u32 = 8;
/// An attempt that the peer's host ignores is made anew after half to all of this time, which then doubles.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const DOUBLINGS: u32 = 2;

type Report = Box<dyn FnOnce(Result<Dialled>) + Send>;

/// A connection whose handshake has finished.
pub(super) struct Dialled {
    pub socket: Arc<OwnedFd>,
    pub takes_bonds: bool,
}

/// Whom to dial.
#[derive(Clone, Debug)]
pub(super) enum Target {
    /// The likeliest first.
    Ways(Vec<Way>),
    Name(String),
}

impl From<Destination> for Target {
    fn from(destination: Destination) -> Self {
        match destination {
            Destination::Addresses(addresses) => Self::Ways(addresses.into_iter().map(Way::from).collect()),
            Destination::Bound { local, remote } => Self::Ways(vec![Way { local: Some(local), ..remote.into() }]),
            Destination::Name(name) => Self::Name(name),
        }
    }
}

/// A connection that is being made. Dropping this does not end it.
pub(super) struct Dialling(Weak<Dial>);

struct Dial {
    /// Keeps the thread running: frames may be waiting for this connection.
    events: AsyncContext,
    call: Call,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    untried: VecDeque<Way>,
    deadline: Option<HandlerId>,
    /// The other timers, and the attempts under way.
    handlers: Vec<HandlerId>,
    attempts: usize,
    /// An attempt has been welcomed, so the callee may take it at any moment.
    has_chosen: bool,
    quick_hang_ups: u32,
    renewals: u32,
    failures: Vec<String>,
    /// A failure that is ours and not the peer's.
    local_failure: Option<Error>,
    /// The system's code for the latest of `failures`.
    errno: Option<i32>,
    /// Absent once it is over.
    report: Option<Report>,
}

/// One socket's try at one address.
struct Attempt {
    way: Way,
    socket: Arc<OwnedFd>,
    handshake: Calling,
    began: Instant,
}

/// Connects, and reports a socket whose handshake has finished, or why there is none.
pub(super) fn dial(events: &AsyncContext, to: Target, call: Call, timeout: Duration, report: Report) -> Dialling {
    let state = Mutex::new(State { report: Some(report), ..State::default() });
    let dial = Arc::new(Dial { events: events.clone(), call, state });
    let late = dial.clone();
    let deadline = events.after(timeout, move |_| {
        let mut state = lock(&late.state);
        let failures = state.failures.iter().map(|failure| format!("; {failure}")).collect::<String>();
        late.finish(&mut state, Err(error!(Unreachable, "no answer within {timeout:?} (RUCX_TCP_TIMEOUT){failures}")));
    });
    lock(&dial.state).deadline = Some(deadline);
    match to {
        Target::Ways(ways) => dial.start(ways),
        Target::Name(name) => {
            // Resolving blocks, so it gets a thread of its own.
            let resolved = dial.clone();
            let resolver = ucs::spawn_thread("rucx-resolve", move || match resolve(&name) {
                Ok(addresses) => resolved.start(addresses.into_iter().map(Way::from).collect()),
                Err(error) => {
                    resolved.finish(&mut lock(&resolved.state), Err(error!(Unreachable, "{name:?}: {error}")))
                }
            });
            if let Err(error) = resolver {
                dial.finish(&mut lock(&dial.state), Err(error));
            }
        }
    }
    Dialling(Arc::downgrade(&dial))
}

/// The standard library leaves the brackets on an IPv6 address whose zone is a device's name.
fn resolve(name: &str) -> io::Result<Vec<SocketAddr>> {
    Ok(name.replace(['[', ']'], "").to_socket_addrs()?.collect())
}

impl Dialling {
    /// Gives up, unless the callee may have taken the connection. It is then reported, so that the callee can be told.
    pub fn withdraw(self) {
        let Some(dial) = self.0.upgrade() else { return };
        let state = &mut *lock(&dial.state);
        if !state.has_chosen {
            dial.finish(state, Err(ErrorKind::Cancelled.into()));
        }
    }

    /// Gives up, unless it is over.
    pub fn cancel(self) {
        if let Some(dial) = self.0.upgrade() {
            dial.finish(&mut lock(&dial.state), Err(ErrorKind::Cancelled.into()));
        }
    }
}

impl Dial {
    fn start(self: &Arc<Self>, ways: Vec<Way>) {
        let mut state = lock(&self.state);
        state.untried = ways.into();
        if state.untried.len() > 1 && state.report.is_some() {
            let dial = self.clone();
            state.handlers.push(self.events.add_timer(STAGGER, move |_, _| dial.try_next(&mut lock(&dial.state))));
        }
        self.try_next(&mut state);
    }

    fn try_next(self: &Arc<Self>, state: &mut State) {
        while let Some(way) = state.untried.pop_front().filter(|_| state.report.is_some()) {
            match self.begin_attempt(state, way) {
                Ok(()) => return,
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

    fn begin_attempt(self: &Arc<Self>, state: &mut State, way: Way) -> Result<()> {
        tracing::debug!("dialling {}", way.remote);
        let (socket, began) = (Arc::new(socket::connect(&way)?), Instant::now());
        let (dial, weak) = (self.clone(), Arc::downgrade(&socket));
        let mut attempt = Attempt { way: way.clone(), socket: socket.clone(), handshake: Calling::default(), began };
        let handler =
            self.events.add_descriptor(socket, Interest::Both, move |_, id| dial.advance(&mut attempt, id))?;
        let patience = FIRST_PATIENCE * (1 << state.renewals.min(DOUBLINGS));
        let (dial, share) = (self.clone(), 500 + (ucs::random().unwrap_or(0) % 500) as u32);
        let renewal = self.events.after(patience * share / 1000, move |_| dial.renew(way, handler, &weak));
        state.handlers.extend([handler, renewal]);
        state.attempts += 1;
        Ok(())
    }

    /// A full backlog drops packets. The kernel would resend them ever more rarely, and for a whole crowd of callers
    /// at the same moments, so that each time only a backlog's worth gets in.
    fn renew(self: &Arc<Self>, way: Way, attempt: HandlerId, socket: &Weak<OwnedFd>) {
        let is_ignored =
            |socket: &Arc<OwnedFd>| net::getpeername(socket).is_err() || sys::tcp_unacknowledged(socket.as_fd()) > 0;
        let state = &mut *lock(&self.state);
        if let Some(socket) = socket.upgrade().filter(is_ignored)
            && self.events.remove(attempt)
        {
            // Or the kernel would go on trying to deliver the hello.
            _ = net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
            (state.attempts, state.renewals) = (state.attempts - 1, state.renewals + 1);
            state.untried.push_back(way);
            self.try_next(state);
        }
    }

    fn advance(self: &Arc<Self>, attempt: &mut Attempt, id: HandlerId) {
        let (state, address) = (&mut *lock(&self.state), attempt.way.remote);
        while state.report.is_some() {
            match attempt.handshake.advance(&attempt.socket, &self.call) {
                // The callee must hear of one connection only, so nothing else goes on from here.
                Ok(Step::Welcomed) => {
                    state.handlers.extract_if(.., |other| *other != id).for_each(|other| _ = self.events.remove(other));
                    (state.untried, state.attempts, state.has_chosen) = (VecDeque::new(), 1, true);
                }
                Ok(Step::Acknowledged) => {
                    let (socket, takes_bonds) = (attempt.socket.clone(), attempt.handshake.takes_bonds());
                    self.finish(state, Ok(Dialled { socket, takes_bonds }));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    tracing::debug!("dialling {address} failed: {error}");
                    self.events.remove(id);
                    state.note_failure(attempt.way.clone(), &error, attempt.began.elapsed());
                    return self.try_next(state);
                }
            }
        }
    }

    fn finish(&self, state: &mut State, result: Result<Dialled>) {
        state.handlers.drain(..).chain(state.deadline.take()).for_each(|handler| _ = self.events.remove(handler));
        if let Some(report) = state.report.take() {
            report(result);
        }
    }
}

impl State {
    /// Ends an attempt that has failed at this age, and queues its address again if another try may succeed.
    fn note_failure(&mut self, way: Way, error: &io::Error, age: Duration) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};

        let has_hung_up = matches!(error.kind(), ConnectionReset | BrokenPipe | UnexpectedEof);
        // A crowded callee drops those that take long, which says nothing against it. The deadline bounds these.
        let is_quick = age < limits::CROWDED_HANDSHAKE / 2;
        (self.attempts, self.has_chosen) = (self.attempts - 1, false);
        self.quick_hang_ups += u32::from(has_hung_up && is_quick);
        if has_hung_up && (!is_quick || self.quick_hang_ups <= QUICK_HANG_UPS) {
            self.untried.push_back(way);
        } else {
            self.errno = error.raw_os_error();
            self.failures.push(format!("{}: {error}", way.remote));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often in 100 such failures the address is tried again.
    fn retries(kind: io::ErrorKind, age: Duration) -> usize {
        let mut state = State { attempts: 100, ..State::default() };
        (0..100).for_each(|_| state.note_failure(SocketAddr::from(([127, 0, 0, 1], 1)).into(), &kind.into(), age));
        state.untried.len()
    }

    #[test]
    fn only_hang_ups_are_retried_and_quick_ones_a_few_times() {
        for kind in [io::ErrorKind::ConnectionReset, io::ErrorKind::BrokenPipe, io::ErrorKind::UnexpectedEof] {
            assert_eq!([Duration::ZERO, limits::CROWDED_HANDSHAKE].map(|age| retries(kind, age)), [8, 100]);
        }
        for kind in [io::ErrorKind::ConnectionRefused, io::ErrorKind::Unsupported, io::ErrorKind::InvalidData] {
            assert_eq!([Duration::ZERO, limits::CROWDED_HANDSHAKE].map(|age| retries(kind, age)), [0, 0]);
        }
    }
}
