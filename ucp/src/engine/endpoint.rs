//! Closing an endpoint, gracefully or by force.

use std::time::Duration;

use ucs::{Error, ErrorKind, Result};
use uct::raw::RawOperations;

use super::connection::{Interfaces, Timer, Usage, close};
use super::parts::{Conventions, Parts};
use super::request::Op;
use super::{schedule, teardown};
use crate::ids::{ChannelId, StreamId};
use crate::wire::Control;
use crate::{Buffer, Endpoint, Request};

/// How long a close under UCX's conventions waits for the receives of its messages.
const CLOSE_PATIENCE: Duration = Duration::from_millis(100);

/// The channels to one peer that stay after forced closes, until it answers.
const UNANSWERED: usize = 8;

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
                review_patience(parts, id);
            }
            teardown::review_channel(parts, interfaces, id);
            return Request::pending(parts.requests.handle(request, false));
        }
        _ => {}
    }
    flushed.unwrap_or_else(|| Request::done(Buffer::empty()))
}

/// Under UCX's conventions a close waits for the receives of its messages only for a while after they have all left.
pub fn review_patience(parts: &mut Parts, id: ChannelId) {
    let Parts { sends, requests, net, .. } = parts;
    let is_being_read =
        |request| matches!(requests.pending(request), Some(Op::Send(send)) if sends.is_being_read(send));
    let is_sent = net.channels[id].is_up() && net.channels[id].queued().next().is_none();
    if net.closes.review_patience(id, is_sent && !requests.on_channel(id).into_iter().any(is_being_read)) {
        net.timers.start(Timer::ClosePatience(id), CLOSE_PATIENCE);
    }
}

pub fn abort(parts: &mut Parts, interfaces: &mut Interfaces, endpoint: Endpoint) -> Result<()> {
    if release(parts, endpoint)? {
        let (channels, error) = (parts.net.peers[endpoint.peer()].channels().to_vec(), ErrorKind::Cancelled.into());
        if channels.is_empty() {
            teardown::review_peer(parts, endpoint.peer());
        }
        for id in channels {
            // One forced close may remove another's channel.
            if parts.net.channels.get(id).is_some() {
                force_close(parts, interfaces, id, &error);
            }
        }
    }
    Ok(())
}

/// Ends all that we do on a channel with `error`. The peer may send on it for an endpoint of its own, so its path stays
/// until the peer has released it too, unless our endpoint only answered that one, is in the midst of receiving from it,
/// or has puts to take back.
pub fn force_close(parts: &mut Parts, interfaces: &mut Interfaces, id: ChannelId, error: &Error) {
    let (channel, requests) = (&parts.net.channels[id], parts.requests.on_channel(id));
    let (peer, transport) = (&parts.net.peers[channel.peer()], channel.path().transport);
    let (receives, others): (Vec<_>, Vec<_>) = requests
        .into_iter()
        .partition(|&request| matches!(parts.requests[request].op(), Op::Receiving(_) | Op::Draining));
    let keeps_path = match parts.conventions {
        Conventions::Rust => peer.address().is_some() && receives.is_empty() && !channel.has_unconfirmed_puts(),
        Conventions::Ucx => !peer.met_at_listener(),
    };
    if !keeps_path || !(channel.is_up() || channel.is_trying()) {
        return teardown::remove_channel(parts, &mut interfaces[transport], id, error, false);
    }
    if channel.usage().0 == Usage::Aborted {
        return;
    }
    for request in others {
        match parts.requests.pending(request) {
            Some(Op::Send(send)) => _ = parts.sends.withdraw_offer(&parts.net, interfaces, send),
            Some(Op::Rma(operation)) if parts.rma.is_in_place(operation) => {
                interfaces[transport].device().take_back(parts.net.channels[id].path().endpoint);
            }
            // Its reader has no other way to learn of it.
            Some(Op::StreamEnding(stream)) if parts.conventions == Conventions::Ucx => {
                parts.net.channels.notify(id, Control::StreamEnd { stream })
            }
            _ => {}
        }
        teardown::fail_request(parts, request, error);
    }
    let net = &mut parts.net;
    let dials = net.closes.end(&mut parts.requests, id, error, true).unwrap_or(net.peers.dials());
    let frame = close::release(&mut net.peers, &mut net.channels, id, dials, true);
    net.channels.notify_now(interfaces, id, frame);
    // The requests that have ended leave its queues in its next turn.
    net.channels.schedule_send(id);
    net.channels.review(id);
    // A peer that answers none of them has stopped, and can be sending only on the oldest.
    let mut unanswered = net.peers[net.channels[id].peer()].channels().to_vec();
    unanswered.retain(|&other| other != id && net.channels[other].usage().0 == Usage::Aborted);
    if unanswered.len() >= UNANSWERED {
        let transport = net.channels[unanswered[1]].path().transport;
        teardown::remove_channel(parts, &mut interfaces[transport], unanswered[1], error, false);
    }
}
