//! Byte streams between two peers: the bytes that have come, their readers, and the window's return.
//!
//! The window is returned as the reader reads. A program that writes before it reads would wait for ever like that, so
//! once nothing has been read for a while, the window is returned for as long as the worker's budget has room.

mod unread;
pub mod write;

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;
use ucs::{Error, ErrorKind, Result, ViewMut, error};

use self::unread::{Piece, Unread};
use super::connection::{Connections, Timer};
use super::request::{Op, Requests};
use crate::ids::{ChannelId, PeerId, RequestId, StreamId};
use crate::limits::STREAM_WINDOW;
use crate::table::PerId;
use crate::wire::Control;
use crate::{Buffer, Endpoint};

/// A reader that reads nothing for this long is taken to wait for something else.
const STALL: Duration = Duration::from_millis(500);
/// The unread bytes of one peer that do not count against the budget.
const UNCOUNTED: usize = STREAM_WINDOW / 2 * 3;

#[derive(Clone, Default)]
enum StreamState {
    #[default]
    Open,
    /// The peer will send no more, and this is what a reader is told after the last byte.
    Ended(Result<()>),
    /// The same, for a stream that no later connection continues.
    Finished,
    /// We will read no more, so what comes is dropped.
    Closed,
}

#[derive(Default)]
struct Incoming {
    bytes: Unread,
    /// One that has ended stays in line until it reaches the head.
    readers: VecDeque<RequestId>,
    state: StreamState,
}

/// What a peer's readers have been doing while its window is full.
#[derive(Clone, Copy, Default, PartialEq)]
enum Reading {
    #[default]
    Active,
    /// Nothing has been read since a stall timer began.
    Watched,
    /// Nor when it ran out, so the budget takes the window's place.
    Stalled,
}

#[derive(Default)]
struct FromPeer {
    streams: HashMap<StreamId, Incoming>,
    /// What every stream ends with, once the peer has.
    end: Option<Result<()>>,
    unread: usize,
    reading: Reading,
}

/// A read, from its posting until its outcome is taken, which is not reported here.
struct Read {
    from: Endpoint,
    stream: StreamId,
    is_exact: bool,
    pieces: Vec<Piece>,
}

pub struct Streams {
    peers: PerId<PeerId, FromPeer>,
    /// By the index of their requests, so that each replaces an earlier one.
    reads: HashMap<usize, Read>,
    /// Whether the budget takes the window's place at once, without a stall.
    buffers_at_once: bool,
}

impl FromPeer {
    /// Changes a stream's bytes, and keeps the budget's count.
    fn change<T>(&mut self, net: &mut Connections, stream: StreamId, change: impl FnOnce(&mut Incoming) -> T) -> T {
        let incoming = self.streams.entry(stream).or_default();
        let (before, result) = (incoming.bytes.len(), change(incoming));
        net.budget.release(self.unread.saturating_sub(UNCOUNTED));
        self.unread = self.unread - before + incoming.bytes.len();
        net.budget.hold(self.unread.saturating_sub(UNCOUNTED));
        if incoming.bytes.len() < before {
            self.reading = Reading::Active;
        }
        result
    }

    /// What a reader that finds no bytes is told, unless it is to wait.
    fn status(&self, stream: StreamId) -> Option<Result<()>> {
        match self.streams.get(&stream).map(|incoming| &incoming.state) {
            Some(StreamState::Ended(status)) => Some(status.clone()),
            Some(StreamState::Finished) => Some(Ok(())),
            Some(StreamState::Closed) => Some(Err(ErrorKind::Cancelled.into())),
            _ => self.end.clone(),
        }
    }

    fn first_reader(&mut self, requests: &Requests, stream: StreamId) -> Option<RequestId> {
        let readers = &mut self.streams.get_mut(&stream)?.readers;
        while requests.pending(*readers.front()?).is_none() {
            readers.pop_front();
        }
        readers.front().copied()
    }
}

impl Streams {
    pub fn new(buffers_at_once: bool) -> Self {
        Self { peers: PerId::default(), reads: HashMap::default(), buffers_at_once }
    }

    pub fn on_bytes(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        channel: ChannelId,
        stream: StreamId,
        bytes: &[u8],
    ) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        net.channels[channel].stream_window().charge(bytes.len())?;
        let peer = net.channels[channel].peer();
        self.peers.at(peer).end = None;
        if self.pass_on(requests, peer, stream, bytes).is_some() {
            self.return_windows(net, peer);
            return Ok(());
        }
        let has_readers = self.peers.at(peer).change(net, stream, |incoming| {
            if !matches!(incoming.state, StreamState::Closed) {
                incoming.bytes.push(bytes);
            }
            !incoming.readers.is_empty()
        });
        if has_readers {
            self.feed(requests, net, peer, stream)
        } else {
            self.return_windows(net, peer)
        }
        Ok(())
    }

    /// Gives bytes straight to a waiting reader with a plain buffer, if they end its read and it takes them all.
    #[inline]
    fn pass_on(&mut self, requests: &mut Requests, peer: PeerId, stream: StreamId, bytes: &[u8]) -> Option<()> {
        let incoming = self.peers.at(peer).streams.get_mut(&stream).filter(|incoming| incoming.bytes.len() == 0)?;
        let id = *incoming.readers.front().filter(|&&id| requests.pending(id).is_some())?;
        let (read, outcome) = (self.reads.get_mut(&id.index())?, requests[id].outcome());
        let fits = |to: &ViewMut<'_>| to.len() == bytes.len() || (to.len() > bytes.len() && !read.is_exact);
        outcome.len = outcome.buffer.short_mut().filter(|to| outcome.len == 0 && fits(to))?.copy_from(bytes.into());
        outcome.source = Some(read.from);
        read.pieces.push(incoming.bytes.pass_on(bytes.len()));
        incoming.readers.pop_front();
        requests[id].set_op(Op::StreamRead);
        requests.report(id);
        Some(())
    }

    /// The peer will send no more on a stream.
    pub fn on_end(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        peer: PeerId,
        stream: StreamId,
        status: Result<()>,
    ) {
        if let state @ StreamState::Open = &mut self.peers.at(peer).streams.entry(stream).or_default().state {
            *state = StreamState::Ended(status);
        }
        self.feed(requests, net, peer, stream);
    }

    /// The peer will never use a stream again. It is forgotten once it is closed here too.
    pub fn on_finish(&mut self, requests: &mut Requests, net: &mut Connections, peer: PeerId, stream: StreamId) {
        let streams = &mut self.peers.at(peer).streams;
        if let StreamState::Closed =
            std::mem::replace(&mut streams.entry(stream).or_default().state, StreamState::Finished)
        {
            streams.remove(&stream);
        }
        self.feed(requests, net, peer, stream);
    }

    /// The peer has connected anew, so its first stream goes on.
    pub fn reopen(&mut self, peer: PeerId) {
        let from = self.peers.at(peer);
        from.end = None;
        if let Some(Incoming { state: state @ StreamState::Ended(_), .. }) = from.streams.get_mut(&StreamId::FIRST) {
            *state = StreamState::Open;
        }
    }

    /// Nothing more will come from a peer.
    pub fn end_all(&mut self, requests: &mut Requests, net: &mut Connections, peer: PeerId, error: &Error) {
        let from = self.peers.at(peer);
        from.end.get_or_insert(if error.kind() == ErrorKind::PeerClosed { Ok(()) } else { Err(error.clone()) });
        Vec::from_iter(from.streams.keys().copied())
            .into_iter()
            .for_each(|stream| self.feed(requests, net, peer, stream));
    }

    /// Cancels a stream's readers, and drops its bytes. What comes later is dropped too if it is closed `for_good`.
    pub fn close(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        peer: PeerId,
        stream: StreamId,
        for_good: bool,
    ) {
        let is_open = |incoming: &Incoming| !matches!(incoming.state, StreamState::Closed);
        if for_good || self.peers.at(peer).streams.get(&stream).is_some_and(is_open) {
            let state = if for_good { StreamState::Closed } else { StreamState::Open };
            let old = self
                .peers
                .at(peer)
                .change(net, stream, |incoming| std::mem::replace(incoming, Incoming { state, ..Incoming::default() }));
            if let StreamState::Finished = old.state {
                self.peers.at(peer).streams.remove(&stream);
            }
            for reader in old.readers {
                if requests.pending(reader).is_some() {
                    requests[reader].outcome().len = 0;
                    requests.finish(reader, Err(ErrorKind::Cancelled.into()));
                }
            }
            self.return_windows(net, peer);
        }
    }

    pub fn forget(&mut self, net: &mut Connections, peer: PeerId) {
        net.budget.release(self.peers.take(peer).unread.saturating_sub(UNCOUNTED));
    }

    pub fn unread(&self, peer: PeerId) -> usize {
        self.peers.get(peer).map_or(0, |from| from.unread)
    }

    /// The streams that have unread bytes, and how many.
    pub fn readable(&self) -> impl Iterator<Item = (PeerId, StreamId, usize)> {
        let peers = self.peers.iter().filter(|(_, from)| from.unread > 0);
        let all = peers
            .flat_map(|(peer, from)| from.streams.iter().map(move |(&id, incoming)| (peer, id, incoming.bytes.len())));
        all.filter(|&(.., len)| len > 0)
    }

    pub fn unread_in(&self, peer: PeerId, stream: StreamId) -> usize {
        self.peers.get(peer).and_then(|from| from.streams.get(&stream)).map_or(0, |incoming| incoming.bytes.len())
    }

    pub fn has_reader(&mut self, requests: &Requests, peer: PeerId) -> bool {
        self.peers.at(peer).first_reader(requests, StreamId::FIRST).is_some()
    }

    pub fn read(
        &mut self,
        requests: &mut Requests,
        net: &mut Connections,
        from: Endpoint,
        stream: StreamId,
        buffer: Buffer,
        is_exact: bool,
    ) -> RequestId {
        let (has_room, id) = (buffer.capacity() > 0, requests.insert(Op::StreamReading, buffer, 0).id());
        let read = self.reads.entry(id.index()).or_insert(Read { from, stream, is_exact, pieces: Vec::new() });
        (read.from, read.stream, read.is_exact) = (from, stream, is_exact);
        read.pieces.clear();
        let FromPeer { streams, end, .. } = self.peers.at(from.peer());
        let Incoming { bytes, readers, state } = streams.entry(stream).or_default();
        readers.push_back(id);
        let only_waits = has_room && readers.len() == 1 && bytes.len() == 0 && end.is_none();
        if !(only_waits && matches!(state, StreamState::Open)) {
            self.feed(requests, net, from.peer(), stream);
        }
        id
    }

    pub fn try_read(
        &mut self,
        net: &mut Connections,
        peer: PeerId,
        stream: StreamId,
        mut to: ViewMut<'_>,
    ) -> Result<usize> {
        if self.unread_in(peer, stream) == 0 && !to.is_empty() {
            return self.peers.at(peer).status(stream).unwrap_or(Err(ErrorKind::WouldBlock.into())).map(|()| 0);
        }
        let count = self.peers.at(peer).change(net, stream, |incoming| {
            incoming.bytes.consume(to.len(), None, |offset, bytes| {
                to.reborrow().part(offset, usize::MAX).copy_from(bytes.into());
                Ok(())
            })
        });
        self.return_windows(net, peer);
        count
    }

    /// Gives a stream's bytes to its readers.
    fn feed(&mut self, requests: &mut Requests, net: &mut Connections, peer: PeerId, stream: StreamId) {
        let from = self.peers.at(peer);
        while let Some(id) = from.first_reader(requests, stream) {
            let (read, outcome) =
                (self.reads.get_mut(&id.index()).expect("a reader has a record"), requests[id].outcome());
            let (buffer, filled) = (&mut outcome.buffer, outcome.len);
            let room = buffer.capacity();
            let result = from.change(net, stream, |Incoming { bytes, .. }| {
                let fits = buffer.prepare(filled + bytes.len())?;
                bytes.consume(fits - filled, Some(&mut read.pieces), |offset, slice| {
                    buffer.receive(filled + offset, slice.into())
                })
            });
            outcome.len = read.pieces.iter().map(|&(_, len)| len).sum();
            outcome.result = match (result, from.status(stream)) {
                (Err(error), _) => Err(error),
                _ if outcome.len == room || (outcome.len > 0 && !read.is_exact) => Ok(()),
                (_, Some(Ok(()))) if read.is_exact => {
                    Err(error!(PeerClosed, "the stream ended after {} of {room} bytes", outcome.len))
                }
                (_, Some(status)) => status,
                (_, None) => break,
            };
            outcome.source = Some(read.from);
            requests[id].set_op(Op::StreamRead);
            requests.report(id);
        }
        self.return_windows(net, peer);
    }

    /// Puts back what a read has taken, so that it starts over.
    fn rewind(&mut self, requests: &mut Requests, net: &mut Connections, id: RequestId) -> Option<(PeerId, StreamId)> {
        let (read, outcome) = (self.reads.get_mut(&id.index())?, requests[id].outcome());
        let (len, pieces) = (std::mem::take(&mut outcome.len), std::mem::take(&mut read.pieces));
        net.peers.get(read.from).ok()?;
        let (bytes, from) = (outcome.buffer.read_back(len), self.peers.at(read.from.peer()));
        from.change(net, read.stream, |incoming| match bytes {
            _ if matches!(incoming.state, StreamState::Closed) => {}
            Ok(bytes) => incoming.bytes.put_back(&pieces, &bytes),
            // A stream with a hole must not be read on.
            Err(error) => (incoming.bytes, incoming.state) = (Unread::default(), StreamState::Ended(Err(error))),
        });
        Some((read.from.peer(), read.stream))
    }

    /// Ends a read with `error` if it has not ended, and gives what it had taken to the next.
    pub fn withdraw(&mut self, requests: &mut Requests, net: &mut Connections, id: RequestId, error: Error) {
        let had_bytes = requests[id].outcome().len > 0;
        let place = self.rewind(requests, net, id);
        requests.finish(id, Err(error));
        if let Some((peer, stream)) = place.filter(|_| had_bytes) {
            // The next reader may have begun with later bytes.
            self.peers.at(peer).first_reader(requests, stream).and_then(|next| self.rewind(requests, net, next));
            self.feed(requests, net, peer, stream);
        }
    }

    #[inline]
    fn return_windows(&mut self, net: &mut Connections, peer: PeerId) {
        let is_owed = |&channel: &ChannelId| net.channels[channel].stream_owed() >= STREAM_WINDOW / 4;
        if net.peers[peer].channels().iter().any(is_owed) {
            self.return_owed_windows(net, peer);
        }
    }

    fn return_owed_windows(&mut self, net: &mut Connections, peer: PeerId) {
        let from = self.peers.at(peer);
        for position in 0..net.peers[peer].channels().len() {
            let channel = net.peers[peer].channels()[position];
            let owed = net.channels[channel].stream_owed();
            let may_overflow = self.buffers_at_once || from.reading == Reading::Stalled;
            if owed >= STREAM_WINDOW / 4
                && (from.unread <= STREAM_WINDOW / 2 || (may_overflow && net.budget.has_room(STREAM_WINDOW)))
            {
                let bytes = net.channels[channel].stream_window().take_owed() as u64;
                net.channels.notify(channel, Control::StreamGrant { bytes });
            } else if owed == STREAM_WINDOW && !net.timers.runs(Timer::StreamStall(channel)) {
                net.timers.start(Timer::StreamStall(channel), STALL);
                match from.reading {
                    Reading::Stalled => net.channels.notify(channel, Control::StreamDeny),
                    _ => from.reading = Reading::Watched,
                }
            }
        }
    }

    /// A channel's window was full a while ago.
    pub fn on_stall(&mut self, net: &mut Connections, channel: ChannelId) {
        let peer = net.channels[channel].peer();
        if let reading @ Reading::Watched = &mut self.peers.at(peer).reading {
            *reading = Reading::Stalled;
        }
        self.return_windows(net, peer);
    }

    /// Gives what stream bytes count against the budget.
    pub fn check_invariants(&self) -> usize {
        let counted = self.peers.iter().map(|(peer, from)| {
            assert_eq!(
                from.unread,
                from.streams.values().map(|incoming| incoming.bytes.len()).sum(),
                "{peer:?} is miscounted"
            );
            from.unread.saturating_sub(UNCOUNTED)
        });
        counted.sum()
    }
}
