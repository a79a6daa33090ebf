//! What a transport reports, sorted to the part that deals with it.

use ucs::Result;
use uct::raw::RawOperations;
use uct::{Event, Reply};

use super::connection::{PacingEvent, Path, Queue, dial, listener, merge};
use super::parts::{Conventions, Parts};
use super::request::Op;
use super::{schedule, teardown};
use crate::Protocol;
use crate::ids::{ChannelId, RequestId, StreamId, TransportId};
use crate::matching::Label;
use crate::wire::{self, Control, Introduction, malformed};

#[inline(always)]
pub fn on_event(parts: &mut Parts, transport: TransportId, interface: &mut uct::Operations, event: Event<'_>) {
    let (endpoint, id, bytes) = match event {
        Event::Message { endpoint, id, bytes } => (endpoint, id, bytes),
        Event::Completed { token, result: Ok(Reply::None) } if parts.requests.finish_awaiting(RequestId(token.0)) => {
            return;
        }
        _ => return on_other_event(parts, transport, interface, event),
    };
    // It owns nothing, and left to the unwinder it would be built on the stack.
    std::mem::forget(event);
    let Some(channel) = parts.net.channel_at(transport, endpoint) else { return };
    if parts.net.channels[channel].counts_arrivals() {
        merge::count_arrival(&mut parts.net, channel);
    }
    let may_be_tagged = matches!(id, wire::TAG | wire::START);
    let has_quota = may_be_tagged && parts.receives.quota(&parts.requests, channel).is_some();
    let result = match (id, wire::split_word(bytes)) {
        (wire::TAG | wire::AM, Some((key, rest))) => on_whole(parts, channel, id, key, rest),
        _ => on_other_frame(parts, interface, channel, id, bytes),
    };
    if has_quota || may_be_tagged && parts.receives.ends_turn(&parts.requests, bytes.len()) {
        interface.cut_turn_short();
    }
    if let Err(violation) = result {
        teardown::end_channel(parts, interface, channel, violation);
    }
}

/// A tagged or active message in one frame.
#[inline(always)]
fn on_whole(parts: &mut Parts, channel: ChannelId, id: u8, key: u64, rest: &[u8]) -> Result<()> {
    let Parts { receives, requests, net, .. } = parts;
    let (source, label) =
        (net.channels[channel].source(), Label { tag: key, source: net.channels[channel].source_id() });
    let len = if id == wire::TAG {
        net.charge(channel, rest.len())?;
        receives.on_tagged(requests, net, source, label, rest);
        rest.len()
    } else {
        receives.mailbox().add_copy(source, key, rest).ok_or_else(malformed)?
    };
    net.channels[channel].counts().received().add(len);
    Ok(())
}

#[inline(never)]
fn on_other_frame(
    parts: &mut Parts,
    interface: &mut uct::Operations,
    channel: ChannelId,
    id: u8,
    bytes: &[u8],
) -> Result<()> {
    let Parts { receives, streams, requests, net, .. } = parts;
    match (id, wire::split_word(bytes)) {
        (wire::START, _) => receives.on_start(requests, net, channel, bytes),
        (wire::DATA, Some((word, data))) => {
            let ((number, offset), before) = (wire::split_data_word(word), requests.finishes());
            receives.on_data(requests, net, channel, number, offset, data)?;
            // The user may now post the next message's receive, which saves a copy of it. But what has arrived must
            // not wait while a deadline is judged.
            if requests.finishes() != before && requests.next_deadline().is_none() {
                interface.cut_turn_short();
            }
            Ok(())
        }
        (wire::STREAM, Some((stream, data))) => streams.on_bytes(requests, net, channel, StreamId(stream), data),
        (wire::KEY, Some((word, key))) => {
            let endpoint = net.channels[channel].path().endpoint;
            receives.on_key(channel, wire::split_data_word(word).0, || interface.unpack_key(endpoint, key))
        }
        (wire::GPU, _) => {
            let (gpu, mut others) = parts.split_gpu();
            gpu.on_frame(&mut others, channel, bytes)
        }
        (wire::FIRST_OPTIONAL.., _) => Ok(()),
        _ => on_control(parts, interface, channel, Control::unpack(id, bytes).ok_or_else(malformed)?),
    }
}

fn on_control(parts: &mut Parts, interface: &mut uct::Operations, id: ChannelId, frame: Control) -> Result<()> {
    let Parts { sends, receives, streams, requests, net, context, conventions, .. } = parts;
    let (peer, endpoint) = (net.channels[id].peer(), net.channels[id].path().endpoint);
    match frame {
        Control::ClearToSend { request, len } => sends.on_asked(requests, net, id, request, Some(len as usize))?,
        Control::KeyRequest { request } => sends.on_asked(requests, net, id, request, None)?,
        Control::Matched { request } => sends.on_acknowledged(requests, net, id, request, None),
        Control::Copied { request, mapped } => {
            sends.on_acknowledged(
                requests,
                net,
                id,
                request,
                Some(if mapped { Protocol::Mapped } else { Protocol::Pull }),
            );
        }
        Control::Refused { request, refusal } => sends.on_refused(requests, net, id, request, refusal),
        Control::Cancel { number } => receives.on_cancel(requests, net, id, number),
        Control::Grant { bytes } => {
            net.channels[id].credit().on_grant(bytes as usize);
            net.channels.schedule_send(id);
        }
        Control::Want { bytes } => net.budget.on_want(&mut net.channels, id, bytes as usize),
        Control::Deny => sends.on_deny(requests, net, id),
        Control::StreamGrant { bytes } => {
            net.channels[id].stream_window().on_grant(bytes as usize);
            net.channels.schedule_send(id);
        }
        Control::StreamDeny => net.channels[id]
            .head(Queue::Stream)
            .into_iter()
            .for_each(|send| net.budget.note_denied(&mut net.timers, send)),
        Control::StreamEnd { stream } if *conventions == Conventions::Ucx => {
            streams.on_finish(requests, net, peer, stream)
        }
        Control::StreamEnd { stream } => streams.on_end(requests, net, peer, stream, Ok(())),
        Control::Release(release) => teardown::on_release(parts, id, release),
        Control::FramesSeen { serial, frames } => merge::on_frames_seen(net, requests, id, serial, frames),
        Control::Merged { serial } => merge::on_merged(net, id, serial),
        Control::Pause => net.channels.on_pacing(id, PacingEvent::Pause),
        Control::Resume => net.channels.on_pacing(id, PacingEvent::Resume),
        Control::Ping => net.channels.notify(id, Control::Pong),
        Control::Pong => teardown::on_pong(parts, peer),
        Control::Welcome => listener::on_welcome(net, id, interface.socket_addresses(endpoint)),
        Control::Moved => {
            listener::on_moved(net, id, interface.socket_addresses(endpoint), *context.settings().tcp_timeout())
        }
    }
    Ok(())
}

#[inline(never)]
fn on_other_event(parts: &mut Parts, transport: TransportId, interface: &mut uct::Operations, event: Event<'_>) {
    match event {
        Event::Completed { token, result } => on_completed(parts, RequestId(token.0), result),
        Event::Accepted { endpoint, peer, introduction } => {
            let path = Path { transport, endpoint };
            match Introduction::unpack(introduction) {
                Some(Introduction::Worker { serial, lost }) if peer != 0 => {
                    let peer = dial::on_accepted(&mut parts.net, interface, path, peer, serial, &lost);
                    parts.streams.reopen(peer);
                }
                Some(Introduction::CallBack { cookie, sockets })
                    if listener::on_call_back(&mut parts.net, path, cookie, sockets) => {}
                // A client may have closed before its server called back.
                understood => parts.net.channels.discard(path, understood.is_some()),
            }
        }
        Event::Partial { endpoint } => {
            // A frame that is read in place would be missing from the count.
            if let Some(channel) = parts.net.channel_at(transport, endpoint)
                && !parts.net.channels[channel].counts_arrivals()
            {
                parts.receives.on_partial(&mut parts.requests, &mut parts.net, interface, channel);
            }
        }
        Event::Ended { endpoint, error } => {
            if let Some(channel) = parts.net.channel_at(transport, endpoint) {
                teardown::on_path_ended(parts, interface, channel, error);
            }
        }
        _ => {}
    }
}

/// A transport has finished something for a request, which may have timed out since.
fn on_completed(parts: &mut Parts, id: RequestId, result: Result<Reply<'_>>) {
    let Parts { sends, receives, rma, requests, net, .. } = parts;
    let Some(op) = requests.pending(id) else { return };
    match (op, requests[id].channel()) {
        (Op::Awaiting, _) => {
            let outcome = requests[id].outcome();
            outcome.value = if let Ok(Reply::Value(value)) = result { value } else { 0 };
            let result = result.and_then(|reply| {
                if let Reply::Data(bytes) = reply { outcome.buffer.write(0, bytes.into()) } else { Ok(()) }
            });
            requests.finish(id, result);
        }
        (Op::Flushing { puts }, Some(channel)) => {
            let result = result.map(drop);
            net.channels[channel].confirm_puts(puts, &result);
            requests.finish(id, result);
        }
        // Its frames go on the next path, or it ends with the channel.
        (Op::Send(_), Some(channel)) if result.is_err() && net.channels[channel].is_trying() => {}
        (Op::Send(send), _) => sends.on_written(requests, send, result.map(drop)),
        (Op::Receiving(inbound), _) => receives.on_read(requests, net, inbound, result),
        (Op::Draining, _) => receives.end_draining(requests, net, id, None),
        (Op::Rma(operation), Some(channel)) => {
            let notification = rma.on_reported(requests, net, operation, result);
            notification.into_iter().for_each(|notification| schedule::notify(parts, channel, notification));
        }
        (Op::Close(channel), _) => net.closes.on_reported(&mut net.channels, channel, result.map(drop)),
        _ => {}
    }
}
