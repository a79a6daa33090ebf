//! The sending half of a link.
//!
//! A lone frame is written at once. Frames behind it, until the next round, are held back and written
//! together. A long frame is written from the caller's memory, and only what the socket refuses is copied.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use ucs::{Block, Error, ErrorKind, Pool, Result, View, ViewMut};

use super::courier::{Courier, Hold};
use super::frame::{self, GOODBYE, HEADER, WINDOW};
use super::{News, Tcp};
use crate::transport::{Notice, Notices, Payload};
use crate::{Status, Token, sys};

/// Copying a payload up to this long is cheaper than a system call of its own.
const COPY_LIMIT: usize = 32 * 1024 + 64;
/// After a batch of this many frames the next is likely a batch too, so its first frame waits as well.
const STREAMING: u32 = 8;

#[derive(Default)]
pub(super) struct Outbound {
    /// Present while it holds unwritten bytes, which are `start..end`.
    block: Option<Block>,
    start: usize,
    end: usize,
    /// Done when the block is empty.
    waiting: Vec<Token>,
    /// Done when the peer's host has acknowledged everything.
    draining: Vec<Token>,
    /// Frames sent in this round. The link is in the driver's `sending` list while this is not zero.
    batch: u32,
    /// The round in which a stream's next frame is expected.
    streaming_until: u64,
    /// The socket refused bytes and has not reported room since.
    pub full: bool,
    /// A frame was refused, and no sleeper has been told of room since.
    pub refused: bool,
    pub courier: Option<Arc<Courier>>,
}

impl Outbound {
    fn unwritten(&self) -> &[u8] {
        self.block.as_ref().map_or(&[], |block| &block[self.start..self.end])
    }

    /// The next `len` bytes of the block, which the caller then adds to `end`.
    fn space(&mut self, pool: &mut Pool, len: usize) -> Result<&mut [u8]> {
        let block = match &mut self.block {
            Some(block) => block,
            empty => empty.insert(pool.get()?),
        };
        Ok(&mut block[self.end..self.end + len])
    }

    /// Notes the result of a write of `len` bytes, and gives the count. A broken socket stays full: the
    /// reader finds out whether the peer said goodbye first.
    fn wrote(&mut self, result: io::Result<usize>, len: usize) -> usize {
        let count = result.unwrap_or(0);
        self.full = count < len;
        count
    }

    fn write(&mut self, socket: &OwnedFd) {
        if !self.full && self.start < self.end {
            self.start += self.wrote(sys::send(socket, self.unwritten()), self.end - self.start);
        }
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }

    /// Writes what is held back and then `parts`, and keeps what the socket does not take.
    fn write_through(&mut self, socket: &OwnedFd, pool: &mut Pool, parts: [View<'_>; 4]) -> Result<()> {
        // The block is taken first: half a frame cannot be unsent.
        self.space(pool, 0)?;
        let (held, len) = (self.end - self.start, parts.iter().map(|part| part.len()).sum::<usize>());
        let result = sys::send_views(socket.as_fd(), [self.unwritten().into(), parts[0], parts[1], parts[2], parts[3]]);
        let count = self.wrote(result, held + len);
        self.start += count.min(held);
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
        let mut skip = count.saturating_sub(held);
        for part in parts {
            let rest = part.part(skip, usize::MAX);
            skip = skip.saturating_sub(part.len());
            self.end += ViewMut::from(self.space(pool, rest.len())?).copy_from(rest);
        }
        Ok(())
    }

    /// Takes the unwritten bytes, for a courier.
    fn take_unwritten(&mut self) -> Vec<u8> {
        let bytes = self.unwritten().to_vec();
        (self.start, self.end) = (0, 0);
        bytes
    }

    fn refuse(&mut self) -> Result<Status> {
        self.refused = true;
        Err(ErrorKind::WouldBlock.into())
    }

    /// Whether only room in the socket can move things on.
    pub fn is_stuck(&self) -> bool {
        self.full && self.end > 0
    }

    pub fn fail(&mut self, error: &Error, notices: &mut Notices) {
        // Bytes that reached the kernel have been sent, whatever happens after.
        let written = if self.end == 0 { Ok(()) } else { Err(error.clone()) };
        notices.extend(self.waiting.drain(..).map(|token| Notice::Completed(token, written.clone())));
        notices.extend(self.draining.drain(..).map(|token| Notice::Completed(token, Err(error.clone()))));
    }
}

impl Tcp {
    /// The common case of [`send_frame`](Self::send_frame) in a stream: the frame is held back behind others.
    /// If it says false, it has done nothing.
    #[inline(always)]
    pub(super) fn join_batch(&mut self, number: u32, id: u8, header: &[u8], bytes: View<'_>, token: Token) -> bool {
        let Some(super::Link { out, .. }) = self.links.get(number) else { return false };
        let (len, Some(block)) = (header.len() + bytes.len(), &mut out.block) else { return false };
        let end = out.end + HEADER + len;
        if out.end == 0 || len > COPY_LIMIT || end >= WINDOW || out.courier.is_some() {
            return false;
        }
        let (head, rest) = block[out.end..end].split_at_mut(HEADER);
        head.copy_from_slice(&frame::header(id, len));
        _ = Payload::Bytes(bytes).write(header, rest);
        (out.end, out.batch) = (end, out.batch.saturating_add(1));
        if token != Token::IGNORED {
            out.waiting.push(token);
        }
        true
    }

    #[inline(never)]
    pub(super) fn send_frame(
        &mut self,
        number: u32,
        id: u8,
        header: &[u8],
        payload: Payload<'_>,
        token: Option<Token>,
    ) -> Result<Status> {
        self.readiness.wake();
        let link = self.links.get(number).ok_or(ErrorKind::WouldBlock)?;
        let (out, len) = (&mut link.out, header.len() + payload.len());
        let head = frame::header(id, len);
        if let Some(courier) = &out.courier {
            match courier.hold() {
                Hold::Open(mut bytes) => {
                    let mut frame = vec![0; len];
                    payload.write(header, &mut frame)?;
                    bytes.add(&[&head[..], &frame].concat());
                    return Ok(Status::Done(()));
                }
                Hold::Finished if link.socket.is_some() => {}
                _ => {
                    out.refused = true;
                    return Err(ErrorKind::WouldBlock.into());
                }
            }
            out.courier = None;
        }
        let Some(socket) = &link.socket else { return out.refuse() };
        let small = len <= COPY_LIMIT;
        if out.end >= WINDOW || (out.full && !(small && token.is_some())) {
            return out.refuse();
        }
        let hold = small && token.is_some() && (out.batch > 0 || out.streaming_until >= self.round);
        if out.batch == 0 {
            self.sending.push(number);
        }
        out.batch = out.batch.saturating_add(1);
        if let (false, Payload::Bytes(bytes)) = (small, &payload) {
            let (padding, padded) = frame::padding(HEADER + header.len());
            let parts = [(&padding[..padded]).into(), (&head).into(), header.into(), *bytes];
            out.write_through(socket, &mut self.pool, parts)?;
        } else {
            let frame = out.space(&mut self.pool, HEADER + len)?;
            frame[..HEADER].copy_from_slice(&head);
            payload.write(header, &mut frame[HEADER..])?;
            out.end += HEADER + len;
            if !hold || out.end >= WINDOW {
                out.write(socket);
            }
        }
        match token {
            _ if out.end == 0 => Ok(Status::Done(())),
            Some(token) => {
                out.waiting.extend((token != Token::IGNORED).then_some(token));
                Ok(Status::InProgress)
            }
            None => {
                let (bytes, socket) = (out.take_unwritten(), socket.clone());
                self.hire_courier(number, bytes).start(socket);
                Ok(Status::Done(()))
            }
        }
    }

    pub(super) fn hire_courier(&mut self, number: u32, bytes: Vec<u8>) -> Arc<Courier> {
        let (inbox, name) = (self.inbox.clone(), self.links.name(number));
        let courier =
            Courier::new(self.domain.async_context(), self.timeout(), bytes, move || inbox.post(News::Delivered(name)));
        if let Some(link) = self.links.get(number) {
            link.out.courier = Some(courier.clone());
        }
        courier
    }

    /// Writes what was held back, and reports what has been written.
    pub(super) fn write_all(&mut self, notices: &mut Notices) {
        self.sending.retain(|&number| {
            let Some(link) = self.links.get(number) else { return false };
            let out = &mut link.out;
            link.socket.iter().for_each(|socket| out.write(socket));
            if out.end > 0 {
                return true;
            }
            notices.extend(out.waiting.drain(..).map(|token| Notice::Completed(token, Ok(()))));
            out.block.take().into_iter().for_each(|block| self.pool.put(block));
            out.streaming_until = if out.batch >= STREAMING { self.round + 1 } else { 0 };
            out.batch = 0;
            false
        });
    }

    pub(super) fn drain_link(&mut self, number: u32, delivered: bool, token: Token) -> Status {
        let Some(link) = self.links.get(number) else { return Status::Done(()) };
        if delivered && !link.is_delivered() {
            link.out.draining.push(token);
            self.schedule_tick();
            _ = self.send_frame(number, frame::HURRY, &[], Payload::Bytes(View::EMPTY), Some(Token::IGNORED));
        } else if link.out.end > 0 {
            link.out.waiting.push(token);
        } else {
            return Status::Done(());
        }
        Status::InProgress
    }

    /// The kernel gives no event for an acknowledgement, so a timer asks.
    fn schedule_tick(&mut self) {
        if !std::mem::replace(&mut self.tick_due, true) {
            let inbox = self.inbox.clone();
            self.domain.async_context().after(std::time::Duration::from_millis(1), move |_| inbox.post(News::Tick));
        }
    }

    pub(super) fn check_deliveries(&mut self, notices: &mut Notices) {
        self.tick_due = false;
        let mut unfinished = false;
        for (_, link) in self.links.iter().filter(|(_, link)| !link.out.draining.is_empty()) {
            if link.is_delivered() {
                notices.extend(link.out.draining.drain(..).map(|token| Notice::Completed(token, Ok(()))));
            } else {
                unfinished = true;
            }
        }
        if unfinished {
            self.schedule_tick();
        }
    }

    /// Leaves a closed link's unwritten bytes and its goodbye to a courier.
    pub(super) fn say_goodbye(&self, link: &mut super::Link) {
        let last = [link.out.take_unwritten(), frame::header(GOODBYE, 0).to_vec()].concat();
        match (link.out.courier.take(), link.socket.take()) {
            (Some(courier), _) => courier.close(&last),
            (None, socket) => {
                let courier = Courier::new(self.domain.async_context(), self.timeout(), Vec::new(), || {});
                courier.close(&last);
                socket.into_iter().for_each(|socket| courier.start(socket));
            }
        }
    }
}

impl super::Link {
    fn is_delivered(&self) -> bool {
        let written = self.out.end == 0 && self.out.courier.as_ref().is_none_or(|courier| courier.is_finished());
        written && self.socket.as_ref().is_some_and(|socket| sys::tcp_unacknowledged(socket.as_fd()) == 0)
    }

    /// Whether a frame would be taken now, if one was refused before.
    pub(super) fn has_room(&self) -> bool {
        self.socket.is_some() && !self.out.full && self.out.courier.as_ref().is_none_or(|courier| courier.is_finished())
    }
}
