//! The side that asks.
//!
//! A device keeps requests and messages in one order, but the target serves a message only when it makes progress.
//! So while an operation by message is unfinished, later ones follow it the same way.

use std::collections::VecDeque;
use std::iter::once;
use std::time::Instant;

use ucs::{Error, ErrorKind, Result, View, error};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::absence::{Absence, Lag};
use super::recall::{self, Recall, Regions, Watch, flush_answer};
use super::wire::{Get, Modify, Place, REFUSALS, malformed};
use crate::interface::backend::Backend;
use crate::limits;
use crate::memory::{Atomic, Attachment, Ranges, RemoteKey, Span};
use crate::transport::{Notice, Payload, Rdma, Remote, frame_id};
use crate::types::{Endpoint, Reply, Status, Token};

/// One connection's operations that went by message and are not known to have ended.
#[derive(Default)]
pub(in crate::interface) struct Requests {
    /// Those that the target has not answered, oldest first.
    awaited: VecDeque<Awaited>,
    awaited_bytes: usize,
    /// Puts or posted atomics went by message since the last flush.
    is_unflushed: bool,
    /// Fences that wait for the target's answer.
    fences: u32,
    /// The first refusal that no flush has reported yet.
    unreported: Option<Error>,
    /// The count of request frames sent.
    sent: u64,
    regions: Regions,
    watch: Watch,
    /// The last request found no room.
    is_blocked: bool,
    /// The recalls in a row that found the target serving, or sending.
    postponements: u8,
    /// Since the last recall.
    absence: Absence<256>,
    lag: Lag,
    /// The interface's count of requests served, at the last look.
    served: u64,
    /// There has been a recall, and the target is not known to have read the ring since.
    may_be_bypassed: bool,
}

struct Awaited {
    token: Token,
    len: usize,
    purpose: Purpose,
    /// A flush that has no frame of its own, since this answer shows all that it needs to know.
    flush: Option<Token>,
}

impl Awaited {
    fn new(token: Token, len: usize, purpose: Purpose) -> Self {
        Self { token, len, purpose, flush: None }
    }
}

enum Purpose {
    /// The handler gets the data.
    Get,
    /// The data goes to this offset of a span. All but the last part of a long get have an ignored token.
    GetInto(Span, usize),
    Fetch,
    Flush,
    Fence,
}

impl Requests {
    /// Whether the target is known to have served them all.
    pub fn is_settled(&self) -> bool {
        !self.is_unflushed && !self.awaits_answer()
    }

    pub fn awaits_answer(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn was_recalled_lately(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.absence.lasts(now)
    }

    #[inline]
    pub fn is_lagging(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.lag.lasts(now)
    }

    /// Whether the target has not read the ring since the last recall. `look` takes a cache line from the target, which
    /// would delay its next request, so it is called only after a recall.
    #[inline]
    pub fn is_bypassed(&mut self, look: impl FnOnce() -> bool) -> bool {
        self.may_be_bypassed = self.may_be_bypassed && look();
        self.may_be_bypassed
    }

    pub fn is_fenced(&self) -> bool {
        self.fences > 0
    }

    /// Whether [`Initiator::watch`] has to be called.
    pub fn is_watched(&self) -> bool {
        self.watch != Watch::Off
    }

    /// Stops waiting for answers, and gives their tokens.
    pub fn abandon(&mut self) -> Vec<Token> {
        self.watch = Watch::Off;
        let tokens = |Awaited { token, flush, .. }| once(token).chain(flush);
        std::mem::take(&mut self.awaited).into_iter().flat_map(tokens).collect()
    }
}

/// Starts and ends the operations of one link. The caller has admitted the endpoint and checked the key.
pub(in crate::interface) struct Initiator<'a> {
    backend: &'a mut Backend,
    link: u32,
    requests: &'a mut Requests,
    /// The most bytes of data in one frame.
    limit: usize,
}

impl<'a> Initiator<'a> {
    #[inline]
    pub fn new(backend: &'a mut Backend, link: u32, requests: &'a mut Requests, limit: usize) -> Self {
        Self { backend, link, requests, limit }
    }

    #[inline]
    pub fn put(&mut self, data: Payload<'_>, key: &RemoteKey, offset: u64, token: Option<Token>) -> Result<Status> {
        self.check_size(data.len())?;
        let link = self.link;
        match self.remote(key, offset, None) {
            Some(to) => self.on_device(|device| device.write(link, data, to, token)),
            None => {
                self.requests.regions.note(key);
                let len = data.len();
                self.post(frame_id::PUT, place(key, offset).as_bytes(), data, token)
                    .inspect(|_| self.requests.lag.on_block(len))
            }
        }
    }

    /// Gets `len` bytes: to an offset of a span, or else for the handler.
    pub fn get(
        &mut self,
        len: usize,
        key: &RemoteKey,
        offset: u64,
        to: Option<(&Span, usize)>,
        token: Token,
    ) -> Result<()> {
        self.check_size(len)?;
        if let Some(from) = self.remote(key, offset, None) {
            let (link, to) = (self.link, to.map(|(span, at)| span.part(at, len)).transpose()?);
            return self.on_device(|device| device.read(link, len, from, to, token));
        }
        self.requests.regions.note(key);
        let request = Get { place: place(key, offset), len: U32::new(len as u32) };
        let purpose = to.map_or(Purpose::Get, |(span, at)| Purpose::GetInto(span.clone(), at));
        self.ask(frame_id::GET, request.as_bytes(), Awaited::new(token, len, purpose))
            .inspect(|()| self.requests.lag.on_block(len))
    }

    pub fn post_atomic(
        &mut self,
        atomic: Atomic,
        key: &RemoteKey,
        offset: u64,
        token: Option<Token>,
    ) -> Result<Status> {
        let (link, request) = (self.link, modify(atomic, key, offset)?);
        match self.remote(key, offset, Some(atomic)) {
            Some(word) => self.on_device(|device| device.post_atomic(link, atomic, word, token)),
            None => self.post(frame_id::POST, request.as_bytes(), Payload::Bytes(View::EMPTY), token),
        }
    }

    pub fn fetch_atomic(&mut self, atomic: Atomic, key: &RemoteKey, offset: u64, token: Token) -> Result<()> {
        let (link, request) = (self.link, modify(atomic, key, offset)?);
        match self.remote(key, offset, Some(atomic)) {
            Some(word) => self.on_device(|device| device.fetch_atomic(link, atomic, word, token)),
            None => self.ask(frame_id::FETCH, request.as_bytes(), Awaited::new(token, 8, Purpose::Fetch)),
        }
    }

    /// If the devices should move a span with no copy: the peer's end of that, and the most bytes in one request.
    pub fn plan_transfer(
        &mut self,
        span: &Span,
        key: &RemoteKey,
        offset: u64,
        is_filled: bool,
    ) -> Result<Option<(Remote, usize)>> {
        let plan = self.backend.with_rdma(|device| {
            let remote = device.remote(self.link, key, offset, None).filter(|_| device.reaches(span, is_filled))?;
            Some((remote, device.longest_message()))
        });
        if plan.is_none() || self.requests.is_settled() {
            return Ok(plan);
        }
        if span.len() <= self.limit {
            return Ok(None);
        }
        // Waiting for the target to catch up costs less than copying so much.
        if self.requests.is_unflushed {
            self.fence()?;
        }
        Err(ErrorKind::WouldBlock.into())
    }

    /// Makes one request of a planned transfer.
    pub fn transfer(&mut self, span: Span, remote: (Remote, &RemoteKey), is_filled: bool, token: Token) -> Result<()> {
        let link = self.link;
        self.on_device(|device| device.transfer(link, span, remote, is_filled, token))
    }

    /// Stays [fenced](Requests::is_fenced) until the target has caught up.
    pub fn fence(&mut self) -> Result<()> {
        self.ask_to_flush(Purpose::Fence, Token::IGNORED).inspect(|()| self.requests.fences += 1)
    }

    pub fn flush(&mut self, token: Token) -> Result<Status> {
        // Only a ring holds no earlier message back, so that the last answer is all that is left to wait for.
        let may_share = token != Token::IGNORED && self.backend.offering().is_some();
        match (self.requests.is_unflushed, self.requests.awaited.back_mut()) {
            (false, None) => return self.flush_answered(token),
            (false, Some(Awaited { flush: flush @ None, .. })) if may_share => *flush = Some(token),
            _ => self.ask_to_flush(Purpose::Flush, token)?,
        }
        Ok(Status::InProgress)
    }

    /// The rest of a flush, once the target has answered all that it covers.
    fn flush_answered(&mut self, token: Token) -> Result<Status> {
        self.requests.unreported.take().map_or_else(|| Ok(self.backend.drain(self.link, false, token)), Err)
    }

    /// Reads an answer or a refusal, and gives the operation that it ends.
    pub fn on_answer<'b>(&mut self, id: u8, bytes: &'b [u8]) -> Result<(Token, Result<Reply<'b>>)> {
        let answer = if id == frame_id::REFUSAL {
            let kind = bytes.first().and_then(|&code| REFUSALS.get(usize::from(code))).ok_or_else(malformed)?;
            Err(Error::new(*kind, "the target refused the operation"))
        } else {
            Ok(bytes)
        };
        let requests = &mut *self.requests;
        if !requests.awaited.front().is_some_and(|awaited| answer.is_err() || bytes.len() == awaited.len) {
            return Err(malformed());
        }
        let Awaited { token, len, purpose, flush } = requests.awaited.pop_front().ok_or_else(malformed)?;
        requests.awaited_bytes -= len;
        if !requests.awaits_answer() {
            requests.lag.on_answered(requests.sent, || requests.regions.has_owner_attached());
        }
        let is_flush = matches!(purpose, Purpose::Flush);
        let result = match purpose {
            Purpose::Get => answer.map(Reply::Data),
            Purpose::GetInto(span, offset) => answer.map(|bytes| {
                span.view().part(offset, len).copy_from(bytes.into());
                Reply::None
            }),
            Purpose::Fetch => answer.map(|bytes| Reply::Value(U64::read_from_bytes(bytes).unwrap_or_default().get())),
            Purpose::Flush => requests.unreported.take().map_or(answer, Err).map(|_| Reply::None),
            Purpose::Fence => {
                requests.fences -= 1;
                answer.map(|_| Reply::None)
            }
        };
        if let (Token::IGNORED, Err(error)) = (token, &result) {
            requests.unreported.get_or_insert_with(|| error.clone());
        }
        // A device's requests may complete later than the answer to a flush comes.
        let is_early = is_flush
            && result.is_ok()
            && token != Token::IGNORED
            && self.backend.with_rdma(|_| Some(())).is_some()
            && self.backend.drain(self.link, false, token) == Status::InProgress;
        if let Some(flush) = flush {
            match self.flush_answered(flush) {
                Ok(Status::InProgress) => {}
                ended => self.backend.notify(Notice::Completed(flush, ended.map(drop))),
            }
        }
        Ok((if is_early { Token::IGNORED } else { token }, result))
    }

    /// Recalls the requests if the target has stood still for long enough, or at once if there is no `now`. Tells whether
    /// that should be tried again before a sleep.
    pub fn watch(
        &mut self,
        endpoint: Endpoint,
        now: Option<Instant>,
        attachment: &mut Attachment,
        ranges: &mut Ranges,
    ) -> bool {
        let requests = &mut *self.requests;
        let is_waiting = requests.awaits_answer() || requests.is_blocked && requests.is_unflushed;
        let lock = self.backend.offering().and_then(|ring| ring.outbound_lock(self.link));
        let Some(lock) = lock.filter(|_| is_waiting && !attachment.is_lost()) else {
            (requests.watch, requests.postponements) = (Watch::Off, 0);
            return false;
        };
        now.inspect(|&now| requests.lag.on_waiting(now));
        let done = || {
            let done = lock.done();
            requests.lag.on_count(done);
            done
        };
        let is_due;
        (requests.watch, is_due) = now.map_or((requests.watch, true), |now| requests.watch.step(now, done));
        if !is_due {
            return false;
        }
        let recalled = if now.is_some() && self.is_target_sending() { None } else { self.recall(attachment, ranges) };
        let Some(answers) = recalled else {
            self.requests.postponements = self.requests.postponements.saturating_add(1);
            return self.requests.postponements <= recall::POSTPONEMENTS;
        };
        self.requests.postponements = 0;
        answers.into_iter().for_each(|(id, bytes)| self.backend.notify(Notice::Recalled(endpoint, id, bytes)));
        false
    }

    /// Whether the target seems to be at puts or gets of its own, and so will soon wait in turn: it attaches, or peers have sent
    /// us requests since the last look. A recall would keep both sides attaching, since each would then find the other away.
    fn is_target_sending(&mut self) -> bool {
        let (requests, served) = (&mut *self.requests, self.backend.served());
        let has_served = std::mem::replace(&mut requests.served, served) != served;
        (requests.regions.has_owner_attached() || has_served) && requests.postponements < recall::EXCUSES
    }

    /// Carries out the requests that wait in the ring, and gives their answers; or `None` while the target is serving.
    fn recall(&mut self, attachment: &mut Attachment, ranges: &mut Ranges) -> Option<Vec<(u8, Vec<u8>)>> {
        use frame_id::{FETCH, FLUSH, GET, PUT};
        let (ring, requests) = (self.backend.offering()?, &mut *self.requests);
        let before = ring.outbound_lock(self.link)?.recall()?;
        let (mut frames, mut after, mut answers) = (ring.sent_frames(self.link), before, Vec::new());
        frames.retain(|(id, _)| (PUT..=FLUSH).contains(id));
        let waiting = (frames.len() as u64).checked_sub(requests.sent.wrapping_sub(before.done));
        // The answers to earlier requests have to come first.
        let asks =
            |frames: &[(u8, View<'_>)]| frames.iter().filter(|(id, _)| matches!(*id, GET | FETCH | FLUSH)).count();
        if let Some(waiting) =
            waiting.map(|first| &frames[first as usize..]).filter(|&all| asks(all) == requests.awaited.len())
        {
            answers = Recall { regions: &requests.regions, attachment, ranges }.carry_out(waiting, &mut after);
            // The puts have landed, as a fence's answer would show.
            if after.done == requests.sent && std::mem::take(&mut requests.is_unflushed) {
                requests.fences += 1;
                requests.awaited.push_back(Awaited::new(Token::IGNORED, 0, Purpose::Fence));
                answers.push(flush_answer(&mut after));
            }
        }
        if after != before {
            requests.may_be_bypassed = true;
            requests.absence.begin(before.done, after.done, Instant::now());
        }
        ring.outbound_lock(self.link)?.release(before, after);
        ring.announce_put(self.link);
        Some(answers)
    }

    fn check_size(&self, len: usize) -> Result<()> {
        if len > self.limit {
            return Err(error!(
                TooLarge,
                "{len} bytes; on memory that is not mapped, this form carries {}", self.limit
            ));
        }
        Ok(())
    }

    /// The place for the peer's device, if the operation runs there.
    #[inline]
    fn remote(&mut self, key: &RemoteKey, offset: u64, atomic: Option<Atomic>) -> Option<Remote> {
        self.backend
            .with_rdma(|device| device.remote(self.link, key, offset, atomic).filter(|_| self.requests.is_settled()))
    }

    fn on_device<T>(&mut self, request: impl FnOnce(&mut dyn Rdma) -> T) -> T {
        self.backend.with_rdma(|device| Some(request(device))).expect("only a device gives a `Remote`")
    }

    #[inline]
    fn post(&mut self, id: u8, header: &[u8], data: Payload<'_>, token: Option<Token>) -> Result<Status> {
        self.send(id, header, data, token).inspect(|_| self.requests.is_unflushed = true)
    }

    #[inline(always)]
    fn send(&mut self, id: u8, header: &[u8], data: Payload<'_>, token: Option<Token>) -> Result<Status> {
        let sent = self.backend.send(self.link, id, header, data, token);
        self.requests.sent += u64::from(sent.is_ok());
        self.requests.is_blocked = sent.is_err();
        if sent.is_err() || matches!(id, frame_id::GET | frame_id::FLUSH) {
            self.begin_watch();
        }
        sent
    }

    fn begin_watch(&mut self) {
        if !self.requests.is_watched() && !self.requests.regions.is_empty() {
            self.requests.watch = Watch::New;
            self.backend.notify(Notice::Watched(self.link));
        }
    }

    fn ask(&mut self, id: u8, request: &[u8], awaited: Awaited) -> Result<()> {
        let (replies, bytes) = match self.requests.regions.is_empty() {
            true => (limits::AWAITED_REPLIES, limits::AWAITED_BYTES),
            false => (
                self.backend.offering().map_or(limits::AWAITED_REPLIES, |ring| ring.slots(self.link) / 2),
                recall::AWAITED,
            ),
        };
        let is_full = self.requests.awaited_bytes >= bytes && self.requests.awaited_bytes + bytes >= self.answer_room();
        if self.requests.awaited.len() >= replies || is_full {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.send(id, request, Payload::Bytes(View::EMPTY), Some(Token::IGNORED))?;
        self.requests.awaited_bytes += awaited.len;
        self.requests.awaited.push_back(awaited);
        Ok(())
    }

    /// How much of a ring answers may fill. The rest is for what has not been given back, and for its end.
    fn answer_room(&mut self) -> usize {
        self.backend.offering().map_or(0, |ring| limits::AWAITED_BYTES.min(ring.inbound_size(self.link) / 2))
    }

    fn ask_to_flush(&mut self, purpose: Purpose, token: Token) -> Result<()> {
        self.ask(frame_id::FLUSH, &[], Awaited::new(token, 0, purpose)).inspect(|()| self.requests.is_unflushed = false)
    }
}

fn place(key: &RemoteKey, offset: u64) -> Place {
    Place { region: key.name(), offset: offset.into() }
}

fn modify(atomic: Atomic, key: &RemoteKey, offset: u64) -> Result<Modify> {
    if !key.remote_start().wrapping_add(offset).is_multiple_of(atomic.size() as u64) {
        return Err(misaligned(atomic, offset));
    }
    let Atomic { op, wide, operand, expected } = atomic;
    Ok(Modify {
        place: place(key, offset),
        operand: operand.into(),
        expected: expected.into(),
        op: op as u8,
        wide: wide.into(),
    })
}

#[cold]
pub(in crate::interface) fn misaligned(atomic: Atomic, offset: u64) -> Error {
    error!(Misaligned, "a {}-byte word at offset {offset}", atomic.size())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lock_is_read_only_from_a_recall_until_the_target_has_caught_up() {
        let mut requests = Requests { may_be_bypassed: true, ..Requests::default() };
        assert_eq!([true, false].map(|answer| requests.is_bypassed(|| answer)), [true, false]);
        assert!(!requests.is_bypassed(|| panic!("the lock was read")));
    }
}
