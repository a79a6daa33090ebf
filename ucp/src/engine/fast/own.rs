//! A message from a worker to itself, copied straight to its raw receive.

use ucs::View;
use uct::raw::RawOperations;

use super::send::CachedEndpoint;
use crate::Protocol;
use crate::engine::connection::{ChannelPath, Interfaces, Path};
use crate::engine::parts::Parts;
use crate::engine::request::Filled;
use crate::matching::Label;

/// No more receives than this are looked at. A longer search is left to the matcher, which learns from it.
const SEARCHED: usize = 8;

/// Ends the receive that waits for a tagged message, if that is raw and has room, and no earlier message is on its way.
/// Its end is not queued, and so must not overtake any that is.
#[inline(always)]
pub fn send_to_self(
    parts: &mut Parts,
    interfaces: &mut Interfaces,
    to: &CachedEndpoint,
    tag: u64,
    data: View<'_>,
) -> Option<Filled> {
    let Parts { receives, requests, net, inbox, .. } = parts;
    let ChannelPath { channel: id, path: Path { transport, .. } } =
        to.sending(net).filter(|to| net.is_to_self(to.channel))?;
    let channel = &mut net.channels[id];
    let label = Label { tag, source: channel.source_id() };
    if !channel.is_clear() || inbox.has_abandoned() || requests.has_tokens() || !interfaces[transport].is_drained() {
        return None;
    }
    let posted = receives.posted();
    if posted.is_for_hashed(label) {
        return None;
    }
    let (listed, mut position) = (posted.listed(), 0);
    while position < SEARCHED && listed.get(position).is_some_and(|receive| !receive.pattern.accepts(label)) {
        position += 1;
    }
    let (receive, mut filled) = (listed.get(position).filter(|_| position < SEARCHED)?, None);
    if !receive.fill(tag, data, |it| filled.replace(it).is_none()) {
        return None;
    }
    posted.remove_listed(position);
    requests.note_finished();
    let transport = &mut net.transports[transport];
    channel.counts().received().add(data.len());
    match channel.takes_whole(data.len()) {
        true => transport.count_whole(data.len(), data.len()),
        false => transport.count_sent(Protocol::Pull, data.len()),
    }
    filled
}
