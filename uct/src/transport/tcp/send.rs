//! The sending half of a link: when to write, and when a send is done.
//!
//! A lone frame is written at once. Frames behind it are [held back](super::batching) and written together: by the next round, or by
//! the async thread if none comes. A long frame is written from the caller's memory, and only what the socket refuses
//! is copied. One of middling length is held back too if it follows others, since fewer and fuller packets save more
//! than its copy costs. A token is reported once its frame is in the kernel.

use std::mem;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use ucs::{AsyncContext, Error, ErrorKind, Pool, Processor, Result, View};

use super::batching::Batching;
use super::event::AsyncEvent;
use super::frame::{self, GOODBYE, HEADER, LINE, MAX_FRAME, RECEIPT, RECEIPT_REQUEST, WINDOW};
use super::linger::{Linger, OnWritten};
use super::send_buffer::SendBuffer;
use super::staging::{LONG_WRITE, Staging, WriteTuner};
use super::writer::BackgroundWriter;
use crate::inbox::Inbox;
use crate::transport::links::LinkName;
use crate::transport::send_timer::SendTimer;
use crate::transport::{Notice, Notices, Payload, Series};
use crate::{Status, Token, sys};

/// Copying a payload up to this long is cheaper than a system call of its own.
pub(super) const COPY_LIMIT: usize = 32 * 1024 + 64;
/// A payload up to this long is held back behind others, until they come to [`LONG_BATCH`] bytes with it.
const HOLD_LIMIT: usize = 96 * 1024 + 64;
const LONG_BATCH: usize = 3 * WINDOW;
/// The size of a block: what is held back, and what the socket refuses of one more frame. It will do for reading too.
pub(super) const BLOCK: usize = LONG_BATCH + MAX_FRAME + 6 * LINE;
const _: () = assert!(BLOCK >= frame::BUFFER);

/// What the senders of an interface share.
pub(super) struct Resources {
    /// Receivers take their blocks here too.
    pub pool: Pool,
    pub timer: SendTimer,
    /// Counts calls of progress.
    pub round: u64,
    pub staging: Staging,
}

impl Resources {
    pub fn new(pool: Pool, timer: SendTimer) -> Self {
        Self { pool, timer, round: 1, staging: Staging::for_processor(Processor::get()) }
    }
}

pub(super) struct Sender {
    name: LinkName,
    /// Absent until the handshake has finished.
    socket: Option<Arc<OwnedFd>>,
    /// Between calls, its bytes are shared with `writer`.
    buffer: SendBuffer,
    writer: Arc<BackgroundWriter>,
    /// Done when the buffer is empty.
    waiting: Vec<Token>,
    /// Done when the peer's host has acknowledged everything.
    draining: Vec<Token>,
    batching: Batching,
    /// There is no socket yet, or it refused bytes and has not reported room since.
    is_blocked: bool,
    /// A frame was refused, and no sleeper has been told of room since.
    has_refused: bool,
    tuner: WriteTuner,
    /// The position in the peer's last request for a receipt, until it is answered.
    owed_receipt: Option<u64>,
}

/// What [`Sender::flush`] came to.
#[derive(Debug, PartialEq)]
pub(super) enum Flushed {
    Blocked,
    Written,
    /// Also, a frame that was refused would be taken now.
    Relieved,
}

fn report(tokens: &mut Vec<Token>, result: &Result<()>, notices: &mut Notices) {
    notices.extend(tokens.drain(..).map(|token| Notice::Completed(token, result.clone())));
}

impl Sender {
    pub fn new(name: LinkName, socket: Option<Arc<OwnedFd>>, inbox: Arc<Inbox<AsyncEvent>>) -> Self {
        let (buffer, consumer) = SendBuffer::new();
        let on_written = Box::new(move || inbox.post(AsyncEvent::Written(name)));
        Self {
            writer: BackgroundWriter::new(consumer, socket.clone(), on_written),
            is_blocked: socket.is_none(),
            name,
            socket,
            buffer,
            waiting: Vec::new(),
            draining: Vec::new(),
            batching: Batching::default(),
            has_refused: false,
            tuner: WriteTuner::default(),
            owed_receipt: None,
        }
    }

    /// What the dialler gives the socket to, before the owner hears of it.
    pub fn writer(&self) -> Arc<BackgroundWriter> {
        self.writer.clone()
    }

    pub fn socket(&self) -> Option<&Arc<OwnedFd>> {
        self.socket.as_ref()
    }

    pub fn connect(&mut self, socket: Arc<OwnedFd>) {
        (self.socket, self.is_blocked) = (Some(socket), false);
    }

    /// Whether only the handshake, or room in the socket, can move things on.
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// Notes that the socket may have room.
    pub fn unblock(&mut self) {
        self.is_blocked = self.socket.is_none();
    }

    /// The common case of [`send`](Self::send) in a stream: the frame is held back behind others.
    /// If it says false, it has done nothing.
    #[inline(always)]
    pub fn join_batch(&mut self, timer: &mut SendTimer, id: u8, header: &[u8], bytes: View<'_>, token: Token) -> bool {
        let (used, len) = (self.buffer.used(), header.len() + bytes.len());
        if used == 0 || len > COPY_LIMIT || used + HEADER + len >= WINDOW {
            return false;
        }
        _ = self.append(id, header, Payload::Bytes(bytes));
        if !self.buffer.is_watched() {
            self.writer.schedule(timer);
        }
        self.batching.on_frame(true);
        self.await_write(token);
        true
    }

    #[inline(always)]
    fn append(&mut self, id: u8, header: &[u8], payload: Payload<'_>) -> Result<()> {
        let len = header.len() + payload.len();
        self.buffer.append(
            HEADER + len,
            #[inline(always)]
            |out| {
                let (head, rest) = out.split_at_mut(HEADER);
                head.copy_from_slice(&frame::header(id, len));
                payload.write(header, rest)
            },
        )
    }

    #[inline]
    fn await_write(&mut self, token: Token) {
        if token != Token::IGNORED {
            self.waiting.push(token);
        }
    }

    /// Takes a frame. A call of [`flush`](Self::flush) must follow in the next round, whatever this gives.
    pub fn send(
        &mut self,
        resources: &mut Resources,
        id: u8,
        header: &[u8],
        payload: Payload<'_>,
        token: Option<Token>,
    ) -> Result<Status> {
        let (len, used) = (header.len() + payload.len(), self.buffer.used());
        let is_small = len <= COPY_LIMIT;
        let may_wait = (len <= HOLD_LIMIT && token.is_some()) || self.socket.is_none();
        if used >= LONG_BATCH || (self.is_blocked && (used >= WINDOW || !may_wait)) {
            self.has_refused = true;
            return Err(ErrorKind::WouldBlock.into());
        }
        // Before any write: half a frame cannot be unsent.
        self.buffer.reserve(&mut resources.pool)?;
        let holds = may_wait && self.batching.holds(resources.round);
        self.batching.on_frame(holds);
        let fills_batch = used + len >= LONG_BATCH - COPY_LIMIT;
        match payload {
            Payload::Bytes(bytes) if !is_small && !self.is_blocked && (!holds || fills_batch) => {
                if holds {
                    self.batching.on_full();
                }
                self.write_through(&mut resources.staging, id, [(header, bytes)].into_iter());
            }
            payload => {
                self.append_aligned(id, header, payload)?;
                self.add_receipts(&mut resources.staging);
                if !holds || fills_batch || (is_small && self.buffer.used() >= WINDOW) {
                    self.write(&mut resources.staging);
                }
            }
        }
        Ok(self.leave_rest(resources, token))
    }

    /// Writes as many frames of a series as the socket takes in one call, and counts them. A flush must follow, as for
    /// [`send`](Self::send).
    pub fn send_series(
        &mut self,
        resources: &mut Resources,
        series: Series<'_>,
        token: Token,
    ) -> Option<(usize, Status)> {
        let has_room = !self.is_blocked && self.buffer.used() < LONG_BATCH;
        if !has_room || series.words.is_empty() || self.buffer.reserve(&mut resources.pool).is_err() {
            return None;
        }
        self.batching.on_frame(false);
        let count = self.write_through(&mut resources.staging, series.id, series.frames());
        Some((
            count,
            self.leave_rest(resources, Some(if count == series.words.len() { token } else { Token::IGNORED })),
        ))
    }

    /// Puts a receipt and a request for one, if they are due, beside a frame that is being sent.
    #[inline]
    fn add_receipts(&mut self, staging: &mut Staging) {
        if let Some(position) = self.owed_receipt.take() {
            self.append_receipt(RECEIPT, position);
        }
        if let Some(position) = staging.take_request(self.name) {
            self.append_receipt(RECEIPT_REQUEST, position);
        }
    }

    #[cold]
    fn append_receipt(&mut self, id: u8, position: u64) {
        _ = self.buffer.append(LINE, |out| Payload::Bytes((&frame::receipt(id, position)).into()).write(&[], out));
    }

    /// Has a receipt go with the next frame. One by itself could reach a process that has just ended, whose kernel would then
    /// reset the connection and drop the last of its sends.
    pub fn owe_receipt(&mut self, position: u64) {
        self.owed_receipt = Some(position);
    }

    /// Sees to it that what is unwritten gets written, and `token` is reported then.
    #[inline]
    fn leave_rest(&mut self, resources: &mut Resources, token: Option<Token>) -> Status {
        if self.buffer.used() == 0 {
            // Sends to many peers so share one block.
            self.buffer.release(&mut resources.pool);
            return Status::Done(());
        }
        self.buffer.share();
        resources.timer.note_use();
        if !self.buffer.is_watched() {
            self.writer.schedule(&mut resources.timer);
        }
        let Some(token) = token else { return Status::Done(()) };
        self.await_write(token);
        Status::InProgress
    }

    /// [`append`](Self::append), with the padding that a frame which is not small would be written with.
    fn append_aligned(&mut self, id: u8, header: &[u8], payload: Payload<'_>) -> Result<()> {
        let len = header.len() + payload.len();
        if len <= COPY_LIMIT {
            return self.append(id, header, payload);
        }
        let (head, padded) = frame::padded_header(id, header.len(), len);
        self.buffer.append(padded + len, |out| {
            out[..padded].copy_from_slice(&head[..padded]);
            payload.write(header, &mut out[padded..])
        })
    }

    /// A broken socket stays blocked: the reader finds out whether the peer said goodbye first.
    fn write(&mut self, staging: &mut Staging) {
        if let Some(socket) = self.socket.as_ref().filter(|_| !self.is_blocked && self.buffer.used() > 0) {
            let write = |bytes: &[u8]| match bytes.len() {
                0 => 0,
                1..LONG_WRITE => sys::send(socket, bytes).unwrap_or(0),
                _ => staging.write((self.name, &mut self.tuner), socket.as_fd(), [bytes.into()]),
            };
            self.is_blocked = !self.buffer.consume(write);
        }
    }

    /// Writes what is held back and then a series' worth of long frames, and counts those that it has taken: the first, and any
    /// that the socket has begun. It keeps what the socket leaves of them.
    fn write_through<'a>(
        &mut self,
        staging: &mut Staging,
        id: u8,
        frames: impl Iterator<Item = (&'a [u8], View<'a>)>,
    ) -> usize {
        self.add_receipts(staging);
        let mut heads = [([0; frame::PADDED_HEADER], 0); Series::LONGEST];
        let (mut parts, mut count) = ([View::EMPTY; 1 + 3 * Series::LONGEST], 1);
        for ((header, bytes), head) in frames.zip(&mut heads) {
            *head = frame::padded_header(id, header.len(), header.len() + bytes.len());
            parts[count..count + 3].copy_from_slice(&[(&head.0[..head.1]).into(), header.into(), bytes]);
            count += 3;
        }
        let mut written = 0;
        if let Some(socket) = &self.socket {
            self.buffer.consume(|held| {
                let mut all = parts;
                all[0] = held.into();
                let sent = staging.write((self.name, &mut self.tuner), socket.as_fd(), all);
                written = sent.saturating_sub(held.len());
                sent
            });
        }
        let mut taken = 0;
        for frame in parts[1..count].chunks(3) {
            if taken > 0 && written == 0 {
                self.is_blocked = true;
                return taken;
            }
            for part in frame {
                let rest = part.part(written, usize::MAX);
                written = written.saturating_sub(part.len());
                _ = self.buffer.append(rest.len(), |out| Payload::Bytes(rest).write(&[], out));
            }
            taken += 1;
        }
        self.is_blocked = self.buffer.used() > 0;
        taken
    }

    /// Writes what was held back, and reports what has been written.
    pub fn flush(&mut self, resources: &mut Resources, notices: &mut Notices) -> Flushed {
        self.write(&mut resources.staging);
        if self.is_blocked {
            resources.timer.note_use();
            return Flushed::Blocked;
        }
        report(&mut self.waiting, &Ok(()), notices);
        self.buffer.release(&mut resources.pool);
        self.batching.on_flush(resources.round);
        if mem::take(&mut self.has_refused) { Flushed::Relieved } else { Flushed::Written }
    }

    /// Reports `token` from a flush, unless the link is connected and all its sends are done.
    pub fn await_sends(&mut self, token: Token) -> Status {
        if !self.is_blocked && self.buffer.used() == 0 && self.waiting.is_empty() {
            return Status::Done(());
        }
        self.await_write(token);
        Status::InProgress
    }

    /// Reports `token` from [`check_delivery`](Self::check_delivery), unless nothing is undelivered.
    pub fn await_delivery(&mut self, token: Token) -> Status {
        if self.is_delivered() {
            return Status::Done(());
        }
        self.draining.push(token);
        Status::InProgress
    }

    /// Tells whether the peer's host has acknowledged everything, and if so reports those that wait for it.
    pub fn check_delivery(&mut self, notices: &mut Notices) -> bool {
        let is_delivered = self.is_delivered();
        if is_delivered {
            report(&mut self.draining, &Ok(()), notices);
        }
        is_delivered
    }

    fn is_delivered(&self) -> bool {
        let is_acknowledged = |socket: &Arc<OwnedFd>| sys::tcp_unacknowledged(socket.as_fd()) == 0;
        self.buffer.used() == 0 && self.socket.as_ref().is_some_and(is_acknowledged)
    }

    /// Ends the link in good order. The async thread writes what is left, and then has its tokens reported.
    pub fn close(
        mut self,
        events: &AsyncContext,
        patience: Duration,
        inbox: &Arc<Inbox<AsyncEvent>>,
        notices: &mut Notices,
    ) {
        self.writer.close(events, |unwritten| {
            if unwritten.is_none() {
                report(&mut self.waiting, &Ok(()), notices);
            }
            let on_written = (!self.waiting.is_empty()).then(|| {
                let (inbox, tokens) = (inbox.clone(), mem::take(&mut self.waiting));
                Box::new(move |result| inbox.post(AsyncEvent::Lingered(tokens, result))) as OnWritten
            });
            Linger::new(unwritten.unwrap_or_default(), GOODBYE, patience, on_written)
        });
        report(&mut self.draining, &Err(ErrorKind::Cancelled.into()), notices);
    }

    /// Ends the link by force. Bytes that reached the kernel have been sent, whatever happens after.
    pub fn abort(mut self, events: &AsyncContext, error: &Error, notices: &mut Notices) {
        let failed = Err(error.clone());
        report(&mut self.waiting, if self.writer.abort(events) { &Ok(()) } else { &failed }, notices);
        report(&mut self.draining, &failed, notices);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::transport::links::Links;

    /// A sender whose async context runs only when the test polls it.
    struct Rig {
        sender: Sender,
        resources: Resources,
        events: AsyncContext,
        peer: UnixStream,
    }

    impl Rig {
        fn new() -> Self {
            let (events, (near, peer)) = (AsyncContext::polled().unwrap(), UnixStream::pair().unwrap());
            peer.set_nonblocking(true).unwrap();
            let (pool, timer) = (Pool::new(BLOCK, 64).unwrap(), SendTimer::new(&events).unwrap());
            let sender = Sender::new(Links::default().insert(()), Some(Arc::new(near.into())), Inbox::new().unwrap());
            Self { sender, resources: Resources::new(pool, timer), events, peer }
        }

        fn send(&mut self, len: usize, token: u64) -> Result<Status> {
            self.sender.send(&mut self.resources, 0, &[], Payload::Bytes((&vec![0; len]).into()), Some(Token(token)))
        }

        fn arrived(&mut self) -> usize {
            std::iter::from_fn(|| self.peer.read(&mut [0; 4096]).ok().filter(|&count| count > 0)).sum()
        }
    }

    fn results(notices: Notices) -> Vec<(u64, bool)> {
        let result = |notice| match notice {
            Notice::Completed(token, result) => (token.0, result.is_ok()),
            _ => unreachable!("a sender reports only tokens"),
        };
        notices.into_iter().map(result).collect()
    }

    #[test]
    fn the_first_frame_goes_at_once_and_the_rest_together() {
        let (mut rig, mut notices) = (Rig::new(), Notices::new());
        let statuses = [1, 2, 3].map(|token| rig.send(8, token).unwrap());
        assert_eq!((statuses, rig.arrived()), ([Status::Done(()), Status::InProgress, Status::InProgress], 12));
        assert_eq!(rig.sender.flush(&mut rig.resources, &mut notices), Flushed::Written);
        assert_eq!((results(notices), rig.arrived()), (vec![(2, true), (3, true)], 24));
    }

    #[test]
    fn frames_of_middling_length_go_together_behind_the_first() {
        let mut rig = Rig::new();
        rustix::net::sockopt::set_socket_send_buffer_size(rig.sender.socket().unwrap(), 1 << 20).unwrap();
        let arrived = [1, 2, 3, 4, 5].map(|token| rig.send(48_000, token).map(|_| rig.arrived() / 48_000).unwrap());
        assert_eq!(arrived, [1, 0, 0, 0, 4]);
    }

    /// The socket fills at ever other places, and the frames that count as taken must be just those that arrive.
    #[test]
    fn a_series_is_taken_as_far_as_the_socket_has_begun_it() {
        let (words, bytes): (Vec<_>, Vec<_>) = (
            (0..Series::LONGEST as u64).map(u64::to_le_bytes).collect(),
            (0..Series::LONGEST * MAX_FRAME).map(|at| (at % 251) as u8).collect(),
        );
        for part in [100, 30_000, 65_536, 100_000, MAX_FRAME - 8] {
            let (mut rig, mut notices, mut stream) = (Rig::new(), Notices::new(), Vec::new());
            let series = Series { id: 7, words: &words, bytes: (&bytes[..words.len() * part - 50]).into(), part };
            let (count, status) = rig.sender.send_series(&mut rig.resources, series, Token(1)).unwrap();
            assert!(count == words.len() || rig.sender.send_series(&mut rig.resources, series, Token(2)).is_none());
            loop {
                let flushed = rig.sender.flush(&mut rig.resources, &mut notices);
                _ = rig.peer.read_to_end(&mut stream);
                rig.sender.unblock();
                if flushed != Flushed::Blocked {
                    break;
                }
            }
            let on_wire = |(word, part): (&[u8], View<'_>)| {
                let (head, len) = frame::padded_header(7, 8, 8 + part.len());
                [&head[..len], word, &part.to_vec()].concat()
            };
            assert!(stream == series.frames().take(count).flat_map(on_wire).collect::<Vec<_>>(), "parts of {part}");
            let is_reported = count == words.len() && status == Status::InProgress;
            assert_eq!(results(notices), Vec::from_iter(is_reported.then_some((1, true))));
        }
    }

    #[test]
    fn an_abort_fails_only_what_is_unwritten() {
        for timer_fires in [false, true] {
            let (mut rig, mut notices) = (Rig::new(), Notices::new());
            (1..3).for_each(|token| _ = rig.send(8, token).unwrap());
            if timer_fires {
                rig.events.poll(Some(Duration::from_secs(60))).unwrap();
            }
            assert_eq!(rig.arrived(), if timer_fires { 24 } else { 12 });
            rig.sender.abort(&rig.events, &ErrorKind::Cancelled.into(), &mut notices);
            assert_eq!(results(notices), [(2, timer_fires)]);
        }
    }

    #[test]
    fn a_refusal_is_followed_by_one_relief() {
        let (mut rig, notices) = (Rig::new(), &mut Notices::new());
        while rig.send(100_000, 1).is_ok() {}
        assert_eq!(rig.sender.flush(&mut rig.resources, notices), Flushed::Blocked);
        rig.arrived();
        rig.sender.unblock();
        assert_eq!(
            [(); 2].map(|()| rig.sender.flush(&mut rig.resources, notices)),
            [Flushed::Relieved, Flushed::Written]
        );
    }
}
