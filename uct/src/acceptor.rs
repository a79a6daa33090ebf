//! A listening socket, served by the async thread: it accepts, and bounds handshakes in number and time.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Resource, getrlimit};
use ucs::{AsyncContext, Error, ErrorKind, HandlerId, Interest, Result, fork, lock};

use crate::{MemoryDomain, limits};

/// The flags of every socket.
pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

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
    patience: Duration,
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

impl Acceptor {
    /// Listens on a socket that is bound already.
    pub fn open<H: Handshake>(domain: &MemoryDomain, socket: OwnedFd, protocol: H) -> Result<Self> {
        // The kernel cuts the backlog to its own limit.
        net::listen(&socket, i32::MAX).map_err(|error| Error::system("listening", error))?;
        let (socket, events) = (Arc::new(socket), domain.async_context().clone());
        let patience = *domain.settings().tcp_timeout();
        let shared =
            Arc::new(Shared { socket: Arc::downgrade(&socket), protocol, patience, waiting: Mutex::default() });
        let handler = events.add_descriptor(socket.clone(), Interest::Readable, move |events, _| {
            shared.accept(events, &mut lock(&shared.waiting))
        })?;
        Ok(Self { events, handler, socket, file: None })
    }

    /// Listens on the Unix socket that [`local_address`] gives for `id`.
    pub fn open_local<H: Handshake>(domain: &MemoryDomain, id: u64, protocol: H) -> Result<Self> {
        let directory = domain.settings().shm_directory().as_deref();
        let bind = || match directory {
            Some(directory) => sweep(directory).and_then(|()| bind_in(directory, id)),
            None => {
                local_socket().and_then(|socket| Ok(net::bind(&socket, &local_address(domain, id)?).map(|()| socket)?))
            }
        };
        let place = directory.map(|path| format!(" in RUCX_SHM_DIR={}", path.display())).unwrap_or_default();
        let socket = bind().map_err(|error| Error::system(format_args!("making a Unix socket{place}"), error))?;
        let mut acceptor = Self::open(domain, socket, protocol)?;
        acceptor.file = directory.map(|directory| directory.join(socket_name(id)));
        Ok(acceptor)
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
        let hurried = waiting.is_behind || is_closed;
        let patience = if hurried { self.patience.min(limits::CROWDED_HANDSHAKE) } else { self.patience };
        let is_due = |handshake: &Pending<_>| handshake.is_starved || handshake.since.elapsed() > patience;
        let due: Vec<_> =
            waiting.handshakes.iter().filter(|(_, handshake)| is_due(handshake)).map(|(&id, _)| id).collect();
        for id in due {
            // If the delay was ours, the caller's bytes are there by now.
            self.advance(events, waiting, id);
            if waiting.handshakes.get(&id).is_some_and(|handshake| !handshake.is_starved || is_closed) {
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

fn socket_name(id: u64) -> String {
    format!("rucx-{id:016x}")
}

pub(crate) fn local_socket() -> io::Result<OwnedFd> {
    Ok(fork::private_socket(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))?)
}

/// Where the interface or domain `id` listens: in the configured directory, or else under an abstract name.
pub(crate) fn local_address(domain: &MemoryDomain, id: u64) -> io::Result<SocketAddrUnix> {
    Ok(match domain.settings().shm_directory() {
        Some(directory) => SocketAddrUnix::new(directory.join(socket_name(id)))?,
        None => SocketAddrUnix::new_abstract_name(socket_name(id).as_bytes())?,
    })
}

/// Removes the sockets of dead processes.
fn sweep(directory: &Path) -> io::Result<()> {
    use std::os::unix::fs::FileTypeExt;

    for entry in std::fs::read_dir(directory)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with("rucx-")
            && entry.file_type().is_ok_and(|kind| kind.is_socket())
            && let Ok(address) = SocketAddrUnix::new(entry.path())
            && net::connect(local_socket()?, &address) == Err(Errno::CONNREFUSED)
        {
            _ = std::fs::remove_file(entry.path());
        }
    }
    Ok(())
}

/// A socket that is bound and not yet listening looks dead to a sweeper, so it gets its name only afterwards.
/// A lock would do too, but then a stopped process could keep all others from starting.
fn bind_in(directory: &Path, id: u64) -> io::Result<OwnedFd> {
    loop {
        let (socket, draft) = (local_socket()?, directory.join(socket_name(ucs::random()?)));
        net::bind(&socket, &SocketAddrUnix::new(&draft)?)?;
        net::listen(&socket, i32::MAX)?;
        match std::fs::rename(&draft, directory.join(socket_name(id))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            renamed => return renamed.map(|()| socket),
        }
    }
}
