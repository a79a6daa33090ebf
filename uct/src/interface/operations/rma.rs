//! Put, get, atomics, flush and fence. On mapped memory they are plain copies and processor atomics.

use std::iter::once;
use std::sync::atomic::{Ordering, fence};
use std::task::Poll;

use ucs::{ErrorKind, Result, View, ViewMut};

use super::{FLUSH_ALL, Operations};
use crate::interface::one_sided::{Initiator, misaligned};
use crate::memory::{Access, Atomic, AtomicOp, Block, RemoteKey, Span};
use crate::transport::{Notice, Payload, Remote};
use crate::types::{Endpoint, Status, Token};

impl Operations {
    /// Reads a key that the endpoint's peer packed. It never waits for the peer.
    ///
    /// On shared memory it maps an allocated region. Where the system does not let it open the peer's memory, as
    /// across PID namespaces, it asks the peer's async thread for that. Operations on the key then would block until
    /// the answer has come, which needs no call by the peer and wakes a sleeper.
    pub fn unpack_key(&mut self, endpoint: Endpoint, bytes: &[u8]) -> Result<RemoteKey> {
        RemoteKey::unpack(bytes, self.connections.find(endpoint)?.domain(), |owner, whereabouts, token| {
            self.attach().reach(endpoint.link, owner, whereabouts, token)
        })
    }

    /// Checks a range as a get would, and gives its memory if that is mapped. `None` means that gets go another way.
    pub fn mapped_source<'k>(
        &mut self,
        endpoint: Endpoint,
        key: &'k RemoteKey,
        offset: u64,
        len: usize,
    ) -> Result<Option<View<'k>>> {
        Ok(self.direct(endpoint, key, offset, len, Access::READ)?.map(ViewMut::into_view))
    }

    /// Checks a range as a put would, and gives its memory if that is mapped. `None` means that puts go another way.
    pub fn mapped_destination<'k>(
        &mut self,
        endpoint: Endpoint,
        key: &'k RemoteKey,
        offset: u64,
        len: usize,
    ) -> Result<Option<ViewMut<'k>>> {
        self.direct(endpoint, key, offset, len, Access::WRITE)
    }

    /// Writes `data` at `offset` of the key's region. When a put is done its source is free; a
    /// [`flush`](Self::flush) shows that the target has it, or that it refused it.
    #[inline(always)]
    pub fn put_short<'a>(
        &mut self,
        endpoint: Endpoint,
        data: impl Into<View<'a>>,
        key: &RemoteKey,
        offset: u64,
        token: Option<Token>,
    ) -> Result<Status> {
        let data = data.into();
        match self.direct(endpoint, key, offset, data.len(), Access::WRITE)? {
            Some(to) => {
                self.pace.on_put();
                Ok(copy(to, data))
            }
            None => self.send_put(endpoint, Payload::Bytes(data), key, offset, token),
        }
    }

    /// Writes `len` bytes that `pack` puts straight into the target's memory or the transport's buffer.
    /// It is called at most once, and only if there is room.
    #[inline]
    pub fn put_bcopy(
        &mut self,
        endpoint: Endpoint,
        len: usize,
        mut pack: impl FnMut(ViewMut<'_>) -> Result<()>,
        key: &RemoteKey,
        offset: u64,
        token: Option<Token>,
    ) -> Result<Status> {
        match self.direct(endpoint, key, offset, len, Access::WRITE)? {
            Some(to) => pack(to).map(Status::Done),
            None => self.send_put(endpoint, Payload::Packed(len, &mut |out| pack(out.into())), key, offset, token),
        }
    }

    /// Writes a span of any length, which should stay as it is until the put is done. On shared memory it reaches a
    /// registered region by cross-memory attach, unless an operation by message is unfinished.
    pub fn put_zcopy(
        &mut self,
        endpoint: Endpoint,
        data: &Span,
        key: &RemoteKey,
        offset: u64,
        token: Token,
    ) -> Result<Status> {
        if let Some(to) = self.direct(endpoint, key, offset, data.len(), Access::WRITE)? {
            return Ok(copy(to, data.view().into_view()));
        }
        let whole = once((data.view().into_view(), [Block { local: 0, remote: offset, len: data.len() }]));
        if self.attach().put_attached(endpoint, key, whole)? {
            return Ok(Status::Done(()));
        }
        if let Some(status) = self.transfer(endpoint, data, (key, offset), false, token)? {
            return Ok(status);
        }
        let (data, key) = (data.clone(), key.clone());
        self.in_parts(endpoint, data.len(), self.attributes.rma.bcopy, token, move |initiator, at, len, token| {
            let part = Payload::Bytes(data.view().into_view().part(at, len));
            initiator.put(part, &key, offset + at as u64, Some(token))
        })
    }

    /// Reads into `to`, if that can be done at once. Otherwise the bytes come with the token, as
    /// [`Reply::Data`](crate::Reply::Data).
    #[inline]
    pub fn get_short<'a>(
        &mut self,
        endpoint: Endpoint,
        to: impl Into<ViewMut<'a>>,
        key: &RemoteKey,
        offset: u64,
        token: Token,
    ) -> Result<Status> {
        let mut to = to.into();
        self.get_bcopy(endpoint, to.len(), |from| _ = to.copy_from(from), key, offset, token)
    }

    /// Shows `len` bytes to `unpack`, if that can be done at once. Otherwise they come with the token, as
    /// [`Reply::Data`](crate::Reply::Data).
    #[inline]
    pub fn get_bcopy(
        &mut self,
        endpoint: Endpoint,
        len: usize,
        unpack: impl FnOnce(View<'_>),
        key: &RemoteKey,
        offset: u64,
        token: Token,
    ) -> Result<Status> {
        match self.direct(endpoint, key, offset, len, Access::READ)? {
            Some(from) => unpack(from.into_view()),
            None => return self.send_get(endpoint, len, key, offset, token).map(|()| Status::InProgress),
        }
        Ok(Status::Done(()))
    }

    /// Fills a span of any length, in the ways of [`put_zcopy`](Self::put_zcopy).
    pub fn get_zcopy(
        &mut self,
        endpoint: Endpoint,
        to: &Span,
        key: &RemoteKey,
        offset: u64,
        token: Token,
    ) -> Result<Status> {
        if let Some(from) = self.direct(endpoint, key, offset, to.len(), Access::READ)? {
            return Ok(copy(to.view(), from.into_view()));
        }
        let whole = once((to.view(), [Block { local: 0, remote: offset, len: to.len() }]));
        if self.attach().get_attached(endpoint, key, whole)? {
            return Ok(Status::Done(()));
        }
        if let Some(status) = self.transfer(endpoint, to, (key, offset), true, token)? {
            return Ok(status);
        }
        let (to, key) = (to.clone(), key.clone());
        // A region never comes back, so if any part is refused, so is the last.
        self.in_parts(endpoint, to.len(), self.attributes.rma.bcopy, token, move |initiator, at, len, token| {
            initiator.get(len, &key, offset + at as u64, Some((&to, at)), token).map(|()| Status::InProgress)
        })
    }

    /// Applies an operation without asking for the previous value. A [`flush`](Self::flush) shows that it has been
    /// applied.
    #[inline(always)]
    pub fn atomic_post(
        &mut self,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        offset: u64,
        token: Option<Token>,
    ) -> Result<Status> {
        match self.direct(endpoint, key, offset, atomic.size(), Access::ATOMIC)? {
            Some(word) => atomic.apply(word, 0).map(|_| Status::Done(())).map_err(|_| misaligned(atomic, offset)),
            None => self.send_post(
                endpoint,
                (atomic.op, atomic.wide),
                (atomic.operand, atomic.expected),
                key,
                offset,
                token,
            ),
        }
    }

    /// Applies an operation and gives the previous value, at once or as [`Reply::Value`](crate::Reply::Value).
    #[inline(always)]
    pub fn atomic_fetch(
        &mut self,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        offset: u64,
        token: Token,
    ) -> Result<Status<u64>> {
        match self.direct(endpoint, key, offset, atomic.size(), Access::ATOMIC)? {
            Some(word) => atomic.apply(word, 0).map(Status::Done).map_err(|_| misaligned(atomic, offset)),
            None => self
                .send_fetch(endpoint, (atomic.op, atomic.wide), (atomic.operand, atomic.expected), key, offset, token)
                .map(|()| Status::InProgress),
        }
    }

    /// Orders the endpoint's earlier one-sided operations before its later ones. It does not wait.
    pub fn fence(&mut self, endpoint: Endpoint) -> Result<()> {
        let is_settled = self.connections.admit(endpoint)?.requests().is_settled();
        // Messages keep their order, so only mapped access can overtake.
        if self.connections.maps() && !is_settled {
            self.initiator(endpoint.link).fence()?;
            self.connections.refresh(endpoint.link);
        }
        // Pairs with the target's own ordering; a full one, since a later get must not pass an earlier put.
        fence(Ordering::SeqCst);
        Ok(())
    }

    pub(crate) fn probe(&mut self, endpoint: Endpoint, unflushed: u64) -> Result<()> {
        let (link, frame) = (endpoint.link, self.attributes.rma.bcopy);
        let room = self.backend.offering().map_or(0, |ring| ring.slots(link).min(ring.outbound_reach(link) / frame));
        if unflushed != (room / 4).max(2) as u64 {
            return Ok(());
        }
        let (requests, attachment) = self.connections.admit(endpoint)?.requests_and_attachment();
        if requests.is_settled() || attachment.is_lost() {
            return Ok(());
        }
        if !requests.is_fenced() {
            self.fence(endpoint)?;
        }
        Err(ErrorKind::WouldBlock.into())
    }

    /// Ends when the endpoint's earlier operations have: puts and atomics are in the target's memory, gets
    /// are answered, and messages will arrive. It reports the first put or posted atomic that was refused.
    /// It needs an answer from the target only if operations went by message.
    pub fn flush(&mut self, endpoint: Endpoint, token: Token) -> Result<Status> {
        self.connections.admit(endpoint)?;
        let status = self.initiator(endpoint.link).flush(token);
        // As in `fence`. It comes last, so that a flush's frame does not wait until a put's has left this core.
        fence(Ordering::SeqCst);
        status
    }

    /// Flushes every endpoint that has not ended. There is no event: call it and progress in turn until it is done.
    pub fn flush_all(&mut self) -> Result<Status> {
        let mut busy = self.draining > 0;
        for link in 0..self.connections.link_count() {
            let Some(endpoint) = self.connections.live(link).filter(|endpoint| endpoint.generation != 0) else {
                continue;
            };
            let connection = self.connections.at(link);
            let settled = connection.requests().is_settled();
            if connection.has_pending() || connection.requests().awaits_answer() || (settled && self.draining > 0) {
                busy = true;
                continue;
            }
            match self.flush(endpoint, if settled { FLUSH_ALL } else { Token::IGNORED }) {
                Ok(Status::Done(())) => continue,
                Ok(Status::InProgress) => self.draining += usize::from(settled),
                Err(error) if error.would_block() => {}
                Err(error) => return Err(error),
            }
            busy = true;
        }
        Ok(if busy { Status::InProgress } else { Status::Done(()) })
    }

    /// Ends when what was sent on the endpoint would arrive even if this process exited. It needs no call by
    /// the peer, unless the peer's buffers are full.
    pub fn drain(&mut self, endpoint: Endpoint, token: Token) -> Result<Status> {
        self.connections.admit(endpoint)?;
        Ok(self.backend.drain(endpoint.link, true, token))
    }
}

/// The ways to memory. Those to memory that is not mapped are out of line.
impl Operations {
    /// Checks a range as an operation would, and gives its memory if that is mapped and no fence is in the way.
    /// `None` means that operations on it go by message, and always will.
    #[inline(always)]
    fn direct<'k>(
        &mut self,
        endpoint: Endpoint,
        key: &'k RemoteKey,
        offset: u64,
        len: usize,
        needed: Access,
    ) -> Result<Option<ViewMut<'k>>> {
        if self.connections.is_direct(endpoint, key.domain()) {
            let memory = key.direct(offset, len, needed)?;
            if memory.is_some() || !key.is_mappable() {
                return Ok(memory);
            }
        }
        self.check_indirect(endpoint, key, offset, len, needed).map(|()| None)
    }

    /// Why memory cannot be used directly. No error means that the operation goes by message.
    #[inline(never)]
    fn check_indirect(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        offset: u64,
        len: usize,
        needed: Access,
    ) -> Result<()> {
        key.check_owner(self.connections.admit(endpoint)?.domain())?;
        key.check(offset, len, needed)?;
        if !(self.connections.maps() && key.is_mappable()) {
            return Ok(());
        }
        let sleeper = self.backend.wakeup().sleeper();
        match key.poll_mapping(sleeper) {
            Poll::Ready(false) => return Ok(()),
            // Messages would not do meanwhile: the owner of an allocated region need never make progress.
            Poll::Pending => {}
            // Mapped memory must wait until the target has caught up with the messages.
            Poll::Ready(true) if self.connections.at(endpoint.link).requests().is_fenced() => {}
            // Only just mapped. To use it now would join this path to the short one, and slow that.
            Poll::Ready(true) if self.connections.is_direct(endpoint, key.domain()) => {
                sleeper.into_iter().for_each(|sleeper| sleeper.post(()));
            }
            Poll::Ready(true) => return Ok(()),
        }
        Err(ErrorKind::WouldBlock.into())
    }

    #[inline(never)]
    fn send_put(
        &mut self,
        endpoint: Endpoint,
        data: Payload<'_>,
        key: &RemoteKey,
        offset: u64,
        token: Option<Token>,
    ) -> Result<Status> {
        self.initiator(endpoint.link).put(data, key, offset, token)
    }

    #[inline(never)]
    fn send_get(&mut self, endpoint: Endpoint, len: usize, key: &RemoteKey, offset: u64, token: Token) -> Result<()> {
        self.initiator(endpoint.link).get(len, key, offset, None, token)
    }

    /// The operation comes in pairs of registers. Passed whole, the short path too would have to keep it in memory.
    #[inline(never)]
    fn send_post(
        &mut self,
        endpoint: Endpoint,
        (op, wide): (AtomicOp, bool),
        (operand, expected): (u64, u64),
        key: &RemoteKey,
        offset: u64,
        token: Option<Token>,
    ) -> Result<Status> {
        self.initiator(endpoint.link).post_atomic(Atomic { op, wide, operand, expected }, key, offset, token)
    }

    #[inline(never)]
    fn send_fetch(
        &mut self,
        endpoint: Endpoint,
        (op, wide): (AtomicOp, bool),
        (operand, expected): (u64, u64),
        key: &RemoteKey,
        offset: u64,
        token: Token,
    ) -> Result<()> {
        self.initiator(endpoint.link).fetch_atomic(Atomic { op, wide, operand, expected }, key, offset, token)
    }

    /// Reads into a span or writes from it with no copy, if devices reach both sides.
    fn transfer(
        &mut self,
        endpoint: Endpoint,
        span: &Span,
        (key, offset): (&RemoteKey, u64),
        is_filled: bool,
        token: Token,
    ) -> Result<Option<Status>> {
        let plan = self.initiator(endpoint.link).plan_transfer(span, key, offset, is_filled)?;
        let Some((remote, step)) = plan else { return Ok(None) };
        let (span, key) = (span.clone(), key.clone());
        let started = self.in_parts(endpoint, span.len(), step, token, move |initiator, at, len, token| {
            let remote = Remote { address: remote.address.wrapping_add(at as u64), ..remote };
            initiator.transfer(span.part(at, len)?, (remote, &key), is_filled, token).map(|()| Status::InProgress)
        });
        started.map(Some)
    }

    /// Sends an operation in parts of `step` bytes, of which only the last carries its token. Those that find no room
    /// go first among the pending sends.
    fn in_parts(
        &mut self,
        endpoint: Endpoint,
        len: usize,
        step: usize,
        token: Token,
        mut send: impl FnMut(&mut Initiator<'_>, usize, usize, Token) -> Result<Status> + Send + 'static,
    ) -> Result<Status> {
        if len <= step {
            return send(&mut self.initiator(endpoint.link), 0, len, token);
        }
        send(&mut self.initiator(endpoint.link), 0, step, Token::IGNORED)?;
        let mut at = step;
        let mut rest = move |operations: &mut Self| {
            operations.connections.admit(endpoint)?;
            let initiator = &mut operations.initiator(endpoint.link);
            while len - at > step {
                send(initiator, at, step, Token::IGNORED)?;
                at += step;
            }
            send(initiator, at, len - at, token)
        };
        match rest(self) {
            Err(error) if error.would_block() => {}
            result => return result,
        }
        let pending = move |operations: &mut Self| {
            match rest(operations) {
                Err(error) if error.would_block() => return Err(error),
                Ok(Status::InProgress) => {}
                result => operations.backend.notify(Notice::Completed(token, result.map(drop))),
            }
            Ok(())
        };
        self.connections.add_blocked(endpoint.link, Box::new(pending));
        Ok(Status::InProgress)
    }
}

#[inline(always)]
fn copy(mut to: ViewMut<'_>, from: View<'_>) -> Status {
    to.copy_from(from);
    Status::Done(())
}
