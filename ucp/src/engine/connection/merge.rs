//! Simultaneous connect. Peers that connect to each other at once get two channels, each used one way. They settle on
//! one, since a request and its reply on one channel share their cache lines, or a packet with an acknowledgement.
//!
//! The worker with the lower id keeps its channel, and says on it how many frames the other channel has brought.
//! If that is all of them, the other worker can move over without any being overtaken.

use super::Connections;
use super::states::{Merge, MergeEvent, Usage};
use crate::engine::request::Requests;
use crate::ids::ChannelId;
use crate::limits::STREAM_WINDOW;
use crate::wire::{Control, Origin};

/// The first frames are each reported, and then those whose number is a power of two, up to the last.
const EACH_REPORTED: u64 = 16;
const LAST_REPORTED: u64 = 4096;

/// The channel that we have dialled and send on, with its serial number, if it could replace `id` or be replaced by it.
fn rival_of(net: &Connections, id: ChannelId) -> Option<(ChannelId, u64)> {
    let channel = net.channels.get(id)?;
    let ours = net.peers[channel.peer()].sending().filter(|&ours| ours != id)?;
    let Origin::Dialled(serial) = net.channels[ours].origin() else { return None };
    let is_in_service = |id| {
        let channel = &net.channels[id];
        (channel.is_up() || channel.is_trying())
            && channel.usage() == (Usage::Active, Usage::Active)
            && !net.closes.contains(id)
    };
    let is_alike = net.channels[ours].path().transport == channel.path().transport;
    (is_alike && is_in_service(ours) && is_in_service(id)).then_some((ours, serial))
}

pub(super) fn on_accepted(net: &mut Connections, id: ChannelId) {
    if net.own_id < net.channels[id].source_id() && rival_of(net, id).is_some() {
        net.channels[id].on_merge(MergeEvent::Report);
    }
}

/// A frame has come on a channel that counts them.
#[cold]
pub fn count_arrival(net: &mut Connections, id: ChannelId) {
    let (kept, channel) = (rival_of(net, id), &mut net.channels[id]);
    channel.on_merge(MergeEvent::FrameCame);
    let (Merge::Reporting { seen }, Origin::Accepted(serial)) = (channel.merge(), channel.origin()) else { return };
    if kept.is_none() || seen == LAST_REPORTED {
        channel.on_merge(MergeEvent::Lapsed);
    }
    if let Some((kept, _)) = kept.filter(|_| seen <= EACH_REPORTED || seen.is_power_of_two()) {
        net.channels.notify(kept, Control::FramesSeen { serial, frames: seen });
    }
}

pub fn on_frames_seen(net: &mut Connections, requests: &Requests, into: ChannelId, serial: u64, frames: u64) {
    if let Some((ours, _)) = rival_of(net, into).filter(|&(_, ours)| ours == serial && !net.is_too_fragile(into)) {
        net.channels[ours].on_merge(MergeEvent::Invited { into, frames });
        // Its requests may finish only later, with no further word from the peer.
        net.channels.review(ours);
        if is_due(net, requests, ours) == Some(true) {
            move_over(net, ours);
        }
    }
}

/// The channel that ours may be given up for, with our serial number, while the invitation holds.
fn invitation(net: &Connections, id: ChannelId) -> Option<(ChannelId, u64)> {
    let channel = &net.channels[id];
    let Merge::Invited { into, frames } = channel.merge() else { return None };
    let (_, serial) = rival_of(net, into).filter(|&(ours, _)| ours == id)?;
    // A stream would have the windows of both.
    let is_spent =
        channel.frames_sent() == frames && !channel.has_unconfirmed_puts() && channel.stream_room() == STREAM_WINDOW;
    (is_spent && !net.peers[channel.peer()].was_left()).then_some((into, serial))
}

/// Whether it is time to move over from a channel, or `None` if that will not come.
pub fn is_due(net: &Connections, requests: &Requests, id: ChannelId) -> Option<bool> {
    invitation(net, id).map(|_| net.is_quiet(requests, id) && net.channels[id].is_clear())
}

pub fn move_over(net: &mut Connections, id: ChannelId) {
    let Some((into, serial)) = invitation(net, id) else { return };
    tracing::debug!("{id:?} is merged into {into:?}");
    net.channels[id].on_merge(MergeEvent::Lapsed);
    net.channels[id].release_here(Usage::Released);
    net.peers.set_sending(net.channels[id].peer(), Some(into));
    // On the new channel it must precede our leave, and on the old one it outlives the new.
    [into, id].into_iter().for_each(|channel| net.channels.notify(channel, Control::Merged { serial }));
}

pub fn on_merged(net: &mut Connections, id: ChannelId, serial: u64) {
    let peer = &net.peers[net.channels[id].peer()];
    let is_meant = |&channel: &ChannelId| net.channels[channel].origin() == Origin::Accepted(serial);
    let Some(old) = peer.channels().iter().copied().find(is_meant) else { return };
    // If we have sent on it since, later messages must not overtake those.
    if peer.sending() == Some(old) {
        net.channels[old].on_peer_usage(Usage::Merged)
    } else {
        net.channels.on_released(old, Usage::Released)
    }
}
