//! All of a bond that is under its lock. It takes each event to the parts that it concerns.

use std::sync::Arc;
use std::time::Instant;

use ucs::{Error, ErrorKind, HandlerId, Result, error};

use super::incoming::Reader;
use super::path::{self, Broken, Carrier, DeviceLink, Devices, Path, Pipe, Socket};
use super::rails::{Medium, Rails, SPARE};
use super::record::{END, HURRY, Header, Heard, ROUTES};
use super::recovery::Recovery;
use super::splice::Splicer;
use super::streams::Streams;
use super::striping::{Paths, Source, WriteFailed};
use super::terms::Terms;
use crate::limits;
use crate::transport::Payload;

/// The slices that a socket's kernel buffer takes beyond what is on the wire. More would let a slow rail hoard them.
const UNSENT_SLICES: u64 = 1;

/// What the owner acts on. The async thread tells it when this has changed.
#[derive(PartialEq)]
pub(super) struct Marks([u64; 3]);

/// What its sockets carry.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Records,
    /// The callee takes no bonds, so the one socket carries the streams themselves.
    Plain,
    /// It was closed and never accepted. What comes is dropped, and no new path is waited for.
    Declined,
}

pub(super) struct State {
    terms: Terms,
    mode: Mode,
    is_caller: bool,
    streams: Streams,
    paths: Paths,
    recovery: Recovery,
    /// Why nothing more is sent or read.
    end: Option<Error>,
    peer_has_ended: bool,
    /// The async thread has taken the peer's routes.
    has_peeked: bool,
    /// The send timer will look at it.
    is_scheduled: bool,
    ticks: u32,
    chores: Chores,
}

/// What is to be done once the lock is free.
#[derive(Default)]
pub(super) struct Chores {
    /// Waits for room, which are to end.
    pub stale_watchers: Vec<HandlerId>,
    /// Sockets to keep until the peer has closed them.
    pub ended: Vec<Arc<dyn Pipe>>,
    /// Rails may be due.
    pub should_dial: bool,
    /// The owner must look.
    pub has_news: bool,
    pub has_ended: bool,
}

impl State {
    pub fn new(terms: Terms, is_caller: bool, now: Instant) -> Self {
        Self {
            terms,
            mode: Mode::Records,
            is_caller,
            streams: Streams::default(),
            paths: Paths::default(),
            recovery: Recovery::new(terms, is_caller, now),
            end: None,
            peer_has_ended: false,
            has_peeked: false,
            is_scheduled: false,
            ticks: 0,
            chores: Chores::default(),
        }
    }

    pub fn end(&self) -> Option<&Error> {
        self.end.as_ref()
    }

    pub fn is_established(&self) -> bool {
        self.additions() > 0
    }

    pub fn additions(&self) -> usize {
        self.recovery.additions()
    }

    /// Makes it a plain link, before it has a path.
    pub fn make_plain(&mut self) {
        self.mode = Mode::Plain;
    }

    pub fn set_splicer(&mut self, splicer: Arc<Splicer>) {
        self.paths.set_splicer(splicer);
    }

    /// Notes that it will never be accepted.
    pub fn decline(&mut self) {
        self.mode = Mode::Declined;
        if self.paths.is_empty() {
            self.finish(ErrorKind::Cancelled.into());
        }
    }

    pub fn rails(&self) -> &Rails {
        self.recovery.rails()
    }

    /// Changes its rails.
    pub fn plan(&mut self, change: impl FnOnce(&mut Rails)) {
        change(self.recovery.rails_mut());
        self.paths.sort(self.recovery.rails());
        self.chores.should_dial = true;
    }

    pub fn sockets(&mut self) -> impl Iterator<Item = &mut Socket> {
        self.paths.sockets()
    }

    pub fn is_in_doubt(&self, rail: usize) -> bool {
        self.paths.iter().any(|path| path.rail == rail && path.is_in_doubt())
    }

    pub fn marks(&self) -> Marks {
        Marks([self.written(), self.streams.outgoing.consumed(), self.streams.incoming.received()])
    }

    pub fn note_news(&mut self) {
        self.chores.has_news = true;
    }

    #[inline]
    pub fn take_chores(&mut self) -> Option<Chores> {
        let Chores { should_dial, has_news, stale_watchers, .. } = &self.chores;
        (*should_dial || *has_news || !stale_watchers.is_empty())
            .then(|| Chores { has_ended: self.end.is_some(), ..std::mem::take(&mut self.chores) })
    }
}

/// Sending.
impl State {
    /// Whether a frame of `len` bytes may be added.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        let kept = self.length() - self.streams.outgoing.consumed();
        (!self.is_backed_up() || self.may_gather()) && kept + len as u64 <= self.terms.window && self.end.is_none()
    }

    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.streams.outgoing.backlog() >= self.terms.slice
    }

    /// Whether long frames may wait for more. Several paths would get short slices of them anyway.
    #[inline]
    pub fn may_gather(&self) -> bool {
        self.streams.outgoing.backlog() < self.terms.burst()
            && self.mode == Mode::Records
            && self.paths.is_one_free_socket()
    }

    /// Adds a frame, and gives the length of the stream with it.
    #[inline]
    pub fn append(&mut self, id: u8, header: &[u8], payload: Payload<'_>) -> Result<u64> {
        let width = self.terms.widths[usize::from(id >= limits::AM_IDS)];
        self.streams.outgoing.append(id, header, payload, width)?;
        if self.is_backed_up() && width > 1 {
            self.chores.should_dial |= self.recovery.widen();
        }
        Ok(self.length())
    }

    #[inline]
    pub fn length(&self) -> u64 {
        self.streams.outgoing.end()
    }

    /// The offset up to which the stream is in the kernel or a device.
    pub fn written(&self) -> u64 {
        self.paths.written(&self.streams.outgoing)
    }

    /// Whether anything waits for room on a path.
    pub fn has_unsent(&mut self) -> bool {
        let waits = self.streams.outgoing.waiting().is_some() || self.streams.is_report_due(&self.terms);
        self.end.is_none() && (waits || self.paths.is_writing())
    }

    /// Whether the peer's host has the whole stream.
    pub fn is_delivered(&self) -> bool {
        let (consumed, is_plain) = (self.streams.outgoing.consumed(), self.mode == Mode::Plain);
        // With no path left, only the peer's own word counts.
        if self.paths.is_empty() && (is_plain || consumed < self.length()) {
            return false;
        }
        let has_delivered = |path: &Path| {
            !(is_plain || path.has_unconsumed(consumed))
                || matches!(&path.carrier, Carrier::Socket(socket) if socket.pipe().is_delivered())
        };
        self.is_established() && self.written() == self.length() && self.paths.iter().all(has_delivered)
    }

    /// Begins or ends a wait for [delivery](Self::is_delivered).
    pub fn await_delivery(&mut self, waits: bool) {
        self.paths.avoid_devices(waits, &mut self.streams.outgoing);
        if waits {
            self.pump(None);
            self.tell_sockets(HURRY, |_| true);
        }
    }

    /// Notes whether the send timer will look at the bond, and tells whether it would before.
    #[inline]
    pub fn set_scheduled(&mut self, is_scheduled: bool) -> bool {
        std::mem::replace(&mut self.is_scheduled, is_scheduled)
    }

    /// Notes that the sockets may have room.
    pub fn unblock(&mut self) {
        self.sockets().for_each(Socket::unblock);
    }

    /// Takes the waits for room from the async thread.
    pub fn end_watchers(&mut self) {
        self.chores.stale_watchers.extend(self.paths.sockets().filter_map(|socket| socket.watcher.take()));
    }

    /// Lets the paths write, and gives up one that fails. Tells whether none did.
    #[inline]
    fn write(&mut self, action: impl FnOnce(&mut Paths, &mut Source<'_>) -> Result<(), WriteFailed>) -> bool {
        let source = &mut Source { streams: &mut self.streams, rails: self.recovery.rails_mut(), terms: &self.terms };
        let Err(WriteFailed(index, error)) = action(&mut self.paths, source) else { return true };
        self.lose(index, error!(PeerFailed, "{error}"));
        false
    }

    /// Sends all that the paths have room for.
    pub fn pump(&mut self, mut devices: Devices<'_, '_>) {
        let mut pump = |paths: &mut Paths, source: &mut Source<'_>| {
            paths.pump(source, devices.as_deref_mut())?;
            if source.streams.is_report_due(source.terms) {
                paths.report(source, devices.as_deref_mut())
            } else {
                Ok(())
            }
        };
        while !self.write(&mut pump) {}
        if self.mode == Mode::Plain && self.end.is_none() {
            // Nothing is ever sent again.
            _ = self.streams.outgoing.on_consumed(self.written());
        }
    }

    /// Sends an empty record on each socket that is `chosen` and has room.
    fn tell_sockets(&mut self, flags: u8, mut chosen: impl FnMut(&mut Socket) -> bool) {
        for index in (0..self.paths.len()).rev() {
            if self.paths.socket(index).is_some_and(|(socket, _)| chosen(socket)) {
                self.write(|paths, source| paths.send(index, flags, 0..0, source, None).map(drop));
            }
        }
    }
}

/// Receiving.
impl State {
    /// See [`Incoming::refresh`](super::incoming::Incoming::refresh).
    pub fn refresh(&mut self, reader: &mut Reader) -> bool {
        self.streams.incoming.refresh(reader)
    }

    /// Gives the bytes of the peer's frame of routes once, if the owner has not got past it.
    pub fn peek_routes(&mut self) -> Option<Vec<u8>> {
        (!self.has_peeked).then(|| self.streams.incoming.peek_first(ROUTES))?.inspect(|_| self.has_peeked = true)
    }

    /// Reads a record's worth from each socket, or with `all` until they are empty. Tells whether more may be waiting.
    pub fn read(&mut self, all: bool) -> bool {
        let mut has_more = false;
        for index in (0..self.paths.len()).rev() {
            match self.read_socket(index, all) {
                Ok(more) => has_more |= more,
                Err(Broken::Lost(error)) => self.lose(index, error),
                Err(Broken::Violation(error)) => self.finish(error),
            }
        }
        self.settle();
        has_more
    }

    fn read_socket(&mut self, index: usize, all: bool) -> Result<bool, Broken> {
        // Empty records have no window to bound them.
        for _ in 0..if all { 4096 } else { 2 } {
            let (Streams { incoming, outgoing, .. }, window) = (&mut self.streams, self.terms.window);
            let Some((socket, rail)) = self.paths.socket(index) else { return Ok(false) };
            match self.mode {
                Mode::Records => {}
                Mode::Plain => match socket.read_plain(incoming, window)? {
                    0 => return Ok(false),
                    count => {
                        self.recovery.rails_mut()[rail].count_received(count);
                        if all { continue } else { return Ok(true) }
                    }
                },
                Mode::Declined if path::discard_input(&**socket.pipe()) => {
                    return Err(Broken::Lost(ErrorKind::Cancelled.into()));
                }
                Mode::Declined => return Ok(false),
            }
            let mut heard = None;
            let has_read = socket.read(incoming, |incoming, header| {
                heard = Some(Heard::add(heard, header));
                incoming.admit(&header.slice(), window).and_then(|()| outgoing.on_consumed(header.consumed.get()))
            })?;
            let is_in_slice = socket.is_in_slice();
            heard.into_iter().for_each(|heard| self.on_heard(rail, heard));
            if !has_read || !(all || is_in_slice) {
                return Ok(has_read);
            }
        }
        Ok(true)
    }

    fn on_heard(&mut self, rail: usize, Heard { flags, rank, bytes }: Heard) {
        let rail = &mut self.recovery.rails_mut()[rail];
        rail.count_received(bytes);
        self.peer_has_ended |= flags & END != 0;
        if !self.is_caller {
            rail.set_rank(rank);
        } else if bytes >= self.terms.slice / 2 {
            self.chores.should_dial |= self.recovery.widen();
        }
    }

    /// Acts on what the headers have said, once no loop over the paths is under way.
    fn settle(&mut self) {
        if self.peer_has_ended && self.end.is_none() {
            (0..self.paths.len()).for_each(|index| _ = self.read_socket(index, true));
            self.finish(error!(PeerFailed, "it closed the connection by force"));
        }
        if !self.is_caller && self.paths.len() > 1 {
            self.paths.sort(self.recovery.rails());
        }
    }

    /// Takes a record that a device has brought.
    pub fn on_record(&mut self, link: DeviceLink, header: &Header, bytes: &[u8]) {
        let Some(rail) = self.paths.position_of(link).map(|index| self.paths[index].rail) else { return };
        if let Err(violation) = self.streams.on_record(header, bytes, &self.terms) {
            return self.finish(violation);
        }
        self.on_heard(rail, Heard { bytes: bytes.len() as u64, ..Heard::add(None, header) });
        self.settle();
    }
}

/// Paths that come and go.
impl State {
    fn add(&mut self, carrier: Carrier, medium: Medium, now: Instant) {
        let rail = self.recovery.on_connected(medium, now);
        self.paths.add(Path::new(carrier, rail), self.recovery.rails());
        (self.chores.should_dial, self.chores.has_news) = (true, true);
    }

    /// Adds a socket, unless the bond has too many paths. If it has ended, the peer is told so.
    pub fn add_socket(&mut self, pipe: Arc<dyn Pipe>, medium: Medium, now: Instant) {
        let is_plain = self.mode == Mode::Plain;
        if self.end.is_some() {
            return self.end_socket(&mut Socket::new(pipe, is_plain));
        }
        if self.paths.len() >= if is_plain { 1 } else { 2 * limits::RAILS } {
            return pipe.close(false);
        }
        crate::sys::tcp_limit_backoff(pipe.as_fd(), self.terms.tick());
        self.add(Carrier::Socket(Socket::new(pipe.clone(), is_plain)), medium, now);
        if self.sockets().count() > 1 {
            let unsent = (UNSENT_SLICES * self.terms.slice) as usize;
            self.sockets().for_each(|socket| crate::sys::tcp_limit_unsent(socket.pipe().as_fd(), unsent));
        }
        // The callee learns the path's rank from this, and either side what it need not send again.
        self.tell_sockets(0, |socket| Arc::ptr_eq(socket.pipe(), &pipe));
        self.pump(None);
    }

    /// Adds a link of a device, and tells whether it could.
    pub fn add_device(&mut self, link: DeviceLink, now: Instant) -> bool {
        let has_place = self.end.is_none() && self.paths.len() < 2 * limits::RAILS;
        if has_place {
            self.add(Carrier::Device { link, is_in_doubt: false }, Medium::Device(link.port, Vec::new()), now);
        }
        has_place
    }

    /// The links of devices that are in doubt, with their ranks.
    pub fn doubted(&self) -> Vec<(DeviceLink, u8)> {
        let doubted = |path: &Path| match path.carrier {
            Carrier::Device { link, is_in_doubt: true } => Some((link, self.rails()[path.rail].rank())),
            _ => None,
        };
        self.paths.iter().filter_map(doubted).collect()
    }

    /// A device has confirmed all that it was given for a link.
    pub fn on_confirmed(&mut self, link: DeviceLink) {
        if let Some(index) = self.paths.position_of(link) {
            self.paths[index].carrier = Carrier::Device { link, is_in_doubt: false };
            self.paths.sort(self.recovery.rails());
        }
    }

    pub fn lose_device(&mut self, link: DeviceLink, error: Error) {
        if let Some(index) = self.paths.position_of(link) {
            self.lose(index, error);
        }
    }

    /// Gives up a path.
    #[cold]
    fn lose(&mut self, index: usize, error: Error) {
        // The peer may count on what this host has acknowledged. Only the socket's buffer bounds that of a plain one.
        if self.mode == Mode::Plain {
            self.terms.window *= 64;
        }
        _ = self.read_socket(index, true);
        let mut path = self.paths.remove(index);
        if let Some(socket) = path.socket() {
            socket.pipe().close(self.peer_has_ended);
            self.chores.stale_watchers.extend(socket.watcher.take());
        }
        self.streams.send_again(path.take_given());
        (self.chores.should_dial, self.chores.has_news) = (true, true);
        let may_wait = !self.peer_has_ended && self.mode == Mode::Records;
        let verdict = self.recovery.on_lost(path.rail, error, &self.paths, may_wait, Instant::now());
        verdict.unwrap_or_else(|end| self.finish(end));
    }

    fn due(&self, sockets: bool, now: Instant) -> Vec<usize> {
        if self.end.is_none() { self.recovery.due(sockets, &self.paths, now) } else { Vec::new() }
    }

    /// The rails of `sockets`, or else of devices, for the caller of this to dial now.
    pub fn take_due(&mut self, sockets: bool, now: Instant) -> Vec<(usize, Medium)> {
        self.due(sockets, now).into_iter().map(|rail| (rail, self.recovery.on_dialled(rail))).collect()
    }

    /// See [`Recovery::on_missed`].
    pub fn on_missed(&mut self, rail: usize, error: &Error, was_refused: bool, now: Instant) {
        self.chores.should_dial = true;
        self.recovery.on_missed(rail, error, was_refused, &self.paths, now).unwrap_or_else(|end| self.finish(end));
    }

    /// The async thread's look at the bond, eight times in a stall.
    pub fn tick(&mut self, now: Instant) {
        let stall = self.terms.stall;
        self.ticks = self.ticks.wrapping_add(1);
        self.read(true);
        for index in (0..self.paths.len()).rev() {
            let Some((socket, _)) = self.paths.socket(index) else { continue };
            let silence = socket.pipe().silence();
            if socket.suspicion.confirms(silence, stall, self.terms.tick(), now) {
                self.lose(index, error!(PeerFailed, "its host has not answered for {stall:?} (RUCX_TCP_TIMEOUT)"));
            }
        }
        self.chores.has_news |= self.recovery.doubt_devices(&mut self.paths, &mut self.streams, now);
        self.unblock();
        self.pump(None);
        // Only a socket that sends finds out that nothing answers.
        self.tell_sockets(0, |socket| !socket.take_spoken());
        if self.ticks.is_multiple_of(8) {
            self.paths.shrink(&mut self.streams);
        }
        self.recovery.check_deadline(now).unwrap_or_else(|end| self.finish(end));
        self.chores.should_dial |= !self.due(true, now).is_empty();
        self.chores.has_news |= !self.due(false, now).is_empty();
    }

    /// Ends the bond, and tells the peer if a socket has room for that. What has come can still be handed on.
    #[cold]
    pub fn finish(&mut self, error: Error) {
        if self.end.is_some() {
            return;
        }
        tracing::debug!("a bond has ended: {error}");
        (self.end, self.chores.has_news) = (Some(error), true);
        self.end_watchers();
        for socket in self.paths.take_all().iter_mut().filter_map(Path::socket) {
            self.streams.outgoing.send_again(socket.unwritten().cloned());
            self.end_socket(socket);
        }
    }

    fn end_socket(&mut self, socket: &mut Socket) {
        _ = socket.begin(self.streams.header(END, SPARE, &(0..0)), &self.streams.outgoing, None);
        socket.pipe().close(true);
        self.chores.ended.push(socket.pipe().clone());
        self.chores.has_news = true;
    }
}
