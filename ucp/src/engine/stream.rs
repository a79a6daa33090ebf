//! Byte streams: one in each direction between two peers, with flow control of their own.

use std::collections::VecDeque;

use ucs::{ErrorKind, Result, View, ViewMut, error};
use uct::{Status, Token};

use super::outbound::send_range;
use super::pump::Step;
use super::slots::{Op, Slot};
use super::{Endpoint, NONE, Operations, State};
use crate::limits::STREAM_WINDOW;
use crate::wire::{self, Control};
use crate::{Buffer, Request};

/// What has come of a peer's stream.
#[derive(Default)]
pub(super) struct Received {
    bytes: VecDeque<u8>,
    /// The peer will send no more.
    pub ended: bool,
    pub receives: VecDeque<u64>,
    /// The link that the peer opened last.
    pub link: Option<u32>,
}

impl Received {
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The peer has connected anew.
    pub fn reopen(&mut self, link: u32) {
        (self.ended, self.link) = (false, Some(link));
    }

    /// Hands up to `limit` bytes to `take`, in one or two pieces with their offsets, and counts them.
    fn consume(&mut self, limit: usize, mut take: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<usize> {
        let (first, second) = self.bytes.as_slices();
        let (first, count) = (&first[..limit.min(first.len())], limit.min(self.bytes.len()));
        take(0, first)?;
        take(first.len(), &second[..count - first.len()])?;
        self.bytes.drain(..count);
        Ok(count)
    }
}

impl State {
    pub(super) fn on_stream(&mut self, index: u32, bytes: &[u8]) -> Result<()> {
        let link = &mut self.links[index as usize];
        link.stream_unreturned += bytes.len();
        if link.stream_unreturned > STREAM_WINDOW {
            return Err(error!(Protocol, "the peer sent more than the stream's window"));
        }
        let peer = link.peer;
        self.peers[peer as usize].stream.bytes.extend(bytes);
        self.feed_stream(peer);
        Ok(())
    }

    pub(super) fn on_stream_grant(&mut self, index: u32, bytes: usize) {
        let link = self.link(index);
        link.stream_credit = link.stream_credit.saturating_add(bytes);
        self.stir(index);
    }

    pub(super) fn on_stream_end(&mut self, link: u32) {
        let peer = self.link(link).peer;
        self.peers[peer as usize].stream.ended = true;
        self.feed_stream(peer);
    }

    /// What a reader that finds no bytes is told: nothing yet, the stream's end, or the peer's failure.
    fn stream_status(&self, peer: u32) -> Option<Result<()>> {
        let peer = &self.peers[peer as usize];
        match peer.failure.as_ref().filter(|_| peer.gone) {
            _ if peer.stream.ended => Some(Ok(())),
            Some(error) if error.kind() == ErrorKind::PeerClosed => Some(Ok(())),
            failure => failure.map(|error| Err(error.clone())),
        }
    }

    /// Gives a peer's bytes to its readers, and returns credit for them.
    pub(super) fn feed_stream(&mut self, index: u32) {
        while let Some(&id) = self.peers[index as usize].stream.receives.front() {
            let status = self.stream_status(index);
            let (stream, Slot { op, outcome, .. }) = (&mut self.peers[index as usize].stream, self.slots.at(id));
            let Op::Reading { from, exact } = *op else { unreachable!("a reader that ends leaves the queue") };
            let (buffer, filled) = (&mut outcome.buffer, outcome.len);
            let room = buffer.capacity();
            let read = buffer.prepare(filled + stream.bytes.len()).and_then(|fits| {
                stream.consume(fits - filled, |offset, bytes| buffer.write(filled + offset, bytes.into()))
            });
            outcome.len += read.as_ref().unwrap_or(&0);
            outcome.result = match (read, status) {
                (Err(error), _) => Err(error),
                _ if outcome.len == room || (outcome.len > 0 && !exact) => Ok(()),
                (_, Some(Ok(()))) if exact => {
                    Err(error!(PeerClosed, "the stream ended after {} of {room} bytes", outcome.len))
                }
                (_, Some(status)) => status,
                (_, None) => break,
            };
            (*op, outcome.source) = (Op::Read(from), Some(from));
            stream.receives.pop_front();
            self.announce(id);
        }
        self.return_stream_credit(index);
    }

    fn return_stream_credit(&mut self, peer: u32) {
        for position in 0..self.peers[peer as usize].links.len() {
            let owner = &self.peers[peer as usize];
            let (index, unread) = (owner.links[position], owner.stream.bytes.len());
            if unread <= STREAM_WINDOW / 2 && self.link(index).stream_unreturned >= STREAM_WINDOW / 4 {
                let bytes = std::mem::take(&mut self.link(index).stream_unreturned) as u64;
                self.notify(index, Control::StreamGrant { bytes });
            }
        }
    }

    /// Takes a reader out of line, and puts back what it had read.
    pub(super) fn unread(&mut self, id: u64, from: Endpoint) {
        let outcome = &mut self.slots.at(id).outcome;
        let bytes = outcome.buffer.copy_out(std::mem::take(&mut outcome.len)).unwrap_or_default();
        if let Ok(peer) = self.peer(from) {
            peer.stream.receives.retain(|&other| other != id);
            peer.stream.bytes.extend(&bytes);
            peer.stream.bytes.rotate_right(bytes.len());
            if !bytes.is_empty() {
                self.feed_stream(from.peer);
            }
        }
    }
}

impl Operations {
    /// Adds bytes to the stream to a peer. All endpoints between two workers that were made from addresses share one
    /// stream each way. It finishes as the reader makes room. If it fails, [`Outcome::len`](crate::Outcome::len) bytes went.
    pub fn stream_send(&mut self, endpoint: Endpoint, buffer: impl Into<Buffer>) -> Request {
        self.enqueue(endpoint, Op::Writing(false), buffer.into(), 0)
    }

    /// Ends the stream to a peer, after what was sent. The endpoint stays open for everything else.
    pub fn stream_shutdown(&mut self, endpoint: Endpoint) -> Request {
        self.enqueue(endpoint, Op::Writing(true), Buffer::empty(), 0)
    }

    /// Adds as many bytes to the stream as can be finished on return, and counts them. With no room it would block.
    pub fn try_stream_send<'a>(&mut self, endpoint: Endpoint, data: impl Into<View<'a>>) -> Result<usize> {
        let index = self.open_link(endpoint)?;
        let link = &mut self.state.links[index as usize];
        let (lane, data) = (&mut self.state.lanes[link.lane], data.into());
        if !link.welcome || !link.stream_sends.is_empty() || (link.stream_credit == 0 && !data.is_empty()) {
            return Err(ErrorKind::WouldBlock.into());
        }
        let data = data.part(0, link.stream_credit.min(lane.frame));
        self.interfaces[link.lane].am_zcopy(link.wire, wire::STREAM, &[], data, None)?;
        link.twin.sent += 1;
        link.stream_credit -= data.len();
        lane.stats.streamed.add(data.len());
        Ok(data.len())
    }

    pub(super) fn step_stream(&mut self, index: u32, id: u64) -> Result<Step> {
        let link = &mut self.state.links[index as usize];
        let (lane, interface) = (&mut self.state.lanes[link.lane], &mut self.interfaces[link.lane]);
        let Slot { op, outcome, .. } = self.state.slots.at(id);
        let status = if matches!(op, Op::Writing(true)) {
            let (frame, bytes) = Control::StreamEnd.pack();
            interface
                .am_zcopy(link.wire, frame, &bytes, View::EMPTY, Some(Token(id)))
                .inspect(|_| link.twin.sent += 1)?
        } else {
            let (start, len) = (outcome.len, outcome.buffer.len());
            let end = len.min(start + link.stream_credit.min(lane.frame));
            if end == start && end < len {
                return Ok(Step::Wait);
            }
            let token = if end == len { Token(id) } else { Token::IGNORED };
            let status = send_range(interface, link, wire::STREAM, &[&[]], &mut outcome.buffer, start..end, token)?;
            (outcome.len, link.stream_credit) = (end, link.stream_credit - (end - start));
            lane.stats.streamed.add(end - start);
            if end < len {
                return Ok(Step::Again);
            }
            status
        };
        match status {
            Status::InProgress => *op = Op::Awaiting,
            Status::Done(()) => self.state.finish(id, Ok(())),
        }
        Ok(Step::Next)
    }

    /// Reads at least one byte of a peer's stream. A length of zero is the stream's orderly end.
    pub fn stream_recv(&mut self, endpoint: Endpoint, buffer: impl Into<Buffer>) -> Request {
        self.read_stream(endpoint, buffer.into(), false)
    }

    /// Fills the buffer from a peer's stream. If the stream ends first, it fails with `PeerClosed`.
    pub fn stream_recv_exact(&mut self, endpoint: Endpoint, buffer: impl Into<Buffer>) -> Request {
        self.read_stream(endpoint, buffer.into(), true)
    }

    fn read_stream(&mut self, from: Endpoint, buffer: Buffer, exact: bool) -> Request {
        if let Err(error) = buffer.check_writable().and_then(|()| self.listen_to(from)) {
            return Request::failed(error, buffer);
        }
        let id = self.state.slots.insert(Op::Reading { from, exact }, buffer, 0).id;
        self.state.peers[from.peer as usize].stream.receives.push_back(id);
        self.state.feed_stream(from.peer);
        self.catch_up();
        Request::pending(self.state.ticket(id, true))
    }

    /// Connects if need be, so that the peer's end is noticed.
    fn listen_to(&mut self, endpoint: Endpoint) -> Result<()> {
        self.state.reap();
        if self.state.peer(endpoint).map(|peer| peer.tx == NONE && peer.holds > 0)? {
            // A failure reaches readers when the peer is seen off.
            _ = self.open_link(endpoint);
        }
        Ok(())
    }

    /// Reads what has arrived of a peer's stream, and counts it. Zero is the stream's end; with nothing there it would block.
    pub fn try_stream_recv<'a>(&mut self, endpoint: Endpoint, to: impl Into<ViewMut<'a>>) -> Result<usize> {
        self.listen_to(endpoint)?;
        let (mut to, status) = (to.into(), self.state.stream_status(endpoint.peer));
        let stream = &mut self.state.peer(endpoint)?.stream;
        if stream.is_empty() && !to.is_empty() {
            return status.unwrap_or(Err(ErrorKind::WouldBlock.into())).map(|()| 0);
        }
        let count = stream.consume(to.len(), |offset, bytes| {
            to.reborrow().part(offset, usize::MAX).copy_from(bytes.into());
            Ok(())
        });
        self.state.return_stream_credit(endpoint.peer);
        self.catch_up();
        count
    }

    /// The endpoints whose streams have unread bytes, and how many.
    pub fn readable_streams(&self) -> impl Iterator<Item = (Endpoint, usize)> {
        self.state.peers.iter().map(|(_, peer)| (peer.endpoint, peer.stream.bytes.len())).filter(|&(_, len)| len > 0)
    }
}
