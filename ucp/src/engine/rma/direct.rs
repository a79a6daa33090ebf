//! One-sided operations that go to the transport as they are posted, on a channel that has nothing queued.

use ucs::{Result, View, ViewMut};
use uct::{Atomic, RemoteKey, Status, Token};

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
        // A key may become mapped at any moment, and never ceases to be.
        let is_mapped = key.is_mapped();
        let status = self.interface.put_short(self.channel.path().endpoint, data, key, offset, token)?;
        self.stats.puts.add(data.len());
        self.channel.note_put(!is_mapped);
        Ok((self.id, without_value(status)))
    }

    #[inline(always)]
    pub fn get(self, mut to: ViewMut<'_>, key: &RemoteKey, offset: u64, token: Token) -> Issued {
        let status = self.interface.get_short(self.channel.path().endpoint, to.reborrow(), key, offset, token)?;
        self.stats.gets.add(to.len());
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
