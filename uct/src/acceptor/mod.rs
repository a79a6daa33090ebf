//! A listening socket, served by the async thread: it accepts, and bounds handshakes in number and time.

mod local;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, Shutdown};
use rustix::process::{Resource, getrlimit};
use ucs::{AsyncContext, Error, ErrorKind, HandlerId, Interest, Result, Settings, fork, lock};

pub(crate) use self::local::{FLAGS, local_address, local_socket};
use crate::{limits, sys};

/// How often an acceptor looks at what no event announces: the age of handshakes, and descriptors that became free.
const TICK: Duration = Duration::from_millis(100);

/// The accepting side of a handshake.
pub(crate) trait Handshake: Send + Sync + 'static {
    /// What has been read so far from one caller.
    type State: Default + Send;

    /// Reads on. `Ok` finishes the handshake, `WouldBlock` waits for more, a lack of descriptors or memory is tried
    /// again later, and any other error drops the caller.
    fn advance(&self, socket: &OwnedFd, state: &mut Self::State) -> io::Result<()>;

    /// Takes over a socket whose handshake has finished.
    fn admit(&self, socket: Arc<OwnedFd>, state: Self::State);
}

/// What an acceptor needs of its memory domain.
pub(crate) trait Host {
    fn settings(&self) -> &Settings;
    fn async_context(&self) -> &AsyncContext;
}

/// Listens until dropped.
pub(crate) struct Acceptor {
    events: AsyncContext,
    handler: HandlerId,
    socket: Arc<OwnedFd>,
    file: Option<PathBuf>,
}

struct Shared<H: Handshake> {
    /// Handshakes and the timer outlast the acceptor, and must not keep its descriptor.
    socket: Weak<OwnedFd>,
    protocol: H,
    callers: Callers,
    timeout: Duration,
    /// Only the async thread uses it.
    waiting: Mutex<Waiting<H::State>>,
}

#[derive(Default)]
struct Waiting<S> {
    /// Ids rise, so the oldest handshake is first.
    handshakes: BTreeMap<HandlerId, Pending<S>>,
    /// Callers may be left in the kernel's queue, and no event will tell of them again.
    is_behind: bool,
    /// A lack of descriptors has been reported, and has not passed.
    has_warned: bool,
    timer_runs: bool,
}

struct Pending<S> {
    socket: Arc<OwnedFd>,
    state: S,
    since: Instant,
    /// It waits for a descriptor of ours, and not for the caller.
    is_starved: bool,
}

/// Who may call.
#[derive(Clone, Copy, PartialEq)]
enum Callers {
    /// A slow one is dropped when others wait, so the handshake must let it find that out and try again.
    Anyone,
    /// Processes of our user, who are trusted, and so are never hurried.
    SameUser,
}

impl Callers {
    /// How long a handshake may take.
    fn patience(self, timeout: Duration, is_crowded: bool) -> Duration {
        if is_crowded && self == Self::Anyone { timeout.min(limits::CROWDED_HANDSHAKE) } else { timeout }
    }
}

impl Acceptor {
    /// Listens on a network socket that is bound already.
    pub fn open(domain: &impl Host, socket: OwnedFd, protocol: impl Handshake) -> Result<Self> {
        Self::listen(domain, socket, None, Callers::Anyone, protocol)
    }

    /// Listens for processes of our user, on the Unix socket that [`local_address`] gives for `id`.
    pub fn open_local(domain: &impl Host, id: u64, protocol: impl Handshake) -> Result<Self> {
        let (socket, file) = local::bind(domain.settings(), id)?;
        Self::listen(domain, socket, file, Callers::SameUser, protocol)
    }

    fn listen(
        domain: &impl Host,
        socket: OwnedFd,
        file: Option<PathBuf>,
        callers: Callers,
        protocol: impl Handshake,
    ) -> Result<Self> {
        // The kernel cuts the backlog to its own limit.
        net::listen(&socket, i32::MAX).map_err(|error| Error::system("listening", error))?;
        let (socket, events) = (Arc::new(socket), domain.async_context().clone());
        let (timeout, waiting) = (*domain.settings().tcp_timeout(), Mutex::default());
        let shared = Arc::new(Shared { socket: Arc::downgrade(&socket), protocol, callers, timeout, waiting });
        let handler = events.add_descriptor(socket.clone(), Interest::Readable, move |events, _| {
            shared.accept(events, &mut lock(&shared.waiting))
        })?;
        Ok(Self { events, handler, socket, file })
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if self.events.remove(self.handler) {
            // Frees the port now, even if a handler still holds the descriptor.
            _ = net::shutdown(&self.socket, Shutdown::Both);
            _ = self.file.as_ref().map(std::fs::remove_file);
        }
    }
}

impl<H: Handshake> Shared<H> {
    /// Takes callers from the kernel's queue while there is room for them.
    fn accept(self: &Arc<Self>, events: &AsyncContext, waiting: &mut Waiting<H::State>) {
        // Strangers must not use up the process's descriptors.
        let room = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize / 4);
        let room = room.clamp(1, limits::HANDSHAKES);
        // The flag, and with it the timer, must not outlive the acceptor.
        let acceptor = self.socket.upgrade();
        waiting.is_behind = acceptor.is_some();
        // Bounded, so that a flood leaves time for the thread's other work.
        for _ in 0..limits::HANDSHAKES {
            let Some(acceptor) = acceptor.as_ref().filter(|_| waiting.handshakes.len() < room) else { break };
            match fork::private_socket(|| net::accept_with(acceptor, FLAGS)) {
                Ok(socket) => self.begin(events, waiting, Arc::new(socket)),
                Err(Errno::AGAIN | Errno::INVAL) => {
                    waiting.is_behind = false;
                    waiting.has_warned &= waiting.handshakes.values().any(|handshake| handshake.is_starved);
                    break;
                }
                Err(
                    error @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM | Errno::PERM | Errno::ACCESS),
                ) => {
                    waiting.warn(&Error::system("accepting a connection", error));
                    break;
                }
                // Linux reports here what has befallen the new connection.
                Err(_) => {}
            }
        }
        if (waiting.is_behind || !waiting.handshakes.is_empty()) && !std::mem::replace(&mut waiting.timer_runs, true) {
            let shared = self.clone();
            events.after(TICK, move |events| shared.tick(events));
        }
    }

    fn begin(self: &Arc<Self>, events: &AsyncContext, waiting: &mut Waiting<H::State>, socket: Arc<OwnedFd>) {
        if self.callers == Callers::SameUser
            && let Err(error) = sys::trusted_peer(socket.as_fd())
        {
            return tracing::debug!("a caller was turned away: {error}");
        }
        let shared = self.clone();
        let handler = events.add_descriptor(socket.clone(), Interest::Readable, move |events, id| {
            let waiting = &mut lock(&shared.waiting);
            shared.advance(events, waiting, id);
            if waiting.is_behind {
                shared.accept(events, waiting);
            }
        });
        match handler {
            Ok(id) => {
                let handshake =
                    Pending { socket, state: H::State::default(), since: Instant::now(), is_starved: false };
                waiting.handshakes.insert(id, handshake);
                // At once, or the next callers might take the descriptor that this one needs to finish.
                self.advance(events, waiting, id);
            }
            Err(error) => tracing::warn!("a caller was turned away: {error}"),
        }
    }

    fn advance(&self, events: &AsyncContext, waiting: &mut Waiting<H::State>, id: HandlerId) {
        let Some(mut handshake) = waiting.handshakes.remove(&id) else { return };
        let unfinished = match self.protocol.advance(&handshake.socket, &mut handshake.state) {
            Ok(()) => {
                events.remove(id);
                return self.protocol.admit(handshake.socket, handshake.state);
            }
            Err(error) => error,
        };
        handshake.is_starved = unfinished.kind() != io::ErrorKind::WouldBlock;
        if handshake.is_starved {
            let error = Error::system("accepting a connection", unfinished);
            if error.kind() != ErrorKind::Exhausted {
                events.remove(id);
                return tracing::debug!("a caller was turned away: {}", error.cause());
            }
            waiting.warn(&error);
        }
        waiting.handshakes.insert(id, handshake);
    }

    /// Tries the handshakes that are due again, and ends those that take too long.
    fn tick(self: &Arc<Self>, events: &AsyncContext) {
        let waiting = &mut *lock(&self.waiting);
        let is_closed = self.socket.strong_count() == 0;
        let patience = if is_closed {
            self.timeout.min(limits::CROWDED_HANDSHAKE)
        } else {
            self.callers.patience(self.timeout, waiting.is_behind)
        };
        let is_due = |handshake: &Pending<_>| handshake.is_starved || handshake.since.elapsed() > patience;
        let due: Vec<_> =
            waiting.handshakes.iter().filter(|(_, handshake)| is_due(handshake)).map(|(&id, _)| id).collect();
        for id in due {
            // If the delay was ours, the caller's bytes are there by now.
            self.advance(events, waiting, id);
            if waiting.handshakes.get(&id).is_some_and(|handshake| !handshake.is_starved || is_closed) {
                tracing::debug!("a caller was dropped: its handshake has taken more than {patience:?}");
                waiting.handshakes.remove(&id);
                events.remove(id);
            }
        }
        waiting.timer_runs = false;
        self.accept(events, waiting);
    }
}

impl<S> Waiting<S> {
    fn warn(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("callers have to wait: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_network_callers_in_a_crowd_are_hurried() {
        let timeout = 10 * limits::CROWDED_HANDSHAKE;
        let patience = |callers: Callers| [false, true].map(|is_crowded| callers.patience(timeout, is_crowded));
        assert_eq!(patience(Callers::Anyone), [timeout, limits::CROWDED_HANDSHAKE]);
        assert_eq!(patience(Callers::SameUser), [timeout; 2]);
    }
}
