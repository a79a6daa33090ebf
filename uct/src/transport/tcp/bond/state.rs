//! All of a bond that is under its lock: which path gets which slice, and what follows when one is lost.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use ucs::{Error, ErrorKind, HandlerId, Result, error};

use super::incoming::{Incoming, Reader};
use super::outgoing::Outgoing;
use super::path::{self, Broken, Carrier, DeviceLink, DeviceSender, Path, Pipe, Socket};
use super::rails::{Medium, RailEvent, Rails, SPARE};
use super::record::{END, HURRY, Header, ROUTES};
use super::terms::Terms;
use crate::limits;
use crate::transport::Payload;

/// How many stalls a callee waits for a caller whose port has refused it, as a firewall may. The network works, so a living
/// caller is back by then.
const GRACE: u32 = 2;
/// The slices that a socket's kernel buffer takes beyond what is on the wire. More would let a slow rail hoard them.
const UNSENT_SLICES: u64 = 1;

pub(super) type Devices<'a, 'b> = Option<&'a mut (dyn DeviceSender + 'b)>;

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
    outgoing: Outgoing,
    incoming: Incoming,
    /// The best first.
    paths: Vec<Path>,
    rails: Rails,
    /// How many paths it has ever had.
    additions: usize,
    /// Why nothing more is sent or read.
    end: Option<Error>,
    /// While there is no path: when to give up, and why.
    deadline: Option<(Instant, Error)>,
    /// What the peer was last told has been consumed, and whether that word may have been lost.
    reported: u64,
    must_report: bool,
    peer_has_ended: bool,
    /// The async thread has taken the peer's routes.
    has_peeked: bool,
    /// There has been enough traffic for further rails.
    is_wide: bool,
    /// Someone waits for delivery, which only a socket can show.
    avoids_devices: bool,
    /// The send timer will look at it.
    is_scheduled: bool,
    /// Where the next look for a path with room begins.
    turn: usize,
    ticks: u32,
    /// The peer's count at the last tick, and since when it has stood there.
    standing: (u64, Instant),
    /// The lengths of both streams when it last looked whether their memory is needed.
    lengths: [u64; 2],
    /// Left for whoever unlocks: waits for room to end, sockets to see off, whether rails may be due, and whether the owner must look.
    stale_watchers: Vec<HandlerId>,
    ended: Vec<Arc<dyn Pipe>>,
    should_dial: bool,
    has_news: bool,
}

/// What is to be done once the lock is free.
pub(super) struct Chores {
    pub stale_watchers: Vec<HandlerId>,
    pub ended: Vec<Arc<dyn Pipe>>,
    pub should_dial: bool,
    pub has_news: bool,
    pub has_ended: bool,
}

impl State {
    pub fn new(terms: Terms, is_caller: bool, now: Instant) -> Self {
        Self {
            terms,
            mode: Mode::Records,
            is_caller,
            outgoing: Outgoing::default(),
            incoming: Incoming::default(),
            paths: Vec::new(),
            rails: Rails::default(),
            additions: 0,
            end: None,
            deadline: None,
            reported: 0,
            must_report: false,
            peer_has_ended: false,
            has_peeked: false,
            is_wide: false,
            avoids_devices: false,
            is_scheduled: false,
            turn: 0,
            ticks: 0,
            standing: (0, now),
            lengths: [0; 2],
            stale_watchers: Vec::new(),
            ended: Vec::new(),
            should_dial: false,
            has_news: false,
        }
    }

    pub fn end(&self) -> Option<&Error> {
        self.end.as_ref()
    }

    pub fn is_established(&self) -> bool {
        self.additions > 0
    }

    pub fn additions(&self) -> usize {
        self.additions
    }

    /// Makes it a plain link, before it has a path.
    pub fn make_plain(&mut self) {
        self.mode = Mode::Plain;
    }

    /// Notes that it will never be accepted.
    pub fn decline(&mut self) {
        self.mode = Mode::Declined;
        if self.paths.is_empty() {
            self.finish(ErrorKind::Cancelled.into());
        }
    }

    pub fn rails(&self) -> &Rails {
        &self.rails
    }

    /// Changes its rails.
    pub fn plan(&mut self, change: impl FnOnce(&mut Rails)) {
        change(&mut self.rails);
        self.sort_paths();
        self.should_dial = true;
    }

    pub fn sockets(&mut self) -> impl Iterator<Item = &mut Socket> {
        self.paths.iter_mut().filter_map(Path::socket)
    }

    pub fn is_in_doubt(&self, rail: usize) -> bool {
        self.paths.iter().any(|path| path.rail == rail && path.is_in_doubt())
    }

    pub fn marks(&self) -> Marks {
        Marks([self.written(), self.outgoing.consumed(), self.incoming.received()])
    }

    pub fn note_news(&mut self) {
        self.has_news = true;
    }

    #[inline]
    pub fn take_chores(&mut self) -> Option<Chores> {
        (self.should_dial || self.has_news || !self.stale_watchers.is_empty()).then(|| Chores {
            stale_watchers: std::mem::take(&mut self.stale_watchers),
            ended: std::mem::take(&mut self.ended),
            should_dial: std::mem::take(&mut self.should_dial),
            has_news: std::mem::take(&mut self.has_news),
            has_ended: self.end.is_some(),
        })
    }
}

/// Sending.
impl State {
    /// Whether a frame of `len` bytes may be added.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        let kept = self.outgoing.end() - self.outgoing.consumed();
        !self.is_backed_up() && kept + len as u64 <= self.terms.window && self.end.is_none()
    }

    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.outgoing.backlog() >= self.terms.slice
    }

    /// Adds a frame, and gives the length of the stream with it.
    #[inline]
    pub fn append(&mut self, id: u8, header: &[u8], payload: Payload<'_>) -> Result<u64> {
        let width = self.terms.widths[usize::from(id >= limits::AM_IDS)];
        self.outgoing.append(id, header, payload, width)?;
        if !self.is_wide && width > 1 && self.is_backed_up() {
            (self.is_wide, self.should_dial) = (true, true);
        }
        Ok(self.outgoing.end())
    }

    pub fn length(&self) -> u64 {
        self.outgoing.end()
    }

    /// The offset up to which the stream is in the kernel or a device.
    pub fn written(&self) -> u64 {
        let unwritten = self.paths.iter().filter_map(|path| match &path.carrier {
            Carrier::Socket(socket) => socket.unwritten().filter(|slice| !slice.is_empty()).map(|slice| slice.start),
            Carrier::Device { .. } => None,
        });
        let waiting = self.outgoing.waiting().map_or(self.outgoing.end(), |(range, _)| range.start);
        unwritten.fold(waiting, u64::min)
    }

    /// Whether anything waits for room on a path.
    pub fn has_unsent(&mut self) -> bool {
        let waits = self.outgoing.waiting().is_some() || self.is_report_due();
        self.end.is_none() && (waits || self.sockets().any(|socket| socket.unwritten().is_some()))
    }

    fn is_report_due(&self) -> bool {
        self.must_report || self.incoming.consumed() - self.reported >= self.terms.report_after()
    }

    /// Whether the peer's host has the whole stream.
    pub fn is_delivered(&self) -> bool {
        let (consumed, is_plain) = (self.outgoing.consumed(), self.mode == Mode::Plain);
        // With no path left, only the peer's own word counts.
        if self.paths.is_empty() && (is_plain || consumed < self.outgoing.end()) {
            return false;
        }
        let has_delivered = |path: &Path| {
            !(is_plain || path.has_unconsumed(consumed))
                || matches!(&path.carrier, Carrier::Socket(socket) if socket.pipe().is_delivered())
        };
        self.is_established() && self.written() == self.outgoing.end() && self.paths.iter().all(has_delivered)
    }

    /// Begins or ends a wait for [delivery](Self::is_delivered).
    pub fn await_delivery(&mut self, waits: bool) {
        self.avoids_devices = waits;
        if waits {
            self.paths
                .iter_mut()
                .filter(|path| !path.is_socket())
                .for_each(|path| self.outgoing.send_again(path.take_given()));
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
        self.stale_watchers.extend(self.paths.iter_mut().filter_map(|path| path.socket()?.watcher.take()));
    }

    /// Sends all that the paths have room for.
    pub fn pump(&mut self, mut devices: Devices<'_, '_>) {
        for index in (0..self.paths.len()).rev() {
            if let Some(Err(error)) =
                self.paths.get_mut(index).and_then(Path::socket).map(|socket| socket.write(&self.outgoing))
            {
                self.lose(index, error!(PeerFailed, "{error}"));
            }
        }
        while let Some((range, width)) = self.outgoing.waiting() {
            let usable = self.usable(width, devices.is_some());
            // A short message keeps to the best path, where nothing that is slower holds it up.
            let is_short = range.end - range.start < self.terms.slice / 4;
            let first = if is_short { 0 } else { self.turn };
            let (count, before) = (usable.len(), self.paths.len());
            let taker = (first..first + count).map(|turn| turn % count).find(|turn| {
                self.paths.len() == before
                    && self.send(usable.start + turn, 0, range.clone(), count > 1, devices.as_deref_mut())
            });
            match taker {
                Some(_) if is_short => {}
                Some(turn) => self.turn = turn + 1,
                None if self.paths.len() == before => break,
                None => {}
            }
        }
        if self.mode == Mode::Plain && self.end.is_none() {
            // Nothing is ever sent again.
            _ = self.outgoing.on_consumed(self.written());
        }
        if self.is_report_due() {
            _ = (0..self.paths.len()).any(|index| self.send(index, 0, 0..0, false, devices.as_deref_mut()));
        }
    }

    /// The paths that slices may take now. Those of devices come first, and of them those that are not in doubt.
    #[inline]
    fn usable(&self, width: usize, has_devices: bool) -> Range<usize> {
        let devices = self.paths.iter().take_while(|path| !path.is_socket());
        let sound = devices.clone().filter(|path| !path.is_in_doubt()).count();
        let all =
            if sound > 0 && has_devices && !self.avoids_devices { 0..sound } else { devices.count()..self.paths.len() };
        let further = self.paths[all.clone()].iter().skip(1).take_while(|path| self.rails[path.rail].rank < SPARE);
        all.start..all.end.min(all.start + width.min(1 + further.count()))
    }

    /// Gives a path a record with the start of `range`, and tells whether it took it.
    fn send(&mut self, index: usize, flags: u8, range: Range<u64>, is_shared: bool, devices: Devices<'_, '_>) -> bool {
        let Some(path) = self.paths.get_mut(index) else { return false };
        let (rail, consumed) = (&mut self.rails[path.rail], self.incoming.consumed());
        let cut = |longest: u64| range.start..range.end.min(range.start + longest);
        let slice = match (&mut path.carrier, devices) {
            (Carrier::Socket(socket), _) => {
                let slice = cut(if is_shared { self.terms.slice } else { self.terms.window });
                match socket.begin(Header::new(flags, rail.rank, &slice, consumed), &self.outgoing) {
                    Ok(is_taken) => is_taken.then_some(slice),
                    Err(error) => {
                        self.lose(index, error!(PeerFailed, "{error}"));
                        return false;
                    }
                }
            }
            (&mut Carrier::Device { link, is_in_doubt: false }, Some(devices)) => {
                let [bytes, _] = self.outgoing.pieces(cut(devices.longest_slice(link) as u64));
                let slice = cut(bytes.len() as u64);
                devices.send(link, &Header::new(flags, rail.rank, &slice, consumed), bytes).then_some(slice)
            }
            (Carrier::Device { .. }, _) => None,
        };
        let Some(slice) = slice else { return false };
        (self.reported, self.must_report) = (consumed, false);
        if !slice.is_empty() {
            rail.sent += slice.end - slice.start;
            self.outgoing.take(slice.end);
            path.note_given(slice, self.outgoing.consumed());
        }
        true
    }

    /// Sends an empty record on each socket that is `chosen` and has room.
    fn tell_sockets(&mut self, flags: u8, mut chosen: impl FnMut(&mut Socket) -> bool) {
        for index in (0..self.paths.len()).rev() {
            if self.paths.get_mut(index).and_then(Path::socket).is_some_and(&mut chosen) {
                self.send(index, flags, 0..0, false, None);
            }
        }
    }
}

/// Receiving.
impl State {
    /// See [`Incoming::refresh`].
    pub fn refresh(&mut self, reader: &mut Reader) -> bool {
        self.incoming.refresh(reader)
    }

    /// Gives the bytes of the peer's frame of routes once, if the owner has not got past it.
    pub fn peek_routes(&mut self) -> Option<Vec<u8>> {
        (!self.has_peeked).then(|| self.incoming.peek_first(ROUTES))?.inspect(|_| self.has_peeked = true)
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
            let Self { paths, incoming, outgoing, rails, terms, .. } = self;
            let Some(Path { carrier: Carrier::Socket(socket), rail, .. }) = paths.get_mut(index) else {
                return Ok(false);
            };
            match self.mode {
                Mode::Records => {}
                Mode::Plain => match socket.read_plain(incoming, terms.window)? {
                    0 => return Ok(false),
                    count => {
                        rails[*rail].received += count;
                        if all { continue } else { return Ok(true) }
                    }
                },
                Mode::Declined if path::discard_input(&**socket.pipe()) => {
                    return Err(Broken::Lost(ErrorKind::Cancelled.into()));
                }
                Mode::Declined => return Ok(false),
            }
            let (rail, mut heard) = (*rail, None);
            let has_read = socket.read(incoming, |incoming, header| {
                heard = Some(Heard::add(heard, header));
                incoming.admit(&header.slice(), terms.window).and_then(|()| outgoing.on_consumed(header.consumed.get()))
            })?;
            let is_in_slice = socket.is_in_slice();
            heard
                .inspect(|heard| rails[rail].received += heard.bytes)
                .into_iter()
                .for_each(|heard| self.on_heard(rail, heard));
            if !has_read || !(all || is_in_slice) {
                return Ok(has_read);
            }
        }
        Ok(true)
    }

    fn on_heard(&mut self, rail: usize, Heard { flags, rank, bytes }: Heard) {
        self.peer_has_ended |= flags & END != 0;
        if !self.is_caller {
            self.rails[rail].rank = rank;
        } else if !self.is_wide && bytes >= self.terms.slice / 2 {
            (self.is_wide, self.should_dial) = (true, true);
        }
    }

    /// Acts on what the headers have said, once no loop over the paths is under way.
    fn settle(&mut self) {
        if self.peer_has_ended && self.end.is_none() {
            (0..self.paths.len()).for_each(|index| _ = self.read_socket(index, true));
            self.finish(error!(PeerFailed, "it closed the connection by force"));
        }
        if !self.is_caller && self.paths.len() > 1 {
            self.sort_paths();
        }
    }

    /// Takes a record that a device has brought.
    pub fn on_record(&mut self, link: DeviceLink, header: &Header, bytes: &[u8]) {
        let Some(rail) = self.position_of(link).map(|index| self.paths[index].rail) else { return };
        let slice = header.slice().start..header.slice().start.saturating_add(bytes.len() as u64);
        match self
            .incoming
            .admit(&slice, self.terms.window)
            .and_then(|()| self.outgoing.on_consumed(header.consumed.get()))
        {
            Ok(()) => self.incoming.write(slice.start, bytes),
            Err(violation) => return self.finish(violation),
        }
        self.rails[rail].received += bytes.len() as u64;
        self.on_heard(rail, Heard::add(None, header));
        self.settle();
    }
}

/// What the headers of one read come to.
#[derive(Clone, Copy)]
struct Heard {
    flags: u8,
    rank: u8,
    bytes: u64,
}

impl Heard {
    fn add(earlier: Option<Self>, header: &Header) -> Self {
        let (flags, bytes) = earlier.map_or((0, 0), |earlier| (earlier.flags, earlier.bytes));
        Self {
            flags: flags | header.flags,
            rank: header.rank,
            bytes: bytes + (header.slice().end - header.slice().start),
        }
    }
}

/// Paths that come and go.
impl State {
    fn sort_paths(&mut self) {
        self.paths.sort_by_key(|path| (path.is_socket(), path.is_in_doubt(), self.rails[path.rail].rank));
    }

    fn position_of(&self, wanted: DeviceLink) -> Option<usize> {
        self.paths.iter().position(|path| matches!(path.carrier, Carrier::Device { link, .. } if link == wanted))
    }

    fn add(&mut self, carrier: Carrier, medium: Medium, now: Instant) {
        let rail = self.rails.find_or_add(medium);
        tracing::debug!("a bond has a new path, on {:?}", self.rails[rail].medium);
        self.rails[rail].on(RailEvent::Connected(now), self.terms.stall);
        self.paths.push(Path::new(carrier, rail));
        self.sort_paths();
        self.additions += 1;
        (self.deadline, self.should_dial, self.has_news) = (None, true, true);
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
        let doubted = |path: &Path| {
            if let Carrier::Device { link, is_in_doubt: true } = path.carrier {
                Some((link, self.rails[path.rail].rank))
            } else {
                None
            }
        };
        self.paths.iter().filter_map(doubted).collect()
    }

    /// A device has confirmed all that it was given for a link.
    pub fn on_confirmed(&mut self, link: DeviceLink) {
        if let Some(index) = self.position_of(link) {
            self.paths[index].carrier = Carrier::Device { link, is_in_doubt: false };
            self.sort_paths();
        }
    }

    pub fn lose_device(&mut self, link: DeviceLink, error: Error) {
        self.position_of(link).into_iter().for_each(|index| self.lose(index, error.clone()));
    }

    /// Gives up a path.
    #[cold]
    fn lose(&mut self, index: usize, error: Error) {
        // The peer may count on what this host has acknowledged. Only the socket's buffer bounds that of a plain one.
        if self.mode == Mode::Plain {
            self.terms.window *= 64;
        }
        _ = self.read_socket(index, true);
        let (mut path, now) = (self.paths.remove(index), Instant::now());
        tracing::debug!("a bond has lost its path on {:?}: {error}", self.rails[path.rail].medium);
        if let Some(socket) = path.socket() {
            socket.pipe().close(self.peer_has_ended);
            self.stale_watchers.extend(socket.watcher.take());
        }
        self.outgoing.send_again(path.take_given());
        if self.paths.iter().all(|other| other.rail != path.rail) {
            self.rails[path.rail].on(RailEvent::Failed(now), self.terms.stall);
        }
        (self.must_report, self.should_dial, self.has_news) = (true, true, true);
        let Terms { fails_over, timeout, .. } = self.terms;
        match (self.paths.is_empty(), fails_over && !self.peer_has_ended && self.mode == Mode::Records) {
            (false, _) => {}
            (true, false) => self.finish(error),
            (true, true) => {
                let error = error!(PeerFailed, "no rail has reached it for {timeout:?} (RUCX_TCP_TIMEOUT)");
                self.give_up_by(now + timeout, error);
            }
        }
    }

    fn give_up_by(&mut self, time: Instant, error: Error) {
        if self.deadline.as_ref().is_none_or(|(earlier, _)| time < *earlier) {
            self.deadline = Some((time, error));
        }
    }

    /// The rails of `sockets`, or else of devices, to dial now. A callee dials only when it has no path.
    pub fn due(&self, sockets: bool, now: Instant) -> Vec<usize> {
        let wanted = if self.is_wide { self.terms.widths[0].max(self.terms.widths[1]) } else { 1 };
        let may_dial = (self.is_caller || self.paths.is_empty()) && self.is_established() && self.end.is_none();
        if may_dial { self.rails.due(sockets, wanted, self.terms.stall, now) } else { Vec::new() }
    }

    /// [`due`](Self::due), for whoever dials them.
    pub fn take_due(&mut self, sockets: bool, now: Instant) -> Vec<(usize, Medium)> {
        let due = self.due(sockets, now);
        let take = |rail: usize| {
            self.rails[rail].on(RailEvent::Dialled, self.terms.stall);
            (rail, self.rails.medium_of(rail))
        };
        due.into_iter().map(take).collect()
    }

    /// An attempt on a rail has failed. If it `was_refused`, a host has answered that the bond is not there.
    pub fn on_missed(&mut self, rail: usize, error: &Error, was_refused: bool, now: Instant) {
        tracing::debug!("a bond has no path on {:?}: {error}", self.rails[rail].medium);
        // The other side may have dialled it meanwhile.
        if self.paths.iter().any(|path| path.rail == rail) {
            return;
        }
        self.rails[rail].on(RailEvent::Failed(now), self.terms.stall);
        self.should_dial = true;
        if self.rails[rail].note_refusal(was_refused) && self.paths.is_empty() {
            let error = error!(PeerFailed, "its process ended, or it has given the connection up: {}", error.cause());
            match self.is_caller {
                true if self.rails.are_all_refused() => self.finish(error),
                // A firewall may refuse on one rail while another is about to answer.
                true => self.give_up_by(now + self.terms.stall, error),
                false => self.give_up_by(now + GRACE * self.terms.stall, error),
            }
        }
    }

    /// The async thread's look at the bond, eight times in a stall.
    pub fn tick(&mut self, now: Instant) {
        let stall = self.terms.stall;
        self.ticks = self.ticks.wrapping_add(1);
        self.read(true);
        for index in (0..self.paths.len()).rev() {
            let Some(socket) = self.paths.get_mut(index).and_then(Path::socket) else { continue };
            let silence = socket.pipe().silence();
            if socket.suspicion.confirms(silence, stall, self.terms.tick(), now) {
                self.lose(index, error!(PeerFailed, "its host has not answered for {stall:?} (RUCX_TCP_TIMEOUT)"));
            }
        }
        self.doubt_devices(now);
        self.unblock();
        self.pump(None);
        // Only a socket that sends finds out that nothing answers.
        self.tell_sockets(0, |socket| !socket.take_spoken());
        if self.ticks.is_multiple_of(8) {
            self.shrink();
        }
        if let Some((_, error)) = self.deadline.take_if(|(time, _)| *time <= now) {
            self.finish(error);
        }
        self.should_dial |= !self.due(true, now).is_empty();
        self.has_news |= !self.due(false, now).is_empty();
    }

    /// Sends again over sockets what the peer has not consumed for a stall. Only the owner can ask a device whether the
    /// fault is its own, and the owner may make no call.
    fn doubt_devices(&mut self, now: Instant) {
        let consumed = self.outgoing.consumed();
        let is_awaited = |path: &Path| !path.is_socket() && path.has_unconsumed(consumed);
        if self.standing.0 != consumed || !self.paths.iter().any(is_awaited) {
            self.standing = (consumed, now);
        } else if now - self.standing.1 > self.terms.stall - self.terms.tick() {
            for path in self.paths.iter_mut().filter(|path| is_awaited(path)) {
                self.outgoing.send_again(path.take_given());
                if let Carrier::Device { is_in_doubt, .. } = &mut path.carrier {
                    *is_in_doubt = true;
                }
            }
            self.sort_paths();
            (self.must_report, self.has_news) = (true, true);
        }
    }

    /// Frees the memory of streams that have stood still since the last call.
    fn shrink(&mut self) {
        let lengths = [self.outgoing.end(), self.incoming.received()];
        let earlier = std::mem::replace(&mut self.lengths, lengths);
        if earlier[0] == lengths[0] && self.sockets().all(|socket| socket.unwritten().is_none()) {
            self.outgoing.shrink();
        }
        if earlier[1] == lengths[1] {
            self.incoming.shrink();
        }
    }

    /// Ends the bond, and tells the peer if a socket has room for that. What has come can still be handed on.
    #[cold]
    pub fn finish(&mut self, error: Error) {
        if self.end.is_some() {
            return;
        }
        tracing::debug!("a bond has ended: {error}");
        (self.end, self.has_news) = (Some(error), true);
        self.end_watchers();
        for mut path in std::mem::take(&mut self.paths) {
            self.outgoing.send_again(path.socket().and_then(|socket| socket.unwritten().cloned()));
            path.socket().into_iter().for_each(|socket| self.end_socket(socket));
        }
    }

    fn end_socket(&mut self, socket: &mut Socket) {
        _ = socket.begin(Header::new(END, SPARE, &(0..0), self.incoming.consumed()), &self.outgoing);
        socket.pipe().close(true);
        self.ended.push(socket.pipe().clone());
        self.has_news = true;
    }
}
