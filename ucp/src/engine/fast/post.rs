//! Posting raw receives.

use crate::Envelope;
use crate::buffer::RawDestination;
use crate::engine::connection::Interfaces;
use crate::engine::parts::Parts;
use crate::engine::recv::RawReceive;
use crate::matching::Pattern;

/// What has come of posting a raw receive.
#[derive(Clone, Copy, Debug)]
pub enum Receipt {
    /// It has its message.
    Received(Envelope),
    /// It waits for one, and is cancelled by this number.
    Posted(u64),
    /// Nothing has been done.
    Declined,
}

/// Posts a raw receive if it has only to wait, and that takes no call. Gives the number that cancels it.
#[inline(always)]
pub fn post_raw(parts: &mut Parts, pattern: Pattern, raw: RawReceive) -> Option<u64> {
    if parts.inbox.has_abandoned() || parts.receives.unmatched().has_queued() {
        return None;
    }
    parts.receives.posted().try_push_raw(pattern, raw)
}

/// Copies the oldest waiting message, if `pattern` accepts it and that takes no call.
#[inline(always)]
pub fn receive_first(parts: &mut Parts, pattern: Pattern, to: RawDestination) -> Option<Envelope> {
    if parts.inbox.has_abandoned() {
        return None;
    }
    parts.receives.unmatched_mut().take_first(&mut parts.net, &pattern, to.view_mut())
}

/// [`post_raw`], which also takes a message that has all arrived.
#[inline(always)]
pub fn receive_raw(parts: &mut Parts, interfaces: &mut Interfaces, pattern: Pattern, raw: RawReceive) -> Receipt {
    if parts.inbox.has_abandoned() {
        return Receipt::Declined;
    }
    match parts.receives.unmatched_mut().take_whole(&mut parts.net, interfaces, &pattern, raw.to.view_mut()) {
        Some(taken) => taken.map_or(Receipt::Declined, Receipt::Received),
        None => Receipt::Posted(parts.receives.posted().push_raw(&mut parts.requests, pattern, raw)),
    }
}
