//! Closing an endpoint, gracefully or by force.

use std::time::Duration;

use ucs::{Error, ErrorKind, Result};

use super::connection::{Interfaces, Timer, close};
use super::parts::{Conventions, Parts};
use super::request::Op;
use super::{schedule, teardown};
use crate::ids::{ChannelId, StreamId};
use crate::{Buffer, Endpoint, Request};

/// How long a close under UCX's conventions waits for the receives of its messages.
const CLOSE_PATIENCE: Duration = Duration::from_millis(100);

/// Gives up one hold on an endpoint. With the last, its handles go stale, its receives end, and this gives true.
fn release(parts: &mut Parts, endpoint: Endpoint) -> Result<bool> {
    let (Parts { receives, streams, requests, net, .. }, peer) = (parts, endpoint.peer());
    if !net.peers.release(endpoint)? {
        return Ok(false);
    }
    net.peers.prune_ended();
    receives.end_named(requests, peer, &ErrorKind::Cancelled.into());
    streams.close(requests, net, peer, StreamId::FIRST, false);
    for &channel in net.peers[peer].channels() {
        net.channels[channel].set_source(net.peers[peer].endpoint());
        // The hold, or unread stream bytes, may have kept a channel that the peer has released.
        net.channels.review(channel);
    }
    Ok(true)
}

pub fn close(parts: &mut Parts, interfaces: &mut Interfaces, endpoint: Endpoint) -> Request {
    let channel = parts.net.peers.sending(endpoint);
    let is_shared = parts.net.peers.get(endpoint).is_ok_and(|peer| peer.holds() > 1);
    let flushed = (channel.is_none() || is_shared).then(|| schedule::flush(parts, interfaces, endpoint, false));
    match (release(parts, endpoint), channel) {
        (Ok(true), None) => teardown::review_peer(parts, endpoint.peer()),
        // Nothing was sent, so there is no need to wait for a listener's owner.
        (Ok(true), Some(id))
            if parts.net.channels[id].path_state().awaits_listener() && parts.requests.count_on(id) == 0 =>
        {
            let transport = parts.net.channels[id].path().transport;
            teardown::remove_channel(parts, &mut interfaces[transport], id, &ErrorKind::PeerClosed.into(), true);
        }
        (Ok(true), Some(id)) if !parts.net.closes.contains(id) => {
            let request = parts.net.begin_close(&mut parts.requests, id);
            if parts.conventions == Conventions::Ucx && parts.requests.count_on(id) > 0 {
                parts.net.timers.start(Timer::ClosePatience(id), CLOSE_PATIENCE);
            }
            teardown::review_channel(parts, interfaces, id);
            return Request::pending(parts.requests.handle(request, false));
        }
        _ => {}
    }
    flushed.unwrap_or_else(|| Request::done(Buffer::empty()))
}

pub fn abort(parts: &mut Parts, interfaces: &mut Interfaces, endpoint: Endpoint) -> Result<()> {
    if release(parts, endpoint)? {
        let channels = parts.net.peers[endpoint.peer()].channels().to_vec();
        if channels.is_empty() {
            teardown::review_peer(parts, endpoint.peer());
        }
        channels.into_iter().for_each(|id| force_close(parts, interfaces, id, &ErrorKind::Cancelled.into()));
    }
    Ok(())
}

/// Ends all that we do on a channel with `error`. The peer may send on it for an endpoint of its own, so its path stays
/// until the peer has released it too, unless our endpoint only answered that one, or is in the midst of receiving from it.
pub fn force_close(parts: &mut Parts, interfaces: &mut Interfaces, id: ChannelId, error: &Error) {
    let (channel, requests) = (&parts.net.channels[id], parts.requests.on_channel(id));
    let (peer, transport) = (&parts.net.peers[channel.peer()], channel.path().transport);
    let (receives, others): (Vec<_>, Vec<_>) = requests
        .into_iter()
        .partition(|&request| matches!(parts.requests[request].op(), Op::Receiving(_) | Op::Draining));
    let keeps_path = match parts.conventions {
        Conventions::Rust => peer.address().is_some() && receives.is_empty(),
        Conventions::Ucx => !peer.met_at_listener(),
    };
    if !keeps_path || !channel.is_up() {
        return teardown::remove_channel(parts, &mut interfaces[transport], id, error, false);
    }
    for request in others {
        if let Some(Op::Send(send)) = parts.requests.pending(request) {
            parts.sends.withdraw_offer(&parts.net, interfaces, send);
        }
        teardown::fail_request(parts, request, error);
    }
    let net = &mut parts.net;
    let dials = net.closes.end(&mut parts.requests, id, error, true).unwrap_or(net.peers.dials());
    let frame = close::release(&mut net.peers, &mut net.channels, id, dials, true);
    net.channels.notify_now(interfaces, id, frame);
    net.channels.review(id);
}
