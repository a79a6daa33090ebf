//! Ending a request early: when it is cancelled, when its deadline passes, and when its handle is dropped.

use ucs::{Error, ErrorKind, View};
use uct::raw::RawOperations;

use super::connection::Interfaces;
use super::parts::Parts;
use super::request::{Notify, Op};
use super::send::Withdrawal;
use super::{endpoint, teardown};
use crate::buffer::Staged;
use crate::ids::RequestId;
use crate::{Buffer, Cancel};

/// Ends an unfinished request with `error`, if it can still be as though it had never been posted.
pub fn cancel(parts: &mut Parts, interfaces: &mut Interfaces, id: RequestId, error: Error) -> Cancel {
    let Parts { sends, receives, rma, streams, gpu, requests, net, .. } = parts;
    let (channel, has_sent) = (requests[id].channel(), requests[id].outcome().len > 0);
    match requests[id].op() {
        Op::Posted => receives.withdraw(requests, id, error),
        Op::AwaitingEnd | Op::Whole(_) => requests.finish(id, Err(error)),
        Op::StreamReading => streams.withdraw(requests, net, id, error),
        Op::Send(send) => match sends.withdraw(requests, net, interfaces, send, error, false) {
            Withdrawal::Withdrawn => {}
            Withdrawal::Finished => return Cancel::Finished,
            Withdrawal::Refused => return Cancel::TooLate,
        },
        Op::Rma(operation) if !rma.has_begun(operation) => rma.finish(requests, operation, Err(error)),
        Op::StreamWriting(_) | Op::StreamEnding(_) | Op::Flush if !has_sent => requests.finish(id, Err(error)),
        Op::Gpu if !gpu.has_begun(channel, id) => requests.finish(id, Err(error)),
        _ => return Cancel::TooLate,
    }
    // What was queued behind it may go now.
    channel.into_iter().for_each(|channel| net.channels.schedule_send(channel));
    Cancel::Cancelled
}

/// Ends an unfinished request whatever its state. Only one on whose buffer a device works ends later, when that has.
pub fn expire(parts: &mut Parts, interfaces: &mut Interfaces, id: RequestId, error: Error) {
    if cancel(parts, interfaces, id, error.clone()) != Cancel::TooLate {
        return;
    }
    if parts.requests[id].op() == Op::Settling {
        // The device's own copies end soon, and the user's work may never.
        if parts.requests[id].buffer().staged().is_some_and(Staged::is_waiting) {
            give_back_settling(parts, id, error);
        }
        return;
    }
    let Parts { sends, receives, rma, requests, net, .. } = parts;
    if let Some(channel) = requests[id].channel() {
        net.channels[channel].pin();
        net.channels.schedule_send(channel);
    }
    match requests[id].op() {
        Op::Receiving(inbound) => receives.detach(requests, net, id, inbound, error),
        Op::Draining => receives.doom_draining(id, error),
        Op::Send(send) => _ = sends.withdraw(requests, net, interfaces, send, error, true),
        Op::Rma(operation) => rma.fail(requests, operation, error),
        Op::Close(channel) => endpoint::force_close(parts, interfaces, channel, &error),
        _ => requests.finish(id, Err(error)),
    }
}

/// Has a request that is settling end with `error`, and gives what it has received to the next.
#[cold]
fn give_back_settling(parts: &mut Parts, id: RequestId, error: Error) {
    let Parts { receives, streams, requests, net, .. } = parts;
    match requests.op_past_settling(id) {
        Op::Received { order, source_id } => receives.put_back(requests, net, id, order, source_id),
        Op::StreamRead => streams.withdraw(requests, net, id, error.clone()),
        _ => {}
    }
    requests.fail_settling(id, error);
}

/// Ends a request before this returns, even if that fails the endpoint of a device that works on its buffer.
pub fn expire_now(parts: &mut Parts, interfaces: &mut Interfaces, id: RequestId) {
    if parts.requests.pending(id).is_some() {
        expire(parts, interfaces, id, ErrorKind::Cancelled.into());
    }
    if let (Some(Op::Draining | Op::Rma(_)), Some(channel)) =
        (parts.requests.pending(id), parts.requests.get(id).and_then(|slot| slot.channel()))
    {
        let path = parts.net.channels[channel].path();
        interfaces[path.transport].device().take_back(path.endpoint);
        teardown::fail_request(parts, id, &ErrorKind::Cancelled.into());
    }
}

/// Ends whatever uses borrowed memory, when a panic has left no handle to it.
#[cold]
pub fn take_back(parts: &mut Parts, interfaces: &mut Interfaces, memory: View<'_>) {
    let users = parts.requests.all().filter(|slot| slot.borrows(memory)).map(|slot| slot.id());
    for id in Vec::from_iter(users) {
        expire_now(parts, interfaces, id);
        parts.requests.get(id).into_iter().for_each(|slot| *slot.buffer() = Buffer::empty());
    }
}

/// Deals with a request whose handle is gone. A receive gives its message back, and anything else goes on.
pub fn abandon(parts: &mut Parts, id: RequestId) {
    parts.requests.set_notify(id, Notify::Nobody);
    if parts.requests[id].op() == Op::Settling
        && matches!(parts.requests.op_past_settling(id), Op::Received { .. } | Op::StreamRead)
    {
        give_back_settling(parts, id, ErrorKind::Cancelled.into());
    }
    let (Parts { receives, streams, requests, net, .. }, cancelled) = (parts, ErrorKind::Cancelled.into());
    match requests[id].op() {
        Op::Posted => receives.withdraw(requests, id, cancelled),
        Op::Receiving(inbound) => receives.detach(requests, net, id, inbound, cancelled),
        Op::Draining => receives.doom_draining(id, cancelled),
        Op::Received { order, source_id } => receives.put_back(requests, net, id, order, source_id),
        Op::StreamReading | Op::StreamRead => streams.withdraw(requests, net, id, cancelled),
        Op::Claimed(_) => receives.release_claimed(requests, net, id, None),
        Op::AwaitingEnd => requests.finish(id, Err(cancelled)),
        _ => {}
    }
    if requests[id].is_finished() { drop(requests.remove(id)) } else { requests.detach(id) }
}

/// Deals with the requests that have been dropped. Matching must not see them.
#[inline]
pub fn reap(parts: &mut Parts) {
    #[cold]
    fn abandon_all(parts: &mut Parts) {
        let mut dropped = Vec::from_iter(parts.inbox.take_abandoned().into_iter().map(RequestId));
        // Receives with no message go first, and messages go back oldest first, or a later one could overtake.
        dropped.sort_by_cached_key(|&id| parts.receives.order_of(parts.requests.op_past_settling(id)));
        dropped.into_iter().for_each(|id| abandon(parts, id));
    }
    if parts.inbox.has_abandoned() {
        abandon_all(parts);
    }
}
