//! Put, get, atomics, flush and fence. On mapped memory they are plain copies and processor atomics.

use std::sync::atomic::{Ordering, fence};

use ucs::{Error, ErrorKind, Result, View, ViewMut};

use super::emulation::Purpose;
use super::{Core, Endpoint, Operations, Status, Token};
use crate::transport::{Driver, Payload, dispatch};
use crate::{Access, Atomic, RemoteKey, Span};

/// Stands for the drains of [`Operations::flush_all`].
pub(super) const FLUSH_ALL: Token = Token(u64::MAX - 1);

impl Core {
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
        let maps = self.maps;
        let connection = self.admit(endpoint)?;
        key.check_owner(connection.domain)?;
        key.check(offset, len, needed)?;
        // Behind a fence, mapped memory must wait until the target has caught up with the messages.
        if maps && key.is_mapped() && connection.fences > 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(())
    }

    pub(super) fn is_settled(&self, endpoint: Endpoint) -> bool {
        let connection = &self.connections[endpoint.index()];
        !connection.unflushed && connection.awaited.is_empty()
    }
}

impl Operations {
    /// Reads a key that the endpoint's peer packed. On shared memory it maps an allocated region, for which
    /// it waits for the peer's async thread, but not for any call by the peer.
    pub fn unpack_key(&mut self, endpoint: Endpoint, bytes: &[u8]) -> Result<RemoteKey> {
        let owner = self.core.find(endpoint)?.domain;
        RemoteKey::unpack(bytes, owner, self.core.maps.then_some(&self.core.domain))
    }

    /// Checks a range as an operation would, and gives its memory if that is mapped and no fence is in the way.
    /// `None` means that operations on it go by message.
    #[inline(always)]
    pub(super) fn direct<'k>(
        &mut self,
        endpoint: Endpoint,
        key: &'k RemoteKey,
        offset: u64,
        len: usize,
        needed: Access,
    ) -> Result<Option<ViewMut<'k>>> {
        match self.core.connections.get(endpoint.index()) {
            Some(found) if found.gate == endpoint.generation && found.direct_domain == key.domain() => {
                key.direct(offset, len, needed)
            }
            _ => self.core.check_indirect(endpoint, key, offset, len, needed).map(|()| None),
        }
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
            Some(to) => Ok(copy(to, data)),
            None => self.core.send_put(endpoint, Payload::Bytes(data), key, offset, token),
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
            None => self.core.send_put(endpoint, Payload::Packed(len, &mut |out| pack(out.into())), key, offset, token),
        }
    }

    /// Writes a span of any length, which should stay as it is until the put is done.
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
        #[cfg(feature = "verbs")]
        if let Some(result) = self.transfer(endpoint, data, (key, offset), false, token) {
            return result;
        }
        let (data, key) = (data.clone(), key.clone());
        self.in_parts(endpoint, data.len(), token, move |core, at, len, token| {
            let part = Payload::Bytes(data.view().into_view().part(at, len));
            core.send_put(endpoint, part, &key, offset + at as u64, Some(token))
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
            None => {
                return self
                    .core
                    .send_get(endpoint, len, key, offset, Purpose::Get, token)
                    .map(|()| Status::InProgress);
            }
        }
        Ok(Status::Done(()))
    }

    /// Fills a span of any length.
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
        #[cfg(feature = "verbs")]
        if let Some(result) = self.transfer(endpoint, to, (key, offset), true, token) {
            return result;
        }
        let (to, key) = (to.clone(), key.clone());
        // A region never comes back, so if any part is refused, so is the last.
        self.in_parts(endpoint, to.len(), token, move |core, at, len, token| {
            let purpose = Purpose::GetInto(to.clone(), at);
            core.send_get(endpoint, len, &key, offset + at as u64, purpose, token).map(|()| Status::InProgress)
        })
    }

    /// Sends an operation as frames of the largest size, of which only the last carries its token. Those that
    /// find no room go first among the pending sends.
    fn in_parts(
        &mut self,
        endpoint: Endpoint,
        len: usize,
        token: Token,
        send: impl FnMut(&mut Core, usize, usize, Token) -> Result<Status> + Send + 'static,
    ) -> Result<Status> {
        self.in_steps(endpoint, len, self.core.attributes.rma.bcopy, token, send)
    }

    pub(super) fn in_steps(
        &mut self,
        endpoint: Endpoint,
        len: usize,
        step: usize,
        token: Token,
        mut send: impl FnMut(&mut Core, usize, usize, Token) -> Result<Status> + Send + 'static,
    ) -> Result<Status> {
        if len <= step {
            return send(&mut self.core, 0, len, token);
        }
        send(&mut self.core, 0, step, Token::IGNORED)?;
        let mut at = step;
        let mut rest = move |core: &mut Core| {
            core.admit(endpoint)?;
            while len - at > step {
                send(core, at, step, Token::IGNORED)?;
                at += step;
            }
            send(core, at, len - at, token)
        };
        match rest(&mut self.core) {
            Err(error) if error.would_block() => {}
            result => return result,
        }
        self.core.connections[endpoint.index()].pending.push_front(Box::new(move |operations| {
            match rest(&mut operations.core) {
                Err(error) if error.would_block() => return Err(error),
                Ok(Status::InProgress) => {}
                result => operations.core.complete(token, result.map(drop)),
            }
            Ok(())
        }));
        self.core.refresh(endpoint.link);
        Ok(Status::InProgress)
    }

    /// Applies an operation without asking for the previous value. A [`flush`](Self::flush) shows that it has been applied.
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
            None => self.core.send_post(endpoint, atomic, key, offset, token),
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
            None => self.core.send_fetch(endpoint, atomic, key, offset, token).map(|()| Status::InProgress),
        }
    }

    /// Orders the endpoint's earlier one-sided operations before its later ones. It does not wait.
    pub fn fence(&mut self, endpoint: Endpoint) -> Result<()> {
        self.core.admit(endpoint)?;
        // Messages keep their order, so only mapped access can overtake.
        if self.core.maps && !self.core.is_settled(endpoint) {
            self.core.send_flush(endpoint, Purpose::Fence, Token::IGNORED)?;
            self.core.connections[endpoint.index()].fences += 1;
            self.core.refresh(endpoint.link);
        }
        // Pairs with the target's own ordering; a full one, since a later get must not pass an earlier put.
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// Ends when the endpoint's earlier operations have: puts and atomics are in the target's memory, gets
    /// are answered, and messages will arrive. It reports the first put or posted atomic that was refused.
    /// It needs an answer from the target only if operations went by message.
    pub fn flush(&mut self, endpoint: Endpoint, token: Token) -> Result<Status> {
        self.core.admit(endpoint)?;
        // As in `fence`.
        fence(Ordering::SeqCst);
        if !self.core.is_settled(endpoint) {
            return self.core.send_flush(endpoint, Purpose::Flush, token).map(|()| Status::InProgress);
        }
        if let Some(error) = self.core.connections[endpoint.index()].unreported.take() {
            return Err(error);
        }
        Ok(dispatch!(&mut self.core.driver, driver => driver.drain(endpoint.link, false, token)))
    }

    /// Flushes every endpoint that has not ended. There is no event: call it and progress in turn until it is done.
    pub fn flush_all(&mut self) -> Result<Status> {
        let mut busy = self.core.draining > 0;
        for link in 0..self.core.connections.len() as u32 {
            let connection = &self.core.connections[link as usize];
            let endpoint = Endpoint { link, generation: connection.generation };
            if endpoint.generation == 0 || connection.failure.is_some() {
                continue;
            }
            let settled = self.core.is_settled(endpoint);
            if !connection.pending.is_empty() || !connection.awaited.is_empty() || (settled && self.core.draining > 0) {
                busy = true;
                continue;
            }
            match self.flush(endpoint, if settled { FLUSH_ALL } else { Token::IGNORED }) {
                Ok(Status::Done(())) => continue,
                Ok(Status::InProgress) => self.core.draining += usize::from(settled),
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
        self.core.admit(endpoint)?;
        Ok(dispatch!(&mut self.core.driver, driver => driver.drain(endpoint.link, true, token)))
    }
}

#[inline(always)]
fn copy(mut to: ViewMut<'_>, from: View<'_>) -> Status {
    to.copy_from(from);
    Status::Done(())
}

#[cold]
pub(super) fn misaligned(atomic: Atomic, offset: u64) -> Error {
    ucs::error!(Misaligned, "a {}-byte word at offset {offset}", atomic.size())
}
