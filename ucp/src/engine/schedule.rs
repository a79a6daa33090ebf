//! Queueing requests on channels, and the turns in which the queues are served.

use ucs::{Error, ErrorKind, Result};
use uct::Status;

use super::connection::{Interfaces, Queue, Step, dial, fallback};
use super::parts::Parts;
use super::request::Op;
use super::rma::{Direct, Notification, Queued};
use super::send::{Awaits, Delivery, Heading, whole};
use super::stream;
use crate::buffer::Staged;
use crate::ids::{ChannelId, RequestId};
use crate::{Buffer, Endpoint, Request};

/// The frames of short operations that one queue sends in one round. A backlog must leave faster than a caller
/// adds to it, or it would never end.
const FRAMES_PER_ROUND: usize = 1024;
/// An operation longer than this sends only one sixteenth as many.
const SHORT: usize = 1024;
/// A queue is tried again each time it has grown by so many. Once it is empty, a run of sends needs no requests.
const RETRY_EVERY: usize = 16;

/// An operation that is to be queued.
pub enum Work<'a> {
    Send(Heading<'a>, Delivery, Awaits),
    /// With the bytes that it moves.
    Rma(Queued, usize),
    /// One for which no protocol keeps anything.
    Plain(Op, Queue),
}

/// Adds an operation to an endpoint's queue, and starts it if it is the first or ends a burst. It connects if need be.
pub fn enqueue(
    parts: &mut Parts,
    interfaces: &mut Interfaces,
    endpoint: Endpoint,
    mut work: Work<'_>,
    buffer: Buffer,
) -> Request {
    let channel = match dial::sending_channel(&mut parts.net, interfaces, endpoint) {
        Ok(channel) => channel,
        Err(error) => return Request::failed(error, buffer),
    };
    let buffer = match if buffer.is_on_gpu() { bind(parts, interfaces, channel, &work, buffer) } else { Ok(buffer) } {
        Ok(buffer) => buffer,
        Err((error, buffer)) => return Request::failed(error, buffer),
    };
    if let Work::Send(Heading { is_am: false, key, .. }, Delivery::Auto | Delivery::Eager, Awaits::Write) = work
        && buffer.short().is_some_and(|data| parts.net.channels[channel].takes_whole(data.len()))
        && !parts.net.channels[channel].leaves_to_peer(&buffer)
    {
        work = Work::Plain(Op::Whole(key), Queue::Ordered);
    }
    let (op, queue, len) = match work {
        Work::Send(..) => (Op::Awaiting, Queue::Ordered, buffer.len()),
        Work::Plain(op @ Op::Whole(_), queue) => (op, queue, buffer.len()),
        Work::Rma(_, len) => (Op::Awaiting, Queue::Ordered, len),
        Work::Plain(op, queue) => (op, queue, 0),
    };
    let (is_single, id) =
        (matches!(work, Work::Rma(Queued::Single(_), _)), parts.requests.begin(channel, op, buffer, len));
    match work {
        Work::Send(heading, delivery, awaits) => parts.sends.begin(&mut parts.requests, id, heading, delivery, awaits),
        Work::Rma(operation, _) => parts.rma.begin(&mut parts.requests, id, operation),
        Work::Plain(..) => {}
    }
    let queued = parts.net.channels[channel].enqueue(queue, id);
    let is_first = queued == 1;
    let is_held = |head| parts.rma.single(&parts.requests, head).is_some();
    let may_start = is_first || parts.net.channels[channel].head(queue).is_some_and(is_held);
    if may_start && is_single && parts.rma.burst().holds(len, is_first) {
        parts.net.channels.schedule_send(channel);
    } else if may_start || queued.is_multiple_of(RETRY_EVERY) {
        serve(parts, interfaces, channel, &mut 0);
    }
    Request::pending(parts.requests.handle(id, false))
}

#[cold]
fn bind(
    parts: &mut Parts,
    interfaces: &Interfaces,
    channel: ChannelId,
    work: &Work<'_>,
    buffer: Buffer,
) -> Result<Buffer, (Error, Buffer)> {
    let (gpu, others) = parts.split_gpu();
    gpu.bind(&others, buffer, None)
        .inspect(|_| gpu.note_use(&others, interfaces, channel, matches!(work, Work::Send(..))))
}

/// Queues the active message that follows a batch.
pub fn notify(parts: &mut Parts, channel: ChannelId, Notification { request, id, header }: Notification) {
    parts.sends.begin_notification(&mut parts.requests, request, Heading::active(id, &header));
    parts.net.channels[channel].enqueue(Queue::Ordered, request);
    parts.net.channels.schedule_send(channel);
}

/// Flushes an endpoint. One that has no channel has nothing to flush, and `connects` says whether it makes one.
pub fn flush(parts: &mut Parts, interfaces: &mut Interfaces, endpoint: Endpoint, connects: bool) -> Request {
    let token = parts.requests.next_id().token();
    let direct = Direct::of(&mut parts.net, interfaces, endpoint).inspect(|_| parts.rma.burst().on_flush());
    let result = match direct.map(|direct| direct.flush(token)) {
        Some(Ok((channel, Status::InProgress))) => {
            let op = Op::Flushing { puts: parts.net.channels[channel].puts() };
            let id = parts.requests.begin(channel, op, Buffer::empty(), 0);
            return Request::pending(parts.requests.handle(id, false));
        }
        Some(result) if !result.as_ref().is_err_and(ucs::Error::would_block) => result.map(drop),
        _ => match parts.net.peers.get(endpoint) {
            Ok(peer)
                if peer.sending().is_some()
                    || (connects && peer.failure().is_none() && peer.own_address().is_some()) =>
            {
                return enqueue(parts, interfaces, endpoint, Work::Plain(Op::Flush, Queue::Ordered), Buffer::empty());
            }
            peer => peer.and_then(|peer| peer.flush_result()),
        },
    };
    result.map_or_else(|error| Request::failed(error, Buffer::empty()), |()| Request::done(Buffer::empty()))
}

/// Gives every scheduled channel its turn, and counts the frames.
pub fn serve_all(parts: &mut Parts, interfaces: &mut Interfaces) -> usize {
    parts.sends.end_spent_offers(interfaces);
    parts.net.channels.begin_turns();
    let (mut frames, mut position) = (0, 0);
    while let Some(&channel) = parts.net.channels.sending().get(position) {
        if serve(parts, interfaces, channel, &mut frames) {
            position += 1;
        } else {
            parts.net.channels.unschedule(channel);
        }
    }
    frames
}

/// [`serve_all`], for a worker that has GPU memory in use. Flows have a turn before the queues, which their ends set
/// going, and another if that has begun more.
#[inline(never)]
pub fn serve_all_with_gpu(parts: &mut Parts, interfaces: &mut Interfaces) -> usize {
    let advance = |parts: &mut Parts, interfaces: &mut Interfaces| {
        let (gpu, mut others) = parts.split_gpu();
        let count = gpu.advance(&mut others, interfaces);
        for (channel, notification) in gpu.take_notifications() {
            // Its deadline, or its channel's end, may have come first.
            if parts.requests.pending(notification.request) == Some(Op::Gpu) {
                notify(parts, channel, notification);
            }
        }
        count
    };
    let count =
        usize::from(parts.gpu.settle(&mut parts.requests)) + advance(parts, interfaces) + serve_all(parts, interfaces);
    count + if parts.gpu.is_due() { advance(parts, interfaces) } else { 0 }
}

/// Sends what a channel has queued, and adds to the count of `frames`. Tells whether it has been scheduled to go on.
fn serve(parts: &mut Parts, interfaces: &mut Interfaces, id: ChannelId, frames: &mut usize) -> bool {
    if parts.net.channels[id].is_trying() {
        if !fallback::review(&mut parts.net, interfaces, id) {
            let is_trying = parts.net.channels[id].is_trying();
            // It stays scheduled, so it may block.
            _ = is_trying.then(|| serve_queue(parts, interfaces, id, Queue::Ordered, frames));
            return is_trying;
        }
        *frames += 1;
    }
    let channel = &mut parts.net.channels[id];
    if !channel.is_up() || channel.is_draining() {
        return false;
    }
    let transport = channel.path().transport;
    let (mut result, mut is_cut_short) = (channel.send_control(&mut interfaces[transport], frames), false);
    if result.is_ok() {
        for queue in [Queue::Ordered, Queue::Bulk, Queue::Stream] {
            if parts.net.channels[id].head(queue).is_none() {
                continue;
            }
            match serve_queue(parts, interfaces, id, queue, frames) {
                Ok(has_more) => is_cut_short |= has_more,
                blocked => result = blocked.map(drop),
            }
        }
        result = parts.net.channels[id].send_control(&mut interfaces[transport], frames).and(result);
    }
    // Any other error has ended the path, and that news is on its way.
    let is_blocked = result.is_err_and(|error| error.would_block());
    match is_cut_short {
        true => parts.net.channels.schedule_send(id),
        false if is_blocked => parts.net.channels.await_room(id),
        false => {}
    }
    is_cut_short || is_blocked
}

/// Tells whether its turn ended before its work did. It fails only if it would block.
fn serve_queue(
    parts: &mut Parts,
    interfaces: &mut Interfaces,
    id: ChannelId,
    queue: Queue,
    frames: &mut usize,
) -> Result<bool> {
    let mut spent = 0;
    while let Some(request) = parts.net.channels[id].head(queue) {
        if spent >= FRAMES_PER_ROUND {
            return Ok(true);
        }
        if parts.net.channels[id].is_trying() && !matches!(parts.requests.pending(request), None | Some(Op::Send(_))) {
            break;
        }
        spent += if parts.requests[request].buffer().len() > SHORT { 16 } else { 1 };
        match step(parts, interfaces, id, request)? {
            Step::Again => {}
            Step::Next => parts.net.channels[id].dequeue(queue),
            Step::Wait => break,
        }
        *frames += 1;
    }
    Ok(false)
}

/// Moves a queued request on by one frame. It fails only if it would block.
fn step(parts: &mut Parts, interfaces: &mut Interfaces, channel: ChannelId, request: RequestId) -> Result<Step> {
    let Parts { sends, rma, requests, net, context, .. } = parts;
    let (interface, op) = (&mut interfaces[net.channels[channel].path().transport], requests.pending(request));
    let result = match op {
        Some(Op::Send(id)) => sends.step(requests, net, interface, context, id),
        Some(Op::Whole(tag)) => whole::step(requests, net, interface, channel, (request, tag)).unwrap_or_else(|| {
            sends.begin(requests, request, Heading::tagged(tag), Delivery::Auto, Awaits::Write);
            Ok(Step::Again)
        }),
        // A get from mapped memory would outrun the device.
        Some(Op::Rma(_)) if requests[request].buffer().staged().is_some_and(Staged::has_backlog) => {
            Err(ErrorKind::WouldBlock.into())
        }
        Some(Op::Gpu | Op::GpuBarrier(_)) => {
            let (gpu, mut others) = parts.split_gpu();
            Ok(gpu.step(&mut others, channel, request))
        }
        Some(Op::Rma(_) | Op::Flush | Op::Fence) => {
            rma.step(requests, net, interface, channel, request).map(|(step, notification)| {
                notification.into_iter().for_each(|notification| notify(parts, channel, notification));
                step
            })
        }
        Some(Op::StreamWriting(_) | Op::StreamEnding(_)) => {
            stream::write::step(requests, net, interface, channel, request)
        }
        // It was cancelled, or timed out.
        _ => Ok(Step::Next),
    };
    let Parts { sends, rma, requests, net, .. } = parts;
    match (result, op) {
        (Err(error), _) if error.would_block() => return Err(error),
        (Err(error), Some(Op::Send(id))) => _ = sends.withdraw(requests, net, interfaces, id, error, true),
        (Err(error), Some(Op::Rma(id))) => {
            // The path has ended under it, and no flush will confirm it.
            let is_lost = matches!(error.kind(), ErrorKind::PeerClosed | ErrorKind::PeerFailed) && rma.writes(id);
            net.channels[channel].note_put(is_lost);
            rma.fail(requests, id, error);
        }
        (Err(error), _) => requests.finish(request, Err(error)),
        (step, _) => return step,
    }
    Ok(Step::Next)
}
