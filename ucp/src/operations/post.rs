//! Posting sends, receives and reads: first by a fast path, and else by the general one.

use ucs::{Error, ErrorKind, Result, View, ViewMut, error};
use uct::Status;

use crate::engine::connection::{Queue, cost, dial, fallback};
use crate::engine::request::Op;
use crate::engine::schedule::{self, Work};
use crate::engine::send::{Awaits, Heading};
use crate::engine::{Engine, Parts, cancel, fast};
use crate::ids::{ChannelId, RequestId, StreamId};
use crate::matching::Pattern;
use crate::request::RequestHandle;
use crate::wire::{Refusal, Start};
use crate::{Buffer, Delivery, Endpoint, Message, Request, Selector, limits};

/// Headers up to this long fit every transport, so they need no check.
const SHORT_HEADER: usize = 256;

pub fn max_am_header(engine: &Engine) -> usize {
    engine
        .parts()
        .0
        .net
        .transports
        .iter()
        .map(|transport| transport.frame() - Start::LONGEST)
        .fold(limits::AM_HEADER, usize::min)
}

#[inline]
pub fn check_header(engine: &Engine, header: &[u8]) -> Result<()> {
    if header.len() > SHORT_HEADER && header.len() > max_am_header(engine) {
        return Err(error!(TooLarge, "a header of {} bytes; the limit is {}", header.len(), max_am_header(engine)));
    }
    Ok(())
}

/// Checks a destination that is not plain memory, and gives what its request is to hold.
#[inline(never)]
pub fn destination(engine: &mut Engine, buffer: Buffer, is_valid: Result<()>) -> Result<Buffer, (Error, Buffer)> {
    match buffer.check_writable().and(is_valid) {
        Ok(()) if buffer.is_on_gpu() => {
            let (gpu, others) = engine.parts_mut().0.split_gpu();
            gpu.bind(&others, buffer, None)
        }
        Ok(()) => Ok(buffer),
        Err(error) => Err((error, buffer)),
    }
}

pub fn enqueue(engine: &mut Engine, endpoint: Endpoint, work: Work<'_>, buffer: Buffer) -> Request {
    engine.call(|parts, interfaces| schedule::enqueue(parts, interfaces, endpoint, work, buffer))
}

/// A request for what the transport has taken, with the next id as its token.
#[inline(never)]
pub fn await_report(engine: &mut Engine, channel: ChannelId, buffer: Buffer, len: usize) -> RequestHandle {
    engine.call(|parts, _| {
        let id = parts.requests.begin(channel, Op::Awaiting, buffer, len);
        parts.requests.handle(id, false)
    })
}

/// Runs a slow path. It gives a small value, so that a fast path beside it can keep its request in registers.
#[inline(never)]
pub fn out_of_line(engine: &mut Engine, post: impl FnOnce(&mut Engine) -> Request) -> RequestHandle {
    let request = post(engine);
    engine.parts_mut().0.requests.handle_of(request)
}

/// Sends a message of any size.
#[inline(always)]
pub fn send(
    engine: &mut Engine,
    endpoint: Endpoint,
    heading: Heading<'_>,
    buffer: Buffer,
    delivery: Delivery,
) -> Request {
    /// Gives the buffer back if the message is done, and else a handle.
    #[inline(never)]
    fn longer(
        engine: &mut Engine,
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        header: &[u8],
        buffer: Buffer,
        delivery: Delivery,
    ) -> Result<Buffer, RequestHandle> {
        let heading = Heading { is_am, key, header };
        let net = &engine.parts().0.net;
        if let Some(channel) = net.peers.sending(endpoint)
            && net.channels.get(channel).is_some_and(|to| !to.leaves_to_peer(&buffer))
            && let Some(data) = buffer.view().filter(|_| delivery != Delivery::Rendezvous)
        {
            if in_ring(engine, endpoint, heading, data) {
                return Ok(buffer);
            }
            let (parts, interfaces) = engine.parts_mut();
            let (token, len) = (parts.requests.next_id().token(), data.len());
            match fast::send_frame(&mut parts.net, interfaces, channel, heading, data, Some(token)) {
                Some(Status::Done(())) => return Ok(engine.call(|_, _| buffer)),
                Some(Status::InProgress) => return Err(await_report(engine, channel, buffer, len)),
                None => {}
            }
        }
        Err(out_of_line(engine, move |engine| {
            enqueue(engine, endpoint, Work::Send(heading, delivery, Awaits::Write), buffer)
        }))
    }

    let (parts, interfaces) = engine.parts_mut();
    if let Some(data) = buffer.short().filter(|_| delivery != Delivery::Rendezvous)
        && fast::send_in_ring::<true>(&mut parts.net, interfaces, endpoint, heading, data)
    {
        return Request::done(buffer);
    }
    // Taken apart, the arguments and the result leave the path above in registers.
    match longer(engine, endpoint, heading.is_am, heading.key, heading.header, buffer, delivery) {
        Ok(buffer) => Request::done(buffer),
        Err(handle) => Request::pending(handle),
    }
}

/// It gives a handle, which returns in registers. A copy of a request would stall until the frame had left.
pub fn send_synchronous(engine: &mut Engine, endpoint: Endpoint, tag: u64, buffer: Buffer) -> RequestHandle {
    let sent = engine.call(|Parts { sends, requests, net, .. }, interfaces| match net.sending(endpoint) {
        Some(to) => {
            sends.try_synchronous(requests, net, interfaces, to, tag, buffer).map(|id| requests.handle(id, false))
        }
        None => Err(buffer),
    });
    let work = Work::Send(Heading::tagged(tag), Delivery::Auto, Awaits::Both);
    sent.unwrap_or_else(|buffer| out_of_line(engine, |engine| enqueue(engine, endpoint, work, buffer)))
}

/// Tries a ring, for a message that the short path has declined.
#[inline(always)]
fn in_ring(engine: &mut Engine, endpoint: Endpoint, heading: Heading<'_>, data: View<'_>) -> bool {
    let (Parts { net, .. }, interfaces) = engine.parts_mut();
    match heading.header {
        [] => fast::send_in_ring::<false>(net, interfaces, endpoint, heading, data),
        _ => fast::join_in_ring(net, interfaces, endpoint, heading, data),
    }
}

/// Sends a message that is finished on return.
#[inline(always)]
pub fn try_send(engine: &mut Engine, endpoint: Endpoint, heading: Heading<'_>, data: View<'_>) -> Result<()> {
    #[inline(never)]
    fn longer(
        engine: &mut Engine,
        endpoint: Endpoint,
        is_am: bool,
        key: u64,
        header: &[u8],
        data: View<'_>,
    ) -> Result<()> {
        let heading = Heading { is_am, key, header };
        if in_ring(engine, endpoint, heading, data) {
            return Ok(());
        }
        engine.call(|Parts { net, .. }, interfaces| {
            let channel = fallback::sending_channel(net, interfaces, endpoint)?;
            if (!is_am || net.channels.admit_immediate(channel))
                && fast::send_frame(net, interfaces, channel, heading, data, None).is_some()
            {
                return Ok(());
            }
            let len = header.len() + data.len();
            let limit = net.transport_of(channel).table().single_frame_limits().unallocated;
            if len >= limit {
                return Err(error!(
                    TooLarge,
                    "{len} bytes cannot finish on return; on this endpoint, messages below {limit} can"
                ));
            }
            if !is_am && !net.channels[channel].credit().covers(cost(len)) {
                net.channels.ask_for_credit(channel, len);
            }
            Err(ErrorKind::WouldBlock.into())
        })
    }

    let (parts, interfaces) = engine.parts_mut();
    if fast::send_in_ring::<true>(&mut parts.net, interfaces, endpoint, heading, data) {
        return Ok(());
    }
    longer(engine, endpoint, heading.is_am, heading.key, heading.header, data)
}

#[inline(always)]
pub fn pattern(parts: &mut Parts, selector: Selector) -> Result<Pattern> {
    cancel::reap(parts);
    let (tag, mask, source) = selector.parts();
    let source = match source {
        Some(source) => parts.net.peers.get(source)?.source_id(),
        None => 0,
    };
    Ok(Pattern { tag, mask, source })
}

#[inline(always)]
pub fn receive(engine: &mut Engine, selector: Selector, buffer: Buffer) -> Request {
    #[inline(never)]
    fn with_care(engine: &mut Engine, selector: Selector, buffer: Buffer) -> RequestHandle {
        out_of_line(engine, |engine| {
            let pattern = pattern(engine.parts_mut().0, selector);
            match destination(engine, buffer, pattern.clone().map(drop)) {
                Ok(buffer) => post_receive(engine, selector, pattern.expect("it was checked"), buffer),
                Err((error, buffer)) => Request::failed(error, buffer),
            }
        })
    }

    if !buffer.is_short_destination() {
        return Request::pending(with_care(engine, selector, buffer));
    }
    match pattern(engine.parts_mut().0, selector) {
        Ok(pattern) => post_receive(engine, selector, pattern, buffer),
        Err(error) => Request::failed(error, buffer),
    }
}

#[inline(always)]
fn post_receive(engine: &mut Engine, selector: Selector, pattern: Pattern, buffer: Buffer) -> Request {
    #[inline(never)]
    fn take_unexpected(engine: &mut Engine, id: RequestId) -> bool {
        let parts = engine.parts_mut().0;
        let is_matched = parts.receives.take_unexpected(&mut parts.requests, &mut parts.net, id);
        if is_matched {
            fetch_now(engine);
        }
        is_matched
    }

    let parts = engine.parts_mut().0;
    let slot = parts.requests.insert(Op::Posted, buffer, 0);
    parts.receives.posted().prepare(slot, pattern);
    let id = slot.id();
    if !parts.receives.unmatched().has_queued() || !take_unexpected(engine, id) {
        let parts = engine.parts_mut().0;
        parts.receives.posted().push(&mut parts.requests, id);
    }
    if let (.., Some(source)) = selector.parts() {
        await_peer(engine, source, id);
    }
    Request::pending(engine.parts_mut().0.requests.handle(id, true))
}

/// Makes sure that a peer's end will be noticed by the receive `id`.
#[inline]
fn await_peer(engine: &mut Engine, source: Endpoint, id: RequestId) {
    #[cold]
    fn without_channel(engine: &mut Engine, source: Endpoint) {
        engine.call(|Parts { receives, requests, net, .. }, interfaces| {
            match net.peers[source.peer()].end().cloned() {
                Some(error) => receives.end_named(requests, source.peer(), &error),
                // A failure reaches the receive when the peer is finalized.
                None => _ = dial::sending_channel(net, interfaces, source),
            }
        });
    }
    let Parts { receives, requests, net, .. } = engine.parts_mut().0;
    if !requests[id].is_finished() {
        receives.note_named(requests, source.peer(), id);
        if net.peers.sending(source).is_none() {
            without_channel(engine, source);
        }
    }
}

/// A request that ends when a peer does.
pub fn await_end(engine: &mut Engine, peer: Endpoint) -> Request {
    let Parts { requests, net, .. } = engine.parts_mut().0;
    if let Err(error) = net.peers.get(peer) {
        return Request::failed(error, Buffer::empty());
    }
    let id = requests.insert(Op::AwaitingEnd, Buffer::empty(), 0).id();
    await_peer(engine, peer, id);
    Request::pending(engine.parts_mut().0.requests.handle(id, false))
}

/// Gets the data of a message that has just been matched, and answers its sender.
#[inline]
pub fn fetch_now(engine: &mut Engine) {
    let parts = engine.parts().0;
    if parts.receives.has_fetches() || parts.net.channels.has_untried() {
        engine.run_deferred();
    }
    engine.call(|_, _| {});
}

pub fn refuse(engine: &mut Engine, message: Message, refusal: Refusal) {
    let Parts { receives, requests, net, .. } = engine.parts_mut().0;
    if let Some(id) = requests.redeem(Request::pending(message.into_handle())) {
        receives.release_claimed(requests, net, id, Some(refusal));
        drop(requests.remove(id));
        fetch_now(engine);
    }
}

pub fn write_stream(engine: &mut Engine, to: Endpoint, stream: StreamId, buffer: Buffer) -> Request {
    let (parts, interfaces) = engine.parts_mut();
    if buffer.short().is_some_and(|data| fast::stream_in_ring(&mut parts.net, interfaces, to, stream, data)) {
        return Request::done(buffer);
    }
    enqueue(engine, to, Work::Plain(Op::StreamWriting(stream), Queue::Stream), buffer)
}

/// Runs a read of a stream. It connects if need be, so that the peer's end is noticed.
fn reading<T>(engine: &mut Engine, from: Endpoint, read: impl FnOnce(&mut Engine, Result<()>) -> T) -> T {
    let (parts, interfaces) = engine.parts_mut();
    cancel::reap(parts);
    let is_lazy = parts.net.peers.get(from).map(|peer| peer.sending().is_none() && peer.holds() > 0);
    if is_lazy == Ok(true) {
        // A failure reaches readers when the peer is finalized.
        _ = dial::sending_channel(&mut parts.net, interfaces, from);
    }
    let result = read(engine, is_lazy.map(drop));
    engine.run_deferred();
    engine.call(|_, _| result)
}

pub fn read_stream(engine: &mut Engine, from: Endpoint, stream: StreamId, buffer: Buffer, is_exact: bool) -> Request {
    reading(engine, from, |engine, is_valid| match destination(engine, buffer, is_valid) {
        Ok(buffer) => {
            let Parts { streams, requests, net, .. } = engine.parts_mut().0;
            let id = streams.read(requests, net, from, stream, buffer, is_exact);
            Request::pending(requests.handle(id, true))
        }
        Err((error, buffer)) => Request::failed(error, buffer),
    })
}

pub fn try_read_stream(engine: &mut Engine, from: Endpoint, stream: StreamId, to: ViewMut<'_>) -> Result<usize> {
    reading(engine, from, |engine, is_valid| {
        let parts = engine.parts_mut().0;
        is_valid.and_then(|()| parts.streams.try_read(&mut parts.net, from.peer(), stream, to))
    })
}
