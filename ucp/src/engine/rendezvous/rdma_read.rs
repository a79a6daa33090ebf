//! RDMA read: the receiver's device copies out of the sender's memory.
//!
//! ```text
//! sender:    RTS  ->                ->  KEY  ->
//! receiver:          KeyRequest                  reads ...  Copied
//! ```
//! The sender registers its buffer only once a receive has matched, so a send that has only sent its RTS pins
//! nothing and can be cancelled. Both registrations end with the message. Where a read is not possible, the
//! receiver answers the key with `ClearToSend`, and the pipeline takes over.

use ucs::{Result, ViewMut, error};
use uct::raw::{RawOperations, Reading};
use uct::{Access, Region, RemoteKey, Token};

use crate::engine::connection::Channel;
use crate::ids::MessageNumber;
use crate::wire::{self, malformed};
use crate::{Buffer, Context};

/// The sender's side. It must be dropped before the buffer is given back or freed.
pub enum Source {
    KeyRequested,
    /// The key found no room.
    Registered(Region),
    Exposed(#[expect(dead_code, reason = "it is held, not read")] Region),
}

impl Source {
    /// Registers the buffer, and sends its key.
    pub fn expose(
        &mut self,
        context: &Context,
        channel: &mut Channel,
        interface: &mut uct::Operations,
        number: MessageNumber,
        buffer: &Buffer,
    ) -> Result<()> {
        let bytes = buffer.view().ok_or_else(|| error!(Protocol, "the peer asks to read scattered memory"))?;
        if let Self::KeyRequested = self {
            // SAFETY: the region grants only reading, and goes with `self`, before the buffer does.
            *self = Self::Registered(unsafe {
                context.register_raw(bytes.as_ptr().cast_mut(), bytes.len(), Access::READ)
            }?);
        }
        if let Self::Registered(region) = self {
            channel.send_bytes(interface, wire::KEY, &wire::data_word(number, 0), (&region.pack_key()).into(), None)?;
            *self = Self::Exposed(region.clone());
        }
        Ok(())
    }
}

/// The receiver's side. While it is `Reading`, it must be dropped before the buffer is touched, or be
/// [interrupted](Self::interrupt).
pub enum Reader {
    AwaitingKey,
    Idle { key: RemoteKey, done: usize },
    Reading { key: RemoteKey, done: usize, reading: Reading },
}

/// What came of [`Reader::step`].
pub enum Read {
    Waiting,
    Complete,
    Impossible,
}

impl Reader {
    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::AwaitingKey)
    }

    pub fn on_key(&mut self, key: RemoteKey) -> Result<()> {
        let Self::AwaitingKey = self else { return Err(malformed()) };
        *self = Self::Idle { key, done: 0 };
        Ok(())
    }

    /// Starts the next read into `to`, if none is under way. Its end comes with the token.
    pub fn step(
        &mut self,
        interface: &mut uct::Operations,
        endpoint: uct::Endpoint,
        to: Option<ViewMut<'_>>,
        token: Token,
    ) -> Read {
        let Self::Idle { key, done } = self else { return Read::Waiting };
        let Some(to) = to else { return Read::Impossible };
        if *done == to.len() {
            return Read::Complete;
        }
        // SAFETY: the request keeps the buffer untouched for as long as `self`, or what `interrupt` gives, is reading.
        let started =
            unsafe { interface.read_in_place(endpoint, to.part(*done, usize::MAX), key, *done as u64, token) };
        let Ok(Some(reading)) = started else { return Read::Impossible };
        *self = Self::Reading { key: key.clone(), done: *done, reading };
        Read::Waiting
    }

    pub fn on_read(&mut self) {
        *self = match self.take() {
            Self::Reading { key, done, reading } => Self::Idle { key, done: done + reading.bytes() },
            unchanged => unchanged,
        };
    }

    /// Starts over, for another buffer. Gives the read that is under way, which the old buffer must outlast.
    pub fn interrupt(&mut self) -> Option<Reading> {
        let reading;
        (*self, reading) = match self.take() {
            Self::AwaitingKey => return None,
            Self::Idle { key, .. } => (Self::Idle { key, done: 0 }, None),
            Self::Reading { key, reading, .. } => (Self::Idle { key, done: 0 }, Some(reading)),
        };
        reading
    }
}
