//! Closing endpoints, and retiring connections that neither side uses.

use ucs::{Error, ErrorKind, Result};
use uct::{Status, Token};

use super::link::Link;
use super::slots::Op;
use super::{Endpoint, NONE, Operations, State};
use crate::wire::Control;
use crate::{Buffer, Request};

/// A graceful close in progress. No step needs a call by the peer unless operations are outstanding.
pub(super) struct Closing {
    pub request: u64,
    next: Next,
    /// The transport has yet to report the step before.
    waiting: bool,
    /// The first thing that went wrong.
    result: Result<()>,
}

#[derive(Clone, Copy, PartialEq)]
enum Next {
    /// Once the link's requests have finished.
    Flush,
    Drain,
    Leave,
}

impl Closing {
    /// The close's result when the link ends first. A peer that has left in good order wants nothing more.
    pub fn result_of_end(self, error: &Error, lost_puts: bool) -> Result<()> {
        if error.kind() == ErrorKind::PeerClosed && !lost_puts { self.result } else { Err(error.clone()) }
    }
}

impl Link {
    pub(super) fn is_quiet(&self) -> bool {
        self.active == 0 && self.control.is_empty()
    }
}

impl State {
    fn list_closing(&mut self, link: u32) {
        if !self.closing.contains(&link) {
            self.closing.push(link);
        }
    }

    /// The peer has no more use for a link.
    pub(super) fn retire(&mut self, link: u32) {
        self.link(link).released_there = true;
        self.list_closing(link);
    }

    pub(super) fn on_release(&mut self, link: u32, stays: bool) {
        let peer = self.link(link).peer;
        for other in self.peers[peer as usize].links.clone() {
            let twin = &self.link(other).twin;
            if (twin.is_given_up && !twin.dialled_here) || other == link {
                self.retire(other);
            }
        }
        let peer = &mut self.peers[peer as usize];
        // A peer that has connected anew has a stream again, whichever of the two notes comes first.
        if stays {
            peer.stream.link.take_if(|newest| *newest == link);
        } else if peer.stream.link.is_none_or(|newest| newest == link) {
            peer.took_leave = true;
            self.on_stream_end(link);
        }
    }

    pub(super) fn on_close_step(&mut self, link: u32, result: Result<()>) {
        let link = self.link(link);
        // The link's end follows, and only then is it known whether the peer had taken its leave.
        let is_ending = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::PeerFailed);
        if let Some(closing) = link.closing.as_mut().filter(|_| !is_ending) {
            link.unflushed &= !(result.is_ok() && closing.next == Next::Drain);
            closing.waiting = false;
            if closing.result.is_ok() {
                closing.result =
                    result.or_else(|error| if error.kind() == ErrorKind::PeerClosed { Ok(()) } else { Err(error) });
            }
        }
    }

    /// Whether neither side has a use for a link.
    fn is_unwanted(&self, index: u32) -> bool {
        let link = &self.links[index as usize];
        let peer = &self.peers[link.peer as usize];
        let has_stream = !peer.stream.is_empty() && !link.twin.is_given_up;
        let wanted_here = !link.released_here && ((peer.holds > 0 && peer.tx == index) || has_stream);
        link.released_there && link.closing.is_none() && !wanted_here
    }

    fn is_due(&self, index: u32) -> bool {
        let link = &self.links[index as usize];
        link.is_quiet()
            && link.closing.as_ref().map_or(self.is_unwanted(index), |closing| !closing.waiting && link.welcome)
    }

    pub(super) fn closing_is_due(&self) -> bool {
        // A step that found no room is retried when the transport reports some.
        self.closing.iter().any(|&link| self.is_due(link) && !self.links[link as usize].close_is_blocked)
    }

    /// Gives up one hold on an endpoint. With the last, its handles go stale and its receives end.
    fn let_go(&mut self, endpoint: Endpoint) -> Result<bool> {
        let peer = self.peer(endpoint)?;
        peer.holds = peer.holds.saturating_sub(1);
        if peer.holds > 0 {
            return Ok(false);
        }
        self.end_receives(endpoint.peer, &ErrorKind::Cancelled.into());
        self.peers[endpoint.peer as usize].stream = Default::default();
        self.renew_endpoint(endpoint.peer);
        // Unread stream bytes may have kept a link that the peer has released.
        for link in self.peers[endpoint.peer as usize].links.clone() {
            if self.link(link).released_there {
                self.list_closing(link);
            }
        }
        Ok(true)
    }
}

impl Operations {
    /// Closes an endpoint gracefully, without blocking. The handle is stale at once, and receives that name it are
    /// cancelled; sends, puts and gets go on.
    ///
    /// The request finishes when they have, and what was sent would arrive even if this process exited. For an idle
    /// endpoint that needs no call by the peer. A peer that we met at a listener then sees `PeerClosed`. One that
    /// has an endpoint of its own to our address sees the end of our stream, and `PeerClosed` when this worker or
    /// its process ends.
    pub fn close(&mut self, endpoint: Endpoint) -> Request {
        let link = self.state.tx(endpoint);
        let flushed =
            (link == NONE || self.state.peers[endpoint.peer as usize].holds > 1).then(|| self.flush(endpoint));
        match (self.state.let_go(endpoint), flushed) {
            // Nothing was sent, so there is no need to wait for a listener's owner.
            (Ok(true), None) if !self.state.link(link).welcome && self.state.link(link).active == 0 => {
                self.state.end_link(link, ErrorKind::PeerClosed.into());
                self.close_discarded();
                Request::done(Buffer::empty())
            }
            (Ok(true), None) if self.state.link(link).closing.is_none() => {
                let request = self.state.slots.insert(Op::Close(link), Buffer::empty(), 0).id;
                self.state.link(link).closing =
                    Some(Closing { request, next: Next::Flush, waiting: false, result: Ok(()) });
                self.state.peers[endpoint.peer as usize].tx = NONE;
                self.state.list_closing(link);
                let ticket = self.state.ticket(request, false);
                self.tend_closing();
                Request::pending(ticket)
            }
            (last, flushed) => {
                if last == Ok(true) {
                    self.state.review_peer(endpoint.peer);
                }
                flushed.unwrap_or_else(|| Request::done(Buffer::empty()))
            }
        }
    }

    /// Closes an endpoint by force. Its operations end with `Cancelled` before this returns, what was sent may be
    /// lost, and the peer sees `PeerFailed`. If the endpoint is held more than once, this only gives up a hold.
    pub fn abort(&mut self, endpoint: Endpoint) -> Result<()> {
        if self.state.let_go(endpoint)? {
            for link in self.state.peers[endpoint.peer as usize].links.clone() {
                self.abort_link(link, &ErrorKind::Cancelled.into());
            }
            self.state.review_peer(endpoint.peer);
            self.close_discarded();
        }
        Ok(())
    }

    /// Ends a link by force, and gives its peer.
    pub(super) fn abort_link(&mut self, index: u32, error: &Error) -> u32 {
        let Link { lane, wire, peer, .. } = *self.state.link(index);
        // The transport goes first: it withdraws the offers of buffers that are about to be freed.
        _ = self.interfaces[lane].abort(wire);
        self.state.remove_link(index, error, false);
        peer
    }

    pub(super) fn close_discarded(&mut self) {
        for (lane, wire, orderly) in self.state.discarded.drain(..) {
            let interface = &mut self.interfaces[lane];
            _ = if orderly { interface.close(wire) } else { interface.abort(wire) };
        }
    }

    #[inline(never)]
    pub(super) fn tend_closing(&mut self) -> usize {
        let mut count = 0;
        let mut position = 0;
        while let Some(&link) = self.state.closing.get(position) {
            if self.state.is_due(link) && self.step_close(link) {
                count += 1;
            } else if self.state.link(link).closing.is_none() && !self.state.is_unwanted(link) {
                self.state.closing.swap_remove(position);
            } else {
                position += 1;
            }
        }
        self.close_discarded();
        count
    }

    /// Takes the next step of closing or retiring a quiet link, if the transport allows.
    fn step_close(&mut self, index: u32) -> bool {
        let link = &mut self.state.links[index as usize];
        let (peer, interface) = (link.peer, &mut self.interfaces[link.lane]);
        let exclusive = self.state.peers[peer as usize].met_at_listener;
        let Some(closing) = link.closing.as_mut().filter(|closing| closing.next != Next::Leave) else {
            if let Some(Closing { request, result, .. }) = link.closing.take() {
                self.state.finish(request, result);
            }
            if exclusive || self.state.is_unwanted(index) {
                self.state.remove_link(index, &ErrorKind::PeerClosed.into(), true);
                self.state.review_peer(peer);
            }
            return true;
        };
        let token = Token(closing.request);
        let (status, next) = match closing.next {
            Next::Flush => (interface.flush(link.wire, token), Next::Drain),
            _ if !exclusive && !link.released_here => {
                link.released_here = true;
                let owner = &mut self.state.peers[peer as usize];
                let stays = owner.holds > 0 && owner.tx != NONE && owner.tx != index;
                owner.was_left = !stays;
                self.state.notify(index, Control::Release { stays });
                self.pump_notes(index);
                return true;
            }
            _ => (interface.drain(link.wire, token), Next::Leave),
        };
        link.close_is_blocked = status.as_ref().is_err_and(Error::would_block);
        if link.close_is_blocked {
            return false;
        }
        link.unflushed &= status.as_ref() != Ok(&Status::Done(())) && next != Next::Leave;
        (closing.next, closing.waiting) = (next, true);
        if status != Ok(Status::InProgress) {
            self.state.on_close_step(index, status.map(drop));
        }
        true
    }
}
