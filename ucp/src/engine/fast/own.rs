//! A message from a worker to itself, copied straight to its raw receive.

use ucs::View;
use uct::raw::RawOperations;

use crate::engine::connection::Interfaces;
use crate::engine::parts::Parts;
use crate::engine::request::Finish;
use crate::matching::Label;
use crate::{Endpoint, Protocol};

/// No more receives than this are looked at. A longer search is left to the matcher, which learns from it.
const SEARCHED: usize = 8;

/// Ends the receive that waits for a tagged message, if that is raw and has room, and no earlier message is on its way.
/// Tells whether it did.
#[inline(always)]
pub fn send_to_self(parts: &mut Parts, interfaces: &mut Interfaces, to: Endpoint, tag: u64, data: View<'_>) -> bool {
    let Parts { receives, requests, net, inbox, .. } = parts;
    let Some(id) = net.peers.sending(to).filter(|&id| net.is_to_self(id)) else { return false };
    let channel = &net.channels[id];
    let (transport, label) = (channel.path().transport, Label { tag, source: channel.source_id() });
    if !channel.is_clear() || inbox.has_abandoned() || !interfaces[transport].is_drained() {
        return false;
    }
    let (posted, tokens) = (receives.posted(), requests.tokens());
    if posted.is_for_hashed(label) {
        return false;
    }
    let (listed, mut position) = (posted.listed(), 0);
    while position < SEARCHED && listed.get(position).is_some_and(|receive| !receive.pattern.accepts(label)) {
        position += 1;
    }
    let Some(receive) = listed.get(position).filter(|_| position < SEARCHED) else { return false };
    if !receive.fill(tag, data, |filled| tokens.try_push(Finish::Filled(filled))) {
        return false;
    }
    posted.remove_listed(position);
    requests.note_finished();
    let (transport, channel) = (&mut net.transports[transport], &mut net.channels[id]);
    channel.counts().received().add(data.len());
    match channel.takes_whole(data.len()) {
        true => transport.count_whole(data.len(), data.len()),
        false => transport.count_sent(Protocol::Pull, data.len()),
    }
    true
}
