//! Active messages: the calls, and what a handler is given.

use std::fmt;

use ucs::{Error, Result, View, error};

use super::inbound::Arrival;
use super::{Endpoint, Message, Operations, State};
use crate::storage::Bytes;
use crate::wire::{am_word, split_am_word};
use crate::{Buffer, Request};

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

impl State {
    /// An active message in one frame. Gives the length of its data, or `None` if it is malformed.
    #[inline(always)]
    pub(super) fn on_active_message(&mut self, source: Endpoint, word: u64, bytes: &[u8]) -> Option<usize> {
        let data_len = bytes.len().checked_sub(split_am_word(word).1)?;
        self.queue_copy(source, word, bytes);
        Some(data_len)
    }

    /// The message is filled in where it will stay. To move it just after would stall.
    #[inline(always)]
    fn queue_copy(&mut self, source: Endpoint, word: u64, bytes: &[u8]) -> &mut AmMessage {
        self.active_messages
            .push_back(const { AmMessage { bytes: Bytes::EMPTY, word: 0, source: NOBODY, announced: None } });
        let message = self.active_messages.back_mut().expect("it was just added");
        (message.source, message.word) = (source, word);
        self.storage.store_in(&mut message.bytes, bytes);
        message
    }

    pub(super) fn queue_message(&mut self, source: Endpoint, word: u64, bytes: Bytes) {
        self.active_messages.push_back(AmMessage { bytes, word, source, announced: None });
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
