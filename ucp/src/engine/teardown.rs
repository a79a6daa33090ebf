//! The ends of channels and peers, and what they do to every protocol.

use std::time::Duration;

use ucs::{Error, ErrorKind, error};

use super::connection::close::Stepped;
use super::connection::{Interfaces, PathState, PeerEvent, Timer, Usage, merge};
use super::parts::{Conventions, Parts};
use super::request::Op;
use crate::ids::{ChannelId, PeerId, RequestId, StreamId};
use crate::wire::{Origin, Release};

/// Ends a request whose channel can serve it no more. A send's offer must have ended, a receive's message, and a
/// device's work on its buffer.
pub fn fail_request(parts: &mut Parts, id: RequestId, error: &Error) {
    let Parts { sends, receives, rma, requests, net, .. } = parts;
    match requests.pending(id) {
        Some(Op::Send(send)) => sends.finish(requests, send, Err(error.clone())),
        Some(Op::Rma(operation)) => rma.finish(requests, operation, Err(error.clone())),
        Some(Op::Draining) => receives.end_draining(requests, net, id, Some(error.clone())),
        _ => requests.finish(id, Err(error.clone())),
    }
}

/// Whether the end of a channel now would leave a put or an atomic undone, or in doubt. Its request may have been dropped,
/// so a flush or a close has to tell.
fn would_lose_puts(parts: &Parts, id: ChannelId) -> bool {
    let writes = |request| match parts.requests.pending(request) {
        Some(Op::Rma(operation)) => parts.rma.writes(operation),
        Some(Op::Gpu) => true,
        _ => false,
    };
    parts.net.channels[id].has_unconfirmed_puts() || parts.requests.on_channel(id).into_iter().any(writes)
}

/// Nothing more can be sent to a peer.
fn lose_peer(parts: &mut Parts, id: PeerId, error: Error) {
    if parts.net.peers[id].sending().is_some_and(|channel| would_lose_puts(parts, channel)) {
        parts.net.peers[id].note_lost_puts();
    }
    parts.net.peers.on(id, PeerEvent::Lost(error));
    parts.net.ping(id);
}

/// Closes a channel's path, and ends the channel and everything on it with `error`. With the peer's last channel
/// goes the peer.
pub fn remove_channel(parts: &mut Parts, interface: &mut uct::Operations, id: ChannelId, error: &Error, orderly: bool) {
    let channel = &parts.net.channels[id];
    let (peer, endpoint, lost_puts) = (channel.peer(), channel.path().endpoint, would_lose_puts(parts, id));
    // The transport goes first: it withdraws the offers of buffers that are about to be freed.
    _ = if orderly { interface.close(endpoint) } else { interface.abort(endpoint) };
    parts.receives.fail_channel(&mut parts.requests, &mut parts.net, id, error);
    parts.requests.on_channel(id).into_iter().for_each(|request| fail_request(parts, request, error));
    parts.requests.forget_channel(id);
    parts.gpu.forget_channel(id);
    parts.net.closes.end(&mut parts.requests, id, error, lost_puts);
    parts.net.remove_channel(id, error, orderly);
    parts.shortcut.expect(None);
    if parts.net.peers[peer].channels().is_empty() && parts.net.peers[peer].address().is_none() {
        // There is no way to reach it again.
        parts.net.peers.on(peer, PeerEvent::Lost(error.clone()));
    }
    review_peer(parts, peer);
}

/// The transport, or the peer's conduct, has ended a channel. If we send on it, the peer fails.
#[cold]
pub fn end_channel(parts: &mut Parts, interface: &mut uct::Operations, id: ChannelId, error: Error) {
    let channel = &parts.net.channels[id];
    let (peer_id, peer) = (channel.peer(), &parts.net.peers[channel.peer()]);
    let error = peer.explain(error);
    if matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Exhausted) {
        tracing::warn!("a connection is given up: {error}");
    }
    if peer.sending() == Some(id) && channel.usage().0 == Usage::Active {
        lose_peer(parts, peer_id, error.clone());
    }
    remove_channel(parts, interface, id, &error, error.kind() == ErrorKind::PeerClosed);
}

/// A channel's path has ended.
#[cold]
pub fn on_path_ended(parts: &mut Parts, interface: &mut uct::Operations, id: ChannelId, error: Error) {
    let (peer, net) = (parts.net.channels[id].peer(), &mut parts.net);
    match error.kind() {
        _ if *net.channels[id].path_state() == PathState::Redirected => {}
        // Another transport is tried in its next turn.
        ErrorKind::Unreachable if net.channels[id].is_trying() => net.channels.schedule_send(id),
        ErrorKind::PeerFailed => {
            net.suspect(id, error);
            if net.live_channels(peer).is_empty() || net.peers[peer].has_left() {
                net.end_suspicion(peer);
            }
        }
        _ => end_channel(parts, interface, id, error),
    }
}

/// A peer has answered, so its channels that failed did so alone. If we sent on one, the others begin a new record.
pub fn on_pong(parts: &mut Parts, id: PeerId) {
    let Parts { requests, net, .. } = parts;
    net.end_suspicion(id);
    let peer = &net.peers[id];
    let has_failed =
        peer.is_failing() || peer.sending().is_some_and(|channel| net.channels[channel].suspicion().is_some());
    if !has_failed || peer.met_at_listener() {
        return;
    }
    net.peers.detach(id);
    for channel in net.live_channels(id) {
        if net.channels[channel].usage().1 == Usage::Aborted {
            continue;
        }
        let successor = net.peers.healthy(net.channels[channel].source_id());
        net.move_channel(channel, successor);
        net.channels.review(channel);
        // Nobody holds the endpoint that it was dialled for.
        let is_ours = matches!(net.channels[channel].origin(), Origin::Dialled(_))
            && net.channels[channel].usage().0 == Usage::Active;
        if is_ours && !net.closes.contains(channel) {
            let close = net.begin_close(requests, channel);
            requests.detach(close);
        }
    }
    review_peer(parts, id);
}

/// The peer has no more use for a channel.
pub fn on_release(parts: &mut Parts, id: ChannelId, Release { is_forced, stays, dials }: Release) {
    let Parts { receives, streams, requests, net, conventions, .. } = parts;
    let (peer, error) = (net.channels[id].peer(), error!(PeerFailed, "it closed the connection by force"));
    net.channels.on_released(id, if is_forced { Usage::Aborted } else { Usage::Released });
    for &other in net.peers[peer].channels() {
        if net.channels[other].usage().1 == Usage::Merged {
            net.channels.on_released(other, Usage::Released);
        }
    }
    if is_forced {
        receives.fail_channel(requests, net, id, &error);
    }
    if stays || net.peers[peer].has_dialled_since(dials) {
        return;
    }
    if !is_forced {
        net.peers.on(peer, PeerEvent::Left);
        return streams.on_end(requests, net, peer, StreamId::FIRST, Ok(()));
    }
    // An endpoint of our own does not need the peer's, unless it waits for something from there or shares a stream.
    let has_stream = streams.has_reader(requests, peer)
        || net.peers[peer].channels().iter().any(|&id| net.channels[id].stream_window().is_used());
    let waits = *conventions == Conventions::Rust && (receives.awaits(requests, peer) || has_stream);
    if net.peers[peer].own_address().is_some() && !waits {
        return streams.on_end(requests, net, peer, StreamId::FIRST, Err(error));
    }
    net.peers.detach(peer);
    net.peers[peer].channels().iter().for_each(|&channel| net.channels.review(channel));
    lose_peer(parts, peer, error);
}

/// Whether neither side has a use for a channel.
fn is_unwanted(parts: &Parts, id: ChannelId) -> bool {
    let (channel, peer) = (&parts.net.channels[id], &parts.net.peers[parts.net.channels[id].peer()]);
    let is_wanted = match peer.sending() {
        _ if channel.usage().0 != Usage::Active || peer.failure().is_some() => false,
        Some(sending) if sending != id => false,
        // Whoever reads a stream may want to answer.
        sending => (sending.is_some() && peer.holds() > 0) || parts.streams.unread(channel.peer()) > 0,
    };
    channel.usage().1.is_released() && !is_wanted
}

/// What is to be done with a channel that is under review.
enum Verdict {
    End(Error),
    Remove(Error),
    /// With whether the transport has refused that step.
    StepClose(bool),
    Merge,
    Wait,
    Nothing,
}

fn judge(parts: &Parts, id: ChannelId) -> Verdict {
    let Parts { requests, net, .. } = parts;
    let (channel, peer) = (&net.channels[id], &net.peers[net.channels[id].peer()]);
    match (channel.suspicion(), peer.failure()) {
        (Some(error), _) if !net.timers.runs(Timer::Suspect(id)) => Verdict::End(error.clone()),
        _ if net.closes.contains(id) => {
            net.closes.is_due(requests, &net.channels, id).map_or(Verdict::Wait, Verdict::StepClose)
        }
        (_, Some(error)) if channel.usage().1 == Usage::Aborted => Verdict::Remove(error.clone()),
        _ if is_unwanted(parts, id) && net.is_quiet(requests, id) => Verdict::Remove(ErrorKind::PeerClosed.into()),
        _ if is_unwanted(parts, id) || channel.is_round_due() => Verdict::Wait,
        _ => merge::is_due(net, requests, id)
            .map_or(Verdict::Nothing, |is_due| if is_due { Verdict::Merge } else { Verdict::Wait }),
    }
}

/// Whether [`review_channels`] has work for which no transport would wake a sleeper.
pub fn review_is_due(parts: &Parts) -> bool {
    let is_due = |&id| {
        parts.net.channels[id].is_round_due()
            || !matches!(judge(parts, id), Verdict::StepClose(true) | Verdict::Wait | Verdict::Nothing)
    };
    parts.net.channels.under_review().iter().any(is_due)
}

/// Moves on the channels that are closing, merging, suspect or unwanted, and counts the steps.
pub fn review_channels(parts: &mut Parts, interfaces: &mut Interfaces) -> usize {
    let (mut count, mut position) = (parts.net.channels.note_round(), 0);
    while let Some(&id) = parts.net.channels.under_review().get(position) {
        count += review_channel(parts, interfaces, id);
        position += usize::from(parts.net.channels.under_review().get(position) == Some(&id));
    }
    parts.net.channels.close_discarded(interfaces);
    count
}

/// Takes all the steps that one channel can take now, and counts them.
pub fn review_channel(parts: &mut Parts, interfaces: &mut Interfaces, id: ChannelId) -> usize {
    let mut count = 0;
    while let Some(transport) = parts.net.channels.get(id).map(|channel| channel.path().transport) {
        match judge(parts, id) {
            Verdict::End(error) => end_channel(parts, &mut interfaces[transport], id, error),
            Verdict::Remove(error) => remove_channel(parts, &mut interfaces[transport], id, &error, true),
            Verdict::Merge => merge::move_over(&mut parts.net, id),
            Verdict::StepClose(_) if step_close(parts, interfaces, id) => {}
            Verdict::StepClose(_) | Verdict::Wait => break,
            Verdict::Nothing => {
                parts.net.channels.end_review(id);
                break;
            }
        }
        count += 1;
    }
    count
}

/// False if the transport has no room.
fn step_close(parts: &mut Parts, interfaces: &mut Interfaces, id: ChannelId) -> bool {
    let Parts { requests, net, .. } = parts;
    let stepped = net.closes.step(requests, &mut net.peers, &mut net.channels, interfaces, id);
    if stepped == Stepped::Closed && net.peers[net.channels[id].peer()].met_at_listener() {
        let kind = if requests.count_on(id) == 0 { ErrorKind::PeerClosed } else { ErrorKind::Cancelled };
        let transport = net.channels[id].path().transport;
        remove_channel(parts, &mut interfaces[transport], id, &kind.into(), true);
    }
    stepped != Stepped::Blocked
}

/// Decides what becomes of a peer that may have lost its last channel or hold.
pub fn review_peer(parts: &mut Parts, id: PeerId) {
    let peer = &parts.net.peers[id];
    if peer.channels().is_empty() && peer.is_failing() && peer.holds() > 0 && !peer.met_at_listener() {
        // It may have connected to us just before it ended, with messages that receives wait for.
        parts.net.timers.start(Timer::Departure(id), Duration::ZERO);
    } else {
        finalize_peer(parts, id);
    }
}

/// Ends what waits for a peer that has no channels, and forgets the peer if nobody holds it.
pub fn finalize_peer(parts: &mut Parts, id: PeerId) {
    let Parts { receives, streams, requests, net, .. } = parts;
    let (peer, is_held) = (&net.peers[id], net.peers[id].holds() > 0);
    if !peer.channels().is_empty() || (is_held && peer.failure().is_none()) {
        return;
    }
    // Unread stream bytes wait for whoever connects to this address later.
    let may_return = !peer.met_at_listener();
    net.timers.cancel(Timer::Departure(id));
    let error = net.peers.on_drained(id);
    streams.end_all(requests, net, id, &error);
    receives.end_named(requests, id, &error);
    let is_kept = is_held || (may_return && net.peers.is_current(id) && streams.unread(id) > 0);
    if !is_kept {
        streams.forget(net, id);
        net.peers.remove(id);
    }
}
