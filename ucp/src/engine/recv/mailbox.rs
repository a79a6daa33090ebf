//! Active messages that wait for their handlers.

use std::fmt;

use ucs::Result;

use super::arrival::store_with_care;
use super::kept::Charge;
use super::message::Message;
use crate::storage::{Bytes, Storage};
use crate::wire::split_am_word;
use crate::{Buffer, Endpoint, Outcome};

/// An active message, which its handler owns and may keep.
pub struct AmMessage {
    /// The header, and then the data if that came along.
    bytes: Bytes,
    word: u64,
    source: Endpoint,
    rare: Option<Box<Rare>>,
}

/// What a short message to a worker with no budget does not have.
#[derive(Default)]
struct Rare {
    announced: Option<Message>,
    _charge: Option<Charge>,
}

/// The box of an active message that has been dealt with. It owns nothing else.
#[derive(Debug)]
pub struct SpareMessage(Box<AmMessage>);

impl SpareMessage {
    /// The message that it has been filled with.
    #[inline]
    pub(crate) fn into_message(self) -> Box<AmMessage> {
        self.0
    }
}

/// What is left of a frame's `bytes` behind the header that its first word tells of.
#[inline(always)]
fn data_len(word: u64, bytes: &[u8]) -> Option<usize> {
    bytes.len().checked_sub(split_am_word(word).1)
}

impl AmMessage {
    const EMPTY: Self = Self { bytes: Bytes::EMPTY, word: 0, source: Endpoint::NOBODY, rare: None };

    /// The id that it was sent to.
    #[inline]
    pub fn id(&self) -> u32 {
        split_am_word(self.word).0
    }

    /// The endpoint for replies. It is valid while the sender is connected; see [`keep`](crate::Operations::keep).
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

    /// Takes the right to [`receive`](crate::Operations::receive) the data, if the sender still has it.
    #[inline]
    pub fn take_rendezvous(&mut self) -> Option<Message> {
        self.rare.as_mut()?.announced.take()
    }

    /// Fills one that owns nothing, if that needs no memory, and gives the length of the data.
    #[inline(always)]
    fn try_fill(&mut self, source: Endpoint, word: u64, bytes: &[u8]) -> Option<usize> {
        let len = data_len(word, bytes)?;
        if !self.bytes.try_store(bytes) {
            return None;
        }
        (self.source, self.word) = (source, word);
        Some(len)
    }

    /// Takes the memory of one that came in several frames.
    #[inline(always)]
    pub(super) fn take_assembled(&mut self) -> Option<Vec<u8>> {
        if let Bytes::Assembled(bytes) = &mut self.bytes { Some(std::mem::take(bytes)) } else { None }
    }

    pub(super) fn set_charge(&mut self, charge: Option<Charge>) {
        self.rare.get_or_insert_default()._charge = charge;
    }

    /// Copies the data that came along to a buffer.
    pub(crate) fn store_in(&self, buffer: Buffer) -> Outcome {
        let mut outcome = Outcome { source: Some(self.source), ..Outcome::new(Ok(()), buffer, self.data().len()) };
        store_with_care(&mut outcome, self.data());
        outcome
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
            self.rare.as_ref().and_then(|rare| rare.announced.as_ref())
        )
    }
}

/// Each message is filled in where it will stay: to move it just after would stall.
pub struct Mailbox {
    /// Those outside `taken..filled` own nothing.
    places: Vec<AmMessage>,
    taken: usize,
    filled: usize,
    unhandled: u64,
    storage: Storage,
}

/// Adds short messages to a [`Mailbox`], with no call and with its count in a register.
pub struct Filler<'a> {
    places: &'a mut [AmMessage],
    filled: usize,
    total: &'a mut usize,
}

impl Filler<'_> {
    /// Gives the length of the data, or does nothing.
    #[inline(always)]
    pub fn add(&mut self, source: Endpoint, word: u64, bytes: &[u8]) -> Option<usize> {
        self.places.get_mut(self.filled)?.try_fill(source, word, bytes).inspect(|_| self.filled += 1)
    }

    /// Gives the count added.
    #[inline]
    pub fn end(self) -> usize {
        self.filled - std::mem::replace(self.total, self.filled)
    }
}

impl Mailbox {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { places: Vec::new(), taken: 0, filled: 0, unhandled: 0, storage: Storage::new()? })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.filled - self.taken
    }

    #[inline]
    pub fn next_id(&self) -> Option<u32> {
        self.places.get(self.taken).filter(|_| self.taken < self.filled).map(AmMessage::id)
    }

    #[inline]
    pub fn filler(&mut self) -> Filler<'_> {
        Filler { places: &mut self.places, filled: self.filled, total: &mut self.filled }
    }

    /// Gives the place of a new message.
    #[inline]
    fn add(&mut self, source: Endpoint, word: u64) -> usize {
        if self.filled == self.places.len() {
            self.grow();
        }
        let message = &mut self.places[self.filled];
        (message.source, message.word, self.filled) = (source, word, self.filled + 1);
        self.filled - 1
    }

    /// Adds room for a whole run, since one ends where the room does.
    #[cold]
    fn grow(&mut self) {
        self.places.resize_with(self.places.len() + 32, || AmMessage::EMPTY);
    }

    /// Adds a copy of a message in one frame. Gives the length of its data, or `None` if it is malformed.
    #[inline]
    pub fn add_copy(&mut self, source: Endpoint, word: u64, bytes: &[u8]) -> Option<usize> {
        let (len, place) = (data_len(word, bytes)?, self.add(source, word));
        self.storage.store_in(&mut self.places[place].bytes, bytes);
        Some(len)
    }

    /// [`add_copy`](Self::add_copy), into a spare box in place of the queue. With `SHORT` it also declines what needs
    /// memory.
    #[inline(always)]
    pub fn copy_into<const SHORT: bool>(
        &mut self,
        SpareMessage(spare): &mut SpareMessage,
        source: Endpoint,
        word: u64,
        bytes: &[u8],
    ) -> Option<usize> {
        if SHORT {
            return spare.try_fill(source, word, bytes);
        }
        let len = data_len(word, bytes)?;
        self.storage.store_in(&mut spare.bytes, bytes);
        (spare.source, spare.word) = (source, word);
        Some(len)
    }

    pub(super) fn add_assembled(&mut self, source: Endpoint, word: u64, bytes: Vec<u8>) {
        let place = self.add(source, word);
        self.places[place].bytes = Bytes::Assembled(bytes);
    }

    pub(super) fn add_announced(&mut self, word: u64, header: &[u8], data: Message) {
        let place = self.add(data.envelope().source, word);
        let message = &mut self.places[place];
        self.storage.store_in(&mut message.bytes, header);
        message.rare = Some(Box::new(Rare { announced: Some(data), _charge: None }));
    }

    /// Frees all of a message but its box.
    #[inline(always)]
    pub(super) fn recycle(&mut self, mut message: Box<AmMessage>) -> SpareMessage {
        self.storage.clear(&mut message.bytes);
        if message.rare.is_some() {
            message.rare = None;
        }
        SpareMessage(message)
    }

    /// Drops the oldest, which has no handler, and gives the count of those so far.
    pub fn drop_unhandled(&mut self) -> u64 {
        self.take();
        self.unhandled += 1;
        self.unhandled
    }

    pub fn unhandled(&self) -> u64 {
        self.unhandled
    }

    /// Takes the oldest, of which there must be one.
    #[inline(always)]
    pub fn take(&mut self) -> AmMessage {
        let AmMessage { bytes, word, source, rare } = self.pass();
        AmMessage { bytes: bytes.take(), word: *word, source: *source, rare: rare.take() }
    }

    /// [`take`](Self::take), straight into a box.
    #[inline(always)]
    pub fn take_boxed(&mut self, spare: Option<SpareMessage>) -> Box<AmMessage> {
        let mut message = spare.map_or_else(|| Box::new(AmMessage::EMPTY), |spare| spare.0);
        std::mem::swap(&mut *message, self.pass());
        message
    }

    /// Moves past the oldest, which the caller has to empty.
    #[inline(always)]
    fn pass(&mut self) -> &mut AmMessage {
        let message = &mut self.places[self.taken];
        (self.taken, self.filled) = if self.taken + 1 < self.filled { (self.taken + 1, self.filled) } else { (0, 0) };
        message
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::am_word;

    #[test]
    fn messages_leave_in_the_order_that_they_came_by_either_way() {
        let mut mailbox = Mailbox::new().unwrap();
        mailbox.add_copy(Endpoint::NOBODY, am_word(1, 2), &[7; 100]);
        let mut filler = mailbox.filler();
        let added = [(2, 1, 3), (3, 4, 3), (4, 0, 100)]
            .map(|(id, header, len)| filler.add(Endpoint::NOBODY, am_word(id, header), &vec![0; len]));
        assert_eq!((added, filler.end()), ([Some(2), None, None], 1));
        let taken = [(); 2]
            .map(|()| mailbox.take())
            .map(|message| (message.id(), message.header().len(), message.data().len()));
        assert_eq!((taken, mailbox.next_id()), ([(1, 2, 98), (2, 1, 2)], None));
    }
}
