//! A listening socket, served by the async thread: it accepts, and bounds handshakes in number and time.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use ucs::{AsyncContext, Error, HandlerId, Interest, Result, lock};

use crate::{MemoryDomain, limits};

/// The flags of every socket.
pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The accepting side of a handshake.
pub(crate) trait Greeter: Send + Sync + 'static {
    /// What has been read so far from one caller.
    type State: Default + Send;

    /// Reads on. `Ok` finishes the handshake, `WouldBlock` waits for more, and any other error drops the caller.
    fn advance(&self, socket: &OwnedFd, state: &mut Self::State) -> io::Result<()>;

    /// Takes over a socket whose handshake has finished.
    fn admit(&self, socket: Arc<OwnedFd>, state: Self::State);
}

/// Listens until dropped.
pub(crate) struct Door {
    events: AsyncContext,
    handler: HandlerId,
    socket: Arc<OwnedFd>,
    file: Option<PathBuf>,
}

struct Porch<G> {
    socket: Arc<OwnedFd>,
    greeter: G,
    patience: Duration,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    /// Ids rise, so the oldest handshake is first.
    handshakes: BTreeMap<HandlerId, Instant>,
    /// Connections are left in the kernel's queue for want of descriptors.
    starved: bool,
    timer_runs: bool,
}

impl Door {
    /// Listens on a socket that is bound already.
    pub fn open<G: Greeter>(domain: &MemoryDomain, socket: OwnedFd, greeter: G) -> Result<Self> {
        // The kernel cuts the backlog to its own limit.
        net::listen(&socket, i32::MAX).map_err(|error| Error::system("listening", error))?;
        let (socket, events) = (Arc::new(socket), domain.async_context().clone());
        let patience = *domain.settings().tcp_timeout();
        let porch = Arc::new(Porch { socket: socket.clone(), greeter, patience, waiting: Mutex::default() });
        let handler =
            events.add_descriptor(socket.clone(), Interest::Readable, move |events, _| porch.accept(events))?;
        Ok(Self { events, handler, socket, file: None })
    }

    /// Listens on the Unix socket that [`local_address`] gives for `id`.
    pub fn open_local<G: Greeter>(domain: &MemoryDomain, id: u64, greeter: G) -> Result<Self> {
        let directory = domain.settings().shm_directory().as_deref();
        let bind = || -> io::Result<_> {
            let claim = directory.map(sweep_and_claim).transpose()?;
            let socket = local_socket()?;
            net::bind(&socket, &local_address(domain, id)?)?;
            Ok((socket, claim))
        };
        let place = directory.map(|path| format!(" in RUCX_SHM_DIR={}", path.display())).unwrap_or_default();
        let (socket, _claim) =
            bind().map_err(|error| Error::system(format_args!("making a Unix socket{place}"), error))?;
        let mut door = Self::open(domain, socket, greeter)?;
        door.file = directory.map(|directory| directory.join(socket_name(id)));
        Ok(door)
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if self.events.remove(self.handler) {
            // Frees the port now, even if a handler or a forked child still holds the descriptor.
            _ = net::shutdown(&self.socket, Shutdown::Both);
            _ = self.file.as_ref().map(std::fs::remove_file);
        }
    }
}

impl<G: Greeter> Porch<G> {
    fn accept(self: &Arc<Self>, events: &AsyncContext) {
        let starved = loop {
            match net::accept_with(&self.socket, FLAGS) {
                Ok(socket) => self.greet(events, Arc::new(socket)),
                Err(Errno::AGAIN | Errno::INVAL) => break None,
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(error) => break Some(error),
            }
        };
        let mut waiting = lock(&self.waiting);
        if let Some(error) = starved.filter(|_| !waiting.starved) {
            tracing::warn!("{}", Error::system("accepting a connection", error));
        }
        waiting.starved = starved.is_some();
        if !waiting.timer_runs && (waiting.starved || !waiting.handshakes.is_empty()) {
            waiting.timer_runs = true;
            let porch = self.clone();
            events.after(Duration::from_millis(100), move |events| {
                porch.evict(events, limits::HANDSHAKES);
                lock(&porch.waiting).timer_runs = false;
                porch.accept(events);
            });
        }
    }

    fn greet(self: &Arc<Self>, events: &AsyncContext, socket: Arc<OwnedFd>) {
        self.evict(events, limits::HANDSHAKES - 1);
        let (porch, mut state) = (self.clone(), G::State::default());
        let handler = events.add_descriptor(socket.clone(), Interest::Readable, move |events, id| {
            let result = porch.greeter.advance(&socket, &mut state);
            if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                return;
            }
            events.remove(id);
            lock(&porch.waiting).handshakes.remove(&id);
            match result {
                Ok(()) => porch.greeter.admit(socket.clone(), std::mem::take(&mut state)),
                Err(error) => tracing::debug!("a caller was turned away: {error}"),
            }
        });
        match handler {
            Ok(id) => _ = lock(&self.waiting).handshakes.insert(id, Instant::now()),
            Err(error) => tracing::warn!("a caller was turned away: {error}"),
        }
    }

    /// Ends handshakes that took too long, and the oldest until only `room` are left.
    fn evict(&self, events: &AsyncContext, room: usize) {
        let handshakes = &mut lock(&self.waiting).handshakes;
        while let Some((&id, since)) = handshakes.first_key_value()
            && (handshakes.len() > room || since.elapsed() > self.patience)
        {
            handshakes.remove(&id);
            events.remove(id);
        }
    }
}

fn socket_name(id: u64) -> String {
    format!("rucx-{id:016x}")
}

pub(crate) fn local_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

/// Where the interface or domain `id` listens: in the configured directory, or else under an abstract name.
pub(crate) fn local_address(domain: &MemoryDomain, id: u64) -> io::Result<SocketAddrUnix> {
    Ok(match domain.settings().shm_directory() {
        Some(directory) => SocketAddrUnix::new(directory.join(socket_name(id)))?,
        None => SocketAddrUnix::new_abstract_name(socket_name(id).as_bytes())?,
    })
}

/// Removes the sockets of dead processes. Returns a lock that keeps other sweepers away from a socket
/// that is bound and not yet listening, which looks dead too.
fn sweep_and_claim(directory: &Path) -> io::Result<std::fs::File> {
    use std::os::unix::fs::FileTypeExt;

    let claim = std::fs::File::open(directory)?;
    if flock(&claim, FlockOperation::NonBlockingLockExclusive).is_ok() {
        for entry in std::fs::read_dir(directory)?.flatten() {
            if entry.file_name().to_string_lossy().starts_with("rucx-")
                && entry.file_type().is_ok_and(|kind| kind.is_socket())
                && let Ok(address) = SocketAddrUnix::new(entry.path())
                && net::connect(local_socket()?, &address) == Err(Errno::CONNREFUSED)
            {
                _ = std::fs::remove_file(entry.path());
            }
        }
    }
    rustix::io::retry_on_intr(|| flock(&claim, FlockOperation::LockShared))?;
    Ok(claim)
}
