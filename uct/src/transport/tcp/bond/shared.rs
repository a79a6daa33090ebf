//! What a bond's owner shares with the async thread, which keeps the bond going whether or not the owner makes calls.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use ucs::{AsyncContext, Error, ErrorKind, HandlerId, Interest, Result, View, fork, lock};

use super::super::plan::{Pairing, Way};
use super::path::{self, Ends, Pipe};
use super::rails::Medium;
use super::record::TCP_ROUTE;
use super::state::{Chores, State};
use super::terms::Terms;
use crate::fields;
use crate::transport::Payload;
use crate::transport::send_timer::HeldFrames;

/// How often a closed bond checks whether its last bytes have been delivered.
const LINGER_PERIOD: Duration = Duration::from_millis(10);
/// The least time that a first handshake gets. A crowded callee takes a while.
const FIRST_PATIENCE: Duration = Duration::from_secs(4);

/// What a listener's caller may connect before it is accepted.
const PATHS_OF_A_STRANGER: usize = 2;

/// A new path, with its ends, the way to make another like it, and whether the peer takes bonds.
pub(crate) type Connected = (Arc<dyn Pipe>, Ends, Way, bool);

/// Gives the rails to a peer's host and packed route, if that can be reached.
pub(in crate::transport::tcp) type Pair = Arc<dyn Fn(&[u8]) -> Option<Vec<Pairing>> + Send + Sync>;

/// Makes a bond's sockets.
pub(crate) trait Dialler: Send + Sync {
    /// Connects by one of `ways`, or with `None` makes the first connection. `report` may be called before it returns.
    fn dial(&self, ways: Option<Vec<Way>>, patience: Duration, report: Box<dyn FnOnce(Result<Connected>) + Send>);

    /// Gives the first connection up, unless the callee may have taken it. It must not be called from a `report`.
    fn withdraw(&self);
}

pub(crate) struct Bond {
    state: Mutex<State>,
    terms: Terms,
    is_caller: bool,
    /// A callee has one once it knows its caller's addresses.
    dialler: OnceLock<Box<dyn Dialler>>,
    /// Tells the owner to look, once there is one.
    notify: OnceLock<Box<dyn Fn() + Send + Sync>>,
    pair: OnceLock<Pair>,
    /// A callee has one once it is accepted.
    ticker: OnceLock<HandlerId>,
    events: AsyncContext,
}

/// The bonds of this process, by key. A further path may come to any of its ports.
fn listed<T>(action: impl FnOnce(&mut BTreeMap<[u64; 2], Weak<Bond>>) -> T) -> T {
    static BONDS: Mutex<BTreeMap<[u64; 2], Weak<Bond>>> = Mutex::new(BTreeMap::new());
    fork::excluded(|| action(&mut lock(&BONDS)))
}

pub(in crate::transport::tcp) fn is_known(key: [u64; 2]) -> bool {
    listed(|bonds| bonds.contains_key(&key))
}

/// Gives a socket to the bond that has this key, and tells whether there is one.
pub(crate) fn join(key: [u64; 2], pipe: Arc<dyn Pipe>, ends: Ends) -> bool {
    let Some(bond) = listed(|bonds| bonds.get(&key).cloned()).and_then(|bond| bond.upgrade()) else { return false };
    bond.with(|state| {
        if bond.ticker.get().is_some() || state.additions() < PATHS_OF_A_STRANGER {
            state.add_socket(pipe, Medium::Sockets(ends, Vec::new()), Instant::now());
        }
    });
    true
}

/// The owner's hold on a bond. Dropping it ends the bond by force.
pub(crate) struct Handle {
    bond: Arc<Bond>,
    is_closed: bool,
}

impl Handle {
    fn new(events: &AsyncContext, terms: Terms, is_caller: bool) -> Self {
        let state = Mutex::new(State::new(terms, is_caller, Instant::now()));
        let (dialler, notify, pair, ticker) = Default::default();
        let bond = Arc::new(Bond { state, terms, is_caller, dialler, notify, pair, ticker, events: events.clone() });
        listed(|bonds| bonds.insert(terms.key_at(is_caller), Arc::downgrade(&bond)));
        Self { bond, is_closed: false }
    }

    /// Begins a bond over these rails.
    pub fn call(events: &AsyncContext, terms: Terms, rails: Vec<Pairing>, dialler: Box<dyn Dialler>) -> Self {
        let handle = Self::new(events, terms, true);
        handle.set_dialler(dialler);
        handle.with(|state| state.plan(|known| known.add_pairings(rails)));
        handle.open(Instant::now() + terms.timeout);
        handle
    }

    /// Takes a caller's first socket. If its word of that was lost, it comes again, and gives no second bond.
    pub fn answer(events: &AsyncContext, terms: Terms, pipe: Arc<dyn Pipe>, ends: Ends) -> Option<Self> {
        let handle = (!is_known(terms.key)).then(|| Self::new(events, terms, false));
        join(terms.key, pipe, ends);
        handle
    }

    /// Ends the bond in good order, with an empty frame that has the id `last`. The async thread delivers what is left,
    /// and tells `on_written` whether the bytes before that frame have reached the kernel.
    pub fn close(mut self, last: u8, on_written: impl FnOnce(Result<()>) + Send + 'static) {
        self.is_closed = true;
        let (bond, mut on_written, mut moved) = (self.bond.clone(), Some(on_written), None);
        let is_stranger = !bond.is_caller && bond.ticker.get().is_none();
        if is_stranger {
            bond.with(State::decline);
        }
        let length = bond.with(|state| state.length());
        let mut step = move |state: &mut State| {
            if state.length() == length && state.has_room(super::super::frame::HEADER) {
                _ = state.append(last, &[], Payload::Bytes(View::EMPTY));
                state.await_delivery(true);
            }
            state.unblock();
            state.pump(None);
            let now = Instant::now();
            let (marks, since) =
                moved.take().filter(|(marks, _)| *marks == state.marks()).unwrap_or((state.marks(), now));
            moved = Some((marks, since));
            let is_written = state.is_established() && state.written() >= length;
            if (state.length() > length && state.is_delivered()) || now - since > bond.terms.timeout {
                state.finish(ErrorKind::Cancelled.into());
            }
            if let Some(report) = on_written.take_if(|_| is_written || state.end().is_some()) {
                report(if is_written { Ok(()) } else { Err(ErrorKind::Cancelled.into()) });
            }
            state.end().is_some()
        };
        if !self.with(&mut step) {
            let bond = self.bond.clone();
            if !is_stranger {
                bond.start();
            }
            self.events.add_timer(LINGER_PERIOD, move |events, id| {
                bond.with(|state| state.read(true));
                if bond.with(&mut step) {
                    events.remove(id);
                }
            });
        }
    }
}

impl Deref for Handle {
    type Target = Arc<Bond>;

    #[inline]
    fn deref(&self) -> &Arc<Bond> {
        &self.bond
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.is_closed && !self.events.is_inherited() {
            self.with(|state| state.finish(ErrorKind::Cancelled.into()));
        }
    }
}

impl Bond {
    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    pub fn is_caller(&self) -> bool {
        self.is_caller
    }

    pub fn set_dialler(&self, dialler: Box<dyn Dialler>) {
        _ = self.dialler.set(dialler);
    }

    /// Whether it is accepted, and its caller has RDMA devices.
    pub fn wants_devices(&self) -> bool {
        self.terms.has_devices && !self.is_caller()
    }

    pub(super) fn set_owner(&self, notify: impl Fn() + Send + Sync + 'static, pair: Pair) {
        _ = self.notify.set(Box::new(notify));
        _ = self.pair.set(pair);
    }

    /// Learns the rails of sockets from the peer's frame of routes.
    pub(super) fn plan_sockets(self: &Arc<Self>, routes: &[u8]) {
        let route = fields::split(routes).unwrap_or_default().into_iter().find(|&(kind, _)| kind == TCP_ROUTE);
        let pairings = route.zip(self.pair.get()).and_then(|((_, route), pair)| pair(route)).unwrap_or_default();
        self.with(|state| {
            state
                .plan(|rails| if self.is_caller { rails.add_pairings(pairings) } else { rails.add_ways_back(pairings) })
        });
    }

    /// Has the async thread look after it. Until then nothing of its caller's is read.
    pub fn start(self: &Arc<Self>) {
        let bond = self.clone();
        let tick = move |events: &AsyncContext, id| {
            if bond.in_background(|state| state.tick(Instant::now())) {
                events.remove(id);
            } else if let Some(routes) = bond.pair.get().and_then(|_| bond.with(State::peek_routes)) {
                // The owner may make no call before a rail fails.
                bond.plan_sockets(&routes);
            }
        };
        self.ticker.get_or_init(|| self.events.add_timer(self.terms.tick(), tick));
    }

    /// Runs `action` under the lock, and then does what that has left.
    #[inline]
    pub(super) fn with<T>(self: &Arc<Self>, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let (result, chores) = (action(&mut state), state.take_chores());
        drop(state);
        chores.into_iter().for_each(|chores| self.do_chores(chores));
        result
    }

    #[cold]
    fn do_chores(self: &Arc<Self>, Chores { stale_watchers, ended, should_dial, has_news, has_ended }: Chores) {
        stale_watchers.into_iter().for_each(|watcher| _ = self.events.remove(watcher));
        if has_ended {
            self.ticker.get().map(|&ticker| self.events.remove(ticker));
            let is_ours = |bond: &Weak<Bond>| bond.as_ptr() == Arc::as_ptr(self);
            let key = self.terms.key_at(self.is_caller);
            listed(|bonds| bonds.get(&key).is_some_and(is_ours).then(|| bonds.remove(&key)));
            if self.is_caller && !lock(&self.state).is_established() {
                let bond = self.clone();
                self.events.after(Duration::ZERO, move |_| {
                    bond.dialler.get().into_iter().for_each(|dialler| dialler.withdraw())
                });
            }
        }
        ended.into_iter().for_each(|pipe| self.await_peers_close(pipe));
        if should_dial {
            let due = lock(&self.state).take_due(true, Instant::now());
            for (rail, medium) in due {
                let bond = self.clone();
                self.events.after(Duration::ZERO, move |_| bond.dial(rail, medium));
            }
        }
        self.notify.get().filter(|_| has_news).into_iter().for_each(|notify| notify());
    }

    /// Keeps a socket until the peer has closed it too. Input to a closed socket is answered by a reset, on which a
    /// forwarder would drop what it still holds.
    fn await_peers_close(&self, pipe: Arc<dyn Pipe>) {
        let read = pipe.clone();
        let discard = move |events: &AsyncContext, id| _ = path::discard_input(&*read) && events.remove(id);
        if let Ok(watcher) = self.events.add_descriptor(pipe, Interest::Readable, discard) {
            self.events.after(FIRST_PATIENCE.min(self.terms.stall), move |events| _ = events.remove(watcher));
        }
    }

    /// [`with`](Self::with), on the async thread, which goes on to wait for room. Tells whether the bond has ended.
    fn in_background(self: &Arc<Self>, action: impl FnOnce(&mut State)) -> bool {
        self.with(|state| {
            let before = state.marks();
            action(state);
            if state.marks() != before {
                state.note_news();
            }
            if state.has_unsent() {
                for socket in state.sockets().filter(|socket| socket.is_blocked() && socket.watcher.is_none()) {
                    let bond = Arc::downgrade(self);
                    let on_room = move |_: &AsyncContext, _| _ = bond.upgrade().map(|bond| bond.push());
                    // If that fails, the next tick writes.
                    socket.watcher =
                        self.events.add_descriptor(socket.pipe().clone(), Interest::Writable, on_room).ok();
                }
            } else {
                state.end_watchers();
            }
            state.end().is_some()
        })
    }

    fn push(self: &Arc<Self>) {
        self.in_background(|state| {
            state.unblock();
            state.pump(None);
        });
    }

    fn add_dialled(self: &Arc<Self>, pipe: Arc<dyn Pipe>, medium: Medium) {
        self.in_background(|state| state.add_socket(pipe, medium, Instant::now()));
    }

    /// Makes the first connection. With failover, a handshake whose rail goes silent is begun anew.
    fn open(self: &Arc<Self>, deadline: Instant) {
        let (bond, began) = (self.clone(), Instant::now());
        let left = deadline.saturating_duration_since(began);
        let patience = if self.terms.fails_over { left.min(FIRST_PATIENCE.max(self.terms.stall)) } else { left };
        let report = move |result: Result<Connected>| match result {
            Ok((pipe, ends, way, takes_bonds)) => {
                if !takes_bonds {
                    bond.with(State::make_plain);
                }
                bond.start();
                bond.add_dialled(pipe, Medium::Sockets(ends, vec![way]));
            }
            Err(_) if patience < left && began.elapsed() >= patience && bond.with(|state| state.end().is_none()) => {
                bond.open(deadline)
            }
            Err(error) => bond.with(|state| state.finish(error)),
        };
        if let Some(dialler) = self.dialler.get() {
            dialler.dial(None, patience, Box::new(report));
        }
    }

    fn dial(self: &Arc<Self>, rail: usize, medium: Medium) {
        let (Some(dialler), Medium::Sockets(_, ways)) = (self.dialler.get(), medium.clone()) else { return };
        let (bond, began, patience) = (self.clone(), Instant::now(), self.terms.stall.min(FIRST_PATIENCE));
        let report = move |result: Result<Connected>| match result {
            Ok((pipe, ..)) => bond.add_dialled(pipe, medium),
            Err(error) => {
                let was_refused = began.elapsed() < patience && is_refusal(&error);
                bond.with(|state| state.on_missed(rail, &error, was_refused, Instant::now()));
            }
        };
        dialler.dial(Some(ways), patience, Box::new(report));
    }
}

/// Whether an attempt that did not run out of time found a closed port, or someone who does not know the bond.
fn is_refusal(error: &Error) -> bool {
    error.kind() == ErrorKind::Unreachable && matches!(error.errno(), None | Some(libc::ECONNREFUSED))
}

impl HeldFrames for Bond {
    fn send_overdue(self: Arc<Self>, _: &AsyncContext) -> bool {
        self.with(|state| state.set_scheduled(false));
        self.push();
        false
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};
    use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
    use std::os::unix::net::UnixStream;

    use zerocopy::IntoBytes;

    use super::super::super::frame::REJECTED;
    use super::super::record::Header;
    use super::*;
    use crate::greeting::Opening;

    const ENDS: Ends =
        (std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST));

    fn terms() -> Terms {
        Terms::propose(&Default::default(), true, false).unwrap()
    }

    #[test]
    fn a_rejected_caller_is_not_read_gets_no_more_paths_and_is_not_waited_for() {
        let (events, terms) = (AsyncContext::polled().unwrap(), terms());
        let (near, mut fars): (Vec<_>, Vec<_>) = (0..3).map(|_| UnixStream::pair().unwrap()).unzip();
        let mut pipes = near.into_iter().map(|near| Arc::new(OwnedFd::from(near)));
        let handle = Handle::answer(&events, terms, pipes.next().unwrap(), ENDS).unwrap();
        let bond = Arc::clone(&handle);
        handle.close(REJECTED, drop);
        let before = bond.with(|state| state.marks());
        fars[0].write_all(&[Header::new(0, 0, &(0..8), 0).as_bytes(), &[0; 8]].concat()).unwrap();
        let poll = || while events.poll(Some(LINGER_PERIOD)).unwrap() == 0 {};
        poll();
        assert!(bond.with(|state| state.marks()) == before, "its slice was kept");
        pipes.for_each(|pipe| assert!(join(terms.key, pipe, ENDS)));
        assert_eq!(bond.with(|state| state.additions()), PATHS_OF_A_STRANGER);
        drop(fars);
        poll();
        assert!(!is_known(terms.key) && Arc::strong_count(&bond) == 1, "it outlives its paths");
    }

    #[test]
    fn a_caller_cannot_ask_for_a_shorter_stall_than_the_setting_allows() {
        let opening = Opening { stall: Duration::from_millis(10), ..terms().opening() };
        assert_eq!(Terms::accept(&Default::default(), opening).stall, Duration::from_millis(100));
    }

    /// A socket whose silence the test sets.
    struct Muted(OwnedFd, Mutex<Duration>);

    impl AsFd for Muted {
        fn as_fd(&self) -> BorrowedFd<'_> {
            self.0.as_fd()
        }
    }

    impl Pipe for Muted {
        fn send(&self, parts: [View<'_>; 3]) -> io::Result<usize> {
            self.0.send(parts)
        }

        fn silence(&self) -> Duration {
            *lock(&self.1)
        }

        fn is_delivered(&self) -> bool {
            true
        }

        fn close(&self, _orderly: bool) {}
    }

    #[test]
    fn a_path_is_lost_within_a_stall_but_only_if_two_ticks_in_a_row_find_it_silent() {
        let ((near, _far), start) = (UnixStream::pair().unwrap(), Instant::now());
        let (mut state, pipe) = (State::new(terms(), false, start), Arc::new(Muted(near.into(), Mutex::default())));
        state.add_socket(pipe.clone(), Medium::Sockets(ENDS, Vec::new()), start);
        // The time of each tick, and the silence that it finds, in milliseconds.
        let ticks = [(0, 1200), (125, 0), (374, 1200), (375, 1201), (500, 0), (1375, 800), (1500, 925)];
        let paths = ticks.map(|(time, silence)| {
            *lock(&pipe.1) = Duration::from_millis(silence);
            state.tick(start + Duration::from_millis(time));
            state.sockets().count()
        });
        assert_eq!(paths, [1, 1, 1, 1, 1, 1, 0]);
    }

    #[test]
    fn only_the_whole_key_of_a_living_bond_admits_a_path() {
        let (events, terms) =
            (AsyncContext::polled().unwrap(), Terms::propose(&Default::default(), true, false).unwrap());
        let pipe = || Arc::new(OwnedFd::from(UnixStream::pair().unwrap().0));
        let (ends, [id, secret]) = (([127, 0, 0, 1].into(), [127, 0, 0, 1].into()), terms.key);
        let bond = Handle::answer(&events, terms, pipe(), ends).unwrap();
        assert!(Handle::answer(&events, terms, pipe(), ends).is_none(), "a repeated opening makes a second bond");
        assert_eq!(
            [[id, secret], [id, secret ^ 1], [id ^ 1, secret]].map(|key| join(key, pipe(), ends)),
            [true, false, false]
        );
        drop(bond);
        assert!(!is_known([id, secret]));
    }
}
