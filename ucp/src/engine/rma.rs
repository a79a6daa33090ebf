//! Put, get, atomics, batches, flush and fence.

use ucs::{Completion, ErrorKind, Result, View, ViewMut, error};
use uct::{Access, Atomic, RemoteKey, Reply, Status, Token};

use super::outbound::{Send, Step};
use super::slots::{Notify, Op, Slot};
use super::{Delivery, Endpoint, NONE, Operations, State};
use crate::request::Stage;
use crate::wire::am_word;
use crate::{Buffer, Outcome, Request};

#[derive(Clone, Copy, Debug)]
struct Block {
    local: usize,
    remote: u64,
    len: usize,
}

/// Many blocks between one buffer and one region, for [`put_batch`](Operations::put_batch) and
/// [`get_batch`](Operations::get_batch).
#[derive(Clone, Debug, Default)]
pub struct Batch {
    blocks: Vec<Block>,
    notification: Option<(u32, Vec<u8>)>,
}

impl Batch {
    /// No blocks, and no notification.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `len` bytes, at the offset `local` of the buffer and `remote` of the region.
    pub fn push(&mut self, local: usize, remote: u64, len: usize) -> &mut Self {
        self.blocks.push(Block { local, remote, len });
        self
    }

    /// Sends an active message with this header once all the blocks have been moved. It is not sent if any failed.
    pub fn notify(&mut self, id: u32, header: &[u8]) -> &mut Self {
        self.notification = Some((id, header.to_vec()));
        self
    }
}

/// A place in a list of blocks: which block, and how far into it.
#[derive(Clone, Copy, Default, PartialEq)]
struct Cursor(usize, usize);

impl Cursor {
    /// What is left of the block that it is in.
    fn rest(self, blocks: &[Block]) -> Option<Block> {
        blocks.get(self.0).map(|block| Block {
            local: block.local + self.1,
            remote: block.remote + self.1 as u64,
            len: block.len - self.1,
        })
    }

    fn advance(&mut self, blocks: &[Block], len: usize) {
        *self = if self.1 + len < blocks[self.0].len { Self(self.0, self.1 + len) } else { Self(self.0 + 1, 0) };
    }
}

/// A put or get that takes more than one call of the transport.
pub(super) struct Transfer {
    is_put: bool,
    key: RemoteKey,
    batch: Batch,
    /// It ends only when the target has the data.
    flushes: bool,
    issued: Cursor,
    answered: Cursor,
    /// One for the issuing, and one for each report that the transport owes.
    parts: Completion,
}

impl Transfer {
    pub fn has_begun(&self) -> bool {
        self.issued != Cursor::default() || self.parts.outstanding() > 1
    }
}

impl State {
    pub(super) fn on_transferred(&mut self, id: u64, result: Result<Reply<'_>>) {
        let Slot { op: Op::Transfer(transfer), outcome, .. } = self.slots.at(id) else { return };
        let result = result.and_then(|reply| match (reply, transfer.answered.rest(&transfer.batch.blocks)) {
            (Reply::Data(bytes), Some(block)) => {
                transfer.answered.advance(&transfer.batch.blocks, bytes.len());
                outcome.buffer.write(block.local, (&bytes[..bytes.len().min(block.len)]).into())
            }
            _ => Ok(()),
        });
        self.finish_transfer_part(id, result);
    }

    fn finish_transfer_part(&mut self, id: u64, result: Result<()>) {
        let Slot { op, link, .. } = self.slots.at(id);
        let Op::Transfer(transfer) = op else { return };
        // After a failure the answers no longer line up with the blocks, so it ends at once.
        let failed = result.is_err();
        if !transfer.parts.finish(result) && !failed {
            return;
        }
        match (transfer.parts.result(), transfer.batch.notification.take()) {
            (Ok(()), Some((handler, header))) => {
                let mut send = Send::new(true, am_word(handler, header.len()), &header, 0, Delivery::Eager, false);
                send.follows_batch = true;
                let link = *link;
                *op = Op::Send(send);
                self.link(link).queue.push_back(id);
                self.set_gate(link);
                self.stir(link);
            }
            (result, _) => self.finish(id, result),
        }
    }
}

/// The link of an endpoint that has nothing queued, with its interface and counters.
macro_rules! open_link {
    ($self:ident, $endpoint:expr) => {{
        let index = $self.state.tx($endpoint);
        let link = $self.state.links.get_mut(index as usize).filter(|link| link.welcome && link.queue.is_empty());
        link.map(|link| (index, &mut $self.interfaces[link.lane], &mut $self.state.lanes[link.lane].stats, link))
    }};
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
    ) -> Option<Result<(u32, Status)>> {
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
        let len = buffer.len();
        match or_queue(buffer.view().and_then(|data| self.put_now(endpoint, data, key, offset, Some(token)))) {
            Some(Ok((_, Status::Done(())))) => Request::done(buffer),
            Some(Ok((link, Status::InProgress))) => Request::pending(self.awaiting(link, buffer, len)),
            Some(Err(error)) => Request::failed(error, buffer),
            None => {
                Request::pending(self.out_of_line(move |this| this.transfer_one(endpoint, true, buffer, key, offset)))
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
    ) -> Option<Result<(u32, Status)>> {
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
        let len = buffer.len();
        match or_queue(buffer.view_mut().and_then(|to| self.get_now(endpoint, to, key, offset, token))) {
            Some(Ok((_, Status::Done(())))) => Request::done(buffer),
            Some(Ok((link, Status::InProgress))) => Request::pending(self.awaiting(link, buffer, len)),
            Some(Err(error)) => Request::failed(error, buffer),
            None => {
                Request::pending(self.out_of_line(move |this| this.transfer_one(endpoint, false, buffer, key, offset)))
            }
        }
    }

    fn transfer_one(
        &mut self,
        endpoint: Endpoint,
        is_put: bool,
        buffer: Buffer,
        key: &RemoteKey,
        offset: u64,
    ) -> Request {
        let batch = Batch { blocks: vec![Block { local: 0, remote: offset, len: buffer.len() }], notification: None };
        self.transfer(endpoint, is_put, buffer, key, batch, false)
    }

    /// Puts every block of a batch, and finishes when the target has them all and the notification is sent.
    /// If any block is out of bounds, none is moved.
    pub fn put_batch(
        &mut self,
        endpoint: Endpoint,
        buffer: impl Into<Buffer>,
        key: &RemoteKey,
        batch: Batch,
    ) -> Request {
        self.transfer(endpoint, true, buffer.into(), key, batch, true)
    }

    /// Gets every block of a batch, and finishes when they are all here and the notification is sent.
    pub fn get_batch(
        &mut self,
        endpoint: Endpoint,
        buffer: impl Into<Buffer>,
        key: &RemoteKey,
        batch: Batch,
    ) -> Request {
        self.transfer(endpoint, false, buffer.into(), key, batch, false)
    }

    fn transfer(
        &mut self,
        endpoint: Endpoint,
        is_put: bool,
        buffer: Buffer,
        key: &RemoteKey,
        batch: Batch,
        flushes: bool,
    ) -> Request {
        let size = buffer.len();
        let check = |block: &Block| {
            if block.local > size || block.len > size - block.local {
                return Err(error!(
                    OutOfBounds,
                    "{} bytes at offset {} of a buffer of {size} bytes", block.len, block.local
                ));
            }
            key.check(block.remote, block.len, if is_put { Access::WRITE } else { Access::READ })
        };
        let header = batch.notification.as_ref().map_or(&[][..], |(_, header)| header);
        if let Err(error) = batch.blocks.iter().try_for_each(check).and_then(|()| self.check_header(header)) {
            return Request::failed(error, buffer);
        }
        let len = batch.blocks.iter().map(|block| block.len).fold(0, usize::saturating_add);
        let (issued, answered) = Default::default();
        let transfer =
            Transfer { is_put, key: key.clone(), batch, flushes, issued, answered, parts: Completion::new(1) };
        self.enqueue(endpoint, Op::Transfer(Box::new(transfer)), buffer, len)
    }

    pub(super) fn step_transfer(&mut self, index: u32, id: u64) -> Result<Step> {
        let link = &mut self.state.links[index as usize];
        let (interface, stats) = (&mut self.interfaces[link.lane], &mut self.state.lanes[link.lane].stats);
        let Slot { op: Op::Transfer(transfer), outcome: Outcome { buffer, .. }, .. } = self.state.slots.at(id) else {
            return Ok(Step::Next);
        };
        let Transfer { is_put, key, batch: Batch { blocks, .. }, flushes, issued, answered, parts } = &mut **transfer;
        let Some(Block { local, remote, len: left }) = issued.rest(blocks) else {
            if *flushes && interface.flush(link.wire, Token(id))? == Status::InProgress {
                parts.add(1);
            }
            // The notification must find the request gone from the head of the queue.
            link.queue.pop_front();
            self.state.finish_transfer_part(id, Ok(()));
            return Ok(Step::Again);
        };
        let copied = if *is_put {
            interface.mapped_destination(link.wire, key, remote, left)?.map(|to| buffer.read(local, to))
        } else {
            interface.mapped_source(link.wire, key, remote, left)?.map(|from| buffer.write(local, from))
        };
        let (len, status) = match copied {
            Some(result) => (left, result.map(Status::Done)?),
            None => {
                let len = left.min(interface.attributes().rma.bcopy);
                // Frames are written in order, so the report of a put's last covers them all.
                let token = if *is_put && (*flushes || len < left) { Token::IGNORED } else { Token(id) };
                let status = match buffer.view() {
                    _ if !*is_put => interface.get_bcopy(link.wire, len, |_| {}, key, remote, token)?,
                    Some(bytes) => interface.put_short(link.wire, bytes.part(local, len), key, remote, Some(token))?,
                    None => {
                        interface.put_bcopy(link.wire, len, |out| buffer.read(local, out), key, remote, Some(token))?
                    }
                };
                link.unflushed |= *is_put;
                (len, if token == Token::IGNORED { Status::Done(()) } else { status })
            }
        };
        if len == left {
            if *is_put { &mut stats.puts } else { &mut stats.gets }.add(blocks[issued.0].len);
        }
        issued.advance(blocks, len);
        match status {
            Status::InProgress => parts.add(1),
            Status::Done(()) => *answered = *issued,
        }
        Ok(Step::Again)
    }

    #[inline(always)]
    fn post_now(
        &mut self,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        offset: u64,
        token: Option<Token>,
    ) -> Option<Result<(u32, Status)>> {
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
        match or_queue(self.post_now(endpoint, atomic, key, offset, Some(token))) {
            Some(Ok((_, Status::Done(())))) => Request::applied(atomic.size(), 0),
            Some(Ok((link, Status::InProgress))) => {
                Request::pending(self.awaiting(link, Buffer::empty(), atomic.size()))
            }
            Some(Err(error)) => Request::failed(error, Buffer::empty()),
            None => {
                Request::pending(self.out_of_line(move |this| this.queue_atomic(endpoint, atomic, key, offset, false)))
            }
        }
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

    /// Applies an atomic operation, and gives the previous value as [`Outcome::value`].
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
        match or_queue(fetched) {
            Some(Ok((_, Status::Done(value)))) => Request::applied(atomic.size(), value),
            Some(Ok((link, Status::InProgress))) => {
                Request::pending(self.awaiting(link, Buffer::empty(), atomic.size()))
            }
            Some(Err(error)) => Request::failed(error, Buffer::empty()),
            None => {
                Request::pending(self.out_of_line(move |this| this.queue_atomic(endpoint, atomic, key, offset, true)))
            }
        }
    }

    fn queue_atomic(
        &mut self,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        offset: u64,
        fetches: bool,
    ) -> Request {
        self.enqueue(
            endpoint,
            Op::Atomic(Box::new((atomic, key.clone(), offset)), fetches),
            Buffer::empty(),
            atomic.size(),
        )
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
                    match interface.atomic_post(link.wire, *atomic, key, *offset, Some(Token(id)))? {
                        Status::Done(()) => Status::Done(0),
                        Status::InProgress => Status::InProgress,
                    }
                };
                self.state.lanes[link.lane].stats.atomics.add(atomic.size());
                status
            }
            Op::Flush => {
                let status = interface.flush(link.wire, Token(id))?;
                link.unflushed = false;
                if status == Status::InProgress { Status::InProgress } else { Status::Done(0) }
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
