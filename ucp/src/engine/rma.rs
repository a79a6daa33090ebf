//! Put, get, atomics, flush and fence.

use ucs::{Completion, ErrorKind, Result, View, ViewMut};
use uct::{Atomic, RemoteKey, Status, Token};

use super::pump::Step;
use super::slots::{Notify, Op};
use super::{Endpoint, NONE, Operations};
use crate::request::Stage;
use crate::{Buffer, Request};

/// The link of an endpoint that has nothing queued, with its interface and counters.
macro_rules! open_link {
    ($self:ident, $endpoint:expr) => {{
        let index = $self.state.tx($endpoint);
        let link = $self.state.links.get_mut(index as usize).filter(|link| link.welcome && link.queue.is_empty());
        link.map(|link| (index, &mut $self.interfaces[link.lane], &mut $self.state.lanes[link.lane].stats, link))
    }};
}

/// An operation's link and status, or `None` if it has to queue behind others.
type Tried<T> = Option<Result<(u32, Status<T>)>>;

#[inline(always)]
fn without_value(status: Status) -> Status<u64> {
    if status == Status::InProgress { Status::InProgress } else { Status::Done(0) }
}

/// Passes on every error but those that the queue can overcome.
#[inline(always)]
fn or_queue<T>(result: Option<Result<T>>) -> Option<Result<T>> {
    result.filter(|result| {
        !result.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TooLarge))
    })
}

impl Operations {
    /// Reads a key that the endpoint's peer made with [`Region::pack_key`](crate::Region::pack_key). It connects,
    /// and on shared memory waits for the peer's background thread to hand over an allocated region.
    pub fn unpack_key(&mut self, endpoint: Endpoint, bytes: &[u8]) -> Result<RemoteKey> {
        let link = self.open_link(endpoint)?;
        let link = self.state.link(link);
        self.interfaces[link.lane].unpack_key(link.wire, bytes)
    }

    #[inline(always)]
    fn put_now(
        &mut self,
        endpoint: Endpoint,
        data: View<'_>,
        key: &RemoteKey,
        offset: u64,
        token: Option<Token>,
    ) -> Tried<()> {
        let (index, interface, stats, link) = open_link!(self, endpoint)?;
        Some(interface.put_short(link.wire, data, key, offset, token).map(|status| {
            stats.puts.add(data.len());
            link.unflushed |= !key.is_mapped();
            (index, status)
        }))
    }

    /// Writes the buffer at `offset` of the key's region.
    ///
    /// When it has finished the buffer is free. A [`flush`](Self::flush) shows that the target has the data, or
    /// refused it. A message sent later on the endpoint arrives after it.
    #[inline(always)]
    pub fn put(&mut self, endpoint: Endpoint, buffer: impl Into<Buffer>, key: &RemoteKey, offset: u64) -> Request {
        let (buffer, token) = (buffer.into(), Token(self.state.slots.next_id()));
        let tried = buffer.view().and_then(|data| self.put_now(endpoint, data, key, offset, Some(token)));
        self.moved(tried, endpoint, true, buffer, key, offset)
    }

    /// The request of a put or a get that has been `tried` at once.
    #[inline(always)]
    fn moved(
        &mut self,
        tried: Tried<()>,
        endpoint: Endpoint,
        is_put: bool,
        buffer: Buffer,
        key: &RemoteKey,
        offset: u64,
    ) -> Request {
        let len = buffer.len();
        match or_queue(tried) {
            Some(Ok((_, Status::Done(())))) => Request::done(buffer),
            Some(Ok((link, Status::InProgress))) => Request::pending(self.awaiting(link, buffer, len)),
            Some(Err(error)) => Request::failed(error, buffer),
            None => {
                Request::pending(self.out_of_line(move |this| this.transfer_one(endpoint, is_put, buffer, key, offset)))
            }
        }
    }

    /// A put that is finished on return, or does nothing. Unless the key is mapped, it must fit one frame.
    #[inline(always)]
    pub fn try_put<'a>(
        &mut self,
        endpoint: Endpoint,
        data: impl Into<View<'a>>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        let data = data.into();
        self.retrying(
            endpoint,
            #[inline(always)]
            |this| this.put_now(endpoint, data, key, offset, None),
        )
        .map(drop)
    }

    /// Runs a call that needs an open link, connecting first if need be.
    #[inline(always)]
    fn retrying<T>(&mut self, endpoint: Endpoint, call: impl FnOnce(&mut Self) -> Option<Result<T>>) -> Result<T> {
        if self.state.tx(endpoint) == NONE {
            self.open_link(endpoint)?;
        }
        call(self).unwrap_or_else(|| Err(ErrorKind::WouldBlock.into()))
    }

    #[inline(always)]
    fn get_now(
        &mut self,
        endpoint: Endpoint,
        mut to: ViewMut<'_>,
        key: &RemoteKey,
        offset: u64,
        token: Token,
    ) -> Tried<()> {
        let (index, interface, stats, link) = open_link!(self, endpoint)?;
        Some(interface.get_short(link.wire, to.reborrow(), key, offset, token).map(|status| {
            stats.gets.add(to.len());
            (index, status)
        }))
    }

    /// Fills the buffer from `offset` of the key's region. It does not see puts that are posted after it.
    #[inline(always)]
    pub fn get(&mut self, endpoint: Endpoint, buffer: impl Into<Buffer>, key: &RemoteKey, offset: u64) -> Request {
        let (mut buffer, token) = (buffer.into(), Token(self.state.slots.next_id()));
        let tried = buffer.view_mut().and_then(|to| self.get_now(endpoint, to, key, offset, token));
        self.moved(tried, endpoint, false, buffer, key, offset)
    }

    #[inline(always)]
    fn post_now(
        &mut self,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        offset: u64,
        token: Option<Token>,
    ) -> Tried<()> {
        let (index, interface, stats, link) = open_link!(self, endpoint)?;
        Some(interface.atomic_post(link.wire, atomic, key, offset, token).map(|status| {
            stats.atomics.add(atomic.size());
            link.unflushed |= !key.is_mapped();
            (index, status)
        }))
    }

    /// Applies an atomic operation without asking for the previous value. It finishes as a put does.
    #[inline(always)]
    pub fn atomic_post(&mut self, endpoint: Endpoint, atomic: Atomic, key: &RemoteKey, offset: u64) -> Request {
        let token = Token(self.state.slots.next_id());
        let tried = self.post_now(endpoint, atomic, key, offset, Some(token));
        self.applied(
            tried.map(|tried| tried.map(|(link, status)| (link, without_value(status)))),
            endpoint,
            atomic,
            key,
            offset,
            false,
        )
    }

    /// An [`atomic_post`](Self::atomic_post) that is finished on return, or does nothing.
    #[inline(always)]
    pub fn try_atomic_post(&mut self, endpoint: Endpoint, atomic: Atomic, key: &RemoteKey, offset: u64) -> Result<()> {
        self.retrying(
            endpoint,
            #[inline(always)]
            |this| this.post_now(endpoint, atomic, key, offset, None),
        )
        .map(drop)
    }

    /// Applies an atomic operation, and gives the previous value as [`Outcome::value`](crate::Outcome::value).
    #[inline(always)]
    pub fn atomic_fetch(&mut self, endpoint: Endpoint, atomic: Atomic, key: &RemoteKey, offset: u64) -> Request {
        let token = Token(self.state.slots.next_id());
        let fetched = open_link!(self, endpoint).map(
            #[inline(always)]
            |(index, interface, stats, link)| {
                let status = interface.atomic_fetch(link.wire, atomic, key, offset, token)?;
                stats.atomics.add(atomic.size());
                Ok((index, status))
            },
        );
        self.applied(fetched, endpoint, atomic, key, offset, true)
    }

    /// The request of an atomic operation that has been `tried` at once.
    #[inline(always)]
    fn applied(
        &mut self,
        tried: Tried<u64>,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        offset: u64,
        fetches: bool,
    ) -> Request {
        match or_queue(tried) {
            Some(Ok((_, Status::Done(value)))) => Request::applied(atomic.size(), value),
            Some(Ok((link, Status::InProgress))) => {
                Request::pending(self.awaiting(link, Buffer::empty(), atomic.size()))
            }
            Some(Err(error)) => Request::failed(error, Buffer::empty()),
            None => Request::pending(self.out_of_line(move |this| {
                let op = Op::Atomic(Box::new((atomic, key.clone(), offset)), fetches);
                this.enqueue(endpoint, op, Buffer::empty(), atomic.size())
            })),
        }
    }

    /// Finishes when the endpoint's earlier puts and atomics have changed the target's memory, its gets have
    /// finished, and its queued messages have left or been announced. It reports the first put or posted
    /// atomic that the target refused. It needs no answer unless operations went by message.
    pub fn flush(&mut self, endpoint: Endpoint) -> Request {
        let token = Token(self.state.slots.next_id());
        let flushed = open_link!(self, endpoint).map(|(index, interface, _, link)| {
            let status = interface.flush(link.wire, token)?;
            link.unflushed = false;
            Ok((index, status))
        });
        let result = match (or_queue(flushed), self.state.peer(endpoint)) {
            (Some(Ok((link, Status::InProgress))), _) => {
                return Request::pending(self.awaiting(link, Buffer::empty(), 0));
            }
            (Some(result), _) => result.map(drop),
            (None, Ok(peer)) if peer.tx != NONE => return self.enqueue(endpoint, Op::Flush, Buffer::empty(), 0),
            // A peer that left in good order has lost nothing that a flush covers, unless a put was under way.
            (None, Ok(peer)) => peer
                .failure
                .clone()
                .filter(|error| error.kind() != ErrorKind::PeerClosed || peer.lost_puts)
                .map_or(Ok(()), Err),
            (None, Err(error)) => Err(error),
        };
        result.map_or_else(|error| Request::failed(error, Buffer::empty()), |()| Request::done(Buffer::empty()))
    }

    /// The endpoints that have a connection to send on.
    fn connected(&self) -> Vec<Endpoint> {
        self.state.peers.iter().filter(|(_, peer)| peer.tx != NONE).map(|(_, peer)| peer.endpoint).collect()
    }

    /// [`flush`](Self::flush), for every endpoint that has not ended.
    pub fn flush_all(&mut self) -> Request {
        let parent = self.state.slots.insert(Op::Parent(Box::new(Completion::new(1))), Buffer::empty(), 0).id;
        let mut first_error = Ok(());
        for endpoint in self.connected() {
            let mut request = self.flush(endpoint);
            if let Some(outcome) = self.test(&mut request) {
                first_error = first_error.and(outcome.result);
            } else if let (Stage::Pending(ticket), Op::Parent(parts)) =
                (request.into_stage(), &mut self.state.slots.at(parent).op)
                && let Some(id) = self.state.office.redeem(ticket)
            {
                parts.add(1);
                self.state.set_notify(id, Notify::Parent(parent));
            }
        }
        self.state.finish_part(parent, first_error);
        Request::pending(self.state.ticket(parent, false))
    }

    /// Orders the endpoint's earlier puts, gets and atomics before its later ones, on any region. It does not wait.
    pub fn fence(&mut self, endpoint: Endpoint) -> Result<()> {
        if let Some(result) =
            or_queue(open_link!(self, endpoint).map(|(_, interface, _, link)| interface.fence(link.wire)))
        {
            return result;
        }
        if self.state.peer(endpoint)?.tx != NONE {
            let request = self.enqueue(endpoint, Op::Fence, Buffer::empty(), 0);
            self.release(request);
        }
        Ok(())
    }

    /// [`fence`](Self::fence), on each endpoint. It gives no order between endpoints.
    pub fn fence_all(&mut self) {
        // An endpoint that has ended has nothing left to order.
        self.connected().into_iter().for_each(|endpoint| _ = self.fence(endpoint));
    }

    pub(super) fn step_one_sided(&mut self, index: u32, id: u64) -> Result<Step> {
        let link = &mut self.state.links[index as usize];
        let (interface, slot) = (&mut self.interfaces[link.lane], self.state.slots.at(id));
        let status = match &slot.op {
            Op::Atomic(operation, fetches) => {
                let (atomic, key, offset) = &**operation;
                let status = if *fetches {
                    interface.atomic_fetch(link.wire, *atomic, key, *offset, Token(id))?
                } else {
                    link.unflushed |= !key.is_mapped();
                    without_value(interface.atomic_post(link.wire, *atomic, key, *offset, Some(Token(id)))?)
                };
                self.state.lanes[link.lane].stats.atomics.add(atomic.size());
                status
            }
            Op::Flush => {
                let status = interface.flush(link.wire, Token(id))?;
                link.unflushed = false;
                without_value(status)
            }
            _ => interface.fence(link.wire).map(|()| Status::Done(0))?,
        };
        match status {
            Status::InProgress => slot.op = Op::Awaiting,
            Status::Done(value) => {
                slot.outcome.value = value;
                self.state.finish(id, Ok(()));
            }
        }
        Ok(Step::Next)
    }
}
