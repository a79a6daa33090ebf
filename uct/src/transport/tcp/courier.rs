//! Bytes that the async thread delivers, so that they arrive with no further call by their sender:
//! those sent during set-up, the tail of a frame that was reported done, and a closed link's last.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::net::{self, RecvFlags, Shutdown};
use ucs::{AsyncContext, Interest, lock};

use super::frame::{HEADER, WINDOW};
use crate::sys;

/// How often a closed link checks whether its last bytes have been acknowledged.
const LINGER_PERIOD: Duration = Duration::from_millis(10);

pub(super) struct Courier {
    /// Keeps the thread running for as long as there is something to deliver.
    events: AsyncContext,
    patience: Duration,
    state: Mutex<State>,
}

struct State {
    socket: Option<Arc<OwnedFd>>,
    bytes: Vec<u8>,
    written: usize,
    stage: Stage,
    /// Tells the link that the socket is its own again.
    on_finish: Option<Box<dyn FnOnce() + Send>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Carrying,
    /// The link is closed; the socket is the courier's to end.
    Lingering,
    Finished,
}

/// Whether a courier takes another frame.
pub(super) enum Hold<'a> {
    Open(Cargo<'a>),
    Full,
    /// Everything has been written, and the socket is the link's again.
    Finished,
}

/// Keeps the courier from finishing until a frame has been added.
pub(super) struct Cargo<'a>(MutexGuard<'a, State>);

impl Cargo<'_> {
    pub fn add(&mut self, frame: &[u8]) {
        self.0.bytes.extend(frame);
    }
}

impl Courier {
    pub fn new(
        events: &AsyncContext,
        patience: Duration,
        bytes: Vec<u8>,
        on_finish: impl FnOnce() + Send + 'static,
    ) -> Arc<Self> {
        let state =
            State { socket: None, bytes, written: 0, stage: Stage::Carrying, on_finish: Some(Box::new(on_finish)) };
        Arc::new(Self { events: events.clone(), patience, state: Mutex::new(state) })
    }

    pub fn hold(&self) -> Hold<'_> {
        match lock(&self.state) {
            state if state.stage == Stage::Finished => Hold::Finished,
            state if state.bytes.len() >= WINDOW => Hold::Full,
            state => Hold::Open(Cargo(state)),
        }
    }

    pub fn is_finished(&self) -> bool {
        lock(&self.state).stage == Stage::Finished
    }

    /// Starts to write.
    pub fn start(self: &Arc<Self>, socket: Arc<OwnedFd>) {
        let mut state = lock(&self.state);
        state.socket = Some(socket.clone());
        let stage = state.stage;
        match stage {
            Stage::Lingering => self.linger(&mut state),
            Stage::Carrying if !state.write() => {
                let courier = self.clone();
                let watched = self.events.add_descriptor(socket, Interest::Writable, move |events, id| {
                    let mut state = lock(&courier.state);
                    if state.stage != Stage::Carrying || state.write() {
                        events.remove(id);
                    }
                });
                if let Err(error) = watched {
                    tracing::warn!("a connection is given up: {error}");
                    state.abort();
                }
            }
            _ => {}
        }
    }

    /// Adds the link's last frame, and ends the socket once all is delivered.
    pub fn close(self: &Arc<Self>, last: &[u8]) {
        let mut state = lock(&self.state);
        state.bytes.extend(last);
        (state.stage, state.on_finish) = (Stage::Lingering, None);
        if state.socket.is_some() {
            self.linger(&mut state);
        }
    }

    /// Drops what is undelivered, and ends the socket.
    pub fn abort(&self) {
        lock(&self.state).abort();
    }

    /// Closing a socket with unread input resets it, which discards what it has not yet got across.
    fn linger(self: &Arc<Self>, state: &mut State) {
        if state.try_to_leave() == 0 {
            return;
        }
        // The peer's own close brings the acknowledgement, so a quick run of connections piles up no descriptors.
        let watcher = state.socket.clone().and_then(|socket| {
            let courier = self.clone();
            let on_input = move |events: &AsyncContext, id| {
                if lock(&courier.state).try_to_leave() == 0 {
                    events.remove(id);
                }
            };
            self.events.add_descriptor(socket, Interest::Readable, on_input).ok()
        });
        let (courier, mut least, mut since) = (self.clone(), usize::MAX, Instant::now());
        self.events.add_timer(LINGER_PERIOD, move |events, id| {
            let left = lock(&courier.state).try_to_leave();
            if left < least {
                (least, since) = (left, Instant::now());
            }
            if left == 0 || since.elapsed() > courier.patience {
                watcher.into_iter().chain([id]).for_each(|handler| _ = events.remove(handler));
            }
        });
    }
}

impl State {
    /// Writes what the socket takes, and tells whether nothing is left. A broken socket is the reader's to report.
    fn write(&mut self) -> bool {
        while let (Some(socket), rest @ [_, ..]) = (&self.socket, &self.bytes[self.written..]) {
            match sys::send(socket, rest) {
                Ok(count) => self.written += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
                Err(_) => self.socket = None,
            }
        }
        self.finish();
        true
    }

    fn finish(&mut self) {
        (self.bytes, self.written) = (Vec::new(), 0);
        if self.stage == Stage::Carrying {
            self.stage = Stage::Finished;
        }
        if let Some(report) = self.on_finish.take() {
            report();
        }
    }

    fn abort(&mut self) {
        _ = self.socket.take().map(|socket| net::shutdown(socket, Shutdown::Both));
        self.finish();
    }

    /// Writes, discards input, and ends the socket if it may. Gives the bytes still to deliver.
    fn try_to_leave(&mut self) -> usize {
        self.write();
        let Some(socket) = &self.socket else { return 0 };
        let peer_is_gone = (0..64).find_map(|_| match net::recv(socket, &mut [0; 16 * 1024], RecvFlags::DONTWAIT) {
            Ok((1.., _)) => None,
            result => Some(result != Err(rustix::io::Errno::AGAIN)),
        });
        // The last frame's header has left with the rest; only the acknowledgement of it is not awaited.
        let left = self.bytes.len() - self.written + sys::tcp_unacknowledged(socket.as_fd()).saturating_sub(HEADER);
        if left > 0 && peer_is_gone != Some(true) {
            return left;
        }
        _ = net::shutdown(socket, Shutdown::Write);
        self.socket = None;
        0
    }
}
