//! One connection: a queue each way, and the socket that wakes a sleeper.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use ucs::{HandlerId, Result, View};

use super::offers::Offers;
use super::queue::{ALIGNED_FROM, Baton, Consumer, INLINE, MAX_FRAME, Producer};
use super::segment::Half;
use super::trial::Trial;
use crate::transport::{Notice, Notices, Payload};
use crate::{Status, Token, sys};

/// A stream of sends fetches its slots this far ahead, which hides the transfer between distant cores.
const LOOK_AHEAD: u32 = 8;
/// From this length on, a frame for a distant core is written past the cache.
const UNCACHED_FROM: usize = 2048;
/// Frames between two looks at the clock, at least. A lap is longer.
const TIMED_FRAMES: u32 = 128;
/// Once this much of a data ring has been used, the rest is mapped in one call. Faults would cost many times as much.
const POPULATED_AFTER: u32 = 16 * 1024;

pub(super) struct Link {
    pub producer: Producer<Half>,
    pub consumer: Consumer<Half>,
    /// On the connecting side: with the time and the count of frames at which the lap began.
    pub trial: Option<(Trial, Instant, u32)>,
    /// Its data ring has yet to be mapped whole.
    pub populates: bool,
    pub peer_sleeps: bool,
    /// It is connected and its peer never sleeps, so a frame in a slot needs nothing more.
    pub takes_short: bool,
    /// Whether the last frame was one that we sent.
    pub sent_last: bool,
    /// It has been polled by itself, just before a round.
    pub was_empty: bool,
    /// The peer's end is closed, so the link ends once its queue is empty.
    pub gone: bool,
    pub hot: bool,
    pub last_active: u32,
    /// The length of a frame that was refused, until a sleeper has been told of room for it.
    pub refused: Option<usize>,
    pub socket: Arc<OwnedFd>,
    pub watcher: Option<HandlerId>,
    pub peer_domain: u64,
    pub offers: Offers,
    /// Waiting for the socket to connect.
    pub draining: Vec<Token>,
}

impl Link {
    /// Whether the peer has been given the memory. Until then, our exit would take the frames away.
    #[inline]
    pub fn is_connected(&self) -> bool {
        self.watcher.is_some()
    }

    #[inline]
    pub fn await_connection(&mut self, token: Token) -> Status {
        if self.is_connected() {
            return Status::Done(());
        }
        self.draining.push(token);
        Status::InProgress
    }

    pub fn finish_draining(&mut self, result: Result<()>, notices: &mut Notices) {
        notices.extend(self.draining.drain(..).map(|token| Notice::Completed(token, result.clone())));
    }

    /// Sends a frame that fits a slot, if that takes no call.
    #[inline(always)]
    pub fn send_short(&mut self, id: u8, word: u64, payload: View<'_>) -> bool {
        let sent = self.takes_short && self.producer.push_short(&mut self.consumer.baton, id, word, payload);
        if sent {
            self.look_ahead();
        }
        sent
    }

    #[inline(always)]
    pub fn send_word(&mut self, id: u8, word: u64, payload: View<'_>) -> bool {
        if !self.is_connected() {
            return false;
        }
        // Knowing the range, the compiler leaves out half of `send`.
        if (INLINE + 1..ALIGNED_FROM).contains(&(8 + payload.len())) {
            return self.send(id, &word.to_le_bytes(), Payload::Bytes(payload)).is_ok();
        }
        self.send_any(id, word, payload)
    }

    #[inline(never)]
    fn send_any(&mut self, id: u8, word: u64, payload: View<'_>) -> bool {
        payload.len() <= MAX_FRAME - 8 && self.send(id, &word.to_le_bytes(), Payload::Bytes(payload)).is_ok()
    }

    #[inline(always)]
    pub fn send(&mut self, id: u8, header: &[u8], payload: Payload<'_>) -> Result<()> {
        let len = header.len() + payload.len();
        let in_data_ring = len > INLINE && self.consumer.baton != Baton::Held;
        let uncached = in_data_ring && len >= UNCACHED_FROM && self.producer.is_far();
        if let Err(error) = self.producer.push(
            &mut self.consumer.baton,
            id,
            len,
            #[inline(always)]
            |out| if uncached { payload.write_uncached(header, out) } else { payload.write(header, out) },
        ) {
            self.refused = Some(self.refused.map_or(len, |earlier| earlier.min(len)));
            return Err(error);
        }
        self.look_ahead();
        if self.peer_sleeps && self.producer.claim_sleeper() {
            self.ring_bell();
        }
        // A long frame's lines come from a near core faster unasked.
        if in_data_ring && !uncached && (len < ALIGNED_FROM || !self.producer.is_near()) {
            self.producer.claim_data(len);
        }
        let (frames, data) = self.producer.counts();
        if self.populates && data > POPULATED_AFTER {
            self.populates = false;
            self.producer.memory.populate();
        }
        // Short frames come this way once in a lap.
        if let Some((trial, began, first)) = self.trial.as_mut().filter(|_| len <= INLINE)
            && let count @ TIMED_FRAMES.. = frames.wrapping_sub(*first)
        {
            let now = Instant::now();
            self.producer.short_by_baton = trial.end_lap((now - *began).as_nanos() as u64 / u64::from(count));
            (*began, *first) = (now, frames);
        }
        Ok(())
    }

    #[inline(always)]
    fn look_ahead(&mut self) {
        if std::mem::replace(&mut self.sent_last, true) {
            self.producer.look_ahead(LOOK_AHEAD);
        }
    }

    /// Gives back the room of the frames taken, if it is owed.
    #[inline(always)]
    pub fn return_room(&mut self) {
        if self.consumer.return_room() && self.peer_sleeps && self.consumer.claim_sleeper() {
            self.ring_bell();
        }
    }

    /// A frame has come. In a dialogue a reply is likely, and its slot can travel meanwhile.
    #[inline(always)]
    pub fn begin_turn(&mut self, by_baton: bool) {
        if self.sent_last && !by_baton && self.producer.is_far() {
            self.producer.look_ahead(0);
        }
    }

    /// The frames of this round have been dealt with.
    #[inline(always)]
    pub fn end_turn(&mut self, round: u32) {
        // Any earlier, and a near peer's polling would take the line back before the reply is written.
        if std::mem::take(&mut self.sent_last) {
            if self.consumer.baton == Baton::InUse { self.producer.claim_baton() } else { self.producer.look_ahead(0) }
        }
        self.last_active = round;
        self.return_room();
    }

    /// A turn of one frame, which `take` may decline. Gives `None` if there is no frame.
    #[inline(always)]
    pub fn take_one<const SHORT: bool>(&mut self, round: u32, take: impl FnOnce(u8, &[u8]) -> bool) -> Option<bool> {
        let Self { producer, consumer, sent_last, .. } = self;
        let is_taken = consumer.take_one::<SHORT>(
            #[inline(always)]
            |id, bytes, by_baton| {
                if *sent_last && !by_baton && producer.is_far() {
                    producer.look_ahead(0);
                }
                take(id, bytes)
            },
        )?;
        if is_taken {
            self.end_turn(round);
        }
        Some(is_taken)
    }

    /// Whether a frame has come, or room for one that was refused.
    pub fn is_ready(&mut self) -> bool {
        !self.consumer.is_empty() || self.refused.is_some_and(|len| self.producer.fits(len))
    }

    #[cold]
    fn ring_bell(&self) {
        // A full socket has rung enough, and a closed one is noticed elsewhere.
        _ = sys::send(&self.socket, &[0]);
    }
}
