//! One connection: a queue each way, and the socket that wakes a sleeper.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};
use ucs::{Error, ErrorKind, HandlerId, Interest, Processor, Result, View, ViewMut, error};

use super::allowance::{Allowance, Review};
use super::answers::AnswerTuner;
use super::bursts::{Bursts, Shape};
use super::offers::Offers;
use super::placement::{Circumstances, Placement, Traffic};
use super::polling::{Polling, PollingEvent};
use super::queue::{ALIGNED_FROM, Consumer, INLINE, LEAST_REACH, MAX_FRAME, Memory, Producer, ReplyBuffer};
use super::reach::Demand;
use super::run::{Otherwise, Run};
use super::segment::Half;
use super::setup::End;
use super::tuner::LapTimer;
use crate::limits::AM_IDS;
use crate::memory::{MemoryDomain, Span};
use crate::sys;
use crate::transport::{BATCH, Notice, Notices, Offer, Payload, RequestLock, Taken};
use crate::types::{Status, Token};

/// The most slots of a [`Run`].
const RUN: u32 = 2 * BATCH;
/// A stream of sends fetches its slots this many frames ahead. Any earlier, and the prefetcher of a consumer that keeps up
/// would take them back before they are written.
const LOOK_AHEAD: u32 = 2;
/// So many frames in a row are no stream yet. In a dialogue the peer would take back what is fetched for a later turn.
const LONGEST_ANSWER: u32 = 3;

/// Which end of its link a driver has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Caller,
    Acceptor,
}

/// What a link knows of its peer.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub domain: u64,
    pub sleeps: bool,
}

/// What a link needs of its driver, to look for frames.
pub(super) struct Look<'a> {
    pub number: u32,
    pub round: u32,
    pub tuner: &'a mut AnswerTuner,
}

pub(super) struct Link {
    producer: Producer<Half>,
    consumer: Consumer<Half>,
    /// Only the caller has one.
    lap_timer: Option<LapTimer>,
    demand: Demand,
    peer_sleeps: bool,
    /// It is connected and its peer never sleeps, so a frame in a slot needs nothing more.
    takes_short: bool,
    bursts: Bursts,
    processor: Processor,
    /// The peer's end is closed, so the link ends once its queue is empty.
    gone: bool,
    /// The count of slots taken when a frame was last put back.
    put_back_at: Option<u32>,
    polling: Polling,
    /// The round in which it last had a frame.
    last_active: u32,
    /// The length of a frame that was refused, until a sleeper has been told of room for it.
    refused: Option<usize>,
    socket: Arc<OwnedFd>,
    /// Present once the socket is connected.
    watcher: Option<HandlerId>,
    peer_domain: u64,
    offers: Offers,
    /// Waiting for the socket to connect.
    draining: Vec<Token>,
}

/// Its beginning and end.
impl Link {
    /// A hot link.
    pub fn new(end: End, role: Role, peer: Peer, round: u32) -> Self {
        let is_caller = role == Role::Caller;
        let [outbound, inbound] = [!is_caller, is_caller].map(|half| end.segment.half(half.into()));
        let offers = Offers::new(&outbound);
        let mut producer = Producer::new(outbound);
        // The acceptor hands the reply buffer back whenever it can, so the caller decides.
        producer.use_reply_buffer_for_short(!is_caller);
        Self {
            producer,
            consumer: Consumer::new(inbound, if is_caller { ReplyBuffer::Held } else { ReplyBuffer::Away }),
            lap_timer: is_caller.then(LapTimer::default),
            demand: Demand::default(),
            peer_sleeps: peer.sleeps,
            takes_short: false,
            bursts: Bursts::default(),
            processor: Processor::get(),
            gone: false,
            put_back_at: None,
            polling: Polling::Hot,
            last_active: round,
            refused: None,
            socket: end.socket,
            watcher: None,
            peer_domain: peer.domain,
            offers,
            draining: Vec::new(),
        }
    }

    pub fn ignore_distance(&mut self) {
        self.producer.ignore_distance();
    }

    /// Starts to listen to its socket, which is connected: for the hang-up, and in the epoll set `bells` for a ring.
    pub fn watch(
        &mut self,
        domain: &MemoryDomain,
        bells: Option<&OwnedFd>,
        number: u32,
        on_hang_up: impl Fn() + Send + 'static,
    ) -> Result<()> {
        if let (true, Ok(process @ 1..)) = (*domain.settings().shm_cma(), sys::trusted_peer(self.socket.as_fd())) {
            self.offers.pull_from(process);
        }
        self.takes_short = !self.peer_sleeps;
        let events = domain.async_context();
        self.watcher = Some(events.add_descriptor(self.socket.clone(), Interest::HangUp, move |_, _| on_hang_up())?);
        let data = epoll::EventData::new_u64(number.into());
        let added = bells.map_or(Ok(()), |set| epoll::add(set, &self.socket, data, epoll::EventFlags::IN));
        added.map_err(|error| Error::system("watching a doorbell", error))
    }

    /// Changes to the socket on which the greeting has gone at last.
    pub fn set_socket(&mut self, socket: Arc<OwnedFd>) {
        self.socket = socket;
    }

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

    /// Notes that the peer has hung up.
    pub fn set_gone(&mut self) {
        self.gone = true;
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        self.gone
    }

    /// Why the peer has hung up.
    pub fn cause_of_end(&self) -> Error {
        let peer = self.consumer.memory();
        if peer.is_closed() {
            ErrorKind::PeerClosed.into()
        } else if peer.is_present() {
            error!(PeerFailed, "its process ended, or it closed the connection by force")
        } else {
            error!(Unreachable, "the peer ended, or refused the connection, before taking it up")
        }
    }

    /// Lets the peer know that the link has ended, and undoes [`watch`](Self::watch).
    pub fn shut(&mut self, domain: &MemoryDomain, bells: Option<&OwnedFd>, orderly: bool) {
        self.offers.withdraw_all(self.producer.memory());
        if !orderly {
            self.outbound_lock().cancel();
        }
        self.producer.memory().set_closed(orderly);
        if let Some(watcher) = self.watcher {
            domain.async_context().remove(watcher);
            _ = bells.map(|set| epoll::delete(set, &self.socket));
            // Closing would not do: a forked child may hold the descriptor too.
            _ = net::shutdown(&self.socket, Shutdown::Both);
        }
        domain.forget_regions_of(self.peer_domain);
    }
}

/// Sending.
impl Link {
    /// Sends a short frame, if that takes no call.
    #[inline(always)]
    pub fn send_short(&mut self, id: u8, word: u64, payload: View<'_>) -> bool {
        let sent = self.takes_short && self.producer.push_short(self.consumer.reply_buffer(), id, word, payload);
        if sent {
            self.look_ahead(if 8 + payload.len() > INLINE { Shape::Pair } else { Shape::Slot });
        }
        sent
    }

    #[inline(always)]
    pub fn send_word(&mut self, allowance: &mut Allowance, id: u8, word: u64, payload: View<'_>) -> bool {
        if !self.is_connected() {
            return false;
        }
        if self.producer.push_pair(id, word, payload) {
            self.look_ahead(Shape::Pair);
            self.wake_consumer();
            return true;
        }
        // Knowing the range, the compiler leaves out half of `send`.
        if (INLINE + 1..ALIGNED_FROM).contains(&(8 + payload.len())) {
            return self.send(allowance, id, &word.to_le_bytes(), Payload::Bytes(payload)).is_ok();
        }
        self.send_any(allowance, id, word, payload)
    }

    #[inline(never)]
    fn send_any(&mut self, allowance: &mut Allowance, id: u8, word: u64, payload: View<'_>) -> bool {
        payload.len() <= MAX_FRAME - 8 && self.send(allowance, id, &word.to_le_bytes(), Payload::Bytes(payload)).is_ok()
    }

    #[inline(always)]
    pub fn send(&mut self, allowance: &mut Allowance, id: u8, header: &[u8], payload: Payload<'_>) -> Result<()> {
        let len = header.len() + payload.len();
        self.producer.note_answered(self.consumer.last_len());
        let in_data_ring = len > INLINE && !self.producer.takes_reply_buffer(*self.consumer.reply_buffer(), len);
        if in_data_ring
            && !self.producer.is_unlimited()
            && !self.demand.make_room(&mut self.producer, allowance, id, len)
        {
            self.note_refusal(len);
            return Err(ErrorKind::WouldBlock.into());
        }
        let placement = in_data_ring.then(|| Placement::choose(len, self.circumstances(id)));
        let mut had_room = false;
        if let Err(error) = self.producer.push(
            self.consumer.reply_buffer(),
            id,
            len,
            placement.is_some_and(Placement::is_spaced),
            #[inline(always)]
            |out| {
                had_room = true;
                match placement {
                    Some(Placement::Uncached) => payload.write_uncached(header, out),
                    _ => payload.write(header, out),
                }
            },
        ) {
            // A packer that fails does not wait for room, which would keep its caller from sleeping.
            if !had_room {
                self.note_refusal(len);
            }
            return Err(error);
        }
        self.look_ahead(if len > INLINE { Shape::Long } else { Shape::Slot });
        self.wake_consumer();
        match placement.filter(|_| self.producer.reach() > LEAST_REACH) {
            None => {}
            // A long frame's lines come from a near core faster unasked.
            Some(Placement::Dense) if len >= ALIGNED_FROM && self.producer.is_near() => {}
            Some(Placement::Dense) => self.producer.claim_data(len, self.bursts.sent() > LONGEST_ANSWER),
            Some(Placement::Spaced) => self.producer.claim_data(len, false),
            Some(Placement::Uncached) => self.producer.claim_ends(header.len(), len),
            // The last byte has a store of its own.
            Some(Placement::Overwritten { .. }) => self.producer.claim_ends(header.len(), len - 1),
        }
        // Short frames come this way once in a lap, unless a longer one has read the credit first.
        if let Some(timer) = self.lap_timer.as_mut().filter(|_| len <= INLINE)
            && let Some(uses_reply_buffer) = timer.end_lap(self.producer.counts().0, Instant::now)
        {
            self.producer.use_reply_buffer_for_short(uses_reply_buffer);
        }
        Ok(())
    }

    #[inline(always)]
    fn circumstances(&self, id: u8) -> Circumstances {
        let (is_far, reach) = (self.producer.is_far(), self.producer.reach());
        let traffic = match (self.bursts.expects_lone(), self.bursts.is_endless() && self.producer.consumer_keeps_up())
        {
            (true, _) => Traffic::Lone,
            (_, true) => Traffic::Followed,
            _ => Traffic::Burst,
        };
        Circumstances { traffic, is_far, is_message: id < AM_IDS, reach, processor: self.processor }
    }

    #[inline]
    fn note_refusal(&mut self, len: usize) {
        self.refused = Some(self.refused.map_or(len, |earlier| earlier.min(len)));
    }

    #[inline(always)]
    fn look_ahead(&mut self, shape: Shape) {
        let (slots, taken, is_pair) = (shape.slots(), self.consumer.count(), shape == Shape::Pair);
        (0..self.bursts.on_sent(shape, taken)).for_each(|distance| self.producer.look_ahead(distance));
        if self.bursts.sent() > LONGEST_ANSWER * slots {
            self.producer.look_ahead(LOOK_AHEAD << u32::from(is_pair));
            if is_pair {
                self.producer.look_ahead(2 * LOOK_AHEAD + 1);
            }
        }
    }

    #[inline]
    fn wake_consumer(&self) {
        if self.peer_sleeps && self.producer.claim_sleeper() {
            self.ring_bell();
        }
    }
}

/// How much of its data ring it uses.
impl Link {
    /// Gives up the pages beyond the least reach, if the review asks for that and they hold no frame.
    pub fn review(&mut self, allowance: &mut Allowance, review: Review) {
        self.demand.review(&mut self.producer, *self.consumer.reply_buffer(), allowance, review);
    }

    pub fn reach(&self) -> u32 {
        self.producer.reach()
    }

    /// How many slots each of its queues has.
    pub fn slots(&self) -> usize {
        usize::from(self.producer.memory().last_slot()) + 1
    }
}

/// A frame has come. In a dialogue a reply is likely, and its slot can travel meanwhile.
#[inline(always)]
fn fetch_reply_slot(producer: &Producer<Half>, bursts: &Bursts, in_reply_buffer: bool) {
    if bursts.reply_slots() > 0 && !in_reply_buffer && producer.is_far() {
        producer.look_ahead(0);
    }
}

/// Receiving. A *turn* is the time in which the frames that the link gives in one round are in use.
impl Link {
    #[inline]
    pub fn has_frame(&self) -> bool {
        !self.consumer.is_empty()
    }

    /// Takes the next frame's id and bytes, and begins a turn or goes on with it.
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<(u8, NonNull<[u8]>)>> {
        let Some(frame) = self.consumer.pop()? else { return Ok(None) };
        let in_reply_buffer = *self.consumer.reply_buffer() == ReplyBuffer::InUse;
        self.begin_turn(in_reply_buffer);
        Ok(Some(frame))
    }

    /// [`pop`](Self::pop), if the frame is short and may answer one of ours.
    #[inline(always)]
    pub fn pop_answer(&mut self) -> Option<(u8, NonNull<[u8]>)> {
        // Now and then the other links must have their turn.
        if !self.bursts.awaits_answer() || self.consumer.count().is_multiple_of(BATCH) {
            return None;
        }
        let frame = self.consumer.pop_short()?;
        let in_reply_buffer = *self.consumer.reply_buffer() == ReplyBuffer::InUse;
        self.begin_turn(in_reply_buffer);
        Some(frame)
    }

    /// A turn in which `reader` takes frames by itself. Gives the count of their slots, or `None` if none has come.
    #[inline(always)]
    pub fn take_run(&mut self, look: Look<'_>, reader: impl FnOnce(Run<'_>)) -> Option<u32> {
        if self.polling == Polling::Spared {
            self.on_polling(PollingEvent::Round);
            return None;
        }
        let round = self.begin_look(look);
        let (id, is_short, in_reply_buffer) = self.consumer.fetch_next()?;
        if id >= AM_IDS {
            return Some(0);
        }
        self.consumer.look_ahead(self.bursts.expected(self.consumer.took_pair(), self.producer.is_far()));
        self.begin_turn(in_reply_buffer);
        let before = self.consumer.count();
        reader(Run::new(&mut self.consumer, RUN, id, is_short));
        let taken = self.consumer.count().wrapping_sub(before);
        self.end_turn(round);
        if taken >= RUN {
            self.consumer.look_ahead(RUN);
        }
        Some(taken)
    }

    /// A turn of one frame, which `take` may decline. It gives `None` if there is none, or it is left to a run.
    #[inline(always)]
    pub fn take_one<const SHORT: bool>(
        &mut self,
        look: Look<'_>,
        otherwise: Otherwise,
        take: impl FnOnce(u8, &[u8]) -> bool,
    ) -> Option<bool> {
        // A reader that takes a burst frame by frame stays on its writer's heels, and they contend for each line.
        if otherwise == Otherwise::Run && self.bursts.expects_long() {
            return None;
        }
        let round = self.begin_look(look);
        let Self { producer, consumer, bursts, .. } = self;
        let is_taken = consumer.take_one::<SHORT>(
            #[inline(always)]
            |after_pair| bursts.expected(after_pair, producer.is_far()),
            #[inline(always)]
            |id, bytes, in_reply_buffer| {
                fetch_reply_slot(producer, bursts, in_reply_buffer);
                take(id, bytes)
            },
        );
        match is_taken {
            Some(true) => {
                // Any earlier, and the peer would not have claimed that slot yet.
                self.consumer.look_ahead(self.bursts.following(self.consumer.took_pair()));
                self.end_turn(round);
            }
            None if otherwise != Otherwise::Nothing => self.on_polling(PollingEvent::FoundEmpty),
            _ => {}
        }
        is_taken
    }

    /// Waits for a moment, if an answer is about to be written.
    #[inline(always)]
    fn begin_look(&mut self, look: Look<'_>) -> u32 {
        if self.bursts.on_look() {
            look.tuner.wait_for_answer(look.number);
        }
        look.round
    }

    /// Gives back the room of the frames taken, if it is owed.
    #[inline(always)]
    pub fn return_room(&mut self) {
        if self.consumer.return_room() && self.peer_sleeps && self.consumer.claim_sleeper() {
            self.ring_bell();
        }
    }

    #[inline]
    fn begin_turn(&mut self, in_reply_buffer: bool) {
        fetch_reply_slot(&self.producer, &self.bursts, in_reply_buffer);
    }

    /// The frames of this round have been dealt with.
    #[inline(always)]
    pub fn end_turn(&mut self, round: u32) {
        // Any earlier, and a near peer's polling would take the line back before the reply is written.
        match self.bursts.reply_slots() {
            0 => {}
            // A distant peer polls by now, and would take the line back. `begin_turn` is early enough.
            _ if self.bursts.shape() == Shape::Slot && self.producer.is_far() => {}
            1 if *self.consumer.reply_buffer() == ReplyBuffer::InUse => self.producer.claim_reply_buffer(),
            1 => self.producer.look_ahead(0),
            _ => (0..2).for_each(|distance| self.producer.look_ahead(distance)),
        }
        self.bursts.on_taken();
        self.last_active = round;
        self.return_room();
    }

    /// Fetches the slots of the next turn.
    #[inline]
    pub fn expect_more(&self) {
        self.consumer.look_ahead(BATCH);
    }

    #[inline]
    pub fn is_hot(&self) -> bool {
        self.polling != Polling::Cold
    }

    #[inline(always)]
    fn on_polling(&mut self, event: PollingEvent) {
        self.polling = self.polling.after(event);
    }

    pub fn mark_hot(&mut self, round: u32) {
        self.on_polling(PollingEvent::Woke);
        self.last_active = round;
    }

    /// Marks it cold if it has had no frame in the last `quiet` rounds, and tells whether it did.
    pub fn cool(&mut self, round: u32, quiet: u32) -> bool {
        if !self.gone && round.wrapping_sub(self.last_active) >= quiet {
            self.on_polling(PollingEvent::WentQuiet);
        }
        !self.is_hot()
    }
}

/// Sleeping.
impl Link {
    /// Whether a frame has come, or room for one that was refused.
    pub fn is_ready(&mut self) -> bool {
        self.has_usable_frame() || self.refused.is_some_and(|len| self.producer.fits(len))
    }

    /// A request that the peer has recalled does not count, since the end of that wakes us.
    pub fn has_usable_frame(&self) -> bool {
        self.has_frame() && !(self.put_back_at == Some(self.consumer.count()) && self.inbound_lock().is_recalled())
    }

    /// Asks to be woken by a frame, and by room for one that was refused. A full fence, and then
    /// [`take_readiness`](Self::take_readiness), must follow.
    pub fn announce_sleep(&self) {
        self.consumer.announce_sleep();
        if self.refused.is_some() {
            self.producer.announce_sleep();
        }
    }

    /// Whether there is something to do. Room for a refused frame counts once, and so does an announced put.
    pub fn take_readiness(&mut self) -> bool {
        let room = self.refused.take_if(|&mut len| self.producer.fits(len)).is_some();
        let was_put = self.consumer.memory().take_put();
        room || was_put || self.gone || self.consumer.owes_word() || self.has_usable_frame()
    }

    /// Ends the peer's sleep, or else fails its next arming, since its memory has changed with no frame.
    pub fn announce_put(&mut self) {
        if self.peer_sleeps {
            self.producer.memory().set_put();
            if self.producer.claim_sleeper() {
                self.ring_bell();
            }
        }
    }

    /// Takes a ring out of the doorbell. One that is left there, or a hang-up, only ends the sleep early.
    pub fn silence_bell(&mut self) {
        let read = net::recv(&self.socket, &mut [0; 1], RecvFlags::DONTWAIT);
        self.gone |= !matches!(read, Ok((1, _)) | Err(Errno::AGAIN | Errno::INTR));
    }

    #[cold]
    fn ring_bell(&self) {
        // A full socket has rung enough, and a closed one is noticed elsewhere.
        _ = sys::send(&self.socket, &[0]);
    }
}

/// Recall.
impl Link {
    #[inline]
    pub fn inbound_lock(&self) -> RequestLock<'_> {
        self.consumer.memory().request_lock()
    }

    #[inline]
    pub fn outbound_lock(&self) -> RequestLock<'_> {
        self.producer.memory().request_lock()
    }

    pub fn sent_frames(&self) -> Vec<(u8, View<'_>)> {
        self.producer.unreturned()
    }

    pub fn inbound_size(&self) -> usize {
        self.consumer.memory().data_size() as usize
    }

    pub fn put_back(&mut self, len: usize) {
        self.consumer.put_back(len);
        self.put_back_at = Some(self.consumer.count());
    }
}

/// Offers.
impl Link {
    /// Offers `bytes`. If they are a span's that the peer can map, it is given too.
    pub fn offer(&mut self, bytes: View<'_>, span: Option<&Span>) -> Option<Offer> {
        let id = self.offers.open(self.producer.memory())?.into();
        let mappable = span.and_then(|span| {
            Some((span.region().location()?, span.region().name().token, (span.offset() as u64).into()))
        });
        let (location, token, offset) = mappable.unwrap_or_default();
        Some(Offer { id, address: (bytes.as_ptr().addr() as u64).into(), location, token, offset })
    }

    pub fn attach_refusal(&self) -> Option<Error> {
        self.offers.refusal().cloned()
    }

    pub fn withdraw(&mut self, offer: &Offer) -> bool {
        self.offers.withdraw(self.producer.memory(), offer.id.get())
    }

    /// Copies through a mapping if the offer's region has one, or can have at once, and otherwise by cross-memory
    /// attach.
    pub fn take(&mut self, domain: &MemoryDomain, offer: &Offer, mut to: ViewMut<'_>, closes: bool) -> Result<Taken> {
        let (inbound, token) = (self.consumer.memory(), offer.token.get());
        self.offers.take(inbound, offer.id.get(), closes, |offers| {
            let region = (token != 0).then(|| domain.attach(self.peer_domain, offer.location, token, false));
            let Some(Poll::Ready(Some(mapped))) = region.as_ref().map(|region| region.poll(None)) else {
                return Ok(offers.pull(inbound, offer.address.get(), to));
            };
            let from = mapped.view().into_view().part(offer.offset.get() as usize, to.len());
            if to.copy_from(from) != to.len() {
                return Err(error!(Protocol, "the peer offered more than its region holds"));
            }
            Ok(Taken::Mapped)
        })
    }
}
