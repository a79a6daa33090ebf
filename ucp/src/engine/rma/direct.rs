//! One-sided operations that go to the transport as they are posted, on a channel that has nothing queued.

use std::iter::once;

use ucs::{ErrorKind, Result, View, ViewMut};
use uct::raw::{Block, RawOperations, RawRemoteKey};
use uct::{Atomic, RemoteKey, Status, Token};

use super::burst::Burst;
use super::route::{SHORT, should_attach};
use super::transfer::{Direction, moves_in_place};
use crate::engine::connection::{Channel, Connections, Interfaces};
use crate::ids::ChannelId;
use crate::{Endpoint, TransportStats};

/// All that an operation on one channel needs.
pub struct Direct<'a> {
    id: ChannelId,
    channel: &'a mut Channel,
    interface: &'a mut uct::Operations,
    stats: &'a mut TransportStats,
}

/// An accepted operation's channel and status. The value is zero unless it fetches one.
pub type Issued = Result<(ChannelId, Status<u64>)>;

#[inline]
fn without_value(status: Status) -> Status<u64> {
    if status == Status::InProgress { Status::InProgress } else { Status::Done(0) }
}

/// Whether cross-memory attach is to be considered.
#[inline]
fn may_attach(interface: &mut uct::Operations, endpoint: uct::Endpoint, key: &RemoteKey, len: usize) -> bool {
    key.is_attached() && (len > SHORT || interface.attach().is_away(endpoint))
}

/// A put or a get of one block, on memory that is not mapped.
struct Unmapped<'a> {
    channel: &'a mut Channel,
    interface: &'a mut uct::Operations,
    key: &'a RemoteKey,
    offset: u64,
}

impl Unmapped<'_> {
    /// Tells whether it has put the data by cross-memory attach. With no `burst` the put cannot wait.
    #[inline(never)]
    fn put(mut self, data: View<'_>, burst: Option<&mut Burst>) -> Result<bool> {
        let (to, key, whole) = (self.channel.path().endpoint, self.key, self.whole(data.len()));
        let copy = |interface: &mut uct::Operations| interface.attach().put_attached(to, key, once((data, whole)));
        match burst {
            Some(burst) => self.attach(Direction::Put, data.len(), burst, copy),
            None => copy(self.interface),
        }
    }

    #[inline(never)]
    fn get(mut self, mut to: ViewMut<'_>, burst: &mut Burst, token: Token) -> Result<Status> {
        let (from, key, len) = (self.channel.path().endpoint, self.key, to.len());
        let whole = once((to.reborrow(), self.whole(len)));
        if may_attach(self.interface, from, key, len)
            && self.attach(Direction::Get, len, burst, |interface| interface.attach().get_attached(from, key, whole))?
        {
            return Ok(Status::Done(()));
        }
        if moves_in_place(self.interface, from, to.into_view(), key, true) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.interface.get_bcopy(from, len, |_| {}, key, self.offset, token).map(|_| Status::InProgress)
    }

    fn whole(&self, len: usize) -> [Block; 1] {
        [Block { local: 0, remote: self.offset, len }]
    }

    /// Runs `copy` if the target is away, and tells whether that has moved the block. Part of a burst has to queue.
    fn attach(
        &mut self,
        direction: Direction,
        len: usize,
        burst: &mut Burst,
        copy: impl FnOnce(&mut uct::Operations) -> Result<bool>,
    ) -> Result<bool> {
        self.key.check(self.offset, len, direction.needs())?;
        if !should_attach(self.channel, self.interface, self.key, direction != Direction::Get, len)? {
            return Ok(false);
        }
        if burst.on_first(len) {
            return Err(ErrorKind::WouldBlock.into());
        }
        let is_copied = copy(self.interface).inspect_err(|error| direction.on_refused(self.channel, error))?;
        burst.on_copied(1);
        Ok(is_copied)
    }
}

impl<'a> Direct<'a> {
    /// `None` if an operation has to queue, or the endpoint has no channel.
    #[inline(always)]
    pub fn of(net: &'a mut Connections, interfaces: &'a mut Interfaces, endpoint: Endpoint) -> Option<Self> {
        let id = net.peers.sending(endpoint)?;
        let channel = net.channels.get_mut(id).filter(|channel| channel.is_clear())?;
        let transport = channel.path().transport;
        Some(Self { id, channel, interface: &mut interfaces[transport], stats: net.transports[transport].counters() })
    }

    /// For the operation at the head of the queue.
    pub fn at_head(net: &'a mut Connections, interface: &'a mut uct::Operations, id: ChannelId) -> Self {
        let channel = &mut net.channels[id];
        Self { id, stats: net.transports[channel.path().transport].counters(), channel, interface }
    }

    /// A put that can wait has a `request`: its token, and the worker's burst.
    #[inline(always)]
    pub fn put(self, data: View<'_>, key: &RemoteKey, offset: u64, request: Option<(Token, &mut Burst)>) -> Issued {
        let (endpoint, (token, burst)) = (self.channel.path().endpoint, request.unzip());
        // A key may become mapped at any moment, and never ceases to be.
        let status = if key.is_mapped() {
            self.interface.put_short(endpoint, data, key, offset, token)?
        } else if may_attach(self.interface, endpoint, key, data.len())
            && (Unmapped { channel: self.channel, interface: self.interface, key, offset }).put(data, burst)?
        {
            Status::Done(())
        } else if token.is_some() && moves_in_place(self.interface, endpoint, data, key, false) {
            return Err(ErrorKind::WouldBlock.into());
        } else {
            self.interface.put_short(endpoint, data, key, offset, token).inspect(|_| self.channel.note_put(true))?
        };
        self.stats.puts.add(data.len());
        Ok((self.id, without_value(status)))
    }

    #[inline(always)]
    pub fn get(self, mut to: ViewMut<'_>, key: &RemoteKey, offset: u64, token: Token, burst: &mut Burst) -> Issued {
        let (endpoint, len) = (self.channel.path().endpoint, to.len());
        let status = match self.interface.mapped_source(endpoint, key, offset, len)? {
            Some(from) => {
                to.copy_from(from);
                Status::Done(())
            }
            None => Unmapped { channel: self.channel, interface: self.interface, key, offset }.get(to, burst, token)?,
        };
        self.stats.gets.add(len);
        Ok((self.id, without_value(status)))
    }

    #[inline(always)]
    pub fn post(self, atomic: Atomic, key: &RemoteKey, offset: u64, token: Option<Token>) -> Issued {
        let is_mapped = key.is_mapped();
        let status = self.interface.atomic_post(self.channel.path().endpoint, atomic, key, offset, token)?;
        self.stats.atomics.add(atomic.size());
        self.channel.note_put(!is_mapped);
        Ok((self.id, without_value(status)))
    }

    #[inline(always)]
    pub fn fetch(self, atomic: Atomic, key: &RemoteKey, offset: u64, token: Token) -> Issued {
        let status = self.interface.atomic_fetch(self.channel.path().endpoint, atomic, key, offset, token)?;
        self.stats.atomics.add(atomic.size());
        Ok((self.id, status))
    }

    /// One that is in progress confirms the channel's puts when it is reported.
    #[inline]
    pub fn flush(self, token: Token) -> Issued {
        // A long put may have been refused as messages too, and one report is enough.
        self.channel
            .take_refusal()
            .inspect_err(|_| _ = self.interface.flush(self.channel.path().endpoint, Token::IGNORED))?;
        let status = self.interface.flush(self.channel.path().endpoint, token);
        if status != Ok(Status::InProgress) {
            self.channel.confirm_puts(self.channel.puts(), &status.clone().map(drop));
        }
        Ok((self.id, without_value(status?)))
    }

    pub fn fence(self) -> Issued {
        self.interface.fence(self.channel.path().endpoint).map(|()| (self.id, Status::Done(0)))
    }
}
