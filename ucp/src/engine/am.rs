//! Active messages: the calls, and what a handler is given.

use std::fmt;

use ucs::{Error, Result, View, error};

use super::inbound::Arrival;
use super::{Endpoint, Message, Operations, State};
use crate::storage::Bytes;
use crate::wire::{self, am_word, split_am_word};
use crate::{Buffer, Request, Traffic};

/// Headers up to this long fit every transport, so they need no check.
const SHORT_HEADER: usize = 256;
const NOBODY: Endpoint = Endpoint { peer: u32::MAX, generation: std::num::NonZeroU32::MAX };

/// Whether an active message brings its data along.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// As the protocol table says for its size.
    #[default]
    Auto,
    /// The handler gets the data, however long. The receiver has to hold all of it.
    Eager,
    /// The handler gets only the header, and chooses where the data goes.
    Rendezvous,
}

/// An active message, which its handler owns and may keep.
pub struct AmMessage {
    /// The header, and then the data if that came along.
    bytes: Bytes,
    word: u64,
    source: Endpoint,
    announced: Option<Box<Message>>,
}

impl AmMessage {
    /// The id that it was sent to.
    #[inline]
    pub fn id(&self) -> u32 {
        split_am_word(self.word).0
    }

    /// The endpoint for replies. It is valid while the sender is connected; see [`Operations::keep`].
    #[inline]
    pub fn source(&self) -> Endpoint {
        self.source
    }

    /// The header. It has no particular alignment.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.bytes[..split_am_word(self.word).1]
    }

    /// The data, or nothing if the sender still has it.
    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.bytes[split_am_word(self.word).1..]
    }

    /// Takes the right to [`receive`](Operations::receive) the data, if the sender still has it.
    #[inline]
    pub fn take_rendezvous(&mut self) -> Option<Message> {
        self.announced.take().map(|message| *message)
    }
}

impl fmt::Debug for AmMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "AmMessage(id {}, {} + {} bytes, {:?})",
            self.id(),
            self.header().len(),
            self.data().len(),
            self.announced
        )
    }
}

/// Messages that wait for their handlers. Each is filled in where it will stay: to move it just after would stall.
#[derive(Default)]
pub(super) struct Mailbox {
    /// Those outside `taken..filled` own nothing.
    places: Vec<AmMessage>,
    taken: usize,
    filled: usize,
}

impl Mailbox {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.filled - self.taken
    }

    #[inline(always)]
    pub fn next_id(&self) -> Option<u32> {
        self.places.get(self.taken).filter(|_| self.taken < self.filled).map(AmMessage::id)
    }

    #[inline(always)]
    fn add(&mut self, source: Endpoint, word: u64) -> &mut AmMessage {
        if self.filled == self.places.len() {
            self.grow();
        }
        let message = &mut self.places[self.filled];
        (message.source, message.word, self.filled) = (source, word, self.filled + 1);
        message
    }

    /// Adds room for a whole run, since one ends where the room does.
    #[cold]
    fn grow(&mut self) {
        let empty = || AmMessage { bytes: Bytes::EMPTY, word: 0, source: NOBODY, announced: None };
        self.places.resize_with(self.places.len() + 32, empty);
    }

    /// Takes the oldest, of which there must be one.
    #[inline(always)]
    pub fn take(&mut self) -> AmMessage {
        let AmMessage { bytes, word, source, announced } = &mut self.places[self.taken];
        (self.taken, self.filled) = if self.taken + 1 < self.filled { (self.taken + 1, self.filled) } else { (0, 0) };
        AmMessage { bytes: bytes.take(), word: *word, source: *source, announced: announced.take() }
    }
}

impl State {
    /// An active message in one frame. Gives the length of its data, or `None` if it is malformed.
    #[inline(always)]
    pub(super) fn on_active_message(&mut self, source: Endpoint, word: u64, bytes: &[u8]) -> Option<usize> {
        let data_len = bytes.len().checked_sub(split_am_word(word).1)?;
        self.queue_copy(source, word, bytes);
        Some(data_len)
    }

    #[inline(always)]
    fn queue_copy(&mut self, source: Endpoint, word: u64, bytes: &[u8]) -> &mut AmMessage {
        let message = self.active_messages.add(source, word);
        self.storage.store_in(&mut message.bytes, bytes);
        message
    }

    /// Queues short messages, for as long as that needs no call. Tells whether it has queued any.
    #[inline(never)]
    pub(super) fn queue_short_messages(&mut self, link: u32, run: &mut uct::raw::Run<'_>) -> bool {
        let Some(link) = self.links.get(link as usize).filter(|link| !link.twin.reports) else { return false };
        let (Some(lane), mailbox) = (self.lanes.get_mut(link.lane), &mut self.active_messages) else { return false };
        let (places, mut filled, mut total) = (&mut mailbox.places[..], mailbox.filled, 0);
        run.take_short_while(
            wire::AM,
            #[inline(always)]
            |bytes| {
                let (Some((&word, rest)), Some(message)) = (bytes.split_first_chunk(), places.get_mut(filled)) else {
                    return false;
                };
                let word = u64::from_le_bytes(word);
                let Some(len) = rest.len().checked_sub(split_am_word(word).1).filter(|_| message.bytes.try_store(rest))
                else {
                    return false;
                };
                (message.source, message.word) = (link.source, word);
                (filled, total) = (filled + 1, total + len as u64);
                true
            },
        );
        let count = (filled - std::mem::replace(&mut mailbox.filled, filled)) as u64;
        lane.stats.received.merge(Traffic { count, bytes: total });
        count > 0
    }

    pub(super) fn queue_message(&mut self, source: Endpoint, word: u64, bytes: Bytes) {
        self.active_messages.add(source, word).bytes = bytes;
    }

    pub(super) fn queue_announced_message(&mut self, arrival: Arrival, header: &[u8]) {
        let (word, source) = (arrival.label.tag, arrival.source);
        let announced = Some(Box::new(self.hold(arrival)));
        self.queue_copy(source, word, header).announced = announced;
    }
}

impl Operations {
    #[inline(always)]
    pub(super) fn check_header(&self, header: &[u8]) -> Result<(), Error> {
        if header.len() > SHORT_HEADER && header.len() > self.max_am_header() {
            return Err(error!(TooLarge, "a header of {} bytes; the limit is {}", header.len(), self.max_am_header()));
        }
        Ok(())
    }

    /// Sends an active message to the peer's handler for `id`. The header is copied.
    ///
    /// The handlers of one endpoint's messages run in the order sent, whatever their ids and sizes.
    #[inline(always)]
    pub fn am_send(&mut self, endpoint: Endpoint, id: u32, header: &[u8], data: impl Into<Buffer>) -> Request {
        match self.check_header(header) {
            Ok(()) => self.post_send(endpoint, true, am_word(id, header.len()), header, data.into(), Delivery::Auto),
            Err(error) => Request::failed(error, data.into()),
        }
    }

    /// [`am_send`](Self::am_send), with a choice of how the data goes.
    pub fn am_send_with(
        &mut self,
        endpoint: Endpoint,
        id: u32,
        header: &[u8],
        data: impl Into<Buffer>,
        delivery: Delivery,
    ) -> Request {
        let (word, data) = (am_word(id, header.len()), data.into());
        match self.check_header(header) {
            Ok(()) if delivery == Delivery::Rendezvous => {
                self.queue_send(endpoint, true, word, header, data, delivery, false)
            }
            Ok(()) => self.post_send(endpoint, true, word, header, data, delivery),
            Err(error) => Request::failed(error, data),
        }
    }

    /// Sends a short active message that is finished on return, as [`try_tag_send`](Self::try_tag_send) does.
    /// The header counts towards its size.
    #[inline(always)]
    pub fn try_am_send<'a>(
        &mut self,
        endpoint: Endpoint,
        id: u32,
        header: &[u8],
        data: impl Into<View<'a>>,
    ) -> Result<()> {
        self.check_header(header)?;
        self.try_send(endpoint, true, am_word(id, header.len()), header, data.into())
    }
}
