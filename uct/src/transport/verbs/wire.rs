//! A link's side connection: a TCP socket, run by the async thread, that sets up the queue pairs and
//! tells each side when the other has gone. It carries no frames.
//!
//! ```text
//! caller:      OFFER  ->  (queue pair to RTS)  READY  ->                      ...  GOODBYE or FAILED  ->  end of file
//! callee:      OFFER  ->  (queue pair to RTS)             (probe)  READY  ->  ...  GOODBYE or FAILED  ->  end of file
//! a note:      | kind | length | body |
//! ```
//! Requests made before the peer's READY wait here, and the async thread posts them. So do those that are held back for
//! a common doorbell, if their owner makes no further call. Notes of unknown kinds, and what follows a known body, are
//! left to later releases. The notes that connect [rails](super::rails) come once both sides are ready.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::net::{self, Shutdown, sockopt};
use ucs::{AsyncContext, Error, HandlerId, Interest, Result, error, lock};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::AsyncEvent;
use super::adapter::Adapter;
use super::address::PortAddress;
use super::ibv::Queues;
use super::probe::Probe;
use super::queue_pair::{QueuePair, Request};
use super::rails::{ANSWER, DIAL, REFUSAL, RailPort, RailSetUp};
use super::receive::{Lease, Receiver};
use super::words::Words;
use crate::inbox::Inbox;
use crate::sys;
use crate::transport::send_timer::{HeldFrames, SendTimer};
use crate::transport::tcp::side::{Caller, read_up_to};

const OFFER: u8 = b'O';
const READY: u8 = b'R';
/// With the count of frames sent. It tells an orderly end from a crash if the process exits at once.
const GOODBYE: u8 = b'G';
/// With the cause in words.
const FAILED: u8 = b'F';

/// The lengths of send queues, which are locked memory. Links that are too many to bring buffers get the short one.
const SEND_QUEUE: i32 = 128;
const SHORT_SEND_QUEUE: i32 = 32;

/// How long a probe may take, if `RUCX_TCP_TIMEOUT` allows: four of the queue pair's tries.
const PROBE_PATIENCE: Duration = Duration::from_secs(4);

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Offer {
    place: PortAddress,
    number: U32,
    first_packet: U32,
    window: U32,
}

const _: () = assert!(size_of::<Offer>() == 47);

/// The part of an interface that the async thread uses too.
pub(super) struct Shared {
    pub adapter: Arc<Adapter>,
    pub queues: Arc<Queues>,
    pub receiver: Arc<Receiver>,
    pub probes: Arc<Words>,
    pub rail_ports: Arc<[RailPort]>,
    pub inbox: Arc<Inbox<AsyncEvent>>,
    /// Keeps the thread running for as long as there is something to deliver.
    pub events: AsyncContext,
    pub timeout: Duration,
}

/// Names a side connection in events, which may come after its queue pair's number was reused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ConnectionName {
    pub queue_pair: u32,
    nonce: u64,
}

pub(super) struct SideConnection {
    shared: Arc<Shared>,
    pub name: ConnectionName,
    window: u32,
    /// Its lock comes before that of `state`.
    pub rails: Arc<RailSetUp>,
    state: Mutex<State>,
}

/// How far the set-up has come. The middle steps have the peer's port and window.
#[derive(Clone, Copy, Default)]
enum SetUp {
    #[default]
    Offering,
    /// Our queue pair is on its way to RTS. A caller's READY may come meanwhile.
    Connecting {
        is_peer_ready: bool,
    },
    Connected(PortAddress, u32),
    Probing(PortAddress, u32),
    Ready,
}

/// A callee's link, of which the interface has not heard yet.
struct Called {
    /// Before the probe, so that the queue pair is gone before the word that it may write.
    line: Connection,
    probe: Probe,
    caller: Caller,
}

#[derive(Default)]
struct State {
    /// Absent once the side connection is cut.
    pair: Option<Arc<QueuePair>>,
    socket: Option<Arc<OwnedFd>>,
    handlers: Vec<HandlerId>,
    set_up: SetUp,
    called: Option<Called>,
    has_ended: bool,
    waiting: Vec<Request>,
    /// The send timer will look at `waiting`.
    is_timed: bool,
    /// Why those requests could not be posted.
    failure: Option<Error>,
    /// The counts in our goodbye and in the peer's.
    goodbye: Option<u64>,
    peers_goodbye: Option<u64>,
    /// What the queue pair still needs of a link whose interface has gone.
    lingering: Option<Box<dyn Send>>,
}

/// A link's hold on its side connection. Dropping it destroys the queue pair, so that the device touches no more
/// memory.
pub(super) struct Connection {
    pub pair: Arc<QueuePair>,
    pub wire: Arc<SideConnection>,
    pub lease: Lease,
    /// The places in its send queue, besides the probe's.
    pub depth: u32,
    /// As far as the owner knows.
    is_ready: bool,
    /// The side connection may have requests that are held back.
    is_holding: bool,
}

fn tell(socket: &OwnedFd, kind: u8, body: &[u8]) {
    let body = &body[..body.len().min(255)];
    // A socket takes so few bytes whole. If it is broken, reading finds that out.
    _ = sys::send(socket, &[&[kind, body.len() as u8], body].concat());
}

/// The peer's async thread always reads, so a timeout means that its host is silent.
fn keep_alive(socket: &OwnedFd, timeout: Duration) -> rustix::io::Result<()> {
    let period = Duration::from_secs((timeout / 4).as_secs().clamp(1, 32_767));
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, period)?;
    sockopt::set_tcp_keepintvl(socket, period)?;
    sockopt::set_tcp_user_timeout(socket, timeout.as_millis() as u32)
}

impl Connection {
    pub fn new(shared: &Arc<Shared>) -> Result<Self> {
        let Shared { adapter, queues, receiver, .. } = &**shared;
        adapter.check_port()?;
        let lease = receiver.lease()?;
        let wanted = if lease.is_backed() { SEND_QUEUE } else { SHORT_SEND_QUEUE };
        let depth = wanted.min(adapter.context.limits.max_qp_wr) as u32;
        let pair = Arc::new(QueuePair::new(queues, &adapter.port, depth, adapter.inline)?);
        let name = ConnectionName { queue_pair: pair.number, nonce: sys::random()? };
        let state = Mutex::new(State { pair: Some(pair.clone()), ..State::default() });
        let (window, rails) = (lease.window().size(), Arc::default());
        let wire = Arc::new(SideConnection { shared: shared.clone(), name, window, rails, state });
        Ok(Self { pair, wire, lease, depth: depth - 1, is_ready: false, is_holding: false })
    }

    /// Takes up a caller. The interface hears of it once the probe has been answered.
    pub fn answer(shared: &Arc<Shared>, caller: Caller) {
        match Self::new(shared).and_then(|line| Ok((line, Probe(shared.probes.take()?)))) {
            Ok((line, probe)) => {
                let (wire, socket) = (line.wire.clone(), caller.socket.clone());
                lock(&wire.state).called = Some(Called { line, probe, caller });
                wire.start(Ok(socket));
            }
            Err(error) => {
                // The caller warns of it.
                tracing::info!("a caller was turned away: {error}");
                tell(&caller.socket, FAILED, error.to_string().as_bytes());
            }
        }
    }

    /// Whether the queue pairs are connected, so that a request goes straight to the device.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        self.is_ready = self.is_ready || lock(&self.wire.state).is_ready_and_posting();
        self.is_ready
    }

    /// Whether the device has every request that this has been given.
    pub fn has_posted_all(&self) -> bool {
        let state = lock(&self.wire.state);
        state.is_ready_and_posting() && state.waiting.is_empty()
    }

    /// Keeps requests for the next [`post`](Self::post). If none comes, the async thread posts them.
    ///
    /// # Safety
    /// As for [`QueuePair::post`].
    #[inline]
    pub unsafe fn hold(&mut self, requests: &mut Vec<Request>, timer: &mut SendTimer) {
        let mut state = lock(&self.wire.state);
        state.waiting.append(requests);
        self.is_holding = true;
        timer.note_use();
        if !std::mem::replace(&mut state.is_timed, true) {
            timer.start(Some(Arc::downgrade(&self.wire) as _));
        }
    }

    /// Posts what is held and then `requests`, or leaves them all to the async thread until the peer is ready. With
    /// `is_awaited`, the last one is signalled.
    ///
    /// # Safety
    /// As for [`QueuePair::post`].
    #[inline]
    pub unsafe fn post(&mut self, requests: &mut Vec<Request>, is_awaited: bool) -> Result<()> {
        if std::mem::take(&mut self.is_holding) || !self.is_ready {
            let mut state = lock(&self.wire.state);
            state.waiting.append(requests);
            let posted = state.post_waiting(is_awaited);
            self.is_ready = state.is_ready_and_posting();
            return posted;
        }
        requests.last_mut().into_iter().for_each(|last| last.signalled |= is_awaited);
        // SAFETY: the caller's promise.
        let posted = unsafe { self.pair.post(requests) };
        requests.clear();
        posted.inspect_err(|error| (lock(&self.wire.state).failure, self.is_ready) = (Some(error.clone()), false))
    }
}

impl State {
    fn is_ready(&self) -> bool {
        matches!(self.set_up, SetUp::Ready)
    }

    fn is_ready_and_posting(&self) -> bool {
        self.is_ready() && self.failure.is_none()
    }

    /// Posts the requests that wait, if the peer is ready. The async thread always says that they are awaited, since
    /// the owner may ask for the last one's completion when it has left.
    fn post_waiting(&mut self, is_awaited: bool) -> Result<()> {
        if let (true, None, Some(pair), Some(last)) =
            (self.is_ready(), &self.failure, &self.pair, self.waiting.last_mut())
        {
            last.signalled |= is_awaited;
            // SAFETY: the promise was made to `Connection::hold` or `Connection::post`, and holds until the side
            // connection is cut.
            self.failure = unsafe { pair.post(&self.waiting) }.err();
            self.waiting.clear();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}

impl HeldFrames for SideConnection {
    fn send_overdue(self: Arc<Self>, _: &AsyncContext) -> bool {
        let mut state = lock(&self.state);
        state.is_timed = false;
        if let Err(error) = state.post_waiting(true) {
            self.shared.inbox.post(AsyncEvent::Gone(self.name, None, error));
        }
        false
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.wire.shared.events.is_inherited() {
            self.wire.cut();
        }
    }
}

impl SideConnection {
    /// Starts on a socket whose greeting is done.
    pub fn start(self: Arc<Self>, socket: Result<Arc<OwnedFd>>) {
        let watched = socket.and_then(|socket| {
            let mut state = lock(&self.state);
            if state.pair.is_none() {
                return Ok(());
            }
            keep_alive(&socket, self.shared.timeout).map_err(|error| Error::system("watching a socket", error))?;
            let (place, number) = (PortAddress::of(&self.shared.adapter), self.name.queue_pair.into());
            let offer = Offer { place, number, first_packet: self.first_packet().into(), window: self.window.into() };
            tell(&socket, OFFER, offer.as_bytes());
            state.socket = Some(socket.clone());
            // The handler may be dropped at once, and what it holds takes the lock.
            drop(state);
            let (wire, mut note) = (self.clone(), Vec::new());
            let handler =
                self.shared.events.add_descriptor(socket.clone(), Interest::Readable, move |events, id| {
                    if let Err(error) = wire.listen(&socket, &mut note) {
                        events.remove(id);
                        wire.end(error);
                    }
                })?;
            lock(&self.state).handlers.push(handler);
            Ok(())
        });
        if let Err(error) = watched {
            self.end(error);
        }
    }

    /// Random, so that packets for an earlier queue pair of the same number are refused.
    fn first_packet(&self) -> u32 {
        self.name.nonce as u32 & 0xFF_FFFF
    }

    fn listen(self: &Arc<Self>, socket: &OwnedFd, note: &mut Vec<u8>) -> Result<()> {
        loop {
            match read_up_to(socket, note, 2).and_then(|()| read_up_to(socket, note, 2 + usize::from(note[1]))) {
                Ok(()) => self.on_note(note[0], &note[2..])?,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    let timeout = self.shared.timeout;
                    return Err(error!(PeerFailed, "its host has not answered for {timeout:?} (RUCX_TCP_TIMEOUT)"));
                }
                Err(_) => return Err(error!(PeerFailed, "its process ended, or it closed the connection by force")),
            }
            note.clear();
        }
    }

    fn on_note(self: &Arc<Self>, kind: u8, body: &[u8]) -> Result<()> {
        let malformed = || error!(Protocol, "the peer sent a malformed or unexpected set-up message");
        let mut state = lock(&self.state);
        // Dropped before the lock, so that a cut leaves the owner with the only handle.
        let pair = state.pair.clone().ok_or_else(malformed)?;
        match (kind, state.set_up) {
            (OFFER, SetUp::Offering) => {
                let (Offer { place, number, first_packet, window }, _) =
                    Offer::read_from_prefix(body).map_err(|_| malformed())?;
                state.set_up = SetUp::Connecting { is_peer_ready: false };
                drop(state);
                let (wire, first) = (self.clone(), [self.first_packet(), first_packet.get()]);
                let report = move |result: Result<()>| {
                    if let Err(error) = result.and_then(|()| wire.on_connected(place, window.get())) {
                        wire.fail(error!(Unreachable, "{}", error.cause()));
                    }
                };
                self.shared.adapter.connect(pair, place.path, number.get(), first, report);
            }
            (READY, SetUp::Connecting { is_peer_ready: false }) if state.called.is_some() => {
                state.set_up = SetUp::Connecting { is_peer_ready: true };
            }
            (READY, SetUp::Connected(place, window)) => self.on_peer_ready(&mut state, place, window)?,
            (GOODBYE, SetUp::Ready) => {
                state.peers_goodbye = Some(U64::read_from_prefix(body).map_err(|_| malformed())?.0.get());
                if state.lingering.is_some() {
                    return Err(ucs::ErrorKind::PeerClosed.into());
                }
            }
            (DIAL | ANSWER | REFUSAL, SetUp::Ready) => {
                drop((pair, state));
                self.on_rail_note(kind, body)?;
            }
            (FAILED, _) => {
                return Err(error!(PeerFailed, "the peer reports {:?}", String::from_utf8_lossy(body)));
            }
            (OFFER | READY | GOODBYE | DIAL | ANSWER | REFUSAL, _) => return Err(malformed()),
            _ => {}
        }
        Ok(())
    }

    fn on_rail_note(self: &Arc<Self>, kind: u8, body: &[u8]) -> Result<()> {
        let wire = self.clone();
        if kind == DIAL {
            return self.rails.on_dial(&self.shared.rail_ports, body, move |kind, body| wire.tell(kind, body));
        }
        self.rails
            .on_answer(kind, body, move |answer| wire.shared.inbox.post(AsyncEvent::RailAnswered(wire.name, answer)))
    }

    /// Sends a note, unless the side connection is cut.
    pub fn tell(&self, kind: u8, body: &[u8]) {
        lock(&self.state).socket.iter().for_each(|socket| tell(socket, kind, body));
    }

    fn on_connected(self: &Arc<Self>, place: PortAddress, window: u32) -> Result<()> {
        let state = &mut *lock(&self.state);
        let (SetUp::Connecting { is_peer_ready }, Some(socket), false) = (state.set_up, &state.socket, state.has_ended)
        else {
            return Ok(());
        };
        state.set_up = SetUp::Connected(place, window);
        if state.called.is_none() {
            tell(socket, READY, &[]);
        }
        if is_peer_ready { self.on_peer_ready(state, place, window) } else { Ok(()) }
    }

    fn on_peer_ready(self: &Arc<Self>, state: &mut State, place: PortAddress, window: u32) -> Result<()> {
        let (Some(called), Some(pair)) = (&state.called, &state.pair) else { return self.begin_posting(state, window) };
        // SAFETY: `Called` drops its line first, which cuts the side connection and so destroys the queue pair.
        unsafe { called.probe.start(pair, place.flush_target()) }?;
        state.set_up = SetUp::Probing(place, window);
        self.await_probe(Instant::now());
        Ok(())
    }

    fn begin_posting(&self, state: &mut State, window: u32) -> Result<()> {
        if state.has_ended {
            return Ok(());
        }
        state.set_up = SetUp::Ready;
        state.post_waiting(true)?;
        if let (Some(socket), Some(frames)) = (&state.socket, state.goodbye) {
            tell(socket, GOODBYE, &frames.to_le_bytes());
        }
        self.shared.inbox.post(AsyncEvent::Ready(self.name, window));
        Ok(())
    }

    /// Looks at the probe soon, and then ever less often.
    fn await_probe(self: &Arc<Self>, since: Instant) {
        let (wire, delay) = (self.clone(), (since.elapsed() / 4).min(PROBE_PATIENCE / 32));
        self.shared.events.after(delay, move |_| {
            if let Err(error) = wire.review_probe(since) {
                wire.fail(error);
            }
        });
    }

    fn review_probe(self: &Arc<Self>, since: Instant) -> Result<()> {
        let patience = PROBE_PATIENCE.min(self.shared.timeout);
        let (is_late, mut state) = (since.elapsed() > patience, lock(&self.state));
        let (SetUp::Probing(place, window), false) = (state.set_up, state.has_ended) else { return Ok(()) };
        let Some(Called { line, caller, .. }) = state.called.take_if(|called| called.probe.is_answered()) else {
            if is_late {
                let name = &self.shared.adapter.port.name;
                return Err(error!(
                    Unreachable,
                    "no packet has got through between {name} and its caller in {patience:?}"
                ));
            }
            self.await_probe(since);
            return Ok(());
        };
        // Before READY, so before the first frame; and under the lock, so that the owner cannot cut in between.
        if let Err(unheard) = self.shared.inbox.try_post(AsyncEvent::Called(line, place, caller)) {
            // Dropping the line takes the lock.
            drop((state, unheard));
            return Ok(());
        }
        let Some(socket) = &state.socket else { return Ok(()) };
        tell(socket, READY, &[]);
        self.begin_posting(&mut state, window)
    }

    /// Ends it, and tells the peer why.
    fn fail(&self, error: Error) {
        self.report(&error);
        self.end(error);
    }

    /// Ends the set-up unless it is over, and tells whether it has. Then no request has been posted, and none will be.
    pub fn abandon_set_up(&self) -> bool {
        let mut state = lock(&self.state);
        state.has_ended |= !state.is_ready();
        !state.is_ready()
    }

    fn end(&self, error: Error) {
        let mut state = lock(&self.state);
        state.has_ended = true;
        let (goodbye, held) = (state.peers_goodbye, (state.lingering.take(), state.called.take()));
        drop(state);
        drop(held);
        self.shared.inbox.post(AsyncEvent::Gone(self.name, goodbye, error));
    }

    /// Whether the peer is still there, as far as the async thread knows.
    pub fn is_open(&self) -> bool {
        !lock(&self.state).has_ended
    }

    pub fn has_queue_pair(&self) -> bool {
        lock(&self.state).pair.is_some()
    }

    /// Stops all the queue pairs by which the peer reaches our memory before it returns, and has the link ended.
    pub fn halt(&self, error: Error) {
        lock(&self.state).pair.iter().for_each(|pair| pair.halt());
        self.rails.halt();
        self.fail(error);
    }

    pub fn say_goodbye(&self, frames: u64) {
        let mut state = lock(&self.state);
        state.goodbye = Some(frames);
        state
            .socket
            .iter()
            .filter(|_| state.is_ready())
            .for_each(|socket| tell(socket, GOODBYE, &frames.to_le_bytes()));
    }

    pub fn report(&self, error: &Error) {
        let words =
            if error.kind() == ucs::ErrorKind::Unreachable { error.cause().to_owned() } else { error.to_string() };
        self.tell(FAILED, words.as_bytes());
    }

    /// Keeps a closed link, which holds this side connection's [`Connection`], until the peer has left or the time is
    /// up.
    pub fn linger(self: &Arc<Self>, lingering: Box<dyn Send>) {
        let mut state = lock(&self.state);
        if !state.has_ended && state.peers_goodbye.is_none() {
            let wire = self.clone();
            state.handlers.push(self.shared.events.after(self.shared.timeout, move |_| wire.cut()));
            state.lingering = Some(lingering);
        }
    }

    fn cut(&self) {
        self.rails.halt();
        let state = std::mem::take(&mut *lock(&self.state));
        // Closing would not do: a forked child may hold the descriptor too.
        state.socket.iter().for_each(|socket| _ = net::shutdown(socket, Shutdown::Both));
        state.handlers.iter().for_each(|&handler| _ = self.shared.events.remove(handler));
    }

    /// Lets go of the socket in a forked child, where the handler that holds it is never dropped, so that
    /// the parent's death is still noticed. `stand_in` takes over its number.
    pub fn disown(&self, stand_in: BorrowedFd<'_>) {
        if let Some(socket) = self.state.try_lock().ok().and_then(|mut state| state.socket.take()) {
            // SAFETY: the number stays open, and nothing uses it in this process.
            unsafe { libc::dup3(stand_in.as_raw_fd(), socket.as_raw_fd(), libc::O_CLOEXEC) };
        }
    }
}
