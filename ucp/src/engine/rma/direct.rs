//! One-sided operations that go to the transport as they are posted, on a channel that has nothing queued.

use std::iter::once;

use ucs::{ErrorKind, Result, View, ViewMut};
use uct::raw::{Block, RawOperations, RawRemoteKey};
use uct::{Atomic, RemoteKey, Status, Token};

use super::route::{SHORT, attaches_long};
use super::transfer::moves_in_place;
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
    key.is_attached() && (len > SHORT || interface.is_bypassed(endpoint))
}

/// Tells whether it has put the data by cross-memory attach. One that `can_wait` may be part of a burst, and so goes
/// through the queue.
#[inline(never)]
fn put_attached(
    channel: &Channel,
    interface: &mut uct::Operations,
    data: View<'_>,
    key: &RemoteKey,
    offset: u64,
    can_wait: bool,
) -> Result<bool> {
    if can_wait {
        return if attaches_long(channel, interface, key, true)? {
            Err(ErrorKind::WouldBlock.into())
        } else {
            Ok(false)
        };
    }
    let whole = [Block { local: 0, remote: offset, len: data.len() }];
    interface.put_attached(channel.path().endpoint, key, once((data, whole)))
}

/// Starts a get from memory that is not mapped. One by cross-memory attach goes through the queue.
#[inline(never)]
fn ask(
    channel: &Channel,
    interface: &mut uct::Operations,
    to: View<'_>,
    key: &RemoteKey,
    offset: u64,
    token: Token,
) -> Result<()> {
    let (from, len) = (channel.path().endpoint, to.len());
    let attaches = may_attach(interface, from, key, len) && attaches_long(channel, interface, key, false)?;
    if attaches || moves_in_place(interface, from, to, key, true) {
        return Err(ErrorKind::WouldBlock.into());
    }
    interface.get_bcopy(from, len, |_| {}, key, offset, token).map(drop)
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

    #[inline(always)]
    pub fn put(self, data: View<'_>, key: &RemoteKey, offset: u64, token: Option<Token>) -> Issued {
        let endpoint = self.channel.path().endpoint;
        // A key may become mapped at any moment, and never ceases to be.
        let status = if key.is_mapped() {
            self.interface.put_short(endpoint, data, key, offset, token)?
        } else if may_attach(self.interface, endpoint, key, data.len())
            && put_attached(self.channel, self.interface, data, key, offset, token.is_some())?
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
    pub fn get(self, mut to: ViewMut<'_>, key: &RemoteKey, offset: u64, token: Token) -> Issued {
        let endpoint = self.channel.path().endpoint;
        let status = match self.interface.mapped_source(endpoint, key, offset, to.len())? {
            Some(from) => {
                to.copy_from(from);
                Status::Done(0)
            }
            None => ask(self.channel, self.interface, to.reborrow().into_view(), key, offset, token)
                .map(|()| Status::InProgress)?,
        };
        self.stats.gets.add(to.len());
        Ok((self.id, status))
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
