//! Sending what takes one frame and no request.

use std::cell::Cell;

use ucs::{View, ViewMut};
use uct::raw::RawOperations;
use uct::{Capabilities, Status, Token};

use crate::engine::connection::{Channel, ChannelPath, Connections, Interfaces, Prefix, Queue, fill};
use crate::engine::parts::Parts;
use crate::engine::send::Heading;
use crate::ids::{ChannelId, StreamId};
use crate::{Buffer, Endpoint, wire};

/// A header and data of up to this many bytes are cheaper to join on the stack than in the ring.
const JOINED: usize = 128;

/// An endpoint that remembers its channel and that one's path. Look-ups that wait for each other would take longer than
/// the rest of a short send.
#[derive(Debug)]
pub struct CachedEndpoint {
    endpoint: Endpoint,
    /// With the [epoch](crate::engine::connection::Peers::epoch) in which it was found.
    found: Cell<Option<(u64, ChannelPath)>>,
}

impl CachedEndpoint {
    /// It must be used only with the worker whose endpoint this is.
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, found: Cell::new(None) }
    }

    /// What it was made from.
    #[inline]
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// What it remembers, if that still holds. Otherwise it looks again, for the next call.
    #[inline(always)]
    pub(super) fn sending(&self, net: &Connections) -> Option<ChannelPath> {
        if let Some((_, found)) = self.found.get().filter(|&(epoch, _)| epoch == net.peers.epoch()) {
            debug_assert_eq!(net.sending(self.endpoint), Some(found));
            return Some(found);
        }
        // Only a channel that is up keeps its path.
        let found =
            net.sending(self.endpoint).filter(|found| net.channels.get(found.channel).is_some_and(Channel::is_up));
        self.found.set(found.map(|found| (net.peers.epoch(), found)));
        None
    }
}

/// [`send_in_ring`], for a message with no header. It declines once after the endpoint's channel may have changed.
#[inline(always)]
pub fn send_to_cached<const SHORT: bool>(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    endpoint: &CachedEndpoint,
    heading: Heading<'_>,
    data: View<'_>,
) -> bool {
    let Some(to) = endpoint.sending(net) else { return false };
    heading.header.is_empty() && send_parts::<SHORT>(net, interfaces, to, heading, data, data.len())
}

/// Sends a message in one frame of a ring, if nothing is in the way.
#[inline(always)]
pub fn send_in_ring<const SHORT: bool>(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    endpoint: Endpoint,
    heading: Heading<'_>,
    data: View<'_>,
) -> bool {
    let Some(to) = net.sending(endpoint) else { return false };
    heading.header.is_empty() && send_parts::<SHORT>(net, interfaces, to, heading, data, data.len())
}

/// `payload` is the header, and then `data_len` bytes of data.
#[inline(always)]
fn send_parts<const SHORT: bool>(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    ChannelPath { channel, path }: ChannelPath,
    heading: Heading<'_>,
    payload: View<'_>,
    data_len: usize,
) -> bool {
    let Some(channel) = net.channels.get_mut(channel) else { return false };
    let sent = payload.len() < channel.fast_below()
        && channel.admits(heading.is_am, payload.len())
        && interfaces.get_mut(path.transport).is_some_and(
            #[inline(always)]
            |interface| interface.am_in_ring::<SHORT>(path.endpoint, heading.frame(), heading.key, payload),
        );
    if sent {
        channel.spend(heading.is_am, payload.len());
        channel.counts().add_whole(payload.len(), data_len);
    }
    sent
}

/// Sends a synchronous message in one frame, if nothing is in the way and its transport holds nothing back. Its request
/// has no handle, and is reported by `token`.
#[inline(always)]
pub fn send_synchronous(
    parts: &mut Parts,
    interfaces: &mut Interfaces,
    endpoint: &CachedEndpoint,
    tag: u64,
    buffer: Buffer,
    token: u64,
) -> bool {
    let Parts { sends, requests, net, .. } = parts;
    let is_prompt =
        |to: &ChannelPath| !net.transports[to.path.transport].capabilities().contains(Capabilities::COALESCING);
    let Some(to) = endpoint.sending(net).filter(is_prompt) else { return false };
    let Ok(id) = sends.try_synchronous(requests, net, interfaces, to, tag, buffer) else { return false };
    requests[id].set_raw(token);
    true
}

/// Sends bytes of a stream in one frame of a ring, if nothing is in the way.
#[inline]
pub fn stream_in_ring(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    endpoint: Endpoint,
    stream: StreamId,
    data: View<'_>,
) -> bool {
    let Some(channel) = net.channels.get_mut(net.peers.sending(endpoint)) else { return false };
    let (path, interface) = (channel.path(), &mut interfaces[channel.path().transport]);
    let sent = channel.is_up()
        && channel.head(Queue::Stream).is_none()
        && data.len() <= channel.stream_room()
        && (interface.am_in_ring::<true>(path.endpoint, wire::STREAM, stream.0, data)
            || interface.am_in_ring::<false>(path.endpoint, wire::STREAM, stream.0, data));
    if sent {
        channel.stream_window().spend(data.len());
        channel.count_frame();
        net.transports[path.transport].counters().streamed.add(data.len());
    }
    sent
}

/// Sends a message in one frame of any transport, if nothing is in the way.
#[inline(always)]
pub fn send_frame(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    id: ChannelId,
    heading: Heading<'_>,
    data: View<'_>,
    token: Option<Token>,
) -> Option<Status> {
    let (channel, len) = (net.channels.get_mut(id)?, heading.header.len() + data.len());
    let (path, word) = (channel.path(), heading.key.to_le_bytes());
    if len >= channel.fast_below() || !channel.admits(heading.is_am, len) {
        return None;
    }
    let interface = &mut interfaces[path.transport];
    let sent = if heading.header.is_empty() {
        interface.am_zcopy(path.endpoint, heading.frame(), &word, data, token)
    } else if let Some(prefix) = Prefix::join(&[&word, heading.header], data.len()) {
        interface.am_zcopy(path.endpoint, heading.frame(), prefix.bytes(), data, token)
    } else {
        let pack = |out: &mut [u8]| {
            ViewMut::from(fill(fill(out, &word), heading.header)).copy_from(data);
            Ok(())
        };
        interface.am_bcopy(path.endpoint, heading.frame(), word.len() + len, pack, token)
    };
    let status = sent.ok()?;
    channel.spend(heading.is_am, len);
    channel.counts().add_whole(len, data.len());
    Some(status)
}

/// [`send_in_ring`], for an active message with a header.
#[inline]
pub fn join_in_ring(
    net: &mut Connections,
    interfaces: &mut Interfaces,
    endpoint: Endpoint,
    heading: Heading<'_>,
    data: View<'_>,
) -> bool {
    let mut room = [0; JOINED];
    let (Some(joined), Some(to)) = (room.get_mut(..heading.header.len() + data.len()), net.sending(endpoint)) else {
        return false;
    };
    ViewMut::from(fill(joined, heading.header)).copy_from(data);
    let payload = View::from(&*joined);
    send_parts::<true>(net, interfaces, to, heading, payload, data.len())
        || send_parts::<false>(net, interfaces, to, heading, payload, data.len())
}
