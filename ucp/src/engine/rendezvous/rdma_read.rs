//! RDMA read: the receiver's device copies out of the sender's memory.
//!
//! ```text
//! sender:    RTS, with a loan  ->
//! receiver:                        claims, reads ...  Copied
//!
//! sender:    RTS  ->                ->  KEY  ->
//! receiver:          KeyRequest                  reads ...  Copied
//! ```
//! A buffer in a region is *lent*: the region's registration serves, and the receiver's device claims the loan, so that
//! until then the send can be cancelled. Any other is registered once a receive has matched, for this message alone. A
//! receiver whose claim fails asks for a key too. Where a read is not possible, it says `ClearToSend`, and the pipeline
//! takes over.
//!
//! GPU memory is registered as a dmabuf, on either side, and is never lent. A source is registered before its RTS, and
//! gives a key to nothing if its GPU has failed since.

use ucs::{ErrorKind, Result, ViewMut, error};
use uct::raw::{DmabufRange, Exposure, Lending, Loan, RawOperations, Readable, Reading};
use uct::{Access, Region, RemoteKey, Token};

use crate::engine::connection::Channel;
use crate::ids::{ChannelId, MessageNumber};
use crate::wire::{self, malformed};
use crate::{Buffer, Context, Memory};

/// The kind of a send's buffer. To an RDMA device, what it can lend is what an allocated region is to a peer that maps it.
pub fn memory_of(interface: &mut uct::Operations, buffer: &Buffer) -> Memory {
    match buffer.view().filter(|_| interface.attributes().read.is_some()) {
        Some(bytes) if bytes.len() > interface.attributes().am.bcopy && interface.device().can_lend(bytes) => {
            Memory::Allocated
        }
        Some(_) => Memory::Ordinary,
        None => buffer.memory(),
    }
}

/// The sender's side. It must be dropped before the buffer is given back or freed.
pub enum Source {
    Lent(Box<dyn Lending>),
    KeyRequested,
    /// The key found no room.
    Registered(Region),
    Exposed(#[expect(dead_code, reason = "it is held, not read")] Region),
    OnGpu(Exposure),
}

impl Source {
    /// Whether the receiver has matched the message, as far as is known.
    pub fn is_matched(&self) -> bool {
        if let Self::Lent(lending) = self { lending.is_claimed() } else { true }
    }

    /// Tells whether the receiver has not matched the message, and now cannot read it.
    pub fn withdraw(&mut self) -> bool {
        if let Self::Lent(lending) = self { lending.withdraw() } else { false }
    }

    /// The receiver has answered, which it does only when its device has finished with the buffer.
    pub fn on_answer(&mut self) {
        match self {
            Self::Lent(lending) => lending.settle(),
            Self::OnGpu(exposure) => exposure.settle(),
            _ => {}
        }
    }

    /// Registers the buffer, and sends its key.
    pub fn expose(
        &mut self,
        context: &Context,
        (id, channel): (ChannelId, &mut Channel),
        interface: &mut uct::Operations,
        number: MessageNumber,
        buffer: &Buffer,
    ) -> Result<()> {
        let word = wire::data_word(number, 0);
        if let (Self::KeyRequested, Some(job)) = (&*self, buffer.staged()) {
            if job.is_waiting() {
                return Err(ErrorKind::WouldBlock.into());
            }
            let (range, endpoint) = (job.register(interface, id, false), channel.path().endpoint);
            let Some(mut exposure) =
                range.and_then(|range| interface.device().expose_dmabuf(endpoint, range, job.len()))
            else {
                *self = Self::Registered(context.register(Vec::new(), Access::READ)?);
                return self.expose(context, (id, channel), interface, number, buffer);
            };
            let sent = channel.send_bytes(interface, wire::KEY, &word, exposure.key().into(), None);
            sent.inspect_err(|_| exposure.settle())?;
            *self = Self::OnGpu(exposure);
        }
        if let Self::KeyRequested = self {
            let bytes = buffer.view().ok_or_else(|| error!(Protocol, "the peer asks to read scattered memory"))?;
            // SAFETY: the region grants only reading, and goes with `self`, before the buffer does.
            *self = Self::Registered(unsafe {
                context.register_raw(bytes.as_ptr().cast_mut(), bytes.len(), Access::READ)
            }?);
        }
        if let Self::Registered(region) = self {
            interface.device().limit_key(channel.path().endpoint, region);
            channel.send_bytes(interface, wire::KEY, &word, (&region.pack_key()).into(), None)?;
            *self = Self::Exposed(region.clone());
        }
        Ok(())
    }
}

/// The receiver's side. While it is `Claiming` or `Reading`, the request must stay until the transport has reported.
pub enum Reader {
    Unclaimed(Loan),
    Claiming(Loan, Reading),
    Keyless,
    AwaitingKey,
    Idle { from: Readable, done: usize },
    Reading { from: Readable, done: usize, reading: Reading },
}

/// What a read fills.
pub enum Target<'a> {
    Host(ViewMut<'a>),
    /// With its length.
    Gpu(DmabufRange, usize),
}

impl Target<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Gpu(_, len) => *len,
        }
    }
}

/// What came of [`Reader::step`].
pub enum Read {
    Waiting,
    /// The sender is to be asked for one.
    NeedsKey,
    Complete,
    Impossible,
}

impl Reader {
    pub fn new(loan: Option<Loan>) -> Self {
        loan.map_or(Self::Keyless, Self::Unclaimed)
    }

    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::AwaitingKey)
    }

    pub fn on_key(&mut self, key: RemoteKey) -> Result<()> {
        let Self::AwaitingKey = self else { return Err(malformed()) };
        *self = Self::Idle { from: Readable::Key(key), done: 0 };
        Ok(())
    }

    /// Starts the claim, or the next read into `to`, if nothing is under way. Its end comes with the token.
    pub fn step(
        &mut self,
        interface: &mut uct::Operations,
        endpoint: uct::Endpoint,
        to: Option<Target<'_>>,
        token: Token,
    ) -> Read {
        let step;
        (*self, step) = match (self.take(), to) {
            (busy @ (Self::Claiming(..) | Self::AwaitingKey | Self::Reading { .. }), _) => (busy, Read::Waiting),
            (idle, None) => (idle, Read::Impossible),
            (Self::Unclaimed(loan), _) => match interface.device().claim(endpoint, &loan, token) {
                Some(claim) => (Self::Claiming(loan, claim), Read::Waiting),
                None => (Self::AwaitingKey, Read::NeedsKey),
            },
            (Self::Keyless, _) => (Self::AwaitingKey, Read::NeedsKey),
            (Self::Idle { from, done }, Some(to)) if done == to.len() => (Self::Idle { from, done }, Read::Complete),
            (Self::Idle { from, done }, Some(to)) => {
                // SAFETY: the request keeps the buffer untouched until the report, here or with what `interrupt` gives.
                // It ends sooner only when the path has been closed, or the buffer taken back.
                let started = unsafe {
                    let offset = done as u64;
                    match to {
                        Target::Host(to) => {
                            interface.device().read_in_place(endpoint, to.part(done, usize::MAX), &from, offset, token)
                        }
                        Target::Gpu(to, len) => interface.device().read_into_dmabuf(
                            endpoint,
                            to.skip(offset),
                            len - done,
                            &from,
                            offset,
                            token,
                        ),
                    }
                };
                match started {
                    Ok(Some(reading)) => (Self::Reading { from, done, reading }, Read::Waiting),
                    _ => (Self::Idle { from, done }, Read::Impossible),
                }
            }
        };
        step
    }

    /// The transport has reported a claim, with the `value` that it found, or a read.
    pub fn on_read(&mut self, value: u64) {
        *self = match self.take() {
            Self::Claiming(loan, _) if loan.is_won(value) => Self::Idle { from: Readable::Loan(loan), done: 0 },
            // If the sender has withdrawn the message, word of that is on its way.
            Self::Claiming(..) => Self::Keyless,
            Self::Reading { from, done, reading } => Self::Idle { from, done: done + reading.bytes() },
            unchanged => unchanged,
        };
    }

    /// Starts over, for another buffer. Gives what is under way, which the old request must outlast.
    pub fn interrupt(&mut self) -> Option<Reading> {
        let reading;
        (*self, reading) = match self.take() {
            Self::Claiming(loan, claim) => (Self::Unclaimed(loan), Some(claim)),
            Self::Idle { from, .. } => (Self::Idle { from, done: 0 }, None),
            Self::Reading { from, reading, .. } => (Self::Idle { from, done: 0 }, Some(reading)),
            unchanged => (unchanged, None),
        };
        reading.inspect(Reading::abandon)
    }
}
